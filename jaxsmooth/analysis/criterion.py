"""A fit's criterion away from its optimum, and its AIC."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxsmooth.analysis.dispersion import count_dispersion_parameters
from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import (
    LIKELIHOOD_METHODS,
    build_score,
    compute_gaussian_criterion,
)
from jaxsmooth.core.estimation.laplace import LikelihoodData, WorkingProblem
from jaxsmooth.core.estimation.marginal.solver import MarginalSolver
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.estimation.working_problem import build_working_factorization
from jaxsmooth.core.factorizations.base import Factorization, FactorizationRequest
from jaxsmooth.core.factorizations.dense import build_dense_factorization
from jaxsmooth.core.factorizations.selector import prepare_factorization
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.inference.variance_coordinates import VarianceCoordinates
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.decorrelation import decorrelate
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.optimization.irls import IrlsStep, run_irls
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.compiled_functions import Estimator
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.shape_buckets import choose_bucket, resize
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.settings import get_local_device, use_jax_settings

GRID_POINTS = 61
MAX_NEWTON_STEPS = 50


class CriterionInputs(NamedTuple):
    estimator: Estimator
    rows: Observations  # for Huber's loss, the pseudo-data
    factor: Factorization
    eta: Array  # as fitted, without the offset
    solution: WorkingSolution | None = None  # see `compute_negative_loglik`

    def decorrelate(self, residual: AnyArray) -> "CriterionInputs":
        """The inputs with independent errors, at this value of `WorkingSolution.residual`."""
        if residual is None:
            return self
        model, rows = decorrelate(self.factor.model, self.rows, residual)
        return self._replace(rows=rows, factor=build_dense_factorization(model, rows)[0])

    def evaluate_coordinates(self, coordinates: VarianceCoordinates, x: Array) -> Array:
        """`compute_negative_loglik` at the point `x`."""
        params, dispersion = coordinates.to_parameters(x), coordinates.compute_dispersion(x)
        return compute_negative_loglik(
            self.decorrelate(coordinates.get_residual(x)), params, dispersion
        )


def build_criterion_inputs(estimate: Estimate) -> CriterionInputs:
    """The inputs, padded by `choose_bucket` and copied to the device once for many evaluations."""
    is_gaussian = estimate.family.uses_pseudo_data
    rows = estimate.linearized if is_gaussian else estimate.builder.build_observations()
    arrays = (estimate.model, rows, estimate.linearized, estimate.solution)
    model, rows, linearized, solution = resize(arrays, choose_bucket(estimate.model))
    estimator = estimate.settings.estimator
    factor, eta = _factorize(estimator, model, linearized, solution.coefs)
    factor = replace(factor, model=model)
    with use_jax_settings():
        inputs = CriterionInputs(estimator, rows, factor, eta, solution)
        return jax.device_put(inputs, get_local_device())


def compute_negative_loglik(inputs: CriterionInputs, params: Array, dispersion: Array) -> Array:
    """Minus the REML or ML log-likelihood, or its approximation, at these parameters.

    A fit with quadrature points needs `inputs.solution`, and then has first derivatives only.
    Without it, the result is the likelihood of the fit's Gaussian equivalent, whose curvature is
    close enough for degrees of freedom, and which compiles several times faster.
    """
    estimator, rows, factor, _, solution = inputs
    is_joint_mode = estimator.options.quadrature_points == 0
    if not is_joint_mode and solution is not None:
        solver = MarginalSolver(estimator.family, factor.model, rows, estimator.options)
        return solver.compute_profile(solution, params, dispersion)
    if estimator.family.uses_pseudo_data or not is_joint_mode:
        totals = Totals.from_observations(rows)
        scale = dispersion if estimator.family.has_scale else jnp.ones(())
        return compute_gaussian_criterion(estimator.options.method, factor, totals, params, scale)
    data = LikelihoodData(estimator.family, factor.model, rows, dispersion)
    problem = _build_problem_at_mode(inputs, params, dispersion)
    return data.compute_negative_loglik(estimator.options.method, problem, params)


def compute_criterion_curve(
    estimate: Estimate, grid: ArrayLike | None, term: str | None
) -> pd.Series:
    names, method = estimate.builder.lam_names, estimate.settings.method
    if not names:
        raise ValueError("This model has no λ: it has no smooth and no scalar random term")
    term = names[0] if term is None and len(names) == 1 else term
    check_choice("term", term, names)
    index, params = names.index(str(term)), np.asarray(estimate.solution.selected.params)
    if grid is None:
        log_weight = np.log(estimate.linearized.total_weights.sum())
        lower, upper = estimate.model.log_lam_range[index] + log_weight
        grid = np.linspace(min(lower, params[index] - 2), upper + 3, GRID_POINTS)
    log_lam = np.array(grid, float, ndmin=1)
    if log_lam.ndim > 1 or not np.isfinite(log_lam).all():
        raise ValueError("log_lam_grid must be a sequence of finite values of log λ")
    inputs, is_varied = build_criterion_inputs(estimate), np.arange(len(params)) == index
    values = [
        _compute_score(inputs, np.where(is_varied, value, params), estimate.solution.dispersion)
        for value in log_lam
    ]
    name = "ubre" if method == "gcv" and not estimate.family.has_scale else method
    return pd.Series(values, pd.Index(log_lam, name="log_lam"), float, name)


def is_marginal(estimate: Estimate) -> bool:
    """Whether the AIC is lme4's, with the random effects integrated out, and not mgcv's."""
    return bool(estimate.builder.random.terms) and not estimate.builder.spec.components


def compute_aic(estimate: Estimate) -> float:
    solution, frame, family = estimate.solution, estimate.builder.table, estimate.family
    if not family.has_likelihood:
        return np.nan
    noise_parameter_count = count_dispersion_parameters(estimate)
    noise_parameter_count += (family.dispersion is not None) + (solution.residual is not None)
    noise_parameter_count += family.has_shape
    if is_marginal(estimate):
        fixed_count = 0 if estimate.settings.lam is None else len(estimate.lam)
        variance_count = len(solution.selected.params) - fixed_count + noise_parameter_count
        return float(2 * (estimate.builder.spec.size + variance_count - solution.loglik))
    deviance = estimate.deviances.sum()
    if family.has_additive_errors:
        log_weights = np.log(estimate.innovation_weights).sum()
        with np.errstate(divide="ignore"):
            loglik = (log_weights - frame.n * (np.log(2 * np.pi * deviance / frame.n) + 1)) / 2
    else:
        uses_pearson_scale = family.has_scale and estimate.settings.method == "gcv"
        dispersion = solution.scale if uses_pearson_scale else solution.dispersion
        rows = resize(estimate.builder.build_observations(), choose_bucket(estimate.model))
        saturated = _compute_saturated_loglik(family, rows, dispersion)
        loglik = saturated - deviance / (dispersion if family.has_scale else 1) / 2
    return float(2 * (solution.edf + noise_parameter_count - loglik))


@compile_function
def _factorize(
    estimator: Estimator, model: WorkingModel, rows: Observations, coefs: Coefficients
) -> tuple[Any, Array]:
    """A factorization without its model, which a program would copy, and the linear predictor."""
    request = FactorizationRequest(needs_leverage=estimator.options.method == "loocv")
    prepared, _ = prepare_factorization(model, rows.total_weights, request)
    factor: Any = prepared.with_response(rows, coefs.dense * model.unpenalized)
    return replace(factor, model=None), model.design.matvec(coefs)


def _build_problem_at_mode(
    inputs: CriterionInputs, params: Array, dispersion: Array
) -> WorkingProblem:
    """The weighted least-squares problem at the coefficients that are best for these parameters."""
    estimator, rows, factor, fitted_eta, _ = inputs
    data = LikelihoodData(estimator.family, factor.model, rows, dispersion)
    fixed_data, fixed_params = lax.stop_gradient((data, params))

    def compute_loss(eta: Array) -> Array:
        return jnp.sum(fixed_data.expand_loss(eta).loss)

    def compute_step(eta: Array, state: None) -> IrlsStep:
        _, score, weights = expansion = fixed_data.expand_loss(eta)
        working = build_working_factorization(data.model, eta, expansion)
        proposal = data.model.design.matvec(working.compute_coefficients(fixed_params))
        converged = jnp.abs(weights) @ (proposal - eta) ** 2 < 1e-14
        return IrlsStep(proposal, compute_loss, score, weights, converged, state)

    eta = data.attach_mode_jvp(
        run_irls(compute_step, fitted_eta, None, MAX_NEWTON_STEPS)[0], params
    )
    return data.build_working_problem(eta, estimator.options.method == "gcv")


@compile_function
def _compute_score(inputs: CriterionInputs, params: AnyArray, dispersion: Array) -> Array:
    inputs = inputs.decorrelate(inputs.solution and inputs.solution.residual)
    (estimator, rows, factor, *_), method = inputs, inputs.estimator.options.method
    if estimator.family.has_additive_errors:
        return build_score(method, factor, rows, Totals.from_observations(rows))(params)
    if method in LIKELIHOOD_METHODS:
        return compute_negative_loglik(inputs, params, dispersion)
    return _build_problem_at_mode(inputs, params, dispersion).compute_prediction_error(params)


@compile_function
def _compute_saturated_loglik(family: Family, rows: Observations, dispersion: Array) -> Array:
    return rows.counts @ family.compute_saturated_loglik(rows.y, rows.weights, dispersion)
