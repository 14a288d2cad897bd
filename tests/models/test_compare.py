"""`js.compare`."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js

R = json.loads((Path(__file__).parents[1] / "reference" / "model_checks.json").read_text())
MCYCLE, STACKLOSS = js.datasets.load("mcycle"), js.datasets.load("stackloss")
SPLINE, RIDGE = 'accel ~ s(times, bs="trunc")', "stack.loss ~ Air.Flow + Water.Temp + Acid.Conc."


@pytest.fixture(scope="module")
def blup():
    return js.fit(SPLINE, MCYCLE)


def test_reml_and_gcv_rows_match_r(blup):
    table = js.compare(blup, js.fit(SPLINE, MCYCLE, "gcv"))
    lme = {"lam": 5.38306, "sigma": 22.59995, "sigma_u": 9.74076, "loglik": -620.09577}
    assert_allclose(table.loc["reml", [*lme]].astype(float), [*lme.values()], rtol=1e-4)
    assert_allclose(table["mse"], [460.4127, 468.2632], rtol=1e-5)
    assert_allclose(table.loc["gcv", "gcv"], 564.5024, rtol=1e-6)


def test_ridge_rows_contain_coefficients_and_errors():
    table = js.compare(
        js.ridge(RIDGE, STACKLOSS, 0, "silvapulle"), plain=js.ridge(RIDGE, STACKLOSS, 0)
    )
    assert list(table.index) == ["k=0", "plain"]
    rlm = [-41.171579, 0.813337, 0.999289, -0.132396, 10.8723, 0.123253, 0.336353, 0.142844]
    assert_allclose(table.filter(regex=r"\[").iloc[0], rlm, rtol=1e-5)


def test_labels_are_unique_and_row_order_is_ignored(blup):
    table = js.compare(blup, blup.refit(MCYCLE[::-1]))
    assert list(table.index) == ["reml (1)", "reml (2)"]
    assert_allclose(*table["loo_mse"])


def test_fits_to_other_data_are_rejected(blup):
    with pytest.raises(ValueError, match="133 rows and 'short' uses 132"):
        js.compare(blup, short=blup.refit(MCYCLE[1:]))
    with pytest.raises(ValueError, match="different responses"):
        js.compare(blup, blup.refit(MCYCLE.assign(accel=MCYCLE["accel"] / 2)))
    with pytest.warns(UserWarning, match="different weights"):
        js.compare(blup, blup.refit(MCYCLE, np.linspace(1, 2, 133)))
    with pytest.raises(TypeError, match="list"):
        js.compare([blup])
    with pytest.raises(ValueError, match="at least one"):
        js.compare()


def read_table(name):
    return pd.read_csv(Path(__file__).parents[1] / "reference" / "data" / f"{name}.csv")


@pytest.mark.parametrize("unit", [1, 1e3])
def test_mixed_models_are_compared_by_ml_as_in_anova(unit):
    data = read_table("sleepstudy").assign(Reaction=lambda frame: frame["Reaction"] / unit)
    sides = ["1 + (1 | Subject)", "Days + (1 | Subject)", "Days"]
    fits = [js.fit(f"Reaction ~ {side}", data) for side in sides]
    with warnings.catch_warnings(action="error"):
        table = js.compare(*fits)
    log_jacobian = len(data) * np.log(unit)
    assert_allclose(table["aic"] + 2 * log_jacobian, R["mixed_aic"], rtol=1e-8)
    assert_allclose(table["loglik"] - log_jacobian, R["mixed_loglik"], rtol=1e-8)
    assert set(table["loglik_method"]) == {"ml"}
    assert list(table["sigma"]) == [fit.sigma for fit in fits]


def test_additive_models_with_different_columns_get_ml_logliks():
    data = read_table("airquality")
    fits = [js.fit(f"Ozone ~ s(Wind, k=10){extra}", data) for extra in ("", " + Temp")]
    table = js.compare(*fits)
    assert_allclose(table["loglik"], R["additive_loglik"], rtol=1e-7)
    assert list(table["aic"]) == [fit.aic for fit in fits]


def test_aic_counts_an_estimated_theta():
    fit = js.fit("value ~ year", read_table("discoveries"), "ml", "negbin")
    assert_allclose(fit.aic, R["negbin_aic"], rtol=1e-7)
