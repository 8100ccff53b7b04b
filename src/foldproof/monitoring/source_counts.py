"""Daily counts of each of several label sources, for `label_volume`. A run and `verify` share them."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import numpy as np

from foldproof.config.sections import LabelSource
from foldproof.data.cache import PartitionCache
from foldproof.data.label_source import select_source
from foldproof.data.labels import DailyLabels
from foldproof.guards.label_volume import DailyCounts, LabelHistory
from foldproof.guards.source_volume import SourceHistory, check_source_volume
from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import LabelVolumeParams
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.sources.label_sources import attribute_checks


class CountedDay(NamedTuple):
    """A daily partition, with the date and the classes by which its labels are read."""

    day: DailyPartition
    as_of: date
    classes: Classes


def check_source_volumes(
    label_sources: Sequence[LabelSource],
    total: LabelHistory,
    days: Sequence[CountedDay],
    partition_cache: PartitionCache,
    params: LabelVolumeParams,
) -> list[Check]:
    """Return the failures of `label_volume` for each of `label_sources`. `total` is the history of all together."""
    records: dict[str | None, list[tuple[int, ...]]] = {source.name: [] for source in label_sources}
    for day, as_of, classes in days:
        entries = partition_cache.read_label_entries(day)
        if "source" not in entries.columns:  # a day of a version from before [[labels]]
            continue
        merged = partition_cache.read_labels(day).get_snapshot(as_of).encode_classes(classes)
        for name, source_records in records.items():
            labels = DailyLabels.from_entries(day.day, day.row_count, select_source(entries, name), None)
            y = labels.get_snapshot(as_of).encode_classes(classes)
            counts = map(np.count_nonzero, (y == 0, y > 0, (y <= 0) & (merged != 0)))
            source_records.append((day.day.toordinal(), day.row_count, *map(int, counts)))

    checks = []
    for settings in label_sources:
        ordinals, row_counts, negatives, positives, diverted = np.array(records[settings.name]).reshape(-1, 5).T
        if settings.absent_is_negative:
            negatives = row_counts - positives
        history = replace(
            total,
            counts=DailyCounts(ordinals, row_counts, np.column_stack([negatives, positives])),
            waivers=[waiver for waiver in total.waivers if waiver.event.covers_source(settings.name)],
            source_name=settings.name,
        )
        diverted_counts = DailyCounts(ordinals, row_counts, np.column_stack([row_counts - diverted, diverted]))
        failures = check_source_volume(SourceHistory(settings, history, diverted_counts), params)
        checks += attribute_checks(failures, settings)
    return checks
