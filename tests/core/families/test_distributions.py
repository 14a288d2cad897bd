"""Student's, the beta, Tweedie's and the quasi families, and the Gaussian log link."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxsmooth as js
from jaxsmooth.core.families.registry import FAMILIES
from jaxsmooth.core.families.stirling import compute_stirling_error

CASES = json.loads((Path(__file__).parents[2] / "reference/distributions.json").read_text())
# Each mixed model compiles another program; bench/families.py compares all of them.
TESTED_CASES = [name for name, case in CASES.items() if "|" not in case["formula"]]


def fit_case(name, transform=lambda y: y):
    case = CASES[name]
    data = pd.DataFrame(case["data"]).assign(y=lambda frame: transform(frame["y"]))
    link = "log" if case["family"] == "gaussian" else None
    return js.fit(case["formula"], data, "reml", case["family"], link, weights="w")


def compute_loglik(family, y, mean, dispersion):
    y, eta = jnp.asarray(y), family.link_function.forward(jnp.full(len(y), mean))
    excess = family.compute_loss(y, eta, dispersion) - family.compute_saturated_loss(y, dispersion)
    saturated = family.compute_saturated_loglik(y, jnp.ones(len(y)), jnp.asarray(dispersion))
    return saturated - excess / (dispersion if family.has_scale else 1)


@pytest.mark.parametrize("name", TESTED_CASES)
def test_fit_matches_mgcv(name):
    case, fit = CASES[name], fit_case(name)
    assert_allclose(fit.predict(), case["fitted"], atol=1e-4 * np.std(case["data"]["y"]))
    assert_allclose(fit.edf, case["edf"], atol=2e-3)
    parameters = {"student": [fit.sigma], "beta": [fit.dispersion]}.get(case["family"], [])
    assert_allclose([*fit.family_parameters.values(), *parameters], case["theta"] or [], rtol=1e-3)
    if case["family"] not in ("student", "beta"):
        assert_allclose(fit.dispersion, case["scale"], rtol=1e-4)
    is_quasi = case["family"].startswith("quasi")
    assert_allclose(fit.loglik, np.nan if is_quasi else -case["criterion"], atol=1e-3)


def test_student_standard_errors_match_mgcv_after_saving(tmp_path):
    case, fit = CASES["student_mcycle"], fit_case("student_mcycle")
    fit.save(tmp_path / "fit")
    loaded = js.load(tmp_path / "fit")
    assert loaded.family_parameters == fit.family_parameters
    assert_allclose(loaded.interval(pd.DataFrame(case["data"]))["se"], case["se"], rtol=1e-4)


@pytest.mark.parametrize("name", ["student_mcycle", "tweedie_ozone", "gaussian_ozone"])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_fit_is_equivariant_in_the_response_unit(name, unit):
    fit, scaled = fit_case(name), fit_case(name, lambda y: unit * y)
    assert scaled.status == "converged"
    assert_allclose(scaled.predict() / unit, fit.predict(), atol=1e-5 * fit.predict().std())


def test_student_fit_is_equivariant_under_a_large_shift():
    fit, shifted = fit_case("student_mcycle"), fit_case("student_mcycle", lambda y: y + 1e9)
    assert_allclose(shifted.predict() - 1e9, fit.predict(), atol=1e-5 * fit.predict().std())


@pytest.mark.parametrize(
    "family, value", [("beta", 1.0), ("tweedie", -1.0), ("quasipoisson", -1), ("quasibinomial", 2)]
)
def test_response_out_of_range_raises_with_the_row(family, value):
    data = pd.DataFrame({"x": range(4), "y": [0.2, 0.4, value, 0.5]}, index=[10, 11, 12, 13])
    with pytest.raises(ValueError, match=rf"{family} family the response 'y' must .*index 12"):
        js.fit("y ~ x", data, family=family)


def test_quasi_family_refuses_what_needs_a_distribution():
    fit = fit_case("quasipoisson_ozone")
    assert np.isnan(fit.aic)
    with pytest.raises(ValueError, match="only a mean and a variance"):
        fit.interval({"Temp": [70.0]}, kind="prediction")
    with pytest.raises(ValueError, match="no likelihood"):
        fit.test_variance()


@pytest.mark.usefixtures("x64")
def test_stirling_error_and_its_derivative_match_scipy():
    x = np.logspace(-6, 2, 9)
    value, derivative = jax.jvp(compute_stirling_error, (x,), (np.ones_like(x),))
    expected = special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    assert_allclose(value, expected, atol=1e-12)
    assert_allclose(derivative, special.digamma(x) - np.log(x) + 0.5 / x, atol=1e-12)


@pytest.mark.usefixtures("x64")
def test_log_densities_match_scipy():
    y = np.array([1e-6, 0.2, 0.7, 0.999])
    for dispersion in (0.5, 300.0):
        expected = stats.beta.logpdf(y, 0.3 * dispersion, 0.7 * dispersion)
        assert_allclose(compute_loglik(FAMILIES["beta"], y, 0.3, dispersion), expected, atol=1e-9)
        expected = stats.t.logpdf(y, 4.5, 0.3, np.sqrt(dispersion))
        student = FAMILIES["student"].with_shape(4.5)
        assert_allclose(compute_loglik(student, y, 0.3, dispersion), expected, atol=1e-9)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("power", [1.05, 1.5, 1.99])
def test_tweedie_density_is_a_poisson_mixture_of_gamma_densities(power):
    y, counts = np.geomspace(1e-3, 300, 40), np.arange(1, 6000)[:, None]
    for dispersion in (0.2, 4.0):
        rate = 2 ** (2 - power) / (dispersion * (2 - power))
        gamma_shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * 2 ** (power - 1)
        terms = stats.poisson.logpmf(counts, rate)
        terms = terms + stats.gamma.logpdf(y, counts * gamma_shape, scale=scale)
        loglik = compute_loglik(FAMILIES["tweedie"].with_shape(power), [0, *y], 2.0, dispersion)
        assert_allclose(loglik, [-rate, *special.logsumexp(terms, axis=0)], atol=1e-7)
