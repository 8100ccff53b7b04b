"""The search for rows that were interpolated between two others, as by SMOTE.

`extra_digits` is the evidence required beyond `PointSet.evidence_threshold`, in units of -log10(p). A negative value
admits weak evidence. A row *fits* if it lies between two others with enough evidence. A *suspect* fits in the first
pass, and counts as synthetic only if a second pass confirms it.
"""

from functools import cached_property

import numpy as np
import polars as pl

from foldproof.data.arrays import Floats, Indices, Labels, Mask
from foldproof.guards.collinearity_evidence import PointSet
from foldproof.schemas.guard_parameters import (
    InterpolationParams,
    OversamplingSearchParams,
)


class InterpolationSearch:
    """A search for interpolated rows among those of one class, which are in the table's order."""

    def __init__(
        self, values: Floats, column_std: Floats, parameters: OversamplingSearchParams, priority: Mask | None = None
    ) -> None:
        """Test a sample of all rows and of the mask `priority`. If none is collinear, the full search is skipped."""
        self.row_count, self._values, self._column_std, self._parameters = len(values), values, column_std, parameters
        self._evidence_margins = np.empty(0)  # the sample's evidence minus the threshold
        columns = _select_independent_columns(values, parameters.interpolation)
        if len(columns) >= 2:
            distinct_rows, self._point_indices = np.unique(
                _find_first_occurrences(values[:, columns]), return_inverse=True
            )
            self._points = PointSet(values[distinct_rows][:, columns], column_std[columns], parameters)
            self._indices, sample_rows = np.arange(len(distinct_rows)), parameters.interpolation.sample_rows
            priority_rows = self._indices[:0] if priority is None else np.unique(self._point_indices[priority])
            sample = np.union1d(
                _subsample_rows(self._indices, sample_rows), _subsample_rows(priority_rows, sample_rows)
            )
            self._evidence_margins = (
                self._points.compute_evidence(sample, self._indices) - self._points.evidence_threshold
            )

    def compute_collinear_fraction(self, extra_digits: float = 0) -> float:
        """Compute the fraction of the sample that lies between two other rows."""
        return float((self._evidence_margins >= extra_digits).mean()) if len(self._evidence_margins) else 0.0

    def compute_fraction_at_size(self, row_count: int, extra_digits: float = 0) -> float:
        """Compute the collinear fraction for comparison with a class of `row_count` rows.

        Rounding hides collinearity where rows are dense, so a subsample of that size is searched too.
        """
        stride = self.row_count // row_count
        subsample_fraction = (
            InterpolationSearch(self._values[::stride], self._column_std, self._parameters).compute_collinear_fraction(
                extra_digits
            )
            if stride > 1
            else 0
        )
        return max(self.compute_collinear_fraction(extra_digits), subsample_fraction)

    def compute_jittered_fraction(self, extra_digits: float) -> float:
        """Compute the collinear fraction after moving each value by a few rounding units.

        Jitter keeps the distribution and destroys exact collinearity, so the rows that still fit do so by chance.
        """
        if not self.compute_collinear_fraction(extra_digits):
            return 0.0
        parameters = self._parameters.interpolation
        rng, points, fractions = np.random.RandomState(parameters.jitter_seed), self._points, []
        for _ in range(min(parameters.max_jitter_repetitions, 1 + parameters.jitter_rows // len(self._indices))):
            steps = rng.randint(-parameters.jitter_units, parameters.jitter_units + 1, points.values.shape)
            fractions.append(
                InterpolationSearch(
                    points.values + steps * points.rounding_unit, points.column_std, self._parameters
                ).compute_collinear_fraction(extra_digits)
            )
        return float(np.mean(fractions))

    def find_synthetic(self, extra_digits: float = 0) -> Mask:
        """Return a mask of the interpolated rows, from a search of the whole class."""
        if not self.compute_collinear_fraction(extra_digits):
            return np.zeros(self.row_count, np.bool_)
        return _confirm_suspects(self._points, self._suspects, self._points.evidence_threshold + extra_digits)[
            self._point_indices
        ]

    @cached_property
    def _suspects(self) -> Mask:
        return _find_suspects(self._points, self._indices)


def compute_column_std(values: Floats) -> Floats:
    """Compute the standard deviation of each column of `values`, ignoring NaN."""
    return np.array(pl.DataFrame(values, orient="row").fill_nan(None).std().fill_null(0).row(0))


def _subsample_rows(rows: Indices, sample_rows: int) -> Indices:
    return rows[:: 1 + len(rows) // sample_rows]


def _find_first_occurrences(values: Floats) -> Indices:
    """Return for each row the index of the first row that equals it."""
    hashes = pl.DataFrame(values, orient="row").hash_rows().to_frame("row")
    return hashes.with_row_index().select(pl.col("index").first().over("row")).to_series().to_numpy()


def _select_independent_columns(values: Floats, parameters: InterpolationParams) -> Indices:
    """Select the columns that vary and are linearly independent. In dependent ones, any three rows are collinear."""
    if len(values) < 3:
        return np.empty(0, np.intp)
    sample = values[:: 1 + len(values) // parameters.rank_sample_rows]
    distinct = pl.DataFrame(sample, orient="row").fill_nan(None).select(pl.all().drop_nulls().n_unique()).row(0)
    centered = np.nan_to_num(sample - np.nansum(sample, axis=0) / np.maximum(1, (~np.isnan(sample)).sum(axis=0)))
    basis, selected = np.empty((len(sample), 0)), []
    for column in np.argsort(distinct, kind="stable")[::-1]:
        residual = centered[:, column] - basis @ (basis.T @ centered[:, column])
        min_residual = parameters.min_rank_residual * np.linalg.norm(centered[:, column])
        if distinct[column] > 1 and np.linalg.norm(residual) > min_residual:
            basis = np.column_stack([basis, residual / np.linalg.norm(residual)])
            selected.append(column)
        if len(selected) == parameters.max_columns:
            break
    return np.sort(np.array(selected, np.intp))


def _find_suspects(points: PointSet, indices: Indices) -> Mask:
    """Return a mask of collinear rows. Each round removes them, so that other rows' parents become their neighbors."""
    suspect, parameters = np.zeros(len(indices), np.bool_), points.parameters.interpolation
    for _ in range(parameters.max_rounds):
        remaining = indices[~suspect]
        fitting = remaining[points.compute_evidence(remaining, remaining) >= parameters.suspect_digits]
        suspect[fitting] = True
        if len(fitting) <= len(remaining) * parameters.min_round_fraction:
            break
    return suspect


def _confirm_suspects(points: PointSet, suspect: Mask, min_evidence: float) -> Mask:
    """Keep the suspects that lie between two rows that are not suspects, which points along a curve do not."""
    synthetic = np.zeros_like(suspect)
    synthetic[suspect] = points.compute_evidence(np.flatnonzero(suspect), np.flatnonzero(~suspect)) >= min_evidence
    unconfirmed = np.flatnonzero(suspect & ~synthetic)
    # A real parent that is wrongly suspected prevents the confirmation of its synthetic rows, so test them again.
    inner = unconfirmed[points.compute_evidence(unconfirmed, np.flatnonzero(~synthetic)) >= min_evidence]
    real = ~synthetic
    real[inner] = False
    synthetic[inner] = points.compute_evidence(inner, np.flatnonzero(real)) >= min_evidence
    return synthetic


class CollinearRows:
    """The positives of a run that lie between two others, and the rate expected by chance. Results are cached."""

    def __init__(self, numbers: pl.DataFrame, y: Labels, scored: Mask, parameters: OversamplingSearchParams) -> None:
        """Store `numbers`, which has all positives of the run and consecutive negatives, each in time order."""
        self.numbers, self._y, self._is_scored, self._parameters = numbers, y, scored, parameters
        self._synthetic: dict[float, Mask] = {}
        self._null_rates: dict[float, float] = {}

    def find_synthetic(self, extra_digits: float) -> Mask:
        """Return a mask of the interpolated rows of every rare class."""
        if extra_digits not in self._synthetic:
            self._synthetic[extra_digits] = np.zeros(len(self._y), np.bool_)
            for label, search in self._searches.items():
                if self._needs_full_search(search, extra_digits):
                    self._synthetic[extra_digits][self._y == label] = search.find_synthetic(extra_digits)
        return self._synthetic[extra_digits]

    def estimate_null_collinearity_rate(self, extra_digits: float) -> float:
        """Estimate the fraction of real rows that are collinear, from the negatives, which are never oversampled.

        Weak evidence depends on density, so for it the jittered positives are searched too.
        """
        if extra_digits not in self._null_rates:
            fractions = [self._negatives.compute_fraction_at_size(int((self._y > 0).sum()), extra_digits)]
            if extra_digits < 0:
                fractions += [search.compute_jittered_fraction(extra_digits) for search in self._searches.values()]
            self._null_rates[extra_digits] = max(fractions)
        return self._null_rates[extra_digits]

    def _needs_full_search(self, search: InterpolationSearch, extra_digits: float) -> bool:
        """Return whether to search every row of a class.

        In a large class some rows always fit weakly and a full search is slow, so its sample must exceed the null rate.
        """
        if (
            extra_digits >= 0
            or search.row_count <= self._parameters.interpolation.large_class_rows
            or not search.compute_collinear_fraction(extra_digits)
        ):
            return True
        return search.compute_collinear_fraction(extra_digits) > self.estimate_null_collinearity_rate(extra_digits)

    @cached_property
    def _searches(self) -> dict[int, InterpolationSearch]:
        classes = {label: self._y == label for label in np.unique(self._y[self._y > 0]).tolist()}
        return {
            label: InterpolationSearch(self._values[rows], self._column_std, self._parameters, self._is_scored[rows])
            for label, rows in classes.items()
        }

    @cached_property
    def _negatives(self) -> InterpolationSearch:
        return InterpolationSearch(self._values[self._y == 0], self._column_std, self._parameters)

    @cached_property
    def _values(self) -> Floats:
        return self.numbers.to_numpy()

    @cached_property
    def _column_std(self) -> Floats:
        return compute_column_std(self._values)
