"""Steps that run Great Expectations suites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

from foldproof.archive.ingestion_index import IngestionIndex, Waiver
from foldproof.archive.quarantine import list_reported_items, list_trusted_entries
from foldproof.data.cache import PartitionCache
from foldproof.data.ingestion import Dataset
from foldproof.data.quarantine import Fault, create_day_fault, exclude_faults, find_unreadable_data
from foldproof.exceptions import Refusal, format_count
from foldproof.expectations.builtin import LEARNED_SUITE, dump_suite, validate_bounds, validate_labels
from foldproof.expectations.custom import Suite, create_suite_table, validate_suite
from foldproof.expectations.runner import collect_warnings
from foldproof.guards.quality import (
    DayQualityResult,
    QualityChecker,
    QualityWaiver,
    build_quality_checks,
    create_quality_failure,
    create_truncation_check,
    find_truncated_files,
)
from foldproof.guards.quality_bounds import QualityMetric
from foldproof.guards.quality_profiles import compute_profiles
from foldproof.pipeline.cache import select_unvalidated, select_unvalidated_labels
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.ingestion import RunCalendar
from foldproof.pipeline.publication import IngestionOutput, ValidationOutput
from foldproof.pipeline.quality import (
    create_waiver_checks,
    get_checked_columns,
    get_waived_days,
    list_quality_waivers,
    select_days_to_profile,
    select_enforced_days,
)
from foldproof.pipeline.row_suites import RowSuiteResults, validate_rows_by_day
from foldproof.pipeline.source import SourceSnapshot
from foldproof.schemas.checks import Check, FailedChecksError, ValidationResult, enforce_checks
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import Classes, DailyPartition, DailyRows
from foldproof.sources.unreadable import select_main_days
from foldproof.system.software import get_software

# Each takes milliseconds, and a wide table has thousands. For the rest, the result of the profiles applies.
_MAX_EXPECTATIONS = 50


@dataclass(frozen=True)
class ScreenedIngestion(IngestionOutput):
    """The output of the checks on new rows, with the dataset that remains without their faults."""

    dataset: Dataset
    faults: list[Fault]
    suite_results: dict[str, RowSuiteResults]  # by the suite's digest


def check_data_quality(
    context: RunContext,
    snapshot: SourceSnapshot,
    calendar: RunCalendar,
    ingestion_index: IngestionIndex,
    dataset: Dataset,
    suites: Sequence[Suite],
    validated: Sequence[DatasetRecord],
) -> ScreenedIngestion:
    """Remove the days that are unreadable, violate the learned bounds, or fail one of the user's `suites`.

    Such a day stays out of the ingestion index, so the next run checks it again. `enforce_quarantine` decides whether
    the faults refuse the run. The suites skip the days that passed them in `validated`.
    """
    source, params, span = snapshot.source, context.protocol.quarantine, calendar.layout.span
    waivers = ingestion_index.get_active_waivers(dataset.days)
    waived_days = get_waived_days(waivers)
    reasons = {day: reason for day, reason in ingestion_index.get_waiver_reasons("day").items() if day in waived_days}
    reported = list_reported_items(list_trusted_entries(context.archive))
    suspect_days = {item.day for item in reported if item.kind == "day" and item.day}

    def add_day_faults(faults: list[Fault], refusals: Mapping[date, Refusal]) -> list[Fault]:
        """Return `faults` with one for each day of `refusals`, which replaces any other fault of its dated rows."""
        broken = [day for day in dataset.days if day.day in refusals]
        kept = [fault for fault in faults if fault.item.kind == "undated_rows" or fault.item.day not in refusals]
        return [*kept, *(create_day_fault(day, source, dataset.partition_cache, refusals[day.day]) for day in broken)]

    faults = find_unreadable_data(source, dataset, span, reasons, params) if params else []
    readable = exclude_faults(dataset, faults)
    quality = _check_learned_bounds(context, snapshot, calendar, ingestion_index, readable, waivers, suspect_days)
    if params is None:
        enforce_checks([check for checks in quality.failures.values() for check in checks])
    faults = add_day_faults(faults, {day: FailedChecksError(checks) for day, checks in quality.failures.items()})

    suite_results = {}
    for suite in suites if params else ():
        remaining = exclude_faults(dataset, faults)
        table = create_suite_table(
            suite.name, suite.columns, remaining, _select_mature_days(remaining, calendar), context.config
        )
        days = [day for day in _select_unvalidated_rows(remaining, suite, validated) if day.day not in waived_days]
        results = validate_rows_by_day(suite, table, days, suspect_days, params.max_days if params else 0)
        suite_results[suite.sha256], faults = results, add_day_faults(faults, results.failures)

    remaining = exclude_faults(dataset, faults)
    new_days = [day.drop_labels() for day in remaining.days if not ingestion_index.is_current(day)]
    context.log(f"{format_count(len(new_days), 'new day')} passed the data-quality checks")
    record = IngestionRecord(
        days=new_days,
        fields=[column.field for column in dataset.columns],
        anomalous_days=[day.day for day in new_days if day.day in quality.anomalous_days],
    )
    return ScreenedIngestion(
        record,
        quality.learned_suite,
        quality.validations,
        remaining,
        sorted(faults, key=lambda fault: fault.item.day or date.max),
        suite_results,
        checks=[*quality.checks, *create_waiver_checks(waivers, span)],
    )


@dataclass(frozen=True)
class _QualityResults:
    """The results of the new days under the bounds that were learned from previous days."""

    failures: dict[date, list[Check]]
    checks: list[Check]  # of the other days
    validations: list[ValidationResult]
    anomalous_days: set[date]
    learned_suite: str | None


def _check_learned_bounds(
    context: RunContext,
    snapshot: SourceSnapshot,
    calendar: RunCalendar,
    ingestion_index: IngestionIndex,
    dataset: Dataset,
    waivers: Sequence[Waiver],
    suspect_days: set[date],
) -> _QualityResults:
    """Check the newly ingested days. One of `suspect_days`, which were broken before, can fail at any age."""
    source, as_of = snapshot.source, snapshot.as_of
    new_days = [day.drop_labels() for day in dataset.days if not ingestion_index.is_current(day)]
    enforced_days = select_enforced_days(context.config, context.archive, ingestion_index, new_days, as_of)
    enforced_days |= suspect_days & {day.day for day in new_days}
    quality_waivers = list_quality_waivers(waivers, context.config.data.entity)
    profiled_days = select_days_to_profile(source, calendar, ingestion_index, dataset, new_days, enforced_days)
    checker, results = _screen_days(context, dataset, profiled_days, enforced_days, quality_waivers)

    validations = {}
    for day in new_days:
        result = results.get(day.day)
        if (
            result
            and result.expected.has_history
            and (day is new_days[-1] or (day.day in enforced_days and result.violations))
        ):
            results[day.day], validations[day.day] = _validate_day(
                result, day, dataset.partition_cache, include_critical=day is new_days[-1]
            )

    failures: dict[date, list[Check]] = {}
    for file in find_truncated_files(source.file_statistics, as_of, enforced_days, quality_waivers):
        main_days = enforced_days.intersection(select_main_days(source.file_statistics[file.identity]))
        for file_day in sorted(main_days or enforced_days.intersection(file.days)):
            failures.setdefault(file_day, []).append(
                create_truncation_check(source.get_file_name(file.identity), file_day)
            )
    new_results = [results[day.day] for day in new_days if day.day in results]
    for result in new_results:
        if result.day in enforced_days and result.blocking_violations:
            failures.setdefault(result.day, []).append(create_quality_failure(result))

    passed = [result for result in new_results if result.day not in failures]
    bounds = checker.get_next_day_bounds().list_bounds()
    return _QualityResults(
        failures,
        build_quality_checks(passed, [result for result in passed if result.day in enforced_days]),
        [validation for day, validation in validations.items() if day not in failures],
        {result.day for result in passed if result.is_anomalous},
        context.objects.add_suite(dump_suite(bounds)) if bounds else None,
    )


def _screen_days(
    context: RunContext,
    dataset: Dataset,
    days: Sequence[DailyRows],
    enforced_days: set[date],
    waivers: Sequence[QualityWaiver],
) -> tuple[QualityChecker, dict[date, DayQualityResult]]:
    """Check the profiles of `days`, and return the checker with each day's result.

    The keys of a broken day do not count as seen. Otherwise a permanent change of their format would cost one
    quarantined day, and pass from the next day on.
    """
    columns, key_fields = get_checked_columns(context.config, dataset)
    params, removed = context.protocol.quarantine, dict[date, DayQualityResult]()
    while True:
        remaining = [day for day in days if day.day not in removed]
        profiles = compute_profiles(remaining, columns, dataset.partition_cache, key_fields)
        checker = QualityChecker(profiles, enforced_days, waivers, context.protocol.ingestion)
        results = {result.day: result for result in checker.check_days()}
        with_new_keys = [
            result
            for result in list(results.values())[:-1]
            if result.day in enforced_days
            and any(bound.rule is QualityMetric.KEY_OVERLAP for bound in result.blocking_violations)
        ]
        if not with_new_keys or params is None or len(removed) >= params.max_days:
            return checker, results | removed
        removed[with_new_keys[0].day] = with_new_keys[0]


def _validate_day(
    quality: DayQualityResult, day: DailyRows, partition_cache: PartitionCache, include_critical: bool
) -> tuple[DayQualityResult, ValidationResult]:
    """Validate the bounds that the profile of `day` violates with Great Expectations, whose result is final.

    With `include_critical`, all critical bounds are validated too.
    """
    # An expectation on key overlap would have to list every key, so the profile's result applies.
    key_bounds = [bound for bound in quality.violations if bound.rule is QualityMetric.KEY_OVERLAP]
    violated = sorted(
        (bound for bound in quality.violations if bound not in key_bounds), key=lambda bound: not bound.critical
    )
    critical_bounds = [bound for bound in quality.expected.list_bounds() if bound.critical] if include_critical else []
    bounds = list(dict.fromkeys([*violated, *critical_bounds]))[:_MAX_EXPECTATIONS]
    results = validate_bounds(bounds, partition_cache.read_rows([day]))
    failed = [bound for bound, result in zip(bounds, results, strict=True) if not result.success]
    validation = ValidationResult(suite=LEARNED_SUITE, on=f"the day {day.day}", rows=day.row_count, results=results)
    return replace(quality, violations=[*failed, *violated[_MAX_EXPECTATIONS:], *key_bounds]), validation


def validate_dataset(
    context: RunContext,
    calendar: RunCalendar,
    ingestion_index: IngestionIndex,
    dataset: Dataset,
    classes: Classes,
    suites: Sequence[Suite],
    validated: Sequence[DatasetRecord],
    screened: ScreenedIngestion,
) -> ValidationOutput:
    """Run the built-in label suite and the user's `suites` on the days that did not pass them in `validated`.

    A day's labels are validated when they are mature or have changed, and its rows unless `screened` has their result.
    A failure here is not quarantined. It leaves no dataset record, so the day is validated again in every run.
    """
    mature = _select_mature_days(dataset, calendar)
    same_classes = [record for record in validated if (record.software, record.classes) == (get_software(), classes)]
    unvalidated = select_unvalidated_labels(mature, same_classes) if classes.names else []
    source_names = [source.name for source in context.config.labels if source.name and source.label]
    validations = validate_labels(unvalidated, classes, context.config.label_settings, source_names)
    waived_days = get_waived_days(ingestion_index.get_active_waivers(dataset.days))
    for suite in suites:
        table = create_suite_table(suite.name, suite.columns, dataset, mature, context.config)
        same_suite = [record for record in validated if suite.sha256 in record.suites.values()]
        row_results = screened.suite_results.get(suite.sha256, RowSuiteResults())
        skipped_days = waived_days | row_results.passed_days
        new_rows = [day for day in _select_unvalidated_rows(dataset, suite, validated) if day.day not in skipped_days]
        validations += row_results.validations
        validations += validate_suite(suite, table, new_rows, select_unvalidated_labels(mature, same_suite))

    results = [result for validation in validations for result in validation.results]
    summary = f"{sum(result.success for result in results):,} of {len(results):,} expectations hold"
    context.log(f"Validated: {summary if results else 'nothing is new'}")
    return ValidationOutput(get_suite_digests(suites), validations, checks=collect_warnings(validations))


def _select_mature_days(dataset: Dataset, calendar: RunCalendar) -> list[DailyPartition]:
    return [day for day in dataset.days if day.day <= calendar.layout.test_split.holdout.last]


def _select_unvalidated_rows(
    dataset: Dataset, suite: Suite, validated: Sequence[DatasetRecord]
) -> list[DailyPartition]:
    return select_unvalidated(dataset.days, [record for record in validated if suite.sha256 in record.suites.values()])


def get_suite_digests(suites: Sequence[Suite]) -> dict[str, str]:
    """Return the SHA-256 of each of `suites` by its name."""
    return {suite.name: suite.sha256 for suite in suites}
