"""Measure how often `predict` refuses real rows as out of distribution, and how often it detects a corrupted column.

An encoder is fitted as for a run's evaluated model. The later rows of that run are then checked twice: in whole days,
joined until they have 100 rows, and in slices of 100 rows.
"""

import tempfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from inputs import build_split_plan, get_real_data_path, load_example_settings, read_repaired_secom

from foldproof.data.cache import iter_day_blocks
from foldproof.data.encoding import Encoder, RawMatrix, fit_encoder
from foldproof.data.statistics import MIN_BATCH_ROWS
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.serving.distribution import OutOfDistributionDetector

FACTORS = {"emptied": np.nan, "times 100": 100, "zeroed": 0, "negated": -1}


def list_sources(directory: Path) -> Iterator[tuple[str, dict[str, Any], list[date]]]:
    """Yield each data set's name, settings and as-of dates."""
    yield "Handbook", load_example_settings("handbook", directory), [date(2018, month, 20) for month in (6, 7, 8)]
    yield "flights", load_example_settings("flights", directory), [date(2013, month, 28) for month in (4, 8, 12)]
    birds = {
        "source": str(get_real_data_path("birdstrikes")),
        "time": "Flight Date",
        "label": "Effect Amount of damage",
    }
    split = {"train": "730d", "validation": "182d", "test": "728d", "folds": 1}
    settings = {"name": "birds", "data": birds | {"label_delay": "0d"}, "split": split}
    yield "bird strikes", settings, [date(year, 7, 1) for year in (1996, 1998, 2000, 2002)]
    read_repaired_secom(get_real_data_path("secom/secom.csv.gz")).write_csv(directory / "secom.csv")
    secom = {"source": str(directory / "secom.csv"), "time": "Time", "label": "Pass/Fail", "label_delay": "0d"}
    split = {"validation": "14d", "test": "21d", "folds": 1}
    yield "SECOM", {"name": "secom", "data": secom, "split": split}, [date(2008, 9, 26), date(2008, 10, 17)]
    yield (
        "NIFTY",
        load_example_settings("nifty", directory),
        [date(year, 6, 1) for year in (2012, 2015, 2018, 2021, 2024)],
    )


def iter_batches(raw_values: RawMatrix, days: Any) -> Iterator[RawMatrix]:
    """Yield `raw_values` in groups of whole `days` with at least MIN_BATCH_ROWS rows, then in slices of that size."""
    start = 0
    for end in [*np.flatnonzero(np.diff(days)) + 1, len(days)]:
        if end - start >= MIN_BATCH_ROWS:
            yield raw_values[start:end]
            start = end
    yield from (
        raw_values[first : first + MIN_BATCH_ROWS]
        for first in range(0, len(raw_values) - MIN_BATCH_ROWS + 1, MIN_BATCH_ROWS)
    )


def detect_scaled_columns(
    detector: OutOfDistributionDetector, encoder: Encoder, batch: RawMatrix, factor: float
) -> list[bool]:
    """Return whether each numeric column is flagged once its values are multiplied by `factor`."""
    corrupted = np.where(encoder.categorical, batch, batch * factor)
    flagged = {finding.columns[0] for finding in detector.check_batch(corrupted, detector.flag_values(corrupted))}
    return [feature.name in flagged for feature in encoder.features if feature.kind == "number"]


def main() -> None:
    """Print the false refusals and the detection rates for each data set."""
    print(f"| data | clean batches | refused | {' | '.join(FACTORS)} |")
    print("|---|--:|--:|" + "--:|" * len(FACTORS))
    with tempfile.TemporaryDirectory() as directory:
        for name, settings, as_of_dates in list_sources(Path(directory)):
            refused = []
            corrupted: dict[float, list[bool]] = {factor: [] for factor in FACTORS.values()}
            for as_of in as_of_dates:
                _, plan = build_split_plan(settings, Path(directory), as_of)
                train = plan.test_split.train
                encoder = fit_encoder(train, plan.dataset.columns, CURRENT_PROTOCOL)
                detector = OutOfDistributionDetector(encoder)
                later = [day for day in plan.dataset.days if day.day > train.window.last]
                for rows in map(train.partition_cache.read_rows, iter_day_blocks(later)):
                    for batch in iter_batches(encoder.to_raw_matrix(rows), rows["row"].to_numpy() >> 32):
                        refused.append(bool(detector.check_batch(batch, detector.flag_values(batch))))
                        for factor, columns in corrupted.items():
                            columns += detect_scaled_columns(detector, encoder, batch, factor)
            fractions = " | ".join(f"{np.mean(columns):.0%}" for columns in corrupted.values())
            print(f"| {name} | {len(refused):,} | {sum(refused)} | {fractions} |", flush=True)


if __name__ == "__main__":
    main()
