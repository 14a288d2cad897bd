"""The solver for a quadratic loss: one factorization, and a search on its cross-products."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import (
    build_criterion,
    compute_criterion_gradient,
    compute_edf_and_rss,
)
from jaxsmooth.core.estimation.search import (
    SearchOptions,
    limit_interpolation,
    search_parameters,
    serialize_batch_if_dense,
)
from jaxsmooth.core.estimation.search_space import SearchSpace, SelectedParameters
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution, compute_status
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.factorizations.base import Factorization, FactorizationRequest
from jaxsmooth.core.factorizations.dense import build_dense_factorization
from jaxsmooth.core.factorizations.selector import prepare_factorization
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.numerics.linalg import get_batch_axes
from jaxsmooth.core.numerics.validation import use_standard_promotion

# A design with no more entries is formed as a dense matrix, once for a batch of at least this size.
MAX_SHARED_ENTRIES, MIN_SHARED_BATCH = 2**22, 16


class GaussianProblem(NamedTuple):
    """A factorized data set, and the space of its parameters."""

    family: Family
    factor: Factorization
    rows: Observations
    space: SearchSpace

    @partial(jax.jit, static_argnums=1)  # a batch reuses the trace of one member
    def solve(
        self, options: SearchOptions, start: Array | None, is_deficient: Array
    ) -> WorkingSolution:
        space = limit_interpolation(options.method, self.factor, self.rows, self.space)
        # A grid search in one dimension is global and cheap, so a warm start would add nothing.
        start = None if start is None or space.size <= 1 else space.to_search_coordinates(start)
        x, converged = search_parameters(options, self.factor, self.rows, space, start)
        selected = space.finalize_parameters(x)
        status = compute_status(is_deficient, converged, selected.is_on_boundary)
        return self.build_solution(options.method, selected, status)

    def build_solution(
        self, method: str, selected: SelectedParameters, status: Array
    ) -> WorkingSolution:
        (family, factor, rows, space), params = self, selected.params
        model, totals = factor.model, Totals.from_observations(rows)
        coefs, (edf, rss) = factor.compute_coefficients(params), compute_edf_and_rss(factor, params)
        scale = family.estimate_scale(
            rows, lambda: add_offset(model, model.design.matvec(coefs)), rss, edf, jnp.ones(())
        )
        if method == "ml" and space.size:
            ml_scale = factor.summarize(params).penalized_rss / totals.n
            scale = jnp.where(model.reparameterization.reports_ml_scale, ml_scale, scale)
        loglik = -build_criterion("ml" if method == "ml" else "reml", factor, rows, totals)(params)
        return WorkingSolution(coefs, selected, edf, scale, scale, loglik, status)


class GaussianSolver(Solver):
    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        return _optimize(self, inputs)

    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> GaussianProblem:
        centering = solution.coefs.dense * self.model.unpenalized
        factor, _ = build_dense_factorization(self.model, self.rows, centering)
        return GaussianProblem(self.family, factor, self.rows, space)

    def compute_equations(
        self, context: GaussianProblem, params: Array, dispersion: Array
    ) -> Array:
        return compute_criterion_gradient(self.options.method, params, (context.factor, self.rows))

    def rebuild_solution(
        self,
        context: GaussianProblem,
        selected: SelectedParameters,
        dispersion: Array,
        status: Array,
    ) -> WorkingSolution:
        return context.build_solution(self.options.method, selected, status)

    def linearize(self, solution: WorkingSolution) -> Observations:
        return self.rows


def _factorize_and_search(
    solver: GaussianSolver, inputs: SearchInputs, has_batched_weights: bool = False
) -> WorkingSolution:
    rows, options = solver.rows, solver.options
    model = replace(solver.model, design=solver.model.design.cache_interval_indices())
    space = SearchSpace.from_model(model, Totals.from_observations(rows), inputs.fixed)
    request = FactorizationRequest(
        options.method == "loocv",
        has_batched_weights,
        space.reference_log_lam,
        inputs.group_class_codes,
    )
    factor, is_deficient = prepare_factorization(model, rows.total_weights, request)
    factor = factor.with_response(rows, inputs.warm_start.get_centering_coefficients(model))
    solve = serialize_batch_if_dense(lambda problem, *rest: problem.solve(options, *rest), factor)
    problem = GaussianProblem(solver.family, factor, rows, space)
    return solve(problem, inputs.warm_start.params, is_deficient)


_optimize = custom_vmap(lambda solver, inputs: _factorize_and_search(solver, inputs))


@_optimize.def_vmap
@use_standard_promotion()
def _optimize_batch(
    size: int, batched: list, solver: GaussianSolver, inputs: SearchInputs
) -> tuple:
    """Which arrays are batched determines the factorization."""
    flags, design = batched[0], solver.model.design
    shares_design = not any(jax.tree.leaves((flags.model.design, flags.model.band)))
    has_batched_weights = flags.rows.weights or flags.rows.counts
    is_small = size >= MIN_SHARED_BATCH and design.n * sum(design.sizes) <= MAX_SHARED_ENTRIES
    is_structured = design.sparsity is not None or bool(solver.model.random.large_terms)
    if shares_design and not has_batched_weights and is_small and not is_structured:
        design = DesignMatrix.from_matrix(design.to_matrix(), design.groups)
        solver = replace(solver, model=replace(solver.model, design=design))
        model_flags = replace(flags.model, design=jax.tree.map(lambda _: False, design))
        batched = [replace(flags, model=model_flags), batched[1]]
    optimize = partial(
        _factorize_and_search, has_batched_weights=shares_design and has_batched_weights
    )
    solutions = jax.vmap(optimize, get_batch_axes(batched))(solver, inputs)
    return solutions, jax.tree.map(lambda _: True, solutions)
