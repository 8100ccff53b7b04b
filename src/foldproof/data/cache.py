"""Reading and caching of archived daily partitions, and storage of their labels."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import polars as pl
from cachetools import LRUCache

from foldproof.data.arrays import list_row_keys
from foldproof.data.availability import add_availability
from foldproof.data.labels import (
    DECISIONS_SCHEMA,
    ENTRIES_SCHEMA,
    NAMED_ENTRIES_SCHEMA,
    DailyLabels,
    delta_decode_positions,
    delta_encode_positions,
)
from foldproof.data.weights import WEIGHT, Weights
from foldproof.exceptions import Damaged, UsageError
from foldproof.schemas.base import compute_sha256
from foldproof.schemas.partitions import HISTORY_PREFIX, DailyDecisions, DailyFeatures, DailyPartition, DailyRows
from foldproof.sources.times import TIME_DETAILS, TIME_DTYPE
from foldproof.storage.objects import ObjectStore

INDEX_SCHEMA = pl.Schema({"time": TIME_DTYPE, "source": pl.UInt32()})
OPTIONAL_INDEX_SCHEMA = pl.Schema({**TIME_DETAILS, WEIGHT: pl.Float64()})
_FORMAT_1_INDEX = pl.Schema({"time": TIME_DTYPE, "label": pl.String(), "label_time": TIME_DTYPE, "source": pl.UInt32()})
DEFAULT_CACHE_BYTES = 2**29
SHARD_CACHE_BYTES = 2**25  # for distributed fits, in which no process may hold a whole window
_BLOCK_VALUES = 4_000_000
_SMALL_DAY_ROWS = 200
_MIN_CACHED_BLOCK_DAYS = 100
D = TypeVar("D", bound=DailyRows)


def iter_day_blocks(days: Iterable[D]) -> Iterator[list[D]]:
    """Group consecutive `days` into blocks that are small enough to load at once."""
    block: list[D] = []
    value_count = 0
    for day in days:
        size = day.value_count
        if block and value_count + size > _BLOCK_VALUES:
            yield block
            block, value_count = [], 0
        block.append(day)
        value_count += size
    if block:
        yield block


class PartitionCache:
    """A reader of archived daily partitions, with an LRU cache that is limited to `max_bytes`."""

    def __init__(self, objects: ObjectStore, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.objects = objects
        self.max_bytes = max_bytes
        self._frames: LRUCache[str, pl.DataFrame] = LRUCache(max_bytes, partial(_estimate_size, max_size=max_bytes))
        self._labels: dict[tuple[object, ...], DailyLabels] = {}
        self._weights: dict[str, Weights] = {}  # by the reference of a day's index
        self._lock = threading.Lock()

    def put_frame(self, ref: str, frame: pl.DataFrame) -> None:
        """Cache `frame` under the object reference `ref`."""
        with self._lock:
            self._frames[ref] = frame

    def put_labels(self, day: DailyPartition, labels: DailyLabels) -> None:
        """Cache the `labels` of `day`, combined with its decisions and the times at which its rows became available."""
        if day.decisions:
            labels = labels.add_decisions(self.read_decision_entries(day), day.decisions.overrides_labels)
        self._labels[_get_labels_key(day)] = add_availability(labels, self.read_index(day), day.max_lag)

    def read_row_index(self, days: Sequence[DailyRows]) -> pl.DataFrame:
        """Return the columns `time`, `source` and `row`, and any of `OPTIONAL_INDEX_SCHEMA` that `days` have."""
        parts = [pl.DataFrame(schema=INDEX_SCHEMA), *map(self.read_index, days)]
        return _concat_frames(parts).with_columns(row=list_row_keys(days))

    def read_index(self, day: DailyRows) -> pl.DataFrame:
        """Return the columns of `INDEX_SCHEMA`, and those of `OPTIONAL_INDEX_SCHEMA` that `day` has."""
        index = self.read_frame(day.index, day.row_count)
        schema = dict(index.schema)
        if schema == dict(_FORMAT_1_INDEX):
            return index[INDEX_SCHEMA.names()]
        required = {name: dtype for name, dtype in schema.items() if OPTIONAL_INDEX_SCHEMA.get(name) != dtype}
        if required != dict(INDEX_SCHEMA):
            raise Damaged(f"{day.index} does not have the columns of a day's index.")
        if day.index not in self._weights:
            self._weights[day.index] = index[WEIGHT].fill_null(1).to_numpy() if WEIGHT in schema else None
        return index

    def read_weights(self, day: DailyRows) -> Weights:
        """Return the value of [data] `weight` for each row of `day`, which stays cached regardless of `max_bytes`.

        An unlabeled row without a value has weight 1. The array is shared, so it must not be modified.
        """
        if day.index not in self._weights:
            self.read_index(day)
        return self._weights.get(day.index)

    def read_rows(self, days: Sequence[DailyRows]) -> pl.DataFrame:
        """Return the index and value columns of `days`. A column that is null on all of `days` is omitted."""
        # Concatenating tiny partitions costs more than caching the result, and a run reads each block many times.
        if len(days) > _MIN_CACHED_BLOCK_DAYS and sum(day.row_count for day in days) < _SMALL_DAY_ROWS * len(days):
            key = " ".join(f"{day.day} {day.row_count} {day.index} {day.values}" for day in days)
            return self._get_or_create(compute_sha256(key.encode()), partial(self._concat_rows, days))
        return self._concat_rows(days)

    def _concat_rows(self, days: Sequence[DailyRows]) -> pl.DataFrame:
        values = [self.read_frame(day.values, day.row_count) for day in days]
        return self.read_row_index(days).hstack(_concat_frames(values)) if values else self.read_row_index(days)

    def read_rows_with_history(self, days: Sequence[DailyPartition]) -> pl.DataFrame:
        """Return the columns of `read_rows` and the stored history features of `days`."""
        feature_frames = [self.read_history(day.history, day) for day in days if day.history]
        return self.read_rows(days).hstack(_concat_frames(feature_frames)) if feature_frames else self.read_rows(days)

    def read_history(self, history: DailyFeatures, day: DailyRows) -> pl.DataFrame:
        """Return the history features of `day`, or raise `Damaged` if the object has other columns."""
        features = self.read_frame(history.features, day.row_count)
        if not all(field.startswith(HISTORY_PREFIX) for field in features.columns):
            raise Damaged(f"{history.features} does not have the columns of history features.")
        return features

    def is_intact(self, day: DailyPartition) -> bool:
        """Return whether the index, values and labels of `day` exist and are not corrupt."""
        try:
            for ref in (day.index, day.values):
                self.read_frame(ref, day.row_count)
            self.read_labels(day)
        except (Damaged, UsageError):
            return False
        return True

    def read_label_entries(self, day: DailyPartition) -> pl.DataFrame:
        """Return the `position`, `label` and `label_time` of each label entry of `day`."""
        if day.entries is None:
            return self.read_frame(day.index, day.row_count).select("label", "label_time").with_row_index("position")
        stored = self.objects.read_frame(day.entries)
        if stored.schema not in (ENTRIES_SCHEMA, NAMED_ENTRIES_SCHEMA):
            raise Damaged(f"{day.entries} does not have the columns of a day's labels.")
        return delta_decode_positions(stored)

    def read_decision_entries(self, day: DailyPartition) -> pl.DataFrame:
        """Return the `position`, `blocked` and `propensity` of each blocked row and control row of `day`."""
        if day.decisions is None:
            return pl.DataFrame(schema=DECISIONS_SCHEMA)
        stored = self.objects.read_frame(day.decisions.entries)
        if stored.schema != DECISIONS_SCHEMA or not (
            stored.drop_nulls().height == stored.height and (stored["position"] < day.row_count).all()
        ):
            raise Damaged(f"{day.decisions.entries} does not have the columns and positions of a day's decisions.")
        return stored

    def read_labels(self, day: DailyPartition) -> DailyLabels:
        """Return the labels of `day`, which stay cached regardless of `max_bytes`."""
        if _get_labels_key(day) not in self._labels:
            self.put_labels(
                day, DailyLabels.from_entries(day.day, day.row_count, self.read_label_entries(day), day.negative_after)
            )
        return self._labels[_get_labels_key(day)]

    def read_frame(self, ref: str, row_count: int) -> pl.DataFrame:
        """Return the frame stored as `ref`, or raise `Damaged` unless it has `row_count` rows."""
        frame = self._get_or_create(ref, partial(self.objects.read_frame, ref))
        if frame.height != row_count:
            raise Damaged(f"{ref} has {frame.height:,} rows, but the manifest says {row_count:,}.")
        return frame

    def _get_or_create(self, key: str, create_frame: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        with self._lock:
            frame = self._frames.get(key)
        if frame is None:
            self.put_frame(key, frame := create_frame())
        return frame


def _get_labels_key(day: DailyPartition) -> tuple[object, ...]:
    """Return the cache key of the labels of `day`. Partitions with equal entries and times share it."""
    return day.day, day.row_count, day.entries, day.index, day.negative_after, day.max_lag, day.decisions


def _estimate_size(frame: pl.DataFrame, max_size: int) -> float:
    """Estimate the bytes of `frame`, capped at `max_size` because the cache rejects larger items."""
    return min(max_size, frame.estimated_size() + 200 * frame.width)


def _concat_frames(parts: list[pl.DataFrame]) -> pl.DataFrame:
    # Large partitions are not copied; thousands of small ones are faster as one contiguous chunk.
    are_small = sum(part.height for part in parts) < 1_000 * len(parts)
    return pl.concat(parts, how="diagonal", rechunk=are_small)


def attach_labels(
    rows: DailyRows, entries: pl.DataFrame, partition_cache: PartitionCache, negative_after: int | None = None
) -> DailyPartition:
    """Store the label `entries` of `rows`, and return the labeled partition.

    `entries` has the columns `position`, `label` and `label_time`, and is sorted by `position` and `label_time`.
    """
    labels = DailyLabels.from_entries(rows.day, rows.row_count, entries, negative_after)
    counts, unlabeled_count = count_labels(labels)
    day = DailyPartition(
        **dict(rows.drop_labels()),
        label_counts=counts,
        unlabeled_count=unlabeled_count,
        entries=partition_cache.objects.add_frame(delta_encode_positions(entries)),
        negative_after=negative_after,
    )
    partition_cache.put_labels(day, labels)
    return day


def attach_decisions(
    day: DailyPartition, decisions: DailyDecisions | None, partition_cache: PartitionCache
) -> DailyPartition:
    """Return `day` with `decisions` in place of its own, and with the label counts that result."""
    if decisions == day.decisions:
        return day
    day = day.copy_with(decisions=decisions)
    counts, unlabeled_count = count_labels(partition_cache.read_labels(day))
    return day.copy_with(label_counts=counts, unlabeled_count=unlabeled_count)


def store_decisions(
    entries: pl.DataFrame, decided_count: int, overrides_labels: bool, objects: ObjectStore
) -> DailyDecisions:
    """Store a day's decision `entries`, which have the columns of `DECISIONS_SCHEMA`, and return their record."""
    listed = entries.filter(pl.col("blocked") | (pl.col("propensity") < 1)).select(DECISIONS_SCHEMA.names())
    blocked_count = int(listed["blocked"].sum())
    return DailyDecisions(
        entries=objects.add_frame(listed.sort("position")),
        decided_count=decided_count,
        blocked_count=blocked_count,
        control_count=listed.height - blocked_count,
        overrides_labels=overrides_labels,
    )


def count_labels(labels: DailyLabels) -> tuple[dict[str, int], int]:
    """Return the row count of each label and the number of unlabeled rows, using all entries."""
    latest = labels.get_snapshot(None)
    return dict(latest.count_labels()), int((~latest.known).sum())
