"""Signing keys, signed log entries and the rules of trust.

The private key is stored outside the archive. A key is not trusted merely because the archive contains it.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from pydantic import ValidationError
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SignatureError
from securesystemslib.signer import CryptoSigner, SSlibKey

from foldproof.config import Config
from foldproof.exceptions import Damaged, UsageError
from foldproof.schemas.base import get_ref_digest
from foldproof.schemas.events import (
    FORMAT,
    ApprovalRuleEvent,
    ApprovedEvent,
    KeyAddedEvent,
    LogEntry,
    compute_fingerprint,
)
from foldproof.system.paths import get_home_path

MAX_ENTRY_BYTES = 16 * 2**20
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_STATEMENT = "https://in-toto.io/Statement/v1"
_PREDICATE = "urn:foldproof:log-entry"


def create_verifier(public: str) -> SSlibKey:
    """Create a signature verifier for the hex-encoded Ed25519 key `public`."""
    return SSlibKey(compute_fingerprint(public), "ed25519", "ed25519", {"public": public})


@dataclass(frozen=True)
class SigningKey:
    """An Ed25519 private key that signs log entries."""

    private: Ed25519PrivateKey

    @property
    def public(self) -> str:
        """The public key, hex-encoded."""
        return self.private.public_key().public_bytes_raw().hex()

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the public key."""
        return compute_fingerprint(self.public)

    @property
    def signer(self) -> CryptoSigner:
        """A DSSE signer for this key."""
        return CryptoSigner(self.private, create_verifier(self.public))


def get_default_key_path() -> Path:
    """Return the signing key's default path in the home directory."""
    return get_home_path() / "keys" / "signing.pem"


def get_key_path(config: Config | None) -> Path:
    """Return the signing key's path: `FOLDPROOF_KEY`, else `key` in [archive], else the default."""
    if configured_path := os.environ.get("FOLDPROOF_KEY"):
        return Path(configured_path).expanduser()
    return config.resolve_path(config.archive.key) if config and config.archive.key else get_default_key_path()


def load_key(path: Path) -> SigningKey:
    """Load the signing key at `path`, which other users must not be able to read."""
    try:
        if path.stat().st_mode & 0o077:
            raise UsageError(f"Other users can read the signing key {path}. Run: chmod 600 {path}")
        private = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise UsageError(f"Cannot read the signing key {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        private = None
    if not isinstance(private, Ed25519PrivateKey):
        raise UsageError(f"{path} is not an Ed25519 private key in PEM form without a password.")
    return SigningKey(private)


def generate_key(path: Path) -> SigningKey:
    """Generate a key at `path` and write its public key to the same directory. An existing key is loaded instead."""
    pem = serialization.Encoding.PEM
    private = Ed25519PrivateKey.generate()
    try:
        if path.exists():
            return load_key(path)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as temporary_file, suppress(FileExistsError):
            temporary_file.write(
                private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            )
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            os.link(temporary_file.name, path)
        key = load_key(path)
        public = key.private.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        path.with_name(f"{key.fingerprint[:16]}.pub").write_bytes(public)
    except OSError as error:
        raise UsageError(f"Cannot write the signing key {path}: {error.strerror}.") from None
    return key


def get_entry_path(sequence: int) -> str:
    """Return the path of log entry `sequence` within an archive."""
    return f"log/{sequence:08d}.json"


def sign_entry(entry: LogEntry, key: SigningKey) -> bytes:
    """Sign `entry` with `key` and return the DSSE envelope as canonical JSON."""
    envelope = Envelope(_build_statement(entry), _PAYLOAD_TYPE, {})
    envelope.sign(key.signer)
    return _dump_canonical_json(envelope.to_dict())


def verify_entry(name: str, content: bytes) -> LogEntry:
    """Parse the entry file `name`, and verify that the key it names signed exactly `content`.

    Whether that key is trusted is for the caller to decide.
    """
    try:
        envelope = Envelope.from_dict(json.loads(content))
        statement = json.loads(envelope.payload)
        predicate = statement["predicate"]
        envelope.verify([create_verifier(predicate["signer"])], 1)
        if predicate["format"] > FORMAT:
            raise UsageError(
                f"{name} is in archive format {predicate['format']}, and this foldproof reads up to "
                f"format {FORMAT}. Upgrade foldproof."
            )
        entry = LogEntry.model_validate(predicate, by_alias=True, by_name=False)
    except SignatureError:
        raise Damaged(f"{name} has changed: its signature does not match.") from None
    except (ValidationError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{name} has changed: it is not a signed log entry.") from None
    # The signature covers the payload only, so the bytes around it must be the one canonical form.
    if content != _dump_canonical_json(envelope.to_dict()) or len(envelope.signatures) != 1:
        raise Damaged(f"{name} has changed: its envelope is not in canonical form.")
    if envelope.payload_type != _PAYLOAD_TYPE or statement.get("subject") != _list_subjects(entry):
        raise Damaged(f"{name} is not a statement about the files that it names.")
    return entry


def _list_subjects(entry: LogEntry) -> list[dict[str, Any]]:
    """List the in-toto subjects of `entry`: the files that it references or, without any, its signing key."""
    files = [{"name": ref, "digest": {"sha256": get_ref_digest(ref)}} for ref in entry.list_refs()]
    return files or [{"name": "signer", "digest": {"sha256": entry.fingerprint}}]


def _build_statement(entry: LogEntry) -> bytes:
    predicate = entry.model_dump(mode="json")
    return _dump_canonical_json(
        {"_type": _STATEMENT, "subject": _list_subjects(entry), "predicateType": _PREDICATE, "predicate": predicate}
    )


def _dump_canonical_json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def get_trust_roots(config: Config | None, keys: Sequence[str] = ()) -> set[str]:
    """Return the fingerprints that trust starts from: `keys`, or by default this machine's and the config's."""
    if keys:
        return {resolve_fingerprint(key, Path.cwd()) for key in keys}
    # A public key file remains when a key is retired or lost, and its old entries still count.
    trusted = {resolve_fingerprint(str(path), path.parent) for path in get_default_key_path().parent.glob("*.pub")}
    if (signing_key := get_key_path(config)).is_file():
        trusted.add(load_key(signing_key).fingerprint)
    if config:
        trusted.update(resolve_fingerprint(key, config.resolve_path(".")) for key in config.archive.trust)
    return trusted


def resolve_fingerprint(key: str, directory: Path) -> str:
    """Return the fingerprint of `key`, which is a fingerprint or a public key's path relative to `directory`."""
    if re.fullmatch(r"[0-9a-fA-F]{64}", key):
        return key.lower()
    try:
        public = load_pem_public_key((directory / Path(key).expanduser()).read_bytes())
    except (OSError, ValueError, UnsupportedAlgorithm):
        public = None
    if not isinstance(public, Ed25519PublicKey):
        raise UsageError(f"{key} is neither a fingerprint of 64 hex digits nor an Ed25519 public key file (.pub).")
    return compute_fingerprint(public.public_bytes_raw().hex())


def find_untrusted_entries(entries: Iterable[LogEntry], trusted: set[str]) -> list[LogEntry]:
    """Return the entries signed neither by a `trusted` key nor by one that those admitted or listed as approver."""
    trusted, approvers = set(trusted), set[str]()
    untrusted = []
    for entry in entries:
        if isinstance(entry.event, ApprovedEvent) and entry.fingerprint in approvers:
            continue
        if entry.fingerprint not in trusted:
            untrusted.append(entry)
        elif isinstance(entry.event, KeyAddedEvent):
            trusted.add(entry.event.key)
        elif isinstance(entry.event, ApprovalRuleEvent):
            approvers = set(entry.event.keys)
    return untrusted


def format_trust_hint(key: str) -> str:
    """Return the instructions for trusting the fingerprint `key`."""
    return (
        f"If you have confirmed elsewhere that the key {key} is its owner's, give it with --key, "
        "or list it under `trust` in [archive]."
    )
