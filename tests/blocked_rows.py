"""Simulates blocked rows: in-memory days for pure functions, and projects whose large amounts are declined."""

from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from simulator import DAY, START, get_day, simulate_chargebacks, simulate_table

from foldproof.data.cache import INDEX_SCHEMA, PartitionCache, attach_labels
from foldproof.data.decisions import DECISION_SCHEMA, join_decisions
from foldproof.data.imputation import DailyScores, impute_labels
from foldproof.data.partitions import TrainingPartition
from foldproof.schemas.base import Window
from foldproof.schemas.partitions import Classes, DailyRows
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.storage.base import LocalStore
from foldproof.storage.objects import ObjectStore

CLASSES = Classes(names=["0", "1"], codes={"0": 0, "1": 1, "(no entry)": 0})
FIRST_BLOCKED_DAY, LARGE_AMOUNT = 24, 500


def create_partition_cache():
    """Create a cache whose objects are never written to an archive."""
    return PartitionCache(ObjectStore(LocalStore(Path("unused"))))


def build_days(rows_by_day, partition_cache, negative_after=1, overrides_labels=False):
    """Build consecutive days. A row has `blocked`, `propensity`, and `entries`: labels by their lag in days."""
    objects, days, decisions = partition_cache.objects, [], []
    for number, rows in enumerate(rows_by_day):
        time = datetime.combine(get_day(number), datetime.min.time())
        ids = [f"{number}-{position}" for position in range(len(rows))]
        stored = DailyRows(
            day=get_day(number),
            row_count=len(rows),
            duplicate_count=0,
            width=3,
            digest=f"{number:064}",
            key=f"{number:064}",
            sources=[],
            index=objects.add_frame(pl.DataFrame([(time, 0)] * len(rows), INDEX_SCHEMA, orient="row")),
            values=objects.add_frame(pl.DataFrame({"id": ids, "x:position": np.arange(len(rows), dtype=float)})),
        )
        entries = [
            (position, label, time + timedelta(lag))
            for position, row in enumerate(rows)
            for lag, label in sorted(row["entries"].items())
        ]
        schema = {"position": pl.UInt32, "label": pl.String, "label_time": INDEX_SCHEMA["time"]}
        days.append(attach_labels(stored, pl.DataFrame(entries, schema, orient="row"), partition_cache, negative_after))
        decisions += [(row_id, row["blocked"], row["propensity"]) for row_id, row in zip(ids, rows, strict=True)]
    frame = pl.DataFrame(decisions, DECISION_SCHEMA, orient="row")
    return join_decisions(days, frame, partition_cache, overrides_labels)


def create_row(blocked=False, propensity=None, label=None):
    """Create a row for `build_days`, with an entry on its own day if it has a `label`."""
    return {"blocked": blocked, "propensity": propensity, "entries": {} if label is None else {0: label}}


def impute_day(rows, score=0.8, protocol=CURRENT_PROTOCOL):
    """Return the imputation of one mature day of `rows` that were all given `score`, or not scored if it is None."""
    partition_cache = create_partition_cache()
    with closing(partition_cache.objects):
        days = build_days([rows], partition_cache)
        training = TrainingPartition(partition_cache, days, Window(first=START, last=START), get_day(9), CLASSES)
        scores = score and DailyScores("2023-12-31.1", np.full((len(rows), 1), score))
        return impute_labels(training, lambda _: scores, protocol.imputation)


def observe_control_weight(_, protocol):
    """Return the training weight of the only control row among 20 alerts."""
    rows = [create_row(propensity=0.05), *[create_row(True, 0.05)] * 19]
    return round(impute_day(rows, protocol=protocol).control_weights["weight"].item(), 6)


IMPUTATION_EFFECTS = {
    "imputation.control_share": (observe_control_weight, CURRENT_PROTOCOL, {0.5: 10.5, 0.1: 2.9}),
    "imputation.max_weight": (observe_control_weight, CURRENT_PROTOCOL, {100: 10.5, 3: 3}),
}


def simulate_blocking(days, control_fraction=0.0):
    """Simulate rows in which most positives, and few negatives, have a large amount, which is declined from day 24."""
    rows = simulate_table(days=days, rows=100, rate=0.12).select("id", "when", "who", "amount", "signal", "event")
    large, allowed = np.random.default_rng(1).random((2, rows.height))
    is_large = pl.lit(large) < pl.when(event=1).then(0.7).otherwise(0.03)
    is_alert = is_large & (get_day(FIRST_BLOCKED_DAY) <= DAY)
    return rows.with_columns(
        amount=pl.col("amount") + is_large * LARGE_AMOUNT,
        action=pl.when(is_alert & (pl.lit(allowed) >= control_fraction))
        .then(pl.lit("declined"))
        .otherwise(pl.lit("ok")),
        chance=pl.when(is_alert).then(control_fraction).otherwise(1.0),
    )


def write_blocking_source(project, rows):
    """Write `rows`, their decisions, and chargebacks for the allowed positives, and configure all three."""
    rows.select("id", "action", "chance").write_csv(project.directory / "decisions.csv")
    entries = simulate_chargebacks(rows, max_lag_days=0)
    project.write(rows.drop("event", "action", "chance")).write_labels(
        entries.filter(pl.col("payment").is_in(rows.filter(action="ok")["id"].implode()))
    )
    return project.set(decisions={"source": "decisions.csv", "blocked": "declined", "propensity": "chance"})
