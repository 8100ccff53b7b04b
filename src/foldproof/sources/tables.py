"""The rows of one file as a `Table`, and the detection of its header.

Text is not cast here. casting.py does that once the statistics of the whole source are known.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import polars as pl

from foldproof.config.sections import DataSettings
from foldproof.config.types import normalize_column_name
from foldproof.exceptions import Finding, Refusal, UsageError, create_refusal, format_list, suggest_name

# The prefix of the user's columns, so that none collides with an internal column or is interpreted as a pattern.
USER_PREFIX = "x:"
# The zero-based position of a row in its file.
FILE_ROW = "at"
# The headers that R and pandas give a saved index.
_UNNAMED_HEADER = r"|Unnamed: \d+|__index_level_\d+__"
HEADER_SEARCH_ROWS = 40
# Receives a file's header row before any message can quote it, and raises if it may be a row of values.
HeaderValidator = Callable[[Sequence[str]], None]


@lru_cache(10_000)
def to_field_name(name: str) -> str:
    """Return the field name of the user's column `name`: the normalized, prefixed name that frames use."""
    return USER_PREFIX + normalize_column_name(name)


class InvalidRowsError(Refusal):
    """A refusal of particular rows of a table."""

    positions: pl.Series  # the rows' values of `FILE_ROW`


@dataclass(frozen=True)
class Table:
    """The rows of one file, with its original headers and a function that locates a row for messages."""

    name: str
    frame: pl.DataFrame
    headers: dict[str, str]  # field -> its header in the file
    locate_row: Callable[[int], str]  # position -> "line 12"
    ends_with_line_break: bool | None = None  # None unless the file is delimited text

    @classmethod
    def from_frame(
        cls,
        name: str,
        headers: Sequence[str],
        frame: pl.DataFrame,
        locate_row: Callable[[int], str] = lambda position: f"row {position + 1}",
    ) -> "Table":
        """Create a table from `frame`, whose columns have the given `headers`.

        A column is dropped if it duplicates another in header and values, or if it is an unnamed row index.
        """
        kept_headers, kept_columns = [], []
        by_field: dict[str, pl.Series] = {}
        for number, (raw_header, column) in enumerate(zip(headers, frame.iter_columns(), strict=True), 1):
            header = raw_header.strip()
            if re.fullmatch(_UNNAMED_HEADER, header) and _is_row_index(column):
                continue
            header = header or f"column {number}"
            first_column = by_field.setdefault(to_field_name(header), column)
            if first_column is not column and first_column.equals(column):
                continue
            kept_headers.append(header)
            kept_columns.append(column.alias(to_field_name(header)))
        cls.require_unique_headers(name, kept_headers)
        rows = pl.DataFrame(kept_columns).with_row_index(FILE_ROW)
        return cls(name, rows, {to_field_name(header): header for header in kept_headers}, locate_row)

    @staticmethod
    def require_unique_headers(name: str, headers: Sequence[str]) -> None:
        """Refuse the file `name` if two of its `headers` have the same field name."""
        counts = Counter(map(to_field_name, headers))
        for header in headers:
            if counts[to_field_name(header)] > 1:
                raise create_refusal(
                    "file",
                    f"{name} has the header {header!r} more than once, over different values. Rename one.",
                    header,
                )

    @property
    def text_fields(self) -> list[str]:
        """The fields of the user's columns that have the string type."""
        return [field for field, dtype in self.frame.schema.items() if dtype == pl.String and field in self.headers]

    def with_frame(self, frame: pl.DataFrame) -> "Table":
        """Return a copy of the table with the rows `frame`."""
        return replace(self, frame=frame)

    def get_column(self, name: str) -> pl.Series:
        """Return the user's column `name`, or raise `Refusal` if the table lacks it."""
        if to_field_name(name) not in self.headers:
            raise create_refusal(
                "columns", f"{self.name} has no column {name!r}. {suggest_name(name, self.headers.values())}", name
            )
        return self.frame[to_field_name(name)]

    def create_value_error(self, check: str, field: str, is_invalid: pl.Series, message: str) -> Refusal:
        """Create a refusal that gives the location, but never the value, of the first row in `is_invalid`."""
        positions = self.frame[FILE_ROW].filter(is_invalid)
        count_suffix = f" (and {len(positions) - 1:,} more)" if len(positions) > 1 else ""
        header = self.headers[field]
        location = f"{self.name}, {self.locate_row(positions[0])}{count_suffix}, column {header!r}"
        error = InvalidRowsError(Finding(check, (header,), f"{location}: {message}"))
        error.positions = positions
        return error


def create_empty_file_error(name: str) -> Refusal:
    """Create the refusal for the empty file `name`."""
    return create_refusal("file", f"{name} is empty. Deliver it again.")


def _is_row_index(column: pl.Series) -> bool:
    values = column.cast(pl.String, strict=False).replace("", None).drop_nulls()
    return bool(values.str.contains(r"^\d+$").all() and values.is_unique().all())


def find_header_row(rows: Sequence[Sequence[str]]) -> int | None:
    """Return the index of the first of `rows` that fills most columns. Rows above it are a title."""
    value_counts = [sum(map(bool, map(str.strip, row))) for row in rows]
    max_count = max(value_counts, default=0)
    wide_indices = [index for index, count in enumerate(value_counts) if count > max_count / 2]
    for index, next_index in zip(wide_indices, [*wide_indices[1:], None], strict=False):
        # A title with several values is followed by a wider row of names.
        if (
            next_index is None
            or value_counts[next_index] <= value_counts[index]
            or any(re.match(r"\W*\d", value) for value in rows[next_index])
        ):
            return index
    return None


def parse_multilevel_header(rows: Sequence[Sequence[str]]) -> tuple[list[str], int]:
    """Return the column names and the number of header rows. `rows` start at the header.

    pandas writes two-level columns, as in stock price downloads, in two rows, and the index name in a third.
    """
    if len(rows) < 4 or len({len(row) for row in rows[:3]}) > 1:
        return list(rows[0]), 1
    (_, *fields), (level, *tickers), (index, *index_row_rest), (first_value, *_) = (row or [""] for row in rows[:4])
    if any(index_row_rest) or not all(tickers) or re.search(r"\d", level + index) or not re.search(r"\d", first_value):
        return list(rows[0]), 1
    if len(set(fields)) < len(fields):
        fields = [f"{field} {ticker}" for field, ticker in zip(fields, tickers, strict=True)]
    return [index, *fields], 3


def has_row_names(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `rows` start with R's row numbers, which have no entry in `headers`, not even an empty one."""
    numbers = {row[0] for row in rows if len(row) == len(headers) + 1 and row[0].isdecimal()}
    return len(numbers) == len(rows) > 1 and any(row[-1] for row in rows)


def require_header(
    name: str, row: Sequence[str], *, data: DataSettings, path_columns: Collection[str], is_first_file: bool
) -> None:
    """Raise an error unless `row` is recognizably the header of the file `name`.

    It must contain the time column or, if `path_columns` provide the time, another configured column. If
    `is_first_file`, the config is the more likely cause of a missing time column, so that is a `UsageError`.
    """
    present = {to_field_name(value) for value in row}
    missing_name = next((name for name in data.time_columns if to_field_name(name) not in present), None)
    if missing_name is None:
        return
    has_known_column = not present.isdisjoint(map(to_field_name, _list_distinctive_names(data)))
    time_in_path = to_field_name(data.time) in map(to_field_name, path_columns)
    if has_known_column and time_in_path:
        return
    if has_known_column:
        hint = suggest_name(missing_name, [*row, *path_columns])
        if is_first_file:
            raise UsageError(f"{data.section_name} time: {name} has no column {missing_name!r}.").with_private_detail(
                hint
            )
        message = f"{name} has no column {missing_name!r}. Deliver it with the same header as the other files."
        raise create_refusal("columns", message, missing_name).with_private_detail(hint)
    expected_name = (data.label or data.id or data.time) if time_in_path else missing_name
    message = (
        f"{name} seems to have no header: its first row names no column {expected_name!r}, "
        f"nor any other of the config. Deliver it with its header, or correct the names in {data.section_name}."
    )
    first_row = format_list((repr(value[:60]) for value in row), max_items=20)
    raise create_refusal("columns", message, expected_name).with_private_detail(f"Its first row is: {first_row}.")


def _list_distinctive_names(data: DataSettings) -> list[str]:
    """Return the configured column names, except those that could also be values, like "0" or a class name."""
    classes = {to_field_name(str(value)) for value in (*data.positive, *data.negative)}
    names = (*data.roles.values(), *data.time_parts, *(data.features or ()), *data.exclude, *data.categorical)
    return [name for name in names if to_field_name(name) not in classes and any(map(str.isalpha, name))]
