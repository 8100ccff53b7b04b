"""Retraining of a version's models from its archived days and sample provenance, for `verify --replay`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING

from foldproof.audit.guards import create_guard_inputs
from foldproof.audit.models import find_expected_refit
from foldproof.audit.verification import Replay
from foldproof.audit.version import ArchivedVersion, VerificationResult
from foldproof.config import Config
from foldproof.data.cache import PartitionCache
from foldproof.data.encoding import EncodedPartition, fit_encoder
from foldproof.data.partitions import Fold
from foldproof.exceptions import FoldproofError, Unavailable
from foldproof.features.inputs import add_input_statistics
from foldproof.guards.suite import AuditLevel, audit_guards
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.training import FitResult, fit_job
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.oversampling import oversample
from foldproof.sampling.requests import SamplingError
from foldproof.schemas.base import compute_sha256, diff_dicts, get_ref_digest
from foldproof.schemas.manifest import EvaluatedModel, Manifest, RefitModel
from foldproof.schemas.partitions import Column
from foldproof.system.processes import get_core_count
from foldproof.system.software import get_software, import_optional

if TYPE_CHECKING:
    from foldproof.modeling.cluster import Cluster

TrainFunction = Callable[[FitJob, PartitionCache], list[FitResult]]


@contextmanager
def open_replayer(config: Config | None) -> Iterator[Replay]:
    """Yield the function that replays a version.

    A distributed fit is repeated with the same shards, on the cluster of `config` if it has one and otherwise locally.
    """

    def train(job: FitJob, partition_cache: PartitionCache) -> list[FitResult]:
        if job.shard_count > 1 and config and config.compute.dask:
            return connect_cluster(config.compute.dask, config.archive_location).fit_distributed(job)
        return fit_job(job, partition_cache, get_core_count)

    @cache
    def connect_cluster(address: str, archive: str) -> "Cluster":
        import_optional("distributed")
        from foldproof.modeling.cluster import Cluster

        return stack.enter_context(Cluster(address, archive))

    with ExitStack() as stack:
        yield partial(_replay_version, train)


def _replay_version(train: TrainFunction, version: ArchivedVersion, result: VerificationResult) -> None:
    """Replay `version`, and record in `result` whether it was confirmed, refuted or is not comparable."""
    manifest = version.manifest
    try:
        problems = _find_replay_problems(version, train)
    except Unavailable:
        raise
    except (FoldproofError, ValueError, KeyError, TypeError) as error:
        problems = [f"it cannot be trained again ({type(error).__name__})."]
    # The replay runs even if the software differs, so that a manifest cannot avoid it by claiming other libraries.
    if not problems:
        result.replayed.append(manifest.version)
    elif changes := diff_dicts(manifest.software.get_versions(), get_software().get_versions()):
        result.record_unreplayed(
            manifest.version,
            f"is not comparable, and its replay failed: {' '.join(problems)} The software differs in "
            f"{', '.join(changes)}. Replay it with the recorded software, which `foldproof export` lists in "
            "requirements.txt.",
        )
    else:
        result.discrepancies += (f"{manifest.version}: {problem}" for problem in problems)


def _find_replay_problems(version: ArchivedVersion, train: TrainFunction) -> list[str]:
    manifest = version.manifest
    problems = list(audit_guards(create_guard_inputs(version), AuditLevel.REPLAY, manifest.checks))
    problems += _compare_refitted_model(version, manifest.evaluated, manifest.features, train)
    evaluated_columns = version.get_encoded_partition(manifest.evaluated).encoder.filter_columns(manifest.features)
    if manifest.refit:
        problems += (
            f"refit: {problem}"
            for problem in _compare_refitted_model(version, manifest.refit, evaluated_columns, train)
        )
    elif (fold := find_expected_refit(version)) and _can_sample(manifest, fold, evaluated_columns):
        problems.append("its settings ask for a refit, and its sampler can make one, but it has none.")
    return problems


def _compare_refitted_model(
    version: ArchivedVersion, record: EvaluatedModel | RefitModel, columns: Sequence[Column], train: TrainFunction
) -> Iterator[str]:
    """Fit the encoder and model of `record` again, and yield a discrepancy for each that differs."""
    manifest, training = version.manifest, version.get_fold(record).train
    encoder = fit_encoder(training, columns, manifest.protocol).select_candidate_features(record.fit.candidate)
    entity = manifest.data_settings.entity
    encoder = add_input_statistics(encoder, training, manifest.history_settings, entity, manifest.protocol)
    if encoder.to_bytes() != version.get_encoded_partition(record).encoder.to_bytes():
        yield "its encoder is not the one that its training rows give."
    [fitted] = train(FitJob.from_manifest(version.manifest, record), version.partition_cache)
    if compute_sha256(fitted.model) != get_ref_digest(record.fit.model):
        yield "training again from its rows and sample provenance gives another model."


def _can_sample(manifest: Manifest, fold: Fold, columns: Sequence[Column]) -> bool:
    """Return whether the sampler of the evaluated model works on the training rows of `fold`."""
    neighbor_index = NeighborIndex(EncodedPartition(fold.train, fit_encoder(fold.train, columns, manifest.protocol)))
    try:
        oversample(neighbor_index, manifest.evaluated.fit.candidate, manifest.settings["imbalance"]["seed"])
    except SamplingError:
        return False
    return True
