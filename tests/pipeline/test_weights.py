"""Runs with `weight` in [data], on tables whose negatives are sampled."""

import tomllib
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from simulator import DAY, IN_TEST, Project, forge_version, get_day, replace_path, set_where, simulate_table
from sklearn.metrics import average_precision_score

import foldproof
from foldproof.audit.models import verify_synthetic_weights
from foldproof.config import load_config
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import Fold
from foldproof.exceptions import UsageError
from foldproof.modeling.collective import Shard
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.models import MODEL_SUFFIXES, load_model
from foldproof.modeling.naive_bayes import NaiveBayesParams
from foldproof.modeling.training import fit_job, load_training_data
from foldproof.monitoring.report import build_monitoring_report
from foldproof.reporting.summary import format_summary

NEGATIVE_WEIGHT = 20
WEIGHT = pl.when(pl.col("event") == 1).then(1).otherwise(NEGATIVE_WEIGHT)


def sample_negatives(population):
    """Keep every positive of `population`, and one in `NEGATIVE_WEIGHT` of its negatives."""
    return population.filter((pl.col("event") == 1) | (pl.col("id") % NEGATIVE_WEIGHT == 0)).with_columns(w=WEIGHT)


@pytest.fixture(scope="module")
def population():
    return simulate_table(days=30, rows=6_000, rate=0.012).drop("shop", "patchy")


@pytest.fixture(scope="module")
def sampled_once(tmp_path_factory, population):
    """Return a project with a version on day 23 and one on day 29, both on sampled negatives."""
    project = Project(tmp_path_factory.mktemp("weights") / "project")
    project.set(data={"weight": "w"}, evaluation={"segments": "flag", "top_k": 40}, costs={"hit": 3, "alert": 1})
    project.set(imbalance={"strategies": ["smote", "class_weight", "none"]}, model={"max_depth": 3})
    table = sample_negatives(population)
    project.write(table.filter(get_day(23) >= DAY), "parquet").publish()
    project.write(table, "parquet").publish()
    return project


@pytest.fixture(scope="module")
def version(sampled_once):
    version = sampled_once.load_version("2024-01-24.1")
    with closing(version.partition_cache.objects):
        yield version


@pytest.fixture(scope="module")
def scored_population(sampled_once, population):
    """Return all rows with the first version's `score` and `alert`. They have no weight column."""
    model = foldproof.load(sampled_once.config, version="2024-01-24.1")
    return population.hstack(model.predict(population.drop("event")).select("score", "alert"))


def test_sampled_negatives_deliver_the_promised_metrics(version, scored_population):
    rows, promised = scored_population.filter(IN_TEST), version.manifest.evaluated
    alerts = rows.filter("alert")
    top_rows = rows.sort("score", descending=True).group_by(DAY).head(40)
    delivered = {
        "precision": alerts["event"].mean(),
        "average_precision": average_precision_score(rows["event"], rows["score"]),
        "net_value": 3 * alerts["event"].sum() - alerts.height,
        "top_k_precision": top_rows["event"].mean(),
    }
    intervals = promised.intervals | promised.cost_metrics
    for name, value in delivered.items():
        assert intervals[name].low <= value <= intervals[name].high, name
    assert rows["score"].mean() == pytest.approx(rows["event"].mean(), rel=0.25)
    assert promised.baseline_average_precision == pytest.approx(rows["event"].mean(), rel=0.1)
    # Without weights, the same alerts would promise far more.
    assert sample_negatives(alerts)["event"].mean() > intervals["precision"].value + 0.2


def test_production_performance_and_segments_are_weighted(sampled_once, scored_population):
    report = build_monitoring_report(sampled_once.open(), 4)
    period = report.production.overall
    rows = sample_negatives(scored_population.filter(DAY.is_between(period.window.first, period.window.last)))
    expected = average_precision_score(rows["event"], rows["score"], sample_weight=rows["w"])
    assert period.production.average_precision.value == pytest.approx(expected)
    assert not report.alarms
    for segment in sampled_once.load_version().manifest.segments.production[0].segments:
        members = rows.filter(pl.col("flag") == (segment.value == "1"))
        assert segment.alert_rate.value == pytest.approx(np.average(members["alert"], weights=members["w"]))


def test_weighted_versions_verify_and_replay(sampled_once, cli):
    result = cli("verify", sampled_once.config, "--replay", "--json")
    assert result.json["status"] == "verified" and result.json["replayed"], result.out


def test_weight_is_no_feature_and_is_in_the_lineage(sampled_once):
    version = sampled_once.load_version()
    assert "w" not in [column.name for column in version.manifest.features]
    for name in ("rows", "predictions"):
        table = sampled_once.build_lineage()[name]
        assert table["weight"].to_list() == [1 if label else NEGATIVE_WEIGHT for label in table["label"]]


def create_job(version, strategy, **settings):
    record = version.manifest.folds[0]
    trial = next(trial for trial in record.trials if trial.candidate.strategy == strategy)
    fits = [(trial.candidate, settings or trial.settings)]
    return FitJob.from_fold(
        version.get_fold(record), record.encoder, trial.lineage, fits, version.manifest.protocol.fitting
    )


@pytest.mark.parametrize(("strategy", "ratio"), [("smote", 0.5), ("class_weight", 1)])
def test_strategy_reaches_its_ratio_by_weight(version, strategy, ratio):
    job, cache = create_job(version, strategy), version.partition_cache
    training = Fold.from_record(job.split_record, job.days, cache, job.classes).train
    rows = load_training_data(job, training, cache.objects.read_record(job.encoder, Encoder), Shard())
    y = np.concatenate([labels for _, labels in rows.batches()])
    negative_weight, positive_weight = np.bincount(y, rows.compute_fit_weights(lambda: y, job.fits[0].balanced))
    assert positive_weight / negative_weight == pytest.approx(ratio, rel=1e-3)
    assert len(y) <= len(training.y) + training.counts.rows[0]


@pytest.mark.parametrize(("learner", "shard_count"), [("xgboost", 1), ("xgboost", 2), ("lightgbm", 1)])
def test_learner_fits_the_weighted_positive_rate(version, population, learner, shard_count):
    if learner == "lightgbm":
        pytest.importorskip("lightgbm", reason="the extra lightgbm is not installed")
    job, objects = create_job(version, "none", learner=learner, n_estimators=20), version.partition_cache.objects
    [fitted] = fit_job(job.shard_across(shard_count), version.partition_cache, lambda: 1)
    model = load_model(objects, objects.add(fitted.model, MODEL_SUFFIXES[learner]))
    encoded = version.get_encoded_partition(version.manifest.folds[0])
    scores = np.concatenate([expit(model.predict_margins(matrix)[:, 0]) for matrix, _ in encoded.iter_blocks()])
    assert np.average(scores, weights=encoded.training.weights) == pytest.approx(population["event"].mean(), rel=0.3)


def test_naive_bayes_has_the_weighted_prior(version, population):
    [fitted] = fit_job(create_job(version, "none", learner="naive_bayes"), version.partition_cache, lambda: 1)
    prior = np.exp(NaiveBayesParams.from_bytes(fitted.model).log_priors[1])
    assert prior == pytest.approx(population["event"].mean(), rel=0.15)


def test_verify_rejects_forged_prediction_weights(sampled_once, tmp_path, cli):
    def drop_weights(manifest, objects):
        table = objects.read_frame(manifest.evaluated.predictions).drop("weight")
        return replace_path(manifest, "evaluated.predictions", objects.add_frame(table))

    project = sampled_once.copy(tmp_path / "forged")
    forge_version(project, drop_weights)
    assert "the weights beside the predictions" in " ".join(
        cli("verify", project.config, "--json").json["discrepancies"]
    )


def test_verify_rejects_forged_synthetic_weights(version):
    record, objects = version.manifest.folds[0], version.partition_cache.objects
    trial = next(trial for trial in record.trials if trial.lineage)
    assert not list(verify_synthetic_weights(version, record, trial))
    table = objects.read_frame(trial.lineage.provenance).with_columns(pl.col("weight") * 2)
    forged = replace_path(trial, "lineage.provenance", objects.add_frame(table))
    assert "synthetic rows' weights" in next(verify_synthetic_weights(version, record, forged))


def test_constant_weights_change_no_model(project):
    table = simulate_table()
    project.set(imbalance={"strategies": ["none"]}, model={"n_estimators": None, "learning_rate": 0.5})
    expected = project.write(table).publish()
    weighted = project.set(data={"weight": "w"}).write(table.with_columns(w=0.25)).publish()
    assert weighted.evaluated.fit.model == expected.evaluated.fit.model
    assert weighted.folds[0].trials[0].curve == pytest.approx(expected.folds[0].trials[0].curve)


def test_alert_budget_counts_represented_rows(project, population):
    project.set(data={"weight": "w"}, evaluation={"alerts_per_day": 300}, imbalance={"strategies": ["none"]})
    table = sample_negatives(population.filter(get_day(23) >= DAY))
    # Unlabeled rows have no weight yet.
    table = table.with_columns(set_where(get_day(23) == DAY, name, None) for name in ("event", "w"))
    outcome = project.write(table, daily=True).run()
    assert "weighted by 'w'" in str(format_summary(outcome))
    alerts = foldproof.load(project.config).predict(population.filter(IN_TEST).drop("event"))["alert"]
    assert alerts.sum() / 3 == pytest.approx(300, rel=0.35)


def test_label_volume_allows_a_new_sampling_rate(project, population):
    is_sampled, rows = (
        DAY.is_between(get_day(9), get_day(12)),
        population.filter(get_day(23) >= DAY, pl.col("id") // 20 % 3 == 0),
    )
    table = pl.concat([rows.filter(~is_sampled).with_columns(w=1), sample_negatives(rows.filter(is_sampled))])
    project.set(imbalance={"strategies": ["none"]}, data={"exclude": "w"}).write(table, "parquet")
    assert "label_volume" in [finding.check for finding in project.create_sibling("plain").write(table).run().findings]
    project.set(data={"weight": "w", "exclude": None}).publish()


@pytest.mark.parametrize("value", ["0", "-2", "inf", "1e13", "nan", "heavy", None])
def test_invalid_weight_is_refused_with_its_location(project, value):
    table = simulate_table(days=2).with_columns(w=pl.lit("1.5"))
    table[4, "w"] = value
    outcome = project.set(data={"weight": "w"}).write(table).run()
    [finding] = outcome.findings
    assert finding.check == "weight" and "'w'" in finding.message and "line 6" in finding.message


def test_row_with_invalid_weight_is_quarantined_later(project):
    table = simulate_table(days=25).with_columns(w=2.0)
    project.set(data={"weight": "w"}, imbalance={"strategies": ["none"]})
    project.write(table.filter(get_day(23) >= DAY), daily=True).publish()
    table[table.with_row_index().filter(event=0)["index"][-1], "w"] = -1
    outcome = project.write(table, daily=True).run()
    assert "the weight must be a positive number" in " ".join(finding.message for finding in outcome.findings)
    manifest = outcome.manifest or project.publish()
    assert manifest.days[-1].row_count == 149


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"weight": "w", "features": ["w"]}}, "is the weight, so it cannot be a feature"),
        ({"data": {"weight": "id"}}, "both the weight and the id"),
        ({"data": {"weight": "w"}, "history": {"of": "w"}}, "is the weight, so it cannot be aggregated"),
    ],
)
def test_weight_has_no_other_role(project, settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(project.set(**settings).config)


def test_purity_of_an_indicator_is_weighted(project, population):
    # 'risky' has a precision of 53%, which sampling raises to 96%.
    table = sample_negatives(population.filter(get_day(23) >= DAY))
    is_risky = (pl.col("id") // NEGATIVE_WEIGHT % 1000) < pl.when(pl.col("event") == 1).then(400).otherwise(4)
    project.set(imbalance={"strategies": ["none"]}).write(table.with_columns(risky=is_risky).drop("w"))
    assert "'risky' looks filled in after the event" in project.get_refusal_message()
    project.set(data={"weight": "w"}).write(table.with_columns(risky=is_risky)).publish()
    project.write(table.with_columns(risky=is_risky & (pl.col("event") == 1)))
    assert "'risky' looks filled in after the event" in project.get_refusal_message()


@pytest.mark.parametrize(
    ("name", "values", "is_weight"),
    [("sample_weight", WEIGHT, True), ("weight", WEIGHT, True), ("weight", pl.col("count") + 1, False)],
)
def test_init_recognizes_a_weight_column(project, cli, name, values, is_weight):
    project.write(simulate_table().with_columns(values.alias(name)))
    path = project.directory / "drafted.toml"
    assert cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", path).code == 0
    data = tomllib.loads(path.read_text())["data"]
    assert (data.get("weight"), name in data["features"]) == ((name, False) if is_weight else (None, True))


@pytest.mark.parametrize("name", ["sample_weight", "weight"])
def test_init_omits_history_with_a_weight_column(project, cli, name):
    project.write(simulate_table().with_columns(WEIGHT.alias(name), terminal=pl.format("t{}", pl.col("id") % 97)))
    path = project.directory / "drafted.toml"
    result = cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", path)
    assert "Left out [history]: the weight" in result.out
    assert "[history]" not in path.read_text()
