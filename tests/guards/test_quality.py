"""Data-quality checks of each day against the previous days."""

import numpy as np
import polars as pl
import pytest
from daily_batches import COLUMNS, FAULTS, compute_day_profiles, simulate_clean_days
from simulator import get_day

from foldproof.guards.quality import QualityChecker, QualityWaiver
from foldproof.guards.quality_bounds import QualityMetric
from foldproof.guards.quality_profiles import NEGATIVE, POSITIVE
from foldproof.schemas.releases import CURRENT_PROTOCOL

TO_CENTS, TO_CONSTANT = FAULTS["cents"].apply, FAULTS["dead column"].apply


def check_days(days, enforced_from=0, waivers=()):
    enforced_days = {get_day(day_index) for day_index in range(enforced_from, len(days))}
    return list(
        QualityChecker(compute_day_profiles(days), enforced_days, waivers, CURRENT_PROTOCOL.ingestion).check_days()
    )


def get_refusals(days, enforced_from=0, waivers=()):
    """Return the names of the columns with blocking violations, by day index."""
    names = {}
    for day_index, result in enumerate(check_days(days, enforced_from, waivers)):
        if violations := result.blocking_violations:
            names[day_index] = {bound.column and bound.column.name for bound in violations}
    return names


def corrupt_days(days, breakage, *day_indices):
    return [breakage(rows) if day_index in day_indices else rows for day_index, rows in enumerate(days)]


def test_profiles_are_exact_for_days_of_any_size():
    days = [rows.head(size) for rows, size in zip(simulate_clean_days(6), (1, 2, 200, 2, 33, 1), strict=True)]
    profiles = compute_day_profiles(days)
    for day_index, rows in enumerate(days):
        for column_index, column in enumerate(COLUMNS):
            values = rows[column.field].drop_nulls()
            assert (profiles.non_null[day_index, column_index], profiles.distinct[day_index, column_index]) == (
                len(values),
                values.n_unique(),
            )
            assert (profiles.differing[day_index, column_index] > 0) == (values.n_unique() > 1)
            if column.kind == "number":
                for sign, part in ((POSITIVE, values.filter(values > 0)), (NEGATIVE, values.filter(values < 0))):
                    assert profiles.signed_distinct[sign, day_index, column_index] == part.n_unique()
                    np.testing.assert_allclose(
                        profiles.signed_median[sign, day_index, column_index], part.abs().median() or np.nan
                    )


@pytest.mark.parametrize("rows", [1, 5, 30, 400])
def test_valid_days_with_quiet_weekends_pass(rows):
    days = [
        day.head(1 + rows // 8) if day_index % 7 > 4 else day
        for day_index, day in enumerate(simulate_clean_days(120, rows))
    ]
    assert get_refusals(days) == {}


@pytest.mark.parametrize("name", FAULTS)
def test_violation_names_day_and_column(name):
    breakage = FAULTS[name]
    *before, result, after = check_days(corrupt_days(simulate_clean_days(12), breakage.apply, 10))
    worst = max(result.violations, key=lambda bound: bound.critical)
    assert (worst.rule, worst.column and worst.column.name, worst.critical) == breakage.expected_violation
    assert not any(bound.critical for other in (*before, after) for bound in other.violations)


def test_bounds_require_seven_reference_days():
    assert get_refusals(corrupt_days(simulate_clean_days(7), TO_CENTS, 6)) == {}
    assert get_refusals(corrupt_days(simulate_clean_days(8), TO_CENTS, 7)) == {7: {"amount"}}


def test_later_days_change_no_result():
    days = corrupt_days(simulate_clean_days(30), TO_CENTS, 12, 20, 21, 22, 23)
    assert [result.violations for result in check_days(days)[:15]] == [
        result.violations for result in check_days(days[:15])
    ]


def test_scale_change_is_refused_at_one_row_per_day():
    days = [
        rows.with_columns(pl.lit(100.0 + day_index).alias("x:amount"))
        for day_index, rows in enumerate(simulate_clean_days(20, 1))
    ]
    assert get_refusals(corrupt_days(days, TO_CENTS, 19)) == {19: {"amount"}}


def test_near_zero_value_is_anomalous_only_in_stable_column():
    days = simulate_clean_days(30, 1)
    tiny = corrupt_days(days, lambda rows: rows.with_columns(pl.col("x:amount") / 1e6), 29)
    assert get_refusals(tiny) == {}
    steady = [
        rows.with_columns(pl.lit(1.0 if day_index == 29 else 100.0 + day_index).alias("x:amount"))
        for day_index, rows in enumerate(days)
    ]
    assert get_refusals(steady) == {29: {"amount"}}


def test_occasionally_constant_column_passes():
    assert get_refusals(corrupt_days(simulate_clean_days(30), TO_CONSTANT, 5, 12, 19, 26)) == {}


def test_categories_that_are_new_every_day_have_no_bound():
    days = [
        rows.with_columns(pl.col("x:channel") + str(day_index))
        for day_index, rows in enumerate(simulate_clean_days(12))
    ]
    assert not any(
        bound.rule is QualityMetric.KNOWN_CATEGORIES for result in check_days(days) for bound in result.violations
    )


def test_partial_first_day_of_the_source_hides_no_short_day():
    days = corrupt_days(simulate_clean_days(12), FAULTS["part of a day"].apply, 0, 11)
    assert get_refusals(days) == {11: {None}}


def test_enforced_anomaly_never_becomes_reference():
    days = corrupt_days(simulate_clean_days(80), TO_CENTS, *range(10, 80))
    assert set(get_refusals(days)) == set(range(10, 80))
    assert check_days(days)[-1].anomalous_since == get_day(10)


def test_unenforced_lasting_change_resets_column_reference():
    days = corrupt_days(simulate_clean_days(30), TO_CENTS, *range(10, 29))
    assert get_refusals(days, enforced_from=20) == {day_index: {"amount"} for day_index in (10, 11, 12, 29)}


def test_waived_days_are_no_reference():
    days = corrupt_days(simulate_clean_days(16), TO_CENTS, 10, 11, 12, 13)
    waivers = [QualityWaiver(get_day(day_index), lasting=False) for day_index in (10, 11, 12)]
    assert get_refusals(days, enforced_from=13, waivers=waivers) == {13: {"amount"}}


def test_column_waiver_covers_no_other_column():
    days = corrupt_days(corrupt_days(simulate_clean_days(11), TO_CENTS, 10), TO_CONSTANT, 10)
    for lasting in (False, True):
        assert get_refusals(days, waivers=[QualityWaiver(get_day(10), lasting, frozenset({"x:amount"}))]) == {
            10: {"speed"}
        }


@pytest.mark.parametrize("name", [name for name, breakage in FAULTS.items() if breakage.expected_violation[2]])
def test_waived_change_becomes_reference(name):
    days = corrupt_days(simulate_clean_days(25), FAULTS[name].apply, *range(10, 25))
    assert get_refusals(days, waivers=[QualityWaiver(get_day(9), lasting=True)]) == {}


def test_lasting_waiver_covers_no_later_anomaly():
    days = corrupt_days(corrupt_days(simulate_clean_days(13), TO_CENTS, 10, 12), TO_CONSTANT, 12)
    assert get_refusals(days, waivers=[QualityWaiver(get_day(10), lasting=True)]) == {11: {"amount"}, 12: {"speed"}}


def test_expired_lasting_waiver_covers_nothing():
    days = corrupt_days(simulate_clean_days(20), TO_CENTS, 19)
    assert get_refusals(days, waivers=[QualityWaiver(get_day(10), lasting=True)]) == {19: {"amount"}}


def test_lasting_change_on_waived_day_leaves_other_bounds_unchanged():
    days = corrupt_days(corrupt_days(simulate_clean_days(14), TO_CONSTANT, *range(10, 14)), TO_CENTS, 10, 13)
    waivers = [QualityWaiver(get_day(10), True, frozenset({"x:speed"})), QualityWaiver(get_day(10), False)]
    assert get_refusals(days, waivers=waivers) == {13: {"amount"}}
