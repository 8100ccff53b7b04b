"""The serialized form of records is independent of their Python names.

After an intended change to the unreleased format, run this file as a script to rewrite the snapshot.
"""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest
from pydantic import ValidationError

import foldproof
from foldproof.archive.reader import open_archive
from foldproof.audit.verification import Checkpoint
from foldproof.data.encoding import Encoder
from foldproof.modeling.jobs import FitJob
from foldproof.modeling.naive_bayes import NaiveBayesParams
from foldproof.schemas.base import Record
from foldproof.schemas.events import LogEntry
from foldproof.schemas.ingestion import IngestionRecord
from foldproof.schemas.manifest import DatasetRecord, Manifest, ManifestPart
from foldproof.schemas.metrics import ConfusionMatrix
from foldproof.sources.statistics import FileStatistics

SNAPSHOT = Path(__file__).with_name("stored_schemas.json")
ARCHIVES = sorted((Path(__file__).parent.parent / "archives").iterdir())
ROOT_RECORDS = {
    "entry": LogEntry,
    "manifest": Manifest,
    "part": ManifestPart,
    "ingestion": IngestionRecord,
    "file_statistics": FileStatistics,
    "encoder": Encoder,
    "naive_bayes": NaiveBayesParams,
    "checkpoint": Checkpoint,
    "dataset": DatasetRecord,
}


def describe_schemas():
    """Return the JSON schema of each stored field, with every record named by the first path that reaches it."""
    paths, fields = {}, {}

    def describe_schema(schema, path, definitions):
        if isinstance(schema, list):
            return [describe_schema(item, f"{path}|{index}", definitions) for index, item in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            if name not in paths:
                paths[name] = path
                describe_record(definitions[name], path, definitions)
            return {"record": paths[name]} | {key: value for key, value in schema.items() if key == "default"}
        ignored = ("title", "description", "discriminator")
        return {
            key: value if key == "default" else describe_schema(value, path, definitions)
            for key, value in schema.items()
            if key not in ignored
        }

    def describe_record(schema, path, definitions):
        for key, field in schema["properties"].items():
            fields[f"{path}.{key}"] = json.dumps(describe_schema(field, f"{path}.{key}", definitions), sort_keys=True)

    for root, record_type in ROOT_RECORDS.items():
        schema = record_type.model_json_schema(mode="serialization")
        describe_record(schema, root, schema.get("$defs", {}))
    return fields, {*paths, *(record_type.__name__ for record_type in ROOT_RECORDS.values())}


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def iter_stored_records(archive):
    """Yield the reference and type of each JSON record that the log reaches."""
    for entry in archive.log.entries:
        if entry.ingestion:
            yield entry.ingestion, IngestionRecord
    for version in archive.versions:
        manifest = archive.read_manifest(version)
        yield archive.get_published_event(version).manifest, Manifest
        yield from ((ref, ManifestPart) for ref in manifest.parts)
        yield from ((file.statistics_ref, FileStatistics) for file in manifest.list_source_files())
        yield from ((archive.objects.resolve_ref(record.encoder), Encoder) for record, _ in manifest.list_fits())


def test_stored_schemas_match_snapshot():
    assert list(describe_schemas()[0].items()) == list(json.loads(SNAPSHOT.read_text()).items())


def test_snapshot_covers_every_stored_record_type():
    for module in pkgutil.walk_packages(foldproof.__path__, "foldproof."):
        if module.name.split(".")[1] not in ("__main__", "deployments", "flows", "tasks"):
            importlib.import_module(module.name)
    # A base class is stored through its subclasses, and a fit job only travels to a worker.
    leaf_types = {record_type for record_type in iter_subclasses(Record) if not record_type.__subclasses__()} - {FitJob}
    assert {record_type.__name__ for record_type in leaf_types} <= describe_schemas()[1]


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.name)
def test_released_records_round_trip_to_same_bytes(path):
    archive = open_archive(path)
    records = set(iter_stored_records(archive))
    assert {Manifest, FileStatistics, Encoder} <= {record_type for _, record_type in records}
    for ref, record_type in records:
        content = archive.objects.read_bytes(ref)
        record = record_type.from_bytes(content)
        dumped = record.model_dump_json(exclude_unset=True).encode()  # Fields of later formats are unset.
        if isinstance(record, Manifest):
            # The keys of a dataset record now come first, and format 1 has those of a day in another order.
            assert (json.loads(dumped), len(dumped)) == (json.loads(content), len(content)), ref
        else:
            assert dumped == content, ref


def test_stored_record_rejects_python_field_names():
    content = b'{"true_positives":1,"false_positives":2,"false_negatives":3,"true_negatives":4}'
    with pytest.raises(ValidationError):
        ConfusionMatrix.from_bytes(content)


def test_copy_with_rejects_unknown_field():
    with pytest.raises(TypeError, match="no_such_field"):
        ManifestPart().copy_with(no_such_field=1)


if __name__ == "__main__":
    SNAPSHOT.write_text(json.dumps(describe_schemas()[0], indent=1) + "\n")
