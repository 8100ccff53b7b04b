"""The label-volume guards on days with censored rows."""

from dataclasses import replace

import numpy as np
import pytest
from label_series import ALERT_COUNT, DAY_COUNT, ONSET, change_rate, draw_counts, draw_scored_counts, list_failures


def add_censored_rows(counts, count_per_day, start=ONSET, stop=DAY_COUNT):
    return replace(counts, censored_counts=change_rate(0, count_per_day, start, stop).astype(np.int64))


def list_findings(counts, scored=None):
    return [check.check for check in list_failures(counts, scored)]


@pytest.mark.parametrize("start", [10, 30, ONSET])
def test_drop_that_censored_rows_explain_passes(start):
    counts = draw_counts(change_rate(0.1, 0.002, start))
    assert list_findings(counts) != []
    assert list_findings(add_censored_rows(counts, 40, start)) == []


def test_drop_beyond_censored_rows_is_refused():
    assert list_findings(add_censored_rows(draw_counts(change_rate(0.1, 0.005)), 4)) == ["label_volume"]


def test_drop_during_steady_blocking_is_refused():
    assert list_findings(add_censored_rows(draw_counts(change_rate(0.03, 0.003)), 40, start=0)) == ["label_volume"]


def test_end_of_blocking_is_no_surge():
    counts = draw_counts(change_rate(0.002, 0.1, DAY_COUNT - 5))
    assert list_findings(counts) == ["label_volume"]
    assert list_findings(add_censored_rows(counts, 40, 0, DAY_COUNT - 5)) == []


def test_blocked_alerts_pass_only_if_decisions_list_most_of_them():
    counts, scored = draw_scored_counts(change_rate(0.8, 0), 0.005)
    assert list_findings(add_censored_rows(counts, ALERT_COUNT), scored) == []
    assert list_findings(add_censored_rows(counts, 1), scored) == ["censored_labels"]
