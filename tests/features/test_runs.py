"""Tests of history features in complete runs: reuse, `verify`, and equal scores on every scoring path."""

import io
import json
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulator import (
    DAY,
    IN_TEST,
    NoFigureRunner,
    Project,
    forge_version,
    get_day,
    replace_path,
    simulate_chargebacks,
    simulate_table,
)

import foldproof
from foldproof.audit.lineage import build_lineage_tables
from foldproof.exceptions import Refusal, UsageError
from foldproof.serving.models import ServingModels
from foldproof.serving.requests import score_stream
from foldproof.serving.results import ScoringOptions
from foldproof.sources.tables import Table

pytestmark = pytest.mark.slow

HISTORY = {"by": ["who", "till"], "of": ["amount"], "over": ["6h", "4d"]}


def add_compromised_tills(frame):
    """Make every row of each of 40 tills positive for six days, which only the till's known labels reveal."""
    till = pl.col("id") % 40
    tampered = (DAY - get_day(0)).dt.total_days().is_between(till * 3 % 34 - 4, till * 3 % 34 + 1)
    return frame.with_columns(till=till.cast(pl.String).str.zfill(3), event=tampered.cast(pl.Int64))


ROWS = add_compromised_tills(simulate_table(days=28))
LABEL_ENTRIES = simulate_chargebacks(ROWS)
UNLABELED_ROWS = ROWS.drop("event")


def write_source_until(project, day_index):
    project.write(UNLABELED_ROWS.filter(get_day(day_index) >= DAY), daily=True)
    return project.write_labels(LABEL_ENTRIES.filter(pl.col("reported").dt.date() <= get_day(day_index)))


class RecordingRunner(NoFigureRunner):
    def __init__(self):
        super().__init__()
        self.lines = []

    def log(self, message):
        self.lines.append(message)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """Run twice. The champion is as of day 23, and logged its predictions for day 24 at ingestion."""
    project = Project(tmp_path_factory.mktemp("history") / "project").set(history=HISTORY)
    write_source_until(project, 23).publish()
    project.second_runner = RecordingRunner()
    write_source_until(project, 24).set(promotion="manual").publish(runner=project.second_runner)
    return project


@pytest.fixture
def project_copy(shared_project, tmp_path):
    return shared_project.copy(tmp_path / "two")


def read_logged_scores(project):
    archive = project.open()
    [scored] = archive.read_ingestion(archive.log.entries[-1]).prediction_log.days
    return archive.objects.read_frame(scored.scores)["score_1"].to_numpy()


def get_day_rows(day_index):
    return UNLABELED_ROWS.filter(get_day(day_index) == DAY).sort("when", pl.col("id").cast(pl.String))


def test_informative_history_is_selected(shared_project):
    manifest = shared_project.open().read_manifest()
    assert manifest.choice.history.gain.low > 0.2 and not manifest.evaluated.fit.candidate.without_history
    assert manifest.evaluated.fit.synthetic_count > 0


def test_report_states_history_gain(shared_project):
    archive = shared_project.open()
    assert (
        "history features changed average precision by +0."
        in archive.objects.read_bytes(archive.get_published_event().report).decode()
    )


def test_history_keys_are_not_features(shared_project):
    assert {"who", "till"}.isdisjoint(foldproof.load(shared_project.config).features)


def test_run_with_history_replays(shared_project, cli):
    assert cli("verify", shared_project.config, "--replay").code == 0


def test_later_run_computes_features_of_new_day_only(shared_project):
    assert any("computed for 1 of" in line for line in shared_project.second_runner.lines)


def test_incremental_run_equals_backfill(shared_project, project):
    backfilled = write_source_until(project.set(history=HISTORY), 27).publish(get_day(24))
    assert backfilled.model_sha256 == shared_project.open().read_manifest().model_sha256


def test_backdated_label_changes_only_dependent_days(project_copy):
    before = project_copy.open().read_manifest()
    late = ROWS.filter(get_day(19) == DAY, event=0).head(1).select(payment="id", reported=pl.col("when") + timedelta(2))
    after = project_copy.write_labels(
        pl.concat([LABEL_ENTRIES.filter(pl.col("reported").dt.date() <= get_day(24)), late])
    ).publish()
    changed_days = [new.day for old, new in zip(before.days, after.days, strict=True) if old.history != new.history]
    assert changed_days == [get_day(22), get_day(23), get_day(24)]


@settings(max_examples=12)
@given(st.lists(st.integers(1, 149), max_size=4), st.booleans(), st.booleans())
def test_scores_equal_logged_scores_for_any_batching(shared_project, project_before_day_24, cuts, twice, with_ids):
    model, rows = foldproof.load(project_before_day_24.config), get_day_rows(24)
    rows = rows if with_ids else rows.drop("id")
    edges, scores = sorted({0, *cuts, rows.height}), []
    for start, end in pairwise(edges):
        if twice:
            model.predict(rows[start:end].reverse().to_pandas())
        scores += model.predict(rows[start:end])["score"].to_list()
    np.testing.assert_array_equal(scores, read_logged_scores(shared_project))


@pytest.fixture(scope="module")
def project_before_day_24(shared_project, tmp_path_factory):
    project = shared_project.copy(tmp_path_factory.mktemp("before") / "project")
    max((project.archive / "log").iterdir()).unlink()
    return project


def test_file_scores_equal_logged_scores(shared_project, project_before_day_24, cli, tmp_path):
    rows, expected = get_day_rows(24), read_logged_scores(shared_project)
    rows.write_csv(tmp_path / "new.csv")
    assert cli("predict", project_before_day_24.config, tmp_path / "new.csv", "--to", tmp_path / "out.csv").code == 0
    np.testing.assert_array_equal(pl.read_csv(tmp_path / "out.csv")["score"], expected)


def test_stream_scores_equal_logged_scores(shared_project, project_before_day_24):
    rows, expected = get_day_rows(24), read_logged_scores(shared_project)
    # In the second stream, a reader has parsed the tills as floats, which drops their leading zeros.
    for stream in (rows, rows.with_columns(pl.col("till").cast(pl.Float64))):
        lines = score_stream(
            cache(lambda: ServingModels(foldproof.load(project_before_day_24.config))),
            io.BytesIO(stream.write_ndjson().encode()),
            ScoringOptions(),
        )
        np.testing.assert_array_equal([line.content["score"] for line in lines], expected)


def test_archived_rows_are_not_counted_twice(shared_project):
    predictions = build_lineage_tables(shared_project.load_version("2024-01-24.1"))["predictions"]
    rows = UNLABELED_ROWS.filter(IN_TEST).join(predictions, left_on="id", right_on="row_id")
    model = foldproof.load(shared_project.config)
    np.testing.assert_array_equal(model.predict(rows.drop("score"))["score"], rows["score"])
    np.testing.assert_array_equal(model.predict(get_day_rows(24))["score"], read_logged_scores(shared_project))


def test_stale_history_is_refused(project_before_day_24, caplog):
    model = foldproof.load(project_before_day_24.config)
    with pytest.raises(Refusal, match=f"too old for rows of {get_day(25)}: it has no rows after {get_day(23)}"):
        model.predict(get_day_rows(25))
    assert model.predict(pl.concat(map(get_day_rows, (24, 25, 26)))).height == 450
    assert "lacks the labels that came after" in caplog.text
    with pytest.raises(Refusal, match="lacks the labels"):
        model.predict(get_day_rows(27).head(1))
    assert model.predict(get_day_rows(27), allow_unusual=True).height == 150


def test_missing_key_column_is_refused(project_before_day_24):
    model = foldproof.load(project_before_day_24.config)
    with pytest.raises(Refusal, match="has no column 'till'"):
        model.predict(get_day_rows(24).drop("till"))


def test_refused_batch_does_not_change_state(shared_project, project_before_day_24):
    model = foldproof.load(project_before_day_24.config)
    with pytest.raises(Refusal, match="another unit"):
        model.predict(get_day_rows(24).with_columns(pl.col("amount") * 1_000))
    np.testing.assert_array_equal(model.predict(get_day_rows(24))["score"], read_logged_scores(shared_project))


def test_verify_rejects_forged_history_features(project_copy, cli):
    def forge_features(manifest, objects):
        day_position = next(index for index, stored in enumerate(manifest.days) if stored.day == get_day(20))
        features = objects.read_frame(manifest.days[day_position].history.features)
        forged = objects.add_frame(features.with_columns(pl.last() + 1), "values")
        return replace_path(manifest, f"days.{day_position}.history.features", forged)

    forge_version(project_copy, forge_features)
    result = cli("verify", project_copy.config, "--json")
    assert result.code == 4 and f"the history features of {get_day(20)} are not" in json.dumps(result.json)


def test_prune_keeps_history_that_predict_needs(project_copy, cli):
    write_source_until(project_copy, 25).publish()
    assert cli("prune", project_copy.config, "--before", get_day(30), "--json").json["versions"] == ["2024-01-25.1"]
    assert foldproof.load(project_copy.config).predict(get_day_rows(26)).height == 150
    assert cli("verify", project_copy.config).code == 0


def test_harmful_history_is_not_selected(project, cli):
    # Positives come at night until the validation windows begin, and by day from then on.
    hour = pl.when((pl.col("event") == 1) == (get_day(13) > DAY)).then(pl.col("id") % 6).otherwise(pl.col("id") % 24)
    frame = simulate_table().with_columns(when=pl.col("when").dt.truncate("1d") + pl.duration(hours=hour))
    manifest = project.write(frame).set(history={"by": "who"}, imbalance={"strategies": "none"}).publish()
    assert manifest.evaluated.fit.candidate.name == "none without history"
    assert (
        foldproof.load(project.config, manifest.version).predict(simulate_table().drop("when", "who").head(3)).height
        == 3
    )
    assert cli("verify", project.config, "--replay").code == 0


@pytest.mark.parametrize("history", [{"by": "who", "of": "refund"}, {"by": "refund"}])
def test_target_leakage_in_history_input_is_refused(project, history):
    frame = simulate_table().with_columns(refund=pl.col("event") * 5.0)
    outcome = project.write(frame).set(data={"exclude": "refund"}, history=history).run()
    first, *derived = outcome.findings
    assert (first.check, first.columns) == ("giveaway", ("refund",))
    assert all(finding.check == "giveaway" and "refund" in finding.columns[0] for finding in derived)


def test_series_history_needs_no_other_feature(project):
    manifest = (
        project.write(simulate_table()).set(data={"features": []}, history={"of": "amount", "over": "1d"}).publish()
    )
    model = foldproof.load(project.config, manifest.version)
    assert "amount ÷ series's 1-day mean" in model.features and model.columns == ["when", "amount"]
    assert model.predict(simulate_table().tail(120).select("when", "amount")).height == 120


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ({"by": "event"}, "is the label, so it cannot be a key"),
        ({"by": "who", "of": "when"}, "is the time, so it cannot be aggregated"),
        ({"by": ["who", ["who"]]}, "has a duplicate item"),
        ({"over": "30m"}, 'like "6h" or "7d"'),
        ({"by": "shoop"}, r"\[history\] by: the source has no column 'shoop'. Did you mean 'shop'"),
    ],
)
def test_invalid_history_settings_are_rejected(project, history, problem):
    with pytest.raises(UsageError, match=problem):
        project.write(simulate_table(days=2)).set(history=history).run()


def test_buffered_rows_survive_model_reload(shared_project, project_before_day_24):
    early, late = get_day_rows(25)[:80], get_day_rows(25)[80:]
    expected = foldproof.load(shared_project.config).predict(get_day_rows(25))[80:]
    before, after = foldproof.load(project_before_day_24.config), foldproof.load(shared_project.config)
    before.predict(pl.concat([get_day_rows(24), early]))
    after.inherit_state(before)
    assert after.predict(late).equals(expected)
    assert not foldproof.load(shared_project.config).predict(late).equals(expected)


def create_burst(day_index, amounts):
    """Create payments of one card at one till, a minute apart, at the end of the day `day_index`."""
    when = pl.Series([datetime.combine(get_day(day_index), time(23, 50 + minute)) for minute in range(len(amounts))])
    rows = pl.concat([UNLABELED_ROWS[:1]] * len(amounts))
    return rows.with_columns(id=pl.int_range(pl.len()) + 9_000_000, when=when, amount=pl.Series(amounts))


def compute_last_row_features(project, *batches):
    """Score `batches` in order, and return the 6-hour count and mean amount of the last row."""
    model = foldproof.load(project.config)
    for rows in batches:
        with suppress(Refusal):
            raw_matrix = model.score_table(Table.from_frame("rows", rows.columns, rows), ScoringOptions()).raw_matrix
    return [raw_matrix[-1, model.features.index(f"who's 6-hour {name}")] for name in ("count", "mean amount")]


@pytest.mark.parametrize("day_index", [23, 24])
def test_unarchived_rows_of_any_day_join_history(project_before_day_24, day_index):
    rows = create_burst(day_index, [10.0, 30.0, 5.0])
    assert compute_last_row_features(project_before_day_24, rows[2:])[0] == 0
    assert (
        compute_last_row_features(project_before_day_24, rows)
        == compute_last_row_features(project_before_day_24, rows, rows[2:])
        == [2, 20]
    )


def test_corrected_row_replaces_buffered_row(project_before_day_24):
    mistyped, corrected = create_burst(24, [1850.0, 5.0]), create_burst(24, [18.5, 5.0])
    assert compute_last_row_features(project_before_day_24, mistyped[:1], corrected[:1], corrected[1:]) == [1, 18.5]


def test_refused_batch_does_not_replace_buffered_row(project_before_day_24):
    mistyped, corrected = create_burst(24, [1850.0, 5.0]), create_burst(24, [18.5, 5.0])
    refused = pl.concat([mistyped[:1], get_day_rows(24).with_columns(pl.col("amount") * 1_000)], how="vertical_relaxed")
    assert compute_last_row_features(project_before_day_24, corrected[:1], refused, corrected[1:]) == [1, 18.5]


def test_day_without_early_rows_logs_warning(project_before_day_24, caplog):
    foldproof.load(project_before_day_24.config).predict(get_day_rows(24))
    assert "from its start" not in caplog.text
    foldproof.load(project_before_day_24.config).predict(get_day_rows(24).filter(pl.col("when").dt.hour() >= 12))
    assert f"No row of {get_day(24)} before 12:00 was posted" in caplog.text
