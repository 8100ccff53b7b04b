import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from foldproof.modeling.calibration import Sigmoid, fit_sigmoid, is_near_optimal, select_thresholds
from foldproof.schemas.releases import CURRENT_PROTOCOL

MIN_SLOPE = CURRENT_PROTOCOL.min_calibration_slope


def calibrate(y_true, margins, gains=None):
    [calibration] = select_thresholds([fit_sigmoid(y_true, margins, MIN_SLOPE)], y_true * 1, margins[:, None], gains)
    return calibration


def predict_proba(calibration, margins):
    return expit(calibration.slope * margins + calibration.intercept)


@pytest.fixture(scope="module")
def logistic_sample():
    """Labels whose log odds are 2 * margin - 5."""
    random = np.random.default_rng(0)
    margins = random.normal(size=100_000)
    return random.random(len(margins)) < expit(2 * margins - 5), margins


def test_calibration_recovers_true_slope_and_intercept(logistic_sample):
    calibration = calibrate(*logistic_sample)
    assert (calibration.slope, calibration.intercept) == pytest.approx((2, -5), abs=0.1)


def test_threshold_maximizes_f1(logistic_sample):
    y_true, margins = logistic_sample
    calibration = calibrate(y_true, margins)
    probabilities = predict_proba(calibration, margins)
    precision, recall, _ = metrics.precision_recall_curve(y_true, probabilities)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    assert metrics.f1_score(y_true, probabilities >= calibration.threshold) == pytest.approx(best)


def test_calibration_preserves_ranking_of_worse_than_random_model():
    margins = np.arange(200.0)
    assert calibrate(margins < 20, margins).slope > 0


def test_threshold_lies_between_separable_classes():
    margins = np.repeat([-4.0, 4.0], [500, 50])
    calibration = calibrate(margins > 0, margins)
    assert predict_proba(calibration, -3) < calibration.threshold < predict_proba(calibration, 3)


def test_threshold_maximizes_net_value():
    random = np.random.default_rng(0)
    margins = random.normal(size=3000)
    y_true = random.normal(margins) > 2
    gains = y_true * random.lognormal(3, 1, 3000) - 1
    calibration = calibrate(y_true, margins, gains)
    alerts = predict_proba(calibration, margins) >= calibration.threshold
    assert gains[alerts].sum() == pytest.approx(max(gains[margins >= threshold].sum() for threshold in margins))


def test_threshold_is_unreachable_when_every_alert_loses_value():
    random = np.random.default_rng(0)
    margins = random.normal(size=3000)
    y_true = random.normal(margins) > 2
    assert calibrate(y_true, margins, -np.ones(3000)).threshold > 1


def test_sigmoid_from_another_optimizer_is_near_optimal(logistic_sample):
    y_true, margins = logistic_sample
    newton = LogisticRegression(C=1e9, solver="newton-cholesky").fit(margins[:, None], y_true)
    other_sigmoid = Sigmoid(newton.coef_[0, 0], newton.intercept_[0])
    assert other_sigmoid != pytest.approx(fit_sigmoid(y_true, margins, MIN_SLOPE), abs=1e-4)
    assert is_near_optimal(other_sigmoid, y_true, margins, MIN_SLOPE)


@pytest.mark.parametrize(("slope_factor", "intercept_offset"), [(1.05, 0), (0.95, 0), (1, 0.1), (1, -0.1), (1, np.nan)])
def test_perturbed_sigmoid_is_not_near_optimal(logistic_sample, slope_factor, intercept_offset):
    best = fit_sigmoid(*logistic_sample, MIN_SLOPE)
    assert not is_near_optimal(
        Sigmoid(best.slope * slope_factor, best.intercept + intercept_offset), *logistic_sample, MIN_SLOPE
    )


def test_negative_slope_is_rejected_despite_lower_loss(logistic_sample):
    y_true, margins = logistic_sample
    assert not is_near_optimal(Sigmoid(-2, -5), y_true, -margins, MIN_SLOPE)
    assert is_near_optimal(fit_sigmoid(y_true, -margins, MIN_SLOPE), y_true, -margins, MIN_SLOPE)
