"""The choice between Laplace's method and quadrature, from an estimate of the former's bias."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.estimation.marginal.one_factor import OneFactorLikelihood
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.estimation.marginal.quasi_newton import MAX_EVALUATIONS, SearchState
from jaxsmooth.core.estimation.marginal.search import MarginalSearch

PROBE_POINTS, AUTOMATIC_POINTS = 5, 25
# Laplace's method is biased if quadrature moves the estimates by more than both values of a pair:
# in standard deviations of the random effect, and in standard errors.
BIAS_THRESHOLDS = np.array([[0.1, 0.15], [0.04, 0.5]])


def minimize_with_automatic_points(
    search: MarginalSearch, state: SearchState
) -> tuple[SearchState, Array]:
    """Minimize by Laplace's method, and then by quadrature if one step of a small rule is long.

    The three stages are one loop, so the search is traced once. Also returns the points used.
    """
    table = Quadrature.from_point_counts((PROBE_POINTS, AUTOMATIC_POINTS), 1)
    bounds = jnp.array([0, 0, PROBE_POINTS, PROBE_POINTS + AUTOMATIC_POINTS])

    def run_stage(carry: tuple) -> tuple:
        state, laplace, stage, _ = carry
        quadrature = table._replace(start=bounds[stage], stop=bounds[stage + 1])
        max_evaluations = jnp.where(stage == 1, 1, MAX_EVALUATIONS)
        result = search.minimize(state, quadrature, max_evaluations=max_evaluations)
        is_finished = (stage == 2) | ((stage == 1) & ~_is_biased(search, result))
        kept = jax.tree.map(partial(jnp.where, stage == 1), laplace, result)
        return result.reset_objective(), kept, stage + 1, is_finished

    _, result, stage_count, _ = lax.while_loop(
        lambda carry: ~carry[-1], run_stage, (state, state, 0, False)
    )
    return result, jnp.where(stage_count == 3, AUTOMATIC_POINTS, 1)


def _is_biased(search: MarginalSearch, probe: SearchState) -> Array:
    """Whether the step that quadrature proposes from Laplace's estimates is long."""
    likelihood, counts = search.likelihood, search.likelihood.rows.counts
    assert isinstance(likelihood, OneFactorLikelihood)
    current = search.to_parameters(probe.point.x)
    proposed = search.to_parameters(jnp.clip(probe.point.x + probe.step, *search.box))
    deviations = likelihood.compute_row_deviations(current)
    changes = (likelihood.compute_row_deviations(proposed) - deviations) ** 2
    changes += (likelihood.fixed_columns @ (proposed.fixed_effects - current.fixed_effects)) ** 2
    squared_biases = jnp.stack([counts @ changes / (counts @ deviations**2), probe.decrement])
    return jnp.any(jnp.all(squared_biases[None] > BIAS_THRESHOLDS**2, axis=1))
