"""The results of previous versions and ingestions that a run can reuse."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import compress, filterfalse
from typing import NamedTuple

from foldproof.archive.last_ingestion import sort_by_as_of
from foldproof.archive.reader import Archive
from foldproof.config.sections import CostSettings
from foldproof.exceptions import Damaged, UsageError
from foldproof.schemas.base import get_version_as_of, parse_version
from foldproof.schemas.fits import FailedCandidate, FoldRecord, TrialRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.metrics import ScreeningRound, Selection
from foldproof.schemas.partitions import DailyFeatures, DailyPartition
from foldproof.sources.statistics import FileStatistics
from foldproof.system.processes import parallel_map
from foldproof.system.software import get_software


class ArchivedTrial(NamedTuple):
    """A trial of a previous version, and the reference of its fold's encoder."""

    trial: TrialRecord
    encoder: str


class RunCache:
    """A lookup of reusable results in the trusted versions and ingestions of an archive."""

    def __init__(self, archive: Archive, as_of: date | None) -> None:
        self.archive, self.as_of = archive, as_of
        self.versions = [version for version in archive.versions if archive.is_trusted(version)]
        self._dataset_entries = [
            entry for entry in archive.log.entries if entry.dataset and entry.sequence not in archive.untrusted
        ]
        self._file_statistics: dict[str, FileStatistics] = {}

    @cached_property
    def nearest_manifests(self) -> list[Manifest]:
        """The versions most likely to share work with the run: the last published, and those nearest to `as_of`."""
        by_time = sorted(self.versions, key=parse_version)
        before = [version for version in by_time if self.as_of is None or get_version_as_of(version) <= self.as_of]
        after = by_time[len(before) :]
        nearest = [*self.versions[-1:], *reversed(before[-2:]), *after[:1]]
        return list(self.archive.iter_readable_manifests(dict.fromkeys(nearest)))

    @cached_property
    def nearest_datasets(self) -> list[DatasetRecord]:
        """`nearest_manifests`, and the ingestions without a version that are last logged or nearest to `as_of`."""
        by_time = sort_by_as_of(self._dataset_entries)
        after = [entry for entry in by_time if self.as_of and (entry.as_of or date.min) > self.as_of]
        nearest = [*self._dataset_entries[-1:], *by_time[len(after) :][:1], *after[-1:]]
        datasets = self.archive.iter_readable_datasets({entry.sequence: entry for entry in nearest}.values())
        return [*self.nearest_manifests, *(dataset for dataset in datasets if not isinstance(dataset, Manifest))]

    def iter_datasets(self) -> Iterator[DatasetRecord]:
        """Iterate over the readable manifests and dataset records, last logged first."""
        return self.archive.iter_readable_datasets(reversed(self._dataset_entries))

    def is_archived(self, dataset: DatasetRecord) -> bool:
        """Return whether the last ingestion of the same as-of has the content of `dataset`, and is intact."""
        archive = self.archive
        entries = [entry for entry in self._dataset_entries if entry.as_of == dataset.as_of][-1:]
        return any(
            _get_content(previous) == _get_content(dataset) and self._are_intact(previous.list_refs())
            for previous in archive.iter_readable_datasets(filterfalse(archive.log.is_pruned, entries))
        )

    def _are_intact(self, refs: Iterable[str]) -> bool:
        return all(parallel_map(self.archive.objects.is_intact, set(refs), io_bound=self.archive.store.remote))

    def find_version(self, key: str) -> Manifest | None:
        """Return the manifest with the cache `key`, or None.

        A pruned or corrupt version is ignored, so that repeating its run restores the evidence.
        """
        archive = self.archive
        unpruned = (version for version in reversed(self.versions) if version not in archive.log.pruned)
        for manifest in archive.iter_readable_manifests(
            version for version in unpruned if archive.get_published_event(version).key == key
        ):
            if self._are_intact([*manifest.list_refs(), archive.get_published_event(manifest.version).report]):
                return manifest
        return None

    def read_statistics(self, ref: str) -> FileStatistics | None:
        """Read the file statistics at `ref`, or return None if they are corrupt."""
        if ref not in self._file_statistics:
            with suppress(Damaged):
                self._file_statistics[ref] = self.archive.objects.read_record(ref, FileStatistics)
        return self._file_statistics.get(ref)

    def load_file_statistics(self, parser_key: str) -> dict[str, FileStatistics]:
        """Return, by file identity, the statistics of the row and label files that were parsed with `parser_key`."""
        tables = [table for dataset in self.nearest_datasets for table in (dataset, dataset.label_source) if table]
        refs = {
            file.identity: file.statistics_ref
            for table in tables
            if table.parser_key == parser_key
            for file in table.sources
        }
        file_statistics = parallel_map(self.read_statistics, refs.values(), io_bound=self.archive.store.remote)
        return {identity: statistics for identity, statistics in zip(refs, file_statistics, strict=True) if statistics}

    def get_file_digests(self) -> dict[str, str]:
        """Return the SHA-256 of each source file in an object store, by its `stamp`."""
        return {
            file.metadata_digest: file.sha256
            for dataset in self.nearest_datasets
            for file in dataset.list_source_files()
            if file.metadata_digest
        }

    @cached_property
    def days(self) -> dict[str, DailyPartition]:
        """The daily partitions whose values are retained, by cache key."""
        days = (day for dataset in self.nearest_datasets for day in dataset.days)
        return {day.key: day for day in days if self.archive.objects.is_retained(day.values)}

    def find_history_features(self, keys: dict[date, str]) -> dict[date, DailyFeatures]:
        """Return the intact history features that match their day in `keys` and were computed by this software."""
        objects, found = self.archive.objects, {}
        for dataset in self.nearest_datasets:
            for day in dataset.days if dataset.software == get_software() else ():
                if day.history and day.history.key == keys.get(day.day) and objects.is_retained(day.history.features):
                    found[day.day] = day.history
        intact = parallel_map(objects.is_intact, [history.features for history in found.values()], io_bound=True)
        return dict(compress(found.items(), intact))

    def find_trial(self, key: str) -> ArchivedTrial | None:
        """Return the trial with the cache `key`, if all its objects are intact and safe from pruning."""
        objects = self.archive.objects
        for archived in self._trials:
            if archived.trial.key == key and all(map(objects.is_retained, archived.trial.list_refs())):
                with suppress(Damaged, UsageError):
                    for ref in (archived.encoder, *archived.trial.list_refs()):
                        objects.read_bytes(ref)
                    return archived
        return None

    @cached_property
    def _trials(self) -> list[ArchivedTrial]:
        folds = [fold for manifest in self.nearest_manifests for fold in manifest.folds]
        return [ArchivedTrial(trial, fold.encoder) for fold in folds for trial in fold.trials]

    def find_failed_candidate(self, key: str) -> FailedCandidate | None:
        """Return the archived sampler failure with the cache `key`, or None."""
        failures = (failure for manifest in self.nearest_manifests for failure in manifest.dropped)
        return next((failure for failure in failures if failure.key == key), None)

    def find_screening(
        self, folds: list[FoldRecord], costs: CostSettings | None, alerts_per_day: float | None
    ) -> ScreeningRound | None:
        """Return an archived screening round with the models of `folds` and the same threshold settings, or None."""
        for manifest in self._filter_by_threshold_settings(costs, alerts_per_day):
            screening = manifest.choice.screening
            if screening and _list_fold_models(manifest.folds[-screening.folds :]) == _list_fold_models(folds):
                return screening
        return None

    def find_selection(
        self, folds: list[FoldRecord], costs: CostSettings | None, alerts_per_day: float | None
    ) -> Selection | None:
        """Return an archived selection with the models of `folds` and the same threshold settings, or None."""
        for manifest in self._filter_by_threshold_settings(costs, alerts_per_day):
            if _list_fold_models(manifest.folds) == _list_fold_models(folds):
                return manifest.choice
        return None

    def _filter_by_threshold_settings(self, costs: CostSettings | None, alerts_per_day: float | None) -> list[Manifest]:
        return [
            manifest
            for manifest in self.nearest_manifests
            if (manifest.costs, manifest.evaluation_settings.alerts_per_day) == (costs, alerts_per_day)
        ]


def select_unvalidated(days: Sequence[DailyPartition], validated: Iterable[DatasetRecord]) -> list[DailyPartition]:
    """Select the `days` whose rows are in none of the `validated` datasets."""
    passed = {day.digest for dataset in validated for day in dataset.days}
    return [day for day in days if day.digest not in passed]


def select_unvalidated_labels(
    days: Sequence[DailyPartition], validated: Iterable[DatasetRecord]
) -> list[DailyPartition]:
    """Select the `days` whose labels are mature in none of the `validated` datasets.

    A day's labels are validated once they are mature, and again when they change.
    """
    passed = set()
    for dataset in validated:
        last_mature_day = dataset.last_mature_day
        passed |= {(day.digest, day.entries) for day in dataset.days if day.day <= last_mature_day}
    return [day for day in days if (day.digest, day.entries) not in passed]


def _get_content(dataset: DatasetRecord) -> tuple[object, ...]:
    """Return the parts of `dataset` that serving and monitoring read. Which files hold the rows is not among them."""
    days = [(day.day, day.digest, day.entries, day.decisions, day.history and day.history.key) for day in dataset.days]
    settings = [dataset.settings.get(section) for section in ("data", "labels", "history")]
    return days, settings, dataset.columns, dataset.history, dataset.classes, dataset.quarantine


def _list_fold_models(folds: list[FoldRecord]) -> list[tuple[int, str, str]]:
    return [(index, trial.key, trial.model) for index, fold in enumerate(folds) for trial in fold.trials]
