"""Row identity: canonical digests, duplicate rows, recurring ids and matching between copies of a day."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import ROW_DAY_NUMBER
from foldproof.data.cache import PartitionCache, iter_day_blocks
from foldproof.data.weights import WEIGHT
from foldproof.exceptions import Refusal, create_refusal, format_count
from foldproof.schemas.base import compute_key
from foldproof.schemas.partitions import DailyPartition
from foldproof.sources.source import Source
from foldproof.sources.tables import FILE_ROW, USER_PREFIX
from foldproof.sources.times import TIME_DETAILS, TIME_DTYPE

_MIN_OVERLAP_ROWS = 10


class CanonicalDigest(NamedTuple):
    """The digest of a range of rows, which does not depend on how they are stored."""

    digest: str
    non_null_columns: list[str]  # the columns that have a value in these rows


def compute_canonical_digests(frame: pl.DataFrame, ends: Sequence[int]) -> list[CanonicalDigest]:
    """Return the digest of each consecutive range of rows of `frame`, given the exclusive `ends`.

    `TIME_DETAILS` are omitted, so that the digests equal those of format 2.
    """
    hashes = [hashlib.sha256() for _ in ends]
    filled: list[list[str]] = [[] for _ in ends]
    for name in sorted(set(frame.columns) - {"source", *TIME_DETAILS}):
        column = frame[name]
        non_null_counts = np.concatenate([[0], column.is_not_null().to_numpy().cumsum()])
        fixed, text, offsets = _to_canonical_bytes(column)
        for hasher, names, start, end in zip(hashes, filled, [0, *ends], ends, strict=False):
            if non_null_counts[end] > non_null_counts[start]:
                names.append(name)
                hasher.update(f"{name}\0{fixed.dtype.kind}{end - start}\0".encode())
                hasher.update(fixed[start:end].data)
                if offsets is not None:
                    hasher.update(text[offsets[start] : offsets[end]])
    return [CanonicalDigest(hasher.hexdigest(), names) for hasher, names in zip(hashes, filled, strict=True)]


def _to_canonical_bytes(column: pl.Series) -> tuple[NDArray[np.generic], bytes, NDArray[np.int64] | None]:
    """Return the fixed-width values of `column` and, for text, its UTF-8 bytes and each value's offset."""
    if column.dtype == pl.String:
        lengths = column.str.len_bytes().fill_null(0).to_numpy().astype("<u4")
        offsets = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        return lengths, column.str.join("").item().encode(), offsets
    if column.dtype == TIME_DTYPE:
        return column.to_physical().fill_null(-(2**63)).to_numpy().astype("<i8", copy=False), b"", None
    return column.fill_null(float("nan")).to_numpy().astype("<f8", copy=False), b"", None


def find_recurring_ids(days: Sequence[DailyPartition], partition_cache: PartitionCache) -> pl.DataFrame:
    """Return `id`, `row`, `source` and the partition's `values` for each row whose id occurs on several days.

    `days` may contain two partitions of one date.
    """

    def read_ids(block: Sequence[DailyPartition]) -> pl.DataFrame:
        return partition_cache.read_rows(block).select("id", "row", "source", hash=pl.col("id").hash())

    def read_id_hashes(block: Sequence[DailyPartition]) -> pl.DataFrame:
        return read_ids(block).drop_nulls("id").select("hash", day=ROW_DAY_NUMBER.cast(pl.Int32))

    empty = pl.DataFrame(schema={"id": pl.String, "row": pl.Int64, "source": pl.UInt32, "values": pl.String})
    no_hashes = pl.DataFrame(schema={"hash": pl.UInt64, "day": pl.Int32})
    hashes = pl.concat([no_hashes, *map(read_id_hashes, iter_day_blocks(days))])
    if len({day.day for day in days}) < len(days):
        hashes = hashes.unique()
    ordered = np.sort(hashes["hash"].to_numpy())
    candidates = ordered[1:][ordered[1:] == ordered[:-1]]
    if not candidates.size:
        return empty
    is_candidate = pl.col("hash").is_in(pl.Series(candidates).implode())
    rows = [read_ids([day]).filter(is_candidate).drop("hash").with_columns(values=pl.lit(day.values)) for day in days]
    return pl.concat([empty, *rows]).filter(pl.col("row").n_unique().over("id") > 1)


@dataclass(frozen=True, eq=False)
class RowMatch:
    """The correspondence of the rows of two copies of a daily partition."""

    positions: pl.Series  # in the previous copy; null for a row that has no match
    ambiguous_count: int  # rows that may have a match, but are indistinguishable from others


def match_rows(previous: pl.DataFrame, current: pl.DataFrame) -> RowMatch:
    """Locate each row of `current` in `previous`.

    Rows are matched by id or, without ids, by time and the fewest further columns that make them unique.
    """
    if _have_ids(previous, current):
        return RowMatch(_find_positions(previous, current, ["id"]), 0)
    key = ["time"]
    for column in _find_unchanged_columns(previous, current):
        if not current.select(key).is_duplicated().any():
            break
        key.append(column)
    return RowMatch(_find_positions(previous, current, key), int(current.select(key).is_duplicated().sum()))


def _find_unchanged_columns(previous: pl.DataFrame, current: pl.DataFrame) -> list[str]:
    """Return the columns that have the same values in both copies, by descending cardinality."""
    shared = [
        name
        for name in current.columns
        if name in previous.columns and (name == "entity" or name.startswith(USER_PREFIX))
    ]
    unchanged = [name for name in shared if previous[name].sort().equals(current[name].sort())]
    return sorted(unchanged, key=lambda name: -current[name].n_unique())


def _find_positions(previous: pl.DataFrame, current: pl.DataFrame, key: list[str]) -> pl.Series:
    """Return the index in `previous` of each row of `current`, or null if its `key` is absent or not unique."""
    unique_rows = previous.select(key).with_row_index("position").unique(key, keep="none")
    found = current.select(key).join(unique_rows, on=key, how="left", nulls_equal=True, maintain_order="left")[
        "position"
    ]
    return found.set(current.select(key).is_duplicated(), None)


def mark_added_rows(previous: pl.DataFrame, current: pl.DataFrame) -> pl.Series:
    """Mark the rows of `current` that `previous`, an earlier copy of the same day, does not have.

    Without ids, a row with new values counts only if its time gained as many rows as have new values.
    Otherwise it is indistinguishable from a revised row.
    """
    if _have_ids(previous, current):
        return _find_positions(previous, current, ["id"]).is_null()
    shared = [name for name in current.columns if name == "entity" or name.startswith(USER_PREFIX)]
    content = ["time", *(name for name in shared if previous.schema.get(name) == current.schema[name])]

    def count_previous_rows(key: list[str]) -> pl.Series:
        counts = previous.group_by(key).len()
        return current.join(counts, on=key, how="left", nulls_equal=True, maintain_order="left")["len"].fill_null(0)

    rows = current.select(
        "time",
        is_new=pl.int_range(pl.len()).over(content) >= count_previous_rows(content),
        previous_count=count_previous_rows(["time"]),
    )
    is_explained = (pl.len() - pl.col("is_new").sum()).over("time") == pl.col("previous_count")
    return rows.select(pl.col("is_new") & is_explained).to_series()


def _have_ids(*copies: pl.DataFrame) -> bool:
    return all(copy["id"].null_count() < copy.height for copy in copies)  # a tombstone has none


def drop_duplicates(source: Source, rows: pl.DataFrame, content: list[str]) -> pl.DataFrame:
    """Drop the duplicates among `rows`, which are rows that are equal in all `content` columns."""
    if source.data.id:
        return _deduplicate_by_id(source, rows, content)
    rows = _drop_duplicate_files(source, rows, content)
    _require_no_overlap(source, rows, content)
    return rows


def require_one_day_per_id(source: Source, days: Sequence[DailyPartition], recurring: pl.DataFrame) -> None:
    """Refuse the run unless `recurring`, the result of `find_recurring_ids` with a `day` column, is empty."""
    if recurring.height:
        sources = {day.day: day.sources for day in days}
        pair = recurring.filter(id=recurring["id"][0]).head(2)
        locations = [
            f"{source.get_file_name(sources[day][position])}, on {day}"
            for day, position in pair["day", "source"].rows()
        ]
        raise _create_conflicting_id_error(source, recurring["id"].n_unique(), locations)


def _deduplicate_by_id(source: Source, rows: pl.DataFrame, content: list[str]) -> pl.DataFrame:
    """Keep one row for each id, or refuse the run if the rows of an id differ in `content`."""
    if rows["id"].n_unique() == rows.height:
        return rows
    if details := [name for name in TIME_DETAILS if name in rows.columns]:
        # A row was available from its first arrival on, whichever of its copies is kept.
        rows = rows.sort(details, maintain_order=True).with_columns(pl.col(details).first().over("id"))
    # A row that is sent again with its label replaces its unlabeled copy.
    same_row = [name for name in content if name not in ("label", "label_time", WEIGHT)]
    is_unlabeled = pl.col("label").is_null()
    rows = rows.filter(~is_unlabeled | is_unlabeled.all().over(same_row)).unique(
        content, keep="first", maintain_order=True
    )
    conflicting = rows.filter(pl.col("id").is_duplicated())
    if conflicting.is_empty():
        return rows
    locations = _locate_first_two_rows(source, conflicting.filter(pl.col("id") == conflicting["id"][0]))
    raise _create_conflicting_id_error(source, conflicting["id"].n_unique(), locations)


def _drop_duplicate_files(source: Source, rows: pl.DataFrame, content: list[str]) -> pl.DataFrame:
    """Drop each file that repeats another file's rows exactly, although its bytes differ."""
    by_shape: dict[str, list[str]] = {}
    for identity in rows["file"].unique().sort():
        statistics = source.file_statistics[identity]
        by_shape.setdefault(compute_key(statistics.days, statistics.row_counts), []).append(identity)
    candidates = [identity for group in by_shape.values() if len(group) > 1 for identity in group]
    seen, copies = set(), []
    for identity in candidates:
        statistics = source.file_statistics[identity]
        file_rows = rows.filter(pl.col("file") == identity).select(content).sort(content)
        [canonical] = compute_canonical_digests(file_rows, [file_rows.height])
        content_key = compute_key(statistics.days, statistics.row_counts, canonical.digest)
        if content_key in seen:
            copies.append(identity)
        seen.add(content_key)
    return rows.filter(~pl.col("file").is_in(copies)) if copies else rows


def _require_no_overlap(source: Source, rows: pl.DataFrame, content: list[str]) -> None:
    """Refuse the run if files without ids share more rows than chance explains.

    Rows that are equal by chance are about as frequent within a file as between two files.
    """
    split_days = [day for day in rows["day"].unique() if len(source.days[day]) > 1]
    if not split_days:
        return
    rows = rows.filter(pl.col("day").is_in(split_days))
    in_each_file = rows.unique([*content, "file"], maintain_order=True)
    within, between = rows.height - in_each_file.height, in_each_file.height - in_each_file.n_unique(content)
    max_file_count = max(len(source.days[day]) for day in split_days)
    if between < max(_MIN_OVERLAP_ROWS, 3 * max_file_count * (within + 1)):
        return
    shared = in_each_file.filter(pl.len().over(content) > 1).sort([*content, "file"])
    first, second = _locate_first_two_rows(source, shared)
    raise create_refusal(
        "source",
        f"Files overlap: {between:,} rows would count twice, like the one in {first} and in {second}. Remove them "
        "from one of the files, or name a column that is unique for each row as `id` in [data].",
    )


def _locate_first_two_rows(source: Source, rows: pl.DataFrame) -> list[str]:
    return [
        f"{source.get_file_name(file)}, {source.read_table(file).locate_row(row_index)}"
        for file, row_index in rows.head(2)["file", FILE_ROW].rows()
    ]


def _create_conflicting_id_error(source: Source, count: int, locations: list[str]) -> Refusal:
    column = source.data.id or ""
    more = f" {format_count(count - 1, 'more id is', 'more ids are')} like that." if count > 1 else ""
    return create_refusal(
        "id",
        f"One {column} has two different rows: in {locations[0]}, and in {locations[1]}.{more} "
        "Remove the outdated row or file; if the column is not unique per row, use it as `entity`, not `id`.",
        column,
    )
