"""Ingestion without training, and what continues from it: serving, monitoring, the run cache and the audit."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from simulator import DAY, Project, get_day, replace_path, set_where, simulate_chargebacks, simulate_table
from sklearn.metrics import average_precision_score

import foldproof
from foldproof.archive.last_ingestion import find_last_ingestion
from foldproof.archive.reader import add_manifest
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.pipeline.runner import Runner
from foldproof.pipeline.scheduling import get_logged_days, is_training_due
from foldproof.serving.archived_history import find_archived_history

TABLE = simulate_table(days=34).with_columns(who="card-" + (pl.col("id") % 60).cast(pl.String))
ENTRIES = simulate_chargebacks(TABLE)
HISTORY = {"by": ["who"], "of": ["amount"], "over": ["1d", "3d"]}


class RecordingRunner(Runner):
    """A runner that keeps its progress messages."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def log(self, message):
        """Keep `message`."""
        self.messages.append(message)


def deliver(project, last, table=TABLE, entries=ENTRIES):
    """Write the rows and label entries up to day number `last`."""
    project.write(table.filter(get_day(last) >= DAY).drop("event"), daily=True)
    return project.write_labels(entries.filter(pl.col("reported").dt.date() <= get_day(last)))


def get_rows(number):
    return TABLE.filter(get_day(number) == DAY).drop("event").sort("id")


def get_history(project):
    archive = project.open()
    return find_archived_history(archive, archive.read_manifest(archive.log.champion))


def read_logged_scores(project, outcome):
    """Return the offline scores of the one day that `outcome` logged, ordered by id."""
    objects, [scored] = project.open().objects, outcome.ingestion.prediction_log.days
    return objects.read_frame(scored.scores)["score_1"].gather(objects.read_frame(scored.rows.values)["id"].arg_sort())


@pytest.fixture(scope="module")
def ingested_once(tmp_path_factory):
    """Return a project with a version of day 23, and an ingestion of days 24 and 25 each."""
    project = Project(tmp_path_factory.mktemp("ingested") / "project")
    deliver(project.set(history=HISTORY, imbalance={"strategies": ["none"], "ratio": None}), 23).publish()
    for number in (24, 25):
        assert deliver(project, number).run_ingestion().status == "ingested"
    return project


@pytest.fixture
def ingested(ingested_once, tmp_path):
    return ingested_once.copy(tmp_path / "ingested")


def test_weekly_training_serves_offline_scores_every_day(ingested, cli):
    served, statuses = {}, []
    for number in range(26, 33):
        served[number] = foldproof.load(ingested.config).predict(get_rows(number))["score"]
        is_due = is_training_due(deliver(ingested, number).open(), get_day(number), 7)
        outcome = ingested.run() if is_due else ingested.run_ingestion()
        statuses.append(outcome.status)
        np.testing.assert_array_equal(
            served[number].cast(pl.Float32), read_logged_scores(ingested, outcome).cast(pl.Float32)
        )
    assert statuses == [*["ingested"] * 4, "published", "ingested", "ingested"]

    report = cli("monitor", ingested.config, "--json").json
    assert report["mature_until"] == str(get_day(31))
    # The week of day 28 to 31 is mature. A positive that was reported on its own day was known when it was logged.
    rows = pl.concat(TABLE.filter(get_day(n) == DAY).sort("id").with_columns(score=served[n]) for n in range(28, 32))
    rows = rows.join(ENTRIES, left_on="id", right_on="payment", how="left")
    rows = rows.filter(pl.col("reported").dt.date().ne_missing(DAY))
    week = report["weeks"][-1]["forward"]
    assert (week["rows"], week["sealed"]) == (rows.height, True)
    assert week["average_precision"] == pytest.approx(average_precision_score(rows["event"], rows["score"]))
    assert cli("verify", ingested.config).code == 0


def test_repeated_ingestion_is_unchanged(ingested):
    head = ingested.open().log.head
    assert ingested.run_ingestion().status == ingested.run_ingestion(get_day(23)).status == "unchanged"
    assert ingested.open().log.head == head


def test_corrected_label_is_ingested_and_reported(ingested):
    added = pl.DataFrame({"payment": get_rows(24)["id"][:3], "reported": get_rows(24)["when"][:3]})
    outcome = deliver(ingested, 25, entries=pl.concat([ENTRIES, added]).unique("payment", keep="first")).run_ingestion()
    assert (outcome.status, outcome.ingested_days) == ("ingested", [])
    [finding] = [finding for finding in outcome.findings if finding.check == "backdated"]
    assert "since the ingestion of 2024-01-26" in finding.message
    history = get_history(ingested)
    assert (history.days, history.ingested_at) == (outcome.dataset.days, ingested.open().log.entries[-2].time)


def test_unchanged_run_restores_served_data(ingested):
    version = ingested.publish()
    deliver(ingested, 25, TABLE.with_columns(set_where(get_day(25) == DAY, "amount", pl.col("amount") + 1)))
    assert ingested.run_ingestion().ingested_days == [get_day(25)]
    assert get_history(ingested).days[-1].digest != version.days[-1].digest
    assert deliver(ingested, 25).run().status == "unchanged"
    assert get_history(ingested).days[-1].digest == version.days[-1].digest


def test_later_ingestion_and_run_reuse_files_days_and_features(ingested):
    runner = RecordingRunner()
    deliver(ingested, 26).run_ingestion(runner=runner)
    text = " ".join(runner.messages)
    assert "1 of them new" in text and "(1 new)" in text and "computed for 1 of" in text

    runner = RecordingRunner()
    ingested.publish(runner=runner)
    text = " ".join(runner.messages)
    assert "0 of them new" in text and "(0 new)" in text and "computed for 0 of" in text


def test_serving_continues_after_refused_training(ingested, cli):
    outcome = deliver(ingested, 29, TABLE.with_columns(leak="event")).run()
    assert outcome.status == "refused" and outcome.findings[0].check == "giveaway"
    history = get_history(ingested)
    assert (history.as_of, history.unlabeled_days) == (get_day(29), [])
    assert history.ingested_at == ingested.open().log.entries[-1].time
    assert foldproof.load(ingested.config).predict(get_rows(30)).height == 150
    assert cli("monitor", ingested.config, "--json").json["mature_until"] == str(get_day(28))
    assert cli("verify", ingested.config).code == 0


@pytest.mark.parametrize("method", ["run", "run_ingestion"])
def test_refused_labels_are_not_served(ingested, cli, method):
    served_days = get_history(ingested).days
    flood = get_rows(26).select(payment="id", reported="when")
    unmatched = flood.with_columns(pl.col("payment") + 10**6)
    outcome = getattr(deliver(ingested, 26, entries=pl.concat([ENTRIES, flood, unmatched]).unique()), method)()
    assert outcome.status == "refused" and outcome.dataset is None
    history = get_history(ingested)
    assert (history.as_of, history.days) == (get_day(25), served_days)
    assert [day.day for day in history.unlabeled_days] == [get_day(26)]
    assert find_last_ingestion(ingested.open()).as_of == get_day(26)
    assert cli("monitor", ingested.config, "--json").json["mature_until"] == str(get_day(24))


def test_user_suite_quarantines_new_rows_until_they_are_corrected(ingested):
    expectation = {"type": "expect_column_values_to_be_between", "kwargs": {"column": "amount", "min_value": 0}}
    (ingested.directory / "suite.json").write_text(json.dumps({"expectations": [expectation]}))
    assert deliver(ingested.set(expectations={"suites": ["suite.json"]}), 26).run_ingestion().status == "ingested"
    deliver(ingested, 27, TABLE.with_columns(set_where(pl.col("id") == get_rows(27)["id"][0], "amount", -1.0)))
    assert "'suite.json' on the day 2024-01-28" in ingested.run_ingestion().message
    repeated = ingested.run_ingestion()
    assert repeated.status == "unchanged" and "quarantine" in {finding.check for finding in repeated.findings}
    assert deliver(ingested, 27).run_ingestion().status == "ingested"


def test_label_that_looks_like_an_id_is_not_signed(project):
    labels = pl.when(get_day(2) == DAY).then(pl.col("id")).otherwise("event").alias("event")
    outcome = project.write(TABLE.filter(get_day(2) >= DAY).with_columns(labels)).run_ingestion()
    assert outcome.findings[0].check == "label" and project.open().log.entries[-1].dataset is None


def test_ingestion_before_enough_history_verifies(project, cli):
    assert deliver(project.set(history=HISTORY), 2).run_ingestion().status == "ingested"
    assert cli("verify", project.config).code == cli("monitor", project.config).code == 0


def test_backfill_does_not_move_serving_backwards(ingested, cli):
    assert ingested.run_ingestion(get_day(21)).status == "ingested"
    ingested.publish(get_day(24), hold="it is a backfill")
    assert get_history(ingested).as_of == find_last_ingestion(ingested.open()).as_of == get_day(25)
    assert cli("monitor", ingested.config, "--json").json["mature_until"] == str(get_day(24))


def test_other_label_column_is_not_served(project):
    table = TABLE.with_columns(other=pl.col("event").reverse())
    project.set(history=HISTORY, data={"exclude": ["other"]}).write(table).publish(get_day(23))
    assert project.set(data={"label": "other", "exclude": ["event"]}).run_ingestion(get_day(24)).status == "ingested"
    assert get_history(project).as_of == get_day(23)


def test_day_that_only_an_ingestion_had_counts_as_vanished(ingested):
    (deliver(ingested, 26).days / f"{get_day(24)}.csv").unlink()
    assert f"no longer has: {get_day(24)}" in ingested.run_ingestion().message
    outcome = ingested.set(data={"vanished": "keep"}).run_ingestion()
    assert outcome.status == "ingested" and get_day(24) in [day.day for day in outcome.dataset.days]


def test_prune_keeps_the_served_ingestion(ingested, cli):
    deliver(ingested, 26, TABLE.with_columns(set_where(get_day(24) == DAY, "amount", pl.col("amount") + 1)))
    ingested.run_ingestion()
    expected = foldproof.load(ingested.config).predict(get_rows(27))
    assert cli("prune", ingested.config, "--before", get_day(33), "--json").json["files"] > 0
    assert ingested.open().log.pruned_ingestions == {2, 3} and get_history(ingested).as_of == get_day(26)
    assert foldproof.load(ingested.config).predict(get_rows(27)).equals(expected)
    assert deliver(ingested, 27).run_ingestion().status == "ingested"
    assert cli("verify", ingested.config).code == 0


def test_erase_covers_ingested_rows_and_features(ingested, cli):
    entity = get_rows(25)["who"][0]
    assert cli("erase", ingested.config, "--entity", entity, "--reason", "request", "--yes").code == 0
    objects, day = ingested.open().objects, get_history(ingested).days[-1]
    is_erased = objects.read_frame(day.values)["entity"] == "(erased)"
    assert is_erased.sum() == (get_rows(25)["who"] == entity).sum()
    assert (
        objects.read_frame(day.history.features).filter(is_erased).null_count().min_horizontal()[0] == is_erased.sum()
    )
    assert deliver(ingested, 26).run_ingestion().status == "ingested"
    assert cli("verify", ingested.config, "--json").json["discrepancies"] == []


def test_corrupt_ingested_file_is_named_and_repaired(ingested, cli):
    (path := ingested.archive / get_history(ingested).days[-1].values).unlink()
    assert path.name in cli("verify", ingested.config).out
    with pytest.raises(foldproof.Damaged, match="foldproof ingest CONFIG --as-of 2024-01-26"):
        foldproof.load(ingested.config).predict(get_rows(26))
    assert ingested.run_ingestion().status == "ingested" and cli("verify", ingested.config).code == 0


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("days.10.labels", {"1": 150}, "are not those that the manifest describes"),
        ("days.10.history.key", "0" * 64, "the history features of"),
        ("forward.alert_rate.alerts", 299, "forward"),
        ("as_of", get_day(40), "is not the dataset record"),
    ],
)
def test_verify_since_finds_forged_ingestion(ingested, cli, path, value, message):
    archive = ingested.open()
    entry, since = archive.log.entries[-1], archive.log.digests[-2]
    forged = replace_path(archive.read_dataset(entry), path, value)
    max((ingested.archive / "log").iterdir()).unlink()
    with open_writer(load_config(ingested.config)) as writer:
        ref, forged = add_manifest(forged, writer.objects)
        writer.append(entry.event.copy_with(dataset=ref), "", forged.list_refs())
    assert message in " ".join(cli("verify", ingested.config, "--since", since, "--json").json["discrepancies"])


def test_inspection_commands_show_ingestions(ingested, cli, tmp_path):
    assert "ingested 2024-01-26" in cli("log", ingested.config).out
    cli("report", ingested.config, "--index", "--to", tmp_path / "index.html")
    assert "as of 2024-01-26" in (tmp_path / "index.html").read_text()
    row = ENTRIES.filter(pl.col("payment").is_in(get_rows(24)["id"].implode()))["payment"][0]
    trace = cli("trace", ingested.config, row, "--json").json
    assert (
        trace["arrivals"][0]["night"] == "ingested 2024-01-25" and "the ingestion of" in trace["labels"][0]["first_in"]
    )
    for options, exit_code in (["--with-data"], 0), ([], 5):
        export = tmp_path / f"{exit_code}.zip"
        cli("export", ingested.config, "--to", export, *options)
        assert cli("verify", export).code == exit_code


def test_training_is_due_until_a_version_is_published(ingested):
    archive = ingested.open()
    assert [is_training_due(archive, get_day(n), 3) for n in range(23, 29)] == [True, False, False, True, True, True]
    # With daily training, an ingestion does not replace a missed run.
    assert get_logged_days(archive, 1) == {get_day(23)}
    assert get_logged_days(archive, 2) == {get_day(23), get_day(24)}
    ingested.publish(experiment=True)
    assert is_training_due(ingested.open(), get_day(26), 3)


def test_ingestion_imports_no_training_library(ingested):
    script = (
        "import sys, foldproof.flows.nightly as flows\n"
        "outcome = flows.run_ingestion(flows.load_config(sys.argv[1]), flows.RunRequest())\n"
        "print(outcome.status, *sorted({'matplotlib', 'imblearn', 'distributed'} & sys.modules.keys()))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, deliver(ingested, 26).config], capture_output=True, text=True
    )
    assert process.stdout.strip() == "ingested", process.stderr
