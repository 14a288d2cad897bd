"""`js.ridge` with `estimator="mm"`: agreement with lmrob, breakdown, invariance and resampling."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth.analysis.ridge.leverage import compute_robust_leverage
from jaxsmooth.resampling.plan import build_residual_scheme

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "mm.json").read_text())
HBK = pd.DataFrame(REFERENCE["hbk"]["data"])
fit_mm = partial(js.ridge, "y ~ .", k=0, estimator="mm")


def simulate_data(n=100, p=3, bad_fraction=0.4, shift=10.0, seed=0):
    """Every slope is 1. The first rows are shifted in x0, and in y in the opposite direction."""
    rng, is_bad = np.random.default_rng(seed), np.arange(n) < bad_fraction * n
    X = rng.normal(size=(n, p))
    y = X.sum(axis=1) + 0.5 * rng.normal(size=n) - 3 * shift * is_bad
    X[:, 0] += shift * is_bad
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


@pytest.mark.parametrize("name", REFERENCE)
def test_unshrunk_fit_matches_lmrob(name):
    expected = REFERENCE[name]
    data = pd.DataFrame(expected["data"])
    fit = fit_mm(data, weights=expected["weights"])
    assert_allclose(fit.fitted, expected["fitted"], atol=2e-4 * data["y"].std(), rtol=0)
    # On hbk, lmrob's scale is 0.9% above the minimum.
    assert 0.99 * expected["scale"] < fit.sigma <= expected["scale"] * (1 + 1e-7)
    assert_allclose(fit.robust_weights, expected["robust_weights"], atol=0.01)
    assert_allclose(fit.se, expected["se"], rtol=0.03)


def test_hbk_bad_leverage_rows_are_rejected_and_good_ones_retained():
    fit = fit_mm(HBK, k="hoerl-kennard")
    rows = fit.outliers()
    assert list(rows.index[rows["weight"] == 0]) == list(range(10))
    assert list(rows.index[rows["downweighted"]]) == list(range(10))
    assert list(rows.index[rows["high_leverage"]]) == list(range(14))
    assert "Lowest bisquare weights" in fit.summary().tables
    assert fit.k_path.iloc[-1 if fit.status == "converged" else 0] == pytest.approx(fit.k)


def test_huber_summary_names_mm_only_if_rows_have_high_leverage():
    summary = str(js.ridge("y ~ .", HBK, k=0, estimator="huber").summary())
    assert "high leverage: 14" in summary and 'estimator="mm"' in " ".join(summary.split())
    assert "high leverage" not in str(js.ridge("y ~ .", HBK[14:], k=0, estimator="huber").summary())


@pytest.mark.parametrize("seed", range(3))
def test_fit_survives_forty_percent_bad_leverage_rows(seed):
    fit = fit_mm(simulate_data(seed=seed))
    assert_allclose(fit.coef, [0, 1, 1, 1], atol=0.25)
    assert (fit.robust_weights[:40] == 0).all()


@pytest.mark.parametrize("rule", ["hoerl-kennard", "gcv"])
def test_rejected_rows_affect_neither_k_nor_the_standardization(rule):
    near, far = (fit_mm(simulate_data(shift=shift), k=rule) for shift in (10, 1e9))
    assert far.k == pytest.approx(near.k, rel=1e-6) and near.k > 0
    assert_allclose(far.standardized_coef, near.standardized_coef, rtol=1e-6)
    assert_allclose(far.collinearity().vif, near.collinearity().vif, rtol=1e-6)
    assert_allclose(far.interval(), near.interval(), rtol=1e-6)


def test_shrinkage_is_weighted_ridge_at_the_robust_weights():
    fit = fit_mm(HBK, k=0.1)
    expected = js.ridge("y ~ .", HBK, k=0.1, weights=fit.robust_weights.to_numpy())
    assert_allclose(fit.coef, expected.coef)
    assert_allclose(fit.trace([0.1], standardized=False).iloc[0], expected.coef)


def test_fit_is_invariant_to_row_order_and_units():
    data = simulate_data()
    fit, tolerance = fit_mm(data, k=0.1), 1e-6
    assert_array_equal(fit_mm(data, k=0.1).coef, fit.coef)
    shuffled = fit_mm(data.sample(frac=1, random_state=0), k=0.1)
    assert_allclose(shuffled.fitted.sort_index(), fit.fitted, atol=1e-9)
    rescaled = data.assign(x0=data["x0"] + 1e9, x1=data["x1"] * 1e-9, y=data["y"] * 1e9)
    other = fit_mm(rescaled, k=0.1, weights=np.full(len(data), 1e-6))
    assert_allclose(other.fitted / 1e9, fit.fitted, atol=tolerance * data["y"].std())


@pytest.mark.parametrize("n", [100, 3000])
def test_factor_with_rare_levels_is_fitted(n):
    """Nearly every uniform subset is singular, and 3,000 rows are screened on a sample."""
    levels = np.array(["a"] * (n - 4) + ["b", "b", "b", "c"])
    data = simulate_data(n, p=1, bad_fraction=0.3).assign(level=levels)
    fit = fit_mm(data.assign(y=data["y"] + 50 * (levels == "b") - 70 * (levels == "c")))
    assert_allclose(fit.coef, [0, 1, 50, -70], atol=1.2)
    assert (fit.robust_weights[-4:] > 0).all()


def test_exact_fits_have_a_scale_of_zero():
    data = simulate_data(bad_fraction=0)
    plane = data.assign(y=1 + 2 * data["x0"] + 9 * (data.index < 30))
    fit = fit_mm(plane, k="hoerl-kennard")
    assert (fit.sigma, fit.status) == (0, "boundary")
    assert_allclose(fit.coef, [1, 2, 0, 0], atol=1e-10)
    assert_allclose(fit_mm(data.assign(y=3.0)).coef, [3, 0, 0, 0], atol=1e-10)


def test_collinear_columns_need_a_positive_k():
    data = simulate_data(p=2).assign(total=lambda frame: frame["x0"] + frame["x1"])
    assert_allclose(fit_mm(data, k="gcv").fitted[40:], data["total"][40:], atol=0.5)
    with pytest.raises(ValueError, match="collinear"):
        fit_mm(data)
    with pytest.raises(ValueError, match="more rows than coefficients"):
        fit_mm(data[:4], k=1)


@pytest.mark.parametrize(("n", "bad_fraction"), [(100, 0.3), (250, 0.1)])
def test_replicates_equal_refits(n, bad_fraction):
    """The first case repeats the random search, and the second starts from the original fit."""
    fit = fit_mm(simulate_data(n, bad_fraction=bad_fraction))
    boot = fit.bootstrap(8, scheme="pairs", progress=False)
    for i in range(3):
        assert_allclose(boot.coef.iloc[i], fit.refit(boot.sample(i)).coef, atol=1e-7)


def test_residual_resamples_keep_the_responses_of_rejected_rows():
    data = simulate_data()
    scheme = build_residual_scheme(fit_mm(data)._fitted_model.build_replication())
    assert_array_equal(scheme.fitted[:40], data["y"][:40])
    assert not scheme.row_scale[:40].any() and np.abs(scheme.residuals).max() < 3


def test_saved_fit_has_the_same_reports(tmp_path):
    fit = fit_mm(HBK, k=0.1)
    fit.save(tmp_path / "fit.npz")
    assert str(js.load(tmp_path / "fit.npz").summary()) == str(fit.summary())


@pytest.mark.parametrize("seed", range(4))
def test_robust_leverage_flags_a_cluster_that_hat_values_miss(seed):
    X = simulate_data(500, p=10, seed=seed).drop(columns="y").to_numpy()
    assert_array_equal(compute_robust_leverage(X).is_high, np.arange(500) < 200)
    clean = compute_robust_leverage(X[200:])
    design = np.column_stack([np.ones(300), X[200:]])
    assert_allclose(clean.values, np.diag(design @ np.linalg.pinv(design)))
