"""Discovery of a source's data files, on disk and in S3.

Files inside Delta, Iceberg and Hudi tables are refused: those directories keep superseded files, and only the table's
log identifies the current ones.
"""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from urllib.parse import unquote

from foldproof.config.types import S3_SCHEME, parse_location
from foldproof.exceptions import EmptySourceError, UsageError, create_refusal
from foldproof.exceptions import format_list as format_names
from foldproof.schemas.base import compute_key, compute_sha256
from foldproof.sources import limits
from foldproof.storage.s3 import S3Client
from foldproof.system.processes import parallel_map

SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", ".xlsm")
# These are refused, since skipping one silently could lose a daily partition.
UNSUPPORTED_SUFFIXES = (
    ".xls",
    ".xlsb",
    ".ods",
    ".zip",
    ".bz2",
    ".xz",
    ".zst",
    ".7z",
    ".feather",
    ".arrow",
    ".orc",
    ".avro",
)
# These may contain either rows or documentation.
_AMBIGUOUS_SUFFIXES = (".json", ".txt", ".dat")
_SPARK_JSON = re.compile(r"part-.*\.json(\.gz)?")
# Job markers, Parquet summaries, checksums and Office's lock files, none of which holds rows.
_MARKER = re.compile(
    r"(?i)_?(success|done|ready)|_(common_)?metadata|_(started|committed)_\w+|.*\.(crc|md5|sha\d+|done|ok)|~\$.*"
    r"|.*_\$folder\$"
)
# Returns the entry names of a directory, or none if it cannot be listed.
DirectoryLister = Callable[[PurePath], Collection[str]]
_TABLE_FILE_SUFFIXES = (".parquet", ".pq", ".orc", ".avro")
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?")
_RECURSIVE_GLOB = "**/*"
_EMPTY_GZIP_BYTES = 20


def filter_data_files(names: Iterable[str], pattern: str) -> list[str]:
    """Return the sorted `names` that are data files. A suffix in the glob `pattern`, like *.txt, also qualifies."""
    glob_suffix = PurePosixPath(pattern).suffix
    visible = [name for name in sorted(names) if not _is_hidden(PurePosixPath(name))]
    data_names = [name for name in visible if _is_data_file(PurePosixPath(name), glob_suffix)]
    _require_no_ambiguous_sibling(data_names, sorted(set(visible).difference(data_names)))
    return data_names


def list_skipped(names: Iterable[str], data_names: Iterable[str]) -> list[str]:
    """Return the sorted `names` that are not read, except for markers and paths that a leading dot hides."""

    def is_reported(name: PurePosixPath) -> bool:
        return not (_MARKER.fullmatch(name.name) or any(part.startswith(".") for part in name.parts))

    return [name for name in sorted(set(names).difference(data_names)) if is_reported(PurePosixPath(name))]


def _is_hidden(name: PurePosixPath) -> bool:
    return ".tmp." in name.name.lower() or any(part[0] in "._~" and "=" not in part for part in name.parts)


def _is_data_file(name: PurePosixPath, glob_suffix: str) -> bool:
    lower = name.name.lower()
    has_data_suffix = lower.removesuffix(".gz").endswith(SUFFIXES + UNSUPPORTED_SUFFIXES) or (
        glob_suffix and name.suffix == glob_suffix
    )
    return bool(has_data_suffix or _SPARK_JSON.fullmatch(lower))


def _require_no_ambiguous_sibling(data_names: Sequence[str], other_names: Sequence[str]) -> None:
    """Refuse a file in `other_names` that may be a missing member of a series in `data_names`.

    2024-02-19.json next to 2024-02-19.csv is a sidecar file. Next to 2024-02-18.csv alone, it may contain that day's
    rows.
    """
    ambiguous_names = [name for name in other_names if name.lower().removesuffix(".gz").endswith(_AMBIGUOUS_SUFFIXES)]
    stems = {_get_stem(name): name for name in data_names} if ambiguous_names else {}
    series = {_mask_digits(stem): name for stem, name in stems.items()}
    for name in ambiguous_names:
        if _get_stem(name) not in stems and (sibling := series.get(_mask_digits(_get_stem(name)))):
            raise create_refusal(
                "source",
                f"{name} is named like {sibling}, but its suffix is not that of a data file. If it holds rows, end "
                "its name in .jsonl for a JSON object on each line, or in .csv. Otherwise move it away.",
            )


def _get_stem(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[0]


def _mask_digits(stem: str) -> str:
    return re.sub(r"\d+", "0", stem)


def require_no_table_format(files: Iterable[tuple[str, PurePath]], list_directory: DirectoryLister) -> None:
    """Refuse a file inside a Delta, Iceberg or Hudi table. `files` are pairs of a name and a full path."""
    file_by_directory: dict[PurePath, str] = {}
    for name, path in files:
        if name.lower().endswith(_TABLE_FILE_SUFFIXES):
            for directory in path.parents:
                file_by_directory.setdefault(directory, name)
    formats = parallel_map(
        lambda directory: _detect_table_format(directory, list_directory), file_by_directory, io_bound=True
    )
    for (directory, name), table_format in zip(file_by_directory.items(), formats, strict=True):
        if table_format:
            message = (
                f"{name} belongs to the {table_format} table {directory.name!r}. "
                "Its directory keeps deleted and superseded rows, so single files of it are not read. "
            )
            if table_format == "Delta":
                message += "Make the table's own directory the source."
            else:
                message += "Export the table's current rows to a plain directory, and make that the source."
            raise create_refusal("source", message)


def _detect_table_format(directory: PurePath, list_directory: DirectoryLister) -> str | None:
    names = list_directory(directory)
    if "_delta_log" in names:
        return "Delta"
    if ".hoodie" in names:
        return "Hudi"
    if "metadata" in names and any(map(_ICEBERG_METADATA.fullmatch, list_directory(directory / "metadata"))):
        return "Iceberg"
    return None


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, or one day of a queried table, with its digest and a function that reads its bytes."""

    name: str  # relative to the source, so that it can be archived and shown
    sha256: str
    read: Callable[[], bytes]
    size: int
    metadata_digest: str | None = None  # a digest of the object store's metadata, which changes with the content
    skipped_names: tuple[str, ...] = ()  # the files of the same source that are not read
    duplicate_names: tuple[str, ...] = ()  # the other files of the same source that have this identity
    # Set only for rows from a database, a Delta table or a frame:
    suffix: str = ""
    table_version: int | None = None
    table_last_day: date = date.min  # the table's last day, if later rows were not read

    @classmethod
    def from_path(cls, path: Path, name: str | None = None) -> "SourceFile":
        """Create a `SourceFile` for the local `path`, and compute its digest."""

        def read() -> bytes:
            with _refuse_os_errors(name or str(path)):
                return path.read_bytes()

        with _refuse_os_errors(name or str(path)):
            size = path.stat().st_size
            _require_readable(name or path.name, size)
            with path.open("rb") as file:
                return cls(name or path.name, hashlib.file_digest(file, "sha256").hexdigest(), read, size)

    @classmethod
    def from_s3(
        cls, s3: S3Client, object_info: dict[str, Any], name: str, known_digests: Mapping[str, str]
    ) -> "SourceFile":
        """Create a `SourceFile` for an S3 object, which is downloaded unless `known_digests` has its digest."""

        def read() -> bytes:
            try:
                with s3.open_filesystem() as files:
                    return bytes(files.cat_file(object_info["name"]))
            except FileNotFoundError:
                raise create_refusal("source", f"{name} was removed while the source was read. Run again.") from None

        _require_readable(name, object_info["size"])
        stamp = compute_key(name, object_info["ETag"], object_info["LastModified"], object_info["size"])
        return cls(name, known_digests.get(stamp) or compute_sha256(read()), read, object_info["size"], stamp)

    @property
    def hive_partitions(self) -> dict[str, str | None]:
        """The Hive partition values in the file's path, like date=2020-01-31."""
        pairs = (unquote(part).partition("=") for part in PurePosixPath(self.name).parent.parts if "=" in part)
        return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, _, value in pairs}

    @property
    def identity(self) -> str:
        """A key of the content and the Hive partition values, which is equal for duplicates of a file."""
        return (
            compute_key(self.sha256, self.hive_partitions) if "=" in self.name and self.hive_partitions else self.sha256
        )

    @property
    def is_empty_part(self) -> bool:
        """Whether this is Spark's file for an empty partition. Any other empty file is a failed export."""
        name = PurePosixPath(self.name).name
        return name.startswith("part-") and self.size == (_EMPTY_GZIP_BYTES if name.endswith(".gz") else 0)

    def read_verified(self) -> bytes:
        """Read the file's bytes, and refuse them if they no longer match `sha256`."""
        content = self.read()
        if compute_sha256(content) != self.sha256:
            raise create_refusal("source", f"{self.name} changed while it was read. Run again once it is complete.")
        return content


@contextmanager
def _refuse_os_errors(name: str) -> Iterator[None]:
    """Report an `OSError` under the file's `name`. Its full path may be the value of an `env:` variable."""
    try:
        yield
    except OSError as error:
        raise create_refusal("source", f"Cannot read {name}: {error.strerror}.") from None


def find_file(location: str) -> SourceFile:
    """Return the single file at `location`, a local path or an S3 URL."""
    if parse_location(location).startswith(S3_SCHEME):
        if file := _find_s3_object(S3Client(location), {}):
            return file
    elif Path(location).is_file():
        return SourceFile.from_path(Path(location))
    raise UsageError(f"{location} is not a file.")


def find_files(
    source: str,
    directory: Path,
    archive: str = "",
    known_digests: Mapping[str, str] = {},
    alias: str | None = None,
    section_name: str = "[data]",
) -> list[SourceFile]:
    """Return the data files of the file, directory or glob `source`, without duplicates or files in `archive`.

    A relative `source` starts at `directory`. Messages name it `alias`, if that is given, and refer to the config
    section `section_name`.
    """
    if source.startswith(S3_SCHEME):
        files, skipped_names = _find_s3_files(S3Client(source, alias), archive, known_digests)
    else:
        files, skipped_names = _find_local_files(source, directory, archive)
    distinct: dict[str, list[SourceFile]] = {}
    for file in files:
        if not file.is_empty_part:
            distinct.setdefault(file.identity, []).append(file)
    if not distinct:
        message = (
            f"The source {alias or source!r} holds no data file ({', '.join(SUFFIXES)}). "
            f"Check `source` in {section_name}."
        )
        if S3_SCHEME not in source:
            message += " A relative path starts at the config's directory."
        if skipped_names:
            message += f" Skipped because of their names: {format_names(skipped_names)}."
        elif not source.startswith(S3_SCHEME) and _is_empty_directory(source, directory):
            raise EmptySourceError.from_message(message)
        raise create_refusal("source", message)
    return [
        replace(file, skipped_names=skipped_names, duplicate_names=tuple(duplicate.name for duplicate in duplicates))
        for file, *duplicates in distinct.values()
    ]


def _is_empty_directory(source: str, directory: Path) -> bool:
    """Test whether `source`, up to any wildcard, is a directory with only markers, hidden files and empty parts.

    Any other file there may be one that a mistyped pattern does not match.
    """
    parts = Path(source).expanduser().parts
    root = directory.joinpath(*(_split_at_wildcard(parts)[0] if glob.has_magic(source) else parts))
    if not (root.is_dir() and os.access(root, os.R_OK | os.X_OK)):
        return False
    paths = (path for path in root.rglob("*") if not path.is_dir() and list_skipped([str(path.relative_to(root))], []))
    return all(path.name.startswith("part-") and SourceFile.from_path(path, path.name).is_empty_part for path in paths)


def _find_local_files(source: str, directory: Path, archive: str) -> tuple[Iterable[SourceFile], tuple[str, ...]]:
    parts = Path(source).expanduser().parts
    if (path := directory.joinpath(*parts)).is_file():
        _require_no_local_table_format(path.parent, [path.name])
        return [SourceFile.from_path(path, path.name)], ()
    prefix, pattern = (parts, _RECURSIVE_GLOB) if path.is_dir() else _split_at_wildcard(parts)
    root = directory.joinpath(*prefix)

    def is_source_file(name: str) -> bool:
        return (root / name).is_file() and not (archive and os.path.realpath(root / name).startswith(archive + os.sep))

    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    names, skipped_names = _split_names(matches, pattern, is_source_file)
    _require_no_local_table_format(root, names)
    return parallel_map(lambda name: SourceFile.from_path(root / name, name), names), skipped_names


def _split_names(
    matches: Collection[str], pattern: str, is_source_file: Callable[[str], bool]
) -> tuple[list[str], tuple[str, ...]]:
    """Split the `matches` of a glob `pattern` into the files to read and the skipped files to report."""
    data_names = filter_data_files(matches, pattern)
    return list(filter(is_source_file, data_names)), tuple(filter(is_source_file, list_skipped(matches, data_names)))


def _require_no_local_table_format(root: Path, names: list[str]) -> None:
    def list_directory(directory: PurePath) -> list[str]:
        with suppress(OSError):
            return [entry.name for entry in Path(directory).iterdir()]
        return []

    require_no_table_format(((name, (root / name).resolve()) for name in names), list_directory)


def _require_no_s3_table_format(s3: S3Client, root: str, names: list[str]) -> None:
    require_no_table_format(((name, PurePosixPath(root, name)) for name in names), partial(_list_s3_directory, s3))


def _list_s3_directory(s3: S3Client, directory: PurePath) -> list[str]:
    # Credentials that are limited to a prefix may not list what is above it.
    with s3.open_filesystem() as files, suppress(FileNotFoundError, PermissionError):
        return [PurePosixPath(key).name for key in files.ls(str(directory))] if directory.name else []
    return []


def _find_s3_files(
    s3: S3Client, archive: str, known_digests: Mapping[str, str]
) -> tuple[Iterable[SourceFile], tuple[str, ...]]:
    parts, is_glob = s3.root.split("/"), glob.has_magic(s3.root)
    if not is_glob and (file := _find_s3_object(s3, known_digests)):
        _require_no_s3_table_format(s3, s3.root.rpartition("/")[0], [file.name])
        return [file], ()
    prefix, pattern = _split_at_wildcard(parts) if is_glob else (parts, _RECURSIVE_GLOB)
    root = "/".join(prefix)
    objects = {}
    with suppress(FileNotFoundError), s3.open_filesystem() as files:
        matches = files.glob(f"{root}/{pattern}", detail=True)
        objects = {key.removeprefix(f"{root}/"): details for key, details in matches.items()}

    def is_source_file(name: str) -> bool:
        return objects[name]["type"] == "file" and not (
            archive and f"{S3_SCHEME}{root}/{name}".startswith(f"{archive}/")
        )

    names, skipped_names = _split_names(objects, pattern, is_source_file)
    if names:
        _require_no_s3_table_format(s3, root, names)
    found = parallel_map(lambda name: SourceFile.from_s3(s3, objects[name], name, known_digests), names, io_bound=True)
    return found, skipped_names


def _find_s3_object(s3: S3Client, known_digests: Mapping[str, str]) -> SourceFile | None:
    with suppress(FileNotFoundError), s3.open_filesystem() as files:
        if "/" in s3.root and (object_info := files.info(s3.root))["type"] == "file":
            return SourceFile.from_s3(s3, object_info, s3.root.rpartition("/")[2], known_digests)
    return None


def _split_at_wildcard(parts: Sequence[str]) -> tuple[Sequence[str], str]:
    """Split path `parts` into the prefix without wildcards and the remaining glob pattern."""
    prefix_length = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    return parts[:prefix_length], "/".join(parts[prefix_length:])


def _require_readable(name: str, size: int) -> None:
    if name.lower().endswith(UNSUPPORTED_SUFFIXES):
        raise create_refusal(
            "source", f"{name} cannot be read. Save it as one of {', '.join(SUFFIXES)}, or move it away."
        )
    if size > limits.MAX_FILE_BYTES:
        raise limits.create_limit_error(name, f"has {size:,} bytes, and the limit is {limits.MAX_FILE_BYTES:,}")


def is_delta_table(location: str, alias: str | None) -> bool:
    """Return whether `location`, a local path or an S3 URL, is the root directory of a Delta table."""
    if not location.startswith(S3_SCHEME):
        return Path(location, "_delta_log").is_dir()
    s3 = S3Client(location, alias)
    return not glob.has_magic(s3.root) and bool(_list_s3_directory(s3, PurePosixPath(s3.root, "_delta_log")))
