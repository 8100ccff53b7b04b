"""Terminal output. Results go to standard output; progress and errors go to standard error."""

import json
import logging
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

from cyclopts import Parameter

from foldproof.exceptions import FoldproofError, Refusal
from foldproof.exceptions.disclosure import format_private_error
from foldproof.reporting.blocks import Block, Heading, Link, Table

Flag = Annotated[bool, Parameter(negative="")]
Repeated = Annotated[tuple[str, ...], Parameter(negative="")]
Json = Annotated[bool, Parameter(name="--json", negative="", help="Print one JSON object and nothing else.")]


def print_blocks(blocks: list[Block]) -> None:
    """Print the headings, tables, links and paragraphs in `blocks` to standard output."""
    from rich import box, table
    from rich.console import Console

    class QuietConsole(Console):
        """A console that leaves a broken pipe to its caller."""

        def on_broken_pipe(self) -> None:
            """Raise `BrokenPipeError` instead of exiting, since a closed pipe, as with `| head`, is not a failure."""
            raise BrokenPipeError

    console = QuietConsole(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    for block in blocks:
        if isinstance(block, Heading):
            console.print(f"\n{_strip_control_characters(block.text)}", style="bold")
        elif isinstance(block, Table):
            rich_table = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for index, header in enumerate(block.headers):
                rich_table.add_column(
                    header, justify="left" if index < block.text_columns else "right", overflow="fold"
                )
            for row in block.rows:
                rich_table.add_row(*map(_strip_control_characters, row))
            console.print(rich_table)
        elif isinstance(block, Link):
            console.print(f"{block.text}: {block.url}", soft_wrap=True)
        else:
            console.print(_strip_control_characters(block), soft_wrap=True)


def print_result(as_json: bool, value: dict[str, Any], blocks: list[Block]) -> None:
    """Print `value` as one JSON object if `as_json` is set, and otherwise print `blocks`."""
    if as_json:
        print(json.dumps(value, default=str))
    else:
        print_blocks(blocks)


def quote_argument(argument: object) -> str:
    """Quote `argument` for use in a shell command."""
    return shlex.quote(str(argument))


def print_notice(message: str) -> None:
    """Print `message` to standard error."""
    print(_strip_control_characters(message), file=sys.stderr, flush=True)


def report_error(error: FoldproofError, as_json: bool) -> int:
    """Print `error` with its private detail to standard error, and return its exit code.

    With `as_json`, also print it as JSON to standard output, without the private detail.
    """
    print_notice(f"Error: {format_private_error(error)}")
    if as_json:
        findings = [asdict(finding) for finding in error.findings] if isinstance(error, Refusal) else []
        print(json.dumps({"status": "refused" if findings else "error", "message": str(error), "findings": findings}))
    return error.exit_code


@contextmanager
def show_progress() -> Iterator[None]:
    """Print progress messages with the elapsed time to standard error while the context is active."""
    start_time = time.monotonic()

    class ProgressHandler(logging.Handler):
        """A logging handler that prefixes each message with the elapsed seconds."""

        def emit(self, record: logging.LogRecord) -> None:
            """Print `record` to standard error."""
            print_notice(f"{time.monotonic() - start_time:6.1f}s  {record.getMessage()}")

    logger, handler = logging.getLogger("foldproof.progress"), ProgressHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        logger.info("Starting")
        yield
    finally:
        logger.removeHandler(handler)


def _strip_control_characters(text: str) -> str:
    """Replace control characters in `text`, so that a column name cannot inject terminal escape sequences."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)
