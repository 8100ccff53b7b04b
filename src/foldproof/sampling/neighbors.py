"""Exact nearest-neighbor search over numbers and category codes.

scikit-learn's search would need one-hot categories, and its tie-breaking depends on the number of threads. Here a tie
always goes to the earlier row, so the result is deterministic.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.spatial import KDTree

from foldproof.data.arrays import Floats, Indices
from foldproof.system.processes import get_core_count, parallel_map

_CPU_CACHE_VALUES = 250_000
_MAX_BRUTE_FORCE_PAIRS = 200_000_000
_MAX_TREE_COLUMNS = 64
_SECONDS_PER_PAIR = 1e-9
_QUERY_BATCH_SIZE = 4_096


@dataclass(frozen=True)
class Points:
    """A set of points with numeric coordinates and category codes."""

    numbers: Floats
    codes: NDArray[np.int16]
    mismatch_penalty: float = 1.0  # what one differing code adds to the squared distance

    @classmethod
    def from_numbers(cls, numbers: Floats) -> "Points":
        """Create points that have no category codes."""
        return cls(numbers, np.empty((len(numbers), 0), np.int16))

    @classmethod
    def concat(cls, parts: list["Points"]) -> "Points":
        """Concatenate `parts`, which must share one `mismatch_penalty`."""
        numbers = np.concatenate([part.numbers for part in parts])
        codes = np.concatenate([part.codes for part in parts])
        return cls(numbers, codes, parts[0].mismatch_penalty)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Indices | slice) -> "Points":
        return Points(self.numbers[rows], self.codes[rows], self.mismatch_penalty)


def find_neighbors(points: Points, k: int) -> Indices:
    """Return the `k` nearest neighbors of each of `points`. A point is never its own neighbor, even if duplicated."""
    return drop_self_matches(find_nearest(points, points, k + 1)[0], np.arange(len(points)))


def drop_self_matches(neighbors: Indices, self_indices: Indices) -> Indices:
    """Remove from each row of `neighbors` its entry in `self_indices` or, if that is absent, its last entry."""
    is_self = neighbors == self_indices[:, None]
    is_self[:, -1] |= ~is_self.any(axis=1)
    return np.reshape(neighbors[~is_self], (len(neighbors), -1))


def find_nearest(queries: Points, points: Points, k: int) -> tuple[Indices, Floats]:
    """Return the indices and squared distances of the `k` nearest of `points` to each query, nearest first."""
    kept = _limit_duplicates(points, k)
    points = points if len(kept) == len(points) else points[kept]
    rows, distances = np.empty((len(queries), k), np.intp), np.empty((len(queries), k))
    pending = np.arange(len(queries))
    if (
        len(queries) > 2_000
        and len(queries) * len(points) > _MAX_BRUTE_FORCE_PAIRS
        and points.numbers.shape[1] <= _MAX_TREE_COLUMNS
    ):
        pending = _search_by_tree(queries, points, rows, distances)
    if len(pending):
        prefilter = _Float32Prefilter(points, k)
        max_batch_size = _CPU_CACHE_VALUES // (k * (1 + points.numbers.shape[1]))
        batch_size = max(8, min(max_batch_size, len(pending) // 4, 1_024))

        def search_batch(first: int) -> None:
            batch = pending[first : first + batch_size]
            rows[batch], distances[batch] = _rank_shortlist(
                queries[batch], points, *prefilter.find_candidates(queries[batch]), k
            )

        list(parallel_map(search_batch, range(0, len(pending), batch_size)))
    return kept[rows], distances


def _rank_shortlist(
    queries: Points, points: Points, query_indices: Indices, point_indices: Indices, k: int
) -> tuple[Indices, Floats]:
    """Return the `k` nearest of each query's candidates, given as index pairs that are sorted by query."""
    distance = ((queries.numbers[query_indices] - points.numbers[point_indices]) ** 2).sum(axis=1)
    distance += points.mismatch_penalty * (queries.codes[query_indices] != points.codes[point_indices]).sum(axis=1)
    order = np.lexsort((point_indices, distance, query_indices))
    best = order[np.searchsorted(query_indices, np.arange(len(queries)))[:, None] + np.arange(k)]
    return point_indices[best], distance[best]


def _search_by_tree(queries: Points, points: Points, rows: Indices, distances: Floats) -> Indices:
    """Fill `rows` and `distances` using a k-d tree, and return the queries whose result is not proven exact.

    An extra coordinate separates points with different codes. A result is exact if it is nearer than the last candidate
    that the tree returned, and nearer than any point with a different code can be.
    """
    k, all_queries = rows.shape[1], np.arange(len(queries))
    candidate_count = min(len(points), 2 * k + 2)
    code_coordinates = np.zeros(len(queries) + len(points))
    if points.codes.shape[1]:
        codes = pl.DataFrame(np.concatenate([queries.codes, points.codes]), orient="row")
        code_coordinates = codes.hash_rows().rank("dense").to_numpy() * 2 * np.sqrt(points.mismatch_penalty)
    tree = KDTree(np.column_stack([points.numbers, code_coordinates[len(queries) :]]), balanced_tree=False)
    coordinates = np.column_stack([queries.numbers, code_coordinates[: len(queries)]])
    if not _is_tree_faster(lambda subset: tree.query(coordinates[subset], candidate_count), queries, points):
        return all_queries

    def search_batch(first: int) -> Indices:
        batch = all_queries[first : first + _QUERY_BATCH_SIZE]
        tree_distances, point_indices = tree.query(coordinates[batch], candidate_count)
        rows[batch], distances[batch] = _rank_shortlist(
            queries[batch], points, np.repeat(batch - first, candidate_count), point_indices.ravel(), k
        )
        exact_bound = np.minimum(
            tree_distances[:, -1] ** 2, points.mismatch_penalty if points.codes.shape[1] else np.inf
        )
        return np.compress(distances[batch, -1] >= exact_bound * (1 - 1e-9), batch)

    return np.concatenate(list(parallel_map(search_batch, range(0, len(queries), _QUERY_BATCH_SIZE))))


def find_radius_candidates(queries: Points, points: Points, squared_radius: Floats) -> Indices:
    """Return a superset of the indices of the `queries` that have one of `points` within `squared_radius`."""
    # Ignoring the codes can only underestimate a distance.
    tree, radius = KDTree(points.numbers, balanced_tree=False), np.sqrt(squared_radius)

    def count_within_radius(subset: slice, workers: int = 1) -> Indices:
        return np.asarray(
            tree.query_ball_point(queries.numbers[subset], radius[subset], return_length=True, workers=workers)
        )

    if not _is_tree_faster(count_within_radius, queries, points):
        return np.flatnonzero(radius)
    return np.flatnonzero(radius * count_within_radius(slice(None), get_core_count()))


def _is_tree_faster(search: Callable[[slice], object], queries: Points, points: Points) -> bool:
    """Time `search` on a sample of `queries`, and return whether it beats brute force.

    With many independent columns a tree is slower. Both methods give the same result.
    """
    started, step = time.thread_time(), 1 + len(queries) // 100
    search(slice(None, None, step))
    return time.thread_time() - started <= len(queries) / step * len(points) * _SECONDS_PER_PAIR


def _limit_duplicates(points: Points, k: int) -> Indices:
    """Return the indices of the first `k` copies of each point. No later copy can be among the `k` nearest."""
    hashes = pl.DataFrame(np.hstack([points.numbers, points.codes]), orient="row").hash_rows().to_frame("row")
    return np.flatnonzero(hashes.select(pl.int_range(pl.len()).over("row") < k).to_series().to_numpy())


class _Float32Prefilter:
    """A float32 filter that eliminates most pairs, with a margin for rounding error."""

    def __init__(self, points: Points, k: int) -> None:
        self.k, self.count, self.mismatch_penalty = k, len(points), np.float32(points.mismatch_penalty)
        self.groups = min(self.count, max(64, 4 * k))
        padding = -self.count % self.groups
        self.center = np.median(points.numbers[:: 1 + len(points) // 1_000], axis=0)
        self.columns = np.zeros((points.numbers.shape[1] + 1, self.count + padding), np.float32)
        for first in range(0, self.count, 8_192):
            centered = points.numbers[first : first + 8_192] - self.center
            self.columns[:-1, first : first + len(centered)] = -2 * centered.T
            self.columns[-1, first : first + len(centered)] = np.einsum("ij,ij->i", centered, centered)
        self.columns[-1, self.count :] = np.finfo(np.float32).max / 2
        self.codes = np.ascontiguousarray(np.pad(points.codes.T, ((0, 0), (0, padding))))

    def find_candidates(self, queries: Points) -> tuple[Indices, Indices]:
        """Return (query, point) index pairs, sorted by query, that include each query's `k` nearest points."""
        width = self.columns.shape[1]
        centered = queries.numbers - self.center
        squared_norms = (centered**2).sum(axis=1)
        rows = np.column_stack([centered, np.ones(len(centered))]).astype(np.float32)
        tolerance = 4 * np.finfo(np.float32).eps * (len(self.columns) + len(self.codes) + 4)
        batch_size = max(8, _CPU_CACHE_VALUES // width)
        pairs = []
        for first in range(0, len(queries), batch_size):
            part = slice(first, first + batch_size)
            # The squared distance minus the query's squared norm.
            distances = rows[part] @ self.columns
            if len(self.codes):
                mismatch_counts = np.zeros(distances.shape, np.uint8 if len(self.codes) < 256 else np.uint16)
                for query_codes, point_codes in zip(queries.codes[part].T, self.codes, strict=True):
                    mismatch_counts += (query_codes[:, None] != point_codes).view(np.uint8)
                distances += mismatch_counts * self.mismatch_penalty
            # Each of k groups has a row within `bound`, so no farther row is among the k nearest.
            minima = distances.reshape(len(distances), -1, self.groups).min(axis=1)
            bound = np.partition(minima, self.k - 1, axis=1)[:, self.k - 1]
            bound += tolerance * (8 * squared_norms[part] + 2 * np.abs(bound + squared_norms[part]))
            pairs.append(np.flatnonzero(distances <= bound[:, None]) + first * width)
        return np.divmod(np.concatenate(pairs), width)
