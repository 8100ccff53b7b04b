"""Measure how often a working label source is refused for an outage.

The events are real and their lags simulated. Each refused outage is then waived, so it costs one run.
"""

import runpy
from bisect import bisect_right
from collections import Counter
from datetime import date, timedelta
from itertools import product

import numpy as np
import polars as pl
from inputs import ROOT, get_real_data_path

from foldproof.config.sections import SplitSettings
from foldproof.data.windows import compute_layout
from foldproof.guards.label_source import find_outages, find_positive_outages

MEDIAN_LAGS = (3, 10)
BATCHES = {"daily": "1111111", "weekdays": "1111100", "weekly": "1000000"}


def read_positive_days() -> dict[str, pl.Series]:
    """Return the day of each positive, by data set."""
    handbook = pl.read_parquet(get_real_data_path("handbook") / "*.parquet", columns=["TX_DATETIME", "TX_FRAUD"])
    flights = runpy.run_path(str(ROOT / "examples" / "flights" / "prepare.py"))["load_flights"]()
    strikes = pl.read_csv(next(get_real_data_path("birdstrikes").glob("*.csv")), infer_schema=False)
    return {
        "handbook": handbook.filter(TX_FRAUD=1)["TX_DATETIME"].dt.date(),
        "flights": flights.filter("cancelled").select(pl.date("year", "month", "day")).to_series(),
        "bird strikes": strikes.filter(pl.col("Effect Amount of damage") != "None")["Flight Date"].str.to_date(),
    }


def simulate_entries(days: pl.Series, median: int, weekmask: str) -> pl.DataFrame:
    """Simulate an entry for each of `days`, with a log-normal lag, reported on the weekdays in `weekmask`."""
    lags = np.random.default_rng(0).lognormal(np.log(median), 0.6, len(days)).clip(1, 45).astype(int)
    reported = np.busday_offset(days.to_numpy() + lags, 0, roll="forward", weekmask=weekmask)
    return pl.DataFrame({"day": days, "label_time": pl.Series(reported).cast(pl.Datetime)})


def count_refusals(entries: pl.DataFrame) -> Counter[str]:
    """Count the daily runs over `entries`, and those that a new outage refuses."""
    reported = entries["label_time"].dt.date()
    delay = int(np.quantile((reported - entries["day"]).dt.total_days(), 0.95))
    entry_days, days = reported.unique().sort().to_list(), entries["day"].sort()
    waived: list[date] = []
    counts: Counter[str] = Counter()
    for as_of in pl.date_range(days[0] + timedelta(3 * delay + 14), days[-1], eager=True):
        span = compute_layout(as_of, days[0], delay, SplitSettings()).span
        known = entries.filter(reported.is_between(span.first, as_of))
        has_row = known["day"] >= span.first
        outages = find_outages(entry_days[: bisect_right(entry_days, as_of)], span, delay, waived)
        positive_days = known.filter(has_row)["label_time"].dt.date().unique().sort().to_list()
        outages += find_positive_outages(positive_days, as_of, outages, waived)
        new = [outage.days.last for outage in outages if not any(day in outage.days for day in waived)]
        waived += new
        counts.update(runs=1, refused=int(bool(new)))
    return counts


if __name__ == "__main__":
    print("| events | median lag | batches | runs | refused |\n|---|--:|---|--:|--:|")
    total: Counter[str] = Counter()
    for (name, days), median, batch in product(read_positive_days().items(), MEDIAN_LAGS, BATCHES):
        counts = count_refusals(simulate_entries(days, median, BATCHES[batch]))
        total.update(counts)
        print(f"| {name} | {median} | {batch} | {counts['runs']:,} | {counts['refused']} |", flush=True)
    print(f"| all | | | {total['runs']:,} | {total['refused']} |")
