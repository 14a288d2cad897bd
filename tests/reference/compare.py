"""Fit a stored case with `js.fit`, and compare the fit with R's. See README.md."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js

REFERENCE_DIRECTORY = Path(__file__).parent


def parametrize_cases(suite):
    """Parametrize a test over each `case` in `suite`.json."""
    cases = json.loads((REFERENCE_DIRECTORY / f"{suite}.json").read_text())
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def read_table(case):
    return pd.read_csv(REFERENCE_DIRECTORY / "data" / f"{case['data']}.csv")


def fit_case(case, **options):
    return js.fit(case["formula"], read_table(case), **case["options"] | options)


def compute_response_sd(case):
    return read_table(case).eval(case["formula"].split("~")[0]).std()


def rename_to_r(frame):
    """R writes "g[T.b]" and "s(x):g[b]" as "gb" and "s(x):gb"."""
    return frame.rename(index=lambda name: re.sub(r"\[(?:T\.)?(.*?)\]", r"\1", name))


def compute_criterion(fit, case):
    """The criterion that the case's method minimizes, on R's scale."""
    if case["options"]["method"] != "gcv":
        return -fit.loglik
    n = len(fit.fitted)
    if case["options"]["family"] in ("binomial", "poisson"):
        return (fit.deviance + 2 * fit.edf) / n - 1
    return n * fit.deviance / (n - fit.edf) ** 2


def fit_at_r_optimum(case):
    """Fit the case, at R's λ if our minimum is lower than R's, and check the criterion."""
    is_gcv = case["options"]["method"] == "gcv"
    tolerance = 1e-6 * max(abs(case["criterion"]), 1) if is_gcv else 1e-4
    fit = fit_case(case)
    assert fit.status in ("converged", "boundary"), fit.status
    if compute_criterion(fit, case) < case["criterion"] - tolerance:
        fit = fit_case(case, lam=case["lam"])
    assert_allclose(compute_criterion(fit, case), case["criterion"], rtol=0, atol=tolerance)
    return fit


def get_scale(fit, case):
    """The variance, or the dispersion, that standard errors are in units of."""
    family = case["options"]["family"]
    if family == "gaussian":
        return fit.sigma**2
    return fit.dispersion if family == "gamma" else 1.0


def check_fit(fit, case, *, atol, edf_atol):
    """Check the linear predictor within `atol`, and edf, deviance, scale and λ."""
    link = fit.predict(read_table(case), scale="link")
    assert_allclose(link, case["linear_predictor"], rtol=0, atol=atol)
    assert_allclose(fit.fitted, fit.predict(read_table(case)), rtol=1e-8, atol=atol / 100)
    assert_allclose(fit.edf, case["edf"], rtol=0, atol=edf_atol)
    assert_allclose(fit.deviance, case["deviance"], rtol=1e-3)
    assert_allclose(get_scale(fit, case), case["error_scale"], rtol=1e-3)
    determined = np.array(case["lam_determined"])
    assert_allclose(fit.lam.to_numpy()[determined], np.array(case["lam"])[determined], rtol=0.01)


def check_coefficients(fit, case):
    """Check the parametric coefficients to 0.01 standard errors, and those to 0.5%."""
    coef, se = pd.Series(case["coef"]), pd.Series(case["se"])
    assert_allclose((rename_to_r(fit.coef)[coef.index] - coef) / se, 0, atol=0.01)
    assert_allclose(rename_to_r(fit.se)[se.index], se, rtol=5e-3)


def check_gam_inference(fit, case, *, edf_atol):
    """Check the statistics that `summary.gam` reports."""
    check_coefficients(fit, case)
    expected = pd.DataFrame(case["terms"]).set_index("label")
    terms = rename_to_r(fit.terms).loc[expected.index]
    assert_allclose(terms["edf"], expected["edf"], rtol=0, atol=edf_atol)
    assert_allclose(terms["ref_df"], expected["ref_df"], rtol=0, atol=2 * edf_atol)
    # mgcv sums its weighted chi-squared tails to an absolute accuracy of 2e-5.
    assert_allclose(terms["p_value"], expected["p_value"], rtol=0.02, atol=1e-4)
    assert_allclose(fit.aic, case["aic"], rtol=0, atol=4 * edf_atol)


def check_predictions(fit, case, *, atol):
    """Check predictions at new rows, including extrapolations, which are more sensitive to λ."""
    new = pd.DataFrame(case["new"])
    assert_allclose(fit.predict(new, scale="link"), case["new_link"], rtol=0, atol=5 * atol)
    assert_allclose(fit.predict(new), case["new_response"], rtol=5e-3, atol=5 * atol)
    is_gaussian = case["options"]["family"] == "gaussian"
    interval = fit.interval(new) if is_gaussian else fit.interval(new, scale="link")
    assert_allclose(interval["se"], case["new_se"], rtol=5e-3)
