"""The home directory, and the locations that processes share through it and the environment.

The server and the runs of `serve` read the locations of the served archives from an environment variable.
"""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_data_path

from foldproof.config.loading import resolve_config_path
from foldproof.schemas.base import compute_sha256

SERVED_ARCHIVES_VARIABLE = "FOLDPROOF_SERVED"  # a JSON object that maps config names to archive locations
REPORTS_URL_PREFIX = "/reports"
_NOTIFY_PATTERN = re.compile(rb"""^[^#\n]*\bnotify["']?\s*=\s*["']?([a-z0-9-]+/[a-z0-9-]+)""", re.MULTILINE)


def get_home_path() -> Path:
    """Return foldproof's home directory, which holds the signing key, locks and Prefect's database."""
    return Path(os.environ.get("FOLDPROOF_HOME") or user_data_path("foldproof"))


def ensure_home_directory() -> Path:
    """Return the home directory, creating it with mode 0700 if it does not exist."""
    get_home_path().mkdir(mode=0o700, parents=True, exist_ok=True)
    return get_home_path()


def get_served_archives() -> dict[str, str]:
    """Return the location of each archive whose reports `serve` hosts, by config name."""
    return dict(json.loads(os.environ.get(SERVED_ARCHIVES_VARIABLE, "{}")))


def get_overview_url_path(name: str) -> str:
    """Return the URL path of the overview page of the config `name`. It has no host, so links work through a tunnel."""
    return f"{REPORTS_URL_PREFIX}/{quote(name)}/"


def find_notification_block(config: str | Path) -> str | None:
    """Return the `notify` setting of the file `config`, or None. It uses a regex, so that invalid TOML works too."""
    try:
        setting = _NOTIFY_PATTERN.search(resolve_config_path(config).read_bytes())
    except OSError:
        return None
    return setting[1].decode() if setting else None


def get_recipient_variable_name(config: str | Path) -> str:
    """Return the name of the Prefect variable that holds the last valid notification block of `config`.

    The name depends only on the path, because an invalid config has no other usable identifier.
    """
    return f"foldproof_notify_{compute_sha256(os.fsencode(resolve_config_path(config).absolute()))[:16]}"


def get_recipient_marker_path(config: str | Path) -> Path:
    """Return the marker file that exists if the recipient variable of `config` was set. Testing it needs no server."""
    return get_home_path() / "notify" / get_recipient_variable_name(config)


def may_have_recipient(config: str | Path) -> bool:
    """Return whether `config` names a notification block, or did so in a previous run."""
    return find_notification_block(config) is not None or get_recipient_marker_path(config).exists()
