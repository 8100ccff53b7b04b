"""Row availability (`available_time`), and detection of rows that arrived too late to be scored at their time."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl

from foldproof.data.labels import MAX_DAY_NUMBER, DailyLabels
from foldproof.schemas.protocol import TimeRules
from foldproof.sources.times import AVAILABLE_TIME

AVAILABLE_DAY = pl.max_horizontal("time", AVAILABLE_TIME).dt.date()
_LAG = (pl.max_horizontal("time", AVAILABLE_TIME) - pl.col("time")).dt.total_seconds()


def compute_max_lag(index: pl.DataFrame, rules: TimeRules | None) -> int | None:
    """Return the lag in seconds above which a row of a day's `index` is backdated, or None if no row is.

    The limit follows the day's own lags, so a source that loads all its rows late has no backdated ones.
    """
    if rules is None or AVAILABLE_TIME not in index.columns or index.is_empty():
        return None
    lags = index.select(_LAG).to_series().to_numpy()
    usual_lag = np.quantile(lags, rules.lag_quantile, method="lower")
    max_lag = max(int(rules.lag_factor * usual_lag), int(timedelta(hours=rules.min_lag_hours).total_seconds()))
    return max_lag if lags.max() > max_lag else None


def find_backdated_rows(index: pl.DataFrame, max_lag: int | None) -> pl.Series:
    """Return the mask of the rows of `index` whose lag exceeds `max_lag` seconds."""
    if max_lag is None or AVAILABLE_TIME not in index.columns:
        return pl.repeat(False, index.height, eager=True)
    return index.select(max_lag < _LAG).to_series()


def add_availability(labels: DailyLabels, index: pl.DataFrame, max_lag: int | None) -> DailyLabels:
    """Return `labels` with the first cut-off at which each row of `index` may be trained on or evaluated."""
    if AVAILABLE_TIME not in index.columns:
        return labels
    days = (
        index.select(AVAILABLE_DAY.to_physical()).to_series().set(find_backdated_rows(index, max_lag), MAX_DAY_NUMBER)
    )
    return replace(labels, first_cutoffs=days.to_numpy())
