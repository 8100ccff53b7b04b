"""Verification that the decisions of a dataset are those of the API's signed predictions."""

from collections.abc import Iterator

import polars as pl

from foldproof.archive.reader import Archive
from foldproof.data.cache import PartitionCache
from foldproof.exceptions import format_list
from foldproof.monitoring.served_decisions import (
    MergedDecisions,
    ServedDecisionReader,
    iter_deciding_comparisons,
    merge_decisions,
)
from foldproof.schemas.events import LogEntry
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import DailyPartition


class ServedDecisionAuditor:
    """The check of each day's decisions against the signed predictions, which pruning keeps."""

    def __init__(self, archive: Archive, partition_cache: PartitionCache) -> None:
        self._archive, self._partition_cache = archive, partition_cache
        self._reader = ServedDecisionReader(archive)

    def find_discrepancies(self, entry: LogEntry, dataset: DatasetRecord) -> Iterator[str]:
        """Yield the discrepancies in the decisions of `dataset`, the record of `entry`."""
        archive, after_sequence = self._archive, dataset.served_decisions_after
        if not dataset.days or (after_sequence is None and dataset.settings.get("decisions")):
            return  # the decisions came from a source or a frame
        entries = [other for other in archive.log.entries if other.sequence <= entry.sequence]
        if any(other.sequence == after_sequence and other.signer == entry.signer for other in entries):
            yield "its decisions leave out entries that its own key had signed."
        if after_sequence is None:
            after_sequence = dataset.production.after_sequence if dataset.production else 0
        entries = [other for other in entries if other.sequence > after_sequence]
        parts = [
            part
            for comparison in iter_deciding_comparisons(archive, entries, dataset.days[0].day)
            for part in self._reader.read(comparison)
        ]
        decided_days, mismatched = {part.day.day for part in parts}, []
        for day in dataset.days:
            if day.day in decided_days:
                merged = merge_decisions(day, parts, self._partition_cache, archive.objects.contains)
                if merged.entries.height and not self._is_recorded(day, merged):
                    mismatched.append(day.day)
            elif day.decisions and not self._was_kept(day, entries[:-1]):
                mismatched.append(day.day)
        if mismatched:
            yield f"the decisions of {format_list(map(str, mismatched))} are not those that the API served."

    def _is_recorded(self, day: DailyPartition, merged: MergedDecisions) -> bool:
        """Test whether `day` has the `merged` decisions or, if those are incomplete, at least their blocks."""
        recorded = self._partition_cache.read_decision_entries(day)
        if not merged.is_complete:
            return merged.entries.filter("blocked").join(recorded, on=["position", "blocked"], how="anti").is_empty()
        return (
            day.decisions is not None
            and day.decisions.decided_count == merged.entries.height
            and recorded.equals(merged.entries.filter(pl.col("blocked") | (pl.col("propensity") < 1)))
        )

    def _was_kept(self, day: DailyPartition, previous_entries: list[LogEntry]) -> bool:
        """Test whether the last dataset with `day` had decisions about it, which `vanished = "keep"` retains."""
        datasets = self._archive.iter_readable_datasets(entry for entry in reversed(previous_entries) if entry.dataset)
        copies = (copy for dataset in datasets for copy in dataset.days if copy.day == day.day)
        return next((copy.decisions is not None for copy in copies), False)
