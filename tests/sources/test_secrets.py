"""No password and no value of an `env:` variable reaches a message, the archive, Prefect or OpenLineage."""

import base64
import json
import logging
import uuid
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sql
from prefect import get_client
from services import Postgres, find_free_ports
from simulator import simulate_table

import foldproof
from foldproof.config import load_config
from foldproof.config.types import validate_address
from foldproof.deployments.local import connect_to_server
from foldproof.exceptions import FoldproofError, Refusal, Unavailable, UsageError
from foldproof.exceptions.disclosure import format_private_error, to_shareable_error
from foldproof.reporting.openlineage import emit_event
from foldproof.sources.databases import translate_connect_errors
from foldproof.sources.queries import RequestedDays
from foldproof.sources.resolver import SourceResolver

SECRET = "hunter2xyz"
CONNECTION_STRINGS = [
    f"host=127.0.0.1 dbname=shop user=ann password={SECRET}",
    f"password = '{SECRET}' host=127.0.0.1",
    f"host=127.0.0.1 dbname={SECRET}",
    f"Driver={{ODBC Driver 18}};Server=127.0.0.1;UID=ann;PWD={SECRET}",
    f"ann:{SECRET}@tcp(127.0.0.1)/shop",
    f"postgresql:/ann:{SECRET}@127.0.0.1/shop",
    f"jdbc:postgresql://127.0.0.1/shop?password={SECRET}",
    f" postgresql://ann:{SECRET}@127.0.0.1/shop",
    f"s3://key:{SECRET}@team/days",
]
AMBIGUOUS_URLS = [
    f"postgresql://ann:p@{SECRET}@127.0.0.1/shop",
    f"postgresql://ann:p@{SECRET}/x@127.0.0.1/shop",
    f"postgresql://ann:p@{SECRET}?x=y@127.0.0.1/shop",
    f"postgresql://127.0.0.1:5432/shop?password=p@{SECRET}",
    f"postgresql://127.0.0.1/ann:{SECRET}@127.0.0.1/shop",
]


def read_archive(project):
    """Return the text of every file in the archive, with the log's payloads decoded."""
    payloads = [base64.b64decode(json.loads(path.read_text())["payload"]) for path in project.archive.glob("log/*")]
    files = [path.read_bytes() for path in project.archive.rglob("*") if path.is_file()]
    return b"".join([*payloads, *files]).decode(errors="replace")


def run_and_collect_output(project):
    """Run without Prefect. Return the messages, the archive and an OpenLineage event as one text."""
    project.set(openlineage={"file": "events.jsonl"})
    try:
        outcome = project.run()
        message = f"{outcome.message} {outcome.as_json()}"
    except Exception as error:
        message = format_private_error(to_shareable_error(error))
    emit_event(load_config(project.config), str(uuid.uuid4()), "FAIL", error=message, from_frames=[False, False])
    return message + read_archive(project) + (project.directory / "events.jsonl").read_text()


def set_source(project, section, source):
    if section == "data":
        return project.set(data={"source": source})
    project.write(simulate_table().drop("event"))
    return project.set(data={"label": None}, labels={"source": source, "time": "reported"})


@pytest.mark.parametrize("section", ["data", "labels"])
@pytest.mark.parametrize(
    "value",
    [
        CONNECTION_STRINGS[0],
        AMBIGUOUS_URLS[0],
        f"postgresql://ann:{SECRET}/shop",
        f"sqlite:///{SECRET}.db",
        f"missing/{SECRET}",
        SECRET * 100,
    ],
    ids=["libpq", "at_sign", "no_host", "sqlite", "path", "long_path"],
)
def test_invalid_environment_value_is_not_disclosed(project, monkeypatch, section, value):
    monkeypatch.setenv("WAREHOUSE", value)
    output = run_and_collect_output(set_source(project, section, "env:WAREHOUSE"))
    assert SECRET not in output
    assert "WAREHOUSE" in output or "no URL of a database" in output


def test_valid_environment_path_is_not_disclosed(project, monkeypatch):
    project.write(simulate_table())
    monkeypatch.setenv("WAREHOUSE", str(project.days.rename(project.directory / SECRET)))
    output = run_and_collect_output(project.set(data={"source": "env:WAREHOUSE"}))
    assert SECRET not in output
    assert '"name": "sim.days"' in output
    assert project.open().read_manifest().version == "2024-01-24.1"


def test_removed_file_is_reported_without_its_directory(project, monkeypatch):
    project.write(simulate_table(days=1))
    monkeypatch.setenv("WAREHOUSE", str(project.days))
    data = load_config(project.set(data={"source": "env:WAREHOUSE"}).config).data
    with closing(SourceResolver(project.directory)) as resolver:
        [file] = resolver.list_files(data, RequestedDays(None, None))
    (project.days / "all.csv").unlink()
    with pytest.raises(Refusal, match=r"^Cannot read all\.csv: No such file"):
        file.read_verified()


def test_environment_bucket_is_not_disclosed(project, store, monkeypatch):
    monkeypatch.setenv("WAREHOUSE", f"s3://{SECRET}/days")
    output = run_and_collect_output(project.set(data={"source": "env:WAREHOUSE"}))
    assert "env:WAREHOUSE" in output
    assert SECRET not in output


@pytest.mark.parametrize("source", [*CONNECTION_STRINGS, *AMBIGUOUS_URLS, f"env:postgresql://ann:{SECRET}@127.0.0.1"])
def test_config_rejects_source_without_repeating_it(project, source):
    with pytest.raises(UsageError, match=r"\[data\] source") as raised:
        load_config(project.set(data={"source": source}).config)
    assert SECRET not in format_private_error(raised.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"archive": {"path": CONNECTION_STRINGS[0]}},
        {"archive": {"path": f"s3://key:{SECRET}@team/archive"}},
        {"compute": {"dask": f"tcp://ann:{SECRET}@127.0.0.1:8786"}},
        {"report": {"base_url": f"https://ann:{SECRET}@127.0.0.1/reports"}},
        {"report": {"base_url": f"https://ann:p/{SECRET}@127.0.0.1/reports"}},
        {"schedule": {"notify": f"https://127.0.0.1/{SECRET}"}},
    ],
)
def test_config_rejects_credentials_in_other_settings(project, settings):
    with pytest.raises(UsageError, match=next(iter(settings))) as raised:
        load_config(project.set(**settings).config)
    assert SECRET not in format_private_error(raised.value)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://ann:p%40ss@db:5432/shop?sslmode=require",
        "postgresql://ann@corp:word@db/shop",
        "postgresql://ann:a/b?c=d@db/shop",
        "postgresql://ann@db:5432/shop",
        "postgresql:///shop?host=/run/postgresql&user=ann@corp",
        "sqlite:///exports/10:00/ann@corp.db",
        "host=web1/date=2024-01-01/*.csv",
        "exports/ann@corp/2024-01-01T10:00.csv",
        "./user=ann team=fraud",
    ],
)
def test_unambiguous_address_is_accepted(address):
    assert validate_address(address) == address


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://ann:{SECRET}@db/shop",
        f"postgresql://db/shop?sslpassword={SECRET}",
        f"mssql+pyodbc:///?odbc_connect=UID%3Dann%3BPWD%3D%7B{SECRET}%7D",
    ],
)
def test_private_detail_masks_secrets(url):
    with pytest.raises(Unavailable) as raised, translate_connect_errors(sql.make_url(url)):
        raise sql.exc.OperationalError(None, None, ValueError(f"rejected {SECRET}"))
    assert raised.value.private_detail == "rejected ***"


def test_openlineage_failure_does_not_log_url_credentials(project, caplog):
    project.set(openlineage={"url": f"http://ann:{SECRET}@127.0.0.1:{find_free_ports(1)[0]}"})
    with caplog.at_level(logging.INFO):
        emit_event(load_config(project.config), str(uuid.uuid4()), "START", from_frames=[False, False])
    assert "not delivered" in caplog.text
    assert SECRET not in caplog.text


def test_prefect_and_openlineage_receive_no_database_url(project, server, postgres, monkeypatch):
    monkeypatch.setenv("WAREHOUSE", postgres)
    project.set(data={"source": "env:WAREHOUSE", "table": "missing_table"}, openlineage={"file": "events.jsonl"})
    with pytest.raises(FoldproofError):
        foldproof.run(project.config)
    with connect_to_server(server), get_client(sync_client=True) as client:
        query = {"sort": "EXPECTED_START_TIME_DESC", "limit": 10}
        states = "".join(client.request("POST", f"/{kind}_runs/filter", json=query).text for kind in ("flow", "task"))
    for output in (states, Path(project.directory, "events.jsonl").read_text()):
        assert "cannot read missing_table" in output
        assert Postgres.PASSWORD not in output
        assert postgres.partition("@")[2].partition("/")[0] not in output
