"""Steps that complete the quarantine once the labels are known, and enforce its limits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from foldproof.archive.ingestion_index import IngestionIndex
from foldproof.archive.quarantine import list_reported_items, list_trusted_entries, select_unreported_items
from foldproof.data.ingestion import Dataset
from foldproof.data.quarantine import Fault, add_entry_positives, find_unreadable_labels, withhold_labels
from foldproof.data.splits import learn_pre_test_classes
from foldproof.exceptions import Refusal
from foldproof.guards.quarantine import (
    ReferenceCounts,
    check_quarantine,
    create_fault_checks,
    find_withheld_days,
    mark_excess_days,
)
from foldproof.pipeline.context import RunContext
from foldproof.pipeline.ingestion import RunCalendar
from foldproof.pipeline.labels import LabeledDataset
from foldproof.pipeline.runner import CheckedOutput
from foldproof.schemas.partitions import Classes
from foldproof.schemas.quarantine import Quarantine, QuarantineError


@dataclass(frozen=True, eq=False)
class QuarantinedDataset:
    """The labeled dataset without the withheld labels, and the quarantine, which is None if there is no fault."""

    labeled: LabeledDataset
    quarantine: Quarantine | None
    private_detail: str = ""


def apply_quarantine(
    context: RunContext,
    calendar: RunCalendar,
    ingestion_index: IngestionIndex,
    labeled: LabeledDataset,
    faults: Sequence[Fault],
) -> QuarantinedDataset:
    """Combine the `faults` of the rows with those of the label source, and withhold the labels that they affect."""
    params, dataset, layout = context.protocol.quarantine, labeled.dataset, calendar.layout
    if labeled.source:
        faults = [
            *faults,
            *find_unreadable_labels(labeled.source, layout.span, ingestion_index.get_waiver_reasons("silence")),
        ]
    if not (faults and params):
        return QuarantinedDataset(labeled, None)
    entries, settings = labeled.quarantined_entries, context.config.label_settings
    items = [fault.item if entries is None else add_entry_positives(fault, entries, settings) for fault in faults]
    quarantine = Quarantine(items=mark_excess_days(items, [day.day for day in dataset.days], params))
    if label_days := quarantine.list_days("label_day"):
        classes = _learn_classes(context, calendar, dataset)
        withheld = find_withheld_days(label_days, dataset.days, context.partition_cache, classes, layout, params)
        quarantine, dataset = quarantine.copy_with(withheld_days=withheld), withhold_labels(dataset, withheld)
    private_detail = "\n".join(dict.fromkeys(fault.private_detail for fault in faults if fault.private_detail))
    return QuarantinedDataset(replace(labeled, dataset=dataset), quarantine, private_detail)


def enforce_quarantine(context: RunContext, calendar: RunCalendar, quarantined: QuarantinedDataset) -> CheckedOutput:
    """Refuse the run if the quarantine exceeds a limit.

    This follows prediction logging, so that the refused run still archives and scores its other new days.
    """
    quarantine, params, dataset = quarantined.quarantine, context.protocol.quarantine, quarantined.labeled.dataset
    if not (quarantine and params):
        return CheckedOutput(checks=[])
    reference = ReferenceCounts.from_days(dataset.days, _learn_classes(context, calendar, dataset), calendar.layout)
    checks = check_quarantine(quarantine, reference, params)
    if any(check.status == "failed" for check in checks):
        raise QuarantineError(checks, quarantine).with_private_detail(quarantined.private_detail)
    for check in checks:
        context.log(check.message)
    return CheckedOutput(checks=checks)


def refuse_new_faults(context: RunContext, quarantined: QuarantinedDataset) -> None:
    """Refuse the run if it is the first to see a fault, so that the owner is notified.

    This is the ingestion's last step, so serving and monitoring continue from its rows and labels.
    """
    if (quarantine := quarantined.quarantine) is None:
        return
    reported = list_reported_items(list_trusted_entries(context.archive))
    # Rows without a day are only counted, so those that were corrected since must not cover new ones.
    previous = next(context.run_cache.iter_datasets(), None)
    if not (previous and previous.quarantine and any(item.day is None for item in previous.quarantine.items)):
        reported = [item for item in reported if item.day]
    if unreported := select_unreported_items(quarantine.items, reported):
        checks = create_fault_checks(unreported, "Meanwhile it is quarantined, and later runs proceed without it.")
        raise QuarantineError(checks, quarantine).with_private_detail(quarantined.private_detail)


def _learn_classes(context: RunContext, calendar: RunCalendar, dataset: Dataset) -> Classes | None:
    # Invalid labels refuse the run in a later step.
    with suppress(Refusal):
        return learn_pre_test_classes(dataset, calendar.layout, context.config.label_settings)
    return None
