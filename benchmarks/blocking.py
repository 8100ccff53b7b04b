"""Drive foldproof through twelve weeks in which its champion blocks the Handbook's 70 highest scores a day.

Each week is ingested, which logs the champion's scores. Those decide what is blocked, a blocked fraud gets no
chargeback, and a run then retrains. True average precision is computed on all rows with their real labels.
"""

import argparse
import tempfile
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from inputs import get_real_data_path
from sklearn.metrics import average_precision_score

from foldproof.archive.reader import open_archive
from foldproof.config import Config
from foldproof.config.loading import parse_config
from foldproof.data.cache import PartitionCache
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_ingestion, run_pipeline

FIRST_AS_OF, WEEK_COUNT, REPORTED_WEEKS, BLOCKED_PER_DAY = date(2018, 5, 29), 12, 6, 70
CONTROL_FRACTIONS = {"uncensored": 1.0, "control": 0.05, "no-control": 0.0}
DAY = pl.col("time").dt.date()


def read_transactions() -> pl.DataFrame:
    """Read the Handbook's raw columns. Its own features would bring in the labels of blocked rows."""
    rows = pl.read_parquet(get_real_data_path("handbook") / "*.parquet")
    identifier = pl.col("TRANSACTION_ID").cast(pl.String)
    return rows.select("CUSTOMER_ID", "TX_AMOUNT", "TERMINAL_ID", id=identifier, time="TX_DATETIME", fraud="TX_FRAUD")


def create_config(directory: Path, test: str = "7d") -> Config:
    """Create the config of the deployment in `directory`."""
    settings: dict[str, Any] = {
        "name": "blocking",
        "data": {"source": "rows", "time": "time", "id": "id", "entity": "CUSTOMER_ID", "label_delay": "7d"},
        "labels": {"source": "chargebacks", "time": "reported"},
        "decisions": {"source": "decisions", "propensity": "propensity"},
        "split": {"train": "14d", "test": test, "folds": 1, "refit": True},
        "imbalance": {"strategies": ["none"]},
        "history": {"by": ["CUSTOMER_ID", "TERMINAL_ID"], "of": ["TX_AMOUNT"]},
    }
    return parse_config(settings, directory, "benchmark")


def write_outcomes(decided: pl.DataFrame, directory: Path, name: str) -> None:
    """Write the decisions about the alerts of `decided`, and a chargeback a week after each allowed fraud."""
    decided.filter(pl.col("propensity") < 1).select("id", "action", "propensity").write_parquet(
        directory / "decisions" / name
    )
    chargebacks = decided.filter(fraud=1, action="allow").select("id", reported=pl.col("time") + timedelta(7))
    chargebacks.write_parquet(directory / "chargebacks" / name)


def score_week(config: Config, as_of: date) -> pl.DataFrame:
    """Ingest the week up to `as_of`, and return the champion's logged `score` and `alert` for each `id`."""
    outcome = run_ingestion(config, RunRequest(as_of))
    assert outcome.ingestion, outcome.findings
    assert outcome.ingestion.prediction_log
    objects = open_archive(config.archive_location).objects
    return pl.concat(
        objects.read_frame(day.scores).select(
            "alert", score="score_1", id=PartitionCache(objects).read_rows([day.rows])["id"]
        )
        for day in outcome.ingestion.prediction_log.days
    )


def simulate_deployment(rows: pl.DataFrame, directory: Path, control_fraction: float, seed: int) -> list[float]:
    """Return the true average precision of each week. A `control_fraction` of 1 blocks nothing."""
    random_state = np.random.default_rng(seed)
    for name in ("rows", "decisions", "chargebacks"):
        (directory / name).mkdir(parents=True)
    past = rows.filter(DAY <= FIRST_AS_OF)
    past.drop("fraud").write_parquet(directory / "rows" / "0.parquet")
    write_outcomes(past.with_columns(action=pl.lit("allow"), propensity=1.0), directory, "0.parquet")
    config, results = create_config(directory), []
    for number in range(1, WEEK_COUNT + 1):
        as_of = FIRST_AS_OF + timedelta(7 * (number - 1))
        # Five weeks of history leave the first run two days to test on.
        run_config = create_config(directory, "2d") if number == 1 else config
        outcome = run_pipeline(run_config, RunRequest(as_of))
        week = rows.filter(DAY.is_between(as_of + timedelta(1), as_of + timedelta(7)))
        week.drop("fraud").write_parquet(directory / "rows" / f"{number}.parquet")
        week = week.join(score_week(config, as_of + timedelta(7)), on="id", maintain_order="left")
        is_top = pl.col("score").rank("ordinal", descending=True).over(DAY) <= BLOCKED_PER_DAY
        week = week.with_columns(propensity=pl.when(is_top).then(control_fraction).otherwise(1.0))
        is_allowed = random_state.random(week.height) < week["propensity"].to_numpy()
        write_outcomes(week.with_columns(action=np.where(is_allowed, "allow", "block")), directory, f"{number}.parquet")
        results.append(average_precision_score(week["fraud"], week["score"]))
        alerts = week.filter("alert")
        print(
            f"week {number}: {outcome.status}, champion {outcome.champion}, average precision {results[-1]:.3f}, "
            f"{alerts.height:,} alerts on {alerts['fraud'].sum():,} of {week['fraud'].sum():,} frauds",
            *(finding.message for finding in outcome.findings if outcome.status == "refused"),
            flush=True,
        )
    return results


def main() -> None:
    """Print each scenario's weeks, and their comparison with those of the first scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=CONTROL_FRACTIONS, default=CONTROL_FRACTIONS)
    parser.add_argument("--seed", type=int, default=0, help="of the control group")
    arguments = parser.parse_args()
    rows, weeks = read_transactions(), {}
    for name in arguments.scenarios:
        with tempfile.TemporaryDirectory() as directory:
            weeks[name] = np.array(simulate_deployment(rows, Path(directory), CONTROL_FRACTIONS[name], arguments.seed))
    print("| scenario | last six weeks | difference | largest difference in a week |\n|---|--:|--:|--:|")
    for name, results in weeks.items():
        differences = results - weeks[next(iter(weeks))]
        print(
            f"| {name} | {results[-REPORTED_WEEKS:].mean():.3f} | {differences[-REPORTED_WEEKS:].mean():+.3f} "
            f"| {differences.min():+.3f} |"
        )


if __name__ == "__main__":
    main()
