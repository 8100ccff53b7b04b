"""XGBoost's tracker, which connects the worker processes of a distributed fit, one for each shard of the rows.

It runs in a separate process, because it can abort its process when a worker crashes.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from foldproof.exceptions import Unavailable
from foldproof.system.processes import register_parent_exit_handler, start_child_process


@contextmanager
def run_tracker(shard_count: int, host: str) -> Iterator[dict[str, Any]]:
    """Run a tracker for `shard_count` shards on `host`, and yield its connection arguments.

    Stopping it on exit unblocks any worker that still waits for the others.
    """
    with start_child_process(__name__, shard_count, host, log=subprocess.DEVNULL, capture_stdout=True) as process:
        assert process.stdout
        if not (response := process.stdout.readline()):
            raise Unavailable(f"XGBoost's tracker cannot listen on {host}.")
        yield json.loads(response)


def _serve_tracker(shard_count: int, host: str) -> None:
    """Run the tracker until the fit ends or the parent process exits."""
    from xgboost import RabitTracker

    tracker = RabitTracker(shard_count, host, sortby="task")
    tracker.start()
    print(json.dumps(tracker.worker_args()), flush=True)
    register_parent_exit_handler(lambda: os._exit(0))
    try:
        tracker.wait_for()
    finally:
        os._exit(0)


if __name__ == "__main__":
    # XGBoost would spend a second importing these optional packages.
    sys.modules.update(pandas=None, sklearn=None)  # type: ignore[call-overload]
    _serve_tracker(int(sys.argv[1]), sys.argv[2])
