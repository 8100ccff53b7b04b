"""Measure how often `predict` refuses real rows because of a history input, and how often it detects a faulty one.

The statistics are learned from a run's training window. Later rows are batched as in out_of_distribution.py.
"""

import tempfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from inputs import build_split_plan, get_real_data_path, load_example_settings
from out_of_distribution import iter_batches

from foldproof.data.encoding import Encoder, RawMatrix
from foldproof.features.inputs import learn_input_statistics, list_inputs, read_input
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.serving.distribution import OutOfDistributionDetector

# The factor for each fault, and whether it applies to keys or to amounts.
FAULTS = {"amount times 100": (100, False), "key emptied": (np.nan, True), "key constant": (0, True)}


def list_sources(directory: Path) -> Iterator[tuple[str, dict[str, Any], list[date]]]:
    """Yield each data set's name, settings and as-of dates."""
    yield (
        "Handbook",
        load_example_settings("handbook", directory, raw=True),
        [date(2018, month, 20) for month in (6, 7, 8)],
    )
    history = {"by": ["tailnum", "carrier", ["origin", "dest"]], "of": ["distance"]}
    yield (
        "flights",
        load_example_settings("flights", directory) | {"history": history},
        [date(2013, 4, 28), date(2013, 12, 28)],
    )
    data = {"source": str(get_real_data_path("birdstrikes")), "time": "Flight Date", "label": "Effect Amount of damage"}
    settings = {
        "name": "birds",
        "data": data | {"label_delay": "0d"},
        "history": {"by": ["Airport Name", "Aircraft Airline Operator"], "of": ["Speed IAS in knots"]},
        "split": {"train": "730d", "validation": "182d", "test": "728d", "folds": 1},
    }
    yield "bird strikes", settings, [date(year, 7, 1) for year in (1998, 2002)]


def read_batches(settings: dict[str, Any], directory: Path, as_of: date) -> tuple[Encoder, list[RawMatrix]]:
    """Return the statistics of the inputs, and the batches after the training window."""
    config, plan = build_split_plan(settings, directory, as_of)
    assert config.history
    training, entity = plan.test_split.train, config.data.entity
    encoder = Encoder(features=learn_input_statistics(training, config.history, entity, CURRENT_PROTOCOL))
    rows = training.partition_cache.read_rows([day for day in plan.dataset.days if day.day > training.window.last])
    inputs = list_inputs(config.history).items()
    raw_values = pl.DataFrame(
        {column.field: read_input(rows, column, names, entity, CURRENT_PROTOCOL) for column, names in inputs}
    )
    return encoder, list(iter_batches(raw_values.to_numpy(), rows["row"].to_numpy() >> 32))


def main() -> None:
    """Print the false refusals and the detection rates for each data set."""
    print(f"| data | clean batches | refused | {' | '.join(FAULTS)} |")
    print("|---|--:|--:|" + "--:|" * len(FAULTS))
    with tempfile.TemporaryDirectory() as directory:
        for name, settings, as_of_dates in list_sources(Path(directory)):
            refused = []
            detected: dict[str, list[float]] = {fault: [] for fault in FAULTS}
            for as_of in as_of_dates:
                encoder, clean_batches = read_batches(settings, Path(directory), as_of)
                detector = OutOfDistributionDetector(encoder)
                for batch in clean_batches:
                    refused.append(bool(detector.check_batch(batch, detector.flag_values(batch))))
                    for fault, (factor, is_key) in FAULTS.items():
                        is_broken = encoder.categorical == is_key
                        broken = np.where(is_broken, batch * factor, batch)
                        findings = detector.check_batch(broken, detector.flag_values(broken))
                        detected[fault].append(len(findings) / is_broken.sum())
            fractions = " | ".join(f"{np.mean(values):.0%}" for values in detected.values())
            print(f"| {name} | {len(refused):,} | {sum(refused)} | {fractions} |", flush=True)


if __name__ == "__main__":
    main()
