"""Approval of a champion by a second key."""

import pytest

from foldproof.archive.signing import generate_key, load_key
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.reporting.pages import render_index_page
from foldproof.schemas.events import ApprovedEvent, PromotedEvent, RolledBackEvent

FIRST, SECOND = "2024-01-24.1", "2024-01-24.2"


@pytest.fixture
def pending_approval(published, tmp_path):
    """Return a project whose first version became champion before the rule, and whose second awaits approval."""
    keys = [generate_key(tmp_path / "officer.pem").fingerprint, published.open().log.entries[0].fingerprint]
    promotion = published.set(approval={"keys": keys}, model={"n_estimators": 21}).publish().promotion
    assert not promotion.promoted and f"foldproof approve CONFIG {SECOND}" in promotion.reason
    return published


@pytest.fixture
def run_as_approver(cli, tmp_path, monkeypatch):
    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setenv("FOLDPROOF_KEY", str(tmp_path / "officer.pem"))
            return cli(*arguments, "--reason", "reviewed")

    return run


def test_promotion_requires_approval_by_second_listed_key(pending_approval, cli, run_as_approver):
    config = pending_approval.config
    assert "takes a second one" in cli("approve", config, SECOND, "--reason", "mine").err
    assert "has no approval" in cli("promote", config, SECOND, "--force", "--reason", "mine").err
    assert "has no approval" in cli("rollback", config, SECOND).err
    assert pending_approval.run().champion == FIRST
    assert run_as_approver("promote", config, SECOND).code == 2  # it may only approve

    assert run_as_approver("approve", config, SECOND, "--json").json["promoted"]
    assert pending_approval.open().get_trusted_champion() == SECOND
    assert "has no approval" in cli("rollback", config).err
    assert "older than" in run_as_approver("approve", config, FIRST).out
    assert cli("rollback", config).code == 0 and pending_approval.open().log.champion == FIRST
    publisher = pending_approval.open().log.entries[0].fingerprint
    assert cli("verify", pending_approval.archive, "--key", publisher).code == 0
    assert cli("export", config, "--to", pending_approval.directory / "export.zip", "--json").json["keys"] == [
        publisher
    ]


def test_approval_does_not_promote_rejected_version(pending_approval, cli, run_as_approver):
    worse = pending_approval.set(model={"n_estimators": 1, "max_depth": 1}).publish().version
    assert "materially worse" in run_as_approver("approve", pending_approval.config, worse, "--json").json["held"]
    assert cli("promote", pending_approval.config, worse, "--force", "--reason", "simpler").code == 0


def test_removal_of_approval_rule_is_reported(pending_approval, cli):
    del pending_approval.settings["approval"]
    assert pending_approval.set().run().champion == SECOND
    verification = cli("verify", pending_approval.config)
    assert verification.code == 0 and "dropped the rule" in verification.out
    assert render_index_page(pending_approval.open(), ".").html.count(b"dropped the rule") == 2


@pytest.mark.parametrize(
    ("event", "signer", "expected_problem"),
    [
        (PromotedEvent(version=SECOND), None, "without the approval"),
        (RolledBackEvent(version=SECOND), None, "without the approval"),
        (ApprovedEvent(version=SECOND, promoted=True), None, "published it"),
        (ApprovedEvent(version=SECOND, promoted=True), "stranger.pem", "not listed in [approval]"),
    ],
)
def test_verify_detects_unapproved_promotion(pending_approval, cli, tmp_path, event, signer, expected_problem):
    key_from = (lambda _: generate_key(tmp_path / signer)) if signer else load_key
    with open_writer(load_config(pending_approval.config), key_from) as archive:
        archive.append(event, "")
    verification = cli("verify", pending_approval.config)
    assert verification.code == 4 and expected_problem in verification.out
