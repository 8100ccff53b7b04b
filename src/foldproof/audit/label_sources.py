"""Verification that a dataset's label entries come from its named label sources."""

from collections.abc import Iterator

import polars as pl

from foldproof.config.label_sources import parse_label_sources
from foldproof.config.sections import DataSettings
from foldproof.data.cache import PartitionCache
from foldproof.data.label_source import resolve_ties
from foldproof.data.labels import TIE
from foldproof.schemas.manifest import DatasetRecord


def find_source_discrepancies(dataset: DatasetRecord, partition_cache: PartitionCache) -> Iterator[str]:
    """Yield the discrepancies between the named label sources of `dataset` and its files and entries."""
    names = [source.name for source in parse_label_sources(dataset.settings) if source.name]
    members = dataset.label_source.members if dataset.label_source else []
    if [member.name for member in members] != names:
        yield "its label sources are not those that its settings name."
    for day in dataset.days if names else ():
        entries = partition_cache.read_label_entries(day)
        if entries.is_empty():
            continue
        if "source" not in entries.columns or not set(entries["source"].unique()) <= {*names, TIE}:
            yield f"{day.day} has label entries from a source that its settings do not name."
        elif not _has_valid_ties(entries, dataset.data_settings):
            yield f"{day.day} resolves simultaneous label entries to a label that they do not give."


def _has_valid_ties(entries: pl.DataFrame, settings: DataSettings) -> bool:
    """Test whether each entry of the source `TIE` has the label that the other entries of its row and time give."""
    is_tie, key = pl.col("source") == TIE, ["position", "label_time"]
    ties = entries.filter(is_tie).drop("source")
    if ties.is_empty():
        return True
    expected = resolve_ties(entries.filter(~is_tie).drop("source").join(ties, on=key, how="semi"), settings)
    return ties.sort(key).equals(expected.sort(key))
