"""Generated keys, categories and label entries, and the results of the ingestion checks on them."""

from datetime import datetime, time
from types import SimpleNamespace

import numpy as np
import polars as pl
from simulator import get_day

from foldproof.config.sections import LabelSource
from foldproof.data.classes import match_classes
from foldproof.guards.label_source import check_unmatched_entries
from foldproof.guards.quality import QualityChecker
from foldproof.guards.quality_profiles import ENTITY, Profiler
from foldproof.schemas.base import Window
from foldproof.schemas.partitions import Classes, Column
from foldproof.schemas.releases import CURRENT_PROTOCOL

SPAN = Window(first=get_day(0), last=get_day(59))


def check_days(days, field=ENTITY, waivers=(), limits=CURRENT_PROTOCOL.ingestion):
    """Return the result for each list of values in `days`."""
    dates = [get_day(n) for n in range(len(days))]
    profiler = Profiler(dates, list(map(len, days)), [Column(field=field, name="value", kind="category")], [ENTITY])
    profiler.add_block(pl.DataFrame({field: [value for values in days for value in values]}), len(days))
    return list(QualityChecker(profiler.profiles, dates, waivers, limits).check_days())


def get_refusals(days, **options):
    """Map the index of each refused day to the metrics that block it."""
    results = enumerate(check_days(days, **options))
    return {
        index: [bound.rule for bound in result.blocking_violations]
        for index, result in results
        if result.blocking_violations
    }


def make_keys(key_count, row_count, day_count=20):
    """Return `day_count` lists of `row_count` keys, drawn from `key_count` distinct keys."""
    numbers = np.random.default_rng(0).integers(key_count, size=(day_count, row_count))
    return [[f"card-{number}" for number in row] for row in numbers]


def make_categories(fractions, row_count):
    """Return a list of `row_count` values for each of `fractions`, with that fraction equal to "group"."""
    counts = [round(fraction * row_count) for fraction in fractions]
    return [["group"] * count + ["single"] * (row_count - count) for count in counts]


def make_entries(daily_count, first_day=30, lag_days=1):
    """Return `daily_count` label entries a day from `first_day`, each reported `lag_days` after its row."""
    rows = [(datetime.combine(get_day(n), time()), get_day(n - lag_days)) for n in range(first_day, 60)] * daily_count
    return pl.DataFrame(rows, ["label_time", "day"], orient="row")


def get_status(matched, unmatched, limits=CURRENT_PROTOCOL.ingestion, **settings):
    """Return the status of the check for unmatched label entries."""
    return check_unmatched_entries(matched, unmatched, SPAN, LabelSource(time="reported", **settings), limits).status


FLAG = {"1": 1, "0": 0, "(no entry)": 0}
OUTCOMES = {"fraud": 1, "reversed": 0, "(no entry)": 0}


def match_codes(model_codes, codes, protocol=CURRENT_PROTOCOL, columns=(None, None)):
    """Match a model's label codes to the source's `codes`, and return the result, or None if they differ."""

    def make_classes(codes):
        return Classes(names=list(map(str, range(max(codes.values()) + 1))), codes=codes)

    model = SimpleNamespace(settings={"data": {"label": columns[0]}}, classes=make_classes(model_codes))
    classes = match_classes(model, columns[1], make_classes(codes), protocol)
    return classes and classes.codes


def refuses_unmatched_entries(_, protocol):
    return get_status(make_entries(95), make_entries(5), protocol.ingestion) == "failed"


def refuses_half_respelled_keys(_, protocol):
    *days, last = make_keys(400, 150)
    return bool(get_refusals([*days, [*last[:75], *map(str.upper, last[75:])]], limits=protocol.ingestion))


def refuses_respelled_keys(_, protocol):
    *days, last = make_keys(8, 100)
    return bool(get_refusals([*days, list(map(str.upper, last))], limits=protocol.ingestion))


def refuses_two_constant_days(_, protocol):
    days = make_categories([*np.linspace(0.05, 0.42, 15), 0, 0], 87)
    return bool(get_refusals(days, field="x:value", limits=protocol.ingestion))


INGESTION_EFFECTS = {
    "ingestion.max_unmatched_fraction": (refuses_unmatched_entries, CURRENT_PROTOCOL, {0.01: True, 0.2: False}),
    "ingestion.unmatched_alpha": (refuses_unmatched_entries, CURRENT_PROTOCOL, {1e-3: True, 1e-200: False}),
    "ingestion.min_key_overlap_ratio": (refuses_half_respelled_keys, CURRENT_PROTOCOL, {0.25: False, 0.9: True}),
    "ingestion.key_overlap_alpha": (refuses_respelled_keys, CURRENT_PROTOCOL, {1e-4: True, 1e-30: False}),
    "ingestion.min_effective_count": (refuses_two_constant_days, CURRENT_PROTOCOL, {10: False, 2: True}),
    "ingestion.min_constant_days": (refuses_two_constant_days, CURRENT_PROTOCOL, {3: False, 2: True}),
    "label_matching": (
        lambda _, protocol: bool(match_codes(FLAG, OUTCOMES, protocol)),
        CURRENT_PROTOCOL,
        {1: False, 2: True},
    ),
}
