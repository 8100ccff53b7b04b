"""Maintenance flows, which verify the archive or change its champion, from the Prefect UI or on a schedule."""

from dataclasses import dataclass
from datetime import date

from prefect.runtime import flow_run

from foldproof.audit.verification import verify_incrementally
from foldproof.audit.version import VerificationResult
from foldproof.config import load_config
from foldproof.flows.lifecycle import FinalState, foldproof_flow, run_to_final_state
from foldproof.flows.parameters import Text, get_current_run, get_current_user, get_scheduled_time, rename_run
from foldproof.registry import champion
from foldproof.reporting.audit import format_verification
from foldproof.tasks.artifacts import publish_summary, publish_version_table


@dataclass(frozen=True)
class CommandResult:
    """The result of a promotion or a rollback."""

    message: str
    status: str = "done"
    exit_code: int = 0


@foldproof_flow("verify")
def verify(config: str, replay: bool = False) -> FinalState:
    """Check every signature and file, and recompute the evidence of every version.

    Between full verifications, a scheduled run recomputes only what is new since the last verification.

    Args:
        config: The path of the config file.
        replay: Also retrain each model, and compare its bytes.
    """

    def run_verification() -> VerificationResult:
        from foldproof.audit.replay import open_replayer

        settings = load_config(config)
        rename_run(f"{settings.name} verify {date.today()}")
        is_scheduled = get_scheduled_time(get_current_run()) is not None
        with open_replayer(settings) as retrain:
            result = verify_incrementally(
                settings, date.today(), scheduled=is_scheduled, replay=retrain if replay else None
            )
        publish_summary(f"{settings.name} verify", format_verification(result))
        return result

    return run_to_final_state(run_verification)


@foldproof_flow("promote")
def promote(config: str, reason: Text, version: Text = "", by: Text = "", force: bool = False) -> FinalState:
    """Make a version the champion, and end any rollback.

    Args:
        config: The path of the config file.
        reason: The reason for the change. It is recorded in the signed log.
        version: Like 2024-01-31.1. Empty means the newest that was not run with overridden settings. The
            artifact whose name ends in "versions" lists them.
        by: Your name, for the log.
        force: Promote it even if the promotion rule would reject it. The log records that.
    """

    def run_promotion() -> CommandResult:
        settings = load_config(config)
        promoted = champion.promote_version(
            settings, version, reason, get_current_user(by), flow_run.scheduled_start_time, force
        )
        rename_run(f"{settings.name} promote {promoted}")
        publish_version_table(settings)
        return CommandResult(champion.PROMOTED_MESSAGE.format(promoted))

    return run_to_final_state(run_promotion)


@foldproof_flow("rollback")
def rollback(config: str, version: Text = "", reason: Text = "", by: Text = "") -> FinalState:
    """Roll back to a previous champion, and pin it until the next manual promotion.

    Args:
        config: The path of the config file.
        version: Like 2024-01-31.1. Empty means the champion before this one. The artifact whose name ends in
            "versions" lists them.
        reason: The reason for the change. It is recorded in the signed log.
        by: Your name, for the log.
    """

    def run_rollback() -> CommandResult:
        settings = load_config(config)
        pinned = champion.roll_back_champion(
            settings, version, reason, get_current_user(by), flow_run.scheduled_start_time
        )
        rename_run(f"{settings.name} back to {pinned}")
        publish_version_table(settings)
        return CommandResult(champion.ROLLED_BACK_MESSAGE.format(pinned))

    return run_to_final_state(run_rollback)
