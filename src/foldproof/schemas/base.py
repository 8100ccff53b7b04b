"""The base class of stored records, digests, version names, time windows and software versions."""

import hashlib
import json
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints
from pydantic_core import to_jsonable_python

from foldproof.config.types import FrozenModel

REF_PATTERN = r"^(objects|values|reports)/[0-9a-f]{64}\.(json|parquet|ubj|txt|html)$"
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
# An object's path in the archive. It contains the object's digest, and cannot point outside the archive.
Ref = Annotated[str, StringConstraints(pattern=REF_PATTERN)]
TEST_SPLIT = "test"
REFIT_SPLIT = "refit"
Changes = dict[str, tuple[Any, Any]]


class Record(FrozenModel):
    """A value that an archive stores. A field's `alias` is its stored key, where that differs from its name."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse stored JSON, which must use the stored keys."""
        return cls.model_validate_json(content, by_alias=True, by_name=False)

    def to_bytes(self) -> bytes:
        """Serialize the record as JSON with the stored keys."""
        return self.model_dump_json().encode()


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def get_ref_digest(ref: str) -> str:
    """Return the SHA-256 in the object reference `ref`."""
    return ref.rpartition("/")[2].partition(".")[0]


def compute_key(*parts: Any) -> str:
    """Return a cache key: a digest that changes whenever any of `parts` does."""
    return compute_sha256(json.dumps(to_jsonable_python(parts), sort_keys=True).encode())


def parse_version(version: str) -> tuple[date, int]:
    """Split `version`, like "2024-01-31.1", into its as-of date and run number."""
    return get_version_as_of(version), int(version.partition(".")[2])


def get_version_as_of(version: str) -> date:
    """Return the as-of date of `version`."""
    return date.fromisoformat(version.partition(".")[0])


def get_next_version(as_of: date, published: Iterable[str]) -> str:
    """Return the name of the next version for `as_of`, given the `published` version names."""
    previous_count = sum(get_version_as_of(version) == as_of for version in published)
    return f"{as_of}.{previous_count + 1}"


def _validate_version_date(version: str) -> str:
    get_version_as_of(version)
    return version


VersionName = Annotated[
    str, StringConstraints(pattern=r"^\d{4}-\d\d-\d\d\.\d{1,9}$"), AfterValidator(_validate_version_date)
]


class Window(Record):
    """An inclusive range of days. It is empty if `last` is before `first`."""

    first: date
    last: date

    def __contains__(self, day: date) -> bool:
        return self.first <= day <= self.last

    def __str__(self) -> str:
        return f"{self.first} to {self.last}" if self.first <= self.last else "no days"

    @property
    def length(self) -> int:
        """The number of days in the window."""
        return max(0, (self.last - self.first).days + 1)


class SplitWindows(Record):
    """The training and holdout windows of one split, which are separated by the label delay."""

    name: str
    train: Window
    holdout: Annotated[Window, Field(alias="scored")]
    # A holdout row is scored only if its label was known by the end of this day.
    label_cutoff: Annotated[date, Field(alias="known_by")]

    @property
    def train_label_cutoff(self) -> date:
        """The last day on which a training label may become known: the day before the holdout window."""
        return self.holdout.first - timedelta(1)


class Software(Record):
    """The software that produced a result. `source` is the digest of foldproof's source code."""

    source: Sha256
    python: str
    platform: str
    libraries: dict[str, str]

    def get_versions(self) -> dict[str, str]:
        """Return the version of each component, by display name."""
        return {
            "foldproof's source": self.source[:12],
            "python": self.python,
            "platform": self.platform,
        } | self.libraries


def flatten_dict(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten `nested` into a dict whose keys are dotted paths that start with `prefix`."""
    by_path: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            by_path |= flatten_dict(value, f"{prefix}{key}.")
        else:
            by_path[prefix + key] = value
    return by_path


def diff_dicts(before: dict[str, Any], after: dict[str, Any]) -> Changes:
    """Return the old and new value of each key that differs between `before` and `after`."""
    differing = [key for key in sorted(before | after) if before.get(key) != after.get(key)]
    return {key: (before.get(key), after.get(key)) for key in differing}
