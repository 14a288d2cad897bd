"""Bounded local minimization, by a trust-region Newton method or any optax optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Objective = Callable[[Array], Array]

TOLERANCE = 1e-10  # on the squared Newton decrement; the final step is still taken
MAX_NEWTON_STEPS = 200
MAX_OPTAX_STEPS = 10_000
SMALL_STEP_THRESHOLD = 1e-2  # below it, the quadratic model is assumed accurate
MAX_STEP = 3.0  # per coordinate


class Box(NamedTuple):
    """Bounds on each coordinate. An unbounded one is a scale, and its step limit grows with it."""

    lower: Array
    upper: Array

    @property
    def dimension_count(self) -> Array:
        """The number of coordinates that can vary."""
        return jnp.sum(self.lower < self.upper)


class Optimum(NamedTuple):
    x: Array
    value: Array
    converged: Array


def minimize_locally(
    objective: Objective,
    box: Box,
    start: Array,
    optimizer: Any = None,
    is_inner_loop: bool = False,
    tolerance: float = TOLERANCE,
) -> Optimum:
    """Minimize `objective` in `box` from `start`, with `optimizer` or else Newton's method.

    `is_inner_loop` means that the caller iterates this search to a fixed point. It then ends at the
    first step below `SMALL_STEP_THRESHOLD`, without evaluating the objective there. A
    larger `tolerance` also ends it at such a step, if that step's decrement is below `tolerance`.
    """
    start = jnp.clip(start, *box)
    if optimizer is None:
        return _minimize_with_newton(objective, box, start, is_inner_loop, tolerance)
    return _minimize_with_optax(optimizer, objective, box, start)


def compute_derivatives(objective: Objective, x: Array) -> tuple[Array, Array, Array]:
    """Compute the value, the gradient and the Hessian of `objective` at `x`."""
    if len(x) == 1:  # pure forward mode stores no intermediates of a factorization
        tangent = jnp.ones(1)
        compute_jvp = lambda x: jax.jvp(objective, (x,), (tangent,))  # noqa: E731
        (value, gradient), (_, curvature) = jax.jvp(compute_jvp, (x,), (tangent,))
        return value, gradient[None], curvature[None, None]

    def compute_gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(objective)(x)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(x)
    return value, gradient, hessian


class NewtonPoint(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    hessian: Array


def _minimize_with_newton(
    objective: Objective, box: Box, start: Array, is_inner_loop: bool, tolerance: float
) -> Optimum:
    def iterate(state: tuple) -> tuple:
        current, step, decrement, trust_radius, iteration = state
        x = jnp.clip(current.x + step, *box)
        trial = NewtonPoint(x, *compute_derivatives(objective, x))
        decrease = current.value - trial.value + 1e-13 * jnp.abs(current.value)
        is_accepted = (decrease >= 0) & jnp.isfinite(jnp.sum(trial.hessian))
        # The predicted decrease is decrement/2. A much smaller one shrinks the trust region.
        step_norm = jnp.max(jnp.abs(step) / _compute_max_step(current.x, box))
        reduced_radius = jnp.where(is_accepted, step_norm / 2, step_norm / 4)
        is_successful = is_accepted & ((iteration == 0) | (decrease > decrement / 8))
        trust_radius = jnp.where(is_successful, jnp.minimum(2 * trust_radius, 1), reduced_radius)
        current = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), trial, current)
        step, decrement = compute_newton_step(current, box, trust_radius)
        return current, step, decrement, trust_radius, iteration + 1

    def has_converged(state: tuple) -> Array:
        _, step, decrement, trust_radius, _ = state
        return (
            (decrement <= TOLERANCE)
            | ((decrement <= tolerance) & _is_small_step(step))
            | (is_inner_loop & (trust_radius == 1) & _is_small_step(step))
        )

    def should_continue(state: tuple) -> Array:
        return (state[-1] == 0) | (~has_converged(state) & (state[-1] < MAX_NEWTON_STEPS))

    infinity, zero = jnp.array(jnp.inf, float), jnp.zeros_like(start)
    state = (NewtonPoint(start, infinity, zero, jnp.diag(zero)), zero, infinity, jnp.ones(()), 0)
    current, step, *_ = state = lax.while_loop(should_continue, iterate, state)
    # A large step with a negligible decrement follows a flat direction, so it is not taken.
    final_step = jnp.where(_is_small_step(step), step, 0)
    x = jnp.clip(current.x + final_step, *box)
    return Optimum(x, current.value, has_converged(state) & (current.value < infinity))


def _is_small_step(step: Array) -> Array:
    return jnp.max(jnp.abs(step)) < SMALL_STEP_THRESHOLD


def _compute_max_step(x: Array, box: Box) -> Array:
    is_unbounded = jnp.isinf(box.lower)
    magnitude = jnp.max(jnp.where(is_unbounded, jnp.abs(x), 0))
    return jnp.where(is_unbounded, 0.1 + magnitude / 2, MAX_STEP)


@jax.jit
def compute_newton_step(
    current: NewtonPoint, box: Box, trust_radius: Array | float
) -> tuple[Array, Array]:
    """Compute a descent step that is 0 at active bounds, and its decrement, −gradient·step.

    Pivots are increased where the Hessian is not sufficiently positive definite, as in Gill and
    Murray's modified Cholesky factorization.
    """
    x, _, gradient, hessian = current
    is_free = ~(((x <= box.lower) & (gradient > 0)) | ((x >= box.upper) & (gradient < 0)))
    gradient = jnp.where(is_free, gradient, 0)
    max_step = _compute_max_step(x, box) * jnp.maximum(trust_radius, 1e-15)
    scaled = jnp.where(is_free & is_free[:, None], hessian * max_step * max_step[:, None], 0)
    max_entry = jnp.max(jnp.abs(scaled)) + 1e-100
    indices = jnp.arange(len(x))

    def eliminate_column(j: Array, system: Array) -> Array:
        row, column = system[j], system[:, j]
        coupling = jnp.max(jnp.where(indices > j, column**2, 0)) / max_entry
        pivot = jnp.maximum(jnp.maximum(row[j], coupling), jnp.abs(row[-1]) + TOLERANCE / 100)
        row = row / pivot
        return jnp.where((indices == j)[:, None], row, system - column[:, None] * row)

    system = jnp.concatenate([scaled, -(gradient * max_step)[:, None]], axis=1)
    step = lax.fori_loop(0, len(x), eliminate_column, system, unroll=len(x) <= 3)[:, -1]
    step = max_step * step / jnp.maximum(jnp.max(jnp.abs(step)), 1)
    return step, -jnp.sum(gradient * step)


def _minimize_with_optax(optimizer: Any, objective: Objective, box: Box, start: Array) -> Optimum:
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    def evaluate_clipped(x: Array) -> Array:
        return objective(
            jnp.where(x < box.lower, box.lower, jnp.where(x > box.upper, box.upper, x))
        )

    def iterate(state: tuple) -> tuple:
        x, optimizer_state, best_x, best_value, _, iteration = state
        value, gradient = jax.value_and_grad(evaluate_clipped)(x)
        gradient = jnp.where(jnp.clip(x - gradient, *box) == x, 0, gradient)
        update, optimizer_state = optimizer.update(
            gradient, optimizer_state, x, value=value, grad=gradient, value_fn=evaluate_clipped
        )
        gradient_norm = jnp.max(jnp.abs(gradient))
        best_x = jnp.where((value < best_value) | (gradient_norm < 1e-8), x, best_x)
        next_x = jnp.clip(x + update, *box)
        best_value = jnp.fmin(value, best_value)
        return next_x, optimizer_state, best_x, best_value, gradient_norm, iteration + 1

    infinity = jnp.array(jnp.inf, float)
    _, _, x, *_ = lax.while_loop(
        lambda state: (state[4] >= 1e-8) & (state[5] < MAX_OPTAX_STEPS),
        iterate,
        (start, optimizer.init(start), start, infinity, infinity, 0),
    )
    final_point = NewtonPoint(x, *compute_derivatives(objective, x))
    return Optimum(x, final_point.value, compute_newton_step(final_point, box, 1.0)[1] < 1e-6)
