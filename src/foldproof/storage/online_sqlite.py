"""The online store in an SQLite file, which the processes of one host share."""

import os
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from foldproof.storage.online_store import PAGE_SIZE, TIMEOUT_SECONDS, Entry, LogState, NewEntry, OnlineStore, Page

_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 8388608;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (sequence INTEGER PRIMARY KEY, kind TEXT, key TEXT, payload TEXT);
CREATE TABLE IF NOT EXISTS log (log_id TEXT, last_sequence INTEGER, deleted_count INTEGER, trimmed_by INTEGER);
CREATE TABLE IF NOT EXISTS secrets (name TEXT PRIMARY KEY, value TEXT);
"""
# `log.last_sequence` is only a lower bound, so that an append writes one table.
_SELECT_STATE = """
SELECT log_id, max(last_sequence, coalesce((SELECT max(sequence) FROM entries), 0)), deleted_count, trimmed_by FROM log
"""
_SELECT_ENTRIES = """
SELECT sequence, kind, key, CASE WHEN ? OR kind != 'prediction' THEN payload ELSE '' END AS payload
FROM entries WHERE sequence > ? ORDER BY sequence LIMIT ?
"""
_SELECT_LINES = f"""
SELECT CAST(group_concat(sequence || char(9) || kind || char(9) || key || char(9) || payload, char(10)) AS BLOB)
FROM ({_SELECT_ENTRIES})
"""


class SqliteStore(OnlineStore):
    """An online store in the file `path`, which only its owner may read."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(name)
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._is_synchronous: bool | None = None

    def read(self, after: int, limit: int = PAGE_SIZE, *, with_predictions: bool = True) -> Page:
        """Read a page in one snapshot."""
        with self._open_transaction("BEGIN") as connection:
            return Page(_read_state(connection), _read_entries(connection, after, limit, with_predictions))

    def read_lines(self, after: int, limit: int) -> tuple[LogState, bytes]:
        """Read a page in one snapshot, as lines that SQLite joins."""
        with self._open_transaction("BEGIN") as connection:
            state = _read_state(connection)
            return state, connection.execute(_SELECT_LINES, [False, after, limit]).fetchone()[0] or b""

    def append(self, entries: Sequence[NewEntry], after: int, max_entries: int | None = None) -> Page:
        """Append `entries` in one transaction."""
        # No response is sent before its prediction is on disk, and that flush includes the event.
        is_synchronous = not entries or entries[-1].kind != "event"
        with self._open_transaction("BEGIN IMMEDIATE", is_synchronous) as connection:
            state = _ensure_log(connection)
            if max_entries is not None and state.entry_count > max_entries:
                raise self.create_full_error()
            _insert_entries(connection, entries, state.last_sequence)
            state = state._replace(last_sequence=state.last_sequence + len(entries))
            return Page(state, _read_entries(connection, after, -1, with_predictions=False))

    def append_loss(self, entry: NewEntry, min_sequence: int) -> None:
        """Append `entry`, and count the entries again."""
        with self._open_transaction("BEGIN IMMEDIATE", True) as connection:
            last_sequence = max(_ensure_log(connection).last_sequence, min_sequence)
            connection.execute("UPDATE log SET deleted_count = ? - (SELECT count(*) FROM entries)", [last_sequence])
            _insert_entries(connection, [entry], last_sequence)

    def ensure_secret(self, candidate: str) -> str:
        """Insert `candidate` unless there is a secret, and read it, in one transaction."""
        with self._open_transaction("BEGIN IMMEDIATE", True) as connection:
            connection.execute("INSERT OR IGNORE INTO secrets VALUES ('control', ?)", [candidate])
            return str(connection.execute("SELECT value FROM secrets WHERE name = 'control'").fetchone()[0])

    def delete(self, sequences: Sequence[int], archive_sequence: int) -> None:
        """Delete `sequences`, and their copies in the write-ahead log."""
        super().delete(sequences, archive_sequence)
        if sequences:
            with self._open_transaction("PRAGMA wal_checkpoint(TRUNCATE)"):
                pass

    def close(self) -> None:
        """Close the connection. The next call opens a new one."""
        if self._connection:
            self._connection.close()
        self._connection = self._is_synchronous = None

    def _delete_batch(self, sequences: Sequence[int], archive_sequence: int) -> None:
        with self._open_transaction("BEGIN IMMEDIATE", True) as connection:
            last_sequence = _read_state(connection).last_sequence
            deleted = connection.executemany("DELETE FROM entries WHERE sequence = ?", zip(sequences))
            connection.execute(
                "UPDATE log SET last_sequence = ?, deleted_count = deleted_count + ?, trimmed_by = max(trimmed_by, ?)",
                [last_sequence, deleted.rowcount, archive_sequence],
            )

    @contextmanager
    def _open_transaction(self, statement: str, is_synchronous: bool | None = None) -> Iterator[sqlite3.Connection]:
        """Execute `statement`, yield the connection, and commit. Convert errors to `Unavailable`."""
        try:
            connection = self._connect()
            if is_synchronous not in (None, self._is_synchronous):
                connection.execute(f"PRAGMA synchronous = {'FULL' if is_synchronous else 'NORMAL'}")
                self._is_synchronous = is_synchronous
            with connection:
                connection.execute(statement).fetchall()
                yield connection
        except (sqlite3.Error, OSError) as error:
            self.close()
            reason = error.strerror or "it is locked" if isinstance(error, OSError) else error
            raise self.create_error(f"cannot be used: {reason}. Check the file and its disk.") from None

    def _connect(self) -> sqlite3.Connection:
        # An open connection would continue on a deleted or replaced file, which no other process sees.
        if self._connection and _get_inode(self._path) == self._inode:
            return self._connection
        self.close()
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite does not wait for another process that is switching the same file to WAL mode.
        with FileLock(f"{self._path}.lock", TIMEOUT_SECONDS):
            if not self._path.exists():
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._path.touch(0o600)
            self._inode = _get_inode(self._path)
            self._connection = sqlite3.connect(
                self._path, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.executescript(_SETUP)
        return self._connection


def _get_inode(path: Path) -> int:
    try:
        return os.stat(path).st_ino  # noqa: PTH116
    except FileNotFoundError:
        return -1


def _read_state(connection: sqlite3.Connection) -> LogState:
    return LogState(*connection.execute(_SELECT_STATE).fetchone() or ("", 0, 0, 0))


def _ensure_log(connection: sqlite3.Connection) -> LogState:
    """Return the state of the log, which is created if there is none."""
    if (state := _read_state(connection)).log_id:
        return state
    connection.execute("INSERT INTO log VALUES (?, 0, 0, 0)", [secrets.token_hex(16)])
    return _read_state(connection)


def _read_entries(connection: sqlite3.Connection, after: int, limit: int, with_predictions: bool) -> list[Entry]:
    return list(map(Entry._make, connection.execute(_SELECT_ENTRIES, [with_predictions, after, limit])))


def _insert_entries(connection: sqlite3.Connection, entries: Sequence[NewEntry], last_sequence: int) -> None:
    rows = ((sequence, *entry) for sequence, entry in enumerate(entries, last_sequence + 1))
    connection.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)
