"""The result of the collinearity check on a small table with synthetic rows between its positives."""

import numpy as np
import polars as pl

from foldproof.guards.collinearity import CollinearRows
from foldproof.guards.pre_split import WindowMasks, create_collinearity_check
from foldproof.schemas.releases import CURRENT_PROTOCOL


def check_interpolated_table(
    training_synthetic_count, test_synthetic_count, decimals=15, limits=CURRENT_PROTOCOL.guards
):
    """Run the collinearity check on 300 real positives (the last 90 are scored) and rows interpolated between them."""
    rng = np.random.default_rng(0)
    real, negatives = rng.normal(0, 0.4, (300, 6)), rng.normal(0, 0.4, (2000, 6))
    nearest = np.linalg.norm(real[:, None] - real, axis=2).argsort(axis=1)[:, 1]
    synthetic = real + rng.uniform(0.2, 0.8, (300, 1)) * (real[nearest] - real)
    training = rng.permutation(np.vstack([real[:210], synthetic[:training_synthetic_count]]))
    test = rng.permutation(np.vstack([real[210:], synthetic[100 : 100 + test_synthetic_count]]))
    values = pl.DataFrame(np.vstack([training, test, negatives]).round(decimals), orient="row")
    y = (np.arange(values.height) < len(training) + len(test)).astype(int)
    windows = WindowMasks({"test": (y > 0) & (np.arange(len(y)) >= len(training))}, y > 0)
    return create_collinearity_check(
        CollinearRows(values, y, windows.scored_anywhere, limits.oversampling_search), windows, limits
    )
