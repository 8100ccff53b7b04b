"""The champions' logged scores, as the source of imputed labels. A run and `verify` share them."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property

import numpy as np
import polars as pl

from foldproof.data.arrays import Indices
from foldproof.data.identity import match_rows
from foldproof.data.imputation import DailyScores
from foldproof.exceptions import Damaged
from foldproof.monitoring.performance import (
    LabelView,
    LoggedDay,
    PerformanceMonitor,
    ValuesUnavailableError,
    list_logged_days,
)
from foldproof.monitoring.prediction_log import FLAG_COLUMNS, LogPrefix
from foldproof.schemas.base import Window, get_version_as_of
from foldproof.schemas.ingestion import PredictionLog
from foldproof.schemas.partitions import DailyPartition


@dataclass(frozen=True, eq=False)
class LoggedScores:
    """The first logged scores of each day of one run.

    They come from a version whose as-of precedes the day. The current champion may have trained on the run's validation
    or test rows, so it never scores a training row again.
    """

    monitor: PerformanceMonitor
    log_prefix: LogPrefix
    current: LabelView  # the days of the run
    prediction_log: PredictionLog | None  # the run's own, which `log_prefix` does not have
    after_sequence: int  # the log entries up to this one are not trusted

    @cached_property
    def _by_day(self) -> dict[date, LoggedDay]:
        span = Window(first=self.current.days[0].day, last=self.current.as_of)
        prediction_logs = self.log_prefix.list_prediction_logs(self.prediction_log, span.first, self.after_sequence)
        return {scored.day: scored for scored in list_logged_days(prediction_logs, span)}

    def get_scores(self, day: DailyPartition) -> DailyScores | None:
        """Return the scores of the rows of `day`, or None if no version of the same classes has scored it."""
        scored = self._by_day.get(day.day)
        if scored is None or get_version_as_of(version := scored.prediction_log.champion) >= day.day:
            return None
        # Corrupt scores raise the alarm `unwatched` elsewhere.
        with suppress(Damaged):
            if self.current.match_classes(self.log_prefix.archive.read_manifest(version)):
                scores = self.monitor.read_scores(scored).drop(FLAG_COLUMNS).to_numpy()
                positions = self._find_scored_positions(scored, day)
                # Position -1 selects the appended row.
                return DailyScores(version, np.vstack([scores, np.full(scores.shape[1], np.nan)])[positions])
        return None

    def _find_scored_positions(self, scored: LoggedDay, day: DailyPartition) -> Indices:
        """Return the position of each row of `day` in the copy that was scored, or -1."""
        copies = scored.record.rows, day
        if copies[0].digest == day.digest:
            return np.arange(day.row_count)
        if all(map(self.log_prefix.has_values, copies)):
            previous, current = (self.monitor.partition_cache.read_rows([copy]) for copy in copies)
            return match_rows(previous, current).positions.cast(pl.Int64).fill_null(-1).to_numpy()
        if self.monitor.exact:
            raise ValuesUnavailableError
        return np.full(day.row_count, -1)
