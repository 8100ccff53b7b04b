"""Steps that decide the promotion, assemble the dataset record and the manifest, and commit the outcome."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date

from foldproof.archive.reader import add_manifest
from foldproof.archive.served import has_serving_changes
from foldproof.data.splits import SplitPlan
from foldproof.exceptions import Damaged, Refusal
from foldproof.modeling.scoring import Scorer
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.pipeline.context import RunContext, compute_version_key
from foldproof.pipeline.ingestion import RunCalendar
from foldproof.pipeline.labels import LabeledDataset
from foldproof.pipeline.monitoring import MonitoringOutput
from foldproof.pipeline.oversampling import PreparedWinner
from foldproof.pipeline.runner import CheckedOutput
from foldproof.pipeline.source import SourceSnapshot
from foldproof.pipeline.training import TrialResults
from foldproof.registry.champion import APPROVAL_HINT
from foldproof.registry.comparison import UNTRUSTED_REASON, ChampionComparison, check_version_jump, get_promotion_state
from foldproof.registry.promotion_rule import ComparisonResults
from foldproof.schemas.base import get_next_version
from foldproof.schemas.checks import Check, ValidationResult, list_findings
from foldproof.schemas.events import (
    FORMAT,
    Event,
    IngestedEvent,
    PromotedEvent,
    PublishedEvent,
    RefusedEvent,
    UnchangedEvent,
)
from foldproof.schemas.fits import SkippedFold
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, EvaluatedModel, Manifest, RefitModel
from foldproof.schemas.metrics import PromotionDecision, SegmentResults, Selection
from foldproof.schemas.outcome import Outcome, Status
from foldproof.schemas.partitions import Classes
from foldproof.schemas.quarantine import Quarantine, QuarantineError
from foldproof.system.software import get_software


@dataclass(frozen=True)
class ChallengeOutput(CheckedOutput):
    """The promotion decision of the champion-challenger comparison."""

    promotion: PromotionDecision


def challenge_champion(
    context: RunContext,
    as_of: date,
    plan: SplitPlan,
    selection: Selection,
    evaluated: EvaluatedModel,
    version: str | None = None,
) -> ChallengeOutput:
    """Compare the `evaluated` model with the champion, and decide whether to promote it.

    `version` is the challenger's name, if it is already published.
    """
    archive, sequence = context.archive, context.archive.log.next_sequence
    comparison = ChampionComparison(
        archive=archive,
        sequence=sequence,
        protocol=context.protocol,
        settings=context.config.dump_settings(),
        columns=plan.dataset.features,
        days=plan.dataset.days,
        test_split=plan.test_split,
        evaluated=evaluated,
        selection=selection,
        holdout_counts=[fold.holdout.counts for fold in plan.folds],
    )
    state = get_promotion_state(archive, sequence, as_of)
    results, checks = ComparisonResults(), []
    if state.champion:
        try:
            results = comparison.compare_all(state.champion, archive.is_trusted)
            scorer = Scorer.load(context.objects, evaluated.encoder, evaluated.fit.model, [])
            checks += check_version_jump(
                archive, sequence, scorer, results.comparison, context.protocol.guards.leakage.jump
            )
        except Damaged as damage:
            results = ComparisonResults(champion_corrupt=True)
            message = f"The champion {state.champion} can score nothing: {damage} Restore it from a backup."
            checks.append(Check(check="champion", status="noted", message=message))
    if results.history_corrupt:
        message = (
            f"It was compared with {state.champion} alone, since a previous version that the rule needs is "
            "corrupt or not trusted. `foldproof verify` names it."
        )
        checks.append(Check(check="champion", status="noted", message=message))
    promotion = comparison.decide(state, results, _get_hold_reason(context))
    if promotion.promoted and archive.log.lacks_approval(version):
        hint = APPROVAL_HINT.format(version or get_next_version(as_of, archive.versions))
        reason = f"it awaits approval, though {promotion.reason}. {hint}"
        promotion = promotion.copy_with(promoted=False, reason=reason)
    return ChallengeOutput(promotion, checks=checks)


def _get_hold_reason(context: RunContext) -> str | None:
    """Return the reason not to promote automatically, whatever the scores, or None."""
    champion = context.archive.log.champion
    if context.request.experiment:
        return "its settings were overridden for this run"
    if context.request.hold:
        return context.request.hold
    if context.config.promotion == "manual":
        return 'the config says promotion = "manual"'
    if champion and not context.archive.is_trusted(champion):
        return f"it cannot be compared with {champion}: {UNTRUSTED_REASON}"
    return None


def _commit_entry(
    context: RunContext,
    ingestion: IngestionRecord,
    dataset: DatasetRecord | None,
    create_event: Callable[[str | None], Event],
) -> None:
    """Append the event that `create_event` builds from the reference of `ingestion`, with both records' objects."""
    event = create_event(None if ingestion.is_empty else context.objects.add_record(ingestion))
    refs = [*(dataset.list_refs() if dataset else ()), *ingestion.list_refs()]
    context.archive.append(event, context.request.reason, refs, context.request.by)


def record_ingestion(context: RunContext, dataset: DatasetRecord, ingestion: IngestionRecord) -> Outcome:
    """Append an ingestion without training to the log, unless the log already has all that it found."""
    last_log = next(LogPrefix(context.archive, context.archive.log.next_sequence).iter_prediction_logs(date.min), None)
    # A champion that cannot score the new rows gives the same prediction log on every attempt.
    changes = ingestion.copy_with(prediction_log=None) if ingestion.prediction_log == last_log else ingestion
    if not has_serving_changes(context.archive, ingestion.serving):
        changes = changes.copy_with(serving=None)
    if changes.is_empty and context.run_cache.is_archived(dataset):
        return _create_outcome(context, "unchanged", dataset.as_of, None, dataset, dataset.checks)
    ref, stored = add_manifest(dataset, context.objects)
    _commit_entry(
        context, ingestion, stored, lambda record: IngestedEvent(as_of=stored.as_of, dataset=ref, ingestion=record)
    )
    return replace(_create_outcome(context, "ingested", stored.as_of, None, stored, stored.checks), ingestion=ingestion)


def publish_version(context: RunContext, manifest: Manifest, ingestion: IngestionRecord, page: bytes) -> Outcome:
    """Store `manifest` and its report `page`, and append the version to the log."""
    report = context.objects.add(page, "html", "reports")
    ref, manifest = add_manifest(manifest, context.objects)
    fields = manifest.get_event_fields()
    _commit_entry(
        context,
        ingestion,
        manifest,
        lambda record: PublishedEvent(**fields, manifest=ref, report=report, ingestion=record),
    )
    context.log(f"Published {manifest.version}")
    outcome = _create_outcome(context, "published", manifest.as_of, report, manifest, manifest.checks)
    return replace(outcome, manifest=manifest, ingestion=ingestion)


def keep_unchanged_version(context: RunContext, plan: SplitPlan, manifest: Manifest) -> Outcome:
    """Return the outcome of a run whose inputs are those of the version `manifest`.

    Its promotion is decided again, since the champion or the reason to hold it may have changed.
    """
    archive, version = context.archive, manifest.version
    context.log(f"Nothing has changed since {version}")
    promotion, checks = None, manifest.checks
    if archive.log.was_manually_promoted_since(version):
        promotion = PromotionDecision(
            promoted=False, reason=f"{archive.log.champion} was since promoted manually", comparison=None
        )
    elif version != archive.log.champion:
        challenge = challenge_champion(context, manifest.as_of, plan, manifest.choice, manifest.evaluated, version)
        promotion, checks = challenge.promotion, [*checks, *challenge.checks]
        if promotion.promoted:
            archive.append(
                PromotedEvent(version=version, promotion=promotion), context.request.reason, by=context.request.by
            )
    # A resumed backfill skips its completed runs without logging an event.
    if context.request.reason and not context.request.hold and not (promotion and promotion.promoted):
        archive.append(UnchangedEvent(version=version), context.request.reason, by=context.request.by)
    outcome = _create_outcome(
        context, "unchanged", manifest.as_of, archive.get_published_event(version).report, manifest, checks
    )
    return replace(outcome, manifest=manifest, promotion=promotion)


def record_refusal(
    context: RunContext,
    as_of: date | None,
    refusal: Refusal,
    checks: Sequence[Check],
    ingestion: IngestionRecord,
    dataset: DatasetRecord | None,
    page: bytes,
) -> Outcome:
    """Append `refusal` to the log. The days that passed their data-quality checks are still archived.

    `dataset` is set if only training was refused. Its labels passed their guards, so serving continues from it.
    """
    report = context.objects.add(page, "html", "reports")
    ref, dataset = add_manifest(dataset, context.objects) if dataset else (None, None)
    event = RefusedEvent(as_of=as_of, findings=list(refusal.findings), checks=list(checks), report=report, dataset=ref)
    if isinstance(refusal, QuarantineError):
        event = event.copy_with(quarantine=refusal.quarantine)
    _commit_entry(context, ingestion, dataset, lambda record: event.copy_with(ingestion=record))
    outcome = _create_outcome(context, "refused", as_of, report, dataset, checks)
    return replace(outcome, findings=refusal.findings, private_detail=refusal.private_detail, ingestion=ingestion)


def _create_outcome(
    context: RunContext,
    status: Status,
    as_of: date | None,
    report: str | None,
    dataset: DatasetRecord | None,
    checks: Sequence[Check],
) -> Outcome:
    archive, base_url = context.archive, context.config.report.base_url
    return Outcome(
        status=status,
        archive=str(archive.store),
        as_of=as_of,
        dataset=dataset,
        findings=list_findings(checks),
        checks=checks,
        report=report and archive.store.get_location(report),
        report_url=base_url and report and f"{base_url.rstrip('/')}/{report}",
        head=archive.log.head,
        champion=archive.log.champion,
    )


@dataclass(frozen=True)
class ValidationOutput(CheckedOutput):
    """The results of the label suite and the user's suites."""

    suites: dict[str, str]  # the digest of each user suite, by name
    validations: list[ValidationResult]


@dataclass(frozen=True)
class IngestionOutput(CheckedOutput):
    """The newly ingested days, their data-quality results, and the suite learned for the next day."""

    ingestion: IngestionRecord
    learned_suite: str | None
    validations: list[ValidationResult]


def assemble_dataset_record(
    context: RunContext,
    snapshot: SourceSnapshot,
    calendar: RunCalendar,
    ingested: IngestionOutput,
    labeled: LabeledDataset,
    classes: Classes,
    validated: ValidationOutput,
    monitored: MonitoringOutput,
    quarantine: Quarantine | None,
    checks: Sequence[Check],
) -> DatasetRecord:
    """Build the dataset record from the outputs of the ingestion's steps."""
    return DatasetRecord(
        format=FORMAT,
        name=context.config.name,
        as_of=snapshot.as_of,
        settings=context.config.dump_settings(),
        suites=validated.suites,
        software=get_software(),
        protocol=context.protocol,
        parser_key=snapshot.source.parser_key,
        first_day=calendar.first_day,
        missing_days=calendar.missing_days,
        sources=snapshot.source.store_file_records(context.objects),
        table_version=snapshot.source.table_version,
        label_source=labeled.label_source,
        columns=list(labeled.dataset.columns),
        history=labeled.dataset.history,
        classes=classes,
        days=list(labeled.dataset.days),
        quarantine=quarantine,
        validations=[*ingested.validations, *validated.validations],
        learned_suite=ingested.learned_suite,
        checks=list(checks),
        production=monitored.production,
    )


def assemble_manifest(
    context: RunContext,
    dataset: DatasetRecord,
    plan: SplitPlan,
    trials: TrialResults,
    winner: PreparedWinner,
    evaluated: EvaluatedModel,
    refit: RefitModel | None,
    challenge: ChallengeOutput,
    segments: SegmentResults | None,
    checks: Sequence[Check],
) -> Manifest:
    """Build the manifest of a new version from its `dataset` and the outputs of the training steps."""
    return Manifest(
        **dict(dataset.copy_with(checks=list(checks))),
        version=get_next_version(dataset.as_of, context.archive.versions),
        key=compute_version_key(context, dataset.as_of, plan, dataset.suites.values()),
        experiment=context.request.experiment,
        skipped=[SkippedFold(**dict(skipped.fold.record), reason=skipped.reason) for skipped in plan.skipped],
        dropped=[*trials.dropped, *winner.dropped],
        folds=trials.folds,
        choice=winner.selection,
        evaluated=evaluated,
        refit=refit,
        promotion=challenge.promotion,
        segments=segments,
    )
