"""The result of a run with duplicated or interpolated positives, and how the reports show it."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    WITHOUT_LABEL_VOLUME,
    Project,
    add_noise_columns,
    apply_pre_split_smote,
    forge_version,
    get_day,
    replace_path,
    simulate_table,
)
from synthetic_data import check_interpolated_table

from foldproof.guards.collinearity import CollinearRows
from foldproof.guards.pre_split import WindowMasks, create_collinearity_check
from foldproof.reporting.blocks import render_markdown
from foldproof.reporting.pages import render_index_page
from foldproof.reporting.statements import describe_lineage_result
from foldproof.reporting.summary import format_summary
from foldproof.schemas.checks import Check
from foldproof.schemas.releases import CURRENT_PROTOCOL

pytestmark = pytest.mark.slow


def add_duplicates(frame, new_ids=True, new_times=False, fraction=2.0):
    copies = frame.filter(event=1).sample(fraction=fraction, with_replacement=True, seed=0)
    if new_ids:
        copies = copies.with_columns(id=np.arange(copies.height) + 2_000_000)
    if new_times:
        copies = copies.with_columns(when=frame["when"].sample(copies.height, seed=1) + timedelta(milliseconds=1))
    return pl.concat([frame, copies], how="vertical_relaxed")


def simulate_coarse_table(kind):
    """Simulate a table of real rows whose positives repeat."""
    frame, rng = simulate_table(), np.random.default_rng(0)
    event, count = frame["event"].to_numpy() == 1, frame.height
    fine, rounded = rng.uniform(1, 500, count).round(2), rng.choice([50, 100, 200, 250, 500, 900], count)
    features = {
        "a few categories": frame["shop", "flag"],
        "a high-risk segment": {"kind": np.where(event, rng.integers(2, size=count), rng.integers(300, size=count))},
        "round amounts": {"amount": np.where(event, rounded, fine), "shop": frame["shop"]},
        "common rows": {name: np.where(rng.random(count) < 0.6, rounded, fine) for name in ("a", "b", "c")},
        "all sent twice": frame["amount", "signal"],
    }[kind]
    frame = frame.select("id", "when", "who", "event").hstack(pl.DataFrame(features))
    if kind == "all sent twice":
        resent = frame.sample(fraction=0.3, seed=0)
        return pl.concat([frame, resent.with_columns(pl.col("id") + 10**7)])
    return frame


def select_oversampling_checks(checks):
    return [check for check in checks if check.check == "upstream"]


@pytest.fixture
def list_duplicates(cli, tmp_path):
    def run_check(frame):
        frame.write_csv(tmp_path / "table.csv")
        result = cli("check", tmp_path / "table.csv", "--label", "event", "--json")
        assert result.code == (3 if result.json["copied_rows"] else 0)
        assert result.json["synthetic_rows"] == result.json["copied_rows"]
        return result.json["copied_rows"]

    return run_check


@pytest.mark.parametrize("new_times", [False, True])
@pytest.mark.parametrize("id_is", ["declared", "a feature"])
def test_duplicated_positives_are_refused(project, new_times, id_is):
    project.write(add_duplicates(simulate_table(), new_times=new_times, fraction=0.2))
    [finding] = project.set(data={"id": "id" if id_is == "declared" else None}).run().findings
    assert finding.check == "upstream" and "duplicates of another" in finding.message and "in test" in finding.message
    assert {"amount", "shop"} <= set(finding.columns) and "id" not in finding.columns


def test_duplicates_in_coarse_data_are_detected_by_time(project):
    assert (
        "duplicates of another"
        in project.write(add_duplicates(simulate_coarse_table("a few categories"))).get_refusal_message()
    )


def test_duplicates_with_same_id_count_once(project):
    manifest = project.write(add_duplicates(simulate_table(), new_ids=False)).publish()
    assert [check.status for check in select_oversampling_checks(manifest.checks)] == ["passed", "passed"]


@pytest.mark.parametrize("new_ids", [False, True])
@pytest.mark.parametrize("new_times", [False, True])
def test_check_lists_duplicates(list_duplicates, new_ids, new_times):
    frame = add_duplicates(simulate_table(), new_ids, new_times, fraction=11)
    assert list_duplicates(frame) == list(range(simulate_table().height, frame.height))


@pytest.mark.parametrize(
    "kind", ["a few categories", "a high-risk segment", "round amounts", "common rows", "all sent twice"]
)
def test_naturally_repeated_rows_pass(project, list_duplicates, kind):
    frame = simulate_coarse_table(kind)
    assert list_duplicates(frame) == list_duplicates(frame.drop("id", "when", "who")) == []
    by_day = frame.with_columns(DAY.cast(pl.Datetime("ms")), scenario="event")
    # Another guard refuses the run before anything is trained.
    assert {finding.check for finding in project.write(by_day).run().findings} == {"giveaway"}


def test_init_reports_duplicated_positives(project, cli):
    for frame, expected in ((add_duplicates(simulate_table()).drop("id"), True), (simulate_table(), False)):
        project.write(frame).config.unlink()
        result = cli("init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.config)
        assert (result.code, "duplicates of another" in result.out) == (0, expected)


def test_column_waivers_hide_no_synthetic_row(project):
    project.write(apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy"))
    accept = dict.fromkeys(["amount", "signal", "count", "third"], "known before")
    assert "lie on the line" in project.set(guards={"accept": accept}).get_refusal_message()


def test_waived_column_added_after_smote_hides_no_synthetic_row(project):
    frame = apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy")
    project.write(frame.with_columns(later=np.random.default_rng(5).normal(size=frame.height)))
    assert "lie on the line" in project.set(guards={"accept": {"later": "known before"}}).get_refusal_message()


def test_categorical_setting_hides_no_synthetic_row(project):
    project.write(apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy"))
    assert "lie on the line" in project.set(data={"categorical": ["amount", "signal", "third"]}).get_refusal_message()


def test_waiver_covers_only_its_own_finding(project):
    project.write(
        add_duplicates(apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy"), fraction=0.2)
    )
    [collinearity] = project.set(guards={"accept_copies": "retries"}).run().findings
    [copies] = project.set(guards={"accept_copies": None, "accept_lined_up": "a tariff"}).run().findings
    assert "accept_lined_up" in collinearity.message and "accept_copies" in copies.message


@pytest.fixture(scope="module")
def waived_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("overruled") / "project").write(add_duplicates(simulate_table()))
    return project, project.set(guards={"accept_copies": "a fraud is retried"}).run()


@pytest.fixture
def waived_project(waived_once, tmp_path):
    return waived_once[0].copy(tmp_path / "overruled")


def test_duplicate_waiver_is_recorded_in_verifiable_version(waived_project, cli):
    _, check = select_oversampling_checks(waived_project.open().read_manifest().checks)
    assert (check.status, check.message.rpartition(": ")[2]) == ("accepted", "a fraud is retried")
    assert cli("verify", waived_project.config).code == 0


def render_overview(project):
    return render_index_page(project.open(), "reports").html.decode()


def test_waived_guard_shows_on_every_page(waived_once):
    project, outcome = waived_once
    _, check = select_oversampling_checks(outcome.manifest.checks)
    statements = " ".join(describe_lineage_result(outcome.manifest))
    assert (
        f"But {check.metrics['test_copies']:.0f} appear to be duplicated before the split" in statements
        and "(upstream) waived" in statements
    )
    page, summary = Path(outcome.report).read_text(), render_markdown(format_summary(outcome))
    assert (
        all(statement in page for statement in describe_lineage_result(outcome.manifest))
        and "No guard failed" not in page
    )
    assert (
        "Guards: pre-split oversampling (upstream) waived" in summary
        and "Waived: " in summary
        and "a fraud is retried" in summary
    )
    assert render_overview(project).count("(upstream) waived") == 3  # as the champion, in its timeline, and in the log


def test_guard_of_any_name_shows_as_waived(published):
    manifest = published.open().read_manifest()
    assert "waived" not in str(describe_lineage_result(manifest)) and "status accepted" not in render_overview(
        published
    )
    accepted = Check(check="silence", status="accepted", message="A holiday.")
    assert describe_lineage_result(replace_path(manifest, "checks", [*manifest.checks, accepted]))[-1].endswith(
        "(silence) waived."
    )


def test_overview_shows_search_narrowed_by_older_protocol(project, cli):
    project.write(apply_pre_split_smote(add_noise_columns(simulate_table()), 0.3).drop("patchy"))
    project.set(guards={"accept": dict.fromkeys(["amount", "signal", "third", "fourth"], "known before")})
    project.publish(
        protocol=replace_path(
            replace_path(CURRENT_PROTOCOL, "guards.upstream", None), "guards.lined_up_by_chance", 0.99
        )
    )
    assert "(upstream) partly waived" in render_overview(project) and cli("verify", project.config).code == 0


def test_lineage_result_counts_synthetic_training_rows(project):
    frame, early = add_noise_columns(simulate_table()).drop("patchy"), DAY.is_between(get_day(11), get_day(14))
    project.write(pl.concat([apply_pre_split_smote(frame.filter(early)), frame.filter(~early)]))
    manifest = project.set(imbalance={"strategies": ["none"]}).publish(protocol=WITHOUT_LABEL_VOLUME)
    synthetic_count = f"{select_oversampling_checks(manifest.checks)[0].metrics['found']:.0f}"
    assert describe_lineage_result(manifest)[-1].endswith(
        f"{synthetic_count} appear to be interpolated before the split."
    )
    assert "real rows only" not in str(
        describe_lineage_result(manifest)
    ) and f"{synthetic_count} positives appear" in render_overview(project)


@pytest.mark.parametrize(
    "hidden_by", [{"status": "passed"}, {"metrics": {"found_copies": 1, "scored_copies": 0, "test_copies": 0}}]
)
def test_verify_detects_hidden_waived_finding(waived_project, cli, hidden_by):
    def hide_finding(manifest, _):
        checks = [check.copy_with(**hidden_by) if check.status == "accepted" else check for check in manifest.checks]
        return replace_path(manifest, "checks", checks)

    forge_version(waived_project, hide_finding)
    [discrepancy] = cli("verify", waived_project.config, "--json").json["discrepancies"]
    assert "does not record what the guard 'upstream' finds" in discrepancy


def test_verify_detects_duplicates_that_run_passed(project, cli):
    project.write(add_duplicates(simulate_table())).publish(
        protocol=replace_path(CURRENT_PROTOCOL, "guards.upstream.copied_by_chance", 0.99)
    )
    forge_version(project, lambda manifest, _: replace_path(manifest, "method", CURRENT_PROTOCOL))
    [discrepancy] = cli("verify", project.config, "--json").json["discrepancies"]
    assert "'upstream' fails when it is run again" in discrepancy and "duplicates of another" in discrepancy


@pytest.mark.parametrize(
    ("in_training", "in_test", "decimals", "expected"),
    [(0, 1, 15, "1 of 91 in test"), (0, 10, 2, "of 100 in test"), (20, 0, 15, "more may be scored in test")],
    ids=["one exact row", "coarsely rounded rows", "a window that cannot be cleared"],
)
def test_few_or_weakly_collinear_rows_are_refused(in_training, in_test, decimals, expected):
    check = check_interpolated_table(in_training, in_test, decimals)
    assert check.status == "failed" and expected in check.message
    assert check_interpolated_table(0, 0, decimals).status == "passed"


@pytest.mark.parametrize("columns", [2, 3, 4, 6])
@pytest.mark.parametrize("decimals", [1, 2, 3])
def test_sparse_real_positives_pass(columns, decimals):
    y = (np.arange(3000) < 600).astype(int)
    values = np.random.default_rng(columns).lognormal(2 * y[:, None], size=(3000, columns)).round(decimals)
    windows = WindowMasks({"test": np.arange(3000) < 150}, y > 0)
    collinear_rows = CollinearRows(
        pl.DataFrame(values, orient="row"), y, windows.scored_anywhere, CURRENT_PROTOCOL.guards.oversampling_search
    )
    assert create_collinearity_check(collinear_rows, windows, CURRENT_PROTOCOL.guards).status == "passed"
