import pytest
from candidate_predictions import list_skipped_candidates, screen_simulated_candidates, simulate_predictions
from hypothesis import given
from hypothesis import strategies as st

from foldproof.modeling.racing import count_screening_folds, screen_candidates, select_initial_candidates
from foldproof.modeling.selection import create_calibrator, select_candidate, select_next_best
from foldproof.schemas.fits import Candidate, ClassCounts, FailedCandidate
from foldproof.schemas.releases import CURRENT_PROTOCOL


@pytest.mark.parametrize(
    ("positives", "expected"),
    [
        ([[200], [200], [200]], 1),
        ([[200], [60], [60]], 2),
        ([[200], [40], [40]], 0),
        ([[200]] * 10, 4),
        ([[200]], 0),
        ([[200, 9], [200, 9], [200, 9]], 0),
    ],
)
def test_screening_fold_count_depends_on_positives_per_class(positives, expected):
    folds = [ClassCounts(rows=[5_000, *rows], late_label_counts=[], known_entity_counts=[]) for rows in positives]
    assert count_screening_folds(folds, CURRENT_PROTOCOL.racing) == expected


@pytest.mark.parametrize(
    ("skills", "expected_eliminations"),
    [
        ({"none": 1, "class_weight": 0.5}, {"class_weight": "none"}),
        ({"none": 1, "class_weight": 1}, {}),
        ({"none": 1, "smote": 0.97}, {"smote": "none"}),
        ({"none": 0.5, "smote": 1.5}, {}),
        ({"none": 0.5, "smote": 1, "adasyn": 1.6}, {"smote": "adasyn"}),
        ({"smote": 1, "adasyn": 0.5}, {"adasyn": "smote"}),
    ],
)
def test_screening_eliminates_inferior_candidates(skills, expected_eliminations):
    assert screen_simulated_candidates(skills, CURRENT_PROTOCOL) == expected_eliminations


@given(st.dictionaries(st.sampled_from(["none", "class_weight", "smote", "adasyn"]), st.floats(0, 2), min_size=2))
def test_screening_keeps_a_candidate_without_oversampling(skills):
    remaining = skills.keys() - screen_simulated_candidates(skills, CURRENT_PROTOCOL, rows=600)
    non_samplers = {"none", "class_weight"}
    assert remaining
    assert bool(remaining & non_samplers) == bool(skills.keys() & non_samplers)


def test_eliminated_candidate_is_fallback_when_all_finalists_fail():
    calibrate = create_calibrator(CURRENT_PROTOCOL)
    screening = screen_candidates(simulate_predictions({"smote": 0.5, "adasyn": 1}), calibrate, CURRENT_PROTOCOL)
    selection = select_candidate(
        simulate_predictions({"adasyn": 0.2}), calibrate, CURRENT_PROTOCOL, screening=screening
    )
    failure = FailedCandidate(candidate=Candidate(strategy="adasyn"), fold="test", reason="no", key="0" * 64)
    assert (selection.winner.candidate.name, select_next_best(selection, [failure]).winner.candidate.name) == (
        "adasyn",
        "smote",
    )


def create_smote_candidate(ratio, **settings):
    return Candidate(strategy="smote", ratio=ratio, **settings)


def test_higher_ratios_are_deferred_only_with_non_sampler_baseline():
    samplers = [
        create_smote_candidate("auto"),
        create_smote_candidate(0.1),
        create_smote_candidate("3x"),
        create_smote_candidate("auto", k_neighbors=9),
    ]
    assert select_initial_candidates(samplers) == samplers
    assert select_initial_candidates([Candidate(strategy="none"), *samplers])[1:] == samplers[1:]


@pytest.mark.parametrize(("skill", "expected"), [(0.9, ["smote auto"]), (1.6, [])])
def test_higher_ratio_is_skipped_only_if_lower_ratio_has_no_gain(skill, expected):
    assert list_skipped_candidates(skill, CURRENT_PROTOCOL) == expected
