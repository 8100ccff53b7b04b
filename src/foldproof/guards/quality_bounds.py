"""Data-quality bounds for a day, learned from previous days. docs/arrival.md states the rules.

A bound holds values from the rows, so it never enters a message.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from foldproof.data.arrays import Floats
from foldproof.guards.quality_profiles import MAX_PROFILED_CATEGORIES, NEGATIVE, POSITIVE, DailyProfiles, Integers
from foldproof.schemas.partitions import Column
from foldproof.schemas.protocol import IngestionLimits

MAX_REFERENCE_DAYS = 56
MIN_REFERENCE_DAYS = 7  # every day of the week
_MIN_COUNT = 10  # rows or values; fewer can be absent by chance

_CRITICAL_ROW_RATIO, _WARNING_ROW_RATIO, _MAX_ROW_RATIO = 0.4, 0.6, 3
_CRITICAL_NON_NULL_RATIO, _WARNING_NON_NULL_RATIO = 0.1, 0.75
_CRITICAL_SCALE_RATIO, _WARNING_SCALE_RATIO = 10, 3
_MAX_MEDIAN_SPREAD = 3  # the largest earlier median over the smallest
_CRITICAL_KNOWN_RATIO, _MIN_KNOWN_FRACTION = 0.1, 0.5


class QualityMetric(Enum):
    """A statistic of a day that has bounds."""

    ROWS = auto()
    NON_NULL = auto()  # the fraction of rows with a value
    DISTINCT = auto()  # the number of different values
    SCALE = auto()  # the median absolute value among the values with the dominant sign
    KNOWN_CATEGORIES = auto()  # the fraction of values that are categories of earlier days
    KEY_OVERLAP = auto()  # the fraction of distinct keys that a previous day had


@dataclass(frozen=True)
class Bound:
    """The allowed range of one metric. A violation refuses the run if `critical` is set, and otherwise warns."""

    rule: QualityMetric
    column: Column | None  # None for the row count
    critical: bool
    low: float
    high: float
    negative: bool = False  # for SCALE
    categories: tuple[str, ...] = ()  # for KNOWN

    @property
    def field(self) -> str | None:
        """The field of the column, or None for the row count."""
        return self.column.field if self.column else None


@dataclass(frozen=True)
class _RowLimits:
    min_count: int  # of the earlier days
    max_count: int
    critical: float
    warning: float
    upper: float


def _compute_row_limits(previous_counts: Sequence[int]) -> _RowLimits | None:
    """Compute the limits on the row count from `previous_counts`, oldest first, or None if there are too few."""
    if len(previous_counts) < MIN_REFERENCE_DAYS:
        return None
    # A source's first day is often incomplete.
    counts = previous_counts[1:] if len(previous_counts) > MIN_REFERENCE_DAYS else previous_counts
    min_count, max_count = min(counts), max(counts)
    return _RowLimits(
        min_count,
        max_count,
        critical=min(_CRITICAL_ROW_RATIO * min_count, min_count - _MIN_COUNT),
        warning=min(_WARNING_ROW_RATIO * min_count, min_count - _MIN_COUNT),
        upper=max(_MAX_ROW_RATIO * max_count, max_count + _MIN_COUNT),
    )


@dataclass(frozen=True)
class _Limits:
    """The bounds on one metric for all columns. `low` is NaN where none applies."""

    rule: QualityMetric
    critical: bool
    low: Floats
    high: Floats | None = None


class ExpectedBounds:
    """The bounds for one day, learned from `reference_days`. All days are indices into `profiles`.

    Of the day itself only its size is used, since few values are weaker evidence than many. Without a `day`, the bounds
    are for any future day. `restarts` has the first day of a lasting change by field, and under None for the row count.
    """

    def __init__(
        self,
        profiles: DailyProfiles,
        reference_days: Sequence[int],
        restarts: Mapping[str | None, int],
        day: int | None,
        params: IngestionLimits | None,
    ) -> None:
        self._profiles, self._day, self._ingestion_limits = profiles, day, params
        self._reference_days: Integers = np.array(reference_days[-MAX_REFERENCE_DAYS:], np.int64)
        self._restarts = dict(restarts)
        since_restart = self._reference_days[self._reference_days >= restarts.get(None, 0)]
        self.has_history = len(self._reference_days) >= MIN_REFERENCE_DAYS
        self._rows = _compute_row_limits(profiles.rows[since_restart].tolist())

    def list_bounds(self) -> list[Bound]:
        """Return the bounds that a suite can state. That on key overlap would have to list every key."""
        bounds = self._get_row_bounds()
        for limits in self._limits:
            bounds += [self._create_bound(limits, column) for column in np.flatnonzero(~np.isnan(limits.low)).tolist()]
        return bounds

    def find_violations(self) -> list[Bound]:
        """Return the bounds that the day's profile violates."""
        row_count = self._profiles.rows[self._day]
        violations = [bound for bound in self._get_row_bounds() if not bound.low <= row_count <= bound.high]
        measures = self._measure_day() if self._limits else {}
        for limits in self._limits:
            outside = measures[limits.rule] < limits.low
            if limits.high is not None:
                outside |= measures[limits.rule] > limits.high
            violations += [self._create_bound(limits, column) for column in outside.nonzero()[0].tolist()]
        return [*violations, *self._find_key_overlap_violations()]

    def _find_key_overlap_violations(self) -> Iterator[Bound]:
        """Yield a bound for each key column in which far fewer keys than usual occurred on a previous day."""
        params, day = self._ingestion_limits, self._day
        if params is None or day is None or not self.has_history:
            return
        for column, overlap in self._profiles.key_overlaps.items():
            sample_size, seen_count = int(overlap.sample_sizes[day]), int(overlap.seen_counts[day])
            # The overlap grows with the days before it, so only the newest days are a fair reference.
            recent = self._reference_days[overlap.sample_sizes[self._reference_days] > 0][-MIN_REFERENCE_DAYS:]
            if not (sample_size and len(recent) >= MIN_REFERENCE_DAYS - 1):
                continue
            # The added key keeps a small sample from claiming that every key recurs.
            expected_fraction = (overlap.seen_counts[recent] / (overlap.sample_sizes[recent] + 1)).min()
            # A surge of new keys lowers the fraction, although the usual ones still match.
            distinct = self._profiles.distinct[:, column]
            expected_fraction *= min(1, distinct[recent].max() / distinct[day])
            low = params.min_key_overlap_ratio * expected_fraction
            is_significant = bdtr(seen_count, sample_size, expected_fraction) < params.key_overlap_alpha
            if seen_count < low * sample_size and is_significant:
                yield Bound(QualityMetric.KEY_OVERLAP, self._profiles.columns[column], True, float(low), np.inf)

    def describe_row_count(self) -> str:
        """Describe the day's row count relative to the range of the reference days."""
        assert self._rows
        rows = self._profiles.rows[self._day]
        if rows < self._rows.min_count:
            return f"it has {rows:,} rows, where they had at least {self._rows.min_count:,}"
        return f"it has {rows:,} rows, where they had at most {self._rows.max_count:,}"

    def _get_row_bounds(self) -> list[Bound]:
        if self._rows is None:
            return []
        return [
            Bound(QualityMetric.ROWS, None, True, max(1, self._rows.critical), np.inf),
            Bound(QualityMetric.ROWS, None, False, max(1, self._rows.warning), self._rows.upper),
        ]

    def _create_bound(self, limits: _Limits, column: int) -> Bound:
        categories: tuple[str, ...] = ()
        if limits.rule is QualityMetric.KNOWN_CATEGORIES:
            names = list(self._profiles.category_codes[column])
            categories = tuple(sorted(names[code] for code in self._vocabularies[column].codes))
        return Bound(
            limits.rule,
            self._profiles.columns[column],
            limits.critical,
            float(limits.low[column]),
            np.inf if limits.high is None else float(limits.high[column]),
            negative=limits.rule is QualityMetric.SCALE and bool(self._negative[column]),
            categories=categories,
        )

    def _measure_day(self) -> dict[QualityMetric, Floats]:
        profiles, day = self._profiles, self._day
        assert day is not None
        known = np.full(len(profiles.columns), np.nan)
        for column, vocabulary in self._vocabularies.items():
            statistics = profiles.category_counts[column][day]
            known[column] = (
                statistics.counts[np.isin(statistics.codes, vocabulary.codes)].sum() / profiles.non_null[day, column]
            )
        return {
            QualityMetric.NON_NULL: profiles.non_null[day] / profiles.rows[day],
            QualityMetric.DISTINCT: profiles.distinct[day],
            QualityMetric.SCALE: self._select_dominant_sign(profiles.signed_median, day),
            QualityMetric.KNOWN_CATEGORIES: known,
        }

    @cached_property
    def _limits(self) -> list[_Limits]:
        if not self.has_history:
            return []
        if self._get_sample_size(self._profiles.rows) < _MIN_COUNT:
            return list(self._iter_scale_limits())
        return [
            *self._iter_non_null_limits(),
            *self._iter_distinct_limits(),
            *self._iter_scale_limits(),
            *self._iter_known_category_limits(),
        ]

    def _get_sample_size(self, counts: Integers) -> Integers:
        """Return the day's entry of `counts` or, for a future day, the minimum over the reference days."""
        size: Integers = counts[self._reference_days].min(axis=0) if self._day is None else counts[self._day]
        return size

    def _iter_non_null_limits(self) -> Iterator[_Limits]:
        profiles = self._profiles
        min_fraction = (profiles.non_null[self._reference_days] / profiles.rows[self._reference_days, None]).min(axis=0)
        fraction = np.where(min_fraction * self._get_sample_size(profiles.rows) >= _MIN_COUNT, min_fraction, np.nan)
        yield _Limits(QualityMetric.NON_NULL, True, _CRITICAL_NON_NULL_RATIO * fraction)
        yield _Limits(QualityMetric.NON_NULL, False, _WARNING_NON_NULL_RATIO * fraction)

    def _iter_distinct_limits(self) -> Iterator[_Limits]:
        non_null, differing = (
            self._profiles.non_null[self._reference_days],
            self._profiles.differing[self._reference_days],
        )
        # A column that is stuck stays constant, so its newest constant days are evidence and no reference.
        is_constant = (differing == 0) & (non_null >= 2) & self._since_restart[0]
        is_in_streak = np.logical_and.accumulate(is_constant[::-1])[::-1]
        non_null, streak_length = np.where(is_in_streak, 0, non_null), is_in_streak.sum(axis=0) + 1
        always_varied = ((differing > 0) | (non_null < 2)).all(axis=0) & (
            (differing > 0).sum(axis=0) >= MIN_REFERENCE_DAYS
        )
        expected_differing = (
            differing.sum(axis=0) / non_null.sum(axis=0).clip(1) * self._get_sample_size(self._profiles.non_null)
        )
        is_warning = is_critical = always_varied & (expected_differing >= _MIN_COUNT)
        if params := self._ingestion_limits:
            effective_count = _estimate_effective_count(
                differing, non_null, self._get_sample_size(self._profiles.non_null)
            )
            effective_count *= np.where(streak_length >= params.min_constant_days, streak_length, 1)
            is_critical = is_warning & (effective_count >= params.min_effective_count)
        yield _Limits(QualityMetric.DISTINCT, True, np.where(is_critical, 2, np.nan))
        yield _Limits(QualityMetric.DISTINCT, False, np.where(is_warning & ~is_critical, 2, np.nan))

    def _iter_scale_limits(self) -> Iterator[_Limits]:
        profiles = self._profiles
        medians = np.where(
            self._since_restart, self._select_dominant_sign(profiles.signed_median, self._reference_days), np.nan
        )
        low, high = np.fmin.reduce(medians), np.fmax.reduce(medians)
        distinct = np.where(
            self._negative,
            self._get_sample_size(profiles.signed_distinct[NEGATIVE]),
            self._get_sample_size(profiles.signed_distinct[POSITIVE]),
        )
        has_many_values = distinct >= _MIN_COUNT
        just_restarted = ~self._since_restart[0]
        enough_days = (~np.isnan(medians)).sum(axis=0) >= MIN_REFERENCE_DAYS
        applies = (distinct > 0) & (enough_days | (just_restarted & has_many_values))
        # The median of a few values is noisy, so the bounds widen by the ratio of the extreme reference medians.
        widening = np.where(applies, np.where(has_many_values, 1, high / low), np.nan)
        # In a noisy column, the median of a few values can be arbitrarily close to zero.
        floor = np.where(widening > _MAX_MEDIAN_SPREAD, 0, low)
        for critical, factor in ((True, _CRITICAL_SCALE_RATIO), (False, _WARNING_SCALE_RATIO)):
            yield _Limits(QualityMetric.SCALE, critical, floor / (factor * widening), high * factor * widening)

    def _iter_known_category_limits(self) -> Iterator[_Limits]:
        min_fraction = np.full(len(self._profiles.columns), np.nan)
        for column, vocabulary in self._vocabularies.items():
            min_fraction[column] = vocabulary.min_known_fraction
        yield _Limits(QualityMetric.KNOWN_CATEGORIES, True, _CRITICAL_KNOWN_RATIO * min_fraction)
        # Twice the largest fraction of new categories so far.
        yield _Limits(QualityMetric.KNOWN_CATEGORIES, False, 1 - 2 * (1 - min_fraction))

    @cached_property
    def _since_restart(self) -> NDArray[np.bool_]:
        """The mask, by reference day and column, of the days since the column's last lasting change."""
        starts = [self._restarts.get(column.field, 0) for column in self._profiles.columns]
        return self._reference_days[:, None] >= np.array(starts, np.int64)

    @cached_property
    def _negative(self) -> NDArray[np.bool_]:
        """For each column, whether most of its values that are not zero are negative."""
        counts = (self._profiles.signed_count[:, self._reference_days] * self._since_restart).sum(axis=1)
        return np.asarray(counts[NEGATIVE] > counts[POSITIVE])

    def _select_dominant_sign(self, signed: Floats, days: int | Integers) -> Floats:
        return np.asarray(np.where(self._negative, signed[NEGATIVE, days], signed[POSITIVE, days]))

    @cached_property
    def _vocabularies(self) -> dict[int, "_Vocabulary"]:
        """The known categories of each column that had several every day, most of them seen on previous days."""
        profiles = self._profiles
        distinct = profiles.distinct[self._reference_days]
        has_several = ((distinct > 1) & (distinct <= MAX_PROFILED_CATEGORIES)).all(axis=0)
        is_checked = has_several & (self._get_sample_size(profiles.non_null) >= _MIN_COUNT)
        learned = {
            column: _build_vocabulary(profiles, column, self._reference_days)
            for column in profiles.category_counts
            if is_checked[column]
        }
        return {
            column: vocabulary
            for column, vocabulary in learned.items()
            if vocabulary.min_known_fraction > _MIN_KNOWN_FRACTION
        }


def _estimate_effective_count(counts: Integers, totals: Integers, size: Integers) -> Floats:
    """Estimate for each column how many independent events to expect among `size` values.

    `counts` has the events among `totals` values, by previous day and column. Events that come in groups are
    overdispersed, and prove less by their absence. The result is -log P(no event), by the more cautious of two models.
    """
    rate = counts.sum(axis=0) / totals.sum(axis=0).clip(1)
    expected = rate * totals
    degrees_of_freedom = ((totals > 0).sum(axis=0) - 1).clip(1)
    dispersion = (((counts - expected) ** 2 / expected.clip(1e-9)).sum(axis=0) / degrees_of_freedom).clip(1 + 1e-9)
    negative_binomial = rate * size * np.log(dispersion) / (dispersion - 1)
    # Poisson at the rate of the lowest day, plus a standard error since that day was also low by chance.
    lowest_rate = ((counts + np.sqrt(counts) + 1) / totals.clip(1)).min(axis=0)
    return np.asarray(np.minimum(negative_binomial, lowest_rate * size))


@dataclass(frozen=True)
class _Vocabulary:
    codes: Integers
    min_known_fraction: float  # the lowest fraction of a day's values that the days before it had too


def _build_vocabulary(profiles: DailyProfiles, column: int, days: Integers) -> _Vocabulary:
    daily_counts = [profiles.category_counts[column][day] for day in days.tolist()]
    codes, first_seen = np.unique(np.concatenate([statistics.codes for statistics in daily_counts]), return_index=True)
    counts = np.concatenate([statistics.counts for statistics in daily_counts])
    day_indices = np.repeat(np.arange(len(days)), profiles.distinct[days, column])
    new_fractions = (
        np.bincount(day_indices[first_seen], counts[first_seen], len(days)) / profiles.non_null[days, column]
    )
    # Every category is new on the first day.
    return _Vocabulary(codes, 1 - float(new_fractions[1:].max()))
