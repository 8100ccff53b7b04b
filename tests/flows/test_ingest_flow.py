"""The flow `ingest`, and scheduled runs that only ingest."""

import json
from datetime import UTC, datetime, time

from deployment_helpers import run_deployed
from simulator import get_day, simulate_table
from webhook_server import configure_notifications, start_recording_server

import foldproof
from foldproof.flows.nightly import ingest, nightly


def get_due_time(number):
    return datetime.combine(get_day(number + 1), time(2), UTC)


def test_catch_up_respects_retrain_every_and_manual_run_trains(project, server):
    project.set(schedule={"retrain_every": "2d"}).write(simulate_table()).publish(get_day(20))
    state = run_deployed(nightly, project, server, get_due_time(23))
    assert state.message == "Ingested: 2024-01-24. Caught up 2 missed runs."
    assert [entry.event.kind for entry in project.open().log.entries[1:]] == ["ingested", "published", "ingested"]
    assert run_deployed(nightly, project, server).message == "Published: 2024-01-24.1"


def test_ingest_command_reports_status_and_lineage(project, cli):
    project.set(openlineage={"file": "events.jsonl"}).write(simulate_table())
    result = cli("ingest", project.config, "--as-of", "2024-01-03", "--json").json
    assert (result["status"], result["version"], len(result["ingested_days"])) == ("ingested", None, 3)
    assert "unchanged as of 2024-01-03" in cli("ingest", project.config, "--as-of", "2024-01-03").out
    refused = foldproof.ingest(project.config, "2024-02-05")
    assert (refused.status, refused.exit_code) == ("refused", 3)
    events = list(map(json.loads, (project.directory / "events.jsonl").read_text().splitlines()))
    assert [event["eventType"] for event in events[1::2]] == ["COMPLETE", "COMPLETE", "FAIL"]
    assert (events[1]["job"]["name"], events[1]["outputs"][0]["name"]) == ("ingest.sim", "sim.archive")


def test_scheduled_ingestion_notifies_of_alarm(project, server):
    project.write(simulate_table()).publish(get_day(21))
    with start_recording_server() as inbox:
        configure_notifications(project.set(data={"exclude": ["amount"]}), server, inbox)
        assert run_deployed(ingest, project, server, get_due_time(22)).message == "Ingested: 2024-01-23"
    [message] = inbox.received
    assert "foldproof ingest/sim: Alarm" in message and "cannot score" in message
