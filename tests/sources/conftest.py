"""Database fixtures for the tests of sources."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sql
from services import Postgres, retry_until_success


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg", reason="the extra postgres is not installed")
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL's initdb is not installed")
    with closing(Postgres(Path(initdb).resolve().parent)) as server:
        retry_until_success(lambda: sql.create_engine(server.url, poolclass=sql.NullPool).connect().close())
        yield server.url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, project):
    return (
        request.getfixturevalue("postgres") if request.param == "postgres" else f"sqlite:///{project.directory}/shop.db"
    )
