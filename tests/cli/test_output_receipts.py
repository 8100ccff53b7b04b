"""File permissions of row values, and the output files that a command may replace."""

import os
import stat
import subprocess
import sys
import zipfile

import pytest
from simulator import simulate_table

from foldproof.archive.writer import open_writer
from foldproof.config import load_config

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "foldproof"]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_file_modes(directory):
    return {get_mode(file) for file in directory.iterdir()}


@pytest.fixture
def permissive_umask():
    previous_umask = os.umask(0)
    yield
    os.umask(previous_umask)


def test_files_with_row_values_are_owner_only(published, cli, tmp_path, permissive_umask):
    fresh = published.create_sibling("fresh").set(data={"source": str(published.days)})
    fresh.publish()
    assert (get_mode(fresh.archive / "values"), get_file_modes(fresh.archive / "values")) == (0o700, {0o600})
    assert get_file_modes(fresh.archive / "log") == get_file_modes(fresh.archive / "objects") == {0o644}
    cli("lineage", fresh.config, "--to", tmp_path / "lineage")
    cli("export", fresh.config, "--to", tmp_path / "all.zip", "--with-data")
    assert get_file_modes(tmp_path / "lineage") == {get_mode(tmp_path / "all.zip")} == {0o600}


@pytest.mark.parametrize(
    ("initial_mode", "directory_mode", "file_mode"),
    [(0o755, 0o700, 0o600), (0o750, 0o700, 0o600), (0o2775, 0o2770, 0o640)],
)
def test_writer_restricts_values_directory_to_owner_and_setgid_group(
    published, initial_mode, directory_mode, file_mode
):
    values = published.archive / "values"
    for path in values.iterdir():
        path.chmod(0o644)
    values.chmod(initial_mode)
    with open_writer(load_config(published.config)) as archive:
        archive.store.write("values/new", b"rows")
    assert (get_mode(values), get_file_modes(values)) == (directory_mode, {file_mode})


def test_reader_without_values_access_gets_partial_results(published, tmp_path):
    # Without these two capabilities, directory permissions apply to root as to any user.
    drop_capabilities = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []

    def run_command(*arguments):
        return subprocess.run([*drop_capabilities, *COMMAND, *arguments], capture_output=True, text=True)

    (published.archive / "values").chmod(0)
    verified, lineage = (
        run_command("verify", published.archive),
        run_command("lineage", published.archive, "--to", tmp_path / "out"),
    )
    (published.archive / "values").chmod(0o700)
    assert verified.returncode == 5, verified.stderr
    assert lineage.returncode == 2 and "You may not read values/" in lineage.stderr


def test_export_replaces_only_previous_export_of_same_archive(published, cli, tmp_path):
    to, other = tmp_path / "out.zip", published.copy(tmp_path / "other")
    with zipfile.ZipFile(to, "w") as unrelated_zip:
        unrelated_zip.writestr("photo.jpg", "mine")
    user_content = to.read_bytes()
    assert "--force" in cli("export", published.config, "--to", to).err and to.read_bytes() == user_content
    assert cli("export", published.config, "--to", to, "--force").code == 0
    cli("promote", published.config, "--reason", "test")
    assert cli("export", published.config, "--to", to, "--with-data").code == 0
    own_export = to.read_bytes()
    assert "another archive" in cli("export", other.config, "--to", to).err
    assert "being read" in cli("export", to, "--to", to, "--force").err and to.read_bytes() == own_export


def test_export_keeps_previous_export_with_more_values(published, cli, tmp_path):
    export = "export", published.config, "--to", (to := tmp_path / "out.zip")
    published.publish("2024-01-20")
    assert cli(*export, "--with-data").code == cli(*export, "--with-data").code == 0
    export_with_data = to.read_bytes()
    assert "not made --with-data" in cli(*export).err and to.read_bytes() == export_with_data
    assert cli("prune", published.config, "--before", "2024-01-21").code == 0
    assert "no longer has them" in cli(*export, "--with-data").err and to.read_bytes() == export_with_data
    assert cli(*export, "--force").code == 0 and to.read_bytes() != export_with_data


@pytest.mark.parametrize("options", [[], ["--with-data"]])
def test_archive_with_only_refusals_is_exported(project, cli, tmp_path, options):
    project.write(simulate_table().with_columns(status="event")).get_refusal_message()
    assert cli("export", project.config, "--to", tmp_path / "out.zip", *options).code == 0
    result = cli("verify", tmp_path / "out.zip", "--json").json
    assert (result["discrepancies"], result["head"]) == ([], project.open().log.head)
    assert cli("log", tmp_path / "out.zip").out == cli("log", project.config).out


def test_lineage_writes_nothing_if_one_output_is_user_file(published, cli, tmp_path):
    user_file = tmp_path / "out" / "predictions.parquet"
    user_file.parent.mkdir()
    user_file.write_bytes(b"mine")
    lineage = ("lineage", published.config, "--to", user_file.parent)
    assert (
        cli(*lineage).code == 2
        and list(user_file.parent.iterdir()) == [user_file]
        and user_file.read_bytes() == b"mine"
    )
    assert cli(*lineage, "--force").code == cli(*lineage).code == 0 and user_file.read_bytes() != b"mine"


def test_edited_report_is_not_replaced(published, cli, tmp_path):
    report = ("report", published.config, "--to", page := tmp_path / "page.html")
    assert cli(*report).code == cli(*report).code == 0
    page.write_bytes(edited := page.read_bytes() + b"<p>My notes</p>")
    assert cli(*report).code == 2 and page.read_bytes() == edited
    assert cli(*report, "--force").code == 0 and page.read_bytes() != edited


def test_output_inside_archive_is_rejected_even_with_force(published, cli):
    page = published.open().get_published_event().report
    for command, to in (("export", "log/00000001.json"), ("report", page), ("lineage", "values")):
        assert "among the files" in cli(command, published.config, "--to", published.archive / to, "--force").err
    assert cli("verify", published.config, "--json").json["leftovers"] == []


def test_command_waiting_for_lock_logs_once(published):
    with open_writer(load_config(published.config)):
        process = subprocess.Popen(
            [*COMMAND, "promote", published.config, "--reason", "test"], stderr=subprocess.PIPE, text=True
        )
        while (line := process.stderr.readline()) and "Waiting for another command" not in line:
            pass
        assert line and process.poll() is None
    assert "Waiting" not in process.communicate()[1] and process.returncode == 0
