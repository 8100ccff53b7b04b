"""The settings that `[model]` accepts, and their defaults. A list of values yields one candidate per value."""

from itertools import chain, product
from typing import Any

from foldproof.config.types import require_choice

Settings = dict[str, Any]

# Chosen on validation windows; benchmarks/defaults.py shows what each one adds.
DEFAULTS: Settings = {"max_depth": 4, "learning_rate": 0.1, "max_bin": 1024, "max_delta_step": 1}

_ALIASES = {
    "alpha": "reg_alpha",
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "min_split_loss": "gamma",
    "random_state": "seed",
}
_TREE_SETTINGS = (
    *DEFAULTS,
    "colsample_bynode",
    "colsample_bytree",
    "max_cat_threshold",
    "max_cat_to_onehot",
    "max_leaves",
    "min_child_weight",
    "n_estimators",
    "reg_alpha",
    "reg_lambda",
    "seed",
    "subsample",
)
SETTINGS = {
    "xgboost": (
        *_TREE_SETTINGS,
        "colsample_bylevel",
        "device",
        "gamma",
        "grow_policy",
        "num_parallel_tree",
        "sampling_method",
        "tree_method",
    ),
    "lightgbm": (*_TREE_SETTINGS, "min_child_samples", "min_split_gain", "num_leaves"),
    "naive_bayes": ("var_smoothing",),
}
_RESERVED_SETTINGS = {
    "objective": "the label determines it",
    "eval_metric": "candidates are ranked by average precision",
    "early_stopping_rounds": "early stopping is on unless n_estimators is set",
    "scale_pos_weight": 'use the "class_weight" strategy in [imbalance]',
    "n_jobs": "set the environment variable FOLDPROOF_THREADS",
    "nthread": "set the environment variable FOLDPROOF_THREADS",
}


def apply_defaults(model: Settings) -> Settings:
    """Validate the [model] settings in `model`, resolve aliases and add defaults. Raise `ValueError` if invalid."""
    learner = model.get("learner", "xgboost")
    learners = [require_choice(name, SETTINGS, "a learner") for name in _to_list(learner)]
    supported_names = ["learner", *chain.from_iterable(SETTINGS[name] for name in learners)]
    settings = {"learner": learner} | {name: value for name, value in DEFAULTS.items() if name in supported_names}
    for name, value in model.items():
        if name in _RESERVED_SETTINGS:
            raise ValueError(f"{name} cannot be set: {_RESERVED_SETTINGS[name]}.")
        options = _to_list(value)
        if not options or not all(isinstance(option, str | int | float) for option in options):
            raise ValueError(f"{name} must be a number or a string, or a list of those to compare.")
        canonical_name = require_choice(
            _ALIASES.get(name, name), supported_names, f"a setting of {' or '.join(learners)}"
        )
        settings[canonical_name] = value
    for tree_count in _to_list(settings.get("n_estimators", 1)):
        if type(tree_count) is not int or not 1 <= tree_count <= 100_000:
            raise ValueError("n_estimators must be an integer from 1 to 100,000.")
    return settings


def expand_variants(model: Settings) -> list[Settings]:
    """Return each distinct combination of the list-valued settings in `model`, omitting those its learner lacks."""
    listed = {name: values for name, values in model.items() if isinstance(values, list)}
    distinct: list[Settings] = []
    for values in product(*listed.values()):
        combination = dict(zip(listed, values, strict=True))
        variant = _filter_supported((model | combination)["learner"], combination)
        if variant not in distinct:
            distinct.append(variant)
    return distinct


def resolve_settings(model: Settings, variant: Settings, seed: int) -> Settings:
    """Return the learner settings of one fit: `variant` overrides `model`, which overrides the default `seed`."""
    settings: Settings = {"seed": seed} | model | variant
    return _filter_supported(settings["learner"], settings)


def _filter_supported(learner: str, settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name == "learner" or name in SETTINGS[learner]}


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
