"""An archived version as an auditor loads it, and the result of verifying it."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from foldproof.data.cache import PartitionCache
from foldproof.data.encoding import EncodedPartition, Encoder
from foldproof.data.partitions import Fold
from foldproof.exceptions import Damaged, UsageError, format_count, format_list, suggest_name
from foldproof.sampling.provenance import SampleProvenance
from foldproof.schemas.base import TEST_SPLIT, SplitWindows
from foldproof.schemas.fits import FitRecord, FoldRecord, SplitRecord
from foldproof.schemas.manifest import EvaluatedModel, Manifest, RefitModel

INCOMPLETE_EXIT_CODE = 5
CHECKS_NEEDING_VALUES = (
    "that the days' values match their canonical digests",
    "that no id is both trained on and scored",
    "which rows are about known entities; the alert budget, the net value and any segments",
    "that no scored row comes from pre-split oversampling",
    "that no column or pair of columns leaks the label",
    "recomputing any history features",
    "rebuilding the scored matrices",
    "scoring the folds again, and the selection made from them",
    "scoring the test rows again with the archived model, and with the champion and the reference model",
    "scoring each run's new rows again with the champion of that time, and comparing any served feature values",
)


@dataclass(eq=False)
class ArchivedVersion:
    """A published version, with lazy access to its folds, encoders and sample provenance."""

    manifest: Manifest
    partition_cache: PartitionCache

    def __post_init__(self) -> None:
        self._folds: dict[SplitWindows, Fold] = {}
        self._encoded: dict[SplitWindows, EncodedPartition] = {}

    def get_fold(self, record: SplitRecord) -> Fold:
        """Return the training and holdout partitions of the split `record`."""
        if record.split not in self._folds:
            self._folds[record.split] = Fold.from_record(
                record, self.manifest.days, self.partition_cache, self.manifest.classes
            )
        return self._folds[record.split]

    @property
    def folds(self) -> list[Fold]:
        """The validation folds that were used, followed by the evaluated model's split."""
        return [self.get_fold(record) for record in (*self.manifest.folds, self.manifest.evaluated)]

    def get_encoded_partition(self, record: FoldRecord | EvaluatedModel | RefitModel) -> EncodedPartition:
        """Return the training partition of `record` with its archived encoder."""
        if record.split not in self._encoded:
            encoder = self.partition_cache.objects.read_record(record.encoder, Encoder)
            self._encoded[record.split] = EncodedPartition(self.get_fold(record).train, encoder)
        return self._encoded[record.split]

    def load_provenance(self, record: SplitRecord, fit: FitRecord) -> SampleProvenance | None:
        """Load the sample provenance of `fit` in the split `record`, or return None if it has none."""
        return (
            SampleProvenance.load(fit.lineage, self.partition_cache.objects, self.get_fold(record).train.positives)
            if fit.lineage
            else None
        )


def format_fit_name(record: SplitRecord, fit: FitRecord) -> str:
    """Return the name by which `--fit` selects `fit`: its split and its candidate."""
    split = "tested model" if record.split.name == TEST_SPLIT else record.split.name
    return f"{split}: {fit.candidate.name}"


def find_fit(manifest: Manifest, name: str | None) -> tuple[FoldRecord | EvaluatedModel | RefitModel, FitRecord]:
    """Return the split and the fit called `name` in `manifest`, by default the evaluated model's."""
    fits = {format_fit_name(record, fit): (record, fit) for record, fit in manifest.list_fits()}
    if name and name not in fits:
        raise UsageError(f"{manifest.version} has no fit {name!r}. {suggest_name(name, fits)}")
    return fits[name] if name else (manifest.evaluated, manifest.evaluated.fit)


def list_oversampled_fits(manifest: Manifest) -> list[str]:
    """List the names of the fits in `manifest` that have synthetic rows."""
    return [format_fit_name(record, fit) for record, fit in manifest.list_fits() if fit.synthetic_count]


def compare_recorded(path: str, recorded: object, derived: object) -> Iterator[str]:
    """Yield a discrepancy for each value under `path` that differs between `recorded` and `derived`.

    Floats are compared with a tolerance for another platform's arithmetic.
    """
    return _compare_json(path, to_jsonable_python(recorded), to_jsonable_python(derived))


def _compare_json(path: str, recorded: Any, derived: Any) -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(derived, dict) and recorded.keys() == derived.keys():
        for key in recorded:
            yield from _compare_json(f"{path}.{key}", recorded[key], derived[key])
    elif isinstance(recorded, list) and isinstance(derived, list) and len(recorded) == len(derived):
        for index, pair in enumerate(zip(recorded, derived, strict=True)):
            yield from _compare_json(f"{path}[{index}]", *pair)
    elif isinstance(recorded, float) and isinstance(derived, float):
        if not math.isclose(recorded, derived, rel_tol=1e-6, abs_tol=1e-12):
            yield f"{path} is recorded as {recorded:.6g}, but comes out as {derived:.6g}."
    elif recorded != derived:
        yield f"{path} is recorded as {str(recorded)[:80]}, but comes out as {str(derived)[:80]}."


@dataclass
class VerificationResult:
    """The result of verifying an archive. The field names are the JSON keys of `foldproof verify`."""

    archive: str
    head: str | None
    entries: int
    signers: list[str]
    versions: list[str] = field(default_factory=list)
    since: str | None = None  # a head that was verified before
    verified_before: int = 0  # versions that were therefore not derived again
    objects: int = 0
    discrepancies: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)  # checks that need the withheld row values
    pruned: list[str] = field(default_factory=list)  # can no longer be re-derived
    erased: list[str] = field(default_factory=list)  # passed every check that needs no values
    replayed: list[str] = field(default_factory=list)
    not_replayed: list[str] = field(default_factory=list)  # the requested replay is inconclusive; `notes` has why
    breaks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        """`failed`, `empty`, `partial` or `verified`."""
        if self.discrepancies:
            return "failed"
        if not self.entries:
            return "empty"
        has_no_complete_version = (self.pruned or self.erased) and not self.versions
        return "partial" if self.not_checked or self.not_replayed or has_no_complete_version else "verified"

    def record_unreplayed(self, version: str, reason: str) -> None:
        """Record that the replay of `version` neither confirmed nor refuted it. `reason` follows its name in a note."""
        self.not_replayed.append(version)
        self.notes.append(f"{version} {reason}")

    def has_values(self, version: str) -> bool:
        """Return whether `version` was neither pruned nor changed by an erasure."""
        return version not in self.pruned and version not in self.erased

    @property
    def exit_code(self) -> int:
        """The exit code of `foldproof verify` for `status`."""
        return {
            "failed": Damaged.exit_code,
            "partial": INCOMPLETE_EXIT_CODE,
            "empty": INCOMPLETE_EXIT_CODE,
            "verified": 0,
        }[self.status]

    @property
    def skipped_version_notes(self) -> list[str]:
        """A note on the versions that were skipped because of `since`, if there are any."""
        if not self.verified_before:
            return []
        subject = format_count(self.verified_before, "earlier version was", "earlier versions were")
        return [f"{subject} not derived again, since the head {self.since} is taken as verified."]

    @property
    def replay_warnings(self) -> list[str]:
        """A warning about the versions whose replay was inconclusive, if there are any."""
        return [f"The replay did not confirm {format_list(self.not_replayed)}."] if self.not_replayed else []

    @property
    def message(self) -> str:
        """A summary of the result, with up to five discrepancies."""
        if self.status == "empty":
            return f"Nothing is verified: the log of {self.archive} has no entry. If it had, restore it from a backup."
        return " ".join(
            [
                f"{self.status.capitalize()}: {format_count(len(self.versions), 'version holds', 'versions hold')}.",
                *self.skipped_version_notes,
                *self.replay_warnings,
                *self.discrepancies[:5],
            ]
        )

    def as_json(self) -> dict[str, Any]:
        """Return `status` and the fields as a JSON object."""
        return {"status": self.status, **asdict(self)}
