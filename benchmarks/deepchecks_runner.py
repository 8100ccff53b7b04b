"""Run Deepchecks' suites on tables. injected_leaks.py starts this in an environment that has Deepchecks.

Each line of standard input names a directory with train.parquet and test.parquet, which have the features, `time` and
`label`. For each, it prints one line of JSON: the failed conditions, by check.
"""

import json
import logging
import os
import sys
import warnings

# Read when Deepchecks is imported, which would otherwise call its makers' server.
os.environ["DISABLE_DEEPCHECKS_ANONYMOUS_TELEMETRY"] = os.environ["DISABLE_LATEST_VERSION_CHECK"] = "True"
warnings.simplefilter("ignore")

import deepchecks  # noqa: E402
import pandas as pd  # noqa: E402
from deepchecks.core import CheckFailure  # noqa: E402
from deepchecks.tabular import Dataset  # noqa: E402
from deepchecks.tabular.suites import data_integrity, train_test_validation  # noqa: E402

RELEVANT_CHECKS = {
    "ConflictingLabels",
    "DataDuplicates",
    "FeatureFeatureCorrelation",
    "FeatureLabelCorrelation",
    "FeatureLabelCorrelationChange",
    "LabelDrift",
    "TrainTestSamplesMix",
}


def build_dataset(rows: pd.DataFrame) -> Dataset:
    """Wrap `rows` in a Deepchecks dataset."""
    categories = list(rows.select_dtypes("object").columns)
    return Dataset(rows, label="label", datetime_name="time", cat_features=categories, label_type="binary")


def find_failed_conditions(directory: str) -> dict[str, str]:
    """Run the relevant checks on the tables in `directory`, and return the failed conditions by check."""
    train, test = (pd.read_parquet(f"{directory}/{side}.parquet") for side in ("train", "test"))
    all_rows = pd.concat([train, test], ignore_index=True)
    details = {}
    for suite, tables in ((data_integrity(), [all_rows]), (train_test_validation(), [train, test])):
        for index, check in list(suite.checks.items()):
            if type(check).__name__ not in RELEVANT_CHECKS:
                suite.remove(index)
        for result in suite.run(*map(build_dataset, tables), with_display=False).results:
            if isinstance(result, CheckFailure):
                raise result.exception
            if failed := [condition.details for condition in result.conditions_results if not condition.is_pass()]:
                details[type(result.check).__name__] = " ".join(failed)
    return details


if __name__ == "__main__":
    deepchecks.set_verbosity(logging.ERROR)
    output, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(find_failed_conditions(line.strip())), file=output, flush=True)
