"""Recognition of a column of row weights, for `init`."""

import re
from collections.abc import Iterable

import polars as pl

from foldproof.data.weights import MAX_WEIGHT, MIN_WEIGHT
from foldproof.sources.tables import to_field_name

_UNAMBIGUOUS_NAME_PATTERN = (
    r"(?i)((down)?sampl(e|ing)|row|instance|example|observation|survey|importance|class)[ _.-]?(weights?|wt)|ipw"
)
# These can also name a feature, such as a parcel's weight.
_AMBIGUOUS_NAME_PATTERN = r"(?i).*(weight|wgt|multiplier).*|(.*[ _.-])?wt?"
_MAX_SAMPLING_RATES = 50


def find_named_weight_column(columns: Iterable[str], sample: pl.DataFrame) -> str | None:
    """Return the first of `columns` whose name can only mean a row weight, and that has numbers in `sample`.

    Its values are not validated here: an invalid weight is refused with its location when the rows are read.
    """
    named = (name for name in columns if re.fullmatch(_UNAMBIGUOUS_NAME_PATTERN, name))
    return next((name for name in named if len(_read_numbers(name, sample))), None)


def find_leaking_weight_column(leaking_columns: Iterable[str], sample: pl.DataFrame) -> str | None:
    """Return the first of `leaking_columns` that is named like a weight and has a few positive values in `sample`.

    The weights of sampled negatives predict the label, and have one value for each sampling rate.
    """
    for name in leaking_columns:
        if re.fullmatch(_AMBIGUOUS_NAME_PATTERN, name):
            values = _read_numbers(name, sample)
            if 0 < values.n_unique() <= _MAX_SAMPLING_RATES and values.is_between(MIN_WEIGHT, MAX_WEIGHT).all():
                return name
    return None


def _read_numbers(name: str, sample: pl.DataFrame) -> pl.Series:
    return sample.get_column(to_field_name(name), default=pl.Series()).cast(pl.Float64, strict=False).drop_nulls()
