"""Replicas that share an online store: invariant 9, retries, and the failures of the store."""

import io
import shutil
import sqlite3
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replicas import ROWS, Replicas, create_history_project, deliver_days, list_day_rows, post
from simulator import DAY, get_day, set_where

import foldproof
from foldproof.archive.online import (
    GRACE_DAYS,
    decode_features,
    decode_payloads,
    get_local_path,
    may_have_online_store,
)
from foldproof.exceptions import Refusal, Unavailable
from foldproof.serving import events as events_module
from foldproof.serving import replica as replica_module
from foldproof.serving.models import ServingModels
from foldproof.serving.requests import score_stream
from foldproof.serving.results import ScoringOptions

pytestmark = pytest.mark.slow

DAY_ROWS = list_day_rows(24)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return create_history_project(tmp_path_factory.mktemp("replicas") / "project")


@pytest.fixture
def history_project(shared_project, tmp_path):
    return shared_project.copy(tmp_path / "copy")


@pytest.fixture
def replicas(history_project):
    with Replicas(history_project) as factory:
        yield factory


@pytest.fixture
def redis_replicas(redis_server, replicas):
    replicas.project.set(serving={"store": "env:REDIS_URL"})
    return replicas


@pytest.fixture(params=["replicas", "redis_replicas"], ids=["sqlite", "redis"])
def any_replicas(request):
    return request.getfixturevalue(request.param)


def list_scores(responses):
    return [response["score"] for response in responses]


def score_offline(project, *batches):
    """Score the concatenated `batches` as one frame in Python, and return the scores of the last."""
    frame = pl.DataFrame([row for batch in batches for row in batch], infer_schema_length=None)
    return foldproof.load(project.config).predict(frame, allow_unusual=True)["score"].to_list()[-len(batches[-1]) :]


def read_features(replicas, feature_count):
    predictions = decode_payloads(entry for entry in replicas.read_entries() if entry.kind == "prediction")
    return decode_features([prediction["features"] for prediction in predictions], feature_count)


def clear_store(replicas, request):
    if "store" in replicas.project.settings.get("serving", {}):
        request.getfixturevalue("redis_server").client.flushall()
    else:
        get_local_path(replicas.project.open(), ".sqlite").unlink(missing_ok=True)


# Few keys, times and ids, so that ties, retries, corrections and late rows are frequent.
VARIED_VALUES = {
    "id": st.integers(1, 12),
    "when": st.integers(0, 5).map("2024-01-25 00:0{}:00".format),
    "who": st.sampled_from(["card-1", "card-2", "new card", None]),
    "till": st.sampled_from(["1", 2]),
    "amount": st.sampled_from([10, 25.5, "80", None]),
}
GENERATED_ROWS = st.fixed_dictionaries(VARIED_VALUES).map(DAY_ROWS[0].__or__)
ACTIONS = st.sampled_from(["post", "post", "retry", "dry run", "refuse", "restart"])
REQUESTS = st.lists(GENERATED_ROWS, min_size=1, max_size=3, unique_by=lambda row: row["id"])
STEPS = st.tuples(st.integers(0, 2), ACTIONS, REQUESTS)


def test_replicas_and_restarts_give_the_scores_of_one_process(any_replicas, request, monkeypatch):
    project = any_replicas.project
    monkeypatch.setattr(events_module, "_MAX_SCANNED_ROWS", 2)

    @settings(max_examples=15)
    @given(st.lists(STEPS, min_size=8, max_size=25))
    def check_steps(steps):
        clear_store(any_replicas, request)
        get_local_path(project.open(), ".checkpoint").unlink(missing_ok=True)
        with Replicas(project) as factory:
            running, sent = [factory.start() for _ in range(3)], []
            history, responses, expected_features = {}, {}, []
            oracle = foldproof.load(project.config)
            for index, action, rows in steps:
                if action == "restart":
                    running[index] = factory.start()
                elif action == "refuse":
                    with pytest.raises(Refusal):
                        post(running[index], [*rows, rows[0] | {"id": 99, "when": "soon"}])
                elif action == "dry run":
                    post(running[index], rows, dry_run=True)
                else:
                    sent.append(rows := sent[len(sent) // 2] if action == "retry" and sent else rows)
                    is_new = [history.get(row["id"]) != row for row in rows]
                    history |= {row["id"]: row for row in rows}
                    # The oracle has no store, and gets every acknowledged row in each call.
                    with oracle.history.state.open_transaction(is_temporary=True):
                        values = [list(row.values()) for row in history.values()]
                        scored = oracle.score_rows(list(rows[0]), values, ScoringOptions())
                    for row, response, is_new_row in zip(rows, post(running[index], rows), is_new, strict=True):
                        if is_new_row:
                            position = list(history).index(row["id"])
                            assert response["score"] == scored.columns["score"][position]
                            expected_features.append(scored.raw_matrix[position, : len(oracle.features)])
                            responses[row["id"]] = response
                        assert response == responses[row["id"]]
            logged = read_features(factory, len(oracle.features))
            np.testing.assert_array_equal(logged, np.array(expected_features, logged.dtype).reshape(logged.shape))

    check_steps()


def test_day_over_two_replicas_and_a_restart_equals_offline(any_replicas):
    running, responses = [any_replicas.start(), any_replicas.start()], []
    for index, row in enumerate(DAY_ROWS):
        if index == 75:
            running[1] = any_replicas.start()
        responses.append(post(running[index % 2], row))
    expected = score_offline(any_replicas.project, DAY_ROWS)
    assert list_scores(responses) == expected and not any("notes" in response for response in responses)
    assert score_offline(any_replicas.project, DAY_ROWS[75:]) != expected[75:]


def test_restart_before_the_nightly_run_scores_the_next_day(replicas):
    post(replicas.start(), DAY_ROWS)
    next_rows = list_day_rows(25)
    assert list_scores(post(replicas.start(), next_rows)) == score_offline(replicas.project, DAY_ROWS, next_rows)


def test_replay_of_a_table_equals_replay_of_plain_rows(replicas):
    rows = [row | {"id": row["id"] + 10**6 * copy} for copy in range(1, 9) for row in DAY_ROWS[:-10]]
    first = replicas.start()
    for start in range(0, len(rows), 100):
        post(first, rows[start : start + 100])
    for replica in (first, replicas.start()):
        scores = [post(replica, row, dry_run=True)["score"] for row in DAY_ROWS[-10:]]
        assert scores == [score_offline(replicas.project, rows, [row])[0] for row in DAY_ROWS[-10:]]


@pytest.mark.parametrize("till", [7, 7.0, 1e22, True, "007", 'é\t"', "😀", None])
def test_replay_reads_a_key_as_its_request_did(replicas, till):
    first = replicas.start()
    for row in DAY_ROWS[:3]:
        post(first, row | {"till": till, "amount": 0.1 + 0.2})
    post(replicas.start(), DAY_ROWS[3] | {"till": till, "id": 1})
    post(first, DAY_ROWS[3] | {"till": till, "id": 2})
    np.testing.assert_array_equal(*read_features(replicas, len(first.models.main.features))[-2:])


def test_rows_without_id_count_once_on_every_replica(replicas):
    anonymous = [{name: value for name, value in row.items() if name != "id"} for row in DAY_ROWS[:100]]
    first, second = replicas.start(), replicas.start()
    post(first, anonymous)
    post(second, anonymous)
    expected = score_offline(replicas.project, DAY_ROWS)[100:]
    assert all(list_scores(post(one, DAY_ROWS[100:], dry_run=True)) == expected for one in (first, replicas.start()))


def test_retry_after_a_promotion_gets_the_first_response(replicas):
    first = post(replica := replicas.start(), DAY_ROWS[0])
    version = replicas.project.set(model={"n_estimators": 5}).publish().version
    retried = post(replicas.start(version), DAY_ROWS[0] | {"attempt": 2})
    assert retried == first and first["version"] != version and len(replicas.read_entries()) == 2
    assert post(replica, DAY_ROWS[0], reasons=1).keys() == {*first, "reasons"}


def test_row_that_two_replicas_score_at_once_gets_one_response(replicas, monkeypatch):
    version = replicas.project.set(model={"n_estimators": 5}).publish().version
    slow, fast, responses = replicas.start("2024-01-24.1"), replicas.start(version), []
    score_parsed = slow.models.main.score_parsed

    def score_after_other_replica(*arguments):
        responses.append(post(fast, DAY_ROWS[0]))
        return score_parsed(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(slow.models.main, "score_parsed", score_after_other_replica)
        responses.append(post(slow, DAY_ROWS[0]))
    assert [*responses, post(slow, DAY_ROWS[0])] == [responses[0]] * 3 and responses[0]["version"] == version


@pytest.mark.parametrize("change", [{"amount": "much"}, {"when": None}, {"when": "2024-02-20 10:00:00"}])
def test_refused_request_stores_nothing(replicas, change):
    with pytest.raises(Refusal):
        post(replicas.start(), [DAY_ROWS[0], DAY_ROWS[1] | change])
    assert replicas.read_entries() == []


def test_row_whose_scoring_failed_is_in_the_history_of_every_replica(replicas, monkeypatch):
    replica = replicas.start()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(replica.models.main, "score_parsed", Mock(side_effect=MemoryError))
        post(replica, DAY_ROWS[:100])
    assert list_scores(post(replica, DAY_ROWS[100:])) == score_offline(replicas.project, DAY_ROWS)[100:]


def test_store_holds_no_column_that_the_model_ignores(replicas):
    post(replicas.start(), DAY_ROWS[0] | {"email": "someone@example.org"})
    payloads = [entry.payload for entry in replicas.read_entries()]
    assert len(payloads) == 2 and all(DAY_ROWS[0]["who"] in text and "example.org" not in text for text in payloads)


def test_python_and_the_stream_write_nothing(history_project):
    foldproof.load(history_project.config).predict(ROWS.filter(get_day(24) == DAY))
    models = ServingModels.load(history_project.open(), None, None)
    lines = io.BytesIO(ROWS.filter(get_day(24) == DAY).write_ndjson().encode())
    assert len(list(score_stream(lambda: models, lines, ScoringOptions()))) == len(DAY_ROWS)
    assert not may_have_online_store(history_project.open())


def test_undelivered_row_stays_in_the_history_for_the_grace_period(replicas):
    def count_buffered_rows():
        replica.poll()
        return len(replica.models.main.history.state._event_buffer)

    undelivered = [row | {"id": row["id"] + 10**6} for row in DAY_ROWS[-40:]]
    post(replica := replicas.start(), [*DAY_ROWS, *undelivered])
    deliver_days(replicas.project, 24).run_ingestion()
    assert count_buffered_rows() == len(undelivered)
    next_rows = list_day_rows(25)
    expected = score_offline(replicas.project, undelivered, next_rows)
    assert expected != score_offline(replicas.project, next_rows)
    assert all(list_scores(post(one, next_rows, dry_run=True)) == expected for one in (replica, replicas.start()))
    deliver_days(replicas.project, 23 + GRACE_DAYS).run_ingestion()
    assert count_buffered_rows() == len(undelivered)
    deliver_days(replicas.project, 24 + GRACE_DAYS).run_ingestion()
    assert count_buffered_rows() == 0


def test_replica_that_missed_trimmed_entries_reloads_before_it_scores(any_replicas):
    idle, busy = any_replicas.start(), any_replicas.start()
    post(busy, DAY_ROWS)
    deliver_days(any_replicas.project, 24).run_ingestion()
    next_rows = list_day_rows(25)
    assert any_replicas.read_entries() == []
    assert list_scores(post(idle, next_rows)) == score_offline(any_replicas.project, next_rows)


def test_posted_rows_of_a_quarantined_day_leave_the_history(replicas):
    post(replica := replicas.start(), DAY_ROWS)
    broken_rows = ROWS.with_columns(set_where(get_day(24) == DAY, "amount", pl.col("amount") * 100))
    assert deliver_days(replicas.project, 24, broken_rows).run_ingestion().status == "refused"
    replica.poll()
    responses = post(replica, next_rows := list_day_rows(25))
    assert list_scores(responses) == score_offline(replicas.project, next_rows)
    assert any("quarantined" in note for note in responses[0]["notes"])


def test_default_store_follows_a_moved_project(replicas, tmp_path):
    post(replica := replicas.start(), DAY_ROWS[:100])
    replica.close()
    moved = replicas.project.copy(tmp_path / "moved")
    shutil.rmtree(replicas.project.directory)
    with Replicas(moved) as factory:
        assert list_scores(post(factory.start(), DAY_ROWS[100:])) == score_offline(moved, DAY_ROWS)[100:]


def test_rows_that_a_new_version_cannot_read_are_noted(replicas):
    post(replicas.start(), DAY_ROWS[:3])
    project = replicas.project.set(history={"by": ["who", "till", "mall"]})
    version = deliver_days(project, 23, ROWS.with_columns(mall=pl.col("id") % 7)).publish().version
    notes = post(replicas.start(version), DAY_ROWS[3] | {"mall": 1})["notes"]
    assert any("lacks 3 posted rows" in note for note in notes)


def test_unreachable_redis_refuses_rows_and_recovers(redis_replicas, redis_server):
    post(replica := redis_replicas.start(), DAY_ROWS[:100])
    redis_server.close()
    with pytest.raises(Unavailable, match="env:REDIS_URL is unreachable"):
        post(replica, DAY_ROWS[100])
    started_meanwhile = redis_replicas.start()
    assert all("unreachable" in one.get_unready_reason() for one in (replica, started_meanwhile))
    redis_server.start()
    for one in (replica, started_meanwhile):
        one.poll()
        assert one.get_unready_reason() is None
        assert list_scores(post(one, DAY_ROWS[100:])) == score_offline(redis_replicas.project, DAY_ROWS)[100:]
    assert redis_server.password not in "".join(redis_replicas.lines)


def test_redis_at_maxmemory_refuses_rows_and_recovers(redis_replicas, redis_server):
    replica = redis_replicas.start()
    redis_server.client.config_set("maxmemory", 1)
    replica.poll()
    assert "is full" in replica.get_unready_reason()
    redis_server.client.config_set("maxmemory", 0)
    replica.poll()
    assert "score" in post(replica, DAY_ROWS[0])


def test_full_store_refuses_rows_until_an_ingestion(any_replicas):
    any_replicas.project.set(serving={"max_entries": 20})
    post(replica := any_replicas.start(), DAY_ROWS[:10])
    with pytest.raises(Unavailable, match="is full"):
        post(replica, DAY_ROWS[10])
    replica.poll()
    assert "is full" in replica.get_unready_reason() and len(any_replicas.read_entries()) == 20
    deliver_days(any_replicas.project, 24).run_ingestion()
    replica.poll()
    assert "score" in post(replica, list_day_rows(25)[0])


@pytest.mark.parametrize("is_restarted", [False, True])
def test_emptied_store_refuses_rows_until_their_day_is_ingested(any_replicas, request, is_restarted):
    post(replica := any_replicas.start(), DAY_ROWS[:100])
    if is_restarted:
        replica.close()
    clear_store(any_replicas, request)
    replica = any_replicas.start() if is_restarted else replica
    with pytest.raises(Unavailable, match=r"has lost entries.*2024-01-25"):
        post(replica, DAY_ROWS[100])
    assert "has lost entries" in any_replicas.start().get_unready_reason()
    assert "lost entries" in post(any_replicas.start(allow_unusual=True), DAY_ROWS[0], dry_run=True)["notes"][-1]
    deliver_days(any_replicas.project, 24).run_ingestion()
    replica.poll()
    next_rows = list_day_rows(25)
    assert list_scores(post(replica, next_rows)) == score_offline(any_replicas.project, next_rows)


def test_new_host_detects_a_loss_from_the_archive(redis_replicas, redis_server):
    post(replica := redis_replicas.start(), [*DAY_ROWS, *list_day_rows(25)[:5]])
    deliver_days(redis_replicas.project, 24).run_ingestion()
    replica.close()
    get_local_path(redis_replicas.project.open(), ".checkpoint").unlink()
    redis_server.client.flushall()
    assert "has lost entries" in redis_replicas.start().get_unready_reason()


def test_loss_of_an_empty_log_stops_nothing(any_replicas, request):
    replica = any_replicas.start()
    clear_store(any_replicas, request)
    assert "notes" not in post(replica, DAY_ROWS[0])


def test_store_restored_from_an_old_copy_is_detected_after_it_regrew(redis_replicas, redis_server, monkeypatch):
    post(replica := redis_replicas.start(), DAY_ROWS[:10])
    old_copy = {key: redis_server.client.dump(key) for key in redis_server.client.keys()}  # noqa: SIM118
    post(replica, DAY_ROWS[10:20])
    for key, content in old_copy.items():
        redis_server.client.restore(key, 0, content, replace=True)
    with monkeypatch.context() as patch, tempfile.TemporaryDirectory() as other_host:
        patch.setattr(replica_module, "get_local_path", lambda *_: Path(other_host, "checkpoint"))
        post(unaware := redis_replicas.start(), DAY_ROWS[20:50])
        for one in (replica, unaware):
            with pytest.raises(Unavailable, match="has lost entries"):
                post(one, DAY_ROWS[50])


def test_scoring_resumes_when_the_store_is_restored(redis_replicas, redis_server):
    post(replica := redis_replicas.start(), DAY_ROWS[:100])
    redis_server.close()
    shutil.move(log_directory := redis_server.directory / "appendonlydir", backup := redis_server.directory / "backup")
    redis_server.start()
    replica.poll()
    assert "has lost entries" in replica.get_unready_reason()
    redis_server.close()
    shutil.rmtree(log_directory)
    shutil.move(backup, log_directory)
    redis_server.start()
    replica.poll()
    assert list_scores(post(replica, DAY_ROWS[100:])) == score_offline(redis_replicas.project, DAY_ROWS)[100:]


def test_trimmed_redis_stream_is_detected(redis_replicas, redis_server):
    post(replica := redis_replicas.start(), DAY_ROWS[:10])
    redis_server.client.xtrim(redis_server.client.keys("*entries")[0], 15, approximate=False)
    with pytest.raises(Unavailable, match="has lost entries"):
        post(replica, DAY_ROWS[10])


def test_row_deleted_from_sqlite_is_detected_at_replay(replicas):
    post(replicas.start(), DAY_ROWS[:10])
    with closing(sqlite3.connect(get_local_path(replicas.project.open(), ".sqlite"))) as connection, connection:
        connection.execute("DELETE FROM entries WHERE sequence = 4")
    assert "has lost entries" in replicas.start().get_unready_reason()


def test_model_without_history_survives_a_loss(published, request):
    with Replicas(published) as replicas:
        post(replica := replicas.start(), DAY_ROWS[0])
        clear_store(replicas, request)
        assert "score" in post(replica, DAY_ROWS[1]) and replica.get_unready_reason() is None


def test_replica_is_not_ready_while_current_rows_are_refused(replicas):
    replica = replicas.start()
    with pytest.raises(Refusal):
        post(replica, DAY_ROWS[0] | {"when": "2999-01-01 00:00:00"})
    assert replica.get_unready_reason() is None
    with pytest.raises(Refusal):
        post(replica, list_day_rows(28)[0])
    assert "too old" in replica.get_unready_reason()
    deliver_days(replicas.project, 27).run_ingestion()
    replica.poll()
    assert replica.get_unready_reason() is None


@pytest.mark.parametrize(("elapsed_days", "is_ready"), [(2, True), (4, False)])
def test_replica_is_not_ready_days_after_the_last_ingestion(replicas, monkeypatch, elapsed_days, is_ready):
    class LaterDatetime(replica_module.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) + timedelta(elapsed_days)

    monkeypatch.setattr(replica_module, "datetime", LaterDatetime)
    assert (replicas.start().get_unready_reason() is None) == is_ready
