"""Predictions that runs logged for newly ingested days, and the latest day that the log had reached."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl

from foldproof.archive.reader import Archive
from foldproof.data.arrays import Mask, list_row_keys
from foldproof.data.cache import D, PartitionCache
from foldproof.data.partitions import find_known_entity_rows
from foldproof.exceptions import Damaged
from foldproof.modeling.scoring import Scorer, apply_thresholds
from foldproof.schemas.base import TEST_SPLIT, SplitWindows, Window, get_version_as_of
from foldproof.schemas.events import LogEntry
from foldproof.schemas.ingestion import PredictionLog
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import Classes, DailyFeatures, DailyPartition, DailyRows

FLAG_COLUMNS = ["known", "skipped", "alert"]  # the columns of a day's scores, before those of the classes


@dataclass(frozen=True)
class LogPrefix:
    """The part of an archive's log before entry `sequence`."""

    archive: Archive
    sequence: int

    @property
    def entries(self) -> list[LogEntry]:
        """The entries before `sequence`."""
        return [entry for entry in self.archive.log.entries if entry.sequence < self.sequence]

    @property
    def champion(self) -> str | None:
        """The champion's version just before `sequence`."""
        return self.archive.log.get_champion_state(self.sequence).champion

    def iter_prediction_logs(self, since: date, after_sequence: int = 0) -> Iterator[PredictionLog]:
        """Yield the prediction logs of runs from as-of `since` on, newest first. A corrupt record is skipped."""
        for entry in reversed(self.entries):
            if entry.ingestion and entry.sequence > after_sequence and (entry.as_of or date.min) >= since:
                with suppress(Damaged):
                    if prediction_log := self.archive.read_ingestion(entry).prediction_log:
                        yield prediction_log

    def list_prediction_logs(
        self, current_log: PredictionLog | None, since: date, after_sequence: int
    ) -> list[PredictionLog]:
        """List `current_log`, if there is one, followed by the results of `iter_prediction_logs`."""
        return [*([current_log] if current_log else []), *self.iter_prediction_logs(since, after_sequence)]

    def has_values(self, day: DailyRows) -> bool:
        """Return whether the row values of `day` are readable as they were at `sequence`, with any tombstones."""
        erased_since = self.archive.log.erased_in.get(day.values, 0) >= self.sequence
        return not erased_since and self.archive.objects.can_read(day.values)

    def select_unscored(self, days: Sequence[D]) -> list[D]:
        """Return the nonempty `days` after the champion's as-of that no run has scored."""
        if self.champion is None:
            return []
        last_seen = get_version_as_of(self.champion)
        scored = {
            day.rows.day for prediction_log in self.iter_prediction_logs(last_seen) for day in prediction_log.days
        }
        return [day for day in days if day.day > last_seen and day.row_count and day.day not in scored]

    def get_last_as_of(self, at_least: date) -> date:
        """Return the latest as-of of any run that archived data, or `at_least` if that is later."""
        # A run that was refused before it archived anything may have been given any as-of.
        run_entries = [entry for entry in self.entries if entry.ingestion or entry.dataset]
        return max([at_least, *(entry.as_of for entry in run_entries if entry.as_of)])

    def get_newest_day(self, as_of: date) -> date:
        """Return the latest day that any run is known to have seen, including the current run's `as_of`."""
        # `newest` is cumulative, so the last prediction log suffices.
        last = next(self.iter_prediction_logs(date.min), None)
        return max(self.get_last_as_of(as_of), last.newest if last else date.min)

    def find_known_positives(self, day: DailyRows, classes: Classes, partition_cache: PartitionCache) -> Mask:
        """Return a mask of the rows of `day` that a version or an ingestion had already labeled positive."""
        known = np.zeros(day.row_count, np.bool_)
        later = (entry for entry in self.entries if (entry.as_of or date.min) >= day.day)
        for dataset in self.archive.iter_readable_datasets(later):
            for copy in dataset.days:
                if (copy.day, copy.digest) == (day.day, day.digest):
                    known |= find_positives(copy, classes, partition_cache)
        return known


def find_positives(day: DailyPartition, classes: Classes, partition_cache: PartitionCache) -> Mask:
    """Return a mask of the rows of `day` that are positive by all label entries, regardless of their time."""
    return np.asarray(partition_cache.read_labels(day).get_snapshot(None).encode_classes(classes) > 0)


def is_prospective(day: date, delay: int, newest: date) -> bool:
    """Return whether the label `delay` of `day` had not passed by the day `newest`."""
    return (newest - day).days < delay


def find_skipped_rows(
    champion: Manifest,
    classes: Classes,
    days: Sequence[DailyPartition],
    day: DailyRows,
    partition_cache: PartitionCache,
) -> Mask:
    """Return a mask of the rows of `day` whose entity is a known positive, if the test of `champion` skips those.

    `days` are the daily partitions of the run.
    """
    if not champion.evaluation_settings.skip_known:
        return np.zeros(day.row_count, np.bool_)
    # As far back as the test looked from its last day.
    test = champion.evaluated.split
    since = Window(first=test.train.first + (day.day - test.holdout.last), last=day.day)
    split = SplitWindows(
        name=TEST_SPLIT, train=since, holdout=Window(first=day.day, last=day.day), label_cutoff=day.day
    )
    known = find_known_entity_rows(
        split, days, partition_cache, classes, champion.label_delay, champion.protocol.missing_key_words
    )
    return np.isin(list_row_keys([day]), known)


def build_score_table(
    scorer: Scorer,
    day: DailyRows,
    history: DailyFeatures | None,
    partition_cache: PartitionCache,
    known: Mask,
    skipped: Mask,
) -> pl.DataFrame:
    """Score `day` and return one row for each of its rows, in order: `FLAG_COLUMNS`, then the class scores."""
    rows = (
        partition_cache.read_rows([day]).hstack(partition_cache.read_history(history, day))
        if history
        else partition_cache.read_rows([day])
    )
    scores = scorer.predict_proba(scorer.encoder.transform(rows))
    flags = dict(
        zip(FLAG_COLUMNS, [known, skipped, apply_thresholds(scores, scorer.calibrations).any(axis=1)], strict=True)
    )
    return pl.DataFrame(flags | {f"score_{label}": column for label, column in enumerate(scores.T, 1)})
