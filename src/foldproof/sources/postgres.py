"""PostgreSQL: session settings and type loaders under which a value is read as it is from Parquet."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sql

from foldproof.sources.parquet import OUT_OF_RANGE

# Values of pg_type.typcategory: array, composite, range and interval.
_UNSUPPORTED_TYPES = sql.text(
    "select oid from pg_catalog.pg_type where oid::bigint in :oids "
    "and (typcategory in ('A', 'C', 'R', 'T') or typname in ('record', '_record') or typname like 'any%range')"
).bindparams(sql.bindparam("oids", expanding=True))


def get_connect_arguments(url: sql.URL) -> dict[str, str]:
    """Request UTF-8 unless `url` names an encoding. A SQL_ASCII database otherwise returns text as bytes."""
    return {} if "client_encoding" in url.query else {"client_encoding": "utf8"}


def configure_session(connection: sql.Connection) -> None:
    """Make the current transaction's values independent of the server's and the role's output settings."""
    # This changes the output format only. The order of day and month in a query's literals stays as configured.
    connection.exec_driver_sql("set local DateStyle = 'ISO'")
    if connection.dialect.driver == "psycopg":
        _register_loaders(_get_adapters(connection))


def find_unsupported_types(connection: sql.Connection, oids: Collection[object]) -> set[int]:
    """Return the types among `oids` that are neither numbers, times nor text, and stop parsing their values."""
    unsupported = set(connection.scalars(_UNSUPPORTED_TYPES, {"oids": list(oids)}))
    if connection.dialect.driver == "psycopg":
        from psycopg.types.string import TextLoader

        for oid in unsupported:
            _get_adapters(connection).register_loader(oid, TextLoader)
    return unsupported


def _get_adapters(connection: sql.Connection) -> Any:
    return connection.connection.adapters


def _register_loaders(adapters: Any) -> None:
    """Load JSON as its text, and a time that Python cannot represent, like 'infinity', as `OUT_OF_RANGE`."""
    import psycopg
    from psycopg.adapt import Loader
    from psycopg.types.string import TextLoader

    class TolerantLoader(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            default_loader: Any = psycopg.adapters.get_loader(oid, self.format)
            self._load = default_loader(oid, context).load

        def load(self, data: Any) -> Any:
            try:
                return self._load(data)
            except psycopg.DataError:
                return OUT_OF_RANGE

    for type_name in ("json", "jsonb"):
        adapters.register_loader(type_name, TextLoader)
    for type_name in ("date", "time", "timetz", "timestamp", "timestamptz"):
        adapters.register_loader(type_name, TolerantLoader)
