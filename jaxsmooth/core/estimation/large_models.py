"""The likelihood search of a mixed model with `large_terms`, in few factorizations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import compute_gaussian_criterion
from jaxsmooth.core.estimation.search_space import SearchSpace
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.factorizations.expansion import ExpandedFactorization
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.numerics.optimization.global_search import evaluate_grid

GRID_SIZE = 8
MIN_EXPANDED_COLUMNS = 128
# On the Newton decrement. The last step is still taken, which leaves about its square.
DECREMENT_TOLERANCE = 1e-5
SWEEP_COUNT = 12
PRECISION_RANGE = (1e-8, 1e2)  # relative to the information of an average level


def search_large_model(
    method: str,
    factor: DenseFactorization,
    rows: Observations,
    space: SearchSpace,
    start: Array | None,
    explore: Array | None,
) -> tuple[Array, Array]:
    """As `search_parameters`, for "reml" or "ml"."""
    totals = Totals.from_observations(rows)
    if start is None:
        middle = space.to_parameters(space.build_grid(3)[1])
        start = space.to_search_coordinates(_backfit_variances(factor, rows, middle))

    def evaluate_lines(lines: Array) -> Array:
        values = evaluate_grid(
            lambda x: compute_gaussian_criterion(method, factor, totals, space.to_parameters(x)),
            lines.reshape(-1, space.size),
            False,
        )
        return values.reshape(lines.shape[:-1])

    is_wide = len(factor.products.gram.dense) >= MIN_EXPANDED_COLUMNS
    expanded = ExpandedFactorization(factor) if is_wide else factor
    return space.search(
        partial(compute_gaussian_criterion, method, expanded, totals),
        GRID_SIZE,
        factor.model.random,
        start=start,
        explore=explore is None or explore,
        is_inner_loop=explore is not None,
        line_objective=evaluate_lines,
        tolerance=DECREMENT_TOLERANCE,
    )


def _backfit_variances(factor: DenseFactorization, rows: Observations, params: Array) -> Array:
    """`params`, with estimates for the random terms from a few passes over the rows.

    Each effect is updated in turn, as if all were uncorrelated. Its variance follows Schall's
    iteration, with the edf of a model that has no other term.
    """
    random, design = factor.model.random, factor.model.design
    weights, n = rows.total_weights, jnp.sum(rows.counts)
    centering = design.matvec(Coefficients(factor.products.centering_coefficients))
    blocks = [] if design.groups is None else [design.groups]
    blocks += design.blocks[-len(random.large_terms) :]
    sparse_rows = [block.get_sparse_rows() for block in blocks]
    codes = jnp.stack([cell for cell, values in sparse_rows for _ in range(values.shape[1])])
    values = jnp.concatenate([values.T for _, values in sparse_rows])
    level_count = max(block.cell_count for block in blocks)

    def sum_by_level(codes: Array, values: Array) -> Array:
        return jax.ops.segment_sum(weights * values, codes, level_count, mode="promise_in_bounds")

    information = lax.map(lambda column: sum_by_level(*column), (codes, values**2))
    mean_information = information.sum(axis=1) / jnp.maximum(jnp.sum(information > 0, axis=1), 1)

    def update_effect(residuals: Array, column: tuple[Array, ...]) -> tuple[Array, Array]:
        codes, values, information, precision, effects = column
        score = sum_by_level(codes, values * residuals) + information * effects
        updated = score / (information + precision)
        return residuals - values * (updated - effects)[codes], updated

    def run_sweep(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        residuals, precisions, effects = state
        columns = codes, values, information, precisions, effects
        residuals, effects = lax.scan(update_effect, residuals, columns)
        edf = jnp.sum(information / (information + precisions[:, None]), axis=1)
        scale = weights @ residuals**2 / jnp.maximum(n - jnp.sum(edf), n / 10)
        ratios = scale * edf / jnp.sum(effects**2, axis=1) / mean_information
        return residuals, mean_information * jnp.nan_to_num(ratios).clip(*PRECISION_RANGE), effects

    state = (
        rows.y - add_offset(factor.model, centering),
        mean_information / 4,
        jnp.zeros_like(information),
    )
    precisions, first = lax.fori_loop(0, SWEEP_COUNT, run_sweep, state)[1], 0
    for structure in (*random.groups, *random.large_terms):
        selected, first = precisions[first : first + structure.size], first + structure.size
        if structure.is_penalty:
            estimates = jnp.log(selected[: structure.parameter_count])
        else:
            unit_factors = [
                structure.initialize_parameters(np.diag(1e-30 + row))
                for row in np.eye(structure.size)
            ]
            estimates = selected**-0.5 @ np.array(unit_factors)
        params = params.at[structure.indices].set(estimates)
    return params
