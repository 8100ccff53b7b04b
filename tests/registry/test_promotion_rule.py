"""The promotion rule, as pure functions of the challenger's scores and the champion's state."""

import runpy
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from simulator import ROOT, get_day, replace_path

from foldproof.modeling.scoring import Predictions
from foldproof.registry.promotion_rule import (
    AucEstimate,
    Challenger,
    ComparisonResults,
    Incompatibility,
    PromotionState,
    decide_promotion,
    describe_insufficient_auc,
    get_next_reference,
    select_pooled_versions,
)
from foldproof.schemas.base import Window
from foldproof.schemas.metrics import Comparison, Interval, PromotionDecision
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL

NO_CHAMPION = PromotionState(champion=None, champion_scored=False, pinned=False, has_newer_version=False)
WITH_CHAMPION = replace(NO_CHAMPION, champion="old", champion_scored=True)
COLUMN_MISSING = ComparisonResults(incompatibility=Incompatibility("it needs 'fee'", is_column_missing=True))


def build_challenger(positives=60, negatives=600, skill=2, on_folds=0.5):
    random = np.random.default_rng(0)
    y = random.permutation(np.repeat([0, 1], [negatives, positives])).astype(np.int16)
    test = Predictions(np.arange(len(y)), y, random.normal(skill * y)[:, None])
    return Challenger(test, AucEstimate.from_class_counts(on_folds, [3 * negatives, 3 * positives]))


def build_comparison(value, half_width=0.02, over="old"):
    """Build a comparison with a champion at 0.5, which allows a loss of 0.025 currently and 0.05 in format 1."""
    interval = Interval(value=value, low=value - half_width, high=value + half_width)
    return Comparison(champion=over, average_precision=0.5, gain=interval)


UNCERTAIN_LOSS = build_comparison(-0.08, half_width=0.3)


@pytest.mark.parametrize(
    ("state", "results", "promoted", "reason"),
    [
        (NO_CHAMPION, ComparisonResults(), True, "it clearly beats chance in ROC AUC"),
        (WITH_CHAMPION, ComparisonResults(build_comparison(-0.024)), True, "shows no material loss"),
        (WITH_CHAMPION, ComparisonResults(build_comparison(-0.026)), False, "it is materially worse than old"),
        (WITH_CHAMPION, ComparisonResults(UNCERTAIN_LOSS), True, "shows no material loss"),
        (
            WITH_CHAMPION,
            ComparisonResults(build_comparison(-0.1, half_width=0.3)),
            False,
            "it is materially worse than old",
        ),
        (
            WITH_CHAMPION,
            ComparisonResults(build_comparison(0), reference=build_comparison(-0.024, over="best")),
            True,
            "0.024 below the earlier champion best",
        ),
        (
            WITH_CHAMPION,
            ComparisonResults(build_comparison(0), reference=build_comparison(-0.026, over="best")),
            False,
            "worse than the earlier champion best",
        ),
        (
            WITH_CHAMPION,
            ComparisonResults(UNCERTAIN_LOSS, previous=[UNCERTAIN_LOSS] * 3),
            False,
            "and was -0.080 on 3 earlier windows",
        ),
        (
            WITH_CHAMPION,
            ComparisonResults(UNCERTAIN_LOSS, previous=[build_comparison(-0.4, over="another")] * 3),
            True,
            "shows no material loss",
        ),
        (
            WITH_CHAMPION,
            ComparisonResults(build_comparison(0.01), previous=[build_comparison(-0.4)] * 3),
            True,
            "shows no material loss",
        ),
        (WITH_CHAMPION, ComparisonResults(), False, "not compared with the champion old"),
        (
            WITH_CHAMPION,
            ComparisonResults(build_comparison(0, over="older")),
            False,
            "not compared with the champion old",
        ),
        (
            WITH_CHAMPION,
            ComparisonResults(incompatibility=Incompatibility("it predicts another label")),
            False,
            "with old: it predicts another label",
        ),
        (
            WITH_CHAMPION,
            COLUMN_MISSING,
            True,
            "old can no longer score new rows, so there was no comparison: it needs 'fee'",
        ),
        (WITH_CHAMPION, ComparisonResults(champion_corrupt=True), True, "the champion old is corrupt"),
        (
            replace(WITH_CHAMPION, champion_scored=False),
            ComparisonResults(incompatibility=Incompatibility("any")),
            True,
            "old was never scored",
        ),
        (
            replace(WITH_CHAMPION, pinned=True),
            ComparisonResults(build_comparison(0)),
            False,
            "a rollback has pinned old",
        ),
        (
            replace(WITH_CHAMPION, pinned=True),
            ComparisonResults(champion_corrupt=True),
            False,
            "a rollback has pinned old",
        ),
        (
            replace(WITH_CHAMPION, has_newer_version=True),
            ComparisonResults(build_comparison(0)),
            False,
            "a later as-of",
        ),
    ],
)
def test_decision_for_skilled_challenger(state, results, promoted, reason):
    decision = decide_promotion(build_challenger(), state, results, None, CURRENT_PROTOCOL)
    assert decision.promoted == promoted and reason in decision.reason
    assert (decision.comparison, decision.reference) == (results.comparison, results.reference)
    assert (decision.champion_corrupt, decision.champion_lacks_column) == (
        results.champion_corrupt,
        results == COLUMN_MISSING,
    )


@pytest.mark.parametrize(
    ("results", "promoted"),
    [
        (ComparisonResults(build_comparison(0, 0.05)), True),
        (ComparisonResults(build_comparison(0, 0.051)), False),
        (COLUMN_MISSING, False),
    ],
)
def test_format_1_requires_interval_to_exclude_loss(results, promoted):
    assert decide_promotion(build_challenger(), WITH_CHAMPION, results, None, FORMAT_1_PROTOCOL).promoted == promoted


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ({"positives": 9}, "10 of each class are needed"),
        ({"negatives": 9}, "10 of each class are needed"),
        ({"skill": 0, "on_folds": 0.95}, "does not clearly beat chance"),
    ],
)
@pytest.mark.parametrize(
    ("state", "results"),
    [
        (NO_CHAMPION, ComparisonResults()),
        (WITH_CHAMPION, ComparisonResults(build_comparison(0))),
        (WITH_CHAMPION, ComparisonResults(champion_corrupt=True)),
        (WITH_CHAMPION, COLUMN_MISSING),
    ],
)
def test_challenger_without_evidence_is_never_promoted(rows, reason, state, results):
    decision = decide_promotion(build_challenger(**rows), state, results, None, CURRENT_PROTOCOL)
    assert not decision.promoted and reason in decision.reason


def test_marginal_test_auc_requires_support_from_folds():
    def build_weak_challenger(on_folds):
        return build_challenger(skill=0.2, on_folds=on_folds)

    assert describe_insufficient_auc(build_weak_challenger(0.5), FORMAT_1_PROTOCOL) is None
    assert "a random model can reach its ROC AUC" in describe_insufficient_auc(
        build_weak_challenger(0.5), CURRENT_PROTOCOL
    )
    assert describe_insufficient_auc(build_weak_challenger(0.62), CURRENT_PROTOCOL) is None


def test_duplicate_rows_add_no_evidence():
    original = build_challenger(skill=0.2).test
    copied = Predictions(
        np.repeat(original.rows << 32, 9), np.repeat(original.y, 9), np.repeat(original.scores, 9, axis=0)
    )
    protocol = replace_path(CURRENT_PROTOCOL, "bootstrap.most_blocks", 660)
    assert "a random model can reach" in describe_insufficient_auc(
        Challenger(copied, AucEstimate.from_class_counts(0.5, [9_000, 900])), protocol
    )


def test_hold_reason_takes_precedence():
    for state in (NO_CHAMPION, replace(WITH_CHAMPION, pinned=True)):
        decision = decide_promotion(
            build_challenger(), state, ComparisonResults(), "promotion is by hand", CURRENT_PROTOCOL
        )
        assert (decision.promoted, decision.reason) == (False, "promotion is by hand")


@pytest.mark.parametrize(
    ("comparison", "reference", "expected"),
    [
        (None, None, None),
        (build_comparison(0.01), None, "old"),
        (build_comparison(0.03), None, None),
        (build_comparison(0.03), build_comparison(0.01, over="best"), "best"),
        (build_comparison(0.01), build_comparison(0.03, over="best"), None),
    ],
)
def test_reference_model_stays_until_significantly_beaten(comparison, reference, expected):
    assert (
        get_next_reference(PromotionDecision(promoted=True, reason="", comparison=comparison, reference=reference))
        == expected
    )


def test_pooled_versions_have_disjoint_test_windows():
    windows = {
        str(day_index): Window(first=get_day(day_index), last=get_day(day_index + 6))
        for day_index in range(40)
        if day_index != 26
    }
    windows["33 again"] = windows["33"]
    current_window = Window(first=get_day(40), last=get_day(46))
    assert select_pooled_versions(current_window, windows, CURRENT_PROTOCOL.promotion.non_inferiority) == [
        "33 again",
        "25",
        "18",
    ]


@pytest.fixture(scope="module")
def simulation():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "promotion.py")))


def compute_mean(simulation, metric, scenario, archive_count):
    return fmean(
        metric(simulation.Simulation(scenario, seed), simulation.NEW_PROTOCOL) for seed in range(archive_count)
    )


def test_promotion_keeps_up_with_drift(simulation):
    assert (
        compute_mean(simulation, simulation.compute_mean_precision, simulation.make_drift_scenario(25), 2)
        > 0.95 * simulation.BASELINE_PRECISION
    )


def test_promotion_stops_gradual_decline(simulation):
    scenario = simulation.Scenario(20, 600, simulation.get_declining_strength)
    assert (
        compute_mean(simulation, simulation.compute_final_precision, scenario, 1) > 0.9 * simulation.BASELINE_PRECISION
    )


def test_promotion_rejects_random_model(simulation):
    assert compute_mean(simulation, simulation.has_champion, simulation.make_noise_scenario(25), 5) == 0
