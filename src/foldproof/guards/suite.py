"""The list of leakage guards that a training run, `verify` and `verify --replay` share.

To add a guard, write a function from `GuardInputs` to its checks, and list it in `GUARDS`. `verify` also runs it on
archived versions, so a new guard must return no check when `GuardParams` lacks its parameters, as older formats do.

The label-volume guards are not listed: they run before the split, and `monitoring.label_counts` shares them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

import polars as pl

from foldproof.config.sections import DataSettings, GuardSettings
from foldproof.data.cache import PartitionCache
from foldproof.data.partitions import Fold
from foldproof.features.spec import FeatureSpec
from foldproof.guards.column_pairs import check_important_pairs, rank_by_importance
from foldproof.guards.columns import check_column_presence
from foldproof.guards.pre_split import PreSplitOversamplingGuard
from foldproof.guards.screening import HistorySearch, check_single_columns, sample_fold, screen_columns
from foldproof.guards.splits import check_disjoint_ids, check_label_delay, check_label_timing
from foldproof.schemas.checks import Check
from foldproof.schemas.fits import FoldRecord
from foldproof.schemas.metrics import Selection
from foldproof.schemas.partitions import Classes, Column, DailyPartition, HistoryRecord
from foldproof.schemas.protocol import GuardParams
from foldproof.sources.statistics import FileStatistics

GuardFunction = Callable[["GuardInputs"], list[Check]]
GuardResults = Mapping[GuardFunction, list[Check]]  # keyed by `Guard.run`, in the order of `GUARDS`
_MIN_RECORDED_FRACTION = 0.95


class Stage(Enum):
    """The pipeline step that runs a guard. A failed check refuses the run at the end of that step."""

    REVISIONS = auto()
    BEFORE_TRAINING = auto()
    AFTER_SELECTION = auto()


class AuditLevel(Enum):
    """The part of an audit that runs a guard again."""

    INDEXES = auto()  # `verify`, even if the rows' values are withheld, pruned or erased
    VALUES = auto()  # `verify`, if it has the rows' values
    REPLAY = auto()  # `verify --replay`


class RevisionChecker(Protocol):
    """The interface of `archive.revisions.RevisionGuard`, which is in a higher layer because it reads the log."""

    def run_checks(
        self,
        days: Sequence[DailyPartition],
        columns: Sequence[Column],
        accept: Mapping[str, str],
        params: GuardParams,
        /,
    ) -> list[Check]:
        """Check the values of `days` that were revised after their first ingestion."""

    def check_late_rows(
        self,
        days: Sequence[DailyPartition],
        columns: Sequence[Column],
        data: DataSettings,
        spec: FeatureSpec | None,
        accept: Mapping[str, str],
        params: GuardParams,
        /,
    ) -> list[Check]:
        """Check the rows that were added to `days` after their first ingestion."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GuardInputs:
    """The data and settings that guards read, from either a training run or an archived version."""

    params: GuardParams
    settings: GuardSettings
    data_settings: DataSettings
    label_settings: DataSettings  # of the table that holds the labels
    partition_cache: PartitionCache
    classes: Classes
    columns: Sequence[Column]
    history: HistoryRecord | None
    feature_spec: FeatureSpec | None
    history_search: HistorySearch  # shared by two guards, because it caches its rows
    days: Sequence[DailyPartition]
    used_days: Sequence[DailyPartition]  # those of `days` that lie in a window
    folds: Sequence[Fold]  # the last one is the test split
    # The two loaders read many objects, so only the guard that needs one calls it. `--replay` has neither.
    load_recurring_ids: Callable[[], pl.DataFrame] | None = None
    load_revisions: Callable[[], tuple[RevisionChecker, Sequence[DailyPartition]]] | None = None
    file_statistics: Sequence[FileStatistics] = ()  # only in a training run
    fold_records: Sequence[FoldRecord] = ()  # this and `selection` are set from `Stage.AFTER_SELECTION` on
    selection: Selection | None = None
    previous_results: GuardResults = field(default_factory=dict)


def is_waiver_recorded(derived: Check, recorded: Sequence[Check]) -> bool:
    """Return whether `derived` is no waiver, or is among the `recorded` checks with the same columns."""
    return derived.status != "accepted" or any(
        (check.check, check.status, check.columns) == (derived.check, derived.status, derived.columns)
        for check in recorded
    )


def _are_counts_recorded(derived: Check, recorded: Sequence[Check]) -> bool:
    """Return whether `derived` passed, or one of the `recorded` checks has its status and counts.

    Another processor may classify a borderline row differently, so a recorded count may be slightly lower.
    """
    return derived.status == "passed" or any(
        (check.check, check.status, check.metrics.keys()) == (derived.check, derived.status, derived.metrics.keys())
        and all(
            (check.metrics[name] or 0) >= int(_MIN_RECORDED_FRACTION * (count or 0))
            for name, count in derived.metrics.items()
        )
        for check in recorded
    )


@dataclass(frozen=True)
class Guard:
    """A leakage guard: its function, when a training run calls it, and how an audit repeats it."""

    run: GuardFunction
    stage: Stage = Stage.BEFORE_TRAINING
    audit_levels: tuple[AuditLevel, ...] = (AuditLevel.VALUES,)
    run_in_verify: GuardFunction | None = None  # replaces `run` in an audit, except at `AuditLevel.REPLAY`
    is_recorded: Callable[[Check, Sequence[Check]], bool] = is_waiver_recorded  # whether a manifest reports a check


def _check_revisions(inputs: GuardInputs) -> list[Check]:
    if inputs.params.revisions is None:
        return []
    assert inputs.load_revisions
    checker, days = inputs.load_revisions()
    if not days:
        return []
    columns, accept, params = inputs.columns, inputs.settings.accept, inputs.params
    return [
        *checker.run_checks(days, columns, accept, params),
        *checker.check_late_rows(days, columns, inputs.data_settings, inputs.feature_spec, accept, params),
    ]


def _check_label_timing(inputs: GuardInputs) -> list[Check]:
    return [check_label_timing(inputs.folds, inputs.data_settings.label_delay)]


def _check_disjoint_ids(inputs: GuardInputs) -> list[Check]:
    assert inputs.load_recurring_ids
    return [check_disjoint_ids(inputs.folds, inputs.load_recurring_ids(), inputs.data_settings.id)]


def _check_label_delay(inputs: GuardInputs) -> list[Check]:
    return [
        check_label_delay(
            inputs.used_days, inputs.partition_cache, inputs.classes, inputs.label_settings, inputs.params
        )
    ]


def _check_column_presence(inputs: GuardInputs) -> list[Check]:
    return [check_column_presence(inputs.file_statistics, [day.day for day in inputs.days], inputs.columns)]


def _screen_columns(inputs: GuardInputs) -> list[Check]:
    return screen_columns(inputs.folds, inputs.columns, inputs.settings.accept, inputs.params, inputs.history)


def _verify_single_columns(inputs: GuardInputs) -> list[Check]:
    """Run only the target-leakage part of `_screen_columns`. Format 1 leaves that to `--replay` too."""
    if inputs.params.indicators is None:
        return []
    test_split = inputs.folds[-1]
    train, test = sample_fold(test_split, len(inputs.columns), inputs.params)
    return check_single_columns(test_split, train, test, inputs.columns, inputs.settings.accept, inputs.params)


def _check_history_features(inputs: GuardInputs) -> list[Check]:
    return inputs.history_search.check_features()


def _check_pre_split_oversampling(inputs: GuardInputs) -> list[Check]:
    # Positives that share the one value of a leaking column would look like duplicates of each other.
    screening_checks = inputs.previous_results[_screen_columns]
    leaking_names = {name for check in screening_checks if check.status == "failed" for name in check.columns}
    columns = [column for column in inputs.columns if column.name not in leaking_names]
    return PreSplitOversamplingGuard(inputs.folds, inputs.used_days, columns, inputs.params).run_checks(inputs.settings)


def _verify_pre_split_oversampling(inputs: GuardInputs) -> list[Check]:
    """Run `_check_pre_split_oversampling`, unless the version predates the guard's recorded parameters."""
    return [] if inputs.params.pre_split_oversampling is None else _check_pre_split_oversampling(inputs)


def _check_column_pairs(inputs: GuardInputs) -> list[Check]:
    """Check pairs of the features that are most important to the fold models of the selected candidate."""
    if inputs.params.indicators is None:
        return []
    assert inputs.selection
    ranked = rank_by_importance(inputs.fold_records, inputs.selection, inputs.partition_cache.objects)
    previous = list_checks(inputs.previous_results)
    train, accept = inputs.folds[-1].train, inputs.settings.accept
    return [
        *check_important_pairs(train, inputs.columns, ranked, previous, accept, inputs.params),
        *inputs.history_search.check_pairs(inputs.columns, ranked, previous),
    ]


GUARDS = (
    # Pruning may remove the first copy of a day, so an audit cannot require the same waivers as the run had.
    Guard(_check_revisions, Stage.REVISIONS, is_recorded=lambda _derived, _recorded: True),
    Guard(_check_label_timing, audit_levels=(AuditLevel.INDEXES,)),
    Guard(_check_disjoint_ids),
    Guard(_check_label_delay, audit_levels=(AuditLevel.INDEXES,)),
    Guard(_check_column_presence, audit_levels=()),
    Guard(_screen_columns, audit_levels=(AuditLevel.VALUES, AuditLevel.REPLAY), run_in_verify=_verify_single_columns),
    Guard(_check_history_features),
    Guard(
        _check_pre_split_oversampling, run_in_verify=_verify_pre_split_oversampling, is_recorded=_are_counts_recorded
    ),
    Guard(_check_column_pairs, Stage.AFTER_SELECTION),
)


def run_guards(inputs: GuardInputs, stage: Stage) -> GuardResults:
    """Run the guards of `stage` for a training run, and return the checks of each."""
    guards = ((guard, guard.run) for guard in GUARDS if guard.stage is stage)
    return {guard.run: checks for guard, checks in _iter_results(inputs, guards)}


def audit_guards(inputs: GuardInputs, level: AuditLevel, recorded: Sequence[Check]) -> Iterator[str]:
    """Run the guards of `level` again, and yield a discrepancy for each check that fails or is not `recorded`.

    `AuditLevel.REPLAY` reports only failures, since `verify` has compared the recorded checks before it.
    """
    is_replay = level is AuditLevel.REPLAY
    guards = (
        (guard, guard.run if is_replay else guard.run_in_verify or guard.run)
        for guard in GUARDS
        if level in guard.audit_levels
    )
    for guard, checks in _iter_results(inputs, guards):
        for check in checks:
            if check.status == "failed":
                yield f"the guard {check.check!r} fails when it is run again: {check.message}"
            elif not (is_replay or guard.is_recorded(check, recorded)):
                yield f"it does not record what the guard {check.check!r} finds: {check.message}"


def list_checks(results: GuardResults) -> list[Check]:
    """List the checks of all guards in `results`, in order."""
    return [check for checks in results.values() for check in checks]


def _iter_results(
    inputs: GuardInputs, guards: Iterable[tuple[Guard, GuardFunction]]
) -> Iterator[tuple[Guard, list[Check]]]:
    """Call each guard's function with the results before it. A run keeps those of `Stage.REVISIONS` apart."""
    for guard, function in guards:
        checks = function(inputs)
        if guard.stage is not Stage.REVISIONS:
            inputs = replace(inputs, previous_results={**inputs.previous_results, guard.run: checks})
        yield guard, checks
