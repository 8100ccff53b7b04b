"""Selection of the candidate, tree count, calibration and threshold from out-of-fold predictions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import groupby
from math import fsum

import numpy as np

from foldproof.config.sections import CostSettings
from foldproof.data.arrays import (
    Floats,
    Labels,
    Mask,
    Matrix,
    RowKeys,
    get_row_day_numbers,
    list_row_keys,
    to_day_number,
)
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import HoldoutPartition
from foldproof.data.weights import Weights, concat_weights, fill_weights
from foldproof.modeling.calibration import Sigmoid, fit_sigmoid, select_thresholds
from foldproof.modeling.evaluation import CostMatrix, compute_metrics, count_alerts
from foldproof.modeling.metrics import (
    RankCounts,
    compute_average_precision,
    compute_interval,
    compute_ranks,
    create_difference_statistic,
    create_ranking_statistic,
)
from foldproof.modeling.models import Model, load_model
from foldproof.modeling.scoring import (
    HoldoutMatrix,
    apply_calibration,
    apply_thresholds,
    predict_margins,
    predict_unrepresented_margins,
    presume_positive,
)
from foldproof.schemas.fits import Candidate, FailedCandidate, FoldRecord, TrialRecord
from foldproof.schemas.metrics import (
    Calibration,
    CandidateResult,
    HistoryGain,
    Interval,
    OversamplingGain,
    SamplerGain,
    ScreeningRound,
    Selection,
)
from foldproof.schemas.protocol import BootstrapParams, FitParams, ProtocolParams
from foldproof.storage.objects import ObjectStore
from foldproof.system.processes import parallel_map


@dataclass(frozen=True, eq=False)
class CandidatePredictions:
    """A candidate with its margins on the validation rows."""

    candidate: Candidate
    trees: int
    fold_margins: list[Matrix]
    matrix_digests: list[str]  # for each fold, the digest of what it scored
    unrepresented_margins: list[Matrix] = field(default_factory=list)  # for each fold; see `Representation`

    @property
    def margins(self) -> Matrix:
        """The margins of all folds, concatenated."""
        return np.concatenate(self.fold_margins)


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictions:
    """The validation rows of all folds, scored by every candidate."""

    holdouts: list[HoldoutPartition]
    y: Labels
    gains: Floats | None  # the gain of an alert on each row, if costs are configured
    candidates: list[CandidatePredictions]
    weights: Weights = None
    unrepresented_gains: Floats | None = None  # like `gains`, if the unrepresented rows are positive

    @property
    def matrix_digests(self) -> list[str]:
        """The digest of each fold's validation matrix with all features, if any candidate uses them all.

        They are the last candidate's, because candidates without history features come first.
        """
        return self.candidates[-1].matrix_digests

    def compute_gain(
        self,
        entry: CandidatePredictions,
        baseline: CandidatePredictions,
        bootstrap: BootstrapParams,
        confidence: float | None = None,
    ) -> Interval:
        """Return the paired confidence interval of the average precision of `entry` minus that of `baseline`."""
        entry_statistic = create_ranking_statistic(
            RankCounts.compute_average_precision, self.y, entry.margins, self.weights
        )
        baseline_statistic = create_ranking_statistic(
            RankCounts.compute_average_precision, self.y, baseline.margins, self.weights
        )
        rows = np.concatenate([holdout.rows for holdout in self.holdouts])
        params = bootstrap.copy_with(confidence=confidence or bootstrap.confidence)
        return compute_interval(
            create_difference_statistic(entry_statistic, baseline_statistic), rows, params, lowest=-1
        )


def predict_out_of_fold(
    folds: Sequence[FoldRecord],
    holdouts: list[HoldoutPartition],
    objects: ObjectStore,
    costs: CostSettings | None,
    protocol: ProtocolParams,
) -> OutOfFoldPredictions:
    """Score `holdouts` with the fold models of each candidate that was fitted on the oldest of `folds`."""
    active_candidates = [trial.candidate for trial in folds[0].trials]
    trials_by_fold = [[trial for trial in fold.trials if trial.candidate in active_candidates] for fold in folds]
    trials_by_candidate = list(zip(*trials_by_fold, strict=True))
    positive_counts = [holdout.counts.positives for holdout in holdouts]
    tree_counts = [_select_tree_count(trials, positive_counts, protocol.fitting) for trials in trials_by_candidate]

    entries = [
        CandidatePredictions(trial.candidate, tree_counts[index], [], []) for index, trial in enumerate(folds[0].trials)
    ]
    for fold, trials, holdout in zip(folds, trials_by_fold, holdouts, strict=True):
        _score_fold(objects.read_record(fold.encoder, Encoder), trials, holdout, entries, objects)
    y = np.concatenate([holdout.y for holdout in holdouts])
    gains = CostMatrix.from_holdouts(holdouts, costs).compute_alert_gain(y > 0) if costs else None
    weights = concat_weights([(holdout.weights, len(holdout.y)) for holdout in holdouts])
    unrepresented_gains = None
    if costs:
        blocks = (block for holdout in holdouts for block in holdout.iter_unrepresented_blocks())
        cost_matrix = CostMatrix.from_blocks(blocks, costs)
        unrepresented_gains = cost_matrix.compute_alert_gain(np.ones(len(cost_matrix.alert_cost), np.bool_))
    return OutOfFoldPredictions(holdouts, y, gains, entries, weights, unrepresented_gains)


def _score_fold(
    encoder: Encoder,
    trials: Sequence[TrialRecord],
    holdout: HoldoutPartition,
    entries: Sequence[CandidatePredictions],
    objects: ObjectStore,
) -> None:
    """Append each trial's margins on `holdout` to its entry. Candidates with the same features share a pass."""
    pairs = zip(entries, trials, strict=True)
    for _, group in groupby(pairs, lambda pair: pair[0].candidate.without_history):
        same_features = list(group)
        matrix = HoldoutMatrix(holdout, encoder.select_candidate_features(same_features[0][0].candidate))
        models: list[tuple[Model, int | None]] = [
            (load_model(objects, trial.model), entry.trees) for entry, trial in same_features
        ]
        for (entry, _), model, margins in zip(same_features, models, predict_margins(models, matrix), strict=True):
            entry.unrepresented_margins.append(predict_unrepresented_margins(*model, holdout, matrix.encoder))
            entry.fold_margins.append(margins)
            entry.matrix_digests.append(matrix.digest)


def _select_tree_count(trials: Sequence[TrialRecord], weights: list[int], fitting: FitParams) -> int:
    """Return the tree count that maximizes the weighted mean of the validation curves of `trials`.

    All folds use the same count, so that their margins have the same scale as the evaluated model's.
    """
    check_count = max(len(trial.curve) for trial in trials)
    if not check_count:
        return trials[0].trees
    # A fold that stopped earlier is scored with the trees that it has.
    curves = [np.pad(trial.curve, (0, check_count - len(trial.curve)), mode="edge") for trial in trials]
    best_check = int(np.argmax(np.average(curves, axis=0, weights=weights)))
    return fitting.trees_per_check * (best_check + 1)


class CandidateRanking:
    """Comparisons between candidates by their out-of-fold average precision."""

    def __init__(
        self, out_of_fold: OutOfFoldPredictions, average_precisions: Sequence[float], protocol: ProtocolParams
    ) -> None:
        """Rank `out_of_fold.candidates` by `average_precisions`, which is in the same order."""
        self._out_of_fold, self._protocol = out_of_fold, protocol
        self._scores = dict(zip(out_of_fold.candidates, average_precisions, strict=True))

    def find_best(self, **attributes: object) -> CandidatePredictions | None:
        """Return the best candidate with the given `attributes`, or None. The first wins a tie."""
        matches = (
            entry
            for entry in self._out_of_fold.candidates
            if all(getattr(entry.candidate, name) == value for name, value in attributes.items())
        )
        return max(matches, key=self._scores.__getitem__, default=None)

    def compute_oversampling_gain(self) -> OversamplingGain | None:
        """Return the gain of the best sampler over the same model without oversampling, if both exist."""
        if (sampler := self.find_best(oversamples=True)) is None:
            return None
        # With the same learner and settings, so that oversampling is all that differs.
        no_oversampling = Candidate(
            strategy="none", **sampler.candidate.model_dump(include={"model", "without_history"})
        )
        for baseline in self._out_of_fold.candidates:
            if baseline.candidate == no_oversampling:
                gain = self._out_of_fold.compute_gain(sampler, baseline, self._protocol.bootstrap)
                return OversamplingGain(candidate=sampler.candidate.name, gain=gain)
        return None

    def compute_sampler_gain(self) -> SamplerGain | None:
        """Return the gain of the best sampler over the best other candidate, unless the sampler scores lower.

        Only the best sampler is tested, since a test of each would raise the false positive rate.
        """
        sampler, baseline = self.find_best(oversamples=True), self.find_best(oversamples=False)
        confidence = self._protocol.sampler_confidence
        if confidence is None or sampler is None or baseline is None or self._scores[sampler] < self._scores[baseline]:
            return None
        gain = self._out_of_fold.compute_gain(sampler, baseline, self._protocol.bootstrap, confidence)
        return SamplerGain(candidate=sampler.candidate.name, baseline=baseline.candidate.name, gain=gain)

    def compute_history_gain(self) -> HistoryGain | None:
        """Return the gain from history features, between candidates with the same imbalance strategy."""
        if (baseline := self.find_best(without_history=True)) is None:
            return None
        if (with_history := self.find_best(without_history=False, strategy=baseline.candidate.strategy)) is None:
            return None
        gain = self._out_of_fold.compute_gain(with_history, baseline, self._protocol.bootstrap)
        return HistoryGain(candidate=with_history.candidate.name, baseline=baseline.candidate.name, gain=gain)


# Returns a candidate's sigmoid for each rare class. A run fits them, and `verify` checks the recorded ones.
Calibrator = Callable[[OutOfFoldPredictions, CandidatePredictions], Sequence[Sigmoid]]


def create_calibrator(protocol: ProtocolParams) -> Calibrator:
    """Create a calibrator that fits Platt scaling to the out-of-fold margins, as `protocol` specifies."""

    def calibrate(out_of_fold: OutOfFoldPredictions, entry: CandidatePredictions) -> list[Sigmoid]:
        by_class = enumerate(entry.margins.T, 1)
        return [
            fit_sigmoid(out_of_fold.y == label, margins, protocol.min_calibration_slope, out_of_fold.weights)
            for label, margins in by_class
        ]

    return calibrate


def select_candidate(
    out_of_fold: OutOfFoldPredictions,
    calibrate: Calibrator,
    protocol: ProtocolParams,
    alerts_per_day: float | None = None,
    screening: ScreeningRound | None = None,
) -> Selection:
    """Select the candidate with the highest average precision. The first wins a tie.

    A sampler is selected only if its gain over the best candidate without oversampling is significant.
    """
    results = list(
        parallel_map(
            partial(evaluate_candidate, out_of_fold, calibrate, protocol, alerts_per_day), out_of_fold.candidates
        )
    )
    ranking = CandidateRanking(out_of_fold, [result.scores.average_precision for result in results], protocol)
    unranked = Selection(
        results=results,
        screening=screening,
        best_index=0,
        oversampling_gain=ranking.compute_oversampling_gain(),
        sampler_gain=ranking.compute_sampler_gain(),
        history=ranking.compute_history_gain(),
        matrices=out_of_fold.matrix_digests,
    )
    return unranked.copy_with(best_index=unranked.rank_results()[0])


def select_next_best(selection: Selection, failed_candidates: Iterable[FailedCandidate]) -> Selection | None:
    """Return `selection` with its best candidate that is not in `failed_candidates`, or None if all failed.

    It applies when the selected candidate cannot be fitted on the evaluated model's training rows.
    """
    failed_names = {failure.candidate.name for failure in failed_candidates}
    for index in selection.rank_results():
        if selection.all_results[index].candidate.name not in failed_names:
            return selection.copy_with(best_index=index)
    return None


def _compute_alert_budget(holdouts: Sequence[HoldoutPartition], alerts_per_day: float) -> float:
    """Return the number of alerts that `alerts_per_day` allows on the validation rows of `holdouts`.

    Only days with rows count. Rows whose label was not known in time alert too, so their fraction of the budget is
    reserved.
    """
    days = [day for holdout in holdouts for day in holdout.days if day.distinct_count]
    censored_weight = sum(float(holdout.representation.unrepresented_weights.sum()) for holdout in holdouts)
    if censored_weight or any(holdout.counts.weights for holdout in holdouts):
        validation_weight = censored_weight + sum(sum(holdout.counts.class_weights) for holdout in holdouts)
        return alerts_per_day * len(days) * (validation_weight / sum(map(_sum_eligible_weights, holdouts)))
    eligible_count = sum(day.distinct_count for day in days) - sum(
        sum(holdout.counts.known_entity_counts) for holdout in holdouts
    )
    validation_count = sum(holdout.counts.total for holdout in holdouts)
    return int(Fraction(str(alerts_per_day)) * len(days) * validation_count / eligible_count)


def _sum_eligible_weights(holdout: HoldoutPartition) -> float:
    """Return the total [data] `weight` of the rows of the days of `holdout`, except those of known entities."""
    parts = [(holdout.partition_cache.read_weights(day), day.row_count) for day in holdout.days]
    is_eligible = np.isin(list_row_keys(holdout.days), holdout.skipped, invert=True)
    return fsum(fill_weights(concat_weights(parts), len(is_eligible))[is_eligible].tolist())


def _select_candidate_thresholds(
    out_of_fold: OutOfFoldPredictions,
    entry: CandidatePredictions,
    sigmoids: Sequence[Sigmoid],
    alerts_per_day: float | None,
) -> list[Calibration]:
    """Select the thresholds of `entry`. Unrepresented censored rows count in the budget, and some as positives.

    The labeled rows lack what was blocked. A threshold for them alone would ignore most alerts and their gain.
    """
    y, margins, gains, weights = out_of_fold.y, entry.margins, out_of_fold.gains, out_of_fold.weights
    max_alerts = _compute_alert_budget(out_of_fold.holdouts, alerts_per_day) if alerts_per_day else None
    if not any(map(len, entry.unrepresented_margins)):
        return select_thresholds(sigmoids, y, margins, gains, max_alerts, weights)
    holdouts, censored_margins = out_of_fold.holdouts, np.concatenate(entry.unrepresented_margins)
    parts = [holdout.representation for holdout in holdouts]
    rows = np.concatenate([*(holdout.rows for holdout in holdouts), *(part.unrepresented_rows for part in parts)])
    weights = np.concatenate([fill_weights(weights, len(y)), *(part.unrepresented_weights for part in parts)])
    is_censored, margins = np.arange(len(rows)) >= len(y), np.concatenate([margins, censored_margins])
    y = np.append(y, presume_positive(censored_margins))
    if gains is not None and out_of_fold.unrepresented_gains is not None:
        gains = np.append(gains, out_of_fold.unrepresented_gains)
    is_ignored = is_censored & ~_mark_top_rows(holdouts, rows, margins.max(axis=1), weights, is_censored)
    return select_thresholds(sigmoids, y, margins, gains, max_alerts, weights, is_ignored)


def _mark_top_rows(
    holdouts: Sequence[HoldoutPartition], rows: RowKeys, scores: Matrix, weights: Floats, is_censored: Mask
) -> Mask:
    """Mark on each day with censored rows as many of the highest `scores` as that day had blocked and control rows.

    Only these are presumed positive. A threshold that reached all censored rows would block more with each version.
    """
    is_top, day_numbers = np.zeros(len(rows), np.bool_), get_row_day_numbers(rows)
    for day in (day for holdout in holdouts for day in holdout.days):
        in_day = day_numbers == to_day_number(day.day)
        if day.decisions and (in_day & is_censored).any():
            limit = (day.decisions.blocked_count + day.decisions.control_count) * weights[in_day & is_censored].mean()
            is_top[in_day] = compute_ranks(scores[in_day], weights[in_day]) <= limit
    return is_top


def evaluate_candidate(
    out_of_fold: OutOfFoldPredictions,
    calibrate: Calibrator,
    protocol: ProtocolParams,
    alerts_per_day: float | None,
    entry: CandidatePredictions,
) -> CandidateResult:
    """Calibrate the margins of `entry`, select its thresholds and compute its out-of-fold metrics."""
    margins, weights = entry.margins, out_of_fold.weights
    calibrations = _select_candidate_thresholds(out_of_fold, entry, calibrate(out_of_fold, entry), alerts_per_day)
    y_score = apply_calibration(margins, calibrations)
    scores = compute_metrics(out_of_fold.y, y_score, calibrations, weights)
    assert scores is not None, "a fold without both classes is skipped"
    folds = zip(out_of_fold.holdouts, entry.fold_margins, strict=True)
    return CandidateResult(
        candidate=entry.candidate,
        trees=entry.trees,
        per_fold=[
            compute_average_precision(holdout.y, fold_margins, holdout.weights) for holdout, fold_margins in folds
        ],
        scores=scores,
        calibrations=calibrations,
        alerts=count_alerts(out_of_fold.y, apply_thresholds(y_score, calibrations), protocol, weights),
    )
