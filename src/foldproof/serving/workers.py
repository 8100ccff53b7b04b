"""Supervision of the worker processes of `foldproof api --workers N`, which accept connections from one socket.

A worker writes one JSON line to its standard output: its version once it is loaded, or else its start-up error.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from foldproof.exceptions import FoldproofError
from foldproof.system.processes import start_child_process

# With this variable, prometheus-client keeps each process's values in files that any process can add up.
DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_STARTED_FILE = "started"
_POLL_SECONDS = 0.1
_MAX_RESTART_DELAY_SECONDS = 30
_EXIT_GRACE_SECONDS = 3  # beyond the shutdown timeout, before a worker is killed


@contextmanager
def handle_stop_signals(stop: Callable[[], object]) -> Iterator[None]:
    """Call `stop` on SIGINT and SIGTERM. Only the main thread can handle signals, so on another this does nothing."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def report_loaded(version: str) -> None:
    """Notify the supervisor that this worker has loaded `version`."""
    _send_report({"version": version})


def report_failure(error: FoldproofError) -> None:
    """Notify the supervisor that this worker cannot start because of `error`."""
    _send_report({"error": str(error), "detail": error.private_detail, "exit_code": error.exit_code})


def _send_report(report: dict[str, object]) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{json.dumps(report)}\n".encode())


def has_pool_started() -> bool:
    """Return whether each worker of this worker's pool has been loaded at least once."""
    return Path(os.environ[DIRECTORY_VARIABLE], _STARTED_FILE).exists()


def _read_report(worker: subprocess.Popen[bytes]) -> str | FoldproofError:
    """Wait until `worker` is loaded and return its version, or return the reason why it failed to start."""
    assert worker.stdout
    if not (line := worker.stdout.readline()):
        return FoldproofError(f"A worker exited with code {worker.wait()} while it loaded the model.")
    if "version" in (report := json.loads(line)):
        return str(report["version"])
    error = FoldproofError(report["error"]).with_private_detail(report["detail"])
    error.exit_code = report["exit_code"]
    return error


class WorkerPool:
    """A fixed number of worker processes, each of which is replaced when it exits."""

    def __init__(
        self, module: str, arguments: Sequence[object], listener: socket.socket, log: Callable[[str], None]
    ) -> None:
        """Prepare workers that run `module` with the descriptor of `listener`, followed by `arguments`."""
        self._module, self._arguments, self._listener, self._log = module, arguments, listener, log
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._first_reports: SimpleQueue[str | FoldproofError] = SimpleQueue()
        self._lock, self._is_stopping = threading.Lock(), False

    def run(self, worker_count: int, shutdown_timeout: float, on_loaded: Callable[[str], None]) -> None:
        """Run the workers until SIGINT or SIGTERM, and call `on_loaded` with the version once all are loaded.

        Raises the start-up error of any of the initial workers.
        """
        with tempfile.TemporaryDirectory(prefix="foldproof-api-") as directory, handle_stop_signals(self._request_stop):
            try:
                for index in range(worker_count):
                    threading.Thread(target=self._supervise_worker, args=(index, directory), daemon=True).start()
                loaded_count = 0
                while not self._is_stopping:
                    with suppress(Empty):
                        report = self._first_reports.get(timeout=_POLL_SECONDS)
                        if self._is_stopping:  # a signal to all processes also ends the workers that are loading
                            break
                        if isinstance(report, FoldproofError):
                            raise report
                        if (loaded_count := loaded_count + 1) == worker_count:
                            Path(directory, _STARTED_FILE).touch()
                            on_loaded(report)
            finally:
                self._stop_workers(shutdown_timeout + _EXIT_GRACE_SECONDS)

    def _request_stop(self) -> None:
        self._is_stopping = True

    def _supervise_worker(self, index: int, directory: str) -> None:
        """Keep the worker at `index` running. Replacements that fail to start are retried with exponential backoff."""
        if not self._run_worker(index, directory, self._first_reports.put):
            return
        delay = 0
        while not self._is_stopping:
            time.sleep(delay)
            was_loaded = self._run_worker(index, directory, self._log_replacement)
            delay = 0 if was_loaded else min(max(1, 2 * delay), _MAX_RESTART_DELAY_SECONDS)

    def _run_worker(self, index: int, directory: str, on_report: Callable[[str | FoldproofError], None]) -> bool:
        """Run one worker until it exits, pass its report to `on_report`, and return whether it was loaded."""
        with self._lock:
            if self._is_stopping:
                return False
            try:
                self._workers[index] = worker = start_child_process(
                    self._module,
                    self._listener.fileno(),
                    *self._arguments,
                    log=2,  # standard error
                    capture_stdout=True,
                    environment=os.environ | {DIRECTORY_VARIABLE: directory},
                    descriptors=[self._listener.fileno()],
                )
            except OSError as error:
                on_report(FoldproofError(f"Cannot start a worker process: {error.strerror}."))
                return False
        with worker:
            on_report(report := _read_report(worker))
            exit_code = worker.wait()
        if isinstance(report, str) and not self._is_stopping:
            self._log(f"Worker {worker.pid} exited with code {exit_code}. Starting a replacement.")
        return isinstance(report, str)

    def _log_replacement(self, report: str | FoldproofError) -> None:
        if isinstance(report, FoldproofError) and not self._is_stopping:
            self._log(f"A replacement worker failed to start, and will be retried: {report}")

    def _stop_workers(self, timeout: float) -> None:
        with self._lock:
            self._is_stopping = True
        self._listener.close()
        for worker in self._workers.values():
            worker.terminate()
        deadline = time.monotonic() + timeout
        for worker in self._workers.values():
            try:
                worker.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                worker.kill()
                worker.wait()
