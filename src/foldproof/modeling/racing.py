"""Racing: candidates are screened on the newest folds, and those unlikely to win are not fitted on the others."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from foldproof.modeling.metrics import compute_average_precision
from foldproof.modeling.selection import (
    Calibrator,
    CandidatePredictions,
    CandidateRanking,
    OutOfFoldPredictions,
    evaluate_candidate,
)
from foldproof.schemas.fits import Candidate, ClassCounts, FoldRecord
from foldproof.schemas.metrics import EliminatedCandidate, Interval, ScreeningRound, SkippedCandidate
from foldproof.schemas.protocol import BootstrapParams, ProtocolParams, RacingParams
from foldproof.system.processes import parallel_map


def plan_screening_folds(holdouts: Sequence[ClassCounts], candidate_count: int, params: RacingParams | None) -> int:
    """Return the number of folds in the screening round, or 0 if the candidates do not race."""
    return count_screening_folds(holdouts, params) if candidate_count > 1 else 0


def run_screening_round(
    predict: Callable[[], OutOfFoldPredictions],
    calibrate: Calibrator,
    protocol: ProtocolParams,
    alerts_per_day: float | None,
    active: Sequence[Candidate],
    newest_fold: FoldRecord,
    cached: ScreeningRound | None = None,
) -> ScreeningRound | None:
    """Decide which of the `active` candidates are eliminated and which are skipped.

    `predict` returns the predictions on the screening folds. It is not called if a `cached` round has the eliminations.
    """
    screening = cached or screen_candidates(predict(), calibrate, protocol, alerts_per_day)
    if screening is None or protocol.racing is None:
        return None
    return screening.copy_with(skipped=select_skipped_candidates(active, newest_fold, screening, protocol.racing))


def select_finalists(candidates: Sequence[Candidate], screening: ScreeningRound | None) -> list[Candidate]:
    """Return those of `candidates` that `screening` did not eliminate, which go on to the older folds."""
    return [candidate for candidate in candidates if not (screening and screening.is_eliminated(candidate))]


def count_screening_folds(holdouts: Sequence[ClassCounts], params: RacingParams | None) -> int:
    """Count the newest folds that form the screening round, or return 0 if they have too few positives."""
    if params is None:
        return 0
    for fold_count in range(math.ceil(params.screening_fraction * len(holdouts)), len(holdouts)):
        positives = np.sum([counts.rows[1:] for counts in holdouts[-fold_count:]], axis=0)
        if positives.min() >= params.min_positives:
            return fold_count
    return 0


def select_initial_candidates(active: Sequence[Candidate]) -> list[Candidate]:
    """Select the `active` candidates to fit first.

    A sampler's higher ratios, which cost the most, are deferred until its lowest ratio has a result.
    """
    if all(candidate.oversamples for candidate in active):
        return list(active)
    return [candidate for candidate in active if _find_lowest_ratio(candidate, active) == candidate]


def select_skipped_candidates(
    active: Sequence[Candidate], newest_fold: FoldRecord, screening: ScreeningRound, params: RacingParams
) -> list[SkippedCandidate]:
    """Select the unfitted `active` candidates whose sampler showed no gain at its lowest ratio.

    This applies only if that ratio already generated enough synthetic rows on `newest_fold`.
    """
    without_sampler = {candidate.name for candidate in active if not candidate.oversamples}
    without_gain = [
        eliminated.result.candidate for eliminated in screening.eliminated if eliminated.baseline in without_sampler
    ]
    skipped = []
    for candidate in active:
        lowest_trial = newest_fold.find_trial(_find_lowest_ratio(candidate, active))
        is_conclusive = (
            lowest_trial and lowest_trial.synthetic_count >= params.min_synthetic_ratio * newest_fold.train.positives
        )
        if (
            lowest_trial
            and is_conclusive
            and lowest_trial.candidate in without_gain
            and not newest_fold.find_trial(candidate)
        ):
            skipped.append(SkippedCandidate(candidate=candidate, eliminated_by=lowest_trial.candidate.name))
    return skipped


def _find_lowest_ratio(candidate: Candidate, active: Sequence[Candidate]) -> Candidate:
    """Return the `active` candidate with the lowest ratio among those that differ from `candidate` only in ratio."""
    if _get_ratio(candidate) == math.inf:
        return candidate
    siblings = (other for other in active if other.copy_with(ratio=candidate.ratio) == candidate)
    return min(siblings, key=_get_ratio)


def _get_ratio(candidate: Candidate) -> float:
    """Return the ratio of `candidate` as a number, or infinity for one like "3x" or by class, which has no order."""
    if isinstance(candidate.ratio, float):
        return candidate.ratio
    return 1 if candidate.ratio == "auto" else math.inf


def screen_candidates(
    out_of_fold: OutOfFoldPredictions,
    calibrate: Calibrator,
    protocol: ProtocolParams,
    alerts_per_day: float | None = None,
) -> ScreeningRound | None:
    """Eliminate candidates by their `out_of_fold` predictions. Return None without racing or a second candidate."""
    params = protocol.racing
    if params is None or len(out_of_fold.candidates) < 2:
        return None
    average_precisions = [
        compute_average_precision(out_of_fold.y, entry.margins, out_of_fold.weights) or 0
        for entry in out_of_fold.candidates
    ]
    ranking = CandidateRanking(out_of_fold, average_precisions, protocol)

    def try_eliminate(entry: CandidatePredictions) -> EliminatedCandidate | None:
        if (elimination := _find_elimination(out_of_fold, ranking, entry, params, protocol.bootstrap)) is None:
            return None
        baseline, gain = elimination
        result = evaluate_candidate(out_of_fold, calibrate, protocol, alerts_per_day, entry)
        return EliminatedCandidate(result=result, baseline=baseline.candidate.name, gain=gain)

    eliminations = [eliminated for eliminated in parallel_map(try_eliminate, out_of_fold.candidates) if eliminated]
    return ScreeningRound(
        folds=len(out_of_fold.holdouts),
        eliminated=eliminations,
        oversampling_gain=ranking.compute_oversampling_gain(),
        history=ranking.compute_history_gain(),
    )


def _find_elimination(
    out_of_fold: OutOfFoldPredictions,
    ranking: CandidateRanking,
    entry: CandidatePredictions,
    params: RacingParams,
    bootstrap: BootstrapParams,
) -> tuple[CandidatePredictions, Interval] | None:
    """Return the candidate that eliminates `entry` and the gain over it, or None.

    A sampler can win only with a significant gain, so it must already show one. Any other candidate must only not be
    significantly worse than the best.
    """
    oversamples = entry.candidate.oversamples
    if oversamples and (without_sampler := ranking.find_best(oversamples=False)):
        gain = out_of_fold.compute_gain(entry, without_sampler, bootstrap, params.sampler_gain_confidence)
        if gain.low <= 0:
            return without_sampler, gain
    best = ranking.find_best(oversamples=oversamples)
    if best and best is not entry:
        gain = out_of_fold.compute_gain(entry, best, bootstrap, params.elimination_confidence)
        if gain.high < 0:
            return best, gain
    return None
