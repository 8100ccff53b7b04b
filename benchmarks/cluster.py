"""Measure a distributed run whose window exceeds any worker's memory limit. Needs `weed` on the PATH."""

import os
import runpy
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import closing, suppress
from pathlib import Path

import psutil
import tomli_w
from inputs import ROOT
from scale import Shape, write_simulated_project

from foldproof.archive.reader import open_archive

services = runpy.run_path(str(ROOT / "tests" / "services.py"))

WORKERS, MEMORY_LIMIT = 4, 1_300 * 10**6
SHAPES = (Shape(rows=4_000_000, columns=40, rate=0.005), Shape(rows=12_000_000, columns=40, rate=0.005))


def measure_command(workers: list[psutil.Process], *arguments: object) -> tuple[float, float, float]:
    """Run a command, and return its seconds, its peak memory in MB, and the highest peak of any of `workers`."""
    started, driver_peak, worker_peak = time.perf_counter(), 0, 0
    process = psutil.Popen([sys.executable, "-m", "foldproof", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            driver_peak = max(driver_peak, process.memory_info().rss)
            worker_peak = max(worker_peak, *(worker.memory_info().rss for worker in workers))
            process.wait(0.05)
    if process.returncode:
        sys.exit(f"{arguments[0]} failed.")
    return time.perf_counter() - started, driver_peak / 1e6, worker_peak / 1e6


def measure_shape(shape: Shape, directory: Path, store: object) -> None:
    """Run, verify and replay a simulated source of size `shape`, and print a row of results."""
    write_simulated_project(shape, directory)
    url = f"s3://team/{shape.rows}"
    for path in (directory / "days").iterdir():
        store.files.pipe_file(f"{url}/days/{path.name}", path.read_bytes())
        path.unlink()
    # With a nanny, which kills a worker that passes its limit.
    with closing(services["Dask"](directory, WORKERS, (f"--memory-limit={MEMORY_LIMIT}",))) as dask:
        settings = tomllib.loads((directory / "foldproof.toml").read_text())
        settings["data"]["source"] = f"{url}/days"
        settings["split"]["folds"] = 1
        settings["imbalance"] = {"strategies": "smote", "ratio": 0.1}
        settings |= {"archive": {"path": f"{url}/archive"}, "compute": {"dask": dask.address, "distribute_fit": True}}
        (directory / "foldproof.toml").write_text(tomli_w.dumps(settings))
        workers = list(map(psutil.Process, dask.client.run(os.getpid).values()))
        (run_seconds, driver, worker), (_, verify, _) = (
            measure_command(workers, command, directory) for command in ("run", "verify")
        )
        _, replay, replay_worker = measure_command(workers, "verify", directory, "--replay")
    evaluated = open_archive(directory).read_manifest().evaluated
    print(
        f"| {evaluated.train.total:,} + {evaluated.fit.synthetic_count:,} "
        f"| {evaluated.train.total * shape.columns * 8 / 1e6:,.0f} "
        f"| {max(worker, replay_worker):,.0f} | {driver:,.0f} | {verify:,.0f} | {replay:,.0f} | {run_seconds:.0f} s |",
        flush=True,
    )


def main() -> None:
    """Start an object store, and measure each of SHAPES."""
    print("| rows, real + synthetic | window | a worker | the driver process | `verify` | `--replay` | run |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(services["ObjectStore"](Path(temporary_directory))) as store,
    ):
        os.environ.update(store.environment, FOLDPROOF_HOME=str(Path(temporary_directory) / "home"))
        store.start()
        for shape in SHAPES:
            with tempfile.TemporaryDirectory() as directory:
                measure_shape(shape, Path(directory), store)


if __name__ == "__main__":
    main()
