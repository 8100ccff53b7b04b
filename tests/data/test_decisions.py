"""Reading of decisions, and the guard against their outage."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest
from blocked_rows import build_days, create_partition_cache, create_row
from simulator import get_day

from foldproof.config import load_config
from foldproof.data.decisions import get_table_settings, read_decisions, resolve_decisions
from foldproof.exceptions import Refusal, UsageError
from foldproof.guards.decisions import check_decision_outages
from foldproof.sources.queries import RequestedDays
from foldproof.sources.resolver import SourceResolver


def read_resolved(project, text=None, frame=None, **settings):
    if text:
        (project.directory / "decisions.csv").write_text(text)
    project.set(decisions={"source": "decisions.csv", "blocked": ["declined"], "propensity": "p"} | settings)
    config = load_config(project.config)
    with closing(SourceResolver(project.directory)) as resolver:
        files = resolver.list_files(get_table_settings(config.data, config.decisions), RequestedDays(None, None), frame)
    return resolve_decisions(read_decisions(files, config.data, config.decisions)).sort("id").rows()


def test_certain_decisions_may_have_empty_zero_or_unit_propensity(project):
    text = "id,action,p\n001,ok,\n002,ok,0.05\n003,Declined,0.05\n004,declined,0\n005,declined,\n006,declined,1\n"
    assert read_resolved(project, text) == [
        ("001", False, 1),
        ("002", False, 0.05),
        ("003", True, 0.05),
        *((row_id, True, 0) for row_id in ("004", "005", "006")),
    ]


def test_row_is_blocked_if_any_decision_blocks_it(project):
    assert read_resolved(project, "id,action,p\na,ok,1\na,declined,\na,ok,1\n") == [("a", True, 0)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("b,ok,0", r"line 3, column 'p': the propensity is outside \(0, 1\]"),
        ("b,ok,5", r"line 3, column 'p': the propensity is outside \(0, 1\]"),
        ("b,declined,-0.1", r"line 3, column 'p': the propensity is outside \(0, 1\]"),
        ("b,ok,secret", "line 3, column 'p'"),
        ("b,ok,inf", "line 3, column 'p'"),
        ("b,,1", "line 3, column 'action': the action is empty"),
        (",ok,1", r"line 3, column 'id': the id is empty.*\[decisions\]"),
        ("b,secret,1", "none of the 2 values of the column 'action' is 'declined'"),
    ],
)
def test_invalid_decision_is_refused_without_its_value(project, line, expected):
    with pytest.raises(Refusal, match=expected) as raised:
        read_resolved(project, f"id,action,p\na,ok,1\n{line}\n")
    assert "secret" not in str(raised.value)


def test_missing_column_names_its_setting(project):
    with pytest.raises(Refusal, match=r"no column 'p'.*`propensity` in \[decisions\]"):
        read_resolved(project, "id,action\na,ok\n")


def test_file_without_decisions_is_valid(project):
    assert read_resolved(project, "id,action,p\n") == []


def test_database_and_frame_give_the_same_decisions(project):
    with closing(sqlite3.connect(project.directory / "shop.db")) as database, database:
        database.execute("CREATE TABLE log (payment INTEGER, action INTEGER, p REAL)")
        database.executemany("INSERT INTO log VALUES (?, ?, ?)", [(7, 1, None), (8, 0, 0.5)])
    frame = pl.DataFrame({"payment": [7, 8], "action": [True, False], "p": [None, 0.5]})
    settings = {"id": "payment", "blocked": [True]}
    expected = [("7", True, 0), ("8", False, 0.5)]
    assert read_resolved(project, frame=frame, **settings) == expected
    assert read_resolved(project, source="sqlite:///shop.db", table="log", **settings) == expected


def test_decisions_need_row_ids(project):
    with pytest.raises(UsageError, match=r"\[data\] needs `id`"):
        load_config(project.set(data={"id": None}, decisions={"source": "decisions.csv"}).config)


def test_outage_fails_until_waived_and_only_if_source_lists_every_row():
    partition_cache = create_partition_cache()
    with closing(partition_cache.objects):
        days = build_days([[create_row()] * 30] * 5, partition_cache)
    undecided = [day.copy_with(decisions=None) for day in days]
    with_gap = [undecided[0], days[1], *undecided[2:4], days[4]]
    [failure] = check_decision_outages(with_gap, {})
    assert (failure.status, "from 2024-01-03 to 2024-01-04" in failure.message) == ("failed", True)
    assert [check.status for check in check_decision_outages(with_gap, {get_day(3): "paused"})] == ["accepted"]
    sparse = days[1].copy_with(decisions=days[1].decisions.copy_with(decided_count=2))
    assert check_decision_outages([sparse, *undecided[2:]], {}) == []
