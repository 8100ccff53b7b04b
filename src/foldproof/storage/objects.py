"""The content-addressed object store. An object is named by its SHA-256, which is verified on every read."""

import io
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import IO, TYPE_CHECKING, Literal, TypeVar

from pydantic import ValidationError

from foldproof.exceptions import Damaged, FoldproofError, UsageError, create_refusal
from foldproof.schemas.base import Record, compute_sha256, get_ref_digest
from foldproof.storage.base import ReadOnlyStore, Store
from foldproof.system.processes import parallel_map

if TYPE_CHECKING:
    import polars as pl

R = TypeVar("R", bound=Record)
ObjectDirectory = Literal["objects", "values", "reports"]

OBJECT_DIRECTORIES: tuple[ObjectDirectory, ...] = ("objects", "values", "reports")
_MIN_BATCH_FILES = 300
MAX_JSON_BYTES = 64 * 2**20
MAX_OBJECT_BYTES = 4 * 2**30


def is_values_ref(ref: str) -> bool:
    """Return whether the object `ref` is in values/, and therefore as sensitive as the source."""
    return ref.startswith("values/")


def get_max_object_size(ref: str) -> int:
    """Return the size limit of the object `ref` in bytes, which applies to both writers and readers."""
    return MAX_JSON_BYTES if ref.endswith(".json") else MAX_OBJECT_BYTES


class ObjectStore:
    """An archive's objects. New ones are spooled to a temporary file until `save`, so a refused run leaves none."""

    def __init__(self, store: ReadOnlyStore, *, cache_reads: bool = False) -> None:
        """Wrap `store`. With `cache_reads`, objects that are read are spooled too, and are fetched only once."""
        self.store, self._caches_reads = store, cache_reads
        self.replacements: Mapping[str, str] = {}  # maps an erased object to its copy with tombstones
        self._spooled: dict[str, range] = {}  # each object's byte range in the spool file
        self._verified: set[str] = set()  # objects whose digest was verified in the store
        self._spool_file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(
        self, content: bytes, suffix: str, directory: ObjectDirectory = "objects", description: str = "An object"
    ) -> str:
        """Spool `content` and return its reference. If it exceeds the size limit, refuse it, naming `description`."""
        ref = f"{directory}/{compute_sha256(content)}.{suffix}"
        if len(content) > get_max_object_size(ref):
            raise create_refusal(
                "limits",
                f"{description} would take {len(content):,} bytes as .{suffix} in {directory}/, and an archive's "
                f"reader accepts {get_max_object_size(ref):,}. Exclude columns of long text, or use fewer features, "
                "files or trees.",
            )
        return self._spool(ref, content)

    def add_record(self, record: Record, directory: ObjectDirectory = "objects") -> str:
        """Spool `record` as JSON, check that it can be parsed again, and return its reference."""
        content, description = record.to_bytes(), f"The {type(record).__name__.lower()}"
        ref = self.add(content, "json", directory, description)
        try:
            type(record).from_bytes(content)
        except ValidationError as error:
            raise FoldproofError(
                f"{description} could not be read back: {_format_validation_error(error)}. Please report this."
            ) from None
        return ref

    def add_frame(self, frame: "pl.DataFrame", directory: ObjectDirectory = "objects") -> str:
        """Spool `frame` as Parquet and return its reference."""
        from foldproof.storage import parquet  # slow to import, and unused by commands that read no rows

        return self.add(
            self._disambiguate_table(parquet.encode_parquet(frame), directory), "parquet", directory, "A table"
        )

    def add_suite(self, suite: bytes) -> str:
        """Spool the learned `suite` and return its reference. It goes in values/, as it holds categories and ranges."""
        return self.add(suite, "json", "values", "The learned suite")

    def read_bytes(self, ref: str) -> bytes:
        """Return the verified content of the object `ref`. Raise `Damaged` if it is missing or corrupt."""
        with self._lock:
            if self._spool_file and ref in self._spooled:
                span = self._spooled[ref]
                self._spool_file.seek(span.start)
                return self._spool_file.read(len(span))
        try:
            content = self._read_verified(ref)
        except PermissionError:
            raise UsageError(
                f"You may not read {ref} in {self.store}. Its owner can share values/ with a group, "
                "or export the archive `--with-data`."
            ) from None
        except FileNotFoundError:
            if is_values_ref(ref) and not self.store.list_names("values"):
                raise UsageError(
                    f"{self.store} lacks the rows' values, or you may not read them. "
                    "Its owner can export it `--with-data`."
                ) from None
            raise Damaged(f"{ref} is missing from the archive.") from None
        if self._caches_reads:
            self._spool(ref, content)
        return content

    def read_record(self, ref: str, record_type: type[R]) -> R:
        """Parse the object `ref`, or its replacement after an erasure, as a `record_type`."""
        try:
            return record_type.from_bytes(self.read_bytes(self.resolve_ref(ref)))
        except ValidationError as error:
            raise Damaged(
                f"{ref} is not a valid {record_type.__name__.lower()}: {_format_validation_error(error)}."
            ) from None

    def read_frame(self, ref: str, part: Callable[[int], slice] | None = None) -> "pl.DataFrame":
        """Read the Parquet object `ref`, or its replacement. `part` maps its row count to the slice to read."""
        from foldproof.storage import parquet

        return parquet.decode_parquet(ref, self.read_bytes(self.resolve_ref(ref)), part)

    def prefetch(self, refs: Iterable[str]) -> None:
        """Fetch the objects `refs` in parallel before they are used, if reads are cached."""
        if self._caches_reads:
            list(parallel_map(lambda ref: len(self.read_bytes(ref)), set(refs) - self._spooled.keys(), io_bound=True))

    def contains(self, ref: str) -> bool:
        """Return whether the object `ref` is spooled or stored, and has not been replaced by an erasure."""
        return ref not in self.replacements and (ref in self._spooled or self.store.contains(ref))

    def resolve_ref(self, ref: str) -> str:
        """Return the reference of the replacement if the object `ref` was erased, and otherwise `ref`."""
        return self.replacements.get(ref, ref)

    def can_read(self, ref: str) -> bool:
        """Return whether the object `ref`, or its replacement with tombstones, is available."""
        return self.contains(self.resolve_ref(ref))

    def is_intact(self, ref: str) -> bool:
        """Return whether the stored copy of `ref` matches its digest, ignoring any copy that this run has spooled."""
        with suppress(Damaged, FileNotFoundError):
            return ref in self._verified or bool(self._read_verified(ref))
        return False

    def is_retained(self, ref: str) -> bool:
        """Return whether a new version may reference the object `ref` of a previous version."""
        return True

    def save(self, refs: Iterable[str], to: Store) -> None:
        """Write the objects in `refs` that the store `to` lacks, and repair corrupt ones that were spooled again."""
        refs = set(refs)
        present: set[str] = set()
        for directory in {ref.partition("/")[0] for ref in refs}:
            present.update(to.list_names(directory))

        def save_object(ref: str) -> None:
            if ref in present and (ref not in self._spooled or self.is_intact(ref)):
                return
            to.write(ref, self.read_bytes(ref))
            self._verified.add(ref)

        with to.batch_writes() if len(refs - present) >= _MIN_BATCH_FILES else nullcontext():
            list(parallel_map(save_object, refs, io_bound=True) if to.remote else map(save_object, refs))
        for directory in OBJECT_DIRECTORIES:
            to.flush(directory)

    def close(self) -> None:
        """Discard the spooled objects."""
        if self._spool_file:
            self._spool_file.close()
        self._spool_file = None
        self._spooled.clear()

    def _disambiguate_table(self, table: bytes, directory: ObjectDirectory) -> bytes:
        """Return the bytes to store for the Parquet file `table`. A subclass may pad it to change its digest."""
        return table

    def _spool(self, ref: str, content: bytes) -> str:
        with self._lock:
            if ref not in self._spooled:
                self._spool_file = self._spool_file or tempfile.SpooledTemporaryFile(32 * 2**20)  # noqa: SIM115
                start = self._spool_file.seek(0, io.SEEK_END)
                self._spool_file.write(content)
                self._spooled[ref] = range(start, start + len(content))
        return ref

    def _read_verified(self, ref: str) -> bytes:
        content = self.store.read(ref, get_max_object_size(ref))
        if compute_sha256(content) != get_ref_digest(ref):
            raise Damaged(f"{ref} has changed: its content no longer has the SHA-256 in its name.")
        self._verified.add(ref)
        return content


def _format_validation_error(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))[:200]} {first['msg']}"
