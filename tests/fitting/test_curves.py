"""Subject curves and adaptive smooths."""

import json
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "curves.json").read_text())
SLEEP, MCYCLE = js.datasets.load("sleepstudy"), js.datasets.load("mcycle")
CURVES = 'Reaction ~ s(Days, k=5) + s(Days, Subject, bs="fs", k=5)'
MODELS = {
    "subject_curves": (CURVES, SLEEP, "Days"),
    "adaptive": ('accel ~ s(times, bs="ad", k=30)', MCYCLE, "times"),
}


@pytest.mark.parametrize("name", MODELS)
def test_fit_matches_mgcv_and_round_trips(name, tmp_path):
    (formula, data, _), expected = MODELS[name], REFERENCE[name]
    fit = js.fit(formula, data)
    assert_allclose(fit.fitted, expected["fitted"], atol=1e-3 * np.std(expected["fitted"]))
    assert_allclose(fit.edf, expected["edf"], atol=0.01)
    assert_allclose(-fit.loglik, expected["criterion"], atol=1e-3)
    assert_allclose(fit.sigma * np.sqrt(fit.leverage), expected["se"], rtol=2e-3)
    fit.save(tmp_path / "fit")
    assert_allclose(js.load(tmp_path / "fit").predict(data), fit.fitted, atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("factor", "shift"), [(1e9, 0), (1e-9, 0), (1e3, 1e9)])
def test_fit_is_invariant_to_units_and_row_order(name, factor, shift):
    formula, data, variable = MODELS[name]
    changed = data.assign(**{variable: data[variable] * factor + shift})[::-1]
    assert_allclose(js.fit(formula, changed).fitted[::-1], js.fit(formula, data).fitted, atol=1e-4)


def test_unseen_level_has_the_population_curve_and_a_wider_interval():
    fit, new = js.fit(CURVES, SLEEP), {"Days": np.arange(10.0), "Subject": np.zeros(10, int)}
    with pytest.warns(UserWarning, match="Subject"):
        table = fit.interval(new)
    population = fit.interval(new, random=False)
    assert_allclose(table["estimate"], population["estimate"])
    # Each standard deviation is the root mean square of its part of a curve over the data.
    deviations = fit.variance_components(None).query("group == 'Subject'")["estimate"]
    assert_allclose(np.mean(table["se"] ** 2 - population["se"] ** 2), np.sum(deviations**2))


def test_zero_penalty_fits_each_subject_separately():
    fit = js.fit(CURVES, SLEEP, lam=0)
    subject = SLEEP[SLEEP["Subject"] == SLEEP["Subject"][0]]
    expected = js.fit("Reaction ~ s(Days, k=5)", subject, lam=0).fitted
    assert_allclose(fit.fitted[subject.index], expected, atol=1e-3)


def test_simulated_curves_have_the_requested_deviations(x64):
    spec = js.specify(CURVES, SLEEP)
    keys = jax.random.split(jax.random.key(0), 300)
    draws = [spec.simulate(key, sd=[1.0, 0.0, 2.0], sigma=0.0) for key in keys]
    assert_allclose(np.mean(np.square(draws)), 1 + 4, rtol=0.05)


def test_terms_plot_draws_each_subject():
    matplotlib.use("Agg")
    fit = js.fit(CURVES, SLEEP)
    lines = fit.plot("terms", term="s(Days,Subject)").lines[:18]
    deviations = fit.fitted - fit.predict(SLEEP, random=False)
    assert_allclose([line.get_ydata()[0] for line in lines], deviations[SLEEP["Days"] == 0])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ('s(Days, Subject, bs="fs", k=100000)', "limit is 100"),
        ('s(Days, Subject, bs="fs", k=11)', "only 10 distinct"),
        ('s(Days, Subject, bs="fs", xt="ad")', "one penalty"),
        ('s(Days, Subject, bs="fs") + (Days | Subject)', "do not identify"),
        ('te(Days, Subject, bs="ad")', "a margin"),
    ],
)
def test_invalid_terms_are_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        js.fit(f"Reaction ~ {terms}", SLEEP)
