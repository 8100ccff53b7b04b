"""Verification of a version's daily partitions, ingestion records and history features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import accumulate

import numpy as np
import polars as pl

from foldproof.archive.reader import Archive
from foldproof.audit.quarantine import count_quarantined_rows
from foldproof.config.sections import LabelSource
from foldproof.data.arrays import ROW_DAY, to_day_number
from foldproof.data.availability import AVAILABLE_DAY, compute_max_lag
from foldproof.data.cache import PartitionCache, count_labels, iter_day_blocks
from foldproof.data.identity import compute_canonical_digests
from foldproof.data.label_source import LABEL_TIME_TOLERANCE
from foldproof.data.labels import DailyLabels
from foldproof.data.weights import MAX_WEIGHT, MIN_WEIGHT
from foldproof.data.windows import get_manifest_layout
from foldproof.exceptions import Damaged, format_list
from foldproof.features.aggregations import FeatureBuilder
from foldproof.features.spec import FeatureSpec
from foldproof.features.times import learn_resolution
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import DailyFeatures, DailyPartition, DailyRows
from foldproof.sources.statistics import FileStatistics
from foldproof.sources.times import AVAILABLE_TIME


class IngestionAuditor:
    """The check that every day of a version has an ingestion record.

    It counts untrusted entries too, as their writer did. They are reported as a separate discrepancy.
    """

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self._first_sequences: dict[tuple[date, str], int] = {}  # by day and digest
        # An unreadable entry or record may have ingested any day, and is reported separately.
        readable = {entry.sequence for entry in archive.log.entries}
        self._unreadable_sequences = [sequence for sequence in range(1, len(readable) + 1) if sequence not in readable]
        for entry in archive.log.entries:
            try:
                days = archive.read_ingestion(entry).days if entry.ingestion else []
            except Damaged:
                self._unreadable_sequences.append(entry.sequence)
                continue
            for day in days:
                self._first_sequences.setdefault((day.day, day.digest), entry.sequence)

    def find_discrepancies(self, manifest: DatasetRecord, sequence: int) -> Iterator[str]:
        """Yield a discrepancy if a day of `manifest` has no ingestion record up to its own entry, `sequence`."""
        if manifest.format == 1 or any(unreadable <= sequence for unreadable in self._unreadable_sequences):
            return
        missing = [
            day.day
            for day in manifest.days
            if self._first_sequences.get((day.day, day.digest), sequence + 1) > sequence
        ]
        if missing:
            yield f"no entry up to its own records the ingestion of its rows of {format_list(map(str, missing))}."


class DayAuditor:
    """The checks of daily partitions. Verified days are cached, since consecutive versions share nearly all."""

    def __init__(self, partition_cache: PartitionCache) -> None:
        self.partition_cache = partition_cache
        self._verified_rows: set[tuple[object, ...]] = set()
        self._verified_labels: set[bytes] = set()
        self._source_row_counts: dict[str, dict[date, int]] = {}

    def find_discrepancies(self, manifest: DatasetRecord, with_values: bool) -> Iterator[str]:
        """Yield the discrepancies in the rows, labels and row counts of the days of `manifest`."""
        days = manifest.days
        if [day.day for day in days] != sorted({day.day for day in days}):
            yield "its days are out of order, or one is listed twice."
        mismatched = self.find_mismatched_days(days, with_values) | {
            day.day for day in days if not self._has_matching_labels(day)
        }
        for day in sorted(mismatched):
            yield f"the rows of {day} are not those that the manifest describes."
        yield from self._verify_label_rules(manifest)
        yield from self._verify_decisions(manifest)
        yield from self._check_availability(manifest)
        yield from self._verify_weights(manifest)
        yield from self._verify_row_counts(manifest)

    def find_mismatched_days(self, days: Sequence[DailyRows], with_values: bool) -> set[date]:
        """Return the `days` that have a row of another date or, if `with_values`, do not match their digest."""

        def get_cache_key(day: DailyRows) -> tuple[object, ...]:
            return with_values, day.day, day.row_count, day.digest, day.index, day.values

        mismatched = set()
        for block in iter_day_blocks(day for day in days if get_cache_key(day) not in self._verified_rows):
            index = self.partition_cache.read_row_index(block)
            mismatched |= set(index.filter(pl.col("time").dt.date().ne_missing(ROW_DAY)).select(ROW_DAY).to_series())
            if with_values:
                mismatched |= {
                    day.day
                    for day, digest in zip(block, self._compute_digests(block), strict=True)
                    if digest != day.digest
                }
            self._verified_rows |= {get_cache_key(day) for day in block if day.day not in mismatched}
        return mismatched

    def _compute_digests(self, block: Sequence[DailyRows]) -> list[str]:
        """Compute each day's digest over its stored columns, which in format 1 include the labels."""
        parts = [
            self.partition_cache.read_frame(day.index, day.row_count).hstack(
                self.partition_cache.read_frame(day.values, day.row_count)
            )
            for day in block
        ]
        ends = list(accumulate(day.row_count for day in block))
        return [digested.digest for digested in compute_canonical_digests(pl.concat(parts, how="diagonal"), ends)]

    def _has_matching_labels(self, day: DailyPartition) -> bool:
        if day.to_bytes() not in self._verified_labels:
            counts, unlabeled_count = count_labels(self.partition_cache.read_labels(day))
            if counts != day.label_counts or (day.entries and unlabeled_count != day.unlabeled_count):
                return False
            self._verified_labels.add(day.to_bytes())
        return True

    def _verify_label_rules(self, manifest: DatasetRecord) -> Iterator[str]:
        settings = manifest.settings.get("labels")
        label_source = LabelSource.model_validate(settings) if settings else None
        negative_after = manifest.label_delay if label_source and label_source.absent_is_negative else None
        withheld_days = manifest.quarantine.withheld_days if manifest.quarantine else []
        for day in manifest.days:
            if day.negative_after != (None if day.day in withheld_days else negative_after):
                yield f"on {day.day}, rows without a label entry are not treated as the settings say."
            elif label_source and not self.partition_cache.read_labels(day).is_complete_by(manifest.as_of):
                yield f"{day.day} has label entries without a time, or from after as-of."
            elif label_source and not _has_valid_entry_times(self.partition_cache.read_labels(day)):
                yield f"{day.day} has label entries that are out of order, or from before their rows."

    def _verify_decisions(self, manifest: DatasetRecord) -> Iterator[str]:
        """Yield a discrepancy for each day whose decisions contradict the settings or their own counts."""
        for day in manifest.days:
            if (record := day.decisions) is None:
                continue
            if not manifest.settings.get("decisions") or record.overrides_labels == bool(
                manifest.settings.get("labels")
            ):
                yield f"on {day.day}, blocked rows are not treated as the settings say."
            blocked, propensities = decisions = self.partition_cache.read_labels(day).get_decisions()
            if not ((propensities <= 1) & ((propensities > 0) | (blocked & (propensities == 0)))).all():
                yield f"{day.day} has a propensity outside (0, 1]."
            if (blocked.sum(), decisions.control.sum()) != (record.blocked_count, record.control_count):
                yield f"the decisions of {day.day} have other counts than the manifest states."

    def _check_availability(self, manifest: DatasetRecord) -> Iterator[str]:
        """Yield a discrepancy for each day whose rows were not selected as `available_time` requires."""
        is_configured = manifest.data_settings.available_time is not None
        for day in manifest.days:
            if not is_configured:
                if day.unavailable or day.max_lag is not None:
                    yield f"it leaves out rows of {day.day} as late, though it has no `available_time`."
                continue
            index = self.partition_cache.read_index(day)
            if AVAILABLE_TIME not in index.columns:
                yield f"the rows of {day.day} lack their `available_time`."
            elif day.day not in manifest.missing_days and index.filter(manifest.as_of < AVAILABLE_DAY).height:
                yield f"{day.day} has rows whose `available_time` lies after as-of."
            elif day.max_lag != (max_lag := compute_max_lag(index, manifest.protocol.times)):
                yield f"{day.day} records max_lag={day.max_lag}, but its rows give max_lag={max_lag}."

    def _verify_weights(self, manifest: DatasetRecord) -> Iterator[str]:
        """Yield a discrepancy for each day whose weights contradict the setting `weight`, or are out of range."""
        is_configured = manifest.data_settings.weight is not None
        for day in manifest.days:
            weights = self.partition_cache.read_weights(day)
            if (weights is not None) != is_configured:
                yield f"the rows of {day.day} are not weighted as the setting `weight` says."
            elif weights is not None and not np.all((weights >= MIN_WEIGHT) & (weights <= MAX_WEIGHT)):
                yield f"{day.day} has weights outside the range from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}."

    def _verify_row_counts(self, manifest: DatasetRecord) -> Iterator[str]:
        """Yield a discrepancy for each day whose source row count the archived rows do not account for."""
        layout = get_manifest_layout(manifest)
        source_counts: Counter[date] = Counter()
        for source in manifest.sources:
            if source.statistics_ref not in self._source_row_counts:
                statistics = self.partition_cache.objects.read_record(source.statistics_ref, FileStatistics)
                self._source_row_counts[source.statistics_ref] = dict(
                    zip(statistics.days, statistics.row_counts, strict=True)
                )
            source_counts.update(self._source_row_counts[source.statistics_ref])
        archived_counts = {
            day.day: day.distinct_count + day.duplicate_count + day.erased_count + day.unavailable
            for day in manifest.days
        }
        source_counts.subtract(count_quarantined_rows(manifest))
        for day in sorted(source_counts.keys() | archived_counts.keys()):
            is_in_window = layout.uses_day(day) if manifest.format == 1 else day in layout.span
            from_archive = day in manifest.missing_days and not source_counts[day]
            if is_in_window and archived_counts.get(day, 0) != source_counts[day] and not from_archive:
                archived_count = archived_counts.get(day, 0)
                yield f"the source had {source_counts[day]:,} rows on {day}; {archived_count:,} are accounted for."


def _has_valid_entry_times(labels: DailyLabels) -> bool:
    if labels.times is None:
        return True
    backwards = (np.diff(labels.positions) == 0) & (np.diff(labels.times) < 0)
    return bool(not backwards.any() and labels.times.min() >= to_day_number(labels.day - LABEL_TIME_TOLERANCE))


class HistoryAuditor:
    """The checks of history features. Verified days are cached, since consecutive versions share nearly all."""

    def __init__(self, partition_cache: PartitionCache) -> None:
        self.partition_cache = partition_cache
        self._verified: set[DailyFeatures] = set()

    def find_discrepancies(self, manifest: DatasetRecord, with_values: bool) -> Iterator[str]:
        """Yield the discrepancies in the history features of `manifest`, recomputing them if `with_values`."""
        spec, days = FeatureSpec.from_manifest(manifest), manifest.days
        if spec is None or manifest.history is None:
            if manifest.history or manifest.history_settings or any(day.history for day in days):
                yield "its history features are not those that its settings ask for."
            return
        if manifest.history.features != spec.features:
            yield "its history features are not those that its settings ask for."
        layout = get_manifest_layout(manifest)
        resolution = learn_resolution(days, layout.test_split.train, self.partition_cache, manifest.protocol.times)
        if spec.resolution != resolution:
            yield f"its history records resolution={spec.resolution}, but its training rows give {resolution}."
        builder = FeatureBuilder(spec, days, self.partition_cache, manifest.classes)
        keys = builder.compute_keys(layout.learning_window.first)
        mismatched = {day.day for day in days if (day.history and day.history.key) != keys.get(day.day)}

        unchecked = [
            day for day in days if day.history and day.history not in self._verified and day.day not in mismatched
        ]
        for day, derived in builder.compute_features(unchecked if with_values else []):
            assert day.history
            if derived.equals(self.partition_cache.read_history(day.history, day)):
                self._verified.add(day.history)
            else:
                mismatched.add(day.day)
        if mismatched:
            dates = format_list(map(str, sorted(mismatched)))
            yield f"the history features of {dates} are not those that the days before give."
