"""The resolution of a `source` setting to its address and its files."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from foldproof.config.sections import DataSettings, TableLocation
from foldproof.config.types import ENV_PREFIX, S3_SCHEME, is_database, validate_address
from foldproof.exceptions import UsageError
from foldproof.sources.files import SourceFile, find_files, is_delta_table
from foldproof.sources.queries import (
    QueryableTable,
    RequestedDays,
    scan_delta_table,
    scan_frame,
    split_into_daily_files,
)


class SourceResolver:
    """A resolver of `source` settings to files. Tables of one database share a snapshot until it is closed."""

    def __init__(self, directory: Path, archive: str = "", known_digests: Mapping[str, str] = {}) -> None:
        self._directory, self._archive, self._known_digests = directory, archive, known_digests
        self._exit_stack = ExitStack()
        self._snapshots: dict[str, Any] = {}

    def list_files(self, data: DataSettings, requested: RequestedDays, frame: object = None) -> list[SourceFile]:
        """Return the files of the source that `data` names, or of `frame` if that is given."""
        if frame is not None:
            return split_into_daily_files(scan_frame(frame, "the frame"), data, requested)
        source, alias = resolve_address(data), get_alias(data)
        try:
            if rows := self._open_table(source, data, alias):
                return split_into_daily_files(rows, data, requested)
            return find_files(source, self._directory, self._archive, self._known_digests, alias, data.section_name)
        except OSError as error:
            if alias is None or not error.strerror:
                raise
            # The error's file name is the variable's value.
            raise UsageError(f"Cannot read {alias}: {error.strerror}.") from None

    def close(self) -> None:
        """Close the open database snapshots."""
        self._exit_stack.close()

    def _open_table(self, source: str, data: DataSettings, alias: str | None) -> QueryableTable | None:
        if is_database(source):
            from foldproof.sources.databases import DatabaseTable, open_snapshot  # SQLAlchemy is slow to load

            if source not in self._snapshots:
                self._snapshots[source] = self._exit_stack.enter_context(open_snapshot(source, self._directory, alias))
            return DatabaseTable(self._snapshots[source], data.table, data.query)
        if data.table or data.query:
            raise UsageError('`table` and `query` need a database as `source`, like "sqlite:///shop.db".')
        location = (
            source.rstrip("/") if source.startswith(S3_SCHEME) else str(self._directory / Path(source).expanduser())
        )
        return scan_delta_table(location, alias) if is_delta_table(location, alias) else None


def resolve_address(data: TableLocation) -> str:
    """Return `data.source`, with `env:NAME` replaced by the validated value of that environment variable."""
    if data.source is None:
        raise UsageError(f"{data.section_name} source is missing. Set it, or pass a frame to `foldproof.run`.")
    if not data.source.startswith(ENV_PREFIX):
        return data.source
    variable = data.source.removeprefix(ENV_PREFIX)
    if not (address := os.environ.get(variable)):
        raise UsageError(f"{data.section_name} source: the environment variable {variable} is not set.")
    try:
        return validate_address(address)
    except ValueError as error:
        raise UsageError(f"{data.section_name} source: in the environment variable {variable}, {error}") from None


def get_alias(data: TableLocation) -> str | None:
    """Return "env:NAME" for a source in the environment. Messages and events use it instead of the value."""
    return data.source if data.source and data.source.startswith(ENV_PREFIX) else None
