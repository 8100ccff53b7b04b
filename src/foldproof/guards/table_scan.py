"""The search of any table for oversampled rows, without a config or a run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from foldproof.config.sections import ParsingOptions
from foldproof.data.arrays import Indices
from foldproof.exceptions import Refusal, create_refusal
from foldproof.guards.collinearity import InterpolationSearch, compute_column_std
from foldproof.guards.columns import is_clock
from foldproof.guards.duplicates import Fingerprints, could_be_ids, find_duplicates, hash_rows
from foldproof.guards.statistics import FlaggedCount, get_tolerated_rate
from foldproof.schemas.protocol import GuardParams
from foldproof.sources import casting
from foldproof.sources.tables import Table
from foldproof.sources.times import find_date_orders, infer_unix_unit, match_time_values, read_times

_MAX_CLASSES = 100
_NO_ROWS = np.empty(0, np.intp)
_MAJORITY_SIZE_RATIO = 1.5
_TYPE_SAMPLE_ROWS = 5_000
_DATE_SAMPLE_ROWS = 20


@dataclass(frozen=True, eq=False)
class TableScanResult:
    """The indices of the interpolated and of the duplicated rows of a table."""

    interpolated: Indices
    duplicated: Indices
    columns: list[str]  # the numeric columns, which were searched for collinear rows

    @property
    def synthetic(self) -> Indices:
        """The indices of all synthetic rows."""
        return np.union1d(self.interpolated, self.duplicated)


def scan_table(table: Table, label: str, params: GuardParams, exclude: Sequence[str] = ()) -> TableScanResult:
    """Search each class of the column `label` for interpolated and duplicated rows, ignoring the columns `exclude`."""
    skipped = {table.get_column(name).name for name in (label, *exclude)}
    y = casting.normalize_labels(table.get_column(label)).str.to_lowercase()
    if y.n_unique() > _MAX_CLASSES or y.null_count() == len(y):
        raise create_refusal(
            "label", f"{label!r} has {y.drop_nulls().n_unique():,} values; name a column of classes.", label
        )
    classes = [np.flatnonzero((y == name).fill_null(False).to_numpy()) for name in y.drop_nulls().unique().sort()]
    scalar_fields = [
        field for field in table.headers if field not in skipped and casting.is_scalar_type(table.frame[field].dtype)
    ]
    numbers = casting.cast_columns(table, dict.fromkeys(_select_numeric_fields(table, scalar_fields), "number"))
    rows = table.frame.select(scalar_fields).with_columns(numbers.get_columns())
    columns = [table.headers[field] for field in numbers.columns]
    return TableScanResult(
        _find_interpolated(numbers, classes, params), _find_duplicates(table, rows, classes, params), columns
    )


def _select_numeric_fields(table: Table, fields: list[str]) -> list[str]:
    masks_by_field = casting.classify_values(table, fields)

    def is_numeric(field: str) -> bool:
        counts = {value_type: int(mask.sum()) for value_type, mask in masks_by_field[field].items()}
        return casting.infer_kind(counts) == "number"

    return list(filter(is_numeric, fields))


def _find_duplicates(table: Table, rows: pl.DataFrame, classes: Sequence[Indices], params: GuardParams) -> Indices:
    """Return the indices of the duplicates in the classes that have significantly many."""
    if params.pre_split_oversampling is None or not rows.width:
        return _NO_ROWS
    sample = rows.gather_every(1 + rows.height // _TYPE_SAMPLE_ROWS)
    dates = [column.name for column in sample if _is_time_column(column)]
    # The class with the most distinct rows is taken as real. New ids and times must not make duplicates distinct.
    parameters, order = params.oversampling_search.duplicates, pl.int_range(sample.height, eager=True)
    ids_and_clocks = [column.name for column in sample if could_be_ids(column, parameters) or is_clock(column, order)]
    content = rows.drop(*dates, *ids_and_clocks)
    real_class = max(classes, key=lambda members: (content[members].n_unique() if content.width else 0, len(members)))
    y = np.zeros(rows.height, np.int16)
    for label, members in enumerate(classes, 1):
        if members is not real_class and len(members) <= _MAJORITY_SIZE_RATIO * len(real_class):
            y[members] = label

    time_fields = dates or [field for field in rows.columns if _holds_unix_times(table.frame[field])]
    if (event_times := _read_event_times(table, time_fields)) is not None:
        rows = rows.with_columns(time=event_times)
    real_rows = rows[real_class[:: 1 + len(real_class) // _TYPE_SAMPLE_ROWS]]

    def hash_real_rows(fields: Sequence[str]) -> Fingerprints:
        return hash_rows(rows[list(fields)])[real_class]

    is_duplicate = np.zeros(rows.height, np.bool_)
    for duplicates in find_duplicates(rows, y, real_rows, hash_real_rows, params, time_fields):
        if duplicates.is_significant(y > 0, params.alpha):
            is_duplicate |= duplicates.copies
    return np.flatnonzero(is_duplicate)


def _is_time_column(column: pl.Series) -> bool:
    if column.dtype.is_numeric():
        return False
    first = column.drop_nulls().head(_DATE_SAMPLE_ROWS)
    return column.dtype.is_temporal() or 2 * match_time_values(first, ParsingOptions()).sum() > len(first)


def _holds_unix_times(column: pl.Series) -> bool:
    first = column.drop_nulls().head(_DATE_SAMPLE_ROWS).cast(pl.String)
    return len(first) > 0 and all(map(infer_unix_unit, first))


def _read_event_times(table: Table, fields: Sequence[str]) -> pl.Series | None:
    """Parse the time column with the fewest missing values and, among those, the latest median."""
    candidates, options = [], ParsingOptions()
    for field in fields:
        with suppress(Refusal):  # `check` takes any table, so an unreadable column is only not the time
            orders = find_date_orders(table, [field], options)
            candidates.append(read_times(table, field, options, orders[0] if orders else None))
    return max(candidates, key=lambda times: (times.count(), times.to_physical().median() or 0), default=None)


def _find_interpolated(numbers: pl.DataFrame, classes: Sequence[Indices], params: GuardParams) -> Indices:
    if numbers.width < 2:
        return _NO_ROWS
    values = numbers.to_numpy()
    column_std = compute_column_std(values)
    searches = [InterpolationSearch(values[members], column_std, params.oversampling_search) for members in classes]
    synthetic = []
    for members, search in zip(classes, searches, strict=True):
        others = [other for other in searches if other is not search]
        synthetic.append(members[_find_class_synthetic_rows(search, others, params)])
    return np.sort(np.concatenate(synthetic))


def _find_class_synthetic_rows(
    search: InterpolationSearch, others: Sequence[InterpolationSearch], params: GuardParams
) -> Indices:
    """Return the indices of the interpolated rows within a class, or none if chance explains their number."""
    if not search.compute_collinear_fraction():
        return _NO_ROWS
    largest_other = max((other.row_count for other in others), default=0)
    # A class that far outnumbers the others was oversampled only if most of its rows are synthetic.
    if others and search.row_count > _MAJORITY_SIZE_RATIO * largest_other and search.compute_collinear_fraction() < 0.5:
        return _NO_ROWS
    # Collinearity that the other classes show too is a property of the real data.
    comparable = [other for other in others if other.row_count >= min(100, largest_other)]
    baseline_rate = min((other.compute_fraction_at_size(search.row_count) for other in comparable), default=0)
    tolerated_rate = get_tolerated_rate(
        baseline_rate, params.null_collinearity_rate, params.oversampling_search.baseline_factor
    )
    if tolerated_rate >= 1:
        return _NO_ROWS
    synthetic = np.flatnonzero(search.find_synthetic())
    return (
        synthetic
        if FlaggedCount(len(synthetic), search.row_count).is_significant(tolerated_rate, params.alpha)
        else _NO_ROWS
    )
