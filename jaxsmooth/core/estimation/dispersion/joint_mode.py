"""The solver for smooths without random effects, with the criterion of mgcv's `gaulss`.

The coefficients of the mean and of log σ are at their joint mode. Every λ maximizes the Laplace
approximation there, with the observed Hessian and its cross block (Wood, Pya and Säfken, 2016).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.estimation.dispersion.alternating import (
    AlternatingSolver,
    Context,
    Progress,
    take_newton_step,
)
from jaxsmooth.core.estimation.dispersion.scoring import WorkingProblem
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.estimation.search_space import SearchSpace
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.penalties import build_penalty_matrix
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import crossprod, invert, solve_cholesky
from jaxsmooth.core.numerics.optimization.newton import Box
from jaxsmooth.core.numerics.status import Status

MAX_NEWTON_CHANGE = 10.0  # after a larger squared step, in standard errors, Fisher scoring is used


class _Expansion(NamedTuple):
    """Minus the log-likelihood as a quadratic in both sets of coefficients, less `centering`."""

    models: tuple[WorkingModel, WorkingModel]  # of the mean and of log σ
    log_scale: Array  # the mean's penalty is divided by the scale
    hessian: Array
    rhs: Array
    centering: Array  # the unpenalized coefficients
    logdet_gradient: Array  # of ½·log|hessian + penalty| in the coefficients

    def build_penalty(self, params: Array) -> tuple[Array, Array]:
        """The total penalty and its log-determinant, at the log λ of the mean and then of log σ."""
        mean, dispersion = jnp.split(params, [self.models[0].penalty_count])
        pairs = list(
            zip(self.models, map(jnp.exp, (mean - self.log_scale, dispersion)), strict=True)
        )
        logdets = [model.penalty.compute_logdet(lam, model.unpenalized) for model, lam in pairs]
        return (
            block_diag(*(build_penalty_matrix(model.penalty, lam) for model, lam in pairs)),
            logdets[0] + logdets[1],
        )

    def solve(self, params: Array) -> tuple[Array, Array]:
        """The criterion, whose gradient is exact at the mode, and the next coefficients."""
        penalty, penalty_logdet = self.build_penalty(params)
        solved = solve_cholesky(self.hessian + penalty, jnp.zeros_like(self.rhs), self.rhs)
        value = (solved.logdet - penalty_logdet - solved.quadratic_form) / 2
        return value + self.logdet_gradient @ solved.solution, self.centering + solved.solution

    def invert(self, params: Array) -> Array:
        return invert(self.hessian + self.build_penalty(params)[0]).inverse


class _LoopState(NamedTuple):
    coefs: Array  # of the mean
    log_sigma: DispersionSolution
    x: Array
    is_indefinite: Array  # whether the last pass had an observed Hessian that was not positive
    progress: Progress


class JointModeSolver(AlternatingSolver):
    """Each pass takes one Newton step in the smoothing parameters, and one in the coefficients."""

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        model, size = self.model, len(self.model.null_selector)
        space = SearchSpace.from_model(model, Totals.from_observations(self.rows), inputs.fixed)
        dispersion_space = self.build_dispersion_space(inputs.fixed)
        box = Box(*map(jnp.append, space.box, dispersion_space.box))
        log_sigma = self.initialize_log_sigma(dispersion_space)
        start = self.build_mean_solver(log_sigma).optimize(inputs)
        log_sigma = log_sigma._replace(log_unit=self.compute_log_unit(start, log_sigma))
        columns = self._build_columns()

        def to_parameters(x: Array) -> Array:
            mean, dispersion = jnp.split(x, [space.size])
            return jnp.append(space.to_parameters(mean), dispersion_space.to_parameters(dispersion))

        def run_pass(state: _LoopState) -> _LoopState:
            is_near = state.progress.change < MAX_NEWTON_CHANGE
            uses_newton = is_near & ~state.is_indefinite
            expansion = self._expand(
                columns, state.coefs, state.log_sigma, to_parameters(state.x), uses_newton
            )
            x = take_newton_step(lambda x: expansion.solve(to_parameters(x))[0], state.x, box)
            x += (1 - state.progress.relaxation) * (state.x - x)
            step = expansion.solve(to_parameters(x))[1]
            step -= jnp.append(state.coefs, state.log_sigma.coefs.dense)
            is_finite = jnp.isfinite(jnp.sum(step))
            step = jnp.where(is_finite, step, 0)
            eta_step = columns[1] @ step[size:]
            change = step[:size] @ expansion.hessian[:size, :size] @ step[:size]
            change += 2 * self.rows.counts @ eta_step**2
            step *= self.limit_step(eta_step) * state.progress.relaxation
            # Only a pass with the observed Hessian can end the loop.
            change = jnp.where(uses_newton & is_finite, change, jnp.maximum(change, 1))
            return _LoopState(
                state.coefs + step[:size],
                self.replace_coefficients(
                    state.log_sigma, state.log_sigma.coefs.dense + step[size:]
                ),
                jnp.where(is_finite, x, state.x),
                ~is_finite,
                state.progress.record_change(change),
            )

        x = space.to_search_coordinates(start.selected.params)
        x = jnp.clip(jnp.append(x, dispersion_space.build_grid(3)[1]), *box)
        state = lax.while_loop(
            lambda state: state.progress.should_continue & (start.status < Status.RANK_DEFICIENT),
            run_pass,
            _LoopState(start.coefs.dense, log_sigma, x, jnp.array(False), Progress.initialize()),
        )
        selected = space.finalize_parameters(state.x[: space.size])
        log_sigma = state.log_sigma._replace(
            selected=dispersion_space.finalize_parameters(state.x[space.size :])
        )
        status = jnp.where(selected.is_on_boundary, Status.BOUNDARY, Status.CONVERGED)
        status = jnp.where(start.status < Status.RANK_DEFICIENT, status, start.status)
        start = start._replace(coefs=Coefficients(state.coefs), status=status.astype(jnp.int32))
        solution = self.rebuild_mean(Context(start, log_sigma, space), selected, start.dispersion)
        return self.complete_solution(solution, log_sigma, state.progress.has_converged)

    def compute_leverage(self, solution: WorkingSolution, solver: Solver) -> Array:
        """The joint mode makes no correction for the mean's degrees of freedom."""
        return jnp.zeros_like(self.rows.y)

    def compute_criterion_gradients(
        self, context: Context, solution: WorkingSolution, problem: WorkingProblem
    ) -> tuple[Array, Array]:
        expansion, params = self._expand_at(solution, context.log_sigma)
        gradient = jax.grad(lambda params: expansion.solve(params)[0])(params)
        return gradient[: self.model.penalty_count], gradient[self.model.penalty_count :]

    def compute_precision_correction(self, solution: WorkingSolution) -> Gram:
        """The information about the mean that the estimation of log σ removes."""
        assert solution.log_sigma is not None
        expansion, params = self._expand_at(solution, solution.log_sigma)
        matrix, size = (
            expansion.hessian + expansion.build_penalty(params)[0],
            len(solution.coefs[0]),
        )
        cross = matrix[:size, size:]
        return Gram(-solution.scale * cross @ invert(matrix[size:, size:]).inverse @ cross.T)

    def _build_columns(self) -> tuple[Array, Array]:
        return self.model.design.to_matrix(), self.dispersion_model.design.to_matrix()

    def _expand_at(
        self, solution: WorkingSolution, log_sigma: DispersionSolution
    ) -> tuple[_Expansion, Array]:
        params = jnp.append(solution.selected.params, log_sigma.selected.params)
        arguments = solution.coefs.dense, log_sigma, params, jnp.array(True)
        return self._expand(self._build_columns(), *arguments), params

    def _expand(
        self,
        columns: tuple[Array, Array],
        coefs: Array,
        log_sigma: DispersionSolution,
        params: Array,
        is_observed: Array,
    ) -> _Expansion:
        """The expansion with the observed Hessian, or else with the expected one."""
        (left, right), counts, size = columns, self.rows.counts, len(coefs)
        residuals, squares = self.compute_errors(Coefficients(coefs), log_sigma)
        precisions = counts * self.compute_precisions(log_sigma)
        score = precisions * residuals
        cross_weights = 2 * score * is_observed
        dispersion_weights = 2 * counts * jnp.where(is_observed, squares, 1)
        cross = crossprod(left, cross_weights[:, None] * right)
        hessian = jnp.block(
            [
                [crossprod(left, precisions[:, None] * left), cross],
                [cross.T, crossprod(right, dispersion_weights[:, None] * right)],
            ]
        )
        models = self.model, self.dispersion_model
        both = jnp.append(coefs, log_sigma.coefs.dense)
        centering = both * jnp.concatenate([model.unpenalized for model in models])
        rhs = hessian @ (both - centering) + jnp.append(
            score @ left, counts * (squares - 1) @ right
        )
        log_scale = 2 * (log_sigma.log_unit + log_sigma.center)
        expansion = _Expansion(models, log_scale, hessian, rhs, centering, jnp.zeros_like(rhs))

        # The covariances of each row's mean and log σ. Each weight is proportional to σ⁻².
        inverse = expansion.invert(params)
        mean_variances = jnp.sum(left @ inverse[:size, :size] * left, axis=1)
        covariances = jnp.sum(left @ inverse[:size, size:] * right, axis=1)
        variances = jnp.sum(right @ inverse[size:, size:] * right, axis=1)
        by_mean = 2 * (covariances * precisions + variances * score)
        by_log_sigma = mean_variances * precisions + 2 * covariances * cross_weights
        by_log_sigma += variances * dispersion_weights
        gradient = -jnp.append(by_mean @ left, by_log_sigma @ right)
        return expansion._replace(logdet_gradient=is_observed * gradient)
