"""The guard against rows that were oversampled before the split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from scipy.special import bdtr

from foldproof.config.sections import GuardSettings
from foldproof.data.arrays import Mask
from foldproof.data.cache import iter_day_blocks
from foldproof.data.partitions import Fold
from foldproof.exceptions import format_list
from foldproof.guards.collinearity import CollinearRows
from foldproof.guards.columns import select_feature_columns
from foldproof.guards.duplicates import Duplicates, Fingerprints, find_duplicates, hash_rows
from foldproof.guards.statistics import FlaggedCount, get_tolerated_rate
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import Column, DailyPartition
from foldproof.schemas.protocol import GuardParams
from foldproof.sources.tables import to_field_name

CheckMetrics = dict[str, float | None]
_ADVICE = (
    "If the data was oversampled, deliver the real rows only; foldproof oversamples after the split. "
    "For rows in a file, `foldproof check FILE --label COLUMN` lists the clear cases."
)
_TRAINING_ONLY_NOTE = "No scored window has more than chance explains, but they are trained on."


class SyntheticCounts(NamedTuple):
    """Counts of the searched rows. The field names are the stored keys of the check's metrics."""

    positives: int
    found: int  # synthetic rows among all positives
    scored: int  # synthetic rows in any holdout window
    test: int  # synthetic rows in the test window


@dataclass(frozen=True, eq=False)
class WindowMasks:
    """Masks of the positives among the searched rows, overall and by holdout window."""

    scored: Mapping[str, Mask]  # each scored window's positives, ending with the test window's
    positive: Mask

    @property
    def scored_anywhere(self) -> Mask:
        """The mask of the positives in any holdout window."""
        return np.asarray(np.any(list(self.scored.values()), axis=0))

    def count_rows(self, synthetic: Mask) -> SyntheticCounts:
        """Count the positives, and the rows of `synthetic` among all, the scored and the test positives."""
        *_, test = self.scored.values()
        counts = (int(synthetic[mask].sum()) for mask in (self.positive, self.scored_anywhere, test))
        return SyntheticCounts(int(self.positive.sum()), *counts)


class _Detection(NamedTuple):
    """The rows that are collinear at one level of evidence, and the fraction that chance explains."""

    synthetic: Mask
    baseline_rate: float

    def count_flagged(self, mask: Mask) -> FlaggedCount:
        """Count the rows in `mask`, and the collinear ones among them."""
        return FlaggedCount(int(self.synthetic[mask].sum()), int(mask.sum()))

    def is_significant(self, mask: Mask, params: GuardParams) -> bool:
        """Test whether `mask` has more collinear rows than `baseline_rate` explains."""
        return self.count_flagged(mask).is_significant(self.baseline_rate, params.alpha)


class _SignificantDuplicates(NamedTuple):
    """The union of the duplicates that chance does not explain."""

    copies: Mask  # each group's rows after its first
    duplicated: Mask
    failed_windows: set[str]
    fields: set[str]  # in which the rows were compared


def _merge_significant_duplicates(
    results: Sequence[Duplicates], windows: WindowMasks, params: GuardParams
) -> _SignificantDuplicates:
    copies, duplicated = np.zeros_like(windows.positive), np.zeros_like(windows.positive)
    failed_windows: set[str] = set()
    fields: set[str] = set()
    for result in results:
        # Once the source is known to hold duplicates, a window needs less evidence.
        in_source = result.is_significant(windows.positive, params.alpha)
        alpha = params.oversampling_search.duplicates.window_alpha if in_source else params.alpha
        significant_windows = {name for name, rows in windows.scored.items() if result.is_significant(rows, alpha)}
        if significant_windows or in_source:
            copies, duplicated = copies | result.copies, duplicated | result.duplicated
            failed_windows |= significant_windows
            fields |= set(result.fields)
    return _SignificantDuplicates(copies, duplicated, failed_windows, fields)


def create_duplicate_check(
    results: Sequence[Duplicates],
    columns: Sequence[Column],
    windows: WindowMasks,
    params: GuardParams,
    reason: str | None,
) -> Check:
    """Create the check for the `results` of `find_duplicates`. A `reason` waives a failure."""
    synthetic, duplicated, failed_windows, compared = _merge_significant_duplicates(results, windows, params)
    totals = windows.count_rows(synthetic)
    metrics: CheckMetrics = {"found_copies": totals.found, "scored_copies": totals.scored, "test_copies": totals.test}
    summary = f"{FlaggedCount(totals.found, totals.positives)} positives look like duplicates of another"
    if failed_windows:
        counts = {
            name: FlaggedCount(int(duplicated[rows].sum()), int(rows.sum()))
            for name, rows in windows.scored.items()
            if name in failed_windows
        }
        finding = (
            f"{summary}: they have the same values, and the negatives repeat far less. Scored positives with a "
            f"duplicate: {_format_window_counts(counts)}."
        )
        names = [column.name for column in columns if column.field in compared]
        return _create_failure(finding, "random oversampling", "accept_copies", reason, names, metrics)
    if synthetic.any():
        return _create_check("noted", f"{summary}. {_TRAINING_ONLY_NOTE}", metrics)
    message = "Positives do not repeat more than real rows do, with or without their ids and times."
    if burst_row_count := max((int(result.in_bursts.sum()) for result in results), default=0):
        message += (
            f" {burst_row_count:,} repeat another within a burst and were not counted: too many other positives occur "
            "only once for random oversampling to explain the bursts."
        )
    if any(result.baseline_rate >= 1 for result in results):
        message += " Real rows repeat so often here that duplicates with new ids and times cannot be detected."
    return _create_check("passed", message, metrics)


def create_collinearity_check(
    collinear_rows: CollinearRows, windows: WindowMasks, params: GuardParams, reason: str | None = None
) -> Check:
    """Create the check for interpolated positives in `collinear_rows`. A `reason` waives a failure."""
    if collinear_rows.numbers.width < 2:
        message = "With fewer than two numeric columns, rows interpolated before the split cannot be detected."
        return _create_check("noted", message, {"scored": None})

    def create_failure(finding: str, detection: _Detection) -> Check:
        return _create_failure(
            finding,
            "SMOTE",
            "accept_lined_up",
            reason,
            collinear_rows.numbers.columns,
            windows.count_rows(detection.synthetic)._asdict(),
        )

    detections = []
    for detection in _iter_detections(collinear_rows, windows, params):
        detections.append(detection)
        counts = {
            name: detection.count_flagged(rows)
            for name, rows in windows.scored.items()
            if detection.is_significant(rows, params)
        }
        if counts:
            summary = "Scored positives lie on the line between two other positives, as SMOTE's rows do"
            expected = f"Up to {100 * detection.baseline_rate:.2g}% are expected among real rows."
            return create_failure(f"{summary}: {_format_window_counts(counts)}. {expected}", detection)
    for detection in detections:
        if detection.is_significant(windows.positive, params):
            flagged = detection.count_flagged(windows.positive)
            summary = f"{flagged} positives look oversampled before the split, as SMOTE's rows do."
            if inconclusive := _find_inconclusive_windows(detection, windows, params):
                return create_failure(
                    f"{summary} Not every such row is detected, so more may be scored in {format_list(inconclusive)}.",
                    detection,
                )
            return _create_check(
                "noted", f"{summary} {_TRAINING_ONLY_NOTE}", windows.count_rows(detection.synthetic)._asdict()
            )
    totals = windows.count_rows(detections[0].synthetic)
    message = (
        "No pre-split oversampling was detected. A synthetic row would lie on the straight line between two others "
        f"of its class; {FlaggedCount(totals.found, totals.positives)} positives do ({totals.test:,} in the test "
        "window), as a few real rows will by chance."
    )
    return _create_check("passed", message, totals._asdict())


def _iter_detections(collinear_rows: CollinearRows, windows: WindowMasks, params: GuardParams) -> Iterator[_Detection]:
    """Yield the detections at the default, the strong and the weak level of evidence.

    One or two rows with strong evidence are significant, while weak evidence needs many rows.
    """
    levels = [(0.0, params.null_collinearity_rate)]
    if oversampling := params.pre_split_oversampling:
        levels.append((oversampling.strong_evidence_digits, oversampling.null_strong_evidence_rate))
        levels.append((-oversampling.weak_evidence_digits, params.null_collinearity_rate))
    for extra_digits, null_rate in levels:
        detection = _Detection(collinear_rows.find_synthetic(extra_digits), null_rate)
        # Estimating the null rate takes further searches, so it is done only where it can change the result.
        if any(detection.is_significant(rows, params) for rows in (windows.positive, *windows.scored.values())):
            tolerated_rate = get_tolerated_rate(
                collinear_rows.estimate_null_collinearity_rate(extra_digits),
                null_rate,
                params.oversampling_search.baseline_factor,
            )
            detection = _Detection(detection.synthetic, tolerated_rate)
        yield detection


def _find_inconclusive_windows(detection: _Detection, windows: WindowMasks, params: GuardParams) -> list[str]:
    """List the windows of an oversampled source in which the search's recall cannot rule out synthetic rows."""
    if params.pre_split_oversampling is None:
        return []
    # The flagged fraction where synthetic rows are densest is a lower bound on the search's recall.
    in_time_order, parameters = detection.synthetic[windows.positive], params.oversampling_search.interpolation
    chunk_count = np.clip(len(in_time_order) // parameters.recall_run_rows, 1, parameters.max_recall_runs)
    chunks = np.array_split(in_time_order, chunk_count)
    recall = max(float(chunk.mean()) for chunk in chunks)
    inconclusive = []
    for name, rows in windows.scored.items():
        detected = detection.count_flagged(rows)
        synthetic_count = math.ceil(params.pre_split_oversampling.max_synthetic_fraction * detected.row_count)
        if (
            synthetic_count
            and bdtr(min(detected.flagged, synthetic_count), synthetic_count, recall) >= parameters.clearing_alpha
        ):
            inconclusive.append(name)
    return inconclusive


def _create_failure(
    finding: str, sampler: str, setting: str, reason: str | None, columns: list[str], metrics: CheckMetrics
) -> Check:
    if reason:
        return _create_check("accepted", f"{finding} That is waived: {reason}", metrics, columns)
    message = (
        f"{finding} The columns compared are {format_list(map(repr, columns))}. That is evidence of {sampler} "
        f"before the split, not proof: real rows can look the same. {_ADVICE} "
        f'If the rows are real, say why in [guards]: {setting} = "the reason".'
    )
    return _create_check("failed", message, metrics, columns)


def _create_check(
    status: Literal["passed", "noted", "accepted", "failed"],
    message: str,
    metrics: CheckMetrics,
    columns: Sequence[str] = (),
) -> Check:
    return Check(check="upstream", status=status, message=message, columns=list(columns), metrics=metrics)


def _format_window_counts(counts: Mapping[str, FlaggedCount]) -> str:
    return ", ".join(f"{count} in {name}" for name, count in counts.items())


@dataclass(frozen=True, eq=False)
class PreSplitOversamplingGuard:
    """The search for interpolated and duplicated positives in the days of a run."""

    folds: Sequence[Fold]  # ending with the test split
    days: Sequence[DailyPartition]
    columns: Sequence[Column]
    params: GuardParams

    def run_checks(self, settings: GuardSettings) -> list[Check]:
        """Check for interpolated rows and for duplicates, with the waivers of `settings`."""
        return [self._check_collinearity(settings), *self.check_duplicates(settings.accept_copies)]

    def check_duplicates(self, reason: str | None = None) -> list[Check]:
        """Check for duplicated positives, if the protocol has that search. A `reason` waives a failure."""
        if self.params.pre_split_oversampling is None:
            return []
        return [create_duplicate_check(self._find_duplicates(), self.columns, self._windows, self.params, reason)]

    def count_duplicates(self) -> int:
        """Count the positives that duplicate another, or return 0 if chance explains them."""
        significant = _merge_significant_duplicates(self._find_duplicates(), self._windows, self.params)
        return self._windows.count_rows(significant.copies).found

    def _find_duplicates(self) -> list[Duplicates]:
        rows, y = self._rows.drop("y", "row"), self._rows["y"].to_numpy()
        return list(find_duplicates(rows, y, rows.filter(y == 0), self._hash_negatives, self.params))

    def _check_collinearity(self, settings: GuardSettings) -> Check:
        def check_columns(numbers: pl.DataFrame) -> Check:
            collinear_rows = CollinearRows(
                numbers, self._rows["y"].to_numpy(), self._windows.scored_anywhere, self.params.oversampling_search
            )
            return create_collinearity_check(collinear_rows, self._windows, self.params, settings.accept_lined_up)

        all_columns = pl.DataFrame(list(self._iter_numeric_columns()))
        check = check_columns(all_columns)
        # A waived column may have been added after the oversampling, and would then hide all collinearity.
        waived = set(map(to_field_name, settings.accept))
        others = [name for name in all_columns.columns if to_field_name(name) not in waived]
        if check.status == "passed" and 2 <= len(others) < all_columns.width:
            unwaived_check = check_columns(all_columns[others])
            return check if unwaived_check.status == "passed" else unwaived_check
        return check

    @cached_property
    def _rows(self) -> pl.DataFrame:
        """All positives, since parents may lie on any day, then the newest negatives.

        The negatives are consecutive and not sampled, so that a smooth time series is still recognized as one.
        """
        positives, negatives = [], pl.DataFrame()
        negative_rows = self.params.oversampling_search.interpolation.negative_rows
        for block in self._iter_blocks():
            positives.append(block.filter(pl.col("y") > 0))
            newest = block.tail(2 * negative_rows).filter(y=0)
            negatives = pl.concat([negatives, newest], how="diagonal").tail(negative_rows)
        return pl.concat([*positives, negatives], rechunk=True)

    @cached_property
    def _windows(self) -> WindowMasks:
        def mask_holdout_positives(fold: Fold) -> Mask:
            return np.isin(self._rows["row"].to_numpy(), fold.holdout.positives)

        return WindowMasks(
            {fold.name: mask_holdout_positives(fold) for fold in self.folds}, self._rows["y"].to_numpy() > 0
        )

    def _iter_blocks(self) -> Iterator[pl.DataFrame]:
        partition_cache, classes = self.folds[-1].train.partition_cache, self.folds[-1].train.classes
        for days in iter_day_blocks(self.days):
            y = np.concatenate(
                [partition_cache.read_labels(day).get_snapshot(None).encode_classes(classes) for day in days]
            )
            block = partition_cache.read_rows(days)
            yield block.select("time", "row", y=y).hstack(select_feature_columns(block, self.columns))

    def _hash_negatives(self, fields: Sequence[str]) -> Fingerprints:
        parts = [hash_rows(block[list(fields)])[block["y"].to_numpy() == 0] for block in self._iter_blocks()]
        return np.concatenate(parts)

    def _iter_numeric_columns(self) -> Iterator[pl.Series]:
        """Yield the numeric columns, including fractional ones declared `categorical`, so no setting hides them."""
        for column in self.columns:
            series = self._rows[column.field]
            numbers = series.cast(pl.Float64, strict=False).fill_nan(None).rename(column.name)
            if column.kind == "number":
                if numbers.is_not_null().any():
                    yield numbers
            elif (
                self.params.pre_split_oversampling
                and numbers.is_finite().sum() == series.count()
                and (numbers % 1 != 0).any()
            ):
                yield numbers
