"""The leakage guards and the diagnostics of a run."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    IN_TEST,
    WITHOUT_LABEL_VOLUME,
    add_noise_columns,
    apply_pre_split_smote,
    forge_version,
    get_day,
    get_real_data_path,
    learn_project_classes,
    load_example_script,
    load_example_settings,
    replace_path,
    set_where,
    simulate_table,
)
from sklearn.metrics import average_precision_score

from foldproof.config import load_config
from foldproof.data.identity import find_recurring_ids
from foldproof.data.partitions import Fold
from foldproof.data.windows import compute_layout
from foldproof.exceptions import UsageError
from foldproof.guards.splits import check_disjoint_ids, check_label_timing
from foldproof.guards.target_leakage import check_column_aucs
from foldproof.schemas.partitions import Column
from foldproof.schemas.releases import CURRENT_PROTOCOL

EVENT = pl.col("event") == 1


def get_checks(manifest, name):
    return [check for check in manifest.checks if check.check == name]


def get_auc_statuses(frame, y, waivers=None):
    kinds = {pl.String: "category", pl.Float64: "number"}
    columns = [Column(field=f"x:{name}", name=name, kind=kinds[type(kind)]) for name, kind in frame.schema.items()]
    rows = frame.rename(lambda name: f"x:{name}").with_columns(y=y)
    results = check_column_aucs(rows, len(y) // 4, columns, waivers or {}, CURRENT_PROTOCOL.guards)
    return {check.columns[0]: check.status for check in results if check.columns}


@pytest.fixture
def fold(project):
    frame = simulate_table().with_columns(known=pl.when(get_day(18) == DAY).then(get_day(21)))
    with project.write(frame).set(data={"label_time": "known"}).ingest() as days:
        config = load_config(project.config)
        split = compute_layout(get_day(23), get_day(0), 1, config.split).test_split
        yield Fold.from_windows(split, days.days, days.partition_cache, learn_project_classes(days, project))


def test_manifest_records_every_guard_result(published_once):
    manifest = published_once.open().read_manifest()
    guards = {"time", "ids", "label_delay", "parents", "giveaway", "upstream"}
    measured = {"repeated_rows", "shared_entities", "clock", "identifier", "drift", "test_reuse"}
    assert {check.check for check in manifest.checks} >= guards | measured
    assert {check.check for check in manifest.checks if check.status != "passed"} == {"shared_entities"}


def test_refused_run_logs_all_checks_without_publishing(published, cli):
    before = set(published.archive.rglob("*.parquet"))
    result = cli("run", published.write(simulate_table().with_columns(refund=pl.col("event") * 9.5)).config, "--json")
    assert result.code == 3 and result.json["version"] is None
    assert [(finding["check"], finding["columns"]) for finding in result.json["findings"]] == [("giveaway", ["refund"])]
    refused = published.open().log.entries[-1].event
    assert {check.status for check in refused.checks} >= {"passed", "failed"}
    assert list(published.open().versions) == ["2024-01-24.1"]
    archive = published.open()
    ingested = {published.archive / ref for ref in archive.read_ingestion(archive.log.entries[-1]).list_refs()}
    assert set(published.archive.rglob("*.parquet")) == before | {
        path for path in ingested if path.suffix == ".parquet"
    }
    assert cli("verify", published.config).code == 0


def test_label_timing_counts_late_training_labels(fold):
    assert check_label_timing([fold], 1).status == "passed"
    leaky = replace(fold, train=replace(fold.train, label_cutoff=get_day(23)))
    assert check_label_timing([leaky], 1).metrics == {"late_rows": 150}


def test_label_timing_rejects_gap_shorter_than_delay(fold):
    assert check_label_timing([fold], 3).status == "failed"


def test_id_in_training_and_holdout_fails(fold):
    partition_cache, training_day, test_day = fold.train.partition_cache, fold.train.days[0], fold.holdout.days[0]
    values = partition_cache.read_frame(test_day.values, test_day.row_count)
    partition_cache.put_frame(
        test_day.values,
        values.with_columns(values["id"].scatter([0, 1], partition_cache.read_rows([training_day])["id"][:2])),
    )
    check = check_disjoint_ids(
        [fold], find_recurring_ids([*fold.train.days, *fold.holdout.days], partition_cache), "id"
    )
    assert (check.status, check.metrics) == ("failed", {"shared_ids": 2})


def test_label_delay_refusal_suggests_sufficient_delay(project):
    lag_days = pl.when(EVENT & (pl.col("id") % 5 == 0)).then(3).otherwise(0)
    project.write(simulate_table().with_columns(known=pl.col("when") + pl.duration(days=lag_days))).set(
        data={"label_time": "known"}
    )
    assert 'Set label_delay = "3d"' in project.get_refusal_message()
    assert project.set(data={"label_delay": "3d"}).run().status == "published"


@pytest.mark.parametrize("row", ["from the test window", "a negative"])
def test_parent_outside_training_positives_is_refused(published, row):
    """The fault is injected into an archived trial, which the next run reuses."""
    manifest = published.open().read_manifest()
    with published.ingest() as days:
        rows = days.partition_cache.read_rows(
            [stored for stored in days.days if stored.day in (get_day(12), get_day(21))]
        )
    assert get_day(12) in manifest.folds[0].split.train
    positive = pl.col("id").is_in(simulate_table().filter(EVENT)["id"].cast(pl.String).implode())
    negatives, positives = rows.filter(~positive)["row"], rows.filter(positive)["row"]
    invalid_parent = negatives[0] if row == "a negative" else positives[-1]

    def replace_parent(manifest, objects):
        provenance = objects.read_frame(manifest.folds[0].trials[0].lineage.provenance)
        provenance = provenance.with_columns(provenance["parent_a"].clone().scatter(0, invalid_parent))
        return replace_path(manifest, "folds.0.trials.0.lineage.recipes", objects.add_frame(provenance))

    forge_version(published, replace_parent)
    assert "1 provenance records name a row that is not a real training row of their class" in (
        published.set(evaluation={"top_k": 7}).get_refusal_message()
    )


def test_auc_check_detects_each_kind_of_leaking_column():
    rng = np.random.default_rng(0)
    y = (rng.random(8000) < 0.01).astype(np.int16)
    noise = rng.normal(size=len(y))
    frame = pl.DataFrame(
        {
            "higher": noise + 9 * y,
            "lower": noise - 9 * y,
            "in the middle": np.where(y, 0.5, rng.integers(2, size=len(y))),
            "category": np.where(y, rng.choice(["x", "y"], len(y)), rng.choice(["a", "b", "c"], len(y))),
            "absent": pl.Series(noise).set(pl.Series(y == 1), None),
            "case number": [f"case {n}" if positive else None for n, positive in enumerate(y)],
            "legitimate": noise + 1.5 * y,
        }
    )
    assert get_auc_statuses(frame, y) == dict.fromkeys(frame.columns[:-1], "failed") | {"legitimate": "passed"}


@pytest.mark.parametrize("positives", [3, 5, 8, 12])
def test_auc_check_passes_noise_with_few_positives(positives):
    for seed in range(8):
        rng, y = np.random.default_rng(seed), np.zeros(600, np.int16)
        y[rng.choice(600, positives, replace=False)] = 1
        frame = pl.DataFrame(rng.normal(size=(600, 100))).with_columns(strong=rng.normal(1.8 * y))
        assert "failed" not in get_auc_statuses(frame, y).values()


def test_auc_check_detects_perfect_leak_with_twelve_positives():
    y = (np.arange(3000) % 250 == 7).astype(np.int16)
    assert get_auc_statuses(pl.DataFrame({"leak": y * 2.0}), y) == {"leak": "failed"}


def test_waiver_for_unknown_column_is_rejected(project):
    project.write(simulate_table().with_columns(Light=pl.col("signal") + 20 * pl.col("event")))
    with pytest.raises(UsageError, match="Did you mean 'Light'"):
        project.set(guards={"accept": {"Lihgt": "why"}}).run()


def test_waived_column_is_reported_with_its_reason(project):
    project.write(simulate_table().with_columns(Light=pl.col("signal") + 20 * pl.col("event")))
    outcome = project.set(guards={"accept": {"light": "read from a sensor first"}}).run()
    assert outcome.status == "published" and "read from a sensor first" in outcome.findings[0].message


def test_handbook_scenario_column_is_refused(project):
    excluded = ["TX_TIME_SECONDS", "TX_TIME_DAYS", "TERMINAL_ID"]
    project.replace_settings(load_example_settings("handbook", "hand-made")).set(
        data={"source": str(get_real_data_path("handbook") / "2018-0[78]*"), "exclude": excluded}
    )
    assert [finding.columns for finding in project.set(split={"folds": 1}).run().findings] == [("TX_FRAUD_SCENARIO",)]


def test_flights_leaking_columns_are_refused(project):
    project.write(load_example_script("flights")["load_flights"]().filter(pl.col("month") <= 3)).replace_settings(
        load_example_settings("flights")
    )
    outcome = project.set(data={"source": "days", "features": None}).run()
    leaks = {"dep_time", "dep_delay", "arr_time", "arr_delay", "air_time", "tailnum"}
    assert {finding.columns for finding in outcome.findings} == {(leak,) for leak in leaks}


def test_pre_split_smote_is_refused(project):
    outcome = project.write(apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy")).run()
    assert [finding.check for finding in outcome.findings] == ["upstream"] and "in test" in outcome.findings[0].message


def test_pre_split_smote_in_training_only_warns(project):
    frame = add_noise_columns(simulate_table()).drop("patchy")
    early = DAY.is_between(get_day(11), get_day(14))
    project.write(pl.concat([apply_pre_split_smote(frame.filter(early)), frame.filter(~early)]))
    check, _ = get_checks(project.publish(protocol=WITHOUT_LABEL_VOLUME), "upstream")
    assert (check.status, check.metrics["scored"]) == ("noted", 0) and check.metrics["found"] > 400


def test_run_measures_train_test_overlap_and_drift(project):
    frame = simulate_table().with_columns(who=pl.format("card-{}", "id"))
    repeated = frame.filter(get_day(12) == DAY)[:60].with_columns(pl.col("when") + timedelta(9), pl.col("id") + 10**7)
    frame = frame.with_columns(set_where(IN_TEST, "amount", pl.col("amount") * 5))
    manifest = project.write(pl.concat([frame, repeated])).publish()
    predictions = project.build_lineage()["predictions"].filter(pl.col("row_id") < 10**7)
    unseen_score = pytest.approx(average_precision_score(predictions["label"], predictions["score"]))
    for name in ("repeated_rows", "shared_entities"):
        assert get_checks(manifest, name)[0].metrics == {
            "rows": 60,
            "of": 510,
            "average_precision_on_the_rest": unseen_score,
        }
    assert get_checks(manifest, "drift")[0].columns == ["amount"]


def test_few_repeated_positives_warn(project):
    frame = simulate_table(rows=600)
    repeated = frame.filter(get_day(12) == DAY, event=1)[:6].with_columns(
        pl.col("when") + timedelta(9), pl.col("id") + 10**7
    )
    assert get_checks(project.write(pl.concat([frame, repeated])).publish(), "repeated_rows")[0].status == "noted"


def test_clocks_and_identifiers_are_reported(project):
    frame = simulate_table().with_columns(
        tick=pl.col("when").dt.epoch("s"), ticket=pl.col("id") * 3, ref=pl.format("r{}", "id")
    )
    manifest = project.write(frame).publish()
    assert (get_checks(manifest, "clock")[0].columns, get_checks(manifest, "identifier")[0].columns) == (
        ["tick"],
        ["ref", "ticket"],
    )


def test_reuse_check_counts_other_settings_on_same_test_days(published):
    published.set(model={"max_depth": 2}).publish()
    assert (
        get_checks(published.set(model={"max_depth": 3}).publish(get_day(22)), "test_reuse")[0].metrics[
            "other_settings"
        ]
        == 2
    )
    assert get_checks(published.publish(get_day(19)), "test_reuse")[0].metrics["other_settings"] == 0


def test_all_late_labels_are_refused_by_label_delay(project):
    late = pl.when(EVENT).then(pl.col("when") + timedelta(30))
    project.write(simulate_table().with_columns(known=late)).set(data={"label_time": "known"})
    assert 'Set label_delay = "30d"' in project.get_refusal_message()


def test_proportional_fees_pass_collinearity_check(project):
    rate = pl.when(pl.col("flag")).then(0.029).otherwise(0.015)
    frame = simulate_table(rows=400).with_columns(
        fee=(pl.col("amount") * rate).round(2), tax=(pl.col("amount") * rate.sqrt()).round(2)
    )
    assert project.write(frame.drop("signal", "patchy", "count", "flag")).run().status == "published"
