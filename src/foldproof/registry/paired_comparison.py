"""The paired comparison of two models' predictions, also where censored rows leave it undetermined.

A champion chose the censored rows. Leaving them out favors the model that differs more from it, whose own best rows
remain. Presuming them positive favors the other. That may be either model, since the one that blocked can be a refit or
an earlier champion, and the challenger learns from its scores. docs/promotion.md explains the rule.
"""

import numpy as np

from foldproof.data.arrays import Mask
from foldproof.data.weights import fill_weights
from foldproof.modeling.metrics import (
    RankCounts,
    compute_average_precision,
    compute_interval,
    compute_ranks,
    create_difference_statistic,
    create_ranking_statistic,
)
from foldproof.modeling.scoring import CensoredScores, Predictions, presume_positive
from foldproof.schemas.metrics import CensoredComparison, Comparison, Interval
from foldproof.schemas.protocol import BootstrapParams, ProtocolParams


def compare_predictions(
    challenger: Predictions, baseline: Predictions, version: str, bootstrap: BootstrapParams
) -> Comparison:
    """Compute the gain in average precision of `challenger` over the `baseline` predictions of `version`."""
    y, weights = challenger.y, challenger.weights
    challenger_statistic = create_ranking_statistic(RankCounts.compute_average_precision, y, challenger.scores, weights)
    baseline_statistic = create_ranking_statistic(RankCounts.compute_average_precision, y, baseline.scores, weights)
    return Comparison(
        champion=version,
        average_precision=compute_average_precision(y, baseline.scores, weights) or 0,
        gain=compute_interval(
            create_difference_statistic(challenger_statistic, baseline_statistic), challenger.rows, bootstrap, lowest=-1
        ),
    )


def compare_censored_predictions(
    challenger: tuple[Predictions, CensoredScores],
    baseline: tuple[Predictions, CensoredScores],
    version: str,
    protocol: ProtocolParams,
) -> Comparison:
    """Compare `challenger` with `baseline`, each a model's labeled predictions and its scores of the censored rows.

    The gain's interval spans both treatments of the censored rows. Its value treats the models alike: it is measured
    without the rows that either of them would have blocked.
    """
    labeled, censored = challenger
    uncensored = compare_predictions(labeled, baseline[0], version, protocol.bootstrap)
    rows = np.concatenate([labeled.rows, censored.rows])
    order = np.argsort(rows, kind="stable")
    rows, is_censored = rows[order], order >= len(labeled.rows)
    presumed_y = np.concatenate([labeled.y, presume_positive(baseline[1].scores)])[order]
    weights = np.concatenate([fill_weights(labeled.weights, len(labeled.y)), censored.weights])[order]
    presumed = [
        Predictions(rows, presumed_y, np.concatenate([predictions.scores, others.scores])[order], weights=weights)
        for predictions, others in (challenger, baseline)
    ]
    if_positive = compare_predictions(presumed[0], presumed[1], version, protocol.bootstrap)
    gains = uncensored.gain, if_positive.gain
    low, high = min(gain.low for gain in gains), max(gain.high for gain in gains)

    censored_weight = censored.weights.sum()
    challenger_ranks, baseline_ranks = (compute_ranks(part.scores.sum(axis=1), weights) for part in presumed)
    is_common = ~is_censored & (np.minimum(challenger_ranks, baseline_ranks) > censored_weight)
    value = _score_rows(presumed[0], is_common) - _score_rows(presumed[1], is_common)
    is_demoted = challenger_ranks > protocol.censoring.retained_rank_factor * censored_weight
    demoted_weight = weights[is_censored & (baseline_ranks <= censored_weight) & is_demoted].sum()
    return uncensored.copy_with(
        gain=Interval(value=min(max(value, low), high), low=low, high=high),
        censoring=CensoredComparison(
            censored_count=len(censored.rows),
            uncensored_gain=uncensored.gain,
            presumed_average_precision=if_positive.average_precision,
            presumed_gain=if_positive.gain,
            demoted_fraction=demoted_weight / censored_weight,
        ),
    )


def _score_rows(predictions: Predictions, mask: Mask) -> float:
    weights = fill_weights(predictions.weights, len(mask))
    return compute_average_precision(predictions.y[mask], predictions.scores[mask], weights[mask]) or 0
