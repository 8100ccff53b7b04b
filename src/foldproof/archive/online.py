"""The online store of an archive: its location, and the payloads of its entries.

Payloads are JSON objects. `day` is a day number: that of the row's time, or where the model reads no time, that of the
day after the last ingestion's as-of. `row` has the posted values of the columns that the model or the config reads,
by field name (`to_field_name`).

- An event has `day` and `row`.
- A prediction also has `served_at` in Unix milliseconds, the `response`, and `features`.
- A loss has `day`: the last day of which rows may have been lost.

An entry's key is a digest of the row's id, or without one, of its values. So a corrected row has several events and
predictions with one key, as has a row that two replicas received at the same time.
"""

import base64
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from foldproof.archive.reader import Archive
from foldproof.config.types import ENV_PREFIX, is_redis_url, validate_store_address
from foldproof.data.encoding import RawMatrix
from foldproof.exceptions import UsageError
from foldproof.schemas.base import compute_key
from foldproof.storage.online_redis import RedisStore
from foldproof.storage.online_sqlite import SqliteStore
from foldproof.storage.online_store import Entry, OnlineStore
from foldproof.system.paths import get_home_path

# A posted row that the source has not delivered leaves the history when as-of is this many days after its day.
GRACE_DAYS = 7
_LOCATION_SUFFIX = ".location"


def open_online_store(archive: Archive) -> OnlineStore:
    """Return the store that the config of `archive` names, or the default one. It connects on first use.

    `archive` must have a log entry, whose digest distinguishes it from other archives that use the same Redis.
    """
    address, name = _resolve_address(archive)
    if isinstance(address, Path):
        return SqliteStore(address, name)
    return RedisStore(address, archive.log.digests[0][:16], name)


def may_have_online_store(archive: Archive) -> bool:
    """Return whether a replica may have written to the store of `archive`. Unlike reading, this creates no file."""
    if not archive.versions:
        return False
    address, _ = _resolve_address(archive)
    return not isinstance(address, Path) or address.exists()


def get_local_path(archive: Archive, suffix: str) -> Path:
    """Return the path of a file that the replicas of `archive` on this host share.

    A copy of the archive gets other files, so that it cannot trim the original's store. A moved one takes its own.
    """
    directory, location = get_home_path() / "online" / archive.log.digests[0][:16], archive.store.get_location("log")
    name = compute_key(location)[:16]
    if not (directory / f"{name}{_LOCATION_SUFFIX}").exists():
        with suppress(OSError):
            _adopt_moved_files(directory, name, location)
    return directory / f"{name}{suffix}"


def record_location(archive: Archive) -> None:
    """Record where `archive` lies, so that its local files can follow it when it is moved."""
    path = get_local_path(archive, _LOCATION_SUFFIX)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.write_bytes(os.fsencode(archive.store.get_location("log")))


def _adopt_moved_files(directory: Path, name: str, location: str) -> None:
    """Rename to `name` the newest files in `directory` whose recorded location no longer exists."""
    for record in sorted(directory.glob(f"*{_LOCATION_SUFFIX}"), key=lambda path: path.stat().st_mtime, reverse=True):
        previous = Path(os.fsdecode(record.read_bytes()))
        if previous.is_absolute() and not previous.exists():
            record.write_bytes(os.fsencode(location))
            for path in list(directory.glob(f"{record.stem}.*")):
                path.rename(directory / path.name.replace(record.stem, name))
            return


def _resolve_address(archive: Archive) -> tuple[Path | str, str]:
    """Return the SQLite path or Redis URL of the store, and its name for messages."""
    if archive.config is None or (setting := archive.config.serving.store) is None:
        return get_local_path(archive, ".sqlite"), "(SQLite, in FOLDPROOF_HOME)"
    address = setting
    if setting.startswith(ENV_PREFIX):
        variable = setting.removeprefix(ENV_PREFIX)
        if not (address := os.environ.get(variable, "")):
            raise UsageError(f"[serving] store: the environment variable {variable} is not set.")
        try:
            validate_store_address(address)
        except ValueError as error:
            raise UsageError(f"[serving] store: in the environment variable {variable}, {error}") from None
    if is_redis_url(address):
        return address, setting if setting.startswith(ENV_PREFIX) else "(Redis)"
    return archive.config.resolve_path(address.removeprefix("sqlite:///")), setting


def decode_payloads(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """Return the payload of each of `entries`."""
    payloads: list[dict[str, Any]] = json.loads(f"[{','.join(entry.payload for entry in entries)}]")
    return payloads


def encode_features(raw_matrix: RawMatrix, is_exact: bool) -> list[str]:
    """Encode each row of `raw_matrix` for a prediction's `features`: as float64 if `is_exact`, and else as float32."""
    return [base64.b64encode(row).decode() for row in raw_matrix.astype("<f8" if is_exact else "<f4", order="C")]


def decode_features(encoded: Sequence[str], feature_count: int) -> RawMatrix:
    """Return the raw matrix of `encoded`, the `features` of one version's predictions, in its encoder's order."""
    content = b"".join(map(base64.b64decode, encoded))
    is_exact = len(content) == 8 * feature_count * len(encoded)
    return np.frombuffer(content, "<f8" if is_exact else "<f4").reshape(len(encoded), feature_count)
