"""Detection of windows in which a daily rate fell or rose by more than its own history explains."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache
from math import ceil, exp, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, bdtrc, chdtri, expit, logit, ndtri, rel_entr

from foldproof.schemas.base import Window
from foldproof.schemas.guard_parameters import LabelVolumeParams

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class RateSeries:
    """Positives among rows for each day, in date order. Every day has a row."""

    days: Integers  # ordinals
    positive_counts: Integers
    row_counts: Integers
    censored_counts: Integers | None = None  # the blocked rows without a label, any of which may be positive

    def __len__(self) -> int:
        return len(self.days)

    def __getitem__(self, index: slice | NDArray[Any]) -> "RateSeries":
        censored_counts = None if self.censored_counts is None else self.censored_counts[index]
        return RateSeries(self.days[index], self.positive_counts[index], self.row_counts[index], censored_counts)

    @property
    def censored_rate(self) -> float:
        """The censored rows for each row, or 0 without any day."""
        return 0.0 if self.censored_counts is None else int(self.censored_counts.sum()) / max(1, self.row_count)

    def count_possible_positives(self, previous: "RateSeries") -> int:
        """Count the positives, and the censored rows beyond the rate of `previous`, which may hide as many.

        A baseline is a median, so the rate of the less censored half of `previous` applies.
        """
        middle = (len(previous) + 1) // 2
        previous_rate = min(previous[:middle].censored_rate, previous[-middle:].censored_rate)
        added_count = round(max(0, self.censored_rate - previous_rate) * self.row_count)
        return min(self.row_count, self.positive_count + added_count)

    @property
    def positive_count(self) -> int:
        """The number of positives on all days."""
        return int(self.positive_counts.sum())

    @property
    def row_count(self) -> int:
        """The number of rows on all days."""
        return int(self.row_counts.sum())

    def estimate_rows_per_day(self, rate: float) -> float:
        """Return the mean rows per day, or fewer if those already give the mean positives per day at `rate`."""
        return min(self.row_count, self.positive_count / rate) / len(self)

    @property
    def rate(self) -> float:
        """The pooled rate, smoothed so that its log-odds are finite."""
        return (self.positive_count + 0.5) / (self.row_count + 1)

    @property
    def window(self) -> Window:
        """The window from the first day to the last."""
        return Window(first=date.fromordinal(self.days[0]), last=date.fromordinal(self.days[-1]))

    def select_window(self, window: Window) -> "RateSeries":
        """Select the days within `window`."""
        return self[mask_window(self.days, window)]

    def select_before(self, day: date, max_day_count: int) -> "RateSeries":
        """Select the last `max_day_count` days before `day`."""
        return self[self.days < day.toordinal()][-max_day_count:]


class Baseline(NamedTuple):
    """The rate of the reference days, and its variation between blocks of days."""

    rate: float  # the median over blocks of days
    spread: float  # the standard deviation of the blocks' log-odds, less its binomial part

    def compute_tolerance(self, min_ratio: float, spread_multiple: float) -> float:
        """Return the odds ratio that counts as ordinary variation."""
        return max(min_ratio, exp(spread_multiple * self.spread))


class RateChange(NamedTuple):
    """A window whose rate differs from `baseline_rate`."""

    series: RateSeries  # the days of the change
    baseline_rate: float


def mask_window(days: Integers, window: Window) -> NDArray[np.bool_]:
    """Return a mask of the ordinals `days` that lie within `window`."""
    return (days >= window.first.toordinal()) & (days <= window.last.toordinal())


def scale_odds(rate: Any, ratio: float) -> Any:
    """Return the rate, or array of rates, whose odds are `ratio` times those of `rate`."""
    return rate * ratio / (1 + rate * (ratio - 1))


def find_drop(series: RateSeries, first_day: date, params: LabelVolumeParams) -> RateChange | None:
    """Return the most significant drop from `first_day` on, relative to the days before it."""

    @cache
    def estimate_limits(start: int) -> tuple[float, float, float] | None:
        """Return the baseline's rate, the lowest tolerated rate and the rows per day before the index `start`."""
        previous = series[max(0, start - params.max_baseline_days) : start]
        if (baseline := estimate_drop_baseline(previous, params)) is None:
            return None
        tolerance = baseline.compute_tolerance(params.tolerated_drop_ratio, params.drop_spreads)
        return baseline.rate, scale_odds(baseline.rate, 1 / tolerance), previous.estimate_rows_per_day(baseline.rate)

    for start, stop in scan_low_windows(
        series,
        first_day,
        params.min_drop_ratio,
        params.tolerated_drop_ratio,
        params.alpha,
        params.max_baseline_days,
        params.min_baseline_positive_count,
    ):
        if limits := estimate_limits(start):
            rate, tolerated_rate, rows_per_day = limits
            evaluated = series[start:stop]
            previous = series[max(0, start - params.max_baseline_days) : start]
            positive_count = evaluated.count_possible_positives(previous)
            row_count = max(positive_count, count_exposed_rows(evaluated, rows_per_day))
            is_large = positive_count * params.min_drop_ratio <= rate * row_count
            if is_large and bdtr(positive_count, row_count, tolerated_rate) < params.alpha:
                return locate_change(series, start, stop, rate)
    return None


def find_surge(
    series: RateSeries, baseline_days: Integers, first_day: date, params: LabelVolumeParams
) -> RateChange | None:
    """Return the most significant surge from `first_day` on, relative to the `baseline_days` around it.

    A candidate is a peak day with the consecutive days around it whose rate is nearly as high.
    """
    if series.positive_count < params.min_surge_positive_count:
        return None
    rates, max_days = series.positive_counts / series.row_counts, params.max_baseline_days
    high = np.flatnonzero((rates > series.rate) & (series.days >= first_day.toordinal()))
    ranking = _rank_by_deviance(series.positive_counts[high], series.row_counts[high], series.rate)
    for peak in high[ranking[: params.surge_peak_count]]:
        lower = np.flatnonzero(rates < params.surge_peak_fraction * rates[peak])
        start, stop = lower[lower < peak].max(initial=-1) + 1, lower[lower > peak].min(initial=len(series))
        tested = series[start:stop]
        if tested.positive_count < params.min_surge_positive_count:
            continue
        others = series[np.r_[max(0, start - max_days) : start, stop : min(len(series), stop + max_days)]]
        others = others[np.isin(others.days, baseline_days)]
        # High days that begin the series and outnumber the rest are the baseline of a drop.
        if len(others) < params.min_block_count or (start == 0 and len(others) < len(tested)):
            continue
        baseline = _estimate_surge_baseline(others, params)
        tolerance = baseline.compute_tolerance(params.tolerated_surge_ratio, params.surge_spreads)
        # Rows that are censored on the other days would be positives on days without blocking.
        tolerated_rate = scale_odds(baseline.rate, tolerance) + max(0, others.censored_rate - tested.censored_rate)
        if bdtrc(tested.positive_count - 1, tested.row_count, min(1, tolerated_rate)) < params.alpha:
            return RateChange(tested, baseline.rate)
    return None


def scan_low_windows(
    series: RateSeries,
    first_day: date,
    min_ratio: float,
    tolerance: float,
    alpha: float,
    max_baseline_days: int,
    min_baseline_positive_count: int = 1,
) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each window whose rate is low for independent rows, by descending deviance.

    The pooled rate of the preceding days is at least `min_ratio` times the window's, and the odds ratio exceeds
    `tolerance` at the significance level `alpha`.
    """
    if series.positive_count < min_baseline_positive_count:
        return
    starts, stops = _list_windows(series, first_day, max_baseline_days)
    positives, rows = _sum_windows(series, starts, stops)
    previous_positives, previous_rows = _sum_windows(series, np.maximum(0, starts - max_baseline_days), starts)
    rates = previous_positives / (previous_rows + 1)
    low = np.flatnonzero((positives * min_ratio < rates * rows) & (previous_positives >= min_baseline_positive_count))
    low = low[bdtr(positives[low], rows[low], scale_odds(rates[low], 1 / tolerance)) < alpha]
    for index in low[_rank_by_deviance(positives[low], rows[low], rates[low])]:
        yield int(starts[index]), int(stops[index])


def estimate_drop_baseline(previous: RateSeries, params: LabelVolumeParams) -> Baseline | None:
    """Estimate the baseline from the days `previous`, or return None if they form too few blocks.

    The spread comes from successive differences, which a gradual decline does not inflate. Few blocks can agree by
    chance, so it is an upper confidence bound.
    """
    block_length = _compute_block_length(previous, params)
    if len(previous) < block_length * params.min_block_count:
        return None
    log_odds, binomial_variance = _compute_block_log_odds(previous, block_length)
    variance = np.sum(np.diff(log_odds) ** 2) / 2 / chdtri(len(log_odds) - 1, params.spread_confidence)
    return Baseline(float(expit(np.median(log_odds))), sqrt(max(0, variance - binomial_variance)))


def count_exposed_rows(evaluated: RateSeries, rows_per_day: float) -> int:
    """Count the rows of `evaluated`, at most `rows_per_day` a day, so that additional negatives are no drop."""
    return max(evaluated.positive_count, min(evaluated.row_count, round(rows_per_day * len(evaluated))))


def locate_change(series: RateSeries, start: int, stop: int, baseline_rate: float) -> RateChange:
    """Move the edges of `series[start:stop]` to the maximum-likelihood boundaries between the two rates."""
    rate, negatives = series[start:stop].rate, series.row_counts - series.positive_counts
    gains = series.positive_counts * np.log(rate / baseline_rate) + negatives * np.log((1 - rate) / (1 - baseline_rate))
    cumulative = np.concatenate([[0], np.cumsum(gains)])
    start = int(np.argmin(cumulative[:stop]))
    stop = start + 1 + int(np.argmax(cumulative[start + 1 :]))
    return RateChange(series[start:stop], baseline_rate)


def _estimate_surge_baseline(others: RateSeries, params: LabelVolumeParams) -> Baseline:
    """Estimate the spread from a quantile, so that a few other corrupt days do not hide a surge."""
    block_length = min(_compute_block_length(others, params), len(others) // params.min_block_count)
    log_odds, binomial_variance = _compute_block_log_odds(others, block_length)
    median, upper = np.quantile(log_odds, [0.5, params.surge_quantile])
    variance = float((upper - median) / ndtri(params.surge_quantile)) ** 2
    return Baseline(float(expit(median)), sqrt(max(0, variance - binomial_variance)))


def _compute_block_length(series: RateSeries, params: LabelVolumeParams) -> int:
    return ceil(params.block_positive_count * len(series) / max(1, series.positive_count))


def _compute_block_log_odds(series: RateSeries, block_length: int) -> tuple[NDArray[np.float64], float]:
    """Return the log-odds of consecutive blocks that end on the last day, and their variance for independent rows."""
    edges = np.arange(len(series) % block_length, len(series), block_length)
    positives, rows = (np.add.reduceat(counts, edges) for counts in (series.positive_counts, series.row_counts))
    binomial_variance = np.mean(1 / (rows * series.rate * (1 - series.rate) + 0.5))
    return logit((positives + 0.5) / (rows + 1)), float(binomial_variance)


def _list_windows(series: RateSeries, first_day: date, max_length: int) -> tuple[Integers, Integers]:
    """List the starts and stops of overlapping windows of geometrically growing lengths, aligned to the last day."""
    first, count = int(np.searchsorted(series.days, first_day.toordinal())), len(series)
    starts, stops = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    length = 1
    while length <= min(max_length, count - first):
        stops.append(np.arange(count, first + length - 1, -max(1, length // 4)))
        starts.append(stops[-1] - length)
        length += max(1, length // 3)
    return np.concatenate(starts), np.concatenate(stops)


def _sum_windows(series: RateSeries, starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """Return the positives and the rows of each window."""
    positives, rows = (np.concatenate([[0], np.cumsum(daily)]) for daily in (series.positive_counts, series.row_counts))
    return positives[stops] - positives[starts], rows[stops] - rows[starts]


def _rank_by_deviance(positives: Integers, rows: Integers, rates: NDArray[np.float64] | float) -> NDArray[np.intp]:
    """Return the indices of the windows, in descending order of their binomial deviance from `rates`."""
    expected = rows * rates
    deviance = rel_entr(positives, expected) + rel_entr(rows - positives, rows - expected)
    return np.argsort(-deviance, kind="stable")
