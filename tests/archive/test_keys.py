"""Signing keys: storage, trust, admission, retirement and recovery."""

import pytest
from simulator import simulate_table

from foldproof.archive.signing import generate_key, get_default_key_path, load_key
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.exceptions import UsageError
from foldproof.schemas.events import KeyAddedEvent


@pytest.fixture
def second_key(tmp_path):
    path = tmp_path / "keys" / "second.pem"
    return path, generate_key(path).fingerprint


def append_refusal(project):
    project.get_refusal_message("2023-01-01")


def test_key_is_private_and_outside_the_archive(published):
    assert get_default_key_path().stat().st_mode & 0o777 == 0o600
    assert not any(b"PRIVATE" in path.read_bytes() for path in published.archive.rglob("*") if path.is_file())


def test_key_inside_archive_is_rejected(published):
    with pytest.raises(UsageError, match="inside the archive"):
        published.set(archive={"key": "archive/key.pem"}).run()


def test_world_readable_key_is_rejected(project, second_key):
    second_key[0].chmod(0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        project.set(archive={"key": str(second_key[0])}).run()


def test_unknown_signer_is_untrusted_until_configured(project, second_key, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FOLDPROOF_KEY", str(second_key[0]))
        project.write(simulate_table()).publish()
        assert cli("verify", project.config).code == 0
        # Admitting the reader's own key does not make the signer trusted.
        assert cli("keys", "add", project.config, generate_key(get_default_key_path()).fingerprint).code == 0
    result = cli("verify", project.config)
    assert result.code == 4 and second_key[1] in result.out
    assert cli("verify", project.archive, "--key", second_key[1]).code == 0
    assert cli("verify", project.archive, "--key", next(second_key[0].parent.glob("*.pub"))).code == 0
    assert cli("verify", project.set(archive={"trust": [second_key[1]]}).config).code == 0


def test_key_option_replaces_local_trust_roots(published, second_key, cli):
    assert cli("verify", published.config, "--key", second_key[1]).code == 4


def test_malformed_key_option_is_usage_error(published, cli):
    assert cli("verify", published.config, "--key", "nonsense").code == 2


def test_key_can_write_only_while_admitted(published, second_key, cli):
    first = load_key(get_default_key_path()).fingerprint
    with pytest.raises(UsageError, match=f"has not admitted the key {second_key[1]}"):
        append_refusal(published.set(archive={"key": str(second_key[0])}))
    assert "only admitted key" in cli("keys", "retire", published.set(archive={"key": None}).config, first).err
    assert cli("keys", "add", published.config, second_key[1]).code == 0
    append_refusal(published.set(archive={"key": str(second_key[0])}))
    assert cli("keys", "retire", published.config, first).code == 0
    assert cli("verify", published.archive, "--key", first).code == 0
    assert cli("keys", "list", published.archive, "--json").json["keys"] == {
        first: "retired",
        second_key[1]: "admitted",
    }
    with pytest.raises(UsageError, match="has not admitted"):
        append_refusal(published.set(archive={"key": None}))
    assert "was retired" in cli("keys", "recover", published.config, "--reason", "trying").err


def test_verify_rejects_entry_signed_by_unadmitted_key(published, second_key, cli):
    with open_writer(load_config(published.config), key_from=lambda _: load_key(second_key[0])) as archive:
        archive.append(KeyAddedEvent(key=second_key[1]), "admitting myself")
    first = load_key(get_default_key_path()).fingerprint
    result = cli("verify", published.archive, "--key", first, "--key", second_key[1])
    assert result.code == 4 and "had not admitted" in result.out


def test_key_recovery_leaves_visible_break(published, cli, monkeypatch, tmp_path):
    old = load_key(get_default_key_path()).fingerprint
    monkeypatch.setenv("FOLDPROOF_HOME", str(tmp_path / "new machine"))
    with pytest.raises(UsageError, match="keys recover"):
        published.run()
    assert not get_default_key_path().exists()
    new = cli("keys", "recover", published.config, "--reason", "the disk died", "--json").json["key"]
    append_refusal(published)
    assert cli("verify", published.archive, "--key", old).code == 4
    result = cli("verify", published.archive, "--key", old, "--key", new)
    assert result.code == 0 and "Break in the log at log/00000002.json" in result.out and "the disk died" in result.out
