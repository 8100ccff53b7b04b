"""The step that joins the decisions of [decisions] with the daily partitions."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import date, timedelta

import polars as pl

from foldproof.archive.ingestion_index import IngestionIndex
from foldproof.config.sections import DecisionSettings
from foldproof.data.arrays import ROW_DAY
from foldproof.data.cache import iter_day_blocks
from foldproof.data.decisions import (
    DECISION_SCHEMA,
    DECISIONS,
    get_table_settings,
    join_decisions,
    read_archived_decisions,
    read_decisions,
)
from foldproof.exceptions import Damaged, UsageError, create_refusal, format_count, format_list
from foldproof.guards.decisions import check_decision_outages, summarize_decisions
from foldproof.guards.unmatched_decisions import check_unmatched_blocks
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.labels import LabeledDataset
from foldproof.pipeline.served import SignedPredictions
from foldproof.pipeline.served_decisions import attach_served_decisions
from foldproof.pipeline.source import SourceSnapshot
from foldproof.schemas.checks import Check
from foldproof.schemas.events import ErasedEvent
from foldproof.schemas.partitions import DailyPartition
from foldproof.sources import casting
from foldproof.sources.queries import RequestedDays
from foldproof.sources.resolver import SourceResolver
from foldproof.sources.source import Source


def load_decisions(
    context: RunContext,
    snapshot: SourceSnapshot,
    ingestion_index: IngestionIndex,
    labeled: LabeledDataset,
    signed: SignedPredictions,
) -> LabeledDataset:
    """Return `labeled` with the decisions about its rows, so that blocked rows without a label are censored."""
    config, partition_cache, dataset = context.config, context.partition_cache, labeled.dataset
    settings, overrides_labels = config.decisions, not config.labels
    if settings is None and context.request.decisions is not None:
        raise UsageError("A frame of decisions needs [decisions] in the config, to say which actions block a row.")

    last_mature_day = snapshot.as_of - timedelta(config.data.label_delay)

    def check_outages(days: Sequence[DailyPartition]) -> list[Check]:
        return check_decision_outages(
            [day for day in days if day.day <= last_mature_day and day.day in snapshot.source.days],
            ingestion_index.get_waiver_reasons("silence"),
        )

    if settings and (settings.source is not None or context.request.decisions is not None):
        decisions = _read_decision_source(context, settings)
        days = join_decisions(dataset.days, decisions, partition_cache, overrides_labels)
        checks = _check_matches(snapshot.source, days, decisions)
        checks = checks or _check_blocks(context, snapshot.source, days, decisions, last_mature_day)
        checks += check_outages(days)
    else:
        # Whatever the config says now, a row that the API has blocked stays censored.
        after_sequence = max(context.archive.untrusted, default=0)
        days = attach_served_decisions(context, signed, dataset.days, after_sequence)
        if not (settings or config.serving.block or any(day.decisions for day in days)):
            # A day that is reused from the archive had the decisions of a previous run.
            return replace(labeled, dataset=replace(dataset, days=days))
        labeled = replace(labeled, served_decisions_after=after_sequence)
        checks = check_outages(days) if config.serving.block else []
        if not signed.store_checks:
            # The rows without a decision were never posted, or were allowed and arrived after the grace period.
            checks = [check.copy_with(status="noted") if check.status == "failed" else check for check in checks]
    days = _restore_missing_decisions(context, days, overrides_labels)
    summary = summarize_decisions(days)
    context.log(f"Decisions: {summary.message}")
    deferred_checks = [*labeled.deferred_checks, *(checks or [summary])]
    return replace(labeled, dataset=replace(dataset, days=days), deferred_checks=deferred_checks)


def _read_decision_source(context: RunContext, settings: DecisionSettings) -> pl.DataFrame:
    config = context.config
    with closing(SourceResolver(config.resolve_path("."), config.archive_location)) as resolver:
        table_settings = get_table_settings(config.data, settings)
        files = resolver.list_files(table_settings, RequestedDays(None, None), context.request.decisions)
    return read_decisions(files, config.data, settings)


def _check_matches(source: Source, days: Sequence[DailyPartition], decisions: pl.DataFrame) -> list[Check]:
    """Fail if no decision has a row, whether on `days` or on another day of `source`."""
    if decisions.is_empty() or any(day.decisions for day in days):
        return []
    id_column = source.data.id or ""
    if any(len(ids) for ids in _iter_source_ids(source, decisions["id"])):
        return []
    message = (
        f"None of the {decisions.height:,} decisions matches a row. Check that `id` in [decisions] holds the ids of "
        "[data], in the same format, and that the source also has the blocked rows."
    )
    # A run for an earlier as-of does not read a table's later days, which the decisions may be about.
    is_conclusive = source.table_last_day <= max(source.days)
    return [Check(check=DECISIONS, status="failed" if is_conclusive else "noted", message=message, columns=[id_column])]


def _iter_source_ids(source: Source, ids: pl.Series) -> Iterator[pl.Series]:
    """Yield those of `ids` that each file of `source` has, from the last file to the first."""
    for identity in reversed(source.files):
        table = source.read_table(identity)
        file_ids = casting.read_text(table, table.get_column(source.data.id or "").name)
        yield file_ids.filter(file_ids.is_in(ids.implode()))


def _check_blocks(
    context: RunContext, source: Source, days: Sequence[DailyPartition], decisions: pl.DataFrame, last_mature_day: date
) -> list[Check]:
    """Check the blocking `decisions` that match no row of `days`."""
    if not (days and decisions["blocked"].any()):
        return []
    rows = pl.concat(
        context.partition_cache.read_rows(block).select("id", day=ROW_DAY) for block in iter_day_blocks(days)
    )
    has_removed_rows = any(statistics.unreadable_count for statistics in source.file_statistics.values()) or any(
        isinstance(entry.event, ErasedEvent) and entry.time.date() >= days[0].day
        for entry in context.archive.log.entries
    )
    return check_unmatched_blocks(
        decisions,
        rows,
        last_mature_day,
        lambda ids: pl.concat(_iter_source_ids(source, ids)),
        has_removed_rows,
    )


def _restore_missing_decisions(
    context: RunContext, days: list[DailyPartition], overrides_labels: bool
) -> list[DailyPartition]:
    """Apply the `vanished` policy to the `days` that had blocked rows in the last version, and now have no decision."""
    config, partition_cache = context.config, context.partition_cache
    previous = next(context.run_cache.iter_datasets(), None)
    if previous is None or config.data.vanished == "drop":
        return days
    undecided = {day.day: day for day in days if day.decisions is None}
    restored = {}
    for archived in previous.days:
        if archived.day in undecided and archived.decisions and archived.decisions.blocked_count:
            decisions = pl.DataFrame(schema=DECISION_SCHEMA)
            # A pruned or corrupt version has nothing to compare with.
            with suppress(Damaged):
                decisions = read_archived_decisions(archived, partition_cache)
            [day] = join_decisions([undecided[archived.day]], decisions, partition_cache, overrides_labels)
            if day.decisions:
                restored[day.day] = day
    if restored and config.data.vanished == "refuse":
        raise create_refusal(
            "vanished",
            f"The source of [decisions] no longer has the decisions of {format_count(len(restored), 'day')} with "
            f'blocked rows: {format_list(map(str, restored))}. Restore them, or set vanished = "keep" in [data] to '
            'use the archived decisions, or "drop" to treat those rows as allowed.',
        )
    return [restored.get(day.day, day) for day in days]
