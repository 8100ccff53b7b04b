"""The protocol parameters of new versions, and those of each released archive format.

`CURRENT_PROTOCOL` applies to new versions. It may change freely, since no existing version's verification depends on
it. `FORMAT_1_PROTOCOL` holds the values that format 1 used without recording them, and `FORMAT_2_PROTOCOL` those that
release 0.2.0 recorded in format 2. These two never change.
"""

from foldproof.schemas.guard_parameters import (
    BurstParams,
    CollinearityParams,
    DependenceParams,
    DuplicateParams,
    LabelVolumeParams,
    LateRowParams,
    LeakageParams,
    OversamplingSearchParams,
)
from foldproof.schemas.protocol import (
    BootstrapParams,
    FitParams,
    GuardParams,
    ImputationParams,
    IndicatorParams,
    IngestionLimits,
    MinClassCounts,
    MonitoringParams,
    NonInferiorityParams,
    PreSplitOversamplingParams,
    PromotionParams,
    ProtocolParams,
    RacingParams,
    RevisionParams,
    SegmentParams,
    SkewParams,
    TimeRules,
)
from foldproof.schemas.quarantine import QuarantineParams

CURRENT_PROTOCOL = ProtocolParams(
    encoding=3,
    imputation=ImputationParams(control_share=0.5, max_weight=100),
    min_class_counts=MinClassCounts(training=5, validation=3),
    fitting=FitParams(
        bin_sample_size=150_000, max_trees=1_000, trees_per_check=10, early_stopping_checks=5, min_gain=5e-4
    ),
    row_level_alerts=True,
    min_calibration_slope=1e-3,
    bootstrap=BootstrapParams(draws=400, seed=0, confidence=0.95, row_groups=100, min_blocks=5, max_blocks=30),
    sampler_confidence=0.95,
    racing=RacingParams(
        screening_fraction=0.33,
        min_positives=100,
        elimination_confidence=0.8,
        sampler_gain_confidence=0.75,
        min_synthetic_ratio=1,
    ),
    promotion=PromotionParams(
        min_positives=10,
        allowed_loss=0.05,
        non_inferiority=NonInferiorityParams(
            alpha=5e-4, selection_bias_se=1.5, margin_fraction=0.3, previous_window_count=3
        ),
    ),
    guards=GuardParams(
        leak_auc=0.98,
        null_auc=0.92,
        min_positives=50,
        alpha=1e-3,
        null_collinearity_rate=0.002,
        revisions=RevisionParams(min_rate_ratio=3, min_auc_gain=0.02, alpha=1e-4),
        pre_split_oversampling=PreSplitOversamplingParams(
            null_duplicate_rate=0.01,
            weak_evidence_digits=1.5,
            strong_evidence_digits=6,
            null_strong_evidence_rate=5e-6,
            max_synthetic_fraction=0.1,
        ),
        oversampling_search=OversamplingSearchParams(
            collinearity=CollinearityParams(
                dependence=DependenceParams(max_proportional_error=0.5, endpoint_decimals=2)
            ),
            duplicates=DuplicateParams(
                bursts=BurstParams(
                    max_gap_seconds=43_200,
                    neighbor_count=2,
                    min_singleton_fraction=0.1,
                    min_distinct_fraction=0.5,
                    alpha=0.01,
                )
            ),
        ),
        indicators=IndicatorParams(
            purity=0.95, null_purity=0.75, coverage=0.05, min_days=3, paired_column_count=10, similar_pair_count=20
        ),
        leakage=LeakageParams(
            covers_history=True, late_rows=LateRowParams(block_rows=100, min_odds_ratio=5, alpha=1e-4)
        ),
        label_volume=LabelVolumeParams(
            alpha=1e-5,
            max_baseline_days=91,
            min_block_count=7,
            block_positive_count=8,
            min_drop_ratio=2,
            tolerated_drop_ratio=1.5,
            drop_spreads=2.25,
            spread_confidence=0.8,
            surge_peak_count=5,
            surge_peak_fraction=0.5,
            min_surge_positive_count=20,
            tolerated_surge_ratio=8,
            surge_spreads=5,
            surge_quantile=0.9,
            min_precision_ratio=4,
            censoring_alpha=1e-3,
            censoring_spreads=1,
            general_drop_alpha=0.05,
        ),
    ),
    monitoring=MonitoringParams(
        days=28,
        recent_days=7,
        prelabeled_fraction=0.9,
        min_positives=10,
        max_relative_drop=0.1,
        alert_ratio=2,
        alpha=5e-3,
    ),
    skew=SkewParams(
        relative_tolerance=1e-6,
        material_deviations=0.1,
        min_rows=5,
        max_input_fraction=0.01,
        max_history_fraction=0.05,
        max_expired_fraction=0.1,
    ),
    segments=SegmentParams(min_rows=10, max_values=250, max_value_length=200),
    times=TimeRules(
        resolutions=[
            *(1, 10, 100),
            *(seconds * 1_000 for seconds in (1, 5, 10, 15, 30)),
            *(minutes * 60_000 for minutes in (1, 2, 5, 10, 15, 20, 30)),
            *(hours * 3_600_000 for hours in (1, 2, 3, 4, 6, 8, 12, 24)),
        ],
        resolution_sample_size=50_000,
        finer_time_fraction=0.01,
        min_lag_hours=24,
        lag_factor=3,
        lag_quantile=0.9,
    ),
    missing_key_words=(
        *("null", "none", "nan", "-nan", "nat", "na", "n/a", "#n/a", "#na", "<na>", "(null)", "<null>"),
        *(
            "#n/a n/a",
            "1.#ind",
            "-1.#ind",
            "1.#qnan",
            "-1.#qnan",
            "undefined",
            "unknown",
            "missing",
            "\\n",
            "?",
            "-",
            ".",
        ),
    ),
    ingestion=IngestionLimits(
        max_unmatched_fraction=0.01,
        unmatched_alpha=1e-3,
        min_key_overlap_ratio=0.25,
        key_overlap_alpha=1e-4,
        min_effective_count=10,
        min_constant_days=3,
    ),
    quarantine=QuarantineParams(
        max_days=3,
        window_days=28,
        max_rows=5,
        max_row_fraction=0.01,
        min_positives=3,
        min_rate_ratio=3,
        alpha=1e-3,
        max_label_loss=0.25,
    ),
    label_matching=2,
)
FORMAT_1_PROTOCOL = ProtocolParams(
    encoding=1,
    min_class_counts=MinClassCounts(training=5, validation=3),
    fitting=FitParams(
        bin_sample_size=150_000, max_trees=1_000, trees_per_check=10, early_stopping_checks=5, min_gain=5e-4
    ),
    min_calibration_slope=1e-3,
    bootstrap=BootstrapParams(draws=400, seed=0, confidence=0.95, row_groups=100, min_blocks=5, max_blocks=30),
    promotion=PromotionParams(min_positives=10, allowed_loss=0.1),
    guards=GuardParams(leak_auc=0.98, null_auc=0.92, min_positives=50, alpha=1e-3, null_collinearity_rate=0.002),
)
FORMAT_2_PROTOCOL = ProtocolParams(
    encoding=2,
    min_class_counts=MinClassCounts(training=5, validation=3),
    fitting=FitParams(
        bin_sample_size=150_000, max_trees=1_000, trees_per_check=10, early_stopping_checks=5, min_gain=5e-4
    ),
    min_calibration_slope=1e-3,
    bootstrap=BootstrapParams(draws=400, seed=0, confidence=0.95, row_groups=100, min_blocks=5, max_blocks=30),
    sampler_confidence=0.95,
    racing=RacingParams(
        screening_fraction=0.33,
        min_positives=100,
        elimination_confidence=0.8,
        sampler_gain_confidence=0.75,
        min_synthetic_ratio=1,
    ),
    promotion=PromotionParams(
        min_positives=10,
        allowed_loss=0.05,
        non_inferiority=NonInferiorityParams(
            alpha=5e-4, selection_bias_se=1.5, margin_fraction=0.3, previous_window_count=3
        ),
    ),
    guards=GuardParams(
        leak_auc=0.98,
        null_auc=0.92,
        min_positives=50,
        alpha=1e-3,
        null_collinearity_rate=0.002,
        revisions=RevisionParams(min_rate_ratio=3, min_auc_gain=0.02, alpha=1e-4),
        pre_split_oversampling=PreSplitOversamplingParams(
            null_duplicate_rate=0.01,
            weak_evidence_digits=1.5,
            strong_evidence_digits=6,
            null_strong_evidence_rate=5e-6,
            max_synthetic_fraction=0.1,
        ),
        indicators=IndicatorParams(
            purity=0.95, null_purity=0.75, coverage=0.05, min_days=3, paired_column_count=10, similar_pair_count=20
        ),
    ),
    monitoring=MonitoringParams(
        days=28,
        recent_days=7,
        prelabeled_fraction=0.9,
        min_positives=10,
        max_relative_drop=0.1,
        alert_ratio=2,
        alpha=5e-3,
    ),
    segments=SegmentParams(min_rows=10, max_values=250, max_value_length=200),
)
