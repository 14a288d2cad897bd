"""The solver for Huber's loss, with a scale and a λ that outliers cannot move.

The coefficients minimize Σ 2s²ρ(√w·r/s) plus the penalty, and s is the robust scale of their
residuals. λ is the Gaussian criterion's choice on the pseudo-data η + s·ψ/(κ√w), with weights κw,
where κ = P(|Z| < t) is the mean of ψ′. The Gaussian fit to those data is the robust fit itself
(Oh, Nychka and Lee, 2007).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import (
    compute_criterion_gradient,
    compute_edf_and_rss,
    compute_gaussian_criterion,
)
from jaxsmooth.core.estimation.search import (
    limit_interpolation,
    search_parameters,
    serialize_batch_if_dense,
)
from jaxsmooth.core.estimation.search_space import SearchSpace, SelectedParameters
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution, compute_status
from jaxsmooth.core.estimation.working_problem import add_offset, attach_mode_jvp
from jaxsmooth.core.factorizations.base import FactorizationRequest
from jaxsmooth.core.factorizations.dense import (
    DenseFactorization,
    build_dense_factorization,
    compute_invertible_gram,
)
from jaxsmooth.core.factorizations.selector import prepare_factorization
from jaxsmooth.core.families.base import QuadraticLoss
from jaxsmooth.core.families.huber import Huber
from jaxsmooth.core.model.cross_products import CrossProducts, Totals
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.huber import compute_robust_scale, compute_weighted_median, huber_psi
from jaxsmooth.core.numerics.huber_solver import (
    HuberStart,
    NewtonSystem,
    compute_initial_scale,
    solve_huber,
)
from jaxsmooth.core.numerics.optimization.damping import DampingState
from jaxsmooth.core.random_effects.residuals import IndependentResiduals

MAX_PASSES = 200
MAX_EXTRAPOLATION = 5.0
SOLVER_RESOLUTION = 1e-11  # of a residual, relative to the centered fit


class RobustData(NamedTuple):
    """A model's data, and a value of the robust scale."""

    family: Huber
    model: WorkingModel
    rows: Observations
    scale: Array

    def compute_residuals(self, eta: Array) -> Array:
        errors = self.rows.y - add_offset(self.model, eta)
        return IndependentResiduals.from_observations(self.rows).whiten(errors)

    def expand_loss(self, eta: Array) -> QuadraticLoss:
        """The loss's score and true curvature. Its value is not needed."""
        (family, model, rows, scale), residuals = self, self.compute_residuals(eta)
        threshold = family.t * family.replace_zero_scale(rows, add_offset(model, eta), scale)
        is_inlier = jnp.abs(residuals) <= threshold
        clipped = jnp.where(is_inlier, residuals, jnp.sign(residuals) * family.t * scale)
        score = rows.counts * jnp.sqrt(rows.weights) * clipped
        return QuadraticLoss(0 * score, score, rows.total_weights * is_inlier)

    def build_pseudo_data(self, eta: Array) -> Observations:
        (family, model, rows, scale), probability = self, self.family.inlier_probability
        clipped = huber_psi(self.compute_residuals(eta), family.t * scale)
        y = add_offset(model, eta) + clipped / (probability * jnp.sqrt(rows.weights))
        return Observations(y, probability * rows.weights, rows.counts)

    def build_solution(
        self, method: str, eta: Array, selected: SelectedParameters, status: Array
    ) -> WorkingSolution:
        (family, model, rows, scale), params = self, selected.params
        pseudo_data = self.build_pseudo_data(eta)
        factor, _ = build_dense_factorization(model, pseudo_data)
        edf, rss = compute_edf_and_rss(factor, params)
        variance = family.estimate_scale(rows, lambda: add_offset(model, eta), rss, edf, scale)
        totals = Totals.from_observations(pseudo_data)
        loglik = -compute_gaussian_criterion(method, factor, totals, params)
        coefs = factor.compute_coefficients(params)
        return WorkingSolution(coefs, selected, edf, variance, scale, loglik, status)


class _ModelProblem(NamedTuple):
    """A model at fixed λ and θ, as a `HuberProblem` in its flattened coefficients."""

    model: WorkingModel
    params: Array
    y: Array
    root_weights: Array
    counts: Array
    t: Array
    rounding_error: Array  # of `y`, from which the unpenalized part has been subtracted
    unflatten: Callable[[Array], Coefficients]

    def matvec(self, theta: Array) -> Array:
        return self.root_weights * self.model.design.matvec(self.unflatten(theta))

    def rmatvec(self, values: Array) -> Array:
        return ravel_pytree(self.model.design.rmatvec(self.root_weights * values))[0]

    def factorize(self, theta: Array, weights: Array) -> NewtonSystem:
        model, coefs = self.model, self.unflatten(theta)
        gram, _ = compute_invertible_gram(model, self.root_weights**2 * weights)
        # Only the penalized part is solved for anew, so a jitter damps the step without biasing it.
        penalized = ravel_pytree(coefs._replace(dense=coefs.dense * (1 - model.unpenalized)))[0]

        def solve(values: Array) -> Array:
            rhs = self.unflatten(self.rmatvec(values))
            products = CrossProducts(gram, rhs, jnp.ones(()), jnp.zeros_like(coefs.dense))
            return ravel_pytree(
                DenseFactorization(model, products).compute_coefficients(self.params)
            )[0]

        return NewtonSystem(
            solve,
            lambda score: solve(score + weights * self.matvec(penalized)) - penalized,
            lambda step: weights @ self.matvec(step) ** 2,
            lambda step: jnp.zeros(()),
        )

    def compute_resolution(self, theta: Array, initial_scale: Array) -> Array:
        fit_size = _compute_rms(self.matvec(theta), self.counts)
        return SOLVER_RESOLUTION * (fit_size + initial_scale) + self.rounding_error


class _LoopState(NamedTuple):
    x: Array
    theta: Array  # the flattened coefficients, minus the centering ones
    eta: Array
    scale: Array
    damping: DampingState
    inner_converged: Array  # the last search and the last solve
    finished: Array
    pass_count: Array


class RobustSolver(Solver):
    """Each pass selects λ on the pseudo-data, and then solves Huber's equations at that λ."""

    family: Huber

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        model, rows, options, design = self.model, self.rows, self.options, self.model.design
        # The first λ is selected for y clipped about its median, which no outlier's size can move.
        median = compute_weighted_median(rows.y - add_offset(model, 0 * rows.y), rows.counts)
        eta, data = jnp.full(design.n, median), self._with_scale(jnp.ones(()))
        initial_scale = compute_initial_scale(data.compute_residuals(eta), rows.counts)
        pseudo_data = self._with_scale(initial_scale).build_pseudo_data(eta)
        space = SearchSpace.from_model(model, Totals.from_observations(pseudo_data), inputs.fixed)
        request = FactorizationRequest(
            options.method == "loocv", False, space.reference_log_lam, inputs.group_class_codes
        )
        prepared, is_deficient = prepare_factorization(model, pseudo_data.total_weights, request)
        prepared = prepared.with_response(pseudo_data)
        space = limit_interpolation(options.method, prepared, rows, space)

        products = build_dense_factorization(model, pseudo_data)[0].products
        centering, (template, unflatten) = (
            products.centering_coefficients,
            ravel_pytree(products.rhs),
        )
        center, root_weights = design.matvec(Coefficients(centering)), jnp.sqrt(rows.weights)
        center_size = _compute_rms(root_weights * add_offset(model, center), rows.counts)
        arrays = data.compute_residuals(center), root_weights, rows.counts, self.family.t
        search = serialize_batch_if_dense(partial(search_parameters, options), prepared)

        def run_pass(state: _LoopState) -> _LoopState:
            pseudo_data = self._with_scale(state.scale).build_pseudo_data(state.eta)
            factor, is_first = prepared.with_response(pseudo_data, centering), state.pass_count == 0
            explore = state.damping.explore | is_first
            target, search_converged = search(factor, pseudo_data, space, state.x, explore)
            x, damping = state.damping.compute_damped_step(
                state.x, target, space.box, MAX_EXTRAPOLATION
            )

            rounding_error = 1e-15 * center_size + 1e-140
            problem = _ModelProblem(
                model, space.to_parameters(x), *arrays, rounding_error, unflatten
            )
            start = HuberStart(state.theta, state.scale, ~is_first)
            theta, scale, converged = solve_huber(problem, start)
            eta = center + design.matvec(unflatten(theta))
            unit = jnp.where(scale > 0, scale, jnp.inf)
            change = rows.total_weights @ (eta - state.eta) ** 2 / unit**2
            damping, finished = damping.update_convergence(change)
            finished |= (space.size == 0) | ~jnp.isfinite(change)
            converged &= search_converged
            return _LoopState(
                x, theta, eta, scale, damping, converged, finished, state.pass_count + 1
            )

        start = inputs.warm_start.params
        x = space.build_grid(3)[1] if start is None else space.to_search_coordinates(start)
        false, damping = jnp.array(False), DampingState.initialize(len(x))
        theta = jnp.zeros_like(template)
        state = lax.while_loop(
            lambda state: ~state.finished & (state.pass_count < MAX_PASSES),
            run_pass,
            _LoopState(x, theta, eta, initial_scale, damping, false, false, jnp.array(0)),
        )
        selected = space.finalize_parameters(state.x)
        is_on_boundary = selected.is_on_boundary | (state.scale == 0)
        status = compute_status(
            is_deficient, state.finished & state.inner_converged, is_on_boundary
        )
        data = self._with_scale(state.scale)
        return data.build_solution(options.method, state.eta, selected, status)

    def get_free_mask(self, solution: WorkingSolution) -> Array:
        return jnp.append(solution.selected.is_free, True) & (solution.dispersion > 0)

    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> Array:
        return lax.stop_gradient(self.model.design.matvec(solution.coefs))

    def compute_equations(self, context: Array, params: Array, dispersion: Array) -> Array:
        data = self._with_scale(dispersion)
        eta = attach_mode_jvp(RobustData.expand_loss, context, params, data)
        pseudo_data = data.build_pseudo_data(eta)
        factor, _ = build_dense_factorization(self.model, pseudo_data)
        gradient = compute_criterion_gradient(self.options.method, params, (factor, pseudo_data))
        scale = compute_robust_scale(data.compute_residuals(eta), self.rows.counts)
        return jnp.append(gradient, 1 - scale / jnp.where(dispersion > 0, dispersion, 1))

    def rebuild_solution(
        self, context: Array, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution:
        data = self._with_scale(dispersion)
        eta = attach_mode_jvp(RobustData.expand_loss, context, selected.params, data)
        return data.build_solution(self.options.method, eta, selected, status)

    def linearize(self, solution: WorkingSolution) -> Observations:
        eta = self.model.design.matvec(solution.coefs)
        return self._with_scale(solution.dispersion).build_pseudo_data(eta)

    def _with_scale(self, scale: Array) -> RobustData:
        return RobustData(self.family, self.model, self.rows, scale)


def _compute_rms(values: Array, counts: Array) -> Array:
    return jnp.sqrt(counts @ values**2 / jnp.sum(counts))
