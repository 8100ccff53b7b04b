"""Reader for Excel workbooks.

Calamine allocates a dense array for a sheet's whole range, so each sheet is measured before it is loaded.
"""

import io
import re
import string
import zipfile
from collections import Counter
from functools import lru_cache
from itertools import chain
from typing import Any
from xml.parsers import expat

import polars as pl
from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from foldproof.config.sections import ParsingOptions
from foldproof.exceptions import create_refusal, suggest_name
from foldproof.sources import limits
from foldproof.sources.casting import SPREADSHEET_ERROR
from foldproof.sources.tables import (
    HEADER_SEARCH_ROWS,
    HeaderValidator,
    Table,
    create_empty_file_error,
    find_header_row,
    parse_multilevel_header,
)

_SHEET_OR_SHARED_STRINGS = re.compile(rb"<([\w.-]+:)?(worksheet|sheetData|sst)\b")


def read_workbook(name: str, content: bytes, options: ParsingOptions, validate_header: HeaderValidator) -> Table:
    """Read one sheet of the workbook `content` as a table of text."""
    _require_within_limits(name, content)
    sheet = _select_sheet(name, content, options)
    cells: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    row_numbers = [number for number, row in enumerate(cells, 1) if row.count("") < len(row)]
    rows = [list(map(_format_cell, cells[number - 1])) for number in row_numbers]
    if (header_index := find_header_row(rows[:HEADER_SEARCH_ROWS])) is None:
        raise create_empty_file_error(name)
    headers, header_height = parse_multilevel_header(rows[header_index : header_index + HEADER_SEARCH_ROWS])
    header_index += header_height - 1
    limits.require_shape(name, len(rows), len(headers))
    validate_header(headers)
    frame = pl.DataFrame(
        rows[header_index + 1 :], schema={str(index): pl.String for index in range(len(headers))}, orient="row"
    )
    return Table.from_frame(name, headers, frame, lambda position: f"row {row_numbers[header_index + 1 + position]}")


def _select_sheet(name: str, content: bytes, options: ParsingOptions) -> CalamineSheet:
    """Return the sheet that `options` names, or else the only visible sheet with more than one column."""
    title = options.sheet
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    if title is not None and title not in book.sheet_names:
        raise create_refusal("file", f"{name} has no sheet {title!r}. {suggest_name(title, book.sheet_names)}")
    visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    titles = [title] if title else visible
    sheets = [book.get_sheet_by_name(title, load_merged_cells=False) for title in titles]
    tables = [sheet for sheet in sheets if sheet.width > 1]
    if len(tables) != 1:
        sheet_names = ", ".join(repr(sheet.name) for sheet in tables) or "none"
        message = f"{name} must have one sheet with a table, and has {sheet_names}. "
        message += f"Name it with `sheet` in {options.section_name}."
        raise create_refusal("file", message)
    return tables[0]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, CellError):
        return SPREADSHEET_ERROR
    # Excel rounds beyond 15 digits. Such a number keeps its exponent, so that the rounding can be detected.
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return f"{cell:.0f}"
    return str(cell)


class _SheetExtent:
    """The range that the values of one XML part of a workbook occupy. Its declared <dimension> is ignored."""

    def __init__(self) -> None:
        self.rows = self.columns = self.value_count = 0
        self.shared_sizes: list[int] = []  # the lengths of the shared strings, by index
        self.shared_uses: Counter[int] = Counter()
        self._row = self._column = 0
        self._in_cell = self._is_shared = False
        self._text: list[str] = []

    def handle_start_tag(self, tag: str, attributes: dict[str, str]) -> None:
        """Track the current row and column."""
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self._in_cell, self._is_shared = True, attributes.get("t") == "s"
            self._column += 1
            if address := attributes.get("r"):
                letters = address.rstrip(string.digits)
                self._row, self._column = int(address[len(letters) :]), _parse_column_letters(letters)
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
        elif tag in ("v", "is", "si"):
            self._text.clear()

    def handle_end_tag(self, tag: str) -> None:
        """Count a completed value or shared string."""
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self._in_cell = False
        elif tag == "si":
            self.shared_sizes.append(sum(map(len, self._text)))
        elif tag in ("v", "is") and self._in_cell:
            self.value_count += 1
            self.rows, self.columns = max(self.rows, self._row), max(self.columns, self._column)
            if self._is_shared and self._text:
                self.shared_uses[int("".join(self._text))] += 1

    def measure(self, workbook: zipfile.ZipFile, part: zipfile.ZipInfo) -> None:
        """Stream `part` of `workbook` through the XML parser to measure its extent."""
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self.handle_start_tag, self.handle_end_tag
        parser.CharacterDataHandler = self._text.append
        with workbook.open(part) as stream:
            chunk = stream.read(2**20).lstrip()
            has_cells = _SHEET_OR_SHARED_STRINGS.search(chunk)
            # Every part is read to its end, where zipfile detects an understated size.
            while chunk:
                if has_cells:
                    parser.Parse(chunk)
                chunk = stream.read(2**20)


@lru_cache(2**14)
def _parse_column_letters(letters: str) -> int:
    if not re.fullmatch("[A-Za-z]{1,7}", letters):
        raise ValueError("not a cell's address")
    return sum((ord(letter) - ord("A") + 1) * 26**position for position, letter in enumerate(reversed(letters.upper())))


def _require_within_limits(name: str, content: bytes) -> None:
    """Refuse a workbook whose decompressed size, dense size or expanded shared strings exceed the limits."""
    max_bytes = limits.get_max_decompressed_size(len(content))
    extents = []
    with zipfile.ZipFile(io.BytesIO(content)) as workbook:
        limits.require_decompressed_size(name, sum(part.file_size for part in workbook.infolist()), max_bytes)
        for part in workbook.infolist():
            extents.append(_SheetExtent())
            extents[-1].measure(workbook, part)
    if not (value_count := sum(extent.value_count for extent in extents)):
        raise create_refusal("file", f"{name} is empty, or not in the format of its suffix. Deliver it again.")
    dense_size = sum(extent.rows * extent.columns for extent in extents)
    if dense_size > limits.get_max_dense_size(value_count):
        largest = max(extents, key=lambda extent: extent.rows * extent.columns)
        description = (
            f"has a sheet that reaches row {largest.rows:,} and column {largest.columns:,}, "
            "past the limit on missing values"
        )
        raise limits.create_limit_error(name, description, "Delete what lies outside its table; Ctrl+End leads there.")
    sizes = dict(enumerate(chain.from_iterable(extent.shared_sizes for extent in extents)))
    use_counts = sum((extent.shared_uses for extent in extents), Counter[int]())
    text_bytes = sum(sizes.get(index, 0) * count for index, count in use_counts.items())
    limits.require_decompressed_size(name, text_bytes, max_bytes)
