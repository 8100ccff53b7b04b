"""Conversion of source tables into typed, deduplicated daily partitions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import accumulate, compress, islice

import polars as pl

from foldproof.data.arrays import ROW_DAY
from foldproof.data.availability import AVAILABLE_DAY
from foldproof.data.cache import INDEX_SCHEMA, PartitionCache, attach_labels
from foldproof.data.identity import (
    compute_canonical_digests,
    drop_duplicates,
    find_recurring_ids,
    require_one_day_per_id,
)
from foldproof.data.tombstones import Erasures, drop_tombstones, find_erased_rows
from foldproof.data.weights import WEIGHT, parse_weights
from foldproof.exceptions import create_refusal
from foldproof.schemas.base import Window, compute_key
from foldproof.schemas.partitions import Column, ColumnKind, DailyPartition, DailyRows, HistoryRecord, select_features
from foldproof.sources import casting
from foldproof.sources.files import SourceFile
from foldproof.sources.reader import TABLE_INDEX, concat_tables, group_by_schema, map_file_batches
from foldproof.sources.source import Source
from foldproof.sources.statistics import infer_column_kinds, read_labels
from foldproof.sources.tables import FILE_ROW, USER_PREFIX, Table, to_field_name
from foldproof.sources.times import AVAILABLE_TIME, TIME_DETAILS, TIME_DTYPE, read_available_times, read_times
from foldproof.system.processes import parallel_map, release_memory

_LABELS = ["label", "label_time"]
_BATCH_VALUES = 2_000_000


def build_daily_partitions(
    source: Source,
    kinds: dict[str, ColumnKind],
    days: list[date],
    keys: dict[date, str],
    partition_cache: PartitionCache,
    erasures: Sequence[Erasures],
    as_of: date,
) -> list[DailyPartition]:
    """Read, deduplicate and store the partitions of `days`, without rows that arrived after `as_of`.

    Labels come from the source's own label column, if it has one.
    """
    source_rows = pl.concat(_iter_source_rows(source, kinds, days, erasures), how="diagonal")
    details = [name for name in TIME_DETAILS if name in source_rows.columns]
    unavailable = Counter[date]()
    if AVAILABLE_TIME in details:
        unavailable = _count_rows_per_day(source_rows.filter(as_of < AVAILABLE_DAY))
        source_rows = source_rows.filter(as_of >= AVAILABLE_DAY)
    erased = _count_rows_per_day(source_rows.select("day", "erased").filter("erased"))
    source_rows = (source_rows.filter(~pl.col("erased")) if erased else source_rows).drop("erased")
    content = ["time", *sorted(set(source_rows.columns) - {"time", "day", "file", FILE_ROW, *_LABELS, *details})]
    distinct = drop_duplicates(source, source_rows, [*content, *_LABELS])
    # Labels only break ties between otherwise equal rows, so no label influences a row's key.
    # The same holds for weights, which can depend on the label.
    weight = [WEIGHT] if source.data.weight else []
    sort_columns = [*(name for name in content if name != WEIGHT), *_LABELS, *weight, *details]
    rows = distinct.sort(["time", "id"] if source.data.id else sort_columns)

    source_counts, row_counts = _count_rows_per_day(source_rows), _count_rows_per_day(rows)
    ends = list(accumulate(row_counts[day] for day in days))
    digests = compute_canonical_digests(rows.select(content), ends)
    index = _add_source_indices(source, rows.select("day", "file", "time", *details, *weight), days).select(
        *INDEX_SCHEMA, *details, *weight
    )

    def store_partition(day_index: int) -> DailyPartition:
        day, canonical = days[day_index], digests[day_index]
        span = slice(ends[day_index] - row_counts[day], ends[day_index])
        fields = [field for field in canonical.non_null_columns if field == "entity" or field.startswith(USER_PREFIX)]
        # `id` is always there, so that a day without any value still has its number of rows.
        values = rows[span][["id", *fields]]
        stored = DailyRows(
            day=day,
            row_count=row_counts[day],
            duplicate_count=source_counts[day] - row_counts[day],
            erased_count=erased[day],
            unavailable=unavailable[day],
            width=values.width + index.width + len(_LABELS),
            digest=canonical.digest,
            key=keys[day],
            sources=source.days[day],
            index=partition_cache.objects.add_frame(index[span]),
            values=partition_cache.objects.add_frame(values, "values"),
        )
        partition_cache.put_frame(stored.index, index[span])
        partition_cache.put_frame(stored.values, values)
        entries = rows[span][_LABELS].with_row_index("position")
        if entries["label"].has_nulls():
            entries = entries.drop_nulls("label")
        return attach_labels(stored, entries, partition_cache)

    return list(parallel_map(store_partition, range(len(days))))


def _count_rows_per_day(rows: pl.DataFrame) -> Counter[date]:
    return Counter(dict(rows["day"].value_counts().iter_rows()))


def _add_source_indices(source: Source, rows: pl.DataFrame, days: list[date]) -> pl.DataFrame:
    """Add the column `source`: the index of each row's file among the files of its day."""
    file_indices = pl.DataFrame(
        [(day, identity, position) for day in days for position, identity in enumerate(source.days[day])],
        schema={"day": pl.Date, "file": pl.String, "source": pl.UInt32},
        orient="row",
    )
    return rows.join(file_indices, on=["day", "file"], maintain_order="left").rechunk()


def _iter_source_rows(
    source: Source, kinds: dict[str, ColumnKind], days: list[date], erasures: Sequence[Erasures]
) -> Iterator[pl.DataFrame]:
    """Yield the typed rows of `days`, one frame for each group of files with the same schema."""
    requested = set(days)

    def read_requested_days(file: SourceFile) -> Table:
        table = source.read_table(file.identity)
        if requested.issuperset(source.file_statistics[file.identity].days):
            return table
        return table.with_frame(table.frame.filter(pl.col("day").is_in(days)))

    def cast_batch(files: Sequence[SourceFile]) -> Iterator[pl.DataFrame]:
        identities = (file.identity for file in files)
        for tables in group_by_schema(map(read_requested_days, files)):
            group = list(islice(identities, len(tables)))
            cast = partial(_cast_rows, source, identities=group, kinds=kinds, erasures=erasures)
            yield source.cast_rows(concat_tables(tables), group, cast)

    files = [
        source.files[identity]
        for identity in sorted({file_identity for day in days for file_identity in source.days[day]})
    ]
    return map_file_batches(lambda batch: list(cast_batch(batch)), files)


def _cast_rows(
    source: Source, table: Table, identities: list[str], kinds: dict[str, ColumnKind], erasures: Sequence[Erasures]
) -> pl.DataFrame:
    """Cast `table`, the concatenation of the files `identities`, to the column `kinds`."""
    data = source.data
    label, label_field = read_labels(table, data), data.label and to_field_name(data.label)
    if label_field and kinds[label_field] == "number":
        label = label.set(label.str.to_lowercase() == "none", None)
    role_columns: dict[str, pl.Series | pl.Expr] = {
        "file": pl.Series(identities).gather(table.frame[TABLE_INDEX]),
        "erased": find_erased_rows(table, erasures, data.entity),
        "label": label,
        "label_time": pl.lit(None, TIME_DTYPE),
        "id": pl.lit(None, pl.String),
    }
    if data.label_time and (to_field_name(data.label_time) in table.headers or label.is_not_null().any()):
        role_columns["label_time"] = read_times(table, table.get_column(data.label_time).name, data, source.date_order)
    if data.entity and to_field_name(data.entity) in table.headers:
        role_columns["entity"] = casting.read_text(table, table.get_column(data.entity).name)
    if data.id:
        role_columns["id"] = read_ids(table, data.id)
    if data.weight:
        role_columns[WEIGHT] = parse_weights(table, data, label)
    features = casting.cast_columns(
        table, {field: kind for field, kind in kinds.items() if field != label_field}, data.infinity
    )
    rows = table.frame.select(
        FILE_ROW, "time", pl.selectors.by_name("time_offset", require_all=False), "day", **role_columns
    )
    return rows.hstack([*read_available_times(table, data, source.date_order), *features.get_columns()])


def read_ids(table: Table, name: str, section_name: str = "[data]") -> pl.Series:
    """Return the id column `name` of `table` as text. Refuse ids that are empty or were rounded as floats."""
    raw_ids = table.get_column(name)
    ids = casting.read_text(table, raw_ids.name)
    if ids.has_nulls():
        problem = f"the id is empty. Give every row one, or remove `id` from {section_name}."
        raise table.create_value_error("id", to_field_name(name), ids.is_null(), problem)
    rounded = ids.str.contains(r"^\d(\.\d+)?[eE]\+?\d+$") & ids.str.contains(r"[.+]")
    if not rounded.any() and raw_ids.dtype.is_float():
        rounded = raw_ids.abs() >= 2**53
    if rounded.any():
        problem = "the id was saved as a floating-point number, which has lost its last digits. Export it as text."
        raise table.create_value_error("id", to_field_name(name), rounded, problem)
    return ids


@dataclass(frozen=True)
class Dataset:
    """The daily partitions and columns that a run uses."""

    partition_cache: PartitionCache
    days: Sequence[DailyPartition]
    new_days: Sequence[DailyPartition]  # the partitions that were not reused from the archive
    columns: Sequence[Column]  # the source's features, and the inputs of [history]
    recurring_ids: pl.DataFrame  # see `find_recurring_ids`
    history: HistoryRecord | None = None

    @property
    def features(self) -> list[Column]:
        """The feature columns, including history features."""
        return select_features(self.columns, self.history)


def ingest_source(
    source: Source,
    requested: Sequence[date],
    learning: Window,
    partition_cache: PartitionCache,
    known: Mapping[str, DailyPartition],
    retained: Sequence[DailyPartition] = (),
    erasures: Sequence[Erasures] = (),
    as_of: date = date.max,
) -> Dataset:
    """Build a dataset of the `requested` days of `source` and the archived partitions `retained`.

    Column kinds are inferred from the days in `learning`. An intact partition whose key is in `known` is reused without
    reading the source. Rows whose `available_time` is after `as_of` are omitted.
    """
    kinds = infer_column_kinds(list(source.file_statistics.values()), source.data, learning.first, learning.last)
    kinds |= {to_field_name(column.name): "number" if column.is_numeric else "category" for column in source.inputs}
    keys = _compute_day_keys(source, requested, kinds)
    archived = [known[key] for key in keys.values() if key in known]
    intact = parallel_map(partition_cache.is_intact, archived, io_bound=partition_cache.objects.store.remote)
    reused = {day.day: day for day in compress(archived, intact)}
    if source.data.available_time:
        reused = {day.day: day for day in reused.values() if _is_fully_available(day, partition_cache, as_of)}
    new = []
    for batch in _batch_days(source, [day for day in requested if day not in reused]):
        new += build_daily_partitions(source, kinds, batch, keys, partition_cache, erasures, as_of)
        source.evict_tables(up_to=batch[-1])
        release_memory()
    retained = [drop_tombstones(day, partition_cache) for day in retained]
    days = sorted([*new, *reused.values(), *retained], key=lambda day: day.day)
    _require_same_kinds(retained, kinds, partition_cache)
    recurring = find_recurring_ids(days if source.data.id else [], partition_cache)
    require_one_day_per_id(source, days, recurring.with_columns(day=ROW_DAY))
    return Dataset(partition_cache, days, new, _select_columns(source, kinds), recurring)


def split_pending_entries(
    source: Source, days: Sequence[DailyPartition], entries: pl.DataFrame, as_of: date
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split label `entries` into those whose row became available after `as_of`, and the rest."""
    identities = {identity for day in days if day.unavailable for identity in source.days.get(day.day, ())}
    ids = pl.Series(dtype=pl.String)
    for table in map(source.read_table, sorted(identities) if entries.height else ()):
        rows = table.frame.with_columns(read_available_times(table, source.data, source.date_order))
        ids.append(read_ids(table.with_frame(rows.filter(as_of < AVAILABLE_DAY)), source.data.id or ""))
    source.evict_tables()
    is_pending = pl.col("id").is_in(ids.implode())
    return entries.filter(is_pending), entries.filter(~is_pending)


def _is_fully_available(day: DailyPartition, partition_cache: PartitionCache, as_of: date) -> bool:
    """Return whether `day` has every row of its files, and none that came after `as_of`."""
    return not day.unavailable and partition_cache.read_index(day).filter(as_of < AVAILABLE_DAY).is_empty()


def _compute_day_keys(source: Source, days: Sequence[date], kinds: dict[str, ColumnKind]) -> dict[date, str]:
    """Return each day's cache key, which covers its files and how they are parsed."""
    file_keys = {}
    for identity, statistics in source.file_statistics.items():
        file_kinds = {field: kinds[field] for field in statistics.value_counts}
        file_keys[identity] = compute_key(identity, statistics.date_order, file_kinds, source.parser_key)
    return {day: compute_key(day, [file_keys[identity] for identity in source.days[day]]) for day in days}


def _select_columns(source: Source, kinds: dict[str, ColumnKind]) -> list[Column]:
    """Return the feature and history input columns.

    The label, cost and segment columns are typed too, but are included only if `features` or [history] names them.
    """
    named = [*(source.data.features or ()), *(column.name for column in source.inputs if column.is_history_input)]
    typed_names = [source.data.label, *(column.name for column in source.inputs)]
    excluded = {to_field_name(name) for name in typed_names if name} - set(map(to_field_name, named))
    return [
        Column(field=field, name=source.headers[field], kind=kinds[field]) for field in kinds if field not in excluded
    ]


def _require_same_kinds(
    retained: Sequence[DailyPartition], kinds: dict[str, ColumnKind], partition_cache: PartitionCache
) -> None:
    """Refuse the run if a column of a `retained` partition is not of the kind that `kinds` gives."""
    for day in retained:
        for field, dtype in partition_cache.read_frame(day.values, day.row_count).schema.items():
            if field in kinds and (kinds[field] == "category") != (dtype == pl.String):
                name = field.removeprefix(USER_PREFIX)
                problem = f"The archived day {day.day} has {name!r} as another kind than the source now has."
                raise create_refusal(
                    "vanished", f'{problem} Restore its file, or set vanished = "drop" in [data].', name
                )


def _batch_days(source: Source, days: list[date]) -> Iterator[list[date]]:
    """Group `days` into batches of about `_BATCH_VALUES` values."""
    daily_value_counts: Counter[date] = Counter()
    for statistics in source.file_statistics.values():
        daily_value_counts.update(
            {
                day: rows * len(statistics.value_counts)
                for day, rows in zip(statistics.days, statistics.row_counts, strict=True)
            }
        )
    batch: list[date] = []
    value_count = 0
    for day in days:
        batch.append(day)
        value_count += daily_value_counts[day]
        if value_count >= _BATCH_VALUES or day == days[-1]:
            yield batch
            batch, value_count = [], 0
