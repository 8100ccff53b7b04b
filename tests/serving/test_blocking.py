"""The API with `block = true`: its actions, its control group, and the loop through ingestion and training."""

import json
import zipfile
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from replicas import Replicas, post
from simulator import DAY, Project, forge_version, get_day, simulate_table

from foldproof.archive.online import open_online_store
from foldproof.archive.reader import open_archive
from foldproof.config import load_config
from foldproof.data.cache import PartitionCache, attach_decisions
from foldproof.exceptions import Refusal, UsageError
from foldproof.serving.blocking import BlockingPolicy
from foldproof.serving.metrics import ApiMetrics
from foldproof.serving.openapi import build_openapi_document

FRAME = simulate_table(days=38, rate=0.15)
ROWS = FRAME.drop("event")
CONTROL_FRACTION = 0.3
SERVED_DAYS = range(24, 29)
SOURCES = [
    {"source": "chargebacks*.csv", "time": "reported"},
    {"source": "reviews.csv", "time": "reported", "label": "event"},
]


def list_rows(day_index):
    return json.loads(ROWS.filter(get_day(day_index) == DAY).write_json())


def deliver(project, last_day_index, blocked_ids=(), rows=ROWS):
    """Deliver the rows up to a day. A blocked row has no chargeback, and a review on its day if its id is even."""
    delivered = FRAME.filter(get_day(last_day_index) >= DAY).with_columns(reported=DAY)
    is_blocked = pl.col("id").is_in(list(blocked_ids))
    delivered.filter(~is_blocked, event=1).select("id", "reported").write_csv(project.directory / "chargebacks.csv")
    # Analysts reviewed a few rows before blocking began.
    is_reviewed = (is_blocked & (pl.col("id") % 2 == 0)) | ((pl.col("id") % 10 == 0) & (get_day(23) >= DAY))
    delivered.filter(is_reviewed).select("id", "reported", "event").write_csv(project.directory / "reviews.csv")
    return project.write(rows.filter(get_day(last_day_index) >= DAY), daily=True)


def read_decisions(project, dataset):
    """Return the id, the propensity and the flags `blocked` and `censored` of each row of `dataset`."""
    partition_cache, frames = PartitionCache(project.open().objects), []
    for day in dataset.days:
        labels = partition_cache.read_labels(day)
        frames.append(
            partition_cache.read_rows([day]).select(
                pl.col("id").cast(pl.Int64),
                blocked=labels.get_decisions().blocked,
                propensity=labels.get_decisions().propensities,
                censored=labels.get_snapshot(None).censored,
            )
        )
    return pl.concat(frames)


def list_blocked_ids(responses):
    return sorted(response["id"] for response in responses if response["action"] == "block")


def read_secret(project):
    with closing(open_online_store(open_archive(project.config))) as store:
        return store.ensure_secret("unused")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("blocking") / "project")
    project.set(data={"label": None}, imbalance={"strategies": ["none"]}, labels=SOURCES)
    deliver(project, 23).publish()
    return project.set(serving={"block": True, "control_fraction": CONTROL_FRACTION, "store": "online.sqlite"})


@pytest.fixture
def blocking(trained, tmp_path):
    return trained.copy(tmp_path / "blocking")


@pytest.fixture(scope="module")
def served_once(trained, tmp_path_factory):
    """Serve and ingest five days. The last one is ingested by a training run, which also signs its predictions."""
    project, responses = trained.copy(tmp_path_factory.mktemp("served") / "project"), []
    with Replicas(project) as replicas:
        replica = replicas.start()
        for day_index in SERVED_DAYS:
            responses += post(replica, list_rows(day_index))
            deliver(project, day_index, list_blocked_ids(responses))
            outcome = project.run() if day_index == SERVED_DAYS[-1] else project.run_ingestion()
            assert outcome.status in ("ingested", "published"), outcome.findings
            replica.poll()
    return project, responses


@pytest.fixture
def served(served_once, tmp_path):
    project, responses = served_once
    return project.copy(tmp_path / "served"), responses


def test_baseline_keeps_all_positives_like_served_rows_with_decisions(served_once):
    """Each label has its row's own day, so every ingestion knows it."""
    archive = served_once[0].open()
    period = archive.read_manifest().production.overall
    evaluated = archive.read_manifest(period.champions[0]).evaluated
    assert (period.prospective, period.prelabeled_count) == (True, 0)
    assert period.baseline.positives == evaluated.holdout.positives > 0
    assert period.baseline.average_precision.value == pytest.approx(evaluated.scores.average_precision)


@pytest.mark.parametrize("fraction", [0, 0.05, 0.5])
def test_control_group_has_configured_fraction_and_depends_on_secret(fraction):
    def draw(secret):
        policy = BlockingPolicy(fraction, secret)
        return np.array([policy.decide_action(True, str(key))["action"] == "allow" for key in range(20_000)])

    first, second = draw("first"), draw("second")
    assert first.mean() == pytest.approx(fraction, rel=0.1)
    assert (first & second).mean() == pytest.approx(fraction**2, rel=0.4)
    assert "first" not in repr(BlockingPolicy(fraction, "first"))


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"serving": {"control_fraction": 0.05}}, "needs block = true"),
        ({"serving": {"block": True, "control_fraction": 5}}, "less than 1"),
        ({"serving": {"block": True}, "data": {"id": None}}, "needs `id`"),
        ({"serving": {"block": True}, "data": {"entity": "action"}}, "adds 'action' to each response"),
    ],
)
def test_invalid_blocking_settings_are_rejected(project, sections, expected):
    with pytest.raises(UsageError, match=expected):
        load_config(project.set(**sections).config)


def test_actions_follow_alerts_and_appear_in_metrics_and_openapi(blocking):
    rows = [*list_rows(24), *list_rows(25)]
    with Replicas(blocking) as replicas:
        replica = replicas.start()
        responses, metrics = post(replica, rows), ApiMetrics(replica, lambda: True)
        metrics.record_predictions(replica.models, rows, responses)
        schemas = build_openapi_document(open_archive(blocking.config), replica.models, False)["components"]["schemas"]
        with pytest.raises(Refusal, match="each row needs its id"):
            post(replica, rows[0] | {"id": None})

    assert {(response["alert"], response["action"], response["propensity"]) for response in responses} == {
        (False, "allow", 1),
        (True, "allow", CONTROL_FRACTION),
        (True, "block", CONTROL_FRACTION),
    }
    blocked_count, alert_count = len(list_blocked_ids(responses)), sum(response["alert"] for response in responses)
    assert f"foldproof_blocked_rows_total {blocked_count}.0" in metrics.render().decode()
    assert f"foldproof_control_rows_total {alert_count - blocked_count}.0" in metrics.render().decode()
    assert {"action", "propensity"} <= set(schemas["Result"]["required"])
    assert "id" in schemas["Row"]["required"]


def test_dry_run_does_not_reveal_control_group(blocking):
    with Replicas(blocking) as replicas:
        responses = post(replicas.start(), [*list_rows(24), *list_rows(25)], dry_run=True)
    assert {response["action"] for response in responses if response["alert"]} == {"block"}


def test_blocking_is_off_by_default_and_earlier_response_stays_allowed(blocking):
    with Replicas(blocking) as replicas:
        blocking.set(serving={"block": None, "control_fraction": None})
        before = post(replicas.start(), list_rows(24))
        blocking.set(serving={"block": True})
        retried = post(replicas.start(), list_rows(24))
    assert any(response["alert"] for response in before)
    assert not any("action" in response for response in before)
    assert retried == [response | {"action": "allow", "propensity": 1} for response in before]


@pytest.mark.parametrize("backend", ["sqlite", "redis"])
def test_replicas_draw_same_control_group_without_stored_response(blocking, backend, request):
    if backend == "redis":
        request.getfixturevalue("redis_server")
        blocking.set(serving={"store": "env:REDIS_URL"})
    rows = [*list_rows(24), *list_rows(25)]
    with Replicas(blocking) as replicas:
        first = post(replicas.start(), rows)
        # Another entity makes each row a correction, which is scored again.
        second = post(replicas.start(), [row | {"who": "other"} for row in rows])
        assert sum(entry.kind == "prediction" for entry in replicas.read_entries()) == 2 * len(rows)
    assert list_blocked_ids(first) == list_blocked_ids(second)


def test_running_replica_restores_secret_to_lost_store(blocking):
    with Replicas(blocking) as replicas:
        replica = replicas.start()
        first, secret = post(replica, list_rows(24)), read_secret(blocking)
        (blocking.directory / "online.sqlite").unlink()
        assert list_blocked_ids(post(replica, list_rows(24))) == list_blocked_ids(first)
    assert read_secret(blocking) == secret


@pytest.mark.slow
def test_loop_censors_blocked_rows_and_counts_reviewed_ones(served, cli):
    project, responses = served
    manifest, blocked_ids = project.open().read_manifest(), list_blocked_ids(responses)
    decisions = read_decisions(project, manifest)
    assert sorted(decisions.filter("blocked")["id"]) == blocked_ids
    assert sorted(decisions.filter("censored")["id"]) == [row_id for row_id in blocked_ids if row_id % 2]
    assert sorted(decisions.filter(propensity=CONTROL_FRACTION)["id"]) == sorted(
        response["id"] for response in responses if response["alert"]
    )
    mature = FRAME.filter(DAY.is_between(get_day(24), get_day(27))).join(decisions.filter(~pl.col("censored")), on="id")
    assert manifest.evaluated.holdout.total == mature.filter(get_day(25) <= DAY).height

    # The test's clock is years after the reviews' dates, and yet no reviewed row counts as known on arrival.
    assert mature.filter("blocked", event=1).height > 10
    forward = cli("monitor", project.config, "--json").json["forward"]
    assert forward["known_on_arrival"] == 0
    assert forward["censored_count"] == FRAME.filter(DAY.is_between(get_day(24), get_day(27))).height - mature.height
    assert (forward["served_count"], forward["positives"]) == (mature.height, mature["event"].sum())
    assert cli("verify", project.config).code == 0


@pytest.mark.slow
def test_secret_is_in_no_export(served, cli, tmp_path):
    project, _ = served
    secret = read_secret(project)
    assert len(secret) == 64
    assert cli("export", project.config, "--to", tmp_path / "all.zip", "--with-data").code == 0
    with zipfile.ZipFile(tmp_path / "all.zip") as export:
        assert not any(secret.encode() in export.read(name) for name in export.namelist())
    assert not any(secret in entry.payload for entry in Replicas(project).read_entries())
    assert cli("verify", tmp_path / "all.zip").code == 0


@pytest.mark.slow
def test_blocked_rows_stay_censored_after_blocking_ends_and_their_day_is_revised_and_pruned(served, cli):
    project, responses = served
    blocked_ids = list_blocked_ids(responses)
    project.set(serving={"block": None, "control_fraction": None})
    # Without its first row, every position of the day changes.
    first_id = next(row["id"] for row in list_rows(26) if row["id"] not in blocked_ids)
    rows = ROWS.filter(pl.col("id") != first_id)
    manifest = deliver(project, 28, blocked_ids, rows).publish()
    assert sorted(read_decisions(project, manifest).filter("blocked")["id"]) == blocked_ids

    assert cli("promote", project.config, manifest.version, "--reason", "Test", "--force").code == 0
    assert cli("prune", project.config, "--before", str(get_day(29))).code == 0
    manifest = deliver(project, 29, blocked_ids, rows).publish()
    assert sorted(read_decisions(project, manifest).filter("blocked")["id"]) == blocked_ids
    assert cli("verify", project.config).code == 0


@pytest.mark.slow
def test_verify_detects_dropped_decisions_after_prune(served, cli):
    project, responses = served
    assert cli("prune", project.config, "--before", str(get_day(28))).code == 0
    assert cli("verify", project.config).code == 0
    deliver(project, 29, list_blocked_ids(responses)).publish()

    def drop_decisions(manifest, objects):
        partition_cache = PartitionCache(objects)
        days = [
            attach_decisions(day, None, partition_cache) if day.day == get_day(24) else day for day in manifest.days
        ]
        return manifest.copy_with(days=days)

    forge_version(project, drop_decisions)
    assert f"the decisions of {get_day(24)} are not those that the API served" in cli("verify", project.config).out


@pytest.mark.slow
def test_response_about_row_that_version_had_archived_decides_nothing(blocking):
    with Replicas(blocking) as replicas:
        assert list_blocked_ids(post(replicas.start(), list_rows(22)))
    assert deliver(blocking, 24).run_ingestion().status == "ingested"
    archive = blocking.open()
    assert not any(day.decisions for day in archive.read_dataset(archive.log.entries[-1]).days)


@pytest.mark.slow
@pytest.mark.parametrize("last_day_index", [25, 32], ids=["within the grace period", "after it"])
def test_late_blocked_rows_stay_censored_after_prune(blocking, cli, last_day_index):
    with Replicas(blocking) as replicas:
        responses = post(replicas.start(), list_rows(24))
    blocked_ids, alert_ids = list_blocked_ids(responses), [row["id"] for row in responses if row["alert"]]
    late_rows, is_expired = ROWS.filter(pl.col("id").is_in(alert_ids)), last_day_index == 32
    erased_entity = late_rows.filter(id=blocked_ids[0])["who"].item()
    deliver(blocking, last_day_index, alert_ids, ROWS.join(late_rows, on="id", how="anti"))
    blocking.set(labels=SOURCES[:1])
    outcome = blocking.run_ingestion()
    assert outcome.status == "ingested", outcome.findings
    assert outcome.ingestion.serving.comparison.metrics.expired_count == len(alert_ids) * is_expired
    assert bool(Replicas(blocking).read_entries()) != is_expired
    [batch] = outcome.ingestion.serving.batches
    prune_arguments = "prune", blocking.config, "--before", str(get_day(40))
    assert cli(*prune_arguments).code == 0
    assert not blocking.open().objects.can_read(batch.values)
    if is_expired:
        assert cli("erase", blocking.config, "--entity", erased_entity, "--reason", "Request", "--yes").code == 0
        stored_ids = blocking.open().objects.read_frame(batch.ids)["id"].drop_nulls().cast(pl.Int64)
        assert sorted(stored_ids) == sorted(late_rows.filter(pl.col("who") != erased_entity)["id"])
        late_rows = late_rows.filter(pl.col("who") != erased_entity)

    outcome = deliver(blocking, last_day_index + 1, blocked_ids).run_ingestion()
    assert outcome.status == "ingested", outcome.findings
    archive, metrics = blocking.open(), outcome.ingestion.serving.comparison.metrics
    decisions = read_decisions(blocking, archive.read_dataset(archive.log.entries[-1]))
    expected_ids = sorted(set(blocked_ids) & set(late_rows["id"]))
    assert sorted(decisions.filter("censored")["id"]) == expected_ids
    assert sorted(decisions.filter(propensity=CONTROL_FRACTION)["id"]) == sorted(late_rows["id"])
    assert (metrics.compared_count, metrics.undelivered_count) == (0, 0)
    assert not outcome.ingestion.prediction_log.served_days
    # Exit code 5 means no discrepancy, though the only version has erased rows.
    expected_code = 5 if is_expired else 0
    assert cli("verify", blocking.config).code == expected_code
    assert cli(*prune_arguments).code == 0
    assert not blocking.open().objects.can_read(batch.ids)
    assert cli("verify", blocking.config).code == expected_code


@pytest.mark.slow
def test_day_that_arrives_after_its_predictions_expired_keeps_blocked_rows(blocking, cli):
    with Replicas(blocking) as replicas:
        blocked_ids = list_blocked_ids(post(replicas.start(), list_rows(24)))
    blocking.set(labels=[SOURCES[0] | {"more_rows": True}])
    deliver(blocking, 31, blocked_ids, ROWS.filter(get_day(24) != DAY)).run_ingestion()
    outcome = deliver(blocking, 31, blocked_ids).run_ingestion()
    assert outcome.status == "ingested", outcome.findings
    assert not outcome.ingestion.prediction_log.served_days
    archive = blocking.open()
    decisions = read_decisions(blocking, archive.read_dataset(archive.log.entries[-1]))
    assert sorted(decisions.filter("blocked")["id"]) == blocked_ids
    assert cli("verify", blocking.config).code == 0


@pytest.mark.slow
def test_day_with_withheld_labels_keeps_its_decisions(served, cli):
    project, responses = served
    (project.directory / f"chargebacks-{get_day(28)}.csv").write_bytes(b"\x00\xff" * 50)
    assert deliver(project, 29, list_blocked_ids(responses)).run_ingestion().status == "refused"
    archive = project.open()
    dataset = archive.read_dataset(archive.log.entries[-1])
    assert get_day(28) in dataset.quarantine.withheld_days
    assert sorted(read_decisions(project, dataset).filter("blocked")["id"]) == list_blocked_ids(responses)
    assert cli("verify", project.config).code == 0


@pytest.mark.slow
def test_unreadable_store_refuses_mature_days_without_decisions(served, monkeypatch):
    project, responses = served
    assert deliver(project, 29, list_blocked_ids(responses)).run_ingestion().status == "ingested"
    project.set(data={"label_delay": "0d"})
    [finding] = [finding for finding in project.run_ingestion().findings if finding.check == "decisions"]
    monkeypatch.delenv("MISSING_STORE", raising=False)
    outcome = project.set(serving={"store": "env:MISSING_STORE"}).run_ingestion()
    assert (outcome.status, outcome.findings[0]) == ("refused", finding)


def test_backfill_is_refused_until_late_blocked_rows_are_matched(blocking):
    with Replicas(blocking) as replicas:
        blocked_ids = list_blocked_ids(post(replicas.start(), list_rows(24)))
    blocking.set(labels=SOURCES[:1])
    outcome = deliver(blocking, 26, blocked_ids, ROWS.filter(~pl.col("id").is_in(blocked_ids))).run_ingestion()
    assert outcome.status == "ingested", outcome.findings
    deliver(blocking, 26, blocked_ids)
    for _ in range(2):
        assert "new rows of 2024-01-25" in blocking.run_ingestion(get_day(25)).message
    assert blocking.run_ingestion().status == blocking.run_ingestion(get_day(25)).status == "ingested"
    archive = blocking.open()
    decisions = read_decisions(blocking, archive.read_dataset(archive.log.entries[-1]))
    assert sorted(decisions.filter("censored")["id"]) == blocked_ids
