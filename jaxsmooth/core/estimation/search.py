"""The search for λ and θ under a Gaussian criterion. It needs only a factorization."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import (
    LIKELIHOOD_METHODS,
    build_criterion,
    compute_edf_and_rss,
    compute_gaussian_criterion,
)
from jaxsmooth.core.estimation.large_models import search_large_model
from jaxsmooth.core.estimation.search_space import LOG_LAM_MARGIN, SearchSpace
from jaxsmooth.core.factorizations.base import Factorization
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.factorizations.schur import SchurFactorization
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import vmap_sequentially_on_cpu
from jaxsmooth.core.numerics.optimization.global_search import evaluate_grid


class SearchOptions(NamedTuple):
    """The static options of a fit."""

    method: str
    optimizer: Any = None
    # 0 for the joint mode, 1 for Laplace's method, more for quadrature; None selects 1 or more.
    quadrature_points: int | None = 0


def search_parameters(
    options: SearchOptions,
    factor: Factorization,
    rows: Observations,
    space: SearchSpace,
    start: Array | None = None,
    explore: Array | None = None,
) -> tuple[Array, Array]:
    """The best point of `space`, and whether the search converged.

    An outer loop that repeats the search says in each pass whether to `explore` other minima.
    """
    method, model, totals = options.method, factor.model, Totals.from_observations(rows)
    if factor.is_large and method in LIKELIHOOD_METHODS and options.optimizer is None:
        assert isinstance(factor, DenseFactorization)
        return search_large_model(method, factor, rows, space, start, explore)
    uses_schur = model.schur_partitions is not None and method == "reml"
    return space.search(
        build_criterion(method, factor, rows, totals),
        get_grid_size(method, space, model),
        None if factor.is_balanced else model.random,
        start=start,
        explore=explore is None or explore,
        is_inner_loop=explore is not None,
        vectorized=factor.is_vectorizable and method != "loocv",
        optimizer=options.optimizer,
        line_objective=partial(_evaluate_lines, factor, totals, space) if uses_schur else None,
    )


def get_grid_size(method: str, space: SearchSpace, model: WorkingModel) -> int:
    """Prediction errors have more local minima than likelihoods, and a variance has few."""
    is_multivariate = space.size > 1 and space.fixed.is_padding is None
    if is_multivariate or model.design.groups is not None:
        return 8 if method in LIKELIHOOD_METHODS else 12
    return 16 if method in LIKELIHOOD_METHODS else 32


def limit_interpolation(
    method: str, factor: Factorization, rows: Observations, space: SearchSpace
) -> SearchSpace:
    """`space` without the λ at which the fit interpolates, where the criterion is rounding error.

    With as many independent columns as rows, the criterion tends to a constant as λ → 0, while the
    residual sum that it is computed from tends to 0.
    """
    if not factor.model.may_interpolate or space.lam_count == 0:
        return space
    row_count = jnp.minimum(jnp.sum(rows.counts), jnp.sum(rows.counts > 0))
    # A prediction error vanishes as λ², and the penalized residual sum only as λ.
    min_residual_df = 1e-4 + row_count * (1e-7 if method in LIKELIHOOD_METHODS else 1e-5)
    theta = space.to_parameters(space.build_grid(2)[0])[space.lam_count :]

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # n − edf falls no faster than λ, so a step never passes the limit.
        params = jnp.concatenate([space.log_lam_lower - state[0], theta])
        residual_df = row_count - compute_edf_and_rss(factor, params)[0]
        step = jnp.log(jnp.fmax(residual_df / min_residual_df, 1e-2))
        return state[0] + step, step

    margin, _ = lax.while_loop(
        lambda state: (state[1] > 0.5) & (state[0] < LOG_LAM_MARGIN),
        advance,
        (jnp.full((), -LOG_LAM_MARGIN / 2), jnp.ones(())),
    )
    # An integer, so that a λ on this bound does not move with the data.
    return space._replace(margin=jnp.minimum(jnp.floor(margin), LOG_LAM_MARGIN))


def serialize_batch_if_dense(function: Callable, factor: Factorization) -> Callable:
    """Where LAPACK takes a batch's members in turn anyway, let each stop when it has converged."""
    return vmap_sequentially_on_cpu(function) if factor.uses_lapack else function


def _evaluate_lines(dense: Any, totals: Totals, space: SearchSpace, lines: Array) -> Array:
    """REML at `lines` (points, λ, dimensions), where each line varies one λ."""

    def evaluate_line(points: Array, partition: tuple[Array, Array]) -> Array:
        params = jax.vmap(space.to_parameters)(points)
        schur = SchurFactorization.from_dense(dense, params[0], *partition)
        return evaluate_grid(
            partial(compute_gaussian_criterion, "reml", schur, totals), params, True
        )

    return jax.vmap(evaluate_line, (1, 0), 1)(lines, dense.model.schur_partitions)
