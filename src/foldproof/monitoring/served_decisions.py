"""The decisions of the API's signed predictions about archived rows. An ingestion and `verify` share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from foldproof.archive.reader import Archive
from foldproof.archive.served import iter_serving_records, read_matches
from foldproof.data.arrays import ROW_DAY, ROW_POSITION
from foldproof.data.cache import PartitionCache
from foldproof.data.decisions import resolve_decisions
from foldproof.data.labels import DECISIONS_SCHEMA
from foldproof.monitoring.served_comparison import read_served_scores
from foldproof.schemas.events import LogEntry
from foldproof.schemas.partitions import DailyRows
from foldproof.schemas.serving import ServedBatch, ServingComparison

_MAX_CACHED_COMPARISONS = 400


class DecidedRows(NamedTuple):
    """Decisions about the rows of one copy of a day."""

    day: DailyRows
    entries: pl.DataFrame  # in `DECISIONS_SCHEMA`; a row may have several


def iter_decided_rows(
    archive: Archive, batch: ServedBatch, matches: pl.DataFrame, days: Sequence[DailyRows]
) -> Iterator[DecidedRows]:
    """Yield the decisions of `batch` by day. `matches` has each prediction's `index`, and its `row` in `days`.

    A response about a row that its version had already archived decided nothing.
    """
    if not batch.decided_count or (matches := matches.drop_nulls("row")).is_empty():
        return
    version, by_date = archive.read_manifest(batch.version), {day.day: day for day in days}
    archived_digests = {day.day: day.digest for day in version.days}
    decisions = read_served_scores(archive, batch).select("blocked", "propensity")[matches["index"]]
    rows = matches.select(day=ROW_DAY, position=ROW_POSITION.cast(pl.UInt32)).hstack(decisions)
    for entries in rows.drop_nulls("blocked").partition_by("day"):
        day = by_date[entries["day"][0]]
        if day.day > version.as_of or archived_digests.get(day.day, day.digest) != day.digest:
            yield DecidedRows(day, entries.select(DECISIONS_SCHEMA.names()))


def iter_deciding_comparisons(
    archive: Archive, entries: Sequence[LogEntry], first_day: date
) -> Iterator[ServingComparison]:
    """Yield the comparisons of `entries` that may have decisions about rows from `first_day` on."""
    recent = [entry for entry in entries if entry.as_of and entry.as_of >= first_day]
    for _, record in iter_serving_records(archive, recent):
        if record.comparison and any(batch.decided_count for batch in record.comparison.batches):
            yield record.comparison


class ServedDecisionReader:
    """A caching reader of the decisions that comparisons matched with rows. It needs no row's values."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._read_cached = lru_cache(_MAX_CACHED_COMPARISONS)(self._read_serialized)

    def read(self, comparison: ServingComparison) -> list[DecidedRows]:
        """Return the decisions of the predictions that `comparison` matched."""
        return self._read_cached(comparison.to_bytes())

    def _read_serialized(self, content: bytes) -> list[DecidedRows]:
        comparison = ServingComparison.from_bytes(content)
        days = [day.rows for day in comparison.days]
        return [
            decided
            for matches in read_matches(self._archive, comparison).partition_by("batch")
            for decided in iter_decided_rows(self._archive, comparison.batches[matches["batch"][0]], matches, days)
        ]


@dataclass(frozen=True, eq=False)
class MergedDecisions:
    """The decisions about the rows of one day, one for each decided row, sorted by `position`."""

    entries: pl.DataFrame
    is_complete: bool  # false if some are about another copy of the day, whose ids cannot be read


def merge_decisions(
    day: DailyRows, parts: Sequence[DecidedRows], partition_cache: PartitionCache, has_values: Callable[[str], bool]
) -> MergedDecisions:
    """Merge the `parts` that are about `day`. Those about another copy are matched by id, if both `has_values`."""

    def read_ids(copy: DailyRows) -> pl.DataFrame:
        return partition_cache.read_frame(copy.values, copy.row_count).select("id").with_row_index("position")

    frames, is_complete = [pl.DataFrame(schema=DECISIONS_SCHEMA)], True
    for copy, entries in (part for part in parts if part.day.day == day.day):
        if copy.digest == day.digest:
            frames.append(entries)
        elif has_values(copy.values) and has_values(day.values):
            by_id = entries.join(read_ids(copy), on="position").drop("position")
            frames.append(by_id.join(read_ids(day), on="id").select(DECISIONS_SCHEMA.names()))
        else:
            is_complete = False
    resolved = resolve_decisions(pl.concat(frames).rename({"position": "id"})).rename({"id": "position"})
    return MergedDecisions(resolved.sort("position"), is_complete)
