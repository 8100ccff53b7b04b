"""Tests of history features with clock changes, late rows and coarse resolutions, against a naive reference."""

import math
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldproof.config.sections import DataSettings, HistorySettings
from foldproof.config.types import load_zone
from foldproof.data.arrays import to_day_number
from foldproof.data.labels import MAX_DAY_NUMBER, LabelIntervals
from foldproof.features.aggregations import compute_features
from foldproof.features.events import Events
from foldproof.features.spec import DAY, FeatureSpec
from foldproof.sources.tables import Table
from foldproof.sources.times import read_available_times, read_zoned_times

TIMEZONE = "Europe/Berlin"
ZONE = load_zone(TIMEZONE)
SETTINGS = HistorySettings(by=["card"], of=["amount"], over=["1h", "2d"])
DATA = DataSettings(time="time", available_time="loaded", timezone=TIMEZONE, label_delay="0d")
TRANSITIONS = [datetime(2023, 3, 26, 1, tzinfo=UTC), datetime(2023, 10, 29, 1, tzinfo=UTC)]
HOUR = timedelta(hours=1)

ROWS = st.lists(
    st.fixed_dictionaries(
        {
            # Half hours from the transition: near it, or near a midnight around it.
            "step": st.builds(
                lambda days, step: 48 * days + step, st.sampled_from([-2, -1, 0, 0, 1, 2]), st.integers(-7, 2)
            ),
            "lag": st.sampled_from([None, -1, 0, 1, 2, 3, 48, 100, 500]),
            "card": st.sampled_from(["a", "a", "b"]),
            "amount": st.sampled_from([None, 0.1, -2.5, 19.99]),
            "is_positive": st.booleans(),
        }
    ),
    min_size=1,
    max_size=30,
)


def compute_history(rows, delay=0, resolution=1, has_available_time=True):
    """Return each row's features by name. Its label counts from the day after `delay` has passed."""
    texts = {name: [row.get(name) and row[name].isoformat() for row in rows] for name in ("time", "loaded")}
    table = Table.from_frame("rows", list(texts), pl.DataFrame(texts, dict.fromkeys(texts, pl.String)))
    frame = read_zoned_times(table, "x:time", DATA, None, "time").with_columns(
        *read_available_times(table, DATA, None),
        pl.Series("x:card", [row.get("card", "a") for row in rows]),
        pl.Series("x:amount", [row.get("amount") for row in rows], pl.Float64),
    )
    since = np.array([to_day_number(day) + delay + 1 for day in frame["time"].dt.date()], np.int32)
    is_positive = np.array([row.get("is_positive", False) for row in rows])
    intervals = LabelIntervals(
        np.arange(len(rows)),
        since,
        np.full(len(rows), MAX_DAY_NUMBER, np.int32),
        is_positive,
        np.zeros(len(rows), bool),
    )
    spec = FeatureSpec(SETTINGS, delay, date(2020, 1, 1), "time", None)
    data = DATA if has_available_time else DATA.copy_with(available_time=None)
    spec = spec.set_time_semantics(data, resolution)
    features = compute_features(spec, Events.from_frame(spec, frame), intervals, 0)
    return dict(zip((column.name for column in spec.features), features.T, strict=True))


def compute_expected_features(row, rows, delay):
    def get_day(time):
        return time.astimezone(ZONE).date()

    def get_age(other):
        return (today - get_day(other["time"])).days

    def get_hours_since(others):
        return (now - max(other["time"] for other in others)) / HOUR if others else None

    now, today = row["time"], get_day(row["time"])
    available = [other for other in rows if other["card"] == row["card"] and other["available"] < now]
    windows = [[other for other in available if other["time"] >= now - hours * HOUR] for hours in (1, 48)]
    amounts = [[other["amount"] for other in window if other["amount"] is not None] for window in windows]
    labeled = [
        other for other in available if get_day(other["available"]) < today and delay < get_age(other) <= delay + 2
    ]
    positives = [other for other in labeled if other["is_positive"]]
    negatives = [other for other in labeled if not other["is_positive"]]
    return {
        "time's hour": now.astimezone(ZONE).hour,
        "time's weekday": today.weekday(),
        "card's 1-hour count": len(windows[0]),
        "card's 2-day count": len(windows[1]),
        "card's 1-hour mean amount": math.fsum(amounts[0]) / len(amounts[0]) if amounts[0] else None,
        "card's 2-day mean amount": math.fsum(amounts[1]) / len(amounts[1]) if amounts[1] else None,
        "hours since card's last row": get_hours_since(windows[1]),
        "card's 1-day known positives": sum(get_age(other) == delay + 1 for other in positives),
        "card's 2-day known positives": len(positives),
        "card's 2-day share of positives": len(positives) / len(labeled) if labeled else None,
        "hours since card's last known positive": get_hours_since(positives),
        "hours since card's last known negative": get_hours_since(negatives),
        "card's run of known positives": sum(
            all(positive["time"] > negative["time"] for negative in negatives) for positive in positives
        ),
    }


@settings(max_examples=80)
@given(ROWS, st.sampled_from(TRANSITIONS), st.integers(0, 1), st.booleans())
def test_features_match_reference_implementation(drawn_rows, transition, delay, has_available_time):
    rows = []
    for row in drawn_rows:
        time = transition + row["step"] * HOUR / 2
        loaded = None if row["lag"] is None else time + row["lag"] * HOUR / 2
        available = max(time, loaded) if loaded and has_available_time else time
        rows.append(row | {"time": time, "loaded": loaded, "available": available})
    features = compute_history(rows, delay, has_available_time=has_available_time)
    expected = [compute_expected_features(row, rows, delay) for row in rows]
    for name in expected[0]:
        np.testing.assert_allclose(features[name], np.array([row[name] for row in expected], float), 1e-6, err_msg=name)


def test_format_2_spec_orders_repeated_hour_by_local_time():
    rows = [{"time": TRANSITIONS[1] + timedelta(minutes=minutes)} for minutes in (-10, 10)]
    assert compute_history(rows)["card's 1-hour count"].tolist() == [0, 1]
    assert compute_history(rows, resolution=None)["card's 1-hour count"].tolist() == [1, 0]


@pytest.mark.parametrize("transition", TRANSITIONS)
def test_dates_stay_24_hours_apart_across_transition(transition):
    features = compute_history([{"time": transition.date() + timedelta(days)} for days in range(3)], resolution=DAY)
    assert features["hours since card's last row"][1:].tolist() == [24, 24]
    assert features["card's 2-day count"].tolist() == [0, 1, 2]


def test_available_date_counts_from_end_of_day():
    noon = datetime(2023, 6, 1, 12)
    rows = [{"time": noon, "loaded": noon.date()}, {"time": noon + HOUR, "card": "a"}, {"time": noon + 12 * HOUR}]
    assert compute_history(rows)["card's 2-day count"].tolist() == [0, 0, 2]
