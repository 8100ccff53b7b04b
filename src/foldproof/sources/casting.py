"""Type inference and casting of column values. A value is read identically from a typed file and from text."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.schemas.partitions import ColumnKind
from foldproof.sources.tables import Table

Mask = NDArray[np.bool_]

# These denote a missing value in a numeric column. In a categorical column they are ordinary categories.
_MISSING_TOKENS = ["na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "\\n", "?", "-", "."]
_BOOLEANS = {"true": 1.0, "false": 0.0}
_BOOLEAN_LABELS = {"true": "1", "yes": "1", "y": "1", "t": "1", "false": "0", "no": "0", "n": "0", "f": "0"}
# The text that replaces a workbook's error cell. The other values are the errors of a sheet that was saved as text.
SPREADSHEET_ERROR = "#ERROR!"
_SPREADSHEET_ERRORS = [
    SPREADSHEET_ERROR,
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!"),
    *("#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#GETTING_DATA"),
]
_BATCH_VALUES = 200_000
_MAX_LEADING_ZERO_FRACTION = 0.01
_LEADING_ZERO = r"^0\d+$"
FLOAT32_MAX = float(np.finfo(np.float32).max)


def normalize_text(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return the canonical text of each value of `column`: 7, 7.0 and " 7" all become "7"."""
    if dtype.is_integer():
        return column.cast(pl.String)
    if dtype.is_float():
        column = column.fill_nan(None)
    text = column.cast(pl.String).str.strip_chars().str.replace(r"^(-?\d+)\.0+$", "${1}")
    return text.replace({"": None, "TRUE": "true", "True": "true", "FALSE": "false", "False": "false"})


def is_numeric(dtype: pl.DataType) -> bool:
    """Return whether `dtype` can be cast to a number without parsing."""
    return dtype.is_numeric() or dtype == pl.Boolean or dtype == pl.Null


def is_scalar_type(dtype: pl.DataType) -> bool:
    """Return whether `dtype` is a scalar type that can be read as a number or a category."""
    return not (dtype.is_nested() or dtype in (pl.Binary, pl.Object, pl.Duration))


def classify_values(table: Table, fields: list[str]) -> dict[str, dict[str, Mask]]:
    """Return, for each of `fields`, one row mask per value class.

    The classes are "numbers", "flags" (booleans), "codes" (digits with a leading zero) and "words" (other text).
    """
    frame, schema = table.frame, table.frame.schema
    by_field: dict[str, dict[str, Mask]] = {}
    text_fields = []
    for field in fields:
        if is_numeric(schema[field]):
            column = frame[field].fill_nan(None) if schema[field].is_float() else frame[field]
            value_class = "flags" if schema[field] == pl.Boolean else "numbers"
            by_field[field] = {value_class: column.is_not_null().to_numpy()}
        else:
            text_fields.append(field)
    # Short columns are concatenated, since the overhead of a polars call exceeds the cost of their values.
    batch_size = max(1, _BATCH_VALUES // max(1, frame.height))
    for start in range(0, len(text_fields), batch_size):
        batch = text_fields[start : start + batch_size]
        masks = _classify_text(pl.concat([_cast_to_text(table, field) for field in batch]).str.strip_chars())
        for index, field in enumerate(batch):
            span = slice(index * frame.height, (index + 1) * frame.height)
            by_field[field] = {value_class: mask[span] for value_class, mask in masks.items()}
    return by_field


def _classify_text(values: pl.Series) -> dict[str, Mask]:
    is_number = values.cast(pl.Float64, strict=False).is_not_nan().fill_null(False).to_numpy()
    is_code = values.str.contains(_LEADING_ZERO).fill_null(False).to_numpy()
    is_boolean, is_text = np.zeros((2, len(values)), np.bool_)
    if not is_number.all():
        lower = values.filter(~is_number).str.to_lowercase().fill_null("")
        is_boolean[~is_number] = lower.is_in(list(_BOOLEANS)).to_numpy()
        is_text[~is_number] = ~lower.is_in(
            ["", *_BOOLEANS, *_MISSING_TOKENS, *map(str.lower, _SPREADSHEET_ERRORS)]
        ).to_numpy()
    return {"numbers": is_number & ~is_code, "codes": is_code, "flags": is_boolean, "words": is_text}


def infer_kind(counts: Mapping[str, int]) -> ColumnKind | None:
    """Infer a column's kind from the `counts` of each value class, or return None for an empty column.

    A column of mostly numbers is numeric, and any text in it is later refused with its location. An occasional leading
    zero does not make it categorical.
    """
    number_count = counts.get("numbers", 0)
    if counts.get("codes", 0) > _MAX_LEADING_ZERO_FRACTION * number_count or counts.get("words", 0) >= max(
        1, number_count
    ):
        return "category"
    return "number" if number_count or counts.get("flags") else None


def cast_columns(table: Table, kinds: dict[str, ColumnKind], infinity: str = "refuse") -> pl.DataFrame:
    """Cast the columns of `table` that `kinds` lists. Training and prediction share this validation."""
    columns = {
        field: _read_numbers(table, field) if kind == "number" else read_text(table, field)
        for field, kind in kinds.items()
        if field in table.headers
    }
    frame = pl.DataFrame(columns)
    numeric = [field for field in columns if kinds[field] == "number"]
    # Adding zero turns -0.0 into 0.0.
    frame = frame.with_columns(pl.col(numeric).fill_nan(None) + 0.0)
    if infinity == "missing":
        frame = frame.with_columns(pl.when(pl.col(numeric).is_finite()).then(pl.col(numeric)))
    for maximum in frame.select(pl.col(numeric).abs().max()):
        if (maximum[0] or 0) > FLOAT32_MAX:
            message = (
                "the number is infinite, or too large for the model. Leave the value empty, or clip it; "
                'infinity = "missing" in [data] reads infinity as a missing value.'
            )
            raise table.create_value_error("infinity", maximum.name, frame[maximum.name].abs() > FLOAT32_MAX, message)
    return frame


def read_text(table: Table, field: str) -> pl.Series:
    """Return the column `field` of `table` as normalized text."""
    require_readable_values(table, field)
    column = table.frame[field]
    if column.dtype != pl.String and not is_numeric(column.dtype):
        column = column.cast(pl.String)
    expression = normalize_text(pl.first(), column.dtype)
    if column.dtype == pl.String and column.head(1_000).n_unique() < 500 < len(column):
        # With low cardinality it is faster to normalize each distinct value once.
        distinct = column.unique().drop_nulls()
        normalized = distinct.to_frame().select(expression).to_series()
        return column if normalized.equals(distinct) else column.replace(distinct, normalized)
    return column.to_frame().select(expression).to_series()


def normalize_labels(values: pl.Series) -> pl.Series:
    """Normalize label `values`: yes and true become "1", no and false "0", and a missing label null."""
    distinct = values.unique().drop_nulls().to_frame("label")
    if distinct.is_empty():
        return pl.Series(values.name, [None] * len(values), pl.String)
    text = normalize_text(pl.col("label"), values.dtype)
    lower = text.str.to_lowercase()
    # "None" can be a class, as in "damage: None"; statistics.py infers that from the whole column.
    is_missing = lower.is_in([word for word in _MISSING_TOKENS if word != "none"])
    normalized = distinct.select(pl.when(~is_missing).then(lower.replace_strict(_BOOLEAN_LABELS, default=text)))
    originals = distinct.to_series().cast(pl.String)
    return values.cast(pl.String).replace_strict(originals, normalized.to_series(), default=None)


def require_readable_values(table: Table, field: str) -> None:
    """Refuse the column `field` if its type is unsupported or it contains a spreadsheet error."""
    _require_flat(table, field)
    column = table.frame[field]
    if column.dtype == pl.String and (is_error := column.is_in(_SPREADSHEET_ERRORS)).any():
        message = "a spreadsheet's error, like #DIV/0!, appears instead of a value. Correct the formula, or remove it."
        raise table.create_value_error("stray_text", field, is_error, message)


def _require_flat(table: Table, field: str) -> None:
    column = table.frame[field]
    if not is_scalar_type(column.dtype):
        message = (
            "lists, records, intervals, durations, bytes and the like are no numbers or categories. "
            "Flatten it, or train without it."
        )
        raise table.create_value_error("columns", field, column.is_null() | True, message)


def _cast_to_text(table: Table, field: str) -> pl.Series:
    if (column := table.frame[field]).dtype == pl.String:
        return column
    _require_flat(table, field)
    return column.cast(pl.String)


def _read_numbers(table: Table, field: str) -> pl.Series:
    column = table.frame[field]
    if column.dtype == pl.Float32:
        # Cast through the shortest decimal representation, which is what a CSV of the same table contains.
        return column.cast(pl.String).cast(pl.Float64)
    if is_numeric(column.dtype):
        return column.cast(pl.Float64)
    values = _cast_to_text(table, field)
    if (parsed := values.cast(pl.Float64, strict=False)).null_count() == values.null_count():
        return parsed
    require_readable_values(table, field)
    values = values.str.strip_chars()
    parsed = values.cast(pl.Float64, strict=False)
    lower = values.str.to_lowercase()
    parsed = parsed.fill_null(lower.replace_strict(_BOOLEANS, default=None, return_dtype=pl.Float64))
    is_invalid = parsed.is_null() & ~lower.is_in(["", *_MISSING_TOKENS]).fill_null(True)
    if is_invalid.any():
        message = (
            "text in a column of numbers. Correct the value or leave it empty; "
            "to train on a column of codes, list it under `categorical` in [data]."
        )
        raise table.create_value_error("stray_text", field, is_invalid, message)
    return parsed


def casefold_labels(labels: Iterable[str]) -> list[str]:
    """Normalize and lowercase `labels`, which is the form in which a run compares them."""
    return normalize_labels(pl.Series(list(labels), dtype=pl.String)).str.to_lowercase().to_list()
