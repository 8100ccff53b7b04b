"""Installed software: its versions, its source digest and optional dependencies.

Cached results are reused only if the versions and the source digest are unchanged.
"""

import hashlib
import os
import platform
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from foldproof.exceptions import MissingExtraError
from foldproof.schemas.base import Software

_LIBRARIES = (
    "foldproof",
    "great-expectations",
    "imbalanced-learn",
    "lightgbm",
    "numpy",
    "pandas",
    "polars",
    "prefect",
    "pyarrow",
    "scikit-learn",
    "scipy",
    "tzdata",
    "xgboost",
    "xgboost-cpu",
)
_EXTRAS = {
    "lightgbm": "lightgbm",
    "s3fs": "s3",
    "distributed": "dask",
    "prefect_dask": "dask",
    "deltalake": "delta",
    "psycopg": "postgres",
    "redis": "redis",
}


@cache
def get_software() -> Software:
    """Return foldproof's source digest, the platform, and the versions of Python and the installed libraries."""
    versions = {}
    for name in _LIBRARIES:
        for installed in metadata.distributions(name=name):
            versions[name] = installed.version
    return Software(
        source=compute_source_digest(Path(__file__).parent.parent),
        python=platform.python_version(),
        platform=f"{platform.system()}-{platform.machine()}",
        libraries=versions,
    )


def compute_source_digest(package: Path) -> str:
    """Return the SHA-256 of the relative paths and contents of the code, templates and styles in `package`."""
    # Path.glob does not enter the symlinked directories of a checkout.
    files: list[Path] = []
    for directory, _, names in os.walk(package, followlinks=True):
        files += (Path(directory, name) for name in names)
    digest = hashlib.sha256()
    for path in sorted(files):
        if path.suffix in (".py", ".jinja", ".css"):
            digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def import_optional(module: str) -> Any:
    """Import the optional dependency `module`, or raise a `MissingExtraError` with the command that installs it."""
    try:
        return import_module(module)
    except ImportError:
        # The command lists the installed extras too, because uv uninstalls those that it is not given.
        extras = sorted({extra for name, extra in _EXTRAS.items() if name == module or find_spec(name)})
        raise MissingExtraError(
            f"This needs foldproof's extra {_EXTRAS[module]!r}, and {module} is not installed. In a clone, run "
            f"`uv sync --extra {' --extra '.join(extras)}` or `uv tool install '.[{','.join(extras)}]'`."
        ) from None
