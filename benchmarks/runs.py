"""Compare foldproof with the textbook pipeline over eight consecutive daily runs."""

import json
import shutil
import tempfile
from datetime import date, timedelta
from pathlib import Path
from statistics import fmean

import polars as pl
import tomli_w
from inputs import load_example_settings
from processes import ResourceUsage, time_command, time_process

from foldproof.archive.reader import open_archive

HERE = Path(__file__).parent
# The training window and the first as-of date of each data set.
CASES = {"flights": ("300d", date(2013, 12, 24)), "handbook": ("56d", date(2018, 8, 14))}


def write_daily_files(name: str, directory: Path) -> dict:
    """Write a Parquet file for each day to `directory`/pending, and return the settings."""
    settings = load_example_settings(name, directory)
    data = settings["data"]
    if name == "handbook":
        shutil.copytree(data["source"], directory / "pending", copy_function=shutil.copyfile)
        (directory / "pending").chmod(0o700)
    else:
        rows = pl.read_csv(data["source"], try_parse_dates=True).cast({"cancelled": pl.Int8})
        for (day,), part in rows.group_by(pl.date("year", "month", "day").alias("date")):
            part.write_parquet(directory / "pending" / f"{day}.parquet", mkdir=True)
    (directory / "days").mkdir()
    return {
        "name": name,
        "data": data | {"source": "days"},
        "split": {"train": CASES[name][0]},
        "model": {"n_estimators": 150},
    }


def time_textbook_run(home: Path, directory: Path) -> ResourceUsage:
    """Time the textbook pipeline on the splits and settings of foldproof's newest version."""
    manifest = open_archive(directory).read_manifest()
    job = {
        "source": str(directory / "days"),
        "label": manifest.settings["data"]["label"],
        "numbers": [column.name for column in manifest.columns if column.kind == "number"],
        "categories": [column.name for column in manifest.columns if column.kind == "category"],
        "splits": [fold.split.model_dump(mode="json") for fold in (*manifest.folds, manifest.evaluated)],
        "model": {name: value for name, value in manifest.settings["model"].items() if name != "learner"},
    }
    (directory / "job.json").write_text(json.dumps(job))
    return time_process(home, HERE / "textbook.py", directory / "job.json")


def main() -> None:
    """Print the time and peak memory of both pipelines for each of CASES."""
    print("| data | run | foldproof | textbook | faster by | peak MB, foldproof | peak MB, textbook |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        home = Path(temporary_directory)
        # Both sides create their Prefect database once, before any timing starts.
        time_command(home, "demo", home / "demo")
        time_process(home, "-c", "from prefect import flow; flow(lambda: None)()")
        for name, (_, first) in CASES.items():
            (directory := home / name).mkdir()
            (directory / "foldproof.toml").write_text(tomli_w.dumps(write_daily_files(name, directory)))
            foldproof_runs, textbook_runs = [], []
            for run_index in range(8):
                for path in (directory / "pending").iterdir():
                    if path.stem <= str(first + timedelta(run_index)):
                        path.rename(directory / "days" / path.name)
                foldproof_runs.append(time_command(home, "run", directory))
                # Every textbook run does the same work, so the last represents the seven incremental runs.
                textbook_runs += [time_textbook_run(home, directory)] if run_index in (0, 7) else []
            for title, usages, baseline in (
                ("first", foldproof_runs[:1], textbook_runs[0]),
                ("mean of the next seven", foldproof_runs[1:], textbook_runs[1]),
            ):
                seconds, peak = fmean(usage.seconds for usage in usages), max(usage.megabytes for usage in usages)
                print(
                    f"| {name} | {title} | {seconds:.1f} s | {baseline.seconds:.1f} s "
                    f"| {baseline.seconds / seconds:.1f}x | {peak:,.0f} | {baseline.megabytes:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
