"""Similar real rows pass the pre-split oversampling guard, and oversampling among them is still refused."""

import polars as pl
import pytest
from similar_rows import (
    add_card_features,
    check_collinearity,
    check_duplicates,
    inject_duplicates,
    inject_smote,
    simulate_orders,
    simulate_payments,
    simulate_reservations,
)
from simulator import forge_version, replace_path

from foldproof.schemas.releases import FORMAT_2_PROTOCOL

RINGS = {
    "one timestamp": {"gap_seconds": 0},
    "times in minutes": {},
    "two orders a minute": {"gap_seconds": 30},
    "dates only": {"resolution": "1d"},
    "few rings": {"ring_count": 12},
    "varied sizes over hours": {"ring_sizes": (2, 12), "gap_seconds": 3_600},
    "one wave": {"ring_count": 200, "ring_sizes": (5, 15), "ring_days": 7, "resolution": "1s"},
}


@pytest.mark.parametrize("kind", RINGS)
def test_fraud_rings_pass(kind):
    orders = simulate_orders(**RINGS[kind])
    check = check_duplicates(orders)
    assert check.status == "passed" and "within a burst" in check.message
    assert check_duplicates(orders, FORMAT_2_PROTOCOL.guards).status == "failed"


@pytest.mark.parametrize("new_times", [False, True])
@pytest.mark.parametrize("last_days", [None, 7])
@pytest.mark.parametrize("copies_per_positive", [1, 3, 30])
def test_random_oversampling_is_refused(copies_per_positive, last_days, new_times):
    orders = inject_duplicates(simulate_orders(ring_count=0), copies_per_positive, 0, new_times, last_days)
    assert check_duplicates(orders).status == "failed"


def test_repeating_every_positive_is_refused():
    orders = simulate_orders(ring_count=0)
    assert check_duplicates(pl.concat([orders, *[orders.filter(label=1)] * 4])).status == "failed"


def test_duplicates_with_jittered_times_are_refused():
    orders = inject_duplicates(simulate_orders(ring_count=0), 2)
    jitter = pl.duration(seconds=pl.int_range(pl.len()).over("device"))
    assert check_duplicates(orders.with_columns(pl.col("time") + jitter)).status == "failed"


@pytest.mark.parametrize(("copies_per_positive", "new_times"), [(0.2, True), (0.2, False), (1, False), (5, False)])
def test_oversampling_among_rings_is_refused(copies_per_positive, new_times):
    assert check_duplicates(inject_duplicates(simulate_orders(), copies_per_positive, 0, new_times)).status == "failed"


def test_duplicates_in_coarse_columns_are_not_bursts():
    orders = inject_duplicates(simulate_orders(ring_count=0, resolution="1s"), 0.3)
    assert check_duplicates(orders.select("time", "channel", pl.col("age") // 10, "label")).status == "failed"


def test_refusal_states_evidence_and_the_waiver():
    message = check_duplicates(inject_duplicates(simulate_orders(ring_count=0), 1)).message
    assert "evidence of random oversampling before the split, not proof" in message and "accept_copies" in message


def add_account_columns(orders):
    """Give each order its own account, opened a minute before. That time is the first column."""
    accounts = orders.select(
        opened=pl.col("time") - pl.duration(minutes=1), account_id=pl.int_range(pl.len()).shuffle(0)
    )
    return accounts.hstack(orders)


@pytest.mark.slow
@pytest.mark.parametrize("is_oversampled", [False, True])
def test_init_and_check_agree(cli, tmp_path, is_oversampled):
    orders = inject_duplicates(simulate_orders(ring_count=0), 1) if is_oversampled else simulate_orders()
    source = tmp_path / "orders.csv"
    add_account_columns(orders).write_csv(source)
    options = ("--label", "label", "--label-delay", "1d", "--time", "time", "--to", tmp_path / "orders.toml")
    init, check = cli("init", source, *options), cli("check", source, "--label", "label", "--json")
    assert init.code == 0
    assert ("duplicates of another" in init.out, bool(check.json["copied_rows"])) == (is_oversampled, is_oversampled)


@pytest.mark.parametrize("time_format", ["%s", "%d/%m/%Y %H:%M"])
def test_check_finds_bursts_by_times_in_other_formats(cli, tmp_path, time_format):
    simulate_orders().with_columns(pl.col("time").dt.strftime(time_format)).write_csv(tmp_path / "orders.csv")
    assert cli("check", tmp_path / "orders.csv", "--label", "label", "--json").json["copied_rows"] == []


@pytest.mark.slow
def test_verify_uses_recorded_burst_parameters(project, cli):
    orders = simulate_orders().rename({"time": "when", "label": "event", "device": "who"}).with_row_index("id")
    project.write(orders).set(split={"train": "all", "validation": "7d", "test": "7d"}).publish()
    assert cli("verify", project.config).code == 0
    previous = FORMAT_2_PROTOCOL.guards.oversampling_search
    forge_version(project, lambda manifest, _: replace_path(manifest, "method.guards.upstream_search", previous))
    [discrepancy] = cli("verify", project.config, "--json").json["discrepancies"]
    assert "'upstream' fails when it is run again" in discrepancy


@pytest.mark.parametrize("decimals", [None, 2])
def test_ratio_to_a_shared_limit_is_no_evidence(decimals):
    payments = add_card_features(simulate_payments(), decimals=decimals, min_history=10)
    check, previous = check_collinearity(payments), check_collinearity(payments, FORMAT_2_PROTOCOL.guards)
    assert check.status == "passed" and check.metrics["found"] <= 2 < previous.metrics["found"]


def test_reservations_pass():
    reservations = simulate_reservations()
    assert check_collinearity(reservations).status == "passed"
    assert check_collinearity(reservations, FORMAT_2_PROTOCOL.guards).status == "failed"


@pytest.mark.parametrize("truncate", [False, True])
def test_smote_on_reservations_is_refused(truncate):
    reservations = inject_smote(simulate_reservations(party_count=1_500), 0.2, truncate=truncate)
    assert "evidence of SMOTE before the split, not proof" in check_collinearity(reservations).message


@pytest.mark.parametrize("decimals", [None, 4])
def test_smote_on_derived_features_is_refused(decimals):
    payments = inject_smote(add_card_features(simulate_payments(), decimals=2), 0.2, decimals=decimals)
    assert check_collinearity(payments).status == "failed"
