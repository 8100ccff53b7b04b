"""Every UTC offset comes from the `tzdata` package, whatever the format of the time."""

from datetime import UTC, datetime, timedelta
from importlib.resources import files
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from foldproof.config.sections import ParsingOptions
from foldproof.sklearn import WalkForward
from foldproof.sources.tables import Table
from foldproof.sources.time_zones import find_offsets
from foldproof.sources.times import read_zoned_times

# Rules that changed lately, a transition at midnight, one of half an hour, and a skipped day.
TIMEZONES = ["America/Vancouver", "America/Havana", "Australia/Lord_Howe", "Pacific/Apia"]


def read_zone(name):
    with files("tzdata").joinpath("zoneinfo", name).open("rb") as file:
        return ZoneInfo.from_file(file)


def read_column(values, timezone):
    table = Table.from_frame("rows", ["time"], pl.DataFrame({"time": values}))
    return read_zoned_times(table, "x:time", ParsingOptions(timezone=timezone), None, "time").rows()


@pytest.mark.parametrize("timezone", TIMEZONES)
@pytest.mark.parametrize("year", [2011, 2026])
def test_offsets_match_tzdata(timezone, year):
    zone = read_zone(timezone)
    times = pl.datetime_range(datetime(year, 1, 1), datetime(year + 1, 1, 1), "30m", eager=True)
    utc_time_offsets = [time.replace(tzinfo=UTC).astimezone(zone).utcoffset().total_seconds() for time in times]
    local_time_offsets = [time.replace(tzinfo=zone).utcoffset().total_seconds() for time in times]
    assert find_offsets(times, timezone, is_utc=True).to_list() == utc_time_offsets
    assert find_offsets(times, timezone, is_utc=False).to_list() == local_time_offsets


TIME_FORMATS = {
    "UTC text": lambda instant: [instant.strftime("%Y-%m-%d %H:%M:%S UTC")],
    "text with offset": lambda instant: [instant.astimezone(ZoneInfo("Asia/Kolkata")).isoformat()],
    "Unix time": lambda instant: [int(instant.timestamp())],
    "UTC datetime": lambda instant: pl.Series([instant]),
    "zoned datetime": lambda instant: pl.Series([instant]).dt.convert_time_zone("America/Vancouver"),
}


@pytest.mark.parametrize("time_format", TIME_FORMATS)
def test_instant_has_one_local_time_in_every_format(time_format):
    instant = datetime(2026, 12, 2, 7, 30, tzinfo=UTC)
    assert read_column(TIME_FORMATS[time_format](instant), "America/Vancouver") == [
        (datetime(2026, 12, 2, 0, 30), -7 * 3_600)
    ]


def test_mixed_formats_keep_their_own_offsets():
    texts = ["2023-10-29 02:30:00", "2023-10-29T02:30:00+01:00", None, "2023-10-29 00:30:00 UTC"]
    local = datetime(2023, 10, 29, 2, 30)
    assert read_column(texts, "Europe/Berlin") == [(local, 7_200), (local, 3_600), (None, None), (local, 7_200)]


@pytest.mark.parametrize("to_pandas", [False, True])
def test_walk_forward_splits_days_by_tzdata(to_pandas):
    # 23:30 on the first of December, and 00:30 on the second.
    instants = pl.Series([datetime(2026, 12, 2, hour, 30, tzinfo=UTC) for hour in (6, 7)])
    rows = instants.dt.convert_time_zone("America/Vancouver").to_frame("time")
    splitter = WalkForward("time", label_delay="0d", train="1d", validation="1d", folds=1)
    [(train, validation)] = splitter.split(rows.to_pandas() if to_pandas else rows)
    assert (train.tolist(), validation.tolist()) == ([0], [1])


def test_offsets_of_first_and_last_representable_days():
    times = pl.Series([datetime.min, datetime.max - timedelta(seconds=1)])
    assert find_offsets(times, "Etc/GMT-14", is_utc=True).to_list() == [14 * 3_600] * 2
