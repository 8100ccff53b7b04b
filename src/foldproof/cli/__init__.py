"""The command-line interface. Commands import their dependencies lazily, so that `--help` starts quickly."""

import gc
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cyclopts import App, CycloptsError, Group, Parameter

from foldproof.cli import audit, inspection, management, output, scaffold, serving, training
from foldproof.cli.keys import keys
from foldproof.exceptions import FoldproofError, UsageError
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.system.processes import configure_allocators


def _require_local_path(_: object, value: object) -> None:
    """Reject a URL in a path argument: s3://bucket/file would be parsed as a directory named "s3:"."""
    if isinstance(value, Path) and re.match(r"[a-z]\w+:/", str(value)):
        raise UsageError("A config, a key or the output of --to is a file on this machine, not a URL.")


app = App(
    name="foldproof",
    help="Nightly retraining of rare-event models, with scores that an auditor can check.",
    default_parameter=Parameter(validator=_require_local_path),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: dict[str, list[Callable[..., int | None]]] = {
    "Train": [training.demo, scaffold.init, training.run, training.ingest, training.serve, training.backfill],
    "Use and manage": [
        serving.predict,
        serving.api,
        management.promote,
        management.rollback,
        management.approve,
        management.accept,
        management.prune,
        management.erase,
    ],
    "Inspect the archive": [
        inspection.monitor,
        inspection.report,
        inspection.versions,
        inspection.diff,
        inspection.log,
        inspection.lineage,
        inspection.expectations,
    ],
    "Audit": [audit.verify, audit.trace, audit.export, audit.check],
}
for _group_index, (_title, _commands) in enumerate(_COMMANDS.items()):
    _group = Group(_title, sort_key=_group_index)
    for _command_index, _command in enumerate(_commands):
        # `--version` after a command names a version of the model.
        app.command(_command, group=_group, sort_key=_command_index, version_flags=[])
keys.group = (_group,)
app.command(keys)


def execute(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code."""
    try:
        exit_code = app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        return output.report_error(UsageError(f"{error} See `foldproof --help`."), "--json" in arguments)
    except BrokenPipeError:
        return 0
    except KeyboardInterrupt:
        output.report_error(FoldproofError("Interrupted. The archive is intact."), "--json" in arguments)
        return 128 + signal.SIGINT
    except SystemExit:
        raise
    except BaseException as error:  # A polars panic does not derive from Exception.
        return output.report_error(to_shareable_error(error), "--json" in arguments)
    return exit_code if isinstance(exit_code, int) else 0


def main() -> None:
    """Run the command in `sys.argv` and exit the process with its exit code."""
    # Importing the libraries creates millions of long-lived objects, which the cycle collector need not scan.
    gc.set_threshold(200_000, 20, 20)
    configure_allocators()
    exit_code = execute(sys.argv[1:])
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    # All output is flushed. Interpreter shutdown takes a second, and after Ctrl-C it waits for running fits.
    os._exit(exit_code)
