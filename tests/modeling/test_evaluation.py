from pathlib import Path

import numpy as np
import polars as pl
import pytest
from simulator import DAY, IN_TEST, forge_version, get_day, replace_path, simulate_table
from sklearn import metrics

from foldproof.modeling.metrics import RankCounts, compute_interval, create_ranking_statistic, create_ratio_statistic
from foldproof.reporting.statements import describe_oversampling_gain
from foldproof.schemas.releases import CURRENT_PROTOCOL


def test_metric_intervals_surround_sklearn_values(published):
    manifest, rows = published.open().read_manifest(), published.build_lineage()["predictions"]
    y, score = rows["label"], rows["score"]
    alert = score >= manifest.choice.winner.calibrations[0].threshold
    expected = {
        "average_precision": metrics.average_precision_score(y, score),
        "roc_auc": metrics.roc_auc_score(y, score),
        "brier": metrics.brier_score_loss(y, score),
        "precision": metrics.precision_score(y, alert),
        "recall": metrics.recall_score(y, alert),
    }
    assert {name: estimate.value for name, estimate in manifest.evaluated.intervals.items()} == pytest.approx(expected)
    assert all(estimate.low < estimate.value < estimate.high for estimate in manifest.evaluated.intervals.values())


def test_intervals_cover_true_value_with_daily_variation():
    """Recall averages 0.5 but varies by day. A row bootstrap alone would cover it in a third of the trials."""
    random, rows = np.random.default_rng(0), (np.repeat(np.arange(7), 200) << 32) + np.arange(1400)
    y, covered = np.ones(1400, np.int16), 0
    for _ in range(100):
        detected = random.random(1400) < np.repeat(random.uniform(0.2, 0.8, 7), 200)
        estimate = compute_interval(
            create_ratio_statistic(y, detected[:, None] * 1.0, np.ones((1400, 1))), rows, CURRENT_PROTOCOL.bootstrap
        )
        covered += estimate.low <= 0.5 <= estimate.high
    assert covered >= 88


def test_single_day_has_confidence_interval():
    random = np.random.default_rng(0)
    y = (random.random(2000) < 0.1).astype(np.int16)
    estimate = compute_interval(
        create_ranking_statistic(RankCounts.compute_roc_auc, y, random.normal(y)[:, None]),
        np.arange(2000),
        CURRENT_PROTOCOL.bootstrap,
    )
    assert 0.04 < estimate.high - estimate.low < 0.12


def test_oversampling_gain_description_follows_its_interval(project):
    manifest = project.write(simulate_table()).set(imbalance={"strategies": ["smote", "none"]}).publish()
    no_oversampling, smote = (result.scores.average_precision for result in manifest.choice.results)
    assert manifest.choice.oversampling_gain.gain.value == pytest.approx(smote - no_oversampling)
    for low, high, start in ((0.01, 0.2, "Yes."), (-0.2, -0.01, "No."), (-0.1, 0.1, "Not clearly.")):
        edited = replace_path(replace_path(manifest, "choice.benefit.gain.low", low), "choice.benefit.gain.high", high)
        assert describe_oversampling_gain(edited).startswith(start)


def test_top_k_precision_skips_known_entities(project, cli):
    frame = simulate_table()
    manifest = project.write(frame).set(evaluation={"top_k": 10, "skip_known": True}).publish()
    first = frame.filter(get_day(11) <= DAY, event=1).group_by("who").agg(first=DAY.min())
    test = frame.filter(IN_TEST).join(first, on="who", how="left")
    kept = test.filter(((DAY - pl.col("first")).dt.total_days() <= 1).fill_null(True))
    scored = project.build_lineage()["predictions"].join(frame, left_on="row_id", right_on="id")
    assert (
        set(scored["row_id"]) == set(kept["id"])
        and sum(manifest.evaluated.holdout.known_entity_counts) == 450 - kept.height > 50
    )
    daily = scored.group_by(DAY).agg(pl.col("label").top_k_by("score", 10).mean())["label"]
    assert manifest.evaluated.cost_metrics["top_k_precision"].value == pytest.approx(daily.mean())
    assert cli("verify", project.config).code == 0
    forge_version(
        project, lambda manifest, _: replace_path(manifest, "tested.known_entities", manifest.folds[0].known_entities)
    )
    assert cli("verify", project.config).code == 4


def test_cost_columns_are_features_only_if_listed(project, cli):
    frame = simulate_table().with_columns(saved=pl.col("event") * pl.col("amount"))
    outcome = project.write(frame).set(costs={"hit": "saved", "miss": 3, "alert": "count"}).run()
    manifest = outcome.manifest
    assert {"saved", "count"}.isdisjoint(column.name for column in manifest.columns)
    rows = project.build_lineage()["predictions"].join(frame, left_on="row_id", right_on="id")
    alert = rows["score"] >= manifest.choice.winner.calibrations[0].threshold
    net = (alert * (rows["saved"] - rows["count"]) - 3 * rows["label"] * ~alert).sum()
    assert (
        outcome.as_json()["test"]["net_value"] == pytest.approx(net) and "Net value" in Path(outcome.report).read_text()
    )
    assert manifest.evaluated.cost_metrics["net_value_without_alerts"].value == -3 * rows["label"].sum()

    higher_cost = project.set(
        costs={"alert": 40}, data={"features": ["amount", "signal", "patchy", "flag", "shop"]}
    ).publish()
    assert higher_cost.choice.winner.calibrations[0].threshold > manifest.choice.winner.calibrations[0].threshold
    listed = project.set(costs={"alert": "count"}, data={"features": ["amount", "count"]}).publish()
    assert [column.name for column in listed.columns] == ["amount", "count"]
    assert cli("verify", project.config).code == 0
