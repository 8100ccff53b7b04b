"""Assignment of label values to classes: which labels are the rare event, and which are negative."""

import re
from collections import Counter
from collections.abc import Iterable

import polars as pl

from foldproof.config.sections import DataSettings
from foldproof.data.labels import NO_ENTRY, LabelSnapshot
from foldproof.exceptions import create_refusal, format_list
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.partitions import Classes, DailyPartition
from foldproof.schemas.protocol import ProtocolParams
from foldproof.sources import casting
from foldproof.sources.tables import to_field_name

MAX_CLASSES = 50

_FLAG_CODES = {"1": 1}  # the positives of a boolean column, and of a label source without outcomes
_IDENTIFIER_PATTERN = r"\d{6}|\d{4}[ -]\d{4}|\w@\w"


def learn_classes(labels: Iterable[LabelSnapshot], data: DataSettings) -> Classes:
    """Infer the classes from `labels`, which must not include those of the test window."""
    counts, display_names = _count_labels(labels)
    no_entry_count = counts.pop(NO_ENTRY, 0)
    classes = _assign_classes(counts, display_names, data, bool(no_entry_count))
    return classes.copy_with(codes=classes.codes | {NO_ENTRY: 0}) if no_entry_count else classes


def match_classes(model: Manifest, label: str | None, classes: Classes, protocol: ProtocolParams) -> Classes | None:
    """Return the classes by which `model` reads labels that have `classes`, or None if it predicts another label.

    `label` is their column in [data], and None for a label source: the same labels may move from one to the other.
    """
    if len({to_field_name(name) for name in (model.settings["data"]["label"], label) if name}) > 1:
        return None
    model_classes = model.classes
    if protocol.label_matching == 1 or model_classes.is_multiclass or classes.is_multiclass:
        return model_classes if model_classes.minority_codes == classes.minority_codes else None
    if any(classes.codes.get(spelling, code) != code for spelling, code in model_classes.codes.items()):
        return None
    # "1" says only that the event happened, so any outcome may name it. Two names that differ are two events.
    if _FLAG_CODES not in (
        model_classes.minority_codes,
        classes.minority_codes,
    ) and model_classes.minority_codes.keys().isdisjoint(classes.minority_codes):
        return None
    return model_classes.copy_with(codes=classes.codes | model_classes.codes)


def require_shareable_labels(days: Iterable[DailyPartition], classes: Classes, data: DataSettings) -> None:
    """Refuse the run if the labels of `days` outside `classes` look like identifiers.

    A partition's label counts are signed before they are mature, and so before any expectation suite checks them.
    """
    for day in days:
        unknown_labels = [label for label in day.label_counts if label.lower() not in classes.codes]
        if len(unknown_labels) > MAX_CLASSES or any(re.search(_IDENTIFIER_PATTERN, label) for label in unknown_labels):
            problem = f"On {day.day}, the label {data.label!r} holds what look like ids. Check the files' columns."
            raise create_refusal("label", problem, data.label or "").with_private_detail(
                f"They are {format_list(map(repr, unknown_labels))}."
            )


def _assign_classes(
    counts: Counter[str], display_names: dict[str, str], data: DataSettings, implied_negatives: bool
) -> Classes:
    """Map each label in `counts` to a class by the settings `data`, or refuse if that is ambiguous."""

    def format_class_name(labels: list[str]) -> str:
        return " or ".join(display_names.get(label, label) for label in labels)

    positive, negative = _normalize_label_settings(data.positive), _normalize_label_settings(data.negative)
    if not positive and not negative:
        if counts.keys() <= {"0", "1"}:
            positive, negative = ["1"], ["0"]
        elif counts.keys() <= {"-1", "1"}:
            positive, negative = ["1"], ["-1"]

    # A label source's most frequent outcome is not negative, and a reversal is no rare class: the user must choose.
    can_guess = bool(negative) or not (implied_negatives or _are_identifiers(counts))
    if not positive and can_guess and _is_multiclass(counts, negative):
        negative = negative or [max(sorted(counts), key=counts.__getitem__)]
        minority_labels = sorted(label for label in counts if label not in negative)
        return Classes(
            names=[format_class_name(negative), *(display_names[label] for label in minority_labels)],
            codes=dict.fromkeys(negative, 0) | {label: code for code, label in enumerate(minority_labels, 1)},
        )

    unassigned = [label for label in counts if label not in (*positive, *negative)]
    if len(unassigned) == 1 and bool(positive) != bool(negative):
        positive, negative, unassigned = positive or unassigned, negative or unassigned, []
    if implied_negatives and not negative:
        negative = [NO_ENTRY]
    if unassigned or not positive or not negative or set(positive) & set(negative):
        problem = f"The label {data.label!r} has {len(counts):,} values in the rows to learn from."
        raise create_refusal("label", f"{problem} {_suggest_label_fix(data)}", data.label or "").with_private_detail(
            _format_label_counts(counts, display_names)
        )
    return Classes(
        names=[format_class_name(negative), format_class_name(positive)],
        codes=dict.fromkeys(negative, 0) | dict.fromkeys(positive, 1),
    )


def _count_labels(labels: Iterable[LabelSnapshot]) -> tuple[Counter[str], dict[str, str]]:
    """Return the row count and the most frequent spelling of each lower-case label."""
    spellings: Counter[str] = Counter()
    for snapshot in labels:
        spellings.update(snapshot.count_labels())
    counts: Counter[str] = Counter()
    for spelling, row_count in spellings.items():
        counts[spelling.lower()] += row_count
    by_frequency = sorted(spellings, key=lambda spelling: (spellings[spelling], spelling))
    return counts, {spelling.lower(): spelling for spelling in by_frequency}


def _is_multiclass(counts: Counter[str], negative: list[str]) -> bool:
    """Return whether `counts` has several real classes, not two plus typos or a word for "unresolved"."""
    frequent = {label for label, rows in counts.items() if rows >= 5} - set(negative)
    is_binary_with_placeholder = {"0", "1"} <= counts.keys() and not all(label.isdigit() for label in counts)
    return len(frequent) >= (2 if negative else 3) and len(counts) <= MAX_CLASSES and not is_binary_with_placeholder


def _are_identifiers(counts: Counter[str]) -> bool:
    """Return whether the labels look like card numbers or names, as when `label` names the wrong column.

    Class names are signed and shared, so such values must not become classes.
    """
    none_is_common = max(counts.values(), default=0) < counts.total() / 5
    return none_is_common or any(re.search(_IDENTIFIER_PATTERN, label) for label in counts)


def _normalize_label_settings(labels: tuple[str, ...]) -> list[str]:
    return sorted(
        {label.lower() for label in casting.normalize_labels(pl.Series(labels, dtype=pl.String)).drop_nulls()}
    )


def _format_label_counts(counts: Counter[str], display_names: dict[str, str]) -> str:
    values = [f"{display_names[label]!r} in {rows:,} rows" for label, rows in counts.most_common()]
    return f"The label's values are {format_list(values, max_items=8)}."


def _suggest_label_fix(data: DataSettings) -> str:
    if not data.positive:
        return (
            'Correct any invalid label, and specify which is the rare event: positive = "fraud" in [data], or '
            f"`--positive fraud` with init. Three to {MAX_CLASSES} real classes need no setting, unless they look "
            "like ids or none is common; then name the majority class with `negative`."
        )
    return (
        f"Check the spelling of positive = {list(data.positive)}. Then correct the other labels, "
        "or list them in [data]: under `negative` if they mean no event, under `unresolved` if it is not known yet."
    )
