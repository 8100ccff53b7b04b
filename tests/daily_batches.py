"""Daily partitions of features in their archived form, and faults to inject into one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from simulator import get_day

from foldproof.guards.quality_bounds import QualityMetric
from foldproof.guards.quality_profiles import Profiler
from foldproof.schemas.partitions import Column

NUMBERS = ["amount", "speed", "debit (€) `net`", "fee", "patchy"]
COLUMNS = [
    *(Column(field=f"x:{name}", name=name, kind="number") for name in NUMBERS),
    Column(field="x:channel", name="channel", kind="category"),
]


def simulate_clean_days(count, rows=200, seed=0):
    """Simulate `count` fault-free days of `rows` rows each."""
    rng = np.random.default_rng(seed)
    size = count * rows
    arrays = [
        rng.lognormal(3, 1, size).round(2),
        rng.normal(size=size).round(3),
        -rng.lognormal(1, 1, size),
        np.where(rng.random(size) < 0.1, rng.uniform(1, 9, size), 0),
        pl.Series(rng.normal(5, size=size)).set(pl.Series(rng.random(size) < 0.3), None),
        pl.Series(["web", "shop", "phone", None]).gather(rng.integers(4, size=size)),
    ]
    table = pl.DataFrame({column.field: values for column, values in zip(COLUMNS, arrays, strict=True)})
    return list(table.iter_slices(rows))


def compute_day_profiles(days):
    """Return the data-quality profile of each frame in `days`."""
    profiler = Profiler([get_day(n) for n in range(len(days))], [rows.height for rows in days], COLUMNS)
    profiler.add_block(pl.concat(days, how="diagonal"), len(days))
    return profiler.profiles


class Fault(NamedTuple):
    """A function that injects a fault into a day's rows, and the violation that it must cause."""

    apply: Callable
    expected_violation: tuple  # the rule, the column, and whether it is critical


def _make_column_fault(name, change, rule, critical=True):
    field = f"x:{name}"
    return Fault(lambda rows: rows.with_columns(change(pl.col(field)).alias(field)), (rule, name, critical))


_EVERY_OTHER = pl.int_range(pl.len()) % 2 == 0
FAULTS = {
    "part of a day": Fault(lambda rows: rows.head(20), (QualityMetric.ROWS, None, True)),
    "half a day": Fault(lambda rows: rows.head(100), (QualityMetric.ROWS, None, False)),
    "far more rows": Fault(lambda rows: pl.concat([rows] * 4), (QualityMetric.ROWS, None, False)),
    "cents": _make_column_fault("amount", lambda values: values * 100, QualityMetric.SCALE),
    "thousands": _make_column_fault(NUMBERS[2], lambda values: values / 1000, QualityMetric.SCALE),
    "five times": _make_column_fault("amount", lambda values: values * 5, QualityMetric.SCALE, critical=False),
    "dead column": _make_column_fault("speed", lambda values: values * 0, QualityMetric.DISTINCT),
    "sparse column all zero": _make_column_fault("fee", lambda values: values * 0, QualityMetric.DISTINCT),
    "one category": _make_column_fault("channel", lambda _: pl.lit("web"), QualityMetric.DISTINCT),
    "emptied": _make_column_fault("patchy", lambda values: pl.when(pl.lit(False)).then(values), QualityMetric.NON_NULL),
    "dropped": Fault(lambda rows: rows.drop("x:channel"), (QualityMetric.NON_NULL, "channel", True)),
    "more missing values": _make_column_fault(
        "amount", lambda values: pl.when(_EVERY_OTHER).then(values), QualityMetric.NON_NULL, critical=False
    ),
    "recoded": _make_column_fault("channel", lambda values: values + "-2", QualityMetric.KNOWN_CATEGORIES),
    "a new category": _make_column_fault(
        "channel", lambda values: values.replace("phone", "app"), QualityMetric.KNOWN_CATEGORIES, critical=False
    ),
}
