"""Online feature state: the archived daily partitions, extended by the rows that were posted since."""

import itertools
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta

import numpy as np
import polars as pl

from foldproof.archive.online import GRACE_DAYS
from foldproof.archive.reader import Archive, explain_corruption
from foldproof.data.arrays import Mask, Matrix, to_day_number
from foldproof.data.cache import SHARD_CACHE_BYTES, PartitionCache
from foldproof.data.encoding import RawMatrix
from foldproof.exceptions import Finding, create_refusal, format_count, format_list
from foldproof.features.aggregations import (
    NO_KEY,
    FeatureBuilder,
    KeyAggregator,
    compute_calendar_features,
    read_events,
)
from foldproof.features.indexes import EventIndex
from foldproof.features.spec import DAY, HOUR
from foldproof.features.times import count_extra_times, repack_times
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import DailyRows
from foldproof.serving.archived_history import find_archived_history
from foldproof.serving.events import ArchivedIds, ArchivedRows, EventBatch, EventBuffer, IdMatch, KeyCodes

# Rows arrive before the run that ingests yesterday's labels has finished, and a run may fail.
_MAX_LABEL_LAG_DAYS = 2
HISTORY_CHECK = "history"


class OnlineFeatureState:
    """The events and labels from which the history features of new rows are computed."""

    def __init__(self, archive: Archive, model: Manifest) -> None:
        self._partition_cache = PartitionCache(archive.objects, SHARD_CACHE_BYTES)
        self.archived = archived = find_archived_history(archive, model)
        self.spec = spec = archived.spec
        self._last_archived = to_day_number((archived.unlabeled_days or archived.days)[-1].day)
        self._first_times: dict[int, int] = {}  # the time of the first posted row, by day number
        self._quarantined = sorted(map(to_day_number, archived.quarantined_days))
        self.unreadable_count = 0  # posted rows whose history inputs this model lacks or cannot read
        self._partial_days = [day for day in (*archived.days, *archived.unlabeled_days) if day.unavailable]
        # No two keys share a code, so one event index holds them all, and a row needs one query.
        code_counter = itertools.count()
        self.codes = [KeyCodes(code_counter, self.spec.missing_key_words) for _ in spec.settings.by]
        self._event_buffer = EventBuffer(len(self.codes), len(spec.settings.of), count_extra_times(self.spec))
        self._lock = threading.RLock()
        self._load(self._last_archived + 1)

    @contextmanager
    def open_transaction(self, is_temporary: bool = False) -> Iterator[None]:
        """Lock the state, and discard the rows added inside the context if it raises, or if it `is_temporary`."""
        with self._lock, self._event_buffer.open_transaction(is_temporary):
            first_times, is_committed = dict(self._first_times), False
            try:
                yield
                is_committed = not is_temporary
            finally:
                if not is_committed:
                    self._first_times = first_times

    def add_posted_rows(self, rows: EventBatch) -> None:
        """Add the `rows` that the archive lacks, if their days are retained."""
        retained_days = list(filter(self.retains_day, _list_days(rows)))
        if retained_days:
            with self.open_transaction():
                self._load_from(retained_days[0])
                self._add_rows(self._archived_ids.match_rows(rows), np.isin(rows.times // DAY, retained_days))
            self._event_buffer.index_keys()

    def retains_day(self, day: int) -> bool:
        """Return whether posted rows of the day number `day` stay in the history.

        Those of a quarantined day do not, since the offline features lack that day.
        """
        return day > to_day_number(self.archived.as_of) - GRACE_DAYS and day not in self._quarantined

    def list_staleness_errors(self, days: Sequence[int]) -> list[str]:
        """List the reasons why the history is too old for rows of the ascending day numbers `days`."""
        return [*self._find_missing_days(days), *self.find_missing_labels(days)]

    def require_fresh(self, rows: EventBatch) -> None:
        """Raise the `Refusal` that `compute_features` would raise if the history is too old for `rows`."""
        # Only a row that is refused at its posted time needs the lookup of its archived time.
        if self.list_staleness_errors(_list_days(rows)):
            with self.open_transaction(is_temporary=True):
                self.compute_features(rows, allow_stale=False)

    def compute_features(self, rows: EventBatch, allow_stale: bool) -> tuple[Matrix, list[Finding]]:
        """Return the history features of `rows` followed by their inputs, and any warnings.

        Rows that the archive lacks are added to the state. Stale history raises `Refusal`, unless `allow_stale`.
        """
        while True:
            match = self._archived_ids.match_rows(rows)
            distinct_days = _list_days(match.rows)
            if (errors := self.list_staleness_errors(distinct_days)) and not allow_stale:
                hint = "To score anyway, pass --allow-unusual (allow_unusual=True)."
                raise create_refusal(HISTORY_CHECK, f"{errors[0]} {hint}")
            # The days that this loads may hold more of the ids.
            if not (distinct_days and self._load_from(distinct_days[0])):
                break
        rows = self._add_rows(match, True)
        key_count, posted_index = len(self.codes), self._event_buffer.build_index(rows)
        times, extra_times = rows.times.repeat(key_count), rows.extra_times.repeat(key_count, 1)
        by_key = self._aggregator.compute_features(
            rows.codes.T.ravel(), times, rows.amounts.repeat(key_count, 1), extra_times, posted_index
        )
        parts: list[RawMatrix] = [
            compute_calendar_features(rows.times),
            by_key.reshape(len(rows.times), key_count * by_key.shape[1]),
        ]
        warnings = errors or [*self.find_missing_labels(distinct_days, 0), *self._find_partial_days(distinct_days)]
        warnings += self._describe_unavailable_rows(distinct_days)
        warnings += self._describe_quarantined_days(distinct_days)
        if self.unreadable_count:
            warnings.append(
                f"The history lacks {format_count(self.unreadable_count, 'posted row')} whose time, keys or amounts "
                "this version cannot read. The ingestion of their days adds them."
            )
        if match.distant_count:
            warnings.append(
                f"The archive holds the id of {format_count(match.distant_count, 'row')} with a time that differs "
                "by a day or more. With the same keys and amounts such a row is scored at its archived time, and "
                "otherwise as a new row. Give each new row its own id."
            )
        parts += [np.where(rows.codes == NO_KEY, np.nan, rows.codes).T, rows.amounts.T]
        return np.concatenate(parts, axis=1, dtype=np.float32), [
            Finding(HISTORY_CHECK, (), message) for message in warnings
        ]

    def inherit_state(self, previous: "OnlineFeatureState") -> None:
        """Copy the posted rows that the archive still lacks from `previous`, if it has the same keys and amounts."""
        settings, previous_settings = self.spec.settings, previous.spec.settings
        if (settings.by, settings.of) != (previous_settings.by, previous_settings.of):
            return
        rows = previous._event_buffer.to_batch()
        keys = zip(self.codes, previous.codes, rows.codes, strict=True)
        codes = np.array([new.encode_series(old.decode(old_codes)) for new, old, old_codes in keys])
        times, extra_times = repack_times(previous.spec, self.spec, rows.times, rows.extra_times)
        self.add_posted_rows(rows._replace(codes=codes, times=times, extra_times=extra_times))

    def _add_rows(self, match: IdMatch, is_selected: Mask | bool) -> EventBatch:
        """Buffer the selected rows of `match` that the archive lacks, and return all rows as they are to be scored."""
        rows, is_archived = match.rows, match.is_archived
        if (undecided := match.is_unidentified & (rows.times // DAY <= self._last_archived)).any():
            is_archived = is_archived | (undecided & self._archived_rows.contains(rows))
        indices = np.flatnonzero(is_selected & ~is_archived)
        times = np.sort(rows.times[indices])
        while len(times):
            day = (first_time := int(times[0])) // DAY
            self._first_times[day] = min(first_time, self._first_times.get(day, first_time))
            times = times[times.searchsorted((day + 1) * DAY) :]
        return self._event_buffer.add(rows, indices.tolist())

    def _load_from(self, first_day: int) -> bool:
        """Load what rows from `first_day` onward need unless it is loaded, and return whether it was not."""
        if is_missing := first_day < self._first_day:
            self._load(first_day)
        return is_missing

    def _load(self, first_day: int) -> None:
        """Load the archived events and labels that rows from `first_day` onward need."""
        archived, since = self.archived, first_day - self.spec.input_day_count
        days = [day for day in archived.days if to_day_number(day.day) >= since]
        with explain_corruption(archived.version):
            intervals = FeatureBuilder(
                self.spec, days, self._partition_cache, archived.classes
            ).compute_label_intervals(days)
            events = read_events(self.spec, [*days, *archived.unlabeled_days], self._partition_cache)
            ids = self._read_ids([*days, *archived.unlabeled_days] if archived.has_ids else [])
        key_count = len(self.codes)
        codes = [
            codes.encode_series(values, archived=True) for codes, values in zip(self.codes, events.keys, strict=True)
        ]
        times, extra_times = events.times.repeat(key_count), events.extra_times.repeat(key_count, 1)
        event_index = EventIndex(np.stack(codes, 1).ravel(), times, events.amounts.repeat(key_count, 1), extra_times)
        stacked_codes = np.stack(codes)
        self._archived_rows = ArchivedRows(events, stacked_codes)
        self._archived_ids = ArchivedIds(ids, events, stacked_codes)
        key_intervals = intervals.repeat_rows(key_count)
        self._first_day, self._aggregator = first_day, KeyAggregator(self.spec, event_index, key_intervals, first_day)

    def _read_ids(self, days: Sequence[DailyRows]) -> pl.Series:
        # The newest days come first, since they are still in the cache.
        ids = [self._partition_cache.read_frame(day.values, day.row_count)["id"] for day in reversed(days)]
        return pl.concat([pl.Series("id", dtype=pl.String), *reversed(ids)])

    def _find_missing_days(self, days: Sequence[int]) -> list[str]:
        """Return an error message for each of `days` whose history is unavailable."""
        errors = []
        if days and days[0] <= self._last_archived:
            first_archived = self.archived.first_day
            if self.spec.first_day < first_archived > to_date(days[0] - self.spec.lookback_days):
                errors.append(
                    f"Rows of {to_date(days[0])} need history from before {first_archived}, which is not available."
                )
        known_days = sorted({self._last_archived, *self._first_times, *self._quarantined, *days})
        for previous_day, day in itertools.pairwise(known_days):
            is_needed = day > self._last_archived and any(0 <= later - day <= self.spec.lookback_days for later in days)
            if is_needed and day - previous_day - 1 > self.archived.max_gap_days:
                errors.append(
                    f"The history is too old for rows of {to_date(day)}: "
                    f"it has no rows after {to_date(previous_day)}. "
                    "Run `foldproof ingest`, or post the rows in between first."
                )
        return errors

    def _find_partial_days(self, days: Sequence[int]) -> Iterator[str]:
        """Yield a warning for each new day whose first posted row is later than the archived days suggest."""
        for day in days[bisect_right(days, self._last_archived) :]:
            start = self._first_times.get(day, day * DAY) - day * DAY
            if start > self._archived_rows.latest_start:
                yield (
                    f"No row of {to_date(day)} before {start // HOUR:02}:00 was posted, so the history lacks any "
                    "earlier rows of that day. Post each day's rows from its start."
                )

    def _describe_unavailable_rows(self, days: Sequence[int]) -> Iterator[str]:
        """Yield a warning for each day before `days` that the archive holds only in part, unless it was posted."""
        for day in self._partial_days:
            number = to_day_number(day.day)
            if day.is_incomplete and days and number < days[-1] and number not in self._first_times:
                yield (
                    f"The history lacks {format_count(day.unavailable, 'row')} of {day.day} whose `available_time` "
                    "lies after the last run's as-of. Post those rows too."
                )

    def _describe_quarantined_days(self, days: Sequence[int]) -> Iterator[str]:
        """Yield a warning if the history of `days` reaches a quarantined day."""
        if days and (
            affected := [day for day in self._quarantined if days[0] - self.spec.lookback_days <= day <= days[-1]]
        ):
            yield (
                f"The delivery of {format_list(str(to_date(day)) for day in affected)} is quarantined, so the history "
                "lacks its rows. A corrected delivery lifts the quarantine."
            )

    def find_missing_labels(self, days: Sequence[int], max_lag_days: int = _MAX_LABEL_LAG_DAYS) -> list[str]:
        """Return a message if the labels lag the last of `days` by more than `max_lag_days` plus the usual gap."""
        as_of = self.archived.as_of
        if not days or days[-1] - to_day_number(as_of) - 1 <= max_lag_days + self.archived.max_gap_days:
            return []
        return [
            f"For rows of {to_date(days[-1])}, the history lacks the labels that came after {as_of}. "
            "Run `foldproof ingest`."
        ]


def _list_days(rows: EventBatch) -> list[int]:
    """Return the distinct day numbers of `rows`, ascending."""
    return sorted(set((rows.times // DAY).tolist()))


def to_date(day: int) -> date:
    """Return the date of the day number `day`."""
    return date(1970, 1, 1) + timedelta(day)
