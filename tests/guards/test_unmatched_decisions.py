"""Blocking decisions that match no row: wrong ids refuse a run, and rows outside the run's days do not."""

from datetime import date, timedelta

import polars as pl
import pytest

from foldproof.guards.unmatched_decisions import check_unmatched_blocks

START = date(2024, 1, 1)
NUMBER, ID, BLOCKED = pl.col("number"), pl.col("id"), pl.col("blocked")
# 40 days of 100 rows, of which the run has days 10 to 37.
TABLE = pl.select(number=pl.int_range(4000)).with_columns(
    id="p" + NUMBER.cast(pl.String).str.zfill(6), day=START + pl.duration(days=NUMBER // 100), blocked=NUMBER % 20 == 7
)
ROWS = TABLE.filter(NUMBER.is_between(1000, 3799))
EVERY_THIRD_BLOCK = NUMBER % 60 == 7


def list_checks(decisions, rows=ROWS, source=ROWS, has_removed_rows=False):
    def find_source_ids(ids):
        return ids.filter(ids.is_in(source["id"].implode()))

    return check_unmatched_blocks(
        decisions.select("id", "blocked"),
        rows.select("id", "day"),
        START + timedelta(35),
        find_source_ids,
        has_removed_rows,
    )


def list_statuses(*arguments, **options):
    return [check.status for check in list_checks(*arguments, **options)]


def replace_ids(condition, ids):
    return TABLE.with_columns(id=pl.when(condition).then(ids).otherwise(ID))


def shuffle_rows(frame):
    return frame.sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.parametrize("ids", [ID.str.to_uppercase(), pl.format("p{}", NUMBER), ID + " "])
def test_ids_that_match_after_normalization_are_refused(ids):
    [check] = list_checks(shuffle_rows(replace_ids(EVERY_THIRD_BLOCK, ids).filter(BLOCKED)))
    assert check.status == "failed"
    assert check.message.startswith("47 of the 200 blocking decisions in [decisions] match no row")


@pytest.mark.parametrize("condition", [BLOCKED, EVERY_THIRD_BLOCK])
def test_unrelated_ids_are_refused_among_matched_decisions_and_otherwise_noted(condition):
    decisions = replace_ids(condition, "x" + ID)
    assert list_statuses(decisions) == list_statuses(decisions.reverse()) == ["failed"]
    assert list_statuses(shuffle_rows(decisions)) == list_statuses(decisions.filter(BLOCKED)) == ["noted"]


def test_few_wrong_ids_are_noted_with_their_count():
    [check] = list_checks(replace_ids(NUMBER.is_in([2007, 2027]), ID.str.to_uppercase()))
    assert (check.status, "2 blocking decisions" in check.message) == ("noted", True)


@pytest.mark.parametrize(
    "decisions",
    [TABLE, TABLE.reverse(), shuffle_rows(TABLE), TABLE.filter(BLOCKED), TABLE.filter(BLOCKED | (NUMBER >= 1000))],
)
def test_decisions_about_earlier_and_later_days_pass(decisions):
    assert list_checks(decisions) == []


def test_quarantined_erased_and_missing_rows_do_not_refuse():
    rows = ROWS.filter(~EVERY_THIRD_BLOCK)
    assert list_statuses(TABLE, rows, source=rows) == ["failed"]
    assert list_statuses(TABLE, rows, source=ROWS) == []
    assert list_statuses(TABLE, rows, source=rows, has_removed_rows=True) == ["noted"]
    rows = ROWS.filter(NUMBER // 100 != 20)
    assert list_statuses(TABLE, rows, source=rows) == ["noted"]


def test_case_sensitive_ids_do_not_refuse():
    prefix = pl.when(NUMBER % 2 == 0).then(pl.lit("a")).otherwise(pl.lit("A"))
    table = TABLE.with_columns(id=prefix + (NUMBER // 2).cast(pl.String))
    rows = table.filter(NUMBER % 3 > 0)
    assert list_statuses(table, rows, source=rows) == ["noted"]
