"""The global search for the S-estimate, from exact fits to random subsets. Not differentiable.

Rows are drawn in an order that their values define, in proportion to their counts. The result is
therefore the same for shuffled rows, and for repeated rows in place of counts.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.estimation.ridge.mm.bisquare import (
    S_TUNING,
    BisquareFit,
    BisquareProblem,
    compute_loss,
    compute_root_weights,
    compute_step,
    minimize_locally,
    solve_scale,
)
from jaxsmooth.core.numerics.huber import compute_weighted_median
from jaxsmooth.core.numerics.linalg import vmap_sequentially_on_cpu

SEED = 0
SUBSET_COUNT, UNIFORM_SUBSET_COUNT = 640, 500
# With many predictors a uniform subset is rarely free of outliers, so the rest come from the half
# of the rows nearest to the predictors' medians. Other rows enter only to complete the rank.
PERIPHERAL_PROBABILITY = 1e-6
SCREENING_TOLERANCE = 0.4  # of the last Newton step in log s
BLOCK_SIZE = 16
FINALIST_COUNT, SAMPLED_FINALIST_COUNT = 8, 3  # refined to convergence on all rows
MIN_SAMPLE_SIZE, SAMPLE_ROWS_PER_COLUMN = 2048, 32  # more rows are screened on a sample
INDEPENDENCE_TOLERANCE = 1e-7  # of a unit row's component outside the span of a subset
MAX_BATCH_FLOATS = 2**21


def estimate_search_floats(row_count: int) -> int:
    """The number of residuals that the search evaluates in one pass over its subsets."""
    return SUBSET_COUNT * min(row_count, MIN_SAMPLE_SIZE)


@vmap_sequentially_on_cpu
def search_s_estimate(problem: BisquareProblem, spreads: Array) -> tuple[BisquareFit, Array]:
    """The S-estimate and the rank of the columns, whose typical magnitudes are `spreads` (q,)."""
    (n, q), rng = problem.columns.shape, np.random.default_rng(SEED)
    direction = rng.normal(size=q)
    problem = problem._replace(columns=problem.columns / spreads)
    order = jnp.lexsort((problem.root_weights, problem.columns @ direction, problem.y))
    sample = _select_rows(problem, order)
    if n > (sample_size := max(MIN_SAMPLE_SIZE, SAMPLE_ROWS_PER_COLUMN * q)):
        sample = _sample_rows(sample, sample_size)

    max_batch_size = max(MAX_BATCH_FLOATS // (len(sample.y) * (1 + q // 16) + q * q), 1)
    batch_size = next(i for i in range(max_batch_size, 0, -1) if SUBSET_COUNT % i == 0)
    squared_norms = jnp.sum(sample.columns**2, axis=1)
    is_central = squared_norms <= compute_weighted_median(squared_norms, sample.counts)

    def fit_random_subset(draws: tuple[Array, Array]) -> tuple[Array, Array]:
        is_uniform, uniforms = draws
        masses = sample.counts * jnp.where(is_uniform | is_central, 1, PERIPHERAL_PROBABILITY)
        return _fit_subset(sample, lax.rsqrt(squared_norms), direction, masses, uniforms)

    draws = np.arange(SUBSET_COUNT) < UNIFORM_SUBSET_COUNT, rng.random((SUBSET_COUNT, q))
    thetas, ranks = lax.map(fit_random_subset, draws, batch_size=batch_size)
    rank = jnp.max(ranks)
    # With outliers in y and many predictors, no subset is clean, but the median of y is a start.
    thetas = thetas.at[-1].set(0)
    improve = partial(_improve_candidate, sample._replace(rank=rank))
    thetas, scales = lax.map(improve, thetas, batch_size=batch_size)
    scale = jnp.nanmin(scales)
    losses = lax.map(partial(_compute_candidate_loss, sample, scale), thetas, batch_size=batch_size)

    finalists = jnp.argsort(losses)[: SAMPLED_FINALIST_COUNT if n > sample_size else FINALIST_COUNT]
    refine = partial(minimize_locally, problem._replace(rank=rank), is_s_estimate=True)
    fits = lax.map(lambda theta: refine(theta, scale), thetas[finalists])
    # The first of the scales that tie to rounding error, so that the rows' order cannot decide.
    best = jnp.argmax(fits.scale <= jnp.nanmin(fits.scale) * (1 + 1e-9))
    return BisquareFit(fits.theta[best] / spreads, fits.scale[best], fits.converged[best]), rank


def _select_rows(problem: BisquareProblem, indices: Array) -> BisquareProblem:
    columns, y, root_weights, counts = (values[indices] for values in problem[:4])
    return problem._replace(columns=columns, y=y, root_weights=root_weights, counts=counts)


def _sample_rows(problem: BisquareProblem, size: int) -> BisquareProblem:
    """A weighted systematic sample. Half is drawn by leverage, so that it has every rare level."""
    inverse_norms = lax.rsqrt(jnp.sum(problem.columns**2, axis=1))
    system, scaling = problem.factorize((inverse_norms / problem.root_weights) ** 2)
    whitened = (problem.columns * scaling * inverse_norms[:, None]) @ system.inverse_root.T
    leverage = jnp.sum(whitened**2, axis=1)
    rates = (leverage / (problem.counts @ leverage) + 1 / jnp.sum(problem.counts)) / 2
    quantiles = (jnp.arange(size) + 0.5) / size
    indices = jnp.searchsorted(jnp.cumsum(problem.counts * rates), quantiles)
    return _select_rows(problem, indices)._replace(counts=1 / (size * rates[indices]))


def _fit_subset(
    problem: BisquareProblem,
    inverse_norms: Array,
    direction: np.ndarray,
    masses: Array,
    uniforms: Array,
) -> tuple[Array, Array]:
    """The exact fit to one row for each of `uniforms`, and the number of independent rows.

    Each row is drawn in proportion to `masses` from those outside the span of the earlier ones, so
    no subset is singular. A row is in that span if it is orthogonal to the projection of the random
    `direction` on the span's complement.
    """

    def add_row(state: tuple, uniform: Array) -> tuple[tuple, Array]:
        theta, projector = state
        components = (projector @ direction) @ problem.columns.T * inverse_norms
        is_eligible = jnp.abs(components) > INDEPENDENCE_TOLERANCE
        index, is_independent = _draw_index(jnp.where(is_eligible, masses, 0), uniform)
        row = problem.columns[index]
        normal = projector @ (projector @ row)  # the second projection removes rounding error
        dual = jnp.where(is_independent, normal / (normal @ normal), 0)
        theta += dual * (problem.y[index] - row @ theta)
        return (theta, projector - dual[:, None] * normal), is_independent

    size = len(direction)
    (theta, _), is_independent = lax.scan(add_row, (jnp.zeros(size), jnp.eye(size)), uniforms)
    return theta, jnp.sum(is_independent, dtype=float)


def _draw_index(masses: Array, uniform: Array) -> tuple[Array, Array]:
    """The index at the quantile `uniform` of `masses`, and whether any mass is positive.

    It selects a block and then an index in it, since a cumulative sum is slow on a CPU.
    """
    blocks = jnp.pad(masses, (0, -len(masses) % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)
    block_masses = blocks @ jnp.ones(BLOCK_SIZE)
    cumulative = block_masses @ np.tri(len(blocks)).T
    target = uniform * cumulative[-1]
    block = jnp.sum(cumulative < target)
    within = (cumulative - block_masses)[block] + blocks[block] @ np.tri(BLOCK_SIZE).T
    return block * BLOCK_SIZE + jnp.sum(within < target), cumulative[-1] > 0


def _improve_candidate(problem: BisquareProblem, theta: Array) -> tuple[Array, Array]:
    """θ after one step of IRLS, and its approximate M-scale before that step."""
    residuals = problem.compute_residuals(theta)
    scale = solve_scale(problem, residuals, problem.typical_scale, SCREENING_TOLERANCE)
    weights = compute_root_weights(residuals, S_TUNING * scale) ** 2
    return theta + compute_step(problem, weights * residuals, weights), scale


def _compute_candidate_loss(problem: BisquareProblem, scale: Array, theta: Array) -> Array:
    """Σρ at a `scale` near the smallest M-scale, which ranks candidates as their M-scales do."""
    root_weights = compute_root_weights(problem.compute_residuals(theta), S_TUNING * scale)
    return compute_loss(root_weights, problem.counts)
