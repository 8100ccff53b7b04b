"""Runs with several label sources: chargebacks, which list positives, and reviews, which have both classes."""

import json
import shutil
import sqlite3
import uuid
from contextlib import closing
from datetime import datetime

import polars as pl
import pytest
from simulator import DAY, Project, forge_version, get_day, simulate_table

from foldproof.audit.diff import diff_versions
from foldproof.config import load_config
from foldproof.data.cache import PartitionCache, attach_labels
from foldproof.exceptions import UsageError
from foldproof.reporting.openlineage import emit_event

pytestmark = pytest.mark.slow

FRAME = simulate_table(days=26, rows=120, rate=0.12)
AS_OF = get_day(23)  # trains on days 11 to 18
REPORTED = pl.col("reported").dt.date()
IS_REVIEWED = pl.col("id") % 3 == 0
CHARGEBACKS = FRAME.filter(~IS_REVIEWED, event=1).select(payment="id", reported=pl.col("when") + pl.duration(days=1))
REVIEWS = FRAME.filter(IS_REVIEWED).select(
    "id", reported="when", verdict=pl.col("event").replace_strict({0: "legit", 1: "fraud"})
)
SOURCES = [
    {"source": "chargebacks", "id": "payment", "time": "reported"},
    {"source": "reviews", "time": "reported", "label": "verdict"},
]


def write_source(project, name, entries):
    """Replace the label source `name` with `entries`, in one file per day."""
    directory = project.directory / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for (day,), part in entries.group_by(REPORTED.alias("_day")):
        part.sort("reported").write_csv(directory / f"{day}.csv")
    return project


def list_messages(checks, name):
    return [check.message for check in checks if check.check == name]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sources") / "project").write(FRAME.drop("event"), daily=True)
    project.set(data={"label": None, "positive": "fraud"}, imbalance={"strategies": ["none"]}, labels=SOURCES)
    write_source(write_source(project, "chargebacks", CHARGEBACKS), "reviews", REVIEWS).publish(AS_OF)
    return project


@pytest.fixture
def mixed(published, tmp_path):
    return published.copy(tmp_path / "mixed")


def test_sources_give_same_model_as_label_column(published, project, cli):
    manifest = published.open().read_manifest()
    from_column = project.set(imbalance={"strategies": ["none"]}).write(FRAME).publish(AS_OF)
    assert manifest.model_sha256 == from_column.model_sha256
    assert manifest.evaluated.holdout.rows == from_column.evaluated.holdout.rows
    assert [message.split(":")[0] for message in list_messages(manifest.checks, "silence")] == [
        "Label source 'chargebacks'",
        "Label source 'reviews'",
    ]
    assert cli("verify", published.config, "--replay", "--json").json["replayed"] == [manifest.version]


def test_reviews_that_begin_in_test_window_need_negative_setting(project):
    project.write(FRAME.drop("event"), daily=True)
    project.set(data={"label": None, "positive": "fraud"}, imbalance={"strategies": ["none"]}, labels=SOURCES)
    write_source(project, "chargebacks", CHARGEBACKS)
    write_source(project, "reviews", REVIEWS.filter(get_day(21) <= REPORTED, verdict="legit"))
    message = project.get_refusal_message(AS_OF)
    assert "label source 'reviews'" in message and 'negative = "legit"' in message
    assert project.set(data={"negative": "legit"}).run_ingestion(AS_OF).status == "ingested"


def test_latest_entry_wins_and_is_traced(mixed, cli):
    before = mixed.open().read_manifest()
    reversed_entry, tied_entry, earlier_entry = CHARGEBACKS.filter(get_day(14) == REPORTED).head(3).to_dicts()
    times = [datetime(2024, 1, 17), tied_entry["reported"], datetime(2024, 1, 14, 23, 59, 59)]
    ids = [entry["payment"] for entry in (reversed_entry, tied_entry, earlier_entry)]
    extra = pl.DataFrame({"id": ids, "reported": times, "verdict": "legit"}).cast(dict(REVIEWS.schema))
    after = write_source(mixed, "reviews", pl.concat([REVIEWS, extra])).publish(AS_OF)

    negative_count, positive_count = before.evaluated.train.rows
    assert after.evaluated.train.rows == [negative_count + 1, positive_count - 2]
    [message] = list_messages(after.checks, "backdated")
    assert message.startswith("Label source 'reviews'")
    assert "3 new entries" in message
    history = cli("trace", mixed.config, str(ids[1]), "--json").json["labels"]
    assert [(entry["source"], entry["label"]) for entry in history] == [
        ("chargebacks", "fraud"),
        ("reviews", "legit"),
        ("(tie)", None),
    ]
    changed_files = diff_versions(before, after, PartitionCache(mixed.open().objects)).label_files["changed"]
    assert {name.split("/")[0] for name in changed_files} == {"reviews"}
    assert cli("verify", mixed.config).code == 0

    def resolve_tie_to_positive(manifest, objects):
        partition_cache = PartitionCache(objects)

        def edit(day):
            entries = partition_cache.read_label_entries(day).with_columns(pl.col("label").fill_null("fraud"))
            return attach_labels(day, entries, partition_cache, day.negative_after)

        return manifest.copy_with(days=list(map(edit, manifest.days)))

    forge_version(mixed, resolve_tie_to_positive)
    assert "resolves simultaneous label entries" in cli("verify", mixed.config).out


def test_outage_of_one_source_is_refused_and_waived_by_name(mixed, cli):
    mixed.set(data={"vanished": "drop"})
    write_source(mixed, "reviews", REVIEWS.filter(get_day(19) >= REPORTED))
    message = mixed.get_refusal_message(get_day(24))
    assert message.startswith("Label source 'reviews': The label source has no entry")
    assert f"--silence {get_day(24)} --label-source reviews" in message

    options = ["accept", mixed.config, "--silence", str(get_day(24)), "--reason", "No analysts", "--label-source"]
    assert "Did you mean 'reviews'" in cli(*options, "review").err
    assert cli(*options, "chargebacks").code == 0
    assert mixed.get_refusal_message(get_day(24)) == message
    assert cli(*options, "reviews").code == 0
    mixed.publish(get_day(24))


def test_unmatched_ids_of_one_source_are_refused(mixed):
    write_source(mixed.set(data={"vanished": "drop"}), "chargebacks", CHARGEBACKS.with_columns(pl.col("payment") * 7))
    [finding] = [finding for finding in mixed.run(AS_OF).findings if finding.check == "labels"]
    assert finding.message.startswith("Label source 'chargebacks'")


def test_vanished_files_of_one_source_are_refused_or_kept(mixed):
    before = mixed.open().read_manifest()
    write_source(mixed, "chargebacks", CHARGEBACKS.filter(~REPORTED.is_between(get_day(13), get_day(16))))
    [finding] = mixed.run(AS_OF).findings
    assert (finding.check, finding.message.split(":")[0]) == ("vanished", "Label source 'chargebacks'")
    outcome = mixed.set(data={"vanished": "keep"}).run(AS_OF)
    assert (outcome.status, outcome.manifest.version) == ("unchanged", before.version)


def test_unreadable_file_of_one_source_is_quarantined_by_name(mixed, cli):
    (mixed.directory / "reviews" / f"{get_day(24)}.csv").write_bytes(b"\x00\xff" * 50)
    assert "Label source 'reviews'" in mixed.get_refusal_message(get_day(24))
    [item] = mixed.publish(get_day(24)).quarantine.items
    assert item.files == [f"reviews/{get_day(24)}.csv"]
    assert cli("verify", mixed.config).code == 0


def test_surge_of_one_source_is_refused(mixed):
    corrupt = FRAME.filter(get_day(21) == DAY).select(payment="id", reported=pl.col("when") + pl.duration(days=1))
    outcome = write_source(mixed, "chargebacks", pl.concat([CHARGEBACKS, corrupt])).run(AS_OF)
    assert outcome.status == "refused"
    assert outcome.findings[0].check == "label_volume"
    assert outcome.findings[0].message.startswith("Label source 'chargebacks'")
    assert "--label-source chargebacks" in outcome.findings[0].message


def test_adding_reviews_keeps_vanished_chargebacks_and_allows_late_start(project, cli):
    project.write(FRAME.drop("event"), daily=True)
    project.set(data={"label": None, "vanished": "keep"}, imbalance={"strategies": ["none"]}, labels=SOURCES[0])
    before = write_source(project, "chargebacks", CHARGEBACKS).publish(AS_OF)
    assert "name" not in before.settings["labels"]

    reviews = REVIEWS.filter(get_day(15) <= REPORTED)
    write_source(project, "chargebacks", CHARGEBACKS.filter(get_day(14) <= REPORTED))
    write_source(project, "reviews", reviews).set(labels=SOURCES)
    assert 'like positive = "fraud"' in project.get_refusal_message(AS_OF)
    after = project.set(data={"positive": "fraud"}).publish(AS_OF)
    added_count = reviews.filter(get_day(18) >= REPORTED, verdict="fraud").height
    assert after.evaluated.train.positives == before.evaluated.train.positives + added_count
    assert cli("verify", project.config).code == 0


def add_empty_source(project, kind):
    """Add the label source `appeals` without entries, as a directory, a pattern, a file or a table."""
    directory = project.directory / "appeals"
    directory.mkdir()
    location = {"source": "appeals/*.csv" if kind == "pattern" else "appeals"}
    if kind == "file":
        REVIEWS.clear().write_csv(directory / "appeals.csv")
    elif kind == "table":
        with closing(sqlite3.connect(project.directory / "appeals.db")) as connection:
            connection.execute("CREATE TABLE appeals (id INTEGER, reported TEXT, verdict TEXT)")
        location = {"source": "sqlite:///appeals.db", "table": "appeals"}
    return project.set(labels=[SOURCES[1] | location, *SOURCES])


@pytest.mark.parametrize("kind", ["directory", "pattern", "file", "table"])
def test_new_source_without_entries_warns(mixed, kind):
    outcome = add_empty_source(mixed, kind).run_ingestion(AS_OF)
    assert outcome.status == "ingested", outcome.findings
    assert list_messages(outcome.checks, "labels")[0].startswith("Label source 'appeals': It has no entry yet")


def test_empty_source_verifies_and_is_refused_once_it_loses_entries(mixed, cli):
    add_empty_source(mixed, "directory").publish(get_day(24))
    assert mixed.run_ingestion(get_day(24)).status == "unchanged"
    outcome = write_source(mixed, "appeals", REVIEWS.filter(get_day(25) == REPORTED)).run_ingestion(get_day(25))
    assert outcome.status == "ingested", outcome.findings
    assert cli("verify", mixed.config).code == 0
    [finding] = write_source(mixed, "appeals", REVIEWS.clear()).run_ingestion(get_day(25)).findings
    assert finding.check == "vanished"
    assert finding.message.startswith("Label source 'appeals'")


@pytest.mark.parametrize("location", ["apeals", "apeals.csv", "apeals/*.csv", "apeals*.csv", "reviews/*.cvs"])
def test_mistyped_path_of_new_source_is_refused(mixed, location):
    mixed.set(labels=[*SOURCES, SOURCES[1] | {"source": location, "name": "appeals"}])
    assert "holds no data file" in mixed.get_refusal_message(AS_OF)


def test_empty_source_is_refused_if_no_other_source_lists_all_positives(project):
    project.write(FRAME.drop("event")).set(data={"label": None, "positive": "fraud"}, labels=SOURCES)
    write_source(write_source(project, "chargebacks", CHARGEBACKS.clear()), "reviews", REVIEWS.clear())
    assert "holds no data file" in project.get_refusal_message(AS_OF)
    message = write_source(project, "reviews", REVIEWS).get_refusal_message(AS_OF)
    assert 'only source with absent = "negative"' in message


def test_erase_and_prune_leave_sources_verifiable(mixed, cli):
    entity = FRAME.filter(get_day(20) == DAY, IS_REVIEWED)["who"][0]
    assert cli("erase", mixed.config, "--entity", entity, "--reason", "Request", "--yes").code == 0
    manifest = mixed.publish(get_day(24))
    assert [check.status for check in manifest.checks if check.check == "labels"] == ["passed", "passed"]
    assert cli("prune", mixed.config, "--before", str(get_day(24)), "--reason", "Retention").code == 0
    assert cli("verify", mixed.config).code == 0


def test_frame_replaces_source_by_name(mixed):
    shutil.rmtree(mixed.directory / "reviews")
    assert mixed.get_refusal_message(AS_OF).startswith("Label source 'reviews'")
    with pytest.raises(UsageError, match="has 2 label sources"):
        mixed.run(AS_OF, labels=REVIEWS)
    with pytest.raises(UsageError, match="Did you mean 'reviews'"):
        mixed.run(AS_OF, labels={"review": REVIEWS})
    assert mixed.run(AS_OF, labels={"reviews": REVIEWS}).status == "unchanged"


def test_lineage_event_lists_each_source(mixed):
    config = load_config(mixed.set(openlineage={"file": "events.jsonl"}).config)
    emit_event(config, str(uuid.uuid4()), "START", from_frames=[False, False, True])
    inputs = json.loads((mixed.directory / "events.jsonl").read_text())["inputs"]
    assert [dataset["name"].split("/")[-1] for dataset in inputs] == ["days", "chargebacks", "sim.labels.reviews"]
