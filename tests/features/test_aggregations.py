"""Tests of history features against a naive reference implementation, on edge cases of rows and label entries."""

import math
from datetime import datetime, timedelta
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulator import START, get_day

from foldproof.config.sections import HistorySettings
from foldproof.data.labels import DECISIONS_SCHEMA, DailyLabels, LabelIntervals
from foldproof.features.aggregations import compute_features
from foldproof.features.events import Events
from foldproof.features.fixed_point import from_fixed_point, to_fixed_point
from foldproof.features.spec import FeatureSpec
from foldproof.schemas.partitions import Classes

CLASSES = Classes(names=["0", "1"], codes={"0": 0, "1": 1, "(no entry)": 0})
SETTINGS = HistorySettings(by=["card", ["card", "shop"], []], of=["amount"], over=["3h", "1d", "3d"])
MIDNIGHT = datetime.combine(START, datetime.min.time())

ROW = st.fixed_dictionaries(
    {
        "time": st.integers(0, 9 * 8 - 1).map(lambda step: MIDNIGHT + timedelta(hours=3 * step)),
        "card": st.sampled_from(["a", "a", "b", None]),
        "shop": st.sampled_from(["x", "y", None]),
        "amount": st.sampled_from([None, 0.0, 0.1, -2.5, 19.99, 4e15]),
        # Each label with the days after its row on which it became known.
        "entries": st.dictionaries(st.integers(-1, 6), st.sampled_from(["1", "1", "0", None]), max_size=3),
        "blocked": st.sampled_from([False, False, True]),
    }
)
ROWS = st.lists(ROW, min_size=1, max_size=40).map(lambda rows: sorted(rows, key=lambda row: row["time"]))


def compute_actual_features(rows, delay, absent_is_negative):
    spec = FeatureSpec(SETTINGS, delay, START, "time", None)
    schema = {"time": pl.Datetime("us"), "x:card": pl.String, "x:shop": pl.String, "x:amount": pl.Float64}
    frame = pl.DataFrame(
        [[row[name] for name in ("time", "card", "shop", "amount")] for row in rows], schema, orient="row"
    )
    intervals = []
    for position, row in enumerate(rows):
        entries = [(0, label, row["time"] + timedelta(lag)) for lag, label in sorted(row["entries"].items())]
        schema = {"position": pl.UInt32, "label": pl.String, "label_time": pl.Datetime("us")}
        table = pl.DataFrame(entries, schema, orient="row")
        labels = DailyLabels.from_entries(row["time"].date(), 1, table, delay if absent_is_negative else None)
        decision = pl.DataFrame([(0, True, 0.0)] * row["blocked"], DECISIONS_SCHEMA, orient="row")
        labels = labels.add_decisions(decision, overrides_labels=False)
        row_intervals = labels.compute_intervals(CLASSES, delay)
        intervals.append(row_intervals._replace(rows=row_intervals.rows + position))
    return compute_features(spec, Events.from_frame(spec, frame), LabelIntervals.concat(intervals), 0)


def get_label_as_of(today, row, delay, absent_is_negative):
    age = (today - row["time"].date()).days
    if known := [lag for lag in row["entries"] if lag < age]:
        return row["entries"][max(known)] if age > 0 else None
    return "0" if absent_is_negative and age > delay and not row["blocked"] else None


def compute_expected_features(row, rows, key, delay, absent_is_negative):
    if any(row[column] is None for column in key):
        return [None] * 19
    now, today = row["time"], row["time"].date()
    earlier = [other for other in rows if other["time"] < now and all(other[name] == row[name] for name in key)]

    def get_age(other):
        return (today - other["time"].date()).days

    def get_hours_since(others):
        return (now - max(other["time"] for other in others)) / timedelta(hours=1) if others else None

    counts, means = [], []
    for hours in (3, 24, 72):
        start = now - timedelta(hours=hours)
        in_window = [other for other in earlier if other["time"] >= start]
        amounts = [other["amount"] for other in in_window if other["amount"] is not None]
        counts.append(len(in_window) if start >= MIDNIGHT else None)
        means.append(math.fsum(amounts) / len(amounts) if amounts else None)
    ratios = [row["amount"] / mean if mean and row["amount"] is not None else None for mean in means]
    trends = [mean / means[-1] if means[-1] and mean is not None else None for mean in means[:-1]]

    visible = [other for other in earlier if get_age(other) <= 3 + delay]
    positives = [other for other in visible if get_label_as_of(today, other, delay, absent_is_negative) == "1"]
    negatives = [other for other in visible if get_label_as_of(today, other, delay, absent_is_negative) == "0"]
    uncensored = [
        other for other in visible if not other["blocked"] or get_label_as_of(today, other, delay, absent_is_negative)
    ]
    known, fractions = [], []
    for days in (1, 3):
        mature = [other for other in uncensored if delay < get_age(other) <= delay + days]
        count = sum(delay < get_age(other) <= delay + days for other in positives)
        known.append(count if today - timedelta(delay + days) >= START else None)
        fractions.append(count / len(mature) if mature else None)
    streak = sum(all(positive["time"] > negative["time"] for negative in negatives) for positive in positives)
    hours_since_labels = get_hours_since(positives), get_hours_since(negatives)
    return [
        *counts,
        *means,
        *ratios,
        *trends,
        get_hours_since(in_window),
        *known,
        *fractions,
        *hours_since_labels,
        streak,
    ]


@settings(max_examples=60)
@given(ROWS, st.integers(0, 3), st.booleans())
def test_features_match_reference_implementation(rows, delay, absent_is_negative):
    expected = []
    for row in rows:
        by_key = [compute_expected_features(row, rows, key, delay, absent_is_negative) for key in SETTINGS.by]
        expected.append([row["time"].hour, row["time"].weekday(), *(value for values in by_key for value in values)])
    np.testing.assert_allclose(
        compute_actual_features(rows, delay, absent_is_negative), np.array(expected, float), rtol=1e-6
    )


@given(ROWS, st.integers(0, 3), st.booleans(), st.data())
def test_features_ignore_future_rows_and_labels(rows, delay, absent_is_negative, data):
    index = data.draw(st.integers(0, len(rows) - 1))
    today = rows[index]["time"].date()

    def drop_future_entries(row):
        age = (today - row["time"].date()).days
        return row | {"entries": {lag: label for lag, label in row["entries"].items() if lag < age}}

    past_rows = [
        *(drop_future_entries(row) for row in rows if row["time"] < rows[index]["time"]),
        drop_future_entries(rows[index]),
    ]
    expected = compute_actual_features(rows, delay, absent_is_negative)[index]
    np.testing.assert_array_equal(compute_actual_features(past_rows, delay, absent_is_negative)[-1], expected)


@given(st.lists(st.floats(-3e38, 3e38), min_size=1, max_size=20))
def test_fixed_point_sum_is_independent_of_other_values(values):
    total = from_fixed_point([digit.sum(keepdims=True) for digit in to_fixed_point(np.array(values))])
    total_with_outlier = from_fixed_point(
        [digit[1:].sum(keepdims=True) for digit in to_fixed_point(np.array([1e38, *values]))]
    )
    assert total == total_with_outlier
    assert total[0] == pytest.approx(float(sum(map(Fraction, values))), rel=1e-6, abs=1e-13)


def test_feature_names_and_fields_are_unique():
    features = FeatureSpec(SETTINGS, 1, get_day(0), "time", "card").features
    names = [feature.name for feature in features]
    assert {"amount ÷ card's 3-day mean", "card and shop's 3-hour count", "series's run of known positives"} < set(
        names
    )
    assert len(set(names)) == len({feature.field for feature in features}) == 2 + 3 * 19
