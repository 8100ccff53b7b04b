"""The candidates that a run compares: imbalance strategies with their parameters and model variants."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import product
from typing import Any

import numpy as np

from foldproof.config import Config
from foldproof.config.learners import Settings, expand_variants, resolve_settings
from foldproof.config.sections import SAMPLERS
from foldproof.data.arrays import Indices
from foldproof.data.partitions import TrainingPartition
from foldproof.data.weights import Weights
from foldproof.exceptions import UsageError, suggest_name
from foldproof.schemas.fits import Candidate

_SIMPLEST_FIRST = ("none", "class_weight", *SAMPLERS)


def resolve_candidate_settings(config: Config, candidate: Candidate) -> Settings:
    """Return the learner settings of `config` with the model variant of `candidate` applied."""
    return resolve_settings(config.model, candidate.model, config.imbalance.seed)


def count_requested_rows(
    candidate: Candidate,
    real_counts: Sequence[int],
    classes: Sequence[str],
    class_weights: Sequence[float] | None = None,
) -> list[int]:
    """Return the number of synthetic rows for each of `classes`: 0 if its ratio is already met.

    With `class_weights`, the total weight of each class, the ratio is one of weights, and each synthetic row is taken
    to have the mean weight of its class.
    """
    minority_names = [name.lower() for name in classes[1:]]
    amounts: list[object] = [candidate.ratio] * len(minority_names)
    if isinstance(candidate.ratio, dict):
        for name in candidate.ratio:
            if name.lower() not in minority_names:
                problem = f"{name!r} is not a minority class of the days before the test window."
                raise UsageError(f"[imbalance] ratio: {problem} {suggest_name(name, classes[1:])}")
        amount_by_class = {name.lower(): amount for name, amount in candidate.ratio.items()}
        amounts = [amount_by_class.get(name) for name in minority_names]
    negative_weight, *positive_weights = map(Fraction, class_weights or real_counts)
    requested = []
    for amount, row_count, weight in zip(amounts, real_counts[1:], positive_weights, strict=True):
        # In units of the mean weight of this class.
        negative_count = negative_weight * row_count / weight if row_count else Fraction(real_counts[0])
        requested.append(_count_class_rows(amount, row_count, negative_count))
    return [0, *requested]


def _count_class_rows(amount: object, real_count: int, negative_count: Fraction) -> int:
    """Return the number of synthetic rows that the `ratio` setting `amount` requests for one class."""
    # As fractions, since 100 * 0.29 is 28.999... in floating point.
    if amount is None:
        return 0
    if str(amount).endswith("x"):
        return int(Fraction(str(amount)[:-1]) * real_count)
    ratio = Fraction(1) if amount == "auto" else Fraction(str(amount))
    return max(0, int(ratio * negative_count) - real_count)


def compute_synthetic_weights(training: TrainingPartition, candidate: Candidate, parent_a: Indices) -> Weights:
    """Return the weight of each synthetic row: that of its first parent, times the factor of `plan_samples`.

    `parent_a` indexes the positives of `training`.
    """
    if training.weights is None:
        return None
    is_positive, factors = training.y > 0, np.array(plan_samples(training, candidate)[1])
    return np.asarray(training.weights[is_positive] * factors[training.y[is_positive]], np.float64)[parent_a]


def plan_samples(training: TrainingPartition, candidate: Candidate) -> tuple[list[int], list[float]]:
    """Return for each class the number of synthetic rows, and the factor on their weights.

    Sampled negatives can represent many more rows than the table has. A ratio therefore generates at most as many rows
    as there are negative rows, or as it would without weights, and the factor supplies the remaining weight.
    """
    counts, names = training.counts, training.classes.names
    requested = count_requested_rows(candidate, counts.rows, names, counts.weights)
    unweighted = count_requested_rows(candidate, counts.rows, names)
    row_counts = [min(count, max(limit, counts.rows[0])) for count, limit in zip(requested, unweighted, strict=True)]
    return row_counts, [count / (row_count or 1) for count, row_count in zip(requested, row_counts, strict=True)]


def list_candidates(config: Config) -> list[Candidate]:
    """Return the candidates of `config`, simplest first, which is the order that breaks ties."""
    imbalance = config.imbalance
    by_name: dict[str, Candidate] = {}
    for strategy in sorted(set(imbalance.strategies), key=_SIMPLEST_FIRST.index):
        ratios: Sequence[Any] = imbalance.ratio if strategy in SAMPLERS else [None]
        neighbor_counts: Sequence[Any] = (
            imbalance.k_neighbors if strategy in SAMPLERS and strategy != "random" else [None]
        )
        undersample = imbalance.undersample if strategy == "smote_under" else None
        for ratio, k, model in product(ratios, neighbor_counts, expand_variants(config.model)):
            candidate = Candidate(strategy=strategy, ratio=ratio, k_neighbors=k, undersample=undersample, model=model)
            by_name[candidate.name] = candidate
    candidates = list(by_name.values())
    return (
        [*_list_ablation_candidates(candidates), *candidates]
        if config.history and config.data.features != ()
        else candidates
    )


def _list_ablation_candidates(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the simplest strategy's candidates without history features, since those can lower the score."""
    simplest = candidates[0].copy_with(model={})
    variants = [candidate for candidate in candidates if candidate.copy_with(model={}) == simplest]
    return [candidate.copy_with(without_history=True) for candidate in variants]
