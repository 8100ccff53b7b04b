"""Running a flow from the CLI or Python, with or without a running Prefect server."""

import asyncio
import logging
import os
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldproof.config import load_config
from foldproof.config.types import list_backfill_days, parse_day
from foldproof.deployments.server import Server, ServerAddress, find_running_server, start_server
from foldproof.exceptions import UsageError
from foldproof.system.paths import may_have_recipient
from foldproof.system.processes import bypass_proxy_for_loopback

if TYPE_CHECKING:
    from foldproof.flows.backfill import BackfillResult
    from foldproof.flows.lifecycle import FinalState
    from foldproof.schemas.outcome import Outcome


def get_configured_api_url() -> str | None:
    """Return the API URL that the environment or Prefect's settings configure, or None."""
    # Prefect reads the environment once, which may have been before the variable was set.
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    # Importing Prefect takes a second, in which our own server could be starting.
    if "prefect" not in sys.modules and not _has_prefect_settings():
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


def _has_prefect_settings() -> bool:
    """Return whether any source of Prefect settings exists, without importing Prefect to interpret it."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml").expanduser()
    if "PREFECT_PROFILE" in os.environ or profiles.exists() or Path("prefect.toml").exists() or Path(".env").is_fifo():
        return True
    with suppress(OSError):
        if b"PREFECT_" in Path(".env").read_bytes().upper():
            return True
    with suppress(OSError, ValueError):
        return "prefect" in tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8")).get("tool", {})
    return False


def run_nightly(
    config: Path,
    as_of: date | str | None,
    reason: str,
    frames: tuple[object, object, object],
    strategy: str = "",
    *,
    train: bool = True,
) -> "Outcome":
    """Run the flow `nightly`, or without `train` the flow `ingest`, for `config` and `as_of`. Return its outcome.

    `frames` has the in-memory rows, labels and decisions, each None if it comes from the configured source.
    """
    if _is_in_event_loop():
        # As in a notebook. Prefect's calls would return coroutines there.
        call = partial(run_nightly, config, as_of, reason, frames, strategy, train=train)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(copy_context().run, call).result()
    _validate_config_early(config)
    day = "" if as_of is None else str(parse_day(as_of))
    with open_flow_runner() as run_flow:
        from foldproof.flows.nightly import ingest, nightly
        from foldproof.flows.parameters import provide_frames

        def call_flow() -> "FinalState":
            if train:
                return nightly(str(config.absolute()), day, strategy, reason=reason, return_state=True)
            return ingest(str(config.absolute()), day, reason, return_state=True)

        with provide_frames(frames):
            outcome: Outcome = run_flow(call_flow)
        return outcome


def _validate_config_early(config: Path) -> None:
    """Raise for an invalid `config` before a server starts, unless the failure may need a notification.

    In that case the flow raises the same error, and its hook notifies.
    """
    if not may_have_recipient(config):
        load_config(config)


def _is_in_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def run_backfill(config: Path, first: str, last: str, reason: str) -> "BackfillResult":
    """Run the `backfill` flow for `config` over the as-of dates from `first` to `last`."""
    _validate_config_early(config)
    list_backfill_days(first, last)
    with open_flow_runner() as run_flow:
        from foldproof.flows.backfill import backfill

        result: BackfillResult = run_flow(
            lambda: backfill(str(config.absolute()), first, last, reason, return_state=True)
        )
        return result


@contextmanager
def open_flow_runner() -> Iterator[Callable[[Callable[[], "FinalState"]], Any]]:
    """Find or start a Prefect server, and yield a function that runs a flow and returns its result.

    Import the flow inside the block, so that the import overlaps with the server's startup.
    """
    with ExitStack() as stack:
        server = None
        if not get_configured_api_url():
            server = find_running_server() or stack.enter_context(start_server())

        def run_flow(call: Callable[[], "FinalState"]) -> Any:
            from foldproof.flows.lifecycle import get_state_result
            from foldproof.tasks.logs import flush_logs_on_exit

            with connect_to_server(server), silence_console_logs():
                with flush_logs_on_exit():
                    state = call()
                _wait_until_recorded(state)
                return get_state_result(state)

        yield run_flow


@contextmanager
def connect_to_server(server: ServerAddress | None) -> Iterator[None]:
    """Point Prefect at `server` or, if it is None, at the configured server, and check the connection."""
    from prefect import get_client, settings

    bypass_proxy_for_loopback()
    if isinstance(server, Server):
        server.wait_until_ready()
    overrides = server.client_settings if server else {"PREFECT_API_URL": get_configured_api_url()}
    with settings.temporary_settings({getattr(settings, name): value for name, value in overrides.items()}):
        try:
            with get_client(sync_client=True) as client:
                client.hello()
        except Exception as error:
            raise UsageError(
                f"The Prefect server that PREFECT_API_URL names, in the environment or in your Prefect profile, does "
                f"not answer ({type(error).__name__}). `prefect config view` shows which. Start it and check "
                "PREFECT_API_AUTH_STRING or PREFECT_API_KEY, or unset the URL to let foldproof start its own."
            ) from None
        yield


@contextmanager
def silence_console_logs() -> Iterator[None]:
    """Suppress Prefect's console logs. The server still receives them."""
    from prefect.logging.handlers import PrefectConsoleHandler

    consoles = [handler for handler in logging.getLogger().handlers if isinstance(handler, PrefectConsoleHandler)]
    with ExitStack() as stack:
        for console in consoles:
            stack.callback(console.setLevel, console.level)
            console.setLevel(logging.CRITICAL)
        yield


def _wait_until_recorded(state: "FinalState") -> None:
    """Wait up to 10 seconds for the server to store the task runs of the flow run in `state`.

    The server stores them in the background, and would lose them if it stopped now.
    """
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    run_filter = FlowRunFilter.model_validate({"id": {"any_": [state.state_details.flow_run_id]}})
    deadline = time.monotonic() + 10
    previous_count = -1
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=run_filter)
            if len(runs) == previous_count and all(run.state and run.state.is_final() for run in runs):
                return
            previous_count = len(runs)
            time.sleep(0.05)
