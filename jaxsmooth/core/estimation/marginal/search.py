"""The search over the fixed effects, the variances and the dispersion.

A point x holds the fixed effects in units of η, the coordinates of a `SearchSpace`, and the log
dispersion if that is estimated.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.laplace import get_max_log_dispersion
from jaxsmooth.core.estimation.marginal.likelihood import (
    MarginalLikelihood,
    MarginalParameters,
    Mode,
)
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.estimation.marginal.quasi_newton import (
    MAX_EVALUATIONS,
    Evaluation,
    SearchState,
    minimize_with_bfgs,
)
from jaxsmooth.core.estimation.search_space import FixedParameters, SearchSpace
from jaxsmooth.core.estimation.working_problem import build_working_factorization
from jaxsmooth.core.families.base import Family, QuadraticLoss
from jaxsmooth.core.model.cross_products import Totals, fit_unpenalized_columns
from jaxsmooth.core.numerics.linalg import crossprod, invert
from jaxsmooth.core.numerics.optimization.newton import Box

TOLERANCE = 1e-11  # on the squared Newton decrement: an error of at most 3e-6 standard errors
# The mode's error is the square of its last step, and so vanishes as the search converges.
MODE_TOLERANCE = 0.1
INITIAL_VARIANCE_COORDINATE, INITIAL_THETA = 1.8, 0.5
MIN_CURVATURE = 0.25  # of a variance's coordinate
NO_BOUND = 1e100  # finite, so that the step limit does not grow with the coordinate
MIN_SCALE = 1e-20  # at unit weight; an exact fit has no maximum


def get_log_dispersion_bounds(family: Family, rows: Observations) -> tuple[Array | float, Array]:
    mean_weight = jnp.sum(rows.total_weights) / jnp.sum(rows.counts)
    log_unit = jnp.log(mean_weight) + family.compute_log_deviance_unit(rows)
    lower = jnp.log(MIN_SCALE) + log_unit if family.has_scale else -NO_BOUND
    return lower, jnp.minimum(get_max_log_dispersion(family, rows), NO_BOUND)


class WorkingInformation(NamedTuple):
    """The weighted least-squares problem in all coefficients at some fit, at unit scale."""

    covariance: Array  # (M, M) of the fixed effects, with 1 on the diagonal for padding
    fixed_gram: Array  # (M, M): X'WX
    logdet_gradient: Array  # in log λ and θ
    edf: Array


@jax.jit
def compute_working_information(
    likelihood: MarginalLikelihood, parameters: MarginalParameters, coefs: Coefficients
) -> WorkingInformation:
    model, params = likelihood.model, parameters.params
    eta = model.design.matvec(coefs)
    weights = likelihood.build_data(parameters.dispersion).compute_fisher_weights(eta)
    zeros = jnp.zeros_like(eta)
    factor = build_working_factorization(model, zeros, QuadraticLoss(zeros, zeros, weights))

    def compute_logdet(gram: Gram, params: Array) -> Array:
        return factor.with_gram(gram).summarize(params).logdet

    inverse, gradient = jax.grad(compute_logdet, (0, 1))(factor.products.gram, params)
    selector = model.null_selector[: len(inverse.dense)]
    return WorkingInformation(
        selector.T @ inverse.dense @ selector + jnp.diag(model.null_padding),
        selector.T @ factor.products.gram.dense @ selector,
        gradient,
        model.nullity - gradient @ model.random.compute_scaling_direction(params),
    )


class StartingValues(NamedTuple):
    """One IRLS step of the model without random effects, and the units that it implies."""

    fixed_effects: Array
    constant_fixed_effects: Array  # those of a constant mean, which is in range under any link
    dispersion: Array
    totals: Totals  # of the working weights
    predictor_unit: Array  # a typical change in η
    rounding_error: Array  # of the objective
    is_rank_deficient: Array

    @classmethod
    def from_likelihood(cls, likelihood: MarginalLikelihood) -> "StartingValues":
        family, model, rows = likelihood.family, likelihood.model, likelihood.rows
        columns, n = likelihood.fixed_columns, jnp.sum(rows.counts)
        offset = 0.0 if model.offset is None else model.offset
        dispersion, eta = (
            jnp.exp(family.initialize_log_dispersion(rows)),
            family.initialize_predictor(rows),
        )
        data = likelihood.build_data(dispersion)
        expansion = data.expand_loss(eta - offset, in_search=True)
        weights = family.compute_positive_weights(expansion, rows, dispersion)
        if family.has_scale:
            dispersion = jnp.sum(data.compute_deviances(expansion)) / n
            dispersion = jnp.maximum(
                dispersion, jnp.exp(get_log_dispersion_bounds(family, rows)[0])
            )
        information, scale = jnp.sum(weights), likelihood.get_scale(dispersion)

        def fit_columns(weights: Array, weighted_response: Array) -> tuple[Array, Array]:
            gram = crossprod(columns * weights[:, None], columns)
            return fit_unpenalized_columns(gram, weighted_response @ columns, model.null_padding)

        constant = family.link_function.forward(family.compute_mean_response(rows))
        constant = jnp.nan_to_num(constant, posinf=3, neginf=-3) - offset
        constant_effects, is_deficient = fit_columns(
            rows.total_weights, rows.total_weights * constant
        )
        variance = rows.counts @ (eta - rows.counts @ eta / n) ** 2 / n
        row_weights = jnp.maximum(
            weights / jnp.where(rows.counts > 0, rows.counts, 1), 1e-20 * information / n
        )
        return cls(
            fit_columns(weights, weights * (eta - offset) + expansion.score)[0],
            constant_effects,
            dispersion,
            Totals(n, information, rows.counts @ jnp.log(row_weights)),
            jnp.sqrt(scale * n / information + variance),
            1e-10 + 1e-14 * jnp.sum(jnp.abs(expansion.loss)) / scale,
            is_deficient,
        )


class MarginalSearch(NamedTuple):
    likelihood: MarginalLikelihood
    space: SearchSpace
    start: StartingValues
    fixed_dispersion: Array | None  # None if it is estimated

    @classmethod
    def from_likelihood(
        cls, likelihood: MarginalLikelihood, fixed: FixedParameters, dispersion: Array | None = None
    ) -> "MarginalSearch":
        start = StartingValues.from_likelihood(likelihood)
        space = SearchSpace.from_model(likelihood.model, start.totals, fixed)
        if likelihood.family.dispersion is None:
            dispersion = jnp.ones(())
        return cls(replace(likelihood, in_search=True), space, start, dispersion)

    @property
    def box(self) -> Box:
        lower, upper = self.space.box
        bounds = jnp.full(len(self.start.fixed_effects), NO_BOUND)
        dispersion_bounds = get_log_dispersion_bounds(self.likelihood.family, self.likelihood.rows)
        return Box(
            self._concatenate(-bounds, lower, dispersion_bounds[0]),
            self._concatenate(bounds, upper, dispersion_bounds[1]),
        )

    def get_variance_coordinates(self, x: Array) -> Array:
        return x[len(self.start.fixed_effects) :][: self.space.size]

    def to_parameters(self, x: Array) -> MarginalParameters:
        return MarginalParameters(
            x[: len(self.start.fixed_effects)] * self.start.predictor_unit,
            self.space.to_parameters(self.get_variance_coordinates(x)),
            jnp.exp(x[-1]) if self.fixed_dispersion is None else self.fixed_dispersion,
        )

    def initialize_state(
        self, fixed_effects: Array | None, params: Array | None, mode: Mode | None = None
    ) -> SearchState:
        """Start from these values, or from the default of each that is None."""
        space, start = self.space, self.start
        if params is None:
            variances = jnp.full(space.lam_count, INITIAL_VARIANCE_COORDINATE)
            variances = jnp.concatenate([variances, INITIAL_THETA * space.is_diagonal_theta])
        else:
            variances = space.to_search_coordinates(params)
        x, feasible_x = (
            self._concatenate(effects / start.predictor_unit, variances, jnp.log(start.dispersion))
            for effects in (
                start.fixed_effects if fixed_effects is None else fixed_effects,
                start.constant_fixed_effects,
            )
        )
        if mode is None:
            mode = self.likelihood.initialize_mode(space.to_parameters(variances))
        return SearchState.initialize(feasible_x, x - feasible_x, mode)

    def minimize(
        self,
        state: SearchState,
        quadrature: Quadrature | None,
        tolerance: float = TOLERANCE,
        max_evaluations: Array | int = MAX_EVALUATIONS,
    ) -> SearchState:
        def evaluate(x: Array, start: Mode) -> Evaluation:
            mode, error = self.likelihood.solve_mode(self.to_parameters(x), start, MODE_TOLERANCE)
            value, gradient = self.likelihood.compute_value_and_gradient(
                self.to_parameters, x, mode, quadrature
            )
            return Evaluation(
                x, jnp.where(error < jnp.inf, value, jnp.inf), gradient, error / 2, mode
            )

        return minimize_with_bfgs(
            evaluate,
            self._approximate_hessian,
            self.box,
            state,
            self.start.rounding_error,
            tolerance,
            max_evaluations,
        )

    def _concatenate(self, fixed: Array, variances: Array, log_dispersion: Array | float) -> Array:
        last = jnp.full(int(self.fixed_dispersion is None), log_dispersion)
        return jnp.concatenate([fixed, variances, last])

    def _approximate_hessian(self, point: Evaluation) -> Array:
        """The working problem's information: a block for the fixed effects, and a diagonal."""
        parameters, start = self.to_parameters(point.x), self.start
        coefs = self.likelihood.compute_coefficients(parameters, point.inner)
        information = compute_working_information(self.likelihood, parameters, coefs)
        scale = self.likelihood.get_scale(parameters.dispersion)
        block = invert(information.covariance).inverse * start.predictor_unit**2 / scale
        diagonal = self._concatenate(
            jnp.zeros(len(block)),
            self._approximate_variance_curvatures(point, information.logdet_gradient),
            self._approximate_dispersion_curvature(parameters, coefs),
        )
        return jnp.pad(block, (0, len(diagonal) - len(block))) + jnp.diag(diagonal)

    def _approximate_variance_curvatures(self, point: Evaluation, logdet_gradient: Array) -> Array:
        """From each term's edf, as if its groups were alike and it were the only term."""
        space, count = self.space, self.space.lam_count
        v, theta = jnp.split(self.get_variance_coordinates(point.x), [count])
        ratio = jnp.expm1(v)  # about e times the variance over that of a group's error
        expected = -logdet_gradient[:count] * (1 + ratio) ** 2 / (2 * ratio * (jnp.e + ratio))
        expected = jnp.maximum(expected, MIN_CURVATURE)
        # Scoring is accurate in the variance, of which v is the logarithm.
        growth = jnp.maximum(
            -self.get_variance_coordinates(point.gradient)[:count] / expected, -0.9
        )
        scalars = expected * jnp.where(jnp.abs(growth) < 1e-3, 1, growth / jnp.log1p(growth))
        columns = space.theta_sign_indices[: len(theta)]
        in_column = columns[:, None] == columns
        theta_gradient = logdet_gradient[space.penalty_count :][: len(theta)] * space.theta_unit
        column_edf = jnp.sum(in_column * theta * theta_gradient, axis=1) / 2
        squares = jnp.sum(in_column * theta**2, axis=1)
        return jnp.concatenate([scalars, (column_edf + 1e-8) / (squares + 1e-8)])

    def _approximate_dispersion_curvature(
        self, parameters: MarginalParameters, coefs: Coefficients
    ) -> Array | float:
        """That of a variance for a scale, and else the sum of the rows' squared scores."""
        likelihood, (y, weights, counts) = self.likelihood, self.likelihood.rows
        family, model, dispersion = likelihood.family, likelihood.model, parameters.dispersion
        if self.fixed_dispersion is not None or family.has_scale:
            return self.start.totals.n / 2
        eta = model.design.matvec(coefs)

        def compute_logliks(dispersion: Array) -> Array:
            data = likelihood.build_data(dispersion)
            deviances = data.compute_deviances(data.expand_loss(eta, in_search=True))
            return counts * family.compute_saturated_loglik(y, weights, dispersion) - deviances / 2

        scores = jax.jvp(compute_logliks, (dispersion,), (dispersion,))[1]
        return jnp.sum(scores**2 / jnp.where(counts > 0, counts * weights, 1)) + 1e-12
