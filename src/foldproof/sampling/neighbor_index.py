"""Nearest-neighbor search in one training partition, with the distance metric of each SMOTE variant."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import numpy as np

from foldproof.data.arrays import Floats, Indices
from foldproof.data.encoding import EncodedPartition, RawMatrix
from foldproof.sampling.neighbors import Points, drop_self_matches, find_nearest, find_neighbors

Variant = Literal["SMOTE", "SMOTENC", "SMOTEN"]

# The number of neighbors, of any class, that decide whether a row is borderline.
M_NEIGHBORS = 10
_MAX_ONE_HOT_CATEGORIES = 16


class NeighborIndex:
    """The cached neighbor searches of a partition, which all of its candidates and ratios share."""

    def __init__(self, encoded: EncodedPartition) -> None:
        self.encoded = encoded
        self.categorical = encoded.encoder.categorical
        self._neighbors: dict[tuple[int, int], Indices] = {}
        self._global_neighbors: dict[int, Indices] = {}
        self._mismatch_penalties: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self.encoded.training.y)

    @property
    def variant(self) -> Variant:
        """The SMOTE variant that the kinds of the columns require."""
        if self.categorical.all():
            return "SMOTEN"
        return "SMOTENC" if self.categorical.any() else "SMOTE"

    def get_minority_indices(self, label: int) -> Indices:
        """Return the indices of the rows of class `label` among all minority rows."""
        return np.flatnonzero(self.encoded.minority.y == label)

    def find_class_neighbors(self, label: int, k: int) -> Indices:
        """Return the `k` nearest neighbors of each row of class `label`, as indices within that class."""
        if (label, k) not in self._neighbors:
            self._neighbors[label, k] = find_neighbors(self.get_class_points(label), k)
        return self._neighbors[label, k]

    def get_partition_indices(self, label: int) -> Indices:
        """Return the indices of the rows of class `label` in the partition."""
        return np.flatnonzero(self.encoded.training.y == label)

    def to_class_indices(self, label: int, rows: Indices) -> Indices:
        """Convert `rows` from indices in the partition to indices within class `label`."""
        return np.searchsorted(self.get_partition_indices(label), rows)

    def find_global_neighbors(self, label: int, k: int) -> Indices:
        """Return the `k` nearest neighbors of any class for each row of class `label`, as partition indices."""
        if label not in self._global_neighbors or self._global_neighbors[label].shape[1] < k:
            max_count = min(max(k, M_NEIGHBORS), len(self) - 1)
            nearest = self.find_nearest_real(self.get_class_points(label), label, max_count + 1)
            self._global_neighbors[label] = drop_self_matches(nearest, self.get_partition_indices(label))
        return self._global_neighbors[label][:, :k]

    def find_nearest_real(self, points: Points, label: int, k: int) -> Indices:
        """Return the partition indices of the `k` real rows nearest to each of `points`, searching by block."""
        rows, distances, start = [], [], 0
        for block in self.iter_blocks(label):
            nearest, block_distances = find_nearest(points, block, min(k, len(block)))
            rows.append(nearest + start)
            distances.append(block_distances)
            start += len(block)
        order = np.argsort(np.hstack(distances), axis=1, kind="stable")[:, :k]
        return np.take_along_axis(np.hstack(rows), order, axis=1)

    def iter_blocks(self, label: int) -> Iterator[Points]:
        """Yield the partition's rows block by block, as points in the metric of class `label`."""
        return (self.matrix_to_points(matrix, label) for matrix, _ in self.encoded.iter_blocks())

    def to_dense(self, label: int, rows: Indices) -> Floats:
        """Return the rows at the sorted partition indices `rows` as a numeric matrix, with one-hot categories."""
        parts, start = [], 0
        for matrix, _ in self.encoded.iter_blocks():
            parts.append(matrix[rows[(rows >= start) & (rows < start + len(matrix))] - start])
            start += len(matrix)
        return self.encode_one_hot(self.matrix_to_points(np.concatenate(parts), label))

    def encode_one_hot(self, points: Points) -> Floats:
        """One-hot encode `points`. To bound the width, only the positives' most frequent categories get a column."""
        common = zip(points.codes.T, self._common_codes, strict=False)
        indicators = [(codes[:, None] == levels) * np.sqrt(points.mismatch_penalty / 2) for codes, levels in common]
        return np.hstack([points.numbers, *indicators])

    @cached_property
    def _common_codes(self) -> list[Indices]:
        codes = np.nan_to_num(self.encoded.minority.values[:, self.categorical] + 1).astype(np.intp)
        return [np.argsort(-np.bincount(column), kind="stable")[:_MAX_ONE_HOT_CATEGORIES] for column in codes.T]

    def get_class_points(self, label: int) -> Points:
        """Return the rows of class `label` as points."""
        return self.values_to_points(self.encoded.minority.values[self.get_minority_indices(label)], label)

    def values_to_points(self, values: Floats, label: int) -> Points:
        """Convert `values` in source units to points in the metric of class `label`."""
        return self.matrix_to_points(self.encoded.encoder.apply_knots(values), label)

    def matrix_to_points(self, values: RawMatrix, label: int) -> Points:
        """Convert `values` in the learner's units to points in the metric of class `label`."""
        # Missing is a category of its own here.
        codes = np.nan_to_num(values[:, self.categorical] + 1).astype(np.int16)
        if self.variant == "SMOTEN":
            by_column = zip(self._class_fractions, codes.T, strict=True)
            return Points.from_numbers(np.hstack([fractions[column] for fractions, column in by_column]))
        if label not in self._mismatch_penalties:
            self._mismatch_penalties[label] = self._compute_mismatch_penalty(label)
        return Points(self._standardize(values), codes, self._mismatch_penalties[label])

    def _standardize(self, values: RawMatrix) -> Floats:
        """Standardize the numeric columns of `values`, imputing the mean for the search only."""
        mean, deviation = self._scale
        scaled: Floats = values.compress(~self.categorical, axis=1) - mean
        scaled /= deviation
        scaled[np.isnan(scaled)] = 0
        return scaled

    def _compute_mismatch_penalty(self, label: int) -> float:
        """Return SMOTENC's penalty: the square of the class's median standard deviation.

        It is never zero, or categories would be ignored.
        """
        members = self._encoded_minority[self.get_minority_indices(label)]
        median = float(np.median(self._standardize(members).std(axis=0))) if len(members) else 0
        return median**2 if median > 1e-9 else 1.0

    @cached_property
    def _encoded_minority(self) -> RawMatrix:
        return self.encoded.encoder.apply_knots(self.encoded.minority.values)

    @cached_property
    def _scale(self) -> tuple[Floats, Floats]:
        """The mean and standard deviation of each numeric column. A constant column's deviation is infinite."""
        numeric = np.flatnonzero(~self.categorical)
        count, total, squares = np.zeros((3, len(numeric)))
        # Shifting by a value of the data avoids catastrophic cancellation in the variance.
        origin = np.nan_to_num(np.fmax.reduce(self._encoded_minority[:, numeric], axis=0))
        for matrix, _ in self.encoded.iter_blocks():
            for first in range(0, len(matrix), 8_192):
                offsets = matrix[first : first + 8_192].take(numeric, axis=1) - origin
                missing = np.isnan(offsets)
                offsets[missing] = 0
                count += len(offsets) - np.einsum("ij->j", missing, dtype=np.int32)
                total += np.einsum("ij->j", offsets)
                squares += np.einsum("ij,ij->j", offsets, offsets)
        variance = squares / count - (total / count) ** 2
        constant = variance <= 1e-12 * squares / count
        return origin + total / count, np.sqrt(np.where(constant, np.inf, variance))

    @cached_property
    def _class_fractions(self) -> list[Floats]:
        """The class fractions within each category: its coordinates in SMOTEN's value difference metric."""
        class_count = len(self.encoded.training.classes.names)
        counts = [np.zeros((len(feature.vocabulary) + 1, class_count)) for feature in self.encoded.encoder.features]
        for matrix, y in self.encoded.iter_blocks():
            for table, codes in zip(counts, np.nan_to_num(matrix.T + 1).astype(np.intp), strict=True):
                table += np.bincount(codes * class_count + y, minlength=table.size).reshape(table.shape)
        return [table / np.maximum(1, table.sum(axis=1, keepdims=True)) for table in counts]
