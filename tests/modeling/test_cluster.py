"""Training runs on a real Dask scheduler with two worker processes."""

import _thread
import os
import pickle
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.settings import PREFECT_API_URL, temporary_settings
from services import Dask, find_free_ports, get_listening_addresses
from simulator import forge_version, replace_path, simulate_table, wait_until

from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import Unavailable, UsageError
from foldproof.pipeline.runner import Runner
from foldproof.tasks.logs import require_prefect_reachable

pytest.importorskip("prefect_dask", reason="the extra dask is not installed")

from dask import config as dask_config
from distributed import get_task_stream

from foldproof.modeling.cluster import Cluster

pytestmark = pytest.mark.slow

CANDIDATES = {"strategies": ["smote", "class_weight"]}


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    with closing(Dask(tmp_path_factory.mktemp("dask"))) as started:
        yield started


@pytest.fixture
def dask(dask_cluster):
    """Return the cluster with two workers, replacing any that a previous test killed."""
    dask_cluster.restore_workers(2)
    return dask_cluster


@pytest.fixture
def cluster_project(project, dask):
    return project.write(simulate_table()).set(compute={"dask": dask.address}, imbalance=CANDIDATES)


class RecordingRunner(Runner):
    """A runner that applies `edit` to each fit request and records it before sending it to a worker."""

    def __init__(self, edit=lambda fit_request: fit_request):
        super().__init__()
        self.edit, self.requests = edit, []

    def run_on_workers(self, cluster, steps):
        self.requests = [self.edit(*step.function.args) for step in steps]
        functions = [
            partial(step.function.func, fit_request) for step, fit_request in zip(steps, self.requests, strict=True)
        ]
        return super().run_on_workers(
            cluster, [replace(step, function=function) for step, function in zip(steps, functions, strict=True)]
        )


def list_model_refs(manifest):
    return [fit.model for _, fit in manifest.list_fits()]


def publish_locally(project):
    return (
        project.create_sibling("local")
        .write(simulate_table())
        .set(compute={"dask": None}, archive={"path": None})
        .publish()
    )


@contextmanager
def run_when_busy(dask, action):
    """Call `action` with the addresses of the busy workers as soon as one has a task."""
    wait_until(lambda: not dask.list_busy_workers(), poll_interval=0.05)
    thread = threading.Thread(target=lambda: action(wait_until(dask.list_busy_workers, poll_interval=0.02)))
    thread.start()
    try:
        yield
    finally:
        thread.join()


@contextmanager
def assert_shard_task_count(dask, expected):
    with get_task_stream(dask.client) as stream:
        yield
    assert sum(task["key"].startswith("fit_shards") for task in stream.data) == expected


def test_fold_fits_on_workers_match_local_model_bytes(cluster_project, cli):
    runner = RecordingRunner()
    remote = cluster_project.set(split={"folds": 2}, model={"n_estimators": None}).publish(runner=runner)
    local = publish_locally(cluster_project)
    assert (list_model_refs(remote), remote.choice, remote.key) == (list_model_refs(local), local.choice, local.key)
    payload = pickle.dumps(runner.requests)
    assert len(runner.requests) == 4 and not any(word in payload for word in (b"polars.", b"numpy.", b"card-"))
    assert (
        max(day.day for fit_request in runner.requests for day in fit_request.job.days)
        < remote.evaluated.split.holdout.first
    )
    assert cli("verify", cluster_project.config, "--json").json["leftovers"] == []


def test_worker_fits_are_linked_in_task_graph(cluster_project, dask, server, cli):
    assert cli("run", cluster_project.set(name="on-workers").config).code == 0
    assert "Finished in state Completed" in (dask.directory / "log").read_text()
    with connect_to_server(server), get_client(sync_client=True) as client:
        flow_run = max(client.read_flow_runs(), key=lambda run: run.created)

        def get_finished_steps():
            runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run.id]}))
            steps = {run.name: run for run in runs if run.state and run.state.is_completed()}
            return {"publish", "fold 1: class_weight", "fold 1: smote 0.5"} <= steps.keys() and steps

        steps = wait_until(get_finished_steps, 30)

    def get_upstream_ids(name):
        return {task_input.id for inputs in steps[name].task_inputs.values() for task_input in inputs}

    for name in ("fold 1: class_weight", "fold 1: smote 0.5"):
        assert steps["fold 1: oversample"].id in get_upstream_ids(name)
        assert steps[name].id in get_upstream_ids("gather the trials")


def test_workers_read_an_archive_in_a_bucket(store, cluster_project, dask, cli):
    dask.client.run(lambda credentials: os.environ.update(credentials), store.environment)
    assert list_model_refs(cluster_project.move_to_bucket(store).publish()) == list_model_refs(
        publish_locally(cluster_project)
    )
    version = cluster_project.set(compute={"distribute_fit": True}).publish().version
    assert version in cli("verify", cluster_project.config, "--replay", "--json").json["replayed"]


def test_distributed_version_is_auditable_with_or_without_cluster(cluster_project, dask, cli):
    cluster_project.set(compute={"distribute_fit": True}, imbalance={"strategies": "smote"}, model={"subsample": 0.8})
    cluster_project.set(split={"refit": True})
    with assert_shard_task_count(dask, 6):  # two each of the fold, the evaluated model and the refit
        manifest = cluster_project.publish()
    for target, expected_task_count in ((cluster_project.config, 4), (cluster_project.archive, 0)):
        with assert_shard_task_count(dask, expected_task_count):
            assert cli("verify", target, "--replay", "--json").json["replayed"] == [manifest.version]
    assert {fit.shard_count for _, fit in manifest.list_fits()} == {2} and manifest.evaluated.scores.roc_auc > 0.8

    unsharded = (
        cluster_project.create_sibling("whole")
        .write(simulate_table())
        .set(compute={"distribute_fit": False, "dask": None})
    )
    assert unsharded.publish().evaluated.fit.lineage == manifest.evaluated.fit.lineage
    assert unsharded.build_lineage()["synthetic"].equals(cluster_project.build_lineage()["synthetic"])
    forge_version(unsharded, lambda original, _: replace_path(original, "tested.fit.shares", 2))
    assert "gives another model" in cli("verify", unsharded.config, "--replay").out


@pytest.mark.parametrize("distribute", [False, True])
def test_interrupt_cancels_worker_tasks(cluster_project, dask, server, cli, distribute):
    def interrupt_during_fits(_):
        wait_until(lambda: len(dask.list_busy_workers()) == 2)
        _thread.interrupt_main()

    cluster_project.set(compute={"distribute_fit": distribute}, model={"n_estimators": 100_000, "max_depth": 8})
    with run_when_busy(dask, interrupt_during_fits):
        assert cli("run", cluster_project.config).code == 130
    wait_until(lambda: not dask.list_busy_workers(), 60)


def test_worker_reports_unreadable_archive(cluster_project, tmp_path):
    with pytest.raises(Unavailable, match="the same directory at the same path"):
        cluster_project.run(
            runner=RecordingRunner(lambda fit_request: replace(fit_request, archive=str(tmp_path / "not mounted")))
        )


def test_worker_rejects_request_with_different_software(cluster_project):
    with pytest.raises(Unavailable, match="has different software"):
        cluster_project.run(
            runner=RecordingRunner(
                lambda fit_request: replace(fit_request, software=replace_path(fit_request.software, "python", "3.0.1"))
            )
        )


def test_prefect_server_unreachable_from_workers_is_reported(dask):
    [closed_port] = find_free_ports(1)
    with (
        Cluster(dask.address, "") as cluster,
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{closed_port}/api"}),
        pytest.raises(UsageError, match="Set PREFECT_API_URL"),
    ):
        require_prefect_reachable(cluster)


def test_missing_dask_extra_is_reported(cluster_project, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "prefect_dask", None)
    failed = cli("run", cluster_project.config)
    assert failed.code == 2 and "--extra dask" in failed.err


@pytest.mark.parametrize(
    ("file", "text", "expected_message"),
    [
        ("foldproof.py", "raise ImportError", "lacks foldproof"),
        ("sitecustomize.py", "import platform; platform.machine = lambda: 'vax'", "-vax instead of"),
    ],
)
def test_worker_with_different_software_is_rejected(cluster_project, dask, tmp_path, file, text, expected_message):
    (tmp_path / file).write_text(text)
    dask.add_worker(PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    try:
        dask.client.wait_for_workers(3, timeout=90)
        with pytest.raises(Unavailable, match=expected_message):
            cluster_project.run()
    finally:
        dask.workers[-1].kill()
        dask.workers[-1].wait()


def test_fold_fits_survive_killed_worker(cluster_project, dask, cli):
    cluster_project.set(model={"n_estimators": 700})
    with run_when_busy(dask, lambda busy: dask.kill(busy[0])):
        manifest = cluster_project.publish()
    assert (
        list_model_refs(manifest) == list_model_refs(publish_locally(cluster_project))
        and cli("verify", cluster_project.config).code == 0
    )


@pytest.mark.parametrize(("worker_index", "delay"), [(0, 0), (-1, 2)], ids=["immediately", "during boosting"])
def test_killed_worker_fails_distributed_fit_recoverably(cluster_project, dask, cli, worker_index, delay):
    def kill_worker(busy):
        time.sleep(delay)
        dask.kill(sorted(dask.list_busy_workers() or busy)[worker_index])

    cluster_project.set(compute={"distribute_fit": True}, model={"n_estimators": 100_000})
    with run_when_busy(dask, kill_worker), pytest.raises(Unavailable, match=r"lost.*No version is affected"):
        cluster_project.run()
    assert cli("verify", cluster_project.config, "--json").json["status"] == "empty"
    dask.restore_workers(2)
    assert cluster_project.set(model={"n_estimators": 20}).publish().evaluated.fit.shard_count == 2
    assert cli("verify", cluster_project.config).code == 0


def test_unusable_scheduler_raises_unavailable(project, tmp_path):
    with closing(Dask(tmp_path, workers=0)) as empty, dask_config.set({"distributed.comm.timeouts.connect": "1s"}):
        with Cluster(empty.address, "", timeout=0) as cluster, pytest.raises(Unavailable, match="has had no worker"):
            cluster.wait_for_workers()
        with Cluster(empty.address, "") as cluster, pytest.raises(Unavailable, match="does not answer"):
            assert cluster.client.status == "running"
            threading.Timer(0.3, empty.scheduler.kill).start()
            cluster.wait_for_workers()
        with pytest.raises(Unavailable, match="does not answer"):
            project.write(simulate_table()).set(compute={"dask": empty.address}).run()


# A typical user script, without `if __name__ == "__main__"`. It pauses while its cluster runs.
SCRIPT = """
from pathlib import Path
from foldproof.config import load_config
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_pipeline
from foldproof.pipeline.runner import Runner

class PausingRunner(Runner):
    def run_on_workers(self, cluster, steps):
        input(cluster.client.scheduler.address + "\\n")
        return super().run_on_workers(cluster, steps)

print(run_pipeline(load_config(Path("foldproof.toml")), RunRequest(None), PausingRunner()).manifest.model_sha256)
"""


def accepts_client_without_certificate(port):
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls_context.check_hostname, tls_context.verify_mode = False, ssl.CERT_NONE
    with (
        suppress(ssl.SSLError, ConnectionError),
        tls_context.wrap_socket(socket.create_connection(("127.0.0.1", port), 20)) as connection,
    ):
        return connection.recv(100) != b""
    return False


def test_local_cluster_is_private_to_its_script(project):
    project.write(simulate_table()).set(compute={"dask": "local"})
    (project.directory / "train.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    one_worker = os.environ | {"FOLDPROOF_THREADS": "1"}
    with subprocess.Popen([sys.executable, "train.py"], cwd=project.directory, env=one_worker, **pipes) as process:
        port = int(process.stdout.readline().removeprefix("tls://127.0.0.1:"))
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 2 and get_listening_addresses(process) == {"127.0.0.1"}
        assert not accepts_client_without_certificate(port)
        printed, _ = process.communicate("\n")
    assert printed.strip() == publish_locally(project).model_sha256
    assert psutil.wait_procs(children, 10)[1] == []


@pytest.mark.parametrize(
    ("sections", "expected_message"),
    [
        ({"compute": {"dask": None}}, "needs a cluster"),
        ({"compute": {"dask": "host:8786"}}, "tcp://host:8786"),
        ({"model": {"learner": ["xgboost", "lightgbm"]}}, "XGBoost on CPUs only"),
        ({"imbalance": {"strategies": "smote_tomek"}}, "smote_under instead"),
    ],
)
def test_unsupported_distributed_config_is_rejected(project, cli, sections, expected_message):
    result = cli("run", project.set(compute={"dask": "local", "distribute_fit": True}).set(**sections).config)
    assert result.code == 2 and expected_message in result.err
