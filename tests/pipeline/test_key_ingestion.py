"""Runs that ingest a day with broken keys, or with a constant category."""

import re
import shlex

import polars as pl
import pytest
from simulator import DAY, get_day, set_where, simulate_table

pytestmark = pytest.mark.slow

# Over 1,000 devices a day are too many for the check on categories.
ROWS = simulate_table(days=28, rows=1_500, rate=0.02).with_columns(device=pl.format("device-{}", pl.col("id") % 4_000))
IS_BROKEN = get_day(24) == DAY


@pytest.fixture
def project(project):
    history = {"by": ["who", "device"], "over": ["1d"]}
    return project.set(imbalance={"strategies": ["none"], "ratio": None}, history=history).set(
        model={"n_estimators": 5}
    )


@pytest.mark.parametrize("column", ["who", "device"])
@pytest.mark.parametrize("fault", ["empty", "upper case"])
def test_day_with_broken_keys_is_refused(project, column, fault):
    value = pl.col(column).str.to_uppercase() if fault == "upper case" else None
    outcome = project.write(ROWS.with_columns(set_where(IS_BROKEN, column, value)), daily=True).run(get_day(24))
    assert [(finding.check, finding.columns) for finding in outcome.findings] == [("arrival", (column,))]
    assert not re.search(r"(card|device)-\d", outcome.message, re.IGNORECASE)


def test_command_in_a_refusal_lifts_the_quarantine(project, cli):
    project.write(ROWS.with_columns(set_where(IS_BROKEN, "who", pl.col("who").str.to_uppercase())), daily=True)
    project.publish(get_day(23))
    command = re.search(r"cannot be corrected, run `foldproof (.*?)`", project.get_refusal_message(get_day(26)))[1]
    arguments = [project.config if word == "CONFIG" else word for word in shlex.split(command)]
    assert cli(*arguments, "--column", "who").code == 0
    assert project.publish(get_day(27)).quarantine is None


def test_small_day_without_a_grouped_category_is_published(project):
    group_size = 4 + (pl.col("when").dt.day() * 11) % 33
    is_in_group = (pl.int_range(pl.len()).over(DAY) < group_size) & ~IS_BROKEN
    rows = simulate_table(days=28, rows=87, rate=0.15).with_columns(
        party=pl.when(is_in_group).then(pl.lit("group")).otherwise(pl.lit("single"))
    )
    project.write(rows, daily=True).set(history={"by": ["who"]})
    warnings = [
        check for check in project.publish(get_day(24)).checks if check.check == "arrival" and check.status == "noted"
    ]
    assert [check.columns for check in warnings] == [["party"]]
    assert project.run(get_day(27)).status == "published"
