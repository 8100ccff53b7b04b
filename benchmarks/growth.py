"""Print the storage cost of each kind of archived object.

Usage: growth.py CONFIG_OR_ARCHIVE
"""

import sys

from foldproof.archive.reader import open_archive


def main(target: str) -> None:
    """Print the sizes for the newest version of the archive `target`."""
    archive = open_archive(target)
    manifest, size = archive.read_manifest(), archive.store.get_size
    days, evaluated = manifest.days, manifest.evaluated
    fit = max((fit for _, fit in manifest.list_fits()), key=lambda fit: fit.synthetic_count)
    print(f"real row: {sum(size(d.index) + size(d.values) for d in days) / sum(d.row_count for d in days):.0f} bytes")
    if fit.lineage:
        print(f"provenance record: {size(fit.lineage.provenance) / fit.synthetic_count:.0f} bytes")
    print(f"test row: {size(evaluated.predictions) / evaluated.holdout.total:.0f} bytes")
    print(f"tree: {size(evaluated.fit.model) / evaluated.fit.trees:.0f} bytes")
    previous_parts = {
        part
        for other in archive.iter_readable_manifests(archive.versions)
        if other is not manifest
        for part in other.parts
    }
    added = [archive.get_published_event().manifest, *set(manifest.parts) - previous_parts]
    print(f"manifest, with its new parts: {sum(map(size, added)) / 1e3:.0f} kB")
    print(f"page: {size(archive.get_published_event().report) / 1e3:.0f} kB")


if __name__ == "__main__":
    main(sys.argv[1])
