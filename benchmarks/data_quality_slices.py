"""Measure the false refusals and detections of the data-quality checks on keys and on grouped categories.

Slices of real data give many sources with small days. A day is checked against the days before it, as in a run.
"""

import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import polars as pl
from inputs import ROOT, get_real_data_path

from foldproof.guards.quality import REFERENCE_LOOKBACK_DAYS, DayQualityResult, QualityChecker
from foldproof.guards.quality_bounds import MIN_REFERENCE_DAYS, QualityMetric
from foldproof.guards.quality_profiles import ENTITY, Profiler
from foldproof.schemas.partitions import Column
from foldproof.schemas.protocol import IngestionLimits
from foldproof.schemas.releases import CURRENT_PROTOCOL

FAULTY_DAY_COUNT = 4  # for each source
VALUE = pl.col("value")
KEY_FAULTS = {"emptied": (pl.lit(None, pl.String), 1), "respelled": ("#" + VALUE, 1)}


def check_days(rows: pl.DataFrame, is_key: bool, limits: IngestionLimits | None) -> list[DayQualityResult]:
    """Check the column `value` of `rows`, which are sorted by `day`."""
    sizes = rows.group_by("day", maintain_order=True).len()
    column = Column(field=ENTITY if is_key else "x:value", name="value", kind="category")
    profiler = Profiler(sizes["day"].to_list(), sizes["len"].to_list(), [column], [ENTITY])
    profiler.add_block(rows.select(VALUE.alias(column.field)), sizes.height)
    return list(QualityChecker(profiler.profiles, (), (), limits).check_days())[MIN_REFERENCE_DAYS:]


def inject_fault(rows: pl.DataFrame, fault: pl.Expr, day_count: int) -> Iterator[pl.DataFrame]:
    """Yield windows of `rows` whose last `day_count` days have `fault` as their values."""
    days = rows["day"].unique().sort()
    for index in range(len(days) - 1, MIN_REFERENCE_DAYS, -(1 + len(days) // FAULTY_DAY_COUNT)):
        window = rows.filter(pl.col("day").is_between(days[max(0, index - REFERENCE_LOOKBACK_DAYS)], days[index]))
        yield window.with_columns(value=pl.when(pl.col("day") > days[index - day_count]).then(fault).otherwise(VALUE))


def select_sources(table: pl.DataFrame, values: list[pl.Expr], slicings: list[list[str]]) -> Iterator[pl.DataFrame]:
    """Yield a source for each of `values` and each slice of `table` that has enough days."""
    for value, slicing in product(values, slicings):
        for part in table.partition_by(slicing) if slicing else [table]:
            if part["day"].n_unique() > REFERENCE_LOOKBACK_DAYS:
                yield part.select("day", value=value.cast(pl.String)).sort("day")


def print_results(
    name: str,
    sources: list[pl.DataFrame],
    faults: dict[str, tuple[pl.Expr, int]],
    is_refused: Callable[[DayQualityResult], bool],
    check: Callable[[pl.DataFrame], list[DayQualityResult]],
) -> None:
    """Print the false refusals on `sources`, and the detections of each of `faults`."""
    refusals = Counter(is_refused(result) for rows in sources for result in check(rows))
    results = [f"{name}: {len(sources)} sources, {refusals[True]} of {refusals.total():,} days refused"]
    for fault_name, fault in faults.items():
        detected = Counter(is_refused(check(window)[-1]) for rows in sources for window in inject_fault(rows, *fault))
        results.append(f"{fault_name} {detected[True]} of {detected.total()}")
    print("; ".join(results), flush=True)


def main(topics: Sequence[str]) -> None:
    """Measure each of `topics`: `keys`, `groups` or both."""
    flights = runpy.run_path(str(ROOT / "examples" / "flights" / "prepare.py"))["load_flights"]()
    flights = flights.with_columns(day=pl.date("year", "month", "day"))
    handbook = pl.read_parquet(
        get_real_data_path("handbook") / "*.parquet", columns=["TX_DATETIME", "CUSTOMER_ID", "TERMINAL_ID"]
    )
    handbook = handbook.with_columns(day=pl.col("TX_DATETIME").dt.date(), region=pl.col("TERMINAL_ID").hash() % 8)
    strikes = pl.read_csv(next(get_real_data_path("birdstrikes").glob("*.csv")), infer_schema=False)
    strikes = strikes.with_columns(day=pl.col("Flight Date").str.to_date())

    def to_columns(*names: str) -> list[pl.Expr]:
        return list(map(pl.col, names))

    keys = {
        "Handbook": select_sources(handbook, to_columns("CUSTOMER_ID", "TERMINAL_ID"), [[], ["region"]]),
        "flights": select_sources(flights, to_columns("flight", "tailnum", "dest"), [[], ["origin"]]),
        "flights by carrier": select_sources(flights, to_columns("flight", "tailnum"), [["carrier"]]),
        "bird strikes": select_sources(strikes, to_columns("Airport Name", "Aircraft Airline Operator"), [[]]),
    }
    for name, sources in keys.items() if "keys" in topics else ():
        print_results(
            f"Keys, {name}",
            list(sources),
            KEY_FAULTS,
            lambda result: any(bound.column for bound in result.blocking_violations),
            lambda rows: check_days(rows, True, CURRENT_PROTOCOL.ingestion),
        )

    # Weather delays flights in groups, so the fraction of late ones varies far more than independent draws would.
    is_late = [pl.col("dep_delay") > 15, pl.col("arr_delay") > 0]
    carriers = flights.filter(pl.len().over("carrier") > 10_000)
    for name, slicing in (("carrier", ["carrier"]), ("airport", ["origin"])) if "groups" in topics else ():
        grouped = list(select_sources(carriers, is_late, [slicing]))
        for rule_name, limits in (("independent rows", None), ("overdispersed", CURRENT_PROTOCOL.ingestion)):
            print_results(
                f"Late flights by {name}, {rule_name}",
                grouped,
                {"constant": (pl.lit("false"), 1), "constant for 3 days": (pl.lit("false"), 3)},
                lambda result: any(bound.rule is QualityMetric.DISTINCT for bound in result.blocking_violations),
                lambda rows, limits=limits: check_days(rows, False, limits),
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["keys", "groups"])
