"""The step that imputes labels for the censored rows of a run's training partitions."""

from dataclasses import dataclass, replace
from datetime import date

from foldproof.data.decisions import DECISIONS
from foldproof.data.imputation import impute_labels
from foldproof.data.partitions import Fold
from foldproof.data.splits import SplitPlan
from foldproof.monitoring.logged_scores import LoggedScores
from foldproof.monitoring.performance import LabelView, PerformanceMonitor
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.monitoring import PredictionLogOutput
from foldproof.pipeline.runner import CheckedOutput
from foldproof.schemas.checks import Check


@dataclass(frozen=True, eq=False)
class ImputationOutput(CheckedOutput):
    """A split plan whose training partitions have their imputed labels."""

    plan: SplitPlan


def impute_censored_labels(
    context: RunContext, as_of: date, plan: SplitPlan, logged: PredictionLogOutput
) -> ImputationOutput:
    """Add imputed labels and control group weights to each training partition of `plan` that has censored rows."""
    archive, data, params = context.archive, context.config.data, context.protocol.imputation
    if params is None or not any(day.decisions for day in plan.dataset.days):
        return ImputationOutput(plan, checks=[])
    logged_scores = LoggedScores(
        PerformanceMonitor(archive, context.partition_cache),
        LogPrefix(archive, archive.log.next_sequence),
        LabelView(as_of, data.label_delay, data.label, plan.classes, plan.dataset.days, context.protocol),
        logged.prediction_log,
        max(archive.untrusted, default=0),
    )

    def impute_fold(fold: Fold) -> Fold:
        imputation = impute_labels(fold.train, logged_scores.get_scores, params)
        return fold.add_imputation(imputation.store(context.objects) if imputation else None)

    plan = replace(
        plan,
        folds=list(map(impute_fold, plan.folds)),
        test_split=impute_fold(plan.test_split),
        refit=plan.refit and impute_fold(plan.refit),
    )
    return ImputationOutput(plan, checks=_check_omitted_rows(plan.refit or plan.test_split))


def _check_omitted_rows(fold: Fold) -> list[Check]:
    """Warn if censored rows of the deployed model's training window have neither a score nor a control group."""
    counts = fold.train.counts
    omitted_count = counts.censored - fold.record.imputed_count
    if not omitted_count or counts.control:
        return []
    message = (
        f"{omitted_count:,} of the {counts.censored:,} censored rows from {fold.split.train} are left out of training: "
        "no earlier champion has scored them, and there is no control group. The model may not alert on such rows, so "
        "keep whatever blocked them in place, or give some of them a label by a control group or a review."
    )
    return [Check(check=DECISIONS, status="noted", message=message)]
