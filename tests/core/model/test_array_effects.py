"""`core.Model` with random effects from arrays, against formulas and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth import core

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
ROW_COUNT = 120
T, NOISE = RNG.normal(size=(2, ROW_COUNT))
ID, SITE = RNG.integers(15, size=ROW_COUNT), RNG.integers(6, size=ROW_COUNT)
EFFECTS = RNG.normal(size=(4, 15))
Y = EFFECTS[0, ID] + EFFECTS[1, SITE] + (EFFECTS[2, ID] + EFFECTS[3, SITE]) * T + NOISE / 2
DESIGN = np.column_stack([np.ones(ROW_COUNT), T + 3])


def test_crossed_terms_equal_the_formula():
    data = pd.DataFrame({"y": Y, "t": T + 3, "id": [f"g{i:02}" for i in ID], "site": SITE})
    fit = js.fit("y ~ t + (t || id) + (t | site)", data, "ml")
    random = [(data["id"],), (data["id"], data["t"]), core.RandomEffect(SITE, DESIGN)]
    model = core.Model(DESIGN, random=random)
    solution = core.solve(model, Y, method="ml")
    assert_allclose(solution.loglik, fit.loglik, rtol=1e-9)
    assert_allclose(solution.theta, fit.theta, rtol=1e-4)
    assert_allclose(np.exp(solution.log_lam), fit.lam, rtol=1e-4)
    assert_allclose(core.covariance(model, solution, Y), fit.covariance, rtol=1e-4)
    intercepts, slopes, sites = model.compute_random_effects(solution)
    assert_allclose(np.hstack([intercepts, slopes]), fit.blup("id"), atol=1e-4)
    assert_allclose(sites, fit.blup("site"), atol=1e-4)
    with pytest.warns(UserWarning, match="omits this model's random effects"):
        assert_allclose(fit.model.design, model.fixed_design)


def test_traced_term_equals_a_one_hot_penalty_and_has_its_gradient():
    def compute_loglik(feature, codes):
        random = core.RandomEffect(codes, feature, level_count=15)
        return core.solve(core.Model(DESIGN, np.diag([0, 1]), random), Y + 2 * T).loglik

    def compute_one_hot_loglik(feature):
        design = jnp.column_stack([DESIGN, np.eye(15)[ID] * feature[:, None]])
        penalties = [np.diag(np.arange(17) == 1), np.diag(np.arange(17) > 1)]
        return core.solve(core.Model(design, penalties), Y + 2 * T).loglik

    value, gradient = jax.jit(jax.value_and_grad(compute_loglik))(T, ID)
    above, center, below = (compute_one_hot_loglik(T + step * NOISE) for step in (1e-5, 0, -1e-5))
    assert_allclose(value, center, rtol=1e-9)
    assert_allclose(gradient @ NOISE, (above - below) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("random", "message"),
    [
        (ID, "must be a core.RandomEffect"),
        (core.RandomEffect(ID[1:]), "labels of shape"),
        (core.RandomEffect(ID, level_count=3), "from 0 to 2"),
        (core.RandomEffect(np.where(ID == 0, np.nan, ID)), "missing value"),
    ],
)
def test_invalid_terms_raise(random, message):
    with pytest.raises((TypeError, ValueError), match=message):
        core.Model(DESIGN, random=random)
