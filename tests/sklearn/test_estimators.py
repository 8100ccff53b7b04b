"""Tests of `SMOTE` and `WalkForward` as scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTENC
from imblearn.pipeline import make_pipeline
from imblearn.utils.estimator_checks import estimator_checks_generator
from simulator import get_day, simulate_table
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

from foldproof.sklearn import SMOTE, WalkForward

FRAME = simulate_table().to_pandas()
X, Y = FRAME.drop(columns=["id", "when", "who", "event"]).astype({"shop": "category"}), FRAME["event"]


@pytest.mark.parametrize(("estimator", "check"), list(estimator_checks_generator(SMOTE(random_state=0))))
def test_smote_passes_imblearn_estimator_checks(estimator, check):
    check(estimator)


def test_smote_interpolates_mixed_rows_with_missing_values():
    sampler = SMOTE(random_state=0)
    rows, labels = sampler.fit_resample(X, Y)
    synthetic, (first, second) = rows[len(X) :], (X.iloc[parents] for parents in sampler.parents_.T)
    assert labels.mean() == 0.5 and rows.dtypes.equals(X.dtypes) and rows[: len(X)].equals(X)
    assert (Y.to_numpy()[sampler.parents_] == 1).all()
    start, end = first["signal"].to_numpy(), second["signal"].to_numpy()
    np.testing.assert_allclose(synthetic["signal"], start + sampler.steps_ * (end - start))
    nearer = np.where(sampler.steps_ <= 0.5, *sampler.parents_.T)
    assert (synthetic["patchy"].isna().to_numpy() == X["patchy"].isna().to_numpy()[nearer]).all()
    assert set(synthetic["shop"].dropna()) <= set(X["shop"][Y == 1])


def test_smote_does_not_interpolate_categorical_features():
    rows, _ = SMOTE(random_state=0, categorical_features=[1]).fit_resample(np.c_[X["signal"], X["count"] * 100], Y)
    assert (rows[:, 1] % 100 == 0).all()


NUMERIC = pd.DataFrame({"signal": X["signal"], "amount": X["amount"], "code": X["count"] * 100.0})


@pytest.mark.parametrize(
    "categorical_features",
    [
        [False, False, True],
        (False, False, True),
        np.array([False, False, True]),
        pd.Series([False, False, True], NUMERIC.columns),
        [2],
        [-1],
        np.array([2], np.uint8),
        ["code"],
        pd.Index(["code"]),
        "auto",
    ],
    ids=repr,
)
def test_smote_selects_same_categorical_columns_as_smotenc(categorical_features):
    is_auto = isinstance(categorical_features, str)
    frame = NUMERIC.astype({"code": "category"}) if is_auto else NUMERIC
    # SMOTENC documents arrays, but raises on one with several elements.
    reference = SMOTENC("auto" if is_auto else np.asarray(categorical_features).tolist(), random_state=0)
    reference.fit_resample(frame, Y)
    resampled, _ = SMOTE(random_state=0, categorical_features=categorical_features).fit_resample(frame, Y)
    has_only_real_values = [resampled[name].isin(frame[name]).all() for name in frame]
    assert np.flatnonzero(has_only_real_values).tolist() == reference.categorical_features_.tolist() == [2]


def test_smote_mask_equals_indices_on_array():
    with_mask, with_indices = (
        SMOTE(random_state=0, categorical_features=selection).fit_resample(NUMERIC.to_numpy(), Y)[0]
        for selection in ([False, False, True], [2])
    )
    np.testing.assert_array_equal(with_mask, with_indices)


@pytest.mark.parametrize(
    ("categorical_features", "message"),
    [
        ([False, True], "each of the 3 columns"),
        ([True, 0, 2], "1 booleans among 3 values"),
        ([3], "contains 3.* from -3 to 2"),
        ([1.5], "contains 1.5"),
        (["missing"], "contains 'missing'"),
        ("code", "'categorical_features' parameter"),
    ],
)
def test_smote_rejects_invalid_categorical_features(categorical_features, message):
    with pytest.raises(ValueError, match=message):
        SMOTE(categorical_features=categorical_features).fit_resample(NUMERIC, Y)


def test_walk_forward_requires_label_delay():
    with pytest.raises(TypeError, match="label_delay"):
        WalkForward("when")


def test_walk_forward_splits_shuffled_rows_by_day():
    shuffled = FRAME.sample(frac=1, random_state=0)
    folds = WalkForward("when", label_delay="2d", train="5d", validation="3d", folds=2).split(shuffled)
    days = [[sorted(set(shuffled["when"].dt.date.iloc[rows])) for rows in fold] for fold in folds]
    windows = [(range(11, 16), range(18, 21)), (range(14, 19), range(21, 24))]
    assert days == [[list(map(get_day, window)) for window in fold] for fold in windows]


def test_walk_forward_rejects_empty_training_window():
    with pytest.raises(ValueError, match="0 rows to train on"):
        list(WalkForward(FRAME["when"], label_delay="0d", validation="12d").split(X))


def test_walk_forward_requires_times():
    with pytest.raises(ValueError, match="needs a time for each row"):
        list(WalkForward(label_delay="0d").split(X))


def test_smote_and_walk_forward_work_in_cross_val_score():
    pipeline = make_pipeline(SMOTE(random_state=0), HistGradientBoostingClassifier(max_iter=10))
    folds = WalkForward(label_delay="1d", validation="3d")
    scores = cross_val_score(pipeline, X, Y, groups=FRAME["when"], cv=folds, scoring="roc_auc")
    assert len(scores) == 3 and scores.min() > 0.8
