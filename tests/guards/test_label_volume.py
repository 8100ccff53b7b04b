"""The label-volume guards on simulated daily counts."""

from datetime import date
from re import search

import numpy as np
import pytest
from label_series import DAY_COUNT, ONSET, change_rate, draw_counts, draw_scored_counts, list_failures
from simulator import get_day

from foldproof.exceptions import Finding
from foldproof.guards.label_volume import DailyCounts, LabelHistory, Waiver, check_label_volume
from foldproof.monitoring.alarms import check_alarms
from foldproof.schemas.base import Window
from foldproof.schemas.events import WaiverEvent
from foldproof.schemas.ingestion import AlertRate, PerformanceMetrics, PerformancePeriod, ProductionPerformance
from foldproof.schemas.metrics import Interval
from foldproof.schemas.releases import CURRENT_PROTOCOL

SEEDS = range(10)
FAULTS = {
    "lasting drop": change_rate(0.04, 0.006),
    "past outage": change_rate(0.04, 0, 30, 38),
    "corrupt day": change_rate(0.04, 1, 50, 51),
    "corrupt first day": change_rate(0.04, 1, 0, 1),
    "partly corrupt day": change_rate(0.04, 0.5, 50, 51),
    "lasting inversion": change_rate(0.04, 0.96, 25),
}
BENIGN_RATES = {
    "constant": 0.04,
    "fall by a third": change_rate(0.04, 0.027),
    "threefold rise": change_rate(0.04, 0.12),
    "quiet weekends": np.resize([0.05] * 5 + [0.01] * 2, DAY_COUNT),
    "weekly peak": np.resize([0.02] * 6 + [0.4], DAY_COUNT),
}


def list_failure_names(*args, **kwargs):
    return [check.check for check in list_failures(*args, **kwargs)]


def build_advised_waiver(check):
    """Build the waiver that the command in the message of `check` would log."""
    first, last = search(r"--label-volume (\S+)(?: --to (\S+))?", check.message).groups()
    event = WaiverEvent(scope="label_volume", day=date.fromisoformat(first), last=last and date.fromisoformat(last))
    return Waiver(event, "It is real")


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_fails_until_the_advised_waiver(fault):
    for seed in SEEDS:
        counts = draw_counts(FAULTS[fault], seed=seed)
        [check] = list_failures(counts)
        assert check.check == "label_volume"
        assert list_failures(counts, waivers=[build_advised_waiver(check)]) == []


@pytest.mark.parametrize("name", BENIGN_RATES)
def test_benign_variation_passes(name):
    assert [list_failure_names(draw_counts(BENIGN_RATES[name], seed=seed)) for seed in SEEDS] == [[]] * len(SEEDS)


def test_gradual_decline_fails():
    rates = np.interp(range(DAY_COUNT), [25, 50], [0.05, 0.005])
    assert all(list_failure_names(draw_counts(rates, seed=seed)) == ["label_volume"] for seed in SEEDS)


def test_additional_negatives_are_no_drop():
    row_counts = change_rate(400, 4_000).astype(int)
    assert list_failure_names(draw_counts(16 / row_counts, row_count=row_counts)) == []


def test_unlabeled_rows_are_no_drop():
    labeled = draw_counts(0.04, row_count=change_rate(400, 40).astype(int))
    assert list_failure_names(DailyCounts(labeled.days, np.full(DAY_COUNT, 400), labeled.class_counts)) == []


def test_drop_in_one_class_names_that_class():
    [check] = list_failures(draw_counts(0.1, change_rate(0.03, 0)))
    assert (
        f"From {get_day(ONSET)} to {get_day(DAY_COUNT - 1)}, 0 of 6,000 labeled rows are labeled 'abuse'"
        in check.message
    )


def test_waiver_does_not_cover_a_second_drop():
    rates = np.minimum(change_rate(0.4, 0.06, 20), change_rate(1, 0.005, 48))
    waiver = Waiver(WaiverEvent(scope="label_volume", day=get_day(20)), "New rules")
    [check] = list_failures(draw_counts(rates), waivers=[waiver])
    assert build_advised_waiver(check).event.day == get_day(48)


def test_waived_outage_needs_no_second_waiver():
    waiver = Waiver(WaiverEvent(scope="silence", day=get_day(37)), "A strike")
    assert list_failure_names(draw_counts(FAULTS["past outage"]), waivers=[waiver]) == []


@pytest.mark.parametrize(
    ("precision", "other_rate", "expected"),
    [
        pytest.param(change_rate(0.7, 0), 0.01, ["censored_labels"], id="alerts blocked"),
        pytest.param(change_rate(0.7, 0.04), 0.01, ["censored_labels"], id="most alerts blocked"),
        pytest.param(change_rate(0.7, 0), change_rate(0.01, 0.036), [], id="model broke"),
        pytest.param(change_rate(0.7, 0.07), change_rate(0.02, 0.002), ["label_volume"], id="general drop"),
    ],
)
def test_precision_collapse_is_attributed_to_its_cause(precision, other_rate, expected):
    for seed in SEEDS:
        assert list_failure_names(*draw_scored_counts(precision, other_rate, seed)) == expected


def test_censoring_passes_with_the_advised_waiver():
    counts = draw_scored_counts(change_rate(0.7, 0), 0.01)
    assert list_failures(*counts, waivers=[build_advised_waiver(*list_failures(*counts))]) == []


def build_performance(positive_count):
    """Build production metrics with a far lower score and alert rate than a test with 200 positives."""

    def build_metrics(positives, score):
        interval = Interval(value=score, low=score - 0.02, high=score + 0.02)
        return PerformanceMetrics(rows=10_000, positives=positives, average_precision=interval)

    window = Window(first=get_day(0), last=get_day(6))
    metrics = {"production": build_metrics(positive_count, 0.2), "baseline": build_metrics(200, 0.6)}
    return ProductionPerformance(
        overall=PerformancePeriod(
            window=window, champions=["2024-01-01.1"], prospective=True, prelabeled_count=0, **metrics
        ),
        alert_rate=AlertRate(window=window, rows=10_000, alerts=10, test_row_count=10_000, test_rate=0.02),
    )


@pytest.mark.parametrize(("positive_count", "suggests_features"), [(70, False), (190, True)])
def test_shortfall_alarm_suggests_features_only_if_positive_count_is_stable(positive_count, suggests_features):
    shortfall, _ = check_alarms(build_performance(positive_count), CURRENT_PROTOCOL)
    assert ("feature" in shortfall.message) == suggests_features


def test_alarms_name_the_label_guard_that_refused_the_run():
    alarms = check_alarms(build_performance(190), CURRENT_PROTOCOL, [Finding("censored_labels", (), "")])
    assert [("`censored_labels`" in alarm.message, "feature" in alarm.message) for alarm in alarms] == [
        (True, False)
    ] * 2


@pytest.mark.parametrize("negatives_known", [False, True])
def test_immature_days_are_no_baseline_for_a_surge(negatives_known):
    counts, label_delay = draw_counts(0.01, row_count=10_000), 10
    counts.class_counts[-label_delay:, 1] = 0
    counts.class_counts[-label_delay:, 0] *= negatives_known
    history = LabelHistory(counts, ["0", "1"], Window(first=get_day(0), last=get_day(DAY_COUNT - 1)), label_delay, [])
    checks = check_label_volume(history, lambda: None, CURRENT_PROTOCOL.guards.label_volume)
    assert {check.status for check in checks} == {"passed"}


def test_total_loss_of_positives_is_named_as_a_drop():
    [failure] = list_failures(draw_counts(change_rate(0.01, 0), row_count=10_000))
    assert "stopped being reported" in failure.message
