"""Run every benchmark. Each prints the table that docs/ holds."""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "runs",
    "scale",
    "cluster",
    "commands",
    "interfaces",
    "smotenc",
    "samplers",
    "predict",
    "api",
    "out_of_distribution",
    "history_inputs",
    "row_flags",
    "data_quality",
    "quarantine",
    "handbook",
    "history",
    "defaults",
    "strategies",
    "racing",
    "leakage",
    "pre_split",
    "target_leakage",
    "history_leakage",
    "promotion",
    "outliers",
    "overlap",
    "label_outages",
    "label_volume",
    "declared_blocking",
    "imputation",
    "blocking",
    "corrections",
    "alarms",
    "censored_evaluation",
    "serving_skew",
    "served_ingestion",
)

if __name__ == "__main__":
    for name in NAMES:
        print(f"\n## {name}.py\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
