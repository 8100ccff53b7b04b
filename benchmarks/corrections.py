"""Measure how often the revised-values guard mistakes a legitimate correction of a real column for leakage."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from inputs import build_split_plan, load_example_settings

from foldproof.guards.revisions import analyze_revision
from foldproof.schemas.releases import CURRENT_PROTOCOL

CURRENT, DRAW = pl.col("now"), pl.col("draw")
SOME_DAYS = pl.col("day").dt.day() % 7 == 0


def corrupt_where(condition: pl.Expr, value: pl.Expr | None) -> pl.Expr:
    """Return the current values, with `value` where `condition` holds."""
    return pl.when(condition).then(value).otherwise(CURRENT)


def list_initial_values(numeric: bool) -> dict[str, pl.Expr]:
    """Return, by fault, the values that may have been ingested before their correction."""
    other_form = CURRENT * 100 if numeric else CURRENT + " (old)"
    return {
        "all in another unit or spelling": other_form,
        "some days in another unit or spelling": corrupt_where(SOME_DAYS, other_form),
        "some days empty": corrupt_where(SOME_DAYS, None),
        "some days constant": corrupt_where(SOME_DAYS, CURRENT.drop_nulls().first()),
        "a twentieth of the rows empty": corrupt_where(DRAW < 0.05, None),
        "a hundredth of the rows mixed up": corrupt_where(DRAW < 0.01, CURRENT.shuffle(1)),
    }


if __name__ == "__main__":
    for name in ("handbook", "flights"):
        with tempfile.TemporaryDirectory() as directory:
            _, plan = build_split_plan(load_example_settings(name, Path(directory)), Path(directory))
            rows = pl.concat(
                [*plan.test_split.train.iter_blocks(), *plan.test_split.holdout.iter_blocks()], how="diagonal"
            )
        draws = np.random.default_rng(0).random(rows.height)
        trial_count, refused = 0, []
        for column in plan.dataset.columns:
            revised = rows.select(day=pl.col("time").dt.date(), now=column.field, positive=pl.col("y") > 0, draw=draws)
            for fault, first in list_initial_values(column.kind == "number").items():
                trial_count += 1
                if analyze_revision(revised.with_columns(first=first), CURRENT_PROTOCOL.guards).evidence:
                    refused.append(f"{column.name}, {fault}")
        print(f"{name}: {len(refused)} of {trial_count} corrections are refused.", *refused, sep="\n  ")
