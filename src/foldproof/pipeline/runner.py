"""The step runner, which executes the steps of a run and keeps their results, without Prefect."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple

from foldproof.exceptions import Unavailable
from foldproof.schemas.checks import Check
from foldproof.system.processes import get_core_count
from foldproof.system.software import import_optional

if TYPE_CHECKING:
    from foldproof.modeling.cluster import Cluster

R = TypeVar("R")
Inputs = TypeVarTuple("Inputs")
# The command line shows what is logged here.
PROGRESS_LOGGER = logging.getLogger("foldproof.progress")


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedOutput:
    """The base class of step outputs whose `checks` go into the manifest, or into the log entry of a refusal."""

    checks: list[Check]


@dataclass(frozen=True)
class Step(Generic[R]):
    """A unit of work in a run. Its names are only displayed, so no code may branch on them."""

    name: str  # unique in a run, such as "fold 1: oversample"
    task_name: str  # the same for all folds, such as "oversample"
    function: Callable[[], R]
    inputs: Sequence[object]  # the results of previous steps that it uses, alone or in lists
    progress: int | None = None  # the percentage of the run that is complete after this step

    def calls(self, function: Callable[..., object]) -> bool:
        """Return whether this step applies `function` to its inputs."""
        return isinstance(self.function, partial) and self.function.func is function


class Runner:
    """A runner that calls each step directly and keeps its result."""

    def __init__(self) -> None:
        self.results: list[object] = []

    def __call__(
        self,
        name: str,
        function: Callable[[*Inputs], R],
        *inputs: *Inputs,
        scope: str | None = None,
        progress: int | None = None,
    ) -> R:
        """Run `function(*inputs)` as the step `name`. `scope`, such as "fold 1", distinguishes repetitions of it."""
        return self.run(Step(f"{scope}: {name}" if scope else name, name, partial(function, *inputs), inputs, progress))

    def run(self, step: Step[R]) -> R:
        """Execute `step`, then keep and return its result."""
        result = self._execute(step)
        self.results.append(result)
        return result

    def run_parallel(self, steps: Sequence[Step[R]]) -> list[R]:
        """Execute `steps` on a thread pool, and return their results in order."""
        pool = ThreadPoolExecutor(get_core_count())
        try:
            futures = [pool.submit(step.function) for step in steps]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def run_on_workers(self, cluster: "Cluster", steps: Sequence[Step[R]]) -> Iterator[tuple[int, R]]:
        """Submit `steps` to `cluster`, and yield each one's index and result as it completes.

        A lower index has a higher priority.
        """
        with cluster.translate_errors():
            futures = [
                cluster.client.submit(step.function, pure=False, priority=-index) for index, step in enumerate(steps)
            ]
        return cluster.iter_completed(futures)

    def get_dask_client_class(self) -> Callable[..., Any]:
        """Return the class that connects to a Dask scheduler."""
        return import_optional("distributed").Client  # type: ignore[no-any-return]

    def log(self, message: str) -> None:
        """Log a progress message."""
        PROGRESS_LOGGER.info(message)

    def find_result(self, result_type: type[R]) -> R | None:
        """Return the first step result that is an instance of `result_type`, or None."""
        return next((result for result in self.results if isinstance(result, result_type)), None)

    def collect_checks(self) -> list[Check]:
        """Return the checks of all completed steps, in order."""
        return [check for result in self.results if isinstance(result, CheckedOutput) for check in result.checks]

    def _execute(self, step: Step[R]) -> R:
        return step.function()


def is_retryable(failure: object) -> bool:
    """Return whether `failure` is transient. A refusal, an invalid credential or a bug would only recur."""
    return isinstance(failure, Unavailable) and failure.is_transient


def get_retry_delays(retries: int) -> list[float]:
    """Return the delay in seconds before each of the `retries`: 2, 4, 8 and so on."""
    return [2.0**retry for retry in range(1, retries + 1)]
