"""Fit jobs: fits on the same rows, described only by references so that any process with the archive can run them."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from foldproof.config.learners import Settings
from foldproof.data.partitions import Fold
from foldproof.schemas.base import Record, Ref
from foldproof.schemas.fits import MAX_SHARDS, Candidate, ProvenanceRefs, SplitRecord
from foldproof.schemas.manifest import EvaluatedModel, Manifest, RefitModel
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.schemas.protocol import FitParams


class PlannedFit(NamedTuple):
    """A candidate and the learner settings to fit it with."""

    candidate: Candidate
    settings: Settings

    @property
    def balanced(self) -> bool:
        """Whether the classes are weighted to have equal total weight."""
        return self.candidate.strategy == "class_weight"

    @property
    def stops_early(self) -> bool:
        """Whether early stopping determines the number of trees."""
        return "n_estimators" not in self.settings


class FitJob(Record):
    """One or more fits that use the same training rows, encoder and synthetic rows."""

    split_record: Annotated[SplitRecord, Field(alias="partitions")]
    days: list[DailyPartition]
    classes: Classes
    encoder: Ref
    lineage: ProvenanceRefs | None
    fits: list[PlannedFit]  # all with one learner and `max_bin`, and the same features
    fitting: FitParams
    shard_count: Annotated[int, Field(alias="shares")] = 1

    @classmethod
    def from_fold(
        cls,
        fold: Fold,
        encoder: str,
        lineage: ProvenanceRefs | None,
        fits: Sequence[tuple[Candidate, Settings]],
        fitting: FitParams,
    ) -> "FitJob":
        """Create the job that runs `fits` on `fold`.

        It refers to holdout days only if early stopping needs them, so never to those of the test window.
        """
        planned = [PlannedFit(*fit) for fit in fits]
        validation_days = fold.holdout.days if any(fit.stops_early for fit in planned) else []
        return cls(
            split_record=fold.record,
            days=[*fold.train.days, *validation_days],
            classes=fold.train.classes,
            encoder=encoder,
            lineage=lineage,
            fits=planned,
            fitting=fitting,
        )

    @classmethod
    def from_manifest(cls, manifest: Manifest, record: EvaluatedModel | RefitModel) -> "FitJob":
        """Create the job that refits `record`, the evaluated or refit model of `manifest`, from its references."""
        return cls(
            split_record=SplitRecord(**{name: getattr(record, name) for name in SplitRecord.model_fields}),
            days=[day for day in manifest.days if day.day in record.split.train],
            classes=manifest.classes,
            encoder=record.encoder,
            lineage=record.fit.lineage,
            fits=[PlannedFit(record.fit.candidate, record.fit.settings)],
            fitting=manifest.protocol.fitting,
            shard_count=record.fit.shard_count,
        )

    @property
    def name(self) -> str:
        """The display name: the split and the candidates."""
        candidates = ", ".join(fit.candidate.name for fit in self.fits)
        return f"{self.split_record.split.name}: {candidates}"[:200]

    @property
    def learner(self) -> str:
        """The name of the learner that all fits use."""
        return str(self.fits[0].settings["learner"])

    @property
    def max_bin(self) -> int | None:
        """The number of histogram bins that all fits use, if it is set."""
        return self.fits[0].settings.get("max_bin")

    def shard_across(self, worker_count: int) -> "FitJob":
        """Return a copy with up to `worker_count` shards.

        Each shard gets at least one training row and, with early stopping, one validation row.
        """
        shard_count = min(worker_count, self.split_record.train.total, MAX_SHARDS)
        if any(fit.stops_early for fit in self.fits):
            shard_count = min(shard_count, self.split_record.holdout.total)
        return self.copy_with(shard_count=shard_count)

    def list_refs(self) -> Iterator[str]:
        """Yield the reference of each archive object that the job reads."""
        yield self.encoder
        for day in self.days:
            yield from day.list_refs()
        yield from self.split_record.list_row_refs()
        if self.lineage:
            yield from self.lineage.list_refs()
