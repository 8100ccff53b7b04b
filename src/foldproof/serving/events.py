"""In-memory buffers of posted and archived events."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import Floats, Mask
from foldproof.features.aggregations import NO_KEY
from foldproof.features.events import KEY_SEPARATOR, Events
from foldproof.features.fixed_point import Integers
from foldproof.features.indexes import EventIndex
from foldproof.features.spec import DAY, HOUR
from foldproof.features.times import Times

_MAX_SCANNED_ROWS = 1_024  # buffered rows beyond this number are indexed by key
_MAX_BROADCAST_QUERIES = 16
_MAX_INDEXED_QUERIES = 256  # for more query rows, a scan of the buffer is faster


class EventBatch(NamedTuple):
    """Rows whose history features are requested. The last axis of each array is the row."""

    times: Integers
    codes: Integers  # shape (keys, rows)
    amounts: Floats
    ids: Sequence[str | None]
    extra_times: Integers  # see `Times.unpack`
    store_keys: Sequence[str] = ()  # each row's key in the online store, if it comes from there


class KeyCodes:
    """A mapping from the values of one history key to integer codes."""

    def __init__(self, code_counter: Iterator[int], missing_key_words: Iterable[str]) -> None:
        self._missing_key_words = frozenset(missing_key_words)
        self._codes: dict[str, int] = defaultdict(code_counter.__next__)
        self._padded: dict[str, int | None] = {}  # None where two values have the same digits

    def encode_value(self, value: str | None) -> int:
        """Return the code of `value`, assigning one if it is new, or `NO_KEY` if it is missing."""
        if value is None:
            return NO_KEY
        if value not in self._codes:
            if not self._missing_key_words.isdisjoint(value.lower().split(KEY_SEPARATOR)):
                return NO_KEY
            # A reader that parsed the key as a number has dropped its leading zeros.
            if (padded := self._padded.get(value)) is not None:
                return padded
        return self._codes[value]

    def encode_series(self, values: pl.Series, archived: bool = False) -> Integers:
        """Return the code of each of `values`. If they are `archived`, also index them without leading zeros."""
        distinct = values.unique().drop_nulls()
        if archived:
            codes = [self._codes[value] for value in distinct]
            for value in distinct.filter(distinct.str.contains(r"^0\d+$")):
                code, digits = self._codes[value], value.lstrip("0") or "0"
                self._padded[digits] = code if self._padded.get(digits, code) == code else None
        else:
            codes = list(map(self.encode_value, distinct))
        indices = values.cast(pl.Enum(distinct)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        return np.array([*codes, NO_KEY], np.int64).take(indices)

    def decode(self, codes: Integers) -> pl.Series:
        """Return the key value of each of `codes`, or null for an unknown code."""
        by_code = dict(zip(self._codes.values(), self._codes, strict=True))
        return pl.Series(list(map(by_code.get, codes.tolist())), dtype=pl.String)


class EventBuffer:
    """A growable buffer of the posted rows that the archive does not hold."""

    def __init__(self, key_count: int, amount_count: int, extra_time_count: int) -> None:
        # Times, key codes and extra times, with spare capacity.
        self._integers = np.empty((1 + key_count + extra_time_count, 0), np.int64)
        self._codes, self._extra_times = slice(1, 1 + key_count), slice(1 + key_count, None)
        self._amounts = np.empty((amount_count, 0))
        self._indices: dict[Hashable, int] = {}  # by identity, in the order of the rows
        self._overwritten: list[tuple[list[int], Integers, Floats]] = []  # indices and their previous contents
        self._saved_counts: list[int] = []  # the row count at the start of each open transaction
        # The indices of the first `_indexed_count` rows by key code. An overwritten row also stays under its old codes.
        self._rows_by_code: dict[int, array[int]] = defaultdict(partial(array, "q"))
        self._indexed_count = 0

    def __len__(self) -> int:
        return len(self._indices)

    def add(self, rows: EventBatch, row_indices: list[int]) -> EventBatch:
        """Insert or update the `rows` at `row_indices`.

        A repeated id overwrites its stored row. A row without an id is identified by its content and any store key,
        and other duplicates count as often as they occur in one call. Returns `rows` with each time capped at the one
        stored for its id, so that an id which occurs twice in `rows` is not part of its own history.
        """
        duplicate_counts: Counter[bytes] = Counter()
        indices, known_indices = [], self._indices
        previous_count, integers = len(self), np.concatenate([rows.times[None], rows.codes, rows.extra_times])
        for row in row_indices:
            identity: Hashable = rows.ids[row]
            if identity is None:
                content = integers[: self._codes.stop + 1, row].tobytes() + rows.amounts[:, row].tobytes()
                duplicate_counts[content] += 1
                identity = content, rows.store_keys[row] if rows.store_keys else duplicate_counts[content]
            indices.append(known_indices.setdefault(identity, len(known_indices)))
        latest = dict(zip(indices, row_indices, strict=True))
        if len(self) > self._integers.shape[1]:
            padding = ((0, 0), (0, len(self)))
            self._integers, self._amounts = np.pad(self._integers, padding), np.pad(self._amounts, padding)
        if corrected := [index for index in latest if index < previous_count]:
            self._overwritten.append((corrected, self._integers[:, corrected], self._amounts[:, corrected]))
            for index in corrected:
                if index < self._indexed_count:
                    for code in set(rows.codes[:, latest[index]].tolist()) - set(self._integers[self._codes, index]):
                        self._rows_by_code[code].append(index)
        targets, sources = (np.fromiter(part, np.intp, len(latest)) for part in (latest, latest.values()))
        self._integers[:, targets], self._amounts[:, targets] = integers[:, sources], rows.amounts[:, sources]
        if len(latest) == len(row_indices):
            return rows
        integers[:, row_indices] = np.minimum(integers[:, row_indices], self._integers[:, indices])
        return rows._replace(times=integers[0], extra_times=integers[self._extra_times])

    def to_batch(self) -> EventBatch:
        """Return all buffered rows."""
        integers = self._integers[:, : len(self)]
        ids = [identity if isinstance(identity, str) else None for identity in self._indices]
        return EventBatch(
            integers[0], integers[self._codes], self._amounts[:, : len(self)], ids, integers[self._extra_times]
        )

    @contextmanager
    def open_transaction(self, is_temporary: bool) -> Iterator[None]:
        """Undo the changes made inside the context if it raises, or if it `is_temporary`. Contexts may be nested."""
        row_count, update_count, is_committed = len(self), len(self._overwritten), False
        self._saved_counts.append(row_count)
        try:
            yield
            is_committed = not is_temporary
        finally:
            self._saved_counts.pop()
            if not is_committed:
                while len(self._overwritten) > update_count:
                    indices, integers, amounts = self._overwritten.pop()
                    self._integers[:, indices], self._amounts[:, indices] = integers, amounts
                while len(self) > row_count:
                    self._indices.popitem()
            if not self._saved_counts:
                self._overwritten.clear()

    def index_keys(self) -> None:
        """Index the committed rows by key code, unless so few are new that a scan is cheap."""
        committed_count = self._saved_counts[0] if self._saved_counts else len(self)
        if committed_count - self._indexed_count > _MAX_SCANNED_ROWS:
            # An overwritten row that is rolled back must be found under its previous codes.
            previous = [(indices, integers) for indices, integers, _ in self._overwritten]
            new = range(self._indexed_count, committed_count), self._integers[:, self._indexed_count : committed_count]
            for indices, integers in (*previous, new):
                for codes in integers[self._codes]:
                    for index, code in zip(indices, codes.tolist(), strict=True):
                        self._rows_by_code[code].append(index)
            self._indexed_count = committed_count

    def _find_rows(self, codes: Integers) -> tuple[Integers, Integers]:
        """Return the key index and the row index of each buffered key code that is among `codes`."""
        if len(self) <= _MAX_SCANNED_ROWS or codes.shape[1] > _MAX_INDEXED_QUERIES:
            rows = np.arange(len(self))
        else:
            self.index_keys()
            listed = [self._rows_by_code.get(code, ()) for code in set(codes.ravel().tolist()) - {NO_KEY}]
            indexed = np.unique(np.concatenate([[], *listed]).astype(np.int64))
            rows = np.append(indexed[indexed < self._indexed_count], np.arange(self._indexed_count, len(self)))
        by_key = self._integers[self._codes].take(rows, axis=1)
        if codes.shape[1] <= _MAX_BROADCAST_QUERIES:
            matches = (by_key == codes.T[:, :, None]).any(axis=0)
        else:
            matches = np.isin(by_key, codes)
        keys, positions = matches.nonzero()
        return keys, rows[positions]

    def build_index(self, queries: EventBatch) -> EventIndex | None:
        """Index the buffered rows that share any key with `queries`, or return None if none precedes a query."""
        keys, rows = self._find_rows(queries.codes)
        times, by_key = self._integers[0], self._integers[self._codes]
        times, extra_times = times[rows], self._integers[self._extra_times, rows]
        if (
            Times.unpack(times, extra_times).utc < Times.unpack(queries.times, queries.extra_times).utc.max(initial=0)
        ).any():
            return EventIndex(by_key[keys, rows], times, self._amounts[:, rows], extra_times)
        return None


class ArchivedRows:
    """A lookup of archived rows by time and keys."""

    def __init__(self, events: Events, codes: Integers) -> None:
        """Index `events`. `codes` has shape (keys, rows)."""
        self._times, self._extra_times, self._codes = events.times, events.extra_times, codes

    def contains(self, rows: EventBatch) -> Mask:
        """Return a mask of the `rows` whose time and keys are archived. This needs no id."""
        hashes = _hash_events(rows.times, rows.extra_times, rows.codes)
        return np.asarray(self._hashes.searchsorted(hashes, "right") > self._hashes.searchsorted(hashes))

    @cached_property
    def latest_start(self) -> int:
        """An upper bound on the time of day of a day's first row, estimated from the archived days."""
        times = pl.DataFrame({"day": self._times // DAY, "time": self._times % DAY})
        starts = times.group_by("day").min()["time"].to_numpy()
        return int(starts.max() + np.ptp(starts)) + HOUR if len(starts) else DAY

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        return np.sort(_hash_events(self._times, self._extra_times, self._codes))


def _hash_events(times: Integers, extra_times: Integers, codes: Integers) -> NDArray[np.uint64]:
    return pl.DataFrame([Times.unpack(times, extra_times).utc, *codes], orient="col").hash_rows().to_numpy()


class IdMatch(NamedTuple):
    """The result of looking up posted rows in the archive by id."""

    rows: EventBatch  # an archived row has its archived time
    is_archived: Mask
    is_unidentified: Mask  # the row or the archive has no id
    distant_count: int  # rows whose id is archived with a time that differs by a day or more


class ArchivedIds:
    """A lookup of archived rows by id."""

    def __init__(self, ids: pl.Series, events: Events, codes: Integers) -> None:
        """Index `ids`, which is aligned with `events` and `codes`, or empty if the archive has no ids."""
        hashes = _hash_ids(ids.to_list())
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]
        self._times, self._amounts, self._codes = events.times, events.amounts, codes
        self._extra_times = events.extra_times

    def match_rows(self, rows: EventBatch) -> IdMatch:
        """Find the `rows` that the archive holds.

        Such a row gets its archived time: with a later one it would be in its own history. An id with a time a day or
        more away and with other keys or amounts belongs to another row, as where each file numbers its own rows.
        """
        is_archived = np.zeros(len(rows.times), np.bool_)
        is_unidentified = np.array([row_id is None for row_id in rows.ids], np.bool_)
        if not len(self._hashes) or is_unidentified.all():
            return IdMatch(rows, is_archived, ~is_archived, 0)
        hashes = _hash_ids(rows.ids)
        ranks = np.minimum(self._hashes.searchsorted(hashes), len(self._hashes) - 1)
        posted = np.flatnonzero((self._hashes[ranks] == hashes) & ~is_unidentified)
        if not len(posted):
            return IdMatch(rows, is_archived, is_unidentified, 0)

        archived = self._order[ranks[posted]]
        is_near = np.abs(rows.times[posted] - self._times[archived]) < DAY
        same_keys = (rows.codes[:, posted] == self._codes[:, archived]).all(axis=0)
        same_amounts = np.isclose(rows.amounts[:, posted], self._amounts[:, archived], equal_nan=True).all(axis=0)
        is_same_row = is_near | (same_keys & same_amounts)
        is_archived[posted] = is_same_row
        times, extra_times = rows.times.copy(), rows.extra_times.copy()
        extra_times[:, posted[is_same_row]] = self._extra_times[:, archived[is_same_row]]
        times[posted[is_same_row]] = self._times[archived[is_same_row]]
        return IdMatch(
            rows._replace(times=times, extra_times=extra_times), is_archived, is_unidentified, int((~is_near).sum())
        )


def _hash_ids(ids: Sequence[str | None]) -> NDArray[np.int64]:
    """Hash `ids` without their leading zeros, which a reader drops if it parses them as numbers."""
    # For one row, a call to polars would cost more than the rest of the lookup.
    return np.fromiter((hash(row_id and row_id.lstrip("0")) for row_id in ids), np.int64, len(ids))
