"""Prefect artifacts and OpenLineage events of a run."""

import re
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from prefect import get_client
from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from foldproof.archive.reader import Archive
from foldproof.config import Config
from foldproof.exceptions import FoldproofError
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.pipeline.context import RunRequest
from foldproof.reporting.blocks import Block, Heading, Link, Table, escape_markdown, render_markdown
from foldproof.reporting.summary import build_candidate_table, build_check_table, format_summary
from foldproof.schemas.base import parse_version
from foldproof.schemas.outcome import Outcome
from foldproof.storage.s3 import open_config_store
from foldproof.system.paths import get_overview_url_path, get_served_archives

if TYPE_CHECKING:
    from foldproof.reporting.canvas import FigureImage

_VERSIONS_SHOWN = 30


def publish_artifacts(config: Config, outcome: Outcome, figures: list["FigureImage"]) -> None:
    """Publish the report link, versions, guards, candidates, `figures` and summary of `outcome` as artifacts."""
    name, links = config.name, _build_overview_link(config)
    if links and outcome.report:
        outcome = replace(
            outcome, report_url=outcome.report_url or f"{links[0].url}{outcome.report.rpartition('/')[2]}"
        )
    if outcome.report_url:
        links = [Link("Open the report", outcome.report_url), *links]
        create_markdown_artifact(
            render_markdown([*links]), key=_to_artifact_key(f"{name} report"), description=render_markdown([*links])
        )
    publish_version_table(config)
    if outcome.checks:
        guards: list[Block] = [Heading("Guards"), build_check_table(outcome.checks)]
        create_markdown_artifact(render_markdown(guards), key=_to_artifact_key(f"{name} guards"), description="Guards")
    if outcome.manifest:
        table = build_candidate_table(outcome.manifest)
        rows = [dict(zip(table.headers, row, strict=True)) for row in table.rows]
        create_table_artifact(rows, key=_to_artifact_key(f"{name} candidates"), description="Candidates")
    for figure in figures:
        create_image_artifact(figure.url, description=escape_markdown(figure.description))
    images = "".join(f"\n![{escape_markdown(figure.description)}]({figure.url})\n" for figure in figures)
    create_markdown_artifact(
        render_markdown(format_summary(outcome)) + images,
        key=_to_artifact_key(f"{name} summary"),
        description="Summary",
    )


def publish_summary(name: str, blocks: list[Block]) -> None:
    """Publish `blocks` as the Markdown artifact `<name>-summary`."""
    create_markdown_artifact(render_markdown(blocks), key=_to_artifact_key(f"{name} summary"), description="Summary")


def publish_version_table(config: Config) -> None:
    """Publish a table of the newest versions and their states. An archive error here does not fail the run."""
    with suppress(FoldproofError), closing(Archive(open_config_store(config), config)) as archive:
        log = archive.log
        names = sorted(log.versions, key=parse_version, reverse=True)[:_VERSIONS_SHOWN]
        states = dict.fromkeys(log.approvals, "approved") | dict.fromkeys(log.champions, "previous champion")
        states[log.champion or ""] = "champion, pinned" if log.pinned else "champion"
        rows = [[name, states.get(name, ""), f"{log.versions[name].entry.time:%Y-%m-%d %H:%M}"] for name in names]
        champion = f"The champion is {log.champion}." if log.champion else "There is no champion."
        blocks: list[Block] = [
            champion,
            *_build_overview_link(config),
            Table(["version", "state", "published (UTC)"], rows, 3),
        ]
        create_markdown_artifact(
            render_markdown(blocks), key=_to_artifact_key(f"{config.name} versions"), description=champion
        )


def clear_earlier_attempts() -> None:
    """Delete the artifacts of this flow run's previous attempts.

    After a Retry they would look current. The archive keeps their content.
    """
    if flow_run.run_count > 1:
        with get_client(sync_client=True) as client:
            artifact_filter = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run.id]}})
            for artifact in client.read_artifacts(artifact_filter=artifact_filter):
                client.delete_artifact(artifact.id)


def _build_overview_link(config: Config) -> list[Link]:
    """Return a link to the archive's overview if `serve` serves it, or else an empty list."""
    is_served = get_served_archives().get(config.name) == config.archive_location
    return [Link("Open the overview", get_overview_url_path(config.name))] if is_served else []


def _to_artifact_key(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def run_with_lineage_events(
    config: Config, request: RunRequest, job: str, run_pipeline: Callable[[], Outcome]
) -> Outcome:
    """Call `run_pipeline`, with OpenLineage START and COMPLETE or FAIL events of `job` if `config` enables them."""
    if not (config.openlineage.file or config.openlineage.url):
        return run_pipeline()
    from foldproof.reporting.openlineage import emit_event

    emit = partial(emit_event, from_frames=[request.rows is not None, request.labels is not None], job=job)

    # A retry keeps Prefect's id, but is a new run to OpenLineage.
    run_id = str(uuid.uuid5(uuid.UUID(flow_run.id), str(flow_run.run_count)))
    emit(config, run_id, "START")
    try:
        outcome = run_pipeline()
    except BaseException as error:
        emit(
            config,
            run_id,
            "FAIL",
            error=str(to_shareable_error(error)) if isinstance(error, Exception) else type(error).__name__,
        )
        raise
    if outcome.status == "refused":
        emit(config, run_id, "FAIL", error=outcome.message)
    else:
        emit(config, run_id, "COMPLETE", outcome.dataset)
    return outcome
