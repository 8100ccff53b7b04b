"""Checkpoints of the online store, by which a replica detects that the store has lost entries."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from foldproof.archive.reader import Archive
from foldproof.archive.served import find_store_checkpoint
from foldproof.data.arrays import to_day_number
from foldproof.storage.online_store import OnlineStore


class Checkpoint(NamedTuple):
    """A position that a log is known to have reached."""

    log_id: str
    sequence: int
    key: str  # of the entry at `sequence`, or empty if it is not known
    last_day: int  # the last day number of which the log may have held rows


def is_reached(store: OnlineStore, checkpoint: Checkpoint) -> bool:
    """Return whether the log in `store` still continues from `checkpoint`."""
    state, entries = store.read(max(0, checkpoint.sequence - 1), 1, with_predictions=False)
    is_replaced = any(
        entry.sequence == checkpoint.sequence and checkpoint.key not in ("", entry.key) for entry in entries
    )
    return state.log_id == checkpoint.log_id and state.last_sequence >= checkpoint.sequence and not is_replaced


def select_checkpoints(observed: Iterable[Checkpoint | None], archive: Archive) -> list[Checkpoint]:
    """Return the `observed` checkpoints of replicas, and the last one in `archive` unless one of them supersedes it.

    An ingestion cannot know whether rows were posted after it, so its `last_day` assumes that they were.
    """
    known = [checkpoint for checkpoint in observed if checkpoint]
    signed = find_store_checkpoint(archive)
    if not (signed and signed.last_sequence):
        return known
    if not any(other.log_id == signed.log_id and other.sequence >= signed.last_sequence for other in known):
        known.append(Checkpoint(signed.log_id, signed.last_sequence, "", to_day_number(signed.as_of) + 1))
    return known


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Read the checkpoint that a replica on this host last wrote to `path`, if any did."""
    with suppress(OSError, ValueError, TypeError):
        return Checkpoint(*json.loads(path.read_text()))
    return None


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically. A host with a read-only home directory does without it."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(checkpoint, file)
        Path(file.name).replace(path)
