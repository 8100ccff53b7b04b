"""Column statistics of a training partition, computed in one pass with bounded memory.

A batch is `MIN_BATCH_ROWS` consecutive rows of one day.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from foldproof.data.arrays import ROW_DAY_NUMBER, ROW_POSITION, Floats
from foldproof.data.normalization import PANDAS_NA_VALUES
from foldproof.data.partitions import TrainingPartition
from foldproof.schemas.base import Record
from foldproof.schemas.partitions import HISTORY_PREFIX, Column

# Beyond this a column is nearer to an identifier than to a category; rarer values count as missing.
MAX_CATEGORIES = 1_000
MIN_BATCH_ROWS = 100  # the minimum for a batch's statistics to be representative
MIN_BATCH_VALUES = 30  # the minimum of non-missing values in a batch

_SAMPLED_ROWS = 50_000
_SAMPLED_VALUES = 5_000_000
_BATCHES_PER_DAY = 24
_MIN_MODE_VALUES = 10  # fewer values may all be equal by chance
# Its multiples modulo 1 are evenly distributed, and do not alias with any periodic pattern of the rows.
_GOLDEN_RATIO = 0.6180339887498949
_DAY = ROW_DAY_NUMBER.alias("day")


class ReferenceStatistics(Record):
    """The statistics of a column on the training days, with which scoring compares new rows."""

    missing: float  # the highest fraction of missing values on a day
    unseen: float = 0  # the highest fraction of a day's categories that no earlier day had
    median_abs_range: Annotated[tuple[float, float] | None, Field(alias="sizes")] = (
        None  # the lowest and highest median of nonzero absolute values
    )
    max_abs: Annotated[float, Field(alias="largest")] = 0  # absolute value
    mode_fraction: Annotated[float, Field(alias="alike")] = (
        1  # the highest fraction of equal values in a day or batch, and at least 0.5
    )
    negative: float = 1  # the highest fraction among the nonzero numbers of a day or batch
    positive: float = 1


@dataclass(frozen=True)
class NumericStatistics:
    """The statistics of a numeric column, with a sample of its values."""

    extremes: tuple[float, float]
    is_integer: bool
    is_binary: bool
    has_missing: bool
    sample: Floats
    reference: ReferenceStatistics


@dataclass(frozen=True)
class CategoricalStatistics:
    """The statistics of a categorical column, with its vocabulary."""

    vocabulary: pl.Series
    counts: NDArray[np.int64]
    has_missing: bool
    has_rare_categories: bool  # whether any category is too rare for the vocabulary
    reference: ReferenceStatistics


@dataclass
class _ColumnAccumulator:
    """The running statistics of one column over the blocks read so far."""

    value_count: int = 0
    missing: float = 0
    extremes: set[float] = dataclasses.field(default_factory=set)
    has_interior_values: bool = False
    is_integer: bool = True
    samples: list[Floats] = dataclasses.field(default_factory=list)
    median_abs_values: list[float] = dataclasses.field(default_factory=list)
    mode_fractions: list[float] = dataclasses.field(default_factory=list)
    negative_fractions: list[float] = dataclasses.field(default_factory=list)
    categories: list[pl.DataFrame] = dataclasses.field(default_factory=list)  # each day's values with their counts


def compute_column_statistics(
    training: TrainingPartition, columns: Sequence[Column]
) -> dict[str, NumericStatistics | CategoricalStatistics]:
    """Return the statistics of `columns` in `training` by field, omitting columns without a usable value."""
    return summarize_blocks(*training.read_observed_blocks(), columns)


def summarize_blocks(
    blocks: Iterable[pl.DataFrame], row_count: int, columns: Sequence[Column]
) -> dict[str, NumericStatistics | CategoricalStatistics]:
    """Compute the statistics of `columns` over `blocks`, which have the column `row` and `row_count` rows."""
    accumulators: dict[str, _ColumnAccumulator] = defaultdict(_ColumnAccumulator)
    start = 0
    sample_fraction = min(_SAMPLED_ROWS, _SAMPLED_VALUES // max(1, len(columns))) / max(1, row_count)
    for block in blocks:
        sampled = np.flatnonzero(np.arange(start, start + block.height) * _GOLDEN_RATIO % 1 < sample_fraction)
        start += block.height
        _accumulate_block(accumulators, block, [column.field for column in columns], sampled)
    column_statistics: dict[str, NumericStatistics | CategoricalStatistics] = {}
    for field, column in accumulators.items():
        if column.extremes:
            column_statistics[field] = _summarize_numbers(column, row_count)
        elif column.value_count and (categories := _summarize_categories(column, row_count)):
            column_statistics[field] = categories
    return column_statistics


def _accumulate_block(
    accumulators: dict[str, _ColumnAccumulator], block: pl.DataFrame, fields: list[str], sampled: NDArray[np.intp]
) -> None:
    schema = block.schema
    texts = [field for field in fields if schema.get(field) == pl.String]
    numbers = [field for field in fields if schema.get(field, pl.String) != pl.String]
    block = block.with_columns(_DAY)
    missing_masks = [pl.col(numbers).is_null(), pl.col(texts).is_in(list(PANDAS_NA_VALUES)).fill_null(True)]
    max_daily_missing = block.group_by("day").agg(mask.mean() for mask in missing_masks).max().row(0, named=True)
    for field in fields:
        accumulators[field].missing = max(accumulators[field].missing, max_daily_missing.get(field, 1.0))
    for field in texts:
        accumulators[field].value_count += block[field].count()
        accumulators[field].categories.append(
            block.select("day", value=field).drop_nulls().group_by("day", "value").len("count")
        )
    for field in numbers:
        _accumulate_numbers(accumulators[field], block[field], sampled)
    _accumulate_batches(
        accumulators, block, [field for field in numbers if not field.startswith(HISTORY_PREFIX)], texts
    )


def _accumulate_batches(
    accumulators: dict[str, _ColumnAccumulator], block: pl.DataFrame, numbers: list[str], texts: list[str]
) -> None:
    """Add the per-day and per-batch statistics of `block` to `accumulators`.

    A scoring batch may cover one hour, in which a column such as the time of day differs from any whole day.
    """
    batch_index = ROW_POSITION // MIN_BATCH_ROWS
    is_sampled = batch_index % (1 + batch_index.max().over("day") // _BATCHES_PER_DAY) == 0
    if not numbers and not texts:
        return
    batches = block.select("day", "row", *numbers, *texts).filter(is_sampled).with_columns(batch=batch_index)
    number, text, value = pl.col(numbers), pl.col(texts), pl.col([*numbers, *texts])
    nonzero = batches.select("day", "batch", pl.when(number != 0).then(number))
    for field, medians in _compute_extremes(nonzero, numbers, number.abs().median()).items():
        accumulators[field].median_abs_values += medians
    for field, fractions in _compute_extremes(nonzero, numbers, (number < 0).mean()).items():
        accumulators[field].negative_fractions += fractions

    # A value that occurs in over half of the rows is their median, which is cheaper to find than their mode.
    hashed = batches.with_columns(pl.when(~text.is_in(list(PANDAS_NA_VALUES))).then(text.hash().cast(pl.Float64)))
    mode_fraction = pl.when(value.count() >= _MIN_MODE_VALUES).then((value == value.median()).mean())
    for field, fractions in _compute_extremes(hashed, [*numbers, *texts], mode_fraction).items():
        accumulators[field].mode_fractions += (max(fraction, 0.5) for fraction in fractions)


def _accumulate_numbers(accumulator: _ColumnAccumulator, series: pl.Series, sampled: NDArray[np.intp]) -> None:
    values = series.drop_nulls().to_numpy()
    if not len(values):
        return
    low, high = values.min(), values.max()
    accumulator.value_count += len(values)
    accumulator.extremes |= {float(low), float(high)}
    accumulator.has_interior_values = accumulator.has_interior_values or bool(((values > low) & (values < high)).any())
    accumulator.is_integer = accumulator.is_integer and bool((values == np.rint(values)).all())
    accumulator.samples.append(series.gather(sampled).drop_nulls().to_numpy())


def _compute_extremes(batches: pl.DataFrame, fields: list[str], statistic: pl.Expr) -> dict[str, list[float]]:
    """Return the minimum and maximum of `statistic` over days and batches, for each field that has a value."""
    if not fields:
        return {}
    by_day = batches.group_by("day").agg(statistic)
    by_batch = batches.group_by("day", "batch").agg(pl.when(pl.col(fields).count() >= MIN_BATCH_VALUES).then(statistic))
    metrics = pl.concat([by_day.select(fields), by_batch.select(fields)])
    lowest, highest = metrics.min().row(0, named=True), metrics.max().row(0, named=True)
    return {field: [lowest[field], highest[field]] for field in fields if lowest[field] is not None}


def _summarize_numbers(accumulator: _ColumnAccumulator, row_count: int) -> NumericStatistics:
    low, high = float(min(accumulator.extremes)), float(max(accumulator.extremes))
    median_abs_range = (
        (min(accumulator.median_abs_values), max(accumulator.median_abs_values))
        if accumulator.median_abs_values
        else None
    )
    return NumericStatistics(
        extremes=(low, high),
        is_integer=accumulator.is_integer,
        is_binary=len(accumulator.extremes) == 2 and not accumulator.has_interior_values,
        has_missing=accumulator.value_count < row_count,
        sample=np.concatenate(accumulator.samples, dtype=np.float64),
        reference=ReferenceStatistics(
            missing=accumulator.missing,
            median_abs_range=median_abs_range,
            max_abs=max(abs(low), abs(high)),
            mode_fraction=max(accumulator.mode_fractions, default=1),
            negative=max(accumulator.negative_fractions, default=1),
            positive=1 - min(accumulator.negative_fractions, default=0),
        ),
    )


def _summarize_categories(accumulator: _ColumnAccumulator, row_count: int) -> CategoricalStatistics | None:
    daily, count = pl.concat(accumulator.categories), pl.col("count")
    totals = daily.group_by("value").agg(count.sum())
    max_dropped_count = totals["count"].top_k(MAX_CATEGORIES + 1).min() if totals.height > MAX_CATEGORIES else 0
    kept = totals.filter(count > max_dropped_count).sort("value")
    if kept.is_empty():
        return None
    return CategoricalStatistics(
        vocabulary=kept["value"],
        counts=kept["count"].to_numpy().astype(np.int64),
        has_missing=accumulator.value_count < row_count,
        has_rare_categories=kept.height < totals.height,
        reference=ReferenceStatistics(
            missing=accumulator.missing,
            unseen=_compute_max_unseen_fraction(daily, kept["value"]),
            mode_fraction=max(accumulator.mode_fractions, default=1),
        ),
    )


def _compute_max_unseen_fraction(daily: pl.DataFrame, vocabulary: pl.Series) -> float:
    """Return the highest daily fraction of rows whose category is new or outside `vocabulary`."""
    count, day = pl.col("count"), pl.col("day")
    marked = daily.with_columns(new=(day == day.min().over("value")) | ~pl.col("value").is_in(vocabulary.implode()))
    days = marked.group_by("day").agg(count.sum(), new=count.filter("new").sum()).sort("day")
    # In the first rows every category is new, so they are not representative.
    later = days.filter(count.cum_sum() - count >= MIN_BATCH_ROWS)
    return float((later["new"] / later["count"]).to_numpy().max(initial=0))
