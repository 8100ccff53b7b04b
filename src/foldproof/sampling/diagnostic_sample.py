"""The sample of synthetic rows that the diagnostics and figures of a version show."""

from collections.abc import Sequence
from dataclasses import dataclass

from foldproof.data.encoding import EncodedPartition, Encoder
from foldproof.data.partitions import Fold
from foldproof.data.splits import SplitPlan
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.provenance import SampleProvenance
from foldproof.schemas.fits import FitRecord, FoldRecord
from foldproof.schemas.manifest import EvaluatedModel
from foldproof.schemas.metrics import Selection

_MAX_DIAGNOSTIC_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class DiagnosticSample:
    """A sample of one fit's synthetic rows, for the report's figures."""

    title: str
    record: FoldRecord | EvaluatedModel
    fit: FitRecord
    provenance: SampleProvenance  # subsampled
    neighbor_index: NeighborIndex


def select_diagnostic_sample(
    plan: SplitPlan, folds: Sequence[FoldRecord], selection: Selection, evaluated: EvaluatedModel
) -> DiagnosticSample | None:
    """Sample the evaluated model's synthetic rows or, if it has none, the best oversampling candidate's.

    A candidate's rows come from its newest fold. Return None if no fit has synthetic rows.
    """
    if evaluated.fit.synthetic_count:
        return _load_diagnostic_sample("the evaluated model", plan.test_split, evaluated, evaluated.fit)
    ranks = {
        result.candidate.name: (result in selection.results, result.scores.average_precision)
        for result in selection.all_results
    }
    best, best_rank = None, (False, 0.0)
    for fold, record in zip(plan.folds, folds, strict=True):
        for trial in record.trials:
            if trial.synthetic_count and ranks[trial.candidate.name] >= best_rank:
                best, best_rank = (fold.name, fold, record, trial), ranks[trial.candidate.name]
    return _load_diagnostic_sample(*best) if best else None


def _load_diagnostic_sample(
    split_name: str, fold: Fold, record: FoldRecord | EvaluatedModel, fit: FitRecord
) -> DiagnosticSample:
    assert fit.lineage, "a fit with synthetic rows has provenance"
    objects = fold.train.partition_cache.objects
    provenance = SampleProvenance.load(fit.lineage, objects, fold.train.positives).subsample(_MAX_DIAGNOSTIC_ROWS)
    neighbor_index = NeighborIndex(
        EncodedPartition(
            fold.train, objects.read_record(record.encoder, Encoder).select_candidate_features(fit.candidate)
        )
    )
    return DiagnosticSample(f"{fit.candidate.name} for {split_name}", record, fit, provenance, neighbor_index)
