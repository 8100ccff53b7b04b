"""The settings of an API process. A supervisor passes them to its workers without importing the scoring code."""

from dataclasses import dataclass

from foldproof.exceptions import UsageError

_MAX_SHUTDOWN_SECONDS = 3_600


@dataclass(frozen=True)
class ApiSettings:
    """The arguments of `foldproof api` that apply to each worker."""

    target: str  # a config file or an archive
    version: str | None = None
    shadow: str | None = None
    allow_unusual: bool = False
    shutdown_timeout: float = 5  # seconds

    def __post_init__(self) -> None:
        if not 0 <= self.shutdown_timeout <= _MAX_SHUTDOWN_SECONDS:
            raise UsageError(
                f"--shutdown-timeout must be from 0 to {_MAX_SHUTDOWN_SECONDS:,} seconds, not {self.shutdown_timeout}."
            )
