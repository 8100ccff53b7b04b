"""The confidence interval of precision on weighted rows.

If each negative represents many rows, a few sampled false positives determine the precision. Its distribution is then
skewed: a symmetric interval reaches 0 despite many true positives, and has no width without a false positive. So the
interval is computed for the sampled rows, and its bounds are converted with each class's weight.
"""

import numpy as np

from foldproof.data.arrays import Floats, Mask, RowKeys
from foldproof.modeling.metrics import (
    compute_interval,
    compute_wilson_bounds,
    create_ratio_statistic,
    get_t_critical_value,
)
from foldproof.schemas.metrics import Interval
from foldproof.schemas.protocol import BootstrapParams


def compute_weighted_precision_interval(
    rows: RowKeys, y_true: Mask, is_alert: Mask, weights: Floats, bootstrap: BootstrapParams
) -> Interval:
    """Return the confidence interval of the weighted precision of `is_alert`, which must have an alert."""
    positive_weight, negative_weight = (
        _compute_row_weight(weights[mask], is_alert[mask]) for mask in (y_true, ~y_true)
    )
    sampled_alerts = is_alert * weights / np.where(y_true, positive_weight, negative_weight)
    statistic = create_ratio_statistic(
        np.ones(len(rows), np.int16), (y_true * sampled_alerts)[:, None], sampled_alerts[:, None]
    )
    sampled = compute_interval(statistic, rows, bootstrap)
    critical_value = get_t_critical_value(len(rows) + 1, bootstrap.confidence)
    low, high = compute_wilson_bounds(sampled.value, float(sampled_alerts.sum()), critical_value)

    def apply_class_weights(precision: float) -> float:
        return precision * positive_weight / (precision * positive_weight + (1 - precision) * negative_weight)

    return Interval(
        value=apply_class_weights(sampled.value),
        low=apply_class_weights(min(low, sampled.low)),
        high=apply_class_weights(max(high, sampled.high)),
    )


def _compute_row_weight(weights: Floats, is_alert: Mask) -> float:
    """Return the weight of one effective row among the alerts of a class, or 1 if the class has no rows.

    Few alerts can lack any row with a high weight, so it is at least that of all rows of the class.
    """
    parts = [part for part in (weights, weights[is_alert]) if len(part)]
    return max((float(np.average(part, weights=part)) for part in parts), default=1.0)
