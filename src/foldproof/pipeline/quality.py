"""Selection of the days whose data-quality checks can refuse or delay a run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date, datetime, timedelta

import polars as pl

from foldproof.archive.ingestion_index import IngestionIndex, Waiver, read_ingestion_index
from foldproof.archive.reader import Archive
from foldproof.config import Config
from foldproof.config.sections import ScheduleSettings
from foldproof.data.ingestion import Dataset, ingest_source
from foldproof.exceptions import Damaged, Refusal, Unavailable, UsageError
from foldproof.guards.freshness import check_freshness
from foldproof.guards.quality import (
    ARRIVAL,
    REFERENCE_LOOKBACK_DAYS,
    QualityChecker,
    QualityWaiver,
    build_quality_checks,
    create_truncation_check,
    find_truncated_files,
)
from foldproof.guards.quality_bounds import MIN_REFERENCE_DAYS
from foldproof.guards.quality_profiles import ENTITY, Profiler
from foldproof.pipeline.cache import RunCache
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.ingestion import RunCalendar, build_calendar
from foldproof.pipeline.source import open_source_snapshot
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.events import PublishedEvent, RefusedEvent
from foldproof.schemas.partitions import Column, DailyRows
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.source import Source
from foldproof.sources.tables import to_field_name
from foldproof.storage.s3 import open_config_store

_MAX_ENFORCED_DAYS = 28


def get_first_enforced_day(config: Config, archive: Archive, as_of: date) -> date:
    """Return the first day whose data-quality failure refuses a run. Skipped and refused runs do not advance it."""
    published, ingested, refused = [], [], []
    for entry in archive.log.entries:
        if entry.as_of is None or entry.sequence in archive.untrusted:
            continue
        if isinstance(entry.event, PublishedEvent):
            published.append(entry.as_of)
        if entry.ingestion:
            ingested.append(entry.as_of)
        if isinstance(entry.event, RefusedEvent) and any(finding.check == ARRIVAL for finding in entry.event.findings):
            refused.append(entry.as_of)
    return _get_recent_start(config, min(as_of, max(published, default=as_of), max(ingested, default=as_of), *refused))


def _get_recent_start(config: Config, as_of: date) -> date:
    """Return the first day of the test window, but at most `_MAX_ENFORCED_DAYS` before `as_of`."""
    return as_of - timedelta(min(config.split.test + config.data.label_delay, _MAX_ENFORCED_DAYS) - 1)


def select_enforced_days(
    config: Config, archive: Archive, ingestion_index: IngestionIndex, new_days: Sequence[DailyRows], as_of: date
) -> set[date]:
    """Select those of `new_days` whose data-quality failure refuses the run."""
    first_enforced = get_first_enforced_day(config, archive, as_of)

    def is_enforced(day: DailyRows) -> bool:
        if day.day not in ingestion_index.ingested_days:
            return day.day >= first_enforced
        previous = ingestion_index.ingested_days[day.day][-1]
        return day.day >= _get_recent_start(config, as_of) or (
            day.sources != previous.rows.sources and not previous.is_anomalous
        )

    return {day.day for day in new_days if is_enforced(day)}


def get_checked_columns(config: Config, dataset: Dataset) -> tuple[list[Column], set[str]]:
    """Return the columns that are checked on ingestion, and the fields of the keys among them."""
    entity = [Column(field=ENTITY, name=config.data.entity, kind="category")] if config.data.entity else []
    history_keys = config.history.key_columns if config.history else []
    return [*dataset.columns, *entity], {ENTITY, *map(to_field_name, history_keys)}


def list_quality_waivers(waivers: Sequence[Waiver], entity: str | None) -> list[QualityWaiver]:
    """Convert logged `waivers` to data-quality waivers, which name fields instead of columns."""

    def get_field(name: str) -> str:
        return ENTITY if entity and to_field_name(name) == to_field_name(entity) else to_field_name(name)

    events = [waiver.event for waiver in waivers]
    return [
        QualityWaiver(event.day, event.scope == "change", frozenset(map(get_field, event.columns))) for event in events
    ]


def get_waived_days(waivers: Sequence[Waiver]) -> set[date]:
    """Return the days that are waived entirely, whose rows the user's suites therefore skip."""
    return {waiver.event.day for waiver in waivers if waiver.event.scope == "day" and not waiver.event.columns}


def create_waiver_checks(waivers: Sequence[Waiver], span: Window) -> list[Check]:
    """Create a check for each of `waivers` with a day in `span`, so that every version with that day reports it."""
    checks = []
    for waiver in waivers:
        event, entry = waiver.event, waiver.entry
        if event.day in span:
            message = f"The owner {event.describe()}: {entry.reason}"
            checks.append(Check(check=ARRIVAL, status="accepted", message=message, columns=event.columns))
    return checks


def select_days_to_profile(
    source: Source,
    calendar: RunCalendar,
    ingestion_index: IngestionIndex,
    dataset: Dataset,
    new_days: Sequence[DailyRows],
    enforced: set[date],
) -> list[DailyRows]:
    """Select the days from the first new one on, preceded by the reference days that their bounds are learned from.

    Reference days may be older than any window.
    """
    complete_days: list[DailyRows] = [day for day in dataset.days if day.row_count and not day.is_incomplete]
    first_new = new_days[0].day if new_days else date.max
    reference_days = [day for day in complete_days if day.day < first_new][-REFERENCE_LOOKBACK_DAYS:]
    selected = [*reference_days, *(day for day in complete_days if day.day >= first_new)]
    first = calendar.layout.span.first
    archived = [copies[-1].rows for day, copies in sorted(ingestion_index.ingested_days.items()) if day < first]
    if missing_count := REFERENCE_LOOKBACK_DAYS - len(reference_days):
        selected = [*(day for day in archived[-missing_count:] if _is_usable_reference(day, dataset)), *selected]
    # Otherwise a day that stays refused would eventually have no reference day, and pass.
    if enforced and sum(day.day < min(enforced) for day in selected) < 2 * MIN_REFERENCE_DAYS:
        requested = sorted(day for day in source.days if day < selected[0].day)[-2 * MIN_REFERENCE_DAYS :]
        # No window needs these days, so an error in them does not refuse the run.
        with suppress(Refusal):
            selected = [
                *ingest_source(source, requested, calendar.layout.learning_window, dataset.partition_cache, {}).days,
                *selected,
            ]
        source.evict_tables()
    return selected


def _is_usable_reference(day: DailyRows, dataset: Dataset) -> bool:
    """Return whether the archived `day` is readable, not empty, and has the column types of `dataset`."""
    try:
        dataset.partition_cache.read_row_index([day])
        schema = dataset.partition_cache.read_frame(day.values, day.row_count).schema
    except (Damaged, UsageError):
        return False
    present = [column for column in dataset.columns if column.field in schema]
    return day.row_count > 0 and all(
        (column.kind == "category") == (schema[column.field] == pl.String) for column in present
    )


def count_remaining_polls(schedule: ScheduleSettings, due: datetime, now: datetime) -> int:
    """Count the polls for late data that remain at `now`.

    They are counted from when the run was `due`, so a run that was missed long ago does not wait again.
    """
    delay_seconds = max(0, (now - due).total_seconds())
    return schedule.retries - int(delay_seconds // schedule.retry_seconds)


def describe_missing_data(config: Config, as_of: date) -> str | None:
    """Describe the data that the run for `as_of` should wait for, or return None. This takes no lock.

    An error that waiting cannot fix is left for the run to refuse.
    """
    try:
        with closing(Archive(open_config_store(config), config)) as archive:
            run_cache = RunCache(archive, as_of)
            source = open_source_snapshot(config, RunRequest(as_of), run_cache, 1, CURRENT_PROTOCOL.quarantine).source
            # An older unreadable file is quarantined, but the newest may still be in transfer.
            for file in source.unreadable_files:
                if as_of in file.days:
                    raise file.error
            check = check_freshness(source, as_of, build_calendar(config, source, as_of, run_cache).layout)
            checks = [check, *_check_completeness(config, archive, source, as_of)]
    except Unavailable as outage:
        return str(outage)
    except Refusal as refused:
        # A file that is missing or truncated may still be in transfer.
        return str(refused) if refused.findings[0].check in ("source", "file") else None
    return next((check.message for check in checks if check.status == "failed"), None)


def _check_completeness(config: Config, archive: Archive, source: Source, as_of: date) -> list[Check]:
    """Check the newest day's row count and whether its files are truncated, from the file statistics alone."""
    row_counts: Counter[date] = Counter()
    for statistics in source.file_statistics.values():
        row_counts.update(
            {day: count for day, count in zip(statistics.days, statistics.row_counts, strict=True) if day <= as_of}
        )
    if not row_counts:
        return []
    days = sorted(row_counts)[-REFERENCE_LOOKBACK_DAYS - 1 :]
    ingestion_index = read_ingestion_index(archive, days[0])
    first_enforced = get_first_enforced_day(config, archive, as_of)
    enforced_days = {day for day in days if day >= first_enforced and day not in ingestion_index.ingested_days}
    waivers = list_quality_waivers(ingestion_index.get_active_waivers([]), config.data.entity)
    *_, newest = QualityChecker(
        Profiler(days, [row_counts[day] for day in days], []).profiles, enforced_days, waivers, None
    ).check_days()
    if newest.day not in enforced_days:
        return []
    truncated_files = [
        file
        for file in find_truncated_files(source.file_statistics, as_of, enforced_days, waivers)
        if newest.day in file.days
    ]
    return [
        *(create_truncation_check(source.get_file_name(file.identity), newest.day) for file in truncated_files),
        *build_quality_checks([newest], [newest]),
    ]
