"""Detection of the duplicates that random oversampling leaves, as opposed to bursts of equal real events.

The statistic is the fraction of a class's distinct rows that repeat, so a default row or a burst counts once.

Random oversampling draws every row with the same probability, so a row's number of copies is Poisson distributed: where
some rows have four copies, almost none has zero. Bursts, such as the orders of a fraud ring, are large groups among
rows that mostly occur once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation
from scipy.special import gammaincinv

from foldproof.data.arrays import Labels, Mask
from foldproof.guards.columns import is_clock
from foldproof.guards.statistics import FlaggedCount, get_tolerated_rate
from foldproof.schemas.guard_parameters import BurstParams, DuplicateParams
from foldproof.schemas.protocol import GuardParams

Fingerprints = NDArray[np.uint64]
# Returns the fingerprints, over the given fields, of the rows that are known not to be oversampled.
Reference = Callable[[Sequence[str]], Fingerprints]


def find_burst_repeats(
    fingerprints: Fingerprints, content_fingerprints: Fingerprints, times: pl.Series, parameters: BurstParams
) -> Mask:
    """Mark each burst's rows after its first, unless random oversampling explains the sizes of the bursts.

    A burst is two or more equal rows, each at most `max_gap_seconds` after the previous one. Equal rows that are
    further apart can lie on both sides of a split, and always remain evidence of oversampling.

    Rows are equal by `content_fingerprints`, which ignore ids and times, so that a ring stays one burst across
    timestamps. Where those are too coarse to identify a burst, rows are equal by `fingerprints`.
    """
    groups = _group_rows(content_fingerprints, times, parameters)
    if groups["fingerprint"].n_unique() < parameters.min_distinct_fraction * groups.height:
        groups = _group_rows(fingerprints, times, parameters)
    sizes, has_distinct_times = groups["indices"].list.len().to_numpy(), groups["has_distinct_times"].to_numpy()
    is_repeat = np.zeros(len(fingerprints), np.bool_)
    if _has_excess_singletons(sizes, has_distinct_times, parameters):
        is_real = sizes > 1
        if not _has_excess_triples(sizes, parameters):
            is_real &= (sizes > 2) | has_distinct_times
        is_repeat[groups["indices"].filter(is_real).list.slice(1).explode().to_numpy()] = True
    return is_repeat


def _group_rows(fingerprints: Fingerprints, times: pl.Series, parameters: BurstParams) -> pl.DataFrame:
    """Group the rows into bursts and single rows, in time order. Each group has its rows' `indices`."""
    rows = pl.DataFrame({"fingerprint": fingerprints, "time": times}).with_row_index("indices")
    is_close = (pl.col("time").diff() <= pl.duration(seconds=parameters.max_gap_seconds)).fill_null(False)
    return (
        rows.sort("fingerprint", "time", "indices")
        .group_by(group=(pl.col("fingerprint").is_first_distinct() | ~is_close).cum_sum())
        .agg("indices", pl.col("fingerprint", "time").first(), has_distinct_times=pl.col("time").n_unique() > 1)
        # The row index breaks ties, since a fingerprint's value differs between releases of polars.
        .sort("time", pl.col("indices").list.first())
    )


def _has_excess_triples(sizes: NDArray[np.uint32], parameters: BurstParams) -> bool:
    """Test whether there are too many groups of 3 for the groups of 2 to be light oversampling beside real rings."""
    singleton_count, pair_count, triple_count = (int((sizes == size).sum()) for size in (1, 2, 3))
    # Under Poisson(rate), pairs / singletons is the rate, and triples / pairs is half of it.
    expected_fraction = pair_count / (pair_count + 2 * singleton_count)
    return FlaggedCount(triple_count, pair_count + triple_count).is_significant(expected_fraction, parameters.alpha)


def _has_excess_singletons(sizes: NDArray[np.uint32], has_distinct_times: Mask, parameters: BurstParams) -> bool:
    """Test whether more groups have size 1 than random oversampling would leave. `sizes` is in time order."""
    is_burst = sizes > 1
    burst_count, surplus_count = int(is_burst.sum()), int((sizes[is_burst] - 2).sum())
    if not surplus_count:
        return False
    # A row's copies after its first are at most Poisson(rate) too, which gives a lower confidence bound on the rate.
    min_rate = gammaincinv(surplus_count, parameters.alpha) / burst_count
    expected_fraction = max(math.exp(-min_rate), parameters.min_singleton_fraction)
    compared = sizes
    if 2 * has_distinct_times.sum() <= burst_count:
        # Copies keep their time, and only one period may have been oversampled: compare with the bursts' neighbors.
        neighborhood = np.ones(2 * parameters.neighbor_count + 1, np.bool_)
        neighborhood[parameters.neighbor_count] = False
        compared = sizes[binary_dilation(is_burst, neighborhood)]
    return FlaggedCount(int((compared == 1).sum()), len(compared)).is_significant(expected_fraction, parameters.alpha)


@dataclass(frozen=True, eq=False)
class Duplicates:
    """The duplicated rows of one class, compared in `fields`."""

    fields: Sequence[str]
    fingerprints: Fingerprints  # of the rows of every class
    informative: Mask  # the class's rows, except those that the reference has too, whose values are merely common
    baseline_rate: float  # the fraction of distinct rows that may repeat in real data
    in_bursts: Mask  # rows that repeat the first row of a burst of real events, and are not `informative`

    def count(self, mask: Mask) -> FlaggedCount:
        """Count the distinct rows in `mask`, and those of them that have a duplicate anywhere."""
        repeated, distinct = (np.unique(self.fingerprints[mask & rows]) for rows in (self.duplicated, self.informative))
        return FlaggedCount(len(repeated), len(distinct))

    def is_significant(self, mask: Mask, alpha: float) -> bool:
        """Test at the level `alpha` whether the rows in `mask` repeat more often than `baseline_rate`."""
        return self.count(mask).is_significant(self.baseline_rate, alpha)

    @cached_property
    def duplicated(self) -> Mask:
        """The mask of the rows that have a duplicate."""
        return self._build_mask(pl.Series.is_duplicated)

    @cached_property
    def copies(self) -> Mask:
        """The mask of the duplicated rows without the first of each group."""
        return self.duplicated & ~self._build_mask(pl.Series.is_first_distinct)

    def _build_mask(self, predicate: Callable[[pl.Series], pl.Series]) -> Mask:
        mask = np.zeros_like(self.informative)
        mask[self.informative] = predicate(pl.Series(self.fingerprints[self.informative])).to_numpy()
        return mask


def find_duplicates(
    rows: pl.DataFrame,
    y: Labels,
    real_rows: pl.DataFrame,
    reference: Reference,
    params: GuardParams,
    time_fields: Sequence[str] = (),
) -> Iterator[Duplicates]:
    """Yield the duplicates of each class above 0, with and without ids and times, since a copy may get new ones.

    A run, `init`, `check` and `verify` all call this. `real_rows` is a sample of the class that was not oversampled, in
    which ids and timestamps are recognized. The event time, if there is one, is the column "time" of both frames, and
    `time_fields` are further columns that are known to hold times.
    """
    if params.pre_split_oversampling is None:
        return
    parameters = params.oversampling_search.duplicates
    event_times = rows.get_column("time", default=None)
    ids, times = _find_ids_and_times(real_rows, time_fields, parameters)
    content_fields = [field for field in rows.columns if field not in (*ids, *times)]
    for ignored in dict.fromkeys(map(frozenset, [[], ids, times, [*ids, *times]])):
        if not (fields := [field for field in rows.columns if field not in ignored]):
            continue
        fingerprints = hash_rows(rows[fields])
        classes = [y == label for label in np.unique(y[y > 0])]
        if not (repeating := [members for members in classes if _compute_duplicate_fraction(fingerprints[members])]):
            continue
        real_fingerprints = reference(fields)
        is_common, reference_rate = (
            _is_in(fingerprints, real_fingerprints),
            _compute_duplicate_fraction(real_fingerprints),
        )
        for members in repeating:
            # If the positives take only a few values in each column, they repeat even with the columns shuffled.
            shuffled = _shuffle_columns(rows[fields].filter(members), parameters.shuffle_seed)
            baseline_rate = max(reference_rate, _compute_duplicate_fraction(hash_rows(shuffled)))
            tolerated_rate = get_tolerated_rate(
                baseline_rate,
                params.pre_split_oversampling.null_duplicate_rate,
                params.oversampling_search.baseline_factor,
            )
            informative, in_bursts = members & ~is_common, np.zeros_like(members)
            if parameters.bursts and event_times is not None:
                content = hash_rows(rows[content_fields or fields].filter(informative))
                in_bursts[informative] = find_burst_repeats(
                    fingerprints[informative], content, event_times.filter(informative), parameters.bursts
                )
            yield Duplicates(fields, fingerprints, informative & ~in_bursts, tolerated_rate, in_bursts)


def _find_ids_and_times(
    real_rows: pl.DataFrame, time_fields: Sequence[str], parameters: DuplicateParams
) -> tuple[list[str], list[str]]:
    """Find the columns of `real_rows` in which a copy may get a new value: the ids, and the times."""
    others = [column for column in real_rows if column.name != "time" and column.name not in time_fields]
    ids = [column.name for column in others if could_be_ids(column, parameters)]
    order = real_rows.get_column("time", default=pl.int_range(real_rows.height, eager=True))
    clocks = [column.name for column in others if is_clock(column, order, parameters.clock)]
    return ids, ["time", *time_fields, *clocks]


def hash_rows(rows: pl.DataFrame) -> Fingerprints:
    """Return a 64-bit fingerprint of each of `rows`."""
    return rows.hash_rows().to_numpy()


def could_be_ids(series: pl.Series, parameters: DuplicateParams) -> bool:
    """Return whether `series`, a column of real rows, holds text or integers that almost never repeat."""
    values = series.drop_nulls()
    if values.dtype.is_float() and (values % 1 != 0).any():
        return False
    return values.n_unique() >= max(parameters.min_id_values, parameters.min_id_distinct_fraction * len(values))


def _compute_duplicate_fraction(fingerprints: Fingerprints) -> float:
    """Return the fraction of the distinct `fingerprints` that occur more than once."""
    counts = pl.Series(fingerprints).unique_counts().to_numpy()
    return float((counts > 1).mean()) if len(counts) else 0.0


def _is_in(fingerprints: Fingerprints, others: Fingerprints) -> Mask:
    return pl.Series(fingerprints).is_in(pl.Series(others).implode()).to_numpy()


def _shuffle_columns(rows: pl.DataFrame, seed: int) -> pl.DataFrame:
    rng = np.random.RandomState(seed)
    return pl.DataFrame([column.gather(rng.permutation(rows.height)) for column in rows])
