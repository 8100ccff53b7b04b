"""The faults that a run finds in its rows and label entries, and their removal from its dataset."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

import polars as pl

from foldproof.config.sections import DataSettings, LabelSource
from foldproof.data.cache import PartitionCache, attach_labels
from foldproof.data.ingestion import Dataset
from foldproof.data.label_source import LABEL_TIME_TOLERANCE, is_positive
from foldproof.exceptions import Finding, Refusal
from foldproof.schemas.base import Window, compute_key
from foldproof.schemas.partitions import DailyPartition, get_member_file_name
from foldproof.schemas.quarantine import ItemKind, QuarantinedItem, QuarantineParams
from foldproof.sources.casting import read_text
from foldproof.sources.label_sources import OpenLabelSource
from foldproof.sources.source import Source
from foldproof.sources.statistics import count_labels, count_rows_by_day
from foldproof.sources.unreadable import UnreadableFile, UnreadableRows, select_main_days

# A broken day may account for this many times the label entries of the busiest day, and for at least the minimum.
_MAX_ENTRY_RATIO = 2
_MIN_ENTRY_ALLOWANCE = 10
_MAX_CAUSES = 3
_LABEL_FILE_ADVICE = (
    "Do not remove the file, since its positives would then count as negatives. If it had no entries, run "
    "`foldproof accept CONFIG --silence DAY{option} --reason TEXT`."
)


@dataclass(frozen=True, eq=False)
class Fault:
    """A quarantined item, with the values of its rows that the run needs but never stores."""

    item: QuarantinedItem  # its `positive_count` covers only the source's own label column
    ids: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))
    private_detail: str = ""


def create_day_fault(day: DailyPartition, source: Source, partition_cache: PartitionCache, refusal: Refusal) -> Fault:
    """Create the fault of a readable `day` that failed the checks of `refusal`."""
    unreadable = [rows for (row_day, _), parts in source.uncast_rows.items() if row_day == day.day for rows in parts]
    label_counts = Counter(day.label_counts) + count_labels((rows.table for rows in unreadable), source.data)
    item = QuarantinedItem(
        kind="day",
        key=compute_key("day", day.day, day.digest),
        day=day.day,
        findings=list(refusal.findings),
        row_count=count_rows_by_day(source.file_statistics.values())[day.day],
        positive_count=_count_positives(label_counts, source.data),
    )
    ids = partition_cache.read_frame(day.values, day.row_count)["id"]
    return Fault(item, pl.concat([ids, _read_ids(unreadable, source.data)]), refusal.private_detail)


def find_unreadable_data(
    source: Source, dataset: Dataset, span: Window, waivers: Mapping[date, str], params: QuarantineParams
) -> list[Fault]:
    """List the faults of the unreadable files and rows of `source` in `span`. `waivers` has reasons by day.

    A day with an unreadable file or with too many unreadable rows is broken as a whole.
    """
    days, faults = {day.day: day for day in dataset.days}, []
    for day, files in _group_files_by_day(source, span).items():
        fault = _create_file_fault("day", day, files, waivers.get(day), "Event source: ")
        if day in days and day not in waivers:
            readable = create_day_fault(days[day], source, dataset.partition_cache, files[0].error)
            counts = readable.item.model_dump(include={"row_count", "positive_count"})
            fault = replace(fault, item=fault.item.copy_with(**counts), ids=readable.ids)
        faults.append(fault)

    uncast: dict[date, list[UnreadableRows]] = {}
    for (day, _), parts in sorted(source.uncast_rows.items()):
        if day in days and (day in waivers or day not in source.unreadable_days):
            uncast.setdefault(day, []).extend(parts)
    for day, parts in uncast.items():
        invalid_count = sum(rows.table.frame.height for rows in parts)
        if invalid_count > params.get_row_limit(invalid_count + days[day].row_count) and day not in waivers:
            refusal = Refusal(*_list_findings(parts)).with_private_detail(parts[0].error.private_detail)
            faults.append(create_day_fault(days[day], source, dataset.partition_cache, refusal))
        else:
            faults += _create_row_faults("rows", {day: parts}, source.data, waivers)
    return [*faults, *_create_row_faults("undated_rows", _group_undated_rows(source, span), source.data, waivers)]


def find_unreadable_labels(opened: OpenLabelSource, span: Window, waivers: Mapping[date, str]) -> list[Fault]:
    """List the faults of the unreadable files and entries of the label source `opened` in `span`."""
    label_source, name = opened.source, opened.settings.name
    prefix = "" if name else "Label source: "  # `_attribute_item` adds the prefix of a named source
    advice = _LABEL_FILE_ADVICE.format(option=f" --label-source {name}" if name else "")
    faults = [
        _create_file_fault("label_day", day, files, waivers.get(day), prefix, advice)
        for day, files in _group_files_by_day(label_source, span).items()
    ]
    undated = _group_undated_rows(label_source, span)
    faults += _create_row_faults("label_entries", undated, label_source.data, waivers)
    return [replace(fault, item=_attribute_item(fault.item, opened.settings)) for fault in faults]


def _attribute_item(item: QuarantinedItem, settings: LabelSource) -> QuarantinedItem:
    """Return `item` with the name of its label source, if that has one, in its key, findings and files."""
    if settings.name is None:
        return item
    return item.copy_with(
        key=compute_key(item.key, settings.name),
        findings=[replace(finding, message=settings.prefix_name(finding.message)) for finding in item.findings],
        files=[get_member_file_name(settings.name, name) for name in item.files],
    )


def _group_files_by_day(source: Source, span: Window) -> dict[date, list[UnreadableFile]]:
    days = sorted(day for day in source.unreadable_days if day in span)
    return {day: [file for file in source.unreadable_files if day in file.days] for day in days}


def _create_file_fault(
    kind: ItemKind, day: date, files: Sequence[UnreadableFile], waiver: str | None, prefix: str, advice: str = ""
) -> Fault:
    """Create the fault of the unreadable `files` of `day`. Its message is between `prefix` and `advice`."""
    finding = files[0].error.findings[0]
    item = QuarantinedItem(
        kind=kind,
        key=compute_key(kind, day, [(file.name, file.sha256) for file in files]),
        day=day,
        findings=[replace(finding, message=f"{prefix}{finding.message} {advice}".rstrip())],
        files=[file.name for file in files],
        waiver=waiver,
    )
    return Fault(item, private_detail=files[0].error.private_detail)


def _group_undated_rows(source: Source, span: Window) -> dict[date | None, list[UnreadableRows]]:
    """Group the undated rows of the files in `span` by their file's day, which is None if it has several."""
    groups: dict[date | None, list[UnreadableRows]] = {}
    for identity, statistics in source.file_statistics.items():
        if statistics.unreadable_count and statistics.overlaps(span):
            days = select_main_days(statistics)
            groups.setdefault(days[0] if len(days) == 1 else None, []).extend(source.undated_rows[identity])
    return groups


def _create_row_faults(
    kind: ItemKind,
    groups: Mapping[date | None, Sequence[UnreadableRows]],
    data: DataSettings,
    waivers: Mapping[date, str],
) -> Iterator[Fault]:
    """Yield one fault for each day of `groups`. Its key has no file name or line, which a daily export changes."""
    for day, parts in groups.items():
        findings = _list_findings(parts)
        label_counts = count_labels((rows.table for rows in parts), data) if kind != "label_entries" else Counter[str]()
        item = QuarantinedItem(
            kind=kind,
            key=compute_key(kind, day),
            day=day,
            findings=findings,
            row_count=sum(rows.table.frame.height for rows in parts),
            positive_count=_count_positives(label_counts, data),
            waiver=waivers.get(day) if day else None,
        )
        yield Fault(item, _read_ids(parts if kind != "label_entries" else [], data), parts[0].error.private_detail)


def _list_findings(parts: Sequence[UnreadableRows]) -> list[Finding]:
    """List the first finding of each cause, such as text in one numeric column, for the first few causes."""
    by_cause: dict[tuple[object, ...], Finding] = {}
    for finding in (finding for rows in parts for finding in rows.error.findings):
        # The message begins with the location.
        by_cause.setdefault((finding.columns, finding.message.partition(": ")[2]), finding)
    return list(by_cause.values())[:_MAX_CAUSES]


def _count_positives(label_counts: Mapping[str, int], data: DataSettings) -> int:
    if data.label is None:
        return 0
    counts = pl.DataFrame(list(label_counts.items()), {"label": pl.String, "count": pl.Int64}, orient="row")
    return int(counts.filter(is_positive(data))["count"].sum())


def _read_ids(parts: Sequence[UnreadableRows], data: DataSettings) -> pl.Series:
    ids = pl.Series(dtype=pl.String)
    for rows in parts if data.id else ():
        with suppress(Refusal):  # the id may be what is unreadable
            ids.append(read_text(rows.table, rows.table.get_column(data.id or "").name))
    return ids


def exclude_faults(dataset: Dataset, faults: Sequence[Fault]) -> Dataset:
    """Return `dataset` without the broken days of `faults`.

    A day without its unreadable rows gets another cache key, so that the next run reads it and counts them again.
    """
    items = [fault.item for fault in faults]
    broken = {item.day for item in items if item.kind == "day" and item.waiver is None}
    partial = {item.day for item in items if item.kind == "rows"}

    def select_days(days: Sequence[DailyPartition]) -> list[DailyPartition]:
        kept = (day for day in days if day.day not in broken)
        return [day.copy_with(key=compute_key(day.key, "partial")) if day.day in partial else day for day in kept]

    return replace(dataset, days=select_days(dataset.days), new_days=select_days(dataset.new_days))


def split_quarantined_entries(
    faults: Sequence[Fault], matched: pl.DataFrame, unmatched: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split the `unmatched` label entries into those of quarantined rows and the rest.

    Not every such row has a known id. So a broken day also accounts for a limited number of the entries that follow
    it within the longest lag of the `matched` entries, and a row without an id for one.
    """
    if not faults or unmatched.is_empty():
        return unmatched.clear(), unmatched
    entry_day = pl.col("label_time").dt.date()
    max_lag = matched.select((entry_day - pl.col("day")).max()).item() or timedelta(0)
    max_daily_count = matched.group_by("day").len().select(pl.max("len")).item() or 0
    known_ids = pl.concat(fault.ids for fault in faults).drop_nulls()
    entries = unmatched.with_columns(is_quarantined=pl.col("id").is_in(known_ids.implode()))
    for fault in faults:
        item, allowance = fault.item, fault.item.row_count - fault.ids.count()
        is_candidate = ~pl.col("is_quarantined")
        if item.kind == "day":
            known_count = entries["id"].is_in(fault.ids.implode()).sum()
            allowance = max(_MIN_ENTRY_ALLOWANCE, _MAX_ENTRY_RATIO * max_daily_count) - int(known_count)
        if item.day:
            is_candidate &= entry_day.is_between(item.day - LABEL_TIME_TOLERANCE, item.day + max_lag + timedelta(1))
        is_covered = is_candidate & (is_candidate.cum_sum(reverse=True) <= max(0, allowance))
        entries = entries.with_columns(pl.col("is_quarantined") | is_covered)
    is_quarantined = entries["is_quarantined"]
    return unmatched.filter(is_quarantined), unmatched.filter(~is_quarantined)


def add_entry_positives(fault: Fault, entries: pl.DataFrame, label_settings: DataSettings) -> QuarantinedItem:
    """Return the item of `fault`, counting also its rows whose latest label among `entries` is positive."""
    own_entries = entries.filter(pl.col("id").is_in(fault.ids.implode()))
    positives = own_entries.unique("id", keep="last").filter(is_positive(label_settings))
    return fault.item.copy_with(positive_count=fault.item.positive_count + positives.height)


def withhold_labels(dataset: Dataset, withheld_days: Collection[date]) -> Dataset:
    """Return `dataset` with every row of `withheld_days` unlabeled. The rows remain in the history of later ones."""
    partition_cache = dataset.partition_cache
    days = [
        attach_labels(day, partition_cache.read_label_entries(day).clear(), partition_cache).copy_with(
            decisions=day.decisions
        )
        if day.day in withheld_days
        else day
        for day in dataset.days
    ]
    return replace(dataset, days=days)
