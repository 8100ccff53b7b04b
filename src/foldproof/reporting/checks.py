"""Grouping of check results into report sections, by the leakage taxonomy of Kapoor and Narayanan (Patterns, 2023).

A check that belongs to no section is listed under "Other checks", so that none is omitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foldproof.schemas.checks import Check
from foldproof.schemas.guard_parameters import LABEL_GUARDS
from foldproof.schemas.ingestion import filter_alarms
from foldproof.schemas.manifest import Manifest

_STATUSES_BY_SEVERITY = ("failed", "accepted", "noted", "passed")
_OVERSAMPLING_CHECKS = ("samplers", "few_positives", "among_majority")
_CHAMPION_CHECKS = ("champion",)
_STATUS_LABELS = {"noted": "warning", "accepted": "waived"}


def format_status(status: str) -> str:
    """Return the label under which reports show the stored `status` of a check."""
    return _STATUS_LABELS.get(status, status)


@dataclass(frozen=True)
class LeakageType:
    """One type of leakage, with the checks that address it and what they cannot detect."""

    title: str
    question: str
    check_names: tuple[str, ...]
    limitation: str


LEAKAGE_TYPES = (
    LeakageType(
        "No test set",
        "Was the model evaluated on rows that it was not trained on?",
        ("holdout", "ids"),
        "Whether one event was recorded twice, under two ids.",
    ),
    LeakageType(
        "Joint preprocessing",
        "Did oversampling or encoding use the evaluated rows?",
        ("encoding", "parents", "upstream"),
        "Scaling or imputation that was applied to the whole table before ingestion.",
    ),
    LeakageType(
        "Joint feature selection",
        "Were features or settings chosen by looking at the test rows?",
        ("selection", "test_reuse"),
        "What people tried outside this archive before they settled on these features.",
    ),
    LeakageType(
        "Duplicates",
        "Do test rows repeat training rows?",
        ("repeated_rows",),
        "Near-duplicates that differ in some value.",
    ),
    LeakageType(
        "Illegitimate features",
        "Does a feature leak the target?",
        ("giveaway", "clock", "jump", "identifier", "rounding"),
        "Whether each value was really available at the moment of prediction. That takes someone who knows the data.",
    ),
    LeakageType(
        "Temporal leakage",
        "Did the model learn anything from the future?",
        ("time", "refit", "restated", "label_delay", "labels", "silence", "backdated"),
        "Whether the times are true, and whether a feature was computed from later events.",
    ),
    LeakageType(
        "Non-independence",
        "Are test rows about the same entities as training rows?",
        ("shared_entities",),
        "Links that no column shows, and whether the model will see new or known entities in production.",
    ),
    LeakageType(
        "Sampling bias",
        "Are the test rows representative of production data?",
        (
            "coverage",
            "decisions",
            "arrival",
            "quarantine",
            "stale",
            "drift",
            "columns",
            "classes",
            "undated",
            "skipped_files",
            "strays",
            *LABEL_GUARDS,
        ),
        "Rows that never reached the source, and whether the future will resemble the test window.",
    ),
)


def list_recorded_facts(manifest: Manifest) -> list[Check]:
    """Return the facts about a version's splits as checks, to be listed with the guards' results."""
    evaluated = manifest.evaluated
    train, test = evaluated.split.train, evaluated.split.holdout
    last_validation_day = max(fold.split.holdout.last for fold in manifest.folds)
    days = [day for day in manifest.days if day.day in test]
    unlabeled_count, late_count = sum(day.unlabeled_count for day in days), sum(evaluated.holdout.late_label_counts)
    known = (
        f", {sum(evaluated.holdout.known_entity_counts):,} about a known positive"
        if any(evaluated.holdout.known_entity_counts)
        else ""
    )

    if censored_count := evaluated.holdout.censored:
        known += f". Of those without a label, {censored_count:,} were blocked"

    def create_check(name: str, is_satisfied: bool, message: str) -> Check:
        return Check(check=name, status="passed" if is_satisfied else "noted", message=message)

    return [
        create_check(
            "holdout",
            train.last < test.first,
            f"Trained on {train}; tested on {evaluated.holdout.total:,} rows from {test}.",
        ),
        create_check(
            "encoding", train.last < test.first, f"Encoding and scaling were fitted on the days up to {train.last}."
        ),
        create_check(
            "selection",
            last_validation_day < test.first,
            f"The candidate, trees, calibration and threshold were selected on days up to {last_validation_day}.",
        ),
        create_check(
            "coverage",
            unlabeled_count + late_count <= 0.01 * evaluated.holdout.total,
            f"Not scored in the test window: {unlabeled_count:,} rows without a label, "
            f"{late_count:,} with a late one{known}.",
        ),
    ]


@dataclass(frozen=True)
class LeakageRisk:
    """The results of the checks for one type of leakage."""

    kind: LeakageType
    checks: list[Check]

    @property
    def status(self) -> str:
        """The most severe status among the checks."""
        return min((check.status for check in self.checks), key=_STATUSES_BY_SEVERITY.index, default="not reached")


class _UnassignedChecks:
    """The checks that no section has taken yet."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self.checks = list(checks)

    def take(self, names: Sequence[str]) -> list[Check]:
        taken = [check for check in self.checks if check.check in names]
        self.checks = [check for check in self.checks if check.check not in names]
        return sorted(taken, key=lambda check: names.index(check.check))

    def take_risks(self) -> list[LeakageRisk]:
        return [LeakageRisk(kind, self.take(kind.check_names)) for kind in LEAKAGE_TYPES]


@dataclass(frozen=True)
class CheckSections:
    """The checks of one page, grouped by section."""

    risks: list[LeakageRisk]
    oversampling: list[Check]
    champion: list[Check]
    alarms: list[Check]
    others: list[Check]


def group_version_checks(manifest: Manifest) -> CheckSections:
    """Group the checks and recorded facts of a published version."""
    unassigned = _UnassignedChecks([*list_recorded_facts(manifest), *manifest.checks])
    risks = unassigned.take_risks()
    oversampling = unassigned.take(_OVERSAMPLING_CHECKS)
    champion = unassigned.take(_CHAMPION_CHECKS)
    alarms = unassigned.take([alarm.check for alarm in filter_alarms(manifest.checks)])
    return CheckSections(risks, oversampling, champion, alarms, others=unassigned.checks)


def group_refusal_checks(checks: Sequence[Check]) -> CheckSections:
    """Group the `checks` that ran before a run was refused."""
    unassigned = _UnassignedChecks(checks)
    risks = unassigned.take_risks()
    return CheckSections(risks, oversampling=[], champion=[], alarms=[], others=unassigned.checks)
