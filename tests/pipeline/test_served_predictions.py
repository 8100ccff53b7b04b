"""Ingestion signs the API's predictions, compares their features, trims the store, and monitors the served scores."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from replicas import LABEL_ENTRIES, ROWS, Replicas, create_history_project, deliver_days, list_day_rows, post
from served_traffic import (
    find_check,
    get_skew_metrics,
    ingest_day,
    monitor_project,
    read_signed_predictions,
    serve_and_ingest_day,
    serve_rows,
)
from simulator import DAY, get_day, set_where, simulate_table
from sklearn.metrics import average_precision_score

from foldproof.archive.online import GRACE_DAYS, get_local_path, may_have_online_store, open_online_store
from foldproof.archive.reader import open_archive
from foldproof.archive.served import find_store_checkpoint
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.pipeline import served as served_module
from foldproof.pipeline.scheduling import format_alarm_notice
from foldproof.serving import logged_scoring
from foldproof.storage.online_store import NewEntry

pytestmark = pytest.mark.slow

DAY_ROWS = list_day_rows(24)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return create_history_project(tmp_path_factory.mktemp("served") / "project")


@pytest.fixture
def replicas(shared_project, tmp_path):
    with Replicas(shared_project.copy(tmp_path / "copy")) as factory:
        yield factory


def get_store_path(project):
    return get_local_path(open_archive(project.config), ".sqlite")


def get_checkpoint(project):
    return find_store_checkpoint(open_archive(project.config))


def assert_verified(cli, project):
    result = cli("verify", project.config, "--json", "--since", project.open().log.digests[0])
    assert result.code == 0, result.out


def test_ingestion_without_an_api_creates_no_store(replicas):
    outcome = ingest_day(replicas.project, 24)
    assert outcome.ingestion.serving is None and get_checkpoint(replicas.project) is None
    assert not may_have_online_store(open_archive(replicas.project.config))


@pytest.mark.parametrize("back_end", ["sqlite", "redis"])
def test_predictions_are_signed_compared_and_trimmed(replicas, back_end, request, cli):
    project = replicas.project
    if back_end == "redis":
        request.getfixturevalue("redis_server")
        project.set(serving={"store": "env:REDIS_URL"})
    early_rows = list_day_rows(25)[:10]
    responses = serve_rows(replicas, [*DAY_ROWS, *early_rows])
    outcome = ingest_day(project, 24)

    signed = read_signed_predictions(project)
    assert signed["id"].to_list() == [str(row["id"]) for row in (*DAY_ROWS, *early_rows)]
    assert signed["score_1", "alert", "version"].rows() == [(r["score"], r["alert"], r["version"]) for r in responses]
    assert signed["f:x:amount"][:150].to_list() == pytest.approx([row["amount"] for row in DAY_ROWS])
    assert abs(signed["served_at"].max() / 1_000 - datetime.now(UTC).timestamp()) < 600
    metrics = get_skew_metrics(outcome)
    assert (metrics.compared_count, metrics.mismatch_count, metrics.undelivered_count) == (150, 0, 0)
    assert find_check(outcome, "serving_skew").status == "passed"
    checkpoint = get_checkpoint(project)
    assert (checkpoint.last_sequence, checkpoint.as_of) == (320, get_day(24))
    assert len(replicas.read_entries()) == 2 * len(early_rows)
    ingest_day(project, 24, status="unchanged")
    assert_verified(cli, project)


def test_further_response_keys_are_signed(replicas):
    serve_rows(replicas, DAY_ROWS[:1])
    payload = json.loads(replicas.read_entries()[-1].payload)
    payload["response"] |= {"action": "block", "propensity": 0.05, "reasons": ["amount"]}
    unknown = payload | {
        "response": {"score": 0.5, "alert": True, "version": "2024-01-24.9"},
        "row": {"x:id": "\ud800"},
    }
    with closing(open_online_store(open_archive(replicas.project.config))) as store:
        store.append([NewEntry("prediction", "key", json.dumps(item)) for item in (payload, unknown)], 0)
    assert get_skew_metrics(ingest_day(replicas.project, 24)).compared_count == 1
    signed = read_signed_predictions(replicas.project)["version", "blocked", "propensity", "r:reasons"].rows()
    assert signed[1:] == [("2024-01-24.1", True, 0.05, '["amount"]'), ("2024-01-24.9", None, None, None)]


def test_skewed_input_raises_an_alarm_and_is_monitored_as_served(replicas, cli):
    project = replicas.project
    responses = serve_rows(replicas, [row | {"signal": row["signal"] * 100} for row in DAY_ROWS])
    outcome = ingest_day(project, 24)
    check = find_check(outcome, "serving_skew")
    assert check.columns == ["signal"] and "'signal' in 150 rows, by a median of 9900%" in check.message
    assert format_alarm_notice(outcome) == check.message
    published = project.run()
    assert f"ALARM: In an ingestion as of {get_day(24)}, 150 of 150" in Path(published.report).read_text()
    assert find_check(published, "serving_skew") is None

    ingest_day(project, 25)
    report = monitor_project(project)
    assert (report["status"], [finding["check"] for finding in report["findings"]]) == ("alarm", ["serving_skew"])
    assert (report["skew"]["compared_count"], report["skew"]["mismatch_count"]) == (150, 150)
    # The clock is past every label time, so the positives that the ingestion saw count as known.
    reported = pl.DataFrame(responses).join(LABEL_ENTRIES, left_on="id", right_on="payment", how="left")
    rows = reported.filter(pl.col("reported").dt.date().ne_missing(get_day(24)))
    y, alerts, forward = rows["reported"].is_not_null(), rows["alert"], report["forward"]
    assert forward["served_count"] == forward["rows"] == rows.height
    assert forward["average_precision"] == pytest.approx(average_precision_score(y, rows["score"]))
    assert (forward["precision"], forward["recall"]) == (
        (y & alerts).sum() / alerts.sum(),
        (y & alerts).sum() / y.sum(),
    )
    text = cli("monitor", project.config)
    assert text.code == 3 and f"For {rows.height} of the rows, the score is the one that the API" in " ".join(
        text.out.split()
    )
    assert f"over the ingestions as of {get_day(24)} to {get_day(25)}, 150 of 150" in " ".join(text.out.split())
    assert text.out.count("'signal'") == 1
    assert_verified(cli, project)


def test_each_score_counts_under_the_version_that_served_it(replicas, cli):
    project = replicas.project
    assert project.set(model={"n_estimators": 5}, promotion="manual").publish().version == "2024-01-24.2"
    serve_rows(replicas, DAY_ROWS[:50], "2024-01-24.2")
    serve_rows(replicas, DAY_ROWS[50:120])
    ingest_day(project, 24)
    manifest = deliver_days(project, 25).publish()
    known_ids = set(LABEL_ENTRIES.filter(pl.col("reported").dt.date() == get_day(24))["payment"])
    counts = [sum(row["id"] not in known_ids for row in DAY_ROWS[span]) for span in np.s_[:50, 50:120, 50:]]
    by_version = {summary["champions"][0]: summary for summary in monitor_project(project)["champions"]}
    older, newer = by_version["2024-01-24.1"], by_version["2024-01-24.2"]
    assert (newer["forward"]["served_count"], newer["forward"]["rows"]) == (counts[0], counts[0])
    assert (older["forward"]["served_count"], older["forward"]["rows"]) == (counts[1], counts[2])
    assert (newer["alerts"]["rows"], older["alerts"]["rows"]) == (50, 250)
    assert manifest.production.overall.served_count == counts[0] + counts[1]
    assert_verified(cli, project)


def test_row_served_before_its_label_counts_though_ingestion_knew_it(replicas, monkeypatch, cli):
    morning = datetime.combine(get_day(24), datetime.min.time(), UTC).timestamp()
    with monkeypatch.context() as patch:
        patch.setattr(logged_scoring.time, "time_ns", lambda: int(morning) * 10**9)
        serve_rows(replicas, DAY_ROWS)
    ingest_day(replicas.project, 24)
    ingest_day(replicas.project, 25)
    forward = monitor_project(replicas.project)["forward"]
    assert (forward["sealed"], forward["served_count"], forward["known_on_arrival"]) == (True, 150, 0)
    assert_verified(cli, replicas.project)


@pytest.mark.parametrize(("served_day_index", "is_excluded"), [(23, True), (24, False), (25, True)])
def test_baseline_excludes_positives_only_if_served_rows_do(replicas, monkeypatch, served_day_index, is_excluded):
    served_at = datetime.combine(get_day(served_day_index), datetime.min.time(), UTC).timestamp()
    with monkeypatch.context() as patch:
        patch.setattr(logged_scoring.time, "time_ns", lambda: int(served_at) * 10**9)
        serve_rows(replicas, DAY_ROWS)
    ingest_day(replicas.project, 24)
    ingest_day(replicas.project, 25)
    report, holdout = monitor_project(replicas.project), replicas.project.open().read_manifest().evaluated.holdout
    assert (report["forward"]["known_on_arrival"] > 0) == is_excluded
    assert (report["promised"]["rows"] < holdout.total) == is_excluded


def test_prediction_signed_after_its_label_was_due_is_retrospective(replicas):
    serve_rows(replicas, DAY_ROWS)
    ingest_day(replicas.project, 25)
    forward = monitor_project(replicas.project)["forward"]
    assert (forward["sealed"], forward["served_count"]) == (False, 150)


def test_posting_a_mature_row_keeps_its_prospective_score(replicas):
    ingest_day(replicas.project, 24)
    ingest_day(replicas.project, 25)
    expected = monitor_project(replicas.project)["forward"]
    serve_rows(replicas, [row | {"signal": 9} for row in DAY_ROWS])
    assert get_skew_metrics(ingest_day(replicas.project, 25)).compared_count == 150
    assert monitor_project(replicas.project)["forward"] == expected and expected["sealed"]


def test_row_delivered_a_day_late_is_counted_and_then_compared(replicas, cli):
    project, late_ids = replicas.project, [row["id"] for row in DAY_ROWS[-5:]]
    serve_rows(replicas, DAY_ROWS)
    late_entries = LABEL_ENTRIES.filter(pl.col("payment").is_in(late_ids), pl.col("reported").dt.date() == get_day(24))
    deliver_days(project, 24, ROWS.filter(~pl.col("id").is_in(late_ids)))
    entries = LABEL_ENTRIES.join(late_entries, on="payment", how="anti")
    outcome = project.write_labels(entries.filter(pl.col("reported").dt.date() <= get_day(24))).run_ingestion()
    check = find_check(outcome, "serving_skew")
    assert "5 posted rows have not reached the source" in check.message and not check.is_alarm
    assert len(replicas.read_entries()) == 10

    metrics = get_skew_metrics(ingest_day(project, 25))
    assert (metrics.compared_count, metrics.mismatch_count, metrics.undelivered_count) == (5, 0, 0)
    report = monitor_project(project)
    assert report["forward"]["served_count"] + report["forward"]["known_on_arrival"] == 150
    assert (report["skew"]["compared_count"], replicas.read_entries()) == (150, [])
    assert_verified(cli, project)


def test_predictions_of_a_quarantined_day_wait_for_its_correction(replicas, cli):
    serve_rows(replicas, DAY_ROWS)
    broken = ROWS.with_columns(set_where(get_day(24) == DAY, "signal", None))
    outcome = ingest_day(replicas.project, 24, broken, "refused")
    metrics = get_skew_metrics(outcome)
    assert (metrics.compared_count, metrics.undelivered_count, metrics.quarantined_count) == (0, 0, 150)
    assert find_check(outcome, "serving_skew").message.startswith("150 served rows were not compared")
    page = Path(outcome.report).read_text()
    assert "The ingestion completed" in page and "signed 150 served predictions" in page
    assert len(replicas.read_entries()) == 300
    metrics = get_skew_metrics(ingest_day(replicas.project, 24))
    assert (metrics.compared_count, metrics.mismatch_count, replicas.read_entries()) == (150, 0, [])
    assert_verified(cli, replicas.project)


def test_predictions_of_a_quarantined_day_expire_without_an_alarm(replicas, cli):
    serve_rows(replicas, DAY_ROWS)
    broken = ROWS.with_columns(set_where(get_day(24) == DAY, "signal", None))
    outcome = ingest_day(replicas.project, 24 + GRACE_DAYS, broken, "refused")
    metrics = get_skew_metrics(outcome)
    assert (metrics.expired_count, metrics.quarantined_count, replicas.read_entries()) == (0, 150, [])
    assert not find_check(outcome, "serving_skew").is_alarm
    assert_verified(cli, replicas.project)


def test_labels_that_came_after_serving_are_counted_without_an_alarm(replicas):
    serve_rows(replicas, [*DAY_ROWS, *list_day_rows(25)])
    ingest_day(replicas.project, 24)
    outcome = ingest_day(replicas.project, 25)
    metrics = get_skew_metrics(outcome)
    assert metrics.mismatch_count > 15 and {feature.material_count for feature in metrics.features} == {0}
    assert find_check(outcome, "serving_skew").status == "noted" and format_alarm_notice(outcome) is None


def test_store_stays_bounded_over_two_weeks(replicas, cli):
    replica, sizes, expired_counts = replicas.start(), [], []
    for day_index in range(24, 38):
        rows = list_day_rows(day_index)
        undelivered = [rows[-1] | {"id": f"{day_index}-{number}", "who": "test", "till": "test"} for number in range(3)]
        post(replica, [*rows, *undelivered])
        expired_counts.append(get_skew_metrics(ingest_day(replicas.project, day_index)).expired_count)
        replica.poll()
        sizes.append(len(replicas.read_entries()))
    assert sizes == [6 * min(count, GRACE_DAYS) for count in range(1, 15)]
    assert expired_counts == [0] * GRACE_DAYS + [3] * (14 - GRACE_DAYS)
    skew = monitor_project(replicas.project)["skew"]
    assert (skew["compared_count"], skew["mismatch_count"], skew["undelivered_count"]) == (14 * 150, 0, 14 * 3)
    assert read_signed_predictions(replicas.project).height == 14 * 153


def test_expired_events_and_losses_are_trimmed(replicas):
    replicas.start()
    last_expired_day = (get_day(24 - GRACE_DAYS) - get_day(0).replace(year=1970)).days
    entries = [
        NewEntry(kind, f"{kind}{day}", json.dumps({"day": day, "row": {}}))
        for kind in ("event", "loss")
        for day in (last_expired_day, last_expired_day + 1)
    ]
    with closing(open_online_store(open_archive(replicas.project.config))) as store:
        store.append(entries, 0)
    ingest_day(replicas.project, 24)
    assert [entry.key for entry in replicas.read_entries()] == [entries[1].key, entries[3].key]


def test_crash_before_the_trim_signs_nothing_twice(replicas, monkeypatch):
    serve_rows(replicas, DAY_ROWS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(served_module, "trim_online_store", lambda *_: 1 / 0)
        ingest_day(replicas.project, 24)
    assert len(replicas.read_entries()) == 300
    ingest_day(replicas.project, 24, status="unchanged")
    assert (read_signed_predictions(replicas.project).height, replicas.read_entries()) == (150, [])


def test_prediction_served_during_an_ingestion_is_not_trimmed(replicas, monkeypatch):
    serve_rows(replicas, DAY_ROWS[:-1])
    trim = served_module.trim_online_store
    with monkeypatch.context() as patch:
        patch.setattr(
            served_module, "trim_online_store", lambda *args: serve_rows(replicas, DAY_ROWS[-1:]) and trim(*args)
        )
        ingest_day(replicas.project, 24)
    assert [entry.kind for entry in replicas.read_entries()] == ["event", "prediction"]
    assert get_skew_metrics(ingest_day(replicas.project, 24)).compared_count == 1


def test_refusal_and_backfill_sign_but_neither_compare_nor_trim(replicas, cli):
    project = replicas.project
    serve_rows(replicas, DAY_ROWS[:100])
    assert project.run_ingestion("2030-01-01").status == "refused"
    archive = open_archive(project.config)
    assert LogPrefix(archive, archive.log.next_sequence).get_last_as_of(get_day(0)) == get_day(23)
    assert read_signed_predictions(project).height == 100
    serve_rows(replicas, DAY_ROWS[100:])
    assert project.run_ingestion(str(get_day(20))).ingestion.serving.comparison is None
    assert (read_signed_predictions(project).height, len(replicas.read_entries())) == (150, 300)
    assert get_checkpoint(project).as_of == get_day(23)

    metrics = get_skew_metrics(ingest_day(project, 24))
    assert (metrics.compared_count, metrics.mismatch_count, replicas.read_entries()) == (150, 0, [])
    assert_verified(cli, project)


def test_unchanged_run_signs_and_reports_skew(replicas):
    serve_rows(replicas, [row | {"signal": None} for row in list_day_rows(23)])
    outcome = replicas.project.run()
    assert outcome.status == "unchanged" and "'signal' in 150 rows" in format_alarm_notice(outcome)
    assert "serving_skew" in [finding.check for finding in outcome.findings]
    assert format_alarm_notice(replicas.project.run()) is None


def test_corrupt_entry_warns_and_is_not_deleted(replicas):
    with closing(open_online_store(open_archive(replicas.project.config))) as store:
        store.append([NewEntry("prediction", "key", "{")], 0)
    assert "has an entry that no API wrote" in find_check(ingest_day(replicas.project, 24), "online_store").message
    assert len(replicas.read_entries()) == 1


def test_unreachable_store_warns_and_is_signed_later(redis_server, replicas):
    project = replicas.project.set(serving={"store": "env:REDIS_URL"})
    serve_rows(replicas, DAY_ROWS)
    redis_server.close()
    outcome = deliver_days(project, 24).run()
    check = find_check(outcome, "online_store")
    assert outcome.status == "published" and check.status == "noted" and redis_server.password not in check.message
    redis_server.start()
    assert get_skew_metrics(ingest_day(project, 24)).compared_count == 150


@pytest.mark.parametrize("fault", ["deleted file", "deleted entry", "older copy"])
def test_lost_entries_raise_one_alarm(replicas, fault, tmp_path):
    project, path = replicas.project, get_store_path(replicas.project)
    serve_rows(replicas, DAY_ROWS[:100])
    replicas.close()
    shutil.copy(path, tmp_path / "backup")
    serve_rows(replicas, [*DAY_ROWS[100:], *list_day_rows(25)[:5]])
    replicas.close()
    assert find_check(ingest_day(project, 24), "online_store") is None
    checkpoint = get_checkpoint(project)
    if fault == "deleted entry":
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("DELETE FROM entries WHERE sequence = (SELECT min(sequence) FROM entries)")
    else:
        path.unlink()
        if fault == "older copy":
            shutil.copy(tmp_path / "backup", path)
    assert "has lost entries" in format_alarm_notice(ingest_day(project, 24))
    assert [finding["check"] for finding in monitor_project(project)["findings"]] == ["online_store"]
    assert get_checkpoint(project) == checkpoint.copy_with(is_intact=False)
    assert find_check(ingest_day(project, 25), "online_store") is None
    assert read_signed_predictions(project).height == 155
    if fault == "older copy":
        assert [(entry.kind, entry.sequence) for entry in replicas.read_entries()] == [("loss", 311)]


@pytest.mark.parametrize("posted_columns", [["when", "who"], ["when"], []], ids=["time and entity", "time", "values"])
def test_rows_without_an_id_are_matched(project, posted_columns, cli):
    rows = simulate_table(days=25).drop("id")
    project.set(data={"id": None}, imbalance={"strategies": ["none"], "ratio": None})
    project.write(rows.filter(get_day(24) > DAY), daily=True).publish()
    posted = rows.filter(get_day(24) == DAY).drop("event", *{"when", "who"}.difference(posted_columns))
    posted = json.loads(posted.reverse().write_json())
    posted[0]["amount"] += 1
    with Replicas(project) as replicas:
        serve_rows(replicas, posted)
    metrics = get_skew_metrics(project.write(rows, daily=True).run_ingestion())
    expected = (150, 1, 0) if posted_columns else (149, 0, 1)
    assert (metrics.compared_count, metrics.mismatch_count, metrics.undelivered_count) == expected
    assert_verified(cli, project)


def forge_ingestion(project, forge):
    """Replace the ingestion record of the last entry with `forge(record, objects)`, signed with the trusted key."""
    entry = project.open().log.entries[-1]
    record = project.open().read_ingestion(entry)
    max((project.archive / "log").iterdir()).unlink()
    with open_writer(load_config(project.config)) as archive:
        forged = forge(record, archive.objects)
        archive.append(entry.event.copy_with(ingestion=archive.objects.add_record(forged)), "", forged.list_refs())


def forge_comparison(record, **fields):
    return record.copy_with(serving=record.serving.copy_with(comparison=record.serving.comparison.copy_with(**fields)))


def forge_matches(record, objects, **columns):
    matches = objects.read_frame(record.serving.comparison.matches)
    return forge_comparison(record, matches=objects.add_frame(matches.with_columns(**columns)))


def forge_served_scores(record, objects):
    [day] = record.prediction_log.served_days
    scores = objects.add_frame(objects.read_frame(day.scores).with_columns(pl.col("score_1").reverse()))
    return record.copy_with(prediction_log=record.prediction_log.copy_with(served_days=[day.copy_with(scores=scores)]))


FORGERIES = {
    "skew.mismatch_count is recorded as 0": lambda record, _: forge_comparison(
        record, metrics=record.serving.comparison.metrics.copy_with(mismatch_count=0, features=[])
    ),
    "belong to other rows": lambda record, objects: forge_matches(record, objects, row=pl.col("row").reverse()),
    "though their labels were known": lambda record, objects: forge_matches(record, objects, known=False),
    "skips other served rows": lambda record, objects: forge_matches(record, objects, skipped=True),
    "than those that were pending": lambda record, _: forge_comparison(record, batches=[]),
    "other quarantined days": lambda record, _: forge_comparison(record, quarantined_days=[get_day(24)]),
    "under other settings": lambda record, _: forge_comparison(record, fields={}),
    "which the log had reached": lambda record, _: forge_comparison(record, newest=get_day(24) - timedelta(1)),
    "are not those that it signed": forge_served_scores,
}


def test_verify_detects_a_forged_comparison(replicas, cli, tmp_path):
    serve_rows(replicas, [row | {"signal": 0} for row in DAY_ROWS])
    ingest_day(replicas.project, 24)
    for number, (expected, forge) in enumerate(FORGERIES.items()):
        project = replicas.project.copy(tmp_path / str(number))
        forge_ingestion(project, forge)
        discrepancies = cli("verify", project.config, "--json", "--since", project.open().log.digests[-2]).json
        assert expected in " ".join(discrepancies["discrepancies"])


def list_stored_values(project):
    """Return the text of every value in the archive's tables."""
    frames = map(pl.read_parquet, project.archive.glob("*/*.parquet"))
    return {value for frame in frames for column in frame.select(pl.col(pl.String)) for value in column}


def test_export_and_prune_treat_served_values_as_private(replicas, cli, tmp_path):
    project = replicas.project
    serve_rows(replicas, [*DAY_ROWS, DAY_ROWS[-1] | {"id": "never-delivered"}])
    [batch] = ingest_day(project, 24).ingestion.serving.batches
    assert "never-delivered" in pl.read_parquet(project.archive / batch.values)["id"] and batch.values.startswith(
        "values/"
    )
    assert pl.read_parquet(project.archive / batch.scores).columns == [
        "sequence",
        "served_at",
        "day",
        "alert",
        "score_1",
    ]
    serve_and_ingest_day(replicas, 25)
    assert cli("export", project.config, "--to", tmp_path / "export.zip").code == 0
    result = cli("verify", tmp_path / "export.zip", "--json").json
    assert (result["status"], result["discrepancies"]) == ("partial", [])

    expected = monitor_project(project)
    assert cli("prune", project.config, "--before", str(get_day(25))).code == 0
    assert "never-delivered" not in list_stored_values(project) and monitor_project(project) == expected
    assert get_skew_metrics(serve_and_ingest_day(replicas, 26)[1]).undelivered_count == 1
    assert len(replicas.read_entries()) == 2
    assert_verified(cli, project)


def test_erase_covers_signed_predictions_the_store_and_later_rows(replicas, cli):
    project, entity = replicas.project, DAY_ROWS[0]["who"]
    next_rows = [row | {"who": entity, "id": f"erased-{number}"} for number, row in enumerate(list_day_rows(25)[:3])]
    serve_rows(replicas, [*DAY_ROWS, next_rows[0]])
    ingest_day(project, 24)
    serve_rows(replicas, [next_rows[1], list_day_rows(25)[3]])
    assert cli("erase", project.config, "--entity", entity, "--reason", "request", "--yes").code == 0
    assert len(replicas.read_entries()) == 2 and f'"{entity}"'.encode() not in get_store_path(project).read_bytes()

    serve_rows(replicas, next_rows[2:])
    assert get_skew_metrics(ingest_day(project, 25)).undelivered_count == 0
    erased_values = {entity, str(DAY_ROWS[0]["id"]), *(row["id"] for row in next_rows)}
    assert erased_values.isdisjoint(list_stored_values(project)) and replicas.read_entries() == []
    assert read_signed_predictions(project).filter(entity="(erased)")["f:x:amount"].is_null().all()
    assert cli("verify", project.config, "--json").json["discrepancies"] == []


def test_trace_and_erase_count_predictions_of_an_entity_that_was_only_posted(replicas, cli):
    config = replicas.project.config
    serve_rows(replicas, [DAY_ROWS[0] | {"who": "only-posted", "id": "undelivered"}, DAY_ROWS[1]])
    ingest_day(replicas.project, 24)
    assert cli("trace", config, "--entity", "only-posted", "--json").json == {"rows": [], "prediction_count": 1}
    result = cli("erase", config, "--entity", "only-posted", "--reason", "request", "--yes")
    assert "Erased 1 signed prediction and 2 online store entries." in result.out
    assert cli("trace", config, "--entity", "only-posted").code == 2


def test_erase_fails_if_the_store_is_unreachable(redis_server, replicas, cli):
    project = replicas.project.set(serving={"store": "env:REDIS_URL"})
    serve_rows(replicas, [DAY_ROWS[0] | {"who": "only-posted"}])
    arguments = "erase", project.config, "--entity", "only-posted", "--reason", "request", "--yes"
    redis_server.close()
    result = cli(*arguments)
    assert result.code == 2 and "Nothing was erased" in result.err and len(project.open().log.entries) == 1
    redis_server.start()
    assert cli(*arguments).code == 0 and replicas.read_entries() == []


def test_erasure_covers_rows_posted_without_their_entity(project, cli):
    rows = simulate_table(days=34)
    entity = "card-erased"
    rows = rows.with_columns(who=pl.when(pl.int_range(pl.len()) % 150 == 7).then(pl.lit(entity)).otherwise("who"))
    project.set(imbalance={"strategies": ["none"], "ratio": None}).write(
        rows.filter(get_day(24) > DAY), daily=True
    ).publish()

    def serve_days(*day_indices):
        posted = rows.filter(DAY.is_in(list(map(get_day, day_indices)))).drop("who", "event")
        serve_rows(replicas, json.loads(posted.write_json()))

    def ingest(day_index):
        return project.write(rows.filter(get_day(day_index) >= DAY), daily=True).run_ingestion()

    erased_ids = set(rows.filter(who=entity)["id"].cast(pl.String))
    with Replicas(project) as replicas:
        serve_days(24)
        ingest(24)
        assert cli("erase", project.config, "--entity", entity, "--reason", "request", "--yes").code == 0
        serve_days(25, 26)
        assert [get_skew_metrics(ingest(day_index)).compared_count for day_index in (25, 26)] == [149, 149]
        assert erased_ids.isdisjoint(list_stored_values(project)) and len(replicas.read_entries()) == 4
        ingest(33)
        assert erased_ids.isdisjoint(list_stored_values(project)) and replicas.read_entries() == []
    assert read_signed_predictions(project).height == 450
