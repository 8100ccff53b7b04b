"""Erasure of one entity."""

import io
import shutil

import polars as pl
import pytest
from simulator import (
    DAY,
    Project,
    forge_version,
    get_day,
    replace_path,
    set_where,
    simulate_chargebacks,
    simulate_table,
)

import foldproof
from foldproof.system.paths import ensure_home_directory

pytestmark = pytest.mark.slow

ENTITY = "card-secret"
# It has a sixth of the positives, so a guard that saw their removal would report a leak.
FRAME = simulate_table(days=28, rows=100, rate=0.12).with_columns(
    set_where(pl.col("id") % (30 - 24 * pl.col("event")) == 0, "who", ENTITY), pl.format("t{}", "id").alias("id")
)
ENTITY_ROW_IDS = FRAME.filter(who=ENTITY)["id"].to_list()


def write_source(project, frame, last_day):
    rows = frame.filter(get_day(last_day) >= DAY)
    entries = simulate_chargebacks(frame).join(rows, left_on="payment", right_on="id", how="semi")
    return project.write(rows.drop("event"), daily=True).write_labels(
        entries.filter(pl.col("reported").dt.date() <= get_day(last_day))
    )


def find_files_containing(project, *texts):
    def contains_text(path):
        content = pl.read_parquet(path).write_csv().encode() if path.suffix == ".parquet" else path.read_bytes()
        return any(text.encode() in content for text in texts)

    return [path.name for path in project.archive.rglob("*") if path.is_file() and contains_text(path)]


@pytest.fixture(scope="module")
def unerased_template(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("erasing") / "project")
    project.set(history={"by": ["who"], "of": ["amount"], "over": ["2d"]}, evaluation={"segments": ["shop"]})
    for last_day in (23, 24, 25):
        write_source(project, FRAME, last_day).publish()
    return project


@pytest.fixture
def unerased(unerased_template, tmp_path):
    return unerased_template.copy(tmp_path / "before")


@pytest.fixture
def erase(cli):
    return lambda project, entity=ENTITY, *options: cli(
        "erase", project.config, "--entity", entity, "--reason", "asked", *options
    )


def test_erased_entity_stays_absent_through_later_runs(unerased, cli, erase):
    other_id = FRAME.filter(pl.col("who") != ENTITY, get_day(20) == DAY)["id"][-1]
    other_trace, unrelated_row = (
        cli("trace", unerased.config, other_id, "--json").json,
        FRAME.filter(get_day(25) == DAY).tail(1),
    )
    score = foldproof.load(unerased.config).predict(unrelated_row)["score"].item()
    entity_rows = cli("trace", unerased.config, ENTITY, "--json").json["rows"]
    assert (
        entity_rows
        and {row["id"] for row in entity_rows} <= set(ENTITY_ROW_IDS)
        and find_files_containing(unerased, ENTITY)
    )

    erasure = erase(unerased, ENTITY, "--yes", "--json")
    assert (erasure.json["rows"], len(erasure.json["versions"])) == (len(entity_rows), 3) and "--replay" in erasure.err
    assert (
        find_files_containing(unerased, ENTITY, *ENTITY_ROW_IDS) == []
        and cli("trace", unerased.config, "--entity", ENTITY).code == 2
    )
    assert cli("trace", unerased.config, other_id, "--json").json == other_trace
    assert foldproof.load(unerased.config).predict(unrelated_row)["score"].item() == score
    verification = cli("verify", unerased.config, "--json").json
    assert (verification["status"], len(verification["erased"]), verification["leftovers"]) == ("partial", 3, [])

    manifest = write_source(unerased, FRAME, 26).publish()
    assert find_files_containing(unerased, ENTITY, *ENTITY_ROW_IDS) == []
    assert [check.status for check in manifest.checks if check.check == "restated"] == ["passed"]
    assert manifest.production.overall.production.rows > 150 and manifest.segments.production
    assert (
        manifest.model_sha256
        == write_source(unerased.create_sibling("without"), FRAME.filter(pl.col("who") != ENTITY), 26)
        .publish()
        .model_sha256
    )
    verification = cli("verify", unerased.config, "--replay", "--json").json
    assert (verification["status"], verification["replayed"]) == ("verified", [manifest.version]), verification

    assert erase(unerased, "card-7", "--yes").code == 0
    assert cli("prune", unerased.config, "--before", get_day(26)).code == 0
    write_source(unerased, FRAME, 27).publish()
    assert cli("export", unerased.config, "--to", unerased.directory / "all.zip", "--with-data").code == 0
    verification = cli("verify", unerased.directory / "all.zip", "--json").json
    assert (verification["status"], verification["discrepancies"]) == ("verified", [])


def test_erase_removes_rows_archived_without_entity_column(project, erase):
    project.write(FRAME).set(data={"entity": None, "exclude": ["who"]}).publish(get_day(23))
    project.set(data={"entity": "who", "exclude": None}).publish(get_day(23))
    assert len(erase(project, ENTITY, "--yes", "--json").json["versions"]) == 2
    assert find_files_containing(project, ENTITY, *ENTITY_ROW_IDS) == []


def assert_unchanged(cli, project, template):
    assert project.open().log.head == template.open().log.head and cli("verify", project.config).code == 0


def test_erase_aborts_without_confirmation(unerased, unerased_template, cli, erase, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
    result = erase(unerased)
    assert "3 versions lose" in result.err and result.code == 2
    assert_unchanged(cli, unerased, unerased_template)


def test_erase_rejects_unknown_entity(unerased, unerased_template, cli, erase):
    assert "Check the spelling" in erase(unerased, "card-secrte", "--yes").err
    assert_unchanged(cli, unerased, unerased_template)


def test_erase_rejects_entity_id_in_signed_text(unerased, unerased_template, cli, erase):
    assert "leave the entity's id out" in erase(unerased, ENTITY, "--yes", "--by", f"for {ENTITY}.").err
    assert_unchanged(cli, unerased, unerased_template)


def test_restored_file_is_detected_and_erased_again(unerased, unerased_template, cli, erase):
    erase(unerased, ENTITY, "--yes")
    shutil.copytree(unerased_template.archive / "values", unerased.archive / "values", dirs_exist_ok=True)
    assert "was erased, but is still there" in cli("verify", unerased.config).out
    assert erase(unerased, ENTITY, "--yes").code == 0 and find_files_containing(unerased, ENTITY) == []
    assert len(unerased.open().log.entries) == 4
    (unerased.archive / next(iter(unerased.open().log.replacements.values()))).write_bytes(b"changed")
    assert cli("verify", unerased.config).code == 4


def test_verify_detects_forged_counts_after_erasure(unerased, cli, erase):
    forge_version(
        unerased,
        lambda manifest, _: replace_path(replace_path(manifest, "tested.holdout.rows", [1, 1]), "days.0.erased", 1),
    )
    erase(unerased, ENTITY, "--yes")
    output = cli("verify", unerased.config).out
    assert "other row counts" in output and "the log had no erasure" in output


def test_run_fails_without_erasure_key_until_loss_is_recorded(unerased, erase):
    erase(unerased, ENTITY, "--yes")
    (ensure_home_directory() / "keys" / "erasure.key").unlink()
    with pytest.raises(foldproof.UsageError, match=r"Copy erasure\.key"):
        write_source(unerased, FRAME, 26).run()
    assert erase(unerased, ENTITY, "--yes", "--key-lost", "--force").code == 0
    unerased.publish()
    assert find_files_containing(unerased, ENTITY) == []


def test_kept_missing_partition_excludes_erased_entity(unerased, cli, erase):
    erase(unerased, ENTITY, "--yes")
    (write_source(unerased, FRAME, 26).days / f"{get_day(20)}.csv").unlink()
    manifest = unerased.set(data={"vanished": "keep"}).publish()
    assert (
        manifest.model_sha256
        == write_source(unerased.create_sibling("without"), FRAME.filter(pl.col("who") != ENTITY), 26)
        .publish()
        .model_sha256
    )
    assert cli("verify", unerased.config, "--json").json["versions"] == [manifest.version]


def test_erase_removes_entity_from_encoders_and_suites(project, erase):
    frame = simulate_table().with_columns(who=pl.format("card-{}-", pl.col("id") % 5)).drop("id")
    project.write(frame).set(data={"id": None, "entity": None}).publish()
    others = frame.filter(pl.col("who") != "card-3-").head(50)
    scores = foldproof.load(project.config).predict(others)
    assert erase(project.set(data={"entity": "who"}), "card-3-", "--yes").code == 0
    assert find_files_containing(project, "card-3-") == [] and foldproof.load(project.config).predict(others).equals(
        scores
    )
