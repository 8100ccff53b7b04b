"""Time prediction from Python against bare XGBoost on an encoded matrix."""

import tempfile
import timeit
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import xgboost

import foldproof
from foldproof.archive.reader import open_archive
from foldproof.config import load_config
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_pipeline
from foldproof.scaffold.demo import DAYS, FIRST_DAY, simulate_day, write_demo

TOMORROW = FIRST_DAY + timedelta(DAYS)


def measure_median_ms(predict, rows) -> float:
    """Return the median milliseconds of `predict` on each of the first 500 `rows`."""
    return 1e3 * np.median([timeit.timeit(lambda row=rows[n : n + 1]: predict(row), number=1) for n in range(500)])


def main() -> None:
    """Print the time for one row and for a million, by input type."""
    with tempfile.TemporaryDirectory() as directory:
        config = write_demo(Path(directory))
        manifest = run_pipeline(load_config(config), RunRequest()).manifest
        booster = xgboost.Booster(
            model_file=bytearray(open_archive(config).objects.read_bytes(manifest.evaluated.fit.model))
        )
        matrix = np.random.default_rng(0).integers(2, size=(1_000_000, booster.num_features())).astype(np.float32)
        bare = min(timeit.repeat(lambda: booster.inplace_predict(matrix), number=1, repeat=3))
        print("| input | one raw row, ms | a million rows, s |\n|---|--:|--:|")
        print(f"| bare XGBoost, on features | {measure_median_ms(booster.inplace_predict, matrix):.2f} | {bare:.2f} |")
        one_day = simulate_day(TOMORROW).drop("fraud", "reported")
        million_rows = simulate_day(TOMORROW, 1_000_000).drop("fraud", "reported")
        for name, convert in {"polars": pl.DataFrame.clone, "pandas": pl.DataFrame.to_pandas}.items():
            single_row_ms, model, frame = (
                measure_median_ms(foldproof.load(config).predict, convert(one_day)),
                foldproof.load(config),
                convert(million_rows),
            )
            seconds = timeit.timeit(lambda model=model, frame=frame: model.predict(frame, allow_unusual=True), number=1)
            print(f"| {name} | {single_row_ms:.2f} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
