"""Test metrics, thresholds, promotion and `monitor` in runs whose alerts are blocked."""

import numpy as np
import polars as pl
import pytest
from simulator import DAY, Project, forge_version, get_day, replace_path, simulate_table
from sklearn.metrics import average_precision_score

import foldproof
from foldproof.monitoring.report import build_monitoring_report
from foldproof.reporting.monitoring import format_monitoring
from foldproof.reporting.pages import render_index_page
from foldproof.reporting.summary import format_summary

ROWS = simulate_table(days=40, rows=400).drop("shop", "patchy")
FIRST_BLOCKED_DAY = 24


def run_blocking(directory, control_fraction, **sections):
    """Publish a champion, block its alerts for 16 days and retrain. Return the project, outcome and scored rows."""
    project = Project(directory).set(imbalance={"strategies": ["none"]}, **sections)
    project.write(ROWS.filter(get_day(FIRST_BLOCKED_DAY) > DAY), "parquet").publish()
    rows = ROWS.hstack(foldproof.load(project.config).predict(ROWS.drop("event")).select("score", "alert"))
    is_alert = pl.col("alert") & (get_day(FIRST_BLOCKED_DAY) <= DAY)
    rows = rows.with_columns(blocked=is_alert & (np.random.default_rng(1).random(rows.height) >= control_fraction))
    action = pl.when("blocked").then(pl.lit("block")).otherwise(pl.lit("allow"))
    rows.filter(is_alert).select("id", action=action, propensity=control_fraction).write_csv(directory / "actions.csv")
    project.set(decisions={"source": "actions.csv", "propensity": "propensity"})
    outcome = project.write(ROWS.with_columns(event=pl.col("event") * ~rows["blocked"]), "parquet").run()
    assert outcome.status == "published", outcome.findings
    return project, outcome, rows


def select_window(rows, window):
    return rows.filter(DAY.is_between(window.first, window.last))


def predict_newest(project, rows):
    return foldproof.load(project.config, version=project.open().read_manifest().version).predict(
        rows[ROWS.columns[:-1]]
    )


@pytest.fixture(scope="module")
def controlled(tmp_path_factory):
    return run_blocking(tmp_path_factory.mktemp("controlled") / "project", 0.25, evaluation={"segments": "flag"})


@pytest.fixture(scope="module")
def uncontrolled(tmp_path_factory):
    return run_blocking(tmp_path_factory.mktemp("uncontrolled") / "project", 0.0, evaluation={"segments": "flag"})


def test_test_metrics_cover_the_true_values(controlled):
    project, outcome, rows = controlled
    evaluated = outcome.manifest.evaluated
    test_rows = select_window(rows, evaluated.split.holdout)
    scored = predict_newest(project, test_rows)
    assert sum(evaluated.holdout.weights) == pytest.approx(test_rows.height) and evaluated.holdout.censored > 30
    true_values = {
        "average_precision": average_precision_score(test_rows["event"], scored["score"]),
        "precision": test_rows["event"].filter(scored["alert"]).mean(),
    }
    for name, value in true_values.items():
        assert evaluated.intervals[name].low < value < evaluated.intervals[name].high


def test_control_weighted_counts_are_marked(controlled, uncontrolled):
    project, outcome, _ = controlled
    evaluated = outcome.manifest.evaluated
    confusion = evaluated.alerts.overall
    positive_weight = round(confusion.true_positives + confusion.false_negatives)
    assert positive_weight > evaluated.holdout.positives
    row_weight = evaluated.holdout.total + evaluated.holdout.censored
    expected = f"with {evaluated.holdout.positives} positives, represent {row_weight:,} rows with {positive_weight}."
    summary, page = " ".join(str(format_summary(outcome)).split()), (project.archive / outcome.report).read_text()
    assert expected in summary and "true positives (weighted)" in summary
    assert expected in page and "alerts (weighted)" in page
    assert "weight the control rows" in str(format_monitoring(build_monitoring_report(project.open(), 4)))
    assert "weighted" not in str(format_summary(uncontrolled[1]))


def test_monitor_estimates_from_the_control_group(controlled):
    project, _, rows = controlled
    report = build_monitoring_report(project.open(), 4)
    forward, mature = report.as_json()["forward"], select_window(rows, report.production.overall.window)
    assert forward["censored_count"] == mature["blocked"].sum()
    assert forward["control_count"] == (mature["alert"] & ~mature["blocked"]).sum()
    assert forward["interval"][0] < average_precision_score(mature["event"], mature["score"]) < forward["interval"][1]
    assert forward["precision"] == pytest.approx(mature.filter(pl.col("alert") & ~pl.col("blocked"))["event"].mean())
    assert forward["recall"] == pytest.approx(mature.filter(event=1)["alert"].mean(), abs=0.07)
    low, high = forward["precision_interval"]
    assert low < mature.filter("alert")["event"].mean() < high < low + 0.3
    assert report.status == "ok"


def test_overview_warns_if_performance_is_unknown(uncontrolled):
    project, _, _ = uncontrolled
    assert b'class="lead warning" id="production"' in render_index_page(project.open(), "reports").html


def test_metrics_are_unknown_without_control_group(uncontrolled):
    project, outcome, rows = uncontrolled
    test_metrics, report = outcome.as_json()["test"], build_monitoring_report(project.open(), 4)
    assert test_metrics["average_precision"] is None and "precision" not in test_metrics
    forward = report.as_json()["forward"]
    assert [forward[name] for name in ("average_precision", "precision", "recall")] == [None] * 3
    assert forward["censored_count"] == select_window(rows, report.production.overall.window)["blocked"].sum()
    assert report.status == "ok"
    for text in (
        format_summary(outcome),
        format_monitoring(report),
        project.archive.joinpath(outcome.report).read_text(),
    ):
        assert "cannot be known" in str(text)


def test_deployment_without_control_group_keeps_learning(uncontrolled, tmp_path):
    project, outcome, rows = uncontrolled
    assert outcome.manifest.promotion.promoted and "cannot settle" in outcome.manifest.promotion.reason
    assert predict_newest(project, rows)["alert"].mean() == pytest.approx(rows["alert"].mean(), rel=0.3)
    # The unscored champion is still compared with, and its alert rate has the censored rows.
    later = project.copy(tmp_path / "later")
    new_days = simulate_table(days=43, rows=400, seed=1).filter(get_day(40) <= DAY).with_columns(pl.col("id") * 10)
    new_days[ROWS.columns].write_parquet(later.days / "new.parquet")
    manifest = later.publish()
    assert manifest.promotion.comparison.champion == outcome.manifest.version
    assert manifest.production.alert_rate.test_rate == pytest.approx(manifest.production.alert_rate.rate, rel=0.3)


def test_alert_budget_counts_censored_rows(tmp_path):
    costs = {"hit": 50, "alert": 1}
    project, _, rows = run_blocking(tmp_path / "project", 0.0, evaluation={"alerts_per_day": 30}, costs=costs)
    new_rows = rows.filter(get_day(34) <= DAY)
    assert predict_newest(project, new_rows)["alert"].sum() / 6 == pytest.approx(30, rel=0.35)


def test_censored_versions_verify(controlled, uncontrolled, cli):
    for project, _, _ in (controlled, uncontrolled):
        result = cli("verify", project.config, "--json")
        assert result.json["status"] == "verified", result.out


def test_verify_rejects_forged_censoring(uncontrolled, tmp_path, cli):
    def forge(manifest, _):
        manifest = replace_path(manifest, "evaluated.unrepresented.row_count", 1)
        manifest = replace_path(manifest, "evaluated.unrepresented.alert_weight", 0.5)
        return replace_path(manifest, "promotion.comparison.censoring.demoted_fraction", 0.299)

    project = uncontrolled[0].copy(tmp_path / "forged")
    forge_version(project, forge)
    discrepancies = " ".join(cli("verify", project.config, "--json").json["discrepancies"])
    assert all(name in discrepancies for name in ("row_count", "the censored alerts", "demoted_fraction"))
