"""Contract tests for the private APIs that foldproof uses. Each failure names the adapter that must be updated.

| library | private API | adapter |
|---|---|---|
| Prefect | `_done_event`, `_client` and `_orchestration_client` of its workers | `release_clients_if_stopped` |
| Dask | `Worker.state` | `inspect_worker_state` |
| s3fs | `S3FileSystem._info` and `_call_s3` | the subclass in `foldproof.storage.s3` |
| Great Expectations | none, but the layout of `exception_info` is undocumented | `extract_fault` |
"""

import inspect
import socket
import time
from unittest import mock

import great_expectations.expectations as gxe
import polars as pl
import pytest
from prefect.client.orchestration import PrefectClient
from prefect.events.clients import EventsClient, NullEventsClient
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from simulator import wait_until

from foldproof.expectations.runner import run_expectations
from foldproof.tasks.logs import release_clients_if_stopped

TIMEOUT = 30


@pytest.mark.parametrize(
    ("worker_class", "arguments", "client_attributes"),
    [
        (APILogWorker, (), {"_client"}),
        (EventsWorker, (NullEventsClient,), {"_client", "_orchestration_client"}),
    ],
    ids=["APILogWorker", "EventsWorker"],
)
def test_prefect_worker_attributes_match_release_clients_if_stopped(worker_class, arguments, client_attributes):
    # Nothing is queued, so the API URL only has to be one that no other worker instance uses.
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{listener.getsockname()[1]}/api"}),
    ):
        worker = worker_class.instance(*arguments)
        try:
            wait_until(lambda: client_attributes <= vars(worker).keys(), TIMEOUT)
            release_clients_if_stopped(worker)
            assert client_attributes <= vars(worker).keys(), "a running worker must keep its clients"
        finally:
            worker.drain()
    release_clients_if_stopped(worker)
    assert not [name for name, value in vars(worker).items() if isinstance(value, EventsClient | PrefectClient)]


def test_dask_worker_state_matches_inspect_worker_state():
    distributed = pytest.importorskip("distributed", reason="the extra dask is not installed")
    from foldproof.modeling.cluster import inspect_worker_state

    def poll_until_cancelled():
        state = inspect_worker_state()
        distributed.secede()
        distributed.Queue("states").put([state.thread_count, state.is_cancelled()])
        for _ in range(TIMEOUT * 20):
            if state.is_cancelled():
                break
            time.sleep(0.05)
        distributed.Queue("states").put(state.is_cancelled())

    with distributed.Client(
        n_workers=1,
        threads_per_worker=3,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as client:
        states = distributed.Queue("states")
        future = client.submit(poll_until_cancelled)
        assert list(states.get(TIMEOUT)) == [3, False]
        future.cancel()
        assert states.get(2 * TIMEOUT) is True


@pytest.fixture
def s3_filesystem_class():
    return pytest.importorskip("s3fs", reason="the extra s3 is not installed").S3FileSystem


@pytest.mark.parametrize("method", ["info", "exists"])
def test_s3fs_delegates_to_info_coroutine_that_storage_s3_overrides(s3_filesystem_class, method):
    assert inspect.iscoroutinefunction(s3_filesystem_class._info)
    override = mock.AsyncMock(return_value={"name": "bucket/key", "type": "file", "size": 0})

    class FileSystem(s3_filesystem_class):
        async def _info(self, path, *args, **kwargs):
            return await override(path)

    assert getattr(FileSystem(anon=True, skip_instance_cache=True), method)("bucket/key")
    override.assert_awaited_once_with("bucket/key")


def test_s3fs_call_s3_coroutine_accepts_arguments_from_storage_s3(s3_filesystem_class):
    call_s3 = s3_filesystem_class._call_s3
    assert inspect.iscoroutinefunction(call_s3)
    bound = inspect.signature(call_s3).bind(None, "list_objects_v2", Bucket="bucket", Prefix="key", MaxKeys=1)
    assert bound.arguments["method"] == "list_objects_v2"


def test_great_expectations_exception_info_matches_extract_fault():
    expectation = gxe.ExpectColumnMeanToBeBetween(column="text", min_value=0)
    [outcome] = run_expectations(pl.DataFrame({"text": ["a", "b"]}), [expectation])
    assert outcome.fault.kind == "TypeError" and outcome.fault.text
