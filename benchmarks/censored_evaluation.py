"""Measure intervals, alarms and comparisons on Handbook scores while each day's top rows are blocked.

Each simulated run draws its test days and production days from the same 84 days, so every alarm is a false one unless
the scores are degraded on purpose. A run calls the functions that `monitor` and the promotion rule call.
"""

import argparse
from dataclasses import dataclass, replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import xgboost
from inputs import get_real_data_path

from foldproof.data.arrays import make_row_keys
from foldproof.data.censoring import DecidedRows, compute_representation
from foldproof.data.labels import UNKNOWN, RowDecisions
from foldproof.modeling.metrics import compute_average_precision
from foldproof.modeling.scoring import CensoredScores, Predictions
from foldproof.monitoring.alarms import check_alarms
from foldproof.monitoring.metrics import (
    AlertCount,
    MatureDay,
    compute_alert_rate,
    compute_period,
    concat_predictions,
    filter_predictions,
    select_evaluated_rows,
)
from foldproof.registry.paired_comparison import compare_censored_predictions, compare_predictions
from foldproof.registry.promotion_rule import ComparisonResults, describe_demotion, describe_regression
from foldproof.schemas.base import Window
from foldproof.schemas.ingestion import PerformanceMetrics, ProductionPerformance
from foldproof.schemas.metrics import UnrepresentedRows
from foldproof.schemas.releases import CURRENT_PROTOCOL

START, VERSION = date(2024, 1, 1), "2024-01-01.1"
TRAINING_STARTS, TRAINING_DAYS = (42, 56), 7  # of two models
SCORED_DAYS = range(70, 154)
BLOCKED_PER_DAY, TEST_DAYS, PRODUCTION_DAYS = 70, 7, 28
KEPT_FRACTION = 0.1  # the negatives outside this top fraction of both models' scores are dropped, to save time
PARAMETERS = {"objective": "binary:logistic", "max_depth": 4, "eta": 0.1, "max_delta_step": 1, "nthread": 1}
MONITORING, BOOTSTRAP = CURRENT_PROTOCOL.monitoring, CURRENT_PROTOCOL.bootstrap
Day = tuple[np.ndarray, np.ndarray]  # the classes, and a column of scores for each model


@dataclass(frozen=True)
class Policy:
    """How blocked rows get a label."""

    name: str
    control_fraction: float
    reviewed_fractions: tuple[float, float] = (0, 0)  # of the blocked negatives, and of the blocked positives
    blocked_per_day: int = BLOCKED_PER_DAY


POLICIES = [
    Policy("nothing is blocked", 1),
    Policy("5% control group", 0.05),
    Policy("1% control group", 0.01),
    Policy("5%, and reviews confirm half of the blocked positives", 0.05, (0, 0.5)),
    Policy("1% of 500 blocked rows a day", 0.01, blocked_per_day=500),
    Policy("no control group", 0),
]


def score_handbook() -> list[Day]:
    """Train two models, and return their scores on each of `SCORED_DAYS`."""
    day = pl.col("TX_DATETIME").dt.date().to_physical()
    rows = pl.read_parquet(get_real_data_path("handbook") / "*.parquet").with_columns(day=day - day.min())
    x = rows.select("TX_AMOUNT", "^TX_DURING_.*$", "^.*_WINDOW$").cast(pl.Float32).to_numpy()
    y, days = rows["TX_FRAUD"].to_numpy().astype(np.int16), rows["day"].to_numpy()
    is_scored, columns = np.isin(days, SCORED_DAYS), []
    for start in TRAINING_STARTS:
        used = (start <= days) & (days < start + TRAINING_DAYS)
        model = xgboost.train(PARAMETERS, xgboost.QuantileDMatrix(x[used], y[used]), 80)
        columns.append(model.inplace_predict(x[is_scored]))
    scores, y, days = np.column_stack(columns).astype(np.float64), y[is_scored], days[is_scored]
    is_kept = (y > 0) | (scores > np.quantile(scores, 1 - KEPT_FRACTION, axis=0)).any(axis=1)
    return [(y[is_kept & (days == day)], scores[is_kept & (days == day)]) for day in np.unique(days)]


def block_rows(day: Day, day_index: int, policy: Policy, random: np.random.Generator) -> tuple[MatureDay, Predictions]:
    """Block the top rows of `day` by its first model. Return what is observed, and all rows with their true classes."""
    y, scores = day
    complete = Predictions(make_row_keys(START + timedelta(day_index), np.arange(len(y))), y, scores)
    is_alert = np.isin(np.arange(len(y)), np.argsort(-scores[:, 0], kind="stable")[: policy.blocked_per_day])
    blocked = is_alert & (random.random(len(y)) >= policy.control_fraction)
    is_labeled = ~blocked | (random.random(len(y)) < np.take(policy.reviewed_fractions, y))
    decisions = RowDecisions(blocked, np.where(is_alert, policy.control_fraction, 1.0))
    decided = DecidedRows.select(complete.rows, np.where(is_labeled, y, UNKNOWN), decisions, None, is_alert)
    labeled, is_prelabeled = filter_predictions(complete, is_labeled), np.zeros(is_labeled.sum(), np.bool_)
    return MatureDay(START, VERSION, True, 0, labeled, is_prelabeled, decided=decided), complete


def select_unrepresented(days: list[MatureDay], complete: Predictions) -> Predictions:
    """Return the rows of `complete` that are censored in `days`, and that no control row represents."""
    rows = compute_representation(DecidedRows.concat([day.decided for day in days])).unrepresented_rows
    return filter_predictions(complete, np.isin(complete.rows, rows))


def simulate_window(
    days: list[Day], day_count: int, policy: Policy, random: np.random.Generator
) -> tuple[list[MatureDay], Predictions]:
    """Draw `day_count` of `days` with replacement, and block their top rows."""
    indices = random.integers(len(days), size=day_count)
    blocked_days = (block_rows(days[index], day_index, policy, random) for day_index, index in enumerate(indices))
    observed, complete = zip(*blocked_days, strict=True)
    return list(observed), concat_predictions(complete)


def degrade_scores(days: list[Day], fraction: float, random: np.random.Generator) -> list[Day]:
    """Return `days` with the labels of `fraction` of the rows shuffled, which lowers every model's score."""
    degraded = []
    for y, scores in days:
        shuffled, indices = y.copy(), np.flatnonzero(random.random(len(y)) < fraction)
        shuffled[indices] = y[random.permutation(indices)]
        degraded.append((shuffled, scores))
    return degraded


def simulate_monitoring(
    test_days: list[Day], production_days: list[Day], policy: Policy, random: np.random.Generator
) -> ProductionPerformance:
    """Simulate a test window and 28 days of production, both under `policy`."""
    assert MONITORING
    test, complete_test = simulate_window(test_days, TEST_DAYS, policy, random)
    no_baseline = PerformanceMetrics(rows=0, positives=0, average_precision=None)
    test_period = compute_period(test, lambda *_: no_baseline, MONITORING, BOOTSTRAP)
    assert test_period
    days, complete = simulate_window(production_days, PRODUCTION_DAYS, policy, random)
    overall, recent = (
        compute_period(part, lambda *_: test_period.production, MONITORING, BOOTSTRAP)
        for part in (days, days[-MONITORING.recent_days :])
    )
    threshold = np.sort(complete_test.scores[:, 0])[-policy.blocked_per_day * TEST_DAYS]
    labeled = concat_predictions([part for _, part in select_evaluated_rows(test, MONITORING)])
    test_alerts = AlertCount.from_flags(labeled.scores[:, 0] >= threshold, labeled.weights)
    if row_count := len(is_alert := select_unrepresented(test, complete_test).scores[:, 0] >= threshold):
        test_alerts = test_alerts.add_censored(
            UnrepresentedRows(row_count=row_count, weight=row_count, alert_weight=is_alert.sum(), hides_metrics=True)
        )
    newest = complete.rows >= days[-MONITORING.recent_days].predictions.rows[0]
    alerts = AlertCount.from_flags(complete.scores[newest, 0] >= threshold, None)
    alert_rate = compute_alert_rate(Window(first=START, last=START), [alerts], [test_alerts])
    return ProductionPerformance(overall=overall, recent=recent, alert_rate=alert_rate)


def measure_monitoring(days: list[Day], policy: Policy, run_count: int, seed: int) -> str:
    """Return a table row with the coverage and width of the intervals, and the rates of false and true alarms."""
    random = np.random.default_rng(seed)
    days = [(y, scores[:, :1]) for y, scores in days]
    true_value = compute_average_precision(*map(np.concatenate, zip(*days, strict=True)))
    runs = [simulate_monitoring(days, days, policy, random) for _ in range(run_count)]
    cells = []
    for periods in ([run.recent for run in runs], [run.overall for run in runs]):
        scores = [score for period in periods if period and (score := period.production.average_precision)]
        if not scores:
            cells.append("unknown")
            continue
        coverage = np.mean([score.low <= true_value <= score.high for score in scores])
        bias = np.mean([score.value for score in scores]) - true_value
        cells.append(f"{coverage:.1%} (±{np.mean([score.high - score.low for score in scores]) / 2:.2f}, {bias:+.3f})")
    degraded = degrade_scores(days, 0.5, random)
    drops = [simulate_monitoring(days, degraded, policy, random) for _ in range(run_count // 10)]
    for group in (runs, drops):
        cells.append(f"{sum(bool(check_alarms(run, CURRENT_PROTOCOL)) for run in group)} of {len(group):,}")
    return f"| {policy.name} | {' | '.join(cells)} |"


def simulate_comparison(days: list[Day], policy: Policy, random: np.random.Generator) -> tuple[float, float, bool]:
    """Compare the second model with the first, which blocks.

    Return the reported gain, the gain on the labeled rows without weights, and whether the rule rejects the model.
    """
    assert MONITORING
    test, complete = simulate_window(days, TEST_DAYS, policy, random)
    labeled = concat_predictions([part for _, part in select_evaluated_rows(test, MONITORING)])
    censored = select_unrepresented(test, complete)
    champion, challenger = (
        (
            replace(labeled, scores=labeled.scores[:, [column]]),
            CensoredScores(censored.rows, np.ones(len(censored.rows)), censored.scores[:, [column]]),
        )
        for column in (0, 1)
    )
    if len(censored.rows):
        comparison = compare_censored_predictions(challenger, champion, VERSION, CURRENT_PROTOCOL)
    else:
        comparison = compare_predictions(challenger[0], champion[0], VERSION, BOOTSTRAP)
    rejection = describe_regression(ComparisonResults(comparison), CURRENT_PROTOCOL.promotion) or describe_demotion(
        comparison, CURRENT_PROTOCOL.censoring
    )
    first, second = (compute_average_precision(labeled.y, part.scores) or 0 for part, _ in (champion, challenger))
    return comparison.gain.value, second - first, rejection is not None


def measure_comparisons(days: list[Day], policy: Policy, run_count: int, seed: int) -> str:
    """Return a table row for equal challengers, whose mean gain should be 0, and for two kinds of broken ones."""
    random = np.random.default_rng(seed)
    # Each model is the champion in half of the runs, so the true mean gain is 0.
    swapped = [(y, scores[:, ::-1]) for y, scores in days]
    equal = np.array([simulate_comparison((days, swapped)[index % 2], policy, random) for index in range(run_count)])
    cells = [f"{equal[:, 1].mean():+.3f}", f"{equal[:, 0].mean():+.3f}", f"{1 - equal[:, 2].mean():.0%}"]
    collapsed, noisy = [], []
    for y, scores in days:
        is_top = scores[:, 0] >= np.sort(scores[:, 0])[-BLOCKED_PER_DAY]
        collapsed.append((y, np.column_stack([scores[:, 0], np.where(is_top, 0, scores[:, 1])])))
        is_spurious = random.random(len(y)) < BLOCKED_PER_DAY / 2 / len(y)
        noisy.append((y, np.column_stack([scores[:, 0], np.where(is_spurious, 1, scores[:, 1])])))
    for broken in (collapsed, noisy):
        rejections = [simulate_comparison(broken, policy, random)[2] for _ in range(run_count // 2)]
        cells.append(f"{1 - np.mean(rejections):.0%}")
    return f"| {policy.name} | {' | '.join(cells)} |"


def main() -> None:
    """Print the table of production performance, and that of comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments, days = parser.parse_args(), score_handbook()
    print("| labels of blocked rows | 7 days: coverage (half-width, bias) | 28 days | false alarms | true alarms |")
    print("|---|--:|--:|--:|--:|")
    for policy in POLICIES:
        print(measure_monitoring(days, policy, arguments.runs, arguments.seed), flush=True)
    print("\n| labels of blocked rows | naive gain | reported gain | equal is promoted | collapsed | spurious alerts |")
    print("|---|--:|--:|--:|--:|--:|")
    for policy in POLICIES:
        print(measure_comparisons(days, policy, arguments.runs // 5, arguments.seed), flush=True)


if __name__ == "__main__":
    main()
