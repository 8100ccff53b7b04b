"""Verification of an archive's log, files and versions, in full or since a checkpoint."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated

from polars.exceptions import PolarsError
from pydantic import Field, ValidationError

from foldproof.archive.log import Log, read_log
from foldproof.archive.reader import Archive
from foldproof.archive.signing import find_untrusted_entries, format_trust_hint, get_entry_path, get_trust_roots
from foldproof.audit.auditor import VersionAuditor
from foldproof.audit.guards import find_unreported_jump
from foldproof.audit.promotions import find_unreported_force, iter_promotion_notes
from foldproof.audit.version import CHECKS_NEEDING_VALUES, ArchivedVersion, VerificationResult
from foldproof.config import Config
from foldproof.data.cache import DEFAULT_CACHE_BYTES, SHARD_CACHE_BYTES, PartitionCache
from foldproof.exceptions import Damaged, Unavailable, UsageError
from foldproof.schemas.base import Record, Sha256, compute_sha256
from foldproof.schemas.events import (
    ApprovalRuleEvent,
    ApprovedEvent,
    ErasedEvent,
    KeyLostEvent,
    LogEntry,
    PublishedEvent,
)
from foldproof.schemas.manifest import Manifest
from foldproof.storage.base import ReadOnlyStore
from foldproof.storage.objects import OBJECT_DIRECTORIES, is_values_ref
from foldproof.storage.s3 import open_config_store
from foldproof.system.paths import ensure_home_directory
from foldproof.system.processes import parallel_map

# The errors that recomputation raises when counts, positions or tables are inconsistent.
_INCONSISTENCY_ERRORS = (
    LookupError,
    ValueError,
    TypeError,
    ArithmeticError,
    AssertionError,
    StopIteration,
    PolarsError,
)
Replay = Callable[[ArchivedVersion, VerificationResult], None]


def verify_archive(
    store: ReadOnlyStore,
    trusted: set[str],
    *,
    head: str | None = None,
    since: str | None = None,
    only: str | None = None,
    replay: Replay | None = None,
) -> VerificationResult:
    """Verify every signature and file in `store` against the `trusted` keys, and recompute the versions' results.

    The log must contain the digest `head`. Recomputation can be limited to the version `only`, or to the entries after
    the digest `since`. `replay` is called to retrain each version that passes.
    """
    log = read_log(store)
    archive = Archive(store, log=log)
    signers = list(dict.fromkeys(entry.fingerprint for entry in log.entries))
    result = VerificationResult(str(store), log.head, len(log.entries), signers)
    result.discrepancies += _find_log_problems(log, trusted, filter(None, (head, since)))
    result.discrepancies += (
        f"{name} was erased, but is still there. Run the same `foldproof erase` again."
        for name in log.replacements.keys() & store.list_names("values")
    )
    result.breaks += _describe_trust_breaks(log)
    result.notes += _describe_governance_events(log)
    if only == "":
        raise UsageError("--version is empty. Give a version like 2024-01-31.1, or omit the option to verify all.")
    if only and not log.problems:
        archive.get_published_event(only)  # raises UsageError for an unknown version

    owners = archive.list_object_owners(lambda error: result.discrepancies.append(str(error)))
    manifests = [owner.record for owner in owners if isinstance(owner.record, Manifest)]
    reachable_refs = archive.find_reachable_refs(owners)
    is_withheld = not store.list_names("values")
    unusable = _check_files(
        archive, {ref for ref in reachable_refs if not (is_withheld and is_values_ref(ref))}, result
    )
    _list_unreferenced_files(store, log, reachable_refs, result)

    new_entries = _list_entries_after(log, since)
    selected = [
        manifest
        for manifest in _select_affected_versions(archive, manifests, new_entries)
        if only in (None, manifest.version)
    ]
    result.since, result.verified_before = since, len(manifests) - len(selected) if since else 0
    refs_by_version = {
        manifest.version: list(map(archive.objects.resolve_ref, manifest.list_refs())) for manifest in selected
    }
    intact = {
        manifest.version: manifest for manifest in selected if unusable.isdisjoint(refs_by_version[manifest.version])
    }
    result.pruned += (name for name in intact if not reachable_refs.issuperset(refs_by_version[name]))
    result.erased += (name for name in intact if archive.has_tombstones(intact[name]) and name not in result.pruned)
    is_sharded = any(manifest.evaluated.fit.shard_count > 1 for manifest in manifests)
    partition_cache = PartitionCache(archive.objects, SHARD_CACHE_BYTES if is_sharded else DEFAULT_CACHE_BYTES)
    auditor = VersionAuditor(
        archive, partition_cache, [manifest for name, manifest in intact.items() if result.has_values(name)]
    )
    for manifest in selected:
        if manifest.version in intact:
            _verify_version(auditor, ArchivedVersion(manifest, partition_cache), is_withheld, replay, result)
        else:
            result.notes.append(f"{manifest.version} was not re-derived, because files of it are missing or changed.")
    for entry in new_entries:
        if entry.as_of and not isinstance(entry.event, PublishedEvent) and not only:
            problems = _catch_inconsistencies(_verify_ingestion(auditor, entry, unusable, is_withheld))
            result.discrepancies += (f"{get_entry_path(entry.sequence)}: {problem}" for problem in problems)

    if is_withheld and len(result.pruned) < len(selected):
        result.not_checked += CHECKS_NEEDING_VALUES
        if replay:
            result.not_checked.append("retraining (--replay)")
    elif is_withheld and any(map(is_values_ref, reachable_refs)):
        result.not_checked.append("that the files in values/ are present and unchanged")
    if replay and log.champion in result.erased:
        result.record_unreplayed(log.champion, "is the champion, and cannot be replayed because rows were erased.")
    result.discrepancies = list(dict.fromkeys(result.discrepancies))
    return result


def _list_entries_after(log: Log, head: str | None) -> list[LogEntry]:
    """List the entries after the digest `head`, or all entries if the log does not contain it."""
    return log.entries[log.digests.index(head) + 1 :] if head in log.digests else log.entries


def _select_affected_versions(archive: Archive, manifests: list[Manifest], entries: list[LogEntry]) -> list[Manifest]:
    """Return the `manifests` that `entries` published, promoted or erased rows from."""
    named_versions = {getattr(entry.event, "version", None) for entry in entries}
    has_erasure = any(isinstance(entry.event, ErasedEvent) for entry in entries)
    return [
        manifest
        for manifest in manifests
        if manifest.version in named_versions or (has_erasure and archive.has_tombstones(manifest))
    ]


def _verify_version(
    auditor: VersionAuditor,
    version: ArchivedVersion,
    is_withheld: bool,
    replay: Replay | None,
    result: VerificationResult,
) -> None:
    name = version.manifest.version
    is_complete = name not in result.pruned
    with_values = result.has_values(name) and not is_withheld
    problems = list(
        _catch_inconsistencies(auditor.find_discrepancies(version, with_values, with_provenance=is_complete))
    )
    result.discrepancies += (f"{name}: {problem}" for problem in problems)
    result.notes += iter_promotion_notes(auditor.archive, version.manifest)
    if result.has_values(name) and not problems:
        result.versions.append(name)
        if with_values:
            result.notes += find_unreported_force(auditor.archive, version)
        if with_values and version.manifest.promotion.comparison:
            result.notes += find_unreported_jump(auditor.archive, version.manifest)
        if replay and with_values:
            replay(version, result)


def _verify_ingestion(auditor: VersionAuditor, entry: LogEntry, unusable: set[str], is_withheld: bool) -> Iterator[str]:
    """Yield the discrepancies of `entry`, an ingestion or a refused run. `unusable` files are reported elsewhere."""
    archive = auditor.archive
    if entry.dataset:
        dataset = archive.read_dataset(entry)
        if not unusable.isdisjoint(map(archive.objects.resolve_ref, dataset.list_refs())):
            return
        lacks_values = is_withheld or archive.log.is_pruned(entry) or archive.has_tombstones(dataset)
        yield from auditor.verify_dataset(entry, with_values=not lacks_values)
    yield from auditor.monitoring.find_discrepancies(entry)


def _describe_trust_breaks(log: Log) -> Iterator[str]:
    for entry in log.entries:
        if isinstance(entry.event, KeyLostEvent):
            yield (
                f"{get_entry_path(entry.sequence)}, {entry.time:%Y-%m-%d}: the key was lost. Nothing but your trust in "
                f"{entry.fingerprint} links the entries from here on to those before. Reason given: {entry.reason}"
            )


def _describe_governance_events(log: Log) -> Iterator[str]:
    for entry in log.entries:
        if isinstance(entry.event, ApprovalRuleEvent | ApprovedEvent | ErasedEvent):
            path = get_entry_path(entry.sequence)
            yield f"{path}, {entry.time:%Y-%m-%d}: {entry.by} {entry.describe()}: {entry.reason}"


def _find_log_problems(log: Log, trusted: set[str], heads: Iterable[str]) -> Iterator[str]:
    yield from log.problems
    untrusted = find_untrusted_entries(log.entries, trusted)
    first_sequences = {entry.fingerprint: entry.sequence for entry in reversed(untrusted)}
    for key, count in Counter(entry.fingerprint for entry in untrusted).items():
        predicate = f" and {count - 1:,} more entries are" if count > 1 else " is"
        path = get_entry_path(first_sequences[key])
        yield f"{path}{predicate} signed by a key that is not trusted. {format_trust_hint(key)}"
    for head in sorted(set(heads).difference(log.digests)):
        last = log.entries[-1].sequence if log.entries else 0
        yield (
            f"No entry has the digest {head}: {get_entry_path(last + 1)} and any after it were cut off, "
            "or the log was rewritten, or that head is another archive's."
        )


def _check_files(archive: Archive, refs: set[str], result: VerificationResult) -> set[str]:
    """Check `refs` against their digests, record problems in `result`, and return the missing or changed ones."""

    def find_problem(ref: str) -> str | None:
        try:
            archive.objects.read_bytes(ref)
        except Damaged as error:
            return str(error)
        return None

    ordered = sorted(refs)
    by_ref = zip(ordered, parallel_map(find_problem, ordered, io_bound=archive.store.remote), strict=True)
    problems = {ref: problem for ref, problem in by_ref if problem}
    result.objects = len(refs)
    result.discrepancies += problems.values()
    return set(problems)


def _list_unreferenced_files(
    store: ReadOnlyStore, log: Log, reachable_refs: set[str], result: VerificationResult
) -> None:
    known = reachable_refs | {get_entry_path(entry.sequence) for entry in log.entries}
    if not result.discrepancies:
        for directory in ("log", *OBJECT_DIRECTORIES, "partial"):
            result.leftovers += (name for name in store.list_names(directory) if name not in known)


def _catch_inconsistencies(discrepancies: Iterator[str]) -> Iterator[str]:
    """Yield `discrepancies`, and report an error from an inconsistent manifest as one more.

    A validly signed manifest can still be inconsistent. A failure of this machine is no discrepancy, so it propagates.
    """
    try:
        yield from discrepancies
    except Unavailable:
        raise
    except (Damaged, UsageError) as error:
        yield str(error)
    except _INCONSISTENCY_ERRORS as error:
        yield f"its manifest and objects do not fit together ({type(error).__name__})."


class Checkpoint(Record):
    """The log head at the last successful verification, from which the next one continues."""

    head: Sha256
    last_full_check: Annotated[date, Field(alias="whole")]  # when everything was last derived
    replayed: bool = False  # whether every check since `last_full_check` included the replay


def verify_incrementally(
    config: Config, today: date, *, scheduled: bool, replay: Replay | None = None
) -> VerificationResult:
    """Verify the entries since the last checkpoint, or the whole archive when a full check is due.

    A check that is not `scheduled` is always full, and resets the checkpoint.
    """
    store = open_config_store(config)
    path = ensure_home_directory() / "verified" / compute_sha256(os.fsencode(str(store)))
    last = _read_checkpoint(path) if scheduled else None
    recent = last if last and 0 <= (today - last.last_full_check).days < config.schedule.verify_all_after else None
    if replay and recent and not recent.replayed:
        recent = None
    head = last.head if last else None
    result = verify_archive(store, get_trust_roots(config), head=head, since=head if recent else None, replay=replay)
    if result.status == "verified" and result.head:
        path.parent.mkdir(exist_ok=True)
        checkpoint = Checkpoint(
            head=result.head, last_full_check=recent.last_full_check if recent else today, replayed=bool(replay)
        )
        path.write_bytes(checkpoint.to_bytes())
    elif head and any(head in problem for problem in result.discrepancies):
        result.discrepancies.append(
            "That head held at the last check. If you restored or replaced the archive on purpose, "
            "start `verify` once by hand in the Prefect UI."
        )
    return result


def _read_checkpoint(path: Path) -> Checkpoint | None:
    """Read the checkpoint at `path`, or return None, which forces a full check, if it is missing or invalid."""
    with suppress(FileNotFoundError, ValidationError):
        return Checkpoint.from_bytes(path.read_bytes())
    return None
