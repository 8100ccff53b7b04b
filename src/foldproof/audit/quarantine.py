"""Verification of a quarantine. Its rows are not archived, so their causes and positive counts are taken as stated."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date

from foldproof.archive.quarantine import list_reported_items, select_unreported_items
from foldproof.archive.reader import Archive
from foldproof.data.cache import PartitionCache
from foldproof.data.windows import get_manifest_layout
from foldproof.guards.quarantine import ReferenceCounts, check_quarantine, find_withheld_days, mark_excess_days
from foldproof.schemas.events import LogEntry, WaiverEvent
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import SourceFileRecord
from foldproof.schemas.quarantine import QUARANTINE, ItemKind, Quarantine
from foldproof.sources.statistics import FileStatistics


def count_quarantined_rows(dataset: DatasetRecord) -> Counter[date]:
    """Count the source rows of each day that the quarantine of `dataset` accounts for."""
    counts = Counter[date]()
    for item in dataset.quarantine.items if dataset.quarantine else ():
        if item.day and item.kind in ("day", "rows"):
            counts[item.day] += item.row_count
    return counts


class QuarantineAuditor:
    """The derivation of each quarantine's counts, limits and statements from the archive."""

    def __init__(self, archive: Archive, partition_cache: PartitionCache) -> None:
        self.archive, self.partition_cache = archive, partition_cache
        self._statistics: dict[str, FileStatistics | None] = {}  # None for a file without unreadable rows

    def find_discrepancies(self, dataset: DatasetRecord, sequence: int) -> Iterator[str]:
        """Yield each discrepancy in the quarantine of `dataset`, which the log entry `sequence` records."""
        quarantine, params = dataset.quarantine or Quarantine(items=[]), dataset.protocol.quarantine
        if params is None:
            if dataset.quarantine:
                yield "it has a quarantine, though its protocol parameters allow none."
            return
        layout, days = get_manifest_layout(dataset), [day.day for day in dataset.days]
        classes = dataset.classes if dataset.classes.names else None
        entries = [entry for entry in self.archive.log.entries if entry.sequence <= sequence]
        yield from self._verify_undated_counts(dataset, quarantine)
        yield from _verify_waivers(quarantine, entries)
        for day in sorted({*days} & {*quarantine.list_days("day")}):
            yield f"it uses the day {day}, which it states to be quarantined."

        label_days = quarantine.list_days("label_day")
        withheld = find_withheld_days(label_days, dataset.days, self.partition_cache, classes, layout, params)
        if withheld != quarantine.withheld_days or any(day.label_counts for day in dataset.days if day.day in withheld):
            yield "the days whose labels it withholds are not those that its unreadable label files affect."

        derived = quarantine.copy_with(items=mark_excess_days(quarantine.items, days, params))
        for item in select_unreported_items(quarantine.items, list_reported_items(entries)):
            yield f"no refusal reported what it quarantines on {item.day or 'no particular day'}."
        checks = check_quarantine(derived, ReferenceCounts.from_days(dataset.days, classes, layout), params)
        if failures := [check for check in checks if check.check == QUARANTINE and check.status == "failed"]:
            yield from (f"its quarantine exceeds a limit: {check.message}" for check in failures)
        elif derived != quarantine or [(check.status, check.metrics) for check in checks] != [
            (check.status, check.metrics) for check in dataset.checks if check.check == QUARANTINE
        ]:
            yield "its checks do not state the counts of its quarantine."

    def _verify_undated_counts(self, dataset: DatasetRecord, quarantine: Quarantine) -> Iterator[str]:
        """Compare the items without dated rows with the file statistics. `DayAuditor` accounts for the others."""
        span = get_manifest_layout(dataset).span
        tables: dict[ItemKind, Sequence[SourceFileRecord]] = {
            "undated_rows": dataset.sources,
            "label_entries": dataset.list_source_files()[len(dataset.sources) :],
        }
        for kind, files in tables.items():
            file_statistics = filter(None, (self._read_statistics(file.statistics_ref) for file in files))
            derived = sum(statistics.unreadable_count for statistics in file_statistics if statistics.overlaps(span))
            if derived != (stated := sum(item.row_count for item in quarantine.items if item.kind == kind)):
                yield f"its files had {derived:,} unreadable {kind.replace('_', ' ')}; {stated:,} are accounted for."

    def _read_statistics(self, ref: str) -> FileStatistics | None:
        if ref not in self._statistics:
            statistics = self.partition_cache.objects.read_record(ref, FileStatistics)
            self._statistics[ref] = statistics if statistics.unreadable_count else None
        return self._statistics[ref]


def _verify_waivers(quarantine: Quarantine, entries: Sequence[LogEntry]) -> Iterator[str]:
    logged = {
        (entry.event.scope, entry.event.day, entry.reason)
        for entry in entries
        if isinstance(entry.event, WaiverEvent) and not entry.event.columns
    }
    for item in quarantine.items:
        scope = "silence" if item.kind in ("label_day", "label_entries") else "day"
        if item.waiver is not None and (scope, item.day, item.waiver) not in logged:
            yield f"its quarantine relies on a waiver of {item.day} that the log does not have."
