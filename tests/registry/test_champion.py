"""Automatic and manual promotion, and rollback, over complete runs."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    WITHOUT_LABEL_VOLUME,
    Project,
    forge_version,
    get_day,
    get_real_data_path,
    load_example_script,
    replace_path,
    set_where,
    simulate_table,
    wait_until,
)
from sklearn.metrics import average_precision_score

import foldproof
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.modeling.scoring import Predictions
from foldproof.registry.champion import roll_back_champion
from foldproof.registry.paired_comparison import compare_predictions
from foldproof.registry.promotion_rule import (
    AucEstimate,
    Challenger,
    ComparisonResults,
    describe_insufficient_auc,
    describe_regression,
)
from foldproof.schemas.events import PromotedEvent
from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow

ROWS = simulate_table(days=30, rows=500)


def build_predictions(y, scores, days=7):
    return Predictions((np.arange(len(y)) * days // len(y) << 32) + np.arange(len(y)), y, scores[:, None])


@pytest.fixture(scope="module")
def one_champion_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("crowned") / "project").write(ROWS, "parquet")
    assert project.publish(get_day(25)).promotion.promoted
    return project


@pytest.fixture(scope="module")
def two_champions_template(one_champion_template, tmp_path_factory):
    project = one_champion_template.copy(tmp_path_factory.mktemp("succeeded") / "project")
    project.publish(get_day(26))
    return project


@pytest.fixture
def one_champion(one_champion_template, tmp_path):
    """Return a project whose champion is 2024-01-26.1."""
    return one_champion_template.copy(tmp_path / "crowned")


@pytest.fixture
def two_champions(two_champions_template, tmp_path):
    """Return a project in which 2024-01-27.1 has replaced 2024-01-26.1 as champion."""
    return two_champions_template.copy(tmp_path / "succeeded")


def passes_verification(cli, project):
    """Return whether `verify` succeeds with the row values, and is partial without them."""
    without_values = shutil.copytree(
        project.archive, project.directory / "bare", ignore=shutil.ignore_patterns("values")
    )
    return (cli("verify", project.config).code, cli("verify", without_values).code) == (0, 5)


def test_promotion_records_verifiable_comparison(two_champions, cli):
    promotion = two_champions.open().read_manifest().promotion
    assert promotion.promoted and two_champions.open().log.champion == "2024-01-27.1"
    rows = ROWS.filter(DAY.is_between(get_day(23), get_day(25)))
    scores = foldproof.load(two_champions.config, "2024-01-26.1").predict(rows)["score"]
    assert promotion.comparison.average_precision == pytest.approx(average_precision_score(rows["event"], scores))
    forge_version(
        two_champions, lambda manifest, _: replace_path(manifest, "promotion.comparison.average_precision", 0.01)
    )
    assert "the champion's score" in cli("verify", two_champions.config).out


@pytest.mark.parametrize(
    ("settings", "as_of", "reason"),
    [
        ({"promotion": "manual"}, 26, 'promotion = "manual"'),
        ({}, 24, "later as-of"),
        ({"split": {"test": "6d"}}, 26, "trained on some of these test days"),
    ],
)
def test_no_automatic_promotion(one_champion, settings, as_of, reason):
    assert re.search(reason, one_champion.set(**settings).publish(get_day(as_of)).promotion.reason)
    assert one_champion.open().log.champion == "2024-01-26.1"


def test_first_promotion_rejects_random_model(project, cli):
    noise = simulate_table().with_columns(pl.col("event").shuffle(1))
    assert "does not clearly beat chance" in project.write(noise).publish().promotion.reason
    assert "No version is the champion yet" in cli("predict", project.config).err


def test_promotion_rejects_random_scores_on_nifty():
    rows = load_example_script("nifty")["derive_table"](get_real_data_path("nifty/index")).drop_nulls().tail(1500)
    y, random = rows["falls"].to_numpy().astype(np.int16), np.random.default_rng(0)
    champion = build_predictions(y, rows["volatility_20d"].to_numpy(), days=len(y))
    challengers = [build_predictions(y, random.random(len(y)), days=len(y)) for _ in range(40)]
    for challenger in challengers:
        assert describe_regression(
            ComparisonResults(compare_predictions(challenger, champion, "v", CURRENT_PROTOCOL.bootstrap)),
            CURRENT_PROTOCOL.promotion,
        )
        assert describe_insufficient_auc(
            Challenger(challenger, AucEstimate.from_class_counts(0.5, np.bincount(y))), CURRENT_PROTOCOL
        )


def test_champion_needing_excluded_column_does_not_block_promotion(one_champion, cli):
    outcome = one_champion.set(data={"exclude": ["signal"]}).run(get_day(26))
    assert outcome.champion == "2024-01-27.1" and passes_verification(cli, one_champion)
    assert (
        "can no longer score new rows, so there was no comparison: it needs 'signal'"
        in outcome.manifest.promotion.reason
    )


@pytest.mark.parametrize(("return_day", "compared"), [(99, False), (29, True)])
def test_missing_column_skips_comparison_unless_it_returns(project, cli, return_day, compared):
    project.set(split={"train": "3d", "folds": 2}).write(ROWS, "parquet").publish(get_day(16))
    project.write(
        ROWS.with_columns(set_where(DAY.is_between(get_day(22), get_day(return_day - 1)), "signal", None)), "parquet"
    )
    assert cli("accept", project.config, "--from", str(get_day(22)), "--reason", "the vendor left").code == 0
    manifest = project.publish()
    assert "signal" in [column.name for column in manifest.columns]
    assert (bool(manifest.promotion.comparison), manifest.promotion.champion_lacks_column) == (compared, not compared)
    assert manifest.promotion.promoted and passes_verification(cli, project)


def test_manual_promotion_of_rejected_version_requires_reason_and_force(one_champion, cli):
    worse = one_champion.set(model={"n_estimators": 1, "max_depth": 1}).publish(get_day(26)).version
    head = one_champion.open().log.head
    for no_reason in ((), ("--reason", " ")):
        refused = cli("promote", one_champion.config, "--force", *no_reason)
        assert refused.code == 2 and "--reason" in refused.err
    refused = cli("promote", one_champion.config, "--reason", "simpler")
    assert refused.code == 2 and re.search(f"would reject {worse}: it is materially worse.*--force", refused.err, re.S)
    assert one_champion.open().log.head == head
    assert cli("promote", one_champion.config, "--reason", "simpler", "--force").code == 0
    assert (
        one_champion.open().log.champion == worse
        and f"promoted {worse} by force" in cli("log", one_champion.config).out
    )
    assert (
        one_champion.set(model={"n_estimators": 20, "max_depth": None}).publish(get_day(27)).promotion.reference is None
    )


def test_manual_promotion_selects_experiment_only_by_name(one_champion, cli):
    held = one_champion.publish(get_day(26), hold="it is a backfill").version
    experiment = one_champion.set(imbalance={"k_neighbors": 4}).publish(get_day(26), experiment=True).version
    assert cli("promote", one_champion.config, "--reason", "newest", "--json").json["champion"] == held
    assert cli("promote", one_champion.config, experiment, "--reason", "named", "--force").code == 0
    assert one_champion.open().log.entries[-1].event == PromotedEvent(version=experiment, forced=None)


def test_manual_promotion_has_no_default_among_experiments(cli, tmp_path):
    only_experiments = Project(tmp_path / "experiments").write(simulate_table())
    only_experiments.publish(experiment=True)
    assert "name it: --version 2024-01-24.1" in cli("promote", only_experiments.config, "--reason", "any").err


def test_corrupt_reference_model_does_not_block_promotion(two_champions, cli):
    model = two_champions.archive / two_champions.open().read_manifest("2024-01-26.1").evaluated.fit.model
    backup = model.read_bytes()
    model.write_bytes(b"rot")
    outcome = two_champions.run(get_day(27))
    assert outcome.champion == "2024-01-28.1" and "champion" in [finding.check for finding in outcome.findings]
    model.write_bytes(backup)
    verification = cli("verify", two_champions.config, "--json").json
    assert verification["status"] == "verified" and "compared with the champion alone" in verification["notes"][0]


def test_rollback_requires_previous_champion(one_champion, cli):
    assert "no earlier champion" in cli("rollback", one_champion.config).err


def test_rollback_pins_champion_until_next_promote(two_champions, cli):
    assert cli("rollback", two_champions.config, "--reason", "alerts doubled", "--by", "on call").code == 0
    assert "a rollback has pinned 2024-01-26.1" in two_champions.publish(get_day(27)).promotion.reason
    assert cli("versions", two_champions.config, "--json").json["champion"] == "2024-01-26.1"
    assert cli("promote", two_champions.config, "--version", "2024-01-28.1", "--reason", "fixed").code == 0
    assert two_champions.set(imbalance={"k_neighbors": 4}).publish(get_day(27)).promotion.promoted
    assert cli("rollback", two_champions.config, "--json").json["champion"] == "2024-01-28.1"
    assert cli("rollback", two_champions.config, "--json").json["champion"] == "2024-01-26.1"
    entries = cli("log", two_champions.config, "--json").json["entries"]
    assert (entries[2]["event"]["kind"], entries[2]["by"], entries[2]["reason"]) == (
        "rolled_back",
        "on call",
        "alerts doubled",
    )
    assert entries[4]["reason"] == "fixed" and "@" in entries[4]["by"]
    assert "Did you mean" in cli("promote", two_champions.config, "2024-01-28.7", "--reason", "typo").err
    assert passes_verification(cli, two_champions)


def test_rollback_during_run_keeps_original_target(two_champions, caplog):
    newest = two_champions.open().log.champion
    config = load_config(two_champions.config)
    requested_at = datetime.now(UTC)
    two_champions.publish(get_day(27))
    queued = two_champions.copy(two_champions.directory.with_name("queued"))
    assert roll_back_champion(load_config(queued.config), None, "", requested_at=requested_at) == "2024-01-26.1"

    roll_back_champion(config, newest, "")
    with ThreadPoolExecutor(1) as pool, open_writer(config) as writer:
        rollback = pool.submit(roll_back_champion, config, None, "")
        wait_until(lambda: "Waiting for another command" in caplog.text, poll_interval=0.02)
        writer.append(PromotedEvent(version="2024-01-28.1"), "as a run that ends now would")
    assert rollback.result() == two_champions.open().log.champion == "2024-01-26.1"


@pytest.mark.parametrize("part", ["model", "manifest"])
def test_corrupt_champion_does_not_block_later_run(one_champion, cli, part):
    archive = one_champion.open()
    ref = archive.read_manifest().evaluated.fit.model if part == "model" else archive.get_published_event().manifest
    backup = (one_champion.archive / ref).read_bytes()
    (one_champion.archive / ref).write_bytes(b"rot")
    outcome = one_champion.run(get_day(26))
    assert outcome.champion == "2024-01-27.1" and "champion" in [finding.check for finding in outcome.findings]
    (one_champion.archive / ref).write_bytes(backup)
    assert passes_verification(cli, one_champion)
    [note] = cli("verify", one_champion.config, "--json").json["notes"]
    assert "2024-01-27.1 was promoted without a comparison" in note


def test_rerun_repairs_corrupt_champion(one_champion, cli):
    (one_champion.archive / one_champion.open().read_manifest().evaluated.fit.model).write_bytes(b"rot")
    assert one_champion.publish(get_day(25)).version == "2024-01-26.2" and cli("verify", one_champion.config).code == 0


def test_run_after_a_backfill_promotes_the_unchanged_version(project, cli):
    assert not project.write(simulate_table()).publish(hold="it is a backfill").promotion.promoted
    outcome = project.run()
    assert (outcome.status, outcome.champion) == ("unchanged", "2024-01-24.1")
    assert project.run().head == outcome.head and passes_verification(cli, project)


def test_reverted_config_restores_its_version_unless_manually_promoted(one_champion, cli):
    assert one_champion.set(imbalance={"k_neighbors": 4}).publish(get_day(25)).promotion.promoted
    assert one_champion.set(imbalance={"k_neighbors": None}).run(get_day(25)).champion == "2024-01-26.1"
    cli("promote", one_champion.config, "2024-01-26.2", "--reason", "preferred")
    assert one_champion.run(get_day(25)).champion == "2024-01-26.2"
    assert passes_verification(cli, one_champion)


def test_unscored_version_does_not_block_promotion(project, cli, tmp_path):
    project.write(simulate_table().with_columns(set_where(get_day(20) <= DAY, "event", 0)))
    assert project.publish(protocol=WITHOUT_LABEL_VOLUME).evaluated.scores is None
    manually_promoted = project.copy(tmp_path / "by hand")
    assert cli("promote", manually_promoted.config, "--reason", "any model", "--force").code == 0
    for unscored in (project, manually_promoted):
        assert unscored.publish(get_day(19)).promotion.promoted and passes_verification(cli, unscored)
