"""Catching up on scheduled runs that were missed during an outage."""

from datetime import UTC, date, datetime, time

import pytest
from deployment_helpers import run_deployed
from prefect.client.schemas.schedules import CronSchedule
from simulator import DAY, get_day, simulate_table
from webhook_server import configure_notifications, start_recording_server

from foldproof.config import load_config
from foldproof.flows.catch_up import find_due_runs
from foldproof.flows.nightly import nightly
from foldproof.pipeline.scheduling import MAX_CATCH_UP_RUNS, describe_catch_up, find_missed_runs


def get_days(*numbers):
    return [get_day(number) for number in numbers]


def get_due_time(number):
    return datetime.combine(get_day(number + 1), time(2), UTC)


@pytest.mark.parametrize(
    ("as_of", "logged", "queued", "before", "after"),
    [
        pytest.param(9, [8], [], [], [], id="no outage"),
        pytest.param(9, [], [], [], [], id="an empty archive"),
        pytest.param(9, [2, 5], [], [6, 7, 8], [], id="three missed runs"),
        pytest.param(9, [5], [7], [6, 8], [], id="one is queued"),
        pytest.param(3, [2], [4, 5], [], [], id="the first of three queued"),
        pytest.param(5, [4], [], [], [6, 7, 8, 9], id="the last of three queued"),
        pytest.param(5, [4, 7], [], [], [6, 8, 9], id="one was run manually"),
        pytest.param(9, [7, 5000], [], [8], [], id="a stray as-of in the future"),
    ],
)
def test_find_missed_runs(as_of, logged, queued, before, after):
    missed = find_missed_runs(get_day(as_of), get_days(*range(10)), get_days(*logged), get_days(*queued))
    assert (missed.before, missed.after, missed.omitted) == (get_days(*before), get_days(*after), [])


def test_long_outage_skips_oldest_runs():
    missed = find_missed_runs(get_day(100), get_days(*range(101)), get_days(0), [])
    assert missed.omitted + missed.before == get_days(*range(1, 100)) and len(missed.before) == MAX_CATCH_UP_RUNS
    summary = describe_catch_up(len(missed.before), {}, missed.omitted)
    assert "Left out 68 older" in summary and f"--from {get_day(1)} --to {get_day(68)}" in summary


@pytest.mark.parametrize(
    ("cron", "expected_days"),
    [
        ("0 2 * * 1-5", [7, 10, 11, 12, 13, 14, 17]),
        ("0 2 * * 0", [9, 16]),  # the clocks change at that hour on the 10th
        ("* * * * *", range(7, 18)),
    ],
)
def test_due_runs_follow_cron_schedule(project, cron, expected_days):
    zone = "America/New_York"
    config = load_config(project.set(data={"timezone": zone}).config)
    schedules = [CronSchedule(cron=cron, timezone=zone)]
    due = find_due_runs(config, schedules, date(2024, 3, 6), datetime(2024, 3, 18, 12, tzinfo=UTC))
    assert [as_of.day for as_of in due] == list(expected_days)


def run_scheduled(project, server, as_of, queued=(), **parameters):
    return run_deployed(nightly, project, server, get_due_time(as_of), map(get_due_time, queued), **parameters)


def test_late_run_with_overrides_trains_only_its_own_as_of(project, server):
    project.write(simulate_table()).publish(get_day(19))
    assert run_scheduled(project, server, 22, ratio=0.2).message == "Published: 2024-01-23.1"
    manifest = project.open().read_manifest()
    assert manifest.evaluated.fit.candidate.ratio == 0.2 and "overridden" in manifest.promotion.reason
    assert len(project.open().versions) == 2


def test_scheduled_run_catches_up_unqueued_runs_in_order(project, server):
    project.write(simulate_table()).publish(get_day(19))
    with start_recording_server() as inbox:
        configure_notifications(project, server, inbox)
        state = run_scheduled(project, server, 23, queued=[21])
    assert state.message == "Published: 2024-01-24.1. Caught up 2 missed runs."
    assert list(project.open().versions) == [f"{as_of}.1" for as_of in get_days(19, 20, 22, 23)]
    assert inbox.received == []


def test_refused_missed_runs_are_handled_once(project, server):
    project.write(simulate_table().filter(get_day(1) > DAY))
    project.get_refusal_message(get_day(10))
    with start_recording_server() as inbox:
        configure_notifications(project, server, inbox)
        state = run_scheduled(project, server, 13)
        assert state.name == "Refused" and "No version for 2024-01-12 (refused), 2024-01-13 (refused)" in state.message
        assert sum("Missed runs" in message for message in inbox.received) == 1
        assert "Caught up" not in run_scheduled(project, server, 14).message
    assert [entry.event.as_of for entry in project.open().log.entries] == get_days(10, 11, 12, 13, 14)
