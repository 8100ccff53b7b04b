"""Clock changes, `available_time` and coarse times in whole runs: training, `verify` and scoring."""

import io
import json
from datetime import UTC, datetime, time, timedelta
from functools import cache

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    IN_TEST,
    Project,
    forge_version,
    get_day,
    replace_path,
    set_where,
    simulate_chargebacks,
    simulate_table,
)

import foldproof
from foldproof.audit.lineage import build_lineage_tables
from foldproof.config import load_config
from foldproof.config.types import load_zone
from foldproof.data.cache import DEFAULT_CACHE_BYTES, INDEX_SCHEMA
from foldproof.data.label_source import join_labels, read_label_entries
from foldproof.schemas.releases import FORMAT_2_PROTOCOL
from foldproof.serving.models import ServingModels
from foldproof.serving.requests import score_stream
from foldproof.serving.results import ScoringOptions
from foldproof.sources.files import find_files
from foldproof.sources.source import Source
from foldproof.sources.tables import Table

pytestmark = pytest.mark.slow

SETTINGS = {"history": {"by": ["till"], "of": ["amount"], "over": ["6h", "2d"]}, "imbalance": {"strategies": "none"}}
TILL = pl.col("id") % 20
# A till has only positives for six days, so that history wins on the folds.
IS_TAMPERED = (DAY - get_day(0)).dt.total_days().is_between(TILL * 7 % 34 - 4, TILL * 7 % 34 + 1)
ROWS = simulate_table(days=25, rows=100).select(
    "id", "when", "who", "amount", till=TILL.cast(pl.String), event=IS_TAMPERED.cast(pl.Int64)
)
NEW_ROWS = ROWS.filter(get_day(24) == DAY).drop("event")


def create_project(directory, rows, **data):
    return Project(directory / "project").set(data=data, **SETTINGS).write(rows)


def compute_feature(model, rows, name):
    return model.score_table(Table.from_frame("rows", rows.columns, rows), ScoringOptions()).raw_matrix[
        :, model.features.index(name)
    ]


def score_lines(project, rows):
    get_models = cache(lambda: ServingModels(foldproof.load(project.config)))
    return [
        line.content["score"]
        for line in score_stream(get_models, io.BytesIO(rows.write_ndjson().encode()), ScoringOptions())
    ]


def score_batches(project, rows, batch_size):
    model = foldproof.load(project.config)
    return pl.concat(model.predict(batch) for batch in rows.iter_slices(batch_size))["score"].to_list()


def get_discrepancies(project, cli):
    return json.dumps(cli("verify", project.config, "--json").json["discrepancies"])


def assert_test_scores_are_reproduced(project, rows):
    predictions = build_lineage_tables(project.load_version())["predictions"]
    rows = rows.join(predictions, left_on="id", right_on="row_id")
    assert rows.height == predictions.height
    np.testing.assert_array_equal(foldproof.load(project.config).predict(rows.drop("score"))["score"], rows["score"])


@pytest.mark.parametrize(("unit", "resolution"), [("1d", 86_400_000), ("15m", 900_000), ("1s", 1_000)])
def test_finer_times_score_like_training_resolution(tmp_path, unit, resolution):
    def truncate(rows):
        return rows.with_columns(pl.col("when").dt.truncate(unit))

    project = create_project(tmp_path, truncate(ROWS.filter(get_day(24) > DAY)))
    assert project.publish().history.resolution == resolution
    finer_rows = NEW_ROWS.with_columns(pl.col("when") + pl.duration(milliseconds=pl.col("id") % 1_000))
    expected = score_batches(project, truncate(NEW_ROWS), 100)
    assert score_batches(project, finer_rows, 100) == score_batches(project, finer_rows, 7) == expected
    assert score_lines(project, finer_rows) == expected


def test_resolution_ignores_test_window_and_rare_finer_times(tmp_path):
    is_finer = IN_TEST | (pl.col("id") % 400 == 0)
    rows = ROWS.with_columns(set_where(~is_finer, "when", pl.col("when").dt.truncate("1d")))
    project = create_project(tmp_path, rows)
    assert project.publish(get_day(23)).history.resolution == 86_400_000
    assert_test_scores_are_reproduced(project, rows)


def test_verify_rejects_forged_resolution(tmp_path, cli):
    project = create_project(tmp_path, ROWS)
    project.publish()
    forge_version(project, lambda manifest, _: replace_path(manifest, "history.resolution", 1))
    assert "resolution=1, but its training rows give 1000" in get_discrepancies(project, cli)


# The clocks of Berlin went back at this instant.
TRANSITION = datetime(2023, 10, 29, 1, tzinfo=UTC)


def shift_to_transition(rows, day_index):
    """Return `rows` with UTC times, on days of which the one at `day_index` has the transition."""
    shift = TRANSITION.date() - get_day(day_index)
    return rows.with_columns((pl.col("when") + shift - timedelta(hours=2)).dt.replace_time_zone("UTC"))


def create_burst(template, instants):
    rows = pl.concat([template[:1]] * len(instants))
    return rows.with_columns(id=pl.int_range(pl.len()) + 9_000_000, till=pl.lit("new"), when=pl.Series(instants))


# In local time, 02:50 and then 02:10 and 02:20.
REPEATED_HOUR = [TRANSITION + timedelta(minutes=minutes) for minutes in (-10, 10, 20)]


@pytest.fixture(scope="module")
def project_before_transition(tmp_path_factory):
    rows = shift_to_transition(ROWS.filter(get_day(24) > DAY), 24)
    project = create_project(tmp_path_factory.mktemp("transition"), rows, timezone="Europe/Berlin")
    project.publish()
    return project


def test_scoring_orders_repeated_hour_by_instant(project_before_transition):
    project, rows = project_before_transition, create_burst(NEW_ROWS, REPEATED_HOUR)
    model = foldproof.load(project.config)
    assert compute_feature(model, rows, "till's 6-hour count").tolist() == [0, 1, 2]
    assert compute_feature(model, rows, "when's hour").tolist() == [2, 2, 2]
    for identified_rows in (rows, rows.drop("id")):
        model = foldproof.load(project.config)
        features = [
            model.score_rows(identified_rows.columns, [row], ScoringOptions()).raw_matrix[0]
            for row in identified_rows.rows()
        ]
        assert [row[model.features.index("till's 6-hour count")] for row in features] == [0, 1, 2]


def test_training_orders_repeated_hour_by_instant(tmp_path, cli):
    rows = shift_to_transition(ROWS, 21)
    rows = pl.concat([rows, create_burst(rows, REPEATED_HOUR)], how="vertical_relaxed")
    project = create_project(tmp_path, rows, timezone="Europe/Berlin")
    project.publish(TRANSITION.date() + timedelta(2))
    version = project.load_version()
    [stored] = [stored for stored in version.manifest.days if stored.day == TRANSITION.date()]
    features = version.partition_cache.read_rows_with_history([stored]).filter(pl.col("x:till") == "new").sort("id")
    assert features["h:rows/till/6"].to_list() == [0, 1, 2]
    assert get_discrepancies(project, cli) == "[]"
    assert_test_scores_are_reproduced(project, rows)


@pytest.mark.parametrize("minutes", [(-10, 10), (-30, 30)])
def test_label_entries_are_ordered_by_instant(tmp_path, minutes):
    rows = create_burst(NEW_ROWS, [TRANSITION - timedelta(hours=1)])
    reported = [TRANSITION + timedelta(minutes=minute) for minute in minutes]
    entries = pl.DataFrame({"payment": rows["id"][0], "reported": reported, "outcome": ["fraud", "reversed"]})
    project = create_project(tmp_path, rows, timezone="Europe/Berlin").write_labels(entries, label="outcome")
    settings = load_config(project.config).label_settings
    source = Source(find_files(settings.source, project.directory), settings, {}, DEFAULT_CACHE_BYTES)
    with project.ingest() as dataset:
        [stored] = join_labels(
            dataset.days,
            read_label_entries(source, TRANSITION.date(), TRANSITION.date()),
            dataset.partition_cache,
            None,
        ).days
    assert stored.label_counts == {"reversed": 1}


def test_archive_without_offsets_accepts_new_run_without_revisions(tmp_path, cli, monkeypatch):
    rows = shift_to_transition(ROWS, 21)
    rows = pl.concat([rows, create_burst(rows, REPEATED_HOUR)], how="vertical_relaxed")
    project = create_project(tmp_path, rows, timezone="Europe/Berlin")
    with monkeypatch.context() as patch:
        # Format 2 stored no offsets, and its software computed other cache keys.
        patch.setattr("foldproof.sources.times._add_offsets", lambda parsed, _, name: parsed.times.to_frame(name))
        patch.setattr("foldproof.sources.source.get_software", lambda: "format 2")
        old = project.publish(TRANSITION.date() + timedelta(2), protocol=FORMAT_2_PROTOCOL)
    assert project.load_version().partition_cache.read_index(old.days[-1]).schema == INDEX_SCHEMA

    new = project.set(promotion="manual").publish(TRANSITION.date() + timedelta(3))
    archive = project.open()
    assert [stored.day for stored in archive.read_ingestion(archive.log.entries[-1]).days] == [new.as_of]
    assert {check.status for check in new.checks if check.check == "restated"} == {"passed"}
    assert get_discrepancies(project, cli) == "[]"
    burst = rows.filter(till="new")
    assert compute_feature(foldproof.load(project.config, old.version), burst, "till's 6-hour count").tolist() == [
        2,
        0,
        1,
    ]
    assert compute_feature(foldproof.load(project.config, new.version), burst, "till's 6-hour count").tolist() == [
        0,
        1,
        2,
    ]


def test_instant_has_one_score_in_every_form(tmp_path):
    # Vancouver's clocks did not go back in November 2026, which older zone rules do not know.
    shift = datetime(2026, 11, 10) - datetime.combine(get_day(0), time()) + timedelta(hours=7)
    rows = ROWS.with_columns((pl.col("when") + shift).dt.replace_time_zone("UTC"))
    project = create_project(tmp_path, rows[:2_400], timezone="America/Vancouver")
    project.publish()
    new_rows = rows[2_400:2_420].drop("event")
    zoned_rows = new_rows.with_columns(pl.col("when").dt.convert_time_zone("America/Vancouver"))
    local_times = [instant.astimezone(load_zone("America/Vancouver")) for instant in new_rows["when"]]
    texts = new_rows.with_columns(when=pl.Series([local_time.isoformat() for local_time in local_times]))
    model = foldproof.load(project.config)
    assert compute_feature(model, texts, "when's hour").tolist() == [local_time.hour for local_time in local_times]
    expected = model.predict(texts)["score"].to_list()
    for frame in (new_rows, zoned_rows, zoned_rows.to_pandas()):
        assert list(model.predict(frame)["score"]) == expected
    assert score_lines(project, texts) == expected


def add_holds(rows):
    """Return `rows` with load times, and a negative just before each positive that is loaded two days later."""
    holds = (
        rows.filter(event=1)
        .gather_every(3)
        .with_columns(
            id=-pl.col("id"), when=pl.col("when") - timedelta(seconds=1), event=0, loaded=pl.col("when") + timedelta(2)
        )
    )
    loaded = pl.col("when") + pl.duration(minutes=pl.col("id") % 90)
    return pl.concat([rows.with_columns(loaded=loaded), holds.filter(get_day(0) <= DAY)], how="vertical_relaxed").sort(
        "when"
    )


LOADED_ROWS = add_holds(ROWS)
LOADED_DAY = pl.col("loaded").dt.date()


@pytest.fixture(scope="module")
def loaded_project(tmp_path_factory):
    project = create_project(tmp_path_factory.mktemp("loaded"), LOADED_ROWS, available_time="loaded")
    project.publish(get_day(23))
    return project


def test_backdated_rows_are_neither_features_nor_evaluated(loaded_project, cli):
    manifest = loaded_project.open().read_manifest()
    assert "loaded" not in [column.name for column in manifest.columns]
    assert manifest.evaluated.holdout.total == ROWS.filter(IN_TEST).height
    assert (
        sum(day.unavailable for day in manifest.days)
        == LOADED_ROWS.filter(get_day(23) >= DAY, get_day(23) < LOADED_DAY).height
    )
    assert [check.status for check in manifest.checks if check.check == "available_time"] == ["noted"]
    features = pl.concat(loaded_project.load_version().get_fold(manifest.evaluated).train.iter_blocks())
    assert features["h:last row/till/48"].min() > 1.5 / 3_600
    assert cli("verify", loaded_project.config, "--replay").code == 0


def test_rows_loaded_after_as_of_change_nothing(loaded_project, tmp_path):
    project = create_project(tmp_path, LOADED_ROWS.filter(get_day(23) >= LOADED_DAY), available_time="loaded")
    expected = loaded_project.open().read_manifest()
    manifest = project.publish()
    assert (manifest.model_sha256, manifest.evaluated.predictions) == (
        expected.model_sha256,
        expected.evaluated.predictions,
    )


def test_warm_archive_follows_as_of_in_both_directions(loaded_project, tmp_path, cli):
    project, expected = loaded_project.copy(tmp_path / "copy"), loaded_project.open().read_manifest()
    manifest = project.publish(get_day(24))
    assert (
        sum(stored.row_count for stored in manifest.days)
        == LOADED_ROWS.filter(manifest.days[0].day <= DAY, get_day(24) >= LOADED_DAY).height
    )
    assert project.run(get_day(23)).version == expected.version
    assert get_discrepancies(project, cli) == "[]"


def test_scoring_equals_training_with_available_time(loaded_project, tmp_path):
    assert_test_scores_are_reproduced(loaded_project, LOADED_ROWS)
    next_project = loaded_project.copy(tmp_path / "copy")
    next_project.publish(get_day(24))
    archive = next_project.open()
    [scored] = archive.read_ingestion(archive.log.entries[-1]).prediction_log.days
    scores = archive.objects.read_frame(scored.scores)["score_1"]
    expected = dict(zip(archive.objects.read_frame(scored.rows.values)["id"].cast(pl.Int64), scores, strict=True))
    rows = LOADED_ROWS.filter(get_day(24) == LOADED_DAY).drop("event")
    for actual in (
        score_batches(loaded_project, rows, 500),
        score_batches(loaded_project, rows, 1),
        score_lines(loaded_project, rows),
    ):
        assert {
            row_id: score for row_id, score in zip(rows["id"], actual, strict=True) if row_id in expected
        } == expected


def test_new_rows_without_available_time_are_available_at_their_time(loaded_project):
    expected = score_batches(loaded_project, NEW_ROWS.with_columns(loaded="when"), 100)
    assert score_batches(loaded_project, NEW_ROWS, 100) == score_batches(loaded_project, NEW_ROWS, 1) == expected


def test_verify_rejects_forged_max_lag(loaded_project, tmp_path, cli):
    project = loaded_project.copy(tmp_path / "copy")
    forge_version(project, lambda manifest, _: replace_path(manifest, "days.10.max_lag", 60))
    assert "records max_lag=60, but its rows give max_lag=86400" in get_discrepancies(project, cli)


def test_duplicate_row_is_available_from_first_arrival(tmp_path):
    first = ROWS[:50].with_columns(loaded="when")
    project = create_project(
        tmp_path, pl.concat([first.with_columns(loaded=pl.col("when") + timedelta(3)), first]), available_time="loaded"
    )
    rows = project.read_rows()
    assert rows.height == 50 and (rows["available_time"] == rows["time"]).all()


def test_source_that_loads_overnight_is_published(tmp_path, caplog):
    rows = ROWS.with_columns(loaded=pl.col("when").dt.truncate("1d") + timedelta(hours=26))
    rows = rows.with_columns(set_where(pl.col("when").dt.hour() < 2, "loaded", pl.col("when")))
    project = create_project(tmp_path, rows.drop("event"), available_time="loaded").write_labels(
        simulate_chargebacks(rows)
    )
    manifest = project.publish(get_day(23))
    assert manifest.evaluated.holdout.total == ROWS.filter(IN_TEST).height and manifest.days[-1].is_incomplete
    assert [check.status for check in manifest.checks if check.check == "labels"] == ["passed"]
    foldproof.load(project.config).predict(NEW_ROWS)
    assert f"rows of {get_day(23)} whose `available_time` lies after" in caplog.text


def test_unset_available_time_is_absent_from_settings(project):
    assert "available_time" not in load_config(project.config).dump_settings()["data"]
