"""Cross-validation against separate fits of each training set, and closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import xlogy

import jaxsmooth as js


@pytest.fixture(scope="module")
def data():
    generator, n = np.random.default_rng(0), 120
    x, g = generator.uniform(size=n), np.repeat(np.arange(12), 10)
    mean = np.sin(5 * x) + generator.normal(0, 0.7, 12)[g]
    columns = {"x": x, "z": generator.normal(size=n), "g": g, "w": generator.uniform(1, 3, n)}
    columns |= {"y": mean + generator.normal(0, 0.4, n), "count": generator.poisson(np.exp(mean))}
    return pd.DataFrame(columns, generator.permutation(n) + 1000)


def predict_each_fold(fit_rows, data, folds, **options):
    parts = []
    for _, test in data.groupby(folds):
        predictions = fit_rows(data.drop(test.index)).predict(test, **options)
        parts.append(pd.Series(predictions, test.index))
    return pd.concat(parts)[data.index]


def test_leave_one_out_equals_the_closed_form(data):
    fit = js.fit("y ~ x + z", data, weights="w")
    validation = fit.cross_validate(None)
    np.testing.assert_allclose(validation.residuals, fit.residuals / (1 - fit.leverage))
    assert validation.mse == pytest.approx(fit.loo_mse) and len(validation) == len(data)


def test_each_fold_selects_its_smoothing_parameter(data, tmp_path):
    fit = js.fit("y ~ s(x, k=8)", data)
    validation = fit.cross_validate(4)
    expected = predict_each_fold(fit.refit, data, validation.folds)
    np.testing.assert_allclose(validation.predictions, expected, atol=1e-5)
    assert validation.folds.value_counts().tolist() == [30] * 4
    assert validation.lam["s(x)"].nunique() == 4
    fold_errors = ((data["y"] - expected) ** 2).groupby(validation.folds).mean()
    assert validation.mse_se == pytest.approx(fold_errors.sem(), rel=1e-4)
    assert validation.mean_deviance == pytest.approx(fold_errors.mean(), rel=1e-4)
    assert validation.folds.equals(fit.cross_validate(4).folds)
    assert not validation.folds.equals(fit.cross_validate(4, seed=1).folds)
    validation.save(tmp_path / "validation")
    assert str(js.load(tmp_path / "validation").summary()) == str(validation.summary())


@pytest.mark.parametrize("groups", [None, "g"])
def test_mixed_model_predicts_an_omitted_group_from_the_population(data, groups):
    fit = js.fit("y ~ x + (1 | g)", data)
    validation = fit.cross_validate(4, groups)
    expected = predict_each_fold(fit.refit, data, validation.folds, random=groups is None)
    np.testing.assert_allclose(validation.predictions, expected, atol=1e-5)
    assert (validation.folds.groupby(data["g"]).nunique() == 1).all() == (groups == "g")


def test_poisson_deviance_includes_the_offset(data):
    fit = js.fit("count ~ x + offset(log(w))", data, family="poisson")
    validation = fit.cross_validate(groups=data["g"] % 3)
    mean, y = predict_each_fold(fit.refit, data, data["g"] % 3), data["count"]
    np.testing.assert_allclose(validation.predictions, mean, rtol=1e-6)
    assert validation.mean_deviance == pytest.approx(2 * np.mean(xlogy(y, y / mean) - y + mean))


def test_ridge_selects_k_in_each_fold(data):
    def fit_ridge(rows):
        return js.ridge("y ~ x + z + I(x^2)", rows, k="gcv")

    validation = fit_ridge(data).cross_validate(3)
    expected = predict_each_fold(fit_ridge, data, validation.folds)
    np.testing.assert_allclose(validation.predictions, expected, atol=1e-5)


def test_fold_that_removes_a_level_is_reported(data):
    fit = js.fit("y ~ x + rare", data.assign(rare=np.arange(len(data)) == 0), weights="w")
    with pytest.warns(UserWarning, match="1 of 120 refits failed .* in at least two folds"):
        validation = fit.cross_validate(None)
    assert validation.predictions.isna().tolist() == [True] + [False] * 119
    expected = np.average(validation.residuals.iloc[1:] ** 2, weights=data["w"].iloc[1:])
    assert validation.mse == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 2.5}, "folds must be an integer"),
        ({"groups": "g"}, "not a column that the formula uses"),
        ({"groups": np.zeros(120)}, "at least two rows or groups"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_invalid_options_raise(data, options, message):
    with pytest.raises(ValueError, match=message):
        js.fit("y ~ x + z", data, weights="w").cross_validate(**options)
