"""Binning and significance tests that the guards share."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import bdtrc

Bins = NDArray[np.intp]


def compute_quantiles(values: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Return `count` evenly spaced quantiles of the non-missing `values`, including the minimum and maximum."""
    ordered = np.sort(values[~np.isnan(values)])
    return ordered[np.linspace(0, len(ordered) - 1, count).astype(int)] if len(ordered) else ordered


def bin_numbers(values: NDArray[np.float64], edges: NDArray[np.float64]) -> Bins:
    """Assign `values` to bins: one for each of `edges`, one for each interval beside an edge, and 0 for NaN."""
    edges = np.append(np.unique(edges), np.inf)
    missing = np.isnan(values)
    edge_indices = np.searchsorted(edges, np.where(missing, 0, values))
    return np.where(missing, 0, 1 + 2 * edge_indices + (edges[edge_indices] == values))


def bin_categories(values: pl.Series) -> Bins:
    """Assign each category of `values` a bin from 1 on, and missing values the bin 0."""
    return values.rank("dense").fill_null(0).to_numpy().astype(np.intp)


class FlaggedCount(NamedTuple):
    """The number of flagged rows, and the number of rows that were tested."""

    flagged: int
    row_count: int

    def is_significant(self, null_rate: float, alpha: float) -> bool:
        """Test at the level `alpha` whether the flagged fraction exceeds `null_rate`, the rate among real rows."""
        return self.flagged > 0 and bool(bdtrc(self.flagged - 1, self.row_count, null_rate) < alpha)

    def __str__(self) -> str:
        return f"{self.flagged:,} of {self.row_count:,}"


def get_tolerated_rate(baseline_rate: float, null_rate: float, baseline_factor: float) -> float:
    """Return the fraction of a class that may be flagged, given the `baseline_rate` among rows known to be real."""
    return min(1.0, max(null_rate, baseline_factor * baseline_rate))
