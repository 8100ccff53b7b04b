"""Detection of timestamp outliers, which must neither move the as-of date nor make a stale source look fresh."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise

_RECENT_DAYS = 56
_SPARSE_DAY_RATIO = 20  # a sparse day has this many times fewer rows than the 10th percentile
_MAX_OUTLIER_COUNT = 5
_MAX_SEGMENT_GAP_DAYS = 90


@dataclass(frozen=True)
class SourceDays:
    """The days of a source up to an as-of date, separated into regular days and timestamp outliers."""

    days: list[date]  # the regular days, sorted
    early_outliers: list[date]  # the outlier days before `days`
    late_outliers: list[date]  # the outlier days after `days`


def separate_outlier_days(rows_by_day: Mapping[date, int], today: date = date.max) -> SourceDays:
    """Separate the outlier days of `rows_by_day` from the regular days.

    An outlier day lies at either end of the range, and has very few rows or is far from all other days.
    """
    all_days = sorted(rows_by_day)
    if not all_days:
        return SourceDays([], [], [])
    days = _find_main_range(_drop_far_future(all_days, today), rows_by_day)
    days = days[: len(days) - len(_find_sparse_tail(days, rows_by_day))]
    distant_days = _find_distant_tail(days)
    # A source that resumes after an outage has more rows than this.
    if sum(rows_by_day[day] for day in distant_days) <= _MAX_OUTLIER_COUNT:
        days = days[: len(days) - len(distant_days)]

    days = days[len(_find_sparse_tail(days[::-1], rows_by_day)) :]
    days = days[len(_find_distant_tail(days[::-1])) :]
    return SourceDays(days, [day for day in all_days if day < days[0]], [day for day in all_days if day > days[-1]])


def get_longest_gap(days: Sequence[date]) -> int:
    """Return the largest number of days without rows between two consecutive `days`."""
    return max((abs((after - before).days) - 1 for before, after in pairwise(days)), default=0)


def _drop_far_future(days: list[date], today: date) -> list[date]:
    """Drop the days after `today` if a long gap precedes them.

    A schedule may continue past `today`, but no source resumes in the future.
    """
    past = [day for day in days if day <= today]
    if len(past) in (0, len(days)):
        return days
    reference_gap = get_longest_gap(past[len(past) // 2 :])  # excludes outliers at the other end
    return past if get_longest_gap([past[-1], days[len(past)]]) > reference_gap + 7 else days


def _find_main_range(days: list[date], rows_by_day: Mapping[date, int]) -> list[date]:
    """Return the highest-weighted segment of `days`, extended across gaps of up to three times its length."""
    segments = [[days[0]]]
    for before, after in pairwise(days):
        if (after - before).days > _MAX_SEGMENT_GAP_DAYS:
            segments.append([])
        segments[-1].append(after)

    def compute_weight(segment: list[date]) -> float:
        # With the square root, neither one very large day nor many single rows outweigh regular days.
        return sum(math.sqrt(rows_by_day[day]) for day in segment)

    main_range = max(reversed(segments), key=compute_weight)
    main_index = segments.index(main_range)
    for earlier in reversed(segments[:main_index]):
        if main_range[0] - earlier[-1] > 3 * (main_range[-1] - main_range[0]):
            break
        main_range = earlier + main_range
    for later in segments[main_index + 1 :]:
        if later[0] - main_range[-1] > 3 * (main_range[-1] - main_range[0]):
            break
        main_range = main_range + later
    return main_range


def _find_sparse_tail(days: Sequence[date], rows_by_day: Mapping[date, int]) -> list[date]:
    """Return the longest suffix of `days` whose total row count is far below the preceding days' 10th percentile."""
    for count in range(min(_RECENT_DAYS, len(days) // 2), 0, -1):
        previous_counts = sorted(rows_by_day[day] for day in days[-count - _RECENT_DAYS : -count])
        low_count = previous_counts[len(previous_counts) // 10]
        if _SPARSE_DAY_RATIO * sum(rows_by_day[day] for day in days[-count:]) <= low_count:
            return list(days[-count:])
    return []


def _find_distant_tail(days: Sequence[date]) -> list[date]:
    """Return up to `_MAX_OUTLIER_COUNT` final `days` that follow a gap much longer than any recent one."""
    for count in range(min(_MAX_OUTLIER_COUNT, len(days) // 4), 0, -1):
        head, tail = days[:-count], days[-count:]
        recent = head[min(_MAX_OUTLIER_COUNT, len(head) // 4) :][-365:]  # excludes outliers at the other end
        if get_longest_gap([head[-1], tail[0]]) > 3 * get_longest_gap(recent) + 7:
            return list(tail)
    return []
