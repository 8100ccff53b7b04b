"""Measure the CPU time that an ingestion takes to sign, compare and trim a million served predictions."""

import json
import os
import tempfile
import time
from contextlib import closing
from datetime import date
from pathlib import Path

import polars as pl
import tomli_w
from inputs import get_real_data_path, load_example_settings

import foldproof
from foldproof.archive.maintenance import record_waiver
from foldproof.archive.online import open_online_store
from foldproof.archive.reader import open_archive
from foldproof.config import load_config
from foldproof.data.arrays import to_day_number
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_ingestion, run_pipeline
from foldproof.pipeline.runner import R, Runner, Step
from foldproof.schemas.events import WaiverEvent
from foldproof.serving.results import ScoringOptions
from foldproof.sources.tables import Table, to_field_name
from foldproof.storage.online_store import NewEntry

DAY, ROW_COUNT, BATCH_ROWS = date(2018, 8, 21), 1_000_000, 50_000
COLUMNS = ["TRANSACTION_ID", "TX_DATETIME", "CUSTOMER_ID", "TERMINAL_ID", "TX_AMOUNT"]


class TimingRunner(Runner):
    """A runner that keeps the CPU time of each step, and the time at which the last one ended."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}
        self.end = 0.0

    def run(self, step: Step[R]) -> R:
        """Execute and time `step`."""
        start, result = time.process_time(), super().run(step)
        self.end = time.process_time()
        self.seconds[step.name] = self.end - start
        return result


def fill_store(directory: Path, rows: pl.DataFrame) -> None:
    """Append the events and predictions that the API would for `rows`."""
    predictor = foldproof.load(directory)
    scored = predictor.score_table(Table.from_frame("the rows", COLUMNS, rows), ScoringOptions(allow_unusual=True))
    rows = rows.with_columns(pl.col("TX_DATETIME").dt.to_string("%F %T"))
    predictions = pl.DataFrame(
        {
            "row": rows.rename(to_field_name).to_struct(),
            "response": rows[COLUMNS[:3]].hstack(scored.to_polars()).to_struct(),
            "features": predictor.encode_features(scored),
        }
    ).with_columns(day=to_day_number(DAY), served_at=time.time_ns() // 10**6)
    with closing(open_online_store(open_archive(directory))) as store:
        for batch in predictions.iter_slices(BATCH_ROWS):
            keys = list(map(json.dumps, batch["row"].struct[0]))
            for kind, payloads in (("event", batch["day", "row"]), ("prediction", batch)):
                lines = payloads.write_ndjson().splitlines()
                store.append([NewEntry(kind, *pair) for pair in zip(keys, lines, strict=True)], 2**62)


def main() -> None:
    """Print the CPU time of an ingestion of a day that has a million served rows."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["FOLDPROOF_HOME"] = str(directory / "home")
        (directory / "data").mkdir()
        *previous_paths, last_path = sorted(get_real_data_path("handbook").iterdir())
        for path in previous_paths:
            (directory / "data" / path.name).symlink_to(path)
        settings = load_example_settings("handbook", directory, raw=True)
        del settings["evaluation"]
        settings["data"]["source"], settings["split"]["folds"] = "data", 1
        settings["imbalance"] = {"strategies": ["none"]}
        (directory / "foldproof.toml").write_text(tomli_w.dumps(settings))
        config = load_config(directory)
        assert run_pipeline(config, RunRequest()).status == "published"

        rows = pl.read_parquet(last_path).sample(ROW_COUNT, with_replacement=True, seed=0)
        rows = rows.with_columns(TRANSACTION_ID=pl.int_range(ROW_COUNT) + 10**8)
        rows.write_parquet(directory / "data" / last_path.name)
        record_waiver(config, WaiverEvent(scope="day", day=DAY), "a hundred times the usual rows")
        fill_store(directory, rows[COLUMNS])

        start, runner = time.process_time(), TimingRunner()
        outcome = run_ingestion(config, RunRequest(), runner)
        end = time.process_time()
    print(outcome.status, outcome.ingestion.serving.comparison.metrics)
    print(f"Signing and comparing: {runner.seconds['sign the served predictions']:.1f} s of CPU time")
    print(f"Trimming: {end - runner.end:.1f} s; the whole ingestion: {end - start:.1f} s")


if __name__ == "__main__":
    main()
