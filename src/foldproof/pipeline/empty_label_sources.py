"""The rule for a label source without any entry, such as a new review queue."""

from collections.abc import Sequence

from foldproof.config.label_sources import find_recorded_source, is_absent_negative
from foldproof.config.sections import LabelSource
from foldproof.exceptions import create_refusal
from foldproof.pipeline.context import RunContext
from foldproof.schemas.checks import Check
from foldproof.sources.label_sources import EmptyLabelSource, OpenLabelSource


def check_empty_sources(context: RunContext, sources: Sequence[OpenLabelSource | EmptyLabelSource]) -> list[Check]:
    """Warn about each empty one of `sources`. Refuse the run if it had entries, or if the others cannot replace it."""
    nonempty = [source.settings for source in sources if isinstance(source, OpenLabelSource)]
    checks = []
    for source in (source for source in sources if isinstance(source, EmptyLabelSource)):
        settings = source.settings
        if not nonempty:
            raise source.error
        if title := _find_last_dataset_with_entries(context, settings):
            advice = f"It had entries in {title}. Restore them, or remove the source from [[labels]]."
            raise create_refusal("vanished", f"{source.error} {advice}")
        if settings.absent_is_negative and not is_absent_negative(nonempty):
            advice = (
                'It is the only source with absent = "negative", so every row that the other sources omit would be '
                'a negative. Deliver its entries, or set absent = "unknown" for it.'
            )
            raise create_refusal("source", f"{source.error} {advice}")
        message = settings.prefix_name("It has no entry yet, so the labels come from the other sources.")
        context.log(message)
        checks.append(Check(check="labels", status="noted", message=message))
    return checks


def _find_last_dataset_with_entries(context: RunContext, settings: LabelSource) -> str | None:
    """Return the title of the last dataset that lists the source `settings`, unless the source was empty then."""
    for dataset in context.run_cache.iter_datasets():
        records = dataset.label_source.split_by_name() if dataset.label_source else {}
        recorded = find_recorded_source(settings, context.config.labels, dataset.settings) or settings
        if record := records.get(recorded.name):
            return dataset.title if record.sources else None
    return None
