"""Exceptions for expected failures, with their exit codes, and helpers that format their messages.

The `disclosure` module defines what a message may contain.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

# The escapes that `repr` produces for wide spaces, no-break spaces and joiners, which are valid in column names.
_ESCAPED_SPACE = re.compile(r"\\\\|\\(?:x(a0)|u(1680|200[0-9acd]|202f|205f|3000))")


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with the `singular` or `plural` phrase, like "1 day", "2 days" or "2 rows are"."""
    words = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {words}"


def unescape_spaces(message: str) -> str:
    """Replace the `repr` escapes of Unicode spaces and joiners in `message` with the characters themselves."""

    def decode_escape(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2]
        return chr(int(code, 16)) if code else escape[0]

    return _ESCAPED_SPACE.sub(decode_escape, message)


@dataclass(frozen=True)
class Finding:
    """A problem that a check reported. The message never contains a row's values or id."""

    check: str
    columns: tuple[str, ...]
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", unescape_spaces(self.message))


class FoldproofError(Exception):
    """A failure whose message says what happened, where, and how to fix it."""

    exit_code = 1
    private_detail = ""  # see `with_private_detail`

    def __str__(self) -> str:
        return unescape_spaces(super().__str__())

    def with_private_detail(self, detail: str) -> Self:
        """Attach `detail`, which may quote source values and is shown only in the user's terminal, and return self."""
        self.private_detail = detail
        return self


class UsageError(FoldproofError):
    """An error in the command, its config or its environment."""

    exit_code = 2


class Unavailable(FoldproofError):
    """A failure of the object store or the cluster. It implies nothing about the data or the archive."""

    exit_code = 2
    is_transient = False  # whether the same request may succeed on a retry


class MissingExtraError(UsageError, Unavailable):
    """An error for an optional dependency that is not installed."""


class Refusal(FoldproofError):
    """A refusal to continue because the data is invalid or failed a guard. `findings` holds the reasons."""

    exit_code = 3

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(finding.message for finding in self.findings)


class Damaged(FoldproofError):
    """An error for a corrupt archive: its contents do not match its signed log."""

    exit_code = 4


class EmptySourceError(Refusal):
    """A refusal because a source exists but has no rows."""

    @classmethod
    def from_message(cls, message: str) -> "EmptySourceError":
        """Create it with one finding of the check `source`."""
        return cls(Finding("source", (), message))


def create_refusal(check: str, message: str, *columns: str) -> Refusal:
    """Return a `Refusal` with one finding of `check` about `columns`."""
    return Refusal(Finding(check, columns, message))


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the item of `known` closest to `name`, or lists them all if none is close."""
    by_casefold = {option.casefold(): option for option in known}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=3)
    # Transposed letters are the most likely typo.
    matches.sort(key=lambda option: sorted(option) != sorted(name.casefold()))
    if matches:
        return f"Did you mean {by_casefold[matches[0]]!r}?"
    return f"Known: {format_list(by_casefold.values(), max_items=20)}."


def format_list(names: Iterable[str], max_items: int = 5) -> str:
    """Join the first `max_items` of `names` with commas, and append the count of the remainder."""
    items = list(names)
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix
