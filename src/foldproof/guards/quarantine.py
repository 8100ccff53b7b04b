"""The limits of the quarantine, and the days whose labels it withholds. A run and `verify` share these functions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from scipy.special import bdtrc

from foldproof.data.arrays import to_day_number
from foldproof.data.cache import PartitionCache
from foldproof.data.label_source import LABEL_TIME_TOLERANCE
from foldproof.data.labels import NO_ENTRY
from foldproof.data.windows import WindowLayout
from foldproof.exceptions import format_count, format_list
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.schemas.quarantine import QUARANTINE, ItemKind, Quarantine, QuarantinedItem, QuarantineParams

_MAX_REPORTED_FAULTS = 5
_DAY_KINDS: tuple[ItemKind, ...] = ("day", "label_day")


@dataclass(frozen=True)
class ReferenceCounts:
    """The counts of a run's archived rows, with which the quarantined rows are compared."""

    row_count: int
    entry_count: int  # rows with a label entry
    positive_rate: float | None  # on the mature days; None without classes or labeled rows
    max_daily_rate: float = 0  # the highest positive rate of one mature day

    @classmethod
    def from_days(
        cls, days: Sequence[DailyPartition], classes: Classes | None, layout: WindowLayout
    ) -> "ReferenceCounts":
        """Count the rows of `days`."""
        mature = [day for day in days if day.day <= layout.test_split.holdout.last and day.label_counts]
        rate, max_daily_rate = None, 0.0
        if classes and mature:
            codes = classes.minority_codes
            totals = np.array([sum(day.label_counts.values()) for day in mature])
            positives = np.array(
                [sum(count for label, count in day.label_counts.items() if label.lower() in codes) for day in mature]
            )
            rate, max_daily_rate = float(positives.sum() / totals.sum()), float((positives / totals).max())
        entry_count = sum(count for day in days for label, count in day.label_counts.items() if label != NO_ENTRY)
        return cls(sum(day.row_count for day in days), entry_count, rate, max_daily_rate)


def mark_excess_days(
    items: Sequence[QuarantinedItem], archived_days: Collection[date], params: QuarantineParams
) -> list[QuarantinedItem]:
    """Return `items` with `exceeds_day_limit` set on each day that is preceded by too many other broken days.

    The window counts the days that the source has, so that the limit also holds for a weekly or monthly source.
    """
    quarantine, excess = Quarantine(items=list(items)), set[tuple[ItemKind, date | None]]()
    for kind in _DAY_KINDS:
        days = quarantine.list_days(kind)
        indices = np.searchsorted(
            [day.toordinal() for day in sorted({*archived_days, *days})], [day.toordinal() for day in days]
        )
        for day, index, first_index in zip(days[params.max_days :], indices[params.max_days :], indices, strict=False):
            if index - first_index < params.window_days:
                excess.add((kind, day))
    return [item.copy_with(exceeds_day_limit=(item.kind, item.day) in excess) for item in items]


def is_disproportionately_positive(
    row_count: int, positive_count: int, positive_rate: float | None, params: QuarantineParams
) -> bool:
    """Return whether `positive_count` of `row_count` rows are far more than `positive_rate` explains."""
    if positive_rate is None or positive_count < params.min_positives:
        return False
    is_large = positive_count >= params.min_rate_ratio * positive_rate * row_count
    return is_large and bool(bdtrc(positive_count - 1, max(row_count, positive_count), positive_rate) < params.alpha)


def is_disproportionate_day(
    row_count: int, positive_count: int, reference: ReferenceCounts, params: QuarantineParams
) -> bool:
    """Return whether a broken day is disproportionately positive, and more so than every archived day.

    Positives come in bursts, such as the cancellations of a storm, so a high rate alone does not make a day unusual.
    """
    return positive_count > reference.max_daily_rate * row_count and is_disproportionately_positive(
        row_count, positive_count, reference.positive_rate, params
    )


def find_withheld_days(
    label_days: Sequence[date],
    days: Sequence[DailyPartition],
    partition_cache: PartitionCache,
    classes: Classes | None,
    layout: WindowLayout,
    params: QuarantineParams,
) -> list[date]:
    """Find the `days` that are expected to have over `max_label_loss` of their positives reported on `label_days`.

    The lags come from the positives that were known before the test window, on the days that cannot be affected.
    Without any, every day that can be affected is withheld.
    """
    split = layout.test_split
    delay = (split.label_cutoff - split.holdout.last).days

    def list_lost_lags(day: date) -> list[int]:
        lags = (label_day - day for label_day in label_days)
        return [lag.days for lag in lags if -LABEL_TIME_TOLERANCE <= lag <= timedelta(delay)]

    if not (affected := [day.day for day in days if list_lost_lags(day.day)]):
        return []
    lags = [np.empty(0, np.int32)]
    for day in days:
        if classes and day.day <= split.train.last and day.day not in affected:
            labels = partition_cache.read_labels(day).get_snapshot(split.train_label_cutoff)
            lags.append(
                labels.get_availability_days(delay)[labels.encode_classes(classes) > 0] - to_day_number(day.day)
            )
    # A later label counts neither in the test window nor at the end of a training window.
    timely_lags = (all_lags := np.concatenate(lags))[all_lags <= delay]
    return [
        day
        for day in affected
        if not len(timely_lags) or np.isin(timely_lags, list_lost_lags(day)).mean() > params.max_label_loss
    ]


def check_quarantine(quarantine: Quarantine, reference: ReferenceCounts, params: QuarantineParams) -> list[Check]:
    """Fail with every fault if `quarantine` exceeds a limit, or else warn about what the run proceeds without."""
    if failures := list(_check_limits(quarantine, reference, params)):
        return [*create_fault_checks([item for item in quarantine.items if item.waiver is None]), *failures]
    return describe_quarantine(quarantine)


def create_fault_checks(items: Sequence[QuarantinedItem], consequence: str = "") -> list[Check]:
    """Create a failed check for each of the first findings of `items`, and one that counts the other items."""
    listed = list({tuple(item.findings): item for item in items}.values())
    checks = [
        Check(
            check=finding.check,
            status="failed",
            message=f"{finding.message} {consequence}".rstrip(),
            columns=list(finding.columns),
        )
        for finding in dict.fromkeys(finding for item in listed[:_MAX_REPORTED_FAULTS] for finding in item.findings)
    ]
    if unlisted := listed[_MAX_REPORTED_FAULTS:]:
        message = (
            f"{format_count(len(unlisted), 'more day has', 'more days have')} a fault: {_format_days(unlisted)}. "
            "Deliver or waive each."
        )
        columns = sorted({name for item in unlisted for finding in item.findings for name in finding.columns})
        checks.append(Check(check=unlisted[0].findings[0].check, status="failed", message=message, columns=columns))
    return checks


def _check_limits(quarantine: Quarantine, reference: ReferenceCounts, params: QuarantineParams) -> Iterator[Check]:
    def create_failure(problem: str, items: Sequence[QuarantinedItem], option: str = "--day") -> Check:
        message = f"{problem} Runs are refused until that is corrected"
        if days := [item.day for item in items if item.day]:
            message += f" or waived: `foldproof accept CONFIG {option} {days[-1]} --reason TEXT` waives one day"
        return Check(check=QUARANTINE, status="failed", message=f"{message}.")

    for kind, subject, option in zip(
        _DAY_KINDS, ("days are broken", "days of the label source are unreadable"), ("--day", "--silence"), strict=True
    ):
        items = quarantine.select_items(kind)
        if any(item.exceeds_day_limit for item in items):
            limit = f"At most {params.max_days} of any {params.window_days} are quarantined."
            yield create_failure(f"{len(items):,} {subject}: {_format_days(items)}. {limit}", items, option)

    rows = quarantine.select_items("rows", "undated_rows")
    for items, total, subject, option in (
        (rows, reference.row_count, "rows", "--day"),
        (quarantine.select_items("label_entries"), reference.entry_count, "label entries", "--silence"),
    ):
        count = sum(item.row_count for item in items)
        if count > (max_count := params.get_row_limit(total + count)):
            problem = f"{count:,} of {total + count:,} {subject} are unreadable. At most {max_count:,} are quarantined."
            yield create_failure(problem, items, option)

    def describe_positives(row_count: int, positive_count: int, subject: str) -> str:
        return (
            f"{positive_count:,} of the {row_count:,} {subject} are positive, where the other rows have a rate of "
            f"{reference.positive_rate:.2%}. Leaving them out would bias the model and its evaluation."
        )

    counts = sum(item.row_count for item in rows), sum(item.positive_count for item in rows)
    if is_disproportionately_positive(*counts, reference.positive_rate, params):
        yield create_failure(describe_positives(*counts, "unreadable rows"), rows)
    for item in quarantine.select_items("day"):
        if is_disproportionate_day(item.row_count, item.positive_count, reference, params):
            yield create_failure(describe_positives(item.row_count, item.positive_count, f"rows of {item.day}"), [item])


def describe_quarantine(quarantine: Quarantine) -> list[Check]:
    """Return one check for each item of `quarantine`, with its counts and its reason, and one for withheld labels."""
    checks = list(map(_describe_item, quarantine.items))
    if days := quarantine.withheld_days:
        message = (
            f"The labels of {format_count(len(days), 'day')} are withheld, since too many of their positives may be in "
            f"an unreadable label file: {format_list(map(str, days))}. Their rows are neither trained on nor evaluated."
        )
        checks.append(Check(check=QUARANTINE, status="noted", message=message, metrics={"day_count": len(days)}))
    return checks


def _describe_item(item: QuarantinedItem) -> Check:
    on_day, positives = f" of {item.day}" if item.day else "", f"{item.positive_count:,} known to be positive"
    rows = format_count(item.row_count, "readable row" if item.files else "row")
    if item.kind == "day":
        subject = f"the day {item.day}" + (f" ({rows}, {positives})" if item.row_count else "")
    elif item.kind == "label_day":
        subject = f"the label entries{on_day}, so their rows may count as negatives"
    elif item.kind == "label_entries":
        entries = format_count(item.row_count, "label entry", "label entries")
        subject = f"{entries}{on_day}, so as many rows may have a wrong label"
    else:
        subject = f"{rows}{on_day} ({positives})"
    reason = " ".join(finding.message for finding in item.findings)
    message = f"Quarantined: {subject}. {reason}"
    if item.waiver:
        message = f"Unreadable and left out: {format_list(item.files) or subject}. That is waived: {item.waiver}"
    return Check(
        check=QUARANTINE,
        status="accepted" if item.waiver else "noted",
        message=message,
        columns=list(dict.fromkeys(name for finding in item.findings for name in finding.columns)),
        metrics={"row_count": item.row_count, "positive_count": item.positive_count},
    )


def _format_days(items: Sequence[QuarantinedItem]) -> str:
    return format_list(dict.fromkeys(str(item.day or "undated rows") for item in items))
