"""Fitting of a learner on a training partition and its synthetic rows."""

import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from foldproof.config.learners import Settings
from foldproof.data.arrays import Labels, Mask, Matrix
from foldproof.data.cache import PartitionCache
from foldproof.data.encoding import EncodedPartition, Encoder, Feature, MinorityRows
from foldproof.data.imputation import Imputation, ImputedRows
from foldproof.data.partitions import Fold, TrainingPartition
from foldproof.data.weights import concat_weights, fill_weights, select_weights
from foldproof.exceptions import UsageError
from foldproof.modeling.collective import (
    CollectiveGroup,
    FitCancelledError,
    IsCancelled,
    Shard,
    run_in_background,
    run_shards,
    start_local_group,
)
from foldproof.modeling.jobs import FitJob, PlannedFit
from foldproof.modeling.learners import LEARNERS, Learner, ThreadBudget, TrainingData
from foldproof.modeling.metrics import compute_average_precision
from foldproof.modeling.models import to_one_vs_rest
from foldproof.modeling.scoring import HoldoutMatrix
from foldproof.sampling.provenance import SampleProvenance, build_synthetic_rows
from foldproof.schemas.protocol import FitParams

T = TypeVar("T")


def load_training_data(job: FitJob, training: TrainingPartition, encoder: Encoder, shard: Shard) -> TrainingData:
    """Return the real, synthetic and imputed rows of `training` that belong to `shard`, encoded with `encoder`."""
    partition, in_shard = shard.select_partition(training)
    encoded, provenance, minority = EncodedPartition(partition, encoder), SampleProvenance.create_empty(), None
    if job.lineage:
        minority = _gather_minority(encoded.minority, in_shard[partition.y > 0], shard)
        provenance = SampleProvenance.load(
            job.lineage, training.partition_cache.objects, minority.rows, shard.get_slice
        )
        if len(provenance.removed):
            in_shard &= np.isin(partition.rows, provenance.removed, assume_unique=True, invert=True)
    counts, real_weights, imputed = job.split_record.train, partition.weights, None
    class_weights, imputed_weights = counts.class_weights, np.empty(0)
    if training.imputation:
        imputed = ImputedRows(training, Imputation.load(training.imputation, training.partition_cache.objects))
        real_weights, class_weights = imputed.weight_control_rows(partition), imputed.sum_class_weights()
        imputed_weights = imputed.get_weights(shard.get_slice(len(imputed)))
    row_count = int(in_shard.sum()) + len(provenance) + len(imputed_weights)

    def iter_batches() -> Iterator[tuple[Matrix, Labels]]:
        start = 0
        for matrix, y in encoded.iter_blocks():
            mask = in_shard[start : start + len(y)]
            start += len(y)
            if mask.any():
                yield (matrix, y) if mask.all() else (matrix[mask], y[mask])
        if minority and len(provenance):
            for rows, y in build_synthetic_rows(provenance, minority, encoder):
                yield encoder.transform_raw(rows), y
        if imputed:
            yield from imputed.iter_batches(encoder, shard.get_slice(len(imputed)))
        if not row_count:
            yield np.empty((0, len(encoder.features)), np.float32), np.empty(0, np.int16)

    weights = None
    if counts.weights or training.imputation:
        # In the order of `iter_batches`.
        parts = [
            (select_weights(real_weights, in_shard), int(in_shard.sum())),
            (provenance.weights, len(provenance)),
            (imputed_weights, len(imputed_weights)),
        ]
        # Regularization is in units of weight. With a mean positive weight of 1, the column's scale has no effect.
        weights = fill_weights(concat_weights(parts), row_count) / counts.mean_positive_weight
    total_row_count = int(shard.all_gather(np.array([row_count])).sum())
    return TrainingData(
        iter_batches,
        row_count,
        total_row_count,
        class_weights,
        encoder,
        job.max_bin,
        job.fitting.bin_sample_size,
        weights,
    )


def _gather_minority(positives: MinorityRows, in_shard: Mask, shard: Shard) -> MinorityRows:
    """Gather the minority rows of all shards, since a synthetic row's parents may be in any of them."""
    return MinorityRows(
        shard.all_gather(positives.rows[in_shard]),
        shard.all_gather(positives.y[in_shard]),
        shard.all_gather(positives.values[in_shard]),
    )


@dataclass(frozen=True)
class FitResult:
    """A serialized model with its early-stopping curve."""

    model: bytes
    curve: list[float]  # validation average precision at each check of early stopping
    validation_digest: str | None  # the digest of the matrix that early stopping saw
    shard_count: int = 1


def fit_job(
    job: FitJob,
    partition_cache: PartitionCache,
    threads: ThreadBudget,
    is_cancelled: IsCancelled = lambda: False,
    group: CollectiveGroup | None = None,
) -> list[FitResult]:
    """Fit a model for each of `job.fits`. Without `n_estimators`, a fit stops early on the holdout.

    If `group` is None, this process runs all shards of `job`.
    """
    if group is None and job.shard_count > 1:
        with start_local_group(job.shard_count) as group:
            return fit_job(job, partition_cache, lambda: max(1, threads() // job.shard_count), is_cancelled, group)

    def join_and_fit(shard_index: int, should_stop: IsCancelled) -> list[FitResult]:
        with group.join(shard_index) if group and job.shard_count > 1 else nullcontext():
            return _fit_shard(job, partition_cache, threads, Shard(shard_index, job.shard_count), should_stop)

    shard_indices = group.shard_indices if group else [0]
    # All shards end with the same models.
    return run_shards([partial(join_and_fit, shard_index) for shard_index in shard_indices], is_cancelled)[0]


def _fit_shard(
    job: FitJob, partition_cache: PartitionCache, threads: ThreadBudget, shard: Shard, is_cancelled: IsCancelled
) -> list[FitResult]:
    """Load the rows of `shard` once, and run each of `job.fits` on them."""

    def iter_until_cancelled(items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if is_cancelled():
                raise FitCancelledError
            yield item

    fold = Fold.from_record(job.split_record, job.days, partition_cache, job.classes)
    encoder = partition_cache.objects.read_record(job.encoder, Encoder).select_candidate_features(job.fits[0].candidate)
    training_data = load_training_data(job, fold.train, encoder, shard)
    learner = LEARNERS[job.learner](
        replace(training_data, batches=lambda: iter_until_cancelled(training_data.batches())), threads
    )
    results = []
    for planned in job.fits:
        if planned.stops_early and learner.is_iterative:
            fold.holdout.prefetch()
            validation = HoldoutMatrix(fold.holdout, encoder)
            tree_indices = iter_until_cancelled(range(job.fitting.max_trees))
            fitted = _fit_with_early_stopping(learner, planned, tree_indices, validation, shard, job.fitting)
        else:
            tree_indices = iter_until_cancelled(range(planned.settings.get("n_estimators", 0)))
            fitted = _fit_fixed_trees(learner, planned.settings, planned.balanced, tree_indices)
        results.append(replace(fitted, shard_count=shard.count))
    return results


def validate_learner_settings(settings: Settings, fitting: FitParams) -> None:
    """Raise `UsageError` if the learner rejects `settings`.

    It fits one tree on dummy data, so that an invalid value in [model] fails before a run does any work.
    """
    encoder = Encoder(features=[Feature(field="x:", name="", kind="number")])
    batch = np.arange(100, dtype=np.float32)[:, None], np.arange(100, dtype=np.int16) % 2
    training_data = TrainingData(
        [batch].__iter__, 100, 100, [50, 50], encoder, settings.get("max_bin"), fitting.bin_sample_size
    )

    def fit_one_tree() -> None:
        learner = LEARNERS[settings["learner"]](training_data, lambda: 1)
        _fit_fixed_trees(learner, settings, balanced=False, tree_indices=[0])

    try:
        run_in_background(fit_one_tree).result()
    except UsageError:
        raise
    except Exception as error:
        reason = re.sub(r"^\[[\d:]+\] \S+: ", "", str(error).strip().splitlines()[0])
        raise UsageError(f"[model]: {settings['learner']} rejects these settings: {reason}") from None


def _get_learner_params(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in ("learner", "n_estimators")}


def _fit_fixed_trees(learner: Learner, settings: Settings, balanced: bool, tree_indices: Iterable[int]) -> FitResult:
    learner.start(_get_learner_params(settings), balanced, None)
    for tree_index in tree_indices:
        learner.add_tree(tree_index)
    return FitResult(learner.serialize(), [], None)


def _fit_with_early_stopping(
    learner: Learner,
    planned: PlannedFit,
    tree_indices: Iterable[int],
    validation: HoldoutMatrix,
    shard: Shard,
    fitting: FitParams,
) -> FitResult:
    """Add trees until average precision on `validation` stops improving, as `fitting` defines it."""
    learner.start(
        _get_learner_params(planned.settings),
        planned.balanced,
        validation.read_slice(shard.get_slice(len(validation.holdout.y))),
    )
    curve: list[float] = []
    best_score, checks_without_gain = -1.0, 0
    for tree_index in tree_indices:
        learner.add_tree(tree_index)
        if (tree_index + 1) % fitting.trees_per_check == 0:
            margins = shard.all_gather(to_one_vs_rest(learner.predict_validation_margins()))
            curve.append(compute_average_precision(validation.holdout.y, margins, validation.holdout.weights) or 0.0)
            checks_without_gain += 1
            if curve[-1] > best_score + fitting.min_gain:
                best_score, checks_without_gain = curve[-1], 0
            if checks_without_gain == fitting.early_stopping_checks:
                break
    return FitResult(learner.serialize(), curve, validation.digest)
