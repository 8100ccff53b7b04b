"""The inputs of history features (keys and amounts), and their reference statistics for checks during scoring."""

from collections.abc import Collection, Sequence

import polars as pl

from foldproof.config.sections import HistorySettings
from foldproof.config.types import normalize_column_name
from foldproof.data.encoding import Encoder, Feature
from foldproof.data.normalization import nullify_missing_keys
from foldproof.data.partitions import TrainingPartition
from foldproof.data.statistics import NumericStatistics, ReferenceStatistics, summarize_blocks
from foldproof.features.events import KEY_SEPARATOR
from foldproof.features.spec import FeatureSpec
from foldproof.schemas.partitions import HISTORY_PREFIX, Column
from foldproof.schemas.protocol import ProtocolParams
from foldproof.sources.tables import to_field_name

INPUT_PREFIX = f"{HISTORY_PREFIX}input/"
_FIRST_ENCODING_WITH_INPUTS = 3


def list_inputs(settings: HistorySettings) -> dict[Column, tuple[str, ...]]:
    """Return the keys of `by` and then the amounts of `of`, each with the names of its source columns."""
    inputs = [*settings.by, *((amount,) for amount in settings.of)]
    return {
        Column(
            field=f"{INPUT_PREFIX}{index}",
            name=" and ".join(names),
            kind="category" if index < len(settings.by) else "number",
        ): tuple(names)
        for index, names in enumerate(inputs)
    }


def get_source_columns(spec: FeatureSpec) -> dict[str, tuple[str, ...]]:
    """Return, by field, the source columns that can make a history input or feature missing."""
    settings = spec.settings
    sources = {column.field: names for column, names in list_inputs(settings).items()}
    keys = [tuple(key) for key in settings.by for _ in range(spec.features_per_key)]
    for feature, key in zip(spec.features[-len(keys) :], keys, strict=True):
        amounts = (name for name in settings.of if feature.field.endswith(f"/{normalize_column_name(name)}"))
        sources[feature.field] = (*key, *amounts)
    return sources


def add_input_statistics(
    encoder: Encoder,
    training: TrainingPartition,
    settings: HistorySettings | None,
    entity: str | None,
    protocol: ProtocolParams,
) -> Encoder:
    """Return `encoder` with the training statistics of each history input that is not itself one of its features."""
    fields = {feature.field for feature in encoder.features}
    uses_history = any(field.startswith(HISTORY_PREFIX) for field in fields)
    if settings is None or not uses_history or protocol.encoding < _FIRST_ENCODING_WITH_INPUTS:
        return encoder
    history_inputs = learn_input_statistics(training, settings, entity, protocol, excluded_fields=fields)
    return Encoder(features=encoder.features, history_inputs=history_inputs)


def learn_input_statistics(
    training: TrainingPartition,
    settings: HistorySettings,
    entity: str | None,
    protocol: ProtocolParams,
    excluded_fields: Collection[str] = (),
) -> list[Feature]:
    """Return the inputs that have values in `training`, except single columns in `excluded_fields`."""
    inputs = {
        column: names
        for column, names in list_inputs(settings).items()
        if len(names) > 1 or any(to_field_name(name) not in excluded_fields for name in names)
    }
    if not inputs:
        return []
    # `summarize_blocks` omits the batch statistics of a field that starts with HISTORY_PREFIX.
    aliases = {column: column.field.removeprefix(HISTORY_PREFIX) for column in inputs}

    def read_inputs(block: pl.DataFrame) -> pl.DataFrame:
        values = {
            aliases[column]: read_input(block, column, names, entity, protocol) for column, names in inputs.items()
        }
        return block.select("row", **values)

    columns = [Column(field=alias, name=alias, kind="number") for alias in aliases.values()]
    blocks, row_count = training.read_observed_blocks()
    statistics = summarize_blocks(map(read_inputs, blocks), row_count, columns)
    features = []
    for column, alias in aliases.items():
        if isinstance(numbers := statistics.get(alias), NumericStatistics):
            reference = numbers.reference
            if column.kind == "category":
                reference = ReferenceStatistics(missing=reference.missing, mode_fraction=reference.mode_fraction)
            features.append(Feature(**dict(column), reference=reference))
    return features


def read_input(
    rows: pl.DataFrame, column: Column, names: Sequence[str], entity: str | None, protocol: ProtocolParams
) -> pl.Series:
    """Return the input `column`, made of the source columns `names`, of archived `rows` as numbers."""
    fields = [
        "entity" if entity and to_field_name(name) == to_field_name(entity) else to_field_name(name) for name in names
    ]
    if not set(fields).issubset(rows.columns):
        return pl.repeat(None, rows.height, dtype=pl.Float64, eager=True)
    if column.kind == "number":
        return rows[fields[0]]
    parts = [nullify_missing_keys(rows[field], protocol.missing_key_words) for field in fields]
    keys = pl.select(pl.concat_str(parts, separator=KEY_SEPARATOR)).to_series()
    # As hashes, keys need no vocabulary, so the encoder stores no key and has no limit on their number.
    return keys.hash().cast(pl.Float64).set(keys.is_null(), None)
