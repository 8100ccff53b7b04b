"""Imputed labels for the censored rows of a training partition, and weights for its control group."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from foldproof.data.arrays import Floats, Labels, Matrix, make_row_keys
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import TrainingPartition
from foldproof.data.weights import fill_weights
from foldproof.schemas.fits import ImputationRecord
from foldproof.schemas.partitions import DailyPartition
from foldproof.schemas.protocol import ImputationParams
from foldproof.storage.objects import ObjectStore

_CONTROL_SCHEMA = pl.Schema({"row": pl.Int64(), "weight": pl.Float64()})


class DailyScores(NamedTuple):
    """The scores that `version` gave the rows of one day, before any of them had a label."""

    version: str
    scores: Floats  # a row for each row of the day, NaN if it was not scored, and a column for each rare class


class Imputation(NamedTuple):
    """The imputed labels and control group weights of one training partition. Both tables are sorted by `row`."""

    labels: pl.DataFrame  # `row`, `version`, `weight`, and the probability `score_N` of each rare class
    control_weights: pl.DataFrame  # `row` and `weight`

    @classmethod
    def load(cls, record: ImputationRecord, objects: ObjectStore) -> "Imputation":
        """Read the tables of `record` from `objects`."""
        return cls(objects.read_frame(record.labels), objects.read_frame(record.control_weights))

    def store(self, objects: ObjectStore) -> ImputationRecord:
        """Add the tables to `objects`, and return their record."""
        return ImputationRecord(
            labels=objects.add_frame(self.labels),
            control_weights=objects.add_frame(self.control_weights),
            row_count=self.labels.height,
            versions=self.versions,
        )

    @property
    def versions(self) -> list[str]:
        """The versions whose scores were imputed."""
        return self.labels["version"].unique().sort().to_list()

    @property
    def probabilities(self) -> Floats:
        """The probability of each class, the negative class first, with a row for each imputed label."""
        scores = self.labels.drop("row", "version", "weight").to_numpy()
        # The rare classes are calibrated separately, so their scores can add up to more than 1.
        scores = scores / np.maximum(1, scores.sum(axis=1, keepdims=True))
        return np.column_stack([np.maximum(0, 1 - scores.sum(axis=1)), scores])


def impute_labels(
    training: TrainingPartition, get_scores: Callable[[DailyPartition], DailyScores | None], params: ImputationParams
) -> Imputation | None:
    """Give each censored row of `training` its score from `get_scores` as a label, and weight the control group.

    A censored row that could have been allowed passes `params.control_share` of its weight to the control rows of its
    day, or all of it if it has no score. Return None if no row is imputed or weighted.
    """
    score_names = [f"score_{label}" for label in range(1, len(training.classes.names))]
    schema = {"row": pl.Int64, "version": pl.String, "weight": pl.Float64} | dict.fromkeys(score_names, pl.Float64)
    labels, control_weights = [pl.DataFrame(schema=schema)], [pl.DataFrame(schema=_CONTROL_SCHEMA)]
    for day in training.days:
        if not (day.decisions and day.decisions.blocked_count):
            continue
        daily_labels = training.partition_cache.read_labels(day)
        snapshot, decisions = daily_labels.get_snapshot(training.label_cutoff), daily_labels.get_decisions()
        is_represented = decisions.blocked & (decisions.propensities > 0)
        imputed_weights = np.zeros(day.row_count)
        if snapshot.censored.any() and (logged := get_scores(day)):
            positions = np.flatnonzero(snapshot.censored & ~np.isnan(logged.scores).any(axis=1))
            imputed_weights[positions] = np.where(is_represented[positions], 1 - params.control_share, 1)
            columns = {
                "row": make_row_keys(day.day, positions),
                "version": [logged.version] * len(positions),
                "weight": imputed_weights[positions],
            }
            labels.append(
                pl.DataFrame(columns | dict(zip(score_names, logged.scores[positions].T, strict=True)), schema)
            )
        # A reviewed row represents itself, so it passes nothing on.
        if passed_weight := (1 - imputed_weights)[is_represented & snapshot.censored].sum():
            positions = np.flatnonzero(decisions.control & snapshot.known)
            represented_counts = 1 / decisions.propensities[positions] - 1
            weights = 1 + represented_counts * passed_weight / is_represented.sum()
            columns = {"row": make_row_keys(day.day, positions), "weight": np.minimum(weights, params.max_weight)}
            control_weights.append(pl.DataFrame(columns, _CONTROL_SCHEMA))
    imputation = Imputation(pl.concat(labels, rechunk=True), pl.concat(control_weights, rechunk=True))
    return imputation if imputation.labels.height or imputation.control_weights.height else None


class ImputedRows:
    """The learner's rows for imputed labels. Each label becomes one row for each class, weighted by its probability."""

    def __init__(self, training: TrainingPartition, imputation: Imputation) -> None:
        self._training, self._imputation = training, imputation
        self._rows = imputation.labels["row"].to_numpy()
        row_weights = imputation.labels["weight"].to_numpy() * training.read_source_weights(self._rows)
        self._weights = imputation.probabilities * row_weights[:, None]

    def __len__(self) -> int:
        return len(self._rows)

    def get_weights(self, span: slice) -> Floats:
        """Return the weight of each row that `iter_batches` yields for `span`."""
        return np.asarray(self._weights[span].ravel())

    def iter_batches(self, encoder: Encoder, span: slice) -> Iterator[tuple[Matrix, Labels]]:
        """Yield the encoded rows and classes of the imputed labels in `span`."""
        classes = np.arange(self._weights.shape[1], dtype=np.int16)
        for block in self._training.iter_selected_blocks(self._rows[span]):
            yield encoder.transform(block).repeat(len(classes), axis=0), np.tile(classes, block.height)

    def weight_control_rows(self, partition: TrainingPartition) -> Floats:
        """Return the weights of the labeled rows of `partition`, multiplied by those of the control group."""
        table, rows = self._imputation.control_weights, partition.rows
        _, indices, table_indices = np.intersect1d(rows, table["row"], assume_unique=True, return_indices=True)
        weights = fill_weights(partition.weights, len(rows)).copy()
        weights[indices] *= table["weight"].to_numpy()[table_indices]
        return weights

    def sum_class_weights(self) -> list[float]:
        """Return the total weight of each class over the labeled rows and the imputed labels."""
        labeled = np.bincount(self._training.y, self.weight_control_rows(self._training), self._weights.shape[1])
        return list(labeled + self._weights.sum(axis=0))
