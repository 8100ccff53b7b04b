"""OpenLineage events for a run or an ingestion."""

import glob
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

import attr
from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.facet_v2 import RunFacet, error_message_run, schema_dataset
from sqlalchemy.exc import ArgumentError

from foldproof.config import Config
from foldproof.config.types import S3_SCHEME, is_database
from foldproof.exceptions import UsageError
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.sources.resolver import get_alias, resolve_address

_PORTS = {"postgres": 5432, "mysql": 3306, "mssql": 1433, "oracle": 1521, "redshift": 5439}
_SCHEMES = {"postgresql": "postgres", "mariadb": "mysql"}
PRODUCER = "urn:foldproof"


def get_dataset_name(address: str, table: str | None, directory: Path) -> tuple[str, str]:
    """Return the OpenLineage namespace and name of a source.

    A glob is named after its directory, and a query after its database.
    """
    if address.startswith(S3_SCHEME):
        bucket, _, key = address.removeprefix(S3_SCHEME).partition("/")
        return S3_SCHEME + bucket, str(_get_glob_root(key)) if key else "/"
    if not is_database(address):
        return "file", str((directory / _get_glob_root(address).expanduser()).resolve())

    from sqlalchemy import make_url

    url = make_url(address)
    kind = _SCHEMES.get(url.get_backend_name(), url.get_backend_name())
    if kind == "sqlite":
        return f"sqlite:{(directory / (url.database or '')).resolve()}", table or "main"
    if kind == "postgres" and table and "." not in table:
        table = f"public.{table}"
    port = url.port or _PORTS.get(kind)
    host = f"{url.host or 'localhost'}:{port}" if port else url.host
    return f"{kind}://{host}", ".".join(filter(None, (url.database, table)))


def _get_glob_root(pattern: str) -> Path:
    return Path(*takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts))


@attr.define
class RowsFacet(RunFacet):
    """Real and synthetic rows in each partition."""

    version: str
    partitions: list[dict[str, Any]]

    @staticmethod
    def _get_schema() -> str:
        return "urn:foldproof:facet:rows:1"


def emit_event(
    config: Config,
    run_id: str,
    state: str,
    dataset: DatasetRecord | None = None,
    error: str | None = None,
    *,
    from_frames: Sequence[bool],
    job: str = "nightly",
) -> None:
    """Send a run event to the configured transports. A failure is only logged, so that it cannot fail the run."""
    settings, namespace = config.openlineage, config.openlineage.namespace
    facets: dict[str, Any] = {}
    inputs, outputs = _list_inputs(config, from_frames), []
    if error:
        facets["errorMessage"] = error_message_run.ErrorMessageRunFacet(error, "python", producer=PRODUCER)
    if isinstance(dataset, Manifest):
        facets["foldproof_rows"] = RowsFacet(dataset.version, _list_partitions(dataset), producer=PRODUCER)
    if dataset:
        fields = [schema_dataset.SchemaDatasetFacetFields(column.name, column.kind) for column in dataset.columns]
        inputs[0].facets = {"schema": schema_dataset.SchemaDatasetFacet(fields, producer=PRODUCER)}
        output = "model" if isinstance(dataset, Manifest) else "archive"
        outputs.append(OutputDataset(namespace, f"{config.name}.{output}"))
    event = RunEvent(
        eventType=RunState(state),
        eventTime=datetime.now(UTC).isoformat(),
        run=Run(run_id, facets),
        job=Job(namespace, f"{job}.{config.name}"),
        inputs=inputs,
        outputs=outputs,
        producer=PRODUCER,
    )
    transports: list[dict[str, Any]] = []
    if settings.file:
        transports.append({"type": "file", "log_file_path": str(config.resolve_path(settings.file)), "append": True})
    if settings.url:
        key = os.environ.get("OPENLINEAGE_API_KEY")
        # The client joins its endpoint to this, which drops the last path segment unless it ends in a slash.
        url = settings.url.rstrip("/") + "/"
        auth = {"auth": {"type": "api_key", "apiKey": key}} if key else {}
        transports.append({"type": "http", "url": url, "retry": {"total": 1}, **auth})
    for transport in transports:
        try:
            client = OpenLineageClient(
                config={"transport": transport, "facets": {"source_code_location": {"disabled": True}}}
            )
            client.emit(event)
            client.close()
        except Exception as failure:
            problem = "The OpenLineage event was not delivered by %s (%s)."
            logging.getLogger("foldproof.progress").warning(problem, transport["type"], type(failure).__name__)


def _list_inputs(config: Config, from_frames: Sequence[bool]) -> list[InputDataset]:
    """List the row source and any label source.

    A frame, an `env:` source or an invalid address is named after the model.
    """
    inputs = []
    for role, table, is_frame in zip(("days", "labels"), (config.data, config.labels), from_frames, strict=True):
        if table:
            name = config.openlineage.namespace, f"{config.name}.{role}"
            if not (is_frame or get_alias(table)):
                with suppress(UsageError, ArgumentError, ValueError):
                    name = get_dataset_name(resolve_address(table), table.table, config.resolve_path("."))
            inputs.append(InputDataset(*name))
    return inputs


def _list_partitions(manifest: Manifest) -> list[dict[str, Any]]:
    trained = [
        {
            "name": f"{record.split.name}: {fit.candidate.name}",
            "role": "train",
            "real": record.train.total - fit.removed_count,
            "synthetic": fit.synthetic_count,
        }
        for record, fit in manifest.list_fits()
    ]
    roles = [*((fold, "validation") for fold in manifest.folds), (manifest.evaluated, "test")]
    return trained + [
        {"name": record.split.name, "role": role, "real": record.holdout.total, "synthetic": 0}
        for record, role in roles
    ]
