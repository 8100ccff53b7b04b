"""Compare foldproof's SMOTENC with imbalanced-learn's on the flights, from encoded rows to synthetic rows."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from datetime import date
from pathlib import Path

import numpy as np
from imblearn.over_sampling import SMOTENC
from inputs import build_split_plan, encode_training_partition, load_example_settings
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from foldproof.data.encoding import EncodedPartition
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.oversampling import oversample
from foldproof.sampling.provenance import build_synthetic_rows
from foldproof.schemas.fits import Candidate


def sample_with_foldproof(encoded: EncodedPartition) -> int:
    """Balance the classes with foldproof's SMOTENC, and return the synthetic row count."""
    with threadpool_limits(1, "blas"):
        provenance = oversample(
            NeighborIndex(encoded), Candidate(strategy="smote", ratio="auto", k_neighbors=5), 42
        ).provenance
        return sum(len(rows) for rows, _ in build_synthetic_rows(provenance, encoded.minority, encoded.encoder))


def sample_with_imblearn(encoded: EncodedPartition) -> int:
    """Balance the classes with imbalanced-learn's SMOTENC, and return the synthetic row count."""
    rows = np.nan_to_num(np.concatenate([matrix for matrix, _ in encoded.iter_blocks()]), nan=-1)
    categorical = encoded.encoder.categorical
    rows[:, ~categorical] = StandardScaler().fit_transform(rows[:, ~categorical])
    synthetic, _ = SMOTENC(categorical.tolist(), random_state=42).fit_resample(rows, encoded.training.y)
    return len(synthetic) - len(rows)


def measure_sampler(sampler: Callable[[EncodedPartition], int], encoded: EncodedPartition) -> tuple[float, float, int]:
    """Return the median seconds of three calls, the peak megabytes, and the synthetic row count."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        synthetic = sampler(encoded)
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    sampler(encoded)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return float(np.median(seconds)), peak, synthetic


def encode_flights(directory: Path, extra_features: list[str]) -> EncodedPartition:
    """Encode the flights' training rows, with the example's features plus `extra_features`."""
    settings = load_example_settings("flights", directory)
    settings["data"]["features"] += extra_features
    settings["split"]["test"] = "1d"
    _, plan = build_split_plan(settings, directory, date(2014, 1, 1))
    encoded = encode_training_partition(plan)
    assert encoded.minority and list(encoded.iter_blocks())  # both samplers start from encoded rows
    return encoded


def main() -> None:
    """Print the time and memory of both samplers."""
    with tempfile.TemporaryDirectory() as directory:
        print("| sampler | rows | category levels | synthetic rows | seconds | peak MB |\n|---|--:|--:|--:|--:|--:|")
        seconds = []
        for name, sampler, extra_features in (
            ("imbalanced-learn", sample_with_imblearn, []),
            ("foldproof", sample_with_foldproof, []),
            ("foldproof", sample_with_foldproof, ["tailnum"]),
        ):
            encoded = encode_flights(Path(directory), extra_features)
            levels = sum(len(feature.vocabulary) for feature in encoded.encoder.features)
            elapsed, peak, synthetic = measure_sampler(sampler, encoded)
            seconds.append(elapsed)
            print(
                f"| {name} | {len(encoded.training.y):,} | {levels:,} | {synthetic:,} | {elapsed:.2f} | {peak:,.0f} |"
            )
        print(f"\nfoldproof is {seconds[0] / seconds[1]:.0f}x as fast.")


if __name__ == "__main__":
    main()
