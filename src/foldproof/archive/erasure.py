"""Erasure of one entity, which replaces each file that holds it by a copy with tombstones.

The log identifies an erased entity by a keyed hash. The erasure key is secret, since anyone who has it can test
candidate ids against the log.
"""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import polars as pl

from foldproof.archive.log import Log
from foldproof.archive.online_erasure import StoreErasure, iter_served_rows
from foldproof.archive.reader import ObjectOwner
from foldproof.archive.served import count_predictions
from foldproof.archive.signing import get_default_key_path, get_key_path
from foldproof.archive.writer import ArchiveWriter, open_writer
from foldproof.config import Config
from foldproof.data.encoding import Encoder
from foldproof.data.tombstones import (
    Erasures,
    find_entity_rows,
    hash_entity,
    normalize_entity,
    nullify_rows,
    write_tombstones,
)
from foldproof.exceptions import Damaged, UsageError
from foldproof.schemas.base import compute_sha256
from foldproof.schemas.events import ErasedEvent
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.partitions import TOMBSTONE, DailyFeatures, DailyRows
from foldproof.sources.tables import to_field_name
from foldproof.system.processes import parallel_map

_ERASURE_KEY_NAME = "erasure.key"


def ensure_erasure_key(config: Config) -> bytes:
    """Return this machine's erasure key, generating it if there is none."""
    if keys := _load_erasure_keys(config):
        return next(iter(keys.values()))
    path = _list_key_paths(config)[0]
    path.touch(mode=0o600)
    path.write_text(secrets.token_hex(32))
    return path.read_bytes()


def load_erasures(log: Log, config: Config) -> list[Erasures]:
    """Return the erasures in `log`, grouped by column and erasure key.

    Raise `UsageError` if a key is missing, since a run without it would archive the erased rows again.
    """
    events = [entry.event for entry in log.entries if isinstance(entry.event, ErasedEvent)]
    keys = _load_erasure_keys(config) if events else {}
    last_key_loss_index = max((index for index, event in enumerate(events) if event.key_lost), default=0)
    hashes: dict[tuple[str, str], set[str]] = defaultdict(set)
    for index, event in enumerate(events):
        if event.key in keys:
            hashes[event.column, event.key].add(event.entity)
        elif index >= last_key_loss_index:
            raise UsageError(
                "The log has an erasure, and only its key identifies the rows to exclude. "
                f"Copy {_ERASURE_KEY_NAME} from the machine that erased to {_list_key_paths(config)[0]}. "
                "If it is lost, erase each entity again, the first "
                "with `foldproof erase CONFIG --entity VALUE --key-lost --force --reason TEXT`."
            )
    return [Erasures(column, keys[key], frozenset(group)) for (column, key), group in hashes.items()]


def _load_erasure_keys(config: Config) -> dict[str, bytes]:
    """Return this machine's erasure keys by their SHA-256 digests."""
    keys = [path.read_bytes().strip() for path in _list_key_paths(config) if path.is_file()]
    return {compute_sha256(key): key for key in keys if key}


def _list_key_paths(config: Config) -> list[Path]:
    """List the erasure key's possible paths. The default one still holds it after the signing key has moved."""
    return [get_key_path(config).with_name(_ERASURE_KEY_NAME), get_default_key_path().with_name(_ERASURE_KEY_NAME)]


@dataclass(frozen=True)
class ErasureRequest:
    """The arguments of `foldproof erase`."""

    entity: str
    reason: str
    by: str | None = None
    force: bool = False  # record the erasure even if the archive has no row of the entity
    key_lost: bool = False


@dataclass(frozen=True)
class ErasureImpact:
    """The rows, days, files and versions that an erasure affects."""

    rows: int
    days: int
    files: int
    versions: list[str]  # those that lose the checks that need row values
    whole_versions: int  # how many stay fully verifiable; the name is a JSON key of `foldproof erase`
    prediction_count: int  # signed predictions of the API
    store_entry_count: int  # entries in the online store


def erase_entity(
    config: Config, request: ErasureRequest, confirm: Callable[[ErasureImpact], None]
) -> tuple[ErasureImpact, list[str]]:
    """Erase the entity in `request` from the archive and the online store, unless `confirm` raises an exception.

    Return the impact, and the files of which a versioned bucket may still hold a copy.
    """
    column, entity = _validate_request(config, request)
    with open_writer(config) as archive:
        if not archive.log.entries:
            raise UsageError(f"{archive.store} has no run yet, so there is nothing to erase.")
        previous_erasures = [] if request.key_lost else load_erasures(archive.log, config)
        is_logged = any(
            group.column == column and group.match_entities(pl.Series([entity])).any() for group in previous_erasures
        )
        owners, partial_files = archive.list_object_owners(), archive.store.list_names("partial")
        search = _EntitySearch(archive, column, entity, owners)
        replacements = dict(search.iter_replacements())
        online = StoreErasure(archive, column, entity, config.data.id, search.ids)
        online_count = online.count_entries()
        if not (search.row_masks or replacements or online_count or is_logged or request.force):
            raise UsageError(
                f"The archive has no row with that {column}. Check the spelling. To exclude it from later runs "
                "anyway, add --force."
            )
        impact = search.compute_impact(replacements, online_count)
        confirm(impact)
        if replacements or not is_logged:
            key = previous_erasures[-1].key if previous_erasures else ensure_erasure_key(config)
            event = ErasedEvent(
                column=column,
                entity=hash_entity(key, entity),
                key=compute_sha256(key),
                replacements=replacements,
                key_lost=request.key_lost,
            )
            # Append first: a crash then only leaves files, which `verify` reports and the same command removes.
            archive.append(event, request.reason, replacements.values(), request.by)
        remaining = archive.store.erase({*archive.log.replacements, *search.row_masks, *partial_files}).remaining
        online.delete_entries()
    return impact, remaining


def _validate_request(config: Config, request: ErasureRequest) -> tuple[str, str]:
    """Validate `request` and return the entity column and the normalized entity."""
    entity = normalize_entity(request.entity)
    if config.data.entity is None:
        raise UsageError("`erase` finds rows by `entity` in [data], which this config lacks. Name that column there.")
    if entity in ("", TOMBSTONE):
        raise UsageError(f"--entity takes one value of the column {config.data.entity!r}.")
    if not request.reason.strip():
        raise UsageError("An erasure needs a reason for the log. Give one with --reason.")
    if re.search(rf"(?<!\w){re.escape(entity)}(?!\w)", f"{request.reason} {request.by or ''}"):
        raise UsageError("--reason and --by are signed and cannot be erased, so leave the entity's id out of them.")
    return config.data.entity, entity


class _EntitySearch:
    """A search for one entity in every file of row values, including those that a crash left unreferenced."""

    def __init__(self, archive: ArchiveWriter, column: str, entity: str, owners: list[ObjectOwner]) -> None:
        self.archive, self.objects, self.column, self.entity = archive, archive.objects, column, entity
        self.reachable_refs = archive.find_reachable_refs(owners)
        self.manifests = [owner.record for owner in owners if isinstance(owner.record, Manifest)]
        self.days = [pair for owner in owners for pair in _list_owned_days(owner)]
        history_refs = {self.objects.resolve_ref(history.features) for _, history in self.days if history}
        names = set(archive.store.list_names("values")) - history_refs - archive.log.replacements.keys()
        self.records = sorted(name for name in names & self.reachable_refs if name.endswith(".json"))
        tables = sorted(name for name in names if name.endswith(".parquet"))
        row_masks = zip(tables, parallel_map(self._find_rows, tables, io_bound=archive.store.remote), strict=True)
        self.row_masks = {name: rows for name, rows in row_masks if rows.any()}
        self.row_masks |= self._match_rows_by_id(set(tables))
        ids = (self.objects.read_frame(ref)["id"].filter(rows) for ref, rows in self.row_masks.items())
        self.ids = pl.concat([pl.Series("id", dtype=pl.String), *ids]).drop_nulls().unique()
        serving = [owner.record.serving for owner in owners if isinstance(owner.record, IngestionRecord)]
        for record in filter(None, serving):
            for ref, rows in list(iter_served_rows(archive, record, self.row_masks, self.ids)):
                self.row_masks[ref] = rows | self.row_masks.get(ref, False)

    def iter_replacements(self) -> Iterator[tuple[str, str]]:
        """Yield the reference of each file that holds the entity, with that of its redacted copy."""
        for ref in sorted(self.row_masks.keys() & self.reachable_refs):
            yield (
                ref,
                self.objects.add_frame(write_tombstones(self.objects.read_frame(ref), self.row_masks[ref]), "values"),
            )
        history_refs = {
            self.objects.resolve_ref(history.features): self.objects.resolve_ref(day.values)
            for day, history in self.days
            if history
        }
        for ref, values in history_refs.items():
            if values in self.row_masks and self.objects.contains(ref):
                yield (
                    ref,
                    self.objects.add_frame(
                        nullify_rows(self.objects.read_frame(ref), self.row_masks[values]), "values"
                    ),
                )
        encoders = {
            self.objects.resolve_ref(record.encoder)
            for manifest in self.manifests
            for record, _ in manifest.list_fits()
        }
        for ref in self.records:
            if copy := self._redact_encoder(ref) if ref in encoders else self._redact_suite(ref):
                yield ref, copy

    def compute_impact(self, replacements: dict[str, str], store_entry_count: int) -> ErasureImpact:
        """Count the rows, days, files, versions and signed predictions that `replacements` affect."""
        affected_refs = {
            day.day: self.objects.resolve_ref(day.values)
            for day, _ in self.days
            if self.objects.resolve_ref(day.values) in self.row_masks
        }
        log = self.archive.log
        unpruned = [manifest for manifest in self.manifests if manifest.version not in log.pruned]
        complete = [manifest for manifest in unpruned if not self.archive.has_tombstones(manifest)]
        affected_versions = [
            manifest.version for manifest in complete if not replacements.keys().isdisjoint(manifest.list_refs())
        ]
        row_count = sum(int(self.row_masks[ref].sum()) for ref in affected_refs.values())
        return ErasureImpact(
            rows=row_count,
            days=len(affected_refs),
            files=len(replacements),
            versions=affected_versions,
            whole_versions=len(complete) - len(affected_versions),
            prediction_count=count_predictions(self.archive, self.row_masks.get),
            store_entry_count=store_entry_count,
        )

    def _match_rows_by_id(self, tables: set[str]) -> dict[str, pl.Series]:
        """Find the entity's rows by id in copies of a day that other settings archived without the entity column."""
        copies: dict[date, set[str]] = defaultdict(set)
        for day, _ in self.days:
            copies[day.day] |= {self.objects.resolve_ref(day.values)} & tables
        row_masks = {}
        for refs in copies.values():
            matched_refs, other_refs = refs & self.row_masks.keys(), refs - self.row_masks.keys()
            if matched_refs and other_refs:
                ids = pl.concat(
                    [self.objects.read_frame(ref)["id"].filter(self.row_masks[ref]) for ref in matched_refs]
                )
                for ref in other_refs:
                    if (rows := self.objects.read_frame(ref)["id"].is_in(ids.implode()).fill_null(False)).any():
                        row_masks[ref] = rows
        return row_masks

    def _find_rows(self, name: str) -> pl.Series:
        try:
            return find_entity_rows(self.objects.read_frame(name), self.column, self.entity)
        except Damaged as error:
            raise Damaged(f"{error} Nothing was erased, since it may hold the entity. Restore or delete it.") from None

    def _redact_encoder(self, ref: str) -> str | None:
        """Store a copy of encoder `ref` without the entity in its vocabulary. Other categories keep their codes."""
        encoder = self.objects.read_record(ref, Encoder)
        for index, feature in enumerate(encoder.features):
            if feature.field == to_field_name(self.column) and self.entity in feature.vocabulary:
                vocabulary = [
                    f"{TOMBSTONE} {code}" if category == self.entity else category
                    for code, category in enumerate(feature.vocabulary)
                ]
                features = list(encoder.features)
                features[index] = type(feature).model_validate(feature.model_dump() | {"vocabulary": vocabulary})
                erased = Encoder(features=features, history_inputs=encoder.history_inputs)
                return self.objects.add_record(erased, "values")
        return None

    def _redact_suite(self, ref: str) -> str | None:
        """Store a copy of suite `ref` without the expectations that name the entity, if it has any."""
        suite = json.loads(self.objects.read_bytes(ref))
        column_expectations = [
            expectation
            for expectation in suite["expectations"]
            if to_field_name(expectation["kwargs"].get("column", "")) == to_field_name(self.column)
        ]
        matching = [
            expectation
            for expectation in column_expectations
            if self.entity in expectation["kwargs"].get("value_set", ())
        ]
        suite["expectations"] = [expectation for expectation in suite["expectations"] if expectation not in matching]
        return self.objects.add_suite(json.dumps(suite, indent=2).encode()) if matching else None


def _list_owned_days(owner: ObjectOwner) -> list[tuple[DailyRows, DailyFeatures | None]]:
    record = owner.record
    if isinstance(record, DatasetRecord):
        return [(day, day.history) for day in record.days]
    scored = record.prediction_log.days if record.prediction_log else []
    compared = record.serving.comparison.days if record.serving and record.serving.comparison else []
    return [
        *((day, None) for day in record.days),
        *((day.rows, day.history) for day in scored),
        *((day.rows, day.history) for day in compared),
    ]
