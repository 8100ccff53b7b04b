"""An error of the label source names `[labels]`, although it has the same readers as `[data]`."""

from contextlib import closing
from datetime import date

import pytest

from foldproof.config import load_config
from foldproof.config.sections import DataSettings
from foldproof.data.cache import DEFAULT_CACHE_BYTES
from foldproof.data.label_source import read_label_entries
from foldproof.exceptions import Refusal, UsageError
from foldproof.sources.queries import RequestedDays
from foldproof.sources.resolver import SourceResolver
from foldproof.sources.source import Source, compute_parser_key

VALID_CSV = b"id,reported\n1,2024-01-20\n"
INVALID_SOURCES = {
    "no data file": (VALID_CSV, {"source": "absent"}),
    "no source": (VALID_CSV, {"source": None}),
    "unset variable": (VALID_CSV, {"source": "env:FOLDPROOF_TEST_UNSET"}),
    "SQLite file": (b"SQLite format 3\0", {}),
    "encoding": (VALID_CSV + b"\xe9,2024-01-20\n", {}),
    "no header": (b"1,2024-01-20\n2,2024-01-20\n", {}),
    "no time column": (VALID_CSV, {"time": "closed"}),
    "no id column": (VALID_CSV, {"id": "payment"}),
    "empty id": (VALID_CSV + b",2024-01-20\n", {}),
    "invalid date": (VALID_CSV + b"2,soon\n", {}),
    "ambiguous date": (b"id,reported\n1,01/02/2024\n", {}),
    "ambiguous number": (b'id,reported,amount\n1,2024-01-20,"1,234"\n', {}),
}


def load_label_settings(project, **settings):
    labels = {"source": "labels.csv", "time": "reported"} | settings
    return load_config(project.set(data={"label": None}, labels=labels).config).label_settings


def read_entries(project, settings):
    with closing(SourceResolver(project.directory)) as resolver:
        files = resolver.list_files(settings, RequestedDays(None, None))
    return read_label_entries(Source(files, settings, {}, DEFAULT_CACHE_BYTES), date(2024, 1, 1), date(2024, 2, 1))


@pytest.mark.parametrize("case", INVALID_SOURCES)
def test_label_source_error_names_labels_section(project, case):
    content, settings = INVALID_SOURCES[case]
    (project.directory / "labels.csv").write_bytes(content)
    label_settings = load_label_settings(project, **settings)
    with pytest.raises((Refusal, UsageError), match=r"\[labels\]") as raised:
        read_entries(project, label_settings)
    assert "[data]" not in str(raised.value)


def test_section_name_does_not_change_parser_key(project):
    settings = load_label_settings(project)
    assert compute_parser_key(settings, ()) == compute_parser_key(DataSettings.model_construct(**dict(settings)), ())
