"""Huber's penalized estimating equations, solved together with the scale of their residuals.

    C'·counts·clip(r, ±t·s) = S·θ,    s = median |r| / 0.6745,    r = y − Cθ

Both are piecewise linear in (θ, s), so Newton's method terminates once it is in the right linear
region. Ridge and formula fits supply their linear algebra as a `HuberProblem`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.numerics.huber import (
    compute_robust_scale,
    compute_scale_and_gradient,
    huber_psi,
    huber_weights,
)
from jaxsmooth.core.numerics.optimization.irls import IrlsStep, run_irls

TOLERANCE = 1e-8  # of the last step, in units of s; Newton's method leaves a far smaller error
MIN_DAMPING = 1e-6  # keeps a step finite in a direction that no inlier determines
# With few rows or tied responses the equations can have several solutions. A cold start follows
# MASS::rlm's iterates, least squares and then IRLS, with residuals clipped at 10·t scales.
COLD_SCALE_FACTOR, COLD_DAMPING = 10, 1e4
UNBRACKETED_STEPS = 30
MAX_STEPS = 500


class NewtonSystem(NamedTuple):
    """A = C'WC + S for one set of row weights W."""

    solve: Callable[[Array], Array]  # v -> A⁻¹C'v
    compute_step: Callable[[Array], Array]  # score -> A⁻¹(C'score − Sθ)
    compute_curvature: Callable[[Array], Array]  # Δθ -> Δθ'(C'WC + P)Δθ
    compute_penalty: Callable[[Array], Array]  # Δθ -> Δθ'PΔθ, for a P between 0 and S


class HuberProblem(Protocol):
    """C and y are multiplied by the square roots of the precision weights."""

    @property
    def y(self) -> Array: ...

    @property
    def counts(self) -> Array: ...

    @property
    def t(self) -> Array: ...

    def matvec(self, theta: Array) -> Array:
        """Cθ."""

    def rmatvec(self, values: Array) -> Array:
        """C'v."""

    def factorize(self, theta: Array, weights: Array) -> NewtonSystem: ...

    def compute_resolution(self, theta: Array, initial_scale: Array) -> Array:
        """The rounding error of a residual, with a margin. A smaller scale counts as 0."""


class HuberStart(NamedTuple):
    theta: Array
    scale: Array  # positive, unless y is constant
    is_warm: Array | bool  # whether (θ, s) solves a similar problem


class _SolverState(NamedTuple):
    scale: Array
    lower: Array  # the scale is bracketed by (lower, upper)
    upper: Array
    damping: Array  # the fraction of their Huber weight that outliers get: 1 is IRLS, 0 is Newton
    proposed_theta: Array  # the result of a full step
    step_count: Array


def compute_initial_scale(residuals: Array, counts: Array) -> Array:
    """The robust scale, or the mean absolute residual where more than half of them are 0."""
    scale = compute_robust_scale(residuals, counts)
    return jnp.where(scale > 0, scale, counts @ jnp.abs(residuals) / jnp.sum(counts))


def solve_huber(problem: HuberProblem, start: HuberStart) -> tuple[Array, Array, Array]:
    """θ, s and whether they converged. A scale below the resolution is 0. Not differentiable."""
    state = _SolverState(
        jnp.where(start.is_warm, 1, COLD_SCALE_FACTOR) * start.scale,
        jnp.zeros(()),
        jnp.array(jnp.inf, float),
        jnp.where(start.is_warm, MIN_DAMPING, COLD_DAMPING).astype(float),
        start.theta,
        jnp.array(0),
    )
    step = partial(_compute_newton_step, problem, start)
    theta, state, converged = run_irls(step, start.theta, state, MAX_STEPS)
    is_positive = state.scale > problem.compute_resolution(theta, start.scale)
    return theta, jnp.where(is_positive, state.scale, 0), converged


def _compute_newton_step(
    problem: HuberProblem, start: HuberStart, theta: Array, state: _SolverState
) -> IrlsStep:
    """One step in θ and s, damped towards IRLS after a step that the line search shortened."""
    counts, t, residuals = problem.counts, problem.t, problem.y - problem.matvec(theta)
    residual_scale, scale_gradient = compute_scale_and_gradient(residuals, counts, state.scale)
    resolution = problem.compute_resolution(theta, start.scale)
    tracks_scale = (state.step_count <= UNBRACKETED_STEPS) & (
        start.is_warm | (state.step_count > 0)
    )
    scale = jnp.maximum(jnp.where(tracks_scale, residual_scale, state.scale), resolution)
    step_reduction = jnp.sum(jnp.abs(theta - state.proposed_theta))
    was_full_step = step_reduction <= 1e-14 * jnp.sum(jnp.abs(theta))
    damping = jnp.where(was_full_step, state.damping / 10, jnp.minimum(state.damping * 30, 1))
    state = state._replace(scale=scale, damping=jnp.maximum(damping, MIN_DAMPING))

    psi, is_inlier = huber_psi(residuals, t * scale), jnp.abs(residuals) <= t * scale
    outlier_weights = jnp.minimum(state.damping, 1) * huber_weights(residuals, t * scale)
    system = problem.factorize(theta, counts * jnp.where(is_inlier, 1, outlier_weights))
    fixed_scale_step = system.compute_step(counts * psi)
    theta_per_scale = system.solve(jnp.where(is_inlier, 0, counts * psi)) / scale

    distance = jnp.sqrt(jnp.abs(system.compute_curvature(fixed_scale_step)) / jnp.sum(counts))
    scale_gradient, tolerance = problem.rmatvec(scale_gradient), TOLERANCE * scale + resolution
    theta_converged = distance <= tolerance
    converged = theta_converged & (jnp.abs(residual_scale - scale) <= tolerance)
    scale_error = residual_scale - scale - scale_gradient @ fixed_scale_step
    decrease_rate = 1 + scale_gradient @ theta_per_scale
    state = _update_scale(
        state, scale_error, decrease_rate, distance < 0.1 * scale, theta_converged, converged
    )
    next_scale = jnp.where(converged & (residual_scale <= resolution), 0, state.scale)
    step = fixed_scale_step + (next_scale - scale) * theta_per_scale

    def compute_loss(trial: Array) -> Array:
        # The objective minus its tangent, to which a gross outlier adds exactly 0.
        change = trial - theta
        trial_residuals = residuals - problem.matvec(change)
        clipped = huber_psi(trial_residuals, t * scale)
        excess = counts * (clipped - psi) * (trial_residuals - (clipped + psi) / 2)
        row_loss = jnp.sum(jnp.where(clipped == psi, 0, excess))
        return (row_loss + system.compute_penalty(change) / 2) / scale**2

    curvature = system.compute_curvature(step) / jnp.maximum(step @ step, 1e-300) / scale**2
    state = state._replace(
        scale=next_scale, proposed_theta=theta + step, step_count=state.step_count + 1
    )
    score, weights = jnp.zeros_like(theta), jnp.full_like(theta, curvature)
    return IrlsStep(theta + step, compute_loss, score, weights, converged, state)


def _update_scale(
    state: _SolverState,
    scale_error: Array,
    decrease_rate: Array,
    theta_is_close: Array,
    theta_converged: Array,
    converged: Array,
) -> _SolverState:
    """A Newton step in s on `scale_error`, the residuals' robust scale minus s.

    `decrease_rate` is minus its derivative in s. For `UNBRACKETED_STEPS` steps, s is updated
    whenever θ is close to its solution. After that it is updated only once θ, whose problem is
    convex, has converged, and it stays inside a shrinking bracket.
    """
    scale, is_decreasing = state.scale, decrease_rate > 1e-4
    is_unbracketed = state.step_count < UNBRACKETED_STEPS
    updates_bracket = ~is_unbracketed & theta_converged
    newton = scale + scale_error / jnp.where(is_decreasing, decrease_rate, 1)
    lower = jnp.where(updates_bracket & (scale_error > 0), scale, state.lower)
    upper = jnp.where(updates_bracket & (scale_error < 0), scale, state.upper)
    is_in_bracket = is_decreasing & (lower < newton) & (newton < upper)
    bracketed = jnp.where(is_in_bracket, newton, (lower + upper) / 2)
    target = jnp.where(updates_bracket, bracketed, scale)
    takes_newton = converged | (is_unbracketed & theta_is_close & (state.damping < 1))
    target = jnp.where(takes_newton, newton, target)
    is_vanishing = jnp.abs(target) < 1e-3 * scale
    target = jnp.where(is_vanishing, 1e-3 * scale, jnp.clip(target, scale / 2, 2 * scale))
    return state._replace(scale=target, lower=lower, upper=upper)
