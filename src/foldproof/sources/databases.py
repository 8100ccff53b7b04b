"""SQL databases through SQLAlchemy, and the classification of their errors.

No message contains the URL, since it may contain a password.
"""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl
import pyarrow as pa
import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, InterfaceError, OperationalError, SQLAlchemyError

from foldproof.exceptions import FoldproofError, MissingExtraError, Unavailable, UsageError, create_refusal
from foldproof.sources import postgres
from foldproof.sources.parquet import OUT_OF_RANGE
from foldproof.sources.tables import Table
from foldproof.system.software import import_optional

_TRANSIENT_SQLITE_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
# Connection failure, rollback (deadlock or standby conflict), insufficient resources, lock timeout, shutdown.
_TRANSIENT_SQLSTATES = ("08", "40", "53", "55P03", "57P")
_ENCODING_SQLSTATES = ("22021", "22P05")
# A failed connection attempt has no SQLSTATE in libpq, so only its text identifies a wrong setting.
_REJECTED_LOGIN = re.compile(
    r"(?i)authentication|password|pg_hba|denied|login failed|not permitted|does not exist|unknown database|invalid"
)
_SECRET_KEY = r"(?i)[\w-]*(?:pass|pwd|secret|token|key)[\w-]*"
_BATCH_ROWS = 20_000
# Isolation levels under which all queries of a transaction see the same rows.
_SNAPSHOT_LEVELS = ("SNAPSHOT", "REPEATABLE READ", "SERIALIZABLE")
# What drivers return for arrays, records, intervals and bytes.
_UNSUPPORTED_CLASSES = (list, tuple, set, timedelta, memoryview, bytearray)


@contextmanager
def translate_connect_errors(url: sql.URL) -> Iterator[None]:
    """Raise `Unavailable` for a failed connection attempt. It is retried unless the server rejected the login."""
    try:
        yield
    except SQLAlchemyError as error:
        cause = _get_cause(error)
        failure = Unavailable(
            f"The database cannot be reached ({type(cause).__name__}). Check `source`, and that it is running."
        )
        is_server = url.get_backend_name() != "sqlite"
        is_outage = isinstance(error, OperationalError | InterfaceError) and not _REJECTED_LOGIN.search(str(cause))
        failure.is_transient = _is_transient(error) or (is_server and is_outage)
        raise failure.with_private_detail(_mask_secrets(str(cause), url)) from None


@contextmanager
def translate_query_errors(url: sql.URL, table_name: str) -> Iterator[None]:
    """Raise a foldproof error for a failed query. The driver's text may quote values, so it is private detail."""
    try:
        yield
    except SQLAlchemyError as error:
        raise _classify_query_error(error, table_name).with_private_detail(
            _mask_secrets(str(_get_cause(error)), url)
        ) from None


def _classify_query_error(error: SQLAlchemyError, table_name: str) -> FoldproofError:
    message = f"The database cannot read {table_name} ({type(_get_cause(error)).__name__})."
    if _is_transient(error):
        outage = Unavailable(f"{message} It is locked or overloaded, or the connection dropped. Run again later.")
        outage.is_transient = True
        return outage
    if _get_sqlstate(error) in _ENCODING_SQLSTATES:
        return create_refusal(
            "encoding",
            f"{message} It holds text that is not valid in the connection's encoding, as a SQL_ASCII database can. "
            "Name the text's encoding in the URL, like ?client_encoding=latin1, or omit that column in a `query`.",
        )
    return UsageError(f"{message} Check `table` or `query`, and this user's rights.")


def _is_transient(error: SQLAlchemyError) -> bool:
    # The low byte of an extended SQLite result code is its primary code.
    sqlite_code = getattr(_get_cause(error), "sqlite_errorcode", 0) & 0xFF
    return (
        getattr(error, "connection_invalidated", False)
        or sqlite_code in _TRANSIENT_SQLITE_CODES
        or _get_sqlstate(error).startswith(_TRANSIENT_SQLSTATES)
    )


def _get_cause(error: SQLAlchemyError) -> BaseException:
    return getattr(error, "orig", None) or error


def _get_sqlstate(error: SQLAlchemyError) -> str:
    cause = _get_cause(error)
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""


def _mask_secrets(text: str, url: sql.URL) -> str:
    """Replace the password of `url`, and the secrets in its query or in an ODBC string there, with asterisks."""
    secrets = [url.password or ""]
    for key, values in url.normalized_query.items():
        for value in values:
            secrets += [value] if re.fullmatch(_SECRET_KEY, key) else []
            secrets += [match.strip("{}") for match in re.findall(rf"{_SECRET_KEY}\s*=\s*(\{{.*?\}}|[^;]+)", value)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return text


@contextmanager
def open_snapshot(address: str, directory: Path, alias: str | None = None) -> Iterator[sql.Connection]:
    """Open one read-only transaction on the database at `address`.

    The path of an SQLite file is relative to `directory`. Messages name the file `alias`, if that is given.
    """
    engine = _create_engine(address, directory, alias)
    with translate_connect_errors(engine.url):
        connection = engine.connect()
    try:
        with translate_query_errors(engine.url, "`source`"):
            _begin_snapshot(connection)
        yield connection
    finally:
        # Nothing was written, so a connection that drops after the last query loses nothing.
        with suppress(SQLAlchemyError):
            connection.close()


def _begin_snapshot(connection: sql.Connection) -> None:
    dialect = connection.dialect
    if dialect.name == "sqlite":
        # Python's driver begins no transaction for a query.
        connection.exec_driver_sql("pragma query_only = true")
        connection.exec_driver_sql("begin")
        return
    levels = dialect.get_isolation_level_values(connection.connection)
    if level := next((level for level in _SNAPSHOT_LEVELS if level in levels), None):
        connection.execution_options(isolation_level=level, postgresql_readonly=True)
    if dialect.name == "postgresql":
        postgres.configure_session(connection)


def _create_engine(address: str, directory: Path, alias: str | None) -> sql.Engine:
    connect_arguments = {}
    try:
        url = sql.make_url(address)
        url = url.set(drivername="postgresql") if url.drivername == "postgres" else url
        if url.get_backend_name() == "sqlite":
            path = directory / Path(url.database or "").expanduser()
            if not path.is_file():
                message = f"There is no SQLite file {alias or path.name}."
                raise create_refusal("source", f"{message} A relative path starts at the config's directory.")
            url = url.set(database=str(path))
        if url.get_backend_name() == "postgresql" and url.get_driver_name() == "psycopg":
            import_optional("psycopg")
            connect_arguments = postgres.get_connect_arguments(url)
        return sql.create_engine(url, poolclass=sql.NullPool, connect_args=connect_arguments)
    except (ArgumentError, ValueError):
        raise UsageError(
            '`source` is no URL of a database that SQLAlchemy supports here, like "postgresql://user@host/shop". '
            "Check its form, and install the database's dialect."
        ) from None
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This database needs the Python package {error.name}. Install it beside foldproof."
        ) from None


class DatabaseTable:
    """A `QueryableTable` over a database table or query. SQLAlchemy quotes every name and binds every value."""

    version = None

    def __init__(self, connection: sql.Connection, table: str | None, query: str | None) -> None:
        self._connection, self.name = connection, table or "the query"
        self._from: sql.FromClause
        self._unsupported_columns: set[str] = set()
        if table:
            schema, _, name = table.rpartition(".")
            self._from = sql.table(name, schema=schema or None)
        elif query:
            # SQLAlchemy parses a colon as a parameter, and a trailing comment would hide the closing parenthesis.
            text = query.strip().removesuffix(";").replace(":", r"\:")
            self._from = sql.text(f"{text}\n").columns().subquery("source_rows")
        else:
            raise UsageError("A database as `source` needs a `table` or a `query`.")

    def list_columns(self) -> list[str]:
        """Return the column names, and record which columns have an unsupported type."""
        with self._translate_read_errors():
            with self._connection.execute(self._select_all().where(sql.false())) as result:
                names, types = list(result.keys()), [column[1] for column in result.cursor.description]
            if self._connection.dialect.name == "postgresql":
                unsupported = postgres.find_unsupported_types(self._connection, types)
                self._unsupported_columns = {name for name, oid in zip(names, types, strict=True) if oid in unsupported}
        return names

    def get_largest_values(self, column: str, count: int) -> list[Any]:
        """Return the `count` largest non-null values of `column`, in descending order."""
        value: Any = sql.column(column)
        query = sql.select(value).select_from(self._from).where(value.is_not(None)).order_by(value.desc()).limit(count)
        with self._translate_read_errors():
            return list(self._connection.scalars(query))

    def get_minimum(self, column: str) -> Any:
        """Return the smallest value of `column`."""
        with self._translate_read_errors():
            return self._connection.scalar(sql.select(sql.func.min(sql.column(column))).select_from(self._from))

    def has_non_iso_values(self, column: str) -> bool:
        """Return whether any value of `column` does not start with a date like 2024-01-31."""
        is_other_format = sql.cast(sql.column(column), sql.String(10)).not_like("____-__-__%")
        query = sql.select(sql.literal(1)).select_from(self._from).where(is_other_format).limit(1)
        with self._translate_read_errors():
            return self._connection.scalar(query) is not None

    def iter_batches(self, column: str | None, low: Any, high: Any) -> Iterator[pl.DataFrame]:
        """Stream the rows whose `column` is null or in [`low`, `high`), sorted by `column`."""
        query = self._select_all()
        if column:
            value: Any = sql.column(column)
            bounds = [*([] if low is None else [value >= low]), *([] if high is None else [value < high])]
            query = query.where(sql.or_(sql.and_(sql.true(), *bounds), value.is_(None))).order_by(value)
        with (
            self._translate_read_errors(),
            self._connection.execute(query, execution_options={"stream_results": True}) as result,
        ):
            names = list(result.keys())
            Table.require_unique_headers(self.name, names)
            for rows in result.partitions(_BATCH_ROWS):
                columns = zip(names, zip(*rows, strict=True), strict=True)
                yield pl.DataFrame({name: self._convert_column(name, values) for name, values in columns})

    def _convert_column(self, name: str, values: Sequence[Any]) -> pl.Series:
        return _create_unsupported_series(len(values)) if name in self._unsupported_columns else _to_series(values)

    def _select_all(self) -> sql.Select[Any]:
        return sql.select(sql.literal_column("*")).select_from(self._from)

    def _translate_read_errors(self) -> AbstractContextManager[None]:
        return translate_query_errors(self._connection.engine.url, self.name)


def _to_series(values: Sequence[Any]) -> pl.Series:
    """Convert a column's values to the type that the Parquet reader gives them. Mixed types become text."""
    value_types = set(map(type, values)) - {type(None)}
    if any(issubclass(value_type, _UNSUPPORTED_CLASSES) for value_type in value_types):
        return _create_unsupported_series(len(values))
    if str in value_types and value_types & {date, datetime} and OUT_OF_RANGE in values:
        is_out_of_range = pl.Series([value is OUT_OF_RANGE for value in values])
        times = _to_series([None if value is OUT_OF_RANGE else value for value in values])
        return times.cast(pl.String).set(is_out_of_range, OUT_OF_RANGE)
    if value_types == {datetime} and any(value and value.tzinfo for value in values):
        return pl.Series(pa.array(values, pa.timestamp("us", "UTC")))
    if value_types <= {int, float} or (len(value_types) == 1 and value_types < {str, bool, bytes, date, datetime}):
        with suppress(pa.ArrowException, OverflowError):
            return pl.Series(pa.array(values))
    to_text = _format_json if dict in value_types else str
    return pl.Series([None if value is None else to_text(value) for value in values], dtype=pl.String)


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _create_unsupported_series(row_count: int) -> pl.Series:
    """Create the placeholder that the Parquet reader uses too. A run that uses such a column is refused."""
    return pl.Series(dtype=pl.Binary).extend_constant(None, row_count)
