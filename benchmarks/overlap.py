"""Measure the false alarms of the check for overlapping files, on real rows without ids split randomly into files."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from inputs import build_split_plan, load_example_settings

from foldproof.exceptions import Refusal

# The fewer the columns, the more rows are identical by chance.
COLUMNS = (["carrier"], ["carrier", "dest"], ["carrier", "dest", "sched_dep_time"])


def main() -> None:
    """Print the refused cases and their count."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        flights = pl.read_csv(load_example_settings("flights", Path(temporary_directory))["data"]["source"]).filter(
            pl.col("month") < 4
        )
    flights = flights.with_columns(date=pl.date("year", "month", "day"))
    refused, cases = 0, list(product(COLUMNS, ("date", "time_hour"), (2, 8, 50)))
    for columns, time, files in cases:
        with tempfile.TemporaryDirectory() as temporary_directory:
            assigned = flights.with_columns(file=np.random.default_rng(0).integers(files, size=flights.height))
            for (number,), rows in assigned.group_by("file"):
                rows.select(time, "cancelled", *columns).write_parquet(Path(temporary_directory, f"{number}.parquet"))
            data = {"source": ".", "time": time, "label": "cancelled", "label_delay": "0d"}
            try:
                build_split_plan({"name": "overlap", "data": data}, Path(temporary_directory))
            except Refusal as refusal:
                refused += 1
                print(columns, time, files, refusal)
    print(f"{refused} of {len(cases)} clean sources were refused.")


if __name__ == "__main__":
    main()
