"""Simulated out-of-fold predictions, to test candidate selection and racing without fitting models."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from foldproof.modeling.racing import screen_candidates, select_skipped_candidates
from foldproof.modeling.selection import CandidatePredictions, OutOfFoldPredictions, create_calibrator, select_candidate
from foldproof.schemas.fits import Candidate


def select_simulated_candidate(skills, protocol, seed=0, rows=2_100):
    """Select a candidate from simulated predictions. `skills` maps each strategy to its class separation."""
    return select_candidate(simulate_predictions(skills, seed, rows), create_calibrator(protocol), protocol)


def screen_simulated_candidates(skills, protocol, seed=0, rows=2_100):
    """Run the screening round, and map each eliminated candidate's name to the candidate that beat it."""
    screening = screen_candidates(simulate_predictions(skills, seed, rows), create_calibrator(protocol), protocol)
    return {eliminated.result.candidate.name: eliminated.baseline for eliminated in screening.eliminated}


def simulate_predictions(skills, seed=0, rows=2_100):
    """Simulate out-of-fold predictions. A margin is the strategy's skill times the label, plus mostly shared noise."""
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < 0.05).astype(np.int16)
    shared_noise = rng.normal(size=rows)
    candidates = []
    for strategy, skill in skills.items():
        margins = 1.5 * skill * y + shared_noise + rng.normal(0, 0.3, rows)
        candidates.append(
            CandidatePredictions(Candidate(strategy=strategy), 10, [margins[:, None].astype(np.float32)], ["0" * 64])
        )
    row_keys = (np.arange(rows) * 21 // rows << 32) + np.arange(rows)
    return OutOfFoldPredictions([SimpleNamespace(y=y, rows=row_keys, weights=None)], y, None, candidates)


def list_skipped_candidates(skill, protocol):
    """List the skipped candidates, given SMOTE's `skill` at a ratio with three synthetic rows per real one."""
    predictions = simulate_predictions({"none": 1, "smote": skill})
    unsampled, sampler = predictions.candidates
    low_ratio, full_balance = (Candidate(strategy="smote", ratio=ratio) for ratio in (0.1, "auto"))
    screening = screen_candidates(
        replace(predictions, candidates=[unsampled, replace(sampler, candidate=low_ratio)]),
        create_calibrator(protocol),
        protocol,
    )
    trial = SimpleNamespace(candidate=low_ratio, synthetic_count=300)
    newest = SimpleNamespace(
        train=SimpleNamespace(positives=100), find_trial=lambda other: trial if other == low_ratio else None
    )
    return [
        other.candidate.name
        for other in select_skipped_candidates(
            [unsampled.candidate, low_ratio, full_balance], newest, screening, protocol.racing
        )
    ]
