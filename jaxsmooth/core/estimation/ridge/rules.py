"""Rules for k that are formulas in the unshrunk slopes β, their correlation matrix R, and σ²."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsmooth.core.estimation.ridge.design import RidgeSystem, zero_intercept
from jaxsmooth.core.numerics.derivatives import attach_surrogate_jvp, define_custom_jvp
from jaxsmooth.core.numerics.linalg import eigh
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.status import Status

MAX_K = 1e12  # replaces the infinite k that a rule gives when a slope is exactly 0
SCAN_LENGTHS = (16, 8, 8)  # of nested scans, so that a derivative skips the steps not taken
MAX_STEPS = math.prod(SCAN_LENGTHS)
TIE_TOLERANCE = 1e-12  # eigenvalues this close are equal, and correlations this small are 0


class SelectedK(NamedTuple):
    k: Array
    status: Array
    step_count: Array  # of the Hoerl–Kennard iteration, after k₀


def compute_hkb_terms(slopes: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
    """p·σ² and β'β, in JAX or NumPy. Their ratio at β(kⱼ) is the Hoerl–Kennard iterate kⱼ₊₁."""
    return len(slopes) * variance, slopes @ slopes


def select_hkb(system: RidgeSystem, theta: Array, variance: Array) -> SelectedK:
    """k = p·σ²/β'β."""
    return _select_ratio(*compute_hkb_terms(theta[1:], variance))


def select_lawless_wang(system: RidgeSystem, theta: Array, variance: Array) -> SelectedK:
    """k = p·σ²/β'Rβ."""
    slopes = zero_intercept(theta)
    return _select_ratio((len(theta) - 1) * variance, slopes @ system.matrix @ slopes)


def select_kibria(system: RidgeSystem, theta: Array, variance: Array) -> SelectedK:
    """k = σ² over the geometric mean of α², where α = P'β and P holds the eigenvectors of R."""
    squares = (theta[1:] @ _differentiable_eigh(system.matrix[1:, 1:])[1]) ** 2
    geometric_mean = jnp.exp(jnp.mean(jnp.log(jnp.where(squares > 0, squares, 1))))
    return _select_ratio(variance, jnp.where(jnp.all(squares > 0), geometric_mean, 0))


def select_hoerl_kennard(system: RidgeSystem, theta: Array, variance: Array) -> SelectedK:
    """k ← p·σ²/β(k)'β(k) from HKB's k₀, until k grows by at most 20·T^−1.3, T = tr(R⁻¹)/p.

    If the iteration diverges, k is k₀.
    """
    p = len(theta) - 1
    initial = select_hkb(system, theta, variance)
    inputs = system.matrix, system.matrix @ zero_intercept(theta), variance
    fixed_inputs, initial_k = lax.stop_gradient((inputs, initial.k))
    threshold = 20 * ((jnp.sum(system.inverse_root**2) - 1) / p) ** -1.3

    def should_continue(state: tuple) -> Array:
        k, converged, step_count = state
        # |β(k)| < |Rβ|/k, so beyond this k every step grows k by more than `threshold`.
        numerator, denominator = compute_hkb_terms(fixed_inputs[1][1:], fixed_inputs[2])
        diverges = numerator * k > (1 + threshold) * denominator
        return ~converged & ~diverges & (step_count < MAX_STEPS) & (k < MAX_K)

    def take_step(state: tuple) -> tuple:
        k, _, step_count = state
        next_k = _compute_next_k(k, fixed_inputs)
        return next_k, next_k - k <= threshold * k, step_count + 1

    state = initial_k, jnp.array(False), initial.step_count
    k, converged, step_count = lax.while_loop(should_continue, take_step, state)
    replay_inputs = inputs, initial.k, jnp.where(converged, step_count, 0)
    k = attach_surrogate_jvp(_replay_steps, jnp.where(converged, k, initial_k), replay_inputs)
    return SelectedK(k, jnp.where(converged, initial.status, Status.K_FALLBACK), step_count)


RULES = {
    "hoerl-kennard": select_hoerl_kennard,
    "hkb": select_hkb,
    "lawless-wang": select_lawless_wang,
    "kibria": select_kibria,
}


def _select_ratio(numerator: Array, denominator: Array) -> SelectedK:
    """k = `numerator`/`denominator`, at most `MAX_K`, and 0 if both are 0."""
    is_finite = denominator * MAX_K > numerator
    ratio = numerator / jnp.where(is_finite, denominator, 1)
    k = jnp.where(is_finite, ratio, (numerator > 0) * MAX_K)
    return SelectedK(k, jnp.where(is_finite, Status.CONVERGED, Status.BOUNDARY), jnp.array(0))


def _compute_next_k(k: Array, inputs: tuple[Array, Array, Array]) -> Array:
    gram, rhs, variance = inputs
    system = RidgeSystem.from_gram(gram, k)
    return select_hkb(system, system.solve(rhs), variance).k


def _replay_steps(_: Array, arguments: tuple) -> Array:
    """The iteration's first `step_count` steps, in scans that reverse mode can differentiate."""
    inputs, k, step_count = arguments
    max_step_count = _compute_batch_maximum(step_count)

    def run_steps(lengths: tuple[int, ...], k: Array, first_step: Array) -> Array:
        if not lengths:
            return jnp.where(first_step < step_count, _compute_next_k(k, inputs), k)

        def run_block(k: Array, start: Array) -> tuple[Array, None]:
            run_inner = partial(run_steps, lengths[1:])
            return lax.cond(start < max_step_count, run_inner, lambda k, _: k, k, start), None

        starts = first_step + math.prod(lengths[1:]) * jnp.arange(lengths[0])
        return lax.scan(jax.checkpoint(run_block, prevent_cse=False), k, starts)[0]

    return run_steps(SCAN_LENGTHS, k, jnp.array(0))


@custom_vmap
def _compute_batch_maximum(value: Array) -> Array:
    """The unbatched maximum of `value`, since `vmap` runs both branches of a batched `cond`."""
    return value


_compute_batch_maximum.def_vmap(
    lambda size, batched, value: (_compute_batch_maximum(jnp.max(value)), False)
)


def _compute_thresholded_eigh(matrix: Array) -> tuple[Array, Array]:
    return eigh(jnp.where(jnp.abs(matrix) < TIE_TOLERANCE, 0, matrix))


def _compute_eigh_jvp(primals: tuple, tangents: tuple) -> tuple:
    """The standard rule, without rotation among the eigenvectors of tied eigenvalues."""
    values, vectors = _differentiable_eigh(*primals)
    tangent, gaps = vectors.T @ tangents[0] @ vectors, values - values[:, None]
    is_distinct = jnp.abs(gaps) > TIE_TOLERANCE
    rotation = tangent * jnp.where(is_distinct, 1 / jnp.where(is_distinct, gaps, 1), 0)
    return (values, vectors), (jnp.diag(tangent), vectors @ rotation)


_differentiable_eigh = define_custom_jvp(_compute_thresholded_eigh, _compute_eigh_jvp)
