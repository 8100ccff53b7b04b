"""The signed predictions of the API: their tables, which of them are pending, and the trimming of the online store.

A prediction is *pending* from its signing until a comparison finds its row in the archive or its grace period ends.
Then it has *expired*. That of a blocked or control row stays pending all the same, only to provide its decision.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import polars as pl

from foldproof.archive.online import GRACE_DAYS, decode_payloads
from foldproof.archive.reader import Archive
from foldproof.data.arrays import Indices, Mask, to_day_number
from foldproof.exceptions import Damaged
from foldproof.schemas.events import LogEntry
from foldproof.schemas.serving import ServedBatch, ServingComparison, ServingRecord, SkewMetrics, StoreCheckpoint
from foldproof.sources import casting
from foldproof.sources.tables import to_field_name
from foldproof.storage.online_store import Entry, NewEntry, OnlineStore

FEATURE_PREFIX, RESPONSE_PREFIX = "f:", "r:"  # of the columns of a batch's values
# A row for each prediction that was pending. `row` is the key of its archived row, if it has one.
MATCHES_SCHEMA = pl.Schema(
    {
        "batch": pl.UInt32(),
        "index": pl.UInt32(),
        "row": pl.Int64(),
        "pending": pl.Boolean(),
        "expired": pl.Boolean(),
        "known": pl.Boolean(),
        "skipped": pl.Boolean(),
    }
)


def iter_serving_records(
    archive: Archive, entries: Sequence[LogEntry] | None = None
) -> Iterator[tuple[LogEntry, ServingRecord]]:
    """Yield the serving records of `entries`, by default the trusted ones, newest first. A corrupt one is skipped."""
    if entries is None:
        entries = [entry for entry in archive.log.entries if entry.sequence not in archive.untrusted]
    for entry in reversed(entries):
        with suppress(Damaged):
            if entry.ingestion:
                # Each ingestion carries the checkpoint forward, so no earlier entry has a record either.
                if (record := archive.read_ingestion(entry).serving) is None:
                    return
                yield entry, record


def find_store_checkpoint(archive: Archive) -> StoreCheckpoint | None:
    """Return the last signed state of the online store, or None if no ingestion has read one."""
    return next((record.checkpoint for _, record in iter_serving_records(archive)), None)


def has_serving_changes(archive: Archive, record: ServingRecord | None) -> bool:
    """Return whether `record` has anything that the log of `archive` lacks."""
    if record is None:
        return False
    previous, checkpoint = find_store_checkpoint(archive), record.checkpoint
    metrics = record.comparison.metrics if record.comparison else SkewMetrics()
    is_moved = previous is None or previous.copy_with(as_of=checkpoint.as_of) != checkpoint
    return is_moved or bool(record.batches or metrics.compared_count or metrics.expired_count)


def iter_served_batches(archive: Archive) -> Iterator[ServedBatch]:
    """Yield the batches of the trusted log entries, oldest first."""
    for _, record in reversed(list(iter_serving_records(archive))):
        yield from record.batches


def count_predictions(archive: Archive, find_rows: Callable[[str], pl.Series | None]) -> int:
    """Count the signed predictions that `find_rows` marks, given the resolved reference of a readable value table."""
    objects, prediction_count = archive.objects, 0
    for _, record in iter_serving_records(archive, archive.log.entries):
        for batch in record.batches:
            ref = next(filter(objects.can_read, batch.list_value_refs()), None)
            if ref and (rows := find_rows(objects.resolve_ref(ref))) is not None:
                prediction_count += int(rows.sum())
    return prediction_count


def list_comparisons(archive: Archive, entries: Sequence[LogEntry], since: date) -> list[ServingComparison]:
    """List the comparisons of `entries` from as-of `since` on, newest first."""
    recent = [entry for entry in entries if (entry.as_of or date.min) >= since]
    return [record.comparison for _, record in iter_serving_records(archive, recent) if record.comparison]


def read_matches(archive: Archive, comparison: ServingComparison) -> pl.DataFrame:
    """Read the table `matches` of `comparison`, and check its columns."""
    matches = archive.objects.read_frame(comparison.matches)
    if matches.schema != MATCHES_SCHEMA:
        raise Damaged(f"{comparison.matches} does not have the columns of matched predictions.")
    return matches


def read_deferred_sequences(archive: Archive, checkpoint: StoreCheckpoint) -> set[int]:
    """Return the sequence numbers of the predictions before `checkpoint` that are not signed yet."""
    return set(archive.objects.read_frame(checkpoint.deferred)["sequence"]) if checkpoint.deferred else set()


@dataclass(frozen=True, eq=False)
class PendingBatch:
    """The pending predictions of one batch."""

    batch: ServedBatch
    indices: Indices
    is_expired: Mask  # for each of `indices`

    @classmethod
    def from_batch(cls, batch: ServedBatch) -> "PendingBatch":
        """Create it with all predictions of `batch`."""
        return cls(batch, np.arange(batch.row_count), np.zeros(batch.row_count, bool))


def list_pending_batches(archive: Archive, entries: Sequence[LogEntry] | None = None) -> list[PendingBatch]:
    """List the predictions that are pending after `entries`, by default the trusted ones, in the order of signing."""
    pending: list[PendingBatch] = []
    for _, record in iter_serving_records(archive, entries):
        if comparison := record.comparison:
            groups = read_matches(archive, comparison).filter("pending").partition_by("batch")
            return [
                *(
                    PendingBatch(
                        comparison.batches[rows["batch"][0]], rows["index"].to_numpy(), rows["expired"].to_numpy()
                    )
                    for rows in groups
                ),
                *pending,
            ]
        pending = [*map(PendingBatch.from_batch, record.batches), *pending]
    return pending


def list_pending_id_refs(archive: Archive) -> set[str]:
    """List the tables that match pending decisions with their rows, which `prune` must keep."""
    pending = list_pending_batches(archive)
    return {archive.objects.resolve_ref(item.batch.ids) for item in pending if item.batch.ids}


def find_censoring_decisions(scores: pl.DataFrame) -> pl.Series:
    """Return the mask of the predictions in `scores` that blocked their row or put it in the control group."""
    if "blocked" not in scores.columns:
        return pl.repeat(False, scores.height, eager=True)
    return (scores["blocked"] | (scores["propensity"] < 1)).fill_null(False)


def read_posted_text(rows: Sequence[Mapping[str, Any]], column: str | None) -> pl.Series:
    """Return `column` of the posted `rows` as ingestion normalizes text, with null where a row lacks it."""
    field = to_field_name(column) if column else None
    texts = create_text_series([row.get(field) for row in rows] if field else [None] * len(rows))
    return texts.to_frame().select(casting.normalize_text(pl.first(), pl.String())).to_series()


def create_text_series(values: Sequence[object]) -> pl.Series:
    """Convert JSON `values` to text. A list or an object becomes JSON."""
    texts = [
        value if value is None or type(value) is str else str(value) if type(value) is int else json.dumps(value)
        for value in values
    ]
    try:
        return pl.Series(texts, dtype=pl.String)
    except UnicodeEncodeError:  # JSON allows unpaired surrogates
        return pl.Series([text and text.encode(errors="replace").decode() for text in texts], dtype=pl.String)


@contextmanager
def translate_payload_errors(store: OnlineStore) -> Iterator[None]:
    """Raise `Unavailable` if a payload of `store` cannot be decoded in the context."""
    try:
        yield
    except (ValueError, LookupError, TypeError):
        raise store.create_error(
            "has an entry that no API wrote. Restore it, or replace it with an empty one."
        ) from None


def trim_online_store(archive: Archive, store: OnlineStore) -> int:
    """Delete the entries of `store` that the committed log of `archive` has made unnecessary, and return their count.

    This depends only on the log and the store, so the next call completes one that was interrupted.
    """
    checkpoint = find_store_checkpoint(archive)
    comparison = next((record.comparison for _, record in iter_serving_records(archive) if record.comparison), None)
    if checkpoint is None:
        return 0
    state = store.read(0, 1).state
    if state.log_id == checkpoint.log_id and state.last_sequence < checkpoint.last_sequence:
        # An older copy of the store was restored. New entries must not get the sequence numbers of signed ones.
        loss = NewEntry("loss", "loss", json.dumps({"day": to_day_number(checkpoint.as_of) + 1}))
        store.append_loss(loss, checkpoint.last_sequence)
    if comparison is None:
        return 0
    kept_sequences = read_deferred_sequences(archive, checkpoint)
    for pending in list_pending_batches(archive):
        if pending.batch.log_id == checkpoint.log_id and len(indices := pending.indices[~pending.is_expired]):
            kept_sequences.update(archive.objects.read_frame(pending.batch.scores)["sequence"].gather(indices))

    last_expired_day = to_day_number(comparison.as_of) - GRACE_DAYS
    deleted: list[int] = []
    unanswered: dict[str, list[Entry]] = {}  # by key, the events and losses that no deleted prediction follows
    for page in store.iter_pages(with_predictions=False):
        if page.state.log_id != checkpoint.log_id:
            return 0
        for entry in page.entries:
            if entry.sequence > checkpoint.last_sequence:
                break
            if entry.kind != "prediction":
                unanswered.setdefault(entry.key, []).append(entry)
            elif entry.sequence not in kept_sequences:
                deleted.append(entry.sequence)
                # A later event with the same key is a correction, which has a prediction of its own.
                deleted += (event.sequence for event in unanswered.pop(entry.key, ()))
    remaining = [entry for entries in unanswered.values() for entry in entries]
    with translate_payload_errors(store):
        payloads = zip(remaining, decode_payloads(remaining), strict=True)
        deleted += (entry.sequence for entry, payload in payloads if payload["day"] <= last_expired_day)
    store.delete(sorted(deleted), archive.log.entries[-1].sequence)
    return len(deleted)
