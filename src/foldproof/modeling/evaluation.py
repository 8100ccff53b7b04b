"""Metrics, alert budgets and net value on the test rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from foldproof.config.sections import CostSettings, EvaluationSettings
from foldproof.data.arrays import ROW_DAY_NUMBER, Floats, Labels, Mask
from foldproof.data.normalization import nullify_missing_keys
from foldproof.data.partitions import HoldoutPartition
from foldproof.data.weights import Weights, apply_weights, fill_weights
from foldproof.modeling.control_intervals import compute_metric_interval, widen_for_control_group
from foldproof.modeling.metrics import (
    RankCounts,
    Statistic,
    compute_interval,
    create_ranking_statistic,
    create_ratio_statistic,
    create_sum_statistic,
    get_t_critical_value,
)
from foldproof.modeling.scoring import Predictions, Scorer, apply_thresholds
from foldproof.modeling.weighted_precision import compute_weighted_precision_interval
from foldproof.schemas.metrics import (
    AlertCounts,
    Calibration,
    ClassMetrics,
    ConfusionMatrix,
    EvaluationResults,
    Interval,
    Metrics,
    UnrepresentedRows,
)
from foldproof.schemas.protocol import BootstrapParams, ProtocolParams
from foldproof.sources.tables import to_field_name


@dataclass(frozen=True)
class CostMatrix:
    """Per-row amounts: the gain of a true positive, the cost of a false negative and the cost of an alert."""

    true_positive_gain: Floats
    false_negative_cost: Floats
    alert_cost: Floats

    @classmethod
    def from_holdouts(cls, holdouts: list[HoldoutPartition], costs: CostSettings) -> "CostMatrix":
        """Read the amounts that `costs` defines for each row of `holdouts`."""
        return cls.from_blocks((block for holdout in holdouts for block in holdout.iter_blocks()), costs)

    @classmethod
    def from_blocks(cls, blocks: Iterable[pl.DataFrame], costs: CostSettings) -> "CostMatrix":
        """Read the amounts that `costs` defines for each row of `blocks`. A missing value counts as 0."""

        def read_amounts(setting: float | str, block: pl.DataFrame) -> Floats:
            if not isinstance(setting, str):
                return np.full(block.height, setting)
            if to_field_name(setting) not in block.columns:
                return np.zeros(block.height)
            return block[to_field_name(setting)].fill_null(0).to_numpy()

        parts = [np.empty((3, 0))]
        for block in blocks:
            parts.append(np.array([read_amounts(setting, block) for setting in (costs.hit, costs.miss, costs.alert)]))
        return cls(*np.hstack(parts))

    def compute_alert_gain(self, y_true: Mask) -> Floats:
        """Return for each row the net value with an alert minus the net value without one."""
        return np.asarray(y_true * (self.true_positive_gain + self.false_negative_cost) - self.alert_cost)

    def compute_net_value(self, y_true: Mask, alerts: Mask) -> Floats:
        """Return each row's net value, given `y_true` and `alerts`."""
        return np.asarray(alerts * self.compute_alert_gain(y_true) - y_true * self.false_negative_cost)


def compute_net_value(
    holdout: HoldoutPartition, costs: CostSettings, class_alerts: Mask, bootstrap: BootstrapParams
) -> dict[str, Interval]:
    """Return confidence intervals of the net value on `holdout`, with `class_alerts` and with no alerts.

    A row counts once: it has an alert if any rare class alerts, and is positive if it belongs to any rare class.
    """
    cost_matrix, alerted = CostMatrix.from_holdouts([holdout], costs), np.asarray(class_alerts.any(axis=1))

    def estimate_net_value(alerts: Mask) -> Interval:
        return compute_interval(
            create_sum_statistic(apply_weights(cost_matrix.compute_net_value(holdout.y > 0, alerts), holdout.weights)),
            holdout.rows,
            bootstrap,
            -np.inf,
            np.inf,
        )

    return {
        "net_value": estimate_net_value(alerted),
        "net_value_without_alerts": estimate_net_value(np.zeros_like(alerted)),
    }


def compute_top_k_precision(
    holdout: HoldoutPartition,
    evaluation: EvaluationSettings,
    scores: Floats,
    confidence: float,
    missing_key_words: Sequence[str] = (),
) -> Interval:
    """Return the mean daily precision among the `evaluation.top_k` highest-scored rows or entities.

    A row takes as many of the top ranks as its weight. An entity has the lowest weight of its rows of that day.
    """
    top_k = evaluation.top_k or 0
    by_entity = evaluation.per == "entity"

    def select_subjects(block: pl.DataFrame) -> pl.DataFrame:
        if by_entity and "entity" in block.columns:
            return block.select(
                "row", subject=pl.coalesce(nullify_missing_keys(block["entity"], missing_key_words), "row")
            )
        return block.select("row", subject=pl.col("row").cast(pl.String))

    parts = [select_subjects(block) for block in holdout.iter_blocks()]
    rows = pl.concat(parts).with_columns(
        score=scores.sum(axis=1),
        positive=holdout.y > 0,
        day=ROW_DAY_NUMBER,
        weight=fill_weights(holdout.weights, len(holdout.y)),
    )
    detected_entities: list[str] = []
    daily_precisions = []
    for day in rows.partition_by("day"):
        subjects = (
            day.filter(~pl.col("subject").is_in(detected_entities))
            .group_by("subject", maintain_order=True)
            .agg(pl.col("score", "positive").max(), pl.col("weight").min())
        )
        ranked = subjects.sort("score", descending=True, maintain_order=True)
        rank_counts = np.diff(np.minimum(ranked["weight"].to_numpy().cumsum(), top_k), prepend=0)
        top = ranked.filter(rank_counts > 0)
        if top.height:
            daily_precisions.append(float(np.average(ranked["positive"].to_numpy(), weights=rank_counts)))
        if by_entity and evaluation.skip_known:
            detected_entities += top.filter("positive")["subject"].to_list()
    value = float(np.mean(daily_precisions))
    half_width = (
        get_t_critical_value(len(daily_precisions), confidence)
        * np.std(daily_precisions, ddof=1)
        / np.sqrt(len(daily_precisions))
        if len(daily_precisions) > 1
        else 1
    )
    return Interval(value=value, low=max(0, value - half_width), high=min(1, value + half_width))


def compute_results(
    predictions: Predictions,
    calibrations: list[Calibration],
    protocol: ProtocolParams,
    test: HoldoutPartition | None,
    evaluation: EvaluationSettings,
    costs: CostSettings | None,
    unrepresented: UnrepresentedRows | None = None,
) -> EvaluationResults:
    """Compute the metrics, confidence intervals and alert counts of `predictions`.

    Top-k precision and net value need the rows' values, so they are omitted if `test` is None. There are no
    metrics if the `unrepresented` rows hide them.
    """
    if unrepresented and unrepresented.hides_metrics:
        return EvaluationResults(scores=None, intervals={}, cost_metrics={}, unrepresented=unrepresented)
    scores = compute_metrics(predictions.y, predictions.scores, calibrations, predictions.weights)
    alerts, bootstrap = apply_thresholds(predictions.scores, calibrations), protocol.bootstrap
    alert_counts = count_alerts(predictions.y, alerts, protocol, predictions.weights)
    if scores is None:
        return EvaluationResults(
            scores=None, intervals={}, cost_metrics={}, alerts=alert_counts, unrepresented=unrepresented
        )
    cost_metrics = {}
    if test and evaluation.top_k:
        cost_metrics["top_k_precision"] = compute_top_k_precision(
            test, evaluation, predictions.scores, bootstrap.confidence, protocol.missing_key_words
        )
    if test and costs:
        cost_metrics |= compute_net_value(test, costs, alerts, bootstrap)
    return EvaluationResults(
        scores=scores,
        intervals=_compute_intervals(predictions, calibrations, protocol),
        cost_metrics=cost_metrics,
        alerts=alert_counts,
        unrepresented=unrepresented,
    )


def summarize_unrepresented(
    test: HoldoutPartition, alert_weight: float, protocol: ProtocolParams
) -> UnrepresentedRows | None:
    """Describe the censored rows of `test` that no control group represents, or return None if there are none."""
    representation = test.representation
    if not len(representation.unrepresented_rows):
        return None
    return UnrepresentedRows(
        row_count=len(representation.unrepresented_rows),
        weight=representation.unrepresented_weights.sum(),
        alert_weight=alert_weight,
        hides_metrics=representation.hides_metrics(test.y, test.weights, protocol.censoring.max_unrepresented_fraction),
    )


def sum_unrepresented_alerts(test: HoldoutPartition, scorer: Scorer) -> float:
    """Return the weight of the unrepresented rows of `test` on which `scorer` alerts."""
    censored = scorer.predict_unrepresented(test)
    return float(censored.weights[apply_thresholds(censored.scores, scorer.calibrations).any(axis=1)].sum())


def count_alerts(y: Labels, alerts: Mask, protocol: ProtocolParams, weights: Weights = None) -> AlertCounts | None:
    """Count `alerts`, which has a column for each rare class. Return None if `protocol` records no counts."""
    if not protocol.row_level_alerts:
        return None
    return AlertCounts(
        overall=compute_confusion(y > 0, np.asarray(alerts.any(axis=1)), weights),
        by_class=[compute_confusion(y == label, y_pred, weights) for label, y_pred in enumerate(alerts.T, 1)],
    )


def compute_confusion(y_true: Mask, y_pred: Mask, weights: Weights) -> ConfusionMatrix:
    """Return the row count, or the total of `weights`, for each combination of `y_true` and `y_pred`."""
    counts = np.bincount(2 * y_true + y_pred, weights, 4).tolist()
    true_negatives, false_positives, false_negatives, true_positives = counts
    return ConfusionMatrix(
        true_positives=true_positives,
        false_positives=false_positives,
        false_negatives=false_negatives,
        true_negatives=true_negatives,
    )


def compute_metrics(
    y: Labels, scores: Floats, calibrations: list[Calibration], weights: Weights = None
) -> Metrics | None:
    """Compute the metrics of each rare class. Return None if no class has both positive and negative rows."""
    alerts = apply_thresholds(scores, calibrations)
    classes = [
        _compute_class_metrics(y == index + 1, scores[:, index], alerts[:, index], weights)
        for index in range(scores.shape[1])
    ]
    return Metrics(classes=classes) if any(classes) else None


def _compute_class_metrics(y_true: Mask, scores: Floats, alerts: Mask, weights: Weights) -> ClassMetrics | None:
    if y_true.all() or not y_true.any():
        return None
    ranking = RankCounts.from_scores(y_true, scores, weights=weights)
    return ClassMetrics(
        average_precision=ranking.compute_average_precision()[0],
        roc_auc=ranking.compute_roc_auc()[0],
        brier=np.average((scores - y_true) ** 2, weights=weights),
        mean_score=np.average(scores, weights=weights),
        confusion=compute_confusion(y_true, alerts, weights),
    )


def _compute_intervals(
    predictions: Predictions, calibrations: list[Calibration], protocol: ProtocolParams
) -> dict[str, Interval]:
    """Return the confidence interval of each metric. Precision is omitted if there is no alert."""

    def create_brier_statistic(rows: Predictions) -> Statistic:
        errors = (rows.scores - _encode_one_hot(rows)) ** 2
        return create_ratio_statistic(rows.y, errors, np.ones_like(errors), rows.weights)

    def create_alert_statistic(rows: Predictions, *, is_precision: bool) -> Statistic:
        y, y_true, alerts = rows.y, _encode_one_hot(rows), apply_thresholds(rows.scores, calibrations)
        if protocol.row_level_alerts:
            # Merge the rare classes, so that precision and recall are fractions of rows, not means over classes.
            y, y_true, alerts = np.minimum(y, 1), y[:, None] > 0, np.asarray(alerts.any(axis=1, keepdims=True))
        return create_ratio_statistic(
            y, (y_true & alerts) * 1.0, (alerts if is_precision else y_true) * 1.0, rows.weights
        )

    factories: dict[str, Callable[[Predictions], Statistic]] = {
        "average_precision": create_average_precision_statistic,
        "roc_auc": lambda rows: create_ranking_statistic(RankCounts.compute_roc_auc, rows.y, rows.scores, rows.weights),
        "brier": create_brier_statistic,
        "precision": partial(create_alert_statistic, is_precision=True),
        "recall": partial(create_alert_statistic, is_precision=False),
    }
    is_alert = np.asarray(apply_thresholds(predictions.scores, calibrations).any(axis=1))
    intervals = {
        name: compute_precision_interval(factory, predictions, is_alert, protocol.bootstrap)
        if name == "precision"
        else compute_metric_interval(factory, predictions, protocol.bootstrap)
        for name, factory in factories.items()
    }
    return {name: estimate for name, estimate in intervals.items() if not np.isnan(estimate.value)}


def compute_precision_interval(
    create_statistic: Callable[[Predictions], Statistic],
    predictions: Predictions,
    is_alert: Mask,
    bootstrap: BootstrapParams,
) -> Interval:
    """Return the confidence interval of the precision of `is_alert`, which `create_statistic` defines."""
    if predictions.weights is None or not is_alert.any():
        return compute_metric_interval(create_statistic, predictions, bootstrap)
    interval = compute_weighted_precision_interval(
        predictions.rows, predictions.y > 0, is_alert, predictions.weights, bootstrap
    )
    return widen_for_control_group(interval, create_statistic, predictions, bootstrap)


def create_average_precision_statistic(predictions: Predictions) -> Statistic:
    """Create the statistic of the weighted average precision of `predictions`."""
    return create_ranking_statistic(
        RankCounts.compute_average_precision, predictions.y, predictions.scores, predictions.weights
    )


def _encode_one_hot(predictions: Predictions) -> Mask:
    return np.asarray(predictions.y[:, None] == np.arange(1, predictions.scores.shape[1] + 1))
