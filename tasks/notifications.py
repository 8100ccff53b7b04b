"""Notifications of runs that failed, were refused or raised an alarm, even if their config no longer loads."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.blocks.abstract import NotificationBlock, NotificationError
from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import PrefectHTTPStatusError
from prefect.logging.loggers import flow_run_logger
from prefect.variables import Variable

from foldproof.config import load_config
from foldproof.exceptions import FoldproofError, UsageError
from foldproof.pipeline.scheduling import Recipient, format_alarm_notice, get_recipient
from foldproof.schemas.outcome import Outcome
from foldproof.system.paths import ensure_home_directory, get_recipient_marker_path, get_recipient_variable_name


class UndeliveredNotificationError(FoldproofError):
    """A notification could not be delivered.

    The message never includes a library's error text, which may contain a webhook's secret URL.
    """


def notify_on_failure(flow: Any, run: FlowRun, state: State[Any]) -> None:
    """Send a notification that `run` ended in `state`.

    This is a Prefect hook. Prefect logs it as successful unless it raises, and the run's state does not change.
    """
    send_notification(flow.name, run, str(state.name), str(state.message))


def notify_of_alarms(flow_name: str, run: FlowRun | None, outcome: Outcome) -> None:
    """Send a notification of any alarms in `outcome`.

    An alarm does not fail a run, so neither does a delivery failure, which `send_notification` logs.
    """
    if run and (notice := format_alarm_notice(outcome)):
        with suppress(UndeliveredNotificationError):
            send_notification(flow_name, run, "Alarm", notice)


def record_recipient_on_start(flow: Any, run: FlowRun, state: State[Any]) -> None:
    """Save the notification block that the config of `run` names.

    This is a Prefect hook for the start of a run. The run itself reports a config that does not load.
    """
    with suppress(UsageError):
        path = run.parameters["config"]
        try:
            save_recipient(path, load_config(path).schedule.notify)
        except UndeliveredNotificationError as problem:
            flow_run_logger(run).warning(str(problem))


def save_recipient(config: str | Path, name: str | None) -> None:
    """Store the block `name` for `config` in a Prefect variable, or delete the variable if `name` is None.

    The variable is on the server, so every machine of a work pool can read it.
    """
    marker = get_recipient_marker_path(config)
    if name is None:
        # An account without permission to change variables cannot have set one.
        with suppress(PrefectHTTPStatusError):
            Variable.unset(get_recipient_variable_name(config))
        marker.unlink(missing_ok=True)
        return
    _load_block(name)
    try:
        Variable.set(get_recipient_variable_name(config), name, overwrite=True)
    except PrefectHTTPStatusError as error:
        raise UndeliveredNotificationError(
            f"The Prefect server refused to store the name of the notification block ({_describe_cause(error)}), "
            "so nobody will be notified if the config is lost. Give this account permission to set variables."
        ) from None
    (ensure_home_directory() / marker.parent.name).mkdir(exist_ok=True)
    marker.touch()


def send_notification(flow_name: str, run: FlowRun, headline: str, message: str) -> None:
    """Send `headline` and `message` to the recipient of `run`, if it has one.

    A delivery failure is logged, printed and raised as `UndeliveredNotificationError`.
    """
    path = run.parameters["config"]
    recipient = get_recipient(path)
    if recipient is None:
        return
    subject = recipient.format_subject(flow_name, headline)
    try:
        if block := _resolve_block(recipient, path):
            _deliver(block, subject, f"{subject}. {message}")
    except UndeliveredNotificationError as problem:
        line = f'The notification "{subject}" was NOT delivered. {problem}'
        flow_run_logger(run).error(line)
        print(line, file=sys.stderr, flush=True)
        raise


def _resolve_block(recipient: Recipient, config: str) -> NotificationBlock | None:
    """Load the block of `recipient`, or else the last valid block saved for `config`."""
    if recipient.block:
        with suppress(UndeliveredNotificationError):
            return _load_block(recipient.block)
    last_valid_name: Any = Variable.get(get_recipient_variable_name(config))
    name = recipient.get_fallback_block(last_valid_name)
    return _load_block(name) if name else None


def _load_block(name: str) -> NotificationBlock:
    block: Any = None
    with suppress(Exception):
        block = Block.load(name)
    if not isinstance(block, NotificationBlock):
        raise UndeliveredNotificationError(
            f"[schedule] notify: no notification block {name!r} can be loaded from the Prefect server. "
            "Create it in the UI under Blocks, or correct the name."
        )
    return block


def _deliver(block: Any, subject: str, body: str) -> None:
    try:
        with block.raise_on_failure():
            block.notify(body, subject=subject)
    except Exception as error:
        raise UndeliveredNotificationError(
            f"The {block.get_block_type_name()} block failed ({_describe_cause(error)}). "
            "Check its address and credentials."
        ) from None


def _describe_cause(error: Exception) -> str:
    """Describe `error` by its HTTP status or its type, without its text."""
    if isinstance(error, NotificationError):
        status = re.search(r"error=(\d{3})\b", error.log or "")
        return f"HTTP {status[1]}" if status else "no answer, or no usable address"
    response = getattr(error, "response", None)
    return type(error).__name__ if response is None else f"HTTP {response.status_code}"
