"""Ranking metrics and their bootstrap confidence intervals.

Tests compare the metrics with scikit-learn's. Rows are counted into bins between the positives' scores. With rare
positives that is much faster than sorting, and a bootstrap can reuse each day's counts in every resample. The intervals
allow for correlation between rows of the same day or of adjacent days.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from foldproof.data.arrays import AnyFloats, Floats, Labels, Mask, RowKeys, get_row_day_numbers
from foldproof.data.weights import Weights, select_weights
from foldproof.schemas.metrics import Interval
from foldproof.schemas.protocol import BootstrapParams

Groups = NDArray[np.intp]
# Takes each row's group. Returns a function from the groups' draw counts in each resample to each resample's metric.
Statistic = Callable[[Groups], Callable[[Floats], Floats]]
_DRAW_BATCH_SIZE = 50


@dataclass(frozen=True)
class RankCounts:
    """Row counts by group (first axis) and by the positives' distinct scores, highest first (second axis).

    With row weights, each count is a total weight.
    """

    thresholds: AnyFloats
    positives: Floats  # with exactly that score
    negatives_at_or_above: Floats  # negatives with that score or more
    tied_negatives: Floats  # negatives with exactly that score
    negatives: Floats  # the total, in one column

    @classmethod
    def from_scores(
        cls, y_true: Mask, scores: AnyFloats, groups: Groups | None = None, weights: Weights = None
    ) -> "RankCounts":
        """Count the rows of `y_true` and `scores` in each of `groups`, or in a single group."""
        ascending = np.unique(scores[y_true])
        bin_count = len(ascending) + 1
        rank = np.searchsorted(ascending, scores, side="right")
        bin_index, group_count = bin_count - 1 - rank, 1
        if groups is not None:
            bin_index, group_count = bin_index + groups * bin_count, int(groups.max()) + 1

        def count_rows(mask: Mask) -> Floats:
            return (
                np.bincount(bin_index[mask], select_weights(weights, mask), group_count * bin_count)
                .reshape(group_count, bin_count)
                .astype(np.float64)
            )

        negatives = count_rows(~y_true).cumsum(axis=1)
        tied = count_rows(~y_true & (scores == np.append(ascending, np.nan)[rank - 1]))
        return cls(ascending[::-1], count_rows(y_true)[:, :-1], negatives[:, :-1], tied[:, :-1], negatives[:, -1:])

    def resample(self, draws: Floats) -> "RankCounts":
        """Return the counts of one resample per row of `draws`, which says how often each group is drawn."""
        parts = (self.positives, self.negatives_at_or_above, self.tied_negatives, self.negatives)
        return RankCounts(self.thresholds, *(draws @ part for part in parts))

    def compute_precision_recall(self) -> tuple[Floats, Floats]:
        """Return precision and recall for each group and threshold."""
        true_positives = self.positives.cumsum(axis=1)
        return true_positives / np.maximum(true_positives + self.negatives_at_or_above, 1e-300), divide_or_nan(
            true_positives, self._all_positives
        )

    def compute_average_precision(self) -> Floats:
        """Return each group's average precision, or NaN for a group without positives."""
        precision_sum = (self.positives * self.compute_precision_recall()[0]).sum(axis=1)
        return divide_or_nan(precision_sum, self._all_positives[:, 0])

    def compute_roc_auc(self) -> Floats:
        """Return each group's ROC AUC, or NaN for a group without both classes."""
        concordant_pairs = (
            self.positives * (self.negatives - self.negatives_at_or_above + self.tied_negatives / 2)
        ).sum(axis=1)
        return divide_or_nan(concordant_pairs, (self._all_positives * self.negatives)[:, 0])

    @property
    def _all_positives(self) -> Floats:
        return np.asarray(self.positives.sum(axis=1, keepdims=True))


def divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_average_precision(y: NDArray[np.int16], scores: AnyFloats, weights: Weights = None) -> float | None:
    """Return the mean average precision of the rare classes in `y`, or None if there is none.

    `scores` has a column for each rare class.
    """
    by_class = [
        RankCounts.from_scores(y == label, column, weights=weights).compute_average_precision()[0]
        for label, column in enumerate(scores.T, 1)
        if (y == label).any()
    ]
    return float(np.mean(by_class)) if by_class else None


def compute_ranks(scores: AnyFloats, weights: Floats) -> Floats:
    """Return for each row the weight of the rows with a higher score, plus half that of the rows with its score."""
    inverse = np.unique(-scores, return_inverse=True)[1]
    totals = np.bincount(inverse, weights)
    return np.asarray((totals.cumsum() - totals / 2)[inverse], np.float64)


def compute_interval(
    statistic: Statistic, rows: RowKeys, bootstrap: BootstrapParams, lowest: float = 0, max_value: float = 1
) -> Interval:
    """Return the confidence interval of `statistic`, clipped to the range from `min_value` to `max_value`.

    It is the wider of two bootstraps: one over rows, and one over blocks of consecutive days. Percentiles understate
    the spread when there are few blocks, so the standard error is scaled by Student's t instead.
    """
    value, half_width = 0.0, 0.0
    for groups in _iter_groupings(rows, bootstrap):
        group_count, compute_metric = int(groups.max()) + 1, statistic(groups)
        value = float(compute_metric(np.ones((1, group_count)))[0])
        metrics = np.concatenate([compute_metric(draws) for draws in _iter_draws(group_count, bootstrap)])
        defined = metrics[~np.isnan(metrics)]
        standard_error = defined.std() * np.sqrt(group_count / (group_count - 1)) if len(defined) > 1 else np.inf
        half_width = max(half_width, get_t_critical_value(group_count, bootstrap.confidence) * float(standard_error))
    return Interval(value=value, low=max(lowest, value - half_width), high=min(max_value, value + half_width))


def get_t_critical_value(observation_count: int, confidence: float) -> float:
    """Return the half-width, in standard errors, of a two-sided t interval at `confidence`."""
    return float(stdtrit(observation_count - 1, (1 + confidence) / 2))


def compute_wilson_bounds(rate: float, observation_count: float, critical_value: float) -> tuple[float, float]:
    """Return the Wilson interval of the proportion `rate`, whose width is positive even at a `rate` of 0 or 1."""
    term = critical_value**2 / observation_count
    center = (rate + term / 2) / (1 + term)
    half_width = float(np.sqrt(term * rate * (1 - rate) + term**2 / 4)) / (1 + term)
    return max(0, center - half_width), min(1, center + half_width)


def _iter_draws(group_count: int, bootstrap: BootstrapParams) -> Iterator[Floats]:
    """Yield batches of bootstrap resamples, each as the number of times that each group is drawn."""
    # RandomState's stream is stable across NumPy releases, and `verify` must reproduce these draws.
    random_state = np.random.RandomState(bootstrap.seed)
    draws = random_state.multinomial(group_count, np.full(group_count, 1 / group_count), bootstrap.draws).astype(
        np.float64
    )
    for start in range(0, bootstrap.draws, _DRAW_BATCH_SIZE):
        yield draws[start : start + _DRAW_BATCH_SIZE]


def _iter_groupings(rows: RowKeys, bootstrap: BootstrapParams) -> Iterator[Groups]:
    """Yield each row's group for the row bootstrap and, if there are enough days, for the block bootstrap."""
    yield np.arange(len(rows)) % bootstrap.row_groups
    day_index = np.concatenate([[0], np.cumsum(np.diff(get_row_day_numbers(rows)) != 0)])
    day_count = int(day_index[-1]) + 1
    if day_count >= bootstrap.min_blocks:
        yield day_index * min(day_count, bootstrap.max_blocks) // day_count


def create_ranking_statistic(
    metric: Callable[[RankCounts], Floats], y: Labels, scores: AnyFloats, weights: Weights = None
) -> Statistic:
    """Create the statistic that averages the ranking `metric` over the rare classes in `y`."""

    def bind_groups(groups: Groups) -> Callable[[Floats], Floats]:
        rankings = [
            RankCounts.from_scores(y == column + 1, scores[:, column], groups, weights)
            for column in _find_present_classes(y, scores)
        ]
        return lambda draws: _average_defined(np.array([metric(ranking.resample(draws)) for ranking in rankings]))

    return bind_groups


def create_difference_statistic(first: Statistic, second: Statistic) -> Statistic:
    """Create the paired statistic `first - second`, in which both use the same resamples."""

    def bind_groups(groups: Groups) -> Callable[[Floats], Floats]:
        compute_first, compute_second = first(groups), second(groups)
        return lambda draws: compute_first(draws) - compute_second(draws)

    return bind_groups


def create_ratio_statistic(
    y: Labels, numerator: AnyFloats, denominator: AnyFloats, weights: Weights = None
) -> Statistic:
    """Create the statistic `sum(numerator) / sum(denominator)`, averaged over the rare classes in `y`.

    Both arrays have a column for each rare class.
    """
    present_classes = _find_present_classes(y, numerator)
    if weights is not None:
        numerator, denominator = numerator * weights[:, None], denominator * weights[:, None]

    def sum_by_group(table: AnyFloats, groups: Groups) -> Floats:
        return np.array([np.bincount(groups, table[:, column]) for column in present_classes], np.float64).T

    def bind_groups(groups: Groups) -> Callable[[Floats], Floats]:
        numerator_sums, denominator_sums = sum_by_group(numerator, groups), sum_by_group(denominator, groups)
        return lambda draws: _average_defined(divide_or_nan(draws @ numerator_sums, draws @ denominator_sums).T)

    return bind_groups


def create_sum_statistic(amounts: Floats) -> Statistic:
    """Create the statistic that sums `amounts`."""
    return lambda groups: partial(np.dot, b=np.bincount(groups, amounts))


def _find_present_classes(y: Labels, by_class: AnyFloats) -> list[int]:
    """Return the column indices in `by_class` of the rare classes that occur in `y`."""
    return [column for column in range(by_class.shape[1]) if (y == column + 1).any()]


def _average_defined(by_class: Floats) -> Floats:
    """Return the mean over classes, ignoring NaN."""
    return divide_or_nan(np.nansum(by_class, axis=0), (~np.isnan(by_class)).sum(axis=0))
