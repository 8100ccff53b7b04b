"""Target leakage through indicator masks, as in a column that is filled in after the event.

An indicator selects rows by a condition on one or two columns. It leaks if those rows are more purely positive than a
legitimate risk factor explains. Indicators are proposed on a sample with downsampled negatives, and the suspicious ones
are then counted on all rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import bdtrc

from foldproof.data.arrays import Floats, Mask, get_row_day
from foldproof.data.partitions import Partition
from foldproof.data.weights import select_weights
from foldproof.exceptions import format_count
from foldproof.guards.statistics import bin_categories
from foldproof.guards.target_leakage import get_advice, get_waiver_reason
from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import IndicatorSearchParams
from foldproof.schemas.partitions import Column
from foldproof.schemas.protocol import GuardParams, IndicatorParams
from foldproof.system.processes import parallel_map

Counts = NDArray[np.intp]
Suspicion = Literal["leak", "warning"]


@dataclass(frozen=True, eq=False)
class Indicator:
    """A condition on one or two columns, with the expression that selects its rows."""

    columns: tuple[Column, ...]
    condition: str  # completes "the rows where ...", and quotes no value from the rows
    expression: pl.Expr


@dataclass(frozen=True, eq=False)
class PartitionSample:
    """A sample of the rows of `partitions`, in time order."""

    rows: pl.DataFrame
    partitions: Sequence[Partition]

    @cached_property
    def class_sizes(self) -> list[float]:
        """The total weight of each class in the complete partitions, the negative class first."""
        by_partition = (partition.counts.class_weights for partition in self.partitions)
        return [sum(sizes) for sizes in zip(*by_partition, strict=True)]

    @cached_property
    def negatives(self) -> pl.DataFrame:
        """The sampled negative rows."""
        return self.rows.filter(y=0)

    def estimate_purity(self, positives: Counts, negatives: Counts) -> Floats:
        """Estimate the positive fraction in the complete partitions from these counts of sampled rows."""
        per_negative = self.class_sizes[0] / max(1, self.negatives.height)
        per_positive = sum(self.class_sizes[1:]) / max(1, self.rows.height - self.negatives.height)
        weighted = positives * per_positive
        totals = weighted + negatives * per_negative
        return np.asarray(weighted / np.where(totals > 0, totals, 1))


class IndicatorMetrics(NamedTuple):
    """The metrics of a check that reports an indicator. The field names are the stored keys."""

    rows: float
    positives: float
    coverage: float

    @classmethod
    def from_check(cls, check: Check) -> "IndicatorMetrics | None":
        """Parse the metrics of `check`, or return None if it reports no indicator."""
        values = [value for name in cls._fields if (value := check.metrics.get(name)) is not None]
        return cls(*values) if len(values) == len(cls._fields) else None


@dataclass(frozen=True, eq=False)
class IndicatorStatistics:
    """The counts of the rows that an indicator selects in the complete partitions."""

    indicator: Indicator
    row_count: int
    positive_count: int
    coverage: float  # the largest fraction of any rare class that it selects
    day_count: int  # the number of days on which it selects a positive
    purity: float  # the positives' fraction of the weight of the selected rows

    @property
    def description(self) -> str:
        """The condition and its counts, as a phrase for messages."""
        return (
            f"of the {self.row_count:,} rows where {self.indicator.condition}, "
            f"{format_count(self.positive_count, 'is', 'are')} positive ({self.coverage:.0%} of their class)"
        )

    @property
    def metrics(self) -> dict[str, float | None]:
        """The values that a check stores."""
        return IndicatorMetrics(self.row_count, self.positive_count, self.coverage)._asdict()

    def classify(self, params: IndicatorParams, alpha: float, parameters: IndicatorSearchParams) -> Suspicion | None:
        """Classify the indicator as a leak, a warning or neither.

        A leak must span `min_days`, since a real incident, such as a storm, can explain the positives of a day or two.
        Significance is tested on the rows without their weights, so that sampling the negatives cannot hide a leak.
        """
        is_significant = bdtrc(self.positive_count - 1, self.row_count, params.null_purity) < alpha
        is_widespread = self.coverage >= params.coverage and self.day_count >= params.min_days
        if self.purity >= params.purity and is_significant and is_widespread:
            return "leak"
        is_large = self.row_count >= parameters.warning_rows and self.coverage >= parameters.warning_coverage
        if self.purity >= parameters.warning_purity and is_large:
            return "warning"
        return None


def count_indicators(
    indicators: Iterable[Indicator], sample: PartitionSample, parameters: IndicatorSearchParams
) -> list[IndicatorStatistics]:
    """Count on all rows the `indicators` that are suspicious in `sample`, and sort them by descending positives."""
    suspects = _select_suspects(list(indicators), sample, parameters)
    if not suspects:
        return []
    fields = {column.field for indicator in suspects for column in indicator.columns}
    sizes = np.array(sample.class_sizes)
    by_class = np.zeros((len(suspects), len(sizes)), np.int64)
    weights_by_class = np.zeros(by_class.shape)
    days: list[set[object]] = [set() for _ in suspects]
    for partition in sample.partitions:
        start = 0
        for block in partition.iter_blocks():
            weights = select_weights(partition.weights, slice(start, start + block.height))
            start += block.height
            absent = [pl.lit(None, sample.rows[field].dtype).alias(field) for field in fields - set(block.columns)]
            y, row_keys = block["y"].to_numpy(), block["row"].to_numpy()
            for index, series in enumerate(block.with_columns(absent).select(_to_named_expressions(suspects))):
                mask = series.to_numpy()
                by_class[index] += np.bincount(y[mask], minlength=len(sizes))
                weights_by_class[index] += np.bincount(y[mask], select_weights(weights, mask), len(sizes))
                days[index].update(map(get_row_day, row_keys[mask & (y > 0)].tolist()))

    results = []
    for indicator, counts, totals, positive_days in zip(suspects, by_class, weights_by_class, days, strict=True):
        coverage = float((totals[1:] / np.where(sizes > 0, sizes, 1)[1:]).max())
        purity = float(totals[1:].sum() / totals.sum())
        results.append(
            IndicatorStatistics(
                indicator, int(counts.sum()), int(counts[1:].sum()), coverage, len(positive_days), purity
            )
        )
    return sorted(results, key=lambda statistics: -statistics.positive_count)


def _select_suspects(
    indicators: Sequence[Indicator], sample: PartitionSample, parameters: IndicatorSearchParams
) -> list[Indicator]:
    """Select the `indicators` whose positive count and estimated purity in `sample` justify a full count."""
    if not indicators:
        return []
    expressions = _to_named_expressions(indicators)
    positives = sample.rows.filter(pl.col("y") > 0).select(expressions).sum().row(0)
    negatives = sample.negatives.select(expressions).sum().row(0)
    purities = sample.estimate_purity(np.array(positives), np.array(negatives))
    return [
        indicator
        for indicator, positive_count, purity in zip(indicators, positives, purities, strict=True)
        if positive_count >= parameters.warning_purity * parameters.warning_rows
        and purity >= parameters.min_sample_purity
    ]


def _to_named_expressions(indicators: Sequence[Indicator]) -> list[pl.Expr]:
    return [indicator.expression.fill_null(False).alias(str(index)) for index, indicator in enumerate(indicators)]


def check_post_event_columns(
    sample: PartitionSample, columns: Sequence[Column], waivers: Mapping[str, str], params: GuardParams
) -> list[Check]:
    """Check whether `columns` were filled in after the event. Return one check for each suspicious column."""
    if params.indicators is None:
        return []
    present = [column for column in columns if column.field in sample.rows.columns]
    parameters = params.leakage.masks
    indicators = chain.from_iterable(
        parallel_map(partial(_list_column_indicators, sample, params.indicators, parameters), present)
    )
    leaks: dict[str, Check] = {}
    warnings: dict[str, Check] = {}
    for statistics in count_indicators(indicators, sample, parameters):
        [column] = statistics.indicator.columns
        match statistics.classify(params.indicators, params.alpha, parameters):
            case "leak":
                leaks.setdefault(
                    column.field, _create_indicator_failure(statistics, get_waiver_reason([column], waivers))
                )
            case "warning":
                warnings.setdefault(column.field, _create_indicator_warning(statistics))
    return [*leaks.values(), *(warning for field, warning in warnings.items() if field not in leaks)]


def get_max_states(column: Column, parameters: IndicatorSearchParams) -> int:
    """Return the number of distinct values up to which `column` is treated as a set of discrete states."""
    return parameters.max_numeric_states if column.kind == "number" else parameters.max_categorical_states


@dataclass(frozen=True, eq=False)
class _ValueCounts:
    """A column's sorted distinct values, and the number of sampled positives and negatives with each."""

    distinct: pl.Series
    positives: Counts
    negatives: Counts

    @classmethod
    def from_series(cls, series: pl.Series, positive: Mask) -> "_ValueCounts":
        """Count the values of `series` separately for the rows inside and outside the mask `positive`."""
        bins = bin_categories(series)
        bin_count = bins.max() + 1
        row_by_bin = np.zeros(bin_count, np.intp)
        row_by_bin[bins] = np.arange(len(bins))
        positives, negatives = (np.bincount(bins[mask], minlength=bin_count) for mask in (positive, ~positive))
        # Bin 0 holds the missing values.
        return cls(series.gather(row_by_bin[1:]), positives[1:], negatives[1:])


def _list_column_indicators(
    sample: PartitionSample, params: IndicatorParams, parameters: IndicatorSearchParams, column: Column
) -> list[Indicator]:
    """List the indicators of `column`: departures from its mode, missing values, and values of positives only."""
    value, series = pl.col(column.field), sample.rows[column.field]
    if series.null_count() == len(series):
        return []
    values = _ValueCounts.from_series(series, sample.rows["y"].to_numpy() > 0)
    conditions = list(_iter_departures(values, column, parameters))
    if series.has_nulls():
        conditions += [("is missing", value.is_null()), ("has a value", value.is_not_null())]
    levels = (params.purity, "hardly any negatives have"), (parameters.warning_purity, "few negatives have")
    for purity, condition in levels:
        if states := _find_positive_only_values(sample, values, column, purity, parameters):
            conditions.append((f"has a value that {condition}", value.is_in(states)))
    return [Indicator((column,), f"{column.name!r} {condition}", rows) for condition, rows in conditions]


def _iter_departures(
    values: _ValueCounts, column: Column, parameters: IndicatorSearchParams
) -> Iterator[tuple[str, pl.Expr]]:
    """Yield the conditions under which `column` differs from the negatives' mode, if most negatives have it."""
    if values.negatives.max() > parameters.min_mode_fraction * values.negatives.sum():
        value, mode = pl.col(column.field), values.distinct[int(values.negatives.argmax())]
        yield "leaves its usual value", value != mode
        if column.kind == "number":
            yield "is above its usual value", value > mode
            yield "is below its usual value", value < mode


def _find_positive_only_values(
    sample: PartitionSample, values: _ValueCounts, column: Column, purity: float, parameters: IndicatorSearchParams
) -> list[Any]:
    """Return the values of `column` whose rows have a positive fraction of at least `purity`."""
    is_pure = sample.estimate_purity(values.positives, values.negatives) >= purity
    pure = np.flatnonzero(is_pure & (values.positives >= parameters.min_positives_per_value))
    if not len(pure):
        return []
    if len(values.distinct) > get_max_states(column, parameters):
        # Many such values together form a high-risk segment, such as large amounts or compromised terminals.
        pure = pure[[values.positives[pure].argmax()]]
    states = values.distinct.gather(pure).to_list()
    if column.kind == "number" and _is_trend_peak(sample, column, states, parameters):
        return []
    return states


def _is_trend_peak(
    sample: PartitionSample, column: Column, states: Sequence[float], parameters: IndicatorSearchParams
) -> bool:
    """Test whether the values nearest to `states` are high-risk too, as in a real trend and unlike a status code."""
    value = pl.col(column.field)
    others = sample.rows.select("fair", "y", value).filter("fair", ~value.is_in(states))
    if others.is_empty():
        return False
    distances = np.abs(others[column.field].to_numpy()[:, None] - np.array(states)).min(axis=1)
    nearest = distances <= np.sort(distances)[: parameters.neighbor_count][-1]
    return bool((others["y"].to_numpy()[nearest] > 0).mean() > parameters.min_neighbor_purity)


def _create_indicator_failure(statistics: IndicatorStatistics, reason: str | None) -> Check:
    [column] = statistics.indicator.columns
    finding = f"{column.name!r} looks filled in after the event: {statistics.description}."
    return Check(
        check="giveaway",
        status="accepted" if reason else "failed",
        message=f"{finding} It is waived: {reason}" if reason else f"{finding} {get_advice(column)}",
        columns=[column.name],
        metrics=statistics.metrics,
    )


def _create_indicator_warning(statistics: IndicatorStatistics) -> Check:
    [column] = statistics.indicator.columns
    message = (
        f"Make sure that {column.name!r} is known before the event: {statistics.description}. "
        "A real risk can do that, and so can a column that is filled in afterwards."
    )
    return Check(check="giveaway", status="noted", message=message, columns=[column.name], metrics=statistics.metrics)
