"""Measure the false alarms of the target-leakage guard on real tables, and the CPU time of its searches."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import polars as pl
from data_quality import ingest_all_days, list_sources
from inputs import get_real_data_path

from foldproof.config.loading import parse_config
from foldproof.data.partitions import sample_partition
from foldproof.data.splits import SplitPlan, split_dataset
from foldproof.data.windows import compute_layout
from foldproof.exceptions import Refusal
from foldproof.guards.column_pairs import check_correlated_pairs
from foldproof.guards.indicators import PartitionSample, check_post_event_columns
from foldproof.schemas.releases import CURRENT_PROTOCOL

RUN_COUNT = 10
COSTS = ["Cost Other", "Cost Repair", "Cost Total $"]
YEARS = {"train": "730d", "validation": "182d", "test": "182d"}


def list_tables(directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and settings of each real table."""
    for name, settings in list_sources(directory):
        if name == "Handbook":
            yield "Handbook, 7 days of training", settings
            yield "Handbook, 90 days", settings | {"split": {}}
        elif name == "bird strikes":
            yield name, settings | {"split": YEARS, "data": settings["data"] | {"exclude": COSTS}}
            yield "bird strikes with their costs", settings | {"split": YEARS}
        elif name == "SECOM":
            yield name, settings | {"split": {"validation": "14d", "test": "14d"}}
        else:
            yield name, settings
    # It has no time, so its rows are shuffled and spread over 60 days.
    rows = pl.read_csv(get_real_data_path("mammography") / "mammography.csv", has_header=False).sample(
        fraction=1, shuffle=True, seed=0
    )
    rows = rows.with_columns(label=(pl.nth(-1) == "'1'") * 1).drop(rows.columns[-1])
    rows.with_columns(time=pl.date(2024, 1, 1) + pl.duration(days=pl.row_index() % 60)).write_csv(directory / "m.csv")
    data = {"source": str(directory / "m.csv"), "time": "time", "label": "label", "label_delay": "0d"}
    yield "mammography", {"name": "mammography", "data": data}


def iter_split_plans(settings: dict[str, Any], directory: Path) -> Iterator[SplitPlan]:
    """Yield the split plans of runs that are spread over the last two thirds of the source."""
    config, days = parse_config(settings, directory, "benchmark"), ingest_all_days(settings, directory)
    first, last = days.days[0].day, days.days[-1].day
    for run_index in range(RUN_COUNT):
        as_of = last - timedelta((last - first).days * 2 * run_index // (3 * RUN_COUNT))
        layout = compute_layout(as_of, first, config.data.label_delay, config.split)
        try:
            yield split_dataset(
                replace(days, days=[d for d in days.days if d.day <= as_of]),
                layout,
                config.data,
                CURRENT_PROTOCOL.min_class_counts,
            )
        except Refusal:
            continue


def main(directory: Path) -> None:
    """Print a row of results for each table."""
    print("| table | runs | refused | warned | columns | highest positive rate | CPU seconds: columns | pairs |")
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    for name, settings in list_tables(directory):
        run_counts: Counter[str] = Counter()
        flagged: Counter[str] = Counter()
        purities = [0.0]
        column_seconds = pair_seconds = 0.0
        for plan in iter_split_plans(settings, directory):
            partitions, columns = [plan.test_split.train, plan.test_split.holdout], plan.dataset.columns
            rows = pl.concat([sample_partition(partition, len(columns)) for partition in partitions], how="diagonal")
            start = time.process_time()
            checks = check_post_event_columns(PartitionSample(rows, partitions), columns, {}, CURRENT_PROTOCOL.guards)
            midpoint = time.process_time()
            checks += check_correlated_pairs(plan.test_split.train, columns, checks, {}, CURRENT_PROTOCOL.guards)
            column_seconds += midpoint - start
            pair_seconds += time.process_time() - midpoint
            purities += [
                check.metrics["positives"] / check.metrics["rows"] for check in checks if "rows" in check.metrics
            ]
            run_counts.update({"all", *(check.status for check in checks)})
            flagged.update(" and ".join(check.columns) for check in checks if check.columns)
        listed = ", ".join(f"{columns} ({count})" for columns, count in flagged.most_common())
        print(
            f"| {name} | {run_counts['all']} | {run_counts['failed']} | {run_counts['noted']} "
            f"| {listed} | {max(purities):.0%} "
            f"| {column_seconds / run_counts['all']:.2f} | {pair_seconds / run_counts['all']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
