"""Fits on a Dask cluster: the client's connection, and the functions that workers run.

A worker reads the archive with its own credentials and never writes to it.
"""

import asyncio
import logging
import pickle
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import distributed
from distributed import Client, Future, KilledWorker, Security
from distributed.client import ClosedClientError
from xgboost.core import XGBoostError

from foldproof.data.cache import DEFAULT_CACHE_BYTES, SHARD_CACHE_BYTES, PartitionCache
from foldproof.exceptions import Damaged, Unavailable, UsageError, format_list
from foldproof.modeling.collective import CollectiveGroup
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.tracker import run_tracker
from foldproof.modeling.training import FitResult, fit_job
from foldproof.schemas.base import Software, diff_dicts
from foldproof.storage.objects import ObjectStore
from foldproof.storage.s3 import open_store
from foldproof.system.paths import ensure_home_directory
from foldproof.system.processes import bypass_proxy_for_loopback, start_child_process
from foldproof.system.software import get_software

_TRACKERS: dict[str, ExitStack] = {}
_open_cached_store = cache(open_store)  # reuses the store's connections
# Seconds that a cluster may have no workers. It is long enough for a restart.
_WORKER_TIMEOUT = 60
_RETRY_HINT = "No version is affected; run again when the cluster has recovered."
_MEMORY_HINT = "If memory ran out, give the workers more or, with distribute_fit, add workers."


# A worker imports this module when it deserializes a task, which is before it reports that task to Prefect.
bypass_proxy_for_loopback()


@dataclass(frozen=True)
class FitRequest:
    """A fit job for a worker, with the archive's location and the software versions that the worker must match."""

    archive: str
    software: Software
    job: FitJob


def require_same_software(expected: Software, actual: Software, worker: str) -> None:
    """Raise `Unavailable` if the `actual` software versions on `worker` differ from the `expected` ones."""
    if differing := diff_dicts(expected.get_versions(), actual.get_versions()):
        differences = format_list(
            f"{name} {actual_version} instead of {expected_version}"
            for name, (expected_version, actual_version) in differing.items()
        )
        raise Unavailable(
            f"The Dask worker {worker} has different software versions, so its models could differ: {differences}. "
            "Install the same versions as on this machine, and restart it."
        )


async def start_tracker(name: str, shard_count: int, dask_worker: Any) -> dict[str, Any]:
    """Start XGBoost's tracker under `name` on the host of `dask_worker`, which the other workers can reach.

    Return the arguments with which the `shard_count` shards connect to it.
    """
    _TRACKERS[name] = stack = ExitStack()
    return await asyncio.to_thread(stack.enter_context, run_tracker(shard_count, dask_worker.ip))


async def stop_tracker(name: str) -> None:
    """Stop the tracker that `start_tracker` started under `name`."""
    await asyncio.to_thread(_TRACKERS.pop(name).close)


def fit_on_worker(request: FitRequest) -> list[FitResult]:
    """Run the job of `request` on the current Dask worker, with one thread."""
    return _run_request(request, None, inspect_worker_state().is_cancelled, 1)


def fit_shards(request: FitRequest, group: CollectiveGroup) -> list[FitResult]:
    """Fit the shards that `group` assigns to the current Dask worker."""
    state = inspect_worker_state()
    thread_count = max(1, state.thread_count // len(group.shard_indices))
    # Shards wait for each other, so free the task slot: otherwise the shards of two runs could deadlock.
    distributed.secede()
    try:
        return _run_request(request, group, state.is_cancelled, thread_count)
    except XGBoostError as error:
        if "src/collective/" not in str(error):
            raise
    time.sleep(5)  # lets the failed shard, whose error names the cause, report first
    raise Unavailable(
        "The Dask workers lost the connection to each other during a fit. They need open ports between them. "
        "No version is affected; run again."
    )


class WorkerState(NamedTuple):
    """The state of the current Dask worker and of the task that it runs."""

    thread_count: int
    is_cancelled: Callable[[], bool]  # Dask cannot stop a thread, so a fit polls this


def inspect_worker_state() -> WorkerState:
    """Return the state of the worker that runs the calling task.

    This is the only use of Dask's private `Worker.state`. tests/test_private_apis.py has its contract test.
    """
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    return WorkerState(worker.state.nthreads, lambda: task.state == "cancelled")


def _run_request(
    request: FitRequest, group: CollectiveGroup | None, is_cancelled: Callable[[], bool], thread_count: int
) -> list[FitResult]:
    """Check the software versions, open the archive and run the job of `request`. Errors name the worker."""
    address = distributed.get_worker().address
    require_same_software(request.software, get_software(), address)
    try:
        store = _open_cached_store(request.archive)
        with closing(ObjectStore(store, cache_reads=store.remote)) as objects:
            return fit_job(
                request.job,
                PartitionCache(objects, SHARD_CACHE_BYTES if group else DEFAULT_CACHE_BYTES),
                lambda: thread_count,
                is_cancelled,
                group,
            )
    except Unavailable as error:
        raise Unavailable(f"On the Dask worker {address}: {error}") from None
    except (Damaged, UsageError, OSError) as error:
        raise Unavailable(
            f"The Dask worker {address} cannot train from the archive. Each needs an s3:// archive, "
            f"or the same directory at the same path. Its error: {error}"
        ) from None


class Cluster(ExitStack):
    """A lazy connection to a Dask cluster.

    It connects, or starts a local cluster, on first use, because most runs fit no fold.
    """

    def __init__(
        self,
        address: str,
        archive: str,
        connect: Callable[..., Any] = Client,
        timeout: float = _WORKER_TIMEOUT,
    ) -> None:
        super().__init__()
        self.address, self._archive, self._connect, self._timeout = address, archive, connect, timeout

    def create_request(self, job: FitJob) -> FitRequest:
        """Create the request with which a worker runs `job`."""
        return FitRequest(self._archive, get_software(), job)

    @cached_property
    def client(self) -> Any:
        """The Dask client, connected on first access."""
        # Dask logs a traceback for each failure that it also raises.
        dask_logger = logging.getLogger("distributed")
        self.callback(dask_logger.setLevel, dask_logger.level)
        dask_logger.setLevel(logging.CRITICAL + 1)
        address, security = (
            self.enter_context(_start_local_cluster()) if self.address == "local" else (self.address, None)
        )
        with self.translate_errors():
            client = self._connect(address, security=security, set_as_default=False)
            self.callback(client.close)
        return client

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert Dask's errors for a lost scheduler or killed workers to `Unavailable`."""
        try:
            yield
        except AttributeError:
            # A client raises this after it has lost its scheduler and before it closes.
            if self.client.scheduler is not None:
                raise
            raise self._create_unreachable_error() from None
        except KilledWorker:
            raise Unavailable(
                f"Every Dask worker that took one of the fits died. {_MEMORY_HINT} {_RETRY_HINT}"
            ) from None
        except (OSError, CancelledError, ClosedClientError):
            raise self._create_unreachable_error() from None

    def _create_unreachable_error(self) -> Unavailable:
        return Unavailable(
            f"The Dask scheduler at {self.address} does not answer. Start it, or correct `dask` in [compute]."
        )

    def wait_for_workers(self) -> list[str]:
        """Wait for at least one worker, check the software on all of them, and return their sorted addresses."""
        with self.translate_errors():
            start_time = time.monotonic()
            while not (responses := self.client.run(get_software, on_error="return")):
                self._check_timeout(start_time)
                time.sleep(0.2)
            try:
                self.client.run_on_scheduler(get_software)
            except Exception as error:
                responses[self.address] = error
        for address, software in responses.items():
            if not isinstance(software, Exception):
                require_same_software(get_software(), software, address)
            elif not isinstance(software, OSError):  # an OSError means that the worker has just died
                raise Unavailable(
                    f"Dask at {address} lacks foldproof ({software}). Install it there with its extras, and restart it."
                )
        return sorted(responses.keys() - {self.address})

    def iter_completed(
        self, futures: Sequence[Future[Any]], required_workers: Collection[str] = ()
    ) -> Iterator[tuple[int, Any]]:
        """Yield the index and result of each of `futures` as it completes.

        Dask reschedules a dead worker's task. The loss of one of `required_workers` raises `Unavailable` instead.
        """
        pending = dict(enumerate(futures))
        next_poll_time, last_worker_time = 0.0, time.monotonic()
        while pending:
            with self.translate_errors():
                ready = [index for index, future in pending.items() if future.done()]
                done = [(index, pending.pop(index).result()) for index in ready]
                if time.monotonic() > next_poll_time and pending:
                    alive = self.client.nthreads()
                    next_poll_time = time.monotonic() + 1
                    if lost := [address for address in required_workers if address not in alive]:
                        raise Unavailable(
                            f"The Dask worker {format_list(lost)} was lost during a fit. {_MEMORY_HINT} {_RETRY_HINT}"
                        )
                    if alive:
                        last_worker_time = time.monotonic()
                    self._check_timeout(last_worker_time)
            yield from done
            time.sleep(0 if done else 0.02)

    def fit_distributed(self, job: FitJob, *, on_all: bool = False) -> list[FitResult]:
        """Fit `job` across the workers, in `job.shard_count` shards or, with `on_all`, in one shard per worker.

        This replaces `xgboost.dask`, which keeps every raw row on the workers and runs its tracker on the scheduler.
        """
        client, available = self.client, self.wait_for_workers()
        if on_all:
            job = job.shard_across(len(available))
        workers = available[: job.shard_count]
        with self.translate_errors(), self._run_tracker(job.shard_count, workers) as tracker:
            groups = [
                CollectiveGroup(tracker, range(index, job.shard_count, len(workers))) for index in range(len(workers))
            ]
            futures = [
                client.submit(fit_shards, self.create_request(job), group, workers=[address], pure=False)
                for address, group in zip(workers, groups, strict=True)
            ]
            results = [result for _, result in self.iter_completed(futures, workers)]
        return list(results[0])

    @contextmanager
    def _run_tracker(self, shard_count: int, workers: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Run XGBoost's tracker on the first of `workers`, and yield its connection arguments."""
        name, host = uuid.uuid4().hex, workers[0]
        if not (responses := self.client.run(start_tracker, name, shard_count, workers=[host], on_error="ignore")):
            raise Unavailable(f"The Dask worker {host} was lost, or could not start XGBoost's tracker. {_RETRY_HINT}")
        try:
            yield responses[host]
        finally:
            with suppress(Unavailable), self.translate_errors():
                if host in self.client.nthreads():
                    self.client.run(stop_tracker, name, workers=[host], on_error="ignore")

    def _check_timeout(self, without_workers_since: float) -> None:
        if time.monotonic() - without_workers_since > self._timeout:
            raise Unavailable(
                f"The Dask cluster at {self.address} has had no worker for {self._timeout} seconds. {_RETRY_HINT}"
            )


@contextmanager
def _start_local_cluster() -> Iterator[tuple[str, Security]]:
    """Start a local cluster, and yield its address and TLS credentials.

    The keys are temporary and private, because any client of a scheduler can run code as the scheduler's user.
    """
    security, log = Security.temporary(), ensure_home_directory() / "dask.log"
    with log.open("wb") as output:
        process = start_child_process("foldproof.modeling.cluster_process", log=output, capture_stdout=True)
    with process:
        assert process.stdin and process.stdout
        pickle.dump(security, process.stdin)
        process.stdin.flush()
        if not (address := process.stdout.readline().decode().strip()):
            raise Unavailable(f"The local Dask cluster did not start. Its output is in {log}.")
        yield address, security
