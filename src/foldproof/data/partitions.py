"""Training and holdout partitions: the rows of a window.

Both kinds are built from archived daily partitions alone, and neither can be built from the other.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, final

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.data.arrays import (
    ROW_DAY_NUMBER,
    Floats,
    Labels,
    Mask,
    RowKeys,
    create_empty_row_keys,
    get_row_day,
    get_row_day_numbers,
    get_row_position,
    list_row_keys,
    make_row_keys,
    to_day_number,
)
from foldproof.data.cache import INDEX_SCHEMA, PartitionCache, iter_day_blocks
from foldproof.data.censoring import DecidedRows, Representation, compute_representation
from foldproof.data.labels import UNKNOWN, DailyLabels
from foldproof.data.normalization import nullify_missing_keys
from foldproof.data.weights import Weights, concat_weights, select_weights, sum_class_weights
from foldproof.schemas.base import SplitWindows, Window, compute_key, compute_sha256
from foldproof.schemas.fits import ClassCounts, ImputationRecord, SplitRecord
from foldproof.schemas.guard_parameters import SamplingParams
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.storage.base import LocalStore
from foldproof.storage.objects import ObjectStore

_DEFAULT_PARAMETERS = SamplingParams()
_EPOCH = date(1970, 1, 1)  # so that a row's key equals its position
_NULL_DIGEST = "0" * 64


class _DailyTargets(NamedTuple):
    y: Labels  # as of the label cutoff; for a row that had no label then and was not blocked, the latest label
    kept: Mask
    weights: Weights  # of all rows of the day
    censored: Mask
    control: Mask


@dataclass(frozen=True, eq=False)
class Partition:
    """The rows of `window` that had a label at `label_cutoff`, except the `skipped` ones."""

    partition_cache: PartitionCache
    days: Sequence[DailyPartition]
    window: Window
    label_cutoff: date
    classes: Classes
    skipped: RowKeys = field(default_factory=create_empty_row_keys)  # see `ClassCounts.known`

    def iter_blocks(self) -> Iterator[pl.DataFrame]:
        """Yield the rows in order, a few days at a time: index, values, history features and the class `y`."""
        for days in iter_day_blocks(self.days):
            if (block := self._add_targets(days, self.partition_cache.read_rows_with_history(days))).height:
                yield block

    def prefetch(self) -> None:
        """Prefetch the stored objects of all days of the partition."""
        self.partition_cache.objects.prefetch(ref for day in self.days for ref in day.list_refs())

    def iter_availability_days(self, delay: int) -> Iterator[NDArray[np.int32]]:
        """Yield, for each day, the day numbers on which its rows' labels became known."""
        for day in self.days:
            yield (
                self.partition_cache.read_labels(day)
                .get_snapshot(self.label_cutoff)
                .get_availability_days(delay)[self._by_day[day.day].kept]
            )

    @property
    def rows(self) -> RowKeys:
        """The row keys, in order."""
        return list_row_keys(self.days)[self._get_kept_mask(self.days)]

    @cached_property
    def censored_rows(self) -> RowKeys:
        """The keys of the blocked rows without a label, in order. They are not among `rows`."""
        by_day = [make_row_keys(day, np.flatnonzero(rows.censored)) for day, rows in self._by_day.items()]
        return np.concatenate([create_empty_row_keys(), *by_day])

    def iter_selected_blocks(self, rows: RowKeys) -> Iterator[pl.DataFrame]:
        """Yield the index, values and history features of `rows`, labeled or not, in order."""
        day_numbers, is_selected = (
            set(get_row_day_numbers(rows).tolist()),
            pl.col("row").is_in(pl.Series(rows).implode()),
        )
        for days in iter_day_blocks(day for day in self.days if to_day_number(day.day) in day_numbers):
            yield self.partition_cache.read_rows_with_history(days).filter(is_selected)

    def read_source_weights(self, rows: RowKeys) -> Floats:
        """Return the [data] `weight` of each of `rows`, or 1 where there is none."""
        weights = concat_weights([(self.partition_cache.read_weights(day), day.row_count) for day in self.days])
        return np.ones(len(rows)) if weights is None else weights[np.searchsorted(list_row_keys(self.days), rows)]

    @cached_property
    def positives(self) -> RowKeys:
        """The row keys of all minority classes, in order."""
        by_day = [make_row_keys(day, np.flatnonzero((rows.y > 0) & rows.kept)) for day, rows in self._by_day.items()]
        return np.concatenate([create_empty_row_keys(), *by_day])

    @cached_property
    def y(self) -> Labels:
        """The class of each row."""
        return self._get_classes(self.days)[self._get_kept_mask(self.days)]

    @cached_property
    def weights(self) -> Weights:
        """The weight of each row, or None if each has weight 1. Every fit and every metric takes its weights here."""
        return self._compute_weights()

    def _compute_weights(self) -> Weights:
        by_day = [self._by_day[day.day] for day in self.days]
        weights = concat_weights([(targets.weights, len(targets.y)) for targets in by_day])
        return select_weights(weights, self._get_kept_mask(self.days))

    @cached_property
    def counts(self) -> ClassCounts:
        """The row counts by class: included, excluded for a late label, and excluded for a known entity."""
        y, kept = self._get_classes(self.days), self._get_kept_mask(self.days)
        is_minority, class_count = y > 0, len(self.classes.names)

        def count_by_class(mask: Mask) -> list[int]:
            negatives = int(np.count_nonzero(mask & (y == 0)))
            return [negatives, *np.bincount(y[is_minority & mask], minlength=class_count)[1:].tolist()]

        known = np.isin(list_row_keys(self.days), self.skipped) if len(self.skipped) else np.zeros_like(kept)
        return ClassCounts(
            rows=count_by_class(kept),
            late_label_counts=count_by_class(~kept & ~known),
            known_entity_counts=count_by_class(known),
            weights=None if self.weights is None else sum_class_weights(self.y, self.weights, class_count),
            censored=len(self.censored_rows),
            control=sum(int(np.count_nonzero(rows.control & rows.kept)) for rows in self._by_day.values()),
        )

    @cached_property
    def digest(self) -> str:
        """The digest of the days, the included rows, their classes and weights. Later labels do not affect it."""
        kept = np.packbits(self._get_kept_mask(self.days))
        days = [(day.digest, day.history and day.history.key) for day in self.days]
        arrays: list[NDArray[np.generic]] = [kept, self.y] if self.weights is None else [kept, self.y, self.weights]
        arrays += [self.censored_rows] if len(self.censored_rows) else []
        return compute_key(days, *(compute_sha256(array.tobytes()) for array in arrays))

    @cached_property
    def _by_day(self) -> dict[date, _DailyTargets]:
        by_day = {}
        for day in self.days:
            labels = self.partition_cache.read_labels(day)
            snapshot = labels.get_snapshot(self.label_cutoff)
            y, known = snapshot.encode_classes(self.classes), snapshot.known
            if not known.all():
                y = np.where(known | snapshot.censored, y, labels.get_snapshot(None).encode_classes(self.classes))
            weights, control = self.partition_cache.read_weights(day), labels.get_decisions().control
            by_day[day.day] = _DailyTargets(y, known, weights, snapshot.censored, control)
        for row in self.skipped.tolist():
            targets, position = by_day[get_row_day(row)], get_row_position(row)
            targets.kept[position] = targets.censored[position] = False
        return by_day

    def _get_classes(self, days: Sequence[DailyPartition]) -> Labels:
        return np.concatenate([np.empty(0, np.int16), *(self._by_day[day.day].y for day in days)])

    def _get_kept_mask(self, days: Sequence[DailyPartition]) -> Mask:
        return np.concatenate([np.empty(0, np.bool_), *(self._by_day[day.day].kept for day in days)])

    def _add_targets(self, days: Sequence[DailyPartition], frame: pl.DataFrame) -> pl.DataFrame:
        frame, kept = frame.with_columns(y=self._get_classes(days)), self._get_kept_mask(days)
        return frame if kept.all() else frame.filter(kept)


@final
@dataclass(frozen=True, eq=False)
class TrainingPartition(Partition):
    """A partition that may be oversampled and trained on. No other kind can have imputed labels."""

    imputation: ImputationRecord | None = None

    def read_observed_blocks(self) -> tuple[Iterator[pl.DataFrame], int]:
        """Return the blocks of the labeled and the censored rows, and their row count.

        An encoder is fitted on these, since it must also describe the kind of row that gets blocked.
        """
        if not len(self.censored_rows):
            return self.iter_blocks(), len(self.y)
        rows = np.concatenate([self.rows, self.censored_rows])
        return self.iter_selected_blocks(rows), len(rows)


@final
class HoldoutPartition(Partition):
    """A partition that may only be scored."""

    @cached_property
    def representation(self) -> Representation:
        """The weights of the control rows, and the censored rows that they do not represent."""
        parts = []
        for day in (day for day in self.days if day.decisions):
            labels, targets, rows = self.partition_cache.read_labels(day), self._by_day[day.day], list_row_keys([day])
            y, is_included = np.where(targets.kept, targets.y, np.int16(UNKNOWN)), targets.kept | targets.censored
            parts.append(DecidedRows.select(rows, y, labels.get_decisions(), targets.weights, is_included))
        return compute_representation(DecidedRows.concat(parts))

    def _compute_weights(self) -> Weights:
        """Add to each control row's weight that of the censored rows that it represents."""
        weights = super()._compute_weights()
        return self.representation.apply(self.rows, weights) if len(self.representation.control_rows) else weights

    def iter_unrepresented_blocks(self) -> Iterator[pl.DataFrame]:
        """Yield the censored rows that no control row represents, like `iter_blocks` but without `y`."""
        return self.iter_selected_blocks(self.representation.unrepresented_rows)


@dataclass(frozen=True, eq=False)
class Fold:
    """The training and holdout partitions of one split."""

    split: SplitWindows
    train: TrainingPartition
    holdout: HoldoutPartition

    @classmethod
    def from_windows(
        cls,
        split: SplitWindows,
        days: Sequence[DailyPartition],
        partition_cache: PartitionCache,
        classes: Classes,
        skipped: RowKeys | None = None,
    ) -> "Fold":
        """Build the partitions of `split` from `days`, excluding the `skipped` rows from the holdout."""

        def select_days(window: Window) -> list[DailyPartition]:
            return [day for day in days if day.day in window]

        train = TrainingPartition(
            partition_cache, select_days(split.train), split.train, split.train_label_cutoff, classes
        )
        skipped = create_empty_row_keys() if skipped is None else skipped
        holdout = HoldoutPartition(
            partition_cache, select_days(split.holdout), split.holdout, split.label_cutoff, classes, skipped
        )
        return cls(split, train, holdout)

    @classmethod
    def from_record(
        cls, record: SplitRecord, days: Sequence[DailyPartition], partition_cache: PartitionCache, classes: Classes
    ) -> "Fold":
        """Rebuild from `days` the fold that `record` describes."""
        skipped = (
            partition_cache.objects.read_frame(record.known_entities)["row"].to_numpy()
            if record.known_entities
            else None
        )
        return cls.from_windows(record.split, days, partition_cache, classes, skipped).add_imputation(record.imputation)

    def add_imputation(self, imputation: ImputationRecord | None) -> "Fold":
        """Return the fold with `imputation` in its training partition."""
        return replace(self, train=replace(self.train, imputation=imputation)) if imputation else self

    @cached_property
    def record(self) -> SplitRecord:
        """The manifest's record of this fold. Reading it stores the skipped row keys as an object of the run."""
        skipped, objects = self.holdout.skipped, self.holdout.partition_cache.objects
        known = objects.add_frame(pl.DataFrame({"row": skipped})) if len(skipped) else None
        return SplitRecord(
            split=self.split,
            train=self.train.counts,
            holdout=self.holdout.counts,
            known_entities=known,
            imputation=self.train.imputation,
        )

    @property
    def name(self) -> str:
        """The name of the split."""
        return self.split.name


def sample_partition(
    partition: Partition, column_count: int, parameters: SamplingParams = _DEFAULT_PARAMETERS
) -> pl.DataFrame:
    """Draw a uniform sample of rows, marked by the column `fair`, plus up to as many positives, in time order."""
    size = int(np.clip(parameters.target_value_count // max(1, column_count), parameters.min_rows, parameters.max_rows))
    random_state = np.random.RandomState(parameters.seed)
    uniform_fraction, positive_fraction = size / max(1, len(partition.y)), size / max(1, partition.counts.positives)
    parts = [pl.DataFrame(schema={"y": pl.Int16, "fair": pl.Boolean})]
    for block in partition.iter_blocks():
        draws, positive = random_state.random_sample(block.height), block["y"].to_numpy() > 0
        kept = draws < np.where(positive, positive_fraction, uniform_fraction)
        parts.append(block.with_columns(fair=draws < uniform_fraction).filter(kept))
    return pl.concat(parts, how="diagonal", rechunk=True)


def create_in_memory_partition(values: pl.DataFrame, y: Labels) -> TrainingPartition:
    """Wrap `values` and the class codes `y` as a training partition, without any I/O.

    The columns of `values` are named by field, and `y` numbers the classes from 0.
    """
    partition_cache, row_count = PartitionCache(ObjectStore(LocalStore(Path())), max_bytes=sys.maxsize), values.height
    day = DailyPartition(
        day=_EPOCH,
        row_count=row_count,
        duplicate_count=0,
        width=values.width,
        digest=_NULL_DIGEST,
        key=_NULL_DIGEST,
        sources=[],
        index=f"objects/{_NULL_DIGEST}.parquet",
        values=f"values/{_NULL_DIGEST}.parquet",
        label_counts={},
        unlabeled_count=0,
    )
    names = [str(code) for code in range(int(y.max()) + 1)]
    partition_cache.put_frame(day.index, pl.DataFrame(schema=INDEX_SCHEMA).clear(row_count))
    partition_cache.put_frame(day.values, values)
    partition_cache.put_labels(
        day, DailyLabels(_EPOCH, row_count, names, np.arange(row_count, dtype=np.uint32), y, None, None)
    )
    classes = Classes(names=names, codes={name: code for code, name in enumerate(names)})
    return TrainingPartition(partition_cache, [day], Window(first=_EPOCH, last=_EPOCH), _EPOCH, classes)


def find_known_entity_rows(
    split: SplitWindows,
    days: Sequence[DailyPartition],
    partition_cache: PartitionCache,
    classes: Classes,
    delay: int,
    missing_key_words: Sequence[str],
) -> RowKeys:
    """Return the keys of the holdout rows of `split` whose entity already had a known positive.

    Positives count from the first training day on, each from the day after its label became known.
    """
    positives, holdout_rows = [], []
    for block in iter_day_blocks(day for day in days if split.train.first <= day.day <= split.holdout.last):
        rows = partition_cache.read_rows(block)
        if "entity" in rows.columns:
            snapshots = [partition_cache.read_labels(day).get_snapshot(split.label_cutoff) for day in block]
            rows = rows.select("row", "entity", "time").with_columns(
                entity=nullify_missing_keys(rows["entity"], missing_key_words),
                y=np.concatenate([labels.encode_classes(classes) for labels in snapshots]),
                known=np.concatenate([labels.get_availability_days(delay) for labels in snapshots]),
            )
            positives.append(rows.filter(pl.col("y") > 0))
            holdout_rows.append(rows.filter(pl.col("time").dt.date() >= split.holdout.first).select("row", "entity"))
    if not holdout_rows:
        return create_empty_row_keys()
    first_known = pl.concat(positives).group_by("entity").agg(pl.col("known").min())
    already_known = pl.concat(holdout_rows).join(first_known, on="entity").filter(pl.col("known") < ROW_DAY_NUMBER)
    return already_known["row"].sort().to_numpy()
