"""Racing: candidates that are clearly behind in the screening round are not fitted on the other folds."""

from datetime import timedelta
from pathlib import Path

import pytest
from simulator import Project, forge_version, get_day, replace_path, simulate_table

from foldproof.pipeline import oversampling
from foldproof.sampling.requests import SamplingError
from foldproof.schemas.releases import CURRENT_PROTOCOL

ROWS = simulate_table(days=27, rows=500)
# Trees of depth 1 underfit, so the screening round eliminates them.
RACING_SETTINGS = {
    "split": {"folds": 3},
    "imbalance": {"strategies": ["none", "smote"]},
    "model": {"max_depth": [1, 3], "n_estimators": 10},
}


@pytest.fixture(scope="module")
def raced_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("raced") / "project").write(ROWS, "parquet").set(**RACING_SETTINGS)
    project.publish(get_day(23))
    return project


@pytest.fixture
def raced(raced_once, tmp_path):
    return raced_once.copy(tmp_path / "raced")


def list_fitted_candidates(manifest):
    return [[trial.candidate.name for trial in fold.trials] for fold in manifest.folds]


def list_eliminated(manifest):
    return [eliminated.result.candidate.name for eliminated in manifest.choice.eliminated]


def test_eliminated_candidates_are_fitted_only_in_screening_round(raced, cli, tmp_path):
    manifest = raced.open().read_manifest()
    *older, screened = list_fitted_candidates(manifest)
    assert len(screened) == 4
    assert {"none max_depth=1", "smote 0.5 max_depth=1"} <= set(list_eliminated(manifest))
    assert older == [[name for name in screened if name not in list_eliminated(manifest)]] * 2
    page = (raced.archive / raced.open().get_published_event(manifest.version).report).read_text()
    assert "The candidates were screened on fold 3 first" in page
    assert "no oversampling (max_depth=1) was behind no oversampling (max_depth=3): 0." in page
    assert cli("verify", raced.config, "--replay", "--json").json["status"] == "verified"


def test_full_search_selects_same_model_as_racing(raced):
    with_racing = raced.open().read_manifest()
    full = raced.set(imbalance={"race": False}).publish(get_day(23))
    assert (list_fitted_candidates(full), full.choice.screening) == (
        [list_fitted_candidates(with_racing)[-1]] * 3,
        None,
    )
    assert full.model_sha256 == with_racing.model_sha256


@pytest.mark.parametrize("day_offset", [1, 3])
def test_racing_is_identical_with_warm_and_empty_archive(raced, day_offset):
    as_of = get_day(23) + timedelta(day_offset)
    warm, empty = raced.publish(as_of), raced.create_sibling("empty").write(ROWS, "parquet").publish(as_of)
    assert (warm.choice, list_fitted_candidates(warm), warm.model_sha256) == (
        empty.choice,
        list_fitted_candidates(empty),
        empty.model_sha256,
    )


def test_screening_is_repeated_when_best_candidate_fails_on_older_fold(project, monkeypatch, cli):
    original = oversampling.oversample

    def fail_on_oldest_fold(neighbor_index, candidate, seed):
        if candidate.strategy == "random" and neighbor_index.encoded.training.window.first < get_day(2):
            raise SamplingError("injected")
        return original(neighbor_index, candidate, seed)

    project.write(ROWS, "parquet").set(**RACING_SETTINGS).set(
        imbalance={"strategies": ["random", "smote"]}, model={"max_depth": 3}
    )
    # At this confidence level, the second-ranked candidate is always eliminated.
    aggressive = replace_path(CURRENT_PROTOCOL, "race.behind_confidence", 1e-6)
    assert list_eliminated(
        project.create_sibling("control").write(ROWS, "parquet").publish(get_day(23), protocol=aggressive)
    ) == ["smote 0.5"]
    monkeypatch.setattr(oversampling, "oversample", fail_on_oldest_fold)
    manifest = project.publish(get_day(23), protocol=aggressive)
    assert (list_fitted_candidates(manifest), manifest.choice.screening) == ([["smote 0.5"]] * 3, None)
    assert [failure.message for failure in manifest.dropped] == ["random 0.5 failed on fold 1: injected."]
    assert cli("verify", project.config, "--json").json["status"] == "verified"


def test_full_balance_is_skipped_when_lower_ratio_has_no_gain(project, cli):
    project.write(ROWS, "parquet").set(
        split={"folds": 3}, imbalance={"strategies": ["none", "smote"], "ratio": [0.3, "auto"]}
    )
    outcome = project.run(get_day(23))
    assert list_fitted_candidates(outcome.manifest) == [["none"], ["none"], ["none", "smote 0.3"]]
    assert "smote auto was not fitted, since smote 0.3 had no gain." in Path(outcome.report).read_text()
    assert cli("verify", project.config).code == 0
    forge_version(project, lambda manifest, _: replace_path(manifest, "method.race.telling_dose", 50))
    assert "heat.spared is recorded as" in cli("verify", project.config).out


def test_ratio_with_few_synthetic_rows_skips_no_candidate(project, cli):
    project.write(ROWS, "parquet").set(
        split={"folds": 3}, imbalance={"strategies": ["none", "smote"], "ratio": [0.1, "auto"]}
    )
    assert list_fitted_candidates(project.publish(get_day(23)))[-1] == ["none", "smote 0.1", "smote auto"]
    assert cli("verify", project.config).code == 0


FORGERIES = {
    "score difference": (lambda m: replace_path(m, "choice.heat.losers.0.gain.value", -0.9), "losers[0].gain.value"),
    "no screening round": (lambda m: replace_path(m, "method.race", None), "not those that racing keeps"),
    "higher confidence level": (
        lambda m: replace_path(m, "method.race.behind_confidence", 1 - 1e-15),
        "racing keeps",
    ),
    "larger screening fraction": (lambda m: replace_path(m, "method.race.heat", 0.6), "racing keeps"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_verify_detects_forged_screening_round(raced, cli, forgery):
    edit, problem = FORGERIES[forgery]
    forge_version(raced, lambda manifest, _: edit(manifest))
    assert problem in " ".join(cli("verify", raced.config, "--json").json["discrepancies"])
