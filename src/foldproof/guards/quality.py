"""Data-quality checks of newly ingested days, and detection of truncated files.

Messages name days, files, columns and row counts, and never a bound. A day is anomalous if it violates a critical
bound. Only the enforced days can refuse a run; an anomaly on another day is a warning.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from foldproof.exceptions import format_count, format_list
from foldproof.guards.quality_bounds import MAX_REFERENCE_DAYS, MIN_REFERENCE_DAYS, Bound, ExpectedBounds, QualityMetric
from foldproof.guards.quality_profiles import DailyProfiles
from foldproof.schemas.checks import Check
from foldproof.schemas.protocol import IngestionLimits
from foldproof.sources.statistics import FileStatistics

# The reference days of a day's bounds, and the days that determine which of the oldest of them were anomalous.
REFERENCE_LOOKBACK_DAYS = MAX_REFERENCE_DAYS + MIN_REFERENCE_DAYS
LASTING_CHANGE_DAYS = 3  # this many consecutive anomalous days are a lasting change
WAIVER_TOLERANCE_DAYS = 3  # how many days after a waiver's day the change may begin
ARRIVAL = "arrival"
_MAX_REPORTED_DAYS = 5
_CRITICAL_PHRASES = {
    QualityMetric.NON_NULL: "all or nearly all values are missing in",
    QualityMetric.DISTINCT: "one value is repeated in every row of",
    QualityMetric.SCALE: "the values are ten or more times larger or smaller than before in",
    QualityMetric.KNOWN_CATEGORIES: "nearly all categories are new in",
    QualityMetric.KEY_OVERLAP: (
        "far fewer keys than usual match a previous day's, as after a change of case or format, in"
    ),
}
_WARNING_PHRASES = {
    QualityMetric.DISTINCT: "one value is repeated in every row of",
    QualityMetric.NON_NULL: "more values than before are missing in",
    QualityMetric.SCALE: "the values are several times larger or smaller than before in",
    QualityMetric.KNOWN_CATEGORIES: "more categories than before are new in",
}
_MIN_SIBLINGS = 2


@dataclass(frozen=True)
class QualityWaiver:
    """A waiver for one anomalous day or, if `lasting` is set, for a change that begins at `day`."""

    day: date
    lasting: bool
    fields: frozenset[str] = frozenset()  # empty for all fields

    def covers(self, field: str | None) -> bool:
        """Return whether the waiver applies to `field`, where None is the row count."""
        return not self.fields or field in self.fields


@dataclass(frozen=True)
class DayQualityResult:
    """The bounds of one day, their violations, and the fields that are waived."""

    day: date
    expected: ExpectedBounds
    violations: list[Bound]
    waived_fields: frozenset[str | None]  # the waived fields, and None for the row count
    anomalous_since: date  # the first of the consecutive anomalous days that end with this one

    @property
    def is_anomalous(self) -> bool:
        """Whether the day violates a critical bound."""
        return any(bound.critical for bound in self.violations)

    @property
    def blocking_violations(self) -> list[Bound]:
        """The critical violations that no waiver covers."""
        return [bound for bound in self.violations if bound.critical and bound.field not in self.waived_fields]


class QualityChecker:
    """A checker of each day against the previous days.

    An anomalous day is no reference for later days, unless it begins a lasting change. A change is lasting if a waiver
    says so, or if it continued for `LASTING_CHANGE_DAYS` days that are not among `enforced_days`.
    """

    def __init__(
        self,
        profiles: DailyProfiles,
        enforced_days: Collection[date],
        waivers: Sequence[QualityWaiver],
        params: IngestionLimits | None,
    ) -> None:
        self._profiles, self._enforced_days, self._limits = profiles, enforced_days, params
        self._day_waivers = [waiver for waiver in waivers if not waiver.lasting]
        first_day = min(profiles.days, default=date.max)
        # A change from before these days is already reflected in all of them.
        self._change_waivers = [change for change in waivers if change.lasting and change.day >= first_day]
        self._pending_changes: set[str | None] = set()  # waived, but not yet part of a reference day
        self._reference_days: list[int] = []
        self._restarts: dict[str | None, int] = {}
        self._anomalous_streak: list[set[str | None]] = []  # the unwaived fields of each of the latest days

    def check_days(self) -> Iterator[DayQualityResult]:
        """Yield the result of each day in order, and update the reference days."""
        for index, day in enumerate(self._profiles.days):
            expected = ExpectedBounds(self._profiles, self._reference_days, self._restarts, index, self._limits)
            violations = expected.find_violations()
            anomalous = {bound.field for bound in violations if bound.critical}
            changed = self._consume_change_waivers(day, anomalous)
            self._restarts |= dict.fromkeys(changed, index)
            day_waivers = [waiver for waiver in self._day_waivers if waiver.day == day]
            waived = {field for field in anomalous if any(waiver.covers(field) for waiver in day_waivers)}
            unexplained = anomalous - changed - waived
            self._anomalous_streak = [*self._anomalous_streak, unexplained] if unexplained else []
            anomalous_since = self._profiles.days[min(index, index + 1 - len(self._anomalous_streak))]
            yield DayQualityResult(day, expected, violations, frozenset(changed | waived), anomalous_since)
            if anomalous == changed and (changed or not day_waivers):
                self._reference_days.append(index)
                self._pending_changes.clear()
            else:
                self._adopt_unenforced_change(index)

    def get_next_day_bounds(self) -> ExpectedBounds:
        """Return the bounds for a future day. Call this after `check_days` is exhausted."""
        return ExpectedBounds(self._profiles, self._reference_days, self._restarts, None, self._limits)

    def _consume_change_waivers(self, day: date, anomalous: set[str | None]) -> set[str | None]:
        """Return the `anomalous` fields that a lasting waiver covers on `day`.

        The first anomalous day near a waiver consumes it, so that it covers no later anomaly.
        """
        for change in [change for change in self._change_waivers if change.day <= day]:
            covered = {field for field in anomalous if change.covers(field)}
            self._pending_changes |= covered
            if covered or (day - change.day).days >= WAIVER_TOLERANCE_DAYS:
                self._change_waivers.remove(change)
        return anomalous & self._pending_changes

    def _adopt_unenforced_change(self, index: int) -> None:
        """Make the anomalous streak that ends at `index` the new reference, if it is long enough and not enforced."""
        streak = range(index + 1 - LASTING_CHANGE_DAYS, index + 1)
        if len(self._anomalous_streak) < LASTING_CHANGE_DAYS or any(
            self._profiles.days[day] in self._enforced_days for day in streak
        ):
            return
        if lasting := set.intersection(*self._anomalous_streak[-LASTING_CHANGE_DAYS:]):
            self._restarts |= dict.fromkeys(lasting, streak.start)
            self._reference_days = sorted({*self._reference_days, *streak})
            self._anomalous_streak = []


def build_quality_checks(
    results: Sequence[DayQualityResult], enforced_results: Sequence[DayQualityResult]
) -> list[Check]:
    """Build the checks for `results`, which cover all new days. A critical violation in `enforced_results` fails."""
    refused = [result for result in enforced_results if result.blocking_violations]
    checks = [create_quality_failure(result) for result in refused[:_MAX_REPORTED_DAYS]]
    if unlisted := refused[_MAX_REPORTED_DAYS:]:
        message = (
            f"{format_count(len(unlisted), 'more day is', 'more days are')} anomalous: {_format_days(unlisted)}. "
            "Deliver or waive each."
        )
        columns = _list_column_names([bound for result in unlisted for bound in result.blocking_violations])
        checks.append(Check(check=ARRIVAL, status="failed", message=message, columns=columns))

    enforced_days = {result.day for result in enforced_results}
    unenforced = [result for result in results if result.blocking_violations and result.day not in enforced_days]
    warned = [result for result in enforced_results if result.violations and not result.is_anomalous]
    checks += _create_warnings(
        "Older days have critical anomalies, and are used as they are", unenforced, critical=True
    )
    checks += _create_warnings("New days differ from those before them", warned, critical=False)
    return checks or [_create_pass(results)]


def create_truncation_check(name: str, day: date) -> Check:
    """Create the failed check for the truncated file `name`, which holds `day`."""
    message = (
        f"{name}, which holds the day {day}, seems truncated: it ends without a line break, unlike the files "
        f"before it. Deliver it again. {_format_waiver_hint(day, day)}"
    )
    return Check(check=ARRIVAL, status="failed", message=message)


def create_quality_failure(result: DayQualityResult) -> Check:
    """Create the failed check for the critical violations of `result` that no waiver covers."""
    message = (
        f"The day {result.day} is unlike the days before it: "
        f"{_describe_violations(result, result.blocking_violations)}. "
        f"Deliver it again. {_format_waiver_hint(result.day, result.anomalous_since)}"
    )
    return Check(
        check=ARRIVAL, status="failed", message=message, columns=_list_column_names(result.blocking_violations)
    )


def _format_waiver_hint(day: date, anomalous_since: date) -> str:
    return (
        f"If it is right, or cannot be corrected, run `foldproof accept CONFIG --day {day} --reason TEXT` to use it as "
        f"it is, or for a lasting change `foldproof accept CONFIG --from {anomalous_since} --reason TEXT`."
    )


def _create_warnings(summary: str, results: Sequence[DayQualityResult], critical: bool) -> list[Check]:
    if not results:
        return []
    descriptions, bounds = [], []
    for result in reversed(results):
        violations = result.blocking_violations if critical else result.violations
        descriptions.append(f"{result.day} ({_describe_violations(result, violations)})")
        bounds += violations
    message = f"{summary}: {format_list(descriptions, _MAX_REPORTED_DAYS)}."
    return [Check(check=ARRIVAL, status="noted", message=message, columns=_list_column_names(bounds))]


def _create_pass(results: Sequence[DayQualityResult]) -> Check:
    checked_count = sum(result.expected.has_history for result in results)
    message = f"{format_count(checked_count, 'new day was', 'new days were')} compared with the days before."
    if unchecked_count := len(results) - checked_count:
        message += f" {unchecked_count:,} had fewer than {MIN_REFERENCE_DAYS} earlier days to be compared with."
    return Check(check=ARRIVAL, status="passed", message=message)


def _describe_violations(result: DayQualityResult, violations: Sequence[Bound]) -> str:
    phrases = []
    for rule in QualityMetric:
        if not (bounds := [bound for bound in violations if bound.rule is rule]):
            continue
        if rule is QualityMetric.ROWS:
            phrases.append(result.expected.describe_row_count())
        else:
            templates = _CRITICAL_PHRASES if bounds[0].critical else _WARNING_PHRASES
            phrases.append(f"{templates[rule]} {format_list(map(repr, _list_column_names(bounds)))}")
    return "; ".join(phrases)


def _list_column_names(bounds: Sequence[Bound]) -> list[str]:
    return list(dict.fromkeys(bound.column.name for bound in bounds if bound.column))


def _format_days(results: Sequence[DayQualityResult]) -> str:
    return format_list(str(result.day) for result in results)


@dataclass(frozen=True)
class TextFile:
    """A delimited source file, with its days and whether it ends in a line break."""

    identity: str
    days: list[date]
    ends_with_line_break: bool


def find_truncated_files(
    file_statistics: Mapping[str, FileStatistics],
    as_of: date,
    enforced_days: Collection[date],
    waivers: Sequence[QualityWaiver],
) -> list[TextFile]:
    """Find the files with one of `enforced_days` that seem to end inside their last field and have no waiver.

    Such a file is valid by itself. It is recognized because it lacks the final line break that previous files have.
    """
    general_waivers = [waiver for waiver in waivers if not waiver.fields]

    def is_waived(file: TextFile) -> bool:
        return any(waiver.day in file.days for waiver in general_waivers)

    def begins_lasting_change(file: TextFile) -> bool:
        changes = [waiver.day for waiver in general_waivers if waiver.lasting]
        return any(
            file.days[-1] >= change and (file.days[0] - change).days <= WAIVER_TOLERANCE_DAYS for change in changes
        )

    def is_enforced(file: TextFile) -> bool:
        return any(day in enforced_days for day in file.days)

    files = _list_text_files(file_statistics, as_of)
    truncated = []
    for index, file in enumerate(files):
        if file.ends_with_line_break or not is_enforced(file) or is_waived(file):
            continue
        siblings = files[max(0, index - MAX_REFERENCE_DAYS) : index]
        unterminated = [sibling for sibling in siblings if not sibling.ends_with_line_break]
        established = [sibling for sibling in unterminated if not is_enforced(sibling) and not is_waived(sibling)]
        is_convention = len(established) >= LASTING_CHANGE_DAYS or any(
            map(begins_lasting_change, [*unterminated, file])
        )
        if len(siblings) - len(unterminated) >= _MIN_SIBLINGS and not is_convention:
            truncated.append(file)
    return truncated


def _list_text_files(file_statistics: Mapping[str, FileStatistics], as_of: date) -> list[TextFile]:
    """List the delimited files, oldest first, except those whose last row is after `as_of`."""
    files = [
        TextFile(identity, statistics.days, statistics.ends_with_line_break)
        for identity, statistics in file_statistics.items()
        if statistics.ends_with_line_break is not None and statistics.days and statistics.days[-1] <= as_of
    ]
    return sorted(files, key=lambda file: (file.days[-1], not file.ends_with_line_break, file.identity))
