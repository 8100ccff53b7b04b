"""The guards `label_volume` and `censored_labels`, which compare the positive rate with its history."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foldproof.guards.censored_labels import Censoring, find_censoring, has_low_window
from foldproof.guards.label_source import format_source_option
from foldproof.guards.rate_changes import Integers, RateChange, RateSeries, find_drop, find_surge, mask_window
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.events import WaiverEvent
from foldproof.schemas.guard_parameters import CENSORED_LABELS, LABEL_VOLUME, LabelVolumeParams


@dataclass(frozen=True, eq=False)
class DailyCounts:
    """Row counts by day and class, in date order."""

    days: Integers  # ordinals
    row_counts: Integers
    class_counts: Integers  # a row for each day and a column for each class, the negative class first
    censored_counts: Integers | None = None

    def build_series(self, class_indices: Sequence[int], day_mask: NDArray[np.bool_] | bool = True) -> RateSeries:
        """Build the rate of the classes `class_indices` among all rows, on the days of `day_mask`."""
        series = RateSeries(
            self.days, self.class_counts[:, class_indices].sum(axis=1), self.row_counts, self.censored_counts
        )
        return series[(self.row_counts > 0) & day_mask]

    def drop_unlabeled_rows(self) -> "DailyCounts":
        """Return the counts with each day's row count limited to its labeled rows."""
        return replace(self, row_counts=self.class_counts.sum(axis=1))


class ScoredCounts(NamedTuple):
    """The counts of the mature days that a champion scored, for its alerts and for the other rows."""

    alerts: DailyCounts
    others: DailyCounts


class Waiver(NamedTuple):
    """A logged waiver and its reason."""

    event: WaiverEvent
    reason: str


@dataclass(frozen=True, eq=False)
class LabelHistory:
    """The daily label counts and the waivers on which the label-volume guards run."""

    counts: DailyCounts  # of the labels that were known at as-of
    class_names: Sequence[str]
    span: Window  # the run's own days, up to as-of; earlier days of `counts` only serve as a baseline
    label_delay: int
    waivers: Sequence[Waiver]
    source_name: str | None = None  # of the label source, if `counts` has only its entries

    @property
    def last_mature_day(self) -> date:
        """The newest day whose labels are all due at as-of."""
        return self.span.last - timedelta(self.label_delay)


def check_label_volume(
    history: LabelHistory, load_scored_counts: Callable[[], ScoredCounts | None], params: LabelVolumeParams
) -> list[Check]:
    """Run both guards on all positives together, and on each rare class where there are several.

    `load_scored_counts` is called only if positives are low in some window, and returns None without a champion.
    """
    rare = list(range(1, len(history.class_names)))
    subjects = [("positive", rare)]
    if len(rare) > 1:
        subjects += [(f"labeled {history.class_names[index]!r}", [index]) for index in rare]
    checks = []
    for segment in split_at_waivers(history):
        for subject, class_indices in subjects:
            if failed := list(_check_segment(history, segment, subject, class_indices, load_scored_counts, params)):
                checks += failed
                break
    checks += _report_waivers(history)
    passed = {
        LABEL_VOLUME: "The positive rate shows no implausible drop or surge.",
        CENSORED_LABELS: "Nothing shows that positives have stopped among a champion's alerts.",
    }
    reported = {check.check for check in checks}
    return checks + [
        Check(check=name, status="passed", message=passed[name]) for name in passed if name not in reported
    ]


def _check_segment(
    history: LabelHistory,
    segment: Integers,
    subject: str,
    class_indices: Sequence[int],
    load_scored_counts: Callable[[], ScoredCounts | None],
    params: LabelVolumeParams,
) -> Iterator[Check]:
    """Yield the first failure on the days `segment`. A surge distorts the baseline, and censoring explains a drop."""
    counts, first_day = history.counts, history.span.first
    in_segment = np.isin(counts.days, segment)
    is_mature = counts.days <= history.last_mature_day.toordinal()
    totals = counts.drop_unlabeled_rows().build_series(class_indices, in_segment & is_mature)
    # An immature day can show a surge, but is excluded from the baseline because its labels are incomplete.
    if surge := find_surge(counts.build_series(class_indices, in_segment), totals.days, first_day, params):
        yield report_surge(surge, subject, history)
        return
    if has_low_window(totals, first_day, params) and (scored := load_scored_counts()):
        alerts, others = (part.build_series(class_indices, np.isin(part.days, totals.days)) for part in scored)
        if censoring := find_censoring(totals, alerts, others, first_day, params):
            yield _report_censoring(censoring, subject, history)
            return
    if drop := find_drop(totals, first_day, params):
        yield report_drop(drop, subject, history)


def split_at_waivers(history: LabelHistory) -> list[Integers]:
    """Split the days at each waived permanent rate change, and exclude the days that a waiver covers."""
    days, delay = history.counts.days, history.label_delay
    is_checked, boundaries = np.ones(len(days), np.bool_), []
    for event, _ in history.waivers:
        day = event.day.toordinal()
        if event.scope == "silence":
            is_checked &= ~_mask_outage(history.counts, day, delay)
        elif event.scope == LABEL_VOLUME and event.last:
            is_checked &= ~mask_window(days, Window(first=event.day, last=event.last))
        elif event.scope == LABEL_VOLUME:
            # A change in reporting from that day on also affects the rows whose labels were still due.
            is_checked &= (days < day - delay) | (days >= day)
            boundaries.append(day)
    edges = [0, *sorted(boundaries), date.max.toordinal()]
    return [days[is_checked & (days >= start) & (days < stop)] for start, stop in pairwise(edges)]


def _mask_outage(counts: DailyCounts, day: int, delay: int) -> NDArray[np.bool_]:
    """Mask the days whose labels were due in a waived outage of the label source that includes `day`."""
    positive_days = counts.days[counts.class_counts[:, 1:].any(axis=1)]
    before = positive_days[positive_days < day - delay].max(initial=0)
    after = positive_days[positive_days > day].min(initial=date.max.toordinal())
    return np.asarray((counts.days > before - delay) & (counts.days < after + delay))


def _report_waivers(history: LabelHistory) -> list[Check]:
    return [
        Check(check=LABEL_VOLUME, status="accepted", message=f"The owner {event.describe()}: {reason}")
        for event, reason in history.waivers
        if event.scope == LABEL_VOLUME
        and event.day <= history.span.last
        and (event.last or event.day).toordinal() >= history.counts.days[0]
    ]


def report_drop(drop: RateChange, subject: str, history: LabelHistory) -> Check:
    """Return the failed check for a `drop` in the rows that are `subject`."""
    advice = (
        "Positives seem to have stopped being reported, and a model would learn them as negatives. Check the delivery "
        "of the labels and supply the missing ones. If the fall is real, run"
    )
    return _build_failure(LABEL_VOLUME, drop, f"{_describe_change(drop, 'labeled rows', subject)} {advice}", history)


def report_surge(surge: RateChange, subject: str, history: LabelHistory) -> Check:
    """Return the failed check for a `surge` in the rows that are `subject`."""
    advice = (
        "Such a surge suggests a corrupt delivery of labels, and a model would learn negatives as positives. "
        "Correct the labels of those days. If the surge is real, run"
    )
    return _build_failure(LABEL_VOLUME, surge, f"{_describe_change(surge, 'rows', subject)} {advice}", history)


def _report_censoring(censoring: Censoring, subject: str, history: LabelHistory) -> Check:
    others = censoring.others
    message = (
        f"{_describe_change(censoring.alerts, 'alerts of the champion', subject)} The missing positives are not among "
        f"the other rows, which have {others.series.positive_count:,} where "
        f"{others.baseline_rate * others.series.row_count:,.0f} are expected. Alerted rows seem to be blocked, so that "
        "their outcome is never reported, and a model would learn them as negatives. List them in [decisions] "
        "(listed ones must have the ids of [data]), or "
        "supply their true labels, for example from a manual review; until then the champion stays in use. "
        "If those events have really stopped, run"
    )
    return _build_failure(CENSORED_LABELS, censoring.alerts, message, history)


def _describe_change(change: RateChange, population: str, subject: str) -> str:
    series = change.series
    days = f"From {series.window}" if len(series) > 1 else f"On {series.window.first}"
    return (
        f"{days}, {series.positive_count:,} of {series.row_count:,} {population} are {subject}, where the usual rate "
        f"of {change.baseline_rate:.2%} gives {change.baseline_rate * series.row_count:,.0f}."
    )


def _build_failure(name: str, change: RateChange, message: str, history: LabelHistory) -> Check:
    """Complete `message` with the command that waives `change`, without `--to` unless the change has ended."""
    series, window = change.series, change.series.window
    days_since = (history.last_mature_day - window.last).days
    is_lasting = len(series) > 1 and 2 * days_since < window.length
    days = f"{window.first}" if is_lasting else f"{window.first} --to {window.last}"
    metrics: dict[str, float | None] = {
        "row_count": series.row_count,
        "positive_count": series.positive_count,
        "baseline_rate": change.baseline_rate,
    }
    command = (
        f"`foldproof accept CONFIG --label-volume {days}{format_source_option(history.source_name)} --reason TEXT`"
    )
    return Check(check=name, status="failed", message=f"{message} {command}.", metrics=metrics)
