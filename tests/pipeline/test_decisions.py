"""Runs on a source whose blocked rows never get an outcome."""

import numpy as np
import polars as pl
import pytest
from blocked_rows import FIRST_BLOCKED_DAY, LARGE_AMOUNT, simulate_blocking, write_blocking_source
from simulator import DAY, Project, forge_version, get_day, replace_path, set_where

import foldproof
from foldproof.audit.tracing import trace_row
from foldproof.modeling.scoring import HoldoutMatrix, Scorer
from foldproof.reporting.figures import plot_lineage
from foldproof.reporting.summary import format_censoring

pytestmark = pytest.mark.slow

# The last run trains on days 27 to 34, tests on 36 to 38, and refits on 31 to 38. All of those have blocked rows.
ROWS = simulate_blocking(days=40, control_fraction=0.1)
BLOCKED = ROWS.filter(action="declined")
IN_TRAINING, IN_TEST = DAY.is_between(get_day(27), get_day(34)), DAY.is_between(get_day(36), get_day(38))
FIRST_VERSION = "2024-01-24.1"


@pytest.fixture(scope="module")
def first_template(tmp_path_factory):
    project = write_blocking_source(Project(tmp_path_factory.mktemp("decisions") / "first"), ROWS)
    project.set(imbalance={"strategies": ["none"]}, split={"refit": True}).publish(get_day(FIRST_BLOCKED_DAY - 1))
    return project


@pytest.fixture(scope="module")
def second_template(first_template):
    project = first_template.copy(first_template.directory.with_name("second"))
    project.publish()
    return project


@pytest.fixture
def before_blocking(first_template, tmp_path):
    return first_template.copy(tmp_path / "first")


@pytest.fixture
def blocking(second_template, tmp_path):
    return second_template.copy(tmp_path / "second")


def list_discrepancies(cli, project, *options):
    return cli("verify", project.config, "--json", *options).json["discrepancies"]


def get_alert_rate(project, version, rows):
    predictions = foldproof.load(project.config, version).predict(rows.select("id", "when", "who", "amount", "signal"))
    return predictions["alert"].mean()


def test_lineage_has_censored_rows_only_as_imputed_training_rows(second_template, cli):
    tables, evaluated = second_template.build_lineage(), second_template.open().read_manifest().evaluated
    assert set(BLOCKED["id"]).isdisjoint([*tables["rows"]["row_id"], *tables["predictions"]["row_id"]])
    assert set(tables["imputed"]["row_id"]) == set(BLOCKED.filter(IN_TRAINING)["id"])
    assert set(tables["imputed"]["version"]) == {FIRST_VERSION}
    assert evaluated.holdout.censored == BLOCKED.filter(IN_TEST).height
    assert evaluated.train.control == ROWS.filter(IN_TRAINING, action="ok", chance=0.1).height > 0
    result = cli("verify", second_template.config, "--replay", "--json").json
    assert (result["status"], len(result["replayed"])) == ("verified", 2)


def test_undeclared_blocking_is_refused_and_declared_blocking_keeps_alerts(before_blocking):
    rows = simulate_blocking(days=40)
    del write_blocking_source(before_blocking, rows).settings["decisions"]
    assert "List them in [decisions]" in before_blocking.set().get_refusal_message()
    manifest = write_blocking_source(before_blocking, rows).publish()
    is_large = pl.col("amount") > LARGE_AMOUNT
    assert get_alert_rate(before_blocking, manifest.version, rows.filter(IN_TEST, is_large)) > 0.9
    assert get_alert_rate(before_blocking, manifest.version, rows.filter(IN_TEST, ~is_large)) < 0.1


def test_imputation_ignores_test_window_and_later_champion(before_blocking, second_template):
    changed = ROWS.with_columns(
        set_where(IN_TEST & (pl.col("id") % 9 == 0), "action", "declined"),
        set_where(IN_TEST, "signal", pl.col("signal") + 0.01),
    )
    write_blocking_source(before_blocking, changed).run_ingestion(get_day(38))
    evaluated, expected = before_blocking.publish().evaluated, second_template.open().read_manifest().evaluated
    assert evaluated.holdout != expected.holdout
    assert (evaluated.imputation, evaluated.fit.model) == (expected.imputation, expected.fit.model)

    # The champion has now trained on these days, so a rerun must still take the scores of its predecessor.
    rerun = before_blocking.set(imbalance={"strategies": ["smote", "class_weight"]}).publish()
    assert rerun.evaluated.imputation == expected.imputation


def test_unscored_censored_rows_are_left_out_with_warning(project):
    manifest = write_blocking_source(project, simulate_blocking(days=40)).publish()
    assert manifest.evaluated.imputation is None
    assert any("are left out of training" in check.message for check in manifest.checks if check.status == "noted")


def test_label_column_never_labels_blocked_row(project):
    rows = ROWS.with_columns(set_where(pl.col("action") == "declined", "event", 0))
    project.write(rows.drop("action", "chance")).set(decisions={"blocked": "declined"})
    train = project.publish(decisions=BLOCKED.select("id", "action")).evaluated.train
    assert (train.total, train.censored) == (800 - train.censored, BLOCKED.filter(IN_TRAINING).height)


def forge_labels(change):
    def forge(manifest, objects):
        labels = change(objects.read_frame(manifest.evaluated.imputation.labels), manifest, objects)
        return replace_path(manifest, "tested.imputation.labels", objects.add_frame(labels))

    return forge


def impute_evaluated_row(labels, manifest, objects):
    test_row = objects.read_frame(manifest.evaluated.predictions)["row"][0]
    return labels.with_columns(labels["row"].clone().scatter(labels.height - 1, test_row))


@pytest.mark.parametrize(
    ("forge", "expected"),
    [
        (forge_labels(impute_evaluated_row), "1 imputed labels are not for a censored row of its training window"),
        (forge_labels(lambda labels, *_: labels.with_columns(score_1=0.0)), "not those that the logged scores give"),
        (forge_labels(lambda labels, *_: labels.with_columns(version=pl.lit("2024-02-09.1"))), "does not precede"),
        (lambda manifest, _: replace_path(manifest, "refit.imputation", None), "not those that the logged scores give"),
        (lambda manifest, _: replace_path(manifest, "tested.imputation.row_count", 0), "another count"),
        (
            lambda manifest, _: replace_path(manifest, "days.-3.decisions", None),
            "not those that the manifest describes",
        ),
        (lambda manifest, _: replace_path(manifest, "days.-3.decisions.control_count", 99), "other counts"),
        (lambda manifest, _: replace_path(manifest, "days.-3.decisions.overrides_labels", True), "as the settings say"),
    ],
)
def test_verify_detects_forged_imputation_or_decisions(blocking, cli, forge, expected):
    forge_version(blocking, forge)
    assert expected in " ".join(list_discrepancies(cli, blocking, "--version", "2024-02-09.1"))


def test_summary_diagram_and_trace_state_counts(second_template, cli):
    archive, imputed_count = second_template.open(), BLOCKED.filter(IN_TRAINING).height
    manifest = archive.read_manifest()
    counts = {name: (censored, imputed) for name, censored, _, imputed in format_censoring(manifest)[0].rows}
    assert counts["train"] == (str(imputed_count), str(imputed_count))
    assert counts["test"] == (str(BLOCKED.filter(IN_TEST).height), "0")
    assert f"Imputed labels: {imputed_count} in training, and none" in plot_lineage(manifest).description

    row_id = BLOCKED.filter(get_day(36) == DAY)["id"][0]
    [appearance] = trace_row(archive, str(row_id)).versions
    test_role, refit_role = appearance.roles[-2:]
    assert test_role.role == "left out of test: it was blocked, so its label is censored"
    assert (refit_role.role, refit_role.imputed.version) == ("train, with an imputed label", FIRST_VERSION)
    assert appearance.decision.censored_count == BLOCKED.filter(get_day(36) == DAY).height
    assert "It was blocked, and is censored; its propensity is 0.1." in cli("trace", second_template.config, row_id).out


def test_decisions_without_any_row_are_refused(before_blocking):
    ROWS.select("action", "chance", id=pl.format("p{}", "id")).write_csv(before_blocking.directory / "decisions.csv")
    assert "None of the 4,000 decisions matches a row" in before_blocking.get_refusal_message(get_day(25))


def test_blocking_decisions_with_wrong_ids_are_refused(project):
    decisions = ROWS.select("action", "chance", id=pl.col("id").cast(pl.String))
    decisions = decisions.with_columns(id=pl.when(action="declined").then("x" + pl.col("id")).otherwise("id"))
    decisions.write_csv(write_blocking_source(project, ROWS).directory / "decisions.csv")
    assert "blocking decisions in [decisions] match no row" in project.get_refusal_message()


def test_decisions_about_later_rows_only_are_valid(project):
    BLOCKED.select("id", "action", "chance").write_csv(write_blocking_source(project, ROWS).directory / "decisions.csv")
    assert project.run_ingestion(get_day(20)).status == "ingested"


def test_lost_decisions_follow_vanished_policy(blocking):
    expected = blocking.open().read_manifest()
    BLOCKED.filter(get_day(30) < DAY).select("id", "action", "chance").write_csv(blocking.directory / "decisions.csv")
    assert "no longer has the decisions of 7 days" in blocking.get_refusal_message()
    outcome = blocking.set(data={"vanished": "keep"}).run()
    assert outcome.manifest.evaluated.train.censored == expected.evaluated.train.censored


def test_erasure_and_pruning_keep_decisions_verifiable(blocking, cli):
    entity = BLOCKED.filter(IN_TRAINING)["who"][0]
    assert cli("erase", blocking.config, "--entity", entity, "--reason", "request", "--yes").code == 0
    blocking.publish()
    expected_ids = BLOCKED.filter(IN_TRAINING, pl.col("who") != entity)["id"]
    assert set(blocking.build_lineage()["imputed"]["row_id"]) == set(expected_ids)
    assert list_discrepancies(cli, blocking) == []
    assert cli("prune", blocking.config, "--before", "2024-02-01", "--reason", "retention").code == 0
    assert list_discrepancies(cli, blocking) == []
    cli("export", blocking.config, "--to", blocking.directory / "evidence.zip")
    key = blocking.open().log.entries[0].fingerprint
    assert cli("verify", blocking.directory / "evidence.zip", "--key", key, "--json").json["discrepancies"] == []


def test_online_history_equals_archived_history_with_censored_rows(project, monkeypatch):
    rows = simulate_blocking(days=32).with_columns(who=pl.format("c{}", pl.col("id") % 10))
    write_blocking_source(project, rows).set(
        data={"features": []}, history={"by": ["who"], "over": ["3d"]}, imbalance={"strategies": "none"}
    )
    manifest, matrices = project.publish(), []
    archived = project.load_version()
    holdout, encoder = (
        archived.get_fold(manifest.evaluated).holdout,
        archived.get_encoded_partition(manifest.evaluated).encoder,
    )
    predictor, predict_proba = foldproof.load(project.config, manifest.version), Scorer.predict_proba
    monkeypatch.setattr(
        Scorer, "predict_proba", lambda self, matrix: matrices.append(matrix) or predict_proba(self, matrix)
    )
    ids = pl.concat(block.select(pl.col("id").cast(pl.Int64)) for block in holdout.iter_blocks())
    predictor.predict(ids.join(rows, on="id", maintain_order="left").select("id", "when", "who"))
    np.testing.assert_array_equal(np.concatenate(matrices), np.concatenate(list(HoldoutMatrix(holdout, encoder))))
