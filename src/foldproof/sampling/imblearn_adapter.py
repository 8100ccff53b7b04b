"""The adapter that records the parents and steps chosen by imbalanced-learn's samplers.

A sampler receives one column: the rows' indices in the training partition. Its neighbor search, SVM and k-means are
proxies that look those rows up in a `NeighborIndex`. So every sampler supports mixed columns and missing values, and
none builds a synthetic row.

This is the only module that may use the private API of imbalanced-learn or scikit-learn, apart from the estimator hooks
that `foldproof.sklearn.SMOTE` overrides. tests/sampling/test_private_api.py pins each use.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from imblearn.over_sampling import ADASYN, SMOTE, SMOTEN, SVMSMOTE, BorderlineSMOTE, KMeansSMOTE, RandomOverSampler
from imblearn.over_sampling.base import BaseOverSampler
from sklearn.base import BaseEstimator
from sklearn.cluster import MiniBatchKMeans
from sklearn.svm import SVC
from sklearn.utils._param_validation import Interval, StrOptions
from threadpoolctl import threadpool_limits

from foldproof.data.arrays import Floats, Indices
from foldproof.sampling.neighbor_index import M_NEIGHBORS, NeighborIndex
from foldproof.sampling.neighbors import find_neighbors
from foldproof.sampling.requests import SamplerOutput, SamplingError, SamplingRequest

# An SVM takes time quadratic in its rows. Beyond these, it and k-means learn from a sample.
_MAX_SVM_ROWS = 12_000
_MAX_KMEANS_ROWS = 50_000
_MAX_SPARSITY_ROWS = 2_000
# Fragments of the errors that samplers raise for unsuitable data. Any other error is a bug.
_UNSUITABLE_DATA_MESSAGES = (
    "not adapted",
    "not suited",
    "No samples will be",
    "No clusters found",
    "float NaN to integer",
)


def create_smote_constraints() -> dict[str, Any]:
    """Return the `_parameter_constraints` by which scikit-learn validates `foldproof.sklearn.SMOTE`."""
    return {
        **BaseOverSampler._parameter_constraints,
        "k_neighbors": [Interval(Integral, 1, None, closed="left")],
        "categorical_features": ["array-like", StrOptions({"auto"}), None],
    }


def to_row_indices(column: Any) -> Indices:
    """Convert a sampler's one-column matrix back to partition indices."""
    return np.asarray(column[:, 0], np.intp)


class _ProxyEstimator(BaseEstimator):  # type: ignore[misc]
    def __sklearn_clone__(self) -> "_ProxyEstimator":
        """Return `self`: the samplers clone their estimators, which would copy the `NeighborIndex`."""
        return self


class NeighborsProxy(_ProxyEstimator):
    """A substitute for `NearestNeighbors`. `last_neighbors` keeps the last result, without the self matches."""

    def __init__(self, neighbor_index: NeighborIndex, label: int, k: int) -> None:
        self.neighbor_index, self.label, self.k = neighbor_index, label, k

    @property
    def n_neighbors(self) -> int:
        """The neighbor count, including the query row itself."""
        return self.k + 1

    def fit(self, X: Any) -> None:
        """Set the rows to search: the whole partition, one class, or that class's rows in one cluster."""
        self.fitted_rows = to_row_indices(X)

    def kneighbors(self, X: Any, return_distance: bool = False) -> Indices:
        """Return the neighbors of `X` among the fitted rows. As samplers expect, each row is its own first neighbor."""
        neighbor_index, label, rows = self.neighbor_index, self.label, to_row_indices(X)
        if len(self.fitted_rows) == len(neighbor_index):
            self.last_neighbors = neighbor_index.find_global_neighbors(label, self.k)[
                neighbor_index.to_class_indices(label, rows)
            ]
        elif len(self.fitted_rows) == len(neighbor_index.get_partition_indices(label)):
            self.last_neighbors = neighbor_index.find_class_neighbors(label, self.k)[
                neighbor_index.to_class_indices(label, rows)
            ]
        else:
            cluster = neighbor_index.get_class_points(label)[neighbor_index.to_class_indices(label, self.fitted_rows)]
            self.last_neighbors = find_neighbors(cluster, self.k)[np.searchsorted(self.fitted_rows, rows)]
        return np.column_stack([np.searchsorted(self.fitted_rows, rows), self.last_neighbors])

    def kneighbors_graph(self) -> None:
        """Do nothing. imbalanced-learn recognizes a neighbor search by this method."""


class SvmProxy(_ProxyEstimator):
    """A substitute for the `SVC` of `SVMSMOTE`."""

    def __init__(self, neighbor_index: NeighborIndex, label: int, seed: int) -> None:
        self.neighbor_index, self.label, self.seed = neighbor_index, label, seed

    def fit(self, X: Any, y: Any) -> None:
        """Fit an SVM on at most `_MAX_SVM_ROWS` rows, and set `support_` to partition indices."""
        rows = self._sample_rows() if len(y) > _MAX_SVM_ROWS else np.arange(len(y))
        svm = SVC(gamma="scale", random_state=self.seed).fit(self.neighbor_index.to_dense(self.label, rows), y[rows])
        self.support_ = rows[svm.support_]

    def _sample_rows(self) -> Indices:
        """Sample equally from the class's rows, their nearest neighbors and all rows. The first two form the border."""
        random_state, group_size = np.random.RandomState(self.seed), _MAX_SVM_ROWS // 3
        members = self.neighbor_index.get_partition_indices(self.label)
        drawn = random_state.permutation(len(members))[:group_size]
        nearest = self.neighbor_index.find_global_neighbors(self.label, 1)[drawn, 0]
        uniform_rows = random_state.randint(len(self.neighbor_index), size=group_size)
        return np.unique(np.concatenate([members[drawn], nearest, uniform_rows]))

    def predict(self) -> None:
        """Do nothing. imbalanced-learn recognizes a classifier by this method."""


class KMeansProxy(_ProxyEstimator):
    """A substitute for the clusterer of `KMeansSMOTE`."""

    n_clusters = 8

    def __init__(self, neighbor_index: NeighborIndex, label: int, seed: int) -> None:
        self.neighbor_index, self.label, self.seed = neighbor_index, label, seed

    def fit_predict(self, X: Any) -> Indices:
        """Fit k-means on at most `_MAX_KMEANS_ROWS` rows, and return the cluster of every row."""
        neighbor_index = self.neighbor_index
        sample = neighbor_index.to_dense(self.label, np.arange(0, len(X), 1 + len(X) // _MAX_KMEANS_ROWS))
        # On one thread, or the centers would depend on the summation order.
        with threadpool_limits(1, "openmp"):
            kmeans = MiniBatchKMeans(self.n_clusters, random_state=self.seed).fit(sample)
            return np.concatenate(
                [
                    kmeans.predict(neighbor_index.encode_one_hot(block))
                    for block in neighbor_index.iter_blocks(self.label)
                ]
            )

    def fit(self) -> None:
        """Do nothing. imbalanced-learn recognizes a clusterer by `fit` and `predict`."""

    predict = fit


class RecordingRandomState(np.random.RandomState):
    """A generator that records ADASYN's draws. It returns steps of 0, so each output row is its first parent."""

    def choice(self, *args: Any, **kwargs: Any) -> Any:
        """Draw and record the neighbor ranks."""
        self.ranks: Indices = super().choice(*args, **kwargs)
        return self.ranks

    def uniform(self, *args: Any, **kwargs: Any) -> Any:
        """Draw and record the steps, and return zeros."""
        self.steps: Floats = super().uniform(*args, **kwargs)
        return np.zeros_like(self.steps)


class _RecordingMixin:
    """An override of the method in which a sampler builds rows, which records the parents and steps instead."""

    recorded: list[tuple[Indices, Indices, Floats]]

    def _generate_samples(self, X: Any, nn_data: Any, nn_num: Any, rows: Any, cols: Any, steps: Any, *_: Any) -> Any:
        self.recorded.append((to_row_indices(X)[rows], to_row_indices(nn_data)[nn_num[rows, cols]], steps[:, 0]))
        return np.zeros((len(rows), 1))


class _RecordingSmote(_RecordingMixin, SMOTE): ...  # type: ignore[misc]


class _RecordingBorderlineSmote(_RecordingMixin, BorderlineSMOTE): ...  # type: ignore[misc]


class _RecordingSvmSmote(_RecordingMixin, SVMSMOTE): ...  # type: ignore[misc]


class _RecordingKMeansSmote(_RecordingMixin, KMeansSMOTE):  # type: ignore[misc]
    def _find_cluster_sparsity(self, X: Any) -> float:
        """Compute the sparsity of the cluster `X` from at most `_MAX_SPARSITY_ROWS` of its points."""
        neighbor_index, label, rows = (
            self.kmeans_estimator.neighbor_index,
            self.kmeans_estimator.label,
            to_row_indices(X),
        )
        sample = rows[:: 1 + len(rows) // _MAX_SPARSITY_ROWS]
        points = neighbor_index.encode_one_hot(
            neighbor_index.get_class_points(label)[neighbor_index.to_class_indices(label, sample)]
        )
        # Relative to one of them, so that identical rows are at a distance of exactly 0.
        return float(super()._find_cluster_sparsity(points - points[0])) * len(sample) / len(rows)


def sample_smote(request: SamplingRequest) -> SamplerOutput:
    """Sample with SMOTE, SMOTENC or SMOTEN. The first two differ only in distance and category votes."""
    neighbors = request.neighbor_index.find_class_neighbors(request.label, request.k)
    members = np.arange(len(neighbors))[:, None]
    if request.neighbor_index.variant == "SMOTEN":
        # SMOTEN returns the mode of a row's neighbors. With itself as its only neighbor, that is the drawn index.
        generated, _ = SMOTEN(random_state=request.seed)._make_samples(
            members, request.label, np.int16, members, request.sample_count
        )
        return _create_duplicates(generated[:, 0], neighbor_indices=np.hstack([members, neighbors]))
    sampler = _RecordingSmote(random_state=request.seed)
    sampler.recorded = []
    sampler._make_samples(members, np.int16, request.label, members, neighbors, request.sample_count)
    return SamplerOutput(*sampler.recorded[0], neighbors)


def sample_random(request: SamplingRequest) -> SamplerOutput:
    """Sample with `RandomOverSampler`, which duplicates rows."""
    generated = _resample(RandomOverSampler(random_state=request.seed), request)
    no_neighbors = np.empty((len(request.neighbor_index.get_partition_indices(request.label)), 0), np.intp)
    return _create_duplicates(
        request.neighbor_index.to_class_indices(request.label, to_row_indices(generated)), neighbor_indices=no_neighbors
    )


def _create_duplicates(parents: Indices, neighbor_indices: Indices) -> SamplerOutput:
    return SamplerOutput(parents, parents, np.zeros(len(parents)), neighbor_indices)


def sample_borderline(request: SamplingRequest) -> SamplerOutput:
    """Sample with `BorderlineSMOTE`."""
    return _record_samples(
        _RecordingBorderlineSmote(**_get_borderline_params(request)),
        request,
        "no row lies on the border between the classes",
    )


def sample_svm(request: SamplingRequest) -> SamplerOutput:
    """Sample with `SVMSMOTE`."""
    sampler = _RecordingSvmSmote(
        svm_estimator=SvmProxy(request.neighbor_index, request.label, request.seed), **_get_borderline_params(request)
    )
    return _record_samples(
        sampler, request, "every support vector is surrounded by the other class, so there is no border"
    )


def sample_kmeans(request: SamplingRequest) -> SamplerOutput:
    """Sample with `KMeansSMOTE`."""
    # imbalanced-learn's default requires clusters that are half positive, which rare events seldom form.
    balance_threshold = min(
        0.5, 2 * len(request.neighbor_index.get_partition_indices(request.label)) / len(request.neighbor_index)
    )
    sampler = _RecordingKMeansSmote(
        random_state=request.seed,
        k_neighbors=NeighborsProxy(request.neighbor_index, request.label, request.k),
        kmeans_estimator=KMeansProxy(request.neighbor_index, request.label, request.seed),
        cluster_balance_threshold=balance_threshold,
    )
    return _record_samples(sampler, request, "no cluster has enough distinct rows of the class")


def sample_adasyn(request: SamplingRequest) -> SamplerOutput:
    """Sample with `ADASYN`."""
    search, random_state = (
        NeighborsProxy(request.neighbor_index, request.label, request.k),
        RecordingRandomState(request.seed),
    )
    neighbor_classes = request.neighbor_index.encoded.training.y[
        request.neighbor_index.find_global_neighbors(request.label, request.k)
    ]
    if (neighbor_classes == request.label).all():
        failure_reason = "no row has the other class among its neighbors"
    else:
        failure_reason = "too few rows are requested to distribute among the positives"
    generated = _resample(ADASYN(random_state=random_state, n_neighbors=search), request, failure_reason)
    parent_a = request.neighbor_index.to_class_indices(request.label, to_row_indices(generated))
    return SamplerOutput(
        parent_a, search.last_neighbors[parent_a, random_state.ranks], random_state.steps[:, 0], search.last_neighbors
    )


def _get_borderline_params(request: SamplingRequest) -> dict[str, Any]:
    return {
        "k_neighbors": NeighborsProxy(request.neighbor_index, request.label, request.k),
        "m_neighbors": NeighborsProxy(
            request.neighbor_index, request.label, min(M_NEIGHBORS, len(request.neighbor_index) - 1)
        ),
        "random_state": request.seed,
    }


def _resample(sampler: Any, request: SamplingRequest, failure_reason: str = "") -> Any:
    """Run `sampler` and return the rows that it added, or raise `SamplingError` with `failure_reason`."""
    y = request.neighbor_index.encoded.training.y
    sampler.set_params(
        sampling_strategy={
            request.label: len(request.neighbor_index.get_partition_indices(request.label)) + request.sample_count
        }
    )
    try:
        with np.errstate(invalid="ignore"):
            generated = sampler.fit_resample(np.arange(len(y), dtype=np.float64)[:, None], y)[0][len(y) :]
    except (RuntimeError, ValueError) as error:
        if not any(fragment in str(error) for fragment in _UNSUITABLE_DATA_MESSAGES):
            raise
        raise SamplingError(failure_reason) from None
    if not len(generated):
        raise SamplingError(failure_reason)
    return generated


def _record_samples(sampler: Any, request: SamplingRequest, failure_reason: str) -> SamplerOutput:
    """Run a `sampler` that has `_RecordingMixin`, and return the parents and steps that it chose."""
    sampler.recorded = []
    _resample(sampler, request, failure_reason)
    neighbor_index, label = request.neighbor_index, request.label
    parent_a, parent_b, step = map(np.concatenate, zip(*sampler.recorded, strict=True))
    neighbor_indices = neighbor_index.find_class_neighbors(label, request.k)
    return SamplerOutput(
        neighbor_index.to_class_indices(label, parent_a),
        neighbor_index.to_class_indices(label, parent_b),
        step,
        neighbor_indices,
    )


SAMPLERS: dict[str, Callable[[SamplingRequest], SamplerOutput]] = {
    "random": sample_random,
    "smote": sample_smote,
    "borderline": sample_borderline,
    "svm": sample_svm,
    "adasyn": sample_adasyn,
    "kmeans": sample_kmeans,
    "smote_tomek": sample_smote,
    "smote_under": sample_smote,
}
