"""Ingestion checks on key columns, and on categories whose values come in groups."""

import numpy as np
import pytest
from ingestion_data import check_days, get_refusals, make_categories, make_keys
from simulator import get_day

from foldproof.guards.quality import QualityWaiver
from foldproof.guards.quality_bounds import QualityMetric


@pytest.mark.parametrize(("key_count", "row_count"), [(8, 100), (400, 150), (20_000, 5_000), (20_000, 400)])
def test_keys_in_another_case_are_refused(key_count, row_count):
    *days, last = make_keys(key_count, row_count)
    assert get_refusals([*days, [key.upper() for key in last]]) == {19: [QualityMetric.KEY_OVERLAP]}


@pytest.mark.parametrize(("value", "rule"), [(None, QualityMetric.NON_NULL), ("card-1", QualityMetric.DISTINCT)])
def test_empty_or_constant_keys_are_refused(value, rule):
    assert get_refusals([*make_keys(400, 150), [value] * 150]) == {20: [rule]}


@pytest.mark.parametrize("key_count", [3, 400, 10**4, 10**5, 10**9])
def test_valid_keys_pass_at_any_recurrence_rate(key_count):
    assert get_refusals(make_keys(key_count, 100, day_count=90)) == {}


def test_surge_of_new_keys_passes():
    *days, last = make_keys(400, 150)
    assert get_refusals([*days, [*last, *(f"new-{n}" for n in range(3_000))]]) == {}


def test_small_day_after_sampled_days_passes():
    days = make_keys(30_000, 10_000, day_count=12)
    results = check_days([*days, days[-1][:500]])
    assert {bound.rule for bound in results[-1].violations} == {QualityMetric.ROWS}


def test_lasting_waiver_covers_key_format_change():
    days = make_keys(400, 150, day_count=30)
    days[15:] = [[key.upper() for key in keys] for keys in days[15:]]
    assert get_refusals(days, waivers=[QualityWaiver(get_day(15), lasting=True)]) == {}


def test_learned_bounds_hold_no_entity():
    bounds = check_days(make_keys(8, 100))[-1].expected.list_bounds()
    assert bounds and not any(bound.categories for bound in bounds)


@pytest.mark.parametrize(
    "fractions",
    [np.linspace(0.05, 0.42, 7), np.linspace(0.05, 0.42, 56), [0.05, 0.42, *[0.2, 0.25, 0.3] * 18], [0.15, 0.6] * 4],
)
def test_small_constant_day_of_overdispersed_column_warns(fractions):
    result = check_days(make_categories([*fractions, 0], 87), "x:value")[-1]
    assert [(bound.rule, bound.critical) for bound in result.violations] == [(QualityMetric.DISTINCT, False)]


@pytest.mark.parametrize(("fractions", "row_count"), [([0.2, 0.25, 0.3] * 5, 87), (np.linspace(0.05, 0.42, 15), 5_000)])
def test_constant_day_is_refused_where_grouping_cannot_explain_it(fractions, row_count):
    assert get_refusals(make_categories([*fractions, 0], row_count), field="x:value") == {15: [QualityMetric.DISTINCT]}


CONSTANT_DAYS = make_categories([*np.linspace(0.05, 0.42, 15), 0, 0, 0, 0], 87)


def test_overdispersed_column_that_stays_constant_is_refused_from_the_third_day():
    assert get_refusals(CONSTANT_DAYS, field="x:value") == {17: [QualityMetric.DISTINCT], 18: [QualityMetric.DISTINCT]}


def test_lasting_waiver_covers_constant_column():
    assert get_refusals(CONSTANT_DAYS, field="x:value", waivers=[QualityWaiver(get_day(17), lasting=True)]) == {}
