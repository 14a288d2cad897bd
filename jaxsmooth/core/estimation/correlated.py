"""The solver for AR(1) errors: a Gaussian fit at each ρ of a search of the profile likelihood."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import LIKELIHOOD_METHODS, build_criterion
from jaxsmooth.core.estimation.gaussian import GaussianProblem, GaussianSolver
from jaxsmooth.core.estimation.search_space import SearchSpace, SelectedParameters
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution
from jaxsmooth.core.families.base import Family, LossKind
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.decorrelation import decorrelate
from jaxsmooth.core.numerics.optimization.profile_search import minimize_profile
from jaxsmooth.core.numerics.status import Status

GRID_SIZE = 7


def check_correlated_options(family: Family, method: str) -> None:
    if family.loss_kind is not LossKind.QUADRATIC:
        raise ValueError(
            f'AR(1) errors need family="gaussian": the {family.name} family has no joint '
            "distribution with them. Model the dependence with random effects or a smooth of time."
        )
    if method not in LIKELIHOOD_METHODS:
        raise ValueError(
            f'method={method!r} assumes independent errors, and cannot select ρ; use "reml" or "ml"'
        )


class _Context(NamedTuple):
    solution: WorkingSolution
    space: SearchSpace


class CorrelatedSolver(Solver):
    """A smooth can mimic correlated noise, so the likelihood often has two maxima in ρ."""

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        assert self.model.series is not None
        check_correlated_options(self.family, self.options.method)
        spec, inputs = self.model.series.spec, inputs._replace(group_class_codes=None)
        space = SearchSpace.from_model(
            self.model, Totals.from_observations(self.rows), inputs.fixed
        )

        def fit_at(z: Array) -> tuple[Array, Array, WorkingSolution]:
            solution = self._build_independent_solver(z).optimize(inputs)._replace(residual=z)

            def compute_criterion(z: Array) -> Array:
                context = _Context(solution._replace(residual=z), space)
                return self._compute_criterion(context, solution.selected.params)

            # At the optimum of the other parameters, the partial derivative is the profile's.
            return -solution.loglik, jax.jvp(compute_criterion, (z,), (jnp.ones(()),))[1], solution

        grid = jnp.linspace(spec.grid_range[0], spec.grid_range[1], GRID_SIZE)
        solution, converged = minimize_profile(fit_at, grid, spec.bounds)
        status = jnp.where(self._is_interior(solution), Status.CONVERGED, Status.BOUNDARY)
        status = jnp.maximum(solution.status, jnp.where(converged, status, Status.NOT_CONVERGED))
        return self._estimate_scale(solution._replace(status=status.astype(jnp.int32)), space)

    def get_free_mask(self, solution: WorkingSolution) -> Array:
        return jnp.append(solution.selected.is_free, self._is_interior(solution))

    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> _Context:
        return _Context(solution, space)

    def apply_unknowns(
        self, context: _Context, dispersion: Array, changes: Array
    ) -> tuple[_Context, Array]:
        solution = context.solution._replace(residual=context.solution.residual + changes[0])
        return context._replace(solution=solution), dispersion

    def compute_equations(self, context: _Context, params: Array, dispersion: Array) -> Array:
        def compute_criterion(params: Array, changes: Array) -> Array:
            return self._compute_criterion(
                self.apply_unknowns(context, dispersion, changes)[0], params
            )

        return jnp.concatenate(jax.grad(compute_criterion, (0, 1))(params, jnp.zeros(1)))

    def rebuild_solution(
        self, context: _Context, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution:
        solution = self._factorize(context).build_solution(self.options.method, selected, status)
        solution = solution._replace(residual=context.solution.residual)
        return self._estimate_scale(solution, context.space)

    def linearize(self, solution: WorkingSolution) -> Observations:
        return self.rows

    def _estimate_scale(self, solution: WorkingSolution, space: SearchSpace) -> WorkingSolution:
        """With ρ alone, the inner fit is least squares, but ML reports RSS/n, as gls does."""
        if self.options.method != "ml" or space.penalty_count or self.model.has_random_effects:
            return solution
        scale = solution.scale * (1 - solution.edf / jnp.sum(self.rows.counts))
        return solution._replace(scale=scale, dispersion=scale)

    def _build_independent_solver(self, z: Array) -> GaussianSolver:
        return GaussianSolver(self.family, *decorrelate(self.model, self.rows, z), self.options)

    def _factorize(self, context: _Context) -> GaussianProblem:
        return self._build_independent_solver(context.solution.residual).prepare_equations(*context)

    def _compute_criterion(self, context: _Context, params: Array) -> Array:
        _, factor, rows, _ = self._factorize(context)
        return build_criterion(self.options.method, factor, rows, Totals.from_observations(rows))(
            params
        )

    def _is_interior(self, solution: WorkingSolution) -> Array:
        assert self.model.series is not None
        lower, upper = self.model.series.spec.bounds
        return (lower < solution.residual) & (solution.residual < upper)
