"""Separation, near-separation, non-default links, and a user-defined family."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxsmooth as js
from jaxsmooth import core

pytestmark = pytest.mark.filterwarnings("error")

N = 200
rng = np.random.default_rng(0)
X, UNIFORM, NOISE = *rng.uniform(size=(2, N)), rng.normal(size=N)
ROUNDED_X, INDICATOR = np.round(20 * X) / 20, (np.arange(N) % 2).astype(float)
COUNTS = rng.poisson(5 * np.exp(np.sin(6 * X)))
SMOOTH = "y ~ s(x, k=10)"


@pytest.mark.parametrize(
    "family, link, formula, x, y",
    [
        ("binomial", None, SMOOTH, X, X > 0.5),
        ("binomial", None, SMOOTH, X, np.sin(6 * X) > 0),
        (
            "binomial",
            None,
            SMOOTH,
            ROUNDED_X,
            np.where(ROUNDED_X == 0.5, UNIFORM < 0.5, ROUNDED_X > 0.5),
        ),
        ("binomial", None, SMOOTH, X, 0 * X),
        ("binomial", "cloglog", "y ~ x", INDICATOR, np.maximum(INDICATOR, UNIFORM < 0.5)),
        ("poisson", None, SMOOTH, X, 0 * X),
        ("poisson", None, "y ~ x", INDICATOR, COUNTS * INDICATOR),
    ],
    ids=[
        "by a line",
        "by a curve",
        "quasi",
        "no events",
        "a group of 1s",
        "zeros",
        "a group of 0s",
    ],
)
def test_separation_has_a_status_and_a_message(family, link, formula, x, y):
    with pytest.warns(RuntimeWarning, match="separate"):
        result = js.fit(formula, {"x": x, "y": y}, family=family, link=link)
    assert result.status == "separated"


@pytest.mark.parametrize("slope", [30, 60])
@pytest.mark.parametrize("extreme_x", [1, 10, 1e3])
def test_large_coefficient_is_not_separated(slope, extreme_x):
    x = np.append(X[1:], extreme_x)
    y = expit(slope * (x - 0.5)) > UNIFORM
    assert x[~y].max() > x[y].min()
    result = js.fit("y ~ x", {"x": x, "y": y}, family="binomial")
    assert result.status == "converged"
    assert_allclose([result.residuals.sum(), result.residuals @ x], 0, atol=1e-7)


@pytest.mark.parametrize("link", ["log", "identity"])
@pytest.mark.parametrize("scale, weight", [(1, 1e-9), (1e12, 1)])
def test_fitted_values_equal_group_means_at_any_scale(link, scale, weight):
    y = np.round(scale * (5 + INDICATOR) + np.sqrt(scale) * NOISE)
    data = {"x": INDICATOR, "y": y, "w": np.full(N, weight)}
    result = js.fit("y ~ x", data, family="poisson", link=link, weights="w")
    assert result.status == "converged"
    assert_allclose(result.fitted[:2], [y[::2].mean(), y[1::2].mean()], 1e-10)


def test_small_binary_sample_reaches_the_maximum_at_small_lam():
    rng = np.random.default_rng(180)
    x = rng.lognormal(0, 0.7, 50)
    data = {"x": x, "y": rng.logistic(size=50) < 2 * np.sin(3 * np.log1p(x) ** 2)}
    fixed = [js.fit(SMOOTH, data, family="binomial", lam=lam) for lam in np.exp(np.arange(-8, 6))]
    best = max(fit.loglik for fit in fixed)
    assert js.fit(SMOOTH, data, family="binomial").loglik >= best - 1e-6


def test_a_link_with_no_valid_fit_raises():
    with pytest.raises(ValueError, match="try the default link"):
        js.fit("y ~ 0 + x", {"x": X - 0.5, "y": COUNTS}, family="poisson", link="identity")


def test_nearly_noiseless_gamma_is_a_gaussian_fit_to_the_logs():
    logs = X + 1e-4 * NOISE
    result = js.fit(SMOOTH, {"x": X, "y": np.exp(logs)}, family="gamma")
    gaussian = js.fit(SMOOTH, {"x": X, "y": logs})
    assert result.status == gaussian.status
    assert_allclose([result.sigma, result.edf], [gaussian.sigma, gaussian.edf], 1e-3)


def test_custom_family_matches_built_in():
    family = core.Family(lambda y, mean: y * jnp.log(mean) - mean - gammaln(y + 1), "log")
    custom, built_in = (
        js.fit(SMOOTH, {"x": X, "y": COUNTS}, family=f) for f in (family, "poisson")
    )
    assert (COUNTS == 0).any()
    assert_allclose(custom.interval({"x": X}), built_in.interval({"x": X}), 1e-7)
    assert_allclose([custom.loglik, custom.deviance], [built_in.loglik, built_in.deviance])
