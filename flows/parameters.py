"""A flow run's inputs from Prefect: the fields of its form, the user who started it, and its scheduled time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from pydantic import BeforeValidator

from foldproof.config import Config
from foldproof.config.loading import parse_config
from foldproof.config.sections import STRATEGIES

AS_CONFIGURED = "as configured"

# Plain text, since the UI shows an optional field as a set of tabs.
Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value).strip())]
if TYPE_CHECKING:
    StrategyChoice = str
else:
    StrategyChoice = Annotated[
        Literal[(AS_CONFIGURED, *STRATEGIES)], BeforeValidator(lambda name: name or AS_CONFIGURED)
    ]


# The frames of `foldproof.run`, by table. As parameters, Prefect would copy them into its database.
_PROVIDED_FRAMES: ContextVar[tuple[object, object, object]] = ContextVar("provided frames", default=(None, None, None))


@contextmanager
def provide_frames(frames: tuple[object, object, object]) -> Iterator[None]:
    """Make `frames`, the rows, labels and decisions, available to `get_provided_frames` within the block."""
    token = _PROVIDED_FRAMES.set(frames)
    try:
        yield
    finally:
        _PROVIDED_FRAMES.reset(token)


def get_provided_frames() -> tuple[object, object, object]:
    """Return the rows, labels and decisions that `provide_frames` set, each None by default.

    Flows must use this accessor: Dask pickles a flow with every global that its body names, and a context variable
    cannot be pickled.
    """
    return _PROVIDED_FRAMES.get()


def apply_overrides(config: Config, strategy: str, ratio: str) -> Config:
    """Return `config` with the form's `strategy` and `ratio`, if they are set."""
    imbalance: dict[str, Any] = config.imbalance.model_dump(mode="json")
    if strategy != AS_CONFIGURED:
        imbalance["strategies"] = strategy
    if ratio:
        imbalance["ratio"] = ratio
        with suppress(ValueError):
            imbalance["ratio"] = float(ratio)
    return parse_config(dict(config) | {"imbalance": imbalance}, config.resolve_path("."), "The run's form")


def get_current_run() -> FlowRun | None:
    """Return the current flow run, or None outside a flow."""
    context = FlowRunContext.get()
    return context.flow_run if context else None


def get_scheduled_time(run: FlowRun | None) -> datetime | None:
    """Return the scheduled time of `run`, or None if it was started manually. A late start or retry keeps it."""
    if run is None or run.deployment_id is None or run.expected_start_time is None or run.created is None:
        return None
    is_scheduled = run.auto_scheduled or abs(run.expected_start_time - run.created) > timedelta(minutes=1)
    return run.expected_start_time if is_scheduled else None


def get_current_user(by: str = "") -> str | None:
    """Return the user to record in the log: `by`, or else the creator of the deployment's run.

    None stands for the local user and host.
    """
    run = get_current_run()
    if by or run is None or run.deployment_id is None:
        return by or None
    return f"{run.created_by.display_value if run.created_by else 'Prefect'}, in the run {run.id}"


def translate_option_names(message: str) -> str:
    """Replace the CLI options in `message` with the names of the form's fields, except within backticks."""
    return re.sub(
        r"`[^`]*`|--(reason|force|version|by)\b",
        lambda match: f"`{match[1]}` in the form" if match[1] else match[0],
        message,
    )


def rename_run(name: str, **parameters: str) -> None:
    """Set the current flow run's `name`, and override its `parameters` so that a Retry repeats this attempt."""
    if run := get_current_run():
        with get_client(sync_client=True) as client:
            client.update_flow_run(run.id, name=name, parameters=run.parameters | parameters if parameters else None)
