"""Isolation of the unreadable rows and files of a source, so that the rest of it can be read."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import TypeVar

import polars as pl

from foldproof.exceptions import Refusal
from foldproof.schemas.quarantine import QuarantineParams
from foldproof.sources.statistics import FileStatistics
from foldproof.sources.tables import FILE_ROW, InvalidRowsError, Table, to_field_name

R = TypeVar("R")
_DATE_IN_NAME = re.compile(r"(?<!\d)((?:19|20)\d\d)(?:[-_./]|/month=)?(\d\d)(?:[-_./]|/day=)?(\d\d)")
_MIN_DAY_FRACTION = 0.05  # of a file's rows; a day with fewer only holds rows that crossed midnight


@dataclass(frozen=True, eq=False)
class FaultTolerance:
    """What a `Source` needs to set unreadable rows and files aside, where it would otherwise refuse them."""

    params: QuarantineParams
    find_known_days: Callable[[str], Collection[date]]  # the days that previous runs recorded for a file name
    find_last_ingested_day: Callable[[], date | None]
    validate_table: Callable[[Table], object] = lambda _: None  # may reject further rows, which have a `day`


@dataclass(frozen=True, eq=False)
class UnreadableRows:
    """The rows of one file that raised `error`."""

    error: Refusal
    table: Table


@dataclass(frozen=True, eq=False)
class UnreadableFile:
    """A file that raised `error`, and the days that it is presumed to hold."""

    name: str
    sha256: str
    error: Refusal
    days: list[date]


def read_valid_rows(
    table: Table, read: Callable[[Table], R], max_invalid_count: int | None = None
) -> tuple[R, list[UnreadableRows]]:
    """Apply `read` to the rows of `table` that it accepts, and return its result with the rejected rows.

    A missing column rejects every row. Raises the first error if more than `max_invalid_count` rows are rejected.
    """
    rejected: list[UnreadableRows] = []
    while True:
        try:
            return read(table), rejected
        except InvalidRowsError as error:
            is_invalid = table.frame[FILE_ROW].is_in(error.positions.implode())
            if not is_invalid.any():
                raise
            rejected.append(UnreadableRows(error, table.with_frame(table.frame.filter(is_invalid))))
            table = table.with_frame(table.frame.filter(~is_invalid))
        except Refusal as error:
            missing = {to_field_name(name): name for name in error.findings[0].columns}
            if error.findings[0].check != "columns" or missing.keys() <= table.headers.keys():
                raise
            rejected.append(UnreadableRows(error, table))
            table = replace(table, frame=table.frame.clear(), headers=table.headers | missing)
        if max_invalid_count is not None and sum(rows.table.frame.height for rows in rejected) > max_invalid_count:
            raise rejected[0].error
        if table.frame.is_empty():
            # An unsupported column type would be refused even without rows.
            text_columns = pl.DataFrame(schema=dict.fromkeys(table.headers, pl.String))
            table = table.with_frame(table.frame.with_columns(text_columns.get_columns()))


def infer_file_days(name: str, readable: Mapping[str, FileStatistics], tolerance: FaultTolerance) -> list[date]:
    """Infer the days of the unreadable file `name`, given the statistics of the `readable` files by name.

    They are the days that previous runs recorded for it, else those that the date in its name implies, else the days
    since the last ingestion that have no rows. The result is empty if none of these applies.
    """
    if days := tolerance.find_known_days(name) or _infer_days_from_name(name, readable):
        return sorted(days)
    if (last := tolerance.find_last_ingested_day()) is None:
        return []
    later_days = {day for statistics in readable.values() for day in statistics.days if day > last}
    newest = max(later_days, default=last + timedelta(1))
    return [day for day in _list_days(last + timedelta(1), newest) if day not in later_days] or [newest]


def _infer_days_from_name(name: str, readable: Mapping[str, FileStatistics]) -> list[date]:
    """Shift the days of the readable file with the nearest date in its name. An export may be named a day later."""
    if (named_day := _parse_name_date(name)) is None:
        return []
    siblings = [
        (sibling_day, statistics)
        for sibling, statistics in sorted(readable.items())
        if statistics.days and (sibling_day := _parse_name_date(sibling))
    ]
    if not siblings:
        return [named_day]
    sibling_day, statistics = min(siblings, key=lambda sibling: abs(sibling[0] - named_day))
    days = select_main_days(statistics)
    return [day + (named_day - sibling_day) for day in _list_days(days[0], days[-1])]


def select_main_days(statistics: FileStatistics) -> Sequence[date]:
    """Select the days of a file, without those that have only a small fraction of the rows of its largest day."""
    min_count = _MIN_DAY_FRACTION * max(statistics.row_counts, default=0)
    return [day for day, count in zip(statistics.days, statistics.row_counts, strict=True) if count >= min_count]


def _parse_name_date(name: str) -> date | None:
    for match in _DATE_IN_NAME.finditer(name):
        with suppress(ValueError):
            return date(*map(int, match.groups()))
    return None


def _list_days(first: date, last: date) -> list[date]:
    return [first + timedelta(offset) for offset in range((last - first).days + 1)]
