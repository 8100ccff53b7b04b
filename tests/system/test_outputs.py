"""Atomic writes of output files, and their protection against overwriting."""

import stat

import pytest

from foldproof.exceptions import UsageError
from foldproof.system.outputs import write_atomically


def write_output(path, text, force=False):
    with write_atomically(path, force=force, private=True) as temporary_path:
        temporary_path.write_text(text)


def test_previous_private_output_is_replaced(tmp_path):
    output_path = tmp_path / "new" / "out.csv"
    for text in ("monday", "monday", "tuesday", "wednesday"):
        write_output(output_path, text)
    assert output_path.read_text() == "wednesday" and stat.S_IMODE(output_path.stat().st_mode) == 0o600
    assert list(output_path.parent.iterdir()) == [output_path]


def test_edited_or_copied_output_is_replaced_only_with_force(tmp_path):
    edited, copy = tmp_path / "out.csv", tmp_path / "copy.csv"
    write_output(edited, "scores")
    copy.write_text("scores")
    edited.write_text("scores, with notes")
    for path in (edited, copy):
        before = path.read_text()
        with pytest.raises(UsageError, match="--force"):
            write_output(path, "new")
        assert path.read_text() == before
        write_output(path, "new", force=True)
        assert path.read_text() == "new"


def test_file_created_during_write_is_kept(tmp_path):
    output_path = tmp_path / "out.csv"
    with pytest.raises(UsageError), write_atomically(output_path, force=False, private=False) as temporary_path:
        temporary_path.write_text("ours")
        output_path.write_text("theirs")
    assert output_path.read_text() == "theirs" and list(tmp_path.iterdir()) == [output_path]


def test_directory_is_not_replaced_even_with_force(tmp_path):
    with pytest.raises(UsageError, match="not a regular file"):
        write_output(tmp_path, "new", force=True)
