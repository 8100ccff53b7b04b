"""Daily counts of labels and alerts for the label-volume guards. A run and `verify` share them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from foldproof.config.sections import LabelSource
from foldproof.data.arrays import Labels, Mask, get_row_day_numbers, list_row_keys, to_day_number
from foldproof.data.labels import UNKNOWN
from foldproof.data.weights import Weights
from foldproof.exceptions import Damaged
from foldproof.guards.label_volume import DailyCounts, LabelHistory, ScoredCounts, Waiver, check_label_volume
from foldproof.modeling.scoring import Predictions, apply_thresholds
from foldproof.monitoring.performance import (
    LabelView,
    LoggedDay,
    PerformanceMonitor,
    ValuesUnavailableError,
    list_logged_days,
)
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.monitoring.source_counts import CountedDay, check_source_volumes
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.events import PublishedEvent, WaiverEvent
from foldproof.schemas.guard_parameters import LabelVolumeParams
from foldproof.schemas.ingestion import PredictionLog
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import Classes, DailyPartition


class _LabeledRows(NamedTuple):
    """The classes of some rows of a day."""

    day: date
    y: Labels
    row_count: int  # including any without a label
    censored_count: int = 0
    weights: Weights = None


@dataclass(frozen=True, eq=False)
class LabelCounter:
    """The inputs of the label-volume guards for one run, read from its days and the preceding log."""

    monitor: PerformanceMonitor
    log_prefix: LogPrefix
    current: LabelView  # the days of the run
    prediction_log: PredictionLog | None  # the run's own, which `past` does not have
    after_sequence: int  # the log entries up to this one are not trusted
    label_sources: Sequence[LabelSource]

    def run_guards(self, params: LabelVolumeParams) -> list[Check]:
        """Run `label_volume` and `censored_labels` with the waivers of the trusted log entries."""
        entries = [entry for entry in self.log_prefix.entries if entry.sequence > self.after_sequence]
        label_view = self._label_view
        history = LabelHistory(
            counts=self._count_classes(self._read_labels()),
            class_names=label_view.classes.names,
            span=Window(first=label_view.days[0].day, last=label_view.as_of),
            label_delay=label_view.delay,
            waivers=[Waiver(entry.event, entry.reason) for entry in entries if isinstance(entry.event, WaiverEvent)],
        )
        first_day = date.fromordinal(history.counts.days[0])
        mature = Window(first=first_day, last=history.last_mature_day)
        checks = check_label_volume(history, cache(lambda: self._count_scored_rows(mature)), params)
        if len(self.label_sources) < 2:
            return checks
        failures = check_source_volumes(
            self.label_sources, history, list(self._iter_days()), self.monitor.partition_cache, params
        )
        names = {check.check for check in failures}
        return [*failures, *(check for check in checks if check.status != "passed" or check.check not in names)]

    @cached_property
    def _previous(self) -> Manifest | None:
        """The last published version up to as-of. Refused runs do not replace it, so its days remain a baseline."""
        for entry in reversed(self.log_prefix.entries):
            is_usable = entry.sequence > self.after_sequence and (entry.as_of or date.max) <= self.current.as_of
            if is_usable and isinstance(entry.event, PublishedEvent):
                with suppress(Damaged):
                    return self.log_prefix.archive.read_manifest(entry.event.version)
        return None

    @cached_property
    def _label_view(self) -> LabelView:
        """The run's days, with the previous version's classes if one of those no longer occurs."""
        previous, current = self._previous, self.current
        if (
            previous
            and previous.classes.is_multiclass
            and current.classes.minority_codes.keys() < previous.classes.minority_codes.keys()
        ):
            return replace(current, classes=previous.classes)
        return current

    def _read_labels(self) -> Iterator[_LabeledRows]:
        return (self._read_day(*counted) for counted in self._iter_days())

    def _iter_days(self) -> Iterator[CountedDay]:
        """Yield the previous version's readable mature days that precede the run's, and then the run's."""
        previous, label_view = self._previous, self._label_view
        if previous and (classes := label_view.match_classes(previous)):
            for day in previous.days:
                if day.day < label_view.days[0].day and day.day <= previous.evaluated.split.holdout.last:
                    with suppress(Damaged):
                        self.monitor.partition_cache.read_labels(day)
                        yield CountedDay(day, previous.as_of, classes)
        for day in label_view.days:
            yield CountedDay(day, label_view.as_of, label_view.classes)

    def _read_day(self, day: DailyPartition, as_of: date, classes: Classes) -> _LabeledRows:
        labels = self.monitor.partition_cache.read_labels(day).get_snapshot(as_of)
        y = labels.encode_classes(classes)
        if day.day + timedelta(self._label_view.delay) > as_of:
            # On an immature day, a label without a time is provisional.
            y = np.where(labels.get_availability_days(self._label_view.delay) <= to_day_number(as_of), y, UNKNOWN)
        weights = self.monitor.partition_cache.read_weights(day)
        return _LabeledRows(day.day, y, day.row_count, int(np.count_nonzero(labels.censored)), weights)

    def _count_scored_rows(self, mature: Window) -> ScoredCounts | None:
        """Count the rows with and without an alert. Corrupt scores raise the alarm `unwatched` elsewhere."""
        scored = list_logged_days(
            self.log_prefix.list_prediction_logs(self.prediction_log, mature.first, self.after_sequence), mature
        )
        with suppress(Damaged, ValuesUnavailableError):
            if days := list(self._read_scored_days(scored)):
                return ScoredCounts(*map(self._count_classes, zip(*days, strict=True)))
        return None

    def _read_scored_days(self, scored: Sequence[LoggedDay]) -> Iterator[tuple[_LabeledRows, _LabeledRows]]:
        """Yield each day's alerts and other rows: first of the oldest champion's test, then of the scored days."""
        by_day = {day.day: day for day in scored}
        for index, mature in enumerate(self.monitor.label_mature_days(self.log_prefix, self._label_view, scored)):
            if index == 0:
                yield from self._read_test_days(self.log_prefix.archive.read_manifest(mature.champion))
            table = self.monitor.read_scores(by_day[mature.day])
            positions = np.searchsorted(list_row_keys([by_day[mature.day].record.rows]), mature.predictions.rows)
            is_alert = table["alert"].to_numpy()
            # An alert without a label counts, since that is how a label column may show a blocked row.
            alert_count = int(np.count_nonzero(is_alert & ~table["skipped"].to_numpy()))
            yield _split_by_alert(mature.day, mature.predictions.y, is_alert[positions], alert_count)

    def _read_test_days(self, champion: Manifest) -> Iterator[tuple[_LabeledRows, _LabeledRows]]:
        evaluated = Predictions.from_frame(self.log_prefix.archive.objects.read_frame(champion.evaluated.predictions))
        is_alert = np.asarray(apply_thresholds(evaluated.scores, champion.choice.winner.calibrations).any(axis=1))
        day_numbers = get_row_day_numbers(evaluated.rows)
        for day in champion.days:
            if day.day in champion.evaluated.split.holdout:
                in_day = day_numbers == to_day_number(day.day)
                yield _split_by_alert(day.day, evaluated.y[in_day], is_alert[in_day], int(is_alert[in_day].sum()))

    def _count_classes(self, days: Iterable[_LabeledRows]) -> DailyCounts:
        class_count = len(self._label_view.classes.names)
        counts, positive_weight = [], 1.0
        for day, y, row_count, censored_count, weights in days:
            by_class, added_count = np.bincount(y[y != UNKNOWN], minlength=class_count), 0
            if weights is not None:
                # Other rows count in units of a positive's weight, so that a new sampling rate changes no rate.
                positive_weight = weights[y > 0].mean() if by_class[1:].any() else positive_weight
                negative_count, unlabeled_count = (
                    round(weights[y == code].sum() / positive_weight) for code in (0, UNKNOWN)
                )
                added_count = negative_count + unlabeled_count - int(np.count_nonzero(y <= 0))
                by_class[0] = negative_count
            counts.append((day.toordinal(), row_count + added_count, censored_count, *by_class))
        table = np.array(counts, np.int64)
        return DailyCounts(table[:, 0], table[:, 1], table[:, 3:], table[:, 2])


def _split_by_alert(day: date, y: Labels, is_alert: Mask, alert_count: int) -> tuple[_LabeledRows, _LabeledRows]:
    others = y[~is_alert]
    return _LabeledRows(day, y[is_alert], alert_count), _LabeledRows(day, others, len(others))
