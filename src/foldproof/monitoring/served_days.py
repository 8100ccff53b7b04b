"""The scores of a day in which served predictions replace the offline ones. An ingestion and `verify` share them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

import polars as pl

from foldproof.archive.reader import Archive
from foldproof.data.arrays import ROW_DAY, ROW_POSITION, to_day_number
from foldproof.data.cache import PartitionCache
from foldproof.data.classes import match_classes
from foldproof.data.identity import match_rows
from foldproof.monitoring.performance import (
    NO_LABELS_LAG,
    ORIGINS_SCHEMA,
    LoggedDay,
    PerformanceMonitor,
    ValuesUnavailableError,
    list_logged_days,
)
from foldproof.monitoring.prediction_log import FLAG_COLUMNS, LogPrefix, is_prospective
from foldproof.monitoring.served_comparison import read_served_scores
from foldproof.monitoring.served_tables import SCORE_COLUMNS
from foldproof.schemas.base import Window
from foldproof.schemas.ingestion import PredictionLog
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import Classes, DailyPartition, DailyRows
from foldproof.schemas.serving import ServedBatch, ServingComparison
from foldproof.sources.time_zones import find_offsets
from foldproof.sources.times import TIME_DTYPE


@dataclass(frozen=True, eq=False)
class MatchedPredictions:
    """The predictions of one batch whose rows one daily partition holds."""

    batch: ServedBatch
    version: Manifest
    day: DailyRows
    # The columns of the batch's scores and of `matches`, with `match_index`, `position` and the local `served_time`.
    frame: pl.DataFrame

    def find_known_rows(
        self, labeled: DailyPartition, classes: Classes, partition_cache: PartitionCache, *, is_new: bool
    ) -> pl.Series:
        """Return the mask of the predictions whose row had a positive entry in `labeled` when they were served.

        An entry without a time counts as known. Unless the batch `is_new`, it was signed before its rows arrived, and
        so before any entry of a day after its `newest`. On a day with decisions, every label follows the
        decision, and so the prediction. Exempting only the reviewed rows would leave out the missed positives.
        """
        if labeled.decisions:
            return pl.repeat(False, self.frame.height, eager=True)
        is_positive = pl.col("label").str.to_lowercase().is_in(list(classes.minority_codes))
        label_times = (
            partition_cache.read_label_entries(labeled)
            .filter(is_positive)
            .group_by("position")
            .agg(pl.col("label_time").fill_null(pl.lit(date.min).cast(TIME_DTYPE)).min())
        )
        # A clock that is behind the row's own day says nothing about the order.
        is_known = (pl.col("label_time") <= pl.col("served_time")) | (pl.col("served_time") < self.day.day)
        # An entry that has only a date cannot precede a prediction that was served on its row's own day.
        is_known &= (pl.col("label_time") != self.day.day) | (pl.col("served_time").dt.date() != self.day.day)
        if not is_new and self.batch.newest:
            is_known &= pl.col("label_time") < self.batch.newest + timedelta(1)
        rows = self.frame.join(label_times, on="position", how="left", maintain_order="left")
        return rows.select(pl.col("label_time").is_not_null() & is_known).to_series()


def iter_matched_predictions(
    archive: Archive, comparison: ServingComparison, matches: pl.DataFrame
) -> Iterator[MatchedPredictions]:
    """Yield the `matches` that count in monitoring, by batch and day: those of days after their version's as-of."""
    days = {day.rows.day: day.rows for day in comparison.days}
    for rows in matches.with_row_index("match_index").drop_nulls("row").filter(expired=False).partition_by("batch"):
        batch = comparison.batches[rows["batch"][0]]
        version, scores = archive.read_manifest(batch.version), read_served_scores(archive, batch)[rows["index"]]
        utc_times = pl.from_epoch(scores["served_at"], "ms").cast(TIME_DTYPE)
        offsets = find_offsets(utc_times, version.data_settings.timezone, is_utc=True)
        rows = rows.hstack(scores).with_columns(
            day=ROW_DAY,
            position=ROW_POSITION.cast(pl.UInt32),
            served_time=utc_times + pl.duration(seconds=pl.lit(offsets)),
        )
        for frame in rows.filter(pl.col("day") > version.as_of).partition_by("day"):
            yield MatchedPredictions(batch, version, days[frame["day"][0]], frame)


@dataclass(frozen=True, eq=False)
class ServedDayTables:
    """The contents of a `ServedDay`."""

    rows: DailyRows
    champion: str
    scores: pl.DataFrame
    origins: pl.DataFrame

    @property
    def prospective(self) -> bool:
        """Whether any row's score is prospective."""
        return bool(self.origins["prospective"].any())

    @property
    def versions(self) -> list[str]:
        """The versions that scored the rows, in the order of their first row."""
        return self.origins["version"].drop_nulls().unique(maintain_order=True).to_list()


@dataclass(frozen=True, eq=False)
class ServedDayBuilder:
    """The inputs of one ingestion's served days. `prediction_log` has its offline scores, and no served day yet."""

    monitor: PerformanceMonitor
    log_prefix: LogPrefix
    prediction_log: PredictionLog | None
    comparison: ServingComparison

    def iter_tables(self, matches: pl.DataFrame) -> Iterator[ServedDayTables]:
        """Yield the tables of each day in which a prediction of `matches` replaces a logged score or adds one."""
        by_day: dict[date, list[MatchedPredictions]] = {}
        for matched in iter_matched_predictions(self.log_prefix.archive, self.comparison, matches):
            by_day.setdefault(matched.day.day, []).append(matched)
        if not by_day:
            return
        window = Window(first=min(by_day), last=max(by_day))
        logs = self.log_prefix.list_prediction_logs(self.prediction_log, window.first, self.comparison.after_sequence)
        logged_days = {logged.day: logged for logged in list_logged_days(logs, window)}
        for day in sorted(by_day):
            if tables := self._merge_day(by_day[day], logged_days.get(day)):
                yield tables

    def _merge_day(self, parts: list[MatchedPredictions], logged: LoggedDay | None) -> ServedDayTables | None:
        day = parts[0].day
        champion = self.log_prefix.archive.read_manifest(logged.champion) if logged else parts[0].version
        frames = [self._build_rows(part) for part in parts if _has_same_classes(part.version, champion)]
        if not frames:
            return None
        # The first response is the one that was acted on.
        served = pl.concat(frames).unique("position", keep="first", maintain_order=True)
        previous = self._read_logged_rows(logged, day) if logged else served.clear()
        if previous is None:
            return None
        # Posting a row again after its label is known or due must not remove its prospective score.
        compared = served.join(previous, on="position", suffix="_logged")
        is_weaker = (pl.col("prospective_logged") & ~pl.col("prospective")) | (
            pl.col("known") & ~pl.col("known_logged")
        )
        served = served.join(compared.filter(pl.col("served_logged") | is_weaker), on="position", how="anti")
        if served.is_empty():
            return None
        rows = pl.concat([served, previous.select(served.columns)]).unique("position", keep="first")
        table = (
            pl.select(position=pl.int_range(day.row_count, dtype=pl.UInt32))
            .join(rows, on="position", how="left", maintain_order="left")
            .with_columns(
                pl.col("skipped").fill_null(True),
                pl.col("known", "alert", "served", "prospective").fill_null(False),
                (SCORE_COLUMNS | pl.selectors.by_name("lag")).fill_null(0),
            )
        )
        return ServedDayTables(
            day, champion.version, table.select(*FLAG_COLUMNS, SCORE_COLUMNS), table.select(ORIGINS_SCHEMA.names())
        )

    def _build_rows(self, matched: MatchedPredictions) -> pl.DataFrame:
        """Return `position` and the columns of both tables for `matched`."""
        day, newest = matched.day.day, matched.batch.newest or self.comparison.newest
        delay = min(self.comparison.label_delay, matched.version.label_delay)
        # The last day whose labels were all known when the row was served.
        label_day = pl.min_horizontal(pl.col("served_time").cast(pl.Date).cast(pl.Int32) - 1, to_day_number(newest))
        # If the clock is behind the row's day, `find_known_rows` flags every label up to `newest`.
        label_day = pl.when(pl.col("served_time") < day).then(to_day_number(newest)).otherwise(label_day)
        return matched.frame.select(
            "position",
            *FLAG_COLUMNS,
            SCORE_COLUMNS,
            version=pl.lit(matched.version.version),
            served=True,
            prospective=is_prospective(day, delay, newest),
            lag=(label_day - to_day_number(day)).clip(NO_LABELS_LAG).cast(pl.Int32),
        )

    def _read_logged_rows(self, logged: LoggedDay, day: DailyRows) -> pl.DataFrame | None:
        """Return the scored rows of `logged` with their `position` in `day`, or None if they cannot be matched."""
        rows = self.monitor.read_scores(logged).hstack(self.monitor.read_origins(logged))
        if (copy := logged.record.rows).digest == day.digest:
            rows = rows.with_row_index("position")
        elif self.log_prefix.has_values(copy) and self.log_prefix.has_values(day):
            read_rows = self.monitor.partition_cache.read_rows
            rows = rows.with_columns(position=match_rows(read_rows([day]), read_rows([copy])).positions)
        elif self.monitor.exact:
            raise ValuesUnavailableError
        else:
            return None
        return rows.drop_nulls(["position", "version"])


def _has_same_classes(version: Manifest, champion: Manifest) -> bool:
    """Return whether the scores of `version` and `champion` are probabilities of the same classes."""
    is_multiclass = version.classes.is_multiclass or champion.classes.is_multiclass
    if is_multiclass and version.classes.names != champion.classes.names:
        return False
    return match_classes(version, champion.data_settings.label, champion.classes, champion.protocol) is not None
