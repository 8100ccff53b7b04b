"""Verification of the comparison of served predictions with the archived rows, and of the scores that it logged."""

from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from foldproof.archive.ingestion_index import read_ingestion_index
from foldproof.archive.served import PendingBatch, list_pending_batches, read_matches
from foldproof.audit.version import compare_recorded
from foldproof.exceptions import Damaged, format_count
from foldproof.monitoring.performance import LabelView, PerformanceMonitor, ValuesUnavailableError
from foldproof.monitoring.prediction_log import LogPrefix, find_skipped_rows
from foldproof.monitoring.served_comparison import ServingComparer
from foldproof.monitoring.served_days import ServedDayBuilder, iter_matched_predictions
from foldproof.monitoring.served_tables import ServedVersions
from foldproof.monitoring.skew_findings import check_serving_skew
from foldproof.schemas.events import LogEntry, RefusedEvent
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.serving import ComparedDay, ServingComparison


class ServingAuditor:
    """The checks of the serving record and the served days of one log entry."""

    def __init__(self, monitor: PerformanceMonitor, entry: LogEntry) -> None:
        self.monitor, self.entry = monitor, entry
        self.archive, self.partition_cache = monitor.archive, monitor.partition_cache
        self.log_prefix = LogPrefix(self.archive, entry.sequence)
        self.dataset = self.archive.read_dataset(entry) if entry.dataset else None

    def find_discrepancies(self) -> Iterator[str]:
        """Yield the discrepancies. The file checks report a corrupt ingestion record."""
        ingestion = IngestionRecord(days=[])
        with suppress(Damaged):
            ingestion = self.archive.read_ingestion(self.entry) if self.entry.ingestion else ingestion
        serving, prediction_log = ingestion.serving, ingestion.prediction_log
        if serving is None or (comparison := serving.comparison) is None:
            if prediction_log and prediction_log.served_days:
                yield "it logs served scores, though it compared no served prediction."
            return
        previous = self.log_prefix.entries[comparison.after_sequence :]
        if (
            comparison.after_sequence
            and self.archive.log.entries[comparison.after_sequence - 1].signer == self.entry.signer
        ):
            yield "its comparison of served predictions leaves out entries that its own key had signed."
        pending = [*list_pending_batches(self.archive, previous), *map(PendingBatch.from_batch, serving.batches)]
        if [batch.batch for batch in pending] != comparison.batches:
            yield "it compares other served predictions than those that were pending."
            return
        matches = read_matches(self.archive, comparison)
        yield from self._verify_inputs(comparison, ingestion)
        yield from self._verify_comparison(comparison, pending, matches)
        yield from self._verify_flags(comparison, matches, ingestion)
        with suppress(ValuesUnavailableError):
            yield from self._verify_served_days(comparison, matches, ingestion)

    def _verify_inputs(self, comparison: ServingComparison, ingestion: IngestionRecord) -> Iterator[str]:
        """Yield a discrepancy if the comparison's days, settings or findings are not those of the entry."""
        dataset, event = self.dataset, self.entry.event
        if comparison.as_of != self.entry.as_of:
            yield f"it compares its served predictions as of {comparison.as_of}."
        newest = self.log_prefix.get_newest_day(comparison.as_of)
        signed = ingestion.serving.batches if ingestion.serving else []
        if comparison.newest < newest or any(batch.newest != comparison.newest for batch in signed):
            yield f"it claims to have signed served predictions before {newest}, which the log had reached."
        if dataset:
            recorded = comparison.params, comparison.label_delay, comparison.fields
            fields = {column.field: column.kind for column in dataset.features}
            if recorded != (dataset.protocol.skew, dataset.label_delay, fields):
                yield "it compares its served predictions under other settings than its own."
            days = self._list_dataset_days()
            has_arrived = all(day in days for day in comparison.days)
        else:
            entries = [*self.log_prefix.entries, self.entry]
            has_arrived = all(
                read_ingestion_index(self.archive, day.rows.day, entries).is_current(day.rows)
                for day in comparison.days
            )
        if not has_arrived:
            yield "it compares served predictions with other rows than those that had arrived."
        quarantine = dataset.quarantine if dataset else event.quarantine if isinstance(event, RefusedEvent) else None
        # A refusal for another reason records neither a dataset nor its quarantine.
        if (dataset or quarantine) and comparison.quarantined_days != (quarantine.broken_days if quarantine else []):
            yield "its comparison of served predictions has other quarantined days than its quarantine."
        checks = event.checks if isinstance(event, RefusedEvent) else dataset.checks if dataset else []
        recorded_results = {(check.check, check.status, check.is_alarm) for check in checks}
        for check in check_serving_skew(comparison.metrics, comparison.params):
            if (check.check, check.status, check.is_alarm) not in recorded_results:
                yield f"it hides a finding. {check.message}"

    def _list_dataset_days(self) -> list[ComparedDay]:
        assert self.dataset
        return [ComparedDay(rows=day.drop_labels(), history=day.history) for day in self.dataset.days]

    def _verify_comparison(
        self, comparison: ServingComparison, pending: list[PendingBatch], matches: pl.DataFrame
    ) -> Iterator[str]:
        """Compare the predictions again, unless values that this needs are pruned, erased or withheld."""

        def has_values(day: ComparedDay) -> bool:
            return all(map(objects.contains, day.list_value_refs()))

        objects = self.archive.objects
        refs = [item.batch.list_value_refs()[-1 if item.is_expired.all() else 0] for item in pending]
        if not (all(map(objects.contains, refs)) and all(map(has_values, comparison.days))):
            return
        comparer = ServingComparer(
            versions=ServedVersions(self.archive),
            partition_cache=self.partition_cache,
            entries=self.log_prefix.entries[comparison.after_sequence :],
            as_of=comparison.as_of,
            newest=comparison.newest,
            params=comparison.params,
            grace_days=comparison.grace_days,
            fields=comparison.fields,
            # The other days show whether a match was left out.
            days=list(filter(has_values, self._list_dataset_days())) if self.dataset else comparison.days,
            quarantined_days=comparison.quarantined_days,
        )
        derived = comparer.compare(pending)
        if not derived.matches.drop("known", "skipped").equals(matches.drop("known", "skipped")):
            yield "its served predictions belong to other rows than it records."
        yield from compare_recorded("skew", comparison.metrics, derived.metrics)

    def _verify_flags(
        self, comparison: ServingComparison, matches: pl.DataFrame, ingestion: IngestionRecord
    ) -> Iterator[str]:
        """Yield a discrepancy if a row's label was known though `matches` deny it, or a row is skipped wrongly."""
        if (dataset := self.dataset) is None or ingestion.serving is None:
            return
        days, label_view = {day.day: day for day in dataset.days}, LabelView.from_manifest(dataset)
        has_all_values = all(self.archive.objects.contains(day.values) for day in dataset.days)
        for matched in iter_matched_predictions(self.archive, comparison, matches):
            version, day, frame = matched.version, days[matched.day.day], matched.frame
            classes, is_new = (
                label_view.match_classes(version) or version.classes,
                matched.batch in ingestion.serving.batches,
            )
            is_known = matched.find_known_rows(day, classes, self.partition_cache, is_new=is_new)
            if known_count := int((is_known & ~frame["known"]).sum()):
                rows = format_count(known_count, "served row")
                yield f"it calls the scores of {rows} of {day.day} prospective, though their labels were known."
            if has_all_values or not version.evaluation_settings.skip_known:
                skipped = find_skipped_rows(version, classes, dataset.days, day, self.partition_cache)
                if (pl.Series(skipped).gather(frame["position"]) != frame["skipped"]).any():
                    yield f"it skips other served rows of {day.day} than {version.version} does."

    def _verify_served_days(
        self, comparison: ServingComparison, matches: pl.DataFrame, ingestion: IngestionRecord
    ) -> Iterator[str]:
        """Yield a discrepancy unless the served days follow from `matches` and the previously logged scores."""
        prediction_log, read_frame = ingestion.prediction_log, self.archive.objects.read_frame
        recorded = prediction_log.served_days if prediction_log else []
        is_monitored = self.log_prefix.champion and (self.dataset is None or self.dataset.protocol.monitoring)
        offline_log = prediction_log and prediction_log.copy_with(served_days=[])
        builder = ServedDayBuilder(self.monitor, self.log_prefix, offline_log, comparison)
        derived = list(builder.iter_tables(matches)) if is_monitored else []
        if [day.rows for day in recorded] != [tables.rows for tables in derived]:
            yield "the days with served scores are not those that its served predictions give."
            return
        for day, tables in zip(recorded, derived, strict=True):
            is_same = (day.champion, day.versions, day.prospective) == (
                tables.champion,
                tables.versions,
                tables.prospective,
            )
            if not (
                is_same
                and read_frame(day.scores).equals(tables.scores)
                and read_frame(day.origins).equals(tables.origins)
            ):
                yield f"the served scores of {day.rows.day} are not those that it signed."
