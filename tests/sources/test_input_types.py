"""Column types of Parquet and Excel files, and Parquet files inside Delta, Iceberg and Hudi tables."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from simulator import simulate_table

from foldproof.config.sections import ParsingOptions
from foldproof.exceptions import Refusal
from foldproof.sources.files import SourceFile, find_files
from foldproof.sources.reader import read_table

NOON = datetime(2024, 1, 20, 12)
BASE = {"id": [1, 2], "when": [NOON, NOON], "who": ["a", "b"], "event": [0, 1], "n": [1, 2]}


def write_with_column(project, name, values, **options):
    """Write a Parquet file with the column `name`. `values` is an array, or a table whose one field has metadata."""
    base = pa.table({header: column_values for header, column_values in BASE.items() if header != name})
    if isinstance(values, pa.Table):
        rows = base.append_column(values.field(0).with_name(name), values[0])
    else:
        rows = base.append_column(name, values)
    pq.write_table(rows, project.days / "a.parquet", **options)
    return project


def create_extension_table(values, name, settings=""):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": settings}
    return pa.table([values], pa.schema([pa.field("x", values.type, metadata=metadata)]))


@pytest.mark.parametrize(
    ("zone", "stored_as", "options"),
    [
        ("America/New_York", "UTC", {"use_deprecated_int96_timestamps": True, "store_schema": False}),
        ("America/New_York", "Asia/Tokyo", {"use_deprecated_int96_timestamps": True}),
        ("America/New_York", None, {"use_deprecated_int96_timestamps": True}),
        ("Asia/Kolkata", "+05:30", {}),
        ("Asia/Kolkata", "-08:00", {}),
        ("Asia/Kolkata", "Europe/Berlin", {}),
    ],
)
def test_zoned_parquet_timestamps_give_same_partitions_as_csv(project, zone, stored_as, options):
    frame = simulate_table(days=4, rows=30)
    expected = project.set(data={"timezone": zone}).write(frame).get_digests()
    (project.days / "all.csv").unlink()
    times = frame["when"].to_arrow()
    if stored_as:
        times = frame["when"].dt.replace_time_zone(zone).to_arrow().cast(pa.timestamp("us", stored_as))
    pq.write_table(frame.drop("when").to_arrow().append_column("when", times), project.days / "a.parquet", **options)
    assert project.get_digests() == expected


SUPPORTED_TYPES = {
    "json": (pa.array(['{"a": 1}', None], pa.json_()), ['{"a": 1}', None]),
    "uuid": (pa.array([uuid.UUID(int=7).bytes, None], pa.uuid()), [str(uuid.UUID(int=7)), None]),
    "bool8": (pa.array([2, 0], pa.int8()).cast(pa.bool8()), [1, 0]),
    "period": (pa.array(pd.PeriodIndex(["2024Q1", None], freq="Q").array), ["2024Q1", None]),
    "float16": (pa.array(np.array([0.5, 2], np.float16)), [0.5, 2]),
    "uint64": (pa.array([2**63, 0], pa.uint64()), [2**63, 0]),
    "decimal32": (pa.array([Decimal("1.50"), None], pa.decimal32(5, 2)), [1.5, None]),
    "decimal128": (pa.array([Decimal("1.50"), None], pa.decimal128(38, 2)), [1.5, None]),
    "decimal256": (pa.array([Decimal("1.50"), 0], pa.decimal256(76, 38)), [1.5, 0]),
    "dictionary": (pa.array(["x", None]).dictionary_encode(), ["x", None]),
    "string_view": (pa.array(["x", "y"], pa.string_view()), ["x", "y"]),
    "date64": (pa.array([NOON.date(), None], pa.date64()), ["2024-01-20", None]),
    "time": (pa.array([time(9), None], pa.time32("s")), ["09:00:00", None]),
    "unknown zone": (pa.array([0, None], pa.timestamp("ms", "Mars/Base")), ["1970-01-01 00:00:00.000+00:00", None]),
    "infinite date": (pa.array([0, 2**31 - 1], pa.date32()), ["1970-01-01", "beyond the calendar"]),
}
UNSUPPORTED_TYPES = {
    "interval": pa.array(pd.interval_range(0, 2).array),
    "duration": pa.array([timedelta(1)] * 2),
    "binary": pa.array([b"\xff", b"a"]),
    "fixed binary": pa.array([b"\xff", b"a"], pa.binary(1)),
    "list": pa.array([[NOON]] * 2, pa.list_(pa.timestamp("s", "+05:30"))),
    "struct": pa.array([{"a": NOON}] * 2),
    "map": pa.array([[("a", 1)]] * 2, pa.map_(pa.string(), pa.int8())),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2))),
    "geometry": create_extension_table(pa.array([b"\x01", b"\x02"]), "geoarrow.wkb"),
    "custom extension": create_extension_table(pa.array([1, 2]), "acme.money"),
}


@pytest.mark.parametrize("kind", SUPPORTED_TYPES)
def test_parquet_type_reads_as_its_value(project, kind):
    values, expected = SUPPORTED_TYPES[kind]
    assert write_with_column(project, "x", values).read_rows()["x:x"].to_list() == expected


@pytest.mark.parametrize("kind", UNSUPPORTED_TYPES)
def test_parquet_type_is_refused_by_name_unless_excluded(project, kind):
    for role in ("id", "when", "who", "event", "x"):
        with pytest.raises(Refusal, match=f"column '{role}'.*no numbers or categories"):
            write_with_column(
                project, role, UNSUPPORTED_TYPES[kind], use_deprecated_int96_timestamps=kind == "struct"
            ).read_rows()
    assert project.set(data={"exclude": "x"}).read_rows()["x:n"].to_list() == [1, 2]


def test_uuid_column_is_accepted_as_id(project):
    ids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    assert write_with_column(project, "id", pa.array(ids)).read_rows()["id"].to_list() == list(map(str, ids))


def test_daily_period_column_is_accepted_as_time(project):
    days = create_extension_table(pa.array([19742, 19743]), "pandas.period", '{"freq": "D"}')
    assert list(write_with_column(project, "when", days).get_digests()) == [date(2024, 1, 20), date(2024, 1, 21)]


@pytest.mark.parametrize("last", [2**63 - 1, -(2**63) + 1, datetime(9999, 12, 31, 23, tzinfo=UTC)])
def test_out_of_range_time_is_refused(project, last):
    times = pa.concat_arrays([pa.array([value], pa.timestamp("us", "UTC")) for value in (NOON, last)])
    with pytest.raises(Refusal, match=r"row 2, column 'when': (not a date|the year is not)"):
        write_with_column(project.set(data={"timezone": "Asia/Tokyo"}), "when", times).read_rows()


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", None])
def test_parquet_encoding_and_row_groups_do_not_change_partitions(project, encoding):
    frame = simulate_table(days=5, rows=500).with_columns(pl.col("who").cast(pl.String))
    expected = project.write(frame).get_digests()
    (project.days / "all.csv").unlink()
    options = {"use_dictionary": False, "column_encoding": {"who": encoding, "shop": encoding}} if encoding else {}
    pq.write_table(frame.to_arrow(), project.days / "a.parquet", row_group_size=1_100, **options)
    pq.write_table(frame.clear().to_arrow(), project.days / "no rows.parquet")
    assert project.get_digests() == expected


def test_parquet_with_any_byte_of_its_footer_changed_is_read_or_refused(project):
    path = write_with_column(project, "x", pa.array(["a", None]), store_schema=False).days / "a.parquet"
    content, refused = path.read_bytes(), 0
    for offset in range(len(content) - pq.read_metadata(path).serialized_size - 8, len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 2]) + content[offset + 1 :])
        try:
            read_table(SourceFile.from_path(path), ParsingOptions())
        except Refusal:
            refused += 1
    assert refused > 50


ERRORS = ["#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!", "#GETTING_DATA"]


@pytest.mark.parametrize("error", ERRORS)
def test_excel_error_is_refused_in_any_column_that_is_used(project, error):
    columns = BASE | {"when": ["2024-01-20"] * 2, "shop": ["x", "y"], "note": ["x", "y"]}
    project.set(data={"exclude": "note"})
    for column_index, header in enumerate(columns):
        with xlsxwriter.Workbook(project.days / "a.xlsx") as book:
            sheet = book.add_worksheet()
            for index, (name, column_values) in enumerate(columns.items()):
                sheet.write_column(1, index, [name, column_values[0], None, column_values[1]])
            sheet.write_formula(4, column_index, "=1/0", None, error)
        if header == "note":
            assert project.read_rows().height == 2
        else:
            with pytest.raises(Refusal, match=f"a.xlsx, row 5, column '{header}': a spreadsheet's error"):
                project.read_rows()


MARKERS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-5f2c9d0e-1b7a-4c7e-9a55-0c1d2e3f4a5b.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}
SOURCES_WITH_TABLE_FILES = [
    "lake/sales",
    "lake",
    "lake/sales/data",
    "lake/sales/data/a.parquet",
    "lake/*/data/*.parquet",
    "**/*.parquet",
]


def create_data_lake(directory, marker):
    for name in (f"lake/sales/{marker}", "lake/sales/data/a.parquet", "lake/plain/a.parquet", "lake/metadata/a.json"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


@pytest.mark.parametrize("kind", MARKERS)
def test_local_files_of_table_format_are_refused(tmp_path, kind):
    create_data_lake(tmp_path, MARKERS[kind])
    (tmp_path / "link").symlink_to(tmp_path / "lake/sales/data")
    for source in [*SOURCES_WITH_TABLE_FILES, "link"]:
        with pytest.raises(Refusal, match=f"the {kind} table 'sales'"):
            find_files(source, tmp_path)
    assert len(find_files("lake/plain", tmp_path)) == 1


@pytest.mark.parametrize("kind", MARKERS)
def test_s3_files_of_table_format_are_refused(tmp_path, store, kind):
    create_data_lake(tmp_path, MARKERS[kind])
    url = f"s3://team/{uuid.uuid4().hex}"
    store.files.put(f"{tmp_path}/", f"{url}/", recursive=True)
    for source in SOURCES_WITH_TABLE_FILES:
        with pytest.raises(Refusal, match=f"the {kind} table 'sales'"):
            find_files(f"{url}/{source}", tmp_path)
    assert len(find_files(f"{url}/lake/plain", tmp_path)) == 1
