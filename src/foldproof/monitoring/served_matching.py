"""Matching of served predictions with archived rows: by id, or without one by time, entity and feature values."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from foldproof.archive.served import FEATURE_PREFIX
from foldproof.data.arrays import ROW_DAY_NUMBER, to_day_number
from foldproof.data.cache import PartitionCache, iter_day_blocks
from foldproof.data.encoding import Encoder
from foldproof.schemas.partitions import HISTORY_PREFIX, DailyRows

_NO_MATCHES = pl.DataFrame(schema={"served": pl.UInt32, "row": pl.Int64})


def match_served_rows(
    served: pl.DataFrame, encoder: Encoder, days: Sequence[DailyRows], partition_cache: PartitionCache
) -> pl.Series:
    """Return the key of the archived row of each prediction in `served`, or null.

    `days` are searched in order, and a day without a match has no effect on the others.
    """
    inputs = Encoder(
        features=[
            feature
            for feature in encoder.features
            if not feature.field.startswith(HISTORY_PREFIX) and FEATURE_PREFIX + feature.field in served.columns
        ]
    )
    fields = [FEATURE_PREFIX + feature.field for feature in inputs.features]
    unmatched = served.select("id", "entity", "time", "day", *fields).with_row_index("served")
    row_keys = pl.repeat(None, served.height, dtype=pl.Int64, eager=True)
    for day in days:
        if unmatched.is_empty():
            break
        rows = partition_cache.read_rows([day])
        has_id = pl.col("id").is_not_null() & rows["id"].is_not_null().any()
        matches = _match_by_id(unmatched.filter(has_id), rows)
        if (anonymous := unmatched.filter(~has_id)).height:
            rows = rows.join(matches, on="row", how="anti", maintain_order="left")
            matches = pl.concat([matches, _match_without_id(anonymous, rows, inputs, to_day_number(day.day))])
        row_keys.scatter(matches["served"], matches["row"])
        unmatched = unmatched.join(matches, on="served", how="anti", maintain_order="left")
    return row_keys


def match_served_ids(served: pl.DataFrame, days: Sequence[DailyRows], partition_cache: PartitionCache) -> pl.Series:
    """Return the key of the first archived row that has the `id` of each row of `served`, from its `first_day` on."""
    served = served.select("id", "first_day").with_row_index("served")
    first_day = served.select(pl.min("first_day")).item()
    parts = [_NO_MATCHES]
    for block in iter_day_blocks([day for day in days if to_day_number(day.day) >= first_day]):
        parts.append(_match_by_id(served, partition_cache.read_rows(block)))
    matches = pl.concat(parts).join(served, on="served").filter(pl.col("first_day") <= ROW_DAY_NUMBER)
    first_rows = matches.group_by("served").agg(pl.min("row"))
    return served.join(first_rows, on="served", how="left", maintain_order="left")["row"]


def _match_by_id(served: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Match equal ids, and then ids that differ only by leading zeros, which a reader of numbers drops."""
    served, rows = served.select("served", "id"), rows.select("row", "id")
    exact = served.join(rows, on="id").drop("id")
    stripped = pl.col("id").str.strip_chars_start("0")
    served = served.join(exact, on="served", how="anti").with_columns(stripped)
    if served.is_empty():
        return exact
    return pl.concat([exact, served.join(rows.with_columns(stripped).unique("id", keep="none"), on="id").drop("id")])


def _match_without_id(served: pl.DataFrame, rows: pl.DataFrame, inputs: Encoder, day_number: int) -> pl.DataFrame:
    """Match on as much as each prediction has of its time and entity, at first together with its input values."""
    values = [FEATURE_PREFIX + feature.field for feature in inputs.features]
    archived = rows.select(
        "row", "time", entity=pl.col("entity") if "entity" in rows.columns else pl.lit(None, pl.String)
    )
    if values and rows.height:
        archived = archived.hstack(pl.from_numpy(inputs.to_raw_matrix(rows).astype(np.float32), values, orient="row"))
        normalized = pl.selectors.by_name(values).cast(pl.Float32).fill_nan(None)
        served, archived = served.with_columns(normalized), archived.with_columns(normalized)
    parts = [_NO_MATCHES]
    has_entities = archived["entity"].is_not_null().any()
    groups = served.group_by(
        pl.col("time").is_not_null().alias("has_time"),
        (pl.col("entity").is_not_null() & has_entities).alias("has_entity"),
    )
    # Predictions with more columns go first, since they match more reliably.
    for (has_time, has_entity), group in sorted(groups, key=lambda item: item[0], reverse=True):
        entity = ["entity"] if has_entity else []
        if has_time:
            is_on_day = pl.col("time").cast(pl.Date).cast(pl.Int64) == day_number
            # The last pass finds rows whose time the source stores at a coarser resolution.
            passes = [(["time", *entity, *values], is_on_day, True), (["time", *entity], is_on_day, False)]
            passes.append(([*entity, *values], is_on_day, False))
        else:
            is_new_day = pl.col("day") <= day_number  # `day` is the day after the last ingestion's as-of
            passes = [([*entity, *values], is_new_day, True), ([*entity, *values], pl.col("day") > day_number, False)]
        for key, condition, allows_duplicates in passes:
            if key and archived.height and (candidates := group.filter(condition)).height:
                parts.append(matches := _match_by_key(candidates, archived, key, allows_duplicates))
                group = group.join(matches, on="served", how="anti", maintain_order="left")
                archived = archived.join(matches, on="row", how="anti", maintain_order="left")
    return pl.concat(parts)


def _match_by_key(served: pl.DataFrame, rows: pl.DataFrame, key: list[str], allows_duplicates: bool) -> pl.DataFrame:
    """Match rows with the same `key`. Duplicates are paired in order if `allows_duplicates`, and otherwise skipped."""
    if allows_duplicates:
        occurrence = pl.int_range(pl.len()).over(key).alias("occurrence")
        served, rows, key = served.with_columns(occurrence), rows.with_columns(occurrence), [*key, "occurrence"]
    else:
        served, rows = served.unique(key, keep="none"), rows.unique(key, keep="none")
    return served.join(rows, on=key, nulls_equal=True).select("served", "row")
