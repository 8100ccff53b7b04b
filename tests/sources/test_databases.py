"""Time formats, column types, missing times and outages of databases and Delta tables."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sql
from services import Postgres, find_free_ports
from simulator import DAY, get_day, set_where, simulate_chargebacks, simulate_table

import foldproof
from foldproof.config import load_config
from foldproof.data.cache import DEFAULT_CACHE_BYTES
from foldproof.exceptions import Refusal, Unavailable, UsageError
from foldproof.pipeline.runner import is_retryable
from foldproof.sources import casting, databases
from foldproof.sources.databases import DatabaseTable, open_snapshot
from foldproof.sources.files import SourceFile
from foldproof.sources.queries import RequestedDays
from foldproof.sources.reader import read_table
from foldproof.sources.resolver import SourceResolver
from foldproof.sources.source import Source

TIME_FORMATS = {
    "iso": pl.col("when").dt.strftime("%Y-%m-%d %H:%M:%S"),
    "slashes": pl.col("when").dt.strftime("%Y/%m/%d %H:%M:%S"),
    "month_name": pl.col("when").dt.strftime("%d %b %Y %H:%M:%S"),
    "seconds": pl.col("when").dt.epoch("s"),
    "seconds_as_text": pl.col("when").dt.epoch("s").cast(pl.String),
    "milliseconds": pl.col("when").dt.epoch("ms"),
}
ROW_INDEX = pl.int_range(pl.len())


def execute_sql(url, *statements):
    with sql.create_engine(url, poolclass=sql.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def write_table(url, name, frame):
    frame.to_pandas().to_sql(name, sql.create_engine(url, poolclass=sql.NullPool), index=False, if_exists="replace")


def open_source(project, as_of=None, lookback_days=None, frame=None):
    data = load_config(project.config).data
    with closing(SourceResolver(project.directory)) as resolver:
        return Source(
            resolver.list_files(data, RequestedDays(as_of, lookback_days), frame), data, {}, DEFAULT_CACHE_BYTES
        )


def read_rows(source, *columns):
    return pl.concat(source.read_table(identity).frame.select(columns) for identity in source.files)


def select_value(project, url, expression):
    """Return the table that a query with `expression` as its column `value` gives."""
    query = f"select 1 as id, date '2024-01-01' as \"when\", 'a' as who, 0 as event, {expression} as value"
    data = load_config(project.set(data={"source": url, "query": query}).config).data
    with closing(SourceResolver(project.directory)) as resolver:
        [file] = resolver.list_files(data, RequestedDays(None, None))
    return read_table(file, data)


def get_messages(outcome, check):
    return [finding.message for finding in outcome.findings if finding.check == check]


@pytest.mark.parametrize("minority_step", [3, 200])
@pytest.mark.parametrize(
    ("majority", "minority"),
    [
        ("iso", "seconds"),
        ("seconds", "iso"),
        ("milliseconds", "seconds"),
        ("seconds", "milliseconds"),
        ("iso", "seconds_as_text"),
        ("iso", "slashes"),
        ("iso", "month_name"),
    ],
)
def test_mixed_time_formats_lose_no_row(project, majority, minority, minority_step):
    rows = simulate_table(rows=30)
    is_minority = ROW_INDEX % minority_step == 0
    with closing(sqlite3.connect(project.directory / "shop.db")) as connection, connection:
        connection.execute('create table payments (id, "when", who, event)')
        for condition, time_format in [(~is_minority, majority), (is_minority, minority)]:
            values = rows.filter(condition).select("id", TIME_FORMATS[time_format], "who", "event").rows()
            connection.executemany("insert into payments values (?, ?, ?, ?)", values)
    project.set(data={"source": "sqlite:///shop.db", "table": "payments"})
    actual = read_rows(open_source(project, get_day(14), lookback_days=9), "time").filter(
        pl.col("time").dt.date() >= get_day(5)
    )
    expected = rows.filter(DAY.is_between(get_day(5), get_day(14)))["when"]
    assert actual.filter(pl.col("time").dt.date() <= get_day(14))["time"].sort().to_list() == expected.to_list()


@pytest.mark.parametrize(("majority", "minority"), [("iso", "seconds_as_text"), ("milliseconds", "seconds")])
def test_mixed_time_formats_in_frame_lose_no_row(project, majority, minority):
    rows = simulate_table(rows=30)
    mixed = rows.with_columns(
        when=pl.when(ROW_INDEX % 3 == 0).then(TIME_FORMATS[minority]).otherwise(TIME_FORMATS[majority])
    )
    times = read_rows(open_source(project, lookback_days=5, frame=mixed), "time")["time"]
    assert (times.dt.date() >= get_day(18)).sum() == rows.filter(get_day(18) <= DAY).height


@pytest.mark.parametrize("time_format", ["iso", "seconds"])
def test_one_time_format_is_filtered_in_sql(project, database, time_format):
    write_table(database, "payments", simulate_table(rows=30).with_columns(TIME_FORMATS[time_format]))
    project.set(data={"source": database, "table": "payments"})
    assert min(open_source(project, get_day(20), lookback_days=5).days) == get_day(13)


def test_null_time_in_events_is_dropped_with_finding(project, database):
    write_table(database, "payments", simulate_table().with_columns(set_where(ROW_INDEX == 2_000, "when", None)))
    outcome = project.set(data={"source": database, "table": "payments"}).run()
    assert outcome.status == "published"
    assert get_messages(outcome, "undated") == ["[data] source: 1 row without a time was left out, in payments, rows."]


def test_null_time_in_label_source_is_dropped_with_finding(project, database):
    write_table(
        database,
        "disputes",
        simulate_chargebacks(simulate_table()).with_columns(set_where(ROW_INDEX == 150, "reported", None)),
    )
    labels = {"source": database, "table": "disputes", "id": "payment", "time": "reported"}
    outcome = project.write(simulate_table().drop("event")).set(data={"label": None}, labels=labels).run()
    assert outcome.status == "published"
    [message] = get_messages(outcome, "undated")
    assert message.startswith("[labels] source: 1 row without a time")


def test_null_times_within_fraction_limit_are_dropped(project):
    rows = simulate_table().with_columns(set_where((pl.col("event") == 0) & (ROW_INDEX < 25), "when", None))
    source = open_source(project, frame=rows)
    assert (
        sum(statistics.undated_count for statistics in source.file_statistics.values())
        == rows["when"].null_count()
        > 20
    )


def test_null_times_concentrated_in_positives_are_refused(project):
    rows = simulate_table().with_columns(
        set_where((pl.col("event") == 1) & (pl.col("event").cum_sum() <= 6), "when", None)
    )
    with pytest.raises(Refusal, match=f"the time is empty in 6 of {rows['event'].sum()} rows with one label"):
        open_source(project, frame=rows)


def test_many_null_times_without_label_column_are_refused(project):
    project.set(data={"label": None}, labels={"source": "labels", "time": "reported"})
    with pytest.raises(Refusal, match="the time is empty in 40 of 3,600 rows"):
        open_source(project, frame=simulate_table().with_columns(set_where(ROW_INDEX < 40, "when", None)))


def test_unlabeled_null_times_have_no_limit(project):
    rows = simulate_table().with_columns(
        set_where(ROW_INDEX < 900, "when", None), set_where(ROW_INDEX < 900, "event", None)
    )
    assert read_rows(open_source(project, frame=rows), "time").height == 2_700


@pytest.mark.slow
def test_infinity_in_excluded_columns_changes_no_row(project, postgres):
    rows = simulate_table(days=3)
    write_table(postgres, "contracts", rows)
    execute_sql(
        postgres,
        "alter table contracts add ends timestamptz default now(), add due date default '-infinity', "
        "add closes time default '24:00', add renewals timestamp[] default '{infinity}'",
        "update contracts set ends = 'infinity' where mod(id, 7) = 0",
    )
    project.set(data={"source": postgres, "table": "contracts", "exclude": ["ends", "due", "closes", "renewals"]})
    source = open_source(project)
    assert sorted(source.days) == [get_day(0), get_day(1), get_day(2)]
    assert read_rows(source, "x:id")["x:id"].sort().equals(rows["id"].sort(), check_names=False)


@pytest.mark.slow
def test_infinity_in_time_column_is_refused_by_name(project, postgres):
    write_table(postgres, "payments", simulate_table(days=2))
    execute_sql(postgres, "update payments set \"when\" = 'infinity' where id = 1000000")
    with pytest.raises(Refusal, match="column 'when': not a date"):
        open_source(project.set(data={"source": postgres, "table": "payments"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        "interval '1 day'",
        "null::interval",
        "array[1, 2]",
        "array['low'::risk]",
        "row(1, 'a')",
        "int4range(1, 5)",
        "'ab'::bytea",
    ],
)
def test_nested_and_interval_types_are_refused_as_in_parquet(project, postgres, expression):
    execute_sql(postgres, "drop type if exists risk", "create type risk as enum ('low', 'high')")
    with pytest.raises(Refusal, match="column 'value': lists, records, intervals"):
        casting.read_text(select_value(project, postgres, expression), "x:value")


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["json", "jsonb"])
@pytest.mark.parametrize("value", [{"a": True, "b": None}, ["é", 1], "web"])
def test_json_is_text_as_in_parquet(project, postgres, type_name, value):
    text = json.dumps(value, ensure_ascii=False)
    pq.write_table(pa.table({"value": pa.array([text], pa.json_())}), project.days / "a.parquet")
    expected = read_table(SourceFile.from_path(project.days / "a.parquet"), load_config(project.config).data)
    actual = select_value(project, postgres, f"'{text}'::{type_name}")
    assert actual.frame["x:value"].to_list() == expected.frame["x:value"].to_list() == [text]


@pytest.mark.parametrize("value", [[1, 2], timedelta(1), memoryview(b"ab")])
def test_nested_values_of_other_drivers_are_unsupported(value):
    assert not casting.is_scalar_type(databases._to_series([None, value]).dtype)


def create_database(postgres, name, options=""):
    execute_sql(postgres, f"drop database if exists {name}", f"create database {name} template template0 {options}")
    return f"{postgres.rpartition('/')[0]}/{name}"


@pytest.mark.slow
def test_non_iso_output_styles_are_overridden(project, postgres):
    url, rows = create_database(postgres, "german"), simulate_table(days=3)
    write_table(url, "payments", rows.with_columns(pl.col("when").dt.replace_time_zone("UTC")))
    execute_sql(
        url,
        "alter table payments add wait interval default '1 day'",
        "alter database german set DateStyle = 'SQL, DMY'",
        "alter database german set IntervalStyle = 'iso_8601'",
    )
    query = "select * from payments where \"when\"::date >= '02/01/2024'"
    source = open_source(project.set(data={"source": url, "query": query, "exclude": ["wait"]}))
    assert read_rows(source, "time")["time"].sort().tail(150).to_list() == rows["when"].tail(150).to_list()


@pytest.fixture
def sql_ascii(postgres):
    return create_database(postgres, "legacy", "encoding 'SQL_ASCII' locale 'C'")


@pytest.mark.slow
def test_sql_ascii_database_is_read_as_utf8(project, sql_ascii):
    assert select_value(project, sql_ascii, "'café'").frame["x:value"].to_list() == ["café"]


@pytest.mark.slow
def test_sql_ascii_database_with_latin1_text_names_the_option(project, sql_ascii):
    with pytest.raises(Refusal, match="client_encoding=latin1"):
        select_value(project, sql_ascii, "'caf' || chr(233)")
    rows = select_value(project, f"{sql_ascii}?client_encoding=latin1", "'caf' || chr(233)")
    assert rows.frame["x:value"].to_list() == ["café"]


@pytest.fixture
def sqlite_lock(project):
    """Hold an exclusive lock on the project's source until the returned connection is closed."""
    write_table(f"sqlite:///{project.directory}/shop.db", "payments", simulate_table())
    project.set(data={"source": "sqlite:///shop.db?timeout=0.01", "table": "payments"})
    with closing(sqlite3.connect(project.directory / "shop.db", check_same_thread=False)) as connection:
        connection.execute("begin exclusive")
        yield connection


def test_locked_sqlite_file_is_transient(project, sqlite_lock):
    with pytest.raises(Unavailable, match="locked") as raised:
        project.run()
    assert is_retryable(raised.value)


def test_run_retries_locked_sqlite_file(project, server, sqlite_lock, monkeypatch):
    failures = []

    def release_lock_and_classify(failure):
        failures.append(failure)
        sqlite_lock.close()
        return is_retryable(failure)

    monkeypatch.setattr("foldproof.tasks.runner.is_retryable", release_lock_and_classify)
    assert foldproof.run(project.config).status == "published"
    assert [type(failure) for failure in failures] == [Unavailable]


def terminate_backend(url, connection):
    execute_sql(url, f"select pg_terminate_backend({connection.connection.driver_connection.info.backend_pid}, 5000)")


@pytest.mark.slow
def test_connection_dropped_while_streaming_is_transient(project, postgres):
    with open_snapshot(postgres, project.directory) as connection:
        batches = DatabaseTable(connection, None, "select generate_series(1, 100000) as id").iter_batches(
            None, None, None
        )
        next(batches)
        terminate_backend(postgres, connection)
        with pytest.raises(Unavailable, match="connection dropped") as raised:
            list(batches)
    assert is_retryable(raised.value)


@pytest.mark.slow
def test_connection_dropped_after_last_query_is_ignored(project, postgres):
    with open_snapshot(postgres, project.directory) as connection:
        assert DatabaseTable(connection, None, "select 1 as id").list_columns() == ["id"]
        terminate_backend(postgres, connection)
    assert connection.closed or connection.invalidated


@pytest.mark.slow
def test_stopped_server_is_transient(project, postgres):
    url = sql.make_url(postgres).set(port=find_free_ports(1)[0]).render_as_string(hide_password=False)
    with pytest.raises(Unavailable) as raised:
        open_source(project.set(data={"source": url, "table": "payments"}))
    assert is_retryable(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"password": Postgres.PASSWORD + "x"}, {"database": "missing"}, {}])
def test_wrong_password_database_or_table_is_not_retried(project, postgres, change):
    url = sql.make_url(postgres).set(**change).render_as_string(hide_password=False)
    with pytest.raises((Unavailable, UsageError)) as raised:
        open_source(project.set(data={"source": url, "table": "missing"}))
    assert not is_retryable(raised.value)


def write_delta_table(project, **configuration):
    deltalake = pytest.importorskip("deltalake", reason="the extra delta is not installed")
    rows = simulate_table(days=3).with_columns(pl.col("when").cast(pl.Datetime("us", "UTC")))
    deltalake.write_deltalake(project.days, rows, configuration=configuration)
    return rows


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_table_with_column_mapping_is_read(project, mode):
    rows = write_delta_table(project, **{"delta.columnMapping.mode": mode})
    actual = read_rows(open_source(project), "x:id", "x:amount", "x:shop")
    assert actual.sort("x:id").rows() == rows.select("id", "amount", "shop").sort("id").rows()


def test_delta_table_with_unknown_reader_feature_is_refused(project):
    write_delta_table(project)
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    (project.days / "_delta_log" / f"{1:020}.json").write_text(json.dumps(protocol))
    with pytest.raises(Refusal, match=r"Delta table days cannot be read.*reader features"):
        open_source(project)


@pytest.mark.parametrize("configuration", [{}, {"delta.columnMapping.mode": "name"}])
def test_delta_table_with_missing_data_file_is_refused(project, configuration):
    write_delta_table(project, **configuration)
    next(project.days.rglob("*.parquet")).unlink()
    with pytest.raises(Refusal, match="Delta table days cannot be read"):
        open_source(project)
