"""Every number that decides a leakage guard is recorded, so tuning one never fails an older version."""

import ast
from pathlib import Path

import polars as pl
import pytest
from simulator import forge_version, replace_path, simulate_chargebacks, simulate_table

import foldproof
from foldproof.schemas.base import compute_key, flatten_dict
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL, FORMAT_2_PROTOCOL

PACKAGE = Path(foldproof.__file__).parent
# By module, the numbers other than 0 and 1 that are not thresholds of a leakage guard.
# A new threshold goes in schemas/guard_parameters.py.
ALLOWED_LITERALS = {
    "guards/statistics.py": [2],  # two bins for each edge
    "guards/target_leakage.py": [0.5],  # continuity correction
    "guards/indicators.py": [],
    "guards/screening.py": [],
    "guards/splits.py": [],
    "guards/column_pairs.py": [
        *(2, 2, 1e-9),  # pairs; no division by zero
        *(0.5, 0.25, 0.5, 0.75, 2, 2),  # median and quartiles; a square; two tails
    ],
    "guards/revisions.py": [
        2,  # days with and without a change
        *(2, 0.5, 0.5, 0.5),  # two halves; mid-ranks
        *(2, 2, 1e-12),  # squares; no division by zero
    ],
    "guards/diagnostics.py": [
        2,  # a square in `jump`
        *(300, 5, 5, 0.95, 0.5, 0.5),  # warnings on sampler output and class sizes, which are no leakage guards
    ],
    "registry/comparison.py": [],
    "archive/revisions.py": [],
    "data/identity.py": [2, 63, 10, 2, 2, 3],  # canonical digests and duplicate detection; none in row matching
    "data/partitions.py": [1970, 64],  # the placeholder day and digest of an in-memory partition
}


def find_literals(source):
    """Return the numbers other than 0 and 1 in `source`, sorted."""
    constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    return sorted(value for value in constants if type(value) in (int, float) and value not in (0, 1))


def test_literal_search_finds_constants_and_inline_thresholds():
    source = "_LIMIT = 0.3\nclass Guard:\n    def check(self, x):\n        return x[0] > 7\n"
    assert find_literals(source) == [0.3, 7]


@pytest.mark.parametrize("module", ALLOWED_LITERALS)
def test_guard_has_no_unrecorded_constant(module):
    assert find_literals((PACKAGE / module).read_text()) == sorted(ALLOWED_LITERALS[module])


def test_every_recorded_parameter_is_read():
    trees = [ast.parse((PACKAGE / module).read_text()) for module in ALLOWED_LITERALS]
    attributes = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert {
        path.rpartition(".")[2] for path in flatten_dict(CURRENT_PROTOCOL.guards.leakage.model_dump())
    } <= attributes


def test_defaults_keep_the_values_of_formats_1_and_2():
    """Those formats record none of these parameters, so a changed default would judge them by another rule."""
    assert FORMAT_1_PROTOCOL.guards.leakage == FORMAT_2_PROTOCOL.guards.leakage
    assert (
        compute_key(FORMAT_2_PROTOCOL.guards.leakage)
        == "c15d5cb2d8abb55bf4131073bdb99961569ffec49a468273a8ded404ec82673d"
    )


ROWS = simulate_table().select("id", "when", "who", "amount", "signal", "event")
BASE_VALUE = pl.col("id") % 7
# A parameter, a value that misses the leak, and the leaking columns.
LEAKS = {
    "masks.min_sample_purity": (0.999, {"fee": (pl.col("id") % pl.when(event=1).then(2).otherwise(900) == 0) * 5}),
    "masks.warning_rows": (
        100_000,
        {"then": BASE_VALUE, "now": BASE_VALUE + pl.col("event") * (pl.col("id") % 3 == 0)},
    ),
    "auc.gamma_shape": (1e-6, {"hint": pl.col("id") % 997 + 900 * pl.col("event")}),
}


@pytest.mark.slow
@pytest.mark.parametrize("parameter", LEAKS)
def test_verify_uses_recorded_parameter(project, cli, parameter):
    value, columns = LEAKS[parameter]
    protocol = replace_path(CURRENT_PROTOCOL, f"guards.leakage.{parameter}", value)
    project.write(ROWS.with_columns(**columns)).publish(protocol=protocol)
    assert cli("verify", project.config).code == 0
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    assert "'giveaway' fails" in " ".join(cli("verify", project.config, "--json").json["discrepancies"])


@pytest.mark.slow
@pytest.mark.parametrize("has_label_source", [False, True])
def test_verify_reruns_label_delay_guard(project, cli, has_label_source):
    if has_label_source:
        project.write(ROWS.drop("event")).write_labels(simulate_chargebacks(ROWS, max_lag_days=2))
    else:
        known = pl.col("when") + pl.duration(days=pl.col("id") % 3)
        project.set(data={"label_time": "known"}).write(ROWS.with_columns(known=known))
    project.publish(protocol=replace_path(CURRENT_PROTOCOL, "guards.leakage.max_late_label_fraction", 0.9))
    assert cli("verify", project.config).code == 0
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    [problem] = cli("verify", project.config, "--json").json["discrepancies"]
    assert "the guard 'label_delay' fails when it is run again" in problem
