"""Verification of each promotion against the rule that its version records."""

from collections.abc import Iterator
from dataclasses import replace

from foldproof.archive.reader import Archive
from foldproof.archive.signing import get_entry_path
from foldproof.audit.version import ArchivedVersion, compare_recorded
from foldproof.registry.comparison import ChampionComparison, get_promotion_state, get_rejection_reason
from foldproof.registry.promotion_rule import ComparisonResults, Incompatibility
from foldproof.schemas.base import diff_dicts, flatten_dict
from foldproof.schemas.events import ApprovedEvent, LogEntry, PromotedEvent
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.metrics import Comparison, PromotionDecision
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL, FORMAT_2_PROTOCOL


def verify_promotions(archive: Archive, version: ArchivedVersion, with_values: bool) -> Iterator[str]:
    """Yield the discrepancies in the promotion decisions about `version`.

    A run may hold a version back for other reasons, so only a decision to promote must follow from the rule.
    """
    manifest = version.manifest
    for sequence, claimed in iter_decisions(archive, manifest):
        comparison = ChampionComparison.from_manifest(archive, sequence, manifest, version.partition_cache)
        state = get_promotion_state(archive, sequence, manifest.as_of)
        results = _restore_recorded_comparison(claimed)
        # A version that was held back is checked too, since later runs pool its comparisons.
        if claimed.comparison and with_values:
            recomputed = comparison.compare_with(claimed.comparison.champion)
            yield from _verify_comparison("the champion", claimed.comparison, recomputed)
            results = replace(results, comparison=recomputed.comparison, incompatibility=recomputed.incompatibility)
        if claimed.reference and with_values:
            recomputed = comparison.compare_with(claimed.reference.champion)
            yield from _verify_comparison("the reference model", claimed.reference, recomputed)
            results = replace(results, reference=recomputed.comparison)
        if not claimed.promoted:
            continue

        if claimed.champion_lacks_column and state.champion and with_values:
            results = replace(results, incompatibility=comparison.compare_with(state.champion).incompatibility)
        if claimed.comparison and not claimed.history_corrupt:
            results = replace(results, previous=comparison.list_previous_comparisons())
        derived = comparison.decide(state, results)
        failure_reason = _verify_reference(comparison, claimed, with_values) if derived.promoted else derived.reason
        if failure_reason:
            yield f"{get_entry_path(sequence)} promotes it, though {failure_reason}."


def iter_decisions(archive: Archive, manifest: Manifest) -> Iterator[tuple[int, PromotionDecision]]:
    """Yield each promotion decision about `manifest` with the sequence number of its log entry.

    One is made on publication, and others by later runs that found the version unchanged.
    """
    yield archive.versions[manifest.version].entry.sequence, manifest.promotion
    for entry in archive.log.entries:
        event = entry.event
        if isinstance(event, PromotedEvent) and event.version == manifest.version and event.promotion:
            yield entry.sequence, event.promotion.copy_with(promoted=True)


def iter_promotion_notes(archive: Archive, manifest: Manifest) -> Iterator[str]:
    """Yield a note for each legitimate exception to the rule or protocol that a verifier cannot confirm."""
    for sequence, promotion in iter_decisions(archive, manifest):
        if promotion.promoted and promotion.champion_corrupt:
            yield (
                f"{manifest.version} was promoted without a comparison in {get_entry_path(sequence)}, "
                "because its run found the champion corrupt."
            )
        if promotion.promoted and promotion.history_corrupt:
            yield (
                f"{manifest.version} was compared with the champion alone in {get_entry_path(sequence)}, "
                "because its run found a previous version corrupt or not trusted."
            )
    for entry, forced in _iter_manual_promotions(archive, manifest):
        if forced is not None:
            yield f"{manifest.version} was promoted by force in {get_entry_path(entry.sequence)}, though {forced}."
    if manifest.protocol not in (FORMAT_1_PROTOCOL, FORMAT_2_PROTOCOL, CURRENT_PROTOCOL):
        differences = diff_dicts(
            flatten_dict(CURRENT_PROTOCOL.model_dump()), flatten_dict(manifest.protocol.model_dump())
        )
        description = ", ".join(
            f"{name} is {recorded} (currently {current})" for name, (current, recorded) in differences.items()
        )
        yield (
            f"{manifest.version} was trained, and is verified, with another protocol than the current one: "
            f"{description}."
        )


def find_unreported_force(archive: Archive, version: ArchivedVersion) -> Iterator[str]:
    """Yield a note for each manual promotion that the rule rejects, but that is not logged as forced.

    It is no discrepancy, because the champion may have been corrupt then and restored since.
    """
    manifest = version.manifest
    for entry, forced in _iter_manual_promotions(archive, manifest):
        if entry.format == 1 or forced is not None:
            continue
        if rejection_reason := get_rejection_reason(
            archive, entry.sequence, manifest, version.partition_cache, lambda _: True
        ):
            yield (
                f"{manifest.version} was promoted manually in {get_entry_path(entry.sequence)}, "
                f"which does not say that it was forced, though {rejection_reason}."
            )


def _iter_manual_promotions(archive: Archive, manifest: Manifest) -> Iterator[tuple[LogEntry, str | None]]:
    """Yield each log entry that promoted `manifest` manually, with the rejection reason that it overrode."""
    for entry in archive.log.entries:
        match entry.event:
            case PromotedEvent(version=manifest.version, promotion=None, forced=forced):
                yield entry, forced
            case ApprovedEvent(version=manifest.version, promoted=True):
                yield entry, None


def _restore_recorded_comparison(claimed: PromotionDecision) -> ComparisonResults:
    missing_column = Incompatibility("it needs a column that is gone", is_column_missing=True)
    return ComparisonResults(
        comparison=claimed.comparison,
        incompatibility=missing_column if claimed.champion_lacks_column else None,
        champion_corrupt=claimed.champion_corrupt,
        reference=claimed.reference,
    )


def _verify_reference(comparison: ChampionComparison, claimed: PromotionDecision, with_values: bool) -> str | None:
    """Return why `claimed` was not compared with the correct reference model, or None."""
    expected = comparison.find_reference() if claimed.comparison and not claimed.history_corrupt else None
    if claimed.reference:
        recorded_version = claimed.reference.champion
        return (
            None
            if recorded_version == expected
            else f"it was compared with {recorded_version}, which was not the reference model"
        )
    # The rows' values are needed to determine whether the reference model could have been scored.
    if expected and with_values and comparison.compare_with(expected).comparison:
        return f"it was not compared with the reference model {expected}"
    return None


def _verify_comparison(baseline: str, claimed: Comparison, results: ComparisonResults) -> Iterator[str]:
    if results.comparison is None:
        reason = results.incompatibility.reason if results.incompatibility else "it is unscored"
        yield f"it is compared with {claimed.champion}, which cannot be done: {reason}."
        return
    yield from compare_recorded(f"{baseline}'s score", claimed.average_precision, results.comparison.average_precision)
    yield from compare_recorded(f"the gain over {baseline}", claimed.gain, results.comparison.gain)
    yield from compare_recorded(f"the censored rows of {baseline}", claimed.censoring, results.comparison.censoring)
