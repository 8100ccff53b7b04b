"""The demo project: simulated card transactions with categories, missing values, drift and delayed chargebacks."""

from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from foldproof.exceptions import UsageError

FIRST_DAY = date(2025, 1, 6)
DAYS = 84
# The fewest runs that give a prospective score: one trains a champion, and one logs predictions for days whose labels
# are final by the last run.
EARLIER_RUN_DAYS = (FIRST_DAY + timedelta(DAYS - 11), FIRST_DAY + timedelta(DAYS - 8))

_CARD_COUNT = 1_000
_TERMINAL_COUNT = 400
_COMPROMISE_DAYS = 21
_MERCHANTS = ("grocery", "fuel", "restaurant", "pharmacy", "clothing", "travel", "electronics", "gift cards")
_CHANNELS = ("chip", "contactless", "online", "phone")
# The start of the demo config of every release, by which an existing demo is recognized.
_CONFIG_PREFIX = "# Simulated card transactions. `foldproof run foldproof.toml`"
_CONFIG = f"""\
{_CONFIG_PREFIX} trains a model.
name = "demo"

[data]
source = "days"
time = "time"
label_delay = "7d"  # nearly all chargebacks come within a week
id = "transaction"
entity = "card"

[labels]
source = "chargebacks"  # a transaction without one is legitimate
time = "reported"

[history]  # window aggregations of earlier transactions and known fraud, per card and terminal
by = ["card", "terminal"]
of = ["amount"]

[split]
train = "35d"
folds = 2

[model]
max_bin = 32  # coarser than the default, so that the demo is quick
"""


def write_demo(directory: Path, run_pipeline: Callable[[Path], object] | None = None) -> Path:
    """Write the demo project to `directory`, and return its config's path. An existing demo is left unchanged.

    `run_pipeline` is called for each of `EARLIER_RUN_DAYS`, when only the files up to that day exist.
    """
    config = directory / "foldproof.toml"
    if config.is_file() and config.read_text(errors="replace").startswith(_CONFIG_PREFIX):
        return config
    if config.exists() or (directory / "days").exists() or (directory / "chargebacks").exists():
        raise UsageError(
            f"{directory} already has a foldproof.toml, days/ or chargebacks/. Give the demo another directory."
        )
    days = [FIRST_DAY + timedelta(day_index) for day_index in range(DAYS)]
    rows = pl.concat(map(simulate_day, days))
    chargebacks = rows.filter("fraud", pl.col("reported").dt.date() <= days[-1]).sort("reported")

    def write_files_until(last_day: date) -> None:
        _write_daily_files(rows.drop("fraud", "reported"), "time", directory / "days", last_day)
        _write_daily_files(
            chargebacks.select("transaction", "reported"), "reported", directory / "chargebacks", last_day
        )

    directory.mkdir(parents=True, exist_ok=True)
    config.write_text(_CONFIG)
    try:
        if run_pipeline:
            for run_day in EARLIER_RUN_DAYS:
                write_files_until(run_day)
                run_pipeline(config)
    finally:
        # Also after an interrupt, since the next `demo` leaves the directory unchanged.
        write_files_until(days[-1])
    return config


def _write_daily_files(rows: pl.DataFrame, time_column: str, directory: Path, last_day: date) -> None:
    directory.mkdir(exist_ok=True)
    for (day,), part in rows.group_by(pl.col(time_column).dt.date().alias("day")):
        if day <= last_day and not (file := directory / f"{day}.csv").exists():
            part.write_csv(file, datetime_format="%Y-%m-%d %H:%M:%S")


def simulate_day(day: date, row_count: int = 1_000) -> pl.DataFrame:
    """Simulate `row_count` transactions on `day`. The result depends only on the arguments."""
    day_index = (day - FIRST_DAY).days
    drift = min(1.0, day_index / DAYS)  # prices rise, and fraud moves from electronics to gift cards
    random = np.random.default_rng([42, day.toordinal()])
    card = random.integers(_CARD_COUNT, size=row_count)
    typical_amount = np.random.default_rng(42).lognormal(3.4, 0.5, _CARD_COUNT)[card]
    terminal = random.integers(_TERMINAL_COUNT, size=row_count)
    # Every fifth day another terminal is compromised. Fraud there has the same features as legitimate use.
    skimmed_since = np.random.default_rng(7).permutation(_TERMINAL_COUNT)[terminal] * 5 - _COMPROMISE_DAYS
    is_skimmed = (
        (skimmed_since <= day_index) & (day_index < skimmed_since + _COMPROMISE_DAYS) & (random.random(row_count) < 0.5)
    )
    is_anomalous = random.random(row_count) < 0.01
    is_fraud = is_anomalous | is_skimmed

    def sample_category(
        names: tuple[str, ...], normal_weights: list[float], anomalous_weights: list[float]
    ) -> pl.Series:
        drawn = [
            random.choice(len(names), row_count, p=np.divide(weights, sum(weights)))
            for weights in (anomalous_weights, normal_weights)
        ]
        return pl.Series(names).gather(np.where(is_anomalous, *drawn))

    def add_missing_values(values: pl.Series, fraction: float) -> pl.Series:
        return values.set(pl.Series(random.random(row_count) < fraction), None)

    hour = np.where(is_anomalous, random.normal(2, 4, row_count), random.normal(14, 4, row_count)) % 24
    time = np.datetime64(day, "ms") + (hour * 3_600).astype(int).astype("timedelta64[s]")
    amount = typical_amount * (1 + 0.2 * drift) * random.lognormal(np.where(is_anomalous, 1.0, 0), 0.6)
    distance = random.lognormal(np.where(is_anomalous, 3.6, 1.8), 1.2)
    lag_factor = random.exponential(2.0, row_count)
    lag = 1 + 0.3 * lag_factor + 0.11 * lag_factor**2  # mostly a day or two, occasionally weeks
    reported = time + (lag * 86_400).astype(int).astype("timedelta64[s]")
    merchant = sample_category(
        _MERCHANTS, [30, 15, 20, 8, 12, 5, 7, 3], [4, 6, 3, 1, 10, 15, 40 - 30 * drift, 10 + 40 * drift]
    )
    frame = pl.DataFrame(
        {
            "transaction": [f"t{day_index * row_count + index:07d}" for index in random.permutation(row_count)],
            "time": time,
            "card": [f"c{index:04d}" for index in card],
            "terminal": [f"p{index:03d}" for index in terminal],
            "amount": amount.round(2),
            "km_from_home": add_missing_values(pl.Series(distance.round(1)), 0.1),
            "abroad": random.random(row_count) < np.where(is_anomalous, 0.3, 0.05),
            "merchant": add_missing_values(merchant, 0.02),
            "channel": sample_category(_CHANNELS, [35, 40, 22, 3], [5, 15, 65, 15]),
            "fraud": is_fraud,
            "reported": pl.Series(reported).set(pl.Series(~is_fraud), None),
        }
    )
    return frame.sort("time", "transaction")
