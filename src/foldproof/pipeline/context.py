"""The request, context and cache keys of a run. An archived result is reused if its cache key is the same."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date

from foldproof.archive.writer import ArchiveWriter
from foldproof.config import Config
from foldproof.data.cache import DEFAULT_CACHE_BYTES, SHARD_CACHE_BYTES, PartitionCache
from foldproof.data.partitions import Fold
from foldproof.data.splits import SplitPlan
from foldproof.exceptions import UsageError
from foldproof.pipeline.cache import RunCache
from foldproof.registry.champion import sync_approval_rule
from foldproof.sampling.candidates import resolve_candidate_settings
from foldproof.schemas.base import compute_key
from foldproof.schemas.fits import Candidate
from foldproof.schemas.protocol import ProtocolParams
from foldproof.storage.objects import ObjectStore
from foldproof.system.software import get_software


@dataclass(frozen=True)
class RunRequest:
    """The parameters of one run that do not come from the config."""

    as_of: date | None = None  # None for the newest day in the source
    reason: str = ""
    by: str | None = None
    hold: str | None = None  # why the version must not be promoted automatically
    experiment: bool = False  # the config's settings were overridden, which also prevents automatic promotion
    rows: object = field(default=None, repr=False)  # a data frame that replaces the source
    labels: object = field(default=None, repr=False)  # a frame that replaces the label source, or frames by name
    decisions: object = field(default=None, repr=False)  # a data frame that replaces the source of [decisions]

    def has_label_frame(self, name: str | None) -> bool:
        """Return whether a frame replaces the label source `name`."""
        return (self.labels.get(name) if isinstance(self.labels, Mapping) else self.labels) is not None


@dataclass(frozen=True, eq=False)
class RunContext:
    """The config, archive and caches that the steps of a run share."""

    config: Config
    request: RunRequest
    protocol: ProtocolParams
    archive: ArchiveWriter
    partition_cache: PartitionCache
    run_cache: RunCache
    log: Callable[[str], None]  # logs a progress message

    @classmethod
    def create(
        cls,
        config: Config,
        request: RunRequest,
        protocol: ProtocolParams,
        archive: ArchiveWriter,
        log: Callable[[str], None],
    ) -> "RunContext":
        """Create the context, and log the approval rule of `config` if it changed.

        Raises `UsageError` if `archive` holds a model with another name.
        """
        run_cache = RunCache(archive, request.as_of)
        newest = next(archive.iter_readable_manifests(reversed(archive.versions)), None)
        if newest and newest.name != config.name:
            raise UsageError(
                f"{archive.store} holds the model {newest.name!r}, and `predict` must not mix two. "
                f"Give {config.name!r} another `path` in [archive], or keep the name."
            )
        sync_approval_rule(archive, config, request.by)
        partition_cache = PartitionCache(
            archive.objects, SHARD_CACHE_BYTES if config.compute.distribute_fit else DEFAULT_CACHE_BYTES
        )
        return cls(config, request, protocol, archive, partition_cache, run_cache, log)

    @property
    def objects(self) -> ObjectStore:
        """The archive's object store."""
        return self.archive.objects


def compute_version_key(context: RunContext, as_of: date, plan: SplitPlan, suite_digests: Iterable[str]) -> str:
    """Compute the cache key of a version from its days, labels, settings, suites, protocol and software."""
    days = [
        (day.day, day.digest, context.partition_cache.read_labels(day).digest, day.history and day.history.key)
        for day in plan.dataset.days
    ]
    return compute_key(
        as_of, days, context.config.dump_settings(), list(suite_digests), context.protocol, get_software()
    )


def compute_trial_key(context: RunContext, fold: Fold, candidate: Candidate) -> str:
    """Compute the cache key of fitting `candidate` on `fold`.

    The fold's name is excluded, because the same windows get another fold number in a later run.
    """
    config = context.config
    partitions = [
        (partition.window, partition.label_cutoff, partition.digest) for partition in (fold.train, fold.holdout)
    ]
    fit_settings = config.non_feature_inputs, config.compute.distribute_fit, config.imbalance.seed
    return compute_key(
        partitions,
        fold.train.classes,
        fold.train.imputation,
        fit_settings,
        candidate,
        resolve_candidate_settings(config, candidate),
        context.protocol,
        get_software(),
    )
