"""Confidence intervals that allow for a small control group.

A bootstrap sees only the outcomes that occurred. If no control row is positive, it takes every censored row for a
negative in every resample. So an interval must also cover the metric at both Wilson bounds of the control group's
positive rate.
"""

from collections.abc import Callable

import numpy as np

from foldproof.modeling.metrics import Statistic, compute_interval, compute_wilson_bounds, get_t_critical_value
from foldproof.modeling.scoring import Predictions, presume_positive
from foldproof.schemas.metrics import Interval
from foldproof.schemas.protocol import BootstrapParams


def compute_metric_interval(
    create_statistic: Callable[[Predictions], Statistic], predictions: Predictions, bootstrap: BootstrapParams
) -> Interval:
    """Return the confidence interval of a metric from 0 to 1, which `create_statistic` defines, on `predictions`."""
    interval = compute_interval(create_statistic(predictions), predictions.rows, bootstrap)
    return widen_for_control_group(interval, create_statistic, predictions, bootstrap)


def widen_for_control_group(
    interval: Interval,
    create_statistic: Callable[[Predictions], Statistic],
    predictions: Predictions,
    bootstrap: BootstrapParams,
) -> Interval:
    """Return `interval`, widened to cover the metric at both Wilson bounds of the control group's positive rate."""
    is_control, weights = predictions.is_control, predictions.weights
    if is_control is None or weights is None or not is_control.any():
        return interval
    rate = float(np.average(predictions.y[is_control] > 0, weights=weights[is_control]))
    z_score = get_t_critical_value(len(predictions.y) + 1, bootstrap.confidence)
    values = [interval.low, interval.high]
    for bound in compute_wilson_bounds(rate, int(is_control.sum()), z_score):
        shifted = _shift_control_rate(predictions, rate, bound)
        values += create_statistic(shifted)(np.zeros(len(shifted.y), np.intp))(np.ones((1, 1))).tolist()
    return interval.copy_with(low=max(0, float(np.nanmin(values))), high=min(1, float(np.nanmax(values))))


def _shift_control_rate(predictions: Predictions, rate: float, target_rate: float) -> Predictions:
    """Move weight between the classes of the control rows, so that their positive `rate` becomes `target_rate`."""
    assert predictions.is_control is not None and predictions.weights is not None
    is_increase = target_rate > rate
    fraction = abs(target_rate - rate) / ((1 - rate if is_increase else rate) or 1)
    is_donor = predictions.is_control & ((predictions.y == 0) == is_increase)
    scores, moved = predictions.scores[is_donor], fraction * predictions.weights[is_donor]
    return Predictions(
        np.append(predictions.rows, predictions.rows[is_donor]),
        np.append(predictions.y, presume_positive(scores) * is_increase),
        np.concatenate([predictions.scores, scores]),
        weights=np.append(predictions.weights * (1 - fraction * is_donor), moved),
    )
