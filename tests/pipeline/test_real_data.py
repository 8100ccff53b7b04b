"""Runs on the real data sets of examples/README.md."""

from datetime import date, timedelta

import polars as pl
import pytest
from simulator import get_real_data_path, load_example_script, load_example_settings, read_repaired_secom

pytestmark = pytest.mark.slow


def test_handbook_example_reproduces_published_protocol(project, cli):
    source = get_real_data_path("handbook")
    project.replace_settings(load_example_settings("handbook")).set(
        data={"source": str(source)}, imbalance={"strategies": "none"}
    )  # the candidate that a full search selects
    evaluated = project.publish("2018-08-21").evaluated
    rows = pl.read_parquet(source / "2018-0[78]*.parquet").with_columns(day=pl.col("TX_DATETIME").dt.date())
    rows = rows.filter(pl.col("day") >= date(2018, 7, 25))
    lineage = project.build_lineage()
    trained = lineage["rows"].filter(role="train")["row_id"]
    assert (evaluated.train.total, evaluated.train.positives) == (67_240, 598)
    assert set(trained) == set(rows.filter(pl.col("day") <= date(2018, 7, 31))["TRANSACTION_ID"])

    assert (evaluated.holdout.total, evaluated.holdout.positives) == (58_264, 385)
    assert evaluated.scores.average_precision > 0.70 and evaluated.cost_metrics["top_k_precision"].value > 0.29

    scored, detected_cards, daily = (
        lineage["predictions"].join(rows, left_on="row_id", right_on="TRANSACTION_ID"),
        [],
        [],
    )
    for day in scored.sort("day").partition_by("day"):
        cards = (
            day.filter(~pl.col("CUSTOMER_ID").is_in(detected_cards))
            .group_by("CUSTOMER_ID")
            .max()
            .top_k(100, by="score")
        )
        detected_cards += cards.filter(label=1)["CUSTOMER_ID"].to_list()
        daily.append(cards["label"].mean())
    assert evaluated.cost_metrics["top_k_precision"].value == pytest.approx(sum(daily) / 7, abs=0.002)
    assert cli("verify", project.config).code == 0


@pytest.mark.parametrize("sampler", ["smote", "smote_under"])
def test_scores_are_calibrated_on_the_handbooks_test_week(project, sampler):
    project.replace_settings(load_example_settings("handbook", "hand-made"))
    project.set(data={"source": str(get_real_data_path("handbook") / "2018-0[78]*")}, split={"folds": 1})
    project.set(
        imbalance={"strategies": sampler, "ratio": 0.2}, model={"n_estimators": 40}, evaluation={"skip_known": False}
    )
    evaluated = project.publish().evaluated
    assert evaluated.fit.synthetic_count > 10_000
    assert evaluated.scores.classes[0].mean_score == pytest.approx(evaluated.baseline_average_precision, rel=0.2)


def test_secom_has_too_few_positives_for_its_columns(project):
    project.write(read_repaired_secom()).replace_settings(
        {"name": "secom", "data": {"source": "days", "time": "Time", "label": "Pass/Fail", "label_delay": "0d"}}
    )
    outcome = project.set(
        split={"folds": 1, "validation": "21d", "test": "21d"},
        imbalance={"strategies": "smote", "ratio": 0.5},
        model={"n_estimators": 10},
    ).run("2008-10-15")  # on the next day, 36 sensors fail
    assert "That is too few" in next(
        finding.message for finding in outcome.findings if finding.check == "few_positives"
    )


def test_bird_strikes_have_six_classes(project, cli):
    label = "Effect Amount of damage"
    data = {
        "source": str(get_real_data_path("birdstrikes")),
        "time": "Flight Date",
        "label": label,
        "label_delay": "0d",
    }
    project.replace_settings(
        {"name": "birds", "data": data | {"exclude": ["Cost Other", "Cost Repair", "Cost Total $"]}}
    )
    project.set(split={"train": "730d", "validation": "182d", "test": "182d", "folds": 1}, model={"n_estimators": 20})
    manifest = project.set(imbalance={"strategies": ["smote"], "ratio": "2x"}).publish()
    assert manifest.classes.names[0] == "None" and {"Minor", "Medium", "Substantial"} < set(manifest.classes.names)
    assert all(
        generated == 2 * rows
        for generated, rows in zip(
            manifest.evaluated.fit.sampling.generated[1:], manifest.evaluated.train.rows[1:], strict=True
        )
        if rows > 1
    )
    assert manifest.evaluated.scores.average_precision > 1.3 * manifest.evaluated.baseline_average_precision


def test_smotenc_balances_all_flights(project):
    project.write(load_example_script("flights")["load_flights"]()).replace_settings(
        load_example_settings("flights")
    ).set(data={"source": "days"})
    project.set(split={"folds": 1}, imbalance={"strategies": "smote", "ratio": "auto"}, model={"n_estimators": 20})
    evaluated = project.publish().evaluated
    assert evaluated.train.total + evaluated.holdout.total == 336_776
    assert evaluated.fit.sampling.variant == "SMOTENC"
    assert evaluated.fit.synthetic_count == evaluated.train.rows[0] - evaluated.train.rows[1]


def test_nifty_trains_only_on_mature_labels(project):
    derived = load_example_script("nifty")["derive_table"](get_real_data_path("nifty/index"))
    assert derived["falls"].tail(6).is_null().to_list() == [False] + [True] * 5
    assert (derived["known_on"] - derived["date"]).max() == timedelta(13)
    project.write(derived.filter(pl.col("date").dt.year().is_between(2007, 2012))).replace_settings(
        load_example_settings("nifty")
    )
    manifest = project.set(data={"source": "days"}, split={"validation": "182d", "test": "364d"}).publish()
    assert manifest.evaluated.train.late_label_counts == [0, 0] and manifest.evaluated.train.positives > 50
    assert "fall_ahead" not in [column.name for column in manifest.columns]
