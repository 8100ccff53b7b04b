"""Scoring with the keys, amounts, ids and times that history features read."""

import io
import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from simulator import DAY, Project, get_day, replace_path, set_where, simulate_chargebacks, simulate_table

import foldproof
from foldproof.data.normalization import PANDAS_NA_VALUES
from foldproof.exceptions import Refusal
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_2_PROTOCOL
from foldproof.serving.models import ServingModels
from foldproof.serving.requests import RequestHandler, score_stream
from foldproof.serving.results import ScoringOptions
from foldproof.sources.tables import Table

pytestmark = pytest.mark.slow

TERMINAL = pl.col("id") % 40
IS_GUEST = pl.col("id") % 7 == 0
MISSING_WORDS = pl.lit(pl.Series(["NULL", "N/A", "null", "None", "\\N", "-"])).gather(pl.col("id") % 6)
# Each terminal is compromised for six days, which only history can detect. Guests have no card.
LABELED = simulate_table(days=26).with_columns(
    set_where(IS_GUEST, "who", MISSING_WORDS),
    terminal=pl.format("t{}", TERMINAL),
    event=(DAY - get_day(0)).dt.total_days().is_between(TERMINAL * 3 % 34 - 4, TERMINAL * 3 % 34 + 1).cast(pl.Int64),
)
ROWS = LABELED.select("id", "when", "who", "terminal", "amount", "signal")
LAST_ARCHIVED, NEW = ROWS.filter(get_day(23) == DAY), ROWS.filter(get_day(24) == DAY)
# Half of the rows only gain a fraction, and the others also move to the next second.
LATER_TIME = pl.col("when") + pl.duration(milliseconds=250 + pl.int_range(1, pl.len() + 1) % 2 * 1_000, time_unit="ms")
INTERFACES = ["file", "frame", "single_rows", "stream", "request"]


def write_source(project, rows=ROWS, last_day=23):
    labels = simulate_chargebacks(LABELED).filter(pl.col("reported").dt.date() <= get_day(last_day))
    project.write(rows.filter(get_day(last_day) >= DAY)).write_labels(labels)
    return project.set(
        data={"features": ["signal"]},
        history={"by": ["who", "terminal"], "of": "amount", "over": ["6h", "4d"]},
        imbalance={"strategies": "none"},
    )


def clear_guest_keys(rows):
    return rows.with_columns(set_where(IS_GUEST, "who", None))


def score_list(models, rows):
    handler = RequestHandler(lambda: models)
    return handler.score_request(handler.parse_request(rows), ScoringOptions())[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = write_source(Project(tmp_path_factory.mktemp("inputs") / "project"))
    project.publish()
    assert foldproof.load(project.config).needs_history
    return project


@pytest.fixture
def score_rows(trained, cli, tmp_path):
    """Return a function that scores rows through one interface, with a newly loaded model."""

    def score_with_interface(rows, interface="frame"):
        if interface == "file":
            rows.write_csv(tmp_path / "in.csv")
            assert cli("predict", trained.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv").code == 0
            return pl.read_csv(tmp_path / "out.csv")["score"].to_list()
        model = foldproof.load(trained.config)
        models = ServingModels(model)
        if interface == "frame":
            return model.predict(rows)["score"].to_list()
        if interface == "single_rows":
            return [model.predict(row)["score"].item() for row in rows.iter_slices(1)]
        if interface == "stream":
            lines = score_stream(lambda: models, io.BytesIO(rows.write_ndjson().encode()), ScoringOptions())
            return [line.content["score"] for line in lines]
        return [response["score"] for response in score_list(models, json.loads(rows.write_json()))]

    return score_with_interface


def compute_raw_features(model, rows):
    raw_matrix = model.score_table(
        Table.from_frame("rows", rows.columns, rows), ScoringOptions(allow_unusual=True)
    ).raw_matrix
    return pl.DataFrame(raw_matrix[:, : len(model.features)], model.features, orient="row", nan_to_null=True)


def test_missing_key_words_include_what_pandas_reads_as_missing():
    assert {word.lower() for word in PANDAS_NA_VALUES} <= set(CURRENT_PROTOCOL.missing_key_words)


def test_missing_key_words_train_the_same_model_as_empty_keys(trained, project):
    manifest = write_source(project, clear_guest_keys(ROWS)).publish()
    assert manifest.model_sha256 == trained.open().read_manifest().model_sha256


@pytest.mark.parametrize("interface", INTERFACES)
def test_missing_key_words_score_as_empty_keys(score_rows, interface):
    assert score_rows(NEW, interface) == score_rows(clear_guest_keys(NEW))


def test_single_row_with_missing_key_word_has_no_key_features(trained):
    model, guests = foldproof.load(trained.config), NEW.filter(who="NULL")
    raw_matrix = model.score_rows(guests.columns, guests.rows(), ScoringOptions()).raw_matrix
    assert guests.height > 1 and np.isnan(raw_matrix[:, model.features.index("who's 4-day count")]).all()


def test_missing_key_word_in_one_column_clears_a_composite_key(project):
    manifest = write_source(project).set(history={"by": ["terminal", ["who", "terminal"]]}).publish()
    counts = compute_raw_features(foldproof.load(project.config, manifest.version), NEW)[
        "who and terminal's 4-day count"
    ]
    assert counts.is_null().to_list() == NEW.select(IS_GUEST).to_series().to_list()


def test_old_version_keeps_missing_key_words_as_keys_after_a_new_run(project, trained, cli):
    old_version = write_source(project).publish(protocol=FORMAT_2_PROTOCOL).version
    rows = ROWS.filter(get_day(25) == DAY)
    expected = compute_raw_features(foldproof.load(project.config), pl.concat([NEW, rows]))[NEW.height :][
        "who's 4-day count"
    ]
    new_version = write_source(project, last_day=24).publish().version
    assert expected.null_count() == 0
    assert compute_raw_features(foldproof.load(project.config, old_version), rows)["who's 4-day count"].equals(expected)
    new_counts = compute_raw_features(foldproof.load(project.config, new_version), rows)["who's 4-day count"]
    assert new_counts.null_count() == rows.filter(IS_GUEST).height
    assert cli("verify", project.config, "--replay").code == 0


def test_missing_key_words_are_no_entity_in_the_evaluation(project, cli):
    def evaluate_rows(project, rows, protocol=CURRENT_PROTOCOL):
        project.write(rows).set(evaluation={"skip_known": True, "per": "entity", "top_k": 20})
        manifest = project.set(imbalance={"strategies": "none"}).publish(protocol=protocol)
        [shared] = [check.metrics for check in manifest.checks if check.check == "shared_entities"]
        return manifest.evaluated.holdout, manifest.evaluated.cost_metrics, shared

    rows = simulate_table().with_columns(set_where(IS_GUEST, "who", MISSING_WORDS))
    expected = evaluate_rows(project.create_sibling("empty"), clear_guest_keys(rows))
    assert evaluate_rows(project, rows) == expected
    assert cli("verify", project.config).code == 0
    assert (
        evaluate_rows(project.create_sibling("old"), rows, replace_path(CURRENT_PROTOCOL, "missing_key_words", ()))
        != expected
    )


CORRUPTIONS = [
    ("amount", pl.col("amount") * 100, "seems to be in another unit"),
    ("amount", pl.col("amount") / 100, "seems to be in another unit"),
    ("amount", -pl.col("amount"), "has changed sign"),
    ("amount", pl.lit(20.0), "is constant"),
    ("amount", pl.lit(None, pl.Float64), "is missing"),
    ("who", pl.lit(None, pl.String), "is missing"),
    ("who", pl.lit("NULL"), "is missing"),
    ("who", pl.lit("card-7"), "is constant"),
    ("terminal", pl.lit("t7"), "is constant"),
    ("terminal", pl.col("terminal").str.to_uppercase(), "seems to match too little history"),
]


@pytest.mark.parametrize(("column", "values", "problem"), CORRUPTIONS)
def test_corrupt_history_input_is_refused_by_name(trained, column, values, problem):
    with pytest.raises(Refusal, match=f"'{column}' {problem}") as refused:
        foldproof.load(trained.config).predict(NEW.with_columns(values.alias(column)))
    assert [finding.columns for finding in refused.value.findings] == [(column,)]


@pytest.mark.parametrize(("column", "values"), [corruption[:2] for corruption in CORRUPTIONS])
def test_stream_names_corrupt_history_input(trained, column, values):
    models, rows = ServingModels(foldproof.load(trained.config)), NEW.with_columns(values.alias(column))
    *_, last = score_stream(lambda: models, io.BytesIO(rows.write_ndjson().encode()), ScoringOptions())
    assert last.content["unusual"] == [column]


def test_refit_checks_history_inputs_and_replays(project, cli):
    assert write_source(project).set(split={"refit": True}).publish().refit
    with pytest.raises(Refusal, match="'amount' seems to be in another unit"):
        foldproof.load(project.config).predict(NEW.with_columns(pl.col("amount") * 100))
    assert cli("verify", project.config, "--replay").code == 0


@pytest.mark.parametrize("interface", INTERFACES)
def test_archived_id_with_finer_time_counts_once(score_rows, interface):
    reposted = LAST_ARCHIVED.with_columns(LATER_TIME)
    assert score_rows(pl.concat([reposted, NEW]), interface) == [*score_rows(LAST_ARCHIVED), *score_rows(NEW)]


@pytest.mark.parametrize(
    "change",
    [
        pl.col("when") + timedelta(hours=20),
        pl.col("when") - timedelta(hours=1),
        pl.col("when") + timedelta(days=1),
        pl.col("terminal").reverse(),
        pl.format("00{}", "id").alias("id"),
    ],
    ids=["next_day", "earlier", "distant_time", "other_key", "zero_padded"],
)
def test_changed_archived_row_does_not_join_the_history(trained, change):
    model = foldproof.load(trained.config)
    model.predict(LAST_ARCHIVED.with_columns(LATER_TIME).with_columns(change))
    assert compute_raw_features(model, NEW).equals(compute_raw_features(foldproof.load(trained.config), NEW))


def test_archived_id_before_the_loaded_days_counts_once(trained):
    rows = ROWS.filter(get_day(14) == DAY)
    reposted = rows.with_columns(LATER_TIME)
    expected = compute_raw_features(foldproof.load(trained.config), rows)
    assert compute_raw_features(foldproof.load(trained.config), reposted).equals(expected)


def test_reused_id_of_another_row_is_scored_as_new_and_reported(trained, caplog):
    renumbered = NEW.with_columns(id=ROWS.filter(get_day(21) == DAY)["id"])
    assert foldproof.load(trained.config).predict(renumbered).equals(foldproof.load(trained.config).predict(NEW))
    assert "holds the id of 150 rows" in caplog.text


def test_new_id_with_archived_time_and_keys_joins_the_history(trained):
    model, original = foldproof.load(trained.config), LAST_ARCHIVED.tail(1)
    later = original.with_columns(pl.col("when") + timedelta(minutes=1), id=1)
    count_before = compute_raw_features(model, later)["terminal's 6-hour count"].item()
    model.predict(original.with_columns(id=2))
    assert compute_raw_features(model, later)["terminal's 6-hour count"].item() == count_before + 1


def test_id_repeated_in_one_batch_is_not_in_its_own_history(trained):
    row = NEW.head(1)
    twice = pl.concat([row.with_columns(LATER_TIME), row])
    expected = compute_raw_features(foldproof.load(trained.config), row)
    assert compute_raw_features(foldproof.load(trained.config), twice).equals(pl.concat([expected, expected]))


def format_times(rows, time_format):
    return rows.with_columns(pl.col("when").dt.strftime(time_format))


@pytest.mark.parametrize("interface", ["file", "frame", "stream"])
@pytest.mark.parametrize("time_format", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %T", "%d %b %Y %T"])
def test_unambiguous_time_scores_after_iso_training(score_rows, time_format, interface):
    assert score_rows(format_times(NEW[:40], time_format), interface) == score_rows(NEW[:40])


@pytest.mark.parametrize(
    ("times", "problem"),
    [
        (["01/02/2024 10:00:00"], "order of day, month and year is ambiguous"),
        (["25/01/24 10:00:00"], "order of day, month and year is ambiguous"),
        (["25/01/2024 10:00:00", "01/25/2024 11:00:00"], "mix several orders"),
        (["25/01/2024 10:00:00", "45/01/2024 11:00:00"], "row 2.*not a date"),
    ],
)
def test_unreadable_time_is_refused_with_its_cause(trained, times, problem):
    with pytest.raises(Refusal, match=problem):
        foldproof.load(trained.config).predict(NEW.head(len(times)).with_columns(when=pl.Series(times)))


@pytest.mark.parametrize(("column", "value"), [("signal", "text"), ("amount", "text"), ("when", "text"), ("who", [1])])
def test_stream_error_names_line_and_column_only(trained, column, value):
    models, row = ServingModels(foldproof.load(trained.config)), json.loads(NEW[:1].write_ndjson()) | {column: value}
    [response] = score_stream(lambda: models, io.BytesIO(json.dumps(row).encode()), ScoringOptions())
    assert response.problem.startswith(f"Line 1: column {column!r}: ")


def test_training_order_resolves_only_dates_that_agree_with_it(project):
    write_source(project).write(format_times(ROWS.filter(get_day(23) >= DAY), "%d/%m/%Y %T")).publish()

    def compute_weekdays(*dates):
        rows = NEW.head(len(dates)).with_columns(when=pl.Series(dates))
        return compute_raw_features(foldproof.load(project.config), rows)["when's weekday"].to_list()

    assert compute_weekdays("01/02/2024") == compute_weekdays("2024-02-01")
    assert compute_weekdays("01/25/2024") == compute_weekdays("2024-01-25")
    with pytest.raises(Refusal, match="order of day, month and year is ambiguous"):
        compute_weekdays("01/25/2024", "02/01/2024")
