"""Scoring of holdouts and encoded rows.

Evaluation, promotion, `verify` and `predict` all score through this module. Evaluation scores only holdouts.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit

from foldproof.data.arrays import AnyFloats, Floats, Labels, Mask, Matrix, RowKeys
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import HoldoutPartition
from foldproof.data.weights import WEIGHT, Weights
from foldproof.modeling.models import Model, load_model
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.metrics import Calibration
from foldproof.schemas.partitions import Classes
from foldproof.storage.objects import ObjectStore

_CONTROL = "control"  # the column of stored predictions


class HoldoutMatrix:
    """An iterable over a holdout's encoded blocks. After a full pass, `digest` is the SHA-256 of what it yielded."""

    def __init__(self, holdout: HoldoutPartition, encoder: Encoder) -> None:
        if not isinstance(holdout, HoldoutPartition):
            raise TypeError(f"Only a holdout can be scored, not {type(holdout).__name__}.")
        self.holdout, self.encoder = holdout, encoder
        self.digest = ""

    def __iter__(self) -> Iterator[Matrix]:
        hasher = hashlib.sha256()
        for block in self.holdout.iter_blocks():
            matrix = self.encoder.transform(block)
            hasher.update(np.where(np.isnan(matrix), np.float32("nan"), matrix).astype("<f4", order="C").data)
            yield matrix
        self.digest = hasher.hexdigest()

    def read_slice(self, span: slice) -> Matrix:
        """Return the encoded rows in `span`. All blocks are read, so `digest` covers the entire holdout."""
        parts, start = [], 0
        for matrix in self:
            parts.append(matrix[max(0, span.start - start) : max(0, span.stop - start)].copy())
            start += len(matrix)
        return np.concatenate(parts)


@dataclass(frozen=True)
class Predictions:
    """The row keys, true classes, calibrated scores and weights of a holdout."""

    rows: RowKeys
    y: Labels
    scores: Floats  # a column for each rare class
    matrix_digest: str = ""  # the digest of what was scored
    weights: Weights = None
    is_control: Mask | None = None  # the rows whose weight includes censored rows, if there are any

    @classmethod
    def from_frame(cls, table: pl.DataFrame) -> "Predictions":
        """Create predictions from a `table` that `to_frame` returned."""
        scores = table.drop("row", "class").drop(WEIGHT, _CONTROL, strict=False).to_numpy()
        weights, is_control = (table[name].to_numpy() if name in table.columns else None for name in (WEIGHT, _CONTROL))
        return cls(table["row"].to_numpy(), table["class"].to_numpy(), scores, "", weights, is_control)

    def to_frame(self) -> pl.DataFrame:
        """Return the table that the archive stores."""
        scores = {f"score_{label}": column for label, column in enumerate(self.scores.T, 1)}
        optional = {WEIGHT: self.weights, _CONTROL: self.is_control}
        present = {name: column for name, column in optional.items() if column is not None}
        return pl.DataFrame({"row": self.rows, "class": self.y, **scores, **present})


@dataclass(frozen=True)
class CensoredScores:
    """A model's scores of the censored rows that no control group represents. They have no labels."""

    rows: RowKeys
    weights: Floats
    scores: Floats  # a column for each rare class


def presume_positive(scores: AnyFloats) -> Labels:
    """Return each row's rare class with the highest of `scores`, for a bound or a threshold and never for a metric."""
    return np.asarray(scores.argmax(axis=1) + 1, np.int16)


def predict_unrepresented_margins(
    model: Model, trees: int | None, holdout: HoldoutPartition, encoder: Encoder
) -> Matrix:
    """Return the margins of the first `trees` of `model` on the unrepresented rows of `holdout`."""
    margins = (model.predict_margins(encoder.transform(block), trees) for block in holdout.iter_unrepresented_blocks())
    return np.concatenate([np.empty((0, len(holdout.classes.names) - 1), np.float32), *margins])


def predict_margins(models: list[tuple[Model, int | None]], matrix: HoldoutMatrix) -> list[Matrix]:
    """Return the margins on `matrix` for each pair in `models` of a model and its number of trees to use."""
    empty = np.empty((0, len(matrix.holdout.classes.names) - 1), np.float32)
    by_model = [[empty] for _ in models]
    for block in matrix:
        for margins, (model, trees) in zip(by_model, models, strict=True):
            margins.append(model.predict_margins(block, trees))
    return [np.concatenate(margins) for margins in by_model]


@dataclass(frozen=True, eq=False)
class Scorer:
    """A model with its encoder and calibrations."""

    encoder: Encoder
    model: Model
    calibrations: Sequence[Calibration]  # for each rare class

    @classmethod
    def load(cls, objects: ObjectStore, encoder: str, model: str, calibrations: Sequence[Calibration]) -> "Scorer":
        """Load the objects that the references `encoder` and `model` name from `objects`."""
        return cls(objects.read_record(encoder, Encoder), load_model(objects, model), calibrations)

    @classmethod
    def load_evaluated(cls, manifest: Manifest, objects: ObjectStore) -> "Scorer":
        """Load the evaluated model of `manifest`: the only one that may be scored on days up to its as-of."""
        evaluated = manifest.evaluated
        return cls.load(objects, evaluated.encoder, evaluated.fit.model, manifest.choice.winner.calibrations)

    @classmethod
    def load_deployed(cls, manifest: Manifest, objects: ObjectStore) -> "Scorer":
        """Load the model of `manifest` that scores new rows."""
        deployed = manifest.deployed
        return cls.load(objects, deployed.encoder, deployed.fit.model, manifest.choice.winner.calibrations)

    def predict_proba(self, matrix: Matrix) -> Floats:
        """Return the calibrated probabilities of `matrix`, with a column for each rare class."""
        if not len(matrix):
            return np.empty((0, len(self.calibrations)))
        return apply_calibration(self.model.predict_margins(matrix), self.calibrations)

    def predict_holdout(self, holdout: HoldoutPartition) -> Predictions:
        """Encode and score `holdout`."""
        matrix = HoldoutMatrix(holdout, self.encoder)
        [margins] = predict_margins([(self.model, None)], matrix)
        scores = apply_calibration(margins, self.calibrations)
        is_control = holdout.representation.mark_control_rows(rows := holdout.rows)
        return Predictions(rows, holdout.y, scores, matrix.digest, holdout.weights, is_control)

    def predict_unrepresented(self, holdout: HoldoutPartition) -> CensoredScores:
        """Encode and score the censored rows of `holdout` that no control group represents."""
        margins = predict_unrepresented_margins(self.model, None, holdout, self.encoder)
        rows, weights = holdout.representation.unrepresented_rows, holdout.representation.unrepresented_weights
        return CensoredScores(rows, weights, apply_calibration(margins, self.calibrations))

    def get_importances(self) -> dict[str, float]:
        """Return the model's feature importances by feature name."""
        names = [feature.name for feature in self.encoder.features]
        return dict(zip(names, self.model.get_importances(), strict=True))

    def explain_scores(self, matrix: Matrix, scores: Floats, count: int) -> NDArray[np.object_]:
        """Return for each row the names of the `count` features that raised its score most.

        If fewer features raised it, the rest is None.
        """
        reasons = np.full((len(matrix), count), None)
        if reasons.size:
            contributions = self.model.compute_contributions(matrix, scores.argmax(axis=1) + 1)
            top_indices = np.argsort(-contributions, axis=1, kind="stable")[:, :count]
            names = np.array([feature.name for feature in self.encoder.features], object)[top_indices]
            np.copyto(
                reasons[:, : top_indices.shape[1]],
                names,
                where=np.take_along_axis(contributions, top_indices, axis=1) > 0,
            )
        return reasons


def apply_calibration(margins: AnyFloats, calibrations: Sequence[Calibration]) -> Floats:
    """Convert `margins` to probabilities with each rare class's entry in `calibrations`."""
    slopes = np.array([calibration.slope for calibration in calibrations])
    intercepts = np.array([calibration.intercept for calibration in calibrations])
    return np.asarray(expit(margins * slopes + intercepts))


def apply_thresholds(scores: Floats, calibrations: Sequence[Calibration]) -> Mask:
    """Return whether each of `scores` reaches the alert threshold of its class."""
    return np.asarray(scores >= [calibration.threshold for calibration in calibrations])


def count_test_alerts(manifest: Manifest, objects: ObjectStore) -> float:
    """Count the test rows of `manifest` with an alert for any rare class, each by its weight."""
    evaluated, unrepresented = manifest.evaluated, manifest.evaluated.unrepresented
    if evaluated.alerts:
        return evaluated.alerts.overall.alert_count + (unrepresented.alert_weight if unrepresented else 0)
    # Formats 1 and 2 record counts only by class, where a row can count twice or not at all.
    scores = Predictions.from_frame(objects.read_frame(evaluated.predictions)).scores
    return int(apply_thresholds(scores, manifest.choice.winner.calibrations).any(axis=1).sum())


def build_score_columns(scores: Floats, classes: Classes) -> dict[str, Floats]:
    """Build the output columns for `scores`.

    `score` is the probability of any rare class. With several rare classes, each class also has its own column.
    """
    any_rare = np.minimum(1, scores.sum(axis=1))
    columns = {"score": any_rare}
    if classes.is_multiclass:
        for name, class_scores in zip(classes.names, [1 - any_rare, *scores.T], strict=True):
            columns[f"score_{name}"] = class_scores
    return columns
