"""Indexes of events and labels by key and time, which answer window queries."""

from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foldproof.data.arrays import Floats, Mask
from foldproof.data.labels import MAX_DAY_NUMBER, LabelIntervals
from foldproof.features.fixed_point import Integers, compute_cumulative_sums, from_fixed_point, to_fixed_point
from foldproof.features.spec import DAY, FeatureSpec
from foldproof.features.times import Times

MIN_TIME = -(2**62)
_MIN_NARROWED_QUERIES = 1_000
_SLOTS_PER_KEY = 2**21


class WindowAggregates(NamedTuple):
    """The counts and sums of rows in windows. The axes are amount (where it applies), window and query row."""

    rows: Integers
    value_counts: Integers  # of the rows where the amount is not missing
    digits: list[Integers]  # the fixed-point sum of the amount
    mature_rows: Integers  # the row counts of the label windows
    latest: Integers  # the time of the latest earlier row, or MIN_TIME

    def merge(self, other: "WindowAggregates") -> "WindowAggregates":
        """Combine these aggregates with `other`, which covers a disjoint set of rows."""
        digits = [
            np.add(digit, other_digit) for digit, other_digit in zip_longest(self.digits, other.digits, fillvalue=0)
        ]
        latest = np.maximum(self.latest, other.latest)
        rows, value_counts = self.rows + other.rows, self.value_counts + other.value_counts
        return WindowAggregates(rows, value_counts, digits, self.mature_rows + other.mature_rows, latest)

    def compute_means(self) -> Floats:
        """Return the mean of each amount in each window."""
        return from_fixed_point(self.digits) / self.value_counts


class Query(NamedTuple):
    """The windows of a batch of query rows.

    `edges[0]` is the exclusive end of all windows, and each further row of `edges` is the start of one window.
    `label_edges` has the same structure.
    """

    codes: Integers
    edges: Integers  # UTC
    label_edges: Integers  # local
    window_lengths: Integers  # the distance of each row of `edges` from the query time
    label_window_lengths: Integers  # the distance of each row of `label_edges` from the start of the query day


class _SortedRows:
    """Rows sorted by key code and time."""

    def __init__(self, codes: Integers, times: Integers) -> None:
        first, last = (int(times.min()), int(times.max())) if len(times) else (0, 0)
        self._origin, self._span = first, last - first + 2
        sort_keys = self.compute_sort_keys(codes, times)
        self.order = np.argsort(sort_keys)
        self._sort_keys = sort_keys[self.order]

    def compute_sort_keys(self, codes: Integers, times: Integers) -> Integers:
        """Combine `codes` and `times` into integers that sort by code and then by time."""
        return codes * self._span + np.minimum(np.maximum(times - self._origin, 0), self._span - 1)

    def count_before(self, codes: Integers, times: Integers) -> Integers:
        """Return how many rows have a lower code, or the same code and an earlier time."""
        return search_sorted(self._sort_keys, self.compute_sort_keys(codes, times))


class _RunningTotals(_SortedRows):
    """Sorted rows with the running totals of their amounts."""

    def __init__(self, codes: Integers, times: Integers, amounts: Floats) -> None:
        super().__init__(codes, times)
        amounts = amounts.take(self.order, axis=1)
        # The counts of values, then each digit of their sums.
        self.totals = [compute_cumulative_sums(values) for values in (~np.isnan(amounts), *to_fixed_point(amounts))]


class EventIndex(_RunningTotals):
    """Events sorted by key and UTC instant.

    A row's rank is its 1-based index in that order. Rank 0 is a sentinel that belongs to no key.
    """

    def __init__(self, codes: Integers, times: Integers, amounts: Floats, extra_times: Integers) -> None:
        """Index the rows. `codes` number the key's values from 0, with -1 for none. `amounts` is (amount, row)."""
        all_times = Times.unpack(times, extra_times)
        super().__init__(codes, all_times.utc, amounts)
        self.codes = np.append(-2, codes[self.order])
        self.times = self.local_times = np.append(MIN_TIME, all_times.utc[self.order])
        self.available_days: NDArray[np.int32] | None = None  # in the order of the input, if any row came late
        self._by_local_time: _SortedRows | None = None
        self._late_rows: _LateRows | None = None
        if len(extra_times):
            self.local_times = np.append(MIN_TIME, times[self.order])
            if (all_times.available_utc > all_times.utc).any():
                self.available_days = (all_times.available_local // DAY).astype(np.int32)
                self._late_rows = _LateRows(self, codes, all_times, amounts)
            else:
                self._by_local_time = _SortedRows(self.codes[1:], self.local_times[1:])

    def aggregate_windows(self, query: Query) -> WindowAggregates:
        """Aggregate the rows that lie in the windows of `query` and were available at the query time."""
        codes, edges, label_edges, *_ = query
        if self._late_rows:
            ranks, label_ranks, totals, latest_ranks = self._late_rows.look_up(query)
        else:
            if self._by_local_time is None:
                ranks = self.count_before(codes, np.concatenate([edges, label_edges]))
                ranks, label_ranks = ranks[: len(edges)], ranks[len(edges) :]
            else:
                ranks, label_ranks = (
                    self.count_before(codes, edges),
                    self._by_local_time.count_before(codes, label_edges),
                )
            totals, latest_ranks = [cumulative.take(ranks, axis=1) for cumulative in self.totals], ranks[0]
        value_counts, *digits = (at_edges[:, :1] - at_edges[:, 1:] for at_edges in totals)
        mature_rows = label_ranks[0] - label_ranks[1:]
        return WindowAggregates(
            ranks[0] - ranks[1:], value_counts, digits, mature_rows, self.get_times(latest_ranks, codes)
        )

    def get_times(self, ranks: Integers, codes: Integers) -> Integers:
        """Return the UTC time of the row at each of `ranks`, or `MIN_TIME` if its key is not the one in `codes`."""
        return np.where(self.codes[ranks] == codes, self.times[ranks], MIN_TIME)


class _LateRows:
    """The lookups of an `EventIndex` in which some rows became available after their time.

    A row has passed the edge that lies `window_length` before a query once it is available and older than
    `window_length`, that is, once max(time, available time - `window_length`) lies before the edge. So each edge has
    its own sort order, and a window is still the difference between two cumulative sums.
    """

    def __init__(self, event_index: EventIndex, codes: Integers, times: Times, amounts: Floats) -> None:
        self._codes, self._times, self._amounts = codes, times, amounts
        self._by_window_length = {0: _RunningTotals(codes, times.available_utc, amounts)}
        self._by_label_window_length: dict[int, _SortedRows] = {}
        ranks = np.empty_like(event_index.order)
        ranks[event_index.order] = np.arange(1, len(ranks) + 1)
        self._latest_ranks = np.append(0, np.maximum.accumulate(ranks[self._by_window_length[0].order]))

    def look_up(self, query: Query) -> tuple[Integers, Integers, list[Integers], Integers]:
        """Return the row counts at `edges` and at `label_edges`, the totals at `edges`, and the latest rows' ranks."""
        by_edge = list(map(self._sort_for_edge, query.window_lengths.ravel().tolist()))
        by_label_edge = list(map(self._sort_for_label_edge, query.label_window_lengths.ravel().tolist()))
        counts, label_counts = (
            np.array([rows.count_before(query.codes, edge) for rows, edge in zip(orders, edges, strict=True)])
            for orders, edges in ((by_edge, query.edges), (by_label_edge, query.label_edges))
        )
        totals = [
            np.stack(
                [cumulative.take(count, axis=1) for cumulative, count in zip(per_edge, counts, strict=True)], axis=1
            )
            for per_edge in zip(*(rows.totals for rows in by_edge), strict=True)
        ]
        return counts, label_counts, totals, self._latest_ranks[counts[0]]

    def _sort_for_edge(self, window_length: int) -> _RunningTotals:
        if window_length not in self._by_window_length:
            times = np.maximum(self._times.utc, self._times.available_utc - window_length)
            self._by_window_length[window_length] = _RunningTotals(self._codes, times, self._amounts)
        return self._by_window_length[window_length]

    def _sort_for_label_edge(self, window_length: int) -> _SortedRows:
        if window_length not in self._by_label_window_length:
            times = np.maximum(self._times.local, self._times.available_local - window_length)
            self._by_label_window_length[window_length] = _SortedRows(self._codes, times)
        return self._by_label_window_length[window_length]


def search_sorted(ordered: Integers, queries: Integers) -> Integers:
    """Return `ordered.searchsorted(queries)`. Many queries are searched in their own subrange, which is faster."""
    if queries.size < _MIN_NARROWED_QUERIES:
        return ordered.searchsorted(queries)
    start, end = ordered.searchsorted([queries.min(), queries.max()])
    return np.asarray(start + ordered[start:end].searchsorted(queries))


class LabelAggregates(NamedTuple):
    """The aggregates of a key's known labels, for each query row."""

    positives: Integers  # shape (label window count, query count)
    censored: Integers | int  # likewise, or 0 if no row is censored
    last_positive: Integers  # a time, or MIN_TIME
    last_negative: Integers
    positive_streak: Integers  # the known positives since the last known negative


class _SlotRows(NamedTuple):
    """Rows repeated for each slot in which their label is valid, sorted by slot."""

    ranks: Integers
    codes: Integers
    days: Integers
    starts: Integers  # the index of each slot's first row
    slots: Integers  # the distinct slots, and a final sentinel that is greater than all

    def count_by_slot(self, mask: Mask) -> Integers:
        """Count the rows of each slot where `mask` is true. The sentinel's count is 0."""
        return np.append(np.add.reduceat(mask, self.starts, dtype=np.int64), 0)


class LabelIndex:
    """The labels of each key that were known at the start of each day.

    A slot is a pair of a key and a day. Positives and negatives that are later reversed are rare, so each is listed in
    every slot in which it is valid. Permanent negatives are many and only the latest matters, so a cumulative maximum
    suffices.
    """

    def __init__(self, spec: FeatureSpec, event_index: EventIndex, intervals: LabelIntervals, first_day: int) -> None:
        """Index the label `intervals` for queries on the day number `first_day` and later."""
        self._spec, self._event_index, self._first_day = spec, event_index, first_day
        if event_index.available_days is not None:
            intervals = intervals._replace(
                since=np.maximum(intervals.since, event_index.available_days[intervals.rows] + 1)
            )
        rank_of_row = np.empty_like(event_index.order)
        rank_of_row[event_index.order] = np.arange(1, len(rank_of_row) + 1)
        self._censored: tuple[Integers, Integers] | None = None  # the slots, and their counts in each label window
        if intervals.censored.any():
            censored = self._expand_to_slots(intervals.filter(intervals.censored), rank_of_row)
            self._censored = censored.slots, np.array(self._count_in_windows(censored))
            intervals = intervals.filter(~intervals.censored)

        permanent = ~intervals.positive & (intervals.until == MAX_DAY_NUMBER)
        negative_since = np.full(len(event_index.order), MAX_DAY_NUMBER)
        negative_since[intervals.rows[permanent]] = intervals.since[permanent]
        slots = _compute_slots(event_index.codes[1:], negative_since[event_index.order])
        by_slot = np.argsort(slots, kind="stable")
        self._negative_slots = slots[by_slot]
        # A row that is never negative comes after every slot of its key that can be queried.
        self._latest_negative = np.append(0, np.maximum.accumulate(by_slot + 1))

        reversed_negatives = self._expand_to_slots(intervals.filter(~intervals.positive & ~permanent), rank_of_row)
        self._reversed_slots = reversed_negatives.slots
        self._latest_reversed = np.append(np.maximum.reduceat(reversed_negatives.ranks, reversed_negatives.starts), 0)

        positives = self._expand_to_slots(intervals.filter(intervals.positive), rank_of_row)
        self._positive_slots, self._positive_aggregates = positives.slots, self._aggregate_positives(positives)

    def aggregate_labels(self, codes: Integers, days: Integers) -> LabelAggregates:
        """Aggregate the labels of each key in `codes` that were known at the start of its day in `days`."""
        slots = _compute_slots(codes, days)
        aggregates = self._positive_aggregates.take(_find_slot_indices(self._positive_slots, slots), axis=1)
        censored: Integers | int = 0
        if self._censored:
            censored_slots, counts = self._censored
            censored = counts.take(_find_slot_indices(censored_slots, slots), axis=1)
        last_negative = self._find_last_negative(codes, days)
        return LabelAggregates(aggregates[:-2], censored, aggregates[-2], last_negative, aggregates[-1])

    def _find_last_negative(self, codes: Integers, days: Integers) -> Integers:
        """Return the time of each key's latest known negative within the lookback, or `MIN_TIME`."""
        slots = _compute_slots(codes, days)
        permanent = self._latest_negative[search_sorted(self._negative_slots, slots + 1)]
        ranks = np.maximum(permanent, self._latest_reversed[_find_slot_indices(self._reversed_slots, slots)])
        times = self._event_index.get_times(ranks, codes)
        return np.where(
            self._event_index.local_times[ranks] >= (days - self._spec.lookback_days) * DAY, times, MIN_TIME
        )

    def _expand_to_slots(self, intervals: LabelIntervals, rank_of_row: Integers) -> _SlotRows:
        """List the row of each of `intervals` once for every day on which it is valid and within the lookback."""
        ranks = rank_of_row[intervals.rows]
        since = np.maximum(intervals.since, self._first_day)
        until = np.minimum(intervals.until, self._event_index.local_times[ranks] // DAY + self._spec.lookback_days + 1)
        lengths = np.maximum(until - since, 0)
        days = np.arange(lengths.sum()) + np.repeat(since + lengths - lengths.cumsum(), lengths)
        ranks = np.repeat(ranks, lengths)
        codes = self._event_index.codes[ranks]
        slots = _compute_slots(codes, days)
        by_slot = np.argsort(slots)
        slots = slots[by_slot]
        starts = np.flatnonzero(np.diff(slots, prepend=MIN_TIME))
        return _SlotRows(ranks[by_slot], codes[by_slot], days[by_slot], starts, np.append(slots[starts], -MIN_TIME))

    def _aggregate_positives(self, positives: _SlotRows) -> Integers:
        """Return the window counts, latest time and streak of the positives, with one column for each slot.

        A last column serves every slot without positives.
        """
        times = self._event_index.times[positives.ranks]
        latest = np.append(np.maximum.reduceat(times, positives.starts), MIN_TIME)
        streak = positives.count_by_slot(times > self._find_last_negative(positives.codes, positives.days))
        return np.array([*self._count_in_windows(positives), latest, streak])

    def _count_in_windows(self, rows: _SlotRows) -> list[Integers]:
        """Count the `rows` of each slot in each label window."""
        days_mature = rows.days - self._event_index.local_times[rows.ranks] // DAY - self._spec.delay
        return [rows.count_by_slot((days_mature > 0) & (days_mature <= days)) for days in self._spec.label_days]


def _compute_slots(codes: Integers, days: NDArray[np.integer]) -> Integers:
    return codes * _SLOTS_PER_KEY + days


def _find_slot_indices(listed_slots: Integers, slots: Integers) -> Integers:
    """Return the index of each of `slots` in `listed_slots`, or -1 if it is absent."""
    indices = search_sorted(listed_slots, slots)
    return np.where(listed_slots[indices] == slots, indices, -1)
