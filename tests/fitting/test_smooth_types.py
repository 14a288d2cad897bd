"""Thin plate splines, `ti()`, `select=True`, `fx=True`, `ns()`, `bs()` and `bs="re"`."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/smooth_types.json").read_text())

rng = np.random.default_rng(0)
DATA = pd.DataFrame(rng.uniform(size=(100, 3)), columns=["x", "z", "v"])
DATA["y"] = np.sin(4 * DATA.x) * np.cos(3 * DATA.z) + DATA.x + 0.2 * rng.normal(size=len(DATA))
MODELS = {
    "curve": ('y ~ s(x, bs="tp")', False),
    "surface": ("y ~ s(x, z, k=15)", False),
    "volume": ("y ~ s(x, z, v, k=15)", False),
    "interaction": ("y ~ x + z + ti(x, z, k=4)", False),
    "selection": ("y ~ s(x, k=6) + s(v, k=6)", True),
    "fixed": ("y ~ s(x, k=6, fx=True) + s(z, k=6)", False),
    "splines": ("y ~ ns(x, 4) + bs(z, 5)", False),
}


def fit_model(name, data=DATA, **options):
    formula, select = MODELS[name]
    return js.fit(formula, data, select=select, **options)


def transform_predictors(function):
    return DATA.assign(**{name: function(DATA[name]) for name in "xzv"})


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["formula"])
def test_fit_matches_mgcv(case):
    data = pd.DataFrame(REFERENCE["tables"][case["table"]])
    options = {name: case[name] for name in ("method", "family", "select")}
    fit = js.fit(case["formula"], data, **options)
    tolerance = 1e-5 * data[case["formula"].split()[0]].std()
    assert_allclose(fit.fitted, case["fitted"], atol=tolerance, rtol=0)
    assert_allclose(fit.edf, case["edf"], atol=1e-3)
    if "fx=TRUE" not in case["formula"]:  # REML's constant depends on the coefficients
        assert_allclose(-fit.loglik, case["criterion"], atol=1e-4)
    if case["coef"] is not None:
        assert_allclose(fit.coef, case["coef"], rtol=1e-9)
    elif len(fit.terms) and not case["select"]:  # mgcv tests a selected term differently
        assert_allclose(fit.terms.p_value, case["p_value"], rtol=0.03, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_fit_is_invariant_to_units_and_row_order(name):
    expected = fit_model(name)
    variants = [
        (transform_predictors(lambda x: x + 1e9), 1),
        (DATA.sample(frac=1, random_state=0), 1),
    ]
    variants += [(DATA.assign(y=DATA.y * scale), scale) for scale in (1e-9, 1e9)]
    if name != "surface":  # the truncation of r²·log r depends on the unit, as in mgcv
        variants += [(transform_predictors(lambda x, s=s: x * s), 1) for s in (1e-9, 1e9)]
    for data, scale in variants:
        fit = fit_model(name, data)
        assert_allclose(fit.fitted.sort_index() / scale, expected.fitted, atol=1e-5 * DATA.y.std())
        assert_allclose(fit.edf, expected.edf, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_line_is_recovered_from_gaps_skew_and_duplicates(name):
    variants = [DATA.x + 1e3 * (DATA.x > 0.5), np.exp(8 * DATA.x), np.round(7 * DATA.x)]
    for x in variants:
        assert_allclose(fit_model(name, DATA.assign(x=x, y=2 * x)).fitted, 2 * x, atol=1e-6)
        fit = fit_model(name, DATA.assign(x=x))
        assert np.isfinite(fit.interval(DATA.assign(x=x))).all(axis=None)
        assert fit.residuals.std() < DATA.y.std()


@pytest.mark.parametrize("name", ["surface", "volume"])
def test_collinear_points_fit_a_curve(name):
    data = DATA.assign(z=2 * DATA.x + 1, v=-DATA.x, y=np.sin(6 * DATA.x) + DATA.v / 100)
    assert_allclose(fit_model(name, data).fitted, np.sin(6 * DATA.x), atol=0.03)


def test_surface_fits_clusters_far_apart():
    fit = fit_model("surface", DATA.assign(x=DATA.x + 1e4 * (DATA.x > 0.5)))
    assert fit.residuals.std() < 0.25


def test_duplicated_points_equal_weights_at_a_fixed_lambda():
    duplicated = fit_model("surface", DATA.iloc[np.arange(100) % 50], lam=0.01)
    weighted = fit_model("surface", DATA[:50], weights=np.full(50, 2), lam=0.01)
    assert_allclose(duplicated.predict(DATA), weighted.predict(DATA), atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_saved_fit_predicts_and_plots(name, tmp_path):
    fit = fit_model(name)
    fit.save(tmp_path / "fit")
    restored, new = js.load(tmp_path / "fit"), transform_predictors(lambda x: 2 * x - 0.5)
    assert_array_equal(restored.interval(new), fit.interval(new))
    assert_array_equal(restored.terms, fit.terms)
    ax = js.plot.terms(restored, [*fit.terms.index, "x"][-2:][0], ax=Figure().subplots())
    assert ax.has_data() and ax.get_xlabel() in DATA


def test_selection_removes_an_irrelevant_term():
    x, v = np.divmod(np.arange(100), 10)
    fit = fit_model("selection", {"x": x, "v": v, "y": np.sin(x / 2) + (-1) ** (x + v) / 5})
    assert list(fit.lam.index) == ["s(x)", "s(x).null", "s(v)", "s(v).null"]
    assert fit.terms.edf["s(v)"] < 0.01 < 3 < fit.terms.edf["s(x)"]
    assert fit.terms.p_value["s(x)"] < 1e-9 < 0.05 < fit.terms.p_value["s(v)"]


def test_selected_term_has_a_valid_p_value():
    noise = np.random.default_rng(1).normal(0, 0.3, (len(DATA), 500))
    responses = pd.DataFrame(np.sin(4 * DATA[["x"]].to_numpy()) + noise).add_prefix("y")
    fits = js.fit_many("~ s(x, k=6) + s(v, k=6)", DATA, responses=responses, select=True)
    assert 0.02 < (fits.p_value["s(v)"] < 0.05).mean() < 0.08


def test_contour_levels_span_the_values_at_the_data():
    data = DATA[DATA.x + DATA.z < 1]
    fit = fit_model("surface", data.assign(y=data.y + 50 * (data.x + data.z)))
    levels = js.plot.terms(fit, ax=Figure().subplots()).collections[0].levels
    effect, step = fit.fitted - fit.coef["Intercept"], np.diff(levels)[0]
    assert_allclose(levels[[0, -1]], [effect.min(), effect.max()], atol=1.2 * step)


def test_traced_columns_give_the_fit_and_its_gradient(x64):
    fit = js.fit("y ~ s(x, z, k=8) + ns(v, 3) + bs(x, 4) + ti(x, v, k=3)", DATA, select=True)
    columns = {name: DATA[name].to_numpy() for name in "xzv"}

    def compute_loss(columns):
        return ((fit.spec.design_matrix(columns) @ fit.coef.to_numpy()) ** 2).sum()

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(columns)
    assert_allclose(loss, np.sum(fit.fitted**2))
    for name, values in columns.items():
        upper, lower = (fit.predict(DATA.assign(**{name: values + h})) for h in (1e-6, -1e-6))
        assert_allclose(gradient[name], (upper**2 - lower**2) / 2e-6, atol=1e-5)
    assert_allclose(jax.jit(fit.spec.solve)(columns).fitted, fit.fitted, atol=1e-5)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(x, z, k=3)", "needs at least 4"),
        ("s(x, z, k=101)", "('x', 'z') has only 100 distinct"),
        ("s(x, z, k=100000)", "the limit is 5,000"),
        ("s(x, I(0 * z))", "'I(0 * z)' is constant"),
        ("s(x, z, bs='cr')", "the limit for bs='cr' is 1"),
        ("s(x, z, knots=[1, 2])", "knots only for one variable"),
        ("s(I(x + 1e9 * (x > 0.5)), z)", "distant clusters"),
        ("s(x, fx='yes')", "fx must be True or False"),
        ("ti(x, x)", "different variables"),
        ("ns(x, df=100)", "needs 101 distinct values"),
        ("bs(x, df=2)", "needs df=3 or more"),
        ("ns(x, df=3, knots=[0.5])", "only one of df and knots"),
        ("ns(x, knots=[2])", "strictly between the boundary knots"),
        ("ns(x, Boundary.knots=[1, 0])", "two increasing numbers"),
        ("log(ns(x, 3))", "inside another expression"),
    ],
)
def test_invalid_term_raises(terms, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        js.fit(f"y ~ {terms}", DATA)
