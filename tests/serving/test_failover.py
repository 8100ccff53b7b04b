"""A day of the Handbook over two API processes that are killed, with a Redis restart and a promotion."""

import http.client
import json
import subprocess
import sys
import threading
from contextlib import closing, suppress
from itertools import count

import polars as pl
from replicas import Replicas
from services import find_free_ports
from simulator import get_real_data_path, load_example_settings, wait_until

import foldproof
from foldproof.archive.online import decode_payloads


class ApiProcess:
    """A `foldproof api` process that keeps its port across restarts."""

    def __init__(self, config):
        [self.port] = find_free_ports(1)
        self.command = [sys.executable, "-m", "foldproof", "api", config, "--port", str(self.port)]
        self.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)

    def request(self, path, row=None):
        """Return the response's body if its status is 200, or None if the process is unavailable."""
        with suppress(OSError, http.client.HTTPException):
            self.connection.request("POST" if row else "GET", path, row and json.dumps(row).encode())
            response = self.connection.getresponse()
            body = json.loads(response.read())
            assert response.status in (200, 503), body
            return body if response.status == 200 else None
        self.connection.close()
        return None

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)

    def close(self):
        self.connection.close()
        self.process.kill()
        self.process.wait()


def test_handbook_day_survives_kills_a_redis_restart_and_a_promotion(project, redis_server, cli):
    source = get_real_data_path("handbook")
    project.replace_settings(load_example_settings("handbook")).set(
        data={"source": str(source / "2018-0[78]*")},
        history={"over": ["1d", "7d"]},
        split={"folds": 1},
        imbalance={"strategies": "none"},
        serving={"store": "env:REDIS_URL"},
    )
    old = project.set(model={"n_estimators": 20}).publish("2018-08-20").version
    new = project.set(model={"n_estimators": 30}, promotion="manual").publish("2018-08-20").version
    columns = ["TRANSACTION_ID", "TX_DATETIME", "CUSTOMER_ID", "TERMINAL_ID", "TX_AMOUNT"]
    day = pl.read_parquet(source / "2018-08-21.parquet", columns=columns).sort("TX_DATETIME")
    rows, responses = json.loads(day.write_json()), []

    with closing(ApiProcess(project.config)) as first, closing(ApiProcess(project.config)) as second:

        def post_until_acknowledged(attempts):
            return lambda: [first, second][next(attempts) % 2].request("/score", rows[len(responses)])

        def post_rows(row_count, fault=None):
            """Post the next rows to both processes in turn, while another thread calls `fault`."""
            wait_until(lambda: first.request("/ready") and second.request("/ready"))
            (timer := threading.Timer(0.05, fault or int)).start()
            for _ in range(row_count):
                responses.append(wait_until(post_until_acknowledged(count(len(responses))), poll_interval=0.001))
            timer.join()

        def restart_redis():
            redis_server.close()
            redis_server.start()

        post_rows(2_000, first.restart)
        post_rows(2_000, restart_redis)
        assert cli("promote", project.config, "--version", new, "--force", "--reason", "test").code == 0
        post_rows(2_000)
        wait_until(lambda: all(one.request("/health")["version"] == new for one in (first, second)))
        post_rows(2_000, second.restart)
        post_rows(len(rows) - len(responses))
        assert [one.request("/score", rows[5]) for one in (first, second)] == [responses[5]] * 2

    offline = {version: foldproof.load(project.config, version).predict(day)["score"] for version in (old, new)}
    assert {response["version"] for response in responses} == {old, new}
    assert [response["score"] for response in responses] == [
        offline[response["version"]][index] for index, response in enumerate(responses)
    ]
    assert not any("notes" in response for response in responses)
    logged, entries = {}, Replicas(project).read_entries()
    for prediction in decode_payloads(entry for entry in entries if entry.kind == "prediction"):
        logged.setdefault(prediction["response"]["TRANSACTION_ID"], prediction["response"])
    assert list(logged.values()) == responses
