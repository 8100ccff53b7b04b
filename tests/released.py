"""The inputs from which each release wrote the archives under archives/. They are never regenerated.

format-1-classes and format-1-lightgbm: RELEASED, as of day 7. format-1-continued: the first of those, plus a run of
0.2.0 as of day 9. format-2: FORMAT_2 as of days 12 to 14, with card-7 erased after the first run, and one faulty
delivery of day 14.
"""

import hashlib

import polars as pl
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from simulator import DAY, SETTINGS, get_day, set_where, simulate_chargebacks, simulate_table

SMALL = SETTINGS | {
    "split": {"train": "2d", "validation": "1d", "test": "1d", "folds": 1},
    "imbalance": {"strategies": ["smote"], "k_neighbors": 2},
    "archive": {"key": "key.pem"},
}
RELEASED = {
    "classes": SMALL | {"data": SETTINGS["data"] | {"negative": "ok"}, "model": {"n_estimators": 3}},
    "lightgbm": SMALL | {"model": {"learner": "lightgbm", "n_estimators": 3}},
}


def simulate_released_rows(name):
    """Return the source rows of the format-1 archive `name`."""
    frame = simulate_table(days=10, rows=120, rate=0.25).drop("patchy", "flag")
    if name == "classes":
        rare = pl.when(pl.col("id") % 2 == 0).then(pl.lit("theft")).otherwise(pl.lit("abuse"))
        frame = frame.with_columns(event=pl.when(pl.col("event") == 1).then(rare).otherwise(pl.lit("ok")))
    return frame.with_columns(set_where(pl.col("id") % 30 == 0, "event", None))


FORMAT_2 = SMALL | {
    "split": {"train": "2d", "validation": "1d", "test": "1d", "folds": 2, "refit": True},
    "imbalance": {"strategies": ["none", "smote"], "ratio": [0.9, "auto"]},
    "history": {"by": ["shop"], "of": ["amount"], "over": ["1d"]},
    "evaluation": {"segments": ["flag"]},
    "model": {"n_estimators": 5, "max_depth": 2},
}
EVENTS = simulate_table(days=16, rows=400, rate=0.3).drop("patchy", "count").with_columns(pl.col("signal").round(2))


def write_format_2_source(project, last, broken=False):
    """Write the format-2 rows and labels through day `last`. With `broken`, that day's `amount` is missing."""
    rows = EVENTS.filter(DAY.is_between(get_day(3), get_day(last))).drop("event")
    if broken:
        rows = rows.with_columns(set_where(get_day(last) == DAY, "amount", None))
    entries = simulate_chargebacks(EVENTS.filter(get_day(3) <= DAY))
    project.write(rows, daily=True).write_labels(entries.filter(pl.col("reported").dt.date() <= get_day(last)))


def get_new_rows():
    """Return three rows to score, from the day after the format-2 archive's last."""
    return EVENTS.filter(get_day(15) == DAY).drop("event").head(3)


def write_test_key(path):
    """Write the signing key of these archives. Anyone can derive it, so it must sign nothing else."""
    private = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(b"foldproof test key").digest())
    path.touch(0o600)
    path.write_bytes(private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
