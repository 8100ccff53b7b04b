"""The file reader that `run`, `init`, `check` and `predict` share. A file's suffix selects its format.

Small files are processed in batches, since one polars call costs as much as a few thousand values.
"""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import TypeVar
from xml.parsers.expat import ExpatError

import numpy as np
import polars as pl
import pyarrow as pa
from python_calamine import CalamineError

from foldproof.config.sections import ParsingOptions
from foldproof.exceptions import FoldproofError, create_refusal
from foldproof.sources import limits
from foldproof.sources.excel import read_workbook
from foldproof.sources.files import SourceFile
from foldproof.sources.numbers import has_only_plain_numbers, normalize_numbers
from foldproof.sources.parquet import read_parquet
from foldproof.sources.tables import HeaderValidator, Table, to_field_name
from foldproof.sources.text import read_delimited, read_json_lines, transcode_to_utf8
from foldproof.system.processes import parallel_map

R = TypeVar("R")
# The column with the index of each row's table in a batch.
TABLE_INDEX = "part"
_BATCH_BYTES = 2**19
_CORRUPTION_ERRORS = (
    pl.exceptions.PolarsError,
    pa.ArrowException,
    CalamineError,
    ExpatError,
    zipfile.BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    ValueError,
    LookupError,  # raised by expat for an unknown encoding
    RuntimeError,  # raised by zipfile for encryption or an unknown compression method
)


def map_file_batches(function: Callable[[Sequence[SourceFile]], list[R]], files: Iterable[SourceFile]) -> Iterator[R]:
    """Apply `function` to batches of `files` in parallel, and yield one result per file.

    An error must name its file, so a batch that fails is retried file by file.
    """

    def process_batch(batch: list[SourceFile]) -> list[R]:
        if len(batch) > 1:
            with suppress(FoldproofError):
                return function(batch)
        return [result for file in batch for result in function([file])]

    return chain.from_iterable(parallel_map(process_batch, _batch_files(files)))


def _batch_files(files: Iterable[SourceFile]) -> Iterator[list[SourceFile]]:
    batch: list[SourceFile] = []
    size = 0
    for file in files:
        if batch and size + file.size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += file.size
    if batch:
        yield batch


def group_by_schema(tables: Iterable[Table]) -> Iterator[list[Table]]:
    """Group consecutive `tables` that have the same columns and types."""
    return (
        list(group)
        for _, group in groupby(tables, lambda table: (table.headers, table.frame.columns, table.frame.dtypes))
    )


def concat_tables(tables: Sequence[Table]) -> Table:
    """Concatenate `tables` of one schema, and add the column `TABLE_INDEX`. The result has the first table's name."""
    frame = pl.concat([table.frame for table in tables], rechunk=len(tables) > 1)
    table_indices = np.repeat(np.arange(len(tables), dtype=np.uint32), [table.frame.height for table in tables])
    combined = tables[0].with_frame(frame.hstack([pl.Series(TABLE_INDEX, table_indices)]))
    # The first file cannot locate another file's row. `map_file_batches` finds the line when it retries.
    return combined if len(tables) == 1 else replace(combined, locate_row=lambda _: "or a file after it")


def get_table_slices(combined: Table, count: int) -> list[slice]:
    """Return the row range in `combined` of each of its `count` tables. Rows may have been dropped since."""
    boundaries = combined.frame[TABLE_INDEX].to_numpy().searchsorted(np.arange(count + 1, dtype=np.uint32)).tolist()
    return [slice(start, end) for start, end in pairwise(boundaries)]


def split_tables(combined: Table, tables: Sequence[Table]) -> list[Table]:
    """Split `combined` back into the `tables` that were concatenated, each with its current rows."""
    frame, pairs = combined.frame.drop(TABLE_INDEX), zip(tables, get_table_slices(combined, len(tables)), strict=True)
    return [table.with_frame(frame.slice(span.start, span.stop - span.start)) for table, span in pairs]


def read_table(
    file: SourceFile,
    options: ParsingOptions,
    verbatim: Collection[str] = (),
    time: str = "",
    validate_header: HeaderValidator = lambda _: None,
) -> Table:
    """Read `file` as a `Table`.

    Numbers in the columns `verbatim` are not normalized. The column `time` may exist only in the file's path. A caller
    whose errors are stored or shared must pass `validate_header`, so that no message quotes a row of values.
    """
    return read_files([file], options, verbatim, time, lambda _: validate_header)[0]


def read_files(
    files: Sequence[SourceFile],
    options: ParsingOptions,
    verbatim: Collection[str],
    time: str,
    create_header_validator: Callable[[SourceFile], HeaderValidator],
) -> list[Table]:
    """Read each of `files` as `read_table` does. An error may name the wrong one of them."""
    parsed, delimiters = zip(
        *(_parse_file(file, options, create_header_validator(file)) for file in files), strict=True
    )
    verbatim_fields, tables = set(map(to_field_name, (*verbatim, time))), list[Table]()
    for group in group_by_schema(parsed):
        combined = concat_tables(group)
        _require_short_fields(combined)
        _require_one_header(combined)
        combined = _drop_empty_rows(combined)
        # The number format is inferred per file, unless no file of the group has formatted numbers.
        is_plain = (
            len(group) > 1
            and {*delimiters} == {","}
            and has_only_plain_numbers(combined, options.decimal, verbatim_fields)
        )
        for table in split_tables(combined, group):
            delimiter = delimiters[len(tables)]
            tables.append(table if is_plain else normalize_numbers(table, options, delimiter, verbatim_fields))
    return [_add_path_columns(table, file, time) for table, file in zip(tables, files, strict=True)]


def _parse_file(file: SourceFile, options: ParsingOptions, validate_header: HeaderValidator) -> tuple[Table, str]:
    """Parse `file` in the format of its suffix, and return the table and its delimiter."""
    content, name, format_name = file.read_verified(), file.name, (file.suffix or file.name).lower().removesuffix(".gz")
    _require_no_database(name, content, options.section_name)
    try:
        if name.lower().endswith(".gz"):
            content = _decompress_gzip(name, content)
        delimiter = ","
        if format_name.endswith((".parquet", ".pq")):
            table = read_parquet(name, content, validate_header)
        elif format_name.endswith((".xlsx", ".xlsm")):
            table = read_workbook(name, content, options, validate_header)
        elif format_name.endswith((".jsonl", ".ndjson", ".json")):
            table = read_json_lines(
                name, transcode_to_utf8(name, content, "utf-8", options.section_name), validate_header
            )
        else:
            table, delimiter = read_delimited(
                name, transcode_to_utf8(name, content, options.encoding, options.section_name), validate_header
            )
    except BaseException as error:
        if not _is_corruption_error(error):
            raise
        raise create_refusal(
            "file", f"{name} is truncated, corrupt, or not in the format of its suffix. Deliver it again."
        ) from None
    return table, delimiter


def _is_corruption_error(error: BaseException) -> bool:
    # Each Rust library has a PanicException of its own. Arrow's MemoryError says nothing about the file.
    panic = type(error).__name__ == "PanicException"
    return panic or (isinstance(error, _CORRUPTION_ERRORS) and not isinstance(error, MemoryError))


def _decompress_gzip(name: str, content: bytes) -> bytes:
    """Decompress `content` within the limits. A large file is read twice, first only to measure it."""
    size, max_bytes = 0, limits.get_max_decompressed_size(len(content))
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
        first_chunk = chunk = stream.read(limits.MAX_LINE_BYTES)
        while chunk:
            size += len(chunk)
            limits.require_decompressed_size(name, size, max_bytes)
            limits.require_line_length(name, chunk)
            chunk = stream.read(limits.MAX_LINE_BYTES)
        if size == len(first_chunk):
            return first_chunk
        stream.seek(0)
        return stream.read(size)


def _require_short_fields(table: Table) -> None:
    frame = table.frame
    for longest in frame.select(pl.col(table.text_fields).str.len_bytes().max()):
        if (longest[0] or 0) > limits.MAX_FIELD_LENGTH:
            message = (
                f"a field is longer than the limit of {limits.MAX_FIELD_LENGTH:,} bytes. "
                "Shorten it, or close its quote."
            )
            too_long = frame[longest.name].str.len_bytes() > limits.MAX_FIELD_LENGTH
            raise table.create_value_error("limits", longest.name, too_long, message)


def _require_one_header(table: Table) -> None:
    """Refuse a repeated header row. The last two text columns are compared, since the first may have a BOM."""
    if len(fields := table.text_fields[-2:]) < 2:
        return
    before_last, last = (table.frame[field].str.strip_chars() == table.headers[field] for field in fields)
    if (is_header := (before_last & last).fill_null(False)).any():
        message = "the header is repeated here, as in concatenated files. Remove it, or deliver the files separately."
        raise create_refusal("file", f"{table.name}, {table.locate_row(is_header.arg_max() or 0)}: {message}")


def _require_no_database(name: str, content: bytes, section_name: str) -> None:
    if content.startswith(b"SQLite format 3\0"):
        fix = f'source = "sqlite:///{name}" and a `table` or `query`'
        raise create_refusal("source", f"{name} is an SQLite database. To train on it, set {fix} in {section_name}.")
    if content[8:12] == b"DUCK":
        fix = "COPY your_table TO 'rows.parquet'"
        raise create_refusal("source", f"{name} is a DuckDB database. Export its table with {fix}, and name that file.")


def _drop_empty_rows(table: Table) -> Table:
    frame = table.frame
    is_empty = pl.repeat(True, frame.height, eager=True)
    for field in table.headers:
        column = frame[field]
        if column.dtype == pl.String:
            is_empty &= (column.str.strip_chars() == "").fill_null(True)
        else:
            is_empty &= column.is_null()
        if not is_empty.any():
            return table
    return table.with_frame(frame.filter(~is_empty))


def parse_path_columns(file: SourceFile, time: str) -> dict[str, str | None]:
    """Return the columns that the Hive directories of `file` give, like region=EU/date=2020-01-31/.

    If `time` is set, a date in the path is used only as that column.
    """
    parts = {to_field_name(key): (key, value) for key, value in file.hive_partitions.items()}
    year, month, day = (parts.pop(to_field_name(key), (key, None))[1] for key in ("year", "month", "day"))
    if year and month and day:
        parts.setdefault(to_field_name(time or "date"), (time or "date", f"{year}-{month}-{day}"))
    elif day:
        parts[to_field_name("day")] = ("day", day)
    return {
        key: value
        for key, value in parts.values()
        if to_field_name(key) == to_field_name(time) or not time or not re.match(r"\d{4}-?\d\d-?\d\d", value or "")
    }


def _add_path_columns(table: Table, file: SourceFile, time: str) -> Table:
    added = {
        key: value for key, value in parse_path_columns(file, time).items() if to_field_name(key) not in table.headers
    }
    if not added:
        return table
    frame = table.frame.with_columns(pl.lit(value, pl.String).alias(to_field_name(key)) for key, value in added.items())
    return replace(table, frame=frame, headers=table.headers | {to_field_name(key): key for key in added})
