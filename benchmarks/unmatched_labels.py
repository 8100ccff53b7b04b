"""Measure how many entries of a correct label source have no row, and how often the `labels` guard refuses a run.

The events are real and their lags are log-normal. `label_delay` is the shortest that its own guard allows. The last
columns misspell a fraction of the ids.
"""

from collections import Counter
from datetime import timedelta
from itertools import product

import numpy as np
import polars as pl
from label_outages import BATCHES, read_positive_days

from foldproof.config.sections import LabelSource, SplitSettings
from foldproof.data.windows import compute_layout
from foldproof.guards.label_source import check_unmatched_entries, select_checked_entries
from foldproof.schemas.releases import CURRENT_PROTOCOL

LABEL_SOURCE = LabelSource(source="labels", time="reported")
LAGS = [(3, 0.6), (10, 0.6), (3, 1.2), (10, 1.0)]  # the median in days, and the standard deviation of the logarithm
SPLITS = {"default": SplitSettings(), "7 days, 1 fold": SplitSettings.model_validate({"train": "7d", "folds": 1})}
MISSPELLED_FRACTIONS = (0.05, 0.19)
MAX_RUN_COUNT = 20  # for each label source and split


def simulate_entries(days: pl.Series, median: int, sigma: float, weekmask: str) -> pl.DataFrame:
    """Simulate an entry for each of `days`, with a log-normal lag, reported on the weekdays in `weekmask`."""
    rng = np.random.default_rng(0)
    lags = rng.lognormal(np.log(median), sigma, len(days)).clip(1, 180).astype(int)
    reported = np.busday_offset(days.to_numpy() + lags, 0, roll="forward", weekmask=weekmask)
    label_times = pl.Series(reported).cast(pl.Datetime)
    return pl.DataFrame({"day": days, "label_time": label_times, "draw": rng.random(len(days))})


def count_refusals(entries: pl.DataFrame, split: SplitSettings, unmatched_fractions: list[float]) -> Counter[float]:
    """Count the refused runs by misspelled fraction; append each run's fraction of correct entries without a row."""
    reported, days = entries["label_time"].dt.date(), entries["day"].sort()
    delay = int(np.quantile((reported - entries["day"]).dt.total_days(), 0.9))
    run_days = pl.date_range(days[0] + timedelta(3 * delay + 14), days[-1], eager=True)
    counts: Counter[float] = Counter()
    for as_of in run_days.gather_every(1 + len(run_days) // MAX_RUN_COUNT):
        span = compute_layout(as_of, days[0], delay, split).span
        known = entries.filter(reported.is_between(span.first, as_of))
        checked = select_checked_entries(known, span)
        unmatched_fractions.append(checked.filter(pl.col("day") < span.first).height / max(1, checked.height))
        for fraction in (0, *MISSPELLED_FRACTIONS):
            has_row = (known["day"] >= span.first) & (known["draw"] >= fraction)
            check = check_unmatched_entries(
                known.filter(has_row), known.filter(~has_row), span, LABEL_SOURCE, CURRENT_PROTOCOL.ingestion
            )
            counts[fraction] += check.status == "failed"
    return counts


def main() -> None:
    """Print a row of results for each data set and split."""
    misspelled = " | ".join(f"{fraction:.0%} misspelled" for fraction in MISSPELLED_FRACTIONS)
    print(f"| events | split | runs | without a row: mean | 99th percentile | refused | {misspelled} |")
    print("|---|---|" + "--:|" * (4 + len(MISSPELLED_FRACTIONS)))
    for (name, days), split_name in product(read_positive_days().items(), SPLITS):
        counts: Counter[float] = Counter()
        fractions: list[float] = []
        for (median, sigma), weekmask in product(LAGS, BATCHES.values()):
            counts += count_refusals(simulate_entries(days, median, sigma, weekmask), SPLITS[split_name], fractions)
        clean = f"{len(fractions):,} | {np.mean(fractions):.2%} | {np.quantile(fractions, 0.99):.1%} | {counts[0]}"
        detected = " | ".join(f"{counts[fraction] / len(fractions):.0%}" for fraction in MISSPELLED_FRACTIONS)
        print(f"| {name} | {split_name} | {clean} | {detected} |", flush=True)


if __name__ == "__main__":
    main()
