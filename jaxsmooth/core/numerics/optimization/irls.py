"""Iteratively reweighted least squares with step halving, for non-quadratic losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

MAX_HALVINGS = 40


class IrlsStep(NamedTuple):
    """One penalized weighted least-squares step from a linear predictor η."""

    eta: Array  # the minimizer of the penalized quadratic approximation of the loss
    loss: Callable[[Array], Array] | None  # summed over rows; None if the quadratic majorizes it
    score: Array  # minus the loss's gradient at η
    weights: Array  # the quadratic's curvature
    converged: Array  # whether the changes in η and in `state` are below their tolerances
    state: Any
    is_safe: Array | bool = False  # whether to take the full step without a line search


def run_irls(
    step: Callable[[Array, Any], IrlsStep], eta: Array, state: Any, max_steps: int = 200
) -> tuple[Array, Any, Array]:
    """Iterate `step(eta, state)`. Return the final η, the final state and whether they converged.

    Not differentiable: callers differentiate the equations that the solution satisfies.
    """

    def should_continue(carry: tuple) -> Array:
        eta, _, converged, iteration = carry
        return ~converged & (iteration < max_steps) & jnp.isfinite(jnp.sum(eta))

    def iterate(carry: tuple) -> tuple:
        eta, state, _, iteration = carry
        proposal = step(eta, state)
        eta = eta + _compute_step_size(eta, proposal) * (proposal.eta - eta)
        return eta, proposal.state, proposal.converged, iteration + 1

    initial = (eta, state, jnp.array(False), 0)
    return lax.while_loop(should_continue, iterate, initial)[:3]


def _compute_step_size(eta: Array, step: IrlsStep) -> Array | float:
    """Find the largest α of 1, ½, ¼, … that is guaranteed to decrease the penalized loss.

    The penalized quadratic decreases by at least (α − α²/2)·Δ'WΔ, so it suffices that the loss
    exceeds its quadratic by less. The penalty, which may change between steps, is not needed.
    """
    loss = step.loss
    if loss is None:
        return 1.0
    direction = step.eta - eta

    def halve_step(carry: tuple) -> tuple:
        step_size = carry[0] / 2
        initial_loss = loss(eta)
        descent_rate = step.score @ direction
        curvature = step.weights @ direction**2
        quadratic = initial_loss - step_size * descent_rate + step_size**2 * curvature / 2
        min_decrease = 0.9 * (step_size - step_size**2 / 2) * curvature
        tolerance = min_decrease + 1e-11 * (jnp.abs(initial_loss) + 1)
        is_accepted = loss(eta + step_size * direction) - quadratic <= tolerance
        return step_size, is_accepted | (step_size <= 0.5**MAX_HALVINGS)

    accepts_full_step = step.converged | step.is_safe
    initial = (jnp.where(accepts_full_step, 1.0, 2.0), accepts_full_step)
    return lax.while_loop(lambda carry: ~carry[1], halve_step, initial)[0]
