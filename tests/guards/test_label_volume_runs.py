"""The label-volume guards in complete runs, with a label column and with a label source."""

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    WITHOUT_LABEL_VOLUME,
    Project,
    forge_version,
    get_day,
    replace_path,
    set_where,
    simulate_chargebacks,
    simulate_table,
)

from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow

ONSET = 24
AFTER_ONSET = DAY.ge(get_day(ONSET))
IS_LARGE = pl.col("amount") > 70


def simulate_rows(moved=False):
    """Simulate rows whose positives mostly have large amounts; if `moved`, small ones from the onset on."""
    rows = simulate_table(days=60, rows=200, rate=0).select("id", "when", "who", "amount", "signal")
    is_risky = pl.when(AFTER_ONSET & moved).then(pl.col("amount") < 5.8).otherwise(IS_LARGE)
    draws = pl.Series(np.random.default_rng(1).random(rows.height))
    return rows.with_columns(event=(pl.when(is_risky).then(0.75).otherwise(0.025) > draws).cast(pl.Int64))


def drop_positive_labels(rows):
    return rows.with_columns(set_where(AFTER_ONSET & (pl.col("id") % 10 > 0), "event", 0))


def write_source(project, rows, form):
    project.set(imbalance={"strategies": ["none"], "ratio": None}, split={"train": "10d"})
    return (
        project.write(rows)
        if form == "column"
        else project.write(rows.drop("event")).write_labels(simulate_chargebacks(rows))
    )


def list_findings(project, day_number):
    outcome = project.run(str(get_day(day_number)))
    return [finding.check for finding in outcome.findings] if outcome.status == "refused" else []


@pytest.fixture(scope="module", params=["column", "source"])
def published_once(request, tmp_path_factory):
    project = write_source(Project(tmp_path_factory.mktemp("volume") / "project"), simulate_rows(), request.param)
    assert project.publish(str(get_day(ONSET - 1))).promotion.promoted
    return project, request.param


@pytest.fixture
def write_after_champion(published_once, tmp_path):
    """Return a function that writes rows to a project whose champion dates from just before the onset."""
    project, form = published_once
    return lambda rows: write_source(project.copy(tmp_path / "copy"), rows, form)


def test_drop_stays_refused_after_the_windows_have_passed_its_onset(write_after_champion):
    project = write_after_champion(drop_positive_labels(simulate_rows()))
    assert [list_findings(project, day_number) for day_number in (33, 34, 59)] == [["label_volume"]] * 3


def test_blocked_alerts_stay_refused_as_censored(write_after_champion):
    project = write_after_champion(simulate_rows().with_columns(set_where(AFTER_ONSET & IS_LARGE, "event", 0)))
    assert [list_findings(project, day_number) for day_number in (33, 34, 59)] == [["censored_labels"]] * 3


def test_broken_champion_is_replaced(write_after_champion):
    assert write_after_champion(simulate_rows(moved=True)).publish(str(get_day(42))).promotion.promoted


def test_day_of_only_positives_is_refused(write_after_champion):
    project = write_after_champion(simulate_rows().with_columns(set_where(DAY.eq(get_day(ONSET)), "event", 1)))
    assert f"On {get_day(ONSET)}, 200 of 200 rows are positive" in project.get_refusal_message(str(get_day(ONSET + 2)))


def test_waived_drop_publishes_verifiable_version(write_after_champion, cli):
    project = write_after_champion(drop_positive_labels(simulate_rows()))
    assert list_findings(project, 31) == ["label_volume"]
    assert cli("accept", project.config, "--label-volume", str(get_day(ONSET)), "--reason", "New rules").code == 0
    project.set(split={"validation": "5d"})  # 3 days now hold too few positives
    [check] = [check for check in project.publish(str(get_day(31))).checks if check.check == "label_volume"]
    assert check.status == "accepted" and check.message.endswith("New rules")
    assert cli("verify", project.config).code == 0


def test_verify_finds_a_drop_that_a_version_hides(project, cli):
    write_source(project, drop_positive_labels(simulate_rows()), "column")
    project.set(split={"validation": "5d"}).publish(str(get_day(31)), protocol=WITHOUT_LABEL_VOLUME)
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    assert "the guard 'label_volume' fails when it is run again" in cli("verify", project.config, "--json").out


@pytest.mark.parametrize("options", [("--to", "2024-01-01"), ("--column", "amount"), ("--day", "2024-01-01")])
def test_accept_rejects_conflicting_options(project, cli, options):
    result = cli("accept", project.config, "--label-volume", "2024-01-20", *options, "--reason", "New rules")
    assert result.code == 2 and "--label-volume" in str(result)
