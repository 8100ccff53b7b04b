"""Simulates daily label counts, and runs the label-volume guards on them without an archive."""

import numpy as np
from simulator import START, get_day

from foldproof.guards.label_volume import DailyCounts, LabelHistory, ScoredCounts, check_label_volume
from foldproof.schemas.base import Window
from foldproof.schemas.guard_parameters import LabelVolumeParams
from foldproof.schemas.releases import CURRENT_PROTOCOL

DAY_COUNT, ONSET, ROW_COUNT, ALERT_COUNT = 60, 45, 400, 15


def change_rate(before, after, start=ONSET, stop=DAY_COUNT):
    """Return a rate for each day: `after` from the index `start` to `stop`, and else `before`."""
    rates = np.full(DAY_COUNT, before, float)
    rates[start:stop] = after
    return rates


def draw_counts(*class_rates, row_count=ROW_COUNT, seed=0):
    """Draw daily counts, with one rate or array of rates for each rare class."""
    rng, rows = np.random.default_rng(seed), np.full(DAY_COUNT, row_count)
    rare = [rng.binomial(rows, rates) for rates in class_rates]
    return DailyCounts(START.toordinal() + np.arange(DAY_COUNT), rows, np.column_stack([rows - sum(rare), *rare]))


def list_failures(counts, scored=None, waivers=(), params=CURRENT_PROTOCOL.guards.label_volume):
    """Run the label-volume guards on `counts`, and return the failed checks."""
    names = ["none", "theft", "abuse"][: counts.class_counts.shape[1]]
    history = LabelHistory(counts, names, Window(first=START, last=get_day(DAY_COUNT - 1)), 0, waivers)
    return [check for check in check_label_volume(history, lambda: scored, params) if check.status == "failed"]


def draw_scored_counts(precision, other_rate, seed=0):
    """Return the counts of all rows, and the same split into alerts and other rows."""
    alerts = draw_counts(precision, row_count=ALERT_COUNT, seed=[seed, 1])
    others = draw_counts(other_rate, seed=[seed, 2])
    totals = DailyCounts(alerts.days, alerts.row_counts + others.row_counts, alerts.class_counts + others.class_counts)
    return totals, ScoredCounts(alerts, others)


def observe_finding(name, counts, scored=None):
    """Return a function that tells whether a protocol's guard `name` fails on these counts."""
    return lambda _, protocol: (
        name in [check.check for check in list_failures(counts, scored, params=protocol.guards.label_volume)]
    )


OTHER_PARAMS = LabelVolumeParams(
    alpha=1e-300,
    max_baseline_days=3,
    min_block_count=100,
    block_positive_count=1_000,
    min_drop_ratio=100,
    tolerated_drop_ratio=100,
    drop_spreads=100,
    spread_confidence=1 - 1e-15,
    surge_peak_count=1,
    surge_peak_fraction=1e-6,
    min_surge_positive_count=10_000,
    tolerated_surge_ratio=1_000,
    surge_spreads=100,
    surge_quantile=0.999,
    min_precision_ratio=1_000,
    censoring_alpha=1e-300,
    censoring_spreads=100,
    general_drop_alpha=1e-300,
)


def _list_effects():
    """Pair each parameter with a fault that the current value detects, and that of `OTHER_PARAMS` does not."""
    variation = np.resize([0.75, 1.25], DAY_COUNT)
    drop = observe_finding("label_volume", draw_counts(change_rate(0.05, 0.005) * variation))
    surge_rates = change_rate(0.05, 0.9, 50, 51) * np.resize([0.6, 1, 1.1, 1], DAY_COUNT)
    surge_rates[10:40:5] = 0.1
    surge = observe_finding("label_volume", draw_counts(surge_rates))
    two_surges = observe_finding(
        "label_volume", draw_counts(np.maximum(change_rate(0.05, 0.9, 50, 51), change_rate(0, 0.9, 20, 21)))
    )
    # The day that is the clearest peak has so many rows that a moderate rise outweighs the small corrupt day.
    row_counts = change_rate(400, 20_000, 20, 21).astype(int)
    row_counts[50] = 30
    peaks = draw_counts(np.maximum(change_rate(0.05, 1, 50, 51), change_rate(0, 0.15, 20, 21)), row_count=row_counts)
    censoring = observe_finding("censored_labels", *draw_scored_counts(change_rate(0.7, 0.1) * variation, 0.005))
    general_drop = draw_scored_counts(change_rate(0.7, 0.07), change_rate(0.02, 0.002))
    observers = {
        "surge_peak_count": observe_finding("label_volume", peaks),
        "surge_quantile": two_surges,
        "general_drop_alpha": observe_finding("label_volume", *general_drop),
        **dict.fromkeys(
            ["surge_peak_fraction", "min_surge_positive_count", "tolerated_surge_ratio", "surge_spreads"], surge
        ),
        **dict.fromkeys(["min_precision_ratio", "censoring_alpha", "censoring_spreads"], censoring),
    }
    for name, other in OTHER_PARAMS:
        expected = {getattr(CURRENT_PROTOCOL.guards.label_volume, name): True, other: False}
        yield f"guards.label_volume.{name}", (observers.get(name, drop), CURRENT_PROTOCOL, expected)


PARAMETER_EFFECTS = dict(_list_effects())
