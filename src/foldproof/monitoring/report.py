"""The report of `foldproof monitor`: the champions' production performance, from the current archive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Any, Literal

from foldproof.archive.last_ingestion import sort_by_as_of
from foldproof.archive.reader import Archive
from foldproof.archive.served import list_comparisons
from foldproof.data.cache import PartitionCache
from foldproof.exceptions import Refusal
from foldproof.monitoring.alarms import check_alarms, check_champion_compatibility
from foldproof.monitoring.performance import (
    LabelView,
    LoggedDay,
    PerformanceMonitor,
    get_test_metrics,
    get_trailing_window,
    list_logged_days,
    split_by_origin,
)
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.monitoring.skew_findings import list_skew_alarms, sum_skew_metrics
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.events import RefusedEvent
from foldproof.schemas.ingestion import AlertRate, PerformanceMetrics, PerformancePeriod, ProductionPerformance
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.schemas.serving import ONLINE_STORE, SkewMetrics


@dataclass(frozen=True)
class PeriodSummary:
    """The scored days of one week, or of one champion."""

    window: Window
    champions: list[str]
    immature_days: int
    period: PerformancePeriod | None  # of the mature days alone
    alert_rate: AlertRate | None

    def as_json(self) -> dict[str, Any]:
        """Return the summary with the documented JSON keys."""
        return {
            **self.window.model_dump(),
            "champions": self.champions,
            "immature_days": self.immature_days,
            **_dump_period(self.period),
            "alerts": _dump_alert_rate(self.alert_rate),
        }


@dataclass(frozen=True)
class MonitoringReport:
    """Production performance overall, by week and by champion, with any alarms."""

    champion: str | None = None
    baseline: PerformanceMetrics | None = None  # the champion's test metrics, shown until a day is mature
    mature_until: date | None = None
    production: ProductionPerformance = field(default_factory=ProductionPerformance)
    weeks: Sequence[PeriodSummary] = ()
    champions: Sequence[PeriodSummary] = ()
    skew: SkewMetrics = field(default_factory=SkewMetrics)  # of the ingestions in `weeks`
    skew_window: Window | None = None  # the first and last as-of of the comparisons in `skew`
    alarms: Sequence[Check] = ()

    @property
    def status(self) -> Literal["ok", "waiting", "alarm"]:
        """`alarm` if there is an alarm, `waiting` until a scored day is mature, and otherwise `ok`."""
        if self.alarms:
            return "alarm"
        return "ok" if self.production.overall else "waiting"

    @property
    def exit_code(self) -> int:
        """The exit code of `foldproof monitor`, which is nonzero if there is an alarm."""
        return Refusal.exit_code if self.alarms else 0

    def as_json(self) -> dict[str, Any]:
        """Return the report with the documented JSON keys."""
        overall = _dump_period(self.production.overall)
        return {
            "status": self.status,
            "champion": self.champion,
            "mature_until": self.mature_until,
            "promised": overall["promised"] or _dump_metrics(self.baseline),
            "forward": overall["forward"],
            "alerts": _dump_alert_rate(self.production.alert_rate),
            "skew": self.skew.model_dump(),
            "weeks": [week.as_json() for week in self.weeks],
            "champions": [summary.as_json() for summary in self.champions],
            "findings": [alarm.model_dump(include={"check", "columns", "message"}) for alarm in self.alarms],
        }


def build_monitoring_report(archive: Archive, weeks: int) -> MonitoringReport:
    """Build the report of `archive` for the last `weeks` calendar weeks.

    Labels come from the completed ingestion with the latest as-of. Refused ones still add scores, and therefore alerts.
    """
    if not archive.versions:
        return MonitoringReport()
    log_prefix = LogPrefix(archive, archive.log.next_sequence)
    newest = archive.read_dataset(next(entry for entry in sort_by_as_of(archive.log.entries) if entry.dataset))
    protocol = newest.protocol if newest.protocol.monitoring else CURRENT_PROTOCOL
    protocol = protocol.copy_with(skew=protocol.skew or CURRENT_PROTOCOL.skew)
    assert protocol.monitoring
    after_sequence = newest.production.after_sequence if newest.production else 0
    monitor, label_view = PerformanceMonitor(archive, PartitionCache(archive.objects)), LabelView.from_manifest(newest)

    last_day = log_prefix.get_last_as_of(newest.as_of)
    report_window = get_trailing_window(last_day, 7 * (weeks - 1) + last_day.isoweekday())
    recent = get_trailing_window(last_day, protocol.monitoring.recent_days)
    prediction_logs = list(log_prefix.iter_prediction_logs(min(report_window.first, recent.first), after_sequence))
    production = monitor.compute_performance(log_prefix, label_view, None, protocol, after_sequence)
    production = production.copy_with(alert_rate=monitor.compute_alert_rate(list_logged_days(prediction_logs, recent)))
    last_entry = [entry for entry in log_prefix.entries if entry.as_of][-1]
    last_run = last_entry.event
    alarms = check_alarms(production, protocol, last_run.findings if isinstance(last_run, RefusedEvent) else ())
    if prediction_logs and prediction_logs[0].champion == log_prefix.champion:
        alarms += check_champion_compatibility(prediction_logs[0])
    comparisons = list_comparisons(archive, log_prefix.entries[after_sequence:], min(report_window.first, recent.first))
    alarms += list_skew_alarms([comparison for comparison in comparisons if comparison.as_of in recent])
    last_checks = last_run.checks if isinstance(last_run, RefusedEvent) else archive.read_dataset(last_entry).checks
    alarms += (check for check in last_checks if check.check == ONLINE_STORE and check.is_alarm)

    compared_days = [comparison.as_of for comparison in comparisons]
    days = list_logged_days(prediction_logs, report_window)
    mature = {day.day: day for day in monitor.label_mature_days(log_prefix, label_view, days)}

    def summarize_days(scored: list[LoggedDay], only_version: str | None = None) -> PeriodSummary:
        versions = [only_version] if only_version else _list_versions(scored)
        parts = split_by_origin([mature[day.day] for day in scored if day.day in mature])
        return PeriodSummary(
            window=Window(first=scored[0].day, last=scored[-1].day),
            champions=versions,
            immature_days=sum(day.day not in mature for day in scored),
            period=monitor.compute_period([part for part in parts if part.champion in versions], protocol),
            alert_rate=monitor.compute_alert_rate(scored, only_version),
        )

    return MonitoringReport(
        champion=log_prefix.champion,
        baseline=get_test_metrics(archive.read_manifest(log_prefix.champion)) if log_prefix.champion else None,
        mature_until=newest.last_mature_day,
        production=production,
        weeks=[summarize_days(week) for week in _group_days(days, lambda day: day.day - timedelta(day.day.weekday()))],
        champions=[
            summarize_days([day for day in days if version in day.versions], version)
            for version in _list_versions(days)
        ],
        skew=sum_skew_metrics([comparison.metrics for comparison in comparisons]),
        skew_window=Window(first=min(compared_days), last=max(compared_days)) if compared_days else None,
        alarms=alarms,
    )


def _list_versions(days: Sequence[LoggedDay]) -> list[str]:
    return list(dict.fromkeys(version for day in days for version in day.versions))


def _group_days(days: Sequence[LoggedDay], key: Callable[[LoggedDay], object]) -> list[list[LoggedDay]]:
    groups: dict[object, list[LoggedDay]] = {}
    for day in days:
        groups.setdefault(key(day), []).append(day)
    return list(groups.values())


def _dump_period(period: PerformancePeriod | None) -> dict[str, Any]:
    if period is None:
        return {"promised": None, "forward": None}
    metadata = {"sealed": period.prospective, "known_on_arrival": period.prelabeled_count, **period.window.model_dump()}
    confusion = period.confusion
    metadata |= {
        **period.model_dump(include={"served_count", "censored_count", "control_count", "unrepresented_count"}),
        **{f"{name}_interval": [interval.low, interval.high] for name, interval in period.alert_intervals.items()},
        "precision": confusion.precision if confusion and confusion.alert_count else None,
        "recall": confusion.recall if confusion and period.production.positives else None,
    }
    return {"promised": _dump_metrics(period.baseline), "forward": metadata | (_dump_metrics(period.production) or {})}


def _dump_metrics(metrics: PerformanceMetrics | None) -> dict[str, Any] | None:
    if metrics is None:
        return None
    score = metrics.average_precision
    return {
        "rows": metrics.rows,
        "positives": metrics.positives,
        "average_precision": score.value if score else None,
        "interval": [score.low, score.high] if score else None,
    }


def _dump_alert_rate(alerts: AlertRate | None) -> dict[str, Any] | None:
    if alerts is None:
        return None
    counts = {"rows": alerts.rows, "alerts": alerts.alerts, "rate": alerts.rate, "tested_rate": alerts.test_rate}
    return alerts.window.model_dump() | counts
