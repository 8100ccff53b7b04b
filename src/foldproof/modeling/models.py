"""Trained models of each learner, loaded from their bytes. No format uses pickle."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import xgboost
from pydantic import ValidationError
from scipy.special import logsumexp

from foldproof.data.arrays import Floats, Indices, Matrix
from foldproof.exceptions import Damaged
from foldproof.modeling.naive_bayes import NaiveBayesParams
from foldproof.storage.objects import ObjectStore
from foldproof.system.software import import_optional

_MAX_SINGLE_THREAD_ROWS = 100
MODEL_SUFFIXES = {"xgboost": "ubj", "lightgbm": "txt", "naive_bayes": "json"}


class Model(ABC):
    """A trained model, behind an interface that is the same for all learners."""

    trees = 1

    def predict_margins(self, matrix: Matrix, tree_count: int | None = None) -> Matrix:
        """Return log odds with a column for each rare class, from the first `tree_count` trees or from all."""
        return to_one_vs_rest(self._predict_raw(matrix, min(tree_count or self.trees, self.trees)))

    @abstractmethod
    def get_importances(self) -> list[float]:
        """Return the importance of each feature."""

    def compute_contributions(self, matrix: Matrix, classes: Indices) -> Floats:
        """Return each feature's contribution to each row's log odds of its class in `classes` (counted from 1)."""
        by_class = np.asarray(self._compute_class_contributions(matrix), np.float64)
        if by_class.shape[1] == 1:
            return by_class[:, 0]
        return np.asarray(by_class[np.arange(len(matrix)), classes] - by_class[:, 0])

    @abstractmethod
    def _compute_class_contributions(self, matrix: Matrix) -> Any:
        """Return contributions by row, class and feature. A binary model may return only the positive class."""

    @abstractmethod
    def _predict_raw(self, matrix: Matrix, tree_count: int) -> Any: ...


def to_one_vs_rest(raw: Any) -> Matrix:
    """Convert `raw` to one-vs-rest log odds, with a column for each rare class.

    `raw` has either one log odds per row, or a log likelihood per row and class.
    """
    if raw.ndim == 1:
        return np.asarray(raw[:, None], np.float32)
    log_odds = [raw[:, index] - logsumexp(np.delete(raw, index, axis=1), axis=1) for index in range(1, raw.shape[1])]
    return np.column_stack(log_odds).astype(np.float32)


def load_model(objects: ObjectStore, ref: str) -> Model:
    """Load the model `ref` from `objects`. Raise `Damaged` if it cannot be parsed."""
    model_classes = {"ubj": _XGBoostModel, "txt": _LightGBMModel, "json": _NaiveBayesModel}
    try:
        with _translate_memory_errors():
            return model_classes[ref.rpartition(".")[2]](objects.read_bytes(ref))  # type: ignore[abstract]
    except (xgboost.core.XGBoostError, ValidationError, UnicodeDecodeError, KeyError):
        raise Damaged(f"{ref} is not a readable model.") from None


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    """Raise `MemoryError` for a failed allocation, which XGBoost reports with the same type as a corrupt model."""
    try:
        yield
    except xgboost.core.XGBoostError as error:
        if "bad_alloc" in str(error):
            raise MemoryError from None
        raise


class _XGBoostModel(Model):
    def __init__(self, content: bytes) -> None:
        self._booster = xgboost.Booster(model_file=bytearray(content))
        self.trees = self._booster.num_boosted_rounds()

    def get_importances(self) -> list[float]:
        gains: dict[str, Any] = self._booster.get_score(importance_type="total_gain")
        return [gains.get(f"f{index}", 0.0) for index in range(self._booster.num_features())]

    def _compute_class_contributions(self, matrix: Matrix) -> Any:
        booster = self._select_booster(matrix)
        rows = xgboost.DMatrix(matrix, feature_types=booster.feature_types, enable_categorical=True, nthread=1)
        return booster.predict(rows, pred_contribs=True, strict_shape=True)[:, :, :-1]

    def _select_booster(self, matrix: Matrix) -> xgboost.Booster:
        return self._single_thread_booster if len(matrix) <= _MAX_SINGLE_THREAD_ROWS else self._booster

    def _predict_raw(self, matrix: Matrix, tree_count: int) -> Any:
        booster = self._select_booster(matrix)
        with _translate_memory_errors():
            return booster.inplace_predict(
                matrix, iteration_range=(0, tree_count), predict_type="margin", validate_features=False
            )

    @cached_property
    def _single_thread_booster(self) -> xgboost.Booster:
        """A single-threaded copy of the booster.

        For a few rows, waking threads costs more than scoring, and far more on a busy machine.
        """
        booster = self._booster.copy()
        booster.set_param({"nthread": 1})
        return booster


class _LightGBMModel(Model):
    def __init__(self, content: bytes) -> None:
        self._booster = import_optional("lightgbm").Booster(model_str=content.decode())
        self.trees = self._booster.current_iteration()

    def get_importances(self) -> list[float]:
        return list(self._booster.feature_importance("gain").tolist())

    def _compute_class_contributions(self, matrix: Matrix) -> Any:
        return self._booster.predict(matrix, pred_contrib=True).reshape(len(matrix), -1, matrix.shape[1] + 1)[:, :, :-1]

    def _predict_raw(self, matrix: Matrix, tree_count: int) -> Any:
        thread_count = 1 if len(matrix) <= _MAX_SINGLE_THREAD_ROWS else 0
        return self._booster.predict(matrix, num_iteration=tree_count, raw_score=True, num_threads=thread_count)


class _NaiveBayesModel(Model):
    def __init__(self, content: bytes) -> None:
        self._params = NaiveBayesParams.from_bytes(content)

    def predict_margins(self, matrix: Matrix, tree_count: int | None = None) -> Matrix:
        # Its log odds reach the thousands, where a sigmoid saturates. arcsinh compresses them and keeps their order.
        return np.arcsinh(super().predict_margins(matrix, tree_count))

    def get_importances(self) -> list[float]:
        return self._params.compute_separation()

    def _compute_class_contributions(self, matrix: Matrix) -> Any:
        by_feature = zip(self._params.features, matrix.T.astype(np.float64), strict=True)
        return np.stack([feature.compute_log_density(values) for feature, values in by_feature], axis=2)

    def _predict_raw(self, matrix: Matrix, tree_count: int) -> Any:
        return self._params.compute_log_likelihoods(matrix)
