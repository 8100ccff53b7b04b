"""Nightly retraining of rare-event models, with scores that an auditor can check."""

import os
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from foldproof.exceptions import Damaged, FoldproofError, Refusal, Unavailable, UsageError

if TYPE_CHECKING:
    from foldproof.schemas.outcome import Outcome
    from foldproof.serving.predictor import Predictor

__all__ = ["Damaged", "FoldproofError", "Refusal", "Unavailable", "UsageError", "ingest", "load", "run"]

# The libraries read these variables at import time. Values that the user has set take precedence.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")


def run(
    config: str | Path,
    as_of: date | str | None = None,
    reason: str = "",
    *,
    data: object = None,
    labels: object = None,
    decisions: object = None,
) -> "Outcome":
    """Run the training pipeline once as a Prefect flow. A refused run returns an outcome instead of raising.

    `data`, `labels` and `decisions` are pandas or polars frames that replace the sources of those config sections.
    """
    return _run_flow(config, as_of, reason, (data, labels, decisions), train=True)


def ingest(
    config: str | Path,
    as_of: date | str | None = None,
    reason: str = "",
    *,
    data: object = None,
    labels: object = None,
    decisions: object = None,
) -> "Outcome":
    """Validate and archive new rows and labels without training. The arguments and outcome are those of `run`."""
    return _run_flow(config, as_of, reason, (data, labels, decisions), train=False)


def _run_flow(
    config: str | Path, as_of: date | str | None, reason: str, frames: tuple[object, object, object], *, train: bool
) -> "Outcome":
    from foldproof.deployments.local import run_nightly

    try:
        return run_nightly(Path(config), as_of, reason, frames, train=train)
    except FoldproofError as error:
        if error.private_detail:
            error.add_note(error.private_detail)
        raise


def load(config_or_archive: str | Path, version: str | None = None) -> "Predictor":
    """Load the champion, or `version`, after verifying it against a manifest that a trusted key signed."""
    from foldproof.serving import predictor

    return predictor.load_predictor(config_or_archive, version)
