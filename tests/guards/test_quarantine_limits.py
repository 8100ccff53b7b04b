"""The limits of the quarantine, the labels that it withholds, and the days of an unreadable file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from quarantine_data import create_item, is_refused, list_withheld_lags
from simulator import get_day

from foldproof.guards.quarantine import mark_excess_days
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.statistics import FileStatistics
from foldproof.sources.unreadable import FaultTolerance, infer_file_days

PARAMS = CURRENT_PROTOCOL.quarantine


@given(st.sets(st.integers(0, 99), max_size=12), st.sampled_from([1, 7, 30]))
def test_day_limit_equals_count_over_trailing_window(indices, period):
    items = [create_item("day", index * period) for index in sorted(indices)]
    archived = [get_day(index * period) for index in range(100) if index not in indices]
    expected = [sum(index - 28 < other <= index for other in indices) > 3 for index in sorted(indices)]
    assert [item.exceeds_day_limit for item in mark_excess_days(items, archived, PARAMS)] == expected


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([create_item(kind, number) for kind in ("day", "label_day") for number in range(3)], False),
        ([create_item("label_day", number) for number in range(4)], True),
        ([create_item("rows", 0, row_count=5), create_item("undated_rows", 1, row_count=5)], False),
        ([create_item("rows", 0, row_count=5), create_item("undated_rows", 1, row_count=6)], True),
        ([create_item("label_entries", 0, row_count=11)], True),
        ([create_item("undated_rows", 0, row_count=1, positive_count=1)], False),
        ([create_item("rows", number, row_count=1, positive_count=1) for number in range(3)], True),
        ([create_item("day", 0, row_count=1_000, positive_count=100)], False),
        ([create_item("day", 0, row_count=1_000, positive_count=290)], False),
        ([create_item("day", 0, row_count=1_000, positive_count=310)], True),
        ([create_item("day", 0, row_count=40, positive_count=20), create_item("day", 1, row_count=9_000)], True),
        ([create_item("rows", 0, row_count=90, positive_count=90, waiver="Test rows")], False),
    ],
)
def test_limits(items, expected):
    assert is_refused(items) == expected


@pytest.mark.parametrize(
    ("lags", "expected"),
    [([7], [7]), ([0, 1], [0, 1]), (range(8), []), ([1, 1, 1, 2, 3, 4], [1]), ([], list(range(-1, 8)))],
)
def test_days_that_lose_over_a_quarter_of_their_positives_are_withheld(lags, expected):
    assert list_withheld_lags(list(lags)) == expected


@pytest.mark.parametrize(
    ("name", "readable", "last_ingested", "expected"),
    [
        ("2024-01-05.csv", {"2024-01-04.csv": {3: 100}}, None, [4]),
        ("export_20240106T0200.csv", {"export_20240105T0200.csv": {2: 1, 3: 100}}, None, [4]),
        ("year=2024/month=01/day=05/a.csv", {"year=2024/month=01/day=04/b.csv": {3: 100}}, None, [4]),
        ("week-2024-01-08.csv", {"week-2024-01-01.csv": {0: 9, 4: 9}}, None, [7, 8, 9, 10, 11]),
        ("b.csv", {"a.csv": {3: 100}}, 3, [4]),
        ("b.csv", {"a.csv": {3: 100}, "c.csv": {5: 100}}, 3, [4]),
        ("b.csv", {"a.csv": {4: 100}}, 3, [4]),
        ("b.csv", {"a.csv": {3: 100}}, None, []),
    ],
)
def test_days_of_unreadable_file(name, readable, last_ingested, expected):
    statistics = {
        sibling: FileStatistics(
            headers={},
            date_orders=None,
            date_order=None,
            days=list(map(get_day, counts)),
            row_counts=list(counts.values()),
            value_counts={},
        )
        for sibling, counts in readable.items()
    }
    tolerance = FaultTolerance(PARAMS, lambda _: (), lambda: last_ingested and get_day(last_ingested))
    assert infer_file_days(name, statistics, tolerance) == list(map(get_day, expected))
