"""The specification of history features: their windows, order, fields and display names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from math import ceil

from foldproof.config.sections import DataSettings, HistorySettings
from foldproof.config.types import normalize_column_name
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.partitions import HISTORY_PREFIX, Column
from foldproof.sources.tables import to_field_name

HOUR = 3_600_000  # Times are compared in milliseconds.
DAY = 24 * HOUR


@dataclass(frozen=True)
class FeatureSpec:
    """All settings that determine the values of history features."""

    settings: HistorySettings
    delay: int
    first_day: date  # the source's first day
    time: str  # the names of the columns with these roles
    entity: str | None
    missing_key_words: tuple[str, ...] = ()  # see `ProtocolParams`
    resolution: int | None = None  # see HistoryRecord
    timezone: str = "UTC"
    has_available_time: bool = False

    @classmethod
    def from_manifest(cls, manifest: DatasetRecord) -> "FeatureSpec | None":
        """Return the specification that `manifest` records, or None if the run had no history features."""
        settings, data = manifest.history_settings, manifest.settings["data"]
        if settings is None or manifest.history is None:
            return None
        words = manifest.protocol.missing_key_words
        spec = cls(settings, manifest.label_delay, manifest.history.first_day, data["time"], data["entity"], words)
        return spec.copy_time_semantics(manifest)

    def copy_time_semantics(self, manifest: DatasetRecord) -> "FeatureSpec":
        """Return a copy that rounds and orders times as `manifest` records."""
        return self.set_time_semantics(
            manifest.data_settings, manifest.history.resolution if manifest.history else None
        )

    def set_time_semantics(self, data: DataSettings, resolution: int | None) -> "FeatureSpec":
        """Return a copy with `resolution`, and with the `timezone` and `available_time` of `data`."""
        return replace(
            self, resolution=resolution, timezone=data.timezone, has_available_time=data.available_time is not None
        )

    @cached_property
    def uses_offsets(self) -> bool:
        """Whether rows are ordered by UTC instant. Dates and coarser times are ordered by the local calendar."""
        return self.timezone != "UTC" and self.resolution is not None and self.resolution <= HOUR

    @cached_property
    def input_day_count(self) -> int:
        """The number of earlier days that a day's features read. Across a 23-hour day, a window touches one more."""
        return max(self.lookback_days, self.label_days[-1] + self.uses_offsets)

    @cached_property
    def lookback_days(self) -> int:
        """The number of days that the longest window reaches back, including the label delay."""
        return self.settings.get_lookback_days(self.delay)

    @cached_property
    def hours(self) -> list[int]:
        """The lengths of the row windows in hours, ascending. These windows end at the row's time."""
        return sorted(self.settings.over)

    @cached_property
    def label_days(self) -> list[int]:
        """The lengths of the label windows, in whole days as labels arrive. They end one label delay earlier."""
        return sorted({ceil(hours / 24) for hours in self.hours})

    def get_stored_field(self, name: str) -> str:
        """Return the field under which a daily partition stores the source column `name`."""
        return "entity" if self.entity and to_field_name(name) == to_field_name(self.entity) else to_field_name(name)

    @cached_property
    def features(self) -> list[Column]:
        """The feature columns, in the order that `aggregations.py` computes. A field encodes all of its parameters."""
        columns = [_create_column(f"{self.time}'s hour", "hour"), _create_column(f"{self.time}'s weekday", "weekday")]
        for key in self.settings.by:
            columns += self._iter_key_features(key)
        return columns

    @property
    def features_per_key(self) -> int:
        """The number of features that each key of `by` adds."""
        return len(list(self._iter_key_features(())))

    def _iter_key_features(self, key: Sequence[str]) -> Iterator[Column]:
        possessive = f"{' and '.join(key) or 'series'}'s"
        by = "+".join(sorted(map(normalize_column_name, key)))
        for hours in self.hours:
            yield _create_column(f"{possessive} {_format_window(hours)} count", "rows", by, hours)
        for amount in self.settings.of:
            for hours in self.hours:
                yield _create_column(
                    f"{possessive} {_format_window(hours)} mean {amount}",
                    "mean",
                    by,
                    hours,
                    normalize_column_name(amount),
                )
            for hours in self.hours:
                yield _create_column(
                    f"{amount} ÷ {possessive} {_format_window(hours)} mean",
                    "ratio",
                    by,
                    hours,
                    normalize_column_name(amount),
                )
            max_hours = self.hours[-1]
            for hours in self.hours[:-1]:
                name = f"{possessive} {_format_window(hours)} ÷ {_format_window(max_hours)} mean {amount}"
                yield _create_column(name, "trend", by, hours, max_hours, normalize_column_name(amount))
        yield _create_column(f"hours since {possessive} last row", "last row", by, self.hours[-1])
        for days in self.label_days:
            yield _create_column(f"{possessive} {days}-day known positives", "positives", by, days, self.delay)
        for days in self.label_days:
            yield _create_column(f"{possessive} {days}-day share of positives", "share", by, days, self.delay)
        parameters = by, self.label_days[-1], self.delay
        yield _create_column(f"hours since {possessive} last known positive", "last positive", *parameters)
        yield _create_column(f"hours since {possessive} last known negative", "last negative", *parameters)
        yield _create_column(f"{possessive} run of known positives", "run", *parameters)


def _create_column(name: str, *parameters: object) -> Column:
    return Column(field=HISTORY_PREFIX + "/".join(map(str, parameters)), name=name, kind="number")


def _format_window(hours: int) -> str:
    return f"{hours}-hour" if hours % 24 else f"{hours // 24}-day"
