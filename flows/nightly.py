"""The training flow, from the source files to a published version, and the flow that only ingests."""

from contextlib import closing
from dataclasses import replace
from datetime import date, datetime
from typing import TYPE_CHECKING

from foldproof.archive.reader import Archive
from foldproof.config import Config, load_config
from foldproof.config.types import parse_day
from foldproof.flows.catch_up import run_with_catch_up
from foldproof.flows.lifecycle import FinalState, FlowResult, foldproof_flow, run_to_final_state
from foldproof.flows.parameters import (
    AS_CONFIGURED,
    StrategyChoice,
    Text,
    apply_overrides,
    get_current_run,
    get_current_user,
    get_provided_frames,
    get_scheduled_time,
    rename_run,
)
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_ingestion, run_pipeline
from foldproof.pipeline.scheduling import is_training_due
from foldproof.schemas.outcome import Outcome
from foldproof.storage.s3 import open_config_store
from foldproof.tasks.artifacts import publish_artifacts, run_with_lineage_events
from foldproof.tasks.notifications import notify_of_alarms
from foldproof.tasks.runner import PrefectRunner, wait_for_data

if TYPE_CHECKING:
    from foldproof.reporting.canvas import FigureImage


def run_as_tasks(config: Config, request: RunRequest, *, train: bool = True) -> Outcome:
    """Run the pipeline, or without `train` only its ingestion, as Prefect tasks, and publish the artifacts.

    `foldproof.pipeline.run` defines the steps.
    """

    def pin_as_of(as_of: date) -> None:
        if request.as_of is None:
            rename_run(f"{config.name} {as_of}", as_of=str(as_of))

    def run_and_publish() -> Outcome:
        runner = PrefectRunner(config.schedule.store_retries, pin_as_of)
        outcome = (run_pipeline if train else run_ingestion)(config, request, runner)
        publish_artifacts(config, outcome, _list_figures(runner) if train else [])
        return outcome

    return run_with_lineage_events(config, request, "nightly" if train else "ingest", run_and_publish)


def _list_figures(runner: PrefectRunner) -> list["FigureImage"]:
    from foldproof.reporting.figures import ReportFigures

    figures = runner.find_result(ReportFigures)
    return figures.list_main_figures() if figures else []


def _wait_until_ready(config: Config, due: datetime, request: RunRequest) -> RunRequest:
    """Wait for the data of the run that was scheduled at `due`, and return `request` with its as-of."""
    as_of = config.get_scheduled_as_of(due)
    rename_run(f"{config.name} {as_of}")
    wait_for_data(config, as_of, due)
    return replace(request, as_of=as_of)


def run_scheduled(config: Config, due: datetime, request: RunRequest) -> Outcome:
    """Wait for the data of the run that was scheduled at `due`, then ingest it, and train if that is due."""
    request = _wait_until_ready(config, due, request)
    retrain_every = config.schedule.retrain_every
    if request.experiment or retrain_every == 1:
        return run_as_tasks(config, request)
    with closing(Archive(open_config_store(config), config)) as archive:
        train = is_training_due(archive, config.get_scheduled_as_of(due), retrain_every)
    return run_as_tasks(config, request, train=train)


def _send_alarm_notifications(outcome: Outcome, flow_name: str = "nightly") -> Outcome:
    """Send the alarms of the current run's `outcome`. Missed and backfilled runs send none: theirs are outdated."""
    notify_of_alarms(flow_name, get_current_run(), outcome)
    return outcome


@foldproof_flow("missed night", notifies=False)
def run_missed_day(config: str, due: datetime, by: str | None) -> FinalState:
    """Execute a scheduled run that was missed."""
    return run_to_final_state(
        lambda: run_scheduled(load_config(config), due, RunRequest(reason="catching up a missed run", by=by))
    )


@foldproof_flow("nightly")
def nightly(
    config: str, as_of: Text = "", strategy: StrategyChoice = AS_CONFIGURED, ratio: Text = "", reason: Text = ""
) -> FinalState:
    """Train, evaluate and archive the model for one as-of date.

    Args:
        config: The path of the config file.
        as_of: The last day whose data the run may use, like 2024-01-31. Empty means the day before the
            scheduled time or, for a run started now, the newest day in the source.
        strategy: Use only this class imbalance strategy. The version is then not promoted automatically.
        ratio: Positives per negative after oversampling, like 0.2 or auto, or 3x for three synthetic rows
            per real positive. Empty means as configured.
        reason: The reason for this run. It is recorded in the signed log.
    """

    def run_training() -> FlowResult:
        configured = load_config(config)
        rename_run(f"{configured.name} {as_of[:20] or 'newest day'}")
        settings = apply_overrides(configured, strategy, ratio)
        is_experiment = settings.imbalance != configured.imbalance
        rows, labels, decisions = get_provided_frames()
        request = RunRequest(
            parse_day(as_of) if as_of else None,
            reason,
            get_current_user(),
            None,
            is_experiment,
            rows,
            labels,
            decisions,
        )
        scheduled = get_scheduled_time(get_current_run())
        if as_of or scheduled is None:
            return _send_alarm_notifications(run_as_tasks(settings, request))

        def run_current() -> Outcome:
            return _send_alarm_notifications(run_scheduled(settings, scheduled, request))

        def run_missed(due: datetime) -> FinalState:
            return run_missed_day(config, due, request.by, return_state=True)

        return run_current() if is_experiment else run_with_catch_up(settings, scheduled, run_current, run_missed)

    return run_to_final_state(run_training)


@foldproof_flow("ingest")
def ingest(config: str, as_of: Text = "", reason: Text = "") -> FinalState:
    """Validate and archive the new rows and labels of one as-of date, without training.

    Args:
        config: The path of the config file.
        as_of: The last day whose data to ingest, like 2024-01-31. Empty means the day before the
            scheduled time or, for a run started now, the newest day in the source.
        reason: The reason for this ingestion. It is recorded in the signed log.
    """

    def ingest_data() -> Outcome:
        settings = load_config(config)
        rename_run(f"{settings.name} {as_of[:20] or 'newest day'}")
        rows, labels, decisions = get_provided_frames()
        request = RunRequest(
            parse_day(as_of) if as_of else None,
            reason,
            get_current_user(),
            rows=rows,
            labels=labels,
            decisions=decisions,
        )
        if not as_of and (scheduled := get_scheduled_time(get_current_run())):
            request = _wait_until_ready(settings, scheduled, request)
        return _send_alarm_notifications(run_as_tasks(settings, request, train=False), "ingest")

    return run_to_final_state(ingest_data)
