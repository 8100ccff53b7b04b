"""Tables of the rows behind one fit of a version, by default that of the evaluated model."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

from foldproof.archive.writer import require_outside_archives
from foldproof.audit.version import ArchivedVersion, find_fit
from foldproof.data.arrays import ROW_KEY_TEXT
from foldproof.data.imputation import Imputation
from foldproof.data.partitions import Partition
from foldproof.data.weights import WEIGHT, concat_weights
from foldproof.modeling.models import load_model
from foldproof.modeling.scoring import (
    HoldoutMatrix,
    Predictions,
    apply_calibration,
    build_score_columns,
    predict_margins,
)
from foldproof.sampling.provenance import SampleProvenance, build_synthetic_rows
from foldproof.schemas.fits import FitRecord, FoldRecord, ImputationRecord
from foldproof.schemas.manifest import EvaluatedModel, RefitModel
from foldproof.system.outputs import write_atomically


def build_lineage_tables(version: ArchivedVersion, fit_name: str | None = None) -> dict[str, pl.DataFrame]:
    """Build the tables `rows`, `synthetic`, `voters`, `removed` and `predictions` of the fit `fit_name`.

    A fit with imputed labels also has the table `imputed`.
    """
    record, fit = find_fit(version.manifest, fit_name)
    fold, classes = version.get_fold(record), version.manifest.classes
    holdout_role = "validation" if isinstance(record, FoldRecord) else "test"
    rows = pl.concat([*_list_real_rows(fold.train, "train"), *_list_real_rows(fold.holdout, holdout_role)])

    def decode_labels(y: pl.Series) -> pl.Series:
        return pl.Series(classes.names).gather(y) if classes.is_multiclass else y

    rows = rows.with_columns(row_id=_format_row_ids(rows), label=decode_labels(rows["y"]))
    weights = concat_weights([(partition.weights, len(partition.y)) for partition in (fold.train, fold.holdout)])
    weight_column = {} if weights is None else {WEIGHT: weights}
    ids, stored = rows.select("row", "row_id"), _load_predictions(version, record, fit)
    scores = build_score_columns(Predictions.from_frame(stored).scores, classes)
    predictions = stored.join(ids, on="row", maintain_order="left")
    return {
        "rows": rows.select("row_id", "role", "time", "label", **weight_column),
        **_build_synthetic_tables(version, record, fit, ids),
        **(
            {"imputed": _build_imputed_table(fold.train, record.imputation)}
            if record.imputation and record.imputed_count
            else {}
        ),
        "predictions": predictions.select("row_id", label=decode_labels(stored["class"]))
        .hstack(pl.DataFrame(scores))
        .hstack(stored.select(pl.selectors.by_name(WEIGHT, require_all=False))),
    }


def _build_imputed_table(training: Partition, record: ImputationRecord) -> pl.DataFrame:
    imputation = Imputation.load(record, training.partition_cache.objects)
    blocks = training.iter_selected_blocks(imputation.labels["row"].to_numpy())
    rows = pl.concat(block.select("row", "id", "time") for block in blocks)
    scores = build_score_columns(imputation.probabilities[:, 1:], training.classes)
    return rows.select(row_id=_format_row_ids(rows), time="time", **scores).hstack(
        imputation.labels["version", "weight"]
    )


def _load_predictions(
    version: ArchivedVersion, record: FoldRecord | EvaluatedModel | RefitModel, fit: FitRecord
) -> pl.DataFrame:
    """Return the holdout predictions of `fit`. A fold's are recomputed as in selection, and a refit has none."""
    manifest, objects = version.manifest, version.partition_cache.objects
    if not isinstance(record, FoldRecord):
        stored = objects.read_frame(manifest.evaluated.predictions)
        return stored if record is manifest.evaluated else stored.clear()
    result = next(
        candidate_result
        for candidate_result in manifest.choice.all_results
        if candidate_result.candidate == fit.candidate
    )
    holdout, encoder = (
        version.get_fold(record).holdout,
        version.get_encoded_partition(record).encoder.select_candidate_features(fit.candidate),
    )
    [margins] = predict_margins([(load_model(objects, fit.model), result.trees)], HoldoutMatrix(holdout, encoder))
    scores = apply_calibration(margins, result.calibrations)
    return Predictions(holdout.rows, holdout.y, scores, weights=holdout.weights).to_frame()


def write_lineage(
    version: ArchivedVersion, directory: Path, force: bool = False, fit_name: str | None = None
) -> dict[str, int]:
    """Write the lineage tables to `directory` as Parquet, and return the row count of each file.

    No file is replaced until all are checked and written.
    """
    tables = {directory / f"{name}.parquet": table for name, table in build_lineage_tables(version, fit_name).items()}
    with ExitStack() as pending_writes:
        for path, table in tables.items():
            require_outside_archives(path)
            table.write_parquet(pending_writes.enter_context(write_atomically(path, force=force, private=True)))
    return {str(path): table.height for path, table in tables.items()}


def _list_real_rows(partition: Partition, role: str) -> list[pl.DataFrame]:
    return [block.select("row", "id", "time", "y", role=pl.lit(role)) for block in partition.iter_blocks()]


def _format_row_ids(rows: pl.DataFrame) -> pl.Series:
    """Return the user's ids, as integers if all are; without ids, return "day:position" keys."""
    if rows["id"].has_nulls():
        return rows.select(ROW_KEY_TEXT).to_series()
    numbers = rows["id"].cast(pl.Int64, strict=False)
    return numbers if numbers.cast(pl.String).equals(rows["id"]) else rows["id"]


def _build_synthetic_tables(
    version: ArchivedVersion, record: FoldRecord | EvaluatedModel | RefitModel, fit: FitRecord, ids: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    encoded = version.get_encoded_partition(record)
    provenance = version.load_provenance(record, fit) or SampleProvenance.create_empty()
    synthetic_blocks = (
        [rows for rows, _ in build_synthetic_rows(provenance, encoded.minority, encoded.encoder)] if provenance else []
    )
    features = encoded.encoder.decode(np.concatenate([np.empty((0, len(encoded.encoder.features))), *synthetic_blocks]))
    steps, neighbor_indices, removed = provenance.to_tables()
    features = features.rename({name: f"{name} (feature)" for name in steps.columns if name in features.columns})

    def replace_keys_with_ids(table: pl.DataFrame, *columns: str) -> pl.DataFrame:
        for column in columns:
            positions = ids["row"].search_sorted(table[column])
            table = table.with_columns(ids["row_id"].gather(positions).alias(column))
        return table

    return {
        "synthetic": replace_keys_with_ids(steps, "parent_a", "parent_b").hstack(features),
        "voters": replace_keys_with_ids(neighbor_indices, "parent", "voter"),
        "removed": replace_keys_with_ids(removed, "row").rename({"row": "row_id"}),
    }
