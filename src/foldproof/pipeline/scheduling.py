"""Decisions of scheduled runs: whether to train, which missed runs to catch up on, and whom to notify."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date

from foldproof.archive.reader import Archive
from foldproof.config import load_config
from foldproof.exceptions import UsageError, format_count, format_list
from foldproof.schemas.base import get_version_as_of
from foldproof.schemas.events import IngestedEvent
from foldproof.schemas.ingestion import filter_alarms
from foldproof.schemas.outcome import Outcome
from foldproof.system.paths import find_notification_block

MAX_CATCH_UP_RUNS = 31


@dataclass(frozen=True)
class MissedRuns:
    """The as-of dates of scheduled runs that did not happen."""

    before: list[date]  # to run before the current run
    after: list[date]  # became due while the current run was delayed
    omitted: list[date]  # exceed `MAX_CATCH_UP_RUNS`


def get_last_logged_before(as_of: date, logged: Collection[date]) -> date:
    """Return the last `logged` date before `as_of`, where catch-up starts.

    Without one it returns `as_of`, since no run is missed before an archive's first.
    """
    return max((day for day in logged if day < as_of), default=as_of)


def find_missed_runs(
    as_of: date, due: Collection[date], logged: Collection[date], queued: Collection[date]
) -> MissedRuns:
    """Find the missed runs that the run for `as_of` must catch up on.

    `due` has the scheduled dates, `logged` those of `get_logged_days`, and `queued` those with an overdue flow run
    of their own.
    """
    start = get_last_logged_before(as_of, logged)
    requested = sorted(day for day in due if day > start and day != as_of and day not in logged and day not in queued)
    if any(day > as_of for day in queued):
        # The last queued run catches up on the later dates, which preserves the order.
        requested = [day for day in requested if day < as_of]
    newest = requested[-MAX_CATCH_UP_RUNS:]
    return MissedRuns(
        before=[day for day in newest if day < as_of],
        after=[day for day in newest if day > as_of],
        omitted=requested[:-MAX_CATCH_UP_RUNS],
    )


def describe_catch_up(caught_up: int, failed_runs: dict[date, str], omitted: list[date]) -> str:
    """Describe a catch-up. `failed_runs` maps the date of each run that published no version to its status."""
    message = f"Caught up {format_count(caught_up, 'missed run')}."
    if failed_runs:
        dates = format_list(f"{day} ({status})" for day, status in failed_runs.items())
        message += f" No version for {dates}; the run's summary says why."
    if omitted:
        message += (
            f" Left out {format_count(len(omitted), 'older run')}, "
            f"since a run catches up {MAX_CATCH_UP_RUNS} at most: "
            f"`foldproof backfill CONFIG --from {omitted[0]} --to {omitted[-1]}` runs them."
        )
    return message


def is_training_due(archive: Archive, as_of: date, retrain_every: int) -> bool:
    """Return whether no version has an as-of less than `retrain_every` days before `as_of`.

    A refused run publishes no version, so the next day trains again. An experiment does not count.
    """
    recent = [
        version
        for version in archive.versions
        if 0 < (as_of - get_version_as_of(version)).days < retrain_every and archive.is_trusted(version)
    ]
    return all(manifest.is_experiment for manifest in archive.iter_readable_manifests(recent))


def get_logged_days(archive: Archive, retrain_every: int) -> set[date]:
    """Return the as-of dates whose scheduled run is in the log. An ingestion counts only if no training was due."""
    return {
        entry.as_of
        for entry in archive.log.entries
        if entry.as_of
        and not (isinstance(entry.event, IngestedEvent) and is_training_due(archive, entry.as_of, retrain_every))
    }


@dataclass(frozen=True)
class Recipient:
    """The Prefect notification block that receives the notifications about a model."""

    model: str  # its name or, where the config does not load, the config's path
    block: str | None  # None if an invalid config names none

    def format_subject(self, flow: str, headline: str) -> str:
        """Format the subject of a notification from `flow`."""
        return f"foldproof {flow}/{self.model}: {headline}"

    def get_fallback_block(self, last_good_block: str | None) -> str | None:
        """Return the block to use if `block` does not load.

        Without a `last_good_block` this is `block` again, so that its error is reported.
        """
        return last_good_block or self.block


def get_recipient(config_path: str) -> Recipient | None:
    """Return the recipient that the config at `config_path` names, or None if it is valid and names none."""
    try:
        config = load_config(config_path)
    except UsageError:
        return Recipient(config_path, find_notification_block(config_path))
    if config.schedule.notify is None:
        return None
    return Recipient(config.name, config.schedule.notify)


def format_alarm_notice(outcome: Outcome) -> str | None:
    """Join the alarm messages of `outcome`. Return None if there is none, or if the run changed nothing."""
    alarms = [] if outcome.status == "unchanged" else filter_alarms(outcome.checks)
    return " ".join(alarm.message for alarm in alarms) or None
