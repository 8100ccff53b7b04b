"""The walk-forward windows of a training run, as a scikit-learn cross-validator."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import NDArray
from sklearn.model_selection import BaseCrossValidator

from foldproof.config.sections import SplitSettings
from foldproof.config.types import parse_days
from foldproof.data.arrays import Indices
from foldproof.data.windows import compute_layout
from foldproof.schemas.base import Window
from foldproof.sources.time_zones import find_offsets


class WalkForward(BaseCrossValidator):  # type: ignore[misc]
    """A cross-validator over whole days, with the label delay between each training and validation window.

    The last fold ends on the newest day.

    Parameters
    ----------
    time : array of times, or the name of that column in ``X``, default=None
        Without it, the times are ``groups``, or else the index of ``X``. Rows may be in any order.
    label_delay : str
        How long a label takes to become final, like "7d". Required: with too short a delay, a fold trains on labels
        that were not yet known. Pass "0d" if labels are final on the day of their row.
    train, validation : str, default="90d" and "7d"
        The lengths of the windows. ``train`` may be "all".
    folds : int, default=3
    """

    __metadata_request__split: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(
        self, time: Any = None, *, label_delay: str, train: str = "90d", validation: str = "7d", folds: int = 3
    ) -> None:
        self.time, self.label_delay = time, label_delay
        self.train, self.validation, self.folds = train, validation, folds

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.folds

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Indices, Indices]]:
        """Yield the training and validation row indices of each fold, oldest first."""
        days, delay = self._read_days(X, groups), parse_days(self.label_delay)
        split = SplitSettings.model_validate({"train": self.train, "test": self.validation, "folds": self.folds})
        first, last = days.min().item(), days.max().item()
        for offset in reversed(range(split.folds)):
            windows = compute_layout(last + timedelta(delay - offset * split.test), first, delay, split).test_split
            train, validation = _select_window(days, windows.train), _select_window(days, windows.holdout)
            if not len(train) or not len(validation):
                raise ValueError(
                    f"The fold that is scored on {windows.holdout} has {len(train):,} rows to train on and "
                    f"{len(validation):,} to score. Use fewer folds, or other lengths."
                )
            yield train, validation

    def _read_days(self, X: Any, groups: Any) -> NDArray[np.datetime64]:
        """Return the date of each row of `X`, in the time zone of its timestamp."""
        times = X[self.time] if isinstance(self.time, str) else self.time
        times = next(option for option in (times, groups, getattr(X, "index", [])) if option is not None)
        times = pd.Index(times.to_pandas() if isinstance(times, pl.Series) else times)
        if pd.api.types.is_numeric_dtype(times) or len(times) != X.shape[0] or times.hasnans:
            raise ValueError("WalkForward needs a time for each row: as `time`, as `groups`, or as the index of X.")
        parsed = pd.to_datetime(times, format="ISO8601")
        if timezone := getattr(parsed.tz, "key", None):
            instants = parsed.tz_convert(None)
            offsets = find_offsets(pl.Series(instants.as_unit("us").to_numpy()), timezone, is_utc=True)
            parsed = instants + pd.to_timedelta(offsets.to_numpy(), "s")
        return np.asarray(parsed.tz_localize(None), "datetime64[D]")


def _select_window(days: NDArray[np.datetime64], window: Window) -> Indices:
    return np.flatnonzero((days >= np.datetime64(window.first)) & (days <= np.datetime64(window.last)))
