"""Print the size and CPU time of a daily ingestion over a year, with one champion and no retraining.

Usage: ingestion.py
"""

import tempfile
import time
from datetime import date, timedelta
from pathlib import Path
from statistics import mean

import numpy as np
import polars as pl

from foldproof.config import load_config
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_ingestion, run_pipeline

FIRST_DAY = date(2024, 1, 1)
TRAINING_DAYS, INGESTION_DAYS, REPORTED_DAYS, ROW_COUNT = 45, 365, 64, 150
CONFIG = """
name = "growth"
data = {source = "days", time = "time", label = "event", label_delay = "1d", id = "id"}
history = {by = ["card"], of = ["amount"], over = ["1d", "3d"]}
split = {train = "8d", validation = "3d", test = "3d", folds = 1}
imbalance = {strategies = ["none"]}
model = {n_estimators = 20}
"""


def write_day(directory: Path, index: int) -> None:
    """Simulate the day `index`, and write it to its own file in `directory`."""
    random, day = np.random.default_rng(index), FIRST_DAY + timedelta(index)
    event = random.random(ROW_COUNT) < 0.08
    columns = {
        "id": index * ROW_COUNT + random.permutation(ROW_COUNT),
        "time": np.datetime64(day, "ms") + random.integers(86_400, size=ROW_COUNT).astype("timedelta64[s]"),
        "card": [f"c{card}" for card in random.integers(60, size=ROW_COUNT)],
        "amount": random.lognormal(3 + event, 0.8).round(2),
        "event": event.astype(int),
    }
    pl.DataFrame(columns).write_csv(directory / f"{day}.csv")


def measure_record_bytes(archive: Path) -> int:
    """Return the size of the log and the JSON objects in `archive`: all but the rows, labels, scores and models."""
    return sum(path.stat().st_size for name in ("log", "objects") for path in (archive / name).glob("*.json"))


def main(directory: Path) -> None:
    """Train once in `directory`, ingest a year day by day, and print the means of the first and last days."""
    (days := directory / "days").mkdir()
    (directory / "foldproof.toml").write_text(CONFIG)
    config = load_config(directory / "foldproof.toml")
    for index in range(TRAINING_DAYS):
        write_day(days, index)
    outcome = run_pipeline(config, RunRequest())
    assert outcome.champion, outcome.message
    sizes, seconds = [measure_record_bytes(directory / "archive")], []
    for index in range(TRAINING_DAYS, TRAINING_DAYS + INGESTION_DAYS):
        write_day(days, index)
        start = time.process_time()
        outcome = run_ingestion(config, RunRequest())
        seconds.append(time.process_time() - start)
        assert outcome.status == "ingested", outcome.message
        sizes.append(measure_record_bytes(directory / "archive"))
    for name, period in ("first", slice(REPORTED_DAYS)), ("last", slice(-REPORTED_DAYS, None)):
        added = np.diff(sizes)[period].mean()
        print(f"{name} {REPORTED_DAYS} ingestions: {added / 1e3:.1f} kB, {mean(seconds[period]):.2f} CPU seconds each")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
