"""The Prefect server that foldproof starts uses foldproof's database, whatever settings it inherits."""

import json
import os
import sqlite3
from contextlib import closing
from unittest import mock

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import Settings

from foldproof.deployments.server import start_server

OTHER_URL = "sqlite+aiosqlite:///other.db"
TOML_SETTINGS = f'server.database.connection_url = "{OTHER_URL}"\nserver.database.migrate_on_start = false'
# Environment variables, and files in the working directory.
INHERITED_SETTINGS = {
    "variable": ({"PREFECT_SERVER_DATABASE_CONNECTION_URL": OTHER_URL}, {}),
    "alias": ({"PREFECT_API_DATABASE_CONNECTION_URL": OTHER_URL}, {}),
    "lowercase": (
        {"PREFECT_SERVER_DATABASE_CONNECTION_URL": OTHER_URL, "prefect_server_database_connection_url": OTHER_URL},
        {},
    ),
    "split": ({"PREFECT_SERVER_DATABASE_DRIVER": "sqlite+aiosqlite", "PREFECT_API_DATABASE_NAME": "other.db"}, {}),
    "json": ({"PREFECT_SERVER_DATABASE": json.dumps({"connection_url": OTHER_URL})}, {}),
    "nested json": ({"PREFECT_SERVER": json.dumps({"database": {"connection_url": OTHER_URL}})}, {}),
    "dotenv json": ({}, {".env": f"PREFECT_SERVER_DATABASE={json.dumps({'connection_url': OTHER_URL})}"}),
    "queues": ({"PREFECT_SERVER_DOCKET_URL": "redis://unused", "PREFECT_MESSAGING_BROKER": "prefect_redis"}, {}),
    "dotenv": ({}, {".env": f"PREFECT_SERVER_DATABASE_CONNECTION_URL={OTHER_URL}"}),
    "dotenv alias": ({}, {".env": f"PREFECT_API_DATABASE_CONNECTION_URL={OTHER_URL}"}),
    "dotenv split": ({}, {".env": "PREFECT_API_DATABASE_DRIVER=sqlite+aiosqlite\nPREFECT_API_DATABASE_NAME=other.db"}),
    "prefect.toml": ({}, {"prefect.toml": TOML_SETTINGS}),
    "pyproject.toml": ({}, {"pyproject.toml": f"[tool.prefect]\n{TOML_SETTINGS}"}),
    "profile": (
        {"PREFECT_PROFILES_PATH": "profiles.toml"},
        {"profiles.toml": f'active = "team"\n[profiles.team]\nPREFECT_API_DATABASE_CONNECTION_URL = "{OTHER_URL}"'},
    ),
}


@pytest.fixture
def database_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOLDPROOF_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "prefect" / "prefect.db"


@pytest.mark.parametrize("source", INHERITED_SETTINGS)
def test_server_settings_override_inherited_settings(database_path, tmp_path, source):
    variables, files = INHERITED_SETTINGS[source]
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("foldproof.deployments.server.start_child_process") as start_child,
        start_server(),
    ):
        environment = start_child.call_args.kwargs["environment"]
    with mock.patch.dict(os.environ, environment, clear=True):
        settings = Settings().server
    assert settings.database.connection_url.get_secret_value() == f"sqlite+aiosqlite:///{database_path}"
    assert settings.database.migrate_on_start and settings.docket.url.get_secret_value() == "memory://"
    assert settings.events.messaging_broker == "prefect.server.utilities.messaging.memory"


@pytest.mark.slow
def test_server_writes_only_to_its_own_database(database_path, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_SERVER_DATABASE_CONNECTION_URL", OTHER_URL)
    (tmp_path / ".env").write_text(f"PREFECT_API_DATABASE_CONNECTION_URL={OTHER_URL}")
    with start_server() as server:
        server.wait_until_ready()
        with SyncPrefectClient(f"{server.url}/api", auth_string=server.secret) as client:
            client.create_flow_from_name("example")
    assert not (tmp_path / "other.db").exists()
    with closing(sqlite3.connect(database_path)) as connection:
        assert connection.execute("select name from flow").fetchall() == [("example",)]
