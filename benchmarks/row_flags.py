"""Measure how often a real row that is posted alone is flagged as `unusual`, and how often a corrupted one is.

The statistics are learned from a run's training window, as in out_of_distribution.py and history_inputs.py. Each later
row is judged without any other row. The window of recent rows applies the batch rules, which those scripts measure.
"""

import tempfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import history_inputs
import numpy as np
import out_of_distribution
import polars as pl
from inputs import build_split_plan

from foldproof.data.encoding import Encoder, RawMatrix, fit_encoder
from foldproof.features.inputs import learn_input_statistics, list_inputs, read_input
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.serving.distribution import OutOfDistributionDetector

FACTORS = {"all missing": np.nan, "times 100": 100, "negated": -1}


def read_later_rows(settings: dict[str, Any], directory: Path, as_of: date) -> tuple[Encoder, RawMatrix]:
    """Return the statistics of the history inputs, or else of the features, and the rows after the training window."""
    config, plan = build_split_plan(settings, directory, as_of)
    training, entity = plan.test_split.train, config.data.entity
    rows = training.partition_cache.read_rows([day for day in plan.dataset.days if day.day > training.window.last])
    if not config.history:
        encoder = fit_encoder(training, plan.dataset.columns, CURRENT_PROTOCOL)
        return encoder, encoder.to_raw_matrix(rows)
    inputs = list_inputs(config.history).items()
    values = {column.field: read_input(rows, column, names, entity, CURRENT_PROTOCOL) for column, names in inputs}
    encoder = Encoder(features=learn_input_statistics(training, config.history, entity, CURRENT_PROTOCOL))
    return encoder, pl.DataFrame(values).to_numpy()


def count_flags(encoder: Encoder, matrix: RawMatrix) -> Iterator[tuple[int, int]]:
    """Yield the flagged and the total count of the clean rows, and then of the values that each factor changes."""
    detector = OutOfDistributionDetector(encoder)
    yield int(detector.find_broken_values(detector.flag_values(matrix)).any(axis=1).sum()), len(matrix)
    for factor in FACTORS.values():
        is_changed = ~np.isnan(matrix) if np.isnan(factor) else (np.abs(matrix) > 0) & ~encoder.categorical
        is_broken = detector.find_broken_values(detector.flag_values(np.where(is_changed, matrix * factor, matrix)))
        yield int(is_broken[is_changed].sum()), int(is_changed.sum())


def main() -> None:
    """Print the false alarms and the detection rates for each data set."""
    print(f"| data | columns | clean rows | flagged | {' | '.join(FACTORS)} |")
    print("|---|---|--:|--:|" + "--:|" * len(FACTORS))
    with tempfile.TemporaryDirectory() as directory:
        for columns, module in (("features", out_of_distribution), ("history inputs", history_inputs)):
            for name, settings, as_of_dates in module.list_sources(Path(directory)):
                counts = [list(count_flags(*read_later_rows(settings, Path(directory), day))) for day in as_of_dates]
                (flagged_count, row_count), *corrupted = np.sum(counts, axis=0)
                fractions = " | ".join(f"{flagged / total:.0%}" for flagged, total in corrupted)
                print(f"| {name} | {columns} | {row_count:,} | {flagged_count:,} | {fractions} |", flush=True)


if __name__ == "__main__":
    main()
