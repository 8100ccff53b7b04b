"""Values that are revised after ingestion: a leak if the revision predicts the label, and otherwise a correction."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from simulator import DAY, Project, forge_version, get_day, replace_path, set_where, simulate_table

from foldproof.guards.revisions import analyze_revision
from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow

PARAMS = CURRENT_PROTOCOL.guards
FIRST, NOW, POSITIVE = pl.col("first"), pl.col("now"), pl.col("positive")
FRAME = simulate_table(days=26)
LEAKY = FRAME.with_columns(set_where((pl.col("event") == 1) & (get_day(22) >= DAY), "signal", pl.col("signal") + 0.3))


def simulate_column(seed, row_count=12_000):
    """Simulate an unrevised amount that weakly predicts the label, on days that differ in their positive rate."""
    rng = np.random.default_rng(seed)
    days = np.arange(row_count) // 200
    positive = rng.random(row_count) < 0.01 * (1 + 5 * (days % 9 == 0))
    amount = rng.lognormal(3 + positive, 1).round(2)
    random_columns = {"draw": rng.random(row_count), "noise": rng.normal(size=row_count)}
    return pl.DataFrame({"day": days, "first": amount, "now": amount, "positive": positive, **random_columns})


def replace_where(condition, value, otherwise=FIRST):
    return pl.when(condition).then(value).otherwise(otherwise)


DRAW, NOISE, STATUS = (
    pl.col("draw"),
    pl.col("noise"),
    replace_where(pl.col("noise") > 0, pl.lit("new"), pl.lit("active")),
)
CORRECTIONS = {
    "a unit for all rows": {"now": FIRST * 100},
    "a unit for some days": {"first": replace_where(pl.col("day") % 9 == 0, FIRST * 100)},
    "rounding": {"now": FIRST.round(0)},
    "a cap": {"now": FIRST.clip(0, 150)},
    "random rows": {"now": replace_where(DRAW < 0.05, FIRST + 1)},
    "missing values filled": {"first": replace_where(DRAW < 0.3, None)},
    "a constant day restored": {"first": replace_where(pl.col("day") == 9, 0.0)},
    "an empty week restored": {"first": replace_where(pl.col("day") < 7, None)},
    "categories in upper case": {"first": STATUS, "now": STATUS.str.to_uppercase()},
}
LEAKS = {
    "positives shifted": {"now": replace_where(POSITIVE, FIRST + 1)},
    "a tenth of the positives": {"now": replace_where(POSITIVE & (DRAW < 0.1), 0.0)},
    "positives emptied": {"now": replace_where(POSITIVE, None)},
    "negatives settled": {"first": STATUS, "now": replace_where(~POSITIVE & (DRAW < 0.3), pl.lit("settled"), STATUS)},
    "a status overwritten": {"first": STATUS, "now": replace_where(POSITIVE & (DRAW < 0.4), pl.lit("blocked"), STATUS)},
    "a rate computed again": {"first": NOISE, "now": NOISE + DRAW + POSITIVE},
    "filled in for all rows": {"first": pl.lit(None, pl.Float64)},
    "all categories drawn again": {
        "first": STATUS,
        "now": replace_where(DRAW < 0.1 + 0.6 * POSITIVE, pl.lit("a"), pl.lit("b")),
    },
}


@pytest.mark.parametrize("name", CORRECTIONS)
def test_correction_passes(name):
    revisions = [
        analyze_revision(simulate_column(seed).with_columns(**CORRECTIONS[name]), PARAMS) for seed in range(10)
    ]
    assert all(revision.rows and revision.evidence is None for revision in revisions)


@pytest.mark.parametrize("name", LEAKS)
def test_leak_is_found(name):
    assert all(
        analyze_revision(simulate_column(seed).with_columns(**LEAKS[name]), PARAMS).evidence for seed in range(5)
    )


@pytest.fixture(scope="module", params=["id", None])
def first_run(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("restated") / "project").write(FRAME)
    project.set(data={"id": request.param, "exclude": None if request.param else ["id"]}).publish(get_day(22))
    return project


@pytest.fixture
def ingested(first_run, tmp_path):
    return first_run.copy(tmp_path / "arrived")


def get_revision_results(outcome):
    return [(check.status, check.columns) for check in outcome.checks if check.check == "restated"]


def test_leaking_revision_is_refused_until_resolved(ingested, cli):
    for as_of in (23, 24):
        assert get_revision_results(ingested.write(LEAKY).run(get_day(as_of))) == [("failed", ["signal"])]
    assert get_revision_results(ingested.write(FRAME).run(get_day(24))) == [("passed", [])]
    excluded = [*ingested.settings["data"].get("exclude", []), "signal"]
    assert get_revision_results(ingested.write(LEAKY).set(data={"exclude": excluded}).run()) == [("passed", [])]
    assert cli("verify", ingested.config).code == 0


def test_unit_correction_warns(ingested):
    outcome = ingested.write(FRAME.with_columns(pl.col("signal") * 2)).run(get_day(23))
    assert (outcome.status, get_revision_results(outcome)) == ("published", [("noted", ["signal"])])


def test_new_baseline_holds_for_its_column_and_values_only(project, cli):
    project.write(LEAKY).publish(get_day(22))
    message = project.write(FRAME).get_refusal_message(get_day(23))
    options = re.search(r"accept CONFIG (.*) --reason TEXT", message)[1].split()
    assert cli("accept", project.config, *options[:-2], "--reason", "why").code == 2
    assert cli("accept", project.config, *options, "--reason", "the first export was joined wrongly").code == 0

    other_leak = FRAME.with_columns(set_where(pl.col("event") == 1, "count", pl.col("count") + 1))
    assert ("failed", ["count"]) in get_revision_results(project.write(other_leak).run(get_day(23)))
    outcome = project.write(FRAME).run(get_day(23))
    assert outcome.status == "published" and "joined wrongly" in Path(outcome.report).read_text()
    assert ("failed", ["signal"]) in get_revision_results(project.write(LEAKY).run(get_day(24)))
    assert cli("verify", project.config).code == 0


def test_verify_detects_hidden_leaking_revision(ingested, cli):
    ingested.write(LEAKY).publish(get_day(23), protocol=replace_path(CURRENT_PROTOCOL, "guards.restated", None))
    forge_version(ingested, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    [discrepancy] = cli("verify", ingested.config, "--json").json["discrepancies"]
    assert "'signal' has changed" in discrepancy


def test_score_jump_warning_names_new_column(project, cli):
    def get_jump_columns(frame, as_of):
        return [check.columns for check in project.write(frame).publish(get_day(as_of)).checks if check.check == "jump"]

    frame = simulate_table(days=26, rows=400).drop("amount", "count")
    irrelevant, noise = map(pl.Series, np.random.default_rng(1).normal(size=(2, frame.height)))
    assert get_jump_columns(frame, 22) == get_jump_columns(frame.with_columns(idle=irrelevant), 23) == []
    assert get_jump_columns(frame.with_columns(idle=irrelevant, hint=noise + 2.2 * pl.col("event")), 24) == [["hint"]]
    forge_version(
        project, lambda manifest, _: replace_path(manifest, "checks", [c for c in manifest.checks if c.check != "jump"])
    )
    assert "'hint'" in cli("verify", project.config, "--json").json["notes"][0]
