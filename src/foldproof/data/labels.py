"""The label entries of a daily partition, each with the time it became known, and the labels as of a date."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import Floats, Indices, Labels, Mask, to_day_number
from foldproof.schemas.base import compute_key, compute_sha256
from foldproof.schemas.partitions import Classes
from foldproof.sources.times import TIME_DTYPE

# `step` is an entry's position minus that of the previous entry; this delta encoding compresses well.
ENTRIES_SCHEMA = pl.Schema({"step": pl.UInt32(), "label": pl.String(), "label_time": TIME_DTYPE})
DECISIONS_SCHEMA = pl.Schema({"position": pl.UInt32(), "blocked": pl.Boolean(), "propensity": pl.Float64()})
NO_ENTRY = "(no entry)"  # the label of a row that has no entry in the label source, if that means negative
UNKNOWN = -1  # the class of a row without a label, or whose label is in neither binary class
_NO_TIME = -(2**31)
MAX_DAY_NUMBER = 2**20 - 1  # a day number after every date


class RowDecisions(NamedTuple):
    """The decision about each row of a daily partition."""

    blocked: Mask
    propensities: Floats  # the probability of being allowed; 0 for a blocked row that no control group represents

    @property
    def control(self) -> Mask:
        """The mask of the control group: the rows that were allowed at random."""
        return np.asarray(~self.blocked & (self.propensities < 1))


@dataclass(frozen=True)
class LabelSnapshot:
    """The label of each row of a daily partition as of one date. A row may have none."""

    day: date
    names: list[str]
    codes: NDArray[np.int32]  # indices into `names`, or UNKNOWN
    times: NDArray[np.int32]  # the day number on which each became known, or _NO_TIME
    censored: Mask  # the blocked rows without a label

    @property
    def known(self) -> Mask:
        """The mask of the rows that have a label."""
        return np.asarray(self.codes != UNKNOWN)

    def encode_classes(self, classes: Classes) -> Labels:
        """Return each row's class code under `classes`, or `UNKNOWN`."""
        # In a multiclass problem a new label can appear. It is in none of the model's minority classes.
        other = 0 if classes.is_multiclass else UNKNOWN
        by_code = [classes.codes.get(name.lower(), other) for name in self.names]
        return np.array([*by_code, UNKNOWN], np.int16)[self.codes]

    def to_series(self) -> pl.Series:
        """Return each row's label as text, or null."""
        return pl.Series("label", [*self.names, None], pl.String).gather(self.codes)

    def get_availability_days(self, delay: int) -> NDArray[np.int32]:
        """Return the day number on which each label became known; without a label time, `delay` days later."""
        return np.where(self.times == _NO_TIME, np.int32(to_day_number(self.day) + delay), self.times)

    def count_labels(self) -> Counter[str]:
        """Return the row count of each label that occurs."""
        counts = np.bincount(self.codes[self.known], minlength=len(self.names)).tolist()
        return Counter({name: count for name, count in zip(self.names, counts, strict=True) if count})


class LabelIntervals(NamedTuple):
    """Label validity intervals: the days on which a row's class was known, or on which it was censored.

    A label is valid from the day after it became known.
    """

    rows: Indices
    since: NDArray[np.int32]  # day numbers
    until: NDArray[np.int32]  # the first day on which it no longer counts, or MAX_DAY_NUMBER
    positive: Mask
    censored: Mask  # such an interval is neither positive nor negative

    def filter(self, mask: Mask) -> "LabelIntervals":
        """Return the intervals where `mask` is true."""
        return LabelIntervals._make(values[mask] for values in self)

    def repeat_rows(self, count: int) -> "LabelIntervals":
        """Return the intervals for an array in which each row is repeated `count` times."""
        rows = (self.rows[:, None] * count + np.arange(count)).ravel()
        return LabelIntervals._make(values.repeat(count) for values in self)._replace(rows=rows)

    @classmethod
    def concat(cls, parts: Iterable["LabelIntervals"]) -> "LabelIntervals":
        """Concatenate `parts`, of which there may be none."""
        no_days, no_mask = np.empty(0, np.int32), np.empty(0, np.bool_)
        empty = cls(np.empty(0, np.intp), no_days, no_days, no_mask, no_mask)
        return cls._make(map(np.concatenate, zip(empty, *parts, strict=True)))


@dataclass(frozen=True, eq=False)
class DailyLabels:
    """The label entries of a daily partition, sorted by row and time. Compact enough to cache for every day."""

    day: date
    row_count: int
    names: list[str]
    positions: NDArray[np.uint32]
    codes: NDArray[np.signedinteger]  # UNKNOWN for an unresolved entry
    times: NDArray[np.int32] | None  # None if no entry has one
    negative_after: int | None  # see `DailyPartition`
    first_cutoffs: NDArray[np.int32] | None = None  # the day number before which each row counts as unlabeled
    decision_entries: pl.DataFrame | None = None  # in `DECISIONS_SCHEMA`

    @classmethod
    def from_entries(
        cls, day: date, row_count: int, entries: pl.DataFrame, negative_after: int | None
    ) -> "DailyLabels":
        """Build the labels of `day` from `entries`, in the schema that `delta_decode_positions` returns."""
        names, codes = _factorize_labels(entries["label"])
        times = None
        if entries["label_time"].null_count() < entries.height:
            dates = entries["label_time"].to_numpy().astype("datetime64[D]")
            times = np.where(np.isnat(dates), _NO_TIME, dates.astype(np.int64)).astype(np.int32)
        compact_codes = codes.astype(np.min_scalar_type(-len(names) - 1))
        return cls(day, row_count, names, entries["position"].to_numpy(), compact_codes, times, negative_after)

    def add_decisions(self, entries: pl.DataFrame, overrides_labels: bool) -> "DailyLabels":
        """Return a copy with the decision `entries`, and without the blocked rows' labels if `overrides_labels`."""
        labels = replace(self, decision_entries=entries)
        if not overrides_labels:
            return labels
        kept = ~labels.get_decisions().blocked[self.positions]
        times = None if self.times is None else self.times[kept]
        return replace(labels, positions=self.positions[kept], codes=self.codes[kept], times=times)

    def get_decisions(self) -> RowDecisions:
        """Return the decision about each row. A row without one was allowed, with a propensity of 1."""
        decisions = RowDecisions(np.zeros(self.row_count, np.bool_), np.ones(self.row_count))
        if (entries := self.decision_entries) is not None:
            positions = entries["position"].to_numpy()
            decisions.blocked[positions] = entries["blocked"].to_numpy()
            decisions.propensities[positions] = entries["propensity"].to_numpy()
        return decisions

    @cached_property
    def _blocked_positions(self) -> Indices:
        if self.decision_entries is None:
            return np.empty(0, np.intp)
        return np.flatnonzero(self.get_decisions().blocked)

    def get_snapshot(self, cutoff: date | None) -> LabelSnapshot:
        """Return each row's label at the end of `cutoff`, or with all entries if `cutoff` is None.

        Of a row's entries, the latest that was known by then wins. A blocked row without one is censored.
        """
        cutoff_number = np.iinfo(np.int32).max if cutoff is None else to_day_number(cutoff)
        names = list(self.names)
        codes, times = np.full(self.row_count, UNKNOWN, np.int32), np.full(self.row_count, _NO_TIME, np.int32)
        if (
            self.negative_after is not None
            and (negative_day := to_day_number(self.day) + self.negative_after) <= cutoff_number
        ):
            codes[:], times[:] = len(names), negative_day
            codes[self._blocked_positions], times[self._blocked_positions] = UNKNOWN, _NO_TIME
            names.append(NO_ENTRY)

        entries = np.arange(len(self.codes)) if self.times is None else np.flatnonzero(self.times <= cutoff_number)
        positions = self.positions[entries]
        latest = np.ones(len(positions), np.bool_)
        latest[:-1] = positions[1:] != positions[:-1]
        entries, positions = entries[latest], positions[latest]
        codes[positions] = self.codes[entries]
        if self.times is not None:
            times[positions] = self.times[entries]
        censored = np.zeros(self.row_count, np.bool_)
        censored[self._blocked_positions] = codes[self._blocked_positions] == UNKNOWN
        if self.first_cutoffs is not None:
            is_unavailable = self.first_cutoffs > cutoff_number
            codes[is_unavailable], censored[is_unavailable] = UNKNOWN, False
        return LabelSnapshot(self.day, names, codes, times, censored)

    def compute_intervals(self, classes: Classes, delay: int) -> LabelIntervals:
        """Return the validity intervals, which equal `get_snapshot` at every cutoff.

        A label without a label time is assumed to become known after `delay` days.
        """
        day, rows = to_day_number(self.day), self.positions.astype(np.intp)
        times = np.full(len(rows), _NO_TIME, np.int32) if self.times is None else self.times
        entries = LabelSnapshot(self.day, self.names, self.codes.astype(np.int32), times, np.zeros(len(rows), np.bool_))
        y, since = entries.encode_classes(classes), np.maximum(entries.get_availability_days(delay), day) + 1
        superseded = np.diff(rows, append=self.row_count) == 0
        until = np.where(superseded, np.roll(since, -1), MAX_DAY_NUMBER)

        is_blocked = np.zeros(self.row_count, np.bool_)
        is_blocked[self._blocked_positions] = True

        # Before its first entry, a blocked row is censored, and another may be negative.
        initial = self._blocked_positions if self.negative_after is None else np.arange(self.row_count)
        if len(initial):
            first_entry = np.full(self.row_count, MAX_DAY_NUMBER, np.int32)
            np.minimum.at(first_entry, rows, since)
            maturity = day + (delay if self.negative_after is None else self.negative_after)
            rows = np.append(rows, initial)
            y = np.append(y, np.where(is_blocked[initial], UNKNOWN, 0).astype(y.dtype))
            since = np.append(since, np.full(len(initial), maturity + 1, np.int32))
            until = np.append(until, first_entry[initial])
        censored = (y == UNKNOWN) & is_blocked[rows]
        return LabelIntervals(rows, since, until, y > 0, censored).filter(((y != UNKNOWN) | censored) & (since < until))

    def is_complete_by(self, day: date) -> bool:
        """Return whether every entry has a label time on or before `day`."""
        if self.times is None:
            return not len(self.codes)
        return bool(((self.times != _NO_TIME) & (self.times <= to_day_number(day))).all())

    @cached_property
    def digest(self) -> str:
        """The digest of the entries, `negative_after`, the rows' availability and the decisions."""
        arrays = [
            self.positions,
            self.codes,
            *(array for array in (self.times, self.first_cutoffs) if array is not None),
            *(() if self.decision_entries is None else self.get_decisions()),
        ]
        return compute_key(self.names, self.negative_after, [compute_sha256(array.tobytes()) for array in arrays])


def _factorize_labels(labels: pl.Series) -> tuple[list[str], NDArray[np.integer]]:
    """Return the sorted distinct `labels` and each label's index among them.

    Uses Arrow, whose per-call overhead is low on small partitions.
    """
    encoded = labels.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()).dictionary_encode("encode")
    distinct = encoded.dictionary.to_pylist()
    names = sorted(name for name in distinct if name is not None)
    code_by_name = {name: code for code, name in enumerate(names)}
    codes = np.array([code_by_name.get(name, UNKNOWN) for name in distinct], np.int32)
    # Arrow's own `to_numpy` would load pandas.
    return names, codes[np.asarray(np.from_dlpack(encoded.indices), np.intp)]


def delta_encode_positions(entries: pl.DataFrame) -> pl.DataFrame:
    """Convert `entries`, sorted by `position`, to the stored `ENTRIES_SCHEMA`."""
    positions = entries["position"].to_numpy()
    steps = pl.Series("step", np.ediff1d(positions, to_begin=positions[:1]), pl.UInt32)
    return pl.DataFrame([steps, entries["label"], entries["label_time"]])


def delta_decode_positions(stored: pl.DataFrame) -> pl.DataFrame:
    """Convert `stored` entries back to the columns `position`, `label` and `label_time`."""
    return pl.DataFrame([stored["step"].cum_sum().alias("position"), stored["label"], stored["label_time"]])
