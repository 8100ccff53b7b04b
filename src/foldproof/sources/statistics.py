"""Per-day statistics of each file, from which a run knows the whole source without reading it again."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from foldproof.config.sections import DataSettings, InputColumn
from foldproof.schemas.base import Record, Window
from foldproof.schemas.partitions import ColumnKind
from foldproof.sources import casting
from foldproof.sources.reader import get_table_slices
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.times import DateOrder, read_zoned_times


class FileStatistics(Record):
    """The headers, days, row counts and value class counts of one file."""

    headers: dict[str, str]
    date_orders: Annotated[
        tuple[DateOrder, ...] | None, Field(alias="orders")
    ]  # the valid date orders; see `find_date_orders`
    date_order: Annotated[DateOrder | None, Field(alias="order")]  # the date order with which `days` were parsed
    days: list[date]
    row_counts: Annotated[list[int], Field(alias="rows")]
    undated_count: Annotated[int, Field(alias="undated")] = 0  # the number of rows that were dropped for lack of a time
    unreadable_count: int = 0  # the number of rows that were quarantined before they were assigned to a day
    ends_with_line_break: bool | None = None  # None unless the file is delimited text
    # field -> value class -> count on each of `days`
    value_counts: Annotated[dict[str, dict[str, list[int]]], Field(alias="cells")]

    def overlaps(self, span: Window) -> bool:
        """Return whether the file's rows, including any without a day, may belong to `span`."""
        return not self.days or (self.days[0] <= span.last and self.days[-1] >= span.first)


def add_time_columns(table: Table, data: DataSettings, order: DateOrder | None, *, allow_undated: bool) -> Table:
    """Add the columns `time` and `day`, and drop the rows without a time.

    Unless `allow_undated`, such a row is refused if it has a label or the table has no label column.
    """
    zoned_times = read_zoned_times(table, table.get_column(data.time).name, data, order, "time")
    times = zoned_times["time"]
    frame = table.frame.with_columns(*zoned_times, day=times.dt.date())
    if times.has_nulls():
        is_invalid = times.is_null()
        if data.label:
            is_invalid &= read_labels(table, data).is_not_null()
        if is_invalid.any() and not allow_undated:
            message = "the time is empty, so the row belongs to no day. Fill it in or remove the row."
            raise table.create_value_error("time", to_field_name(data.time), is_invalid, message)
        frame = frame.drop_nulls("time")
    return table.with_frame(frame)


def read_labels(table: Table, data: DataSettings, *, required: bool = False) -> pl.Series:
    """Return the normalized labels of `table`, with null where a label is not known yet.

    Unless `required`, the label column may be absent, as in a file whose labels are all pending.
    """
    if data.label is None or not (required or to_field_name(data.label) in table.headers):
        return pl.repeat(None, table.frame.height, dtype=pl.String, eager=True)
    labels = casting.normalize_labels(table.get_column(data.label))
    if not data.unresolved:
        return labels
    unresolved = casting.normalize_labels(pl.Series(data.unresolved, dtype=pl.String)).str.to_lowercase()
    return labels.set(labels.str.to_lowercase().is_in(unresolved.implode()).fill_null(False), None)


def count_labels(tables: Iterable[Table], data: DataSettings) -> Counter[str]:
    """Count the rows of each known label. Without a label column, all rows count under the empty string."""
    counts = Counter[str]()
    for table in tables:
        if data.label:
            labels = read_labels(table, data).drop_nulls().str.to_lowercase()
            counts.update(dict(labels.alias("label").value_counts().iter_rows()))
        else:
            counts[""] += table.frame.height
    return counts


def count_rows_by_day(file_statistics: Iterable[FileStatistics]) -> Counter[date]:
    """Count the rows of each day in all of `file_statistics`."""
    counts = Counter[date]()
    for statistics in file_statistics:
        counts.update(dict(zip(statistics.days, statistics.row_counts, strict=True)))
    return counts


def select_feature_fields(headers: dict[str, str], data: DataSettings) -> list[str]:
    """Return the sorted fields of `headers` that are features under the settings `data`."""
    if data.features is not None:
        requested = {to_field_name(name) for name in data.features}
        return sorted(field for field in headers if field in requested)
    reserved = {to_field_name(name) for name in (*data.roles.values(), *data.time_parts, *data.exclude)}
    return sorted(field for field in headers if field not in reserved)


def compute_file_statistics(
    combined: Table,
    tables: Sequence[Table],
    data: DataSettings,
    inputs: Sequence[InputColumn],
    orders: tuple[DateOrder, ...] | None,
    order: DateOrder | None,
) -> list[FileStatistics]:
    """Compute the statistics of each of `tables`. `combined` is their concatenation, with time columns."""
    input_fields = combined.headers.keys() & {to_field_name(column.name) for column in inputs}
    masks = casting.classify_values(combined, sorted({*select_feature_fields(combined.headers, data), *input_fields}))
    if data.label and (label := to_field_name(data.label)) in combined.headers:
        masks |= casting.classify_values(
            combined.with_frame(casting.normalize_labels(combined.frame[label]).to_frame(label)), [label]
        )
    nonempty_masks = [
        (field, value_class, mask) for field in masks for value_class, mask in masks[field].items() if mask.any()
    ]
    # Most masks cover every row, and then need no counting.
    partial_masks = [(field, value_class, None if mask.all() else mask) for field, value_class, mask in nonempty_masks]
    all_days = combined.frame["day"].to_numpy()

    def summarize_table(table: Table, span: slice) -> FileStatistics:
        days, day_indices, row_counts = np.unique(all_days[span], return_inverse=True, return_counts=True)
        value_counts: dict[str, dict[str, list[int]]] = {field: {} for field in masks}
        for field, value_class, mask in partial_masks:
            counts = row_counts if mask is None else np.bincount(day_indices[mask[span]], minlength=len(days))
            if any(per_day := counts.tolist()):
                value_counts[field][value_class] = per_day
        return FileStatistics(
            headers=table.headers,
            date_orders=orders,
            date_order=order if orders else None,
            days=days.tolist(),
            row_counts=row_counts.tolist(),
            undated_count=table.frame.height - (span.stop - span.start),
            ends_with_line_break=table.ends_with_line_break,
            value_counts=value_counts,
        )

    return list(map(summarize_table, tables, get_table_slices(combined, len(tables))))


def infer_column_kinds(
    file_statistics: list[FileStatistics], data: DataSettings, first: date, last: date
) -> dict[str, ColumnKind]:
    """Infer whether each column is numeric or categorical, from the training days `first` to `last` only."""
    totals: dict[str, Counter[str]] = {}
    for statistics in file_statistics:
        day_indices = [index for index, day in enumerate(statistics.days) if first <= day <= last]
        for field, class_counts in statistics.value_counts.items():
            total = totals.setdefault(field, Counter())
            if day_indices:
                total.update(
                    {
                        value_class: sum(counts[day_indices[0] : day_indices[-1] + 1])
                        for value_class, counts in class_counts.items()
                    }
                )
    categorical_fields = {to_field_name(name) for name in data.categorical}

    def infer_field_kind(field: str, count: Counter[str]) -> ColumnKind:
        if field in categorical_fields:
            return "category"
        if inferred := casting.infer_kind(count):
            return inferred
        # The column is empty in training, so no model uses it and text on other days is not an error.
        has_text = any(
            {"words", "codes"} & statistics.value_counts.get(field, {}).keys() for statistics in file_statistics
        )
        return "category" if has_text else "number"

    return {field: infer_field_kind(field, totals[field]) for field in sorted(totals)}
