"""The alarms on production performance and the alert rate, as pure functions. An alarm never stops a run."""

from collections.abc import Iterable
from math import hypot, sqrt

from scipy.special import betainc, ndtri

from foldproof.exceptions import Finding
from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import LABEL_GUARDS
from foldproof.schemas.ingestion import (
    ALERT_RATE,
    PERFORMANCE_DROP,
    UNMONITORED,
    AlertRate,
    PerformanceMetrics,
    PerformancePeriod,
    PredictionLog,
    ProductionPerformance,
)
from foldproof.schemas.protocol import MonitoringParams, ProtocolParams

_REFUSAL_ADVICE = "The labels are the likely cause: the last run was refused as `{}`, and its report says what to do."
# Of the relative loss in average precision. It selects an alarm's advice, never whether one is raised.
_MIN_POSITIVE_LOSS_FRACTION = 0.4


def check_alarms(
    production: ProductionPerformance, protocol: ProtocolParams, findings: Iterable[Finding] = ()
) -> list[Check]:
    """Return the alarms. A label guard among `findings`, those of a refused run, is named as their likely cause."""
    cause = next((finding.check for finding in findings if finding.check in LABEL_GUARDS), None)
    rule, alarms = protocol.monitoring, []
    assert rule
    periods = [period for period in (production.recent, production.overall) if period]
    if below_baseline := [
        period for period in periods if is_below_baseline(period, rule, protocol.bootstrap.confidence)
    ]:
        alarms.append(_create_performance_alarm(below_baseline[0], cause))
    if production.alert_rate and is_alert_rate_anomalous(production.alert_rate, rule):
        alarms.append(_create_alert_rate_alarm(production.alert_rate, cause))
    return alarms


def check_champion_compatibility(prediction_log: PredictionLog | None) -> list[Check]:
    """Return an alarm if `prediction_log` records that the champion could not score the new rows."""
    if prediction_log is None or prediction_log.incompatibility_reason is None:
        return []
    message = (
        f"ALARM: the champion {prediction_log.champion} cannot score the new rows: "
        f"{prediction_log.incompatibility_reason}. "
        "Fix that, or make another version the champion with `foldproof promote`."
    )
    return [Check(check=UNMONITORED, status="noted", message=message)]


def is_below_baseline(period: PerformancePeriod, rule: MonitoringParams, confidence: float) -> bool:
    """Return whether the drop in average precision exceeds both `rule.max_relative_drop` and sampling error."""
    production, baseline = period.production.average_precision, period.baseline.average_precision
    if production is None or baseline is None:
        return False
    samples = (period.production, period.baseline)
    pooled_score = (production.value * samples[0].sample_size + baseline.value * samples[1].sample_size) / sum(
        metrics.sample_size for metrics in samples
    )
    standard_error = hypot(*(_estimate_standard_error(metrics, pooled_score, confidence) for metrics in samples))
    return baseline.value - production.value > max(
        rule.max_relative_drop * baseline.value, -float(ndtri(rule.alpha)) * standard_error
    )


def is_alert_rate_anomalous(alerts: AlertRate, rule: MonitoringParams) -> bool:
    """Return whether the alert rate is significantly beyond `rule.alert_ratio` times the test's, in either direction.

    Both counts are modeled as Poisson.
    """
    test_alert_count = alerts.test_rate * alerts.test_row_count
    row_count = alerts.effective_row_count or alerts.rows
    alert_count = alerts.rate * row_count
    high_p_value = _compute_rate_p_value(
        alert_count, rule.alert_ratio * row_count, test_alert_count, alerts.test_row_count
    )
    low_p_value = _compute_rate_p_value(
        test_alert_count, rule.alert_ratio * alerts.test_row_count, alert_count, row_count
    )
    return min(high_p_value, low_p_value) < rule.alpha


def _compute_rate_p_value(count: float, exposure: float, other_count: float, other_exposure: float) -> float:
    """Return the probability of at least `count` of the combined events, if both Poisson rates are equal."""
    return float(betainc(count, other_count + 1, exposure / (exposure + other_exposure))) if count else 1.0


def _estimate_standard_error(metrics: PerformanceMetrics, pooled_score: float, confidence: float) -> float:
    """Estimate the standard error of average precision, with that of a proportion of the positives as a floor.

    A bootstrap over few positives underestimates the error.
    """
    score = metrics.average_precision
    assert score
    half_width = max(score.high - score.value, score.value - score.low)
    return max(
        half_width / float(ndtri((1 + confidence) / 2)),
        sqrt(pooled_score * (1 - pooled_score) / max(1, metrics.sample_size)),
    )


def _create_performance_alarm(period: PerformancePeriod, cause: str | None) -> Check:
    advice = _REFUSAL_ADVICE.format(cause) if cause else _explain_shortfall(period)
    message = (
        f"ALARM: from {period.window}, the {period.kind} average precision is {period.production.average_precision}, "
        f"against a test baseline of {period.baseline.average_precision}. {advice} `foldproof monitor` has each week."
    )
    return Check(check=PERFORMANCE_DROP, status="noted", message=message)


def _explain_shortfall(period: PerformancePeriod) -> str:
    """Point to the labels if the positive rate fell along with the score, as it does when positives go unreported."""
    production, baseline = period.production, period.baseline
    assert production.average_precision and baseline.average_precision
    rate, baseline_rate = production.positive_rate, baseline.positive_rate
    score_loss = 1 - production.average_precision.value / baseline.average_precision.value
    if rate < baseline_rate * (1 - _MIN_POSITIVE_LOSS_FRACTION * score_loss):
        return (
            f"The positive rate fell too, from {baseline_rate:.2%} to {rate:.2%}, which can explain that. Check that "
            "positives are still reported, also for rows that raised an alert."
        )
    return "Look for a feature whose stored values were unavailable at scoring time, or for data drift."


def _create_alert_rate_alarm(alerts: AlertRate, cause: str | None) -> Check:
    advice = "Look for training-serving skew in a feature, or for data drift."
    message = (
        f"ALARM: from {alerts.window}, {alerts.rate:.2%} of {alerts.rows:,} rows raised an alert, where "
        f"{alerts.test_rate:.2%} of the test rows did. {_REFUSAL_ADVICE.format(cause) if cause else advice} "
        "`foldproof monitor` has each week."
    )
    return Check(check=ALERT_RATE, status="noted", message=message)
