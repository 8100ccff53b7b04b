"""Compare every strategy on four data sets, by the out-of-fold average precision of one run each."""

import tempfile
from pathlib import Path
from typing import Any

import tomli_w
from inputs import get_real_data_path, load_example_settings, read_repaired_secom

import foldproof
from foldproof.config.sections import STRATEGIES
from foldproof.reporting.statements import describe_oversampling_gain

IMBALANCE = {"strategies": STRATEGIES, "ratio": 0.2, "race": False}


def build_settings(name: str, directory: Path) -> dict[str, Any]:
    """Return the settings of the data set `name`, whose data is prepared in `directory`."""
    if name == "SECOM":
        read_repaired_secom(get_real_data_path("secom/secom.csv.gz")).write_parquet(directory / "secom.parquet")
        data = {"source": "secom.parquet", "time": "Time", "label": "Pass/Fail", "label_delay": "0d"}
        return {"name": "secom", "data": data, "split": {"validation": "14d", "test": "14d"}}
    settings = load_example_settings(name.lower(), directory)
    settings["split"] |= {"train": "90d"} if name == "flights" else {}
    return settings


def main() -> None:
    """Print each strategy's scores, and the oversampling gain for each data set."""
    results = {}
    for name in ("Handbook", "flights", "NIFTY", "SECOM"):
        with tempfile.TemporaryDirectory() as directory:
            settings = build_settings(name, Path(directory)) | {"imbalance": IMBALANCE}
            (Path(directory) / "foldproof.toml").write_text(tomli_w.dumps(settings))
            results[name] = foldproof.run(directory, "2008-10-15" if name == "SECOM" else None).manifest
    scores = [
        {result.candidate.strategy: result.scores.average_precision for result in m.choice.results}
        for m in results.values()
    ]
    print(f"| strategy | {' | '.join(results)} |\n|---|--:|--:|--:|--:|")
    for strategy in ("none", *(name for name in STRATEGIES if name != "none")):
        entries = [
            f"{by_strategy[strategy]:.3f}"
            f"{' (loses)' * (round(by_strategy[strategy], 3) < round(by_strategy['none'], 3))}"
            if strategy in by_strategy
            else "dropped out"
            for by_strategy in scores
        ]
        print(f"| `{strategy}` | {' | '.join(entries)} |")
    print()
    for name, manifest in results.items():
        print(
            f"- **{name}:** {describe_oversampling_gain(manifest)}", *(dropped.message for dropped in manifest.dropped)
        )


if __name__ == "__main__":
    main()
