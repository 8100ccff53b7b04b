"""A replica's view of the online store: the entries that it has applied to its models' history."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple, TypeVar

import polars as pl

from foldproof.archive.online import decode_payloads
from foldproof.data.arrays import to_day_number
from foldproof.exceptions import Refusal
from foldproof.serving.checkpoints import Checkpoint, is_reached
from foldproof.serving.models import ServingModels
from foldproof.sources.tables import Table
from foldproof.storage.online_store import PAGE_SIZE, Entry, LogState, NewEntry, OnlineStore, Page

T = TypeVar("T")
_MAX_PREDICTIONS_PER_KEY = 4


class LogChangedError(Exception):
    """A signal that the log does not continue from what was applied, so that it must be replayed."""


class _DecodedPage(NamedTuple):
    state: LogState
    frame: pl.DataFrame
    events: pl.DataFrame
    tables: list[Table | None]  # the history inputs of `events`, for each model with history


def _prefetch(items: Iterator[T], pool: ThreadPoolExecutor) -> Iterator[T]:
    """Yield `items`, computing the next one in `pool` while the caller works."""
    next_item = pool.submit(next, items, None)
    while (item := next_item.result()) is not None:
        next_item = pool.submit(next, items, None)
        yield item


class LogFollower:
    """The position of `models` in the log of `store`. It is not thread-safe."""

    def __init__(self, store: OnlineStore, models: ServingModels) -> None:
        self.store, self.models = store, models
        self.state = self.replayed_state = LogState("", 0, 0, 0)
        self.lost_day: int | None = None  # the last day number of which the store may have lost rows
        self._sequence, self._key, self._last_day = 0, "", 0
        self._is_invalid = False
        self._predictions: dict[str, tuple[int, ...]] = {}  # the sequence numbers of each key's newest predictions

    @property
    def checkpoint(self) -> Checkpoint:
        """The position of the last applied entry."""
        return Checkpoint(self.state.log_id, self._sequence, self._key, self._last_day)

    def replay(self, checkpoints: Sequence[Checkpoint], as_of: int) -> None:
        """Apply the whole log. If it lacks entries, or does not reach all `checkpoints`, append a loss.

        `as_of` is the day number of the last ingestion. Raises `LogChangedError` if entries are deleted meanwhile.
        """
        unreached = [checkpoint for checkpoint in checkpoints if not is_reached(self.store, checkpoint)]
        self.state = self.replayed_state = self.store.read(0, 1).state
        if not self.state.log_id:
            self.state = self.replayed_state = self.store.append([], self.state.last_sequence).state
        entry_count = 0
        with ThreadPoolExecutor(2) as pool:  # reading, decoding and applying overlap
            for page in _prefetch(map(self._decode_frame, _prefetch(self.store.iter_frames(), pool)), pool):
                if (page.state.log_id, page.state.deleted_count) != (self.state.log_id, self.state.deleted_count):
                    raise LogChangedError
                self.state, entry_count = page.state, entry_count + page.frame.height
                self._apply_page(page)
        self._sequence = self.state.last_sequence

        lost_days = [checkpoint.last_day for checkpoint in unreached if checkpoint.last_day >= as_of]
        if is_incomplete := entry_count != self.state.entry_count:
            lost_days.append(max(as_of + 1, self._last_day, *(checkpoint.last_day for checkpoint in checkpoints)))
        if is_incomplete or max(lost_days, default=0) > (self.lost_day or 0):
            # Skipping the lost sequence numbers keeps an ingestion from taking new entries for those that it signed.
            sequences = [checkpoint.sequence for checkpoint in unreached if checkpoint.log_id == self.state.log_id]
            loss = NewEntry("loss", "loss", json.dumps({"day": max(lost_days)}))
            self.store.append_loss(loss, max(sequences, default=0))
            raise LogChangedError

    def catch_up(self) -> None:
        """Apply the entries that other replicas have appended."""
        while True:
            page = self.store.read(max(0, self._sequence - 1), with_predictions=False)
            self._apply_entries(self._select_new_entries(page))
            if len(page.entries) < PAGE_SIZE:
                return

    def append(self, entries: Sequence[NewEntry], max_entries: int | None = None, *, add_rows: bool = True) -> None:
        """Append `entries`, and apply the log up to them. Unless `add_rows`, the caller must add their rows itself."""
        page = self.store.append(entries, max(0, self._sequence - 1), max_entries)
        self._apply_entries(self._select_new_entries(page), 0 if add_rows else len(entries))

    def invalidate(self) -> None:
        """Make each later call raise `LogChangedError`, because the history lacks rows that the log holds."""
        self._is_invalid = True

    def count_predictions(self, key: str) -> int:
        """Return the number of indexed predictions with `key`."""
        return len(self._predictions.get(key, ()))

    def read_predictions(self, key: str) -> list[dict[str, Any]]:
        """Return the payloads of the newest predictions with `key` that the store still holds, oldest first."""
        return decode_payloads(
            entry
            for sequence in self._predictions.get(key, ())
            for entry in self.store.read(sequence - 1, 1).entries
            if (entry.sequence, entry.key) == (sequence, key)
        )

    def _select_new_entries(self, page: Page) -> list[Entry]:
        """Return the entries of `page` after the position, or raise `LogChangedError` if any is missing or replaced."""
        state, entries = page
        if entries and entries[0].sequence == self._sequence:
            if entries[0].key != self._key:
                raise LogChangedError
            entries = entries[1:]
        end = entries[-1].sequence if entries else self._sequence
        is_consecutive = end == self._sequence + len(entries)
        is_complete = end == state.last_sequence or len(page.entries) == PAGE_SIZE
        is_same_log = state.log_id == self.state.log_id and not state.has_lost_entries
        if self._is_invalid or not (is_same_log and is_consecutive and is_complete):
            raise LogChangedError
        self.state = state
        return entries

    def _decode_frame(self, page: tuple[LogState, pl.DataFrame]) -> _DecodedPage:
        state, frame = page
        events = frame.filter(kind="event")
        tables = [history.decode_stored_payloads(events["payload"]) for history in self.models.histories]
        return _DecodedPage(state, frame, events, tables)

    def _apply_page(self, page: _DecodedPage) -> None:
        """Apply the entries of `page`, by column where that gives the result of `_apply_entries`."""
        _, frame, events, tables = page
        if frame.is_empty():
            return
        predictions, applied_kinds = frame.filter(kind="prediction"), []
        sequences = dict(zip(predictions["key"].to_list(), zip(predictions["sequence"].to_list()), strict=True))
        if len(sequences) == predictions.height and self._predictions.keys().isdisjoint(sequences):
            self._predictions.update(sequences)
            applied_kinds.append("prediction")
        batches = []
        with suppress(Refusal):
            pairs = zip(self.models.histories, tables, strict=True)
            batches = [history.parse_table(table) for history, table in pairs if table]
        if events.height and len(batches) == len(tables):
            for history, batch in zip(self.models.histories, batches, strict=True):
                history.state.add_posted_rows(batch._replace(store_keys=events["key"].to_list()))
            self._record_day(events["payload"].str.extract(r'^\{"day":(-?\d+)').cast(pl.Int64).to_numpy().max())
            applied_kinds.append("event")
        self._apply_entries(list(map(Entry._make, frame.filter(~pl.col("kind").is_in(applied_kinds)).rows())))
        self._sequence, self._key = frame["sequence"][-1], frame["key"][-1]

    def _record_day(self, day: int) -> None:
        # No ingestion would ever cover the loss of a row from the far future.
        self._last_day = max(self._last_day, min(int(day), to_day_number(date.today()) + 1))

    def _apply_entries(self, entries: Sequence[Entry], skipped_count: int = 0) -> None:
        """Apply `entries`, but do not add the last `skipped_count` of their rows to the history."""
        if not entries:
            return
        events, predictions = [], self._predictions
        for entry in entries:
            if entry.kind == "event":
                events.append(entry)
            elif entry.kind == "prediction":
                previous = predictions.get(entry.key, ())
                predictions[entry.key] = (*previous[1 - _MAX_PREDICTIONS_PER_KEY :], entry.sequence)
            else:
                self.lost_day = max(self.lost_day or 0, json.loads(entry.payload)["day"])
        if events:
            payloads = decode_payloads(events)
            if rows := [payload["row"] for payload in payloads[: len(events) - skipped_count]]:
                for history in self.models.histories:
                    history.add_stored_rows(rows, [event.key for event in events[: len(rows)]])
            self._record_day(max(payload["day"] for payload in payloads))
        self._sequence, self._key = entries[-1].sequence, entries[-1].key
