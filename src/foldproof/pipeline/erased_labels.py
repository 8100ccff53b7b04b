"""Identify the label entries whose rows are absent because their entity was erased.

An erasure deletes the rows' ids, so the entries are identified on each run from what remains: the source's own rows
while it still has them, and the label times that tombstones keep. Nothing is stored.
"""

from collections import Counter
from contextlib import suppress
from datetime import datetime

import polars as pl

from foldproof.archive.erasure import load_erasures
from foldproof.data.label_source import JoinedLabels
from foldproof.data.tombstones import get_tombstone_label_times, read_erased_ids
from foldproof.exceptions import Damaged, UsageError
from foldproof.guards.label_source import select_checked_entries
from foldproof.pipeline.context import RunContext
from foldproof.schemas.base import Window
from foldproof.schemas.events import ErasedEvent, LogEntry
from foldproof.sources.source import Source


def split_erased_entries(
    context: RunContext, source: Source, joined: JoinedLabels, span: Window
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split the entries without a row into those of erased entities and the unmatched rest."""
    entries = joined.unmatched.with_columns(has_erased_id=False)
    erasures = load_erasures(context.archive.log, context.config) if entries.height else []
    if not erasures:
        return joined.unmatched.clear(), joined.unmatched

    counts = _count_tombstone_entries(context, span)
    schema = pl.Schema({"label_time": entries.schema["label_time"], "tombstone_count": pl.Int64()})
    tombstones = pl.DataFrame(list(counts.items()), schema=schema, orient="row")
    entries = entries.join(tombstones, on="label_time", how="left")
    # A tombstone accounts for one entry of its label time. An entry that is identified by its id consumes it first.
    rank = pl.struct(~pl.col("has_erased_id"), "id").rank("ordinal").over("label_time")
    is_erased = pl.col("has_erased_id") | (rank <= pl.col("tombstone_count").fill_null(0))

    # Reading the source again is slow, so it stops as soon as it cannot change the result of the check.
    allows_unmatched = context.config.labels and context.config.labels.more_rows
    id_batches = read_erased_ids(source, [] if allows_unmatched else joined.days, erasures)
    while select_checked_entries(entries.filter(~is_erased), span).height:
        if (ids := next(id_batches, None)) is None:
            break
        entries = entries.with_columns(pl.col("has_erased_id") | pl.col("id").is_in(ids.implode()))
    source.evict_tables()
    columns = joined.unmatched.columns
    return entries.filter(is_erased).select(columns), entries.filter(~is_erased).select(columns)


def _count_tombstone_entries(context: RunContext, span: Window) -> Counter[datetime]:
    """Count the label entries of tombstones by `label_time`, in the last trusted ingestion before each erasure."""
    archive, last_entry = context.archive, None
    entries: dict[int, LogEntry] = {}
    for entry in archive.log.entries:
        if entry.dataset and entry.sequence not in archive.untrusted:
            last_entry = entry if (entry.as_of or span.first) >= span.first else last_entry
        elif isinstance(entry.event, ErasedEvent) and last_entry:
            entries[last_entry.sequence] = last_entry

    counts: Counter[datetime] = Counter()
    for dataset in archive.iter_readable_datasets(entries.values()):
        label_times: list[datetime] = []
        for day in dataset.days:
            if day.day in span and day.values in context.objects.replacements:
                with suppress(Damaged, UsageError):  # the values may be pruned
                    label_times.extend(get_tombstone_label_times(day, context.partition_cache).drop_nulls())
        # Several ingestions can hold the same tombstone, so this takes the maximum instead of the sum.
        counts |= Counter(label_times)
    return counts
