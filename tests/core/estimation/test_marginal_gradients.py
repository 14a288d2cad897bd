"""Derivatives of a fit that maximizes the marginal likelihood, against finite differences."""

import jax
import jax.flatten_util
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxsmooth import core
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.fitting.preparation import prepare_model

pytestmark = pytest.mark.usefixtures("x64")
STEP = 1e-3


def check_gradient(formula, family, group_size):
    """Differentiate a random combination of the results, along a direction in y and the weights."""
    rng, n = np.random.default_rng(0), 120
    x, g, h = rng.normal(size=n), np.arange(n) // group_size, np.arange(n) % 7
    eta = x / 2 + (1.5 + x / 2) * rng.normal(size=n)[g] + rng.normal(0, 0.5, 7)[h]
    y = np.exp(eta / 2) * rng.gamma(2, 1, n)
    if family == "binomial":
        y = np.where(rng.logistic(size=n) < eta, 0.99, 0.01)
    data = pd.DataFrame({"x": x, "g": g, "h": h, "y": y})
    model = Model.from_working_model(prepare_model(formula, data)[0].build_complete_model())
    y_direction, weight_direction = rng.normal(size=(2, n))

    def compute_output(t):
        arguments = y * (1 + t * y_direction), 1 + t * weight_direction
        fit = core.solve(model, *arguments, family=family)
        results = [fit.coef, fit.fitted, fit.log_lam, fit.theta, fit.edf, fit.sigma, fit.loglik]
        flat = jax.flatten_util.ravel_pytree(results)[0]
        return flat @ np.cos(np.arange(len(flat))), fit

    compute = jax.jit(jax.value_and_grad(compute_output, has_aux=True))
    (_, fit), gradient = compute(0.0)
    assert fit.status == core.Status.CONVERGED
    assert_allclose(gradient, (compute(STEP)[0][0] - compute(-STEP)[0][0]) / (2 * STEP), rtol=1e-3)
    return fit


def test_gradient_with_automatic_quadrature():
    assert check_gradient("y ~ x + (1 | g)", "binomial", 2).working.solution.quadrature_points == 25


def test_gradient_with_two_factors():
    check_gradient("y ~ x + (1 | g) + (1 | h)", "poisson", 6)
