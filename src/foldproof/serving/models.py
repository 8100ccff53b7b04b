"""The served champion and shadow models, and their reloading when the log changes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from foldproof.archive.reader import Archive
from foldproof.archive.signing import get_entry_path
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.serving.features import OnlineFeatures
from foldproof.serving.predictor import Predictor
from foldproof.serving.results import ScoredBatch, ScoringOptions

POLL_SECONDS = 1


@dataclass(frozen=True)
class ServingModels:
    """The main predictor, and an optional shadow predictor that scores the same rows."""

    main: Predictor
    shadow: Predictor | None = None

    @classmethod
    def load(cls, archive: Archive, version: str | None, shadow: str | None) -> "ServingModels":
        """Load `version`, or the champion if it is None, and the `shadow` version if there is one."""
        return cls(Predictor(archive, version), Predictor(archive, shadow) if shadow else None)

    @cached_property
    def identifier_columns(self) -> list[str]:
        """The id, time and entity columns, which the output repeats so that a score can be matched with its row."""
        data = self.main.manifest.data_settings
        return list(dict.fromkeys(filter(None, (data.id, *data.time_columns, data.entity))))

    @cached_property
    def predictors(self) -> list[Predictor]:
        """The main predictor, and then any shadow."""
        return [self.main, self.shadow] if self.shadow else [self.main]

    @cached_property
    def histories(self) -> list[OnlineFeatures]:
        """The history features of each predictor that has any."""
        return [predictor.history for predictor in self.predictors if predictor.history]

    def score(
        self, score_with: Callable[[Predictor, ScoringOptions], ScoredBatch], options: ScoringOptions
    ) -> ScoredBatch:
        """Return the main version's result from `score_with`, with the shadow's columns added.

        The shadow never refuses out-of-distribution rows.
        """
        scored = score_with(self.main, options)
        if self.shadow is None:
            return scored
        shadow_result = score_with(self.shadow, ScoringOptions(allow_unusual=True))
        shadow_columns = {f"shadow_{name}": column for name, column in shadow_result.columns.items()}
        versions = scored.versions | {"shadow_version": self.shadow.version}
        return replace(scored, columns=scored.columns | shadow_columns, versions=versions)

    def inherit_state(self, previous: "ServingModels") -> None:
        """Copy the posted rows from the online feature state of `previous`."""
        self.main.inherit_state(previous.main)
        if self.shadow and previous.shadow:
            self.shadow.inherit_state(previous.shadow)


def reopen_if_changed(archive: Archive) -> Archive:
    """Return a new reader if the log of `archive` has a new entry, and else `archive` itself."""
    has_new_entry = archive.store.contains(get_entry_path(archive.log.next_sequence))
    return Archive(archive.store, archive.config) if has_new_entry else archive


def describe_failed_reload(version: str, error: Exception) -> str:
    """Describe that `version` stays in use because of `error`."""
    return f"Still scoring with {version}, since reloading failed: {to_shareable_error(error)}"


class ModelReloader:
    """A background thread that reloads a stream's models when the log has a new entry."""

    def __init__(self, archive: Archive, version: str | None, shadow: str | None, log: Callable[[str], None]) -> None:
        self._archive, self._requested_versions, self._log = archive, (version, shadow), log
        self._models = self._newest = ServingModels.load(archive, version, shadow)
        self.problem: str | None = None  # the message of the last reload, if it failed
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, daemon=True)
        self._thread.start()

    def get_models(self) -> ServingModels:
        """Return the newest models, moving the online feature state to them. This is not thread-safe."""
        if (newest := self._newest) is not self._models:
            newest.inherit_state(self._models)
            self._models = newest
        return self._models

    @property
    def version(self) -> str:
        """The newest loaded main version."""
        return self._newest.main.version

    def close(self) -> None:
        """Stop the polling thread and wait for it."""
        self._stopped.set()
        self._thread.join()

    def _poll_until_stopped(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            try:
                self._reload_if_changed()
            except Exception as error:
                problem = describe_failed_reload(self.version, error)
                if problem != self.problem:
                    self._log(problem)
                self.problem = problem
            else:
                self.problem = None

    def _reload_if_changed(self) -> None:
        if (archive := reopen_if_changed(self._archive)) is self._archive:
            return
        previous_version = self.version
        self._newest, self._archive = ServingModels.load(archive, *self._requested_versions), archive
        if self.version != previous_version:
            self._log(f"Now scoring with {self.version}")
