"""Verification of a version by recomputing its evidence from the archived days. No recorded result is trusted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from foldproof.archive.reader import Archive
from foldproof.audit.data import DayAuditor, HistoryAuditor, IngestionAuditor
from foldproof.audit.guards import create_guard_inputs, load_revisions
from foldproof.audit.imputation import verify_imputations
from foldproof.audit.models import (
    verify_refit,
    verify_results,
    verify_scores,
    verify_selection,
    verify_synthetic_weights,
)
from foldproof.audit.monitoring import MonitoringAuditor
from foldproof.audit.promotions import verify_promotions
from foldproof.audit.quarantine import QuarantineAuditor
from foldproof.audit.version import ArchivedVersion, compare_recorded
from foldproof.data.cache import PartitionCache
from foldproof.data.identity import find_recurring_ids
from foldproof.data.partitions import find_known_entity_rows
from foldproof.data.splits import get_skip_reason
from foldproof.data.weights import WEIGHT
from foldproof.data.windows import get_manifest_layout
from foldproof.guards.splits import check_parents_in_training
from foldproof.guards.suite import AuditLevel, audit_guards
from foldproof.modeling.scoring import Predictions
from foldproof.monitoring.performance import LabelView, ValuesUnavailableError
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.monitoring.segments import Segmenter
from foldproof.sampling.provenance import read_provenance_tables
from foldproof.schemas.base import compute_key
from foldproof.schemas.events import ErasedEvent, LogEntry
from foldproof.schemas.fits import FitRecord, SplitRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest


class VersionAuditor:
    """A verifier of versions that caches its results, so that work grows with distinct objects, not with versions."""

    def __init__(self, archive: Archive, partition_cache: PartitionCache, manifests: Sequence[Manifest]) -> None:
        self.archive, self.partition_cache, self.manifests = archive, partition_cache, manifests
        self._derived: dict[str, list[str]] = {}
        self._days = DayAuditor(partition_cache)
        self._history = HistoryAuditor(partition_cache)
        self._quarantines = QuarantineAuditor(archive, partition_cache)
        self._ingestions = IngestionAuditor(archive)
        self.monitoring = MonitoringAuditor(archive, partition_cache, self._days)

    @cached_property
    def _recurring_ids(self) -> pl.DataFrame:
        distinct = {(day.day, day.values): day for manifest in self.manifests for day in manifest.days}
        return find_recurring_ids([distinct[key] for key in sorted(distinct)], self.partition_cache)

    def find_discrepancies(self, version: ArchivedVersion, with_values: bool, with_provenance: bool) -> Iterator[str]:
        """Yield each discrepancy in `version`.

        `with_values` enables the checks that need the rows' values, and `with_provenance` those that need the sample
        provenance.
        """
        manifest = version.manifest
        entry = self.archive.versions[manifest.version].entry
        yield from self.verify_dataset(entry, with_values)
        yield from self._verify_windows(version)
        yield from verify_imputations(version, self.monitoring)
        guard_inputs = replace(
            create_guard_inputs(version),
            load_recurring_ids=lambda: self._recurring_ids,
            load_revisions=partial(load_revisions, self.archive, version),
        )
        yield from audit_guards(guard_inputs, AuditLevel.INDEXES, manifest.checks)
        yield from verify_refit(version, with_values)
        if with_provenance:
            for record, fit in manifest.list_fits():
                parents = partial(self._verify_parents, version, record, fit)
                yield from self._derive_cached(parents, fit, self._get_rows_key(version, record))

        stored = Predictions.from_frame(self.partition_cache.objects.read_frame(manifest.evaluated.predictions))
        yield from verify_results(version, stored, with_values)
        if with_values:
            yield from self._verify_known_entities(version)
            folds = [(fold.trials, fold.encoder, self._get_rows_key(version, fold)) for fold in manifest.folds]
            selection_inputs = (
                folds,
                manifest.choice,
                manifest.dropped,
                manifest.costs,
                manifest.evaluation_settings,
                manifest.protocol,
            )
            yield from self._derive_cached(partial(verify_selection, version), *selection_inputs, manifest.racing)
            yield from verify_scores(version, stored)
            yield from self._verify_segments(version)
            yield from audit_guards(guard_inputs, AuditLevel.VALUES, manifest.checks)
        yield from verify_promotions(self.archive, version, with_values)
        yield from self.monitoring.find_discrepancies(entry)

    def verify_dataset(self, entry: LogEntry, with_values: bool) -> Iterator[str]:
        """Yield each discrepancy in the days, labels and history features of the version or ingestion `entry`."""
        manifest = self.archive.read_dataset(entry)
        for check in manifest.checks:
            if check.status == "failed":
                yield f"the guard {check.check!r} failed, yet it was published."
        yield from self._days.find_discrepancies(manifest, with_values)
        yield from self._ingestions.find_discrepancies(manifest, entry.sequence)
        yield from self._quarantines.find_discrepancies(manifest, entry.sequence)
        yield from self._verify_erased_rows(manifest, entry.sequence)
        # History features need classes, which an ingestion with too little history lacks.
        if manifest.history or manifest.classes.names:
            yield from self._history.find_discrepancies(manifest, with_values)

    def _derive_cached(self, derive: Callable[[], Iterator[str]], *inputs: Any) -> list[str]:
        """Return the discrepancies that `derive` yields, computed once for each distinct `inputs`."""
        if (key := compute_key(inputs)) not in self._derived:
            self._derived[key] = list(derive())
        return self._derived[key]

    def _get_rows_key(self, version: ArchivedVersion, record: SplitRecord) -> Any:
        fold = version.get_fold(record)
        return [
            (partition.label_cutoff, partition.classes, partition.digest, [day.list_refs() for day in partition.days])
            for partition in (fold.train, fold.holdout)
        ]

    def _verify_windows(self, version: ArchivedVersion) -> Iterator[str]:
        manifest = version.manifest
        layout = get_manifest_layout(manifest)
        splits = [fold.split for fold in (*manifest.skipped, *manifest.folds)]
        recorded = sorted(splits, key=lambda split: split.holdout.first)
        if (recorded, manifest.evaluated.split) != (list(layout.folds), layout.test_split):
            yield "its windows are not those that its as-of, label delay and [split] give."
        for record in manifest.list_splits():
            fold = version.get_fold(record)
            if record.known_entities and not layout.includes_delay_days:
                yield f"{fold.name}: rows were left out, though the settings skip none."
            if (fold.train.counts, fold.holdout.counts) != (record.train, record.holdout):
                yield f"{fold.name}: the archived days give other row counts than the manifest states."
        for skipped in manifest.skipped:
            if not get_skip_reason(version.get_fold(skipped), manifest.protocol.min_class_counts):
                yield f"{skipped.split.name} was skipped without cause."

    def _verify_parents(self, version: ArchivedVersion, record: SplitRecord, fit: FitRecord) -> Iterator[str]:
        name = f"{record.split.name}, {fit.candidate.name}"
        tables = [read_provenance_tables(fit.lineage, self.partition_cache.objects)] if fit.lineage else []
        check = check_parents_in_training(name, tables, version.get_fold(record).train)
        if check.status == "failed":
            yield check.message
        elif tables and (record.train.weights or WEIGHT in tables[0].provenance.columns):
            yield from verify_synthetic_weights(version, record, fit)
        if check.metrics["removed"] != fit.removed_count:
            yield (
                f"{name}: {fit.removed_count:,} removed rows are stated, but {check.metrics['removed']:,.0f} recorded."
            )
        if check.metrics["recipes"] != fit.synthetic_count:
            yield (
                f"{name}: {fit.synthetic_count:,} synthetic rows are stated, "
                f"but {check.metrics['recipes']:,.0f} recorded."
            )

    def _verify_known_entities(self, version: ArchivedVersion) -> Iterator[str]:
        manifest = version.manifest
        days = manifest.days if manifest.evaluation_settings.skip_known else []
        for fold in version.folds:
            known = find_known_entity_rows(
                fold.split,
                days,
                self.partition_cache,
                manifest.classes,
                manifest.label_delay,
                manifest.protocol.missing_key_words,
            )
            if not np.array_equal(known, fold.holdout.skipped):
                yield f"{fold.name}: the rows left out are not those of entities already known to be positive."

    def _verify_erased_rows(self, manifest: DatasetRecord, sequence: int) -> Iterator[str]:
        log_prefix = LogPrefix(self.archive, sequence)
        if any(day.erased_count for day in manifest.days) and not any(
            isinstance(entry.event, ErasedEvent) for entry in log_prefix.entries
        ):
            yield "it leaves rows out as erased, though the log had no erasure."

    def _verify_segments(self, version: ArchivedVersion) -> Iterator[str]:
        manifest, entry = version.manifest, self.archive.versions[version.manifest.version].entry
        segmenter = Segmenter(manifest.evaluation_settings.segments, manifest.protocol)
        if manifest.segments is None:
            if segmenter.columns:
                yield "it lacks the segments that its settings ask for."
            return
        test_segments = segmenter.segment_test_rows(
            version.get_fold(manifest.evaluated).holdout, manifest.evaluated, manifest.choice
        )
        yield from compare_recorded("the test's segments", manifest.segments.test, test_segments)
        with suppress(ValuesUnavailableError):
            context = (
                LogPrefix(self.archive, entry.sequence),
                LabelView.from_manifest(manifest),
                self.monitoring.read_prediction_log(entry),
            )
            production_segments = segmenter.segment_production_rows(
                self.monitoring.monitor, *context, manifest.production
            )
            yield from compare_recorded("the production segments", manifest.segments.production, production_segments)
