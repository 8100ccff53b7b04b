"""Data-quality checks on a daily partition in the run that ingests it."""

import json
import stat

import polars as pl
import pytest
from simulator import DAY, Project, get_day, set_where, simulate_table

from foldproof.cli import execute
from foldproof.config import load_config
from foldproof.pipeline.quality import describe_missing_data

pytestmark = pytest.mark.slow

ROWS = simulate_table(days=60).with_columns(fee=pl.when(pl.col("id") % 8 == 0).then(pl.col("id") % 97 + 1).otherwise(0))


def select_through_day(day_number, rows=ROWS):
    return rows.filter(get_day(day_number) >= DAY)


def scale_to_cents(*day_numbers):
    return ROWS.with_columns(set_where(DAY.is_in(list(map(get_day, day_numbers))), "amount", pl.col("amount") * 100))


def truncate_day(day_number):
    return ROWS.filter((get_day(day_number) != DAY) | (pl.col("when").dt.hour() < 3))


FAULTS = {
    "cents": (scale_to_cents(24), ("amount",)),
    "constant column": (ROWS.with_columns(set_where(get_day(24) == DAY, "signal", 0)), ("signal",)),
    "sparse column": (ROWS.with_columns(set_where(get_day(24) == DAY, "fee", 0)), ("fee",)),
    "part of a day": (truncate_day(24), ()),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("quality")).set(imbalance={"strategies": ["none"], "ratio": None})
    project.write(select_through_day(23), daily=True).publish()
    return project


@pytest.fixture
def warm(published, tmp_path):
    return published.copy(tmp_path / "warm")


@pytest.fixture
def cold(published, tmp_path):
    return Project(tmp_path / "cold").replace_settings(dict(published.settings))


def get_refusal_findings(project, rows=None):
    """Run `project` on `rows`, assert that a data-quality check refuses it, and return the findings."""
    if rows is not None:
        project.write(rows, daily=True)
    outcome = project.run()
    assert outcome.status == "refused"
    assert {finding.check for finding in outcome.findings} == {"arrival"}
    return outcome.findings


def add_waiver(project, *options):
    assert execute(["accept", str(project.config), *map(str, options), "--reason", "The till was replaced"]) == 0


def get_quality_checks(manifest, status):
    return [check for check in manifest.checks if check.check == "arrival" and check.status == status]


def truncate_newest_file(project):
    newest = max(project.days.iterdir())
    newest.write_bytes(newest.read_bytes().rstrip())
    return newest


@pytest.mark.parametrize("name", FAULTS)
def test_faulty_newest_day_is_refused_with_cold_and_warm_cache(cold, warm, name):
    rows, columns = FAULTS[name]
    for project in (cold, warm):
        [finding] = get_refusal_findings(project, select_through_day(24, rows))
        assert finding.columns == columns
        assert f"`foldproof accept CONFIG --day {get_day(24)} --reason TEXT`" in finding.message


def test_learned_suite_validates_newest_day(published):
    [validation] = [
        validation for validation in published.open().read_manifest().validations if validation.suite == "learned"
    ]
    assert (validation.on, validation.rows) == (f"the day {get_day(23)}", 150)
    assert {result.column for result in validation.results} >= {None, "amount", "patchy", "shop"}


def test_truncated_file_is_refused_unless_waived(warm):
    newest = truncate_newest_file(warm.write(select_through_day(24), daily=True))
    assert newest.name in describe_missing_data(load_config(warm.config), get_day(24))
    [finding] = get_refusal_findings(warm)
    assert newest.name in finding.message
    assert "truncated" in finding.message
    add_waiver(warm, "--day", get_day(24))
    assert describe_missing_data(load_config(warm.config), get_day(24)) is None
    warm.publish()
    select_through_day(25).filter(get_day(25) == DAY).write_csv(warm.days / f"{get_day(25)}.csv")
    truncate_newest_file(warm)
    assert str(get_day(25)) in get_refusal_findings(warm)[0].message
    add_waiver(warm, "--from", get_day(25))
    (warm.days / f"{get_day(26)}.csv").write_text(ROWS.filter(get_day(26) == DAY).write_csv().rstrip())
    assert describe_missing_data(load_config(warm.config), get_day(26)) is None


def test_files_that_all_lack_trailing_newline_are_complete(cold):
    for file in cold.write(select_through_day(23), daily=True).days.iterdir():
        file.write_bytes(file.read_bytes().rstrip())
    assert describe_missing_data(load_config(cold.config), get_day(23)) is None


def test_scheduled_run_waits_for_incomplete_file(warm):
    config = load_config(warm.config)
    warm.write(select_through_day(24, truncate_day(24)), daily=True)
    assert "rows, where they had at least 150" in describe_missing_data(config, get_day(24))
    warm.write(select_through_day(24), daily=True)
    assert describe_missing_data(config, get_day(24)) is None


def test_faulty_day_is_quarantined_while_in_any_window(cold, warm):
    rows = scale_to_cents(24)
    for project in (cold, warm):
        [finding] = get_refusal_findings(project, select_through_day(24, rows))
        assert f"The day {get_day(24)} " in finding.message
        for newest in (25, 33, 42):
            dataset = project.write(select_through_day(newest, rows), daily=True).run_ingestion().dataset
            assert dataset.quarantine.list_days("day") == [get_day(24)]
    assert not get_quality_checks(warm.write(select_through_day(42), daily=True).publish(), "noted")


def test_faulty_day_is_refused_after_skipped_runs(warm):
    [finding] = get_refusal_findings(warm, select_through_day(36, scale_to_cents(25)))
    assert f"The day {get_day(25)} " in finding.message


def test_faulty_redelivery_of_old_day_is_refused(warm):
    [finding] = get_refusal_findings(warm, select_through_day(24, scale_to_cents(16)))
    assert f"The day {get_day(16)} " in finding.message


def test_day_waiver_covers_only_its_day(warm):
    get_refusal_findings(warm, select_through_day(24, scale_to_cents(24)))
    add_waiver(warm, "--day", get_day(24))
    warm.publish()
    [finding] = get_refusal_findings(warm, select_through_day(25, scale_to_cents(24, 25)))
    assert f"The day {get_day(25)} " in finding.message
    later = warm.write(select_through_day(26, scale_to_cents(24)), daily=True).publish()
    archive = warm.open()
    assert (
        f"accepted the day {get_day(24)}: The till was replaced"
        in archive.objects.read_bytes(archive.get_published_event(later.version).report).decode()
    )


def test_day_waiver_does_not_cover_redelivery(warm):
    add_waiver(warm, "--day", get_day(24))
    warm.write(select_through_day(24, truncate_day(24)), daily=True).publish()
    [finding] = get_refusal_findings(warm, select_through_day(24, scale_to_cents(24)))
    assert finding.columns == ("amount",)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--from", get_day(24), "--column", "amout"], "Did you mean 'amount'?"),
        (["--day", "2999-01-01"], "days ahead"),
        (["--day", get_day(20)], "has passed its checks"),
    ],
)
def test_invalid_waiver_is_rejected(warm, cli, options, problem):
    result = cli("accept", warm.config, *options, "--reason", "a mistake")
    assert result.code == 2 and problem in result.err
    assert len(warm.open().log.entries) == 1


def test_change_waiver_makes_new_distribution_the_reference(warm):
    rows = scale_to_cents(*range(24, 34))
    *findings, limit = warm.write(select_through_day(31, rows), daily=True).run().findings
    assert limit.check == "quarantine"
    assert all(f"--from {get_day(24)} " in finding.message for finding in findings[:-1])
    assert findings[-1].message.startswith("3 more days")
    add_waiver(warm, "--from", get_day(24), "--column", "Amount")
    assert get_quality_checks(warm.publish(), "accepted")
    warm.write(select_through_day(33, rows), daily=True).publish()
    [finding] = get_refusal_findings(warm, select_through_day(34, rows))
    assert (finding.columns, f"The day {get_day(34)} " in finding.message) == (("amount",), True)


def test_noncritical_anomalies_in_first_run_are_warnings(cold):
    rows = scale_to_cents(16).with_columns(
        set_where((get_day(23) == DAY) & (pl.col("shop") == "fuel"), "shop", "a secret shop")
    )
    outcome = cold.write(select_through_day(23, rows), daily=True).run()
    old, moderate = get_quality_checks(outcome.manifest, "noted")
    assert (old.columns, str(get_day(16)) in old.message) == (["amount"], True)
    assert (moderate.columns, str(get_day(23)) in moderate.message) == (["shop"], True)
    shared = [path for path in cold.archive.rglob("*") if path.is_file() and path.parent.name != "values"]
    assert not any(b"a secret shop" in path.read_bytes() for path in shared)
    assert b"a secret shop" in cold.open().objects.read_bytes(outcome.manifest.learned_suite)


def test_exported_learned_suite_works_as_custom_suite(warm):
    suite = warm.directory / "suite.json"
    command = ["expectations", str(warm.config), "--to", str(suite)]
    assert execute(command) == 0
    assert stat.S_IMODE(suite.stat().st_mode) == 0o600
    suite.write_text(json.dumps(json.loads(suite.read_text()) | {"name": "mine"}))
    assert execute(command) == 2  # the edits would be lost
    warm.set(expectations={"suites": ["suite.json"]}).write(select_through_day(24), daily=True).publish()
    add_waiver(warm, "--day", get_day(25), "--column", "amount")
    outcome = warm.write(select_through_day(25, scale_to_cents(25)), daily=True).run()
    assert "expect_column_median_to_be_between fails for 'amount'" in outcome.message
    assert "for 'amount' found " in outcome.private_detail
    add_waiver(warm, "--day", get_day(25))
    assert warm.run().status == "published"


def test_prune_deletes_the_learned_suite(warm):
    first = warm.open().read_manifest()
    warm.write(select_through_day(25), daily=True).publish()
    assert execute(["promote", str(warm.config), "--reason", "test", "--force"]) == 0
    assert execute(["prune", str(warm.config), "--before", str(get_day(25))]) == 0
    assert not (warm.archive / first.learned_suite).exists()
    assert execute(["verify", str(warm.config)]) == 0
    assert (
        execute(["expectations", str(warm.config), "--version", first.version, "--to", str(warm.directory / "s")]) == 2
    )
