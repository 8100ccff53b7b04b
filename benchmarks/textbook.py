"""The baseline pipeline that a competent user writes from the tutorials.

Usage: textbook.py JOB.json

It gets foldproof's windows, candidates, folds and trees, uses all cores, and starts from scratch in each run.
"""

import json
import sys
from pathlib import Path

import great_expectations as gx
import pandas as pd
from imblearn.over_sampling import SMOTE, SMOTENC
from imblearn.pipeline import Pipeline
from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from sklearn.compose import ColumnTransformer
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier

JOB = json.loads(Path(sys.argv[1]).read_text())
NUMBERS, CATEGORIES, LABEL = JOB["numbers"], JOB["categories"], JOB["label"]


@task(cache_policy=NO_CACHE)
def load_rows():
    """Read only the files and columns that the run needs."""
    first, last = JOB["splits"][0]["train"]["first"], JOB["splits"][-1]["scored"]["last"]
    files = [path for path in sorted(Path(JOB["source"]).iterdir()) if first <= path.stem <= last]
    columns = [*NUMBERS, *CATEGORIES, LABEL]
    return pd.concat(
        [pd.read_parquet(path, columns=columns).assign(day=path.stem) for path in files], ignore_index=True
    )


@task(cache_policy=NO_CACHE)
def validate_rows(rows):
    """Validate the columns and labels of `rows` with Great Expectations."""
    source = gx.get_context(mode="ephemeral").data_sources.add_pandas("rows")
    batch = (
        source.add_dataframe_asset("rows").add_batch_definition_whole_dataframe("all").get_batch({"dataframe": rows})
    )
    expectations = [
        gx.expectations.ExpectTableRowCountToBeBetween(min_value=1),
        gx.expectations.ExpectTableColumnsToMatchSet(column_set=[*NUMBERS, *CATEGORIES, LABEL, "day"]),
        gx.expectations.ExpectColumnValuesToNotBeNull(column=LABEL),
        gx.expectations.ExpectColumnValuesToBeInSet(column=LABEL, value_set=[0, 1]),
    ]
    assert batch.validate(gx.ExpectationSuite("rows", expectations)).success


@task(cache_policy=NO_CACHE)
def fit_and_score(split, candidate):
    """Fit `candidate` on the training window of `split`, and return the model and the holdout's labels and scores."""
    train, scored = (
        ROWS[ROWS["day"].between(split[side]["first"], split[side]["last"])] for side in ("train", "scored")
    )
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=float("nan"))
    steps = [("scale", ColumnTransformer([("numbers", StandardScaler(), NUMBERS), ("categories", codes, CATEGORIES)]))]
    if candidate not in ("none", "class_weight"):
        categorical = list(range(len(NUMBERS), len(NUMBERS) + len(CATEGORIES)))
        settings = {"sampling_strategy": candidate, "random_state": 42}
        steps.append(("smote", SMOTENC(categorical, **settings) if CATEGORIES else SMOTE(**settings)))
    weight = (train[LABEL] == 0).sum() / train[LABEL].sum() if candidate == "class_weight" else 1
    types = ["q"] * len(NUMBERS) + ["c"] * len(CATEGORIES)
    learner = XGBClassifier(scale_pos_weight=weight, feature_types=types, enable_categorical=True, **JOB["model"])
    pipeline = Pipeline([*steps, ("model", learner)]).fit(train, train[LABEL])
    return learner, scored[LABEL], pipeline.predict_proba(scored)[:, 1]


@flow
def run_pipeline():
    """Select the best candidate on the folds, fit and save it, and print its test score."""
    # A global, so that Prefect does not search the frame on each call.
    global ROWS
    ROWS = load_rows()
    validate_rows(ROWS)
    *folds, final = JOB["splits"]
    precisions = {}
    for candidate in ("none", "class_weight", 0.1, "auto"):
        _, labels, scores = zip(*(fit_and_score(fold, candidate) for fold in folds), strict=True)
        precisions[candidate] = average_precision_score(pd.concat(labels), pd.concat(map(pd.Series, scores)))
    learner, labels, scores = fit_and_score(final, max(precisions, key=precisions.get))
    learner.save_model(Path(sys.argv[1]).with_suffix(".ubj"))
    print(average_precision_score(labels, scores))


if __name__ == "__main__":
    run_pipeline()
