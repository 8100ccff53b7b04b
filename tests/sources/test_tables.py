"""Rows from databases, Delta tables and frames."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest
import sqlalchemy as sql
from services import Postgres
from simulator import DAY, Project, get_day, simulate_chargebacks, simulate_table

import foldproof
from foldproof.config import load_config
from foldproof.exceptions import Unavailable, UsageError
from foldproof.exceptions.disclosure import format_private_error
from foldproof.sources.databases import DatabaseTable, open_snapshot
from foldproof.sources.queries import RequestedDays
from foldproof.sources.resolver import SourceResolver

NAME_WITH_SQL_SYNTAX = 'pay "ments"; drop table x'


def write_table(url, name, frame, if_exists="replace"):
    engine = sql.create_engine(url, poolclass=sql.NullPool)
    frame.to_pandas().to_sql(name, engine, index=False, if_exists=if_exists)


def read_archive_bytes(project):
    return b"".join(path.read_bytes() for path in project.archive.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def expected_model_sha256(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("files") / "project").write(simulate_table()).publish().model_sha256


def test_table_gives_same_model_as_files(project, database, expected_model_sha256, monkeypatch):
    write_table(database, NAME_WITH_SQL_SYNTAX, simulate_table())
    monkeypatch.setenv("WAREHOUSE", database)
    assert (
        project.set(data={"source": "env:WAREHOUSE", "table": NAME_WITH_SQL_SYNTAX}).publish().model_sha256
        == expected_model_sha256
    )
    assert Postgres.PASSWORD.encode() not in read_archive_bytes(project)


def test_query_with_label_table_gives_same_model_as_files(project, database, expected_model_sha256):
    write_table(database, "payments", simulate_table().reverse())
    write_table(database, "chargebacks", simulate_chargebacks(simulate_table()))
    query = (
        "select id, \"when\", who, amount, signal, patchy, count, flag, shop from payments where who <> ':%' -- all;"
    )
    project.set(data={"source": database, "table": None, "query": query, "label": None})
    project.set(labels={"source": database, "table": "chargebacks", "id": "payment", "time": "reported"})
    assert project.publish().model_sha256 == expected_model_sha256
    assert Postgres.PASSWORD.encode() not in read_archive_bytes(project)


def list_daily_files(project, as_of=None):
    with closing(SourceResolver(project.directory)) as resolver:
        return resolver.list_files(load_config(project.config).data, RequestedDays(as_of, lookback_days=5))


@pytest.mark.parametrize("time", [pl.col("when"), DAY.alias("when"), pl.col("when").dt.epoch("ms")])
def test_requested_days_are_read_with_stable_digests(project, database, time):
    outlier = simulate_table().head(1).with_columns(when=pl.datetime(2042, 1, 1).cast(pl.Datetime("ms")))
    write_table(database, "payments", pl.concat([simulate_table(), outlier]).with_columns(time))
    project.set(data={"source": database, "table": "payments"})
    before = {file.name: file.sha256 for file in list_daily_files(project)}
    assert list(before) == [*(f"payments, {get_day(number)}" for number in range(16, 24)), "payments, 2042-01-01"]
    write_table(
        database, "payments", simulate_table(days=25).reverse().filter(get_day(24) == DAY).with_columns(time), "append"
    )
    after = {file.name: file.sha256 for file in list_daily_files(project, get_day(23))}
    assert after.items() > before.items()
    assert [file.name[-2:] for file in list_daily_files(project, get_day(8))] == [
        f"{number:02}" for number in range(2, 13)
    ]


def test_rows_that_are_committed_during_a_read_are_not_seen(project, database):
    write_table(database, "payments", simulate_table(days=2))
    if database.startswith("sqlite"):
        with closing(sqlite3.connect(project.directory / "shop.db")) as connection:
            connection.execute("pragma journal_mode = wal")
    with open_snapshot(database, project.directory) as connection:
        rows = DatabaseTable(connection, "payments", None)
        rows.get_largest_values("when", 1)
        write_table(database, "payments", simulate_table(days=1), "append")
        assert sum(batch.height for batch in rows.iter_batches("when", None, None)) == 300
        with pytest.raises(sql.exc.DBAPIError, match=r"read-?only"):
            connection.execute(sql.text("delete from payments"))


@pytest.mark.slow
def test_database_errors_do_not_disclose_password(project, postgres):
    for source, error, message in [
        (postgres, UsageError, "cannot read nothing"),
        (postgres.replace("ann", "bob"), Unavailable, "cannot be reached"),
        (postgres.replace("postgresql", "postgress"), UsageError, "no URL of a database"),
    ]:
        with pytest.raises(error, match=message) as raised:
            project.set(data={"source": source, "table": "nothing"}).run()
        assert Postgres.PASSWORD not in format_private_error(raised.value)


def test_sqlite_file_is_refused_with_its_url(project):
    write_table(f"sqlite:///{project.directory}/shop.db", "payments", simulate_table(days=1))
    assert 'source = "sqlite:///shop.db"' in project.set(data={"source": "shop.db"}).get_refusal_message()


def test_duckdb_file_is_refused(project):
    pytest.importorskip("duckdb").connect(project.directory / "shop.duckdb").close()
    assert "is a DuckDB database" in project.set(data={"source": "shop.duckdb"}).get_refusal_message()


def test_missing_sqlite_file_is_refused(project):
    assert (
        "no SQLite file shops.db"
        in project.set(data={"source": "sqlite:///shops.db", "table": "t"}).get_refusal_message()
    )


def test_init_writes_a_config_for_a_table(project, cli, monkeypatch):
    monkeypatch.chdir(project.directory)
    write_table("sqlite:///shop.db", "payments", simulate_table().drop("event"))
    write_table("sqlite:///shop.db", "chargebacks", simulate_chargebacks(simulate_table()))
    options = ["--table", "payments", "--labels-table", "chargebacks", "--to", "new/foldproof.toml"]
    assert cli("init", "sqlite:///shop.db", *options).code == 0
    config = load_config("new")
    assert (config.data.source, config.data.table) == ("sqlite:///../shop.db", "payments")
    assert (config.labels[0].source, config.labels[0].table) == ("sqlite:///../shop.db", "chargebacks")


def write_delta(location, **options):
    deltalake = pytest.importorskip("deltalake", reason="the extra delta is not installed")
    rows = simulate_table().with_columns(pl.col("when").cast(pl.Datetime("us")))
    deleted = rows.head(9).with_columns(id=-pl.col("id"))
    deltalake.write_deltalake(location, rows.with_columns(signal=0.0), storage_options=options)
    deltalake.write_deltalake(location, pl.concat([rows, deleted]), mode="overwrite", storage_options=options)
    deltalake.DeltaTable(location, storage_options=options).delete("id < 0")


def test_delta_table_gives_its_current_rows_and_its_version(project, expected_model_sha256):
    write_delta(project.days)
    manifest = project.publish()
    assert (manifest.model_sha256, manifest.table_version) == (expected_model_sha256, 2)


def test_delta_table_in_s3_gives_same_model_as_files(project, store, expected_model_sha256, tmp_path):
    write_delta(project.days)
    assert project.move_to_bucket(store).publish().model_sha256 == expected_model_sha256


def test_frame_gives_same_model_as_files(project, expected_model_sha256):
    project.set(data={"source": None})
    frame = simulate_table().to_pandas().astype({"shop": "category"}).set_index("when")
    assert project.publish(rows=frame).model_sha256 == expected_model_sha256


def test_run_without_source_or_frame_is_usage_error(project):
    project.set(data={"source": None})
    with pytest.raises(UsageError, match="source is missing"):
        project.run()


def test_rows_that_are_no_frame_are_usage_error(project):
    with pytest.raises(UsageError, match="not list"):
        project.run(rows=[])


def test_run_accepts_frames(project, server, expected_model_sha256):
    project.set(data={"label": None}, labels={"id": "payment", "time": "reported"})
    outcome = foldproof.run(
        project.config, data=simulate_table().drop("event"), labels=simulate_chargebacks(simulate_table()).to_pandas()
    )
    assert outcome.manifest.model_sha256 == expected_model_sha256
