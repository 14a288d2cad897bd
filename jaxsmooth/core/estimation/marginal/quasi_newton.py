"""Bounded BFGS for an objective that has an inner solution and a cheap approximate Hessian."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.estimation.marginal.batching import is_true_in_batch
from jaxsmooth.core.numerics.derivatives import PyTree
from jaxsmooth.core.numerics.optimization.newton import Box, NewtonPoint, compute_newton_step

MAX_EVALUATIONS = 1000
# The Hessian is approximated again once a coordinate has moved this far.
RESTART_DISTANCE = 0.5
# Rounding error can keep the decrement above a tolerance. This many smaller ones also converge.
SMALL_DECREMENT, MAX_SMALL_STEPS = 1e-7, 15
MIN_STEP = 1e-14


class Evaluation(NamedTuple):
    x: Array
    value: Array  # infinite if the objective is undefined at x
    gradient: Array
    error: Array  # of the value, from the inner solution. The gradient's is of the same order.
    inner: PyTree  # where the next evaluation starts its inner iteration


class SearchState(NamedTuple):
    point: Evaluation  # the last that was accepted
    hessian: Array
    restart_x: Array  # where the Hessian was last approximated
    step: Array  # the next to try
    decrement: Array  # −gradient·step
    small_step_count: Array
    evaluation_count: Array

    @classmethod
    def initialize(cls, x: Array, step: Array, inner: PyTree) -> "SearchState":
        """A search from x + step, or from nearer to x if the objective is undefined there."""
        infinity, zeros, count = jnp.array(jnp.inf, float), jnp.zeros_like(x), jnp.zeros((), int)
        point = Evaluation(x, infinity, zeros, jnp.zeros(()), inner)
        return cls(point, jnp.diag(zeros), zeros + infinity, step, infinity, count, count)

    def reset_objective(self) -> "SearchState":
        """Continue on a similar objective, from the same point and with the same Hessian."""
        initial = self.initialize(self.point.x, jnp.zeros_like(self.step), self.point.inner)
        return initial._replace(hessian=self.hessian, restart_x=self.restart_x)

    def has_converged(self, tolerance: float) -> Array:
        return (self.decrement <= tolerance) | (self.small_step_count >= MAX_SMALL_STEPS)


def minimize_with_bfgs(
    evaluate: Callable[[Array, PyTree], Evaluation],
    approximate_hessian: Callable[[Evaluation], Array],
    box: Box,
    state: SearchState,
    rounding_error: Array,
    tolerance: float,
    max_evaluations: Array | int = MAX_EVALUATIONS,
) -> SearchState:
    """Iterate until the decrement is below `tolerance`.

    A step is shortened if it raises the value by more than its error.
    """

    def iterate(state: SearchState) -> SearchState:
        previous = state.point
        trial = evaluate(jnp.clip(previous.x + state.step, *box), previous.inner)
        is_accepted = trial.value <= previous.value + rounding_error + previous.error + trial.error
        is_accepted &= jnp.isfinite(trial.value + jnp.sum(trial.gradient))
        is_distant = jnp.max(jnp.abs(trial.x - state.restart_x)) > RESTART_DISTANCE
        restarts = is_accepted & is_distant
        hessian = lax.cond(
            is_true_in_batch(restarts),
            lambda: jnp.where(restarts, approximate_hessian(trial), state.hessian),
            lambda: state.hessian,
        )
        displacement = jnp.where(previous.value < jnp.inf, trial.x - previous.x, 0)
        # A long step's secant describes neither of its ends.
        displacement *= jnp.max(jnp.abs(displacement)) < 2 * RESTART_DISTANCE
        hessian = _update_hessian(hessian, displacement, trial.gradient - previous.gradient)
        point = NewtonPoint(trial.x, trial.value, trial.gradient, hessian)
        step, decrement = compute_newton_step(point, box, 1.0)
        decrement += trial.error**2
        accepted = SearchState(
            trial,
            hessian,
            jnp.where(restarts, trial.x, state.restart_x),
            step,
            decrement,
            jnp.where(decrement < SMALL_DECREMENT, state.small_step_count + 1, 0),
            state.evaluation_count,
        )
        rejected = state._replace(step=state.step / 4)
        state = jax.tree.map(partial(jnp.where, is_accepted), accepted, rejected)
        return state._replace(evaluation_count=state.evaluation_count + 1)

    def should_continue(state: SearchState) -> Array:
        can_move = (state.evaluation_count == 0) | (jnp.max(jnp.abs(state.step)) > MIN_STEP)
        can_move |= state.point.error > MIN_STEP
        return (
            ~state.has_converged(tolerance) & (state.evaluation_count < max_evaluations) & can_move
        )

    return lax.while_loop(should_continue, iterate, state)


def _update_hessian(hessian: Array, displacement: Array, gradient_change: Array) -> Array:
    """The BFGS update with Powell's damping, which keeps the matrix positive definite."""
    predicted_change = jnp.sum(hessian * displacement, axis=1)
    predicted = jnp.sum(predicted_change * displacement)
    observed = jnp.sum(gradient_change * displacement)
    weight = jnp.where(observed < 0.2 * predicted, 0.8 * predicted / (predicted - observed), 1)
    change = weight * gradient_change + (1 - weight) * predicted_change
    update = change[:, None] * change / jnp.maximum(observed, 0.2 * predicted)
    update -= predicted_change[:, None] * predicted_change / predicted
    return jnp.where(predicted > 1e-100, hessian + update, hessian)
