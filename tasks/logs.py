"""Run logs, and their delivery to the Prefect server from the flow and from Dask workers."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from prefect import get_run_logger
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings

from foldproof.exceptions import UsageError
from foldproof.pipeline.runner import PROGRESS_LOGGER

if TYPE_CHECKING:
    from foldproof.modeling.cluster import Cluster


def log_progress(message: str) -> None:
    """Log `message` to Prefect and to the command line."""
    get_run_logger().info(message)
    PROGRESS_LOGGER.info(message)


def flush_logs() -> None:
    """Send the queued logs and events now.

    Prefect sends them in the background, and at exit would wait for a server that has already stopped.
    """
    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)


@contextmanager
def flush_logs_on_exit() -> Iterator[None]:
    """Flush the logs and events when the enclosed flow ends, and release their memory.

    Prefect keeps each stopped background worker, and all that it references, until the process exits. The workers
    therefore start before the flow, so that they do not hold its context, and drop their clients afterwards.
    """
    workers: list[Any] = [APILogWorker.instance(), EventsWorker.instance()]
    try:
        yield
    finally:
        flush_logs()
        for worker in workers:
            release_clients_if_stopped(worker)


def release_clients_if_stopped(worker: Any) -> None:
    """Drop the API clients of a Prefect log or event `worker` if it has stopped.

    This is the only use of Prefect's private attributes. tests/test_private_apis.py has its contract test.
    """
    if worker._done_event and worker._done_event.is_set():
        for name in ("_client", "_orchestration_client"):
            vars(worker).pop(name, None)


def flush_worker_logs(cluster: "Cluster") -> None:
    """Flush the Prefect logs on every Dask worker of `cluster`."""
    cluster.client.run(_flush_logs_async, on_error="ignore")


def require_prefect_reachable(cluster: "Cluster") -> None:
    """Raise `UsageError` if the Prefect server is on loopback and a worker of `cluster` cannot connect to it."""
    api_url = urlsplit(get_current_settings().api.url or "")
    if api_url.hostname in ("127.0.0.1", "localhost", "::1"):
        for address, response in cluster.client.run(
            _probe_port, api_url.hostname, api_url.port or 80, on_error="return"
        ).items():
            if isinstance(response, ConnectionRefusedError):
                raise UsageError(
                    f"The Dask worker {address} cannot reach the Prefect server, which listens on this machine only. "
                    "Set PREFECT_API_URL to a server that the workers reach too."
                )


def _probe_port(host: str, port: int) -> None:
    socket.create_connection((host, port), timeout=5).close()


async def _flush_logs_async() -> None:
    await asyncio.to_thread(flush_logs)
