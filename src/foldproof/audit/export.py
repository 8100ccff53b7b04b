"""Export of an archive's evidence as one zip file."""

import zipfile
import zlib
from contextlib import closing
from pathlib import Path

from foldproof.archive.reader import Archive
from foldproof.archive.signing import MAX_ENTRY_BYTES, get_entry_path
from foldproof.archive.writer import require_outside_archives
from foldproof.exceptions import Damaged, UsageError
from foldproof.schemas.base import Software, compute_sha256, parse_version
from foldproof.storage.objects import OBJECT_DIRECTORIES, is_values_ref
from foldproof.storage.zip import MAX_COMPRESSION_RATIO, ZipStore
from foldproof.system.outputs import require_replaceable, write_atomically

_README = """\
This is a foldproof archive, {data}.

Verify it as it is, without unpacking:

    foldproof verify THIS_FILE --key FINGERPRINT --head DIGEST

Get the key's fingerprint and the head's digest from its owner by another way than this file.
To retrain as well, install requirements.txt and the foldproof that it names, and add --replay.
Versions that were made with other libraries have their own list under requirements/.
"""


def export_archive(archive: Archive, to: Path, with_data: bool, force: bool = False) -> int:
    """Write `archive` to the zip file `to`, with the row values if `with_data`. Return the number of files.

    Each file is checked against its digest as it is copied.
    """
    if not archive.log.entries:
        raise UsageError(f"{archive.store} holds nothing yet. `foldproof run` writes its first entry.")
    reachable_refs = archive.find_reachable_refs(archive.list_object_owners())
    refs = sorted(ref for ref in reachable_refs if with_data or not is_values_ref(ref))
    _require_no_loss(archive, refs, to, force)
    with write_atomically(to, force=force, private=with_data) as temporary_path:
        with zipfile.ZipFile(temporary_path, "w") as zip_file:
            data = "with the rows' values" if with_data else "without the rows' values"
            _write_member(zip_file, "README.txt", _README.format(data=data).encode())
            if archive.versions:
                _write_requirements(zip_file, archive)
            for name in (get_entry_path(entry.sequence) for entry in archive.log.entries):
                _write_member(zip_file, name, archive.store.read(name, MAX_ENTRY_BYTES))
            for ref in refs:
                _write_member(zip_file, ref, archive.objects.read_bytes(ref))
        try:
            ZipStore(temporary_path).close()
        except Damaged:
            raise UsageError(
                f"{archive.store} has too many files for one export. Send its directory instead."
            ) from None
    return len(refs) + len(archive.log.entries)


def _require_no_loss(archive: Archive, refs: list[str], to: Path, force: bool) -> None:
    """Raise `UsageError` if writing to `to` would destroy an archive's file or evidence in a previous export."""
    require_outside_archives(to)
    if isinstance(archive.store, ZipStore) and to.exists() and to.samefile(archive.store.path):
        raise UsageError(f"{to} is the export that is being read. Name another file.")
    require_replaceable(to, force)
    if force or not zipfile.is_zipfile(to):
        return
    with closing(ZipStore(to)) as previous_export:
        heads = {
            compute_sha256(previous_export.read(name, MAX_ENTRY_BYTES))
            for name in previous_export.list_names("log")[-1:]
        }
        lost = {name for directory in OBJECT_DIRECTORIES for name in previous_export.list_names(directory)}.difference(
            refs
        )
    remedy = "Name another file, or replace it with --force."
    if heads.isdisjoint(archive.log.digests):
        raise UsageError(
            f"{to} is an export of another archive, or has entries that this one lacks, so it would be lost. {remedy}"
        )
    if lost:
        reason = (
            "it is not made --with-data"
            if all(map(archive.objects.contains, lost))
            else "the archive no longer has them"
        )
        raise UsageError(f"{to} holds {len(lost):,} files that this export would lose, since {reason}. {remedy}")


def _write_requirements(zip_file: zipfile.ZipFile, archive: Archive) -> None:
    newest = archive.read_manifest().software
    _write_member(zip_file, "requirements.txt", _format_requirements(newest).encode())
    for version in sorted(archive.versions, key=parse_version):
        if (software := archive.read_manifest(version).software) != newest:
            _write_member(zip_file, f"requirements/{version}.txt", _format_requirements(software).encode())


def _write_member(zip_file: zipfile.ZipFile, name: str, content: bytes) -> None:
    """Write `content` as `name`, compressed unless it is Parquet or would exceed `MAX_COMPRESSION_RATIO`."""
    should_compress = not name.endswith(".parquet") and len(content) < MAX_COMPRESSION_RATIO * len(
        zlib.compress(content, 1)
    )
    zip_file.writestr(name, content, zipfile.ZIP_DEFLATED if should_compress else zipfile.ZIP_STORED, compresslevel=1)


def _format_requirements(software: Software) -> str:
    libraries = dict(software.libraries)
    release = libraries.pop("foldproof", "")
    header = (
        f"# Python {software.python} on {software.platform}\n# foldproof {release}, source digest {software.source}\n"
    )
    return header + "".join(f"{name}=={version}\n" for name, version in libraries.items())
