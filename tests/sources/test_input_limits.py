"""Small files that would take gigabytes or minutes to read. They are read under memory and CPU limits."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from subprocess import PIPE

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit"),
]

# The script imports once and forks for each path on stdin, so that every file gets the full resource limits.
READER_SCRIPT = """
import os, resource, sys
from pathlib import Path
from foldproof.config.sections import ParsingOptions
from foldproof.exceptions import Refusal
from foldproof.sources.files import SourceFile
from foldproof.sources.reader import read_table

for path in sys.stdin:
    if os.fork() == 0:
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        try:
            table = read_table(SourceFile.from_path(Path(path.strip())), ParsingOptions())
            print(table.frame.height, "rows read", end="")
        except Refusal as refused:
            print(refused, end="")
        sys.stdout.flush()
        os._exit(0)
    print(f" (status {os.wait()[1]})", flush=True)
"""


@pytest.fixture(scope="module")
def read_with_limits():
    # Each thread's stack counts towards the memory limit.
    threads = dict.fromkeys(["POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2")
    command = [sys.executable, "-c", READER_SCRIPT]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | threads) as reader:

        def read(path):
            print(path, file=reader.stdin, flush=True)
            return reader.stdout.readline()

        yield read


def create_workbook(cells, pattern=b"", replacement=b""):
    """Return a workbook with `cells`, in whose XML `pattern` is replaced by `replacement`."""
    original, edited = io.BytesIO(), io.BytesIO()
    with xlsxwriter.Workbook(original) as book:
        sheet = book.add_worksheet()
        for address, value in cells.items():
            sheet.write(address, value) if value else sheet.write_blank(address, None, book.add_format({"bold": True}))
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, re.sub(pattern, replacement, source.read(name)))
    return edited.getvalue()


def create_parquet(values, repeat_count=1, **options):
    content = io.BytesIO()
    rows = pa.table({"a": values})
    with pq.ParquetWriter(content, rows.schema, compression="zstd", **({"store_schema": False} | options)) as writer:
        for _ in range(repeat_count):
            writer.write_table(rows)
    return content.getvalue()


def create_json_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


TABLE = {"A1": "a", "B1": "b", "A2": 1, "B2": 2}
TABLE_WITH_LAST_CELL = TABLE | {"XFD1048576": 1}
DIMENSION = rb"<dimension [^>]*>"
KEYS = [f"k{n}" for n in range(200_000)]
SPARSITY_ERROR, DECOMPRESSION_ERROR = "limit on missing values", "decompresses to more than the limit"
FILES = {
    "one far cell.xlsx": (lambda: create_workbook({"AZ1048576": 1}), "row 1,048,576 and column 52"),
    "last cell.xlsx": (lambda: create_workbook(TABLE_WITH_LAST_CELL), "row 1,048,576 and column 16,384"),
    "small dimension.xlsx": (
        lambda: create_workbook(TABLE_WITH_LAST_CELL, DIMENSION, b'<dimension ref="A1:B2"/>'),
        SPARSITY_ERROR,
    ),
    "no dimension.xlsx": (lambda: create_workbook(TABLE_WITH_LAST_CELL, DIMENSION), SPARSITY_ERROR),
    "no addresses.xlsx": (
        lambda: create_workbook(TABLE_WITH_LAST_CELL, rb'<c r="XFD\d+"', b"<c/>" * 4_000 + b"<c"),
        SPARSITY_ERROR,
    ),
    "large dimension.xlsx": (
        lambda: create_workbook(TABLE, DIMENSION, b'<dimension ref="A1:XFD1048576"/>'),
        "1 rows read",
    ),
    "far formatting.xlsx": (lambda: create_workbook(TABLE | {"XFD1048576": None}), "1 rows read"),
    "overstated texts.xlsx": (
        lambda: create_workbook(TABLE, rb'uniqueCount="\d+"', b'uniqueCount="4000000000"'),
        "1 rows read",
    ),
    "one string repeated.xlsx": (
        lambda: create_workbook({f"A{n}": "@" for n in range(1, 3_000)}, b"@", b"x" * 10**6),
        DECOMPRESSION_ERROR,
    ),
    "keys on one line.jsonl": (lambda: create_json_lines([dict.fromkeys(KEYS, 1)]), "line 1, has 200,000 columns"),
    "keys on many lines.jsonl": (lambda: create_json_lines({key: 1} for key in KEYS), "line 5001, has 5,001 columns"),
    "nested keys.jsonl": (lambda: create_json_lines({"a": {key: 1}} for key in KEYS), "200000 rows read"),
    "rare keys.jsonl": (lambda: create_json_lines({key: 1} for key in KEYS[:5_000] * 30), SPARSITY_ERROR),
    "deep.jsonl": (lambda: b'{"a": 1}\n{"a": ' + b"[" * 10**6 + b"]" * 10**6 + b"}", "line 2.*nested over 200"),
    "rows.csv.gz": (lambda: gzip.compress(b"0,0\n" * 2**22) * 100, DECOMPRESSION_ERROR),
    "one line.csv.gz": (lambda: gzip.compress(b"0" * 2**24) * 600, "line longer than the limit"),
    "long second line.csv": (lambda: b"title\n" + b"," * 2**25, "line longer than the limit"),
    "many rows.parquet": (lambda: create_parquet(np.zeros(2**20, np.int64), repeat_count=150), DECOMPRESSION_ERROR),
    "one string repeated.parquet": (
        lambda: create_parquet(pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), ["x" * 90_000])),
        DECOMPRESSION_ERROR,
    ),
    "long string repeated.parquet": (
        lambda: create_parquet(pa.DictionaryArray.from_arrays(np.zeros(10**3, np.int32), ["x" * 10**7])),
        DECOMPRESSION_ERROR,
    ),
    "dictionary.parquet": (
        lambda: create_parquet(
            pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), ["x" * 90_000]), store_schema=True
        ),
        DECOMPRESSION_ERROR,
    ),
    "shared beginnings.parquet": (
        lambda: create_parquet(
            ["x" * 90_000] * 200, repeat_count=75, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
        ),
        DECOMPRESSION_ERROR,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_file_is_refused_or_read_within_memory_limit(read_with_limits, tmp_path, name):
    create_content, expected = FILES[name]
    (tmp_path / name).write_bytes(create_content())
    assert re.search(expected, read_with_limits(tmp_path / name))
