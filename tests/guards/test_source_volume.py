"""The guard `label_volume` on one of several label sources."""

from datetime import date, timedelta

import numpy as np
import pytest

from foldproof.config.sections import LabelSource
from foldproof.guards.label_volume import DailyCounts, LabelHistory
from foldproof.guards.source_volume import SourceHistory, check_source_volume
from foldproof.schemas.base import Window
from foldproof.schemas.releases import CURRENT_PROTOCOL

FIRST_DAY, DAY_COUNT, ROW_COUNT = date(2024, 1, 1), 60, 10_000
CHARGEBACKS, REVIEWS = LabelSource(time="reported"), LabelSource(time="reported", label="verdict")


def list_failures(settings, positives, negatives=(0,), diverted=(0,)):
    """Run the guard on Poisson counts. Each argument has the daily means of consecutive periods of equal length."""
    rng = np.random.default_rng(0)
    positives, negatives, diverted = (
        rng.poisson(np.repeat(means, DAY_COUNT // len(means))) for means in (positives, negatives, diverted)
    )
    days, row_counts = FIRST_DAY.toordinal() + np.arange(DAY_COUNT), np.full(DAY_COUNT, ROW_COUNT)
    if settings.absent_is_negative:
        negatives = row_counts - positives
    counts = DailyCounts(days, row_counts, np.column_stack([negatives, positives]))
    history = LabelHistory(counts, ["0", "1"], Window(first=FIRST_DAY, last=FIRST_DAY + timedelta(DAY_COUNT)), 1, [])
    diverted_counts = DailyCounts(days, row_counts, np.column_stack([row_counts - diverted, diverted]))
    source = SourceHistory(settings, history, diverted_counts)
    return [check.message for check in check_source_volume(source, CURRENT_PROTOCOL.guards.label_volume)]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        pytest.param(CHARGEBACKS, {"positives": [90, 25], "diverted": [0, 70]}, id="blocking begins"),
        pytest.param(REVIEWS, {"positives": [0, 50], "negatives": [0, 20]}, id="reviews begin"),
        pytest.param(REVIEWS, {"positives": [50, 10], "negatives": [20, 4]}, id="fewer reviews"),
        pytest.param(REVIEWS, {"positives": [50, 55], "negatives": [20, 300]}, id="wider selection"),
        pytest.param(REVIEWS, {"positives": [55, 55, 50], "negatives": [400, 400, 10]}, id="narrower selection"),
    ],
)
def test_operational_change_passes(settings, counts):
    assert list_failures(settings, **counts) == []


@pytest.mark.parametrize(
    ("settings", "counts", "first_day"),
    [
        (CHARGEBACKS, {"positives": [30, 5], "diverted": [60]}, "2024-01-31"),
        (CHARGEBACKS, {"positives": [200, 30, 3], "diverted": [0, 170, 170]}, "2024-02-10"),
        (REVIEWS, {"positives": [50, 2], "negatives": [20, 68]}, "2024-01-31"),
        (REVIEWS, {"positives": [10, 10, 100], "negatives": [90, 90, 0]}, "2024-02-10"),
    ],
    ids=["chargebacks lost", "chargebacks lost after blocking began", "reviews all negative", "reviews all positive"],
)
def test_fault_of_source_fails(settings, counts, first_day):
    [message] = list_failures(settings, **counts)
    assert message.startswith(f"From {first_day}")
