"""Inputs for the quarantine's pure functions, and the effect of each of its protocol parameters."""

from datetime import timedelta
from types import SimpleNamespace

import numpy as np
from simulator import get_day

from foldproof.config.sections import SplitSettings
from foldproof.data.arrays import to_day_number
from foldproof.data.labels import NO_ENTRY, DailyLabels
from foldproof.data.windows import compute_layout
from foldproof.exceptions import Finding
from foldproof.guards.quarantine import ReferenceCounts, check_quarantine, find_withheld_days, mark_excess_days
from foldproof.schemas.base import compute_key
from foldproof.schemas.partitions import Classes
from foldproof.schemas.quarantine import Quarantine, QuarantinedItem, QuarantineParams
from foldproof.schemas.releases import CURRENT_PROTOCOL

OTHER_QUARANTINE = QuarantineParams(
    max_days=1,
    window_days=5,
    max_rows=50,
    max_row_fraction=0.2,
    min_positives=9,
    min_rate_ratio=50,
    alpha=1e-20,
    max_label_loss=0.6,
)


def create_item(kind, number, **fields):
    """Create an item of `kind` on the day `number`."""
    finding = Finding("file", (), f"The day {number} is broken.")
    return QuarantinedItem(kind=kind, key=compute_key(kind, number), day=get_day(number), findings=[finding], **fields)


def is_refused(items, params=CURRENT_PROTOCOL.quarantine, row_count=1_000):
    """Return whether `items` exceed a limit, among 100 days with a positive rate of 5%, and at most 30% a day."""
    quarantine = Quarantine(items=mark_excess_days(items, list(map(get_day, range(100))), params))
    checks = check_quarantine(quarantine, ReferenceCounts(row_count, row_count, 0.05, 0.3), params)
    return any(check.status == "failed" for check in checks)


class LagCache:
    """A partition cache in which each day has one positive for each of `lags`."""

    def __init__(self, lags):
        self.lags = np.array(lags, np.int32)

    def read_labels(self, day):
        """Return the labels of `day`."""
        count, times = len(self.lags), to_day_number(day.day) + self.lags
        return DailyLabels(day.day, count, ["1"], np.arange(count, dtype=np.uint32), np.zeros(count, np.int8), times, 7)


def list_withheld_lags(lags, params=CURRENT_PROTOCOL.quarantine):
    """Return how many days before an unreadable label file each withheld day lies, with a label delay of 7 days."""
    days = [SimpleNamespace(day=get_day(number)) for number in range(60)]
    layout = compute_layout(get_day(59), get_day(0), 7, SplitSettings())
    classes = Classes(names=["0", "1"], codes={NO_ENTRY: 0, "1": 1})
    withheld = find_withheld_days([get_day(55)], days, LagCache(lags), classes, layout, params)
    return sorted((get_day(55) - day) // timedelta(1) for day in withheld)


def _observe_refusal(*items, row_count=1_000):
    return lambda _, protocol: is_refused(items, protocol.quarantine, row_count)


_FOUR_DAYS = _observe_refusal(*(create_item("day", number) for number in (0, 5, 10, 15)))
_TWENTY_ROWS = _observe_refusal(create_item("rows", 0, row_count=20))
_POSITIVE_ROWS = _observe_refusal(create_item("rows", 0, row_count=4, positive_count=4))
QUARANTINE_EFFECTS = {
    "quarantine.max_days": (_FOUR_DAYS, CURRENT_PROTOCOL, {3: True, 4: False}),
    "quarantine.window_days": (_FOUR_DAYS, CURRENT_PROTOCOL, {16: True, 15: False}),
    "quarantine.max_rows": (_TWENTY_ROWS, CURRENT_PROTOCOL, {19: True, 20: False}),
    "quarantine.max_row_fraction": (_TWENTY_ROWS, CURRENT_PROTOCOL, {0.01: True, 0.02: False}),
    "quarantine.min_positives": (_POSITIVE_ROWS, CURRENT_PROTOCOL, {4: True, 5: False}),
    "quarantine.min_rate_ratio": (_POSITIVE_ROWS, CURRENT_PROTOCOL, {3: True, 50: False}),
    "quarantine.alpha": (_POSITIVE_ROWS, CURRENT_PROTOCOL, {1e-3: True, 1e-20: False}),
    "quarantine.max_label_loss": (
        lambda _, protocol: list_withheld_lags([1, 2], protocol.quarantine),
        CURRENT_PROTOCOL,
        {0.25: [1, 2], 0.6: []},
    ),
}
