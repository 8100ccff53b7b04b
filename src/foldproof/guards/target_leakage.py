"""Target leakage through a single column that predicts the label by its value, category or missing values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
from scipy.special import gammainc

from foldproof.data.arrays import Mask
from foldproof.guards.statistics import Bins, bin_categories, bin_numbers, compute_quantiles
from foldproof.modeling.metrics import RankCounts
from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import AucParams
from foldproof.schemas.partitions import HISTORY_PREFIX, Column
from foldproof.schemas.protocol import GuardParams
from foldproof.sources.tables import to_field_name
from foldproof.system.processes import parallel_map

_HISTORY_ADVICE = (
    "Rows may have been written after the event with an earlier time, and a live model would not have seen them. "
    "Set `available_time` in [data] to the column that says when each row reached the source, or remove such rows. "
    "If the rows were there in time, say why under [guards.accept]."
)
LEAKAGE_ADVICE = (
    "If it is known only after the event, add it to `exclude` or take it out of `features` in [data]. "
    "If it is known before, say why under [guards.accept]."
)


@dataclass(frozen=True)
class ColumnAuc:
    """The out-of-time ROC AUC of one column for one rare class, and the counts of the evaluated rows."""

    column: Column
    auc: float
    positive_count: int
    negative_count: int

    @property
    def description(self) -> str:
        """The AUC and the positive count, as a phrase for messages."""
        return f"an out-of-time AUC of {self.auc:.3f} on {self.positive_count:,} positives"

    @property
    def metrics(self) -> dict[str, float | None]:
        """The values that a check stores."""
        return {"auc": self.auc, "positives": self.positive_count}

    def is_leak(self, params: GuardParams) -> bool:
        """Test whether the AUC reaches `leak_auc` and significantly exceeds `null_auc`.

        Few positives must be separated far better than many, since they can be separated by chance.
        """
        error_rate = max(1 - self.auc, 0.5 / (self.negative_count + 1))
        shape = params.leakage.auc.gamma_shape * self.positive_count
        p_value = gammainc(shape, shape * error_rate / (1 - params.null_auc))
        return self.auc >= params.leak_auc and bool(p_value < params.alpha)


def check_column_aucs(
    rows: pl.DataFrame, test_row_count: int, columns: Sequence[Column], waivers: Mapping[str, str], params: GuardParams
) -> list[Check]:
    """Check each of `columns` for target leakage by its out-of-time AUC.

    `rows` are in time order, and the last `test_row_count` of them belong to the test window.
    """
    column_aucs = compute_column_aucs(rows, test_row_count, columns, params)
    # With several rare classes, a column is reported once, with its strongest leak.
    leaks = {column_auc.column.field: column_auc for column_auc in reversed(column_aucs) if column_auc.is_leak(params)}
    checks = [
        _create_auc_failure(column_auc, get_waiver_reason([column_auc.column], waivers))
        for column_auc in reversed(leaks.values())
    ]
    noun = "history feature" if any(map(is_history_feature, columns)) else "column"
    if strongest := next((column_auc for column_auc in column_aucs if column_auc.column.field not in leaks), None):
        other = " other" if leaks else ""
        message = (
            f"No{other} {noun} leaks the label. The strongest alone is {strongest.column.name!r}, with an "
            f"out-of-time AUC of {strongest.auc:.3f} on {strongest.positive_count:,} positives."
        )
        has_evidence = strongest.positive_count >= params.leakage.auc.min_positives_to_warn
        if suspicious := strongest.auc > params.null_auc and has_evidence:
            message += " That is more than most legitimate features reach: make sure that it is known before the event."
        checks.append(_create_auc_check(strongest, "noted" if suspicious else "passed", message))
    skipped = Check(
        check="giveaway", status="noted", message=f"Too few rows to look for a {noun} that leaks the label."
    )
    return checks or [skipped]


def compute_column_aucs(
    rows: pl.DataFrame, test_row_count: int, columns: Sequence[Column], params: GuardParams
) -> list[ColumnAuc]:
    """Compute the out-of-time AUC of each of `columns` for each rare class, in descending order."""
    y = rows["y"].to_numpy()
    present = [column for column in columns if column.field in rows.columns]
    column_aucs: list[ColumnAuc] = []
    for label in np.unique(y[y > 0]):
        y_true = y == label
        evaluation_start = _find_evaluation_start(y_true, test_row_count, params)
        if all(part.any() and not part.all() for part in (y_true[:evaluation_start], y_true[evaluation_start:])):
            column_aucs += parallel_map(partial(_compute_column_auc, rows, y_true, evaluation_start, params), present)
    return sorted(column_aucs, key=lambda column_auc: -column_auc.auc)


def get_waiver_reason(columns: Sequence[Column], waivers: Mapping[str, str]) -> str | None:
    """Return the reasons that `waivers`, the table [guards.accept], gives for `columns`, or None if one lacks any."""
    by_field = {to_field_name(name): reason for name, reason in waivers.items()}
    fields = [to_field_name(column.name) if is_history_feature(column) else column.field for column in columns]
    if any(field not in by_field for field in fields):
        return None
    return "; ".join(dict.fromkeys(by_field[field] for field in fields))


def is_history_feature(column: Column) -> bool:
    """Return whether `column` is computed by [history], as opposed to read from the source."""
    return column.field.startswith(HISTORY_PREFIX)


def get_advice(column: Column) -> str:
    """Return what the user can do about a leak in `column`."""
    return _HISTORY_ADVICE if is_history_feature(column) else LEAKAGE_ADVICE


def _find_evaluation_start(y_true: Mask, test_row_count: int, params: GuardParams) -> int:
    """Return the index of the first evaluated row: the test window's, or earlier if it has too few positives."""
    positives = np.flatnonzero(y_true)
    min_positive_count = max(
        1, min(params.min_positives, int(params.leakage.auc.max_evaluated_fraction * len(positives)))
    )
    return min(len(y_true) - test_row_count, int(positives[-min_positive_count]))


def _compute_column_auc(
    rows: pl.DataFrame, y_true: Mask, evaluation_start: int, params: GuardParams, column: Column
) -> ColumnAuc:
    """Estimate each bin's positive rate on the rows before `evaluation_start`, and rank the other rows by it."""
    series = rows[column.field]
    bins = _bin_column(series, y_true, evaluation_start, params.leakage.auc)
    bin_count = bins.max() + 1
    positives = np.bincount(bins[:evaluation_start][y_true[:evaluation_start]], minlength=bin_count)
    risk = (positives + y_true[:evaluation_start].mean()) / (
        np.bincount(bins[:evaluation_start], minlength=bin_count) + 1
    )
    y_evaluated = y_true[evaluation_start:]
    aucs = [RankCounts.from_scores(y_evaluated, risk[bins[evaluation_start:]]).compute_roc_auc()[0]]
    if column.kind == "number" and not series.has_nulls():
        # A threshold needs no estimated rates, so it is detected even with few training positives.
        threshold_auc = RankCounts.from_scores(y_evaluated, series.to_numpy()[evaluation_start:]).compute_roc_auc()[0]
        training_auc = RankCounts.from_scores(
            y_true[:evaluation_start], bins[:evaluation_start].astype(np.float64)
        ).compute_roc_auc()[0]
        if training_auc >= params.null_auc:
            aucs.append(threshold_auc)
        elif training_auc <= 1 - params.null_auc:
            aucs.append(1 - threshold_auc)
    return ColumnAuc(column, float(max(aucs)), int(y_evaluated.sum()), int((~y_evaluated).sum()))


def _bin_column(series: pl.Series, y_true: Mask, evaluation_start: int, parameters: AucParams) -> Bins:
    """Bin `series` by category, or by quantiles of each class among the rows before `evaluation_start`."""
    if series.dtype == pl.String:
        return bin_categories(series)
    values = series.to_numpy()
    training_values, positive = values[:evaluation_start], y_true[:evaluation_start]
    # Few edges for few positives, or each would get a bin that no later positive falls into.
    edge_count = int(positive.sum()) // parameters.positives_per_edge
    edge_count = min(max(edge_count, parameters.min_positive_edges), parameters.max_positive_edges)
    edges = (
        compute_quantiles(training_values[positive], edge_count),
        compute_quantiles(training_values[~positive], parameters.negative_edges),
    )
    return bin_numbers(values, np.concatenate(edges))


def _create_auc_failure(column_auc: ColumnAuc, reason: str | None) -> Check:
    name, description = column_auc.column.name, column_auc.description
    if reason:
        return _create_auc_check(
            column_auc, "accepted", f"{name!r} alone reaches {description}, and is waived: {reason}"
        )
    return _create_auc_check(
        column_auc,
        "failed",
        f"{name!r} leaks the label: alone it reaches {description}. {get_advice(column_auc.column)}",
    )


def _create_auc_check(
    column_auc: ColumnAuc, status: Literal["passed", "noted", "accepted", "failed"], message: str
) -> Check:
    return Check(
        check="giveaway", status=status, message=message, columns=[column_auc.column.name], metrics=column_auc.metrics
    )
