"""The built-in suites: for labels, for newly ingested days and for synthetic rows.

Synthetic rows must lie within the range of the real positives and use only their categories. Every synthetic row is
built and checked. The suite validates each column's extremes and distinct categories, which gives the same result as
validating the rows, in a time that does not grow with the number of columns.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import is_normalized

import great_expectations as gx
import great_expectations.expectations as gxe
import numpy as np
import polars as pl
from great_expectations.expectations.expectation import Expectation as GxExpectation
from great_expectations.expectations.row_conditions import Column as GxColumn

from foldproof.config.sections import DataSettings
from foldproof.data.arrays import Floats
from foldproof.data.encoding import Encoder
from foldproof.data.labels import NO_ENTRY
from foldproof.expectations.runner import ExpectationSpec, run_expectations, validate_frame
from foldproof.guards.quality_bounds import Bound, QualityMetric
from foldproof.sampling.oversampling import OversampledPartition
from foldproof.sampling.provenance import build_synthetic_rows
from foldproof.schemas.checks import ExpectationResult, ValidationResult
from foldproof.schemas.partitions import Classes, DailyPartition

LEARNED_SUITE = "learned"
_TYPES = {"number": pl.Float64, "category": pl.String}
# SVM-SMOTE extrapolates away from a neighbor, by up to half their distance.
_SVM_OVERSHOOT = 0.5
_BUG_MESSAGE = "Oversampling generated an invalid synthetic row, which is a bug in foldproof; please report it."


def validate_labels(
    days: Sequence[DailyPartition], classes: Classes, data: DataSettings, source_names: Sequence[str] = ()
) -> list[ValidationResult]:
    """Validate that every label in `days` belongs to one of `classes`.

    It checks each day's distinct labels, which is equivalent to checking the rows. A multiclass problem may gain a
    class, so it is not checked. `source_names` has the names of the label sources with an outcome column.
    """
    day_labels = [(day.day, label.lower()) for day in days for label in day.label_counts]
    if classes.is_multiclass or not day_labels:
        return []
    failure_hint = (
        f"The classes before the test window are {' and '.join(map(repr, classes.names))}. Correct other labels, "
        "or list them in [data] under `positive`, `negative` or `unresolved`."
    )
    if source_names:
        failure_hint += f" The outcomes come from the label source {' or '.join(map(repr, source_names))}."
    if classes.names[0] == NO_ENTRY:
        failure_hint += ' If an outcome that means no event has just begun, name it in [data], like negative = "legit".'
    spec = ExpectationSpec(
        gxe.ExpectColumnValuesToBeInSet(column="label", value_set=[*classes.codes, NO_ENTRY]), failure_hint, data.label
    )
    frame = pl.DataFrame(day_labels, schema=["day", "label"], orient="row")
    scope, row_count = f"the days {days[0].day} to {days[-1].day}", sum(day.row_count for day in days)
    return [validate_frame("labels", scope, frame.select("label"), [spec], row_count=row_count, locations=frame["day"])]


def to_expectation(bound: Bound) -> GxExpectation:
    """Convert a learned `bound` to the equivalent expectation."""
    kwargs: dict[str, Any] = {"severity": "critical" if bound.critical else "warning"}
    if bound.column is None:
        max_count = None if math.isinf(bound.high) else math.floor(bound.high)
        return gxe.ExpectTableRowCountToBeBetween(min_value=math.ceil(bound.low), max_value=max_count, **kwargs)
    kwargs["column"] = name = bound.column.name
    match bound.rule:
        case QualityMetric.NON_NULL:
            return gxe.ExpectColumnValuesToNotBeNull(mostly=bound.low, **kwargs)
        case QualityMetric.DISTINCT:
            return gxe.ExpectColumnUniqueValueCountToBeBetween(min_value=math.ceil(bound.low), **kwargs)
        case QualityMetric.KNOWN_CATEGORIES:
            return gxe.ExpectColumnValuesToBeInSet(value_set=list(bound.categories), mostly=bound.low, **kwargs)
    if bound.negative:
        kwargs |= {"row_condition": GxColumn(name) < 0, "min_value": -bound.high, "max_value": -bound.low}
    else:
        kwargs |= {"row_condition": GxColumn(name) > 0, "min_value": bound.low, "max_value": bound.high}
    return gxe.ExpectColumnMedianToBeBetween(**kwargs)


def dump_suite(bounds: Sequence[Bound]) -> bytes:
    """Serialize `bounds` as a suite in Great Expectations' JSON format. The result contains values from the rows."""
    suite = gx.ExpectationSuite(LEARNED_SUITE).to_json_dict()
    # Adding expectations one by one would take quadratic time, since the suite compares each with all previous ones.
    suite["expectations"] = [
        to_expectation(bound).configuration.to_json_dict() for bound in bounds if _is_expressible(bound)
    ]
    return json.dumps(suite, indent=2, sort_keys=True).encode() + b"\n"


def _is_expressible(bound: Bound) -> bool:
    """Return whether `bound` can be exported: a row condition uses `DataFrame.query`, which cannot quote every name."""
    if bound.rule is not QualityMetric.SCALE or bound.column is None:
        return True
    name = bound.column.name
    return name.isprintable() and is_normalized("NFKC", name) and "`" not in name and name.lower() != "inf"


def validate_bounds(bounds: Sequence[Bound], rows: pl.DataFrame) -> list[ExpectationResult]:
    """Validate one day's `rows` against each of `bounds` with Great Expectations."""
    columns = dict.fromkeys(bound.column for bound in bounds if bound.column)
    # Use simple names, so that every column can have a row condition.
    renamed = {column: column.copy_with(name=f"column_{index}") for index, column in enumerate(columns)}
    series = [pl.int_range(rows.height, eager=True).alias("row")]
    for column in renamed.values():
        empty = pl.Series(dtype=_TYPES[column.kind]).clear(rows.height)
        series.append(rows.get_column(column.field, default=empty).alias(column.name))
    expectations = [to_expectation(replace(bound, column=bound.column and renamed[bound.column])) for bound in bounds]
    outcomes = run_expectations(pl.DataFrame(series), expectations)
    return [
        ExpectationResult(
            type=expectation.expectation_type,
            column=bound.column.name if bound.column else None,
            success=outcome.success,
            unexpected=outcome.unexpected_count,
            severity=expectation.severity.value,
        )
        for bound, expectation, outcome in zip(bounds, expectations, outcomes, strict=True)
    ]


def validate_oversampled(oversampled: OversampledPartition, scope: str) -> list[ValidationResult]:
    """Validate the synthetic rows of `oversampled`, if there are any. `scope` names the split in messages."""
    if oversampled.provenance is None or not len(oversampled.provenance):
        return []
    encoded = oversampled.encoded
    overshoot = _SVM_OVERSHOOT if oversampled.candidate.strategy == "svm" else 0
    synthetic_batches = (
        rows for rows, _ in build_synthetic_rows(oversampled.provenance, encoded.minority, encoded.encoder)
    )
    return [
        validate_rows(
            synthetic_batches, len(oversampled.provenance), encoded.minority.values, encoded.encoder, scope, overshoot
        )
    ]


def validate_rows(
    synthetic_batches: Iterable[Floats],
    row_count: int,
    real: Floats,
    encoder: Encoder,
    scope: str,
    overshoot: float = 0,
) -> ValidationResult:
    """Validate that `synthetic_batches` stay within the ranges and categories of the `real` positives.

    A number may exceed the real range by the fraction `overshoot` of its width. `row_count` is the number of synthetic
    rows, and `scope` names the split in messages.
    """
    real_low, real_high, real_codes = _compute_extremes([real], encoder)
    if overshoot:
        tolerance = overshoot * np.maximum(0, real_high - real_low) + [
            feature.is_integer / 2 for feature in encoder.features
        ]
        real_low, real_high = real_low - tolerance, real_high + tolerance
    low, high, codes = _compute_extremes(synthetic_batches, encoder)
    unknown_counts = [len(used - known) for used, known in zip(codes, real_codes, strict=True)]
    # Great Expectations' cost is per expectation, not per row, so all three rules become rows of one expectation.
    limits = pl.DataFrame(
        {
            "column": [feature.name for feature in encoder.features] * 3,
            "larger": np.concatenate([low, real_high, np.zeros(len(unknown_counts))]),
            "smaller": np.concatenate([real_low, high, unknown_counts]),
        }
    )
    expectation = gxe.ExpectColumnPairValuesAToBeGreaterThanB(column_A="larger", column_B="smaller", or_equal=True)
    return validate_frame(
        "oversampled",
        scope,
        limits,
        [ExpectationSpec(expectation, _BUG_MESSAGE)],
        row_count=row_count,
        locations=limits["column"],
    )


def _compute_extremes(batches: Iterable[Floats], encoder: Encoder) -> tuple[Floats, Floats, list[set[float]]]:
    """Return each column's minimum, maximum and category codes over `batches`.

    A column with only missing values has the range from +inf to -inf, which lies within every range.
    """
    width = len(encoder.features)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    codes: list[set[float]] = [set() for _ in range(width)]
    for rows in batches:
        low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
        for column in np.flatnonzero(encoder.categorical):
            codes[column] |= set(pl.Series(rows[:, column]).unique().drop_nans())
    return low, high, codes
