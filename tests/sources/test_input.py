"""Files in real-world formats give the same daily partitions, or a refusal with the fault's location."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from simulator import DAY, Project, get_day, get_real_data_path, read_repaired_secom, set_where, simulate_table

from foldproof.exceptions import Refusal, UsageError
from foldproof.exceptions.disclosure import format_private_error

TABLE = simulate_table(days=16, rows=6, rate=0.3).with_columns(
    pl.col("id") + 2**60, pl.col("amount") * 128, zip=pl.format("0{}", "count"), **{"[1] €": pl.col("count") / 8}
)
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y"]
FILE_FORMATS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["csv", "tsv", "semicolons", "csv.gz", "parquet", "jsonl", "xlsx"]),
        "date": st.sampled_from(DATE_FORMATS),
        "offset": st.sampled_from([None, 0, 330, -480]),
        "labels": st.sampled_from([("0", "1"), ("0.0", "1.0"), ("false", "TRUE"), ("no", "Yes")]),
        "header": st.sampled_from([str, str.upper, " {} ".format]),
        "order": st.permutations(TABLE.columns),
        "missing": st.sampled_from(["", "NA", "None"]),
        "extras": st.sets(st.sampled_from(["bom", "crlf", "title", "blank", "empty", "quoted", "index", "grouped"])),
    }
)


def write_in_format(frame, path, file_format):
    """Write `frame` in `file_format`, with other libraries than those that read it where possible."""
    kind, extras = file_format["kind"], file_format["extras"]

    def format_value(name, value):
        if name == "when":
            if file_format["offset"] is not None:
                value = value.replace(tzinfo=UTC).astimezone(timezone(timedelta(minutes=file_format["offset"])))
            return value.strftime(f"{file_format['date']} %H:%M:%S%z").upper()
        if name == "event":
            return file_format["labels"][value]
        if value is None:
            return file_format["missing"] if name == "patchy" else ""
        if not isinstance(value, float):
            return str(value)
        text = f"{value:,}" if "grouped" in extras else repr(value)
        return text.translate(str.maketrans(",.", ".,")) if kind == "semicolons" else text

    header = [file_format["header"](name) for name in file_format["order"]]
    rows = [[format_value(name, row[name]) for name in file_format["order"]] for row in frame.iter_rows(named=True)]
    path = path.with_name(f"{path.name}.{'csv' if kind == 'semicolons' else kind}")
    if kind == "parquet":
        return pl.DataFrame(rows, header, orient="row").write_parquet(path)
    if kind == "jsonl":
        return path.write_text("\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows))
    if "index" in extras:
        header, rows = ["", *header], [[str(index), *row] for index, row in enumerate(rows)]
    title_rows = [["Daily export, as of today"], []] if "title" in extras else []
    blank_rows = [[]] * ("blank" in extras) + [[""] * len(header)] * ("empty" in extras)
    lines = [*title_rows, header, rows[0], *blank_rows, *rows[1:], *blank_rows]
    if kind == "xlsx":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            return [sheet.write_row(index, 0, line) for index, line in enumerate(lines)]
    text = io.StringIO("\ufeff" * ("bom" in extras))
    text.seek(0, io.SEEK_END)
    dialect = {
        "delimiter": {"tsv": "\t", "semicolons": ";"}.get(kind, ","),
        "lineterminator": "\r\n" if "crlf" in extras else "\n",
    }
    csv.writer(text, quoting=csv.QUOTE_ALL if "quoted" in extras else csv.QUOTE_MINIMAL, **dialect).writerows(lines)
    return path.write_bytes((gzip.compress if kind.endswith("gz") else bytes)(text.getvalue().encode()))


@pytest.fixture(scope="module")
def expected_digests(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("clean")).write(TABLE, "parquet").get_digests()


@settings(phases=[Phase.generate])
@given(st.lists(FILE_FORMATS, min_size=3, max_size=3))
def test_table_in_random_formats_gives_same_partitions(tmp_path_factory, expected_digests, parts):
    project = Project(tmp_path_factory.mktemp("forms"))
    for index, file_format in enumerate(parts):
        write_in_format(TABLE[index :: len(parts)], project.days / f"part {index}", file_format)
    assert project.get_digests() == expected_digests


def test_formatted_text_is_parsed_to_expected_values(project):
    (project.days / "a.csv").write_text(
        "id;when;who;event;zip;note;n;price;share;later\n"
        "9007199254740993;31.01.2020;x;1;00501;NA;NA;1.234,5 €;12,5%;\n"
        "9007199254740992;1.2.2020 9:05 PM;x;0;10001;None;2;3,00-;7%;\n"
        "3;2020-02-02;x;NA;10001;text;2;1;1%;4\n"
        "4;2020-02-03T00:30:00+01:00;x;0;10001;text;None;1;1%;4,5\n"
    )
    assert project.read_rows().select(
        "id", "time", "x:zip", "x:note", "x:n", "x:price", "x:share", "x:later"
    ).rows() == [
        ("9007199254740993", datetime(2020, 1, 31), "00501", "NA", None, 1234.5, 0.125, None),
        ("9007199254740992", datetime(2020, 2, 1, 21, 5), "10001", "None", 2, -3, 0.07, None),
        ("3", datetime(2020, 2, 2), "10001", "text", 2, 1, 0.01, 4),
        ("4", datetime(2020, 2, 2, 23, 30), "10001", "text", None, 1, 0.01, 4.5),
    ]


def test_workbook_with_two_tables_is_read_once_sheet_is_set(project):
    small = TABLE.with_columns(pl.col("id") - 2**60, pl.col("amount").round(2))
    expected = project.write(small).get_digests()
    (project.days / "all.csv").unlink()
    with xlsxwriter.Workbook(project.days / "all.xlsx") as book:
        small.write_excel(book, "rows")
        small.write_excel(book, "copy")
    with pytest.raises(Refusal, match=r"'rows', 'copy'. Name it with `sheet`"):
        project.get_digests()
    assert project.set(data={"sheet": "rows"}).get_digests() == expected


@pytest.mark.parametrize("directory_format", ["when={:%Y-%m-%d}", "year={0:%Y}/month={0.month}/day={0.day}"])
def test_date_is_read_from_hive_directories(project, directory_format):
    daily = TABLE.with_columns(DAY)
    expected = project.write(daily).get_digests()
    (project.days / "all.csv").unlink()
    for (when, zip_code), rows in daily.partition_by("when", "zip", as_dict=True, include_key=False).items():
        path = project.days / directory_format.format(when) / f"zip={zip_code}" / "part-0.parquet"
        rows.write_parquet(path, mkdir=True)
        for ignored_name in (
            "_SUCCESS",
            ".part-0.parquet.crc",
            "~$part.xlsx",
            "part-1.parquet.tmp",
            "part-2.tmp.csv",
            "notes.md",
        ):
            (path.parent / ignored_name).write_text("junk")
    assert project.get_digests() == expected


def test_date_order_is_resolved_across_all_files(project):
    def write_day(number, file_format):
        TABLE.filter(get_day(number) == DAY).write_csv(project.days / f"file {number}.csv", datetime_format=file_format)

    write_day(1, "%m/%d/%Y")
    write_day(2, "%m/%d/%Y")
    with pytest.raises(Refusal, match=r"more than one order.*`time_format`"):
        project.get_digests()
    assert list(project.set(data={"time_format": "%d/%m/%Y"}).get_digests()) == [get_day(31), get_day(60)]
    write_day(13, "%m/%d/%Y")
    assert list(project.set(data={"time_format": None}).get_digests()) == [get_day(1), get_day(2), get_day(13)]
    write_day(14, "%d/%m/%Y")
    with pytest.raises(Refusal, match=r"disagree.*file 13.csv.*file 14.csv"):
        project.get_digests()


VALID_CSV = "id,when,who,event,n\n1,2024-01-20,a,0,1\n2,2024-01-20,a,1,2\n\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV + "3,2024-01-20,a", "line 5: 3 fields.*truncated"),
        (VALID_CSV + '3,2024-01-20,a,1,"2', "line 5.*truncated inside quotes"),
        (VALID_CSV + "3,2024-01-20,a,1,2,3\n", "line 5: 6 fields, but the header has 5"),
        (VALID_CSV.replace(",n", ", WHO"), "header 'who' more than once"),
        ('id,when,"who,event,n\n1,2024-01-20,secret",0,1\n', "line 2: a quote opens in the header"),
        (VALID_CSV + VALID_CSV, "line 5: the header is repeated"),
        (VALID_CSV + "3,2024-01-20,a,1,secret\n", "line 5, column 'n': text in a column of numbers.*`categorical`"),
        (VALID_CSV + "3,2024-01-20,a,1,-inf\n", "line 5, column 'n': the number is infinite"),
        (VALID_CSV + "3,2024-02-30,a,1,2\n", "line 5, column 'when': not a date.*`time_format`"),
        (VALID_CSV + "3,,a,1,2\n", "line 5, column 'when': the time is empty"),
        (VALID_CSV + '3,2024-01-20,a,1,"1,234"\n', "line 5, column 'n'.*Set decimal"),
        (VALID_CSV.replace(",", ";") + "3;2024-01-20;a;1;2.500\n", "line 5, column 'n'.*Set decimal"),
        (VALID_CSV + '3,2024-01-20,"a,1,2\n4,2024-01-20,b,1,2\n5,2024-01-20,5",1,2\n', "line 7.*spans whole rows"),
        (VALID_CSV + "".join(f"{n},2024-01-20,a,1,#DIV/0!\n" for n in range(3, 9)), "line 5.*a spreadsheet's error"),
        (VALID_CSV + "3,2024-01-20,#REF!,1,2\n", "line 5, column 'who': a spreadsheet's error"),
        (VALID_CSV + "1.23457E+17,2024-01-20,a,1,2\n", "line 5, column 'id'.*lost its last digits"),
        ((VALID_CSV + "3,2024-01-20,é,1,2\n").encode("cp1252"), "line 5: the text is not utf-8.*`encoding`"),
        (VALID_CSV.encode("utf-16"), "not utf-8"),
        (VALID_CSV + f"3,2024-01-20,{'a' * 200_000},1,2\n", "line 5.*longer than the limit"),
        ("," * 10**6, "the limit is 5,000"),
        ("", "is empty"),
        ("id,when,who,event,n", "headers but no rows"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_csv_is_refused_with_location(project, content, message):
    (project.days / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(Refusal, match=message) as refused:
        project.read_rows()
    assert "secret" not in str(refused.value)


def write_rows(path, rows):
    """Write `rows` in the format of the suffix of `path`. The first row becomes the header."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table(list(map(list, zip(*rows[1:], strict=True))), names=rows[0]), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:]))
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    else:
        path.write_text("".join(";".join(row) + "\n" for row in rows))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
@pytest.mark.parametrize("name", ["a", "z", "when=2024-01-21/z"])
@pytest.mark.parametrize(
    ("last_header", "last_value"),
    [("secret 2", "1"), ("SECRET", "1"), ("secret 2", "1,234"), ("secret 2", "x" * 100_001)],
    ids=["plain", "repeated", "ambiguous", "long"],
)
def test_first_row_of_headerless_file_is_only_in_private_detail(project, suffix, name, last_header, last_value):
    (project.days / "m.csv").write_text(VALID_CSV)
    rows = [["7", "2024-01-21", "secret", "0", last_header], ["8", "2024-01-21", "b", "1", last_value]]
    write_rows(project.days / f"{name}.{suffix}", rows)
    with pytest.raises(Refusal, match=f"{name}.{suffix} seems to have no header") as refused:
        project.read_rows()
    assert "secret" not in repr(refused.value.findings).lower()
    assert "'secret'" in format_private_error(refused.value)


def test_value_equal_to_column_name_is_not_accepted_as_header(project):
    project.set(data={"label": "fraud", "positive": "fraud", "features": ["0"]})
    write_rows(project.days / "when=2024-01-21" / "a.csv", [["7", "secret", "fraud", "0"], ["8", "b", "fine", "1"]])
    with pytest.raises(Refusal, match="seems to have no header"):
        project.read_rows()


def test_wrong_time_setting_is_a_usage_error_with_a_suggestion(project):
    (project.days / "a.csv").write_text(VALID_CSV)
    with pytest.raises(UsageError, match=r"time: a.csv has no column 'wen'") as error:
        project.set(data={"time": "wen"}).read_rows()
    assert "Did you mean 'when'?" in format_private_error(error.value)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz", "a.xlsx", "a.jsonl", "a.xls"])
def test_content_that_does_not_match_suffix_is_refused(project, name):
    (project.days / name).write_text(VALID_CSV)
    with pytest.raises(Refusal, match=name):
        project.read_rows()


def test_utf8_is_not_read_as_the_configured_code_page(project):
    (project.days / "a.csv").write_bytes((VALID_CSV + "3,2024-01-20,é,1,2\n").encode("cp1252"))
    assert project.set(data={"encoding": "cp1252"}).read_rows()["entity"][2] == "é"
    (project.days / "b.csv").write_text(VALID_CSV + "3,2024-01-20,é,1,2\n")
    with pytest.raises(Refusal, match=r"b.csv, line 5: the text is not cp1252"):
        project.read_rows()


def test_gzip_larger_than_one_chunk_is_read_completely(project):
    rows = "".join(f"{index},2024-01-20,{'a' * 90_000},0,1\n" for index in range(3, 201))
    (project.days / "a.csv.gz").write_bytes(gzip.compress((VALID_CSV + rows).encode(), 1))
    assert project.read_rows().height == 200


def test_daily_file_with_swapped_day_and_month_is_refused(project):
    (project.days / "2024-03-02.csv").write_text(VALID_CSV.replace("01-20", "02-03"))
    with pytest.raises(Refusal, match="day and month look swapped"):
        project.read_rows()


def test_dst_transition_moves_no_row_to_another_day(project):
    repeated_time, skipped_time = "2018-02-17 23:30:00", "2017-10-15 00:30:00"
    (project.days / "a.csv").write_text(f"id,when,who,event,n\n1,{skipped_time},a,0,1\n2,{repeated_time},a,1,2\n")
    assert list(map(str, project.set(data={"timezone": "America/Sao_Paulo"}).get_digests())) == [
        "2017-10-15",
        "2018-02-17",
    ]


def test_partly_absent_columns_and_free_text_are_treated_as_missing(project):
    frame = simulate_table().with_columns(note=pl.format("a long and unique note about row {}", "id"))
    project.write(frame.filter(get_day(15) > DAY).drop("patchy"), daily=True)
    frame.filter(get_day(15) <= DAY).drop("flag").write_parquet(project.days / "later.parquet")
    (project.days / "stub.csv").write_text("id,when,event,amount\n,,,12.5\n")
    outcome = project.run()
    assert "1 row without a time was left out" in outcome.findings[0].message
    assert next(finding.columns for finding in outcome.findings if finding.check == "columns") == ("flag", "patchy")
    same = frame.with_columns(set_where(get_day(15) > DAY, "patchy", None), set_where(get_day(15) <= DAY, "flag", None))
    assert (
        project.create_sibling("same").write(same.drop("note")).publish().model_sha256 == outcome.manifest.model_sha256
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "rows", "first"), [("nifty/index", 6_000, "2000-01-03"), ("nifty/nse", 700, "2020-01-01")]
)
def test_stock_exchange_downloads_load_unmodified(project, source, rows, first):
    project.set(
        data={"source": str(get_real_data_path(source)), "time": "date", "label": "open", "id": None, "entity": None}
    )
    loaded = project.read_rows()
    assert loaded.height > rows and str(loaded["time"].min().date()) == first and loaded["x:close"].dtype == pl.Float64


def test_init_refuses_swapped_dates_of_secom(project, cli):
    refused = cli(
        "init",
        get_real_data_path("secom"),
        "--label",
        "Pass/Fail",
        "--label-delay",
        "0d",
        "--to",
        project.directory / "new.toml",
    )
    assert refused.code == 3 and "swapping them back puts the file in order" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "delay"),
    [("handbook", "TX_FRAUD", "7d"), ("secom", "Pass/Fail", "0d"), ("birdstrikes", "Effect Amount of damage", "0d")],
)
def test_init_writes_a_working_config(project, cli, name, label, delay):
    source = project.write(read_repaired_secom()).days if name == "secom" else get_real_data_path(name)
    if name == "handbook":
        source /= "2018-07*"
    if name == "birdstrikes":  # its last years, since a day costs more than its few rows
        strikes = pl.read_csv(source / "birdstrikes.csv", infer_schema=False)
        source = project.write(strikes.filter(pl.col("Flight Date") >= "1999")).days
    project.config.unlink()
    assert cli("init", source, "--label", label, "--label-delay", delay, "--to", project.config).code == 0
    # Fewer fits than the config asks for; all else is as written.
    text = (
        project.config.read_text()
        .replace('"smote", "class_weight", "none"', '"none"')
        .replace("folds = 3", "folds = 1")
    )
    project.config.write_text(f"{text}[model]\nn_estimators = 10\n")
    manifest = project.publish("2008-10-15" if name == "secom" else None)  # on the next day, 36 sensors fail
    assert manifest.evaluated.scores and (name != "handbook" or len(manifest.history.features) > 15)


@pytest.mark.parametrize(("unambiguous", "swapped"), [("20/03/2024", "03/02/2024"), ("03/20/2024", "02/03/2024")])
def test_swapped_dates_are_refused_when_another_file_determines_order(project, unambiguous, swapped):
    (project.days / "2024-03-20.csv").write_text(f"id,when,who,event,n\n1,{unambiguous},a,0,1\n")
    (project.days / "2024-03-02.csv").write_text(f"id,when,who,event,n\n2,{swapped},a,1,2\n")
    with pytest.raises(Refusal, match=r"2024-03-02.csv.*day and month look swapped"):
        project.read_rows()


def test_placeholder_year_is_refused_as_out_of_range(project):
    times = pl.col("when").cast(pl.String)
    project.write(
        simulate_table(days=2, rows=5).with_columns(
            when=pl.when(pl.int_range(10) == 3).then(pl.lit("9999-12-31")).otherwise(times)
        )
    )
    with pytest.raises(Refusal, match=r"line 5.*the year is not from 1700"):
        project.read_rows()
