"""Production performance over daily runs, whose rows and labels arrive one day at a time."""

import shutil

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
from sklearn.metrics import average_precision_score
from webhook_server import configure_notifications, start_recording_server

import foldproof
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.pipeline.scheduling import format_alarm_notice

pytestmark = pytest.mark.slow

FIRST, DELAY = 27, 2  # the day of the first run, and the label delay in days
ROWS = simulate_table(days=36, rows=200, rate=0.1)
LABEL_ENTRIES = simulate_chargebacks(ROWS, max_lag_days=DELAY)
NOISE = pl.Series(np.random.default_rng(5).normal(size=ROWS.height))
# Predictive in the training rows, but below the guards' limits. Production rows have the same values, shuffled.
LEAKY_SCORE = (NOISE + 2.2 * pl.col("event")).round(4)
LEAKY = ROWS.select("id", "when", "who", "patchy", "event", risk=LEAKY_SCORE).with_columns(
    set_where(DAY.gt(get_day(FIRST)), "risk", pl.col("risk").shuffle(0).over(DAY))
)


def create_project(directory):
    return Project(directory).set(data={"label_delay": f"{DELAY}d"}, imbalance={"strategies": ["none"], "ratio": None})


def write_source(project, last, rows=ROWS, last_entry=None):
    entries = LABEL_ENTRIES.filter(pl.col("reported").dt.date() <= get_day(last if last_entry is None else last_entry))
    return project.write(rows.filter(DAY.le(get_day(last))).drop("event"), "parquet").write_labels(entries)


def read_last_prediction_log(project):
    archive = project.open()
    return archive.read_ingestion(archive.log.entries[-1]).prediction_log


def read_logged_scores(project):
    archive = project.open()
    prediction_logs = [archive.read_ingestion(entry).prediction_log for entry in archive.log.entries if entry.ingestion]
    days = [scored for prediction_log in prediction_logs if prediction_log for scored in prediction_log.days]
    return {scored.rows.day: archive.objects.read_frame(scored.scores) for scored in days}


def get_discrepancies(project, cli):
    return " ".join(cli("verify", project.config, "--json").json["discrepancies"])


@pytest.fixture(scope="module")
def with_champion_template(tmp_path_factory):
    project = create_project(tmp_path_factory.mktemp("crowned") / "project")
    assert write_source(project, FIRST).publish().promotion.promoted
    return project


@pytest.fixture
def with_champion(with_champion_template, tmp_path):
    return with_champion_template.copy(tmp_path / "crowned")


@pytest.fixture(scope="module")
def monitored_template(with_champion_template, tmp_path_factory):
    """Return a project whose first version stays champion. Two scored days are mature, and two are not."""
    project = with_champion_template.copy(tmp_path_factory.mktemp("watched") / "project")
    for day_index in range(FIRST + 1, FIRST + 5):
        write_source(project, day_index).publish(hold="one champion is easier to follow")
    return project


@pytest.fixture
def monitored(monitored_template, tmp_path):
    return monitored_template.copy(tmp_path / "watched")


def test_undetected_leak_raises_alarm_within_week_of_mature_labels(tmp_path, cli, server):
    project = create_project(tmp_path / "project")
    assert write_source(project, FIRST, LEAKY).publish().promotion.promoted
    first_mature = FIRST + 1 + DELAY
    for day_index in range(FIRST + 1, first_mature + 6):
        outcome = write_source(project, day_index, LEAKY).run()
        assert outcome.status == "published"
        result = cli("monitor", project.config, "--json")
        if day_index < first_mature:
            assert (result.code, result.json["status"], result.json["forward"]) == (0, "waiting", None)
        elif result.code:
            break
    assert (result.code, result.json["status"], result.json["forward"]["sealed"]) == (3, "alarm", True)
    assert result.json["forward"]["average_precision"] < result.json["promised"]["average_precision"] / 2
    assert "shortfall" in [finding.check for finding in outcome.findings]
    assert format_alarm_notice(project.run()) is None
    assert b"raised <a" in project.open().objects.read_bytes(project.open().get_published_event().report)
    assert get_discrepancies(project, cli) == ""

    with start_recording_server() as inbox:
        configure_notifications(write_source(project, day_index + 1, LEAKY), server, inbox, "custom-webhook")
        assert foldproof.run(project.config).status == "published"
    [message] = inbox.received
    assert "nightly/sim: Alarm" in message and "against a test baseline" in message

    def remove_alarm(manifest, _):
        return replace_path(manifest, "checks", [check for check in manifest.checks if check.check != "shortfall"])

    forge_version(project, remove_alarm)
    assert "it hides a finding. ALARM" in get_discrepancies(project, cli)


def test_production_performance_matches_predict_on_mature_rows(monitored, cli, tmp_path):
    known = LABEL_ENTRIES.join(ROWS, left_on="payment", right_on="id").filter(pl.col("reported").dt.date() == DAY)
    ROWS.write_parquet(tmp_path / "rows.parquet")
    assert cli("predict", monitored.config, tmp_path / "rows.parquet", "--to", tmp_path / "scores.parquet").code == 0
    scored = ROWS.with_columns(pl.read_parquet(tmp_path / "scores.parquet")["score"])
    unlabeled_rows = scored.filter(~pl.col("id").is_in(known["payment"].implode()))
    result = cli("monitor", monitored.config, "--json")
    windows = {"forward": (FIRST + 1, FIRST + 2), "promised": (FIRST - DELAY - 2, FIRST - DELAY)}
    for name, (first, last) in windows.items():
        rows, metrics = unlabeled_rows.filter(DAY.is_between(get_day(first), get_day(last))), result.json[name]
        assert (metrics["rows"], metrics["positives"]) == (rows.height, rows["event"].sum())
        assert metrics["average_precision"] == pytest.approx(average_precision_score(rows["event"], rows["score"]))
        assert metrics["interval"][0] < metrics["average_precision"] < metrics["interval"][1]
    assert (result.code, result.json["status"], result.json["findings"]) == (0, "ok", [])
    assert result.json["forward"]["known_on_arrival"] == 400 - result.json["forward"]["rows"] > 0
    [week] = result.json["weeks"]
    assert (week["immature_days"], week["alerts"]["rows"]) == (2, 800)
    assert get_discrepancies(monitored, cli) == ""


def test_reports_show_prospective_score(monitored, cli, tmp_path):
    overall = monitored.open().read_manifest().production.overall
    expected_text = f"Prospective production performance: average precision {overall.production.average_precision}"
    assert expected_text in cli("monitor", monitored.config).out
    assert expected_text in monitored.open().objects.read_bytes(monitored.open().get_published_event().report).decode()
    cli("report", monitored.config, "--index", "--to", tmp_path / "index.html")
    overview = (tmp_path / "index.html").read_text()
    assert overview.index(expected_text) < overview.index("<dl>")


def test_past_as_of_is_scored_retrospectively(with_champion, cli):
    write_source(with_champion, FIRST + 6).publish(get_day(FIRST + 3))
    assert [scored.prospective for scored in read_last_prediction_log(with_champion).days] == [False] * 3
    production = cli("monitor", with_champion.config, "--json").json["forward"]
    assert (production["sealed"], production["rows"]) == (False, 200)
    assert "Retrospective production performance" in cli("monitor", with_champion.config).out
    assert get_discrepancies(with_champion, cli) == ""


def test_label_entries_after_as_of_count_as_prelabeled(with_champion):
    write_source(with_champion, FIRST + 1, last_entry=FIRST + 2).publish()
    reported = LABEL_ENTRIES.filter(pl.col("reported").dt.date() <= get_day(FIRST + 2))["payment"].implode()
    expected = ROWS.filter(get_day(FIRST + 1) == DAY, pl.col("id").is_in(reported)).height
    assert (
        read_last_prediction_log(with_champion).days[0].prospective
        and read_logged_scores(with_champion)[get_day(FIRST + 1)]["known"].sum() == expected
    )


def test_rows_with_final_labels_are_scored_retrospectively(published, cli):
    rows = simulate_table(days=26)
    published.write(rows.filter(DAY.le(get_day(23)))).publish()
    for day_index in (24, 25):
        published.write(rows.filter(DAY.le(get_day(day_index)))).publish()
    production = cli("monitor", published.config, "--json").json["forward"]
    assert (production["sealed"], production["rows"], production["known_on_arrival"]) == (False, 150, 0)


def test_predictions_logged_by_refused_run_are_kept(with_champion, cli):
    write_source(with_champion, FIRST + 1)
    unmatched_entries = LABEL_ENTRIES.with_columns(pl.col("payment") * 7).filter(
        pl.col("reported").dt.date() <= get_day(FIRST + 1)
    )
    assert with_champion.write_labels(unmatched_entries).run().status == "refused"
    assert [(scored.rows.day, scored.prospective) for scored in read_last_prediction_log(with_champion).days] == [
        (get_day(FIRST + 1), True)
    ]
    assert cli("monitor", with_champion.config, "--json").json["alerts"]["rows"] == 200
    write_source(with_champion, FIRST + 2).publish()
    assert [scored.rows.day for scored in read_last_prediction_log(with_champion).days] == [get_day(FIRST + 2)]
    assert get_discrepancies(with_champion, cli) == ""


def test_prospective_score_survives_revision_and_prune(monitored, cli):
    before = cli("monitor", monitored.config, "--json").json["champions"][0]["forward"]
    shifted = ROWS.with_columns(set_where(get_day(FIRST + 1) == DAY, "when", pl.col("when").reverse().over(DAY)))
    write_source(monitored, FIRST + 4, shifted).publish(hold="one champion is easier to follow")
    assert cli("monitor", monitored.config, "--json").json["champions"][0]["forward"] == before
    assert get_discrepancies(monitored, cli) == ""
    assert cli("prune", monitored.config, "--before", get_day(FIRST + 4)).code == 0
    assert len(read_logged_scores(monitored)) == 4 and get_discrepancies(monitored, cli) == ""


def test_incompatible_champion_raises_alarm_without_failing_run(with_champion, cli):
    outcome = write_source(with_champion.set(data={"exclude": ["signal"]}), FIRST + 1).run(
        hold="the champion is to stay"
    )
    assert outcome.status == "published"
    assert "cannot score the new rows: it needs 'signal'" in format_alarm_notice(outcome)
    result = cli("monitor", with_champion.config, "--json")
    assert (result.code, [finding["check"] for finding in result.json["findings"]]) == (3, ["unwatched"])
    assert get_discrepancies(with_champion, cli) == ""


def test_missing_scores_raise_alarm_without_failing_run(monitored):
    (monitored.archive / read_last_prediction_log(monitored).days[0].scores).unlink()
    outcome = write_source(monitored, FIRST + 5).run()
    assert outcome.status == "published" and "cannot be computed" in format_alarm_notice(outcome)


def test_production_performance_skips_known_entities(tmp_path, cli):
    rows = ROWS.with_columns(who=pl.col("id") % 3_000)
    project = create_project(tmp_path / "project").set(evaluation={"skip_known": True})
    for day_index in (FIRST, FIRST + 1, FIRST + 3):
        write_source(project, day_index, rows).publish()
    skipped = read_logged_scores(project)[get_day(FIRST + 1)]["skipped"].sum()
    production = cli("monitor", project.config, "--json").json["forward"]
    assert production["rows"] + production["known_on_arrival"] == 200 - skipped < 200
    assert get_discrepancies(project, cli) == ""


def forge_prediction_log(project, forge):
    """Replace the last run's prediction log by `forge(prediction_log, objects)`, signed with the valid key."""
    entry = project.open().log.entries[-1]
    ingestion = project.open().read_ingestion(entry)
    max((project.archive / "log").iterdir()).unlink()
    with open_writer(load_config(project.config)) as archive:
        forged = replace_path(ingestion, "sealing", forge(ingestion.prediction_log, archive.objects))
        archive.append(
            replace_path(entry.event, "arrivals", archive.objects.add_record(forged)), "", forged.list_refs()
        )


def replace_score_columns(**columns):
    def forge(prediction_log, objects):
        scores = objects.read_frame(prediction_log.days[0].scores).with_columns(**columns)
        return replace_path(prediction_log, "days.0.scores", objects.add_frame(scores))

    return forge


PREDICTION_LOG_FORGERIES = {
    "improved scores": (
        replace_score_columns(score_1=pl.col("score_1") / 2 + pl.col("known") / 2),
        "are not those that",
    ),
    "rows left out": (replace_score_columns(skipped=pl.col("alert")), "are not those that"),
    "known positives marked prospective": (
        replace_score_columns(known=pl.lit(False)),
        "though the log had their labels",
    ),
    "another champion": (
        lambda prediction_log, _: replace_path(prediction_log, "champion", "2024-01-30.1"),
        "but the champion was",
    ),
    "an earlier clock": (
        lambda prediction_log, _: replace_path(prediction_log, "newest", get_day(FIRST)),
        "but the log had reached",
    ),
    "a day withheld": (lambda prediction_log, _: replace_path(prediction_log, "days", []), "are not its new days"),
    "other rows": (
        lambda prediction_log, _: replace_path(prediction_log, "days.0.rows.digest", "0" * 64),
        "other rows than",
    ),
}


@pytest.mark.parametrize("name", PREDICTION_LOG_FORGERIES)
def test_verify_detects_forged_prediction_log(monitored, cli, name):
    forge, problem = PREDICTION_LOG_FORGERIES[name]
    forge_prediction_log(monitored, forge)
    assert problem in get_discrepancies(monitored, cli)


def test_verify_detects_false_prospective_claim_of_refused_run(with_champion, cli):
    write_source(with_champion, FIRST + 3).set(split={"test": "90d"})
    assert with_champion.run().status == "refused"
    forge_prediction_log(with_champion, lambda prediction_log, _: replace_path(prediction_log, "days.0.sealed", True))
    assert f"calls the scores of {get_day(FIRST + 1)} prospective, though their labels were due" in get_discrepancies(
        with_champion, cli
    )


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        ("forward.headline.forward.average_precision.value", 0.99, "average_precision.value is recorded as 0.99"),
        ("forward.headline.promised.average_precision.value", 0.01, "average_precision.value is recorded as 0.01"),
        ("forward.after", 3, "leaves out entries"),
        ("forward", None, "states no production performance"),
    ],
)
def test_verify_detects_forged_production_performance(monitored, cli, path, value, problem):
    forge_version(monitored, lambda manifest, _: replace_path(manifest, path, value))
    assert problem in get_discrepancies(monitored, cli)


def test_monitoring_needs_no_row_values(monitored, cli):
    before = cli("monitor", monitored.config, "--json").json
    shutil.rmtree(monitored.archive / "values")
    assert cli("monitor", monitored.archive, "--json").json == before
    verification = cli("verify", monitored.config, "--json").json
    assert (verification["status"], verification["discrepancies"]) == ("partial", [])
