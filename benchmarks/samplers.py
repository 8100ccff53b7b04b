"""Time each sampler from encoded rows to sample provenance at `ratio = 0.3`, on small and large inputs."""

import tempfile
import time
import tomllib
from pathlib import Path

from inputs import build_split_plan, encode_training_partition, load_example_settings
from scale import Shape, write_simulated_project
from threadpoolctl import threadpool_limits

from foldproof.config.sections import SAMPLERS
from foldproof.data.encoding import EncodedPartition
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.oversampling import oversample
from foldproof.sampling.requests import SamplingError
from foldproof.schemas.fits import Candidate


def load_training_partition(name: str, directory: Path) -> EncodedPartition:
    """Return the encoded training rows of the simulated or real input `name`."""
    shapes = {"small": Shape(rows=10_000), "wide": Shape(rows=20_000, columns=200), "10% positive": Shape(rate=0.1)}
    if name in shapes:
        write_simulated_project(shapes[name], directory)
        settings = tomllib.loads((directory / "foldproof.toml").read_text())
    else:
        settings = load_example_settings(name, directory)
    plan = build_split_plan(settings, directory)[1]
    return encode_training_partition(plan)


def time_sampler(encoded: EncodedPartition, strategy: str) -> str:
    """Return the formatted seconds that `strategy` takes, marked "dropped" if it fails."""
    candidate = Candidate(
        strategy=strategy, ratio=0.3, k_neighbors=5, undersample=0.5 if strategy == "smote_under" else None
    )
    started, outcome = time.perf_counter(), ""
    try:
        oversample(NeighborIndex(encoded), candidate, 42)
    except SamplingError:
        outcome = ", dropped"
    return f"{time.perf_counter() - started:.2f}{outcome}"


def main() -> None:
    """Print each sampler's seconds for each input."""
    print(f"| input | rows | {' | '.join(f'`{name}`' for name in SAMPLERS)} |\n|---|--:|{'--:|' * len(SAMPLERS)}")
    for name in ("small", "wide", "10% positive", "handbook", "flights"):
        with tempfile.TemporaryDirectory() as directory, threadpool_limits(1, "blas"):
            encoded = load_training_partition(name, Path(directory))
            timings = [time_sampler(encoded, strategy) for strategy in SAMPLERS]
            print(f"| {name} | {len(encoded.training.y):,} | {' | '.join(timings)} |", flush=True)


if __name__ == "__main__":
    main()
