"""Steps that plan fold fits, select the winner, and train, evaluate and refit it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foldproof.config.learners import Settings
from foldproof.data.encoding import Encoder, fit_encoder
from foldproof.data.partitions import Fold
from foldproof.data.splits import SplitPlan, get_no_refit_reason
from foldproof.guards.splits import check_refit_label_timing
from foldproof.modeling.evaluation import compute_results, sum_unrepresented_alerts, summarize_unrepresented
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.models import MODEL_SUFFIXES, load_model
from foldproof.modeling.racing import run_screening_round
from foldproof.modeling.scoring import Scorer
from foldproof.modeling.selection import OutOfFoldPredictions, create_calibrator, predict_out_of_fold, select_candidate
from foldproof.modeling.training import FitResult
from foldproof.pipeline.context import RunContext, compute_trial_key
from foldproof.pipeline.oversampling import (
    PreparedFold,
    PreparedWinner,
    RowSuite,
    SampledCandidate,
    check_parents,
    collect_failed_candidates,
    list_active_candidates,
    oversample_candidates,
    store_final_encoder,
)
from foldproof.pipeline.runner import CheckedOutput
from foldproof.sampling.candidates import resolve_candidate_settings
from foldproof.schemas.checks import Check, enforce_checks
from foldproof.schemas.fits import Candidate, FailedCandidate, FitRecord, FoldRecord, TrialRecord
from foldproof.schemas.manifest import EvaluatedModel, RefitModel
from foldproof.schemas.metrics import ScreeningRound, Selection

# The caller decides whether a job runs locally or on a cluster.
FitFunction = Callable[[FitJob], list[FitResult]]


@dataclass(frozen=True, eq=False)
class FoldJob:
    """A job that fits, one after another, the candidates of a fold that share a training matrix."""

    prepared: PreparedFold
    sampled: list[SampledCandidate]
    job: FitJob

    def count_rows(self) -> int:
        """Count the real and synthetic training rows over all candidates, as an estimate of the job's cost."""
        real = self.prepared.fold.train.counts.total
        synthetic = sum(sum(sampled.sampling.generated) for sampled in self.sampled if sampled.sampling)
        return real * len(self.sampled) + synthetic


@dataclass(frozen=True)
class TrialResults:
    """The completed trials by fold, and the candidates whose sampler failed."""

    folds: list[FoldRecord]  # oldest first
    dropped: list[FailedCandidate]

    def list_pending(self, fold: Fold, requested: Sequence[Candidate]) -> list[Candidate]:
        """List the `requested` candidates that have no trial on `fold`."""
        completed = {
            trial.candidate.name for record in self.folds if record.split == fold.split for trial in record.trials
        }
        return [candidate for candidate in requested if candidate.name not in completed]

    def drop_eliminated(self, screening: ScreeningRound | None) -> "TrialResults":
        """Remove the trials on older folds of the candidates that `screening` eliminated.

        Such trials exist if another candidate's failure changed the screening round after they ran.
        """
        if screening is None or not any(screening.is_eliminated(trial.candidate) for trial in self.folds[0].trials):
            return self
        older = [
            fold.copy_with(trials=[trial for trial in fold.trials if not screening.is_eliminated(trial.candidate)])
            for fold in self.folds[: -screening.folds]
        ]
        return TrialResults([*older, *self.folds[-screening.folds :]], self.dropped)


def plan_jobs(context: RunContext, folds: Sequence[PreparedFold]) -> list[FoldJob]:
    """Group the candidates of `folds` into jobs, largest first, so that no large job runs alone at the end."""
    requested = list_active_candidates(context.config, collect_failed_candidates(folds))
    jobs = []
    for prepared in folds:
        by_matrix: dict[object, list[SampledCandidate]] = {}
        for sampled in prepared.sampled:
            if sampled.candidate in requested:
                settings = resolve_candidate_settings(context.config, sampled.candidate)
                matrix = (
                    sampled.lineage,
                    sampled.candidate.without_history,
                    settings["learner"],
                    settings.get("max_bin"),
                )
                by_matrix.setdefault(matrix, []).append(sampled)
        for group in by_matrix.values():
            fits = [
                (sampled.candidate, resolve_candidate_settings(context.config, sampled.candidate)) for sampled in group
            ]
            job = FitJob.from_fold(prepared.fold, prepared.encoder, group[0].lineage, fits, context.protocol.fitting)
            jobs.append(FoldJob(prepared, group, job))
    return sorted(jobs, key=FoldJob.count_rows, reverse=True)


def gather_trials(
    context: RunContext,
    folds: Sequence[PreparedFold],
    jobs: Sequence[FoldJob],
    results: Sequence[list[FitResult]],
    previous: TrialResults,
) -> TrialResults:
    """Merge the new fits, the reused trials and the `previous` results, in the order of the candidates."""
    records = {record.split: record for record in previous.folds}
    trials = {record.split: list(record.trials) for record in previous.folds}
    for prepared in folds:
        trials.setdefault(prepared.fold.split, []).extend(prepared.reused)
    for fold_job, fits in zip(jobs, results, strict=True):
        fold = fold_job.prepared.fold
        for sampled, fitted in zip(fold_job.sampled, fits, strict=True):
            fit = record_fit(context, sampled, resolve_candidate_settings(context.config, sampled.candidate), fitted)
            key = compute_trial_key(context, fold, sampled.candidate)
            trials[fold.split].append(
                TrialRecord(**dict(fit), key=key, curve=fitted.curve, validation_digest=fitted.validation_digest)
            )
    for prepared in folds:
        if fold_trials := trials[prepared.fold.split]:
            records.setdefault(
                prepared.fold.split,
                FoldRecord(**dict(prepared.fold.record), encoder=prepared.encoder, trials=fold_trials),
            )

    dropped = [*previous.dropped, *collect_failed_candidates(folds)]
    active, gathered = list_active_candidates(context.config, dropped), []
    for split in sorted(records, key=lambda split: split.holdout.first):
        by_name = {trial.candidate.name: trial for trial in trials[split]}
        if kept := [by_name[candidate.name] for candidate in active if candidate.name in by_name]:
            gathered.append(records[split].copy_with(trials=kept))
    return TrialResults(gathered, dropped)


def run_screening(context: RunContext, plan: SplitPlan, trials: TrialResults, fold_count: int) -> ScreeningRound | None:
    """Run the screening round on the newest `fold_count` folds, or reuse an archived one with the same models."""
    folds, alerts_per_day = trials.folds[-fold_count:], context.config.evaluation.alerts_per_day
    return run_screening_round(
        lambda: _predict_folds(context, plan, folds),
        create_calibrator(context.protocol),
        context.protocol,
        alerts_per_day,
        list_active_candidates(context.config, trials.dropped),
        folds[-1],
        cached=context.run_cache.find_screening(folds, context.config.costs, alerts_per_day),
    )


def select_winner(
    context: RunContext, plan: SplitPlan, trials: TrialResults, screening: ScreeningRound | None
) -> Selection:
    """Select the best candidate on the out-of-fold predictions, or reuse an archived selection of the same models."""
    costs, alerts_per_day = context.config.costs, context.config.evaluation.alerts_per_day
    if screening and screening.eliminated:
        eliminated_names = [
            *(eliminated.result.candidate.name for eliminated in screening.eliminated),
            *(skipped.candidate.name for skipped in screening.skipped),
        ]
        context.log(f"Eliminated by racing: {', '.join(eliminated_names)}")
    archived = context.run_cache.find_selection(trials.folds, costs, alerts_per_day)
    if archived and archived.screening == screening:
        return archived
    return select_candidate(
        _predict_folds(context, plan, trials.folds),
        create_calibrator(context.protocol),
        context.protocol,
        alerts_per_day,
        screening,
    )


def _predict_folds(context: RunContext, plan: SplitPlan, folds: list[FoldRecord]) -> OutOfFoldPredictions:
    holdouts = [fold.holdout for fold in plan.folds[-len(folds) :]]
    return predict_out_of_fold(folds, holdouts, context.objects, context.config.costs, context.protocol)


def record_fit(context: RunContext, sampled: SampledCandidate, settings: Settings, fitted: FitResult) -> FitRecord:
    """Add the `fitted` model to the object store, and return its record."""
    model = context.objects.add(fitted.model, MODEL_SUFFIXES[settings["learner"]])
    return FitRecord(
        candidate=sampled.candidate,
        settings=settings,
        sampling=sampled.sampling,
        lineage=sampled.lineage,
        validations=sampled.validations,
        model=model,
        trees=load_model(context.objects, model).trees,
        shard_count=fitted.shard_count,
    )


def train_winner(context: RunContext, winner: PreparedWinner, fit_function: FitFunction) -> FitRecord:
    """Train the selected candidate on the training window of the test split."""
    candidate, trees = winner.sampled.candidate, winner.selection.winner.trees
    tree_note = f", with {trees} trees" if trees > 1 else ""
    context.log(f"Selected: {winner.selection.winner.display_name}{tree_note}")
    settings = resolve_candidate_settings(context.config, candidate) | {"n_estimators": trees}
    job = FitJob.from_fold(
        winner.fold, winner.encoder, winner.sampled.lineage, [(candidate, settings)], context.protocol.fitting
    )
    [fitted] = fit_function(job)
    context.log(f"Trained on {winner.fold.split.train}")
    return record_fit(context, winner.sampled, settings, fitted)


def evaluate_winner(context: RunContext, winner: PreparedWinner, fit: FitRecord) -> EvaluatedModel:
    """Score the test rows with the model of `fit`, and compute its metrics."""
    config, test, calibrations = context.config, winner.fold.holdout, winner.selection.winner.calibrations
    scorer = Scorer.load(context.objects, winner.encoder, fit.model, calibrations)
    predictions = scorer.predict_holdout(test)
    unrepresented = summarize_unrepresented(test, sum_unrepresented_alerts(test, scorer), context.protocol)
    context.log(f"Scored {len(predictions.y):,} real rows from {test.window}")
    results = compute_results(
        predictions, calibrations, context.protocol, test, config.evaluation, config.costs, unrepresented
    )
    return EvaluatedModel(
        **dict(winner.fold.record),
        **dict(results),
        encoder=winner.encoder,
        fit=fit,
        matrix=predictions.matrix_digest,
        predictions=context.objects.add_frame(predictions.to_frame()),
    )


@dataclass(frozen=True)
class RefitOutput(CheckedOutput):
    """The refitted model, or None if there is no refit."""

    refit: RefitModel | None


def refit_winner(
    context: RunContext, plan: SplitPlan, evaluated: EvaluatedModel, suite: RowSuite, fit_function: FitFunction
) -> RefitOutput:
    """Train the winner again on all days up to the newest mature label, if `plan` has a refit.

    The refitted model is deployed, and never evaluated.
    """
    fold, candidate, settings = plan.refit, evaluated.fit.candidate, evaluated.fit.settings
    if fold is None:
        return RefitOutput(None, checks=[])
    # A column that the evaluated model lacks was never evaluated, so it is excluded.
    columns = context.objects.read_record(evaluated.encoder, Encoder).filter_columns(plan.dataset.features)
    if reason := get_no_refit_reason(fold, plan.test_split, context.protocol.min_class_counts):
        return _skip_refit(fold, reason)
    encoder = fit_encoder(fold.train, columns, context.protocol)
    sampled, dropped = oversample_candidates(context, fold, encoder, [candidate], suite)
    if dropped:
        return _skip_refit(fold, f"{candidate.name} cannot work there: {dropped[0].reason}")
    timing_check = check_refit_label_timing(fold, context.config.data.label_delay)
    checks = [*enforce_checks([timing_check]), *check_parents(context, fold, sampled)]

    ref = store_final_encoder(context, fold, encoder)
    [fitted] = fit_function(
        FitJob.from_fold(fold, ref, sampled[0].lineage, [(candidate, settings)], context.protocol.fitting)
    )
    context.log(f"Refitted on {fold.split.train}")
    fit = record_fit(context, sampled[0], settings, fitted)
    return RefitOutput(RefitModel(**dict(fold.record), encoder=ref, fit=fit), checks=checks)


def _skip_refit(fold: Fold, reason: str) -> RefitOutput:
    message = f"There is no refit on {fold.split.train}, since {reason}. This version deploys its evaluated model."
    return RefitOutput(None, checks=[Check(check="refit", status="noted", message=message)])
