"""Diagnostics that warn and never refuse a run."""

from collections.abc import Iterable, Mapping, Sequence
from math import sqrt
from statistics import fmean

import numpy as np

from foldproof.data.encoding import Encoder
from foldproof.data.partitions import HoldoutPartition
from foldproof.exceptions import format_count, format_list
from foldproof.sampling.diagnostic_sample import DiagnosticSample
from foldproof.sampling.provenance import build_synthetic_rows
from foldproof.schemas.base import Window
from foldproof.schemas.checks import Check
from foldproof.schemas.events import PublishedEvent
from foldproof.schemas.fits import FailedCandidate, FitRecord, FoldRecord
from foldproof.schemas.guard_parameters import JumpParams
from foldproof.schemas.manifest import EvaluatedModel
from foldproof.schemas.metrics import Comparison

_SAMPLE_SIZE = 300
_NEIGHBOR_COUNT = 5
_POSITIVES_PER_COLUMN = 5


def check_sampler_output(
    folds: Sequence[FoldRecord], dropped: Sequence[FailedCandidate], evaluated: FitRecord
) -> list[Check]:
    """Warn about candidates that failed, had no rows to generate, or generated fewer rows than requested."""
    names_by_reason: dict[str, list[str]] = {}
    for failure in dropped:
        names_by_reason.setdefault(f"failed on {failure.fold}: {failure.reason}", []).append(failure.candidate.name)
    for trial in folds[-1].trials:
        if trial.sampling and not trial.lineage:
            reason = "had nothing to do on the newest fold: the ratio is met"
            names_by_reason.setdefault(reason, []).append(trial.candidate.name)
    messages = [f"{format_list(names)} {reason}." for reason, names in names_by_reason.items()]

    sampling = evaluated.sampling
    if sampling and (sampling.notes or sum(sampling.generated) < 0.95 * sum(sampling.requested)):
        shortfall = (
            f"{evaluated.candidate.name} generated {sum(sampling.generated):,} of the "
            f"{sum(sampling.requested):,} requested rows"
        )
        messages.append("; ".join([shortfall, *sampling.notes]) + ".")
    return [Check(check="samplers", status="noted", message=message) for message in messages]


def check_new_classes(test: HoldoutPartition) -> list[Check]:
    """Warn about the rows of `test` whose label no earlier row has."""
    known = test.classes.codes
    row_count = sum(
        count for day in test.days for label, count in day.label_counts.items() if label.lower() not in known
    )
    subject = format_count(row_count, "test row has", "test rows have")
    message = f"{subject} a label that no earlier row has. That counts as none of the rare classes."
    return [Check(check="classes", status="noted", message=message)] if row_count else []


def check_positive_count(evaluated: EvaluatedModel, encoder: Encoder) -> Check:
    """Warn if the evaluated model was trained on too few positives for its number of features."""
    positives, columns = evaluated.train.positives, len(encoder.features)
    message = f"Training has {positives:,} positives for {columns:,} columns."
    is_too_few = positives < _POSITIVES_PER_COLUMN * columns
    if is_too_few:
        message += (
            " That is too few: some columns will fit them by chance, and synthetic rows between them add nothing new. "
            "Fewer `features` or more history would help more than oversampling."
        )
    metrics: dict[str, float | None] = {"positives": positives, "columns": columns}
    return Check(check="few_positives", status="noted" if is_too_few else "passed", message=message, metrics=metrics)


def check_majority_overlap(diagnostic_sample: DiagnosticSample | None) -> list[Check]:
    """Warn if most synthetic rows of `diagnostic_sample` have mostly negative nearest neighbors."""
    if diagnostic_sample is None:
        return []
    neighbor_index, encoded, provenance = (
        diagnostic_sample.neighbor_index,
        diagnostic_sample.neighbor_index.encoded,
        diagnostic_sample.provenance.subsample(_SAMPLE_SIZE),
    )
    synthetic = np.concatenate(
        [rows for rows, _ in build_synthetic_rows(provenance, encoded.minority, encoded.encoder)]
    )
    neighbors = neighbor_index.find_nearest_real(neighbor_index.values_to_points(synthetic, 1), 1, _NEIGHBOR_COUNT)
    fraction = float(((encoded.training.y[neighbors] == 0).mean(axis=1) > 0.5).mean())
    message = (
        f"{diagnostic_sample.title}: {fraction:.0%} of {len(synthetic):,} sampled synthetic rows lie in the "
        f"majority class's region, with most of their {_NEIGHBOR_COUNT} nearest real rows negative."
    )
    status = "noted" if fraction > 0.5 else "passed"
    return [Check(check="among_majority", status=status, message=message, metrics={"share": fraction})]


def check_test_reuse(published: Iterable[PublishedEvent], test: Window, settings: str) -> Check:
    """Count the runs with other `settings` that were evaluated on days of `test`.

    Selecting the best of many settings by their test scores biases that score upward.
    """
    overlapping = (
        event for event in published if event.test_window.first <= test.last and test.first <= event.test_window.last
    )
    other_count = len({event.settings for event in overlapping} - {settings})
    runs = format_count(other_count, "differently configured run")
    message = f"{runs} had already been scored on some of these test days."
    if other_count:
        message += " If settings were chosen by those scores, this one is optimistic."
    status = "noted" if other_count else "passed"
    return Check(check="test_reuse", status=status, message=message, metrics={"other_settings": other_count})


def check_score_jump(
    comparison: Comparison,
    previous_gains: Sequence[float],
    importance: Mapping[str, float],
    new_features: Sequence[str],
    parameters: JumpParams,
) -> list[Check]:
    """Warn about an unusually large gain over the champion by a model that depends on `new_features`.

    `new_features` are those that the champion lacks. Without `previous_gains`, only the gain's confidence interval and
    its relative size decide.
    """
    gain = comparison.gain
    typical_gain = sqrt(fmean(previous**2 for previous in previous_gains)) if previous_gains else 0
    total = sum(importance.values()) or 1
    important_features = sorted(
        (name for name in new_features if importance[name] / total >= parameters.min_importance),
        key=lambda name: -importance[name],
    )
    is_jump = gain.low > 0 and gain.value > max(
        parameters.min_gain_ratio * typical_gain, parameters.min_relative_gain * comparison.average_precision
    )
    if not (is_jump and important_features):
        return []
    history = f", where earlier versions differed by about {typical_gain:.3f}" if previous_gains else ""
    listing = format_list(f"{name!r} ({importance[name] / total:.0%})" for name in important_features)
    message = (
        f"Average precision jumps by {gain.value:.3f} over {comparison.champion}{history}. The model depends on "
        f"features which that version lacks: {listing}. Make sure that each is known before the event."
    )
    return [
        Check(check="jump", status="noted", message=message, columns=important_features, metrics={"gain": gain.value})
    ]
