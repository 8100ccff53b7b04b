"""Text output of production performance and segments. Each score is labeled as prospective or retrospective."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from foldproof.exceptions import format_count
from foldproof.monitoring.skew_findings import describe_skew
from foldproof.reporting.blocks import Block, Heading, Table
from foldproof.schemas.ingestion import PerformancePeriod, ProductionPerformance
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.metrics import SegmentBreakdown
from foldproof.schemas.serving import SERVING_SKEW

if TYPE_CHECKING:
    from foldproof.monitoring.report import MonitoringReport, PeriodSummary

_NO_PERFORMANCE_MESSAGE = "No production performance yet: no day that a champion scored at ingestion has mature labels."


def is_performance_unknown(performance: ProductionPerformance | None) -> bool:
    """Return whether `performance` has mature rows but no average precision, as when too many are censored."""
    return bool(performance and performance.overall and performance.overall.production.average_precision is None)


def describe_production_performance(performance: ProductionPerformance | None) -> list[str]:
    """Describe `performance`, with its average precision in the first line."""
    if performance is None:
        return ["No production performance was recorded."]
    lines = _describe_period(performance.overall) if performance.overall else [_NO_PERFORMANCE_MESSAGE]
    if alerts := performance.alert_rate:
        lines.append(
            f"From {alerts.window}, {alerts.rate:.2%} of {alerts.rows:,} rows raised an alert; "
            f"in the tests, {alerts.test_rate:.2%} did."
        )
    return lines


def describe_skew_totals(monitoring: "MonitoringReport") -> list[str]:
    """Describe the skew of all ingestions in `monitoring` in one paragraph, without features if an alarm lists them."""
    metrics, window = monitoring.skew, monitoring.skew_window
    if any(alarm.check == SERVING_SKEW and alarm.columns for alarm in monitoring.alarms):
        metrics = metrics.copy_with(features=[])
    if not (window and (sentences := describe_skew(metrics))):
        return []
    period = window.first if window.first == window.last else f"{window.first} to {window.last}"
    return [f"In total, over the ingestions as of {period}, {' '.join(sentences)}"]


def format_monitoring(monitoring: "MonitoringReport") -> list[Block]:
    """Format the output of `monitor`."""
    blocks: list[Block] = [
        Heading(f"Production performance: {monitoring.status}"),
        *(alarm.message for alarm in monitoring.alarms),
        *describe_production_performance(monitoring.production),
        *describe_skew_totals(monitoring),
        _describe_champion(monitoring),
    ]
    if monitoring.weeks:
        blocks += [Heading("By week"), build_period_table(monitoring.weeks)]
        blocks += [Heading("By champion"), build_period_table(monitoring.champions)]
    return blocks


def build_period_table(summaries: Sequence["PeriodSummary"]) -> Table:
    """Build a table of production performance with a row for each of `summaries`."""
    rows = []
    for summary in summaries:
        period, alerts, champions = summary.period, summary.alert_rate, summary.champions
        kinds = [_get_evaluation_type(period)] if period else []
        if summary.immature_days:
            kinds.append(f"{format_count(summary.immature_days, 'day')} not mature")
        scores = ["-", "-", "-"]
        if period:
            production, baseline = period.production.average_precision, period.baseline.average_precision
            scores = [
                f"{period.production.positives:,}",
                str(production or ("unknown" if period.is_censored else "-")),
                str(baseline or "-"),
            ]
        rates = [f"{alerts.rate:.2%}", f"{alerts.test_rate:.2%}"] if alerts else ["-", "-"]
        champion_label = champions[0] if len(champions) == 1 else f"{len(champions)} versions"
        rows.append([str(summary.window), champion_label, ", ".join(kinds), *scores, *rates])
    return Table(
        [
            "days",
            "champion",
            "evaluation",
            "positives",
            "avg. precision",
            "test baseline",
            "alert rate",
            "test alert rate",
        ],
        rows,
        3,
    )


def _get_evaluation_type(period: PerformancePeriod) -> str:
    return "prospective" if period.prospective else "retrospective"


def _describe_period(period: PerformancePeriod) -> list[str]:
    production, baseline = period.production, period.baseline
    champion_label = (
        period.champions[0] if len(period.champions) == 1 else f"{len(period.champions)} successive champions"
    )
    score = f"average precision {production.average_precision}"
    if production.average_precision is None:
        score = "unknown" if period.is_censored else "none, since the rows are all of one class"
    rows = f"That is over {production.rows:,} rows from {period.window}, {production.positives:,} of them positive"
    if period.prospective:
        explanation = f"{rows}, whose scores by {champion_label} were signed before their labels were known."
    else:
        explanation = (
            f"{rows}, scored by {champion_label}. Their labels were already known or due, as in a backfill, "
            "so hindsight in the data could inflate this score."
        )
    if period.prelabeled_count:
        explanation += (
            f" {format_count(period.prelabeled_count, 'more was', 'more were')} known to be positive at ingestion; "
        )
        explanation += "the test baseline excludes such rows too."
    if period.served_count:
        explanation += f" For {period.served_count:,} of the rows, the score is the one that the API served."
    if (confusion := period.confusion) and confusion.alert_count and production.positives:
        precision = period.alert_intervals.get("precision", f"{confusion.precision:.3f}")
        recall = period.alert_intervals.get("recall", f"{confusion.recall:.3f}")
        explanation += f" The alerts had a precision of {precision} and a recall of {recall}."
    evaluation_type = _get_evaluation_type(period).capitalize()
    baseline_score = baseline.average_precision or "none"
    headline = f"{evaluation_type} production performance: {score}. Test baseline: {baseline_score}."
    return [headline, explanation, *_describe_censored_rows(period)]


def _describe_censored_rows(period: PerformancePeriod) -> list[str]:
    if not (period.censored_count or period.control_count):
        return []
    censored = format_count(period.censored_count, "blocked row has", "blocked rows have")
    text = f"Another {censored} no label. The control group has {format_count(period.control_count, 'row')}."
    if period.censored_count > period.unrepresented_count and not period.is_censored:
        text += " The metrics weight the control rows to represent blocked rows."
    if period.is_censored:
        text += (
            f" No control group represents {period.unrepresented_count:,} of the blocked rows, so precision, recall "
            "and average precision cannot be known. Allow a random fraction of them, and record its propensity."
        )
    elif period.unrepresented_count:
        text += f" The metrics leave out the {period.unrepresented_count:,} that no control group represents."
    return [text]


def _describe_champion(monitoring: "MonitoringReport") -> str:
    if monitoring.champion is None:
        return "There is no champion, so no rows are scored."
    evaluated = monitoring.baseline.average_precision if monitoring.baseline else None
    test = f"its test gave {evaluated}" if evaluated else "its test is unscored"
    return f"The champion is {monitoring.champion}; {test}. Labels are mature up to {monitoring.mature_until}."


def format_segments(manifest: Manifest) -> list[Block]:
    """Format the per-segment metrics on the test rows and in production."""
    on_test = _format_breakdowns(manifest.segments.test, "the test rows") if manifest.segments else []
    return [*on_test, *format_production_segments(manifest)]


def format_production_segments(manifest: Manifest) -> list[Block]:
    """Format the per-segment metrics in production, if the version has any."""
    if not (manifest.segments and manifest.production and (period := manifest.production.overall)):
        return []
    return _format_breakdowns(manifest.segments.production, f"the {_get_evaluation_type(period)} production rows")


def _format_breakdowns(breakdowns: Sequence[SegmentBreakdown], row_description: str) -> list[Block]:
    blocks: list[Block] = []
    for breakdown in breakdowns:
        rows = []
        for segment in breakdown.segments:
            rate = segment.alert_rate
            metrics = [str(segment.average_precision or "-"), f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%})"]
            rows.append([segment.value or "(missing)", f"{segment.rows:,}", f"{segment.positives:,}", *metrics])
        blocks.append(Heading(f"By {breakdown.column}, on {row_description}"))
        blocks.append(Table([breakdown.column, "rows", "positives", "avg. precision", "alert rate"], rows))
        if breakdown.other_rows:
            others = format_count(breakdown.other_rows, "other row is", "other rows are")
            blocks.append(f"{others} in groups that are too small to show, or all about one entity.")
    return blocks
