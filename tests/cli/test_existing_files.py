"""No command replaces a file at `--to` that is not its own output."""

import os

import pytest
from simulator import simulate_table

from foldproof.scaffold import drafting

USER_CONTENT = b"the user's own file"


@pytest.mark.parametrize(
    ("command", "options", "output_name", "existing_name"),
    [
        ("export", [], "out.zip", "out.zip"),
        ("expectations", [], "out.json", "out.json"),
        ("lineage", [], "out", "out/predictions.parquet"),
        ("report", [], "out.html", "out.html"),
        ("report", ["--index"], "out", "out/index.html"),
    ],
)
def test_command_keeps_existing_file(published_once, cli, tmp_path, command, options, output_name, existing_name):
    existing = tmp_path / existing_name
    existing.parent.mkdir(exist_ok=True)
    existing.write_bytes(USER_CONTENT)
    os.utime(existing, (0, 0))
    result = cli(command, published_once.config, *options, "--to", tmp_path / output_name)
    assert result.code == 2 and "--force" in result.err
    assert existing.read_bytes() == USER_CONTENT


def test_init_keeps_file_created_while_it_reads_the_source(project, cli, tmp_path, monkeypatch):
    config, draft_config = tmp_path / "new.toml", drafting.draft_config

    def create_file_and_draft_config(*arguments):
        config.write_bytes(USER_CONTENT)
        return draft_config(*arguments)

    monkeypatch.setattr(drafting, "draft_config", create_file_and_draft_config)
    project.write(simulate_table(days=45, rows=80))
    result = cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", config)
    assert result.code == 2 and "exists already" in result.err
    assert config.read_bytes() == USER_CONTENT
