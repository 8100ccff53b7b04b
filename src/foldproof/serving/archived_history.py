"""The choice of the archived days and labels from which the history of new rows continues."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime

from foldproof.archive.ingestion_index import read_ingestion_index
from foldproof.archive.last_ingestion import find_history_entry
from foldproof.archive.quarantine import find_current_quarantine
from foldproof.archive.reader import Archive
from foldproof.data.windows import get_manifest_layout
from foldproof.features.spec import FeatureSpec
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.partitions import Classes, DailyPartition, DailyRows

_FRESHNESS_CHECK = "stale"
_MAX_AGE_METRIC = "allowed"
_MAX_WINDOW_TO_GAP_RATIO = 7  # a gap hardly changes the aggregations of a longer window


@dataclass(frozen=True, eq=False)
class ArchivedHistory:
    """The archived days and labels that one model's online features start from."""

    version: str | date  # the version, or else the ingestion's as-of, to name if one of the files is corrupt
    as_of: date  # the last day whose labels are known
    ingested_at: datetime  # when the log first reached `as_of`; a rerun makes the history no newer
    spec: FeatureSpec
    classes: Classes
    days: Sequence[DailyPartition]
    unlabeled_days: Sequence[DailyRows]  # the days after `days`, whose labels are not available
    first_day: date  # the first day that `days` would hold if the source had it
    has_ids: bool  # whether the days' ids are those that the model reads
    max_gap_days: int  # how many consecutive days without rows the freshness guard allows, such as a weekend
    quarantined_days: Sequence[date] = ()
    withheld_days: Sequence[date] = ()  # those of `days` whose labels the quarantine withholds

    @property
    def has_recent_gap(self) -> bool:
        """Whether the quarantine takes a substantial part of a window that the rows after `as_of` aggregate."""
        days = [*self.quarantined_days, *self.withheld_days]
        reach = min(self.spec.lookback_days, self.spec.delay + _MAX_WINDOW_TO_GAP_RATIO * len(days))
        return any((self.as_of - day).days <= reach for day in days)


def find_archived_history(archive: Archive, model: Manifest) -> ArchivedHistory:
    """Return the newest trusted days and labels that have the history features and classes of `model`."""
    newest = archive.read_dataset(find_history_entry(archive, model))
    spec = FeatureSpec.from_manifest(newest)
    assert spec, "a compatible dataset has the model's history features"
    freshness = next(check for check in newest.checks if check.check == _FRESHNESS_CHECK)
    return ArchivedHistory(
        version=newest.version if isinstance(newest, Manifest) else newest.as_of,
        as_of=newest.as_of,
        ingested_at=next(first.time for first in archive.log.entries if first.dataset and first.as_of == newest.as_of),
        spec=replace(spec, missing_key_words=model.protocol.missing_key_words).copy_time_semantics(model),
        classes=newest.classes,
        days=newest.days,
        unlabeled_days=_list_days_ingested_after(archive, newest),
        first_day=get_manifest_layout(newest).span.first,
        has_ids=bool(model.data_settings.id) and model.data_settings.id == newest.data_settings.id,
        max_gap_days=int(freshness.metrics[_MAX_AGE_METRIC] or 0),
        quarantined_days=sorted(find_current_quarantine(archive).tolerated_days - {day.day for day in newest.days}),
        withheld_days=newest.quarantine.withheld_days if newest.quarantine else (),
    )


def _list_days_ingested_after(archive: Archive, newest: DatasetRecord) -> list[DailyRows]:
    """List the days that refused ingestions archived after `newest`, up to the first that lacks a column."""
    required_fields = {column.field for column in newest.columns}
    ingestion_index, days = read_ingestion_index(archive, newest.as_of), []
    for day, (*_, last) in sorted(ingestion_index.ingested_days.items()):
        if day > newest.as_of:
            if not required_fields.issubset(last.fields) or not archive.objects.can_read(last.rows.values):
                break
            days.append(last.rows)
    return days
