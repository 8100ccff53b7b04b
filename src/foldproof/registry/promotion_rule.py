"""The rule for automatic promotion, as pure functions that a run and `verify` share.

docs/promotion.md explains it, and benchmarks/promotion.py simulates it over many runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from statistics import fmean

import numpy as np
from scipy.special import ndtri

from foldproof.data.classes import match_classes
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import HoldoutPartition
from foldproof.exceptions import format_count, format_list
from foldproof.modeling.metrics import (
    RankCounts,
    compute_interval,
    create_ranking_statistic,
)
from foldproof.modeling.scoring import CensoredScores, Predictions, Scorer
from foldproof.registry.paired_comparison import compare_censored_predictions, compare_predictions
from foldproof.schemas.base import Window
from foldproof.schemas.fits import ClassCounts
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.metrics import Comparison, Interval, PromotionDecision, Selection
from foldproof.schemas.partitions import HISTORY_PREFIX, Column, DailyPartition
from foldproof.schemas.protocol import CensoringParams, NonInferiorityParams, PromotionParams, ProtocolParams
from foldproof.storage.objects import ObjectStore

_CHANCE_AUC = 0.5


@dataclass(frozen=True)
class AucEstimate:
    """A ROC AUC, and the standard error that random scores would have on as many independent rows."""

    roc_auc: float
    standard_error: float

    @classmethod
    def from_class_counts(cls, roc_auc: float, rows_by_class: Sequence[int]) -> "AucEstimate":
        """Create the estimate for `roc_auc`, measured on the row counts `rows_by_class`."""
        total = sum(rows_by_class)
        variances = [(total + 1) / (12 * rows * (total - rows)) for rows in rows_by_class[1:] if rows]
        return cls(roc_auc, sqrt(sum(variances)) / len(variances))

    @classmethod
    def from_folds(cls, selection: Selection, holdouts: Sequence[ClassCounts]) -> "AucEstimate":
        """Create the estimate for the winner of `selection`, on the pooled `holdouts` of the folds."""
        rows_by_class = np.sum([holdout.rows for holdout in holdouts], axis=0)
        return cls.from_class_counts(selection.winner.scores.roc_auc, rows_by_class.tolist())

    @property
    def z_score(self) -> float:
        """The number of standard errors by which the ROC AUC exceeds chance."""
        return (self.roc_auc - _CHANCE_AUC) / self.standard_error


@dataclass(frozen=True)
class Challenger:
    """A new model's predictions on the test rows, and its ROC AUC on the folds."""

    test: Predictions
    folds: AucEstimate


def describe_insufficient_auc(challenger: Challenger, protocol: ProtocolParams) -> str | None:
    """Return why the ROC AUC of `challenger` is not significantly above chance, or None if it is."""
    test, rule = challenger.test, protocol.promotion
    positives = int(np.count_nonzero(test.y > 0))
    if min(positives, len(test.y) - positives) < rule.min_positives:
        return (
            f"the test window has {positives:,} positives, and {rule.min_positives} of each class are needed to judge"
        )
    auc = compute_interval(
        create_ranking_statistic(RankCounts.compute_roc_auc, test.y, test.scores, test.weights),
        test.rows,
        protocol.bootstrap,
    )
    if auc.low <= _CHANCE_AUC:
        return f"it does not clearly beat chance: its ROC AUC is {auc}"
    if rule.non_inferiority is None:
        return None

    on_test = AucEstimate.from_class_counts(auc.value, np.bincount(test.y).tolist())
    # Correlated rows and unequal weights widen the interval. The same factor reduces the folds' effective sample size.
    measured_error = (auc.value - auc.low) / ndtri((1 + protocol.bootstrap.confidence) / 2)
    dependence = max(1, measured_error / on_test.standard_error)
    if _compute_z_score(on_test, challenger.folds, dependence, rule.non_inferiority) < -ndtri(
        rule.non_inferiority.alpha
    ):
        return (
            f"it does not clearly beat chance: over repeated runs, a random model can reach its ROC AUC of {auc}, "
            f"and of {challenger.folds.roc_auc:.3f} on the folds"
        )
    return None


def _compute_z_score(test: AucEstimate, folds: AucEstimate, dependence: float, rule: NonInferiorityParams) -> float:
    """Return the greater of the test z-score and its precision-weighted combination with the folds' z-score."""
    on_test = test.z_score / dependence
    on_folds = folds.z_score / dependence - rule.selection_bias_se
    pooled = (on_test / test.standard_error + on_folds / folds.standard_error) / hypot(
        1 / test.standard_error, 1 / folds.standard_error
    )
    return max(on_test, pooled)


@dataclass(frozen=True)
class Incompatibility:
    """Why a model cannot be scored on the test rows."""

    reason: str
    is_column_missing: bool = False  # so that it can score no new rows either


@dataclass(frozen=True)
class ComparisonData:
    """The challenger's test rows, as its run read them."""

    label: str | None
    columns: Sequence[Column]
    test: HoldoutPartition
    objects: ObjectStore
    protocol: ProtocolParams

    def find_incompatibility(self, baseline: Manifest) -> Incompatibility | None:
        """Return why the evaluated model of `baseline` cannot be scored on the test rows, or None."""
        if match_classes(baseline, self.label, self.test.classes, self.protocol) is None:
            return Incompatibility("it predicts another label")
        kinds = {column.field: column.kind for column in self.columns}
        features = self.objects.read_record(baseline.evaluated.encoder, Encoder).features
        if missing_names := [repr(feature.name) for feature in features if kinds.get(feature.field) != feature.kind]:
            return Incompatibility(
                f"it needs {format_list(missing_names)}, which this run lacks or reads differently",
                is_column_missing=True,
            )
        if baseline.evaluated.split.train.last >= self.test.window.first:
            return Incompatibility("it was trained on some of these test days")
        return None

    def compare_with(self, challenger: Predictions, baseline: Manifest, censored: CensoredScores | None) -> Comparison:
        """Score the test rows with the evaluated model of `baseline`, and compare `challenger` with it.

        `censored` has the challenger's scores of the unrepresented rows, if they hide the metrics.
        """
        scorer = Scorer.load_evaluated(baseline, self.objects)
        predictions = scorer.predict_holdout(self.test)
        if censored is None:
            return compare_predictions(challenger, predictions, baseline.version, self.protocol.bootstrap)
        baseline_scores = predictions, scorer.predict_unrepresented(self.test)
        return compare_censored_predictions((challenger, censored), baseline_scores, baseline.version, self.protocol)


def select_populated_columns(
    columns: Sequence[Column], encoder: str, days: Sequence[DailyPartition], test: HoldoutPartition
) -> list[Column]:
    """Select the `columns` that the challenger's `encoder` uses, or that have a value from the test window on."""
    populated_fields = {
        feature.field for feature in test.partition_cache.objects.read_record(encoder, Encoder).features
    }
    populated_fields |= {column.field for column in columns if column.field.startswith(HISTORY_PREFIX)}
    for day in days:
        if day.day >= test.window.first and len(populated_fields) < len(columns):
            populated_fields |= {column.field for column in columns} & set(
                test.partition_cache.read_rows([day]).columns
            )
    return [column for column in columns if column.field in populated_fields]


@dataclass(frozen=True)
class PromotionState:
    """The state of the log just before a promotion decision."""

    champion: str | None
    champion_scored: bool
    pinned: bool
    has_newer_version: bool  # whether a scored version has a later as-of


@dataclass(frozen=True)
class ComparisonResults:
    """The results of scoring the champion and the reference model on the test rows. Empty without a champion."""

    comparison: Comparison | None = None
    incompatibility: Incompatibility | None = None
    champion_corrupt: bool = False
    reference: Comparison | None = None
    previous: Sequence[Comparison] = ()  # of the versions that `select_pooled_versions` returns
    history_corrupt: bool = False


def decide_promotion(
    challenger: Challenger,
    state: PromotionState,
    results: ComparisonResults,
    hold: str | None,
    protocol: ProtocolParams,
) -> PromotionDecision:
    """Decide whether `challenger` replaces the champion. `hold` is the owner's reason not to promote, if any."""
    rule = protocol.promotion
    defect = _describe_champion_defect(state, results, rule)
    must_compare = state.champion is not None and defect is None
    failure_reason = hold or _get_blocking_reason(state)
    if not failure_reason and must_compare and results.incompatibility:
        failure_reason = f"it cannot be compared with {state.champion}: {results.incompatibility.reason}"
    failure_reason = (
        failure_reason
        or describe_insufficient_auc(challenger, protocol)
        or describe_regression(results, rule)
        or describe_demotion(results.comparison, protocol.censoring)
    )
    if (
        not failure_reason
        and must_compare
        and not (results.comparison and results.comparison.champion == state.champion)
    ):
        failure_reason = f"it was not compared with the champion {state.champion}"
    return PromotionDecision(
        promoted=not failure_reason,
        reason=(failure_reason or _describe_promotion(state, results, defect))
        + _describe_uncertainty(results.comparison),
        comparison=results.comparison,
        champion_corrupt=results.champion_corrupt,
        champion_lacks_column=bool(results.incompatibility and results.incompatibility.is_column_missing),
        reference=results.reference,
        history_corrupt=results.history_corrupt,
    )


def describe_regression(results: ComparisonResults, rule: PromotionParams) -> str | None:
    """Return how the challenger is materially worse than the champion or the reference model, or None."""
    for comparison, role in ((results.comparison, ""), (results.reference, "the earlier champion ")):
        if comparison is None or _may_be_loss_from_censoring(comparison, rule):
            continue
        allowed_loss, gain = rule.allowed_loss * comparison.average_precision, comparison.measured_gain
        rows = "uncensored rows" if comparison.censoring else "rows"
        description = (
            f"{role}{comparison.champion}, whose average precision on the same {rows} is "
            f"{comparison.average_precision:.3f}: the difference is {gain}"
        )
        if rule.non_inferiority is None:
            if gain.low < -allowed_loss:
                return f"it may be materially worse than {description}"
        elif _is_regression([gain], allowed_loss, rule.non_inferiority):
            return f"it is materially worse than {description}"
        elif gain.value < 0:
            gains = [
                previous.measured_gain for previous in results.previous if previous.champion == comparison.champion
            ]
            if _is_regression([gain, *gains], allowed_loss, rule.non_inferiority):
                mean_gain = fmean(previous.value for previous in gains)
                windows = format_count(len(gains), "earlier window")
                return f"it is materially worse than {description}, and was {mean_gain:.3f} on {windows}"
    return None


def _may_be_loss_from_censoring(comparison: Comparison, rule: PromotionParams) -> bool:
    """Return whether the challenger has no material loss if the censored rows of `comparison` are positives."""
    if (censoring := comparison.censoring) is None or rule.non_inferiority is None:
        return False
    allowed_loss = rule.allowed_loss * censoring.presumed_average_precision
    return not _is_regression([censoring.presumed_gain], allowed_loss, rule.non_inferiority)


def describe_demotion(comparison: Comparison | None, params: CensoringParams) -> str | None:
    """Return how the challenger has stopped ranking the censored rows first, or None.

    No labeled row shows that failure. It is tolerated if the challenger wins even with those rows presumed positive.
    """
    if not (comparison and comparison.censoring) or comparison.gain.low > 0:
        return None
    if (fraction := comparison.censoring.demoted_fraction) <= params.max_demoted_fraction:
        return None
    return (
        f"it gives a low rank to {fraction:.0%} of the censored rows, which {comparison.champion} ranks first. "
        f"The limit is {params.max_demoted_fraction:.0%}"
    )


def _describe_uncertainty(comparison: Comparison | None) -> str:
    """Return the sentence to append to a reason if censored rows leave `comparison` undetermined, or else ""."""
    if not (comparison and comparison.censoring and comparison.gain.low <= 0 <= comparison.gain.high):
        return ""
    return (
        f". The data cannot settle whether it is better than {comparison.champion}: no control group represents the "
        f"{comparison.censoring.censored_count:,} censored test rows, and depending on their outcomes the difference "
        f"in average precision is {comparison.gain.low:+.3f} to {comparison.gain.high:+.3f}"
    )


def get_next_reference(promotion: PromotionDecision) -> str | None:
    """Return the reference model after `promotion`: a previous champion that the next challenger must also match.

    This keeps small losses from accumulating. It remains until a new champion is significantly better.
    """
    comparison = promotion.reference or promotion.comparison
    return comparison.champion if comparison and comparison.gain.low <= 0 else None


def select_pooled_versions(
    test_window: Window, previous_windows: Mapping[str, Window], rule: NonInferiorityParams
) -> list[str]:
    """Select the newest versions whose test windows overlap neither `test_window` nor each other.

    No row then counts twice in the pooled comparisons.
    """
    versions, first = [], test_window.first
    oldest_first = sorted(previous_windows, key=lambda version: previous_windows[version].last)
    for version in reversed(oldest_first):
        if previous_windows[version].last < first:
            versions.append(version)
            first = previous_windows[version].first
    return versions[: rule.previous_window_count]


def _is_regression(gains: Sequence[Interval], allowed_loss: float, rule: NonInferiorityParams) -> bool:
    """Return whether the mean loss in `gains` exceeds both `allowed_loss` and a fraction of its margin of error."""
    margin_of_error = hypot(*(gain.high - gain.value for gain in gains)) / len(gains)
    return -fmean(gain.value for gain in gains) > max(allowed_loss, rule.margin_fraction * margin_of_error)


def _get_blocking_reason(state: PromotionState) -> str | None:
    if state.pinned:
        return f"a rollback has pinned {state.champion}"
    if state.has_newer_version:
        return "the archive has a scored version with a later as-of"
    return None


def _describe_champion_defect(state: PromotionState, results: ComparisonResults, rule: PromotionParams) -> str | None:
    """Return why the champion can be replaced without a comparison: it cannot score, or was never scored."""
    if results.champion_corrupt:
        return "is corrupt"
    if not state.champion_scored:
        return "was never scored"
    if rule.non_inferiority and results.incompatibility and results.incompatibility.is_column_missing:
        return f"can no longer score new rows, so there was no comparison: {results.incompatibility.reason}"
    return None


def _describe_promotion(state: PromotionState, results: ComparisonResults, defect: str | None) -> str:
    if results.comparison and results.comparison.censoring and results.comparison.gain.low <= 0:
        return (
            "it clearly beats chance in ROC AUC and shows no material loss that censoring cannot explain, and it keeps "
            "the censored rows among its highest scores"
        )
    if results.comparison:
        gains = _describe_comparison(results.comparison, "")
        if results.reference:
            gains += f", and {_describe_comparison(results.reference, 'the earlier champion ')}"
        conclusion = " and the champion" if results.comparison.gain.low > 0 else ", and shows no material loss"
        return f"it clearly beats chance in ROC AUC{conclusion}: its average precision is {gains}"
    if state.champion:
        return f"it clearly beats chance in ROC AUC, and the champion {state.champion} {defect}"
    return "it clearly beats chance in ROC AUC"


def _describe_comparison(comparison: Comparison, role: str) -> str:
    gain, direction = comparison.gain, "above" if comparison.gain.value >= 0 else "below"
    return f"{abs(gain.value):.3f} {direction} {role}{comparison.champion}'s ({gain.low:+.3f} to {gain.high:+.3f})"
