"""The order of the steps from the source files to a published version. A run is an ingestion followed by training.

Pages and figures are imported by their steps, so that an ingestion does not load the plotting library.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from foldproof.archive.ingestion_index import IngestionIndex
from foldproof.archive.writer import open_writer
from foldproof.config import Config
from foldproof.config.learners import expand_variants, resolve_settings
from foldproof.data.splits import SplitPlan
from foldproof.exceptions import Refusal
from foldproof.expectations.builtin import validate_oversampled
from foldproof.expectations.custom import load_suites
from foldproof.modeling.training import validate_learner_settings
from foldproof.pipeline.context import RunContext, RunRequest, compute_version_key
from foldproof.pipeline.dataset import add_history_features, exclude_backdated_rows, split_days
from foldproof.pipeline.decisions import load_decisions
from foldproof.pipeline.execution import FitExecutor, compare_candidates, open_cluster
from foldproof.pipeline.guards import (
    Diagnosis,
    create_guard_inputs,
    run_diagnostics,
    run_leakage_guards,
    run_post_selection_guards,
    run_revision_guards,
)
from foldproof.pipeline.imputation import impute_censored_labels
from foldproof.pipeline.ingestion import RunCalendar, ingest_days, load_ingestion_index, plan_windows, read_source
from foldproof.pipeline.labels import LabeledDataset, check_labels, learn_label_classes, load_labels
from foldproof.pipeline.monitoring import (
    MonitoringOutput,
    PredictionLogOutput,
    evaluate_segments,
    guard_label_volume,
    log_predictions,
    monitor_performance,
)
from foldproof.pipeline.oversampling import prepare_winner
from foldproof.pipeline.publication import (
    IngestionOutput,
    assemble_dataset_record,
    assemble_manifest,
    challenge_champion,
    keep_unchanged_version,
    publish_version,
    record_ingestion,
    record_refusal,
)
from foldproof.pipeline.quarantine import apply_quarantine, enforce_quarantine, refuse_new_faults
from foldproof.pipeline.runner import Runner
from foldproof.pipeline.served import (
    ServedOutput,
    compare_predictions,
    list_earlier_skew_alarms,
    sign_new_predictions,
    sign_predictions,
    trim_store,
)
from foldproof.pipeline.source import SourceSnapshot
from foldproof.pipeline.training import evaluate_winner, refit_winner, train_winner
from foldproof.pipeline.validation import check_data_quality, validate_dataset
from foldproof.schemas.checks import FailedChecksError
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.outcome import Outcome
from foldproof.schemas.protocol import ProtocolParams
from foldproof.schemas.releases import CURRENT_PROTOCOL

if TYPE_CHECKING:
    from foldproof.reporting.figures import ReportFigures


def run_pipeline(
    config: Config, request: RunRequest, runner: Runner | None = None, protocol: ProtocolParams = CURRENT_PROTOCOL
) -> Outcome:
    """Execute one training run, and return its outcome: published, unchanged or refused.

    `runner` determines whether the steps are called directly, which is the default, or as Prefect tasks.
    """
    run = runner or Runner()
    for variant in expand_variants(config.model):
        validate_learner_settings(resolve_settings(config.model, variant, config.imbalance.seed), protocol.fitting)
    with open_cluster(config, run) as cluster:
        return _execute(
            config, request, run, protocol, lambda context: _run_steps(context, run, FitExecutor(context, run, cluster))
        )


def run_ingestion(
    config: Config, request: RunRequest, runner: Runner | None = None, protocol: ProtocolParams = CURRENT_PROTOCOL
) -> Outcome:
    """Execute one ingestion without training, and return its outcome: ingested, unchanged or refused."""
    run = runner or Runner()

    def run_steps(context: RunContext) -> Outcome:
        data = _run_ingestion_steps(context, run, context.run_cache.nearest_datasets)
        return run("record the ingestion", record_ingestion, context, data.record, data.ingestion, progress=100)

    return _execute(config, request, run, protocol, run_steps)


def _execute(
    config: Config,
    request: RunRequest,
    run: Runner,
    protocol: ProtocolParams,
    run_steps: Callable[[RunContext], Outcome],
) -> Outcome:
    """Call `run_steps` with the archive locked, and record any refusal."""
    # The work already runs on several threads, so nested BLAS threads would only busy-wait.
    with open_writer(config) as archive, threadpool_limits(1, "blas"):
        context = RunContext.create(config, request, protocol, archive, run.log)
        try:
            outcome = run_steps(context)
        except Refusal as refused:
            outcome = _record_refusal(context, run, refused)
        return trim_store(context, run.find_result(ServedOutput), outcome)


@dataclass(frozen=True, eq=False)
class _IngestedData:
    """The outputs of the ingestion's steps that training uses."""

    snapshot: SourceSnapshot
    calendar: RunCalendar
    ingestion_index: IngestionIndex
    labeled: LabeledDataset
    logged: PredictionLogOutput
    monitored: MonitoringOutput
    record: DatasetRecord
    ingestion: IngestionRecord


def _run_ingestion_steps(context: RunContext, run: Runner, previous: Sequence[DatasetRecord]) -> _IngestedData:
    """Run the steps that `ingest` and `run` share. The suites skip the days that passed them in `previous`."""
    suites = load_suites(context.config)
    snapshot = run("read the source", read_source, context)
    calendar = run("plan the windows", plan_windows, context, snapshot)
    dataset = run("ingest", ingest_days, context, snapshot, calendar, progress=10)
    ingestion_index = run("load the ingestion index", load_ingestion_index, context, calendar)
    ingested = run(
        "check data quality",
        check_data_quality,
        context,
        snapshot,
        calendar,
        ingestion_index,
        dataset,
        suites,
        previous,
    )
    labeled = run("load the labels", load_labels, context, snapshot, ingestion_index, ingested.dataset, ingested.faults)
    signed = run("sign the served predictions", sign_new_predictions, context, snapshot, labeled)
    labeled = run("load the decisions", load_decisions, context, snapshot, ingestion_index, labeled, signed)
    quarantined = run(
        "apply the quarantine", apply_quarantine, context, calendar, ingestion_index, labeled, ingested.faults
    )
    labeled = run("exclude backdated rows", exclude_backdated_rows, context, quarantined.labeled)
    labeled = run("compute history features", add_history_features, context, snapshot, calendar, labeled)
    logged = run("log predictions", log_predictions, context, snapshot, labeled)
    served = run(
        "compare the served predictions", compare_predictions, context, signed, labeled, logged, quarantined.quarantine
    )
    logged = run("add the served scores", _add_served_scores, logged, served)
    run("check the quarantine", enforce_quarantine, context, calendar, quarantined)
    run("check the labels", check_labels, labeled)
    run("check the label volume", guard_label_volume, context, calendar, labeled, logged)
    classes = run("learn the classes", learn_label_classes, context, calendar.layout, labeled)
    validated = run(
        "validate",
        validate_dataset,
        context,
        calendar,
        ingestion_index,
        labeled.dataset,
        classes,
        suites,
        previous,
        ingested,
    )
    monitored = run(
        "monitor production performance", monitor_performance, context, snapshot.as_of, labeled, classes, logged
    )
    outputs = snapshot, calendar, ingested, labeled, classes, validated, monitored, quarantined.quarantine
    record = run("assemble the dataset record", assemble_dataset_record, context, *outputs, run.collect_checks())
    run("report new faults", refuse_new_faults, context, quarantined)
    ingestion = run("assemble the ingestion record", _assemble_ingestion_record, ingested, served)
    return _IngestedData(snapshot, calendar, ingestion_index, labeled, logged, monitored, record, ingestion)


def _add_served_scores(logged: PredictionLogOutput, served: ServedOutput) -> PredictionLogOutput:
    """Return `logged` with the prediction log of `served`, and without the checks that the runner has collected."""
    return replace(logged, prediction_log=served.prediction_log, checks=[])


def _run_steps(context: RunContext, run: Runner, executor: FitExecutor) -> Outcome:
    # A version's report has the suites' results for every day since the previous version, so it validates those again.
    data = _run_ingestion_steps(context, run, context.run_cache.nearest_manifests)
    snapshot, ingestion_index, logged, monitored = data.snapshot, data.ingestion_index, data.logged, data.monitored
    as_of = snapshot.as_of
    plan = run("split", split_days, context, snapshot, data.calendar, data.labeled)
    plan = run("impute censored labels", impute_censored_labels, context, as_of, plan, logged).plan
    if identical := run("find an identical version", _find_identical_version, context, data.record, plan):
        # A later ingestion of this as-of may have had other data, which serving must not keep.
        run("record the ingestion", record_ingestion, context, data.record, data.ingestion)
        return run("keep the unchanged version", keep_unchanged_version, context, plan, identical, progress=100)

    guard_inputs = run("prepare the guards", create_guard_inputs, context, snapshot, ingestion_index, plan)
    run("check revised values", run_revision_guards, guard_inputs)
    guarded = run("run the leakage guards", run_leakage_guards, context, guard_inputs, progress=25)

    trials, selection = compare_candidates(context, run, executor, plan)
    run("check column pairs", run_post_selection_guards, guard_inputs, guarded, trials, selection)

    winner = run("oversample", prepare_winner, context, plan, selection, validate_oversampled, scope="evaluated model")
    fit = run("train", train_winner, context, winner, executor.fit)
    evaluated = run("evaluate", evaluate_winner, context, winner, fit, progress=95)
    diagnosis = run("diagnose", run_diagnostics, context, plan, trials, winner, evaluated)
    challenge = run("challenge the champion", challenge_champion, context, as_of, plan, winner.selection, evaluated)
    refitted = run("refit", refit_winner, context, plan, evaluated, validate_oversampled, executor.fit)
    segments = run(
        "evaluate the segments", evaluate_segments, context, as_of, plan, winner.selection, evaluated, logged, monitored
    )

    outputs = data.record, plan, trials, winner, evaluated, refitted.refit, challenge, segments
    manifest = run("assemble the manifest", assemble_manifest, context, *outputs, run.collect_checks())
    figures = run("draw the figures", draw_report_figures, context, manifest, diagnosis)
    return run("publish", _publish, context, manifest, data.ingestion, figures, progress=100)


def _find_identical_version(context: RunContext, record: DatasetRecord, plan: SplitPlan) -> Manifest | None:
    return context.run_cache.find_version(compute_version_key(context, record.as_of, plan, record.suites.values()))


def draw_report_figures(context: RunContext, manifest: Manifest, diagnosis: Diagnosis) -> "ReportFigures":
    """Draw the figures for the report of `manifest`."""
    from foldproof.reporting.figures import draw_figures

    return draw_figures(manifest, diagnosis.diagnostic_sample, context.objects)


def _publish(context: RunContext, manifest: Manifest, ingestion: IngestionRecord, figures: "ReportFigures") -> Outcome:
    from foldproof.reporting.pages import Signing, render_version_page

    # Only the page repeats an earlier alarm. In the manifest's checks it would notify a second time.
    checks = [*manifest.checks, *list_earlier_skew_alarms(context, manifest, ingestion)]
    page = render_version_page(manifest.copy_with(checks=checks), figures, Signing(*_get_signing_keys(context)))
    return publish_version(context, manifest, ingestion, page.html)


def _get_signing_keys(context: RunContext) -> tuple[str, list[str]]:
    signer = context.archive.key.fingerprint
    return signer, context.archive.log.list_root_keys(signer)


def _assemble_ingestion_record(ingested: IngestionOutput | None, served: ServedOutput | None) -> IngestionRecord:
    """Build the ingestion record from the results of two steps. A refused run may lack either."""
    ingestion = ingested.ingestion if ingested else IngestionRecord(days=[])
    return ingestion.copy_with(prediction_log=served.prediction_log, serving=served.record) if served else ingestion


def _record_refusal(context: RunContext, run: Runner, refusal: Refusal) -> Outcome:
    """Render the page of `refusal` and log it with the checks and records of the steps that completed."""
    from foldproof.reporting.pages import Signing, render_refusal_page

    snapshot = run.find_result(SourceSnapshot)
    as_of = snapshot.as_of if snapshot else context.request.as_of
    if run.find_result(ServedOutput) is None:
        run("sign the served predictions", sign_predictions, context)
    checks = run.collect_checks()
    if isinstance(refusal, FailedChecksError):
        checks += refusal.checks
    outputs = run.find_result(IngestionOutput), run.find_result(ServedOutput)
    ingestion = run("assemble the ingestion record", _assemble_ingestion_record, *outputs, scope="refusal")
    records = ingestion, run.find_result(DatasetRecord)
    signing = Signing(*_get_signing_keys(context))
    page = render_refusal_page(context.config.name, as_of, refusal.findings, checks, *records, context.archive, signing)
    return run("record the refusal", record_refusal, context, as_of, refusal, checks, *records, page.html, progress=100)
