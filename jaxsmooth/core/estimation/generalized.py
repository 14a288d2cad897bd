"""The solver for a penalized likelihood: starting values, restarts and optimality conditions."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.joint_iteration import IterationState, run_pass
from jaxsmooth.core.estimation.laplace import (
    LikelihoodData,
    get_max_log_dispersion,
    get_shape_coordinate,
    is_shape_interior,
)
from jaxsmooth.core.estimation.search import get_grid_size, limit_interpolation
from jaxsmooth.core.estimation.search_space import SearchSpace, SelectedParameters
from jaxsmooth.core.estimation.solver import (
    SearchInputs,
    Solver,
    WarmStart,
    WorkingSolution,
    compute_status,
)
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.families.base import ShapeFamily
from jaxsmooth.core.families.order_statistics import clip_outliers
from jaxsmooth.core.model.cross_products import Totals, fit_unpenalized_columns, is_rank_deficient
from jaxsmooth.core.numerics.linalg import crossprod
from jaxsmooth.core.numerics.optimization.global_search import evaluate_grid
from jaxsmooth.core.numerics.optimization.irls import run_irls
from jaxsmooth.core.numerics.status import Status

MAX_PASSES = 200
BOUNDARY_DISTANCE = 1e-5  # of a mean from the edge of its range, relative to the mean response's
MULTISTART_INFORMATION_THRESHOLD = 5.0  # the Fisher information for each column


class _Context(NamedTuple):
    eta: Array  # the mode, without the offset
    shape_coordinate: Array | None


class GeneralizedSolver(Solver):
    """The unknowns after the parameters are the log dispersion, and then the shape's coordinate."""

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        if not self.family.is_location_family:
            return self._optimize(inputs)
        # The working problem's sums of squares would lose their digits to a response far from 0.
        model, rows, (params, coefs) = self.model, self.rows, inputs.warm_start
        columns, weights = model.design.multiply(model.null_selector), rows.total_weights
        y = rows.y - add_offset(model, jnp.zeros(()))
        gram = crossprod(columns * weights[:, None], columns)
        rhs = weights * clip_outliers(y, rows.counts) @ columns
        effects, _ = fit_unpenalized_columns(gram, rhs, model.null_padding)
        centering, rows = model.null_selector @ effects, rows._replace(y=y - columns @ effects)
        centered = replace(self, model=replace(model, offset=None), rows=rows)
        coefs = coefs and coefs._replace(dense=coefs.dense - centering)
        solution = centered._optimize(inputs._replace(warm_start=WarmStart(params, coefs)))
        coefs = solution.coefs._replace(dense=solution.coefs.dense + centering)
        return solution._replace(coefs=coefs)

    def _optimize(self, inputs: SearchInputs) -> WorkingSolution:
        family, model, rows, method = self.family, self.model, self.rows, self.options.method
        if isinstance(family, ShapeFamily):
            family = family.with_shape(jnp.asarray(family.initial_shape, float))
        data = LikelihoodData(family, model, rows, jnp.exp(family.initialize_log_dispersion(rows)))
        n = jnp.sum(rows.counts)
        eta = family.initialize_predictor(rows) - add_offset(model, jnp.zeros(()))
        expansion = data.expand_loss(eta)
        weights = family.compute_positive_weights(expansion, rows, data.dispersion)
        information, deviance = jnp.sum(weights), jnp.sum(data.compute_deviances(expansion))
        totals = Totals(n, information, n * jnp.log(information / n))
        space = SearchSpace.from_model(model, totals, inputs.fixed)
        if family.has_scale:
            data = data._replace(dispersion=deviance / n + 1e-20)
        problem = data.build_working_problem(eta, False, expansion._replace(weights=weights))
        if family.has_scale:
            space = limit_interpolation(method, problem.factor, rows, space)

        warm_params, warm_coefs = inputs.warm_start
        if warm_params is None:
            grid = space.build_grid(get_grid_size(method, space, model))
            values = evaluate_grid(
                lambda x: problem.compute_criterion(method, space.to_parameters(x)), grid, False
            )
            x = grid[jnp.argmin(values)]
        else:
            x = space.to_search_coordinates(warm_params)
        if warm_coefs is not None and not family.needs_barrier:
            eta = model.design.matvec(warm_coefs)

        # With a known scale the deviance only shifts a likelihood, so a bound saves its logarithms.
        is_shift = family.dispersion is None and method != "gcv" and not family.is_location_family
        deviance_bound = 16 * deviance + information if is_shift else None
        is_deficient = is_rank_deficient(model, model.design.compute_gram(rows.total_weights))
        max_log_dispersion = get_max_log_dispersion(self.family, self.rows)
        step = partial(run_pass, self.options, data, space, deviance_bound, max_log_dispersion)

        @jax.jit  # traced once, for its shapes and for the loop
        def optimize_from(x: Array, is_local: Array) -> WorkingSolution:
            initial = IterationState.initialize(data, x, is_local)
            mode, state, converged = run_irls(step, eta, initial, MAX_PASSES)
            fitted, final_space = state.apply(data, space)
            selected = final_space.finalize_parameters(state.x)
            is_on_boundary = selected.is_on_boundary | (state.log_dispersion >= max_log_dispersion)
            is_on_boundary |= _has_mean_on_boundary(fitted, mode) | ~is_shape_interior(
                fitted.family
            )
            status = compute_status(
                is_deficient, converged & state.search_converged, is_on_boundary
            )
            is_separated = family.is_perfectly_separated(rows, add_offset(model, mode))
            is_separated = (is_separated | state.is_diverging) & ~is_deficient
            status = jnp.where(is_separated, Status.SEPARATED, status)
            return _discard_if_infeasible(
                fitted, fitted.build_solution(method, mode, selected, status)
            )

        if family.has_scale or not family.has_likelihood or method == "gcv" or space.lam_count == 0:
            return optimize_from(x, jnp.array(False))
        low_penalty_x = x.at[: space.lam_count].set(space.build_grid(6)[3, : space.lam_count])
        use_second_start = information < MULTISTART_INFORMATION_THRESHOLD * len(model.unpenalized)
        return _run_multistart(optimize_from, x, low_penalty_x, use_second_start)

    def get_free_mask(self, solution: WorkingSolution) -> Array:
        if self.family.dispersion is None:
            return solution.selected.is_free
        is_interior = (
            jnp.log(solution.dispersion) < get_max_log_dispersion(self.family, self.rows) - 1e-9
        )
        is_free = jnp.append(solution.selected.is_free, is_interior)
        if not self.family.has_shape:
            return is_free
        return jnp.append(is_free, is_shape_interior(self.family.with_shape(solution.shape)))

    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> _Context:
        coordinate = get_shape_coordinate(self.family.with_shape(solution.shape))
        return lax.stop_gradient(_Context(self.model.design.matvec(solution.coefs), coordinate))

    def apply_unknowns(
        self, context: _Context, dispersion: Array, changes: Array
    ) -> tuple[_Context, Array]:
        if context.shape_coordinate is not None:
            context = context._replace(shape_coordinate=context.shape_coordinate + changes[1])
        return super().apply_unknowns(context, dispersion, changes[:1])

    def compute_equations(self, context: _Context, params: Array, dispersion: Array) -> Array:
        has_dispersion, method = self.family.dispersion is not None, self.options.method

        def compute_criterion(
            method: str, params: Array, dispersion: Array, shape_coordinate: Array | None = None
        ) -> Array:
            data = self._with_dispersion(dispersion).with_shape_coordinate(shape_coordinate)
            problem = data.build_working_problem(
                data.attach_mode_jvp(context.eta, params), method == "gcv"
            )
            if has_dispersion and method != "gcv":
                return data.compute_negative_loglik(method, problem, params)
            return problem.compute_criterion(method, params)

        if not has_dispersion:
            return jax.grad(compute_criterion, 1)(method, params, dispersion)
        gradient, per_dispersion, per_shape = jax.grad(compute_criterion, (1, 2, 3))(
            method, params, dispersion, context.shape_coordinate
        )
        if method == "gcv":  # which does not depend on the scale
            per_dispersion = jax.grad(compute_criterion, 2)("reml", params, dispersion)
        return jnp.hstack(jax.tree.leaves((gradient, per_dispersion * dispersion, per_shape)))

    def rebuild_solution(
        self, context: _Context, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution:
        data = self._with_dispersion(dispersion).with_shape_coordinate(context.shape_coordinate)
        eta = data.attach_mode_jvp(context.eta, selected.params)
        return data.build_solution(self.options.method, eta, selected, status)

    def linearize(self, solution: WorkingSolution) -> Observations:
        family = self.family.with_shape(solution.shape)
        data = LikelihoodData(family, self.model, self.rows, solution.dispersion)
        return data.linearize(self.model.design.matvec(solution.coefs))

    def _with_dispersion(self, dispersion: Array) -> LikelihoodData:
        return LikelihoodData(self.family, self.model, self.rows, dispersion)


def _run_multistart(
    optimize_from: Any,  # a result of `jax.jit`
    initial_x: Array,
    low_penalty_x: Array,
    use_second_start: Array,
) -> WorkingSolution:
    """Optimize from `initial_x` and, if `use_second_start`, locally from `low_penalty_x`.

    The grid search linearizes the IRLS weights, so it can miss a maximum at small λ.
    """

    def run_start(state: tuple) -> tuple:
        best, count = state
        is_second = count > 0
        solution = optimize_from(jnp.where(is_second, low_penalty_x, initial_x), is_second)
        is_higher = (solution.loglik > best.loglik + 1e-6) | (best.status == Status.NOT_CONVERGED)
        is_better = ~is_second | (is_higher & (solution.status < Status.NOT_CONVERGED))
        return jax.tree.map(partial(jnp.where, is_better), solution, best), count + 1

    zeros = jax.tree.map(jnp.zeros_like, optimize_from.eval_shape(initial_x, use_second_start))
    initial = zeros, jnp.zeros((), int)  # a weak type would trace `optimize_from` again
    return lax.while_loop(lambda state: state[1] < 1 + use_second_start, run_start, initial)[0]


def _has_mean_on_boundary(data: LikelihoodData, eta: Array) -> Array:
    if not data.family.needs_barrier:
        return jnp.array(False)
    distance = jnp.abs(data.compute_mean(eta) - data.rows.y)
    limit = BOUNDARY_DISTANCE * jnp.abs(data.compute_barrier_direction())
    return jnp.any((distance < limit) & (data.rows.counts != 0))


def _discard_if_infeasible(data: LikelihoodData, solution: WorkingSolution) -> WorkingSolution:
    """NaN coefficients, if the iteration failed and ended with a mean out of range."""
    if not data.family.can_leave_range:
        return solution
    loss = data.expand_loss(data.model.design.matvec(solution.coefs)).loss
    is_infeasible = (solution.status == Status.NOT_CONVERGED) & ~jnp.isfinite(jnp.sum(loss))
    coefs = jax.tree.map(partial(jnp.where, is_infeasible, jnp.nan), solution.coefs)
    return solution._replace(coefs=coefs)
