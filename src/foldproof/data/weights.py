"""Row weights: how many rows of the population each row represents.

Everywhere, `None` in place of an array means that each row has weight 1, and selects the unweighted computation.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.config.sections import DataSettings
from foldproof.data.arrays import Floats, Labels
from foldproof.sources import casting
from foldproof.sources.tables import Table, to_field_name

Weights = Floats | None
WEIGHT = "weight"  # the column of a day's index, of stored predictions and of sample provenance
# Learners hold weights as float32, and multiply them by class weights.
MIN_WEIGHT, MAX_WEIGHT = 1e-12, 1e12


def parse_weights(table: Table, data: DataSettings, labels: pl.Series) -> pl.Series:
    """Return the column `data.weight` of `table` as floats, or refuse the run if a weight is invalid.

    A sampling weight can depend on the label, so it may be null in a row whose own value in `labels` is null.
    """
    assert data.weight
    is_required = labels.is_not_null() | (data.label is None)
    if to_field_name(data.weight) not in table.headers and not is_required.any():
        return pl.repeat(None, table.frame.height, dtype=pl.Float64, eager=True)
    field = table.get_column(data.weight).name
    weights = casting.read_text(table, field).cast(pl.Float64, strict=False).fill_nan(None)
    if (is_missing := weights.is_null() & is_required).any():
        problem = "the weight is empty or not a number. Give the row a weight: 1 if it represents only itself."
        raise table.create_value_error(WEIGHT, field, is_missing, problem)
    if (is_invalid := ~weights.is_between(MIN_WEIGHT, MAX_WEIGHT).fill_null(True)).any():
        problem = (
            f"the weight must be a positive number from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}. "
            "Correct it, or remove the row if it should not count."
        )
        raise table.create_value_error(WEIGHT, field, is_invalid, problem)
    return weights


def fill_weights(weights: Weights, row_count: int) -> Floats:
    """Return `weights`, or `row_count` ones if it is None."""
    return np.ones(row_count) if weights is None else weights


def select_weights(weights: Weights, selection: NDArray[Any] | slice) -> Weights:
    """Return the `weights` of the rows that `selection` selects: a mask, indices or a slice."""
    return None if weights is None else weights[selection]


def concat_weights(parts: Sequence[tuple[Weights, int]]) -> Weights:
    """Concatenate `parts`, each a pair of weights and a row count. Return None if no part has weights."""
    if all(weights is None for weights, _ in parts):
        return None
    return np.concatenate([fill_weights(weights, row_count) for weights, row_count in parts])


def sum_class_weights(y: Labels, weights: Floats, class_count: int) -> list[float]:
    """Return the total weight of each class, correctly rounded so that it is the same on every platform."""
    return [math.fsum(weights[y == label].tolist()) for label in range(class_count)]


def compute_effective_count(weights: Floats) -> float:
    """Return Kish's effective sample size: the number of equally weighted rows whose mean has the same variance."""
    return float(weights.sum() ** 2 / (weights**2).sum()) if len(weights) else 0.0


def apply_weights(values: NDArray[Any], weights: Weights) -> NDArray[Any]:
    """Multiply each of `values` by its weight."""
    return values if weights is None else values * weights
