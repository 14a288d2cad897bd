"""Increasing, decreasing, convex and concave smooths."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline
from scipy.optimize import minimize

import jaxsmooth as js

rng = np.random.default_rng(0)
X = rng.uniform(size=120)
DATA = pd.DataFrame({"x": X, "z": rng.normal(size=len(X)), "g": np.arange(len(X)) % 2})
DATA["y"] = (X > 0.5) + DATA["z"] / 2 + rng.normal(0, 0.2, len(X))
DATA["count"] = rng.poisson(np.exp(2 * (X > 0.5) + DATA["z"] / 2))
GRID = pd.DataFrame({"x": np.linspace(-1, 2, 3001), "z": 0.0, "g": 1})
SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}
K, LAM = 12, 0.3
INCREASING = f'z + s(x, bs="ps", k={K}, constraint="increasing")'


def build_reference_columns():
    """The columns of z and of the P-spline, and the matrix of the latter's first differences."""
    padding = np.ptp(X) / 1000
    knots = X.min() - padding + (np.ptp(X) + 2 * padding) / (K - 3) * np.arange(-3, K + 1)
    columns = np.column_stack([DATA["z"], BSpline.design_matrix(X, knots, 3).toarray()])
    return columns, np.diff(np.eye(K + 1)[1:], axis=0)


@pytest.mark.parametrize(
    ("family", "response", "compute_mean", "compute_cumulant"),
    [("gaussian", "y", np.asarray, lambda eta: eta**2 / 2), ("poisson", "count", np.exp, np.exp)],
)
def test_fit_matches_a_general_optimizer(family, response, compute_mean, compute_cumulant):
    (columns, differences), y = build_reference_columns(), DATA[response].to_numpy()
    root = np.sqrt(LAM) * np.diff(differences, axis=0)

    def compute_objective(coefs):
        eta, roughness = columns @ coefs, root @ coefs
        value = np.sum(compute_cumulant(eta) - y * eta) + roughness @ roughness / 2
        return value / len(y), ((compute_mean(eta) - y) @ columns + roughness @ root) / len(y)

    constraint = {"type": "ineq", "fun": lambda c: differences @ c, "jac": lambda _: differences}
    optimum = minimize(
        compute_objective, np.zeros(K + 1), jac=True, constraints=constraint, tol=1e-15
    )
    assert np.sum(differences @ optimum.x < 1e-9) >= 2
    fit = js.fit(f"{response} ~ {INCREASING}", DATA, family=family, lam=LAM)
    assert_allclose(fit.fitted, compute_mean(columns @ optimum.x), rtol=1e-5, atol=1e-5)


def test_edf_and_sigma_are_those_of_the_fit_with_equality_constraints():
    fit, y = js.fit(f"y ~ {INCREASING}", DATA, lam=LAM), DATA["y"].to_numpy()
    refits = (fit.refit(DATA.assign(y=y + 1e-6 * unit)) for unit in np.eye(len(y)))
    edf = sum(refit.fitted[i] - fit.fitted[i] for i, refit in enumerate(refits)) / 1e-6
    assert_allclose([fit.edf, fit.terms["edf"].sum() + 2], edf, atol=1e-5)
    assert_allclose(fit.sigma**2, np.sum(fit.residuals**2) / (len(y) - fit.edf))


@pytest.mark.parametrize("constraint", SHAPES)
@pytest.mark.parametrize("options", ["k=10", 'k=10, bs="cr"', 'k=10, bs="ps"', "k=6, by=C(g)"])
@pytest.mark.parametrize("lam", [None, 0, 1e30])
def test_shape_holds_inside_and_outside_the_data(constraint, options, lam):
    fit = js.fit(f'y ~ z + s(x, {options}, constraint="{constraint}")', DATA, lam=lam)
    order, sign = SHAPES[constraint]
    assert fit.status in ("converged", "boundary")
    assert (sign * np.diff(fit.predict(GRID), order)).min() > -1e-11


def test_inactive_constraint_changes_nothing():
    data = DATA.assign(y=np.exp(2 * X) + DATA["z"] / 50)
    fit, expected = (
        js.fit(f"y ~ s(x, k=10{option})", data) for option in (', constraint="increasing"', "")
    )
    assert_allclose(fit.interval(GRID), expected.interval(GRID), atol=1e-9)


def test_opposite_trend_gives_the_mean():
    fit = js.fit('y ~ s(x, k=10, constraint="decreasing")', DATA.assign(y=2 * X))
    assert_allclose(fit.fitted, 2 * X.mean(), atol=1e-9)
    assert_allclose([fit.edf, fit.sigma], [1, 2 * X.std(ddof=1)], atol=1e-3)


def test_convex_default_fits_four_distinct_values():
    x = np.floor(4 * X)
    assert_allclose(
        js.fit('y ~ s(x, constraint="convex")', {"x": x, "y": x**2}).fitted, x**2, atol=1e-9
    )


def test_bootstrap_replicates_are_constrained_refits(tmp_path):
    js.fit(f"y ~ {INCREASING}", DATA).save(tmp_path / "fit")
    fit = js.load(tmp_path / "fit")
    boot = fit.bootstrap(8, "pairs", progress=False)
    assert np.diff(boot.predict(GRID)).min() > -1e-11
    assert_allclose(boot.predict(GRID)[3], fit.refit(boot.sample(3)).predict(GRID), atol=1e-5)


def test_gradient_matches_finite_differences(x64):
    spec, y = js.specify(f"y ~ {INCREASING}", DATA), DATA["y"].to_numpy()

    def compute_loss(y):
        result = spec.solve({"y": y})
        return (result.fitted**2).sum() + result.edf + result.sigma

    step = 1e-5 * np.cos(np.arange(len(y)))
    expected = (compute_loss(y + step) - compute_loss(y - step)) / 2
    assert_allclose(jax.jit(jax.grad(compute_loss))(y) @ step, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ('x + s(x, constraint="increasing")', "already spans"),
        ('s(x, bs="cc", constraint="convex")', "not periodic"),
        ('s(x, constraint="monotone")', "increasing"),
    ],
)
def test_invalid_terms_are_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        js.fit(f"y ~ {terms}", DATA)


def test_huber_fit_is_constrained_and_ignores_outliers():
    contaminated = DATA.assign(y=DATA["y"] + 100 * (DATA.index % 30 == 0))
    fit = js.fit(f"y ~ {INCREASING}", contaminated, family="huber")
    assert np.diff(fit.predict(GRID)).min() > -1e-11
    assert_allclose(fit.fitted, js.fit(f"y ~ {INCREASING}", DATA).fitted, atol=0.15)
