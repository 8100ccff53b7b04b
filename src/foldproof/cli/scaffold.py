"""The `init` command, which generates a config."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from foldproof.cli import output
from foldproof.cli.output import Flag, Json, Repeated
from foldproof.exceptions import Finding, Refusal, UsageError, format_count, format_list

if TYPE_CHECKING:
    from foldproof.scaffold.inspection import Question


def init(
    data: str,
    /,
    *,
    label: str | None = None,
    label_delay: str | None = None,
    positive: Repeated = (),
    negative: Repeated = (),
    unresolved: Repeated = (),
    table: str | None = None,
    query: str | None = None,
    time: Repeated = (),
    id_column: Annotated[str | None, Parameter(name="--id")] = None,
    entity: str | None = None,
    weight: str | None = None,
    labels: str | None = None,
    labels_table: str | None = None,
    labels_id: str | None = None,
    labels_time: str | None = None,
    only_positives: Flag = False,
    absent: Literal["negative", "unknown"] | None = None,
    more_rows: Flag = False,
    time_format: str | None = None,
    time_unit: str | None = None,
    time_origin: str | None = None,
    infinity: Literal["missing"] | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    to: Path = Path("foldproof.toml"),
    json: Json = False,
) -> None:
    """Inspect the data and write a commented config for it.

    Args:
        data: A file, a directory, or a glob in quotes; on this machine, or like s3://bucket/days. Or a Delta
            table, a database's URL, or env:NAME for one in the environment.
        label: The column to predict; with --labels, the label source's outcome column.
        label_delay: How long a label takes to become final, like 7d or 0d. With --labels, inferred from its lags.
        positive: The label of the rare event, unless it is 1, true or yes. May be repeated.
        negative: A label that means no event. May be repeated.
        unresolved: A label that means not known yet. May be repeated.
        table: The database's table.
        query: A query to read instead of the table.
        time: The column with each row's time. Needed if several hold dates. Repeat it for a multi-column time.
        id_column: The column that is unique per row.
        entity: The column that identifies a row's subject, like a card.
        weight: The column that says how many rows each row represents, as in a table with sampled negatives.
        labels: A label source, for labels that arrive separately from the rows: a file, a directory or a glob.
        labels_table: The label source's table, in a database.
        labels_id: The label source's column with the rows' ids.
        labels_time: The label source's column that says when a label became known.
        only_positives: Treat every entry of the label source as a positive, regardless of its other columns.
        absent: The label of a row without an entry, if the label source has an outcome column.
        more_rows: The label source also covers rows that are not in DATA.
        time_format: The timestamp format, like %d/%m/%Y, if the data is ambiguous.
        time_unit: The unit of a numeric time: d, h, s, ms or us.
        time_origin: The day that the numeric time 0 represents. Default: 1970-01-01.
        infinity: Read infinite numbers as missing.
        encoding: The encoding of text files. Default: utf-8.
        decimal: The decimal mark, "." or ",", if the data is ambiguous.
        sheet: The sheet of a workbook that has several.
        to: The config to write. An existing file is never replaced.
    """
    from foldproof.scaffold.drafting import draft_config, read_headers
    from foldproof.scaffold.inspection import list_all_files
    from foldproof.scaffold.labels import LabelSourceOptions

    _require_absent(to)
    files = list_all_files(data, table, query)
    options = {"time_format": time_format, "time_unit": time_unit, "time_origin": time_origin, "infinity": infinity}
    options |= {"encoding": encoding, "decimal": decimal, "sheet": sheet}
    parsing_options = {key: value for key, value in options.items() if value is not None}
    label_options = None
    if labels := labels or (labels_table and data):
        label_files = list_all_files(labels, labels_table, None)
        label_options = LabelSourceOptions(
            labels, labels_table, label_files, labels_id, labels_time, label, only_positives, absent, more_rows
        )
    elif labels_id or labels_time or only_positives or absent or more_rows:
        raise UsageError("--labels-id, --labels-time, --only-positives, --absent and --more-rows need --labels SOURCE.")
    else:
        if label is None and sys.stdin.isatty():
            output.print_notice(f"Columns: {format_list(read_headers(files[0], parsing_options), max_items=60)}")
        label = label or _prompt_user("Which column is the label?", "--label COLUMN, or --labels SOURCE")
        label_delay = label_delay or _prompt_user(
            "How long until a label is final (like 7d, or 0d)?", "--label-delay 7d"
        )
    settings = {
        "table": table,
        "query": query,
        "time": time[0] if len(time) == 1 else list(time),
        "label": None if labels else label,
        "label_delay": label_delay,
        "positive": positive[0] if len(positive) == 1 else positive,
        "negative": negative,
        "unresolved": unresolved,
        "id": id_column,
        "entity": entity,
        "weight": weight,
        **parsing_options,
    }
    output.print_notice(
        "Reading the database" if table or query else f"Reading {format_count(len(files), 'distinct file')}"
    )
    try:
        provided_settings = {key: value for key, value in settings.items() if value}
        draft = draft_config(data, files, provided_settings, label_options, to, _resolve_question)
    except Refusal as refused:
        hint = Finding(
            "init", (), "No config was written. init takes such settings as options; see `foldproof init --help`."
        )
        findings = (
            [*refused.findings, hint] if "[data]" in str(refused) or "[labels]" in str(refused) else refused.findings
        )
        raise Refusal(*findings).with_private_detail(refused.private_detail) from None
    to.parent.mkdir(parents=True, exist_ok=True)
    # Reading the source and answering prompts can take minutes, in which the file may have been created.
    _require_absent(to)
    to.write_text(draft.text, encoding="utf-8")
    lines = [*draft.notes, f"Wrote {to}. Next: foldproof run {to}"]
    output.print_result(json, {"config": str(to), "notes": draft.notes}, [*lines])


def _require_absent(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} exists already. Remove it, or name another file with --to.")


def _resolve_question(question: "Question") -> str:
    """Return the user's answer to `question`. Without a terminal, return its default or raise `UsageError`."""
    if sys.stdin.isatty():
        output.print_notice(f"{question.context} {question.private_detail}".strip())
        return _prompt_user(question.text, question.options, question.default)
    if question.default is None:
        raise UsageError(f"{question.context} Give {question.options}.").with_private_detail(question.private_detail)
    return question.default


def _prompt_user(question: str, option: str, default: str | None = None) -> str:
    """Read the answer to `question` from standard input. Without an answer or `default`, ask for `option`."""
    print(f"{question} [{default}] " if default else f"{question} ", end="", file=sys.stderr, flush=True)
    if reply := sys.stdin.readline().strip() or default:
        return reply
    raise UsageError(f"There was no answer. Give {option}.")
