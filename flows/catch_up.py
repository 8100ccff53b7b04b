"""Catching up on scheduled runs that were missed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from pydantic import TypeAdapter

from foldproof.archive.writer import open_writer
from foldproof.config import Config
from foldproof.exceptions import FoldproofError, format_count
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.flows.lifecycle import FinalState, FlowResult, get_state_result
from foldproof.flows.parameters import get_current_run, get_scheduled_time
from foldproof.pipeline.scheduling import (
    MissedRuns,
    describe_catch_up,
    find_missed_runs,
    get_last_logged_before,
    get_logged_days,
)
from foldproof.reporting.blocks import Table
from foldproof.tasks.artifacts import publish_summary
from foldproof.tasks.logs import log_progress
from foldproof.tasks.notifications import UndeliveredNotificationError, send_notification


def list_active_schedules(deployment: UUID) -> list[Any]:
    """List the active schedules of `deployment`, except those that override the default run's parameters."""
    with get_client(sync_client=True) as client:
        entries = client.read_deployment(deployment).schedules
    return [entry.schedule for entry in entries if entry.active and not entry.parameters]


def find_due_runs(config: Config, schedules: list[Any], after: date, until: datetime) -> dict[date, datetime]:
    """Return each as-of later than `after` that `schedules` made due by `until`, with its scheduled time."""
    # Only the server's schedule classes compute times. Using them gives exactly the times that the server schedules.
    from prefect.server.schemas.schedules import SCHEDULE_TYPES

    def get_end_time(as_of: date) -> datetime:
        """Return the time from which a scheduled run has a later as-of than `as_of`."""
        return datetime.combine(as_of + timedelta(2), time(), ZoneInfo(config.data.timezone))

    async def collect_due_runs() -> dict[date, datetime]:
        due: dict[date, datetime] = {}
        for schedule in schedules:
            server_schedule: Any = TypeAdapter(SCHEDULE_TYPES).validate_python(schedule.model_dump())
            as_of = after
            while (times := await server_schedule.get_dates(n=1, start=get_end_time(as_of))) and times[0] <= until:
                as_of = config.get_scheduled_as_of(times[0])
                due.setdefault(as_of, times[0])
        return due

    return asyncio.run(collect_due_runs())


def find_queued_runs(config: Config, deployment: UUID, now: datetime) -> set[date]:
    """Return the as-of dates of the overdue runs of `deployment` that are still queued at `now`.

    A run in the Running state does not count: after a power failure it stays in that state forever.
    """
    overdue = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": now},
        }
    )
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_run_filter=overdue)
    return {
        config.get_scheduled_as_of(due)
        for run in runs
        if (due := get_scheduled_time(run)) and not run.parameters.get("as_of")
    }


@dataclass(frozen=True)
class RunResult:
    """The status, exit code and message of a finished run."""

    status: str
    exit_code: int
    message: str


def run_with_catch_up(
    config: Config,
    scheduled: datetime,
    run_current: Callable[[], FlowResult],
    run_missed: Callable[[datetime], FinalState],
) -> FlowResult:
    """Call `run_missed` for each missed run and `run_current` for the `scheduled` one, in as-of order.

    The status and exit code are those of `run_current`, regardless of how the missed runs end.
    """
    run = get_current_run()
    assert run is not None, "only a flow run is scheduled"
    missed, due = _find_missed(config, run, scheduled)
    if not (days := [*missed.before, *missed.after]):
        return run_current()
    log_progress(f"Catching up {format_count(len(days), 'missed run')}, from {days[0]} to {days[-1]}")
    results: dict[date, FlowResult] = {}

    def run_missed_days(missed_days: list[date]) -> None:
        for day in missed_days:
            try:
                results[day] = get_state_result(run_missed(due[day]))
            except Exception as error:
                results[day] = RunResult("failed", 1, str(to_shareable_error(error)))
            log_progress(f"{day}: {results[day].message}")

    try:
        run_missed_days(missed.before)
        outcome = run_current()
        run_missed_days(missed.after)
    except Exception:
        _report_catch_up(config, run, results, missed.omitted)
        raise
    summary = _report_catch_up(config, run, results, missed.omitted)
    return RunResult(outcome.status, outcome.exit_code, f"{outcome.message.removesuffix('.')}. {summary}")


def _find_missed(config: Config, run: FlowRun, scheduled: datetime) -> tuple[MissedRuns, dict[date, datetime]]:
    """Return the runs that were missed before and after `scheduled`, and the scheduled time of each due as-of."""
    assert run.deployment_id is not None, "only a deployment's run is scheduled"
    as_of, logged = config.get_scheduled_as_of(scheduled), _read_logged_days(config)
    now = datetime.now(UTC)
    # A manually backdated run does not indicate an outage since that time.
    until = now if run.auto_scheduled else scheduled
    due = find_due_runs(config, list_active_schedules(run.deployment_id), get_last_logged_before(as_of, logged), until)
    return find_missed_runs(as_of, due, logged, find_queued_runs(config, run.deployment_id, now)), due


def _read_logged_days(config: Config) -> set[date]:
    """Return the as-of dates in the archive's log.

    It takes the writer lock, so any run in progress has ended. An archive error is left for the run to report.
    """
    with suppress(FoldproofError), open_writer(config) as archive:
        return get_logged_days(archive, config.schedule.retrain_every)
    return set()


def _report_catch_up(config: Config, run: FlowRun, results: dict[date, FlowResult], skipped: list[date]) -> str:
    """Log and publish a summary of `results`, notify of failed or `skipped` runs, and return the summary."""
    failed = {day: result.status for day, result in results.items() if result.exit_code}
    summary = describe_catch_up(len(results) - len(failed), failed, skipped)
    log_progress(summary)
    rows = [[str(day), result.status, result.message] for day, result in results.items()]
    publish_summary(
        f"{config.name} missed nights", [summary, Table(["as of", "status", "result"], rows, text_columns=3)]
    )
    if failed or skipped:
        with suppress(UndeliveredNotificationError):  # already logged
            send_notification("nightly", run, "Missed runs", summary)
    return summary
