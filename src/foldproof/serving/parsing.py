"""Parsing rules that are shared by model features and history inputs of rows that arrive as Python values.

`sources.casting` and `sources.times` define what a value means. A *plain* value is one that they would leave
unchanged, so it can skip the cost of building a `Table`. Every other value is parsed by them, in an `InputTable`.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from foldproof.exceptions import Finding, Refusal, unescape_spaces
from foldproof.features.events import KEY_SEPARATOR
from foldproof.sources.casting import FLOAT32_MAX
from foldproof.sources.tables import Table

INPUT_NAME = "The input"
_PLAIN_TEXT = re.compile(r"(?!(TRUE|True|FALSE|False)$)[\w:@/-]+")
_PLAIN_NUMBER_TYPES = (float, int)
_JSON_SCALAR_TYPES = {str, float, int, bool, type(None)}


class SlowPathRequiredError(Exception):
    """A signal that a value is not plain and must be parsed in an `InputTable`."""


class InvalidValueError(Refusal):
    """A refusal of one value, which also has a message for callers that name the row themselves."""

    message_without_row = ""


def create_invalid_value_error(check: str, location: str, column: str, problem: str) -> InvalidValueError:
    """Create the refusal of the value in `column` of the row at `location`, such as "row 3"."""
    message = f"column {column!r}: {problem}"
    error = InvalidValueError(Finding(check, (column,), f"{INPUT_NAME}, {location}, {message}"))
    error.message_without_row = unescape_spaces(message)
    return error


class InputTable(Table):
    """A table of posted values, whose value errors are `InvalidValueError`s if it has a single row."""

    def create_value_error(self, check: str, field: str, is_invalid: pl.Series, problem: str) -> Refusal:
        """Create the refusal of the first value of `field` for which `is_invalid` is true."""
        if self.frame.height > 1:
            return super().create_value_error(check, field, is_invalid, problem)
        return create_invalid_value_error(check, self.locate_row(0), self.headers[field], problem)


def require_scalar(value: object, column: str, row_index: int) -> None:
    """Refuse a nested `value` before polars sees it, since polars takes seconds to infer a deeply nested type."""
    if isinstance(value, list | dict | tuple):
        problem = "nested values are not numbers or categories."
        raise create_invalid_value_error("columns", f"row {row_index + 1}", column, problem)


def is_plain_number(value: Any) -> bool:
    """Return whether `value` is a Python float or int within the range of float32."""
    return type(value) in _PLAIN_NUMBER_TYPES and abs(value) < FLOAT32_MAX


def parse_plain_number(value: Any) -> float:
    """Return `value` as a float, or NaN for None. Raise `SlowPathRequiredError` if it is not plain."""
    if value is None:
        return np.nan
    if is_plain_number(value):
        return float(value)
    raise SlowPathRequiredError


def parse_plain_text(value: object) -> str | None:
    """Return `value` as a string, or None for None. Raise `SlowPathRequiredError` if it is not plain."""
    if value is None:
        return None
    if type(value) is int or (isinstance(value, str) and _PLAIN_TEXT.fullmatch(value)):
        return str(value)
    raise SlowPathRequiredError


def parse_plain_key(values: Sequence[object]) -> str | None:
    """Join the plain `values` of a key's columns, or return None if one is missing."""
    parts = list(map(parse_plain_text, values))
    return None if None in parts else KEY_SEPARATOR.join(map(str, parts))


def format_values(values: Sequence[object], column: str) -> list[str | None]:
    """Return the text that a CSV file would hold for each of the `values` of `column`, or None if it is missing."""
    if not set(map(type, values)) <= _JSON_SCALAR_TYPES:
        for row_index, value in enumerate(values):
            require_scalar(value, column, row_index)
    return [None if value is None or value != value else str(value) for value in values]
