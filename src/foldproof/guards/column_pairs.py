"""Target leakage through pairs of columns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations

import numpy as np
import polars as pl

from foldproof.data.encoding import Encoder
from foldproof.data.partitions import TrainingPartition, sample_partition
from foldproof.guards.indicators import Indicator, IndicatorMetrics, PartitionSample, count_indicators, get_max_states
from foldproof.guards.target_leakage import compute_column_aucs, get_advice, get_waiver_reason, is_history_feature
from foldproof.modeling.models import load_model
from foldproof.schemas.checks import Check
from foldproof.schemas.fits import FoldRecord
from foldproof.schemas.guard_parameters import LeakageParams, PairParams
from foldproof.schemas.metrics import Selection
from foldproof.schemas.partitions import Column
from foldproof.schemas.protocol import GuardParams
from foldproof.storage.objects import ObjectStore
from foldproof.system.processes import parallel_map

Pair = tuple[Column, Column]


@dataclass(frozen=True)
class _PairFinding:
    """A suspicious pair of columns. It is a warning unless `leaks` is set."""

    columns: tuple[Column, ...]
    leaks: bool
    description: str
    metrics: dict[str, float | None]


def sample_for_pairs(training: TrainingPartition, parameters: LeakageParams) -> PartitionSample:
    """Sample `training` at the size that the pair search uses."""
    return PartitionSample(
        sample_partition(training, parameters.pairs.sample_column_count, parameters.sampling), [training]
    )


def check_pairs(
    sample: PartitionSample,
    pairs: Sequence[Pair],
    single_checks: Sequence[Check],
    waivers: Mapping[str, str],
    params: GuardParams,
) -> list[Check]:
    """Check `pairs` for target leakage, and report those that cover more positives than their columns do alone.

    `single_checks` has the checks of single columns.
    """
    if params.indicators is None:
        return []
    leaking, warned = _get_coverages(single_checks, {"failed", "accepted"}), _get_coverages(single_checks, {"noted"})
    usable, parameters = set(sample.rows.columns), params.leakage
    pairs = [
        pair
        for pair in pairs
        if {column.field for column in pair} <= usable and _adds_coverage(1, pair, leaking, parameters.pairs)
    ]

    findings = []
    indicators = chain.from_iterable(parallel_map(partial(_list_pair_indicators, sample.negatives, parameters), pairs))
    for statistics in count_indicators(indicators, sample, parameters.masks):
        suspicion = statistics.classify(params.indicators, params.alpha, parameters.masks)
        reported = leaking if suspicion == "leak" else warned | leaking
        if suspicion and _adds_coverage(statistics.coverage, statistics.indicator.columns, reported, parameters.pairs):
            findings.append(
                _PairFinding(
                    statistics.indicator.columns, suspicion == "leak", statistics.description, statistics.metrics
                )
            )
    findings += _iter_separating_pairs(sample.rows, pairs, params)

    checks = _deduplicate_by_column([_create_pair_check(finding, waivers) for finding in findings])
    scope = " with a history feature" if any(map(is_history_feature, chain.from_iterable(pairs))) else ""
    message = f"No two columns leak the label together, among the {len(pairs):,} likeliest pairs{scope}."
    return checks or [Check(check="giveaway", status="passed", message=message, metrics={"pairs": len(pairs)})]


def _get_coverages(single_checks: Sequence[Check], statuses: Collection[str]) -> dict[str, float]:
    """Return by column the fraction of the positives that it leaks. A column that is reported for its AUC has 1."""
    coverages = {}
    for check in single_checks:
        if check.check == "giveaway" and check.status in statuses and check.columns:
            indicator = IndicatorMetrics.from_check(check)
            coverages[check.columns[0]] = indicator.coverage if indicator else 1
    return coverages


def _adds_coverage(
    coverage: float, pair: Sequence[Column], single_coverages: Mapping[str, float], parameters: PairParams
) -> bool:
    return all(coverage > parameters.min_coverage_ratio * single_coverages.get(column.name, 0) for column in pair)


def _iter_separating_pairs(rows: pl.DataFrame, pairs: Sequence[Pair], params: GuardParams) -> Iterator[_PairFinding]:
    """Yield the pairs whose difference or ratio has the AUC of a leak."""
    sources: dict[str, Pair] = {}
    columns: list[Column] = []
    expressions = []
    for first, second in pairs:
        if first.kind == second.kind == "number":
            left, right = pl.col(first.field), pl.col(second.field)
            for name, values in (("difference", left - right), ("ratio", left / right)):
                field = f"{name} {len(columns)}"
                sources[field] = first, second
                columns.append(Column.model_construct(field=field, name=name, kind="number"))
                expressions.append(pl.when(values.is_finite()).then(values).alias(field))
    evaluated_row_count = int(params.leakage.pairs.evaluated_fraction * rows.height)
    for column_auc in compute_column_aucs(rows.select("y", *expressions), evaluated_row_count, columns, params):
        if column_auc.is_leak(params):
            description = f"their {column_auc.column.name} reaches {column_auc.description}"
            yield _PairFinding(sources[column_auc.column.field], True, description, column_auc.metrics)


def _list_pair_indicators(negatives: pl.DataFrame, parameters: LeakageParams, pair: Pair) -> list[Indicator]:
    """List the conditions under which the columns of `pair` break a relation that holds among `negatives`."""
    first, second = pair
    left, right = pl.col(first.field), pl.col(second.field)
    conditions = []
    if negatives[first.field].has_nulls() and negatives[second.field].has_nulls():
        conditions.append(("only one of them is missing", left.is_null() != right.is_null()))
    if first.kind == second.kind == "number":
        conditions += [
            ("their difference is unusual", rows)
            for rows in _iter_difference_outliers(negatives, left, right, parameters.pairs)
        ]
        logarithms = left.abs().log(), right.abs().log()
        conditions += [
            ("their ratio is unusual", rows)
            for rows in _iter_difference_outliers(negatives, *logarithms, parameters.pairs)
        ]
    elif first.kind == second.kind:
        conditions.append(("they disagree", left != right))
    for key, other in (pair, (second, first)):
        conditions += [
            ("they do not match as usual", rows) for rows in _iter_mismatches(negatives, key, other, parameters)
        ]
    return [Indicator(pair, condition, rows) for condition, rows in conditions]


def _iter_difference_outliers(
    negatives: pl.DataFrame, left: pl.Expr, right: pl.Expr, parameters: PairParams
) -> Iterator[pl.Expr]:
    """Yield masks of the rows whose `left - right` is an outlier, if it is nearly constant among `negatives`.

    Without that condition it would find legitimate high-risk segments, such as amounts far above the card's mean.
    """
    lefts, rights = negatives.select(left=left, right=right).to_numpy().T
    finite = np.isfinite(lefts) & np.isfinite(rights)
    if not finite.any():
        return
    lefts, rights = lefts[finite], rights[finite]
    low, median, high = np.quantile(lefts - rights, [parameters.tail_quantile, 0.5, 1 - parameters.tail_quantile])
    lower, middle, upper = np.quantile(lefts, [0.25, 0.5, 0.75])
    rounding = parameters.relative_tolerance * (upper - lower) + parameters.relative_tolerance**2 * abs(middle)
    max_distance = parameters.max_relative_spread * (upper - lower) + rounding
    above, below = (parameters.tail_multiple * tail + rounding for tail in (high - median, median - low))
    difference = (left - right).fill_nan(None)
    masks = []
    if above <= max_distance:
        masks.append(difference > median + above)
    if below <= max_distance:
        masks.append(difference < median - below)
    yield from masks
    if len(masks) == 2:
        yield pl.any_horizontal(masks)


def _iter_mismatches(
    negatives: pl.DataFrame, key: Column, other: Column, parameters: LeakageParams
) -> Iterator[pl.Expr]:
    """Yield a mask of the rows that break the mapping from `key` to `other`, if `negatives` follow one."""
    if any(negatives[column.field].n_unique() > get_max_states(column, parameters.masks) for column in (key, other)):
        return
    counts = negatives.group_by(key=key.field, other=other.field).len().drop_nulls()
    mapping = counts.sort("len", "other").unique("key", keep="last")
    min_matches = parameters.pairs.min_match_fraction * int(counts["len"].sum())
    if mapping["other"].n_unique() > 1 and int(mapping["len"].sum()) >= min_matches:
        yield pl.col(key.field).replace_strict(mapping["key"], mapping["other"], default=None) != pl.col(other.field)


def _create_pair_check(finding: _PairFinding, waivers: Mapping[str, str]) -> Check:
    names = [column.name for column in finding.columns]
    both = " and ".join(map(repr, names))
    check = partial(Check, check="giveaway", columns=names, metrics=finding.metrics)
    if not finding.leaks:
        return check(
            status="noted", message=f"Make sure that {both} are known before the event: {finding.description}."
        )
    message = f"{both} leak the label together: {finding.description}."
    if reason := get_waiver_reason(finding.columns, waivers):
        return check(status="accepted", message=f"{message} They are waived: {reason}")
    advice = (
        "If one is known only after the event, add it to `exclude` or take it out of `features` in [data]. "
        "If both are known before, say why for each under [guards.accept]."
    )
    if derived := list(filter(is_history_feature, finding.columns)):
        advice = get_advice(derived[0]) if len(derived) == len(names) else f"{advice} {get_advice(derived[0])}"
    return check(status="failed", message=f"{message} {advice}")


def _deduplicate_by_column(checks: Sequence[Check]) -> list[Check]:
    """Keep one check for each column, the most severe first, so that a waived pair hides no failure."""
    reported: set[str] = set()
    kept = []
    for check in sorted(checks, key=lambda check: ("failed", "accepted", "noted").index(check.status)):
        if reported.isdisjoint(check.columns):
            kept.append(check)
            reported.update(check.columns)
    return kept


def check_important_pairs(
    training: TrainingPartition,
    columns: Sequence[Column],
    important_columns: Sequence[Column],
    single_checks: Sequence[Check],
    waivers: Mapping[str, str],
    params: GuardParams,
    required: Sequence[Column] = (),
) -> list[Check]:
    """Check the pairs of the most important `columns` and the most correlated pairs.

    `important_columns` has the most important feature first, and `single_checks` has the checks of single columns. With
    `required`, each pair includes one of those columns.
    """
    if params.indicators is None:
        return []
    sample = sample_for_pairs(training, params.leakage)
    fields = {column.field for column in columns}
    important_columns = [column for column in important_columns if column.field in fields]
    pairs = list(combinations(important_columns[: params.indicators.paired_column_count], 2))
    # Trees are slow to learn a small difference between two columns, so a leaking pair may have low importance.
    correlated = _find_correlated_pairs(
        sample.negatives, columns, params.indicators.similar_pair_count, params.leakage.pairs
    )
    pairs += [pair for pair in correlated if pair not in pairs and pair[::-1] not in pairs]
    if required:
        pairs = [pair for pair in pairs if not set(pair).isdisjoint(required)]
    return check_pairs(sample, pairs, single_checks, waivers, params)


def check_correlated_pairs(
    training: TrainingPartition,
    columns: Sequence[Column],
    single_checks: Sequence[Check],
    waivers: Mapping[str, str],
    params: GuardParams,
) -> list[Check]:
    """Check the most correlated pairs of `columns`, which needs no fitted model."""
    sample = sample_for_pairs(training, params.leakage)
    pairs = _find_correlated_pairs(
        sample.negatives, columns, params.leakage.pairs.pairs_without_model, params.leakage.pairs
    )
    return check_pairs(sample, pairs, single_checks, waivers, params)


def rank_by_importance(folds: Sequence[FoldRecord], choice: Selection, objects: ObjectStore) -> list[Column]:
    """Sort the features by descending importance in the fold models of the winner, which saw no test row."""
    total_importance: dict[Column, float] = defaultdict(float)
    for fold in folds:
        if (trial := fold.find_trial(choice.winner.candidate)) is None:
            continue
        features = (
            objects.read_record(fold.encoder, Encoder).select_candidate_features(choice.winner.candidate).features
        )
        importances = load_model(objects, trial.model).get_importances()
        total = sum(importances) or 1
        for feature, importance in zip(features, importances, strict=True):
            total_importance[Column(field=feature.field, name=feature.name, kind=feature.kind)] += importance / total
    return sorted(total_importance, key=total_importance.__getitem__, reverse=True)


def _find_correlated_pairs(
    negatives: pl.DataFrame, columns: Sequence[Column], max_count: int, parameters: PairParams
) -> list[Pair]:
    """Return the `max_count` pairs with the highest absolute rank correlation among `negatives`."""
    present = [column for column in columns if column.field in negatives.columns]
    if len(present) < 2 or negatives.is_empty():
        return []
    rows = negatives.gather_every(negatives.height // parameters.correlation_rows or 1)
    ranks = rows.select(pl.col(column.field).rank().fill_null(0) for column in present).to_numpy().astype(np.float32)
    ranks -= ranks.mean(axis=0)
    ranks /= np.maximum(1e-9, np.linalg.norm(ranks, axis=0))
    firsts, seconds = np.triu_indices(len(present), 1)
    closest = np.argsort(-np.abs(ranks.T @ ranks)[firsts, seconds], kind="stable")[:max_count]
    return [(present[firsts[index]], present[seconds[index]]) for index in closest]
