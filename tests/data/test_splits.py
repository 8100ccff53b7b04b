"""Tests of window layout, and of splits with too few rows or late labels."""

import re
from datetime import date, timedelta

import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from simulator import DAY, IN_TEST, WITHOUT_LABEL_VOLUME, get_day, set_where, simulate_table

from foldproof.config.sections import SplitSettings
from foldproof.data.windows import compute_layout
from foldproof.schemas.base import Window

LENGTHS = st.integers(1, 30).map("{}d".format)
SPLITS = st.builds(
    SplitSettings, train=LENGTHS | st.just("all"), validation=LENGTHS, test=LENGTHS, folds=st.integers(1, 5)
)


def test_layout_matches_handbook_windows():
    test_split = compute_layout(date(2018, 8, 21), date(2018, 4, 1), 7, SplitSettings(train="7d")).test_split
    assert test_split.train == Window(first=date(2018, 7, 25), last=date(2018, 7, 31))
    assert test_split.holdout == Window(first=date(2018, 8, 8), last=date(2018, 8, 14))


@given(st.dates(date(2021, 1, 1), date(2030, 1, 1)), st.integers(0, 30), SPLITS)
def test_label_delay_separates_windows(as_of, delay, split):
    layout = compute_layout(as_of, date(2019, 1, 1), delay, split)
    assert layout.test_split.holdout.last == as_of - timedelta(delay)
    for windows in (*layout.folds, layout.test_split):
        assert (windows.holdout.first - windows.train.last).days == delay + 1
    for fold in layout.folds:
        assert fold.holdout.last <= layout.test_split.train.last
        assert fold.label_cutoff < layout.test_split.holdout.first


@given(st.dates(date(2021, 1, 1), date(2030, 1, 1)), SPLITS)
def test_consecutive_runs_share_folds(as_of, split):
    runs = [compute_layout(as_of + timedelta(n), date(2019, 1, 1), 7, split).folds for n in range(split.validation + 1)]
    assert len({fold.holdout for folds in runs for fold in folds}) == split.folds + 1


def parse_suggested_split(message):
    return dict(re.findall(r'(\w+) = "(\w+)"', message))


def test_too_few_positives_suggests_feasible_split(project):
    project.write(simulate_table(days=60, rows=50).with_columns(set_where(get_day(40) < DAY, "event", 0)))
    message = project.set(split={"train": "30d"}).get_refusal_message(protocol=WITHOUT_LABEL_VOLUME)
    assert "too few positives: 0, where 3 are needed" in message
    assert project.set(split=parse_suggested_split(message)).run(protocol=WITHOUT_LABEL_VOLUME).status == "published"


def test_short_history_suggests_feasible_split(project):
    message = project.write(simulate_table(days=12)).set(split={"validation": "7d", "test": "7d"}).get_refusal_message()
    assert "too little history" in message.lower()
    assert project.set(split=parse_suggested_split(message)).run().status == "published"


def test_refusal_explains_infeasible_history(project):
    assert (
        "No split is feasible: up to 2024-01-04 the source has 4 days"
        in project.write(simulate_table(days=4)).get_refusal_message()
    )


def test_as_of_before_source_is_refused(project):
    assert "The source begins on 2024-01-01" in project.write(simulate_table()).get_refusal_message("2023-01-01")


def test_fold_without_positives_is_skipped_for_all_candidates(project):
    frame = simulate_table().with_columns(set_where(DAY.is_between(get_day(10), get_day(15)), "event", 0))
    manifest = project.write(frame).set(split={"folds": 3}).publish(protocol=WITHOUT_LABEL_VOLUME)
    assert manifest.skipped and all("too few positives" in fold.reason for fold in manifest.skipped)
    assert len(manifest.skipped) + len(manifest.folds) == 3


def test_test_window_without_positives_gives_an_unscored_version(project):
    project.write(simulate_table().with_columns(set_where(IN_TEST, "event", 0)))
    outcome = project.run(protocol=WITHOUT_LABEL_VOLUME)
    assert outcome.as_json()["test"] == {"rows": 450, "positives": 0, "average_precision": None, "roc_auc": None}


def test_late_labels_are_excluded_and_counted_per_class(project):
    frame = simulate_table()
    trained = frame.filter(DAY.is_between(get_day(11), get_day(18)))
    late = [*trained.filter(event=1)["id"][:2], *trained.filter(event=0)["id"][:3]]
    labeled_at_cutoff = trained.filter(event=1)["id"][2]
    unknown_at_as_of = frame.filter(IN_TEST, event=1)["id"][0]
    label_times = {**dict.fromkeys(late, get_day(20)), labeled_at_cutoff: get_day(19), unknown_at_as_of: get_day(24)}
    project.write(frame.with_columns(known=pl.col("id").replace_strict(label_times, default=None)))
    evaluated = project.set(data={"label_time": "known"}).publish().evaluated
    assert (evaluated.train.late_label_counts, evaluated.holdout.late_label_counts) == ([3, 2], [0, 1])
    used = set(project.build_lineage()["rows"]["row_id"])
    assert labeled_at_cutoff in used and used.isdisjoint([*late, unknown_at_as_of])
