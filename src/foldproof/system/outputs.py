"""Atomic writes of user-named output files, which never overwrite a file that foldproof did not write.

Each write leaves a receipt: an empty file in foldproof's home directory, named by the digests of the output's path and
content. The output therefore needs no marker, and an output that was edited afterwards counts as the user's file.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foldproof.exceptions import UsageError
from foldproof.schemas.base import compute_sha256
from foldproof.system.paths import ensure_home_directory, get_home_path


def require_replaceable(path: Path, force: bool) -> None:
    """Raise `UsageError` unless `path` is absent, empty or foldproof's last output there, or `force` is set."""
    for parent in path.parents:
        if parent.exists() and not parent.is_dir():
            raise UsageError(f"{parent} is not a directory.")
    if not path.exists():
        return
    if not path.is_file():
        raise UsageError(f"{path} exists and is not a regular file. Name a file.")
    if not force and path.stat().st_size and not _get_receipt_path(path, content=path).exists():
        raise UsageError(
            f"{path} exists and is not a previous output of foldproof on this machine, or was changed since, "
            "so it would be lost. Name another file, or replace it with --force."
        )


@contextmanager
def write_atomically(path: Path, *, force: bool, private: bool) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` on success. A `private` file gets mode 0600."""
    require_replaceable(path, force)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        yield temporary_path
        if private:
            temporary_path.chmod(0o600)
        # Writing can take long, and a file may have appeared meanwhile.
        require_replaceable(path, force)
        receipt = _get_receipt_path(path, content=temporary_path)
        # The receipt is written first, so that a crash leaves no output without one. If the home directory is
        # read-only, the only consequence is that replacing this file later requires --force.
        with suppress(OSError):
            ensure_home_directory()
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
        temporary_path.replace(path)
    with suppress(OSError):
        for outdated in set(receipt.parent.iterdir()) - {receipt}:
            outdated.unlink()


def _get_receipt_directory(path: Path) -> Path:
    return get_home_path() / "outputs" / compute_sha256(os.fsencode(path.parent.resolve() / path.name))


def _get_receipt_path(path: Path, content: Path) -> Path:
    """Return the receipt that records that the bytes of the file `content` were written to `path`."""
    with content.open("rb") as file:
        return _get_receipt_directory(path) / hashlib.file_digest(file, "sha256").hexdigest()
