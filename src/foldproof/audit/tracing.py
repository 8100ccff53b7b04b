"""Tracing of a real row, a synthetic row or an entity through an archive."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache, partial
from typing import NamedTuple

import polars as pl

from foldproof.archive.reader import Archive
from foldproof.archive.served import count_predictions
from foldproof.audit.version import ArchivedVersion, find_fit, format_fit_name, list_oversampled_fits
from foldproof.data.arrays import format_row_key, get_row_day, get_row_position, make_row_key, to_day_number
from foldproof.data.cache import D, PartitionCache
from foldproof.data.imputation import Imputation
from foldproof.data.partitions import Partition
from foldproof.data.tombstones import find_entity_rows, normalize_entity
from foldproof.data.windows import get_manifest_layout
from foldproof.exceptions import Damaged, UsageError
from foldproof.sampling.provenance import read_provenance_tables
from foldproof.schemas.fits import FitRecord, SplitRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.partitions import DailyPartition, DailyRows

SYNTHETIC_PREFIX = "synthetic:"


class _RowLocation(NamedTuple):
    day: date
    position: int


class RowFinder:
    """A search for one row in daily partitions. `row` is an id, or a day and position like 2024-01-31:17."""

    def __init__(self, partition_cache: PartitionCache, row: str) -> None:
        self.partition_cache, self.id, self.location = partition_cache, row.strip(), _parse_row_location(row)
        if self.location is None and not partition_cache.objects.store.list_names("values"):
            raise UsageError("Without the rows' values, a row can only be named by day and position: 2024-01-31:17.")
        # Keyed by digest, so that a pruned day can use the position found in another copy.
        self._positions: dict[str, int | None] = {}

    def search_days(self, days: Iterable[D]) -> Iterator[tuple[D, int]]:
        """Yield each of `days` that holds the row, with the row's position in it."""
        for day in days:
            if (position := self._find_position(day)) is not None:
                yield day, position

    def _find_position(self, day: DailyRows) -> int | None:
        if location := self.location:
            return location.position if location.day == day.day and location.position < day.row_count else None
        if day.digest not in self._positions and self.partition_cache.objects.can_read(day.values):
            self._positions[day.digest] = self.partition_cache.read_frame(day.values, day.row_count)["id"].index_of(
                self.id
            )
        return self._positions.get(day.digest)


def _parse_row_location(row: str) -> _RowLocation | None:
    with suppress(ValueError):
        if match := re.fullmatch(r"(\d{4}-\d\d-\d\d):(\d+)", row):
            return _RowLocation(date.fromisoformat(match[1]), int(match[2]))
    return None


@dataclass(frozen=True)
class RowIngestion:
    """A run that ingested the row's day, for the first time or again after the day changed."""

    row: str
    entry: int  # its sequence in the log
    time: str
    as_of: str
    night: str  # the description of the run's entry; the name is a documented JSON key


@dataclass
class LabelEntry:
    """One label of a row, with the first version or ingestion that has it and the first that no longer does."""

    label: str | None  # None for an entry that says "not known yet"
    label_time: str | None
    first_in: str
    gone_in: str | None = None  # the first version after that to lack it
    source: str | None = None  # its name in [[labels]]


def iter_row_ingestions(finder: RowFinder, archive: Archive) -> Iterator[RowIngestion]:
    """Yield each ingestion in `archive` of the row that `finder` searches for."""
    for entry in archive.log.entries:
        if not entry.ingestion:
            continue
        # The days of a corrupt record are ingested again, and `verify` reports it.
        with suppress(Damaged):
            for day, position in finder.search_days(archive.read_ingestion(entry).days):
                row, time = format_row_key(make_row_key(day.day, position)), entry.time.isoformat(timespec="seconds")
                yield RowIngestion(row, entry.sequence, time, str(entry.as_of), entry.describe())


def build_label_history(finder: RowFinder, manifests: Iterable[DatasetRecord]) -> list[LabelEntry]:
    """Return every label entry that the row has had in `manifests`, which are in the order of the log."""
    history: list[LabelEntry] = []
    active_entries: dict[tuple[date, str | None, datetime | None, str | None], LabelEntry] = {}
    for manifest in manifests:
        for day, position in finder.search_days(manifest.days):
            row_entries = finder.partition_cache.read_label_entries(day).filter(position=position).to_dicts()
            present = [(day.day, entry["label"], entry["label_time"], entry.get("source")) for entry in row_entries]
            for key in active_entries.keys() - present:
                entry_day, _, time, _ = key
                # A backfilled run lacks the entries from after its as-of, which withdraws none.
                if entry_day == day.day and (time is None or time.date() <= manifest.as_of):
                    active_entries.pop(key).gone_in = manifest.title
            for key in present:
                if key not in active_entries:
                    _, label, time, source = key
                    active_entries[key] = LabelEntry(
                        label, time.isoformat() if time else None, manifest.title, source=source
                    )
                    history.append(active_entries[key])
    return history


@dataclass(frozen=True)
class ImputedLabel:
    """The label that a censored row was given for training."""

    score: float  # the probability of any rare class
    version: str  # which logged that score


@dataclass(frozen=True)
class RowDecision:
    """The decision about a row that was blocked or is in a control group, with the counts of its day."""

    action: str  # "block" or "allow"
    propensity: float
    censored: bool  # as of the version's as-of
    blocked_count: int
    censored_count: int
    control_count: int


@dataclass(frozen=True)
class RowRole:
    """The role of a real row in one fit."""

    fit: str
    role: str
    label: str | None  # as of the label cutoff of the row's partition
    parent_of: list[int]  # indices of the fit's synthetic rows
    votes_for: int  # the number of synthetic rows whose category values it helped to choose, as a neighbor
    imputed: ImputedLabel | None = None


@dataclass(frozen=True)
class RowAppearance:
    """A row's source file and roles in one version."""

    version: str
    row: str
    source: str
    source_sha256: str | None
    roles: list[RowRole]
    decision: RowDecision | None = None


@dataclass(frozen=True)
class SyntheticRowTrace:
    """The provenance of one synthetic row: its parents, interpolation step and neighbors (`voters`)."""

    version: str
    fit: str
    parent_a: str
    parent_b: str
    step: float
    voters: list[str]


@dataclass(frozen=True)
class RowTrace:
    """A real row's ingestions (`arrivals`), label history and appearances in versions."""

    arrivals: list[RowIngestion]
    labels: list[LabelEntry]
    versions: list[RowAppearance]


def trace_row(archive: Archive, row: str, only: str | None = None) -> RowTrace | None:
    """Trace `row` through `archive`, or return None if it is not found.

    `only` limits the roles to one version. Ingestions and labels always cover the whole archive.
    """
    partition_cache = PartitionCache(archive.objects)
    finder = RowFinder(partition_cache, row)
    tracer = _Tracer(finder)
    appearances: list[RowAppearance] = []
    for name in [only] if only else archive.versions:
        appearances += tracer.iter_appearances(ArchivedVersion(archive.read_manifest(name), partition_cache))
    labels = build_label_history(finder, archive.iter_readable_datasets(archive.log.entries))
    ingestions = list(iter_row_ingestions(finder, archive))
    return RowTrace(ingestions, labels, appearances) if appearances or ingestions or labels else None


class _Tracer:
    """A tracer of one row that caches sample provenance, most of which versions share."""

    def __init__(self, finder: RowFinder) -> None:
        self.finder, self.partition_cache = finder, finder.partition_cache
        self._tables = lru_cache(64)(partial(read_provenance_tables, objects=self.partition_cache.objects))

    def iter_appearances(self, version: ArchivedVersion) -> Iterator[RowAppearance]:
        """Yield the row's source file and roles for each day of `version` that holds it."""
        manifest = version.manifest
        files = {file.identity: file for file in reversed(manifest.sources)}
        for day, position in self.finder.search_days(manifest.days):
            file = files.get(day.sources[self.partition_cache.read_frame(day.index, day.row_count)["source"][position]])
            row_key = make_row_key(day.day, position)
            yield RowAppearance(
                version=manifest.version,
                row=format_row_key(row_key),
                source=file.name if file else "a file that has left the source",
                source_sha256=file.sha256 if file else None,
                roles=[self._get_role(version, record, fit, day, row_key) for record, fit in manifest.list_fits()],
                decision=self._get_decision(day, position),
            )

    def _get_decision(self, day: DailyPartition, position: int) -> RowDecision | None:
        labels = self.partition_cache.read_labels(day)
        decisions, censored = labels.get_decisions(), labels.get_snapshot(None).censored
        if not (day.decisions and (decisions.blocked[position] or decisions.control[position])):
            return None
        return RowDecision(
            action="block" if decisions.blocked[position] else "allow",
            propensity=float(decisions.propensities[position]),
            censored=bool(censored[position]),
            blocked_count=day.decisions.blocked_count,
            censored_count=int(censored.sum()),
            control_count=day.decisions.control_count,
        )

    def _get_role(
        self, version: ArchivedVersion, record: SplitRecord, fit: FitRecord, day: DailyPartition, row_key: int
    ) -> RowRole:
        role, label = _get_role_and_label(version, record, day, row_key)
        if record.imputation and day.day in record.split.train:
            imputation = Imputation.load(record.imputation, self.partition_cache.objects)
            if (index := imputation.labels["row"].index_of(row_key)) is not None:
                imputed = ImputedLabel(
                    float(imputation.probabilities[index, 1:].sum()), imputation.labels["version"][index]
                )
                return RowRole(format_fit_name(record, fit), "train, with an imputed label", None, [], 0, imputed)
        if role != "train" or not fit.lineage or not self.partition_cache.objects.contains(fit.lineage.provenance):
            return RowRole(format_fit_name(record, fit), role, label, [], 0)
        provenance, neighbor_indices, removed = self._tables(fit.lineage)
        if row_key in removed["row"]:
            role = "removed from train by the sampler"
        is_parent = (provenance["parent_a"] == row_key) | (provenance["parent_b"] == row_key)
        voted_for = provenance["parent_a"].is_in(neighbor_indices.filter(voter=row_key)["parent"].implode())
        return RowRole(format_fit_name(record, fit), role, label, is_parent.arg_true().to_list(), int(voted_for.sum()))


def trace_synthetic(version: ArchivedVersion, row: str, fit_name: str | None) -> SyntheticRowTrace:
    """Return the provenance of the synthetic `row` in the fit `fit_name`, by default the evaluated model's."""
    record, fit = find_fit(version.manifest, fit_name)
    resolved_name, number, lineage = format_fit_name(record, fit), row.removeprefix(SYNTHETIC_PREFIX), fit.lineage
    if lineage is None or not number.isdecimal() or int(number) >= fit.synthetic_count:
        oversampled_fits = list_oversampled_fits(version.manifest)
        raise UsageError(
            f"The fit {resolved_name!r} has {fit.synthetic_count:,} synthetic rows, numbered from 0. "
            f"Those that --fit can name: {', '.join(oversampled_fits) or 'none'}."
        )
    provenance, neighbor_indices, _ = read_provenance_tables(lineage, version.partition_cache.objects)
    parent_a, parent_b, step = provenance.select("parent_a", "parent_b", "step").row(int(number))
    neighbor_ids = [
        _get_row_id(version, neighbor) for neighbor in neighbor_indices.filter(parent=parent_a).sort("rank")["voter"]
    ]
    return SyntheticRowTrace(
        version.manifest.version,
        resolved_name,
        _get_row_id(version, parent_a),
        _get_row_id(version, parent_b),
        step,
        neighbor_ids,
    )


def _get_role_and_label(
    version: ArchivedVersion, record: SplitRecord, day: DailyPartition, row_key: int
) -> tuple[str, str | None]:
    manifest, fold = version.manifest, version.get_fold(record)
    holdout_role = "test" if record is manifest.evaluated else "validation"
    for role, partition in (("train", fold.train), (holdout_role, fold.holdout)):
        if day.day in partition.window:
            label = (
                version.partition_cache.read_labels(day)
                .get_snapshot(partition.label_cutoff)
                .to_series()[get_row_position(row_key)]
            )
            reason = _get_exclusion_reason(partition, day, row_key)
            return f"left out of {role}: {reason}" if reason else role, label
    if day.day > manifest.evaluated.split.holdout.last:
        return "not used: too young for any window", None
    return "not used" if get_manifest_layout(manifest).uses_day(day.day) else "not used: in no window", None


def _get_exclusion_reason(partition: Partition, day: DailyPartition, row_key: int) -> str | None:
    labels, position = partition.partition_cache.read_labels(day), get_row_position(row_key)
    if row_key in partition.skipped:
        return "its entity was already known to be positive"
    if labels.get_snapshot(partition.label_cutoff).known[position]:
        return None
    if labels.get_snapshot(partition.label_cutoff).censored[position]:
        return "it was blocked, so its label is censored"
    if labels.first_cutoffs is not None and labels.first_cutoffs[position] > to_day_number(partition.label_cutoff):
        return "its `available_time` is too late"
    return "its label came too late" if labels.get_snapshot(None).known[position] else "it has no label"


def _get_row_id(version: ArchivedVersion, row_key: int) -> str:
    """Return the id of `row_key` if it has one and the row values are readable, or else its day and position."""
    day = next(day for day in version.manifest.days if day.day == get_row_day(row_key))
    if not version.partition_cache.objects.can_read(day.values):
        return format_row_key(row_key)
    return str(
        version.partition_cache.read_frame(day.values, day.row_count)["id"][get_row_position(row_key)]
        or format_row_key(row_key)
    )


@dataclass(frozen=True)
class EntityRow:
    """One row of an entity, and the versions that hold it."""

    row: str
    id: str | None
    versions: list[str]


def count_entity_predictions(archive: Archive, entity: str, rows: Iterable[EntityRow]) -> int:
    """Count the signed predictions of `entity`. One that was posted without an entity is found by an id of `rows`."""
    ids = pl.Series([row.id for row in rows], dtype=pl.String).drop_nulls().implode()

    def find_rows(ref: str) -> pl.Series:
        served = archive.objects.read_frame(ref)
        has_id = served["entity"].is_null() & served["id"].is_in(ids).fill_null(False)
        return served["entity"].eq_missing(normalize_entity(entity)) | has_id

    return count_predictions(archive, find_rows)


def trace_entity(archive: Archive, entity: str) -> list[EntityRow]:
    """List the rows of `entity` in `archive`, including those that only an ingestion or a refused run has archived."""
    copies: dict[str, DailyRows] = {}
    versions: dict[str, list[str]] = {}
    column, normalized_entity = "", normalize_entity(entity)
    for owner in archive.list_object_owners(lambda _error: None):
        for day in owner.record.days:
            copies[day.values] = day
            if isinstance(owner.record, Manifest):
                versions.setdefault(day.values, []).append(owner.record.version)
            if isinstance(owner.record, DatasetRecord):
                column = owner.record.settings["data"]["entity"] or column
    versions_by_row: dict[tuple[int, str | None], list[str]] = {}
    for ref, day in copies.items():
        if archive.objects.can_read(ref):
            values = archive.objects.read_frame(ref)
            for position in find_entity_rows(values, column, normalized_entity).arg_true():
                versions_by_row.setdefault((make_row_key(day.day, position), values["id"][position]), []).extend(
                    versions.get(ref, ())
                )
    return [
        EntityRow(format_row_key(row), row_id, versions_by_row[row, row_id])
        for row, row_id in sorted(versions_by_row, key=lambda key: key[0])
    ]
