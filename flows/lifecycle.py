"""Declaration of flows, their final states, and detection of crashed runs.

Prefect logs a failure several times, with tracebacks. A foldproof flow logs it once, with the fix.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, ParamSpec, Protocol
from uuid import UUID

from filelock import FileLock, Timeout
from prefect import Flow, flow, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound, TerminationSignal
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Crashed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from foldproof.exceptions import FoldproofError
from foldproof.flows.parameters import translate_option_names
from foldproof.system.paths import ensure_home_directory
from foldproof.system.processes import get_core_count
from foldproof.tasks.artifacts import clear_earlier_attempts
from foldproof.tasks.notifications import (
    UndeliveredNotificationError,
    notify_on_failure,
    record_recipient_on_start,
    send_notification,
)
from foldproof.tasks.runner import sanitize_errors

FOLDPROOF_FLOW_NAMES: set[str] = set()
_REDUNDANT_PREFIXES = ("Finished in state", "Crash detected!", "Task run failed with")
_CRASH_MESSAGE = "Its process exited unexpectedly, as in a power failure. The archive is intact; Retry runs it again."
P = ParamSpec("P")
FinalState = State[Any]


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for a `record` in which Prefect repeats a failure that foldproof reports itself."""
    error, text = record.exc_info and record.exc_info[1], str(record.msg)
    if text.startswith("Engine execution"):
        return not isinstance(error, FoldproofError | TerminationSignal)
    is_foldproof_flow = getattr(record, "flow_name", None) in FOLDPROOF_FLOW_NAMES
    return not (is_foldproof_flow and record.levelno >= logging.ERROR and text.startswith(_REDUNDANT_PREFIXES))


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_should_log)


@contextmanager
def redeliver_lost_signals() -> Iterator[None]:
    """Resend a signal whose exception was raised inside a finalizer, where Python discards it."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt | TerminationSignal):
            signal_number = getattr(unraisable.exc_value, "signal", signal.SIGINT)
            threading.Timer(0.02, os.kill, (os.getpid(), signal_number)).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


@contextmanager
def hold_liveness_lock(run_id: str) -> Iterator[None]:
    """Hold a lock and a marker file for the flow run `run_id`.

    If the process dies, the operating system releases the lock but the marker remains, which identifies a crash.
    """
    marker = _get_lock_directory() / run_id
    with FileLock(marker.with_suffix(".lock")):
        marker.touch()
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)
            marker.with_suffix(".lock").unlink(missing_ok=True)


def report_dead_runs() -> list[FlowRun]:
    """Mark this machine's runs whose process has died as crashed, and return them.

    The marker of a run that belongs to another Prefect server is kept.
    """
    dead_runs = []
    with get_client(sync_client=True) as client:
        for marker in (path for path in _get_lock_directory().iterdir() if not path.suffix):
            with suppress(Timeout, ObjectNotFound), FileLock(marker.with_suffix(".lock"), blocking=False):
                run = client.read_flow_run(UUID(marker.name))
                if marker.exists() and run.state and not (run.state.is_final() or run.state.is_scheduled()):
                    dead_runs.append(_mark_crashed(client, run))
                marker.unlink(missing_ok=True)
                marker.with_suffix(".lock").unlink(missing_ok=True)
    return dead_runs


def report_unstarted_runs(deployments: list[UUID]) -> list[FlowRun]:
    """Mark the active runs of `deployments` that died before creating a marker as crashed, and return them.

    Call this only for deployments that no other process runs, and before starting to run them.
    """
    active = {"deployment_id": {"any_": deployments}, "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(active))
        return [_mark_crashed(client, run) for run in runs if not (_get_lock_directory() / str(run.id)).exists()]


def _mark_crashed(client: SyncPrefectClient, run: FlowRun) -> FlowRun:
    """Set `run` and its unfinished task runs to Crashed, and send a notification unless it is a subflow."""
    client.set_flow_run_state(run.id, Crashed(message=_CRASH_MESSAGE), force=True)
    unfinished = {"flow_run_id": {"any_": [run.id]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    for task_run in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(unfinished)):
        client.set_task_run_state(task_run.id, Crashed(), force=True)
    if run.parent_task_run_id is None:
        with suppress(UndeliveredNotificationError):
            send_notification(client.read_flow(run.flow_id).name, run, "Crashed", _CRASH_MESSAGE)
    return run


def _get_lock_directory() -> Path:
    directory = ensure_home_directory() / "runs"
    directory.mkdir(exist_ok=True)
    return directory


class FlowResult(Protocol):
    """The interface of a flow's result."""

    @property
    def exit_code(self) -> int:
        """The process exit code. A nonzero code fails the flow run."""

    @property
    def status(self) -> str:
        """The status value, such as `refused`."""

    @property
    def message(self) -> str:
        """The message of the flow run's final state."""


class FailedResultError(FoldproofError):
    """A wrapper for a result that fails its run, since a Prefect Failed state must hold an exception."""

    def __init__(self, result: FlowResult) -> None:
        super().__init__(result.message)
        self.result = result


def foldproof_flow(name: str, *, notifies: bool = True) -> Callable[[Callable[P, FinalState]], Flow[P, FinalState]]:
    """Return a decorator that declares the flow `name`. If `notifies`, failures and crashes send a notification.

    Prefect does not retry the flow, because a refused run would be refused again.
    """
    FOLDPROOF_FLOW_NAMES.add(name)
    failure_hooks: Any = [notify_on_failure] if notifies else []
    start_hooks: Any = [record_recipient_on_start] if notifies else []
    runner: Any = ThreadPoolTaskRunner(max_workers=get_core_count())
    return flow(
        name=name,
        task_runner=runner,
        persist_result=False,
        retries=0,
        on_running=start_hooks,
        on_failure=failure_hooks,
        on_crashed=failure_hooks,
    )


def run_to_final_state(function: Callable[[], FlowResult]) -> FinalState:
    """Call `function` and return the flow run's final state.

    A refusal or an invalid config fails the run with its message instead of a traceback.
    """
    try:
        with hold_liveness_lock(str(flow_run.id)):
            state = _compute_final_state(function)
    except TerminationSignal:
        get_run_logger().error("The run was stopped. The archive is intact; Retry runs it again.")
        raise
    if state.is_failed():
        get_run_logger().error("%s", state.message)
    if deployment.name:
        print(
            f"{datetime.now():%Y-%m-%d %H:%M} {flow_run.flow_name}/{deployment.name} {state.name}. {state.message}",
            flush=True,
        )
    return state


def _compute_final_state(function: Callable[[], FlowResult]) -> FinalState:
    try:
        with redeliver_lost_signals(), sanitize_errors():
            clear_earlier_attempts()
            result = function()
    except FoldproofError as error:
        if deployment.name and error.private_detail:
            print(error.private_detail, file=sys.stderr, flush=True)
        return Failed(message=translate_option_names(str(error)) if deployment.name else str(error), data=error)
    if result.exit_code:
        name = "Refused" if result.status == "refused" else "Failed"
        return Failed(name=name, message=result.message, data=FailedResultError(result))
    return Completed(message=result.message, data=result)


def get_state_result(state: FinalState) -> Any:
    """Return the result in `state`, including one that failed the run. Any other error is raised."""
    try:
        return state.result()
    except FailedResultError as error:
        return error.result
