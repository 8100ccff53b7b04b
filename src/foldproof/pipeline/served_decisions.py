"""The decisions of the API's own predictions about a run's days, including those that the run is about to sign."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from foldproof.archive.last_ingestion import sort_by_as_of
from foldproof.archive.reader import Archive
from foldproof.archive.served import PendingBatch, list_pending_batches
from foldproof.data.arrays import to_day_number
from foldproof.data.cache import attach_decisions, store_decisions
from foldproof.data.decisions import DECISIONS
from foldproof.exceptions import Damaged, create_refusal, format_list
from foldproof.monitoring.served_decisions import (
    DecidedRows,
    ServedDecisionReader,
    iter_decided_rows,
    iter_deciding_comparisons,
    merge_decisions,
)
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.served import SignedPredictions
from foldproof.schemas.partitions import DailyPartition
from foldproof.schemas.serving import ServingRecord


def attach_served_decisions(
    context: RunContext, signed: SignedPredictions, days: Sequence[DailyPartition], after_sequence: int
) -> list[DailyPartition]:
    """Return `days` with the decisions that the log entries after `after_sequence` and `signed` have about them."""
    archive, partition_cache = context.archive, context.partition_cache
    if signed.record and not signed.comparer:
        _refuse_unmatched_rows(archive, signed.record, days)
    parts, corrupt_days, reader = (
        list(_iter_pending_decisions(context, signed, days)),
        set(),
        ServedDecisionReader(archive),
    )
    for comparison in (
        iter_deciding_comparisons(archive, archive.log.entries[after_sequence:], days[0].day) if days else ()
    ):
        try:
            parts += reader.read(comparison)
        except Damaged:
            corrupt_days |= {day.rows.day for day in comparison.days}

    decided_days, attached = {part.day.day for part in parts} | corrupt_days, []
    for day in days:
        record = None
        if day.day in decided_days:
            merged = merge_decisions(day, parts, partition_cache, context.objects.can_read)
            if not merged.is_complete or day.day in corrupt_days:
                kept = _read_previous_decisions(context, day)
                merged = merge_decisions(day, [*parts, *kept], partition_cache, context.objects.can_read)
            if decided_count := merged.entries.height:
                record = store_decisions(merged.entries, decided_count, not context.config.labels, context.objects)
        attached.append(attach_decisions(day, record, partition_cache))
    return attached


def _refuse_unmatched_rows(archive: Archive, record: ServingRecord, days: Sequence[DailyPartition]) -> None:
    """Refuse a backfill whose `days` have new rows that may be blocked, since a backfill matches no predictions."""
    pending_days: set[int] = set()
    for pending in (*list_pending_batches(archive), *map(PendingBatch.from_batch, record.batches)):
        if pending.batch.decided_count:
            scores = archive.objects.read_frame(pending.batch.scores)[pending.indices]
            pending_days.update(scores.filter("blocked")["day"])
    entries = (entry for entry in sort_by_as_of(archive.log.entries) if entry.dataset)
    if not pending_days or (last := next(archive.iter_readable_datasets(entries), None)) is None or not last.days:
        return
    row_counts = {day.day: day.row_count for day in last.days}
    if grown_days := [
        str(day.day)
        for day in days
        if to_day_number(day.day) in pending_days
        and day.day >= last.days[0].day
        and day.row_count > row_counts.get(day.day, 0)
    ]:
        raise create_refusal(
            DECISIONS,
            f"The source has new rows of {format_list(grown_days)}, which the API may have blocked. Run "
            "`foldproof ingest` without --as-of, which matches them with their decisions, and then repeat this run.",
        )


def _iter_pending_decisions(
    context: RunContext, signed: SignedPredictions, days: Sequence[DailyPartition]
) -> Iterator[DecidedRows]:
    """Yield the decisions that this ingestion's comparison will match, which follows the history features."""
    if signed.comparer:
        deciding = [pending for pending in signed.pending if pending.batch.decided_count]
        for pending, matches in zip(deciding, signed.comparer.match_batches(deciding), strict=True):
            yield from iter_decided_rows(context.archive, pending.batch, matches, days)


def _read_previous_decisions(context: RunContext, day: DailyPartition) -> list[DecidedRows]:
    """Return the decisions that the last ingestion had about `day`, in place of a pruned or corrupt table."""
    previous = next(context.run_cache.iter_datasets(), None)
    with suppress(Damaged):
        return [
            DecidedRows(copy, context.partition_cache.read_decision_entries(copy))
            for copy in (previous.days if previous else ())
            if copy.day == day.day
        ]
    return []
