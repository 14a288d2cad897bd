"""The coefficient MSE of `core.ridge`, against its formula in the canonical coordinates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth import core

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(("p", "is_collinear"), [(4, False), (4, True), (30, False)])
def test_coef_mse_is_variance_plus_squared_bias(p, is_collinear):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, p)) * np.arange(1, p + 1)
    X[:, 0] = X[:, 0] * (not is_collinear) + X[:, 1]
    y, k = X[:, 2] + rng.normal(size=20), 0.2
    solution = core.ridge(X, y, k)
    Z, z = ((v - v.mean(axis=0)) / v.std(axis=0) / np.sqrt(20) for v in (X, y))
    values, vectors = np.linalg.eigh(Z.T @ Z)
    alpha, variance = np.linalg.pinv(Z, 1e-9) @ z @ vectors, solution.sigma**2 / (20 * y.var())
    expected = np.sum((values * variance + (k * alpha) ** 2) / (values + k) ** 2)
    assert_allclose(solution.coef_mse, expected, rtol=1e-7)
    assert np.isnan(core.ridge(X, y * np.nan, k).coef_mse)


def test_robust_coef_mse_equals_that_of_the_formula():
    data = js.datasets.load("stackloss")
    fit = js.ridge(f"`{data.columns[3]}` ~ .", data, k=0.05, estimator="huber")
    solution = core.ridge(data.to_numpy(float)[:, :3], data.to_numpy(float)[:, 3], 0.05, "huber")
    assert_allclose(solution.coef_mse, fit.coef_mse, rtol=1e-7)
