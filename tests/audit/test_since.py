"""Incremental verification, with `--since` and on a schedule."""

from datetime import date, timedelta

import pytest
from simulator import Project, forge_version, get_day, replace_path, simulate_table

from foldproof.audit.verification import verify_incrementally
from foldproof.config import load_config

OLD, NEW = "2024-01-23.1", "2024-01-24.1"
SUNDAY = date(2024, 1, 28)


@pytest.fixture(scope="module")
def one_version_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("since") / "project").write(simulate_table(), daily=True)
    project.publish(get_day(22))
    return project


@pytest.fixture
def one_version(one_version_template, tmp_path):
    return one_version_template.copy(tmp_path / "since")


def forge_newest_auc(project):
    forge_version(project, lambda manifest, _: replace_path(manifest, "tested.scores.classes.0.roc_auc", 0.999))


def test_since_recomputes_only_newer_versions(one_version, cli):
    head = one_version.open().log.head
    assert cli("verify", one_version.config, "--since", head, "--json").json["versions"] == []
    one_version.publish()
    verification = cli("verify", one_version.config, "--since", head, "--json").json
    assert [verification[key] for key in ("status", "versions", "since", "verified_before")] == [
        "verified",
        [NEW],
        head,
        1,
    ]
    assert "1 earlier version was not derived again" in cli("verify", one_version.config, "--since", head).out
    forge_newest_auc(one_version)
    assert "roc_auc is recorded as 0.999" in cli("verify", one_version.config, "--since", head).out


def test_since_detects_changed_older_file(one_version, cli):
    head, predictions = one_version.open().log.head, one_version.open().read_manifest().evaluated.predictions
    one_version.publish()
    (one_version.archive / predictions).write_bytes(b"other")
    result = cli("verify", one_version.config, "--since", head, "--json")
    assert (result.code, result.json["status"]) == (4, "failed")
    assert predictions in result.json["discrepancies"][0]


def test_older_version_is_checked_again_after_an_erasure(one_version, cli):
    head = one_version.open().log.head
    assert cli("erase", one_version.config, "--entity", "card-7", "--reason", "asked", "--yes").code == 0
    assert cli("verify", one_version.config, "--since", head, "--json").json["erased"] == [OLD]


def test_unknown_head_fails_and_skips_no_version(one_version, cli):
    verification = cli("verify", one_version.config, "--since", "a" * 64, "--json").json
    assert (verification["status"], verification["versions"]) == ("failed", [OLD])


def test_since_rejects_malformed_digest(one_version, cli):
    assert "64 hex digits" in cli("verify", one_version.config, "--since", "HEAD").err


def test_since_rejects_version_option(one_version, cli):
    assert "Give one" in cli("verify", one_version.config, "--since", "a" * 64, "--version", OLD).err


def verify_after(project, days_later, scheduled=True):
    return verify_incrementally(load_config(project.config), SUNDAY + timedelta(days_later), scheduled=scheduled)


def test_schedule_runs_full_check_every_four_weeks(one_version):
    assert verify_after(one_version, 0).versions == [OLD]
    one_version.publish()
    assert [verify_after(one_version, days).versions for days in (7, 21, 28, 35)] == [[NEW], [], [OLD, NEW], []]
    assert verify_after(one_version, 36, scheduled=False).versions == [OLD, NEW]


def test_failed_check_fails_again_the_next_week(one_version):
    verify_after(one_version, 0)
    one_version.publish()
    forge_newest_auc(one_version)
    assert [verify_after(one_version, days).status for days in (7, 14)] == ["failed"] * 2


def test_schedule_reports_truncated_log_until_manual_check(one_version):
    one_version.publish()
    verify_after(one_version, 0)
    max((one_version.archive / "log").iterdir()).unlink()
    assert all("were cut off" in verify_after(one_version, days).message for days in (7, 28))
    assert verify_after(one_version, 29, scheduled=False).status == verify_after(one_version, 35).status == "verified"
