"""Measure how often `serving_skew` raises an alarm on Handbook days, with honest differences and with planted faults.

Frauds are reported 0 to 7 days after their rows. Each night ingests the previous day at 02:00.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w
from inputs import get_real_data_path, load_example_settings

import foldproof
from foldproof.archive.reader import open_archive
from foldproof.config import load_config
from foldproof.data.encoding import Encoder, RawMatrix
from foldproof.monitoring.skew import compare_features, summarize_differences
from foldproof.monitoring.skew_findings import check_serving_skew
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_ingestion, run_pipeline
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.schemas.serving import SkewMetrics
from foldproof.serving.predictor import Predictor
from foldproof.serving.results import ScoringOptions
from foldproof.sources.tables import Table

FIRST_AS_OF, DAY_COUNT = date(2018, 7, 23), 28
COLUMNS = ["TRANSACTION_ID", "TX_DATETIME", "CUSTOMER_ID", "TERMINAL_ID", "TX_AMOUNT"]
AMOUNT, TIME = pl.col("TX_AMOUNT"), pl.col("TX_DATETIME")
DRAW = pl.col("TRANSACTION_ID").hash(0) % 100
# Each scenario maps a day's rows to those that are posted, with the time at which each arrives.
SCENARIOS: dict[str, Callable[[pl.DataFrame], pl.DataFrame]] = {
    "honest: in order": lambda rows: rows,
    "honest: each row up to a minute late": lambda rows: delay_rows(rows, 60),
    "honest: each row up to 15 minutes late": lambda rows: delay_rows(rows, 900),
    "honest: 1% of rows are not posted": lambda rows: rows.filter(DRAW >= 1),
    "fault: 2% of amounts are in cents": lambda rows: rows.with_columns(
        pl.when(DRAW >= 2).then(AMOUNT).otherwise(AMOUNT * 100)
    ),
    "fault: amounts include a fee of 10%": lambda rows: rows.with_columns(AMOUNT * 1.1),
    "fault: times are an hour late": lambda rows: rows.filter(TIME.dt.hour() < 23).with_columns(
        TIME + timedelta(hours=1)
    ),
    "fault: terminals have other ids": lambda rows: rows.with_columns(pl.col("TERMINAL_ID") + 10**6),
    "fault: 10% of rows are not posted": lambda rows: rows.filter(DRAW >= 10),
}


def delay_rows(rows: pl.DataFrame, max_seconds: int) -> pl.DataFrame:
    """Sort `rows` by their time plus a random delay of up to `max_seconds`."""
    delays = np.random.default_rng(0).integers(0, max_seconds + 1, rows.height)
    return rows.sort(TIME + pl.duration(seconds=pl.Series(delays)), maintain_order=True)


def iter_equivalent_batches(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Split `rows` into batches that get the features of single requests: no row follows a later one of its keys."""
    start, latest = 0, {}
    for index, (time, customer, terminal) in enumerate(rows[COLUMNS[1:4]].iter_rows()):
        keys = ("customer", customer), ("terminal", terminal)
        if any(latest.get(key, time) > time for key in keys):
            yield rows[start:index]
            start, latest = index, {}
        latest |= dict.fromkeys(keys, time)
    yield rows[start:]


def compute_features(predictor: Predictor, previous_rows: pl.DataFrame, rows: pl.DataFrame) -> RawMatrix:
    """Return the raw features of `rows`, posted in their order after `previous_rows`, and then forget both."""
    options = ScoringOptions(allow_unusual=True)
    with predictor.history.state.open_transaction(is_temporary=True):
        if previous_rows.height:
            predictor.score_table(Table.from_frame("the rows", COLUMNS, previous_rows), options)
        batches = [predictor.score_rows(COLUMNS, batch.rows(), options) for batch in iter_equivalent_batches(rows)]
    return np.concatenate([batch.raw_matrix for batch in batches])[:, : len(predictor.features)].astype(np.float32)


def create_project(directory: Path) -> pl.DataFrame:
    """Write the Handbook example with a label source to `directory`, publish a version, and return all rows."""
    rows = pl.read_parquet(get_real_data_path("handbook") / "*.parquet", columns=[*COLUMNS, "TX_FRAUD"])
    rows = rows.with_columns(TIME.cast(pl.Datetime("us"))).sort("TX_DATETIME")
    frauds = rows.filter(TX_FRAUD=1)
    lags = pl.duration(days=pl.Series(np.random.default_rng(0).integers(0, 8, frauds.height)))
    frauds.select("TRANSACTION_ID", reported=TIME + lags).write_parquet(directory / "frauds.parquet")
    settings = load_example_settings("handbook", directory, raw=True)
    del settings["data"]["label"], settings["evaluation"]
    settings["labels"] = {"source": "frauds.parquet", "id": "TRANSACTION_ID", "time": "reported"}
    settings["imbalance"], settings["split"]["folds"] = {"strategies": ["none"]}, 1
    (directory / "foldproof.toml").write_text(tomli_w.dumps(settings))
    outcome = run_pipeline(load_config(directory), RunRequest(FIRST_AS_OF))
    assert outcome.status == "published", outcome.findings
    return rows.select(COLUMNS)


def main() -> None:
    """Print the mismatches and alarms of each scenario."""
    params, results = CURRENT_PROTOCOL.skew, defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        all_rows, current = create_project(directory), foldproof.load(directory)
        features = open_archive(directory).objects.read_record(current.manifest.deployed.encoder, Encoder).features
        for as_of in (FIRST_AS_OF + timedelta(offset) for offset in range(1, DAY_COUNT + 1)):
            assert run_ingestion(load_config(directory), RunRequest(as_of)).status == "ingested"
            previous, current = current, foldproof.load(directory)
            previous_rows, rows = (all_rows.filter(TIME.dt.date() == as_of + timedelta(offset)) for offset in (0, 1))
            offline = compute_features(current, rows.clear(), rows)
            for scenario, change_rows in SCENARIOS.items():
                posted = change_rows(rows)
                early_count = posted.filter(TIME.dt.hour() < 2).height
                served = compute_features(current, rows.clear(), posted)
                served[:early_count] = compute_features(previous, previous_rows, posted[:early_count])
                positions = posted.join(rows.with_row_index(), on="TRANSACTION_ID", maintain_order="left")["index"]
                lacked_labels = np.arange(posted.height) < early_count
                differences = compare_features(features, served, offline[positions], lacked_labels, params)
                metrics = SkewMetrics(
                    compared_count=posted.height,
                    mismatch_count=np.logical_or.reduce([item.is_mismatch for item in differences]).sum(),
                    features=summarize_differences(differences),
                )
                max_material_count = max((item.material_count for item in differences), default=0)
                is_alarm = check_serving_skew(metrics, params)[0].is_alarm
                results[scenario].append(
                    (metrics.mismatch_count / posted.height, max_material_count / posted.height, is_alarm)
                )
    print("| traffic | rows that differ | most material in one feature | days with an alarm |\n|---|--:|--:|--:|")
    for scenario, days in results.items():
        mismatches, material, alarms = np.array(days).T
        print(f"| {scenario} | {mismatches.mean():.2%} | {material.max():.2%} | {alarms.sum():.0f} of {len(days)} |")


if __name__ == "__main__":
    main()
