"""Sources that are queried by day (databases, Delta tables and frames).

Only the required days are read, and each is presented as a Parquet file. An unchanged day gives the same bytes again,
so a later run reuses it like an unchanged file.
"""

import io
import os
import tempfile
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import polars as pl
import pyarrow as pa

from foldproof.config.sections import DataSettings
from foldproof.config.types import S3_SCHEME
from foldproof.exceptions import EmptySourceError, Unavailable, UsageError, create_refusal
from foldproof.schemas.base import compute_sha256
from foldproof.sources.files import SourceFile
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.times import infer_unix_unit
from foldproof.system.software import import_optional

if TYPE_CHECKING:
    import pandas as pd

_MAX_PART_VALUES = 5_000_000
# A filter on stored values may be one day off the config's time zone, and may split a day.
_MARGIN = timedelta(2)
_EPOCH = "1970-01-01"
_SECONDS = {"d": 86_400, "h": 3_600, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_MAX_OUTLIERS = 5


class QueryableTable(Protocol):
    """A table whose rows can be selected by a range of its time column."""

    @property
    def name(self) -> str:
        """The table's name in messages."""

    @property
    def version(self) -> int | None:
        """The commit that is read, if the table is versioned."""

    def list_columns(self) -> list[str]:
        """Return the column names."""

    def get_largest_values(self, column: str, count: int) -> list[Any]:
        """Return the `count` largest non-null values of `column`, in descending order."""

    def get_minimum(self, column: str) -> Any:
        """Return the column's lowest value."""

    def has_non_iso_values(self, column: str) -> bool:
        """Test whether any value of a text column does not start with a date like 2024-01-31."""

    def iter_batches(self, column: str | None, low: Any, high: Any) -> Iterator[pl.DataFrame]:
        """Yield the rows whose `column` is null or in [`low`, `high`), sorted by `column`. None is no bound."""


class RequestedDays(NamedTuple):
    """The range of days that a run needs."""

    as_of: date | None
    lookback_days: int | None  # days before as-of; None for all
    include_later: bool = False


class _DayConverter(NamedTuple):
    """The conversions between days and the stored values of a time column."""

    to_value: Callable[[date], Any]
    to_day: Callable[[Any], date]


def split_into_daily_files(rows: QueryableTable, data: DataSettings, requested: RequestedDays) -> list[SourceFile]:
    """Read the `requested` days of `rows` as one Parquet `SourceFile` per day.

    If the stored values do not sort chronologically, all rows are read.
    """
    by_field = {to_field_name(name): name for name in rows.list_columns()}
    column = by_field.get(to_field_name(data.time_columns[0]))
    largest_values = rows.get_largest_values(column, _MAX_OUTLIERS + 1) if column else []
    converter = _infer_day_converter(largest_values[-1], data) if largest_values else None
    low = high = None
    as_of, last_day = requested.as_of, date.min
    if converter:
        newest = min(converter.to_day(largest_values[-1]), date.today() - timedelta(1))
        as_of = as_of or newest
        if (
            requested.lookback_days is not None
            and requested.lookback_days < as_of.toordinal() - date(1700, 1, 1).toordinal()
        ):
            low = converter.to_value(as_of - timedelta(requested.lookback_days) - _MARGIN)
        if requested.as_of and not requested.include_later and requested.as_of + _MARGIN < newest:
            high, last_day = converter.to_value(requested.as_of + 2 * _MARGIN), newest
    if column and (low, high) != (None, None) and not _has_one_time_format(rows, column, largest_values, data):
        low, high, last_day = None, None, date.min
    spool, files = _Spool(), []
    for title, part in _iter_daily_parts(
        rows.iter_batches(column if converter else None, low, high), column, converter
    ):
        digest, read, size = spool.add(part)
        name = f"{rows.name}, {title}"
        files.append(
            SourceFile(name, digest, read, size, suffix=".parquet", table_version=rows.version, table_last_day=last_day)
        )
    if not files and converter:
        raise create_refusal("source", f"{rows.name} has no rows for the days up to {as_of}.")
    if not files:
        raise EmptySourceError.from_message(f"{rows.name} has no rows.")
    return files


def _has_one_time_format(rows: QueryableTable, column: str, largest_values: list[Any], data: DataSettings) -> bool:
    """Return whether all values have the format of `largest_values[-1]`. A range filter would drop any others."""
    if isinstance(largest_values[-1], date):
        return True
    if isinstance(largest_values[-1], str):
        return not rows.has_non_iso_values(column)
    extremes = [rows.get_minimum(column), *largest_values]
    lowest_unit, *highest_units = (data.time_unit or infer_unix_unit(str(value)) for value in extremes)
    # A high number without a unit is an outlier in the far future, not another format.
    return set(filter(None, highest_units)) == {lowest_unit} and all(type(value) in (int, float) for value in extremes)


def _infer_day_converter(sample: Any, data: DataSettings) -> _DayConverter | None:
    converter = _create_day_converter(sample, data)
    with suppress(ValueError, OverflowError):
        if converter and converter.to_day(sample).year >= 1700:
            return converter
    return None


def _create_day_converter(sample: Any, data: DataSettings) -> _DayConverter | None:
    if isinstance(sample, datetime):
        return _DayConverter(lambda day: datetime.combine(day, time(), sample.tzinfo and UTC), datetime.date)
    if isinstance(sample, date):
        return _DayConverter(lambda day: day, lambda day: day)
    if isinstance(sample, str) and not data.time_format:
        return _DayConverter(date.isoformat, lambda text: datetime.strptime(text[:10], "%Y-%m-%d").date())
    if (
        type(sample) in (int, float)
        and not data.time_parts
        and (unit := data.time_unit or infer_unix_unit(str(sample)))
    ):
        origin = datetime.fromisoformat((data.time_unit and data.time_origin) or _EPOCH).date()
        per_day = 86_400 / _SECONDS[unit]
        return _DayConverter(
            lambda day: round((day - origin).days * per_day), lambda value: origin + timedelta(value // per_day)
        )
    return None


def _iter_daily_parts(
    batches: Iterator[pl.DataFrame], column: str | None, converter: _DayConverter | None
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Regroup `batches` into one titled part per day. A day above `_MAX_PART_VALUES` has several parts."""
    pending: list[pl.DataFrame] = []
    pending_day, part_counts = None, Counter[str]()

    def create_part() -> tuple[str, pl.DataFrame]:
        title = str(pending_day or "rows")
        part_counts[title] += 1
        return title if part_counts[title] == 1 else f"{title}, part {part_counts[title]}", pl.concat(
            pending, how="vertical_relaxed"
        )

    for batch in batches:
        for day, rows in _split_batch_by_day(batch, column, converter):
            if pending and (day != pending_day or sum(map(len, pending)) * rows.width > _MAX_PART_VALUES):
                yield create_part()
                pending = []
            pending.append(rows)
            pending_day = day
    if pending:
        yield create_part()


def _split_batch_by_day(
    batch: pl.DataFrame, column: str | None, converter: _DayConverter | None
) -> Iterator[tuple[date | None, pl.DataFrame]]:
    def get_day(position: int) -> date | None:
        with suppress(ValueError, TypeError, OverflowError):
            return converter.to_day(batch[column][position]) if converter and column else None
        return None

    def is_other_day(day: date | None, position: int) -> bool:
        return get_day(position) != day

    start = 0
    while start < batch.height:
        end = bisect_left(range(batch.height), True, start + 1, key=partial(is_other_day, get_day(start)))
        yield get_day(start), batch[start:end]
        start = end


class _Spool:
    """An anonymous temporary file, which is deleted when its last part is garbage-collected."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, part: pl.DataFrame) -> tuple[str, Callable[[], bytes], int]:
        """Append `part` as Parquet, and return its digest, a function that reads it, and its size."""
        # A table's row order is undefined, so sort to give the same rows the same bytes.
        sort_keys = [pl.nth(index) for index, dtype in enumerate(part.dtypes) if not dtype.is_nested()]
        buffer = io.BytesIO()
        part.sort(sort_keys or pl.lit(0)).rechunk().write_parquet(buffer, compression="lz4", statistics=False)
        content, start = buffer.getvalue(), self._file.tell()
        size = self._file.write(content)
        return compute_sha256(content), lambda: os.pread(self._file.fileno(), size, start), size


@dataclass(frozen=True)
class LazyTable:
    """A `QueryableTable` over a polars `LazyFrame`, for Delta tables and in-memory frames."""

    name: str
    rows: pl.LazyFrame
    version: int | None = None
    translate_errors: Callable[[], AbstractContextManager[None]] = nullcontext

    def list_columns(self) -> list[str]:
        """Return the column names."""
        return self.rows.collect_schema().names()

    def get_largest_values(self, column: str, count: int) -> list[Any]:
        """Return the `count` largest non-null values of `column`, in descending order."""
        return self._evaluate(self._select_column(column).drop_nulls().top_k(count)).sort(descending=True).to_list()

    def get_minimum(self, column: str) -> Any:
        """Return the smallest value of `column`."""
        return self._evaluate(self._select_column(column).min()).item()

    def has_non_iso_values(self, column: str) -> bool:
        """Return whether any value of `column` does not start with a date like 2024-01-31."""
        return not self._evaluate(self._select_column(column).str.contains(r"^\d{4}-\d\d-\d\d").all()).item()

    def iter_batches(self, column: str | None, low: Any, high: Any) -> Iterator[pl.DataFrame]:
        """Yield the rows whose `column` is null or in [`low`, `high`), sorted by `column`."""
        with self.translate_errors():
            yield from (self.rows if column is None else self._select_range(column, low, high)).collect_batches()

    def _evaluate(self, expression: pl.Expr) -> pl.Series:
        with self.translate_errors():
            return self.rows.select(expression).collect().to_series()

    def _select_range(self, column: str, low: Any, high: Any) -> pl.LazyFrame:
        rows, value = self.rows, self._select_column(column)
        dtype = rows.collect_schema()[column]

        def to_literal(limit: Any) -> pl.Expr:
            return pl.lit(limit).cast(dtype) if dtype.is_temporal() else pl.lit(limit)

        if low is not None:
            rows = rows.filter((value >= to_literal(low)) | value.is_null())
        if high is not None:
            rows = rows.filter((value < to_literal(high)) | value.is_null())
        return rows.sort(value)

    def _select_column(self, column: str) -> pl.Expr:
        """Select `column` by index, since polars interprets some names as patterns."""
        return pl.nth(self.list_columns().index(column))


def scan_delta_table(location: str, alias: str | None = None) -> LazyTable:
    """Open the latest commit at `location`, ignoring later commits. Messages name the table `alias`, if given."""
    deltalake = import_optional("deltalake")
    # deltalake reads the same AWS_ variables as the S3 client, but needs an option to allow plain HTTP.
    options = {"allow_http": "true"} if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http:") else {}
    name = alias or PurePosixPath(location).name
    translate_errors = partial(_translate_delta_errors, name, is_remote=location.startswith(S3_SCHEME))
    with translate_errors():
        table = deltalake.DeltaTable(location, storage_options=options)
        try:
            rows = pl.scan_delta(table, storage_options=options or None)
            rows.collect_schema()  # polars checks the table's protocol lazily
        except deltalake.exceptions.DeltaProtocolError:
            # Column mapping, for example. deltalake's own engine supports more reader features.
            rows = pl.DataFrame(pa.table(table.scan())).lazy()
    return LazyTable(name, rows, table.version(), translate_errors)


@contextmanager
def _translate_delta_errors(name: str, *, is_remote: bool) -> Iterator[None]:
    """Refuse a table whose protocol, log or data files cannot be read. An object store's outage is retried."""
    try:
        yield
    except (
        import_optional("deltalake").exceptions.DeltaError,
        pl.exceptions.PolarsError,
        pa.ArrowException,
        OSError,
    ) as error:
        message = f"The Delta table {name} cannot be read ({type(error).__name__})."
        if is_remote and isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError):
            outage = Unavailable(f"{message} Check that the object store is up, then run again.")
            outage.is_transient = True
            raise outage.with_private_detail(str(error)) from None
        message += (
            " Check your access, that its log and data files are complete, and that the package deltalake supports "
            "its reader features."
        )
        raise create_refusal("source", message).with_private_detail(str(error)) from None


def scan_frame(frame: Any, name: str) -> LazyTable:
    """Wrap a pandas or polars `frame` as a `LazyTable`. A named pandas index becomes a column."""
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        named_levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        frame = frame.reset_index(named_levels) if named_levels else frame
        columns = {str(index): convert_pandas_series(frame.iloc[:, index]) for index in range(frame.shape[1])}
        frame = _restore_headers(Table.from_frame(name, list(map(str, frame.columns)), pl.DataFrame(columns)))
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise UsageError(f"Rows must be a pandas or polars DataFrame, not {type(frame).__name__}.")
    categorical_columns = pl.col(pl.Categorical, pl.Enum)
    return LazyTable(name, frame.lazy().with_columns(categorical_columns.cast(pl.String)))


def _restore_headers(table: Table) -> pl.DataFrame:
    return table.frame[list(table.headers)].rename(table.headers)


def convert_pandas_series(column: "pd.Series") -> pl.Series:
    """Convert `column` to polars. Mixed types become text, as in a CSV, and so does a type that polars lacks."""
    with suppress(pa.ArrowException):
        values = pa.array(column, from_pandas=True)
        if pa.types.is_timestamp(values.type) and values.type.tz:
            values = values.cast(pa.timestamp(values.type.unit, "UTC"))
        if not isinstance(values.type, pa.BaseExtensionType):
            return pl.Series(values)
    return pl.Series(pa.array(column.astype("string"), from_pandas=True))
