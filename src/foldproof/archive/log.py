"""The hash chain of log entries, and the state derived from it: versions, champion, keys and erasures."""

import re
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from foldproof.archive.signing import MAX_ENTRY_BYTES, get_entry_path, verify_entry
from foldproof.exceptions import Damaged
from foldproof.schemas.base import compute_sha256
from foldproof.schemas.events import (
    ApprovalRuleEvent,
    ApprovedEvent,
    ErasedEvent,
    KeyAddedEvent,
    KeyLostEvent,
    KeyRetiredEvent,
    LogEntry,
    PromotedEvent,
    PrunedEvent,
    PublishedEvent,
    RolledBackEvent,
    UnchangedEvent,
)
from foldproof.storage.base import ReadOnlyStore
from foldproof.storage.objects import is_values_ref
from foldproof.system.processes import parallel_map

_MAX_PROBLEMS = 100


@dataclass(frozen=True)
class ChampionState:
    """The champion at one point in the log, whether a rollback pinned it, and the entry that promoted it."""

    champion: str | None = None
    pinned: bool = False
    promotion_entry: LogEntry | None = None


class Publication(NamedTuple):
    """A version's publication event with its log entry."""

    entry: LogEntry
    event: PublishedEvent


@dataclass
class Log:
    """The log's entries, and the state that results from applying them in order."""

    entries: list[LogEntry] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    versions: dict[str, Publication] = field(default_factory=dict)  # in the order of publication
    problems: list[str] = field(default_factory=list)
    admitted: set[str] = field(default_factory=set)  # fingerprints of the keys that may sign the next entry
    retired: set[str] = field(default_factory=set)
    champions: list[str] = field(default_factory=list)  # the rollback stack; the current champion is last
    promotion_entry: LogEntry | None = None
    pruned: set[str] = field(default_factory=set)
    pruned_ingestions: set[int] = field(default_factory=set)  # sequence numbers of entries that published no version
    approvers: list[str] = field(default_factory=list)  # the keys that the active approval rule lists
    approvals: dict[str, set[str]] = field(default_factory=dict)  # by version, the keys that approved it
    replacements: dict[str, str] = field(default_factory=dict)  # the newest redacted copy of each erased file
    erased_in: dict[str, int] = field(default_factory=dict)  # by erased file, the last erasure's sequence number
    _champion_states: dict[int, ChampionState] = field(default_factory=dict)  # just before each entry, by its sequence

    @property
    def next_sequence(self) -> int:
        """The sequence number of the next entry."""
        return len(self.entries) + 1

    @property
    def head(self) -> str | None:
        """The digest of the last entry, or None for an empty log."""
        return self.digests[-1] if self.digests else None

    @property
    def champion(self) -> str | None:
        """The current champion's version, or None."""
        return self.champions[-1] if self.champions else None

    def is_pruned(self, entry: LogEntry) -> bool:
        """Return whether the version, ingestion or refused run of `entry` was pruned."""
        if isinstance(entry.event, PublishedEvent):
            return entry.event.version in self.pruned
        return entry.sequence in self.pruned_ingestions

    def list_prunable_ingestions(self, before: date) -> list[int]:
        """List the sequence numbers of unpruned entries before `before` that archived data but no version."""
        return [
            entry.sequence
            for entry in self.entries
            if (entry.ingestion or entry.dataset)
            and not isinstance(entry.event, PublishedEvent)
            and (entry.as_of or before) < before
            and not self.is_pruned(entry)
        ]

    def get_champion_state(self, sequence: int) -> ChampionState:
        """Return the champion state just before entry `sequence`, or the current state if there is no such entry."""
        return self._champion_states.get(sequence, ChampionState(self.champion, self.pinned, self.promotion_entry))

    def was_manually_promoted_since(self, version: str) -> bool:
        """Return whether another version was promoted manually after `version` was published."""
        promotion_entry = self.promotion_entry
        if promotion_entry is None or not _is_manual_promotion(promotion_entry):
            return False
        return version != self.champion and promotion_entry.sequence > self.versions[version].entry.sequence

    def lacks_approval(self, version: str | None) -> bool:
        """Return whether the active approval rule blocks the promotion of `version`. None means an unpublished one."""
        if version and version == self.champion:
            return False
        return bool(self.approvers) and self.approvals.get(version or "", set()).isdisjoint(self.approvers)

    def get_approver_rejection(self, version: str, key: str) -> str | None:
        """Return the reason why `key` cannot approve `version`, or None if it can."""
        if key not in self.approvers or key in self.retired:
            return f"the key {key} is retired, or not listed in [approval]"
        if key == self.versions[version].entry.fingerprint:
            return f"the key {key} published it, and approval takes a second one"
        return None

    def list_root_keys(self, next_signer: str) -> list[str]:
        """List the keys that no entry admits, which a verifier must be given. For an empty log, `next_signer`."""
        root_entries = [entry for entry in self.entries if entry.sequence == 1 or isinstance(entry.event, KeyLostEvent)]
        return list(dict.fromkeys(entry.fingerprint for entry in root_entries)) or [next_signer]

    def add(self, entry: LogEntry, digest: str) -> None:
        """Append `entry` with its `digest`, update the derived state and record any rule that it violates."""
        self._champion_states[entry.sequence] = ChampionState(self.champion, self.pinned, self.promotion_entry)
        problems = (self._apply_key_event(entry), self._apply_version_event(entry))
        self.problems += (f"{get_entry_path(entry.sequence)} {problem}." for problem in problems if problem)
        self.entries.append(entry)
        self.digests.append(digest)

    def _apply_key_event(self, entry: LogEntry) -> str | None:
        """Update the admitted and retired keys. Return a problem if the signer of `entry` is not admitted."""
        event, signer = entry.event, entry.fingerprint
        if signer not in self.retired and (not self.entries or isinstance(event, KeyLostEvent)):
            self.admitted = {signer}
        if signer not in self.admitted and not isinstance(event, ApprovedEvent):
            return f"is signed by {signer}, a key that the log had not admitted or had retired"
        if isinstance(event, KeyAddedEvent):
            self.admitted |= {event.key} - self.retired
        elif isinstance(event, KeyRetiredEvent):
            self.admitted.discard(event.key)
            self.retired.add(event.key)
        return None

    def _apply_version_event(self, entry: LogEntry) -> str | None:
        """Update the versions, champion, approvals and erasures. Return a problem if `entry` violates a rule."""
        match event := entry.event:
            case PublishedEvent() if event.version in self.versions:
                return f"publishes {event.version} a second time"
            case PublishedEvent():
                self.versions[event.version] = Publication(entry, event)
                return self._set_champion(event.version, entry, self.champions) if event.promoted else None
            case PromotedEvent() | RolledBackEvent() | ApprovedEvent() | UnchangedEvent() if (
                event.version not in self.versions
            ):
                return f"names {event.version}, which was never published"
            case PromotedEvent():
                return self._set_champion(event.version, entry, self.champions)
            case RolledBackEvent():
                index = self.champions.index(event.version) if event.version in self.champions else len(self.champions)
                return self._set_champion(event.version, entry, self.champions[:index])
            case ApprovalRuleEvent():
                self.approvers = event.keys
            case ApprovedEvent():
                return self._apply_approval(event, entry)
            case PrunedEvent() if self.champion in event.versions or not self.versions.keys() >= set(event.versions):
                return "prunes the champion, or a version that was never published"
            case PrunedEvent():
                self.pruned.update(event.versions)
                self.pruned_ingestions.update(set(self.list_prunable_ingestions(event.before)).difference(event.kept))
            case ErasedEvent():
                return self._apply_erasure(event, entry)
        return None

    def _apply_approval(self, event: ApprovedEvent, entry: LogEntry) -> str | None:
        if rejection_reason := self.get_approver_rejection(event.version, entry.fingerprint):
            return f"approves {event.version}, though {rejection_reason}"
        self.approvals.setdefault(event.version, set()).add(entry.fingerprint)
        return self._set_champion(event.version, entry, self.champions) if event.promoted else None

    def _apply_erasure(self, event: ErasedEvent, entry: LogEntry) -> str | None:
        if not all(is_values_ref(ref) and is_values_ref(copy) for ref, copy in event.replacements.items()):
            return "erases a file that holds no values"
        copied_again = {
            ref: event.replacements[copy] for ref, copy in self.replacements.items() if copy in event.replacements
        }
        self.replacements.update(copied_again | event.replacements)
        self.erased_in.update(dict.fromkeys(copied_again | event.replacements, entry.sequence))
        return None

    def _set_champion(self, version: str, entry: LogEntry, previous_champions: list[str]) -> str | None:
        is_unapproved = self.lacks_approval(version)
        self.champions = [*(previous for previous in previous_champions if previous != version), version]
        self.promotion_entry = entry
        return f"makes {version} the champion without the approval that the rule required" if is_unapproved else None

    @property
    def pinned(self) -> bool:
        """Whether a rollback chose the current champion, which suspends automatic promotion."""
        return self.promotion_entry is not None and isinstance(self.promotion_entry.event, RolledBackEvent)


def read_log(store: ReadOnlyStore) -> Log:
    """Read every valid entry of `store`, and record a problem for each fault in the hash chain."""

    def read_entry(name: str) -> tuple[LogEntry, str] | Damaged:
        try:
            content = store.read(name, MAX_ENTRY_BYTES)
            return verify_entry(name, content), compute_sha256(content)
        except Damaged as error:
            return error

    log = Log()
    digests: dict[int, str | None] = {0: None}  # of the entries that could be read; the first has no predecessor
    last_sequence = 0
    names = [name for name in store.list_names("log") if re.fullmatch(r"log/\d{8}\.json", name)]
    for name, result in zip(names, parallel_map(read_entry, names, io_bound=True), strict=True):
        if len(log.problems) >= _MAX_PROBLEMS:
            log.problems.append(f"After so many faults, {name} and the entries after it were not read.")
            break
        sequence = int(name[4:12])
        if sequence > last_sequence + 1:
            log.problems.append(_describe_missing_entries(last_sequence + 1, sequence - 1))
        last_sequence = sequence
        if isinstance(result, Damaged):
            log.problems.append(str(result))
            continue
        entry, digest = result
        # After an entry that is missing or corrupt, there is nothing to compare the link with.
        is_link_broken = sequence - 1 in digests and entry.previous != digests[sequence - 1]
        if entry.sequence != sequence or is_link_broken:
            log.problems.append(f"{name} does not follow {get_entry_path(sequence - 1)}: one was replaced.")
        digests[sequence] = digest
        log.add(entry, digest)
    return log


def _describe_missing_entries(first: int, last: int) -> str:
    suffix = f", and so are the {last - first:,} after it" if last > first else ""
    return f"{get_entry_path(first)} is missing from the log{suffix}."


def _is_manual_promotion(promotion_entry: LogEntry) -> bool:
    return isinstance(promotion_entry.event, PromotedEvent) and promotion_entry.event.promotion is None
