"""What the solvers assume of every registered `Family`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import QuadraticLoss
from jaxsmooth.core.families.registry import FAMILIES, get_saved_family, resolve_family

pytestmark = pytest.mark.usefixtures("x64")
DISTRIBUTIONS = [name for name, family in FAMILIES.items() if family.has_sampler]
CASES = [(name, link) for name in DISTRIBUTIONS for link in FAMILIES[name].links]
CASES.append(("gaussian", "log"))
DRAW_COUNT, MEAN, DISPERSION = 20_000, 0.4, 0.7


def draw_responses(family):
    mean = jnp.full(DRAW_COUNT, MEAN)
    return family.sample(jax.random.key(0), mean, jnp.ones(DRAW_COUNT), jnp.asarray(DISPERSION))


def expand_loss(family, y, eta):
    def compute_total(eta):
        return jnp.sum(family.compute_loss(y, eta, DISPERSION))

    gradient, curvature = jax.jvp(jax.grad(compute_total), (eta,), (jnp.ones_like(eta),))
    return QuadraticLoss(family.compute_loss(y, eta, DISPERSION), -gradient, curvature)


@pytest.mark.parametrize("name, link", CASES)
def test_samples_satisfy_the_bartlett_identities_of_the_loss(name, link):
    family = resolve_family(name, link, "reml")
    y = draw_responses(family)
    eta = jnp.full(DRAW_COUNT, family.link_function.forward(jnp.asarray(MEAN)))
    _, score, curvature = expand_loss(family, y, eta)
    assert family.check_response(np.asarray(y)).all()
    assert abs(y.mean() - MEAN) < 4 * y.std() / DRAW_COUNT**0.5
    assert abs(score.mean()) < 4 * score.std() / DRAW_COUNT**0.5
    if family.has_likelihood:
        mean = jnp.full(DRAW_COUNT, MEAN)
        weights = family.compute_fisher_weights(lambda y: expand_loss(family, y, eta), y, mean)
        scale = DISPERSION if family.has_scale else 1
        assert_allclose([curvature.mean(), score.var() / scale], weights.mean(), rtol=0.06)


@pytest.mark.parametrize("name", FAMILIES)
def test_deviance_is_zero_at_the_response_and_positive_elsewhere(name):
    family, y = FAMILIES[name], jnp.array([0.2, 0.5, 0.9])
    rows = Observations(y, jnp.ones(3), jnp.ones(3))
    saturated = expand_loss(family, y, family.link_function.forward(y))
    deviances = family.compute_deviances(saturated, rows, DISPERSION)
    # The beta likelihood has its maximum elsewhere, and the pinball loss has no derivative there.
    is_minimum = (jnp.abs(saturated.score) < 1e-12) | (not family.has_likelihood)
    assert_allclose(deviances[is_minimum], 0, atol=1e-12)
    assert (deviances[~is_minimum] > 0).all()
    initial = expand_loss(family, y, family.initialize_predictor(rows))
    assert (family.compute_deviances(initial, rows, DISPERSION) > 0).all()
    assert (family.compute_positive_weights(initial, rows, DISPERSION) > 0).all()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_scale_estimate_is_consistent(name):
    family = FAMILIES[name]
    y, ones = draw_responses(family), jnp.ones(DRAW_COUNT)
    rows, eta = Observations(y, ones, ones), family.link_function.forward(MEAN * ones)
    _, score, curvature = expansion = expand_loss(family, y, eta)
    deviance = family.compute_deviances(expansion, rows, DISPERSION).sum()
    scale = family.estimate_scale(rows, lambda: MEAN * ones, deviance, 1.0, jnp.asarray(DISPERSION))
    # The sandwich variance of an M-estimate, times the weight of its working problem.
    assert_allclose(scale, score.var() / curvature.mean(), rtol=0.06)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_a_picklable_pytree_that_is_saved_by_name(name):
    family = FAMILIES[name].with_threshold(2.0)
    leaves, structure = jax.tree.flatten(family)
    assert jax.tree.unflatten(structure, leaves) == pickle.loads(pickle.dumps(family)) == family
    assert structure == jax.tree.structure(FAMILIES[name])
    assert (get_saved_family(family), family.predictor_count) == (name, 1)
