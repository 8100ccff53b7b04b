"""Normalization of formatted numbers, like 1.234,5 or $1,200 or 12%, to plain decimal notation."""

from collections.abc import Collection

import polars as pl

from foldproof.config.sections import ParsingOptions
from foldproof.sources.tables import Table

_CURRENCY_SIGNS = "[$€£¥₹]"
_FORMATTED_NUMBER = (
    rf"^\(?[+\-−]?(?:{_CURRENCY_SIGNS} ?)?-?\d[\d.,' \u00a0\u202f]*(?:[eE][+-]?\d+)?"
    rf"(?:[ \u00a0]?(?:%|{_CURRENCY_SIGNS}))?[)-]?$"
)
_NUMBER_FORMATTING = rf"[,%−(']|{_CURRENCY_SIGNS}|\d[ \u00a0\u202f]\d{{3}}\b|\d-$"
_WITH_POINT = r"^[+-]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d+)(?:\.\d+)?(?:[eE][+-]?\d+)?$"
_WITH_COMMA = r"^[+-]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?(?:[eE][+-]?\d+)?$"


def has_only_plain_numbers(table: Table, decimal: str | None, verbatim_fields: Collection[str]) -> bool:
    """Return whether `normalize_numbers` would change nothing in any slice of the comma-delimited `table`."""
    text_fields = [field for field in table.text_fields if field not in verbatim_fields]
    return decimal != "," and not any(
        table.frame[field].str.contains(_NUMBER_FORMATTING).any() for field in text_fields
    )


def normalize_numbers(table: Table, options: ParsingOptions, delimiter: str, verbatim_fields: Collection[str]) -> Table:
    """Rewrite the formatted numbers of `table` in plain notation, except in `verbatim_fields`.

    1,234 is ambiguous. The decimal separator comes from the other values of its column, or else from `options.decimal`,
    or else from the file's other columns. 1.234 is ambiguous too if semicolons or decimal commas show that the file may
    use the European format.
    """
    frame, decimal = table.frame, options.decimal
    text_fields = [field for field in table.text_fields if field not in verbatim_fields]

    def strip_matching_columns(pattern: str) -> dict[str, pl.Series]:
        has_match = frame.select(pl.col(text_fields).str.contains(pattern).any())
        stripped = {field: _strip_formatting(frame[field]) for field in has_match.columns if has_match[field][0]}
        return {field: values for field, values in stripped.items() if values is not None}

    columns = strip_matching_columns(_NUMBER_FORMATTING)
    is_european = (
        decimal == ","
        or delimiter == ";"
        or (delimiter != "," and "," in map(_detect_decimal_separator, columns.values()))
    )
    if is_european:
        columns = strip_matching_columns(r"\.") | columns
    separators = {field: _detect_decimal_separator(values) for field, values in columns.items()}
    file_separators = set(filter(None, separators.values()))
    if (
        columns
        and not file_separators
        and any(_detect_decimal_separator(frame[field]) == "." for field in text_fields if field not in columns)
    ):
        file_separators = {"."}
    file_separator = min(file_separators) if len(file_separators) == 1 else None
    rewritten = []
    for field, values in columns.items():
        separator = separators[field] or decimal or file_separator
        is_ambiguous = values.str.contains("[,.]" if is_european else ",") & values.str.contains(_WITH_COMMA)
        if separator is None and is_ambiguous.any():
            message = (
                "its separator may be for decimals or thousands. "
                f'Set decimal = "," or decimal = "." in {options.section_name}.'
            )
            raise table.create_value_error("numbers", field, is_ambiguous.fill_null(False), message)
        rewritten.append(_rewrite_numbers(frame[field], values, separator or "."))
    return table.with_frame(frame.with_columns(rewritten))


def _strip_formatting(column: pl.Series) -> pl.Series | None:
    """Remove currency signs, percent signs and spaces, or return None unless most values of `column` are numbers."""
    values = column.str.strip_chars()
    is_number = values.str.contains(_FORMATTED_NUMBER).fill_null(False)
    is_present = values.str.contains(r"[^\s-]") & ~values.str.contains(r"(?i)^(na|n/a|nan|null|none)$")
    if is_number.sum() <= is_present.sum() / 2:
        return None
    signed = values.str.replace(r"^\((.*)\)$|^(.*)-$", "-${1}${2}").str.replace("−", "-")
    unitless = signed.str.replace_all(rf"%|{_CURRENCY_SIGNS}", "").str.strip_chars()
    ungrouped = unitless.str.replace_all(r"[' \u00a0\u202f](\d{3})", "${1}")
    return ungrouped.str.replace_all(r"^(-?) ", "${1}").set(~is_number, None)


def _detect_decimal_separator(values: pl.Series) -> str | None:
    """Return the decimal separator that most unambiguous `values` use, or None if all are ambiguous."""
    point, comma = values.str.contains(_WITH_POINT), values.str.contains(_WITH_COMMA)
    counts = {".": (point & ~comma).sum(), ",": (comma & ~point).sum()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _rewrite_numbers(column: pl.Series, stripped: pl.Series, separator: str) -> pl.Series:
    """Rewrite the values that match the decimal `separator`. Others are unchanged, and refused later if invalid."""
    matches = stripped.str.contains(_WITH_POINT if separator == "." else _WITH_COMMA).fill_null(False)
    plain = stripped.str.replace_all("," if separator == "." else ".", "", literal=True).str.replace(
        ",", ".", literal=True
    )
    is_percent = column.str.contains("%", literal=True).fill_null(False)
    return (plain + "e-2").zip_with(is_percent, plain).zip_with(matches, column).alias(column.name)
