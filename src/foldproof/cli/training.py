"""The commands that start and schedule training runs and ingestions."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from foldproof.cli import output
from foldproof.cli.output import Json
from foldproof.exceptions import UsageError, suggest_name

if TYPE_CHECKING:
    from foldproof.schemas.outcome import Outcome


def run(config: Path, /, *, as_of: str | None = None, strategy: str = "", reason: str = "", json: Json = False) -> int:
    """Run the pipeline once: ingest, split, validate, compare candidates, train, test and publish.

    Args:
        config: The config file.
        as_of: The last day whose data the run may use, like 2024-01-31. Default: the newest complete day.
        strategy: Try only this imbalance strategy, like smote. The version is then not promoted automatically.
        reason: The reason to record in the log.
    """
    from foldproof.config.sections import STRATEGIES
    from foldproof.deployments.local import run_nightly

    if strategy not in ("", *STRATEGIES):
        raise UsageError(f"--strategy: {strategy!r} is not a strategy. {suggest_name(strategy, STRATEGIES)}")
    with output.show_progress():
        outcome = run_nightly(config, as_of, reason, (None, None, None), strategy)
    return _print_outcome(outcome, json)


def ingest(config: Path, /, *, as_of: str | None = None, reason: str = "", json: Json = False) -> int:
    """Validate and archive new rows and labels without training. Serving and monitoring continue from them.

    Args:
        config: The config file.
        as_of: The last day whose data to ingest, like 2024-01-31. Default: the newest complete day.
        reason: The reason to record in the log.
    """
    from foldproof.deployments.local import run_nightly

    with output.show_progress():
        outcome = run_nightly(config, as_of, reason, (None, None, None), train=False)
    return _print_outcome(outcome, json)


def _print_outcome(outcome: "Outcome", json: bool) -> int:
    """Print the summary of `outcome`, and return its exit code."""
    from foldproof.reporting.summary import format_summary

    output.print_result(json, outcome.as_json(), format_summary(outcome))
    if outcome.private_detail:
        output.print_notice(outcome.private_detail)
    return outcome.exit_code


def backfill(
    config: Path,
    /,
    *,
    first: Annotated[str, Parameter(name="--from")],
    last: Annotated[str, Parameter(name="--to")],
    reason: str = "",
    json: Json = False,
) -> int:
    """Run the pipeline for a range of past days. Repeat the command to resume; no version is promoted.

    Args:
        config: The config file.
        first: The first as-of, like 2024-01-01.
        last: The last as-of.
        reason: The reason to record in the log.
    """
    from foldproof.deployments.local import run_backfill

    with output.show_progress():
        result = run_backfill(config, first, last, reason)
    output.print_result(json, {"status": result.status, "nights": result.runs}, [result.build_table(), result.message])
    return result.exit_code


def serve(config: Path, /, *more: Path, port: int = 4200) -> None:
    """Start a Prefect server with its UI, and run each config's pipeline on its schedule.

    Args:
        config: The config file.
        more: More config files.
        port: The server's port on this machine. Ignored if Prefect's settings name a server.
    """
    from foldproof.deployments.serving import serve_deployments

    with suppress(KeyboardInterrupt):
        serve_deployments([config, *more], port, lambda line: print(line, flush=True))
    print("Stopped.")


def demo(
    directory: Annotated[Path, Parameter(name="--folder")] = Path("foldproof-demo"), /, *, json: Json = False
) -> int:
    """Simulate card transactions, write a config for them, and run the pipeline for three as-of dates.

    Args:
        directory: The output directory for the data, the config and the archive.
    """
    from foldproof.config import load_config
    from foldproof.pipeline.context import RunRequest
    from foldproof.pipeline.run import run_pipeline
    from foldproof.scaffold.demo import write_demo

    def simulate_previous_run(config: Path) -> None:
        outcome = run_pipeline(load_config(config), RunRequest(reason="a previous run of the demo"))
        output.print_notice(f"Simulated a previous run, without Prefect. {outcome.message}")

    config = write_demo(directory, simulate_previous_run)
    output.print_notice(f"Simulated transactions, their labels and a config are in {directory}")
    return run(config, json=json)
