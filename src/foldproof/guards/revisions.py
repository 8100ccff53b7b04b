"""Tests of whether revisions to ingested rows predict their labels.

A correction does not. A leak does in one of two ways: by which rows changed, as when a status is overwritten after a
chargeback; or by the new values, as when a rate is recomputed over the whole month. Rows that are added to an ingested
day are tested too: their presence must not predict a label.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import betainc, ndtri, pdtr, pdtrc

from foldproof.data.arrays import Floats, Mask
from foldproof.guards.statistics import bin_categories, bin_numbers
from foldproof.schemas.guard_parameters import RevisionTestParams
from foldproof.schemas.protocol import GuardParams, RevisionParams


@dataclass(frozen=True)
class Revision:
    """The result of comparing a column with its first ingested values."""

    rows: int  # the number of changed rows
    evidence: str | None  # how the change predicts the label, if it does


def analyze_revision(rows: pl.DataFrame, params: GuardParams) -> Revision:
    """Count the changed values of a column, and test whether the change predicts the label.

    `rows` is in day order and has the columns `day`, `first` (the first ingested value), `now` (the current value) and
    `positive`. It includes the days without a change, which show how well the unrevised column predicts the label.
    """
    rows = rows.with_columns(changed=pl.col("first").ne_missing(pl.col("now")))
    changed_count = int(rows["changed"].sum())
    rows = rows.drop_nulls("positive")
    if params.revisions is None or not rows["changed"].any():
        return Revision(changed_count, None)
    parameters = params.leakage.revisions
    rows = _assign_blocks(_downsample_negatives(rows, parameters), parameters)
    evidence = _test_changed_rows(rows, params.revisions, parameters) or _test_new_values(
        rows, params.revisions, parameters
    )
    return Revision(changed_count, evidence)


def _downsample_negatives(rows: pl.DataFrame, parameters: RevisionTestParams) -> pl.DataFrame:
    """Keep every positive, and a sample of the negatives in which the positives remain rare."""
    sample_size = max(parameters.min_sample_rows, parameters.sample_rows_per_positive * int(rows["positive"].sum()))
    is_sampled = pl.Series(
        np.random.RandomState(parameters.seed).random_sample(rows.height) < sample_size / rows.height
    )
    return rows.filter(rows["positive"] | is_sampled)


def _assign_blocks(rows: pl.DataFrame, parameters: RevisionTestParams) -> pl.DataFrame:
    """Add `on_revised_day`, and a `block` number for consecutive days that are all revised or all unrevised."""
    rows = rows.with_columns(on_revised_day=pl.col("changed").any().over("day")).sort(
        "on_revised_day", maintain_order=True
    )
    rows = rows.with_row_index("index")
    # Rows are compared within blocks of days, so that a day with many positives is not taken for evidence.
    first_row_of_day = pl.col("index").min().over("day")
    return rows.with_columns(block=2 * (first_row_of_day // parameters.block_rows) + pl.col("on_revised_day"))


def _test_changed_rows(rows: pl.DataFrame, params: RevisionParams, parameters: RevisionTestParams) -> str | None:
    """Describe how being changed predicts the label beyond what the first and new values explain, or return None."""
    rows = _add_expected_rates(rows, parameters).filter("on_revised_day")
    for changed, description in ((True, "changed"), (False, "did not change")):
        group = rows.filter(changed=changed)
        positive_count = int(group["positive"].sum())
        observed = f"{positive_count:,} of the rows that {description} are positive"
        min_count, max_count = sorted(
            float(group[rate_column].sum()) for rate_column in ("rate_by_first", "rate_by_now")
        )
        if (
            positive_count > 0
            and positive_count >= params.min_rate_ratio * max_count
            and pdtrc(positive_count - 1, max_count) < params.alpha
        ):
            return f"{observed}, where {max_count:,.1f} would be by chance"
        if params.min_rate_ratio * positive_count <= min_count and pdtr(positive_count, min_count) < params.alpha:
            return f"{observed}, where {min_count:,.1f} would be by chance"
    return None


def _add_expected_rates(rows: pl.DataFrame, parameters: RevisionTestParams) -> pl.DataFrame:
    """Add two expected positive rates: by the first value within the block, and by the new value if unrevised."""
    bins = _discretize(pl.concat([rows["first"], rows["now"]]), parameters)
    rows = rows.with_columns(first_bin=bins[: rows.height], now_bin=bins[rows.height :])
    reference = rows.filter(~pl.col("on_revised_day"))
    if reference["positive"].sum() < parameters.min_reference_positives:
        reference = rows
    base_rate, weight = max(int(reference["positive"].sum()), 1) / reference.height, parameters.prior_weight
    risks = reference.group_by(now_bin="first_bin").agg(
        risk=(pl.col("positive").sum() + weight * base_rate) / (pl.len() + weight)
    )
    risk = pl.col("risk").fill_null(base_rate)
    return rows.join(risks, on="now_bin", how="left", nulls_equal=True).with_columns(
        rate_by_first=pl.col("positive").mean().over("block", "first_bin"),
        rate_by_now=risk * (pl.col("positive").sum() / risk.sum()).over("block"),
    )


def _discretize(values: pl.Series, parameters: RevisionTestParams) -> pl.Series:
    """Map `values` to their most frequent categories, or to quantile bins."""
    if values.dtype == pl.String:
        counts = values.alias("value").value_counts().sort("count", "value", descending=True)
        return values.set(~values.is_in(counts["value"].head(parameters.max_categories).implode()).fill_null(True), "")
    numbers = values.to_numpy()
    present = numbers[~np.isnan(numbers)]
    edges = np.quantile(present, parameters.bin_quantiles, method="lower") if len(present) else present
    return pl.Series(bin_numbers(numbers, edges))


def _test_new_values(rows: pl.DataFrame, params: RevisionParams, parameters: RevisionTestParams) -> str | None:
    """Describe how the new values predict the label, or return None if they show no significant gain.

    They must rank the positives better than both the same rows' first values and all first values of the column.
    """
    positive, on_revised_day = rows["positive"].to_numpy(), rows["on_revised_day"].to_numpy()
    if (positive & on_revised_day).sum() < parameters.min_positives:
        return None
    first, now = (
        _compute_ranks(rows, "first", parameters.prior_weight),
        _compute_ranks(rows, "now", parameters.prior_weight),
    )
    # Only non-null values are the reference, so that filling missing values with similar ones is a correction.
    non_null = positive & rows["first"].is_not_null().to_numpy()
    reference = non_null if non_null.sum() >= parameters.min_positives else positive
    reference_ranks = _orient_ranks(first[reference])
    before, after = _orient_ranks(first[positive & on_revised_day]), _orient_ranks(now[positive & on_revised_day])

    gains = after - before
    beats_first_values = gains.mean() > max(params.min_auc_gain, -ndtri(params.alpha) * _compute_standard_error(gains))
    reference_gain = after.mean() - reference_ranks.mean()
    inflation = _compute_variance_inflation(reference_ranks, rows["block"].to_numpy()[reference])
    # The days that a correction restores are only as good as the others.
    margin = (
        parameters.standard_errors
        * inflation
        * np.hypot(_compute_standard_error(after), _compute_standard_error(reference_ranks))
    )
    beats_reference = reference_gain > max(params.min_auc_gain, margin)
    if beats_first_values and beats_reference:
        return f"alone, the new values reach an AUC of {after.mean():.2f} and the first ones {before.mean():.2f}"
    return None


def _compute_ranks(rows: pl.DataFrame, column: str, prior_weight: float) -> Floats:
    """Rank `column` from 0 to 1 within each block, independent of its unit or encoding. A null gets 0.5."""
    values = pl.col(column)
    if rows[column].dtype == pl.String:
        # Target-encode each category on the other half of the rows, so that a row's own label is not used.
        half = pl.col("index") % 2
        positives = pl.col("positive").sum().over(column) - pl.col("positive").sum().over(column, half)
        others = pl.len().over(column) - pl.len().over(column, half)
        rate = (positives + prior_weight * pl.col("positive").mean()) / (others + prior_weight)
        rows = rows.with_columns(rate.alias(column))
    ranks = ((values.rank() - 0.5) / values.count()).over("block").fill_null(0.5)
    return rows.select(ranks).to_series().to_numpy()


def _orient_ranks(ranks: Floats) -> Floats:
    """Reverse `ranks` if the positives have low values."""
    return ranks if ranks.mean() >= 0.5 else 1 - ranks


def _compute_standard_error(values: Floats) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def _compute_variance_inflation(values: Floats, blocks: NDArray[np.int64]) -> float:
    """Return the factor by which clustering in `blocks` inflates the standard error of the mean of `values`."""
    deviations = values - values.mean()
    return float(np.sqrt(max(1, (np.bincount(blocks, deviations) ** 2).sum() / max((deviations**2).sum(), 1e-12))))


@dataclass(frozen=True, eq=False)
class LateRows:
    """Rows in time order, of which those in `is_late` were added to a day after its first ingestion."""

    is_late: Mask
    positive: pl.Series  # null for a row without a label
    keys: Sequence[pl.Series]  # by which positives come in streaks: the entity, and the keys of [history]
    load_columns: Callable[[], Iterable[pl.Series]]  # called only if the late rows are significant without them
    next_labels: Mapping[str, pl.Series] = field(default_factory=dict)  # from `shift_next_label`, by the key's name


def shift_next_label(positive: pl.Series, key: pl.Series, times: NDArray[np.int64], max_interval: int) -> pl.Series:
    """Return for each row the label of the next row of its `key`, or null if that row's features cannot see it."""
    rows = pl.DataFrame({"key": key, "time": times, "positive": positive})
    following = rows.select(pl.col("time", "positive").shift(-1).over("key"))
    is_affected = key.is_not_null() & (following["time"] - rows["time"]).is_between(1, max_interval)
    return following["positive"].set(~is_affected.fill_null(False), None)


def find_late_row_leak(rows: LateRows, params: GuardParams) -> str | None:
    """Describe how being late predicts a row's label, or that of the next row of a key. Return None if it does not."""
    outcomes = {
        f"rows that directly follow a late row of the same {name}": labels for name, labels in rows.next_labels.items()
    }
    outcomes["late rows"] = rows.positive
    for description, outcome in outcomes.items():
        if counts := _compare_late_rows(rows, outcome, params):
            observed_count, total, expected = counts
            return (
                f"{observed_count:,} of {total:,} {description} are positive, where {expected:,.1f} would be by chance"
            )
    return None


def _compare_late_rows(rows: LateRows, outcome: pl.Series, params: GuardParams) -> tuple[int, int, float] | None:
    """Return the late rows' positive, total and expected counts, unless chance or any one column explains them."""
    parameters = params.leakage.late_rows
    assert parameters
    is_known = outcome.is_not_null().to_numpy()
    positive, is_late = outcome.fill_null(False).to_numpy()[is_known], rows.is_late[is_known]
    blocks = np.arange(len(positive)) // parameters.block_rows
    # A block that is wholly late, like the end of a day that was exported early, has nothing to be compared with.
    late_fractions = np.bincount(blocks, is_late) / np.bincount(blocks)
    is_compared = ((late_fractions > 0) & (late_fractions < 1))[blocks]
    late, on_time = is_compared & is_late, is_compared & ~is_late
    observed_count, late_count, positive_count = (
        int(positive[late].sum()),
        int(late.sum()),
        int(positive[is_compared].sum()),
    )
    if positive_count in (0, is_compared.sum()):
        return None

    def get_expected_count(risks: Floats) -> float:
        scale = np.bincount(blocks, positive) / np.bincount(blocks, risks)
        return float(np.minimum(1, risks * scale[blocks])[late].sum())

    unadjusted = get_expected_count(np.ones(len(positive)))
    is_excess = observed_count > unadjusted

    def is_significant(expected: float, weight: float) -> bool:
        def multiply_diagonals(count: float) -> tuple[float, float]:
            rest = positive_count - count
            return count * float(on_time.sum() - rest), (late_count - count) * float(rest)

        # The odds ratio of the observed 2x2 table to the expected one, without a division by an empty cell.
        observed, null = multiply_diagonals(observed_count), multiply_diagonals(expected)
        higher, lower = observed[0] * null[1], observed[1] * null[0]
        # The binomial's tail is an upper bound of the hypergeometric one.
        trials = min(late_count, positive_count)
        successes, probability = observed_count, min(1, expected / trials)
        if not is_excess:
            higher, lower, successes, probability = lower, higher, trials - observed_count, 1 - probability
        tail = betainc(weight * successes, weight * (trials - successes) + 1, probability)
        return bool(higher >= parameters.min_odds_ratio * lower and tail < parameters.alpha)

    if not is_significant(unadjusted, 1):
        return None
    # A streak of positives of one key counts as one observation, however long it is.
    enriched = positive & (late if is_excess else on_time)
    weight = 1 / max(_compute_design_effect(enriched, key.filter(is_known)) for key in rows.keys)
    if not is_significant(unadjusted, weight):
        return None
    revisions, base_rate = params.leakage.revisions, positive.mean()
    for values in rows.load_columns():
        bins = bin_categories(_discretize(values.filter(is_known), revisions))
        positives, counts = np.bincount(bins, positive & ~is_late), np.bincount(bins, ~is_late)
        risks = (positives + revisions.prior_weight * base_rate) / (counts + revisions.prior_weight)
        if not is_significant(get_expected_count(risks[bins]), weight):
            return None
    return observed_count, late_count, unadjusted


def _compute_design_effect(mask: Mask, key: pl.Series) -> float:
    """Return the mean, over the rows of `mask`, of the length of a row's streak of such rows within its `key`."""
    rows = pl.DataFrame({"key": key, "marked": mask}).drop_nulls("key")
    runs = rows.with_columns(run=(~pl.col("marked")).cum_sum().over("key")).filter("marked").group_by("key", "run")
    lengths = runs.len()["len"].to_numpy().astype(np.float64)
    return float(1 + (lengths * (lengths - 1)).sum() / max(1, mask.sum()))
