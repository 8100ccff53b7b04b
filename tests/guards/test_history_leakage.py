"""Rows that are written after the event with an earlier time leak through the history features."""

import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from simulator import DAY, forge_version, get_day, replace_path, simulate_table

from foldproof.data.identity import mark_added_rows
from foldproof.guards.revisions import LateRows, find_late_row_leak, shift_next_label
from foldproof.schemas.releases import CURRENT_PROTOCOL

ROWS = simulate_table(days=26, rows=300, rate=0.04).select("id", "when", "who", "amount", "signal", "event")
HISTORY = {"by": ["who"], "of": ["amount"], "over": ["1h", "2d"]}
INTERVAL = "hours since who's last row"
UNGUARDED = replace_path(
    replace_path(CURRENT_PROTOCOL, "guards.leakage.covers_history", False), "guards.leakage.late_rows", None
)
IS_POSITIVE = pl.col("event") == 1


def create_holds(fraction=1.0, max_seconds=1, rows=ROWS):
    """Return a negative row of the same card shortly before each of `fraction` of the positives."""
    positives = rows.filter(IS_POSITIVE).sample(fraction=fraction, seed=0)
    seconds = pl.Series(np.random.default_rng(0).integers(1, max_seconds + 1, positives.height))
    others = rows.filter(~IS_POSITIVE).sample(positives.height, seed=1)
    return positives.with_columns(
        pl.col("id") * 10,
        pl.col("when") - pl.duration(seconds=seconds),
        others["amount"],
        others["signal"],
        event=pl.col("event") * 0,
    )


def get_checks(outcome, name, status):
    return [check for check in outcome.checks if (check.check, check.status) == (name, status)]


@pytest.mark.slow
@pytest.mark.parametrize(("fraction", "max_seconds"), [(1, 1), (1, 600), (0.3, 1)])
def test_leakage_guard_names_leaking_history_feature(project, fraction, max_seconds):
    project.set(history=HISTORY).write(pl.concat([ROWS, create_holds(fraction, max_seconds)]))
    outcome = project.run()
    [check] = [check for check in get_checks(outcome, "giveaway", "failed") if check.columns == [INTERVAL]]
    assert outcome.status == "refused" and "`available_time`" in check.message


@pytest.mark.slow
def test_leakage_guard_searches_pairs_with_history_feature(project):
    """A counter that is overwritten after the event differs from the history's count only for the positives."""
    count = pl.col("id").count().rolling("when", period="2d", closed="left").over("who")
    rows = ROWS.with_columns(counter=count + pl.col("event") * (pl.col("id") % 2))
    outcome = project.set(history={"by": ["who"], "over": ["2d"]}).write(rows).run()
    assert [sorted(check.columns) for check in get_checks(outcome, "giveaway", "failed")] == [
        ["counter", "who's 2-day count"]
    ]


@pytest.mark.slow
def test_leakage_guard_passes_bursts(project):
    first = ROWS.filter(IS_POSITIVE).sample(fraction=0.3, seed=0)
    noise = pl.Series(np.random.default_rng(2).normal(size=first.height))
    retries = [
        first.with_columns(
            pl.col("id") + index * 10**7,
            pl.col("when") + timedelta(seconds=30 * index),
            amount=noise.shuffle(index).exp(),
            signal=noise.shuffle(index + 9),
        )
        for index in range(1, 5)
    ]
    outcome = project.set(history=HISTORY).write(pl.concat([ROWS, *retries])).run(get_day(24))
    assert outcome.status == "published" and not get_checks(outcome, "giveaway", "noted")


@pytest.mark.slow
def test_leakage_guard_passes_compromised_terminals(project):
    """Every positive is at a terminal that is compromised for 12 days, so its known positives predict most of them."""
    terminal = pl.col("id") % 200
    rows = ROWS.with_columns(terminal=pl.format("t{}", terminal))
    rows = rows.with_columns(event=((pl.col("when").dt.day() + terminal) % 50 < 12).cast(pl.Int64))
    project.set(data={"features": ["amount"]}, history={"by": ["terminal"], "over": ["7d"]})
    manifest = project.write(rows).publish()
    assert manifest.evaluated.scores.average_precision > 0.4


@pytest.mark.slow
def test_history_feature_can_be_waived_by_name(project, cli):
    project.set(history={"by": ["who"], "over": ["2d"]}, guards={"accept": {INTERVAL: "a probe precedes each fraud"}})
    outcome = project.write(pl.concat([ROWS, create_holds()])).run()
    assert [check.columns for check in get_checks(outcome, "giveaway", "accepted")] == [[INTERVAL]]
    assert outcome.status == "published" and cli("verify", project.config).code == 0


@pytest.mark.slow
def test_amount_waiver_covers_its_history_features(project):
    rows = ROWS.with_columns(amount=pl.col("amount") * (1 + 1_000 * pl.col("event")))
    outcome = (
        project.set(history=HISTORY | {"by": []}, guards={"accept": {"amount": "known at once"}}).write(rows).run()
    )
    assert outcome.status == "published"
    accepted = [check.columns for check in get_checks(outcome, "giveaway", "accepted")]
    assert ["amount ÷ series's 2-day mean"] in accepted


@pytest.mark.slow
def test_verify_searches_history_features_only_if_version_recorded_it(project, cli):
    project.set(history=HISTORY).write(pl.concat([ROWS, create_holds()])).publish(protocol=UNGUARDED)
    assert cli("verify", project.config, "--replay").code == 0
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    for options in ([], ["--replay"]):
        assert INTERVAL in " ".join(cli("verify", project.config, *options, "--json").json["discrepancies"])


def simulate_late_rows(seed, is_late, positive=None):
    """Return 20,000 rows of 500 terminals. Both arguments are expressions over the simulated columns."""
    rng, row_count = np.random.default_rng(seed), 20_000
    columns = {"draw": rng.random(row_count), "risk": rng.random(row_count), "amount": rng.random(row_count)}
    rows = pl.DataFrame(columns | {"terminal": rng.integers(500, size=row_count)}).with_row_index()
    rows = rows.with_columns(positive=pl.col("risk") < 0.02 if positive is None else positive)
    next_labels = {"terminal": shift_next_label(rows["positive"], rows["terminal"], np.arange(row_count), 10_000)}
    mask = rows.select(is_late.fill_null(False)).to_series().to_numpy()
    return LateRows(mask, rows["positive"], [rows["terminal"]], lambda: [rows["amount"]], next_labels)


DRAW, RISK, INDEX, POSITIVE = pl.col("draw"), pl.col("risk"), pl.col("index"), pl.col("positive")
IS_LARGE = pl.col("amount") > 0.95
BENIGN_LATE_ROWS = {
    "few random rows": (DRAW < 0.005,),
    "most rows": (DRAW < 0.9,),
    "a period with more positives": (INDEX > 19_000, 0.02 + 0.5 * (INDEX > 19_000) > RISK),
    "one compromised terminal": (pl.col("terminal") == 7, (RISK < 0.02) | (pl.col("terminal") == 7)),
    "large amounts, which are risky": (IS_LARGE & (DRAW < 0.5), RISK < 0.01 + 0.3 * IS_LARGE),
}
LEAKING_LATE_ROWS = {
    "a twentieth of the positives": (POSITIVE & (DRAW < 0.05),),
    "all positives among other rows": (POSITIVE | (DRAW < 0.5),),
    "only negatives": (~POSITIVE & (DRAW < 0.3),),
    "positives that the amount predicts": (POSITIVE & (DRAW < 0.3), RISK < 0.7 * IS_LARGE),
    "the rows before positives": (POSITIVE.shift(-1).over("terminal") & ~POSITIVE & (DRAW < 0.1),),
}


@pytest.mark.parametrize("name", BENIGN_LATE_ROWS)
def test_benign_late_rows_pass(name):
    for seed in range(10):
        assert find_late_row_leak(simulate_late_rows(seed, *BENIGN_LATE_ROWS[name]), CURRENT_PROTOCOL.guards) is None


@pytest.mark.parametrize("name", LEAKING_LATE_ROWS)
def test_late_rows_that_predict_label_are_found(name):
    for seed in range(5):
        assert find_late_row_leak(simulate_late_rows(seed, *LEAKING_LATE_ROWS[name]), CURRENT_PROTOCOL.guards)


def test_added_rows_without_ids_are_distinguished_from_revised_rows():
    def create_day(times, values):
        return pl.DataFrame({"time": times, "entity": values}).with_columns(id=pl.lit(None, pl.String))

    previous = create_day([1, 1, 2, 3], ["a", "b", "c", "d"])
    current = create_day([1, 1, 1, 1, 2, 3, 4], ["a", "a", "b", "x", "revised", "d", "y"])
    assert mark_added_rows(previous, current).to_list() == [False, True, False, True, False, False, True]


LATE_POSITIVES = IS_POSITIVE & (pl.col("id") % 3 == 0) & DAY.is_between(get_day(15), get_day(22))
WITH_HOLDS = pl.concat([ROWS, create_holds(0.2, 3_600)])


@pytest.mark.slow
@pytest.mark.parametrize("id_column", ["id", None])
def test_revision_guard_refuses_late_positives(project, id_column):
    project.set(data={"id": id_column, "exclude": None if id_column else ["id"]})
    project.write(ROWS.filter(~LATE_POSITIVES)).publish(get_day(22))
    for as_of in (23, 24):
        [check] = get_checks(project.write(ROWS).run(get_day(as_of)), "restated", "failed")
        assert check.metrics == {"late_rows": ROWS.filter(LATE_POSITIVES).height}
        assert "late rows are positive" in check.message and "`available_time`" in check.message


@pytest.mark.slow
def test_revision_guard_refuses_late_rows_before_positives(project):
    project.set(history=HISTORY).write(ROWS).publish(get_day(22))
    assert "directly follow a late row of the same 'who'" in project.write(WITH_HOLDS).get_refusal_message(get_day(23))


@pytest.mark.slow
def test_revision_guard_passes_random_late_rows(project, cli):
    project.set(history=HISTORY).write(ROWS.filter(pl.col("id") % 10 > 0)).publish(get_day(22))
    outcome = project.write(ROWS).run(get_day(23))
    [_, check] = get_checks(outcome, "restated", "passed")
    was_ingested = DAY.is_between(outcome.manifest.days[0].day, get_day(22))
    assert check.metrics == {"late_rows": ROWS.filter(pl.col("id") % 10 == 0, was_ingested).height}
    assert outcome.status == "published" and cli("verify", project.config).code == 0


@pytest.mark.slow
def test_late_rows_can_become_baseline(project, cli):
    project.write(ROWS.filter(~LATE_POSITIVES)).publish(get_day(22))
    message = project.write(ROWS).get_refusal_message(get_day(23))
    options = re.search(r"accept CONFIG (.*) --reason TEXT", message)[1].split()
    assert cli("accept", project.config, *options, "--reason", "the first export was incomplete").code == 0
    outcome = project.run(get_day(23))
    assert outcome.status == "published" and len(get_checks(outcome, "restated", "accepted")) == 1
    assert cli("verify", project.config).code == 0


@pytest.mark.slow
def test_verify_derives_late_row_leak(project, cli):
    project.set(history=HISTORY).write(ROWS).publish(get_day(22))
    project.write(WITH_HOLDS).publish(get_day(23), protocol=UNGUARDED)
    assert cli("verify", project.config).code == 0
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    [discrepancy] = cli("verify", project.config, "--json").json["discrepancies"]
    assert "their presence predicts the label" in discrepancy


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "status"), [(timedelta(days=1), "published"), (timedelta(0), "refused")])
def test_available_time_exempts_only_rows_that_declare_lateness(project, lag, status):
    on_time = ROWS.with_columns(loaded=pl.col("when"))
    holds = create_holds(0.2, 3_600).with_columns(loaded=pl.col("when") + lag)
    project.set(data={"available_time": "loaded"}, history=HISTORY).write(on_time).publish(get_day(22))
    outcome = project.write(pl.concat([on_time, holds])).run(get_day(23))
    assert (outcome.status, bool(get_checks(outcome, "restated", "failed"))) == (status, status == "refused")
