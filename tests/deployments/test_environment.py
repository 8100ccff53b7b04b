"""Behavior with a proxy in the environment or with a Prefect profile."""

import os
import subprocess
import sys
from unittest import mock
from urllib.request import proxy_bypass

import httpx
import pytest
import tomli_w
from prefect.client.orchestration import SyncPrefectClient
from services import find_free_ports
from simulator import simulate_table
from webhook_server import start_recording_server

from foldproof.system.processes import bypass_proxy_for_loopback

pytestmark = pytest.mark.slow


def build_clean_environment(**overrides):
    kept = [name for name in os.environ if not name.startswith("PREFECT_") and not name.lower().endswith("_proxy")]
    return {name: os.environ[name] for name in [*kept, "PREFECT_PROFILES_PATH"]} | overrides


def run_python(environment, *arguments, directory=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True, timeout=150)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"])
@pytest.mark.parametrize(
    "exempt", [{}, {"NO_PROXY": "corp.example"}, {"no_proxy": "corp.example"}, {"NO_PROXY": "*"}, {"no_proxy": ""}]
)
def test_proxy_bypass_affects_only_loopback(variable, exempt):
    hosts = ["corp.example", "other.example"]
    with start_recording_server() as proxy, start_recording_server() as local_server:
        environment = build_clean_environment(**{variable: f"http://{proxy.address}"}, **exempt)
        with mock.patch.dict(os.environ, environment, clear=True):
            before = [bool(proxy_bypass(host)) for host in hosts]
            bypass_proxy_for_loopback()
            httpx.get(f"http://{local_server.address}")
            assert proxy_bypass(local_server.address)  # the websocket client uses this function
            assert [bool(proxy_bypass(host)) for host in hosts] == before
    assert proxy.received == [] and len(local_server.received) == 1


def test_run_with_own_server_bypasses_proxy(project):
    project.write(simulate_table())
    with start_recording_server(502) as proxy:
        proxies = dict.fromkeys(("HTTP_PROXY", "https_proxy", "ALL_PROXY"), f"http://{proxy.address}")
        environment = build_clean_environment(**proxies, NO_PROXY="corp.example", PREFECT_API_AUTH_STRING="for:another")
        result = run_python(environment, "-m", "foldproof", "run", project.config)
    assert result.returncode == 0, result.stderr
    assert proxy.received == []


def write_profile(directory, url, secret):
    settings = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": secret}
    (directory / "profiles.toml").write_text(tomli_w.dumps({"active": "team", "profiles": {"team": settings}}))
    environment = build_clean_environment(PREFECT_HOME=str(directory), FOLDPROOF_HOME=str(directory / "home"))
    del environment["PREFECT_PROFILES_PATH"]
    return environment


def test_commands_leave_run_and_active_schedule_on_profile_server(project, server, tmp_path):
    environment = write_profile(tmp_path, server.url, server.secret)
    project.write(simulate_table()).set(name="profiled")
    result = run_python(environment, "-m", "foldproof", "run", project.config)
    assert result.returncode == 0, result.stderr
    command = [sys.executable, "-m", "foldproof", "serve", project.config]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("Serving."))
        process.terminate()
        assert process.wait(60) == 0
    with SyncPrefectClient(f"{server.url}/api", auth_string=server.secret) as client:
        assert str(project.config) in [run.parameters.get("config") for run in client.read_flow_runs()]
        deployment = client.read_deployment_by_name("nightly/profiled")
    assert deployment.parameters["config"] == str(project.config) and deployment.schedules[0].active
    assert not (tmp_path / "home" / "prefect").exists()


def test_unreachable_profile_server_fails_without_fallback(project, tmp_path):
    environment = write_profile(tmp_path, f"http://127.0.0.1:{find_free_ports(1)[0]}", "team:secret")
    result = run_python(
        environment, "-m", "foldproof", "backfill", project.config, "--from", "2024-01-01", "--to", "2024-01-02"
    )
    assert result.returncode == 2 and "Prefect profile" in result.stderr and "team:secret" not in result.stderr
    assert not (tmp_path / "home" / "prefect").exists()


@pytest.mark.parametrize(
    ("file", "text", "expected_output"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["prefect"]', "None False"),
        ("pyproject.toml", '[tool.prefect]\napi.url = "http://127.0.0.1:1/api"', "http://127.0.0.1:1/api True"),
        ("prefect.toml", 'api.url = "http://127.0.0.1:1/api"', "http://127.0.0.1:1/api True"),
        (".env", "PREFECT_API_URL=http://127.0.0.1:1/api", "http://127.0.0.1:1/api True"),
    ],
)
def test_prefect_is_imported_only_if_it_has_settings(tmp_path, file, text, expected_output):
    (tmp_path / file).write_text(text)
    script = "import sys, foldproof.deployments.local as m; print(m.get_configured_api_url(), 'prefect' in sys.modules)"
    assert run_python(build_clean_environment(), "-c", script, directory=tmp_path).stdout.strip() == expected_output
