"""The manifest, which records a version. docs/archive.md specifies it for other verifiers."""

from collections.abc import Iterator
from datetime import date
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from foldproof.config.sections import CostSettings, DataSettings, EvaluationSettings, HistorySettings, SplitSettings
from foldproof.config.types import parse_days
from foldproof.schemas.base import Record, Ref, Sha256, Software, compute_key, get_ref_digest
from foldproof.schemas.checks import Check, ValidationResult
from foldproof.schemas.fits import FailedCandidate, FitRecord, FoldRecord, SkippedFold, SplitRecord
from foldproof.schemas.ingestion import ProductionPerformance
from foldproof.schemas.metrics import EvaluationResults, PromotionDecision, SegmentResults, Selection
from foldproof.schemas.partitions import (
    Classes,
    Column,
    DailyPartition,
    HistoryRecord,
    LabelSourceRecord,
    SourceFileRecord,
    select_features,
)
from foldproof.schemas.protocol import ProtocolParams, RacingParams
from foldproof.schemas.quarantine import Quarantine
from foldproof.schemas.releases import FORMAT_1_PROTOCOL

# Formats 1 and 2 mark an experiment only by this promotion reason, so the text must not change.
_LEGACY_EXPERIMENT_REASON = "its settings were overridden for this run"
_FIRST_FORMAT_WITH_EXPERIMENT = 3


class EvaluatedModel(SplitRecord, EvaluationResults):
    """The selected candidate, trained on the test split's training window and scored on the test rows."""

    encoder: Ref
    fit: FitRecord
    matrix: Sha256
    predictions: Ref

    @property
    def is_comparable(self) -> bool:
        """Whether the labeled test rows have both classes, so that models can be compared on them."""
        return self.scores is not None or (self.is_censored and 0 < self.holdout.positives < self.holdout.total)

    @property
    def total_weight(self) -> float:
        """The weight of the test rows, including the censored ones."""
        return sum(self.holdout.class_weights) + (self.unrepresented.weight if self.unrepresented else 0)

    @property
    def baseline_average_precision(self) -> float:
        """The average precision of a random model: the mean prevalence of the rare classes."""
        totals = self.holdout.class_weights
        return fmean([total / sum(totals) for total in totals[1:] if total] or [0])

    def summarize(self) -> dict[str, float | None]:
        """Return the test metrics under their JSON keys."""
        metrics: dict[str, float | None] = {
            "rows": self.holdout.total,
            "positives": self.holdout.positives,
            "average_precision": self.scores.average_precision if self.scores else None,
            "roc_auc": self.scores.roc_auc if self.scores else None,
        }
        for name, interval in (self.intervals | self.cost_metrics).items():
            metrics.setdefault(name, interval.value)
        return metrics | self.summarize_alerts()


class RefitModel(SplitRecord):
    """The evaluated model's candidate, trained on newer rows. Its holdout is empty, as it saw every mature day."""

    encoder: Ref
    fit: FitRecord


class ManifestPart(Record):
    """A slice of a manifest's long lists, stored as a separate object."""

    days: list[DailyPartition] = []  # noqa: RUF012
    sources: list[SourceFileRecord] = []  # noqa: RUF012
    label_files: Annotated[list[SourceFileRecord], Field(alias="feed_sources")] = []  # noqa: RUF012


class DatasetRecord(Record):
    """The labeled days that a completed ingestion leaves, with their settings, source files and checks.

    Serving, monitoring and the next run continue from the last one. A version's manifest is one too.
    """

    format: int = 1
    name: str
    as_of: date
    settings: dict[str, Any]
    suites: dict[str, Sha256]
    software: Software
    protocol: Annotated[ProtocolParams, Field(alias="method")] = FORMAT_1_PROTOCOL
    parser_key: Annotated[Sha256, Field(alias="reading")]
    first_day: date
    # Days that the source no longer has. Any that are among `days` were kept from the archive.
    missing_days: Annotated[list[date], Field(alias="absent")]
    sources: list[SourceFileRecord]
    table_version: int | None = None  # of a Delta table
    label_source: Annotated[LabelSourceRecord | None, Field(alias="feed")] = None
    columns: list[Column]
    history: HistoryRecord | None = None
    classes: Classes
    days: list[DailyPartition]
    parts: list[Ref] = []  # noqa: RUF012  # these store `days`, `sources` and the label source's files
    quarantine: Quarantine | None = None  # the faults among the source's days, which `days` omits
    validations: list[ValidationResult]
    learned_suite: Ref | None = None  # the expectations for the day after as-of
    checks: list[Check]
    production: Annotated[ProductionPerformance | None, Field(alias="forward")] = None  # of previous champions

    @property
    def title(self) -> str:
        """The name of this record in messages."""
        return f"the ingestion of {self.as_of}"

    @property
    def features(self) -> list[Column]:
        """The source columns and history features that a model may use."""
        return select_features(self.columns, self.history)

    @property
    def data_settings(self) -> DataSettings:
        """The recorded [data] section."""
        return DataSettings.model_validate(self.settings["data"])

    @property
    def history_settings(self) -> HistorySettings | None:
        """The recorded [history] section, or None."""
        return HistorySettings.model_validate(self.settings["history"]) if self.settings.get("history") else None

    @property
    def label_delay(self) -> int:
        """The label delay in days."""
        return parse_days(self.settings["data"]["label_delay"])

    @property
    def split_settings(self) -> SplitSettings:
        """The recorded [split] section."""
        return SplitSettings.model_validate(self.settings["split"])

    @property
    def evaluation_settings(self) -> EvaluationSettings:
        """The recorded [evaluation] section."""
        return EvaluationSettings.model_validate(self.settings["evaluation"])

    @property
    def last_mature_day(self) -> date:
        """The last day whose label delay has passed by `as_of`."""
        return date.fromordinal(max(1, self.as_of.toordinal() - self.label_delay))

    def list_source_files(self) -> list[SourceFileRecord]:
        """List the files of the source and of any label source."""
        return [*self.sources, *self.label_source.sources] if self.label_source else self.sources

    def list_refs(self) -> Iterator[str]:
        """Yield the reference of every object that the record needs."""
        yield from self.parts
        yield from (source.statistics_ref for source in self.list_source_files())
        if self.learned_suite:
            yield self.learned_suite
        for day in self.days:
            yield from day.list_refs()

    def list_prunable_refs(self) -> Iterator[str]:
        """Yield the references of the objects that pruning may delete."""
        if self.learned_suite:
            yield self.learned_suite
        for day in self.days:
            yield from (day.values, *day.list_history_refs())


class Manifest(DatasetRecord):
    """The record of a version: its data, settings, checks, models, metrics and promotion decision."""

    version: str
    key: Sha256  # of the days, settings and code
    experiment: bool = False  # read it through `is_experiment`, which also covers formats 1 and 2
    skipped: list[SkippedFold]
    dropped: list[FailedCandidate]
    folds: Annotated[list[FoldRecord], Field(min_length=1)]
    choice: Selection
    evaluated: Annotated[EvaluatedModel, Field(alias="tested")]
    refit: RefitModel | None = None
    promotion: PromotionDecision
    segments: SegmentResults | None = None

    @property
    def title(self) -> str:
        """The name of this record in messages."""
        return self.version

    @property
    def deployed(self) -> EvaluatedModel | RefitModel:
        """The model that scores new rows."""
        return self.refit or self.evaluated

    @property
    def is_experiment(self) -> bool:
        """Whether the config's settings were overridden for this version's run."""
        if self.format < _FIRST_FORMAT_WITH_EXPERIMENT:
            return self.promotion.reason == _LEGACY_EXPERIMENT_REASON
        return self.experiment

    @property
    def model_sha256(self) -> str:
        """The digest of the deployed model."""
        return get_ref_digest(self.deployed.fit.model)

    @property
    def evaluated_model_sha256(self) -> str:
        """The digest of the evaluated model."""
        return get_ref_digest(self.evaluated.fit.model)

    @property
    def newest_training_day(self) -> date:
        """The last day with a labeled row in the deployed model's training window."""
        window = self.deployed.split.train
        return max((day.day for day in self.days if day.day in window and day.label_counts), default=window.last)

    @property
    def training_age(self) -> int:
        """The number of days from `newest_training_day` to `as_of`."""
        return (self.as_of - self.newest_training_day).days

    @property
    def costs(self) -> CostSettings | None:
        """The recorded [costs] section, or None."""
        return CostSettings.model_validate(self.settings["costs"]) if self.settings["costs"] else None

    @property
    def racing(self) -> RacingParams | None:
        """The racing parameters, or None if racing was disabled."""
        return self.protocol.racing if self.settings["imbalance"].get("race") else None

    def list_splits(self) -> list[SplitRecord]:
        """List the splits of the skipped folds, the used folds, the evaluated model and any refit."""
        return [*self.skipped, *self.folds, *self.list_final_models()]

    def list_final_models(self) -> list[EvaluatedModel | RefitModel]:
        """List the evaluated model and any refit."""
        return [self.evaluated, self.refit] if self.refit else [self.evaluated]

    def list_fits(self) -> list[tuple[FoldRecord | EvaluatedModel | RefitModel, FitRecord]]:
        """List every fit with the record of its split. The deployed model is last."""
        trials = [(fold, trial) for fold in self.folds for trial in fold.trials]
        return [*trials, *((record, record.fit) for record in self.list_final_models())]

    def get_event_fields(self) -> dict[str, Any]:
        """Return the fields that the version's log entry repeats."""
        return {
            "version": self.version,
            "key": self.key,
            "settings": compute_key(self.settings),
            "test_window": self.evaluated.split.holdout,
            "promoted": self.promotion.promoted,
        }

    def summarize(self) -> dict[str, Any]:
        """Return the version's summary for the JSON output of commands."""
        return {
            "version": self.version,
            "as_of": str(self.as_of),
            "strategy": self.evaluated.fit.candidate.strategy,
            "candidate": self.evaluated.fit.candidate.name,
            "model_sha256": self.model_sha256,
            "refit": self.refit is not None,
            "newest_training_day": str(self.newest_training_day),
            "training_age_days": self.training_age,
            "tested_model_sha256": self.evaluated_model_sha256,
            "test": self.evaluated.summarize(),
            "segments": self.segments and self.segments.model_dump(),
        }

    def list_refs(self) -> Iterator[str]:
        """Yield the reference of every object that the version needs."""
        yield from super().list_refs()
        for record, fit in self.list_fits():
            yield from (record.encoder, *fit.list_refs())
        yield self.evaluated.predictions
        yield from (ref for record in self.list_splits() for ref in record.list_row_refs())

    def list_prunable_refs(self) -> Iterator[str]:
        """Yield the references of the objects that pruning may delete."""
        yield from super().list_prunable_refs()
        for _, fit in self.list_fits():
            if fit.lineage:
                yield from fit.lineage.list_refs()
