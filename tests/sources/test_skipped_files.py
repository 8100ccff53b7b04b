"""Files that are skipped because of their names are reported."""

import logging

import pytest
from simulator import simulate_chargebacks, simulate_table

from foldproof.exceptions import Refusal
from foldproof.pipeline.runner import PROGRESS_LOGGER
from foldproof.sources.files import find_files

SKIPPED_NAMES = ("_late.csv", "_staging/a.csv", "a.tmp.csv", "export.json", "notes.txt", "~a.csv")
MARKER_NAMES = ("_SUCCESS", "_committed_12", "_metadata", ".a.csv.crc", "a.csv.md5", "~$a.xlsx", ".git/config")


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("id\n1\n")


def get_skipped_messages(outcome):
    return [finding.message for finding in outcome.findings if finding.check == "skipped_files"]


def test_skipped_names_exclude_markers_and_archive(tmp_path):
    create_files(tmp_path, ["a.csv", "archive/index.html", *SKIPPED_NAMES, *MARKER_NAMES])
    [file] = find_files(".", tmp_path, str(tmp_path / "archive"))
    assert file.skipped_names == SKIPPED_NAMES


def test_skipped_names_in_bucket(store, tmp_path):
    for name in ["a.csv", *SKIPPED_NAMES, *MARKER_NAMES]:
        store.files.pipe_file(f"team/skipped/{name}", b"id\n1\n")
    [file] = find_files("s3://team/skipped", tmp_path)
    assert file.skipped_names == SKIPPED_NAMES


def test_glob_reports_only_its_matches(tmp_path):
    create_files(tmp_path, ["a.csv", "_late.csv", "export.json"])
    [file] = find_files("*.csv", tmp_path)
    assert file.skipped_names == ("_late.csv",)


def test_source_without_data_files_names_skipped_files(tmp_path):
    create_files(tmp_path, ["export.json"])
    with pytest.raises(Refusal, match=r"Skipped because of their names: export\.json"):
        find_files(".", tmp_path)


def test_run_reports_skipped_files_of_both_sources(project):
    project.write(simulate_table().drop("event")).write_labels(simulate_chargebacks(simulate_table()))
    create_files(project.directory, ["days/_late.csv", "days/_SUCCESS", "labels/export.json"])
    outcome = project.run()
    events, labels = get_skipped_messages(outcome)
    assert events.startswith("[data] source: 1 file was skipped: _late.csv.")
    assert labels.startswith("[labels] source: 1 file was skipped: export.json.")
    assert outcome.status == "published"


def test_unchanged_run_logs_newly_skipped_file(published, caplog):
    create_files(published.days, ["_late.csv"])
    with caplog.at_level(logging.INFO, PROGRESS_LOGGER.name):
        assert published.run().status == "unchanged"
    assert "1 file was skipped: _late.csv" in caplog.text
