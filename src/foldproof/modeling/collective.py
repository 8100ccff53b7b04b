"""Shards of one fit, which run on background threads and synchronize through XGBoost's collective."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from xgboost import collective
from xgboost.core import XGBoostError

from foldproof.data.arrays import make_row_key
from foldproof.data.partitions import TrainingPartition
from foldproof.exceptions import FoldproofError
from foldproof.modeling.tracker import run_tracker
from foldproof.system.processes import release_memory

N = TypeVar("N", bound=np.generic)
T = TypeVar("T")
# Returns whether the result is no longer needed.
IsCancelled = Callable[[], bool]
_STOP_TIMEOUT = 3


@dataclass(frozen=True)
class Shard:
    """One of the `count` parts of a distributed fit."""

    index: int = 0
    count: int = 1

    def get_slice(self, length: int) -> slice:
        """Return this shard's slice of a sequence of `length` items."""
        return slice(length * self.index // self.count, length * (self.index + 1) // self.count)

    def select_partition(self, training: TrainingPartition) -> tuple[TrainingPartition, NDArray[np.bool_]]:
        """Return the days of `training` that contain this shard's rows, and a mask of those rows.

        The boundary between two shards may lie within a day.
        """
        day_offsets = [0, *accumulate(day.row_count for day in training.days)]
        span = self.get_slice(day_offsets[-1])
        day_indices = [
            index
            for index in range(len(training.days))
            if day_offsets[index] < span.stop and span.start < day_offsets[index + 1]
        ]
        partition = replace(training, days=[training.days[index] for index in day_indices])
        partition.prefetch()
        if self.count == 1 or not day_indices:
            return partition, np.ones(len(partition.y), np.bool_)
        start_key = make_row_key(partition.days[0].day, span.start - day_offsets[day_indices[0]])
        stop_key = make_row_key(partition.days[-1].day, span.stop - day_offsets[day_indices[-1]])
        row_keys = partition.rows
        return partition, (start_key <= row_keys) & (row_keys < stop_key)

    def all_gather(self, rows: NDArray[N]) -> NDArray[N]:
        """Concatenate the `rows` of all shards in shard order. Every shard must call this at the same point."""
        if self.count == 1:
            return rows
        counts = collective.allreduce(len(rows) * (np.arange(self.count) == self.index), collective.Op.SUM)
        buffer, start = np.zeros((counts.sum(), *rows.shape[1:]), rows.dtype), counts[: self.index].sum()
        buffer[start : start + len(rows)] = rows
        # Adding bytes to zeros is exact for any dtype. XGBoost's own broadcast would use pickle.
        summed = collective.allreduce(buffer.reshape(-1).view(np.uint8), collective.Op.SUM)
        return summed.view(rows.dtype).reshape(buffer.shape)


@dataclass(frozen=True)
class CollectiveGroup:
    """The tracker that connects the shards of a fit, and the indices of the shards that this process runs."""

    tracker: dict[str, Any]
    shard_indices: Sequence[int]

    @contextmanager
    def join(self, shard_index: int) -> Iterator[None]:
        """Connect the calling thread to the collective as the shard `shard_index`."""
        with collective.CommunicatorContext(**self.tracker, dmlc_task_id=f"{shard_index:06}"):
            yield


@contextmanager
def start_local_group(shard_count: int) -> Iterator[CollectiveGroup]:
    """Start a tracker on loopback, and yield a group in which this process runs all `shard_count` shards."""
    with run_tracker(shard_count, "127.0.0.1") as tracker:
        yield CollectiveGroup(tracker, range(shard_count))


class FitCancelledError(FoldproofError):
    """A fit was canceled because its run has ended."""

    def __str__(self) -> str:
        return "The fit was stopped, since its run has ended."


def run_shards(shards: Iterable[Callable[[IsCancelled], T]], is_cancelled: IsCancelled) -> list[T]:
    """Run each of `shards` on its own thread and return their results. If one fails, cancel the others."""
    stop_event = threading.Event()

    def should_stop() -> bool:
        return stop_event.is_set() or is_cancelled()

    signal.siginterrupt(signal.SIGINT, True)  # polars disables this, so Ctrl-C would not interrupt a wait
    futures: list[Future[T]] = []
    try:
        for shard in shards:
            futures.append(run_in_background(shard, should_stop))
        while not (is_cancelled() or _are_all_done(futures) or _collect_errors(futures)):
            wait(futures, 0.2, FIRST_EXCEPTION)
    finally:
        stop_event.set()
        # XGBoost can block a shard forever on a shard that has failed.
        wait(futures, _STOP_TIMEOUT)
        release_memory()
    if failures := _collect_errors(futures):
        # A failed shard breaks the others' connections. Prefer its error to their secondary ones.
        raise min(failures, key=lambda error: isinstance(error, XGBoostError | FitCancelledError))
    if not _are_all_done(futures):
        raise FitCancelledError
    return [future.result() for future in futures]


def run_in_background(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Call `function` with `arguments` on a daemon thread, and return its future.

    XGBoost must not run on the main thread: an exception that a signal raises in one of its callbacks is lost, and
    silently truncates the training data.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def _are_all_done(futures: list[Future[T]]) -> bool:
    return all(future.done() for future in futures)


def _collect_errors(futures: list[Future[T]]) -> list[BaseException]:
    errors = [future.exception() for future in futures if future.done()]
    return [error for error in errors if error]
