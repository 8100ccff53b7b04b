"""Appending to an archive. Creating one log entry is the only commit."""

import getpass
import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from foldproof.archive.log import Log
from foldproof.archive.reader import Archive, ManifestReader
from foldproof.archive.signing import (
    MAX_ENTRY_BYTES,
    SigningKey,
    generate_key,
    get_entry_path,
    get_key_path,
    load_key,
    sign_entry,
    verify_entry,
)
from foldproof.config import Config
from foldproof.exceptions import Damaged, FoldproofError, UsageError
from foldproof.schemas.base import compute_sha256
from foldproof.schemas.events import Event, LogEntry, PrunedEvent, PublishedEvent
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.storage import parquet
from foldproof.storage.base import Store
from foldproof.storage.objects import OBJECT_DIRECTORIES, ObjectDirectory, ObjectStore
from foldproof.storage.s3 import open_config_store
from foldproof.system.paths import ensure_home_directory
from foldproof.system.processes import parallel_map


class WriterObjectStore(ObjectStore):
    """An object store that never reuses a name that a prune may delete. Do not prune between its additions.

    A prune deletes only names that pruned versions alone reference. A later version references only names that an
    unpruned version has, or whose content carries the newest prune's padding, which no pruned version can. A run that
    began before that prune fails to commit. So a delete harms no version, however late it arrives.
    """

    def __init__(self, store: Store, log: Log) -> None:
        super().__init__(store, cache_reads=store.remote)
        self._log, self.replacements = log, log.replacements
        prunes = [entry.sequence for entry in log.entries if isinstance(entry.event, PrunedEvent)]
        self._ever_pruned = bool(prunes)
        self._paddings = [b"", *(b"after prune %d" % sequence for sequence in prunes)]

    def is_retained(self, ref: str) -> bool:
        """Return whether `ref` is safe to reuse: it was not erased, and no past prune can delete it."""
        return ref not in self.replacements and (not self._ever_pruned or ref in self._unpruned_refs)

    def add_suite(self, suite: bytes) -> str:
        """Add `suite`, padded with one empty line for each prune, and return its reference."""
        return super().add_suite(suite + b"\n" * (len(self._paddings) - 1))

    def _disambiguate_table(self, table: bytes, directory: ObjectDirectory) -> bytes:
        """Pad `table` as an unpruned version does, so that it is stored once, or else with the newest padding."""
        if not self._ever_pruned:
            return table
        digests = zip(self._paddings, parquet.compute_padded_digests(table, self._paddings), strict=True)
        shared = (padding for padding, digest in digests if self.is_retained(f"{directory}/{digest}.parquet"))
        return parquet.add_padding(table, next(shared, self._paddings[-1]))

    @cached_property
    def _unpruned_refs(self) -> set[str]:
        manifests = ManifestReader(self)

        def read_refs(entry: LogEntry) -> set[str]:
            referenced: set[str] = set()
            # A corrupt record only reduces deduplication, and must not fail the run.
            with suppress(Damaged):
                if isinstance(entry.event, PublishedEvent):
                    referenced.update(manifests.read(entry.event.manifest, Manifest).list_refs())
                    return referenced
                if entry.dataset:
                    referenced.update(manifests.read(entry.dataset, DatasetRecord).list_refs())
                if entry.ingestion:
                    referenced.update(self.read_record(entry.ingestion, IngestionRecord).list_refs())
            return referenced

        unpruned = [entry for entry in self._log.entries if not self._log.is_pruned(entry)]
        return set().union(*parallel_map(read_refs, unpruned, io_bound=self.store.remote))


class ArchiveWriter(Archive):
    """An archive with a signing key, to which entries can be appended."""

    store: Store

    def __init__(self, store: Store, config: Config, key_from: Callable[[Path], SigningKey] | None = None) -> None:
        """Open `store` for writing. With `key_from`, that function provides the key, which need not be admitted."""
        super().__init__(store, config)
        self.objects = WriterObjectStore(store, self.log)
        self._attempted: LogEntry | None = None
        path = get_key_path(config)
        if not store.remote and path.resolve().is_relative_to(str(store)):
            raise UsageError(f"The signing key {path} lies inside the archive, where any reader gets it. Move it out.")
        self.key = key_from(path) if key_from else self._load_admitted_key(path)

    def append(self, event: Event, reason: str, refs: Iterable[str] = (), by: str | None = None) -> LogEntry:
        """Save the objects `refs`, then the entry that names them."""
        entry = LogEntry(
            sequence=self.log.next_sequence,
            previous=self.log.head,
            time=datetime.now(UTC),
            by=_sanitize_text(by or f"{getpass.getuser()}@{socket.gethostname()}"),
            reason=_sanitize_text(reason),
            signer=self.key.public,
            event=event,
        )
        # The store may have written an entry without acknowledging it. A retry with the same bytes succeeds.
        if self._attempted and (self._attempted.sequence, self._attempted.event) == (entry.sequence, event):
            entry = self._attempted
        self._attempted = entry
        content = sign_entry(entry, self.key)
        _require_readable(entry, content)
        self.objects.save([*refs, *entry.list_refs()], self.store)
        try:
            self.store.write(get_entry_path(entry.sequence), content, exclusive=True)
        except FileExistsError:
            raise _create_conflict_error(self.store) from None
        self.store.flush("log")
        self.log.add(entry, compute_sha256(content))
        return entry

    def _load_admitted_key(self, path: Path) -> SigningKey:
        if not self.log.entries:
            return generate_key(path)
        problem = f"needs a key, and {path} is missing"
        if path.exists():
            key = load_key(path)
            if key.fingerprint in self.log.admitted:
                return key
            problem = f"has not admitted the key {key.fingerprint}"
        raise UsageError(
            f"The log of {self.store} {problem}. Name an admitted key with FOLDPROOF_KEY or `key` in [archive], "
            "or have its holder run `foldproof keys add`. If all are lost, `foldproof keys recover` goes on "
            "with a visible break."
        )


@contextmanager
def open_writer(config: Config, key_from: Callable[[Path], SigningKey] | None = None) -> Iterator[ArchiveWriter]:
    """Open the archive of `config` for writing, after waiting for this user's other writers on this machine.

    The operating system releases the lock when its holder exits.
    """
    store = open_config_store(config)
    if Path(str(store)).is_file() or _has_foreign_files(store):
        raise UsageError(f"[archive] path: {store} holds other files. Give the archive a directory of its own.")
    store.require_exclusive_writes()
    with _lock_store(store), closing(ArchiveWriter(store, config, key_from)) as writer:
        store.restrict_values_access()
        try:
            yield writer
        except Damaged:
            # What is missing may have been pruned since the log was read.
            if store.contains(get_entry_path(writer.log.next_sequence)):
                raise _create_conflict_error(store) from None
            raise


@contextmanager
def _lock_store(store: Store) -> Iterator[None]:
    lock = FileLock(ensure_home_directory() / "locks" / compute_sha256(os.fsencode(str(store))))
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        # As a warning, it reaches standard error also from a command that shows no progress.
        logging.getLogger("foldproof.progress").warning("Waiting for another command that is writing to %s", store)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield


def _create_conflict_error(store: Store) -> UsageError:
    return UsageError(f"Another run wrote to {store} meanwhile, so this one added nothing. Run it again.")


def _sanitize_text(argument: str) -> str:
    """Replace the bytes of a command-line `argument` that are not valid UTF-8."""
    return argument.encode(errors="replace").decode()


def _require_readable(entry: LogEntry, content: bytes) -> None:
    """Raise an error if readers would reject `content`, since such an entry would end the log permanently."""
    if len(content) > MAX_ENTRY_BYTES:
        is_reason_long = len(entry.reason) + len(entry.by) > len(entry.event.to_bytes())
        fix = "Give a shorter --reason and --by." if is_reason_long else "It has too many findings; use fewer columns."
        raise UsageError(
            f"The log entry ({entry.describe()[:200]}) would take {len(content):,} bytes, and an archive's reader "
            f"accepts {MAX_ENTRY_BYTES:,}, so nothing was added. {fix}"
        )
    try:
        verify_entry(get_entry_path(entry.sequence), content)
    except Damaged:
        raise FoldproofError(
            "The log entry could not be read back, so nothing was added. Please report this."
        ) from None


def _has_foreign_files(store: Store) -> bool:
    """Return whether `store` has no log yet and holds files that do not belong to an archive."""
    names = {name.removeprefix("./") for name in store.list_names(".")}
    archive_names = {"log", "partial", "lost+found", *OBJECT_DIRECTORIES}
    return "log" not in names and any(name not in archive_names and not name.startswith(".") for name in names)


def require_outside_archives(path: Path) -> None:
    """Raise `UsageError` if `path` is in one of an archive's subdirectories. `--force` does not override this."""
    for directory in (path.parent.resolve() / path.name).parents:
        if (
            directory.name in ("log", "partial", *OBJECT_DIRECTORIES)
            and (directory.parent / get_entry_path(1)).exists()
        ):
            raise UsageError(f"{path} lies among the files of the archive {directory.parent}. Name a path outside it.")
