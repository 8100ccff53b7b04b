"""Text output of `verify`, `trace`, `erase` and `diff`."""

from foldproof.archive.erasure import ErasureImpact
from foldproof.audit.diff import LabelDiff, LabelTransition, VersionDiff
from foldproof.audit.tracing import (
    EntityRow,
    LabelEntry,
    RowAppearance,
    RowDecision,
    RowIngestion,
    RowTrace,
    SyntheticRowTrace,
)
from foldproof.audit.version import CHECKS_NEEDING_VALUES, VerificationResult
from foldproof.exceptions import format_count, format_list
from foldproof.reporting.blocks import Block, Heading, Table


def format_verification(result: VerificationResult) -> list[Block]:
    """Format the result of `verify`."""
    title = {
        "verified": "Verified",
        "empty": "Nothing is verified, because the log has no entry",
        "partial": "Verification is incomplete",
        "failed": f"Verification failed, with {format_count(len(result.discrepancies), 'finding')}",
    }[result.status]
    blocks: list[Block] = [Heading(f"{title}: {result.archive}"), *_format_bullets(result.discrepancies)]
    scope = ", as far as it was checked" if result.status == "partial" else ""
    versions = format_count(len(result.versions), "version")
    conclusion = "" if result.discrepancies else f" The evidence of {versions} holds{scope}."
    entries = format_count(result.entries, "log entry", "log entries")
    blocks.append(f"Checked {entries} and {format_count(result.objects, 'file')}.{conclusion}")
    blocks += result.skipped_version_notes + result.replay_warnings
    if result.pruned:
        blocks.append(f"Pruned, so they can no longer be re-derived: {', '.join(result.pruned)}.")
    if result.erased:
        blocks.append(f"Checked without their values, some of which were erased: {', '.join(result.erased)}.")
    if result.replayed:
        blocks.append(f"Retrained to identical bytes: {format_list(result.replayed)}.")
    blocks += [f"Signed by {key}" for key in result.signers]
    if result.head and not result.discrepancies:
        blocks.append(f"Head: {result.head} (keep it elsewhere, and give it to --head or --since later)")
    blocks += [f"Break in the log at {location}" for location in result.breaks] + result.notes
    if result.leftovers:
        blocks.append(
            f"Files that the log does not reference, such as a crash leaves: {format_list(result.leftovers)}."
        )
    if result.not_checked:
        blocks += ["These checks need an export made `--with-data`:", *_format_bullets(result.not_checked)]
    return blocks


def format_row_trace(trace: RowTrace) -> list[Block]:
    """Format the ingestions, label history and roles of a real row."""
    blocks = [
        Heading("Ingestion"),
        *_format_ingestions(trace.arrivals),
        Heading("Label"),
        _format_label_history(trace.labels),
    ]
    for appearance in trace.versions:
        blocks += _format_appearance(appearance)
    return blocks if trace.versions else [*blocks, "It is in none of the versions that were searched."]


def format_entity_rows(rows: list[EntityRow], prediction_count: int) -> list[Block]:
    """Format the rows of one entity as a table, under a heading that also counts its signed predictions."""
    heading = Heading(f"The entity has {format_entity_counts(len(rows), prediction_count)}")
    lines = [[row.row, row.id or "-", format_list(row.versions, 3) or "none"] for row in rows]
    return [heading, Table(["row", "id", "in versions"], lines, 3)] if rows else [heading]


def format_entity_counts(row_count: int, prediction_count: int, store_entry_count: int = 0) -> str:
    """Format the nonzero counts of an entity's rows, signed predictions and online store entries."""
    parts = [format_count(row_count, "row")] if row_count or not (prediction_count or store_entry_count) else []
    if prediction_count:
        parts.append(format_count(prediction_count, "signed prediction"))
    if store_entry_count:
        parts.append(format_count(store_entry_count, "online store entry", "online store entries"))
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def format_erasure_impact(impact: ErasureImpact) -> list[Block]:
    """Format what erasing an entity would remove, and which checks it would make impossible."""
    summary = f"The entity has {format_entity_counts(impact.rows, impact.prediction_count, impact.store_entry_count)}."
    if impact.files:
        days = f"{format_count(impact.days, 'day')} and " if impact.days else ""
        summary += f" That affects {days}{format_count(impact.files, 'archived file')}."
    blocks: list[Block] = [f"{summary} Erasing cannot be undone, and later runs leave it out."]
    if impact.versions:
        subject = format_count(len(impact.versions), "version loses", "versions lose")
        blocks += [
            f"{subject} `lineage`, `--replay` and these checks permanently:",
            *_format_bullets(list(CHECKS_NEEDING_VALUES)),
        ]
        blocks.append(f"That is {', '.join(impact.versions)}. Every other check stays, and so does scoring.")
    return [*blocks, f"{format_count(impact.whole_versions, 'version stays', 'versions stay')} fully verifiable."]


def _format_ingestions(ingestions: list[RowIngestion]) -> list[Block]:
    if not ingestions:
        return ["No log entry records its ingestion. Those of format 1 never do."]
    rows = [
        [f"{ingestion.entry}", ingestion.time, ingestion.as_of, ingestion.row, ingestion.night]
        for ingestion in ingestions
    ]
    table = Table(["log entry", "time", "as of", "row", "run"], rows, text_columns=5)
    return [table, "A day is archived again when any of its rows changes."] if len(rows) > 1 else [table]


def _format_label_history(entries: list[LabelEntry]) -> Block:
    rows = [
        [entry.label or "(not known yet)", entry.label_time or "-", entry.first_in, entry.gone_in or "-"]
        for entry in entries
    ]
    headers = ["label", "label time", "first in", "removed in"]
    if any(entry.source for entry in entries):
        headers.append("source")
        rows = [[*row, entry.source or "-"] for row, entry in zip(rows, entries, strict=True)]
    return Table(headers, rows, len(headers)) if rows else "No version has an entry for it."


def _format_appearance(appearance: RowAppearance) -> list[Block]:
    rows = []
    for role in appearance.roles:
        children = format_list((f"synthetic:{number}" for number in role.parent_of), 3)
        label = f"{role.imputed.score:.3g}, from {role.imputed.version}" if role.imputed else role.label
        rows.append([role.fit, role.role, label or "-", children or "-", f"{role.votes_for:,}"])
    return [
        Heading(f"Version {appearance.version}: row {appearance.row}, from {appearance.source}"),
        *([_describe_decision(appearance.decision)] if appearance.decision else []),
        Table(["fit", "role", "label at the time", "parent of", "category votes"], rows, text_columns=4),
    ]


def _describe_decision(decision: RowDecision) -> str:
    status = "It was allowed in a control group"
    if decision.action == "block":
        status = "It was blocked, and is censored" if decision.censored else "It was blocked, and has a label entry"
    return (
        f"{status}; its propensity is {decision.propensity:.3g}. Its day has {decision.blocked_count:,} blocked, "
        f"{decision.censored_count:,} censored and {decision.control_count:,} control rows."
    )


def format_synthetic_trace(row: str, trace: SyntheticRowTrace) -> list[Block]:
    """Format the provenance of the synthetic `row`."""
    votes = [f"Its categories are the majority vote of {', '.join(trace.voters)}."] if trace.voters else []
    return [
        Heading(f"Version {trace.version}, {trace.fit}: {row}"),
        f"It lies at step {trace.step:.6g} from {trace.parent_a} towards {trace.parent_b}. "
        "It was used for training only.",
        *votes,
    ]


def _format_bullets(lines: list[str]) -> list[Block]:
    return [f"- {line}" for line in lines]


def format_diff(diff: VersionDiff) -> list[Block]:
    """Format the differences between two versions."""
    blocks: list[Block] = [f"The models are {'the same' if diff.same_model else 'different'}."]
    set_diffs = {
        "Days": diff.days,
        "Source files": diff.files,
        "Label files": diff.label_files,
        "Columns": diff.columns,
    }
    for title, names_by_change in set_diffs.items():
        lines = [
            f"{len(names):,} {change_type}: {format_list(names)}"
            for change_type, names in names_by_change.items()
            if names
        ]
        blocks += [Heading(title), *(lines or ["No change."])]
    blocks += [Heading("Labels"), *(_format_label_diff(diff.relabelled) or ["No change."])]
    changes = {
        "Label counts": diff.labels,
        "Settings": diff.settings,
        "Libraries": diff.libraries,
        "Scores of the evaluated models": diff.scores,
    }
    for title, changed in changes.items():
        rows = [
            [name, _format_diff_value(before), _format_diff_value(after)] for name, (before, after) in changed.items()
        ]
        blocks += [Heading(title), Table(["", *diff.versions], rows, 3) if rows else "No change."]
    return blocks


def _format_label_diff(label_diff: LabelDiff) -> list[str]:
    lines = [f"{transition.rows:,} {_describe_transition(transition)}" for transition in label_diff.moves]
    if label_diff.days:
        lines.append(f"On {format_count(len(label_diff.days), 'day')}: {format_list(label_diff.days)}")
    if label_diff.not_compared:
        lines.append(
            f"Not compared, since their rows changed and no ids are available: {format_list(label_diff.not_compared)}"
        )
    return lines


def _describe_transition(transition: LabelTransition) -> str:
    if transition.before is None:
        return f"newly labeled {transition.after}"
    if transition.after is None:
        return f"withdrawn, having been {transition.before}"
    return f"changed from {transition.before} to {transition.after}"


def _format_diff_value(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, dict):
        return ", ".join(f"{rows:,} of {label}" for label, rows in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
