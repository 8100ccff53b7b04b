"""Loads the data sets that the benchmarks run on."""

import os
import runpy
import sys
import tomllib
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl

from foldproof.config import Config
from foldproof.config.loading import parse_config
from foldproof.data.cache import DEFAULT_CACHE_BYTES, PartitionCache
from foldproof.data.encoding import EncodedPartition, fit_encoder
from foldproof.data.ingestion import ingest_source
from foldproof.data.splits import SplitPlan, split_dataset
from foldproof.data.windows import compute_layout
from foldproof.schemas.releases import CURRENT_PROTOCOL
from foldproof.sources.files import find_files
from foldproof.sources.source import Source
from foldproof.storage.base import LocalStore
from foldproof.storage.objects import ObjectStore

ROOT = Path(__file__).parent.parent
REAL_DATA = Path(os.environ.get("FOLDPROOF_REAL_DATA", ROOT.parent / "shared" / "data"))


def get_real_data_path(name: str) -> Path:
    """Return the path of the real data set `name`, or exit if it is absent."""
    if not (REAL_DATA / name).exists():
        sys.exit(f"{REAL_DATA / name} is absent. examples/README.md says where to get it.")
    return REAL_DATA / name


def read_repaired_secom(path: Path) -> pl.DataFrame:
    """Read SECOM from `path`, whose copy has day and month swapped wherever both are at most 12."""
    time = pl.col("Time").str.to_datetime()
    swapped = pl.datetime(time.dt.year(), pl.min_horizontal(time.dt.day(), 12), time.dt.month()).dt.combine(
        time.dt.time()
    )
    rows = pl.read_csv(path, infer_schema=False)
    return rows.with_columns(Time=pl.when(time.dt.day() <= 12).then(swapped).otherwise(time))


def load_example_settings(name: str, directory: Path, raw: bool = False) -> dict[str, Any]:
    """Return the settings of the example `name`, and write its data to `directory` if it needs preparing.

    The Handbook example uses the Handbook's own features, unless `raw` is true.
    """
    config = "hand-made.toml" if name == "handbook" and not raw else "foldproof.toml"
    settings = tomllib.loads((ROOT / "examples" / name / config).read_text())
    if name == "handbook":
        settings["data"]["source"] = str(get_real_data_path("handbook"))
        return settings
    script = runpy.run_path(str(ROOT / "examples" / name / "prepare.py"))
    table = script["load_flights"]() if name == "flights" else script["derive_table"](get_real_data_path("nifty/index"))
    table.write_csv(directory / f"{name}.csv")
    settings["data"]["source"] = str(directory / f"{name}.csv")
    return settings


def build_split_plan(settings: dict[str, Any], directory: Path, as_of: date | None = None) -> tuple[Config, SplitPlan]:
    """Ingest the source of `settings` and split it as a run on `as_of` (default: the newest day) would."""
    config = parse_config(settings, directory, "benchmark")
    source = Source(find_files(config.data.source, directory), config.data, {}, DEFAULT_CACHE_BYTES, config.inputs)
    layout = compute_layout(as_of or max(source.days), min(source.days), config.data.label_delay, config.split)
    partition_cache = PartitionCache(ObjectStore(LocalStore(directory / "unused")))
    days = ingest_source(
        source, sorted(day for day in source.days if day in layout.span), layout.learning_window, partition_cache, {}
    )
    return config, split_dataset(days, layout, config.label_settings, CURRENT_PROTOCOL.min_class_counts)


def encode_training_partition(plan: SplitPlan) -> EncodedPartition:
    """Encode the training rows of the evaluated model."""
    return EncodedPartition(
        plan.test_split.train, fit_encoder(plan.test_split.train, plan.dataset.columns, CURRENT_PROTOCOL)
    )
