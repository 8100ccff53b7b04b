"""The provenance of synthetic rows: parents, interpolation step and neighbors.

Only provenance is stored. `build_synthetic_rows` is the one function that converts it to values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from foldproof.data.arrays import Floats, Indices, Labels, RowKeys
from foldproof.data.encoding import Encoder, MinorityRows
from foldproof.data.weights import WEIGHT, Weights
from foldproof.schemas.fits import ProvenanceRefs
from foldproof.storage.objects import ObjectStore

NO_NEIGHBOR = -1
_BATCH_VALUES = 1_000_000


class ProvenanceTables(NamedTuple):
    """Sample provenance as it is archived, with row keys in place of indices."""

    provenance: pl.DataFrame
    neighbor_indices: pl.DataFrame  # of each first parent
    removed: pl.DataFrame


def read_provenance_tables(stored: ProvenanceRefs, objects: ObjectStore) -> ProvenanceTables:
    """Read the tables that `stored` references from `objects`."""
    return ProvenanceTables(*map(objects.read_frame, stored.list_refs()))


@dataclass(frozen=True)
class SampleProvenance:
    """The parents, steps and neighbors of synthetic rows.

    Parents and neighbors are indices into `rows`, the real positives of one training partition.
    """

    rows: RowKeys
    parent_a: Indices
    parent_b: Indices
    step: Floats
    neighbor_indices: Indices  # for each of `rows`, the neighbors that vote on categories, nearest first
    removed: RowKeys = field(default_factory=lambda: np.empty(0, np.int64))  # negatives that are not trained on
    weights: Weights = None  # of the synthetic rows

    @classmethod
    def create_empty(cls) -> "SampleProvenance":
        """Return a provenance with no synthetic and no removed rows."""
        no_indices = np.empty(0, np.intp)
        return cls(np.empty(0, np.int64), no_indices, no_indices, np.empty(0), no_indices.reshape(0, 0))

    def __len__(self) -> int:
        return len(self.step)

    def __bool__(self) -> bool:
        """Return whether any training row is added or removed."""
        return bool(len(self.step) or len(self.removed))

    def subsample(self, max_count: int) -> "SampleProvenance":
        """Return at most `max_count` evenly spaced synthetic rows."""
        subset = slice(None, None, 1 + len(self) // max_count)
        # Copies, so that the whole arrays can be freed.
        parent_a, parent_b = self.parent_a[subset].copy(), self.parent_b[subset].copy()
        weights = None if self.weights is None else self.weights[subset].copy()
        return replace(self, parent_a=parent_a, parent_b=parent_b, step=self.step[subset].copy(), weights=weights)

    def to_tables(self) -> ProvenanceTables:
        """Convert to the archived tables."""
        provenance = {
            "parent_a": self.rows[self.parent_a],
            "parent_b": self.rows[self.parent_b],
            "step": self.step,
            **({} if self.weights is None else {WEIGHT: self.weights}),
        }
        is_parent = np.bincount(self.parent_a, minlength=len(self.rows)) > 0
        parent, rank = np.nonzero((self.neighbor_indices != NO_NEIGHBOR) & is_parent[:, None])
        neighbor_indices = {
            "parent": self.rows[parent],
            "rank": rank,
            "voter": self.rows[self.neighbor_indices[parent, rank]],
        }
        return ProvenanceTables(
            pl.DataFrame(provenance), pl.DataFrame(neighbor_indices), pl.DataFrame({"row": self.removed})
        )

    def store(self, objects: ObjectStore) -> ProvenanceRefs:
        """Add the tables to `objects`, and return their references."""
        return ProvenanceRefs(**{name: objects.add_frame(table) for name, table in self.to_tables()._asdict().items()})

    @classmethod
    def load(
        cls, stored: ProvenanceRefs, objects: ObjectStore, rows: RowKeys, part: Callable[[int], slice] | None = None
    ) -> "SampleProvenance":
        """Read the provenance `stored`, as indices into `rows`.

        `part` maps the number of synthetic rows to the slice of them to read.
        """
        provenance = objects.read_frame(stored.provenance, part)
        neighbors, removed = objects.read_frame(stored.neighbor_indices), objects.read_frame(stored.removed)

        def to_indices(row_keys: pl.Series) -> Indices:
            return row_keys.replace_strict(pl.Series(rows), pl.Series(np.arange(len(rows)))).to_numpy().astype(np.intp)

        rank = neighbors["rank"].to_numpy()
        neighbor_indices = np.full((len(rows), rank.max(initial=-1) + 1), NO_NEIGHBOR)
        neighbor_indices[to_indices(neighbors["parent"]), rank] = to_indices(neighbors["voter"])
        parents = to_indices(provenance["parent_a"]), to_indices(provenance["parent_b"])
        weights = provenance[WEIGHT].to_numpy() if WEIGHT in provenance.columns else None
        return cls(rows, *parents, provenance["step"].to_numpy(), neighbor_indices, removed["row"].to_numpy(), weights)


def build_synthetic_rows(
    provenance: SampleProvenance, minority: MinorityRows, encoder: Encoder
) -> Iterator[tuple[Floats, Labels]]:
    """Yield the synthetic rows in source units with their classes, in batches, in the order of `provenance`.

    A number is `a + step * (b - a)`, rounded in an integer column. A category is the majority vote of the first
    parent's neighbors. The nearer parent supplies the value of a binary column, decides whether a value is missing, and
    supplies it where the other parent or all neighbors have none.
    """
    values = minority.values
    is_binary = np.array([feature.is_binary for feature in encoder.features])
    is_integer = np.array([feature.is_integer for feature in encoder.features])
    categorical = np.flatnonzero(encoder.categorical)
    # A binary column starts as NaN, so it is copied from the nearer parent like any other missing value.
    start = np.where(is_binary, np.nan, values)
    start[:, categorical] = _vote_categories(values[:, categorical], provenance.neighbor_indices)
    # Categories are not interpolated, but are missing wherever the nearer parent's is.
    is_interpolated = ~encoder.categorical
    columns_with_missing = np.flatnonzero(np.isnan(start).any(axis=0) | np.isnan(values).any(axis=0))
    batch_size = max(1, _BATCH_VALUES // values.shape[1])
    for first in range(0, len(provenance), batch_size):
        part = slice(first, first + batch_size)
        a, b, step = provenance.parent_a[part], provenance.parent_b[part], provenance.step[part]
        rows = start.take(a, axis=0)
        delta = start.take(b, axis=0)
        delta -= rows
        delta *= step[:, None]
        np.add(rows, delta, out=rows, where=is_interpolated)
        np.rint(rows, out=rows, where=is_integer)
        nearer = np.where(step <= 0.5, a, b)
        for column in columns_with_missing:
            inherited = values[:, column].take(nearer)
            np.copyto(rows[:, column], inherited, where=np.isnan(rows[:, column]) | np.isnan(inherited))
        yield rows, minority.y[a]


def _vote_categories(codes: Floats, neighbor_indices: Indices) -> Floats:
    """Return, for each row and column of `codes`, the mode among its neighbors. The nearest breaks a tie."""
    modes = np.full(codes.shape, np.nan)
    if not neighbor_indices.size:
        return modes
    for column in range(codes.shape[1]):
        neighbor_codes = np.where(neighbor_indices == NO_NEIGHBOR, np.nan, codes[:, column][neighbor_indices])
        vote_counts = sum(neighbor_codes == neighbor_codes[:, [rank]] for rank in range(neighbor_indices.shape[1]))
        modes[:, column] = neighbor_codes[np.arange(len(neighbor_codes)), np.argmax(vote_counts, axis=1)]
    return modes
