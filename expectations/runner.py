"""Execution of a suite on a frame. The recorded results contain counts, never values from the rows."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import great_expectations as gx
import polars as pl
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations.expectation import Expectation as GxExpectation

from foldproof.exceptions import Finding, Refusal, format_count, format_list
from foldproof.expectations.introspection import ExpectationFault, explain_fault, extract_fault
from foldproof.schemas.checks import Check, ExpectationResult, ValidationResult

_CHECK = "expectations"
# Without this lock, threads that share the batch definition would validate each other's frames.
_VALIDATION_LOCK = threading.Lock()


@dataclass(frozen=True)
class ExpectationSpec:
    """An expectation with the text that describes its failure."""

    expectation: GxExpectation
    failure_hint: str  # what a failure means, and how to fix it
    column: str | None = None  # the user's name for what is checked


@dataclass(frozen=True)
class ExpectationOutcome:
    """The raw result of one expectation, which may contain values from the rows."""

    success: bool
    unexpected_count: int | None  # the number of failing rows, for a row-level expectation
    failing_indices: list[int]  # the indices of the first few failing rows
    fault: ExpectationFault | None  # if the expectation raised
    observed_value: object  # the observed value of an aggregate expectation; it may quote values from the rows


@cache
def _create_batch_definition() -> Any:
    in_memory = InMemoryStoreBackendDefaults(init_temp_docs_sites=False)
    context = gx.get_context(DataContextConfig(store_backend_defaults=in_memory), mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("foldproof").add_dataframe_asset("frame")
    return asset.add_batch_definition_whole_dataframe("whole")


def run_expectations(frame: pl.DataFrame, expectations: Sequence[GxExpectation]) -> list[ExpectationOutcome]:
    """Run `expectations` on `frame`, and return their outcomes in the same order."""
    if frame.is_empty():
        raise ValueError("Cannot validate a frame without rows: every expectation on values would pass.")
    numbered = [expectation.copy(update={"meta": {"n": index}}) for index, expectation in enumerate(expectations)]
    with _VALIDATION_LOCK:
        batch = _create_batch_definition().get_batch({"dataframe": frame.to_pandas()})
        outcome = batch.validate(gx.ExpectationSuite("foldproof", numbered), result_format="SUMMARY")
    result_by_index = {result.expectation_config.meta["n"]: result for result in outcome.results}
    return [_parse_result(result_by_index[index]) for index in range(len(expectations))]


def validate_frame(
    suite: str,
    scope: str,
    frame: pl.DataFrame,
    specs: Sequence[ExpectationSpec],
    *,
    row_count: int,
    locations: pl.Series,
) -> ValidationResult:
    """Validate `frame` against `specs`, and return the results to record for `suite` on `scope`.

    Raise `Refusal` if a critical expectation fails or if any cannot be evaluated. `collect_warnings` reports the other
    failures. `row_count` is the number of data rows that `frame` represents, and `locations` gives the day or column
    that each row of `frame` describes.
    """
    outcomes = run_expectations(frame, [spec.expectation for spec in specs])
    results, findings, private_details = [], [], []
    for spec, outcome in zip(specs, outcomes, strict=True):
        result = _to_record(spec, outcome, locations)
        results.append(result)
        subject = f"Suite {suite!r} on {scope}: {result.type}"
        if outcome.fault:
            problem = (
                f"{subject}{_format_column(result)} {explain_fault(outcome.fault, spec.expectation, frame.schema)}"
            )
            private_details.append(f"{result.type}{_format_column(result)}: {outcome.fault.text}")
        elif not result.success and result.severity == "critical":
            problem = f"{subject} {_describe_failure(result, locations)}."
            if outcome.observed_value is not None:
                private_details.append(
                    f"{result.type}{_format_column(result)} found {str(outcome.observed_value)[:200]}."
                )
        else:
            continue
        columns = result.first_failures if locations.name == "column" else _list_columns(result)
        findings.append(Finding(_CHECK, tuple(columns), f"{problem} {spec.failure_hint}"))
    if findings:
        raise Refusal(*findings).with_private_detail("\n".join(private_details))
    return ValidationResult(suite=suite, on=scope, rows=row_count, results=results)


def collect_warnings(validations: Sequence[ValidationResult]) -> list[Check]:
    """Return one warning for each expectation that failed in `validations`, however many days it failed on."""
    failures: dict[tuple[str, str, str | None, str | None], list[ExpectationResult]] = {}
    for validation in validations:
        for result in validation.results:
            if not result.success:
                failures.setdefault((validation.suite, result.type, result.column, result.severity), []).append(result)
    return [_create_warning(suite, results) for (suite, *_), results in failures.items()]


def _create_warning(suite: str, failures: Sequence[ExpectationResult]) -> Check:
    failure = failures[0]
    message = f"Suite {suite!r}: {failure.type} fails{_format_column(failure)}"
    if rows := sum(result.unexpected or 0 for result in failures):
        message += f" in {format_count(rows, 'row')}"
    days = sorted({day for result in failures for day in result.first_failures})
    message += f" (first: day {format_list(days)}). Its severity is {failure.severity}, so the run is not refused."
    return Check(check=_CHECK, status="noted", message=message, columns=_list_columns(failure))


def _parse_result(result: Any) -> ExpectationOutcome:
    failing = result.result.get("partial_unexpected_index_list") or []
    fault = extract_fault(result.exception_info)
    return ExpectationOutcome(
        bool(result.success), result.result.get("unexpected_count"), failing, fault, result.result.get("observed_value")
    )


def _to_record(spec: ExpectationSpec, outcome: ExpectationOutcome, locations: pl.Series) -> ExpectationResult:
    first: list[str] = []
    if not outcome.success:
        failing_locations = locations.gather(outcome.failing_indices) if outcome.failing_indices else locations
        first = [str(location) for location in failing_locations.unique(maintain_order=True)]
    return ExpectationResult(
        type=spec.expectation.expectation_type,
        column=spec.column,
        success=outcome.success,
        unexpected=outcome.unexpected_count,
        severity=spec.expectation.severity.value,
        first_failures=first,
    )


def _describe_failure(result: ExpectationResult, locations: pl.Series) -> str:
    description = f"fails{_format_column(result)}"
    if result.unexpected:
        description += (
            f" in {result.unexpected:,} of {len(locations):,} rows "
            f"(first: {locations.name} {format_list(result.first_failures)})"
        )
    return description


def _format_column(result: ExpectationResult) -> str:
    return f" for {result.column!r}" if result.column else ""


def _list_columns(result: ExpectationResult) -> list[str]:
    return [result.column] if result.column else []
