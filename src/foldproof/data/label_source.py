"""Merging of the label sources' entries, and joining them to the rows of daily partitions, by id."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import polars as pl

from foldproof.config.sections import DataSettings
from foldproof.data.arrays import ROW_DAY, ROW_POSITION
from foldproof.data.cache import PartitionCache, attach_labels, iter_day_blocks
from foldproof.data.ingestion import read_ids
from foldproof.data.labels import TIE
from foldproof.exceptions import create_refusal, format_list
from foldproof.schemas.partitions import DailyPartition, DailyRows
from foldproof.sources.casting import casefold_labels, normalize_labels
from foldproof.sources.label_sources import OpenLabelSource, attribute_errors
from foldproof.sources.source import Source
from foldproof.sources.statistics import read_labels
from foldproof.sources.time_zones import find_offsets
from foldproof.sources.times import TIME_DTYPE, select_instants
from foldproof.system.processes import parallel_map

_ENTRIES = pl.Schema({"id": pl.String(), "label": pl.String(), "label_time": TIME_DTYPE})
# A label source that has only dates, or another time zone, can date a label one day before its row.
LABEL_TIME_TOLERANCE = timedelta(1)


@dataclass(frozen=True, eq=False)
class JoinedLabels:
    """The labeled partitions, and the label entries that did and did not match a row."""

    days: list[DailyPartition]
    matched: pl.DataFrame  # the entries that have a row, with its `row` and `day`
    unmatched: pl.DataFrame


def read_label_entries(label_source: Source, first_day: date, as_of: date) -> pl.DataFrame:
    """Return `id`, `label`, `label_time` and `instant` of the entries known by `as_of` for rows from `first_day` on.

    There is one entry for each `id` and instant, sorted by instant.
    """
    since, settings = first_day - LABEL_TIME_TOLERANCE, label_source.data
    assert settings.id, "a label source identifies rows by `id`"
    id_column = settings.id

    def read_file_entries(identity: str) -> pl.DataFrame:
        table = label_source.read_table(identity)
        table = table.with_frame(table.frame.filter(pl.col("day").is_between(since, as_of)))
        label = read_labels(table, settings, required=True) if settings.label else pl.lit(get_flag_label(settings))
        instant = select_instants(table.frame)
        return table.frame.select(
            id=read_ids(table, id_column, settings.section_name), label=label, label_time="time", instant=instant
        )

    files = sorted(
        {identity for day, identities in label_source.days.items() if since <= day <= as_of for identity in identities}
    )
    entries = pl.concat(
        [pl.DataFrame(schema={**_ENTRIES, "instant": TIME_DTYPE}), *parallel_map(read_file_entries, files)]
    )
    return resolve_ties(entries.sort("instant"), settings)


def get_flag_label(settings: DataSettings) -> str:
    """Return the label of an entry in a source without an outcome column: the first of `positive`, or else "1"."""
    return str(normalize_labels(pl.Series([*settings.positive, "1"])).drop_nulls()[0])


def read_source_entries(label_sources: Sequence[OpenLabelSource], first_day: date, as_of: date) -> list[pl.DataFrame]:
    """Return the result of `read_label_entries` for each of `label_sources`."""
    has_flags = any(opened.settings.label is None for opened in label_sources)
    frames = []
    for opened in label_sources:
        with attribute_errors(opened.settings):
            frames.append(read_label_entries(opened.source, first_day, as_of))
            if has_flags and not opened.source.data.positive:
                _require_flag_labels(frames[-1], opened.source.data)
    return frames


def _require_flag_labels(entries: pl.DataFrame, settings: DataSettings) -> None:
    """Refuse outcomes that are words, of which none is known to be the event of a source without outcomes."""
    words = set(entries["label"].drop_nulls().str.to_lowercase().unique()) - {"1", "0", "-1"}
    if words := words - set(casefold_labels(settings.negative)):
        message = (
            f"Another label source lists only positives, and it is unknown which outcomes in {settings.label!r} "
            'are the same event. Name them in [data], like positive = "fraud".'
        )
        raise create_refusal("label", message, settings.label or "").with_private_detail(
            f"The outcomes are {format_list(map(repr, sorted(words)))}."
        )


def merge_entries(label_sources: Sequence[OpenLabelSource], frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Merge `frames`, the entries of each of `label_sources`, by instant, and add the name of their `source`.

    Simultaneous entries of one row with different labels are followed by an entry of the source `TIE`, which has the
    label that `resolve_ties` gives them. The entries of a single source without a name are returned unchanged.
    """
    if label_sources[0].settings.name is None:
        return frames[0]
    settings = label_sources[0].source.data
    entries = pl.concat(
        frame.with_columns(source=pl.lit(opened.settings.name))
        for opened, frame in zip(label_sources, frames, strict=True)
    )
    # An entry that was kept from the archive has only its local time.
    offsets = pl.duration(seconds=pl.lit(find_offsets(entries["label_time"], settings.timezone, is_utc=False)))
    entries = entries.with_columns(pl.col("instant").fill_null((pl.col("label_time") - offsets).cast(TIME_DTYPE)))
    tied = entries.filter(pl.col("label").n_unique().over("id", "instant") > 1)
    ties = resolve_ties(tied.with_columns(source=pl.lit(TIE)), settings)
    return pl.concat([entries, ties]).sort("instant", pl.col("source") == TIE, "source")


def read_merged_entries(label_sources: Sequence[OpenLabelSource], first_day: date, as_of: date) -> pl.DataFrame:
    """Return the merged entries of `label_sources` that were known by `as_of`, for rows from `first_day` on."""
    return merge_entries(label_sources, read_source_entries(label_sources, first_day, as_of))


def select_source(entries: pl.DataFrame, name: str | None) -> pl.DataFrame:
    """Select the `entries` of the label source `name`, which is None for a single source without a name."""
    return entries if name is None else entries.filter(source=name)


def resolve_ties(entries: pl.DataFrame, settings: DataSettings) -> pl.DataFrame:
    """Reduce the entries that differ only in their `label` to one, and keep their order.

    A final outcome takes precedence over an unresolved one, whose `label` is null. Final outcomes of different classes
    have no order, so they leave the label unresolved until a later entry.
    """
    synonyms = {
        label: group[0] for group in map(casefold_labels, (settings.positive, settings.negative)) for label in group
    }
    classes = entries.with_columns(label_class=pl.col("label").str.to_lowercase().replace(synonyms))
    is_unanimous = pl.col("label_class").min() == pl.col("label_class").max()
    groups = classes.group_by(pl.exclude("label", "label_class"), maintain_order=True)
    resolved = groups.agg(label=pl.when(is_unanimous).then(pl.col("label").min()))
    return resolved.select(entries.columns)


def join_labels(
    days: Sequence[DailyRows], entries: pl.DataFrame, partition_cache: PartitionCache, negative_after: int | None
) -> JoinedLabels:
    """Attach `entries` to the rows of `days` by id.

    An entry that is dated before its row belongs to an earlier row with the same id, and stays unmatched. A row without
    an entry is negative after `negative_after` days, unless that is None.
    """
    parts = [pl.DataFrame(schema={**entries.schema, "row": pl.Int64})]
    for block in iter_day_blocks(days):
        pairs = entries.join(partition_cache.read_rows(block).select("id", "row"), on="id", maintain_order="left")
        parts.append(pairs.filter(pl.col("label_time").dt.date() >= ROW_DAY - LABEL_TIME_TOLERANCE))
    matched = pl.concat(parts).with_columns(day=ROW_DAY)
    # Within a day the entries keep their order, which local times lose in the hour that a clock change repeats.
    ordered = matched.sort("row", pl.col("label_time").dt.date(), maintain_order=True).select(
        pl.exclude("id", "instant", "row"), position=ROW_POSITION.cast(pl.UInt32)
    )
    by_day = ordered.partition_by("day", as_dict=True)

    def attach_entries(day: DailyRows) -> DailyPartition:
        return attach_labels(day, by_day.get((day.day,), ordered.clear()), partition_cache, negative_after)

    unmatched = entries.join(matched, on=["id", "label_time"], how="anti")
    if "source" in entries.columns:
        matched, unmatched = (frame.filter(pl.col("source") != TIE) for frame in (matched, unmatched))
    return JoinedLabels(list(parallel_map(attach_entries, days)), matched, unmatched)


def read_archived_entries(
    days: Sequence[DailyPartition], partition_cache: PartitionCache, name: str | None = None
) -> pl.DataFrame:
    """Return `id`, `label` and `label_time` of the entries of the label source `name` that are stored for `days`."""
    parts = [pl.DataFrame(schema=_ENTRIES)]
    for day in days:
        entries = select_source(partition_cache.read_label_entries(day), name)
        ids = partition_cache.read_frame(day.values, day.row_count)["id"].gather(entries["position"])
        parts.append(entries.select(id=ids, label="label", label_time="label_time"))
    return pl.concat(parts)


def is_positive(data: DataSettings) -> pl.Expr:
    """Return an expression for whether `label` is positive under `data`. It is null for an unresolved label."""
    label = pl.col("label").str.to_lowercase()
    if data.positive:
        return label.is_in(casefold_labels(data.positive))
    return ~label.is_in(casefold_labels(data.negative or ["0", "-1"]))
