"""Scoring options and results."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import NDArray

from foldproof.data.encoding import RawMatrix
from foldproof.exceptions import Finding, UsageError
from foldproof.serving.distribution import FlagMatrix

MAX_REASONS = 50


@dataclass(frozen=True)
class ScoringOptions:
    """The options of one scoring call: whether to allow out-of-distribution input, and how many reasons to give."""

    allow_unusual: bool = False
    reasons: int = 0
    dry_run: bool = False  # whether the API stores nothing

    def __post_init__(self) -> None:
        if not 0 <= self.reasons <= MAX_REASONS:
            raise UsageError(f"The number of reasons must be from 0 to {MAX_REASONS}, not {self.reasons}.")


@dataclass(frozen=True)
class ScoredBatch:
    """The output columns of a batch of rows, with its input diagnostics."""

    columns: dict[str, NDArray[Any]]
    versions: dict[str, str]  # columns that are the same in every row
    reasons: NDArray[np.object_]  # feature names, with shape (rows, requested reasons)
    raw_matrix: RawMatrix
    flags: FlagMatrix
    unseen: dict[str, int]  # count of unseen categories, by column
    missing: dict[str, int]  # count of imputed missing values, by column
    findings: list[Finding]

    def to_polars(self) -> pl.DataFrame:
        """Return the output columns as a polars frame."""
        columns = [pl.Series(name, column) for name, column in self.columns.items()]
        zero_indices = np.zeros(len(self.raw_matrix), np.uint32)
        for name, version in self.versions.items():
            single_row = pl.Series(name, [version], pl.String)
            columns.append(single_row if len(zero_indices) == 1 else single_row.gather(zero_indices))
        for name, reasons in self._build_reason_columns().items():
            columns.append(pl.Series(name, reasons.tolist(), pl.String))
        return pl.DataFrame(columns)

    def to_pandas(self, index: "pd.Index") -> pd.DataFrame:
        """Return the output columns as a pandas frame with `index`."""
        return pd.DataFrame(self.columns | self.versions | self._build_reason_columns(), index=index, copy=False)

    def to_response(self, row: int) -> dict[str, Any]:
        """Return the output at index `row` as a JSON-serializable dict."""
        response = {name: column[row].item() for name, column in self.columns.items()} | self.versions
        if self.reasons.shape[1]:
            response["reasons"] = [name for name in self.reasons[row] if name is not None]
        return response

    def _build_reason_columns(self) -> dict[str, NDArray[np.object_]]:
        return {f"reason_{number}": column for number, column in enumerate(self.reasons.T, 1)}
