"""Measure how often the monitoring alarms fire on stable data, and how often on a real performance drop."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from inputs import build_split_plan, encode_training_partition, load_example_settings
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

from foldproof.data.arrays import make_row_keys
from foldproof.modeling.scoring import Predictions
from foldproof.monitoring.alarms import check_alarms
from foldproof.monitoring.metrics import (
    AlertCount,
    MatureDay,
    compute_alert_rate,
    compute_performance,
    compute_period,
    concat_predictions,
)
from foldproof.schemas.base import Window
from foldproof.schemas.ingestion import ALERT_RATE, PERFORMANCE_DROP, ProductionPerformance
from foldproof.schemas.releases import CURRENT_PROTOCOL

START = date(2024, 1, 1)
TEST_DAYS = 7
BASELINE_SEPARATION = 2.6  # how far the positives' scores lie above the negatives', for an average precision near 0.55
THRESHOLD = 2.3


@dataclass(frozen=True)
class ScoreStream:
    """A distribution of daily scores and labels, with 2% positives."""

    positives_per_week: int
    separation: float = BASELINE_SEPARATION
    shift: float = 0  # of every score

    def simulate_day(self, number: int, rng: np.random.Generator) -> Predictions:
        """Simulate day `number`. Its positive rate and mean score vary, with a stationary distribution."""
        rows = round(self.positives_per_week / 7 / 0.02)
        y = (rng.random(rows) < 0.02 * rng.lognormal(-0.03, 0.25)).astype(np.int16)
        scores = rng.normal(self.shift + rng.normal(0, 0.08) + self.separation * y)
        return Predictions(make_row_keys(START + timedelta(number), np.arange(rows)), y, scores[:, None])


def compute_production_performance(
    test: Predictions, days: list[Predictions], threshold: float
) -> ProductionPerformance:
    """Compute the production performance of one champion on `days`, with `test` as its test baseline."""
    assert CURRENT_PROTOCOL.monitoring
    baseline = compute_performance(test, CURRENT_PROTOCOL.bootstrap)
    mature = [MatureDay(START, f"{START}.1", True, 0, day, np.zeros(len(day.y), np.bool_)) for day in days]

    def count_alerts(scored: Predictions) -> AlertCount:
        return AlertCount(len(scored.y), int((scored.scores >= threshold).sum()))

    recent = days[-CURRENT_PROTOCOL.monitoring.recent_days :]
    overall, newest = (
        compute_period(mature[-count:], lambda *_: baseline, CURRENT_PROTOCOL.monitoring, CURRENT_PROTOCOL.bootstrap)
        for count in (CURRENT_PROTOCOL.monitoring.days, CURRENT_PROTOCOL.monitoring.recent_days)
    )
    rate = compute_alert_rate(
        Window(first=START, last=START), list(map(count_alerts, recent)), [count_alerts(test)] * len(recent)
    )
    return ProductionPerformance(overall=overall, recent=newest, alert_rate=rate)


def count_alarms(run_count: int, live: ScoreStream, live_days: int | None = None) -> tuple[Counter[str], float]:
    """Count the alarms in `run_count` independent runs, and compute the fraction of the baseline retained.

    Each run has `live_days` days of production scores, or else a random 1 to 40, of which the last 28 are used.
    """
    rng, raised = np.random.default_rng(live.positives_per_week), Counter[str]()
    retained = baseline = 0.0
    for _ in range(run_count):
        test = concat_predictions(
            [ScoreStream(live.positives_per_week).simulate_day(number, rng) for number in range(TEST_DAYS)]
        )
        days = [live.simulate_day(number, rng) for number in range(live_days or min(28, rng.integers(1, 41)))]
        performance = compute_production_performance(test, days, THRESHOLD)
        alarms = [alarm.check for alarm in check_alarms(performance, CURRENT_PROTOCOL)]
        raised.update([*alarms, "any"] if alarms else [])
        if (
            (period := performance.overall)
            and period.production.average_precision
            and period.baseline.average_precision
        ):
            retained += period.production.average_precision.value
            baseline += period.baseline.average_precision.value
    return raised, retained / baseline


def measure_simulated() -> None:
    """Print the alarm rates on simulated scores, by event count and size of the performance drop."""
    print("| positives a week | stable runs with an alarm | slight loss | half lost | nearly all lost | 4x alerts |")
    print("|---|---|---|---|---|---|")
    for positive_count, run_count in ((15, 1_000), (100, 1_000), (600, 500)):
        entries = [f"{count_alarms(run_count, ScoreStream(positive_count))[0]['any']} of {run_count:,}"]
        for separation in (2.3, 1.85, 0.5):
            raised, retained = count_alarms(50, ScoreStream(positive_count, separation), live_days=7)
            entries.append(f"{raised[PERFORMANCE_DROP] / 50:.0%} (keeps {retained:.0%})")
        entries.append(
            f"{count_alarms(50, ScoreStream(positive_count, shift=0.85), live_days=7)[0][ALERT_RATE] / 50:.0%}"
        )
        print(f"| {positive_count} | {' | '.join(entries)} |", flush=True)


def measure_handbook() -> None:
    """Print the alarm count on the Handbook's data, with one evaluated model as the champion throughout."""
    with tempfile.TemporaryDirectory() as directory:
        settings = load_example_settings("handbook", Path(directory))
        _, last = build_split_plan(settings | {"split": {"train": "all"}}, Path(directory))
        _, first = build_split_plan(settings, Path(directory), last.dataset.days[0].day + timedelta(55))
        encoded = encode_training_partition(first)
        x, y = map(np.concatenate, zip(*encoded.iter_blocks(), strict=True))
        model = XGBClassifier(n_estimators=50, max_depth=3, n_jobs=1).fit(x, y)
        days, partition_cache = [], last.dataset.partition_cache
        for day in last.dataset.days:
            if day.day >= first.test_split.split.holdout.first:
                rows = partition_cache.read_rows([day])
                scores = model.predict_proba(encoded.encoder.transform(rows))[:, 1:]
                days.append(
                    Predictions(
                        rows["row"].to_numpy(),
                        partition_cache.read_labels(day).get_snapshot(None).encode_classes(last.classes),
                        scores,
                    )
                )
    test, live = concat_predictions(days[:TEST_DAYS]), days[TEST_DAYS + 7 :]
    performances = [compute_production_performance(test, live[:count][-28:], 0.5) for count in range(1, len(live) + 1)]
    alarmed = sum(bool(check_alarms(run, CURRENT_PROTOCOL)) for run in performances)
    print(f"\nHandbook: {alarmed} of {len(performances)} runs have an alarm.")


if __name__ == "__main__":
    with threadpool_limits(1):
        measure_simulated()
        measure_handbook()
