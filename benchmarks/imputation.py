"""Compare ways to train on censored labels, with bare XGBoost retrained weekly while it blocks Handbook rows.

The simulated weeks end before the six that benchmarks/blocking.py reports, and its seeds are not used here.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import xgboost
from inputs import get_real_data_path
from sklearn.metrics import average_precision_score

DELAY, TRAINING_DAYS, BLOCKED_PER_DAY = 7, 14, 70
WEEK_STARTS = range(21, 77, 7)
REPORTED_WEEKS = 5  # the last ones, whose models trained on censored days alone
NEGATIVE_FRACTION = 0.1  # of the labeled negatives, which are sampled and weighted to save time
PARAMETERS = {"objective": "binary:logistic", "max_depth": 4, "eta": 0.1, "max_delta_step": 1, "nthread": 1}


@dataclass(frozen=True)
class Window:
    """The rows of one training window. `y` is 0 where a row is censored."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    censored: np.ndarray
    control: np.ndarray
    control_fraction: float
    blocking_scores: np.ndarray


def fit_model(window: Window, labels: np.ndarray | float, weights: np.ndarray | float = 1) -> xgboost.Booster:
    """Fit a model with `labels` for the censored rows, and with each row's weight multiplied by `weights`."""
    y = np.where(window.censored, labels, window.y)
    return xgboost.train(PARAMETERS, xgboost.QuantileDMatrix(window.x, y, weight=window.weights * weights), 80)


def fit_weighted(window: Window) -> xgboost.Booster:
    """Drop the censored rows, and weight any control group by inverse propensity."""
    return fit_model(window, 0, np.where(window.control, 1 / (window.control_fraction or 1), ~window.censored))


def fit_self_trained(window: Window) -> xgboost.Booster:
    """Impute from a model of the window's labeled rows."""
    return fit_model(window, fit_weighted(window).inplace_predict(window.x))


def fit_rate(window: Window) -> xgboost.Booster:
    """Impute one rate for all censored rows: that of the control group, or else 0.5."""
    return fit_model(window, (window.y[window.control].sum() + 1) / (window.control.sum() + 2))


def fit_shared(window: Window, control_share: float) -> xgboost.Booster:
    """Impute the blocking model's score, and pass `control_share` of each censored row's weight to a control group."""
    if not window.control_fraction:
        return fit_model(window, window.blocking_scores)
    control_weight = 1 + control_share * (1 / window.control_fraction - 1)
    weights = np.select([window.control, window.censored], [control_weight, 1 - control_share], 1)
    return fit_model(window, window.blocking_scores, weights)


METHODS: dict[str, Callable[[Window], xgboost.Booster]] = {
    "negatives": lambda window: fit_model(window, 0),
    "dropped": lambda window: fit_model(window, 0, ~window.censored),
    "inverse propensity": fit_weighted,
    "blocking model's score": lambda window: fit_model(window, window.blocking_scores),
    "that score, half to the control group": partial(fit_shared, control_share=0.5),
    "model of the labeled rows": fit_self_trained,
    "one rate": fit_rate,
    "positives": lambda window: fit_model(window, 1),
}


def simulate_weeks(
    rows: pl.DataFrame,
    fit: Callable[[Window], xgboost.Booster],
    seed: int,
    control_fraction: float = 0,
    declined_fraction: float = 0,
    blocked_per_day: int = BLOCKED_PER_DAY,
) -> list[float]:
    """Return each week's true average precision. `declined_fraction` of the rows are also blocked at random."""
    x = rows.select("TX_AMOUNT", "^TX_DURING_.*$", "^.*_WINDOW$").cast(pl.Float32).to_numpy()
    y, days = rows["TX_FRAUD"].to_numpy(), rows["day"].to_numpy()
    sampled, allowed, declined = np.random.default_rng(seed).random((3, len(y)))
    censored, control, scores = np.zeros(len(y), bool), np.zeros(len(y), bool), np.zeros(len(y))
    results = []
    for start in WEEK_STARTS:
        is_sampled = (y == 0) & ~censored & ~control
        used = (start - DELAY - TRAINING_DAYS <= days) & (days < start - DELAY)
        used &= ~is_sampled | (sampled < NEGATIVE_FRACTION)
        weights = np.where(is_sampled[used], 1 / NEGATIVE_FRACTION, 1)
        labels = (y * ~censored)[used]
        model = fit(Window(x[used], labels, weights, censored[used], control[used], control_fraction, scores[used]))
        week = (start <= days) & (days < start + 7)
        scores[week] = model.inplace_predict(x[week])
        results.append(average_precision_score(y[week], scores[week]))
        censored |= week & (declined < declined_fraction)
        for day in range(start, start + 7):
            indices = np.flatnonzero(days == day)
            alerts = indices[np.argsort(-scores[indices], kind="stable")[:blocked_per_day]]
            control[alerts] = allowed[alerts] < control_fraction
            censored[alerts] = ~control[alerts]
    return results


def main() -> None:
    """Print each method's mean and worst week, averaged over the seeds, in three scenarios."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    day = pl.col("TX_DATETIME").dt.date().to_physical()
    rows = pl.read_parquet(get_real_data_path("handbook") / "*.parquet").with_columns(day=day - day.min())
    rows = rows.filter(pl.col("day") < WEEK_STARTS.stop)

    def summarize(fit: Callable[[Window], xgboost.Booster], **scenario: float) -> str:
        weeks = np.array([simulate_weeks(rows, fit, seed, **scenario)[-REPORTED_WEEKS:] for seed in arguments.seeds])
        return f"{weeks.mean():.3f} ({weeks.min(axis=1).mean():.2f})"

    print("| blocked rows are | no control group | 5% control group | 2% of all rows also blocked at random |")
    print("|---|--:|--:|--:|")
    print(f"| not blocked at all | {summarize(METHODS['negatives'], blocked_per_day=0)} | | |", flush=True)
    for name in arguments.methods:
        scenarios = [{}, {"control_fraction": 0.05}, {"declined_fraction": 0.02}]
        print(f"| {name} | {' | '.join(summarize(METHODS[name], **options) for options in scenarios)} |", flush=True)


if __name__ == "__main__":
    main()
