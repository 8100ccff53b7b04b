"""Inverse propensity weights, with which a control group represents the censored rows in evaluation.

No censored row gets a label here. docs/weights.md explains the estimator.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foldproof.data.arrays import Floats, Labels, Mask, RowKeys, create_empty_row_keys
from foldproof.data.labels import UNKNOWN, RowDecisions
from foldproof.data.weights import Weights, fill_weights

# A source may give propensities for its control rows only. They then represent the blocked rows if those are at most
# this many times what the propensities imply. The value is part of the archive format.
_MAX_BLOCKED_RATIO = 2


class DecidedRows(NamedTuple):
    """The blocked rows and the labeled control rows among the rows to evaluate."""

    rows: RowKeys
    y: Labels  # UNKNOWN for a censored row
    blocked: Mask
    propensities: Floats
    weights: Floats  # from [data] `weight`

    @classmethod
    def select(
        cls, rows: RowKeys, y: Labels, decisions: RowDecisions, weights: Weights, is_included: Mask
    ) -> "DecidedRows":
        """Select them from all `rows` of a day. `is_included` marks the labeled and censored rows that count."""
        mask = is_included & (decisions.blocked | decisions.control)
        return cls._make(values[mask] for values in (rows, y, *decisions, fill_weights(weights, len(rows))))

    @classmethod
    def concat(cls, parts: Sequence["DecidedRows"]) -> "DecidedRows":
        """Concatenate `parts`, of which there may be none."""
        empty = cls(create_empty_row_keys(), np.empty(0, np.int16), np.empty(0, np.bool_), np.empty(0), np.empty(0))
        return cls._make(map(np.concatenate, zip(empty, *parts, strict=True)))

    @property
    def censored(self) -> Mask:
        """The mask of the blocked rows without a label."""
        return np.asarray(self.blocked & (self.y == UNKNOWN))

    def filter(self, mask: Mask) -> "DecidedRows":
        """Return the rows where `mask` is true."""
        return DecidedRows._make(values[mask] for values in self)


class Representation(NamedTuple):
    """The weights of a window's control rows, and the censored rows that none of them represents."""

    control_rows: RowKeys
    control_weights: Floats
    unrepresented_rows: RowKeys
    unrepresented_weights: Floats

    def mark_control_rows(self, rows: RowKeys) -> Mask | None:
        """Return the mask of `rows` that represent censored rows, or None if the window has no such row."""
        return np.isin(rows, self.control_rows) if len(self.control_rows) else None

    def apply(self, rows: RowKeys, weights: Weights) -> Weights:
        """Return the `weights` of the sorted `rows`, with those of the control rows among them replaced."""
        is_present = np.isin(self.control_rows, rows)
        if not is_present.any():
            return weights
        weights = fill_weights(weights, len(rows)).copy()
        weights[np.searchsorted(rows, self.control_rows[is_present])] = self.control_weights[is_present]
        return weights

    def hides_metrics(self, y: Labels, weights: Weights, max_fraction: float) -> bool:
        """Return whether the unrepresented rows outweigh `max_fraction` of the positives in `y`."""
        positive_weight = np.count_nonzero(y > 0) if weights is None else weights[y > 0].sum()
        return bool(self.unrepresented_weights.sum() > max_fraction * positive_weight)


def compute_representation(decided: DecidedRows) -> Representation:
    """Distribute the weight of the censored rows over the control rows, by inverse propensity.

    The weights are normalized to the known total of the censored rows, which removes the noise in the size of the
    control group. Reviewed rows count as themselves and are subtracted by class, so selective reviews add no bias.
    """
    is_control, weights = ~decided.blocked, decided.weights
    implied = weights[is_control] * (1 / decided.propensities[is_control] - 1)
    is_represented = decided.blocked & (decided.propensities > 0) & is_control.any()
    if not is_represented.any() and weights[decided.blocked].sum() <= _MAX_BLOCKED_RATIO * implied.sum():
        is_represented = decided.blocked
    is_unrepresented = decided.censored & ~is_represented
    unrepresented = decided.rows[is_unrepresented], weights[is_unrepresented]
    if not (censored_weight := weights[decided.censored & is_represented].sum()):
        return Representation(create_empty_row_keys(), np.empty(0), *unrepresented)

    class_count, is_reviewed = int(decided.y.max()) + 1, is_represented & ~decided.censored
    implied_by_class = np.bincount(decided.y[is_control], implied, class_count)
    blocked_by_class = weights[is_represented].sum() * implied_by_class / implied.sum()
    reviewed_by_class = np.bincount(decided.y[is_reviewed], weights[is_reviewed], class_count)
    censored_by_class = np.maximum(0, blocked_by_class - reviewed_by_class)
    censored_by_class *= censored_weight / censored_by_class.sum()
    control_y = decided.y[is_control]
    control_weights = weights[is_control] + implied * censored_by_class[control_y] / implied_by_class[control_y]
    return Representation(decided.rows[is_control], control_weights, *unrepresented)
