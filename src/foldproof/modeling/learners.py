"""The learners, behind one interface: a learner loads the rows once, then fits each model tree by tree."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost

from foldproof.data.arrays import Labels, Matrix
from foldproof.data.encoding import Encoder
from foldproof.data.weights import Weights
from foldproof.exceptions import Unavailable, UsageError
from foldproof.modeling.naive_bayes import fit_naive_bayes
from foldproof.system.software import import_optional

Batches = Callable[[], Iterator[tuple[Matrix, Labels]]]
# Returns the number of threads that a fit may use now. A run's last fits get the cores that finished fits have freed.
ThreadBudget = Callable[[], int]

_MAX_CACHED_VALUES = 20_000_000


class GpuUnavailableError(UsageError, Unavailable):
    """The configured GPU cannot be used. In a replay, this does not mean that the version is invalid."""


@dataclass(frozen=True)
class TrainingData:
    """The training batches of one shard, with the counts and encoder that a learner needs."""

    batches: Batches
    row_count: int
    total_row_count: int
    real_class_weights: Sequence[float]  # the total weight of the real rows per class, over all shards
    encoder: Encoder
    max_bin: int | None
    bin_sample_size: int
    weights: Weights = None  # of the rows of `batches`, in order

    @property
    def class_count(self) -> int:
        """The number of classes, including the negative class."""
        return len(self.real_class_weights)

    def compute_fit_weights(self, get_labels: Callable[[], Any], balanced: bool) -> Matrix | None:
        """Return the weight of each row in a fit, or None if each is 1.

        If `balanced`, `weights` are multiplied such that each class's real rows weigh as much as the negatives.
        """
        if not balanced:
            return None if self.weights is None else self.weights.astype(np.float32)
        totals = np.array(self.real_class_weights, np.float64)
        class_factors = np.asarray(totals[0] / np.where(totals > 0, totals, 1), np.float32)
        factors = class_factors[np.asarray(get_labels(), np.intp)]
        return factors if self.weights is None else np.asarray(factors * self.weights, np.float32)


class Learner(ABC):
    """A learner that holds the rows in its library's format, for any number of fits with the same `max_bin`."""

    is_iterative = True

    def __init__(self, rows: TrainingData, threads: ThreadBudget) -> None:
        self.rows, self.threads = rows, threads

    @abstractmethod
    def start(self, settings: dict[str, Any], balanced: bool, validation: Matrix | None) -> None:
        """Start a new model with `settings`. `validation` is the feature matrix for early stopping.

        If `balanced`, each class gets the same total weight as the negative class.
        """

    @abstractmethod
    def add_tree(self, tree_index: int) -> None:
        """Run the boosting round `tree_index`."""

    @abstractmethod
    def predict_validation_margins(self) -> Any:
        """Return the current model's raw margins on the validation rows, in the form that `to_one_vs_rest` takes."""

    @abstractmethod
    def serialize(self) -> bytes:
        """Return the current model's bytes."""


class _BatchIterator(xgboost.DataIter):
    """An XGBoost data iterator over `batches`."""

    def __init__(self, batches: Batches, feature_types: list[str]) -> None:
        super().__init__(release_data=True)
        self._batches, self._feature_types = batches, feature_types
        self.reset()

    def reset(self) -> None:
        self._iterator = self._batches()

    def next(self, input_data: Callable[..., None]) -> bool:
        for matrix, y in self._iterator:
            input_data(data=matrix, label=y, feature_types=self._feature_types)
            return True
        return False


class XGBoostLearner(Learner):
    """Gradient-boosted trees from XGBoost, on a quantized matrix."""

    def __init__(self, rows: TrainingData, threads: ThreadBudget) -> None:
        super().__init__(rows, threads)
        self._feature_types = ["c" if categorical else "q" for categorical in rows.encoder.categorical]
        # XGBoost iterates four times. Large inputs are rebuilt each time, which is cheaper than keeping them in memory.
        batches = (
            list(rows.batches()).__iter__
            if rows.row_count * len(self._feature_types) <= _MAX_CACHED_VALUES
            else rows.batches
        )
        # Computing the bin edges costs as much as 50 trees, and a sample gives equally good edges.
        bins = None
        if rows.total_row_count > rows.bin_sample_size:
            bins = self._build_quantile_matrix([self._sample_bin_rows(batches)].__iter__, None)
        self._matrix = self._build_quantile_matrix(batches, bins)

    def _build_quantile_matrix(self, batches: Batches, bins: xgboost.DMatrix | None) -> xgboost.DMatrix:
        iterator, max_bin = _BatchIterator(batches, self._feature_types), self.rows.max_bin
        return xgboost.QuantileDMatrix(
            iterator, max_bin=max_bin, ref=bins, enable_categorical=True, nthread=self.threads()
        )

    def _sample_bin_rows(self, batches: Batches) -> tuple[Matrix, Labels]:
        """Return a random sample of `batches` from which to compute the bin edges."""
        random_state, fraction = np.random.RandomState(0), self.rows.bin_sample_size / self.rows.total_row_count
        parts = [matrix[random_state.random_sample(len(matrix)) < fraction] for matrix, _ in batches()]
        # A category that the sample missed would have no bin.
        vocabulary_sizes = np.array([len(feature.vocabulary) for feature in self.rows.encoder.features])
        codes = np.arange(vocabulary_sizes.max(), dtype=np.float32)[:, None]
        sample = np.concatenate([*parts, np.where(codes < vocabulary_sizes, codes, np.float32("nan"))])
        return sample, np.zeros(len(sample), np.int16)

    def start(self, settings: dict[str, Any], balanced: bool, validation: Matrix | None) -> None:
        """Create a booster with `settings`, and set the row weights according to `balanced`."""
        # Gradient-based sampling selects different rows with a different thread count.
        self._single_threaded = settings.get("sampling_method") == "gradient_based"
        weights = self.rows.compute_fit_weights(self._matrix.get_label, balanced)
        self._matrix.set_weight(np.empty(0, np.float32) if weights is None else weights)
        objective: dict[str, Any] = {"objective": "binary:logistic"}
        if self.rows.class_count > 2:
            objective = {"objective": "multi:softprob", "num_class": self.rows.class_count}
        cached = [self._matrix]
        if validation is not None:
            self._validation = xgboost.DMatrix(
                validation, feature_types=self._feature_types, enable_categorical=True, nthread=self.threads()
            )
            cached.append(self._validation)
        self._thread_count = self._get_thread_count()
        self._booster = xgboost.Booster(settings | objective | {"verbosity": 0, "nthread": self._thread_count}, cached)
        self._device = settings.get("device", "cpu")
        if self._device != "cpu":
            self._require_gpu(self._device)

    def _get_thread_count(self) -> int:
        return 1 if self._single_threaded else self.threads()

    def _require_gpu(self, device: str) -> None:
        """Raise `GpuUnavailableError` if XGBoost has silently fallen back from `device` to the CPU."""
        if json.loads(self._booster.save_config())["learner"]["generic_param"]["device"] != "cpu":
            return
        if xgboost.build_info()["USE_CUDA"]:
            raise GpuUnavailableError(
                f"[model] device = {device!r}: XGBoost finds no usable GPU here. Check `nvidia-smi` and "
                "CUDA_VISIBLE_DEVICES, or remove the setting to train on the CPU."
            )
        raise GpuUnavailableError(
            f"[model] device = {device!r}: this build of XGBoost can use no GPU. Remove the setting or, on Linux, run "
            "`pip uninstall xgboost-cpu xgboost` and then `pip install 'xgboost==3.2.*'` in foldproof's environment."
        )

    def add_tree(self, tree_index: int) -> None:
        """Run the boosting round `tree_index`, on the number of threads that is now available."""
        # On a GPU, set_param rebuilds the column sampler, so the model would depend on when cores became free.
        if self._device == "cpu" and (thread_count := self._get_thread_count()) != self._thread_count:
            self._booster.set_param({"nthread": thread_count})
            self._thread_count = thread_count
        self._booster.update(self._matrix, tree_index)

    def predict_validation_margins(self) -> Any:
        """Return the booster's raw margins on the validation rows."""
        return self._booster.predict(self._validation, output_margin=True)

    def serialize(self) -> bytes:
        """Return the booster in UBJSON format."""
        return bytes(self._booster.save_raw("ubj"))


class LightGBMLearner(Learner):
    """Gradient-boosted trees from LightGBM. It uses one thread, because a saved model records the count."""

    def __init__(self, rows: TrainingData, threads: ThreadBudget) -> None:
        super().__init__(rows, threads)
        self._matrices, labels = map(list, zip(*rows.batches(), strict=True))
        self._y = np.concatenate(labels)

    def start(self, settings: dict[str, Any], balanced: bool, validation: Matrix | None) -> None:
        """Create a deterministic booster with `settings`, and set the row weights according to `balanced`."""
        lightgbm = import_optional("lightgbm")
        params = settings | {"objective": "binary"}
        if self.rows.class_count > 2:
            params |= {"objective": "multiclass", "num_class": self.rows.class_count}
        params |= {"verbosity": -1, "num_threads": 1, "deterministic": True, "force_col_wise": True, "metric": "none"}
        if "subsample" in settings:
            params["subsample_freq"] = 1  # or LightGBM ignores it
        categorical = np.flatnonzero(self.rows.encoder.categorical).tolist()
        weights = self.rows.compute_fit_weights(lambda: self._y, balanced)
        data = lightgbm.Dataset(self._matrices, self._y, weight=weights, categorical_feature=categorical, params=params)
        self._booster, self._validation = lightgbm.Booster(params, data), validation
        self._margins: Any = 0
        self._scored_tree_count = 0

    def add_tree(self, tree_index: int) -> None:
        """Run the next boosting round."""
        self._booster.update()

    def predict_validation_margins(self) -> Any:
        """Return the raw margins on the validation rows, evaluating only the trees added since the last call."""
        if (tree_count := self._booster.current_iteration()) > self._scored_tree_count:
            self._margins += self._booster.predict(
                self._validation, start_iteration=self._scored_tree_count, raw_score=True, num_threads=1
            )
            self._scored_tree_count = tree_count
        return self._margins

    def serialize(self) -> bytes:
        """Return the booster in LightGBM's text format."""
        return str(self._booster.model_to_string()).encode()


class NaiveBayesLearner(Learner):
    """Naive Bayes, which is fitted in one pass."""

    is_iterative = False

    def start(self, settings: dict[str, Any], balanced: bool, validation: Matrix | None) -> None:
        """Fit the complete model with `settings`. If `balanced`, the class priors are uniform."""
        smoothing = float(settings.get("var_smoothing", 1e-9))
        if not smoothing > 0:
            raise ValueError("var_smoothing must be above 0")
        self._params = fit_naive_bayes(
            self.rows.batches(), self.rows.encoder, self.rows.class_count, smoothing, balanced, self.rows.weights
        )

    def add_tree(self, tree_index: int) -> None:
        """Do nothing: the model has no trees."""

    def predict_validation_margins(self) -> Any:
        """Return None: the model does not use early stopping."""

    def serialize(self) -> bytes:
        """Return the model's parameters as JSON."""
        return self._params.to_bytes()


LEARNERS: dict[str, Callable[[TrainingData, ThreadBudget], Learner]] = {
    "xgboost": XGBoostLearner,
    "lightgbm": LightGBMLearner,
    "naive_bayes": NaiveBayesLearner,
}
