"""Global minimization in a few dimensions: a grid search, then local search from each candidate.

The objective is in units of log-likelihood. These functions are not differentiable.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.numerics.optimization.newton import (
    TOLERANCE,
    Box,
    Objective,
    Optimum,
    minimize_locally,
)

# A candidate can improve once the other coordinates change, so it is tried if its value exceeds the
# best by less than a tolerance.
LINE_TOLERANCE = 0.5  # for a minimum along one coordinate
RESTART_TOLERANCE = 20.0
PLATEAU_TOLERANCE = 2.0  # above the minimum of the initial grid search


class CandidateMinima(NamedTuple):
    """Starting points for local search, with an optimistic estimate of each minimum; ∞ to skip."""

    location: Array  # (candidates, dimensions)
    value: Array  # (candidates,)

    def pop_best(self) -> tuple[Array, "CandidateMinima"]:
        is_best = jnp.arange(len(self.value)) == jnp.argmin(self.value)
        location = jnp.sum(jnp.where(is_best[:, None], self.location, 0), axis=0)
        return location, self._replace(value=jnp.where(is_best, jnp.inf, self.value))


def minimize_globally(
    objective: Objective,
    box: Box,
    grid: Array,
    scanned_count: int,
    *,
    start: Array | None = None,
    explore: Array | bool = True,
    vectorized: bool = False,
    optimizer: Any = None,
    is_inner_loop: bool = False,
    line_objective: Callable[[Array], Array] | None = None,
    restarts: np.ndarray | None = None,
    has_padding: bool = False,
    tolerance: float = TOLERANCE,
) -> Optimum:
    """Return the lowest local minimum that a grid search followed by local searches reaches.

    Args:
        objective: The function to minimize, from (dimensions,) to a scalar.
        box: The bounds of each coordinate.
        grid: An evenly spaced path through the region of interest, (points, dimensions).
        scanned_count: The number of leading coordinates that get a one-dimensional grid search
            through the current minimum, whose other local minima become candidates.
        start: The first starting point. Defaults to the best point of `grid`.
        explore: Whether to generate further candidates after a local search.
        vectorized: Whether to evaluate grids with `vmap` rather than sequentially.
        optimizer: An optax optimizer for the local searches. Defaults to Newton's method.
        is_inner_loop: See `minimize_locally`.
        line_objective: A faster objective for the one-dimensional grid searches, which takes all
            their points, (points, scanned_count, dimensions).
        restarts: Paths, (points, paths, dimensions), whose best points are further candidates. NaN
            stands for the coordinate of the current minimum.
        has_padding: Whether `box` fixes some of the last coordinates, which are then not scanned.
        tolerance: See `minimize_locally`.
    """
    objective = jax.jit(objective)  # traced once, for the grids and for the derivatives
    point_count, dimension_count = grid.shape
    # In one dimension the initial grid search already covers every local minimum.
    line_count = scanned_count if start is not None or dimension_count > 1 else 0
    path_count = 0 if restarts is None else restarts.shape[1]
    candidate_count = max(point_count * line_count + path_count, 1)
    pending = CandidateMinima(
        jnp.zeros((candidate_count, dimension_count)), jnp.full(candidate_count, jnp.inf)
    )

    def evaluate_points(points: Array) -> Array:
        values = evaluate_grid(objective, points.reshape(-1, dimension_count), vectorized)
        return values.reshape(points.shape[:-1])

    def evaluate_lines(lines: Array) -> Array:
        if not has_padding:
            return (line_objective or evaluate_points)(lines)

        def evaluate_point(index: Array, values: Array) -> Array:
            position = lax.rem(index, point_count), lax.div(index, point_count)
            return values.at[position].set(objective(lines[position]))

        values = jnp.full(lines.shape[:-1], jnp.inf)
        values = lax.fori_loop(0, point_count * box.dimension_count, evaluate_point, values)
        return jnp.where(jnp.isnan(values), jnp.inf, values)

    if start is None and dimension_count == scanned_count == 1:
        location, value = _find_local_minima(grid, evaluate_points(grid)[:, None])
        start, pending = CandidateMinima(location, value[:, 0]).pop_best()
    elif start is None:
        values = evaluate_points(grid)
        index = jnp.argmin(values)
        start = grid[index]
        if line_count:
            # Terms that interact can produce a plateau, whose upper edge is a second start.
            is_low = values < values[index] + PLATEAU_TOLERANCE
            edge = point_count - 1 - jnp.argmax(is_low[::-1])
            value = jnp.where(edge > index + 1, -jnp.inf, jnp.inf)
            second_start = CandidateMinima(grid[edge][None], value[None])
            pending = _concatenate_candidates(pending, second_start)

    def scan_coordinates(best: Optimum) -> CandidateMinima:
        is_scanned = jnp.eye(scanned_count, dimension_count, dtype=bool)
        locations = grid[:, :scanned_count]
        lines = jnp.where(is_scanned, grid[:, None, :], best.x)
        values = evaluate_lines(lines)
        location, value = _find_local_minima(locations, values)
        spacing = locations[1] - locations[0]
        distance = (locations - jnp.minimum(best.x[:scanned_count], locations[-1])) / spacing
        value = jnp.where(jnp.abs(distance) < 1, jnp.inf, value)
        # Try the upper edge of a plateau too: a minimum may lie between its grid points.
        is_low = values < best.value + LINE_TOLERANCE
        is_edge = is_low & ~jnp.pad(is_low[1:], [(0, 1), (0, 0)]) & (distance > 0.5)
        points = jnp.where(is_scanned, jnp.where(is_edge, locations, location)[:, :, None], best.x)
        value = jnp.where(is_edge, values, value) - LINE_TOLERANCE
        return CandidateMinima(points.reshape(-1, dimension_count), value.ravel())

    def scan_restarts(best: Optimum) -> CandidateMinima:
        assert restarts is not None
        points = jnp.where(np.isnan(restarts), best.x, np.nan_to_num(restarts))
        values = evaluate_points(points)
        location = points[jnp.argmin(values, axis=0), np.arange(path_count)]
        return CandidateMinima(location, jnp.min(values, axis=0) - RESTART_TOLERANCE)

    def find_candidates(best: Optimum, pending: CandidateMinima) -> CandidateMinima:
        scans = [scan_coordinates] * bool(line_count) + [scan_restarts] * bool(path_count)
        second_start = jax.tree.map(lambda leaf: leaf[candidate_count:], pending)
        return _concatenate_candidates(*(scan(best) for scan in scans), second_start)

    max_rounds = 2 * (scanned_count + path_count + 1)

    def run_round(state: tuple) -> tuple:
        best, start, pending, _, round_count = state
        optimum = minimize_locally(objective, box, start, optimizer, is_inner_loop, tolerance)
        margin = jnp.where(optimum.converged & ~best.converged, 1e-6, -1e-9)
        is_better = (round_count == 0) | (optimum.value < best.value + margin)
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), optimum, best)
        if line_count or path_count:
            pending = lax.cond(
                is_better & explore, find_candidates, lambda _, old: old, best, pending
            )
        should_continue = (jnp.min(pending.value) < best.value) & (round_count < max_rounds)
        return best, *pending.pop_best(), should_continue, round_count + 1

    initial = Optimum(start, jnp.array(jnp.inf), jnp.array(False))
    state = (initial, start, pending, jnp.array(True), 0)
    return lax.while_loop(lambda state: state[3], run_round, state)[0]


def evaluate_grid(objective: Callable[[Array], Array], points: Array, vectorized: bool) -> Array:
    """Evaluate `objective` at each of `points`, replacing NaN with ∞."""
    values = jax.vmap(objective)(points) if vectorized else lax.map(objective, points)
    return jnp.where(jnp.isnan(values), jnp.inf, values)


def _concatenate_candidates(*candidates: CandidateMinima) -> CandidateMinima:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *candidates)


def _find_local_minima(locations: Array, values: Array) -> tuple[Array, Array]:
    """Refine each column's local minima by parabolic interpolation. Other entries get value ∞."""
    previous_values = jnp.concatenate([values[1:2], values[:-1]])
    next_values = jnp.concatenate([values[1:], values[-2:-1]])
    curvature = previous_values + next_values - 2 * values
    curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)
    shift = jnp.where(curvature > 0, (previous_values - next_values) / (2 * curvature), 0)
    value = values - curvature * (shift**2 / 2 + 1 / 8)  # 1/8 for interpolation error
    is_minimum = (values <= previous_values) & (values <= next_values)
    return locations + shift * (locations[1] - locations[0]), jnp.where(is_minimum, value, jnp.inf)
