"""The one fitting sequence: optimize, then differentiate through the optimality conditions."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.constrained import impose_constraints
from jaxsmooth.core.estimation.correlated import CorrelatedSolver
from jaxsmooth.core.estimation.dispersion.selector import select_dispersion_solver
from jaxsmooth.core.estimation.gaussian import GaussianSolver
from jaxsmooth.core.estimation.generalized import GeneralizedSolver
from jaxsmooth.core.estimation.marginal.solver import MarginalSolver
from jaxsmooth.core.estimation.quantile import QuantileSolver
from jaxsmooth.core.estimation.robust import RobustSolver
from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.estimation.search_space import (
    FixedParameters,
    SearchSpace,
    attach_stationarity_jvp,
)
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution
from jaxsmooth.core.families.base import Family, LossKind
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.derivatives import attach_surrogate_jvp

SOLVERS: dict[LossKind, type[Solver]] = {
    LossKind.QUADRATIC: GaussianSolver,
    LossKind.ROBUST: RobustSolver,
    LossKind.LIKELIHOOD: GeneralizedSolver,
    LossKind.CALIBRATED: QuantileSolver,
}


def fit_working_model(
    family: Family,
    model: WorkingModel,
    rows: Observations,
    inputs: SearchInputs,
    options: SearchOptions,
) -> WorkingSolution:
    """The fit, differentiable in `family`, `model`, `rows` and `inputs.fixed`."""
    solver = _build_solver(family, model, rows, options).calibrate(fit_working_model, inputs)
    solution = lax.stop_gradient(solver).optimize(lax.stop_gradient(inputs))
    solution = attach_surrogate_jvp(_recompute_differentiably, solution, (solver, inputs.fixed))
    return impose_constraints(solver, solution)


def build_gaussian_equivalent(
    family: Family, model: WorkingModel, rows: Observations, solution: WorkingSolution
) -> Observations:
    """See `Solver.linearize`, which does not depend on the method."""
    return _build_solver(family, model, rows, SearchOptions("reml")).linearize(solution)


def compute_precision_correction(
    family: Family,
    model: WorkingModel,
    rows: Observations,
    solution: WorkingSolution,
    options: SearchOptions,
) -> Gram | None:
    """See `Solver.compute_precision_correction`. `rows` are those that were fitted."""
    return _build_solver(family, model, rows, options).compute_precision_correction(solution)


def _build_solver(
    family: Family, model: WorkingModel, rows: Observations, options: SearchOptions
) -> Solver:
    if (dispersion_solver := select_dispersion_solver(family, model, options.method)) is not None:
        return dispersion_solver(family, model, rows, options)
    solver = SOLVERS[family.loss_kind] if options.quadrature_points == 0 else MarginalSolver
    return (solver if model.series is None else CorrelatedSolver)(family, model, rows, options)


def _recompute_differentiably(
    solution: WorkingSolution, arguments: tuple[Solver, FixedParameters]
) -> WorkingSolution:
    solver, fixed = arguments
    space = SearchSpace.from_model(solver.model, Totals.from_observations(solver.rows), fixed)
    context, is_free = solver.prepare_equations(solution, space), solver.get_free_mask(solution)
    params = space.substitute_fixed_parameters(solution.selected.params)
    count, extra_count = len(params), len(is_free) - len(params)

    def compute_equations(root: Array, arguments: tuple) -> Array:
        solver, context, dispersion = arguments
        context, dispersion = solver.apply_unknowns(context, dispersion, root[count:])
        return solver.compute_equations(context, root[:count], dispersion)

    root = jnp.pad(params, (0, extra_count))
    if space.size or extra_count:
        units = jnp.pad(space.compute_step_units(params), (0, extra_count), constant_values=1)
        equation_inputs = (solver, context, solution.dispersion)
        root = attach_stationarity_jvp(compute_equations, root, is_free, units, equation_inputs)
    context, dispersion = solver.apply_unknowns(context, solution.dispersion, root[count:])
    selected = solution.selected._replace(params=root[:count])
    return solver.rebuild_solution(context, selected, dispersion, solution.status)
