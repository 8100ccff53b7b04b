"""Encoding of rows as the learner's feature matrix. An encoder is fitted on one training partition only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from foldproof.data import normalization
from foldproof.data.arrays import Floats, Labels, Matrix, RowKeys
from foldproof.data.normalization import fit_knots, interpolate_knots
from foldproof.data.partitions import TrainingPartition
from foldproof.data.statistics import (
    CategoricalStatistics,
    NumericStatistics,
    ReferenceStatistics,
    compute_column_statistics,
)
from foldproof.exceptions import create_refusal
from foldproof.schemas.base import Record
from foldproof.schemas.fits import Candidate
from foldproof.schemas.partitions import HISTORY_PREFIX, Column
from foldproof.schemas.protocol import ProtocolParams

# Numbers in source units and categories as codes. A missing value is NaN, and a category without a code UNSEEN.
RawMatrix = NDArray[np.floating[Any]]

UNSEEN = -1


class Feature(Column):
    """The encoding of one column. docs/archive.md describes each field.

    Encoding 1 leaves all fields after `vocabulary` at their defaults.
    """

    is_integer: Annotated[bool, Field(alias="whole")] = False
    is_binary: Annotated[bool, Field(alias="two_valued")] = False
    vocabulary: list[str] = []  # noqa: RUF012
    normalizes_categories: Annotated[bool, Field(alias="any_spelling")] = False
    truncates_categories: Annotated[bool, Field(alias="abridged")] = False
    knots: list[float] = []  # noqa: RUF012
    missing_fill: Annotated[float | None, Field(alias="for_gap")] = None
    unseen_fill: Annotated[int | None, Field(alias="for_unseen")] = None
    reference: Annotated[ReferenceStatistics | None, Field(alias="usual")] = None

    def encode_categories(self, texts: pl.Series) -> pl.Series:
        """Return the code of each of `texts`: null if it is missing, and `UNSEEN` if no category matches."""
        if self.truncates_categories:
            texts = normalization.truncate_categories(texts.cast(pl.String))
        codes = texts.cast(self._exact_codes, strict=False).to_physical().cast(pl.Int32)
        if codes.null_count() == texts.null_count():
            return codes
        unmatched = (codes.is_null() & texts.is_not_null()).arg_true()
        if not self.normalizes_categories:
            return codes.scatter(unmatched, UNSEEN)
        normalized = normalization.normalize_categories(texts.gather(unmatched))
        return codes.scatter(
            unmatched, normalized.replace_strict(self._normalized_codes, default=UNSEEN, return_dtype=pl.Int32)
        )

    @cached_property
    def _exact_codes(self) -> pl.Enum:
        return pl.Enum(self.vocabulary)

    @cached_property
    def _normalized_codes(self) -> dict[str, int]:
        return normalization.map_normalized_codes(self.vocabulary)


class Encoder(Record):
    """The fitted encodings of all features. The learner sees column indices and category codes, never names."""

    features: list[Feature]
    history_inputs: list[Feature] = []  # noqa: RUF012  # checked when scoring; not in the matrix

    @cached_property
    def categorical(self) -> NDArray[np.bool_]:
        """The mask of the categorical features."""
        return np.array([feature.kind == "category" for feature in self.features])

    @cached_property
    def knots(self) -> dict[int, Floats]:
        """The interpolation knots by column index, for the features that have any."""
        return {column: np.array(feature.knots) for column, feature in enumerate(self.features) if feature.knots}

    def filter_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Return those of `columns` that are features of this encoder."""
        fields = {feature.field for feature in self.features}
        return [column for column in columns if column.field in fields]

    def select_candidate_features(self, candidate: Candidate) -> "Encoder":
        """Return the encoder of the features that `candidate` trains on."""
        if not candidate.without_history:
            return self
        return Encoder(features=[feature for feature in self.features if not feature.field.startswith(HISTORY_PREFIX)])

    def transform(self, rows: pl.DataFrame) -> Matrix:
        """Encode `rows` as the learner's feature matrix."""
        return self.transform_raw(self.to_raw_matrix(rows))

    def to_raw_matrix(self, rows: pl.DataFrame) -> RawMatrix:
        """Convert `rows` to a `RawMatrix`: float32, or float64 if any feature has knots."""
        return self._to_array(rows, pl.Float64 if self.knots else pl.Float32)

    def transform_raw(self, raw_matrix: RawMatrix) -> Matrix:
        """Convert `raw_matrix` to the learner's matrix, overwriting the input.

        Training, evaluation and prediction all use this one code path.
        """
        np.copyto(raw_matrix, self._missing_fills, where=np.isnan(raw_matrix))
        if self.categorical.any():
            np.copyto(raw_matrix, self._unseen_fills, where=(raw_matrix == UNSEEN) & self.categorical)
        return self.apply_knots(raw_matrix).astype(np.float32, copy=False)

    def apply_knots(self, values: RawMatrix) -> RawMatrix:
        """Convert `values` from source units to the learner's units."""
        transformed = values.copy() if self.knots else values
        for column, knots in self.knots.items():
            transformed[:, column] = interpolate_knots(values[:, column].astype(np.float64), knots)
        return transformed

    def to_exact_values(self, rows: pl.DataFrame) -> Floats:
        """Convert training `rows` to float64 in source units, from which synthetic rows are interpolated."""
        values = self._to_array(rows, pl.Float64).astype(np.float64, copy=False)
        values[(values == UNSEEN) & self.categorical] = np.nan
        return values

    def decode(self, values: Floats) -> pl.DataFrame:
        """Convert `values` in source units to a frame with the source's column names and category texts."""
        columns = []
        for feature, column in zip(self.features, values.T, strict=True):
            series = pl.Series(feature.name, column, nan_to_null=True)
            if feature.kind == "category":
                series = pl.Series(feature.name, feature.vocabulary, pl.String).gather(series.cast(pl.UInt32))
            columns.append(series)
        return pl.DataFrame(columns)

    @cached_property
    def _missing_fills(self) -> Floats:
        return np.array([feature.missing_fill for feature in self.features], np.float64)

    @cached_property
    def _unseen_fills(self) -> Floats:
        return np.array([feature.unseen_fill for feature in self.features], np.float64)

    def _to_array(self, rows: pl.DataFrame, dtype: type[pl.DataType]) -> RawMatrix:
        present = set(rows.columns)

        def encode_feature(feature: Feature) -> pl.Expr:
            if feature.field not in present:
                return pl.repeat(None, rows.height, dtype=dtype).alias(feature.field)
            if feature.kind == "category":
                return pl.lit(feature.encode_categories(rows[feature.field])).cast(dtype)
            return pl.col(feature.field).cast(dtype)

        return rows.select(map(encode_feature, self.features)).to_numpy(order="c", writable=True)


def fit_encoder(training: TrainingPartition, columns: Sequence[Column], protocol: ProtocolParams) -> Encoder:
    """Fit an encoder for `columns` on `training`, omitting the columns that have no usable value there."""
    column_statistics = compute_column_statistics(training, columns)
    features = []
    for column in columns:
        statistics = column_statistics.get(column.field)
        if isinstance(statistics, NumericStatistics):
            features.append(_fit_numeric_feature(column, statistics, protocol))
        elif statistics:
            features.append(_fit_categorical_feature(column, statistics, protocol))
    if not features:
        raise create_refusal(
            "columns",
            f"No feature has a usable value from {training.window}. Check `features` and `exclude` in [data].",
        )
    return Encoder(features=features)


def _fit_numeric_feature(column: Column, numbers: NumericStatistics, protocol: ProtocolParams) -> Feature:
    if protocol.encoding == 1:
        return Feature(**dict(column), is_integer=numbers.is_integer, is_binary=numbers.is_binary)
    return Feature(
        **dict(column),
        is_integer=numbers.is_integer,
        is_binary=numbers.is_binary,
        knots=fit_knots(np.append(numbers.sample, numbers.extremes)),
        missing_fill=None if numbers.has_missing else float(np.quantile(numbers.sample, 0.5, method="lower")),
        # History features are computed by foldproof, so they can only go missing, as when key formats change.
        reference=ReferenceStatistics(missing=numbers.reference.missing)
        if column.field.startswith(HISTORY_PREFIX)
        else numbers.reference,
    )


def _fit_categorical_feature(column: Column, categories: CategoricalStatistics, protocol: ProtocolParams) -> Feature:
    if protocol.encoding == 1:
        return Feature(**dict(column), vocabulary=categories.vocabulary.to_list())
    vocabulary = normalization.truncate_categories(categories.vocabulary).to_list()
    by_frequency = np.argsort(-categories.counts, kind="stable").tolist()
    mode_code = None if categories.has_missing or categories.has_rare_categories else by_frequency[0]
    # If training had "NA" and no missing value, a missing value is an "NA" that a reader parsed as null.
    na_codes = (code for code in by_frequency if vocabulary[code] in normalization.PANDAS_NA_VALUES)
    return Feature(
        **dict(column),
        vocabulary=vocabulary,
        normalizes_categories=True,
        truncates_categories=vocabulary != categories.vocabulary.to_list(),
        missing_fill=None if categories.has_missing else next(na_codes, mode_code),
        unseen_fill=mode_code,
        reference=categories.reference,
    )


@dataclass(frozen=True)
class MinorityRows:
    """The real positives of a training partition: every possible parent or neighbor of a synthetic row."""

    rows: RowKeys
    y: Labels
    values: Floats


@dataclass(frozen=True, eq=False)
class EncodedPartition:
    """A training partition with the encoder that was fitted on it."""

    training: TrainingPartition
    encoder: Encoder

    def iter_blocks(self) -> Iterator[tuple[Matrix, Labels]]:
        """Yield the feature matrix and the classes of each block of rows.

        A small partition is encoded once and cached. A large one is encoded on each pass, to save memory.
        """
        is_small = (
            4 * len(self.training.y) * len(self.encoder.features) <= self.training.partition_cache.max_bytes // 32
        )
        return iter(self._cached_blocks) if is_small else self._encode_blocks()

    @cached_property
    def minority(self) -> MinorityRows:
        """The real positives, in source units."""
        values = [self.encoder.to_exact_values(block.filter(pl.col("y") > 0)) for block in self.training.iter_blocks()]
        return MinorityRows(
            self.training.positives,
            self.training.y[self.training.y > 0],
            np.concatenate([np.empty((0, len(self.encoder.features))), *values]),
        )

    @cached_property
    def _cached_blocks(self) -> list[tuple[Matrix, Labels]]:
        return list(self._encode_blocks())

    def _encode_blocks(self) -> Iterator[tuple[Matrix, Labels]]:
        for block in self.training.iter_blocks():
            yield self.encoder.transform(block), block["y"].to_numpy()
