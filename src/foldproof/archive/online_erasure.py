"""Erasure of one entity's entries from the online store, and the search for its signed predictions."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

import polars as pl

from foldproof.archive.online import decode_payloads, may_have_online_store, open_online_store
from foldproof.archive.reader import Archive
from foldproof.archive.served import read_matches, read_posted_text, translate_payload_errors
from foldproof.data.arrays import make_row_key
from foldproof.exceptions import Unavailable
from foldproof.schemas.serving import ServingRecord
from foldproof.storage.online_store import OnlineStore


@dataclass(frozen=True, eq=False)
class StoreErasure:
    """The erasure of `entity` in `column`. A row that was posted without that column is found by its id."""

    archive: Archive
    column: str
    entity: str
    id_column: str | None
    ids: pl.Series  # of the entity's archived rows

    def count_entries(self) -> int:
        """Count the entity's entries. Raises `Unavailable` if the store cannot be read."""
        with self._open_store("Nothing was erased, since the store may hold the entity.") as store:
            return len(self._find_sequences(store)) if store else 0

    def delete_entries(self) -> None:
        """Delete the entity's entries. Call this after the erasure is logged, so that replicas reload."""
        with self._open_store("The store may still hold the entity. Run the same command again.") as store:
            if store:
                store.delete(self._find_sequences(store), self.archive.log.entries[-1].sequence)

    @contextmanager
    def _open_store(self, consequence: str) -> Iterator[OnlineStore | None]:
        if not may_have_online_store(self.archive):
            yield None
            return
        try:
            with closing(open_online_store(self.archive)) as store, translate_payload_errors(store):
                yield store
        except Unavailable as error:
            raise Unavailable(f"{error} {consequence}") from None

    def _find_sequences(self, store: OnlineStore) -> list[int]:
        sequences: list[int] = []
        for page in store.iter_pages():
            entries = [entry for entry in page.entries if entry.kind != "loss"]
            rows = [payload["row"] for payload in decode_payloads(entries)]
            is_erased = read_posted_text(rows, self.column).eq_missing(self.entity)
            is_erased |= read_posted_text(rows, self.id_column).is_in(self.ids.implode())
            sequences += (entries[index].sequence for index in is_erased.arg_true())
        return sequences


def iter_served_rows(
    archive: Archive, record: ServingRecord, row_masks: Mapping[str, pl.Series], ids: pl.Series
) -> Iterator[tuple[str, pl.Series]]:
    """Yield references of served values, each with a mask of an entity's predictions that may lack its column.

    They have one of the entity's `ids`, or `record` matched them with an archived row that `row_masks` marks.
    """
    objects = archive.objects
    for ref in (ref for batch in record.batches for ref in batch.list_value_refs()):
        if objects.can_read(ref):
            served = objects.read_frame(ref)
            if (rows := served["id"].is_in(ids.implode()).fill_null(False) & served["entity"].is_null()).any():
                yield objects.resolve_ref(ref), rows
    if (comparison := record.comparison) is None:
        return
    row_keys = pl.Series(dtype=pl.Int64)
    for day in comparison.days:
        if (mask := row_masks.get(objects.resolve_ref(day.rows.values))) is not None:
            row_keys.append(mask.arg_true().cast(pl.Int64) + make_row_key(day.rows.day, 0))
    if row_keys.is_empty():
        return
    for part in read_matches(archive, comparison).filter(pl.col("row").is_in(row_keys.implode())).partition_by("batch"):
        batch = comparison.batches[part["batch"][0]]
        rows = pl.repeat(False, batch.row_count, eager=True).scatter(part["index"], True)
        for ref in filter(objects.can_read, batch.list_value_refs()):
            yield objects.resolve_ref(ref), rows
