"""Measure the false alarms of the target-leakage guard on history features, and of the revision guard on late rows.

Usage: history_leakage.py [features | late]
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xgboost
from data_quality import ingest_all_days
from inputs import get_real_data_path, load_example_settings

from foldproof.config.loading import parse_config
from foldproof.data.ingestion import Dataset
from foldproof.data.partitions import sample_partition
from foldproof.data.splits import SplitPlan, learn_pre_test_classes, split_dataset
from foldproof.data.windows import compute_layout
from foldproof.features.aggregations import FeatureBuilder
from foldproof.features.spec import DAY
from foldproof.guards.revisions import LateRows, find_late_row_leak, shift_next_label
from foldproof.guards.screening import HistorySearch
from foldproof.pipeline.guards import create_feature_spec
from foldproof.schemas.base import compute_key
from foldproof.schemas.partitions import Column, DailyFeatures
from foldproof.schemas.releases import CURRENT_PROTOCOL

RUN_COUNT = 10
TRIAL_COUNT = 8


def list_tables(directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and settings of each real table with history features."""
    yield "Handbook example", load_example_settings("handbook", directory, raw=True)
    history = {"by": ["carrier", "origin", ["carrier", "flight"]], "of": ["distance"], "over": ["1h", "1d", "7d"]}
    yield "flights", load_example_settings("flights", directory) | {"history": history}
    birds = {
        "source": str(get_real_data_path("birdstrikes")),
        "time": "Flight Date",
        "label": "Effect Amount of damage",
    }
    birds |= {"label_delay": "0d", "exclude": ["Cost Other", "Cost Repair", "Cost Total $"]}
    years = {"train": "730d", "validation": "182d", "test": "182d"}
    yield "bird strikes", {"name": "birds", "data": birds, "split": years, "history": {"by": ["Airport Name"]}}


def iterate_runs(settings: dict[str, Any], directory: Path) -> Iterator[tuple[SplitPlan, HistorySearch]]:
    """Yield runs that are spread over the second half of the source."""
    config, days = parse_config(settings, directory, "benchmark"), ingest_all_days(settings, directory)
    first, last, delay = days.days[0].day, days.days[-1].day, config.data.label_delay
    spec = replace(create_feature_spec(config), first_day=first)
    classes = learn_pre_test_classes(days, compute_layout(last, first, delay, config.split), config.data)
    with_history = []
    for day, features in FeatureBuilder(spec, days.days, days.partition_cache, classes).compute_features(days.days):
        ref = days.partition_cache.objects.add_frame(features, "values")
        history = DailyFeatures(key=compute_key(ref), width=features.width, features=ref)
        with_history.append(day.copy_with(history=history))
    for index in range(RUN_COUNT):
        as_of = last - timedelta((last - first).days * index // (2 * RUN_COUNT))
        known: Dataset = replace(days, days=[day for day in with_history if day.day <= as_of])
        plan = split_dataset(
            known, compute_layout(as_of, first, delay, config.split), config.data, CURRENT_PROTOCOL.min_class_counts
        )
        yield plan, HistorySearch(plan.test_split, known.days, spec, {}, CURRENT_PROTOCOL.guards)


def rank_features(plan: SplitPlan, features: list[Column]) -> list[Column]:
    """Order `features` by their gain in a small model, which stands in for a run's fold models."""
    rows = sample_partition(plan.test_split.train, 200)
    values = rows.select(feature.field for feature in features).with_columns(pl.col(pl.String).rank("dense"))
    model = xgboost.XGBClassifier(n_estimators=20, importance_type="total_gain", n_jobs=1)
    model.fit(values.to_numpy(), rows["y"] > 0)
    return [features[index] for index in np.argsort(-model.feature_importances_)]


def measure_history_features(directory: Path) -> None:
    """Print the refusals, warnings and CPU time of the target-leakage guard for each table."""
    print("| table | runs | refused | warned | highest AUC | CPU seconds a run |")
    for name, settings in list_tables(directory):
        statuses: Counter[str] = Counter()
        max_auc = seconds = 0.0
        for plan, search in iterate_runs(settings, directory):
            ranked = rank_features(plan, [*plan.dataset.columns, *search.spec.features])
            start = time.process_time()
            checks = search.check_features()
            checks += search.check_pairs(plan.dataset.columns, ranked, checks)
            seconds += time.process_time() - start
            statuses.update({check.status for check in checks})
            max_auc = max(max_auc, *(check.metrics.get("auc") or 0 for check in checks))
            print(*(f"  {check.message}\n" for check in checks if check.status != "passed"), end="", file=sys.stderr)
        counts = f"{RUN_COUNT} | {statuses['failed']} | {statuses['noted']}"
        print(f"| {name} | {counts} | {max_auc:.3f} | {seconds / RUN_COUNT:.2f} |", flush=True)


def draw_late_rows(rows: pl.DataFrame, keys: list[str], rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield masks of late rows. Only the last depends on the label."""
    draws, hour = rng.random(rows.height), rows["time"].dt.hour().to_numpy()
    yield "1% of the rows", draws < 0.01
    yield "30% of the rows", draws < 0.3
    yield "the end of the day", hour >= rng.integers(18, 23)
    yield "half of the rows of three hours", (abs(hour - rng.integers(7, 21)) <= 1) & (draws < 0.5)
    for key in keys:
        values = rows[key].unique().sort()
        chosen = values.sample(max(1, len(values) // 50), seed=int(rng.integers(2**31)))
        yield "all rows of 2% of a key's values, or of one", rows[key].is_in(chosen.implode()).to_numpy()
    yield "injected: half of the positives", rows["positive"].to_numpy() & (draws < 0.5)


def measure_late_rows(directory: Path) -> None:
    """Print the refusals for each pattern of late rows."""
    print("| table | late | trials | refused |")
    tables = {"Handbook": ["entity", "TERMINAL_ID"], "flights": ["carrier", "origin", "dest"]}
    for name, key_names in tables.items():
        settings = load_example_settings(name.lower(), directory, raw=True)
        config, days = parse_config(settings, directory, "benchmark"), ingest_all_days(settings, directory)
        layout = compute_layout(days.days[-1].day, days.days[0].day, config.data.label_delay, config.split)
        classes, rng = learn_pre_test_classes(days, layout, config.data), np.random.default_rng(0)
        fields = {column.name: column.field for column in days.columns} | {"entity": "entity"}
        keys = [fields[key] for key in key_names]
        trials: Counter[str] = Counter()
        refusals: Counter[str] = Counter()
        for start in rng.integers(len(days.days) - 21, size=TRIAL_COUNT):
            window = days.days[start : start + 21]
            y = np.concatenate(
                [days.partition_cache.read_labels(day).get_snapshot(None).encode_classes(classes) for day in window]
            )
            rows = days.partition_cache.read_rows(window).with_columns(positive=y > 0)
            times, dates = rows["time"].dt.epoch("ms").to_numpy(), rows["time"].dt.date()
            next_labels = {key: shift_next_label(rows["positive"], rows[key], times, 30 * DAY) for key in keys}
            columns = [rows[column.field] for column in days.columns]
            for pattern, mask in draw_late_rows(rows, keys, rng):
                for day_count in (1, 7, 21):
                    is_late = mask & (dates >= window[-day_count].day).to_numpy()
                    late_rows = LateRows(is_late, rows["positive"], list(rows[keys]), columns.copy, next_labels)
                    trials[pattern] += 1
                    if evidence := find_late_row_leak(late_rows, CURRENT_PROTOCOL.guards):
                        refusals[pattern] += 1
                        if not pattern.startswith("injected"):
                            print(f"  {pattern}, {day_count} days: {evidence}", file=sys.stderr)
        for pattern, count in trials.items():
            print(f"| {name} | {pattern} | {count} | {refusals[pattern]} |", flush=True)


if __name__ == "__main__":
    measurements = {"features": measure_history_features, "late": measure_late_rows}
    for chosen_name in sys.argv[1:] or measurements:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measurements[chosen_name](Path(temporary_directory))
