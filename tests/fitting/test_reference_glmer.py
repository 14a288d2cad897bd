"""Generalized mixed models against `lme4::glmer`, at the same nAGQ."""

import json

import pytest
from numpy.testing import assert_allclose
from reference import compare

import jaxsmooth as js

CASES = json.loads((compare.REFERENCE_DIRECTORY / "glmer.json").read_text())


@compare.parametrize_cases("glmer")
def test_estimates_agree_with_glmer(case):
    fit = compare.fit_case(case)
    assert (fit.status, fit.method) == ("converged", "ml")
    assert_allclose([fit.loglik, fit.aic], [case["loglik"], case["aic"]], rtol=0, atol=1e-4)
    assert_allclose((fit.coef - case["coef"]) / case["se"], 0, atol=1e-3)
    assert_allclose(fit.dispersion, case["dispersion"], rtol=1e-3)
    deviations = fit.variance_components(level=None).query("kind == 'sd'")
    for group, expected in case["sd"].items():
        assert_allclose(deviations["estimate"][deviations["group"] == group], expected, rtol=1e-3)
    assert_allclose(fit.blup(case["group"]).iloc[:5, 0], case["blup"], atol=1e-3)
    assert_allclose(fit.predict(scale="link")[:5], case["linear_predictor"], atol=1e-3)


@pytest.mark.parametrize("name", ["cbpp-9", "epil", "verbagg"])
def test_standard_errors_agree_with_glmer(name):
    fit, case = compare.fit_case(CASES[name]), CASES[name]
    assert_allclose(fit.se, case["se"], rtol=3e-3)  # glmer's are finite differences of its deviance
    assert_allclose(fit.blup(case["group"], se=True).iloc[:5, 0], case["blup_se"], rtol=1e-3)


def test_default_uses_quadrature_where_laplace_is_biased():
    case = CASES["toenail-25"]
    fit = js.fit(case["formula"], compare.read_table(case), family="binomial")
    assert fit.quadrature_points == 25
    assert_allclose(fit.loglik, case["loglik"], rtol=0, atol=1e-5)
