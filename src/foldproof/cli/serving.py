"""The commands that score new rows: `predict` and `api`."""

import os
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from foldproof.cli import output
from foldproof.cli.inspection import Target
from foldproof.cli.output import Flag, Json
from foldproof.exceptions import Refusal, UsageError, format_count

if TYPE_CHECKING:
    from foldproof.archive.reader import Archive
    from foldproof.serving.models import ServingModels
    from foldproof.serving.results import ScoringOptions


def predict(
    config: Target,
    file: Annotated[str, Parameter(allow_leading_hyphen=True)] = "-",
    /,
    *,
    to: Path | None = None,
    version: str | None = None,
    shadow: str | None = None,
    reasons: int = 0,
    allow_unusual: Flag = False,
    force: Flag = False,
    json: Json = False,
) -> int:
    """Score rows with the champion: one output row for each input row, in order.

    Args:
        file: The input file: a local path or an s3:// URL. With "-", score each JSON line on standard input.
        to: The file to write: .csv, .parquet or .jsonl.
        version: Use this version instead of the champion.
        shadow: Add this version's score too, as shadow_score and shadow_alert.
        reasons: The number of top contributing features to list for each score.
        allow_unusual: Score even if a feature is out of distribution, or the state of the history features is stale.
        force: Replace the file at --to even if it is not a previous output.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.serving.results import ScoringOptions

    if (file == "-") != (to is None):
        raise UsageError("Give a FILE and --to OUT; or neither, for JSON lines on standard input and output.")
    options = ScoringOptions(allow_unusual, reasons)
    with closing(open_archive(config)) as archive:
        if to is None:
            return _score_stdin(archive, version, shadow, options)
        from foldproof.serving.models import ServingModels

        models = ServingModels.load(archive, version, shadow)
        _write_scores(models, file, to, options, force=force, as_json=json)
    return 0


def api(
    config: Target,
    /,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    workers: int = 1,
    version: str | None = None,
    shadow: str | None = None,
    allow_unusual: Flag = False,
    shutdown_timeout: float = 5,
) -> None:
    """Score rows over HTTP with the champion, and reload whenever the champion changes.

    Args:
        port: The port to listen on.
        host: The address to listen on. A non-loopback address requires a secret in FOLDPROOF_API_TOKEN.
        workers: The number of processes that score rows.
        version: Use this version instead of the champion.
        shadow: Add this version's score too.
        allow_unusual: Score rows even if the state of the history features is stale.
        shutdown_timeout: The seconds for which requests in progress may continue after SIGTERM or Ctrl-C.
    """
    from foldproof.serving.access import TOKEN_VARIABLE, open_listener
    from foldproof.serving.settings import ApiSettings

    if workers < 1:
        raise UsageError(f"--workers must be at least 1, not {workers}.")
    settings = ApiSettings(str(config), version, shadow, allow_unusual, shutdown_timeout)
    token = os.environ.get(TOKEN_VARIABLE)
    with suppress(KeyboardInterrupt), open_listener(host, port, token) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

        def print_loaded(loaded_version: str) -> None:
            print(f"Scoring with {loaded_version} at {url}/score. Stop with Ctrl-C.", flush=True)

        if workers == 1:
            from foldproof.serving.server import ApiServer

            ApiServer(settings, token, output.print_notice).run(listener, print_loaded)
        else:
            from foldproof.serving.workers import WorkerPool

            pool = WorkerPool("foldproof.cli.api_worker", [dumps(asdict(settings))], listener, output.print_notice)
            pool.run(workers, shutdown_timeout, print_loaded)


def _score_stdin(archive: "Archive", version: str | None, shadow: str | None, options: "ScoringOptions") -> int:
    """Score the JSON lines on standard input, print one response for each, and return the exit code."""
    from foldproof.serving.models import ModelReloader
    from foldproof.serving.requests import score_stream

    exit_code = 0
    with closing(ModelReloader(archive, version, shadow, output.print_notice)) as reloader:
        for response in score_stream(reloader.get_models, sys.stdin.buffer, options):
            if response.problem:
                output.print_notice(response.problem)
                exit_code = Refusal.exit_code
            print(dumps(response.content), flush=True)
    return exit_code


def _write_scores(
    models: "ServingModels", file: str, to: Path, options: "ScoringOptions", *, force: bool, as_json: bool
) -> None:
    """Score `file`, write the scores to `to` and print a summary."""
    from foldproof.serving.batch import require_writable, score_file, write_table
    from foldproof.system.outputs import require_replaceable

    require_writable(to, *filter(Path.exists, [Path(file)]))
    require_replaceable(to, force)
    scored = score_file(models, file, options)
    write_table(scored.frame, to, force)
    predictor, row_count, alert_count = models.main, scored.frame.height, int(scored.frame["alert"].sum())
    summary = {
        "version": predictor.version,
        "rows": row_count,
        "alerts": alert_count,
        "unseen": predictor.unseen,
        "gaps": predictor.gaps,
        "findings": [asdict(warning) for warning in scored.warnings],
        "file": str(to),
    }
    rows, alerts = format_count(row_count, "row"), format_count(alert_count, "alert")
    headline = f"Scored {rows} with {predictor.version}: {alerts}. Wrote {to}."
    output.print_result(as_json, summary, [headline, *(warning.message for warning in scored.warnings)])
