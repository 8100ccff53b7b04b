"""`verify` reports "verified" only if it established everything that was requested."""

import shutil
from datetime import date

import pytest
from simulator import forge_version, replace_path

from foldproof.audit.replay import open_replayer
from foldproof.audit.verification import verify_incrementally
from foldproof.config import load_config

VERSION = "2024-01-24.1"
TODAY = date(2024, 1, 28)


def forge_failing_replay(project):
    """Record a protocol under which training gives other bytes, and another Python version."""
    forge_version(
        project,
        lambda manifest, _: replace_path(
            replace_path(manifest, "method.fitting.rows_for_bins", 50), "software.python", "3.0.0"
        ),
    )


def test_failed_replay_with_other_software_is_partial(published, cli):
    forge_failing_replay(published)
    result = cli("verify", published.config, "--replay", "--json")
    assert (result.code, result.json["status"], result.json["not_replayed"]) == (5, "partial", [VERSION])
    text = cli("verify", published.config, "--replay").out
    assert "Verified" not in text and f"did not confirm {VERSION}" in text and "differs in python" in text


def test_successful_replay_with_other_software_is_verified(published, cli):
    forge_version(published, lambda manifest, _: replace_path(manifest, "software.python", "3.0.0"))
    result = cli("verify", published.config, "--replay", "--json")
    assert (result.code, result.json["replayed"], result.json["not_replayed"]) == (0, [VERSION], [])


def test_replay_is_partial_if_champion_has_erased_rows(published, cli):
    assert cli("erase", published.config, "--entity", "card-7", "--reason", "requested", "--yes").code == 0
    experiment = published.publish(experiment=True)
    assert published.open().log.champion == VERSION
    result = cli("verify", published.config, "--replay", "--json")
    assert (result.code, result.json["replayed"], result.json["not_replayed"]) == (5, [experiment.version], [VERSION])
    assert cli("verify", published.config, "--replay", "--version", experiment.version).code == 0


def test_since_is_partial_if_all_values_are_missing(published, cli):
    head = published.open().log.head
    shutil.rmtree(published.archive / "values")
    result = cli("verify", published.config, "--since", head, "--json")
    assert (result.code, result.json["status"]) == (5, "partial") and "values/" in result.json["not_checked"][0]


def test_empty_version_is_usage_error(published, cli):
    result = cli("verify", published.config, "--version", "")
    assert result.code == 2 and "--version is empty" in result.err


@pytest.fixture
def verify_on_schedule(published):
    config = load_config(published.config)
    with open_replayer(config) as replay:
        yield lambda with_replay: verify_incrementally(
            config, TODAY, scheduled=True, replay=replay if with_replay else None
        )


def test_scheduled_replay_ignores_checkpoint_without_replay(verify_on_schedule):
    assert verify_on_schedule(False).status == "verified"
    assert [verify_on_schedule(True).replayed for _ in range(2)] == [[VERSION], []]


def test_scheduled_replay_stays_partial_after_failed_replay(published, verify_on_schedule):
    forge_failing_replay(published)
    results = [verify_on_schedule(True) for _ in range(2)]
    assert [verification.exit_code for verification in results] == [5, 5] and "did not confirm" in results[1].message
