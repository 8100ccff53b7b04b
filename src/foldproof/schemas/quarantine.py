"""Stored records of the quarantine: the broken days, rows and label files that a run proceeds without."""

from datetime import date
from typing import Annotated, Literal

from pydantic import Field

from foldproof.exceptions import Finding
from foldproof.schemas.base import Record, Sha256
from foldproof.schemas.checks import Check, FailedChecksError

QUARANTINE = "quarantine"
# `undated_rows` were dropped before they were assigned to a day. `label_day` is a day of an unreadable label file.
ItemKind = Literal["day", "rows", "undated_rows", "label_day", "label_entries"]


class QuarantineParams(Record):
    """The limits of the quarantine, beyond which runs are refused."""

    # At most `max_days` of any `window_days` consecutive days of the source. Days of label files count separately.
    max_days: Annotated[int, Field(ge=0, le=1_000)]
    window_days: Annotated[int, Field(ge=1, le=10_000)]
    # The larger of the two limits the unreadable rows of a file, of a day and of a run.
    max_rows: Annotated[int, Field(ge=0, le=1_000_000)]
    max_row_fraction: Annotated[float, Field(ge=0, lt=1)]
    # Quarantined rows are disproportionately positive if they meet all of the next three.
    min_positives: Annotated[int, Field(ge=1, le=1_000_000)]
    min_rate_ratio: Annotated[float, Field(ge=1, le=1_000)]  # of their positive rate to that of the other rows
    alpha: Annotated[float, Field(gt=0, lt=1)]
    # A day's labels are withheld if unreadable label files are expected to hold a larger fraction of its positives.
    max_label_loss: Annotated[float, Field(ge=0, lt=1)]

    def get_row_limit(self, row_count: int) -> int:
        """Return how many of `row_count` rows may be unreadable."""
        return max(self.max_rows, int(self.max_row_fraction * row_count))


class QuarantinedItem(Record):
    """One broken day, or the unreadable rows that share a day and a cause."""

    kind: ItemKind
    key: Sha256  # of the broken day's rows or files
    day: date | None  # None for undated rows or label entries of a file with many days
    findings: Annotated[list[Finding], Field(min_length=1)]
    files: list[str] = []  # noqa: RUF012  # the unreadable files that hold `day`
    row_count: Annotated[int, Field(ge=0)] = 0  # excludes the rows of `files`, whose number is unknown
    positive_count: Annotated[int, Field(ge=0)] = 0
    waiver: str | None = None  # the reason of the waiver that exempts the item from the limits
    exceeds_day_limit: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that are equal whenever two runs see the same fault."""
        return self.kind, self.day, self.key


class Quarantine(Record):
    """Everything that is quarantined among the days of one run."""

    items: list[QuarantinedItem]
    withheld_days: list[date] = []  # noqa: RUF012  # archived without labels, because of `label_day` items

    def select_items(self, *kinds: ItemKind) -> list[QuarantinedItem]:
        """Select the items of `kinds` that have no waiver."""
        return [item for item in self.items if item.kind in kinds and item.waiver is None]

    def list_days(self, kind: ItemKind) -> list[date]:
        """List the days of the items of `kind` that have no waiver."""
        return sorted({item.day for item in self.select_items(kind) if item.day})

    @property
    def broken_days(self) -> list[date]:
        """The days that were delivered but not archived, including those that have a waiver."""
        return sorted({item.day for item in self.items if item.kind == "day" and item.day})

    @property
    def tolerated_days(self) -> frozenset[date]:
        """The broken days within the limit, which scoring proceeds without."""
        return frozenset(
            item.day for item in self.items if item.kind == "day" and item.day and not item.exceeds_day_limit
        )


class QuarantineError(FailedChecksError):
    """The refusal of a run that is the first to see a fault, or whose `quarantine` exceeds a limit."""

    def __init__(self, checks: list[Check], quarantine: Quarantine) -> None:
        super().__init__(checks)
        self.quarantine = quarantine
