"""Measure how often the limits of the quarantine would refuse real data whose faults do not depend on the label.

The days that fail the data-quality checks are held to the day limit. Then each day in turn is taken for broken, and
random rows of it for unreadable, and their positives are compared with the 56 days before.
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from data_quality import ingest_all_days, list_sources

from foldproof.config.loading import parse_config
from foldproof.data.classes import learn_classes
from foldproof.data.ingestion import Dataset
from foldproof.exceptions import Finding
from foldproof.guards.quality import QualityChecker
from foldproof.guards.quality_profiles import compute_profiles
from foldproof.guards.quarantine import (
    ReferenceCounts,
    is_disproportionate_day,
    is_disproportionately_positive,
    mark_excess_days,
)
from foldproof.schemas.base import compute_key
from foldproof.schemas.quarantine import QuarantinedItem, QuarantineParams
from foldproof.schemas.releases import CURRENT_PROTOCOL

REFERENCE_DAYS = 56
MIN_REFERENCE_DAYS = 14
DRAWS_PER_DAY = 20


def count_broken_days(dataset: Dataset, params: QuarantineParams) -> tuple[int, int]:
    """Return the number of days that fail the data-quality checks, and how many of them exceed the day limit."""
    days = [day.day for day in dataset.days]
    profiles = compute_profiles(dataset.days, dataset.columns, dataset.partition_cache)
    items = [
        QuarantinedItem(kind="day", key=compute_key(result.day), day=result.day, findings=[Finding("arrival", (), "")])
        for result in QualityChecker(profiles, set(days), (), CURRENT_PROTOCOL.ingestion).check_days()
        if result.blocking_violations
    ]
    return len(items), sum(item.exceeds_day_limit for item in mark_excess_days(items, days, params))


def count_positive_refusals(labels: list[np.ndarray], params: QuarantineParams) -> Counter[str]:
    """Count the trials and refusals for whole days and for random rows, given each day's mask of positives."""
    counts, rng = Counter[str](), np.random.default_rng(0)
    for index in range(MIN_REFERENCE_DAYS, len(labels)):
        previous, day = labels[max(0, index - REFERENCE_DAYS) : index], labels[index]
        rate = float(np.concatenate(previous).mean())
        reference = ReferenceCounts(0, 0, rate, max(np.count_nonzero(other) / len(other) for other in previous))
        counts["days"] += 1
        counts["refused days"] += is_disproportionate_day(len(day), int(day.sum()), reference, params)
        row_count = min(len(day), params.get_row_limit(len(day)))
        for _ in range(DRAWS_PER_DAY):
            positive_count = int(rng.choice(day, row_count, replace=False).sum())
            counts["draws"] += 1
            counts["refused draws"] += is_disproportionately_positive(row_count, positive_count, rate, params)
    return counts


def main() -> None:
    """Print a row of results for each data set."""
    params = CURRENT_PROTOCOL.quarantine
    assert params
    print("| data | broken days | past the day limit | days refused as too positive | draws of rows refused |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for name, settings in list_sources(Path(directory)):
            dataset = ingest_all_days(settings, Path(directory))
            snapshots = [dataset.partition_cache.read_labels(day).get_snapshot(None) for day in dataset.days]
            classes = learn_classes(snapshots, parse_config(settings, Path(directory), "benchmark").data)
            counts = count_positive_refusals([snapshot.encode_classes(classes) > 0 for snapshot in snapshots], params)
            broken_count, excess_count = count_broken_days(dataset, params)
            print(
                f"| {name} | {broken_count} | {excess_count} | {counts['refused days']} of {counts['days']:,} "
                f"| {counts['refused draws']} of {counts['draws']:,} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
