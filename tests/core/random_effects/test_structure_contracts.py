"""What the solvers assume of every registered covariance and residual structure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.random_effects.autoregression import Series, SeriesInput, SeriesSpec
from jaxsmooth.core.random_effects.registry import COVARIANCE_STRUCTURES
from jaxsmooth.core.random_effects.residuals import IndependentResiduals

pytestmark = pytest.mark.usefixtures("x64")
STRUCTURES = [
    option(size, first_index=2)
    for option in COVARIANCE_STRUCTURES
    for size in (1, 2, 3)
    if option.supports(size)
]


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_covariance_structure(structure):
    rng = np.random.default_rng(0)
    entries = rng.normal(size=structure.indices.stop + 1)
    factor = structure.build_factor(entries)
    covariance = factor @ factor.T
    assert_allclose(factor, np.tril(factor))
    assert_allclose(jax.jit(structure.build_factor)(entries), factor)

    deviations = np.sqrt(np.diag(covariance))
    correlations = [
        covariance[i, j] / deviations[i] / deviations[j] for i, j in structure.get_pairs()
    ]
    assert_allclose(structure.compute_components(entries, 3.0), [*3 * deviations, *correlations])

    # Both ways to normalize the signs give the Cholesky factor.
    initialized, flipped = entries.copy(), entries.copy()
    initialized[structure.indices] = structure.initialize_parameters(covariance)
    flipped[structure.indices] *= np.sign(entries[structure.get_sign_indices()])
    for normalized in initialized, flipped:
        assert_allclose(structure.build_factor(normalized), np.linalg.cholesky(covariance))

    whitening, mapped = np.tril(rng.normal(size=factor.shape)), entries.copy()
    mapped[structure.indices] = (
        structure.build_parameter_map(whitening) @ entries[structure.indices]
    )
    assert_allclose(structure.build_factor(mapped), whitening @ factor)


def build_autoregression(rows):
    series = SeriesInput(np.array([3.0, 0, 0, 1]), np.array([0, 1, 0, 0]))
    return Series.from_input(SeriesSpec(1.0, 1.0, None, None), series).build_residuals(rows, -0.7)


@pytest.mark.parametrize("build", [IndependentResiduals.from_observations, build_autoregression])
def test_residual_structure(build):
    weights = jnp.array([0.5, 1.0, 4.0, 3.0])
    structure = build(Observations(jnp.zeros(4), weights, jnp.ones(4)))
    root = jax.jacfwd(structure.sample)(jnp.zeros(4))
    assert_allclose(np.diag(root @ root.T), 1 / weights)
    assert_allclose(jax.vmap(structure.whiten, 1, 1)(root), np.eye(4), atol=1e-12)
    logdet = jax.jit(type(structure).compute_logdet)(structure)
    assert_allclose(logdet, np.linalg.slogdet(root @ root.T)[1])
