"""Measure how often the newest day of a real source is mistaken for a timestamp outlier."""

import tempfile
from pathlib import Path

import polars as pl
from inputs import get_real_data_path, load_example_settings, read_repaired_secom

from foldproof.sources.outliers import separate_outlier_days


def read_timestamps() -> dict[str, pl.Series]:
    """Return the time column of each real data set."""
    with tempfile.TemporaryDirectory() as directory:
        examples = {name: load_example_settings(name, Path(directory))["data"] for name in ("flights", "nifty")}
        timestamps = {
            name: pl.read_csv(data["source"], columns=[data["time"]], try_parse_dates=True).to_series()
            for name, data in examples.items()
        }
    return timestamps | {
        "flights": timestamps["flights"].dt.convert_time_zone("America/New_York"),
        "handbook": pl.read_parquet(get_real_data_path("handbook") / "*.parquet", columns=["TX_DATETIME"]).to_series(),
        "bird strikes": pl.read_csv(next(get_real_data_path("birdstrikes").glob("*.csv")))["Flight Date"].str.to_date(),
        "secom": read_repaired_secom(get_real_data_path("secom/secom.csv.gz"))["Time"],
    }


if __name__ == "__main__":
    for name, column in read_timestamps().items():
        counts = column.dt.date().alias("day").value_counts().sort("day").rows()
        alarms = [
            day
            for n, (day, _) in enumerate(counts, 1)
            if separate_outlier_days(dict(counts[max(0, n - 800) : n])).late_outliers
        ]
        print(f"{name}: {len(alarms)} of {len(counts):,} days", *alarms)
