"""The states, logs and artifacts that a flow run shows to the operator."""

import subprocess
import sys

import polars as pl
import pytest
from deployment_helpers import run_deployed
from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter, LogFilter
from prefect.flow_engine import run_flow
from prefect.states import AwaitingRetry, Running
from simulator import DAY, get_day, simulate_table, wait_until

from foldproof.deployments.local import connect_to_server
from foldproof.flows.lifecycle import hold_liveness_lock, report_dead_runs
from foldproof.flows.nightly import nightly
from foldproof.flows.upkeep import promote

CRASH_SCRIPT = """
import os, sys
from foldproof.flows.lifecycle import hold_liveness_lock
with hold_liveness_lock(sys.argv[1]):
    os._exit(9)
"""


@pytest.fixture
def client(server):
    with connect_to_server(server), get_client(sync_client=True) as client:
        yield client


def test_retry_replaces_previous_attempt_for_same_as_of(project, server, client):
    project.write(simulate_table().filter(get_day(22) >= DAY).with_columns(leak=pl.col("event")))
    refused = run_deployed(nightly, project, server)
    run = refused.state_details.flow_run_id
    assert refused.name == "Refused" and client.read_flow_run(run).name == "sim 2024-01-23"

    project.write(simulate_table())
    client.set_flow_run_state(run, AwaitingRetry(), force=True)
    retried_run = client.read_flow_run(run)
    assert (
        run_flow(nightly, retried_run, retried_run.parameters, return_type="state").message == "Published: 2024-01-23.1"
    )
    artifacts = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run]}))
    assert not [artifact for artifact in artifacts if "refused" in str(artifact.data)]
    assert [artifact.description for artifact in artifacts if artifact.key == "sim-versions"] == [
        "The champion is 2024-01-23.1."
    ]


def test_form_error_names_form_field(published, server, client):
    state = run_deployed(promote, published, server, reason="")
    assert "Give one with `reason` in the form" in state.message
    errors = LogFilter(flow_run_id={"any_": [state.state_details.flow_run_id]}, level={"ge_": 40})
    assert [log.message for log in wait_until(lambda: client.read_logs(errors))] == [state.message]


def test_unchanged_rerun_logs_its_reason(published):
    assert published.run(reason="asked by audit").status == "unchanged"
    assert published.open().log.entries[-1].reason == "asked by audit"


def test_only_run_with_dead_process_is_reported_as_crashed(project, client, capsys):
    project.set(schedule={"notify": "slack-webhook/nobody"})
    dead, live = (
        client.create_flow_run(nightly, parameters={"config": str(project.config)}, state=Running()) for _ in range(2)
    )
    with hold_liveness_lock(str(live.id)):
        subprocess.run([sys.executable, "-c", CRASH_SCRIPT, str(dead.id)])
        assert [run.id for run in report_dead_runs()] == [dead.id] and report_dead_runs() == []
    assert [client.read_flow_run(run.id).state_name for run in (dead, live)] == ["Crashed", "Running"]
    assert '"foldproof nightly/sim: Crashed"' in capsys.readouterr().err
