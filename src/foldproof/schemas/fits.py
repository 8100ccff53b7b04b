"""Stored records of model fits: their candidates, row counts and oversampling."""

from math import fsum
from typing import Annotated, Any

from pydantic import Field

from foldproof.config.sections import SAMPLERS
from foldproof.schemas.base import Record, Ref, Sha256, SplitWindows, VersionName
from foldproof.schemas.checks import ValidationResult

MAX_SHARDS = 1_000
# Candidate names are signed and recomputed, so this value must not change even if the config's default changes.
_DEFAULT_K = 5


class Candidate(Record):
    """One combination of imbalance strategy and model settings that a run compares."""

    strategy: str
    ratio: float | str | dict[str, float | str] | None = None
    k_neighbors: int | None = None
    undersample: float | None = None
    # This candidate's values of the [model] settings that are compared.
    model: dict[str, Any] = {}  # noqa: RUF012
    without_history: bool = False  # whether it omits the run's history features

    @property
    def name(self) -> str:
        """The candidate's display name, like "smote 0.1 k=3"."""
        parts = [self.strategy]
        if isinstance(self.ratio, dict):
            parts += (f"{label}={ratio}" for label, ratio in self.ratio.items())
        elif self.ratio:
            parts.append(str(self.ratio))
        if self.k_neighbors not in (None, _DEFAULT_K):
            parts.append(f"k={self.k_neighbors}")
        for setting, value in self.model.items():
            parts.append(value if setting == "learner" else f"{setting}={value}")
        if self.without_history:
            parts.append("without history")
        return " ".join(parts)

    @property
    def oversamples(self) -> bool:
        """Whether the strategy is a sampler."""
        return self.strategy in SAMPLERS


class ProvenanceRefs(Record):
    """The objects that hold a fit's sample provenance, neighbor indices and removed rows."""

    provenance: Annotated[Ref, Field(alias="recipes")]
    neighbor_indices: Annotated[Ref, Field(alias="voters")]
    removed: Ref

    def list_refs(self) -> list[str]:
        """Return the references of the three objects."""
        return [self.provenance, self.neighbor_indices, self.removed]


class ClassCounts(Record):
    """The number of real rows per class, with the negative class first."""

    rows: list[int]
    late_label_counts: Annotated[
        list[int], Field(alias="late")
    ]  # excluded because their label became known after the cutoff
    known_entity_counts: Annotated[
        list[int], Field(alias="known")
    ]  # excluded because their entity was already known to be positive
    weights: list[float] | None = None  # the total weight of the included rows, or None if each has weight 1
    censored: int = 0  # excluded because they were blocked and have no label
    control: int = 0  # the included rows that are in a control group

    @property
    def class_weights(self) -> list[float]:
        """The total weight of each class, which is its row count without weights."""
        return list(self.weights or self.rows)

    @property
    def positive_rate(self) -> float:
        """The minority classes' fraction of the total weight."""
        return fsum(self.class_weights[1:]) / fsum(self.class_weights)

    @property
    def mean_positive_weight(self) -> float:
        """The mean weight of the included rows in all minority classes, or 1 if there are none."""
        return fsum(self.class_weights[1:]) / self.positives if self.positives else 1.0

    @property
    def total(self) -> int:
        """The number of included rows."""
        return sum(self.rows)

    @property
    def positives(self) -> int:
        """The number of included rows in all minority classes."""
        return sum(self.rows[1:])


class SamplingRecord(Record):
    """The parameters and row counts of one oversampling step. The lists of integers have one item per class."""

    variant: str
    seed: int
    k_neighbors: list[int]
    requested: Annotated[list[int], Field(alias="asked")]
    generated: Annotated[list[int], Field(alias="made")]
    removed: int  # the number of negatives that the sampler removed
    notes: list[str]


class FitRecord(Record):
    """One trained model, with its candidate, settings and oversampling."""

    candidate: Candidate
    settings: dict[str, Any]  # all settings passed to the learner
    sampling: SamplingRecord | None
    lineage: ProvenanceRefs | None
    validations: list[ValidationResult]
    model: Ref
    trees: int
    # The number of shards that the training rows were divided into.
    shard_count: Annotated[int, Field(ge=1, le=MAX_SHARDS), Field(alias="shares")] = 1

    @property
    def synthetic_count(self) -> int:
        """The number of synthetic training rows."""
        return sum(self.sampling.generated) if self.sampling else 0

    @property
    def removed_count(self) -> int:
        """The number of negatives that the sampler removed."""
        return self.sampling.removed if self.sampling else 0

    def list_refs(self) -> list[str]:
        """Return the references of the model and its sample provenance."""
        return [self.model, *(self.lineage.list_refs() if self.lineage else ())]


class TrialRecord(FitRecord):
    """The fit of one candidate on one fold."""

    key: Sha256  # the cache key: a digest of all inputs
    curve: list[float]
    validation_digest: Annotated[Sha256 | None, Field(alias="watched")]


class FailedCandidate(Record):
    """A candidate whose sampler failed on a fold."""

    candidate: Candidate
    fold: str
    reason: Annotated[str, Field(alias="why")]
    key: Sha256

    @property
    def message(self) -> str:
        """A sentence that names the candidate, the fold and the reason."""
        return f"{self.candidate.name} failed on {self.fold}: {self.reason}."


class ImputationRecord(Record):
    """The imputed labels of a training partition's censored rows, and the weights of its control group."""

    labels: Ref
    control_weights: Ref
    row_count: int  # of `labels`
    versions: list[VersionName]  # whose logged scores are the labels


class SplitRecord(Record):
    """The windows of one split, and their row counts."""

    split: Annotated[SplitWindows, Field(alias="stage")]
    train: ClassCounts
    holdout: ClassCounts
    known_entities: Ref | None  # the rows that `holdout.known_entity_counts` counts
    imputation: ImputationRecord | None = None  # for the training window

    @property
    def imputed_count(self) -> int:
        """The number of training rows with an imputed label."""
        return self.imputation.row_count if self.imputation else 0

    def list_row_refs(self) -> list[str]:
        """Return the references of the tables of skipped rows, imputed labels and control weights."""
        refs = [self.known_entities] if self.known_entities else []
        return [*refs, self.imputation.labels, self.imputation.control_weights] if self.imputation else refs


class SkippedFold(SplitRecord):
    """A fold that was not used, with the reason."""

    reason: Annotated[str, Field(alias="why")]


class FoldRecord(SplitRecord):
    """A fold with its encoder and trials."""

    encoder: Ref
    trials: Annotated[list[TrialRecord], Field(min_length=1)]

    def find_trial(self, candidate: Candidate) -> TrialRecord | None:
        """Return the trial of `candidate` on this fold, or None."""
        return next((trial for trial in self.trials if trial.candidate == candidate), None)
