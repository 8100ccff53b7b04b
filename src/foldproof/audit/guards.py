"""Verification that a version records what its guards find. `guards.suite` lists the leakage guards."""

from collections.abc import Iterator

from foldproof.archive.ingestion_index import IngestedDay, read_ingestion_index
from foldproof.archive.reader import Archive
from foldproof.archive.revisions import RevisionGuard
from foldproof.audit.version import ArchivedVersion
from foldproof.config.sections import GuardSettings
from foldproof.data.windows import get_manifest_layout
from foldproof.features.spec import FeatureSpec
from foldproof.guards.screening import HistorySearch
from foldproof.guards.suite import GuardInputs
from foldproof.modeling.scoring import Scorer
from foldproof.monitoring.label_counts import LabelCounter
from foldproof.monitoring.performance import LabelView, PerformanceMonitor
from foldproof.monitoring.prediction_log import LogPrefix
from foldproof.registry.comparison import check_version_jump
from foldproof.schemas.events import LogEntry
from foldproof.schemas.ingestion import PredictionLog
from foldproof.schemas.manifest import DatasetRecord, Manifest
from foldproof.schemas.partitions import DailyPartition


def create_guard_inputs(version: ArchivedVersion) -> GuardInputs:
    """Return the guard inputs of `version`, without the loaders that need the rest of its archive."""
    manifest, layout = version.manifest, get_manifest_layout(version.manifest)
    params, settings = manifest.protocol.guards, GuardSettings.model_validate(manifest.settings["guards"])
    folds, feature_spec = version.folds, FeatureSpec.from_manifest(manifest)
    label_settings = manifest.data_settings
    if label_source := manifest.settings.get("labels"):
        label_settings = label_settings.copy_with(label_time=label_source["time"])
    return GuardInputs(
        params=params,
        settings=settings,
        data_settings=manifest.data_settings,
        label_settings=label_settings,
        partition_cache=version.partition_cache,
        classes=manifest.classes,
        columns=manifest.columns,
        history=manifest.history,
        feature_spec=feature_spec,
        history_search=HistorySearch(folds[-1], manifest.days, feature_spec, settings.accept, params),
        days=manifest.days,
        used_days=[day for day in manifest.days if layout.uses_day(day.day)],
        folds=folds,
        fold_records=manifest.folds,
        selection=manifest.choice,
    )


def load_revisions(archive: Archive, version: ArchivedVersion) -> tuple[RevisionGuard, list[DailyPartition]]:
    """Return the revision guard as of the log entry of `version`, and the days that it can still check."""
    manifest = version.manifest
    sequence = archive.versions[manifest.version].entry.sequence
    previous_entries = [entry for entry in archive.log.entries if entry.sequence < sequence]
    ingestion_index = read_ingestion_index(archive, manifest.days[0].day, previous_entries)
    # If pruning removed the first copy of a day, a later copy would give another result than the run had.
    days = [
        day
        for day in manifest.days
        if all(_is_readable(archive, day, copy) for copy in ingestion_index.ingested_days.get(day.day, ()))
    ]
    return RevisionGuard(ingestion_index, version.partition_cache, manifest.classes), days


def _is_readable(archive: Archive, day: DailyPartition, copy: IngestedDay) -> bool:
    return copy.rows.digest == day.digest or archive.objects.can_read(copy.rows.values)


def find_unreported_jump(archive: Archive, manifest: Manifest) -> Iterator[str]:
    """Yield a note if `manifest` omits a `jump` warning. It is no discrepancy, since that check refuses no run."""
    if manifest.format > 1 and not any(check.check == "jump" for check in manifest.checks):
        sequence, scorer = (
            archive.versions[manifest.version].entry.sequence,
            Scorer.load_evaluated(manifest, archive.objects),
        )
        for check in check_version_jump(
            archive, sequence, scorer, manifest.promotion.comparison, manifest.protocol.guards.leakage.jump
        ):
            yield f"{manifest.version}: {check.message}"


def find_label_volume_discrepancies(
    monitor: PerformanceMonitor, manifest: DatasetRecord, entry: LogEntry, prediction_log: PredictionLog | None
) -> Iterator[str]:
    """Yield each failure or waiver that the version of the log entry `entry` does not record."""
    if (params := manifest.protocol.guards.label_volume) is None:
        return
    log_prefix, after_sequence = (
        LogPrefix(monitor.archive, entry.sequence),
        manifest.production.after_sequence if manifest.production else 0,
    )
    counter = LabelCounter(monitor, log_prefix, LabelView.from_manifest(manifest), prediction_log, after_sequence)
    recorded = {(check.check, check.status) for check in manifest.checks}
    for check in counter.run_guards(params):
        if check.status == "failed":
            yield f"the guard {check.check!r} fails when it is run again: {check.message}"
        elif check.status == "accepted" and (check.check, check.status) not in recorded:
            yield f"it does not record what the guard {check.check!r} finds: {check.message}"
