"""Opening of a run's source and its label sources."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import date

from foldproof.config import Config
from foldproof.config.label_sources import build_table_settings
from foldproof.config.sections import LabelSource
from foldproof.exceptions import EmptySourceError, UsageError, suggest_name
from foldproof.guards.freshness import get_newest_day
from foldproof.guards.quality import REFERENCE_LOOKBACK_DAYS
from foldproof.pipeline.cache import RunCache
from foldproof.pipeline.context import RunContext, RunRequest
from foldproof.pipeline.tolerance import create_label_tolerance, create_row_tolerance
from foldproof.schemas.quarantine import QuarantineParams
from foldproof.sources.files import SourceFile
from foldproof.sources.label_sources import EmptyLabelSource, OpenLabelSource, attribute_errors
from foldproof.sources.queries import RequestedDays
from foldproof.sources.resolver import SourceResolver
from foldproof.sources.source import Source, compute_parser_key


@dataclass(frozen=True, eq=False)
class SourceSnapshot:
    """A source as one run sees it, with the run's as-of date."""

    source: Source
    as_of: date
    # By name, the files of the label sources that were read in the same transaction as the rows.
    label_files: Mapping[str | None, list[SourceFile]] = field(default_factory=dict)


def open_source_snapshot(
    config: Config, request: RunRequest, run_cache: RunCache, max_cache_bytes: int, quarantine: QuarantineParams | None
) -> SourceSnapshot:
    """Open the configured source, or the frame of `request`, and determine the as-of date."""
    frames = _assign_label_frames(config, request.labels)
    with closing(_create_resolver(config, run_cache)) as resolver:
        files = resolver.list_files(config.data, RequestedDays(request.as_of, _get_required_days(config)), request.rows)
        source = Source(
            files,
            config.data,
            run_cache.load_file_statistics(compute_parser_key(config.data, config.inputs)),
            max_cache_bytes,
            config.inputs,
            create_row_tolerance(run_cache, quarantine),
        )
        as_of = request.as_of or get_newest_day(source)
        label_files = {}
        for settings in config.labels:
            if settings.source == config.data.source and (settings.table or settings.query):
                with suppress(EmptySourceError):  # `open_label_sources` lists it again
                    label_files[settings.name] = _list_label_files(resolver, config, settings, frames, as_of)
    return SourceSnapshot(source, as_of, label_files)


def open_label_sources(context: RunContext, snapshot: SourceSnapshot) -> list[OpenLabelSource | EmptyLabelSource]:
    """Open each label source, with the label files of `snapshot` if it has them."""
    config = context.config
    frames = _assign_label_frames(config, context.request.labels)
    file_lists: list[list[SourceFile] | EmptySourceError] = []
    with closing(_create_resolver(config, context.run_cache)) as resolver:
        for settings in config.labels:
            try:
                file_lists.append(
                    snapshot.label_files.get(settings.name)
                    or _list_label_files(resolver, config, settings, frames, snapshot.as_of)
                )
            except EmptySourceError as error:
                file_lists.append(error)
    return [
        _open_label_source(context, settings, files, snapshot.as_of)
        for settings, files in zip(config.labels, file_lists, strict=True)
    ]


def _open_label_source(
    context: RunContext, settings: LabelSource, files: list[SourceFile] | EmptySourceError, as_of: date
) -> OpenLabelSource | EmptyLabelSource:
    table_settings = build_table_settings(settings, context.config.data)
    parser_key = compute_parser_key(table_settings, ())
    if isinstance(files, EmptySourceError):
        return EmptyLabelSource(settings, parser_key, files)
    day_count = _get_required_days(context.config)
    first_day = date.fromordinal(max(1, as_of.toordinal() - day_count)) if day_count else date.min
    cached_statistics = context.run_cache.load_file_statistics(parser_key)
    tolerance = create_label_tolerance(
        context.run_cache, context.protocol.quarantine, table_settings, first_day, settings.name
    )
    try:
        with attribute_errors(settings):
            source = Source(
                files, table_settings, cached_statistics, context.partition_cache.max_bytes, tolerance=tolerance
            )
    except EmptySourceError as error:
        return EmptyLabelSource(settings, parser_key, error)
    return OpenLabelSource(settings, source)


def _assign_label_frames(config: Config, labels: object) -> Mapping[str | None, object]:
    """Return `labels`, the argument of `foldproof.run`, as frames by label source name."""
    if labels is None:
        return {}
    if not config.labels:
        raise UsageError("A frame of labels needs [labels] in the config, to say which column holds their time.")
    names = [settings.name for settings in config.labels]
    if not isinstance(labels, Mapping):
        if len(names) > 1:
            raise UsageError(f"The config has {len(names)} label sources, so pass labels={{{names[0]!r}: frame}}.")
        return {names[0]: labels}
    for name in labels:
        if name not in names:
            hint = suggest_name(str(name), map(str, names)) if names[0] else "Pass the frame itself."
            raise UsageError(f"labels: the config has no label source named {name!r}. {hint}")
    return labels


def _create_resolver(config: Config, run_cache: RunCache) -> SourceResolver:
    return SourceResolver(config.resolve_path("."), config.archive_location, run_cache.get_file_digests())


def _list_label_files(
    resolver: SourceResolver, config: Config, settings: LabelSource, frames: Mapping[str | None, object], as_of: date
) -> list[SourceFile]:
    """List the files of the label source `settings`. Entries after `as_of` determine whether a score is prospective."""
    requested = RequestedDays(as_of, _get_required_days(config), include_later=True)
    with attribute_errors(settings):
        return resolver.list_files(build_table_settings(settings, config.data), requested, frames.get(settings.name))


def _get_required_days(config: Config) -> int | None:
    """Return how many days before the as-of date a run can read, or None for all.

    They cover its splits, the lookback of window aggregations, and the reference days of data-quality checks.
    """
    split = config.split
    if split.train is None:
        return None
    windows = split.test + (split.folds + 1) * split.validation + split.train + 3 * config.data.label_delay
    return windows + config.lookback_days + REFERENCE_LOOKBACK_DAYS
