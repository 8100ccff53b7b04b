"""Thirty consecutive daily runs with routine faults in the source."""

import re
import shutil

import polars as pl
import pytest
from simulator import DAY, NoFigureRunner, get_day, set_where, simulate_chargebacks, simulate_table

pytestmark = pytest.mark.slow

FRAME = simulate_table(days=54, rows=60, rate=0.15).with_columns(
    set_where((get_day(44) <= DAY) & (pl.col("count") > 4), "shop", "kiosk")
)
ENTRIES = simulate_chargebacks(FRAME)


def write_day(project, day_number):
    rows = FRAME.filter(get_day(day_number) == DAY).drop("event")
    rows = rows.with_columns(extra=pl.col("signal") * pl.col("count")) if day_number >= 38 else rows
    rows.write_csv(project.days / f"{get_day(day_number)}.csv")
    project.write_labels(ENTRIES.filter(pl.col("reported").dt.date() <= get_day(day_number)))


class CountingRunner(NoFigureRunner):
    """A runner that counts the fits on folds."""

    fold_fits = 0

    def log(self, message):
        if match := re.match(r"Fitting (\d+) model", message):
            self.fold_fits += int(match[1])


def test_thirty_runs_with_routine_faults_equal_backfill(project, cli):
    project.write(FRAME.filter(get_day(24) > DAY).drop("event"), daily=True)
    project.set(split={"validation": "7d"}, model={"n_estimators": 5})
    manifests, fold_fits = {}, 0
    for day_number in range(24, 54):
        if day_number == 30:  # a late file
            assert "stale" in project.get_refusal_message(get_day(day_number))
        write_day(project, day_number)
        if day_number == 35:  # a re-sent file
            shutil.copy(project.days / f"{get_day(33)}.csv", project.days / "resent.csv")
        if day_number != 47:  # a missed run
            counter = CountingRunner()
            manifests[day_number] = project.publish(get_day(day_number), runner=counter)
            fold_fits += counter.fold_fits

    result = cli("verify", project.config, "--json")
    assert (result.code, len(result.json["versions"]), result.json["leftovers"]) == (0, 29, [])
    assert "extra" in [column.name for column in manifests[53].columns]
    assert project.open().log.champion is not None

    windows = {manifest.folds[0].split.holdout for manifest in manifests.values()}
    assert fold_fits == len(windows) == 6
    days = {stored.day for manifest in manifests.values() for stored in manifest.days}
    assert len(list(project.archive.glob("values/*.parquet"))) == len(days)

    backfill = project.create_sibling("backfill").write_labels(ENTRIES)
    shutil.copytree(project.days, backfill.days, dirs_exist_ok=True)
    for day_number in (24, 30, 35, 38, 44, 48, 53):  # the first, the last, and those that follow each fault
        backfilled, manifest = backfill.publish(get_day(day_number)), manifests[day_number]
        assert (backfilled.model_sha256, backfilled.evaluated.scores) == (
            manifest.model_sha256,
            manifest.evaluated.scores,
        )
