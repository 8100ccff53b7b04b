"""Pruning: a name that a prune may delete is never reused, and content is still stored only once."""

import shutil
from pathlib import Path

import pytest
from simulator import get_day, simulate_table

from foldproof.archive.reader import add_manifest, find_prunable_refs
from foldproof.archive.writer import ArchiveWriter, open_writer
from foldproof.config import load_config
from foldproof.exceptions import UsageError
from foldproof.schemas.events import PrunedEvent, PublishedEvent
from foldproof.storage.s3 import open_config_store


def begin_prune(project, version):
    """Append a `pruned` entry for `version`, as another machine would, and return the files it has yet to delete."""
    config = load_config(project.config)
    archive = ArchiveWriter(open_config_store(config), config)
    archive.append(PrunedEvent(before=get_day(0), versions=[version]), "")
    prunable_refs = find_prunable_refs(archive.list_object_owners(), {})
    assert prunable_refs
    return prunable_refs


@pytest.fixture(scope="module")
def two_versions_template(published_once, tmp_path_factory):
    project = published_once.copy(tmp_path_factory.mktemp("two") / "project")
    project.publish(get_day(20))
    return project


@pytest.fixture
def two_versions(two_versions_template, tmp_path):
    """Return a project with the champion 2024-01-24.1 and the version 2024-01-21.1."""
    return two_versions_template.copy(tmp_path / "two")


def test_rerun_of_pruned_version_stores_content_once_under_new_names(two_versions, cli):
    old = two_versions.open().read_manifest("2024-01-21.1")
    prunable_refs = begin_prune(two_versions, old.version)
    republished = two_versions.publish(get_day(20))
    assert prunable_refs.isdisjoint(republished.list_refs())
    assert (republished.key, republished.model_sha256) == (old.key, old.model_sha256)
    assert [partition.digest for partition in republished.days] == [partition.digest for partition in old.days]
    assert cli("prune", two_versions.config, "--before", "2024-01-01", "--json").json["files"] == len(prunable_refs)

    # After a further prune, every day is read anew from another file, and the trials are fitted anew.
    config = load_config(two_versions.config)
    ArchiveWriter(open_config_store(config), config).append(PrunedEvent(before=get_day(0), versions=[]), "")
    stored = set(two_versions.archive.glob("values/*.parquet"))
    reread = two_versions.write(simulate_table()).set(model={"max_depth": 3}).publish(get_day(20))
    assert set(two_versions.archive.glob("values/*.parquet")) == stored
    assert reread.folds[0].trials[0].lineage == republished.folds[0].trials[0].lineage
    assert cli("verify", two_versions.config, "--json").json["versions"] == [
        "2024-01-24.1",
        republished.version,
        reread.version,
    ]


def test_missing_partition_is_not_kept_from_pruned_version(two_versions):
    first = two_versions.open().read_manifest("2024-01-21.1").days[0]
    assert first.values in begin_prune(two_versions, "2024-01-21.1")
    (two_versions.days / f"{first.day}.csv").unlink()
    assert "the archive has no copy" in two_versions.set(data={"vanished": "keep"}).get_refusal_message(get_day(20))


def test_concurrent_prune_raises_write_conflict(two_versions):
    with pytest.raises(UsageError, match="Another run wrote"), open_writer(load_config(two_versions.config)) as archive:
        deleted_ref = min(begin_prune(two_versions, "2024-01-21.1"))
        (two_versions.archive / deleted_ref).unlink()
        archive.objects.read_bytes(deleted_ref)


def test_prune_keeps_name_reused_as_in_format_1(two_versions, cli):
    begin_prune(two_versions, "2024-01-21.1")
    with open_writer(load_config(two_versions.config)) as archive:
        republished = archive.read_manifest("2024-01-21.1").copy_with(version="2024-01-21.2")
        files = {
            "manifest": add_manifest(republished, archive.objects)[0],
            "report": archive.get_published_event("2024-01-21.1").report,
        }
        archive.append(PublishedEvent(**republished.get_event_fields(), **files), "")
    assert cli("prune", two_versions.config, "--before", "2024-01-01", "--json").json["files"] == 0
    assert republished.version in cli("verify", two_versions.config, "--json").json["versions"]


def test_prune_of_format_1_archive_keeps_shared_files(project, cli):
    shutil.copytree(Path(__file__).parent.parent / "archives" / "format-1", project.archive)
    first, second = (project.open().read_manifest(version) for version in project.open().versions)
    signer = project.open().log.entries[0].fingerprint
    assert cli("keys", "recover", project.set(archive={"trust": signer}).config, "--reason", "test").code == 0
    shared = {partition.values for partition in first.days} & {partition.values for partition in second.days}
    cli("promote", project.config, second.version, "--reason", "test", "--force")
    assert cli("prune", project.config, "--before", "2024-01-10", "--json").json["versions"] == [first.version]
    assert shared and all((project.archive / ref).exists() for ref in shared)
    verification = cli("verify", project.config, "--json").json
    assert (verification["versions"], verification["pruned"], verification["discrepancies"]) == (
        [second.version],
        [first.version],
        [],
    )
