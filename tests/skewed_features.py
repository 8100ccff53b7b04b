"""Simulated served and offline feature values, and the effect of each parameter of `serving_skew` on them."""

import numpy as np

from foldproof.monitoring.skew import compare_features, summarize_differences
from foldproof.monitoring.skew_findings import check_serving_skew
from foldproof.schemas.partitions import Column
from foldproof.schemas.protocol import SkewParams
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.schemas.serving import SkewMetrics

OTHER_SKEW_PARAMS = SkewParams(
    relative_tolerance=0.5,
    material_deviations=50,
    min_rows=500,
    max_input_fraction=0.5,
    max_history_fraction=0.5,
    max_expired_fraction=0.5,
)


def check_scaled_feature(field, row_count, factor, params=CURRENT_PROTOCOL.skew, lacked_labels=False, kind="number"):
    """Return the check of 1,000 rows, in `row_count` of which the served value is `factor` times the offline one."""
    offline = np.linspace(200, 100, 1_000)[:, None]
    served = offline.copy()
    served[:row_count] *= factor
    feature = Column(field=field, name="feature", kind=kind)
    differences = compare_features([feature], served, offline, np.full(1_000, lacked_labels), params)
    mismatch_count = differences[0].is_mismatch.sum()
    metrics = SkewMetrics(
        compared_count=1_000, mismatch_count=mismatch_count, features=summarize_differences(differences)
    )
    return check_serving_skew(metrics, params)[0]


def _raises_alarm(field, row_count):
    return lambda _, protocol: check_scaled_feature(field, row_count, 1.1, protocol.skew).is_alarm


def _raises_expiry_alarm(_, protocol):
    metrics = SkewMetrics(compared_count=80, undelivered_count=20, expired_count=20)
    return check_serving_skew(metrics, protocol.skew)[0].is_alarm


SKEW_EFFECTS = {
    f"skew.{name}": (
        observe,
        CURRENT_PROTOCOL,
        {getattr(CURRENT_PROTOCOL.skew, name): True, getattr(OTHER_SKEW_PARAMS, name): False},
    )
    for name, observe in {
        "relative_tolerance": _raises_alarm("x:amount", 100),
        "material_deviations": _raises_alarm("x:amount", 100),
        "min_rows": _raises_alarm("x:amount", 100),
        "max_input_fraction": _raises_alarm("x:amount", 100),
        "max_history_fraction": _raises_alarm("h:rows/card/24", 100),
        "max_expired_fraction": _raises_expiry_alarm,
    }.items()
}
