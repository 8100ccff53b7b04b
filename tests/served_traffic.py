"""Posting of the history project's rows, and reading of what an ingestion signed."""

import polars as pl
from replicas import ROWS, deliver_days, list_day_rows, post

from foldproof.archive.reader import open_archive
from foldproof.archive.served import iter_served_batches
from foldproof.monitoring.report import build_monitoring_report


def serve_rows(replicas, rows, version=None):
    """Post `rows` as one list to a new replica, and return the responses."""
    return post(replicas.start(version), rows)


def ingest_day(project, day_index, rows=ROWS, status="ingested"):
    """Deliver `rows` up to the day `day_index`, ingest them, and return the outcome."""
    outcome = deliver_days(project, day_index, rows).run_ingestion()
    assert outcome.status == status, outcome.findings
    return outcome


def serve_and_ingest_day(replicas, day_index):
    """Post all rows of the day `day_index` and ingest it. Return the responses and the outcome."""
    return serve_rows(replicas, list_day_rows(day_index)), ingest_day(replicas.project, day_index)


def get_skew_metrics(outcome):
    """Return the metrics of the comparison that `outcome` committed."""
    return outcome.ingestion.serving.comparison.metrics


def find_check(outcome, name):
    """Return the check `name` of `outcome`, or None."""
    return next((check for check in outcome.checks if check.check == name), None)


def read_signed_predictions(project):
    """Return both tables of all signed predictions, with their `version`."""
    archive = open_archive(project.config)
    read_frame = archive.objects.read_frame
    frames = [
        read_frame(batch.scores).hstack(read_frame(batch.values)).with_columns(version=pl.lit(batch.version))
        for batch in iter_served_batches(archive)
    ]
    return pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()


def monitor_project(project):
    """Return what `monitor --json` prints."""
    return build_monitoring_report(open_archive(project.config), 8).as_json()
