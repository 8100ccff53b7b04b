"""Archive size limits: a writer commits nothing that a reader rejects, and a reader rejects before allocating."""

import io
import resource
import struct
import subprocess
import sys
import zipfile
from contextlib import closing

import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from simulator import forge_version, replace_path

from foldproof.archive.signing import MAX_ENTRY_BYTES
from foldproof.archive.writer import open_writer
from foldproof.config import load_config
from foldproof.exceptions import Damaged, Finding, Refusal, UsageError
from foldproof.schemas.events import RefusedEvent
from foldproof.storage import parquet
from foldproof.storage.objects import MAX_JSON_BYTES

pytestmark = pytest.mark.slow

MIB = 2**20


def verify_with_resource_limits(target):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * MIB, 1024 * MIB))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "foldproof", "verify", target]
    process = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_resource_limits)
    assert process.returncode == 4, process.stderr
    return process.stdout + process.stderr


def test_object_above_size_limit_is_refused(published):
    with (
        open_writer(load_config(published.config)) as archive,
        pytest.raises(Refusal, match="reader accepts 67,108,864"),
    ):
        archive.objects.add(b" " * (MAX_JSON_BYTES + 1), "json")


def test_export_with_object_at_size_limit_verifies(published, cli, tmp_path):
    with open_writer(load_config(published.config)) as archive:
        ref = archive.objects.add(b" " * MAX_JSON_BYTES, "json")
        archive.append(RefusedEvent(as_of=None, findings=[], checks=[], report=ref), "")
    # The object compresses far beyond the ratio that a reader allows for an export.
    assert cli("export", published.config, "--to", tmp_path / "all.zip", "--with-data").code == 0
    assert cli("verify", tmp_path / "all.zip").code == 0


def test_unreadable_log_entry_is_never_committed(published, cli):
    rejected = cli("promote", published.config, "--reason", "x" * MAX_ENTRY_BYTES)
    assert rejected.code == 2 and "shorter --reason" in rejected.err
    with open_writer(load_config(published.config)) as archive, pytest.raises(UsageError, match="too many findings"):
        findings = [Finding("columns", (), "x" * 1_000)] * 15_000
        archive.append(
            RefusedEvent(as_of=None, findings=findings, checks=[], report=archive.objects.add(b"", "html")), ""
        )
    assert cli("promote", published.config, "--reason", "caf\udce9").code == 0
    result = cli("verify", published.config, "--json").json
    assert (result["status"], result["entries"], result["leftovers"]) == ("verified", 2, [])


@pytest.fixture(scope="module")
def oversized_export(published_once, tmp_path_factory):
    """Return an export of 5 MB whose last file, the model, decompresses to 1.1 GB."""
    path, archive = tmp_path_factory.mktemp("oversized") / "out.zip", published_once.archive
    model = published_once.open().read_manifest().evaluated.fit.model
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        for file in set(archive.glob("*/*")) - {archive / model}:
            zip_file.write(file, file.relative_to(archive))
        with zip_file.open(model, "w") as file:
            file.writelines([bytes(MIB)] * 1_100)
    return path


def test_verify_rejects_export_above_decompression_limit(oversized_export):
    assert "that its size allows" in verify_with_resource_limits(oversized_export)


def test_verify_rejects_export_with_understated_size(oversized_export, tmp_path):
    content = bytearray(oversized_export.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1_000)
    (tmp_path / "out.zip").write_bytes(content)
    assert "cannot be decompressed" in verify_with_resource_limits(tmp_path / "out.zip")


@pytest.mark.parametrize(
    ("count", "name", "message"),
    [(20_000, "log/{:08d}.json", "were not read"), (600, "{:060000d}", "lists more files")],
    ids=["entries", "listing"],
)
def test_verify_rejects_export_with_too_many_files(tmp_path, count, name, message):
    with zipfile.ZipFile(tmp_path / "out.zip", "w") as zip_file:
        for index in range(count):
            zip_file.writestr(name.format(index + 1), b"")
    assert message in verify_with_resource_limits(tmp_path / "out.zip")


def test_verify_rejects_table_above_decompression_limit(published):
    file, zeros = io.BytesIO(), pa.table({"row": pa.nulls(10**7, pa.int64())})
    with closing(pyarrow.parquet.ParquetWriter(file, zeros.schema)) as writer:
        for _ in range(20):
            writer.write_table(zeros)
    forge_version(
        published,
        lambda manifest, objects: replace_path(manifest, "tested.predictions", objects.add(file.getvalue(), "parquet")),
    )
    assert "decompresses to more than" in verify_with_resource_limits(published.archive)


@pytest.fixture
def repetitive_frame():
    return pl.select(pl.repeat("x" * 100_000, 6_000).alias("text"))


def test_decode_rejects_unpadded_table_of_repeated_long_string(repetitive_frame):
    repetitive_frame.write_parquet(file := io.BytesIO(), statistics=False)
    with pytest.raises(Damaged, match="decompresses to more than"):
        parquet.decode_parquet("plain", file.getvalue())


def test_padded_table_of_repeated_long_string_round_trips(repetitive_frame):
    assert parquet.decode_parquet("padded", parquet.encode_parquet(repetitive_frame)).equals(repetitive_frame)
