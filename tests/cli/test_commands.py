"""End-to-end tests of the command-line interface."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout, suppress
from pathlib import Path

import polars as pl
import psutil
import pytest
from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from simulator import ROOT, Project, set_where, simulate_table, wait_until
from sklearn.metrics import average_precision_score

from foldproof.cli import execute
from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import UsageError

pytestmark = pytest.mark.slow


def test_commands_that_read_no_rows_skip_slow_imports(published_once):
    commands = [["versions", "."], ["log", "."]]
    script = (
        "import sys; from foldproof.cli import execute; execute(['--help']); print(*sys.modules, file=sys.stderr); "
        f"assert not any(map(execute, {commands})); print(*sys.modules, file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=published_once.archive, capture_output=True, text=True)
    assert process.returncode == 0 and "lineage" in process.stdout, process.stderr
    help_modules, reading_modules = (set(line.split()) for line in process.stderr.splitlines())
    assert not {"polars", "numpy", "prefect", "great_expectations", "xgboost"} & help_modules
    assert not {"scipy", "pandas", "matplotlib", "prefect", "great_expectations", "xgboost"} & reading_modules
    assert not {"polars", "numpy", "pyarrow"} & reading_modules


def test_readme_commands_run_cleanly_without_server(tmp_path, cli, monkeypatch):
    """Run the first command in a subprocess, as a user would, and the others in this process to save import time."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")}
    lines = re.findall(r"^uv run foldproof (.*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    first, *others = [shlex.split(line, comments=True) for line in lines if not line.startswith(("serve", "api"))]
    assert first == ["demo"] and len(others) > 2
    monkeypatch.chdir(tmp_path)
    program = Path(sys.executable).with_name("foldproof")
    process = subprocess.run([program, *first], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert all(re.match(r" +\d+\.\ds  [A-Z\d]|Simulated", line) for line in process.stderr.splitlines()), process.stderr
    assert all(part in process.stdout for part in ("fold 1 train", "smote auto", "Average precision", "Archive"))
    assert "Prospective production performance: average precision" in process.stdout and "ALARM" not in process.stdout
    for command in others:
        result = cli(*command)
        assert result.code == 0, result.err
        if command[0] == "init":  # so that its runs are fast
            Path(command[-1]).write_text(Path(command[-1]).read_text() + "[model]\nn_estimators = 10\nmax_bin = 32\n")
    for script in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "commands.md").read_text(), re.DOTALL):
        exec(script, {})


@pytest.fixture(scope="module")
def prefect_run(tmp_path_factory, server):
    """Return a project after one run under Prefect, and the JSON that the command printed."""
    project = (
        Project(tmp_path_factory.mktemp("prefect_run") / "project")
        .write(simulate_table(days=25))
        .set(name="With Artifacts")
    )
    with redirect_stdout(io.StringIO()) as stdout:
        assert execute(["run", str(project.config), "--as-of", "2024-01-24", "--json"]) == 0
    return project, json.loads(stdout.getvalue())


def test_run_versions_and_lineage_agree(prefect_run, cli, tmp_path):
    original, run_result = prefect_run
    project, frame = original.copy(tmp_path / "project"), simulate_table(days=25)
    assert (run_result["status"], run_result["version"], run_result["strategy"]) == (
        "published",
        "2024-01-24.1",
        "smote",
    )
    project.publish("2024-01-23")
    listed = cli("versions", project.archive, "--json").json["versions"]
    assert [version["version"] for version in listed] == ["2024-01-23.1", "2024-01-24.1"]
    assert listed[1]["model_sha256"] == run_result["model_sha256"]

    assert cli("lineage", project.config, "--to", tmp_path / "out").code == 0
    rows, synthetic, predictions = (
        pl.read_parquet(tmp_path / "out" / f"{name}.parquet") for name in ("rows", "synthetic", "predictions")
    )
    assert dict(rows["role"].value_counts().rows()) == {"train": 1200, "test": run_result["test"]["rows"]}
    source = rows.join(frame, left_on="row_id", right_on="id")
    assert source.height == rows.height and (source["time"] == source["when"]).all()
    assert average_precision_score(predictions["label"], predictions["score"]) == pytest.approx(
        run_result["test"]["average_precision"]
    )
    a, b = (synthetic[parent].replace_strict(frame["id"], frame["signal"]) for parent in ("parent_a", "parent_b"))
    assert (a + synthetic["step"] * (b - a)).to_list() == pytest.approx(synthetic["signal"].to_list())
    assert set(synthetic["shop"]) <= set(frame["shop"])

    older = cli("lineage", project.archive, "--to", tmp_path / "out", "--version", "2024-01-23.1", "--json")
    assert older.json["version"] == "2024-01-23.1"


def test_flow_records_tasks_and_artifacts_in_prefect(prefect_run, server):
    with connect_to_server(server), get_client(sync_client=True) as client:
        artifacts = {
            artifact.key: artifact
            for artifact in client.read_artifacts(artifact_filter=ArtifactFilter(key={"like_": "with-artifacts"}))
        }
        summary, candidates = artifacts["with-artifacts-summary"], artifacts["with-artifacts-candidates"]
        steps = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [summary.flow_run_id]}))
    assert (summary.type, candidates.type) == ("markdown", "table")
    assert "published 2024-01-24.1" in summary.data and "smote 0.5" in str(candidates.data)
    assert {"ingest", "validate", "fold 1: smote 0.5", "publish"} <= {run.name for run in steps}


def test_failure_while_publishing_leaves_no_version(project, monkeypatch):
    link = os.link

    def link_with_full_disk(source, target):
        if "/log/" in str(target):
            raise OSError(28, "No space left on device")
        link(source, target)

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No space left"):
        patch.setattr(os, "link", link_with_full_disk)
        project.write(simulate_table()).run()
    assert not project.open().versions
    assert project.publish().version == "2024-01-24.1"


def test_usage_error_exits_with_code_2(project, cli):
    assert cli("run").code == cli("run", "absent.toml").code == cli("run", project.config, "--as-of", "x").code == 2


def test_refused_run_exits_with_code_3_and_publishes_nothing(project, cli):
    refused = cli("run", project.config, "--json")
    assert refused.code == 3 and refused.json["status"] == "refused"
    assert refused.json["findings"][0]["check"] == "source"
    assert "no version yet" in cli("lineage", project.config, "--to", project.directory).err


def test_init_writes_runnable_config_from_prompt_answers(project, cli, monkeypatch):
    frame = simulate_table(days=200, rows=40, rate=0.03).rename({"who": "customer_id", "signal": 'odd "name"'})
    project.write(frame.with_columns(seconds=pl.col("when").dt.epoch("s"), note=pl.format("note {}", "id")))
    assert cli("init", project.days, "--to", project.config).code == 2
    project.config.unlink()
    monkeypatch.setattr(sys, "stdin", io.StringIO("event\n2d\n"))
    assert cli("init", project.days, "--to", project.config).code == 0
    written = tomllib.loads(project.config.read_text())
    assert written["data"]["features"] == ["amount", 'odd "name"', "patchy", "count", "flag", "shop"]
    assert (written["data"]["time"], written["data"]["id"], written["split"]["test"]) == ("when", "id", "28d")
    assert project.publish().evaluated.holdout.positives > 20


def run_init_without_time(project, cli, frame):
    project.write(frame).config.unlink(missing_ok=True)
    return cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.config)


@pytest.mark.parametrize(
    "when",
    [
        pl.col("when"),
        set_where(pl.int_range(pl.len()) == 0, "when", None),
        set_where(pl.int_range(pl.len()) == 0, "when", "unknown"),
    ],
    ids=["complete", "one missing value", "one invalid value"],
)
def test_init_rejects_ambiguous_time_column(project, cli, when):
    frame = (
        simulate_table()
        .select(pl.date(2020, 1, 1).alias("opened"), pl.all())
        .with_columns(pl.col("when").cast(pl.String))
    )
    refused = run_init_without_time(project, cli, frame.with_columns(when))
    assert refused.code == 2 and "'opened', 'when'. Give --time" in refused.err and not project.config.exists()


def test_init_treats_unix_times_as_time_column_candidate(project, cli):
    frame = simulate_table().with_columns(created_at=pl.col("when").dt.epoch("ms"))
    assert "'when', 'created_at'. Give --time" in run_init_without_time(project, cli, frame).err


def test_init_prompts_for_time_column_on_terminal(project, cli, monkeypatch):
    master_fd, slave_fd = os.openpty()
    with os.fdopen(master_fd, "w") as terminal_input, os.fdopen(slave_fd) as stdin:
        print("when", file=terminal_input, flush=True)
        monkeypatch.setattr(sys, "stdin", stdin)
        prompted = run_init_without_time(
            project, cli, simulate_table(days=40).select(pl.date(2020, 1, 1).alias("opened"), pl.all())
        )
    assert "'opened', 'when'" in prompted.err
    written = tomllib.loads(project.config.read_text())["data"]
    assert written["time"] == "when" and "opened" not in written["features"]


def test_init_ignores_mostly_missing_date_as_time_column(project, cli):
    frame = simulate_table(days=40).select(pl.when(pl.col("event") == 1).then("when").alias("reported"), pl.all())
    assert run_init_without_time(project, cli, frame).code == 0
    assert tomllib.loads(project.config.read_text())["data"]["time"] == "when"


def test_init_excludes_column_of_unsupported_type(project, cli):
    project.write(simulate_table(days=40).with_columns(tags=pl.concat_list("count")), "parquet").config.unlink()
    result = cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.config)
    assert result.code == 0 and "Left out 'tags': its type" in result.out
    assert "x:tags" not in project.read_rows().columns


def test_demo_never_overwrites_a_config(project, cli):
    before = project.config.read_text()
    assert cli("demo", project.directory).code == 2
    assert project.config.read_text() == before


def test_init_keeps_id_column_with_one_duplicate(project, cli):
    frame = simulate_table(days=40)
    project.write(frame).config.unlink()
    frame[3000:3001].with_columns(amount=1.0).write_csv(project.days / "corrected.csv")
    assert cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.config).code == 0
    assert "two different rows" in project.get_refusal_message()


def test_sigint_during_training_stops_command_and_server(project):
    project.write(simulate_table(rows=2000)).set(model={"n_estimators": 300}, split={"folds": 3})
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")}
    command = [sys.executable, "-m", "foldproof", "run", project.config]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Tried" in line)
        [server] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Interrupted" in process.stderr.read()
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE, 30)
    assert not project.archive.exists()
