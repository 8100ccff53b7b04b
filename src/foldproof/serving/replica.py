"""One process of the API, which follows the archive and the online store."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime

from foldproof.archive.last_ingestion import find_last_ingestion
from foldproof.archive.online import get_local_path, open_online_store, record_location
from foldproof.archive.reader import Archive, read_usable_manifest
from foldproof.config.sections import ServingSettings
from foldproof.data.arrays import to_day_number
from foldproof.exceptions import Refusal, Unavailable
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.serving.blocking import BlockingPolicy
from foldproof.serving.checkpoints import Checkpoint, read_checkpoint, select_checkpoints, write_checkpoint
from foldproof.serving.feature_state import HISTORY_CHECK, to_date
from foldproof.serving.log_follower import LogChangedError, LogFollower
from foldproof.serving.logged_scoring import LoggedScorer
from foldproof.serving.models import POLL_SECONDS, ServingModels, describe_failed_reload, reopen_if_changed
from foldproof.serving.requests import RequestHandler, Row
from foldproof.serving.results import ScoringOptions
from foldproof.storage.online_store import OnlineStore

_MAX_REPLAYS = 3
_TRIMMED = (
    "was trimmed after entry {} of the archive's log, which this copy of the archive lacks. "
    "Give every replica the archive that ingestion writes to."
)
_LOADING = "The model is loading, and the online store is being replayed."


@dataclass(eq=False)
class _Snapshot:
    """The models of one state of the archive, with the store's log applied to them."""

    archive: Archive
    follower: LogFollower
    scorer: LoggedScorer
    as_of: int  # the day number of the last ingestion that the history holds
    is_outdated: bool = False  # whether the log no longer continues from the follower's position
    stale_day: int | None = None  # the day number of a current row that the history was too old for


class Replica:
    """A thread-safe scorer of posted rows that agrees with every other replica of the same archive and store."""

    def __init__(
        self,
        archive: Archive,
        version: str | None,
        shadow: str | None,
        log: Callable[[str], None],
        allow_unusual: bool = False,
    ) -> None:
        """Check that `version`, or the champion, and `shadow` exist. `allow_unusual` scores from partial history."""
        self.version = read_usable_manifest(archive, version or archive.get_trusted_champion()).version
        if shadow:
            read_usable_manifest(archive, shadow)
        open_online_store(archive).close()  # validates the setting
        self.problem: str | None = None  # the message of the last reload, if it failed
        self._archive, self._requested_versions, self._log = archive, (version, shadow), log
        self._allow_unusual = allow_unusual
        self._settings = archive.config.serving if archive.config else ServingSettings()
        self._control_secret = secrets.token_hex(32)  # a candidate, until the store has answered
        record_location(archive)
        self._checkpoint_path = get_local_path(archive, ".checkpoint")
        self._checkpoint: Checkpoint | None = None
        self._snapshot: _Snapshot | None = None
        self._store_problem: str | None = None
        self._handler = RequestHandler(lambda: self.models)
        self._lock, self._reload_lock = threading.Lock(), threading.Lock()
        self._loaded: Future[None] = Future()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, daemon=True)

    @property
    def models(self) -> ServingModels:
        """The loaded models. Until they are loaded, this raises `Unavailable`."""
        if self._snapshot is None:
            raise Unavailable(self._store_problem or _LOADING)
        return self._snapshot.follower.models

    @property
    def ingested_at(self) -> datetime | None:
        """When the last ingestion that the replica has loaded was logged."""
        if self._snapshot is None:
            return None
        entry = find_last_ingestion(self._snapshot.archive)
        return entry.time if entry else None

    def start(self) -> None:
        """Load the models in a background thread, which then follows the archive and the store."""
        self._thread.start()

    def wait_until_loaded(self) -> None:
        """Wait for the first attempt to load, and raise its error unless only the store was unavailable."""
        self._loaded.result()

    def close(self) -> None:
        """Stop the background thread, and close the store."""
        self._stopped.set()
        if self._loaded.done():
            self._thread.join()
        with self._lock:
            if self._snapshot:
                self._save_checkpoint(self._snapshot)
                self._snapshot.follower.store.close()

    def get_unready_reason(self) -> str | None:
        """Return why a current row cannot be scored, or None if it can. This does not block."""
        if (reason := self._get_outage()) or self._allow_unusual or (snapshot := self._snapshot) is None:
            return reason
        if (history := snapshot.follower.models.main.history) is None:
            return None
        # Counting from the ingestion, not by the calendar, lets past data be served too.
        elapsed_days = (datetime.now(UTC) - history.state.archived.ingested_at).days
        errors = history.state.find_missing_labels([snapshot.as_of + 1 + elapsed_days])
        if snapshot.stale_day is not None:
            errors += history.state.list_staleness_errors([snapshot.stale_day])
        return next(iter(errors), None)

    def score(self, rows: Sequence[Row], options: ScoringOptions, *, independent: bool = False) -> list[Row]:
        """Return the response to each of `rows`, once the store holds it. If one row is refused, none is stored.

        With `independent`, each row came in a request of its own. Raises `Refusal` or `Unavailable`.
        """
        for _ in range(_MAX_REPLAYS):
            if outage := self._get_outage():
                raise Unavailable(outage)
            with self._lock:
                if self._store_problem:  # the previous holder of the lock has waited for the timeout already
                    continue
                snapshot = self._snapshot
                assert snapshot
                with suppress(LogChangedError):
                    return self._score_locked(snapshot, rows, options, independent) if rows else []
                snapshot.is_outdated = True
            self._reload(snapshot)
        raise Unavailable(self._store_problem or _LOADING)

    def poll(self) -> None:
        """Apply what is new in the store, and reload if the archive has a new entry or the store was trimmed."""
        if snapshot := self._snapshot:
            with self._lock, suppress(Unavailable):
                self._follow_store(snapshot)
        try:
            if snapshot is None or self._needs_reload(snapshot):
                self._reload(snapshot)
            self.problem = None
        except Exception as error:
            if snapshot is None and not self._store_problem:
                raise
            if not self._store_problem and (problem := describe_failed_reload(self.version, error)) != self.problem:
                self._log(problem)
                self.problem = problem

    def _score_locked(
        self, snapshot: _Snapshot, rows: Sequence[Row], options: ScoringOptions, independent: bool
    ) -> list[Row]:
        request, posted = snapshot.scorer.prepare_request(rows, independent)
        try:
            if snapshot.is_outdated:
                raise LogChangedError
            snapshot.follower.catch_up()
            if loss := self._describe_loss(snapshot):
                raise Unavailable(loss)
            if options.dry_run:
                return snapshot.scorer.score_without_logging(request, options)[0]
            responses = snapshot.scorer.score(request, posted, options, self._settings.max_entries - 2 * len(rows))
        except Unavailable as error:
            self._set_store_problem(str(error))
            raise
        except Refusal as refusal:
            # A row from the future is invalid, and must not take the replica out of service.
            last_day, tomorrow = max(row.day for row in posted), to_day_number(date.today()) + 1
            is_stale = refusal.findings[0].check == HISTORY_CHECK and snapshot.as_of < last_day <= tomorrow
            if is_stale and not options.dry_run:
                snapshot.stale_day = last_day
            raise
        snapshot.stale_day = None
        return responses

    def _get_outage(self) -> str | None:
        """Return why no row can be scored, or None."""
        if self._store_problem or self._snapshot is None:
            return self._store_problem or _LOADING
        return self._describe_loss(self._snapshot)

    def _describe_loss(self, snapshot: _Snapshot) -> str | None:
        follower = snapshot.follower
        if self._allow_unusual or not follower.models.main.history or (follower.lost_day or 0) <= snapshot.as_of:
            return None
        assert follower.lost_day
        problem = (
            f"has lost entries, so the history may lack rows up to {to_date(follower.lost_day)}. Scoring resumes when "
            "that day is ingested, or when the store is restored. To score meanwhile, start with --allow-unusual."
        )
        return str(follower.store.create_error(problem))

    def _set_store_problem(self, problem: str | None) -> None:
        if problem != self._store_problem:
            self._log(problem or "The online store is available again.")
        self._store_problem = problem

    def _follow_store(self, snapshot: _Snapshot) -> None:
        """Apply the new entries, and test that the store accepts a row."""
        if snapshot is not self._snapshot or snapshot.is_outdated:
            return
        try:
            snapshot.follower.catch_up()
            snapshot.follower.append([], self._settings.max_entries - 2)
        except LogChangedError:
            snapshot.is_outdated = True
        except Unavailable as error:
            self._set_store_problem(str(error))
        else:
            self._set_store_problem(None)
        self._save_checkpoint(snapshot)

    def _save_checkpoint(self, snapshot: _Snapshot) -> None:
        """Remember the position, except during a loss: a restored store must be compared with the one before it."""
        if not self._describe_loss(snapshot) and (checkpoint := snapshot.follower.checkpoint) != self._checkpoint:
            self._checkpoint = checkpoint
            write_checkpoint(self._checkpoint_path, checkpoint)

    def _needs_reload(self, snapshot: _Snapshot) -> bool:
        # A replay forgets the deleted entries, which may have been erased.
        was_trimmed = snapshot.follower.state.deleted_count != snapshot.follower.replayed_state.deleted_count
        self._archive = reopen_if_changed(self._archive)
        return snapshot.is_outdated or was_trimmed or self._archive is not snapshot.archive

    def _reload(self, previous: _Snapshot | None) -> None:
        """Replace the `previous` snapshot, unless another thread has done so. Requests continue until the switch."""
        with self._reload_lock:
            if self._snapshot is not previous:
                return
            if previous:
                with self._lock:
                    self._save_checkpoint(previous)
            for _ in range(_MAX_REPLAYS):
                with suppress(LogChangedError):
                    self._switch_to(self._load_snapshot(), previous)
                    return
            if previous is None or previous.is_outdated:
                self._set_store_problem(_LOADING)

    def _load_snapshot(self) -> _Snapshot:
        self._archive = archive = reopen_if_changed(self._archive)
        store = open_online_store(archive)
        try:
            self._call_store(lambda: store.read(0, 1))  # fails fast, since loading the models takes seconds
            models = ServingModels.load(archive, *self._requested_versions)
            last_as_of = LogPrefix(archive, archive.log.next_sequence).get_last_as_of(date.min)
            as_of = to_day_number(min([last_as_of, *(history.state.archived.as_of for history in models.histories)]))
            follower = LogFollower(store, models)
            checkpoints = select_checkpoints([self._checkpoint, read_checkpoint(self._checkpoint_path)], archive)
            self._call_store(lambda: follower.replay(checkpoints, as_of))
            if follower.state.trimmed_by >= archive.log.next_sequence:
                if reopen_if_changed(archive) is not archive:
                    raise LogChangedError
                self._set_store_problem(str(error := store.create_error(_TRIMMED.format(follower.state.trimmed_by))))
                raise error
            if self._settings.block:
                self._call_store(lambda: self._share_control_secret(store))
        except BaseException:
            store.close()
            raise
        policy = BlockingPolicy(self._settings.control_fraction, self._control_secret) if self._settings.block else None
        return _Snapshot(archive, follower, LoggedScorer(follower, self._handler, archive.config, as_of, policy), as_of)

    def _share_control_secret(self, store: OnlineStore) -> None:
        """Adopt the secret of `store`. One that was lost gets this replica's, so that retries keep their action."""
        self._control_secret = store.ensure_secret(self._control_secret)

    def _call_store(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Unavailable as error:
            self._set_store_problem(str(error))
            raise

    def _switch_to(self, snapshot: _Snapshot, previous: _Snapshot | None) -> None:
        previous_version = self.version
        with self._lock:
            self._snapshot, self.version = snapshot, snapshot.follower.models.main.version
            self._follow_store(snapshot)
        if previous:
            previous.follower.store.close()
        if self.version != previous_version:
            self._log(f"Now scoring with {self.version}")
        if loss := self._describe_loss(snapshot):
            self._log(loss)

    def _poll_until_stopped(self) -> None:
        try:
            self.poll()
        except Exception as error:
            self._loaded.set_exception(error)
            return
        self._loaded.set_result(None)
        while not self._stopped.wait(POLL_SECONDS):
            try:
                self.poll()
            except Exception as error:
                self._set_store_problem(str(to_shareable_error(error)))
