"""Starts the HTTP API on loopback in this process, and reads its metrics."""

import threading
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families
from simulator import wait_until

from foldproof.serving.access import open_listener
from foldproof.serving.server import ApiServer
from foldproof.serving.settings import ApiSettings


@contextmanager
def start_api(project, token=None, *, wait=True, **settings):
    """Serve `project` from a thread, and yield a client. With `wait`, the model is loaded by then."""
    server, versions = ApiServer(ApiSettings(str(project.config), **settings), token, print), []
    with (
        open_listener("127.0.0.1", 0, token) as listener,
        httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False, timeout=60) as client,
    ):
        thread = threading.Thread(target=server.run, args=(listener, versions.append))
        thread.start()
        try:
            wait_until(lambda: versions or not wait or not thread.is_alive(), poll_interval=0.01)
            yield client
        finally:
            server.stop()
            thread.join()


def read_metrics(client):
    """Return the samples of /metrics."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def get_metric(samples, name, **labels):
    """Return the value of the one sample of foldproof's metric `name` that has `labels`."""
    [value] = [sample.value for sample in samples if (sample.name, sample.labels) == (f"foldproof_{name}", labels)]
    return value
