"""The fault tolerance with which a run opens its source and its label source."""

from datetime import date

import polars as pl

from foldproof.archive.last_ingestion import find_last_ingestion
from foldproof.archive.quarantine import list_reported_items, list_trusted_entries
from foldproof.config.sections import DataSettings
from foldproof.data.ingestion import read_ids
from foldproof.pipeline.cache import RunCache
from foldproof.schemas.quarantine import ItemKind, QuarantineParams
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.unreadable import FaultTolerance, select_main_days


def create_row_tolerance(run_cache: RunCache, params: QuarantineParams | None) -> FaultTolerance | None:
    """Create the tolerance for the source of `[data]`, or return None if the protocol has no quarantine."""
    if params is None:
        return None
    return FaultTolerance(
        params, lambda name: _find_known_days(run_cache, "day", name), lambda: _find_last_ingested_day(run_cache)
    )


def create_label_tolerance(
    run_cache: RunCache, params: QuarantineParams | None, settings: DataSettings, first_day: date
) -> FaultTolerance | None:
    """Create the tolerance for a label source, which also sets aside entries from `first_day` on without a valid id."""

    def validate_ids(table: Table) -> None:
        if settings.id and to_field_name(settings.id) in table.headers:
            recent = table.with_frame(table.frame.filter(pl.col("day") >= first_day))
            read_ids(recent, settings.id, settings.section_name)

    if params is None:
        return None
    return FaultTolerance(
        params,
        lambda name: _find_known_days(run_cache, "label_day", name),
        lambda: _find_last_ingested_day(run_cache),
        validate_ids,
    )


def _find_known_days(run_cache: RunCache, kind: ItemKind, name: str) -> set[date]:
    """Return the days of the file `name` when the last ingestion read it, or else those that a refusal gave it."""
    if previous := next(run_cache.iter_datasets(), None):
        table = previous if kind == "day" else previous.label_source
        for file in table.sources if table else ():
            if file.name == name and (statistics := run_cache.read_statistics(file.statistics_ref)):
                return set(select_main_days(statistics))
    items = list_reported_items(list_trusted_entries(run_cache.archive))
    return {item.day for item in items if item.kind == kind and name in item.files and item.day}


def _find_last_ingested_day(run_cache: RunCache) -> date | None:
    entry = find_last_ingestion(run_cache.archive)
    return entry.as_of if entry else None
