"""The interface of the online store: an ordered log of the rows that were posted and the predictions that were served.

The store numbers entries consecutively and counts those that are deleted, so a reader can detect lost ones.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import polars as pl

from foldproof.exceptions import Unavailable

EntryKind = Literal["event", "prediction", "loss"]
PAGE_SIZE = 20_000
TIMEOUT_SECONDS = 2
_FRAME_SIZE = 50_000
_ENTRY_SCHEMA = pl.Schema({"sequence": pl.Int64(), "kind": pl.String(), "key": pl.String(), "payload": pl.String()})
_DELETE_BATCH_SIZE = 5_000
_DELETE_PAUSE_SECONDS = 0.02  # lets waiting requests write between two batches


class NewEntry(NamedTuple):
    """An entry to append. `key` and `payload` are ASCII, without tabs or line breaks."""

    kind: EntryKind
    key: str
    payload: str


class Entry(NamedTuple):
    """A stored entry. A row's event and its prediction have the same `key`."""

    sequence: int
    kind: EntryKind
    key: str
    payload: str


class LogState(NamedTuple):
    """The identity and the counters of a log."""

    log_id: str  # random, and empty until the first `append`
    last_sequence: int
    deleted_count: int
    trimmed_by: int  # the sequence number of the last archive entry that led to a deletion
    has_lost_entries: bool = False  # set only by a back end that can count its entries cheaply

    @property
    def entry_count(self) -> int:
        """The number of entries that the log should hold."""
        return self.last_sequence - self.deleted_count


class Page(NamedTuple):
    """Consecutive entries of a log, with its state at the same instant."""

    state: LogState
    entries: list[Entry]


class OnlineStore(ABC):
    """A connection to one model's log, for one thread at a time. Every method may raise `Unavailable`."""

    def __init__(self, name: str) -> None:
        self.name = name  # for messages, so it has no secret

    @abstractmethod
    def read(self, after: int, limit: int = PAGE_SIZE, *, with_predictions: bool = True) -> Page:
        """Read up to `limit` entries after the sequence number `after`.

        Unless `with_predictions`, the payload of each prediction is left empty.
        """

    @abstractmethod
    def read_lines(self, after: int, limit: int) -> tuple[LogState, bytes]:
        """Read like `read` without predictions' payloads, as one line of tab-separated fields for each entry."""

    @abstractmethod
    def append(self, entries: Sequence[NewEntry], after: int, max_entries: int | None = None) -> Page:
        """Append `entries` atomically, creating the log if there is none.

        Returns every entry after `after`, without the payloads of predictions. If the log already holds more than
        `max_entries` entries, it is full and nothing is appended.
        """

    @abstractmethod
    def append_loss(self, entry: NewEntry, min_sequence: int) -> None:
        """Append `entry` after the sequence number `min_sequence` at least, and count all lost entries as deleted."""

    @abstractmethod
    def ensure_secret(self, candidate: str) -> str:
        """Return the secret that draws the control group, storing `candidate` if there is none. No entry holds it."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection."""

    @abstractmethod
    def _delete_batch(self, sequences: Sequence[int], archive_sequence: int) -> None:
        """Delete `sequences` and update the counters, atomically."""

    def delete(self, sequences: Sequence[int], archive_sequence: int) -> None:
        """Delete the entries `sequences`, which the archive's log entry `archive_sequence` made unnecessary."""
        for start in range(0, len(sequences), _DELETE_BATCH_SIZE):
            if start:
                time.sleep(_DELETE_PAUSE_SECONDS)
            self._delete_batch(sequences[start : start + _DELETE_BATCH_SIZE], archive_sequence)

    def iter_pages(self, after: int = 0, *, with_predictions: bool = True) -> Iterator[Page]:
        """Yield at least one page, and continue until the end of the log."""
        while True:
            yield (page := self.read(after, with_predictions=with_predictions))
            if len(page.entries) < PAGE_SIZE:
                return
            after = page.entries[-1].sequence

    def iter_frames(self) -> Iterator[tuple[LogState, pl.DataFrame]]:
        """Yield the whole log like `iter_pages` without predictions' payloads, as frames with the fields of `Entry`.

        This creates no Python object for each entry.
        """
        after = 0
        while True:
            state, lines = self.read_lines(after, _FRAME_SIZE)
            frame = _ENTRY_SCHEMA.to_frame()
            if lines:
                frame = pl.read_csv(lines, has_header=False, separator="\t", quote_char=None, schema=_ENTRY_SCHEMA)
            yield state, (frame := frame.sort("sequence"))
            if frame.height < _FRAME_SIZE:
                return
            after = frame["sequence"][-1]

    def create_error(self, problem: str) -> Unavailable:
        """Create the error of this store for `problem`, a phrase like "is full."."""
        return Unavailable(f"The online store {self.name} {problem}")

    def create_full_error(self) -> Unavailable:
        """Create the error of a log that has reached `max_entries`."""
        return self.create_error(
            "is full: it has reached `max_entries` in [serving]. Run `foldproof ingest`, which trims it, "
            "or raise the limit."
        )
