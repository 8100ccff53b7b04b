"""Timestamp outliers: rows that are dated far before or after the other rows of a source."""

from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulator import get_day, simulate_table

from foldproof.sources.outliers import separate_outlier_days

ROWS = simulate_table()


def write_with_outlier(project, when, frame=ROWS):
    return project.write(
        pl.concat([frame, frame[:1].with_columns(id=pl.lit(1, pl.Int64), when=pl.lit(when, frame["when"].dtype))])
    )


@pytest.mark.parametrize("when", [datetime(2024, 1, 27, 10), datetime(2042, 1, 24, 10)])
def test_row_from_the_future_is_refused_by_file_and_line(project, when):
    assert f"all.csv, line {ROWS.height + 2}: the time lies" in write_with_outlier(project, when).get_refusal_message()
    assert project.write(ROWS).publish().promotion.promoted


@pytest.mark.parametrize("count", [15, 30, 2_000])
def test_any_number_of_rows_from_2042_is_refused_with_safe_advice(project, cli, count):
    misdated = ROWS[:count].with_columns(pl.col("when").dt.offset_by("18y"), -pl.col("id"))
    message = project.write(pl.concat([ROWS, misdated])).get_refusal_message()
    assert "all.csv, line " in message and f"(and {count - 1:,} more)" in message and "max_age" not in message
    refused = cli(
        "init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.directory / "new.toml"
    )
    assert refused.code == 3 and message in refused.err


def test_full_day_after_today_is_refused_where_the_rest_ends_long_before(project):
    today = datetime.now(UTC).date()
    rows = ROWS.with_columns(pl.col("when") + (today - get_day(40)))
    ahead = rows[:150].with_columns(pl.col("when") + timedelta(45), -pl.col("id"))
    assert "(and 149 more): the time lies" in project.write(pl.concat([rows, ahead])).get_refusal_message()


def test_row_from_1970_gives_warning_with_file_and_line(project):
    outcome = write_with_outlier(project, datetime(1970, 1, 1)).run()
    [warning] = [finding.message for finding in outcome.findings if finding.check == "strays"]
    assert (
        outcome.status == "published"
        and f"all.csv, line {ROWS.height + 2}: the time lies 19,723 days before" in warning
    )


def test_large_day_after_gap_much_longer_than_history_is_outlier():
    assert separate_outlier_days(
        {get_day(index): 200 for index in range(60)} | {get_day(700): 5_000}
    ).late_outliers == [get_day(700)]


def test_row_just_past_midnight_neither_moves_as_of_nor_counts_as_a_day(project):
    outcome = write_with_outlier(project, datetime(2024, 1, 25, 0, 1)).run()
    assert outcome.version == "2024-01-24.1" and "strays" in [finding.check for finding in outcome.findings]
    assert "stale: its newest day is 2024-01-24" in project.get_refusal_message(get_day(24))


@pytest.mark.parametrize("train", ["90d", "all"])
def test_row_from_1970_does_not_disable_freshness_check(project, train):
    write_with_outlier(project.set(split={"train": train}), datetime(1970, 1, 1))
    assert "stale" in project.get_refusal_message(get_day(26))


@given(
    st.sampled_from([1, 3, 200, 10_000]),
    st.booleans(),
    st.lists(st.integers(40, 20_000), max_size=2, unique=True),
    st.sampled_from([0, 1, 500]),
)
def test_outliers_are_detected_in_dense_and_sparse_sources(rows, weekdays_only, ahead, in_1970):
    regular_days = {get_day(index): rows for index in range(80) if not weekdays_only or get_day(index).weekday() < 5}
    late = sorted(get_day(80) + timedelta(days) for days in ahead)
    source_days = separate_outlier_days(
        regular_days | dict.fromkeys(late, 1) | ({date(1970, 1, 1): in_1970} if in_1970 else {})
    )
    assert (source_days.days, source_days.late_outliers) == (sorted(regular_days), late)


def test_first_day_after_outage_is_not_outlier():
    assert not separate_outlier_days({get_day(index): 200 for index in [*range(60), 120]}).late_outliers
