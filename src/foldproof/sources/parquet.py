"""Reader for Parquet files. Arrow decodes them and passes on only supported types, since others panic polars."""

import base64
import json
import uuid
from contextlib import suppress
from datetime import date

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from foldproof.sources import limits
from foldproof.sources.tables import HeaderValidator, Table

# The text that replaces a time outside the years 1 to 9999.
OUT_OF_RANGE = "beyond the calendar"
_BYTES_PER_VALUE = 8
_SUPPORTED_EXTENSIONS = ("arrow.uuid", "arrow.json", "arrow.bool8", "pandas.period")
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_FIRST_DAY, _LAST_DAY = ((day - date(1970, 1, 1)).days for day in (date.min, date.max))
_TICKS_PER_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def read_parquet(name: str, content: bytes, validate_header: HeaderValidator) -> Table:
    """Read the Parquet file `content`.

    A column of an unsupported type becomes a null binary column, which is refused if a run uses it.
    """
    with pq.ParquetFile(pa.BufferReader(content), coerce_int96_timestamp_unit="us") as file:
        schema, utc_columns = file.schema_arrow, _find_spark_timestamps(file.metadata)
        # Only row group metadata is accessed: accessing corrupt column metadata aborts the process.
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        row_count = sum(group.num_rows for group in groups)
        limits.require_shape(name, row_count, len(schema))
        validate_header(schema.names)
        Table.require_unique_headers(name, schema.names)
        fields = [field for field in schema if _is_supported(field)]
        max_bytes, group_sizes = limits.get_max_decoded_size(len(content)), [group.total_byte_size for group in groups]
        limits.require_decompressed_size(
            name, max(row_count * len(fields) * _BYTES_PER_VALUE, sum(group_sizes)), max_bytes
        )
        # No row is larger than its group, so this many rows take at most a quarter of the limit.
        batch_size = min(2**16, max_bytes // 4 // max([1, *group_sizes])) or 1
        decoded = _decode_columns(name, file, fields, batch_size, max_bytes)
    placeholder = pl.Series(dtype=pl.Binary).extend_constant(None, row_count if len(fields) < len(schema) else 0)
    columns = []
    for header in schema.names:
        column = decoded.get(header, placeholder)
        columns.append(column.dt.replace_time_zone("UTC") if header in utc_columns else column)
    frame = pl.DataFrame({str(index): _replace_out_of_range_dates(column) for index, column in enumerate(columns)})
    return Table.from_frame(name, schema.names, frame)


def _decode_columns(
    name: str, file: pq.ParquetFile, fields: list[pa.Field], batch_size: int, max_bytes: int
) -> dict[str, pl.Series]:
    text_names = [field.name for field in fields if getattr(field.type, "storage_type", field.type) in _STRING_TYPES]
    others = file.read([field.name for field in fields if field.name not in text_names], use_threads=False)
    arrays = dict(zip(others.column_names, others.columns, strict=True))
    if text_names:
        arrays |= _decode_texts(name, file, text_names, batch_size, max_bytes)
    columns, size = {}, 0
    for field in fields:
        chunks = arrays.pop(field.name).chunks if field.name in arrays else []
        column = pl.concat([_to_series(chunk, field) for chunk in chunks or [pa.nulls(0, field.type)]], rechunk=True)
        # Count the expanded size of dictionary-encoded strings.
        if column.dtype == pl.String:
            size += int(column.str.len_bytes().cast(pl.Int64).sum())
            limits.require_decompressed_size(name, size, max_bytes)
        columns[field.name] = column
    return columns


def _decode_texts(
    name: str, file: pq.ParquetFile, text_names: list[str], batch_size: int, max_bytes: int
) -> dict[str, pa.ChunkedArray]:
    """Decode the string columns `text_names`, `batch_size` rows at a time, and refuse more than `max_bytes`.

    One stored string can expand to any number of rows.
    """
    batches, size = [], 0
    for batch in file.iter_batches(batch_size, columns=text_names, use_threads=False):
        size += batch.nbytes
        limits.require_decompressed_size(name, size, max_bytes)
        batches.append(batch)
    if not batches:
        return {}
    return dict(
        zip(text_names, pa.Table.from_batches(batches).select(text_names).combine_chunks().columns, strict=True)
    )


def _get_extension(field: pa.Field) -> tuple[str, bytes]:
    """Return the extension name and metadata of `field`. Arrow knows pandas's types only after their registration."""
    if isinstance(field.type, pa.BaseExtensionType):
        settings = field.type.__arrow_ext_serialize__() if isinstance(field.type, pa.ExtensionType) else b""
        return field.type.extension_name, settings
    metadata = field.metadata or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(errors="replace"), metadata.get(
        b"ARROW:extension:metadata", b""
    )


def _is_supported(field: pa.Field) -> bool:
    if extension := _get_extension(field)[0]:
        return extension in _SUPPORTED_EXTENSIONS
    value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    predicates = (
        pa.types.is_null,
        pa.types.is_boolean,
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_date,
        pa.types.is_time,
        pa.types.is_timestamp,
    )
    return any(predicate(value_type) for predicate in predicates) or value_type in _STRING_TYPES


def _to_series(values: pa.Array, field: pa.Field) -> pl.Series:
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if isinstance(values, pa.DictionaryArray):
        return _to_series(values.dictionary, field).gather(pl.Series(values.indices))
    extension, settings = _get_extension(field)
    if extension == "arrow.uuid":
        return pl.Series([value and str(uuid.UUID(bytes=value)) for value in values.to_pylist()], dtype=pl.String)
    if extension == "arrow.bool8":
        return pl.Series(values.cast(pa.bool_()))
    if extension == "pandas.period":
        return _format_periods(values, json.loads(settings)["freq"])
    if pa.types.is_decimal256(values.type):
        return pl.Series(values.cast(pa.string())).cast(pl.Float64)
    if pa.types.is_float16(values.type):
        return pl.Series(values.cast(pa.float32()))
    if pa.types.is_timestamp(values.type) and values.type.tz:
        times = pl.Series(values.cast(pa.timestamp(values.type.unit, "UTC")))
        # Polars has no zone like +05:30. The instants are the same in UTC.
        with suppress(pl.exceptions.ComputeError):
            return times.dt.convert_time_zone(values.type.tz)
        return times
    # Arrow's reader does not check that text is UTF-8 or a time is within a day, and polars relies on both.
    values.validate(full=values.type in _STRING_TYPES or pa.types.is_time(values.type))
    return pl.Series(values)


def _format_periods(ordinals: pa.Array, frequency: str) -> pl.Series:
    """Format pandas period `ordinals` as pandas writes them to a CSV, like 2024-01-31 or 2024Q1."""
    import pandas as pd

    distinct = pc.dictionary_encode(ordinals)
    texts = [str(pd.Period(ordinal=ordinal, freq=frequency)) for ordinal in distinct.dictionary.to_pylist()]
    return pl.Series(texts, dtype=pl.String).gather(pl.Series(distinct.indices))


def _find_spark_timestamps(metadata: pq.FileMetaData) -> set[str]:
    """Return the INT96 columns that are implicitly in UTC: all but those that Arrow's schema marks as naive."""
    columns = map(metadata.schema.column, range(metadata.num_columns))
    utc_columns = {column.path for column in columns if column.physical_type == "INT96"}
    if utc_columns and (encoded_schema := (metadata.metadata or {}).get(b"ARROW:schema")):
        arrow_schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
        utc_columns -= {field.name for field in arrow_schema if pa.types.is_timestamp(field.type) and not field.type.tz}
    return utc_columns


def _replace_out_of_range_dates(column: pl.Series) -> pl.Series:
    """Convert `column` to text if a date is out of range, like a database's "infinity".

    Those dates become `OUT_OF_RANGE`, which does not parse as a date.
    """
    if column.dtype != pl.Date and column.dtype != pl.Datetime:
        return column
    ticks = _TICKS_PER_DAY[column.dtype.time_unit] if isinstance(column.dtype, pl.Datetime) else 1
    is_out_of_range = ~(column.to_physical() // ticks).is_between(_FIRST_DAY, _LAST_DAY).fill_null(True)
    if not is_out_of_range.any():
        return column
    return column.set(is_out_of_range, None).cast(pl.String).set(is_out_of_range, OUT_OF_RANGE)
