import json
from datetime import timedelta

import great_expectations.expectations as gxe
import numpy as np
import polars as pl
import pytest
from great_expectations.expectations.row_conditions import Column
from simulator import DAY, IN_TEST, build_training_partition, get_day, set_where, simulate_chargebacks, simulate_table

from foldproof.config import load_config
from foldproof.exceptions import Refusal, UsageError
from foldproof.expectations.builtin import validate_rows
from foldproof.expectations.custom import create_suite_table, load_suites, validate_suite
from foldproof.expectations.runner import run_expectations
from foldproof.pipeline.runner import Runner
from foldproof.reporting.summary import format_summary

NOT_NEGATIVE = ("column_values_to_be_between", {"column": "amount", "min_value": 0})
BINARY = ("column_values_to_be_in_set", {"column": "event", "value_set": [0, 1]})


def add_suite(project, *expectations, severity=None, **fields):
    listed = [{"type": f"expect_{kind}", "kwargs": kwargs, "severity": severity} for kind, kwargs in expectations]
    (project.directory / "suite.json").write_text(json.dumps({"name": "mine", "expectations": listed} | fields))
    return project.set(expectations={"suites": ["suite.json"]})


def run_suite(project):
    """Validate the suite on every day of the source, without a run. All days but the last are mature."""
    config = load_config(project.config)
    [suite] = load_suites(config)
    with project.ingest() as days:
        mature = days.days[:-1]
        return validate_suite(
            suite, create_suite_table(suite.name, suite.columns, days, mature, config), days.days, mature
        )


def list_validated_scopes(manifest):
    return [(validation.on, validation.rows) for validation in manifest.validations if validation.suite == "suite.json"]


def test_results_are_archived_without_values(project):
    add_suite(
        project.write(simulate_table()), ("column_values_to_be_between", {"column": "AMOUNT", "max_value": 987654})
    )
    manifest = project.publish()
    validations = [*manifest.validations, *manifest.folds[0].trials[0].validations, *manifest.evaluated.fit.validations]
    assert {validation.suite for validation in validations} == {"learned", "labels", "suite.json", "oversampled"}
    assert all(
        result.success for validation in validations for result in validation.results if validation.suite != "learned"
    )
    assert b"987654" not in manifest.to_bytes()


def test_unknown_label_stops_the_run_before_anything_is_trained(project):
    class RecordingRunner(Runner):
        def run(self, step):
            started_steps.append(step.name)
            return super().run(step)

    started_steps = []
    project.write(simulate_table().with_columns(set_where(IN_TEST & (pl.col("count") == 0), "event", 2)))
    [message] = [finding.message for finding in project.run(runner=RecordingRunner()).findings]
    assert [name for name in started_steps if "refusal" not in name][-1] == "validate"
    assert started_steps[-1] == "record the refusal" and not any("oversample" in name for name in started_steps)
    assert "expect_column_values_to_be_in_set fails for 'event'" in message and "2024-01-21" in message
    assert not project.open().versions


@pytest.mark.parametrize(("row", "column"), [([0, 29.5], "n"), ([0, 1.9], "n"), ([1, 5], "kind")])
def test_synthetic_row_outside_real_positives_is_refused(tmp_path, row, column):
    kinds = ["b", "b", "a", "b", "b", "c"] * 5
    encoded = build_training_partition(tmp_path, {"kind": kinds, "n": np.arange(30.0)}, [0, 0, 1] * 10)
    real = encoded.minority.values
    assert validate_rows([real], 10, real, encoded.encoder, "fold 1").rows == 10
    with pytest.raises(Refusal) as refused:
        validate_rows([real, np.array([row], float)], 11, real, encoded.encoder, "fold 1")
    assert [finding.columns for finding in refused.value.findings] == [(column,)]


def test_empty_frame_is_rejected():
    with pytest.raises(ValueError, match="without rows"):
        run_expectations(pl.DataFrame(schema={"a": pl.Float64}), [gxe.ExpectColumnValuesToNotBeNull(column="a")])


def test_incomplete_unlabeled_day_is_quarantined_until_complete(project):
    rows = simulate_table(days=25)
    short = rows.filter((get_day(23) != DAY) | (pl.int_range(pl.len()).over(DAY) < 99))
    add_suite(project, ("table_row_count_to_be_between", {"min_value": 120}))
    project.write(short.with_columns(set_where(get_day(23) <= DAY, "event", None)))
    message = project.get_refusal_message("2024-01-24")
    assert "on the day 2024-01-24: expect_table_row_count_to_be_between fails" in message
    assert project.run_ingestion("2024-01-25").dataset.quarantine.list_days("day") == [get_day(23)]
    scopes = list_validated_scopes(project.write(rows).publish())
    assert {("the day 2024-01-24", 150), ("the day 2024-01-25", 150)} <= set(scopes)


def test_rows_are_validated_on_ingestion_and_labels_when_mature_or_changed(project):
    rows = simulate_table(days=25)
    pending = (get_day(20) == DAY) & (pl.int_range(pl.len()).over(DAY) < 10)
    add_suite(project, NOT_NEGATIVE, ("column_values_to_not_be_null", {"column": "event"}))
    project.write(rows.with_columns(set_where(pending | (get_day(23) <= DAY), "event", None)), daily=True)
    (row_scope, all_rows), (label_scope, labeled_rows) = list_validated_scopes(project.publish("2024-01-24"))
    assert row_scope.endswith("to 2024-01-24") and label_scope.endswith("to 2024-01-23")
    assert all_rows - labeled_rows == 160

    second = project.write(rows, daily=True).publish()
    assert list_validated_scopes(second) == [("the day 2024-01-25", 150), ("the days 2024-01-21 to 2024-01-24", 300)]


@pytest.mark.parametrize(
    "condition",
    [
        {"row_condition": "event == 1", "condition_parser": "pandas"},
        {"row_condition": "`event` == 1 and count >= 0", "condition_parser": "pandas"},
        {"row_condition": 'col("event") == 1', "condition_parser": "great_expectations"},
        {"row_condition": ((Column("count") >= 0) & (Column("event") == 1)).dict()},
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_condition_on_the_label_waits_for_the_day_to_mature(project, condition):
    add_suite(project, (NOT_NEGATIVE[0], NOT_NEGATIVE[1] | condition))
    project.write(simulate_table(days=2).with_columns(set_where(get_day(1) == DAY, "amount", -1)))
    assert [validation.on for validation in run_suite(project)] == ["the day 2024-01-01"]
    project.write(simulate_table(days=2).with_columns(amount=-1))
    with pytest.raises(Refusal, match="on the day 2024-01-01"):
        run_suite(project)


def test_suite_sees_actual_label_time(project):
    rows = simulate_table(days=3).with_columns(known=pl.col("when") + timedelta(hours=1))
    after = ("column_pair_values_a_to_be_greater_than_b", {"column_A": "known", "column_B": "when"})
    add_suite(project.set(data={"label_time": "known"}), after, ("column_values_to_not_be_null", {"column": "known"}))
    project.write(rows.with_columns(set_where(pl.int_range(pl.len()) < 7, "event", None)))
    assert [validation.rows for validation in run_suite(project)] == [293]
    project.write(rows.with_columns(set_where(get_day(1) == DAY, "known", pl.col("when"))))
    with pytest.raises(Refusal, match=r"in 150 of 300 rows \(first: day 2024-01-02\)"):
        run_suite(project)


def test_text_labels_on_immature_day_keep_label_column_numeric(project):
    project.write(simulate_table(days=3).with_columns(set_where(get_day(2) == DAY, "event", "pending")))
    assert [validation.rows for validation in run_suite(add_suite(project, NOT_NEGATIVE, BINARY))] == [450, 300]


def test_suite_has_no_label_column_with_separate_label_source(project):
    rows = simulate_table(days=2)
    project.write(rows.drop("event")).write_labels(simulate_chargebacks(rows))
    assert [validation.rows for validation in run_suite(add_suite(project, NOT_NEGATIVE))] == [300]
    with pytest.raises(UsageError, match=r"'event'.*With a \[labels\] source the table has no label column"):
        run_suite(add_suite(project, BINARY))


def test_custom_suite_failure_omits_values(project):
    project.write(simulate_table(days=3).with_columns(set_where(get_day(1) == DAY, "amount", -123.456)))
    with pytest.raises(Refusal, match=r"'suite.json'.*'amount' in 150 of 450 rows .first: day 2024-01-02") as refused:
        run_suite(add_suite(project, NOT_NEGATIVE))
    assert "123.456" not in str(refused.value)


@pytest.mark.parametrize(
    "expectation",
    [
        ("column_values_to_not_be_null", {"column": "patchy", "mostly": 0.5}),
        ("column_values_to_not_be_outliers", {"column": "level"}),
        ("column_value_z_scores_to_be_less_than", {"column": "level", "threshold": 5, "double_sided": True}),
        ("column_values_to_be_null", {"column": "id", "row_condition": "level > level.median() + 20 and level < 99"}),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_custom_suite_is_validated_per_day(project, expectation):
    kind, kwargs = expectation
    if "row_condition" in kwargs:
        kwargs = kwargs | {"condition_parser": "pandas"}
    # The first row's level is an outlier within its day, but not over all days.
    level = (DAY - get_day(0)).dt.total_days() * 100 + pl.int_range(pl.len()) % 5
    rows = simulate_table(days=3).with_columns(set_where(get_day(0) == DAY, "patchy", None), level=level)
    project.write(rows.with_columns(set_where(pl.int_range(pl.len()) == 0, "level", 90)))
    with pytest.raises(Refusal, match=f"on the day 2024-01-01: expect_{kind} fails"):
        run_suite(add_suite(project, (kind, kwargs)))


def test_noncritical_failures_are_reported_as_warnings(project):
    project.write(
        simulate_table().with_columns(
            set_where((get_day(23) == DAY) & (pl.int_range(pl.len()) % 50 == 0), "amount", -1.25)
        )
    )
    max_row_count = ("table_row_count_to_be_between", {"max_value": 10, "severity": "info"})
    outcome = add_suite(project, NOT_NEGATIVE, max_row_count, severity="warning").run()
    assert outcome.status == "published"
    warning, info = (check for check in outcome.manifest.checks if check.check == "expectations")
    assert (warning.status, warning.columns, info.status) == ("noted", ["amount"], "noted")
    assert "in 3 rows (first: day 2024-01-24). Its severity is warning" in warning.message
    assert "more). Its severity is info" in info.message
    assert f"- {warning.message}" in format_summary(outcome)
    page = (project.archive / project.open().get_published_event(outcome.version).report).read_text()
    assert "Its severity is warning" in page and '<td>warning</td><td class="number noted">0 of 1</td>' in page


def test_parameters_are_filled_in_from_the_suite(project):
    min_row_count = ("table_row_count_to_be_between", {"min_value": {"$PARAMETER": "least"}})
    project.write(simulate_table(days=2))
    assert len(run_suite(add_suite(project, min_row_count, suite_parameters={"least": 150}))) == 2
    with pytest.raises(Refusal, match="row_count_to_be_between fails"):
        run_suite(add_suite(project, min_row_count, suite_parameters={"least": 151}))


@pytest.mark.parametrize(
    ("expectation", "message"),
    [
        (("column_mean_to_be_between", {"column": "shop", "min_value": 0}), "TypeError. 'shop' holds text.*type of"),
        (("column_values_to_match_regex", {"column": "shop", "regex": "("}), "not a valid regular expression"),
        (("column_values_to_match_like_pattern", {"column": "shop", "like_pattern": "a%"}), "only for databases"),
    ],
)
def test_raising_expectation_reports_cause_without_values(project, caplog, expectation, message):
    project.write(simulate_table(days=2).with_columns(shop=pl.lit("secret")))
    with pytest.raises(Refusal, match=f"could not be evaluated: it raised .*{message}") as refused:
        run_suite(add_suite(project, expectation, severity="warning"))
    assert "secret" not in str(refused.value) + caplog.text
    assert refused.value.private_detail.startswith(f"expect_{expectation[0]} for 'shop': ")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_exception_text_with_value_appears_only_in_private_detail(project, caplog):
    condition = {"row_condition": "shop.astype('float') > 0", "condition_parser": "pandas"}
    project.write(simulate_table(days=2).with_columns(shop=pl.lit("secret")))
    with pytest.raises(Refusal, match=r"raised ValueError.*a mistake in its row_condition") as refused:
        run_suite(add_suite(project, (NOT_NEGATIVE[0], NOT_NEGATIVE[1] | condition)))
    assert "secret" in refused.value.private_detail and "secret" not in str(refused.value) + caplog.text


@pytest.mark.parametrize(
    ("expectation", "message"),
    [
        (("column_values_to_sparkle", {"column": "amount"}), "not a Great Expectations suite"),
        (("column_values_to_be_between", {"colum": "amount"}), "not a Great Expectations suite"),
        (("column_values_to_not_be_null", {"column": "amount", "severity": "mild"}), "not a Great Expectations suite"),
        (("column_values_to_not_be_null", {"column": "amout"}), "Did you mean 'amount'"),
        (("table_row_count_to_equal", {"value": {"$PARAMETER": "usual"}}), r"\$PARAMETER.*usual.*suite_parameters"),
        (("table_row_count_to_equal", {"value": {"$PARAMETER": "2 * usual"}}), r"\$PARAMETER.*suite_parameters"),
    ],
)
def test_invalid_suite_is_config_error(project, expectation, message):
    with pytest.raises(UsageError, match=message):
        run_suite(add_suite(project.write(simulate_table(days=2)), expectation))
