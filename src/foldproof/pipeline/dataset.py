"""Steps that exclude backdated rows, compute history features and split the dataset."""

from dataclasses import replace
from datetime import date

import polars as pl

from foldproof.data.availability import compute_max_lag, find_backdated_rows
from foldproof.data.splits import (
    WINDOWS,
    SplitPlan,
    count_daily_classes,
    create_window_error,
    learn_pre_test_classes,
    split_dataset,
    suggest_split,
)
from foldproof.exceptions import Refusal, format_count
from foldproof.features.aggregations import FeatureBuilder
from foldproof.features.spec import FeatureSpec
from foldproof.features.times import learn_resolution
from foldproof.guards.freshness import get_source_days
from foldproof.guards.splits import check_label_delay
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.ingestion import RunCalendar
from foldproof.pipeline.labels import LabeledDataset
from foldproof.pipeline.source import SourceSnapshot
from foldproof.schemas.checks import Check, enforce_checks
from foldproof.schemas.partitions import DailyFeatures, DailyPartition, HistoryRecord
from foldproof.sources.tables import to_field_name
from foldproof.system.processes import parallel_map


def add_history_features(
    context: RunContext, snapshot: SourceSnapshot, calendar: RunCalendar, labeled: LabeledDataset
) -> LabeledDataset:
    """Return `labeled` with the history features of each day, reusing the archived ones whose key is the same."""
    config, dataset = context.config, labeled.dataset
    # A day that is reused from the archive has the history features of a previous run.
    base_days = [day.copy_with(history=None) for day in dataset.days]
    classes = learn_pre_test_classes(dataset, calendar.layout, config.label_settings) if config.history else None
    if config.history is None or classes is None:
        return replace(labeled, dataset=replace(dataset, days=base_days))

    first_day = min(
        [*get_source_days(snapshot.source, snapshot.as_of).days[:1], *calendar.missing_days, snapshot.as_of]
    )
    data, missing_key_words = config.data, context.protocol.missing_key_words
    spec = FeatureSpec(config.history, data.label_delay, first_day, data.time, data.entity, missing_key_words)
    resolution = learn_resolution(
        base_days, calendar.layout.test_split.train, context.partition_cache, context.protocol.times
    )
    spec = spec.set_time_semantics(data, resolution)
    builder = FeatureBuilder(spec, base_days, context.partition_cache, classes)
    keys = builder.compute_keys(calendar.layout.learning_window.first)
    histories = context.run_cache.find_history_features(keys)
    requested = [day for day in base_days if day.day in keys and day.day not in histories]

    def store_features(computed: tuple[DailyPartition, pl.DataFrame]) -> tuple[date, DailyFeatures]:
        day, features = computed
        ref = context.objects.add_frame(features, "values")
        context.partition_cache.put_frame(ref, features)
        return day.day, DailyFeatures(key=keys[day.day], width=features.width, features=ref)

    histories.update(parallel_map(store_features, builder.compute_features(requested)))
    context.log(f"History: {len(spec.features):,} features, computed for {len(requested):,} of {len(keys):,} days")
    record = HistoryRecord(
        first_day=first_day,
        input_only_fields=list(map(to_field_name, config.non_feature_inputs)),
        features=spec.features,
        resolution=resolution,
    )
    with_history = [day.copy_with(history=histories.get(day.day)) for day in base_days]
    return replace(labeled, dataset=replace(dataset, days=with_history, history=record))


def exclude_backdated_rows(context: RunContext, labeled: LabeledDataset) -> LabeledDataset:
    """Return `labeled` with the `max_lag` of each day, and with a warning if any row exceeds it.

    Such rows are excluded from training and evaluation, but remain in the history of later rows.
    """
    column, partition_cache = context.config.data.available_time, context.partition_cache
    if column is None:
        return labeled
    days, row_count = [], 0
    for day in labeled.dataset.days:
        index = partition_cache.read_index(day)
        max_lag = compute_max_lag(index, context.protocol.times)
        days.append(day.copy_with(max_lag=max_lag))
        row_count += int(find_backdated_rows(index, max_lag).sum())
    message = (
        f"{format_count(row_count, 'row')} of {sum(day.row_count for day in days):,} became available far later "
        f"than the others of their day, by {column!r}. Such a row could not have been scored at its time, so it is "
        "neither trained on nor evaluated, and counts among the rows with a late label. "
        "Rows after its available time see it as history."
    )
    warnings = [Check(check="available_time", status="noted", message=message, columns=[column])] if row_count else []
    return replace(
        labeled, dataset=replace(labeled.dataset, days=days), deferred_checks=[*labeled.deferred_checks, *warnings]
    )


def split_days(
    context: RunContext, snapshot: SourceSnapshot, calendar: RunCalendar, labeled: LabeledDataset
) -> SplitPlan:
    """Split the dataset into folds, a test split and any refit. If a window has too few rows, refuse with a fix."""
    config, minimums, dataset = context.config, context.protocol.min_class_counts, labeled.dataset
    try:
        plan = split_dataset(
            dataset,
            calendar.layout,
            config.label_settings,
            minimums,
            config.evaluation.skip_known,
            context.protocol.missing_key_words,
        )
    except Refusal as refused:
        if refused.findings[0].check != WINDOWS:
            raise
        daily_counts = count_daily_classes(
            snapshot.source, labeled.sources, config, context.partition_cache, snapshot.as_of, minimums
        )
        # Late labels leave the windows empty, which longer windows cannot fix.
        enforce_checks(
            [
                check_label_delay(
                    daily_counts.days,
                    context.partition_cache,
                    daily_counts.classes,
                    config.label_settings,
                    context.protocol.guards,
                )
            ]
        )
        raise create_window_error(f"{refused} {suggest_split(daily_counts, snapshot.as_of, config.split)}") from None
    for fold, reason in plan.skipped:
        context.log(f"Skipped {fold.name}: {reason}")
    return plan
