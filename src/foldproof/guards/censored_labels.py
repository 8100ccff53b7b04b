"""Detection of days on which positives stopped only among the champion's alerts, as when alerted rows are blocked."""

from dataclasses import dataclass
from datetime import date

from scipy.special import bdtr, betainc

from foldproof.guards.rate_changes import (
    RateChange,
    RateSeries,
    count_exposed_rows,
    estimate_drop_baseline,
    locate_change,
    mask_window,
    scale_odds,
    scan_low_windows,
)
from foldproof.schemas.base import Window
from foldproof.schemas.guard_parameters import LabelVolumeParams


@dataclass(frozen=True, eq=False)
class Censoring:
    """A window in which the precision of the champion's alerts collapsed and the other rows did not change."""

    alerts: RateChange
    others: RateChange  # the rows without an alert, in the same window


def has_low_window(totals: RateSeries, first_day: date, params: LabelVolumeParams) -> bool:
    """Return whether the total of positives fell in any window. Without that, the alerts need not be read."""
    max_days, min_positive_count = params.max_baseline_days, params.min_baseline_positive_count
    return any(scan_low_windows(totals, first_day, 1, 1, params.censoring_alpha, max_days, min_positive_count))


def find_censoring(
    totals: RateSeries, alerts: RateSeries, others: RateSeries, first_day: date, params: LabelVolumeParams
) -> Censoring | None:
    """Return the most significant window in which the total lacks the alerts' positives and no others.

    `totals` has every day. `alerts` and `others` split the rows of the days that a champion scored.
    """
    while collapse := _find_precision_collapse(alerts, first_day, params):
        window = collapse.series.window
        previous, evaluated = others.select_before(window.first, params.max_baseline_days), others.select_window(window)
        is_general_drop = evaluated.rate * params.min_drop_ratio < previous.rate and _is_rate_lower(
            evaluated, previous, 1, params.general_drop_alpha
        )
        if not is_general_drop and _has_total_fallen(totals, window, params):
            return Censoring(collapse, RateChange(evaluated, previous.rate))
        alerts = alerts[~mask_window(alerts.days, window)]
    return None


def _find_precision_collapse(alerts: RateSeries, first_day: date, params: LabelVolumeParams) -> RateChange | None:
    """Return the most significant window in which the precision of `alerts` fell, or None."""
    tolerance, max_days = params.tolerated_drop_ratio, params.max_baseline_days
    for start, stop in scan_low_windows(
        alerts, first_day, params.min_precision_ratio, tolerance, params.alpha, max_days
    ):
        previous = alerts[max(0, start - max_days) : start]
        if _is_rate_lower(alerts[start:stop], previous, tolerance, params.alpha):
            return locate_change(alerts, start, stop, previous.rate)
    return None


def _has_total_fallen(totals: RateSeries, window: Window, params: LabelVolumeParams) -> bool:
    """Return whether positives are missing overall. A broken model only moves them to the rows without an alert."""
    previous, evaluated = totals.select_before(window.first, params.max_baseline_days), totals.select_window(window)
    baseline = estimate_drop_baseline(previous, params)
    if baseline is None:
        return False
    tolerated = scale_odds(baseline.rate, 1 / baseline.compute_tolerance(1, params.censoring_spreads))
    row_count = count_exposed_rows(evaluated, previous.estimate_rows_per_day(baseline.rate))
    positive_count = min(row_count, evaluated.count_possible_positives(previous))
    return bool(bdtr(positive_count, row_count, tolerated) < params.censoring_alpha)


def _is_rate_lower(evaluated: RateSeries, previous: RateSeries, ratio: float, alpha: float) -> bool:
    """Test whether the rate of `evaluated` is below that of `previous` divided by `ratio`, for Poisson counts."""
    if not (previous.positive_count and evaluated.row_count):
        return False
    exposure = previous.row_count * ratio
    fraction = exposure / (exposure + evaluated.row_count)
    return bool(betainc(previous.positive_count, evaluated.positive_count + 1, fraction) < alpha)
