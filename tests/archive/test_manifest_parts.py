"""Storage of a manifest's long lists in parts that versions share."""

import json

import pytest
from simulator import forge_version, get_day, replace_path, simulate_table

from foldproof.exceptions import Damaged


def test_consecutive_manifests_share_most_parts(project):
    project.write(simulate_table(days=200, rows=20), daily=True).set(
        split={"train": "150d", "validation": "9d", "test": "9d"}
    )
    first, second = project.publish(get_day(198)), project.publish(get_day(199))
    archive = project.open()
    event, size = archive.get_published_event(), archive.store.get_size
    assert archive.read_manifest() == second
    assert size(event.manifest) + sum(map(size, set(second.parts) - set(first.parts))) < len(second.to_bytes()) / 3
    assert json.loads(archive.objects.read_bytes(event.manifest))["days"] == []


def test_rerun_repairs_corrupt_part(published, cli):
    part = published.open().read_manifest().parts[0]
    (published.archive / part).write_bytes(b"{}")
    assert f"{part} has changed" in cli("verify", published.config).out
    published.publish()
    assert cli("verify", published.config).code == 0


@pytest.mark.parametrize("field", ["days", "parts"])
def test_manifest_with_duplicate_content_is_corrupt(published, field):
    manifest = published.open().read_manifest()
    stored = published.open().objects.read_record(published.open().get_published_event().manifest, type(manifest))
    forge_version(
        published,
        lambda *_: replace_path(stored, field, manifest.days if field == "days" else manifest.parts * 2).to_bytes(),
    )
    with pytest.raises(Damaged, match="twice"):
        published.open().read_manifest()
