"""Readability of the pages on a phone, in print, and with arbitrary column and class names."""

import base64
import re
from pathlib import Path

import polars as pl
import pytest
from simulator import replace_path, simulate_table
from sklearn.metrics import average_precision_score

from foldproof.archive.maintenance import add_key, retire_key
from foldproof.archive.signing import generate_key
from foldproof.config import load_config
from foldproof.exceptions import UsageError, create_refusal, format_count
from foldproof.pipeline.runner import Runner
from foldproof.reporting.canvas import make_unique_labels
from foldproof.reporting.statements import (
    describe_oversampling_gain,
    describe_sampler_gain,
    describe_weakness,
    format_candidate,
)

WIDE_NAME = "取引\u3000金額\xa0" + "長い名前" * 12


def read_figure_texts(page, alt_text):
    """Open the figure whose alternative text contains `alt_text`, and return each text with whether it is in bounds."""
    url = page.locator(f"img[alt*='{alt_text}']").get_attribute("src")
    figure_page = page.context.browser.new_page()
    figure_page.set_content(base64.b64decode(url.partition(",")[2]).decode())
    inside = """() => [...document.querySelectorAll('text')].map(text => {
        const box = text.getBoundingClientRect(), frame = document.querySelector('svg').getBoundingClientRect();
        return [text.textContent.trim(), box.left >= frame.left && box.right <= frame.right]})"""
    return figure_page.evaluate(inside)


def test_report_commands_work_after_key_rotation(published, cli, tmp_path):
    old, new = published.open().log.entries[0].fingerprint, generate_key(tmp_path / "new.pem").fingerprint
    add_key(load_config(published.config), new, "")
    retire_key(load_config(published.set(archive={"key": str(tmp_path / "new.pem")}).config), old, "")
    published.set(archive={"trust": [old]}, model={"n_estimators": 3})
    report = Path(published.run().report)
    verify, copy = re.findall(r'command">foldproof (.*?)</pre>', report.read_text())
    signed = tmp_path / "signed.html"
    for command in (verify, copy):
        words = [{"ARCHIVE": published.archive, "signed.html": signed}.get(word, word) for word in command.split()]
        assert cli(*words).code == 0
    assert signed.read_bytes() == report.read_bytes()


def test_overview_shows_champion_history_on_a_phone(published, cli, page, tmp_path):
    published.set(model={"n_estimators": 1, "max_depth": 1}).publish()
    assert cli("promote", published.config, "--force", "--reason", "simpler").code == 0
    assert cli("rollback", published.config, "--reason", "alerts doubled").code == 0
    page.goto(Path(cli("report", published.config, "--index", "--to", tmp_path, "--json").json["report"]).as_uri())
    rollback, forced, first = [row.split("\t") for row in page.inner_text("#champions").splitlines()[1:]]
    assert [period[0] for period in (first, forced, rollback)] == ["2024-01-24.1", "2024-01-24.2", "2024-01-24.1"]
    assert (first[2], forced[2], rollback[2]) == (forced[1], rollback[1], "now")
    assert "By the promotion rule" in first[4] and "Forced" in forced[4] and "alerts doubled" in rollback[4]

    page.set_viewport_size({"width": 360, "height": 800})
    boxes = [cell.bounding_box() for cell in page.locator("#log td.number:visible").all()]
    assert len(boxes) == 2 and all(box["x"] + box["width"] <= 360 for box in boxes)


def test_lineage_diagram_is_legible_on_a_phone(published, cli, page):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(Path(cli("report", published.config).out.strip()).as_uri())
    scale = page.locator("img").first.evaluate("img => img.width / img.naturalWidth")
    assert 9.5 * 4 / 3 * scale > 11  # the font size of a row count, in pixels


def test_lineage_diagram_counts_match_partition_table(published, cli, page):
    page.goto(Path(cli("report", published.config).out.strip()).as_uri())
    in_table = set(page.locator("#partitions td").all_inner_texts())
    on_arrows = {
        text.removesuffix(" real") for text, _ in read_figure_texts(page, "rows from") if text.endswith(" real")
    }
    assert len(on_arrows - in_table) == 1  # the total of the source rows


def test_printed_table_header_stays_with_its_rows(published, cli, page):
    page.goto(Path(cli("report", published.config).out.strip()).as_uri())
    page.emulate_media(media="print")
    assert page.locator("#sources tr").first.evaluate("row => getComputedStyle(row).breakAfter") == "avoid"


def test_figure_labels_stay_distinct_with_long_similar_names(project, page):
    names = pl.format("a class with a long name that differs only at its very end {}", pl.col("id") % 8)
    frame = simulate_table(rows=200, rate=0.3).with_columns(event=pl.when(event=1).then(names).otherwise(pl.lit("ok")))
    project.write(frame.rename({"signal": WIDE_NAME})).set(
        data={"negative": "ok"}, imbalance={"strategies": ["class_weight"]}
    )
    project.set(model={"n_estimators": 3, "min_child_weight": [1, 2], "colsample_bytree": [0.9, 1.0]})
    page.goto(Path(project.run(runner=Runner()).report).as_uri())
    for alt_text, start, count in (
        ("Precision", "a class", 8),
        ("Average", "class_weight", 4),
        ("Feature", "取引", 1),
    ):
        texts = read_figure_texts(page, alt_text)
        assert len({text for text, _ in texts if text.startswith(start)}) == count
        assert [text for text, inside in texts if not inside] == []
    assert not re.search(r"\(s\)|\b1 (are|were|have)\b|u3000", page.inner_text("body"))


def test_error_message_unescapes_wide_spaces():
    for error in (UsageError(f"{WIDE_NAME!r}"), create_refusal("columns", f"{WIDE_NAME!r}")):
        assert str(error) == f"'{WIDE_NAME}'"


def test_error_message_keeps_escaped_backslash():
    assert str(UsageError(repr("a\\xa0\n"))) == repr("a\\xa0\n")


def test_identically_truncated_labels_are_numbered():
    assert len(set(make_unique_labels([f"{'a' * 50}{n}{'z' * 50}" for n in range(3)], 30))) == 3


def test_format_count_pluralizes():
    assert [format_count(count, "row is", "rows are") for count in (1, 1_000)] == ["1 row is", "1,000 rows are"]


@pytest.mark.parametrize(
    ("metric", "field", "expected_text"), [("precision", "value", "false"), ("roc_auc", "low", "guessing")]
)
def test_weak_model_gets_a_warning(published_once, metric, field, expected_text):
    manifest = published_once.open().read_manifest()
    intervals = manifest.evaluated.intervals
    weak = replace_path(
        manifest, "tested.intervals", intervals | {metric: replace_path(intervals[metric], field, 0.009)}
    )
    assert describe_weakness(manifest) is None and expected_text in describe_weakness(weak)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("none", "no oversampling"), ("none max_depth=2", "no oversampling (max_depth=2)"), ("smote 0.5", "smote 0.5")],
)
def test_candidate_none_reads_as_no_oversampling(name, expected):
    assert format_candidate(name) == expected


def test_lineage_exports_fold_of_unselected_sampler(project, cli, tmp_path):
    manifest = project.write(simulate_table()).set(imbalance={"strategies": ["smote", "none"]}).publish()
    assert "add --fit 'fold 1: smote 0.5'" in cli("lineage", project.config, "--to", tmp_path / "out").out
    assert cli("lineage", project.config, "--to", tmp_path / "out", "--fit", "fold 1: smote 0.5").code == 0
    rows, synthetic, scored = (
        pl.read_parquet(tmp_path / "out" / f"{name}.parquet") for name in ("rows", "synthetic", "predictions")
    )
    assert synthetic.height == manifest.folds[0].trials[1].synthetic_count > 0
    assert set(synthetic["parent_a"]) <= set(rows.filter(role="train", label=1)["row_id"])
    assert average_precision_score(scored["label"], scored["score"]) == pytest.approx(
        manifest.choice.results[1].per_fold[0]
    )


def test_sampler_without_synthetic_rows_is_not_reported_as_best(project):
    manifest = project.write(simulate_table()).set(imbalance={"strategies": ["smote", "none"], "ratio": 0.01}).publish()
    assert (
        describe_oversampling_gain(manifest).startswith("No synthetic row was generated")
        and describe_sampler_gain(manifest) == []
    )
