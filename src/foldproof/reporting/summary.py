"""The run summary for the terminal and the Prefect UI, and the tables that it shares with the report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from foldproof.exceptions import format_count, format_list
from foldproof.reporting.blocks import Block, Heading, Link, Table
from foldproof.reporting.checks import format_status
from foldproof.reporting.monitoring import describe_production_performance, format_segments
from foldproof.reporting.statements import (
    describe_censored_test,
    describe_eliminations,
    describe_history_gain,
    describe_imputation,
    describe_lineage_result,
    describe_oversampling_gain,
    describe_sampler_gain,
    describe_selection,
    describe_thresholds,
    describe_training_age,
    describe_weakness,
    format_candidate,
    format_confidence,
    format_model_digests,
    format_scoring_hint,
    format_weight_suffix,
    has_censoring,
    list_waived_guard_labels,
    list_waived_guards,
)
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.fits import ClassCounts, SplitRecord
from foldproof.schemas.ingestion import filter_alarms
from foldproof.schemas.manifest import DatasetRecord, Manifest

if TYPE_CHECKING:
    from foldproof.schemas.outcome import Outcome


def format_summary(outcome: "Outcome") -> list[Block]:
    """Format the summary of a run or an ingestion."""
    manifest = outcome.manifest
    if manifest is None and outcome.dataset and outcome.status != "refused":
        return _format_ingestion(outcome, outcome.dataset)
    report = Link("Report", outcome.report_url) if outcome.report_url else f"Report: {outcome.report}"
    alarms = [alarm.message for alarm in filter_alarms(outcome.checks)]
    if manifest is None:
        context = f"The run of {outcome.as_of}" if outcome.as_of else "The run"
        reasons = [finding.message for finding in outcome.findings]
        return [
            Heading(f"{context} was refused"),
            *reasons,
            *alarms,
            report,
            f"Nothing was published. The refusal is recorded in {outcome.archive}/log.",
            *(["Its ingestion completed, so serving and monitoring continue from it."] if outcome.dataset else []),
        ]
    before_refit = ", before the refit" if manifest.refit else ""
    return [
        Heading(f"{manifest.name}: {outcome.status} {manifest.version}"),
        *describe_lineage_result(manifest),
        describe_training_age(manifest),
        *alarms,
        build_partition_table(manifest),
        *describe_excluded_rows(manifest),
        *format_censoring(manifest),
        Heading("Candidates, by average precision on the folds"),
        build_candidate_table(manifest),
        *(f"- {line}" if index else line for index, line in enumerate(describe_eliminations(manifest))),
        describe_selection(manifest),
        *describe_history_gain(manifest),
        *describe_sampler_gain(manifest),
        f"Did oversampling help? {describe_oversampling_gain(manifest)}",
        Heading(f"Test window{before_refit}, with {format_confidence(manifest)} intervals"),
        *_format_test_result(manifest),
        *filter(None, [describe_weakness(manifest)]),
        *describe_thresholds(manifest),
        *format_segments(manifest),
        *_format_guards(manifest, outcome.checks),
        Heading("Production performance of previous champions"),
        *describe_production_performance(manifest.production),
        Heading("Champion"),
        _describe_promotion(manifest, outcome),
        *([] if outcome.champion else [format_scoring_hint(manifest)]),
        Heading("In the archive"),
        *format_model_digests(manifest),
        report,
        f"Archive: {outcome.archive}",
        f"Log head: {outcome.head}",
    ]


def _format_ingestion(outcome: "Outcome", dataset: DatasetRecord) -> list[Block]:
    new_days, scored_days = (format_count(len(days), "day") for days in (outcome.ingested_days, outcome.scored_days))
    scored = f"The champion {outcome.champion} scored {scored_days}." if outcome.champion else "There is no champion."
    return [
        Heading(f"{dataset.name}: {outcome.status} as of {dataset.as_of}"),
        f"Archived {new_days} of new or changed rows. {scored} No model was trained.",
        *(alarm.message for alarm in filter_alarms(outcome.checks)),
        *(f"- {check.message}" for check in outcome.checks if check.status != "passed" and not check.is_alarm),
        Heading("Production performance"),
        *describe_production_performance(dataset.production),
        Heading("In the archive"),
        f"Archive: {outcome.archive}",
        f"Log head: {outcome.head}",
    ]


def _format_guards(manifest: Manifest, checks: Sequence[Check]) -> list[Block]:
    heading = f"Guards: none of {len(manifest.checks)} checks failed"
    if labels := list_waived_guard_labels(manifest):
        heading = f"Guards: {', '.join(labels)}; no other check failed"
    return [
        Heading(heading),
        *(f"- {waived.status.capitalize()}: {waived.message}" for waived in list_waived_guards(manifest)),
        *(f"- {check.message}" for check in checks if check.status == "noted" and not check.is_alarm),
    ]


def _describe_promotion(manifest: Manifest, outcome: "Outcome") -> str:
    promotion, champion = outcome.promotion or manifest.promotion, outcome.champion
    when = "now" if outcome.promotion else "when published"
    status = "promoted" if promotion.promoted else "not promoted"
    decision = f"{manifest.version} was {status} {when}: {promotion.reason}."
    current_champion = f"The champion is {champion}." if champion else "There is no champion yet."
    return f"{decision} {current_champion}"


def build_check_table(checks: Sequence[Check]) -> Table:
    """Build a table with the name, status and message of each of `checks`."""
    return Table(
        ["check", "status", "message"],
        [[check.check, format_status(check.status), check.message] for check in checks],
        3,
    )


def build_partition_table(manifest: Manifest) -> Table:
    """Build a table of the real, positive and synthetic row counts in each partition."""

    def format_row(name: str, window: Window, counts: ClassCounts, synthetic: str = "0") -> list[str]:
        return [name, str(window), f"{counts.total:,}", f"{counts.positives:,}", synthetic]

    def format_total(name: str, days: str, parts: list[ClassCounts], synthetic: str) -> list[str]:
        rows, positives = sum(part.total for part in parts), sum(part.positives for part in parts)
        return [name, days, f"{rows:,}", f"{positives:,}", synthetic]

    rows = []
    for fold in manifest.folds:
        max_count = max(trial.synthetic_count for trial in fold.trials)
        rows.append(
            format_row(
                f"{fold.split.name} train", fold.split.train, fold.train, f"up to {max_count:,}" if max_count else "0"
            )
        )
        rows.append(format_row(f"{fold.split.name} validate", fold.split.holdout, fold.holdout))
    trained, validated = [fold.train for fold in manifest.folds], [fold.holdout for fold in manifest.folds]
    trial_synthetic_count = sum(trial.synthetic_count for fold in manifest.folds for trial in fold.trials)
    if len(validated) > 1:
        rows.append(format_total("all validation", "validation windows", validated, "0"))
    rows.append(
        format_total(
            "all fold rows", "each train and validate", [*trained, *validated], f"{trial_synthetic_count:,} in all fits"
        )
    )
    evaluated = manifest.evaluated
    rows.append(format_row("train", evaluated.split.train, evaluated.train, f"{evaluated.fit.synthetic_count:,}"))
    rows.append(format_row("test", evaluated.split.holdout, evaluated.holdout))
    if refit := manifest.refit:
        rows.append(format_row("refit", refit.split.train, refit.train, f"{refit.fit.synthetic_count:,}"))
    return Table(["partition", "days", "real rows", "positives", "synthetic rows per fit"], rows, text_columns=2)


def format_censoring(manifest: Manifest) -> list[Block]:
    """Format the censored, control and imputed row counts of each partition, if there are any."""
    if not has_censoring(manifest):
        return []
    partitions = []
    for fold in manifest.folds:
        partitions.append((f"{fold.split.name} train", fold.train, fold.imputed_count))
        partitions.append((f"{fold.split.name} validate", fold.holdout, 0))
    evaluated = manifest.evaluated
    partitions += [("train", evaluated.train, evaluated.imputed_count), ("test", evaluated.holdout, 0)]
    if refit := manifest.refit:
        partitions.append(("refit", refit.train, refit.imputed_count))
    rows = [
        [name, f"{counts.censored:,}", f"{counts.control:,}", f"{imputed_count:,}"]
        for name, counts, imputed_count in partitions
    ]
    return [
        Table(["partition", "censored rows", "control rows", "imputed labels"], rows),
        *describe_imputation(manifest),
    ]


def build_candidate_table(manifest: Manifest) -> Table:
    """Build a table of each candidate's average precision, per fold and pooled."""
    choice, rows = manifest.choice, []
    for result in choice.all_results:
        name = result.candidate.name
        if result is choice.winner:
            name += " (selected)"
        trial = manifest.folds[-1].find_trial(result.candidate)
        trees = "-" if trial and trial.settings["learner"] == "naive_bayes" else str(result.trees)
        not_run = ["-"] * (len(manifest.folds) - len(result.per_fold))
        pooled = "eliminated" if not_run else format_score(result.scores.average_precision)
        rows.append([name, trees, *not_run, *map(format_score, result.per_fold), pooled])
    rows += ([skipped.candidate.name, *["-"] * (1 + len(manifest.folds)), "eliminated"] for skipped in choice.skipped)
    return Table(["candidate", "trees", *(fold.split.name for fold in manifest.folds), "pooled"], rows)


def build_result_table(manifest: Manifest) -> Table:
    """Build a table of the test metrics, with their definitions and confidence intervals."""
    settings = manifest.settings["evaluation"]
    definitions = {
        "average_precision": (
            "Average precision",
            f"1 is perfect; the random baseline is {format_score(manifest.evaluated.baseline_average_precision)}",
        ),
        "roc_auc": ("ROC AUC", "how often a positive outranks a negative; the random baseline is 0.5"),
        "brier": ("Brier score", "the mean squared error of the scores; 0 is perfect"),
        "precision": ("Precision", "the fraction of alerts that are true positives"),
        "recall": ("Recall", "the fraction of positives that get an alert"),
        "top_k_precision": (
            f"Precision in the top {settings['top_k']}",
            f"the fraction of positives among each day's highest scores, by {settings['per']}",
        ),
        "net_value": ("Net value", "the gain from true positives, less the costs of false negatives and alerts"),
        "net_value_without_alerts": ("Net value without alerts", "the cost of missing every positive"),
    }
    metrics = manifest.evaluated.intervals | manifest.evaluated.cost_metrics
    rows = [
        [
            *definitions[name],
            _format_number(interval.value),
            f"{_format_number(interval.low)} to {_format_number(interval.high)}",
        ]
        for name, interval in metrics.items()
    ]
    return Table(["metric", "definition", "value", f"{format_confidence(manifest)} interval"], rows, text_columns=2)


def build_class_table(manifest: Manifest) -> Table:
    """Build a table of the test metrics of each rare class."""
    evaluated = manifest.evaluated
    rows = []
    for index, confusion in enumerate(evaluated.alerts.by_class if evaluated.alerts else []):
        scores, row_count = evaluated.scores and evaluated.scores.classes[index], evaluated.holdout.rows[index + 1]
        ranking = [scores.average_precision, scores.roc_auc, scores.brier] if scores else [None] * 3
        precision = confusion.precision if confusion.alert_count else None
        recall = confusion.recall if row_count else None
        counts = f"{row_count:,}", f"{confusion.alert_count:,.0f}"
        rows.append([manifest.classes.names[index + 1], *counts, *map(format_score, [precision, recall, *ranking])])
    return Table(["class", "test rows", "alerts", "precision", "recall", "avg. precision", "ROC AUC", "Brier"], rows)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_test_result(manifest: Manifest) -> list[Block]:
    evaluated = manifest.evaluated
    counts = evaluated.holdout
    if evaluated.is_censored:
        return [f"Unscored. {statement}" for statement in describe_censored_test(manifest)]
    if evaluated.scores is None:
        return [
            f"Unscored: the {counts.total:,} test rows hold {format_count(counts.positives, 'positive')}, "
            "so they cannot evaluate a model. A longer `test` in [split] makes that rarer.",
            *_describe_alerts(manifest),
        ]
    precision, auc = evaluated.intervals["average_precision"], evaluated.intervals["roc_auc"]
    lines: list[Block] = [
        f"Average precision {precision}, random baseline {format_score(evaluated.baseline_average_precision)}. "
        f"ROC AUC {auc}."
    ]
    if manifest.classes.is_multiclass:
        lines.append("Those are means over the rare classes that have test rows, however few.")
    cost_rows = build_result_table(manifest).rows[len(evaluated.intervals) :]
    lines += [f"{name}: {value} ({interval})." for name, _, value, interval in cost_rows]
    return [*lines, *_describe_alerts(manifest), *describe_censored_test(manifest)]


def _describe_alerts(manifest: Manifest) -> list[Block]:
    """Describe the alerts on the test rows: overall, and for each rare class if there are several."""
    evaluated, calibrations = manifest.evaluated, manifest.choice.winner.calibrations
    if evaluated.alerts is None or not evaluated.holdout.total:
        return []
    overall = evaluated.alerts.overall
    recall = f", recall {overall.recall:.0%}" if evaluated.holdout.positives else ""
    true_positives = format_count(round(overall.true_positives), "true positive") + format_weight_suffix(manifest)
    counts = f"{format_count(round(overall.alert_count), 'alert')}, {true_positives}{recall}."
    if manifest.classes.is_multiclass:
        return [
            f"For any rare class, each row counted once: {counts}",
            build_class_table(manifest),
        ]
    return [] if calibrations[0].never_alerts else [f"At the threshold {calibrations[0].threshold:.3g}: {counts}"]


def format_score(value: float | None) -> str:
    """Format `value` with three decimals, or as "-" if it is None."""
    return "-" if value is None else f"{value:.3f}"


def describe_excluded_rows(manifest: Manifest) -> list[str]:
    """Describe the rows and folds that were excluded from training or evaluation, by reason."""
    evaluated = manifest.evaluated
    counts = {
        "without a label": _count_unlabeled_rows(manifest, evaluated),
        "from folds without a label": sum(_count_unlabeled_rows(manifest, fold) for fold in manifest.folds),
        "duplicates": sum(day.duplicate_count for day in manifest.days),
        "of erased entities": sum(day.erased_count for day in manifest.days),
        f"from training for a late label ({sum(evaluated.train.late_label_counts[1:]):,} positive)": sum(
            evaluated.train.late_label_counts
        ),
        f"from the test for a late label ({sum(evaluated.holdout.late_label_counts[1:]):,} positive)": sum(
            evaluated.holdout.late_label_counts
        ),
    }
    counts["from folds for a late label"] = sum(
        sum(fold.train.late_label_counts) + sum(fold.holdout.late_label_counts) for fold in manifest.folds
    )
    counts["from folds for an entity already known to be positive"] = sum(
        sum(fold.holdout.known_entity_counts) for fold in manifest.folds
    )
    counts["from the test for an entity already known to be positive"] = sum(evaluated.holdout.known_entity_counts)
    counts[f"from training by {format_candidate(evaluated.fit.candidate.name)}, all negative"] = (
        evaluated.fit.removed_count
    )
    parts = [f"{rows:,} {reason}" for reason, rows in counts.items() if rows]
    lines = [f"Excluded rows: {'; '.join(parts)}."] if parts else []
    if immature_count := count_immature_rows(manifest):
        lines.append(f"Archived, but in no window until their labels are mature: {immature_count:,} rows.")
    if retained_days := [str(day.day) for day in manifest.days if day.day in manifest.missing_days]:
        lines.append(f"Missing from the source, and read from the archive: {format_list(retained_days)}.")
    return lines + [f"Skipped {fold.split.name}: {fold.reason}." for fold in manifest.skipped]


def count_immature_rows(manifest: Manifest) -> int:
    """Count the rows after the test window, whose labels are not due yet."""
    return sum(day.distinct_count for day in manifest.days if day.day > manifest.evaluated.split.holdout.last)


def _count_unlabeled_rows(manifest: Manifest, record: SplitRecord) -> int:
    """Count the rows in the windows of `record` that none of its class counts includes."""
    split = record.split
    rows = sum(day.distinct_count for day in manifest.days if day.day in split.train or day.day in split.holdout)
    return rows - sum(
        counts.total + counts.censored + sum(counts.late_label_counts) + sum(counts.known_entity_counts)
        for counts in (record.train, record.holdout)
    )
