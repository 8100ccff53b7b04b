"""Servers on loopback: an S3-compatible store, a Dask scheduler with its workers, PostgreSQL and Redis."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import redis

ACCESS_KEY, SECRET_KEY = "TESTACCESSKEY7Q2", "test-secret-key-9f31c7"


def find_free_ports(count):
    """Return `count` unused loopback ports."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def get_listening_addresses(process):
    """Return the IP addresses that `process` and its children listen on."""
    process_ids = {process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))}
    return {
        connection.laddr.ip
        for connection in psutil.net_connections()
        if connection.status == "LISTEN" and connection.pid in process_ids
    }


def retry_until_success(attempt, seconds=90):
    """Call `attempt` until it stops raising, for at most `seconds`, and return its result."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class ObjectStore:
    """A SeaweedFS server with the bucket `team`. It keeps its data and its port across restarts."""

    def __init__(self, directory):
        self.directory = directory
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [{"name": "team", "credentials": keys, "actions": ["Admin"]}]
        (directory / "s3.json").write_text(json.dumps({"identities": identities}))

    @property
    def environment(self):
        """The environment variables that direct S3 clients to this server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "2",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Start the server and wait until it accepts writes. `environment` must be in effect."""
        import s3fs

        options = {
            **self.ports,
            "dir": self.directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 30,
            "volume.minFreeSpace": "100MiB",
            "s3.config": self.directory / "s3.json",
            "s3.port.iceberg": 0,
        }
        with (self.directory / "log").open("a") as log:
            command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        self.files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

        def write_probes():
            with suppress(FileExistsError):
                self.files.mkdir("team")
            # Soon after its first write it blocks further writes, until it has been up for 15 seconds.
            for n in range(5):
                self.files.pipe_file(f"team/ready/{n}", b"yes")
                time.sleep(0.2)

        retry_until_success(write_probes)
        return self

    def close(self):
        """Kill the server and delete its socket files."""
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():
            for socket_path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket_path.unlink(missing_ok=True)


class Dask:
    """A Dask scheduler and its worker processes. A dead worker is not restarted."""

    def __init__(self, directory, workers=2, options=("--no-nanny", "--memory-limit=0")):
        from distributed import Client

        self.directory, self.options, self.workers = directory, options, []
        [port] = find_free_ports(1)
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._run("scheduler", f"--port={port}")
        for _ in range(workers):
            self.add_worker()
        self.client = Client(self.address, set_as_default=False, timeout=90)
        if workers:
            self.client.wait_for_workers(workers, timeout=90)

    def add_worker(self, **environment):
        """Start a worker with the additional variables in `environment`."""
        options = ("--nthreads=1", f"--local-directory={self.directory}", *self.options)
        self.workers.append(self._run("worker", self.address, *options, **environment))

    def list_busy_workers(self):
        """Return the addresses of the workers that are running a task."""
        return [
            address
            for address, tasks in self.client.run(lambda dask_worker: len(dask_worker.active_keys)).items()
            if tasks
        ]

    def kill(self, address):
        """Kill the worker at `address`."""
        [pid] = self.client.run(os.getpid, workers=[address]).values()
        [worker] = [process for process in self.workers if process.pid == pid]
        worker.kill()
        worker.wait()

    def restore_workers(self, workers):
        """Replace dead workers, and wait until exactly `workers` respond."""

        def check():
            if sum(process.poll() is None for process in self.workers) < workers:
                self.add_worker()
            assert len(self.client.run(os.getpid)) == workers

        retry_until_success(check)

    def _run(self, *arguments, **environment):
        command = [sys.executable, "-m", "dask", *arguments]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
        inherited |= {"PREFECT_HOME": str(self.directory / "prefect"), **environment}
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(command, env=inherited, cwd=self.directory, stdout=log, stderr=log)

    def close(self):
        """Kill the scheduler, the workers and their children."""
        self.client.close()
        for process in (*self.workers, self.scheduler):
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()


class Postgres:
    """A PostgreSQL server whose user `ann` has the password PASSWORD. Under root, it runs as `nobody`."""

    PASSWORD = "s3cret-word"

    def __init__(self, programs):
        self.directory, [self.port] = Path(tempfile.mkdtemp()), find_free_ports(1)
        self.url = f"postgresql://ann:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        (self.directory / "password").write_text(self.PASSWORD)
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(self.directory, user)
        process_options = {
            "user": user,
            "cwd": self.directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        subprocess.run(
            [programs / "initdb", "-N", "-Uann", "-Ascram-sha-256", "--pwfile=password", "data"],
            check=True,
            **process_options,
        )
        self.process = subprocess.Popen(
            [programs / "postgres", "-Ddata", "-h127.0.0.1", f"-p{self.port}", "-k", ""], **process_options
        )

    def close(self):
        """Stop the server and delete its data."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        shutil.rmtree(self.directory)


class Redis:
    """A Redis server with a password and the documented persistence. It keeps its data and port across restarts."""

    password = "redis-secret-4b8e2d"

    def __init__(self, directory):
        self.directory, [self.port] = directory, find_free_ports(1)
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=None)
        self.process = None

    def start(self):
        """Start the server unless it is running, and wait until it has loaded its data."""
        if self.process is None:
            options = {"bind": "127.0.0.1", "port": self.port, "requirepass": self.password, "dir": self.directory}
            options |= {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction", "save": ""}
            arguments = [part for name, value in options.items() for part in (f"--{name}", str(value))]
            self.process = subprocess.Popen(["redis-server", *arguments], stdout=subprocess.DEVNULL)
        retry_until_success(self.client.dbsize)
        return self

    def close(self):
        """Kill the server."""
        self.client.close()
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None
