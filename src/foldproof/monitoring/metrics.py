"""Production performance beside its test baseline, as pure functions.

A run records it, `monitor` prints it and `verify` recomputes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import NamedTuple

import numpy as np

from foldproof.data.arrays import Mask
from foldproof.data.censoring import DecidedRows, Representation, compute_representation
from foldproof.data.weights import Weights, compute_effective_count, concat_weights, select_weights
from foldproof.modeling.control_intervals import compute_metric_interval
from foldproof.modeling.evaluation import (
    compute_confusion,
    compute_precision_interval,
    create_average_precision_statistic,
)
from foldproof.modeling.metrics import Statistic, create_ratio_statistic
from foldproof.modeling.scoring import Predictions
from foldproof.schemas.base import Window
from foldproof.schemas.ingestion import (
    AlertRate,
    PerformanceMetrics,
    PerformancePeriod,
)
from foldproof.schemas.metrics import ConfusionMatrix, Interval, UnrepresentedRows
from foldproof.schemas.protocol import BootstrapParams, MonitoringParams


@dataclass(frozen=True, eq=False)
class MatureDay:
    """The scored rows of one day that have a label."""

    day: date
    champion: str
    prospective: bool
    lag: int  # the days of labels that the source held beyond it when it was scored
    predictions: Predictions
    is_prelabeled: Mask  # the rows already known to be positive when they were scored
    decided: DecidedRows = field(default=DecidedRows.concat([]), kw_only=True)  # including the censored rows


@dataclass(frozen=True)
class PrelabeledExclusion:
    """The prelabeled positives that a prospective score excludes, and that its test baseline must exclude too."""

    lag: int  # exclude those known within this many days of their own day
    fraction: float  # or, where labels have no time, this fraction of them


class AlertWeights(NamedTuple):
    """The sums of the weights, and of their squares, over all rows and over those with an alert."""

    total: float
    alerts: float
    total_squares: float
    alert_squares: float

    @property
    def rate(self) -> float:
        """The alerts' fraction of the total weight, or 0 without rows."""
        return self.alerts / (self.total or 1)

    @property
    def effective_row_count(self) -> float:
        """The number of unweighted rows that would estimate `rate` as precisely.

        Few alerts can lack any row with a high weight, so it is at most the effective sample size of all rows.
        """
        dispersion = max(self.total_squares / (self.total or 1), self.alert_squares / (self.alerts or 1))
        return self.total / (dispersion or 1)


@dataclass(frozen=True)
class AlertCount:
    """A number of scored rows, and how many of them raised an alert."""

    rows: int
    alerts: int
    weights: AlertWeights | None = None  # None if each row has weight 1

    @classmethod
    def from_flags(cls, is_alert: Mask, weights: Weights) -> "AlertCount":
        """Count the rows and the alerts in `is_alert`, and sum their `weights`."""
        if weights is None:
            return cls(len(is_alert), int(is_alert.sum()))
        alert_weights = weights[is_alert]
        sums = (float(part.sum()) for part in (weights, alert_weights, weights**2, alert_weights**2))
        return cls(len(is_alert), len(alert_weights), AlertWeights(*sums))

    def add_censored(self, unrepresented: UnrepresentedRows | None) -> "AlertCount":
        """Return the counts including the `unrepresented` test rows, which alert in production like any others."""
        if unrepresented is None:
            return self
        mean_weight = unrepresented.weight / unrepresented.row_count
        total, alerts = unrepresented.weight, unrepresented.alert_weight
        sums = np.add(self.sums, [total, alerts, total * mean_weight, alerts * mean_weight]).tolist()
        return AlertCount(
            self.rows + unrepresented.row_count, self.alerts + round(alerts / mean_weight), AlertWeights(*sums)
        )

    @property
    def sums(self) -> AlertWeights:
        """The sums of the weights, which are the counts if there are no weights."""
        return self.weights or AlertWeights(self.rows, self.alerts, self.rows, self.alerts)


BaselineProvider = Callable[[str, PrelabeledExclusion | None], PerformanceMetrics]  # takes a champion's version


def compute_period(
    days: Sequence[MatureDay], get_baseline: BaselineProvider, rule: MonitoringParams, bootstrap: BootstrapParams
) -> PerformancePeriod | None:
    """Compute the production performance of `days` with its test baseline, or None without days.

    A result that includes retrospective days is never reported as prospective.
    """
    if not days:
        return None
    prospective_days = _select_prospective_days(days, rule)
    evaluated_days, parts = zip(*select_evaluated_rows(days, rule), strict=True)
    prelabeled_count = sum(int(day.is_prelabeled.sum()) for day in prospective_days)
    predictions, (decided, representation) = concat_predictions(parts), _represent_censored_rows(days, rule)
    is_censored = representation.hides_metrics(predictions.y, predictions.weights, rule.max_omitted_blocked_fraction)
    production = (
        summarize_performance(predictions, None) if is_censored else compute_performance(predictions, bootstrap)
    )

    # Rounded to steps of 5%, so that consecutive runs can share a cached baseline.
    prelabeled_fraction = round(20 * prelabeled_count / max(1, prelabeled_count + production.positives)) / 20
    baselines = [
        get_baseline(day.champion, PrelabeledExclusion(day.lag, prelabeled_fraction) if prospective_days else None)
        for day in evaluated_days
    ]
    return PerformancePeriod(
        window=Window(first=evaluated_days[0].day, last=evaluated_days[-1].day),
        champions=list(dict.fromkeys(day.champion for day in evaluated_days)),
        prospective=bool(prospective_days),
        prelabeled_count=prelabeled_count,
        production=production,
        baseline=_average_baselines(baselines, [len(part.y) for part in parts]),
        censored_count=int(decided.censored.sum()),
        control_count=int((~decided.blocked).sum()),
        unrepresented_count=len(representation.unrepresented_rows),
        is_censored=is_censored,
    )


def select_evaluated_rows(days: Sequence[MatureDay], rule: MonitoringParams) -> list[tuple[MatureDay, Predictions]]:
    """Return the days that count toward production performance, each with its evaluated rows.

    The weights of the control rows include the censored rows of all those days.
    """
    _, representation = _represent_censored_rows(days, rule)
    selected = [(day, day.predictions) for day in days]
    if prospective_days := _select_prospective_days(days, rule):
        selected = [(day, filter_predictions(day.predictions, ~day.is_prelabeled)) for day in prospective_days]
    return [
        (
            day,
            replace(
                part,
                weights=representation.apply(part.rows, part.weights),
                is_control=representation.mark_control_rows(part.rows),
            ),
        )
        for day, part in selected
    ]


def _represent_censored_rows(days: Sequence[MatureDay], rule: MonitoringParams) -> tuple[DecidedRows, Representation]:
    """Return the blocked rows and control rows that count toward production performance, and their representation."""
    decided = DecidedRows.concat([day.decided for day in _select_prospective_days(days, rule) or days])
    return decided, compute_representation(decided)


def compute_performance(predictions: Predictions, bootstrap: BootstrapParams) -> PerformanceMetrics:
    """Compute the row and positive counts of `predictions`, and average precision if they have several classes."""
    score = None
    if len(np.unique(predictions.y)) > 1:
        score = compute_metric_interval(create_average_precision_statistic, predictions, bootstrap)
    return summarize_performance(predictions, score)


def summarize_performance(predictions: Predictions, average_precision: Interval | None) -> PerformanceMetrics:
    """Return the counts of `predictions` together with their `average_precision`."""
    y, weights = predictions.y, predictions.weights
    metrics = PerformanceMetrics(rows=len(y), positives=int(np.count_nonzero(y)), average_precision=average_precision)
    if weights is None or not len(y):
        return metrics
    return metrics.copy_with(
        weighted_positive_rate=float(np.average(y > 0, weights=weights)),
        effective_positives=compute_effective_count(weights[y > 0]),
    )


def compute_alert_metrics(
    alerts: Predictions, bootstrap: BootstrapParams
) -> tuple[ConfusionMatrix, dict[str, Interval]]:
    """Return the confusion matrix of `alerts`, whose classes and scores are 0 or 1.

    If a control group represents censored rows, also return the intervals of precision and recall.
    """
    confusion = compute_confusion(alerts.y > 0, alerts.scores[:, 0] > 0, alerts.weights)
    if alerts.is_control is None or not (confusion.alert_count and alerts.y.any()):
        return confusion, {}

    def create_statistic(rows: Predictions, *, is_precision: bool) -> Statistic:
        y_true = rows.y[:, None] * 1.0
        # Class 1 for every row, so that precision is defined without positives too.
        return create_ratio_statistic(
            np.ones_like(rows.y), y_true * rows.scores, rows.scores if is_precision else y_true, rows.weights
        )

    return confusion, {
        "precision": compute_precision_interval(
            partial(create_statistic, is_precision=True), alerts, alerts.scores[:, 0] > 0, bootstrap
        ),
        "recall": compute_metric_interval(partial(create_statistic, is_precision=False), alerts, bootstrap),
    }


def compute_alert_rate(
    window: Window, alerts: Sequence[AlertCount], test_alerts: Sequence[AlertCount]
) -> AlertRate | None:
    """Compute the alert rate in `window` from each day's `alerts` and its champion's `test_alerts`."""
    rows = [day.rows for day in alerts]
    if not sum(rows):
        return None
    totals = AlertWeights(*np.sum([day.sums for day in alerts], axis=0).tolist())
    is_weighted = any(day.weights for day in alerts)
    return AlertRate(
        window=window,
        rows=sum(rows),
        alerts=sum(day.alerts for day in alerts),
        test_row_count=np.average([test.sums.effective_row_count for test in test_alerts], weights=rows),
        test_rate=np.average([test.sums.rate for test in test_alerts], weights=rows),
        weighted_rate=totals.rate if is_weighted else None,
        effective_row_count=totals.effective_row_count if is_weighted else None,
    )


def filter_predictions(predictions: Predictions, mask: Mask) -> Predictions:
    """Return the rows of `predictions` that `mask` selects."""
    weights = select_weights(predictions.weights, mask)
    is_control = None if predictions.is_control is None else predictions.is_control[mask]
    return Predictions(predictions.rows[mask], predictions.y[mask], predictions.scores[mask], "", weights, is_control)


def sample_positives_evenly(predictions: Predictions, fraction: float) -> Mask:
    """Return a mask of `fraction` of the positives, spaced evenly in order of score."""
    positives = np.flatnonzero(predictions.y > 0)
    by_score = positives[np.argsort(predictions.scores[positives].sum(axis=1), kind="stable")]
    cumulative_counts = np.floor(np.arange(len(by_score) + 1) * fraction + 0.5)
    mask = np.zeros(len(predictions.y), np.bool_)
    mask[by_score] = np.diff(cumulative_counts) > 0
    return mask


def _select_prospective_days(days: Sequence[MatureDay], rule: MonitoringParams) -> list[MatureDay]:
    """Return the prospective `days`, or none if they came with final labels or have too few positives.

    Reviews that came before the scores can have the same effect: excluding them would remove the best alerts.
    """
    prospective_days = [day for day in days if day.prospective]
    positive_count = sum(int(np.count_nonzero(day.predictions.y)) for day in prospective_days)
    prelabeled_count = sum(int(np.count_nonzero(day.predictions.y[day.is_prelabeled])) for day in prospective_days)
    if positive_count and prelabeled_count >= rule.prelabeled_fraction * positive_count:
        return []
    reviewed_count = sum(
        int(np.isin(day.decided.rows[day.decided.blocked], day.predictions.rows[day.is_prelabeled]).sum())
        for day in prospective_days
    )
    if reviewed_count > rule.max_omitted_blocked_fraction * positive_count:
        return []
    if len(prospective_days) < len(days) and positive_count - prelabeled_count < rule.min_positives:
        return []
    return prospective_days


def concat_predictions(parts: Sequence[Predictions]) -> Predictions:
    """Concatenate the rows, labels, scores and weights of `parts`, which are of one window."""
    control_masks = [part.is_control for part in parts if part.is_control is not None]
    return Predictions(
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.y for part in parts]),
        np.concatenate([part.scores for part in parts]),
        weights=concat_weights([(part.weights, len(part.y)) for part in parts]),
        is_control=np.concatenate(control_masks) if control_masks else None,
    )


def _average_baselines(baselines: Sequence[PerformanceMetrics], weights: Sequence[int]) -> PerformanceMetrics:
    """Average `baselines` and their bounds. Champions share most test rows, so the interval does not narrow."""

    def compute_mean(get_metric: Callable[[PerformanceMetrics], float]) -> float:
        return float(np.average([get_metric(baseline) for baseline in baselines], weights=np.maximum(weights, 1)))

    score = None
    scores = [baseline.average_precision for baseline in baselines]
    # A champion without a test score counts as a baseline of 0, which can raise no alarm.
    if any(scores):
        bounds = [(score.value, score.low, score.high) if score else (0, 0, 1) for score in scores]
        value, low, high = np.average(bounds, axis=0, weights=np.maximum(weights, 1))
        score = Interval(value=value, low=low, high=high)
    is_weighted = any(baseline.effective_positives is not None for baseline in baselines)
    return PerformanceMetrics(
        rows=round(compute_mean(lambda baseline: baseline.rows)),
        positives=round(compute_mean(lambda baseline: baseline.positives)),
        average_precision=score,
        weighted_positive_rate=compute_mean(lambda baseline: baseline.positive_rate) if is_weighted else None,
        effective_positives=compute_mean(lambda baseline: baseline.sample_size) if is_weighted else None,
    )
