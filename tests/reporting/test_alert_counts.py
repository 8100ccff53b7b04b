"""Every alert metric equals what `predict` returns for the same rows."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from released import simulate_released_rows
from simulator import DAY, IN_TEST, WITHOUT_LABEL_VOLUME, Project, get_day, replace_path, simulate_table

import foldproof
from foldproof.archive.reader import open_archive
from foldproof.modeling.evaluation import compute_results
from foldproof.modeling.scoring import Predictions, count_test_alerts
from foldproof.monitoring.report import build_monitoring_report
from foldproof.pipeline.runner import Runner
from foldproof.reporting.blocks import render_markdown
from foldproof.reporting.statements import describe_weakness
from foldproof.reporting.summary import build_class_table, format_summary
from foldproof.schemas.metrics import Calibration
from foldproof.schemas.releases import CURRENT_PROTOCOL

RARE_CLASSES = ["abuse", "outage", "theft"]
# A class that vanishes is refused as `label_volume` until it is waived.


def make_rows():
    """Make rows of three rare classes. From day 20, rows that resemble "outage" are negative."""
    frame = simulate_table(days=27, rate=0.2)
    label = (
        pl.when(pl.col("amount") < 8)
        .then(pl.when(get_day(20) > DAY).then(pl.lit("outage")).otherwise(pl.lit("ok")))
        .when(pl.col("event") == 0)
        .then(pl.lit("ok"))
        .when(pl.col("id") % 2 == 0)
        .then(pl.lit("theft"))
        .otherwise(pl.lit("abuse"))
    )
    noise = pl.Series(np.random.default_rng(1).lognormal(0, 0.3, frame.height))
    return frame.with_columns(event=label, amount=(pl.col("amount") * noise).round(2))


ROWS = make_rows()


def predict_rows(project, version, condition):
    rows = ROWS.filter(condition)
    return rows.hstack(foldproof.load(project.config, version).predict(rows))


@pytest.fixture(scope="module")
def multiclass_run(tmp_path_factory):
    """Return a project, the outcome of its first run, and the predictions for that run's test rows."""
    project = Project(tmp_path_factory.mktemp("multiclass") / "project").write(ROWS)
    project.set(imbalance={"strategies": ["none"]}, evaluation={"segments": ["flag"]})
    outcome = project.run(get_day(23), protocol=WITHOUT_LABEL_VOLUME, runner=Runner())
    predictions = predict_rows(project, outcome.version, IN_TEST)
    assert "outage" not in predictions["event"] and predictions["alert_outage"].sum() > 20
    assert (predictions["alert_abuse"] & predictions["alert_theft"]).sum() > 20
    return project, outcome, predictions


def compute_expected_metrics(predictions):
    alert_count, positives = predictions["alert"].sum(), predictions.filter(pl.col("event") != "ok")
    true_positive_count = positives["alert"].sum()
    return {
        "alert_count": alert_count,
        "true_positive_count": true_positive_count,
        "precision": true_positive_count / alert_count,
        "recall": true_positive_count / positives.height,
    }


def test_json_equals_predict(multiclass_run):
    _, outcome, predictions = multiclass_run
    expected = compute_expected_metrics(predictions)
    assert {name: outcome.as_json()["test"][name] for name in expected} == pytest.approx(expected)


def test_class_table_lists_class_without_test_rows(multiclass_run):
    _, outcome, predictions = multiclass_run
    expected = [
        [name, str((predictions["event"] == name).sum()), str(predictions[f"alert_{name}"].sum())]
        for name in RARE_CLASSES
    ]
    assert sorted(row[:3] for row in build_class_table(outcome.manifest).rows) == expected


def test_summary_equals_predict(multiclass_run):
    _, outcome, predictions = multiclass_run
    expected = compute_expected_metrics(predictions)
    sentence = "{alert_count} alerts, {true_positive_count} true positives, recall {recall:.0%}".format(**expected)
    assert sentence in render_markdown(format_summary(outcome)).replace("\\", "")


def test_report_equals_predict(multiclass_run, page):
    _, outcome, predictions = multiclass_run
    page.goto(Path(outcome.report).as_uri())
    expected = compute_expected_metrics(predictions)
    sentence = "{alert_count} alerts, with precision {precision:.1%} and recall {recall:.1%}"
    assert sentence.format(**expected) in page.locator(".lead").first.inner_text()
    alert_cells = np.array(page.locator(".confusion td").all_inner_texts()[::2], int).reshape(-1, 2)
    columns = ["alert", *(f"alert_{name}" for name in outcome.manifest.classes.names[1:])]
    assert alert_cells.sum(axis=1).tolist() == [predictions[column].sum() for column in columns]


def test_verdict_warns_if_class_without_test_rows_alerts_on_every_row(multiclass_run):
    project, outcome, _ = multiclass_run
    manifest = outcome.manifest
    index = manifest.classes.names[1:].index("outage")
    calibrations = replace_path(manifest.choice.winner.calibrations, f"{index}.threshold", 0)
    predictions = Predictions.from_frame(project.open().objects.read_frame(manifest.evaluated.predictions))
    intervals = compute_results(
        predictions, calibrations, CURRENT_PROTOCOL, None, manifest.evaluation_settings, None
    ).intervals
    assert describe_weakness(manifest) is None
    assert "than random alerts" in describe_weakness(replace_path(manifest, "tested.intervals", intervals))


def test_segments_equal_predict(multiclass_run):
    _, outcome, predictions = multiclass_run
    [breakdown] = outcome.manifest.segments.test
    expected = predictions.group_by("flag").agg(pl.len(), pl.col("alert").mean()).sort("len", descending=True)
    assert [segment.alert_rate.value for segment in breakdown.segments] == pytest.approx(expected["alert"].to_list())


def test_monitor_and_its_baseline_equal_predict(multiclass_run, tmp_path):
    project, outcome, predictions = multiclass_run
    project = project.copy(tmp_path / "later")
    project.publish(get_day(26), protocol=WITHOUT_LABEL_VOLUME)
    alerts = build_monitoring_report(project.open(), 4).as_json()["alerts"]
    assert alerts["alerts"] == predict_rows(project, outcome.version, get_day(23) < DAY)["alert"].sum()
    assert alerts["tested_rate"] == pytest.approx(predictions["alert"].mean())


def test_predict_warning_quotes_test_alert_rate(multiclass_run, caplog):
    project, outcome, predictions = multiclass_run
    foldproof.load(project.config, outcome.version).predict(predictions.filter(~pl.col("alert")), allow_unusual=True)
    assert f"and {predictions['alert'].mean():.1%} did in the test" in caplog.text


def test_net_value_and_alert_budget_equal_predict(project):
    project.write(ROWS).set(
        imbalance={"strategies": ["none"]}, costs={"hit": 10, "alert": 1}, evaluation={"alerts_per_day": 40}
    )
    outcome = project.run(get_day(23), protocol=WITHOUT_LABEL_VOLUME)
    expected = compute_expected_metrics(predict_rows(project, outcome.version, IN_TEST))
    assert outcome.as_json()["test"]["net_value"] == 10 * expected["true_positive_count"] - expected["alert_count"]
    assert f"The test rows had {round(expected['alert_count'] / 3, 2):g} a day." in str(format_summary(outcome))


def test_unscored_version_reports_its_alerts(project):
    rows = ROWS.with_columns(event=pl.when(IN_TEST).then(pl.lit("ok")).otherwise("event"))
    outcome = (
        project.write(rows).set(imbalance={"strategies": ["none"]}).run(get_day(23), protocol=WITHOUT_LABEL_VOLUME)
    )
    alert_count = predict_rows(project, outcome.version, IN_TEST)["alert"].sum()
    assert outcome.manifest.evaluated.scores is None and alert_count > 0
    assert re.search(rf"\b{alert_count} alerts, 0 true positives\.", str(format_summary(outcome)))


def test_format_1_alert_count_equals_predict(project):
    archive = open_archive(Path(__file__).parent.parent / "archives" / "format-1-classes")
    manifest = archive.read_manifest()
    project.set(archive={"path": str(archive.store), "trust": archive.log.entries[0].fingerprint})
    test_rows = (
        simulate_released_rows("classes").drop_nulls("event").filter(manifest.evaluated.split.holdout.last == DAY)
    )
    expected = foldproof.load(project.config, manifest.version).predict(test_rows)["alert"].sum()
    assert manifest.evaluated.alerts is None and count_test_alerts(manifest, archive.objects) == expected


@pytest.mark.parametrize("seed", range(20))
def test_precision_and_recall_equal_loop_over_rows(seed):
    random = np.random.default_rng(seed)
    class_count = random.integers(1, 6)
    y = random.choice([0, *random.integers(1, class_count + 1, 2)], 200).astype(np.int16)
    scores, thresholds = random.random((200, class_count)), random.uniform(0.5, 0.95, class_count)
    calibrations = [Calibration(slope=1, intercept=0, threshold=threshold) for threshold in thresholds]
    results = compute_results(Predictions(np.arange(200), y, scores), calibrations, CURRENT_PROTOCOL, None, None, None)
    alerted_labels = [label for label, row in zip(y, scores, strict=True) if any(row >= thresholds)]
    true_positive_count = sum(label > 0 for label in alerted_labels)
    assert results.alerts.overall.alert_count == len(alerted_labels)
    assert results.intervals["precision"].value == pytest.approx(true_positive_count / len(alerted_labels))
    assert results.intervals["recall"].value == pytest.approx(true_positive_count / np.count_nonzero(y))
