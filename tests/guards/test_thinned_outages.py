"""Gaps in a label source whose entries blocking has thinned."""

import pytest
from simulator import get_day

from foldproof.guards.label_source import LabelOutage, is_explained_by_blocking
from foldproof.schemas.base import Window


@pytest.mark.parametrize(
    ("blocked_count", "remaining_count", "gap_days", "expected"),
    [
        pytest.param(8, 1, (30, 34), True, id="short gap at a low rate"),
        pytest.param(9, 0, (20, 39), True, id="every positive is blocked"),
        pytest.param(8, 1, (24, 39), False, id="long gap at a low rate"),
        pytest.param(1, 8, (20, 24), False, id="blocking begins with the gap, but blocks little"),
        pytest.param(50, 8, (30, 34), False, id="blocking leaves a high rate"),
        pytest.param(9, 0, (15, 24), False, id="gap begins before blocking"),
        pytest.param(0, 1, (30, 34), False, id="no blocking"),
    ],
)
def test_gap_is_explained_only_at_remaining_rate(blocked_count, remaining_count, gap_days, expected):
    gap = Window(first=get_day(gap_days[0]), last=get_day(gap_days[1]))
    blocked_counts = {get_day(index): blocked_count * (index >= 20) for index in range(40)}
    entry_counts = {day: 9 if day < get_day(20) else remaining_count for day in blocked_counts if day not in gap}
    assert is_explained_by_blocking(LabelOutage(gap, 2), entry_counts, blocked_counts) is expected
