"""Conversion of the online store's predictions into the tables that the archive signs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from foldproof.archive.online import decode_features, decode_payloads
from foldproof.archive.reader import Archive
from foldproof.archive.served import FEATURE_PREFIX, RESPONSE_PREFIX, create_text_series, read_posted_text
from foldproof.config.sections import DataSettings
from foldproof.data.encoding import Encoder
from foldproof.data.tombstones import Erasures
from foldproof.exceptions import Damaged, UsageError
from foldproof.schemas.manifest import Manifest
from foldproof.sources.statistics import FileStatistics
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.times import TIME_DTYPE, join_time_parts, read_valid_times
from foldproof.storage.online_store import Entry

SCORE_COLUMNS = pl.selectors.starts_with("score_")
PUBLIC_COLUMNS = pl.selectors.by_name("sequence", "served_at", "day", "alert") | SCORE_COLUMNS


@dataclass(frozen=True)
class ServedVersion:
    """The manifest and the deployed encoder of a version that served predictions."""

    manifest: Manifest
    encoder: Encoder


class ServedVersions:
    """A cache of the versions that served predictions."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self._versions: dict[str, ServedVersion | None] = {}

    def find(self, version: str) -> ServedVersion | None:
        """Return `version`, or None if it is corrupt or belongs to a copy of the archive that shares the store."""
        if version not in self._versions:
            self._versions[version] = None
            with suppress(Damaged, UsageError):
                manifest = self.archive.read_manifest(version)
                encoder = self.archive.objects.read_record(manifest.deployed.encoder, Encoder)
                self._versions[version] = ServedVersion(manifest, encoder)
        return self._versions[version]


@dataclass(frozen=True)
class PredictionDecoder:
    """A decoder of predictions for the ingestion's `data` settings and `erasures`."""

    versions: ServedVersions
    data: DataSettings
    erasures: Sequence[Erasures]

    def decode(self, entries: Sequence[Entry]) -> dict[str, pl.DataFrame]:
        """Return, by version, a frame with the columns of both tables of a batch, and the mask `erased`."""
        by_version: dict[str, list[dict[str, Any]]] = {}
        for entry, payload in zip(entries, decode_payloads(entries), strict=True):
            payload["sequence"] = entry.sequence
            by_version.setdefault(payload["response"]["version"], []).append(payload)
        return {
            version: self._build_frame(self.versions.find(version), payloads)
            for version, payloads in by_version.items()
        }

    def _build_frame(self, version: ServedVersion | None, payloads: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
        rows, responses = [payload["row"] for payload in payloads], [payload["response"] for payload in payloads]
        classes = version.manifest.classes if version else None
        score_keys = [f"score_{name}" for name in classes.names[1:]] if classes and classes.is_multiclass else ["score"]
        columns = {
            name: pl.Series([payload[name] for payload in payloads], dtype=pl.Int64)
            for name in ("sequence", "served_at", "day")
        }
        columns["alert"] = pl.Series([response["alert"] for response in responses], dtype=pl.Boolean)
        for label, key in enumerate(score_keys, 1):
            columns[f"score_{label}"] = pl.Series([response.get(key) for response in responses], dtype=pl.Float64)

        ids, entities = read_posted_text(rows, self.data.id), read_posted_text(rows, self.data.entity)
        columns |= {"id": ids, "entity": entities, "erased": self._find_erased_rows(rows, entities)}
        columns["time"] = pl.repeat(None, len(rows), dtype=TIME_DTYPE, eager=True)
        if version:
            if ids.has_nulls():
                columns["time"] = self._read_times(version.manifest, rows)
            features = version.encoder.features
            with suppress(ValueError):  # a copy of the archive may have another version of the same name
                raw_matrix = decode_features([payload["features"] for payload in payloads], len(features))
                for feature, values in zip(features, raw_matrix.T, strict=True):
                    columns[FEATURE_PREFIX + feature.field] = pl.Series(values)

        data = version.manifest.data_settings if version else self.data
        stored_keys = {"version", "alert", *score_keys, data.id, data.entity, *data.time_columns}
        for key in sorted(set().union(*responses) - stored_keys):
            columns[RESPONSE_PREFIX + key] = _create_response_column([response.get(key) for response in responses])
        return pl.DataFrame(columns)

    def _find_erased_rows(self, rows: Sequence[Mapping[str, Any]], entities: pl.Series) -> pl.Series:
        is_erased = pl.repeat(False, len(rows), eager=True)
        for group in self.erasures:
            is_erased |= group.match_entities(read_posted_text(rows, group.column).fill_null(entities))
        return is_erased

    def _read_times(self, manifest: Manifest, rows: Sequence[Mapping[str, Any]]) -> pl.Series:
        """Parse the posted times of `rows`. A model without history accepts any value, so an invalid one is null."""
        data = manifest.data_settings
        posted = pl.DataFrame({name: read_posted_text(rows, name) for name in data.time_columns})
        table = join_time_parts(Table.from_frame("the posted rows", posted.columns, posted), data.time, data.time_parts)
        statistics = self.versions.archive.objects.read_record(manifest.sources[-1].statistics_ref, FileStatistics)
        return read_valid_times(table, to_field_name(data.time), data, statistics.date_order)


def _create_response_column(values: Sequence[object]) -> pl.Series:
    """Return `values` as booleans or numbers if they all are, and otherwise as text."""
    types = set(map(type, values)) - {type(None)}
    if types == {bool}:
        return pl.Series(values, dtype=pl.Boolean)
    return pl.Series(values, dtype=pl.Float64, strict=False) if types <= {int, float} else create_text_series(values)
