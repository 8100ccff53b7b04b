"""Runs that are killed, interrupted, concurrent or out of disk space."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import forked
import pytest
import xgboost
from prefect.exceptions import TerminationSignal
from simulator import wait_until
from xgboost.core import _ProxyDMatrix

import foldproof
from foldproof.archive.writer import ArchiveWriter
from foldproof.config import load_config
from foldproof.exceptions import UsageError
from foldproof.flows.lifecycle import run_to_final_state
from foldproof.schemas.events import KeyAddedEvent
from foldproof.storage.s3 import open_config_store

pytestmark = pytest.mark.slow


@pytest.fixture
def retrainable(published):
    """Return a published project with changed settings, so that its next run trains again."""
    return published.set(model={"max_depth": 3}, imbalance={"ratio": 0.5})


@pytest.fixture(scope="module")
def expected_digest(published_once, tmp_path_factory):
    other = published_once.copy(tmp_path_factory.mktemp("expected") / "project")
    return other.set(model={"max_depth": 3}, imbalance={"ratio": 0.5}).publish().model_sha256


def test_archive_verifies_at_every_fsync_of_publishing(retrainable, cli, monkeypatch, tmp_path):
    snapshots, fsync = [], os.fsync

    def copy_and_fsync(descriptor):
        directory = tmp_path / f"at {len(snapshots)} {descriptor}"
        snapshots.append(directory)
        subprocess.run(["cp", "-r", retrainable.archive, directory], capture_output=True)
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_and_fsync)
        retrainable.publish()
    versions = [cli("verify", directory, "--json") for directory in snapshots]
    assert len(snapshots) > 5 and {result.code for result in versions} == {0}
    assert {len(result.json["versions"]) for result in versions} == {1, 2}


@pytest.mark.parametrize(("call", "after"), [("replace", False), ("link", False), ("link", True)])
def test_retry_recovers_from_kill_while_publishing(retrainable, cli, expected_digest, call, after):
    killed = forked.PROCESSES.Process(target=forked.run_until_killed, args=(retrainable.config, call, after))
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert cli("verify", retrainable.config).code == 0
    retry = retrainable.run()
    assert retry.status == ("unchanged" if after else "published")
    assert (retry.version, retry.manifest.model_sha256) == ("2024-01-24.2", expected_digest)


@pytest.mark.parametrize("write_count", [0, 4])
def test_retry_recovers_from_full_disk(retrainable, cli, expected_digest, monkeypatch, write_count):
    remaining_writes, fsync = iter(range(write_count)), os.fsync

    def fsync_until_full(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        result = cli("run", retrainable.config)
    assert result.code == 2 and "No space left" in result.err
    assert cli("verify", retrainable.config, "--json").json["versions"] == ["2024-01-24.1"]
    assert retrainable.publish().model_sha256 == expected_digest


def test_concurrent_runs_publish_one_version(retrainable, cli, expected_digest):
    with ProcessPoolExecutor(2, forked.PROCESSES) as processes:
        results = sorted(processes.map(forked.run_config, [retrainable.config] * 2))
    assert results == [("published", expected_digest), ("unchanged", expected_digest)]
    assert cli("verify", retrainable.config).code == 0


def test_writer_without_shared_lock_cannot_fork_log(published, cli):
    config = load_config(published.config)
    first, second = (ArchiveWriter(open_config_store(config), config) for _ in "ab")
    event = KeyAddedEvent(key="0" * 64)
    first.append(event, "first")
    with pytest.raises(UsageError, match="Another run wrote"):
        second.append(event, "second")
    assert published.open().log.entries[-1].reason == "first" and cli("verify", published.config).code == 0


def test_interrupt_in_xgboost_callback_propagates(retrainable, cli, monkeypatch, caplog):
    original, sent = _ProxyDMatrix.set_info, threading.Event()

    def call_with_interrupt(*arguments, **keywords):
        if not sent.is_set() and any(line.startswith("Selected:") for line in caplog.messages):
            sent.set()
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)
        return original(*arguments, **keywords)

    monkeypatch.setattr(_ProxyDMatrix, "set_info", call_with_interrupt)
    assert cli("run", retrainable.config).code == 130
    assert list(retrainable.open().versions) == ["2024-01-24.1"]


def test_interrupt_in_finalizer_propagates():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def drop_object():
        Interrupted()
        time.sleep(10)

    with pytest.raises(KeyboardInterrupt):
        run_to_final_state(drop_object)


@pytest.fixture
def ignored_sigterm():
    """Ignore SIGTERM, which Prefect forwards to the process once a run has ended."""
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    yield
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.parametrize(
    ("as_flow", "signal_number", "expected_error"),
    [
        pytest.param(False, signal.SIGINT, KeyboardInterrupt, id="Ctrl-C in a run without Prefect"),
        pytest.param(True, signal.SIGINT, KeyboardInterrupt, id="Ctrl-C in a flow"),
        pytest.param(True, signal.SIGTERM, TerminationSignal, id="the signal with which Prefect cancels a run"),
    ],
)
def test_signal_cancels_running_fits(
    retrainable, server, ignored_sigterm, monkeypatch, as_flow, signal_number, expected_error
):
    iterations, fit_threads, update = [], set(), xgboost.Booster.update
    only_once = threading.Lock()

    def call_with_interrupt(booster, rows, iteration):
        iterations.append(iteration)
        fit_threads.add(threading.current_thread())
        if iteration == 3 and only_once.acquire(blocking=False):
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal_number)
        update(booster, rows, iteration)

    monkeypatch.setattr(xgboost.Booster, "update", call_with_interrupt)
    retrainable.set(model={"n_estimators": 5_000}, imbalance={"ratio": [0.3, 0.4, 0.5]})
    with pytest.raises(expected_error):
        foldproof.run(retrainable.config) if as_flow else retrainable.run()
    wait_until(lambda: not any(thread.is_alive() for thread in fit_threads), poll_interval=0.02)
    assert 3 <= max(iterations) < 4_999 and list(retrainable.open().versions) == ["2024-01-24.1"]
