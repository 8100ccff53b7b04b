"""Normalization of category spellings, and of numbers that exceed float32 precision.

Category normalization finds the trained category of a value that another program has parsed and rewritten. Archived
encoders with the protocol parameter `encoding` = 2 depend on it, so a change to it requires a new `encoding` version.

Learners take float32, which merges close numbers. A column where that happens gets knots for a piecewise linear map:
the first knot maps to 0, the second to 1, and so on. The map keeps the order, removes any offset and gives each cluster
of values its own precision.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import Floats
from foldproof.schemas.base import compute_sha256

MAX_CATEGORY_BYTES = 256  # a longer text is replaced by its prefix and its digest
# What `pandas.read_csv` parses as a missing value.
PANDAS_NA_VALUES = frozenset(
    {"#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA"}
    | {"NULL", "NaN", "None", "n/a", "nan", "null"}
)
# In the form that `normalize_categories` returns.
_BOOLEAN_TOKENS = (("true", "t", "yes", "y", "1.0"), ("false", "f", "no", "n", "0.0"))
_LONG_INTEGER_PATTERN = r"^[+-]?0*[1-9]\d{15,}$"
_MAX_KNOTS = 512
# Among many non-integers a few always collide in float32, which loses no signal.
_MAX_COLLISION_FRACTION = 0.01


def truncate_categories(texts: pl.Series) -> pl.Series:
    """Replace each of `texts` that exceeds `MAX_CATEGORY_BYTES` with its prefix and its digest."""
    long = texts.filter(texts.str.len_bytes() > MAX_CATEGORY_BYTES).unique()
    if long.is_empty():
        return texts
    return texts.replace(long, pl.Series([f"{text[:40]}…{compute_sha256(text.encode())}" for text in long]))


def normalize_categories(texts: pl.Series) -> pl.Series:
    """Normalize `texts`, so that WEB equals web, and 00501 equals 501 and 5.01e2."""
    text = pl.first()
    number = text.cast(pl.Float64, strict=False)
    spelling = (
        pl.when(text.str.contains(_LONG_INTEGER_PATTERN))
        .then(text.str.strip_chars_start("+0"))
        .when(number.is_finite())
        .then(number.cast(pl.String))
        .otherwise(text.str.normalize("NFC").str.to_lowercase())
    )
    return texts.to_frame().select(spelling).to_series()


def nullify_missing_keys(keys: pl.Series, missing_key_words: Sequence[str]) -> pl.Series:
    """Return `keys` with null for each value that is one of the lower-case `missing_key_words`, in any letter case."""
    if not missing_key_words:
        return keys
    is_missing = keys.str.to_lowercase().is_in(list(missing_key_words)).fill_null(False)
    return keys.set(is_missing, None) if is_missing.any() else keys


def map_normalized_codes(vocabulary: list[str]) -> dict[str, int]:
    """Map each normalized spelling to its code in `vocabulary`, omitting those that match two categories."""
    spellings = normalize_categories(pl.Series(vocabulary, dtype=pl.String)).to_list()
    counts = Counter(spellings)
    codes = {spelling: code for code, spelling in enumerate(spellings) if counts[spelling] == 1}

    def find_codes(tokens: tuple[str, ...]) -> list[int]:
        return [code for code, spelling in enumerate(spellings) if spelling in tokens]

    true_codes, false_codes = map(find_codes, _BOOLEAN_TOKENS)
    is_boolean = len(true_codes) + len(false_codes) == len(set(vocabulary) - PANDAS_NA_VALUES)
    for tokens, token_codes in zip(_BOOLEAN_TOKENS, (true_codes, false_codes), strict=True):
        if len(token_codes) == 1 and is_boolean:
            codes |= dict.fromkeys(tokens, token_codes[0])
        elif len(token_codes) == 1 and true_codes and false_codes:
            # Among other categories, an N may be north and an F female. Only "true" and "false" are then unambiguous.
            codes[tokens[0]] = token_codes[0]
    return codes


def fit_knots(values: Floats) -> list[float]:
    """Return the knots for `values`, or an empty list if float32 is precise enough.

    Segments are split until no two values collide in float32, or until there are `_MAX_KNOTS` knots.
    """
    distinct = _get_distinct_values(values)
    collisions = _find_float32_collisions(distinct)
    integer_collisions = np.diff(distinct)[collisions] >= 1
    if not integer_collisions.any() and collisions.sum() <= max(2, _MAX_COLLISION_FRACTION * len(distinct)):
        return []
    knot_indices = np.array([0, len(distinct) - 1])
    while len(knot_indices) < _MAX_KNOTS:
        collision_indices = np.flatnonzero(
            _find_float32_collisions(interpolate_knots(distinct, distinct[knot_indices]))
        )
        colliding_segments = np.unique(np.searchsorted(knot_indices, collision_indices, side="right") - 1)
        if not len(colliding_segments):
            break
        cuts = [
            cut
            for segment in colliding_segments
            for cut in _choose_cut_points(distinct, knot_indices[segment], knot_indices[segment + 1])
        ]
        knot_indices = np.union1d(knot_indices, np.setdiff1d(cuts, knot_indices)[: _MAX_KNOTS - len(knot_indices)])
    return [float(knot) for knot in distinct[knot_indices]]


def interpolate_knots(values: Floats, knots: Floats) -> Floats:
    """Map `values` piecewise linearly to indices of `knots`. Extrapolate by up to one unit, then clip."""
    segment = np.clip(np.searchsorted(knots, values, side="right") - 1, 0, len(knots) - 2)
    start, end = knots[segment], knots[segment + 1]
    with np.errstate(over="ignore"):
        return np.asarray(np.clip(segment + (values - start) / (end - start), -1, len(knots)))


def _get_distinct_values(values: Floats) -> Floats:
    """Return the sorted distinct `values`. Those that differ by rounding error, like 0.3 and 0.1 + 0.2, are one."""
    ordered = np.unique(values)
    tolerance = np.minimum(1e-12 * np.abs(ordered), 1e-6)
    return np.asarray(ordered[np.diff(ordered, prepend=-np.inf) > tolerance])


def _find_float32_collisions(ordered: Floats) -> NDArray[np.bool_]:
    """Return, for each of `ordered` but the last, whether it equals the next value in float32."""
    rounded = ordered.astype(np.float32)
    return np.asarray(rounded[:-1] == rounded[1:])


def _choose_cut_points(distinct: Floats, first: int, last: int) -> tuple[int, int, int]:
    """Return three indices at which to split the segment from `first` to `last`.

    The two ends of the largest difference isolate a sentinel or a cluster, and the midpoint handles long tails.
    """
    widest = first + int(np.diff(distinct[first : last + 1]).argmax())
    return widest, widest + 1, (first + last) // 2
