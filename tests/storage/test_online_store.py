"""The contract of the online store, on both back ends."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from foldproof.archive.online import may_have_online_store, open_online_store
from foldproof.archive.reader import open_archive
from foldproof.exceptions import Unavailable, UsageError
from foldproof.storage.online_redis import RedisStore
from foldproof.storage.online_sqlite import SqliteStore
from foldproof.storage.online_store import PAGE_SIZE, Entry, NewEntry

EVENT, PREDICTION = NewEntry("event", "a", '{"row":"\\t é"}'), NewEntry("prediction", "a", '{"score":1}')


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def connect(request, tmp_path):
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    with ExitStack() as stack:
        yield lambda: stack.enter_context(
            closing(RedisStore(url, "model", "test") if url else SqliteStore(tmp_path / "online.sqlite", "test"))
        )


def test_append_returns_unseen_entries_without_prediction_payloads(connect):
    first, second = connect(), connect()
    assert first.read(0) == (("", 0, 0, 0, False), [])
    first.append([EVENT, PREDICTION], 0)
    state, entries = second.append([EVENT], 1)
    assert entries == [Entry(2, "prediction", "a", ""), Entry(3, *EVENT)]
    assert state.log_id and first.read(1, 1) == (state, [Entry(2, *PREDICTION)])


def test_concurrent_appends_are_atomic_and_consecutive(connect):
    def append_pairs(store):
        for _ in range(50):
            store.append([EVENT, PREDICTION], 10**6)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append_pairs, [connect() for _ in range(3)]))
    entries = connect().read(0).entries
    assert [(entry.sequence, entry.kind) for entry in entries] == list(enumerate(["event", "prediction"] * 150, 1))


def test_deleted_sequence_numbers_are_counted_once_and_never_reused(connect):
    store = connect()
    store.append([EVENT] * 3, 0)
    store.delete([1, 3], 7)
    store.delete([3], 5)
    state, entries = store.append([EVENT], 0)
    assert [entry.sequence for entry in entries] == [2, 4]
    assert (state.entry_count, state.trimmed_by, state.has_lost_entries) == (2, 7, False)


def test_pages_and_deletions_span_batches(connect):
    store = connect()
    store.append([EVENT] * (PAGE_SIZE + 2), 10**6)
    assert [len(page.entries) for page in store.iter_pages()] == [PAGE_SIZE, 2]
    store.delete(range(1, PAGE_SIZE + 2), 1)
    assert store.read(0).entries == [Entry(PAGE_SIZE + 2, *EVENT)]


def test_frames_hold_the_entries_of_pages(connect, monkeypatch):
    monkeypatch.setattr("foldproof.storage.online_store._FRAME_SIZE", 2)
    store = connect()
    store.append([EVENT, PREDICTION] * 2, 0)
    rows = [row for _, frame in store.iter_frames() for row in frame.fill_null("").rows()]
    assert rows == store.read(0, with_predictions=False).entries


def test_full_store_appends_nothing(connect):
    store = connect()
    store.append([EVENT] * 3, 0, max_entries=2)
    with pytest.raises(Unavailable, match=r"is full.*max_entries"):
        store.append([EVENT], 0, max_entries=2)
    assert store.read(0).state.last_sequence == 3


def test_loss_entry_skips_the_lost_sequence_numbers(connect):
    store = connect()
    store.append([EVENT], 0)
    store.append_loss(NewEntry("loss", "loss", "{}"), 9)
    state, entries = store.read(0)
    assert [entry.sequence for entry in entries] == [1, 10] and state.entry_count == 2 and not state.has_lost_entries


def test_sqlite_files_are_private_and_keep_no_deleted_value(tmp_path):
    with closing(SqliteStore(tmp_path / "online" / "store.sqlite", "test")) as store:
        store.append([NewEntry("event", "a", "card-4711"), PREDICTION], 0)
        files = [path for path in (tmp_path / "online").iterdir() if path.suffix != ".lock"]
        assert len(files) == 3 and {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
        store.delete([1], 1)
        assert not any(b"card-4711" in path.read_bytes() for path in files)


def test_corrupt_sqlite_file_is_unavailable(tmp_path):
    (path := tmp_path / "store.sqlite").write_bytes(os.urandom(8_192))
    with pytest.raises(Unavailable, match="cannot be used: file is not a database"):
        SqliteStore(path, "test").read(0)


def test_copy_of_an_archive_has_its_own_default_store(published, tmp_path):
    with closing(open_online_store(archive := open_archive(published.config))) as store:
        assert not may_have_online_store(archive)
        store.append([EVENT], 0)
    assert may_have_online_store(published.open())
    assert not may_have_online_store(published.copy(tmp_path / "copy").open())


@pytest.mark.parametrize("is_in_environment", [False, True])
@pytest.mark.parametrize(
    "address",
    [
        "redis://:hun@ter2secret@127.0.0.1:1/0",
        "redis://user:ter2secret/x@127.0.0.1:1/0",
        "redis://:ter2secret#x@127.0.0.1:1/0",
        "redis://:ter2secret@127.0.0.1:port/0",
        "redis://127.0.0.1:1/0?pasword=ter2secret",
        "postgresql://user:ter2secret@127.0.0.1:1/shop.db",
        "127.0.0.1:1,password=ter2secret",
    ],
)
def test_invalid_address_is_refused_without_its_password(published, monkeypatch, address, is_in_environment):
    monkeypatch.setenv("STORE", address)
    published.set(serving={"store": "env:STORE" if is_in_environment else address})
    with pytest.raises(UsageError, match="store") as raised:
        open_online_store(open_archive(published.config))
    assert "ter2secret" not in f"{raised.value} {raised.value.private_detail}"


def test_wrong_redis_password_is_named_but_not_repeated(published, redis_server):
    published.set(serving={"store": redis_server.url.replace(redis_server.password, "ter2secret")})
    with closing(open_online_store(open_archive(published.config))) as store, pytest.raises(Unavailable) as raised:
        store.read(0)
    assert str(raised.value) == "The online store (Redis) rejected the user name or password."
