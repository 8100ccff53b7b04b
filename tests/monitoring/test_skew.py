"""The rules of `serving_skew`, and the matching of served predictions with archived rows."""

from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulator import START
from skewed_features import check_scaled_feature

from foldproof.config.sections import HistorySettings
from foldproof.data.arrays import to_day_number
from foldproof.data.encoding import Encoder, Feature
from foldproof.features.spec import FeatureSpec
from foldproof.monitoring.served_matching import match_served_rows

ENCODER = Encoder(features=[Feature(field="x:amount", name="amount", kind="number")])


@pytest.mark.parametrize(
    ("field", "row_count", "factor", "expected"),
    [
        ("x:amount", 1_000, 1 + 1e-7, ("passed", False)),
        ("x:amount", 1_000, 1.001, ("noted", False)),
        ("x:amount", 10, 100, ("noted", False)),
        ("x:amount", 11, 100, ("noted", True)),
        ("x:amount", 11, np.nan, ("noted", True)),
        ("h:rows/card/24", 50, 2, ("noted", False)),
        ("h:rows/card/24", 51, 2, ("noted", True)),
    ],
)
def test_only_frequent_material_differences_raise_an_alarm(field, row_count, factor, expected):
    check = check_scaled_feature(field, row_count, factor)
    assert (check.status, check.is_alarm) == expected


def test_any_other_category_is_material():
    check = check_scaled_feature("x:shop", 20, 1.001, kind="category")
    assert check.is_alarm and "'feature' in 20 rows." in check.message


def test_missing_labels_excuse_exactly_the_label_features():
    spec = FeatureSpec(HistorySettings(by=["card"], of=["amount"]), 7, START, "time", None)
    for feature in spec.features:
        check = check_scaled_feature(feature.field, 1_000, 2, lacked_labels=True)
        assert check.is_alarm != ("positive" in feature.name or "negative" in feature.name), feature.name
        assert check.metrics["mismatch_count"] == 1_000


def match_predictions(archived, served):
    """Match two lists of (id, second, amount), and return the index in `archived` of each of `served`."""

    def create_frame(rows, amount_column):
        schema = {"id": pl.String, "time": pl.Datetime("us"), amount_column: pl.Float64}
        start = datetime.combine(START, datetime.min.time())
        rows = [(row_id, start + timedelta(seconds=second), amount) for row_id, second, amount in rows]
        return pl.DataFrame(rows, schema, orient="row").with_columns(entity=pl.lit(None, pl.String))

    rows = create_frame(archived, "x:amount").with_columns(row=pl.int_range(pl.len()))
    predictions = create_frame(served, "f:x:amount").with_columns(day=to_day_number(START))
    partition_cache = SimpleNamespace(read_rows=lambda _: rows)
    return match_served_rows(predictions, ENCODER, [SimpleNamespace(day=START)], partition_cache).to_list()


def test_ids_match_exactly_before_they_match_without_leading_zeros():
    archived = [("007", 0, 1), ("7", 0, 1), ("008", 0, 1), ("09", 0, 1), ("009", 0, 1)]
    served = [(row_id, 5, 2) for row_id in ("7", "007", "8", "9", "10", "7")]
    assert match_predictions(archived, served) == [1, 0, 2, None, None, 1]


def test_row_without_an_id_matches_a_coarser_time_by_its_values():
    assert match_predictions([(None, 0, 1), (None, 0, 2)], [(None, 50, 2), (None, 60, 3)]) == [1, None]


@given(st.lists(st.tuples(st.none(), st.integers(0, 3), st.sampled_from([0, 1, None])), min_size=1), st.data())
def test_unchanged_rows_without_ids_match_distinct_equal_rows(archived, data):
    served = data.draw(st.permutations(archived))[: data.draw(st.integers(1, len(archived)))]
    indices = match_predictions(archived, served)
    assert [archived[index] for index in indices] == served and len(set(indices)) == len(served)
