"""The comparison of pending predictions with the archived rows. An ingestion and `verify` share it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np
import polars as pl

from foldproof.archive.reader import Archive
from foldproof.archive.served import FEATURE_PREFIX, MATCHES_SCHEMA, PendingBatch, find_censoring_decisions
from foldproof.data.arrays import ROW_DAY_NUMBER, ROW_POSITION, Mask, to_day_number
from foldproof.data.cache import PartitionCache
from foldproof.exceptions import Damaged, UsageError
from foldproof.modeling.scoring import Scorer, apply_thresholds
from foldproof.monitoring.served_matching import match_served_ids, match_served_rows
from foldproof.monitoring.served_tables import ServedVersion, ServedVersions
from foldproof.monitoring.skew import FeatureDifferences, compare_features, summarize_differences
from foldproof.schemas.events import LogEntry
from foldproof.schemas.partitions import HISTORY_PREFIX, TOMBSTONE
from foldproof.schemas.protocol import SkewParams
from foldproof.schemas.serving import ComparedDay, ServedBatch, SkewMetrics

_DAY_MILLISECONDS = 86_400_000
_IS_ERASED = pl.col("entity").eq_missing(TOMBSTONE)


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    """The `matches` of a comparison, whose `known` and `skipped` are all false, with its days and metrics."""

    matches: pl.DataFrame
    days: list[ComparedDay]
    metrics: SkewMetrics


@dataclass(frozen=True, eq=False)
class ServingComparer:
    """The inputs of one ingestion's comparison. `entries` are the trusted log entries before it."""

    versions: ServedVersions
    partition_cache: PartitionCache
    entries: Sequence[LogEntry]
    as_of: date
    newest: date
    params: SkewParams
    grace_days: int
    fields: Mapping[str, str]
    days: Sequence[ComparedDay]
    quarantined_days: Sequence[date] = ()

    def compare(self, pending: Sequence[PendingBatch]) -> ComparisonResult:
        """Find the archived row of each `pending` prediction, and compare the features of those that have one."""
        frames = [frame.with_columns(batch=index) for index, frame in enumerate(self.match_batches(pending))]
        if not frames:
            return ComparisonResult(pl.DataFrame(schema=MATCHES_SCHEMA), [], SkewMetrics())
        rows = pl.concat(
            frame.select("batch", "index", "row", "entity", "day", "expired", "is_censoring") for frame in frames
        )
        is_unmatched, as_of = pl.col("row").is_null() & ~_IS_ERASED, to_day_number(self.as_of)
        is_current = ~pl.col("expired")
        is_expiring = is_unmatched & is_current & (pl.col("day") <= as_of - self.grace_days)
        current_row = pl.when(is_current).then("row")
        is_missing = is_unmatched & is_current & (pl.col("day") <= as_of)
        is_quarantined = pl.col("day").is_in(list(map(to_day_number, self.quarantined_days)))
        rows = rows.with_columns(
            is_undelivered=is_missing & ~is_quarantined,
            is_quarantined=is_missing & is_quarantined,
            is_expiring=is_expiring & ~is_quarantined,
            expired=pl.col("expired") | is_expiring,
            # Without its decision, a blocked row would become a negative when it arrives.
            pending=is_unmatched & ((is_current & ~is_expiring) | pl.col("is_censoring")),
            # Of a row that was corrected and posted again, the source should have the last values.
            is_compared=current_row.is_not_null() & current_row.is_last_distinct(),
        )
        differences, mismatch_count, changed_alert_count = [], 0, 0
        for batch, frame, flags in zip(pending, frames, rows.partition_by("batch"), strict=True):
            compared = frame.filter(flags["is_compared"]).sort("row")
            if compared.height and (version := self.versions.find(batch.batch.version)):
                batch_differences, is_mismatch, is_changed = self._compare_rows(version, compared)
                differences += batch_differences
                mismatch_count += int(is_mismatch.sum())
                changed_alert_count += int(is_changed.sum())
        metrics = SkewMetrics(
            compared_count=int(rows["is_compared"].sum()),
            mismatch_count=mismatch_count,
            changed_alert_count=changed_alert_count,
            undelivered_count=int(rows["is_undelivered"].sum()),
            expired_count=int(rows["is_expiring"].sum()),
            quarantined_count=int(rows["is_quarantined"].sum()),
            features=summarize_differences(differences),
        )
        matched_days = set(rows.select(ROW_DAY_NUMBER.unique()).to_series())
        return ComparisonResult(
            rows.with_columns(known=False, skipped=False).select(MATCHES_SCHEMA.names()).cast(MATCHES_SCHEMA),
            [day for day in self.days if to_day_number(day.rows.day) in matched_days],
            metrics,
        )

    def match_rows(self, version: str, served: pl.DataFrame) -> pl.Series:
        """Return the key of the archived row of each prediction of `version` in `served`, or null."""
        served_version = self.versions.find(version)
        if served_version is None or not any(name.startswith(FEATURE_PREFIX) for name in served.columns):
            return pl.repeat(None, served.height, dtype=pl.Int64, eager=True)
        # Where the model reads no time, a posted row may be older than its `day`.
        first_day = served.select(pl.min("day")).item() - self.grace_days
        days = [day.rows for day in self.days if to_day_number(day.rows.day) >= first_day]
        return match_served_rows(served, served_version.encoder, days, self.partition_cache)

    def match_batches(self, pending: Sequence[PendingBatch]) -> list[pl.DataFrame]:
        """Return for each of `pending` the columns of its tables, with `index`, `row`, `expired` and `is_censoring`.

        The decision of a blocked or control row is matched by id even if its prediction has expired, or if its feature
        values were pruned. Such a match is `expired`, and is neither compared nor monitored.
        """
        frames = list(map(self._match_batch, pending))
        queries = [
            frame.filter("is_id_only").select("id", first_day=pl.col("day") - self.grace_days) for frame in frames
        ]
        if not any(query.height for query in queries):
            return frames
        # One pass over the days serves all batches, which accumulate if the source omits blocked rows.
        row_keys = match_served_ids(pl.concat(queries), [day.rows for day in self.days], self.partition_cache)
        matched, start = [], 0
        for frame, query in zip(frames, queries, strict=True):
            rows = frame["row"].clone().scatter(frame["is_id_only"].arg_true(), row_keys.slice(start, query.height))
            matched.append(
                frame.with_columns(row=rows, expired=frame["expired"] | (frame["is_id_only"] & rows.is_not_null()))
            )
            start += query.height
        return matched

    def _read_values(self, pending: PendingBatch) -> pl.DataFrame:
        """Read the first readable one of the tables that can match `pending`, or return null ids and entities."""
        refs = pending.batch.list_value_refs()
        for ref in reversed(refs) if pending.is_expired.all() else refs:
            with suppress(Damaged, UsageError):
                return self.versions.archive.objects.read_frame(ref)
        # Without its values a prediction cannot be matched, but its event must stay for the grace period.
        return pl.DataFrame(schema={"id": pl.String, "entity": pl.String}).clear(pending.batch.row_count)

    def _match_batch(self, pending: PendingBatch) -> pl.DataFrame:
        """Match the predictions of `pending` that can be compared, and flag as `is_id_only` those left to match."""
        batch, values = pending.batch, self._read_values(pending)
        served = (
            read_served_scores(self.versions.archive, batch).hstack(values).with_row_index("index")[pending.indices]
        )
        has_features = any(name.startswith(FEATURE_PREFIX) for name in values.columns)
        is_censoring = find_censoring_decisions(served) & (self.versions.find(batch.version) is not None)
        served = served.with_columns(expired=pl.Series(pending.is_expired), is_censoring=is_censoring)
        served = served.with_columns(is_id_only=pl.col("is_censoring") & (pl.col("expired") | (not has_features)))
        is_comparable = served.select(~(_IS_ERASED | pl.col("expired"))).to_series()
        row_keys = pl.repeat(None, served.height, dtype=pl.Int64, eager=True)
        if is_comparable.any():
            row_keys.scatter(is_comparable.arg_true(), self.match_rows(batch.version, served.filter(is_comparable)))
        # A row with a time in the future would otherwise stay pending until that time.
        last_day = pl.max_horizontal(pl.col("served_at") // _DAY_MILLISECONDS, to_day_number(batch.newest or date.min))
        return served.with_columns(row=row_keys, day=pl.min_horizontal("day", last_day + 1))

    def _compare_rows(
        self, version: ServedVersion, served: pl.DataFrame
    ) -> tuple[list[FeatureDifferences], Mask, Mask]:
        """Compare `served`, which is sorted by `row`. Also return which rows differ, and which alerts changed."""
        encoder, by_number = version.encoder, {to_day_number(day.rows.day): day for day in self.days}
        served_matrix = served.select(pl.selectors.starts_with(FEATURE_PREFIX)).to_numpy(order="c")
        offline_matrix, start = served_matrix.copy(), 0
        positions = served.select(day=ROW_DAY_NUMBER, position=ROW_POSITION)
        for part in positions.partition_by("day"):
            day = by_number[part["day"][0]]
            rows = self.partition_cache.read_rows([day.rows])
            if day.history:
                rows = rows.hstack(self.partition_cache.read_history(day.history, day.rows))
            # A feature that this ingestion does not compute keeps its served value.
            is_computed = np.array(
                [
                    self.fields.get(feature.field) == feature.kind
                    and bool(day.history or not feature.field.startswith(HISTORY_PREFIX))
                    for feature in encoder.features
                ]
            )
            fields = [feature.field for feature in np.array(encoder.features, object)[is_computed]]
            values = encoder.to_raw_matrix(
                rows.select("row", *set(fields).intersection(rows.columns))[part["position"]]
            )
            np.copyto(offline_matrix[start : start + part.height], values, where=is_computed)
            start += part.height

        lacked_labels = self._get_ingested_days(served["served_at"]) < positions["day"].to_numpy() - 1
        differences = compare_features(encoder.features, served_matrix, offline_matrix, lacked_labels, self.params)
        is_mismatch = np.logical_or.reduce([difference.is_mismatch for difference in differences])
        is_changed = np.zeros_like(is_mismatch)
        if is_mismatch.any():
            scorer = Scorer.load_deployed(version.manifest, self.versions.archive.objects)
            scores = scorer.predict_proba(encoder.transform_raw(offline_matrix[is_mismatch]))
            offline_alerts = apply_thresholds(scores, scorer.calibrations).any(axis=1)
            is_changed[is_mismatch] = offline_alerts != served["alert"].to_numpy()[is_mismatch]
        return differences, is_mismatch, is_changed

    def _get_ingested_days(self, served_at: pl.Series) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        """Return for each time in `served_at` the day number of the latest as-of whose labels the log then had."""
        ingestions = sorted(
            (entry.time.timestamp() * 1_000, to_day_number(entry.as_of))
            for entry in self.entries
            if entry.dataset and entry.as_of
        )
        days = np.maximum.accumulate([to_day_number(date.min), *(day for _, day in ingestions)])
        return days[np.searchsorted([time for time, _ in ingestions], served_at.to_numpy())]


def read_served_scores(archive: Archive, batch: ServedBatch) -> pl.DataFrame:
    """Read the table `scores` of `batch`, and check its row count."""
    scores = archive.objects.read_frame(batch.scores)
    if scores.height != batch.row_count:
        raise Damaged(f"{batch.scores} has {scores.height:,} rows, but the log says {batch.row_count:,}.")
    return scores
