"""Tests of each sampler against imbalanced-learn's, and on data that a sampler cannot handle."""

import time

import numpy as np
import polars as pl
import pytest
from imblearn import over_sampling
from imblearn.under_sampling import RandomUnderSampler, TomekLinks
from simulator import DAY, build_training_partition, get_day, get_real_data_path, simulate_table
from sklearn.preprocessing import StandardScaler

from foldproof.config.sections import SAMPLERS
from foldproof.exceptions import Refusal, UsageError
from foldproof.sampling import neighbors
from foldproof.sampling.candidates import count_requested_rows
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.oversampling import oversample
from foldproof.sampling.provenance import build_synthetic_rows
from foldproof.sampling.requests import SamplingError
from foldproof.schemas.fits import Candidate


def run_sampler(neighbor_index, strategy, ratio=0.3):
    k, undersample = None if strategy == "random" else 5, 0.5 if strategy == "smote_under" else None
    return oversample(
        neighbor_index, Candidate(strategy=strategy, ratio=ratio, k_neighbors=k, undersample=undersample), 42
    )


def build_rows(oversampled):
    return np.concatenate(
        [
            rows
            for rows, _ in build_synthetic_rows(
                oversampled.provenance, oversampled.encoded.minority, oversampled.encoded.encoder
            )
        ]
    )


def simulate_clusters():
    """Simulate two clusters of positives that overlap the negatives, so that every sampler is applicable."""
    random = np.random.default_rng(0)
    y = (random.random(3000) < 0.06) * 1
    centers = np.array([[2.5, 1.5, 0, 0], [-1.5, 0, 2.5, 0]])[random.integers(2, size=len(y))]
    return random.normal(centers * y[:, None]) * [1, 10, 0.1, 3], y


def load_mammography():
    """Load the mammography data without duplicates, among which imbalanced-learn's choice of neighbor is arbitrary."""
    rows = pl.read_csv(get_real_data_path("mammography") / "mammography.csv", has_header=False).unique(
        maintain_order=True
    )
    rows = rows.unique(rows.columns[:6], keep="none", maintain_order=True)
    return rows[:, :6].to_numpy(), (rows[:, 6] == "'1'").to_numpy() * 1


@pytest.fixture(scope="module", params=[simulate_clusters, load_mammography])
def numeric_data(request, tmp_path_factory):
    x, y = request.param()
    x = x.astype(np.float32).astype(float)
    return (
        NeighborIndex(build_training_partition(tmp_path_factory.mktemp("numbers"), x, y)),
        StandardScaler().fit(x),
        x,
        y,
    )


@pytest.mark.parametrize("strategy", ["random", "smote", "borderline", "svm", "adasyn", "kmeans"])
def test_rows_equal_imblearn_sampler(numeric_data, strategy):
    neighbor_index, scaler, x, y = numeric_data
    sampler = {
        "random": over_sampling.RandomOverSampler(),
        "smote": over_sampling.SMOTE(),
        "borderline": over_sampling.BorderlineSMOTE(),
        "svm": over_sampling.SVMSMOTE(),
        "adasyn": over_sampling.ADASYN(),
        "kmeans": over_sampling.KMeansSMOTE(k_neighbors=5, cluster_balance_threshold=2 * y.mean()),
    }[strategy].set_params(random_state=42, sampling_strategy={1: int(0.3 * (y == 0).sum())})
    expected = scaler.inverse_transform(sampler.fit_resample(scaler.transform(x), y)[0][len(y) :])
    actual = run_sampler(neighbor_index, strategy)
    np.testing.assert_allclose(build_rows(actual), expected, atol=1e-6)
    assert actual.sampling.generated == [0, len(expected)]


def test_tomek_links_equal_imblearn_majority_links(numeric_data):
    neighbor_index, scaler, x, y = numeric_data
    actual = run_sampler(neighbor_index, "smote_tomek", 0.1)
    combined = scaler.transform(np.vstack([x, build_rows(actual)])), np.append(y, np.ones(len(actual.provenance), int))
    majority_side, both_sides = TomekLinks(sampling_strategy=[0]), TomekLinks(sampling_strategy="all")
    assert both_sides.fit_resample(*combined)[1].sum() < majority_side.fit_resample(*combined)[1].sum()
    removed = np.setdiff1d(np.arange(len(y)), majority_side.sample_indices_)
    np.testing.assert_array_equal(actual.provenance.removed, neighbor_index.encoded.training.rows[removed])
    assert len(removed) > 10 and not y[removed].any()


def test_undersampling_equals_imblearn(numeric_data):
    neighbor_index, _, x, y = numeric_data
    under = RandomUnderSampler(sampling_strategy={0: round((y == 0).sum() / 2)}, random_state=42)
    under.fit_resample(x, y)
    actual = run_sampler(neighbor_index, "smote_under")
    np.testing.assert_array_equal(
        actual.provenance.removed, np.delete(neighbor_index.encoded.training.rows, under.sample_indices_)
    )
    np.testing.assert_array_equal(build_rows(actual), build_rows(run_sampler(neighbor_index, "smote")))


def test_svm_records_extrapolation_as_negative_step(numeric_data):
    assert -0.5 <= run_sampler(numeric_data[0], "svm").provenance.step.min() < 0


@pytest.mark.parametrize(
    ("strategy", "positives", "reason"),
    [
        ("borderline", "apart", "no row lies on the border"),
        ("adasyn", "apart", "no row has the other class"),
        ("svm", "scattered", "no border"),
        ("kmeans", "scattered", "no cluster"),
        ("kmeans", "identical", "no cluster"),
    ],
)
def test_inapplicable_sampler_reports_reason(tmp_path, strategy, positives, reason):
    random, y = np.random.default_rng(0), np.arange(4000) % 200 == 0
    x = np.column_stack([np.arange(4000.0), np.arange(4000.0)]) + random.random((4000, 2))
    x[y] = {"apart": x[y] / 100 + 10**5, "scattered": x[y], "identical": 10**5 + 0.5}[positives]
    with pytest.raises(SamplingError, match=reason):
        run_sampler(NeighborIndex(build_training_partition(tmp_path, x, y * 1)), strategy)


def test_adasyn_rejects_small_sample_count(numeric_data):
    with pytest.raises(SamplingError, match="too few rows are requested"):
        run_sampler(numeric_data[0], "adasyn", "0.01x")


def count_rows(ratio):
    return count_requested_rows(Candidate(strategy="smote", ratio=ratio), [1000, 50, 20], ["None", "Minor", "Major"])


def test_ratio_determines_requested_rows_per_class():
    assert (count_rows("3x"), count_rows({"major": 0.1}), count_rows({"Minor": "1.5x", "Major": "auto"})) == (
        [0, 150, 60],
        [0, 0, 80],
        [0, 75, 980],
    )


def test_ratio_with_unknown_class_is_rejected():
    with pytest.raises(UsageError, match="Did you mean 'Major'"):
        count_rows({"Majr": 0.1})


def test_synthetic_row_limit_is_enforced(tmp_path):
    neighbor_index = NeighborIndex(
        build_training_partition(tmp_path, {"a": np.arange(20_000.0)}, np.arange(20_000) % 3 // 2)
    )
    with pytest.raises(Refusal, match="the limit is 50,000,000"):
        run_sampler(neighbor_index, "smote", "9999x")


@pytest.mark.parametrize("categories", [0, 2])
def test_tree_search_equals_brute_force(monkeypatch, categories):
    random = np.random.default_rng(0)
    coordinates = random.normal(size=(30_000, 3)).round(2)
    points = neighbors.Points(coordinates, random.integers(9, size=(30_000, categories)).astype(np.int16), 0.8)
    expected = neighbors.find_nearest(points[:2_000], points, 5)  # too few for a tree
    # The tree is timed before it is used, and always wins with a frozen clock.
    clock_calls = []
    monkeypatch.setattr(time, "thread_time", lambda: clock_calls.append("clock") or 0)
    rows, distances = neighbors.find_nearest(points[:7_000], points, 5)
    assert clock_calls
    np.testing.assert_array_equal((rows[:2_000], distances[:2_000]), expected)


@pytest.mark.parametrize("strategy", SAMPLERS)
def test_sampler_replays_on_mixed_columns_with_missing_values(project, cli, strategy):
    outcome = project.write(simulate_table()).set(imbalance={"strategies": strategy}).run()
    fit, lineage = outcome.manifest.evaluated.fit, project.build_lineage()
    assert fit.candidate.strategy == strategy and lineage["synthetic"].height == fit.synthetic_count > 400
    assert lineage["synthetic"]["patchy"].has_nulls() and lineage["removed"].height == fit.removed_count
    assert (fit.removed_count > 0) == (strategy in ("smote_tomek", "smote_under"))
    assert set(lineage["removed"]["row_id"]) <= set(lineage["rows"].filter(role="train", label=0)["row_id"])
    assert cli("verify", project.config, "--replay", "--json").json["replayed"] == [outcome.version]
    assert 0 < next(check for check in outcome.checks if check.check == "among_majority").metrics["share"] < 1


@pytest.mark.parametrize("strategy", SAMPLERS)
def test_sampler_supports_only_categorical_columns(tmp_path, strategy):
    frame = simulate_table(days=6).select("shop", pl.format("{}x", "count"), flag=pl.format("is {}", "flag"), y="event")
    assert (
        len(
            build_rows(
                run_sampler(NeighborIndex(build_training_partition(tmp_path, frame.drop("y"), frame["y"])), strategy)
            )
        )
        > 100
    )


def test_run_is_refused_when_all_candidates_fail(project):
    project.write(simulate_table()).set(imbalance={"strategies": "adasyn", "ratio": "0.03x"})
    assert "No candidate is left. adasyn 0.03x failed on fold 1" in project.get_refusal_message()


def test_failed_candidate_is_excluded(project, cli):
    outcome = project.write(simulate_table()).set(imbalance={"strategies": ["adasyn", "none"], "ratio": "0.03x"}).run()
    assert [result.candidate.name for result in outcome.manifest.choice.results] == ["none"]
    assert "failed on" in next(finding.message for finding in outcome.findings if finding.check == "samplers")
    assert cli("verify", project.config).code == 0


def test_runner_up_replaces_winner_that_fails_on_test_split(project, cli):
    """The fold already meets the ratio. The test split is two rows short, too few for ADASYN to distribute."""
    frame = simulate_table().filter((get_day(10) < DAY) | (pl.col("event") == 1) | (pl.col("id") % 2 == 0))
    labels = frame.filter(DAY.is_between(get_day(11), get_day(18)))["event"]
    ratio = round((labels.sum() + 2.5) / (labels == 0).sum(), 4)
    project.write(frame).set(imbalance={"strategies": ["adasyn", "smote_under"], "ratio": ratio, "undersample": 0.002})
    manifest = project.publish()
    assert manifest.choice.rank_results()[0] != manifest.choice.best_index
    assert manifest.evaluated.fit.candidate.strategy == "smote_under"
    assert cli("verify", project.config).code == 0
