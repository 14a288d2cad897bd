"""Quantile curves, against the true quantiles of simulated data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxsmooth as js

ROW_COUNT, GRID = 400, np.linspace(0.02, 0.98, 49)


def build_distribution(x):
    return stats.gamma(2, loc=np.sin(2 * np.pi * x), scale=0.1 + 0.5 * x)


def generate_data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=ROW_COUNT)
    return pd.DataFrame({"x": x, "y": build_distribution(x).rvs(random_state=rng)})


def fit_quantile(data, quantile=0.9, **options):
    return js.fit("y ~ s(x, k=12)", data, family="quantile", quantile=quantile, **options)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_curves_are_calibrated_and_intervals_cover(quantile):
    distribution, probabilities, is_covered = build_distribution(GRID), [], []
    expected = distribution.ppf(quantile)
    for seed in range(20):
        fit = fit_quantile(generate_data(seed), quantile)
        assert fit.status == "converged"
        interval = fit.interval({"x": GRID})
        probabilities.append(distribution.cdf(interval["estimate"]))
        is_covered.append((interval["lower"] < expected) & (expected < interval["upper"]))
    assert_allclose(np.mean(probabilities), quantile, atol=0.02)
    assert np.mean(is_covered) >= 0.9


@pytest.mark.parametrize("unit, shift", [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_fit_is_equivariant(unit, shift):
    data = generate_data()
    transformed = fit_quantile(data.assign(y=unit * data["y"] + shift))
    expected = fit_quantile(data).predict()
    assert_allclose((transformed.predict() - shift) / unit, expected, atol=1e-5)


def test_gross_outlier_changes_the_curve_little():
    data = generate_data()
    contaminated = data.assign(y=data["y"] + 1e8 * (data.index == data["y"].idxmax()))
    assert_allclose(fit_quantile(contaminated).predict(), fit_quantile(data).predict(), atol=0.05)


def test_exact_line_is_recovered():
    data = generate_data().assign(y=lambda frame: 1 + 2 * frame["x"])
    assert_allclose(fit_quantile(data).predict(), data["y"], atol=1e-10)


def test_saved_fit_keeps_its_quantile_and_intervals(tmp_path):
    fit = fit_quantile(generate_data())
    fit.save(tmp_path / "fit")
    loaded = js.load(tmp_path / "fit")
    assert loaded.family_parameters == {"quantile": 0.9}
    assert_allclose(loaded.interval({"x": GRID}), fit.interval({"x": GRID}))
    with pytest.raises(ValueError, match="fit two quantiles"):
        loaded.interval({"x": GRID}, kind="prediction")


@pytest.mark.parametrize("quantile", [0, 1, np.nan, "0.5", [0.1, 0.9]])
def test_invalid_quantile_raises(quantile):
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        fit_quantile(generate_data(), quantile)


def test_quantile_with_another_family_raises():
    with pytest.raises(ValueError, match='requires family="quantile"'):
        js.fit("y ~ x", generate_data(), quantile=0.9)
