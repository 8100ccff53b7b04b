"""Pipeline steps as task runs on a real Prefect server: their dependency graph and their retries."""

import threading
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import make_dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter
from services import Dask
from simulator import get_day, simulate_table
from webhook_server import start_recording_server

import foldproof
from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import FoldproofError, Unavailable, create_refusal
from foldproof.pipeline.runner import get_retry_delays
from foldproof.tasks.runner import PrefectRunner


def read_task_runs(project, server):
    """Return the task runs of the project's newest flow run, by name."""
    with connect_to_server(server), get_client(sync_client=True) as client:
        runs = client.read_flow_runs(sort="START_TIME_DESC")
        newest = next(run for run in runs if run.parameters.get("config") == str(project.config))
        run_filter = FlowRunFilter(id={"any_": [newest.id]})
        return {run.name: run for run in client.read_task_runs(flow_run_filter=run_filter)}


def build_dependency_graph(runs):
    """Return the names of each step's upstream steps."""
    names = {run.id: name for name, run in runs.items()}
    graph = defaultdict(set)
    for name, run in runs.items():
        for links in run.task_inputs.values():
            graph[name] |= {names[link.id] for link in links}
    return graph


def count_retries(project, server):
    return {name: run.run_count - 1 for name, run in read_task_runs(project, server).items() if run.run_count > 1}


def assert_folds_are_linked(graph):
    for fold in ("fold 1", "fold 2"):
        assert graph[f"{fold}: smote 0.5"] == {f"{fold}: oversample"}
        assert f"{fold}: smote 0.5" in graph["gather the trials"]


def test_task_graph_shows_step_dependencies(project, server):
    foldproof.run(project.write(simulate_table()).set(split={"folds": 2}).config)
    graph = build_dependency_graph(read_task_runs(project, server))
    assert_folds_are_linked(graph)
    assert graph["split"] == {"read the source", "plan the windows", "compute history features"}
    assert graph["fold 1: oversample"] == {"split"}
    assert graph["select the winner"] == {"split", "gather the trials"}
    assert graph["train"] == {"evaluated model: oversample"}
    assert graph["evaluate"] == {"evaluated model: oversample", "train"}
    assert graph["publish"] == {"assemble the manifest", "assemble the ingestion record", "draw the figures"}
    assert graph["assemble the ingestion record"] == {"check data quality", "compare the served predictions"}
    assert "add the served scores" in graph["monitor production performance"]
    assert [name for name, upstream in graph.items() if not upstream] == ["read the source"]


def test_task_graph_links_step_that_takes_field_of_result(project, server):
    output_type = make_dataclass("Output", ["plan"])

    @flow(name="fields")
    def run_steps(config):
        run = PrefectRunner(0, print)
        run("train", repr, run("impute", lambda: output_type(plan=output_type(plan=None))).plan)

    with connect_to_server(server):
        run_steps(str(project.config))
    assert build_dependency_graph(read_task_runs(project, server))["train"] == {"impute"}


def test_task_graph_includes_fits_on_dask_workers(project, server, tmp_path):
    pytest.importorskip("prefect_dask", reason="the extra dask is not installed")
    with start_recording_server(502) as proxy, closing(Dask(tmp_path, workers=0)) as dask:
        dask.add_worker(http_proxy=f"http://{proxy.address}", no_proxy="corp.example")
        project.write(simulate_table()).set(split={"folds": 2}, compute={"dask": dask.address})
        assert foldproof.run(project.config).status == "published"
    assert_folds_are_linked(build_dependency_graph(read_task_runs(project, server)))
    assert proxy.received == [], "a worker sent its task runs through a proxy"


def create_transient_error():
    failure = Unavailable("The store is down.")
    failure.is_transient = True
    return failure


@pytest.mark.parametrize(
    ("failure", "expected_attempts"),
    [
        (create_transient_error(), 2),
        (Unavailable("A wrong key."), 1),
        (create_refusal("file", "Cut off."), 1),
        (KeyError("a fault"), 1),
    ],
)
def test_only_transient_failure_is_retried_up_to_limit(server, failure, expected_attempts):
    attempts = []

    def step():
        attempts.append(True)
        raise failure

    with connect_to_server(server), pytest.raises(FoldproofError):
        flow(lambda: PrefectRunner(1, print)("step", step), name="failing")()
    assert len(attempts) == expected_attempts


def test_default_retries_outlast_an_outage_of_two_minutes():
    assert get_retry_delays(6) == [2, 4, 8, 16, 32, 64] and get_retry_delays(0) == []


@contextmanager
def run_failing_proxy(store, monkeypatch, caplog, starts_outage, *, stores_request=False):
    """Proxy `store`, failing from the first request that matches `starts_outage` until Prefect logs a retry.

    With `stores_request`, the store executes that request and only its response is lost.
    """
    outage_started = threading.Event()

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not outage_started.is_set() and starts_outage(self):
                outage_started.set()
                if stores_request:
                    assert self.forward_request(body)[0] == 200
            down = outage_started.is_set() and "Retry 1/" not in caplog.text
            status, headers, content = (503, {}, b"") if down else self.forward_request(body)
            headers.pop("Transfer-Encoding", None)
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def forward_request(self, body):
            with closing(HTTPConnection(store.endpoint.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                return response.status, dict(response.getheaders()), response.read()

        do_GET = do_PUT = do_HEAD = do_DELETE = relay

        def log_message(self, *_):
            """Suppress the request log."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay, monkeypatch.context() as patch:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_port}")
        try:
            yield
        finally:
            relay.shutdown()


@pytest.mark.parametrize(
    ("verb", "path", "stores_request", "step"),
    [
        pytest.param("GET", f"/days/{get_day(12)}", False, "read the source", id="while reading"),
        pytest.param("PUT", "/archive/objects/", False, "publish", id="while saving objects"),
        pytest.param("PUT", "/archive/log/", True, "publish", id="after storing the commit"),
    ],
)
def test_store_outage_retries_only_failed_step(
    published, store, server, cli, monkeypatch, caplog, verb, path, stores_request, step
):
    expected = published.open().read_manifest().model_sha256
    remote = published.move_to_bucket(store)

    def starts_outage(request):
        return request.command == verb and path in request.path

    with run_failing_proxy(store, monkeypatch, caplog, starts_outage, stores_request=stores_request):
        outcome = foldproof.run(remote.config)
    assert (outcome.status, outcome.manifest.model_sha256) == ("published", expected)
    assert count_retries(remote, server) == {step: 1}
    verification = cli("verify", remote.config, "--json").json
    assert (verification["status"], verification["versions"], verification["leftovers"]) == (
        "verified",
        ["2024-01-24.1"],
        [],
    )
    assert len(remote.open().log.entries) == 1 and remote.open().log.head == outcome.head


def test_wrong_credential_is_not_retried(project, store, server, monkeypatch):
    project.write(simulate_table()).move_to_bucket(store).set(archive={"path": None})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(Unavailable, match="Check AWS_ACCESS_KEY_ID"):
        foldproof.run(project.config)
    assert read_task_runs(project, server)["read the source"].run_count == 1
