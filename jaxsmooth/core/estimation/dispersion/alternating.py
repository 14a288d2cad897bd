"""The solver that alternates a weighted fit of the mean with a scoring step for log σ.

For Gaussian errors its fixed point maximizes the REML or ML likelihood in which the mean's
coefficients are integrated out, as in nlme. The weights have the geometric mean of the prior
weights, so λ, θ and `sigma` keep the meaning that they have under constant noise.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import compute_edf_and_rss
from jaxsmooth.core.estimation.dispersion.acceleration import AndersonHistory
from jaxsmooth.core.estimation.dispersion.scoring import (
    GAUSSIAN_SCORE,
    SquareScore,
    WorkingProblem,
    compute_leverage,
)
from jaxsmooth.core.estimation.gaussian import GaussianSolver
from jaxsmooth.core.estimation.log_sigma import DispersionSolution, reweight_rows
from jaxsmooth.core.estimation.search_space import FixedParameters, SearchSpace, SelectedParameters
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution, compute_status
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.penalties import build_penalty_matrix
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.optimization.newton import (
    Box,
    NewtonPoint,
    Objective,
    compute_derivatives,
    compute_newton_step,
)
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.core.random_effects.factors import RandomFactors

MAX_PASSES = 200
MAX_LOG_SIGMA_STEP = 2.0
SEARCH_METRIC = 0.1  # the information about a search coordinate that the acceleration assumes
GRID_SIZE = 8
# Each is a squared step of the fit, in standard errors.
TOLERANCE = 1e-14
MAX_ACCELERATED_CHANGE = 3.0
STALL_THRESHOLD = 0.5  # smaller steps that have stopped shrinking also end the loop
MAX_STALLS = 10
MIN_VARIANCE_RATIO = 1e-10  # to the mean variance; it bounds the weights of noise-free rows


class Progress(NamedTuple):
    """The convergence of a loop. Each change is a squared step of the fit, in standard errors."""

    change: Array
    min_change: Array
    stall_count: Array  # passes since `min_change`
    pass_count: Array

    @classmethod
    def initialize(cls) -> "Progress":
        infinity, zero = jnp.array(jnp.inf, float), jnp.array(0)
        return cls(infinity, infinity, zero, zero)

    @property
    def has_converged(self) -> Array:
        """A stall is rounding error, or a jump of the Huber scale that leaves no exact solution."""
        has_stalled = (self.stall_count >= MAX_STALLS) & (self.change < STALL_THRESHOLD)
        return (self.change < TOLERANCE) | has_stalled

    @property
    def should_continue(self) -> Array:
        return ~self.has_converged & (self.pass_count < MAX_PASSES) & ~jnp.isnan(self.change)

    @property
    def relaxation(self) -> Array:
        """The fraction of a step to take. It decreases while the steps do not, to break a cycle."""
        return 1 / (1 + jnp.maximum(self.stall_count - 4, 0) / 4)

    def record_change(self, change: Array) -> "Progress":
        has_progressed = change < 0.9 * self.min_change
        return Progress(
            change,
            jnp.where(has_progressed, change, self.min_change),
            jnp.where(has_progressed, 0, self.stall_count + 1),
            self.pass_count + 1,
        )


def take_newton_step(criterion: Objective, x: Array, box: Box) -> Array:
    """One step from `x`. The criterion changes in each pass, so more would gain nothing."""
    if len(x) == 0:
        return x
    step, _ = compute_newton_step(NewtonPoint(x, *compute_derivatives(criterion, x)), box, 1.0)
    return jnp.clip(x + jnp.nan_to_num(step), *box)


class Context(NamedTuple):
    solution: WorkingSolution
    log_sigma: DispersionSolution
    space: SearchSpace


class _LoopState(NamedTuple):
    solution: WorkingSolution  # of the mean
    log_sigma: DispersionSolution
    x: Array
    progress: Progress
    history: AndersonHistory


class AlternatingSolver(Solver):
    """The further unknowns are the mean solver's, and log σ's coefficients and log λ."""

    mean_solver_class: ClassVar[type[Solver]] = GaussianSolver
    score: ClassVar[SquareScore] = GAUSSIAN_SCORE

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        inputs = inputs._replace(group_class_codes=None)
        space, design = self.build_dispersion_space(inputs.fixed), self.dispersion_model.design
        fit_mean = jax.jit(lambda solver: solver.optimize(inputs))

        def start_scoring(state: _LoopState, problem: WorkingProblem) -> tuple[Array, Array]:
            grid = space.build_grid(GRID_SIZE)
            evidence = problem.compute_evidence(jax.vmap(space.to_parameters)(grid))
            x = jnp.clip(grid[jnp.maximum(jnp.argmax(evidence), 1)], *space.box)
            return x, self.should_model_dispersion(state.solution, jnp.max(evidence))

        def run_pass(state: _LoopState) -> _LoopState:
            log_sigma, is_first = state.log_sigma, state.progress.pass_count == 0
            solution = fit_mean(self.build_mean_solver(log_sigma))
            log_unit = self.compute_log_unit(solution, log_sigma)
            log_sigma = log_sigma._replace(
                log_unit=jnp.where(is_first, log_unit, log_sigma.log_unit)
            )
            problem = self.build_working_problem(solution, log_sigma)
            x, is_active = lax.cond(
                is_first,
                lambda: start_scoring(state._replace(solution=solution), problem),
                lambda: (state.x, log_sigma.is_active),
            )
            next_x = take_newton_step(
                lambda x: problem.compute_criterion(space.to_parameters(x)), x, space.box
            )
            coefs, gram = log_sigma.coefs.dense, problem.factor.products.gram.dense
            step = problem.factor.compute_coefficients(space.to_parameters(next_x)).dense - coefs
            step = jnp.where(is_active, step, 0)
            change = step @ gram @ step
            step *= self.limit_step(design.matvec(Coefficients(step)))
            current, progress = jnp.append(coefs, x), state.progress.record_change(change)
            point, history = state.history.extrapolate(
                current,
                current + progress.relaxation * jnp.append(step, next_x - x),
                block_diag(gram, SEARCH_METRIC * jnp.eye(space.size)),
                (change > MAX_ACCELERATED_CHANGE) | (change > 2 * state.progress.change),
            )
            coefs, x = jnp.split(point, [len(coefs)])
            # The last pass keeps the coefficients that weighted `solution`, and x on its bound.
            coefs = jnp.where(progress.should_continue, coefs, log_sigma.coefs.dense)
            x = jnp.where(progress.should_continue, jnp.clip(x, *space.box), next_x)
            log_sigma = self.replace_coefficients(log_sigma, coefs)._replace(is_active=is_active)
            return _LoopState(solution, log_sigma, x, progress, history)

        log_sigma = self.initialize_log_sigma(space)
        shapes = jax.eval_shape(fit_mean, self.build_mean_solver(log_sigma))
        solution = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        history = AndersonHistory.initialize(len(log_sigma.coefs.dense) + space.size)
        state = lax.while_loop(
            lambda state: state.progress.should_continue,
            run_pass,
            _LoopState(solution, log_sigma, jnp.zeros(space.size), Progress.initialize(), history),
        )
        log_sigma = state.log_sigma._replace(selected=space.finalize_parameters(state.x))
        return self.complete_solution(state.solution, log_sigma, state.progress.has_converged)

    def get_free_mask(self, solution: WorkingSolution) -> Array:
        log_sigma = _get_log_sigma(solution)
        is_free = jnp.append(jnp.ones_like(log_sigma.coefs.dense, bool), log_sigma.selected.is_free)
        mean_mask = self.build_mean_solver(log_sigma).get_free_mask(solution)
        return jnp.append(mean_mask, is_free & log_sigma.is_active)

    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> Context:
        return Context(solution._replace(log_sigma=None), _get_log_sigma(solution), space)

    def apply_unknowns(
        self, context: Context, dispersion: Array, changes: Array
    ) -> tuple[Context, Array]:
        log_sigma = context.log_sigma
        coefs, params = log_sigma.coefs.dense, log_sigma.selected.params
        stop = len(changes) - len(params)
        start = stop - len(coefs)
        selected = log_sigma.selected._replace(params=params + changes[stop:])
        log_sigma = self.replace_coefficients(log_sigma, coefs + changes[start:stop])
        context = context._replace(log_sigma=log_sigma._replace(selected=selected))
        return super().apply_unknowns(context, dispersion, changes[:start])

    def compute_equations(self, context: Context, params: Array, dispersion: Array) -> Array:
        log_sigma, model = context.log_sigma, self.dispersion_model
        selected = context.solution.selected._replace(params=params)
        solution = self.rebuild_mean(context, selected, dispersion)
        problem = self.build_working_problem(solution, log_sigma)
        errors = self.compute_eta(log_sigma.coefs) - problem.rows.y
        penalty = build_penalty_matrix(model.penalty, jnp.exp(log_sigma.selected.params))
        gradient = model.design.rmatvec(problem.rows.total_weights * errors).dense
        mean, smoothing = self.compute_criterion_gradients(context, solution, problem)
        return jnp.concatenate([mean, gradient + penalty @ log_sigma.coefs.dense, smoothing])

    def rebuild_solution(
        self, context: Context, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution:
        solution = self.rebuild_mean(context, selected, dispersion)._replace(status=status)
        return self.complete_solution(solution, context.log_sigma, jnp.array(True))

    def linearize(self, solution: WorkingSolution) -> Observations:
        return self.build_mean_solver(solution.log_sigma).linearize(solution)

    @property
    def dispersion_model(self) -> WorkingModel:
        """Without a formula for log σ, it has the mean's columns and penalties, but no groups."""
        design = replace(self.model.design, groups=None)
        return self.model.dispersion or replace(
            self.model,
            design=design,
            offset=None,
            band=None,
            group_multiplicities=None,
            random=RandomFactors(),
        )

    def should_model_dispersion(self, solution: WorkingSolution, evidence: Array) -> Array:
        """Whether to go on from the fit with constant noise, given `compute_evidence`'s maximum."""
        return solution.status < Status.RANK_DEFICIENT

    def compute_leverage(self, solution: WorkingSolution, solver: Solver) -> Array:
        """The fraction of each row's error variance that the mean's fit removes."""
        rows, is_ml = solver.linearize(solution), self.options.method == "ml"
        return compute_leverage(solver.model, rows, solution.selected.params, is_ml)

    def compute_criterion_gradients(
        self, context: Context, solution: WorkingSolution, problem: WorkingProblem
    ) -> tuple[Array, Array]:
        """The mean solver's equations, and those of log σ's smoothing parameters."""
        solver, mean_context = self._prepare_mean(context)
        return (
            solver.compute_equations(mean_context, solution.selected.params, solution.dispersion),
            jax.grad(problem.compute_criterion)(context.log_sigma.selected.params),
        )

    def estimate_scale(
        self, solution: WorkingSolution, log_sigma: DispersionSolution
    ) -> WorkingSolution:
        """`solution` with the variance of a row whose η is at the center."""
        scale = jnp.exp(2 * (log_sigma.log_unit + log_sigma.center))
        return solution._replace(scale=scale, dispersion=scale)

    def build_mean_solver(self, log_sigma: DispersionSolution | None) -> Solver:
        rows = reweight_rows(self.model, self.rows, log_sigma)
        model = replace(self.model, dispersion=None)
        return self.mean_solver_class(self.family, model, rows, self.options)

    def build_dispersion_space(self, fixed: FixedParameters) -> SearchSpace:
        rows = self.rows._replace(weights=jnp.full_like(self.rows.y, self.score.information))
        is_padding = fixed.is_padding if self.model.dispersion is None else None
        return SearchSpace.from_model(
            self.dispersion_model,
            Totals.from_observations(rows),
            FixedParameters(is_padding=is_padding),
        )

    def initialize_log_sigma(self, space: SearchSpace) -> DispersionSolution:
        size, zero = len(self.dispersion_model.null_selector), jnp.zeros(())
        selected = space.finalize_parameters(jnp.ones(space.size))
        covariance = None if self.model.dispersion is None else jnp.zeros((size, size))
        coefs = Coefficients(jnp.zeros(size))
        initial = DispersionSolution(coefs, selected, zero, zero, zero, jnp.array(True), covariance)
        return self.replace_coefficients(initial, coefs.dense)

    def replace_coefficients(
        self, log_sigma: DispersionSolution, dense: Array
    ) -> DispersionSolution:
        coefs, counts = Coefficients(dense), self.rows.counts
        center = counts @ self.compute_eta(coefs) / jnp.sum(counts)
        return log_sigma._replace(coefs=coefs, center=center)

    def compute_eta(self, coefs: Coefficients) -> Array:
        model = self.dispersion_model
        return add_offset(model, model.design.matvec(coefs))

    def compute_log_unit(self, solution: WorkingSolution, log_sigma: DispersionSolution) -> Array:
        """The `log_unit` at which `log_sigma` gives the σ of the mean's fit, `solution`."""
        sigma = self.family.get_sigma(solution.scale, solution.dispersion)
        return jnp.log(jnp.where(sigma > 0, sigma, 1)) - log_sigma.center

    def compute_precisions(self, log_sigma: DispersionSolution) -> Array:
        """The reciprocal of each row's error variance."""
        weights = reweight_rows(self.model, self.rows, log_sigma).weights
        return weights * jnp.exp(-2 * (log_sigma.log_unit + log_sigma.center))

    def compute_errors(
        self, coefs: Coefficients, log_sigma: DispersionSolution
    ) -> tuple[Array, Array]:
        """The residuals, and their standardized squares, which have a positive lower bound."""
        (y, weights, counts), precisions = self.rows, self.compute_precisions(log_sigma)
        residuals = y - add_offset(self.model, self.model.design.matvec(coefs))
        mean_variance = counts @ (weights / precisions) / jnp.sum(counts)
        floor = MIN_VARIANCE_RATIO * mean_variance / weights + 1e-28 * y**2 + 1e-80
        return residuals, precisions * (residuals**2 + floor)

    def limit_step(self, eta_step: Array) -> Array:
        """The fraction of a step that moves no present row's log σ by more than the limit."""
        length = jnp.max(jnp.where(self.rows.counts > 0, jnp.abs(eta_step), 0))
        return MAX_LOG_SIGMA_STEP / jnp.maximum(length, MAX_LOG_SIGMA_STEP)

    def build_working_problem(
        self, solution: WorkingSolution, log_sigma: DispersionSolution
    ) -> WorkingProblem:
        _, squares = self.compute_errors(solution.coefs, log_sigma)
        leverage = self.compute_leverage(solution, self.build_mean_solver(log_sigma))
        eta = self.compute_eta(log_sigma.coefs)
        rows = self.score.build_working_rows(eta, squares, leverage, self.rows.counts)
        return WorkingProblem.from_rows(self.dispersion_model, rows)

    def rebuild_mean(
        self, context: Context, selected: SelectedParameters, dispersion: Array
    ) -> WorkingSolution:
        solver, mean_context = self._prepare_mean(context)
        return solver.rebuild_solution(mean_context, selected, dispersion, context.solution.status)

    def complete_solution(
        self, solution: WorkingSolution, log_sigma: DispersionSolution, converged: Array
    ) -> WorkingSolution:
        """The mean's fit with `log_sigma`, whose edf and covariance are computed here."""
        params = log_sigma.selected.params
        factor = self.build_working_problem(solution, log_sigma).factor
        edf = jnp.where(log_sigma.is_active, compute_edf_and_rss(factor, params)[0], 1)
        log_sigma = log_sigma._replace(edf=edf)
        if not log_sigma.shares_mean_columns:
            log_sigma = log_sigma._replace(covariance=factor.compute_inverse(params).dense)
        is_on_boundary = log_sigma.selected.is_on_boundary & (not log_sigma.shares_mean_columns)
        status = compute_status(jnp.array(False), converged, is_on_boundary)
        solution = solution._replace(status=jnp.maximum(solution.status, status))
        return self.estimate_scale(solution, log_sigma)._replace(log_sigma=log_sigma)

    def _prepare_mean(self, context: Context) -> tuple[Solver, Any]:
        solver = self.build_mean_solver(context.log_sigma)
        return solver, solver.prepare_equations(context.solution, context.space)


def _get_log_sigma(solution: WorkingSolution) -> DispersionSolution:
    assert solution.log_sigma is not None
    return solution.log_sigma
