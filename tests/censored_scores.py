"""Simulated scores of which the highest are blocked, to test evaluation under censoring without a run."""

from dataclasses import replace

import numpy as np
from logged_days import compute_simulated_period, simulate_scored_day

from foldproof.data.censoring import DecidedRows, Representation
from foldproof.data.labels import UNKNOWN, RowDecisions
from foldproof.modeling.scoring import CensoredScores, Predictions
from foldproof.monitoring.metrics import filter_predictions
from foldproof.registry.paired_comparison import compare_censored_predictions
from foldproof.registry.promotion_rule import describe_demotion
from foldproof.schemas.releases import CURRENT_PROTOCOL


def block_day(day, control_fraction, blocked_count=40, reviewed_fractions=(0, 0)):
    """Block the `blocked_count` highest scores of the mature `day`. Reviews label a fraction of each class."""
    rows, random = day.predictions, np.random.default_rng(day.day.toordinal())
    is_alert = rows.scores[:, 0] >= np.sort(rows.scores[:, 0])[-blocked_count]
    blocked = is_alert & (random.random(len(rows.y)) >= control_fraction)
    is_labeled = ~blocked | (random.random(len(rows.y)) < np.take(reviewed_fractions, rows.y))
    decisions = RowDecisions(blocked, np.where(is_alert, control_fraction, 1.0))
    decided = DecidedRows.select(rows.rows, np.where(is_labeled, rows.y, UNKNOWN), decisions, None, is_alert)
    labeled = filter_predictions(rows, is_labeled)
    return replace(day, predictions=labeled, is_prelabeled=day.is_prelabeled[is_labeled], decided=decided)


def compare_models(transform, protocol=CURRENT_PROTOCOL, seed=0, blocks_like_challenger=False):
    """Compare a champion that blocks its top 200 rows with `transform` of an equally good challenger's scores.

    `transform` also gets the classes and the mask of blocked rows. With `blocks_like_challenger`, the champion's refit
    blocks, and ranks the rows as the challenger does.
    """
    random = np.random.default_rng(seed)
    y = (random.random(5_000) < 0.06).astype(np.int16)
    champion, challenger = random.normal(2.5 * y) + 0.5 * random.normal(size=(2, len(y)))
    blocker = challenger if blocks_like_challenger else champion
    blocked = blocker >= np.sort(blocker)[-200]
    rows, models = np.arange(len(y)), []
    for scores in (transform(challenger, y, blocked), champion):
        labeled = Predictions(rows[~blocked], y[~blocked], scores[~blocked, None])
        models.append((labeled, CensoredScores(rows[blocked], np.ones(200), scores[blocked, None])))
    return compare_censored_predictions(*models, "2024-01-01.1", protocol)


def _rejects_lowered_scores(_, protocol):
    comparison = compare_models(lambda scores, _, blocked: scores - 1.5 * blocked, protocol)
    return describe_demotion(comparison, protocol.censoring) is not None


def _hides_test_metrics(_, protocol):
    representation = Representation(np.arange(0), np.ones(0), np.arange(10), np.ones(10))
    return representation.hides_metrics(np.ones(100, np.int16), None, protocol.censoring.max_unrepresented_fraction)


def _hides_production_metrics(_, protocol):
    return compute_simulated_period([block_day(simulate_scored_day(1), 0, blocked_count=4)], protocol).is_censored


CENSORING_EFFECTS = {
    "censoring.max_unrepresented_fraction": (_hides_test_metrics, CURRENT_PROTOCOL, {0.05: True, 0.2: False}),
    "censoring.retained_rank_factor": (_rejects_lowered_scores, CURRENT_PROTOCOL, {2: True, 20: False}),
    "censoring.max_demoted_fraction": (_rejects_lowered_scores, CURRENT_PROTOCOL, {0.3: True, 0.95: False}),
    "forward.max_omitted_blocked_fraction": (_hides_production_metrics, CURRENT_PROTOCOL, {0.05: True, 0.2: False}),
}
