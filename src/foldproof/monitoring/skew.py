"""Training-serving skew: the differences between served and offline feature values, as pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foldproof.data.arrays import Floats, Mask
from foldproof.data.encoding import RawMatrix
from foldproof.schemas.partitions import HISTORY_PREFIX, Column
from foldproof.schemas.protocol import SkewParams
from foldproof.schemas.serving import FeatureSkew

_LABEL_FEATURE_PREFIXES = tuple(
    f"{HISTORY_PREFIX}{kind}/" for kind in ("positives", "share", "last positive", "last negative", "run")
)


@dataclass(frozen=True, eq=False)
class FeatureDifferences:
    """The rows in which the served value of one feature differs from the offline one."""

    feature: Column
    is_mismatch: Mask
    material_count: int
    relative_differences: Floats  # of the mismatches between two numbers, unless the offline one is 0


def compare_features(
    features: Sequence[Column], served: RawMatrix, offline: RawMatrix, lacked_labels: Mask, params: SkewParams
) -> list[FeatureDifferences]:
    """Compare `served` with `offline`, which have a column for each of `features`.

    `lacked_labels` marks the rows that were served before the previous day was ingested. A difference in their label
    features is a mismatch, but not a material one, since every nightly schedule has such rows.
    """
    differences = []
    for feature, served_values, offline_values in zip(features, served.T, offline.T, strict=True):
        served_values, offline_values = served_values.astype(np.float64), offline_values.astype(np.float64)
        distance, magnitude = np.abs(served_values - offline_values), np.abs(offline_values)
        has_one_value = np.isnan(served_values) != np.isnan(offline_values)
        if feature.kind == "category":
            is_mismatch = is_material = has_one_value | (distance > 0)
            is_numeric = np.zeros_like(is_mismatch)
        else:
            is_mismatch = has_one_value | (distance > params.relative_tolerance * magnitude)
            present = offline_values[~np.isnan(offline_values)]
            deviation = np.abs(present - present.mean()).mean() if present.size else 0
            is_material = is_mismatch & (has_one_value | (distance > params.material_deviations * deviation))
            is_numeric = is_mismatch & ~has_one_value & (magnitude > 0)
        if feature.field.startswith(_LABEL_FEATURE_PREFIXES):
            is_material = is_material & ~lacked_labels
        relative = distance[is_numeric] / magnitude[is_numeric]
        differences.append(FeatureDifferences(feature, is_mismatch, int(is_material.sum()), relative))
    return differences


def summarize_differences(differences: Sequence[FeatureDifferences]) -> list[FeatureSkew]:
    """Combine the `differences` of each feature that has any, with the most mismatches first."""
    by_field: dict[str, list[FeatureDifferences]] = {}
    for difference in differences:
        if difference.is_mismatch.any():
            by_field.setdefault(difference.feature.field, []).append(difference)
    features = []
    for field, parts in by_field.items():
        relative = np.concatenate([part.relative_differences for part in parts])
        features.append(
            FeatureSkew(
                name=parts[0].feature.name,
                is_history=field.startswith(HISTORY_PREFIX),
                mismatch_count=sum(int(part.is_mismatch.sum()) for part in parts),
                material_count=sum(part.material_count for part in parts),
                # Two digits describe a fault, and disclose no row's value.
                relative_difference=float(f"{np.median(relative):.2g}") if relative.size else None,
            )
        )
    return sorted(features, key=lambda feature: -feature.mismatch_count)
