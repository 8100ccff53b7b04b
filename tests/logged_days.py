"""Simulated days of a champion's logged predictions, to test monitoring without a run."""

import numpy as np
from simulator import get_day

from foldproof.data.arrays import make_row_keys
from foldproof.modeling.scoring import Predictions
from foldproof.monitoring.metrics import MatureDay, compute_performance, compute_period
from foldproof.schemas.releases import CURRENT_PROTOCOL


def simulate_scored_day(
    number, separation=2.5, positives=40, prelabeled_count=0, prospective=True, champion="2024-01-01.1"
):
    """Simulate a mature day with `positives` positives, whose scores are `separation` above the negatives'."""
    y = (np.arange(25 * positives) < positives).astype(np.int16)
    scores = np.random.default_rng(number).normal(separation * y)[:, None]
    predictions = Predictions(make_row_keys(get_day(number), np.arange(len(y))), y, scores)
    return MatureDay(get_day(number), champion, prospective, 0, predictions, np.arange(len(y)) < prelabeled_count)


def compute_simulated_period(days, protocol=CURRENT_PROTOCOL, positives=300):
    """Compute the production performance of `days`, against a test baseline with the default separation."""
    baseline = compute_performance(simulate_scored_day(99, positives=positives).predictions, protocol.bootstrap)
    return compute_period(days, lambda *_: baseline, protocol.monitoring, protocol.bootstrap)
