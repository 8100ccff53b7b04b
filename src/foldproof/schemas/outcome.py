"""The result that a run returns to its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

from foldproof.exceptions import Finding, Refusal
from foldproof.schemas.checks import Check
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.metrics import PromotionDecision

Status = Literal["published", "ingested", "unchanged", "refused"]


@dataclass(frozen=True)
class Outcome:
    """The result of a run or an ingestion: what it archived, or a refusal with its findings."""

    status: Status
    archive: str
    as_of: date | None
    manifest: Manifest | None = None
    findings: tuple[Finding, ...] = ()
    checks: Sequence[Check] = ()
    report: str | None = None
    report_url: str | None = None
    head: str | None = None
    champion: str | None = None
    # This run's decision, which for an unchanged version may differ from the manifest's.
    promotion: PromotionDecision | None = None
    private_detail: str = field(default="", repr=False)  # of a refusal; see `FoldproofError.with_private_detail`
    dataset: DatasetRecord | None = field(default=None, repr=False)  # None if the ingestion did not complete
    ingestion: IngestionRecord | None = field(default=None, repr=False)  # the days that were ingested and scored

    @property
    def version(self) -> str | None:
        """The version's name, or None for an ingestion or a refused run."""
        return self.manifest.version if self.manifest else None

    @property
    def exit_code(self) -> int:
        """The exit code of the command: 3 if the run was refused, and otherwise 0."""
        return Refusal.exit_code if self.status == "refused" else 0

    @property
    def message(self) -> str:
        """The messages of a refusal's findings, or else the status and the version or as-of."""
        if self.status == "refused":
            return " ".join(finding.message for finding in self.findings)
        return f"{self.status.capitalize()}: {self.version or self.as_of}"

    @property
    def ingested_days(self) -> list[date]:
        """The days whose rows were archived for the first time, or again after a change."""
        return [day.day for day in self.ingestion.days] if self.ingestion else []

    @property
    def scored_days(self) -> list[date]:
        """The days for which the champion's predictions were logged."""
        prediction_log = self.ingestion.prediction_log if self.ingestion else None
        return [day.rows.day for day in prediction_log.days] if prediction_log else []

    def as_json(self) -> dict[str, Any]:
        """Return the object that `run --json` and `ingest --json` print."""
        deployed_keys = "model_sha256", "refit", "newest_training_day", "training_age_days"
        empty_summary = dict.fromkeys(
            ("version", "strategy", "candidate", *deployed_keys, "tested_model_sha256", "test", "segments")
        )
        statuses = {check.finding: check.status for check in self.checks}
        return {
            "status": self.status,
            **(self.manifest.summarize() if self.manifest else empty_summary),
            "as_of": self.as_of and str(self.as_of),
            "ingested_days": list(map(str, self.ingested_days)),
            "scored_days": list(map(str, self.scored_days)),
            "archive": self.archive,
            "report": self.report,
            "head": self.head,
            "champion": self.champion,
            "findings": [
                {
                    "check": finding.check,
                    "status": statuses.get(finding, "failed"),
                    "columns": list(finding.columns),
                    "message": finding.message,
                }
                for finding in self.findings
            ],
        }
