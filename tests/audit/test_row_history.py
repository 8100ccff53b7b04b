"""`trace`, `diff` and `verify` on rows and labels that arrive over several runs."""

from datetime import datetime, time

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

from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.data.cache import PartitionCache, attach_labels
from foldproof.reporting.figures import plot_lineage
from foldproof.reporting.statements import format_confidence
from foldproof.reporting.summary import build_result_table, describe_excluded_rows
from foldproof.schemas.ingestion import IngestionRecord

pytestmark = pytest.mark.slow

FRAME = simulate_table(days=26)
FIRST, SECOND = "2024-01-24.1", "2024-01-25.1"


def get_negative_id(day_index, nth=0):
    return FRAME.filter(get_day(day_index) == DAY, event=0)["id"][nth]


def build_label_entry(payment, reported, outcome):
    timestamp = datetime.combine(get_day(reported), time(23, 59, 59))
    return pl.DataFrame([{"payment": payment, "reported": timestamp, "outcome": outcome}])


REVERSED, WITHDRAWN = get_negative_id(14), get_negative_id(15)
LABEL_ENTRIES = pl.concat(
    [
        simulate_chargebacks(FRAME).with_columns(outcome=pl.lit("fraud")),
        build_label_entry(REVERSED, 15, "fraud"),
        build_label_entry(REVERSED, 24, "reversed"),
    ],
    how="vertical_relaxed",
)


@pytest.fixture(scope="module")
def with_label_source_template(tmp_path_factory):
    """Return a project with two runs, between which one chargeback is reversed and another leaves the label source."""
    project = Project(tmp_path_factory.mktemp("history") / "project").write(FRAME.drop("event"), daily=True)
    project.set(data={"positive": "fraud", "negative": "reversed"})
    first = pl.concat([LABEL_ENTRIES, build_label_entry(WITHDRAWN, 16, "fraud")], how="vertical_relaxed")
    for as_of, source_entries in ((23, first), (24, LABEL_ENTRIES)):
        project.write_labels(
            source_entries.filter(pl.col("reported").dt.date() <= get_day(as_of)), label="outcome", absent="negative"
        )
        project.publish(get_day(as_of))
    return project


@pytest.fixture
def with_label_source(with_label_source_template, tmp_path):
    return with_label_source_template.copy(tmp_path / "fed")


@pytest.fixture(scope="module")
def corrected(tmp_path_factory):
    """Return a project in which a day gains, changes and loses one label each, and drops its first row."""
    project = Project(tmp_path_factory.mktemp("corrected") / "project")
    added, changes, withdrawn = (pl.col("id") == get_negative_id(14, nth) for nth in (5, 6, 7))
    project.write(FRAME.with_columns(set_where(added, "event", None))).publish(get_day(23))
    later = FRAME.with_columns(set_where(changes | (pl.col("id") == get_negative_id(21)), "event", 1))
    later = later.with_columns(set_where(withdrawn, "event", None)).filter(pl.col("id") != get_negative_id(14))
    project.write(later).publish(get_day(23))
    return project


def run_trace(cli, project, row, *options):
    return cli("trace", project.config, row, "--json", *options).json


def list_labels(trace):
    return [(item["label"], item["first_in"], item["gone_in"]) for item in trace["labels"]]


def test_trace_lists_label_entries_with_versions(with_label_source, cli):
    with_label_source.publish(get_day(22))
    trace = run_trace(cli, with_label_source, REVERSED, "--version", SECOND)
    assert list_labels(trace) == [("fraud", FIRST, None), ("reversed", SECOND, None)]
    assert [item["label_time"] for item in trace["labels"]] == ["2024-01-16T23:59:59", "2024-01-25T23:59:59"]
    assert [(role["role"], role["label"]) for role in trace["versions"][0]["roles"]][-1] == ("train", "fraud")
    assert list_labels(run_trace(cli, with_label_source, WITHDRAWN)) == [("fraud", FIRST, SECOND)]
    assert "2024-01-25T23:59:59" in cli("trace", with_label_source.config, REVERSED).out


@pytest.mark.parametrize(
    ("day_index", "sequence", "role"),
    [(19, 1, "not used: in no window"), (24, 2, "not used: too young for any window")],
)
def test_trace_reports_ingestion_of_row_outside_windows(with_label_source_template, cli, day_index, sequence, role):
    trace, logged = (
        run_trace(cli, with_label_source_template, get_negative_id(day_index)),
        with_label_source_template.open().log.entries[sequence - 1],
    )
    [ingestion] = trace["arrivals"]
    assert (ingestion["entry"], ingestion["as_of"]) == (sequence, str(logged.as_of))
    assert datetime.fromisoformat(ingestion["time"]) == logged.time.replace(microsecond=0)
    assert {item["role"] for item in trace["versions"][0]["roles"]} == {role}


def test_trace_finds_row_archived_by_refused_run(project, cli):
    project.write(FRAME.with_columns(event=0)).get_refusal_message(get_day(23))
    trace = run_trace(cli, project, get_negative_id(23))
    assert [ingestion["night"].split(":")[0] for ingestion in trace["arrivals"]] == ["refused 2024-01-24"]
    assert trace["versions"] == [] and "none of the versions" in cli("trace", project.config, get_negative_id(23)).out


def test_trace_follows_row_through_revised_day(corrected, cli):
    again = "2024-01-24.2"
    assert list_labels(run_trace(cli, corrected, get_negative_id(14, 6))) == [("0", FIRST, again), ("1", again, None)]
    trace = run_trace(cli, corrected, get_negative_id(14, 5))
    assert [appearance["roles"][-1]["role"] for appearance in trace["versions"]] == [
        "left out of train: it has no label",
        "train",
    ]
    assert [ingestion["row"] for ingestion in trace["arrivals"]] == [
        appearance["row"] for appearance in trace["versions"]
    ]
    assert len({ingestion["row"] for ingestion in trace["arrivals"]}) == 2


def test_trace_distinguishes_late_label_from_missing_label(project, cli):
    late = pl.when(pl.col("id") == get_negative_id(14)).then(pl.lit(get_day(22)))
    project.write(FRAME.with_columns(known=late)).set(data={"label_time": "known"}).publish(get_day(23))
    role = run_trace(cli, project, get_negative_id(14))["versions"][0]["roles"][-1]
    assert (role["role"], role["label"]) == ("left out of train: its label came too late", None)


def count_transitions(changes):
    return {(move["before"], move["after"]): move["rows"] for move in changes["relabelled"]["moves"]}


def test_diff_reports_label_changes_separately_from_days(with_label_source_template, cli):
    changes = cli("diff", with_label_source_template.config, FIRST, SECOND, "--json").json
    reported = LABEL_ENTRIES.filter(pl.col("payment").is_in(FRAME.filter(get_day(23) == DAY)["id"].implode()))
    overnight = reported.filter(pl.col("reported").dt.date() == get_day(24)).height
    assert count_transitions(changes) == {
        ("fraud", "reversed"): 1,
        ("fraud", "(no entry)"): 1,
        (None, "fraud"): overnight,
        (None, "(no entry)"): 150 - reported.height,
    }
    assert (changes["days"]["added"], changes["days"]["changed"]) == (["2024-01-25"], [])
    assert changes["label_files"] == {"added": ["2024-01-25.csv"], "removed": [], "changed": ["2024-01-17.csv"]}
    assert "1 changed from fraud to reversed" in cli("diff", with_label_source_template.config, FIRST, SECOND).out


def test_diff_matches_labels_by_id_where_the_rows_changed(corrected, cli, tmp_path):
    changes = cli("diff", corrected.config, FIRST, "2024-01-24.2", "--json").json
    assert count_transitions(changes) == {(None, "0"): 1, ("0", "1"): 2, ("0", None): 1}
    assert (changes["days"]["changed"], changes["relabelled"]["days"]) == (["2024-01-15"], ["2024-01-15", "2024-01-22"])
    cli("export", corrected.config, "--to", tmp_path / "without values.zip")
    without_values = cli("diff", tmp_path / "without values.zip", FIRST, "2024-01-24.2", "--json").json
    assert (count_transitions(without_values), without_values["relabelled"]["not_compared"]) == (
        {("0", "1"): 1},
        ["2024-01-15"],
    )


def test_summary_distinguishes_immature_from_excluded_rows(project):
    unlabeled = (get_day(23) <= DAY) | (get_day(19) == DAY) | (pl.col("id") == get_negative_id(21))
    manifest = project.write(FRAME.with_columns(set_where(unlabeled, "event", None))).publish(get_day(23))
    assert describe_excluded_rows(manifest) == [
        "Excluded rows: 1 without a label.",
        "Archived, but in no window until their labels are mature: 150 rows.",
    ]
    assert "Labels not yet mature: 150." in plot_lineage(manifest).description
    laxer = replace_path(manifest, "method.bootstrap.confidence", 0.9)
    assert format_confidence(laxer) == "90%" and "90% interval" in build_result_table(laxer).headers


def get_discrepancies(cli, project):
    result = cli("verify", project.config, "--json")
    assert result.code == 4
    return result.json["discrepancies"]


def forge_label_entries(edit):
    """Return a forgery that applies `edit` to the label entries of day 14 and updates its label counts."""

    def forge(manifest, objects):
        partition_cache, index = PartitionCache(objects), [stored.day for stored in manifest.days].index(get_day(14))
        original = manifest.days[index]
        return replace_path(
            manifest,
            f"days.{index}",
            attach_labels(original, edit(partition_cache.read_label_entries(original)), partition_cache, 1),
        )

    return forge


def forge_label_time(outcome, day_index):
    timestamp = datetime.combine(get_day(day_index), time(23, 59, 59))
    return forge_label_entries(
        lambda entries: entries.with_columns(set_where(pl.col("label") == outcome, "label_time", timestamp))
    )


def drop_immature_day(manifest, _):
    return replace_path(manifest, "days", manifest.days[:-1])


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (forge_label_time("reversed", 16), "other row counts"),
        (forge_label_time("reversed", 25), "from after as-of"),
        (forge_label_time("reversed", 14), "out of order"),
        (forge_label_time("fraud", 2), "from before their rows"),
        (lambda m, _: replace_path(m, f"days.{len(m.days) - 1}.negative_after", 0), "not treated as the settings say"),
        (drop_immature_day, "150 rows on 2024-01-25; 0 are accounted for"),
        (lambda m, o: replace_path(drop_immature_day(m, o), "absent", [get_day(24)]), "150 rows on 2024-01-25; 0 are"),
    ],
)
def test_verify_detects_forged_daily_partition(with_label_source, cli, forge, message):
    forge_version(with_label_source, forge)
    assert message in " ".join(get_discrepancies(cli, with_label_source))


@pytest.mark.parametrize("recorded", ["never", "with other values", "later"])
def test_verify_detects_day_without_ingestion_record(with_label_source, cli, recorded):
    original = with_label_source.open().log.entries[-1]
    [ingested] = with_label_source.open().read_ingestion(original).days
    max((with_label_source.archive / "log").iterdir()).unlink()
    with open_writer(load_config(with_label_source.config)) as archive:
        days = [replace_path(ingested, "digest", "0" * 64)] if recorded == "with other values" else []
        archive.append(
            replace_path(original.event, "arrivals", archive.objects.add_record(IngestionRecord(days=days))), ""
        )
    if recorded == "later":
        with_label_source.publish(get_day(25))
    assert (
        get_discrepancies(cli, with_label_source)[0]
        == f"{SECOND}: no entry up to its own records the ingestion of its rows of 2024-01-25."
    )


def test_days_of_missing_ingestion_record_are_ingested_again(with_label_source, cli):
    record = with_label_source.open().log.entries[0].ingestion
    content = (with_label_source.archive / record).read_bytes()
    (with_label_source.archive / record).unlink()
    with_label_source.publish(get_day(25))
    [finding] = get_discrepancies(cli, with_label_source)
    assert record in finding
    assert [ingestion["entry"] for ingestion in run_trace(cli, with_label_source, REVERSED)["arrivals"]] == [3]
    (with_label_source.archive / record).write_bytes(content)
    assert cli("verify", with_label_source.config).code == 0
