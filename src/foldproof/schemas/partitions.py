"""Stored records of daily partitions, their columns and source files. docs/archive.md describes their objects."""

from collections.abc import Sequence
from datetime import date
from typing import Annotated, Literal

from pydantic import Field

from foldproof.schemas.base import Record, Ref, Sha256

ColumnKind = Literal["number", "category"]


class Column(Record):
    """A column's field name in stored frames, its display name and its type."""

    field: str
    name: str
    kind: ColumnKind


# The prefix of the field names of history features, which are window aggregations.
HISTORY_PREFIX = "h:"


class HistoryRecord(Record):
    """The history features that [history] adds to a run."""

    first_day: Annotated[date, Field(alias="begins")]  # the source's first day
    # The fields that are read only to compute history features, and are not features themselves.
    input_only_fields: Annotated[list[str], Field(alias="only_inputs")]
    features: list[Column]
    # Milliseconds that row times are rounded down to. With None, as in format 2, rows are ordered by local time.
    resolution: Annotated[int, Field(ge=1, le=86_400_000)] | None = None


def select_features(columns: Sequence[Column], history: HistoryRecord | None) -> list[Column]:
    """Return the model's features: `columns` without the input-only fields of `history`, plus its features."""
    if history is None:
        return list(columns)
    return [*(column for column in columns if column.field not in history.input_only_fields), *history.features]


class DailyFeatures(Record):
    """The history features of a day's rows."""

    key: Sha256  # the cache key: a digest of all inputs
    width: int  # the number of features
    features: Ref


class DailyDecisions(Record):
    """The decisions about a day's rows. A row without a decision was allowed."""

    entries: Ref  # lists only the blocked rows and the control group
    decided_count: Annotated[int, Field(ge=0)]  # the rows that have a decision
    blocked_count: Annotated[int, Field(ge=0)]
    control_count: Annotated[int, Field(ge=0)]  # the allowed rows with a propensity below 1
    # Whether a blocked row's label entries are ignored. A label column cannot tell a review from its default value.
    overrides_labels: bool


TOMBSTONE = "(erased)"  # the entity of a row whose values were erased
_MAX_UNAVAILABLE_FRACTION = 0.1


class DailyRows(Record):
    """The rows of one daily partition. No field depends on a label."""

    day: date
    row_count: Annotated[int, Field(ge=0), Field(alias="rows")]
    duplicate_count: Annotated[int, Field(alias="repeats")]  # repeated source rows, each of which is stored once
    # Source rows excluded because their entity was erased.
    erased_count: Annotated[int, Field(ge=0), Field(alias="erased")] = 0
    unavailable: Annotated[int, Field(ge=0)] = 0  # source rows excluded because they became available after as-of
    width: int
    digest: Sha256  # of the canonical values, independent of the Parquet writer
    key: Sha256  # of the files and settings that it was read from
    sources: list[Sha256]
    index: Ref
    values: Ref

    @property
    def distinct_count(self) -> int:
        """The number of distinct source rows."""
        return self.row_count

    @property
    def is_incomplete(self) -> bool:
        """Whether so many rows are `unavailable` that the remainder does not represent the day."""
        return self.unavailable > _MAX_UNAVAILABLE_FRACTION * (self.row_count + self.unavailable)

    @property
    def value_count(self) -> int:
        """The number of values: rows times columns."""
        return self.distinct_count * self.width

    def list_refs(self) -> list[str]:
        """Return the references of the row index and the values."""
        return [self.index, self.values]

    def drop_labels(self) -> "DailyRows":
        """Return a copy with only the fields of `DailyRows`, which do not depend on labels."""
        return DailyRows(**{name: getattr(self, name) for name in DailyRows.model_fields})


class DailyPartition(DailyRows):
    """A daily partition with its labels.

    Format 1 has no `entries`: it stores labels in the index, and omits unlabeled rows.
    """

    label_counts: Annotated[dict[str, int], Field(alias="labels")]  # row counts by latest label
    unlabeled_count: Annotated[int, Field(alias="unlabelled")]
    entries: Ref | None = None
    negative_after: int | None = None  # the days after which a row without an entry is a negative, if it ever is
    history: DailyFeatures | None = None  # also None for a day that only serves as lookback
    max_lag: int | None = None  # seconds from `time` to `available_time` above which a row is backdated, if any is
    decisions: DailyDecisions | None = None  # None if no row has a decision

    @property
    def distinct_count(self) -> int:
        """The number of distinct source rows, including the unlabeled rows that format 1 omits."""
        return self.row_count if self.entries else self.row_count + self.unlabeled_count

    @property
    def value_count(self) -> int:
        """The number of values, including history features."""
        return super().value_count + (self.row_count * self.history.width if self.history else 0)

    def list_refs(self) -> list[str]:
        """Return the references of the row index, values, label entries, decisions and history features."""
        entries = [self.entries] if self.entries else []
        decisions = [self.decisions.entries] if self.decisions else []
        return [*super().list_refs(), *entries, *decisions, *self.list_history_refs()]

    def list_history_refs(self) -> list[str]:
        """Return the reference of the history features, if there are any."""
        return [self.history.features] if self.history else []


class SourceFileRecord(Record):
    """A source file's name and digests, and the reference of its statistics."""

    name: str
    sha256: Sha256
    identity: Sha256
    statistics_ref: Annotated[Ref, Field(alias="survey")]
    metadata_digest: Annotated[Sha256 | None, Field(alias="stamp")] = None  # see SourceFile


class Classes(Record):
    """The class names, and the mapping from labels to class indices."""

    names: list[str]  # the negative class first
    codes: dict[str, int]  # maps a lowercase label to the index of its class in `names`

    @property
    def is_multiclass(self) -> bool:
        """Whether there are more than two classes."""
        return len(self.names) > 2

    @property
    def minority_codes(self) -> dict[str, int]:
        """The items of `codes` that do not map to the negative class."""
        return {label: code for label, code in self.codes.items() if code}


def get_member_file_name(source_name: str | None, file_name: str) -> str:
    """Return the recorded name of a file of the label source `source_name`, which is None for a single source."""
    return f"{source_name}/{file_name}" if source_name else file_name


class LabelSourceMember(Record):
    """One named source of [[labels]]."""

    name: str
    parser_key: Sha256
    table_version: int | None = None  # of a Delta table


class LabelSourceRecord(Record):
    """The files of the label source that [labels] names, or of all sources of [[labels]]."""

    parser_key: Annotated[Sha256, Field(alias="reading")]
    sources: list[SourceFileRecord]  # the file of a member is named like "member/file"
    table_version: int | None = None  # of a Delta table
    members: list[LabelSourceMember] = []  # noqa: RUF012  # empty for a single source without a name

    def split_by_name(self) -> dict[str | None, "LabelSourceRecord"]:
        """Return the record of each source by its name, which is None for a single source without one."""
        records: dict[str | None, LabelSourceRecord] = {}
        for member in self.members:
            prefix = get_member_file_name(member.name, "")
            files = [
                file.copy_with(name=file.name.removeprefix(prefix))
                for file in self.sources
                if file.name.startswith(prefix)
            ]
            records[member.name] = LabelSourceRecord(
                parser_key=member.parser_key, sources=files, table_version=member.table_version
            )
        return records or {None: self}
