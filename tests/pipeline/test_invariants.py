"""The invariants of docs/architecture.md, each on seeded random changes."""

import hashlib

import numpy as np
import polars as pl
import pytest
import xgboost
from imblearn.over_sampling import SMOTE
from simulator import DAY, IN_TEST, Project, get_day, set_where, simulate_chargebacks, simulate_table
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from foldproof.archive.maintenance import record_waiver
from foldproof.config import load_config
from foldproof.schemas.events import WaiverEvent

SUBSAMPLED = {"n_estimators": None, "subsample": 0.7}  # makes the model sensitive to row order


def get_learned_state(manifest):
    return manifest.model_sha256, manifest.evaluated.encoder, manifest.choice.winner.calibrations


@pytest.fixture(scope="module", params=["id", None])
def baseline(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("invariants") / "baseline")
    project.set(data={"id": request.param, "exclude": None if request.param else ["id"]}, model=SUBSAMPLED)
    return project, get_learned_state(project.write(simulate_table()).publish())


@pytest.mark.parametrize("seed", [1, 2])
def test_no_synthetic_row_is_evaluated(project, monkeypatch, seed):
    frame, scored, predict = simulate_table(seed=seed), [], xgboost.Booster.inplace_predict

    def record_predict_input(booster, matrix, **options):
        scored.append(matrix)
        return predict(booster, matrix, **options)

    monkeypatch.setattr(xgboost.Booster, "inplace_predict", record_predict_input)
    manifest = project.write(frame).set(split={"folds": 2}).publish()
    assert manifest.evaluated.fit.synthetic_count > 0
    # Features are in the order of their names: amount first, signal last.
    digests = {hashlib.sha256(matrix.tobytes()).hexdigest(): matrix[:, [0, -1]] for matrix in scored}
    splits = [*manifest.folds, manifest.evaluated]
    for record, digest in zip(splits, [*manifest.choice.matrices, manifest.evaluated.matrix], strict=True):
        real_rows = frame.filter(DAY.is_between(record.split.holdout.first, record.split.holdout.last))
        expected = real_rows["amount", "signal"].to_numpy().astype(np.float32)
        assert sorted(digests[digest].tolist()) == sorted(expected.tolist())
    lineage = project.build_lineage()
    parents = {*lineage["synthetic"]["parent_a"], *lineage["synthetic"]["parent_b"]}
    assert parents <= set(frame.filter(DAY.is_between(get_day(11), get_day(18)), event=1)["id"])
    assert set(lineage["predictions"]["row_id"]) == set(frame.filter(IN_TEST)["id"])


@pytest.mark.parametrize("seed", [1, 2])
def test_model_is_independent_of_test_window_and_later_rows(baseline, seed):
    project, expected = baseline
    rng, later = np.random.default_rng(seed), get_day(18) < DAY
    frame = pl.concat(
        [
            simulate_table().filter(~later),
            simulate_table(days=30, seed=seed).filter(later).with_columns(pl.col("id") * 7),
        ]
    )
    frame = frame.with_columns(
        set_where(later, "count", pl.col("count") + rng.random()),
        set_where(later, "amount", pl.col("amount") * 10 ** rng.integers(1, 4)),
        set_where(later & (pl.col("signal") > 0), "shop", f"new {seed}"),
        set_where(later, "patchy", None if seed % 2 else 0.5),
        brand_new=pl.when(later).then(pl.col("who") if seed % 2 else pl.col("count") % 3),
    )
    frame = frame.with_columns(
        set_where(get_day(23) < DAY, "signal", pl.lit("text")), set_where(get_day(23) < DAY, "event", 5)
    )
    other = project.create_sibling(f"blind{seed}").write(frame)
    assert "unlike the days before it" in other.get_refusal_message(get_day(23))
    record_waiver(load_config(other.config), WaiverEvent(scope="change", day=get_day(19)), "changed on purpose")
    assert get_learned_state(other.publish(get_day(23))) == expected


def test_changed_training_row_changes_model(baseline):
    project, expected = baseline
    flipped = (get_day(18) == DAY) & (pl.col("id") % 50 == 0)
    frame = simulate_table().with_columns(set_where(flipped, "event", 1 - pl.col("event")))
    assert get_learned_state(project.create_sibling("changed").write(frame).publish())[0] != expected[0]


@pytest.mark.parametrize("threads", [1, 3])
def test_model_is_independent_of_file_layout_and_thread_count(baseline, monkeypatch, threads):
    project, expected = baseline
    other, rng = project.create_sibling(f"same{threads}"), np.random.default_rng(threads)
    frame = simulate_table().sample(fraction=1, shuffle=True, seed=threads)
    boundaries = [0, *sorted(rng.integers(frame.height, size=5)), frame.height]
    for n in range(6):
        part = frame[int(boundaries[n]) : int(boundaries[n + 1])].select(rng.permutation(frame.columns).tolist())
        file_format = ("csv", "parquet")[n % 2]
        getattr(part, f"write_{file_format}")(other.days / f"{rng.integers(10**6)}.{file_format}")
    monkeypatch.setenv("FOLDPROOF_THREADS", str(threads))
    assert get_learned_state(other.publish()) == expected


def test_noise_scores_at_chance_unlike_pre_split_smote(project):
    frame = simulate_table(rows=1000, rate=0.03).select("id", "when", "who", "event")
    noise = np.random.default_rng(5).normal(size=(frame.height, 30))
    project.write(frame.hstack(pl.DataFrame(noise)), "parquet").set(imbalance={"ratio": "auto"})
    evaluated = project.set(model={"n_estimators": 100}).publish().evaluated
    assert abs(evaluated.scores.roc_auc - 0.5) < 0.1
    assert evaluated.scores.average_precision < 1.6 * evaluated.holdout.positives / evaluated.holdout.total

    x, y = SMOTE(random_state=42).fit_resample(noise, frame["event"].to_numpy())
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=42)
    leaky = xgboost.XGBClassifier(n_jobs=1).fit(x_train, y_train)
    assert roc_auc_score(y_test, leaky.predict_proba(x_test)[:, 1]) > 0.9


def get_training_results(manifest):
    """Return everything that was learned and measured, on the folds and on the test window."""
    trials = [trial.model for fold in manifest.folds for trial in fold.trials]
    return (
        get_learned_state(manifest),
        trials,
        manifest.choice,
        manifest.evaluated.predictions,
        manifest.evaluated.scores,
    )


def simulate_outcomes(frame, seed):
    """Simulate label entries for `frame`, most of which arrive within the label delay.

    A few arrive up to nine days late, and some positives are reversed after that.
    """
    rng = np.random.default_rng(seed)
    lags = np.where(rng.random(frame.height) < 0.03, rng.integers(2, 10, frame.height), rng.integers(2))
    first = frame.select(payment="id", reported=pl.col("when") + pl.duration(days=pl.Series(lags)), outcome="event")
    reversals = first.filter(outcome=1).sample(fraction=0.15, seed=seed)
    later = pl.duration(days=pl.Series(rng.integers(1, 9, reversals.height)))
    return pl.concat([first, reversals.with_columns(pl.col("reported") + later, pl.col("outcome") * 0)])


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("labels", ["positives", "outcomes", "column"])
def test_rows_and_label_entries_after_as_of_change_nothing(project, labels, seed):
    frame, as_of = simulate_table(days=34, rows=100, rate=0.15, seed=seed), get_day(22 + seed)
    entries = simulate_chargebacks(frame, seed=seed) if labels == "positives" else simulate_outcomes(frame, seed)

    def write_sources(project, last):
        rows, visible_entries = (
            frame.filter(last >= DAY).drop("event"),
            entries.filter(pl.col("reported").dt.date() <= last),
        )
        if labels == "column":
            first = visible_entries.sort("reported").unique("payment", keep="first")
            rows = rows.join(first.rename({"payment": "id", "outcome": "event"}), on="id", how="left")
            return project.write(rows).set(data={"label_time": "reported"})
        return project.write(rows).write_labels(visible_entries, label="outcome" if labels == "outcomes" else None)

    project.set(model={"n_estimators": 5, "subsample": 0.7})
    point_in_time = write_sources(project.create_sibling("then"), as_of).publish(as_of)
    assert get_training_results(write_sources(project, get_day(60)).publish(as_of)) == get_training_results(
        point_in_time
    )
    assert entries.join(frame.filter(as_of >= DAY), left_on="payment", right_on="id")["reported"].max().date() > as_of
