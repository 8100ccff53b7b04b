"""Erasure of an entity's rows: tombstones replace them in archived partitions, and new partitions omit them."""

import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from foldproof.data.cache import PartitionCache, attach_decisions, attach_labels, store_decisions
from foldproof.data.identity import compute_canonical_digests
from foldproof.schemas.base import compute_key
from foldproof.schemas.partitions import TOMBSTONE, DailyPartition, DailyRows
from foldproof.sources import casting
from foldproof.sources.source import Source
from foldproof.sources.tables import Table, to_field_name


def hash_entity(key: bytes, entity: str) -> str:
    """Return the HMAC-SHA256 of `entity` under `key`, in hexadecimal."""
    return hmac.digest(key, entity.encode(errors="replace"), "sha256").hex()


@dataclass(frozen=True)
class Erasures:
    """The entities of one column that were erased under one key."""

    column: str
    key: bytes
    hashes: frozenset[str]

    def match_entities(self, entities: pl.Series) -> pl.Series:
        """Return the mask of `entities` that were erased."""
        erased = [entity for entity in entities.unique().drop_nulls() if hash_entity(self.key, entity) in self.hashes]
        return entities.is_in(pl.Series(erased, dtype=pl.String).implode()).fill_null(False)


def find_erased_rows(table: Table, erasures: Sequence[Erasures], entity: str | None) -> pl.Series:
    """Return the mask of the rows of `table` that belong to an erased entity.

    If `table` lacks an erasure's column, the column is assumed to be renamed to the configured `entity`.
    """
    erased = pl.repeat(False, table.frame.height, eager=True)
    for group in erasures:
        fields = [
            to_field_name(name) for name in (group.column, entity) if name and to_field_name(name) in table.headers
        ]
        if fields:
            erased |= group.match_entities(casting.read_text(table, fields[0]))
    return erased


def read_erased_ids(source: Source, days: Sequence[DailyRows], erasures: Sequence[Erasures]) -> Iterator[pl.Series]:
    """Yield the ids of the rows that `days` left out as erased, by file and newest first. They are never stored."""
    assert source.data.id
    identities = (identity for day in reversed(days) if day.erased_count for identity in source.days.get(day.day, ()))
    for identity in dict.fromkeys(identities):
        table = source.read_table(identity)
        ids = casting.read_text(table, table.get_column(source.data.id).name)
        yield ids.filter(find_erased_rows(table, erasures, source.data.entity))


def get_tombstone_label_times(day: DailyPartition, partition_cache: PartitionCache) -> pl.Series:
    """Return the `label_time` of each label entry of the tombstones in the archived `day`."""
    is_tombstone = partition_cache.read_frame(day.values, day.row_count)["entity"].eq_missing(TOMBSTONE)
    entries = partition_cache.read_label_entries(day)
    return entries["label_time"].filter(is_tombstone.gather(entries["position"]))


def normalize_entity(entity: str) -> str:
    """Normalize `entity` as ingestion normalizes text values."""
    return str(pl.select(casting.normalize_text(pl.lit(entity), pl.String())).item() or "")


def find_entity_rows(values: pl.DataFrame, column: str, entity: str) -> pl.Series:
    """Return the mask of the rows of `values` that belong to `entity`.

    Under earlier settings, a partition may have stored `column` as a feature or a key, so both fields are searched.
    """
    matches = pl.repeat(False, values.height, eager=True)
    for field in {"entity", to_field_name(column)}.intersection(values.columns):
        matches |= (
            values[field]
            .to_frame()
            .select(casting.normalize_text(pl.first(), values[field].dtype))
            .to_series()
            .eq_missing(entity)
        )
    return matches


def nullify_rows(table: pl.DataFrame, rows: pl.Series) -> pl.DataFrame:
    """Return `table` with every value set to null where the mask `rows` is true."""
    return table.select(pl.when(pl.lit(~rows)).then(pl.all()))


def write_tombstones(values: pl.DataFrame, rows: pl.Series) -> pl.DataFrame:
    """Return `values` with a tombstone in each row where the mask `rows` is true."""
    entities = pl.col("entity") if "entity" in values.columns else None
    return nullify_rows(values, rows).with_columns(
        entity=pl.when(pl.lit(rows)).then(pl.lit(TOMBSTONE)).otherwise(entities)
    )


def drop_tombstones(day: DailyPartition, partition_cache: PartitionCache) -> DailyPartition:
    """Return `day` without its tombstones, as ingestion would build it if its files were still in the source."""
    if day.values not in partition_cache.objects.replacements:
        return day
    values = partition_cache.read_frame(day.values, day.row_count)
    kept = values["entity"].ne_missing(TOMBSTONE)
    index, values = partition_cache.read_index(day).filter(kept), values.filter(kept)
    [canonical] = compute_canonical_digests(index.hstack(values), [values.height])
    rows = day.drop_labels().copy_with(
        row_count=values.height,
        erased_count=day.erased_count + day.row_count - values.height,
        digest=canonical.digest,
        key=compute_key(day.key, canonical.digest),
        index=partition_cache.objects.add_frame(index),
        values=partition_cache.objects.add_frame(values, "values"),
    )

    def select_kept(entries: pl.DataFrame) -> pl.DataFrame:
        entries = entries.filter(kept.gather(entries["position"]))
        return entries.with_columns(position=(kept.cum_sum() - kept).gather(entries["position"]))

    entries = select_kept(partition_cache.read_label_entries(day))
    labeled = attach_labels(rows, entries, partition_cache, day.negative_after)
    if day.decisions is None:
        return labeled
    decisions = store_decisions(
        select_kept(partition_cache.read_decision_entries(day)),
        min(day.decisions.decided_count, rows.row_count),
        day.decisions.overrides_labels,
        partition_cache.objects,
    )
    return attach_decisions(labeled, decisions, partition_cache)
