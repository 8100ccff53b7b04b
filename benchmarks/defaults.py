"""Measure the effect of each `[model]` default, on validation windows that precede the examples' test windows."""

import tempfile
from pathlib import Path

import numpy as np
from inputs import build_split_plan, load_example_settings

from foldproof.config.learners import DEFAULTS
from foldproof.data.encoding import fit_encoder
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.training import fit_job
from foldproof.schemas.fits import Candidate
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.system.processes import get_core_count

SETTINGS = {
    "depth 4, learning rate 0.1": DEFAULTS | {"max_bin": 256, "max_delta_step": 0},
    "and `max_bin = 1024`": DEFAULTS | {"max_delta_step": 0},
    "and `max_delta_step = 1` (the default)": DEFAULTS,
}


def main() -> None:
    """Print the mean average precision over eight folds for each of SETTINGS."""
    print("| settings | Handbook | flights |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        directory, plans = Path(name), []
        for data in ("handbook", "flights"):
            settings = load_example_settings(data, directory)
            settings["split"]["folds"] = 8
            plans.append(build_split_plan(settings, directory)[1])
        for title, params in SETTINGS.items():
            means = []
            for plan in plans:
                best = []
                for fold in plan.folds:
                    partition_cache = plan.dataset.partition_cache
                    encoder = partition_cache.objects.add_record(
                        fit_encoder(fold.train, plan.dataset.columns, CURRENT_PROTOCOL)
                    )
                    fits = [(Candidate(strategy="none"), params | {"learner": "xgboost"})]
                    job = FitJob.from_fold(fold, encoder, None, fits, CURRENT_PROTOCOL.fitting)
                    best.append(max(fit_job(job, partition_cache, get_core_count)[0].curve))
                means.append(f"{np.mean(best):.3f}")
            print(f"| {title} | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
