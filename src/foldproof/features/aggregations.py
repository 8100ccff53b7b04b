"""Computation of history features. Training, `verify` and all scoring paths share it."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import Floats, Matrix, to_day_number
from foldproof.data.cache import PartitionCache, iter_day_blocks
from foldproof.data.labels import LabelIntervals
from foldproof.features.events import Events
from foldproof.features.fixed_point import Integers
from foldproof.features.indexes import MIN_TIME, EventIndex, LabelIndex, Query
from foldproof.features.spec import DAY, HOUR, FeatureSpec
from foldproof.features.times import Times, convert_times
from foldproof.schemas.base import compute_key
from foldproof.schemas.partitions import Classes, DailyPartition, DailyRows
from foldproof.sources.times import TIME_DETAILS
from foldproof.system.processes import parallel_map

NO_KEY = -1
_MAX_UNSORTED_ROWS = 100
_BATCH_ROWS = 16_384  # so that a batch's intermediate arrays fit in the CPU cache
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
_BATCH_VALUES = 20_000_000


def compute_features(spec: FeatureSpec, events: Events, intervals: LabelIntervals, first_row: int) -> Matrix:
    """Compute the history features of `events` from `first_row` on."""
    times, amounts = events.times[first_row:], events.amounts[:, first_row:]
    extra_times = events.extra_times[:, first_row:]
    first_day = int(times.min()) // DAY if len(times) else 0

    def compute_key_features(values: pl.Series) -> Matrix:
        codes = _factorize_keys(values)
        aggregator = KeyAggregator(
            spec, EventIndex(codes, events.times, events.amounts, events.extra_times), intervals, first_day
        )
        return aggregator.compute_features(codes[first_row:], times, amounts, extra_times)

    return np.hstack([compute_calendar_features(times), *parallel_map(compute_key_features, events.keys)])


def _factorize_keys(values: pl.Series) -> Integers:
    distinct = pl.Enum(values.unique().drop_nulls())
    return values.cast(distinct).to_physical().cast(pl.Int64).fill_null(NO_KEY).to_numpy()


def compute_calendar_features(times: Integers) -> Matrix:
    """Return the hour and the weekday of each of the local `times`."""
    return np.array([times % DAY // HOUR, (times // DAY + _EPOCH_WEEKDAY) % 7], np.float32).T


class KeyAggregator:
    """The window aggregations of one key. A query row sees only what was available strictly before its time."""

    def __init__(self, spec: FeatureSpec, event_index: EventIndex, intervals: LabelIntervals, first_day: int) -> None:
        """Index the label `intervals` for queries on the day number `first_day` and later."""
        self._event_index, self._feature_count = event_index, spec.features_per_key
        self._label_index = LabelIndex(spec, self._event_index, intervals, first_day)
        self._start_time = to_day_number(spec.first_day) * DAY
        self._window_lengths = np.array([0, *spec.hours])[:, None] * HOUR
        self._label_window_lengths = (np.array([0, *spec.label_days])[:, None] + spec.delay) * DAY

    def compute_features(
        self,
        codes: Integers,
        times: Integers,
        amounts: Floats,
        extra_times: Integers,
        extra_events: EventIndex | None = None,
    ) -> Matrix:
        """Compute this key's features for the query rows, in the order of `FeatureSpec.features`.

        `extra_events` holds further rows, with the same key codes and without labels.
        """
        if len(codes) <= _MAX_UNSORTED_ROWS:
            return self._compute_batch(codes, times, amounts, extra_times, extra_events)
        # Lookups in index order have better locality, and take a tenth of the time.
        order = np.argsort(self._event_index.compute_sort_keys(codes, times))
        features = np.empty((len(order), self._feature_count), np.float32)
        for part in np.array_split(order, 1 + len(order) // _BATCH_ROWS):
            features[part] = self._compute_batch(
                codes[part], times[part], amounts[:, part], extra_times[:, part], extra_events
            )
        return features

    def _compute_batch(
        self, codes: Integers, times: Integers, amounts: Floats, extra_times: Integers, extra_events: EventIndex | None
    ) -> Matrix:
        days, instants = times // DAY, Times.unpack(times, extra_times).utc
        edges, label_edges = instants - self._window_lengths, days * DAY - self._label_window_lengths
        query = Query(codes, edges, label_edges, self._window_lengths, self._label_window_lengths)
        windows, labels = self._event_index.aggregate_windows(query), self._label_index.aggregate_labels(codes, days)
        if extra_events:
            windows = windows.merge(extra_events.aggregate_windows(query))

        def mask_partial_windows(counts: Integers, starts: Integers) -> Floats:
            """Return `counts`, with NaN for a window that starts before the source: its count would encode time."""
            return np.where(starts >= self._start_time, counts, np.nan)

        def compute_hours_since(event_times: Integers, earliest: Integers | int = MIN_TIME + 1) -> Floats:
            return np.where(event_times >= earliest, (instants - event_times) / HOUR, np.nan)

        with np.errstate(all="ignore"):
            feature_rows: list[NDArray[Any]] = [mask_partial_windows(windows.rows, times - self._window_lengths[1:])]
            for amount, means in zip(amounts, windows.compute_means(), strict=True):
                feature_rows += [means, amount / means, means[:-1] / means[-1]]
            feature_rows += [
                compute_hours_since(windows.latest[None], edges[-1]),
                mask_partial_windows(labels.positives, label_edges[1:]),
            ]
            feature_rows += [labels.positives / (windows.mature_rows - labels.censored)]
            feature_rows += [
                compute_hours_since(np.array([labels.last_positive, labels.last_negative])),
                labels.positive_streak[None],
            ]
            features = np.concatenate(feature_rows, dtype=np.float32, casting="unsafe")
        np.copyto(features, np.nan, where=~np.isfinite(features) | (codes == NO_KEY))
        return features.T


@dataclass(frozen=True, eq=False)
class FeatureBuilder:
    """The builder of history features for a run's `days`, which include the lookback days."""

    spec: FeatureSpec
    days: Sequence[DailyPartition]
    partition_cache: PartitionCache
    classes: Classes

    def compute_keys(self, first: date) -> dict[date, str]:
        """Return the cache key of the features of each day from `first` on.

        A label that became known on that day or later does not affect the key.
        """
        spec, keys = self.spec, {}
        fields = compute_key([column.field for column in spec.features], *spec.missing_key_words)
        if spec.resolution is not None:
            fields = compute_key(fields, spec.resolution, spec.uses_offsets, spec.has_available_time)
        time_digests = {day.day: self._hash_extra_times(day) for day in self.days}
        label_changes = {day.day: self._digest_label_changes(day) for day in self.days}
        for day in self.days:
            if day.day >= first:
                day_number = to_day_number(day.day)
                hasher = hashlib.sha256(
                    f"{fields} {max(to_day_number(spec.first_day), day_number - spec.lookback_days)}".encode()
                )
                for input_day in self._select_with_lookback(day.day, day.day):
                    hasher.update(input_day.digest.encode() + time_digests[input_day.day])
                    hasher.update(
                        b"".join(digest for since, digest in label_changes[input_day.day] if since <= day_number)
                    )
                keys[day.day] = hasher.hexdigest()
        return keys

    def compute_features(self, requested: Sequence[DailyPartition]) -> Iterator[tuple[DailyPartition, pl.DataFrame]]:
        """Yield each of the `requested` partitions with the frame of its history features."""
        fields = [column.field for column in self.spec.features]
        for batch in self._batch_days(requested):
            days = self._select_with_lookback(batch[0].day, batch[-1].day)
            starts = dict(
                zip((day.day for day in days), accumulate((day.row_count for day in days), initial=0), strict=False)
            )
            first_row = starts[batch[0].day]
            features = compute_features(
                self.spec,
                read_events(self.spec, days, self.partition_cache),
                self.compute_label_intervals(days),
                first_row,
            )
            for day in batch:
                start = starts[day.day] - first_row
                columns = features[start : start + day.row_count].T.copy()
                yield day, pl.DataFrame(dict(zip(fields, columns, strict=True)), nan_to_null=True)

    def compute_label_intervals(self, days: Sequence[DailyPartition]) -> LabelIntervals:
        """Return the label validity intervals of `days`, with row indices into their concatenation."""
        intervals, start = [], 0
        for day in days:
            day_intervals = self._get_label_intervals(day)
            intervals.append(day_intervals._replace(rows=day_intervals.rows + start))
            start += day.row_count
        return LabelIntervals.concat(intervals)

    def _select_with_lookback(self, first: date, last: date) -> Sequence[DailyPartition]:
        """Return the partitions from `first` to `last`, preceded by their lookback days."""
        start = bisect_left(self._day_numbers, to_day_number(first) - self.spec.input_day_count)
        return self.days[start : bisect_right(self._day_numbers, to_day_number(last))]

    @cached_property
    def _day_numbers(self) -> list[int]:
        return [to_day_number(day.day) for day in self.days]

    def _batch_days(self, requested: Sequence[DailyPartition]) -> Iterator[list[DailyPartition]]:
        """Group `requested` into batches of days that share their lookback and fit in memory."""
        batch: list[DailyPartition] = []
        value_count = 0
        for day in requested:
            if batch and (value_count > _BATCH_VALUES or (day.day - batch[-1].day).days > self.spec.lookback_days):
                yield batch
                batch, value_count = [], 0
            batch.append(day)
            value_count += day.row_count * len(self.spec.features)
        if batch:
            yield batch

    def _hash_extra_times(self, day: DailyPartition) -> bytes:
        """Return a digest of the offsets and available times that `spec` reads, which `day.digest` omits."""
        if not (self.spec.uses_offsets or self.spec.has_available_time):
            return b""
        _, extra_times = convert_times(self.spec, self.partition_cache.read_index(day))
        return hashlib.sha256(extra_times.astype("<i8").tobytes()).digest()

    def _get_label_intervals(self, day: DailyPartition) -> LabelIntervals:
        return self.partition_cache.read_labels(day).compute_intervals(self.classes, self.spec.delay)

    def _digest_label_changes(self, day: DailyPartition) -> list[tuple[int, bytes]]:
        """Return each day number on which labels of `day` become valid or expire, with a digest of the changes."""
        intervals, label_changes = self._get_label_intervals(day), []
        for changed_on in np.unique(np.append(intervals.since, intervals.until)).tolist():
            started, ended = (
                intervals.filter(intervals.since == changed_on),
                intervals.rows[intervals.until == changed_on],
            )
            parts: tuple[NDArray[Any], ...] = (
                np.array([changed_on, len(ended)]),
                ended,
                started.rows,
                started.positive,
            )
            parts += (started.rows[started.censored],)
            label_changes.append((changed_on, hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()))
        return label_changes


def read_events(spec: FeatureSpec, days: Sequence[DailyRows], partition_cache: PartitionCache) -> Events:
    """Read the events of `days`, keeping only the columns that `spec` needs."""
    inputs = {"time", *TIME_DETAILS, *map(spec.get_stored_field, (*spec.settings.key_columns, *spec.settings.of))}
    parts = [partition_cache.read_row_index([]).select("time")]
    for block in iter_day_blocks(days):
        rows = partition_cache.read_rows(block)
        parts.append(rows[[field for field in rows.columns if field in inputs]])
    return Events.from_frame(spec, pl.concat(parts, how="diagonal", rechunk=True))
