"""The `keys` commands, which manage the keys that sign the log."""

from contextlib import closing
from pathlib import Path

from cyclopts import App

from foldproof.cli import output
from foldproof.cli.inspection import Target
from foldproof.cli.output import Json
from foldproof.exceptions import UsageError
from foldproof.reporting.blocks import Table

keys = App(name="keys", help="List, add and retire the keys that may sign the log.", version_flags=[])


@keys.command(name="list")
def list_keys(config: Target, /, *, json: Json = False) -> None:
    """List the log's keys with their state (`admitted` means authorized), and whether this machine trusts them."""
    from foldproof.archive.reader import open_archive

    with closing(open_archive(config)) as archive:
        log = archive.log
        states = dict.fromkeys((entry.fingerprint for entry in log.entries), "lost")
        states |= dict.fromkeys(sorted(set().union(*log.approvals.values())), "approved earlier")
        states |= dict.fromkeys(log.approvers, "may approve")
        states |= dict.fromkeys(sorted(log.admitted), "admitted") | dict.fromkeys(sorted(log.retired), "retired")
        untrusted_keys = {entry.fingerprint for entry in archive.untrusted.values()}
    rows = [[key, state, "not trusted here" if key in untrusted_keys else ""] for key, state in states.items()]
    output.print_result(json, {"keys": states}, [Table(["fingerprint", "state", ""], rows, 3)])


@keys.command
def new(path: Path | None = None, /, *, json: Json = False) -> None:
    """Generate a key pair, which an authorized key can then add.

    Args:
        path: The file for the private key. Default: this machine's own key.
    """
    from foldproof.archive.signing import generate_key, get_key_path

    path = path or get_key_path(None)
    if path.exists():
        raise UsageError(f"{path} exists already. Name another file.")
    key = generate_key(path).fingerprint
    output.print_result(
        json, {"key": key, "path": str(path)}, [f"Wrote {path} and its public key, with the fingerprint {key}"]
    )


@keys.command
def add(config: Path, key: str, /, *, reason: str = "", json: Json = False) -> None:
    """Authorize another key to sign the log, given as its fingerprint or public key file."""
    from foldproof.archive.maintenance import add_key
    from foldproof.config import load_config

    added = add_key(load_config(config), key, reason)
    output.print_result(json, {"added": added}, [f"Added the key {added}"])


@keys.command
def retire(config: Path, key: str, /, *, reason: str = "", json: Json = False) -> None:
    """Revoke a key's permission to sign. Its existing signatures stay valid."""
    from foldproof.archive.maintenance import retire_key
    from foldproof.config import load_config

    retired = retire_key(load_config(config), key, reason)
    output.print_result(json, {"retired": retired}, [f"Retired {retired}"])


@keys.command
def recover(config: Path, /, *, reason: str, json: Json = False) -> None:
    """Continue the log under a new key after every authorized key is lost. `verify` reports the discontinuity."""
    from foldproof.archive import maintenance
    from foldproof.config import load_config

    key = maintenance.recover_from_key_loss(load_config(config), reason)
    output.print_result(json, {"key": key}, [f"The log continues under {key}. Tell your auditors that fingerprint."])
