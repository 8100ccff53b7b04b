"""History features of input rows, computed from their times, keys and amounts."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from foldproof.archive.reader import Archive
from foldproof.data.arrays import Matrix
from foldproof.data.encoding import Encoder
from foldproof.exceptions import Finding, Refusal
from foldproof.features.events import Events
from foldproof.features.inputs import list_inputs
from foldproof.features.times import pack_times
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import ColumnKind
from foldproof.serving.events import EventBatch
from foldproof.serving.feature_state import OnlineFeatureState
from foldproof.serving.parsing import (
    INPUT_NAME,
    InputTable,
    SlowPathRequiredError,
    format_values,
    parse_plain_key,
    parse_plain_number,
    parse_plain_text,
)
from foldproof.sources import casting
from foldproof.sources.statistics import FileStatistics
from foldproof.sources.tables import Table, to_field_name
from foldproof.sources.time_zones import get_offset
from foldproof.sources.times import infer_date_order, join_time_parts, read_available_times, read_zoned_times

_EPOCH, _MILLISECOND = datetime(1970, 1, 1), timedelta(milliseconds=1)
_MAX_PLAIN_ROWS = 500  # more rows are parsed faster as a table
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
# A time that `datetime.fromisoformat` reads as `sources.times` does, so that a single row needs no table.
_PLAIN_TIME = re.compile(r"(1[7-9]|2\d)\d\d-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?")


class OnlineFeatures:
    """A parser of history inputs that computes their features from an `OnlineFeatureState`."""

    def __init__(self, archive: Archive, manifest: Manifest, encoder: Encoder) -> None:
        self.state = history = OnlineFeatureState(archive, manifest)
        self._settings, self._data = history.spec.settings, manifest.data_settings
        self._date_order = archive.objects.read_record(manifest.sources[-1].statistics_ref, FileStatistics).date_order
        self._required_columns = [*self._data.time_columns, *self._settings.key_columns, *self._settings.of]
        self._column_names = {name: name for names in (self._required_columns, *self._settings.by) for name in names}
        # The model lacks any feature that was missing in all of its training rows.
        fields = [column.field for column in (*history.spec.features, *list_inputs(self._settings))]
        self._feature_indices = np.array(
            [fields.index(feature.field) for feature in encoder.features if feature.field in fields]
        )
        self.id = self._data.id
        self.optional_columns = [name for name in (self.id, self._data.available_time) if name]

    def list_extra_inputs(self, columns: Sequence[str]) -> list[str]:
        """List the columns that history features require in addition to `columns`.

        A required column that is among `columns` is read under the name that it has there.
        """
        by_field = {to_field_name(name): name for name in (*self._required_columns, *columns)}
        self._column_names = {name: by_field[to_field_name(name)] for name in self._column_names}
        return [name for name in by_field.values() if name not in columns]

    def compute_features(self, rows: EventBatch, allow_stale: bool) -> tuple[Matrix, list[Finding]]:
        """Return the history features and warnings for `rows`. Stale history is refused, unless `allow_stale`."""
        with self.state.open_transaction():
            features, warnings = self.state.compute_features(rows, allow_stale)
        return features[:, self._feature_indices], warnings

    def add_stored_rows(self, rows: Sequence[Mapping[str, Any]], store_keys: Sequence[str]) -> None:
        """Add `rows` from the online store, whose values are keyed by field, to the history. Count unreadable ones."""
        required_fields = set(map(to_field_name, self._required_columns))
        readable = [index for index, row in enumerate(rows) if required_fields <= row.keys()]
        self.state.unreadable_count += len(rows) - len(readable)
        if not readable:
            return
        rows, store_keys = [rows[index] for index in readable], [store_keys[index] for index in readable]
        fields = {name: to_field_name(name) for name in (*self._column_names.values(), *self.optional_columns)}
        try:
            events = self.parse_columns({name: [row.get(field) for row in rows] for name, field in fields.items()})
        except Refusal:
            # A version that read other columns accepted them.
            if middle := len(rows) // 2:
                self.add_stored_rows(rows[:middle], store_keys[:middle])
                self.add_stored_rows(rows[middle:], store_keys[middle:])
            else:
                self.state.unreadable_count += 1
        else:
            self.state.add_posted_rows(events._replace(store_keys=store_keys))

    def decode_stored_payloads(self, payloads: pl.Series) -> Table | None:
        """Decode the history inputs in the `payloads` of events, or return None if any needs `add_stored_rows`."""
        names = list(dict.fromkeys((*self._column_names.values(), *self.optional_columns)))
        json_keys = {name: f"{json.dumps(to_field_name(name))}:" for name in (*names, *self._required_columns)}
        has_fields = all(payloads.str.contains(json_keys[name], literal=True).all() for name in self._required_columns)
        # polars spells a float otherwise than Python, which matters in a key or an id, and misreads lone surrogates.
        text_columns = [self.id, *(self._column_names[name] for name in self._settings.key_columns)]
        patterns = [rf"{pl.escape_regex(json_keys[name])}-?\d+[.e]" for name in filter(None, text_columns)]
        if payloads.is_empty() or not has_fields or payloads.str.contains("|".join([r"\\ud", *patterns])).any():
            return None
        schema = pl.Struct({"row": pl.Struct(dict.fromkeys(map(to_field_name, names), pl.String))})
        with suppress(pl.exceptions.PolarsError):
            texts = pl.read_ndjson(payloads.str.join("\n").item().encode(), schema=schema.to_schema()).unnest("row")
            return InputTable.from_frame(INPUT_NAME, names, texts)
        return None

    def parse_table(self, table: Table) -> EventBatch:
        """Parse the history inputs of `table`."""
        spec, data = self.state.spec, self._data
        table = join_time_parts(table, data.time, data.time_parts)
        order = self._date_order
        try:
            zoned_times = read_zoned_times(table, to_field_name(data.time), data, order, "time")
        except Refusal:
            order = infer_date_order(table, to_field_name(data.time), data, order)
            zoned_times = read_zoned_times(table, to_field_name(data.time), data, order, "time")
        times = zoned_times["time"]
        if times.has_nulls():
            raise table.create_value_error(
                "time", to_field_name(data.time), times.is_null(), "the time is empty. History needs it."
            )
        kinds: dict[str, ColumnKind] = dict.fromkeys(map(to_field_name, self._settings.key_columns), "category")
        kinds |= dict.fromkeys(map(to_field_name, self._settings.of), "number")
        values = casting.cast_columns(table, kinds, data.infinity)
        stored = {spec.get_stored_field(table.headers[field]): values[field] for field in kinds}
        events = Events.from_frame(spec, zoned_times.with_columns(*read_available_times(table, data, order), **stored))
        codes = [key_codes.encode_series(key) for key_codes, key in zip(self.state.codes, events.keys, strict=True)]
        has_ids = self.id and to_field_name(self.id) in table.headers
        ids = casting.read_text(table, to_field_name(self.id or "")).to_list() if has_ids else [None] * len(times)
        return EventBatch(events.times, np.array(codes), events.amounts, ids, events.extra_times)

    def parse_columns(self, columns: Mapping[str, Sequence[Any]]) -> EventBatch:
        """Parse `columns` of Python values directly if they are few and plain, and otherwise as a table of text."""
        row_count = len(columns[self._column_names[self._required_columns[0]]])
        if row_count <= _MAX_PLAIN_ROWS:
            with suppress(SlowPathRequiredError):
                return self._parse_plain_columns(columns, row_count)
        texts = {str(index): format_values(values, name) for index, (name, values) in enumerate(columns.items())}
        return self.parse_table(
            InputTable.from_frame(INPUT_NAME, list(columns), pl.DataFrame(texts, dict.fromkeys(texts, pl.String)))
        )

    def _parse_plain_columns(self, columns: Mapping[str, Sequence[Any]], row_count: int) -> EventBatch:
        if self._data.time_parts:
            raise SlowPathRequiredError
        names, absent = self._column_names, [None] * row_count
        times = available_times = list(map(self._parse_plain_time, columns[names[self._data.time]]))
        if name := self._data.available_time:
            pairs = zip(columns.get(name, absent), times, strict=True)
            available_times = [self._parse_available_time(value) or time for value, time in pairs]
        keys = [
            [parse_plain_key([columns[names[name]][row] for name in key]) for row in range(row_count)]
            for key in self._settings.by
        ]
        amounts = [list(map(parse_plain_number, columns[names[name]])) for name in self._settings.of]
        ids = list(map(parse_plain_text, columns.get(self.id or "", absent)))
        codes = [list(map(key_codes.encode_value, key)) for key_codes, key in zip(self.state.codes, keys, strict=True)]
        local_times, extra_times = pack_times(self.state.spec, np.array(times).T, np.array(available_times).T)
        return EventBatch(
            local_times,
            np.array(codes, np.int64),
            np.array(amounts).reshape(len(amounts), row_count),
            ids,
            extra_times,
        )

    def _parse_available_time(self, value: object) -> tuple[int, int] | None:
        if isinstance(value, str) and ":" not in value:
            raise SlowPathRequiredError
        return None if value is None else self._parse_plain_time(value)

    def _parse_plain_time(self, value: object) -> tuple[int, int]:
        """Return the local time and the UTC offset of `value`, in milliseconds."""
        if isinstance(value, str) and not self._data.time_format and _PLAIN_TIME.fullmatch(value):
            with suppress(ValueError):
                value = datetime.fromisoformat(value)
        if not isinstance(value, datetime):
            raise SlowPathRequiredError
        is_utc = value.tzinfo is not None
        time = (value - (_UTC_EPOCH if is_utc else _EPOCH)) // _MILLISECOND
        if self._data.timezone == "UTC":
            return time, 0
        offset = get_offset(_EPOCH + time * _MILLISECOND, self._data.timezone, is_utc=is_utc) // _MILLISECOND
        return time + offset * is_utc, offset
