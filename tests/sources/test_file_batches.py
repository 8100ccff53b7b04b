"""Reading small files in batches gives the same result as reading them one by one."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulator import Project, get_day

from foldproof.exceptions import Refusal
from foldproof.sources import reader

TIME_FORMATS = ["{:%Y-%m-%d}", "{:%Y-%m-%d} 10:00", "{:%d/%m/%Y}", "{:%d %b %Y}"]
COMMON_VALUES = {"amount": ["1.5", "2", "", "NA"], "shop": ["web", " web", ""], "event": ["0", "1", "yes", ""]}
EDGE_CASE_VALUES = {
    "amount": ['"1,234"', '"1,234.5"', "$3", "oops", "007"],
    "shop": ['"a, b"', "shop"],
    "event": ["event"],
}


@st.composite
def generate_file_contents(draw):
    contents = []
    for number in range(draw(st.integers(2, 5))):
        time_format = draw(st.sampled_from([TIME_FORMATS[0]] * 6 + TIME_FORMATS))
        lines = ["when,id,who,amount,shop,event"]
        for row in range(draw(st.integers(0, 3))):
            values = [draw(st.sampled_from(COMMON_VALUES[name] * 8 + EDGE_CASE_VALUES[name])) for name in COMMON_VALUES]
            when = time_format.format(get_day(draw(st.integers(10, 14))))
            line = ",".join([when, f"{number}-{row}", "someone", *values])
            lines.append(draw(st.sampled_from([line] * 8 + [",,,,,", ",x,,1,,"])))
        contents.append("\n".join(lines) + draw(st.sampled_from(["\n", ""])))
    return contents


def ingest_or_get_refusal(project):
    try:
        with project.ingest() as days:
            return days.days, days.columns
    except Refusal as refused:
        return str(refused)


@given(generate_file_contents())
def test_batched_reading_matches_reading_file_by_file(contents):
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory))
        for number, text in enumerate(contents):
            (project.days / f"{number}.csv").write_text(text)
        batched = ingest_or_get_refusal(project)
        with patch.object(reader, "_BATCH_BYTES", 0):
            assert ingest_or_get_refusal(project) == batched


@pytest.mark.parametrize("row", ["2024-01-02,x,a,oops,0", "never,x,a,1,0", "when,id,who,amount,event"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_error_beyond_first_file_length_names_its_line(project, row, suffix):
    header = "when,id,who,amount,event"
    for name, row_count, last_rows in [("a", 20, []), ("b", 40, [row])]:
        lines = [header, *(f"2024-01-02,{name}{index},a,1,0" for index in range(row_count)), *last_rows]
        frame = pl.read_csv("\n".join(lines).encode(), infer_schema=False)
        (frame.write_csv if suffix == "csv" else frame.write_ndjson)(project.days / f"{name}.{suffix}")
    assert ingest_or_get_refusal(project).startswith(f"b.{suffix}, line {42 if suffix == 'csv' else 41}")
