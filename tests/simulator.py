"""Simulates days of labeled rows and projects that use them, so that each test is a short scenario."""

import copy
import hashlib
import os
import runpy
import shutil
import time
import tomllib
import uuid
from collections import defaultdict
from contextlib import closing, contextmanager
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import tomli_w
from imblearn.over_sampling import SMOTE

from foldproof.archive.reader import open_archive
from foldproof.archive.writer import open_writer
from foldproof.audit.lineage import build_lineage_tables
from foldproof.audit.version import ArchivedVersion
from foldproof.config import load_config
from foldproof.config.types import parse_day
from foldproof.data.cache import DEFAULT_CACHE_BYTES, PartitionCache
from foldproof.data.classes import learn_classes
from foldproof.data.encoding import EncodedPartition, fit_encoder
from foldproof.data.ingestion import ingest_source
from foldproof.data.partitions import TrainingPartition
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import draw_report_figures, run_ingestion, run_pipeline
from foldproof.pipeline.runner import Runner
from foldproof.reporting.canvas import FigureImage
from foldproof.reporting.figures import ReportFigures
from foldproof.schemas.base import Window
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.files import find_files
from foldproof.sources.source import Source
from foldproof.storage.base import LocalStore
from foldproof.storage.objects import ObjectStore

ROOT = Path(__file__).parent.parent
REAL_DATA = Path(os.environ.get("FOLDPROOF_REAL_DATA", ROOT.parent / "shared" / "data"))

START = date(2024, 1, 1)
DAYS = 24
# With these, as of day 23: test 20 to 22, train 11 to 18, and validation on 16 to 18 at the latest.
SETTINGS = {
    "name": "sim",
    "data": {"source": "days", "time": "when", "label": "event", "label_delay": "1d", "id": "id", "entity": "who"},
    "split": {"train": "8d", "validation": "3d", "test": "3d", "folds": 1},
    "imbalance": {"strategies": ["smote"], "ratio": 0.5},
    "model": {"n_estimators": 20},
}
DAY = pl.col("when").dt.date()


def get_day(number):
    """Return the date `number` days after START."""
    return START + timedelta(number)


IN_TEST = DAY.is_between(get_day(20), get_day(22))


def get_real_data_path(name):
    """Return the path of the real data set `name`, or skip the test if it is absent."""
    if not (REAL_DATA / name).exists():
        pytest.skip(f"the real data {name} is absent; see examples/README.md")
    return REAL_DATA / name


def load_example_settings(name, config="foldproof"):
    """Return the settings in examples/`name`/`config`.toml."""
    return tomllib.loads((ROOT / "examples" / name / f"{config}.toml").read_text())


def load_example_script(name):
    """Return the globals of examples/`name`/prepare.py."""
    return runpy.run_path(str(ROOT / "examples" / name / "prepare.py"))


def read_repaired_secom():
    """Read the SECOM data set, with its swapped days and months corrected."""
    return runpy.run_path(str(ROOT / "benchmarks" / "inputs.py"))["read_repaired_secom"](
        get_real_data_path("secom/secom.csv.gz")
    )


def simulate_table(days=DAYS, rows=150, rate=0.08, seed=0):
    """Simulate `rows` rows a day of mixed-type, partly missing features that partly predict the label."""
    rng = np.random.default_rng(seed)
    count = days * rows
    event = rng.random(count) < rate
    seconds = np.repeat(np.arange(days), rows) * 86_400 + rng.integers(86_400, size=count)
    is_missing = pl.Series(rng.random(count) < 0.1)
    return pl.DataFrame(
        {
            "id": rng.permutation(count) + 1_000_000,
            "when": np.datetime64(START, "ms") + seconds.astype("timedelta64[s]"),
            "who": [f"card-{n}" for n in rng.integers(400, size=count)],
            "amount": rng.lognormal(3 + event, 0.8).round(2),
            "signal": rng.normal(event * 1.2, 1).round(5),
            "patchy": pl.Series(rng.normal(event * 0.5, 1).round(5)).set(is_missing, None),
            "count": rng.poisson(2 + 2 * event),
            "flag": rng.random(count) < 0.2 + 0.3 * event,
            "shop": pl.Series(["café", "fuel", "web", "NA", None]).gather(
                np.where(event & (rng.random(count) < 0.5), 2, rng.integers(5, size=count))
            ),
            "event": event.astype(int),
        }
    ).sort("when")


def set_where(condition, column, value):
    """Return an expression that sets `column` to `value` where `condition` holds."""
    return (
        pl.when(condition).then(value if isinstance(value, pl.Expr) else pl.lit(value)).otherwise(column).alias(column)
    )


class NoFigureRunner(Runner):
    """A runner that leaves the report's figures blank, which saves a third of a small run's time."""

    def run(self, step):
        """Run `step`, unless it draws the figures."""
        if step.calls(draw_report_figures):
            return ReportFigures(defaultdict(lambda: FigureImage("blank")))
        return super().run(step)


class Project:
    """A directory with a config, a source and an archive."""

    def __init__(self, directory):
        self.directory = directory
        self.days = directory / "days"
        self.days.mkdir(parents=True)
        self.config = directory / "foldproof.toml"
        self.archive = directory / "archive"
        self.settings = copy.deepcopy(SETTINGS)
        self.set()

    def set(self, **sections):
        """Merge settings into the config; None removes one."""
        for name, values in sections.items():
            merged = self.settings.get(name, {}) | values if isinstance(values, dict) else values
            if isinstance(merged, dict):
                merged = {key: value for key, value in merged.items() if value is not None}
            self.settings[name] = merged
        self.config.write_text(tomli_w.dumps(self.settings))
        return self

    def replace_settings(self, settings):
        """Replace the whole config with `settings`."""
        self.settings = settings
        return self.set()

    def write(self, frame, file_format="csv", daily=False):
        """Replace the source with `frame`, in one file or, if `daily`, in one file per day."""
        shutil.rmtree(self.days)
        self.days.mkdir()
        parts = frame.with_columns(_day=DAY).partition_by("_day", as_dict=True, include_key=False) if daily else None
        for (name,), part in (parts or {("all",): frame}).items():
            getattr(part, f"write_{file_format}")(self.days / f"{name}.{file_format}")
        return self

    def write_labels(self, entries, **settings):
        """Write `entries` as the label source, in one file per day, with the `[labels]` keys in `settings`."""
        directory = self.directory / "labels"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        for (name,), part in entries.group_by(pl.col("reported").dt.date().alias("_day")):
            part.sort("payment", "reported").write_csv(directory / f"{name}.csv")
        labels = {"source": "labels", "id": "payment", "time": "reported"} | settings
        return self.set(data={"label": None}, labels=labels)

    def move_to_bucket(self, store):
        """Copy the source to a new prefix in `store`, and configure the source and the archive there."""
        self.url = f"s3://team/{uuid.uuid4().hex}"
        store.files.put(f"{self.days}/", f"{self.url}/days/", recursive=True)
        return self.set(data={"source": f"{self.url}/days"}, archive={"path": f"{self.url}/archive"})

    def create_sibling(self, name):
        """Create another project with the same settings and its own archive."""
        return Project(self.directory.with_name(name)).replace_settings(copy.deepcopy(self.settings))

    def copy(self, directory):
        """Copy the project, with its source and archive, to `directory`."""
        other = Project(directory).replace_settings(copy.deepcopy(self.settings))
        shutil.copytree(self.directory, directory, dirs_exist_ok=True)
        return other

    def run(self, as_of=None, *, protocol=CURRENT_PROTOCOL, runner=None, **request):
        """Run the pipeline without Prefect, and return its outcome."""
        request = RunRequest(as_of and parse_day(as_of), **request)
        return run_pipeline(load_config(self.config), request, runner or NoFigureRunner(), protocol)

    def run_ingestion(self, as_of=None, *, runner=None, **request):
        """Run the ingestion alone without Prefect, and return its outcome."""
        return run_ingestion(load_config(self.config), RunRequest(as_of and parse_day(as_of), **request), runner)

    def publish(self, as_of=None, **options):
        """Run the pipeline, assert that it publishes a version, and return the manifest."""
        outcome = self.run(as_of, **options)
        assert outcome.status == "published", outcome.findings
        return outcome.manifest

    def get_refusal_message(self, as_of=None, **options):
        """Run the pipeline, assert that it is refused, and return the findings' messages."""
        outcome = self.run(as_of, **options)
        assert outcome.status == "refused"
        return " ".join(finding.message for finding in outcome.findings)

    def open(self):
        """Open the archive for reading."""
        return open_archive(self.settings.get("archive", {}).get("path", self.archive))

    def load_version(self, name=None):
        """Load the archived version `name` (default: the newest)."""
        archive = self.open()
        return ArchivedVersion(archive.read_manifest(name), PartitionCache(archive.objects))

    def build_lineage(self):
        """Build the lineage tables of the newest version."""
        return build_lineage_tables(self.load_version())

    @contextmanager
    def ingest(self):
        """Ingest every day of the source without a flow, and yield the dataset."""
        data = load_config(self.config).data
        source = Source(find_files(data.source, self.directory), data, {}, DEFAULT_CACHE_BYTES)
        full_window = Window(first=min(source.days), last=max(source.days))
        with closing(ObjectStore(LocalStore(self.archive))) as objects:
            yield ingest_source(source, sorted(source.days), full_window, PartitionCache(objects), {})

    def read_rows(self):
        """Ingest the source and return its rows."""
        with self.ingest() as days:
            return days.partition_cache.read_rows(days.days)

    def get_digests(self):
        """Ingest the source and return each daily partition's digest."""
        with self.ingest() as days:
            return {stored.day: stored.digest for stored in days.days}


def learn_project_classes(days, project):
    """Learn the label classes of the ingested dataset `days`."""
    return learn_classes(
        (days.partition_cache.read_labels(day).get_snapshot(None) for day in days.days),
        load_config(project.config).data,
    )


def simulate_chargebacks(frame, max_lag_days=1, seed=0):
    """Return label entries for the positives of `frame`, each with a random lag of up to `longest` days."""
    positives = frame.filter(event=1)
    lags = pl.Series(np.random.default_rng(seed).integers(0, max_lag_days + 1, positives.height))
    return positives.select(payment="id", reported=pl.col("when") + pl.duration(days=lags))


def build_training_partition(directory, features, y):
    """Build one encoded training partition from `features` and `y`, in their order."""
    times = np.datetime64(START, "ms") + np.arange(len(y)).astype("timedelta64[ms]")
    project = Project(directory).set(data={"id": None, "entity": None})
    project.write(pl.DataFrame(features).with_columns(when=times, event=np.asarray(y)), "parquet")
    with project.ingest() as days:
        classes = learn_project_classes(days, project)
        training = TrainingPartition(days.partition_cache, days.days, Window(first=START, last=START), START, classes)
        return EncodedPartition(training, fit_encoder(training, days.columns, CURRENT_PROTOCOL))


def apply_pre_split_smote(frame, ratio=1.0, columns=("amount", "signal", "third", "fourth")):
    """Return `frame` oversampled with SMOTE before any split. Synthetic rows have ids below 10**6."""
    x, y = frame[list(columns)].to_numpy(), frame["event"].to_numpy()
    synthetic = SMOTE(sampling_strategy=ratio, random_state=0).fit_resample(x, y)[0][len(y) :]
    templates = frame.filter(event=1).sample(len(synthetic), with_replacement=True, seed=0)
    times = frame["when"].sample(len(synthetic), with_replacement=True, seed=1)
    templates = templates.with_columns(
        *pl.DataFrame(synthetic, list(columns), orient="row"), id=np.arange(len(synthetic)), when=times
    )
    return pl.concat([frame, templates], how="vertical_relaxed")


def add_noise_columns(frame):
    """Add the Gaussian noise columns `third` and `fourth` to `frame`."""
    noise = np.random.default_rng(9).normal(size=(2, frame.height))
    return frame.with_columns(third=noise[0], fourth=noise[1])


def replace_path(record, path, value):
    """Return a copy of `record` with `value` at `path`, which is a dotted path of stored keys."""
    head, _, rest = path.partition(".")
    if isinstance(record, list):
        items = list(record)
        items[int(head)] = replace_path(items[int(head)], rest, value) if rest else value
        return items
    head = next((name for name, field in type(record).model_fields.items() if field.alias == head), head)
    return record.copy_with(**{head: replace_path(getattr(record, head), rest, value) if rest else value})


WITHOUT_LABEL_VOLUME = replace_path(CURRENT_PROTOCOL, "guards.label_volume", None)


def forge_version(project, forge):
    """Replace the newest version with `forge(manifest, objects)`, signed with the trusted key."""
    manifest = project.open().read_manifest()
    entry = project.open().log.entries[-1]
    max((project.archive / "log").iterdir()).unlink()
    with open_writer(load_config(project.config)) as archive:
        forged = forge(manifest.copy_with(parts=[]), archive.objects)
        content = forged if isinstance(forged, bytes) else forged.to_bytes()
        ref = f"objects/{hashlib.sha256(content).hexdigest()}.json"
        archive.store.write(ref, content)
        event = entry.event.copy_with(manifest=ref)
        archive.append(event, "", () if isinstance(forged, bytes) else forged.list_refs())


def wait_until(condition, timeout=150, poll_interval=0.3):
    """Poll `condition` until it returns a truthy value, and return that value. Fail on timeout."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(poll_interval)
    return result
