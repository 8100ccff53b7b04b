"""User-defined suites from JSON files, and the table that they validate. Each expectation must hold on each day."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
from great_expectations.exceptions import GreatExpectationsError, SuiteParameterError
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.metadata_types import FailureSeverity

from foldproof.config import Config
from foldproof.data.cache import iter_day_blocks
from foldproof.data.ingestion import Dataset
from foldproof.exceptions import UsageError, suggest_name
from foldproof.expectations.introspection import (
    is_row_wise,
    list_condition_columns,
    list_expectation_columns,
    list_query_identifiers,
)
from foldproof.expectations.runner import ExpectationSpec, validate_frame
from foldproof.schemas.base import compute_sha256
from foldproof.schemas.checks import ValidationResult
from foldproof.schemas.partitions import DailyPartition
from foldproof.sources.tables import to_field_name

_TYPES = {"number": pl.Float64, "category": pl.String}


@dataclass(frozen=True, eq=False)
class SuiteTable:
    """A view of the dataset with the column names that a suite uses."""

    dataset: Dataset
    columns: dict[str, pl.Expr]

    def read_block(self, block: Sequence[DailyPartition], *, labeled_only: bool) -> tuple[pl.DataFrame, pl.Series]:
        """Return the rows of `block` and the day of each. With `labeled_only`, omit rows without a label."""
        rows = self.dataset.partition_cache.read_rows(block).hstack(pl.concat(map(self._read_latest_labels, block)))
        absent = [column for column in self.dataset.columns if column.field not in rows.schema]
        rows = rows.with_columns(pl.lit(None, _TYPES[column.kind]).alias(column.field) for column in absent)
        if labeled_only:
            rows = rows.drop_nulls("label")
        return rows.select(**self.columns), rows["time"].dt.date().alias("day")

    def _read_latest_labels(self, day: DailyPartition) -> pl.DataFrame:
        """Return the latest `label` and `label_time` of each row of `day`."""
        latest = self.dataset.partition_cache.read_label_entries(day).unique("position", keep="last")
        positions = pl.int_range(day.row_count, dtype=pl.UInt32, eager=True).to_frame("position")
        return positions.join(latest, on="position", how="left", maintain_order="left").drop("position")


def create_suite_table(
    suite: str,
    referenced_columns: Sequence[str],
    dataset: Dataset,
    mature_days: Sequence[DailyPartition],
    config: Config,
) -> SuiteTable:
    """Create the table for `suite`, in which the columns in `referenced_columns` have the suite's spelling.

    The label column is cast to integers if all labels of `mature_days` are integers. An unknown column raises
    `UsageError`.
    """
    known = {column.name: pl.col(column.field) for column in dataset.columns}
    known |= {name: pl.col(role) for role, name in config.data.roles.items()}
    if config.data.label and all(label.lstrip("-").isdigit() for day in mature_days for label in day.label_counts):
        # An immature day may still have text labels, but no expectation reads its labels.
        known[config.data.label] = pl.col("label").cast(pl.Int64, strict=False)
    name_by_field = {to_field_name(name): name for name in known}
    for name in referenced_columns:
        if to_field_name(name) not in name_by_field:
            raise UsageError(
                f"{suite} names the column {name!r}, {_explain_unknown_column(config)} {suggest_name(name, known)}"
            )
    referenced = {name: known[name_by_field[to_field_name(name)]] for name in referenced_columns}
    referenced_fields = set(map(to_field_name, referenced))
    others = {name: column for name, column in known.items() if to_field_name(name) not in referenced_fields}
    return SuiteTable(dataset, others | referenced)


def _explain_unknown_column(config: Config) -> str:
    reason = "which is excluded or not in the source."
    if config.labels:
        reason += (
            " With a [labels] source the table has no label column, and a suite does not see that source:"
            " remove any expectation that names a label or its time."
        )
    return reason


@dataclass(frozen=True)
class Suite:
    """A user-defined suite, with its expectations divided into those on rows and those on labels."""

    name: str
    sha256: str
    row_expectations: list[ExpectationSpec]
    label_expectations: list[ExpectationSpec]  # those that name the label or its time
    columns: list[str]


def load_suites(config: Config) -> list[Suite]:
    """Load the suites that `config` lists under [expectations]."""
    return [_load_suite(config, name) for name in config.expectations.suites]


def validate_suite(
    suite: Suite, table: SuiteTable, new_rows: Sequence[DailyPartition], new_labels: Sequence[DailyPartition]
) -> list[ValidationResult]:
    """Validate the row expectations of `suite` on the days `new_rows`, and its label expectations on `new_labels`."""
    with_rows = [day for day in new_rows if day.row_count]
    with_labels = [day for day in new_labels if day.label_counts]
    return [
        *_validate_days(suite.name, suite.row_expectations, table, with_rows, labeled_only=False),
        *_validate_days(suite.name, suite.label_expectations, table, with_labels, labeled_only=True),
    ]


def _validate_days(
    suite: str,
    specs: Sequence[ExpectationSpec],
    table: SuiteTable,
    days: Sequence[DailyPartition],
    *,
    labeled_only: bool,
) -> list[ValidationResult]:
    """Validate `specs` on `days`: row-wise expectations on blocks of days, and the others day by day."""

    def validate_block(block: Sequence[DailyPartition], specs: Sequence[ExpectationSpec]) -> ValidationResult:
        frame, day_of_row = table.read_block(block, labeled_only=labeled_only)
        scope = f"the days {block[0].day} to {block[-1].day}" if len(block) > 1 else f"the day {block[0].day}"
        return validate_frame(suite, scope, frame, specs, row_count=frame.height, locations=day_of_row)

    validations = []
    if row_wise := [spec for spec in specs if is_row_wise(spec.expectation)]:
        validations += [validate_block(block, row_wise) for block in iter_day_blocks(days)]
    if per_day := [spec for spec in specs if not is_row_wise(spec.expectation)]:
        validations += [validate_block([day], per_day) for day in days]
    return validations


def _load_suite(config: Config, name: str) -> Suite:
    try:
        content = config.resolve_path(name).read_bytes()
        document = json.loads(content)
        parameters = document.get("suite_parameters") or {}
        expectations = [_parse_expectation(value, parameters, name) for value in document["expectations"]]
    except OSError as error:
        raise UsageError(f"[expectations] suites: cannot read {name}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, GreatExpectationsError) as error:
        raise UsageError(
            f"{name} is not a Great Expectations suite ({_format_one_line(error.__cause__ or error)}). "
            'It must look like {"expectations": [{"type": "expect_...", "kwargs": {"column": "..."}}]}.'
        ) from None
    if not expectations:
        raise UsageError(f"{name} lists no expectation. Add one, or remove the file from [expectations].")

    label_hint = f"Correct the data, or change the expectation in {name}."
    row_hint = f"Correct the data, change the expectation in {name}, or `foldproof accept` the day with a reason."
    label_fields = {to_field_name(column) for column in (config.data.label, config.data.label_time) if column}
    row_specs, label_specs, columns = [], [], []
    for expectation in expectations:
        column_names = ", ".join(list_expectation_columns(expectation)) or None
        referenced_columns = [*list_expectation_columns(expectation), *list_condition_columns(expectation)]
        columns += referenced_columns
        if label_fields.isdisjoint(map(to_field_name, [*referenced_columns, *list_query_identifiers(expectation)])):
            row_specs.append(ExpectationSpec(expectation, row_hint, column_names))
        else:
            label_specs.append(ExpectationSpec(expectation, label_hint, column_names))
    return Suite(config.resolve_path(name).name, compute_sha256(content), row_specs, label_specs, columns)


def _parse_expectation(value: dict[str, Any], parameters: dict[str, Any], suite: str) -> Any:
    configuration = ExpectationConfiguration(
        type=value.get("type") or value["expectation_type"],
        kwargs=value.get("kwargs", {}),
        severity=value.get("severity") or FailureSeverity.CRITICAL,
    )
    try:
        configuration.process_suite_parameters(parameters)
    except SuiteParameterError as error:
        raise UsageError(
            f"{suite}: {configuration.type} has a $PARAMETER that cannot be filled in ({_format_one_line(error)}). "
            'Give it a value in that file, as in "suite_parameters": {"name": 1}.'
        ) from None
    return configuration.to_domain_obj()


def _format_one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]
