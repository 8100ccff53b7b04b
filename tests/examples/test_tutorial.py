"""Runs the commands of docs/tutorial.md and compares their output with the page."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from simulator import ROOT

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL | re.MULTILINE)


def mask_digits(text):
    """Replace each number in `text` with 0, because another processor may give other digits."""
    return re.sub(r" +", " ", re.sub(r"\d+", "0", text))


def test_tutorial_commands_print_documented_output(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = ""
    for kind, block in BLOCKS:
        if kind == "toml":
            with Path("airport/foldproof.toml").open("a") as config:
                config.write(f"\n{block}")
        elif kind == "sh":
            for _, _, program, *arguments in map(shlex.split, block.splitlines()):
                if program == "python":
                    monkeypatch.setattr(sys, "argv", arguments)
                    runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
                else:
                    result = cli(*arguments)
                    assert result.code == 0, result.out + result.err
                    printed += result.out
        else:
            files = [*Path("airport").glob("*/2013-05-31.csv"), *Path("airport").glob("scores.csv")]
            written = "".join(path.read_text() for path in files) if kind == "csv" else printed
            for expected_line in block.replace("...", "").splitlines():
                assert mask_digits(expected_line) in mask_digits(written)
    assert "The evidence of 4 versions holds" in printed
