"""Read access to an archive's manifests and objects.

The long lists of a manifest or dataset record are stored in parts, most of which the next one shares.
"""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from foldproof.archive.log import Log, read_log
from foldproof.archive.signing import find_untrusted_entries, format_trust_hint, get_trust_roots
from foldproof.config import Config, load_config
from foldproof.config.types import parse_location
from foldproof.exceptions import Damaged, UsageError, suggest_name
from foldproof.schemas.base import get_version_as_of, parse_version
from foldproof.schemas.events import LogEntry, PublishedEvent
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest, ManifestPart
from foldproof.schemas.partitions import DailyPartition, SourceFileRecord
from foldproof.storage.base import LocalStore, ReadOnlyStore
from foldproof.storage.objects import ObjectStore
from foldproof.storage.s3 import S3Store, open_config_store
from foldproof.storage.zip import ZipStore
from foldproof.system.processes import parallel_map

_MEAN_PART_SIZE = 32
Item = TypeVar("Item", DailyPartition, SourceFileRecord)
D = TypeVar("D", bound=DatasetRecord)


def add_manifest(manifest: D, objects: ObjectStore) -> tuple[str, D]:
    """Add `manifest` and its parts to `objects`. Return its reference, and the manifest as a reader will load it."""
    label_files = manifest.label_source.sources if manifest.label_source else []
    parts = [
        *(ManifestPart(days=days) for days in _split_into_parts(manifest.days, lambda day: day.day.toordinal())),
        *(ManifestPart(sources=files) for files in _split_into_parts(manifest.sources, _hash_file)),
        *(ManifestPart(label_files=files) for files in _split_into_parts(label_files, _hash_file)),
    ]
    complete = manifest.copy_with(parts=[objects.add_record(part) for part in parts])
    return objects.add_record(_merge_parts(complete, [])), complete


class ManifestReader:
    """A reader of manifests that loads each shared part once."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects
        self._parts: dict[str, ManifestPart] = {}

    def read(self, ref: str, record_type: type[D]) -> D:
        """Read the manifest or dataset record `ref`, and merge its parts into it."""
        stored = self._objects.read_record(ref, record_type)
        if not stored.parts:
            return stored
        if stored.days or stored.list_source_files() or len(set(stored.parts)) < len(stored.parts):
            raise Damaged(f"{ref} is not a valid manifest: it lists days, files or a part twice.")
        uncached = [part for part in stored.parts if part not in self._parts]
        read_part = partial(self._objects.read_record, record_type=ManifestPart)
        parts = (
            parallel_map(read_part, uncached, io_bound=True) if self._objects.store.remote else map(read_part, uncached)
        )
        self._parts.update(zip(uncached, parts, strict=True))
        return _merge_parts(stored, [self._parts[part] for part in stored.parts])


def _merge_parts(manifest: D, parts: Sequence[ManifestPart]) -> D:
    label_files = [file for part in parts for file in part.label_files]
    return manifest.copy_with(
        days=[day for part in parts for day in part.days],
        sources=[file for part in parts for file in part.sources],
        label_source=manifest.label_source and manifest.label_source.copy_with(sources=label_files),
    )


def _split_into_parts(items: Sequence[Item], hash_item: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Split `items` at content-defined boundaries, which stay fixed as the training window moves."""
    start = 0
    for end, item in enumerate(items, 1):
        if hash_item(item) % _MEAN_PART_SIZE == 0 or end == len(items):
            yield list(items[start:end])
            start = end


def _hash_file(file: SourceFileRecord) -> int:
    return int(file.identity[:8], 16)


@dataclass(frozen=True)
class ObjectOwner:
    """A manifest, dataset record or ingestion record that references objects, and whether it was pruned."""

    record: DatasetRecord | IngestionRecord
    pruned: bool


def find_prunable_refs(owners: Iterable[ObjectOwner], replacements: Mapping[str, str]) -> set[str]:
    """Return the row values and sample provenance that only pruned `owners` reference."""
    owners = list(owners)
    refs = {replacements.get(ref, ref) for owner in owners if owner.pruned for ref in owner.record.list_prunable_refs()}
    for owner in owners:
        if refs and not owner.pruned:
            refs.difference_update(replacements.get(ref, ref) for ref in owner.record.list_refs())
    return refs


class Archive:
    """Read access to an archive's log, manifests, ingestion records and objects."""

    def __init__(self, store: ReadOnlyStore, config: Config | None = None, log: Log | None = None) -> None:
        """Open the archive in `store`. A corrupt log raises `Damaged`, unless the caller passes it as `log`."""
        self.store, self.config = store, config
        self.objects = ObjectStore(store)
        self.log = log or read_log(store)
        if log is None and self.log.problems:
            raise Damaged(f"The log of {store} is corrupt: {self.log.problems[0]} Restore it from a backup.")
        self.versions, self.objects.replacements = self.log.versions, self.log.replacements
        self._manifests: dict[str, Manifest] = {}
        self._datasets: dict[str, DatasetRecord] = {}
        self._ingestions: dict[str, IngestionRecord] = {}

    @cached_property
    def _manifest_reader(self) -> ManifestReader:
        return ManifestReader(self.objects)

    @cached_property
    def untrusted(self) -> dict[int, LogEntry]:
        """The entries whose signers are not trusted, by sequence number."""
        return {
            entry.sequence: entry for entry in find_untrusted_entries(self.log.entries, get_trust_roots(self.config))
        }

    def get_published_event(self, version: str | None = None) -> PublishedEvent:
        """Return the publication event of `version`, by default of the last version with the latest as-of."""
        if not self.versions:
            raise UsageError(f"{self.store} has no version yet. `foldproof run` publishes one.")
        version = version or max(self.versions, key=parse_version)
        if version not in self.versions:
            raise UsageError(f"{self.store} has no version {version!r}. {suggest_name(version, self.versions)}")
        return self.versions[version].event

    def read_manifest(self, version: str | None = None) -> Manifest:
        """Read the manifest of `version`, by default the newest, and check it against its log entry."""
        event = self.get_published_event(version)
        if event.version not in self._manifests:
            manifest = self._manifest_reader.read(event.manifest, Manifest)
            if event.copy_with(**manifest.get_event_fields()) != event:
                raise Damaged(
                    f"{event.manifest} is not the manifest that the log's entry for {event.version} describes."
                )
            self._manifests[event.version] = manifest
        return self._manifests[event.version]

    def iter_readable_manifests(self, versions: Iterable[str]) -> Iterator[Manifest]:
        """Yield the manifests of `versions`, skipping corrupt ones: `verify` reports those, and a run continues."""
        for version in versions:
            with suppress(Damaged):
                yield self.read_manifest(version)

    def is_trusted(self, version: str) -> bool:
        """Return whether a trusted key published `version`."""
        return self.versions[version].entry.sequence not in self.untrusted

    def read_trusted_manifest(self, version: str | None) -> Manifest:
        """Read the manifest of `version`, or raise `Damaged` if its signer is not trusted."""
        version = self.get_published_event(version).version
        self._require_trust(self.versions[version].entry, f"The version {version}")
        return self.read_manifest(version)

    def get_trusted_champion(self) -> str:
        """Return the champion's version. Raise an error if there is none or an untrusted key promoted it."""
        newest = self.get_published_event().version
        if self.log.champion is None or self.log.promotion_entry is None:
            force_hint = "" if self.log.approvers else "run `foldproof promote CONFIG --force --reason TEXT`, or "
            raise UsageError(
                f"No version is the champion yet. {newest} was not promoted: {self.read_manifest().promotion.reason}. "
                f"To use it anyway, {force_hint}name it with --version."
            )
        self._require_trust(self.log.promotion_entry, f"The choice of {self.log.champion} as champion")
        return self.log.champion

    def _require_trust(self, entry: LogEntry, subject: str) -> None:
        if entry.sequence in self.untrusted:
            raise Damaged(f"{subject} is signed by a key that is not trusted. {format_trust_hint(entry.fingerprint)}")

    def read_ingestion(self, entry: LogEntry) -> IngestionRecord:
        """Read the ingestion record that `entry` references."""
        assert entry.ingestion
        if entry.ingestion not in self._ingestions:
            self._ingestions[entry.ingestion] = self.objects.read_record(entry.ingestion, IngestionRecord)
        return self._ingestions[entry.ingestion]

    def read_dataset(self, entry: LogEntry) -> DatasetRecord:
        """Read the dataset record that `entry` references, which for a version is its manifest."""
        if isinstance(entry.event, PublishedEvent):
            return self.read_manifest(entry.event.version)
        assert entry.dataset
        if entry.dataset not in self._datasets:
            self._datasets[entry.dataset] = self._manifest_reader.read(entry.dataset, DatasetRecord)
        if self._datasets[entry.dataset].as_of != entry.as_of:
            raise Damaged(
                f"{entry.dataset} is not the dataset record that the log's entry for {entry.as_of} describes."
            )
        return self._datasets[entry.dataset]

    def iter_readable_datasets(self, entries: Iterable[LogEntry]) -> Iterator[DatasetRecord]:
        """Yield the dataset records of those `entries` that have one, skipping corrupt ones."""
        for entry in entries:
            if entry.dataset:
                with suppress(Damaged):
                    yield self.read_dataset(entry)

    def list_object_owners(self, on_corrupt: Callable[[Damaged], None] | None = None) -> list[ObjectOwner]:
        """List every record that references objects. With `on_corrupt`, pass it each read error instead of raising."""
        owners = []
        for entry in self.log.entries:
            readers: list[Callable[[], DatasetRecord | IngestionRecord]] = []
            if entry.dataset:
                readers.append(partial(self.read_dataset, entry))
            if entry.ingestion:
                readers.append(partial(self.read_ingestion, entry))
            for reader in readers:
                try:
                    owners.append(ObjectOwner(reader(), self.log.is_pruned(entry)))
                except Damaged as error:
                    if on_corrupt is None:
                        raise
                    on_corrupt(error)
        return owners

    def find_reachable_refs(self, owners: Sequence[ObjectOwner]) -> set[str]:
        """Return every object that the log references, directly or through `owners`, unless pruned or erased."""
        refs = {ref for entry in self.log.entries for ref in entry.list_refs()}
        refs.update(ref for owner in owners for ref in owner.record.list_refs())
        deleted_refs = {
            ref for ref in find_prunable_refs(owners, self.log.replacements) if not self.objects.contains(ref)
        }
        return set(map(self.objects.resolve_ref, refs)) - deleted_refs

    def has_tombstones(self, manifest: DatasetRecord) -> bool:
        """Return whether an erasure replaced a file that `manifest` references."""
        return bool(self.log.replacements) and not self.log.replacements.keys().isdisjoint(manifest.list_refs())

    def close(self) -> None:
        """Close the object store and the file store."""
        self.objects.close()
        self.store.close()


def locate_archive(target: str | Path) -> tuple[ReadOnlyStore, Config | None]:
    """Return the store and any config for `target`: a config file, or an archive's directory, URL or export."""
    if "://" in str(target):
        if not (bucket := S3Store(parse_location(str(target)))).exists():
            raise UsageError(f"There is no archive at {bucket}. Check the URL.")
        return bucket, None
    path = Path(target)
    if path.is_dir() and not (path / "foldproof.toml").is_file():
        if not any((path / directory).is_dir() for directory in ("log", "objects", "partial")):
            raise UsageError(f"{path} is not an archive, and holds no foldproof.toml.")
        return LocalStore(path), None
    if path.is_file() and (path.suffix == ".zip" or zipfile.is_zipfile(path)):
        return ZipStore(path), None
    config = load_config(path)
    return open_config_store(config), config


def open_archive(target: str | Path) -> Archive:
    """Open the archive that `target` identifies, as in `locate_archive`."""
    return Archive(*locate_archive(target))


@contextmanager
def explain_corruption(version: str | date) -> Iterator[None]:
    """Add `version`, or an ingestion's as-of, and recovery instructions to a `Damaged` error raised in the context."""
    try:
        yield
    except Damaged as error:
        if isinstance(version, date):
            raise Damaged(
                f"The ingestion of {version} cannot be used: {error} Restore that file from a backup, or run "
                f"`foldproof ingest CONFIG --as-of {version}`, which archives it again."
            ) from None
        raise Damaged(
            f"The version {version} cannot be used: {error} Restore that file from a backup; or run "
            f"`foldproof run CONFIG --as-of {get_version_as_of(version)}`, which repairs a model if the settings "
            "and data are as they were; or name another version to `foldproof promote` or `rollback` with --version."
        ) from None


def read_usable_manifest(archive: Archive, version: str) -> Manifest:
    """Read the trusted manifest of `version`, with recovery instructions if it is corrupt.

    An untrusted signer is not corruption, so that error keeps its own instructions.
    """
    version = archive.get_published_event(version).version
    if archive.is_trusted(version):
        with explain_corruption(version):
            archive.read_manifest(version)
    return archive.read_trusted_manifest(version)
