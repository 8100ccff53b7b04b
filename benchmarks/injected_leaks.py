"""Inject leaks into real tables, and measure the score inflation and the detection by foldproof and Deepchecks.

    python benchmarks/injected_leaks.py [PYTHON]

PYTHON is the interpreter of an environment that has Deepchecks; without it, that column is left out.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import xgboost
from inputs import ROOT, build_split_plan, get_real_data_path
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors

from foldproof.config.sections import GuardSettings
from foldproof.data.splits import SplitPlan
from foldproof.guards.column_pairs import check_important_pairs
from foldproof.guards.pre_split import PreSplitOversamplingGuard
from foldproof.guards.revisions import analyze_revision
from foldproof.guards.screening import screen_columns
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.releases import CURRENT_PROTOCOL

POSITIVE = pl.col("label") == 1
NOT_FEATURES = ("id", "time", "label")
LEAK_GUARDS = ("giveaway", "upstream", "restated")


@dataclass(frozen=True)
class Table:
    """A real table without leakage, and its label delay."""

    name: str
    rows: pl.DataFrame  # `id`, `time`, `label` and the features
    delay: str


def list_tables() -> Iterator[Table]:
    """Yield the Handbook and flights tables."""
    payments = pl.read_parquet(get_real_data_path("handbook") / "2018-0[56]*.parquet").filter(
        pl.col("CUSTOMER_ID") % 4 == 0
    )
    features = "TX_AMOUNT", "^TX_DURING.*$", "^.*WINDOW$"
    payments = payments.select(*features, id="TRANSACTION_ID", time="TX_DATETIME", label="TX_FRAUD")
    yield Table("Handbook", payments, "7d")

    flights = runpy.run_path(str(ROOT / "examples" / "flights" / "prepare.py"))["load_flights"]()
    flights = flights.with_columns(id=pl.row_index(), time=pl.date("year", "month", "day").cast(pl.Datetime))
    flights = flights.filter(pl.col("time").dt.date().is_between(date(2013, 6, 1), date(2013, 7, 31)))
    features = "carrier", "origin", "dest", "distance", "sched_dep_time", "sched_arr_time", "weekday"
    yield Table("flights", flights.select(*features, "id", "time", label=pl.col("cancelled") * 1), "0d")


def sample_positives(rows: pl.DataFrame, fraction: float) -> pl.Expr:
    """Return a mask that selects a random `fraction` of the positives."""
    return POSITIVE & pl.Series(np.random.default_rng(1).random(rows.height) < fraction)


def inject_fee(table: Table, fraction: float) -> pl.DataFrame:
    """Add a fee column that is non-zero only for `fraction` of the positives."""
    fees = pl.Series(np.random.default_rng(2).uniform(5, 300, table.rows.height).round(2))
    return table.rows.with_columns(injected=sample_positives(table.rows, fraction) * fees)


def inject_status(table: Table, fraction: float) -> pl.DataFrame:
    """Add a status column that is "blocked" only for `fraction` of the positives."""
    statuses = pl.Series(np.random.default_rng(2).choice(["new", "active"], table.rows.height))
    blocked = pl.when(sample_positives(table.rows, fraction)).then(pl.lit("blocked"))
    return table.rows.with_columns(injected=blocked.otherwise(statuses))


def inject_pair(table: Table, fraction: float) -> pl.DataFrame:
    """Add two columns that differ only for `fraction` of the positives."""
    initial = pl.Series(np.random.default_rng(2).integers(1, 30, table.rows.height))
    return table.rows.with_columns(injected_then=initial, injected_now=sample_positives(table.rows, fraction) + initial)


def append_synthetic(rows: pl.DataFrame, synthetic: pl.DataFrame) -> pl.DataFrame:
    """Append `synthetic` to `rows`, with new ids and with times sampled from `rows`."""
    times = rows["time"].sample(synthetic.height, with_replacement=True, seed=3)
    synthetic = synthetic.with_columns(time=times, id=pl.row_index().cast(pl.Int64) + 10**9)
    return pl.concat([rows, synthetic], how="vertical_relaxed")


def inject_duplicates(table: Table, fraction: float) -> pl.DataFrame:
    """Duplicate positives, with their times, until `fraction` of the positives are duplicates."""
    positives = table.rows.filter(POSITIVE)
    copies = positives.sample(round(positives.height * fraction / (1 - fraction)), with_replacement=True, seed=2)
    return pl.concat([table.rows, copies.with_columns(id=pl.row_index() + 10**9)], how="vertical_relaxed")


def inject_interpolated(table: Table, fraction: float) -> pl.DataFrame:
    """Interpolate between positives and their five nearest neighbors until `fraction` of them are synthetic."""
    positives, rng = table.rows.filter(POSITIVE), np.random.default_rng(2)
    numbers = positives.drop(NOT_FEATURES).select(pl.selectors.numeric())
    values, count = numbers.to_numpy().astype(float), round(positives.height * fraction / (1 - fraction))
    neighbors = NearestNeighbors(n_neighbors=5).fit(values).kneighbors(return_distance=False)
    parents = rng.integers(len(values), size=count)
    others = neighbors[parents, rng.integers(5, size=count)]
    synthetic = values[parents] + rng.random((count, 1)) * (values[others] - values[parents])
    return append_synthetic(
        table.rows, positives[parents].with_columns(pl.DataFrame(synthetic, numbers.columns, orient="row"))
    )


def inject_revision(table: Table, fraction: float) -> pl.DataFrame:
    """Add a limit that is lowered after the event. `first` is its value at ingestion, which an archive keeps."""
    first = pl.Series(np.random.default_rng(2).normal(5_000, 1_000, table.rows.height).round())
    return table.rows.with_columns(first=first, injected=sample_positives(table.rows, fraction) * -2_000 + first)


Injector = Callable[[Table, float], pl.DataFrame]
LEAKS: dict[str, tuple[Injector, tuple[float, ...]]] = {
    "none": (lambda table, _: table.rows, (0,)),
    "a fee after the event": (inject_fee, (0.03, 0.1, 0.5)),
    "a status after the event": (inject_status, (0.03, 0.1, 0.5)),
    "a value then and now": (inject_pair, (0.1, 0.5, 1)),
    "duplicated positives": (inject_duplicates, (0.1, 0.5, 0.8)),
    "interpolated rows": (inject_interpolated, (0.1, 0.5, 0.8)),
    "revised values": (inject_revision, (0.1, 0.5, 1)),
}


def build_plan(rows: pl.DataFrame, table: Table, directory: Path) -> SplitPlan:
    """Write `rows` to `directory`, and split them as a run would."""
    rows.write_parquet(directory / "rows.parquet")
    data = {"source": "rows.parquet", "time": "time", "label": "label", "id": "id", "label_delay": table.delay}
    split = {"train": "21d", "validation": "7d", "test": "14d", "folds": 1}
    return build_split_plan({"name": "injected", "data": data, "split": split}, directory)[1]


def select_window(rows: pl.DataFrame, window: Window) -> pl.DataFrame:
    """Return the `rows` in `window`, without their ids."""
    return rows.filter(pl.col("time").dt.date().is_between(window.first, window.last)).drop("id")


def fit_baseline(train: pl.DataFrame, test: pl.DataFrame) -> tuple[float, dict[str, float]]:
    """Fit XGBoost with its defaults, and return its test average precision and each column's gain."""
    features = pl.concat([train, test]).drop("time", "label").with_columns(pl.col(pl.String).rank("dense"))
    values = features.to_numpy().astype(np.float32)
    model = xgboost.XGBClassifier(importance_type="total_gain", n_jobs=1).fit(values[: train.height], train["label"])
    scores = model.predict_proba(values[train.height :])[:, 1]
    gains = dict(zip(features.columns, model.feature_importances_.tolist(), strict=True))
    return float(average_precision_score(test["label"], scores)), gains


def run_guards(plan: SplitPlan, gains: dict[str, float]) -> list[Check]:
    """Run the leakage guards. The baseline's `gains` replace the fold models' in choosing the columns to pair."""
    folds = [*plan.folds, plan.test_split]
    checks = screen_columns(folds, plan.dataset.columns, {}, CURRENT_PROTOCOL.guards)
    checks += PreSplitOversamplingGuard(
        folds, plan.used_days, plan.dataset.columns, CURRENT_PROTOCOL.guards
    ).run_checks(GuardSettings())
    ranked = sorted(plan.dataset.columns, key=lambda column: -gains[column.name])
    return checks + check_important_pairs(
        plan.test_split.train, plan.dataset.columns, ranked, checks, {}, CURRENT_PROTOCOL.guards
    )


def check_revisions(rows: pl.DataFrame) -> list[Check]:
    """Run the revised-values guard, if `rows` has the column `first`."""
    if "first" not in rows.columns:
        return []
    compared = rows.select("first", day=pl.col("time").dt.date(), now="injected", positive=POSITIVE)
    evidence = analyze_revision(compared, CURRENT_PROTOCOL.guards).evidence
    return [Check(check="restated", status="failed" if evidence else "noted", message=evidence or "")]


def format_guard_result(checks: list[Check]) -> str:
    """Format the most severe status of the leakage guards, and the guards that have it."""
    for status, word in (("failed", "refused"), ("noted", "warned")):
        if guards := {check.check for check in checks if check.status == status and check.check in LEAK_GUARDS}:
            return f"{word}: " + ", ".join(f"`{guard}`" for guard in sorted(guards))
    return "passes"


FailedConditions = dict[str, str]


@contextmanager
def start_deepchecks(
    python: str, directory: Path
) -> Iterator[Callable[[pl.DataFrame, pl.DataFrame], FailedConditions]]:
    """Start Deepchecks under the interpreter `python`, and yield a function that checks a train-test pair."""
    command = [python, str(Path(__file__).with_name("deepchecks_runner.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def check_tables(train: pl.DataFrame, test: pl.DataFrame) -> FailedConditions:
            train.write_parquet(directory / "train.parquet")
            test.write_parquet(directory / "test.parquet")
            print(directory, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit("Deepchecks failed; its error is above."))

        yield check_tables


def format_deepchecks_result(failures: FailedConditions, clean_failures: FailedConditions) -> str:
    """List the failed checks. One that also fails on the clean table counts only if it names an injected column."""
    new = [check for check, details in failures.items() if check not in clean_failures or "injected" in details]
    return ", ".join(new) or "nothing new"


def main(directory: Path, run_deepchecks: Callable[[pl.DataFrame, pl.DataFrame], FailedConditions] | None) -> None:
    """Print a row of results for each table, leak and fraction."""
    headers = ["table", "leak", "positives affected", "average precision", "inflation", "foldproof"]
    alignments = ["---", "---", "--:", "--:", "--:", "---"]
    if run_deepchecks:
        headers, alignments = [*headers, "Deepchecks"], [*alignments, "---"]
    print(f"| {' | '.join(headers)} |\n|{'|'.join(alignments)}|")
    for table in list_tables():
        clean_score, clean_failures = 0.0, {}
        for leak, (inject, fractions) in LEAKS.items():
            for fraction in fractions:
                rows = inject(table, fraction).sort("time", maintain_order=True)
                revision_checks = check_revisions(rows)
                rows = rows.drop("first", strict=False)
                plan = build_plan(rows, table, directory)
                train, test = (
                    select_window(rows, plan.test_split.split.train),
                    select_window(rows, plan.test_split.split.holdout),
                )
                score, gains = fit_baseline(train, test)
                checks = revision_checks + run_guards(plan, gains)
                failures = run_deepchecks(train, test) if run_deepchecks else {}
                if fraction:
                    entries = ["", leak, f"{fraction:.0%}", f"{score:.3f}", f"{score - clean_score:+.3f}"]
                    deepchecks_result = format_deepchecks_result(failures, clean_failures)
                else:
                    clean_score, clean_failures = score, failures
                    entries = [table.name, leak, "", f"{score:.3f}", ""]
                    deepchecks_result = ", ".join(failures) or "passes"
                entries.append(format_guard_result(checks))
                if run_deepchecks:
                    entries.append(deepchecks_result)
                print(f"| {' | '.join(entries)} |", flush=True)


def run_benchmark(python_with_deepchecks: str | None = None) -> None:
    """Run the benchmark, with Deepchecks if `python_with_deepchecks` is given."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if python_with_deepchecks:
            with start_deepchecks(python_with_deepchecks, Path(temporary_directory)) as run_deepchecks:
                main(Path(temporary_directory), run_deepchecks)
        else:
            main(Path(temporary_directory), None)
