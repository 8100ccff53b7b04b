"""`foldproof api` as a process: workers and signals."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from api_client import get_metric, read_metrics
from simulator import IN_TEST, simulate_table, wait_until

pytestmark = pytest.mark.slow

ROW = simulate_table().filter(IN_TEST).drop("event", "when").row(0, named=True)


@contextmanager
def start_command(project, temporary_directory, *arguments):
    """Run `foldproof api` until it is loaded, and yield the process and a client that reconnects for each request."""
    command = [sys.executable, "-m", "foldproof", "api", project.config, "--port", "0", *arguments]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, headers={"Connection": "close"}, trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def refuses_connections(client):
    with socket.socket() as probe:
        return bool(probe.connect_ex(("127.0.0.1", client.base_url.port)))


@contextmanager
def begin_request(client, body):
    """Yield a connection on which the server has read a request's headers, and waits for `body`."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        headers = f"Host: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /score HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(1_000).startswith(b"HTTP/1.1 100")
        yield connection


@pytest.mark.parametrize("worker_count", ["1", "2"])
def test_sigterm_drains_and_abandons_half_sent_requests(published_once, tmp_path, worker_count):
    body = json.dumps(ROW).encode()
    with (
        start_command(published_once, tmp_path, "--workers", worker_count, "--shutdown-timeout", "3") as (
            process,
            client,
        ),
        begin_request(client, body) as slow,
        begin_request(client, body) as stalled,
        socket.create_connection(("127.0.0.1", client.base_url.port)) as half_headers,
    ):
        half_headers.sendall(b"POST /sco")
        stalled.sendall(body[:10])
        process.terminate()
        wait_until(lambda: refuses_connections(client), poll_interval=0.02)
        slow.sendall(body)
        assert slow.recv(1_000).startswith(b"HTTP/1.1 200")
        assert stalled.recv(1_000).startswith(b"HTTP/1.1 503")
        assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
    assert not list(tmp_path.glob("foldproof-api-*"))


def test_workers_share_metrics_are_replaced_and_exit_with_their_parent(published_once, tmp_path):
    with start_command(published_once, tmp_path, "--workers", "2") as (process, client):
        parent = psutil.Process(process.pid)
        first, second = parent.children()
        assert client.get("/ready").status_code == 200

        def score_without(worker):
            """Score a row while `worker` cannot accept the connection."""
            worker.suspend()
            try:
                return client.post("/score", json=ROW).json()["score"]
            finally:
                worker.resume()

        expected = score_without(first)
        assert score_without(second) == expected
        first.kill()
        [replacement] = wait_until(lambda: set(parent.children()) - {first, second}, poll_interval=0.02)
        assert score_without(second) == expected
        metrics = read_metrics(client)
        assert get_metric(metrics, "score_count") == 3
        assert get_metric(metrics, "requests_total", route="/score", status="200") == 3
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not is_running(second) and not is_running(replacement))
        assert f"Worker {first.pid} exited with code -9" in process.stderr.read()
    assert not list(tmp_path.glob("foldproof-api-*"))


def test_startup_error_of_workers_is_reported_once(published, cli):
    (published.archive / published.open().read_manifest().evaluated.fit.model).unlink()
    previous_children = set(psutil.Process().children())
    result = cli("api", published.config, "--port", "0", "--workers", "2")
    assert (result.code, result.out, result.err.count("cannot be used")) == (4, "", 1)
    assert set(psutil.Process().children()) <= previous_children
