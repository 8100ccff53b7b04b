"""Columns that leak only some labels, or only together with another column."""

import tomllib

import numpy as np
import polars as pl
import pytest
from simulator import DAY, forge_version, get_day, replace_path, simulate_table

from foldproof.config import load_config
from foldproof.data.partitions import sample_partition
from foldproof.data.splits import split_dataset
from foldproof.data.windows import compute_layout
from foldproof.guards.column_pairs import check_correlated_pairs
from foldproof.guards.screening import check_single_columns
from foldproof.schemas.releases import CURRENT_PROTOCOL

ROWS = simulate_table(rows=400).select("id", "when", "who", "amount", "signal", "event")
EVENT = ROWS["event"].to_numpy() == 1
FEE = (pl.col("id") % 2) * pl.col("event") * pl.col("amount")
THEN = pl.col("id") % 6


def sample_mask(fraction, mask=EVENT, seed=0):
    return mask & (np.random.default_rng(seed).random(len(mask)) < fraction)


def set_missing(values, mask):
    return pl.Series(values).set(pl.Series(mask), None)


def find_leakage_checks(project, rows, width=1):
    """Return the checks that did not pass, by their columns. A greater `width` makes the sample smaller."""
    with project.write(rows, "parquet").ingest() as days:
        config = load_config(project.config)
        test_fold = split_dataset(
            days,
            compute_layout(get_day(23), get_day(0), 1, config.split),
            config.data,
            CURRENT_PROTOCOL.min_class_counts,
        ).test_split
        train, test = sample_partition(test_fold.train, width), sample_partition(test_fold.holdout, width)
        checks = check_single_columns(test_fold, train, test, days.columns, {}, CURRENT_PROTOCOL.guards)
        checks += check_correlated_pairs(test_fold.train, days.columns, checks, {}, CURRENT_PROTOCOL.guards)
    return {tuple(sorted(check.columns)): check for check in checks if check.status != "passed"}


def get_statuses(checks):
    return {" & ".join(columns): check.status for columns, check in checks.items()}


def test_column_filled_in_for_some_positives_fails(project):
    rng, row_count = np.random.default_rng(1), ROWS.height
    amounts, states = rng.uniform(5, 300, row_count).round(2), rng.choice(["new", "active"], row_count)
    leaks = {
        "fee": np.where(sample_mask(0.2), amounts, 0),
        "fee among missing values": set_missing(np.where(sample_mask(0.3), amounts, 0), rng.random(row_count) < 0.3),
        "refund among charges": np.select([sample_mask(0.3), rng.random(row_count) < 0.2], [-amounts, amounts], 0),
        "status": np.where(sample_mask(0.2), "blocked", states),
        "several statuses": np.where(sample_mask(0.3), rng.choice(list("abcdef"), row_count), states),
        "status as a number": np.where(sample_mask(0.2), 3, rng.integers(1, 3, row_count)),
        "balance written off": np.where(sample_mask(0.2), 0, amounts),
        "case number appears": set_missing([f"case {n}" for n in range(row_count)], ~sample_mask(0.2)),
        "remark": np.where(sample_mask(0.2), [f"remark {n}" for n in range(row_count)], "nothing"),
        "goes missing": set_missing(amounts, sample_mask(0.2)),
    }
    checks = find_leakage_checks(project, ROWS.hstack(pl.DataFrame(leaks)))
    assert get_statuses(checks) == dict.fromkeys(leaks, "failed")
    assert "blocked" not in checks["status",].message


def test_legitimate_risk_factors_warn_at_most(project):
    rng, row_count = np.random.default_rng(2), ROWS.height
    amounts = np.where(sample_mask(0.3), rng.integers(221, 260, row_count), rng.integers(1, 221, row_count))
    risks = {
        "high-risk segment": amounts,
        "capped high-risk segment": np.minimum(amounts, 235),
        "rising count": rng.poisson(np.where(EVENT, 4.5, 1)),
        "streak of known frauds": 1.0 * (sample_mask(0.5) | sample_mask(0.018, ~EVENT)),
        "storm": np.where(EVENT & ROWS.select(get_day(15) == DAY).to_series().to_numpy(), "blizzard", "fair"),
    }
    for name, values in risks.items():
        statuses = get_statuses(find_leakage_checks(project, ROWS.with_columns(risk=pl.Series(values))))
        assert "failed" not in statuses.values(), name
        assert name not in ("streak of known frauds", "storm") or statuses == {"risk": "noted"}


def test_indicator_counts_include_unsampled_negatives(project):
    rows = simulate_table(rows=4_000, rate=0.01).select("id", "when", "who", "event")
    charged = pl.col("id") % pl.when(event=1).then(2).otherwise(1_000) == 0
    rows = rows.with_columns(risk=charged * 1.0)
    check = find_leakage_checks(project, rows, width=10**6)["risk",]
    used = rows.filter(DAY.is_between(get_day(11), get_day(18)) | DAY.is_between(get_day(20), get_day(22)), risk=1)
    assert (check.status, check.metrics["rows"], check.metrics["positives"]) == (
        "noted",
        len(used),
        used["event"].sum(),
    )


def test_column_filled_in_for_rarest_class_fails(project):
    rows = simulate_table(rows=1_000, rate=0.2).select("id", "when", "who", "event")
    rows = rows.with_columns(event=pl.col("event") * (1 + (pl.col("id") % 15 == 0)))
    rows = rows.with_columns(cost=(pl.col("event") == 2) * (pl.col("id") % 2) * pl.col("id"))
    assert get_statuses(find_leakage_checks(project, rows)) == {"cost": "failed"}


def simulate_pairs():
    rng, row_count = np.random.default_rng(3), ROWS.height
    limit, noise = rng.lognormal(7, 1, row_count).round(2), rng.normal(size=row_count)
    tier, town = rng.integers(5, size=row_count), rng.integers(300, size=row_count)
    return {
        "difference": (limit, (limit - 50 * sample_mask(0.4)).round(2)),
        "noisy difference": (limit, limit + noise + 5 * EVENT),
        "ratio in cents": (limit, (limit * np.where(sample_mask(0.4), 1.1, 1.2)).round(2)),
        "noisy ratio": (limit, limit * (1 + 0.05 * noise - 0.25 * EVENT)),
        "against benign changes": (limit, limit + 100 * sample_mask(0.1, ~EVENT) - 100 * sample_mask(0.4)),
        "categories": tuple(
            np.char.add("town ", ((town + moved) % 300).astype(str)) for moved in (0, sample_mask(0.4))
        ),
        "other encoding": (tier, np.array(list("abcde"))[(tier + sample_mask(0.4)) % 5]),
    }


@pytest.mark.parametrize("kind", simulate_pairs())
def test_pair_of_previous_and_current_value_fails(project, kind):
    then, now = simulate_pairs()[kind]
    assert get_statuses(find_leakage_checks(project, ROWS.with_columns(then=pl.Series(then), now=pl.Series(now)))) == {
        "now & then": "failed"
    }


def test_legitimate_pairs_pass(project):
    rng, row_count = np.random.default_rng(4), ROWS.height
    average = rng.uniform(5, 100, row_count)
    spent = average * np.where(sample_mask(0.3), 5, rng.uniform(0.2, 1.8, row_count))
    rows = ROWS.with_columns(
        average=average, spent=spent, then=THEN, now=THEN + pl.Series(rng.random(row_count) < 0.05)
    )
    assert "failed" not in get_statuses(find_leakage_checks(project, rows)).values()


def test_pair_is_reported_when_one_column_partly_leaks_alone(project):
    """Only positives reach the highest `now`."""
    project.write(ROWS.with_columns(then=THEN, now=THEN + pl.col("event")))
    assert [set(finding.columns) for finding in project.run().findings] == [{"then", "now"}]
    project.set(guards={"accept": {"now": "a reason for one"}})
    assert [set(finding.columns) for finding in project.run().findings] == [{"then", "now"}]


def get_discrepancies(cli, project):
    return " ".join(cli("verify", project.config, "--json").json["discrepancies"])


LEAKS = {"fee": {"fee": FEE}, "pair": {"then": THEN, "now": THEN + pl.col("event")}}


@pytest.mark.parametrize("leak", LEAKS)
def test_leak_requires_waiver_that_manifest_records(project, cli, leak):
    columns = LEAKS[leak]
    [finding] = project.write(simulate_table().with_columns(**columns)).run().findings
    assert (finding.check, set(finding.columns)) == ("giveaway", set(columns))

    manifest = project.set(guards={"accept": dict.fromkeys(columns, "set at the till")}).publish()
    [waived] = [check for check in manifest.checks if check.status == "accepted" and check.check == "giveaway"]
    assert waived.message.endswith("waived: set at the till")

    assert get_discrepancies(cli, project) == ""
    others = [check for check in manifest.checks if check != waived]
    forge_version(project, lambda manifest, _: replace_path(manifest, "checks", others))
    assert "does not record what the guard 'giveaway' finds" in get_discrepancies(cli, project)


@pytest.mark.parametrize("leak", LEAKS)
def test_verify_detects_leak_that_run_did_not_search_for(project, cli, leak):
    project.write(simulate_table().with_columns(**LEAKS[leak]))
    project.publish(protocol=replace_path(CURRENT_PROTOCOL, "guards.marks", None))
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    assert "the guard 'giveaway' fails when it is run again" in get_discrepancies(cli, project)


def test_init_drafts_runnable_config_without_leaking_columns(project, cli):
    project.write(simulate_table(days=45).with_columns(fee=FEE, then=THEN, now=THEN + pl.col("event")))
    project.config.unlink()
    assert cli("init", project.days, "--to", project.config, "--label", "event", "--label-delay", "1d").code == 0
    features = load_config(project.config).data.features
    assert {"amount", "signal"} <= set(features) and {"fee", "then", "now"}.isdisjoint(features)
    assert """# "now": with 'then' it leaks the label""" in project.config.read_text()
    project.replace_settings(tomllib.loads(project.config.read_text()))
    project.set(split={"folds": 1}, imbalance={"strategies": "none"}, model={"n_estimators": 5}).publish()
