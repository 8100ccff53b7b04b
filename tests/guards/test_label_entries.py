"""Ties among label entries, entries without a row, and when two versions predict the same label."""

from datetime import datetime

import polars as pl
import pytest
from ingestion_data import FLAG, OUTCOMES, get_status, make_entries, match_codes
from simulator import replace_path

from foldproof.config.sections import DataSettings
from foldproof.data.label_source import resolve_ties
from foldproof.schemas.releases import CURRENT_PROTOCOL


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([None, "lost"], "lost"),
        (["won", None], "won"),
        (["lost", "Lost", None], "Lost"),
        (["lost", "fraud"], "fraud"),
        (["won", "reversed", None], "reversed"),
        (["lost", "won"], None),
        (["lost", None, "won"], None),
        ([None, None], None),
    ],
)
def test_outcomes_at_one_time_resolve_to_their_only_final_class(outcomes, expected):
    settings = DataSettings(time="time", label_delay="1d", positive=["lost", "fraud"], negative=["won", "reversed"])
    entries = pl.DataFrame({"label": outcomes}, {"label": pl.String})
    entries = entries.with_columns(id=pl.lit("a"), label_time=datetime(2024, 1, 1))
    for ordered in (entries, entries.reverse()):
        assert resolve_ties(ordered, settings)["label"].to_list() == [expected]


@pytest.mark.parametrize(("unmatched_percent", "expected"), [(1, "noted"), (3, "failed"), (19, "failed")])
def test_unmatched_fraction_is_limited(unmatched_percent, expected):
    assert get_status(make_entries(100 - unmatched_percent), make_entries(unmatched_percent)) == expected


def test_single_unmatched_entry_of_sparse_source_warns():
    assert get_status(make_entries(1, first_day=55), make_entries(1, first_day=59)) == "noted"


def test_new_fault_is_not_diluted_by_older_entries():
    assert get_status(make_entries(100), make_entries(25, first_day=59)) == "failed"


def test_long_lags_explain_unmatched_entries():
    matched = pl.concat([make_entries(90), make_entries(6, first_day=35, lag_days=35)])
    assert get_status(matched, make_entries(4)) == "noted"


def test_more_rows_allows_unmatched_entries():
    assert get_status(make_entries(10), make_entries(90), more_rows=True) == "passed"


@pytest.mark.parametrize(
    ("model_codes", "codes"),
    [(FLAG, OUTCOMES), (OUTCOMES, FLAG), (OUTCOMES, OUTCOMES | {"stolen": 1}), ({"1": 1, "0": 0}, FLAG)],
)
def test_compatible_label_values_are_the_same_label(model_codes, codes):
    assert match_codes(model_codes, codes) == model_codes | codes


@pytest.mark.parametrize(
    ("model_codes", "codes"),
    [
        (OUTCOMES, {"reversed": 1, "fraud": 0}),
        (OUTCOMES, {"returned": 1, "kept": 0}),
        (OUTCOMES, {"fraud": 1, "reversed": 1, "(no entry)": 0}),
        (FLAG, {"0": 1, "1": 0}),
        (FLAG, {"fraud": 1, "abuse": 2, "(no entry)": 0}),
    ],
)
def test_other_positives_are_another_label(model_codes, codes):
    assert match_codes(model_codes, codes) is None


def test_other_column_is_another_label():
    assert match_codes(FLAG, FLAG, columns=("fraud", "churn")) is None


def test_older_protocol_requires_equal_label_values():
    assert match_codes(FLAG, OUTCOMES, replace_path(CURRENT_PROTOCOL, "label_matching", 1)) is None
