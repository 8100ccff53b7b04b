"""Size limits for input files. They are far above real use, and are checked before memory is allocated."""

from foldproof.exceptions import Refusal, create_refusal

MAX_FILE_BYTES = 4 * 2**30
MAX_VALUES = 1_000_000_000
MAX_COLUMNS = 5_000
MAX_FIELD_LENGTH = 100_000
MAX_LINE_BYTES = 16 * 2**20
# Of a table's rows with one label, this many or this fraction may lack a time, whichever is more.
MAX_UNDATED_COUNT = 5
MAX_UNDATED_FRACTION = 0.01

_MIN_DECOMPRESSED_LIMIT = 256 * 2**20
_MAX_COMPRESSION_RATIO = 200
# Parquet compresses a nearly constant column to almost nothing.
_MAX_PARQUET_COMPRESSION_RATIO = 1_000
_MIN_DENSE_SIZE_LIMIT = 10_000_000
_MAX_SPARSITY_RATIO = 50


def get_max_decompressed_size(compressed_bytes: int) -> int:
    """Return the maximum decompressed size of a gzip or Excel file of `compressed_bytes`."""
    return min(MAX_FILE_BYTES, max(_MIN_DECOMPRESSED_LIMIT, _MAX_COMPRESSION_RATIO * compressed_bytes))


def get_max_decoded_size(parquet_bytes: int) -> int:
    """Return the maximum decoded size of a Parquet file of `parquet_bytes`."""
    return max(_MIN_DECOMPRESSED_LIMIT, _MAX_PARQUET_COMPRESSION_RATIO * parquet_bytes)


def get_max_dense_size(value_count: int) -> int:
    """Return the maximum of rows times columns for a table with `value_count` non-missing values.

    In a workbook or JSON Lines a missing value takes no disk space, but as much memory as any other value.
    """
    return max(_MIN_DENSE_SIZE_LIMIT, _MAX_SPARSITY_RATIO * value_count)


def create_limit_error(name: str, description: str, fix: str = "Deliver it as several smaller files.") -> Refusal:
    """Create the refusal for the file `name`, with a `description` of the exceeded limit and a `fix`."""
    return create_refusal("limits", f"{name} {description}. {fix}")


def require_decompressed_size(name: str, size: int, max_bytes: int) -> None:
    """Refuse the file `name` if its decompressed `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise create_limit_error(name, f"decompresses to more than the limit of {max_bytes:,} bytes for its size")


def require_shape(name: str, row_count: int, column_count: int) -> None:
    """Refuse the file `name` if it exceeds `MAX_COLUMNS` or `MAX_VALUES`."""
    if column_count > MAX_COLUMNS:
        raise create_limit_error(
            name, f"has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}", "Deliver fewer."
        )
    if row_count * column_count > MAX_VALUES:
        raise create_limit_error(name, f"has {row_count * column_count:,} values, and the limit is {MAX_VALUES:,}")


def require_line_length(name: str, text: bytes) -> None:
    """Refuse `text` if an aligned block of `MAX_LINE_BYTES` has no line break.

    Checking blocks is fast, and catches every line of at least twice the limit.
    """
    for end in range(MAX_LINE_BYTES, len(text) + 1, MAX_LINE_BYTES):
        if all(text.find(line_end, end - MAX_LINE_BYTES, end) < 0 for line_end in (b"\n", b"\r")):
            description = f"has a line longer than the limit of {MAX_LINE_BYTES:,} bytes"
            raise create_limit_error(name, description, "Put each row on a line of its own.")
