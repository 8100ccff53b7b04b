"""Recorded parameters of the guards. A default is the value with which formats 1 and 2 were written.

A version that does not record a parameter is verified with its default, so the defaults never change. To tune a guard,
pass another value in `CURRENT_PROTOCOL` in releases.py.

Evidence of pre-split oversampling is in decimal digits: 4 means that 1 triple of rows in 10,000 would fit as well by
chance.
"""

from typing import Annotated, Final

from pydantic import Field

from foldproof.schemas.base import Record

# The bounds keep forged parameters from stalling a verifier, or from dividing by zero.
_Count = Annotated[int, Field(ge=1, le=10_000_000)]
_RowCount = Annotated[int, Field(ge=1, le=1_000_000)]
_MediumCount = Annotated[int, Field(ge=1, le=100_000)]
_SmallCount = Annotated[int, Field(ge=1, le=1_000)]
_TinyCount = Annotated[int, Field(ge=1, le=200)]
_Fraction = Annotated[float, Field(gt=0, lt=1)]
_Factor = Annotated[float, Field(gt=0, le=1_000)]
_Ratio = Annotated[float, Field(ge=1, le=1_000)]
_SpreadMultiple = Annotated[float, Field(ge=0, le=100)]
_Digits = Annotated[float, Field(ge=0, le=300)]
_Seed = Annotated[int, Field(ge=0, lt=2**32)]

LABEL_VOLUME: Final = "label_volume"
CENSORED_LABELS: Final = "censored_labels"
LABEL_GUARDS = (LABEL_VOLUME, CENSORED_LABELS)


class SamplingParams(Record):
    """The size of the sample of a partition that the guards search."""

    target_value_count: _Count = 1_000_000  # rows times columns
    min_rows: _Count = 5_000
    max_rows: _Count = 50_000
    seed: _Seed = 0


class AucParams(Record):
    """The out-of-time AUC of a single feature."""

    # Each positive of the strongest leak-free feature ranks below a fraction of the negatives.
    # That fraction is modeled as a gamma distribution of this shape.
    gamma_shape: _Factor = 0.3
    min_positives_to_warn: _Count = 10
    max_evaluated_fraction: _Fraction = 2 / 3  # of the positives, when the evaluated rows extend into training
    positives_per_edge: _Count = 20
    min_positive_edges: _SmallCount = 2
    max_positive_edges: _SmallCount = 16
    negative_edges: _SmallCount = 16


class IndicatorSearchParams(Record):
    """The indicator masks that are proposed for a feature, and the thresholds of a warning."""

    warning_purity: _Fraction = 0.6
    warning_rows: _Count = 10
    warning_coverage: _Fraction = 0.02
    min_sample_purity: _Fraction = 0.4  # from which a mask is counted on all rows
    min_mode_fraction: _Fraction = 0.5  # of the negatives, above which their mode is the feature's default value
    # A feature with more distinct values holds amounts or names, not states.
    max_numeric_states: _SmallCount = 20
    max_categorical_states: _SmallCount = 50
    min_positives_per_value: _Count = 3
    neighbor_count: _Count = 20  # rows nearest to a suspicious number
    min_neighbor_purity: _Fraction = 0.4  # above which the risk rises gradually, as it does without leakage


class PairParams(Record):
    """The search for two features that leak together."""

    sample_column_count: _Count = 200  # the sample is sized for this width, since each pair adds columns
    correlation_rows: _Count = 2_000
    pairs_without_model: _SmallCount = 200
    min_coverage_ratio: _Factor = 1.25  # of a pair to either of its features alone
    evaluated_fraction: _Fraction = 0.25  # of the training rows, for the AUC of a difference or ratio
    relative_tolerance: _Fraction = 1e-6
    tail_quantile: _Fraction = 0.01  # of the negatives' difference
    tail_multiple: _Factor = 3  # of the distance from the median to that quantile, beyond which a row is an outlier
    max_relative_spread: _Factor = 0.5  # of that outlier distance to the feature's interquartile range
    min_match_fraction: _Fraction = 0.9  # of the negatives, for one category to determine another


class RevisionTestParams(Record):
    """The comparison of a column's values with those that were first ingested."""

    block_rows: _Count = 100  # rows are compared within blocks of whole days of about this size
    # Spelled out to the last digit, since a quantile's index depends on it.
    bin_quantiles: Annotated[tuple[_Fraction, ...], Field(min_length=1, max_length=100)] = (
        *(0.01, 0.1, 0.2, 0.30000000000000004, 0.4, 0.5, 0.6, 0.7000000000000001, 0.8, 0.9),
        *(0.95, 0.99, 0.998),
    )
    max_categories: _SmallCount = 20
    prior_weight: _Factor = 10  # in rows, of the overall positive rate in each bin's rate
    min_positives: Annotated[int, Field(ge=2, le=10_000_000)] = 5
    min_reference_positives: _Count = 20  # on unchanged days, for those days alone to give each bin's rate
    min_sample_rows: _Count = 50_000
    sample_rows_per_positive: _Count = 20
    seed: _Seed = 0
    standard_errors: _Factor = 3  # by which the new values must exceed the column's reference AUC


class LateRowParams(Record):
    """The test of rows that were added to a day after its first ingestion."""

    block_rows: _Count  # late and on-time rows are compared within blocks of this many consecutive rows
    min_odds_ratio: Annotated[float, Field(gt=1, le=1_000)]  # or its reciprocal
    alpha: _Fraction


class JumpParams(Record):
    """The warning about a sudden gain over the champion."""

    previous_versions: _SmallCount = 10
    min_gain_ratio: _Factor = 4  # to the root mean square of those versions' gains
    min_relative_gain: _Factor = 0.1  # to the champion's average precision
    min_importance: _Fraction = 0.05  # of a new feature


class LeakageParams(Record):
    """The parameters of the target-leakage, revised-values, score-jump and label-delay guards."""

    sampling: SamplingParams = SamplingParams()
    auc: AucParams = AucParams()
    masks: IndicatorSearchParams = IndicatorSearchParams()
    pairs: PairParams = PairParams()
    revisions: RevisionTestParams = RevisionTestParams()
    jump: JumpParams = JumpParams()
    max_late_label_fraction: _Fraction = 0.1  # of the positives, labeled later than the label delay
    covers_history: bool = False  # whether the target-leakage guard searches the history features too
    late_rows: LateRowParams | None = None


class PrecisionParams(Record):
    """The parameters for inferring the rounding error of a column from its values."""

    max_decimals: Annotated[int, Field(ge=0, le=15)] = 6
    max_rounding_residual: _Fraction = 0.05  # in units of the last decimal
    float32_error: _Fraction = 4e-7  # relative, as are the next two
    float64_error: _Fraction = 1e-13
    short_text_error: _Fraction = 1e-5
    # Significant digits of a number that was saved as text.
    float32_text_digits: Annotated[int, Field(ge=1, le=17)] = 9
    short_text_digits: Annotated[int, Field(ge=1, le=17)] = 6
    max_text_residual: _Fraction = 1e-4  # in units of the last significant digit


class DependenceParams(Record):
    """The rules that discount evidence which similar real rows show too. Without this record, none is discounted."""

    # Columns that are proportional in both endpoints count once, if rounding is at most this fraction of their change.
    max_proportional_error: _Fraction
    # Weak evidence counts in full where both endpoints have at most this many decimals, and the row has more.
    endpoint_decimals: Annotated[int, Field(ge=0, le=15)]


class CollinearityParams(Record):
    """The parameters for computing the evidence that one row lies between two others."""

    min_digits: _Digits = 3.0  # before the correction for the number of pairs tried
    min_effective_pairs: _RowCount = 3  # of that correction
    max_column_digits: _Digits = 30.0
    neighbor_count: _TinyCount = 40
    pair_count: _TinyCount = 6  # of neighbors, tried for each row
    min_opposite_cosine: _Fraction = 0.9
    min_series_cosine: _Fraction = 0.9  # between consecutive steps of a slowly moving series
    min_fractional_columns: _TinyCount = 2  # from which integer columns need not fit
    min_scale_units: Annotated[float, Field(ge=0, le=1e12)] = 1e4  # a rounded column's scale, in rounding units
    equal_length_tolerance: _Fraction = 1e-9
    dependence: DependenceParams | None = None


class InterpolationParams(Record):
    """The parameters for finding a class's interpolated rows, and for estimating the rate among real rows."""

    sample_rows: _RowCount = 1_000
    max_columns: _TinyCount = 64
    rank_sample_rows: _RowCount = 5_000  # on which linearly dependent columns are found
    min_rank_residual: _Fraction = 2e-3  # of a column's norm
    suspect_digits: _Digits = 2.0
    max_rounds: _TinyCount = 5
    min_round_fraction: _Fraction = 1 / 200  # of the remaining rows, that a round must mark for another to follow
    large_class_rows: _RowCount = 2_000
    negative_rows: _RowCount = 5_000
    jitter_units: _TinyCount = 5
    jitter_rows: _RowCount = 2_000  # in all repetitions together
    max_jitter_repetitions: _TinyCount = 10
    jitter_seed: _Seed = 0
    # The recall is estimated on runs of consecutive positives.
    recall_run_rows: _RowCount = 50
    max_recall_runs: _TinyCount = 10
    clearing_alpha: _Fraction = 0.05  # at which interpolated rows are ruled out in a window


class BurstParams(Record):
    """The criteria for a burst: equal rows close in time that are real events, like a fraud ring's, and count once."""

    max_gap_seconds: Annotated[int, Field(ge=0, le=31_536_000)]  # between consecutive rows of a burst
    neighbor_count: _TinyCount  # events on each side of a burst that it is compared with
    min_singleton_fraction: _Fraction  # expected among those, however heavy the oversampling
    min_distinct_fraction: _Fraction  # of groups with a content of their own, from which ids and times are ignored
    alpha: _Fraction


class ClockParams(Record):
    """The criteria by which a numeric column is treated as a timestamp."""

    sample_rows: _RowCount = 5_000
    min_distinct_values: _RowCount = 5
    min_correlation: _Fraction = 0.98  # Spearman's, with the time


class DuplicateParams(Record):
    """The parameters of the search for duplicate rows."""

    min_id_values: _RowCount = 20
    min_id_distinct_fraction: _Fraction = 0.98
    shuffle_seed: _Seed = 0
    window_alpha: _Fraction = 0.5  # for one window, once the whole source is known to hold duplicates
    clock: ClockParams = ClockParams()
    bursts: BurstParams | None = None


class OversamplingSearchParams(Record):
    """The parameters of all searches for pre-split oversampling."""

    baseline_factor: Annotated[float, Field(ge=0, le=1_000)] = 3.0  # times the rate among real rows that is allowed
    precision: PrecisionParams = PrecisionParams()
    collinearity: CollinearityParams = CollinearityParams()
    interpolation: InterpolationParams = InterpolationParams()
    duplicates: DuplicateParams = DuplicateParams()


class LabelVolumeParams(Record):
    """Limits on a change in the positive rate. docs/label-volume.md has the rules that use them.

    A spread is the standard deviation of the baseline's log-odds between blocks of days, less its binomial part.
    """

    alpha: _Fraction  # significance level of one window's test
    max_baseline_days: _MediumCount  # on each side of a window
    min_block_count: Annotated[int, Field(ge=3, le=1_000)]  # of a baseline; for a surge, days
    block_positive_count: _MediumCount  # expected in a block, at least

    min_drop_ratio: _Ratio  # of the baseline's rate to the window's
    tolerated_drop_ratio: _Ratio  # the smallest odds ratio that a drop must significantly exceed
    drop_spreads: _SpreadMultiple  # tolerated, if that is more
    spread_confidence: _Fraction  # of the upper bound that is taken as a drop's spread

    surge_peak_count: _MediumCount  # of the highest days, around which a surge is sought
    surge_peak_fraction: _Fraction  # of the peak's rate, from which an adjacent day belongs to the surge
    min_surge_positive_count: _MediumCount
    tolerated_surge_ratio: _Ratio
    surge_spreads: _SpreadMultiple
    surge_quantile: Annotated[float, Field(gt=0.5, lt=1)]  # of the blocks, from which a surge's spread is estimated

    min_precision_ratio: _Ratio  # of the alerts' baseline precision to that in the window
    censoring_alpha: _Fraction  # of the test that the total fell, which tells censoring from a broken model
    censoring_spreads: _SpreadMultiple  # tolerated in that test
    general_drop_alpha: _Fraction  # of the test that the rows without an alert lost positives too

    @property
    def min_baseline_positive_count(self) -> int:
        """The minimum number of positives in the baseline of a drop."""
        return self.min_block_count * self.block_positive_count
