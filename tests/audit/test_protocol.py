"""Each version records its protocol parameters, and is verified by those alone."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from blocked_rows import IMPUTATION_EFFECTS
from candidate_predictions import list_skipped_candidates, screen_simulated_candidates, select_simulated_candidate
from censored_scores import CENSORING_EFFECTS
from ingestion_data import INGESTION_EFFECTS
from label_series import OTHER_PARAMS, PARAMETER_EFFECTS
from logged_days import compute_simulated_period, simulate_scored_day
from quarantine_data import OTHER_QUARANTINE, QUARANTINE_EFFECTS
from simulator import (
    DAY,
    Project,
    add_noise_columns,
    apply_pre_split_smote,
    forge_version,
    get_day,
    replace_path,
    simulate_table,
)
from skewed_features import OTHER_SKEW_PARAMS, SKEW_EFFECTS
from synthetic_data import check_interpolated_table

import foldproof
from foldproof.data.availability import compute_max_lag
from foldproof.features.times import learn_resolution
from foldproof.guards.revisions import analyze_revision
from foldproof.guards.screening import screen_columns
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.racing import count_screening_folds
from foldproof.modeling.scoring import Predictions
from foldproof.modeling.selection import create_calibrator, predict_out_of_fold
from foldproof.modeling.training import fit_job
from foldproof.monitoring.alarms import check_alarms
from foldproof.monitoring.segments import compute_breakdown
from foldproof.registry.promotion_rule import (
    AucEstimate,
    Challenger,
    ComparisonResults,
    describe_insufficient_auc,
    describe_regression,
    select_pooled_versions,
)
from foldproof.schemas.base import Window, compute_key, flatten_dict
from foldproof.schemas.fits import ClassCounts
from foldproof.schemas.ingestion import AlertRate, ProductionPerformance
from foldproof.schemas.metrics import Comparison, Interval
from foldproof.schemas.protocol import (
    BootstrapParams,
    CensoringParams,
    FitParams,
    GuardParams,
    ImputationParams,
    IndicatorParams,
    IngestionLimits,
    MinClassCounts,
    MonitoringParams,
    NonInferiorityParams,
    PreSplitOversamplingParams,
    PromotionParams,
    ProtocolParams,
    RacingParams,
    RevisionParams,
    SegmentParams,
    TimeRules,
)
from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parent.parent / "archives" / "format-1"
FORMAT_1_KEY = "af64c921681f61f4db86f71d73799c9f3ea61b18cda8d9c1b82749dd3fd94c49"

OTHER = ProtocolParams(
    monitoring=MonitoringParams(
        days=5,
        recent_days=2,
        prelabeled_fraction=0.5,
        min_positives=50,
        max_relative_drop=0.9,
        alert_ratio=9,
        alpha=1e-30,
        max_omitted_blocked_fraction=0.5,
    ),
    censoring=CensoringParams(max_unrepresented_fraction=0.5, retained_rank_factor=3, max_demoted_fraction=0.5),
    skew=OTHER_SKEW_PARAMS,
    segments=SegmentParams(min_rows=20, max_values=1, max_value_length=2),
    encoding=1,
    label_matching=1,
    imputation=ImputationParams(control_share=0.1, max_weight=3),
    times=TimeRules(
        resolutions=[1, 250],
        resolution_sample_size=10,
        finer_time_fraction=0.5,
        min_lag_hours=1,
        lag_factor=2,
        lag_quantile=0.5,
    ),
    ingestion=IngestionLimits(
        max_unmatched_fraction=0.2,
        unmatched_alpha=1e-6,
        min_key_overlap_ratio=0.1,
        key_overlap_alpha=1e-6,
        min_effective_count=20,
        min_constant_days=5,
    ),
    quarantine=OTHER_QUARANTINE,
    min_class_counts=MinClassCounts(training=150, validation=20),
    fitting=FitParams(bin_sample_size=500, max_trees=24, trees_per_check=3, early_stopping_checks=7, min_gain=0.9),
    min_calibration_slope=0.9,
    bootstrap=BootstrapParams(draws=150, seed=7, confidence=0.8, row_groups=20, min_blocks=3, max_blocks=3),
    sampler_confidence=0.5,
    racing=RacingParams(
        screening_fraction=0.6,
        min_positives=20,
        elimination_confidence=0.999,
        sampler_gain_confidence=0.01,
        min_synthetic_ratio=9,
    ),
    promotion=PromotionParams(
        min_positives=30,
        allowed_loss=0.3,
        non_inferiority=NonInferiorityParams(
            alpha=0.01, selection_bias_se=1, margin_fraction=1, previous_window_count=1
        ),
    ),
    guards=GuardParams(
        leak_auc=0.95,
        null_auc=0.6,
        min_positives=90,
        alpha=0.01,
        null_collinearity_rate=0.9,
        revisions=RevisionParams(min_rate_ratio=2, min_auc_gain=0.01, alpha=0.01),
        pre_split_oversampling=PreSplitOversamplingParams(
            null_duplicate_rate=0.9,
            weak_evidence_digits=0,
            strong_evidence_digits=100,
            null_strong_evidence_rate=0.9,
            max_synthetic_fraction=0.99,
        ),
        indicators=IndicatorParams(
            purity=0.9, null_purity=0.7, coverage=0.1, min_days=2, paired_column_count=12, similar_pair_count=0
        ),
        label_volume=OTHER_PARAMS,
    ),
)
CURRENT_VALUES, OTHER_VALUES = flatten_dict(CURRENT_PROTOCOL.model_dump()), flatten_dict(OTHER.model_dump())
# The tests of the pre-split oversampling parameters, in tests/guards, cover these.
CURRENT_VALUES = {
    name: value for name, value in CURRENT_VALUES.items() if not name.startswith("guards.upstream_search.")
}

# test_leakage_parameters.py covers these.
CURRENT_VALUES = {name: value for name, value in CURRENT_VALUES.items() if not name.startswith("guards.leakage.")}

# For each protocol, this script rewrites CURRENT_PROTOCOL in releases.py and imports the whole package again.
VERIFY_UNDER_EACH = """
import ast, json, sys
from pathlib import Path

releases, archive, key = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
tree = ast.parse(releases.read_text())
[assignment] = [node for node in tree.body if ast.unparse(node).startswith("CURRENT_PROTOCOL =")]
for protocol in json.load(sys.stdin):
    assignment.value = ast.parse(f"ProtocolParams.model_validate({protocol})", mode="eval").body
    releases.write_text(ast.unparse(tree))
    for compiled in releases.parent.glob("__pycache__/releases.*"):
        compiled.unlink()
    for name in [name for name in sys.modules if name.startswith("foldproof")]:
        del sys.modules[name]
    from foldproof.audit.verification import verify_archive
    from foldproof.schemas.releases import CURRENT_PROTOCOL
    from foldproof.storage.base import LocalStore

    result = verify_archive(LocalStore(archive), {key}, only="2024-01-10.1")
    print(json.dumps({"protocol": CURRENT_PROTOCOL.model_dump(), **result.as_json()}))
"""


@pytest.fixture(scope="module")
def other_protocol_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("otherwise") / "project").write(simulate_table())
    project.set(split={"train": "all", "test": "4d", "folds": 2}, model={"n_estimators": None}).publish(protocol=OTHER)
    return project


@pytest.fixture
def other_protocol_project(other_protocol_template, tmp_path):
    return other_protocol_template.copy(tmp_path / "otherwise")


def test_format_1_verifies_after_any_current_parameter_changes(tmp_path):
    assert [parameter for parameter in CURRENT_VALUES if OTHER_VALUES[parameter] == CURRENT_VALUES[parameter]] == []
    protocols = [
        replace_path(CURRENT_PROTOCOL, parameter, OTHER_VALUES[parameter]).model_dump(mode="json")
        for parameter in CURRENT_VALUES
    ]
    protocols.append(OTHER.model_dump(mode="json"))
    package = shutil.copytree(Path(foldproof.__file__).parent, tmp_path / "foldproof")
    command = [sys.executable, "-c", VERIFY_UNDER_EACH, package / "schemas" / "releases.py", FORMAT_1, FORMAT_1_KEY]
    process = subprocess.run(command, input=json.dumps(protocols), cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for protocol, line in zip(protocols, process.stdout.splitlines(), strict=True):
        result = json.loads(line)
        assert (result["protocol"], result["discrepancies"], result["notes"]) == (protocol, [], [])
        assert (result["status"], result["versions"]) == ("verified", ["2024-01-10.1"])


def test_version_with_other_protocol_verifies_with_note(other_protocol_project, cli):
    assert other_protocol_project.open().read_manifest().protocol == OTHER
    result = cli("verify", other_protocol_project.config, "--replay", "--json").json
    assert (result["status"], result["replayed"]) == ("verified", ["2024-01-24.1"])
    [note] = result["notes"]
    for parameter in CURRENT_VALUES:
        assert f"{parameter} is {OTHER_VALUES[parameter]} (currently {CURRENT_VALUES[parameter]})" in note


def test_protocol_change_invalidates_cached_results(other_protocol_project, cli):
    before = other_protocol_project.open().read_manifest()
    after = other_protocol_project.publish(protocol=replace_path(OTHER, "fitting.most_trees", 6))
    assert [len(manifest.folds[0].trials[0].curve) for manifest in (before, after)] == [8, 2]
    changes = cli("diff", other_protocol_project.config, before.version, after.version, "--json").json
    assert changes["settings"] == {"method.fitting.most_trees": [24, 6]}


MISSTATED = {
    "encoding": (2, "its encoder is not the one"),
    "minimums.to_train": (5, "skipped without cause"),
    "row_level_alerts": (True, "the alert counts"),
    "fitting.rows_for_bins": (150_000, "gives another model"),
    "fitting.trees_per_check": (10, "trees is recorded as"),
    "promotion.fewest_positives": (1_000, "1000 of each class are needed"),
    **{
        name: (current_value, "the intervals")
        for name, current_value in CURRENT_VALUES.items()
        if name.startswith("bootstrap.")
    },
}


@pytest.mark.parametrize("parameter", MISSTATED)
def test_verify_detects_misstated_protocol(other_protocol_project, cli, parameter):
    value, problem = MISSTATED[parameter]
    forge_version(other_protocol_project, lambda manifest, _: replace_path(manifest, f"method.{parameter}", value))
    assert problem in " ".join(cli("verify", other_protocol_project.config, "--replay", "--json").json["discrepancies"])


def count_early_stopping_checks(project, protocol):
    version = project.load_version()
    [fold] = version.manifest.folds
    [trial] = fold.trials
    job = FitJob.from_fold(
        version.get_fold(fold), fold.encoder, None, [(trial.candidate, trial.settings)], protocol.fitting
    )
    [fitted] = fit_job(job, version.partition_cache, lambda: 1)
    return len(fitted.curve)


def count_shared_entities(project, protocol):
    guests = project.create_sibling(compute_key(protocol)).write(simulate_table().with_columns(who=pl.lit("Guest")))
    checks = guests.publish(protocol=protocol).checks
    return next(check.metrics["rows"] for check in checks if check.check == "shared_entities")


def is_refused(project, protocol):
    return project.run(protocol=protocol).status == "refused"


def fit_slope_on_inverted_labels(project, protocol):
    version = project.load_version()
    folds = version.manifest.folds
    pool = predict_out_of_fold(
        folds, [version.get_fold(fold).holdout for fold in folds], version.partition_cache.objects, None, protocol
    )
    [sigmoid] = create_calibrator(protocol)(replace(pool, y=1 - pool.y), pool.candidates[0])
    return round(sigmoid.slope * pool.candidates[0].margins.astype(float).std(), 6)


def allows_20_percent_loss(half_width):
    def observe(project, protocol):
        gain = Interval(value=-0.1, low=-0.1 - half_width, high=-0.1 + half_width)
        return (
            describe_regression(
                ComparisonResults(Comparison(champion="v", average_precision=0.5, gain=gain)), protocol.promotion
            )
            is None
        )

    return observe


def has_sufficient_auc(project, protocol):
    version = project.load_version()
    test = Predictions.from_frame(version.partition_cache.objects.read_frame(version.manifest.evaluated.predictions))
    return describe_insufficient_auc(Challenger(test, AucEstimate(roc_auc=0.9, standard_error=0.01)), protocol) is None


def count_pooled_versions(project, protocol):
    windows = {str(day_index): Window(first=get_day(day_index), last=get_day(day_index)) for day_index in range(9)}
    return len(select_pooled_versions(windows["8"], windows, protocol.promotion.non_inferiority))


def run_target_leakage_guard(project, protocol):
    version = project.load_version()
    checks = screen_columns(version.folds, version.manifest.columns, {}, protocol.guards)
    return [check for check in checks if check.check == "giveaway"]


def detects_target_leakage(project, protocol):
    return any(check.status == "failed" for check in run_target_leakage_guard(project, protocol))


def count_screened_positives(project, protocol):
    return int(run_target_leakage_guard(project, protocol)[0].metrics["positives"])


def detects_pre_split_smote(project, protocol):
    oversampled = project.create_sibling(str(protocol.guards.null_collinearity_rate)).write(
        apply_pre_split_smote(add_noise_columns(simulate_table()), 0.2)
    )
    return "upstream" in [
        finding.check for finding in oversampled.run(protocol=protocol).findings if "SMOTE's" in finding.message
    ]


def detects_revision_leak(now):
    def observe(project, protocol):
        rows = simulate_table().select(
            day=pl.col("when").dt.date(), first="signal", now=now, positive=pl.col("event") == 1
        )
        return analyze_revision(rows, protocol.guards).evidence is not None

    return observe


SOME_ROWS, ALL_ROWS = (
    pl.col("signal") + pl.col("event") * (pl.col("id") % 3 == 0) * 1e-3,
    pl.col("signal") + pl.col("event") * 2 + 1e-3,
)


def detects_duplicates(project, protocol):
    frame = simulate_table()
    copies = frame.filter(event=1).sample(fraction=0.2, seed=0).with_columns(pl.col("id") * 10)
    oversampled = project.create_sibling(str(protocol.guards.pre_split_oversampling.null_duplicate_rate)).write(
        pl.concat([frame, copies])
    )
    return any("copies" in finding.message for finding in oversampled.run(protocol=protocol).findings)


def refuses_collinear_rows(*planted):
    return lambda _, protocol: check_interpolated_table(*planted, limits=protocol.guards).status == "failed"


def is_refused_with_columns(project, protocol, **columns):
    leaky = project.create_sibling(compute_key(protocol)).write(simulate_table().with_columns(**columns))
    return leaky.run(protocol=protocol).status == "refused"


def detects_indicator_leak(project, protocol):
    """Half of the positives have it, and a few negatives."""
    charged = pl.col("id") % pl.when(event=1).then(2).otherwise(400) == 0
    return is_refused_with_columns(project, protocol, fee=charged * pl.col("amount"))


def detects_column_pair_leak(project, protocol):
    then = pl.col("id") % 7
    return is_refused_with_columns(project, protocol, then=then, now=then + pl.col("event") * (pl.col("id") % 3 == 0))


def list_segment_values(_, protocol):
    rows = pl.DataFrame({"value": ["large"] * 30 + ["small"] * 15}).with_columns(entity=None, alert=False)
    predictions = Predictions(np.arange(45), np.zeros(45, np.int16), np.zeros((45, 1)))
    return [
        segment.value
        for segment in compute_breakdown("kind", rows, predictions, protocol.segments, protocol.bootstrap).segments
    ]


def selects_sampler_with_small_gain(_, protocol):
    return select_simulated_candidate({"none": 1, "smote": 1.03}, protocol).winner.candidate.oversamples


def get_screening_fold_count(_, protocol):
    return count_screening_folds(
        [ClassCounts(rows=[900, 60], late_label_counts=[0, 0], known_entity_counts=[0, 0])] * 6, protocol.racing
    )


def eliminates_candidate(skills):
    return lambda _, protocol: bool(screen_simulated_candidates(skills, protocol))


def count_monitored_days(name):
    def observe(project, protocol):
        """Three days are scored, and two of them are mature."""
        monitored = project.copy(project.directory.with_name(compute_key(protocol)))
        later = simulate_table(days=27).filter(DAY.gt(get_day(23))).with_columns(pl.col("id") * 10)
        return getattr(
            monitored.write(pl.concat([simulate_table(), later])).publish(protocol=protocol).production, name
        ).window.length

    return observe


def is_prospective(*days):
    return lambda _, protocol: compute_simulated_period(days, protocol).prospective


def raises_performance_alarm(_, protocol):
    return bool(
        check_alarms(
            ProductionPerformance(overall=compute_simulated_period([simulate_scored_day(1, 1.5, 300)], protocol)),
            protocol,
        )
    )


def raises_alert_rate_alarm(project, protocol):
    window = project.open().read_manifest().evaluated.split.holdout
    alerts = AlertRate(window=window, rows=10_000, alerts=500, test_row_count=10_000, test_rate=0.01)
    return bool(check_alarms(ProductionPerformance(alert_rate=alerts), protocol))


# For each parameter that is not in MISSTATED: a function that observes its effect, a protocol, and results by value.
SENSITIVE = replace_path(OTHER, "guards.leak_auc", 0.7)


def learn_resolution_of_minutes(_, protocol):
    """Learn the resolution of 100 times in whole minutes, of which every tenth has one more second."""
    seconds = np.arange(100) * 60 + (np.arange(100) % 10 == 5)
    index = pl.DataFrame({"time": seconds.astype("datetime64[s]").astype("datetime64[us]")})
    return learn_resolution([], None, SimpleNamespace(read_row_index=lambda _: index), protocol.times)


def compute_max_lag_hours(_, protocol):
    """Compute the maximum lag of a day whose lags are 1 to 20 hours, and 1,000 hours for one row."""
    hours = np.array([0, *range(1, 21), 1_000]).astype("datetime64[h]").astype("datetime64[us]")
    index = pl.DataFrame({"time": hours[:1].repeat(21), "available_time": hours[1:]})
    return compute_max_lag(index, protocol.times) // 3_600


EFFECTS = {
    "times.resolutions": (learn_resolution_of_minutes, CURRENT_PROTOCOL, {(1, 1_000): 1_000, (1, 250): 250}),
    "times.resolution_sample_size": (learn_resolution_of_minutes, CURRENT_PROTOCOL, {1_000: 1_000, 99: 120_000}),
    "times.finer_time_fraction": (learn_resolution_of_minutes, CURRENT_PROTOCOL, {0.01: 1_000, 0.2: 60_000}),
    "times.min_lag_hours": (compute_max_lag_hours, CURRENT_PROTOCOL, {24: 57, 100: 100}),
    "times.lag_factor": (compute_max_lag_hours, CURRENT_PROTOCOL, {3: 57, 2: 38}),
    "times.lag_quantile": (compute_max_lag_hours, CURRENT_PROTOCOL, {0.9: 57, 0.5: 33}),
    "missing_key_words": (count_shared_entities, OTHER, {(): 600, ("guest",): 0}),
    **INGESTION_EFFECTS,
    **IMPUTATION_EFFECTS,
    **PARAMETER_EFFECTS,
    **SKEW_EFFECTS,
    **QUARANTINE_EFFECTS,
    "forward.days": (count_monitored_days("overall"), OTHER, {5: 2, 1: 1}),
    "forward.recent_days": (count_monitored_days("recent"), OTHER, {2: 2, 1: 1}),
    "forward.final_share": (
        is_prospective(simulate_scored_day(1, prelabeled_count=30)),
        CURRENT_PROTOCOL,
        {0.9: True, 0.5: False},
    ),
    "forward.fewest_positives": (
        is_prospective(simulate_scored_day(1, prospective=False), simulate_scored_day(2)),
        CURRENT_PROTOCOL,
        {10: True, 50: False},
    ),
    "forward.shortfall": (raises_performance_alarm, CURRENT_PROTOCOL, {0.1: True, 0.9: False}),
    "forward.luck": (raises_performance_alarm, CURRENT_PROTOCOL, {0.002: True, 1e-300: False}),
    "forward.alert_ratio": (raises_alert_rate_alarm, CURRENT_PROTOCOL, {2: True, 9: False}),
    "minimums.to_validate": (is_refused, OTHER, {20: False, 1_000: True}),
    "fitting.most_trees": (count_early_stopping_checks, OTHER, {24: 8, 12: 4}),
    "fitting.patience": (count_early_stopping_checks, OTHER, {7: 8, 2: 3}),
    "fitting.smallest_gain": (
        count_early_stopping_checks,
        replace_path(OTHER, "fitting.patience", 2),
        {0.9: 3, 1e-9: 8},
    ),
    "flattest_slope": (fit_slope_on_inverted_labels, OTHER, {0.9: 0.9, 0.001: 0.001}),
    "sampler_confidence": (selects_sampler_with_small_gain, CURRENT_PROTOCOL, {0.5: True, 0.95: False, None: True}),
    "race.heat": (get_screening_fold_count, CURRENT_PROTOCOL, {0.33: 2, 0.6: 4}),
    "race.fewest_positives": (get_screening_fold_count, CURRENT_PROTOCOL, {100: 2, 200: 4, 400: 0}),
    "race.behind_confidence": (
        eliminates_candidate({"none": 1, "class_weight": 0.8}),
        CURRENT_PROTOCOL,
        {0.8: True, 0.99999: False},
    ),
    "race.ahead_confidence": (
        eliminates_candidate({"none": 1, "smote": 1.03}),
        CURRENT_PROTOCOL,
        {0.5: False, 0.99: True},
    ),
    "race.telling_dose": (
        lambda _, protocol: bool(list_skipped_candidates(0.9, protocol)),
        CURRENT_PROTOCOL,
        {1: True, 9: False},
    ),
    **CENSORING_EFFECTS,
    "segments.fewest_rows": (list_segment_values, CURRENT_PROTOCOL, {10: ["large", "small"], 20: ["large"]}),
    "segments.most_values": (list_segment_values, CURRENT_PROTOCOL, {1: ["large"], 2: ["large", "small"]}),
    "segments.longest_value": (list_segment_values, CURRENT_PROTOCOL, {2: ["la", "sm"], 5: ["large", "small"]}),
    "promotion.allowed_loss": (allows_20_percent_loss(0.01), OTHER, {0.3: True, 0.1: False}),
    "promotion.succession.doubt": (
        allows_20_percent_loss(0.15),
        replace_path(OTHER, "promotion.allowed_loss", 0),
        {1: True, 0.5: False},
    ),
    "promotion.succession.luck": (
        has_sufficient_auc,
        replace_path(OTHER, "promotion.succession.flattery", 100),
        {0.01: True, 1e-50: False},
    ),
    "promotion.succession.flattery": (
        has_sufficient_auc,
        replace_path(OTHER, "promotion.succession.luck", 1e-50),
        {1: True, 100: False},
    ),
    "promotion.succession.earlier_windows": (count_pooled_versions, OTHER, {1: 1, 3: 3}),
    "guards.leak_auc": (detects_target_leakage, SENSITIVE, {0.7: True, 0.95: False}),
    "guards.honest_auc": (detects_target_leakage, SENSITIVE, {0.6: True, 0.92: False}),
    "guards.luck": (detects_target_leakage, SENSITIVE, {0.01: True, 1e-30: False}),
    "guards.positives_to_judge": (count_screened_positives, OTHER, {90: 90, 120: 120}),
    "guards.restated.times_as_many": (detects_revision_leak(SOME_ROWS), OTHER, {2: True, 100: False}),
    "guards.restated.luck": (detects_revision_leak(SOME_ROWS), OTHER, {0.01: True, 1e-300: False}),
    "guards.restated.gain": (detects_revision_leak(ALL_ROWS), OTHER, {0.01: True, 0.5: False}),
    "guards.marks.purity": (detects_indicator_leak, OTHER, {0.9: True, 0.99: False}),
    "guards.marks.honest_purity": (detects_indicator_leak, OTHER, {0.7: True, 0.95: False}),
    "guards.marks.coverage": (detects_indicator_leak, OTHER, {0.1: True, 0.8: False}),
    "guards.marks.fewest_days": (detects_indicator_leak, OTHER, {2: True, 30: False}),
    "guards.marks.alike_pairs": (
        detects_column_pair_leak,
        replace_path(OTHER, "guards.marks.columns_paired", 2),
        {1: True, 0: False},
    ),
    "guards.marks.columns_paired": (detects_column_pair_leak, OTHER, {12: True, 2: False}),
    "guards.lined_up_by_chance": (detects_pre_split_smote, OTHER, {0.002: True, 0.9: False}),
    "guards.upstream.copied_by_chance": (detects_duplicates, OTHER, {0.01: True, 0.9: False}),
    "guards.upstream.certain_digits": (refuses_collinear_rows(0, 1), CURRENT_PROTOCOL, {6: True, 100: False}),
    "guards.upstream.certain_by_chance": (refuses_collinear_rows(0, 1), CURRENT_PROTOCOL, {5e-6: True, 0.002: False}),
    "guards.upstream.faint_digits": (refuses_collinear_rows(0, 10, 2), CURRENT_PROTOCOL, {1.5: True, 0: False}),
    "guards.upstream.made_to_rule_out": (refuses_collinear_rows(20, 0), CURRENT_PROTOCOL, {0.1: True, 0.99: False}),
}


@pytest.mark.parametrize("parameter", [parameter for parameter in CURRENT_VALUES if parameter not in MISSTATED])
def test_parameter_changes_behavior(other_protocol_project, parameter):
    observe, protocol, expected = EFFECTS[parameter]
    assert {
        value: observe(other_protocol_project, replace_path(protocol, parameter, value)) for value in expected
    } == expected
