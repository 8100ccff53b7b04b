"""The HTML pages of a version, a refused run and an archive."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from foldproof.archive.last_ingestion import find_last_ingestion
from foldproof.archive.quarantine import find_current_quarantine
from foldproof.archive.reader import Archive
from foldproof.config.label_sources import name_label_settings
from foldproof.exceptions import Finding, format_count
from foldproof.guards.quarantine import describe_quarantine
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.monitoring.report import build_monitoring_report
from foldproof.reporting import charts
from foldproof.reporting.canvas import MIN_BIN_ROWS
from foldproof.reporting.checks import format_status, group_refusal_checks, group_version_checks
from foldproof.reporting.figures import ReportFigures
from foldproof.reporting.monitoring import (
    build_period_table,
    describe_production_performance,
    describe_skew_totals,
    format_segments,
    is_performance_unknown,
)
from foldproof.reporting.statements import (
    describe_alert_quality,
    describe_eliminations,
    describe_history_gain,
    describe_lineage_result,
    describe_oversampling_gain,
    describe_sampler_gain,
    describe_selection,
    describe_thresholds,
    describe_training_age,
    describe_weakness,
    find_pre_split_synthetic_rows,
    list_waived_guard_labels,
    list_waived_guards,
)
from foldproof.reporting.summary import (
    build_candidate_table,
    build_class_table,
    build_partition_table,
    build_result_table,
    describe_excluded_rows,
    format_censoring,
)
from foldproof.schemas.base import flatten_dict, parse_version
from foldproof.schemas.checks import Check
from foldproof.schemas.events import (
    ApprovalRuleEvent,
    ApprovedEvent,
    LogEntry,
    PromotedEvent,
    PublishedEvent,
    RefusedEvent,
    RolledBackEvent,
)
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest

# Together these keep a page under 2 MB, however large the source.
_MAX_TABLE_ROWS = 1_000
_MAX_TEXT_LENGTH = 2_000
_WEEKS_SHOWN = 8


@dataclass(frozen=True)
class ChampionPeriod:
    """A period during which one version was the champion."""

    version: str
    since: datetime
    until: datetime | None
    after_as_of: date | None  # the latest as-of that the log had reached
    reason: str


def list_champion_periods(archive: Archive) -> list[ChampionPeriod]:
    """List the periods of all champions, newest first."""
    log, promotions = archive.log, []
    latest_as_of: date | None = None
    for entry in log.entries:
        if LogPrefix(archive, log.next_sequence).has_archived_rows(entry):
            latest_as_of = max(filter(None, (latest_as_of, entry.as_of)), default=None)
        state = log.get_champion_state(entry.sequence + 1)
        if state.champion and state.promotion_entry is entry:
            promotions.append((state.champion, entry, latest_as_of))
    ends = [*(entry.time for _, entry, _ in promotions[1:]), None]
    pairs = zip(promotions, ends, strict=False)
    return [
        ChampionPeriod(version, entry.time, end, as_of, _describe_promotion_entry(archive, entry))
        for (version, entry, as_of), end in pairs
    ][::-1]


def _describe_promotion_entry(archive: Archive, entry: LogEntry) -> str:
    match event := entry.event:
        case PublishedEvent():
            return f"By the promotion rule: {archive.read_manifest(event.version).promotion.reason}."
        case PromotedEvent(promotion=promotion) if promotion:
            return f"By the promotion rule, on a rerun: {promotion.reason}."
        case PromotedEvent(forced=str()):
            action = f"Forced, though {event.forced}. That was"
        case RolledBackEvent():
            action = "A rollback"
        case ApprovedEvent():
            action = f"Approved with the key {entry.fingerprint[:16]}"
        case _:
            action = "Promoted"
    return f"{action} by {entry.by}: {entry.reason or 'no reason was given.'}"


@dataclass(frozen=True)
class Page:
    """A rendered, self-contained HTML page."""

    html: bytes


@dataclass(frozen=True)
class Signing:
    """The key fingerprints that a page gives for verification."""

    signer: str
    root_keys: list[str]  # the roots of trust for every log entry so far


def render_version_page(manifest: Manifest, images: ReportFigures, signing: Signing) -> Page:
    """Render the lineage report of a published version."""
    used = {identity for day in manifest.days for identity in day.sources}
    html = _render_template(
        "version",
        manifest=manifest,
        selection=describe_selection(manifest),
        signing=signing,
        verdict=describe_lineage_result(manifest),
        alert_quality=describe_alert_quality(manifest),
        weakness=describe_weakness(manifest),
        segments=format_segments(manifest),
        waived_guards=list_waived_guards(manifest),
        training_age=describe_training_age(manifest),
        oversampling_gain=describe_oversampling_gain(manifest),
        history_gain=describe_history_gain(manifest),
        eliminations=describe_eliminations(manifest),
        sampler_gain=describe_sampler_gain(manifest),
        threshold_notes=describe_thresholds(manifest),
        production=describe_production_performance(manifest.production),
        is_performance_unknown=is_performance_unknown(manifest.production),
        figures=images.by_name,
        projection=images.projection,
        min_bin_rows=MIN_BIN_ROWS,
        sections=group_version_checks(manifest),
        partitions=build_partition_table(manifest),
        candidates=build_candidate_table(manifest),
        results=build_result_table(manifest),
        by_class=build_class_table(manifest),
        censoring=format_censoring(manifest),
        exclusions=describe_excluded_rows(manifest),
        expectations=_count_expectations(manifest),
        sources=[source for source in manifest.sources if source.identity in used],
        settings={
            key: value
            for key, value in flatten_dict(name_label_settings(manifest.settings)).items()
            if value not in (None, [])
        },
        protocol=flatten_dict(manifest.protocol.model_dump(by_alias=False)),
    )
    return Page(html)


def render_refusal_page(
    name: str,
    as_of: date | None,
    findings: Sequence[Finding],
    checks: Sequence[Check],
    ingestion: IngestionRecord,
    dataset: DatasetRecord | None,
    archive: Archive,
    signing: Signing,
) -> Page:
    """Render the page of a refused run, with its `findings` and the `checks` that ran.

    `ingestion` is what the run still recorded. `dataset` is set if its ingestion completed.
    """
    prediction_log, serving = ingestion.prediction_log, ingestion.serving
    return Page(
        _render_template(
            "refusal",
            name=name,
            as_of=as_of,
            findings=findings,
            sections=group_refusal_checks(checks) if checks else None,
            is_ingested=dataset is not None,
            archived_day_count=len(ingestion.days),
            scored_day_count=len(prediction_log.days) if prediction_log else 0,
            prediction_count=sum(batch.row_count for batch in serving.batches) if serving else 0,
            champion=archive.log.champion,
            signing=signing,
        )
    )


def render_index_page(archive: Archive, directory: str) -> Page:
    """Render the overview of `archive`, which links to each report as a file in `directory`."""
    manifests = {name: archive.read_manifest(name) for name in sorted(archive.versions, key=parse_version)}
    log = archive.log
    waived_versions = {name for name, manifest in manifests.items() if list_waived_guards(manifest)}
    has_scores = any(manifest.evaluated.scores for manifest in manifests.values())
    monitoring = build_monitoring_report(archive, _WEEKS_SHOWN)

    def get_report_url(event: Any) -> str | None:
        if not isinstance(event, PublishedEvent | RefusedEvent):
            event = archive.get_published_event(event.version) if hasattr(event, "version") else None
        return event and f"{directory}/{event.report.rpartition('/')[2]}"

    return Page(
        _render_template(
            "index",
            name=next((dataset.name for dataset in archive.iter_readable_datasets(reversed(log.entries))), "foldproof"),
            last_ingestion=find_last_ingestion(archive),
            quarantine=describe_quarantine(find_current_quarantine(archive)),
            log=log,
            production=[*describe_production_performance(monitoring.production), *describe_skew_totals(monitoring)],
            alarms=monitoring.alarms,
            is_performance_unknown=is_performance_unknown(monitoring.production),
            weeks=build_period_table(monitoring.weeks),
            manifests=manifests,
            champion_periods=list_champion_periods(archive),
            approval_rules=[entry for entry in log.entries if isinstance(entry.event, ApprovalRuleEvent)],
            get_report_url=get_report_url,
            warning_labels={name: _list_warning_labels(manifest) for name, manifest in manifests.items()},
            score_figure=charts.plot_scores_over_time(list(manifests.values()), waived_versions)
            if has_scores
            else None,
        )
    )


def _list_warning_labels(manifest: Manifest) -> list[str]:
    flagged = [f"{rows.positives:,} positives {rows.evidence}" for rows in find_pre_split_synthetic_rows(manifest)]
    return [*list_waived_guard_labels(manifest), *flagged]


@dataclass
class _ExpectationCounts:
    suite: str
    expectation: str
    column: str
    severity: str
    run_count: int = 0
    pass_count: int = 0


def _count_expectations(manifest: Manifest) -> list[_ExpectationCounts]:
    """Count how often each expectation ran and passed in a version, with the failing ones first."""
    validations = list(manifest.validations)
    for _, fit in manifest.list_fits():
        validations += fit.validations
    counts_by_key: dict[tuple[str, str, str, str], _ExpectationCounts] = {}
    for validation in validations:
        for result in validation.results:
            expectation = result.type.removeprefix("expect_").replace("_", " ")
            key = validation.suite, expectation, result.column or "", result.severity or ""
            counts = counts_by_key.setdefault(key, _ExpectationCounts(*key))
            counts.run_count += 1
            counts.pass_count += result.success
    # Failures go first, since a long table is truncated.
    return sorted(counts_by_key.values(), key=lambda counts: counts.pass_count == counts.run_count)


def _truncate_text(value: Any) -> Any:
    """Truncate a long string, unless it is Markup (a subclass of str) or the data URL of a figure."""
    if type(value) is str and len(value) > _MAX_TEXT_LENGTH and not value.startswith("data:"):
        return value[:_MAX_TEXT_LENGTH] + "…"
    return value


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("foldproof.reporting", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_truncate_text,
    )
    environment.filters["format_integer"] = "{:,.0f}".format
    environment.filters["format_count"] = format_count
    environment.filters["format_status"] = format_status
    environment.globals["max_rows"] = _MAX_TABLE_ROWS
    return environment


def _render_template(template: str, **values: Any) -> bytes:
    return _create_environment().get_template(f"{template}.html.jinja").render(values).encode(errors="replace")
