"""Measure how often `silence` refuses healthy chargebacks that blocking has thinned, and how soon it finds an outage.

Each trial takes a tenth of the Handbook's frauds, with simulated log-normal lags. From the middle of the days on,
85% of them are blocked. Every later day is an as-of, and a run has 60 days.
"""

from collections import Counter
from datetime import date, timedelta

import numpy as np
import polars as pl
from inputs import get_real_data_path

from foldproof.guards.label_source import find_outages, is_explained_by_blocking
from foldproof.schemas.base import Window

TRIAL_COUNT, RUN_DAYS, LABEL_DELAY, OUTAGE_DAYS = 100, 60, 7, 14


def simulate_trial(fraud_days: pl.Series, seed: int) -> tuple[pl.DataFrame, date]:
    """Return the frauds of one trial, with `day`, `reported` and `blocked`, and the first day of blocking."""
    rng = np.random.default_rng(seed)
    days = fraud_days.filter(pl.Series(rng.random(len(fraud_days)) < 0.1))
    start = fraud_days.min() + (fraud_days.max() - fraud_days.min()) / 2
    frauds = pl.DataFrame({"day": days, "lag": rng.lognormal(1, 0.6, len(days)), "draw": rng.random(len(days))})
    return frauds.select(
        "day",
        reported=pl.col("day") + pl.duration(days=pl.col("lag").cast(pl.Int64)),
        blocked=(pl.col("day") >= start) & (pl.col("draw") < 0.85),
    ), start


def check_run(frauds: pl.DataFrame, as_of: date) -> tuple[bool, bool]:
    """Return whether a run on `as_of` is refused without, and with, the allowance for blocking."""
    span = Window(first=max(frauds["day"].min(), as_of - timedelta(RUN_DAYS)), last=as_of)
    entries = frauds.filter(~pl.col("blocked"), pl.col("reported") <= as_of)
    outages = find_outages(entries["reported"].unique().sort().to_list(), span, LABEL_DELAY, [])
    blocked = Counter(frauds.filter("blocked")["day"])
    blocked_counts = {day: blocked[day] for day in pl.date_range(span.first, span.last, eager=True)}
    entry_counts = Counter(entries["day"])
    return bool(outages), not all(is_explained_by_blocking(gap, entry_counts, blocked_counts) for gap in outages)


if __name__ == "__main__":
    table = pl.read_parquet(get_real_data_path("handbook") / "*.parquet", columns=["TX_DATETIME", "TX_FRAUD"])
    fraud_days, result = table.filter(TX_FRAUD=1)["TX_DATETIME"].dt.date(), Counter[str]()
    for seed in range(TRIAL_COUNT):
        frauds, start = simulate_trial(fraud_days, seed)
        last_day = fraud_days.max()
        for as_of in pl.date_range(start, last_day, eager=True):
            unadjusted, adjusted = check_run(frauds, as_of)
            result.update({"runs": 1, "refused without the allowance": unadjusted, "refused": adjusted})
        cut = frauds.filter(pl.col("blocked") | (pl.col("reported") <= last_day - timedelta(OUTAGE_DAYS)))
        result.update({"outages": 1, "outages found": check_run(cut, last_day)[1]})
    print(dict(result))
