"""Readers for delimited text and JSON Lines.

CleverCSV detects the delimiter, and Arrow splits the fields strictly. Every value is read as text, so no type is
inferred here.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.csv
from pydantic_core import from_json

from foldproof.exceptions import Refusal, create_refusal
from foldproof.sources import limits
from foldproof.sources.tables import (
    HEADER_SEARCH_ROWS,
    HeaderValidator,
    Table,
    create_empty_file_error,
    find_header_row,
    has_row_names,
    parse_multilevel_header,
)

_DELIMITERS = ",;\t|"
_SAMPLE_BYTES = 2**18


def transcode_to_utf8(name: str, content: bytes, encoding: str, section_name: str) -> bytes:
    """Convert `content` from `encoding` to UTF-8. Text in another encoding is refused even if it would decode."""
    limits.require_line_length(name, content)
    is_wide = encoding.startswith(("utf-16", "utf-32"))
    try:
        if content and (b"\0" in content[:1_000]) != is_wide:
            raise UnicodeDecodeError(encoding, content, 0, 1, "")
        if not is_wide and content.isascii():
            return content
        text = content.decode(encoding)
        if not encoding.startswith("utf") and "\ufffd" not in content.decode("utf-8", "replace"):
            raise UnicodeDecodeError(encoding, content, next(re.finditer(rb"[\x80-\xff]", content)).start(), 1, "")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        fix = f'Set `encoding` in {section_name}, like "utf-8", "cp1252" or "utf-16"; all files need the same.'
        raise create_refusal("encoding", f"{name}, line {line}: the text is not {encoding}. {fix}") from None
    return (content if encoding == "utf-8" else text.encode()).removeprefix(codecs.BOM_UTF8)


def read_delimited(name: str, content: bytes, validate_header: HeaderValidator) -> tuple[Table, str]:
    """Read delimited `content` as a table of text, and return it with the detected delimiter."""
    delimiter = _detect_delimiter(content)

    def iter_records() -> Iterator[tuple[int, list[str]]]:
        rows = csv.reader(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), delimiter=delimiter)
        try:
            yield from ((rows.line_num, row) for row in rows)
        except csv.Error:
            raise _create_field_length_error(f"{name}, line {rows.line_num},") from None

    first_line = re.split(rb"[\r\n]", content[:_SAMPLE_BYTES], maxsplit=1)[0]
    limits.require_shape(name, 1, first_line.count(delimiter.encode()) + 1)
    first_records = list(islice(iter_records(), HEADER_SEARCH_ROWS))
    if (header_index := find_header_row([row for _, row in first_records])) is None:
        raise create_empty_file_error(name)
    headers, header_height = parse_multilevel_header([row for _, row in first_records[header_index:]])
    header_index += header_height - 1
    header_line = first_records[header_index][0]
    if has_row_names(headers, [row for _, row in first_records[header_index + 1 :] if row]):
        headers = ["", *headers]
    limits.require_shape(name, content.count(b"\n"), len(headers))
    if any("\n" in header and header.count(delimiter) >= max(2, len(headers) - 1) for header in headers):
        message = "a quote opens in the header and spans rows up to this line. Double or remove unbalanced quotes."
        raise create_refusal("file", f"{name}, line {header_line}: {message}")
    validate_header(headers)

    def iter_data_records() -> Iterator[tuple[int, list[str]]]:
        return islice(iter_records(), header_index + 1, None)

    def locate_row(position: int) -> str:
        lines = (line for line, row in iter_data_records() if len(row) == len(headers))
        return f"line {next(islice(lines, position, None))}"

    column_names = [str(number) for number in range(len(headers))]
    try:
        arrow_table = _split_fields(content, delimiter, column_names, header_line)
    except pa.ArrowInvalid:
        _refuse_ragged_row(name, iter_data_records(), len(headers))
        if any(_has_values(row) for _, row in iter_data_records()):
            raise
        arrow_table = pa.table(dict.fromkeys(column_names, pa.array([], pa.string())))
    ends_inside_quotes = not content.endswith((b"\n", b"\r", b'"')) and content.count(b'"') % 2
    if ends_inside_quotes and arrow_table.num_rows:
        message = "the last row is truncated inside quotes. Deliver it again."
        raise create_refusal("file", f"{name}, {locate_row(arrow_table.num_rows - 1)}: {message}")
    table = Table.from_frame(name, headers, pl.DataFrame(arrow_table), locate_row)
    if len(headers) > 2 and content.count(b"\n") > header_line + arrow_table.num_rows:
        _refuse_unbalanced_quotes(table, delimiter, len(headers))
    ends_with_line_break = content[-_SAMPLE_BYTES:].rstrip(b" \x1a").endswith((b"\n", b"\r"))
    return replace(table, ends_with_line_break=ends_with_line_break), delimiter


def _split_fields(content: bytes, delimiter: str, names: list[str], header_line: int) -> pa.Table:
    return pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=header_line, use_threads=False, block_size=2**22),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(f' \t"{delimiter}') else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )


def _has_values(row: list[str]) -> bool:
    return any(value.strip() for value in row)


def _refuse_unbalanced_quotes(table: Table, delimiter: str, column_count: int) -> None:
    """Refuse a value that spans whole rows between two unbalanced quotes. It has one row's delimiters per line."""
    for field in table.headers:
        line_counts = table.frame[field].str.count_matches("\n", literal=True)
        delimiter_counts = table.frame[field].str.count_matches(delimiter, literal=True)
        spans_rows = (
            (line_counts > 0)
            & (delimiter_counts >= line_counts * (column_count - 1))
            & (delimiter_counts < (line_counts + 1) * (column_count - 1))
        )
        if spans_rows.any():
            message = (
                "a quote opens in this row and spans whole rows up to this line. Double or remove unbalanced quotes."
            )
            raise table.create_value_error("file", field, spans_rows, message)


def _detect_delimiter(content: bytes) -> str:
    """Detect the delimiter from the first lines' punctuation only, so that a source's files share a cache entry."""
    lines = content[:_SAMPLE_BYTES].splitlines()[: HEADER_SEARCH_ROWS // 2]
    return _sniff_delimiter(
        b"\n".join(re.sub(rb'[^,;\t|"]+', b"a", line[:2_000]) for line in lines if line.strip()).decode()
    )


@lru_cache(256)
def _sniff_delimiter(punctuation: str) -> str:
    present = [delimiter for delimiter in _DELIMITERS if delimiter in punctuation]
    if len(present) < 2:
        return present[0] if present else ","
    import clevercsv

    dialect = clevercsv.Detector().detect(punctuation, delimiters=present)
    return (dialect and dialect.delimiter) or ","


def _refuse_ragged_row(name: str, records: Iterator[tuple[int, list[str]]], column_count: int) -> None:
    for line, row in records:
        if len(row) != column_count and _has_values(row):
            if len(row) > column_count:
                reason = "A value that holds the delimiter needs quotes."
            elif next(records, None):
                reason = "Complete the row."
            else:
                reason = "The last row is truncated; deliver the file again."
            raise create_refusal(
                "file", f"{name}, line {line}: {len(row)} fields, but the header has {column_count}. {reason}"
            )


def _create_field_length_error(location: str) -> Refusal:
    description = f"has a field longer than the limit of {limits.MAX_FIELD_LENGTH:,} characters"
    return limits.create_limit_error(location, description, "Look for a quote that is never closed.")


def read_json_lines(name: str, content: bytes, validate_header: HeaderValidator) -> Table:
    """Read JSON Lines `content` as a table of text."""
    keys = _collect_keys(name, content)
    validate_header(keys)
    frame = pl.read_ndjson(content, schema=dict.fromkeys(keys, pl.String))

    def locate_row(position: int) -> str:
        number, _ = next(islice(_iter_lines(content), position, None))
        return f"line {number}"

    return Table.from_frame(name, keys, frame, locate_row)


def _iter_lines(content: bytes) -> Iterator[tuple[int, bytes]]:
    return ((number, line) for number, line in enumerate(io.BytesIO(content), 1) if not line.isspace())


def _collect_keys(name: str, content: bytes) -> list[str]:
    """Return the keys of all lines, within the size limits.

    Schema inference in polars is quadratic in the number of keys, and does not limit nesting.
    """
    keys: dict[str, Any] = {}
    row_count = value_count = 0
    for number, line in _iter_lines(content):
        try:
            row = from_json(line, allow_inf_nan=False, cache_strings="keys")
        except ValueError:
            row = None
        if not isinstance(row, dict):
            message = "not one whole JSON object, or nested over 200 deep. JSON Lines has one object on each line."
            raise create_refusal("file", f"{name}, line {number}: {message}")
        keys |= row
        row_count += 1
        value_count += len(row)
        if len(keys) > limits.MAX_COLUMNS:
            limits.require_shape(f"{name}, up to line {number},", row_count, len(keys))
    if not keys:
        raise create_empty_file_error(name)
    limits.require_shape(name, row_count, len(keys))
    if row_count * len(keys) > limits.get_max_dense_size(value_count):
        description = (
            f"has {row_count:,} lines and {len(keys):,} keys but only {value_count:,} values, "
            "past the limit on missing values"
        )
        raise limits.create_limit_error(name, description, "Leave out the keys that few lines have.")
    return list(keys)
