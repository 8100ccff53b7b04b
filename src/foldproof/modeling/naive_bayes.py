"""Gaussian naive Bayes, the classic baseline.

scikit-learn's supports neither missing values nor categories, so this module accumulates the sufficient statistics
itself. A missing number is skipped, and categories are counted. A test compares it with scikit-learn's on numeric data.
"""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import Field

from foldproof.data.arrays import Floats, Labels, Matrix
from foldproof.data.encoding import Encoder, Feature
from foldproof.data.weights import Weights, apply_weights, select_weights
from foldproof.schemas.base import Record


class GaussianLikelihood(Record):
    """The normal distribution of a numeric feature. Each list has one entry per class."""

    mean: list[float]
    variance: list[float]

    def compute_log_density(self, values: Floats) -> Floats:
        """Return the log density of `values` under each class, or 0 for a missing value."""
        variance = np.array(self.variance)
        return np.asarray(
            np.nan_to_num(-((values[:, None] - self.mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2)
        )

    def compute_separation(self) -> float:
        """Return the squared range of the class means divided by the mean variance."""
        return float(np.ptp(self.mean) ** 2 / np.mean(self.variance))


class CategoricalLikelihood(Record):
    """The distribution of a categorical feature in each class."""

    # A row for missing values and then one per category, with a column for each class.
    log_probabilities: Annotated[list[list[float]], Field(alias="log_shares")]

    def compute_log_density(self, values: Floats) -> Floats:
        """Return the log probability of the category codes `values` under each class."""
        return np.array(self.log_probabilities)[np.nan_to_num(values + 1).astype(np.intp)]

    def compute_separation(self) -> float:
        """Return the largest symmetric Kullback-Leibler divergence between a class and the negative class."""
        logs = np.array(self.log_probabilities)
        return float(((np.exp(logs) - np.exp(logs[:, :1])) * (logs - logs[:, :1])).sum(axis=0).max())


class NaiveBayesParams(Record):
    """The parameters of a fitted naive Bayes model."""

    log_priors: list[float]
    features: list[GaussianLikelihood | CategoricalLikelihood]

    def compute_log_likelihoods(self, matrix: Matrix) -> Floats:
        """Return the joint log likelihood of each row of `matrix` and each class."""
        total = np.tile(self.log_priors, (len(matrix), 1))
        for feature, values in zip(self.features, matrix.T, strict=True):
            total += feature.compute_log_density(values.astype(np.float64))
        return total

    def compute_separation(self) -> list[float]:
        """Return for each feature how well it separates the classes."""
        return [feature.compute_separation() for feature in self.features]


def fit_naive_bayes(
    batches: Iterable[tuple[Matrix, Labels]],
    encoder: Encoder,
    class_count: int,
    smoothing: float,
    balanced: bool,
    weights: Weights = None,
) -> NaiveBayesParams:
    """Fit naive Bayes in one pass over `batches`.

    `smoothing` is the fraction of a feature's overall variance that is added to each class's variance. If `balanced`,
    the priors are uniform. `weights` has an item for each row of `batches`.
    """
    row_counts = np.zeros(class_count)
    sums = [_create_accumulator(feature, class_count) for feature in encoder.features]
    origins: dict[int, float] = {}
    start = 0
    for matrix, y in batches:
        batch_weights = None if weights is None else weights[start : start + len(y)]
        start += len(y)
        row_counts += np.bincount(y, batch_weights, class_count)
        for index, (total, values) in enumerate(zip(sums, matrix.T, strict=True)):
            if encoder.categorical[index]:
                codes = np.nan_to_num(values + 1).astype(np.intp)
                total += np.bincount(codes * class_count + y, batch_weights, total.size).reshape(total.shape)
            elif (is_present := ~np.isnan(values)).any():
                # Shifting by an observed value avoids catastrophic cancellation in the variance.
                offsets = values[is_present].astype(np.float64) - origins.setdefault(
                    index, float(values[is_present][0])
                )
                present_weights = select_weights(batch_weights, is_present)
                terms = (apply_weights(offsets**power, present_weights) for power in range(3))
                total += [np.bincount(y[is_present], term, class_count) for term in terms]
    features: list[GaussianLikelihood | CategoricalLikelihood] = []
    for index, total in enumerate(sums):
        features.append(
            _fit_categorical(total)
            if encoder.categorical[index]
            else _fit_gaussian(total, origins.get(index, 0), smoothing)
        )
    priors = np.maximum((row_counts > 0) if balanced else row_counts, 1e-9)
    return NaiveBayesParams(log_priors=np.log(priors / priors.sum()).tolist(), features=features)


def _create_accumulator(feature: Feature, class_count: int) -> Floats:
    """Create the zeroed sufficient statistics of `feature`, with a column for each class.

    Those of a categorical feature are the counts of missing values and of each category. Those of a numeric feature are
    its count, sum and sum of squares.
    """
    height = len(feature.vocabulary) + 1 if feature.kind == "category" else 3
    return np.zeros((height, class_count))


def _fit_categorical(counts: Floats) -> CategoricalLikelihood:
    smoothed = counts + 1
    return CategoricalLikelihood(log_probabilities=np.log(smoothed / smoothed.sum(axis=0)).tolist())


def _fit_gaussian(sums: Floats, origin: float, smoothing: float) -> GaussianLikelihood:
    overall = sums.sum(axis=1, keepdims=True)
    # A class with fewer than two values has no variance, so it uses the overall statistics.
    count, total, squares = np.hstack([np.where(sums[0] >= 2, sums, overall), overall])
    mean = total / np.maximum(count, 1)
    variance = np.maximum(squares / np.maximum(count, 1) - mean**2, 0)
    return GaussianLikelihood(
        mean=(origin + mean[:-1]).tolist(), variance=(variance[:-1] + (smoothing * variance[-1] or 1)).tolist()
    )
