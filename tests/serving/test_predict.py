"""Scoring of files, frames and JSONL streams with `predict`."""

import io
import json
import os
import resource
import shutil
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from simulator import DAY, IN_TEST, Project, get_day, set_where, simulate_table

import foldproof
from foldproof.archive.signing import get_default_key_path

ROWS = simulate_table().filter(IN_TEST)


@pytest.fixture(scope="module")
def expected(published_once):
    """Return the scores that the run's evaluation gave the test rows."""
    predictions = published_once.build_lineage()["predictions"]
    return ROWS["id"].replace_strict(predictions["row_id"], predictions["score"]).to_list()


@pytest.mark.parametrize(("source", "destination"), [("csv", "parquet"), ("parquet", "csv")])
def test_file_scores_match_evaluation_in_input_order(published_once, cli, expected, tmp_path, source, destination):
    shuffled = ROWS.reverse().drop("event").select(pl.all().name.to_uppercase())
    getattr(shuffled[:, ::-1], f"write_{source}")(tmp_path / f"in.{source}")
    assert (
        cli("predict", published_once.archive, tmp_path / f"in.{source}", "--to", tmp_path / f"out.{destination}").code
        == 0
    )
    out = getattr(pl, f"read_{destination}")(tmp_path / f"out.{destination}")
    assert (
        out.columns == ["ID", "WHEN", "WHO", "score", "alert", "version"] and out["score"].to_list() == expected[::-1]
    )
    threshold = published_once.open().read_manifest().choice.winner.calibrations[0].threshold
    assert (out["alert"] == (out["score"] >= threshold)).all() and 0 < out["alert"].sum() < out.height


def test_polars_scores_match_evaluation(published_once, expected):
    model = foldproof.load(published_once.config)
    assert model.predict(ROWS)["score"].to_list() == expected
    assert [model.predict(ROWS[n : n + 1])["score"].item() for n in range(80)] == expected[:80]
    assert model.predict(ROWS[:0]).shape == (0, 3) and not model.unseen


def test_pandas_scores_match_evaluation(published_once, expected):
    model, pandas = foldproof.load(published_once.config), ROWS.to_pandas().set_index("id")
    for frame in (pandas, pandas.convert_dtypes(), pandas.astype({"shop": "category"})):
        assert model.predict(frame)["score"].tolist() == expected
        assert [model.predict(frame[n : n + 1])["score"].item() for n in range(80)] == expected[:80]
    assert model.predict(pandas[:5]).index.equals(pandas.index[:5])
    assert not model.unseen


@pytest.mark.parametrize("rows", [3, 300])
def test_unseen_category_counts_as_missing_and_is_reported(published_once, rows, caplog):
    model = foldproof.load(published_once.config)
    missing = model.predict(ROWS[:rows].with_columns(shop=None), allow_unusual=True)
    assert model.predict(ROWS[:rows].with_columns(shop=pl.lit("new")), allow_unusual=True).equals(missing)
    assert model.unseen == {"shop": rows} and "'shop'" in caplog.text


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame.rename({"amount": "amnt"}), "no column 'amount'.*Did you mean 'amnt'"),
        (lambda frame: frame.with_columns(set_where(pl.int_range(pl.len()) == 2, "signal", np.inf)), "row 3.*infinite"),
        (lambda frame: frame.with_columns(signal=1e39), "too large"),
        (lambda frame: frame.with_columns(set_where(pl.int_range(pl.len()) == 1, "count", "many")), "row 2.*text in"),
    ],
)
def test_bad_input_is_refused_by_name(published_once, rows, corrupt, message):
    with pytest.raises(foldproof.Refusal, match=message):
        foldproof.load(published_once.config).predict(corrupt(ROWS[:rows]))


def test_stream_responds_to_each_line_immediately(published_once, expected):
    command = [sys.executable, "-m", "foldproof", "predict", published_once.config, "-"]
    lines = ROWS[:2].write_ndjson().splitlines()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        responses = []
        for line in (lines[0], "{broken", '{"amount": 1}', lines[1], json.dumps(json.loads(lines[1]) | {"shop": "x"})):
            print(line, file=process.stdin, flush=True)
            responses.append(json.loads(process.stdout.readline()))
    assert [response["score"] for response in responses[:4]] == [expected[0], None, None, expected[1]]
    assert (
        responses[0]["id"] == ROWS["id"][0] and "Line 3" in responses[2]["error"] and responses[4]["unseen"] == ["shop"]
    )
    assert process.returncode == 3


def test_shadow_adds_a_second_score(published, cli, expected, monkeypatch):
    published.set(model={"max_depth": 2}, promotion="manual").publish()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(ROWS[:1].write_ndjson().encode())))
    response = cli("predict", published.config, "--shadow", "2024-01-24.2").json
    assert response["score"] == expected[0]
    assert response["shadow_score"] == foldproof.load(published.config, "2024-01-24.2").predict(ROWS[:1])["score"][0]


def test_untrusted_signer_is_refused(published, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(foldproof.Damaged, match="not trusted"):
        patch.setenv("FOLDPROOF_HOME", str(tmp_path / "elsewhere"))
        foldproof.load(published.archive)


def test_swapped_model_is_refused(published):
    manifest = published.open().read_manifest()
    (published.archive / manifest.evaluated.fit.model).write_bytes(
        (published.archive / manifest.folds[0].trials[0].model).read_bytes()
    )
    with pytest.raises(foldproof.Damaged, match="has changed"):
        foldproof.load(published.archive)


def test_csv_output_escapes_formulas(published, cli, tmp_path):
    ROWS[:3].with_columns(who=pl.Series(["=1+1", "-5", "@sum"])).write_csv(tmp_path / "in.csv")
    cli("predict", published.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["who"].to_list() == ["'=1+1", "-5", "'@sum"]


def test_output_replaces_previous_output_but_no_input(published, cli, tmp_path):
    ROWS[:3].write_csv(tmp_path / "in.csv")
    cli("predict", published.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv")
    for destination, code in (
        (tmp_path / "in.csv", 2),
        (published.days / "2024-01-03.csv", 2),
        (tmp_path / "out.csv", 0),
    ):
        assert cli("predict", published.config, tmp_path / "in.csv", "--to", destination).code == code


@pytest.mark.parametrize(
    "json_member", ['"amount": 1' + "0" * 50, '"amount": Infinity', '"shop": "\\ud800"', '"shop": [1, "a"]']
)
def test_stream_continues_after_invalid_value(published_once, cli, monkeypatch, json_member):
    good = ROWS[:1].write_ndjson()
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{good.rstrip()[:-1]}, {json_member}}}\n{good}".encode()))
    )
    bad, after = map(json.loads, cli("predict", published_once.config).out.splitlines())
    assert (bad["id"], bad["score"]) == (after["id"], None) and "Line 1: column" in bad["error"] and after["score"] > 0


def simulate_edge_cases():
    """Simulate categories that readers convert, timestamps beyond float32 precision, and anomalies in the test days."""
    rows = simulate_table().drop("signal", "patchy")
    random, event = np.random.default_rng(1), rows["event"].to_numpy()

    def sample_predictive_words(*words):
        return pl.Series(words).gather(
            np.where(random.random(len(event)) < 0.5 * event, 0, random.integers(len(words), size=len(event)))
        )

    stamps = 4e12 + random.normal(event * 200, 100).round()
    return rows.with_columns(
        shop=sample_predictive_words("web", "fuel", "café"),
        branch=sample_predictive_words("00501", "10001", "1e3", "2.50"),
        large=sample_predictive_words("t", "f"),
        region=sample_predictive_words("NA", "EU", "AS"),
        stamp=np.where(random.random(len(event)) < 0.1, -1, stamps),
        serial=2**60 + random.integers(10**6, size=len(event)),
    ).with_columns(
        set_where((get_day(20) == DAY) & (pl.col("id") % 9 == 0), "amount", None),
        set_where((get_day(21) == DAY) & (pl.col("id") % 2 == 0), "shop", pl.col("shop").str.to_uppercase()),
    )


EDGE_CASE_ROWS = simulate_edge_cases().filter(IN_TEST)


@pytest.fixture(scope="module")
def edge_case_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("awkward") / "project").write(simulate_edge_cases())
    project.publish()
    return project


def score_stdin(cli, monkeypatch, project, rows):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows.write_ndjson().encode())))
    return [json.loads(line) for line in cli("predict", project.config).out.splitlines()]


def test_edge_case_rows_score_equally_in_every_interface(edge_case_project, cli, monkeypatch, tmp_path):
    predictions = edge_case_project.build_lineage()["predictions"]
    expected = EDGE_CASE_ROWS["id"].replace_strict(predictions["row_id"], predictions["score"]).to_list()
    EDGE_CASE_ROWS.with_columns(large=pl.col("large") == "t").write_csv(tmp_path / "in.csv")
    pandas, model = pd.read_csv(tmp_path / "in.csv"), foldproof.load(edge_case_project.config)
    assert (pandas["branch"].dtype, pandas["large"].dtype, pandas["region"].isna().any()) == (float, bool, True)
    assert model.predict(pandas)["score"].tolist() == expected
    assert model.predict(pandas[:20])["score"].tolist() == expected[:20]
    assert cli("predict", edge_case_project.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv").code == 0
    assert pl.read_csv(tmp_path / "out.csv")["score"].to_list() == expected
    responses = score_stdin(cli, monkeypatch, edge_case_project, pl.from_pandas(pandas))
    assert [response["score"] for response in responses] == expected
    assert not model.unseen and not any("unusual" in response for response in responses)


def test_large_numbers_keep_their_signal_through_oversampling_and_replay(edge_case_project, cli):
    model, manifest = foldproof.load(edge_case_project.config), edge_case_project.open().read_manifest()
    low, high = (
        model.predict(EDGE_CASE_ROWS.with_columns(stamp=4e12 + offset), allow_unusual=True)["score"].mean()
        for offset in (0, 300)
    )
    assert high > 3 * low
    synthetic = edge_case_project.build_lineage()["synthetic"]
    stamp = dict(simulate_edge_cases().select("id", "stamp").iter_rows())
    a, b = (np.array([stamp[parent] for parent in synthetic[name]]) for name in ("parent_a", "parent_b"))
    assert (
        synthetic.height
        and synthetic["stamp"].to_list() == np.rint(a + synthetic["step"].to_numpy() * (b - a)).tolist()
    )
    assert [check.columns for check in manifest.checks if check.check == "rounding"] == [["serial"]]
    assert cli("verify", edge_case_project.config, "--replay", "--json").json["replayed"] == [manifest.version]


def test_missing_values_are_imputed_and_reported(edge_case_project, cli, monkeypatch, tmp_path):
    model, rows = foldproof.load(edge_case_project.config), EDGE_CASE_ROWS.filter(get_day(22) == DAY)
    trained = simulate_edge_cases().filter(DAY.is_between(get_day(11), get_day(18)))
    first = pl.int_range(pl.len()) < 5
    incomplete = rows.with_columns(
        set_where(first, "amount", None), set_where(first, "shop", "new"), set_where(first, "large", None)
    )
    imputed = rows.with_columns(
        set_where(first, "amount", trained["amount"].quantile(0.5, "lower")),
        *(set_where(first, name, trained[name].mode().min()) for name in ("shop", "large")),
    )
    assert model.predict(incomplete).equals(model.predict(imputed))
    assert (model.gaps, model.unseen) == ({"amount": 5, "large": 5}, {"shop": 5})
    incomplete.write_csv(tmp_path / "in.csv")
    command = "predict", edge_case_project.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv"
    assert cli(*command, "--json").json["gaps"] == model.gaps and "'amount' had 5 missing values" in cli(*command).out
    assert [response.get("gaps") for response in score_stdin(cli, monkeypatch, edge_case_project, incomplete[4:6])] == [
        ["amount", "large"],
        None,
    ]


@pytest.mark.parametrize(
    ("column", "values", "problem"),
    [
        ("amount", pl.lit(None, pl.Float64), "is missing"),
        ("amount", pl.col("amount") * 100, "seems to be in another unit"),
        ("amount", pl.col("amount") / 100, "seems to be in another unit"),
        ("amount", pl.when(pl.col("id") % 10 == 0).then("amount"), "is missing in"),
        ("amount", pl.lit(0.0), "is constant"),
        ("amount", pl.when(pl.int_range(pl.len()) == 50).then("amount").otherwise(20.0), "is constant"),
        ("amount", -pl.col("amount"), "has changed sign"),
        ("shop", pl.lit("fuel"), "is constant"),
        ("shop", pl.col("shop") + "-v2", "has unseen categories"),
        ("shop", pl.when(pl.col("id") % 10 == 0).then("shop").otherwise(pl.lit("new")), "has unseen categories"),
    ],
)
def test_out_of_distribution_batch_is_refused(edge_case_project, cli, monkeypatch, tmp_path, column, values, problem):
    model, rows = foldproof.load(edge_case_project.config), EDGE_CASE_ROWS[-100:].with_columns(values.alias(column))
    with pytest.raises(foldproof.Refusal, match=f"'{column}' {problem}"):
        model.predict(rows)
    assert model.predict(rows, allow_unusual=True)[:99].equals(model.predict(rows[:99]))
    rows.write_csv(tmp_path / "in.csv")
    command = "predict", edge_case_project.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv", "--json"
    refused = cli(*command)
    assert (refused.code, refused.json["findings"][0]["columns"]) == (3, [column])
    assert not (tmp_path / "out.csv").exists()
    assert problem in cli(*command, "--allow-unusual").json["findings"][0]["message"]
    responses = score_stdin(cli, monkeypatch, edge_case_project, pl.concat([rows, rows[:20], EDGE_CASE_ROWS[-1:]]))
    assert [column] in [response.get("unusual") for response in responses[99:-1]] and "unusual" not in responses[-1]


def test_attack_is_scored_and_its_alert_rate_reported(edge_case_project, cli, tmp_path):
    simulate_edge_cases().filter(event=1).with_columns(pl.col("amount") * 3).write_csv(tmp_path / "in.csv")
    result = cli("predict", edge_case_project.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv", "--json")
    assert result.code == 0 and "alert_rate" in [finding["check"] for finding in result.json["findings"]]


def test_collapsed_alert_rate_is_reported(edge_case_project, caplog):
    model, rows = foldproof.load(edge_case_project.config), simulate_edge_cases()
    rows_without_alert = rows.filter(~model.predict(rows)["alert"])
    assert "rows alert" not in caplog.text
    assert not model.predict(rows_without_alert)["alert"].any() and "0.0% of the rows alert" in caplog.text


def test_batch_that_matches_one_training_day_is_scored(project):
    anomalies = {
        "count": pl.lit(0),
        "amount": -pl.col("amount"),
        "signal": pl.when(pl.col("id") % 10 == 0).then("signal"),
    }
    project.write(
        simulate_table().with_columns(set_where(get_day(12) == DAY, name, values) for name, values in anomalies.items())
    ).publish()
    assert foldproof.load(project.config).predict(ROWS.with_columns(**anomalies)).height == ROWS.height


def test_corrupt_champion_error_gives_working_remedy(published, cli, tmp_path):
    manifest = published.open().read_manifest()
    (published.archive / manifest.evaluated.fit.model).write_bytes(b"damaged")
    ROWS.write_csv(tmp_path / "in.csv")
    predict = "predict", published.config, tmp_path / "in.csv", "--to", tmp_path / "out.csv"
    remedies = ("Restore that file", "--as-of 2024-01-24`", "another version")
    for command in (
        predict,
        ("promote", published.config, "--reason", "test"),
        ("rollback", published.config, "--version", manifest.version),
    ):
        result = cli(*command)
        assert result.code == foldproof.Damaged.exit_code
        assert all(part in result.err for part in (manifest.version, manifest.evaluated.fit.model, *remedies))
    published.run("2024-01-24")
    assert cli(*predict).code == 0
    (published.archive / published.open().get_published_event(manifest.version).manifest).unlink()
    assert f"The version {manifest.version} cannot be used" in cli(*predict, "--version", manifest.version).err


def test_output_inside_archive_is_rejected(published, cli, tmp_path):
    ROWS.write_csv(tmp_path / "in.csv")
    destination = published.archive / "log" / "x.csv"
    assert (
        "among the files" in cli("predict", published.config, tmp_path / "in.csv", "--to", destination, "--force").err
    )
    assert not destination.exists()


def test_category_that_pandas_reads_as_missing_logs_warning(published_once, caplog):
    foldproof.load(published_once.config).predict(pd.read_csv(io.StringIO(ROWS.write_csv())))
    assert "keep_default_na=False" in caplog.text


@pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet"])
def test_only_unedited_previous_output_is_replaced(edge_case_project, cli, tmp_path, file_format):
    EDGE_CASE_ROWS.write_csv(tmp_path / "in.csv")
    own_output, unrecorded, other_file = (
        tmp_path / f"{name}.{file_format}" for name in ("ours", "unrecorded", "theirs")
    )
    polars_format = file_format.replace("jsonl", "ndjson")

    def run_predict(destination, *options):
        return cli("predict", edge_case_project.config, tmp_path / "in.csv", "--to", destination, *options).code

    assert (run_predict(own_output), run_predict(own_output), stat.S_IMODE(own_output.stat().st_mode)) == (0, 0, 0o600)
    scores = getattr(pl, f"read_{polars_format}")(own_output)
    shutil.copy(own_output, unrecorded)
    assert run_predict(unrecorded) == 2
    getattr(scores[:10], f"write_{polars_format}")(extract := tmp_path / f"extract.{file_format}")
    assert run_predict(extract) == 2 and getattr(pl, f"read_{polars_format}")(extract).height == 10
    for path, content in (
        (other_file, scores.with_columns(pl.col("score") * 0.9)),
        (other_file, scores.with_columns(note=pl.lit("checked"))),
        (own_output, scores[:10]),
        *([] if file_format == "jsonl" else [(other_file, scores.select("score", "alert").clear())]),
    ):
        getattr(content, f"write_{polars_format}")(path)
        os.utime(path, (0, 0))
        before = path.read_bytes()
        assert run_predict(path) == 2 and path.read_bytes() == before
    assert (run_predict(other_file, "--force"), run_predict(tmp_path / "in.csv", "--force")) == (0, 2)


@pytest.mark.parametrize("is_home_empty", [False, True])
def test_predict_keeps_older_extract_of_scores(edge_case_project, cli, tmp_path, monkeypatch, is_home_empty):
    EDGE_CASE_ROWS.write_csv(tmp_path / "in.csv")
    command = "predict", edge_case_project.config, tmp_path / "in.csv", "--to"
    assert cli(*command, tmp_path / "scores.csv").code == 0
    pl.read_csv(tmp_path / "scores.csv").filter("alert").write_csv(extract := tmp_path / "alerts.csv")
    os.utime(extract, (0, 0))
    expected = extract.read_bytes()
    if is_home_empty:
        monkeypatch.setenv("FOLDPROOF_KEY", str(get_default_key_path()))
        monkeypatch.setenv("FOLDPROOF_HOME", str(tmp_path / "empty_home"))
    result = cli(*command, extract)
    assert result.code == 2 and "--force" in result.err
    assert extract.read_bytes() == expected


def test_nested_and_oversized_lines_stay_within_resource_limits(published_once, expected):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (1_500 * 2**20, 1_500 * 2**20))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    good = ROWS[:1].write_ndjson().encode()
    nested = [good.rstrip()[:-1] + b', "%s": %s1%s}\n' % (name, b"[" * 900, b"]" * 900) for name in (b"shop", b"id")]
    command = [sys.executable, "-m", "foldproof", "predict", published_once.config]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, preexec_fn=set_resource_limits, **pipes) as process:
        process.stdin.writelines([*nested * 10, *[b"[" * 2**20] * 1_600])
        out, _ = process.communicate(b"\n" + good)
    *nested_responses, oversized, after = map(json.loads, out.splitlines())
    assert len(nested_responses) == 20 and all("nested" in response["error"] for response in nested_responses)
    assert "Line 21: It is longer than the limit" in oversized["error"] and after["score"] == expected[0]
