"""Time formats and file layouts of published datasets."""

import gzip
from datetime import timedelta

import polars as pl
import pytest
import xlsxwriter
from simulator import START, Project, set_where, simulate_table

from foldproof.config import load_config
from foldproof.exceptions import Refusal

ROWS = simulate_table(days=3, rows=20)
WHEN = pl.col("when")
CSV = ROWS.write_csv()


def compute_expected_digests(tmp_path, frame):
    return Project(tmp_path / "clean").write(frame).get_digests()


def get_time_since_start(unit):
    return ((WHEN - pl.lit(START).cast(pl.Datetime("ms"))) / timedelta(**{unit: 1})).alias("when")


PARTS = {part: getattr(WHEN.dt, part)() for part in ("year", "month", "day", "hour", "minute", "second")}
PARTS_WITH_MONTH_NAME = PARTS | {"month": WHEN.dt.strftime("%b")}
TIME_CASES = {
    "Unix seconds": ({"when": WHEN.dt.epoch("s")}, {}, "1s"),
    "Unix milliseconds": ({"when": WHEN.dt.epoch("ms")}, {}, "1s"),
    "Unix nanoseconds": ({"when": WHEN.dt.epoch("ns")}, {}, "1s"),
    "seconds as floats": ({"when": WHEN.dt.epoch("s") * 1.0}, {"time_format": "%s"}, "1s"),
    "hours since": ({"when": get_time_since_start("hours")}, {"time_unit": "h", "time_origin": START}, "1s"),
    "days in a zone": ({"when": WHEN.dt.epoch("d")}, {"time_unit": "d", "timezone": "America/New_York"}, "1d"),
    "day and clock": ({"on": WHEN.dt.date(), "at": WHEN.dt.time()}, {"time": ["on", "at"]}, "1s"),
    "year and month": (dict(list(PARTS.items())[:2]), {"time": list(PARTS)[:2]}, "1mo"),
    "year to day": (dict(list(PARTS_WITH_MONTH_NAME.items())[:3]), {"time": list(PARTS)[:3]}, "1d"),
    "year to hour": (dict(list(PARTS.items())[:4]), {"time": list(PARTS)[:4]}, "1h"),
    "year to second": (PARTS, {"time": list(PARTS)}, "1s"),
    "Sep-2016": ({"when": WHEN.dt.strftime("%b-%Y")}, {}, "1mo"),
    "Sep-16": ({"when": WHEN.dt.strftime("%b-%y")}, {"time_format": "%b-%y"}, "1mo"),
    "2016-09": ({"when": WHEN.dt.strftime("%Y-%m")}, {}, "1mo"),
}


@pytest.mark.parametrize("case", TIME_CASES)
def test_time_format_gives_expected_partitions(project, tmp_path, case):
    columns, settings, precision = TIME_CASES[case]
    project.write(ROWS.select(pl.exclude("when"), **columns)).set(data=settings)
    assert project.get_digests() == compute_expected_digests(tmp_path, ROWS.with_columns(WHEN.dt.truncate(precision)))


def format_two_level_csv():
    header, body = ROWS.select("when", pl.exclude("when")).write_csv().split("\n", 1)
    column_count = ROWS.width - 1
    return f"Price{header.removeprefix('when')}\nTicker{',7203.T' * column_count}\nwhen{',' * column_count}\n{body}"


FILE_CASES = {
    "empty part": {"part-0.csv": CSV, "part-1.csv": "", "part-2.csv.gz": gzip.compress(b"")},
    "duplicate column": {"a.csv": ROWS.with_columns(duplicate="signal").write_csv().replace("duplicate", "signal")},
    "row names": {"a.csv": ROWS.with_row_index("names", 1).write_csv().removeprefix("names,")},
    "three header rows": {"a.csv": format_two_level_csv()},
    "parts in JSON": {"part-0.json": ROWS.write_ndjson(), "schema.json": "{}"},
}


@pytest.mark.parametrize("case", FILE_CASES)
def test_file_layout_gives_expected_partitions(project, tmp_path, case):
    for name, content in FILE_CASES[case].items():
        (project.days / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert project.get_digests() == compute_expected_digests(tmp_path, ROWS)


def test_hidden_sheet_is_skipped(project, tmp_path):
    with xlsxwriter.Workbook(project.days / "a.xlsx") as book:
        ROWS.write_excel(book, "rows")
        ROWS.head(2).write_excel(book, "lists")
        book.get_worksheet_by_name("lists").hide()
    assert project.get_digests() == compute_expected_digests(tmp_path, ROWS)


def test_infinity_is_refused_unless_configured_as_missing(project, tmp_path):
    is_infinite = pl.col("id") % 7 == 0
    project.write(ROWS.with_columns(set_where(is_infinite, "signal", float("-inf"))))
    with pytest.raises(Refusal, match='infinity = "missing"'):
        project.get_digests()
    assert project.set(data={"infinity": "missing"}).get_digests() == compute_expected_digests(
        tmp_path, ROWS.with_columns(set_where(is_infinite, "signal", None))
    )


def test_invalid_date_in_first_row_is_the_only_one_reported(project):
    header, first, rest = CSV.split("\n", 2)
    (project.days / "a.csv").write_text("\n".join([header, first.replace("2024-01-01T", "soon"), rest]))
    with pytest.raises(Refusal, match="line 2, column 'when': not a date"):
        project.get_digests()


def test_check_reports_repeated_header(tmp_path, cli):
    (tmp_path / "a.csv").write_text(f"{CSV}\ufeff{CSV}")
    assert "line 62: the header is repeated" in cli("check", tmp_path / "a.csv", "--label", "event").err


@pytest.mark.parametrize(
    ("columns", "options", "settings"),
    [
        ({"time": WHEN.dt.epoch("ms")}, [], {"time": "time"}),
        (dict(list(PARTS.items())[:3]), [], {"time_parts": ("year", "month", "day")}),
        ({"step": get_time_since_start("hours")}, ["--time", "step", "--time-unit", "h"], {"time_unit": "h"}),
    ],
)
def test_init_detects_time_column(project, cli, columns, options, settings):
    rows = simulate_table(rows=60).select("amount", "event", batch_id=pl.col("id") // 2, **columns)
    project.write(rows).config.unlink()
    command = ["init", project.days, "--label", "event", "--label-delay", "1d", "--to", project.config]
    if options:
        assert "Give --time-unit" in cli(*command, *options[:2]).err
    assert "named like an id, and has 720 different values in 1,440 sampled rows" in cli(*command, *options).out
    assert load_config(project.config).data.model_dump().items() >= settings.items()
