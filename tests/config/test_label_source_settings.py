"""The settings of `[labels]` and `[[labels]]`."""

from pathlib import Path

import pytest

from foldproof.config.loading import parse_config
from foldproof.exceptions import UsageError

FLAGS, OUTCOMES = {"time": "reported"}, {"time": "reported", "label": "verdict"}


def parse(labels):
    data = {"source": "days", "time": "when", "id": "id", "label_delay": "7d"}
    return parse_config({"name": "model", "data": data, "labels": labels}, Path(), "config")


def test_array_of_one_table_equals_table():
    assert parse([FLAGS]).dump_settings() == parse(FLAGS).dump_settings()
    assert "name" not in parse(FLAGS).dump_settings()["labels"]


@pytest.mark.parametrize(
    ("locations", "expected"),
    [
        ([{"source": "in/chargebacks/*.csv"}, {"source": "reviews.csv.gz"}], ["chargebacks", "reviews"]),
        ([{"source": "env:DB", "table": "disputes"}, {"source": "env:REVIEWS"}], ["disputes", "labels-2"]),
        ([{"source": "a/all.csv"}, {"source": "b/all.csv"}], ["labels-1", "labels-2"]),
        ([{"source": "postgresql://host/shop", "query": "select 1"}, {"name": "manual"}], ["labels-1", "manual"]),
    ],
)
def test_default_names(locations, expected):
    assert [source.name for source in parse([FLAGS | location for location in locations]).labels] == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([FLAGS, OUTCOMES], 7),
        ([OUTCOMES | {"absent": "unknown"}, FLAGS], 7),
        ([OUTCOMES, OUTCOMES], None),
        ([OUTCOMES, OUTCOMES | {"absent": "negative"}], 7),
        ([FLAGS | {"absent": "unknown"}, OUTCOMES], None),
    ],
)
def test_row_without_entry_is_negative_if_any_source_lists_all_positives(labels, expected):
    assert parse(labels).negative_after == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([FLAGS | {"name": "a"}, OUTCOMES | {"name": "a"}], "2 label sources have the name 'a'"),
        ([FLAGS, {"label": "verdict"}], r"\[\[labels\]\] number 2 time is missing"),
        ([FLAGS, OUTCOMES | {"name": "a/b"}], "number 2 name"),
        ([FLAGS | {"absent": "unknown"}] * 2, "would leave no negative"),
        ([FLAGS, OUTCOMES | {"id": "verdict"}], "Label source 'labels-2'.*different columns"),
    ],
)
def test_invalid_sources_are_rejected(labels, expected):
    with pytest.raises(UsageError, match=expected):
        parse(labels)
