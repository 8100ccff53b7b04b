"""The interface of an archive's file store, and its local-directory implementation. Writes are atomic."""

import ctypes
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from foldproof.exceptions import Damaged, UsageError

_SHARED_WITH_GROUP = stat.S_ISGID | stat.S_IRGRP


@dataclass(frozen=True)
class DeletionResult:
    """The result of deleting files together with their older object versions."""

    sizes: dict[str, int]  # bytes, by name of deleted file
    remaining: list[str]  # the files of which a versioned bucket may still hold a copy


class ReadOnlyStore(ABC):
    """Read access to an archive's files, which are named by relative path."""

    remote = False

    @abstractmethod
    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names of the files in `directory`, each prefixed with it."""

    @abstractmethod
    def get_size(self, name: str) -> int:
        """Return the size of the file `name` in bytes. Raise `FileNotFoundError` if it does not exist."""

    @abstractmethod
    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`, without a size limit."""

    def read(self, name: str, limit: int) -> bytes:
        """Return the content of the file `name`. Raise `Damaged` if it is larger than `limit` bytes."""
        if self.get_size(name) > limit:
            raise Damaged(f"{name} is larger than the {limit:,} bytes that such a file may have.")
        return self.read_bytes(name)

    def contains(self, name: str) -> bool:
        """Return whether the file `name` exists and is accessible to this user, who may lack access to values/."""
        try:
            self.get_size(name)
        except (FileNotFoundError, PermissionError):
            return False
        return True

    def exists(self) -> bool:
        """Return whether the store's root exists."""
        return True

    def get_location(self, name: str) -> str:
        """Return the full path or URL of the file `name`."""
        return f"{self}/{name}"

    def close(self) -> None:  # noqa: B027
        """Release the store's resources."""


class Store(ReadOnlyStore):
    """Read and write access to an archive's files."""

    @abstractmethod
    def write(self, name: str, content: bytes, *, exclusive: bool = False) -> None:
        """Write `content` to the file `name` atomically. With `exclusive`, raise `FileExistsError` if it exists."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete the file `name`."""

    def erase(self, names: Collection[str]) -> DeletionResult:
        """Delete the files in `names` that exist, and every older object version that the store keeps of them."""
        sizes = {}
        for name in sorted(names):
            with suppress(FileNotFoundError):
                sizes[name] = self.get_size(name)
                self.delete(name)
        return DeletionResult(sizes, [])

    def restrict_values_access(self) -> None:
        """Deny other users access to values/, if the store has file permissions."""

    def batch_writes(self) -> AbstractContextManager[None]:
        """Return a context for many writes, which need not be durable until it exits."""
        return nullcontext()

    def flush(self, directory: str) -> None:
        """Make the entries of `directory` durable against a power failure."""

    def require_exclusive_writes(self) -> None:
        """Raise `UsageError` if two concurrent exclusive writes of one file can both succeed."""


class LocalStore(Store):
    """A store in the local directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._syncs_each_file = True

    def __str__(self) -> str:
        return str(self.root)

    def exists(self) -> bool:
        """Return whether the root directory exists."""
        return self.root.is_dir()

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names of the files in `directory`. An unreadable values/ is listed as empty."""
        path = self.root / directory
        if directory == "values" and not os.access(path, os.R_OK | os.X_OK):
            return []  # to this user, the archive is one without values
        return sorted(f"{directory}/{entry.name}" for entry in path.iterdir()) if path.is_dir() else []

    def get_size(self, name: str) -> int:
        """Return the size of the file `name` in bytes. Raise `Damaged` if it is not a regular file."""
        path = self.root / name
        if not path.parent.is_dir():
            raise FileNotFoundError(name)
        status = path.lstat()
        if path.parent.is_symlink() or not stat.S_ISREG(status.st_mode):
            raise Damaged(f"{name} is a link or a special file; an archive holds regular files only.")
        return status.st_size

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        return (self.root / name).read_bytes()

    def write(self, name: str, content: bytes, *, exclusive: bool = False) -> None:
        """Write `content` to a temporary file and rename it to `name`, or with `exclusive` hard-link it."""
        path = self.root / name
        temporary = self.root / "partial" / os.urandom(16).hex()
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            path.parent.mkdir(0o700 if path.parent.name == "values" else 0o777, exist_ok=True)
            try:
                with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
                    file.write(content)
                    _inherit_permissions(path.parent, temporary)
                    file.flush()
                    if self._syncs_each_file:
                        os.fsync(file.fileno())
                if exclusive:
                    os.link(temporary, path)
                else:
                    temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
        except OSError as error:
            if exclusive and path.exists():
                raise FileExistsError(name) from None
            raise self._create_write_error(error.strerror) from None

    @contextmanager
    def batch_writes(self) -> Iterator[None]:
        """Sync the file system once on exit. On Linux, that takes less than half the time of one fsync per file."""
        syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
        self._syncs_each_file = syncfs is None
        try:
            yield
        finally:
            self._syncs_each_file = True
        if syncfs:
            with _open_directory(self.root) as descriptor:
                if syncfs(descriptor):
                    raise self._create_write_error(os.strerror(ctypes.get_errno()))

    def _create_write_error(self, reason: str | None) -> UsageError:
        return UsageError(
            f"Cannot write to the archive {self}: {reason}. Its versions are intact; fix that and run again."
        )

    def delete(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        (self.root / name).unlink(missing_ok=True)

    def restrict_values_access(self) -> None:
        """Deny other users access to values/. Its group keeps access only if the directory has the set-group-ID bit."""
        values = self.root / "values"
        # Only its owner can change a directory's mode, and some file systems have no permissions.
        with suppress(FileNotFoundError, PermissionError):
            mode = stat.S_IMODE(values.stat().st_mode)
            denied_bits = stat.S_IRWXO
            if mode & _SHARED_WITH_GROUP != _SHARED_WITH_GROUP:
                denied_bits |= stat.S_IRWXG
            if mode & denied_bits:
                values.chmod(mode & ~denied_bits)
                for file in values.iterdir():
                    if stat.S_ISREG(file_mode := file.lstat().st_mode):
                        file.chmod(stat.S_IMODE(file_mode) & ~denied_bits)

    def flush(self, directory: str) -> None:
        """Call fsync on `directory`, if it exists."""
        if (self.root / directory).is_dir():
            with _open_directory(self.root / directory) as descriptor:
                os.fsync(descriptor)


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _inherit_permissions(directory: Path, file: Path) -> None:
    """Make `file` readable by the users who can read `directory`. If that is not permitted, it stays private."""
    status = directory.stat()
    with suppress(PermissionError):
        if status.st_mode & stat.S_ISGID:
            os.chown(file, -1, status.st_gid)
        file.chmod(status.st_mode & (0o640 if directory.name == "values" else 0o644))
