import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulator import build_training_partition, simulate_table
from sklearn import metrics

from foldproof.exceptions import UsageError
from foldproof.modeling.metrics import RankCounts
from foldproof.modeling.models import load_model
from foldproof.modeling.scoring import HoldoutMatrix


@given(st.integers(0, 10**6), st.integers(2, 300), st.sampled_from([0, 1, 8]))
def test_metrics_match_sklearn_with_ties_and_weights(seed, row_count, decimals):
    random = np.random.default_rng(seed)
    y_true = np.append(random.random(row_count) < 0.2, [True, False])
    scores = random.normal(y_true, 1).round(decimals)
    groups, weights = np.arange(len(y_true)) % 4, random.integers(1, 4, size=(1, 4)) * 1.0
    ranking = RankCounts.from_scores(y_true, scores, groups).resample(weights)
    row_weights = weights[0, groups]
    assert ranking.compute_average_precision()[0] == pytest.approx(
        metrics.average_precision_score(y_true, scores, sample_weight=row_weights)
    )
    assert ranking.compute_roc_auc()[0] == pytest.approx(
        metrics.roc_auc_score(y_true, scores, sample_weight=row_weights)
    )


def test_unseen_category_is_encoded_as_missing(tmp_path):
    frame = {"a[0] < b": ["é", "ü", "日本", "é", None] * 6, "n": [*range(29), None]}
    encoder = build_training_partition(tmp_path, frame, [0, 0, 1] * 10).encoder
    matrix = encoder.transform(pl.DataFrame({"x:a[0] < b": ["日本", "new", None]}))
    np.testing.assert_array_equal(matrix, [[2, np.nan], [np.nan, np.nan], [np.nan, np.nan]])


def test_training_partition_cannot_be_scored(tmp_path):
    encoded = build_training_partition(tmp_path, {"a": np.arange(30.0)}, [0, 0, 1] * 10)
    with pytest.raises(TypeError, match="Only a holdout"):
        HoldoutMatrix(encoded.training, encoded.encoder)


def test_best_candidate_is_published_with_selected_tree_count(project):
    project.write(simulate_table(rows=400).rename({"signal": "s[1] < 2"}))
    project.set(
        imbalance={"strategies": None, "ratio": None, "race": False}, model={"n_estimators": None}, split={"folds": 2}
    )
    manifest = project.publish()
    selection = manifest.choice
    assert [result.candidate.name for result in selection.results] == [
        "none",
        "class_weight",
        "smote 0.1",
        "smote auto",
    ]
    assert selection.winner.scores.average_precision == max(
        result.scores.average_precision for result in selection.results
    )
    assert len({trial.model for trial in manifest.folds[0].trials}) == 4
    assert all(len(trial.curve) * 10 == trial.trees < 1000 for trial in manifest.folds[0].trials)
    assert manifest.evaluated.fit.candidate == selection.winner.candidate
    assert load_model(project.open().objects, manifest.evaluated.fit.model).trees == selection.winner.trees


@pytest.mark.parametrize("strategy", ["smote", "class_weight"])
def test_scores_are_not_inflated_by_balancing(project, strategy):
    project.write(simulate_table(rows=2500, rate=0.03)).set(
        imbalance={"strategies": strategy, "ratio": "auto"}
    ).publish()
    predictions = project.build_lineage()["predictions"]
    assert predictions["score"].mean() == pytest.approx(predictions["label"].mean(), rel=0.2)


def test_invalid_xgboost_setting_is_config_error(project):
    with pytest.raises(UsageError, match=r"\[model\].*subsample"):
        project.write(simulate_table()).set(model={"subsample": 7}).run()
