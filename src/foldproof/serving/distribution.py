"""Out-of-distribution detection: comparison of input rows with the training days. It never changes a score."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntFlag

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from foldproof.data.encoding import UNSEEN, Encoder, Feature, RawMatrix
from foldproof.data.statistics import MIN_BATCH_ROWS, MIN_BATCH_VALUES, ReferenceStatistics
from foldproof.exceptions import Finding
from foldproof.features.inputs import INPUT_PREFIX
from foldproof.schemas.partitions import HISTORY_PREFIX

FlagMatrix = NDArray[np.uint8]

_UNIT_CHANGE_RATIO = 10  # the factor by which a magnitude must differ from that of every training day
_MAJORITY_FRACTION = 2 / 3
_CONSTANT_FRACTION = 0.95
_MAX_RARE_SIGN_FRACTION = 1 / 4  # on every training day; an attack can shift a column that has both signs
_ALPHA = 1e-9
_EXTREME_RATIO = 2  # the factor by which a single value must exceed the training maximum
_MAX_EMPTY_ROW_PROBABILITY = 0.01  # above it, a row without any feature value is normal for the model


class ValueFlag(IntFlag):
    """A property of one input value, relative to the reference statistics of its feature."""

    MISSING = 1
    UNSEEN = 2
    ZERO = 4
    LARGE = 8
    SMALL = 16
    EXTREME = 32  # far above the training maximum, whereas LARGE is relative to the training medians
    RARE_SIGN = 64


_NO_VALUE = ValueFlag.MISSING | ValueFlag.UNSEEN
_ANOMALOUS = ValueFlag.UNSEEN | ValueFlag.LARGE | ValueFlag.SMALL | ValueFlag.RARE_SIGN


@dataclass(frozen=True, eq=False)
class _Problem:
    message: str
    rows: NDArray[np.bool_]  # mask of the affected rows


class OutOfDistributionDetector:
    """A detector of input columns whose distribution differs from that of every training day."""

    def __init__(self, encoder: Encoder, source_columns: Mapping[str, tuple[str, ...]] | None = None) -> None:
        """Load the reference statistics of the features of `encoder`.

        `source_columns` maps the field of a history feature or input to the columns that its findings name.
        """
        self._encoder = encoder
        self._names = [(source_columns or {}).get(feature.field) or (feature.name,) for feature in encoder.features]
        references = [feature.reference or ReferenceStatistics(missing=1) for feature in encoder.features]
        lowest, highest = np.array([column.median_abs_range or (0, np.inf) for column in references]).T
        self._lower_bounds, self._upper_bounds = lowest / _UNIT_CHANGE_RATIO, highest * _UNIT_CHANGE_RATIO
        maxima = np.array([column.max_abs or np.inf for column in references])
        self._extreme_bounds = np.clip(self._upper_bounds, maxima * _EXTREME_RATIO, maxima * _UNIT_CHANGE_RATIO)
        self._rarely_negative = np.array([column.negative <= _MAX_RARE_SIGN_FRACTION for column in references])
        self._rarely_positive = np.array([column.positive <= _MAX_RARE_SIGN_FRACTION for column in references])
        self._mode_fractions = np.array([column.mode_fraction for column in references])
        self._missing_fractions = np.array(
            [feature.reference.missing if feature.reference else 0.0 for feature in encoder.features]
        )
        self._conclusive_flags = np.array(list(map(_get_conclusive_flags, encoder.features)), np.uint8)
        self.fields = [feature.field for feature in encoder.features]
        self._input_feature_count = count = sum(not field.startswith(HISTORY_PREFIX) for field in self.fields)
        self._detects_empty_rows = self._missing_fractions[:count].prod() <= _MAX_EMPTY_ROW_PROBABILITY

    def flag_values(self, matrix: RawMatrix) -> FlagMatrix:
        """Return the `ValueFlag` bits of each value in `matrix`."""
        magnitudes = np.abs(matrix)
        masks = {
            ValueFlag.MISSING: np.isnan(matrix),
            ValueFlag.UNSEEN: (matrix == UNSEEN) & self._encoder.categorical,
            ValueFlag.ZERO: magnitudes == 0,
            ValueFlag.LARGE: magnitudes > self._upper_bounds,
            ValueFlag.SMALL: (magnitudes < self._lower_bounds) & (magnitudes > 0),
            ValueFlag.EXTREME: magnitudes > self._extreme_bounds,
            ValueFlag.RARE_SIGN: ((matrix < 0) & self._rarely_negative) | ((matrix > 0) & self._rarely_positive),
        }
        flags = np.zeros(matrix.shape, np.uint8)
        for flag, mask in masks.items():
            flags |= mask.view(np.uint8) * np.uint8(flag)
        return flags

    def check_batch(self, matrix: RawMatrix, flags: FlagMatrix, *, skip_derived: bool = False) -> list[Finding]:
        """Return a finding for each input column that is out of distribution over the whole batch."""
        findings = []
        for column, problem in self._iter_problems(matrix, flags):
            if skip_derived and self._is_derived(column):
                continue
            feature, names = self._encoder.features[column], self._names[column]
            subject = " with ".join(map(repr, names))
            if self._is_derived(column):
                subject += f" seems to match too little history: its feature {feature.name!r}"
            findings.append(Finding("unusual", names, f"{subject} {problem.message}."))
        return findings

    def find_broken_values(self, flags: FlagMatrix) -> NDArray[np.bool_]:
        """Return a mask of the values that are out of distribution whatever the other rows hold."""
        is_broken = (flags & self._conclusive_flags).astype(np.bool_)
        if self._detects_empty_rows:
            # History features and inputs come after the other features.
            inputs = slice(self._input_feature_count)
            is_broken[:, inputs] |= (flags[:, inputs] & ValueFlag.MISSING.value).all(axis=1, keepdims=True)
        return is_broken

    def find_batch_problems(self, matrix: RawMatrix, flags: FlagMatrix) -> NDArray[np.bool_]:
        """Return a mask of the values that have a problem which `check_batch` reports."""
        mask = np.zeros(flags.shape, np.bool_)
        for column, problem in self._iter_problems(matrix, flags):
            mask[:, column] = problem.rows
        return mask

    def list_masked_columns(self, mask: NDArray[np.bool_]) -> list[list[str]]:
        """List, for each row of `mask`, the input columns of its masked values."""
        names: list[list[str]] = [[] for _ in range(len(mask))]
        for row, column in zip(*mask.nonzero(), strict=True):
            names[row] += [name for name in self._names[column] if name not in names[row]]
        return names

    def _is_derived(self, column: int) -> bool:
        """Return whether the feature is computed from input columns, rather than being one."""
        feature = self._encoder.features[column]
        return self._names[column] != (feature.name,) and not feature.field.startswith(INPUT_PREFIX)

    def _iter_problems(self, matrix: RawMatrix, flags: FlagMatrix) -> Iterator[tuple[int, _Problem]]:
        """Yield each column's problem, except that of a history feature whose input already has one."""
        if len(flags) < MIN_BATCH_ROWS:
            return
        reported: set[str] = set()
        suspects = np.flatnonzero(self._find_suspect_columns(matrix, flags)).tolist()
        for column in sorted(suspects, key=lambda column: (self._is_derived(column), len(self._names[column]))):
            if reported.isdisjoint(self._names[column]) and (
                problem := _find_problem(matrix[:, column], flags[:, column], self._encoder.features[column].reference)
            ):
                reported.update(self._names[column])
                yield column, problem

    def _find_suspect_columns(self, matrix: RawMatrix, flags: FlagMatrix) -> NDArray[np.bool_]:
        """Return a mask of the columns that meet a necessary condition of some problem, which is cheap to test."""
        row_count = len(flags)
        is_anomalous = _has_flag(flags, _ANOMALOUS).sum(axis=0) >= MIN_BATCH_VALUES / 2
        is_mostly_missing = (_has_flag(flags, ValueFlag.MISSING).sum(axis=0) > row_count / 2) & (
            self._missing_fractions**row_count <= _ALPHA
        )
        is_present = ~_has_flag(flags, _NO_VALUE)
        changes = ((matrix[1:] != matrix[:-1]) & is_present[1:] & is_present[:-1]).sum(axis=0)
        is_constant = (changes <= 2 * (1 - _CONSTANT_FRACTION) * row_count) & (
            self._mode_fractions**row_count <= _ALPHA
        )
        return np.asarray(is_anomalous | is_mostly_missing | is_constant)


def _get_conclusive_flags(feature: Feature) -> ValueFlag:
    """Return the flags that no training value of `feature` had, so that one value is evidence of a fault."""
    flags, reference = ValueFlag.EXTREME, feature.reference
    if reference and min(reference.negative, reference.positive) == 0:
        flags |= ValueFlag.RARE_SIGN
    # A model feature that is missing is imputed, and reported as such. A history input is not.
    if reference and reference.missing == 0 and feature.field.startswith(INPUT_PREFIX):
        flags |= ValueFlag.MISSING
    return flags


def count_flagged(flags: FlagMatrix, flag: ValueFlag) -> int:
    """Return the number of values that have any bit of `flag`."""
    return int(np.count_nonzero(flags & flag.value))


def _has_flag(flags: FlagMatrix, flag: ValueFlag) -> NDArray[np.bool_]:
    return np.asarray((flags & flag.value) != 0)


def _find_problem(values: RawMatrix, flags: FlagMatrix, reference: ReferenceStatistics | None) -> _Problem | None:
    """Return the first problem of one column, if any.

    Without `reference`, as in format 1, only an entirely missing or unseen column is a problem.
    """
    row_count, missing_count, unseen_count = (
        len(flags),
        count_flagged(flags, ValueFlag.MISSING),
        count_flagged(flags, ValueFlag.UNSEEN),
    )
    present_count = row_count - missing_count
    if _is_excessive(missing_count, row_count, reference.missing if reference else None):
        return _Problem(f"is missing in {missing_count:,} of {row_count:,} rows", _has_flag(flags, ValueFlag.MISSING))
    if _is_excessive(unseen_count, present_count, reference.unseen if reference else None):
        message = f"has unseen categories in {unseen_count:,} of {row_count:,} rows"
        return _Problem(message, _has_flag(flags, ValueFlag.UNSEEN))
    if reference is None:
        return None
    return _check_scale_and_sign(flags, reference) or _check_constant(values, flags, reference)


def _check_scale_and_sign(flags: FlagMatrix, reference: ReferenceStatistics) -> _Problem | None:
    nonzero_count = len(flags) - count_flagged(flags, ValueFlag.MISSING | ValueFlag.ZERO)
    for flag, direction in ((ValueFlag.LARGE, "larger"), (ValueFlag.SMALL, "smaller")):
        if nonzero_count >= MIN_BATCH_VALUES and count_flagged(flags, flag) >= _MAJORITY_FRACTION * nonzero_count:
            evidence = f"most of its numbers are over {_UNIT_CHANGE_RATIO} times {direction} than in training"
            return _Problem(f"seems to be in another unit: {evidence}", _has_flag(flags, flag))
    if _is_excessive(
        count_flagged(flags, ValueFlag.RARE_SIGN), nonzero_count, min(reference.negative, reference.positive)
    ):
        sign = "negative" if reference.negative < reference.positive else "positive"
        return _Problem(f"has changed sign: most of its numbers are {sign}", _has_flag(flags, ValueFlag.RARE_SIGN))
    return None


def _check_constant(values: RawMatrix, flags: FlagMatrix, reference: ReferenceStatistics) -> _Problem | None:
    present = values[~_has_flag(flags, _NO_VALUE)]
    if reference.mode_fraction == 1 or not len(present):
        return None
    is_mode = values == np.partition(present, len(present) // 2)[len(present) // 2]
    mode_count = int(is_mode.sum())
    if mode_count >= _CONSTANT_FRACTION * len(present) and _is_excessive(
        mode_count, len(present), reference.mode_fraction
    ):
        return _Problem(f"is constant: it has the same value in {mode_count:,} of {len(values):,} rows", is_mode)
    return None


def _is_excessive(flagged_count: int, value_count: int, reference_fraction: float | None) -> bool:
    """Return whether `flagged_count` of `value_count` is significantly above `reference_fraction`.

    The unflagged values must be under half as frequent as on the worst training day, at significance level `_ALPHA`.
    """
    if value_count < MIN_BATCH_VALUES:
        return False
    if reference_fraction is None:
        return flagged_count == value_count
    unflagged_count, unflagged_fraction = value_count - flagged_count, 1 - reference_fraction
    return unflagged_count < value_count * unflagged_fraction / 2 and bool(
        bdtr(unflagged_count, value_count, unflagged_fraction) <= _ALPHA
    )
