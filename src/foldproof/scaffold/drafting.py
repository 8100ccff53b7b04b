"""Drafting of a first config from the data."""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, permutations
from pathlib import Path
from typing import Any

import polars as pl

from foldproof.config import Config
from foldproof.config.loading import parse_config, parse_section
from foldproof.config.sections import DataSettings, ParsingOptions, SplitSettings
from foldproof.config.types import ENV_PREFIX, is_database
from foldproof.data.cache import DEFAULT_CACHE_BYTES, PartitionCache
from foldproof.data.partitions import Fold
from foldproof.data.splits import choose_initial_split, count_daily_classes, suggest_split
from foldproof.data.windows import compute_layout
from foldproof.exceptions import create_refusal, format_list
from foldproof.guards.columns import is_clock, is_identifier, is_named_like_id
from foldproof.guards.freshness import check_timestamp_outliers, get_newest_day
from foldproof.guards.indicators import IndicatorMetrics
from foldproof.guards.pre_split import PreSplitOversamplingGuard
from foldproof.guards.screening import add_pair_checks, check_single_columns, sample_fold
from foldproof.guards.splits import check_label_delay
from foldproof.scaffold.inspection import (
    AskFunction,
    find_unique_fields,
    inspect_columns,
    is_nearly_unique,
    make_relative_source,
    parse_data_settings,
    propose_time_settings,
    read_times_and_ids,
    sample_source,
)
from foldproof.scaffold.labels import LabelSourceOptions, draft_label_source, resolve_label_meanings
from foldproof.scaffold.weights import find_leaking_weight_column, find_named_weight_column
from foldproof.schemas.checks import Check, enforce_checks
from foldproof.schemas.partitions import Column
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.files import SourceFile
from foldproof.sources.label_sources import OpenLabelSource
from foldproof.sources.reader import read_table
from foldproof.sources.source import Source
from foldproof.sources.statistics import infer_column_kinds, select_feature_fields
from foldproof.sources.tables import to_field_name
from foldproof.storage.base import LocalStore
from foldproof.storage.objects import ObjectStore

_TEMPLATE = """\
# Paths are relative to this file. docs/config.md lists every setting.
name = {name}

[data]
{data}# Only what is known when a row is scored belongs here.
features = [
{features}{omitted}]
{labels}{history}
[split]  # sized to hold enough positives
train = "{train}"  # at most this much; or "all"
validation = "{validation}"
test = "{test}"
folds = {folds}
{refit}
[imbalance]
strategies = ["smote", "class_weight", "none"]  # compared on the folds in every run
ratio = [0.1, "auto"]  # positives per negative after oversampling; "auto" is 1

[archive]
path = "archive"
"""
_REFIT_COMMENT = "# refit = true  # deploy the winner trained once more, up to the newest mature label\n"
_KEY_NOUNS = (
    "terminal|merchant|shop|store|device|machine|sensor|engine|vehicle|seller|buyer|payee|payer|sender|receiver"
)
_KEY_NAME_PATTERN = rf"(?i)({_KEY_NOUNS})[ _-]?(id|no|number|key)?"
_AMOUNT_NAME_PATTERN = r"(?i)(.*[ _-])?(amount|amt|price|value|total|sum)([ _-][a-z]{3})?"
_MIN_KEY_VALUES = 50
_MIN_ROWS_PER_KEY = 3
_MAX_KEYS, _MAX_AMOUNTS = 3, 2
_ENTITY_NAME_PATTERN = r"(?i)(card|customer|account|user|client|member|patient|borrower)[ _-]?(id|no|number|key)?"
_MIN_ENTITIES = 50
_REFIT_HINT_AGE_DAYS = 30


def render_config(
    name: str,
    settings: dict[str, Any],
    labels: dict[str, Any],
    history: dict[str, Any],
    excluded: dict[str, str],
    split: SplitSettings,
    offers_refit: bool,
) -> str:
    """Render the text of a config file.

    `settings` has the keys of [data] and `labels` those of any label source. `excluded` has the reason for each column
    that is not a feature.
    """
    return _TEMPLATE.format(
        name=_format_toml_value(name),
        data=_format_settings({key: value for key, value in settings.items() if key != "features"}),
        labels=f"\n[labels]  # see docs/labels.md\n{_format_settings(labels)}" if labels else "",
        history=f"\n[history]  # features from earlier rows; see docs/history.md\n{_format_settings(history)}"
        if history
        else "",
        features="".join(f"    {_format_toml_value(feature)},\n" for feature in settings["features"]),
        omitted="".join(f"    # {_format_toml_value(column)}: {reason}\n" for column, reason in excluded.items()),
        refit=_REFIT_COMMENT if offers_refit else "",
        **split.model_dump(mode="json", exclude={"refit"}),
    )


def _format_settings(settings: dict[str, Any]) -> str:
    return "".join(f"{key} = {_format_toml_value(value)}\n" for key, value in settings.items())


def _format_toml_value(value: Any) -> str:
    """Format `value` as JSON, which is valid TOML once the character DEL is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def propose_history_keys(
    source: Source, data: DataSettings, sample: pl.DataFrame, entities: Sequence[str]
) -> list[str]:
    """Propose the columns of `[history] by`: those with too many values for a category and too few for a row id."""
    feature_fields = select_feature_fields(source.headers, data)
    named = [
        header
        for field, header in source.headers.items()
        if field in feature_fields and (is_named_like_id(header) or re.fullmatch(_KEY_NAME_PATTERN, header))
    ]

    def is_key(header: str) -> bool:
        if to_field_name(header) not in sample or sample[to_field_name(header)].n_unique() <= _MIN_KEY_VALUES:
            return False
        values = read_times_and_ids(source, to_field_name(header))["id"].drop_nulls()
        return len(values) >= _MIN_ROWS_PER_KEY * values.n_unique() > 0

    candidates = dict.fromkeys([*([data.entity] if data.entity else []), *entities, *named])
    return list(islice(filter(is_key, candidates), _MAX_KEYS))


def propose_history_amounts(columns: Sequence[Column], features: Sequence[str]) -> list[str]:
    """Propose the columns of `[history] of`: the numeric `features` that are named like an amount."""
    numbers = [column.name for column in columns if column.kind == "number" and column.name in features]
    return [name for name in numbers if re.fullmatch(_AMOUNT_NAME_PATTERN, name)][:_MAX_AMOUNTS]


def describe_history(history: dict[str, list[str]]) -> str:
    """Describe the proposed [history] settings in a note for the user."""
    amounts = f", over {format_list(map(repr, history['of']))}" if history["of"] else ""
    return (
        f"History features aggregate by {format_list(map(repr, history['by']))}{amounts}. See [history] in the config."
    )


@dataclass(frozen=True)
class ConfigDraft:
    """The text of a drafted config, and the notes that explain its choices."""

    text: str
    notes: list[str]


def draft_config(
    source: str,
    files: list[SourceFile],
    user_settings: dict[str, Any],
    options: LabelSourceOptions | None,
    to: Path,
    ask: AskFunction,
) -> ConfigDraft:
    """Draft the config for `source` that will be written to the path `to`.

    `user_settings` holds the settings of [data] that the user chose: without a label source, at least the label and its
    delay. `ask` prompts for what the data leaves ambiguous.
    """
    directory = to.absolute().parent
    name = (
        re.sub(r"[^\w.-]+", "-", user_settings.get("table") or _derive_model_name(source)).strip(".-")[:80] or "model"
    )
    settings = {"source": make_relative_source(source, directory), "time": "", "label_delay": "0d", **user_settings}
    dates, unreadable = inspect_columns(files, parse_data_settings(settings))
    settings |= propose_time_settings(files[0], settings, dates, ask)
    full_source = Source(files, parse_data_settings(settings | {"exclude": unreadable}), {}, DEFAULT_CACHE_BYTES)
    outliers = enforce_checks(check_timestamp_outliers(full_source, None))
    sample = sample_source(full_source)

    label_source = draft_label_source(full_source, sample, user_settings, options, directory, ask) if options else None
    settings |= label_source.data if label_source else resolve_label_meanings(full_source, ask, is_label_source=False)
    if "id" not in settings and (id_column := _find_id_column(full_source, sample)):
        settings["id"] = id_column
    unassigned = select_feature_fields(full_source.headers, parse_data_settings(settings))
    if weight := find_named_weight_column((full_source.headers[field] for field in unassigned), sample):
        settings.setdefault("weight", weight)
    entities = _find_entity_columns(full_source, parse_data_settings(settings | {"exclude": unreadable}), sample)
    if entities:
        settings.setdefault("entity", entities[0])

    excluded = dict.fromkeys(unreadable, "its type is no number, text or date")
    excluded |= {column: "it identifies an entity" for column in entities if column != settings["entity"]}
    excluded |= _find_non_features(
        full_source, parse_data_settings(settings | {"exclude": unreadable}), sample, list(dates)
    )
    keys = propose_history_keys(full_source, parse_data_settings(settings | {"exclude": unreadable}), sample, entities)
    excluded |= {key: "it is a key of [history]" for key in keys if key != settings.get("entity")}
    feature_fields = select_feature_fields(full_source.headers, parse_data_settings(settings))
    features = [header for field, header in full_source.headers.items() if field in feature_fields]
    settings["features"] = _require_remaining_features(features, excluded)

    # Without a label source no id is needed here, and the first run reports conflicting ids.
    sections = {"data": settings, "labels": label_source.labels} if label_source else {"data": settings | {"id": None}}
    config = parse_config({"name": name, **sections}, directory, "init")
    label_sources = []
    if options:
        entries = Source(options.files, config.label_settings, {}, DEFAULT_CACHE_BYTES)
        label_sources.append(OpenLabelSource(config.labels[0], entries))
    split, columns, leaks, duplicate_count = _choose_split_and_find_leaks(
        Source(files, config.data, {}, DEFAULT_CACHE_BYTES), label_sources, config, directory
    )
    if "weight" not in settings and (weight := find_leaking_weight_column(leaks, sample)):
        # The other columns are searched again, since weights change which of them look like leaks.
        features.remove(weight)
        del settings["features"]
        settings |= {"weight": weight, "features": _require_remaining_features(features, excluded)}
        data = config.data.copy_with(weight=weight, features=tuple(settings["features"]))
        split, columns, leaks, duplicate_count = _choose_split_and_find_leaks(
            Source(files, data, {}, DEFAULT_CACHE_BYTES), label_sources, config.copy_with(data=data), directory
        )
    omits_history = bool(keys) and "weight" in settings
    if omits_history:
        excluded |= {key: "it identifies an entity" for key in keys if key in excluded}
        keys = []
    excluded |= leaks
    settings["features"] = _require_remaining_features(features, excluded)
    notes = [
        *(check.message for check in outliers),
        *(label_source.notes if label_source else ()),
        *_build_notes(settings, columns, excluded),
    ]
    notes += _build_duplicate_notes(duplicate_count, settings.get("id"))
    hint = _build_refit_hint(split, config.data.label_delay)
    history = {"by": keys, "of": propose_history_amounts(columns, settings["features"])} if keys else {}
    notes += [describe_history(history)] if history else []
    if omits_history:
        notes.append(
            f"Left out [history]: the weight {settings['weight']!r} suggests sampled rows, whose history features "
            "differ from those of complete traffic. Add it only if the source has every row; see docs/history.md."
        )
    text = render_config(
        name, settings, label_source.labels if label_source else {}, history, excluded, split, offers_refit=bool(hint)
    )
    return ConfigDraft(text, [*notes, *hint])


def read_headers(file: SourceFile, reading: dict[str, str]) -> list[str]:
    """Return the column names of `file`, parsed with the settings `reading`."""
    return list(read_table(file, parse_section(ParsingOptions, reading, "init")).headers.values())


def _build_notes(settings: dict[str, Any], columns: Sequence[Column], excluded: dict[str, str]) -> list[str]:
    notes = [f"Time is {settings['time']!r}; {len(settings['features']):,} columns are features."]
    if "id" in settings:
        notes.append(f"The id is {settings['id']!r}: a repeated row counts once.")
    if "entity" in settings:
        notes.append(f"The entity is {settings['entity']!r}: it identifies whom a row is about, and is not a feature.")
    if "weight" in settings:
        notes.append(f"The weight is {settings['weight']!r}: each row counts that many times, and it is not a feature.")
    categorical = [
        column.name for column in columns if column.kind == "category" and column.name in settings["features"]
    ]
    if categorical:
        notes.append(f"Read as categories, not numbers: {format_list(map(repr, categorical), max_items=20)}.")
    notes += [f"Left out {column!r}: {reason}." for column, reason in excluded.items()]
    notes.append("Remove from `features` whatever is known only after the event.")
    return notes


def _build_duplicate_notes(duplicate_count: int, id_column: str | None) -> list[str]:
    if not duplicate_count:
        return []
    unless = f", unless they keep their {id_column!r}" if id_column else ""
    return [
        f"{duplicate_count:,} positives look like duplicates of another, which is evidence of random oversampling. "
        f"A run refuses to score such rows{unless}. `foldproof check` lists them. "
        "If they are real, set `accept_copies` in [guards]."
    ]


def _build_refit_hint(split: SplitSettings, delay: int) -> list[str]:
    age = delay + split.test + delay
    if age <= _REFIT_HINT_AGE_DAYS:
        return []
    return [
        f"The model's newest training row will be {age:,} days old. "
        f"With `refit = true` in [split], the deployed model's would be {delay:,}."
    ]


def _derive_model_name(source: str) -> str:
    if is_database(source) or source.startswith(ENV_PREFIX):
        return "model"
    literal_parts = [part for part in Path(source).absolute().parts if not re.search(r"[*?\[]", part)]
    return literal_parts[-1].partition(".")[0]


def _find_id_column(source: Source, sample: pl.DataFrame) -> str | None:
    """Return the first column that is named like an id and is nearly unique. A run refuses any real conflict."""
    named = [field for field in find_unique_fields(source, sample) if is_named_like_id(source.headers[field])]
    return next((source.headers[field] for field in named if is_nearly_unique(source, field)), None)


def _find_entity_columns(source: Source, data: DataSettings, sample: pl.DataFrame) -> list[str]:
    """Return the columns that are named like a card or a customer and have many values.

    They are poor features: a model would memorize them, and new values keep appearing.
    """
    feature_fields = select_feature_fields(source.headers, data)
    named = {field: header for field, header in source.headers.items() if re.fullmatch(_ENTITY_NAME_PATTERN, header)}
    return [
        header
        for field, header in named.items()
        if field in feature_fields and field in sample and sample[field].n_unique() > _MIN_ENTITIES
    ]


def _find_non_features(source: Source, data: DataSettings, sample: pl.DataFrame, dates: list[str]) -> dict[str, str]:
    """Return the reason for excluding each column that is a date, is monotonic in time, or is an identifier."""
    kinds = infer_column_kinds(list(source.file_statistics.values()), data, min(source.days), max(source.days))
    reasons = {}
    for field in select_feature_fields(source.headers, data):
        header = source.headers[field]
        if field in sample.columns:
            values = sample[field]
        else:
            values = pl.repeat(None, sample.height, dtype=pl.String, eager=True)
        if kinds[field] == "number":
            values = values.cast(pl.Float64, strict=False)
        if field in map(to_field_name, dates):
            reasons[header] = "another date; if it is when the label became known, make it `label_time`"
        elif is_clock(values, sample["time"]):
            reasons[header] = "it is monotonic in time"
        elif is_identifier(header, values):
            distinct = f"{values.drop_nulls().n_unique():,} different values in {sample.height:,} sampled rows"
            evidence = (
                f"it is named like an id, and has {distinct}" if is_named_like_id(header) else f"it has {distinct}"
            )
            reasons[header] = f"{evidence}; if it identifies whom a row is about, make it `entity`"
    return reasons


def _require_remaining_features(features: list[str], excluded: dict[str, str]) -> list[str]:
    if remaining := [feature for feature in features if feature not in excluded]:
        return remaining
    raise create_refusal(
        "columns", f"No column is left to be a feature. Left out: {format_list(map(repr, excluded)) or 'none'}."
    )


def _choose_split_and_find_leaks(
    source: Source, label_sources: Sequence[OpenLabelSource], config: Config, directory: Path
) -> tuple[SplitSettings, Sequence[Column], dict[str, str], int]:
    """Return the initial split, the columns, the reason for each leaking column, and the number of duplicates."""
    as_of = get_newest_day(source)
    with closing(ObjectStore(LocalStore(directory))) as objects:
        partition_cache = PartitionCache(objects)
        daily_counts = count_daily_classes(
            source, label_sources, config, partition_cache, as_of, CURRENT_PROTOCOL.min_class_counts
        )
        enforce_checks(
            [
                check_label_delay(
                    daily_counts.days,
                    partition_cache,
                    daily_counts.classes,
                    config.label_settings,
                    CURRENT_PROTOCOL.guards,
                )
            ]
        )
        if (split := choose_initial_split(daily_counts, as_of)) is None:
            raise create_refusal("windows", suggest_split(daily_counts, as_of, SplitSettings()))
        test_split = compute_layout(as_of, min(source.days), daily_counts.delay, split).test_split
        fold = Fold.from_windows(test_split, daily_counts.days, partition_cache, daily_counts.classes)
        train, test = sample_fold(fold, len(daily_counts.columns), CURRENT_PROTOCOL.guards)
        single_checks = check_single_columns(fold, train, test, daily_counts.columns, {}, CURRENT_PROTOCOL.guards)
        checks = add_pair_checks(fold, single_checks, daily_counts.columns, {}, CURRENT_PROTOCOL.guards)
        duplicate_count = PreSplitOversamplingGuard(
            [fold], daily_counts.days, daily_counts.columns, CURRENT_PROTOCOL.guards
        ).count_duplicates()
    leaks = _explain_leaks([check for check in checks if check.status == "failed"])
    return split, daily_counts.columns, leaks, duplicate_count


def _explain_leaks(failed: Sequence[Check]) -> dict[str, str]:
    """Return the reason for excluding each column of the checks `failed`.

    Both columns of a pair are excluded, since the data does not show which was written after the event.
    """
    reasons = {}
    for check in failed:
        if len(check.columns) == 2:
            for column, other in permutations(check.columns):
                reasons[column] = f"with {other!r} it leaks the label; put back the one known before the event"
        else:
            description = "looks filled in afterwards" if IndicatorMetrics.from_check(check) else "leaks the label"
            reasons[check.columns[0]] = f"it {description}; if it is known before the event, see [guards.accept]"
    return reasons
