"""Commands that maintain an archive: key rotation, pruning and waivers.

Pruning deletes the row values and sample provenance of old versions and ingestions. Signed entries never change.
"""

from dataclasses import dataclass
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

from foldproof.archive.ingestion_index import read_ingestion_index
from foldproof.archive.last_ingestion import find_history_entry, sort_by_as_of
from foldproof.archive.quarantine import find_current_quarantine
from foldproof.archive.reader import Archive, find_prunable_refs
from foldproof.archive.served import list_pending_id_refs
from foldproof.archive.signing import generate_key, resolve_fingerprint
from foldproof.archive.writer import open_writer
from foldproof.config import Config
from foldproof.exceptions import UsageError, suggest_name
from foldproof.schemas.base import get_version_as_of
from foldproof.schemas.events import (
    KeyAddedEvent,
    KeyLostEvent,
    KeyRetiredEvent,
    LogEntry,
    PrunedEvent,
    RefusedEvent,
    WaiverEvent,
)
from foldproof.sources.tables import USER_PREFIX, to_field_name

_MAX_FUTURE = timedelta(31)


def add_key(config: Config, key: str, reason: str) -> str:
    """Admit `key`, a fingerprint or public key path, as a signer of the log. Return its fingerprint."""
    added = resolve_fingerprint(key, Path.cwd())
    with open_writer(config) as archive:
        if added in archive.log.retired:
            raise UsageError(f"The key {added} was retired, which is final. Make another with `foldproof keys new`.")
        if added in archive.log.admitted | {archive.key.fingerprint}:
            raise UsageError(f"The key {added} is admitted already.")
        archive.append(KeyAddedEvent(key=added), reason)
    return added


def retire_key(config: Config, key: str, reason: str) -> str:
    """Retire the admitted `key` permanently. Return its fingerprint."""
    retired = resolve_fingerprint(key, Path.cwd())
    with open_writer(config) as archive:
        if retired not in archive.log.admitted:
            raise UsageError(f"The key {retired} is not admitted. `foldproof keys list` shows those that are.")
        if archive.log.admitted == {retired}:
            raise UsageError("That is the only admitted key. Add its successor first, with `foldproof keys add`.")
        archive.append(KeyRetiredEvent(key=retired), reason)
    return retired


def recover_from_key_loss(config: Config, reason: str) -> str:
    """Continue the log with a key that was never admitted, and return its fingerprint. The break stays visible."""
    with open_writer(config, key_from=generate_key) as archive:
        key = archive.key.fingerprint
        if not archive.log.entries or key in archive.log.admitted:
            raise UsageError(f"The key {key} can write to this archive already; nothing is lost.")
        if key in archive.log.retired:
            raise UsageError(f"The key {key} was retired. Move it away, so that a new one can be made.")
        archive.append(KeyLostEvent(), reason)
    return key


@dataclass(frozen=True)
class PruningResult:
    """The versions that a prune removed, and the count and total size in bytes of the deleted files."""

    versions: list[str]
    files: int
    size: int
    remaining: list[str]  # files of which a versioned bucket may still hold a copy
    oldest_day_kept: date | None


def prune_archive(config: Config, before: date, reason: str) -> PruningResult:
    """Prune the versions and ingestions with an as-of before `before`.

    The champion is kept, as are the ingestions that serving continues from and every file that a kept one shares.
    So are the ids of blocked rows that the source has not delivered yet.
    """
    if before > date.today() + timedelta(1):
        raise UsageError(f"{before} is in the future, which would prune every version but the champion. Check the day.")
    with open_writer(config) as archive:
        log = archive.log
        # Reading every record first stops the prune if one is corrupt.
        archive.list_object_owners()
        pending_refs = list_pending_id_refs(archive)
        served = {entry.sequence for entry in _list_served_entries(archive)}
        versions = [
            version
            for version, (entry, _) in log.versions.items()
            if get_version_as_of(version) < before
            and version not in {log.champion, *log.pruned}
            and entry.sequence not in served
        ]
        ingestions = set(log.list_prunable_ingestions(before))
        # The first release reuses pruned names. It cannot write after an entry of a later format.
        if versions or ingestions - served or (log.pruned and log.entries[-1].format == 1):
            # Append first: no later version reuses these names (`WriterObjectStore`), and a crash only leaves files.
            archive.append(PrunedEvent(before=before, versions=versions, kept=sorted(ingestions & served)), reason)
        erased = archive.store.erase(find_prunable_refs(archive.list_object_owners(), log.replacements) - pending_refs)
        kept = archive.iter_readable_datasets(entry for entry in log.entries if not log.is_pruned(entry))
        first_kept_days = [day.day for dataset in kept for day in dataset.days[:1]]
    return PruningResult(
        versions, len(erased.sizes), sum(erased.sizes.values()), erased.remaining, min(first_kept_days, default=None)
    )


def _list_served_entries(archive: Archive) -> list[LogEntry]:
    """List the entries whose rows are the history of the champion, or of the newest settings with history features."""
    entries = sort_by_as_of(archive.log.entries)
    served = list(islice((entry for entry in entries if entry.dataset and archive.read_dataset(entry).history), 1))
    if archive.log.champion and (champion := archive.read_manifest(archive.log.champion)).history:
        served.append(find_history_entry(archive, champion))
    # An ingestion whose labels were refused still adds its rows to the history.
    since = min((entry.as_of for entry in served if entry.as_of), default=date.max)
    return [*served, *(entry for entry in entries if not entry.dataset and (entry.as_of or since) > since)]


def record_waiver(config: Config, event: WaiverEvent, reason: str, by: str | None = None) -> None:
    """Append the waiver `event` to the log. Entries are permanent, so an evident mistake raises `UsageError`."""
    if not reason.strip():
        raise UsageError("Say why with --reason. It is signed, and every report that relies on it shows it.")
    last_day = (event.last or event.day) if event.scope == "label_volume" else event.day
    if last_day > date.today() + _MAX_FUTURE:
        raise UsageError(f"{last_day} is more than {_MAX_FUTURE.days} days ahead. Check the day.")
    with open_writer(config) as archive:
        if not archive.log.entries:
            raise UsageError(f"{archive.store} has no run yet, so there is nothing to accept. Run one first.")
        _require_known_columns(archive, event.columns)
        if event.scope == "day" and _has_passed_checks(archive, event.day):
            raise UsageError(
                f"The day {event.day} has passed its checks, so there is nothing to accept. Check the day."
            )
        archive.append(event, reason.strip(), by=by)


def _require_known_columns(archive: Archive, names: list[str]) -> None:
    """Raise `UsageError` unless each of `names` occurs in an ingestion record or a refusal's findings."""
    known_fields: set[str] = set()
    for entry in archive.log.entries if names else ():
        if entry.ingestion:
            known_fields.update(archive.read_ingestion(entry).fields)
        if isinstance(entry.event, RefusedEvent):
            known_fields.update(to_field_name(name) for finding in entry.event.findings for name in finding.columns)
    for name in names:
        if to_field_name(name) not in known_fields:
            column_names = [field.removeprefix(USER_PREFIX) for field in sorted(known_fields)]
            raise UsageError(f"--column: no run has had a column {name!r}. {suggest_name(name, column_names)}")


def _has_passed_checks(archive: Archive, day: date) -> bool:
    """Return whether `day` is archived, has nothing in quarantine, and the newest run was not refused."""
    run_entries = [entry for entry in archive.log.entries if entry.as_of]
    if not run_entries or isinstance(run_entries[-1].event, RefusedEvent):
        return False
    if any(item.day == day for item in find_current_quarantine(archive).items):
        return False
    return day in read_ingestion_index(archive, day).ingested_days
