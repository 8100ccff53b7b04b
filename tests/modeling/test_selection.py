"""Selection of a sampler, and the threshold under an alert budget."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from candidate_predictions import select_simulated_candidate, simulate_predictions
from simulator import forge_version, replace_path, set_where, simulate_table

import foldproof
from foldproof.modeling.calibration import Sigmoid, select_thresholds
from foldproof.modeling.scoring import apply_calibration, apply_thresholds
from foldproof.modeling.selection import create_calibrator, select_candidate, select_next_best
from foldproof.reporting.summary import format_summary
from foldproof.schemas.fits import Candidate, FailedCandidate
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL


def get_selected_strategy(selection):
    return selection.winner.candidate.strategy


def test_sampler_with_insignificant_gain_is_not_selected():
    skills = {"none": 0.7, "class_weight": 1, "smote": 1.03}
    selection = select_simulated_candidate(skills, CURRENT_PROTOCOL)
    assert (
        get_selected_strategy(selection),
        selection.sampler_gain.baseline,
        selection.oversampling_gain.gain.low > 0,
    ) == (
        "class_weight",
        "class_weight",
        True,
    )
    assert selection.sampler_gain.gain.low < 0 < selection.sampler_gain.gain.value
    assert get_selected_strategy(select_next_best(selection, [])) == "class_weight"


def test_format_1_protocol_selects_sampler_with_insignificant_gain():
    skills = {"none": 0.7, "class_weight": 1, "smote": 1.03}
    assert get_selected_strategy(select_simulated_candidate(skills, FORMAT_1_PROTOCOL)) == "smote"


def test_significant_gain_does_not_transfer_to_fallback_sampler():
    selection = select_simulated_candidate({"none": 1, "smote": 1.03, "adasyn": 1.5}, CURRENT_PROTOCOL)
    failure = FailedCandidate(candidate=Candidate(strategy="adasyn"), fold="test", reason="", key="0" * 64)
    assert (get_selected_strategy(selection), get_selected_strategy(select_next_best(selection, [failure]))) == (
        "adasyn",
        "none",
    )


def test_best_sampler_is_selected_without_baseline():
    selection = select_simulated_candidate({"random": 1, "smote": 1.2}, CURRENT_PROTOCOL)
    assert (get_selected_strategy(selection), selection.sampler_gain) == ("smote", None)


def find_alerted_rows(margins, max_alerts, gains=None):
    margins = np.array(margins, float).reshape(len(margins), -1)
    sigmoids = [Sigmoid(1, 0)] * margins.shape[1]
    calibrations = select_thresholds(sigmoids, np.ones(len(margins)), margins, gains, max_alerts)
    rows = apply_thresholds(apply_calibration(margins, calibrations), calibrations).any(axis=1)
    return np.flatnonzero(rows).tolist(), calibrations[0].never_alerts


@pytest.mark.parametrize(
    ("margins", "max_alerts", "gains", "rows"),
    [
        ([4, 3, 2, 1], 2, None, [0, 1]),
        ([4, 3, 2, 1], 9, None, [0, 1, 2, 3]),
        ([4, 3, 3, 1], 2, None, [0]),
        ([4, 4, 4, 1], 2, None, []),
        ([4, 3, 2, 1], 0, None, []),
        ([[4, 4], [-1, 3], [2, -1], [1, 1]], 3, None, [0, 1, 2]),
        ([4, 3, 2, 1], 2, [1, 1, 1, 1], [0, 1]),
        ([4, 3, 2, 1], 3, [1, 1, -1, 9], [0, 1]),
        ([4, 3, 2, 1], 2, [-1, -1, 9, 9], []),
    ],
)
def test_highest_scores_alert_within_budget(margins, max_alerts, gains, rows):
    assert find_alerted_rows(margins, max_alerts, gains and np.array(gains, float)) == (rows, not rows)


def count_validation_alerts(manifest):
    confusion = manifest.choice.winner.scores.classes[0].confusion
    return confusion.true_positives + confusion.false_positives


def test_verified_threshold_follows_alert_budget(project, cli):
    project.write(simulate_table()).set(evaluation={"alerts_per_day": 10})
    first = project.publish()
    second = project.set(evaluation={"alerts_per_day": 20}).publish()
    assert first.folds == second.folds
    assert 27 <= count_validation_alerts(first) <= 30 and 57 <= count_validation_alerts(second) <= 60
    assert cli("verify", project.config).code == 0

    forge_version(project, lambda manifest, _: replace_path(manifest, "choice", first.choice))
    assert "calibrations[0].threshold is recorded as" in cli("verify", project.config).out


def test_unlabeled_rows_reserve_their_fraction_of_alert_budget(project):
    frame = simulate_table().with_columns(set_where(pl.col("id") % 2 == 0, "event", None))
    manifest = project.write(frame).set(evaluation={"alerts_per_day": 20}).publish()
    assert 26 <= count_validation_alerts(manifest) <= 60 * manifest.folds[0].holdout.total / 450 < 34


def test_unreachable_threshold_is_reported_as_never_alerting(project, cli):
    before = project.write(simulate_table()).publish()
    outcome = project.set(costs={"hit": 1, "alert": 5}).run()
    summary = " ".join(block for block in format_summary(outcome) if isinstance(block, str))
    page = (project.archive / project.open().get_published_event(outcome.version).report).read_text()
    assert "never alerts: on the folds, no threshold gained" in summary and "threshold 2" not in summary
    assert "a threshold that never alerts" in page and "threshold of 2" not in page
    changes = cli("diff", project.config, before.version, outcome.version, "--json").json
    assert changes["scores"]["threshold"][1] == "never alerts"
    assert not foldproof.load(project.config, outcome.version).predict(simulate_table())["alert"].any()


def test_history_gain_excludes_oversampling_gain():
    out_of_fold = simulate_predictions({"random": 1, "none": 1, "smote": 2})
    without_history = replace(out_of_fold.candidates[0], candidate=Candidate(strategy="none", without_history=True))
    gain = select_candidate(
        replace(out_of_fold, candidates=[without_history, *out_of_fold.candidates[1:]]),
        create_calibrator(CURRENT_PROTOCOL),
        CURRENT_PROTOCOL,
    ).history
    assert (gain.candidate, gain.baseline) == ("none", "none without history")
