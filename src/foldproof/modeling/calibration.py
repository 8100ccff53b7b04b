"""Calibration of a learner's margins to probabilities, and selection of the alert threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from foldproof.data.arrays import AnyFloats, Floats, Labels, Mask
from foldproof.data.weights import Weights, apply_weights
from foldproof.modeling.metrics import RankCounts
from foldproof.schemas.metrics import UNREACHABLE_THRESHOLD, Calibration

# In log loss per positive row. The optimizer's own error is 10,000 times smaller.
_LOG_LOSS_TOLERANCE = 1e-3


class Sigmoid(NamedTuple):
    """The parameters of Platt scaling: a linear map from margins to log odds."""

    slope: float
    intercept: float

    def predict_proba(self, margins: AnyFloats) -> Floats:
        """Return the calibrated probability for each of `margins`."""
        return np.asarray(expit(margins.astype(np.float64) * self.slope + self.intercept))


def fit_sigmoid(y_true: Mask, margins: AnyFloats, min_slope: float, weights: Weights = None) -> Sigmoid:
    """Fit Platt scaling to the `margins` and `y_true` of real validation rows.

    `min_slope` is the lower bound of the slope on standardized margins.
    """
    margins_float64 = margins.astype(np.float64)
    weights = _normalize_weights(y_true, weights)
    mean = np.average(margins_float64, weights=weights)
    std = max(np.sqrt(np.average((margins_float64 - mean) ** 2, weights=weights)), 1e-6)
    standardized, targets = (margins_float64 - mean) / std, _smooth_targets(y_true, weights)
    positive_count, negative_count = y_true.sum(), apply_weights(~y_true, weights).sum()

    def compute_loss_and_gradient(params: Floats) -> tuple[float, Floats]:
        log_odds = params[0] * standardized + params[1]
        error = apply_weights(expit(log_odds) - targets, weights)
        gradient = np.array([(error * standardized).sum(), error.sum()])
        return _compute_log_loss(log_odds, targets, weights) / (positive_count + 1), gradient / (positive_count + 1)

    initial_params = [1.0, np.log((positive_count + 1) / (negative_count + 1))]
    bounds = [(min_slope, None), (None, None)]
    slope, intercept = minimize(compute_loss_and_gradient, initial_params, jac=True, method="L-BFGS-B", bounds=bounds).x
    return Sigmoid(float(slope / std), float(intercept - slope * mean / std))


def is_near_optimal(
    sigmoid: Sigmoid, y_true: Mask, margins: AnyFloats, min_slope: float, weights: Weights = None
) -> bool:
    """Return whether `sigmoid` has a positive slope and a log loss within tolerance of the optimum.

    The parameters are not compared, because their exact values depend on the optimizer.
    """
    weights = _normalize_weights(y_true, weights)

    def compute_loss(candidate: Sigmoid) -> float:
        log_odds = margins.astype(np.float64) * candidate.slope + candidate.intercept
        return _compute_log_loss(log_odds, _smooth_targets(y_true, weights), weights) / int(y_true.sum() + 1)

    return (
        sigmoid.slope > 0
        and compute_loss(sigmoid)
        <= compute_loss(fit_sigmoid(y_true, margins, min_slope, weights)) + _LOG_LOSS_TOLERANCE
    )


def select_thresholds(
    sigmoids: Sequence[Sigmoid],
    y: Labels,
    margins: AnyFloats,
    gains: Floats | None,
    max_alerts: float | None = None,
    weights: Weights = None,
    is_ignored: Mask | None = None,
) -> list[Calibration]:
    """Select an alert threshold for each rare class, and return it with the class's sigmoid.

    The threshold maximizes F1 or, if `gains` gives the gain of an alert on each row, the total gain. With `max_alerts`,
    all classes use one threshold that keeps to that budget. With both, that threshold is a lower bound. A row counts
    `weights` times in F1, in the total gain and in the budget. The rows in `is_ignored` count in the budget alone.
    """
    class_scores = [
        sigmoid.predict_proba(class_margins) for sigmoid, class_margins in zip(sigmoids, margins.T, strict=True)
    ]
    min_threshold = 0.0 if max_alerts is None else _fit_alert_budget(np.max(class_scores, axis=0), max_alerts, weights)
    if is_ignored is not None:
        y, weights = np.where(is_ignored, np.int16(0), y), apply_weights(~is_ignored * 1.0, weights)
    gains = None if gains is None else apply_weights(gains, weights)
    calibrations = []
    for label, (sigmoid, scores) in enumerate(zip(sigmoids, class_scores, strict=True), 1):
        if gains is not None:
            threshold = max(min_threshold, _maximize_net_value(scores, gains * (scores >= min_threshold)))
            # A row that alerts for this class gains nothing from an alert for a later class.
            gains = gains * (scores < threshold)
        elif max_alerts is None:
            threshold = _maximize_f1(y == label, scores, weights)
        else:
            threshold = min_threshold
        calibrations.append(Calibration(slope=sigmoid.slope, intercept=sigmoid.intercept, threshold=threshold))
    return calibrations


def _normalize_weights(y_true: Mask, weights: Weights) -> Weights:
    """Scale `weights` to a mean of 1 among the positives, so that smoothing does not depend on their unit."""
    return None if weights is None else weights / (weights[y_true] if y_true.any() else weights).mean()


def _smooth_targets(y_true: Mask, weights: Weights) -> Floats:
    """Return Platt's smoothed targets, which lie strictly within (0, 1) so that the slope stays finite."""
    positive_count, negative_count = y_true.sum(), apply_weights(~y_true, weights).sum()
    return np.asarray(np.where(y_true, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2)))


def _compute_log_loss(log_odds: Floats, targets: Floats, weights: Weights) -> float:
    losses = np.maximum(log_odds, 0) + np.log1p(np.exp(-np.abs(log_odds))) - targets * log_odds
    return float(apply_weights(losses, weights).sum())


def _maximize_f1(y_true: Mask, scores: Floats, weights: Weights) -> float:
    """Return the threshold on `scores` with the highest F1."""
    if not y_true.any():
        return UNREACHABLE_THRESHOLD
    ranking = RankCounts.from_scores(y_true, scores, weights=weights)
    [precision], [recall] = ranking.compute_precision_recall()
    best_index = np.argmax(precision * recall / (precision + recall))
    return _get_midpoint_below(ranking.thresholds[best_index], scores)


def _maximize_net_value(scores: Floats, gains: Floats) -> float:
    """Return the threshold on `scores` with the highest sum of `gains`, or an unreachable one if none is positive."""
    distinct, inverse = np.unique(-scores, return_inverse=True)
    cumulative_gains = np.bincount(inverse, gains).cumsum()
    return (
        _get_midpoint_below(-distinct[cumulative_gains.argmax()], scores)
        if cumulative_gains.max() > 0
        else UNREACHABLE_THRESHOLD
    )


def _fit_alert_budget(scores: Floats, max_alerts: float, weights: Weights) -> float:
    """Return the lowest threshold that raises at most `max_alerts` alerts.

    Rows with equal scores alert together, so ties can leave part of the budget unused.
    """
    distinct, row_counts = np.unique(-scores, return_counts=True)
    if weights is not None:
        row_counts = np.bincount(np.searchsorted(distinct, -scores), weights)
    within_budget = -distinct[row_counts.cumsum() <= max_alerts]
    return _get_midpoint_below(within_budget[-1], scores) if len(within_budget) else UNREACHABLE_THRESHOLD


def _get_midpoint_below(min_alert_score: float, scores: Floats) -> float:
    """Return the midpoint between `min_alert_score` and the next lower of `scores`.

    This leaves a margin, since the evaluated model's scores differ slightly from those of the fold models.
    """
    next_lower = scores[scores < min_alert_score].max(initial=0)
    return float(max((min_alert_score + next_lower) / 2, np.nextafter(0, 1)))
