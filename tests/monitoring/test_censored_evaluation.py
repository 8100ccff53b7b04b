"""Inverse propensity weights, intervals, alarms and comparisons where the highest scores were blocked."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from censored_scores import block_day, compare_models
from hypothesis import given
from hypothesis import strategies as st
from logged_days import compute_simulated_period, simulate_scored_day

from foldproof.data.censoring import DecidedRows, compute_representation
from foldproof.data.labels import UNKNOWN
from foldproof.modeling.scoring import Predictions
from foldproof.monitoring.alarms import check_alarms
from foldproof.monitoring.metrics import compute_performance
from foldproof.monitoring.performance import LabeledDay, split_by_origin
from foldproof.registry.promotion_rule import (
    AucEstimate,
    Challenger,
    ComparisonResults,
    PromotionState,
    decide_promotion,
)
from foldproof.schemas.ingestion import ProductionPerformance
from foldproof.schemas.releases import CURRENT_PROTOCOL

DAYS = [simulate_scored_day(number) for number in range(28)]
TRUE_SCORE = compute_simulated_period(DAYS).production.average_precision.value


def create_decided_rows(*groups):
    """Create rows from `groups` of a row count, a class, whether they were blocked, and a propensity."""
    counts, *columns = zip(*groups, strict=True)
    return DecidedRows(np.arange(sum(counts)), *(np.repeat(column, counts) for column in columns), np.ones(sum(counts)))


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(-1, 2), st.booleans(), st.sampled_from([0, 0.05, 0.5]))))
def test_every_censored_row_is_represented_once_or_reported(groups):
    groups = [
        (count, y, blocked or y == UNKNOWN or not propensity, propensity) for count, y, blocked, propensity in groups
    ]
    decided = create_decided_rows((1, UNKNOWN, True, 0.05), *groups)
    representation = compute_representation(decided)
    added_weights = representation.control_weights - 1
    assert (added_weights >= 0).all()
    assert added_weights.sum() + len(representation.unrepresented_rows) == pytest.approx(decided.censored.sum())
    assert not decided.blocked[representation.control_rows].any()
    assert decided.censored[representation.unrepresented_rows].all()


def test_selective_reviews_do_not_count_twice():
    # 60% of the 200 alerts are positive, and reviews have confirmed 100 of the 114 blocked positives.
    control = (6, 1, False, 0.05), (4, 0, False, 0.05)
    representation = compute_representation(
        create_decided_rows(*control, (100, 1, True, 0.05), (90, UNKNOWN, True, 0.05))
    )
    assert representation.control_weights[:6].sum() + 100 == pytest.approx(120)


@pytest.mark.parametrize(("blocked_count", "unrepresented_count"), [(200, 0), (2_000, 2_000)])
def test_blocked_rows_without_propensity_are_represented_if_their_count_fits(blocked_count, unrepresented_count):
    decided = create_decided_rows((10, 1, False, 0.05), (blocked_count, UNKNOWN, True, 0))
    assert len(compute_representation(decided).unrepresented_rows) == unrepresented_count


@pytest.mark.parametrize("reviewed_fractions", [(0, 0), (0, 0.5), (0.5, 0.5)])
def test_control_group_recovers_production_performance(reviewed_fractions):
    period = compute_simulated_period([block_day(day, 0.1, reviewed_fractions=reviewed_fractions) for day in DAYS])
    score = period.production.average_precision
    assert score.low < TRUE_SCORE < score.high and score.high - score.low < 0.25
    assert period.censored_count + period.production.rows == 28_000 and 80 < period.control_count < 150
    assert not check_alarms(ProductionPerformance(overall=period), CURRENT_PROTOCOL)


def test_control_group_detects_a_real_drop():
    days = [block_day(simulate_scored_day(number, separation=1.2), 0.1) for number in range(28)]
    assert check_alarms(ProductionPerformance(overall=compute_simulated_period(days)), CURRENT_PROTOCOL)


def test_performance_is_unknown_without_control_group():
    period = compute_simulated_period([block_day(day, 0) for day in DAYS])
    assert (period.production.average_precision, period.is_censored, period.unrepresented_count) == (None, True, 1_120)
    assert not check_alarms(ProductionPerformance(overall=period), CURRENT_PROTOCOL)


def test_reviews_before_the_scores_make_the_period_retrospective():
    days = [block_day(day, 0, reviewed_fractions=(1, 1)) for day in DAYS]
    assert compute_simulated_period(days).prospective
    known = [np.isin(day.predictions.rows, day.decided.rows[day.decided.y > 0]) for day in days]
    period = compute_simulated_period([replace(day, is_prelabeled=mask) for day, mask in zip(days, known, strict=True)])
    assert not period.prospective and period.production.average_precision.value == TRUE_SCORE


def test_censored_rows_count_under_the_version_that_served_them():
    day = block_day(DAYS[0], 0.2)

    def create_origins(rows):
        return pl.DataFrame(
            {"version": np.where(rows % 2, "odd", "even"), "served": True, "prospective": True, "lag": 0}
        )

    origins, decided_origins = create_origins(day.predictions.rows), create_origins(day.decided.rows)
    parts = split_by_origin([LabeledDay(**vars(day), origins=origins, decided_origins=decided_origins)])
    assert {part.champion: set(part.decided.rows % 2) for part in parts} == {"even": {0}, "odd": {1}}
    assert sum(len(part.decided.rows) for part in split_by_origin(parts)) == 40


def test_interval_allows_for_positives_that_the_control_group_missed():
    is_control, index = np.arange(2_000) < 8, np.arange(2_000)
    y = (~is_control & (index % 20 == 0)).astype(np.int16)
    predictions = Predictions(index, y, -index[:, None] * 1.0, weights=np.where(is_control, 50.0, 1))
    bootstrap_only = compute_performance(predictions, CURRENT_PROTOCOL.bootstrap).average_precision
    widened = compute_performance(replace(predictions, is_control=is_control), CURRENT_PROTOCOL.bootstrap)
    assert bootstrap_only.high < 0.1 and widened.average_precision.high > 0.2


def decide(comparison):
    state = PromotionState(comparison.champion, champion_scored=True, pinned=False, has_newer_version=False)
    challenger = Challenger(DAYS[0].predictions, AucEstimate(0.9, 0.01))
    return decide_promotion(challenger, state, ComparisonResults(comparison), None, CURRENT_PROTOCOL)


def test_comparison_of_equal_models_favors_neither():
    comparisons = [compare_models(lambda scores, *_: scores, seed=seed) for seed in range(8)]
    assert np.mean([comparison.censoring.uncensored_gain.value for comparison in comparisons]) > 0.04
    assert abs(np.mean([comparison.gain.value for comparison in comparisons])) < 0.02
    for decision in map(decide, comparisons):
        assert decision.promoted and "The data cannot settle" in decision.reason


def test_challenger_that_resembles_the_blocking_model_is_not_rejected_for_it():
    comparisons = [
        compare_models(lambda scores, *_: scores, seed=seed, blocks_like_challenger=True) for seed in range(4)
    ]
    assert np.mean([comparison.censoring.uncensored_gain.value for comparison in comparisons]) < -0.04
    assert all(decide(comparison).promoted for comparison in comparisons)


@pytest.mark.parametrize(
    ("transform", "is_promoted", "reason"),
    [
        (lambda scores, y, blocked: scores - 9 * blocked, False, "gives a low rank to 100% of the censored rows"),
        (lambda scores, y, blocked: scores - y * ~blocked, False, "on the same uncensored rows"),
        (lambda scores, y, blocked: scores + 9 * (y | blocked), True, "and the champion: its average precision"),
    ],
)
def test_comparison_decides_what_the_data_shows(transform, is_promoted, reason):
    decision = decide(compare_models(transform))
    assert decision.promoted == is_promoted and reason in decision.reason
