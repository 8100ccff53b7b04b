"""The label sources of `[labels]` or `[[labels]]`: their names, joint rules and stored form."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from foldproof.config.sections import DataSettings, LabelSource, LabelTableSettings, TableLocation
from foldproof.config.types import ENV_PREFIX, OneOrMore, is_database, normalize_column_name

_MAX_SOURCE_COUNT = 10
_LOCATION_KEYS = {"source", "table", "query"}
_INHERITED_KEYS = {"encoding", "decimal", "time_format", "time_unit", "time_origin"}


def _assign_names(sources: tuple[LabelSource, ...]) -> tuple[LabelSource, ...]:
    """Give each of several `sources` a distinct name. A single source needs none."""
    if len(sources) < 2:
        return sources
    counts = Counter(source.name or _derive_name(source) for source in sources)
    named = []
    for number, source in enumerate(sources, 1):
        derived = _derive_name(source)
        default = derived if derived and counts[derived] == 1 else f"labels-{number}"
        named.append(source.copy_with(name=source.name or default))
    [(name, count)] = Counter(source.name for source in named).most_common(1)
    if count > 1:
        raise ValueError(f"{count} label sources have the name {name!r}. Give each its own `name`.")
    return tuple(named)


def _derive_name(source: LabelSource) -> str | None:
    """Return the `table` of `source`, or the stem of its file or directory, if that is a valid name."""
    location = source.source or ""
    if source.table or location.startswith(ENV_PREFIX) or is_database(location):
        parts = [source.table or ""]
    else:
        parts = [part.partition(".")[0] for part in re.split(r"[/\\]", location)]
    return next((part for part in reversed(parts) if re.fullmatch(LabelSource.NAME_PATTERN, part)), None)


LabelSources = Annotated[OneOrMore[LabelSource], Field(max_length=_MAX_SOURCE_COUNT), AfterValidator(_assign_names)]


def validate_label_sources(sources: Sequence[LabelSource], data: DataSettings) -> None:
    """Raise `ValueError` unless exactly one of `sources` and `data` provides labels, with both classes."""
    if not sources:
        if data.label is None:
            raise ValueError("[data] label is missing. Name the column to predict, or a label source in [labels].")
        return
    if data.label or data.label_time:
        raise ValueError("With [labels], [data] takes no `label` or `label_time`. Exclude any such column.")
    if data.id is None:
        raise ValueError("[labels] identifies rows by their id, so [data] needs `id`.")
    if not any(source.label for source in sources):
        if not is_absent_negative(sources):
            raise ValueError(
                '[labels]: without `label` each entry is a positive, so absent = "unknown" would leave no negative.'
            )
        if data.positive or data.negative or data.unresolved:
            raise ValueError("`positive`, `negative` and `unresolved` need a `label` in [labels].")
    for source in sources:
        column_names = [source.id or data.id, source.time, source.label or ""]
        if len(set(map(normalize_column_name, column_names))) < len(column_names):
            raise ValueError(source.prefix_name("[labels] needs different columns for `id`, `time` and `label`."))


def is_absent_negative(sources: Sequence[LabelSource]) -> bool:
    """Return whether a row without an entry in any of `sources` is a negative.

    One source that lists every positive suffices. A source of reviews has no information about the rows that it omits.
    """
    return any(source.absent_is_negative for source in sources)


def select_outcome_source(sources: Sequence[LabelSource]) -> LabelSource:
    """Select the source whose columns the messages about classes name: the first with a `label`, or else the first."""
    return next((source for source in sources if source.label), sources[0])


def build_table_settings(source: LabelSource, data: DataSettings) -> DataSettings:
    """Build the settings for reading `source`, which inherits its parsing options and classes from `data`."""
    location = source.model_dump(include={"sheet", *TableLocation.model_fields})
    parsing_options = source.model_dump(include=_INHERITED_KEYS, exclude_none=True)
    settings = LabelTableSettings.model_construct(**dict(data))
    return settings.copy_with(**location, **parsing_options).copy_with(
        id=source.id or data.id,
        label=source.label,
        label_time=source.time,
        entity=None,
        available_time=None,
        weight=None,
        features=(),
        exclude=(),
        categorical=(),
    )


def dump_label_sources(sources: Sequence[LabelSource]) -> Any:
    """Return the stored settings of `sources`, without their locations: None, one table, or a list of named tables."""
    tables = [source.model_dump(mode="json", exclude=_LOCATION_KEYS) for source in sources]
    return tables if sources and sources[0].name else next(iter(tables), None)


def parse_label_sources(settings: Mapping[str, Any]) -> list[LabelSource]:
    """Parse the label sources in the `settings` of a manifest."""
    tables = settings.get("labels") or []
    return [LabelSource.model_validate(table) for table in (tables if isinstance(tables, list) else [tables])]


def find_recorded_source(
    source: LabelSource, sources: Sequence[LabelSource], settings: Mapping[str, Any]
) -> LabelSource | None:
    """Return the source in the `settings` of a manifest that was read like `source`, one of `sources`, or None.

    Between `[labels]` and `[[labels]]` the names differ, so the other settings must identify one source.
    """

    def select_equal(candidates: Sequence[LabelSource]) -> list[LabelSource]:
        excluded = {"name", *_LOCATION_KEYS}
        return [
            other for other in candidates if other.model_dump(exclude=excluded) == source.model_dump(exclude=excluded)
        ]

    recorded = select_equal(parse_label_sources(settings))
    if len(recorded) == len(select_equal(sources)) == 1 and None in (source.name, recorded[0].name):
        return recorded[0]
    return next((other for other in recorded if other.name == source.name), None)


def name_label_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` of a manifest with a list of label sources keyed by name, for display."""
    tables = settings.get("labels")
    return settings | {"labels": {table["name"]: table for table in tables}} if isinstance(tables, list) else settings
