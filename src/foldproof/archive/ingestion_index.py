"""An index of when each day was ingested, and of the waivers. Only trusted log entries count."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date

from foldproof.archive.quarantine import count_unreadable_rows
from foldproof.archive.reader import Archive
from foldproof.exceptions import Damaged
from foldproof.schemas.events import LogEntry, WaiverEvent
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.partitions import DailyRows
from foldproof.system.processes import parallel_map


@dataclass(frozen=True)
class IngestedDay:
    """One copy of a daily partition, with the log entry of the run that first archived it."""

    entry: LogEntry
    rows: DailyRows
    fields: Collection[str]
    is_anomalous: bool


@dataclass(frozen=True)
class Waiver:
    """A waiver event with its log entry."""

    entry: LogEntry
    event: WaiverEvent


@dataclass(frozen=True)
class IngestionIndex:
    """The ingested copies of each day, and the waivers, runs and completed ingestions in the log."""

    ingested_days: dict[date, list[IngestedDay]]  # oldest first
    waivers: list[Waiver]
    run_sequences: list[int]  # the sequence number of each run's entry
    completed: list[LogEntry]  # the entries with a dataset record
    unreadable_counts: Mapping[date | None, int] = field(default_factory=dict)  # see `count_unreadable_rows`

    def is_current(self, day: DailyRows) -> bool:
        """Return whether the most recently ingested copy of `day` has exactly its values."""
        return any(copy.rows.digest == day.digest for copy in self.ingested_days.get(day.day, [])[-1:])

    def was_revised(self, day: DailyRows) -> bool:
        """Return whether any ingested copy of `day` has different values."""
        return any(copy.rows.digest != day.digest for copy in self.ingested_days.get(day.day, ()))

    def get_waiver_reasons(self, scope: str) -> dict[date, str]:
        """Return the reason of each waiver of `scope`, by day."""
        return {waiver.event.day: waiver.entry.reason for waiver in self.waivers if waiver.event.scope == scope}

    def get_active_waivers(self, days: Sequence[DailyRows]) -> list[Waiver]:
        """Return the waivers of scope `day` or `change` that apply to `days`.

        A `day` waiver covers only the rows that first completed an ingestion under it.
        """
        digests = {day.day: day.digest for day in days}

        def is_active(waiver: Waiver) -> bool:
            if waiver.event.scope != "day":
                return waiver.event.scope == "change"
            used = self._find_first_used(waiver)
            return used is None or digests.get(used.day, used.digest) == used.digest

        return list(filter(is_active, self.waivers))

    def _find_first_used(self, waiver: Waiver) -> DailyRows | None:
        """Return the copy of the waived day that the first ingestion completed after `waiver` used."""
        day = waiver.event.day
        for entry in self.completed:
            if entry.sequence > waiver.entry.sequence and (entry.as_of or date.min) >= day:
                copies = [
                    ingested.rows
                    for ingested in self.ingested_days.get(day, ())
                    if ingested.entry.sequence <= entry.sequence
                ]
                return copies[-1] if copies else None
        return None


def read_ingestion_index(archive: Archive, since: date, entries: Sequence[LogEntry] | None = None) -> IngestionIndex:
    """Build the index of the days from `since` on, from `entries` or by default from the trusted entries.

    A corrupt ingestion record loses only its own days, which are then ingested again.
    """

    def read_record(entry: LogEntry) -> IngestionRecord | None:
        with suppress(Damaged):
            return archive.read_ingestion(entry)
        return None

    if entries is None:
        entries = [entry for entry in archive.log.entries if entry.sequence not in archive.untrusted]
    run_entries = [entry for entry in entries if entry.ingestion and (entry.as_of or date.min) >= since]
    copies: dict[date, list[IngestedDay]] = {}
    for entry, ingestion in zip(
        run_entries, parallel_map(read_record, run_entries, io_bound=archive.store.remote), strict=True
    ):
        if ingestion:
            for rows in ingestion.days:
                copies.setdefault(rows.day, []).append(
                    IngestedDay(entry, rows, ingestion.fields, rows.day in ingestion.anomalous_days)
                )
    waivers = [Waiver(entry, entry.event) for entry in entries if isinstance(entry.event, WaiverEvent)]
    completed = [entry for entry in entries if entry.dataset]
    run_sequences = [entry.sequence for entry in entries if entry.as_of]
    return IngestionIndex(copies, waivers, run_sequences, completed, count_unreadable_rows(entries))
