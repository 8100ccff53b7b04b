"""Runs whose labels come from a separate label source."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from simulator import DAY, IN_TEST, get_day, set_where, simulate_chargebacks, simulate_table

from foldproof.config import load_config
from foldproof.exceptions import UsageError

pytestmark = pytest.mark.slow

FRAME = simulate_table(days=30)
ROWS, ENTRIES = FRAME.drop("event"), simulate_chargebacks(FRAME)
AS_OF = get_day(23)  # tests on days 20 to 22, and trains on 11 to 18 with the labels known by day 19
REPORTED = pl.col("reported").dt.date()


def make_entry(row_day, reported_day, **columns):
    """Return a label entry for a negative row of `row_day`, reported at the end of `reported_day`."""
    payment = FRAME.filter(get_day(row_day) == DAY, event=0)["id"][0]
    when = datetime.combine(get_day(reported_day), datetime.max.time()).replace(microsecond=0)
    return pl.DataFrame([{"payment": payment, "reported": when, **columns}]).cast(dict(ENTRIES.schema))


def find_check(manifest, name):
    return next((check for check in manifest.checks if check.check == name), None)


@pytest.fixture(scope="module")
def labeled_once(tmp_path_factory):
    from simulator import Project

    project = Project(tmp_path_factory.mktemp("labeled") / "project").write(ROWS, daily=True).write_labels(ENTRIES)
    project.publish(AS_OF)
    return project


@pytest.fixture
def labeled(labeled_once, tmp_path):
    return labeled_once.copy(tmp_path / "labeled")


def test_label_source_gives_same_model_as_joined_table(labeled, cli):
    joined = labeled.create_sibling("joined").set(data={"label": "event"}).write(FRAME)
    del joined.settings["labels"]
    from_source, from_column = labeled.open().read_manifest(), joined.set().publish(AS_OF)
    assert (from_source.model_sha256, from_source.evaluated.scores) == (
        from_column.model_sha256,
        from_column.evaluated.scores,
    )
    assert [partition.day for partition in from_source.days] == [
        get_day(n) for n in range(from_source.days[0].day.day - 1, 24)
    ]
    assert cli("verify", labeled.config, "--replay", "--json").json["replayed"] == [from_source.version]


def test_late_entry_changes_only_labels_of_its_partition(labeled):
    before = labeled.open().read_manifest()
    values = set(labeled.archive.glob("values/*"))
    after = labeled.write_labels(pl.concat([ENTRIES, make_entry(12, reported_day=23)])).publish(AS_OF)

    assert set(labeled.archive.glob("values/*")) == values
    changed = [(old, new) for old, new in zip(before.days, after.days, strict=True) if old != new]
    assert [(new.day, new.drop_labels() == old.drop_labels()) for old, new in changed] == [(get_day(12), True)]
    assert (after.model_sha256, after.evaluated.train) == (before.model_sha256, before.evaluated.train)
    assert [trial.key for trial in after.folds[0].trials] == [trial.key for trial in before.folds[0].trials]
    assert find_check(after, "backdated").metrics == {"backdated": 1, "withdrawn": 0}


def test_backdated_entry_changes_training_labels_with_warning(labeled):
    before = labeled.open().read_manifest()
    after = labeled.write_labels(pl.concat([ENTRIES, make_entry(12, reported_day=13)])).publish(get_day(24))
    assert after.folds[0].train.positives == before.folds[0].train.positives + 1
    assert find_check(after, "backdated").metrics == {"backdated": 1, "withdrawn": 0}


def test_unchanged_label_source_has_no_backdated_entries(labeled):
    assert find_check(labeled.publish(get_day(24)), "backdated") is None


def test_latest_outcome_before_cutoff_sets_label(labeled):
    before = labeled.open().read_manifest().evaluated
    extra_entries = [
        make_entry(12, reported_day=13, outcome="fraud"),
        make_entry(12, reported_day=19, outcome="reversed"),  # in time: a negative again
        make_entry(13, reported_day=14, outcome="fraud"),
        make_entry(13, reported_day=20, outcome="reversed"),  # too late for training: still a positive
        make_entry(14, reported_day=15, outcome="Disputed"),  # unresolved: excluded
        make_entry(15, reported_day=16, outcome="fraud"),
        make_entry(15, reported_day=16, outcome="reversed"),  # same timestamp, so the order is ambiguous: excluded
    ]
    labeled.write_labels(
        pl.concat([ENTRIES.with_columns(outcome=pl.lit("fraud")), *extra_entries]), label="outcome", absent="negative"
    )
    assert "specify which is the rare" in labeled.set(data={"unresolved": "disputed"}).get_refusal_message(AS_OF)
    after = labeled.set(data={"positive": "fraud"}).publish(AS_OF).evaluated
    assert after.train.rows == [before.train.rows[0] - 3, before.train.positives + 1]


def test_rows_without_outcome_entry_are_excluded(project):
    outcomes = FRAME.filter(pl.col("id") % 10 > 0).select(payment="id", reported="when", outcome="event")
    evaluated = project.write(ROWS).write_labels(outcomes, label="outcome").publish(AS_OF).evaluated
    assert evaluated.holdout.total == FRAME.filter(IN_TEST, pl.col("id") % 10 > 0).height


def test_unmatched_entry_count_determines_check_status(labeled):
    unmatched = ENTRIES.with_columns(pl.col("payment") + 10**7)
    outcome = labeled.write_labels(unmatched).run(AS_OF)
    assert [(finding.check, finding.columns) for finding in outcome.findings] == [("labels", ("payment",))]
    assert "holds the ids of [data]" in labeled.set(labels={"more_rows": True}).get_refusal_message(AS_OF)

    labeled.write_labels(pl.concat([ENTRIES, unmatched, unmatched.with_columns(pl.col("payment") * 2)]))
    assert find_check(labeled.publish(AS_OF), "labels").status == "passed"
    labeled.write_labels(pl.concat([ENTRIES, unmatched.filter(get_day(22) == REPORTED)[:3]])).set(
        labels={"more_rows": None}
    )
    assert find_check(labeled.publish(get_day(24)), "labels").status == "noted"


def test_third_of_ids_misspelled_is_refused(labeled):
    misspelled = ENTRIES.with_columns(pl.col("payment") + 10**7 * (pl.col("payment") % 3 == 0))
    assert "in the same format" in labeled.write_labels(misspelled).get_refusal_message(AS_OF)


def test_days_deleted_from_single_label_file_are_refused(project):
    project.write(ROWS).write_labels(ENTRIES[:1])
    [file] = (project.directory / "labels").iterdir()
    ENTRIES.write_csv(file)
    project.publish(AS_OF)
    ENTRIES.filter(~REPORTED.is_in([get_day(14), get_day(15)])).write_csv(file)
    assert "are missing from the label source" in project.get_refusal_message(get_day(24))


def test_label_source_outage_is_refused_until_waived(labeled, cli):
    labeled.write_labels(ENTRIES.filter(get_day(23) >= REPORTED))
    assert labeled.run(get_day(25)).status == "published"
    assert "no entry from 2024-01-25 to 2024-01-27" in labeled.get_refusal_message(get_day(26))
    assert cli("accept", labeled.config, "--silence", "2024-01-27", "--reason", " ").code == 2
    assert cli("accept", labeled.config, "--silence", "2024-01-27", "--reason", "the bank was on strike").code == 0
    outcome = labeled.run(get_day(27))
    assert outcome.status == "published" and "the bank was on strike" in Path(outcome.report).read_text()
    assert cli("verify", labeled.config).code == 0


def test_label_source_starting_long_after_rows_is_refused(project):
    project.write(ROWS).write_labels(ENTRIES.filter(get_day(14) <= REPORTED))
    assert "to 2024-01-14" in project.get_refusal_message(AS_OF)


def test_rotated_label_files_do_not_turn_positives_into_negatives(labeled):
    complete = labeled.create_sibling("whole").write(ROWS).write_labels(ENTRIES).publish(get_day(24))
    (labeled.directory / "labels" / f"{get_day(15)}.csv").unlink()
    assert "are missing from the label source" in labeled.get_refusal_message(get_day(24))
    assert labeled.set(data={"vanished": "keep"}).publish(get_day(24)).model_sha256 == complete.model_sha256


def test_label_delay_shorter_than_observed_lags_is_refused(project):
    assert "Set label_delay" in project.write(ROWS).write_labels(
        simulate_chargebacks(FRAME, max_lag_days=4)
    ).get_refusal_message(AS_OF)


def test_label_source_error_names_labels_section(labeled):
    with pytest.raises(UsageError, match=r"\[labels\] time.*'reportd'"):
        labeled.set(labels={"time": "reportd"}).run(AS_OF)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"label": "event"}}, "takes no `label`"),
        ({"data": {"id": None}}, "needs `id`"),
        ({"labels": {"absent": "unknown"}}, "would leave no negative"),
        ({"data": {"positive": "fraud"}}, "need a `label`"),
    ],
)
def test_settings_incompatible_with_label_source_are_rejected(project, settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(project.write_labels(ENTRIES).set(**settings).config)


def test_unresolved_and_missing_labels_leave_rows_unlabeled(project):
    status = pl.when(pl.col("event") == 1).then(pl.lit("Lost")).otherwise(pl.lit("Paid"))
    frame = (
        simulate_table().with_columns(event=status).with_columns(set_where(pl.col("id") % 7 == 0, "event", "Current"))
    )
    project.write(frame, daily=True).set(data={"positive": "lost", "unresolved": ["current"]})
    frame.filter(get_day(23) == DAY).drop("event").write_csv(project.days / f"{get_day(23)}.csv")
    manifest = project.publish()
    assert manifest.evaluated.holdout.total == frame.filter(IN_TEST, pl.col("event") != "Current").height
    assert (manifest.days[-1].row_count, manifest.days[-1].unlabeled_count) == (150, 150)
    assert "has no column 'event'" in project.set(data={"max_age": "1d"}).get_refusal_message(get_day(24))


def test_ids_in_the_labels_of_an_immature_day_are_never_signed(project):
    outcome = project.write(simulate_table().with_columns(set_where(get_day(23) == DAY, "event", pl.col("id")))).run()
    assert [finding.check for finding in outcome.findings] == ["label"] and "1000" not in outcome.message


def test_as_of_is_the_newest_day_that_has_ended(project):
    today = datetime.now(UTC).date()
    project.write(simulate_table(days=25).with_columns(pl.col("when") + (today - get_day(24))))
    assert project.run().as_of == today - timedelta(1)


def test_refused_run_archives_partitions_until_pruned(project, cli):
    project.write(simulate_table().with_columns(refund=pl.col("event") * 9.5), daily=True).get_refusal_message()
    archive = project.open()
    ingested = archive.read_ingestion(archive.log.entries[0]).days
    assert ingested[-1].day == get_day(23) and all(
        (project.archive / partition.values).exists() for partition in ingested
    )
    assert cli("verify", project.config, "--json").json["leftovers"] == []
    project.get_refusal_message()
    assert project.open().log.entries[1].ingestion is None

    # The refusal's dataset record has a learned suite, which holds category values and so is pruned too.
    refs = [*(partition.values for partition in ingested), archive.read_dataset(archive.log.entries[0]).learned_suite]
    assert cli("prune", project.config, "--before", get_day(24), "--json").json["files"] == len(refs)
    assert not any((project.archive / ref).exists() for ref in refs)
    assert cli("verify", project.config).code == 0


@pytest.mark.parametrize(
    "fault",
    [pl.col("payment") + 10**7, pl.lit("reversed").alias("outcome")],
    ids=["ids that no longer match", "reversals alone"],
)
def test_label_source_without_recent_positives_is_refused(project, fault):
    frame = simulate_table(days=40, rows=60)
    entries = simulate_chargebacks(frame).with_columns(outcome=pl.lit("fraud"))
    entries = pl.concat(
        [entries.filter(get_day(34) >= REPORTED), entries.filter(get_day(34) < REPORTED).with_columns(fault)]
    )
    project.write(frame.drop("event")).write_labels(entries, label="outcome", absent="negative")
    project.set(data={"positive": "fraud", "negative": "reversed"}, split={"train": "all"})
    assert f"no positive that has a row from {get_day(35)} to {get_day(39)}" in project.get_refusal_message()
