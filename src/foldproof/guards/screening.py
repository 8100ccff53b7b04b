"""The target-leakage search over source columns and history features.

History features are meant to predict a streak of positives, such as at a compromised terminal or in a burst on one
card, and may do so almost perfectly. Only a leak does that for the first positive of a streak. So their search leaves
out every positive whose previous row of the same key is positive too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl

from foldproof.data.arrays import Mask, RowKeys, list_row_keys
from foldproof.data.partitions import Fold, Partition, sample_partition
from foldproof.features.aggregations import read_events
from foldproof.features.spec import FeatureSpec
from foldproof.guards.column_pairs import check_correlated_pairs, check_important_pairs
from foldproof.guards.columns import check_clocks_and_identifiers, check_drift
from foldproof.guards.indicators import IndicatorMetrics, PartitionSample, check_post_event_columns
from foldproof.guards.target_leakage import check_column_aucs
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import Column, DailyPartition, HistoryRecord, select_features
from foldproof.schemas.protocol import GuardParams
from foldproof.sources.tables import to_field_name

P = TypeVar("P", bound=Partition)


def screen_columns(
    folds: Sequence[Fold],
    columns: Sequence[Column],
    waivers: Mapping[str, str],
    params: GuardParams,
    history: HistoryRecord | None = None,
) -> list[Check]:
    """Check `columns` for target leakage, clocks, identifiers and drift. The last of `folds` is the test split."""
    test_fold = folds[-1]
    train, test = sample_fold(test_fold, len(columns), params)
    uniform_train, uniform_test = train.filter("fair"), test.filter("fair")
    single_checks = check_single_columns(test_fold, train, test, columns, waivers, params)
    if any(check.status == "failed" and IndicatorMetrics.from_check(check) for check in single_checks):
        # The run is refused before its pair search, and the column may belong to a leaking pair.
        single_checks = add_pair_checks(test_fold, single_checks, columns, waivers, params)
    features = select_features(columns, history)
    source_features = [column for column in features if column in columns]
    return [
        *single_checks,
        *check_clocks_and_identifiers(uniform_train, source_features),
        check_drift(uniform_train, uniform_test, features),
    ]


def sample_fold(fold: Fold, column_count: int, params: GuardParams) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a sample of the training rows of `fold`, and one of its holdout."""
    parameters = params.leakage.sampling
    return sample_partition(fold.train, column_count, parameters), sample_partition(
        fold.holdout, column_count, parameters
    )


def check_single_columns(
    test_fold: Fold,
    train: pl.DataFrame,
    test: pl.DataFrame,
    columns: Sequence[Column],
    waivers: Mapping[str, str],
    params: GuardParams,
) -> list[Check]:
    """Check each of `columns` by its AUC, then by its indicators. `train` and `test` are samples of `test_fold`."""
    rows = pl.concat([train, test], how="diagonal")
    auc_checks = check_column_aucs(rows, test.height, columns, waivers, params)
    leaks = [check for check in auc_checks if check.status in ("failed", "accepted")]
    leaking = {check.columns[0] for check in leaks}
    others = [column for column in columns if column.name not in leaking]
    indicator_checks = check_post_event_columns(
        PartitionSample(rows, [test_fold.train, test_fold.holdout]), others, waivers, params
    )
    if any(check.status != "noted" for check in indicator_checks):
        # The rest of `auc_checks` would state that no other column leaks the label.
        return [*leaks, *indicator_checks]
    return [*auc_checks, *indicator_checks]


def add_pair_checks(
    test_fold: Fold,
    single_checks: Sequence[Check],
    columns: Sequence[Column],
    waivers: Mapping[str, str],
    params: GuardParams,
) -> list[Check]:
    """Add the correlated pairs that fail to `single_checks`. A pair's check replaces those of its columns."""
    pairs = check_correlated_pairs(test_fold.train, columns, single_checks, waivers, params)
    failed = [check for check in pairs if check.status == "failed"]
    paired = {name for check in failed for name in check.columns}
    return [*failed, *(check for check in single_checks if paired.isdisjoint(check.columns))]


@dataclass(frozen=True, eq=False)
class HistorySearch:
    """The target-leakage guard on the history features of the test split. `days` has all days of the run."""

    test_fold: Fold
    days: Sequence[DailyPartition]
    spec: FeatureSpec | None
    waivers: Mapping[str, str]
    params: GuardParams

    def check_features(self) -> list[Check]:
        """Check each history feature alone."""
        if self.spec is None or not self.params.leakage.covers_history:
            return []
        fold, features = self._onsets, self.spec.features
        train, test = sample_fold(fold, len(features), self.params)
        return check_single_columns(fold, train, test, features, _inherit_reasons(self.waivers, self.spec), self.params)

    def check_pairs(
        self, columns: Sequence[Column], ranked: Sequence[Column], single_checks: Sequence[Check]
    ) -> list[Check]:
        """Check the pairs of a history feature with another, or with one of the source's `columns`.

        `ranked` has the most important feature first, and `single_checks` has the checks of single features.
        """
        if self.spec is None or not self.params.leakage.covers_history:
            return []
        features, waivers = self.spec.features, _inherit_reasons(self.waivers, self.spec)
        candidates = [*columns, *features]
        return check_important_pairs(
            self._onsets.train, candidates, ranked, single_checks, waivers, self.params, features
        )

    @cached_property
    def _onsets(self) -> Fold:
        """The test split without the positives that continue a streak."""
        assert self.spec
        holdout = self.test_fold.holdout
        days = [day for day in self.days if day.day <= holdout.window.last]
        y = np.concatenate(
            [
                holdout.partition_cache.read_labels(day)
                .get_snapshot(holdout.label_cutoff)
                .encode_classes(holdout.classes)
                for day in days
            ]
        )
        rows = list_row_keys(days)[
            _mark_continuations(y > 0, read_events(self.spec, days, holdout.partition_cache).keys)
        ]
        return replace(self.test_fold, train=_skip_rows(self.test_fold.train, rows), holdout=_skip_rows(holdout, rows))


def _mark_continuations(mask: Mask, keys: Sequence[pl.Series]) -> Mask:
    """Mark the rows of `mask` whose previous row, by any of `keys`, is in `mask` too. The rows are in time order."""
    continues = np.zeros_like(mask)
    for key in keys:
        rows = pl.DataFrame({"key": key, "marked": mask}).with_row_index()
        rows = rows.filter(key.is_in(key.filter(mask).unique().implode()))
        continues[rows.filter("marked", pl.col("marked").shift().over("key"))["index"].to_numpy()] = True
    return continues


def _skip_rows(partition: P, rows: RowKeys) -> P:
    """Return `partition` without those of `rows` that it has."""
    return replace(partition, skipped=np.union1d(partition.skipped, np.intersect1d(rows, partition.positives)))


def _inherit_reasons(waivers: Mapping[str, str], spec: FeatureSpec) -> dict[str, str]:
    """Extend `waivers` from each waived column of `[history] of` to the features that are computed from it."""

    def get_feature_names(amounts: tuple[str, ...]) -> set[str]:
        settings = spec.settings.copy_with(of=amounts)
        return {feature.name for feature in replace(spec, settings=settings).features}

    reasons = {to_field_name(name): reason for name, reason in waivers.items()}
    inherited: dict[str, str] = {}
    for amount in spec.settings.of:
        if reason := reasons.get(to_field_name(amount)):
            inherited |= dict.fromkeys(get_feature_names((amount,)) - get_feature_names(()), reason)
    return {**inherited, **waivers}
