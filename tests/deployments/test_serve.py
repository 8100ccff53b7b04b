"""`foldproof serve`, as a real process with its own server."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
import polars as pl
import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import LogFilter, TaskRunFilter
from prefect.states import Cancelling, Scheduled
from simulator import Project, get_day, simulate_table, wait_until
from webhook_server import start_recording_server

MARKUP = "<img src=x> **b** [a](//example.org) | $x$"
ZONE = "Pacific/Auckland"


@dataclass
class ServeProcess:
    process: subprocess.Popen
    url: str
    password: str
    links: dict
    environment: dict
    manual_project: Project
    scheduled_project: Project
    due: datetime

    @contextmanager
    def open_client(self):
        with SyncPrefectClient(f"{self.url}/api", auth_string=self.password) as client:
            yield client

    def start_run(self, deployment, state=None, **parameters):
        with self.open_client() as client:
            registered = client.read_deployment_by_name(deployment)
            return client.create_flow_run_from_deployment(registered.id, parameters=parameters, state=state).id

    def wait_for_final_state(self, run):
        with self.open_client() as client:
            return wait_until(lambda: (state := client.read_flow_run(run).state).is_final() and state)

    def read_errors(self, run):
        """Return the errors in the log of `run`, after its process has exited."""
        self.wait_for_final_state(run)
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if str(run) in child.environ().values():
                    child.wait(60)
        with self.open_client() as client:
            return [log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [run]}, level={"ge_": 40}))]


@pytest.fixture(scope="module")
def proxy():
    with start_recording_server(502) as running:
        yield running


@pytest.fixture(scope="module")
def served(tmp_path_factory, proxy, server):
    """Start `serve` on a database that a server without block types has already used."""
    directory = tmp_path_factory.mktemp("served")
    frame = simulate_table().with_columns(
        pl.col("when").dt.epoch("s").alias(MARKUP)
    )  # a time-like column, so the summary shows its name
    manual_project = Project(directory / "by hand").write(frame).set(name="by-hand", schedule={"cron": "0 0 29 2 *"})
    manual_project.set(schedule={"notify": "slack-webhook/nobody"})
    due = datetime.now(ZoneInfo(ZONE)) + timedelta(seconds=70)  # `serve` must have registered the schedule by then
    until_yesterday = simulate_table().with_columns(pl.col("when") + (due.date() - get_day(24)))
    scheduled_project = Project(directory / "by cron").write(until_yesterday, daily=True)
    max(scheduled_project.days.iterdir()).rename(directory / "late.csv")
    schedule = {"cron": f"{due.minute} {due.hour} * * * {due.second}", "retries": 200, "retry_seconds": 2}
    scheduled_project.set(name="by-cron", data={"timezone": ZONE}, schedule=schedule)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
    environment |= {"http_proxy": f"http://{proxy.address}", "no_proxy": "corp.example"}
    # Meant for another server, so no run may use them.
    environment |= {"PREFECT_API_KEY": "pnu_other", "PREFECT_API_AUTH_STRING": "for:another"}
    command = [
        sys.executable,
        "-m",
        "foldproof",
        "serve",
        manual_project.config,
        scheduled_project.config,
        "--port",
        "0",
    ]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            output = wait_until(lambda: "Serving." in (text := (directory / "log").read_text()) and text)
            url, password = re.search(r"Open (\S+)/v2 and enter the password that is in (.*)", output).groups()
            links = dict(re.findall(r"^(\S+) \(.*\): (\S+)$", output, re.MULTILINE))
            with open(password) as file:  # noqa: PTH123
                yield ServeProcess(
                    process, url, file.read(), links, environment, manual_project, scheduled_project, due
                )
        finally:
            process.terminate()


def test_deployments_of_both_configs_are_registered(served):
    flows = ("nightly", "verify", "ingest", "backfill", "promote", "rollback")
    assert set(served.links) == {f"{flow}/{name}" for flow in flows for name in ("by-hand", "by-cron")}
    with served.open_client() as client:
        [weekly] = client.read_deployment_by_name("verify/by-cron").schedules
        form = client.read_deployment_by_name("nightly/by-hand").parameter_openapi_schema["properties"]
        assert client.read_block_type_by_slug("slack-webhook")
        assert "reason" in client.read_deployment_by_name("promote/by-hand").parameter_openapi_schema["required"]
    assert list(form) == ["config", "as_of", "strategy", "ratio", "reason"]
    assert (weekly.schedule.cron, weekly.schedule.timezone) == ("0 5 * * 0", ZONE)
    assert all(field["type"] == "string" and field["description"] for field in form.values())


def test_server_is_inaccessible_to_other_machines_users_and_origins(served):
    [server] = [
        child for child in psutil.Process(served.process.pid).children() if "server_process" in str(child.cmdline())
    ]
    assert {port.laddr.ip for port in server.net_connections() if port.status == "LISTEN"} == {"127.0.0.1"}
    assert served.password not in str(server.cmdline())
    flows, foreign = f"{served.url}/api/flows/", {"Origin": "http://other.example"}
    assert httpx.post(flows, json={"name": "x"}, trust_env=False).status_code in (401, 403)
    signed_in = httpx.post(
        flows, json={"name": "x"}, auth=tuple(served.password.split(":")), headers=foreign, trust_env=False
    )
    assert signed_in.status_code == 403 and "access-control-allow-origin" not in signed_in.headers


def test_rerun_from_the_ui(served, page):
    page.goto(served.links["nightly/by-hand"])
    page.locator("input[type=password]").fill(served.password)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    page.get_by_role("textbox", name=re.compile("^as_of")).fill("2024-01-23")
    page.get_by_role("textbox", name=re.compile("^reason")).fill("labels were corrected")
    page.wait_for_timeout(1000)  # the form debounces its input
    page.get_by_role("button", name="Submit").click()
    page.get_by_role("link", name="View run").click()
    page.wait_for_url("**/flow-run/**")
    assert (
        served.wait_for_final_state(re.search(r"flow-run/([\w-]+)", page.url)[1]).message == "Published: 2024-01-23.1"
    )
    page.reload()
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_text("fold 1: smote 0.5").first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    for shown in ("by-hand-guards", "by-hand-candidates", "PROGRESS"):
        page.get_by_text(shown).first.wait_for()
    page.get_by_text("by-hand-summary").first.click()
    page.get_by_text("by-hand: published 2024-01-23.1").first.wait_for()
    page.get_by_text("evaluated rows are synthetic").first.wait_for()
    page.wait_for_function(
        "[...document.querySelectorAll('main img')].filter(img => img.naturalWidth > 100).length >= 4"
    )
    page.get_by_text(MARKUP, exact=False).first.wait_for()
    assert page.locator("main img[src='x'], main a[href*='example.org']").count() == 0
    assert served.manual_project.open().log.entries[-1].reason == "labels were corrected"
    page.get_by_role("link", name="Report", exact=True).click()
    page.locator("#verdict").wait_for()
    report = page.url
    page.goto(report.rpartition("/")[0] + "/")
    page.locator("#champions").get_by_role("link", name="2024-01-23.1").click()
    page.locator("#verdict").wait_for()
    anonymous_response = httpx.get(report, trust_env=False)
    assert anonymous_response.status_code == 401 and "2024" not in anonymous_response.text
    assert page.outside == []


def test_concurrent_form_submissions_all_succeed(served):
    """Send requests as the UI does, without the retries of Prefect's client."""
    with httpx.Client(base_url=f"{served.url}/api", auth=tuple(served.password.split(":")), trust_env=False) as api:
        token = api.get("/csrf-token", params={"client": "ui"}).json()["token"]
        api.headers.update({"Prefect-Csrf-Token": token, "Prefect-Csrf-Client": "ui"})
        form = f"/deployments/{served.links['verify/by-hand'].rpartition('/')[2]}/create_flow_run"
        later = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}}
        with ThreadPoolExecutor(4) as executor:
            status_codes = list(executor.map(lambda _: api.post(form, json=later, timeout=60).status_code, range(40)))
    assert set(status_codes) == {201}


def test_scheduled_run_waits_for_late_file(served):
    with served.open_client() as client:
        waiting = wait_until(
            lambda: [
                run
                for run in client.read_task_runs(task_run_filter=TaskRunFilter(name={"like_": "wait"}))
                if run.name.startswith("wait") and run.run_count > 1
            ]
        )
    rollback = served.start_run("rollback/by-cron")
    errors = served.read_errors(rollback)  # while the training run still waits
    (served.scheduled_project.directory.parent / "late.csv").rename(served.scheduled_project.days / "late.csv")
    assert len(errors) == 1 and "`version` in the form" in errors[0], errors
    assert (
        served.wait_for_final_state(waiting[0].flow_run_id).message
        == f"Published: {served.due.date() - timedelta(1)}.1"
    )


def test_late_run_with_stale_source_is_refused_once(served):
    entries = len(served.manual_project.open().log.entries)
    stale = served.start_run("nightly/by-hand", Scheduled(scheduled_time=datetime(2024, 1, 27, 2, tzinfo=UTC)))
    refused = served.wait_for_final_state(stale)
    assert refused.name == "Refused" and "before the as-of 2024-01-26" in refused.message
    assert served.read_errors(stale)[0] == refused.message and not any(
        "Engine" in line for line in served.read_errors(stale)
    )
    assert [entry.event.kind for entry in served.manual_project.open().log.entries[entries:]] == ["refused"]


def test_canceled_run_logs_one_error(served):
    run = served.start_run("backfill/by-cron", first="2024-01-01", last="2024-01-30")
    with served.open_client() as client:
        wait_until(lambda: client.read_task_runs(task_run_filter=TaskRunFilter(flow_run_id={"any_": [run]})), 60)
        client.set_flow_run_state(run, Cancelling())
    assert served.read_errors(run) == ["The run was stopped. The archive is intact; Retry runs it again."]


def test_ctrl_c_during_a_run_stops_everything_cleanly(served, proxy):
    run = served.start_run("backfill/by-hand", first="2024-01-15", last="2024-01-22")
    with served.open_client() as client:
        wait_until(lambda: client.read_flow_run(run).state.is_running())
    children = psutil.Process(served.process.pid).children(recursive=True)
    os.killpg(served.process.pid, signal.SIGINT)
    assert served.process.wait(60) == 0
    assert psutil.wait_procs(children, 10)[1] == []
    output = (served.manual_project.directory.parent / "log").read_text()
    assert output.endswith("Stopped.\n") and served.password not in output and "Traceback" not in output
    assert "nightly/by-hand Refused. The source is stale" in output
    assert "no notification block 'slack-webhook/nobody'" in output.partition("Serving.")[0]
    assert '"foldproof nightly/by-hand: Refused" was NOT delivered' in output
    assert proxy.received == []
