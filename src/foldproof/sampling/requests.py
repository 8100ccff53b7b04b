"""The input, output and error types of a sampler."""

from dataclasses import dataclass

from foldproof.data.arrays import Floats, Indices
from foldproof.sampling.neighbor_index import NeighborIndex


class SamplingError(Exception):
    """The sampler cannot be applied to these rows. The message gives the reason."""


@dataclass(frozen=True)
class SamplerOutput:
    """The provenance of one class's synthetic rows, as indices among the rows of that class."""

    parent_a: Indices
    parent_b: Indices
    step: Floats
    neighbor_indices: Indices


@dataclass(frozen=True)
class SamplingRequest:
    """A request for `sample_count` synthetic rows of the class `label`, using `k` neighbors."""

    neighbor_index: NeighborIndex
    label: int
    sample_count: int
    k: int
    seed: int
