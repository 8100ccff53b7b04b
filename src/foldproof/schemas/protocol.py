"""The protocol parameters: every constant that affects a version's evidence.

Each version records its parameters, and is verified against those alone.
"""

from typing import Annotated

from pydantic import Field

from foldproof.schemas.base import Record
from foldproof.schemas.guard_parameters import LabelVolumeParams, LeakageParams, OversamplingSearchParams
from foldproof.schemas.quarantine import QuarantineParams

# The bounds keep forged parameters from stalling a verifier or making a check meaningless.
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class MinClassCounts(Record):
    """The minimum number of rows of each class, below which a fold is skipped."""

    training: Annotated[Count, Field(alias="to_train")]
    validation: Annotated[Count, Field(alias="to_validate")]


class FitParams(Record):
    """The parameters of tree training and early stopping."""

    # The row count above which XGBoost's histogram bins are computed from a sample.
    bin_sample_size: Annotated[Count, Field(alias="rows_for_bins")]
    max_trees: Annotated[Count, Field(alias="most_trees")]
    trees_per_check: Count  # between early stopping evaluations
    early_stopping_checks: Annotated[Count, Field(alias="patience")]  # evaluations without improvement
    min_gain: Annotated[Fraction, Field(alias="smallest_gain")]


class BootstrapParams(Record):
    """The parameters of bootstrap confidence intervals."""

    draws: Annotated[int, Field(ge=100, le=10_000)]
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    confidence: Annotated[float, Field(ge=0.8, lt=1)]
    row_groups: Annotated[int, Field(ge=10, le=1_000)]
    min_blocks: Annotated[int, Field(ge=2, le=1_000), Field(alias="fewest_blocks")]  # of consecutive days
    max_blocks: Annotated[int, Field(ge=2, le=1_000), Field(alias="most_blocks")]


class RacingParams(Record):
    """The parameters of racing.

    All candidates run a screening round on the newest folds. Only those that can still win run the other folds.
    """

    screening_fraction: Annotated[Fraction, Field(alias="heat")]  # the minimum fraction of the folds
    min_positives: Annotated[Count, Field(alias="fewest_positives")]  # of each minority class in the screening round
    # The confidence level at which a candidate must score below the best of its group to be eliminated.
    elimination_confidence: Annotated[Fraction, Field(alias="behind_confidence")]
    # The confidence level at which a sampler must outscore the best candidate without oversampling.
    sampler_gain_confidence: Annotated[Fraction, Field(alias="ahead_confidence")]
    # Synthetic rows for each real positive, from which eliminating a sampler also skips its higher ratios.
    min_synthetic_ratio: Annotated[float, Field(gt=0, le=1_000_000), Field(alias="telling_dose")]


class NonInferiorityParams(Record):
    """The parameters of the rule that promotes a challenger unless it is shown to be worse than the champion.

    Without this record, the challenger must rule out a loss greater than `allowed_loss`.
    """

    # The probability per run that random scores pass as better than chance.
    alpha: Annotated[Fraction, Field(alias="luck")]
    # Standard errors subtracted from the score on the folds, since they selected the winner.
    selection_bias_se: Annotated[float, Field(ge=0, le=100), Field(alias="flattery")]
    # A loss counts if it exceeds this fraction of its confidence interval's margin of error.
    margin_fraction: Annotated[float, Field(ge=0, le=2), Field(alias="doubt")]
    # Previous test windows whose comparisons are pooled with this run's.
    previous_window_count: Annotated[int, Field(ge=0, le=100), Field(alias="earlier_windows")]


class PromotionParams(Record):
    """The parameters of the champion-challenger comparison."""

    min_positives: Annotated[Count, Field(alias="fewest_positives")]
    allowed_loss: Annotated[float, Field(ge=0, le=0.5)]  # as a fraction of the champion's average precision
    non_inferiority: Annotated[NonInferiorityParams | None, Field(alias="succession")] = None


class RevisionParams(Record):
    """The thresholds of the guard against values that were revised after ingestion."""

    # The ratio of observed to expected positives among revised rows, or its reciprocal.
    min_rate_ratio: Annotated[float, Field(gt=1, le=100), Field(alias="times_as_many")]
    min_auc_gain: Annotated[Fraction, Field(alias="gain")]  # over the values that were first ingested
    alpha: Annotated[Fraction, Field(alias="luck")]


class PreSplitOversamplingParams(Record):
    """The thresholds of the guard against pre-split oversampling.

    Evidence is in decimal digits: 4 means that 1 triple of rows in 10,000 would fit as well by chance.
    """

    null_duplicate_rate: Annotated[Fraction, Field(alias="copied_by_chance")]  # of a class's distinct rows
    # Digits below the standard threshold at which evidence still counts, but only in aggregate.
    weak_evidence_digits: Annotated[float, Field(ge=0, le=3), Field(alias="faint_digits")]
    # Digits above the standard threshold from which evidence is strong.
    strong_evidence_digits: Annotated[float, Field(ge=0, le=100), Field(alias="certain_digits")]
    null_strong_evidence_rate: Annotated[Fraction, Field(alias="certain_by_chance")]  # of real rows
    # The fraction of a holdout's positives to rule out as synthetic, once the source is known to be oversampled.
    max_synthetic_fraction: Annotated[Fraction, Field(alias="made_to_rule_out")]


class IndicatorParams(Record):
    """The thresholds for indicator masks: the rows that a column or pair selects, such as those not at its mode."""

    purity: Fraction  # the fraction of positives in a mask from which it leaks the target
    null_purity: Annotated[Fraction, Field(alias="honest_purity")]  # of the strongest plausible leak-free mask
    coverage: Fraction  # the fraction of a minority class below which a mask is only a warning
    min_days: Annotated[Count, Field(alias="fewest_days")]
    # The number of columns to pair, in order of importance in the fold models.
    paired_column_count: Annotated[int, Field(ge=2, le=50), Field(alias="columns_paired")]
    # The number of additional pairs of similar columns to search.
    similar_pair_count: Annotated[int, Field(ge=0, le=1_000), Field(alias="alike_pairs")]


class GuardParams(Record):
    """The parameters of all leakage guards."""

    leak_auc: Fraction  # the single-feature AUC from which a column leaks the target
    null_auc: Annotated[Fraction, Field(alias="honest_auc")]  # of the strongest plausible leak-free column
    min_positives: Annotated[Count, Field(alias="positives_to_judge")]
    alpha: Annotated[Fraction, Field(alias="luck")]  # the significance level
    null_collinearity_rate: Annotated[Fraction, Field(alias="lined_up_by_chance")]  # of real rows
    revisions: Annotated[RevisionParams | None, Field(alias="restated")] = None
    pre_split_oversampling: Annotated[PreSplitOversamplingParams | None, Field(alias="upstream")] = None
    oversampling_search: Annotated[OversamplingSearchParams, Field(alias="upstream_search")] = (
        OversamplingSearchParams()
    )
    indicators: Annotated[IndicatorParams | None, Field(alias="marks")] = None
    leakage: LeakageParams = LeakageParams()
    label_volume: LabelVolumeParams | None = None


class IngestionLimits(Record):
    """Limits of the data-quality checks on new daily partitions and on the label source."""

    max_unmatched_fraction: Fraction  # of label entries without a row, beyond those that long label lags explain
    unmatched_alpha: Fraction
    min_key_overlap_ratio: Fraction  # of a day's fraction of previously seen keys to that of the previous days
    key_overlap_alpha: Fraction
    min_effective_count: Count  # of independent values that must be expected before their absence refuses a day
    min_constant_days: Count  # consecutive days from which a constant column's evidence is summed


class MonitoringParams(Record):
    """The parameters of production performance monitoring."""

    days: Annotated[int, Field(ge=1, le=366)]  # days with final labels in the overall period
    recent_days: Annotated[int, Field(ge=1, le=366)]  # the newest days, which the alarms also test separately
    # The fraction of positives labeled at ingestion from which days count as ingested with their labels.
    prelabeled_fraction: Annotated[Fraction, Field(alias="final_share")]
    # The positives that prospective days need to be reported without the retrospective days.
    min_positives: Annotated[Count, Field(alias="fewest_positives")]
    # The blocked rows that may be left out for lack of an outcome or of a prospective score, as a fraction of the
    # positives. Above it the metrics are unknown, or retrospective.
    max_omitted_blocked_fraction: Fraction = 0.05
    # The tolerated drop, as a fraction of the test baseline.
    max_relative_drop: Annotated[Fraction, Field(alias="shortfall")]
    alert_ratio: Annotated[float, Field(gt=1, le=100)]  # of the production to the test alert rate, or its reciprocal
    alpha: Annotated[Fraction, Field(alias="luck")]


class CensoringParams(Record):
    """The parameters of evaluation with censored rows that no control group represents."""

    # The weight of such rows, as a fraction of that of the labeled positives, above which metrics are unknown.
    max_unrepresented_fraction: Fraction = 0.05
    # A censored row is demoted if the champion ranks it within the number of censored rows, and the challenger does
    # not rank it within this many times that number.
    retained_rank_factor: Annotated[float, Field(ge=1, le=100)] = 2
    max_demoted_fraction: Fraction = 0.3  # of the censored rows, above which a challenger is not promoted


class SkewParams(Record):
    """The thresholds of the comparison of served feature values with offline ones."""

    relative_tolerance: Fraction  # of the offline value, within which two numbers are equal
    material_deviations: Annotated[float, Field(gt=0, le=100)]  # mean absolute deviations of the offline values
    min_rows: Count  # with a material difference in one feature, or expired, for an alarm
    # The fractions of rows above which an alarm is raised.
    max_input_fraction: Fraction
    max_history_fraction: Fraction
    max_expired_fraction: Fraction


class SegmentParams(Record):
    """The limits on the segment values that are reported."""

    min_rows: Annotated[int, Field(ge=10, le=1_000_000), Field(alias="fewest_rows")]
    max_values: Annotated[int, Field(ge=1, le=1_000), Field(alias="most_values")]
    max_value_length: Annotated[Count, Field(alias="longest_value")]  # characters


class TimeRules(Record):
    """The parameters with which history features compare times and exclude backdated rows.

    Times are compared as UTC instants, at the resolution of the training rows.
    """

    # The candidate resolutions, in milliseconds. Each divides a day.
    resolutions: Annotated[list[Annotated[int, Field(ge=1, le=86_400_000)]], Field(max_length=100)]
    resolution_sample_size: Count
    finer_time_fraction: Fraction  # of the training rows, from which a resolution is too coarse
    # A row is backdated if its lag exceeds both `min_lag_hours` and `lag_factor` times its day's `lag_quantile`.
    min_lag_hours: Count
    lag_factor: Annotated[float, Field(ge=1, le=100)]
    lag_quantile: Fraction


class ImputationParams(Record):
    """The parameters of training on censored rows."""

    # The fraction of a censored row's weight that goes to its control group. Its imputed label has the rest.
    control_share: Fraction
    max_weight: Annotated[float, Field(ge=1, le=1_000_000)]  # of a control row


class ProtocolParams(Record):
    """All protocol parameters of one version."""

    encoding: Annotated[int, Field(ge=1, le=3)]  # the encoder algorithm's version; see docs/archive.md
    min_class_counts: Annotated[MinClassCounts, Field(alias="minimums")]
    fitting: FitParams
    # Whether alert counts are recorded, and precision and recall count rows. Otherwise they are means over classes.
    row_level_alerts: bool = False
    # The lower bound that keeps the calibration from changing the ranking of rows.
    min_calibration_slope: Annotated[Fraction, Field(alias="flattest_slope")]
    bootstrap: BootstrapParams
    # The confidence level at which the oversampling gain must exceed 0. If None, any positive gain suffices.
    sampler_confidence: Annotated[float, Field(ge=0.5, lt=1)] | None = None
    racing: Annotated[RacingParams | None, Field(alias="race")] = None
    promotion: PromotionParams
    guards: GuardParams
    monitoring: Annotated[MonitoringParams | None, Field(alias="forward")] = None
    # With these, production performance also records its served rows and its confusion matrix.
    skew: SkewParams | None = None
    segments: SegmentParams | None = None
    censoring: CensoringParams = CensoringParams()  # has no effect without [decisions]
    times: TimeRules | None = None
    # In lower case. A history key or an entity with one of these values, in any letter case, is missing.
    missing_key_words: tuple[str, ...] = ()
    ingestion: IngestionLimits | None = None
    imputation: ImputationParams | None = None
    quarantine: QuarantineParams | None = None  # if None, a fault refuses every run that needs its day
    # When two versions predict the same label: 1 requires identical positive labels, 2 allows compatible ones.
    label_matching: Annotated[int, Field(ge=1, le=2)] = 1
