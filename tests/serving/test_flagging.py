"""Flags on broken rows, which must not depend on how the rows are posted."""

import json

import numpy as np
import polars as pl
import pytest
from api_client import start_api
from hypothesis import given
from hypothesis import strategies as st
from simulator import DAY, Project, get_day, simulate_chargebacks, simulate_table

import foldproof
from foldproof.data.encoding import Encoder, Feature
from foldproof.data.statistics import ReferenceStatistics
from foldproof.serving.distribution import OutOfDistributionDetector
from foldproof.serving.flagging import RecentRows

AMOUNT = ReferenceStatistics(missing=0, median_abs_range=(20, 30), max_abs=500, mode_fraction=0.5, negative=0)
CLEAN = np.random.default_rng(0).uniform(5, 100, (150, 1))


def create_detector(*references):
    features = [
        Feature(field=f"u:{name}", name=name, kind="number", reference=reference)
        for name, reference in zip("ab", references, strict=False)
    ]
    return OutOfDistributionDetector(Encoder(features=features))


def flag_rows(recent, detector, rows, **options):
    matrix = np.array(rows, np.float64)
    return recent.list_unusual_columns(detector, matrix, detector.flag_values(matrix), **options)


@pytest.mark.parametrize(
    ("changes", "value", "is_flagged"),
    [
        ({}, 1_001, True),
        ({}, 999, False),
        ({"max_abs": 50}, 301, True),
        ({"max_abs": 50}, 299, False),
        ({"median_abs_range": None}, 4_999, False),
        ({"median_abs_range": None}, 5_001, True),
        ({}, -25, True),
        ({"negative": 0.01}, -25, False),
        ({"negative": 1, "positive": 0}, 25, True),
        ({}, 0, False),
        ({}, 0.01, False),
        ({}, np.nan, True),
        ({"missing": 0.3}, np.nan, False),
    ],
)
def test_single_value_is_flagged_only_outside_training(changes, value, is_flagged):
    detector = create_detector(AMOUNT.copy_with(**changes))
    assert flag_rows(RecentRows(), detector, [[value]]) == [["a"] if is_flagged else []]


def test_empty_row_is_flagged_where_each_column_may_be_missing():
    detector = create_detector(*[AMOUNT.copy_with(missing=0.05)] * 2)
    assert flag_rows(RecentRows(), detector, [[np.nan, np.nan], [np.nan, 25]]) == [["a", "b"], []]


def test_version_without_statistics_flags_no_single_value():
    assert flag_rows(RecentRows(), create_detector(None, None), [[-1e9, np.nan]]) == [[]]


@given(st.lists(st.integers(1, 149), max_size=8, unique=True), st.sets(st.integers(0, 149), max_size=10))
def test_broken_rows_are_flagged_however_they_are_batched(boundaries, broken_indices):
    detector, recent, rows = create_detector(AMOUNT), RecentRows(), CLEAN.copy()
    rows[list(broken_indices)] *= -1
    flagged = [names for part in np.split(rows, sorted(boundaries)) for names in flag_rows(recent, detector, part)]
    assert {index for index, names in enumerate(flagged) if names} == broken_indices


@pytest.mark.parametrize("list_size", [1, 20, 100])
def test_window_spans_lists_and_reloaded_models(list_size):
    recent = RecentRows()
    for rows in np.split(CLEAN[:100] / 100, 100 // list_size):
        flagged = flag_rows(recent, create_detector(AMOUNT), rows)
    assert flagged == [["a"]] * list_size
    assert flag_rows(recent, create_detector(AMOUNT), [[0.25], [25]]) == [["a"], []]


def test_window_is_judged_by_the_current_model():
    recent = RecentRows()
    flag_rows(recent, create_detector(AMOUNT), CLEAN / 100)
    assert flag_rows(recent, create_detector(AMOUNT.copy_with(median_abs_range=(0.2, 0.3))), [[0.001]]) == [[]]
    flag_rows(recent, create_detector(AMOUNT), CLEAN / 100)
    assert flag_rows(recent, create_detector(AMOUNT, AMOUNT), [[0.001, 25]]) == [[]]


def test_window_flags_every_row_once_it_has_found_their_problem():
    detector, recent = create_detector(AMOUNT), RecentRows()
    flagged = [bool(flag_rows(recent, detector, [row])[0]) for row in [*CLEAN[:100], *CLEAN / 100]]
    # Two thirds of the window must be affected, and it is checked after each tenth row.
    assert flagged == [False] * 169 + [True] * 81


def test_dry_run_does_not_join_the_window():
    detector, recent = create_detector(AMOUNT), RecentRows()
    assert all(flag_rows(recent, detector, CLEAN / 100, dry_run=True))
    assert flag_rows(recent, detector, [[0.25]]) == [[]]


LABELED = simulate_table(days=25).with_columns(terminal=pl.format("t{}", pl.col("id") % 40))
# Each terminal is compromised for six days, which only history can detect.
LABELED = LABELED.with_columns(
    event=((DAY - get_day(0)).dt.total_days() - pl.col("id") % 40 * 3 % 34).is_between(-4, 1).cast(pl.Int64)
)
NEW = LABELED.filter(get_day(24) == DAY).select("id", "when", "terminal", "amount", "count").head(100)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project, rows = Project(tmp_path_factory.mktemp("flags") / "project"), LABELED.filter(get_day(23) >= DAY)
    project.write(rows.drop("event")).write_labels(simulate_chargebacks(rows, max_lag_days=0))
    history = {"by": ["terminal"], "of": "amount", "over": ["4d"]}
    project.set(data={"features": ["count"]}, history=history, imbalance={"strategies": "none"}).publish()
    return project


@pytest.fixture(scope="module")
def client(trained):
    with start_api(trained) as client:
        yield client


def post_rows(client, body):
    return client.post("/score?dry_run=true", json=body)


@pytest.mark.slow
def test_clean_rows_are_not_flagged(client):
    rows = json.loads(NEW.write_json())
    results = [*post_rows(client, rows).json(), *(post_rows(client, row).json() for row in rows[:10])]
    assert all("score" in result and not result.keys() & {"unusual", "gaps", "unseen"} for result in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("count", pl.lit(None)),
        ("terminal", pl.lit(None)),
        ("terminal", pl.lit("NULL")),
        ("amount", pl.lit(None)),
        ("amount", pl.col("amount") * 100),
        ("amount", -pl.col("amount")),
    ],
    ids=["no_feature", "null_key", "null_word_key", "null_amount", "cents", "sign"],
)
def test_fault_that_refuses_a_file_is_flagged_in_a_row_and_in_lists(trained, client, column, values):
    broken = NEW.sort("amount", descending=True).with_columns(values.alias(column))
    with pytest.raises(foldproof.Refusal) as refused:
        foldproof.load(trained.config).predict(broken)
    assert [finding.columns for finding in refused.value.findings] == [(column,)]
    row, clean = json.loads(broken.write_json())[0], json.loads(NEW.sort("amount").write_json())[:-1]
    assert post_rows(client, row).json()["unusual"] == [column]
    for count in (2, 99):
        results = post_rows(client, [row, *clean[:count]]).json()
        assert [result.get("unusual") for result in results] == [[column], *[None] * count]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "value"), [("count", "many"), ("amount", "12,50"), ("when", "noon"), ("terminal", [1])]
)
def test_wrong_type_is_refused_as_in_a_file(trained, client, column, value):
    broken = NEW.with_columns(pl.lit(value).alias(column))
    with pytest.raises(foldproof.Refusal) as refused:
        foldproof.load(trained.config).predict(broken)
    rows = json.loads(broken.write_json())
    for response in (post_rows(client, rows[0]), post_rows(client, rows[:2])):
        assert (response.status_code, response.json()["columns"]) == (422, list(refused.value.findings[0].columns))
