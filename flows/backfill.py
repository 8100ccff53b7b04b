"""The flow that runs a range of past as-of dates.

The runs reuse each other's work through the archive, which also makes a backfill resumable.
"""

from dataclasses import dataclass
from datetime import date
from typing import Any

from foldproof.config import load_config
from foldproof.config.types import list_backfill_days
from foldproof.exceptions import Refusal
from foldproof.flows.lifecycle import FinalState, foldproof_flow, get_state_result, run_to_final_state
from foldproof.flows.nightly import run_as_tasks
from foldproof.flows.parameters import Text, get_current_user, rename_run
from foldproof.pipeline.context import RunRequest
from foldproof.reporting.blocks import Table
from foldproof.tasks.artifacts import publish_summary
from foldproof.tasks.logs import log_progress


@dataclass(frozen=True)
class BackfillResult:
    """The outcomes of a backfill's runs."""

    runs: list[dict[str, Any]]  # as `run --json` gives them

    @property
    def status(self) -> str:
        """The overall status: `refused` if any run was refused, or else `done`."""
        return "refused" if any(run["status"] == "refused" for run in self.runs) else "done"

    @property
    def exit_code(self) -> int:
        """The process exit code for `status`."""
        return Refusal.exit_code if self.status == "refused" else 0

    @property
    def message(self) -> str:
        """The number of runs with each status, as text."""
        statuses = [run["status"] for run in self.runs]
        return ", ".join(f"{statuses.count(status):,} {status}" for status in dict.fromkeys(statuses))

    def build_table(self) -> Table:
        """Build a table with each run's as-of, status, and version or refusal reason."""
        rows = []
        for run in self.runs:
            result = run["version"] or run["findings"][0]["message"]
            rows.append([run["as_of"], run["status"], result])
        return Table(["as of", "status", "version or refusal reason"], rows, text_columns=3)


@foldproof_flow("backfilled night", notifies=False)
def run_backfill_day(config: str, as_of: date, reason: str, by: str | None) -> FinalState:
    """Train and archive the model for one as-of date of a backfill, without promoting it."""
    return run_to_final_state(
        lambda: run_as_tasks(load_config(config), RunRequest(as_of, reason, by, hold="it is a backfill"))
    )


@foldproof_flow("backfill")
def backfill(config: str, first: Text, last: Text, reason: Text = "") -> FinalState:
    """Train a model for each as-of date in a range, continuing after a refusal. No version is promoted.

    Args:
        config: The path of the config file.
        first: The first as-of date, like 2024-01-01.
        last: The last as-of date, like 2024-01-31.
        reason: The reason for the backfill. It is recorded in the signed log.
    """

    def run_days() -> BackfillResult:
        runs, name = [], load_config(config).name
        rename_run(f"{name} {first[:20]} to {last[:20]}")
        for day in list_backfill_days(first, last):
            named_flow = run_backfill_day.with_options(flow_run_name=f"{name} {day}")
            outcome = get_state_result(
                named_flow(config, day, reason or "backfill", get_current_user(), return_state=True)
            )
            log_progress(f"{day}: {outcome.message}")
            runs.append(outcome.as_json())
        result = BackfillResult(runs)
        publish_summary(f"{name} backfill", [result.build_table()])
        return result

    return run_to_final_state(run_days)
