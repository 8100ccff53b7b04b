"""Derive features and a label from NIFTY 50 daily prices, as NSE Indices publishes them.

    uv run python examples/nifty/prepare.py CSV_DIRECTORY

A day is positive if the index closes 5% or more lower on any of the next five trading days.
"""

import sys
from pathlib import Path

import polars as pl

HORIZON_DAYS = 5
FALL_FRACTION = 0.05


def derive_table(directory: Path) -> pl.DataFrame:
    """Return the features and labels for the price files in `directory`."""
    return derive_features(read_prices(directory))


def read_prices(directory: Path) -> pl.DataFrame:
    """Read the daily high, low and close from the CSV files in `directory`, sorted by date."""
    return (
        pl.concat(pl.read_csv(path, infer_schema=False) for path in sorted(directory.glob("*.csv")))
        .select(
            pl.col("Date").str.to_date("%d %b %Y"),
            pl.col("High", "Low", "Close").cast(pl.Float64, strict=False),
        )
        .unique("Date")
        .sort("Date")
    )


def derive_features(prices: pl.DataFrame) -> pl.DataFrame:
    """Derive each day's features, label, cost and label time from `prices`."""
    close = pl.col("Close")
    change = close.pct_change()
    lowest_ahead = close.rolling_min(HORIZON_DAYS).shift(-HORIZON_DAYS)
    return prices.select(
        date="Date",
        **{f"return_{days}d": close.pct_change(days) for days in (1, 5, 20, 60)},
        **{f"volatility_{days}d": change.rolling_std(days) for days in (5, 20, 60)},
        day_range=(pl.col("High") - pl.col("Low")) / close,
        below_high_250d=close / close.rolling_max(250, min_samples=1) - 1,
        # Both are null for the last five days, whose future is not known yet.
        falls=(lowest_ahead / close - 1 <= -FALL_FRACTION).cast(pl.Int8),
        # What a hedge would have saved, in percent. It looks ahead, so the config uses it as a cost only.
        fall_ahead=100 * (1 - lowest_ahead / close),
        known_on=pl.col("Date").shift(-HORIZON_DAYS),
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or not any(Path(sys.argv[1]).glob("*.csv")):
        sys.exit(__doc__)
    output_directory = Path(sys.argv[2]) if len(sys.argv) > 2 else Path(__file__).parent / "data"
    output_directory.mkdir(parents=True, exist_ok=True)
    derive_table(Path(sys.argv[1])).write_csv(output_directory / "nifty.csv")
    print(f"Wrote {output_directory / 'nifty.csv'}")
