"""With `refit`, the deployed model is trained on newer days than the evaluated model."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    IN_TEST,
    WITHOUT_LABEL_VOLUME,
    Project,
    forge_version,
    get_day,
    replace_path,
    set_where,
    simulate_chargebacks,
    simulate_table,
)

import foldproof
from foldproof.archive.maintenance import prune_archive
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.data.arrays import make_row_key
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import Fold
from foldproof.guards.splits import check_refit_label_timing
from foldproof.modeling.scoring import Scorer
from foldproof.reporting.summary import format_summary
from foldproof.schemas.base import Window
from foldproof.schemas.events import PromotedEvent

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def refitted_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("refit") / "project").write(simulate_table()).set(split={"refit": True})
    return project, project.run()


@pytest.fixture
def refitted(refitted_once, tmp_path):
    return refitted_once[0].copy(tmp_path / "refitted")


def test_refit_trains_through_newest_mature_day_without_changing_evaluated_model(refitted):
    manifest, plain = refitted.open().read_manifest(), refitted.set(split={"refit": None}).publish()
    assert (plain.refit, plain.evaluated, plain.model_sha256) == (
        None,
        manifest.evaluated,
        manifest.evaluated_model_sha256,
    )
    assert plain.promotion.comparison.gain.value == 0, "promotion compares the evaluated models"
    rows = simulate_table().filter(DAY.is_between(get_day(15), get_day(22)))
    assert manifest.refit.split.train == Window(first=get_day(15), last=get_day(22))
    assert manifest.refit.train.rows == [rows.height - rows["event"].sum(), rows["event"].sum()]
    assert [validation.suite for validation in manifest.refit.fit.validations] == ["oversampled"]
    assert any(check.message.startswith("Training for the refit: all") for check in manifest.checks)
    assert (manifest.training_age, plain.training_age) == (1, 5)


def test_refit_equals_later_evaluated_model_with_same_window(refitted):
    manifest = refitted.open().read_manifest()
    newer = simulate_table(days=28, seed=1).filter(get_day(23) < DAY).with_columns(pl.col("id") * 10)
    later = refitted.create_sibling("later").write(pl.concat([simulate_table(), newer])).publish()
    assert later.evaluated.split.train == manifest.refit.split.train
    assert later.evaluated_model_sha256 == manifest.model_sha256 != manifest.evaluated_model_sha256


def test_python_and_predict_score_with_the_refit(refitted, cli, tmp_path):
    version = refitted.load_version()
    manifest, objects = version.manifest, version.partition_cache.objects
    test = version.get_fold(manifest.evaluated).holdout
    refit_scorer = Scorer.load(
        objects, manifest.refit.encoder, manifest.refit.fit.model, manifest.choice.winner.calibrations
    )
    expected = refit_scorer.predict_holdout(test).scores[:, 0]
    assert not np.allclose(expected, Scorer.load_evaluated(manifest, objects).predict_holdout(test).scores[:, 0])
    rows = simulate_table().filter(IN_TEST).sort("when", "id")
    assert foldproof.load(refitted.config).predict(rows)["score"].to_list() == expected.tolist()
    rows.write_parquet(tmp_path / "rows.parquet")
    assert cli("predict", refitted.config, tmp_path / "rows.parquet", "--to", tmp_path / "scores.parquet").code == 0
    assert pl.read_parquet(tmp_path / "scores.parquet")["score"].to_list() == expected.tolist()


def test_outputs_attribute_test_score_to_evaluated_model(refitted_once, cli):
    project, outcome = refitted_once
    manifest = outcome.manifest
    summary = " ".join(map(str, format_summary(outcome)))
    page = (project.archive / project.open().get_published_event(manifest.version).report).read_text()
    for text in (summary, page):
        assert "it has no test score" in text and "before the refit" in text and "1 day before as-of" in text
        assert manifest.model_sha256 in text and manifest.evaluated_model_sha256 in text
    line = next(line for line in cli("versions", project.config).out.splitlines() if manifest.version in line)
    assert f"{manifest.model_sha256[:12]} (refit)" in line and "before the refit" in line and " 1d " in line
    [listed] = cli("versions", project.config, "--json").json["versions"]
    assert listed["model_sha256"] in manifest.refit.fit.model
    assert listed["tested_model_sha256"] in manifest.evaluated.fit.model
    assert (listed["refit"], listed["newest_training_day"], listed["training_age_days"]) == (True, str(get_day(22)), 1)


def test_lineage_and_trace_cover_refit(refitted, cli, tmp_path):
    manifest, directory = refitted.open().read_manifest(), tmp_path / "lineage"
    assert cli("lineage", refitted.config, "--to", directory, "--json").json["model"] == "tested"
    assert cli("lineage", refitted.config, "--to", directory, "--deployed", "--json").json["model"] == "refit"
    rows, synthetic, scored = (
        pl.read_parquet(directory / f"{name}.parquet") for name in ("rows", "synthetic", "predictions")
    )
    assert set(rows["row_id"]) == set(simulate_table().filter(DAY.is_between(get_day(15), get_day(22)))["id"])
    assert (set(rows["role"]), synthetic.height, scored.height) == ({"train"}, manifest.refit.fit.synthetic_count, 0)

    provenance = cli("trace", refitted.config, "synthetic:0", "--fit", "refit: smote 0.5", "--json").json
    assert provenance["parent_a"] == str(synthetic["parent_a"][0])
    assert cli("trace", refitted.config, "synthetic:0", "--json").json["fit"] == "tested model: smote 0.5"
    parent = simulate_table().filter(IN_TEST, pl.col("id").is_in(synthetic["parent_a"].implode()))["id"][0]
    evaluated, refit = cli("trace", refitted.config, parent, "--json").json["versions"][0]["roles"][-2:]
    assert (evaluated["role"], refit["role"], bool(refit["parent_of"])) == ("test", "train", True)


def test_exported_refit_replays(refitted, cli, tmp_path):
    manifest, bundle = refitted.open().read_manifest(), tmp_path / "bundle.zip"
    assert cli("export", refitted.config, "--to", bundle, "--with-data").code == 0
    assert cli("verify", bundle, "--replay", "--json").json["replayed"] == [manifest.version]


def test_prune_deletes_refit_provenance(refitted, cli):
    manifest = refitted.open().read_manifest()
    newer = simulate_table(days=25, seed=1).filter(get_day(23) < DAY).with_columns(pl.col("id") * 10)
    later = refitted.write(pl.concat([simulate_table(), newer])).publish()
    with open_writer(load_config(refitted.config)) as archive:
        archive.append(PromotedEvent(version=later.version), "so that the first may be pruned")
    prune_archive(load_config(refitted.config), get_day(24), "")
    assert not (refitted.archive / manifest.refit.fit.lineage.provenance).exists()
    assert cli("verify", refitted.config, "--replay", "--json").json["replayed"] == [later.version]
    assert foldproof.load(refitted.config, manifest.version).predict(simulate_table().head(3)).height == 3


def forge_immature_parent(manifest, objects):
    provenance_rows = objects.read_frame(manifest.refit.fit.lineage.provenance).with_columns(
        parent_b=pl.lit(make_row_key(get_day(23), 0))
    )
    return replace_path(manifest, "refit.fit.lineage.recipes", objects.add_frame(provenance_rows))


def forge_unevaluated_column(manifest, objects):
    encoder = replace_path(objects.read_record(manifest.refit.encoder, Encoder), "features.0.field", "x:other")
    return replace_path(manifest, "refit.encoder", objects.add_record(encoder, "values"))


def make_forgery(path, value):
    return lambda manifest, _: replace_path(manifest, path, value(manifest) if callable(value) else value)


FORGERIES = {
    "immature day": (make_forgery("refit.stage.train.last", get_day(23)), (), "refit's window is not the one"),
    "later labels": (make_forgery("refit.split.holdout.first", get_day(30)), (), "refit's window is not the one"),
    "counts": (make_forgery("refit.train.rows.1", 1), (), "refit: the archived days give other row counts"),
    "parent": (forge_immature_parent, (), "refit, smote 0.5: "),
    "settings": (
        make_forgery("refit.fit.settings", {"learner": "xgboost"}),
        (),
        "the refitted model is not the candidate",
    ),
    "column": (forge_unevaluated_column, (), "a column that the evaluated model lacks"),
    "model": (make_forgery("refit.fit.model", lambda m: m.evaluated.fit.model), ["--replay"], "refit: training again"),
    "encoder": (
        make_forgery("refit.encoder", lambda m: m.evaluated.encoder),
        ["--replay"],
        "refit: its encoder is not",
    ),
    "omitted": (make_forgery("refit", None), ["--replay"], "ask for a refit"),
    "recorded as evaluated": (make_forgery("tested.fit.model", lambda m: m.refit.fit.model), (), "gives other scores"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_verify_detects_forged_refit(refitted, cli, forgery):
    forge, options, problem = FORGERIES[forgery]
    forge_version(refitted, forge)
    assert problem in " ".join(cli("verify", refitted.config, *options, "--json").json["discrepancies"])


def test_verify_detects_unrequested_refit(refitted, cli):
    refit = refitted.open().read_manifest().refit
    refitted.set(split={"refit": None}).publish()
    forge_version(refitted, make_forgery("refit", refit))
    assert "refit's window is not the one" in cli("verify", refitted.config).out


def test_guard_fails_refit_on_immature_day(refitted):
    version = refitted.load_version()
    manifest = version.manifest
    split = replace_path(manifest.refit.split, "train.last", get_day(23))
    assert (
        check_refit_label_timing(
            Fold.from_windows(split, manifest.days, version.partition_cache, manifest.classes), 1
        ).status
        == "failed"
    )


def test_refit_excludes_late_labels_and_unevaluated_columns(project, cli):
    frame = simulate_table(days=26).with_columns(novel=pl.when(get_day(18) < DAY).then(pl.col("id") % 7))
    late = frame.filter(get_day(22) == DAY, event=1)["id"][:2]
    entries = simulate_chargebacks(frame).with_columns(
        set_where(pl.col("payment").is_in(late.implode()), "reported", pl.col("reported") + timedelta(3))
    )
    project.write(frame.drop("event")).write_labels(entries).set(
        split={"refit": True}, imbalance={"strategies": "none"}
    )
    manifest = project.publish(get_day(23))
    assert manifest.refit.train.positives == frame.filter(DAY.is_between(get_day(15), get_day(22)))["event"].sum() - 2
    assert "novel" in [column.name for column in manifest.columns]
    assert "novel" not in foldproof.load(project.config, manifest.version).features
    assert cli("verify", project.config, "--replay", "--json").json["replayed"] == [manifest.version]
    forge_version(project, make_forgery("refit", None))
    assert "ask for a refit" in cli("verify", project.config).out


def test_refit_with_too_few_positives_falls_back_to_evaluated_model(project, cli):
    frame = simulate_table().with_columns(set_where(get_day(18) < DAY, "event", 0))
    outcome = project.write(frame).set(split={"refit": True, "train": "4d"}).run(protocol=WITHOUT_LABEL_VOLUME)
    manifest = outcome.manifest
    assert (manifest.refit, manifest.model_sha256) == (None, manifest.evaluated_model_sha256)
    [warning] = [finding.message for finding in outcome.findings if finding.check == "refit"]
    assert "too few positives: 0" in warning
    assert cli("verify", project.config, "--replay", "--json").json["replayed"] == [manifest.version]


@pytest.mark.parametrize(("delay", "is_suggested"), [("1d", False), ("15d", True)])
def test_init_suggests_refit_for_long_label_delay(project, cli, delay, is_suggested):
    project.write(simulate_table(days=90, rows=60)).config.unlink()
    result = cli("init", project.days, "--label", "event", "--label-delay", delay, "--to", project.config)
    assert ("refit = true" in result.out, "# refit = true" in project.config.read_text()) == (
        is_suggested,
        is_suggested,
    )
    assert not load_config(project.config).split.refit
