"""Measure what racing costs: the evaluated model's average precision with and without it, in weekly runs."""

import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path
from statistics import fmean

from inputs import load_example_settings

from foldproof.config.loading import parse_config
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_pipeline
from foldproof.schemas.manifest import Manifest

# The name, training window, and first and last as-of date of each case.
CASES = [
    ("handbook", "7d", date(2018, 6, 19), date(2018, 8, 21)),
    ("handbook", "28d", date(2018, 7, 10), date(2018, 8, 21)),
    ("flights", "60d", date(2013, 4, 9), date(2013, 12, 31)),
]


def run_with_and_without_racing(settings: dict, directory: Path, as_of: date) -> list[Manifest]:
    """Return the manifests of a full search and of racing, which reuses its fits; or [] if either has no score."""
    manifests = []
    for race in (False, True):
        overrides = {"imbalance": {"race": race}, "archive": {"path": f"archive-{as_of}"}}
        outcome = run_pipeline(parse_config(settings | overrides, directory, "benchmark"), RunRequest(as_of))
        if not (outcome.manifest and outcome.manifest.evaluated.scores):
            print(f"{settings['name']} {as_of}: {outcome.message[:200]}", file=sys.stderr)
            return []
        manifests.append(outcome.manifest)
    return manifests


def main() -> None:
    """Print the fits saved and the change in score for each of CASES."""
    print(
        "| data | trains on | weeks | with eliminations | fold fits saved | other winner | mean change | worst | best |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, train, first, last in CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            settings = load_example_settings(name, Path(temporary_directory)) | {"split": {"train": train}}
            as_of_dates = (first + timedelta(days) for days in range(0, (last - first).days + 1, 7))
            pairs = [
                pair
                for as_of in as_of_dates
                if (pair := run_with_and_without_racing(settings, Path(temporary_directory), as_of))
            ]
        changes = [
            raced.evaluated.scores.average_precision - full.evaluated.scores.average_precision for full, raced in pairs
        ]
        in_full, in_race = (
            sum(len(fold.trials) for manifest in mode for fold in manifest.folds) for mode in zip(*pairs, strict=True)
        )
        eliminating_runs = sum(bool(raced.choice.eliminated) for _, raced in pairs)
        changed_winners = sum(full.evaluated.fit.candidate != raced.evaluated.fit.candidate for full, raced in pairs)
        print(
            f"| {name} | {train} | {len(pairs)} | {eliminating_runs} | {1 - in_race / in_full:.0%} | {changed_winners} "
            f"| {fmean(changes):+.4f} | {min(changes):+.4f} | {max(changes):+.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
