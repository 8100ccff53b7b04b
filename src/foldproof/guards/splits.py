"""Checks that nothing crosses a split: label times, ids and the parents of synthetic rows."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.config.sections import DataSettings
from foldproof.data.arrays import to_day_number
from foldproof.data.cache import PartitionCache
from foldproof.data.partitions import Fold, TrainingPartition
from foldproof.exceptions import format_count
from foldproof.sampling.provenance import ProvenanceTables
from foldproof.schemas.base import REFIT_SPLIT, TEST_SPLIT
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.schemas.protocol import GuardParams

_MODEL_NAMES = {TEST_SPLIT: "the evaluated model", REFIT_SPLIT: "the refit"}


def check_label_timing(folds: Sequence[Fold], delay: int) -> Check:
    """Check that every training label of `folds` was known before the fold's holdout window began."""
    late_counts = {}
    for fold in folds:
        holdout_start = to_day_number(fold.split.holdout.first)
        if count := sum(
            int((availability_days >= holdout_start).sum())
            for availability_days in fold.train.iter_availability_days(delay)
        ):
            late_counts[fold.name] = count
    if late_counts:
        listing = ", ".join(f"{count:,} in {name}" for name, count in late_counts.items())
        message = f"Training rows were labeled only after their scored window began: {listing}. The split is wrong."
        return Check(check="time", status="failed", message=message, metrics={"late_rows": sum(late_counts.values())})
    message = f"In all {len(folds)} fits, every training label was known before the scored window began."
    return Check(check="time", status="passed", message=message, metrics={"late_rows": 0})


def check_refit_label_timing(refit: Fold, delay: int) -> Check:
    """Check that `refit` trains only on labels that were due and known at as-of.

    A label that is not yet due is biased toward negative, and one from after as-of is future information.
    """
    as_of = to_day_number(refit.split.label_cutoff)
    immature = any(to_day_number(day.day) + delay > as_of for day in refit.train.days)
    if immature or any(
        (availability_days > as_of).any() for availability_days in refit.train.iter_availability_days(delay)
    ):
        message = "The refit would learn from labels that were not due, or not known, at as-of. The split is wrong."
        return Check(check="time", status="failed", message=message)
    message = f"The refit, on {refit.split.train}, learned only from labels that were due and known at as-of."
    return Check(check="time", status="passed", message=message)


def check_disjoint_ids(folds: Sequence[Fold], recurring: pl.DataFrame, column: str | None) -> Check:
    """Check that no id is in both the training rows and the holdout of a fold.

    `recurring` is the result of `find_recurring_ids`, and `column` is the name of the id column.
    """

    def get_ids(days: Sequence[DailyPartition]) -> set[str]:
        return set(recurring.filter(pl.col("values").is_in([day.values for day in days]))["id"])

    shared_count = len(set().union(*(get_ids(fold.train.days) & get_ids(fold.holdout.days) for fold in folds)))
    if shared_count:
        message = (
            f"Training and scoring share {format_count(shared_count, 'id')} of {column!r}. "
            "Give each row an id of its own."
        )
    elif column:
        message = f"No id of {column!r} is both trained on and scored."
    else:
        message = "There is no id column, so rows are told apart by their day; no day is on both sides."
    columns = [column] if column else []
    status = "failed" if shared_count else "passed"
    return Check(check="ids", status=status, message=message, columns=columns, metrics={"shared_ids": shared_count})


def check_label_delay(
    days: Sequence[DailyPartition],
    partition_cache: PartitionCache,
    classes: Classes,
    data: DataSettings,
    params: GuardParams,
) -> Check:
    """Check that at most `max_late_label_fraction` of the positives were labeled later than `label_delay`."""
    if not data.label_time:
        message = f"Without `label_time`, the delay of {data.label_delay} days is taken on trust."
        return Check(check="label_delay", status="passed", message=message)
    lags = np.concatenate([_get_positive_label_lags(day, partition_cache, classes) for day in days])
    late_count = int((lags > data.label_delay).sum())
    message = f"{late_count:,} of {len(lags):,} positives were labeled later than the delay of {data.label_delay} days."
    status: Literal["passed", "noted", "failed"] = "passed"
    max_fraction = params.leakage.max_late_label_fraction
    if late_count > max_fraction * len(lags):
        status = "failed"
        sufficient_delay = np.sort(lags)[len(lags) - 1 - int(max_fraction * len(lags))]
        message += (
            f" That is more than {max_fraction:.0%}, so scores would cover only the positives that are reported "
            f'quickly. Set label_delay = "{sufficient_delay}d" or more in [data].'
        )
    elif early_count := int((lags < 0).sum()):
        status = "noted"
        message += (
            f" But {format_count(early_count, 'was', 'were')} labeled on a day before the event: check `label_time`."
        )
    return Check(
        check="label_delay",
        status=status,
        message=message,
        columns=[data.label_time],
        metrics={"missed": late_count, "positives": len(lags)},
    )


def _get_positive_label_lags(
    day: DailyPartition, partition_cache: PartitionCache, classes: Classes
) -> NDArray[np.int64]:
    """Return for each positive of `day` the number of days until its label was known."""
    labels = partition_cache.read_labels(day).get_snapshot(None)
    return np.asarray(labels.get_availability_days(0)[labels.encode_classes(classes) > 0] - to_day_number(day.day))


def check_parents_in_training(name: str, tables: Iterable[ProvenanceTables], training: TrainingPartition) -> Check:
    """Check that the provenance of the split `name` refers only to real rows of `training` in the right class.

    `tables` has the provenance tables of each fit on the partition.
    """
    name = f"Training for {_MODEL_NAMES.get(name, name)}"
    rare = training.y > 0
    rows, y = pl.Series(training.positives), pl.Series(training.y[rare])

    def count_invalid_pairs(table: pl.DataFrame, *names: str) -> int:
        first, second = (pl.col(name).replace_strict(rows, y, default=None) for name in names)
        return int(table.select((first != second).fill_null(True).sum()).item())

    synthetic_count = invalid_count = removed_count = 0
    for provenance, neighbor_indices, removed in tables:
        synthetic_count, removed_count = synthetic_count + provenance.height, removed_count + removed.height
        if removed.height:
            invalid_count += int(np.isin(removed["row"].to_numpy(), training.rows[~rare], invert=True).sum())
        invalid_count += count_invalid_pairs(provenance, "parent_a", "parent_b") + count_invalid_pairs(
            neighbor_indices, "parent", "voter"
        )
    if invalid_count:
        message = (
            f"{name}: {invalid_count:,} provenance records name a row that is not a real training row "
            "of their class. No setting causes that: the oversampling is at fault."
        )
    elif synthetic_count:
        message = (
            f"{name}: all {synthetic_count:,} synthetic rows, over all its candidates, come from its own real "
            "training rows."
        )
    else:
        message = f"{name}: no synthetic row was generated."
    metrics: dict[str, float | None] = {
        "recipes": synthetic_count,
        "removed": removed_count,
        "strangers": invalid_count,
    }
    return Check(check="parents", status="failed" if invalid_count else "passed", message=message, metrics=metrics)
