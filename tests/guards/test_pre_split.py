"""The command `foldproof check` on oversampled and on real tables."""

import numpy as np
import polars as pl
import pytest
from imblearn.over_sampling import ADASYN, SMOTE, SMOTENC
from simulator import get_real_data_path, load_example_script


@pytest.fixture
def flag_rows(cli, tmp_path):
    def run_check(x, y):
        pl.DataFrame(x, nan_to_null=True).with_columns(label=y).write_parquet(tmp_path / "table.parquet")
        result = cli("check", tmp_path / "table.parquet", "--label", "label", "--json")
        assert result.code == (3 if result.json["synthetic_rows"] else 0)
        return np.isin(np.arange(len(y)), result.json["synthetic_rows"])

    return run_check


@pytest.fixture(scope="module")
def handbook():
    """Return all frauds of a week and a tenth of its other rows."""
    rows = pl.read_parquet(get_real_data_path("handbook") / "2018-06-0[1-7].parquet")
    rows = rows.filter((pl.col("TX_FRAUD") == 1) | (pl.col("TRANSACTION_ID") % 10 == 0))
    features = rows.select("TX_AMOUNT", "^TX_DURING.*$", "^.*WINDOW$").to_numpy().astype(float)
    return features, rows["TX_FRAUD"].to_numpy()


def oversample(x, y, rows_per_positive, scaled=False, sampler=SMOTE):
    scale = x.std(axis=0) if scaled else 1
    synthetic, labels = sampler(sampling_strategy={1: y.sum() * (1 + rows_per_positive)}, random_state=3).fit_resample(
        x / scale, y
    )
    order = np.random.default_rng(0).permutation(len(labels))
    return np.vstack([x, synthetic[len(y) :] * scale])[order], labels[order], order >= len(y)


def assert_detection(flagged, synthetic, y, min_recall):
    assert flagged[synthetic].mean() >= min_recall
    assert flagged[~synthetic].sum() <= 0.002 * (y[~synthetic] == 1).sum()


@pytest.mark.parametrize(("rows_per_positive", "scaled"), [(1, False), (1, True), (20, True)])
@pytest.mark.parametrize("decimals", [15, 2])
def test_check_detects_smote_rows(flag_rows, handbook, rows_per_positive, scaled, decimals):
    x, y, synthetic = oversample(*handbook, rows_per_positive, scaled)
    assert_detection(flag_rows(x.round(decimals), y), synthetic, y, 0.99)


def test_check_detects_smote_rows_with_truncated_integers(flag_rows, handbook):
    x, y, synthetic = oversample(*handbook, 10)
    is_integer = (handbook[0] % 1 == 0).all(axis=0)
    assert_detection(flag_rows(np.where(is_integer, np.trunc(x), x), y), synthetic, y, 0.95)


def test_check_detects_smote_rows_in_subsample(flag_rows, handbook):
    x, y, synthetic = (part[::5] for part in oversample(*handbook, 110))
    assert_detection(flag_rows(x, y), synthetic, y, 0.5)


def test_check_detects_other_samplers_in_float32_with_missing_values(flag_rows):
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.05).astype(int)
    x = np.column_stack([rng.normal(y[:, None], size=(4000, 5)), rng.integers(500, size=4000)])
    for sampler in (ADASYN, lambda **options: SMOTENC([5], **options)):
        rows, labels, synthetic = oversample(x, y, 5, sampler=sampler)
        rows[rng.random(len(rows)) < 0.02, 0] = np.nan
        assert_detection(flag_rows(rows.astype(np.float32), labels), synthetic, labels, 0.95)


def test_check_passes_handbook(flag_rows, handbook):
    assert not flag_rows(*handbook).any()


def test_check_passes_mammography(flag_rows):
    mammography = pl.read_csv(get_real_data_path("mammography") / "mammography.csv", has_header=False)
    for decimals in (8, 2):
        assert not flag_rows(mammography[:, :6].to_numpy().round(decimals), mammography[:, 6]).any()


def test_check_passes_nifty(flag_rows):
    nifty = load_example_script("nifty")["derive_table"](get_real_data_path("nifty/index")).drop_nulls("falls")
    assert not flag_rows(nifty.drop("date", "falls", "fall_ahead", "known_on").to_numpy(), nifty["falls"]).any()


@pytest.mark.parametrize(
    "kind", ["discrete", "halves", "repeated", "slow", "slow and shuffled", "ramps", "derived", "rates"]
)
def test_check_passes_naturally_collinear_rows(flag_rows, kind):
    rng, tick = np.random.default_rng(1), np.arange(4000)[:, None]
    slow = (np.sin(tick / rng.uniform(200, 900, 6)) * 100).round(2)
    base = rng.lognormal(size=(4000, 1))
    x = {
        "discrete": rng.integers(6, size=(4000, 8)) * 1.0,
        "halves": rng.integers(9, size=(4000, 5)) / 3,
        "repeated": rng.normal(size=(60, 6))[rng.integers(60, size=4000)],
        "slow": slow,
        "slow and shuffled": slow,
        "ramps": np.column_stack([np.interp(tick[:, 0], tick[::25, 0], rng.normal(size=160)) for _ in range(5)]),
        "derived": np.hstack([base, base * 1.19, base * 2 + 3, np.log(base), np.sqrt(base)]),
        "rates": ((base * 50 + 1) * np.array([[1, 0.029, 0.19], [1, 0.015, 0.07]])[rng.integers(2, size=4000)]).round(
            2
        ),
    }[kind]
    y = (tick[:, 0] % 400 < 40).astype(int)
    order = rng.permutation(4000) if "shuffled" in kind else tick[:, 0]
    assert not flag_rows(x[order], y[order]).any()


def test_check_reports_too_few_numeric_columns(cli, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,y\nx,1,0\ny,2,1\n")
    assert "fewer than two numeric columns" in cli("check", tmp_path / "t.csv", "--label", "y").out


def test_check_rejects_unknown_label_column(cli, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,y\nx,1,0\ny,2,1\n")
    assert "no column 'yy'. Did you mean 'y'" in cli("check", tmp_path / "t.csv", "--label", "yy").err


def test_check_passes_amount_in_several_currencies(flag_rows):
    rng = np.random.default_rng(1)
    amount = rng.uniform(1, 500, 6000).round(2)
    x = np.column_stack([amount, (amount * rng.choice([1.08, 0.67, 1.27], 6000)).round(2), rng.integers(24, size=6000)])
    assert not flag_rows(x, (rng.random(6000) < 0.05) * 1).any()


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("decimals", [2, 3, 5, 15])
def test_check_passes_real_table_with_few_columns(flag_rows, columns, decimals):
    rng = np.random.default_rng(columns)
    y = (rng.random(8000) < 0.2) * 1
    assert not flag_rows(rng.lognormal(2 + 2 * y[:, None], size=(8000, columns)).round(decimals), y).any()
