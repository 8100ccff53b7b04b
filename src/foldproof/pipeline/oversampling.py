"""Steps that oversample a training partition for each candidate and check the synthetic rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from foldproof.config import Config
from foldproof.data.encoding import EncodedPartition, Encoder, fit_encoder
from foldproof.data.partitions import Fold
from foldproof.data.splits import SplitPlan
from foldproof.exceptions import Refusal, create_refusal, format_count
from foldproof.features.inputs import add_input_statistics
from foldproof.guards.splits import check_parents_in_training
from foldproof.modeling.selection import select_next_best
from foldproof.pipeline.context import RunContext, compute_trial_key
from foldproof.pipeline.runner import CheckedOutput
from foldproof.sampling.candidates import list_candidates
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.oversampling import OversampledPartition, oversample
from foldproof.sampling.provenance import read_provenance_tables
from foldproof.sampling.requests import SamplingError
from foldproof.schemas.checks import Check, ValidationResult, enforce_checks
from foldproof.schemas.fits import Candidate, FailedCandidate, ProvenanceRefs, SamplingRecord, TrialRecord
from foldproof.schemas.metrics import Selection

# The Great Expectations suite for synthetic rows. It is passed in so that this module need not import that library.
RowSuite = Callable[[OversampledPartition, str], list[ValidationResult]]


@dataclass(frozen=True)
class SampledCandidate:
    """The result of oversampling for a candidate. Its sample provenance is in the object store, not in memory."""

    candidate: Candidate
    sampling: SamplingRecord | None
    lineage: ProvenanceRefs | None
    validations: list[ValidationResult]


@dataclass(frozen=True, eq=False)
class PreparedFold(CheckedOutput):
    """A fold with its encoder and oversampled candidates, ready to be fitted."""

    fold: Fold
    encoder: str
    sampled: list[SampledCandidate]
    reused: list[TrialRecord]  # from the archive; their candidates are not in `sampled`
    dropped: list[FailedCandidate]


@dataclass(frozen=True, eq=False)
class PreparedWinner(CheckedOutput):
    """The selected candidate, oversampled on the training rows of the evaluated model."""

    selection: Selection
    fold: Fold
    encoder: str
    sampled: SampledCandidate
    dropped: list[FailedCandidate]  # better candidates whose sampler failed on these rows


def prepare_fold(
    context: RunContext,
    plan: SplitPlan,
    fold: Fold,
    pending: Sequence[Candidate],
    previous_folds: Sequence[PreparedFold],
    suite: RowSuite,
) -> PreparedFold:
    """Oversample `fold` for the `pending` candidates that have no archived trial.

    A candidate whose sampler failed on one of `previous_folds` is excluded.
    """
    previous_failures = collect_failed_candidates(previous_folds)
    reused, dropped, requested = [], [], []
    encoder = ""
    for candidate in (
        active for active in list_active_candidates(context.config, previous_failures) if active in pending
    ):
        key = compute_trial_key(context, fold, candidate)
        if archived := context.run_cache.find_trial(key):
            reused.append(archived.trial)
            encoder = archived.encoder
        elif failure := context.run_cache.find_failed_candidate(key):
            dropped.append(failure.copy_with(fold=fold.name))
        else:
            requested.append(candidate)
    if reused:
        context.log(f"Reused {format_count(len(reused), 'archived result')} for {fold.name}")

    sampled: list[SampledCandidate] = []
    if requested:
        fitted_encoder = fit_encoder(fold.train, plan.dataset.features, context.protocol)
        encoder = context.objects.add_record(fitted_encoder, "values")
        sampled, failures = oversample_candidates(context, fold, fitted_encoder, requested, suite)
        dropped += failures
    for failure in dropped:
        context.log(failure.message)
    if not list_active_candidates(context.config, previous_failures + dropped):
        raise _create_no_candidate_error(previous_failures + dropped)
    return PreparedFold(
        fold, encoder, sampled, reused, dropped, checks=check_parents(context, fold, [*sampled, *reused])
    )


def prepare_winner(context: RunContext, plan: SplitPlan, selection: Selection, suite: RowSuite) -> PreparedWinner:
    """Oversample the test split's training rows for the best candidate in `selection` whose sampler works on them."""
    fold = plan.test_split
    fitted_encoder = fit_encoder(fold.train, plan.dataset.features, context.protocol)
    dropped: list[FailedCandidate] = []
    while remaining := select_next_best(selection, dropped):
        candidate = remaining.winner.candidate
        sampled, failures = oversample_candidates(context, fold, fitted_encoder, [candidate], suite)
        if sampled:
            encoder = store_final_encoder(context, fold, fitted_encoder.select_candidate_features(candidate))
            return PreparedWinner(
                remaining, fold, encoder, sampled[0], dropped, checks=check_parents(context, fold, sampled)
            )
        context.log(failures[0].message)
        dropped += failures
    raise _create_no_candidate_error(dropped)


def store_final_encoder(context: RunContext, fold: Fold, encoder: Encoder) -> str:
    """Store the encoder of a model that may score new rows, with the statistics of its history inputs."""
    config = context.config
    encoder = add_input_statistics(encoder, fold.train, config.history, config.data.entity, context.protocol)
    return context.objects.add_record(encoder, "values")


def collect_failed_candidates(folds: Iterable[PreparedFold]) -> list[FailedCandidate]:
    """Return the candidates whose sampler failed on any of `folds`."""
    return [failure for prepared in folds for failure in prepared.dropped]


def list_active_candidates(config: Config, dropped: Iterable[FailedCandidate]) -> list[Candidate]:
    """List the candidates of `config` that are not among the `dropped` ones."""
    failed_names = {failure.candidate.name for failure in dropped}
    return [candidate for candidate in list_candidates(config) if candidate.name not in failed_names]


def oversample_candidates(
    context: RunContext, fold: Fold, encoder: Encoder, requested: Sequence[Candidate], suite: RowSuite
) -> tuple[list[SampledCandidate], list[FailedCandidate]]:
    """Oversample `fold` for each `requested` candidate, and return the successes and the failures."""
    sampled, dropped = [], []
    neighbor_indexes: dict[bool, NeighborIndex] = {}
    by_sampling: dict[str, SampledCandidate] = {}  # candidates that differ only in [model] share their rows
    for candidate in requested:
        sampling = candidate.copy_with(model={})
        try:
            if not encoder.select_candidate_features(candidate).features:
                raise SamplingError("no feature but those of [history] has a value")
            if candidate.without_history not in neighbor_indexes:
                neighbor_indexes[candidate.without_history] = NeighborIndex(
                    EncodedPartition(fold.train, encoder.select_candidate_features(candidate))
                )
            if sampling.name not in by_sampling:
                by_sampling[sampling.name] = _sample_candidate(
                    context, neighbor_indexes[candidate.without_history], sampling, suite
                )
        except SamplingError as reason:
            key = compute_trial_key(context, fold, candidate)
            dropped.append(FailedCandidate(candidate=candidate, fold=fold.name, reason=str(reason), key=key))
        else:
            sampled.append(replace(by_sampling[sampling.name], candidate=candidate))
    return sampled, dropped


def _sample_candidate(
    context: RunContext, neighbor_index: NeighborIndex, candidate: Candidate, suite: RowSuite
) -> SampledCandidate:
    oversampled = oversample(neighbor_index, candidate, context.config.imbalance.seed)
    lineage = oversampled.provenance.store(context.objects) if oversampled.provenance else None
    return SampledCandidate(candidate, oversampled.sampling, lineage, suite(oversampled, candidate.name))


def check_parents(context: RunContext, fold: Fold, fits: Sequence[SampledCandidate | TrialRecord]) -> list[Check]:
    """Refuse the run unless all synthetic rows of `fits` derive from real training rows of `fold`."""
    lineages = dict.fromkeys(fit.lineage for fit in fits if fit.lineage)
    tables = (read_provenance_tables(lineage, context.objects) for lineage in lineages)
    return enforce_checks([check_parents_in_training(fold.name, tables, fold.train)])


def _create_no_candidate_error(dropped: Iterable[FailedCandidate]) -> Refusal:
    reasons = " ".join(failure.message for failure in dropped)
    return create_refusal(
        "samplers", f'No candidate is left. {reasons} Add "smote" or "none" to `strategies` in [imbalance].'
    )
