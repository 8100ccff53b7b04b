"""Metrics for each value of a segment column, on test and production rows. A run and `verify` share them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from foldproof.data.arrays import Mask
from foldproof.data.normalization import nullify_missing_keys
from foldproof.data.partitions import HoldoutPartition
from foldproof.data.weights import apply_weights
from foldproof.modeling.metrics import (
    compute_interval,
    compute_wilson_bounds,
    create_sum_statistic,
    get_t_critical_value,
)
from foldproof.modeling.scoring import Predictions, apply_thresholds
from foldproof.monitoring.metrics import (
    AlertCount,
    compute_performance,
    concat_predictions,
    filter_predictions,
    select_evaluated_rows,
)
from foldproof.monitoring.performance import (
    LabelView,
    PerformanceMonitor,
    ValuesUnavailableError,
    list_logged_days,
    split_by_origin,
)
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.schemas.ingestion import PredictionLog, ProductionPerformance
from foldproof.schemas.manifest import EvaluatedModel
from foldproof.schemas.metrics import Interval, Segment, SegmentBreakdown, Selection
from foldproof.schemas.protocol import BootstrapParams, ProtocolParams, SegmentParams
from foldproof.sources import casting
from foldproof.sources.tables import to_field_name


def compute_breakdown(
    column: str, rows: pl.DataFrame, predictions: Predictions, limits: SegmentParams, bootstrap: BootstrapParams
) -> SegmentBreakdown:
    """Compute the metrics of each frequent value of `column`. `rows` has the columns `value`, `entity` and `alert`.

    A value that belongs to a single entity is omitted, since it could identify that entity.
    """
    groups = rows.group_by("value").agg(
        rows=pl.len(), shared=pl.col("entity").has_nulls() | (pl.col("entity").n_unique() > 1)
    )
    reported = groups.filter("shared", pl.col("rows") >= limits.min_rows).sort(
        "rows", "value", descending=[True, False]
    )
    alerts, segments = rows["alert"].to_numpy(), []
    for value in reported["value"].head(limits.max_values):
        members = rows["value"].eq_missing(value).to_numpy()
        segment_predictions = filter_predictions(predictions, members)
        metrics = compute_performance(segment_predictions, bootstrap)
        segments.append(
            Segment(
                value=value and value[: limits.max_value_length],
                rows=metrics.rows,
                positives=metrics.positives,
                average_precision=metrics.average_precision,
                alert_rate=_compute_segment_alert_rate(alerts[members], segment_predictions, bootstrap),
            )
        )
    return SegmentBreakdown(
        column=column, segments=segments, other_rows=rows.height - sum(segment.rows for segment in segments)
    )


def _compute_segment_alert_rate(alerts: Mask, predictions: Predictions, bootstrap: BootstrapParams) -> Interval:
    """Compute the alert rate with a bootstrap interval, widened to at least the Wilson interval.

    A bootstrap of rows without any alert would have zero width.
    """
    weights = predictions.weights
    sums = AlertCount.from_flags(alerts, weights).sums
    row_count, rate = max(2, round(sums.effective_row_count)), sums.rate
    deviation = compute_interval(
        create_sum_statistic(apply_weights(alerts - rate, weights) / sums.total),
        predictions.rows,
        bootstrap,
        -rate,
        1 - rate,
    )
    bounds = compute_wilson_bounds(rate, row_count, get_t_critical_value(row_count, bootstrap.confidence))
    low, high = min(rate + deviation.low, bounds[0]), max(rate + deviation.high, bounds[1])
    return Interval(value=rate, low=max(0, low), high=min(1, high))


@dataclass(frozen=True)
class Segmenter:
    """The computation of metrics by segment for each of `columns`."""

    columns: Sequence[str]
    protocol: ProtocolParams

    def segment_test_rows(
        self, test: HoldoutPartition, evaluated: EvaluatedModel, choice: Selection
    ) -> list[SegmentBreakdown]:
        """Return the breakdown of the `test` rows by each segment column."""
        predictions = Predictions.from_frame(test.partition_cache.objects.read_frame(evaluated.predictions))
        if not len(predictions.y) or evaluated.is_censored:
            return []
        is_alert = np.asarray(apply_thresholds(predictions.scores, choice.winner.calibrations).any(axis=1))
        return self._compute_breakdowns(
            pl.concat(map(self._read_segment_values, test.iter_blocks())).with_columns(alert=is_alert), predictions
        )

    def segment_production_rows(
        self,
        monitor: PerformanceMonitor,
        log_prefix: LogPrefix,
        current: LabelView,
        prediction_log: PredictionLog | None,
        production: ProductionPerformance | None,
    ) -> list[SegmentBreakdown]:
        """Return the breakdown of the rows behind `production` by each segment column.

        Raise `ValuesUnavailableError` if the row values of a scored day are unavailable.
        """
        if (
            not (production and production.overall and (rule := self.protocol.monitoring))
            or production.overall.is_censored
        ):
            return []
        window = current.get_mature_window(rule.days)
        scored = {
            logged_day.day: logged_day
            for logged_day in list_logged_days(
                log_prefix.list_prediction_logs(prediction_log, window.first, production.after_sequence), window
            )
        }
        evaluated_days, parts = (
            select_evaluated_rows(
                split_by_origin(monitor.label_mature_days(log_prefix, current, list(scored.values()))), rule
            ),
            [],
        )
        for day, predictions in evaluated_days:
            if not log_prefix.has_values(copy := scored[day.day].record.rows):
                raise ValuesUnavailableError
            rows = monitor.partition_cache.read_rows([copy])
            segment_values = self._read_segment_values(rows).with_columns(monitor.read_scores(scored[day.day])["alert"])
            parts.append(segment_values.filter(rows["row"].is_in(pl.Series(predictions.rows).implode())))
        return self._compute_breakdowns(
            pl.concat(parts), concat_predictions([predictions for _, predictions in evaluated_days])
        )

    def _read_segment_values(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Select the entity and segment columns of `rows` as text. A column that is not stored becomes null."""

        def select_text(field: str) -> pl.Expr:
            is_stored = field in rows.columns
            return (
                casting.normalize_text(pl.nth(rows.columns.index(field)), rows.schema[field])
                if is_stored
                else pl.lit(None, pl.String)
            ).alias(field)

        return rows.select("row", *map(select_text, dict.fromkeys(["entity", *map(to_field_name, self.columns)])))

    def _compute_breakdowns(self, rows: pl.DataFrame, predictions: Predictions) -> list[SegmentBreakdown]:
        limits, bootstrap = self.protocol.segments, self.protocol.bootstrap
        assert limits, "a protocol that is used for segments has segment parameters"
        rows = rows.with_columns(nullify_missing_keys(rows["entity"], self.protocol.missing_key_words))
        return [
            compute_breakdown(name, rows.with_columns(value=rows[to_field_name(name)]), predictions, limits, bootstrap)
            for name in self.columns
        ]
