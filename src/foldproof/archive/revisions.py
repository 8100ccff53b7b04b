"""Comparison of a run's rows with their first ingested copies. A run and `verify` share it."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import polars as pl

from foldproof.archive.ingestion_index import IngestionIndex, Waiver
from foldproof.config.sections import DataSettings
from foldproof.data.arrays import Mask
from foldproof.data.cache import PartitionCache
from foldproof.data.identity import RowMatch, mark_added_rows, match_rows
from foldproof.data.labels import UNKNOWN
from foldproof.exceptions import Damaged, format_count, format_list
from foldproof.features.aggregations import read_events
from foldproof.features.spec import HOUR, FeatureSpec
from foldproof.guards.revisions import LateRows, Revision, analyze_revision, find_late_row_leak, shift_next_label
from foldproof.guards.target_leakage import get_waiver_reason
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import Classes, Column, DailyPartition, DailyRows
from foldproof.schemas.protocol import GuardParams
from foldproof.sources import casting
from foldproof.sources.tables import to_field_name
from foldproof.sources.times import AVAILABLE_TIME


@dataclass(frozen=True, eq=False)
class RevisionGuard:
    """The guard against values and rows that changed after ingestion in a way that predicts the label."""

    ingestion_index: IngestionIndex
    partition_cache: PartitionCache
    classes: Classes

    def run_checks(
        self, days: Sequence[DailyPartition], columns: Sequence[Column], accept: Mapping[str, str], limits: GuardParams
    ) -> list[Check]:
        """Check `columns` for revised values on `days`. `accept` maps waived columns to their reasons.

        A leak is reported for as long as its values differ from the first ingested ones, however many runs have seen
        them.
        """
        reasons = {to_field_name(name): reason for name, reason in accept.items()}
        revised_days = [day for day in days if self.ingestion_index.was_revised(day)]
        row_matches: dict[tuple[str, str], RowMatch] = {}
        checks, corrected = [], {}
        for column in columns if revised_days else ():
            changes = self._find_changes(revised_days, column, row_matches)
            if not changes:
                continue
            revision = analyze_revision(pl.concat(self._build_rows(day, column, changes) for day in days), limits)
            span = Window(first=min(changes), last=max(changes))
            if revision.evidence:
                checks.append(_create_revision_failure(column, span, revision, reasons.get(column.field)))
            else:
                corrected[column.name] = f"{column.name!r} in {revision.rows:,} rows from {span}"
        ambiguous_count = sum(match.ambiguous_count for match in row_matches.values())
        return [
            *checks,
            *self._check_accepted_baselines(days, columns),
            *_create_revision_warnings(corrected, ambiguous_count, bool(checks)),
        ]

    def check_late_rows(
        self,
        days: Sequence[DailyPartition],
        columns: Sequence[Column],
        data: DataSettings,
        spec: FeatureSpec | None,
        accept: Mapping[str, str],
        limits: GuardParams,
    ) -> list[Check]:
        """Check the rows that were added to `days` after their first ingestion.

        The time column stands for the rows' presence, in a finding and in either kind of waiver.
        """
        if limits.leakage.late_rows is None:
            return []
        time = Column(field=to_field_name(data.time), name=data.time, kind="number")
        waivers = self._check_accepted_baselines(days, [time])
        masks = self._unmark_corrected_rows(days, [self._mark_late_rows(day, time) for day in days])
        if not (late_days := [day.day for day, mask in zip(days, masks, strict=True) if mask.any()]):
            return waivers
        rows = self._load_late_rows(days, columns, spec, np.concatenate(masks))
        span, row_count = Window(first=late_days[0], last=late_days[-1]), int(rows.is_late.sum())
        evidence = find_late_row_leak(rows, limits)
        return [_report_late_rows(time, span, row_count, evidence, get_waiver_reason([time], accept)), *waivers]

    def _unmark_corrected_rows(self, days: Sequence[DailyPartition], masks: list[Mask]) -> list[Mask]:
        """Clear the `masks` of late rows that unreadable rows account for: those were delivered in time."""
        counts = self.ingestion_index.unreadable_counts
        masks = [mask & (mask.sum() > counts.get(day.day, 0)) for day, mask in zip(days, masks, strict=True)]
        exceeds_undated_count = sum(int(mask.sum()) for mask in masks) > counts.get(None, 0)
        return [mask & exceeds_undated_count for mask in masks]

    def _mark_late_rows(self, day: DailyPartition, time: Column) -> Mask:
        """Mark the rows that the baseline of `day` lacks, unless their `available_time` says that they came late."""
        baseline = self._find_baseline(day, time, is_stored=False) if self.ingestion_index.was_revised(day) else None
        if baseline is None or baseline.digest == day.digest or not baseline.row_count:
            return np.zeros(day.row_count, np.bool_)
        previous, current = self.partition_cache.read_rows([baseline]), self.partition_cache.read_rows([day])
        is_late = mark_added_rows(previous, current)
        if AVAILABLE_TIME in current.columns:
            # A row that claims to have been available before one of the baseline's was not.
            latest = previous.select(pl.max_horizontal(pl.selectors.by_name("time", AVAILABLE_TIME, require_all=False)))
            is_declared = (current[AVAILABLE_TIME] > current["time"]) & (
                current[AVAILABLE_TIME] >= latest.to_series().max()
            )
            is_late &= ~is_declared.fill_null(False)
        return is_late.to_numpy()

    def _load_late_rows(
        self, days: Sequence[DailyPartition], columns: Sequence[Column], spec: FeatureSpec | None, is_late: Mask
    ) -> LateRows:
        def load_column(column: Column) -> pl.Series:
            return pl.concat(self._read_values(day, column) for day in days)

        entity = load_column(Column(field="entity", name="entity", kind="category"))
        positive = pl.concat(map(self._load_labels, days))
        if spec is None:
            return LateRows(is_late, positive, [entity], partial(map, load_column, columns))
        events = read_events(spec, days, self.partition_cache)
        names = [" and ".join(map(repr, key)) or "series" for key in spec.settings.by]
        return LateRows(
            is_late,
            positive,
            [entity, *events.keys],
            partial(map, load_column, columns),
            {
                name: shift_next_label(positive, key, events.times, spec.hours[-1] * HOUR)
                for name, key in zip(names, events.keys, strict=True)
            },
        )

    def _load_labels(self, day: DailyPartition) -> pl.Series:
        """Return whether each row is positive now, or null for a row without a label."""
        y = pl.Series(self.partition_cache.read_labels(day).get_snapshot(None).encode_classes(self.classes))
        return (y > 0).set(y == UNKNOWN, None)

    def _find_changes(
        self, days: Sequence[DailyPartition], column: Column, row_matches: dict[tuple[str, str], "RowMatch"]
    ) -> dict[date, pl.Series]:
        """Return the first ingested values of `column` for each day on which it changed. Added rows keep their own."""
        changes = {}
        for day in days:
            baseline = self._find_baseline(day, column)
            if baseline is None or baseline.digest == day.digest:
                continue
            if (baseline.values, day.values) not in row_matches:
                row_matches[baseline.values, day.values] = match_rows(
                    self.partition_cache.read_rows([baseline]), self.partition_cache.read_rows([day])
                )
            positions, current = row_matches[baseline.values, day.values].positions, self._read_values(day, column)
            first = self._read_values(baseline, column).gather(positions).zip_with(positions.is_not_null(), current)
            if not first.equals(current):
                changes[day.day] = first
        return changes

    def _find_baseline(self, day: DailyPartition, column: Column, is_stored: bool = True) -> DailyRows | None:
        """Return the first readable copy of `day` that has `column`, counting from its last baseline waiver."""
        copies = [
            ingested
            for ingested in self.ingestion_index.ingested_days[day.day]
            if not is_stored or column.field in ingested.fields
        ]
        if waivers := self._list_waivers(day.day, column):
            # A waiver covers the values that the next run reads.
            since = waivers[-1].entry.sequence
            next_run_sequence = next(
                (sequence for sequence in self.ingestion_index.run_sequences if sequence > since), None
            )
            if next_run_sequence is None:
                return None
            previous_copies = [ingested for ingested in copies if ingested.entry.sequence <= next_run_sequence]
            copies = copies[max(0, len(previous_copies) - 1) :]
        for copy in copies:
            with suppress(Damaged):
                self.partition_cache.read_rows([copy.rows])
                return copy.rows
        return None

    def _list_waivers(self, day: date, column: Column) -> list[Waiver]:
        return [
            waiver
            for waiver in self.ingestion_index.waivers
            if waiver.event.scope == "baseline"
            and waiver.event.day <= day <= (waiver.event.last or day)
            and column.field in map(to_field_name, waiver.event.columns)
        ]

    def _read_values(self, day: DailyRows, column: Column) -> pl.Series:
        """Read `column` of `day`, cast to its current kind. A column that was empty on that day is not stored."""
        dtype = pl.Float64 if column.kind == "number" else pl.String
        stored = self.partition_cache.read_frame(day.values, day.row_count)
        if column.field not in stored.columns:
            return pl.repeat(None, day.row_count, dtype=dtype, eager=True)
        values = stored[column.field]
        if dtype == pl.String and values.dtype != dtype:
            return values.to_frame().select(casting.normalize_text(pl.first(), values.dtype)).to_series()
        return values.cast(dtype, strict=False)

    def _build_rows(self, day: DailyPartition, column: Column, changes: Mapping[date, pl.Series]) -> pl.DataFrame:
        current = self._read_values(day, column)
        values = {"first": changes.get(day.day, current), "now": current, "positive": self._load_labels(day)}
        return pl.DataFrame(values).with_columns(day=day.day)

    def _check_accepted_baselines(self, days: Sequence[DailyPartition], columns: Sequence[Column]) -> list[Check]:
        """Return a check for each baseline waiver that applies, so that every version that relies on one reports it."""
        checks = []
        for waiver in self.ingestion_index.waivers:
            event = waiver.event
            column_names = [column.name for column in columns if column.field in map(to_field_name, event.columns)]
            if (
                event.scope == "baseline"
                and column_names
                and event.day <= days[-1].day
                and days[0].day <= (event.last or date.max)
            ):
                message = f"The owner {event.describe()}, in place of what first arrived: {waiver.entry.reason}"
                checks.append(Check(check="restated", status="accepted", message=message, columns=column_names))
        return checks


def _create_revision_failure(column: Column, span: Window, result: Revision, reason: str | None) -> Check:
    finding = (
        f"{column.name!r} has changed in {result.rows:,} rows from {span} since they arrived, "
        f"and the change predicts the label: {result.evidence}."
    )
    metrics: dict[str, float | None] = {"rows": result.rows}
    if reason:
        message = f"{finding} That is waived: {reason}"
        return Check(check="restated", status="accepted", message=message, columns=[column.name], metrics=metrics)
    message = (
        f"{finding} A live model will never see such values. Restore those that first arrived, or `exclude` the "
        f"column. If the first delivery was the wrong one, run `{_format_accept_command(column, span)}`."
    )
    return Check(check="restated", status="failed", message=message, columns=[column.name], metrics=metrics)


def _report_late_rows(time: Column, span: Window, row_count: int, evidence: str | None, reason: str | None) -> Check:
    check = partial(Check, check="restated", metrics={"late_rows": row_count})
    finding = f"{format_count(row_count, 'row was', 'rows were')} added to {span} after those days were first ingested"
    if evidence is None:
        return check(status="passed", message=f"{finding}, and their presence does not predict the label.")
    finding += f", and their presence predicts the label: {evidence}."
    if reason:
        return check(status="accepted", message=f"{finding} That is waived: {reason}", columns=[time.name])
    message = (
        f"{finding} A live model would not have seen those rows in time. Set `available_time` in [data] to the column "
        "that says when each row reached the source, or remove the rows. "
        f"If the first delivery was incomplete, run `{_format_accept_command(time, span)}`."
    )
    return check(status="failed", message=message, columns=[time.name])


def _format_accept_command(column: Column, span: Window) -> str:
    options = f"--baseline --column {shlex.quote(column.name)} --from {span.first} --to {span.last} --reason TEXT"
    return f"foldproof accept CONFIG {options}"


def _create_revision_warnings(corrected: Mapping[str, str], ambiguous_count: int, has_leaks: bool) -> list[Check]:
    checks = []
    if corrected:
        message = f"Values changed after they arrived, but not with the label: {format_list(corrected.values())}."
        checks.append(Check(check="restated", status="noted", message=message, columns=list(corrected)))
    if ambiguous_count:
        message = (
            f"{ambiguous_count:,} rows of days that were delivered again share their time with others, so they "
            "cannot be compared with what first arrived. An `id` in [data] would allow that."
        )
        checks.append(Check(check="restated", status="noted", message=message))
    if not checks and not has_leaks:
        checks.append(Check(check="restated", status="passed", message="No value has changed since it arrived."))
    return checks
