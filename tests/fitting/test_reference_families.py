"""Binomial, Poisson, gamma and negative binomial responses against `mgcv::gam`."""

from numpy.testing import assert_allclose
from reference import compare


@compare.parametrize_cases("families")
def test_agrees_with_mgcv(case):
    fit = compare.fit_at_r_optimum(case)
    compare.check_fit(fit, case, atol=1e-3, edf_atol=0.05)
    compare.check_predictions(fit, case, atol=1e-3)
    compare.check_gam_inference(fit, case, edf_atol=0.05)
    if "dispersion" in case:
        assert_allclose(fit.dispersion, case["dispersion"], rtol=1e-3)
