"""Exact statistics for each day and feature, by which a day is compared with the previous days."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import Floats
from foldproof.data.cache import PartitionCache, iter_day_blocks
from foldproof.schemas.partitions import Column, DailyRows

MAX_PROFILED_CATEGORIES = 1_000  # of a day; the rarer ones are counted, but not named
POSITIVE, NEGATIVE = 0, 1
ENTITY = "entity"  # the field of the entity column
_KEY_SAMPLE_SIZE = 1_000
_SORT_BATCH_VALUES = 2_000_000

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class CategoryCounts:
    """How often each category of one column occurs on one day."""

    codes: Integers  # from the column's `DailyProfiles.category_codes`
    counts: Integers


@dataclass(frozen=True)
class KeyOverlap:
    """For each day, the size of a uniform sample of its distinct keys, and how many of them a previous day had."""

    sample_sizes: Integers
    seen_counts: Integers


class KeySampler:
    """A sampler of the keys with the smallest hashes, which are the same on every day, to bound memory use."""

    def __init__(self, day_count: int) -> None:
        self.overlap = KeyOverlap(np.zeros(day_count, np.int64), np.zeros(day_count, np.int64))
        self._seen_hashes: set[int] = set()
        self._max_hash = 2**64  # `_seen_hashes` is complete up to this value

    def add_day(self, day_index: int, smallest_hashes: list[int]) -> None:
        """Record how many of `smallest_hashes`, the keys of the day `day_index`, occurred on a previous day."""
        sample = [value for value in smallest_hashes if value <= self._max_hash]
        # The first day with keys has nothing to overlap with.
        if self._seen_hashes:
            self.overlap.sample_sizes[day_index] = len(sample)
            self.overlap.seen_counts[day_index] = len(self._seen_hashes.intersection(sample))
        self._seen_hashes.update(sample)
        if len(sample) == _KEY_SAMPLE_SIZE:
            self._max_hash = max(sample)


@dataclass(frozen=True)
class DailyProfiles:
    """Statistics in arrays of the shape (days, features). The `signed_` arrays have a leading axis for the sign."""

    days: Sequence[date]
    columns: Sequence[Column]
    rows: Integers
    non_null: Integers
    distinct: Integers
    differing: Integers  # the number of values that differ from the median, or from the most frequent category
    signed_count: Integers
    signed_distinct: Integers
    signed_median: Floats  # the median of the absolute values, or NaN
    # Both by the index of a category column:
    category_codes: dict[int, dict[str, int]]
    category_counts: dict[int, dict[int, CategoryCounts]]  # then by the index of a day that has values
    key_overlaps: dict[int, KeyOverlap]  # by the index of a key column


def compute_profiles(
    days: Sequence[DailyRows],
    columns: Sequence[Column],
    partition_cache: PartitionCache,
    key_fields: Collection[str] = (),
) -> DailyProfiles:
    """Compute the profiles of `columns` on `days`, each of which must have rows."""
    profiler = Profiler([day.day for day in days], [day.row_count for day in days], columns, key_fields)
    for block in iter_day_blocks(days):
        profiler.add_block(partition_cache.read_rows(block), len(block))
    return profiler.profiles


class Profiler:
    """An accumulator of profiles, which takes the rows of `days` in order, a few complete days at a time."""

    def __init__(
        self, days: Sequence[date], rows: Sequence[int], columns: Sequence[Column], key_fields: Collection[str] = ()
    ) -> None:
        shape = len(days), len(columns)
        # The entity's values are not counted, since that would put them into the learned suite.
        categories = [
            index for index, column in enumerate(columns) if column.kind == "category" and column.field != ENTITY
        ]
        self._key_samplers = {
            index: KeySampler(len(days)) for index, column in enumerate(columns) if column.field in key_fields
        }
        self.profiles = DailyProfiles(
            days,
            columns,
            rows=np.array(rows, np.int64),
            non_null=np.zeros(shape, np.int64),
            distinct=np.zeros(shape, np.int64),
            differing=np.zeros(shape, np.int64),
            signed_count=np.zeros((2, *shape), np.int64),
            signed_distinct=np.zeros((2, *shape), np.int64),
            signed_median=np.full((2, *shape), np.nan),
            category_codes={index: {} for index in categories},
            category_counts={index: {} for index in categories},
            key_overlaps={index: sampler.overlap for index, sampler in self._key_samplers.items()},
        )
        self._next_day = 0

    def add_block(self, block: pl.DataFrame, day_count: int) -> None:
        """Profile the next `day_count` days, whose rows are `block`. A field that `block` lacks counts as missing."""
        profiles, present = self.profiles, set(block.columns)
        days = np.arange(self._next_day, self._next_day + day_count)
        self._next_day += day_count
        numbers = []
        for index, column in enumerate(profiles.columns):
            if column.field in present and column.kind == "number":
                numbers.append(index)
            elif column.field in present:
                if index in profiles.category_counts:
                    self._add_categories(block[column.field], days, index)
                if index in self._key_samplers:
                    self._add_keys(block[column.field], days, index)
        width = max(1, _SORT_BATCH_VALUES // block.height)
        for first in range(0, len(numbers), width):
            self._add_numbers(block, days, numbers[first : first + width])

    def _add_numbers(self, block: pl.DataFrame, days: Integers, columns: list[int]) -> None:
        profiles = self.profiles
        matrix = block.select(profiles.columns[index].field for index in columns).to_numpy(order="fortran").T
        sizes = profiles.rows[days]
        starts = np.cumsum(sizes) - sizes
        # Days of one size are sorted in one call, which keeps thousands of tiny days cheap.
        for size in np.unique(sizes):
            has_size = sizes == size
            values = matrix.take(starts[has_size, None] + np.arange(size), axis=1)
            values.sort()
            self._add_sorted(values.swapaxes(0, 1), days[has_size], columns)

    def _add_sorted(self, values: Floats, days: Integers, columns: list[int]) -> None:
        """Profile `values`, which has the shape (days, columns, rows) and is sorted along its last axis, NaN last."""
        profiles, indices = self.profiles, np.ix_(days, np.array(columns))
        present, positive, negative = ~np.isnan(values), values > 0, values < 0
        is_first_occurrence = present.copy()
        is_first_occurrence[..., 1:] &= values[..., 1:] != values[..., :-1]
        non_null = present.sum(-1)
        profiles.non_null[indices] = non_null
        profiles.distinct[indices] = is_first_occurrence.sum(-1)
        profiles.differing[indices] = non_null - (values == _take_ranks(values, non_null // 2)[..., None]).sum(-1)
        for sign, has_sign in ((POSITIVE, positive), (NEGATIVE, negative)):
            count = has_sign.sum(-1)
            start = non_null - count if sign == POSITIVE else 0
            median = (_take_ranks(values, start + (count - 1) // 2) + _take_ranks(values, start + count // 2)) / 2
            profiles.signed_count[sign][indices] = count
            profiles.signed_distinct[sign][indices] = (is_first_occurrence & has_sign).sum(-1)
            profiles.signed_median[sign][indices] = np.where(count > 0, np.abs(median), np.nan)

    def _add_categories(self, series: pl.Series, days: Integers, column: int) -> None:
        profiles = self.profiles
        rows = pl.DataFrame({"day": np.repeat(days, profiles.rows[days]), "category": series}).drop_nulls()
        counted = rows.group_by("day", "category").len().sort("day", "len", "category", descending=[False, True, False])
        by_day = counted.group_by("day", maintain_order=True).agg(
            filled=pl.col("len").sum(),
            distinct=pl.len(),
            categories=pl.col("category").head(MAX_PROFILED_CATEGORIES),
            counts=pl.col("len").head(MAX_PROFILED_CATEGORIES),
        )
        category_codes = profiles.category_codes[column]
        for day, non_null, distinct, categories, counts in by_day.iter_rows():
            profiles.non_null[day, column] = non_null
            profiles.distinct[day, column] = distinct
            profiles.differing[day, column] = non_null - counts[0]
            codes = [category_codes.setdefault(category, len(category_codes)) for category in categories]
            profiles.category_counts[column][day] = CategoryCounts(np.array(codes), np.array(counts))

    def _add_keys(self, keys: pl.Series, days: Integers, column: int) -> None:
        profiles = self.profiles
        rows = pl.DataFrame({"day": np.repeat(days, profiles.rows[days]), "key": keys}).drop_nulls()
        counts = rows.group_by("day", hash=pl.col("key").hash()).len()
        by_day = counts.group_by("day").agg(
            filled=pl.col("len").sum(),
            distinct=pl.len(),
            max_count=pl.col("len").max(),
            hashes=pl.col("hash").bottom_k(_KEY_SAMPLE_SIZE),
        )
        for day, non_null, distinct, max_count, hashes in by_day.sort("day").iter_rows():
            profiles.non_null[day, column] = non_null
            profiles.distinct[day, column] = distinct
            profiles.differing[day, column] = non_null - max_count
            self._key_samplers[column].add_day(day, hashes)


def _take_ranks(values: Floats, ranks: Integers) -> Floats:
    clipped = ranks.clip(0, values.shape[-1] - 1)
    return np.take_along_axis(values, clipped[..., None], axis=-1)[..., 0]
