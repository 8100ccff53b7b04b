"""The entry point of a local Dask cluster, which stops when its parent process exits.

It is a separate process because Dask's workers import the main module again, which may be a user's script.
"""

import os
import pickle
import sys
import tempfile

from distributed import LocalCluster

from foldproof.system.processes import get_core_count, wait_for_parent_exit


def main() -> None:
    """Read TLS credentials from stdin, start the cluster, print its address, and run until the parent exits."""
    security = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "w") as parent_pipe, tempfile.TemporaryDirectory() as temporary_directory:
        os.dup2(2, 1)
        with LocalCluster(
            n_workers=get_core_count(),
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            security=security,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=temporary_directory,
        ) as cluster:
            print(cluster.scheduler_address, file=parent_pipe, flush=True)
            wait_for_parent_exit()
    os._exit(0)


if __name__ == "__main__":
    main()
