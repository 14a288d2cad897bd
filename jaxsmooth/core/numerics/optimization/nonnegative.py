"""Quadratic programs in nonnegative variables, by the active-set method of Lawson and Hanson."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.numerics.linalg import CholeskySolution, solve_cholesky

JITTER = 1e-13  # on the unit diagonal, for constraints that are linearly dependent to rounding
TOLERANCE = 1e-12  # of the gradient, relative to its largest entry at 0
MAX_STEPS_PER_VARIABLE = 10


def solve_on_support(matrix: Array, vector: Array, support: Array) -> CholeskySolution:
    """Minimize x'·matrix·x/2 + vector'x over the x that are 0 outside the mask `support`."""
    block = jnp.where(support & support[:, None], matrix, 0)
    return solve_cholesky(block, jnp.where(support, JITTER, 1), jnp.where(support, -vector, 0))


def find_support(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """Minimize x'·matrix·x/2 + vector'x over x ≥ 0. Not differentiable.

    Args:
        matrix: (m, m), positive semidefinite, with 1 on the diagonal of its nonzero rows.
        vector: (m,).

    Returns:
        The mask of the minimum's positive entries, and whether the iteration converged.
    """
    indices, tolerance = jnp.arange(len(vector)), TOLERANCE * jnp.max(jnp.abs(vector))

    def extend_support(x: Array, support: Array) -> tuple[Array, Array]:
        gradient = jnp.where(support, 0, matrix @ x + vector)
        is_optimal = ~(jnp.min(gradient) < -tolerance - JITTER * jnp.sum(x))
        return support | ((indices == jnp.argmin(gradient)) & ~is_optimal), is_optimal

    def advance(state: tuple) -> tuple:
        x, support, _, step_count = state
        target = solve_on_support(matrix, vector, support).solution
        is_blocking = support & (target < 0)
        fractions = jnp.where(is_blocking, x / jnp.where(is_blocking, x - target, 1), 1)
        x += jnp.min(fractions) * (target - x)
        extended, is_optimal = extend_support(x, support)
        is_blocked = jnp.any(is_blocking)
        support = jnp.where(is_blocked, support & (indices != jnp.argmin(fractions)), extended)
        return jnp.where(support, x.clip(0), 0), support, is_optimal & ~is_blocked, step_count + 1

    zeros, max_steps = jnp.zeros_like(vector), MAX_STEPS_PER_VARIABLE * len(vector)
    initial = (zeros, *extend_support(zeros, zeros > 0), 0)
    return lax.while_loop(lambda state: ~state[2] & (state[3] < max_steps), advance, initial)[1:3]
