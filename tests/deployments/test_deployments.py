import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from prefect import flow, get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.workers.process import ProcessWorker
from simulator import ROOT, get_day, simulate_table

from foldproof.config import load_config
from foldproof.deployments.local import connect_to_server
from foldproof.tasks import runner

pytestmark = pytest.mark.slow


def test_prefect_yaml_deployment_runs_on_process_worker(project, server, tmp_path):
    project.write(simulate_table())
    names = {"FOLDPROOF_NAME": "team", "FOLDPROOF_CONFIG": str(project.config), "FOLDPROOF_POOL": "pool"}
    environment = os.environ | names | {"PREFECT_HOME": str(tmp_path / "prefect")}

    def run_prefect_cli(*arguments):
        command = [Path(sys.executable).with_name("prefect"), "--no-prompt", *arguments]
        process = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    with connect_to_server(server), get_client(sync_client=True) as client:
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name="pool", type="process", base_job_template=template))
        run_prefect_cli("deploy", "--all", "--prefect-file", ROOT / "deployments" / "prefect.yaml")
        deployments = [
            client.read_deployment_by_name(f"{flow}/team")
            for flow in ("nightly", "verify", "ingest", "backfill", "promote", "rollback")
        ]
        run = client.create_flow_run_from_deployment(deployments[0].id, parameters={"as_of": "2024-01-23"})
        run_prefect_cli("worker", "start", "--pool", "pool", "--run-once")
        assert client.read_flow_run(run.id).state.message == "Published: 2024-01-23.1"


def test_wait_for_data_stops_after_configured_retries(project, server, caplog):
    config = load_config(project.write(simulate_table()).set(schedule={"retries": 2, "retry_seconds": 1}).config)
    with connect_to_server(server):
        flow(lambda: runner.wait_for_data(config, get_day(24), datetime.now(UTC)), name="waiting")()
    failures = [line for line in caplog.messages if line.startswith("Task run failed with exception")]
    assert len(failures) == 3 and all("stale" in failure for failure in failures)


def test_scheduled_as_of_is_previous_day_in_configured_time_zone(project):
    due = datetime(2024, 3, 10, 2, tzinfo=UTC)
    assert str(load_config(project.config).get_scheduled_as_of(due)) == "2024-03-09"
    assert (
        str(load_config(project.set(data={"timezone": "America/New_York"}).config).get_scheduled_as_of(due))
        == "2024-03-08"
    )


def test_serve_rejects_duplicate_config_names(project, cli):
    assert "Two configs have the name sim" in cli("serve", project.config, project.create_sibling("other").config).err
