"""Inspection of an expectation's columns, and of the exceptions that it raises."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from great_expectations.expectations.expectation import Expectation as GxExpectation
from great_expectations.expectations.row_conditions import PassThroughCondition

_ROW_WISE_TYPES = frozenset(
    {
        "expect_column_pair_values_a_to_be_greater_than_b",
        "expect_column_pair_values_to_be_equal",
        "expect_column_pair_values_to_be_in_set",
        "expect_column_value_lengths_to_be_between",
        "expect_column_value_lengths_to_equal",
        "expect_column_values_to_be_between",
        "expect_column_values_to_be_dateutil_parseable",
        "expect_column_values_to_be_in_set",
        "expect_column_values_to_be_json_parseable",
        "expect_column_values_to_be_null",
        "expect_column_values_to_match_json_schema",
        "expect_column_values_to_match_regex",
        "expect_column_values_to_match_regex_list",
        "expect_column_values_to_match_strftime_format",
        "expect_column_values_to_not_be_in_set",
        "expect_column_values_to_not_be_null",
        "expect_column_values_to_not_match_regex",
        "expect_column_values_to_not_match_regex_list",
        "expect_multicolumn_sum_to_equal",
        "expect_select_column_values_to_be_unique_within_record",
    }
)
# A string literal, which is not captured; a name in backticks; or an identifier.
_QUERY_TOKEN = re.compile(r""" "[^"]*" | '[^']*' | `([^`]+)` | (\w+) """, re.VERBOSE)
# Great Expectations keeps only a traceback's text, in which each exception of a chain ends a list of frames.
_TRACEBACK_PATTERN = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)+([\w.]+)")
_DATABASE_ONLY_ERRORS = ("MetricProviderError", "NotImplementedError")


def is_row_wise(expectation: GxExpectation) -> bool:
    """Return whether `expectation` is known to give the same result on many days at once as on each day alone."""
    requires_all_rows = getattr(expectation, "mostly", 1) == 1
    # A pandas query can look at other rows, as in `amount > amount.mean()`.
    return expectation.expectation_type in _ROW_WISE_TYPES and requires_all_rows and not _get_query(expectation)


def list_expectation_columns(expectation: GxExpectation) -> list[str]:
    """List the columns that `expectation` validates."""
    single = [getattr(expectation, name, None) for name in ("column", "column_A", "column_B")]
    return [name for name in (*single, *(getattr(expectation, "column_list", None) or ())) if name]


def list_condition_columns(expectation: GxExpectation) -> list[str]:
    """List the columns in the row condition of `expectation`, if it is in Great Expectations' own syntax."""
    return list(_iter_condition_columns(getattr(expectation, "row_condition", None)))


def list_query_identifiers(expectation: GxExpectation) -> list[str]:
    """List the identifiers, which may be columns, in the row condition of `expectation` if it is a pandas query."""
    return [quoted or bare for quoted, bare in _QUERY_TOKEN.findall(_get_query(expectation)) if quoted or bare]


def _get_query(expectation: GxExpectation) -> str:
    condition = getattr(expectation, "row_condition", None)
    if isinstance(condition, PassThroughCondition):
        return str(condition.pass_through_filter)
    return condition if isinstance(condition, str) else ""


def _iter_condition_columns(condition: Any) -> Iterator[str]:
    for attribute in ("column", "other_column"):
        if hasattr(condition, attribute):
            yield getattr(condition, attribute).name
    for part in getattr(condition, "conditions", ()):
        yield from _iter_condition_columns(part)


@dataclass(frozen=True)
class ExpectationFault:
    """An exception that an expectation raised."""

    kind: str  # the exception's type
    text: str  # may quote values from the rows


def extract_fault(exception_info: dict[str, Any]) -> ExpectationFault | None:
    """Return the first exception in a result's `exception_info`, or None.

    `exception_info` is either one record, or a mapping with one record for each failed metric.
    """
    records = [exception_info] if "raised_exception" in exception_info else exception_info.values()
    for record in records:
        if record["raised_exception"]:
            text = record["exception_message"]
            return ExpectationFault(_parse_exception_type(record["exception_traceback"], text), text)
    return None


def explain_fault(fault: ExpectationFault, expectation: GxExpectation, schema: pl.Schema) -> str:
    """Describe `fault` and its likely cause, without any value from the rows.

    The text continues a sentence whose subject is `expectation`.
    """
    sentences = [f"could not be evaluated: it raised {fault.kind}."]
    sentences += [
        f"{name!r} holds {_describe_dtype(schema[name])}."
        for name in list_expectation_columns(expectation)
        if name in schema
    ]
    sentences.append(f"The likely cause is {_infer_likely_cause(fault, expectation)}.")
    return " ".join(sentences)


def _parse_exception_type(traceback: str, text: str) -> str:
    """Return the type of the last exception in `traceback`, ignoring Great Expectations' wrapper.

    The exception's `text` is removed first, since it may quote a value that itself looks like a traceback.
    """
    chain = [path.rpartition(".")[2] for path in _TRACEBACK_PATTERN.findall(traceback.replace(f": {text}", ""))]
    return next((kind for kind in reversed(chain) if kind != "MetricResolutionError"), "an exception")


def _infer_likely_cause(fault: ExpectationFault, expectation: GxExpectation) -> str:
    if fault.kind in _DATABASE_ONLY_ERRORS:
        return "that Great Expectations has this expectation only for databases"
    if any(getattr(expectation, name, None) for name in ("regex", "regex_list")):
        cause = "a pattern that is not a valid regular expression"
    else:
        cause = "an expectation or an argument that is meant for another type of column"
    if getattr(expectation, "row_condition", None) is not None:
        cause += ", or a mistake in its row_condition"
    return cause


def _describe_dtype(dtype: pl.DataType) -> str:
    if dtype.is_numeric():
        return "numbers"
    return "times" if dtype.is_temporal() else "text"
