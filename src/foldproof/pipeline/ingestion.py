"""Steps that read the source, plan the windows and ingest the daily partitions."""

from dataclasses import dataclass, replace
from datetime import date

from foldproof.archive.erasure import load_erasures
from foldproof.archive.ingestion_index import IngestionIndex, read_ingestion_index
from foldproof.config import Config
from foldproof.data.ingestion import Dataset, ingest_source
from foldproof.data.windows import WindowLayout, compute_layout
from foldproof.exceptions import create_refusal, format_count, format_list, suggest_name
from foldproof.guards.freshness import check_freshness, check_timestamp_outliers, report_omissions, report_unused_files
from foldproof.guards.quality import REFERENCE_LOOKBACK_DAYS
from foldproof.pipeline.cache import RunCache
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.guards import get_accepted_columns
from foldproof.pipeline.runner import CheckedOutput
from foldproof.pipeline.source import SourceSnapshot, open_source_snapshot
from foldproof.schemas.checks import enforce_checks
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import DailyPartition
from foldproof.sources.source import Source
from foldproof.sources.tables import to_field_name

# If one of these settings changes, an archived day differs from the day that its files would give now.
_DAY_BOUNDARY_SETTINGS = ("time", "time_format", "time_unit", "time_origin", "timezone")
_CONTENT_SETTINGS = (
    "label",
    "label_time",
    "available_time",
    "id",
    "entity",
    "weight",
    "features",
    "exclude",
    "categorical",
    "unresolved",
)


@dataclass(frozen=True)
class RunCalendar(CheckedOutput):
    """The windows of a run, and the days that are missing from its source."""

    first_day: date
    layout: WindowLayout
    kept: list[DailyPartition]  # from the archive, for days that the source no longer has
    missing_days: list[date]  # formerly in the source, and possibly needed by a later run


def build_calendar(config: Config, source: Source, as_of: date, run_cache: RunCache) -> RunCalendar:
    """Lay out the windows for `as_of`, and apply the `vanished` policy to days that are missing from `source`."""

    def compute_layout_from(first: date) -> WindowLayout:
        return compute_layout(
            as_of, first, config.data.label_delay, config.split, config.evaluation.skip_known, config.lookback_days
        )

    previous = next(run_cache.iter_datasets(), None)
    missing = (
        _find_missing_days(previous, source, run_cache)
        if previous and _has_same_settings(previous, config, _DAY_BOUNDARY_SETTINGS)
        else set()
    )
    delivered = {*source.days, *source.unreadable_days}
    first_day = min({*delivered, *missing})
    layout = compute_layout_from(first_day)
    needed = sorted(day for day in missing if day in layout.span)
    tracked = sorted(day for day in missing if day >= layout.span.first)
    if config.data.vanished == "drop":
        first_present = min(delivered)
        not_dropped = [day for day in tracked if day not in needed]
        return RunCalendar(first_present, compute_layout_from(first_present), [], not_dropped, checks=[])
    if needed and config.data.vanished == "refuse":
        raise create_refusal(
            "vanished",
            f"This run needs {format_count(len(needed), 'day')} that the source no longer has: "
            f"{format_list(map(str, needed))}. "
            'Restore their files, or set vanished = "keep" in [data] to use the archived days, '
            'or "drop" to do without them.',
        )
    return RunCalendar(first_day, layout, _load_archived_days(needed, config, run_cache), tracked, checks=[])


def _has_same_settings(manifest: DatasetRecord, config: Config, settings: tuple[str, ...]) -> bool:
    current = config.dump_settings()["data"]
    return all((manifest.settings["data"].get(name) or None) == (current.get(name) or None) for name in settings)


def _find_missing_days(previous: DatasetRecord, source: Source, run_cache: RunCache) -> set[date]:
    """Return the days that the `previous` version had or tracked as missing, and that `source` lacks."""
    known_days = set(previous.missing_days)
    for file in previous.sources:
        if file.identity not in source.files and (statistics := run_cache.read_statistics(file.statistics_ref)):
            known_days.update(statistics.days)
    # Removing the file of a quarantined day gives that day up, which the last ingestion already did without.
    quarantined_days = previous.quarantine.list_days("day") if previous.quarantine else []
    return known_days.difference(source.days, source.unreadable_days, quarantined_days)


def _load_archived_days(needed: list[date], config: Config, run_cache: RunCache) -> list[DailyPartition]:
    """Load each `needed` day from the newest version that has it with the same settings, or refuse the run."""
    if not needed:
        return []
    objects = run_cache.archive.objects

    def is_available(day: DailyPartition) -> bool:
        erased = day.values in objects.replacements  # if so, it will be stored again
        return (erased or objects.is_retained(day.values)) and objects.can_read(day.values)

    kept: dict[date, DailyPartition] = {}
    for manifest in run_cache.iter_datasets():
        if (
            _has_same_settings(manifest, config, _DAY_BOUNDARY_SETTINGS + _CONTENT_SETTINGS)
            and manifest.history_settings == config.history
        ):
            kept = {day.day: day for day in manifest.days if day.day in needed and is_available(day)} | kept
        if len(kept) == len(needed):
            break
    if unavailable := [str(day) for day in needed if day not in kept]:
        raise create_refusal(
            "vanished",
            f"The source no longer has {format_list(unavailable)}, "
            "and the archive has no copy read with these settings. "
            'Restore the files, or set vanished = "drop" in [data].',
        )
    return list(kept.values())


def read_source(context: RunContext) -> SourceSnapshot:
    """Open a snapshot of the source, and check that it has the columns that the config names."""
    snapshot = open_source_snapshot(
        context.config,
        context.request,
        context.run_cache,
        context.partition_cache.max_bytes,
        context.protocol.quarantine,
    )
    source = snapshot.source
    source.require_columns("[guards.accept]", get_accepted_columns(context.config))
    source.require_columns("[evaluation] segments", context.config.evaluation.segments)
    unit = "day" if source.data.table or source.data.query else "distinct file"
    context.log(
        f"Source: {format_count(len(source.files), unit)}, {len(source.files_read):,} of them new, "
        f"{min(source.days)} to {max(source.days)}; as of {snapshot.as_of}"
    )
    return snapshot


def plan_windows(context: RunContext, snapshot: SourceSnapshot) -> RunCalendar:
    """Build the run's calendar, and refuse the run if the source is stale or has timestamp outliers."""
    outliers = enforce_checks(check_timestamp_outliers(snapshot.source, context.request.as_of))
    calendar = build_calendar(context.config, snapshot.source, snapshot.as_of, context.run_cache)
    omissions = report_omissions(snapshot.source, "[data]", context.log)
    omissions += report_unused_files(snapshot.source, calendar.layout.span)
    checks = [check_freshness(snapshot.source, snapshot.as_of, calendar.layout), *outliers, *omissions]
    return replace(calendar, checks=enforce_checks(checks))


def load_ingestion_index(context: RunContext, calendar: RunCalendar) -> IngestionIndex:
    """Load the ingestion index, including the reference days that a new day is compared with."""
    return read_ingestion_index(
        context.archive, date.fromordinal(max(1, calendar.layout.span.first.toordinal() - REFERENCE_LOOKBACK_DAYS))
    )


def ingest_days(context: RunContext, snapshot: SourceSnapshot, calendar: RunCalendar) -> Dataset:
    """Ingest the days that the windows need, reusing the archived ones whose files are unchanged."""
    source, layout = snapshot.source, calendar.layout
    requested = sorted(day for day in source.days if day in layout.span)
    _require_mature_labels(source, layout)
    erasures = load_erasures(context.archive.log, context.config)
    dataset = ingest_source(
        source,
        requested,
        layout.learning_window,
        context.partition_cache,
        context.run_cache.days,
        calendar.kept,
        erasures,
        snapshot.as_of,
    )
    source.evict_tables()
    row_count = sum(day.row_count for day in dataset.days)
    context.log(f"Ingested {len(dataset.days):,} days ({len(dataset.new_days):,} new) with {row_count:,} rows")
    return dataset


def _require_mature_labels(source: Source, layout: WindowLayout) -> None:
    """Refuse the run if a file lacks the label column, unless all its days are too recent for any window."""
    label = source.data.label
    for identity, statistics in source.file_statistics.items():
        if label and to_field_name(label) not in statistics.headers and any(map(layout.uses_day, statistics.days)):
            suggestion = suggest_name(label, statistics.headers.values())
            problem = f"{source.get_file_name(identity)} has no column {label!r}. {suggestion}"
            raise create_refusal("columns", problem, label)
