"""Verification of promotions that violate the rule but are signed with a valid key."""

import shutil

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
    simulate_table,
)

from foldproof.archive.reader import add_manifest
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.schemas.events import PromotedEvent, RolledBackEvent
from foldproof.schemas.metrics import Interval, PromotionDecision
from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow

FIRST, WORSE, GOOD = "2024-01-26.1", "2024-01-27.1", "2024-01-27.2"
UNCOMPARED = PromotionDecision(promoted=True, reason="it clearly beats chance", comparison=None)


@pytest.fixture(scope="module")
def three_versions_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("history") / "project").write(
        simulate_table(days=27, rows=500), "parquet"
    )
    assert project.set(imbalance={"strategies": ["none"]}).publish(get_day(25)).promotion.promoted
    worse = project.set(model={"n_estimators": 1, "max_depth": 1}).publish(get_day(26)).promotion
    assert "materially worse" in worse.reason and project.open().log.champion == FIRST
    assert project.set(model={"n_estimators": 20, "max_depth": None}).publish(get_day(26)).promotion.promoted
    return project


@pytest.fixture
def three_versions(three_versions_template, tmp_path):
    """Return a project in which FIRST was the champion, WORSE was rejected, and GOOD was promoted."""
    return three_versions_template.copy(tmp_path / "history")


def rewrite_log_from(project, sequence, *events):
    for path in sorted((project.archive / "log").iterdir())[sequence - 1 :]:
        path.unlink()
    with open_writer(load_config(project.config)) as archive:
        for event in events:
            archive.append(event, "")


def forge_promotion(project, version, promotion):
    """Republish `version` as if its run had made the decision `promotion`."""
    archive = project.open()
    manifest, original = (
        replace_path(archive.read_manifest(version), "promotion", promotion),
        archive.get_published_event(version),
    )
    rewrite_log_from(project, archive.versions[version].entry.sequence)
    with open_writer(load_config(project.config)) as writer:
        forged = manifest.get_event_fields() | {"manifest": add_manifest(manifest, writer.objects)[0]}
        writer.append(original.copy_with(**forged), "")


def verify_with_and_without_values(cli, project):
    """Return the JSON results of `verify` with the row values, and after deleting them."""
    with_values = cli("verify", project.archive, "--json").json
    shutil.rmtree(project.archive / "values")
    return with_values, cli("verify", project.archive, "--json").json


def assert_detected(cli, project, problem):
    for result in verify_with_and_without_values(cli, project):
        [discrepancy] = result["discrepancies"]
        assert result["status"] == "failed" and problem in discrepancy


def test_forced_promotion_verifies_with_note(three_versions, cli):
    assert cli("promote", three_versions.config, WORSE, "--reason", "simpler", "--force").code == 0
    for result in verify_with_and_without_values(cli, three_versions):
        assert (result["versions"], result["discrepancies"]) == ([FIRST, WORSE, GOOD], [])
        [note] = result["notes"]
        assert f"{WORSE} was promoted by force in log/00000004.json, though it is materially worse than {GOOD}" in note


def test_verify_notes_undeclared_forced_promotion(three_versions, cli):
    rewrite_log_from(three_versions, 4, PromotedEvent(version=WORSE), PromotedEvent(version=GOOD))
    [note] = cli("verify", three_versions.archive, "--json").json["notes"]
    assert "log/00000004.json, which does not say that it was forced, though it is materially worse" in note


def test_verify_detects_false_missing_column_claim(three_versions, cli):
    forge_promotion(three_versions, WORSE, replace_path(UNCOMPARED, "champion_lacks_column", True))
    [discrepancy] = cli("verify", three_versions.archive, "--json").json["discrepancies"]
    assert f"it was not compared with the champion {FIRST}" in discrepancy


@pytest.mark.parametrize(
    ("field", "forged_value", "problem"),
    [
        ("anchor", None, f"it was not compared with the reference model {FIRST}"),
        ("anchor.champion", WORSE, f"it was compared with {WORSE}, which was not the reference model"),
        ("anchor.gain.low", 0.001, "the gain over the reference model.low is recorded as 0.001"),
    ],
)
def test_verify_detects_forged_reference_comparison(three_versions, cli, field, forged_value, problem):
    promotion = three_versions.set(imbalance={"seed": 1}).publish(get_day(26)).promotion
    assert (promotion.promoted, promotion.comparison.champion, promotion.reference.champion) == (True, GOOD, FIRST)
    forge_version(three_versions, lambda manifest, _: replace_path(manifest, f"promotion.{field}", forged_value))
    assert problem in " ".join(cli("verify", three_versions.archive, "--json").json["discrepancies"])


def test_verify_detects_promotion_despite_pooled_loss(project, cli):
    project.write(simulate_table(days=36)).set(imbalance={"strategies": ["none"]}).publish(get_day(20))
    project.set(model={"n_estimators": 8, "max_depth": 1})
    cautious = replace_path(CURRENT_PROTOCOL, "promotion.succession.doubt", 1.8)
    for day_index in (23, 26):
        project.publish(get_day(day_index), protocol=cautious, hold="it is a backfill")
    manifest = project.publish(get_day(29), protocol=cautious)
    assert "on 2 earlier windows" in manifest.promotion.reason
    forge_promotion(project, manifest.version, replace_path(manifest.promotion, "promoted", True))
    assert_detected(cli, project, "on 2 earlier windows")


def test_verify_detects_promotion_without_comparison(three_versions, cli):
    forge_promotion(three_versions, WORSE, UNCOMPARED)
    assert_detected(
        cli, three_versions, f"log/00000002.json promotes it, though it was not compared with the champion {FIRST}"
    )


def test_verify_detects_promotion_of_worse_version(three_versions, cli):
    forge_promotion(
        three_versions, WORSE, replace_path(three_versions.open().read_manifest(WORSE).promotion, "promoted", True)
    )
    assert_detected(cli, three_versions, f"promotes it, though it is materially worse than {FIRST}")


def test_verify_needs_values_to_detect_forged_comparison(three_versions, cli):
    original = three_versions.open().read_manifest(WORSE).promotion.comparison
    inflated = replace_path(original, "gain", Interval(value=0.02, low=0.01, high=0.03))
    forge_promotion(three_versions, WORSE, replace_path(UNCOMPARED, "comparison", inflated))
    with_values, without = verify_with_and_without_values(cli, three_versions)
    assert "the gain over the champion.value is recorded as 0.02" in with_values["discrepancies"][0]
    assert "materially worse" in with_values["discrepancies"][-1]
    assert without["status"] == "partial" and "with the champion" in without["not_checked"][-1]


def test_verify_notes_corrupt_champion_claim(three_versions, cli):
    forge_promotion(three_versions, WORSE, replace_path(UNCOMPARED, "champion_damaged", True))
    for result in verify_with_and_without_values(cli, three_versions):
        [note] = result["notes"]
        assert f"{WORSE} was promoted without a comparison in log/00000002.json" in note


def test_verify_detects_comparison_with_wrong_version(three_versions, cli):
    rewrite_log_from(three_versions, 3, PromotedEvent(version=WORSE), three_versions.open().get_published_event(GOOD))
    assert_detected(
        cli, three_versions, f"log/00000004.json promotes it, though it was not compared with the champion {WORSE}"
    )


def test_verify_detects_promotion_over_pinned_champion(three_versions, cli):
    rewrite_log_from(three_versions, 3, RolledBackEvent(version=FIRST), three_versions.open().get_published_event(GOOD))
    assert_detected(cli, three_versions, f"promotes it, though a rollback has pinned {FIRST}")


@pytest.mark.parametrize(
    ("version", "claim", "problem"),
    [
        (WORSE, UNCOMPARED, f"it was not compared with the champion {GOOD}"),
        (WORSE, replace_path(UNCOMPARED, "promoted", False), f"it was not compared with the champion {GOOD}"),
        (FIRST, UNCOMPARED, "the archive has a scored version with a later as-of"),
    ],
)
def test_verify_detects_forged_automatic_promotion_entry(three_versions, cli, version, claim, problem):
    rewrite_log_from(three_versions, 4, PromotedEvent(version=version, promotion=claim))
    assert_detected(cli, three_versions, f"{version}: log/00000004.json promotes it, though {problem}")


def test_verify_detects_first_promotion_with_too_few_positives(project, cli):
    few = simulate_table().with_columns(set_where((get_day(20) <= DAY) & (pl.col("id") % 8 > 0), "event", 0))
    assert "10 of each class are needed" in project.write(few).publish(protocol=WITHOUT_LABEL_VOLUME).promotion.reason
    assert project.open().log.champion is None
    event = project.open().get_published_event()
    rewrite_log_from(project, 1, replace_path(event, "promoted", True))
    assert "is not the manifest that the log's entry" in cli("verify", project.archive).out

    rewrite_log_from(project, 1, event)
    forge_version(project, lambda manifest, _: replace_path(manifest, "promotion", UNCOMPARED))
    rewrite_log_from(project, 1, replace_path(project.open().get_published_event(), "promoted", True))
    assert_detected(cli, project, "10 of each class are needed")
