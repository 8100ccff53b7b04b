"""Check of the blocking decisions that match no row. If their ids are wrong, blocked rows become negatives.

Decisions have no time column, so a correct one may concern a row outside the run's days. A run is therefore refused
only on evidence: an id that matches after normalization, or a position among decisions that match.
"""

from collections.abc import Callable
from datetime import date

import polars as pl
from scipy.stats import hypergeom

from foldproof.data.decisions import DECISIONS
from foldproof.exceptions import format_count
from foldproof.schemas.checks import Check

_MAX_TOLERATED_COUNT = 5  # up to this many unmatched blocking decisions give only a warning
_MIN_ORDERED_FRACTION = 0.9  # of consecutive matched decisions within one day of each other, in a source sorted by time
_MIN_RATE_RATIO = 5  # of an observed count to the count that chance explains
_REFUSAL_P_VALUE, _WARNING_P_VALUE = 1e-6, 1e-3

_IS_UNMATCHED = pl.col("day").is_null()
_IS_UNMATCHED_BLOCK = _IS_UNMATCHED & pl.col("blocked")
_PREVIOUS_DAY, _NEXT_DAY = pl.col("day").forward_fill(), pl.col("day").backward_fill()
_ADVICE = (
    "The blocked rows would be taken for negatives. Give those decisions the ids of [data], in the same format, and "
    "include the blocked rows in the source of [data]."
)


def check_unmatched_blocks(
    decisions: pl.DataFrame,
    rows: pl.DataFrame,
    last_mature_day: date,
    find_source_ids: Callable[[pl.Series], pl.Series],
    has_removed_rows: bool = False,
) -> list[Check]:
    """Check the blocking `decisions`, in source order, that match none of `rows`, which has `id` and `day`.

    `find_source_ids` returns those of the given ids that the source has, such as a quarantined row's. It reads the
    source, so it is called only before a refusal. With `has_removed_rows`, as after an erasure, correct decisions
    may have no row on any day, so their position is no evidence.
    """
    rows = rows.drop_nulls("id").unique("id")
    joined = decisions.unique(["id", "blocked"], keep="first", maintain_order=True).join(
        rows, on="id", how="left", maintain_order="left"
    )
    if joined.filter(_IS_UNMATCHED_BLOCK).is_empty():
        return []
    normalized_ids = _normalize_ids(rows["id"])
    if _find_id_fault(joined, normalized_ids, last_mature_day, has_removed_rows):
        source_ids = find_source_ids(joined.filter(_IS_UNMATCHED)["id"])
        joined = joined.filter(~pl.col("id").is_in(source_ids.implode()))
        if fault := _find_id_fault(joined, normalized_ids, last_mature_day, has_removed_rows):
            return [Check(check=DECISIONS, status="failed", message=f"{fault} {_ADVICE}")]
    if not (unexplained_count := _count_unexplained_blocks(joined, rows["day"])):
        return []
    message = (
        f"[decisions] lists {format_count(unexplained_count, 'blocking decision')} whose id matches no row of the "
        "run's days. That is correct for rows that are older, not delivered yet, erased or quarantined. Otherwise "
        "correct the ids, since the blocked rows are taken for negatives."
    )
    return [Check(check=DECISIONS, status="noted", message=message)]


def _normalize_ids(ids: pl.Series) -> pl.Series:
    """Return `ids` in lower case, without padding, a zero fraction, or leading zeros in their numbers."""
    stripped = ids.str.to_lowercase().str.strip_chars(" \t'\"")
    return stripped.str.replace(r"\.0+$", "").str.replace_all(r"(^|\D)0+(\d)", "${1}${2}")


def _find_id_fault(
    joined: pl.DataFrame, normalized_ids: pl.Series, last_mature_day: date, has_removed_rows: bool
) -> str | None:
    """Describe the evidence that the unmatched blocking decisions of `joined` have wrong ids, or return None."""
    unmatched_ids = joined.filter(_IS_UNMATCHED_BLOCK)["id"]
    prefix = f"of the {joined['blocked'].sum():,} blocking decisions in [decisions]"
    similar_count = int(_normalize_ids(unmatched_ids).is_in(normalized_ids.implode()).sum())
    # Case-sensitive ids also collide by chance, at about the rate at which the rows' ids collide with each other.
    chance_count = len(unmatched_ids) * int(normalized_ids.is_duplicated().sum()) / max(len(normalized_ids), 1)
    if similar_count > _MAX_TOLERATED_COUNT + _MIN_RATE_RATIO * chance_count:
        return (
            f"{similar_count:,} {prefix} match no row, since their ids differ from those of [data] in letter case, "
            "leading zeros or padding."
        )
    if has_removed_rows or not _is_sorted_by_time(joined):
        return None
    # In a sorted source, an unmatched decision has the day of the matched decisions before and after it.
    is_on_mature_day = (pl.max_horizontal(_PREVIOUS_DAY, _NEXT_DAY) <= last_mature_day) & (
        (_NEXT_DAY - _PREVIOUS_DAY).dt.total_days().abs() <= 1
    )
    dated = joined.filter(is_on_mature_day)
    count = dated.filter(_IS_UNMATCHED_BLOCK).height
    if count > _MAX_TOLERATED_COUNT and _has_excess_blocks(dated, _REFUSAL_P_VALUE, _MIN_RATE_RATIO):
        return (
            f"{count:,} {prefix} match no row, though they are listed among decisions about the run's days, and the "
            "decisions that allow a row match."
        )
    return None


def _is_sorted_by_time(joined: pl.DataFrame) -> bool:
    steps = joined["day"].drop_nulls().diff().drop_nulls().dt.total_days().abs()
    return len(steps) > 0 and (steps <= 1).sum() >= _MIN_ORDERED_FRACTION * len(steps)


def _has_excess_blocks(joined: pl.DataFrame, max_p_value: float, min_ratio: float = 1) -> bool:
    """Return whether blocking decisions are unmatched over `min_ratio` times as often as others, by Fisher's test."""
    blocked_count, unmatched_count = int(joined["blocked"].sum()), joined["day"].null_count()
    count = joined.filter(_IS_UNMATCHED_BLOCK).height
    if count * (joined.height - blocked_count) <= min_ratio * (unmatched_count - count) * blocked_count:
        return False
    return bool(hypergeom.sf(count - 1, joined.height, blocked_count, unmatched_count) < max_p_value)


def _count_unexplained_blocks(joined: pl.DataFrame, days: pl.Series) -> int:
    """Count the unmatched blocking decisions of `joined`, except those that evidently concern rows outside `days`."""
    if _is_sorted_by_time(joined):
        is_at_either_end = _PREVIOUS_DAY.is_null() | _NEXT_DAY.is_null()
        is_outside = is_at_either_end & pl.coalesce(_PREVIOUS_DAY, _NEXT_DAY).is_in([days.min(), days.max()])
        return joined.filter(_IS_UNMATCHED_BLOCK & ~is_outside).height
    count = joined.filter(_IS_UNMATCHED_BLOCK).height
    # Allowed rows outside the run's days explain a proportional number of blocked ones.
    is_proportional = joined["day"].null_count() >= 2 * count and not _has_excess_blocks(joined, _WARNING_P_VALUE)
    return 0 if is_proportional else count
