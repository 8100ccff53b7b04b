"""S3 access through fsspec, and the store that a path or URL selects.

Credentials come from the standard AWS sources, and no message contains them. A log entry is committed by a PUT with
`If-None-Match: *`.
"""

import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from foldproof.config import Config
from foldproof.config.types import S3_SCHEME
from foldproof.exceptions import FoldproofError, Unavailable, UsageError
from foldproof.storage.base import DeletionResult, LocalStore, Store
from foldproof.system.software import import_optional

_CONCURRENT_WRITERS = 2  # SeaweedFS delays each additional writer by a second
_RETRY_DELAYS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds before each retry of a conflicting write
_UNSUPPORTED_CODES = ("NotImplemented", "501")


class S3Error(Unavailable):
    """A failed S3 request."""

    code = ""  # the S3 error code, or else the exception's type name


class S3Client:
    """An fsspec file system for one S3 URL, with errors translated to `S3Error`."""

    def __init__(self, url: str, alias: str | None = None) -> None:
        """Prepare access to `url`. Messages call it `alias`, if that is given."""
        self.url = url.rstrip("/")
        self._display_name = alias or self.url
        self.root = self.url.removeprefix(S3_SCHEME)
        # Other machines write too, so listings are not cached.
        self._filesystem = _create_prefix_filesystem_class(import_optional("s3fs").S3FileSystem)(
            use_listings_cache=False, skip_instance_cache=True, max_concurrency=1
        )
        self._filesystem.retries = 2  # botocore retries within each of these

    @contextmanager
    def open_filesystem(self) -> Iterator[Any]:
        """Yield the file system, and convert any failure except a missing file to `S3Error`."""
        try:
            yield self._filesystem
        except FoldproofError:
            raise
        except Exception as error:
            code = _get_error_code(error)
            is_transient = False
            if code == "NoSuchBucket":
                fix = "Create the bucket, or correct its name."
            elif isinstance(error, FileNotFoundError):
                raise
            elif isinstance(error, PermissionError) or any(word in code for word in ("Credential", "Profile", "Token")):
                fix = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what they may do."
            else:
                is_transient = True
                fix = "Check that the store is up and, if it is not Amazon's, that AWS_ENDPOINT_URL names it."
            problem = f"Cannot use {self._display_name} ({code})."
            failure = S3Error(f"{problem} {fix} Then run again; all versions are intact.")
            failure.code, failure.is_transient = code, is_transient
            raise failure from None


def _get_error_code(error: Exception) -> str:
    """Return the S3 error code or the type name of `error`, never its message, which may quote the request."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict) and (code := response.get("Error", {}).get("Code")):
        return str(code)
    return type(error).__name__


@cache
def _create_prefix_filesystem_class(s3fs: Any) -> Any:
    """Return a subclass of `s3fs` that works with credentials that are limited to a key prefix."""

    class FileSystem(s3fs):  # type: ignore[misc]
        """An S3 file system that resolves an ambiguous 403 response by listing."""

        async def _info(self, path: str, *args: Any, **kwargs: Any) -> Any:
            """Return the metadata of `path`. With prefix-limited credentials, S3 returns 403 for directories too.

            It also returns 403 for a missing key, so both cases are resolved by listing.
            """
            try:
                return await super()._info(path, *args, **kwargs)
            except PermissionError as error:
                denied = error
            bucket, key, _ = self.split_path(path)

            async def find_first_key(prefix: str) -> str | None:
                page = await self._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
                return next((entry["Key"] for entry in page.get("Contents", ())), None)

            if await find_first_key(f"{key}/".lstrip("/")):
                return {"name": f"{bucket}/{key}".rstrip("/"), "type": "directory", "size": 0}
            exists = False
            with suppress(PermissionError):  # the prefix itself lies outside what may be listed
                exists = await find_first_key(key) == key
            raise denied if exists else FileNotFoundError(path)

    return FileSystem


@dataclass(frozen=True)
class _ObjectVersion:
    """One version of an object in a versioned bucket."""

    name: str
    version_id: str
    size: int


class S3Store(Store):
    """A store under an S3 URL."""

    remote = True

    def __init__(self, url: str) -> None:
        self._s3 = S3Client(url)

    def __str__(self) -> str:
        return self._s3.url

    def exists(self) -> bool:
        """Return whether any object exists under the store's URL."""
        return bool(self.list_names("."))

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names in `directory`, or in the root if it is "."."""
        path = self._s3.root if directory == "." else self._get_path(directory)
        with suppress(FileNotFoundError), self._s3.open_filesystem() as filesystem:
            inside = (key.removeprefix(path).strip("/") for key in filesystem.ls(path))
            return sorted({f"{directory}/{name}" for name in inside if name})
        return []

    def get_size(self, name: str) -> int:
        """Return the size of the file `name` in bytes. Raise `FileNotFoundError` if it does not exist."""
        with self._s3.open_filesystem() as filesystem:
            if (entry := filesystem.info(self._get_path(name)))["type"] != "file":
                raise FileNotFoundError(name)
            return int(entry["size"])

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        with self._s3.open_filesystem() as filesystem:
            return bytes(filesystem.cat_file(self._get_path(name)))

    def write(self, name: str, content: bytes, *, exclusive: bool = False) -> None:
        """Upload `content` as `name`. With `exclusive`, raise `FileExistsError` if it exists with other content."""
        try:
            self._put(name, content, exclusive)
        except Unavailable:
            if not exclusive:
                raise
            # Stores report a write conflict differently, and a retried request conflicts with its first attempt.
            if (stored_content := self._read_if_exists(name)) is None:
                raise
            if stored_content != content:
                raise FileExistsError(name) from None

    def delete(self, name: str) -> None:
        """Delete the file `name`. A versioned bucket only adds a delete marker."""
        with self._s3.open_filesystem() as filesystem:
            filesystem.rm_file(self._get_path(name))

    def erase(self, names: Collection[str]) -> DeletionResult:
        """Delete the files in `names` and all their object versions, including those that a previous prune hid.

        In a versioned bucket, a plain delete only adds a delete marker.
        """
        deleted = super().erase(names)
        try:
            object_versions = list(self._list_versions(names))
        except S3Error:
            return DeletionResult({}, sorted(names)) if self._is_versioned() else deleted
        sizes, remaining = dict(deleted.sizes), set()
        for object_version in object_versions:
            try:
                self._call_s3(
                    "delete_object", Key=self._get_object_key(object_version.name), VersionId=object_version.version_id
                )
                sizes[object_version.name] = object_version.size
            except S3Error:
                remaining.add(object_version.name)
        return DeletionResult({name: size for name, size in sizes.items() if name not in remaining}, sorted(remaining))

    def require_exclusive_writes(self) -> None:
        """Raise `UsageError` unless exactly one of two concurrent conditional writes succeeds.

        Some stores ignore the condition, and some evaluate it too early.
        """
        name = _create_temporary_name()
        contents = [b"%d" % number for number in range(_CONCURRENT_WRITERS)]
        with ThreadPoolExecutor(_CONCURRENT_WRITERS) as pool:
            futures = {content: pool.submit(self._put, name, content, True) for content in contents}
        committed = {content for content, future in futures.items() if not future.exception()}
        failures = [failure for future in futures.values() if (failure := future.exception())]
        if not any(isinstance(failure, S3Error) and failure.code in _UNSUPPORTED_CODES for failure in failures):
            # A retried request conflicts with its first attempt, although that attempt succeeded.
            if stored_content := self._read_if_exists(name):
                committed.add(stored_content)
            if not committed:
                raise failures[0]
        with suppress(Unavailable):
            self.delete(name)
        if len(committed) != 1:
            raise UsageError(
                f"The store of {self} does not enforce conditional writes (If-None-Match): {len(committed)} of "
                f"{_CONCURRENT_WRITERS} concurrent writes succeeded, so two machines could overwrite "
                "each other's log entries. Upgrade the store, or use another."
            )

    def _put(self, name: str, content: bytes, exclusive: bool) -> None:
        for retry_delay in (*_RETRY_DELAYS, None):
            try:
                with self._s3.open_filesystem() as filesystem:
                    filesystem.pipe_file(self._get_path(name), content, mode="create" if exclusive else "overwrite")
                return
            except S3Error as failure:
                # S3 asks for this retry, which botocore does not make.
                if failure.code != "ConditionalRequestConflict" or retry_delay is None:
                    raise
                time.sleep(retry_delay)

    def _read_if_exists(self, name: str) -> bytes | None:
        return self.read_bytes(name) if self.contains(name) else None

    def _list_versions(self, names: Collection[str]) -> Iterator[_ObjectVersion]:
        for directory in {name.partition("/")[0] for name in names}:
            yield from (
                object_version
                for object_version in self._list_directory_versions(directory)
                if object_version.name in names
            )

    def _list_directory_versions(self, directory: str) -> Iterator[_ObjectVersion]:
        prefix = self._get_object_key(f"{directory}/")
        markers: dict[str, str] = {}
        while True:
            page = self._call_s3("list_object_versions", Prefix=prefix, **markers)
            for entry in page.get("Versions", ()):
                yield _ObjectVersion(
                    f"{directory}/{entry['Key'].removeprefix(prefix)}", entry["VersionId"], entry["Size"]
                )
            if not page.get("IsTruncated"):
                return
            markers = {
                marker: page[f"Next{marker}"]
                for marker in ("KeyMarker", "VersionIdMarker")
                if page.get(f"Next{marker}")
            }

    def _is_versioned(self) -> bool:
        """Return whether the bucket is versioned, by deleting a nonexistent key, which needs only write permission."""
        response = self._call_s3("delete_object", Key=self._get_object_key(_create_temporary_name()))
        return bool(response.get("DeleteMarker") or response.get("VersionId"))

    def _call_s3(self, operation: str, **arguments: str) -> Any:
        with self._s3.open_filesystem() as filesystem:
            return filesystem.call_s3(operation, Bucket=self._s3.root.partition("/")[0], **arguments)

    def _get_object_key(self, name: str) -> str:
        return self._get_path(name).partition("/")[2]

    def _get_path(self, name: str) -> str:
        return f"{self._s3.root}/{name}"


def _create_temporary_name() -> str:
    return f"partial/{os.urandom(16).hex()}"


def open_store(location: str) -> Store:
    """Return the store at `location`, an S3 URL or a local path."""
    return S3Store(location) if location.startswith(S3_SCHEME) else LocalStore(Path(location))


def open_config_store(config: Config) -> Store:
    """Return the store of the archive that `config` names."""
    return open_store(config.archive_location)
