"""Joining of logged predictions with the labels that arrived later."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

import numpy as np
import polars as pl
from cachetools import LRUCache

from foldproof.archive.reader import Archive
from foldproof.data.arrays import Indices, get_row_day_numbers, list_row_keys
from foldproof.data.cache import PartitionCache
from foldproof.data.censoring import DecidedRows
from foldproof.data.classes import match_classes
from foldproof.data.identity import match_rows
from foldproof.data.labels import UNKNOWN, RowDecisions
from foldproof.data.weights import select_weights
from foldproof.exceptions import Damaged
from foldproof.modeling.scoring import Predictions, apply_thresholds
from foldproof.monitoring.metrics import (
    AlertCount,
    MatureDay,
    PrelabeledExclusion,
    compute_alert_metrics,
    compute_alert_rate,
    compute_performance,
    compute_period,
    concat_predictions,
    filter_predictions,
    sample_positives_evenly,
    select_evaluated_rows,
    summarize_performance,
)
from foldproof.monitoring.prediction_log import FLAG_COLUMNS, LogPrefix
from foldproof.schemas.base import Window
from foldproof.schemas.ingestion import (
    AlertRate,
    PerformanceMetrics,
    PerformancePeriod,
    PredictionLog,
    ProductionPerformance,
    ScoredDay,
    ServedDay,
)
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.schemas.protocol import ProtocolParams

_SCORE_CACHE_BYTES = 2**26
NO_LABELS_LAG = -1  # the `lag` of a row that was scored before any label of its day
# How a row was scored. `version` is null for a row without a score. `lag` is that of `MatureDay`.
ORIGINS_SCHEMA = pl.Schema(
    {"version": pl.String(), "served": pl.Boolean(), "prospective": pl.Boolean(), "lag": pl.Int32()}
)


class TestBaselines:
    """A cache of each champion's test metrics and alert count, with which production results are compared."""

    def __init__(self, archive: Archive, partition_cache: PartitionCache) -> None:
        self.archive, self.partition_cache = archive, partition_cache
        self._scores: dict[tuple[str, PrelabeledExclusion | None], PerformanceMetrics] = {}
        self._alerts: dict[str, AlertCount] = {}

    def get_metrics(self, version: str, exclusion: PrelabeledExclusion | None) -> PerformanceMetrics:
        """Return the test metrics of `version`, without the positives that `exclusion` describes."""
        champion = self.archive.read_manifest(version)
        if exclusion and _has_label_times(champion):
            exclusion = PrelabeledExclusion(exclusion.lag, 0)
        if (version, exclusion) not in self._scores:
            self._scores[version, exclusion] = self._compute_comparable_metrics(champion, exclusion)
        return self._scores[version, exclusion]

    def get_alert_count(self, version: str) -> AlertCount:
        """Return the number of test rows of `version`, and how many of them raise an alert."""
        if version not in self._alerts:
            champion = self.archive.read_manifest(version)
            evaluated = self._read_predictions(champion)
            alert_flags = apply_thresholds(evaluated.scores, champion.choice.winner.calibrations).any(axis=1)
            counts = AlertCount.from_flags(np.asarray(alert_flags), evaluated.weights)
            self._alerts[version] = counts.add_censored(champion.evaluated.unrepresented)
        return self._alerts[version]

    def _read_predictions(self, champion: Manifest) -> Predictions:
        return Predictions.from_frame(self.archive.objects.read_frame(champion.evaluated.predictions))

    def _compute_comparable_metrics(
        self, champion: Manifest, exclusion: PrelabeledExclusion | None
    ) -> PerformanceMetrics:
        """Recompute the test metrics with each day's labels as of the label delay, as for a production day.

        In the test itself, older days had more time to receive labels.
        """
        evaluated, delay = self._read_predictions(champion), champion.label_delay
        if not len(evaluated.y) or champion.evaluated.is_censored:
            return summarize_performance(evaluated, None)
        days = [day for day in champion.days if day.day in champion.evaluated.split.holdout]
        snapshots = [self.partition_cache.read_labels(day).get_snapshot(day.day + timedelta(delay)) for day in days]
        positions = np.searchsorted(list_row_keys(days), evaluated.rows)
        y = np.concatenate([labels.encode_classes(champion.classes) for labels in snapshots])[positions]
        mature, mask = replace(evaluated, y=y), y >= 0
        if exclusion:
            availability_days = np.concatenate([labels.get_availability_days(delay) for labels in snapshots])[positions]
            # A blocked row was scored before any review, so production performance has it too.
            is_blocked = np.concatenate([self.partition_cache.read_labels(day).get_decisions().blocked for day in days])
            is_unknown = availability_days > get_row_day_numbers(evaluated.rows) + exclusion.lag
            mask &= (y == 0) | is_unknown | is_blocked[positions]
            mask &= ~sample_positives_evenly(mature, exclusion.fraction)
        if mask.all() and np.array_equal(y, evaluated.y):
            return summarize_performance(evaluated, champion.evaluated.intervals.get("average_precision"))
        return compute_performance(filter_predictions(mature, mask), champion.protocol.bootstrap)


def get_test_metrics(champion: Manifest) -> PerformanceMetrics:
    """Return the test metrics that the manifest of `champion` records."""
    evaluated = champion.evaluated
    score = evaluated.intervals.get("average_precision")
    return PerformanceMetrics(
        rows=evaluated.holdout.total, positives=evaluated.holdout.positives, average_precision=score
    )


def _has_label_times(manifest: Manifest) -> bool:
    return bool(manifest.settings.get("labels") or manifest.settings["data"].get("label_time"))


class ValuesUnavailableError(Exception):
    """A day was revised after it was scored, and the values needed to match its rows are pruned or withheld."""


@dataclass(frozen=True)
class LabelView:
    """The labeled days of one ingestion, or of the run that is producing it."""

    as_of: date
    delay: int
    label: str | None
    classes: Classes
    days: Sequence[DailyPartition]
    protocol: ProtocolParams

    @classmethod
    def from_manifest(cls, manifest: DatasetRecord) -> "LabelView":
        """Create the view of `manifest`, or of the dataset record of an ingestion."""
        label = manifest.settings["data"]["label"]
        return cls(manifest.as_of, manifest.label_delay, label, manifest.classes, manifest.days, manifest.protocol)

    def match_classes(self, champion: Manifest) -> Classes | None:
        """Return the classes by which `champion` reads these days, or None if it predicts another label."""
        return match_classes(champion, self.label, self.classes, self.protocol)

    def get_mature_window(self, day_count: int) -> Window:
        """Return the last `day_count` days whose label delay has passed."""
        return get_trailing_window(self.as_of - timedelta(self.delay), day_count)


@dataclass(frozen=True)
class LoggedDay:
    """A scored day with the prediction log that holds it."""

    prediction_log: PredictionLog
    record: ScoredDay

    @property
    def day(self) -> date:
        """The date of the scored rows."""
        return self.record.rows.day

    @property
    def champion(self) -> str:
        """The version whose classes and label delay apply to the day."""
        return self.record.champion if isinstance(self.record, ServedDay) else self.prediction_log.champion

    @property
    def versions(self) -> list[str]:
        """The versions that scored the day's rows."""
        return self.record.versions if isinstance(self.record, ServedDay) else [self.champion]


@dataclass(frozen=True, eq=False)
class LabeledDay(MatureDay):
    """A mature day with the columns of `ORIGINS_SCHEMA` and `alert` for each of its rows."""

    origins: pl.DataFrame
    decided_origins: pl.DataFrame  # likewise, for each of `decided`


def split_by_origin(days: Sequence[MatureDay]) -> list[MatureDay]:
    """Split each of `days` into parts whose rows were scored by one version, with the same labels known."""
    parts: list[MatureDay] = []
    for day in days:
        if not (isinstance(day, LabeledDay) and day.origins["served"].any()):
            parts.append(day)
            continue
        groups = day.origins.with_row_index().group_by("version", "prospective", "lag", maintain_order=True)
        for (version, prospective, lag), rows in groups:
            mask = np.zeros(day.origins.height, np.bool_)
            mask[rows["index"].to_numpy()] = True
            has_origin = pl.col("version").eq(version) & pl.col("prospective").eq(prospective) & pl.col("lag").eq(lag)
            decided_mask = day.decided_origins.select(has_origin.fill_null(False)).to_series()
            parts.append(
                replace(
                    day,
                    champion=version,
                    prospective=prospective,
                    lag=lag,
                    predictions=filter_predictions(day.predictions, mask),
                    is_prelabeled=day.is_prelabeled[mask],
                    origins=rows.drop("index"),
                    decided=day.decided.filter(decided_mask.to_numpy()),
                    decided_origins=day.decided_origins.filter(decided_mask),
                )
            )
    return parts


def _add_alert_metrics(
    period: PerformancePeriod, days: Sequence[MatureDay], protocol: ProtocolParams
) -> PerformancePeriod:
    """Add to `period` how many evaluated rows of `days` have a served score, and the metrics of the alerts."""
    assert protocol.monitoring
    served_count, parts = 0, []
    for day, predictions in select_evaluated_rows(days, protocol.monitoring):
        assert isinstance(day, LabeledDay)
        origins = day.origins[np.searchsorted(day.predictions.rows, predictions.rows)]
        served_count += int(origins["served"].sum())
        alerts = origins["alert"].to_numpy()[:, None] * 1.0
        parts.append(replace(predictions, y=np.minimum(predictions.y, 1), scores=alerts))
    period = period.copy_with(served_count=served_count)
    if period.is_censored:
        return period
    confusion, intervals = compute_alert_metrics(concat_predictions(parts), protocol.bootstrap)
    return period.copy_with(confusion=confusion, alert_intervals=intervals)


def list_logged_days(prediction_logs: Sequence[PredictionLog], window: Window) -> list[LoggedDay]:
    """List the scored days in `window` by date. `prediction_logs` are newest first.

    A day's first offline scores count. Its last served day replaces them, since it includes all that came before.
    """
    by_day = {
        day.rows.day: LoggedDay(prediction_log, day)
        for prediction_log in prediction_logs
        for day in prediction_log.days
    }
    for prediction_log in reversed(prediction_logs):
        by_day |= {day.rows.day: LoggedDay(prediction_log, day) for day in prediction_log.served_days}
    return [by_day[day] for day in sorted(by_day) if day in window]


class PerformanceMonitor:
    """The computation of production performance from logged predictions and later labels.

    With `exact`, a day whose rows cannot be matched without missing row values raises `ValuesUnavailableError`.
    Otherwise it is skipped.
    """

    def __init__(self, archive: Archive, partition_cache: PartitionCache, *, exact: bool = False) -> None:
        self.archive, self.partition_cache, self.exact = archive, partition_cache, exact
        self.baselines = TestBaselines(archive, partition_cache)
        self._tables: LRUCache[str, pl.DataFrame] = LRUCache(
            _SCORE_CACHE_BYTES, lambda table: min(_SCORE_CACHE_BYTES, table.estimated_size())
        )

    def compute_performance(
        self,
        log_prefix: LogPrefix,
        current: LabelView,
        prediction_log: PredictionLog | None,
        protocol: ProtocolParams,
        after_sequence: int,
    ) -> ProductionPerformance:
        """Compute overall and recent production performance and the alert rate, from entries after `after_sequence`.

        `prediction_log` is the current run's, which `log_prefix` does not contain.
        """
        rule = protocol.monitoring
        assert rule
        mature, newest = current.get_mature_window(rule.days), get_trailing_window(current.as_of, rule.recent_days)
        prediction_logs = log_prefix.list_prediction_logs(prediction_log, mature.first, after_sequence)
        days = self.label_mature_days(log_prefix, current, list_logged_days(prediction_logs, mature))
        recent = [day for day in days if day.day in get_trailing_window(mature.last, rule.recent_days)]
        overall = self.compute_period(days, protocol)
        return ProductionPerformance(
            after_sequence=after_sequence,
            overall=overall,
            recent=overall if len(recent) == len(days) else self.compute_period(recent, protocol),
            alert_rate=self.compute_alert_rate(list_logged_days(prediction_logs, newest)),
        )

    def compute_period(self, days: Sequence[MatureDay], protocol: ProtocolParams) -> PerformancePeriod | None:
        """Compute the production performance of `days` with its test baseline."""
        assert protocol.monitoring
        parts = split_by_origin(days)
        period = compute_period(parts, self.baselines.get_metrics, protocol.monitoring, protocol.bootstrap)
        if period is None or protocol.skew is None:
            return period
        return _add_alert_metrics(period, parts, protocol)

    def compute_alert_rate(self, days: Sequence[LoggedDay], only_version: str | None = None) -> AlertRate | None:
        """Compute the alert rate of `days` with that of their versions' tests, or None without rows."""
        if not days:
            return None
        alert_counts, test_alert_counts = [], []
        for scored in days:
            table, weights = self.read_scores(scored), self.partition_cache.read_weights(scored.record.rows)
            is_counted = ~table["skipped"]
            for version in [only_version] if only_version else scored.versions:
                if len(scored.versions) > 1:
                    is_counted = ~table["skipped"] & self.read_origins(scored)["version"].eq_missing(version)
                alerts = table["alert"].filter(is_counted).to_numpy()
                alert_counts.append(AlertCount.from_flags(alerts, select_weights(weights, is_counted.to_numpy())))
                test_alert_counts.append(self.baselines.get_alert_count(version))
        return compute_alert_rate(Window(first=days[0].day, last=days[-1].day), alert_counts, test_alert_counts)

    def label_mature_days(
        self, log_prefix: LogPrefix, current: LabelView, days: Sequence[LoggedDay]
    ) -> list[MatureDay]:
        """Return the `days` whose label delay has passed, each labeled by the newest ingestion that has it."""
        pending = {}
        for scored in days:
            champion = self.archive.read_manifest(scored.champion)
            if current.match_classes(champion):
                pending[scored.day] = scored
        mature = []
        for label_view in self._iter_label_views(log_prefix, current, pending):
            for day in label_view.days:
                if day.day in pending and (labeled := self._label_day(log_prefix, pending[day.day], label_view, day)):
                    del pending[day.day]
                    mature.append(labeled)
        return sorted(mature, key=lambda day: day.day)

    def _iter_label_views(
        self, log_prefix: LogPrefix, current: LabelView, pending: dict[date, LoggedDay]
    ) -> Iterator[LabelView]:
        """Yield `current`, then, newest first, only the ingestions that can label a day that is still in `pending`."""
        yield current
        for entry in reversed(log_prefix.entries):
            if pending and entry.dataset and (entry.as_of or date.min) >= min(pending):
                yield replace(LabelView.from_manifest(self.archive.read_dataset(entry)), protocol=current.protocol)

    def _label_day(
        self, log_prefix: LogPrefix, scored: LoggedDay, label_view: LabelView, day: DailyPartition
    ) -> MatureDay | None:
        """Join the scores in `scored` with the labels of `day`. Return None if it is immature or has no labeled row."""
        champion = self.archive.read_manifest(scored.champion)
        maturity_day = day.day + timedelta(max(label_view.delay, champion.label_delay))
        if maturity_day > label_view.as_of or (classes := label_view.match_classes(champion)) is None:
            return None
        positions = self._match_positions(log_prefix, day, scored)
        labels = self.partition_cache.read_labels(day)
        snapshot = labels.get_snapshot(maturity_day)
        # The position -1 of an unmatched row selects the appended item.
        y = np.append(snapshot.encode_classes(classes), np.int16(UNKNOWN))[positions]
        # A weight can depend on the label, so it comes from the labeled copy of the day.
        if (weights := self.partition_cache.read_weights(day)) is not None:
            weights = np.append(weights, 1)[positions]
        table = self.read_scores(scored)
        predictions = Predictions(
            list_row_keys([scored.record.rows]), y, table.drop(FLAG_COLUMNS).to_numpy(), weights=weights
        )
        mask = (y != UNKNOWN) & ~table["skipped"].to_numpy()
        if not mask.any():
            return None
        lag = (scored.prediction_log.newest - day.day).days
        known = table["known"].to_numpy()[mask]
        origins, decided = self.read_origins(scored).with_columns(table["alert"]), DecidedRows.concat([])
        if day.decisions:
            is_censored = np.append(snapshot.censored, False)[positions] & ~table["skipped"].to_numpy()
            decisions = RowDecisions._make(values[positions] for values in labels.get_decisions())
            decided = DecidedRows.select(predictions.rows, y, decisions, weights, mask | is_censored)
            # No served row of a day with decisions is prelabeled, so the test baseline must exclude none either.
            # If the decisions arrived after the served rows were flagged, the recorded lag still applies.
            if not (table["known"] & origins["served"]).any():
                origins = origins.with_columns(lag=pl.when("served").then(NO_LABELS_LAG).otherwise("lag"))
        return LabeledDay(
            day.day,
            champion.version,
            scored.record.prospective,
            lag,
            filter_predictions(predictions, mask),
            known,
            origins.filter(mask),
            origins[np.searchsorted(predictions.rows, decided.rows)],
            decided=decided,
        )

    def _match_positions(self, log_prefix: LogPrefix, day: DailyPartition, scored: LoggedDay) -> Indices:
        """Return the position in `day` of each row of the copy that was scored, or -1 for a row without a match."""
        scored_rows = scored.record.rows
        if scored_rows.digest == day.digest:
            return np.arange(day.row_count)
        reordered = np.full(scored_rows.row_count, -1)
        if all(log_prefix.has_values(copy) for copy in (scored_rows, day)):
            positions = match_rows(
                self.partition_cache.read_rows([scored_rows]), self.partition_cache.read_rows([day])
            ).positions
            reordered[positions.drop_nulls().to_numpy()] = positions.is_not_null().arg_true().to_numpy()
        elif self.exact:
            raise ValuesUnavailableError
        return reordered

    def read_scores(self, scored: LoggedDay) -> pl.DataFrame:
        """Read the score table of `scored`, and check its flag columns and row count."""
        table = self._read_table(ref := scored.record.scores)
        if table.columns[: len(FLAG_COLUMNS)] != FLAG_COLUMNS or table.height != scored.record.rows.row_count:
            raise Damaged(f"{ref} does not hold a score for each row of {scored.day}.")
        return table

    def read_origins(self, scored: LoggedDay) -> pl.DataFrame:
        """Return the columns of `ORIGINS_SCHEMA` for each row of `scored`."""
        record = scored.record
        if not isinstance(record, ServedDay):
            lag = (scored.prediction_log.newest - scored.day).days
            row: list[str | int] = [scored.champion, False, record.prospective, lag]
            return pl.select(
                pl.repeat(value, record.rows.row_count, dtype=dtype).alias(name)
                for (name, dtype), value in zip(ORIGINS_SCHEMA.items(), row, strict=True)
            )
        table = self._read_table(record.origins)
        if table.schema != ORIGINS_SCHEMA or table.height != record.rows.row_count:
            raise Damaged(f"{record.origins} does not hold a version for each row of {scored.day}.")
        return table

    def _read_table(self, ref: str) -> pl.DataFrame:
        if ref not in self._tables:
            self._tables[ref] = self.archive.objects.read_frame(ref)
        return self._tables[ref]


def get_trailing_window(last: date, day_count: int) -> Window:
    """Return the window of `day_count` days that ends on `last`."""
    return Window(first=date.fromordinal(max(1, last.toordinal() - day_count + 1)), last=last)
