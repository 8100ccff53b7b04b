"""Broken days, unreadable rows and unreadable label files refuse one run, and are then quarantined."""

import json
from unittest import TestCase

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    Project,
    forge_version,
    get_day,
    replace_path,
    set_where,
    simulate_chargebacks,
    simulate_table,
)

import foldproof
from foldproof.archive.maintenance import record_waiver
from foldproof.archive.quarantine import find_current_quarantine
from foldproof.audit.auditor import VersionAuditor
from foldproof.audit.verification import verify_archive
from foldproof.config import load_config
from foldproof.data.cache import PartitionCache
from foldproof.pipeline.quality import describe_missing_data
from foldproof.reporting.pages import render_index_page
from foldproof.reporting.summary import format_summary
from foldproof.schemas.events import WaiverEvent
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.serving.archived_history import find_archived_history
from foldproof.storage.base import LocalStore

pytestmark = pytest.mark.slow

# Most positives are on a few cards, so that a model uses the history features.
ROWS = simulate_table(days=32).with_columns(
    who=pl.format("card-{}", pl.col("id") % pl.when(pl.col("event") * (pl.col("id") % 5) > 0).then(7).otherwise(83))
)
THURSDAY, FRIDAY, SATURDAY, SUNDAY, MONDAY = range(24, 29)
NO_OVERSAMPLING = {"strategies": ["none"], "ratio": None}


def select_day(number, rows=ROWS):
    return rows.filter(get_day(number) == DAY)


def select_through_day(number, rows=ROWS):
    return rows.filter(get_day(number) >= DAY)


def get_path(project, number, directory="days"):
    return project.directory / directory / f"{get_day(number)}.csv"


def deliver_day(project, number, transform=lambda rows: rows):
    """Write the day `number` as `transform` returns it: a frame, or the file's text."""
    content = transform(select_day(number))
    get_path(project, number).write_text(content if isinstance(content, str) else content.write_csv())


def scale_to_cents(rows):
    return rows.with_columns(pl.col("amount") * 100)


def set_values(rows, column, value, mask):
    return rows.with_columns(pl.col(column).cast(pl.String)).with_columns(set_where(mask, column, value))


def is_among_first(count, label):
    return (pl.col("event") == label) & ((pl.col("event") == label).cum_sum() <= count)


def list_findings(outcome):
    assert outcome.status == "refused"
    return [finding.check for finding in outcome.findings]


def ingest(project, as_of=None):
    """Run an ingestion, assert that it is not refused, and return its dataset record."""
    outcome = project.run_ingestion(as_of)
    assert outcome.status != "refused", outcome.message
    return outcome.dataset


def list_items(dataset):
    return [(item.kind, item.day, item.row_count) for item in dataset.quarantine.items] if dataset.quarantine else []


def list_problems(project):
    signer = project.open().log.entries[0].fingerprint
    return verify_archive(LocalStore(project.archive), {signer}).discrepancies


def add_waiver(project, scope, number):
    record_waiver(load_config(project.config), WaiverEvent(scope=scope, day=get_day(number)), "Cannot be restored")


@pytest.fixture(scope="module")
def ingested_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("quarantine") / "project").set(imbalance=NO_OVERSAMPLING)
    ingest(project.write(select_through_day(THURSDAY), daily=True))
    return project


@pytest.fixture
def ingested(ingested_once, tmp_path):
    return ingested_once.copy(tmp_path / "ingested")


@pytest.fixture(scope="module")
def weekend(tmp_path_factory):
    """Return a project whose Friday file is corrupt, with the outcomes and scores from Friday to Monday."""
    project = Project(tmp_path_factory.mktemp("weekend") / "project")
    project.set(imbalance=NO_OVERSAMPLING, history={"by": ["who"], "of": ["amount"], "over": ["1d", "5d"]})
    project.write(select_through_day(THURSDAY), daily=True).publish()
    deliver_day(project, FRIDAY, lambda rows: rows.write_csv()[:5_000].rpartition(",")[0])
    outcomes, scored = {FRIDAY: project.run()}, {}
    for number in (SATURDAY, SUNDAY, MONDAY):
        predictor, rows = foldproof.load(project.config), select_day(number).drop("event")
        with TestCase().assertLogs("foldproof", "WARNING") as logs:
            scores = predictor.predict(rows)
        scored[number] = scores, " ".join(logs.output)
        deliver_day(project, number)
        outcomes[number] = project.run_ingestion() if number == SATURDAY else project.run()
    return project, outcomes, scored


def test_corrupt_file_refuses_one_run_and_later_runs_state_it(weekend):
    project, outcomes, _ = weekend
    assert [outcome.status for outcome in outcomes.values()] == ["refused", "ingested", "published", "published"]
    assert (outcomes[FRIDAY].as_of, list_findings(outcomes[FRIDAY])) == (get_day(FRIDAY), ["file"])
    manifest, archive = outcomes[MONDAY].manifest, project.open()
    assert [day.day for day in manifest.days][-4:] == list(map(get_day, (THURSDAY, SATURDAY, SUNDAY, MONDAY)))
    assert manifest.evaluated.holdout.total == 300
    report = archive.objects.read_bytes(archive.get_published_event(manifest.version).report).decode()
    overview = render_index_page(archive, "reports").html.decode()
    for text in (report, overview, str(format_summary(outcomes[MONDAY]))):
        assert f"Quarantined: the day {get_day(FRIDAY)}" in text
        assert "The last row is truncated" in text and "Event source: " in text
    assert list_problems(project) == []


def test_online_scores_equal_offline_scores_after_quarantined_day(weekend):
    project, outcomes, scored = weekend
    for number, (online, warnings) in scored.items():
        assert f"The delivery of {get_day(FRIDAY)} is quarantined" in warnings
        [logged] = outcomes[number].ingestion.prediction_log.days
        offline = project.open().objects.read_frame(logged.scores)["score_1"]
        np.testing.assert_array_equal(np.sort(online["score"].to_numpy()), np.sort(offline.to_numpy()))


def test_broken_input_is_still_refused_after_quarantined_day(weekend):
    with pytest.raises(foldproof.Refusal, match="another unit"):
        foldproof.load(weekend[0].config).predict(scale_to_cents(select_day(MONDAY + 1)))


def test_corrected_delivery_lifts_quarantine(weekend, tmp_path):
    project = weekend[0].copy(tmp_path / "corrected")
    deliver_day(project, FRIDAY)
    manifest = project.publish()
    assert (manifest.quarantine, manifest.evaluated.holdout.total) == (None, 450)
    assert find_archived_history(project.open(), manifest).quarantined_days == []
    assert b"Quarantine" not in render_index_page(project.open(), "reports").html


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        ("quarantine.items.0.row_count", 9, "are accounted for"),
        ("quarantine.items.0.key", "0" * 64, "no refusal reported"),
        ("quarantine.items.0.waiver", "invented", "a waiver of"),
        ("quarantine.items.0.day", get_day(SATURDAY), "states to be quarantined"),
        ("quarantine.items.0.kind", "undated_rows", "no refusal reported"),
        ("quarantine.items.0.positive_count", 30, "exceeds a limit"),
        ("quarantine.withheld_days", [get_day(THURSDAY)], "labels it withholds"),
        ("quarantine", None, "do not state the counts"),
        ("method.quarantine.max_days", 0, "exceeds a limit"),
        ("method.quarantine", None, "allow none"),
    ],
)
def test_verify_detects_forged_quarantine(weekend, tmp_path, path, value, problem):
    project = weekend[0].copy(tmp_path / "forged")
    forge_version(project, lambda manifest, _: replace_path(manifest, path, value))
    archive = project.open()
    auditor = VersionAuditor(archive, PartitionCache(archive.objects), [])
    assert problem in " ".join(auditor.verify_dataset(archive.log.entries[-1], with_values=False))


BROKEN_DAYS = {
    "cents": (scale_to_cents, "arrival", 150),
    "truncated": (lambda rows: rows.write_csv().rstrip(), "arrival", 150),
    "empty": (lambda _: "", "file", 0),
    "no header": (lambda rows: rows.write_csv(include_header=False), "columns", 0),
    "no times": (lambda rows: rows.with_columns(when=None), "time", 0),
    "text in every row": (lambda rows: rows.with_columns(amount=pl.lit("12 EUR")), "stray_text", 150),
    "no id column": (lambda rows: rows.drop("id"), "columns", 150),
}


@pytest.mark.parametrize("name", BROKEN_DAYS)
def test_broken_day_is_quarantined_after_first_refusal(ingested, name):
    transform, check, row_count = BROKEN_DAYS[name]
    deliver_day(ingested, FRIDAY, transform)
    assert list_findings(ingested.run_ingestion(get_day(FRIDAY))) == [check]
    deliver_day(ingested, SATURDAY)
    dataset = ingest(ingested)
    assert list_items(dataset) == [("day", get_day(FRIDAY), row_count)]
    assert [day.day for day in dataset.days][-2:] == [get_day(THURSDAY), get_day(SATURDAY)]
    assert list_problems(ingested) == []


def test_waiver_lifts_quarantine_and_broken_redelivery_refuses_again(ingested):
    deliver_day(ingested, FRIDAY, scale_to_cents)
    deliver_day(ingested, SATURDAY)
    refused = ingested.run_ingestion()
    assert (list_findings(refused), [day.day for day in refused.ingestion.days]) == (["arrival"], [get_day(SATURDAY)])
    deliver_day(ingested, FRIDAY, lambda rows: rows.with_columns(signal=0))
    assert list_findings(ingested.run_ingestion()) == ["arrival"]
    assert ingested.run_ingestion().status == "unchanged"
    add_waiver(ingested, "day", FRIDAY)
    dataset = ingest(ingested)
    assert (dataset.quarantine, dataset.days[-2].day) == (None, get_day(FRIDAY))


def test_ingested_day_that_breaks_is_neither_vanished_nor_awaited(ingested):
    get_path(ingested, 20).write_text("")
    get_path(ingested, 22).write_text("")
    assert list_findings(ingested.run_ingestion()) == ["file", "file"]
    assert list_items(ingest(ingested)) == [("day", get_day(20), 0), ("day", get_day(22), 0)]
    config = load_config(ingested.config)
    assert describe_missing_data(config, get_day(THURSDAY)) is None
    get_path(ingested, FRIDAY).write_text("")
    assert f"{get_day(FRIDAY)}.csv is empty" in describe_missing_data(config, get_day(FRIDAY))
    assert len(list_items(ingest(ingested, get_day(THURSDAY)))) == 2


def test_unreadable_file_outside_days_of_run_is_a_warning(ingested):
    get_path(ingested, 0).write_text("")
    dataset = ingest(ingested)
    [warning] = [check for check in dataset.checks if check.check == "skipped_files"]
    assert (dataset.quarantine, f"{get_day(0)}.csv" in warning.message) == (None, True)


def test_removing_file_of_quarantined_day_gives_it_up(ingested):
    deliver_day(ingested, FRIDAY, scale_to_cents)
    deliver_day(ingested, SATURDAY)
    assert list_findings(ingested.run_ingestion()) == ["arrival"]
    get_path(ingested, FRIDAY).unlink()
    assert ingest(ingested).quarantine is None


def test_file_without_date_in_name_keeps_day_of_first_refusal(ingested):
    (ingested.days / "export-a.csv").write_text("")
    assert list_findings(ingested.run_ingestion()) == ["file"]
    for number in (SATURDAY, SUNDAY):
        deliver_day(ingested, number)
        assert list_items(ingest(ingested)) == [("day", get_day(FRIDAY), 0)]


@pytest.mark.parametrize(
    "transform",
    [scale_to_cents, lambda rows: rows.with_columns(pl.col("who").str.to_uppercase())],
    ids=["cents", "keys"],
)
def test_permanent_change_is_refused_until_waived(ingested, transform):
    for number in range(FRIDAY, FRIDAY + 4):
        deliver_day(ingested, number, transform)
        outcome = ingested.run_ingestion()
        assert ("quarantine" in list_findings(outcome)) == (number == FRIDAY + 3)
    repeated = ingested.run_ingestion()
    assert list_findings(repeated) == [*["arrival"] * 4, "quarantine"]
    assert f"`foldproof accept CONFIG --from {get_day(FRIDAY)} " in repeated.message
    assert find_current_quarantine(ingested.open()).tolerated_days == set(map(get_day, range(FRIDAY, FRIDAY + 3)))
    add_waiver(ingested, "change", FRIDAY)
    assert ingest(ingested).quarantine is None


def test_waived_unreadable_day_does_not_count_toward_limit(ingested):
    for number in (16, 18, 20, 22):
        get_path(ingested, number).write_text("")
    assert list_findings(ingested.run_ingestion())[-1] == "quarantine"
    add_waiver(ingested, "day", 16)
    statuses = [check.status for check in ingest(ingested).checks if check.check == "quarantine"]
    assert statuses == ["accepted", "noted", "noted", "noted"]
    assert list_problems(ingested) == []


def test_waiver_admits_readable_rows_of_day_with_many_unreadable_ones(ingested):
    deliver_day(ingested, FRIDAY, lambda rows: set_values(rows, "amount", "12 EUR", is_among_first(20, 0)))
    assert list_items(ingested.run_ingestion().dataset) == [("day", get_day(FRIDAY), 150)]
    add_waiver(ingested, "day", FRIDAY)
    dataset = ingest(ingested)
    assert (list_items(dataset), dataset.days[-1].row_count) == ([("rows", get_day(FRIDAY), 20)], 130)
    assert list_problems(ingested) == []


def test_day_that_fails_user_suite_is_quarantined(ingested):
    expectation = {"type": "expect_column_values_to_be_between", "kwargs": {"column": "count", "min_value": 0}}
    (ingested.directory / "suite.json").write_text(json.dumps({"expectations": [expectation]}))
    ingested.set(expectations={"suites": ["suite.json"]})
    deliver_day(ingested, FRIDAY, lambda rows: rows.with_columns(set_where(is_among_first(1, 0), "count", -1)))
    deliver_day(ingested, SATURDAY)
    assert list_findings(ingested.run_ingestion()) == ["expectations"]
    deliver_day(ingested, SUNDAY)
    assert list_items(ingest(ingested)) == [("day", get_day(FRIDAY), 150)]
    add_waiver(ingested, "day", FRIDAY)
    assert ingest(ingested).quarantine is None


@pytest.mark.parametrize("daily", [True, False])
def test_unreadable_rows_are_quarantined_and_counted_in_every_run(project, daily):
    def deliver_through(number):
        rows = select_through_day(number).with_columns(day=DAY)
        ids = select_day(THURSDAY).filter(event=0)["id"]
        rows = set_values(rows, "when", None, pl.col("id") == ids[0])
        rows = set_values(rows, "when", "yesterday", pl.col("id") == ids[1])
        rows = set_values(rows, "amount", "a secret", pl.col("id") == ids[2])
        for (name,), part in rows.group_by("day") if daily else [(("all",), rows)]:
            part.drop("day").write_csv(project.days / f"{name}.csv")

    deliver_through(THURSDAY)
    assert sorted(list_findings(project.run_ingestion())) == ["stray_text", "time", "time"]
    for number in (FRIDAY, SATURDAY):
        deliver_through(number)
        dataset = ingest(project)
        assert sorted(list_items(dataset)) == [
            ("rows", get_day(THURSDAY), 1),
            ("undated_rows", get_day(THURSDAY) if daily else None, 2),
        ]
        assert [day.row_count for day in dataset.days if day.day == get_day(THURSDAY)] == [147]
    assert list_problems(project) == []
    assert not any(b"a secret" in path.read_bytes() for path in project.archive.rglob("*.*"))


def test_undated_row_after_corrected_one_refuses_again(project):
    rows = select_through_day(THURSDAY)
    for count, status in ((1, "refused"), (1, "unchanged"), (2, "refused"), (0, "ingested"), (1, "refused")):
        assert project.write(set_values(rows, "when", None, is_among_first(count, 0))).run_ingestion().status == status


def test_disproportionately_positive_rows_refuse_every_run_until_corrected(ingested):
    for number in (FRIDAY, SATURDAY):
        deliver_day(ingested, number, lambda rows: set_values(rows, "amount", "n.a.!", is_among_first(5, 1)))
    deliver_day(ingested, SUNDAY)
    for _ in range(2):
        outcome = ingested.run_ingestion()
        assert list_findings(outcome)[-1] == "quarantine"
        assert "10 of the 10 unreadable rows are positive" in outcome.message
    for number in (FRIDAY, SATURDAY):
        deliver_day(ingested, number)
    assert ingested.publish().quarantine is None


def test_leak_is_never_quarantined(project):
    project.set(imbalance=NO_OVERSAMPLING).write(select_through_day(THURSDAY).with_columns(leak="event"), daily=True)
    assert [list_findings(project.run()) for _ in range(2)] == [["giveaway"]] * 2


def test_protocol_without_quarantine_refuses_every_run(ingested):
    deliver_day(ingested, FRIDAY, scale_to_cents)
    protocol = replace_path(CURRENT_PROTOCOL, "quarantine", None)
    assert [list_findings(ingested.run(protocol=protocol)) for _ in range(2)] == [["arrival"]] * 2


@pytest.fixture
def labeled(project):
    """Return a project through Saturday whose label source reports each positive on the next day."""
    entries = simulate_chargebacks(ROWS, max_lag_days=0).with_columns(pl.col("reported").dt.offset_by("1d"))
    project.set(imbalance=NO_OVERSAMPLING).write(select_through_day(SATURDAY).drop("event"), daily=True)
    return project.write_labels(entries)


@pytest.mark.parametrize("was_readable", [False, True])
def test_empty_label_file_withholds_labels_of_affected_day(labeled, was_readable):
    path = get_path(labeled, FRIDAY, "labels")
    content = path.read_bytes()
    if was_readable:
        ingest(labeled)
    path.write_bytes(b"")
    [finding] = labeled.run_ingestion().findings
    assert finding.check == "file" and finding.message.startswith(f"Label source: {path.name} is empty.")
    assert "Do not remove the file" in finding.message
    manifest = labeled.publish()
    assert (list_items(manifest), manifest.quarantine.withheld_days) == (
        [("label_day", get_day(FRIDAY), 0)],
        [get_day(THURSDAY)],
    )
    evaluated_rows = pl.concat(map(select_day, (THURSDAY - 1, FRIDAY)))
    assert manifest.evaluated.holdout.rows == evaluated_rows["event"].value_counts().sort("event")["count"].to_list()
    assert "backdated" not in [check.check for check in manifest.checks]
    assert list_problems(labeled) == []
    if was_readable:
        path.write_bytes(content)
    else:
        add_waiver(labeled, "silence", FRIDAY)
    assert all(day.label_counts for day in ingest(labeled).days)


def test_label_entries_without_time_or_id_are_quarantined(labeled):
    with get_path(labeled, THURSDAY, "labels").open("a") as file:
        file.write(f"77,\n,{get_day(THURSDAY)}T10:00:00.000\n")
    assert sorted(list_findings(labeled.run_ingestion())) == ["id", "time"]
    assert list_items(ingest(labeled)) == [("label_entries", get_day(THURSDAY), 2)]
    assert list_problems(labeled) == []


@pytest.mark.parametrize("transform", [lambda _: "", lambda rows: scale_to_cents(rows).drop("event")])
def test_entries_of_quarantined_day_are_not_unmatched(labeled, transform):
    deliver_day(labeled, FRIDAY, transform)
    labeled.get_refusal_message()
    dataset = ingest(labeled)
    assert [check.status for check in dataset.checks if check.check == "labels"] == ["passed"]
    [item] = dataset.quarantine.items
    assert item.positive_count == (0 if item.files else select_day(FRIDAY)["event"].sum())

    unknown = pl.DataFrame({"payment": range(80), "reported": f"{get_day(SATURDAY)}T10:00:00"})
    unknown.write_csv(labeled.directory / "labels" / "unknown.csv")
    assert list_findings(labeled.run_ingestion()) == ["labels"]
