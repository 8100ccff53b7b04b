"""Simulate the promotion rule over many runs, on scores whose true average precision is known.

A model's score is its strength for a positive, plus noise that models mostly share. Each run is tested on the last
seven days, so test windows overlap as real ones do. To save time, intervals use 100 bootstrap draws.

The rule was tuned with `python promotion.py 1000`, and the table in the docs uses the seeds from 0.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from statistics import fmean

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri
from threadpoolctl import threadpool_limits

from foldproof.data.arrays import make_row_keys
from foldproof.modeling.scoring import Predictions
from foldproof.registry.paired_comparison import compare_predictions
from foldproof.registry.promotion_rule import (
    AucEstimate,
    Challenger,
    ComparisonResults,
    PromotionState,
    decide_promotion,
    get_next_reference,
    select_pooled_versions,
)
from foldproof.schemas.base import Window
from foldproof.schemas.metrics import PromotionDecision
from foldproof.schemas.protocol import ProtocolParams
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL

WEEK, FOLDS, TRIALS_ON_FOLDS = 7, 3, 10
POSITIVE_FRACTION = 0.02
BASELINE_PRECISION = 0.32  # the average precision of a newly trained model
FAST_BOOTSTRAP = CURRENT_PROTOCOL.bootstrap.copy_with(draws=100)
OLD_PROTOCOL, NEW_PROTOCOL = (
    protocol.copy_with(bootstrap=FAST_BOOTSTRAP) for protocol in (FORMAT_1_PROTOCOL, CURRENT_PROTOCOL)
)


def compute_true_precision(strength: float) -> float:
    """Return the expected average precision of a model with the class separation `strength`."""
    recall = (np.arange(200) + 0.5) / 200
    true_positives, false_positives = (
        POSITIVE_FRACTION * recall,
        (1 - POSITIVE_FRACTION) * ndtr(ndtri(recall) - strength),
    )
    return float(np.mean(true_positives / (true_positives + false_positives)))


@cache
def solve_strength(precision: float) -> float:
    """Return the class separation whose expected average precision is `precision`."""
    return brentq(lambda strength: compute_true_precision(strength) - precision, -1, 8)


@dataclass(frozen=True)
class Scenario:
    """The number of runs, the event rate, and how the models' strength changes."""

    runs: int
    positives: int  # a week
    strength: Callable[[int], float]  # of each run's model when it is new
    decay: float = 0  # of a model's strength, per run
    shared_noise: float = 0.8


class Simulation:
    """One archive's simulated rows and models. A model is identified by the index of its run."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario, self.seed = scenario, seed
        self.daily_rows = round(scenario.positives / POSITIVE_FRACTION / WEEK)
        rng, days = np.random.default_rng(seed), scenario.runs + WEEK
        self.y = (rng.random((days, self.daily_rows)) < POSITIVE_FRACTION).astype(np.int16)
        self.noise = rng.normal(size=self.y.shape)
        self.rows = np.array(
            [make_row_keys(self.get_window(day).first, np.arange(self.daily_rows)) for day in range(days)]
        )
        # The folds change weekly, and report the maximum over the candidates and tree counts that were tried.
        self.selection_bias = rng.normal(size=(days // WEEK, TRIALS_ON_FOLDS)).max(axis=1)

    def get_window(self, run: int) -> Window:
        """Return the test window of `run`."""
        first = date(2024, 1, 1) + timedelta(run)
        return Window(first=first, last=first + timedelta(WEEK - 1))

    def get_strength(self, model: int, run: int) -> float:
        """Return the strength of `model` after its decay until `run`."""
        return self.scenario.strength(model) * (1 - self.scenario.decay) ** (run - model)

    def get_predictions(self, model: int, run: int) -> Predictions:
        """Return the predictions of `model` on the test window of `run`."""
        days, shared = slice(run, run + WEEK), self.scenario.shared_noise
        own_noise = [
            np.random.default_rng([self.seed, model, day]).normal(size=self.daily_rows)
            for day in range(run, run + WEEK)
        ]
        noise = np.sqrt(shared) * self.noise[days] + np.sqrt(1 - shared) * np.array(own_noise)
        scores = self.get_strength(model, run) * self.y[days] + noise
        return Predictions(self.rows[days].ravel(), self.y[days].ravel(), scores.reshape(-1, 1))

    def get_challenger(self, run: int) -> Challenger:
        """Return the model of `run`. Its fold scores match the first run's, so they do not reveal a worse model."""
        positives = FOLDS * self.scenario.positives
        rows = [FOLDS * WEEK * self.daily_rows - positives, positives]
        true = AucEstimate.from_class_counts(ndtr(self.scenario.strength(0) / np.sqrt(2)), rows)
        folds = AucEstimate(true.roc_auc + true.standard_error * self.selection_bias[run // WEEK], true.standard_error)
        return Challenger(self.get_predictions(run, run), folds)


def simulate_champions(
    simulation: Simulation, protocol: ProtocolParams | None, until_promoted: bool = False
) -> list[int | None]:
    """Return the champion after each run. Without a `protocol`, it is always the newest model."""
    if protocol is None:
        return list(range(simulation.scenario.runs))
    champion_by_run: list[int | None] = []
    decisions: dict[str, PromotionDecision] = {}
    champion = None
    for run in range(simulation.scenario.runs):
        challenger = simulation.get_challenger(run)
        comparisons = (
            compare_with_champion(simulation, run, challenger, champion, decisions, protocol)
            if champion
            else ComparisonResults()
        )
        state = PromotionState(champion, champion_scored=champion is not None, pinned=False, has_newer_version=False)
        decisions[str(run)] = decide_promotion(challenger, state, comparisons, None, protocol)
        if decisions[str(run)].promoted:
            champion = str(run)
        champion_by_run.append(int(champion) if champion else None)
        if champion and until_promoted:
            break
    return champion_by_run


def compare_with_champion(
    simulation: Simulation,
    run: int,
    challenger: Challenger,
    champion: str,
    decisions: dict[str, PromotionDecision],
    protocol: ProtocolParams,
) -> ComparisonResults:
    """Compare `challenger` with `champion` and, if `protocol` has one, with the reference model."""

    def compare_with(other: str):
        return compare_predictions(
            challenger.test, simulation.get_predictions(int(other), run), other, protocol.bootstrap
        )

    if (rule := protocol.promotion.non_inferiority) is None:
        return ComparisonResults(compare_with(champion))
    reference = get_next_reference(decisions[champion])
    pooled = select_pooled_versions(
        simulation.get_window(run), {name: simulation.get_window(int(name)) for name in decisions}, rule
    )
    previous = [comparison for name in pooled for comparison in decisions[name].list_comparisons()]
    return ComparisonResults(
        compare_with(champion), reference=compare_with(reference) if reference else None, previous=previous
    )


def get_true_precision(simulation: Simulation, model: int | None, run: int) -> float:
    """Return the true average precision of `model` at `run`, or the chance level without a model."""
    return POSITIVE_FRACTION if model is None else compute_true_precision(simulation.get_strength(model, run))


def compute_mean_precision(simulation: Simulation, protocol: ProtocolParams | None) -> float:
    """Return the champion's true average precision, averaged over all runs."""
    return fmean(
        get_true_precision(simulation, model, run) for run, model in enumerate(simulate_champions(simulation, protocol))
    )


def compute_final_precision(simulation: Simulation, protocol: ProtocolParams | None) -> float:
    """Return the true average precision of the last champion."""
    return get_true_precision(simulation, simulate_champions(simulation, protocol)[-1], simulation.scenario.runs - 1)


def has_champion(simulation: Simulation, protocol: ProtocolParams | None) -> float:
    """Return whether any model is promoted."""
    return simulate_champions(simulation, protocol, until_promoted=True)[-1] is not None


def is_last_promoted(simulation: Simulation, protocol: ProtocolParams | None) -> float:
    """Return whether the last run's model is promoted."""
    return simulate_champions(simulation, protocol)[-1] == simulation.scenario.runs - 1


def make_constant_strength(precision: float) -> Callable[[int], float]:
    """Return a strength function under which every new model has the average precision `precision`."""
    return lambda run: solve_strength(precision)


def get_declining_strength(run: int) -> float:
    """Return a strength whose average precision falls from 0.32 to 0.09 over forty runs."""
    return solve_strength(BASELINE_PRECISION * (0.09 / BASELINE_PRECISION) ** (run / 40))


def make_faulty_strength(precision: float) -> Callable[[int], float]:
    """Return a strength function under which only the second model has the average precision `precision`."""
    return lambda run: solve_strength(precision if run == 1 else BASELINE_PRECISION)


def make_drift_scenario(positives: int) -> Scenario:
    """Return a scenario in which a model decays from 0.32 to about 0.14 in 29 runs."""
    return Scenario(45, positives, make_constant_strength(BASELINE_PRECISION), decay=0.011)


def make_noise_scenario(positives: int) -> Scenario:
    """Return a scenario of independent random models, which maximizes the chance of a false promotion."""
    return Scenario(90, positives, make_constant_strength(POSITIVE_FRACTION), shared_noise=0)


# Each row's title, scenario and metric, and the number of archives that the metric is averaged over.
TABLE = [
    ("Drift: the champion's mean true score", make_drift_scenario(15), compute_mean_precision, 15),
    ("Drift: the champion's mean true score", make_drift_scenario(35), compute_mean_precision, 15),
    (
        "Forty worse models: the last champion's true score",
        Scenario(41, 600, get_declining_strength),
        compute_final_precision,
        10,
    ),
    (
        "Forty worse models: the last champion's true score",
        Scenario(41, 25, get_declining_strength),
        compute_final_precision,
        20,
    ),
    ("Noise: archives with a champion in 90 runs", make_noise_scenario(25), has_champion, 200),
    (
        "A random challenger is promoted",
        Scenario(2, 25, make_faulty_strength(POSITIVE_FRACTION)),
        is_last_promoted,
        100,
    ),
    ("A challenger at 0.08 is promoted", Scenario(2, 25, make_faulty_strength(0.08)), is_last_promoted, 100),
    (
        "A first model at 0.32 is promoted at once",
        Scenario(1, 25, make_constant_strength(BASELINE_PRECISION)),
        has_champion,
        100,
    ),
    (
        "A first model at 0.06 is promoted within a week",
        Scenario(7, 25, make_constant_strength(0.06)),
        has_champion,
        100,
    ),
]

if __name__ == "__main__":
    first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
    print("| | positives a week | archives | always the newest | format 1 | current |\n|---|--:|--:|--:|--:|--:|")
    with threadpool_limits(1):
        for title, scenario, metric, archives in TABLE:
            simulations = [Simulation(scenario, first_seed + n) for n in range(archives)]
            means = [
                fmean(metric(simulation, protocol) for simulation in simulations)
                for protocol in (None, OLD_PROTOCOL, NEW_PROTOCOL)
            ]
            entries = " | ".join(f"{mean:.3f}" for mean in means)
            print(f"| {title} | {scenario.positives} | {archives} | {entries} |", flush=True)
