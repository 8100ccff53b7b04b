"""Verification that imputed labels occur only in training, and are the scores that earlier champions logged."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from foldproof.audit.monitoring import MonitoringAuditor
from foldproof.audit.version import ArchivedVersion
from foldproof.data.arrays import get_row_day_numbers, to_day_number
from foldproof.data.imputation import Imputation, impute_labels
from foldproof.data.partitions import Fold
from foldproof.monitoring.logged_scores import LoggedScores
from foldproof.monitoring.performance import LabelView, ValuesUnavailableError
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.schemas.base import get_version_as_of


def verify_imputations(version: ArchivedVersion, monitoring: MonitoringAuditor) -> Iterator[str]:
    """Yield the discrepancies in the imputed labels and control group weights of each fitted split of `version`."""
    manifest, archive = version.manifest, monitoring.archive
    entry, params = archive.versions[manifest.version].entry, manifest.protocol.imputation
    logged_scores = LoggedScores(
        monitoring.monitor,
        LogPrefix(archive, entry.sequence),
        LabelView.from_manifest(manifest),
        monitoring.read_prediction_log(entry),
        manifest.production.after_sequence if manifest.production else 0,
    )
    for split in (*manifest.folds, *manifest.list_final_models()):
        fold, stored = version.get_fold(split), None
        if record := split.imputation:
            stored = Imputation.load(record, archive.objects)
            if (record.row_count, record.versions) != (stored.labels.height, stored.versions):
                yield f"{fold.name}: its imputed labels have another count or other versions than it states."
            yield from _verify_imputed_rows(fold, stored.labels)
        with suppress(ValuesUnavailableError):
            derived = impute_labels(fold.train, logged_scores.get_scores, params) if params else None
            if not _is_equal(stored, derived):
                yield f"{fold.name}: its imputed labels and control weights are not those that the logged scores give."


def _verify_imputed_rows(fold: Fold, labels: pl.DataFrame) -> Iterator[str]:
    """Check the rows and versions of the imputed `labels`, which is possible even if they cannot be derived again."""
    rows = labels["row"].to_numpy()
    if foreign_count := len(rows) - len(np.intersect1d(rows, fold.train.censored_rows)):
        yield f"{fold.name}: {foreign_count:,} imputed labels are not for a censored row of its training window."
    for (name,), part in labels.group_by("version"):
        if get_row_day_numbers(part["row"].to_numpy()).min() <= to_day_number(get_version_as_of(str(name))):
            yield f"{fold.name}: labels are imputed by {name}, whose as-of does not precede their rows."


def _is_equal(stored: Imputation | None, derived: Imputation | None) -> bool:
    """Compare two imputations, with a tolerance in their weights for another platform's arithmetic."""
    if stored is None or derived is None:
        return stored is derived
    return all(
        table.drop("weight").equals(other.drop("weight")) and np.allclose(table["weight"], other["weight"], 1e-9, 0)
        for table, other in zip(stored, derived, strict=True)
    )
