"""Array type aliases, and the integer keys that identify rows.

A row key is `day_number * 2**32 + position`, where `position` is the row's index in its daily partition.
"""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.schemas.partitions import DailyRows

Matrix = NDArray[np.float32]
Floats = NDArray[np.float64]
Labels = NDArray[np.int16]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
AnyFloats = NDArray[np.floating[Any]]
RowKeys = NDArray[np.int64]
_EPOCH = date(1970, 1, 1)
_KEYS_PER_DAY = 2**32
# Expressions that decode the row keys in a frame's column `row`.
ROW_DAY_NUMBER = pl.col("row") // _KEYS_PER_DAY
ROW_DAY = ROW_DAY_NUMBER.cast(pl.Date)
ROW_POSITION = pl.col("row") % _KEYS_PER_DAY
ROW_KEY_TEXT = pl.format("{}:{}", ROW_DAY, ROW_POSITION)


def to_day_number(day: date) -> int:
    """Convert `day` to the number of days since 1970-01-01."""
    return (day - _EPOCH).days


def make_row_key(day: date, position: int) -> int:
    """Return the key of the row at `position` in the partition of `day`."""
    return to_day_number(day) * _KEYS_PER_DAY + position


def make_row_keys(day: date, positions: NDArray[np.intp]) -> RowKeys:
    """Return the keys of the rows at `positions` in the partition of `day`."""
    return np.asarray(make_row_key(day, 0) + positions, np.int64)


def list_row_keys(days: Sequence[DailyRows]) -> RowKeys:
    """Return the keys of all rows of `days`, in order."""
    return np.concatenate(
        [create_empty_row_keys(), *(make_row_keys(day.day, np.arange(day.row_count)) for day in days)]
    )


def create_empty_row_keys() -> RowKeys:
    """Return an empty array of row keys."""
    return np.empty(0, np.int64)


def get_row_day(row: int) -> date:
    """Return the date encoded in the row key `row`."""
    return _EPOCH + timedelta(int(row) // _KEYS_PER_DAY)


def get_row_day_numbers(rows: RowKeys) -> NDArray[np.int64]:
    """Return the day number encoded in each of the row keys `rows`."""
    return rows // _KEYS_PER_DAY


def get_row_position(row: int) -> int:
    """Return the index within its daily partition that the row key `row` encodes."""
    return int(row) % _KEYS_PER_DAY


def format_row_key(row: int) -> str:
    """Format the row key `row` as date and position, like 2024-01-31:17."""
    return f"{get_row_day(row)}:{get_row_position(row)}"
