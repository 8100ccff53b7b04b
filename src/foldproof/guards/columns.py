"""Checks of columns and rows that may not generalize: clocks, identifiers, drift, overlap and precision loss.

A clock is a column that is monotonic in time. Overlap is what test rows have in common with training rows. Valid data
shows all of these too, so they are measured and never refuse a run.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date

import numpy as np
import polars as pl

from foldproof.data.arrays import Floats, Mask
from foldproof.data.encoding import Encoder
from foldproof.data.normalization import nullify_missing_keys
from foldproof.data.partitions import Fold
from foldproof.data.weights import select_weights
from foldproof.exceptions import format_count, format_list
from foldproof.guards.statistics import bin_categories, bin_numbers, compute_quantiles
from foldproof.modeling.metrics import compute_average_precision
from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import ClockParams
from foldproof.schemas.partitions import Column
from foldproof.sources.statistics import FileStatistics
from foldproof.system.processes import parallel_map

_ID_NAME_PATTERN = r"(^|[\W_])(id|uuid|key)$|[a-z]I[dD]$"
_MIN_IDENTIFIER_VALUES = 50
_DRIFT_THRESHOLD = 0.25
_DEFAULT_CLOCK = ClockParams()
_WARNING_FRACTION = 0.01
_MAX_EXACT_INTEGER = 2**53


def is_named_like_id(name: str) -> bool:
    """Return whether the column name `name` ends in "id", "uuid" or "key"."""
    return bool(re.search(_ID_NAME_PATTERN, name) or re.search(_ID_NAME_PATTERN, name.lower()))


def is_identifier(name: str, series: pl.Series) -> bool:
    """Return whether the column `name` has many distinct values, and is named like an id or is nearly unique."""
    values = series.drop_nulls()
    distinct = values.n_unique()
    if distinct <= _MIN_IDENTIFIER_VALUES or is_named_like_id(name):
        return distinct > _MIN_IDENTIFIER_VALUES
    if values.dtype == pl.String:
        return distinct > len(values) / 2
    # Integers that never repeat, although their range is small enough for random ones to collide.
    numbers = values.to_numpy()
    return distinct == len(values) and bool((numbers % 1 == 0).all() and np.ptp(numbers) < distinct**2 / 20)


def is_clock(series: pl.Series, times: pl.Series, parameters: ClockParams = _DEFAULT_CLOCK) -> bool:
    """Return whether the numeric `series` is nearly monotonic in `times`, by Spearman correlation."""
    rows = pl.DataFrame({"value": series, "time": times.to_physical()}).drop_nulls()
    rows = rows.gather_every(1 + rows.height // parameters.sample_rows)
    distinct_count = min(rows["value"].n_unique(), rows["time"].n_unique())
    if series.dtype == pl.String or distinct_count < parameters.min_distinct_values:
        return False
    return bool(abs(rows.select(pl.corr("value", "time", method="spearman")).item()) > parameters.min_correlation)


def check_clocks_and_identifiers(train: pl.DataFrame, columns: Sequence[Column]) -> list[Check]:
    """Warn about the `columns` that are monotonic in time or look like identifiers in `train`."""
    present = [column for column in columns if column.field in train.columns]
    clocks = [column.name for column in present if is_clock(train[column.field], train["time"])]
    others = [column for column in present if column.name not in clocks]
    ids = [column.name for column in others if is_identifier(column.name, train[column.field])]

    def create_check(name: str, names: list[str], description: str, reason: str) -> Check:
        if not names:
            return Check(check=name, status="passed", message=f"No feature {description}.")
        message = f"{format_list(map(repr, names))} {description}: {reason}. Consider `exclude` in [data]."
        return Check(check=name, status="noted", message=message, columns=names)

    return [
        create_check("clock", clocks, "is monotonic in time", "later days hold values that the model has never seen"),
        create_check("identifier", ids, "looks like an identifier", "the model can memorize it instead of learning"),
    ]


def check_drift(train: pl.DataFrame, test: pl.DataFrame, columns: Sequence[Column]) -> Check:
    """Warn about the `columns` whose total variation distance from `train` to `test` exceeds the threshold."""
    if test.is_empty():
        return Check(check="drift", status="noted", message="The test window has no rows.")
    rows = pl.concat([train, test], how="diagonal")
    present = [column for column in columns if column.field in rows.columns]
    distances = parallel_map(lambda column: _compute_total_variation(rows[column.field], train.height), present)
    ranked = sorted(zip(distances, (column.name for column in present), strict=True), reverse=True)
    drifted = [(distance, name) for distance, name in ranked if distance > _DRIFT_THRESHOLD]
    listing = format_list(f"{name!r} {distance:.2f}" for distance, name in drifted or ranked[:1])
    summary = f"{format_count(len(drifted), 'feature')} drifted" if drifted else "No feature drifted much"
    return Check(
        check="drift",
        status="noted" if drifted else "passed",
        message=f"{summary} from training to test. Total variation distance: {listing}.",
        columns=[name for _, name in drifted],
        metrics={"largest": ranked[0][0]},
    )


def _compute_total_variation(series: pl.Series, training_row_count: int) -> float:
    """Compute the total variation distance between the training rows and the rest, less its sampling noise."""
    if series.dtype == pl.String:
        bins = bin_categories(series)
    else:
        bins = bin_numbers(series.to_numpy(), compute_quantiles(series.to_numpy()[:training_row_count], 11))
    bin_count = bins.max() + 1
    before, after = (
        np.bincount(part, minlength=bin_count) / len(part) for part in np.split(bins, [training_row_count])
    )
    pooled = np.bincount(bins) / len(bins)
    noise = np.sqrt(2 / np.pi * pooled * (1 - pooled) * (1 / training_row_count + 1 / (len(bins) - training_row_count)))
    return max(0.0, float((np.abs(before - after) - noise).sum()) / 2)


def check_column_presence(
    file_statistics: Iterable[FileStatistics], days: Sequence[date], columns: Sequence[Column]
) -> Check:
    """Warn about the `columns` that the files of only some of `days` have.

    A column counts as missing on the days that lack it. One that is empty in training is not used.
    """
    used_days = set(days)
    days_by_headers: dict[frozenset[str], set[date]] = {}
    for statistics in file_statistics:
        days_by_headers.setdefault(frozenset(statistics.headers), set()).update(used_days.intersection(statistics.days))
    all_days = set().union(*days_by_headers.values())
    changes = {}
    for column in columns:
        present_days = set().union(
            *(header_days for headers, header_days in days_by_headers.items() if column.field in headers)
        )
        if present_days and present_days != all_days:
            changes[column.name] = (
                f"{column.name!r} on {len(present_days):,} of {len(all_days):,} days, "
                f"from {min(present_days)} to {max(present_days)}"
            )
    if not changes:
        return Check(check="columns", status="passed", message="Every feature is in the files of every day.")
    message = f"Some columns come or go, and count as missing where they are absent: {format_list(changes.values())}."
    return Check(check="columns", status="noted", message=message, columns=list(changes))


def select_feature_columns(block: pl.DataFrame, columns: Sequence[Column]) -> pl.DataFrame:
    """Select `columns` from `block` and fill absent ones with nulls, so that rows of all blocks are comparable."""
    types = {"number": pl.Float64, "category": pl.String}
    absent = [column for column in columns if column.field not in block.columns]
    filled = block.with_columns(pl.lit(None, types[column.kind]).alias(column.field) for column in absent)
    return filled.select(column.field for column in columns)


def check_repeated_rows(fold: Fold, encoder: Encoder, scores: Floats) -> Check:
    """Count the test rows whose features equal a training row's, and compute average precision on the others."""

    def hash_features(block: pl.DataFrame) -> pl.Series:
        return select_feature_columns(block, encoder.features).hash_rows()

    return _create_overlap_check(
        "repeated_rows",
        "have exactly the features of a training row",
        _find_seen_rows(fold, hash_features),
        fold,
        scores,
    )


def check_shared_entities(fold: Fold, column: str | None, scores: Floats, missing_key_words: Sequence[str]) -> Check:
    """Count the test rows whose entity occurs in training, and compute average precision on the others."""
    if column is None:
        message = "There is no `entity` column, so nothing shows whether test rows are about those trained on."
        return Check(check="shared_entities", status="noted", message=message)

    def get_entities(block: pl.DataFrame) -> pl.Series:
        keys = block.get_column("entity", default=pl.repeat(None, block.height, dtype=pl.String, eager=True))
        return nullify_missing_keys(keys, missing_key_words)

    description = f"are about a {column!r} that is in training too"
    return _create_overlap_check(
        "shared_entities", description, _find_seen_rows(fold, get_entities), fold, scores, [column]
    )


def _find_seen_rows(fold: Fold, key: Callable[[pl.DataFrame], pl.Series]) -> Mask:
    """Return a mask of the holdout rows whose `key` a training row has too."""
    if not (parts := [key(block) for block in fold.holdout.iter_blocks()]):
        return np.empty(0, np.bool_)
    holdout_keys = pl.concat(parts)
    distinct_keys = holdout_keys.unique().implode()
    shared = pl.concat(keys.filter(keys.is_in(distinct_keys)).unique() for keys in map(key, fold.train.iter_blocks()))
    return holdout_keys.is_in(shared.implode()).fill_null(False).to_numpy()


def _create_overlap_check(
    name: str, description: str, seen: Mask, fold: Fold, scores: Floats, columns: Sequence[str] = ()
) -> Check:
    y, count = fold.holdout.y[~seen], int(seen.sum())
    unseen_score = compute_average_precision(y, scores[~seen], select_weights(fold.holdout.weights, ~seen))
    positive = fold.holdout.y > 0
    seen_positives, positives = int((seen & positive).sum()), int(positive.sum())
    message = (
        f"{count:,} of {len(seen):,} test rows, and {seen_positives:,} of the {positives:,} positives among them, "
        f"{description}."
    )
    if count and unseen_score is not None:
        message += (
            f" On the other {len(y):,}, with {format_count(int((y > 0).sum()), 'positive')}, average precision is "
            f"{unseen_score:.3f}."
        )
    elif count and len(y):
        message += " The others hold no positive to score."
    return Check(
        check=name,
        status="noted"
        if count > _WARNING_FRACTION * len(seen) or seen_positives > _WARNING_FRACTION * positives
        else "passed",
        message=message,
        columns=list(columns),
        metrics={"rows": count, "of": len(seen), "average_precision_on_the_rest": unseen_score},
    )


def check_precision_loss(encoder: Encoder) -> list[Check]:
    """Warn about integer features that exceed 2**53, beyond which float64 rounds them."""
    names = [
        feature.name
        for feature in encoder.features
        if feature.is_integer and feature.reference and feature.reference.max_abs >= _MAX_EXACT_INTEGER
    ]
    if not names:
        return []
    message = (
        f"{format_list(map(repr, names))} has integers beyond 2**53, of which only the first 15 digits are sure to "
        "be kept. If the later digits matter, subtract a constant in the source, or use `categorical` in [data]."
    )
    return [Check(check="rounding", status="noted", message=message, columns=names)]
