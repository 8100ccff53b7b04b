"""The SMOTE of a training run, as an imbalanced-learn estimator."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import polars as pl
from imblearn.over_sampling.base import BaseOverSampler
from imblearn.utils import check_target_type
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_consistent_length, validate_data

from foldproof.data.arrays import Labels
from foldproof.data.encoding import EncodedPartition, fit_encoder
from foldproof.data.partitions import create_in_memory_partition
from foldproof.sampling.imblearn_adapter import create_smote_constraints
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.oversampling import generate_samples
from foldproof.sampling.provenance import build_synthetic_rows
from foldproof.schemas.fits import Candidate
from foldproof.schemas.partitions import Column
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.tables import USER_PREFIX


class SMOTE(BaseOverSampler):  # type: ignore[misc]
    """An oversampler that applies SMOTE, SMOTENC or SMOTEN, by column dtypes. Any column may have missing values.

    Parameters
    ----------
    sampling_strategy : float, str, dict or callable, default="auto"
        As for imbalanced-learn's oversamplers.
    random_state : int, RandomState or None, default=None
    k_neighbors : int, default=5
        Lowered for a class with fewer other rows.
    categorical_features : array-like of str, int or bool, or "auto", default=None
        Numeric columns to treat as categorical: names, indices, or a boolean mask of shape (n_features,).
        Columns of any other dtype are always categorical, so "auto" is the same as None.

    Attributes
    ----------
    parents_ : ndarray of shape (n_synthetic, 2)
        The indices in ``X`` of each synthetic row's parents. The synthetic rows follow the real ones.
    steps_ : ndarray of shape (n_synthetic,)
        The interpolation factor of each synthetic row: 0 at its first parent and 1 at its second.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = create_smote_constraints()

    def __init__(
        self,
        *,
        sampling_strategy: Any = "auto",
        random_state: Any = None,
        k_neighbors: int = 5,
        categorical_features: Any = None,
    ) -> None:
        super().__init__(sampling_strategy=sampling_strategy)
        self.random_state = random_state
        self.k_neighbors = k_neighbors
        self.categorical_features = categorical_features

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.input_tags.sparse = False
        return tags

    def _check_X_y(self, X: Any, y: Any) -> tuple[Any, Any, bool]:
        y, is_one_vs_all = check_target_type(y, indicate_one_vs_all=True)
        if isinstance(X, pd.DataFrame):  # as an array, its columns would lose their types
            check_consistent_length(X, y)
            return validate_data(self, X, skip_check_array=True), y, is_one_vs_all
        X, y = validate_data(self, X, y, dtype=None, ensure_all_finite=False)
        return X, y, is_one_vs_all

    def _fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).infer_objects()
        categorical_indices = _get_categorical_indices(self.categorical_features, frame.columns)
        requested = {label: row_count for label, row_count in self.sampling_strategy_.items() if row_count}
        self.parents_, self.steps_ = np.empty((0, 2), np.intp), np.empty(0)
        if not requested:
            return X.copy(), y.copy()
        codes = np.select([y == label for label in requested], range(1, len(requested) + 1)).astype(np.int16)
        synthetic = self._generate_rows(self._to_polars(frame, categorical_indices), codes, list(requested.values()))

        # The nearer parent supplies missing values, and categories that are too rare for the vocabulary.
        nearer = np.where(self.steps_ <= 0.5, *self.parents_.T)
        resampled = frame.iloc[np.append(np.arange(len(frame)), nearer)].reset_index(drop=True)
        for column in synthetic:
            index, is_present = int(column.name.removeprefix(USER_PREFIX)), column.is_not_null()
            series = column.filter(is_present)
            if column.dtype == pl.String:
                synthetic_values = pd.factorize(frame.iloc[:, index])[1].take(series.cast(pl.Int64).to_numpy())
            else:
                synthetic_values = pd.Series(series.to_numpy()).astype(frame.dtypes.iloc[index])
            all_values = resampled.iloc[:, index].to_numpy(object, copy=True)
            all_values[len(frame) + is_present.arg_true().to_numpy()] = synthetic_values
            resampled.isetitem(index, pd.array(all_values, frame.dtypes.iloc[index]))
        return resampled if X is frame else resampled.to_numpy(X.dtype), np.append(y, y[nearer])

    def _to_polars(self, frame: pd.DataFrame, categorical_indices: set[int]) -> pl.DataFrame:
        """Convert `frame` to Polars, with columns named by index and each category as the text of its code."""
        columns = []
        for index, (_, series) in enumerate(frame.items()):
            if index in categorical_indices or not pd.api.types.is_numeric_dtype(series):
                column = pl.Series(pd.factorize(series)[0]).replace(-1, None).cast(pl.String)
            else:
                column = pl.Series(series.to_numpy(np.float64, na_value=np.nan), nan_to_null=True)
                if column.is_infinite().any():
                    raise ValueError(
                        f"Column {series.name!r} of X contains infinity. Clip the values or replace them with NaN."
                    )
            columns.append(column.alias(f"{USER_PREFIX}{index}"))
        return pl.DataFrame(columns)

    def _generate_rows(self, values: pl.DataFrame, codes: Labels, sample_counts: list[int]) -> pl.DataFrame:
        """Generate `sample_counts` rows for the classes from 1 on, and set `parents_` and `steps_`."""
        if np.bincount(codes)[1:].min() < 2:
            raise ValueError("A class of y has a single row and so no neighbors. SMOTE needs at least 2 rows.")
        columns = [
            Column(field=field, name=field, kind="category" if dtype == pl.String else "number")
            for field, dtype in values.schema.items()
        ]
        training = create_in_memory_partition(values, codes)
        encoded = EncodedPartition(training, fit_encoder(training, columns, CURRENT_PROTOCOL))
        seed = self.random_state
        seed = int(seed) if isinstance(seed, Integral) else int(check_random_state(seed).randint(2**31))
        candidate = Candidate(strategy="smote", k_neighbors=self.k_neighbors)
        provenance = generate_samples(NeighborIndex(encoded), candidate, [0, *map(int, sample_counts)], seed).provenance
        assert provenance, "synthetic rows were requested"
        self.parents_ = np.column_stack([provenance.rows[provenance.parent_a], provenance.rows[provenance.parent_b]])
        self.steps_ = provenance.step
        batches = [rows for rows, _ in build_synthetic_rows(provenance, encoded.minority, encoded.encoder)]
        return encoded.encoder.decode(np.concatenate(batches))


def _get_categorical_indices(categorical_features: Any, columns: "pd.Index") -> set[int]:
    """Resolve `categorical_features` to indices into `columns`, or raise ValueError."""
    if categorical_features is None or isinstance(categorical_features, str):
        return set()
    keys, column_count = list(categorical_features), len(columns)
    is_boolean = [isinstance(key, bool | np.bool_) for key in keys]
    if any(is_boolean):
        if not all(is_boolean) or len(keys) != column_count:
            raise ValueError(
                f"A mask in categorical_features needs one boolean for each of the {column_count} columns of X and "
                f"nothing else. Got {sum(is_boolean)} booleans among {len(keys)} values."
            )
        return set(np.flatnonzero(keys).tolist())
    indices: set[int] = set()
    for key in keys:
        if isinstance(key, str) and key in columns:
            indices.update(np.flatnonzero(columns == key).tolist())
        elif isinstance(key, int | np.integer) and -column_count <= key < column_count:
            indices.add(int(key) % column_count)
        else:
            raise ValueError(
                f"categorical_features contains {key!r}, which is neither a column name of X nor an index from "
                f"{-column_count} to {column_count - 1}."
            )
    return indices
