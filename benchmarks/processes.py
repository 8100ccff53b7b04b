"""Measures the wall time and peak memory of whole processes."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class ResourceUsage:
    """A finished process's wall time, peak memory and progress output."""

    seconds: float
    megabytes: float  # the peak of the process and its children together, a Prefect server among them
    progress: str

    def get_seconds_between(self, first: str, last: str) -> float:
        """Return the seconds between the progress lines that start with `first` and `last`."""
        start, end = (float(re.search(rf"([\d.]+)s  {line}", self.progress)[1]) for line in (first, last))
        return end - start


def time_process(home: Path, *arguments: object) -> ResourceUsage:
    """Run Python with `arguments`. Prefect's database stays in `home`, as it would between runs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")}
    environment |= {
        "FOLDPROOF_HOME": str(home / "foldproof"),
        "PREFECT_HOME": str(home / "prefect"),
        "DO_NOT_TRACK": "1",
    }
    environment |= {"GX_ANALYTICS_ENABLED": "false", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL, stderr=log
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
                )
                process.wait(0.1)
        seconds = time.perf_counter() - started
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
        return ResourceUsage(seconds, peak / 1e6, log.read())


def time_command(home: Path, *arguments: object) -> ResourceUsage:
    """Run the foldproof command with `arguments`."""
    return time_process(home, "-m", "foldproof", *arguments)
