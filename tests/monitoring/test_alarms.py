"""Production performance and its alarms, computed from simulated scores."""

import numpy as np
import pytest
from logged_days import compute_simulated_period, simulate_scored_day
from simulator import get_day

from foldproof.monitoring.alarms import check_alarms
from foldproof.monitoring.metrics import compute_period, sample_positives_evenly
from foldproof.schemas.base import Window
from foldproof.schemas.ingestion import AlertRate, PerformanceMetrics, ProductionPerformance
from foldproof.schemas.metrics import Interval
from foldproof.schemas.releases import CURRENT_PROTOCOL


def list_alarm_names(**fields):
    return [alarm.check for alarm in check_alarms(ProductionPerformance(**fields), CURRENT_PROTOCOL)]


@pytest.mark.parametrize(
    ("separation", "positives", "alarms"), [(2.5, 300, []), (4, 300, []), (1.5, 300, ["shortfall"]), (1.5, 3, [])]
)
def test_performance_alarm_requires_significant_drop(separation, positives, alarms):
    assert list_alarm_names(overall=compute_simulated_period([simulate_scored_day(1, separation, positives)])) == alarms


def test_recent_drop_raises_alarm_despite_good_overall_score():
    days = [simulate_scored_day(number, 2.8 if number < 21 else 1.2) for number in range(28)]
    assert list_alarm_names(overall=compute_simulated_period(days)) == []
    assert list_alarm_names(overall=compute_simulated_period(days), recent=compute_simulated_period(days[-7:])) == [
        "shortfall"
    ]


@pytest.mark.parametrize(
    ("alerts", "tested", "alarm"),
    [(100, 100, False), (190, 100, False), (400, 100, True), (20, 100, True), (0, 4, False), (0, 0, False)],
)
def test_alert_rate_alarm_requires_significant_deviation(alerts, tested, alarm):
    week = Window(first=get_day(0), last=get_day(6))
    rate = AlertRate(window=week, rows=10_000, alerts=alerts, test_row_count=10_000, test_rate=tested / 10_000)
    assert list_alarm_names(alert_rate=rate) == (["alert_rate"] if alarm else [])


def test_prospective_score_excludes_retrospective_days():
    retrospective = simulate_scored_day(1, prospective=False)
    enough, too_few = (
        compute_simulated_period([retrospective, simulate_scored_day(2, prelabeled_count=known)]) for known in (5, 33)
    )
    assert (enough.prospective, enough.production.rows, enough.prelabeled_count) == (True, 995, 5)
    assert (too_few.prospective, too_few.production.rows, too_few.prelabeled_count) == (False, 2_000, 0)


def test_baseline_is_weighted_by_rows_per_champion():
    baseline_scores = {"2024-01-01.1": 0.2, "2024-01-02.1": 0.6}

    def get_baseline(champion, _):
        value = baseline_scores[champion]
        return PerformanceMetrics(rows=100, positives=10, average_precision=Interval(value=value, low=0, high=1))

    days = [simulate_scored_day(1, positives=10), simulate_scored_day(2, positives=30, champion="2024-01-02.1")]
    both = compute_period(days, get_baseline, CURRENT_PROTOCOL.monitoring, CURRENT_PROTOCOL.bootstrap)
    assert (both.champions, both.baseline.average_precision.value) == (list(baseline_scores), pytest.approx(0.5))


def test_positives_are_sampled_evenly_by_score():
    predictions = simulate_scored_day(1).predictions
    mask = sample_positives_evenly(predictions, 0.25)
    ranks = np.argsort(np.argsort(predictions.scores[:40, 0]))
    assert mask.sum() == 10 and sorted(ranks[mask[:40]] // 4) == list(range(10))
