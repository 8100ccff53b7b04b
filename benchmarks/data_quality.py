"""Measure the false refusals of the data-quality checks on real days, and their detection of injected faults.

Each day is checked against the days before it, as in the run that ingests it. An anomalous day is listed, and three in
a row count as a lasting change that the owner then waives. For the detection rate, up to 40 days of each source get
each fault, in every column that the fault can change.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from inputs import get_real_data_path, load_example_settings, read_repaired_secom

from foldproof.config.loading import parse_config
from foldproof.data.cache import DEFAULT_CACHE_BYTES, PartitionCache
from foldproof.data.ingestion import Dataset, ingest_source
from foldproof.guards.quality import REFERENCE_LOOKBACK_DAYS, DayQualityResult, QualityChecker
from foldproof.guards.quality_bounds import MIN_REFERENCE_DAYS
from foldproof.guards.quality_profiles import Profiler, compute_profiles
from foldproof.schemas.base import Window
from foldproof.schemas.partitions import Column
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.files import find_files
from foldproof.sources.source import Source
from foldproof.storage.base import LocalStore
from foldproof.storage.objects import ObjectStore

FAULTY_DAY_COUNT = 40
FAULTS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "emptied": lambda values: values.clear(len(values)),
    "constant": lambda values: pl.Series(values.name, ["?" if values.dtype == pl.String else 0.0] * len(values)),
    "times 100": lambda values: values if values.dtype == pl.String else values * 100,
    "recoded": lambda values: values + "?" if values.dtype == pl.String else values,
}


def list_sources(directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and settings of each real data set."""
    yield "Handbook", load_example_settings("handbook", directory)
    yield "flights", load_example_settings("flights", directory)
    birds = {
        "source": str(get_real_data_path("birdstrikes")),
        "time": "Flight Date",
        "label": "Effect Amount of damage",
    }
    yield "bird strikes", {"name": "birds", "data": birds | {"label_delay": "0d"}}
    yield "NIFTY", load_example_settings("nifty", directory)
    read_repaired_secom(get_real_data_path("secom/secom.csv.gz")).write_csv(directory / "secom.csv")
    secom = {"source": str(directory / "secom.csv"), "time": "Time", "label": "Pass/Fail", "label_delay": "0d"}
    yield "SECOM", {"name": "secom", "data": secom}


def ingest_all_days(settings: dict[str, Any], directory: Path) -> Dataset:
    """Ingest the whole source of `settings`, and return its non-empty daily partitions."""
    config = parse_config(settings, directory, "benchmark")
    source = Source(find_files(config.data.source, directory), config.data, {}, DEFAULT_CACHE_BYTES, config.inputs)
    full_window = Window(first=min(source.days), last=max(source.days))
    days = ingest_source(
        source, sorted(source.days), full_window, PartitionCache(ObjectStore(LocalStore(directory / "unused"))), {}
    )
    return replace(days, days=[day for day in days.days if day.row_count])


def check_day(days: Dataset, index: int, rows: pl.DataFrame) -> DayQualityResult:
    """Check `rows` as if they were the day at `index`."""
    before = days.days[max(0, index - REFERENCE_LOOKBACK_DAYS) : index]
    dates = [day.day for day in (*before, days.days[index])]
    profiler = Profiler(dates, [*(day.row_count for day in before), rows.height], days.columns)
    profiler.add_block(days.partition_cache.read_rows(before), len(before))
    profiler.add_block(rows, 1)
    return list(QualityChecker(profiler.profiles, dates[-1:], (), CURRENT_PROTOCOL.ingestion).check_days())[-1]


def detect_faults(days: Dataset) -> dict[str, list[bool]]:
    """Inject each fault into sampled days, and return whether each injection was detected, by fault."""
    detected: dict[str, list[bool]] = {name: [] for name in ("a tenth of the rows", *FAULTS)}
    for index in range(len(days.days) - 1, MIN_REFERENCE_DAYS, -(1 + len(days.days) // FAULTY_DAY_COUNT)):
        rows = days.partition_cache.read_rows([days.days[index]])
        if rows.height > 1:
            result = check_day(days, index, rows.head(1 + rows.height // 10))
            detected["a tenth of the rows"].append(bool(result.blocking_violations))
        present: Sequence[Column] = [column for column in days.columns if column.field in rows.columns]
        for name, fault in FAULTS.items():
            broken = rows.with_columns(fault(rows[column.field]) for column in present)
            changed = [column for column in present if not broken[column.field].equals(rows[column.field])]
            result = check_day(days, index, broken)
            flagged = {bound.field for bound in result.blocking_violations}
            detected[name] += [column.field in flagged for column in changed]
    return detected


def main() -> None:
    """Print a row of results for each data set, then the refused days."""
    print(f"| data | days | refused | warned | seconds | a tenth of the rows | {' | '.join(FAULTS)} |")
    print("|---|" + "--:|" * (5 + len(FAULTS)))
    refused_days = []
    with tempfile.TemporaryDirectory() as directory:
        for name, settings in list_sources(Path(directory)):
            days = ingest_all_days(settings, Path(directory))
            start = time.process_time()
            results = list(
                QualityChecker(
                    compute_profiles(days.days, days.columns, days.partition_cache), (), (), CURRENT_PROTOCOL.ingestion
                ).check_days()
            )[MIN_REFERENCE_DAYS:]
            seconds = time.process_time() - start
            outcomes: Counter[str] = Counter()
            for result in results:
                if critical := result.blocking_violations:
                    outcomes["refused"] += 1
                    descriptions = [
                        f"{bound.rule.name} {bound.column.name if bound.column else ''}" for bound in critical
                    ]
                    refused_days.append(f"{name}, {result.day}: {', '.join(descriptions[:5])}")
                elif result.violations:
                    outcomes["noted"] += 1
            fractions = [
                f"{sum(trials) / len(trials):.0%}" if trials else "" for trials in detect_faults(days).values()
            ]
            counts = f"{len(results):,} | {outcomes['refused']} | {outcomes['noted']} | {seconds:.1f}"
            print(f"| {name} | {counts} | {' | '.join(fractions)} |", flush=True)
    print("\nRefused:", *refused_days, sep="\n")


if __name__ == "__main__":
    main()
