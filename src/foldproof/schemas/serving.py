"""Stored records of the predictions that the API served, and of their comparison with offline features."""

from datetime import date
from typing import Annotated

from pydantic import Field

from foldproof.schemas.base import Record, Ref, VersionName
from foldproof.schemas.partitions import DailyFeatures, DailyRows
from foldproof.schemas.protocol import SkewParams

SERVING_SKEW = "serving_skew"
ONLINE_STORE = "online_store"
SERVING_CHECKS = (SERVING_SKEW, ONLINE_STORE)


class StoreCheckpoint(Record):
    """The position in the online store up to which predictions are signed."""

    log_id: str  # empty if nothing was ever appended
    last_sequence: int
    as_of: date  # of the last ingestion when the store was read
    is_intact: bool = True  # false while the store has a loss that no replica has recorded
    # A table with the `sequence` of each prediction up to `last_sequence` that is not signed yet.
    deferred: Ref | None = None


class ServedBatch(Record):
    """The predictions of one version that one ingestion signed. Its tables have the same rows."""

    version: VersionName
    log_id: str
    row_count: Annotated[int, Field(ge=1)]
    # The latest day in the sources or the log at signing. None if the ingestion was refused before it read them.
    newest: date | None
    decided_count: int = 0  # the predictions with an action. If any has one, `scores` has `blocked` and `propensity`.
    scores: Ref
    values: Ref
    # `id` and `entity` of the blocked and control rows, null in the others. `prune` keeps it while a row is pending.
    ids: Ref | None = None

    def list_value_refs(self) -> list[str]:
        """Return the references of the tables with posted values."""
        return [self.values, *([self.ids] if self.ids else [])]


class ComparedDay(Record):
    """The copy of a daily partition in which served rows were found."""

    rows: DailyRows
    history: DailyFeatures | None

    def list_value_refs(self) -> list[str]:
        """Return the references of the row values and history features."""
        return [self.rows.values, *([self.history.features] if self.history else [])]


class FeatureSkew(Record):
    """The differences between the served and the offline values of one feature."""

    name: str
    is_history: bool
    mismatch_count: int
    material_count: int  # the mismatches that count toward an alarm
    # The median of |served - offline| / |offline|. None if each mismatch involves a category, a missing value or 0.
    relative_difference: float | None


class SkewMetrics(Record):
    """The counts of one comparison."""

    compared_count: int = 0  # archived rows
    mismatch_count: int = 0  # those in which any feature differs
    changed_alert_count: int = 0  # those whose offline features give another alert
    undelivered_count: int = 0  # predictions of days up to as-of whose row is not archived
    expired_count: int = 0  # those among them whose grace period ended with this comparison
    quarantined_count: int = 0  # predictions of quarantined days, which do not count as undelivered
    features: list[FeatureSkew] = []  # noqa: RUF012  # the most mismatches first


class ServingComparison(Record):
    """The comparison of all pending predictions with the archived rows."""

    as_of: date
    newest: date  # see `PredictionLog`
    label_delay: int
    params: SkewParams
    grace_days: Annotated[int, Field(ge=0, le=366)]
    after_sequence: int  # log entries up to this sequence number are untrusted and excluded
    fields: dict[str, str]  # the kind of each feature that the ingestion computes, by field
    batches: list[ServedBatch]  # including those of previous ingestions, which own their tables
    days: list[ComparedDay]
    quarantined_days: list[date] = []  # noqa: RUF012
    matches: Ref
    metrics: SkewMetrics


class ServingRecord(Record):
    """The result of reading the online store in one ingestion."""

    checkpoint: StoreCheckpoint
    batches: list[ServedBatch] = []  # noqa: RUF012
    comparison: ServingComparison | None = None  # None for a backfill, or if no day could be read

    def list_refs(self) -> list[str]:
        """Return the references of all tables."""
        refs = [*filter(None, [self.checkpoint.deferred]), *(batch.scores for batch in self.batches)]
        if self.comparison:
            refs += [self.comparison.matches, *(day.rows.index for day in self.comparison.days)]
        return [*refs, *self.list_prunable_refs()]

    def list_prunable_refs(self) -> list[str]:
        """Return the references of the served and the offline values, which `prune` may delete."""
        days = self.comparison.days if self.comparison else []
        refs = [ref for batch in self.batches for ref in batch.list_value_refs()]
        return [*refs, *(ref for day in days for ref in day.list_value_refs())]
