"""Tests of feature encoding: float32 precision, category normalization and reference statistics."""

from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from simulator import (
    DAY,
    START,
    Project,
    build_training_partition,
    get_day,
    learn_project_classes,
    set_where,
    simulate_table,
)

from foldproof.data.encoding import fit_encoder
from foldproof.data.partitions import TrainingPartition
from foldproof.sampling.neighbor_index import NeighborIndex
from foldproof.schemas.base import Window
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_1_PROTOCOL
from foldproof.serving.distribution import OutOfDistributionDetector

RANDOM = np.random.default_rng(0)
STEPS = RANDOM.integers(1_000, size=3_000) * 1.0
Y = [0, 0, 1] * 1_000


def encode_column(encoder, values):
    return encoder.transform(pl.DataFrame({"x:a": values}))[:, 0]


@pytest.mark.parametrize(
    "values",
    [
        4e12 + STEPS,
        -4e12 + STEPS / 4,
        np.where(STEPS < 200, -1, 4e12 + STEPS),
        np.where(STEPS < 2_970 / 3, 0, 4e12 + STEPS),
        RANDOM.integers(40, size=3_000) * 1e13 + STEPS,
        1.7e12 + np.sort(RANDOM.integers(90 * 86_400_000, size=3_000)),
        np.append(4e12 + STEPS[1:], 1e30),
        40.7 + STEPS * 1e-7,
    ],
    ids=["offset", "fractions", "sentinel", "mostly zero", "clusters", "epoch", "outlier", "fine"],
)
def test_encoding_preserves_order_beyond_float32_precision(tmp_path, values):
    distinct = np.unique(values)
    assert len(np.unique(distinct.astype(np.float32))) < len(distinct)
    assert (np.diff(encode_column(build_training_partition(tmp_path, {"a": values}, Y).encoder, distinct)) > 0).all()


def test_ordinary_numbers_are_only_cast(tmp_path):
    columns = {"a": RANDOM.normal(size=3_000), "b": STEPS / 10 + 0.1 * RANDOM.integers(9, size=3_000), "c": STEPS * 1e9}
    [(encoded, _)] = build_training_partition(tmp_path, columns, Y).iter_blocks()
    np.testing.assert_array_equal(encoded, np.column_stack(list(columns.values())).astype(np.float32))


def test_large_offset_does_not_change_neighbors(tmp_path):
    other = RANDOM.normal(size=3_000)
    baseline, offset = (
        NeighborIndex(build_training_partition(tmp_path / str(n), {"a": STEPS + n, "b": other}, Y)) for n in (0, 4e12)
    )
    np.testing.assert_array_equal(offset.find_class_neighbors(1, 5), baseline.find_class_neighbors(1, 5))
    assert (offset.find_global_neighbors(1, 5) == baseline.find_global_neighbors(1, 5)).mean() > 0.999


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        (["00501", "1e3", "2.50"], {"501": "00501", "1000": "1e3", "2.5": "2.50", "502": None}),
        (["00501", "501", "x"], {"501": "501", "00501": "00501", "0501": None}),
        (["Web", "web", "café"], {"web": "web", "Web": "Web", "WEB": None, "CAFE\u0301": "café"}),
        (["t", "f"], {"true": "t", "false": "f", "1": "t", "No": "f", "2": None}),
        (["Y", "N", "unknown"], {"true": "Y", "false": "N", "0": None}),
        (["M", "F"], {"f": "F", "N": None, "0": None}),
        (
            ["012345678901234567890", "x"],
            {"12345678901234567890": "012345678901234567890", "12345678901234567891": None},
        ),
    ],
)
def test_normalization_matches_only_unambiguous_categories(tmp_path, categories, expected):
    encoder = build_training_partition(
        tmp_path, {"a": [*categories, None] * 6}, [0, 1] * 3 * (len(categories) + 1)
    ).encoder
    decoded = encoder.decode(encode_column(encoder, list(expected))[:, None].astype(float))
    assert decoded["a"].to_list() == list(expected.values())


def test_truncated_categories_remain_distinct(tmp_path):
    texts = [f"{'x' * 95_000}{n}" for n in range(10)]
    encoder = build_training_partition(tmp_path, {"a": [*texts, "short", None] * 2}, [0, 1] * 12).encoder
    assert len(encoder.to_bytes()) < 2_000
    np.testing.assert_array_equal(encode_column(encoder, ["short", *texts, texts[0] + "!"]), [*range(11), np.nan])


@contextmanager
def open_training_partition(directory, rows):
    project = Project(directory).write(rows, "parquet")
    with project.ingest() as dataset:
        classes = learn_project_classes(dataset, project)
        yield (
            TrainingPartition(
                dataset.partition_cache, dataset.days, Window(first=START, last=get_day(30)), get_day(30), classes
            ),
            dataset.columns,
        )


def test_batch_similar_to_training_day_is_in_distribution(tmp_path):
    rows = simulate_table(days=6, rows=600).with_columns(
        set_where(get_day(3) == DAY, "signal", None),
        set_where(get_day(3) == DAY, "amount", pl.col("amount") * 100),
        batch=DAY.dt.strftime("batch %d"),
        sparse=pl.when(pl.col("id") % 200 == 0).then(1.0),
        seconds=(pl.col("when") - pl.col("when").dt.truncate("1d")).dt.total_seconds() ** 2,
    )
    with open_training_partition(tmp_path, rows) as (training, columns):
        encoder, [block] = fit_encoder(training, columns, CURRENT_PROTOCOL), training.iter_blocks()
    like_day_3 = block[1_800:1_900].with_columns(**{"x:batch": pl.lit("batch 31"), "x:sparse": None, "x:count": None})
    detector, raw_matrix = OutOfDistributionDetector(encoder), encoder.to_raw_matrix(like_day_3)
    assert [finding.columns for finding in detector.check_batch(raw_matrix, detector.flag_values(raw_matrix))] == [
        ("count",)
    ]


def test_encoding_1_has_no_knots_imputation_or_normalization(tmp_path):
    rows = simulate_table(days=2).select("id", "when", "who", "event", a=pl.col("count") + 4e12, b=pl.lit("web"))
    with open_training_partition(tmp_path, rows) as (training, columns):
        encoder = fit_encoder(training, columns, FORMAT_1_PROTOCOL)
    encoded = encoder.transform(pl.DataFrame({"x:a": [4e12 + 1, None], "x:b": ["web", "WEB"]}))
    np.testing.assert_array_equal(encoded, np.float32([[4e12, 0], [np.nan, np.nan]]))
