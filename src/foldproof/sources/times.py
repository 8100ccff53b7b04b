"""Parsing of time columns into local times of the configured time zone, with their UTC offsets.

The order of day and month is never guessed. This module also detects dates that a spreadsheet has corrupted by swapping
day and month wherever the day is 12 or less, after which they all still parse.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from foldproof.config.sections import DataSettings, ParsingOptions
from foldproof.exceptions import UsageError, format_count
from foldproof.sources import casting
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.time_zones import OFFSET, find_offsets

DateOrder = Literal["dmy", "mdy", "ymd"]
DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
TIME_DTYPE = pl.Datetime("us")
AVAILABLE_TIME = "available_time"
# The optional columns beside a row's `time`. The offsets exist only in a zone other than UTC.
TIME_DETAILS = pl.Schema({"time_offset": OFFSET, AVAILABLE_TIME: TIME_DTYPE, "available_time_offset": OFFSET})
_TIME_OF_DAY = re.compile(
    r"(?P<separator>T|,? +)\d{1,2}:\d\d(?P<seconds>:\d\d(\.\d+)?)?(?P<am_pm> ?[AaPp][Mm])?"
    r"(?P<space> ?)(?P<zone>Z|UTC|[+-]\d\d(:?\d\d)?)?$"
)
_NUMERIC_DATE = re.compile(r"(\d{4}|\d{1,2})([-/.])\d{1,2}\2(\d{4}|\d{1,2})")
_OUT_OF_RANGE_YEAR = r"(0\d{3}|1[0-6]\d\d|[3-9]\d{3})"
_OUT_OF_RANGE_DATE = rf"^\s*({_OUT_OF_RANGE_YEAR}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]{_OUT_OF_RANGE_YEAR}\b)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?i:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?"
_UNAMBIGUOUS_DATE_FORMATS = (
    (re.compile(rf"{_MONTH}([- ])\d{{4}}"), r"%B\1%Y"),
    (re.compile(r"(19|20)\d\d-(0[1-9]|1[0-2])"), "%Y-%m"),
    (re.compile(r"\d{1,2}([- ]?)[A-Za-z]{3,9}(,? |-?)\d{4}"), r"%d\1%B\2%Y"),
    (re.compile(r"\d{1,2}-[A-Za-z]{3}-\d\d"), "%d-%b-%y"),
    (re.compile(r"[A-Za-z]{3,9} \d{1,2}(,?) \d{4}"), r"%B %d\1 %Y"),
    (re.compile(r"(19|20)\d{6}"), "%Y%m%d"),
)
# Unix times from 2001 to 2033, whose number of digits determines their unit.
_UNIX_TIME = re.compile(r"1\d{9}((?:\d{3}){0,3})(\.\d+)?")
_MICROSECONDS = {"d": 86_400 * 10**6, "h": 3_600 * 10**6, "s": 10**6, "ms": 1_000, "us": 1, "ns": 1e-3}
_FORMAT_SAMPLE_SIZE = 100  # the number of unparsed values from which another format is inferred
_MIN_SWAP_DAYS = 6


class _ParsedTimes(NamedTuple):
    times: pl.Series
    unparsed: pl.Series  # the mask of non-missing values that did not parse
    offsets: pl.Series | None  # of the zone-aware values; None if there are none, or if the zone is UTC


def read_times(table: Table, field: str, options: ParsingOptions, order: DateOrder | None) -> pl.Series:
    """Parse the column `field` as local times. A missing value gives null, and an invalid one is refused."""
    return _parse_or_refuse(table, field, options, order).times


def read_valid_times(table: Table, field: str, options: ParsingOptions, order: DateOrder | None) -> pl.Series:
    """Parse the column `field` as local times. A missing or invalid value gives null."""
    parsed = _parse_times(table.frame[field], options, order)
    return parsed.times.set(parsed.unparsed, None)


def read_zoned_times(
    table: Table, field: str, options: ParsingOptions, order: DateOrder | None, name: str
) -> pl.DataFrame:
    """Return the local times of `field` as the column `name` and, unless the zone is UTC, the column `name`_offset."""
    return _add_offsets(_parse_or_refuse(table, field, options, order), options, name)


def read_available_times(table: Table, data: DataSettings, order: DateOrder | None) -> list[pl.Series]:
    """Return the columns of `TIME_DETAILS` for `data.available_time`. They are null where `table` has no value."""
    if data.available_time is None:
        return []
    field = to_field_name(data.available_time)
    if field not in table.headers:
        table = table.with_frame(table.frame.with_columns(pl.lit(None, TIME_DTYPE).alias(field)))
    parsed, values = _parse_or_refuse(table, field, data, order), table.frame[field]
    if values.dtype != pl.Datetime and data.time_unit in (None, "d"):
        # A date does not say when on that day the row arrived, so only the end of the day is safe.
        is_date = (parsed.times == parsed.times.dt.truncate("1d")) & ~values.cast(pl.String).str.contains(r":|\d{9}")
        day_ends = parsed.times + timedelta(days=1, milliseconds=-1)
        parsed = parsed._replace(times=day_ends.zip_with(is_date.fill_null(False), parsed.times))
    return _add_offsets(parsed, data, AVAILABLE_TIME).get_columns()


def select_instants(rows: pl.DataFrame) -> pl.Expr:
    """Return the expression for the `time` of `rows` in UTC. They have the columns of `read_zoned_times`."""
    return pl.col("time") - pl.duration(seconds="time_offset") if "time_offset" in rows.columns else pl.col("time")


def _add_offsets(parsed: _ParsedTimes, options: ParsingOptions, name: str) -> pl.DataFrame:
    if options.timezone == "UTC":
        return parsed.times.to_frame(name)
    offsets = parsed.offsets
    if offsets is None or offsets.null_count() > parsed.times.null_count():
        inferred = find_offsets(parsed.times, options.timezone, is_utc=False)
        offsets = inferred if offsets is None else offsets.fill_null(inferred)
    return pl.DataFrame({name: parsed.times, f"{name}_offset": offsets})


def _parse_or_refuse(table: Table, field: str, options: ParsingOptions, order: DateOrder | None) -> _ParsedTimes:
    parsed = _parse_times(table.frame[field], options, order)
    if (is_unparsed := parsed.unparsed).any():
        is_out_of_range = is_unparsed & table.frame[field].cast(pl.String, strict=False).str.contains(
            _OUT_OF_RANGE_DATE
        ).fill_null(False)
        if is_out_of_range.any():
            message = "the year is not from 1700 to 2999. Correct it or, if it is a placeholder, leave the value empty."
            raise table.create_value_error("time", field, is_out_of_range, message)
        expected_format = f"time_format = {options.time_format!r}" if options.time_format else "any recognized format"
        message = (
            f"not a date in {expected_format}. Correct it, or set `time_format` in {options.section_name}, "
            'like "%d/%m/%Y %H:%M". For numbers, set `time_unit` and `time_origin`.'
        )
        raise table.create_value_error("time", field, is_unparsed, message)
    return parsed


def find_date_orders(table: Table, fields: Iterable[str], options: ParsingOptions) -> tuple[DateOrder, ...] | None:
    """Return the date orders under which all values of `fields` parse, or None if the order is irrelevant."""
    order_dependent_fields = [
        field for field in fields if _parse_times(table.frame[field], options, None).unparsed.any()
    ]
    if not order_dependent_fields:
        return None

    def count_unparsed(order: DateOrder) -> int:
        return sum(
            int(_parse_times(table.frame[field], options, order).unparsed.sum()) for field in order_dependent_fields
        )

    unparsed_counts = {order: count_unparsed(order) for order in DATE_ORDERS}
    best = min(DATE_ORDERS, key=unparsed_counts.__getitem__)
    if unparsed_counts[best]:
        # No order parses every value. `read_times` refuses those that the best order cannot parse.
        for field in order_dependent_fields:
            read_times(table, field, options, best)
    return tuple(order for order in DATE_ORDERS if not unparsed_counts[order])


def infer_date_order(
    table: Table, field: str, options: ParsingOptions, trained_order: DateOrder | None
) -> DateOrder | None:
    """Return the order of day, month and year for a column that `trained_order` cannot read completely.

    Raises `Refusal` if the dates mix orders, if two orders that read them all disagree, or if `trained_order` gives
    one of them another meaning.
    """
    parsed = {order: _parse_times(table.frame[field], options, order) for order in DATE_ORDERS}
    best = min(DATE_ORDERS, key=lambda order: parsed[order].unparsed.sum())
    times, is_unparsed, _ = parsed[best]
    advice = 'Write the dates year first, like "2025-01-29 10:00:00".'
    if is_unparsed.any():
        if (parsed["dmy"].unparsed & parsed["mdy"].unparsed & parsed["ymd"].unparsed).any():
            return best  # `read_times` names the values that are no dates.
        raise table.create_value_error(
            "time", field, is_unparsed, f"the dates mix several orders of day and month. {advice}"
        )
    for order, other in parsed.items():
        differs = (other.times != times).fill_null(False)
        if (order == trained_order or not other.unparsed.any()) and differs.any():
            message = (
                f"the order of day, month and year is ambiguous: the date is valid as {best} and as {order}, and the "
                f"training data {'has another order than the other rows' if trained_order else 'does not resolve it'}."
            )
            raise table.create_value_error("time", field, differs, f"{message} {advice}")
    return best


def match_time_values(values: pl.Series, options: ParsingOptions) -> pl.Series:
    """Return the mask of `values` that have a date format. Each is tested separately, so pass only a sample."""
    if values.dtype == pl.Date or values.dtype == pl.Datetime:
        return values.is_not_null()
    text = values.cast(pl.String).str.strip_chars().fill_null("")
    is_recognized = pl.Series(
        [_infer_time_format(value, "dmy") not in (None, *_MICROSECONDS) for value in text], dtype=pl.Boolean
    )
    if options.time_format:
        return is_recognized | _parse_with_format(text, options.time_format, options).is_not_null()
    return is_recognized


def infer_unix_unit(value: str) -> str | None:
    """Return the unit of `value` if it is a Unix time from 2001 to 2033, or else None."""
    unix = _UNIX_TIME.fullmatch(value)
    return ("s", "ms", "us", "ns")[len(unix[1]) // 3] if unix else None


def _parse_times(values: pl.Series, options: ParsingOptions, order: DateOrder | None) -> _ParsedTimes:
    """Parse `values` with the configured format, then with formats inferred from those that remain unparsed."""
    if values.dtype == pl.Date or values.dtype == pl.Datetime:
        times, offsets = _to_local_time(values, options)
        return _ParsedTimes(times, ~times.dt.year().is_between(MINYEAR, MAXYEAR).fill_null(True), offsets)
    text = values.cast(pl.String, strict=False).str.strip_chars()
    is_present = ~text.is_in(["", "NA", "NaT", "NaN", "None", "null", "NULL"]).fill_null(True)
    times = pl.Series(values.name, dtype=TIME_DTYPE).extend_constant(None, len(values))
    is_unparsed, offsets = is_present, None
    tried: set[str] = set()
    time_format = options.time_format or options.time_unit
    while is_unparsed.any():
        if time_format is None:
            formats = (
                _infer_time_format(value, None if options.time_format else order)
                for value in _sample_values(text, is_unparsed)
            )
            time_format = next(
                (time_format for time_format in formats if time_format and time_format not in tried), None
            )
        if time_format is None:
            break
        tried.add(time_format)
        new_times, new_offsets = _to_local_time(_parse_with_format(text, time_format, options), options)
        if new_offsets is not None:
            new_offsets = new_offsets.set(~is_unparsed, None)
            offsets = new_offsets if offsets is None else offsets.fill_null(new_offsets)
        times = times.fill_null(new_times)
        is_unparsed, time_format = is_present & times.is_null(), None
    return _ParsedTimes(times, is_unparsed, offsets)


def _sample_values(text: pl.Series, mask: pl.Series) -> list[str]:
    return text.gather(mask.arg_true().head(_FORMAT_SAMPLE_SIZE)).to_list()


def _parse_with_format(text: pl.Series, time_format: str, options: ParsingOptions) -> pl.Series:
    """Parse `text` with `time_format`, which is a `strptime` pattern or the unit of a numeric time."""
    try:
        if time_format == "%s" or time_format in _MICROSECONDS:
            parsed = _parse_numeric_times(text, time_format.removeprefix("%"), options)
        elif re.search("%[bBhm]", time_format) and not re.search("%-?[dejFD]", time_format):
            parsed = ("01 " + text).str.to_datetime(f"%d {time_format}", time_unit="us", strict=False)
        else:
            parsed = text.str.to_datetime(time_format, time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        raise UsageError(
            f'{options.section_name} time_format: {time_format!r} is not a format like "%d/%m/%Y %H:%M".'
        ) from None
    if time_format.endswith("UTC"):
        parsed = parsed.dt.replace_time_zone("UTC")
    # %Y also takes "20" for the year 20, which would read 20-01-31 beside 2020-01-31.
    return parsed.set(~parsed.dt.year().is_between(1700, 2999).fill_null(True), None)


def _parse_numeric_times(text: pl.Series, unit: str, options: ParsingOptions) -> pl.Series:
    """Parse `text` as counts of `unit`. Unix time is UTC; whole days and an origin without an offset are local."""
    numbers = text.cast(pl.Float64, strict=False)
    if not options.time_unit and options.time_format != "%s":
        # Accept only numbers of the magnitude from which the unit was inferred.
        numbers = numbers.set(~(numbers * _MICROSECONDS[unit]).is_between(1e15, 2e15).fill_null(True), None)
    elapsed = (numbers * _MICROSECONDS[unit]).round()
    elapsed = elapsed.set(~(elapsed.abs() < 1e17).fill_null(True), None).cast(pl.Int64).cast(pl.Duration("us"))
    origin = datetime(1970, 1, 1, tzinfo=None if unit == "d" else UTC)
    if options.time_origin and options.time_unit:
        origin = datetime.fromisoformat(options.time_origin)
    start = pl.lit(origin.astimezone(UTC) if origin.tzinfo else origin)
    return pl.select((start + elapsed).alias(text.name)).to_series()


def _to_local_time(times: pl.Series, options: ParsingOptions) -> tuple[pl.Series, pl.Series | None]:
    """Return local times and `_ParsedTimes.offsets`. A naive time is already local, so no DST change can move it."""
    if not (isinstance(times.dtype, pl.Datetime) and times.dtype.time_zone):
        return times.cast(TIME_DTYPE), None
    instants = times.dt.convert_time_zone("UTC").dt.replace_time_zone(None).cast(TIME_DTYPE)
    if options.timezone == "UTC":
        return instants, None
    offsets = find_offsets(instants, options.timezone, is_utc=True)
    return instants + (offsets.cast(pl.Int64) * _MICROSECONDS["s"]).cast(pl.Duration("us")), offsets


def _infer_time_format(value: str, order: DateOrder | None) -> str | None:
    if unit := infer_unix_unit(value):
        return unit
    time_match = _TIME_OF_DAY.search(value)
    day = _infer_date_format(value[: time_match.start()] if time_match else value, order)
    if day is None or time_match is None:
        return day
    hour = "%I" if time_match["am_pm"] else "%H"
    seconds = ":%S%.f" if time_match["seconds"] else ""
    am_pm = re.sub(r"\w+", "%p", time_match["am_pm"] or "")
    zone = {None: "", "UTC": "UTC"}.get(time_match["zone"], "%#z")
    return f"{day}{time_match['separator']}{hour}:%M{seconds}{am_pm}{time_match['space']}{zone}"


def _infer_date_format(value: str, order: DateOrder | None) -> str | None:
    if numeric := _NUMERIC_DATE.fullmatch(value):
        first, separator, last = numeric.groups()
        if len(first) == 4:
            return separator.join(["%Y", "%m", "%d"])
        if order is None or (order == "ymd" and len(last) == 4):
            return None
        year = "%Y" if len(last) == 4 else "%y"
        return separator.join({"d": "%d", "m": "%m", "y": year}[part] for part in order)
    for pattern, time_format in _UNAMBIGUOUS_DATE_FORMATS:
        if match := pattern.fullmatch(value):
            return match.expand(time_format)
    return None


def join_time_parts(table: Table, time: str, parts: Sequence[str]) -> Table:
    """Add the column `time` to `table` by joining the columns `parts`.

    They are a date and a time of day; or a year and a month, optionally followed by day, hour, minute and second.
    """
    if not parts or to_field_name(time) in table.headers:
        return table
    columns = [table.get_column(name).name for name in parts]
    first, *rest = (pl.lit(casting.read_text(table, field)) for field in columns)
    joined = _join_numeric_parts(first, *rest)
    if len(parts) == 2:
        # A spreadsheet adds midnight to a date, and an arbitrary date to a time of day.
        day, time_of_day = (
            first.str.replace(r"[ T]00:00:00(\.0+)?$", ""),
            rest[0].str.replace(r"^\d{4}-\d\d-\d\d[ T]", ""),
        )
        joined = pl.when(first.str.contains(r"^\d{4}$")).then(joined).otherwise(day + " " + time_of_day)
    frame = table.frame.with_columns(joined.alias(to_field_name(time)))
    return replace(table, frame=frame, headers=table.headers | {to_field_name(time): time})


def _join_numeric_parts(year: pl.Expr, month: pl.Expr, *other_parts: pl.Expr) -> pl.Expr:
    day, *time_of_day = other_parts or [pl.lit("1")]
    by_number, by_name = pl.format("{}-{}-{}", year, month, day), pl.format("{} {} {}", day, month, year)
    date = pl.when(month.str.contains(r"^\d+$")).then(by_number).otherwise(by_name)
    if not time_of_day:
        return date
    time = pl.concat_str([part.str.zfill(2) for part in time_of_day], separator=":")
    return date + " " + pl.when(time.str.contains(":")).then(time).otherwise(time + ":00")


def require_unswapped_dates(table: Table, field: str, distinct_days: Sequence[date]) -> None:
    """Refuse `table` if its days and months appear to be swapped. `distinct_days` are the values of its `day`."""
    swapped = {
        day: date(day.year, day.day, day.month) for day in distinct_days if day.day <= 12 and day.day != day.month
    }
    if not swapped:
        return
    name_match, days = re.search(r"(\d{4})-?(\d\d)-?(\d\d)", table.name), table.frame["day"]
    if name_match and [str(swapped.get(day)) for day in distinct_days] == ["-".join(name_match.groups())]:
        evidence = "swapped back, all its dates are the day in its name"
    elif (
        len(distinct_days) >= _MIN_SWAP_DAYS
        and (inversion_count := _count_inversions(days))
        and _count_inversions(days.replace(swapped)) <= inversion_count // 5
    ):
        evidence = (
            f"its dates run backwards {format_count(inversion_count, 'time')}, "
            "and swapping them back puts the file in order"
        )
    else:
        return
    message = (
        f"day and month look swapped, as a spreadsheet does where the day is 12 or less: {evidence}. "
        "Export it again with dates like 2020-01-31. "
        "If they are right, sort the file by time and keep its name free of another date."
    )
    raise table.create_value_error("time", field, days.is_in(list(swapped)), message)


def _count_inversions(days: pl.Series) -> int:
    """Count the steps of `days` against their dominant direction, which may be ascending or descending."""
    steps = np.diff(days.to_physical().to_numpy())
    return int(min((steps < 0).sum(), (steps > 0).sum()))
