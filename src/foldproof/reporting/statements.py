"""The sentences that state a version's result in summaries and reports, including its waived guards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from foldproof.config.types import normalize_column_name
from foldproof.exceptions import format_count, format_list
from foldproof.schemas.fits import ClassCounts
from foldproof.schemas.manifest import Manifest

_MAX_ELIMINATED = 24
_WEAK_PRECISION = 0.1
_PRE_SPLIT_CHECK = "upstream"
# Finding names that do not explain themselves.
_GUARD_TITLES = {
    _PRE_SPLIT_CHECK: "pre-split oversampling",
    "arrival": "data quality",
    "giveaway": "target leakage",
    "restated": "revised values",
    "silence": "label source outage",
}


class _PreSplitMetrics(NamedTuple):
    """The keys of `Check.metrics` under which the pre-split oversampling guard stores one kind of evidence."""

    evidence: str
    positive_count_key: str
    test_count_key: str


_INTERPOLATED = _PreSplitMetrics("appear to be interpolated before the split", "found", "test")
_DUPLICATED = _PreSplitMetrics("appear to be duplicated before the split", "found_copies", "test_copies")


def format_candidate(name: str) -> str:
    """Return a candidate's stored `name` as it reads in a sentence, where `none` is "no oversampling"."""
    strategy, _, variant = name.partition(" ")
    if strategy != "none":
        return name
    return f"no oversampling ({variant})" if variant else "no oversampling"


def describe_selection(manifest: Manifest) -> str:
    """Name the selected candidate."""
    return f"Selected: {format_candidate(manifest.choice.winner.candidate.name)}."


def describe_sampler_gain(manifest: Manifest) -> list[str]:
    """Explain why the candidate with the highest score was not selected, if it was not."""
    comparison = manifest.choice.sampler_gain
    if comparison is None or comparison.is_significant or not comparison.gain.value:
        return []
    gain = comparison.gain
    return [
        f"{comparison.candidate} is ahead of {format_candidate(comparison.baseline)} by {gain.value:+.3f} "
        f"({gain.low:+.3f} to {gain.high:+.3f}). "
        "That is not significant, and a sampler is selected only for a significant gain."
    ]


def describe_eliminations(manifest: Manifest) -> list[str]:
    """Return a sentence on the screening round, followed by one on each candidate that it eliminated."""
    lines = []
    for eliminated in manifest.choice.eliminated:
        name, baseline = format_candidate(eliminated.result.candidate.name), format_candidate(eliminated.baseline)
        score = eliminated.result.scores.average_precision
        scores = f"{score:.3f} against {score - eliminated.gain.value:.3f}"
        if eliminated.gain.high < 0:
            lines.append(f"{name} was behind {baseline}: {scores}.")
        else:
            lines.append(f"{name} had no significant gain over {baseline}, which a sampler needs: {scores}.")
    lines += (
        f"{skipped.candidate.name} was not fitted, since {skipped.eliminated_by} had no gain."
        for skipped in manifest.choice.skipped
    )
    if len(lines) > _MAX_ELIMINATED:
        lines[_MAX_ELIMINATED:] = [f"And {len(lines) - _MAX_ELIMINATED:,} more."]
    if not lines:
        return []
    stops_early = any(trial.curve for trial in manifest.folds[-1].trials)
    trees = ", each with the number of trees that was best there" if stops_early else ""
    folds = format_screening_folds(manifest)
    return [f"The candidates were screened on {folds} first{trees}. These were eliminated:", *lines]


def format_screening_folds(manifest: Manifest) -> str:
    """Name the folds of the screening round, such as "fold 2 and fold 3"."""
    screening = manifest.choice.screening
    assert screening
    names = [fold.split.name for fold in manifest.folds[-screening.folds :]]
    return names[0] if screening.folds == 1 else f"{names[0]} {'and' if screening.folds == 2 else 'to'} {names[-1]}"


def describe_thresholds(manifest: Manifest) -> list[str]:
    """Describe the alert budget, and any class whose threshold never alerts."""
    budget, calibrations = manifest.evaluation_settings.alerts_per_day, manifest.choice.winner.calibrations
    lines = []
    if budget:
        lines.append(
            f"The threshold keeps to {budget:,.10g} alerts a day on the folds.{_describe_test_alerts(manifest)}"
        )
    by_class = zip(manifest.classes.names[1:], calibrations, strict=True)
    if class_names := [name for name, calibration in by_class if calibration.never_alerts]:
        scope = f" for {format_list(class_names)}" if manifest.classes.is_multiclass else ""
        lines.append(
            f"This version never alerts{scope}: {_explain_no_alerts(manifest)}. Its scores still rank the rows."
        )
    return lines


def _describe_test_alerts(manifest: Manifest) -> str:
    evaluated = manifest.evaluated
    if not (evaluated.alerts and evaluated.holdout.total):
        return ""
    day_count = sum(1 for day in manifest.days if day.distinct_count and day.day in evaluated.split.holdout)
    alerts_per_day = evaluated.alerts.overall.alert_count / day_count
    return f" The test rows had {round(alerts_per_day, 2):,.10g} a day."


def _explain_no_alerts(manifest: Manifest) -> str:
    if manifest.costs:
        within = " within `alerts_per_day`" if manifest.evaluation_settings.alerts_per_day else ""
        return f"on the folds, no threshold{within} gained anything under [costs]"
    if manifest.evaluation_settings.alerts_per_day:
        return "on the folds, even the highest score was given to more rows than `alerts_per_day` allows"
    return "the validation windows held no such row"


def describe_history_gain(manifest: Manifest) -> list[str]:
    """Describe the effect of the history features on average precision, if the version has any."""
    if manifest.history is None:
        return []
    count, comparison, folds = len(manifest.history.features), manifest.choice.history, "the folds"
    if comparison is None and manifest.choice.screening:
        comparison, folds = manifest.choice.screening.history, format_screening_folds(manifest)
    if comparison is None:
        return [f"The model has {count:,} history features, and no other to compare them with."]
    gain = comparison.gain
    change = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
    decision = "does not use them" if manifest.choice.winner.candidate.without_history else "uses them"
    return [f"On {folds}, the {count:,} history features changed average precision by {change}. The model {decision}."]


@dataclass(frozen=True)
class WaivedGuard:
    """A guard that a waiver disabled for a version, entirely or for some columns."""

    guard: str
    status: Literal["waived", "partly waived"]
    message: str

    @property
    def label(self) -> str:
        """The guard and its status, such as "target leakage (giveaway) waived"."""
        name = f"{_GUARD_TITLES[self.guard]} ({self.guard})" if self.guard in _GUARD_TITLES else self.guard
        return f"{name} {self.status}"


def list_waived_guards(manifest: Manifest) -> list[WaivedGuard]:
    """List the waived guards of a version. Every page that shows the version shows these."""
    waived = [
        WaivedGuard(check.check, "waived", check.message) for check in manifest.checks if check.status == "accepted"
    ]
    if columns := _list_unsearched_columns(manifest):
        message = f"The search for pre-split oversampling skipped the waived columns {format_list(map(repr, columns))}."
        waived.append(WaivedGuard(_PRE_SPLIT_CHECK, "partly waived", message))
    return waived


def list_waived_guard_labels(manifest: Manifest) -> list[str]:
    """List the distinct labels of a version's waived guards."""
    return list(dict.fromkeys(waived.label for waived in list_waived_guards(manifest)))


def _list_unsearched_columns(manifest: Manifest) -> list[str]:
    """List the columns of [guards.accept] that a protocol without pre-split oversampling parameters skipped."""
    if manifest.protocol.guards.pre_split_oversampling:
        return []
    accepted = set(map(normalize_column_name, manifest.settings["guards"]["accept"]))
    return [
        column.name
        for column in manifest.columns
        if column.kind == "number" and normalize_column_name(column.name) in accepted
    ]


class PreSplitSyntheticRows(NamedTuple):
    """A significant number of source positives that a guard flagged as synthetic."""

    evidence: str
    positives: int
    in_test: int


def describe_lineage_result(manifest: Manifest) -> list[str]:
    """Return the verdict: how many evaluated and training rows are synthetic, and which guards were waived."""
    flagged = find_pre_split_synthetic_rows(manifest)
    # If test rows were flagged as synthetic in the source, the count of 0 holds for this pipeline only.
    claim = "were synthesized by this pipeline" if any(rows.in_test for rows in flagged) else "are synthetic"
    statements = [f"0 of {manifest.evaluated.holdout.total:,} evaluated rows {claim}."]
    statements += [_describe_pre_split_rows(manifest, flagged), *_describe_training_rows(manifest, flagged)]
    statements += [*_describe_weights(manifest), *_describe_control_weights(manifest)]
    if has_censoring(manifest):
        statements.append(
            f"0 evaluated rows have an imputed label; {manifest.evaluated.imputed_count:,} training rows do."
        )
    statements += [f"Of the positives in the source, {rows.positives:,} {rows.evidence}." for rows in flagged]
    if labels := list_waived_guard_labels(manifest):
        statements.append(f"Not every guard was enforced: {', '.join(labels)}.")
    return statements


def _describe_weights(manifest: Manifest) -> list[str]:
    if (column := manifest.data_settings.weight) is None:
        return []
    total = sum(manifest.evaluated.holdout.class_weights)
    return [f"Fits, metrics and alert counts are weighted by {column!r}: the evaluated rows represent {total:,.10g}."]


def _describe_control_weights(manifest: Manifest) -> list[str]:
    """State that the control rows of the test window, or else of a fold, have the weight of censored rows."""
    holdout = manifest.evaluated.holdout
    if _has_control_weights(holdout):
        positive_count = format_count(holdout.positives, "positive")
        return [
            "Metrics, alert counts and confusion matrices are weighted estimates, since the control group represents "
            f"censored rows: the evaluated rows, with {positive_count}, represent "
            f"{sum(holdout.class_weights):,.0f} rows with {sum(holdout.class_weights[1:]):,.0f}."
        ]
    if any(_has_control_weights(fold.holdout) for fold in manifest.folds):
        return [
            "Metrics and confusion matrices on the folds are weighted estimates, since the control group represents "
            "censored rows."
        ]
    return []


def _has_control_weights(holdout: ClassCounts) -> bool:
    return bool(holdout.control and holdout.censored and holdout.weights)


def format_weight_suffix(manifest: Manifest) -> str:
    """Return the suffix that marks a count of test rows as a total weight, or "" if the test rows have no weights."""
    return " (weighted)" if manifest.evaluated.holdout.weights else ""


def describe_censored_test(manifest: Manifest) -> list[str]:
    """State what the censored test rows that no control group represents mean for the test metrics."""
    if (unrepresented := manifest.evaluated.unrepresented) is None:
        return []
    rows = format_count(unrepresented.row_count, "censored test row")
    if not unrepresented.hides_metrics:
        return [f"The metrics leave out {rows} that no control group represents."]
    return [
        f"Precision, recall and average precision cannot be known: no control group represents the {rows}. "
        "Scores on folds with such rows are of the labeled rows alone, and understate the model. "
        "Allow a random fraction of the blocked rows and record its propensity, or review every blocked row."
    ]


def describe_imputation(manifest: Manifest) -> list[str]:
    """Explain the censored, control and imputed rows of a version, if it has any."""
    if not has_censoring(manifest):
        return []
    records = [record.imputation for record in manifest.list_splits() if record.imputation]
    lines = [
        "A censored row was blocked and has no label: it is not a negative, and is never evaluated. "
        "A control row would have been blocked, and was allowed at random."
    ]
    if versions := sorted({version for record in records for version in record.versions}):
        lines.append(
            f"An imputed label is the score that the champion of the row's day had logged: {format_list(versions)}."
        )
    return lines


def has_censoring(manifest: Manifest) -> bool:
    """Return whether any partition of a version has a censored row or a control row."""
    return any(
        counts.censored or counts.control
        for record in manifest.list_splits()
        for counts in (record.train, record.holdout)
    )


def describe_alert_quality(manifest: Manifest) -> list[str]:
    """State the number of alerts on the test rows, with their precision and recall."""
    if manifest.evaluated.alerts is None:
        return describe_censored_test(manifest)
    overall = manifest.evaluated.alerts.overall
    if not overall.alert_count:
        return ["The model raised no alert."]
    recall = f" and recall {overall.recall:.1%}" if manifest.evaluated.holdout.positives else ""
    alerts = format_count(round(overall.alert_count), "alert") + format_weight_suffix(manifest)
    return [
        f"The model raised {alerts}, with precision {overall.precision:.1%}{recall}.",
        *describe_censored_test(manifest),
    ]


def describe_weakness(manifest: Manifest) -> str | None:
    """Return a warning if the test result is valid but shows a weak model."""
    evaluated = manifest.evaluated
    if not evaluated.scores:
        return None
    if evaluated.intervals["roc_auc"].low <= 0.5:
        return "The test does not show that this model beats random guessing."
    precision = evaluated.intervals.get("precision")
    if precision and precision.value < _WEAK_PRECISION:
        return "Nearly all of this model's alerts were false positives."
    if precision and precision.low <= evaluated.holdout.positive_rate:
        return "The test does not show that this model's alerts have a higher precision than random alerts."
    return None


def find_pre_split_synthetic_rows(manifest: Manifest) -> list[PreSplitSyntheticRows]:
    """Return the counts of flagged positives from each pre-split oversampling check that did not pass."""
    return [
        PreSplitSyntheticRows(keys.evidence, int(positive_count), int(check.metrics.get(keys.test_count_key) or 0))
        for check in manifest.checks
        if check.check == _PRE_SPLIT_CHECK and check.status != "passed"
        for keys in (_INTERPOLATED, _DUPLICATED)
        if (positive_count := check.metrics.get(keys.positive_count_key))
    ]


def _is_interpolation_detectable(manifest: Manifest) -> bool:
    """Return whether the version has enough numeric columns for the collinearity check to have run."""
    collinearity_check = next(check for check in manifest.checks if check.check == _PRE_SPLIT_CHECK)
    return collinearity_check.metrics.get(_INTERPOLATED.test_count_key) is not None


def _describe_pre_split_rows(manifest: Manifest, flagged: Sequence[PreSplitSyntheticRows]) -> str:
    if in_test := [f"{rows.in_test:,} {rows.evidence}" for rows in flagged if rows.in_test]:
        return f"But {' and '.join(in_test)}."
    if not _is_interpolation_detectable(manifest):
        return "That covers this pipeline only: interpolation before the split cannot be detected in these columns."
    return "No pre-split oversampling was detected among them."


def _describe_training_rows(manifest: Manifest, flagged: Sequence[PreSplitSyntheticRows]) -> list[str]:
    """Describe the synthetic training rows. If source rows were `flagged`, claim only what this pipeline added."""
    model = "The evaluated model" if manifest.refit else "The model"
    if synthetic_count := manifest.evaluated.fit.synthetic_count:
        subject = "This pipeline added" if flagged else f"{model} trained on"
        return [f"{subject} {format_count(synthetic_count, 'synthetic row')}, all generated from training rows."]
    line = "This pipeline added no synthetic row to training." if flagged else f"{model} trained on real rows only."
    if trial_count := sum(trial.synthetic_count for fold in manifest.folds for trial in fold.trials):
        return [
            line,
            f"Oversampling was tried, with {trial_count:,} rows generated from training rows, and was not selected.",
        ]
    return [line]


def describe_oversampling_gain(manifest: Manifest) -> str:
    """Answer the question whether oversampling improved average precision on the folds."""
    choice, comparison, folds = manifest.choice, manifest.choice.oversampling_gain, "the folds"
    if comparison is None and choice.screening:
        comparison, folds = choice.screening.oversampling_gain, format_screening_folds(manifest)
    if not any(result.candidate.oversamples for result in choice.all_results):
        return "No oversampling was tried."
    if comparison is None and manifest.is_experiment:
        return "Unknown, since this run's overrides allowed no other strategy."
    if comparison is None:
        return 'Unknown: add "none" to `strategies` to compare with no oversampling.'
    if comparison.candidate not in (active_samplers := _list_active_samplers(manifest)):
        if not active_samplers:
            return "No synthetic row was generated: the data already has the requested ratio."
        return f"No. {comparison.candidate} generated no rows, and no sampler that did scored higher on {folds}."
    best = f"The best sampler, {comparison.candidate},"
    gain = comparison.gain
    change = f"{gain.value:+.3f} ({format_confidence(manifest)} interval {gain.low:+.3f} to {gain.high:+.3f})"
    if gain.low > 0:
        return f"Yes. {best} scored higher than no oversampling on {folds}: average precision changed by {change}."
    if gain.high < 0:
        return f"No. {best} scored lower than no oversampling on {folds}: average precision changed by {change}."
    return f"Not clearly. {best} changed average precision on {folds} by {change}, which is not significant."


def _list_active_samplers(manifest: Manifest) -> set[str]:
    """Return the names of the candidates that generated or removed rows in any fold."""
    trials = (trial for fold in manifest.folds for trial in fold.trials)
    return {trial.candidate.name for trial in trials if trial.synthetic_count or trial.removed_count}


def format_confidence(manifest: Manifest) -> str:
    """Format the confidence level of the version's intervals, such as "95%"."""
    return f"{manifest.protocol.bootstrap.confidence * 100:g}%"


def describe_training_age(manifest: Manifest) -> str:
    """State the age of the deployed model's newest training row, and whether that model is a refit."""
    days = "1 day" if manifest.training_age == 1 else f"{manifest.training_age:,} days"
    age = f"newest training row is from {manifest.newest_training_day}, {days} before as-of"
    if (refit := manifest.refit) is None:
        return f"The model's {age}."
    rows = f"{refit.train.total - refit.fit.removed_count:,} real and {refit.fit.synthetic_count:,} synthetic rows"
    return (
        "The deployed model is a refit: the evaluated model's candidate and settings, trained again on "
        f"{refit.split.train} with {rows}. Its {age}. "
        "It was trained on test days, so it has no test score: the scores here are the evaluated model's."
    )


def format_model_digests(manifest: Manifest) -> list[str]:
    """Return a line with the SHA-256 of the deployed model, and after a refit one for the evaluated model."""
    if manifest.refit is None:
        return [f"Model: {manifest.model_sha256}"]
    return [
        f"Model: {manifest.model_sha256} (refitted, and deployed)",
        f"Evaluated model: {manifest.evaluated_model_sha256}",
    ]


def format_scoring_hint(manifest: Manifest) -> str:
    """Return the command that scores with a version which is not the champion."""
    return f"To score anyway: `foldproof predict CONFIG FILE --version {manifest.version} --to scores.csv`."
