"""Execution of fits on local cores or Dask workers, in racing rounds."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from foldproof.config import Config
from foldproof.data.partitions import Fold
from foldproof.data.splits import SplitPlan
from foldproof.exceptions import format_count
from foldproof.expectations.builtin import validate_oversampled
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.racing import plan_screening_folds, select_finalists, select_initial_candidates
from foldproof.modeling.training import FitResult, fit_job
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.oversampling import PreparedFold, list_active_candidates, prepare_fold
from foldproof.pipeline.runner import Runner, Step
from foldproof.pipeline.training import (
    FitFunction,
    FoldJob,
    TrialResults,
    gather_trials,
    plan_jobs,
    run_screening,
    select_winner,
)
from foldproof.sampling.candidates import list_candidates
from foldproof.schemas.fits import Candidate
from foldproof.schemas.metrics import ScreeningRound, Selection
from foldproof.system.processes import get_core_count

if TYPE_CHECKING:
    from foldproof.modeling.cluster import Cluster

Fits = list[FitResult]


@contextmanager
def open_cluster(config: Config, runner: Runner) -> Iterator["Cluster | None"]:
    """Connect to the Dask cluster of `config`, or yield None if it names none."""
    if config.compute.dask is None:
        yield None
        return
    client_class = runner.get_dask_client_class()
    from foldproof.modeling.cluster import Cluster

    with Cluster(config.compute.dask, config.archive_location, client_class) as cluster:
        yield cluster


@dataclass(frozen=True)
class FitExecutor:
    """An executor of fit jobs on the local cores or, if there is a `cluster`, on its workers."""

    context: RunContext
    runner: Runner
    cluster: "Cluster | None"

    def fit(self, job: FitJob) -> Fits:
        """Run one `job` on all cores or, with `distribute_fit`, on all workers."""
        if self.cluster is None or not self.context.config.compute.distribute_fit:
            return fit_job(job, self.context.partition_cache, get_core_count)
        self.context.objects.save(job.list_refs(), self.context.archive.store)
        return self.cluster.fit_distributed(job, on_all=True)

    def fit_folds(self, jobs: Sequence[FoldJob]) -> list[Fits]:
        """Run `jobs`, and return the fits of each, in order."""
        if not jobs:
            return []
        self.context.log(
            f"Fitting {format_count(sum(len(fold_job.sampled) for fold_job in jobs), 'model')} on the folds"
        )
        if self.context.config.compute.distribute_fit:
            results = [self.runner.run(self._create_logged_step(fold_job, self.fit)) for fold_job in jobs]
        elif self.cluster:
            results = self._fit_on_workers(self.cluster, jobs)
        else:
            results = self._fit_locally(jobs)
        return results

    def _fit_locally(self, jobs: Sequence[FoldJob]) -> list[Fits]:
        """Run each job on one thread, which is more efficient than one job on all. The last jobs use the idle cores."""
        finished: list[FitJob] = []
        canceled = threading.Event()

        def get_thread_count() -> int:
            return max(1, get_core_count() // (len(jobs) - len(finished)))

        def fit_locally(job: FitJob) -> Fits:
            fits = fit_job(job, self.context.partition_cache, get_thread_count, canceled.is_set)
            finished.append(job)
            return fits

        try:
            return self.runner.run_parallel([self._create_logged_step(fold_job, fit_locally) for fold_job in jobs])
        finally:
            canceled.set()

    def _fit_on_workers(self, cluster: "Cluster", jobs: Sequence[FoldJob]) -> list[Fits]:
        from foldproof.modeling.cluster import fit_on_worker

        self.context.log(f"The Dask cluster has {format_count(len(cluster.wait_for_workers()), 'worker')}")
        refs = [ref for fold_job in jobs for ref in fold_job.job.list_refs()]
        self.runner("store the rows for the workers", self.context.objects.save, refs, self.context.archive.store)
        steps = [
            _create_fit_step(fold_job, partial(fit_on_worker, cluster.create_request(fold_job.job)))
            for fold_job in jobs
        ]
        results = {}
        for index, fits in self.runner.run_on_workers(cluster, steps):
            self.context.log(f"Tried {steps[index].name}")
            results[index] = fits
        return [results[index] for index in range(len(jobs))]

    def _create_logged_step(self, fold_job: FoldJob, fit_function: FitFunction) -> Step[Fits]:
        def fit_and_log() -> Fits:
            fits = fit_function(fold_job.job)
            self.context.log(f"Tried {fold_job.job.name}")
            return fits

        return _create_fit_step(fold_job, fit_and_log)


def _create_fit_step(fold_job: FoldJob, function: Callable[[], Fits]) -> Step[Fits]:
    return Step(fold_job.job.name, "fit candidates", function, [fold_job.prepared])


def compare_candidates(
    context: RunContext, run: Runner, executor: FitExecutor, plan: SplitPlan
) -> tuple[TrialResults, Selection]:
    """Fit the candidates on the folds of `plan`, with racing if it is enabled, and select the winner."""
    rounds = _RacingRounds(context, run, executor, plan)
    params = context.protocol.racing if context.config.imbalance.race else None
    holdout_counts = [fold.holdout.counts for fold in plan.folds]
    screening = None
    if screening_fold_count := plan_screening_folds(holdout_counts, len(list_candidates(context.config)), params):
        screening = _race_candidates(rounds, screening_fold_count)
    else:
        rounds.fit(plan.folds, rounds.active_candidates)
    trials = rounds.trials.drop_eliminated(screening)
    return trials, run("select the winner", select_winner, context, plan, trials, screening, progress=80)


class _RacingRounds:
    """The trials of a run, accumulated over successive rounds of fits."""

    def __init__(self, context: RunContext, run: Runner, executor: FitExecutor, plan: SplitPlan) -> None:
        self.context, self.run, self.executor, self.plan = context, run, executor, plan
        self.trials = TrialResults([], [])
        self._prepared: list[PreparedFold] = []

    @property
    def active_candidates(self) -> list[Candidate]:
        """The candidates that have not failed. A sampler that fails on one fold is excluded from all folds."""
        return list_active_candidates(self.context.config, self.trials.dropped)

    def fit(self, folds: Sequence[Fold], requested: Sequence[Candidate]) -> bool:
        """Fit the `requested` candidates on the `folds` where they have no trial, and return whether there was any."""
        context, start = self.context, len(self._prepared)
        for fold in folds:
            if pending := self.trials.list_pending(fold, requested):
                inputs = context, self.plan, fold, pending, self._prepared, validate_oversampled
                self._prepared.append(self.run("oversample", prepare_fold, *inputs, scope=fold.name))
        if prepared := self._prepared[start:]:
            jobs = plan_jobs(context, prepared)
            results = self.executor.fit_folds(jobs)
            self.trials = self.run("gather the trials", gather_trials, context, prepared, jobs, results, self.trials)
        return bool(prepared)


def _race_candidates(rounds: _RacingRounds, screening_fold_count: int) -> ScreeningRound | None:
    """Race the candidates, and repeat the screening round whenever the set of its candidates changes."""
    older, newest = rounds.plan.folds[:-screening_fold_count], rounds.plan.folds[-screening_fold_count:]
    while True:
        if rounds.fit(newest, select_initial_candidates(rounds.active_candidates)):
            continue
        active = rounds.active_candidates
        screening = rounds.run(
            "screen the candidates", run_screening, rounds.context, rounds.plan, rounds.trials, screening_fold_count
        )
        skipped = [entry.candidate for entry in screening.skipped] if screening else []
        unskipped = [candidate for candidate in active if candidate not in skipped]
        if rounds.fit(newest, unskipped):
            continue
        rounds.fit(older, select_finalists(unskipped, screening))
        if rounds.active_candidates == active:
            return screening
