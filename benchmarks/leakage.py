"""Measure each leak's effect on a score, and the detection rate of pre-split oversampling, on the Handbook's data."""

import sys
import tempfile
from datetime import date
from pathlib import Path

import injected_leaks
import numpy as np
import polars as pl
import xgboost
from imblearn.over_sampling import SMOTE
from inputs import get_real_data_path
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import train_test_split

from foldproof.config.sections import ParsingOptions
from foldproof.guards.table_scan import scan_table
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.files import SourceFile
from foldproof.sources.reader import read_table

FEATURES = ("TX_AMOUNT", "^TX_DURING.*$", "^.*WINDOW$")
ROWS = pl.read_parquet(get_real_data_path("handbook") / "2018-0[56]*.parquet")


def select_days(first: int, last: int, *extra_columns: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the features, plus `extra_columns`, and the labels from day `first` to `last` of June 2018."""
    rows = ROWS.filter(pl.col("TX_DATETIME").dt.date().is_between(date(2018, 6, first), date(2018, 6, last)))
    return rows.select(*FEATURES, *extra_columns).to_numpy().astype(float), rows["TX_FRAUD"].to_numpy()


def measure_scores() -> None:
    """Print the test scores with each kind of leak."""

    def split_randomly(x: np.ndarray, y: np.ndarray) -> tuple[tuple[np.ndarray, ...], ...]:
        x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.5, random_state=42)
        return (x_train, y_train), (x_test, y_test)

    smote, train, test = SMOTE(random_state=42), select_days(1, 7), select_days(15, 21)
    joined = [np.concatenate(pair) for pair in zip(train, test, strict=True)]
    synthetic = [part[len(joined[1]) :] for part in smote.fit_resample(*joined)]
    pre_split = [
        [np.concatenate([s[n], synthetic[n][half::2]]) for n in (0, 1)] for half, s in enumerate((train, test))
    ]
    ids = "CUSTOMER_ID", "TERMINAL_ID"
    cases = {
        "None: split by time, with the delay": (train, test),
        "None: the same, with SMOTE on the training rows": (smote.fit_resample(*train), test),
        "Oversampled first, then split by time": pre_split,
        "A column that leaks the target": (
            select_days(1, 7, "TX_FRAUD_SCENARIO"),
            select_days(15, 21, "TX_FRAUD_SCENARIO"),
        ),
        "The test rows are trained on too": (joined, test),
        "None: card and terminal ids as features": (select_days(1, 7, *ids), select_days(15, 21, *ids)),
        "With those ids, no gap for the label delay": (select_days(8, 14, *ids), select_days(15, 21, *ids)),
        "With those ids, split at random": split_randomly(*select_days(8, 21, *ids)),
    }
    print("| leak | average precision | ROC AUC |\n|---|--:|--:|")
    for name, (fitted, (x, y)) in cases.items():
        score = xgboost.XGBClassifier().fit(*fitted).predict_proba(x)[:, 1]
        print(f"| {name} | {average_precision_score(y, score):.3f} | {roc_auc_score(y, score):.3f} |")


def measure_detection(directory: Path) -> None:
    """Print the fraction of SMOTE's rows that the table scan finds, by ratio and post-processing."""
    mammography = pl.read_csv(get_real_data_path("mammography") / "mammography.csv", has_header=False)
    tables = {
        "Handbook": select_days(8, 14),
        "mammography": (mammography[:, :6].to_numpy(), (mammography[:, 6] == "'1'").to_numpy() * 1),
    }
    print(
        "\n| table | ratio | unmodified | two decimals | integers truncated | a fifth sampled "
        "| real positives flagged |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (x, y) in tables.items():
        is_integer = (x % 1 == 0).all(axis=0)
        for ratio in (0.05, 0.2, 1.0):
            rows, labels = SMOTE(sampling_strategy=ratio, random_state=7).fit_resample(x, y)
            order = np.random.default_rng(7).permutation(len(labels))
            entries, flagged, positives = [], 0, 0
            forms = [
                (rows, order),
                (rows.round(2), order),
                (np.where(is_integer, np.trunc(rows), rows), order),
                (rows, order[::5]),
            ]
            for values, sampled in forms:
                pl.DataFrame(values[sampled]).with_columns(label=labels[sampled]).write_parquet(directory / "t.parquet")
                table = read_table(SourceFile.from_path(directory / "t.parquet"), ParsingOptions())
                found = sampled[scan_table(table, "label", CURRENT_PROTOCOL.guards).interpolated]
                entries.append(f"{(found >= len(y)).sum() / (sampled >= len(y)).sum():.1%}")
                flagged += (found < len(y)).sum()
                positives += y[sampled[sampled < len(y)]].sum()
            entries[2] = entries[2] if is_integer.any() else "-"
            print(f"| {name} | {ratio} | {' | '.join(entries)} | {flagged} of {positives:,} |")


if __name__ == "__main__":
    measure_scores()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_detection(Path(temporary_directory))
    injected_leaks.run_benchmark(*sys.argv[1:])
