"""Measure how often `label_volume` and `censored_labels` refuse honest real labels, and how often they detect faults.

Every day is an as-of, from the first with a day to train on. Nothing is accepted, so a false finding counts once for
each run that it refuses. The champion is fitted once, on the first quarter of the rows, and never replaced.
"""

import runpy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache

import numpy as np
import polars as pl
from inputs import ROOT, get_real_data_path, read_repaired_secom
from xgboost import XGBClassifier

from foldproof.config.sections import SplitSettings
from foldproof.data.windows import compute_layout
from foldproof.guards.label_volume import DailyCounts, LabelHistory, ScoredCounts, check_label_volume
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.releases import CURRENT_PROTOCOL

EPOCH = date(1970, 1, 1).toordinal()
FAULT_COUNT = 20  # onsets tried for each fault
FAULT_DAYS = 14  # mature days after the onset


@dataclass(frozen=True, eq=False)
class Dataset:
    """A real data set with its labels, its champion's alerts and the splits to test."""

    name: str
    rows: pl.DataFrame  # `day` as an ordinal, the class `y`, and `alert`, which is null on the champion's training days
    label_delay: int
    splits: list[SplitSettings]


def score_rows(days: pl.Series, y: pl.Series, features: pl.DataFrame) -> pl.DataFrame:
    """Fit a champion to the first quarter of the rows, and alert on the later ones at the training positive rate."""
    ordinals, classes = days.cast(pl.Int64).to_numpy() + EPOCH, y.cast(pl.Int64).to_numpy()
    matrix = features.with_columns(pl.col(pl.String).rank("dense")).cast(pl.Float32).to_numpy()
    is_training = ordinals <= np.quantile(ordinals, 0.25)
    model = XGBClassifier(n_estimators=30, max_depth=4, n_jobs=1).fit(matrix[is_training], classes[is_training] > 0)
    scores = model.predict_proba(matrix)[:, 1]
    threshold = np.quantile(scores[~is_training], 1 - np.mean(classes[is_training] > 0))
    alert = pl.Series(scores >= threshold).set(pl.Series(is_training), None)
    return pl.DataFrame({"day": ordinals, "y": classes, "alert": alert})


def load_datasets() -> Iterator[Dataset]:
    """Load each data set with the windows of its example or test, and with the defaults if those can hold positives."""
    table = pl.read_parquet(get_real_data_path("handbook") / "*.parquet")
    rows = score_rows(table["TX_DATETIME"].dt.date(), table["TX_FRAUD"], table.select("TX_AMOUNT", "^.*_WINDOW$"))
    yield Dataset("Handbook", rows, 7, [SplitSettings(train="7d"), SplitSettings()])

    table = runpy.run_path(str(ROOT / "examples" / "flights" / "prepare.py"))["load_flights"]()
    features = table.select("carrier", "origin", "dest", "distance", "sched_dep_time", "sched_arr_time")
    rows = score_rows(table.select(pl.date("year", "month", "day")).to_series(), table["cancelled"], features)
    yield Dataset("flights", rows, 0, [SplitSettings(train="all", validation="14d", test="14d"), SplitSettings()])

    table = read_repaired_secom(get_real_data_path("secom/secom.csv.gz"))
    features = table.drop("Time", "Pass/Fail").cast(pl.Float32, strict=False)
    rows = score_rows(table["Time"].dt.date(), table["Pass/Fail"] == "1", features)
    yield Dataset("SECOM", rows, 0, [SplitSettings(validation="21d", test="21d", folds=1), SplitSettings()])

    table = pl.read_csv(get_real_data_path("birdstrikes/birdstrikes.csv"), infer_schema=False)
    damage = table["Effect Amount of damage"]
    classes = damage.replace("None", "").rank("dense") - 1
    features = table.drop("Flight Date", damage.name, "^Cost.*$")
    rows = score_rows(table["Flight Date"].str.to_date(), classes, features)
    yield Dataset(
        "bird strikes", rows, 0, [SplitSettings(train="730d", validation="182d", test="182d", folds=1), SplitSettings()]
    )

    table = runpy.run_path(str(ROOT / "examples" / "nifty" / "prepare.py"))["derive_table"](
        get_real_data_path("nifty/index")
    )
    table = table.drop_nulls("falls")
    rows = score_rows(table["date"], table["falls"], table.drop("date", "falls", "known_on", "fall_ahead"))
    yield Dataset("NIFTY", rows, 14, [SplitSettings(train="all", validation="728d", test="1092d")])


def count_classes(rows: pl.DataFrame, class_count: int) -> DailyCounts:
    """Count the rows of each class on each day."""
    days, day_indices = np.unique(rows["day"].to_numpy(), return_inverse=True)
    counts = np.bincount(day_indices * class_count + rows["y"].to_numpy(), minlength=len(days) * class_count)
    by_day = counts.reshape(len(days), class_count)
    return DailyCounts(days, by_day.sum(axis=1), by_day)


def count_rows(rows: pl.DataFrame, class_count: int) -> list[DailyCounts]:
    """Count all rows, the alerts, and the scored rows without an alert."""
    return [count_classes(part, class_count) for part in (rows, rows.filter("alert"), rows.filter(~pl.col("alert")))]


def list_failures(counts: list[DailyCounts], as_of: date, delay: int, split: SplitSettings) -> list[Check]:
    """Return the failed checks of a run on `as_of`."""
    span = compute_layout(as_of, date.fromordinal(counts[0].days[0]), delay, split).span

    def select_days(part: DailyCounts, last_day: date) -> DailyCounts:
        """Select the run's days up to `last_day`. As in a run, an immature day has rows and no labels."""
        mask = (part.days >= span.first.toordinal()) & (part.days <= last_day.toordinal())
        is_mature = part.days[mask, None] <= as_of.toordinal() - delay
        censored_counts = None if part.censored_counts is None else part.censored_counts[mask]
        return DailyCounts(part.days[mask], part.row_counts[mask], part.class_counts[mask] * is_mature, censored_counts)

    totals = select_days(counts[0], as_of)
    alerts, others = (select_days(part, as_of - timedelta(delay)) for part in counts[1:])
    names = [str(index) for index in range(totals.class_counts.shape[1])]
    history = LabelHistory(totals, names, Window(first=span.first, last=as_of), delay, [])
    checks = check_label_volume(
        history, cache(lambda: ScoredCounts(alerts, others)), CURRENT_PROTOCOL.guards.label_volume
    )
    return [check for check in checks if check.status == "failed"]


def measure_false_refusals(dataset: Dataset) -> Counter[str]:
    """Count the runs, and the refusals by each guard, at every as-of of `dataset`."""
    counts, delay = count_rows(dataset.rows, dataset.rows["y"].max() + 1), dataset.label_delay
    first, last = (date.fromordinal(day) for day in counts[0].days[[0, -1]])
    result: Counter[str] = Counter()
    for split in dataset.splits:
        for as_of in pl.date_range(first + timedelta(split.test + 2 * delay), last + timedelta(delay), eager=True):
            result.update(["runs", *{check.check for check in list_failures(counts, as_of, delay, split)}])
    return result


def measure_detection(dataset: Dataset) -> dict[str, int]:
    """Plant each fault at onsets in the second half of the days, and count the runs refused `FAULT_DAYS` later."""
    rows, day, y = dataset.rows, pl.col("day"), pl.col("y")
    days = rows["day"].unique().sort()
    days = days.filter(days <= days[-1] - FAULT_DAYS)
    is_lost = pl.Series(np.random.default_rng(0).random(rows.height) < 0.85)
    detected = dict.fromkeys(("drop", "blocked", "surge"), 0)
    for onset in days.gather(np.linspace(len(days) // 2, len(days) - 1, FAULT_COUNT).astype(int)):
        faults = {
            "drop": pl.when((day >= onset) & is_lost).then(0),
            "blocked": pl.when((day >= onset) & pl.col("alert")).then(0),
            "surge": pl.when(day == onset).then(1),
        }
        as_of = date.fromordinal(onset + FAULT_DAYS - 1 + dataset.label_delay)
        for name, fault in faults.items():
            counts = count_rows(rows.with_columns(y=fault.otherwise(y)), rows["y"].max() + 1)
            expected = "censored_labels" if name == "blocked" else "label_volume"
            failures = list_failures(counts, as_of, dataset.label_delay, dataset.splits[0])
            detected[name] += any(check.check == expected for check in failures)
    return detected


if __name__ == "__main__":
    print("| data | runs | `label_volume` | `censored_labels` | 85% lost | alerts blocked | a day all positive |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for dataset in load_datasets():
        refusals, detected = measure_false_refusals(dataset), measure_detection(dataset)
        figures = [refusals["runs"], refusals["label_volume"], refusals["censored_labels"], *detected.values()]
        print(f"| {dataset.name} | {' | '.join(f'{figure:,}' for figure in figures)} |", flush=True)
