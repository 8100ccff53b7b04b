"""An archive of each released format, of simulated rows. Every later release must verify it unchanged."""

import copy
import shutil
from pathlib import Path

import polars as pl
import pytest
from released import FORMAT_2, RELEASED, get_new_rows, simulate_released_rows, write_format_2_source, write_test_key
from simulator import DAY, get_day, simulate_table

import foldproof
from foldproof.archive.reader import open_archive
from foldproof.audit.version import ArchivedVersion
from foldproof.data.cache import PartitionCache
from foldproof.data.encoding import fit_encoder

ARCHIVE = Path(__file__).parent.parent / "archives" / "format-1"
KEY = "af64c921681f61f4db86f71d73799c9f3ea61b18cda8d9c1b82749dd3fd94c49"
HEAD = "d172cd390dbf2acf6647984c6828f98b29a0c80198399da5d0e99f9089c10576"


def test_format_1_verifies(cli):
    result = cli("verify", ARCHIVE, "--key", KEY, "--head", HEAD, "--json")
    assert (result.code, result.json["versions"], result.json["leftovers"]) == (0, ["2024-01-09.1", "2024-01-10.1"], [])


def test_format_1_encoder_is_reproduced_under_recorded_protocol():
    archive = open_archive(ARCHIVE)
    manifest = archive.read_manifest()
    version = ArchivedVersion(manifest, PartitionCache(archive.objects))
    repeated = fit_encoder(version.get_fold(manifest.evaluated).train, manifest.columns, manifest.protocol)
    assert repeated.to_bytes() == version.get_encoded_partition(manifest.evaluated).encoder.to_bytes()


def test_format_1_predictions_are_unchanged(tmp_path, caplog):
    data = 'source = "."\ntime = "t"\nlabel = "y"\nlabel_delay = "0d"'
    (tmp_path / "foldproof.toml").write_text(
        f'name = "sim"\n[data]\n{data}\n[archive]\npath = "{ARCHIVE}"\ntrust = "{KEY}"'
    )
    row = {"amount": 50.0, "signal": 1.0, "patchy": None, "count": 4, "flag": True, "shop": "web"}
    assert foldproof.load(tmp_path).predict(pl.DataFrame([row]))["score"][0] == pytest.approx(0.7005225811159306)
    without_amounts = foldproof.load(tmp_path).predict(pl.DataFrame([row | {"amount": None}] * 100))
    assert without_amounts.height == 100 and "'amount' is missing in 100 of 100 rows" in caplog.text


def test_format_1_accepts_new_run_after_key_recovery(project, cli):
    shutil.copytree(ARCHIVE, project.archive)
    project.write(simulate_table(days=11, rows=100, rate=0.2))
    project.set(split={"train": "2d", "validation": "1d", "test": "1d"}, archive={"trust": KEY})
    assert cli("keys", "recover", project.config, "--reason", "the key is not at hand").code == 0
    champion, manifest = project.open().log.champion, project.publish()
    assert (manifest.format, manifest.promotion.comparison.champion) == (3, champion)
    verification = cli("verify", project.config, "--head", HEAD, "--json")
    assert (verification.code, verification.json["versions"]) == (0, ["2024-01-09.1", "2024-01-10.1", "2024-01-11.1"])


# What the release gave for the last three rows.
SCORES = {
    "classes": {
        "score": [0.24182039503388614, 0.5532948167037001, 0.0632986776698512],
        "score_abuse": [0.04724076632409383, 0.14794119297113617, 0.02982508903990099],
        "score_theft": [0.1945796287097923, 0.4053536237325639, 0.0334735886299502],
        "alert": [True, True, False],
    },
    "lightgbm": {
        "score": [0.0713818793194441, 0.714079047453487, 0.052887337214912775],
        "alert": [False, True, False],
    },
}
OLD, NEW = "2024-01-08.1", "2024-01-10.1"


@pytest.fixture(params=RELEASED)
def upgraded(request, project):
    """Return the name of an archive of the first release, and a project that holds a copy of it."""
    if request.param == "lightgbm":
        pytest.importorskip("lightgbm", reason="the extra lightgbm is not installed")
    shutil.copytree(ARCHIVE.with_name(f"format-1-{request.param}"), project.archive)
    write_test_key(project.directory / "key.pem")
    return request.param, project.replace_settings(copy.deepcopy(RELEASED[request.param]))


def verify_versions(cli, project):
    verification = cli("verify", project.config, "--json").json
    assert (verification["discrepancies"], verification["leftovers"]) == ([], [])
    return verification["versions"], verification["pruned"]


def test_released_archive_supports_full_upgrade_lifecycle(upgraded, cli):
    name, project = upgraded
    rows = simulate_released_rows(name)
    assert project.open().read_manifest().format == 1 and verify_versions(cli, project) == ([OLD], [])
    scores = foldproof.load(project.config).predict(rows.tail(3))
    for column, expected in SCORES[name].items():
        assert scores[column].to_list() == pytest.approx(expected)

    project.write(rows).set(split={"train": "4d", "test": "2d"}, model={"n_estimators": 30, "max_depth": 2})
    promotion = project.publish().promotion
    assert (promotion.promoted, promotion.comparison.champion) == (True, OLD), promotion.reason
    assert verify_versions(cli, project) == ([OLD, NEW], [])

    changes = cli("diff", project.config, OLD, NEW, "--json").json
    days_with_unlabeled_rows = [
        str(stored.day) for stored in project.open().read_manifest(OLD).days if stored.unlabeled_count
    ]
    assert (changes["days"]["changed"], changes["relabelled"]["moves"]) == (days_with_unlabeled_rows, [])
    trace = cli("trace", project.config, rows.filter(get_day(6) == DAY).drop_nulls("event")["id"][0], "--json").json
    assert [entry["first_in"] for entry in trace["labels"]] == [OLD] and len(trace["versions"]) == 2

    pruning = cli("prune", project.config, "--before", get_day(9), "--json").json
    assert pruning["versions"] == [OLD] and pruning["files"] > 0
    assert verify_versions(cli, project) == ([NEW], [OLD])


TEST_KEY = "046ca8c14bfbbf58081fc1ec2dcc16569658fe0fd2c8a6e3243b52e25673e9d0"
# Each with its head, its complete and its erased versions, and the scores that 0.2.0 gave for three rows.
SECOND_RELEASE = {
    "format-2": (
        "d9d15d0460f1dce5bbb4c99219d723c604688ad0a48dee0da01fbde532299bd6",
        (["2024-01-14.1", "2024-01-15.1"], ["2024-01-13.1"]),
        [0.0679253473415664, 0.2307736669769072, 0.07267214456383819],
    ),
    "format-1-continued": (
        "e05aa5d89e61bd491ea2f6a1b40bb43f207f5712b219ec01878763881040a528",
        ([OLD, NEW], []),
        [0.2807214100389931, 0.8093379055944064, 0.06858041108622064],
    ),
}


@pytest.mark.parametrize("name", SECOND_RELEASE)
def test_second_release_archive_gives_unchanged_results(project, cli, name):
    head, versions, scores = SECOND_RELEASE[name]
    verification = cli("verify", ARCHIVE.with_name(name), "--key", TEST_KEY, "--head", head, "--json").json
    assert (verification["status"], verification["leftovers"]) == ("verified", [])
    assert (verification["versions"], verification["erased"]) == versions

    project.set(archive={"path": str(ARCHIVE.with_name(name)), "trust": TEST_KEY})
    rows = get_new_rows() if name == "format-2" else simulate_released_rows("classes").tail(3)
    assert foldproof.load(project.config).predict(rows)["score"].to_list() == pytest.approx(scores)


def test_format_2_fixture_covers_format_2_features():
    archive = open_archive(ARCHIVE.with_name("format-2"))
    raced, newest = archive.read_manifest("2024-01-14.1"), archive.read_manifest()
    assert raced.choice.eliminated and raced.choice.skipped
    assert all(
        (
            newest.parts,
            newest.label_source,
            newest.history,
            newest.refit,
            newest.segments,
            newest.production.overall.prospective,
        )
    )
    assert [entry.event.kind for entry in archive.log.entries[1::2]] == ["erased", "refused"]


def test_format_2_accepts_new_run(project, cli):
    shutil.copytree(ARCHIVE.with_name("format-2"), project.archive)
    write_test_key(project.directory / "key.pem")
    write_format_2_source(project.replace_settings(copy.deepcopy(FORMAT_2)), 15)
    repeated = ("--entity", "card-7", "--reason", "again", "--yes", "--key-lost", "--force")
    assert cli("erase", project.config, *repeated).code == 0
    assert project.publish().promotion.comparison.champion == "2024-01-15.1"
    assert verify_versions(cli, project)[0] == ["2024-01-14.1", "2024-01-15.1", "2024-01-16.1"]
