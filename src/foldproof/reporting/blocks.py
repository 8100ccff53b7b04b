"""Format-independent blocks of plain text, and their rendering as Markdown."""

import re
from dataclasses import dataclass

# Also what GitHub-flavored Markdown would turn into a link: "http://", "www." and "a@b.c".
_MARKUP = re.compile(r"[\\`*_\[\]<>|#!~&$]")
_LINKS = re.compile(r"(?i)(?=://)|(?<=www)(?=\.)|(?=@)")


@dataclass(frozen=True)
class Heading:
    """A section heading."""

    text: str


@dataclass(frozen=True)
class Table:
    """A table of plain-text values."""

    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the columns after these hold numbers


@dataclass(frozen=True)
class Link:
    """A hyperlink."""

    text: str
    url: str


Block = Heading | Table | Link | str


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally, on one line and without automatic links."""
    unlinked = _LINKS.sub("\u2060", " ".join(text.split()))
    return _MARKUP.sub(r"\\\g<0>", unlinked)


def render_markdown(blocks: list[Block]) -> str:
    """Render `blocks` as a Markdown document."""
    return "\n\n".join(map(_render_block, blocks)) + "\n"


def _render_block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"### {escape_markdown(block.text)}"
    if isinstance(block, Link):
        return f"[{escape_markdown(block.text)}](<{block.url}>)"
    if isinstance(block, Table):
        alignments = [":--" if index < block.text_columns else "--:" for index in range(len(block.headers))]
        lines = [map(escape_markdown, block.headers), alignments, *(map(escape_markdown, row) for row in block.rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return escape_markdown(block)
