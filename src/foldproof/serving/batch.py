"""Scoring of a file, and writing of its scores."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from foldproof.archive.writer import require_outside_archives
from foldproof.exceptions import Finding, UsageError
from foldproof.serving.models import ServingModels
from foldproof.serving.results import ScoringOptions
from foldproof.sources.casting import is_scalar_type, require_readable_values
from foldproof.sources.files import find_file
from foldproof.sources.reader import read_table
from foldproof.sources.tables import Table, to_field_name
from foldproof.system.outputs import write_atomically

_OUTPUT_SUFFIXES = (".csv", ".parquet", ".jsonl")
# Text that a spreadsheet would evaluate as a formula, unless it is a signed number.
_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-]\d+(\.\d+)?$"


@dataclass(frozen=True, eq=False)
class ScoredFile:
    """The output rows and warnings of one scored file."""

    frame: pl.DataFrame  # the identifier columns, then the scores
    warnings: list[Finding]


def score_file(models: ServingModels, file: str, options: ScoringOptions) -> ScoredFile:
    """Score every row of `file`, and return the scores with the rows' identifier columns."""
    table = _read_input(models, file)
    scored = models.score(lambda predictor, options: predictor.score_table(table, options), options)
    identifier_fields = [field for field in map(to_field_name, models.identifier_columns) if field in table.headers]
    for field in identifier_fields:
        if not is_scalar_type(table.frame[field].dtype):
            require_readable_values(table, field)
    scores = scored.to_polars()
    identifiers = [
        table.frame[field].alias(table.headers[field])
        for field in identifier_fields
        if table.headers[field] not in scores
    ]
    return ScoredFile(pl.DataFrame([*identifiers, *scores]), models.main.list_warnings(scored))


def _read_input(models: ServingModels, file: str) -> Table:
    """Read `file` with the data settings of `models.main`, not those of the shadow model."""
    manifest = models.main.manifest
    data = manifest.data_settings
    categories = [column.name for column in manifest.columns if column.kind == "category"]
    return read_table(
        find_file(file), data, [*categories, *models.identifier_columns, data.available_time or data.time], data.time
    )


def require_writable(path: Path, *inputs: Path) -> None:
    """Raise `UsageError` if `path` is inside an archive, has an unknown suffix, or is one of `inputs`."""
    require_outside_archives(path)
    if path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise UsageError(f"Cannot tell the format of {path}. End its name in {', '.join(_OUTPUT_SUFFIXES)}.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise UsageError(f"{path} is the input, so it would be lost. Name another file with --to.")


def write_table(frame: pl.DataFrame, path: Path, force: bool) -> None:
    """Write `frame` to `path` atomically. Only its owner may read the file, since it holds ids."""
    with write_atomically(path, force=force, private=True) as temporary_path:
        if path.suffix.lower() == ".csv":
            headers = pl.select(_escape_formulas(pl.lit(pl.Series(frame.columns)))).to_series()
            escaped = frame.with_columns(
                _escape_formulas(pl.col(pl.Categorical, pl.Enum, pl.String).cast(pl.String)).name.keep()
            )
            escaped.rename(dict(zip(frame.columns, headers, strict=True))).write_csv(temporary_path)
        elif path.suffix.lower() == ".jsonl":
            frame.write_ndjson(temporary_path)
        else:
            frame.write_parquet(temporary_path)


def _escape_formulas(values: pl.Expr) -> pl.Expr:
    is_formula = values.str.contains(_FORMULA) & ~values.str.contains(_NUMBER)
    return pl.when(is_formula).then(values.str.replace("^", "'")).otherwise(values)
