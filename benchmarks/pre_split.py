"""Measure the detections and false alarms of the pre-split oversampling guard (`upstream`).

Name `collinear`, `duplicates`, `clean`, `similar` or `rings` to run only that part. With `--format-2`, the guard has
the parameters that release 0.2.0 recorded.
"""

import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from data_quality import ingest_all_days, list_sources
from imblearn.over_sampling import SMOTE
from inputs import ROOT, build_split_plan, get_real_data_path, load_example_settings
from threadpoolctl import threadpool_limits

from foldproof.config.loading import parse_config
from foldproof.config.sections import GuardSettings
from foldproof.data.classes import learn_classes
from foldproof.data.partitions import Fold
from foldproof.data.windows import compute_layout
from foldproof.guards.collinearity import CollinearRows
from foldproof.guards.duplicates import Fingerprints, find_duplicates, hash_rows
from foldproof.guards.pre_split import (
    PreSplitOversamplingGuard,
    WindowMasks,
    create_collinearity_check,
    create_duplicate_check,
)
from foldproof.schemas.releases import CURRENT_PROTOCOL, FORMAT_2_PROTOCOL

similar_rows = runpy.run_path(str(ROOT / "tests" / "similar_rows.py"))

LIMITS = (FORMAT_2_PROTOCOL if "--format-2" in sys.argv else CURRENT_PROTOCOL).guards
DRAWS = 40
RUN_COUNT = 20
IN_WINDOW = 1 / 3  # of the real positives
NEGATIVES = 5_000
FORMS = ("unmodified", "two decimals", "integers truncated", "a fifth sampled")
# Windows that hold positives, where the defaults do not.
SPLITS = {
    "bird strikes": {"train": "all", "validation": "180d", "test": "180d"},
    "SECOM": {"train": "all", "validation": "14d", "test": "14d", "folds": 2},
}
Generator = np.random.Generator


class Case(NamedTuple):
    """An oversampling scenario.

    A tenth of the scored window's positives are synthetic, if any are. The other synthetic rows are training rows.
    """

    name: str
    ratio: float  # SMOTE's
    synthetic_per_real: float | None = None  # where only some of its rows are kept


CASES = (
    Case("ratio 0.05", 0.05),
    Case("ratio 0.2", 0.2),
    Case("ratio 1.0", 1.0),
    Case("a tenth of all positives", 0.05, 1 / 9),
    Case("in the window alone", 0.05, IN_WINDOW / 9),
    Case("none", 0.05, 0),
)


def load_tables() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the features and labels of each real table."""
    week = pl.read_parquet([get_real_data_path("handbook") / f"2018-06-{day:02}.parquet" for day in range(8, 15)])
    features = week.select("TX_AMOUNT", "^TX_DURING.*$", "^.*WINDOW$").to_numpy().astype(float)
    mammography = pl.read_csv(get_real_data_path("mammography") / "mammography.csv", has_header=False)
    return {
        "Handbook": (features, week["TX_FRAUD"].to_numpy()),
        "mammography": (mammography[:, :6].to_numpy(), (mammography[:, 6] == "'1'").to_numpy() * 1),
    }


def build_oversampled_table(
    x: np.ndarray, y: np.ndarray, case: Case, form: str, rng: Generator
) -> tuple[np.ndarray, int, int]:
    """Return real positives, synthetic positives and negatives in that order, and the counts of the first two."""
    smote = SMOTE(sampling_strategy=case.ratio, random_state=rng.integers(2**31))
    parts = x[y == 1], smote.fit_resample(x, y)[0][len(y) :], x[y == 0]
    positives, synthetic, negatives = (
        rng.permutation(rows)[:: 5 if form == "a fifth sampled" else 1] for rows in parts
    )
    if case.synthetic_per_real is not None:
        synthetic = synthetic[: round(case.synthetic_per_real * len(positives))]
    values = np.vstack([positives, synthetic, negatives[:NEGATIVES]])
    if form == "two decimals":
        values = values.round(2)
    if form == "integers truncated":
        values = np.where((x % 1 == 0).all(axis=0), np.trunc(values), values)
    return values, len(positives), len(synthetic)


def iter_refusals(x: np.ndarray, y: np.ndarray, case: Case, form: str) -> Iterator[bool]:
    """Yield whether each run is refused. Windows share a table with many synthetic rows, whose search is slow."""
    for rng in map(np.random.default_rng, count()):
        values, real_rows, synthetic_rows = build_oversampled_table(x, y, case, form, rng)
        positives, real_scored = real_rows + synthetic_rows, round(IN_WINDOW * real_rows)
        order = np.concatenate([rng.permutation(positives), np.arange(positives, len(values))])
        positive, collinear_rows = order < positives, None
        for _ in range(min(DRAWS // 2, 1 + synthetic_rows // 500)):
            synthetic_scored = real_rows + rng.permutation(synthetic_rows)[: round(real_scored / 9)]
            scored = np.isin(order, [*rng.permutation(real_rows)[:real_scored], *synthetic_scored])
            collinear_rows = collinear_rows or CollinearRows(
                pl.DataFrame(values[order], orient="row"), positive.astype(np.int16), scored, LIMITS.oversampling_search
            )
            yield (
                create_collinearity_check(collinear_rows, WindowMasks({"test": scored}, positive), LIMITS).status
                == "failed"
            )


def measure_collinearity() -> None:
    """Print the refusals in DRAWS runs, by case and post-processing."""
    print(f"| table | synthetic rows | {' | '.join(FORMS)} |\n|---|---|--:|--:|--:|--:|")
    for name, (x, y) in load_tables().items():
        has_integers = (x % 1 == 0).all(axis=0).any()
        for case in CASES:
            entries = dict.fromkeys(FORMS, "-")
            for form in FORMS:
                if has_integers or form != "integers truncated":
                    entries[form] = str(sum(islice(iter_refusals(x, y, case, form), DRAWS)))
            print(f"| {name} | {case.name} | {' | '.join(entries.values())} |", flush=True)


def are_duplicates_refused(rows: pl.DataFrame, fraction: float, new_times: bool, rng: Generator) -> bool:
    """Return whether the guard refuses `rows` once `fraction` of the positives are duplicates.

    The scored window is the last third of the time span.
    """
    positives = rows.filter(y=1)
    copies = positives[rng.integers(positives.height, size=round(positives.height * fraction / (1 - fraction)))]
    if new_times:
        copies = copies.with_columns(rows["time"].gather(rng.integers(rows.height, size=copies.height)))
    table = pl.concat([rows, copies])
    y, features = table["y"].to_numpy(), table.drop("y")
    late = (table["time"] >= rows["time"].sort()[round((1 - IN_WINDOW) * rows.height)]).to_numpy()

    def hash_negatives(fields: Any) -> Fingerprints:
        return hash_rows(features[fields])[y == 0]

    duplicates = list(find_duplicates(features, y, features.filter(y == 0), hash_negatives, LIMITS))
    return (
        create_duplicate_check(duplicates, [], WindowMasks({"test": late & (y > 0)}, y > 0), LIMITS, None).status
        == "failed"
    )


def measure_duplicates() -> None:
    """Print the refusals in DRAWS runs after random oversampling."""
    print("| table | a tenth copies | with new times | four fifths copies | with new times |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for name in ("handbook", "flights"):
            settings = load_example_settings(name, Path(directory))
            settings["split"]["train"] = "21d"
            _, plan = build_split_plan(settings, Path(directory))
            fields = ["time", *(column.field for column in plan.dataset.columns), "y"]
            rows = pl.concat(plan.test_split.train.iter_blocks())[fields]
            entries = []
            for fraction, new_times in ((0.1, False), (0.1, True), (0.8, False), (0.8, True)):
                generators = map(np.random.default_rng, range(DRAWS))
                entries.append(str(sum(are_duplicates_refused(rows, fraction, new_times, rng) for rng in generators)))
            print(f"| {name} | {' | '.join(entries)} |", flush=True)


def iter_guards(settings: dict[str, Any], directory: Path) -> Iterator[PreSplitOversamplingGuard]:
    """Yield the guards of runs that are spread evenly over the last two thirds of the source."""
    config, days = parse_config(settings, directory, "benchmark"), ingest_all_days(settings, directory)
    classes = learn_classes(
        (days.partition_cache.read_labels(day).get_snapshot(None) for day in days.days), config.data
    )
    first, span = days.days[0].day, (days.days[-1].day - days.days[0].day).days
    for offset in np.linspace(span / 3, span, RUN_COUNT):
        layout = compute_layout(first + timedelta(int(offset)), first, config.data.label_delay, config.split)
        folds = [
            Fold.from_windows(split, days.days, days.partition_cache, classes)
            for split in (*layout.folds, layout.test_split)
        ]
        yield PreSplitOversamplingGuard(
            folds, [day for day in days.days if layout.uses_day(day.day)], days.columns, LIMITS
        )


def measure_clean_data() -> None:
    """Print the false alarms and CPU time on real data without synthetic rows."""
    print("| data | runs | refused | warned | CPU seconds a run |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for name, settings in list_sources(Path(directory)):
            settings["split"] = SPLITS.get(name) or settings["split"]
            outcomes, seconds = [], 0.0
            for guard in iter_guards(settings, Path(directory)):
                start = time.process_time()
                outcomes.append({check.status for check in guard.run_checks(GuardSettings())})
                seconds += time.process_time() - start
            refused, warned = (sum(status in outcome for outcome in outcomes) for status in ("failed", "noted"))
            print(f"| {name} | {RUN_COUNT} | {refused} | {warned} | {seconds / RUN_COUNT:.2f} |", flush=True)


def generate_handbook_tables() -> Iterator[pl.DataFrame]:
    """Yield each fifth of the Handbook's customers with derived features, in four variants."""
    names = {"TX_DATETIME": "time", "CUSTOMER_ID": "customer", "TERMINAL_ID": "terminal", "TX_AMOUNT": "amount"}
    rows = pl.read_parquet(get_real_data_path("handbook") / "2018-0[67]-*.parquet").rename(
        names | {"TX_FRAUD": "label"}
    )
    for index in range(20):
        fifth = rows.filter(pl.col("customer").cast(pl.Int64) % 5 == index % 5).cast({"customer": pl.Int64})
        yield similar_rows["add_card_features"](fifth, index, (None, 2)[index % 2], (2, 10)[index // 10])


def count_refusals(check_name: str, tables: Iterable[pl.DataFrame]) -> str:
    """Count the `tables` that the function `check_name` of tests/similar_rows.py refuses."""
    statuses = [similar_rows[check_name](table, LIMITS).status for table in tables]
    return f"{statuses.count('failed')} of {len(statuses)}"


def measure_similar_rows() -> None:
    """Print the false alarms on tables of similar real rows, and the detections after SMOTE on five of each."""
    inject_smote = similar_rows["inject_smote"]
    forms = {"unmodified": {"truncate": False}, "integers truncated": {}, "and two decimals": {"decimals": 2}}
    print(f"| table | no synthetic rows | {' | '.join(forms)} |\n|---|--:|--:|--:|--:|")
    reservations = [similar_rows["simulate_reservations"](seed) for seed in range(10)]
    for name, tables in (("Handbook", list(generate_handbook_tables())), ("reservations", reservations)):
        entries = [count_refusals("check_collinearity", tables)]
        for form in forms.values():
            entries.append(count_refusals("check_collinearity", (inject_smote(t, 0.2, **form) for t in tables[:5])))
        print(f"| {name} | {' | '.join(entries)} |", flush=True)


def measure_rings() -> None:
    """Print the false alarms on shop orders with fraud rings, and the detections after random oversampling."""
    shops = {
        "no rings": {"ring_count": 0},
        "60 rings of 5": {},
        "8 rings of 5": {"ring_count": 8},
        "60 rings of 5, 30 seconds between orders": {"gap_seconds": 30},
        "60 rings of 3": {"ring_sizes": (3, 3)},
        "60 rings of 2 to 12, an hour between orders": {"ring_sizes": (2, 12), "gap_seconds": 3_600},
        "200 rings of 5 to 15 in one week": {
            "ring_count": 200,
            "ring_sizes": (5, 15),
            "ring_days": 7,
            "resolution": "1s",
        },
    }
    injections = {
        "no copies": (0,),
        "0.2 copies a positive": (0.2,),
        "1": (1,),
        "5": (5,),
        "5 in the last week only": (5, 0, False, 7),
        "0.2 with new times": (0.2, 0, True),
    }
    print(f"| orders | {' | '.join(injections)} |\n|---|{'--:|' * len(injections)}")
    for name, shop in shops.items():
        tables = [similar_rows["simulate_orders"](seed, **shop) for seed in range(5)]
        entries = [
            count_refusals(
                "check_duplicates", (similar_rows["inject_duplicates"](table, *injection) for table in tables)
            )
            for injection in injections.values()
        ]
        print(f"| {name} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {
        "collinear": measure_collinearity,
        "duplicates": measure_duplicates,
        "clean": measure_clean_data,
    }
    parts |= {"similar": measure_similar_rows, "rings": measure_rings}
    with threadpool_limits(1, "blas"):
        for part in [name for name in sys.argv[1:] if name != "--format-2"] or parts:
            parts[part]()
