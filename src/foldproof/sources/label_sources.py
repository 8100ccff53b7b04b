"""An opened label source, and the attribution of checks and errors to it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from foldproof.config.sections import LabelSource
from foldproof.exceptions import EmptySourceError, Refusal, UsageError
from foldproof.schemas.checks import Check
from foldproof.schemas.partitions import LabelSourceMember, LabelSourceRecord, get_member_file_name
from foldproof.sources.source import Source
from foldproof.storage.objects import ObjectStore


@dataclass(frozen=True, eq=False)
class OpenLabelSource:
    """A label source's settings and its files."""

    settings: LabelSource
    source: Source


@dataclass(frozen=True, eq=False)
class EmptyLabelSource:
    """A label source that exists but has no entry, with the `error` to raise if a run needs it."""

    settings: LabelSource
    parser_key: str
    error: EmptySourceError


@contextmanager
def attribute_errors(settings: LabelSource) -> Iterator[None]:
    """Prefix the message of a `Refusal` or `UsageError` in the block with the name of the label source."""
    try:
        yield
    except Refusal as refusal:
        refusal.args = refusal.findings = tuple(
            replace(finding, message=settings.prefix_name(finding.message)) for finding in refusal.findings
        )
        raise
    except UsageError as error:
        error.args = (settings.prefix_name(str(error)),)
        raise


def attribute_checks(checks: Iterable[Check], settings: LabelSource) -> list[Check]:
    """Prefix the message of each of `checks` with the name of the label source."""
    return [check.copy_with(message=settings.prefix_name(check.message)) for check in checks]


def store_label_sources(
    label_sources: Sequence[OpenLabelSource | EmptyLabelSource], objects: ObjectStore
) -> LabelSourceRecord:
    """Store the file statistics of `label_sources` in `objects`, and return their joint record."""
    files, members = [], []
    for opened in label_sources:
        name = opened.settings.name
        if isinstance(opened, EmptyLabelSource):
            assert name, "only one of several label sources may be empty"
            members.append(LabelSourceMember(name=name, parser_key=opened.parser_key))
            continue
        source = opened.source
        records = source.store_file_records(objects)
        if name is None:
            return LabelSourceRecord(parser_key=source.parser_key, sources=records, table_version=source.table_version)
        files += [record.copy_with(name=get_member_file_name(name, record.name)) for record in records]
        members.append(LabelSourceMember(name=name, parser_key=source.parser_key, table_version=source.table_version))
    return LabelSourceRecord(parser_key=members[0].parser_key, sources=files, members=members)
