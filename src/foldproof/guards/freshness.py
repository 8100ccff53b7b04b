"""Checks of the source's freshness, timestamp outliers, undated rows and skipped files."""

from collections.abc import Callable
from datetime import UTC, date, datetime

import polars as pl

from foldproof.config.types import load_zone
from foldproof.data.windows import WindowLayout
from foldproof.exceptions import create_refusal, format_count, format_list
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.sources.files import SUFFIXES
from foldproof.sources.outliers import SourceDays, get_longest_gap, separate_outlier_days
from foldproof.sources.source import Source
from foldproof.sources.statistics import count_rows_by_day
from foldproof.sources.tables import FILE_ROW


def get_source_days(source: Source, as_of: date | None = None, now: datetime | None = None) -> SourceDays:
    """Return the days of `source` up to `as_of`, with the timestamp outliers at either end separated."""
    rows_by_day = count_rows_by_day(source.file_statistics.values())
    known = {day: rows for day, rows in rows_by_day.items() if as_of is None or day <= as_of}
    return separate_outlier_days(known, _get_today(source, now))


def get_newest_day(source: Source, now: datetime | None = None) -> date:
    """Return the newest day of `source` that has ended in the source's time zone."""
    today = _get_today(source, now)
    days = sorted({*get_source_days(source, now=now).days, *source.unreadable_days})
    if days[0] >= today:
        problem = f"No day of the source has ended: it begins on {days[0]}. Wait for that, or name a day with --as-of."
        raise create_refusal("source", problem)
    return max(day for day in days if day < today)


def check_timestamp_outliers(source: Source, as_of: date | None) -> list[Check]:
    """Check for rows that are dated far before or after the other days of `source`."""
    source_days = get_source_days(source, as_of)
    return [*_check_late_outliers(source, source_days), *_check_early_outliers(source, source_days)]


def check_freshness(source: Source, as_of: date, layout: WindowLayout) -> Check:
    """Check that the newest day of `source` is at most `max_age` days before `as_of`.

    Without `max_age`, the limit is the longest gap between training days, such as a weekend.
    """
    training, max_age = layout.test_split.train, source.data.max_age
    # The day of an unreadable file was delivered, and the quarantine limits how many there may be.
    days = sorted({*get_source_days(source, as_of).days, *(day for day in source.unreadable_days if day <= as_of)})
    before = [day for day in days if day < training.first][-1:]
    after = [day for day in days if day > training.last][:1]
    inside = [day for day in days if day in training]
    longest_gap = get_longest_gap([*before, *inside, *after]) if inside else 0
    max_gap = longest_gap if max_age is None else max_age
    age = (as_of - days[-1]).days if days else 0

    metrics: dict[str, float | None] = {"age": age, "allowed": max_gap}
    if age <= max_gap:
        message = f"The newest day is {format_count(age, 'day')} before as-of, and the limit is {max_gap}."
        return Check(check="stale", status="passed", message=message, metrics=metrics)
    reason = "the longest gap between training days" if max_age is None else "`max_age`"
    message = (
        f"The source is stale: its newest day is {days[-1]}, {format_count(age, 'day')} before the as-of {as_of}, "
        f"and {reason} allows {max_gap}. Deliver the missing days or, if that lag is normal, "
        f'set max_age = "{age}d" in [data].'
    )
    return Check(check="stale", status="failed", message=message, metrics=metrics)


def report_omissions(source: Source, section: str, log: Callable[[str], None]) -> list[Check]:
    """Warn about the rows without a time and the skipped files in the source of `section`, such as "[data]".

    The warnings also go to `log`, because a run that ends as unchanged returns only its version's checks.
    """
    checks = [*check_undated_rows(source, section), *report_skipped_files(source, section)]
    for check in checks:
        log(check.message)
    return checks


def check_undated_rows(source: Source, section: str) -> list[Check]:
    """Warn about the rows of `source` that were left out because they have no time."""
    files = {
        source.get_file_name(identity): statistics.undated_count
        for identity, statistics in source.file_statistics.items()
        if statistics.undated_count
    }
    rows = format_count(sum(files.values()), "row without a time was", "rows without a time were")
    message = f"{section} source: {rows} left out, in {format_list(files)}."
    return [Check(check="undated", status="noted", message=message)] if files else []


def report_skipped_files(source: Source, section: str) -> list[Check]:
    """Warn about the files of `source` that were skipped because of their names."""
    names = source.skipped_names
    message = (
        f"{section} source: {format_count(len(names), 'file was', 'files were')} skipped: {format_list(names)}. "
        f"A file is read if its name ends in one of {', '.join(SUFFIXES)}, contains no .tmp., and no part of its path "
        "starts with _ or ~. Rename those that hold rows; move the others, or narrow `source` with a glob."
    )
    check = Check(check="skipped_files", status="noted", message=message, metrics={"file_count": len(names)})
    return [check] if names else []


def report_unused_files(source: Source, span: Window) -> list[Check]:
    """Warn about the unreadable files of `source` that have no day in `span`, and so are not quarantined."""
    names = [file.name for file in source.unreadable_files if not any(day in span for day in file.days)]
    message = (
        f"{source.data.section_name} source: {format_count(len(names), 'file is', 'files are')} unreadable, but seem "
        f"to hold no day from {span}: {format_list(names)}. Deliver each again, or remove it."
    )
    return [Check(check="skipped_files", status="noted", message=message)] if names else []


def _get_today(source: Source, now: datetime | None) -> date:
    return (now or datetime.now(UTC)).astimezone(load_zone(source.data.timezone)).date()


def _check_late_outliers(source: Source, source_days: SourceDays) -> list[Check]:
    """Warn about a few rows just after the newest day, which crossed midnight. Fail for rows further out."""
    if not source_days.late_outliers:
        return []
    newest, columns = source_days.days[-1], [source.data.time]
    max_gap = max(get_longest_gap(source_days.days[-365:]), source.data.max_age or 0)
    if outlier_days := [day for day in source_days.late_outliers if get_longest_gap([newest, day]) > max_gap]:
        message = (
            f"{_locate_first_row(source, outlier_days)}: the time lies {(outlier_days[0] - newest).days:,} days "
            f"after {newest}, where the source's other rows end. Correct it or remove the row. If it is right, keep "
            "such rows out of the source until the days before them have come or, after a real pause, take the older "
            "rows out."
        )
        return [Check(check="strays", status="failed", message=message, columns=columns)]
    location = _locate_first_row(source, source_days.late_outliers)
    message = f"{location}: too few rows lie after {newest} to count as a delivered day."
    return [Check(check="strays", status="noted", message=message, columns=columns)]


def _check_early_outliers(source: Source, source_days: SourceDays) -> list[Check]:
    """Warn about rows long before the oldest day, unless they form a sparse start that leads up to it."""
    if not source_days.early_outliers:
        return []
    oldest = source_days.days[0]
    max_gap = get_longest_gap(source_days.days[:365]) + 7
    if get_longest_gap([*source_days.early_outliers, oldest]) <= max_gap:
        return []
    outlier_days = [day for day in source_days.early_outliers if get_longest_gap([day, oldest]) > max_gap]
    message = (
        f"{_locate_first_row(source, outlier_days)}: the time lies {(oldest - outlier_days[0]).days:,} days "
        f"before {oldest}, where the source's other rows begin. If it is wrong, correct it or remove the row."
    )
    return [Check(check="strays", status="noted", message=message, columns=[source.data.time])]


def _locate_first_row(source: Source, days: list[date]) -> str:
    """Describe the location of the first row on `days`, such as "a.csv, line 7 (and 2 more)"."""
    table = source.read_table(source.days[days[0]][0])
    position = table.frame.filter(pl.col("day") == days[0])[FILE_ROW][0]
    row_count = sum(
        count
        for statistics in source.file_statistics.values()
        for day, count in zip(statistics.days, statistics.row_counts, strict=True)
        if day in days
    )
    suffix = f" (and {row_count - 1:,} more)" if row_count > 1 else ""
    return f"{table.name}, {table.locate_row(position)}{suffix}"
