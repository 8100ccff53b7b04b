"""The ingestion from which serving continues. The latest as-of counts, so a backfill never moves serving back."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from foldproof.archive.reader import Archive
from foldproof.data.classes import match_classes
from foldproof.exceptions import Damaged
from foldproof.schemas.events import LogEntry
from foldproof.schemas.manifest import DatasetRecord, Manifest

# In older formats, serving ignores a rerun of the model's own as-of.
_FIRST_FORMAT_WITH_RERUNS = 3


def sort_by_as_of(entries: Iterable[LogEntry]) -> list[LogEntry]:
    """Sort the `entries` that have an as-of by it, newest first. Of equal ones, the last logged is first."""
    dated = (entry for entry in entries if entry.as_of)
    return sorted(dated, key=lambda entry: (entry.as_of or date.min, entry.sequence), reverse=True)


def find_last_ingestion(archive: Archive) -> LogEntry | None:
    """Return the trusted entry with the latest as-of that archived rows, or None.

    Its `as_of` is set, and its `time` is when it was ingested. This reads no manifest or dataset record.
    """
    for entry in sort_by_as_of(archive.log.entries):
        if entry.sequence not in archive.untrusted:
            with suppress(Damaged):
                if entry.dataset or (entry.ingestion and archive.read_ingestion(entry).days):
                    return entry
    return None


def find_history_entry(archive: Archive, model: Manifest) -> LogEntry:
    """Return the newest trusted entry whose dataset has the history features and classes of `model`.

    A champion may be weeks old, while every later ingestion has added daily partitions and labels.
    """
    model_entry = archive.versions[model.version].entry
    for entry in sort_by_as_of(archive.log.entries):
        if entry.sequence == model_entry.sequence:
            break
        if entry.as_of == model.as_of and entry.format < _FIRST_FORMAT_WITH_RERUNS:
            continue
        if entry.dataset and entry.sequence not in archive.untrusted and not archive.log.is_pruned(entry):
            with suppress(Damaged):
                if _continues_history(archive.read_dataset(entry), model):
                    return entry
    return model_entry


def _continues_history(dataset: DatasetRecord, model: Manifest) -> bool:
    if not (dataset.history and model.history and dataset.history.features == model.history.features):
        return False
    return match_classes(model, dataset.settings["data"]["label"], dataset.classes, dataset.protocol) is not None
