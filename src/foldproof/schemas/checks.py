"""The results of guards and expectation suites."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from foldproof.exceptions import Finding, Refusal, unescape_spaces
from foldproof.schemas.base import Record

ALARM_PREFIX = "ALARM: "


class Check(Record):
    """The result of one check.

    The status `noted` is a warning, which does not refuse the run. `accepted` is a failure that a waiver overrides.
    """

    check: str
    status: Literal["passed", "noted", "accepted", "failed"]
    message: Annotated[str, AfterValidator(unescape_spaces)]
    columns: list[str] = []  # noqa: RUF012
    metrics: Annotated[dict[str, float | None], Field(alias="figures")] = {}  # noqa: RUF012

    @property
    def is_alarm(self) -> bool:
        """Whether it is a warning that notifies."""
        return self.message.startswith(ALARM_PREFIX)

    @property
    def finding(self) -> Finding:
        """The check's name, columns and message as a `Finding`."""
        return Finding(self.check, tuple(self.columns), self.message)


def list_findings(checks: Iterable[Check]) -> tuple[Finding, ...]:
    """Return the findings of the `checks` whose status is not `passed`."""
    return tuple(check.finding for check in checks if check.status != "passed")


class FailedChecksError(Refusal):
    """A refusal caused by failed checks. `checks` includes those that passed, since the log records every result."""

    def __init__(self, checks: list[Check]) -> None:
        super().__init__(*(check.finding for check in checks if check.status == "failed"))
        self.checks = checks


def enforce_checks(checks: list[Check]) -> list[Check]:
    """Return `checks` unchanged, or raise `FailedChecksError` if any has failed."""
    if any(check.status == "failed" for check in checks):
        raise FailedChecksError(checks)
    return checks


class ExpectationResult(Record):
    """The result of one expectation. It has only counts, since bounds and failing values would disclose row data."""

    type: str
    column: str | None
    success: bool
    unexpected: int | None
    severity: Literal["critical", "warning", "info"] | None = None  # None in format 1
    # The first days or columns in which the expectation fails.
    first_failures: Annotated[list[str], Field(alias="first")] = []  # noqa: RUF012


class ValidationResult(Record):
    """The results of one expectation suite on the data that `on` names."""

    suite: str
    on: str
    rows: int
    results: list[ExpectationResult]
