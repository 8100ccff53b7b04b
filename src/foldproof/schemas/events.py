"""Log entries and the events that they record."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from foldproof.exceptions import Finding, format_count, format_list
from foldproof.schemas.base import Record, Ref, Sha256, VersionName, Window, compute_sha256, get_version_as_of
from foldproof.schemas.checks import Check
from foldproof.schemas.metrics import PromotionDecision
from foldproof.schemas.quarantine import Quarantine

FORMAT = 3
PublicKey = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class PublishedEvent(Record):
    """The publication of a version."""

    kind: Literal["published"] = "published"
    version: VersionName
    manifest: Ref
    report: Ref
    ingestion: Annotated[Ref | None, Field(alias="arrivals")] = None
    # Copied from the manifest, so that a run need not read every manifest.
    key: Sha256
    settings: Sha256
    test_window: Annotated[Window, Field(alias="tested")]
    promoted: bool


class RefusedEvent(Record):
    """A refused run, with its findings and all check results."""

    kind: Literal["refused"] = "refused"
    as_of: date | None
    findings: list[Finding]
    checks: list[Check]
    report: Ref
    ingestion: Annotated[Ref | None, Field(alias="arrivals")] = None  # None if the run was refused before it
    dataset: Ref | None = None  # set if the ingestion completed: training was refused, or a new fault was quarantined
    quarantine: Quarantine | None = None  # set if it has a new item or exceeds a limit, which is what refused the run


class IngestedEvent(Record):
    """A completed ingestion that no training followed."""

    kind: Literal["ingested"] = "ingested"
    as_of: date
    dataset: Ref
    ingestion: Annotated[Ref | None, Field(alias="arrivals")] = None  # None if only labels or settings changed


class PromotedEvent(Record):
    """The promotion of a published version to champion."""

    kind: Literal["promoted"] = "promoted"
    version: VersionName
    # The decision of a run that found the version unchanged; None for a manual promotion.
    promotion: PromotionDecision | None = None
    forced: str | None = None  # the promotion rule's rejection reason, if it was overridden


class RolledBackEvent(Record):
    """A rollback to a previous champion."""

    kind: Literal["rolled_back"] = "rolled_back"
    version: VersionName


class PrunedEvent(Record):
    """The deletion of the row values and sample provenance of `versions`, whose as-of is earlier than `before`."""

    kind: Literal["pruned"] = "pruned"
    before: date
    versions: list[VersionName]
    # The sequence numbers of ingestions before that day which are not pruned, since serving continues from them.
    kept: list[int] = []  # noqa: RUF012


class WaiverEvent(Record):
    """A waiver: the user's decision to override a check.

    `scope` selects what it covers. `day` is that one day, `change` a permanent change from `day` on, and `silence` a
    label source outage around `day`. With `baseline`, the current values from `day` to `last` replace those that were
    first ingested. `label_volume` covers a change in label volume from `day` to `last`, or indefinitely without `last`.
    """

    kind: Literal["accepted"] = "accepted"
    scope: Annotated[Literal["day", "change", "silence", "baseline", "label_volume"], Field(alias="what")]
    day: date
    last: date | None = None
    # An empty list means all columns.
    columns: list[str] = []  # noqa: RUF012

    def describe(self) -> str:
        """Return a phrase that describes the waiver, for logs and check messages."""
        subject = {
            "day": f"the day {self.day}",
            "change": f"a change from {self.day}",
            "silence": f"the label source outage around {self.day}",
            "baseline": f"a new baseline from {self.day} to {self.last}",
            "label_volume": f"the label volume from {self.day} {f'to {self.last}' if self.last else 'on'}",
        }[self.scope]
        return f"accepted {subject} in {format_list(self.columns)}" if self.columns else f"accepted {subject}"


class UnchangedEvent(Record):
    """A rerun that was given a reason and found the version unchanged."""

    kind: Literal["unchanged"] = "unchanged"
    version: VersionName


class ApprovalRuleEvent(Record):
    """A change of the approval rule: a champion needs approval by one of `keys`. An empty list removes the rule."""

    kind: Literal["approval_rule"] = "approval_rule"
    keys: list[Sha256]

    def describe(self) -> str:
        """Return a phrase that describes the new rule."""
        if not self.keys:
            return "dropped the rule that a champion needs approval"
        return f"required approval by {' or '.join(key[:16] for key in self.keys)}"


class ApprovedEvent(Record):
    """The approval of a version, signed by a key in the approval rule. That key needs no other authorization."""

    kind: Literal["approved"] = "approved"
    version: VersionName
    promoted: bool


class ErasedEvent(Record):
    """The erasure of one entity's rows, which later runs exclude too."""

    kind: Literal["erased"] = "erased"
    column: str
    entity: Sha256  # the HMAC-SHA-256 of its id
    key: Sha256  # the digest of the HMAC key
    # Maps each object that held the entity to its copy with tombstones.
    replacements: Annotated[dict[Ref, Ref], Field(alias="stand_ins")]
    key_lost: bool = False  # whether runs continue without the erasures that used another key


class KeyAddedEvent(Record):
    """The authorization of a signing key, given by its fingerprint."""

    kind: Literal["key_added"] = "key_added"
    key: Sha256


class KeyRetiredEvent(Record):
    """The revocation of a signing key, given by its fingerprint."""

    kind: Literal["key_retired"] = "key_retired"
    key: Sha256


class KeyLostEvent(Record):
    """A recovery from key loss. Its signer, which no previous entry authorized, becomes the only authorized key."""

    kind: Literal["key_lost"] = "key_lost"


Event = Annotated[
    PublishedEvent
    | RefusedEvent
    | IngestedEvent
    | UnchangedEvent
    | PromotedEvent
    | RolledBackEvent
    | ApprovalRuleEvent
    | ApprovedEvent
    | PrunedEvent
    | ErasedEvent
    | WaiverEvent
    | KeyAddedEvent
    | KeyRetiredEvent
    | KeyLostEvent,
    Field(discriminator="kind"),
]


def compute_fingerprint(public_key: str) -> str:
    """Return the SHA-256 of the 32 bytes of `public_key`, which is in hexadecimal."""
    return compute_sha256(bytes.fromhex(public_key))


class LogEntry(Record):
    """One signed entry of the archive's hash-chained log."""

    format: int = FORMAT
    sequence: int
    previous: Sha256 | None  # the digest of the previous entry's file
    time: datetime
    by: str  # the author, self-declared
    reason: str
    signer: PublicKey
    event: Event

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the signing key."""
        return compute_fingerprint(self.signer)

    def describe(self) -> str:
        """Return a phrase that describes the entry's event."""
        match event := self.event:
            case PublishedEvent(promoted=True):
                return f"published {event.version} as champion"
            case PublishedEvent():
                return f"published {event.version}"
            case RefusedEvent():
                checks = dict.fromkeys(finding.check for finding in event.findings)
                return f"refused {event.as_of or 'a run'}: {', '.join(checks)}"
            case IngestedEvent():
                return f"ingested {event.as_of}"
            case PromotedEvent(forced=str()):
                return f"promoted {event.version} by force"
            case PromotedEvent():
                return f"promoted {event.version}"
            case RolledBackEvent():
                return f"rolled back to {event.version}"
            case UnchangedEvent():
                return f"ran {event.version} again, unchanged"
            case ApprovedEvent():
                return f"approved {event.version}{' as champion' if event.promoted else ''}"
            case WaiverEvent() | ApprovalRuleEvent():
                return event.describe()
            case ErasedEvent():
                lost = ", the key of earlier erasures being lost" if event.key_lost else ""
                return f"erased one {event.column} from {format_count(len(event.replacements), 'file')}{lost}"
            case PrunedEvent():
                return f"pruned {format_count(len(event.versions), 'version')} before {event.before}"
            case KeyAddedEvent():
                return f"added the key {event.key[:16]}"
            case KeyRetiredEvent():
                return f"retired the key {event.key[:16]}"
            case KeyLostEvent():
                return f"continued under the key {self.fingerprint[:16]}, the others being lost"

    @property
    def as_of(self) -> date | None:
        """The as-of date of a run or an ingestion, and None for other events."""
        if isinstance(self.event, PublishedEvent):
            return get_version_as_of(self.event.version)
        return self.event.as_of if isinstance(self.event, RefusedEvent | IngestedEvent) else None

    @property
    def ingestion(self) -> str | None:
        """The reference of the ingestion record, if the event has one."""
        return self.event.ingestion if isinstance(self.event, PublishedEvent | RefusedEvent | IngestedEvent) else None

    @property
    def dataset(self) -> str | None:
        """The reference of the dataset record, if the event completed an ingestion. A version's is its manifest."""
        if isinstance(self.event, PublishedEvent):
            return self.event.manifest
        return self.event.dataset if isinstance(self.event, RefusedEvent | IngestedEvent) else None

    def list_refs(self) -> list[str]:
        """Return the references of the dataset record or manifest, report and ingestion record that the event has."""
        report = self.event.report if isinstance(self.event, PublishedEvent | RefusedEvent) else None
        return [ref for ref in (self.dataset, report, self.ingestion) if ref]
