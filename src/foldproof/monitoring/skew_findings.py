"""The finding `serving_skew` and its description. Commands that read no rows import this, so it uses no NumPy."""

from collections.abc import Sequence
from decimal import Decimal

from foldproof.exceptions import format_count
from foldproof.schemas.checks import ALARM_PREFIX, Check
from foldproof.schemas.protocol import SkewParams
from foldproof.schemas.serving import SERVING_SKEW, FeatureSkew, ServingComparison, SkewMetrics

_MAX_LISTED_FEATURES = 5


def check_serving_skew(metrics: SkewMetrics, params: SkewParams) -> list[Check]:
    """Return the result of `serving_skew`: a warning for any difference, and an alarm beyond the limits of `params`."""
    if not (metrics.compared_count or metrics.undelivered_count or metrics.quarantined_count):
        return []

    def exceeds_limit(feature: FeatureSkew) -> bool:
        max_fraction = params.max_history_fraction if feature.is_history else params.max_input_fraction
        count = feature.material_count
        return count >= params.min_rows and count > max_fraction * metrics.compared_count

    skewed = list(filter(exceeds_limit, metrics.features))
    expired_count = metrics.expired_count
    has_many_expired = expired_count >= params.min_rows and expired_count > params.max_expired_fraction * (
        metrics.compared_count + expired_count
    )
    # A skewed input also changes the history features that are computed from it, so inputs are listed first.
    features = sorted(metrics.features, key=lambda feature: (feature not in skewed, feature.is_history))
    sentences = describe_skew(metrics.copy_with(features=features))
    if any(not feature.is_history for feature in skewed):
        sentences.append("Compare the values that the caller posts with those in the source.")
    elif skewed:
        sentences.append("Check that every row is posted, in the order of its time, and with the source's keys.")
    if has_many_expired:
        sentences.append("Check that the caller and the source use the same ids, and that the source has every row.")
    return [
        Check(
            check=SERVING_SKEW,
            status="noted"
            if metrics.mismatch_count or metrics.undelivered_count or metrics.quarantined_count
            else "passed",
            message=(ALARM_PREFIX if skewed or has_many_expired else "") + " ".join(sentences),
            columns=[feature.name for feature in features],
            metrics=metrics.model_dump(exclude={"features"}),
        )
    ]


def list_skew_alarms(comparisons: Sequence[ServingComparison]) -> list[Check]:
    """Return the newest alarm of the last as-of that compared or expired any row. `comparisons` are newest first."""
    active = [item for item in comparisons if item.metrics.compared_count or item.metrics.expired_count]
    checks = (check_serving_skew(item.metrics, item.params)[0] for item in active if item.as_of == active[0].as_of)
    if (alarm := next((check for check in checks if check.is_alarm), None)) is None:
        return []
    description = alarm.message.removeprefix(ALARM_PREFIX)
    return [alarm.copy_with(message=f"{ALARM_PREFIX}In an ingestion as of {active[0].as_of}, {description}")]


def sum_skew_metrics(parts: Sequence[SkewMetrics]) -> SkewMetrics:
    """Add up `parts`, which are newest first. Each feature keeps its newest `relative_difference`."""
    features: dict[str, FeatureSkew] = {}
    for feature in (feature for part in parts for feature in part.features):
        if newer := features.get(feature.name):
            feature = newer.copy_with(
                mismatch_count=newer.mismatch_count + feature.mismatch_count,
                material_count=newer.material_count + feature.material_count,
            )
        features[feature.name] = feature
    return SkewMetrics(
        compared_count=sum(part.compared_count for part in parts),
        mismatch_count=sum(part.mismatch_count for part in parts),
        changed_alert_count=sum(part.changed_alert_count for part in parts),
        # Each comparison counts the pending predictions again.
        undelivered_count=sum(
            part.expired_count if index else part.undelivered_count for index, part in enumerate(parts)
        ),
        expired_count=sum(part.expired_count for part in parts),
        quarantined_count=parts[0].quarantined_count if parts else 0,
        features=sorted(features.values(), key=lambda feature: -feature.mismatch_count),
    )


def describe_skew(metrics: SkewMetrics) -> list[str]:
    """Describe `metrics` in sentences, each of which begins with a count."""
    compared, sentences = format_count(metrics.compared_count, "served row"), []
    if metrics.mismatch_count:
        listed = list(map(_describe_feature, metrics.features[:_MAX_LISTED_FEATURES]))
        if unlisted_count := len(metrics.features) - len(listed):
            listed.append(format_count(unlisted_count, "more feature"))
        feature_list = f": {'; '.join(listed)}" if listed else ""
        sentences.append(
            f"{metrics.mismatch_count:,} of {compared} had other feature values than the source gives, "
            f"which changed {format_count(metrics.changed_alert_count, 'alert')}{feature_list}."
        )
    elif metrics.compared_count:
        sentences.append(f"{compared} had the feature values that the source gives.")
    if waiting_count := metrics.undelivered_count - metrics.expired_count:
        sentences.append(f"{format_count(waiting_count, 'posted row has', 'posted rows have')} not reached the source.")
    if metrics.expired_count:
        sentences.append(f"{format_count(metrics.expired_count, 'posted row')} never reached the source in time.")
    if metrics.quarantined_count:
        rows = format_count(metrics.quarantined_count, "served row was", "served rows were")
        sentences.append(f"{rows} not compared, since the day's delivery is quarantined.")
    return sentences


def _describe_feature(feature: FeatureSkew) -> str:
    rows, difference = f"{feature.name!r} in {format_count(feature.mismatch_count, 'row')}", feature.relative_difference
    if difference is None:
        return rows
    return f"{rows}, by a median of {Decimal(f'{100 * difference:.2g}'):f}%"
