"""Vectorized UTC offsets. Each comes from `load_zone`, never from the time zone rules that polars bundles."""

from bisect import bisect_left
from datetime import datetime, timedelta
from functools import lru_cache

import numpy as np
import polars as pl

from foldproof.config.types import load_zone

OFFSET = pl.Int32()  # seconds by which local time is ahead of UTC

_EPOCH = datetime(1970, 1, 1)
_DAY_SECONDS = 86_400
# The day numbers that `datetime` can represent in every zone.
_MIN_DAY, _MAX_DAY = (datetime.min - _EPOCH).days + 2, (datetime.max - _EPOCH).days - 2


def find_offsets(times: pl.Series, timezone: str, *, is_utc: bool) -> pl.Series:
    """Return the UTC offset of `timezone` at each of the naive `times`, which are local unless `is_utc`.

    A local time that a transition repeats or skips gets the offset from before that transition.
    """
    seconds = times.dt.epoch("s").clip(_MIN_DAY * _DAY_SECONDS, _MAX_DAY * _DAY_SECONDS)
    starts, offsets = [np.iinfo(np.int64).min], [0]
    for day in (seconds // _DAY_SECONDS).unique().drop_nulls().sort():
        for start, offset in _find_day_offsets(day, timezone, is_utc):
            if offset != offsets[-1]:
                starts.append(start)
                offsets.append(offset)
    indices = np.searchsorted(starts, seconds.fill_null(0).to_numpy(), side="right") - 1
    return pl.Series(times.name, np.array(offsets, np.int32)[indices]).set(times.is_null(), None)


def get_offset(time: datetime, timezone: str, *, is_utc: bool) -> timedelta:
    """Return what `find_offsets` gives for the single naive `time`."""
    zone = load_zone(timezone)
    aware = time.replace(tzinfo=zone, fold=0)
    return (zone.fromutc(aware) if is_utc else aware).utcoffset() or timedelta()


def convert_to_utc(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with its zoned columns in UTC. Polars would make Python datetimes of them by its own rules."""
    if not any(isinstance(dtype, pl.Datetime) and dtype.time_zone for dtype in frame.dtypes):
        return frame
    return frame.with_columns(pl.selectors.datetime(time_zone="*").dt.convert_time_zone("UTC"))


@lru_cache(maxsize=50_000)
def _find_day_offsets(day: int, timezone: str, is_utc: bool) -> list[tuple[int, int]]:
    """Return the first second and the value of each offset on the day number `day`. It has at most one transition."""

    def get_offset_seconds(second: int) -> int:
        return int(get_offset(_EPOCH + timedelta(seconds=second), timezone, is_utc=is_utc).total_seconds())

    seconds = range(day * _DAY_SECONDS, (day + 1) * _DAY_SECONDS)
    first, last = get_offset_seconds(seconds[0]), get_offset_seconds(seconds[-1])
    if first == last:
        return [(seconds[0], first)]
    transition = bisect_left(seconds, True, key=lambda second: get_offset_seconds(second) == last)
    return [(seconds[0], first), (seconds[transition], last)]
