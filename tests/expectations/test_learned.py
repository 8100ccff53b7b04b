"""The learned suite loads in Great Expectations, whose results match those computed from the daily profiles."""

import json

import great_expectations as gx
import pytest
from daily_batches import FAULTS, compute_day_profiles, simulate_clean_days
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from foldproof.expectations.builtin import dump_suite, to_expectation, validate_bounds
from foldproof.guards.quality import QualityChecker
from foldproof.guards.quality_bounds import QualityMetric
from foldproof.schemas.releases import CURRENT_PROTOCOL


def is_inexpressible(bound):
    return bound.rule is QualityMetric.SCALE and "`" in bound.column.name


def assert_agreement(days):
    *_, day_result = QualityChecker(compute_day_profiles(days), (), (), CURRENT_PROTOCOL.ingestion).check_days()
    bounds = day_result.expected.list_bounds()
    results = validate_bounds(bounds, days[-1])
    assert [bound for bound, result in zip(bounds, results, strict=True) if not result.success] == day_result.violations
    return day_result.violations


@pytest.mark.parametrize("name", ["part of a day", "thousands", "sparse column all zero", "dropped", "recoded"])
def test_suite_fails_on_a_broken_day(name):
    *previous, newest = simulate_clean_days(9)
    assert assert_agreement([*previous, FAULTS[name].apply(newest)])


@settings(max_examples=12, deadline=None, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1_000),
    rows=st.sampled_from([1, 12, 40, 200]),
    names=st.lists(st.sampled_from(sorted(FAULTS.keys() - {"dropped"})), max_size=3),
)
def test_profile_results_match_great_expectations(seed, rows, names):
    *previous, newest = simulate_clean_days(10, rows, seed)
    for name in names:
        newest = FAULTS[name].apply(newest)
    assert_agreement([*previous, newest])


def test_exported_suite_accepts_valid_next_day():
    *previous, newest = simulate_clean_days(20)
    checker = QualityChecker(compute_day_profiles(previous), (), (), CURRENT_PROTOCOL.ingestion)
    list(checker.check_days())
    bounds = checker.get_next_day_bounds().list_bounds()
    loaded = gx.ExpectationSuite(**json.loads(dump_suite(bounds)))
    assert loaded.expectations == [to_expectation(bound) for bound in bounds if not is_inexpressible(bound)]
    assert {expectation.severity.value for expectation in loaded.expectations} == {"critical", "warning"}
    assert len({expectation.expectation_type for expectation in loaded.expectations}) == 5
    assert all(result.success for result in validate_bounds(bounds, newest))
