"""`verify`, `export` and `trace` on valid, corrupt and forged archives."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from simulator import DAY, forge_version, get_day, replace_path, set_where, simulate_table
from xgboost.core import Booster, XGBoostError

from foldproof.archive import signing
from foldproof.archive.signing import get_default_key_path, get_trust_roots, load_key
from foldproof.audit.verification import verify_archive
from foldproof.cli import execute
from foldproof.data.arrays import make_row_key
from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import Damaged, UsageError
from foldproof.flows import upkeep
from foldproof.modeling import selection
from foldproof.modeling.calibration import Sigmoid
from foldproof.modeling.evaluation import compute_results
from foldproof.modeling.scoring import Predictions, Scorer
from foldproof.modeling.selection import predict_out_of_fold
from foldproof.storage.base import LocalStore


def get_discrepancies(cli, target, *options):
    result = cli("verify", target, "--json", *options)
    assert result.code == 4, result.out
    return " ".join(result.json["discrepancies"])


def test_valid_archive_verifies_and_replays(published, cli):
    result = cli("verify", published.config, "--replay", "--json")
    assert result.code == 0 and result.json["versions"] == result.json["replayed"] == ["2024-01-24.1"]


def test_moved_archive_needs_no_config_source_prefect_or_write_access(published, tmp_path):
    moved = shutil.move(published.archive, tmp_path / "moved")
    shutil.rmtree(published.directory)
    before = {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['prefect', 'great_expectations', 'imblearn']))\n"
        "sys.addaudithook(lambda event, _: event == 'socket.connect' and sys.exit(9))\n"
        "from foldproof.cli import main; main()"
    )
    process = subprocess.run([sys.executable, "-c", script, "verify", moved], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert before == {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}


def test_verify_names_each_changed_or_deleted_file(published, cli):
    published.get_refusal_message("2023-01-01")
    head = published.open().log.head
    files = sorted(path for path in published.archive.rglob("*") if path.is_file())
    assert len(files) > 50
    for path in files:
        content, name = path.read_bytes(), path.relative_to(published.archive).as_posix()
        middle = len(content) // 2
        path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
        assert name in get_discrepancies(cli, published.archive)
        path.unlink()
        assert name in get_discrepancies(cli, published.archive, "--head", head)
        path.write_bytes(content)
    assert cli("verify", published.archive, "--head", head).code == 0


def test_any_changed_byte_invalidates_entry(published):
    content = (published.archive / "log" / "00000001.json").read_bytes()
    others = [content + b"\n", content.replace(b":", b": ", 1), b"[" * 100_000, b"{}", b""]
    flipped = [content[:n] + bytes([content[n] ^ 1]) + content[n + 1 :] for n in range(len(content))]
    for other in [*others, *flipped]:
        with pytest.raises(Damaged):
            signing.verify_entry("log/00000001.json", other)


def test_entry_from_another_log_breaks_the_chain(published, cli, tmp_path):
    fork = published.copy(tmp_path / "fork")
    for project in (published, fork, published):
        project.get_refusal_message("2023-01-01")
    shutil.copy(fork.archive / "log" / "00000002.json", published.archive / "log")
    assert "00000003.json does not follow log/00000002.json" in get_discrepancies(cli, published.archive)
    with pytest.raises(Damaged, match="does not follow"):
        published.run()


def test_unreferenced_files_are_listed_without_failing(published, cli):
    (published.archive / "partial" / "abc").write_bytes(b"half")
    result = cli("verify", published.archive, "--json")
    assert (result.code, result.json["leftovers"]) == (0, ["partial/abc"])


def test_newer_format_is_rejected(published, cli):
    entry = published.open().log.entries[0].copy_with(format=7)
    (published.archive / "log" / "00000001.json").write_bytes(
        signing.sign_entry(entry, load_key(get_default_key_path()))
    )
    for command in ("verify", "versions"):
        result = cli(command, published.config)
        assert result.code == 2 and "archive format 7" in result.err
    with pytest.raises(UsageError, match="archive format 7"):
        published.run()


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda m, _: b"{not json", "not a valid manifest"),
        (lambda m, _: b"[" * 100_000, "not a valid manifest"),
        (lambda m, _: m.to_bytes() + b" " * 2**26, "larger than"),
        (
            lambda m, _: m.to_bytes().replace(m.evaluated.predictions.encode(), b"../foldproof.toml"),
            "tested.predictions",
        ),
        (lambda m, _: m.to_bytes().replace(m.evaluated.predictions.encode(), b"/etc/hostname"), "tested.predictions"),
        (lambda m, _: replace_path(m, "choice.best", 99), "do not fit together"),
        (lambda m, _: replace_path(m, "days.0.rows", 10**15), "the manifest says"),
        (lambda m, _: replace_path(m, "tested.predictions", m.days[0].index), "do not fit together"),
        (lambda m, _: replace_path(m, "tested.fit.model", m.evaluated.encoder), "not a readable model"),
        (lambda m, _: replace_path(m, "version", "2024-01-24.2"), "not the manifest that"),
    ],
)
def test_verify_reports_corrupt_manifest(published, cli, forge, message):
    forge_version(published, forge)
    assert message in get_discrepancies(cli, published.archive)


def test_link_out_of_the_archive_is_not_followed(published, cli, tmp_path):
    path = published.archive / published.open().read_manifest().evaluated.predictions
    path.symlink_to(shutil.move(path, tmp_path / "outside"))
    assert "is a link" in get_discrepancies(cli, published.archive)


def edit_predictions(manifest, objects, edit):
    """Apply `edit` to the test predictions and update every metric, so that only recomputation shows the forgery."""
    rows = edit(objects.read_frame(manifest.evaluated.predictions))
    calibrations = manifest.choice.winner.calibrations
    results = compute_results(
        Predictions.from_frame(rows), calibrations, manifest.protocol, None, manifest.evaluation_settings, None
    )
    for name in ("scores", "intervals", "alerts"):
        manifest = replace_path(manifest, f"tested.{name}", getattr(results, name))
    return replace_path(manifest, "tested.predictions", objects.add_frame(rows))


def add_synthetic_prediction(manifest, objects):
    easy = {"row": make_row_key(get_day(22), 150), "class": pl.lit(1, pl.Int16), "score_1": 0.99}
    return edit_predictions(manifest, objects, lambda rows: pl.concat([rows, rows[:1].with_columns(**easy)]))


def drop_hardest_row(manifest, objects):
    hardest = pl.col("row").sort_by("class", -pl.col("score_1")).last()
    return edit_predictions(manifest, objects, lambda rows: rows.filter(pl.col("row") != hardest))


def drop_test_day(manifest, objects):
    manifest = edit_predictions(
        manifest, objects, lambda rows: rows.filter(pl.col("row") < make_row_key(get_day(22), 0))
    )
    return replace_path(manifest, "days", [kept for kept in manifest.days if kept.day != get_day(22)])


def inflate_scores(manifest, objects):
    return edit_predictions(manifest, objects, lambda rows: rows.with_columns(score_1=pl.col("class") * 0.9))


def flip_labels(manifest, objects):
    flipped = (pl.col("score_1") > 0.3).cast(pl.Int16).alias("class")
    return edit_predictions(manifest, objects, lambda rows: rows.with_columns(flipped))


def forge_provenance_with_test_row(table_name, column):
    def forge(manifest, objects):
        positive = objects.read_frame(manifest.evaluated.predictions).filter(pl.col("class") == 1)["row"][0]
        rows = objects.read_frame(getattr(manifest.evaluated.fit.lineage, table_name))
        rows = rows.with_columns(set_where(pl.int_range(pl.len()) == 0, column, positive))
        return replace_path(manifest, f"tested.fit.lineage.{table_name}", objects.add_frame(rows))

    return forge


@pytest.mark.parametrize(
    ("forge", "message", "needs_values"),
    [
        (add_synthetic_prediction, "1 are no real row", False),
        (drop_hardest_row, "1 of its rows were left out", False),
        (drop_test_day, "the source had 150 rows on 2024-01-23; 0 are accounted for", False),
        (flip_labels, "labels beside the predictions", False),
        (forge_provenance_with_test_row("provenance", "parent_b"), "not a real training row", False),
        (forge_provenance_with_test_row("neighbor_indices", "voter"), "not a real training row", False),
        (lambda m, _: replace_path(m, "tested.scores.classes.0.average_precision", 0.99), "recorded as 0.99", False),
        (
            lambda m, _: replace_path(m, "tested.alerts.overall.false_alarms", 0),
            "alert counts.overall.false_alarms",
            False,
        ),
        (lambda m, _: replace_path(m, "tested.alerts", None), "alert counts is recorded as None", False),
        (lambda m, _: replace_path(m, "choice.contenders.0.alerts.by_class.0.hits", 999), "recorded as 999", True),
        (
            lambda m, _: replace_path(m, "folds.0.stage.train.last", m.folds[0].split.holdout.first - timedelta(1)),
            "labeled only after",
            False,
        ),
        (lambda m, _: replace_path(m, "tested.fit.sampling.made", [0, 1]), "1 synthetic rows are stated", False),
        (lambda m, _: replace_path(m, "checks.0.status", "failed"), "failed, yet it was published", False),
        (lambda m, _: replace_path(m, "days.0.index", m.days[1].index), "not those that the manifest describes", False),
        (inflate_scores, "gives other scores", True),
        (lambda m, _: replace_path(m, "tested.fit.model", m.folds[0].trials[0].model), "gives other scores", True),
        (lambda m, _: replace_path(m, "tested.matrix", "0" * 64), "test: the matrix that was scored", True),
        (lambda m, _: replace_path(m, "choice.matrices.0", "0" * 64), "fold 1: the matrix that was scored", True),
        (lambda m, _: replace_path(m, "choice.contenders.0.per_fold", [0.99]), "recorded as 0.99", True),
        (
            lambda m, _: replace_path(m, "days.0.values", m.days[-1].values),
            "both trained on and scored|not those",
            True,
        ),
    ],
)
def test_verify_detects_validly_signed_forgery(published, cli, forge, message, needs_values):
    forge_version(published, forge)
    assert re.search(message, get_discrepancies(cli, published.archive))
    shutil.rmtree(published.archive / "values")
    assert cli("verify", published.archive).code == (5 if needs_values else 4)


def test_only_replay_detects_consistent_model_swap(published, cli):
    version = published.load_version()

    def forge(manifest, objects):
        other, evaluated = manifest.folds[0].trials[0].model, manifest.evaluated
        scorer = Scorer.load(objects, evaluated.encoder, other, manifest.choice.winner.calibrations)
        scored = scorer.predict_holdout(version.get_fold(evaluated).holdout)
        return edit_predictions(replace_path(manifest, "tested.fit.model", other), objects, lambda _: scored.to_frame())

    forge_version(published, forge)
    assert cli("verify", published.archive).code == 0
    assert "gives another model" in get_discrepancies(cli, published.archive, "--replay")
    forge_version(published, lambda manifest, _: replace_path(manifest, "software.platform", "Darwin-arm64"))
    other_platform = cli("verify", published.archive, "--replay", "--json")
    assert (other_platform.code, other_platform.json["replayed"]) == (
        5,
        [],
    ) and "not comparable" in other_platform.json["notes"][0]


def forge_calibrations(project, edit):
    """Return a forgery that applies `edit` to each calibration and recomputes everything that depends on it."""
    version = project.load_version()

    def forge(manifest, objects):
        holdouts = [version.get_fold(fold).holdout for fold in manifest.folds]
        out_of_fold = predict_out_of_fold(manifest.folds, holdouts, objects, None, manifest.protocol)
        calibrate = selection.create_calibrator(manifest.protocol)
        forged_selection = selection.select_candidate(
            out_of_fold, lambda *scored: list(map(edit, calibrate(*scored))), manifest.protocol
        )
        manifest = replace_path(manifest, "choice", forged_selection)
        scored = Scorer.load_evaluated(manifest, objects).predict_holdout(version.get_fold(manifest.evaluated).holdout)
        return edit_predictions(manifest, objects, lambda _: scored.to_frame())

    return forge


def test_calibration_within_optimizer_tolerance_verifies(published, cli):
    forge_version(
        published, forge_calibrations(published, lambda best: Sigmoid(best.slope * 1.001, best.intercept - 0.001))
    )
    assert cli("verify", published.archive).code == 0


@pytest.mark.parametrize(("slope_factor", "intercept_shift"), [(1.2, 0), (1, 0.2)])
def test_consistent_but_poor_calibration_fails(published, cli, slope_factor, intercept_shift):
    forge_version(
        published,
        forge_calibrations(
            published, lambda best: Sigmoid(best.slope * slope_factor, best.intercept + intercept_shift)
        ),
    )
    discrepancies = cli("verify", published.archive, "--json").json["discrepancies"]
    assert len(discrepancies) == 2 and all("is no good fit" in problem for problem in discrepancies)


class ReadCountingStore(LocalStore):
    def __init__(self, root):
        super().__init__(root)
        self.reads = []

    def read_bytes(self, name):
        self.reads.append(name)
        return super().read_bytes(name)


def test_each_object_is_read_a_bounded_number_of_times(published):
    published.set(imbalance={"strategies": ["none"]})
    manifests = [published.open().read_manifest(), *(published.publish(get_day(number)) for number in (21, 22))]
    store = ReadCountingStore(published.archive)
    assert len(verify_archive(store, get_trust_roots(None)).versions) == 3
    days = {ref for manifest in manifests for partition in manifest.days for ref in (partition.index, partition.values)}
    assert {store.reads.count(ref) for ref in days} == {2}


def test_export_without_values_verifies_partially(published, cli, tmp_path, monkeypatch):
    exported = cli("export", published.config, "--to", tmp_path / "out.zip", "--json").json
    cli("export", published.config, "--to", tmp_path / "all.zip", "--with-data")
    with zipfile.ZipFile(tmp_path / "out.zip") as zip_file:
        assert "xgboost" in zip_file.read("requirements.txt").decode()
        frames = [pl.read_parquet(zip_file.read(name)) for name in zip_file.namelist() if name.endswith(".parquet")]
        assert not [name for frame in frames for name in frame.columns if name.startswith("x:") or name == "id"]
        assert not any(
            "café" in json.dumps(json.loads(zip_file.read(n)), ensure_ascii=False)
            for n in zip_file.namelist()
            if n.endswith(".json")
        )

    monkeypatch.setenv("FOLDPROOF_HOME", str(tmp_path / "the auditor's machine"))
    assert "not trusted" in get_discrepancies(cli, tmp_path / "out.zip")
    partial = cli("verify", tmp_path / "out.zip", "--key", exported["keys"][0], "--head", exported["head"])
    assert partial.code == 5 and "--with-data" in partial.out and "rebuilding the scored matrices" in partial.out
    assert cli("verify", tmp_path / "all.zip", "--key", exported["keys"][0], "--replay").code == 0
    assert "--with-data" in cli("lineage", tmp_path / "out.zip", "--to", tmp_path / "x").err

    (tmp_path / "cut.zip").write_bytes((tmp_path / "all.zip").read_bytes()[:-500])
    assert cli("verify", tmp_path / "cut.zip").code == 4


def test_trace_of_parent_lists_its_synthetic_rows(published, cli):
    synthetic, frame = published.build_lineage()["synthetic"], simulate_table()
    parent = synthetic["parent_a"][7]
    [trained] = cli("trace", published.config, parent, "--json").json["versions"]
    assert trained["source"] == f"{frame.filter(id=parent)['when'][0].date()}.csv"
    children = np.flatnonzero((synthetic["parent_a"] == parent) | (synthetic["parent_b"] == parent)).tolist()
    assert (trained["roles"][-1]["role"], trained["roles"][-1]["parent_of"]) == ("train", children)
    assert cli("trace", published.config, trained["row"], "--json").json["versions"] == [trained]


def test_trace_of_test_row_shows_no_training_role(published, cli):
    frame = simulate_table()
    [evaluated] = cli("trace", published.archive, frame.filter(get_day(21) == DAY)["id"][0], "--json").json["versions"]
    assert [(role["role"], role["parent_of"]) for role in evaluated["roles"]] == [("not used", [])] * 2 + [("test", [])]


def test_trace_of_synthetic_row_shows_provenance(published, cli):
    synthetic = published.build_lineage()["synthetic"]
    provenance = cli("trace", published.config, "synthetic:7", "--json").json
    assert (int(provenance["parent_a"]), int(provenance["parent_b"]), provenance["step"]) == synthetic.row(7)[:3]
    assert (
        len(provenance["voters"]) == 5
        and "It was used for training only" in cli("trace", published.config, "synthetic:7").out
    )


def test_trace_of_unknown_row_is_usage_error(published, cli):
    assert cli("trace", published.config, "nobody").code == cli("trace", published.config, "synthetic:99999").code == 2


def test_archive_without_log_is_not_verified(published, cli, server):
    key = published.open().log.entries[0].fingerprint
    shutil.rmtree(published.archive / "log")
    result = cli("verify", published.archive, "--json")
    assert (result.code, result.json["status"]) == (5, "empty")
    with connect_to_server(server):
        state = upkeep.verify(str(published.config), return_state=True)
    assert state.is_failed() and "has no entry" in state.message
    assert "signed nothing" in get_discrepancies(cli, published.archive, "--key", key)


@pytest.mark.parametrize("crash", [MemoryError(), XGBoostError("std::bad_alloc"), RuntimeError("no new thread")])
def test_verifier_crash_is_not_reported_as_tampering(published, capsys, monkeypatch, crash):
    def raise_crash(*_, **__):
        raise crash

    monkeypatch.setattr(Booster, "inplace_predict", raise_crash)
    assert execute(["verify", str(published.archive), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["status"] == "error"
