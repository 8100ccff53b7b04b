"""Steps that sign the predictions that the API served, compare them with the archived rows, and trim the store."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import date

import polars as pl

from foldproof.archive.erasure import load_erasures
from foldproof.archive.last_ingestion import find_last_ingestion
from foldproof.archive.online import GRACE_DAYS, may_have_online_store, open_online_store
from foldproof.archive.served import (
    PendingBatch,
    find_censoring_decisions,
    find_store_checkpoint,
    list_comparisons,
    list_pending_batches,
    read_deferred_sequences,
    translate_payload_errors,
    trim_online_store,
)
from foldproof.data.arrays import to_day_number
from foldproof.data.tombstones import nullify_rows, write_tombstones
from foldproof.exceptions import Damaged, Unavailable, UsageError, format_count
from foldproof.monitoring.performance import PerformanceMonitor, get_trailing_window
from foldproof.monitoring.prediction_log import LogPrefix, find_skipped_rows
from foldproof.monitoring.served_comparison import ServingComparer
from foldproof.monitoring.served_days import ServedDayBuilder, iter_matched_predictions
from foldproof.monitoring.served_tables import PUBLIC_COLUMNS, PredictionDecoder, ServedVersions
from foldproof.monitoring.skew_findings import check_serving_skew, list_skew_alarms
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.labels import LabeledDataset, get_champion_classes
from foldproof.pipeline.monitoring import PredictionLogOutput, attach_all_entries, find_newest_day
from foldproof.pipeline.runner import CheckedOutput
from foldproof.pipeline.source import SourceSnapshot
from foldproof.schemas.checks import ALARM_PREFIX, Check, list_findings
from foldproof.schemas.ingestion import IngestionRecord, PredictionLog, ServedDay
from foldproof.schemas.manifest import DatasetRecord
from foldproof.schemas.outcome import Outcome
from foldproof.schemas.quarantine import Quarantine
from foldproof.schemas.serving import (
    ONLINE_STORE,
    SERVING_CHECKS,
    SERVING_SKEW,
    ComparedDay,
    ServedBatch,
    ServingComparison,
    ServingRecord,
    StoreCheckpoint,
)
from foldproof.storage.online_store import LogState, OnlineStore


@dataclass(frozen=True)
class ServedOutput(CheckedOutput):
    """The serving record, which is None without an online store, and the prediction log with its served days."""

    record: ServingRecord | None
    prediction_log: PredictionLog | None


@dataclass(frozen=True, eq=False)
class _StoreContents:
    """The unsigned predictions of the online store, by version, and its new checkpoint."""

    checkpoint: StoreCheckpoint | None
    frames: dict[str, pl.DataFrame]
    checks: list[Check]
    has_erasures: bool = False


@dataclass(frozen=True, eq=False)
class SignedPredictions:
    """The serving record without its comparison, and the pending predictions. A backfill has no `comparer`."""

    record: ServingRecord | None
    store_checks: list[Check]
    comparer: ServingComparer | None = None
    pending: Sequence[PendingBatch] = ()


def sign_new_predictions(context: RunContext, snapshot: SourceSnapshot, labeled: LabeledDataset) -> SignedPredictions:
    """Sign the store's new predictions. This precedes the history features, which depend on their decisions."""
    archive, last_as_of = context.archive, _get_last_as_of(context)
    contents = _read_store(context, max(snapshot.as_of, last_as_of))
    if contents.checkpoint is None:
        return SignedPredictions(None, contents.checks)
    newest, after_sequence = find_newest_day(context, snapshot, labeled), max(archive.untrusted, default=0)
    # A backfill lacks the newest rows, and its labels and features are not those that serving had.
    if snapshot.as_of < last_as_of or context.protocol.skew is None:
        return SignedPredictions(_sign_predictions(context, contents, newest), contents.checks)

    comparer = ServingComparer(
        versions=ServedVersions(archive),
        partition_cache=context.partition_cache,
        entries=archive.log.entries[after_sequence:],
        as_of=snapshot.as_of,
        newest=newest,
        params=context.protocol.skew,
        grace_days=GRACE_DAYS,
        fields={},
        days=[ComparedDay(rows=day.drop_labels(), history=None) for day in labeled.dataset.days],
    )
    record = _sign_predictions(context, contents, newest, comparer)
    pending = [*_list_intact_pending_batches(context), *map(PendingBatch.from_batch, record.batches)]
    return SignedPredictions(record, contents.checks, comparer, pending)


def compare_predictions(
    context: RunContext,
    signed: SignedPredictions,
    labeled: LabeledDataset,
    logged: PredictionLogOutput,
    quarantine: Quarantine | None,
) -> ServedOutput:
    """Compare all pending predictions with the archived rows, and log their scores."""
    record, pending = signed.record, signed.pending
    if not (record and signed.comparer):
        return ServedOutput(record, logged.prediction_log, checks=signed.store_checks)
    comparer = replace(
        signed.comparer,
        fields={column.field: column.kind for column in labeled.dataset.features},
        days=[ComparedDay(rows=day.drop_labels(), history=day.history) for day in labeled.dataset.days],
        quarantined_days=quarantine.broken_days if quarantine else [],
    )
    result = comparer.compare(pending)
    comparison = ServingComparison(
        as_of=comparer.as_of,
        newest=comparer.newest,
        label_delay=context.config.data.label_delay,
        params=comparer.params,
        grace_days=GRACE_DAYS,
        after_sequence=max(context.archive.untrusted, default=0),
        fields=dict(comparer.fields),
        batches=[batch.batch for batch in pending],
        days=result.days,
        quarantined_days=list(comparer.quarantined_days),
        matches=context.objects.add_frame(result.matches),
        metrics=result.metrics,
    )
    matches = _flag_known_rows(context, labeled, comparison, result.matches, record.batches)
    comparison = comparison.copy_with(matches=context.objects.add_frame(matches))
    return ServedOutput(
        record.copy_with(comparison=comparison),
        _log_served_days(context, logged.prediction_log, comparison, matches),
        checks=[*signed.store_checks, *check_serving_skew(comparison.metrics, comparison.params)],
    )


def sign_predictions(context: RunContext) -> ServedOutput:
    """Sign the store's new predictions for an ingestion that was refused before it had rows to compare them with."""
    contents = _read_store(context, _get_last_as_of(context))
    record = _sign_predictions(context, contents, None) if contents.checkpoint else None
    return ServedOutput(record, None, checks=contents.checks)


def list_earlier_skew_alarms(context: RunContext, dataset: DatasetRecord, ingestion: IngestionRecord) -> list[Check]:
    """List the skew alarm of an earlier ingestion that `monitor` still shows, unless `dataset` has its own.

    A prediction is compared only once, so a run that follows an ingestion cannot raise that alarm again.
    """
    archive, params = context.archive, context.protocol.monitoring
    if params is None or any(check.check == SERVING_SKEW and check.is_alarm for check in dataset.checks):
        return []
    recent = get_trailing_window(dataset.as_of, params.recent_days)
    comparisons = list_comparisons(archive, archive.log.entries[max(archive.untrusted, default=0) :], recent.first)
    if ingestion.serving and ingestion.serving.comparison:
        comparisons.insert(0, ingestion.serving.comparison)
    return list_skew_alarms([comparison for comparison in comparisons if comparison.as_of in recent])


def trim_store(context: RunContext, served: ServedOutput | None, outcome: Outcome) -> Outcome:
    """Trim the online store after the commit, and return `outcome` with this ingestion's serving checks."""
    checks = served.checks if served else []
    if served and served.record and _find_connection_warning(checks) is None:
        try:
            if may_have_online_store(context.archive):
                with closing(open_online_store(context.archive)) as store:
                    deleted_count = trim_online_store(context.archive, store)
                context.log(f"Deleted {format_count(deleted_count, 'entry', 'entries')} from the online store")
        except (Unavailable, Damaged) as error:
            checks = [*checks, _create_warning(context, f"{error} The next ingestion trims the store.")]
    # The checks of an unchanged version are those of the run that published it.
    all_checks = [*(check for check in outcome.checks if check.check not in SERVING_CHECKS), *checks]
    if all_checks == list(outcome.checks) or not (checks or outcome.status == "unchanged"):
        return outcome
    findings = outcome.findings if outcome.status == "refused" else list_findings(all_checks)
    return replace(outcome, checks=all_checks, findings=findings)


def _get_last_as_of(context: RunContext) -> date:
    last_ingestion = find_last_ingestion(context.archive)
    return (last_ingestion and last_ingestion.as_of) or date.min


def _find_connection_warning(checks: Sequence[Check]) -> Check | None:
    return next((check for check in checks if check.check == ONLINE_STORE and not check.is_alarm), None)


def _create_warning(context: RunContext, message: str) -> Check:
    context.log(message)
    return Check(check=ONLINE_STORE, status="noted", message=message)


def _read_store(context: RunContext, as_of: date) -> _StoreContents:
    """Read the unsigned predictions. If the store cannot be read, keep the previous checkpoint and warn."""
    archive = context.archive
    previous = find_store_checkpoint(archive)
    try:
        if not may_have_online_store(archive):
            checkpoint, checks = _advance_checkpoint(previous, LogState("", 0, 0, 0), as_of, has_loss=False)
            return _StoreContents(checkpoint if previous else None, {}, checks)
        erasures = load_erasures(archive.log, context.config)
        with closing(open_online_store(archive)) as store:
            decoder = PredictionDecoder(ServedVersions(archive), context.config.data, erasures)
            return _read_predictions(context, store, decoder, previous, as_of)
    except (Unavailable, UsageError) as error:
        warning = _create_warning(context, f"{error} A later ingestion signs the predictions that were served.")
        return _StoreContents(previous, {}, [warning])


def _read_predictions(
    context: RunContext, store: OnlineStore, decoder: PredictionDecoder, previous: StoreCheckpoint | None, as_of: date
) -> _StoreContents:
    first_state = state = store.read(0, 1).state
    signed_sequence, deferred = 0, set[int]()
    if previous and previous.log_id == state.log_id:
        signed_sequence = previous.last_sequence
        with suppress(Damaged):
            deferred = read_deferred_sequences(context.archive, previous)
    parts: dict[str, list[pl.DataFrame]] = {}
    entry_count, has_loss_entry = 0, False
    # Signed entries are read too, since only their count shows whether any was lost.
    for state, entries in store.iter_pages():
        if (state.log_id, state.deleted_count) != (first_state.log_id, first_state.deleted_count):
            raise store.create_error("changed while it was being read.")
        entry_count += len(entries)
        unsigned = [entry for entry in entries if entry.sequence > signed_sequence or entry.sequence in deferred]
        has_loss_entry |= any(entry.kind == "loss" for entry in unsigned)
        with translate_payload_errors(store):
            decoded = decoder.decode([entry for entry in unsigned if entry.kind == "prediction"])
        for version, frame in decoded.items():
            parts.setdefault(version, []).append(frame)
    state = state._replace(has_lost_entries=state.has_lost_entries or entry_count < state.entry_count)
    checkpoint, checks = _advance_checkpoint(previous, state, as_of, has_loss=has_loss_entry)
    frames = {version: pl.concat(frames, how="diagonal_relaxed") for version, frames in parts.items()}
    return _StoreContents(checkpoint, frames, checks, bool(decoder.erasures))


def _advance_checkpoint(
    previous: StoreCheckpoint | None, state: LogState, as_of: date, *, has_loss: bool
) -> tuple[StoreCheckpoint, list[Check]]:
    """Return the checkpoint of `state`, with an alarm if it shows a loss that no ingestion has reported."""
    checkpoint = StoreCheckpoint(
        log_id=state.log_id, last_sequence=state.last_sequence, as_of=as_of, is_intact=not state.has_lost_entries
    )
    if previous and previous.last_sequence:
        has_loss |= state.log_id != previous.log_id
        if state.log_id in ("", previous.log_id) and state.last_sequence < previous.last_sequence:
            # The previous position stays, so that a replica that starts later detects the loss too.
            checkpoint = previous.copy_with(is_intact=False, deferred=None)
    if (checkpoint.is_intact and not has_loss) or (previous and not previous.is_intact):
        return checkpoint, []
    message = (
        f"{ALARM_PREFIX}the online store has lost entries, so predictions that were served may never be signed, and "
        "later rows may have been scored from a partial history. Check the store's persistence, and that the API and "
        "ingestion use the same store."
    )
    return checkpoint, [Check(check=ONLINE_STORE, status="noted", message=message)]


def _sign_predictions(
    context: RunContext, contents: _StoreContents, newest: date | None, comparer: ServingComparer | None = None
) -> ServingRecord:
    """Store the tables of the predictions in `contents`, with a tombstone for each row of an erased entity."""
    checkpoint, objects = contents.checkpoint, context.objects
    assert checkpoint
    batches, deferred = [], pl.DataFrame(schema={"sequence": pl.Int64})
    for version, frame in contents.frames.items():
        if contents.has_erasures:
            frame, is_deferred = _resolve_unknown_entities(version, frame, comparer)
            deferred = pl.concat([deferred, frame.filter(is_deferred).select("sequence")])
            if (frame := frame.filter(~is_deferred)).is_empty():
                continue
        values = write_tombstones(frame.drop(PUBLIC_COLUMNS, "erased"), frame["erased"])
        is_censoring = find_censoring_decisions(frame)
        ids = nullify_rows(values.select("id", "entity"), ~is_censoring)
        batches.append(
            ServedBatch(
                version=version,
                log_id=checkpoint.log_id,
                row_count=frame.height,
                newest=newest,
                decided_count=frame["blocked"].count() if "blocked" in frame.columns else 0,
                scores=objects.add_frame(frame.select(PUBLIC_COLUMNS)),
                values=objects.add_frame(values, "values"),
                ids=objects.add_frame(ids, "values") if is_censoring.any() else None,
            )
        )
    if deferred.height:
        checkpoint = checkpoint.copy_with(deferred=objects.add_frame(deferred))
    if batches:
        context.log(f"Signing {format_count(sum(batch.row_count for batch in batches), 'served prediction')}")
    return ServingRecord(checkpoint=checkpoint, batches=batches)


def _resolve_unknown_entities(
    version: str, frame: pl.DataFrame, comparer: ServingComparer | None
) -> tuple[pl.DataFrame, pl.Series]:
    """Return `frame`, and the mask of its predictions to sign later, for an archive that has an erasure.

    A row that was posted without its entity may be an erased entity's, until the archive holds it. If that does not
    happen within the grace period, it is marked as erased.
    """
    is_unknown = frame["entity"].is_null() & ~frame["erased"]
    if comparer is None or not is_unknown.any():
        return frame, is_unknown
    is_unknown.scatter(is_unknown.arg_true(), comparer.match_rows(version, frame.filter(is_unknown)).is_null())
    is_expired = is_unknown & (frame["day"] <= to_day_number(comparer.as_of) - comparer.grace_days)
    return frame.with_columns(erased=frame["erased"] | is_expired), is_unknown & ~is_expired


def _list_intact_pending_batches(context: RunContext) -> list[PendingBatch]:
    """List the pending batches. A corrupt table loses only its own predictions, and `verify` reports it."""
    with suppress(Damaged):
        pending = list_pending_batches(context.archive)
        return [batch for batch in pending if context.objects.is_intact(batch.batch.scores)]
    return []


def _flag_known_rows(
    context: RunContext,
    labeled: LabeledDataset,
    comparison: ServingComparison,
    matches: pl.DataFrame,
    new_batches: Sequence[ServedBatch],
) -> pl.DataFrame:
    """Return `matches` with the flags `known` and `skipped`."""
    if not comparison.days:
        return matches
    dataset, partition_cache = labeled.dataset, context.partition_cache
    matched_days = {day.rows.day for day in comparison.days}
    days = {day.day: day for day in dataset.days if day.day in matched_days}
    days |= attach_all_entries(context, labeled.sources, list(days.values()))
    known, skipped = matches["known"].clone(), matches["skipped"].clone()
    for matched in iter_matched_predictions(context.archive, comparison, matches):
        classes = get_champion_classes(context, matched.version, dataset, comparison.as_of)
        indices, is_new = matched.frame["match_index"], matched.batch in new_batches
        known.scatter(indices, matched.find_known_rows(days[matched.day.day], classes, partition_cache, is_new=is_new))
        is_skipped = find_skipped_rows(matched.version, classes, dataset.days, matched.day, partition_cache)
        skipped.scatter(indices, pl.Series(is_skipped).gather(matched.frame["position"]))
    return matches.with_columns(known, skipped)


def _log_served_days(
    context: RunContext, prediction_log: PredictionLog | None, comparison: ServingComparison, matches: pl.DataFrame
) -> PredictionLog | None:
    """Return `prediction_log` with the days for which `matches` have served scores."""
    archive, objects = context.archive, context.objects
    if not (archive.log.champion and context.protocol.monitoring):
        return prediction_log
    monitor, log_prefix = (
        PerformanceMonitor(archive, context.partition_cache),
        LogPrefix(archive, archive.log.next_sequence),
    )
    served_days = []
    with suppress(Damaged):  # corrupt scores raise the alarm `unwatched` in a later step
        served_days = [
            ServedDay(
                rows=tables.rows,
                scores=objects.add_frame(tables.scores),
                prospective=tables.prospective,
                champion=tables.champion,
                versions=tables.versions,
                origins=objects.add_frame(tables.origins),
            )
            for tables in ServedDayBuilder(monitor, log_prefix, prediction_log, comparison).iter_tables(matches)
        ]
    if not served_days:
        return prediction_log
    prediction_log = prediction_log or PredictionLog(champion=archive.log.champion, newest=comparison.newest, days=[])
    return prediction_log.copy_with(served_days=served_days)
