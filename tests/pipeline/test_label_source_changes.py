"""Runs whose label source has ties, corrections, erased entities or a new outcome column."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest
from simulator import DAY, IN_TEST, WITHOUT_LABEL_VOLUME, get_day, set_where, simulate_chargebacks, simulate_table

import foldproof

pytestmark = pytest.mark.slow

FRAME = simulate_table(days=34, rows=120, rate=0.1)
ROWS, ENTRIES = FRAME.drop("event"), simulate_chargebacks(FRAME)
REPORTED = pl.col("reported").dt.date()


@pytest.fixture
def project(project):
    return project.set(imbalance={"strategies": ["none"], "ratio": None})


def get_check(manifest, name):
    return next(check for check in manifest.checks if check.check == name)


def test_dispute_that_is_opened_and_lost_at_one_time_is_positive(project):
    entries = pl.concat([ENTRIES.with_columns(outcome=pl.lit(outcome)) for outcome in ("opened", "lost")])
    project.write(ROWS).write_labels(entries, label="outcome", absent="negative")
    holdout = project.set(data={"positive": "lost", "unresolved": "opened"}).publish(get_day(23)).evaluated.holdout
    assert (holdout.total, holdout.positives) == (360, FRAME.filter(IN_TEST, event=1).height)


def test_tenth_of_ids_misspelled_is_refused(project):
    entries = ENTRIES.with_columns(pl.col("payment") + 10**7 * (pl.col("payment") % 10 == 0))
    assert [finding.check for finding in project.write(ROWS).write_labels(entries).run(get_day(23)).findings] == [
        "labels"
    ]


ERASED_ROWS = FRAME.with_columns(set_where((pl.col("id") % 4 == 0) & (pl.col("event") == 1), "who", "card-erased"))


def erase_card(project, cli):
    project.write(ERASED_ROWS.drop("event"), daily=True).write_labels(ENTRIES).publish(get_day(23))
    assert cli("erase", project.config, "--entity", "card-erased", "--reason", "request", "--yes").code == 0


def test_entries_of_an_erased_entity_are_not_unmatched(project, cli):
    erase_card(project, cli)
    for as_of in (24, 30):
        assert get_check(project.publish(get_day(as_of)), "labels").status == "passed"
    erased_ids = ERASED_ROWS.filter(who="card-erased")["id"].cast(pl.String).implode()
    for path in project.archive.rglob("*.parquet"):
        assert not any(column.is_in(erased_ids).any() for column in pl.read_parquet(path) if column.dtype == pl.String)


def test_entries_of_an_entity_that_also_left_the_source_are_not_unmatched(project, cli):
    erase_card(project, cli)
    is_erased = (pl.col("who") == "card-erased") & (get_day(22) >= DAY)
    project.write(ERASED_ROWS.filter(~is_erased).drop("event"), daily=True)
    for as_of in (24, 25):
        assert get_check(project.publish(get_day(as_of)), "labels").status == "passed"


def test_erasure_does_not_exempt_other_unmatched_entries(project, cli):
    erase_card(project, cli)
    project.write_labels(ENTRIES.with_columns(pl.col("payment") + 10**7 * (pl.col("payment") % 8 == 1)))
    assert "in the same format" in project.get_refusal_message(get_day(24))


def make_sparse_entries(*day_numbers):
    """Return ENTRIES with only one entry on each of `day_numbers`."""
    is_first = pl.int_range(pl.len()).over(REPORTED) == 0
    return ENTRIES.filter(is_first | ~REPORTED.is_in(list(map(get_day, day_numbers))))


def write_label_table(project, entries):
    with closing(sqlite3.connect(project.directory / "labels.db")) as connection:
        entries.to_pandas().to_sql("chargebacks", connection, index=False, if_exists="replace")
    labels = {"source": "sqlite:///labels.db", "table": "chargebacks", "id": "payment", "time": "reported"}
    return project.set(data={"label": None}, labels=labels)


@pytest.mark.parametrize("day_numbers", [[15], [12, 14, 16]])
def test_deleting_the_only_entry_of_a_day_from_a_table_withdraws_it(project, day_numbers):
    entries = make_sparse_entries(*day_numbers)
    write_label_table(project.write(ROWS), entries).publish(get_day(23))
    write_label_table(project, entries.filter(~REPORTED.is_in(list(map(get_day, day_numbers)))))
    assert get_check(project.publish(get_day(24)), "backdated").metrics["withdrawn"] == len(day_numbers)


def test_consecutive_days_deleted_from_table_are_refused(project):
    entries = make_sparse_entries(14, 15, 16)
    write_label_table(project.write(ROWS), entries).publish(get_day(23), protocol=WITHOUT_LABEL_VOLUME)
    write_label_table(project, entries.filter(~REPORTED.is_between(get_day(14), get_day(16))))
    assert "3 label entries that this run needs are missing" in project.get_refusal_message(get_day(24))


def test_oldest_day_deleted_from_table_is_refused(project):
    entries = make_sparse_entries(0)
    write_label_table(project.write(ROWS).set(split={"train": "all"}), entries).publish(get_day(23))
    write_label_table(project, entries.filter(get_day(0) < REPORTED))
    assert "are missing from the label source" in project.get_refusal_message(get_day(24))


def test_renamed_export_without_a_reversed_entry_withdraws_it(project):
    entries = make_sparse_entries(15)
    project.write(ROWS).write_labels(entries[:1])
    [path] = (project.directory / "labels").iterdir()
    entries.write_csv(path)
    project.publish(get_day(23))
    path.unlink()
    entries.filter(get_day(15) != REPORTED).write_csv(path.with_name("newer.csv"))
    assert get_check(project.publish(get_day(24)), "backdated").metrics["withdrawn"] == 1


def test_deleted_file_with_one_entry_is_refused(project):
    project.write(ROWS).write_labels(make_sparse_entries(15)).publish(get_day(23))
    (project.directory / "labels" / f"{get_day(15)}.csv").unlink()
    assert "are missing from the label source" in project.get_refusal_message(get_day(24))


def test_new_outcome_column_changes_no_monitoring_promotion_or_score(project, cli, tmp_path):
    project.set(history={"by": ["who"], "over": ["2d"]}, evaluation={"skip_known": True})

    def run_day(project, number, **settings):
        entries = ENTRIES.filter(get_day(number) >= REPORTED).with_columns(outcome=pl.lit("fraud"))
        return (
            project.write(ROWS.filter(get_day(number) >= DAY), daily=True).write_labels(entries, **settings).publish()
        )

    def observe_run(project, **settings):
        manifest = run_day(project, 30, **settings)
        archive = project.open()
        prediction_log = archive.read_ingestion(archive.log.entries[-1]).prediction_log
        weeks = cli("monitor", project.config, "--json").json["weeks"]
        assert manifest.promotion.comparison and manifest.production.overall and prediction_log.days[-1].prospective
        return manifest.promotion, manifest.production, [scored.scores for scored in prediction_log.days], weeks

    run_day(project, 23)
    run_day(project, 27)
    unchanged = project.copy(tmp_path / "unchanged")
    project.set(data={"positive": "fraud", "negative": "reversed"})
    assert observe_run(project, label="outcome", absent="negative") == observe_run(unchanged)
    assert cli("verify", project.config).code == 0

    new_rows = ROWS.filter(get_day(31) == DAY)
    scores = [
        foldproof.load(variant.config, version="2024-01-24.1").predict(new_rows) for variant in (project, unchanged)
    ]
    assert scores[0]["score"].equals(scores[1]["score"])
