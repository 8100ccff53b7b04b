"""Checks that the decisions match the rows and have no outage. Either fault makes blocked rows look negative."""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import groupby

from foldproof.data.decisions import DECISIONS
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import DailyPartition

_MIN_COVERAGE = 0.9  # the fraction of a day's rows with a decision at which a source is taken to list every row
_MAX_OUTAGE_COVERAGE = 0.5
_MIN_ROW_COUNT = 20


def summarize_decisions(days: Sequence[DailyPartition]) -> Check:
    """Return a passed check with the numbers of decided, blocked and control rows of `days`."""
    records = [day.decisions for day in days if day.decisions]
    decided_count = sum(record.decided_count for record in records)
    blocked_count = sum(record.blocked_count for record in records)
    control_count = sum(record.control_count for record in records)
    message = (
        f"{decided_count:,} of {sum(day.row_count for day in days):,} rows have a decision: "
        f"{blocked_count:,} were blocked, and {control_count:,} are in a control group."
    )
    metrics: dict[str, float | None] = {"decided": decided_count, "blocked": blocked_count, "control": control_count}
    return Check(check=DECISIONS, status="passed", message=message, metrics=metrics)


def check_decision_outages(mature_days: Sequence[DailyPartition], reasons: Mapping[date, str]) -> list[Check]:
    """Fail for each range of `mature_days` that lacks most decisions, though an earlier day had one for every row.

    A range that includes a day for which `reasons` has a waiver is accepted.
    """

    def get_coverage(day: DailyPartition) -> float:
        return day.decisions.decided_count / day.row_count if day.decisions else 0

    days = [day for day in mature_days if day.row_count >= _MIN_ROW_COUNT]
    start = next((index for index, day in enumerate(days) if get_coverage(day) >= _MIN_COVERAGE), len(days))
    checks = []
    for is_outage, group in groupby(days[start:], lambda day: get_coverage(day) < _MAX_OUTAGE_COVERAGE):
        if is_outage:
            dates = [day.day for day in group]
            window = Window(first=dates[0], last=dates[-1])
            description = f"Most rows from {window} have no decision, though those of earlier days have one."
            if reason := next((text for day, text in reasons.items() if day in window), None):
                checks.append(
                    Check(check=DECISIONS, status="accepted", message=f"{description} That is waived: {reason}")
                )
            else:
                advice = (
                    "Blocked rows would be taken for negatives. Deliver the missing decisions, with the ids of [data], "
                    f"or, if no row was blocked, run `foldproof accept CONFIG --silence {window.last} --reason TEXT`."
                )
                checks.append(Check(check=DECISIONS, status="failed", message=f"{description} {advice}"))
    return checks
