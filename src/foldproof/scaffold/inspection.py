"""Inspection of source files before their columns have roles, for `init`."""

import math
import os
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import polars as pl

from foldproof.config.loading import parse_section
from foldproof.config.sections import DataSettings, LabelTableSettings, ParsingOptions, Section
from foldproof.config.types import ENV_PREFIX
from foldproof.exceptions import UsageError, format_list
from foldproof.sources import casting
from foldproof.sources.files import SourceFile
from foldproof.sources.queries import RequestedDays
from foldproof.sources.reader import read_table
from foldproof.sources.resolver import SourceResolver
from foldproof.sources.source import Source
from foldproof.sources.statistics import select_feature_fields
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.times import infer_unix_unit, match_time_values

_SAMPLE_FILES = 30
_SAMPLE_ROWS = 200_000
_DATE_SAMPLE_ROWS = 1_000
_MIN_UNIQUE_FRACTION = 0.98
_TIME_NAME_PATTERN = r"(?i)time|date|epoch|(^|_)(ts|at)$"
_DATE_PART_NAMES = ("year", "month", "day")
_TIME_PART_NAMES = ("hour", "minute", "second")


@dataclass(frozen=True)
class Question:
    """A question that `init` asks the user when the data does not determine a setting."""

    context: str  # shown before the question
    text: str
    options: str  # the command-line options that answer it; a message puts "Give" before them
    private_detail: str = ""  # further context that quotes the user's values
    default: str | None = None


AskFunction = Callable[[Question], str]


class _DataOnlyConfig(Section):
    data: DataSettings


class _LabelsOnlyConfig(Section):
    labels: LabelTableSettings


def make_relative_source(source: str, directory: Path) -> str:
    """Return `source` as a config in `directory` must write it. URLs of servers and absolute paths are unchanged."""
    scheme, _, file = source.partition(":///")
    if scheme == "sqlite":
        return f"sqlite:///{make_relative_source(file, directory)}"
    is_external = "://" in source or source.startswith(ENV_PREFIX)
    return source if is_external or Path(source).is_absolute() else os.path.relpath(source, directory)


def list_all_files(source: str, table: str | None, query: str | None) -> list[SourceFile]:
    """List the files of `source` for all days. A relative path starts at the working directory."""
    data = parse_data_settings({"source": source, "table": table, "query": query, "time": "", "label_delay": "0d"})
    with closing(SourceResolver(Path.cwd())) as resolver:
        return resolver.list_files(data, RequestedDays(as_of=None, lookback_days=None))


def inspect_columns(files: list[SourceFile], data: DataSettings) -> tuple[dict[str, bool], list[str]]:
    """Return the date columns, as `_find_date_columns` does, and the columns of unsupported types.

    Only the first, middle and last of `files` are read.
    """
    headers: dict[str, str] = {}
    dates: dict[str, bool] = {}
    unreadable: set[str] = set()
    for file in dict.fromkeys([files[0], files[len(files) // 2], files[-1]]):
        table = read_table(file, data, time=data.time)
        headers |= table.headers
        unreadable |= {field for field in table.headers if not casting.is_scalar_type(table.frame[field].dtype)}
        for field, can_be_time in _find_date_columns(table, data).items():
            dates[field] = dates.get(field, False) or can_be_time
    named_dates = {headers[field]: can_be_time for field, can_be_time in dates.items()}
    return named_dates, [header for field, header in headers.items() if field in unreadable]


def _find_date_columns(table: Table, data: DataSettings) -> dict[str, bool]:
    """Map each date column to whether it can be the time column. One that most labeled rows leave empty cannot."""
    rows, label = table.frame, to_field_name(data.label or "")
    if label in table.headers and (is_labeled := casting.normalize_labels(rows[label]).is_not_null()).any():
        rows = rows.filter(is_labeled)
    rows = rows.gather_every(rows.height // _DATE_SAMPLE_ROWS or 1)
    can_be_time = {}
    for field, header in table.headers.items():
        if field != label and (is_date := _match_dates(header, rows[field], data)) is not None:
            can_be_time[field] = 2 * is_date.sum() >= rows.height
    return can_be_time


def _match_dates(header: str, column: pl.Series, options: ParsingOptions) -> pl.Series | None:
    """Return the mask of dates in `column`, or None unless most values with digits are dates.

    A few invalid values must not cause another column to be chosen as the time.
    """
    if not casting.is_scalar_type(column.dtype):
        return None
    text = column.cast(pl.String)
    is_date = match_time_values(column, options)
    if re.search(_TIME_NAME_PATTERN, header):
        is_date |= pl.Series([bool(value and infer_unix_unit(value)) for value in text], dtype=pl.Boolean)
    return is_date if 2 * is_date.sum() > text.str.contains(r"\d").sum() else None


def choose_time_column(dates: dict[str, bool], ask: AskFunction, meaning: str, option: str) -> str:
    """Return the only candidate in `dates`, or else `ask`, since a wrong time column would invalidate the split."""
    candidates = [header for header, can_be_time in dates.items() if can_be_time] or list(dates)
    if not candidates:
        raise UsageError(
            f"No column holds dates in a recognized format. Give {option}: with --time-format for another format, "
            "with --time-unit and --time-origin for numbers, or once for each of several columns."
        )
    if len(candidates) == 1:
        return candidates[0]
    facts = f"Several columns hold dates: {format_list(map(repr, candidates), max_items=60)}."
    return ask(Question(facts, f"Which one says {meaning}?", f"{option} with the one that says {meaning}"))


def sample_source(source: Source) -> pl.DataFrame:
    """Return a systematic sample of the rows of `source` as text, sorted by time."""
    identities = list(source.files)
    identities = identities[:: math.ceil(len(identities) / _SAMPLE_FILES)]
    parts = []
    for table in map(source.read_table, identities):
        stride = math.ceil(table.frame.height * len(identities) / _SAMPLE_ROWS) or 1
        table = table.with_frame(table.frame.gather_every(stride))
        scalar_fields = [field for field in table.headers if casting.is_scalar_type(table.frame[field].dtype)]
        parts.append(pl.DataFrame([table.frame["time"], *(casting.read_text(table, field) for field in scalar_fields)]))
    return pl.concat(parts, how="diagonal").sort("time", maintain_order=True)


def is_nearly_unique(source: Source, field: str) -> bool:
    """Return whether `field` is nearly unique in the whole `source`.

    A sample of days is not enough: an entity that occurs once a day can look unique in it.
    """
    ids = read_times_and_ids(source, field)
    return ids["id"].n_unique() >= _MIN_UNIQUE_FRACTION * ids.n_unique()


def find_unique_fields(source: Source, sample: pl.DataFrame) -> list[str]:
    """Return the fields without a role that have no missing values and almost no duplicates in `sample`."""
    rows, feature_fields = sample.unique(), select_feature_fields(source.headers, source.data)
    complete_fields = [
        field for field in source.headers if field in feature_fields and field in rows and not rows[field].has_nulls()
    ]
    return [field for field in complete_fields if rows[field].n_unique() >= _MIN_UNIQUE_FRACTION * rows.height]


def read_times_and_ids(source: Source, field: str) -> pl.DataFrame:
    """Return the `time` of every row of `source`, with the column `field` as `id`."""
    tables = (table for table in map(source.read_table, source.files) if field in table.headers)
    return pl.concat(table.frame.select("time", id=casting.read_text(table, field)) for table in tables)


def parse_data_settings(settings: dict[str, Any]) -> DataSettings:
    """Validate `settings` as `[data]` alone, before it is known where the labels come from."""
    return parse_section(_DataOnlyConfig, {"data": settings}, "init").data


def parse_label_settings(settings: dict[str, Any]) -> LabelTableSettings:
    """Validate `settings` for reading a label source. Errors name `[labels]`."""
    return parse_section(_LabelsOnlyConfig, {"labels": settings}, "init").labels


def propose_time_settings(
    file: SourceFile, settings: dict[str, Any], dates: dict[str, bool], ask: AskFunction
) -> dict[str, Any]:
    """Return the `time` setting for `file` and, for a numeric offset, `time_unit` and `time_origin`."""
    data = parse_data_settings(settings)
    table = read_table(file, data, time=data.time)
    if not settings["time"] and not dates and (parts := _find_calendar_columns(table)):
        return {"time": parts}
    time = settings["time"] or choose_time_column(dates, ask, "when a row is scored", "--time")
    if not isinstance(time, str) or data.time_unit or data.time_format or not _is_numeric_offset(table, time, data):
        return {"time": time}
    facts = f"{time!r} holds numbers that are no Unix times."
    options = "--time-unit with d, h, s, ms or us, and --time-origin with the day that 0 stands for"
    unit = ask(Question(facts, "What do they count: d, h, s, ms or us?", options))
    origin = data.time_origin or ask(Question(facts, "Which day does 0 stand for?", options, default="1970-01-01"))
    return {"time": time, "time_unit": unit, "time_origin": origin}


def _find_calendar_columns(table: Table) -> list[str]:
    names = list(takewhile(lambda name: to_field_name(name) in table.headers, (*_DATE_PART_NAMES, *_TIME_PART_NAMES)))
    return [table.headers[to_field_name(name)] for name in names] if len(names) >= len(_DATE_PART_NAMES) else []


def _is_numeric_offset(table: Table, time: str, data: DataSettings) -> bool:
    """Return whether the column `time` contains numbers that are neither dates nor Unix times."""
    if to_field_name(time) not in table.headers:
        return False
    sample = casting.read_text(table, to_field_name(time)).drop_nulls().head(100)
    if sample.is_empty() or sample.cast(pl.Float64, strict=False).has_nulls():
        return False
    return not match_time_values(sample, data).any() and not any(map(infer_unix_unit, sample))
