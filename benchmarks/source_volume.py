"""Measure how often `label_volume` refuses one of two honest label sources, and how often it detects their faults.

The events are real, and their delivery is simulated. From the middle of the days on, the champion's alerts are blocked
and a fraction of them is reviewed. Every other positive is a chargeback. Every day is an as-of.
"""

from collections import Counter
from datetime import date, timedelta

import numpy as np
import polars as pl
from label_volume import FAULT_COUNT, FAULT_DAYS, Dataset, load_datasets

from foldproof.config.sections import LabelSource
from foldproof.data.windows import compute_layout
from foldproof.guards.label_volume import DailyCounts, LabelHistory
from foldproof.guards.source_volume import SourceHistory, check_source_volume
from foldproof.schemas.base import Window
from foldproof.schemas.releases import CURRENT_PROTOCOL

REVIEW_FRACTIONS = (0.3, 1.0)
SOURCES = {"chargebacks": LabelSource(time="time"), "reviews": LabelSource(time="time", label="verdict")}


def count_entries(dataset: Dataset, review_fraction: float) -> pl.DataFrame:
    """Count each day's rows, blocked rows, chargebacks and review outcomes."""
    is_blocked = pl.col("alert").fill_null(False) & (pl.col("day") >= pl.col("day").median())
    is_reviewed, is_positive = is_blocked & (pl.col("draw") < review_fraction), pl.col("y") > 0
    rows = dataset.rows.with_columns(draw=np.random.default_rng(0).random(dataset.rows.height))
    rows = rows.select(
        "day",
        row_count=1,
        chargebacks=is_positive & ~is_blocked,
        diverted=is_blocked & (is_positive | ~is_reviewed),
        confirmed=is_reviewed & is_positive,
        cleared=is_reviewed & ~is_positive,
    )
    return rows.group_by("day").sum().sort("day").cast(pl.Int64)


def is_refused(dataset: Dataset, counts: pl.DataFrame, name: str, as_of: date) -> bool:
    """Return whether the source `name` refuses a run on `as_of`, with the last split of `dataset`."""
    delay = dataset.label_delay
    span = compute_layout(as_of, date.fromordinal(counts["day"][0]), delay, dataset.splits[-1]).span
    counts = counts.filter(pl.col("day").is_between(span.first.toordinal(), as_of.toordinal() - delay))
    days, row_counts, chargebacks, diverted, confirmed, cleared = counts.to_numpy().T

    def build_counts(negatives: np.ndarray, positives: np.ndarray) -> DailyCounts:
        return DailyCounts(days, row_counts, np.column_stack([negatives, positives]))

    own = build_counts(cleared, confirmed) if name == "reviews" else build_counts(row_counts - chargebacks, chargebacks)
    history = LabelHistory(own, ["0", "1"], Window(first=span.first, last=as_of), delay, [])
    source = SourceHistory(SOURCES[name], history, build_counts(row_counts - diverted, diverted))
    return bool(check_source_volume(source, CURRENT_PROTOCOL.guards.label_volume))


def plant_fault(counts: pl.DataFrame, name: str, onset: int) -> pl.DataFrame:
    """From the day `onset` on, lose 85% of the chargebacks, or turn 85% of the confirmed reviews into cleared ones."""
    column = "confirmed" if name == "reviews" else "chargebacks"
    lost = pl.lit(np.random.default_rng(onset).binomial(counts[column], 0.85)) * (pl.col("day") >= onset)
    return counts.with_columns(pl.col(column) - lost, pl.col("cleared") + lost * (name == "reviews"))


def measure_dataset(dataset: Dataset) -> Counter[str]:
    """Count the runs, the false refusals, the planted faults and the detected ones."""
    result: Counter[str] = Counter()
    for review_fraction in REVIEW_FRACTIONS:
        counts = count_entries(dataset, review_fraction)
        first, last = counts["day"][0], counts["day"][-1]
        first_as_of = date.fromordinal(first) + timedelta(dataset.splits[-1].test + 2 * dataset.label_delay)
        for as_of in pl.date_range(first_as_of, date.fromordinal(last), eager=True):
            result["runs"] += 1
            result.update(f"{name} refused" for name in SOURCES if is_refused(dataset, counts, name, as_of))
        for onset in np.linspace((first + 2 * last) / 3, last - FAULT_DAYS, FAULT_COUNT).astype(int).tolist():
            as_of = date.fromordinal(onset + FAULT_DAYS + dataset.label_delay)
            result["faults"] += 1
            result.update(
                f"{name} detected"
                for name in SOURCES
                if is_refused(dataset, plant_fault(counts, name, onset), name, as_of)
            )
    return result


if __name__ == "__main__":
    for dataset in load_datasets():
        print(dataset.name, dict(measure_dataset(dataset)), flush=True)
