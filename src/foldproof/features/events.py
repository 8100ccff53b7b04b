"""The input rows of history features: a time, a value for each key, and the amounts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from foldproof.data.arrays import Floats
from foldproof.data.normalization import nullify_missing_keys
from foldproof.features.fixed_point import Integers
from foldproof.features.spec import FeatureSpec
from foldproof.features.times import convert_times

KEY_SEPARATOR = "\x1f"  # joins the columns of a composite key


@dataclass(frozen=True, eq=False)
class Events:
    """The times, keys and amounts of a sequence of rows."""

    times: Integers  # local
    keys: list[pl.Series]  # null where any of a key's columns is empty
    amounts: Floats  # shape (amount count, row count)
    extra_times: Integers  # see `Times.unpack`

    @classmethod
    def from_frame(cls, spec: FeatureSpec, rows: pl.DataFrame) -> "Events":
        """Extract the events of `rows`, which have `time`, any of `TIME_DETAILS`, and the stored value fields."""

        def get_column(name: str, dtype: type[pl.DataType]) -> pl.Series:
            return rows.get_column(spec.get_stored_field(name), default=pl.Series(dtype=dtype).clear(rows.height))

        def build_key(names: Sequence[str]) -> pl.Series:
            if not names:
                return pl.repeat("", rows.height, eager=True)
            parts = (nullify_missing_keys(get_column(name, pl.String), spec.missing_key_words) for name in names)
            return reduce(lambda joined, part: joined + KEY_SEPARATOR + part, parts)

        amounts = [get_column(name, pl.Float64).to_numpy() for name in spec.settings.of]
        times, extra_times = convert_times(spec, rows)
        return cls(
            times=times,
            keys=[build_key(names).alias("key") for names in spec.settings.by],
            amounts=np.array(amounts, np.float64).reshape(len(amounts), rows.height),
            extra_times=extra_times,
        )
