"""The read-only commands that inspect an archive."""

import os
import sys
import webbrowser
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

from cyclopts import Parameter

from foldproof.cli import output
from foldproof.cli.output import Flag, Json
from foldproof.exceptions import UsageError
from foldproof.reporting.blocks import Table

if TYPE_CHECKING:
    from foldproof.archive.reader import Archive

Target = Annotated[str, Parameter(help="The config file, an archive's directory or URL, or an exported file.")]
VersionOption = Annotated[str | None, Parameter(help="A version, like 2024-01-31.1. Default: the newest.")]


def versions(config: Target, /, *, json: Json = False) -> None:
    """List the published versions."""
    from foldproof.archive.reader import open_archive
    from foldproof.reporting.summary import format_score
    from foldproof.schemas.base import parse_version

    with closing(open_archive(config)) as archive:
        manifests = {name: archive.read_manifest(name) for name in sorted(archive.versions, key=parse_version)}
    listing, rows, log = [], [], archive.log
    for name, manifest in manifests.items():
        entry = archive.versions[name][0]
        evaluated = manifest.evaluated
        flags = {
            "champion": name == log.champion,
            "pinned": name == log.champion and log.pinned,
            "pruned": name in log.pruned,
            "approved": name in log.approvals,
            "erased": archive.has_tombstones(manifest),
        }
        listing.append({**manifest.summarize(), "published": entry.time.isoformat(), **flags})
        score = format_score(evaluated.scores.average_precision) if evaluated.scores else "unscored"
        rows.append(
            [
                name,
                ", ".join(flag for flag, is_set in flags.items() if is_set),
                f"{entry.time:%Y-%m-%d %H:%M}",
                evaluated.fit.candidate.name,
                manifest.model_sha256[:12] + (" (refit)" if manifest.refit else ""),
                f"{manifest.training_age:,}d",
                f"{evaluated.holdout.positives:,} of {evaluated.holdout.total:,}",
                f"{score} before the refit" if manifest.refit else score,
            ]
        )
    model_headers = ["candidate", "model", "training age", "test positives", "avg. precision"]
    table = Table(["version", "", "published (UTC)", *model_headers], rows, 5)
    output.print_result(
        json,
        {"champion": log.champion, "versions": listing},
        [table if rows else f"{archive.store} has no version yet."],
    )


def lineage(
    config: Target,
    /,
    *,
    to: Path,
    version: VersionOption = None,
    fit: str | None = None,
    deployed: Flag = False,
    force: Flag = False,
    json: Json = False,
) -> None:
    """Write the real rows, synthetic rows and predictions of a version's evaluated model.

    Args:
        to: The output directory for rows.parquet, synthetic.parquet, voters.parquet (neighbor indices) and
            predictions.parquet.
        fit: Write the files of another fit, like "fold 1: smote auto".
        deployed: Write the files of the refit instead, if there is one. It has no predictions.
        force: Replace files there that foldproof did not write.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.audit.lineage import write_lineage
    from foldproof.audit.version import ArchivedVersion, find_fit, format_fit_name, list_oversampled_fits
    from foldproof.data.cache import PartitionCache

    with closing(open_archive(config)) as archive:
        manifest = archive.read_manifest(version)
        if manifest.version in archive.log.pruned:
            raise UsageError(f"{manifest.version} was pruned, so its rows' values are gone.")
        if archive.has_tombstones(manifest):
            raise UsageError(f"Rows of {manifest.version} were erased, so its lineage cannot be rebuilt.")
        if fit and deployed:
            raise UsageError("Give only one of --fit and --deployed.")
        record, selected_fit = (manifest.deployed, manifest.deployed.fit) if deployed else find_fit(manifest, fit)
        row_counts = write_lineage(
            ArchivedVersion(manifest, PartitionCache(archive.objects)), to, force, format_fit_name(record, selected_fit)
        )
    lines = [f"{path}: {row_count:,} rows" for path, row_count in row_counts.items()]
    model = "tested" if record is manifest.evaluated else record.split.name
    if not selected_fit.synthetic_count and (oversampled_fits := list_oversampled_fits(manifest)):
        lines.append(
            f"This fit has no synthetic row. To see some, add --fit {output.quote_argument(oversampled_fits[-1])}."
        )
    if manifest.refit and not fit:
        lines.append(
            "These files describe the refit."
            if deployed
            else "These files describe the evaluated model; --deployed selects the refit."
        )
    result = {
        "version": manifest.version,
        "model": model,
        "fit": format_fit_name(record, selected_fit),
        "files": row_counts,
    }
    output.print_result(json, result, [f"Version {manifest.version}, {format_fit_name(record, selected_fit)}", *lines])


def diff(config: Target, a: str, b: str, /, *, json: Json = False) -> None:
    """Show what changed between two versions: days, labels, settings, libraries and scores.

    Args:
        a: The earlier version.
        b: The later version.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.audit.diff import diff_versions
    from foldproof.data.cache import PartitionCache
    from foldproof.reporting.audit import format_diff

    with closing(open_archive(config)) as archive:
        changes = diff_versions(archive.read_manifest(a), archive.read_manifest(b), PartitionCache(archive.objects))
    output.print_result(json, asdict(changes), format_diff(changes))


def log(config: Target, /, *, json: Json = False) -> None:
    """List the log entries, each with its time, event, author and reason."""
    from foldproof.archive.reader import open_archive

    with closing(open_archive(config)) as archive:
        entries = archive.log.entries
    rows = [[f"{entry.time:%Y-%m-%d %H:%M}", entry.describe(), entry.by, entry.reason] for entry in entries]
    listing = [entry.model_dump(mode="json") for entry in entries]
    output.print_result(
        json, {"head": archive.log.head, "entries": listing}, [Table(["UTC", "event", "author", "reason"], rows, 4)]
    )


def monitor(config: Target, /, *, weeks: int = 8, json: Json = False) -> int:
    """Compare the champions' production performance with their test baselines. Exits 3 on an alarm.

    Args:
        weeks: The number of weeks that the tables cover. It does not affect alarms.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.monitoring.report import build_monitoring_report
    from foldproof.reporting.monitoring import format_monitoring, format_production_segments

    if weeks < 1:
        raise UsageError(f"--weeks must be 1 or more, not {weeks}.")
    with closing(open_archive(config)) as archive:
        monitoring = build_monitoring_report(archive, weeks)
        newest = archive.read_manifest() if archive.versions else None
    segments = newest.segments.model_dump()["forward"] if newest and newest.segments else []
    by_segment = format_production_segments(newest) if newest else []
    output.print_result(
        json, monitoring.as_json() | {"segments": segments}, [*format_monitoring(monitoring), *by_segment]
    )
    return monitoring.exit_code


def expectations(
    config: Target, /, *, to: Path, version: VersionOption = None, force: Flag = False, json: Json = False
) -> None:
    """Write the Great Expectations suite that a run learned, as a starting point for your own.

    Args:
        to: The JSON file to write. It holds categories and ranges of your data, so only you may read it.
        force: Replace a file that foldproof did not write.
    """
    from foldproof.archive.reader import open_archive
    from foldproof.archive.writer import require_outside_archives
    from foldproof.system.outputs import write_atomically

    require_outside_archives(to)
    with closing(open_archive(config)) as archive:
        manifest = archive.read_manifest(version)
        if manifest.learned_suite is None:
            raise UsageError(f"{manifest.version} has no learned suite. A new run learns one from a week of data.")
        if manifest.version in archive.log.pruned:
            raise UsageError(f"{manifest.version} was pruned, and its suite with it. Name a later version.")
        suite = archive.objects.read_bytes(archive.objects.resolve_ref(manifest.learned_suite))
    with write_atomically(to, force=force, private=True) as temporary_path:
        temporary_path.write_bytes(suite)
    line = f"Wrote the suite of {manifest.version} to {to}. To use it, list it under `suites` in [expectations]."
    caution = "It then validates every day in use, so relax expectations that hold only since a permanent change."
    output.print_result(json, {"version": manifest.version, "suite": str(to.absolute())}, [line, caution])


def report(
    config: Target,
    /,
    *,
    version: VersionOption = None,
    refused: Flag = False,
    index: Flag = False,
    to: Path | None = None,
    force: Flag = False,
    json: Json = False,
) -> None:
    """Open a version's page, after verifying it against the log.

    Args:
        refused: Open the page of the latest refused run.
        index: Write and open an overview of the archive, with a copy of every page.
        to: The HTML file to write. Default: none for a page, foldproof-report/index.html for the overview.
        force: Replace a file that foldproof did not write.
    """
    from foldproof.archive.reader import open_archive

    if sum(map(bool, (version, refused, index))) > 1:
        raise UsageError("Give only one of --version, --refused and --index.")
    if to and to.suffix != ".html":
        to = to / ("index.html" if index else "report.html")
    with closing(open_archive(config)) as archive:
        if index:
            page = _write_index(archive, to or Path("foldproof-report/index.html"), force)
        else:
            page = _resolve_page(archive, version, refused, to, force)
    output.print_result(json, {"report": str(page.absolute())}, [str(page.absolute())])
    if not json and sys.stdout.isatty() and _has_display():
        webbrowser.open(page.absolute().as_uri())


def _has_display() -> bool:
    """Return whether a graphical display is available. Without one, `webbrowser` would start a text browser."""
    return sys.platform == "darwin" or any(name in os.environ for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))


def _resolve_page(archive: "Archive", version: str | None, refused: bool, to: Path | None, force: bool) -> Path:
    """Return the path of the requested page: the verified file in a local archive, or else a copy."""
    from foldproof.schemas.events import RefusedEvent

    refusals = [entry.event for entry in archive.log.entries if isinstance(entry.event, RefusedEvent)]
    if refused and not refusals:
        raise UsageError("No run has been refused.")
    event = refusals[-1] if refused or (refusals and not archive.versions) else archive.get_published_event(version)
    content, archived_path = archive.objects.read_bytes(event.report), Path(archive.store.get_location(event.report))
    if to is None and archived_path.is_file():
        return archived_path
    return _write_page(to or Path("foldproof-report") / archived_path.name, content, force)


def _write_index(archive: "Archive", to: Path, force: bool) -> Path:
    """Write the archive's overview page to `to`, and a copy of every report to a sibling directory."""
    from foldproof.reporting.pages import render_index_page

    directory = to.with_name(f"{to.stem}-pages")
    _write_page(to, render_index_page(archive, quote(directory.name)).html, force)
    for entry in archive.log.entries:
        for ref in entry.list_refs():
            if ref.startswith("reports/"):
                _write_page(directory / Path(ref).name, archive.objects.read_bytes(ref), force)
    return to


def _write_page(path: Path, content: bytes, force: bool) -> Path:
    from foldproof.archive.writer import require_outside_archives
    from foldproof.system.outputs import write_atomically

    require_outside_archives(path)
    unchanged = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    with write_atomically(path, force=force or unchanged, private=False) as temporary_path:
        temporary_path.write_bytes(content)
    return path
