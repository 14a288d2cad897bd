"""Global minimization in one dimension, for an objective that is costly to trace and evaluate."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.numerics.derivatives import PyTree

MAX_REFINEMENTS = 50
DECREMENT_TOLERANCE = 1e-14  # on the derivative times the secant step
STEP_TOLERANCE = 1e-9
SUBDIVISIONS = 16  # of each grid interval, at which its interpolant is evaluated


class _Point(NamedTuple):
    x: Array
    value: Array
    derivative: Array


class _State(NamedTuple):
    x: Array  # the next point to evaluate
    grid_points: _Point
    last: _Point
    best: _Point
    bracket: Array
    result: PyTree  # of the last evaluation
    converged: Array
    step_count: Array


def minimize_profile(
    evaluate: Callable[[Array], tuple[Array, Array, PyTree]], grid: Array, bounds: Array
) -> tuple[PyTree, Array]:
    """Minimize over `bounds`, by a search of `grid` and then safeguarded secant steps.

    `evaluate(x)` returns a value in units of log-likelihood, its derivative, and a further result.
    It appears once in the program. Returns that result at the minimum, and whether it converged.
    """
    evaluate, size = jax.jit(evaluate), len(grid)

    def advance(state: _State) -> _State:
        value, derivative, result = evaluate(state.x)
        point = _Point(state.x, jnp.where(jnp.isnan(value), jnp.inf, value), derivative)
        is_current = jnp.arange(size) == state.step_count
        grid_points = jax.tree.map(
            lambda new, old: jnp.where(is_current, new, old), point, state.grid_points
        )
        state = state._replace(
            grid_points=grid_points, result=result, step_count=state.step_count + 1
        )
        options = (
            state._replace(x=grid[jnp.minimum(state.step_count, size - 1)]),
            _start_refinement(state),
            _refine(state, point, bounds),
        )
        phase = jnp.sign(state.step_count - size).astype(jnp.int32) + 1
        return jax.tree.map(lambda *leaves: lax.select_n(phase, *leaves), *options)

    zero, zeros = jnp.zeros(()), jnp.zeros(size)
    result = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, grid[0])[2])
    point = _Point(zero, zero, zero)
    initial = _State(
        grid[0],
        _Point(zeros, zeros, zeros),
        point,
        point,
        zeros[:2],
        result,
        zero > 0,
        jnp.zeros((), int),
    )
    state = lax.while_loop(
        lambda state: ~state.converged & (state.step_count < size + MAX_REFINEMENTS),
        advance,
        initial,
    )
    return state.result, state.converged


def _start_refinement(state: _State) -> _State:
    """Continue from the minimum of the grid's cubic Hermite interpolant."""
    x, values, derivatives = state.grid_points
    t, width = (np.arange(SUBDIVISIONS)[:, None] + 0.5) / SUBDIVISIONS, jnp.diff(x)
    change = jnp.diff(values)
    left, right = derivatives[:-1] * width - change, change - derivatives[1:] * width
    interpolant = values[:-1] + t * change + t * (1 - t) * ((1 - t) * left + t * right)
    index = jnp.argmin(jnp.where(jnp.isfinite(interpolant), interpolant, jnp.inf))
    start = (x[:-1] + t * width).ravel()[index]
    nearest = jax.tree.map(lambda leaf: leaf[jnp.argmin(jnp.abs(x - start))], state.grid_points)
    best = _Point(start, jnp.full((), jnp.inf), jnp.zeros(()))
    return state._replace(x=start, last=nearest, best=best, bracket=jnp.array([-np.inf, np.inf]))


def _refine(state: _State, point: _Point, bounds: Array) -> _State:
    is_better = point.value <= state.best.value + 1e-9 * (1 + jnp.abs(point.value))
    best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), point, state.best)
    is_below_minimum = jnp.where(is_better, point.derivative < 0, point.x < best.x)
    lower, upper = bracket = jnp.where(
        is_below_minimum == np.array([True, False]), point.x, state.bracket
    )

    curvature = (point.derivative - state.last.derivative) / (point.x - state.last.x)
    step = -point.derivative / jnp.fmax(curvature, jnp.abs(point.derivative) + 1e-100)
    x = point.x + step
    is_bracketed = (is_better & (lower < x) & (x < upper)) | jnp.isinf(upper - lower)
    x = jnp.clip(jnp.where(is_bracketed, x, (lower + upper) / 2), *bounds)
    is_stationary = jnp.abs(point.derivative * step) < DECREMENT_TOLERANCE
    converged = is_better & (is_stationary | (jnp.abs(x - point.x) < STEP_TOLERANCE))
    return state._replace(x=x, last=point, best=best, bracket=bracket, converged=converged)
