"""Manual promotion, rollback and approval of the champion."""

import logging
from datetime import datetime

from foldproof.archive.log import Log
from foldproof.archive.reader import Archive, explain_corruption, read_usable_manifest
from foldproof.archive.signing import load_key, resolve_fingerprint
from foldproof.archive.writer import ArchiveWriter, open_writer
from foldproof.config import Config
from foldproof.exceptions import UsageError
from foldproof.schemas.base import parse_version
from foldproof.schemas.events import ApprovalRuleEvent, ApprovedEvent, PromotedEvent, RolledBackEvent
from foldproof.storage.s3 import open_config_store

APPROVAL_HINT = "The holder of a key in [approval] gives it with `foldproof approve CONFIG {} --reason TEXT`"
PROMOTED_MESSAGE = "{} is the champion."
ROLLED_BACK_MESSAGE = "{} is the champion, and stays so until the next `promote`."


def sync_approval_rule(archive: ArchiveWriter, config: Config, by: str | None = None) -> None:
    """Log the approval rule of `config` if it differs from the log's. Call this before changing the champion."""
    keys = _list_approver_keys(config)
    if keys != archive.log.approvers:
        archive.append(ApprovalRuleEvent(keys=keys), "as the config says", by=by)


def require_approval(archive: ArchiveWriter, version: str) -> None:
    """Raise `UsageError` if `version` needs an approval and has none."""
    if archive.log.lacks_approval(version):
        raise UsageError(f"{version} has no approval, which a champion needs. {APPROVAL_HINT.format(version)}.")


def approve_version(config: Config, version: str, reason: str, by: str | None = None) -> str | None:
    """Log an approval of `version`, and promote it. Return None, or the reason why it was not promoted."""
    # Imported here, so that a rollback does not wait for the learners to load.
    from foldproof.data.cache import PartitionCache
    from foldproof.registry.comparison import get_rejection_reason

    if not reason.strip():
        raise UsageError("An approval needs a reason for the log. Give one with --reason.")
    with open_writer(config, key_from=load_key) as archive:
        log, manifest = archive.log, read_usable_manifest(archive, version)
        if not log.approvers or _list_approver_keys(config) != log.approvers:
            raise UsageError(
                "Approval takes `keys` in [approval], which the log must have too. After setting or changing them, "
                "start a run with the key that publishes; a run that changes nothing is enough."
            )
        if rejection_reason := log.get_approver_rejection(version, archive.key.fingerprint):
            raise UsageError(f"{version} was not approved: {rejection_reason}. Name your own key with FOLDPROOF_KEY.")
        hold_reason = _get_hold_reason(archive, version)
        hold_reason = hold_reason or get_rejection_reason(
            archive, log.next_sequence, manifest, PartitionCache(archive.objects), archive.is_trusted
        )
        archive.append(ApprovedEvent(version=version, promoted=not hold_reason), reason, by=by)
    return hold_reason


def _get_hold_reason(archive: ArchiveWriter, version: str) -> str | None:
    champion = archive.log.champion
    if version == champion:
        return "it is the champion already"
    if archive.log.pinned:
        return f"a rollback has pinned {champion}"
    if champion and parse_version(version) < parse_version(champion):
        return f"it is older than {champion}"
    return None


def _list_approver_keys(config: Config) -> list[str]:
    return (
        sorted({resolve_fingerprint(key, config.resolve_path(".")) for key in config.approval.keys})
        if config.approval
        else []
    )


def promote_version(
    config: Config,
    version: str | None,
    reason: str,
    by: str | None = None,
    requested_at: datetime | None = None,
    force: bool = False,
) -> str:
    """Promote `version`, or the newest one that is no experiment, and let later runs promote automatically again.

    Without `force`, a version that the promotion rule rejects raises `UsageError`.
    """
    # Imported here, so that a rollback does not wait for the learners to load.
    from foldproof.data.cache import PartitionCache
    from foldproof.registry.comparison import get_rejection_reason

    if not reason.strip():
        raise UsageError("A manual promotion needs a reason for the log. Give one with --reason.")
    version = version or _find_newest_non_experiment(_open_archive_at(config, requested_at))
    with open_writer(config) as archive:
        version = _require_usable_version(archive, version)
        sync_approval_rule(archive, config, by)
        require_approval(archive, version)
        manifest, sequence = archive.read_manifest(version), archive.log.next_sequence
        with explain_corruption(version):
            rejection_reason = get_rejection_reason(
                archive, sequence, manifest, PartitionCache(archive.objects), archive.is_trusted
            )
        if rejection_reason and not force:
            raise UsageError(
                f"The rule would reject {version}: {rejection_reason}. "
                "Add --force to promote it all the same; the log will say that it was forced."
            )
        archive.append(PromotedEvent(version=version, forced=rejection_reason), reason, by=by)
    return version


def roll_back_champion(
    config: Config, version: str | None, reason: str, by: str | None = None, requested_at: datetime | None = None
) -> str:
    """Restore `version`, or the previous champion, and pin it until the next `promote`."""
    if not version:
        champions = _open_archive_at(config, requested_at).log.champions
        if len(champions) < 2:
            raise UsageError("There is no earlier champion to go back to. Name a version to pin with --version.")
        version = champions[-2]
    with open_writer(config) as archive:
        version = _require_usable_version(archive, version)
        sync_approval_rule(archive, config, by)
        require_approval(archive, version)
        archive.append(RolledBackEvent(version=version), reason, by=by)
    return version


def _find_newest_non_experiment(archive: Archive) -> str:
    newest = archive.get_published_event().version
    for version in sorted(archive.versions, key=parse_version, reverse=True):
        if not read_usable_manifest(archive, version).is_experiment:
            return version
    raise UsageError(f"Every version was run with overridden settings. To promote one, name it: --version {newest}.")


def _open_archive_at(config: Config, requested_at: datetime | None) -> Archive:
    """Open the archive as it was at `requested_at`, or as it is now.

    A run that ends while a request is queued must not change which version the request means.
    """
    archive = Archive(open_config_store(config), config)
    past_log = Log()
    for entry, digest in zip(archive.log.entries, archive.log.digests, strict=True):
        if requested_at and entry.time > requested_at:
            break
        past_log.add(entry, digest)
    return Archive(archive.store, config, past_log)


def _require_usable_version(archive: ArchiveWriter, version: str) -> str:
    """Return the name of `version`, after checking that its deployed model and encoder are readable."""
    manifest = read_usable_manifest(archive, version)
    if (
        not all(archive.objects.contains(day.values) for day in manifest.days)
        and manifest.version in archive.log.pruned
    ):
        logging.getLogger("foldproof").warning("%s was pruned, so its scores cannot be re-derived.", manifest.version)
    with explain_corruption(manifest.version):
        for ref in (manifest.deployed.fit.model, manifest.deployed.encoder):
            archive.objects.read_bytes(ref)
    return manifest.version
