"""A small project with history features, and replicas of its API in this process."""

import json
from contextlib import ExitStack, closing

import polars as pl
from simulator import DAY, Project, get_day, simulate_chargebacks, simulate_table

from foldproof.archive.online import open_online_store
from foldproof.archive.reader import open_archive
from foldproof.serving.replica import Replica
from foldproof.serving.results import ScoringOptions

_TILL = pl.col("id") % 40
# Every row of a till is positive for six days, which only the till's known labels reveal.
_IS_TAMPERED = (DAY - get_day(0)).dt.total_days().is_between(_TILL * 3 % 46 - 4, _TILL * 3 % 46 + 1)
_LABELED_ROWS = simulate_table(days=40).with_columns(till=_TILL.cast(pl.String), event=_IS_TAMPERED.cast(pl.Int64))
ROWS, LABEL_ENTRIES = _LABELED_ROWS.drop("event"), simulate_chargebacks(_LABELED_ROWS)


def deliver_days(project, last_day_index, rows=ROWS):
    """Write the `rows` and labels up to the day `last_day_index` as the source of `project`."""
    project.write(rows.filter(get_day(last_day_index) >= DAY), daily=True)
    return project.write_labels(LABEL_ENTRIES.filter(pl.col("reported").dt.date() <= get_day(last_day_index)))


def create_history_project(directory):
    """Create a project whose champion is as of day 23, and has history features."""
    history = {"by": ["who", "till"], "of": ["amount"], "over": ["6h", "4d"]}
    project = Project(directory).set(history=history, imbalance={"strategies": ["none"], "ratio": None})
    assert not deliver_days(project, 23).publish().choice.winner.candidate.without_history
    return project


def list_day_rows(day_index):
    """Return the rows of the day `day_index` in the order of their times, as a client would post them."""
    return json.loads(ROWS.filter(get_day(day_index) == DAY).write_json())


class Replicas(ExitStack):
    """A factory of replicas of `project` that poll only when a test calls `poll`."""

    def __init__(self, project):
        super().__init__()
        self.project, self.lines = project, []

    def start(self, version=None, shadow=None, **options):
        """Load a new replica."""
        archive = self.enter_context(closing(open_archive(self.project.config)))
        replica = self.enter_context(closing(Replica(archive, version, shadow, self.lines.append, **options)))
        replica.poll()
        return replica

    def read_entries(self):
        """Return all entries of the store."""
        with closing(open_online_store(open_archive(self.project.config))) as store:
            return [entry for page in store.iter_pages() for entry in page.entries]


def post(replica, rows, **options):
    """Post one row or a list of `rows` to `replica`, and return the response."""
    if isinstance(rows, dict):
        return replica.score([rows], ScoringOptions(**options), independent=True)[0]
    return replica.score(rows, ScoringOptions(**options))
