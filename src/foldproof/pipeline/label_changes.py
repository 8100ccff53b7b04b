"""Comparison of a label source with the last ingestion: its backdated, withdrawn and vanished entries."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import groupby

import polars as pl

from foldproof.config.label_sources import find_recorded_source
from foldproof.config.sections import LabelSource
from foldproof.data.label_source import (
    JoinedLabels,
    get_flag_label,
    read_archived_entries,
)
from foldproof.exceptions import Damaged, create_refusal, format_list
from foldproof.guards.label_source import (
    check_backdated_entries,
)
from foldproof.pipeline.context import RunContext
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import SourceFileRecord
from foldproof.sources.label_sources import OpenLabelSource, attribute_errors
from foldproof.sources.source import Source

_ENTRY_KEY = ["id", "label_time"]
_MIN_MISSING_ENTRIES = 10  # fewer may be corrections that happen to empty a day
_MAX_EMPTIED_DAYS = 2  # consecutive days that corrections may empty


@dataclass(frozen=True, eq=False)
class _LabelChanges:
    """The label entries that were added or withdrawn since the ingestion `previous`."""

    previous: DatasetRecord
    files: list[SourceFileRecord]  # of the label source in that ingestion
    added: pl.DataFrame
    withdrawn: pl.DataFrame


def check_label_changes(
    context: RunContext, opened: OpenLabelSource, joined: JoinedLabels, span: Window
) -> tuple[pl.DataFrame, list[Check]]:
    """Return the archived entries to keep for the source `opened`, and any warning that its past has changed."""
    if (diff := _diff_label_entries(context, opened.settings, joined, span)) is None:
        return pl.DataFrame(), []
    with attribute_errors(opened.settings):
        missing = _find_missing_entries(context, diff, opened.source, context.config.data.vanished)
    if opened.settings.label is None:
        missing = missing.with_columns(label=pl.lit(get_flag_label(opened.source.data)))
    backdated = diff.added.filter(pl.col("label_time").dt.date() <= diff.previous.as_of)
    return missing, check_backdated_entries(
        backdated.height, diff.withdrawn.height - missing.height, diff.previous.title
    )


def _diff_label_entries(
    context: RunContext, settings: LabelSource, joined: JoinedLabels, span: Window
) -> _LabelChanges | None:
    """Compare the `joined` entries of `settings` with the last ingestion's. Return None if they are incomparable."""
    previous, partition_cache = next(context.run_cache.iter_datasets(), None), context.partition_cache
    recorded = previous and find_recorded_source(settings, context.config.labels, previous.settings)
    if not (previous and previous.label_source and recorded):
        return None
    withheld_days = previous.quarantine.withheld_days if previous.quarantine else []
    previous_days = {day.day: day for day in previous.days if day.day not in withheld_days}
    changed_days = [
        day for day in joined.days if day.day in previous_days and previous_days[day.day].entries != day.entries
    ]
    # A pruned or corrupt dataset has nothing to compare with.
    with suppress(Damaged):
        old = read_archived_entries([previous_days[day.day] for day in changed_days], partition_cache, recorded.name)
        new = read_archived_entries(changed_days, partition_cache, settings.name)
        present_ids = pl.concat(
            [old["id"].clear(), *(partition_cache.read_frame(day.values, day.row_count)["id"] for day in changed_days)]
        )
        withdrawn = old.join(new, on=_ENTRY_KEY, how="anti", maintain_order="left").filter(
            pl.col("label_time").dt.date() <= span.last, pl.col("id").is_in(present_ids.implode())
        )
        files = previous.label_source.split_by_name()[recorded.name].sources
        return _LabelChanges(previous, files, new.join(old, on=_ENTRY_KEY, how="anti"), withdrawn)
    return None


def _find_missing_entries(context: RunContext, diff: _LabelChanges, label_source: Source, policy: str) -> pl.DataFrame:
    """Return the withdrawn entries to keep from the archive, or refuse the run, according to `policy`.

    `policy` is the setting `vanished` in [data]. Entire days that disappear from a label source indicate lost files,
    not corrections.
    """
    delivered_days = [*label_source.days, *label_source.unreadable_days]
    missing = diff.withdrawn.filter(~pl.col("label_time").dt.date().is_in(delivered_days))
    days = missing["label_time"].dt.date().unique().sort()
    if policy == "drop" or missing.is_empty():
        return missing.clear()
    is_data_loss = (
        missing.height >= _MIN_MISSING_ENTRIES
        or _is_range_missing(set(days), label_source.days)
        or _is_file_missing(context, diff.files, label_source, set(days))
    )
    if not (is_data_loss or policy == "keep"):
        return missing.clear()
    if policy == "refuse":
        raise create_refusal(
            "vanished",
            f"{missing.height:,} label entries that this run needs are missing from the label source, with their days: "
            f'{format_list(map(str, days))}. Restore their files, or set vanished = "keep" in [data] to use the '
            'archived entries, or "drop" to do without them.',
        )
    return missing


def _is_range_missing(missing_days: set[date], remaining_days: Collection[date]) -> bool:
    """Test whether the label source lost its oldest days, as by a retention policy, or several consecutive ones."""
    all_days = sorted({*missing_days, *remaining_days})
    lengths = [len(list(days)) for is_missing, days in groupby(all_days, missing_days.__contains__) if is_missing]
    return all_days[0] in missing_days or max(lengths) > _MAX_EMPTIED_DAYS


def _is_file_missing(
    context: RunContext, previous: list[SourceFileRecord], label_source: Source, missing_days: set[date]
) -> bool:
    """Test whether a file that had one of `missing_days` is gone, and no other file has replaced it."""
    # A table is read as one slice for each day, and a slice disappears with its last entry.
    if any(file.suffix for file in label_source.files.values()):
        return False
    names = {file.name for file in label_source.files.values()}
    for file in previous:
        if file.name not in names:
            if (statistics := context.run_cache.read_statistics(file.statistics_ref)) is None:
                return True
            is_replaced = 2 * sum(day in label_source.days for day in statistics.days) > len(statistics.days)
            if not (is_replaced or missing_days.isdisjoint(statistics.days)):
                return True
    return False
