"""Tukey's bisquare loss, its M-scale, and the local minimization of either.

With v = (r/(c·s))² clipped at 1, the loss is ρ = 1 − (1 − v)³ and a row's weight is (1 − v)².
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.gram_products import compute_gram
from jaxsmooth.core.estimation.ridge.design import RidgeSystem

S_TUNING = 1.54764  # c for a breakdown point of 50%
M_TUNING = 4.685061  # c for an efficiency of 95% under normal errors
TOLERANCE = 1e-9  # of the last step, in units of s
RELATIVE_RESOLUTION = 1e-11
MAX_STEPS = 500
MAX_SCALE_STEPS = 100
DAMPING_DECAY = 0.6


class BisquareProblem(NamedTuple):
    """A linear regression whose columns and response are centered robustly."""

    columns: Array  # (n, q); the first is all ones
    y: Array
    root_weights: Array
    counts: Array
    rank: Array  # of `columns`
    typical_scale: Array  # the magnitude of √weights·y

    @property
    def resolution(self) -> Array:
        """The smallest scale, which represents 0."""
        return RELATIVE_RESOLUTION * self.typical_scale

    @property
    def target_loss(self) -> Array:
        """Σρ at the M-scale: half of the residual degrees of freedom."""
        return jnp.maximum(jnp.sum(self.counts) - self.rank, 1) / 2

    def compute_residuals(self, theta: Array) -> Array:
        return self.root_weights * (self.y - theta @ self.columns.T)

    def rmatvec(self, values: Array) -> Array:
        """Σ counts·√weights·`values`·row."""
        return (self.counts * self.root_weights * values) @ self.columns

    def factorize(self, multipliers: Array) -> tuple[RidgeSystem, Array]:
        """The Gram matrix under row `multipliers`, scaled to a unit diagonal, and that scaling."""
        gram = compute_gram(self.columns, self.counts * self.root_weights**2 * multipliers)
        diagonal = lax.stop_gradient(jnp.abs(jnp.diag(gram)))
        scaling = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
        return RidgeSystem.from_gram(scaling[:, None] * gram * scaling, 0.0), scaling


class BisquareFit(NamedTuple):
    theta: Array
    scale: Array
    converged: Array


def compute_root_weights(residuals: Array, cutoff: Array) -> Array:
    """1 − v, where `cutoff` is c·s. It is 0 for a rejected row."""
    is_retained = jnp.abs(residuals) < cutoff
    return jnp.where(is_retained, 1 - (jnp.where(is_retained, residuals, 0) * (1 / cutoff)) ** 2, 0)


def compute_curvature(root_weights: Array) -> Array:
    """ψ′ = (1 − v)(1 − 5v)."""
    return root_weights * (5 * root_weights - 4)


def compute_loss(root_weights: Array, counts: Array) -> Array:
    """Σρ."""
    return jnp.sum(counts * (1 - root_weights**3))


def compute_loss_slope(root_weights: Array, counts: Array) -> Array:
    """Minus the derivative of Σρ in log s."""
    return 6 * jnp.sum(counts * root_weights**2 * (1 - root_weights))


def solve_scale(
    problem: BisquareProblem, residuals: Array, initial: Array, tolerance: float
) -> Array:
    """The M-scale of `residuals`, by Newton's method on log s inside a bracket."""

    def take_step(state: tuple) -> tuple:
        log_scale, lower, upper, _, step_count = state
        root_weights = compute_root_weights(residuals, S_TUNING * jnp.exp(log_scale))
        excess = compute_loss(root_weights, problem.counts) - problem.target_loss
        slope = jnp.maximum(compute_loss_slope(root_weights, problem.counts), 1e-100)
        lower = jnp.where(excess > 0, log_scale, lower)
        upper = jnp.where(excess > 0, upper, log_scale)
        max_step = 1.0 + step_count
        newton = log_scale + jnp.clip(excess / slope, -max_step, max_step)
        is_bracketed = ((lower < newton) & (newton < upper)) | (newton == log_scale)
        proposal = jnp.maximum(jnp.where(is_bracketed, newton, (lower + upper) / 2), minimum)
        return proposal, lower, upper, jnp.abs(proposal - log_scale), step_count + 1

    minimum, infinity = jnp.log(problem.resolution), jnp.array(jnp.inf, float)
    state = jnp.maximum(jnp.log(initial), minimum), -infinity, infinity, infinity, jnp.array(0)
    log_scale, *_ = lax.while_loop(
        lambda state: (state[3] > tolerance) & (state[4] < MAX_SCALE_STEPS), take_step, state
    )
    return jnp.exp(log_scale)


def compute_step(problem: BisquareProblem, psi: Array, multipliers: Array) -> Array:
    """The step in θ for the scores `psi`. It is NaN if the Gram matrix is indefinite."""
    system, scaling = problem.factorize(multipliers)
    return scaling * system.solve_jittered(scaling * problem.rmatvec(psi))


def minimize_locally(
    problem: BisquareProblem, theta: Array, scale: Array, is_s_estimate: bool
) -> BisquareFit:
    """Descend from `theta` on the M-scale if `is_s_estimate`, else on the loss at `scale`.

    The steps start as IRLS, whose local minimum defines the estimate, and tend to Newton's. A
    step that increases the loss is discarded, and IRLS resumes.
    """
    tuning, counts = S_TUNING if is_s_estimate else M_TUNING, problem.counts
    row_count = jnp.sum(counts)

    def take_step(state: tuple) -> tuple:
        (theta, scale, _), damping, step_count = state
        residuals = problem.compute_residuals(theta)
        if is_s_estimate:
            scale = solve_scale(problem, residuals, scale, 1e-7)
        root_weights = compute_root_weights(residuals, tuning * scale)
        weights = root_weights**2
        multipliers = damping * weights + (1 - damping) * compute_curvature(root_weights)
        step = compute_step(problem, weights * residuals, multipliers)
        change = problem.root_weights * (step @ problem.columns.T)
        trial_loss = compute_loss(compute_root_weights(residuals - change, tuning * scale), counts)
        is_descent = trial_loss <= compute_loss(root_weights, counts) + 1e-13 * row_count
        distance = jnp.sqrt(jnp.sum(counts * (root_weights * change) ** 2) / row_count)
        is_accepted = (is_descent | (damping == 1)) & jnp.isfinite(distance)
        converged = distance <= TOLERANCE * scale + problem.resolution / 100
        fit = BisquareFit(jnp.where(is_accepted, theta + step, theta), scale, converged)
        return fit, jnp.where(is_accepted, DAMPING_DECAY * damping**1.5, 1), step_count + 1

    state = BisquareFit(theta, scale, jnp.array(False)), jnp.ones(()), jnp.array(0)
    return lax.while_loop(
        lambda state: ~state[0].converged & (state[2] < MAX_STEPS), take_step, state
    )[0]
