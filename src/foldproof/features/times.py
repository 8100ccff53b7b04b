"""Row times for history features: in milliseconds, rounded down to the training resolution, and as UTC instants."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from foldproof.data.cache import PartitionCache
from foldproof.features.fixed_point import Integers
from foldproof.features.spec import DAY, FeatureSpec
from foldproof.schemas.base import Window
from foldproof.schemas.partitions import DailyRows
from foldproof.schemas.protocol import TimeRules
from foldproof.sources.time_zones import OFFSET, find_offsets
from foldproof.sources.times import AVAILABLE_TIME, TIME_DTYPE


class Times(NamedTuple):
    """Each row's time and available time. Local times give the calendar, and UTC instants the order."""

    local: Integers
    utc: Integers
    available_local: Integers
    available_utc: Integers

    @classmethod
    def unpack(cls, times: Integers, extra_times: Integers) -> "Times":
        """Build from the local `times` and `extra_times`, whose rows are the other fields unless redundant."""
        if len(extra_times) > 1:
            return cls(times, *extra_times)
        utc = extra_times[0] if len(extra_times) else times
        return cls(times, utc, times, utc)


def learn_resolution(
    days: Sequence[DailyRows], training: Window, partition_cache: PartitionCache, rules: TimeRules | None
) -> int | None:
    """Return the coarsest of `rules.resolutions` of which nearly all times in the `training` window are multiples."""
    if rules is None:
        return None
    times = _convert_to_milliseconds(
        partition_cache.read_row_index([day for day in days if day.day in training])["time"]
    )
    sample = times[:: 1 + len(times) // rules.resolution_sample_size]
    max_exceptions = rules.finer_time_fraction * len(sample)
    return max((step for step in rules.resolutions if np.count_nonzero(sample % step) < max_exceptions), default=1)


def convert_times(spec: FeatureSpec, rows: pl.DataFrame) -> tuple[Integers, Integers]:
    """Return the result of `pack_times` for the `time` and any `TIME_DETAILS` of `rows`."""

    def read_columns(name: str) -> Integers:
        times, offsets = (
            rows[name],
            rows.get_column(f"{name}_offset", default=pl.Series(dtype=OFFSET).clear(len(rows))),
        )
        pair = np.zeros((2, rows.height), np.int64)
        pair[0] = _convert_to_milliseconds(times)
        if spec.uses_offsets:
            if offsets.null_count() > times.null_count():  # A day that format 2 archived has none.
                offsets = offsets.fill_null(find_offsets(times, spec.timezone, is_utc=False))
            pair[1] = offsets.fill_null(0).to_numpy() * 1_000
        return pair

    times = available_times = read_columns("time")
    if spec.has_available_time and AVAILABLE_TIME in rows.columns:
        available_times = np.where(rows[AVAILABLE_TIME].is_null().to_numpy(), times, read_columns(AVAILABLE_TIME))
    return pack_times(spec, times, available_times)


def pack_times(spec: FeatureSpec, times: Integers, available_times: Integers) -> tuple[Integers, Integers]:
    """Return the arguments of `Times.unpack`. Both inputs have two rows: local times and UTC offsets."""
    local = times[0] - times[0] % (spec.resolution or 1)
    utc = local - times[1] if spec.uses_offsets else local
    if not spec.has_available_time:
        return local, utc[None][: count_extra_times(spec)]
    # A row that comes after every window has passed it is never seen, so a later time need not be represented.
    available_local = np.minimum(available_times[0], local + (spec.input_day_count + 2) * DAY)
    available_utc = available_local - available_times[1] if spec.uses_offsets else available_local
    return local, np.array([utc, np.maximum(available_local, local), np.maximum(available_utc, utc)])


def count_extra_times(spec: FeatureSpec) -> int:
    """Return the number of rows of `extra_times` under `spec`."""
    return len(Times._fields) - 1 if spec.has_available_time else int(spec.uses_offsets)


def repack_times(
    old: FeatureSpec, new: FeatureSpec, times: Integers, extra_times: Integers
) -> tuple[Integers, Integers]:
    """Convert `times` and `extra_times`, packed for the specification `old`, to the specification `new`."""
    unpacked, columns = Times.unpack(times, extra_times), []
    for name, local, utc in (("time", *unpacked[:2]), (AVAILABLE_TIME, *unpacked[2:])):
        columns.append(pl.Series(name, local * 1_000).cast(TIME_DTYPE))
        if old.uses_offsets:
            columns.append(pl.Series(f"{name}_offset", (local - utc) // 1_000, OFFSET))
    return convert_times(new, pl.DataFrame(columns))


def _convert_to_milliseconds(times: pl.Series) -> Integers:
    return np.asarray(times.to_physical().fill_null(0).to_numpy() // 1_000)
