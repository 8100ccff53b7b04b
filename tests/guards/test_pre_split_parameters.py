"""Every parameter of the pre-split oversampling guard is recorded, and older versions keep their values."""

import ast
from pathlib import Path

import pytest
from similar_rows import check_duplicates, inject_duplicates, simulate_orders
from simulator import replace_path, simulate_table
from synthetic_data import check_interpolated_table

from foldproof import guards
from foldproof.schemas.base import Record, flatten_dict
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL, FORMAT_2_PROTOCOL

MODULES = ("collinearity", "collinearity_evidence", "duplicates", "pre_split", "statistics")
# Indices and the operands of formulas, bounds against overflow, and a batch size.
STRUCTURAL_LITERALS = {0, 1, 2, 3, 0.5, 10, 100, 1e-300, 1e15, 256}

RELEASED_VALUES = {
    "baseline_factor": 3,
    "precision": {
        "max_decimals": 6, "max_rounding_residual": 0.05, "float32_error": 4e-7, "float64_error": 1e-13,
        "short_text_error": 1e-5, "float32_text_digits": 9, "short_text_digits": 6, "max_text_residual": 1e-4,
    },
    "collinearity": {
        "min_digits": 3, "min_effective_pairs": 3, "max_column_digits": 30, "neighbor_count": 40, "pair_count": 6,
        "min_opposite_cosine": 0.9, "min_series_cosine": 0.9, "min_fractional_columns": 2, "min_scale_units": 1e4,
        "equal_length_tolerance": 1e-9, "dependence": None,
    },
    "interpolation": {
        "sample_rows": 1_000, "max_columns": 64, "rank_sample_rows": 5_000, "min_rank_residual": 2e-3,
        "suspect_digits": 2, "max_rounds": 5, "min_round_fraction": 0.005, "large_class_rows": 2_000,
        "negative_rows": 5_000, "jitter_units": 5, "jitter_rows": 2_000, "max_jitter_repetitions": 10,
        "jitter_seed": 0, "recall_run_rows": 50, "max_recall_runs": 10, "clearing_alpha": 0.05,
    },
    "duplicates": {
        "min_id_values": 20, "min_id_distinct_fraction": 0.98, "shuffle_seed": 0, "window_alpha": 0.5,
        "clock": {"sample_rows": 5_000, "min_distinct_values": 5, "min_correlation": 0.98}, "bursts": None,
    },
}  # fmt: skip


class AccessRecorder:
    """Wraps a record, and adds the dotted path of each value that is read to `paths`."""

    def __init__(self, record, paths, prefix=""):
        self._record, self._paths, self._prefix = record, paths, prefix

    def __getattr__(self, name):
        value = getattr(self._record, name)
        if isinstance(value, Record):
            return AccessRecorder(value, self._paths, f"{self._prefix}{name}.")
        self._paths.add(self._prefix + name)
        return value


@pytest.mark.parametrize("protocol", [FORMAT_1_PROTOCOL, FORMAT_2_PROTOCOL], ids=["format 1", "format 2"])
def test_older_formats_keep_the_released_values(protocol):
    assert protocol.guards.oversampling_search.model_dump() == RELEASED_VALUES


@pytest.mark.parametrize("module", MODULES)
def test_guard_has_no_unrecorded_constant(module):
    nodes = ast.walk(ast.parse(Path(guards.__file__).with_name(f"{module}.py").read_text()))
    literals = {node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) in (int, float)}
    assert literals <= STRUCTURAL_LITERALS


def test_guard_reads_every_recorded_parameter():
    paths = set()
    params = replace_path(
        CURRENT_PROTOCOL.guards, "upstream_search", AccessRecorder(CURRENT_PROTOCOL.guards.oversampling_search, paths)
    )
    check_interpolated_table(0, 10, 2, params)
    check_interpolated_table(20, 0, 15, params)
    check_duplicates(simulate_orders(gap_seconds=0), params)
    check_duplicates(inject_duplicates(simulate_orders(ring_count=0), 1), params)
    # The next test covers `negative_rows`, which only a whole run reads.
    assert flatten_dict(CURRENT_PROTOCOL.guards.oversampling_search.model_dump()).keys() - paths == {
        "interpolation.negative_rows"
    }


@pytest.mark.slow
def test_run_compares_with_the_recorded_number_of_negatives(project):
    """One negative is too few to show that `serial` is an id, so copies with new serials are not recognized."""
    original = simulate_table()
    copies = original.filter(event=1).with_columns(id=original.filter(event=1)["id"] * 10)
    rows = original.vstack(copies)
    project.write(rows.with_columns(serial=rows["id"].shuffle(0)))
    assert "duplicates of another" in project.get_refusal_message()
    project.publish(protocol=replace_path(CURRENT_PROTOCOL, "guards.upstream_search.interpolation.negative_rows", 1))


@pytest.mark.parametrize(
    ("path", "value"),
    [("collinearity.min_digits", 100), ("collinearity.neighbor_count", 1), ("interpolation.suspect_digits", 300)],
)
def test_collinearity_parameter_decides_the_result(path, value):
    assert check_interpolated_table(0, 10).status == "failed"
    params = replace_path(CURRENT_PROTOCOL.guards, f"upstream_search.{path}", value)
    assert check_interpolated_table(0, 10, 15, params).status == "passed"


@pytest.mark.parametrize(
    ("name", "value"), [("max_gap_seconds", 1), ("min_singleton_fraction", 0.99), ("alpha", 1e-200)]
)
def test_burst_parameter_decides_the_result(name, value):
    orders, params = (
        simulate_orders(resolution="1s"),
        replace_path(CURRENT_PROTOCOL.guards, f"upstream_search.duplicates.bursts.{name}", value),
    )
    assert (check_duplicates(orders).status, check_duplicates(orders, params).status) == ("passed", "failed")
