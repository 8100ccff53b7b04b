"""Reading of decisions, which say whether a row was blocked, and their join with the daily partitions."""

from collections.abc import Sequence
from functools import partial

import polars as pl

from foldproof.config.sections import DataSettings, DecisionSettings, DecisionTableSettings
from foldproof.data.arrays import ROW_DAY, ROW_POSITION
from foldproof.data.cache import PartitionCache, attach_decisions, iter_day_blocks, store_decisions
from foldproof.data.ingestion import read_ids
from foldproof.exceptions import create_refusal, format_list
from foldproof.schemas.partitions import DailyPartition
from foldproof.sources import casting
from foldproof.sources.files import SourceFile
from foldproof.sources.reader import read_table
from foldproof.sources.tables import Table, to_field_name
from foldproof.system.processes import parallel_map

DECISIONS = "decisions"  # the name of the finding
# `propensity` is the probability that the row was allowed. Null means that no chance was involved.
DECISION_SCHEMA = pl.Schema({"id": pl.String(), "blocked": pl.Boolean(), "propensity": pl.Float64()})


def get_table_settings(data: DataSettings, settings: DecisionSettings) -> DataSettings:
    """Return the location and parsing options of the decisions in the shape of [data], without a time column."""
    location = settings.model_dump(include={"source", "table", "query", "sheet"})
    parsing_options = settings.model_dump(include={"encoding", "decimal"}, exclude_none=True)
    return DecisionTableSettings.model_construct(**dict(data)).copy_with(
        **location, **parsing_options, id=settings.id or data.id, time="", time_parts=()
    )


def read_decisions(files: Sequence[SourceFile], data: DataSettings, settings: DecisionSettings) -> pl.DataFrame:
    """Read `files` as a frame in `DECISION_SCHEMA`, or refuse the run if a value is invalid."""
    options = get_table_settings(data, settings)
    id_column, blocked_actions = options.id or "", casting.casefold_labels(settings.blocked)

    def read_file(file: SourceFile) -> pl.DataFrame:
        validate_header = partial(_require_columns, file.name, id_column, settings)
        table = read_table(file, options, [id_column, settings.action], validate_header=validate_header)
        actions = _read_actions(table, settings.action)
        blocked = actions.is_in(blocked_actions)
        propensities = _read_propensities(table, settings.propensity, blocked) if settings.propensity else None
        return pl.select(
            id=read_ids(table, id_column, options.section_name),
            blocked=blocked,
            propensity=pl.lit(propensities, pl.Float64),
            action=actions,
        )

    decisions = pl.concat(parallel_map(read_file, files))
    # Until the first row is blocked, a source has a single action.
    if not decisions["blocked"].any() and len(actions := decisions["action"].unique().sort()) > 1:
        message = (
            f"[decisions] blocked: none of the {len(actions):,} values of the column {settings.action!r} is "
            f"{format_list(map(repr, settings.blocked))}. List the values that mean that a row was blocked."
        )
        detail = f"The column has {format_list(map(repr, actions))}."
        raise create_refusal(DECISIONS, message, settings.action).with_private_detail(detail)
    return decisions.select(DECISION_SCHEMA.names())


def _require_columns(file_name: str, id_column: str, settings: DecisionSettings, header: Sequence[str]) -> None:
    fields = set(map(to_field_name, header))
    for key, name in {"id": id_column, "action": settings.action, "propensity": settings.propensity}.items():
        if name and to_field_name(name) not in fields:
            message = (
                f"{file_name} has no column {name!r}. Deliver it with a header, or correct `{key}` in [decisions]."
            )
            first_row = format_list((repr(value[:60]) for value in header), max_items=20)
            raise create_refusal("columns", message, name).with_private_detail(f"Its first row is: {first_row}.")


def _read_actions(table: Table, name: str) -> pl.Series:
    column = table.get_column(name)
    casting.require_readable_values(table, column.name)
    actions = casting.normalize_labels(column).str.to_lowercase()
    if actions.has_nulls():
        problem = "the action is empty, so the row may have been blocked. Fill it in, or leave the decision out."
        raise table.create_value_error(DECISIONS, column.name, actions.is_null(), problem)
    return actions


def _read_propensities(table: Table, name: str, blocked: pl.Series) -> pl.Series:
    field = table.get_column(name).name
    propensities = casting.cast_columns(table, {field: "number"}).get_column(
        field, default=pl.Series(dtype=pl.Float64).clear(len(blocked))
    )
    is_invalid = ((propensities < 0) | (propensities > 1) | ((propensities == 0) & ~blocked)).fill_null(False)
    if is_invalid.any():
        problem = (
            "the propensity is outside (0, 1]. Give the probability that the row was allowed, like 0.05 for a control "
            "group of 5%. Only a blocked row may have 0."
        )
        raise table.create_value_error(DECISIONS, field, is_invalid, problem)
    return propensities


def resolve_decisions(decisions: pl.DataFrame, key: str = "id") -> pl.DataFrame:
    """Reduce `decisions` to one for each value of `key`, with a `propensity` that is never null.

    A row is blocked if any of its decisions blocks it. A block without a propensity below 1 was certain, and gets 0.
    """
    blocked, propensity = pl.col("blocked"), pl.col("propensity").fill_null(1)
    resolved = decisions.with_columns(propensity=pl.when(blocked & (propensity == 1)).then(0).otherwise(propensity))
    if resolved[key].n_unique() == resolved.height:
        return resolved
    return resolved.group_by(key).agg(blocked.any(), pl.col("propensity").min())


def join_decisions(
    days: Sequence[DailyPartition], decisions: pl.DataFrame, partition_cache: PartitionCache, overrides_labels: bool
) -> list[DailyPartition]:
    """Return `days` with the `decisions` about their rows. `decisions` is in `DECISION_SCHEMA`."""
    joined = []
    for block in iter_day_blocks(days):
        rows = partition_cache.read_rows(block).select("id", "row")
        matched = resolve_decisions(rows.join(decisions, on="id"), "row")
        entries = matched.select("blocked", "propensity", day=ROW_DAY, position=ROW_POSITION.cast(pl.UInt32))
        by_day = entries.partition_by("day", as_dict=True)
        for day in block:
            record = None
            if (day_entries := by_day.get((day.day,))) is not None:
                record = store_decisions(day_entries, day_entries.height, overrides_labels, partition_cache.objects)
            joined.append(attach_decisions(day, record, partition_cache))
    return joined


def read_archived_decisions(day: DailyPartition, partition_cache: PartitionCache) -> pl.DataFrame:
    """Return the decisions about the blocked rows and the control group of `day`, in `DECISION_SCHEMA`."""
    entries = partition_cache.read_decision_entries(day)
    ids = partition_cache.read_frame(day.values, day.row_count)["id"].gather(entries["position"])
    return entries.with_columns(id=ids).select(DECISION_SCHEMA.names()).drop_nulls("id")
