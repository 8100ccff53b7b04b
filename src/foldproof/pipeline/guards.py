"""Steps that run the leakage guards and diagnostics. Every check is logged, even if the run is refused."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date

from foldproof.archive.ingestion_index import IngestionIndex
from foldproof.archive.revisions import RevisionGuard
from foldproof.config import Config
from foldproof.data.encoding import Encoder
from foldproof.data.splits import SplitPlan
from foldproof.features.spec import FeatureSpec
from foldproof.guards.columns import (
    check_precision_loss,
    check_repeated_rows,
    check_shared_entities,
)
from foldproof.guards.diagnostics import (
    check_majority_overlap,
    check_new_classes,
    check_positive_count,
    check_sampler_output,
    check_test_reuse,
)
from foldproof.guards.screening import HistorySearch
from foldproof.guards.suite import GuardInputs, GuardResults, Stage, list_checks, run_guards
from foldproof.modeling.scoring import Predictions
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.oversampling import PreparedWinner
from foldproof.pipeline.runner import CheckedOutput
from foldproof.pipeline.source import SourceSnapshot
from foldproof.pipeline.training import TrialResults
from foldproof.sampling.diagnostic_sample import DiagnosticSample, select_diagnostic_sample
from foldproof.schemas.base import compute_key
from foldproof.schemas.checks import Check, enforce_checks
from foldproof.schemas.fits import FoldRecord
from foldproof.schemas.manifest import EvaluatedModel, Manifest
from foldproof.schemas.metrics import Selection
from foldproof.sources.tables import to_field_name


@dataclass(frozen=True)
class GuardOutput(CheckedOutput):
    """The output of a step that only runs guards."""

    results: GuardResults = field(default_factory=dict)  # the same checks by guard, for those in `guards.suite`


@dataclass(frozen=True)
class Diagnosis(CheckedOutput):
    """The diagnostic checks of the evaluated model, and the sample for its figures."""

    diagnostic_sample: DiagnosticSample | None


def create_feature_spec(config: Config) -> FeatureSpec | None:
    """Return the history features' names and keys, neither of which depends on the source's first day."""
    data = config.data
    return FeatureSpec(config.history, data.label_delay, date.min, data.time, data.entity) if config.history else None


def get_accepted_columns(config: Config) -> list[str]:
    """Return the names in [guards.accept] that the source must have: all but those of history features."""
    spec = create_feature_spec(config)
    computed = {to_field_name(feature.name) for feature in spec.features} if spec else set()
    return [name for name in config.guards.accept if to_field_name(name) not in computed]


def create_guard_inputs(
    context: RunContext, snapshot: SourceSnapshot, ingestion_index: IngestionIndex, plan: SplitPlan
) -> GuardInputs:
    """Collect what the leakage guards read from this run."""
    config, params, dataset = context.config, context.protocol.guards, plan.dataset
    feature_spec = create_feature_spec(config)
    return GuardInputs(
        params=params,
        settings=config.guards,
        data_settings=config.data,
        label_settings=config.label_settings,
        partition_cache=context.partition_cache,
        classes=plan.classes,
        columns=dataset.columns,
        history=dataset.history,
        feature_spec=feature_spec,
        history_search=HistorySearch(plan.test_split, dataset.days, feature_spec, config.guards.accept, params),
        days=dataset.days,
        used_days=plan.used_days,
        folds=[*plan.folds, plan.test_split],
        load_recurring_ids=lambda: dataset.recurring_ids,
        load_revisions=lambda: (RevisionGuard(ingestion_index, context.partition_cache, plan.classes), dataset.days),
        file_statistics=list(snapshot.source.file_statistics.values()),
    )


def run_revision_guards(inputs: GuardInputs) -> GuardOutput:
    """Run the guards that compare each day with its first ingestion."""
    return _run_stage(inputs, Stage.REVISIONS)


def run_leakage_guards(context: RunContext, inputs: GuardInputs) -> GuardOutput:
    """Run the guards that precede training."""
    output = _run_stage(inputs, Stage.BEFORE_TRAINING)
    has_waiver = any(check.status == "accepted" for check in output.checks)
    context.log("A guard was waived, and no other found a leak" if has_waiver else "The guards found no leak")
    return output


def run_post_selection_guards(
    inputs: GuardInputs, previous: GuardOutput, trials: TrialResults, selection: Selection
) -> GuardOutput:
    """Run the guards that need the fold models, whose feature importances determine which columns to pair."""
    inputs = replace(inputs, fold_records=trials.folds, selection=selection, previous_results=previous.results)
    return _run_stage(inputs, Stage.AFTER_SELECTION)


def _run_stage(inputs: GuardInputs, stage: Stage) -> GuardOutput:
    results = run_guards(inputs, stage)
    return GuardOutput(results, checks=enforce_checks(list_checks(results)))


def run_diagnostics(
    context: RunContext, plan: SplitPlan, trials: TrialResults, winner: PreparedWinner, evaluated: EvaluatedModel
) -> Diagnosis:
    """Run the diagnostics of the evaluated model. They give warnings, and never refuse a run."""
    scores = Predictions.from_frame(context.objects.read_frame(evaluated.predictions)).scores
    encoder = context.objects.read_record(evaluated.encoder, Encoder)
    published = map(context.archive.get_published_event, context.archive.versions)
    diagnostic_sample = select_diagnostic_sample(plan, trials.folds, winner.selection, evaluated)
    checks = [
        check_repeated_rows(plan.test_split, encoder, scores),
        check_shared_entities(plan.test_split, context.config.data.entity, scores, context.protocol.missing_key_words),
        check_test_reuse(published, evaluated.split.holdout, compute_key(context.config.dump_settings())),
        *check_precision_loss(encoder),
        *check_sampler_output(trials.folds, [*trials.dropped, *winner.dropped], evaluated.fit),
        *check_new_classes(plan.test_split.holdout),
        check_positive_count(evaluated, encoder),
        *(
            _find_cached_overlap_check(trials.folds, evaluated, context.run_cache.nearest_manifests)
            or check_majority_overlap(diagnostic_sample)
        ),
    ]
    return Diagnosis(diagnostic_sample, checks=checks)


def _find_cached_overlap_check(
    folds: Sequence[FoldRecord], evaluated: EvaluatedModel, previous: Sequence[Manifest]
) -> list[Check]:
    """Return the class-overlap check of a `previous` version that sampled the same fold, if any.

    That holds if the trials are the same and neither evaluated model has synthetic rows.
    """

    def list_trial_keys(records: Sequence[FoldRecord]) -> list[tuple[str, str]]:
        return [(fold.split.name, trial.key) for fold in records for trial in fold.trials]

    if not evaluated.fit.synthetic_count:
        for manifest in previous:
            if not manifest.evaluated.fit.synthetic_count and list_trial_keys(manifest.folds) == list_trial_keys(folds):
                return [check for check in manifest.checks if check.check == "among_majority"]
    return []
