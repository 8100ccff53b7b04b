"""No row value reaches signed or shared output, for any kind of refusal."""

import base64
import json
import logging
import zipfile

import numpy as np
import polars as pl
import pytest
from prefect import flow, get_client
from simulator import (
    DAY,
    IN_TEST,
    add_noise_columns,
    apply_pre_split_smote,
    get_day,
    set_where,
    simulate_chargebacks,
    simulate_table,
)

from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import FoldproofError
from foldproof.flows.lifecycle import run_to_final_state
from foldproof.pipeline.runner import PROGRESS_LOGGER, Runner
from foldproof.tasks.runner import PrefectRunner

SECRET = "4111119876"  # a substring of every marked value
IS_FIRST_ROW = pl.int_range(pl.len()) == 0
IN_TRAINING = pl.col("id") == simulate_table().filter(get_day(15) == DAY)["id"][0]


def create_marked_table():
    """Return a table whose entities, categories and amounts all contain `SECRET`."""
    return simulate_table().with_columns(
        who=pl.format(f"{SECRET}{{}}", pl.col("id") % 30),
        shop=pl.format(f"{SECRET}-{{}}", "shop"),
        amount=pl.col("amount") + int(SECRET) * 1000,
    )


def make_csv_setup(frame, **options):
    return lambda project: frame.write_csv(project.days / "all.csv", **options)


def make_settings_setup(frame, **settings):
    return lambda project: project.write(frame).set(**settings)


def make_extra_line_setup(line):
    return lambda project: (project.days / "all.csv").write_text(f"{create_marked_table().write_csv()}{line}\n")


def write_second_file_without_header(project):
    project.write(create_marked_table())
    create_marked_table()[:5].with_columns(patchy="who").write_csv(project.days / "more.csv", include_header=False)


def write_dated_directory_without_header(project):
    project.write(create_marked_table())
    (project.days / "when=2024-01-20").mkdir()
    create_marked_table()[:5].drop("when").write_csv(
        project.days / "when=2024-01-20" / "part.csv", include_header=False
    )


def write_custom_suite(project):
    expectation = {"type": "expect_column_values_to_be_in_set", "kwargs": {"column": "shop", "value_set": ["a"]}}
    (project.directory / "suite.json").write_text(json.dumps({"expectations": [expectation]}))
    project.write(create_marked_table()).set(expectations={"suites": "suite.json"})


def make_label_source_setup(corrupt, **settings):
    """Return a setup that writes a label source modified by `corrupt`. Its ids contain `SECRET` too."""

    def write_source(project):
        rows = create_marked_table().with_columns(id=pl.format(f"{SECRET}{{}}", "id"))
        project.write(rows.drop("event")).write_labels(corrupt(simulate_chargebacks(rows)), **settings)

    return write_source


def make_label_file_setup(content):
    def write_source(project):
        make_label_source_setup(lambda entries: entries)(project)
        (project.directory / "labels" / "more.csv").write_text(content)

    return write_source


FAULTS = {
    "no header": make_csv_setup(create_marked_table(), include_header=False),
    "no header in a later file": write_second_file_without_header,
    "no header below a dated directory": write_dated_directory_without_header,
    "label is 30 cards": make_settings_setup(create_marked_table(), data={"label": "who", "entity": None}),
    "label is 30 cards, with a positive": make_settings_setup(
        create_marked_table(), data={"label": "who", "entity": None, "positive": 1}
    ),
    "label is 3 cards": make_settings_setup(
        create_marked_table().with_columns(event=pl.col("who").str.head(11).str.replace(r"[4-9]$", "0"))
    ),
    "unexpected label": make_csv_setup(create_marked_table().with_columns(set_where(IN_TEST, "event", SECRET))),
    "text among numbers": make_csv_setup(
        create_marked_table().with_columns(set_where(IN_TRAINING, "signal", f"x{SECRET}"))
    ),
    "too large": make_csv_setup(create_marked_table().with_columns(set_where(IN_TRAINING, "signal", f"{SECRET}e300"))),
    "no date": make_csv_setup(create_marked_table().with_columns(set_where(IS_FIRST_ROW, "when", f"x{SECRET}"))),
    "ragged row": make_extra_line_setup(f"{SECRET},{SECRET}"),
    "long field": make_csv_setup(create_marked_table().with_columns(set_where(IS_FIRST_ROW, "shop", SECRET * 20_000))),
    "one id twice": make_settings_setup(create_marked_table(), data={"id": "who", "entity": None}),
    "timestamp outlier": make_csv_setup(
        create_marked_table().with_columns(set_where(IS_FIRST_ROW, "when", pl.datetime(2042, 1, 1)))
    ),
    "target leakage": make_csv_setup(create_marked_table().with_columns(status=pl.format(f"{SECRET}-{{}}", "event"))),
    "pre-split oversampling": make_csv_setup(
        apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy").with_columns(who=pl.lit(SECRET))
    ),
    "too few positives": make_csv_setup(create_marked_table().with_columns(set_where(~IS_FIRST_ROW, "event", 0))),
    "custom suite": write_custom_suite,
    "label source with unknown ids": make_label_source_setup(
        lambda entries: entries.with_columns(pl.col("payment") + "x")
    ),
    "label source outage": make_label_source_setup(
        lambda entries: entries.filter(pl.col("reported").dt.date() < get_day(16))
    ),
    "label source uses the id as label": make_label_source_setup(
        lambda entries: entries.with_columns(outcome="payment"), label="outcome"
    ),
    "label source without a header": make_label_file_setup(f"{SECRET}1,2024-01-20\n{SECRET}2,2024-01-20\n"),
    "label source without a date": make_label_file_setup(f"payment,reported\n{SECRET}1,x{SECRET}\n"),
    "label source with a ragged row": make_label_file_setup(f"payment,reported\n{SECRET}1,2024-01-20,{SECRET}\n"),
}


def dump_prefect_records(server):
    with connect_to_server(server), get_client(sync_client=True) as client:
        kinds = ("flow_runs", "task_runs", "logs", "artifacts")
        sort_orders = {
            "flow_runs": "START_TIME_DESC",
            "task_runs": "EXPECTED_START_TIME_DESC",
            "logs": "TIMESTAMP_DESC",
        }
        responses = [
            client.request("POST", f"/{kind}/filter", json={"sort": sort_orders.get(kind, "CREATED_DESC"), "limit": 40})
            for kind in kinds
        ]
    return "".join(response.text for response in responses)


def read_files_outside_values(project):
    files = [path for path in project.archive.rglob("*") if path.is_file() and path.parent.name != "values"]
    payloads = [base64.b64decode(json.loads(path.read_text())["payload"]) for path in project.archive.glob("log/*")]
    return b"".join([*payloads, *(path.read_bytes() for path in files)])


@pytest.mark.parametrize("fault", FAULTS)
def test_refusal_shares_no_value(project, caplog, fault):
    """Check the outcome, checks and progress messages, which are all that Prefect and notifications receive."""
    FAULTS[fault](project)
    runner = Runner()
    with caplog.at_level(logging.INFO, PROGRESS_LOGGER.name):
        try:
            outcome = project.run(runner=runner)
            code, shared_text = outcome.exit_code, f"{outcome.as_json()} {outcome.message}"
        except FoldproofError as error:
            code, shared_text = error.exit_code, str(error)
    assert code in (2, 3)
    assert SECRET not in f"{shared_text} {runner.collect_checks()} {caplog.text}"
    assert SECRET.encode() not in read_files_outside_values(project)


def run_and_assert_no_disclosure(project, server, cli):
    result = cli("run", project.set(openlineage={"file": "events.jsonl"}).config, "--json")
    assert result.code in (2, 3)
    database = dump_prefect_records(server)
    assert result.json.get("message", "refused")[:20] in database.replace('\\"', '"').replace("Refused", "refused")
    for shared in (result.out, database, (project.directory / "events.jsonl").read_text()):
        assert SECRET not in shared
    assert SECRET.encode() not in read_files_outside_values(project)
    return result


def test_values_that_fail_an_expectation_stay_out_of_prefect(project, server, cli):
    write_custom_suite(project)
    run_and_assert_no_disclosure(project, server, cli)


@pytest.mark.parametrize("fault", ["no header in a later file", "label is 30 cards"])
def test_private_detail_reaches_only_terminal(published, server, cli, tmp_path, fault):
    FAULTS[fault](published)
    assert SECRET in run_and_assert_no_disclosure(published, server, cli).err
    assert cli("export", published.config, "--to", tmp_path / "out.zip").code == 0
    with zipfile.ZipFile(tmp_path / "out.zip") as zip_file:
        assert not any(SECRET.encode() in zip_file.read(name) for name in zip_file.namelist())


def test_library_error_quoting_value_stays_out_of_prefect(server):
    def run_failing_step():
        return PrefectRunner(0, print)("cast", lambda: pl.Series([f"x{SECRET}"]).cast(pl.Int64))

    with connect_to_server(server), pytest.raises(FoldproofError, match="InvalidOperationError") as failed:
        flow(lambda: run_to_final_state(run_failing_step), name="casting")()
    assert SECRET in failed.value.private_detail and SECRET not in dump_prefect_records(server)


def test_id_like_classes_require_explicit_negative(project):
    codes = np.array(["100000", "200000", "300000"])
    project.write(
        simulate_table().with_columns(event=codes[simulate_table()["event"] * (1 + simulate_table()["id"] % 2)])
    )
    assert "name the majority class" in project.get_refusal_message()
    assert project.set(data={"negative": "100000"}).publish().classes.names == codes.tolist()
