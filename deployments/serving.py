"""The `serve` command: registration of each config's deployments, and the loop that runs them."""

import asyncio
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

import httpx

from foldproof.config import Config, load_config
from foldproof.deployments.local import connect_to_server, get_configured_api_url, silence_console_logs
from foldproof.deployments.server import Server, advertise_server, start_server
from foldproof.exceptions import UsageError
from foldproof.system.paths import SERVED_ARCHIVES_VARIABLE, get_overview_url_path

if TYPE_CHECKING:
    from prefect.runner import Runner

_LIVENESS_POLL_SECONDS = 60  # between checks for runs whose process has died


def serve_deployments(paths: Sequence[Path], port: int, log: Callable[[str], None]) -> None:
    """Register the deployments of the configs at `paths`, and run them until SIGINT or SIGTERM.

    Unless a Prefect server is configured, this starts one on `port`. `log` receives each line of output.
    """
    configs = {path.absolute(): load_config(path) for path in paths}
    _require_distinct("name", [config.name for config in configs.values()])
    _require_distinct("archive", [config.archive_location for config in configs.values()])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A run prints one line when it ends; its full log is in the UI.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with ExitStack() as stack:
        server = None
        if not get_configured_api_url():
            os.environ[SERVED_ARCHIVES_VARIABLE] = json.dumps(
                {config.name: config.archive_location for config in configs.values()}
            )
            server = stack.enter_context(start_server(port, ui=True))
            # In a run's process the environment outranks our settings, and may hold another server's credentials.
            os.environ.update(server.client_settings)
        stack.enter_context(connect_to_server(server))
        stack.enter_context(silence_console_logs())
        runners = []
        for path, config in configs.items():
            runners += _create_runners(path, config, server, log)
            _check_recipient(path, config, log)
        if server:
            stack.enter_context(advertise_server(server))
            log(f"Open {server.url}/v2 and enter the password that is in {server.password_source}")
        _log_dead_runs(log)
        asyncio.run(_run_until_stopped(runners, server, log))


def _require_distinct(setting: str, values: Sequence[object]) -> None:
    for value in values:
        if values.count(value) > 1:
            raise UsageError(f"Two configs have the {setting} {value}. Give each its own.")


def _check_recipient(path: Path, config: Config, log: Callable[[str], None]) -> None:
    """Save the notification block of `config`, and log a warning if that fails.

    It is not an error: the user creates the block in the UI, which needs `serve` to be running.
    """
    from foldproof.tasks.notifications import UndeliveredNotificationError, save_recipient

    try:
        save_recipient(path, config.schedule.notify)
    except UndeliveredNotificationError as problem:
        log(f"Warning: {path}: {problem}")


def _log_dead_runs(log: Callable[[str], None], deployments: list[UUID] | None = None) -> None:
    """Mark and log crashed runs: the unstarted runs of `deployments` or, by default, those whose process died."""
    from foldproof.flows.lifecycle import report_dead_runs, report_unstarted_runs

    with suppress(httpx.HTTPError):  # the next poll retries
        for run in report_unstarted_runs(deployments) if deployments else report_dead_runs():
            log(f"The run {run.name!r} had exited unexpectedly, and is now marked as crashed.")


def _create_runners(path: Path, config: Config, server: Server | None, log: Callable[[str], None]) -> list["Runner"]:
    """Register the deployments of `config`, and return a runner for training and one for champion changes.

    Each executes one run at a time, so missed runs execute in order. Training blocks neither another config nor a
    rollback.
    """
    from prefect.runner import Runner
    from prefect.schedules import Cron
    from prefect.settings import get_current_settings
    from prefect.types.entrypoint import EntrypointType

    from foldproof.flows.backfill import backfill
    from foldproof.flows.nightly import ingest, nightly
    from foldproof.flows.upkeep import promote, rollback, verify

    # Not paused on shutdown, or runs that are due during a restart would be lost.
    training_runner, champion_runner = (
        Runner(name=f"{config.name} {job}", limit=1, query_seconds=1, prefetch_seconds=1, pause_on_shutdown=False)
        for job in ("training", "champions")
    )
    settings = get_current_settings()
    ui_url = server.url if server else (settings.ui_url or "")
    if not settings.connected_to_cloud:
        ui_url = f"{ui_url.removesuffix('/v2')}/v2"
    crons: dict[Any, str | None] = {
        nightly: config.schedule.cron,
        verify: config.schedule.verify_cron,
        ingest: None,
        backfill: None,
        promote: None,
        rollback: None,
    }
    # A required field that is left empty gets our message, not Prefect's traceback.
    required: dict[Any, dict[str, str]] = {backfill: {"first": "", "last": ""}, promote: {"reason": ""}}
    overview = (
        f"\n\n[The champion, the versions and their reports]({get_overview_url_path(config.name)})" if server else ""
    )
    deployments = []
    for flow, cron in crons.items():
        try:
            schedules = [Cron(cron, timezone=config.data.timezone, slug="cron")] if cron else []
            deployment: Any = flow.to_deployment(
                config.name,
                schedules=schedules,
                description=flow.description.partition("\n")[0] + overview,
                parameters={"config": str(path), **required.get(flow, {})},
                entrypoint_type=EntrypointType.MODULE_PATH,
                enforce_parameter_schema=False,
            )
        except ValueError:
            raise UsageError(f'{path}: [schedule]: {cron!r} is not a cron expression like "0 2 * * *".') from None
        runner = champion_runner if flow in (promote, rollback) else training_runner
        deployments.append(cast(UUID, runner.add_deployment(deployment)))
        link = f"{ui_url}/deployments/deployment/{deployments[-1]}"
        schedule_text = f"{cron}, {config.data.timezone}" if cron else "on demand"
        log(f"{flow.name}/{config.name} ({schedule_text}): {link}")
    if server:
        log(f"The reports of {config.name}: {server.url}{get_overview_url_path(config.name)}")
        _log_dead_runs(log, deployments)
    return [training_runner, champion_runner]


async def _run_until_stopped(runners: list["Runner"], server: Server | None, log: Callable[[str], None]) -> None:
    """Run `runners` until a signal arrives. Raise `UsageError` if a runner or `server` stops first."""
    tasks = [asyncio.create_task(runner.start()) for runner in runners]
    while not all(runner.started for runner in runners) and not any(task.done() for task in tasks):
        await asyncio.sleep(0.05)
    # After the runners have started, since each installs its own SIGTERM handler.
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    # Runs inherit this mask, so only this process gets Ctrl-C, on the idle thread, and cancels them cleanly.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    log("Serving. Stop with Ctrl-C.")

    def has_server_exited() -> bool:
        return server is not None and server.process.poll() is not None

    last_poll_time = time.monotonic()
    while not stop_event.is_set() and not has_server_exited() and not any(task.done() for task in tasks):
        await asyncio.sleep(0.2)
        if time.monotonic() > last_poll_time + _LIVENESS_POLL_SECONDS:
            await asyncio.to_thread(_log_dead_runs, log)
            last_poll_time = time.monotonic()
    for runner in runners:
        if runner.started:
            await runner.astop()
    await asyncio.wait(tasks, timeout=45)
    if not stop_event.is_set():
        raise UsageError("The Prefect server stopped answering, so serving has ended. Start it again.")
