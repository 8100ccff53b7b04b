"""The layout of a run's training, validation and test windows. Calendar arithmetic only."""

from dataclasses import dataclass
from datetime import date

from foldproof.config.sections import SplitSettings
from foldproof.schemas.base import REFIT_SPLIT, TEST_SPLIT, SplitWindows, Window
from foldproof.schemas.manifest import DatasetRecord


@dataclass(frozen=True)
class WindowLayout:
    """The windows of a run's folds, test split and optional refit."""

    folds: tuple[SplitWindows, ...]
    test_split: SplitWindows
    includes_delay_days: bool = False  # whether the days between training and holdout windows are used too
    refit: SplitWindows | None = None
    lookback_start: date = date.max  # the first day that history features read

    @property
    def learning_window(self) -> Window:
        """The window of all days that may influence the evaluated model."""
        first = min(split.train.first for split in (*self.folds, self.test_split))
        return Window(first=first, last=self.test_split.train.last)

    @property
    def span(self) -> Window:
        """The window that a run archives: from the earliest day that it needs to the as-of date."""
        return Window(first=min(self.lookback_start, self.learning_window.first), last=self.test_split.label_cutoff)

    def uses_day(self, day: date) -> bool:
        """Return whether any split reads the rows of `day`."""
        if self.refit and day in self.refit.train:
            return True
        if self.includes_delay_days:
            return self.learning_window.first <= day <= self.test_split.holdout.last
        return any(day in split.train or day in split.holdout for split in (*self.folds, self.test_split))


def compute_layout(
    as_of: date,
    first_day: date,
    delay: int,
    split: SplitSettings,
    includes_delay_days: bool = False,
    lookback_days: int = 0,
) -> WindowLayout:
    """Compute the windows of a run on `as_of`, for a source that begins on `first_day`.

    `delay` is the label delay in days, which separates each training window from its holdout.
    """

    def to_date(number: int) -> date:
        return date.fromordinal(max(number, 2))

    def create_split(name: str, last: int, length: int) -> SplitWindows:
        train_last = last - length - delay
        train_first = first_day.toordinal()
        if split.train:
            train_first = max(train_first, train_last - split.train + 1)
        return SplitWindows(
            name=name,
            train=Window(first=to_date(train_first), last=to_date(train_last)),
            holdout=Window(first=to_date(last - length + 1), last=to_date(last)),
            label_cutoff=to_date(last + delay),
        )

    test_split = create_split(TEST_SPLIT, as_of.toordinal() - delay, split.test)
    # A fixed grid, so that consecutive runs share their folds. Weeks run Monday to Sunday.
    last_fold_end = test_split.train.last.toordinal() // split.validation * split.validation
    ends = [last_fold_end - offset * split.validation for offset in reversed(range(split.folds))]
    folds = tuple(create_split(f"fold {number}", end, split.validation) for number, end in enumerate(ends, 1))
    # The refit's holdout is empty and follows `as_of`, so it trains on the labels as of that date.
    refit = create_split(REFIT_SPLIT, as_of.toordinal(), 0).copy_with(label_cutoff=as_of)
    earliest = max(first_day, to_date(folds[0].train.first.toordinal() - lookback_days))
    return WindowLayout(folds, test_split, includes_delay_days, refit if split.refit else None, earliest)


def get_manifest_layout(manifest: DatasetRecord) -> WindowLayout:
    """Recompute the windows of the run that `manifest` records."""
    delay, history = manifest.label_delay, manifest.history_settings
    lookback_days = history.get_lookback_days(delay) if history else 0
    return compute_layout(
        manifest.as_of,
        manifest.first_day,
        delay,
        manifest.split_settings,
        manifest.evaluation_settings.skip_known,
        lookback_days,
    )
