"""The life cycle of one API process: listening while the replica loads, and draining on a signal."""

import gc
import socket
import threading
from collections.abc import Callable
from contextlib import closing

import uvicorn

from foldproof.archive.reader import open_archive
from foldproof.serving.http import ScoringApi
from foldproof.serving.replica import Replica
from foldproof.serving.settings import ApiSettings
from foldproof.serving.workers import handle_stop_signals

_POLL_SECONDS = 0.1
_CLOSE_TIMEOUT_SECONDS = 1


class ApiServer:
    """An HTTP server for one replica."""

    def __init__(
        self,
        settings: ApiSettings,
        token: str | None,
        log: Callable[[str], None],
        has_pool_started: Callable[[], bool] = lambda: True,
    ) -> None:
        self._settings, self._token, self._log, self._has_pool_started = settings, token, log, has_pool_started
        self._server: uvicorn.Server | None = None
        self._is_stopping = False
        self._startup_error: BaseException | None = None

    def stop(self) -> None:
        """Make `run` drain the requests in progress and return. Any thread or signal handler may call this."""
        self._is_stopping = True
        if self._server:
            self._server.should_exit = True

    def run(
        self, listener: socket.socket, on_loaded: Callable[[str], None], *, accept_while_loading: bool = True
    ) -> None:
        """Serve `listener` until SIGINT, SIGTERM or `stop`, and call `on_loaded` with the version once it is loaded.

        Raises the error that prevents the replica from loading, if any.
        """
        settings = self._settings
        # uvicorn raises a signal again after it has drained, which without these handlers would kill the process.
        with handle_stop_signals(self.stop), closing(open_archive(settings.target)) as archive:
            replica = Replica(archive, settings.version, settings.shadow, self._log, settings.allow_unusual)
            api = ScoringApi(replica, archive, self._token, settings.allow_unusual, self._has_pool_started)
            self._server = uvicorn.Server(_create_config(api, settings.shutdown_timeout))
            loader = threading.Thread(target=self._wait_for_replica, args=(replica, api, on_loaded), daemon=True)
            replica.start()
            try:
                loader.start()
                while not accept_while_loading and loader.is_alive() and not self._is_stopping:
                    loader.join(_POLL_SECONDS)
                if not self._is_stopping:
                    self._server.run([listener])
            finally:
                self._is_stopping = True
                # Closing waits for a load in progress, which must not delay the exit. No response depends on it.
                closer = threading.Thread(target=replica.close, daemon=True)
                closer.start()
                closer.join(_CLOSE_TIMEOUT_SECONDS)
        if self._startup_error:
            raise self._startup_error

    def _wait_for_replica(self, replica: Replica, api: ScoringApi, on_loaded: Callable[[str], None]) -> None:
        try:
            replica.wait_until_loaded()
            if not self._is_stopping:
                gc.freeze()  # keeps the libraries' objects out of garbage collections, which would delay requests
                api.is_loaded = True
                on_loaded(replica.version)
        except BaseException as error:  # A polars panic does not derive from Exception.
            if not self._is_stopping:
                self._startup_error = error
                self.stop()


def _create_config(api: ScoringApi, shutdown_timeout: float) -> uvicorn.Config:
    return uvicorn.Config(
        api,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=shutdown_timeout,  # type: ignore[arg-type]  # fractions of a second work too
    )
