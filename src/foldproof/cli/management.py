"""The commands that change the champion, record waivers, or delete data from the archive."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from foldproof.cli import output
from foldproof.cli.output import Flag, Json, Repeated
from foldproof.exceptions import UsageError, format_count, suggest_name


def promote(
    config: Path,
    /,
    version: str | None = None,
    *,
    reason: str,
    force: Flag = False,
    by: str | None = None,
    json: Json = False,
) -> None:
    """Make a version the champion, and end any rollback.

    Args:
        config: The config file.
        version: Default: the newest that was not run with overridden settings.
        reason: The reason to record in the log.
        force: Promote even if the promotion rule would reject the version. The log records this.
        by: The author to record in the log. Default: this user and host.
    """
    from foldproof.config import load_config
    from foldproof.registry import champion

    version = champion.promote_version(load_config(config), version, reason, by, force=force)
    output.print_result(json, {"champion": version, "pinned": False}, [champion.PROMOTED_MESSAGE.format(version)])


def rollback(
    config: Path, /, version: str | None = None, *, reason: str = "", by: str | None = None, json: Json = False
) -> None:
    """Restore a previous champion, and pin it until the next `promote`.

    Args:
        config: The config file.
        version: Default: the champion before this one.
        reason: The reason to record in the log.
        by: The author to record in the log. Default: this user and host.
    """
    from foldproof.config import load_config
    from foldproof.registry import champion

    version = champion.roll_back_champion(load_config(config), version, reason, by)
    output.print_result(json, {"champion": version, "pinned": True}, [champion.ROLLED_BACK_MESSAGE.format(version)])


def approve(config: Path, version: str, /, *, reason: str, by: str | None = None, json: Json = False) -> None:
    """Sign a version with a key from [approval]. It becomes the champion unless the promotion rule rejects it.

    Args:
        config: The config file.
        version: Like 2024-01-31.1.
        reason: The reason to record in the log.
        by: The author to record in the log. Default: this user and host.
    """
    from foldproof.config import load_config
    from foldproof.registry import champion

    rejection_reason = champion.approve_version(load_config(config), version, reason, by)
    result = (
        f"The champion stays as it is: {rejection_reason}."
        if rejection_reason
        else champion.PROMOTED_MESSAGE.format(version)
    )
    output.print_result(
        json,
        {"approved": version, "promoted": not rejection_reason, "held": rejection_reason},
        [f"Approved {version}. {result}"],
    )


def erase(
    config: Path,
    /,
    *,
    entity: str,
    reason: str,
    yes: Flag = False,
    force: Flag = False,
    key_lost: Flag = False,
    by: str | None = None,
    json: Json = False,
) -> None:
    """Erase one entity's rows from the archive and exclude them from later runs. Shows the impact and asks first.

    Args:
        config: The config file.
        entity: A value of the column that [data] names as `entity`.
        reason: The reason to record in the log. It must not contain the entity's value.
        yes: Skip the confirmation prompt.
        force: Record the erasure even if the archive has no row of the entity.
        key_lost: Let runs continue without the previous erasures whose key is lost.
        by: The author to record in the log. Default: this user and host.
    """
    from foldproof.archive import erasure
    from foldproof.config import load_config
    from foldproof.reporting.audit import format_entity_counts, format_erasure_impact

    def confirm_erasure(impact: erasure.ErasureImpact) -> None:
        for line in format_erasure_impact(impact):
            output.print_notice(str(line))
        if not yes:
            output.print_notice("Erase it? Type yes, or give --yes.")
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise UsageError("Nothing was erased, since the answer was not yes.")

    impact, remaining = erasure.erase_entity(
        load_config(config), erasure.ErasureRequest(entity, reason, by, force, key_lost), confirm_erasure
    )
    counts = format_entity_counts(impact.rows, impact.prediction_count, impact.store_entry_count)
    lines = [f"Erased {counts}. Backups, exports and the source still have them."]
    output.print_result(
        json, asdict(impact) | {"remaining": remaining}, [*lines, *_describe_remaining_versions(remaining)]
    )


def _describe_remaining_versions(remaining: list[str]) -> list[str]:
    """Return a warning if a versioned bucket may still hold the deleted files in `remaining`."""
    message = (
        f"NOT removed: {format_count(len(remaining), 'more file is', 'more files are')} hidden, but the bucket is "
        "versioned and may still hold them; --json lists them. Run this again with permission to list and delete "
        "object versions, or let a lifecycle rule expire them."
    )
    return [message] if remaining else []


def prune(config: Path, /, *, before: str, reason: str = "", json: Json = False) -> None:
    """Delete the rows' values and the sample provenance of old versions, never the champion's.

    Args:
        config: The config file.
        before: Prune the versions whose as-of is before this day, like 2024-01-31.
        reason: The reason to record in the log.
    """
    from rich.filesize import decimal

    from foldproof.archive.maintenance import prune_archive
    from foldproof.config import load_config
    from foldproof.config.types import parse_day

    result = prune_archive(load_config(config), parse_day(before), reason)
    versions = format_count(len(result.versions), "version")
    lines = [f"Pruned {versions}, never the champion: {result.files:,} files, {decimal(result.size)}."]
    lines += _describe_remaining_versions(result.remaining)
    if result.oldest_day_kept:
        lines.append(f"The unpruned versions hold values from {result.oldest_day_kept} on.")
    output.print_result(json, asdict(result), [*lines])


def accept(
    config: Path,
    /,
    *,
    day: str | None = None,
    since: Annotated[str | None, Parameter(name="--from")] = None,
    silence: str | None = None,
    label_volume: str | None = None,
    label_source: str | None = None,
    baseline: Flag = False,
    to: str | None = None,
    column: Repeated = (),
    reason: str,
    by: str | None = None,
    json: Json = False,
) -> None:
    """Record a waiver for a data-quality check, a label source outage, the label volume or revised values.

    Args:
        config: The config file.
        day: Waive the checks of this one day, like 2024-01-31.
        since: Accept a permanent change, from this day on.
        silence: Accept a label source outage (no entries) around this day.
        label_volume: Accept a real decrease or increase in positives, from this day on or until --to.
        label_source: Limit --silence or --label-volume to the source of [[labels]] with this name.
        baseline: Treat the current values of --column, from --from to --to, as the originally ingested values.
        to: The last day of a new baseline, or of a change in label volume.
        column: Limit the waiver to this column. May be repeated.
        reason: Why the data is correct. The log records it.
        by: The author to record in the log. Default: this user and host.
    """
    from foldproof.archive import maintenance
    from foldproof.config import load_config
    from foldproof.config.types import parse_day
    from foldproof.schemas.events import WaiverEvent

    options = {"day": day, "change": since, "silence": silence, "label_volume": label_volume}
    days_by_scope = {scope: day_text for scope, day_text in options.items() if day_text}
    if len(days_by_scope) != 1:
        raise UsageError("Give one of --day, --from, --silence and --label-volume.")
    [(scope, day_text)] = days_by_scope.items()
    fields = {"what": scope, "day": parse_day(day_text), "columns": column}
    if label_volume:
        if baseline or column:
            raise UsageError("--label-volume applies to the labels, so it takes neither --baseline nor --column.")
        if to and parse_day(to) < parse_day(label_volume):
            raise UsageError(f"--to {to} is before --label-volume {label_volume}. Give the first day, then the last.")
        fields |= {"last": parse_day(to) if to else None}
    elif baseline or to:
        if not (baseline and column and since and to and parse_day(since) <= parse_day(to)):
            raise UsageError("A new baseline needs --baseline, --column, and the days --from and --to, in that order.")
        fields |= {"what": "baseline", "last": parse_day(to)}
    settings = load_config(config)
    if label_source:
        names = [source.name for source in settings.labels if source.name]
        if not (silence or label_volume):
            raise UsageError("--label-source applies only to --silence and --label-volume.")
        if label_source not in names:
            hint = suggest_name(label_source, names) if names else "Omit the option."
            raise UsageError(f"--label-source: the config has no label source named {label_source!r}. {hint}")
    event = WaiverEvent.model_validate(fields | {"label_source": label_source})
    maintenance.record_waiver(settings, event, reason, by)
    lines = [f"The log has {event.describe()}. Run the pipeline again."]
    if event.scope == "change":
        lines.append(
            "No value is converted. If a unit has changed, `predict` needs the old one until a model is "
            "trained on the new one."
        )
    output.print_result(json, event.model_dump(mode="json"), [*lines])
