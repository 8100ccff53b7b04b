"""Stored ingestion records, logged predictions and production performance."""

from collections.abc import Iterable
from datetime import date
from typing import Annotated

from pydantic import Field

from foldproof.schemas.base import Record, Ref, VersionName, Window
from foldproof.schemas.checks import Check
from foldproof.schemas.metrics import Interval
from foldproof.schemas.partitions import DailyFeatures, DailyRows

PERFORMANCE_DROP = "shortfall"
ALERT_RATE = "alert_rate"
UNMONITORED = "unwatched"
ALARMS = (PERFORMANCE_DROP, ALERT_RATE, UNMONITORED)


def filter_alarms(checks: Iterable[Check]) -> list[Check]:
    """Return the `checks` that are monitoring alarms."""
    return [check for check in checks if check.check in ALARMS]


class ScoredDay(Record):
    """The champion's logged predictions for one daily partition."""

    rows: DailyRows  # the copy that was scored
    scores: Ref
    prospective: Annotated[bool, Field(alias="sealed")]  # whether it was scored before its labels were due
    history: DailyFeatures | None = None  # the history features at scoring time

    def list_history_refs(self) -> list[str]:
        """Return the reference of the history features, if there are any."""
        return [self.history.features] if self.history else []


class PredictionLog(Record):
    """The current champion's predictions for the daily partitions that one run ingested."""

    champion: VersionName
    newest: date  # the latest day in the data source, the label source or the log
    days: list[ScoredDay]
    # Why the champion could not score any partition.
    incompatibility_reason: Annotated[str | None, Field(alias="obstacle")] = None

    def list_refs(self) -> list[str]:
        """Return the references of each partition's rows, history features and scores."""
        return [ref for day in self.days for ref in (*day.rows.list_refs(), *day.list_history_refs(), day.scores)]


class PerformanceMetrics(Record):
    """The row counts and average precision of a set of predictions."""

    rows: int
    positives: int
    average_precision: Interval | None  # None if all rows are of one class


class PerformancePeriod(Record):
    """The production performance and test baseline of scored days whose labels are final."""

    window: Window
    champions: list[VersionName]
    prospective: Annotated[bool, Field(alias="sealed")]
    # Positives that were already labeled at ingestion, which a prospective score excludes.
    prelabeled_count: Annotated[int, Field(alias="known")]
    production: Annotated[PerformanceMetrics, Field(alias="forward")]
    # The mean of the champions' test metrics, weighted by the production rows that each scored.
    baseline: Annotated[PerformanceMetrics, Field(alias="promised")]

    @property
    def kind(self) -> str:
        """The period's type for display: "prospective" or "retrospective"."""
        return "prospective" if self.prospective else "retrospective"


class AlertRate(Record):
    """The alert rate in production and on the test rows. It needs no labels."""

    window: Window
    rows: int
    alerts: int
    test_row_count: Annotated[float, Field(alias="tested_rows")]  # weighted like the test baseline
    test_rate: Annotated[float, Field(alias="tested")]  # the fraction of test rows that raised an alert

    @property
    def rate(self) -> float:
        """The fraction of production rows that raised an alert."""
        return self.alerts / self.rows


class ProductionPerformance(Record):
    """The production performance as of one run."""

    # Log entries up to this sequence number are untrusted and excluded.
    after_sequence: Annotated[int, Field(alias="after")] = 0
    overall: Annotated[PerformancePeriod | None, Field(alias="headline")] = None
    recent: PerformancePeriod | None = None  # the newest days of `overall`
    alert_rate: AlertRate | None = None


class IngestionRecord(Record):
    """The daily partitions that one run ingested.

    They hold no labels, so this record is stored even if the run is refused because of its labels.
    """

    days: list[DailyRows]  # new partitions, and those whose values differ from every previous ingestion
    # The features that were read; one that a partition lacks had only missing values.
    fields: list[str] = []  # noqa: RUF012
    # The days for which a data-quality check gave a warning or was waived.
    anomalous_days: Annotated[list[date], Field(alias="odd")] = []  # noqa: RUF012
    prediction_log: Annotated[PredictionLog | None, Field(alias="sealing")] = None

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to store."""
        return not (self.days or self.prediction_log)

    def list_refs(self) -> list[str]:
        """Return the references of the partitions and the prediction log."""
        refs = [ref for day in self.days for ref in day.list_refs()]
        return [*refs, *self.prediction_log.list_refs()] if self.prediction_log else refs

    def list_prunable_refs(self) -> list[str]:
        """Return the references of the row values and history features, which `prune` may delete."""
        refs = [day.values for day in self.days]
        for scored in self.prediction_log.days if self.prediction_log else ():
            refs += [scored.rows.values, *scored.list_history_refs()]
        return refs
