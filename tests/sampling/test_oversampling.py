"""Tests of SMOTE's interpolation rules and neighbor search, and of its agreement with imbalanced-learn."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imblearn.over_sampling import SMOTE, SMOTEN, SMOTENC
from simulator import build_training_partition
from sklearn.preprocessing import StandardScaler

from foldproof.data.encoding import Encoder, Feature, MinorityRows
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.neighbors import Points, find_neighbors
from foldproof.sampling.oversampling import oversample
from foldproof.sampling.provenance import SampleProvenance, build_synthetic_rows
from foldproof.schemas.fits import Candidate


def run_smote(encoded, ratio="auto", k=5, seed=42):
    return oversample(NeighborIndex(encoded), Candidate(strategy="smote", ratio=ratio, k_neighbors=k), seed)


def decode_synthetic_rows(oversampled):
    encoded = oversampled.encoded
    batches = [rows for rows, _ in build_synthetic_rows(oversampled.provenance, encoded.minority, encoded.encoder)]
    return encoded.encoder.decode(np.concatenate(batches))


def create_labels(negatives, positives):
    return np.repeat([0, 1], [negatives, positives])


def interpolate_parents(a, b, steps, neighbors=(), **feature_options):
    features = [Feature(field=f"x:{n}", name=str(n), **{"kind": "number"} | feature_options) for n in range(len(a))]
    values = np.array([a, b, *neighbors], float)
    row_keys = np.arange(len(values))
    neighbor_indices = np.tile(row_keys[2:], (len(values), 1))
    provenance = SampleProvenance(
        row_keys, np.zeros(len(steps), int), np.ones(len(steps), int), np.array(steps), neighbor_indices
    )
    [(rows, _)] = build_synthetic_rows(
        provenance, MinorityRows(row_keys, np.ones_like(row_keys), values), Encoder(features=features)
    )
    return rows


def test_numbers_are_interpolated_linearly():
    np.testing.assert_allclose(interpolate_parents((2, 3), (4, 7), [0.25, 0.5, 0.8]), [(2.5, 4), (3, 5), (3.6, 6.2)])


def test_integer_columns_are_rounded():
    assert interpolate_parents((2, 3), (4, 7), [0.2, 0.9], is_integer=True).tolist() == [[2, 4], [4, 7]]


def test_missing_value_follows_nearer_parent():
    np.testing.assert_array_equal(interpolate_parents((np.nan, 1), (4, np.nan), [0.2, 0.8]), [(np.nan, 1), (4, np.nan)])


def test_category_is_neighbor_mode_with_nearest_tie_break():
    neighbors = [(5, 7, np.nan), (6, 8, np.nan), (6, 9, np.nan)]
    assert interpolate_parents((0, 0, 1), (1, 1, 2), [0.9], neighbors, kind="category").tolist() == [[6, 7, 2]]


@pytest.mark.parametrize(
    ("ratio", "negatives", "positives", "expected_count"), [("auto", 1000, 50, 950), (0.29, 100, 9, 20)]
)
def test_ratio_determines_synthetic_row_count(tmp_path, ratio, negatives, positives, expected_count):
    y = create_labels(negatives, positives)
    result = run_smote(
        build_training_partition(tmp_path, {"a": np.random.default_rng(0).normal(size=len(y))}, y), ratio
    )
    assert len(result.provenance) == expected_count and result.sampling.generated == result.sampling.requested == [
        0,
        expected_count,
    ]


def test_satisfied_ratio_generates_no_rows(tmp_path):
    result = run_smote(build_training_partition(tmp_path, {"a": np.arange(120.0)}, create_labels(100, 20)), 0.1)
    assert len(result.provenance) == 0 and result.sampling.notes == ["the ratio is already met"]


def test_too_few_positives_lower_k(tmp_path):
    result = run_smote(build_training_partition(tmp_path, {"a": np.arange(104.0)}, create_labels(100, 4)))
    assert result.sampling.k_neighbors == [0, 3] and len(result.provenance) == 96


@pytest.mark.parametrize("seed", [42, 7])
def test_parents_and_steps_equal_imblearn_smote(tmp_path, seed):
    y = create_labels(900, 60)
    x = np.random.default_rng(seed).normal(size=(len(y), 4)) * [1, 10, 1000, 0.01]
    scaler = StandardScaler().fit(x)

    class RecordingSmote(SMOTE):
        def _generate_samples(self, X, nn_data, nn_num, rows, cols, steps, *rest):
            self.recorded = rows, nn_num[rows, cols], steps[:, 0]
            return super()._generate_samples(X, nn_data, nn_num, rows, cols, steps, *rest)

    reference = RecordingSmote(random_state=seed)
    expected = scaler.inverse_transform(reference.fit_resample(scaler.transform(x), y)[0][len(y) :])
    actual = run_smote(build_training_partition(tmp_path, x, y), seed=seed)
    assert actual.sampling.variant == "SMOTE"
    np.testing.assert_array_equal(
        reference.recorded, [actual.provenance.parent_a, actual.provenance.parent_b, actual.provenance.step]
    )
    np.testing.assert_allclose(decode_synthetic_rows(actual).to_numpy(), expected, atol=1e-9)


def test_mixed_columns_equal_imblearn_smotenc(tmp_path):
    random, y = np.random.default_rng(1), create_labels(700, 90)
    x = StandardScaler().fit_transform(random.normal(size=(len(y), 3)))
    codes = random.integers(2, size=(len(y), 2))  # two levels and five neighbors: no vote is tied
    expected = SMOTENC([3, 4], random_state=42).fit_resample(np.hstack([x, codes]), y)[0][len(y) :]
    letters = np.array(["a", "b"])
    frame = pl.DataFrame(x).with_columns(u=letters[codes[:, 0]], v=letters[codes[:, 1]])
    actual = run_smote(build_training_partition(tmp_path, frame, y))
    assert actual.sampling.variant == "SMOTENC"
    np.testing.assert_allclose(decode_synthetic_rows(actual)[:, :3].to_numpy(), expected[:, :3], atol=1e-9)
    assert (decode_synthetic_rows(actual)["u", "v"].to_numpy() == letters[expected[:, 3:].astype(int)]).all()


def test_categorical_columns_equal_imblearn_smoten(tmp_path):
    random, y = np.random.default_rng(2), create_labels(500, 40)
    x = np.array(["a", "b"])[(random.random((len(y), 16)) < 0.3 + y[:, None] * random.random(16) / 2).astype(int)]
    expected = SMOTEN(random_state=42, k_neighbors=4).fit_resample(x, y)[0][len(y) :]
    actual = run_smote(build_training_partition(tmp_path, {f"c{n:02}": x[:, n] for n in range(16)}, y), k=4)
    assert actual.sampling.variant == "SMOTEN"
    assert (decode_synthetic_rows(actual).to_numpy() == expected).all()


def test_discrete_columns_keep_their_distribution(tmp_path):
    random, y = np.random.default_rng(3), create_labels(5000, 300)
    frame = pl.DataFrame(
        {
            "flag": (random.random(len(y)) < 0.57).astype(int),
            "pair": random.choice([-1.5, 4.0], len(y)),
            "unsigned": random.integers(200, size=len(y), dtype=np.uint8),
            "counts": random.poisson(3, len(y)).astype(float),
        }
    )
    synthetic, real = decode_synthetic_rows(run_smote(build_training_partition(tmp_path, frame, y))), frame[5000:]
    assert abs(synthetic["flag"].mean() - real["flag"].mean()) < 0.03
    assert abs(synthetic["counts"].mean() - real["counts"].mean()) < 0.15
    assert set(synthetic["pair"]) == {-1.5, 4.0}
    assert synthetic["unsigned"].max() <= real["unsigned"].max()
    assert (synthetic["counts"] % 1 == 0).all()


def test_categories_determine_neighbors_when_numbers_are_constant(tmp_path):
    y = create_labels(200, 20)
    frame = {"n": np.where(y, 3, np.arange(len(y))), "kind": ["other"] * 200 + ["a", "b"] * 10}
    actual = run_smote(build_training_partition(tmp_path, frame, y))
    assert (actual.provenance.parent_a % 2 == actual.provenance.parent_b % 2).all()
    assert set(decode_synthetic_rows(actual)["kind"]) == {"a", "b"}


def test_duplicated_row_is_never_its_own_neighbor(tmp_path):
    provenance = run_smote(
        build_training_partition(tmp_path, {"a": [*range(100), *[5] * 20]}, create_labels(100, 20))
    ).provenance
    assert (provenance.parent_a != provenance.parent_b).all()


@given(st.integers(0, 10**6), st.integers(2, 400), st.integers(1, 8), st.integers(0, 3), st.booleans())
def test_neighbors_equal_brute_force_sort(seed, count, numeric, categorical, discrete):
    random = np.random.default_rng(seed)
    numbers = random.integers(3, size=(count, numeric)) * 1.0 if discrete else random.standard_cauchy((count, numeric))
    codes = random.integers(4, size=(count, categorical)).astype(np.int16)
    k = min(5, count - 1)
    distances = ((numbers[:, None] - numbers) ** 2).sum(axis=2) + 0.7 * (codes[:, None] != codes).sum(axis=2)
    np.fill_diagonal(distances, np.inf)
    expected = np.argsort(distances, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(find_neighbors(Points(numbers, codes, 0.7), k), expected)
