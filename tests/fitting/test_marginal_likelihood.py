"""The default estimator of a generalized mixed model, against numerical integration."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxsmooth as js

FORMULA = "y ~ x + (1 | g)"
GRID = np.linspace(-8, 8, 161)


def make_data(group_count, group_size, sd, seed=0):
    rng, n = np.random.default_rng(seed), group_count * group_size
    x, g = rng.normal(size=n), np.arange(n) // group_size
    eta = x + sd * rng.normal(size=group_count)[g]
    return pd.DataFrame({"x": x, "g": g, "eta": eta, "y": 1.0 * (rng.logistic(size=n) < eta)})


def integrate_likelihood(data, log_density, intercept, slope, sd):
    """The log-likelihood by the trapezoidal rule. `log_density` takes y and η."""
    eta = intercept + slope * data[["x"]].to_numpy() + sd * GRID
    by_row = log_density(data[["y"]].to_numpy(), eta)
    by_group = by_row.reshape(data["g"].nunique(), -1, len(GRID)).sum(axis=1)
    return special.logsumexp(by_group + stats.norm.logpdf(GRID), axis=1, b=0.1).sum()


def compute_bernoulli_density(y, eta):
    return y * eta - np.logaddexp(0, eta)


def get_sd(fit):
    return fit.variance_components(level=None)["estimate"].iloc[0]


@pytest.fixture(scope="module")
def pairs():
    data = make_data(120, 2, sd=2)
    return data, js.fit(FORMULA, data, family="binomial")


def test_default_maximizes_exact_likelihood_of_binary_pairs(pairs):
    data, fit = pairs
    optimum = optimize.minimize(
        lambda x: -integrate_likelihood(data, compute_bernoulli_density, *x), [0, 1, 2]
    )
    assert fit.quadrature_points == 25
    assert_allclose([*fit.coef, get_sd(fit), -fit.loglik], [*optimum.x, optimum.fun], atol=1e-3)


def test_summary_states_the_quadrature(pairs):
    text = " ".join(str(pairs[1].summary()).split())
    assert "quadrature with 25 points" in text and "Laplace approximation is biased" in text


def test_profile_limits_lie_on_the_exact_likelihood_contour(pairs):
    data, fit = pairs
    for sd in fit.variance_components().loc[0, ["lower", "upper"]]:
        optimum = optimize.minimize(
            lambda x, sd=sd: -integrate_likelihood(data, compute_bernoulli_density, *x, sd), [0, 1]
        )
        assert_allclose(2 * (fit.loglik + optimum.fun), stats.chi2.ppf(0.95, 1), atol=0.02)


def test_saved_fit_keeps_its_estimator(pairs, tmp_path):
    fit = pairs[1]
    fit.save(tmp_path / "fit.jaxsmooth")
    for loaded in js.load(tmp_path / "fit.jaxsmooth"), pickle.loads(pickle.dumps(fit)):
        assert str(loaded.summary()) == str(fit.summary())


def test_default_is_laplace_for_large_groups_and_in_any_unit():
    data = make_data(30, 12, sd=1)
    fit = js.fit(FORMULA, data, family="binomial")
    assert fit.quadrature_points == 1 and "biased" not in str(fit.summary())
    rescaled = js.fit(FORMULA, data.assign(x=1e9 * data["x"]), family="binomial")
    assert_allclose(rescaled.fitted, fit.fitted, atol=1e-6)


def test_replicates_equal_refits():
    fit = js.fit(FORMULA, make_data(30, 12, sd=1), family="binomial")
    boot = fit.bootstrap(3, progress=False)
    assert_allclose(boot.coef.iloc[2], fit.refit(boot.sample(2)).coef, atol=1e-5)


def test_zero_variance_gives_the_fit_without_groups():
    data = make_data(30, 12, sd=0).assign(y=np.arange(360) % 2)
    fit = js.fit(FORMULA, data, family="binomial")
    optimum = optimize.minimize(
        lambda x: -integrate_likelihood(data, compute_bernoulli_density, *x, 0), [0, 0]
    )
    assert (fit.status, get_sd(fit)) == ("boundary", 0)
    assert_allclose(fit.coef, optimum.x, atol=1e-4)


@pytest.mark.parametrize("response", ["x > 0", "0 * x"])
def test_separation_is_reported(response):
    data = make_data(30, 12, sd=1)
    with pytest.warns(RuntimeWarning, match="separate"):
        fit = js.fit(FORMULA, data.assign(y=data.eval(response) * 1.0), family="binomial")
    assert fit.status == "separated"


def test_gamma_quadrature_maximizes_exact_likelihood():
    data = make_data(30, 4, sd=0.5)
    data["y"] = np.exp(data["eta"]) * np.random.default_rng(1).gamma(3, 1 / 3, len(data))
    fit = js.fit(FORMULA, data, family="gamma", quadrature_points=15)

    def compute_objective(x):
        def compute_density(y, eta):
            return stats.gamma.logpdf(y, 1 / x[3], scale=x[3] * np.exp(eta))

        return -integrate_likelihood(data, compute_density, *x[:3])

    optimum = optimize.minimize(
        compute_objective, [0, 1, 0.5, 0.3], bounds=[(-1, 2)] * 3 + [(0.1, 1)]
    )
    actual = [*fit.coef, get_sd(fit), fit.dispersion, -fit.loglik]
    assert_allclose(actual, [*optimum.x, optimum.fun], atol=1e-3)


def test_compare_gives_default_fits_the_same_points(pairs):
    data, fit = pairs
    # The rows of each of these groups have opposite responses, so their variance is 0.
    shuffled = data.assign(g=data.groupby("y").cumcount() % 100)
    other = js.fit(FORMULA, shuffled, family="binomial")
    assert other.quadrature_points == 1
    assert js.compare(fit, other)["quadrature_points"].tolist() == [25, 25]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (FORMULA, {"quadrature_points": 1.5}, "an integer from 0 to 100"),
        (FORMULA, {"quadrature_points": -1}, "an integer from 0 to 100"),
        (FORMULA, {"quadrature_points": 1, "method": "reml"}, 'requires method="ml"'),
        (FORMULA, {"quadrature_points": 1, "family": "gaussian"}, "gaussian does not"),
        ("y ~ x", {"quadrature_points": 1}, "requires a random term"),
        ("y ~ s(x) + (1 | g)", {"quadrature_points": 1}, "without smooths"),
        (FORMULA + " + (1 | h)", {"quadrature_points": 5}, "one grouping factor"),
        ("y ~ (x + eta | g)", {"quadrature_points": 50}, "125,000 nodes"),
    ],
)
def test_invalid_quadrature_points_raise(formula, options, message):
    data = make_data(30, 12, sd=1).assign(h=np.arange(360) % 7)
    with pytest.raises(ValueError, match=message):
        js.fit(formula, data, **{"family": "binomial"} | options)
