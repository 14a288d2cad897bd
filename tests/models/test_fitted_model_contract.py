"""The contract of `FittedModel`, for every implementation."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.runtime.padding import get_padded_size, pad_rows
from jaxsmooth.runtime.settings import use_jax_settings

N = 60
_rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"x": _rng.normal(size=N), "z": _rng.normal(size=N), "w": _rng.uniform(1, 2, N)}
)
DATA = DATA.assign(y=_rng.normal(1 + DATA["x"])).set_axis(np.arange(N) + 100)
FORMULA = "y ~ x + offset(z)"
FITTERS = {
    "FormulaModel": lambda: js.fit(FORMULA, DATA, weights="w"),
    "RidgeModel": lambda: js.ridge(FORMULA, DATA, k=0.0, weights="w"),
}
DESIGN = np.column_stack([np.ones(N), DATA["x"]])
Y, OFFSET, WEIGHTS = DATA[["y", "z", "w"]].to_numpy().T


def solve_least_squares(counts):
    weighted = DESIGN.T * WEIGHTS * counts
    return np.linalg.solve(weighted @ DESIGN, weighted @ (Y - OFFSET))


@pytest.fixture(scope="module", params=FITTERS)
def model(request):
    model = FITTERS[request.param]()._fitted_model
    assert type(model).__name__ == request.param
    return model


def test_every_implementation_is_tested():
    classes = [
        cls for cls in FittedModel.__subclasses__() if cls.__module__.startswith("jaxsmooth")
    ]
    assert {cls.__name__ for cls in classes} == set(FITTERS)


def test_estimates_match_weighted_least_squares(model):
    coef = solve_least_squares(np.ones(N))
    residuals = Y - OFFSET - DESIGN @ coef
    variance = WEIGHTS @ residuals**2 / (N - 2)
    assert_allclose(model.coef, coef)
    assert_allclose(model.se**2, variance * np.diag(np.linalg.inv(DESIGN.T * WEIGHTS @ DESIGN)))
    assert_allclose([model.edf, model.sigma**2], [2, variance])
    assert_allclose(model.residuals, residuals)
    assert_allclose(model.compute_deviance_residuals(), WEIGHTS**0.5 * residuals)
    assert_allclose(model.compute_mse(), np.average(residuals**2, weights=WEIGHTS))
    assert model.fitted.index.equals(DATA.index) and model.has_additive_errors


def test_loo_mse_matches_explicit_refits(model):
    predictions = [DESIGN[i] @ solve_least_squares(np.arange(N) != i) for i in range(N)]
    expected = np.average((Y - OFFSET - predictions) ** 2, weights=WEIGHTS)
    assert_allclose(model.compute_loo_mse(), expected)


def test_linear_map_reproduces_predictions_with_missing_values(model):
    new = DATA[:3].assign(x=[0.0, np.nan, 2.0])
    linear_map, record = model.build_linear_map(new), model.build_replication().estimate
    actual = linear_map.inverse_link(linear_map.matrix @ record["parameters"] + linear_map.offset)
    assert_allclose(actual, model.coef.iloc[0] + model.coef.iloc[1] * new["x"] + new["z"])
    assert_allclose(model.predict(new), actual)


def test_refit_treats_counts_as_multiplicities(model):
    replication, counts, size = model.build_replication(), np.arange(N) % 3.0, get_padded_size(N)
    with use_jax_settings():
        run_refit = jax.jit(lambda refit, y, counts: refit(y, counts)["parameters"])
        parameters = np.asarray(
            run_refit(replication.refit, pad_rows(Y, size), pad_rows(counts, size))
        )
    assert_allclose(replication.coef_map @ parameters, solve_least_squares(counts))


def test_simulated_errors_have_the_fitted_variance(model):
    with use_jax_settings():
        keys = jax.random.split(jax.random.key(0), 500)
        responses = np.asarray(jax.jit(jax.vmap(model.build_replication().simulate))(keys))[:, :N]
    errors = (responses - model.fitted.to_numpy()) * WEIGHTS**0.5 / model.sigma
    assert_allclose([errors.mean(), errors.var()], [0, 1], atol=4 * np.sqrt(2 / errors.size))
