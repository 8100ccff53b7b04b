"""Validation of new rows against the user's suites, which attributes each critical failure to its day."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import date

from foldproof.exceptions import Refusal
from foldproof.expectations.custom import Suite, SuiteTable, validate_suite
from foldproof.schemas.checks import ValidationResult
from foldproof.schemas.partitions import DailyPartition


@dataclass
class RowSuiteResults:
    """The days that passed or failed the row expectations of one suite. A day in neither is not decided yet."""

    validations: list[ValidationResult] = field(default_factory=list)
    passed_days: set[date] = field(default_factory=set)
    failures: dict[date, Refusal] = field(default_factory=dict)


def validate_rows_by_day(
    suite: Suite, table: SuiteTable, days: Sequence[DailyPartition], suspect_days: Collection[date], max_failures: int
) -> RowSuiteResults:
    """Validate `days` in one call, and bisect them if that fails. Each of `suspect_days` is validated alone.

    If more than `max_failures` other days fail, the fault is not that of single days, and they are left undecided.
    """
    results = RowSuiteResults()
    for day in days:
        if day.day in suspect_days:
            _bisect_days(suite, table, [day], results, max_failures=len(days))
    known_failures = dict(results.failures)
    max_failures += len(known_failures)
    _bisect_days(suite, table, [day for day in days if day.day not in suspect_days], results, max_failures)
    if len(results.failures) > max_failures:
        results.failures = known_failures
    return results


def _bisect_days(
    suite: Suite, table: SuiteTable, days: Sequence[DailyPartition], results: RowSuiteResults, max_failures: int
) -> None:
    if len(results.failures) > max_failures:
        return
    try:
        results.validations += validate_suite(suite, table, days, [])
        results.passed_days.update(day.day for day in days)
    except Refusal as refusal:
        if len(days) == 1:
            results.failures[days[0].day] = refusal
        else:
            _bisect_days(suite, table, days[: len(days) // 2], results, max_failures)
            _bisect_days(suite, table, days[len(days) // 2 :], results, max_failures)
