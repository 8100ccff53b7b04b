"""Config file parsing, and the formatting of its validation errors."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from foldproof.config.root import Config
from foldproof.config.sections import TOP_LEVEL, Section
from foldproof.exceptions import UsageError

S = TypeVar("S", bound=Section)

_HINTS = {
    "notify": 'Name a Prefect notification block by type and name, like "slack-webhook/on-call".',
    "accept": 'Give the reason why the column is not a leak, like Light = "read before the label exists".',
    "label_delay": 'Say how long a label takes to become final, like label_delay = "7d"; "0d" is valid.',
    "name": 'Use letters, digits, dots and dashes, like name = "card-fraud". A model\'s name may have spaces.',
}


def resolve_config_path(path: str | Path) -> Path:
    """Return `path`, or the foldproof.toml inside it if `path` is a directory."""
    return Path(path, "foldproof.toml") if Path(path).is_dir() else Path(path)


def load_config(path: str | Path) -> Config:
    """Read and validate the config at `path`. Raise `UsageError` if it is unreadable or invalid."""
    path = resolve_config_path(path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"Cannot read the config {path}: {error.strerror}. `foldproof init DATA` writes one."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a TOML file in UTF-8: {error}.") from None
    return parse_config(settings, path.absolute().parent, str(path))


def parse_config(settings: dict[str, Any], directory: Path, source_name: str) -> Config:
    """Validate `settings` as a config with paths relative to `directory`. Errors are prefixed with `source_name`."""
    config = parse_section(Config, settings, source_name)
    config._directory = directory
    return config


def parse_section(section_type: type[S], settings: dict[str, Any], source_name: str) -> S:
    """Validate `settings` as a `section_type`. Each line of a `UsageError` is prefixed with `source_name`."""
    try:
        return section_type.model_validate(settings)
    except ValidationError as error:
        problems = [problem for problem in error.errors() if not _is_secondary_error(problem)]
        messages = [_format_error(problem, isinstance(settings.get("labels"), list)) for problem in problems]
        raise UsageError("\n".join(f"{source_name}: {message}" for message in messages)) from None


def _is_secondary_error(problem: ErrorDetails) -> bool:
    """Return whether `problem` follows from another: a list whose only item is invalid also counts as empty."""
    return problem["type"] == "too_short" and bool(problem["input"])


def _format_error(problem: ErrorDetails, is_label_array: bool) -> str:
    keys = [key for key in problem["loc"] if isinstance(key, str)][:2]
    location = _format_location(keys)
    match problem["loc"]:
        case ("labels", int(index), *_) if is_label_array:
            location = location.replace("[labels]", f"[[labels]] number {index + 1}")
    if problem["type"] == "value_error":
        return f"{location}: {problem['ctx']['error']}"
    description = " is missing" if problem["type"] == "missing" else f": {problem['msg']}"
    return f"{location}{description}. {_HINTS.get(keys[-1], '')}".rstrip()


def _format_location(keys: list[str]) -> str:
    if not keys:
        return "top level"
    if len(keys) == 2:
        return f"[{keys[0]}] {keys[1]}"
    return keys[0] if keys[0] in TOP_LEVEL else f"[{keys[0]}]"
