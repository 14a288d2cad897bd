"""The precision of the fixed effects, from the Hessian of the marginal likelihood.

Its value comes from finite differences of the gradient, which compile several times faster than
second derivatives. Those define its derivatives, and are traced only if one is requested.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.estimation.marginal.likelihood import MarginalLikelihood, MarginalParameters
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.estimation.marginal.search import StartingValues
from jaxsmooth.core.estimation.search_space import MIN_CURVATURE
from jaxsmooth.core.numerics.derivatives import attach_reference_jvp
from jaxsmooth.core.numerics.linalg import invert_small, vmap_sequentially_on_cpu

STEP = 2e-4  # of the central differences, in units of a typical change in η


def compute_fixed_effect_precision(
    likelihood: MarginalLikelihood,
    parameters: MarginalParameters,
    coefs: Coefficients,
    is_free: Array,
    quadrature: Quadrature | None,
) -> Array:
    """The inverse of the fixed effects' block of the inverse Hessian, (M, M).

    `is_free` says which of the variance parameters, the dispersion and the fixed effects were
    estimated, and are off their bounds.
    """
    constant, count = lax.stop_gradient(likelihood), len(parameters.params) + 1
    unit = StartingValues.from_likelihood(constant).predictor_unit
    theta_unit = unit / jnp.sqrt(constant.get_scale(lax.stop_gradient(parameters.dispersion)))
    units = jnp.where(np.arange(count - 1) < likelihood.model.penalty_count, 1, theta_unit)
    units = jnp.concatenate([units, jnp.ones(1), jnp.full(len(is_free) - count, unit)])
    hessian = _compute_hessian(_Problem(likelihood, parameters, coefs, quadrature, units, is_free))
    hessian = (hessian + hessian.T) / 2 * is_free * is_free[:, None]
    cross = hessian[:count, count:]
    variance_inverse = invert_small(hessian[:count, :count], MIN_CURVATURE)
    return (hessian[count:, count:] - cross.T @ variance_inverse @ cross) / unit**2


def _move_parameters(
    center: MarginalParameters, units: Array, changes: Array
) -> MarginalParameters:
    count, changes = len(center.params), changes * units
    return MarginalParameters(
        center.fixed_effects + changes[count + 1 :],
        center.params + changes[:count],
        center.dispersion * jnp.exp(changes[count]),
    )


class _Problem(NamedTuple):
    likelihood: MarginalLikelihood
    center: MarginalParameters
    coefs: Coefficients
    quadrature: Quadrature | None
    units: Array
    is_free: Array


def _compute_difference_hessian(problem: _Problem) -> Array:
    likelihood, center, coefs, quadrature, units, is_free = problem
    likelihood, size = replace(likelihood, in_search=True), len(units)
    to_parameters, free_indices = partial(_move_parameters, center, units), jnp.argsort(~is_free)

    def add_gradient(step_index: Array, hessian: Array) -> Array:
        index, sign = free_indices[step_index // 2], 1 - 2 * (step_index % 2)
        x = sign * STEP * (jnp.arange(size) == index)
        mode = likelihood.recover_mode(to_parameters(x), coefs)
        _, gradient = likelihood.compute_value_and_gradient(to_parameters, x, mode, quadrature)
        return hessian.at[index].add(sign * gradient / (2 * STEP))

    return lax.fori_loop(0, 2 * jnp.sum(is_free), add_gradient, jnp.zeros((size, size)))


def _compute_exact_hessian(problem: _Problem) -> Array:
    likelihood, center, coefs, quadrature, units, _ = problem
    mode = likelihood.recover_mode(center, coefs)

    def compute_objective(x: Array) -> Array:
        return likelihood.compute_objective(_move_parameters(center, units, x), mode, quadrature)

    _, multiply_hessian = jax.linearize(jax.grad(compute_objective), jnp.zeros(len(units)))
    return lax.map(multiply_hessian, jnp.eye(len(units)))


_compute_hessian = attach_reference_jvp(
    vmap_sequentially_on_cpu(_compute_difference_hessian), _compute_exact_hessian
)
