"""Champion-challenger comparison against the versions in an archive's log, for a run, `promote` and `verify`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import islice
from typing import Any

from foldproof.archive.reader import Archive
from foldproof.data.cache import PartitionCache
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import Fold
from foldproof.exceptions import Damaged
from foldproof.guards.diagnostics import check_score_jump
from foldproof.modeling.scoring import CensoredScores, Predictions, Scorer
from foldproof.registry.promotion_rule import (
    AucEstimate,
    Challenger,
    ComparisonData,
    ComparisonResults,
    Incompatibility,
    PromotionState,
    decide_promotion,
    get_next_reference,
    select_pooled_versions,
    select_populated_columns,
)
from foldproof.schemas.base import Window, compute_key, get_version_as_of
from foldproof.schemas.checks import Check
from foldproof.schemas.events import ApprovedEvent, PromotedEvent, PublishedEvent
from foldproof.schemas.fits import ClassCounts
from foldproof.schemas.guard_parameters import JumpParams
from foldproof.schemas.manifest import EvaluatedModel, Manifest
from foldproof.schemas.metrics import Comparison, PromotionDecision, Selection
from foldproof.schemas.partitions import Column, DailyPartition
from foldproof.schemas.protocol import NonInferiorityParams, ProtocolParams

UNTRUSTED_REASON = "it is signed by a key that is not trusted here"


def get_promotion_state(archive: Archive, sequence: int, as_of: date) -> PromotionState:
    """Return the state of the log before the entry `sequence`, for a challenger with the date `as_of`."""

    def is_scored(version: str) -> bool:
        try:
            return archive.read_manifest(version).evaluated.is_comparable
        except Damaged:
            # Corruption must not relax the rule, so the run has to record that it found the champion corrupt.
            return True

    state = archive.log.get_champion_state(sequence)
    newer_versions = (
        event.version for event in _list_published_before(archive, sequence) if get_version_as_of(event.version) > as_of
    )
    return PromotionState(
        champion=state.champion,
        champion_scored=state.champion is not None and is_scored(state.champion),
        pinned=state.pinned,
        has_newer_version=any(map(is_scored, newer_versions)),
    )


def find_reference_version(archive: Archive, sequence: int) -> str | None:
    """Return the reference model before the entry `sequence`. A manually promoted champion has none."""
    promotion_entry = archive.log.get_champion_state(sequence).promotion_entry
    match promotion_entry and promotion_entry.event:
        case PublishedEvent(version=version) | ApprovedEvent(version=version):
            return get_next_reference(archive.read_manifest(version).promotion)
        case PromotedEvent(promotion=promotion) if promotion:
            return get_next_reference(promotion)
    return None


def list_previous_comparisons(
    archive: Archive, sequence: int, settings_digest: str, test_window: Window, rule: NonInferiorityParams
) -> list[Comparison]:
    """List the comparisons to pool, from the versions before `sequence` that have the same `settings_digest`.

    Versions with other settings are no evidence about this challenger.
    """
    windows = {
        event.version: event.test_window
        for event in _list_published_before(archive, sequence)
        if event.settings == settings_digest
    }
    promotions = [
        archive.read_manifest(version).promotion for version in select_pooled_versions(test_window, windows, rule)
    ]
    return [comparison for promotion in promotions for comparison in promotion.list_comparisons()]


def _list_published_before(archive: Archive, sequence: int) -> list[PublishedEvent]:
    return [event for entry, event in archive.versions.values() if entry.sequence < sequence]


@dataclass(frozen=True, eq=False)
class ChampionComparison:
    """A challenger, and what is needed to compare it with archived versions on its test rows."""

    archive: Archive
    sequence: int  # of the entry that records the decision
    protocol: ProtocolParams
    settings: dict[str, Any]  # the challenger's, as its manifest stores them
    columns: Sequence[Column]
    days: Sequence[DailyPartition]
    test_split: Fold
    evaluated: EvaluatedModel
    selection: Selection
    holdout_counts: Sequence[ClassCounts]  # of the validation folds

    @classmethod
    def from_manifest(
        cls, archive: Archive, sequence: int, manifest: Manifest, partition_cache: PartitionCache
    ) -> "ChampionComparison":
        """Create the comparison for the published version `manifest`, as of the log entry `sequence`."""
        return cls(
            archive=archive,
            sequence=sequence,
            protocol=manifest.protocol,
            settings=manifest.settings,
            columns=manifest.features,
            days=manifest.days,
            test_split=Fold.from_record(manifest.evaluated, manifest.days, partition_cache, manifest.classes),
            evaluated=manifest.evaluated,
            selection=manifest.choice,
            holdout_counts=[fold.holdout for fold in manifest.folds],
        )

    @cached_property
    def challenger(self) -> Challenger:
        """The challenger's test predictions and its ROC AUC on the folds."""
        predictions = Predictions.from_frame(self.archive.objects.read_frame(self.evaluated.predictions))
        return Challenger(predictions, AucEstimate.from_folds(self.selection, self.holdout_counts))

    @cached_property
    def _censored_scores(self) -> CensoredScores | None:
        evaluated = self.evaluated
        if not evaluated.is_censored:
            return None
        calibrations = self.selection.winner.calibrations
        scorer = Scorer.load(self.archive.objects, evaluated.encoder, evaluated.fit.model, calibrations)
        return scorer.predict_unrepresented(self.test_split.holdout)

    @cached_property
    def _data(self) -> ComparisonData:
        columns, test = self.columns, self.test_split.holdout
        if self.protocol.promotion.non_inferiority:
            columns = select_populated_columns(columns, self.evaluated.encoder, self.days, test)
        return ComparisonData(self.settings["data"]["label"], columns, test, self.archive.objects, self.protocol)

    def compare_all(self, champion: str, is_trusted: Callable[[str], bool]) -> ComparisonResults:
        """Compare the challenger with `champion` and the reference model, and collect the previous comparisons.

        A corrupt champion raises `Damaged`. A corrupt older version only sets `history_corrupt`, so that it cannot
        block promotion indefinitely.
        """
        results = (
            self.compare_with(champion)
            if is_trusted(champion)
            else ComparisonResults(incompatibility=Incompatibility(UNTRUSTED_REASON))
        )
        if results.comparison is None:
            return results
        try:
            reference = self.find_reference()
            if reference and not is_trusted(reference):
                return replace(results, history_corrupt=True)
            return replace(
                results,
                reference=self.compare_with(reference).comparison if reference else None,
                previous=self.list_previous_comparisons(),
            )
        except Damaged:
            return replace(results, history_corrupt=True)

    def decide(self, state: PromotionState, results: ComparisonResults, hold: str | None = None) -> PromotionDecision:
        """Apply the promotion rule to the challenger, given `state`, `results` and any reason to `hold` it."""
        return decide_promotion(self.challenger, state, results, hold, self.protocol)

    def compare_with(self, version: str) -> ComparisonResults:
        """Compare the challenger with the evaluated model of `version`, or report why they are incompatible."""
        baseline = self.archive.read_manifest(version)
        if incompatibility := self._data.find_incompatibility(baseline):
            return ComparisonResults(incompatibility=incompatibility)
        if not self.evaluated.is_comparable:
            return ComparisonResults()
        return ComparisonResults(self._data.compare_with(self.challenger.test, baseline, self._censored_scores))

    def find_reference(self) -> str | None:
        """Return the version of the reference model, or None if there is none or the protocol uses none."""
        return find_reference_version(self.archive, self.sequence) if self.protocol.promotion.non_inferiority else None

    def list_previous_comparisons(self) -> list[Comparison]:
        """List the comparisons of previous versions that the non-inferiority test pools."""
        if (rule := self.protocol.promotion.non_inferiority) is None:
            return []
        return list_previous_comparisons(
            self.archive, self.sequence, compute_key(self.settings), self.evaluated.split.holdout, rule
        )


def get_rejection_reason(
    archive: Archive,
    sequence: int,
    manifest: Manifest,
    partition_cache: PartitionCache,
    is_trusted: Callable[[str], bool],
) -> str | None:
    """Return why the promotion rule would reject `manifest`, or None.

    A pin, a hold and a newer version are ignored, since they are no evidence against the model.
    """
    state = replace(get_promotion_state(archive, sequence, manifest.as_of), pinned=False, has_newer_version=False)
    if state.champion == manifest.version:
        return None
    comparison, results = (
        ChampionComparison.from_manifest(archive, sequence, manifest, partition_cache),
        ComparisonResults(),
    )
    if state.champion and all(archive.objects.contains(day.values) for day in manifest.days):
        # Read these first, so that corrupt rows of the challenger are not mistaken for a corrupt champion.
        for day in manifest.days:
            if day.day >= manifest.evaluated.split.holdout.first:
                partition_cache.read_rows([day])
        try:
            results = comparison.compare_all(state.champion, is_trusted)
        except Damaged:
            results = ComparisonResults(champion_corrupt=True)
    elif state.champion:
        results = ComparisonResults(incompatibility=Incompatibility("the values of the rows are gone"))
    promotion = comparison.decide(state, results)
    return None if promotion.promoted else promotion.reason


def check_version_jump(
    archive: Archive, sequence: int, challenger: Scorer, comparison: Comparison | None, parameters: JumpParams
) -> list[Check]:
    """Warn if the version that the entry `sequence` publishes owes an unusually large gain to new features."""
    if comparison is None:
        return []
    champion_features = archive.objects.read_record(
        archive.read_manifest(comparison.champion).evaluated.encoder, Encoder
    ).features
    fields = {feature.field for feature in champion_features}
    new_features = [feature.name for feature in challenger.encoder.features if feature.field not in fields]
    if not new_features:
        return []
    previous_versions = [version for version, (entry, _) in archive.versions.items() if entry.sequence < sequence]
    comparisons = (
        manifest.promotion.comparison for manifest in archive.iter_readable_manifests(reversed(previous_versions))
    )
    gains = [previous.gain.value for previous in islice(comparisons, parameters.previous_versions) if previous]
    return check_score_jump(comparison, gains, challenger.get_importances(), new_features, parameters)
