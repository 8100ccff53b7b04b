"""Inference of the label settings of a first config: label values, the label source's columns and the label delay."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from foldproof.config.sections import LabelSource
from foldproof.data.cache import DEFAULT_CACHE_BYTES
from foldproof.data.classes import MAX_CLASSES
from foldproof.data.label_source import is_positive, read_label_entries
from foldproof.exceptions import UsageError, create_refusal, format_count, format_list
from foldproof.guards.freshness import get_newest_day, get_source_days
from foldproof.guards.label_source import check_unmatched_entries, find_outages
from foldproof.scaffold.inspection import (
    AskFunction,
    Question,
    choose_time_column,
    find_unique_fields,
    inspect_columns,
    is_nearly_unique,
    make_relative_source,
    parse_data_settings,
    parse_label_settings,
    read_times_and_ids,
    sample_source,
)
from foldproof.schemas.base import Window
from foldproof.schemas.checks import enforce_checks
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.casting import casefold_labels
from foldproof.sources.files import SourceFile
from foldproof.sources.source import Source
from foldproof.sources.statistics import read_labels, select_feature_fields
from foldproof.sources.tables import to_field_name

_LABEL_OPTIONS = (
    "--negative LABEL for each that means no event, and --unresolved LABEL for each that means not known yet"
)
# A run refuses a delay that misses 10% of the positives. Half of that leaves a margin for noise and drift.
TARGET_COVERAGE = 0.95
# The minimum size of a risk set, so that one outlier lag on the oldest day does not dominate the estimate.
_MIN_AT_RISK = 30
_OUTCOME_NAME_PATTERN = r"(?i)(.*[ _-])?(outcome|status|label|result|verdict|decision|fraud)"
_ROW_DAY, _ENTRY_DAY = pl.col("time").dt.date(), pl.col("label_time").dt.date()


def resolve_label_meanings(source: Source, ask: AskFunction, *, is_label_source: bool) -> dict[str, Any]:
    """Return the `positive`, `negative` and `unresolved` settings for unassigned labels, by calling `ask`."""
    data, counts = source.data, _count_labels(source)
    if len(counts) > MAX_CLASSES:
        return {}
    facts = f"The label {data.label!r} has {len(counts):,} values."
    label_summary = format_list(
        (f"{label!r} in {row_count:,} rows" for label, row_count in counts.most_common()), max_items=MAX_CLASSES
    )

    def ask_for_labels(text: str, options: str) -> list[str]:
        reply = ask(Question(facts, text, options, f"They are {label_summary}."))
        return _parse_label_reply(reply, counts)

    meanings: dict[str, Any] = {}
    positive, negative = list(data.positive), list(data.negative)
    if is_label_source and not (positive or negative) and not counts.keys() <= {"-1", "0", "1"}:
        positive = meanings["positive"] = ask_for_labels(
            "Which mean the rare event?", "--positive LABEL for the rare event"
        )
    if not positive:
        return meanings
    if len(_list_unassigned(counts, positive)) > 1 and not negative:
        negative = meanings["negative"] = ask_for_labels("Which mean no event (with commas between)?", _LABEL_OPTIONS)
    if negative and _list_unassigned(counts, positive + negative):
        unresolved = ask_for_labels("Which mean that it is not known yet?", _LABEL_OPTIONS)
        meanings["unresolved"] = [*data.unresolved, *unresolved]
        if unassigned := _list_unassigned(counts, positive + negative + unresolved):
            error = UsageError(
                f"{format_count(len(unassigned), 'label is', 'labels are')} neither positive, negative nor unresolved."
            )
            raise error.with_private_detail(f"They are {format_list(map(repr, unassigned))}.")
    return meanings


def _count_labels(source: Source) -> Counter[str]:
    """Count the rows of each label, ignoring case. The first variant that occurs is the key."""
    first_variants: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for table in map(source.read_table, source.files):
        for label, row_count in read_labels(table, source.data).drop_nulls().alias("label").value_counts().rows():
            counts[first_variants.setdefault(label.lower(), label)] += row_count
    return counts


def _list_unassigned(labels: Iterable[str], assigned: Sequence[str]) -> list[str]:
    folded = casefold_labels(assigned)
    return [label for label in labels if label.lower() not in folded]


def _parse_label_reply(reply: str, labels: Iterable[str]) -> list[str]:
    known = {label.lower(): label for label in labels}
    # A label may have a comma in it.
    names = casefold_labels([reply] if reply.lower() in known else reply.split(","))
    if not all(name in known for name in names):
        raise UsageError("That answer names something that is none of the labels. Separate several with commas.")
    return [known[name] for name in names]


def propose_label_delay(lags: NDArray[np.int64], ages: NDArray[np.int64]) -> int:
    """Estimate the delay in days within which `TARGET_COVERAGE` of the positives get their label.

    `lags` are the observed delays, and `ages` the days that each positive's row has had to get its label. Recent rows
    can show only short lags, so each lag is weighted among the rows that are old enough to show it. This is the
    Lynden-Bell estimator for truncated data.
    """
    coverage = 1.0
    for lag in np.unique(lags)[::-1]:
        at_risk = int(((lags <= lag) & (ages >= lag)).sum())
        coverage *= 1 - int((lags == lag).sum()) / max(at_risk, min(len(lags), _MIN_AT_RISK))
        if coverage < TARGET_COVERAGE:
            return int(lag)
    return 0


@dataclass(frozen=True)
class LabelSourceOptions:
    """The options of `init` that describe the label source."""

    source: str
    table: str | None
    files: list[SourceFile]
    id: str | None
    time: str | None
    label: str | None
    only_positives: bool
    absent: str | None
    more_rows: bool


@dataclass(frozen=True)
class LabelSourceDraft:
    """The proposed settings for `[data]` and `[labels]`, with notes that explain them to the user."""

    data: dict[str, Any]
    labels: dict[str, Any]
    notes: list[str]


class _JoinKey(NamedTuple):
    event_column: str
    label_column: str


def draft_label_source(
    event_source: Source,
    sample: pl.DataFrame,
    user_settings: dict[str, Any],
    options: LabelSourceOptions,
    directory: Path,
    ask: AskFunction,
) -> LabelSourceDraft:
    """Infer the label source's time, id and outcome columns and the label delay, and `ask` where ambiguous.

    `event_source` has the rows to label, `sample` is a sample of them, and `user_settings` are the `[data]` settings
    that the user gave.
    """
    row_settings = ("id", "entity", "weight", "sheet", "query")
    settings = {key: value for key, value in user_settings.items() if key not in row_settings}
    settings |= {
        "source": make_relative_source(options.source, directory),
        "time": options.time or "",
        "label_delay": "0d",
    }
    settings["table"] = options.table

    def open_label_source() -> Source:
        return Source(options.files, parse_label_settings(settings), {}, DEFAULT_CACHE_BYTES)

    dates, settings["exclude"] = inspect_columns(options.files, parse_label_settings(settings))
    settings["time"] = options.time or choose_time_column(dates, ask, "when a label became known", "--labels-time")
    label_source = open_label_source()
    entries = sample_source(label_source).drop("time", *map(to_field_name, dates), strict=False)
    key = _find_join_key(event_source, sample, label_source, entries, options.id, ask)
    settings |= {
        "id": key.label_column,
        "label": _find_outcome_column(event_source, label_source, entries, key, options, ask),
    }
    meanings = resolve_label_meanings(open_label_source(), ask, is_label_source=True) if settings["label"] else {}
    settings |= meanings
    label_source = open_label_source()

    labels = {name: settings[name] for name in ("source", "table", "id", "time", "label") if settings[name]}
    if options.more_rows:
        labels["more_rows"] = True
    ids = read_times_and_ids(event_source, to_field_name(key.event_column))
    span = Window(first=get_source_days(event_source).days[0], last=get_newest_day(event_source))
    matched = _match_entries(ids, label_source, span, LabelSource(**labels))
    if options.absent:
        labels["absent"] = options.absent
    elif settings["label"]:
        # A label source that omits most rows reports only cases, not every outcome.
        labels["absent"] = "negative" if 2 * matched["id"].n_unique() < ids["id"].n_unique() else "unknown"

    notes = [
        f"The label source's {key.label_column!r} joins to {key.event_column!r}, and its time is {settings['time']!r}."
    ]
    notes.append(_describe_entries(labels))
    data = {"id": key.event_column, **meanings}
    if "label_delay" not in user_settings:
        question = _create_delay_question(matched, label_source, span)
        data["label_delay"] = ask(question)
        notes.append(f"{question.context} The label delay is {data['label_delay']}; --label-delay sets another.")
    delay = parse_data_settings(
        settings | {"label_delay": data.get("label_delay") or user_settings["label_delay"]}
    ).label_delay
    for outage in find_outages(sorted(label_source.days), span, delay, []):
        notes.append(f"The label source has no entry from {outage.days}. A run that needs those days will be refused.")
    return LabelSourceDraft(data, labels, notes)


def _find_join_key(
    event_source: Source,
    sample: pl.DataFrame,
    label_source: Source,
    entries: pl.DataFrame,
    label_column: str | None,
    ask: AskFunction,
) -> _JoinKey:
    """Return a unique column of `event_source`, and the label source's column that shares the most values with it."""
    label_source.require_columns("--labels-id", [label_column] if label_column else [])
    if event_source.data.id and label_column:
        return _JoinKey(event_source.data.id, label_column)
    row_fields = (
        [to_field_name(event_source.data.id)] if event_source.data.id else _list_id_candidates(event_source, sample)
    )
    match_fractions = {}
    for row_field in row_fields:
        ids = read_times_and_ids(event_source, row_field)["id"].implode()
        for field in [to_field_name(label_column)] if label_column else entries.columns:
            values = entries[field].drop_nulls().unique()
            # Divide by the number of entries, so that a low-cardinality column cannot match by chance.
            match_fractions[_JoinKey(event_source.headers[row_field], label_source.headers[field])] = (
                values.is_in(ids).sum() / entries.height
            )

    best = max(match_fractions.values(), default=0)
    if not best:
        raise UsageError(
            "No column of the label source shares values with one that is unique among the rows. "
            "Check that the ids have the same format, or give --id and --labels-id."
        )
    keys = [key for key, fraction in match_fractions.items() if fraction >= best / 2]
    if len(keys) == 1:
        return keys[0]
    pairs = format_list(
        (f"{key.event_column!r} with the label source's {key.label_column!r}" for key in keys), max_items=20
    )
    facts, options = f"Several columns could join the two: {pairs}.", "--id and --labels-id"
    event_column = event_source.data.id or ask(Question(facts, "Which column of the rows is their id?", options))
    label_column = label_column or ask(Question(facts, "Which column of the label source holds that id?", options))
    event_source.require_columns("--id", [event_column])
    return _JoinKey(event_column, label_column)


def _list_id_candidates(event_source: Source, sample: pl.DataFrame) -> list[str]:
    """Return the nearly unique fields without decimals.

    Measurements are unique too, and a label source may copy them, but an id has no fractional part.
    """
    non_decimal_fields = [
        field
        for field in find_unique_fields(event_source, sample)
        if not sample[field].str.contains(r"^-?\d*\.\d+$").any()
    ]
    return [field for field in non_decimal_fields if is_nearly_unique(event_source, field)]


def _find_outcome_column(
    event_source: Source,
    label_source: Source,
    entries: pl.DataFrame,
    key: _JoinKey,
    options: LabelSourceOptions,
    ask: AskFunction,
) -> str | None:
    """Return the label source's outcome column, or None if every entry is a positive.

    It calls `ask` when in doubt: outcomes resemble reason codes, and confusing them would count reversals as positives.
    """
    if options.label and options.only_positives:
        raise UsageError("--label names a column of outcomes, and --only-positives says there is none. Give one.")
    if options.label or options.only_positives:
        return options.label
    unassigned_fields = [
        field
        for field in select_feature_fields(label_source.headers, label_source.data)
        if field != to_field_name(key.label_column)
    ]
    low_cardinality_fields = [
        field
        for field in unassigned_fields
        if field in entries and 1 < entries[field].drop_nulls().n_unique() <= MAX_CLASSES
    ]
    outcome_fields = [
        field for field in low_cardinality_fields if re.fullmatch(_OUTCOME_NAME_PATTERN, label_source.headers[field])
    ]
    if len(outcome_fields) == 1 and outcome_fields[0] not in event_source.headers:
        return label_source.headers[outcome_fields[0]]
    # A column that the rows have too is only a copy.
    candidates = [
        label_source.headers[field]
        for field in low_cardinality_fields
        if field in outcome_fields or field not in event_source.headers
    ]
    if not candidates:
        return None
    facts = (
        f"These columns of the label source could hold outcomes: {format_list(map(repr, candidates), max_items=20)}."
    )
    option_hint = "--label with the one that does, or --only-positives if every entry is a positive"
    reply = ask(Question(facts, 'Which one does? Say "none" if every entry is a positive.', option_hint))
    return None if reply.lower() == "none" else reply


def _match_entries(ids: pl.DataFrame, label_source: Source, span: Window, settings: LabelSource) -> pl.DataFrame:
    """Return the label entries that match a row of `ids`, with its `time`. Too many unmatched entries are refused."""
    entries = read_label_entries(label_source, span.first, span.last)
    matched = entries.join(ids.unique(), on="id").filter(_ROW_DAY - pl.duration(days=1) <= _ENTRY_DAY)
    unmatched = entries.join(matched, on=["id", "label_time"], how="anti")
    enforce_checks(
        [
            check_unmatched_entries(
                matched.with_columns(day=_ROW_DAY), unmatched, span, settings, CURRENT_PROTOCOL.ingestion
            )
        ]
    )
    return matched


def _describe_entries(labels: dict[str, Any]) -> str:
    entry = f"An entry's outcome is {labels['label']!r}" if "label" in labels else "Every entry is a positive"
    if labels.get("absent") == "unknown":
        return f"{entry}, and a row without one is left out."
    return f"{entry}, and a row without one is a negative once the delay has passed."


def _create_delay_question(matched: pl.DataFrame, label_source: Source, span: Window) -> Question:
    """Create the question for the label delay, with the estimate from the `matched` entries as its default."""
    latest = matched.sort("label_time").unique("id", keep="last").drop_nulls("label")
    days = latest.filter(is_positive(label_source.data)).select(
        lag=(_ENTRY_DAY - _ROW_DAY).dt.total_days().clip(0), age=(span.last - _ROW_DAY).dt.total_days().clip(0)
    )
    if days.is_empty():
        raise create_refusal(
            "labels", f"The label source has no positive for a row from {span}. Check --positive and the ids."
        )
    delay = propose_label_delay(days["lag"].to_numpy(), days["age"].to_numpy())
    facts = (
        f"By the lags of {days.height:,} positives, and allowing for those still to come, "
        f"{TARGET_COVERAGE:.0%} are known within {format_count(delay, 'day')}."
    )
    return Question(facts, "How long until a label is final?", "--label-delay", default=f"{delay}d")
