"""The audit commands: `verify`, `trace`, `export` and `check`."""

import re
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from foldproof.cli import output
from foldproof.cli.inspection import Target
from foldproof.cli.output import Flag, Json, Repeated
from foldproof.exceptions import Refusal, UsageError, format_list


def verify(
    config: Target,
    /,
    *,
    replay: Flag = False,
    key: Repeated = (),
    head: str | None = None,
    since: str | None = None,
    version: str | None = None,
    json: Json = False,
) -> int:
    """Verify every signature and file, and recompute the evidence of every version.

    Args:
        replay: Also rerun the guards, retrain each model and compare its bytes.
        key: Trust this public key file or fingerprint, instead of this machine's key. May be repeated.
        head: A log digest that you stored elsewhere. It detects whether the log was truncated.
        since: A previously verified head. Only later entries are recomputed; every file is still checked.
        version: Recompute only this version.
    """
    from foldproof.archive.reader import locate_archive
    from foldproof.archive.signing import get_trust_roots
    from foldproof.audit.verification import verify_archive
    from foldproof.reporting.audit import format_verification

    for option, digest in (("--head", head), ("--since", since)):
        if digest is not None and not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise UsageError(f"{option} takes the 64 hex digits that `run` or `verify` printed as the head.")
    if since and version:
        raise UsageError("--since and --version are mutually exclusive. Give one of them.")
    store, loaded_config = locate_archive(config)
    with closing(store), ExitStack() as stack:
        replayer = None
        if replay:
            from foldproof.audit.replay import open_replayer

            replayer = stack.enter_context(open_replayer(loaded_config))
        if not store.exists():
            raise UsageError(f"There is no archive at {store} yet. `foldproof run` creates it.")
        result = verify_archive(
            store, get_trust_roots(loaded_config, key), head=head, since=since, only=version, replay=replayer
        )
    if key and not result.entries:
        result.discrepancies.append("log/00000001.json is missing: the key that you gave has signed nothing here.")
    output.print_result(json, result.as_json(), format_verification(result))
    return result.exit_code


def trace(
    config: Target,
    row: str | None = None,
    /,
    *,
    entity: str | None = None,
    version: str | None = None,
    fit: str | None = None,
    json: Json = False,
) -> None:
    """Show a row's ingestion, label changes and role in each fit; a synthetic row's provenance; or an entity's rows.

    Args:
        row: An id, a day and position like 2024-01-31:17, synthetic:N for synthetic row N (from 0), or an entity.
        entity: An entity. Needed only if a row has the same id.
        version: Default: every version for a real row, the newest for a synthetic one.
        fit: For a synthetic row, a fit like "fold 1: smote auto". Default: the evaluated model's fit.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.audit.tracing import (
        SYNTHETIC_PREFIX,
        count_entity_predictions,
        trace_entity,
        trace_row,
        trace_synthetic,
    )
    from foldproof.audit.version import ArchivedVersion
    from foldproof.data.cache import PartitionCache
    from foldproof.reporting.audit import format_entity_rows, format_row_trace, format_synthetic_trace

    if bool(row) == bool(entity):
        raise UsageError("Give either a row or --entity.")
    with closing(open_archive(config)) as archive:
        if row and row.startswith(SYNTHETIC_PREFIX):
            provenance = trace_synthetic(
                ArchivedVersion(archive.read_manifest(version), PartitionCache(archive.objects)), row, fit
            )
            output.print_result(json, asdict(provenance), format_synthetic_trace(row, provenance))
        elif row and (row_trace := trace_row(archive, row, version)):
            output.print_result(json, asdict(row_trace), format_row_trace(row_trace))
        else:
            entity = row or entity or ""
            rows = trace_entity(archive, entity)
            prediction_count = count_entity_predictions(archive, entity, rows)
            if not (rows or prediction_count):
                raise UsageError(
                    "The archive has no such row or entity. Give an id, a day and position (2024-01-31:17), "
                    "synthetic:N, or a value of the column `entity`. Days before the earliest that a run needed are "
                    "not archived, and pruned or erased rows have no ids. A prediction of the API is archived only "
                    "by the next ingestion."
                )
            result = {"rows": [asdict(entity_row) for entity_row in rows], "prediction_count": prediction_count}
            output.print_result(json, result, format_entity_rows(rows, prediction_count))


def export(config: Target, /, *, to: Path, with_data: Flag = False, force: Flag = False, json: Json = False) -> None:
    """Export the archive as one zip file that `verify` accepts on another machine.

    Args:
        to: The zip file to write.
        with_data: Include the rows' values, which are as sensitive as the source. Some checks need them.
        force: Replace a file that is not a previous export of this archive.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.audit.export import export_archive

    with closing(open_archive(config)) as archive:
        file_count = export_archive(archive, to, with_data, force)
    keys, head = archive.log.list_root_keys(archive.log.entries[0].fingerprint), archive.log.head
    lines = [
        f"Wrote {to}: {file_count:,} files, {'with' if with_data else 'without'} the rows' values.",
        "Send the auditor this command through a different channel than the file:",
        f"foldproof verify {output.quote_argument(to.name)} {' '.join(f'--key {key}' for key in keys)} --head {head}",
    ]
    output.print_result(json, {"file": str(to), "with_data": with_data, "keys": keys, "head": head}, [*lines])


def check(
    file: str,
    /,
    *,
    label: str,
    exclude: Repeated = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    json: Json = False,
) -> int:
    """Detect pre-split oversampling in any table. Exits 3 if it has synthetic rows.

    Args:
        file: The table.
        label: The label column.
        exclude: A column to ignore, like one that was added afterwards. May be repeated.
        encoding: The encoding of a text file.
        decimal: The decimal mark, "." or ",", if the file is ambiguous.
        sheet: The sheet of a workbook that has several.
    """
    from threadpoolctl import threadpool_limits

    from foldproof.config.loading import parse_section
    from foldproof.config.sections import ParsingOptions
    from foldproof.guards.table_scan import scan_table
    from foldproof.schemas.releases import CURRENT_PROTOCOL
    from foldproof.sources.files import find_file
    from foldproof.sources.reader import read_table

    parsing_options = parse_section(ParsingOptions, {"encoding": encoding, "decimal": decimal, "sheet": sheet}, "check")
    table = read_table(find_file(file), parsing_options)
    with threadpool_limits(1, "blas"):
        scan = scan_table(table, label, CURRENT_PROTOCOL.guards, exclude)
    synthetic_indices, row_count, columns = scan.synthetic.tolist(), table.frame.height, scan.columns
    indices_by_description = {
        "lie between two other rows of their class, as SMOTE's do": scan.interpolated,
        "duplicate an earlier row of their class, as in random oversampling": scan.duplicated,
    }
    lines = [
        f"{len(indices):,} of {row_count:,} rows {description}. Their zero-based indices are "
        f"{format_list(map(str, indices), 10)}; --json lists all."
        for description, indices in indices_by_description.items()
        if len(indices)
    ]
    if len(columns) < 2:
        lines.append(f"{file} has fewer than two numeric columns, so interpolated rows cannot be detected in it.")
    elif not len(scan.interpolated):
        lines.append(f"None of {row_count:,} rows was interpolated, by {len(columns):,} numeric columns.")
    if not len(scan.duplicated):
        lines.append("No class has more duplicate rows than expected in real data.")
    result = {
        "synthetic_rows": synthetic_indices,
        "copied_rows": scan.duplicated.tolist(),
        "rows": row_count,
        "columns": columns,
    }
    output.print_result(json, result, [*lines])
    return Refusal.exit_code if synthetic_indices else 0
