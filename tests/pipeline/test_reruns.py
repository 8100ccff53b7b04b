"""Repeated runs on one archive: cache reuse, changed sources, backfill and pruning."""

import logging
import os
import re

import polars as pl
import pytest
from simulator import DAY, get_day, set_where, simulate_table

from foldproof.exceptions import UsageError
from foldproof.pipeline.runner import Runner
from foldproof.pipeline.source import SourceSnapshot

pytestmark = pytest.mark.slow


class CountingRunner(Runner):
    """A runner that counts the fits and lists the source files that a run reads."""

    def __init__(self):
        super().__init__()
        self.fits = 0

    def log(self, message):
        if match := re.match(r"Fitting (\d+) model", message):
            self.fits += int(match[1])
        elif message.startswith("Trained on"):
            self.fits += 1

    @property
    def files_read(self):
        source = self.find_result(SourceSnapshot).source
        return sorted(source.get_file_name(identity) for identity in source.files_read)


def test_rerun_is_unchanged_even_from_other_files(published):
    first, counter = published.open().read_manifest(), CountingRunner()
    rerun = published.run(runner=counter).as_json()
    assert (rerun["status"], rerun["version"]) == ("unchanged", first.version)
    assert rerun["model_sha256"] == first.model_sha256
    assert (counter.files_read, counter.fits) == ([], 0)
    assert published.write(simulate_table(), "parquet").set(schedule={"cron": "1 1 * * *"}).run().status == "unchanged"
    assert len(published.open().log.entries) == 1


def test_diff_reports_corrected_labels_and_changed_settings(published, cli):
    published.write(
        simulate_table().with_columns(set_where((get_day(15) == DAY) & (pl.col("count") == 0), "event", 1)), daily=True
    )
    assert published.set(model={"max_depth": 3}).publish().version == "2024-01-24.2"
    assert cli("verify", published.config, "--json").json["versions"] == ["2024-01-24.1", "2024-01-24.2"]
    changes = cli("diff", published.config, "2024-01-24.1", "2024-01-24.2", "--json").json
    assert changes["days"] == {"added": [], "removed": [], "changed": []} and not changes["same_model"]
    assert changes["relabelled"]["days"] == ["2024-01-16"]
    assert (changes["settings"], changes["libraries"]) == ({"model.max_depth": [4, 3]}, {})
    assert changes["files"]["changed"] == ["2024-01-16.csv"] and "test.average_precision" in changes["scores"]
    assert "model.max_depth" in cli("diff", published.config, "2024-01-24.1", "2024-01-24.2").out


def test_incremental_run_equals_cold_run(project):
    frame, counter = simulate_table(days=27), CountingRunner()
    project.set(split={"validation": "7d"}, model={"n_estimators": None}, data={"label_delay": "0d"})
    project.set(imbalance={"strategies": ["smote", "none"]})
    project.write(frame.filter(get_day(25) >= DAY), daily=True).publish()
    warm = project.write(frame, daily=True).publish(runner=counter)
    assert (counter.files_read, counter.fits) == (["2024-01-27.csv"], 1)
    assert [validation.rows for validation in warm.validations if validation.suite == "labels"] == [150]
    cold = project.create_sibling("cold").write(frame, daily=True).publish()
    assert (warm.model_sha256, warm.choice, warm.key) == (cold.model_sha256, cold.choice, cold.key)

    # Without synthetic rows in the evaluated model, the diagnostics come from the reused fold.
    assert not warm.evaluated.fit.synthetic_count
    assert get_majority_overlap_checks(warm) == get_majority_overlap_checks(cold) != []


def get_majority_overlap_checks(manifest):
    return [check for check in manifest.checks if check.check == "among_majority"]


def test_file_change_with_same_mtime_is_detected(published):
    path = published.days / "2024-01-16.csv"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b",0\n", b",1\n", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert published.publish().version == "2024-01-24.2"


def test_new_suite_validates_archived_days(published):
    suite = '{"expectations": [{"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "patchy"}}]}'
    (published.directory / "suite.json").write_text(suite)
    assert "'patchy'" in published.set(expectations={"suites": "suite.json"}).get_refusal_message()


def test_corrupt_objects_are_rebuilt(published, cli):
    first = published.open().read_manifest()
    for ref in (first.days[3].values, first.folds[0].trials[0].model):
        (published.archive / ref).write_bytes(b"corrupt")
    published.set(guards={"accept": {"amount": "to have another setting"}})
    assert published.publish().model_sha256 == first.model_sha256
    assert cli("verify", published.config).code == 0


def test_missing_partitions_follow_configured_policy(published, cli):
    complete = published.open().read_manifest()
    for path in sorted(published.days.iterdir())[:14]:
        path.unlink()
    message = published.set(guards={"accept": {"amount": "to have another setting"}}).get_refusal_message()
    assert "2024-01-14" in message or "more" in message
    assert 'vanished = "keep"' in message and '"drop"' in message
    kept = published.set(data={"vanished": "keep"}).publish()
    assert kept.model_sha256 == complete.model_sha256 and get_day(13) in kept.missing_days
    assert published.set(data={"vanished": "refuse"}).run().status == "refused"
    dropped = published.set(data={"vanished": "drop"}, split={"validation": "2d"}).publish()
    assert dropped.evaluated.train.total == 5 * 150
    assert cli("verify", published.config).code == 0


def test_missing_partition_outside_all_windows_is_ignored(published):
    (published.days / "2024-01-01.csv").unlink()
    assert published.run().status == "unchanged"


def test_source_older_than_max_age_is_refused(project):
    project.write(simulate_table(days=26).filter(DAY.dt.weekday() <= 5))  # ends on Friday the 26th
    assert project.run("2024-01-28").status == "published"
    assert "stale: its newest day is 2024-01-26, 3 days before" in project.get_refusal_message("2024-01-29")
    assert project.set(data={"max_age": "3d"}).run("2024-01-29").status == "published"


def test_two_models_cannot_share_an_archive(published):
    with pytest.raises(UsageError, match="holds the model 'sim'"):
        published.set(name="other").run()


def test_backfill_resumes_after_crash(project, cli):
    project.write(simulate_table().filter(get_day(21) != DAY), daily=True)
    arguments = ("backfill", project.config, "--from", "2024-01-21", "--to", "2024-01-24", "--json")

    def crash_in_last_run(line):
        if line.getMessage() == f"Trained on {get_day(11)} to {get_day(18)}":
            raise MemoryError
        return True

    progress = logging.getLogger("foldproof.progress")
    progress.addFilter(crash_in_last_run)
    try:
        crashed = cli(*arguments)
    finally:
        progress.removeFilter(crash_in_last_run)
    assert crashed.code == 1
    assert re.findall(r"(\d+) of them new", crashed.err) == ["23", "0", "0", "0"]
    first_run, *later_runs = map(int, re.findall(r"days \((\d+) new\)", crashed.err))
    assert 0 < sum(later_runs) < first_run
    resumed = cli(*arguments)
    assert resumed.code == 3
    assert [run["status"] for run in resumed.json["nights"]] == ["unchanged", "refused", "unchanged", "published"]
    assert project.open().log.champion is None
    assert cli("backfill", project.config, "--from", "2024-01-24", "--to", "2024-01-21").code == 2


def test_prune_removes_data_of_old_non_champion_versions(project, cli):
    project.write(simulate_table(days=40, rows=60, rate=0.15))
    for number in (18, 28, 39):
        project.publish(get_day(number))
    cli("rollback", project.config, "2024-01-29.1")
    old = project.open().read_manifest("2024-01-19.1")
    pruned = cli("prune", project.config, "--before", "2024-02-05", "--json").json
    assert pruned["versions"] == ["2024-01-19.1"]
    assert not (project.archive / old.days[0].values).exists()
    assert not (project.archive / old.evaluated.fit.lineage.provenance).exists()
    result = cli("verify", project.config, "--replay", "--json")
    assert (result.code, result.json["pruned"], len(result.json["replayed"])) == (0, ["2024-01-19.1"], 2)
    assert cli("export", project.config, "--to", project.directory / "a.zip", "--with-data").code == 0
    assert cli("verify", project.directory / "a.zip").code == 0
    assert "was pruned" in cli("lineage", project.config, "--to", project.directory, "--version", "2024-01-19.1").err
    partial = cli("verify", project.config, "--version", "2024-01-19.1", "--json")
    assert (partial.code, partial.json["status"], partial.json["versions"]) == (5, "partial", [])
    assert "in the future" in cli("prune", project.config, "--before", "2999-01-01").err
    assert project.publish(get_day(18)).version == "2024-01-19.2" and cli("verify", project.config).code == 0
    (project.archive / project.open().read_manifest("2024-01-29.1").days[-1].values).unlink()
    assert cli("verify", project.config).code == 4


def test_runs_signed_by_untrusted_key_are_not_reused(published, cli, monkeypatch, tmp_path):
    key = cli("keys", "new", tmp_path / "other.pem", "--json").json["key"]
    cli("keys", "add", published.config, key)
    monkeypatch.setenv("FOLDPROOF_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("FOLDPROOF_KEY", str(tmp_path / "other.pem"))
    counter = CountingRunner()
    assert published.publish(runner=counter).version == "2024-01-24.2"
    assert (len(counter.files_read), counter.fits) == (24, 3)


def test_id_repeated_with_label_on_another_day_is_refused(project):
    frame = simulate_table()
    unlabeled = frame.filter(get_day(21) == DAY)[:1].with_columns(id=pl.lit(7, pl.Int64))
    project.write(pl.concat([frame, unlabeled.with_columns(event=None)], how="vertical_relaxed"), daily=True).publish()
    unlabeled.with_columns(pl.col("when").dt.offset_by("1d")).write_csv(project.days / "labelled.csv")
    cold = project.create_sibling("cold").set(data={"source": str(project.days)})
    for message in (project.get_refusal_message(), cold.get_refusal_message()):
        assert "two different rows" in message and "2024-01-22.csv" in message and "labelled.csv" in message
