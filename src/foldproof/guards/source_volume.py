"""The guard `label_volume` for one of several label sources, whose fault the others would hide in the total."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np

from foldproof.config.sections import LabelSource
from foldproof.guards.label_volume import DailyCounts, LabelHistory, report_drop, report_surge, split_at_waivers
from foldproof.guards.rate_changes import Integers, RateChange, RateSeries, find_drop, find_surge
from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import LabelVolumeParams


@dataclass(frozen=True, eq=False)
class SourceHistory:
    """The daily counts of one label source."""

    settings: LabelSource
    history: LabelHistory  # of the source's own entries, with the classes negative and positive
    # The rows that are no positive in this source, and that another source made positive or that have no label.
    diverted: DailyCounts


def check_source_volume(source: SourceHistory, params: LabelVolumeParams) -> list[Check]:
    """Return a failed check for each segment between waivers in which the source's positives drop or surge."""
    history, checks = source.history, []
    counts, first_day = history.counts, history.span.first
    is_mature = counts.days <= history.last_mature_day.toordinal()
    for segment in split_at_waivers(history):
        in_segment = np.isin(counts.days, segment)
        overall = counts.build_series([1], in_segment & is_mature)
        if source.settings.absent_is_negative:
            tested, surge_series = overall, counts.build_series([1], in_segment)
            is_explained = partial(_is_diverted, source.diverted.build_series([1]), params)
        else:
            # The number of reviews depends on staff and thresholds, so the rate is taken among the reviewed rows.
            tested = surge_series = counts.drop_unlabeled_rows().build_series([1], in_segment & is_mature)
            is_explained = partial(_is_selection_change, overall, params)
        surge = find_surge(surge_series, tested.days, first_day, params)
        if surge and (source.settings.absent_is_negative or not is_explained(tested.days, surge)):
            checks.append(report_surge(surge, "positive", history))
        elif drop := _find_unexplained_drop(tested, is_explained, first_day, params):
            checks.append(report_drop(drop, "positive", history))
    return checks


def _find_unexplained_drop(
    series: RateSeries, is_explained: Callable[[Integers, RateChange], bool], first_day: date, params: LabelVolumeParams
) -> RateChange | None:
    """Return a drop that `is_explained` rejects. An explained drop starts a new baseline, so it hides no later one."""
    while (drop := find_drop(series, first_day, params)) and is_explained(series.days, drop):
        # The baseline may contain an earlier drop, whose cause would also seem to explain this one.
        earlier = find_drop(series[series.days < drop.series.days[0]], series.window.first, params)
        if earlier and is_explained(series.days, earlier):
            drop = earlier
        series = series[series.days >= max(drop.series.days[0], series.days[0] + 1)]
    return drop


def _split_at_change(
    series: RateSeries, days: Integers, change: RateChange, params: LabelVolumeParams
) -> tuple[RateSeries, RateSeries]:
    """Return `series` on those of `days` that precede `change`, and on the days of `change`."""
    window = change.series.window
    before = series[np.isin(series.days, days)].select_before(window.first, params.max_baseline_days)
    return before, series.select_window(window)


def _is_diverted(diverted: RateSeries, params: LabelVolumeParams, days: Integers, drop: RateChange) -> bool:
    """Test whether the `diverted` rows rose by at least 1 / `min_drop_ratio` of the positives that `drop` lacks."""
    before, during = _split_at_change(diverted, days, drop, params)
    return (during.rate - before.rate) * params.min_drop_ratio >= drop.baseline_rate - drop.series.rate


def _is_selection_change(overall: RateSeries, params: LabelVolumeParams, days: Integers, change: RateChange) -> bool:
    """Test whether `change` comes from labeling other rows: the positives among all rows did not change with it."""
    before, during = _split_at_change(overall, days, change, params)
    ratio = during.rate / before.rate
    return (ratio if change.series.rate > change.baseline_rate else 1 / ratio) < params.min_drop_ratio
