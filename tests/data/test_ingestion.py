"""Tests of ingestion: typed daily partitions, label classes and deduplication."""

import shutil
from datetime import date, datetime

import polars as pl
import pytest
from simulator import DAY, get_day, learn_project_classes, set_where, simulate_table

from foldproof.exceptions import Refusal, UsageError

ROWS = simulate_table(days=3, rows=40)


def test_csv_and_parquet_give_equal_partitions(project):
    from_csv = project.write(ROWS, daily=True).get_digests()
    rows = project.read_rows()
    assert project.write(ROWS, "parquet").get_digests() == from_csv
    assert rows["x:amount"].to_list() == ROWS["amount"].to_list()
    assert rows["x:patchy"].to_list() == ROWS["patchy"].to_list()
    assert rows["x:flag"].to_list() == ROWS["flag"].cast(pl.Float64).to_list()
    assert rows["x:shop"].to_list() == ROWS["shop"].to_list()


def test_float32_parquet_equals_csv(project):
    float32_rows = ROWS.cast({"signal": pl.Float32})
    assert project.write(float32_rows, "parquet").get_digests() == project.write(float32_rows).get_digests()


def test_changed_value_changes_only_its_partition_digest(project):
    before = project.write(ROWS).get_digests()
    after = project.write(ROWS.with_columns(set_where(pl.col("id") == ROWS["id"][50], "shop", "other"))).get_digests()
    assert [day for day in before if before[day] != after[day]] == [get_day(1)]


@pytest.mark.parametrize("source", ["days", "days/all.csv", "days/*.csv", "**/a*.csv"])
def test_source_accepts_file_directory_or_glob(project, source):
    assert project.write(ROWS).set(data={"source": source}).read_rows().height == ROWS.height


@pytest.mark.parametrize(
    ("negative", "positive", "setting"),
    [
        (0, 1, None),
        (-1, 1, None),
        ("no", "Yes", None),
        (False, True, None),
        ("ok", "Fraud", "fraud"),
        (1, 2, 2),
        (1, 0, 0),
    ],
)
def test_binary_labels_map_to_classes(project, negative, positive, setting):
    project.write(ROWS.with_columns(pl.col("event").replace_strict({0: negative, 1: positive})))
    with project.set(data={"positive": setting}).ingest() as dataset:
        classes = learn_project_classes(dataset, project)
        y = [
            code
            for partition in dataset.days
            for code in dataset.partition_cache.read_labels(partition).get_snapshot(None).encode_classes(classes)
        ]
    assert y == ROWS["event"].to_list()


@pytest.mark.parametrize(("labels", "setting"), [(["ok", "fraud"], None), (["ok", "fraud", "pending"], "fraud")])
def test_ambiguous_positive_label_is_refused(project, labels, setting):
    project.write(ROWS.with_columns(event=pl.Series(labels * 60)[: ROWS.height])).set(data={"positive": setting})
    with project.ingest() as dataset, pytest.raises(Refusal, match="positive") as refusal:
        learn_project_classes(dataset, project)
    assert "'ok' in " in refusal.value.private_detail and "'ok'" not in str(refusal.value)


def test_row_without_a_label_is_kept_and_counted(project):
    with project.write(ROWS.with_columns(set_where(pl.int_range(pl.len()) < 7, "event", None))).ingest() as dataset:
        assert [(partition.row_count, partition.unlabeled_count) for partition in dataset.days] == [
            (40, 7),
            (40, 0),
            (40, 0),
        ]


@pytest.mark.parametrize("id_column", ["id", None])
def test_duplicate_file_counts_once(project, id_column):
    expected_digests = project.set(data={"id": id_column}).write(ROWS, daily=True).get_digests()
    shutil.copy(project.days / f"{get_day(0)}.csv", project.days / "again.csv")
    ROWS.filter(get_day(1) == DAY).reverse().write_parquet(project.days / "exported again.parquet")
    assert project.get_digests() == expected_digests


def test_overlapping_files_without_ids_are_refused(project):
    project.set(data={"id": None}).write(ROWS, daily=True)
    ROWS.filter(DAY.is_between(get_day(1), get_day(2))).write_csv(project.days / "two days again.csv")
    with pytest.raises(Refusal, match=r"Files overlap: \d+ rows would count twice.*two days again.csv, line"):
        project.get_digests()


def test_shards_with_chance_duplicates_are_kept(project):
    project.set(data={"id": None})
    coarse = simulate_table().select("shop", "flag", "event", "who", when=DAY).with_columns(who=pl.lit("all"))
    project.write(coarse.gather_every(2))
    coarse.gather_every(2, 1).write_csv(project.days / "other shard.csv")
    assert project.read_rows().height == coarse.height


@pytest.mark.parametrize("suffix", ["json", "txt", "JSON.gz"])
def test_day_with_only_unsupported_suffix_is_refused(project, suffix):
    expected_digests = project.write(ROWS, daily=True).get_digests()
    for file_name in (f"{get_day(1)}.{suffix}", f"schema.{suffix}"):
        (project.days / file_name).write_text("{}")
    assert project.get_digests() == expected_digests
    (project.days / f"{get_day(1)}.csv").unlink()
    with pytest.raises(Refusal, match=f"{get_day(1)}.{suffix} is named like"):
        project.get_digests()


@pytest.mark.parametrize(("period", "kind"), [(1_000, "number"), (20, "category")])
def test_column_kind_depends_on_leading_zero_frequency(project, period, kind):
    padded = (
        pl.when(pl.int_range(pl.len()) % period == 0).then(pl.lit("05")).otherwise(pl.col("amount").cast(pl.String))
    )
    with project.write(simulate_table().with_columns(amount=padded)).ingest() as dataset:
        assert [column.kind for column in dataset.columns if column.name == "amount"] == [kind]


def test_repeated_row_with_the_same_id_counts_once(project):
    expected_digests = project.write(ROWS).get_digests()
    pl.concat([ROWS[30:50], ROWS[45:46]]).write_csv(project.days / "overlap.csv")
    with project.ingest() as dataset:
        assert {partition.day: partition.digest for partition in dataset.days} == expected_digests
        assert sum(partition.duplicate_count for partition in dataset.days) == 21


def test_labeled_row_replaces_unlabeled_copy(project):
    expected_digests = project.write(ROWS).get_digests()
    ROWS[:10].with_columns(event=None).write_csv(project.days / "early.csv")
    with project.ingest() as dataset:
        assert {partition.day: partition.digest for partition in dataset.days} == expected_digests
        assert dataset.days[0].unlabeled_count == 0


@pytest.mark.parametrize("change", [pl.col("amount") + 1, pl.col("when").dt.offset_by("2d"), 1 - pl.col("event")])
def test_conflicting_id_error_names_both_files(project, change):
    project.write(ROWS)
    ROWS[5:6].with_columns(change.name.keep() if change.meta.output_name() == "literal" else change).write_csv(
        project.days / "other.csv"
    )
    with pytest.raises(Refusal) as refusal:
        project.read_rows()
    assert "all.csv" in str(refusal.value) and "other.csv" in str(refusal.value)
    assert str(ROWS["id"][5]) not in str(refusal.value)


def test_without_an_id_identical_rows_are_all_kept(project):
    project.set(data={"id": None}).write(pl.concat([ROWS, ROWS[:3], ROWS[:3]]))
    ROWS[:2].write_csv(project.days / "more.csv")
    assert project.read_rows().height == ROWS.height + 8


def test_partitions_use_configured_time_zone(project):
    times = ["2024-03-10T03:30:00Z", "2024-03-10T23:30:00-05:00", "2024-03-10 02:30:00"]
    project.write(ROWS[:3].with_columns(when=pl.Series(times))).set(data={"timezone": "America/New_York"})
    assert project.read_rows()["time"].to_list() == [
        datetime(2024, 3, 9, 22, 30),
        datetime(2024, 3, 10, 2, 30),
        datetime(2024, 3, 11, 0, 30),
    ]
    assert list(project.get_digests()) == [date(2024, 3, 9), date(2024, 3, 10), date(2024, 3, 11)]


def test_unknown_column_error_suggests_nearest_name(project):
    with pytest.raises(UsageError, match=r"exclude.*'amuont'. Did you mean 'amount'"):
        project.write(ROWS).set(data={"exclude": ["amuont"]}).read_rows()
