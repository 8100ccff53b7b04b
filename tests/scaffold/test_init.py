"""`init` with a label source and with status labels, and the reuse of an existing demo."""

import os
import sys
import tomllib
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from simulator import simulate_chargebacks, simulate_table

from foldproof.config import load_config
from foldproof.scaffold.demo import write_demo
from foldproof.scaffold.labels import propose_label_delay

pytestmark = pytest.mark.slow

FRAME = simulate_table(days=45, rows=80)
ROWS = FRAME.drop("event").rename({"id": "reference", "who": "card"})
LABEL_ENTRIES = simulate_chargebacks(FRAME, max_lag_days=3)
UNMATCHED_ENTRIES = LABEL_ENTRIES.with_columns(pl.col("payment") + 10**7)
STATUS = (
    pl.when(pl.col("event") == 1)
    .then(pl.lit("Written off"))
    .otherwise((pl.col("id") % 9).replace_strict({0: "Running", 1: "In grace", 2: "Settled"}, default="Repaid"))
)


@pytest.fixture
def init(project, cli):
    def run(rows, *options, entries=None):
        project.write(rows)
        if entries is not None:
            project.write_labels(entries)
            options = ("--labels", project.directory / "labels", *options)
        project.config.unlink(missing_ok=True)
        return cli("init", project.days, "--to", project.config, *options)

    return run


def read_config(project):
    return tomllib.loads(project.config.read_text())


@contextmanager
def simulate_terminal_input(monkeypatch, *lines):
    master_fd, slave_fd = os.openpty()
    with os.fdopen(master_fd, "w") as master, os.fdopen(slave_fd) as stdin:
        print(*lines, sep="\n", file=master, flush=True)
        monkeypatch.setattr(sys, "stdin", stdin)
        yield


def test_label_source_is_joined_by_matching_values(project, init):
    copied_columns = FRAME.select("signal", "shop", payment="id", card="who")
    result = init(ROWS, entries=LABEL_ENTRIES.join(copied_columns, on="payment"))
    assert result.code == 0 and "The label delay is 3d" in result.out, result.err
    data, labels = read_config(project)["data"], read_config(project)["labels"]
    assert (data["id"], data["entity"], data["label_delay"]) == ("reference", "card", "3d")
    assert (labels["id"], labels["time"], labels.get("label")) == ("payment", "reported", None)
    assert "card" not in data["features"] and project.publish().evaluated.holdout.positives > 10


def test_label_source_with_reversals_requires_positive_option(project, init):
    reversals = LABEL_ENTRIES[:20].with_columns(pl.col("reported") + pl.duration(days=9), outcome=pl.lit("reversed"))
    entries = pl.concat([LABEL_ENTRIES.with_columns(outcome=pl.lit("fraud")), reversals])
    assert "Give --positive" in init(ROWS, entries=entries).err
    assert init(ROWS, "--positive", "fraud", entries=entries).code == 0
    assert (read_config(project)["labels"]["absent"], read_config(project)["data"]["label_delay"]) == ("negative", "3d")
    assert project.publish().evaluated.holdout.positives > 10


def test_keys_and_amounts_are_proposed_for_history(project, cli):
    frame = (
        simulate_table()
        .rename({"who": "customer_id"})
        .with_columns(TERMINAL_ID=pl.col("id") % 90, batch_id=pl.col("id") // 2)
    )
    project.write(frame).config.unlink()
    assert cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.config).code == 0
    config = load_config(project.config)
    assert (config.history.by, config.history.of) == ((("customer_id",), ("TERMINAL_ID",)), ("amount",))
    assert config.data.entity == "customer_id" and "TERMINAL_ID" not in config.data.features


def test_label_source_with_all_outcomes_sets_absent_to_unknown(project, init):
    assert init(ROWS, entries=FRAME.select(payment="id", reported="when", is_fraud="event")).code == 0
    assert read_config(project)["labels"].items() >= {"label": "is_fraud", "absent": "unknown"}.items()


@pytest.mark.parametrize(
    ("column", "answer"),
    [
        ({"paid": pl.col("reported") - pl.duration(days=1)}, ["--labels-time", "reported"]),
        ({"case": pl.int_range(pl.len()) + 1_000_000}, ["--labels-id", "payment"]),
        ({"reason": pl.col("payment") % 3}, ["--only-positives"]),
    ],
)
def test_ambiguous_label_source_column_requires_option(init, column, answer):
    entries = LABEL_ENTRIES.with_columns(**column)
    result = init(ROWS, entries=entries)
    assert result.code == 2 and answer[0] in result.err
    assert init(ROWS, *answer, entries=entries).code == 0


def test_label_source_without_matching_ids_is_rejected(project, init):
    assert "shares values" in init(ROWS, entries=UNMATCHED_ENTRIES).err
    assert not project.config.exists()


def test_too_short_label_delay_is_refused(project, init):
    assert "more than 10%" in init(ROWS, "--label-delay", "1d", entries=LABEL_ENTRIES).err
    assert not project.config.exists()


def test_mostly_unmatched_entries_require_more_rows_option(project, init):
    entries = pl.concat([LABEL_ENTRIES[::4], UNMATCHED_ENTRIES])
    assert "more_rows" in init(ROWS, entries=entries).err
    assert init(ROWS, "--label-delay", "5d", "--more-rows", entries=entries).code == 0
    assert read_config(project)["data"]["label_delay"] == "5d"


def test_delay_estimate_corrects_for_truncation():
    random = np.random.default_rng(0)
    lags, ages = random.lognormal(2.5, 0.6, 5_000).astype(int), random.exponential(30, 5_000).astype(int)
    is_observed = lags <= ages
    assert (lags > np.quantile(lags[is_observed], 0.95)).mean() > 0.08
    assert 0.03 < (lags > propose_label_delay(lags[is_observed], ages[is_observed])).mean() < 0.065


def test_single_outlier_lag_does_not_set_delay():
    assert propose_label_delay(np.array([2] * 200 + [80]), np.array([40] * 200 + [80])) == 2


def test_status_labels_must_all_be_assigned_by_options(project, init):
    rows, options = FRAME.with_columns(event=STATUS), ["--label=event", "--label-delay=1d", "--positive=Written off"]
    result = init(rows, *options)
    assert result.code == 2 and all(part in result.err for part in ("'In grace'", "--negative", "--unresolved"))
    options += ["--negative=Repaid", "--negative=settled", "--unresolved=Running"]
    assert init(rows, *options).code == 2
    assert init(rows, *options, "--unresolved=In grace").code == 0
    assert project.publish().evaluated.holdout.positives > 10


def test_status_labels_are_prompted_for_in_terminal(project, init, monkeypatch):
    with simulate_terminal_input(monkeypatch, "repaid, Settled", "Running,In grace"):
        init(FRAME.with_columns(event=STATUS), "--label=event", "--label-delay=1d", "--positive=Written off")
    data = read_config(project)["data"]
    assert (data["negative"], data["unresolved"]) == (["Repaid", "Settled"], ["Running", "In grace"])


def test_demo_of_an_earlier_release_is_kept(tmp_path):
    previous_config = (
        '# Simulated card transactions. `foldproof run foldproof.toml` runs a night.\n[data]\nlabel = "fraud"\n'
    )
    (tmp_path / "foldproof.toml").write_text(previous_config)
    assert write_demo(tmp_path).read_text() == previous_config and not (tmp_path / "chargebacks").exists()
