"""Censored rows and imputed labels in partitions, against a plain loop."""

from contextlib import closing

import numpy as np
import pytest
from blocked_rows import CLASSES, build_days, create_partition_cache, create_row, impute_day
from hypothesis import given, settings
from hypothesis import strategies as st
from simulator import get_day

from foldproof.data.arrays import make_row_key
from foldproof.data.encoding import Encoder, Feature
from foldproof.data.imputation import DailyScores, impute_labels
from foldproof.data.partitions import Fold
from foldproof.modeling.collective import Shard
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.scoring import HoldoutMatrix
from foldproof.modeling.training import load_training_data
from foldproof.schemas.base import SplitWindows, Window
from foldproof.schemas.fits import Candidate
from foldproof.schemas.releases import CURRENT_PROTOCOL

ROW = st.fixed_dictionaries(
    {
        "blocked": st.booleans(),
        "propensity": st.sampled_from([None, 0.1, 0.5, 1.0]),
        "entries": st.dictionaries(st.integers(0, 6), st.sampled_from(["1", "0", None]), max_size=2),
        "score": st.sampled_from([np.nan, 0.25, 0.75]),
    }
)
SPLIT = SplitWindows(
    name="test",
    train=Window(first=get_day(0), last=get_day(1)),
    holdout=Window(first=get_day(3), last=get_day(4)),
    label_cutoff=get_day(5),
)
ENCODER = Encoder(features=[Feature(field="x:position", name="position", kind="number")])


def list_expected_rows(rows_by_day, numbers, cutoff, negative_after, overrides_labels):
    """Return the labeled rows with their classes, and the censored rows with their scores, by key."""
    labeled, censored = {}, {}
    for number in numbers:
        for position, row in enumerate(rows_by_day[number]):
            lags = [lag for lag in row["entries"] if number + lag <= cutoff]
            label = None
            if lags and not (row["blocked"] and overrides_labels):
                label = row["entries"][max(lags)]
            elif negative_after and not row["blocked"]:
                label = "0"
            if label:
                labeled[make_row_key(get_day(number), position)] = int(label)
            elif row["blocked"]:
                censored[make_row_key(get_day(number), position)] = row["score"]
    return labeled, censored


@settings(max_examples=30, derandomize=True)
@given(
    st.lists(st.lists(ROW, min_size=1, max_size=6), min_size=5, max_size=5),
    st.sampled_from([(1, False), (None, False), (None, True)]),
)
def test_no_imputed_label_is_evaluated_and_no_censored_row_is_negative(rows_by_day, label_rules):
    partition_cache = create_partition_cache()
    with closing(partition_cache.objects) as objects:
        fold = Fold.from_windows(
            SPLIT, build_days(rows_by_day, partition_cache, *label_rules), partition_cache, CLASSES
        )
        scores = {get_day(number): [[row["score"]] for row in rows] for number, rows in enumerate(rows_by_day)}
        imputation = impute_labels(
            fold.train, lambda day: DailyScores("2023-12-31.1", np.array(scores[day.day])), CURRENT_PROTOCOL.imputation
        )
        fold = fold.add_imputation(imputation and imputation.store(objects))

        evaluated, censored = list_expected_rows(rows_by_day, (3, 4), 5, *label_rules)
        assert dict(zip(fold.holdout.rows, fold.holdout.y, strict=True)) == evaluated
        assert sum(map(len, HoldoutMatrix(fold.holdout, ENCODER))) == len(evaluated)
        assert (fold.holdout.censored_rows.tolist(), fold.holdout.counts.censored) == (list(censored), len(censored))

        trained, censored = list_expected_rows(rows_by_day, (0, 1), 2, *label_rules)
        imputed = {row: score for row, score in censored.items() if not np.isnan(score)}
        assert dict(zip(fold.train.rows, fold.train.y, strict=True)) == trained
        assert (dict(imputation.labels["row", "score_1"].iter_rows()) if imputation else {}) == imputed

        # The learner gets each labeled row once, and each imputed row once for each class in proportion to its score.
        fits = [(Candidate(strategy="none"), {"learner": "xgboost"})]
        job = FitJob.from_fold(fold, objects.add_record(ENCODER), None, fits, CURRENT_PROTOCOL.fitting)
        data = load_training_data(job, fold.train, ENCODER, Shard())
        assert [label for _, y in data.batches() for label in y] == [*trained.values(), *[0, 1] * len(imputed)]
        if imputed:
            pairs = data.weights[len(trained) :].reshape(-1, 2)
            assert pairs[:, 1] / pairs.sum(axis=1) == pytest.approx(list(imputed.values()))


@pytest.mark.parametrize(
    ("reviewed_count", "score", "imputed_weight", "control_weight"),
    [(0, 0.8, 0.5, 5.5), (0, None, None, 10), (6, 0.8, 0.5, 2.5)],
)
def test_alerts_keep_their_total_weight(reviewed_count, score, imputed_weight, control_weight):
    blocked = [create_row(True, 0.1, "1" if index < reviewed_count else None) for index in range(9)]
    labels, control_weights = impute_day([create_row(), create_row(propensity=0.1), *blocked], score)
    assert set(labels["weight"]) == {imputed_weight} - {None}
    assert control_weights.rows() == [(make_row_key(get_day(0), 1), pytest.approx(control_weight))]
    assert reviewed_count + labels["weight"].sum() + control_weight == pytest.approx(10)


def test_certain_block_passes_no_weight_to_control_group():
    labels, control_weights = impute_day([create_row(propensity=0.1), create_row(True), create_row(True, 1.0)])
    assert (labels["weight"].to_list(), control_weights.height) == ([1, 1], 0)
