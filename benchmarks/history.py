"""Time the history features of the Handbook's 1.14 million rows against DuckDB, and measure how they scale."""

import timeit
from datetime import date

import duckdb
import numpy as np
import polars as pl
from inputs import get_real_data_path

from foldproof.config.sections import HistorySettings
from foldproof.data.labels import MAX_DAY_NUMBER, LabelIntervals
from foldproof.features.aggregations import compute_features
from foldproof.features.events import Events
from foldproof.features.spec import FeatureSpec

DELAY = 7
FEATURE_SPEC = FeatureSpec(
    HistorySettings(by=["card", "terminal"], of=["amount"]), DELAY, date(2018, 4, 25), "time", None
)


def read_transactions() -> pl.DataFrame:
    """Read the Handbook's transactions in time order."""
    rows = pl.read_parquet(get_real_data_path("handbook") / "*.parquet").sort("TX_DATETIME")
    return rows.select(
        time=pl.col("TX_DATETIME").cast(pl.Datetime("us")),
        card=pl.col("CUSTOMER_ID").cast(pl.String),
        terminal=pl.col("TERMINAL_ID").cast(pl.String),
        amount="TX_AMOUNT",
        fraud="TX_FRAUD",
    )


def compute_with_foldproof(rows: pl.DataFrame) -> np.ndarray:
    """Compute all features of FEATURE_SPEC for `rows`."""
    since = rows["time"].dt.date().to_physical().to_numpy() + DELAY + 1
    intervals = LabelIntervals(
        np.arange(rows.height),
        since,
        np.full_like(since, MAX_DAY_NUMBER),
        rows["fraud"].to_numpy() == 1,
        np.zeros(rows.height, bool),
    )
    stored = rows.rename({name: f"x:{name}" for name in ("card", "terminal", "amount")})
    return compute_features(FEATURE_SPEC, Events.from_frame(FEATURE_SPEC, stored), intervals, 0)


def compute_with_duckdb(rows: pl.DataFrame) -> pl.DataFrame:
    """Compute the 24 plain window aggregations: counts, means, and counts and rates of known positives."""
    columns = []
    for key in ("card", "terminal"):
        for days in (1, 7, 30):
            earlier = f"order by time range between interval {days} day preceding and interval 1 millisecond preceding"
            mature = f"order by time::date range between {DELAY + days} preceding and {DELAY + 1} preceding"
            aggregates = {"count(*)": earlier, "avg(amount)": earlier, "sum(fraud)": mature, "avg(fraud)": mature}
            columns += [f"{aggregate} over (partition by {key} {window})" for aggregate, window in aggregates.items()]
    named = ", ".join(f"{column} as feature_{number}" for number, column in enumerate(columns))
    return duckdb.from_arrow(rows.to_arrow()).query("rows", f"select {named} from rows").pl()


def measure_seconds(compute, rows: pl.DataFrame, repeat: int = 3) -> float:
    """Return the shortest of `repeat` timings of `compute(rows)`."""
    return min(timeit.repeat(lambda: compute(rows), number=1, repeat=repeat))


def multiply_keys(rows: pl.DataFrame, factor: int) -> pl.DataFrame:
    """Split each card and terminal into `factor` distinct keys."""
    suffix = pl.Series(np.random.default_rng(0).integers(factor, size=rows.height)).cast(pl.String)
    return rows.with_columns(pl.col("card", "terminal") + "-" + suffix)


if __name__ == "__main__":
    all_rows = read_transactions()
    full, duckdb_seconds, tenth = (
        measure_seconds(compute_with_foldproof, all_rows),
        measure_seconds(compute_with_duckdb, all_rows),
        measure_seconds(compute_with_foldproof, all_rows.gather_every(10)),
    )
    more_keys = measure_seconds(compute_with_foldproof, multiply_keys(all_rows, 10))
    print("| | seconds | ratio |\n|---|--:|--:|")
    print(f"| {len(FEATURE_SPEC.features)} features for {all_rows.height:,} rows | {full:.2f} | |")
    print(f"| DuckDB, 24 of them | {duckdb_seconds:.2f} | {full / duckdb_seconds:.2f} of its time |")
    print(f"| a tenth of the rows | {tenth:.2f} | ten times the rows cost {full / tenth:.1f}x |")
    print(f"| ten times the keys | {more_keys:.2f} | {more_keys / full:.1f}x |")
