"""Several smooths, `by=`, tensor products and a random intercept against `mgcv::gam`."""

import pandas as pd
from numpy.testing import assert_allclose
from reference import compare


@compare.parametrize_cases("additive")
def test_agrees_with_mgcv(case):
    fit = compare.fit_at_r_optimum(case)
    atol = 1e-3 * compare.compute_response_sd(case)
    compare.check_fit(fit, case, atol=atol, edf_atol=0.01)
    compare.check_predictions(fit, case, atol=atol)
    compare.check_gam_inference(fit, case, edf_atol=0.01)
    if "new_population" in case:
        population = fit.predict(pd.DataFrame(case["new"]), random=False)
        assert_allclose(population, case["new_population"], rtol=0, atol=atol)


@compare.parametrize_cases("overlap")
def test_side_constraints_agree_with_mgcv(case):
    test_agrees_with_mgcv(case)
