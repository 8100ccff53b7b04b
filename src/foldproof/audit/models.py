"""Verification of a version's selection, scores, metrics and refit."""

from collections.abc import Iterator, Sequence

import numpy as np

from foldproof.audit.version import ArchivedVersion, compare_recorded
from foldproof.data.arrays import Mask
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import Fold
from foldproof.data.splits import get_no_refit_reason
from foldproof.data.weights import Weights
from foldproof.data.windows import get_manifest_layout
from foldproof.guards.splits import check_refit_label_timing
from foldproof.modeling.calibration import Sigmoid, is_near_optimal
from foldproof.modeling.evaluation import compute_results, sum_unrepresented_alerts, summarize_unrepresented
from foldproof.modeling.models import load_model
from foldproof.modeling.racing import plan_screening_folds, run_screening_round, select_finalists
from foldproof.modeling.scoring import Predictions, Scorer
from foldproof.modeling.selection import (
    CandidatePredictions,
    OutOfFoldPredictions,
    predict_out_of_fold,
    select_candidate,
    select_next_best,
)
from foldproof.sampling.candidates import compute_synthetic_weights
from foldproof.schemas.fits import FitRecord, FoldRecord, SplitRecord
from foldproof.schemas.metrics import ScreeningRound

_MATRIX_MISMATCH = "{}: the matrix that was scored is not the one that the archived days give."


def verify_results(version: ArchivedVersion, stored: Predictions, with_values: bool) -> Iterator[str]:
    """Yield the discrepancies between the `stored` predictions, the test rows and the recorded metrics."""
    manifest, evaluated = version.manifest, version.manifest.evaluated
    test = version.get_fold(evaluated).holdout
    same_rows = np.array_equal(stored.rows, test.rows)
    if not same_rows:
        foreign_count = np.isin(stored.rows, test.rows, invert=True).sum()
        dropped = np.isin(test.rows, stored.rows, invert=True).sum()
        duplicate_count = len(stored.rows) - len(np.unique(stored.rows))
        yield (
            f"the scored rows are not the test window's: {foreign_count:,} are no real row of it, "
            f"{dropped:,} of its rows were left out, and {duplicate_count:,} are repeats."
        )
    elif not np.array_equal(stored.y, test.y):
        yield "the labels beside the predictions are not those of the archived days."
    elif not (
        _are_close(stored.weights, test.weights)
        and _are_close(stored.is_control, test.representation.mark_control_rows(test.rows))
    ):
        yield "the weights beside the predictions are not those of the archived days."

    with_costs = with_values and same_rows
    calibrations = manifest.choice.winner.calibrations
    # Which censored rows alert is verified with the scores.
    alert_weight = evaluated.unrepresented.alert_weight if evaluated.unrepresented else 0
    derived = compute_results(
        stored,
        calibrations,
        manifest.protocol,
        test if with_costs else None,
        manifest.evaluation_settings,
        manifest.costs,
        summarize_unrepresented(test, alert_weight, manifest.protocol),
    )
    yield from compare_recorded("the censored test rows", evaluated.unrepresented, derived.unrepresented)
    yield from compare_recorded("the test metrics", evaluated.scores, derived.scores)
    yield from compare_recorded("the intervals", evaluated.intervals, derived.intervals)
    yield from compare_recorded("the alert counts", evaluated.alerts, derived.alerts)
    if with_costs:
        yield from compare_recorded("the cost metrics", evaluated.cost_metrics, derived.cost_metrics)


def verify_synthetic_weights(version: ArchivedVersion, record: SplitRecord, fit: FitRecord) -> Iterator[str]:
    """Yield a discrepancy unless the synthetic rows of `fit` have the weights that their parents give them."""
    if (provenance := version.load_provenance(record, fit)) is None:
        return
    derived = compute_synthetic_weights(version.get_fold(record).train, fit.candidate, provenance.parent_a)
    if not _are_close(provenance.weights, derived):
        yield f"{record.split.name}, {fit.candidate.name}: the synthetic rows' weights are not those of their parents."


def _are_close(recorded: Weights | Mask, derived: Weights | Mask) -> bool:
    if recorded is None or derived is None:
        return recorded is derived
    return bool(np.allclose(recorded, derived, rtol=1e-9, atol=0))


def verify_selection(version: ArchivedVersion) -> Iterator[str]:
    """Repeat racing and selection from the archived fold models, and yield the discrepancies.

    The recorded calibrations are checked and then used, since fitting them again may give other digits.
    """
    manifest, claimed = version.manifest, version.manifest.choice
    protocol, alerts_per_day = manifest.protocol, manifest.evaluation_settings.alerts_per_day
    recorded = {result.candidate.name: result.calibrations for result in claimed.all_results}
    miscalibrated: set[str] = set()

    def get_recorded_calibrations(
        out_of_fold: OutOfFoldPredictions, predictions: CandidatePredictions
    ) -> list[Sigmoid]:
        sigmoids = [
            Sigmoid(calibration.slope, calibration.intercept) for calibration in recorded[predictions.candidate.name]
        ]
        for label, (sigmoid, margins) in enumerate(zip(sigmoids, predictions.margins.T, strict=True), 1):
            if not is_near_optimal(
                sigmoid, out_of_fold.y == label, margins, protocol.min_calibration_slope, out_of_fold.weights
            ):
                miscalibrated.add(predictions.candidate.name)
        return sigmoids

    screening, newest_fold = None, manifest.folds[-1]
    holdout_counts = [fold.holdout for fold in manifest.folds]
    if screening_fold_count := plan_screening_folds(holdout_counts, len(newest_fold.trials), manifest.racing):
        screening_folds = manifest.folds[-screening_fold_count:]
        screened = _predict_folds(version, screening_folds)
        yield from _verify_early_stopping_matrices(screening_folds, screened)
        active = [entry.candidate for entry in newest_fold.trials] + [entry.candidate for entry in claimed.skipped]
        screening = run_screening_round(
            lambda: screened, get_recorded_calibrations, protocol, alerts_per_day, active, newest_fold
        )
    if problems := list(_verify_eliminations(manifest.folds, screening)):
        yield from problems
        return

    out_of_fold = _predict_folds(version, manifest.folds)
    yield from _verify_early_stopping_matrices(manifest.folds, out_of_fold)
    for fold, stated, rebuilt in zip(manifest.folds, claimed.matrices, out_of_fold.matrix_digests, strict=True):
        if stated != rebuilt:
            yield _MATRIX_MISMATCH.format(fold.split.name)
    derived = select_next_best(
        select_candidate(out_of_fold, get_recorded_calibrations, protocol, alerts_per_day, screening), manifest.dropped
    )
    yield from (f"the calibration of {name} is no good fit to the validation rows." for name in sorted(miscalibrated))
    yield from compare_recorded("the selection", claimed.copy_with(matrices=out_of_fold.matrix_digests), derived)


def _predict_folds(version: ArchivedVersion, folds: Sequence[FoldRecord]) -> OutOfFoldPredictions:
    holdouts = [version.get_fold(fold).holdout for fold in folds]
    return predict_out_of_fold(
        folds, holdouts, version.partition_cache.objects, version.manifest.costs, version.manifest.protocol
    )


def _verify_early_stopping_matrices(folds: Sequence[FoldRecord], out_of_fold: OutOfFoldPredictions) -> Iterator[str]:
    for predictions in out_of_fold.candidates:
        for fold, rebuilt in zip(folds, predictions.matrix_digests, strict=True):
            if (trial := fold.find_trial(predictions.candidate)) and trial.validation_digest not in (None, rebuilt):
                yield _MATRIX_MISMATCH.format(fold.split.name)


def _verify_eliminations(folds: Sequence[FoldRecord], screening: ScreeningRound | None) -> Iterator[str]:
    """Yield a discrepancy for each of `folds` whose trials are not those that `screening` requires."""
    candidates = [trial.candidate for trial in folds[-1].trials]
    finalists = select_finalists(candidates, screening)
    for age, fold in enumerate(reversed(folds)):
        if [trial.candidate for trial in fold.trials] != (
            candidates if screening and age < screening.folds else finalists
        ):
            yield f"{fold.split.name}: the candidates fitted on it are not those that racing keeps."


def verify_scores(version: ArchivedVersion, stored: Predictions) -> Iterator[str]:
    """Score the test rows with the archived model, and yield the discrepancies from the `stored` predictions."""
    evaluated, winner = version.manifest.evaluated, version.manifest.choice.winner
    scorer = Scorer.load_evaluated(version.manifest, version.partition_cache.objects)
    if evaluated.fit.candidate != winner.candidate or not evaluated.fit.trees == scorer.model.trees <= winner.trees:
        yield "the published model is not the candidate, with the trees, that was selected on the folds."
    test = version.get_fold(evaluated).holdout
    if evaluated.unrepresented:
        alert_weight = sum_unrepresented_alerts(test, scorer)
        yield from compare_recorded("the censored alerts", evaluated.unrepresented.alert_weight, alert_weight)
    derived = scorer.predict_holdout(test)
    if derived.matrix_digest != evaluated.matrix:
        yield _MATRIX_MISMATCH.format("test")
    if np.array_equal(derived.rows, stored.rows):
        differing = (~np.isclose(derived.scores, stored.scores, rtol=1e-6, atol=0)).any(axis=1).sum()
        if differing:
            yield f"the archived model gives other scores than those recorded, for {differing:,} test rows."


def verify_refit(version: ArchivedVersion, with_values: bool) -> Iterator[str]:
    """Yield the discrepancies in the refit of `version`. Its counts and parents are verified with the other fits'."""
    manifest, objects = version.manifest, version.partition_cache.objects
    refit, evaluated = manifest.refit, manifest.evaluated
    if refit is None:
        if find_expected_refit(version) and not evaluated.fit.candidate.oversamples:
            yield "its settings ask for a refit, and its rows allow one, but it has none."
        return
    if refit.split != get_manifest_layout(manifest).refit:
        yield "its refit's window is not the one that its as-of, label delay and [split] give."
        return
    fold = version.get_fold(refit)
    if reason := get_no_refit_reason(fold, version.get_fold(evaluated), manifest.protocol.min_class_counts):
        yield f"it has a refit, although {reason}."
    if (timing_check := check_refit_label_timing(fold, manifest.label_delay)).status == "failed":
        yield timing_check.message
    same_fit = (refit.fit.candidate, refit.fit.settings) == (evaluated.fit.candidate, evaluated.fit.settings)
    trees = load_model(objects, refit.fit.model).trees
    if not same_fit or not refit.fit.trees == trees <= manifest.choice.winner.trees:
        yield "the refitted model is not the candidate, with the settings and trees, that was evaluated."
    if with_values:
        evaluated_columns = objects.read_record(evaluated.encoder, Encoder).filter_columns(manifest.features)
        refit_encoder = objects.read_record(refit.encoder, Encoder)
        if len(refit_encoder.filter_columns(evaluated_columns)) < len(refit_encoder.features):
            yield "the refitted model has a column that the evaluated model lacks."


def find_expected_refit(version: ArchivedVersion) -> Fold | None:
    """Return the refit's fold if the settings request one and its rows suffice. A sampler may still fail on them."""
    manifest = version.manifest
    if (split := get_manifest_layout(manifest).refit) is None:
        return None
    fold = Fold.from_windows(split, manifest.days, version.partition_cache, manifest.classes)
    return (
        None
        if get_no_refit_reason(fold, version.get_fold(manifest.evaluated), manifest.protocol.min_class_counts)
        else fold
    )
