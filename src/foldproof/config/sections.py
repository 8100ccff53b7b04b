"""The config sections, with every setting and its default. docs/config.md describes them."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
    model_validator,
)

from foldproof.config.types import (
    ClusterAddress,
    Days,
    Encoding,
    FrozenModel,
    Hours,
    Instant,
    LabelValue,
    Location,
    OneOrMore,
    PublicUrl,
    SourceLocation,
    StoreAddress,
    TimeUnit,
    Url,
    WindowDays,
    WindowDaysOrAll,
    Zone,
    normalize_column_name,
    require_choice,
)

SAMPLERS = ("random", "smote", "borderline", "svm", "adasyn", "kmeans", "smote_tomek", "smote_under")
STRATEGIES = (*SAMPLERS, "class_weight", "none")
TOP_LEVEL = ("name", "promotion")  # the settings outside any section


def _validate_ratio(value: Any, per_class: bool = True) -> Any:
    if per_class and isinstance(value, dict) and value:
        return {name: _validate_ratio(class_ratio, per_class=False) for name, class_ratio in value.items()}
    is_multiple = isinstance(value, str) and re.fullmatch(r"\d{1,4}(\.\d+)?x", value) and float(value[:-1]) > 0
    is_fraction = type(value) in (int, float) and 0 < value <= 1
    if is_multiple or is_fraction or value == "auto":
        return value
    raise ValueError(
        f'{value!r} is not a ratio. Give the target positives per negative (above 0, at most 1), "auto" for 1, '
        '"3x" for three synthetic rows to each real one, or a table of those by class.'
    )


Strategy = Annotated[str, BeforeValidator(lambda name: require_choice(name, STRATEGIES, "a strategy"))]
Ratio = Annotated[float | str | dict[str, float | str], BeforeValidator(_validate_ratio)]
Amount = Annotated[float, Field(strict=True, allow_inf_nan=False)] | str


class Section(FrozenModel):
    """The base class of config sections. It rejects an unknown key, and suggests the correct name or section."""

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value:
            if key not in cls.model_fields and (location := _find_section(key)):
                raise ValueError(f"{key!r} belongs {location}.")
            require_choice(key, cls.model_fields, "a setting here")
        return value


class ParsingOptions(Section):
    """The options for parsing the text of a source file."""

    section_name: ClassVar[str] = "[data]"  # for messages; a class variable is in no dump or digest

    encoding: Encoding = "utf-8"
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    time_format: str | None = None
    time_unit: TimeUnit | None = None
    time_origin: Instant | None = None
    timezone: Zone = "UTC"
    infinity: Literal["refuse", "missing"] = "refuse"


class TableLocation(Section):
    """The location of a table, and its time columns."""

    section_name: ClassVar[str] = "[data]"

    source: SourceLocation | None = None  # None if the Python API passes a frame
    table: str | None = None
    query: str | None = None
    time: str  # for several columns, their joined name
    time_parts: Annotated[tuple[str, ...], Field(max_length=6)] = ()

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The source columns that form a row's timestamp."""
        return self.time_parts or (self.time,)

    @model_validator(mode="before")
    @classmethod
    def _join_time_parts(cls, value: Any) -> Any:
        parts = value.get("time") if isinstance(value, dict) else None
        if not (parts and isinstance(parts, list | tuple)):
            return value
        return value | {"time": " + ".join(map(str, parts)), "time_parts": parts if len(parts) > 1 else ()}

    @model_validator(mode="after")
    def _validate_table_or_query(self) -> Self:
        if self.table and self.query:
            raise ValueError("give `table` or `query`, not both.")
        return self


class DataSettings(ParsingOptions, TableLocation):
    """The [data] section: the data source and the roles of its columns."""

    label: str | None = None  # None if the labels come from [labels]
    label_delay: Days
    id: str | None = None
    entity: str | None = None
    label_time: str | None = None
    # Omitted from dumps unless it is set, so that settings without it keep the digest that format 2 recorded.
    available_time: Annotated[str | None, Field(exclude_if=lambda name: name is None)] = None
    positive: OneOrMore[LabelValue] = ()
    negative: OneOrMore[LabelValue] = ()
    unresolved: OneOrMore[LabelValue] = ()
    features: OneOrMore[str] | None = None
    exclude: OneOrMore[str] = ()
    categorical: OneOrMore[str] = ()
    max_age: Days | None = None
    vanished: Literal["refuse", "keep", "drop"] = "refuse"

    @property
    def roles(self) -> dict[str, str]:
        """The names of the columns that are never features, keyed by the setting that names each."""
        named = {
            role: getattr(self, role) for role in ("time", "label", "label_time", "available_time", "id", "entity")
        }
        return {role: name for role, name in named.items() if name is not None}

    @property
    def text_columns(self) -> list[str]:
        """The columns that are read as text and never parsed as numbers."""
        return [*self.categorical, *self.time_parts, *(name for role, name in self.roles.items() if role != "label")]

    @model_validator(mode="after")
    def _validate_column_roles(self) -> Self:
        for role, name in self.roles.items():
            if self.label and role != "label" and normalize_column_name(name) == normalize_column_name(self.label):
                raise ValueError(f"{name!r} cannot be both the label and the {role}.")
        reasons_by_column = {normalize_column_name(name): f"is the {role}" for role, name in self.roles.items()}
        reasons_by_column |= {normalize_column_name(name): "is excluded" for name in self.exclude}
        for name in self.features or ():
            if reason := reasons_by_column.get(normalize_column_name(name)):
                raise ValueError(f"{name!r} {reason}, so it cannot be a feature. Remove it from `features`.")
        return self


class LabelTableSettings(DataSettings):
    """The settings for reading the label source, in the shape of `[data]`. Messages name `[labels]` for them."""

    section_name: ClassVar[str] = "[labels]"


class LabelSource(TableLocation):
    """The [labels] section: a table of labels that arrive separately from the rows."""

    id: str | None = None
    label: str | None = None
    absent: Literal["negative", "unknown"] | None = None
    more_rows: bool = False
    # Unset parsing options are inherited from [data].
    encoding: Encoding | None = None
    decimal: Literal[".", ","] | None = None
    time_format: str | None = None
    time_unit: TimeUnit | None = None
    time_origin: Instant | None = None
    sheet: str | None = None

    section_name: ClassVar[str] = "[labels]"

    @property
    def absent_is_negative(self) -> bool:
        """Whether a row without an entry in the label source is a negative."""
        return self.absent == "negative" if self.absent else self.label is None

    @model_validator(mode="after")
    def _validate_negatives(self) -> Self:
        if self.label is None and not self.absent_is_negative:
            raise ValueError('without `label` each entry is a positive, so absent = "unknown" would leave no negative.')
        return self


def _parse_keys(value: Any) -> Any:
    """Normalize `value` to a list of keys. No key, or an empty key, aggregates over all rows."""
    keys = value if isinstance(value, list | tuple) else [value]
    return [key or [] for key in keys] or [[]]


class HistorySettings(Section):
    """The [history] section: aggregations of the columns `of`, grouped `by` keys, `over` time windows."""

    by: Annotated[tuple[OneOrMore[str], ...], BeforeValidator(_parse_keys), Field(max_length=10)] = ((),)
    of: Annotated[OneOrMore[str], Field(max_length=10)] = ()
    over: Annotated[OneOrMore[Hours], Field(min_length=1, max_length=8)] = (24, 7 * 24, 30 * 24)

    @property
    def key_columns(self) -> list[str]:
        """The distinct columns of all keys."""
        return list({normalize_column_name(name): name for key in self.by for name in key}.values())

    def get_lookback_days(self, delay: int) -> int:
        """Return how many preceding days a row's features can depend on, given the label `delay` in days."""
        return math.ceil(max(self.over) / 24) + delay

    @model_validator(mode="after")
    def _validate_no_duplicates(self) -> Self:
        keys = [frozenset(map(normalize_column_name, key)) for key in self.by]
        amounts = list(map(normalize_column_name, self.of))
        lists: dict[str, Sequence[object]] = {"by": keys, "of": amounts, "over": self.over}
        for setting, items in lists.items():
            if len(set(items)) < len(items):
                raise ValueError(f"`{setting}` has a duplicate item. Remove one.")
        for name in self.key_columns:
            if normalize_column_name(name) in amounts:
                raise ValueError(f"{name!r} cannot be both a key in `by` and an amount in `of`.")
        return self


class InputColumn(NamedTuple):
    """A column that another section needs, and that is read whether or not it is a feature."""

    name: str
    is_numeric: bool
    setting: str

    @property
    def is_history_input(self) -> bool:
        """Whether [history] needs this column."""
        return self.setting.startswith("[history]")


class SplitSettings(Section):
    """The [split] section: window lengths in days, the number of folds, and whether to refit."""

    train: WindowDaysOrAll = 90
    validation: WindowDays = 7
    test: WindowDays = 7
    folds: Annotated[int, Field(ge=1, le=100, strict=True)] = 3
    refit: bool = False


class ImbalanceSettings(Section):
    """The [imbalance] section: the strategies and sampler parameters to compare."""

    strategies: Annotated[OneOrMore[Strategy], Field(min_length=1)] = ("smote", "class_weight", "none")
    ratio: Annotated[OneOrMore[Ratio], Field(min_length=1)] = (0.1, "auto")
    k_neighbors: Annotated[OneOrMore[Annotated[int, Field(ge=1, le=100, strict=True)]], Field(min_length=1)] = (5,)
    undersample: Annotated[float, Field(gt=0, lt=1)] = 0.5
    seed: Annotated[int, Field(ge=0, lt=2**31, strict=True)] = 42
    race: bool = True


class EvaluationSettings(Section):
    """The [evaluation] section: the alert budget, top-k precision and segments."""

    top_k: Annotated[int, Field(ge=1, strict=True)] | None = None
    per: Literal["row", "entity"] = "row"
    skip_known: bool = False
    alerts_per_day: Annotated[float, Field(gt=0, le=1e9, strict=True)] | None = None
    segments: Annotated[OneOrMore[str], Field(max_length=10)] = ()


class CostSettings(Section):
    """The [costs] section: the cost matrix. Each value is a number or the name of a column.

    `hit` is the gain of a true positive, `miss` the cost of a false negative, and `alert` the cost of any alert.
    """

    hit: Amount = 0.0
    miss: Amount = 0.0
    alert: Amount = 0.0


class ExpectationSettings(Section):
    """The [expectations] section: the paths of the user's Great Expectations suites."""

    suites: OneOrMore[str] = ()


Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class GuardSettings(Section):
    """The [guards] section: waivers, each with its reason.

    `accept` waives target leakage by column, `accept_copies` duplicate positives, and `accept_lined_up` collinear
    positives.
    """

    accept: dict[str, Reason] = {}  # noqa: RUF012
    accept_copies: Reason | None = None
    accept_lined_up: Reason | None = None


class ApprovalSettings(Section):
    """The [approval] section: the keys that may approve a champion."""

    keys: Annotated[OneOrMore[str], Field(min_length=1, max_length=100)]


class ArchiveSettings(Section):
    """The [archive] section: the archive's location, the signing key and additional trusted keys."""

    path: Location = "archive"
    key: str | None = None
    trust: OneOrMore[str] = ()


class ComputeSettings(Section):
    """The [compute] section: the Dask cluster, and whether each fit is distributed over it."""

    dask: ClusterAddress | None = None
    distribute_fit: bool = False


class ScheduleSettings(Section):
    """The [schedule] section: cron expressions, the training interval, retries and notifications."""

    cron: str = "0 2 * * *"
    retrain_every: WindowDays = 1
    verify_cron: str = "0 5 * * 0"
    verify_all_after: Days = 28
    retries: Annotated[int, Field(ge=0, le=1_000, strict=True)] = 6
    store_retries: Annotated[int, Field(ge=0, le=12, strict=True)] = 6
    retry_seconds: Annotated[int, Field(ge=1, strict=True)] = 600
    notify: Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")] | None = None


class ServingSettings(Section):
    """The [serving] section: the online store that the replicas of the API share."""

    store: StoreAddress | None = None
    max_entries: Annotated[int, Field(ge=2, strict=True)] = 20_000_000


class ReportSettings(Section):
    """The [report] section: the URL at which reports are served."""

    base_url: PublicUrl | None = None


class OpenLineageSettings(Section):
    """The [openlineage] section: the destinations of OpenLineage events."""

    file: str | None = None
    url: Url | None = None
    namespace: str = "foldproof"


def _find_section(key: str) -> str | None:
    """Describe where the setting `key` belongs, or return None if no section has it."""
    if key in TOP_LEVEL:
        return "at the top of the file, before any [section]"
    return next((f"in [{name}]" for name, section in _SECTIONS_BY_NAME.items() if key in section.model_fields), None)


_SECTIONS_BY_NAME: dict[str, type[Section]] = {
    "data": DataSettings,
    "labels": LabelSource,
    "history": HistorySettings,
    "split": SplitSettings,
    "imbalance": ImbalanceSettings,
    "evaluation": EvaluationSettings,
    "costs": CostSettings,
    "expectations": ExpectationSettings,
    "guards": GuardSettings,
    "approval": ApprovalSettings,
    "archive": ArchiveSettings,
    "compute": ComputeSettings,
    "schedule": ScheduleSettings,
    "report": ReportSettings,
    "openlineage": OpenLineageSettings,
}
