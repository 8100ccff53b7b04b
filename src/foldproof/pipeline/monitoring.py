"""Steps that log the champion's predictions on new rows and monitor its production performance."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from foldproof.data.classes import match_classes
from foldproof.data.ingestion import Dataset
from foldproof.data.label_source import join_labels, read_merged_entries
from foldproof.data.splits import SplitPlan, learn_pre_test_classes
from foldproof.exceptions import Damaged, Refusal, format_count, format_list
from foldproof.guards.freshness import get_newest_day
from foldproof.modeling.scoring import Scorer
from foldproof.monitoring.alarms import check_alarms, check_champion_compatibility
from foldproof.monitoring.label_counts import LabelCounter
from foldproof.monitoring.performance import LabelView, PerformanceMonitor, ValuesUnavailableError
from foldproof.monitoring.prediction_log import (
    LogPrefix,
    build_score_table,
    find_positives,
    find_skipped_rows,
    is_prospective,
)
from foldproof.monitoring.segments import Segmenter
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.guards import GuardOutput
from foldproof.pipeline.ingestion import RunCalendar
from foldproof.pipeline.labels import LabeledDataset, get_champion_classes
from foldproof.pipeline.runner import CheckedOutput
from foldproof.pipeline.source import SourceSnapshot
from foldproof.schemas.checks import Check, enforce_checks
from foldproof.schemas.ingestion import UNMONITORED, PredictionLog, ProductionPerformance, ScoredDay
from foldproof.schemas.manifest import EvaluatedModel, Manifest
from foldproof.schemas.metrics import SegmentResults, Selection
from foldproof.schemas.partitions import HISTORY_PREFIX, Classes, DailyPartition
from foldproof.sources.label_sources import OpenLabelSource
from foldproof.sources.source import Source


@dataclass(frozen=True)
class PredictionLogOutput(CheckedOutput):
    """The champion's predictions on the days that it had not scored yet."""

    prediction_log: PredictionLog | None  # None without a champion, or without a day to score


@dataclass(frozen=True)
class MonitoringOutput(CheckedOutput):
    """The production performance, or None if it is not monitored or cannot be computed."""

    production: ProductionPerformance | None


def log_predictions(context: RunContext, snapshot: SourceSnapshot, labeled: LabeledDataset) -> PredictionLogOutput:
    """Score the new days with the champion, or record why it cannot score them."""
    log_prefix = _get_log_prefix(context)
    days = log_prefix.select_unscored(labeled.dataset.days)
    if not (days and log_prefix.champion and context.protocol.monitoring):
        return PredictionLogOutput(None, checks=[])
    newest = find_newest_day(context, snapshot, labeled)
    scored, incompatibility_reason = [], None
    try:
        champion = context.archive.read_trusted_manifest(context.archive.get_trusted_champion())
        scorer = Scorer.load_deployed(champion, context.objects)
        incompatibility_reason = _get_incompatibility_reason(
            context, champion, scorer, labeled.dataset, snapshot.source, days[-1]
        )
        if incompatibility_reason is None:
            classes = get_champion_classes(context, champion, labeled.dataset, snapshot.as_of)
            scored = _score_days(context, champion, classes, scorer, labeled, days, newest)
            prospective_count = sum(day.prospective for day in scored)
            context.log(
                f"The champion {champion.version} scored {format_count(len(scored), 'new day')}, "
                f"{prospective_count:,} of them prospective"
            )
    except Damaged as damage:
        incompatibility_reason = str(damage).rstrip(".")
    prediction_log = PredictionLog(
        champion=log_prefix.champion, newest=newest, days=scored, incompatibility_reason=incompatibility_reason
    )
    return PredictionLogOutput(prediction_log, checks=check_champion_compatibility(prediction_log))


def guard_label_volume(
    context: RunContext, calendar: RunCalendar, labeled: LabeledDataset, logged: PredictionLogOutput
) -> GuardOutput:
    """Run `label_volume` and `censored_labels`. This precedes the split, which would only report too few positives."""
    params, data, dataset = context.protocol.guards.label_volume, context.config.data, labeled.dataset
    classes = params and learn_pre_test_classes(dataset, calendar.layout, context.config.label_settings)
    if not (params and classes):
        return GuardOutput(checks=[])
    current = LabelView(
        calendar.layout.span.last, data.label_delay, data.label, classes, dataset.days, context.protocol
    )
    after_sequence = max(context.archive.untrusted, default=0)
    counter = LabelCounter(
        PerformanceMonitor(context.archive, context.partition_cache),
        _get_log_prefix(context),
        current,
        logged.prediction_log,
        after_sequence,
        context.config.labels,
    )
    return GuardOutput(checks=enforce_checks(counter.run_guards(params)))


def monitor_performance(
    context: RunContext, as_of: date, labeled: LabeledDataset, classes: Classes, logged: PredictionLogOutput
) -> MonitoringOutput:
    """Compute the production performance of the logged predictions, and check it for alarms."""
    if context.protocol.monitoring is None:
        return MonitoringOutput(None, checks=[])
    archive, current = context.archive, _create_label_view(context, as_of, labeled.dataset, classes)
    after_sequence = max(archive.untrusted, default=0)
    try:
        production = PerformanceMonitor(archive, context.partition_cache).compute_performance(
            _get_log_prefix(context), current, logged.prediction_log, context.protocol, after_sequence
        )
    except Damaged as damage:
        message = f"ALARM: production performance cannot be computed: {damage} Restore it from a backup."
        return MonitoringOutput(None, checks=[Check(check=UNMONITORED, status="noted", message=message)])
    return MonitoringOutput(production, checks=check_alarms(production, context.protocol))


def evaluate_segments(
    context: RunContext,
    as_of: date,
    plan: SplitPlan,
    selection: Selection,
    evaluated: EvaluatedModel,
    logged: PredictionLogOutput,
    monitored: MonitoringOutput,
) -> SegmentResults | None:
    """Compute the metrics of each configured segment on the test rows and on the production rows."""
    if not (columns := context.config.evaluation.segments):
        return None
    segmenter, production = Segmenter(columns, context.protocol), []
    with suppress(ValuesUnavailableError, Damaged):
        log_prefix, current = _get_log_prefix(context), _create_label_view(context, as_of, plan.dataset, plan.classes)
        production = segmenter.segment_production_rows(
            PerformanceMonitor(context.archive, context.partition_cache),
            log_prefix,
            current,
            logged.prediction_log,
            monitored.production,
        )
    return SegmentResults(
        test=segmenter.segment_test_rows(plan.test_split.holdout, evaluated, selection), production=production
    )


def _create_label_view(context: RunContext, as_of: date, dataset: Dataset, classes: Classes) -> LabelView:
    data = context.config.data
    return LabelView(as_of, data.label_delay, data.label, classes, dataset.days, context.protocol)


def _get_log_prefix(context: RunContext) -> LogPrefix:
    return LogPrefix(context.archive, context.archive.log.next_sequence)


def find_newest_day(context: RunContext, snapshot: SourceSnapshot, labeled: LabeledDataset) -> date:
    """Return the latest day in the data source, the label source or the log."""
    return max(
        _get_log_prefix(context).get_newest_day(snapshot.as_of),
        _get_last_source_day(snapshot.source),
        *(_get_last_source_day(opened.source) for opened in labeled.sources),
    )


def _get_last_source_day(source: Source | None) -> date:
    """Return the last day of `source`, even after as-of, so that no prediction of a backfill is prospective."""
    with suppress(Refusal):
        return max(get_newest_day(source), source.table_last_day) if source else date.min
    return date.min


def _get_incompatibility_reason(
    context: RunContext, champion: Manifest, scorer: Scorer, dataset: Dataset, source: Source, newest: DailyPartition
) -> str | None:
    """Return why `champion` cannot score the `newest` day, or None if it can."""
    if match_classes(champion, context.config.data.label, champion.classes, context.protocol) is None:
        return "it predicts another label"
    kinds = {column.field: column.kind for column in dataset.features}
    # A day that was kept from the archive has no file.
    if files := source.days.get(newest.day):
        present_fields = {field for file in files for field in source.file_statistics[file].headers}
        kinds = {
            field: kind for field, kind in kinds.items() if field in present_fields or field.startswith(HISTORY_PREFIX)
        }
    missing_names = [
        repr(feature.name) for feature in scorer.encoder.features if kinds.get(feature.field) != feature.kind
    ]
    return (
        f"it needs {format_list(missing_names)}, which this run lacks or reads differently" if missing_names else None
    )


def _score_days(
    context: RunContext,
    champion: Manifest,
    classes: Classes,
    scorer: Scorer,
    labeled: LabeledDataset,
    days: Sequence[DailyPartition],
    newest: date,
) -> list[ScoredDay]:
    """Score `days` with the champion, marking the rows that were already known to be positive."""
    partition_cache = context.partition_cache
    delay = min(context.config.data.label_delay, champion.label_delay)
    prospective_days = attach_all_entries(
        context, labeled.sources, [day for day in days if is_prospective(day.day, delay, newest)]
    )
    scored = []
    for day in days:
        known = find_positives(day, classes, partition_cache)
        if day.day in prospective_days:
            known |= find_positives(prospective_days[day.day], classes, partition_cache) | _get_log_prefix(
                context
            ).find_known_positives(day, classes, partition_cache)
        skipped = find_skipped_rows(champion, classes, labeled.dataset.days, day, partition_cache)
        scores = context.objects.add_frame(build_score_table(scorer, day, day.history, partition_cache, known, skipped))
        scored.append(
            ScoredDay(
                rows=day.drop_labels(), scores=scores, prospective=day.day in prospective_days, history=day.history
            )
        )
    return scored


def attach_all_entries(
    context: RunContext, label_sources: Sequence[OpenLabelSource], days: list[DailyPartition]
) -> dict[date, DailyPartition]:
    """Join `days` with all label entries, including those after as-of, which were visible but are not trained on."""
    if not (label_sources and days):
        return {day.day: day for day in days}
    # An unreadable entry refuses a later run. In this run it only makes all predictions retrospective.
    with suppress(Refusal):
        entries = read_merged_entries(label_sources, days[0].day, date.max)
        joined = join_labels(days, entries, context.partition_cache, None).days
        return {day.day: new.copy_with(decisions=day.decisions) for day, new in zip(days, joined, strict=True)}
    return {}
