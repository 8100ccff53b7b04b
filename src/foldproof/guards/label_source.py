"""Checks that a label source matches the rows and has no outage. Either fault makes positives look negative."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.special import bdtrc

from foldproof.config.sections import LabelSource
from foldproof.exceptions import format_count
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.protocol import IngestionLimits

_MIN_ENTRIES = 10
_RECENT_DAYS = 7
_MIN_GAPS = 8
_MIN_POSITIVE_GAPS = 30  # only the gaps among the run's own days are known
_RECENT_GAPS = 365
_THINNED_GAP_ALPHA = 1e-5


@dataclass(frozen=True)
class LabelOutage:
    """A period without label entries that is longer than the label source's history allows."""

    days: Window  # without an entry
    max_gap_days: int  # the longest gap that is no outage, in days
    missing_entry_kind: str = "entry"  # the kind of entry that is missing, for the message


def select_checked_entries(entries: pl.DataFrame, span: Window) -> pl.DataFrame:
    """Select the entries of the later half of `span`. Earlier ones are often about rows from before `span`."""
    return entries.filter(pl.col("label_time").dt.date() >= span.first + timedelta(span.length // 2))


def check_unmatched_entries(
    matched: pl.DataFrame,
    without_row: pl.DataFrame,
    span: Window,
    label_source: LabelSource,
    params: IngestionLimits | None,
) -> Check:
    """Check that no more label entries lack a row than their lags explain. `matched` has each row's `day`."""
    message = (
        f"{without_row.height:,} of {matched.height + without_row.height:,} label entries have no row from {span}."
    )
    metrics: dict[str, float | None] = {
        "entries": matched.height + without_row.height,
        "without_row": without_row.height,
    }
    columns = [label_source.id] if label_source.id else []
    matched, unmatched = select_checked_entries(matched, span), select_checked_entries(without_row, span)

    # An entry lacks its row if its lag reaches back before `span`. Those that nearly do bound how many there are.
    lag_days = (pl.col("label_time").dt.date() - pl.col("day")).dt.total_days()
    long_lag_fraction = matched.filter(lag_days > span.length // 2).height / max(1, matched.height)
    # The newest days are also tested alone, so that older entries do not dilute a new fault.
    for day_count in sorted({span.length - span.length // 2, min(_RECENT_DAYS, span.length // 2 + 1)}, reverse=True):
        is_recent = pl.col("label_time").dt.date() > span.last - timedelta(day_count)
        unmatched_count = unmatched.filter(is_recent).height
        entry_count = unmatched_count + matched.filter(is_recent).height
        is_failed = matched.is_empty() and unmatched_count >= _MIN_ENTRIES
        if params and unmatched_count and not label_source.more_rows:
            allowed_fraction = min(1, params.max_unmatched_fraction + long_lag_fraction)
            is_failed |= bdtrc(unmatched_count - 1, entry_count, allowed_fraction) < params.unmatched_alpha
        if is_failed:
            message += (
                f" Of the {entry_count:,} entries of the last {day_count:,} days, {unmatched_count:,} have none, or "
                "are dated before theirs, so those rows would lose their labels. Check that `id` in [labels] holds "
                "the ids of [data], in the same format, and that the source has all its rows. If the label source also "
                "covers rows that the source leaves out, set more_rows = true in [labels]."
            )
            return Check(check="labels", status="failed", message=message, columns=columns, metrics=metrics)
    if unmatched.height and not label_source.more_rows:
        message += f" {unmatched.height:,} of them are from its later half, and so unlikely to be about older rows."
        return Check(check="labels", status="noted", message=message, columns=columns, metrics=metrics)
    return Check(check="labels", status="passed", message=message, metrics=metrics)


def find_outages(
    entry_days: Sequence[date], span: Window, delay: int | None, waived_days: Sequence[date]
) -> list[LabelOutage]:
    """Find the gaps between `entry_days` within `span` that are far longer than the previous gaps.

    A gap that includes one of `waived_days` does not raise the limit for later gaps. The source must begin about
    `delay` days into `span`; with None, it may begin at any time.
    """
    days = [day for day in entry_days if day <= span.last]
    gaps = [_get_window_between(before, after) for before, after in pairwise([*days, span.last + timedelta(1)])]
    outages: list[LabelOutage] = []
    normal_gaps: list[int] = []
    for gap in gaps:
        if gap.last >= span.first and (allowed := _get_max_gap(normal_gaps)) is not None and gap.length > allowed:
            outages.append(LabelOutage(gap, allowed))
        elif not any(day in gap for day in waived_days):
            normal_gaps.append(gap.length)

    # A label source that begins long after the rows would leave their first days without a positive.
    late_start = _get_window_between(span.first + timedelta(delay), days[0]) if days and delay is not None else None
    if late_start and (allowed := _get_max_gap(normal_gaps)) is not None and late_start.length > allowed:
        outages.insert(0, LabelOutage(late_start, allowed))
    return outages


def find_positive_outages(
    positive_days: Sequence[date], as_of: date, source_outages: Sequence[LabelOutage], waived_days: Sequence[date]
) -> list[LabelOutage]:
    """Find the unusually long gaps between `positive_days`, the days of positive entries that have a row.

    A label source can deliver entries but no usable positives: only reversals, or ids that no longer match. Gaps that
    include one of `source_outages`, the periods without any entry, are skipped.
    """
    outages: list[LabelOutage] = []
    normal_gaps: list[int] = []
    for before, after in pairwise([*positive_days, as_of + timedelta(1)]):
        gap = _get_window_between(before, after)
        if any(outage.days.last in gap for outage in source_outages):
            continue
        allowed = _get_max_gap(normal_gaps) if len(normal_gaps) >= _MIN_POSITIVE_GAPS else None
        if allowed is not None and gap.length > allowed:
            outages.append(LabelOutage(gap, allowed, "positive that has a row"))
        elif not any(day in gap for day in waived_days):
            normal_gaps.append(gap.length)
    return outages


def is_explained_by_blocking(
    outage: LabelOutage, entry_counts: Mapping[date, int], blocked_counts: Mapping[date, int]
) -> bool:
    """Test whether `outage` is a plausible gap at the lower rate of entries that blocking leaves.

    Both mappings are by the rows' day, and `blocked_counts` has every day of the run. The rate is the larger of that
    observed since blocking began, and the earlier rate less the blocked rows.
    """
    start = min((day for day, count in blocked_counts.items() if count), default=date.max)
    days = [day for day in blocked_counts if day not in outage.days]
    if start > outage.days.last or not days:
        return False

    def compute_mean(counts: Mapping[date, int], selected_days: Sequence[date]) -> float:
        return sum(counts.get(day, 0) for day in selected_days) / max(1, len(selected_days))

    earlier_rate = compute_mean(entry_counts, [day for day in days if day < start])
    blocked_rate = compute_mean(blocked_counts, [day for day in blocked_counts if day >= start])
    rate = max(compute_mean(entry_counts, [day for day in days if day >= start]), earlier_rate - blocked_rate)
    unblocked_day_count = max(0, (start - outage.days.first).days)
    excess_day_count = outage.days.length - outage.max_gap_days
    return unblocked_day_count <= outage.max_gap_days and math.exp(-rate * excess_day_count) > _THINNED_GAP_ALPHA


def check_outages(outages: Sequence[LabelOutage], reasons: dict[date, str], label_source: LabelSource) -> list[Check]:
    """Fail for each of `outages` of `label_source`, unless it includes a day for which `reasons` has a waiver."""
    option = format_source_option(label_source.name)
    consequence = "be taken for negatives" if label_source.absent_is_negative else "lack their labels"
    checks = []
    for outage in outages:
        description = (
            f"The label source has no {outage.missing_entry_kind} from {outage.days}, {outage.days.length:,} days, "
            f"where its history allows {outage.max_gap_days:,}."
        )
        if reason := next((text for day, text in reasons.items() if day in outage.days), None):
            checks.append(Check(check="silence", status="accepted", message=f"{description} That is waived: {reason}"))
        else:
            advice = (
                f"Rows would {consequence}. Deliver the missing entries, with the ids of [data], "
                "or, if there really were none, run "
                f"`foldproof accept CONFIG --silence {outage.days.last}{option} --reason TEXT`."
            )
            checks.append(Check(check="silence", status="failed", message=f"{description} {advice}"))
    return checks or [Check(check="silence", status="passed", message="The label source has no outage.")]


def format_source_option(name: str | None) -> str:
    """Return the option that limits a waiver to the label source `name`, with a leading space, or "" for None."""
    return f" --label-source {name}" if name else ""


def check_backdated_entries(backdated: int, withdrawn: int, version: str) -> list[Check]:
    """Warn if entries were backdated to before the as-of of `version`, or withdrawn since."""
    if not (backdated or withdrawn):
        return []
    message = (
        f"The label source's past has changed since {version}: "
        f"{format_count(backdated, 'new entry is', 'new entries are')} dated before its as-of, and "
        f"{withdrawn:,} that it had are gone. The label source is used as it is now."
    )
    metrics: dict[str, float | None] = {"backdated": backdated, "withdrawn": withdrawn}
    return [Check(check="backdated", status="noted", message=message, metrics=metrics)]


def _get_window_between(before: date, after: date) -> Window:
    return Window(first=before + timedelta(1), last=after - timedelta(1))


def _get_max_gap(gaps: Sequence[int]) -> int | None:
    """Return the longest gap in days that is no outage, or None if there are too few `gaps` to estimate it."""
    if len(gaps) < _MIN_GAPS:
        return None
    recent = np.array(gaps[-_RECENT_GAPS:])
    return int(max(2 * recent.max(), recent.mean() + 8 * recent.std())) + 2
