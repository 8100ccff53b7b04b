"""Tables of similar but real positives, which the pre-split oversampling guard must not refuse."""

import numpy as np
import polars as pl
from imblearn.over_sampling import SMOTE

from foldproof.guards.collinearity import CollinearRows
from foldproof.guards.duplicates import find_duplicates, hash_rows
from foldproof.guards.pre_split import WindowMasks, create_collinearity_check, create_duplicate_check
from foldproof.schemas.releases import CURRENT_PROTOCOL

START = np.datetime64("2024-01-01T00:00:00", "ms")
DAY_SECONDS = 86_400
NEGATIVE_ROWS = 5_000


def add_card_features(payments, seed=0, decimals=None, min_history=2):
    """Derive ordinary features from the `time`, `customer`, `terminal`, `amount` and `label` of `payments`.

    `std_7d` is missing for fewer than `min_history` payments. A fraud follows a password reset within a day.
    """
    rng, rows = np.random.default_rng(seed), payments.sort("time")
    customers = rows["customer"].to_numpy()
    limits = rng.choice([150, 300, 600, 1_500, 3_000], customers.max() + 1)[customers]
    hours = (rows["time"] - rows["time"][0]).dt.total_hours() + rng.integers(2_000, size=customers.max() + 1)[customers]
    features = rows.select(
        "time",
        "amount",
        max_24h=pl.col("amount").rolling_max_by("time", "24h").over("customer"),
        terminals_24h=pl.col("terminal").n_unique().rolling("time", period="24h").over("customer"),
        std_7d=pl.col("amount").rolling_std_by("time", "7d", min_samples=min_history).over("customer"),
        credit_limit=limits,
        utilization=pl.col("amount") / limits,
        hours_since_reset=np.where(rows["label"] == 1, rng.integers(24, size=rows.height), hours),
        label="label",
    )
    if decimals is None:
        return features
    return features.with_columns(pl.col("std_7d").round(decimals), pl.col("utilization").round(decimals + 2))


def simulate_payments(seed=0, row_count=12_000):
    """Simulate 30 days of card payments. Frauds have five times the customer's usual amount."""
    rng = np.random.default_rng(seed)
    customers, labels = rng.integers(200, size=row_count), (rng.random(row_count) < 0.05).astype(np.int16)
    amounts = rng.uniform(5, 100, 200)[customers] * rng.lognormal(0, 0.4, row_count) * (1 + 4 * labels)
    columns = {"customer": customers, "terminal": rng.integers(50, size=row_count), "amount": amounts.round(2)}
    return pl.DataFrame({"time": _draw_times(rng, row_count, 30), **columns, "label": labels})


def simulate_reservations(seed=0, party_count=3_000, day_count=120):
    """Simulate hotel bookings with 17 numeric columns. A tour operator's series differ in a date or the price."""
    rng = np.random.default_rng(seed)
    is_series = rng.random(party_count) < 0.08
    parties = np.repeat(np.arange(party_count), np.where(is_series, rng.integers(4, 20, party_count), 1))
    row_count, in_series = len(parties), is_series[parties]

    def draw_counts(mean, change_rate=0.03):
        shared = rng.poisson(np.where(is_series, mean / 4, mean))[parties]
        return shared + (rng.random(row_count) < change_rate * min(1, mean))

    delay = rng.integers(28, size=row_count) * in_series
    day = (rng.integers(day_count, size=party_count)[parties] + delay) % day_count
    arrival = pl.Series(START + day * np.timedelta64(1, "D"))
    lead_time = rng.exponential(np.where(is_series, 150, 60)).astype(int)[parties] + delay
    base_price = rng.lognormal(4.4, 0.3, party_count).round()[parties]
    daily_increase = rng.choice([0, 0.35, 0.5, 0.9], party_count)[parties]
    discount = rng.choice([1, 0.9, 0.85], row_count, p=[0.8, 0.1, 0.1])
    return pl.DataFrame(
        {
            "time": arrival,
            "lead_time": lead_time + rng.integers(4, size=row_count) * (rng.random(row_count) < 0.4),
            "week": arrival.dt.week(),
            "day_of_month": arrival.dt.day(),
            "weekend_nights": draw_counts(0.9),
            "week_nights": 1 + draw_counts(1.5),
            "adults": 2 - (rng.random(row_count) < 0.15),
            "children": draw_counts(0.1),
            "babies": draw_counts(0.01),
            "is_repeated_guest": np.minimum(draw_counts(0.03), 1),
            "previous_cancellations": draw_counts(0.08),
            "previous_stays": draw_counts(0.1),
            "booking_changes": draw_counts(0.2),
            "agent": rng.choice([1, 6, 9, 14, 37, 240, 250], party_count)[parties],
            "waiting_days": (rng.integers(60, size=party_count) * (rng.random(party_count) < 0.04))[parties],
            "parking_spaces": draw_counts(0.06),
            "special_requests": draw_counts(0.6),
            "price": ((base_price + daily_increase * delay) * discount).round(2),
            "label": (rng.random(party_count) < np.where(is_series, 0.85, 0.1))[parties].astype(np.int16),
        }
    ).sort("time", maintain_order=True)


def simulate_orders(seed=0, ring_count=60, ring_sizes=(5, 5), gap_seconds=9, resolution="1m", ring_days=60):
    """Simulate 60 days of shop orders. In the last `ring_days`, rings of new accounts each order one item."""
    rng, row_count = np.random.default_rng(seed), 6_000
    sizes = np.concatenate([np.ones(row_count, int), rng.integers(ring_sizes[0], ring_sizes[1] + 1, ring_count)])
    ring_times = _draw_times(rng, ring_count, ring_days) + np.timedelta64(60 - ring_days, "D")
    orders = pl.DataFrame(
        {
            "time": np.concatenate([_draw_times(rng, row_count, 60), ring_times]),
            "price": rng.integers(5, 200, len(sizes)),
            "age": rng.integers(18, 75, len(sizes)),
            "channel": rng.choice(["ads", "search", "direct", "email"], len(sizes)),
            "device": [f"device-{index}" for index in range(len(sizes))],
            "label": np.concatenate([rng.random(row_count) < 0.03, np.ones(ring_count)]).astype(np.int16),
        }
    )[np.repeat(np.arange(len(sizes)), sizes)]
    delay = pl.duration(seconds=pl.int_range(pl.len()).over("device") * gap_seconds)
    return orders.with_columns((pl.col("time") + delay).dt.truncate(resolution)).sort("time", maintain_order=True)


def _draw_times(rng, row_count, day_count):
    return START + rng.integers(day_count * DAY_SECONDS, size=row_count) * np.timedelta64(1, "s")


def inject_smote(table, synthetic_fraction, seed=0, truncate=True, decimals=None):
    """Add SMOTE's rows until they are `synthetic_fraction` of the positives. Integer columns are truncated."""
    features, y = table.drop("time", "label").fill_null(0), table["label"].to_numpy()
    x, positive_count = features.to_numpy().astype(float), round(y.sum() / (1 - synthetic_fraction))
    values = SMOTE(sampling_strategy={1: positive_count}, random_state=seed).fit_resample(x, y)[0][len(y) :]
    values = np.where(truncate & (x % 1 == 0).all(axis=0), np.trunc(values), values)
    times = table["time"].sample(len(values), with_replacement=True, seed=seed)
    synthetic = pl.DataFrame(values, features.columns, orient="row").with_columns(time=times, label=1)
    rows = pl.concat([table.fill_null(0), synthetic], how="diagonal_relaxed").sort("time", maintain_order=True)
    return rows if decimals is None else rows.with_columns(pl.col(pl.Float64).round(decimals))


def inject_duplicates(table, copies_per_positive, seed=0, new_times=False, last_days=None):
    """Add randomly drawn copies of the positives, or only of those in the `last_days`."""
    positives = table.filter(label=1)
    if last_days:
        positives = positives.filter(pl.col("time") > pl.col("time").max() - pl.duration(days=last_days))
    rng = np.random.default_rng(seed)
    copies = positives[rng.integers(positives.height, size=round(copies_per_positive * positives.height))]
    if new_times:
        copies = copies.with_columns(table["time"].gather(rng.integers(table.height, size=copies.height)))
    return pl.concat([table, copies]).sort("time", maintain_order=True)


def _find_windows(rows):
    """Mark the positives of four scored windows, each an eighth of the time span of `rows`."""
    times, is_positive = rows["time"].to_physical().to_numpy(), rows["label"].to_numpy() > 0
    eighths = np.minimum(7, (times - times.min()) * 8 // np.ptp(times))
    names = ("fold 1", "fold 2", "fold 3", "test")
    return WindowMasks({name: is_positive & (eighths == index) for index, name in enumerate(names, 4)}, is_positive)


def check_collinearity(table, limits=CURRENT_PROTOCOL.guards):
    """Run the guard's search for interpolated rows on `table`."""
    rows = pl.concat([table.filter(label=1), table.filter(label=0).tail(NEGATIVE_ROWS)])
    numbers, windows = rows.drop("time", "label").cast(pl.Float64), _find_windows(rows)
    collinear_rows = CollinearRows(
        numbers, rows["label"].to_numpy(), windows.scored_anywhere, limits.oversampling_search
    )
    return create_collinearity_check(collinear_rows, windows, limits)


def check_duplicates(table, limits=CURRENT_PROTOCOL.guards):
    """Run the guard's search for duplicates on `table`."""
    rows, negatives = table.drop("label"), table.filter(label=0).drop("label")
    duplicates = find_duplicates(
        rows, table["label"].to_numpy(), negatives, lambda fields: hash_rows(negatives[fields]), limits
    )
    return create_duplicate_check(list(duplicates), [], _find_windows(table), limits, None)
