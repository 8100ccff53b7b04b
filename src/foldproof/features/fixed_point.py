"""Fixed-point arithmetic for sums that are exact, and so independent of their starting row and grouping.

A cumulative sum of floats would round a row's features differently in each run. So a number is split into 32-bit
digits, whose sums are integers. Anything below 2**-48 is rounded away.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldproof.data.arrays import Floats

Integers = NDArray[np.int64]

_BASE = 2.0**32
_RESOLUTION = 2.0**-48


def to_fixed_point(values: Floats) -> list[Integers]:
    """Split `values` into as many digits as the largest needs, least significant first. NaN counts as 0."""
    remainder = np.where(np.isnan(values), 0, values)
    max_abs, unit = np.abs(remainder).max(initial=0), _RESOLUTION
    while max_abs >= unit * _BASE / 2:
        unit *= _BASE
    digits = []
    while unit >= _RESOLUTION:
        digit = np.rint(remainder / unit)
        remainder -= digit * unit
        digits.append(digit.astype(np.int64))
        unit /= _BASE
    return digits[::-1]


def from_fixed_point(digits: Sequence[Integers]) -> Floats:
    """Convert `digits`, least significant first, back to floats."""
    total, unit = digits[0] * _RESOLUTION, _RESOLUTION
    for digit in digits[1:]:
        unit *= _BASE
        total += digit * unit
    return np.asarray(total)


def compute_cumulative_sums(values: NDArray[Any]) -> Integers:
    """Return the cumulative sums of `values` along the last axis, with a leading 0."""
    totals = np.zeros((*values.shape[:-1], values.shape[-1] + 1), np.int64)
    np.cumsum(values, axis=-1, out=totals[..., 1:])
    return totals
