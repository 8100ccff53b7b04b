import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from simulator import IN_TEST, build_training_partition, replace_path, set_where, simulate_table
from sklearn.metrics import average_precision_score
from sklearn.naive_bayes import GaussianNB

import foldproof
from foldproof.data.encoding import Encoder, Feature
from foldproof.exceptions import UsageError
from foldproof.modeling.learners import TrainingData, XGBoostLearner
from foldproof.modeling.models import to_one_vs_rest
from foldproof.modeling.naive_bayes import fit_naive_bayes
from foldproof.modeling.training import validate_learner_settings
from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow


def make_multiclass(frame):
    kind = (
        pl.when(pl.col("event") == 0)
        .then(pl.lit("None"))
        .when(pl.col("flag"))
        .then(pl.lit("Major"))
        .otherwise(pl.lit("minor"))
    )
    return frame.with_columns(event=kind)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("learner", ["xgboost", "lightgbm", "naive_bayes"])
def test_each_learner_trains_replays_and_predicts(project, cli, learner, classes):
    frame = make_multiclass(simulate_table(rows=300)) if classes == 3 else simulate_table(rows=300)
    project.write(frame).set(
        model={"learner": learner, "n_estimators": None}, imbalance={"strategies": ["smote", "class_weight"]}
    )
    manifest = project.publish()
    assert manifest.evaluated.scores.roc_auc > 0.85
    assert not project.open().objects.read_bytes(manifest.evaluated.fit.model).startswith(b"\x80")
    assert cli("verify", project.config, "--replay", "--json").json["replayed"] == [manifest.version]
    rows, recorded = frame.filter(IN_TEST), project.build_lineage()["predictions"]
    scores = foldproof.load(project.config, manifest.version).predict(rows)
    assert scores["score"].to_list() == rows["id"].replace_strict(recorded["row_id"], recorded["score"]).to_list()
    if classes == 3:
        assert scores.drop("version").columns == [
            "score",
            "alert",
            "score_None",
            "score_Major",
            "score_minor",
            "alert_Major",
            "alert_minor",
        ]
        by_class = [
            average_precision_score(rows["event"] == name, scores[f"score_{name}"]) for name in ("Major", "minor")
        ]
        assert [scored.average_precision for scored in manifest.evaluated.scores.classes] == pytest.approx(by_class)
        assert manifest.summarize()["test"]["average_precision"] == pytest.approx(np.mean(by_class))
        smote = manifest.folds[0].trials[1].sampling
        assert smote.generated == smote.requested and min(smote.generated[1:]) > 0


def test_multiclass_oversampling_with_unseen_test_class(project):
    frame = make_multiclass(simulate_table()).with_columns(
        set_where(IN_TEST & (pl.col("count") == 7), "event", "Total")
    )
    outcome = project.write(frame).set(imbalance={"ratio": {"major": "2x", "Minor": 0.3}}).run()
    synthetic = project.build_lineage()["synthetic"]
    a, b = (synthetic[parent].replace_strict(frame["id"], frame["event"]) for parent in ("parent_a", "parent_b"))
    assert (a == b).all() and (a == "Major").sum() == 2 * outcome.manifest.evaluated.train.rows[1]
    assert "classes" in [finding.check for finding in outcome.findings]


def test_stray_label_is_refused_instead_of_becoming_a_class(project):
    mislabeled = simulate_table().with_columns(set_where(pl.int_range(pl.len()) == 2000, "event", 2))
    assert "Correct any invalid label" in project.write(mislabeled).get_refusal_message()


def test_naive_bayes_matches_sklearn(tmp_path):
    random = np.random.default_rng(0)
    y = (random.random(3000) < 0.1) * 1
    x = random.normal(y[:, None], [1, 2, 3], (3000, 3)).astype(np.float32) + np.float32(1000)
    encoded = build_training_partition(tmp_path, x.astype(float), y)
    actual = to_one_vs_rest(
        fit_naive_bayes(encoded.iter_blocks(), encoded.encoder, 2, 1e-9, False).compute_log_likelihoods(x)
    )[:, 0]
    expected = GaussianNB().fit(x.astype(float), y).predict_joint_log_proba(x.astype(float))
    np.testing.assert_allclose(actual, expected[:, 1] - expected[:, 0], atol=1e-4)


def test_candidates_from_setting_lists_reuse_sample_provenance(project):
    project.write(simulate_table()).set(
        model={"learner": ["xgboost", "naive_bayes"], "max_depth": [2, 5]}, imbalance={"k_neighbors": [3, 5]}
    )
    trials = project.publish().folds[0].trials
    models = ("xgboost max_depth=2", "xgboost max_depth=5", "naive_bayes")
    assert [trial.candidate.name for trial in trials] == [
        f"smote 0.5 {k}{model}" for k in ("k=3 ", "") for model in models
    ]
    assert len({trial.model for trial in trials}) == 6 and len({trial.lineage for trial in trials}) == 2


def fit_xgboost(settings, thread_count):
    random = np.random.default_rng(0)
    x = random.normal(size=(30_000, 6)).astype(np.float32)
    y = (x[:, 0] + random.normal(size=len(x)) > 1.5).astype(np.int16)
    encoder = Encoder(features=[Feature(field=f"x{n}:", name="", kind="number") for n in range(6)])
    learner = XGBoostLearner(
        TrainingData([(x, y)].__iter__, len(x), len(x), list(np.bincount(y)), encoder, 256, len(x)),
        lambda: thread_count,
    )
    learner.start({"max_depth": 4} | settings, False, None)
    for tree in range(3):
        learner.add_tree(tree)
    return learner.serialize()


@pytest.mark.parametrize(
    "settings",
    [
        {"subsample": 0.5, "sampling_method": "gradient_based"},
        {"subsample": 0.5, "num_parallel_tree": 3},
        {"colsample_bytree": 0.7, "colsample_bylevel": 0.7, "colsample_bynode": 0.7},
        {"grow_policy": "lossguide", "max_leaves": 9, "tree_method": "auto"},
        {"gamma": 1, "reg_alpha": 1, "reg_lambda": 3, "min_child_weight": 5, "max_delta_step": 2},
    ],
)
def test_model_bytes_do_not_depend_on_thread_count(settings):
    assert fit_xgboost(settings, 1) == fit_xgboost(settings, 3)


@pytest.mark.parametrize("method", ["approx", "exact"])
def test_unsupported_tree_method_is_rejected_before_training(method):
    with pytest.raises(UsageError, match="rejects these settings"):
        validate_learner_settings(
            {"learner": "xgboost", "tree_method": method, "max_bin": 256}, CURRENT_PROTOCOL.fitting
        )


def test_missing_gpu_raises_instead_of_falling_back_to_cpu():
    script = (
        "from foldproof.modeling.training import validate_learner_settings; "
        "from foldproof.schemas.releases import CURRENT_PROTOCOL; "
        "validate_learner_settings(dict(learner='xgboost', device='cuda'), CURRENT_PROTOCOL.fitting)"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "GpuUnavailableError: [model] device = 'cuda'" in process.stderr


def test_missing_lightgbm_extra_is_reported(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(UsageError, match="--extra lightgbm"):
        project.write(simulate_table()).set(model={"learner": "lightgbm"}).run()


def test_multiclass_net_value_counts_each_row_once(project):
    frame = make_multiclass(simulate_table())
    outcome = project.write(frame).set(costs={"hit": 10, "alert": 1}).run()
    rows = frame.filter(IN_TEST)
    alerted = rows.filter(foldproof.load(project.config, outcome.version).predict(rows)["alert"])
    assert outcome.as_json()["test"]["net_value"] == 10 * (alerted["event"] != "None").sum() - alerted.height > 0


def test_sampled_bins_cover_rare_category_with_sparse_column(project):
    rare = (pl.col("event") == 1) & (pl.col("id") % 4 == 0)
    frame = simulate_table(rows=400).with_columns(
        set_where(rare, "shop", "zz rare"), sparse=pl.when(pl.col("id") % 400 == 0).then("signal")
    )
    project.write(frame).set(imbalance={"strategies": "none"}, model={"n_estimators": 100})
    project.set(guards={"accept": {"shop": "The rare shop is a pocket of risk"}})
    version = project.publish(protocol=replace_path(CURRENT_PROTOCOL, "fitting.rows_for_bins", 100)).version
    rows, model = frame.filter(IN_TEST), foldproof.load(project.config, version)
    scores = [
        model.predict(rows.with_columns(shop=pl.lit(shop)), allow_unusual=True)["score"].mean()
        for shop in ("zz rare", "fuel")
    ]
    assert scores[0] > 3 * scores[1]
