"""One smooth against `nlme::lme` and `mgcv::gam`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compare

import jaxsmooth as js

TRUNCATED = 'accel ~ s(times, bs="trunc")'


@compare.parametrize_cases("smooth")
def test_agrees_with_r(case):
    fit = compare.fit_at_r_optimum(case)
    atol = 1e-4 * compare.compute_response_sd(case)
    compare.check_fit(fit, case, atol=atol, edf_atol=0.01)
    compare.check_predictions(fit, case, atol=atol)
    if "terms" in case:
        compare.check_gam_inference(fit, case, edf_atol=0.01)
    elif case["lam_determined"] == [True]:
        # lme's β, then its u, in units of their standard errors.
        se = np.array(case["spline_se"])
        assert_allclose((fit.coef.to_numpy() - case["spline_coef"]) / se, 0, atol=1e-3)
        assert_allclose(fit.se, se, rtol=1e-3)


@pytest.mark.parametrize(
    ("method", "lam", "sigma", "sigma_u", "beta", "loglik", "mse"),
    [
        ("reml", 5.38306, 22.59995, 9.74076, [-1.05844, -0.145873], -620.09577, 460.4127),
        ("ml", 5.49618, 22.44929, 9.57573, [-1.08500, -0.139057], -625.01688, 460.7059),
    ],
)
def test_mcycle_as_a_mixed_model(method, lam, sigma, sigma_u, beta, loglik, mse):
    fit = js.fit(TRUNCATED, js.datasets.load("mcycle"), method=method)
    assert len(fit.coef) == 2 + 23
    assert_allclose(fit.lam, [lam], rtol=1e-4)
    assert_allclose(fit.variance_components(None)["estimate"], [sigma_u, sigma], rtol=1e-4)
    assert_allclose(fit.coef.iloc[:2], beta, rtol=1e-3)
    assert_allclose([fit.sigma, fit.mse], [sigma, mse], rtol=1e-5)
    assert_allclose(fit.loglik, loglik, rtol=0, atol=1e-5)


def test_mcycle_by_gcv():
    fit = js.fit(TRUNCATED, js.datasets.load("mcycle"), method="gcv")
    assert_allclose(fit.lam, [8.70500], rtol=1e-4)
    assert_allclose([fit.edf, fit.mse], [11.86664, 468.2632], rtol=1e-5)
    assert_allclose(fit.mse / (1 - fit.edf / 133) ** 2, 564.5024, rtol=2e-7)
