"""Execution of pipeline steps as Prefect tasks, and the task that waits for late data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from uuid import UUID

from polars.exceptions import PanicException
from prefect import Task, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, StateDetails
from prefect.exceptions import TerminationSignal
from prefect.states import Completed

from foldproof.config import Config
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.pipeline.quality import count_remaining_polls, describe_missing_data
from foldproof.pipeline.runner import Runner, Step, get_retry_delays, is_retryable
from foldproof.pipeline.source import SourceSnapshot
from foldproof.system.software import import_optional
from foldproof.tasks.logs import flush_worker_logs, log_progress, require_prefect_reachable

if TYPE_CHECKING:
    from foldproof.modeling.cluster import Cluster

R = TypeVar("R")


class _TaskResult(NamedTuple):
    """A step's result, and the id of the task run that returned it."""

    result: object
    task_run: UUID | None

    def to_state(self) -> State[Any]:
        """Return a completed state that links to the task run.

        It holds a placeholder, because Prefect would traverse the result and send it to workers, and treats None as
        lost.
        """
        return Completed(data="omitted", state_details=StateDetails(task_run_id=self.task_run))


class PrefectRunner(Runner):
    """A runner that executes steps as tasks of the current flow, with up to `retries` retries on transient errors."""

    def __init__(self, retries: int, on_as_of: Callable[[date], None]) -> None:
        super().__init__()
        self._on_as_of = on_as_of
        self._retry_delays = get_retry_delays(retries)
        self._progress = cast(UUID, create_progress_artifact(0, description="Progress"))
        # Keyed by `id(result)`. Holding the result prevents that id from being reused.
        self._task_results: dict[int, _TaskResult] = {}

    def run_parallel(self, steps: Sequence[Step[R]]) -> list[R]:
        """Submit `steps` as concurrent tasks, and return their results in order."""
        futures = [
            self._create_task(step).submit(step.function, wait_for=self._list_upstream_states(step)) for step in steps
        ]
        results = []
        for future in futures:
            future.wait()
            results.append(self._record_result(future.state))
        return results

    def run_on_workers(self, cluster: "Cluster", steps: Sequence[Step[R]]) -> Iterator[tuple[int, R]]:
        """Submit `steps` as tasks to `cluster`, and yield each one's index and result as it completes."""
        with cluster.translate_errors():
            require_prefect_reachable(cluster)
            futures = []
            for index, step in enumerate(steps):
                upstream = self._list_upstream_states(step)
                futures.append(
                    cluster.client.submit(
                        self._create_task(step), step.function, wait_for=upstream, pure=False, priority=-index
                    )
                )
        for index, result in cluster.iter_completed(futures):
            self._task_results[id(result)] = _TaskResult(result, futures[index].task_run_id)
            yield index, result
        with cluster.translate_errors():
            flush_worker_logs(cluster)

    def get_dask_client_class(self) -> Callable[..., Any]:
        """Return the Dask client class that reports its work as Prefect task runs."""
        import_optional("prefect_dask")
        from prefect_dask.client import PrefectDaskClient

        return cast(Callable[..., Any], PrefectDaskClient)

    def log(self, message: str) -> None:
        """Log a progress message to the flow run."""
        log_progress(message)

    def _execute(self, step: Step[R]) -> R:
        result: R = self._record_result(
            self._create_task(step)(step.function, wait_for=self._list_upstream_states(step), return_state=True)
        )
        if isinstance(result, SourceSnapshot):
            self._on_as_of(result.as_of)
        if step.progress:
            update_progress_artifact(self._progress, step.progress)
        return result

    def _create_task(self, step: Step[R]) -> Task[..., Any]:
        """Create the task of `step`. Its one argument is a closure, which Prefect cannot inspect, hash or copy."""
        return Task(
            _call_sanitized,
            name=step.task_name,
            task_run_name=step.name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(self._retry_delays),
            retry_delay_seconds=self._retry_delays or None,
            retry_condition_fn=lambda _task, _run, state: is_retryable(state.data),
        )

    def _list_upstream_states(self, step: Step[R]) -> list[State[Any]]:
        """List the states of the task runs whose results `step` takes, from which Prefect draws the run's graph."""
        inputs = list(step.inputs)
        for value in step.inputs:
            if isinstance(value, list):
                inputs += value
        return [
            self._task_results[id(value)].to_state()
            for value in inputs
            if value is not None and id(value) in self._task_results
        ]

    def _record_result(self, state: State[Any]) -> Any:
        result = state.result()
        task_run = state.state_details.task_run_id
        self._task_results[id(result)] = _TaskResult(result, task_run)
        # A later step may take one field of the result, such as the plan with imputed labels.
        for value in (getattr(result, field.name) for field in fields(result)) if is_dataclass(result) else ():
            if is_dataclass(value):
                self._task_results.setdefault(id(value), _TaskResult(value, task_run))
        return result


@contextmanager
def sanitize_errors() -> Iterator[None]:
    """Replace an exception with one that is safe to share, since Prefect stores its text and that of its causes."""
    try:
        yield
    except (Exception, PanicException) as error:
        # A library that is interrupted in a callback may wrap the interrupt in an error of its own.
        if isinstance(error.__cause__, KeyboardInterrupt | TerminationSignal):
            raise error.__cause__ from None
        raise to_shareable_error(error) from None


def _call_sanitized(function: Callable[[], R]) -> R:
    with sanitize_errors():
        return function()


class DataNotReadyError(Exception):
    """The source does not have the run's data yet, so the polling task is retried."""


def wait_for_data(config: Config, as_of: date, scheduled: datetime) -> None:
    """Poll until the data for `as_of` is complete or no retry remains, without taking the archive's lock.

    The run itself refuses any problem that remains afterwards.
    """
    schedule = config.schedule
    retries = count_remaining_polls(schedule, scheduled, datetime.now(UTC))
    if retries <= 0:
        return

    @task(
        name="wait for the day's data",
        retries=retries,
        retry_delay_seconds=schedule.retry_seconds,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, DataNotReadyError),
        cache_policy=NO_CACHE,
    )
    def poll_source() -> None:
        with sanitize_errors():
            problem = describe_missing_data(config, as_of)
        if problem:
            raise DataNotReadyError(problem)

    with suppress(DataNotReadyError):
        poll_source()
