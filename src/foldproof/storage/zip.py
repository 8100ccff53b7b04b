"""Read access to an archive that was exported as one zip file."""

import io
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path

from foldproof.exceptions import Damaged
from foldproof.storage.base import ReadOnlyStore

MAX_COMPRESSION_RATIO = 25  # of all files together, in addition to _MIN_UNZIPPED_LIMIT

_MIN_UNZIPPED_LIMIT = 16 * 2**20
_MAX_LISTING_BYTES = 32 * 2**20  # about 250,000 objects


class _ZipFile(io.FileIO):
    """A file that limits the size of the central directory, which zipfile loads at once and expands tenfold."""

    is_listed = False

    def read(self, size: int | None = -1, /) -> bytes:
        """Read `size` bytes. Raise `Damaged` if the central directory is being read and `size` exceeds its limit."""
        if not self.is_listed and (size or 0) > _MAX_LISTING_BYTES:
            raise Damaged(f"{self.name} lists more files than an export may, which is about 250,000.")
        return super().read(size)


class ZipStore(ReadOnlyStore):
    """A read-only store in a zip file. Nothing is extracted to disk, so member names cannot cause path traversal."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with ExitStack() as stack:
            file = stack.enter_context(_ZipFile(path))
            try:
                self._zip = stack.enter_context(zipfile.ZipFile(file))
            except (zipfile.BadZipFile, NotImplementedError, ValueError):
                raise Damaged(f"{path} is not a complete zip file. Copy it again.") from None
            file.is_listed = True
            self._names = self._zip.namelist()
            if len(set(self._names)) < len(self._names):
                raise Damaged(f"{path} holds two files with the same name, so readers may disagree on its content.")
            _require_zip_limits(path, self._zip.infolist())
            self._exit_stack = stack.pop_all()

    def __str__(self) -> str:
        return str(self.path)

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names of the members under `directory`."""
        return sorted(name for name in self._names if name.startswith(f"{directory}/") and not name.endswith("/"))

    def get_size(self, name: str) -> int:
        """Return the declared uncompressed size of the member `name` in bytes."""
        if name not in self._zip.NameToInfo:
            raise FileNotFoundError(name)
        return self._zip.getinfo(name).file_size

    def read_bytes(self, name: str) -> bytes:
        """Return the decompressed content of the member `name`. Raise `Damaged` if it is corrupt."""
        try:
            # An unbounded read would decompress all data before zipfile checks the declared size.
            with self._zip.open(name) as file:
                return file.read(self.get_size(name) + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError):
            raise Damaged(f"{name} has changed: it cannot be decompressed.") from None

    def close(self) -> None:
        """Close the zip file."""
        self._exit_stack.close()


def _require_zip_limits(path: Path, files: list[zipfile.ZipInfo]) -> None:
    """Raise `Damaged` if the central directory entries `files` exceed a limit. Nothing is decompressed."""
    max_size = _MIN_UNZIPPED_LIMIT + MAX_COMPRESSION_RATIO * path.stat().st_size
    if sum(file.file_size for file in files) > max_size:
        largest = max(files, key=lambda file: file.file_size).filename[:200]
        raise Damaged(
            f"Decompressed, {path} is larger than the {max_size:,} bytes that its size allows; "
            f"the largest file is {largest}."
        )
    for file in files:
        # zipfile cannot decompress the other methods incrementally.
        if file.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged(f"{path} compresses {file.filename[:200]} with a method other than deflate. Export it again.")
        # A Parquet file is already compressed, and its size determines its own decompression limit.
        if file.filename.endswith(".parquet") and file.file_size > 4 * 2**20 + 2 * file.compress_size:
            raise Damaged(f"{file.filename[:200]} in {path} is larger than a table of its compressed size can be.")
