"""Measure how often the label-volume guards refuse a run because of blocking that `[decisions]` declares.

The champion's alerts are blocked from each of 20 onsets on, for good or for two weeks, and runs follow at several lags.
"""

from collections import Counter
from dataclasses import replace
from datetime import date
from itertools import product

import numpy as np
import polars as pl
from label_volume import FAULT_COUNT, Dataset, count_rows, list_failures, load_datasets

from foldproof.guards.label_volume import DailyCounts

LAGS = (3, 7, 14, 21, 28, 42)  # mature days since the onset
DURATIONS = (14, 100_000)


def count_blocked_rows(rows: pl.DataFrame, is_blocked: pl.Expr) -> list[DailyCounts]:
    """Count `rows` as `count_rows` does, with those of `is_blocked` censored."""
    marked, class_count = rows.with_columns(is_blocked=is_blocked.fill_null(False)), rows["y"].max() + 1
    totals, *scored = count_rows(marked.with_columns(pl.col("y") * ~pl.col("is_blocked")), class_count)
    censored = marked.group_by("day").agg(pl.col("is_blocked").sum()).sort("day")["is_blocked"].to_numpy()
    totals.class_counts[:, 0] -= censored
    return [replace(totals, censored_counts=censored.astype(np.int64)), *scored]


def measure_refusals(dataset: Dataset) -> Counter[str]:
    """Count the runs on `dataset`, and those that are refused with and without the censored counts."""
    days, result = dataset.rows["day"].unique().sort(), Counter[str]()
    onsets = days.gather(np.linspace(len(days) // 3, len(days) - 1, FAULT_COUNT).astype(int))
    for onset, duration in product(onsets, DURATIONS):
        is_blocked = pl.col("alert") & pl.col("day").is_between(onset, onset + duration - 1)
        declared = count_blocked_rows(dataset.rows, is_blocked)
        undeclared = [replace(declared[0], censored_counts=None), *declared[1:]]
        for lag in (lag for lag in LAGS if onset + lag - 1 <= days[-1]):
            run = date.fromordinal(onset + lag - 1 + dataset.label_delay), dataset.label_delay, dataset.splits[0]
            result.update(
                runs=1,
                declared=int(bool(list_failures(declared, *run))),
                undeclared=int(bool(list_failures(undeclared, *run))),
            )
    return result


if __name__ == "__main__":
    print("| data | runs | refused without decisions | refused with them |\n|---|--:|--:|--:|")
    for dataset in load_datasets():
        counts = measure_refusals(dataset)
        print(f"| {dataset.name} | {counts['runs']} | {counts['undeclared']} | {counts['declared']} |", flush=True)
