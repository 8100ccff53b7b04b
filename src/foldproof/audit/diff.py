"""Differences between two versions."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from foldproof.config.label_sources import name_label_settings
from foldproof.data.cache import PartitionCache
from foldproof.schemas.base import Changes, diff_dicts, flatten_dict
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import DailyPartition, SourceFileRecord


@dataclass(frozen=True)
class LabelTransition:
    """The number of rows whose label changed from `before` to `after`."""

    before: str | None  # None for a row that is newly labeled
    after: str | None  # None for a label that was withdrawn
    rows: int


@dataclass
class LabelDiff:
    """The label changes among the rows that two versions share."""

    moves: list[LabelTransition] = field(default_factory=list)
    days: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # days whose rows changed, with no ids to match them by


def diff_labels(before: Manifest, after: Manifest, partition_cache: PartitionCache) -> LabelDiff:
    """Compare the labels of the rows that versions `before` and `after` share, each at its own as-of."""
    result = LabelDiff()
    transitions: Counter[tuple[str | None, str | None]] = Counter()
    previous_days = {day.day: day for day in before.days}
    for new in after.days:
        if (old := previous_days.get(new.day)) is None:
            continue
        old_labels = partition_cache.read_labels(old).get_snapshot(before.as_of).to_series().alias("before")
        new_labels = partition_cache.read_labels(new).get_snapshot(after.as_of).to_series().alias("after")
        if has_same_rows(old, new, partition_cache):
            pairs = pl.DataFrame([old_labels, new_labels])
        elif _has_ids(old, partition_cache) and _has_ids(new, partition_cache):
            pairs = pl.DataFrame([_read_ids(old, partition_cache), old_labels]).join(
                pl.DataFrame([_read_ids(new, partition_cache), new_labels]), on="id"
            )
        else:
            result.not_compared.append(str(new.day))
            continue
        changed = pairs.filter(pl.col("before").str.to_lowercase().ne_missing(pl.col("after").str.to_lowercase()))
        if changed.height:
            transitions.update(changed.select("before", "after").iter_rows())
            result.days.append(str(new.day))
    result.moves = [LabelTransition(*labels, rows) for labels, rows in transitions.most_common()]
    return result


def has_same_rows(old: DailyPartition, new: DailyPartition, partition_cache: PartitionCache) -> bool:
    """Return whether `old` and `new` hold the same rows. Labels are ignored, though a format 1 digest covers them."""
    if old.digest == new.digest:
        return True
    return old.values == new.values and partition_cache.read_row_index([old])["time"].equals(
        partition_cache.read_row_index([new])["time"]
    )


def _has_ids(day: DailyPartition, partition_cache: PartitionCache) -> bool:
    return partition_cache.objects.contains(day.values) and not _read_ids(day, partition_cache).has_nulls()


def _read_ids(day: DailyPartition, partition_cache: PartitionCache) -> pl.Series:
    return partition_cache.read_frame(day.values, day.row_count)["id"]


@dataclass(frozen=True)
class VersionDiff:
    """The differences between two versions. The field names are the JSON keys of `foldproof diff`."""

    versions: tuple[str, str]
    days: dict[str, list[str]]  # added, removed, and changed in more than their labels
    labels: Changes  # the label counts of the days that both have, where they differ
    relabelled: LabelDiff
    files: dict[str, list[str]]
    label_files: dict[str, list[str]]
    columns: dict[str, list[str]]
    settings: Changes
    libraries: Changes
    scores: Changes
    same_model: bool  # whether the deployed models are identical


def diff_versions(before: Manifest, after: Manifest, partition_cache: PartitionCache) -> VersionDiff:
    """Compare the data, settings, libraries and scores of versions `before` and `after`."""
    shared_days = _index_days(before).keys() & _index_days(after).keys()
    return VersionDiff(
        versions=(before.version, after.version),
        days=_diff_days(before, after, partition_cache),
        labels=diff_dicts(_get_label_counts(before, shared_days), _get_label_counts(after, shared_days)),
        relabelled=diff_labels(before, after, partition_cache),
        files=_diff_keys(_get_file_digests(before.sources), _get_file_digests(after.sources)),
        label_files=_diff_keys(_get_file_digests(_get_label_files(before)), _get_file_digests(_get_label_files(after))),
        columns=_diff_keys(_get_column_kinds(before), _get_column_kinds(after)),
        settings=diff_dicts(_get_settings(before), _get_settings(after)),
        libraries=diff_dicts(before.software.get_versions(), after.software.get_versions()),
        scores=diff_dicts(_get_scores(before), _get_scores(after)),
        same_model=before.model_sha256 == after.model_sha256,
    )


def _index_days(manifest: Manifest) -> dict[str, DailyPartition]:
    return {str(day.day): day for day in manifest.days}


def _diff_days(before: Manifest, after: Manifest, partition_cache: PartitionCache) -> dict[str, list[str]]:
    old, new = _index_days(before), _index_days(after)
    changes = _diff_keys(old, new)
    return changes | {
        "changed": [day for day in changes["changed"] if not has_same_rows(old[day], new[day], partition_cache)]
    }


def _get_label_counts(manifest: Manifest, days: set[str]) -> dict[str, dict[str, int]]:
    return {str(day.day): day.label_counts for day in manifest.days if str(day.day) in days}


def _get_label_files(manifest: Manifest) -> list[SourceFileRecord]:
    return manifest.label_source.sources if manifest.label_source else []


def _get_file_digests(files: list[SourceFileRecord]) -> dict[str, str]:
    return {file.name: file.sha256 for file in files}


def _get_column_kinds(manifest: Manifest) -> dict[str, str]:
    return {column.name: column.kind for column in manifest.features}


def _get_settings(manifest: Manifest) -> dict[str, Any]:
    return flatten_dict(
        name_label_settings(manifest.settings) | {"suites": manifest.suites, "method": manifest.protocol.model_dump()}
    )


def _get_scores(manifest: Manifest) -> dict[str, Any]:
    winner = manifest.choice.winner
    calibration = winner.calibrations[0]
    threshold = "never alerts" if calibration.never_alerts else calibration.threshold
    selection = {"candidate": winner.candidate.name, "trees": winner.trees, "threshold": threshold}
    return (
        selection
        | {"test window": str(manifest.evaluated.split.holdout)}
        | flatten_dict({"test": manifest.evaluated.summarize()})
    )


def _diff_keys(before: dict[str, Any], after: dict[str, Any]) -> dict[str, list[str]]:
    return {
        "added": sorted(after.keys() - before.keys()),
        "removed": sorted(before.keys() - after.keys()),
        "changed": sorted(key for key in before.keys() & after.keys() if before[key] != after[key]),
    }
