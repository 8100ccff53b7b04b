"""Measure how a first run scales with its input, on simulated rows.

Usage: scale.py [CASE...]
"""

import sys
import tempfile
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w
from processes import time_command


@dataclass(frozen=True)
class Shape:
    """The size and file format of a simulated source."""

    rows: int = 100_000
    days: int = 100
    columns: int = 20
    categories: int = 20
    rate: float = 0.01
    trees: int = 10  # few, so that the fits do not hide how the rest grows
    file_format: str = "parquet"


CASES = {
    "base": Shape(),
    "10x rows": Shape(rows=1_000_000),
    "10x days and files": Shape(days=1_000),
    "10x columns": Shape(columns=200),
    "10x categories": Shape(categories=200),
    "20x positives": Shape(rate=0.2),
    "3,000 CSV files": Shape(days=3_000, file_format="csv"),
    "10x rows, 150 trees": Shape(rows=1_000_000, trees=150),
    "100x rows": Shape(rows=10_000_000),
}


def write_simulated_project(shape: Shape, directory: Path) -> None:
    """Write a source of size `shape` and its config to `directory`."""
    rng, rows = np.random.default_rng(0), shape.rows // shape.days
    (directory / "days").mkdir(parents=True)
    for number in range(shape.days):
        y, day = rng.random(rows) < shape.rate, date(2015, 1, 1) + timedelta(number)
        frame = pl.DataFrame(rng.normal(y[:, None] * 2 / shape.columns**0.5, size=(rows, shape.columns - 2)).round(4))
        kinds = {name: pl.format("k{}", pl.Series(rng.integers(shape.categories, size=rows))) for name in "ab"}
        frame = frame.with_columns(**kinds, time=day, y=y, id=np.arange(rows) + number * rows)
        getattr(frame, f"write_{shape.file_format}")(directory / "days" / f"{day}.{shape.file_format}")
    window = f"{7 * shape.days // 100}d"
    settings = {
        "name": "scale",
        "data": {"source": "days", "time": "time", "label": "y", "label_delay": "0d", "id": "id"},
        "split": {"train": "all", "validation": window, "test": window},
        "model": {"n_estimators": shape.trees},
    }
    (directory / "foldproof.toml").write_text(tomli_w.dumps(settings))


def main(names: list[str]) -> None:
    """Print the time and peak memory of each case in `names` (default: all)."""
    if not set(names) <= CASES.keys():
        sys.exit(f"{__doc__}\nThe cases: {', '.join(map(repr, CASES))}")
    print("| input | run | of which not candidates | peak MB | `verify` |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        home = Path(temporary_directory)
        time_command(home, "demo", home / "demo")
        for name in names or CASES:
            with tempfile.TemporaryDirectory() as directory:
                write_simulated_project(CASES[name], Path(directory))
                run, verify = time_command(home, "run", directory), time_command(home, "verify", directory)
            overhead = 1 - (run.get_seconds_between("Fitting", "Trained")) / run.seconds
            print(
                f"| {name} | {run.seconds:.1f} s | {overhead:.0%} | {run.megabytes:,.0f} | {verify.seconds:.1f} s |",
                flush=True,
            )
            print(run.progress, file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
