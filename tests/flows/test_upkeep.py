from datetime import UTC, datetime, timedelta

from deployment_helpers import run_deployed

from foldproof.flows.upkeep import promote, rollback, verify


def test_promote_deployment_unpins_rollback(published, server):
    parameters = {"version": "2024-01-24.1", "reason": "a drill", "by": "on call"}
    assert run_deployed(rollback, published, server, **parameters).is_completed()
    log = published.open().log
    assert (log.champion, log.pinned, log.entries[-1].by) == ("2024-01-24.1", True, "on call")
    assert run_deployed(promote, published, server, **parameters).is_completed() and not published.open().log.pinned


def test_verify_deployment_completes_after_champion_changes(published, server):
    parameters = {"version": "2024-01-24.1", "reason": "a drill", "by": "on call"}
    for flow in (rollback, promote):
        assert run_deployed(flow, published, server, **parameters).is_completed()
    assert run_deployed(verify, published, server).is_completed()


def test_scheduled_verify_is_incremental(published, server):
    due = datetime.now(UTC) - timedelta(hours=1)
    full, incremental = (run_deployed(verify, published, server, due).message for _ in range(2))
    assert full == "Verified: 1 version holds."
    assert "1 earlier version was not derived again" in incremental


def test_promoting_worse_version_requires_reason_and_force(published, server):
    worse = published.set(model={"n_estimators": 1, "max_depth": 1}).publish().version
    assert "needs a reason" in run_deployed(promote, published, server, reason="", force=True).message
    assert "would reject" in run_deployed(promote, published, server, reason="simpler").message
    assert run_deployed(promote, published, server, reason="simpler", force=True).is_completed()
    assert published.open().log.entries[-1].describe() == f"promoted {worse} by force"
