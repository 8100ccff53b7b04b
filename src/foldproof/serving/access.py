"""Access control of the HTTP API: where it may listen, and which callers it serves."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from foldproof.exceptions import UsageError

TOKEN_VARIABLE = "FOLDPROOF_API_TOKEN"
_MIN_TOKEN_LENGTH = 16


def open_listener(host: str, port: int, token: str | None) -> socket.socket:
    """Listen on `host` and `port`. An address that other machines can reach requires a `token`."""
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise UsageError(f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN_LENGTH} characters.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not token and not _is_loopback(str(address[0])):
            raise UsageError(
                f"Other machines can reach {host}, so set {TOKEN_VARIABLE} to a secret that callers must send."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port} ({error}). Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def has_bearer_token(authorization: bytes, token: str) -> bool:
    """Return whether the `authorization` header holds `token`. The scheme is case-insensitive (RFC 9110)."""
    scheme, _, credentials = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and secrets.compare_digest(credentials.strip(), token.encode())


@lru_cache(maxsize=16)
def is_loopback_authority(authority: bytes) -> bool:
    """Return whether `authority`, the value of a Host header, names a loopback address."""
    with suppress(ValueError):
        return _is_loopback(urlsplit(f"//{authority.decode('latin-1')}").hostname or "")
    return False


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
