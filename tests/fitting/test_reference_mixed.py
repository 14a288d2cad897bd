"""Random effects against `lme4::lmer`, and against `glmer` with `nAGQ = 0`."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from reference import compare


@compare.parametrize_cases("mixed")
def test_agrees_with_lme4(case):
    fit = compare.fit_case(case, quadrature_points=0)
    is_gaussian = case["options"]["family"] == "gaussian"
    atol = 1e-3 * (compare.compute_response_sd(case) if is_gaussian else 1)
    assert fit.status == ("boundary" if case["singular"] else "converged")
    assert_allclose(-fit.loglik, case["criterion"], rtol=0, atol=1e-4)
    assert_allclose(compare.get_scale(fit, case), case["scale"], rtol=1e-3)
    assert_allclose(np.sort(fit.lam**-0.5), np.sort(case["scalar_theta"]), rtol=1e-3, atol=1e-3)
    compare.check_coefficients(fit, case)
    check_groups(fit, case, atol)

    new = pd.DataFrame(case["new"], index=range(len(case["new_link"])))
    for rows, random, expected in [
        (compare.read_table(case), True, "linear_predictor"),
        (new, True, "new_link"),
        (new, False, "new_population"),
    ]:
        predicted = fit.predict(rows, scale="link", random=random)
        assert_allclose(predicted, case[expected], rtol=0, atol=atol, err_msg=expected)
    if is_gaussian:
        assert_allclose(fit.fitted, case["linear_predictor"], rtol=0, atol=atol)
        assert_allclose(fit.edf, case["edf"], rtol=0, atol=0.01)
    assert_allclose(fit.aic, case["aic"], rtol=0, atol=2e-4)


def check_groups(fit, case, atol):
    components = fit.variance_components(level=None)
    assert set(components["group"]) - {"Residual"} == set(case["groups"])
    for group, expected in case["groups"].items():
        group_components = components[components["group"] == group]
        assert_allclose(
            group_components["estimate"][group_components["kind"] == "sd"],
            expected["sd"],
            rtol=1e-3,
            atol=atol,
        )
        assert_allclose(
            group_components["estimate"][group_components["kind"] == "corr"],
            expected["corr"],
            atol=2e-3,
        )
        levels = [tuple(name.split(":")) if ":" in name else name for name in expected["levels"]]
        assert_allclose(fit.blup(group).loc[levels], expected["blup"], rtol=0, atol=atol)
        standard_errors = fit.blup(group, se=True).loc[levels]
        assert_allclose(standard_errors, expected["blup_se"], rtol=1e-3, atol=atol)
