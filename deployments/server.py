"""A private Prefect server, which other machines, users and web pages cannot access.

This module does not import Prefect, so the server can start while the caller imports it.
"""

import base64
import json
import os
import secrets
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from foldproof.exceptions import UsageError
from foldproof.system.paths import ensure_home_directory
from foldproof.system.processes import bypass_proxy_for_loopback, start_child_process

_START_TIMEOUT = 180
_SCHEDULING_SERVICES = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "REPOSSESSOR", "CLEANUP_RECONCILER")
_SECRET_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
_DATABASE_PREFIXES = ("PREFECT_SERVER_DATABASE", "PREFECT_API_DATABASE")
# Prefect's defaults. Inherited values could attach our server to the Redis queues of another.
_IN_MEMORY_BACKENDS = {
    "PREFECT_SERVER_DOCKET_URL": "memory://",
    "PREFECT_SERVER_EVENTS_MESSAGING_BROKER": "prefect.server.utilities.messaging.memory",
    "PREFECT_SERVER_EVENTS_MESSAGING_CACHE": "prefect.server.utilities.messaging.memory",
    "PREFECT_SERVER_EVENTS_CAUSAL_ORDERING": "prefect.server.events.ordering.memory",
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.memory",
    "PREFECT_SERVER_WORKER_CHANNEL_CLEANUP_QUEUE_STORAGE": "prefect.server.worker_communication.cleanup_queue.memory",
}


@dataclass
class ServerAddress:
    """The loopback port and the password of a Prefect server."""

    port: int
    secret: str

    @property
    def url(self) -> str:
        """The server's base URL."""
        return f"http://127.0.0.1:{self.port}"

    @property
    def client_settings(self) -> dict[str, str]:
        """The Prefect settings with which a client connects to the server."""
        # The empty API key overrides any that the user has for another server.
        return {"PREFECT_API_URL": f"{self.url}/api", "PREFECT_API_AUTH_STRING": self.secret, "PREFECT_API_KEY": ""}


@dataclass
class Server(ServerAddress):
    """A Prefect server that this process has started."""

    process: subprocess.Popen[bytes]
    startup_lock: FileLock

    @property
    def password_source(self) -> str:
        """The name of the environment variable, or the path of the file, that holds the password."""
        return _SECRET_VARIABLE if os.environ.get(_SECRET_VARIABLE) else str(_get_prefect_directory() / "password")

    def wait_until_ready(self) -> None:
        """Wait for the health check to pass, then release the startup lock. Raise `UsageError` on exit or timeout."""
        headers = {"Authorization": f"Basic {base64.b64encode(self.secret.encode()).decode()}"}
        proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                proxyless_opener.open(
                    urllib.request.Request(f"{self.url}/api/health", headers=headers), timeout=60
                ).close()
            except OSError:
                time.sleep(0.05)
            else:
                self.startup_lock.release()
                return
        raise UsageError(
            f"The Prefect server did not start. Its output is in {_get_prefect_directory() / 'server.log'}."
        )


@contextmanager
def start_server(port: int = 0, *, ui: bool = False) -> Iterator[Server]:
    """Start a server on `port` (0 for any free port) and yield it without waiting; see `Server.wait_until_ready`.

    With `ui`, it also serves the UI and schedules runs.
    """
    bypass_proxy_for_loopback()  # the server is a client of itself
    secret = os.environ.get(_SECRET_VARIABLE) or _ensure_secret()
    # Two servers must not create or migrate the database at the same time.
    startup_lock = FileLock(_get_prefect_directory() / "starting.lock")
    startup_lock.acquire()
    try:
        with _open_listener(port) as listener, (_get_prefect_directory() / "server.log").open("ab") as log:
            port = listener.getsockname()[1]
            process = start_child_process(
                "foldproof.deployments.server_process",
                listener.fileno(),
                log=log,
                environment=_build_environment(_build_server_settings(port, secret, ui)),
                descriptors=[listener.fileno()],
            )
        with process:
            yield Server(port, secret, process, startup_lock)
    finally:
        startup_lock.release(force=True)


@contextmanager
def advertise_server(server: Server) -> Iterator[None]:
    """Record the address of `server` for this user's other commands, so that their runs appear in its UI."""
    with ExitStack() as stack:
        with suppress(Timeout):
            stack.enter_context(FileLock(_get_prefect_directory() / "serving.lock", blocking=False))
            stack.callback((_get_prefect_directory() / "serving").unlink, missing_ok=True)
            (_get_prefect_directory() / "serving").touch(mode=0o600)
            (_get_prefect_directory() / "serving").write_text(f"{server.port} {server.secret}")
        yield


def find_running_server() -> ServerAddress | None:
    """Return the address that a running `serve` has advertised, or None.

    The address is trusted only while its lock is held, since a stale port may belong to another process.
    """
    try:
        with FileLock(_get_prefect_directory() / "serving.lock", blocking=False):
            return None
    except Timeout:
        with suppress(OSError, ValueError):
            port, secret = (_get_prefect_directory() / "serving").read_text().split(" ", 1)
            socket.create_connection(("127.0.0.1", int(port)), timeout=1).close()
            return ServerAddress(int(port), secret)
        return None


def _get_prefect_directory() -> Path:
    directory = ensure_home_directory() / "prefect"
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def _ensure_secret() -> str:
    """Return the stored password, generating it on first use."""
    path = _get_prefect_directory() / "password"
    with FileLock(_get_prefect_directory() / "password.lock"):
        if not path.exists() or not path.stat().st_size:
            path.touch(mode=0o600)
            path.write_text(f"foldproof:{secrets.token_urlsafe(24)}")
        return path.read_text().strip()


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port} ({error}). Choose another with --port.") from None


def _build_environment(settings: dict[str, str]) -> dict[str, str]:
    """Add `settings` to the inherited variables, without any that configure another server's database.

    Prefect matches variable names in any letter case.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.upper() not in settings and not name.upper().startswith(_DATABASE_PREFIXES)
    }
    return inherited | settings


def _build_server_settings(port: int, secret: str, ui: bool) -> dict[str, str]:
    """Return the environment variables that configure the server process."""
    database = {
        "connection_url": f"sqlite+aiosqlite:///{_get_prefect_directory() / 'prefect.db'}",
        "migrate_on_start": True,
    }
    settings = {
        "PREFECT_HOME": str(_get_prefect_directory()),
        # A nested setting in this form outranks every other variable, and any profile, .env or TOML file.
        "PREFECT_SERVER": json.dumps({"database": database}),
        **_IN_MEMORY_BACKENDS,
        **ServerAddress(port, secret).client_settings,
        "PREFECT_SERVER_API_AUTH_STRING": secret,
        "PREFECT_SERVER_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port},http://localhost:{port}",
        # Otherwise a server that skips block registration would record it as done for every later server.
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_SERVER_UI_ENABLED": str(ui),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(_get_prefect_directory() / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    if not ui:
        # A server for a single command schedules nothing and needs no block types.
        settings["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        settings |= {f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _SCHEDULING_SERVICES}
    return settings
