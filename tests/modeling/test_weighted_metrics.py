"""Integer weights equal repeated rows in metrics, calibration, thresholds and naive Bayes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from foldproof.audit.version import compare_recorded
from foldproof.config.sections import EvaluationSettings
from foldproof.data.encoding import Encoder, Feature
from foldproof.modeling.calibration import Sigmoid, fit_sigmoid, is_near_optimal, select_thresholds
from foldproof.modeling.evaluation import compute_results
from foldproof.modeling.naive_bayes import fit_naive_bayes
from foldproof.modeling.scoring import Predictions
from foldproof.monitoring.alarms import is_alert_rate_anomalous
from foldproof.monitoring.metrics import AlertCount, compute_alert_rate
from foldproof.schemas.base import Window
from foldproof.schemas.metrics import Calibration
from foldproof.schemas.releases import CURRENT_PROTOCOL

SEEDS = st.integers(0, 2**32 - 1)
PROTOCOL = CURRENT_PROTOCOL.copy_with(bootstrap=CURRENT_PROTOCOL.bootstrap.copy_with(draws=4))
CALIBRATION = Calibration(slope=1, intercept=0, threshold=0.5)


def simulate_rows(seed, class_count=2):
    """Return classes, tied scores for each rare class, and integer weights."""
    random = np.random.default_rng(seed)
    y = np.append(np.arange(class_count), random.integers(class_count, size=60)).astype(np.int16)
    scores = (0.7 * random.random((len(y), class_count - 1)) + 0.3 * (y[:, None] == np.arange(1, class_count))).round(1)
    return y, scores, random.integers(1, 6, len(y))


def evaluate_rows(y, scores, weights=None):
    predictions = Predictions(np.arange(len(y)), y, scores, weights=weights)
    results = compute_results(predictions, [CALIBRATION] * scores.shape[1], PROTOCOL, None, EvaluationSettings(), None)
    return results.scores, results.alerts, {name: interval.value for name, interval in results.intervals.items()}


@given(SEEDS, st.integers(2, 3))
def test_metrics_equal_those_of_repeated_rows(seed, class_count):
    y, scores, counts = simulate_rows(seed, class_count)
    weighted = evaluate_rows(y, scores, counts * 1.0)
    assert not list(compare_recorded("", weighted, evaluate_rows(y.repeat(counts), scores.repeat(counts, axis=0))))
    assert weighted[2] != evaluate_rows(y, scores)[2]


@given(SEEDS, st.sampled_from([1e-9, 1.0, 1e9]))
def test_fractional_weights_match_sklearn_at_any_scale(seed, scale):
    y, scores, _ = simulate_rows(seed)
    weights = np.random.default_rng(seed).lognormal(size=len(y))
    _, alerts, values = evaluate_rows(y, scores, weights * scale)
    assert values["average_precision"] == pytest.approx(average_precision_score(y, scores, sample_weight=weights))
    assert values["roc_auc"] == pytest.approx(roc_auc_score(y, scores, sample_weight=weights))
    is_alert = scores[:, 0] >= 0.5
    assert alerts.overall.precision == pytest.approx(np.average(y[is_alert], weights=weights[is_alert]))


@given(SEEDS, st.booleans(), st.none() | st.integers(0, 100))
def test_thresholds_equal_those_of_repeated_rows(seed, has_costs, max_alerts):
    y, margins, counts = simulate_rows(seed)
    gains, sigmoids = (3.0 * y - 2 if has_costs else None), [Sigmoid(1, 0)]
    repeated_gains = gains.repeat(counts) if has_costs else None
    expected = select_thresholds(sigmoids, y.repeat(counts), margins.repeat(counts, axis=0), repeated_gains, max_alerts)
    assert select_thresholds(sigmoids, y, margins, gains, max_alerts, counts * 1.0) == expected


@given(SEEDS, st.sampled_from([1e-6, 1.0, 1e6]))
def test_calibration_equals_that_of_repeated_negatives(seed, scale):
    y, margins, counts = simulate_rows(seed)
    y_true, margins, counts = y > 0, margins[:, 0], np.where(y > 0, 1, 5 * counts)
    expected = fit_sigmoid(y_true.repeat(counts), margins.repeat(counts), 0.01)
    assert fit_sigmoid(y_true, margins, 0.01, counts * scale) == pytest.approx(expected, abs=1e-2)
    assert is_near_optimal(expected, y_true, margins, 0.01, counts * scale)
    assert not is_near_optimal(fit_sigmoid(y_true, margins, 0.01), y_true, margins, 0.01, counts * scale)


@given(SEEDS)
def test_naive_bayes_equals_that_of_repeated_rows(seed):
    y, scores, counts = simulate_rows(seed)
    matrix = np.column_stack([np.where(scores == 0.5, np.nan, scores), scores > 0.4]).astype(np.float32)
    category = Feature(field="x:b", name="b", kind="category", vocabulary=["low", "high"])
    encoder = Encoder(features=[Feature(field="x:a", name="a", kind="number"), category])
    weighted = fit_naive_bayes([(matrix[:9], y[:9]), (matrix[9:], y[9:])], encoder, 2, 1e-9, False, counts * 1.0)
    expected = fit_naive_bayes([(matrix.repeat(counts, axis=0), y.repeat(counts))], encoder, 2, 1e-9, False)
    assert not list(compare_recorded("", weighted, expected))


@pytest.mark.parametrize(("production_alert_count", "is_anomalous"), [(200, False), (2_000, True)])
def test_alert_rate_compares_sampled_test_rows_with_complete_days(production_alert_count, is_anomalous):
    is_test_alert = np.arange(5_200) < 200
    test_count = AlertCount.from_flags(is_test_alert, np.where(is_test_alert, 1.0, 20.0))
    window = Window(first="2024-01-01", last="2024-01-07")
    alert_rate = compute_alert_rate(window, [AlertCount(100_200, production_alert_count)], [test_count])
    assert alert_rate.test_rate == pytest.approx(200 / 100_200)
    assert is_alert_rate_anomalous(alert_rate, CURRENT_PROTOCOL.monitoring) == is_anomalous


def compute_sampled_precision(true_positive_count, false_positive_count):
    """Return the precision interval of 95 positives and 1,500 negatives of weight 20, shuffled over five days."""
    index = np.random.default_rng(0).permutation(1_595)
    y = (index < 95).astype(np.int16)
    is_alert = (index < true_positive_count) | (index >= 1_595 - false_positive_count)
    rows = np.arange(1_595) // 319 * 2**32 + np.arange(1_595)
    predictions = Predictions(rows, y, is_alert[:, None] * 1.0, weights=np.where(y, 1.0, 20))
    results = compute_results(predictions, [CALIBRATION], CURRENT_PROTOCOL, None, EvaluationSettings(), None)
    return results.intervals["precision"]


def test_precision_interval_with_few_sampled_false_positives_excludes_the_positive_rate():
    interval = compute_sampled_precision(19, 2)
    assert interval.value == pytest.approx(19 / 59) and 0.05 < interval.low < 0.12 and interval.high > 0.6


def test_precision_interval_allows_for_unsampled_false_positives():
    interval = compute_sampled_precision(19, 0)
    assert interval.value == 1 and interval.low == pytest.approx(0.2, abs=0.01)


def test_precision_interval_of_random_alerts_includes_the_positive_rate():
    interval = compute_sampled_precision(5, 75)
    assert interval.low < 95 / 30_095 < interval.high
