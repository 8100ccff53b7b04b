"""The evidence that a row lies on the line segment between two other rows.

Evidence is -log10 of a probability, in decimal digits: 4 means that 1 triple of real rows in 10,000 would fit as well
by chance.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foldproof.data.arrays import Floats, Indices
from foldproof.sampling.neighbors import Points, find_nearest
from foldproof.schemas.guard_parameters import (
    CollinearityParams,
    DependenceParams,
    OversamplingSearchParams,
)
from foldproof.system.processes import parallel_map

ColumnMask = NDArray[np.bool_]
_BATCH_ROWS = 256


class _Triples(NamedTuple):
    """Rows that fit between two endpoints. Each array has the shape (triples, columns)."""

    row: Floats
    first: Floats
    second: Floats
    tolerance: Floats  # the rounding error allowed
    probability: Floats  # the probability that a real row's value fits as well
    lengths: Floats  # the distance between the endpoints; NaN in a column that is no evidence


@dataclass(frozen=True, eq=False)
class PointSet:
    """The distinct rows of one class, as points that are tested for collinearity."""

    values: Floats  # the distinct rows of one class, in the table's order; NaN is missing
    column_std: Floats  # each column's standard deviation in the whole table
    parameters: OversamplingSearchParams

    def compute_evidence(self, rows: Indices, candidates: Indices) -> Floats:
        """Compute for each of `rows` the evidence of its best fit between two of `candidates`."""
        best, neighbor_count = np.zeros(len(rows)), self.parameters.collinearity.neighbor_count
        for points in self._search_spaces:
            undecided = np.flatnonzero((best < self.evidence_threshold) & ~self._in_series[rows])
            if len(candidates) < 2 or not len(undecided):
                break
            queries = rows[undecided]
            neighbors = candidates[
                find_nearest(points[queries], points[candidates], min(neighbor_count + 1, len(candidates)))[0]
            ]
            batches = [slice(start, start + _BATCH_ROWS) for start in range(0, len(queries), _BATCH_ROWS)]
            evidence = np.concatenate(list(parallel_map(partial(self._score_best_pair, queries, neighbors), batches)))
            best[undecided] = np.maximum(best[undecided], evidence)
        return best

    @cached_property
    def evidence_threshold(self) -> float:
        """The evidence that one real row in 1,000 reaches. It is higher with few columns, where many pairs fit."""
        parameters = self.parameters.collinearity
        pairs = parameters.neighbor_count**2 / 2 * 0.5 ** int(self._required_columns.sum())
        return parameters.min_digits + float(np.log10(max(parameters.min_effective_pairs, pairs)))

    @cached_property
    def _sorted(self) -> Floats:
        return np.asfortranarray(np.sort(self.values, axis=0))

    @cached_property
    def _imputed(self) -> Floats:
        """The values with each column's median in place of NaN, for the neighbor search only."""
        is_present = ~np.isnan(self.values)
        medians = self._sorted[np.maximum(is_present.sum(axis=0) - 1, 0) // 2, np.arange(is_present.shape[1])]
        return np.where(is_present, self.values, np.nan_to_num(medians))

    @cached_property
    def rounding_unit(self) -> Floats:
        """The power of ten to which each column was rounded, or 0 if it was not rounded."""
        unit, precision = np.zeros(self.values.shape[1]), self.parameters.precision
        for decimals in range(precision.max_decimals, -1, -1):
            unit[self._is_rounded(self._imputed, decimals).all(axis=0)] = 10.0**-decimals
        return unit

    @cached_property
    def _relative_error(self) -> Floats:
        """The relative error of each column, inferred from the precision with which it was saved."""
        values, precision = self._imputed, self.parameters.precision
        magnitude = 10.0 ** np.floor(np.log10(np.maximum(np.abs(values), 1e-300)))
        is_float32 = (values.astype(np.float32) == values).all(axis=0)
        relative = np.where(is_float32, precision.float32_error, precision.float64_error)
        for digits, error in (
            (precision.float32_text_digits, precision.float32_error),
            (precision.short_text_digits, precision.short_text_error),
        ):
            shifted = values / magnitude * 10.0 ** (digits - 1)
            relative[(np.abs(shifted - np.rint(shifted)) < precision.max_text_residual).all(axis=0)] = error
        return np.where(self.rounding_unit > 0, precision.float32_error, relative)

    @cached_property
    def _required_columns(self) -> ColumnMask:
        """The columns that must lie on the line. Integer columns need not: they may be category codes or ids."""
        fractional = self.rounding_unit < 1
        min_count = self.parameters.collinearity.min_fractional_columns
        return fractional if fractional.sum() >= min_count else np.ones_like(fractional)

    @cached_property
    def _direction_values(self) -> Floats:
        """The required columns, scaled by their rounding unit if rounded, so that rounding error is isotropic."""
        scale = np.maximum(self._imputed.std(axis=0), self.parameters.collinearity.min_scale_units * self.rounding_unit)
        return (self._imputed / np.where(scale > 0, scale, 1))[:, self._required_columns]

    @cached_property
    def _search_spaces(self) -> list[Points]:
        """The scalings in which neighbors are searched.

        The sampler may have measured distance on raw or on standardized values, and truncation distorts both.
        """
        scaled = self._imputed / np.where(self.column_std > 0, self.column_std, 1)
        raw = self._imputed / max(float(self.column_std.max()), 1e-300)
        return [Points.from_numbers(np.clip(values, -1e15, 1e15)) for values in (self._direction_values, raw, scaled)]

    @cached_property
    def _in_series(self) -> NDArray[np.bool_]:
        """The rows that continue the direction of the step from their previous row, as in a smooth time series."""
        steps = np.diff(self._direction_values, axis=0)
        steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1e-300)
        continues = np.pad((steps[:-1] * steps[1:]).sum(axis=1) > self.parameters.collinearity.min_series_cosine, 1)
        # A single such row can occur by chance.
        return np.asarray(continues & (np.roll(continues, 1) | np.roll(continues, -1)))

    def _score_best_pair(self, rows: Indices, neighbors: Indices, batch: slice) -> Floats:
        """Return for each row of `batch` the best evidence among its most nearly opposite pairs of `neighbors`."""
        rows, neighbors, parameters = rows[batch], neighbors[batch], self.parameters.collinearity
        directions = self._direction_values[neighbors] - self._direction_values[rows, None]
        directions /= np.maximum(np.linalg.norm(directions, axis=2, keepdims=True), 1e-300)
        cosines = directions @ directions.transpose(0, 2, 1)
        partner, index = cosines.argmin(axis=2), np.arange(neighbors.shape[1])
        cosine = np.take_along_axis(cosines, partner[:, :, None], axis=2)[:, :, 0]
        cosine[(np.take_along_axis(partner, partner, axis=1) == index) & (partner < index)] = 1  # found from both ends
        endpoints = np.argsort(cosine, axis=1)[:, : parameters.pair_count]
        row_indices, rank = np.nonzero(np.take_along_axis(cosine, endpoints, axis=1) < -parameters.min_opposite_cosine)
        endpoint = endpoints[row_indices, rank]
        best = np.zeros(len(rows))
        evidence = self._score_fit(
            rows[row_indices], neighbors[row_indices, endpoint], neighbors[row_indices, partner[row_indices, endpoint]]
        )
        np.maximum.at(best, row_indices, evidence)
        return best

    def _score_fit(self, row: Indices, first: Indices, second: Indices) -> Floats:
        """Return the evidence that each `row` lies between its `first` and `second` endpoint, or 0 if it does not."""
        x, a, b = self.values[row], self.values[first], self.values[second]
        parameters, float64_error = self.parameters.collinearity, self.parameters.precision.float64_error
        tolerance = (
            self.rounding_unit
            + self._relative_error * np.maximum(np.abs(a), np.abs(b))
            + float64_error * self.column_std
        )
        segment, offset = b - a, x - a
        varies = ~np.isnan(segment + offset) & (segment != 0)
        is_off_line = (segment == 0) & (np.abs(offset) >= tolerance) & (offset != 0)
        # Each column allows the interpolation steps within `step_tolerance` of `step`.
        step = np.divide(offset, segment, out=np.zeros_like(x), where=varies)
        step_tolerance = np.abs(np.divide(tolerance, segment, out=np.full_like(x, np.inf), where=varies))

        def is_on_segment(columns: ColumnMask) -> NDArray[np.bool_]:
            low, high = (step - step_tolerance)[:, columns].max(axis=1), (step + step_tolerance)[:, columns].min(axis=1)
            # Within rounding error of an endpoint, either of the two rows could be the real one.
            margin = step_tolerance[:, columns].min(axis=1) / 2
            return np.asarray(
                (margin < low) & (low < high) & (high < 1 - margin) & ~is_off_line[:, columns].any(axis=1)
            )

        fits = np.flatnonzero(is_on_segment(self._required_columns))
        counted = varies[fits] & (
            self._required_columns | is_on_segment(np.ones_like(self._required_columns))[fits, None]
        )
        probability = np.where(
            counted, np.maximum(2 * step_tolerance[fits], self._compute_tie_fraction(x[fits], a[fits], b[fits])), 1
        )
        lengths, evidence = np.where(counted, np.abs(segment[fits]), np.nan), np.zeros(len(x))
        if parameters.dependence is None:
            evidence[fits] = _sum_log_evidence(probability, lengths, parameters)
        else:
            triples = _Triples(x[fits], a[fits], b[fits], tolerance[fits], probability, lengths)
            evidence[fits] = self._compute_independent_evidence(triples, parameters.dependence)
        return evidence

    def _compute_independent_evidence(self, triples: _Triples, dependence: DependenceParams) -> Floats:
        """Compute the evidence of `triples`, without what similar real rows would show too.

        Evidence below the threshold counts only by comparison with jittered rows. Jitter destroys the agreement of real
        rows in integer columns and in dependent columns, so it underestimates how often those fit. Such weak
        evidence is therefore dropped, unless the row also has the extra decimals that interpolation leaves.
        """
        parameters = self.parameters.collinearity
        is_proportional = _find_proportional(triples, dependence.max_proportional_error)
        probability, lengths = np.where(is_proportional, 1, triples.probability), triples.lengths
        evidence = _sum_log_evidence(probability, lengths, parameters)
        weak_evidence = _sum_log_evidence(np.where(self.rounding_unit < 1, probability, 1), lengths, parameters)
        weak_evidence[is_proportional.any(axis=1)] = 0
        row, first, second = (self._is_rounded(values, dependence.endpoint_decimals) for values in triples[:3])
        has_extra_decimals = (first & second & ~row & ~np.isnan(lengths)).any(axis=1)
        return np.where((evidence >= self.evidence_threshold) | has_extra_decimals, evidence, weak_evidence)

    def _is_rounded(self, values: Floats, decimals: int) -> NDArray[np.bool_]:
        """Test which of `values` have at most `decimals` decimals."""
        shifted, precision = values * 10.0**decimals, self.parameters.precision
        tolerance = np.minimum(precision.float32_error * np.abs(shifted), precision.max_rounding_residual)
        return np.asarray(np.abs(shifted - np.rint(shifted)) <= tolerance)

    def _compute_tie_fraction(self, x: Floats, a: Floats, b: Floats) -> Floats:
        """Return the fraction of each column's values from `a` to `b` that equal `x`. It is high if discrete."""
        fraction = np.empty_like(x)
        low, high = np.minimum(a, b), np.maximum(a, b)
        for index, column in enumerate(self._sorted.T):
            tie_count = column.searchsorted(x[:, index], "right") - column.searchsorted(x[:, index]) - 1
            between_count = column.searchsorted(high[:, index], "right") - column.searchsorted(low[:, index])
            fraction[:, index] = tie_count / np.maximum(1, between_count)
        return fraction


def _find_proportional(triples: _Triples, max_error: float) -> ColumnMask:
    """Mark the columns that have the same ratio to a column with more evidence in both endpoints.

    Among rows with one credit limit, `amount / limit` fits every line that `amount` fits, so it adds no evidence.
    """
    _, first, second, tolerance, probability, _ = triples
    is_proportional = np.zeros(probability.shape, np.bool_)
    ranks = probability.argsort(axis=1, kind="stable").argsort(axis=1)
    change, magnitude = np.abs(second - first), np.abs(first) + np.abs(second)
    for index in range(probability.shape[1]):
        base = np.s_[:, index, None]
        determinant = np.abs(first * second[base] - second * first[base])
        error = (tolerance * magnitude[base] + tolerance[base] * magnitude) / 2
        # A ratio is evidence of dependence only if a different change in the column would have shown.
        is_resolved = error <= max_error * change * magnitude[base] / 2
        is_proportional |= (determinant <= error) & is_resolved & (ranks > ranks[base])
    return is_proportional


def _sum_log_evidence(probability: Floats, lengths: Floats, parameters: CollinearityParams) -> Floats:
    """Sum -log10 of each triple's `probability` over its independent columns."""
    order = np.argsort(lengths, axis=1)
    lengths, probability = np.take_along_axis(lengths, order, axis=1), np.take_along_axis(probability, order, axis=1)
    # Columns that change by the same amount are duplicates, and count once.
    probability[:, 1:][np.diff(lengths, axis=1) <= parameters.equal_length_tolerance * lengths[:, 1:]] = 1
    digits = -np.log10(np.clip(probability, 10.0**-parameters.max_column_digits, 1))
    # One column only determines the row's position on the line.
    return np.asarray(digits.sum(axis=1) - digits.max(axis=1, initial=0))
