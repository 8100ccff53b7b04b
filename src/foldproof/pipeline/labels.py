"""Steps that load a run's labels from the label source and check them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

import polars as pl

from foldproof.archive.ingestion_index import IngestionIndex
from foldproof.config.sections import LabelSource
from foldproof.data.classes import match_classes, require_shareable_labels
from foldproof.data.ingestion import Dataset, split_pending_entries
from foldproof.data.label_source import (
    JoinedLabels,
    is_positive,
    join_labels,
    merge_entries,
    read_source_entries,
    select_source,
)
from foldproof.data.quarantine import Fault, split_quarantined_entries
from foldproof.data.splits import learn_pre_test_classes
from foldproof.data.windows import WindowLayout, compute_layout
from foldproof.exceptions import Refusal
from foldproof.guards.freshness import report_omissions
from foldproof.guards.label_source import (
    LabelOutage,
    check_outages,
    check_unmatched_entries,
    find_outages,
    find_positive_outages,
    is_explained_by_blocking,
)
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.empty_label_sources import check_empty_sources
from foldproof.pipeline.erased_labels import split_erased_entries
from foldproof.pipeline.guards import GuardOutput
from foldproof.pipeline.label_changes import check_label_changes
from foldproof.pipeline.source import SourceSnapshot, open_label_sources
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check, enforce_checks
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import Classes, LabelSourceRecord
from foldproof.sources.label_sources import OpenLabelSource, attribute_checks, store_label_sources


@dataclass(frozen=True, eq=False)
class _SourceGaps:
    """The long gaps of one label source. Whether they are outages depends on the decisions, which are loaded later."""

    settings: LabelSource
    gaps: list[LabelOutage]
    reasons: dict[date, str]  # of the waivers
    entry_counts: dict[date, int]  # of the positive entries, by their row's day


@dataclass(frozen=True, eq=False)
class LabeledDataset:
    """A dataset with its labels, and the label sources that they came from, if there are any."""

    dataset: Dataset
    label_source: LabelSourceRecord | None
    sources: list[OpenLabelSource]
    deferred_checks: list[Check]  # enforced after prediction logging, which a refusal must not prevent
    source_gaps: Sequence[_SourceGaps] = ()
    served_decisions_after: int | None = None  # see `DatasetRecord`
    quarantined_entries: pl.DataFrame | None = None  # the label source's entries about quarantined rows


class _EntryGroups(NamedTuple):
    """The entries of all label sources, by whether they have a row."""

    matched: pl.DataFrame
    excused: pl.DataFrame  # their row was erased or quarantined, or is not available yet
    unmatched: pl.DataFrame


def load_labels(
    context: RunContext,
    snapshot: SourceSnapshot,
    ingestion_index: IngestionIndex,
    dataset: Dataset,
    faults: Sequence[Fault],
) -> LabeledDataset:
    """Join `dataset` with the entries of the label sources. Without any, the days already have their labels."""
    config = context.config
    if not (config.labels and dataset.days):
        return LabeledDataset(dataset, None, [], [])
    all_sources = open_label_sources(context, snapshot)
    checks = check_empty_sources(context, all_sources)
    label_sources = [source for source in all_sources if isinstance(source, OpenLabelSource)]
    span = Window(first=dataset.days[0].day, last=snapshot.as_of)
    frames = read_source_entries(label_sources, span.first, span.last)

    def join_frames() -> JoinedLabels:
        entries = merge_entries(label_sources, frames)
        return join_labels(dataset.days, entries, context.partition_cache, config.negative_after)

    joined = join_frames()
    missing, changes = zip(
        *(check_label_changes(context, opened, joined, span) for opened in label_sources), strict=True
    )
    if any(kept.height for kept in missing):
        frames = [pl.concat(parts, how="diagonal") for parts in zip(frames, missing, strict=True)]
        joined = join_frames()

    erased, unmatched = split_erased_entries(context, snapshot.source, joined, span)
    pending, unmatched = split_pending_entries(snapshot.source, joined.days, unmatched, span.last)
    quarantined, unmatched = split_quarantined_entries(faults, joined.matched, unmatched)
    entries = _EntryGroups(joined.matched, pl.concat([erased, pending, quarantined]), unmatched)
    for opened, change_checks in zip(label_sources, changes, strict=True):
        checks += _check_source(context, opened, entries, span, change_checks)
    gaps = [_find_gaps(context, ingestion_index, opened, entries, span) for opened in label_sources]
    record = store_label_sources(all_sources, context.objects)
    return LabeledDataset(
        replace(dataset, days=joined.days), record, label_sources, checks, gaps, quarantined_entries=quarantined
    )


def _check_source(
    context: RunContext, opened: OpenLabelSource, entries: _EntryGroups, span: Window, change_checks: list[Check]
) -> list[Check]:
    """Check the source `opened` for unmatched entries and omissions. Each message names it."""
    settings = opened.settings
    matched, _, unmatched = (select_source(frame, settings.name) for frame in entries)

    def log(message: str) -> None:
        context.log(settings.prefix_name(message))

    checks = [
        check_unmatched_entries(matched, unmatched, span, settings, context.protocol.ingestion),
        *change_checks,
        *report_omissions(opened.source, "[labels]", log),
    ]
    log(f"Labels: {matched.height:,} entries of the label source have a row, {unmatched.height:,} none")
    return attribute_checks(checks, settings)


def _find_gaps(
    context: RunContext, ingestion_index: IngestionIndex, opened: OpenLabelSource, entries: _EntryGroups, span: Window
) -> _SourceGaps:
    """Find the unusually long gaps between the entries of the source `opened`, and between its positives."""
    config, settings, label_source = context.config, opened.settings, opened.source
    matched, excused, _ = (select_source(frame, settings.name) for frame in entries)
    reasons = ingestion_index.get_waiver_reasons("silence", settings.name)
    entry_days = sorted({*label_source.days, *label_source.unreadable_days, *matched["label_time"].dt.date().unique()})
    # Beside other sources, one whose omissions make no negatives may begin at any time, as reviews do.
    may_begin_late = len(config.labels) > 1 and not settings.absent_is_negative
    outages = find_outages(entry_days, span, None if may_begin_late else config.data.label_delay, list(reasons))
    entries_with_row = pl.concat([matched.select(excused.columns), excused])
    positive_days = (
        entries_with_row.filter(is_positive(label_source.data))["label_time"].dt.date().unique().sort().to_list()
    )
    positive_outages = find_positive_outages(positive_days, span.last, outages, list(reasons))
    entry_counts = dict(matched.filter(is_positive(label_source.data))["day"].value_counts().iter_rows())
    return _SourceGaps(settings, [*outages, *positive_outages], reasons, entry_counts)


def check_labels(labeled: LabeledDataset) -> GuardOutput:
    """Check the label sources for outages, and enforce the checks that were deferred until after prediction logging."""
    blocked_counts = {day.day: day.decisions.blocked_count if day.decisions else 0 for day in labeled.dataset.days}
    checks = list(labeled.deferred_checks)
    for source in labeled.source_gaps:
        outages = [gap for gap in source.gaps if not is_explained_by_blocking(gap, source.entry_counts, blocked_counts)]
        checks += attribute_checks(check_outages(outages, source.reasons, source.settings), source.settings)
    return GuardOutput(checks=enforce_checks(checks))


def learn_label_classes(context: RunContext, layout: WindowLayout, labeled: LabeledDataset) -> Classes:
    """Infer the classes, and refuse labels that must not be signed. With too little history there is no class yet."""
    settings = context.config.label_settings
    classes = learn_pre_test_classes(labeled.dataset, layout, settings) or Classes(names=[], codes={})
    require_shareable_labels(labeled.dataset.days, classes, settings)
    return classes


def get_champion_classes(context: RunContext, champion: Manifest, days: Dataset, as_of: date) -> Classes:
    """Return the classes of `champion`, extended with this run's label spellings if the label column is the same."""
    config = context.config
    if all(label.lower() in champion.classes.codes for day in days.days for label in day.label_counts):
        return champion.classes
    layout = compute_layout(as_of, days.days[0].day, config.data.label_delay, config.split)
    # Invalid labels refuse the run in a later step, after the champion has scored the new rows.
    with suppress(Refusal):
        if classes := learn_pre_test_classes(days, layout, config.label_settings):
            return match_classes(champion, config.data.label, classes, context.protocol) or champion.classes
    return champion.classes
