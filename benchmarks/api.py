"""Compare `foldproof api` with `mlflow models serve`, on the same model, with one row per request.

Give the interpreter of an environment that has mlflow and xgboost. mlflow receives encoded features, and
foldproof raw rows, which it logs with their predictions. The demo's model is served as it is, and without its
[history]. With redis-server on the PATH, Redis is measured too. Last, a replica replays a million posted rows.
"""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import tomli_w

import foldproof
from foldproof.config import load_config
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_pipeline
from foldproof.scaffold.demo import DAYS, FIRST_DAY, simulate_day, write_demo
from foldproof.system.paths import get_home_path

SAVE_SCRIPT = """
import sys, mlflow.xgboost, xgboost
booster = xgboost.Booster(model_file=sys.argv[1])
booster.feature_types = None  # mlflow passes it plain numbers
mlflow.xgboost.save_model(booster, sys.argv[2], pip_requirements=[])
"""
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


REDIS_COMMAND = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--appendonly", "yes", "--appendfsync", "always"]
BACK_ENDS = ["SQLite", *(["Redis"] if shutil.which("redis-server") else [])]
REPEAT_COUNT = 3
REPLAYED_ROWS, LIST_SIZE = 1_000_000, 5_000


def is_ready(port: int, ready_path: str | None) -> bool:
    """Return whether the server at `port` accepts connections, and answers any `ready_path` with 200."""
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.connect()
        return not ready_path or (connection.request("GET", ready_path) or connection.getresponse().status == 200)
    return False


@contextmanager
def start_server(command: list, ready_path: str | None, **environment: str) -> Iterator[tuple[int, int]]:
    """Start `command` on a free loopback port, and yield the port and the process id once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | environment}
    with subprocess.Popen([*command, "--port", str(port)], start_new_session=True, **options) as server:
        try:
            while server.poll() is None and not is_ready(port, ready_path):
                time.sleep(0.1)
            yield port, server.pid
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@contextmanager
def open_empty_store(config: Path, back_end: str) -> Iterator[None]:
    """Point `config` at an empty store of `back_end`, and forget the previous one."""
    settings = tomllib.loads(config.read_text()) | {"serving": {}}
    shutil.rmtree(get_home_path() / "online", ignore_errors=True)
    with ExitStack() as stack:
        if back_end == "Redis":
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir=config.parent))
            port, _ = stack.enter_context(start_server([*REDIS_COMMAND, "--dir", directory], None))
            settings["serving"] = {"store": f"redis://127.0.0.1:{port}"}
        config.write_text(tomli_w.dumps(settings))
        yield


def start_api(config: Path) -> AbstractContextManager[tuple[int, int]]:
    """Start `foldproof api` for `config`."""
    return start_server([sys.executable, "-m", "foldproof", "api", config], "/ready")


def measure_latencies(port: int, path: str, bodies: list[str]) -> list[float]:
    """POST each of `bodies` over one connection, and return the latencies in seconds."""
    seconds = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            start = time.perf_counter()
            connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
            response = connection.getresponse()
            response_body = response.read()
            seconds.append(time.perf_counter() - start)
            assert response.status == 200, response_body
    return seconds


def measure_server(port: int, path: str, bodies: list[str]) -> list[float]:
    """Return the median and 99th percentile of the latency after a warm-up, and the throughput with four clients."""
    measure_latencies(port, path, bodies[:200])
    latencies = np.percentile(measure_latencies(port, path, bodies[200:1_200]), [50, 99]) * 1e3
    start = time.perf_counter()
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda client: measure_latencies(port, path, bodies[1_200 + client :: 4]), range(4)))
    return [*latencies, len(bodies[1_200:]) / (time.perf_counter() - start)]


def train_demo(directory: Path, with_history: bool) -> tuple[Path, Path]:
    """Train the demo's model, and return the paths of the config and of the booster."""
    config = write_demo(directory)
    settings = tomllib.loads(config.read_text()) | {"imbalance": {"strategies": "none"}}
    if not with_history:
        del settings["history"]
        settings["data"]["exclude"] = ["terminal"]
    config.write_text(tomli_w.dumps(settings))
    return config, directory / "archive" / run_pipeline(load_config(config), RunRequest()).manifest.evaluated.fit.model


def simulate_bodies(row_count: int) -> list[str]:
    """Return `row_count` JSON rows of the day after the demo's last."""
    return simulate_day(FIRST_DAY + timedelta(DAYS), row_count).drop("fraud", "reported").write_ndjson().splitlines()


def compare_servers(config: Path, model: Path, model_name: str, python_with_mlflow: str | None) -> None:
    """Measure the servers in turn, `REPEAT_COUNT` times, and print the medians."""
    rows, results = simulate_bodies(3_200), defaultdict(list)
    mlflow_model = config.with_name("mlflow")
    if python_with_mlflow:
        subprocess.run([python_with_mlflow, "-c", SAVE_SCRIPT, model, mlflow_model], cwd=config.parent, check=True)
    for _ in range(REPEAT_COUNT):
        for back_end in BACK_ENDS:
            with open_empty_store(config, back_end), start_api(config) as (port, _):
                results[f"foldproof, {back_end}"].append(measure_server(port, "/score", rows))
        if python_with_mlflow:
            bin_directory = Path(python_with_mlflow).parent
            command = [bin_directory / "mlflow", "models", "serve", "-m", mlflow_model, "--env-manager=local"]
            body = json.dumps({"inputs": [[1.0] * len(foldproof.load(config).features)]})
            with start_server(command, "/ping", PATH=f"{bin_directory}{os.pathsep}{os.environ['PATH']}") as (port, _):
                results["mlflow"].append(measure_server(port, "/invocations", [body] * len(rows)))
    for server, repeats in results.items():
        median, percentile_99, rate = np.median(repeats, axis=0)
        print(f"| {model_name} | {server} | {median:.1f} | {percentile_99:.1f} | {rate:,.0f} |", flush=True)


def measure_replay(config: Path) -> None:
    """Post `REPLAYED_ROWS` rows, and print the start-up time, memory and latency of a new replica."""
    rows = simulate_bodies(REPLAYED_ROWS + 1_000)
    lists = [f"[{','.join(rows[start : start + LIST_SIZE])}]" for start in range(0, REPLAYED_ROWS, LIST_SIZE)]
    print("\n| store | seconds until ready | memory, MB | median, ms | 99th percentile, ms |\n|---|--:|--:|--:|--:|")
    for back_end in BACK_ENDS:
        with open_empty_store(config, back_end):
            with start_api(config) as (port, _):
                measure_latencies(port, "/score", lists)
            start = time.perf_counter()
            with start_api(config) as (port, process_id):
                seconds, memory = time.perf_counter() - start, psutil.Process(process_id).memory_info().rss / 1e6
                latencies = np.percentile(measure_latencies(port, "/score", rows[REPLAYED_ROWS:]), [50, 99]) * 1e3
        print(f"| {back_end} | {seconds:.1f} | {memory:,.0f} | {latencies[0]:.1f} | {latencies[1]:.1f} |", flush=True)


if __name__ == "__main__":
    print("| model | server | median, ms | 99th percentile, ms | requests a second, from four clients |")
    print("|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ |= NO_TELEMETRY | {"FOLDPROOF_HOME": f"{temporary_directory}/home"}
        for name in ("without history", "with history"):
            config_path, model_path = train_demo(Path(temporary_directory, name.split()[0]), name == "with history")
            compare_servers(config_path, model_path, name, next(iter(sys.argv[1:]), None))
        measure_replay(config_path)
