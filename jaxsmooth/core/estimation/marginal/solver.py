"""The solver whose fixed effects maximize the marginal likelihood, as glmer's do."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.laplace import LikelihoodData
from jaxsmooth.core.estimation.marginal.automatic_points import (
    AUTOMATIC_POINTS,
    minimize_with_automatic_points,
)
from jaxsmooth.core.estimation.marginal.likelihood import (
    EXACT_MODE_TOLERANCE,
    MarginalLikelihood,
    MarginalParameters,
    Mode,
)
from jaxsmooth.core.estimation.marginal.one_factor import OneFactorLikelihood
from jaxsmooth.core.estimation.marginal.precision import compute_fixed_effect_precision
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.estimation.marginal.quasi_newton import SearchState
from jaxsmooth.core.estimation.marginal.search import (
    TOLERANCE,
    MarginalSearch,
    StartingValues,
    WorkingInformation,
    compute_working_information,
    get_log_dispersion_bounds,
)
from jaxsmooth.core.estimation.marginal.several_factors import SeveralFactorLikelihood
from jaxsmooth.core.estimation.search_space import (
    FixedParameters,
    SearchSpace,
    SelectedParameters,
)
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution, compute_status
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.numerics.linalg import invert, vmap_sequentially_on_cpu
from jaxsmooth.core.numerics.optimization.newton import minimize_locally
from jaxsmooth.core.numerics.status import Status

# At a finite maximum each direction of η has about the information of one event, or more.
SEPARATED_VARIANCE = 1e4
PROFILE_TOLERANCE = 1e-18  # small enough for finite differences of the profile's gradient


class _Context(NamedTuple):
    """A solution, as the point at which the likelihood is differentiated."""

    likelihood: MarginalLikelihood
    fixed_effects: Array
    mode: Mode
    predictor_unit: Array
    quadrature_points: Array


class MarginalSolver(Solver):
    """The unknowns after the parameters are the log dispersion, and then the fixed effects."""

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        return vmap_sequentially_on_cpu(MarginalSolver._optimize)(self, inputs)

    def _optimize(self, inputs: SearchInputs) -> WorkingSolution:
        search = MarginalSearch.from_likelihood(self._build_likelihood(), inputs.fixed)
        params, coefs = inputs.warm_start
        state = search.initialize_state(
            None if coefs is None else self._select_fixed_effects(coefs), params
        )
        points = jnp.asarray(self.options.quadrature_points or 1)
        quadrature = self._build_quadrature(points)
        if self.options.optimizer is not None:
            state = self._run_optimizer(search, state, quadrature)
        if self.options.quadrature_points is None:
            state, points = minimize_with_automatic_points(search, state)
        else:
            state = search.minimize(state, quadrature)

        (x, value, _, _, mode), likelihood = state.point, search.likelihood
        parameters = search.to_parameters(x)
        selected = search.space.finalize_parameters(search.get_variance_coordinates(x))
        coefs = likelihood.compute_coefficients(parameters, mode)
        information = compute_working_information(likelihood, parameters, coefs)
        is_deficient = search.start.is_rank_deficient
        is_on_boundary = selected.is_on_boundary | ~self._is_interior(parameters.dispersion)
        status = compute_status(is_deficient, state.has_converged(TOLERANCE), is_on_boundary)
        is_separated = self._is_separated(coefs, information) & ~is_deficient
        return WorkingSolution(
            coefs,
            selected,
            information.edf,
            jnp.asarray(likelihood.get_scale(parameters.dispersion), float),
            parameters.dispersion,
            likelihood.to_loglik(value),
            jnp.where(is_separated, Status.SEPARATED, status),
            points.astype(jnp.int32),
        )

    def get_free_mask(self, solution: WorkingSolution) -> Array:
        is_estimated = self._is_interior(solution.dispersion) & (self.family.dispersion is not None)
        is_fixed_effect = self.model.null_padding == 0
        return jnp.concatenate([solution.selected.is_free, is_estimated[None], is_fixed_effect])

    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> _Context:
        likelihood, parameters = (
            self._build_likelihood(),
            lax.stop_gradient(self._get_parameters(solution)),
        )
        mode = likelihood.recover_mode(parameters, solution.coefs)
        unit = StartingValues.from_likelihood(lax.stop_gradient(likelihood)).predictor_unit
        points = self._get_quadrature_points(solution)
        return _Context(likelihood, parameters.fixed_effects, mode, unit, points)

    def apply_unknowns(
        self, context: _Context, dispersion: Array, changes: Array
    ) -> tuple[_Context, Array]:
        fixed_effects = context.fixed_effects + context.predictor_unit * changes[1:]
        return context._replace(fixed_effects=fixed_effects), dispersion * jnp.exp(changes[0])

    def compute_equations(self, context: _Context, params: Array, dispersion: Array) -> Array:
        parameters = MarginalParameters(context.fixed_effects, params, dispersion)
        gradient = jax.grad(context.likelihood.compute_objective)(
            parameters, context.mode, self._build_quadrature(context.quadrature_points)
        )
        per_log_dispersion = gradient.dispersion[None] * dispersion
        per_unit = gradient.fixed_effects * context.predictor_unit
        return jnp.concatenate([gradient.params, per_log_dispersion, per_unit])

    def rebuild_solution(
        self, context: _Context, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution:
        likelihood, fixed_effects, mode, _, points = context
        parameters = MarginalParameters(fixed_effects, selected.params, dispersion)
        value = likelihood.compute_objective(parameters, mode, self._build_quadrature(points))
        mode = likelihood.attach_mode_jvp(parameters, mode)
        coefs = likelihood.compute_coefficients(parameters, mode)
        return WorkingSolution(
            coefs,
            selected,
            compute_working_information(likelihood, parameters, coefs).edf,
            jnp.asarray(likelihood.get_scale(dispersion), float),
            dispersion,
            likelihood.to_loglik(value),
            status,
            points,
        )

    def linearize(self, solution: WorkingSolution) -> Observations:
        data = LikelihoodData(self.family, self.model, self.rows, solution.dispersion)
        return data.linearize(self.model.design.matvec(solution.coefs))

    def compute_precision_correction(self, solution: WorkingSolution) -> Gram:
        """The fixed effects' covariance is their block of the inverse Hessian, as in glmer.

        The working problem's is smaller, since it treats the weights and the variances as known.
        """
        likelihood, model = self._build_likelihood(), self.model
        parameters = self._get_parameters(solution)
        precision = solution.scale * compute_fixed_effect_precision(
            likelihood,
            parameters,
            solution.coefs,
            self.get_free_mask(solution),
            self._build_quadrature(self._get_quadrature_points(solution)),
        )
        precision += jnp.diag(model.null_padding)
        working = compute_working_information(likelihood, parameters, solution.coefs).covariance
        is_maximum = solution.status < Status.NOT_CONVERGED
        is_maximum &= jnp.isfinite(invert(lax.stop_gradient(precision)).logdet)
        correction = jnp.where(is_maximum, precision - invert(working).inverse, 0)
        gram = jax.eval_shape(model.design.compute_gram, self.rows.y)
        selector = model.null_selector[: len(gram.dense)]
        return Gram(selector @ correction @ selector.T)

    def compute_profile(self, solution: WorkingSolution, params: Array, dispersion: Array) -> Array:
        """Minus the log-likelihood at the best fixed effects, with first derivatives only."""
        likelihood, constants = self._build_likelihood(), lax.stop_gradient(params)
        fixed = FixedParameters(*jnp.split(constants, [self.model.penalty_count]))
        search = MarginalSearch.from_likelihood(likelihood, fixed, lax.stop_gradient(dispersion))
        # Without the fitted random effects, the fitted fixed effects may give an impossible mean.
        coefs = solution.coefs if self.family.can_leave_range else None
        state = search.initialize_state(
            self._select_fixed_effects(solution.coefs),
            None,
            likelihood.initialize_mode(constants, coefs),
        )
        quadrature = self._build_quadrature(self._get_quadrature_points(solution))
        x, optimum, _, _, mode = search.minimize(state, quadrature, PROFILE_TOLERANCE).point
        parameters = MarginalParameters(search.to_parameters(x).fixed_effects, params, dispersion)
        value = search.likelihood.compute_objective(parameters, mode, quadrature)
        return jnp.where(optimum < jnp.inf, -likelihood.to_loglik(value), jnp.inf)

    def _get_parameters(self, solution: WorkingSolution) -> MarginalParameters:
        fixed_effects = self._select_fixed_effects(solution.coefs)
        return MarginalParameters(fixed_effects, solution.selected.params, solution.dispersion)

    def _build_likelihood(self) -> MarginalLikelihood:
        model = self.model
        implementation = OneFactorLikelihood if model.has_one_factor else SeveralFactorLikelihood
        return implementation(
            self.family, model, self.rows, model.design.multiply(model.null_selector)
        )

    def _get_quadrature_points(self, solution: WorkingSolution) -> Array:
        return jnp.asarray(self.options.quadrature_points or solution.quadrature_points, jnp.int32)

    def _build_quadrature(self, points: Array) -> Quadrature | None:
        """The rule of the options or, if they leave the choice to the data, that of `points`."""
        count, groups = self.options.quadrature_points, self.model.design.groups
        if count == 1:
            return None
        assert groups is not None
        if count is not None:
            return Quadrature.from_point_counts((count,), groups.width)
        quadrature = Quadrature.from_point_counts((AUTOMATIC_POINTS,), 1)
        return quadrature._replace(stop=jnp.where(points > 1, AUTOMATIC_POINTS, 0))

    def _select_fixed_effects(self, coefs: Coefficients) -> Array:
        return coefs.dense @ self.model.null_selector

    def _is_interior(self, dispersion: Array) -> Array:
        lower, upper = get_log_dispersion_bounds(self.family, self.rows)
        return (jnp.log(dispersion) > lower + 1e-9) & (jnp.log(dispersion) < upper - 1e-9)

    def _is_separated(self, coefs: Coefficients, information: WorkingInformation) -> Array:
        """Whether the likelihood has become flat while some fixed effect was still moving."""
        family, model, rows = self.family, self.model, self.rows
        mean_weight = jnp.sum(rows.total_weights) / jnp.sum(rows.counts)
        variances = invert(information.fixed_gram + jnp.diag(model.null_padding)).inverse_diagonal
        variance = jnp.max(variances - model.null_padding, initial=0)
        is_flat = ~(variance * jnp.minimum(mean_weight, 1) < SEPARATED_VARIANCE)
        eta = add_offset(model, model.design.matvec(coefs))
        return (is_flat & family.can_separate) | family.is_perfectly_separated(rows, eta)

    def _run_optimizer(
        self, search: MarginalSearch, state: SearchState, quadrature: Quadrature | None
    ) -> SearchState:
        """The state at the optimum of an optax optimizer, which the search then verifies."""

        def compute_objective(x: Array) -> Array:
            likelihood, parameters = search.likelihood, search.to_parameters(x)
            constants = lax.stop_gradient(parameters)
            mode, _ = likelihood.solve_mode(constants, state.point.inner, EXACT_MODE_TOLERANCE)
            return likelihood.compute_objective(parameters, mode, quadrature)

        start = state.point.x + state.step
        optimum = minimize_locally(compute_objective, search.box, start, self.options.optimizer)
        return state._replace(step=optimum.x - state.point.x)
