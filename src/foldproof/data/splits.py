"""Splitting of a dataset into folds and a test window, and advice on window lengths."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import product
from operator import attrgetter, ne
from typing import NamedTuple

from foldproof.config import Config
from foldproof.config.sections import DataSettings, SplitSettings
from foldproof.data.cache import PartitionCache
from foldproof.data.classes import learn_classes, require_shareable_labels
from foldproof.data.ingestion import Dataset, ingest_source
from foldproof.data.label_source import join_labels, read_merged_entries
from foldproof.data.partitions import Fold, find_known_entity_rows
from foldproof.data.windows import WindowLayout, compute_layout
from foldproof.exceptions import Refusal, create_refusal
from foldproof.schemas.base import SplitWindows, Window
from foldproof.schemas.fits import ClassCounts
from foldproof.schemas.partitions import Classes, Column, DailyPartition
from foldproof.schemas.protocol import MinClassCounts
from foldproof.sources.label_sources import OpenLabelSource
from foldproof.sources.outliers import separate_outlier_days
from foldproof.sources.source import Source

WINDOWS = "windows"
_get_date = attrgetter("day")
_HOLDOUT_LENGTHS = (1, 2, 3, 5, 7, 10, 14, 21, 28, 42, 56, 91, 182, 364, 728, 1092)
_TRAIN_LENGTHS = (90, 180, 365, 730, 1825, 3650, None)
# Enough positives for a meaningful score, which is more than the minimum.
_TARGET_HOLDOUT_POSITIVES = 30
_TARGET_TRAINING_POSITIVES = 300


class UnusableFold(NamedTuple):
    """A fold that is skipped, with the reason."""

    fold: Fold
    reason: str


@dataclass(frozen=True, eq=False)
class SplitPlan:
    """The folds, test split and optional refit of a run."""

    dataset: Dataset
    used_days: list[DailyPartition]  # those of `days` that lie in a window
    classes: Classes
    folds: list[Fold]  # those with enough rows
    skipped: list[UnusableFold]
    test_split: Fold
    refit: Fold | None = None  # its holdout is empty


def split_dataset(
    dataset: Dataset,
    layout: WindowLayout,
    data: DataSettings,
    minimums: MinClassCounts,
    skip_known: bool = False,
    missing_key_words: Sequence[str] = (),
) -> SplitPlan:
    """Split `dataset` by `layout`, or refuse the run if the test split or all folds have too few rows.

    `data` is the settings of the table that holds the labels.
    """
    if (classes := learn_pre_test_classes(dataset, layout, data)) is None:
        raise create_window_error(
            f"Too little history: the source has no labeled row up to {layout.test_split.train.last}."
        )
    require_shareable_labels(dataset.days, classes, data)

    def create_fold(split: SplitWindows) -> Fold:
        known_entity_rows = None
        if skip_known:
            known_entity_rows = find_known_entity_rows(
                split, dataset.days, dataset.partition_cache, classes, data.label_delay, missing_key_words
            )
        return Fold.from_windows(split, dataset.days, dataset.partition_cache, classes, known_entity_rows)

    test_split, *folds = map(create_fold, (layout.test_split, *layout.folds))
    if shortage := _describe_class_shortage(test_split.train.counts, minimums.training):
        raise create_window_error(f"The training window ({test_split.split.train}) has {shortage}.")
    usable, skipped = [], []
    for fold in folds:
        if reason := get_skip_reason(fold, minimums):
            skipped.append(UnusableFold(fold, reason))
        else:
            usable.append(fold)
    if not usable:
        raise create_window_error(f"No fold can be used. In the newest, {skipped[-1].reason}.")
    refit = Fold.from_windows(layout.refit, dataset.days, dataset.partition_cache, classes) if layout.refit else None
    return SplitPlan(
        dataset, [day for day in dataset.days if layout.uses_day(day.day)], classes, usable, skipped, test_split, refit
    )


def learn_pre_test_classes(dataset: Dataset, layout: WindowLayout, data: DataSettings) -> Classes | None:
    """Infer the classes from the labels before the test window, or return None if there are none."""
    cutoff = layout.test_split.train_label_cutoff
    learning = [day for day in dataset.days if day.day in layout.learning_window]
    if not any(dataset.partition_cache.read_labels(day).get_snapshot(cutoff).known.any() for day in learning):
        return None
    return learn_classes((dataset.partition_cache.read_labels(day).get_snapshot(cutoff) for day in learning), data)


def get_skip_reason(fold: Fold, minimums: MinClassCounts) -> str | None:
    """Return why `fold` has too few rows for `minimums`, or None if it is usable."""
    if not fold.train.days:
        return "there is too little history: the training window holds no day of the source"
    if shortage := _describe_class_shortage(fold.train.counts, minimums.training):
        return f"the training window ({fold.split.train}) has {shortage}"
    if shortage := _describe_class_shortage(fold.holdout.counts, minimums.validation):
        return f"the validation window ({fold.split.holdout}) has {shortage}"
    return None


def get_no_refit_reason(refit: Fold, evaluated: Fold, minimums: MinClassCounts) -> str | None:
    """Return why the `refit` window cannot replace the training window of `evaluated`, or None if it can."""
    if shortage := _describe_class_shortage(refit.train.counts, minimums.training):
        return f"that window has {shortage}"
    by_class = zip(evaluated.train.counts.rows, refit.train.counts.rows, strict=True)
    if any(evaluated_count and not refit_count for evaluated_count, refit_count in by_class):
        return "that window lacks a class that the evaluated model learned"
    return None


def create_window_error(problem: str) -> Refusal:
    """Return the refusal with the finding name `windows` and the message `problem`."""
    return create_refusal(WINDOWS, problem)


def _describe_class_shortage(counts: ClassCounts, min_count: int) -> str | None:
    for class_name, row_count in (("positives", counts.positives), ("negatives", counts.rows[0])):
        if row_count < min_count:
            censored = f", and {counts.censored:,} blocked rows have no label" if counts.censored else ""
            return f"too few {class_name}: {row_count}, where {min_count} are needed{censored}"
    return None


@dataclass(frozen=True)
class DailyClassCounts:
    """The cumulative daily counts of negatives and positives in the source."""

    days: list[DailyPartition]
    columns: Sequence[Column]
    classes: Classes
    negatives: list[int]  # running totals over the days, from 0
    positives: list[int]
    delay: int
    min_class_counts: MinClassCounts

    def count_minority(self, window: Window) -> int:
        """Return the row count of the smaller class in `window`."""
        start = bisect_left(self.days, window.first, key=_get_date)
        end = bisect_right(self.days, window.last, key=_get_date)
        return max(0, min(total[end] - total[start] for total in (self.negatives, self.positives)))

    def count_usable_folds(self, as_of: date, split: SplitSettings) -> int:
        """Return how many folds of a run on `as_of` have enough rows, or 0 if the test split has too few."""
        layout = compute_layout(as_of, self.days[0].day, self.delay, split)
        min_count = self.min_class_counts
        if self.count_minority(layout.test_split.train) < min_count.training:
            return 0
        return sum(
            self.count_minority(fold.train) >= min_count.training
            and self.count_minority(fold.holdout) >= min_count.validation
            for fold in layout.folds
        )


def count_daily_classes(
    source: Source,
    label_sources: Sequence[OpenLabelSource],
    config: Config,
    partition_cache: PartitionCache,
    as_of: date,
    minimums: MinClassCounts,
) -> DailyClassCounts:
    """Count the classes of each day of `source` up to `as_of`.

    Each label is taken as of the end of its label delay, so that advice holds for every window.
    """
    data, first = config.label_settings, min(source.days)
    if as_of < first:
        raise create_window_error(f"The source begins on {first}, after the as-of {as_of}. Use a later as-of.")
    window = Window(first=first, last=as_of)
    dataset = ingest_source(source, sorted(day for day in source.days if day in window), window, partition_cache, {})
    days = (
        join_labels(
            dataset.days, read_merged_entries(label_sources, first, as_of), partition_cache, config.negative_after
        ).days
        if label_sources
        else dataset.days
    )
    if not any(day.label_counts for day in days):
        raise create_refusal(
            "label", f"The label {data.label!r} is empty in every row up to {as_of}.", data.label or ""
        )

    classes = learn_classes((partition_cache.read_labels(day).get_snapshot(None) for day in days), data)
    negatives, positives = [0], [0]
    for day in days:
        y = partition_cache.read_labels(day).get_snapshot(day.day + timedelta(data.label_delay)).encode_classes(classes)
        negatives.append(negatives[-1] + int((y == 0).sum()))
        positives.append(positives[-1] + int((y > 0).sum()))
    return DailyClassCounts(list(days), dataset.columns, classes, negatives, positives, data.label_delay, minimums)


def find_feasible_split(class_counts: DailyClassCounts, as_of: date, split: SplitSettings) -> SplitSettings | None:
    """Return the smallest change to `split` that gives a usable fold, or None if there is none."""
    longer = [days for days in _TRAIN_LENGTHS if split.train and (days is None or days > split.train)]
    trains = [split.train, *longer]
    validations = sorted({split.validation, *_HOLDOUT_LENGTHS}, key=lambda days: abs(days - split.validation))
    tests = [split.test, *(days for days in reversed(_HOLDOUT_LENGTHS) if days < split.test)]

    def count_changes(lengths: tuple[int | None, int, int]) -> int:
        return sum(map(ne, lengths, (split.train, split.validation, split.test)))

    for train, validation, test in sorted(product(trains, validations, tests), key=count_changes):
        alternative = split.copy_with(train=train, validation=validation, test=test)
        if class_counts.count_usable_folds(as_of, alternative):
            return alternative
    return None


def suggest_split(class_counts: DailyClassCounts, as_of: date, split: SplitSettings) -> str:
    """Return a message that names feasible [split] settings, or explains why there are none."""
    if alternative := find_feasible_split(class_counts, as_of, split):
        current, suggested = split.model_dump(mode="json"), alternative.model_dump(mode="json")
        changes = " and ".join(f'{key} = "{suggested[key]}"' for key in suggested if suggested[key] != current[key])
        return f"With {changes} in [split], this run would have enough rows."
    day_count = (as_of - class_counts.days[0].day).days + 1
    min_day_count, positives = 3 * class_counts.delay + 3, class_counts.positives[-1]
    if day_count < min_day_count:
        shortage = f"and a run needs {min_day_count}: three label delays, and a day each to train, validate and test on"
    else:
        minimums = class_counts.min_class_counts
        shortage = (
            f"with {positives:,} positives labeled in time. A run needs {minimums.training} to train on "
            f"and, a label delay later, {minimums.validation} to validate on, all before the last "
            f"{2 * class_counts.delay + 1} days"
        )
    return f"No split is feasible: up to {as_of} the source has {day_count:,} days, {shortage}. Add more history."


def choose_initial_split(class_counts: DailyClassCounts, as_of: date) -> SplitSettings | None:
    """Choose the windows of a new config: if possible a week or more, with the target numbers of positives."""
    regular_days = separate_outlier_days({day.day: day.row_count for day in class_counts.days}).days
    day_count = (as_of - regular_days[0]).days + 1
    rate = class_counts.positives[-1] / day_count
    feasible_lengths = [days for days in _HOLDOUT_LENGTHS if days <= max(1, (day_count - 3 * class_counts.delay) / 6)]
    holdout_length = next(
        (days for days in feasible_lengths if days >= 7 and days * rate >= _TARGET_HOLDOUT_POSITIVES),
        feasible_lengths[-1],
    )
    train = next(days for days in _TRAIN_LENGTHS if days is None or days * rate >= _TARGET_TRAINING_POSITIVES)
    preferred = SplitSettings().copy_with(train=train, validation=holdout_length, test=holdout_length)
    return find_feasible_split(class_counts, as_of, preferred)
