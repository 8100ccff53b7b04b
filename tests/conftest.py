"""Shared fixtures and the collection order."""

import json
import shutil
from contextlib import closing
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright
from services import ObjectStore, Redis
from simulator import Project, simulate_table

from foldproof.cli import execute
from foldproof.deployments.server import start_server
from foldproof.pipeline.runner import Runner

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These files have few but slow tests. They start first, so that the workers finish at about the same time.
LONG_FILES = ("test_serve.py", "test_thirty_runs.py", "test_real_data.py", "test_environment.py")
SERVER_FIXTURES = {"server", "store", "page", "served", "redis_server"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for test in items:
        if SERVER_FIXTURES.intersection(test.fixturenames):
            test.add_marker("slow")
    items.sort(key=lambda test: test.path.name not in LONG_FILES)


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """Set a temporary FOLDPROOF_HOME, so that no test touches the user's keys or Prefect database."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOLDPROOF_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def server(scratch_home):
    """Start a Prefect server, to which every flow run of the session reports."""
    with start_server() as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.client_settings.items():
            patch.setenv(name, value)
        running.wait_until_ready()
        yield running


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Start an S3-compatible server, and set the environment variables that address it."""
    pytest.importorskip("s3fs", reason="the extra s3 is not installed")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH; .ci/run installs it from conda-forge")
    running = ObjectStore(tmp_path_factory.mktemp("store"))
    with pytest.MonkeyPatch.context() as patch, closing(running):
        for name, value in running.environment.items():
            patch.setenv(name, value)
        yield running.start()


@pytest.fixture
def redis_server(tmp_path_factory, monkeypatch):
    """Start an empty Redis server, and put its URL in the environment variable REDIS_URL."""
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on the PATH; .ci/run installs it")
    with closing(Redis(tmp_path_factory.mktemp("redis"))) as running:
        monkeypatch.setenv("REDIS_URL", running.url)
        yield running.start()


@pytest.fixture
def project(tmp_path):
    """Return a project with the default settings and an empty source."""
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def published_once(tmp_path_factory):
    """Return the session's project with one version. Tests use the copy that `published` makes."""
    project = Project(tmp_path_factory.mktemp("published") / "project").write(simulate_table(), daily=True)
    project.set(imbalance={"strategies": ["smote"], "ratio": [0.3, 0.5]}).publish(runner=Runner())
    return project


@pytest.fixture
def published(published_once, tmp_path):
    """Return a project with one version, 2024-01-24.1."""
    return published_once.copy(tmp_path / "published")


@pytest.fixture
def page():
    """Open a Chromium page that can reach only loopback and files. `page.outside` lists the blocked URLs."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=offline_flags)) as browser,
    ):
        page = browser.new_page(viewport={"width": 1300, "height": 1000})
        page.outside = []
        page.route(
            lambda url: not url.startswith(("http://127.0.0.1:", "file:", "data:")),
            lambda route: page.outside.append(route.request.url) or route.abort(),
        )
        yield page


@dataclass
class Result:
    """The exit code, standard output and standard error of a command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        """The standard output, parsed as JSON."""
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, request):
    """Return a function that runs a foldproof command in this process and returns its `Result`."""

    def run(*arguments):
        if arguments[0] in ("run", "ingest", "backfill", "demo"):
            request.getfixturevalue("server")
        capsys.readouterr()
        code = execute([str(argument) for argument in arguments])
        result = Result(code, *capsys.readouterr())
        assert "Traceback" not in result.err, result.err
        return result

    return run
