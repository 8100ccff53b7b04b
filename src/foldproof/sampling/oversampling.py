"""Application of a candidate's sampler to a training partition.

Some strategies then remove negatives, by undersampling or as Tomek links. A positive is never removed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from foldproof.data.arrays import Floats, Indices, RowKeys
from foldproof.data.encoding import EncodedPartition
from foldproof.exceptions import create_refusal, format_count
from foldproof.sampling.candidates import compute_synthetic_weights, plan_samples
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.sampling.neighbors import Points, find_nearest, find_radius_candidates
from foldproof.sampling.provenance import NO_NEIGHBOR, SampleProvenance, build_synthetic_rows
from foldproof.sampling.requests import SamplerOutput, SamplingError, SamplingRequest
from foldproof.schemas.fits import Candidate, SamplingRecord

MAX_SYNTHETIC_ROWS = 50_000_000


def select_undersampled_rows(neighbor_index: NeighborIndex, kept_fraction: float, seed: int) -> RowKeys:
    """Return the keys of the negatives that random undersampling removes, keeping `kept_fraction` of them."""
    from imblearn.under_sampling import RandomUnderSampler  # slow to load

    training = neighbor_index.encoded.training
    target_counts = {0: max(1, round(kept_fraction * training.counts.rows[0]))}
    sampler = RandomUnderSampler(sampling_strategy=target_counts, random_state=seed)
    sampler.fit_resample(np.zeros((len(training.y), 1)), training.y)
    return np.delete(training.rows, sampler.sample_indices_)


def find_tomek_links(neighbor_index: NeighborIndex, provenance: SampleProvenance) -> RowKeys:
    """Return the keys of the negatives that are mutual nearest neighbors with a real or synthetic positive.

    imbalanced-learn searches from every row. Only a positive that is nearer to a negative than to any other positive
    can be in a link, and after oversampling those are few.
    """
    encoded, training = neighbor_index.encoded, neighbor_index.encoded.training
    synthetic = [rows for rows, _ in build_synthetic_rows(provenance, encoded.minority, encoded.encoder)]
    positives = neighbor_index.values_to_points(np.concatenate([encoded.minority.values, *synthetic]), 1)
    negatives = Points.concat(
        [neighbor_index.matrix_to_points(matrix[y == 0], 1) for matrix, y in encoded.iter_blocks()]
    )
    to_next_positive = _compute_second_nearest_distance(positives, positives)
    candidates = find_radius_candidates(positives, negatives, to_next_positive)
    if not len(candidates) or len(negatives) < 2:
        return np.empty(0, np.int64)

    # Find the positives whose nearest row is a negative.
    nearest_negative, to_negative = _find_single_nearest(positives[candidates], negatives)
    is_nearest_negative = to_negative < to_next_positive[candidates]
    pairs = set(
        zip(candidates[is_nearest_negative].tolist(), nearest_negative[is_nearest_negative].tolist(), strict=True)
    )
    if not pairs:
        return np.empty(0, np.int64)

    # Keep the pairs in which that positive is also the negative's nearest row.
    candidate_negatives = np.unique(nearest_negative[is_nearest_negative])
    nearest_positive, to_positive = _find_single_nearest(negatives[candidate_negatives], positives)
    mutual = np.array(
        [pair in pairs for pair in zip(nearest_positive.tolist(), candidate_negatives.tolist(), strict=True)]
    )
    linked = candidate_negatives[
        mutual & (to_positive < _compute_second_nearest_distance(negatives[candidate_negatives], negatives))
    ]
    return np.asarray(training.rows[training.y == 0][linked])


def _compute_second_nearest_distance(members: Points, points: Points) -> Floats:
    """Return the squared distance from each of `members` to the nearest of `points` other than itself."""
    _, distances = find_nearest(members, points, 2)
    return distances[:, 1]


def _find_single_nearest(queries: Points, points: Points) -> tuple[Indices, Floats]:
    rows, distances = find_nearest(queries, points, 1)
    return rows[:, 0], distances[:, 0]


@dataclass(frozen=True, eq=False)
class OversampledPartition:
    """A training partition with the sample provenance of one candidate. It cannot become a holdout."""

    encoded: EncodedPartition
    candidate: Candidate
    provenance: SampleProvenance | None = None
    sampling: SamplingRecord | None = None


@dataclass(frozen=True)
class _SampledClass:
    k: int = 0
    draws: SamplerOutput | None = None
    note: str | None = None

    @property
    def generated_count(self) -> int:
        return len(self.draws.step) if self.draws else 0


def oversample(neighbor_index: NeighborIndex, candidate: Candidate, seed: int) -> OversampledPartition:
    """Apply the sampler of `candidate`. Raise `SamplingError` if rows are requested and none can be generated."""
    if not candidate.oversamples:
        return OversampledPartition(neighbor_index.encoded, candidate)
    training = neighbor_index.encoded.training
    oversampled = generate_samples(neighbor_index, candidate, plan_samples(training, candidate)[0], seed)
    assert oversampled.provenance is not None
    weights = compute_synthetic_weights(training, candidate, oversampled.provenance.parent_a)
    return replace(oversampled, provenance=replace(oversampled.provenance, weights=weights))


def generate_samples(
    neighbor_index: NeighborIndex, candidate: Candidate, requested: list[int], seed: int
) -> OversampledPartition:
    """Generate the provenance of `requested[label]` synthetic rows for each class, then remove any negatives."""
    encoded, names = neighbor_index.encoded, neighbor_index.encoded.training.classes.names
    if sum(requested) > MAX_SYNTHETIC_ROWS:
        problem = (
            f"{candidate.name} asks for {sum(requested):,} synthetic rows, and the limit is {MAX_SYNTHETIC_ROWS:,}."
        )
        raise create_refusal("limits", f"{problem} Lower `ratio` in [imbalance].")
    by_class = [
        _sample_class(neighbor_index, candidate, label, sample_count, seed)
        for label, sample_count in enumerate(requested)
    ]
    generated_counts = [sampled.generated_count for sampled in by_class]
    notes = _collect_notes(by_class, names) if any(requested) else ["the ratio is already met"]
    if any(requested) and not any(generated_counts):
        raise SamplingError("; ".join(notes))

    provenance = _merge_provenance(neighbor_index, by_class, candidate.k_neighbors or 0)
    if candidate.strategy == "smote_tomek":
        provenance = replace(provenance, removed=find_tomek_links(neighbor_index, provenance))
    elif candidate.undersample:
        provenance = replace(provenance, removed=select_undersampled_rows(neighbor_index, candidate.undersample, seed))
    sampling = SamplingRecord(
        variant=neighbor_index.variant,
        seed=seed,
        k_neighbors=[sampled.k for sampled in by_class],
        requested=requested,
        generated=generated_counts,
        removed=len(provenance.removed),
        notes=notes,
    )
    return OversampledPartition(encoded, candidate, provenance, sampling)


def _sample_class(
    neighbor_index: NeighborIndex, candidate: Candidate, label: int, sample_count: int, seed: int
) -> _SampledClass:
    """Run the sampler of `candidate` for class `label`. A failure is returned as a note."""
    # Imported here because imbalanced-learn is slow to load, and most runs generate no rows.
    from foldproof.sampling.imblearn_adapter import SAMPLERS

    if not sample_count:
        return _SampledClass()
    real_count, requested_k = neighbor_index.encoded.training.counts.rows[label], candidate.k_neighbors or 0
    k = max(0, min(requested_k, real_count - 1))
    if real_count < (2 if requested_k else 1):
        return _SampledClass(k, note=f"{format_count(real_count, 'row has', 'rows have')} no neighbors")
    try:
        draws = SAMPLERS[candidate.strategy](SamplingRequest(neighbor_index, label, sample_count, k, seed))
    except SamplingError as error:
        return _SampledClass(k, note=str(error))
    if k < requested_k:
        return _SampledClass(k, draws, f"k_neighbors lowered to {k}, for {real_count} rows")
    return _SampledClass(k, draws)


def _collect_notes(by_class: Sequence[_SampledClass], names: Sequence[str]) -> list[str]:
    notes = {name: sampled.note for name, sampled in zip(names, by_class, strict=True) if sampled.note is not None}
    if len(names) == 2:
        return list(notes.values())
    return [f"{name}: {note}" for name, note in notes.items()]


def _merge_provenance(neighbor_index: NeighborIndex, by_class: Sequence[_SampledClass], k: int) -> SampleProvenance:
    """Merge the sampler outputs of all classes, as indices among all positives."""
    positives = neighbor_index.encoded.minority.rows
    parents_a, parents_b, steps = [np.empty(0, np.intp)], [np.empty(0, np.intp)], [np.empty(0)]
    neighbor_indices = np.full((len(positives), k + 1), NO_NEIGHBOR)
    for label, sampled in enumerate(by_class):
        if draws := sampled.draws:
            members = neighbor_index.get_minority_indices(label)
            parents_a.append(members[draws.parent_a])
            parents_b.append(members[draws.parent_b])
            steps.append(draws.step)
            if neighbor_index.categorical.any():
                neighbor_indices[members, : draws.neighbor_indices.shape[1]] = members[draws.neighbor_indices]
    return SampleProvenance(
        positives, np.concatenate(parents_a), np.concatenate(parents_b), np.concatenate(steps), neighbor_indices
    )
