"""Sharded fits on threads: together, the shards get exactly the rows of an unsharded fit."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from simulator import DAY, Project, get_day, replace_path, simulate_table

from foldproof.data.cache import PartitionCache
from foldproof.data.encoding import Encoder
from foldproof.data.partitions import Fold
from foldproof.exceptions import Damaged
from foldproof.modeling.collective import Shard, run_shards, start_local_group
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.training import fit_job, load_training_data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    """Return a version with three classes, undersampled rows, and two days whose labels all arrived late."""
    late = (
        pl.when(DAY.is_between(get_day(8), get_day(9)) & (pl.col("event") == 0) | (get_day(9) == DAY))
        .then(30)
        .otherwise(0)
    )
    frame = simulate_table(rows=200).with_columns(
        known=pl.col("when") + pl.duration(days=late), event=pl.col("event") * (1 + pl.col("flag"))
    )
    project = Project(tmp_path_factory.mktemp("shards") / "project").write(frame)
    project.set(data={"label_time": "known"}, imbalance={"strategies": ["smote_under", "class_weight"]})
    project.set(model={"n_estimators": None, "learning_rate": 0.5}).publish()
    return project.load_version()


def create_job(version, trial, shard_count):
    record = version.manifest.folds[0]
    trial_record = record.trials[trial]
    fits, fitting = [(trial_record.candidate, trial_record.settings)], version.manifest.protocol.fitting
    return FitJob.from_fold(version.get_fold(record), record.encoder, trial_record.lineage, fits, fitting).shard_across(
        shard_count
    )


def load_shards(version, job):
    """Return for each shard its labeled rows, the total row count, and the days whose values it read."""

    def load_shard(shard_index, group):
        cache = PartitionCache(version.partition_cache.objects)
        training = Fold.from_record(job.split_record, job.days, cache, job.classes).train
        with group.join(shard_index) if group else nullcontext():
            rows = load_training_data(
                job, training, cache.objects.read_record(job.encoder, Encoder), Shard(shard_index, job.shard_count)
            )
        table = np.concatenate([np.column_stack(batch) for batch in rows.batches()])
        assert len(table) == rows.row_count
        return (
            Counter(map(bytes, table)),
            rows.total_row_count,
            [day for day in job.days if day.values in cache._frames],
        )

    if job.shard_count == 1:
        return [load_shard(0, None)]
    with start_local_group(job.shard_count) as group, ThreadPoolExecutor(job.shard_count) as pool:
        return list(pool.map(load_shard, group.shard_indices, [group] * job.shard_count))


@pytest.mark.parametrize(("trial", "shard_count"), [(0, 2), (1, 3), (1, 7), (1, 12)])
def test_shards_partition_rows_and_days(version, shard_count, trial):
    [(unsharded, count, days)] = load_shards(version, create_job(version, trial, 1))
    parts = load_shards(version, create_job(version, trial, shard_count))
    assert sum((rows for rows, _, _ in parts), Counter()) == unsharded and {n for _, n, _ in parts} == {count}
    assert max(len(read) for _, _, read in parts) <= len(days) // shard_count + 2


@pytest.mark.parametrize(("trial", "shard_count", "core_count"), [(0, 2, 4), (1, 3, 3), (0, 8, 8)])
def test_sharded_fit_reproducibly_matches_unsharded_score(version, trial, shard_count, core_count, capfd):
    job, unsharded = create_job(version, trial, shard_count), version.manifest.folds[0].trials[trial]
    job = replace_path(job, "fitting.most_trees", 20)  # each tree level synchronizes all shards
    [first], [second] = (
        fit_job(job, version.partition_cache, lambda threads=threads: threads) for threads in (1, core_count)
    )
    assert first == second and (first.shard_count, first.validation_digest) == (
        shard_count,
        unsharded.validation_digest,
    )
    assert max(first.curve) == pytest.approx(max(unsharded.curve[:2]), abs=0.05)
    assert capfd.readouterr().out == "", "this would corrupt the output of `verify --replay --json`"


def test_failed_shard_raises_its_own_error(version):
    job = create_job(version, 1, 3)
    days = [job.days[0].copy_with(values=f"values/{'0' * 64}.parquet"), *job.days[1:]]
    with pytest.raises(Damaged, match="missing from the archive"):
        fit_job(job.copy_with(days=days), version.partition_cache, lambda: 1)


def test_blocked_shard_does_not_prevent_failure():
    released = threading.Event()

    def raise_memory_error(_should_stop):
        raise MemoryError

    with pytest.raises(MemoryError):
        run_shards([lambda _should_stop: released.wait(), raise_memory_error], lambda: False)
    released.set()
