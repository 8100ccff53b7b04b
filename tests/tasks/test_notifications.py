"""Real notification blocks that send to a webhook server on loopback."""

import pytest
from prefect import get_client
from simulator import get_day
from webhook_server import BLOCKS, SECRET, configure_notifications, start_recording_server

import foldproof
from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import UsageError


def read_run_log(project, server):
    with connect_to_server(server), get_client(sync_client=True) as client:
        runs = client.read_flow_runs(sort="START_TIME_DESC")
        run = next(run for run in runs if run.parameters.get("config") == str(project.config))
        logs = client.request("POST", "/logs/filter", json={"logs": {"flow_run_id": {"any_": [str(run.id)]}}})
    return "\n".join(f"{line['level']} {line['message']}" for line in logs.json())


@pytest.mark.parametrize("kind", BLOCKS)
def test_failed_delivery_is_reported_without_webhook_secret(project, server, cli, kind):
    with start_recording_server(403) as inbox:
        configure_notifications(project, server, inbox, kind)
        result = cli("run", project.config)
    assert result.code == 3 and len(inbox.received) == 1
    log = read_run_log(project, server)
    assert '40 The notification "foldproof nightly/sim: Refused" was NOT delivered' in log
    assert "'notify_on_failure' finished running successfully" not in log
    assert "NOT delivered" in result.err and "HTTP 403" in result.err
    assert SECRET not in log + result.err + result.out


def test_only_refused_and_failed_runs_notify(published, server):
    with start_recording_server() as inbox:
        configure_notifications(published, server, inbox, "custom-webhook")
        assert foldproof.run(published.config).status == "unchanged"
        assert foldproof.run(published.config, get_day(30)).status == "refused"
        with pytest.raises(UsageError, match="subsample"):
            foldproof.run(published.set(model={"subsample": 9}).config)
    refused, failed = inbox.received
    assert "Refused. The source is stale" in refused and "subsample" in failed


def test_invalid_config_notifies_on_first_run(project, server):
    with start_recording_server() as inbox:
        configure_notifications(project, server, inbox)
        with pytest.raises(UsageError, match="foldz"):
            foldproof.run(project.set(split={"foldz": 2}).config)
    [message] = inbox.received
    assert "Did you mean 'folds'" in message


def test_broken_config_notifies_last_valid_block(project, server):
    with start_recording_server() as inbox:
        configure_notifications(project, server, inbox)
        assert foldproof.run(project.config).status == "refused"
        assert foldproof.run(project.set(schedule={"notify": "slack-webhook/mistyped"}).config).status == "refused"
        project.config.write_text("[schedule")
        with pytest.raises(UsageError):
            foldproof.run(project.config)
        project.config.unlink()
        with pytest.raises(UsageError):
            foldproof.run(project.config)
        expected = ["Refused", "Refused", "not a TOML file", "Cannot read the config"]
        assert all(fragment in message for fragment, message in zip(expected, inbox.received, strict=True))
        assert foldproof.run(project.set(schedule={"notify": None}).config).status == "refused"
        project.config.unlink()
        with pytest.raises(UsageError):
            foldproof.run(project.config)
    assert len(inbox.received) == 4
