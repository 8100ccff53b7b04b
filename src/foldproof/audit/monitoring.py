"""Verification of logged predictions against the order of the log, and of production performance."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from foldproof.archive.ingestion_index import read_ingestion_index
from foldproof.archive.reader import Archive
from foldproof.audit.data import DayAuditor
from foldproof.audit.guards import find_label_volume_discrepancies
from foldproof.audit.served import ServingAuditor
from foldproof.audit.served_decisions import ServedDecisionAuditor
from foldproof.audit.version import compare_recorded
from foldproof.data.cache import PartitionCache
from foldproof.exceptions import Damaged, format_count
from foldproof.modeling.scoring import Scorer
from foldproof.monitoring.alarms import check_alarms, check_champion_compatibility
from foldproof.monitoring.performance import LabelView, PerformanceMonitor, ValuesUnavailableError
from foldproof.monitoring.prediction_log import (
    FLAG_COLUMNS,
    LogPrefix,
    build_score_table,
    find_positives,
    find_skipped_rows,
    is_prospective,
)
from foldproof.schemas.events import LogEntry
from foldproof.schemas.ingestion import UNMONITORED, PredictionLog, ScoredDay, filter_alarms
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.partitions import Classes


class MonitoringAuditor:
    """The checks of each run's prediction log, production performance and alarms."""

    def __init__(self, archive: Archive, partition_cache: PartitionCache, days: DayAuditor) -> None:
        self.archive, self.partition_cache, self._days = archive, partition_cache, days
        self.monitor = PerformanceMonitor(archive, partition_cache, exact=True)
        self._decisions = ServedDecisionAuditor(archive, partition_cache)

    def find_discrepancies(self, entry: LogEntry) -> Iterator[str]:
        """Yield the discrepancies in the prediction log, production performance and label guards of `entry`."""
        yield from self._verify_prediction_log(entry)
        yield from ServingAuditor(self.monitor, entry).find_discrepancies()
        if entry.dataset:
            dataset = self.archive.read_dataset(entry)
            yield from self._decisions.find_discrepancies(entry, dataset)
            yield from self._verify_performance(entry, dataset)
            if dataset.classes.names:
                yield from find_label_volume_discrepancies(
                    self.monitor, dataset, entry, self.read_prediction_log(entry)
                )

    def _verify_prediction_log(self, entry: LogEntry) -> Iterator[str]:
        """Yield the discrepancies in the prediction log of `entry`, a run or an ingestion."""
        prediction_log, log_prefix = self.read_prediction_log(entry), LogPrefix(self.archive, entry.sequence)
        if prediction_log is None or entry.as_of is None:
            return
        if prediction_log.champion != log_prefix.champion:
            expected = log_prefix.champion or "none"
            yield f"its new rows were scored by {prediction_log.champion}, but the champion was {expected}."
            return
        if prediction_log.newest < (newest := log_prefix.get_newest_day(entry.as_of)):
            yield f"it claims to know no day after {prediction_log.newest}, but the log had reached {newest}."
        if not prediction_log.days:
            return
        copies = [day.rows for day in prediction_log.days]
        if log_prefix.select_unscored(copies) != copies or any(copy.day > entry.as_of for copy in copies):
            yield "it scores a day that the champion had seen, that was scored before, or that was yet to come."
        ingestion_index = read_ingestion_index(self.archive, copies[0].day, [*log_prefix.entries, entry])
        available = [copy for copy in copies if self.archive.objects.contains(copy.values)]
        if not all(map(ingestion_index.is_current, copies)) or self._days.find_mismatched_days(
            available, with_values=True
        ):
            yield "it scores other rows than those that had arrived."
        champion = self.archive.read_manifest(prediction_log.champion)
        dataset = self.archive.read_dataset(entry) if entry.dataset else None
        has_all_values = dataset and not (self.archive.log.is_pruned(entry) or self.archive.has_tombstones(dataset))
        # The encoder is withheld with the values.
        scorer = Scorer.load_deployed(champion, self.archive.objects) if available else None
        for day in prediction_log.days:
            table = self.archive.objects.read_frame(day.scores)
            if day.prospective:
                yield from self._verify_prospective(day, table, prediction_log, log_prefix, dataset)
            if scorer and day.rows in available and all(map(self.archive.objects.contains, day.list_history_refs())):
                yield from self._verify_logged_scores(day, table, scorer, champion, dataset if has_all_values else None)

    def _verify_performance(self, entry: LogEntry, manifest: DatasetRecord) -> Iterator[str]:
        """Yield a discrepancy wherever recomputed production performance or alarms differ from `manifest`."""
        prediction_log, log_prefix = self.read_prediction_log(entry), LogPrefix(self.archive, entry.sequence)
        if manifest.protocol.monitoring is None:
            if manifest.production:
                yield "it states production performance, though its protocol has no monitoring."
            return
        expected = [(day.drop_labels(), day.history) for day in log_prefix.select_unscored(manifest.days)]
        scored = [(day.rows, day.history) for day in prediction_log.days] if prediction_log else []
        if not (prediction_log and prediction_log.incompatibility_reason) and expected != scored:
            yield "the days that the champion scored are not its new days."
        alarms = check_champion_compatibility(prediction_log)
        if production := manifest.production:
            if (
                production.after_sequence
                and self.archive.log.entries[production.after_sequence - 1].signer == entry.signer
            ):
                yield "its production performance leaves out entries that its own key had signed."
            with suppress(ValuesUnavailableError):
                derived = self.monitor.compute_performance(
                    log_prefix,
                    LabelView.from_manifest(manifest),
                    prediction_log,
                    manifest.protocol,
                    production.after_sequence,
                )
                yield from compare_recorded("forward", production, derived)
            alarms += check_alarms(production, manifest.protocol)
        raised = {check.check for check in filter_alarms(manifest.checks)}
        if production is None and UNMONITORED not in raised:
            yield "it states no production performance, and no reason for that."
        yield from (f"it hides a finding. {alarm.message}" for alarm in alarms if alarm.check not in raised)

    def read_prediction_log(self, entry: LogEntry) -> PredictionLog | None:
        """Read the prediction log of `entry`, or return None. The file checks report a corrupt record."""
        with suppress(Damaged):
            return self.archive.read_ingestion(entry).prediction_log if entry.ingestion else None
        return None

    def _verify_prospective(
        self,
        scored: ScoredDay,
        table: pl.DataFrame,
        prediction_log: PredictionLog,
        log_prefix: LogPrefix,
        dataset: DatasetRecord | None,
    ) -> Iterator[str]:
        """Yield a discrepancy if `scored` is marked prospective though its labels were due or already known."""
        day, champion = scored.rows, self.archive.read_manifest(prediction_log.champion)
        delay = min(manifest.label_delay for manifest in (champion, dataset) if manifest)
        if not is_prospective(day.day, delay, prediction_log.newest):
            yield f"it calls the scores of {day.day} prospective, though their labels were due."
        classes = _get_champion_classes(champion, dataset)
        positives = log_prefix.find_known_positives(day, classes, self.partition_cache)
        for copy in dataset.days if dataset else ():
            if (copy.day, copy.digest) == (day.day, day.digest):
                positives |= find_positives(copy, classes, self.partition_cache)
        if prelabeled_count := np.count_nonzero(positives & ~table["known"].to_numpy()):
            rows = format_count(int(prelabeled_count), "row")
            yield f"it calls the scores of {rows} of {day.day} prospective, though the log had their labels."

    def _verify_logged_scores(
        self, scored: ScoredDay, table: pl.DataFrame, scorer: Scorer, champion: Manifest, dataset: DatasetRecord | None
    ) -> Iterator[str]:
        """Yield a discrepancy if scoring the day again with `champion` does not reproduce `table`."""
        day, skipped = scored.rows, table["skipped"].to_numpy()
        # Without the labels and values of `dataset`, which entities were known cannot be derived.
        if not champion.evaluation_settings.skip_known:
            skipped = find_skipped_rows(champion, champion.classes, [], day, self.partition_cache)
        elif dataset:
            skipped = find_skipped_rows(
                champion, _get_champion_classes(champion, dataset), dataset.days, day, self.partition_cache
            )
        derived = build_score_table(
            scorer, day, scored.history, self.partition_cache, table["known"].to_numpy(), skipped
        )
        same_flags = derived.schema == table.schema and derived.select(FLAG_COLUMNS).equals(table.select(FLAG_COLUMNS))
        if not (
            same_flags and np.allclose(derived.drop(FLAG_COLUMNS), table.drop(FLAG_COLUMNS), rtol=1e-6, atol=1e-12)
        ):
            yield f"the scores of {day.day} are not those that {champion.version} gives."


def _get_champion_classes(champion: Manifest, dataset: DatasetRecord | None) -> Classes:
    """Return the classes by which `champion` reads the labels of `dataset`, or its own if there is none."""
    return (LabelView.from_manifest(dataset).match_classes(champion) if dataset else None) or champion.classes
