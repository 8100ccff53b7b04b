"""Parquet encoding of tables, with decompression limits and padding that gives a table a different digest."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from foldproof.exceptions import Damaged

_MIN_DECOMPRESSED_LIMIT = 512 * 2**20
_MAX_COMPRESSION_RATIO = 100
_ROW_GROUP_SIZE = 2**18
_WRITER_OPTIONS = {
    "compression": "zstd",
    "compression_level": 1,
    "use_dictionary": False,
    "write_statistics": False,
    "store_schema": False,
}
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "BYTE_ARRAY": 16}


def encode_parquet(frame: pl.DataFrame) -> bytes:
    """Encode `frame` as Parquet. If it exceeds the reader's compression ratio limit, add incompressible padding."""
    table, file = frame.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()), pa.BufferOutputStream()
    with pyarrow.parquet.ParquetWriter(file, table.schema, **_WRITER_OPTIONS) as writer:
        writer.write_table(table, _ROW_GROUP_SIZE)
    content: bytes = file.getvalue().to_pybytes()
    if 2 * table.nbytes + _VALUE_BYTES["BYTE_ARRAY"] * frame.height * frame.width < _MIN_DECOMPRESSED_LIMIT // 2:
        return content
    decompressed_size = _get_declared_size(pyarrow.parquet.read_metadata(pa.BufferReader(content))) + _get_text_size(
        frame
    )
    if decompressed_size > _get_max_decompressed_size(content):
        return add_padding(
            content, hashlib.shake_128().digest(decompressed_size // _MAX_COMPRESSION_RATIO + 1 - len(content))
        )
    return content


def decode_parquet(ref: str, content: bytes, part: Callable[[int], slice] | None = None) -> pl.DataFrame:
    """Decode `content`, the Parquet object `ref`. `part` maps its row count to the slice to read.

    Raise `Damaged` if it is unreadable or exceeds the decompression limit.
    """
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        declared_size = _get_declared_size(file.metadata)
        _require_size_limit(ref, content, declared_size)
        # Arrow starts in a third of the time, but copies each repeated string. No string is larger than its table.
        if part is None and declared_size * file.metadata.num_rows <= _MIN_DECOMPRESSED_LIMIT:
            table = file.read(use_threads=False)
            table.validate(full=True)
            return pl.DataFrame(table)
        if part is None:
            frame = pl.read_parquet(content)
        else:
            rows = pl.scan_parquet(content)
            span = part(rows.select(pl.len()).collect().item())
            frame = rows.slice(span.start, span.stop - span.start).collect()
    except (pl.exceptions.PolarsError, pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, TypeError):
        raise Damaged(f"{ref} is not a readable Parquet file.") from None
    # Repeated strings share their memory, but only until they are used.
    _require_size_limit(ref, content, declared_size + _get_text_size(frame))
    return frame


def add_padding(content: bytes, filler: bytes) -> bytes:
    """Insert `filler` into the Parquet file `content` between the last page and the footer, where readers ignore it."""
    pages, footer = _split_footer(content)
    return b"".join((pages, filler, footer))


def compute_padded_digests(content: bytes, fillers: Sequence[bytes]) -> Iterator[str]:
    """Yield the SHA-256 of `add_padding(content, filler)` for each of `fillers`, hashing the pages only once."""
    pages, footer = _split_footer(content)
    pages_digest = hashlib.sha256(pages)
    for filler in fillers:
        digest = pages_digest.copy()
        digest.update(filler + footer)
        yield digest.hexdigest()


def _split_footer(content: bytes) -> tuple[memoryview, bytes]:
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    return memoryview(content)[:start], content[start:]


def _get_max_decompressed_size(content: bytes) -> int:
    return max(_MIN_DECOMPRESSED_LIMIT, _MAX_COMPRESSION_RATIO * len(content))


def _require_size_limit(ref: str, content: bytes, decompressed_size: int) -> None:
    if decompressed_size > (max_size := _get_max_decompressed_size(content)):
        raise Damaged(f"{ref} decompresses to more than the limit of {max_size:,} bytes for a file of its size.")


def _get_declared_size(footer: pyarrow.parquet.FileMetaData) -> int:
    """Return the size in bytes that `footer` declares: the larger of the values' and the decompressed pages'."""
    columns = [footer.schema.column(index) for index in range(footer.num_columns)]
    if any(column.max_repetition_level or column.physical_type not in _VALUE_BYTES for column in columns):
        raise TypeError("a column whose values have no bounded size")
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    row_count = max(footer.num_rows, sum(abs(group.num_rows) for group in groups))
    values_size = row_count * sum(_VALUE_BYTES[column.physical_type] for column in columns)
    return int(max(values_size, sum(abs(group.total_byte_size) for group in groups)))


def _get_text_size(frame: pl.DataFrame) -> int:
    texts = (column for column in frame.iter_columns() if column.dtype == pl.String)
    return sum(int(column.str.len_bytes().cast(pl.UInt64).sum()) for column in texts)
