"""The quarantine as the log records it: which faults have refused a run, and what is quarantined now."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date

from foldproof.archive.last_ingestion import sort_by_as_of
from foldproof.archive.reader import Archive
from foldproof.exceptions import Damaged
from foldproof.schemas.events import LogEntry, RefusedEvent
from foldproof.schemas.quarantine import Quarantine, QuarantinedItem


def list_trusted_entries(archive: Archive) -> list[LogEntry]:
    """List the log entries of `archive` whose signer is trusted, oldest first."""
    return [entry for entry in archive.log.entries if entry.sequence not in archive.untrusted]


def list_reported_items(entries: Iterable[LogEntry]) -> list[QuarantinedItem]:
    """List the items that the refusals among `entries` reported, oldest first."""
    refusals = (entry.event for entry in entries if isinstance(entry.event, RefusedEvent))
    return [item for refusal in refusals if refusal.quarantine for item in refusal.quarantine.items]


def select_unreported_items(
    items: Sequence[QuarantinedItem], known: Iterable[QuarantinedItem]
) -> list[QuarantinedItem]:
    """Select the `items` that `known` does not have with at least as many rows.

    A broken day covers its unreadable rows, which become an item of their own once the day is waived.
    """
    max_counts: dict[tuple[object, ...], int] = {}
    broken_days = set()
    for reported in known:
        if reported.kind == "day":
            broken_days.add(reported.day)
        max_counts[reported.identity] = max(reported.row_count, max_counts.get(reported.identity, 0))
    return [
        item
        for item in items
        if item.row_count > max_counts.get(item.identity, -1)
        and not (item.kind == "rows" and item.waiver and item.day in broken_days)
    ]


def count_unreadable_rows(entries: Iterable[LogEntry]) -> Counter[date | None]:
    """Count the unreadable rows of each day, as the last refusal among `entries` that had any on it reported them."""
    counts = Counter[date | None]()
    for entry in entries:
        items = [item for item in list_reported_items([entry]) if item.kind in ("rows", "undated_rows")]
        for day in {item.day for item in items}:
            counts[day] = sum(item.row_count for item in items if item.day == day)
    return counts


def find_current_quarantine(archive: Archive) -> Quarantine:
    """Return the quarantine of the trusted run or ingestion with the latest as-of that decided it."""
    entries = list_trusted_entries(archive)
    # Every item first refuses a run, so most archives need no dataset record to be read.
    for entry in sort_by_as_of(entries) if list_reported_items(entries) else ():
        if isinstance(entry.event, RefusedEvent) and entry.event.quarantine:
            return entry.event.quarantine
        if entry.dataset:
            with suppress(Damaged):
                return archive.read_dataset(entry).quarantine or Quarantine(items=[])
    return Quarantine(items=[])
