"""The MM-estimate as row weights, whose weighted least-squares fit it is, and their derivatives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.ridge.mm.bisquare import (
    M_TUNING,
    S_TUNING,
    BisquareFit,
    BisquareProblem,
    compute_curvature,
    compute_loss,
    compute_loss_slope,
    compute_root_weights,
    minimize_locally,
)
from jaxsmooth.core.estimation.ridge.mm.search import search_s_estimate
from jaxsmooth.core.numerics.derivatives import attach_implicit_jvp
from jaxsmooth.core.numerics.huber import compute_weighted_median, safe_sqrt


class MMFit(NamedTuple):
    robust_weights: Array  # w = ψ(u)/u, (n,)
    scale: Array  # s of the S-estimate
    error_scale: Array  # A: the coefficients have covariance A²(X'WX)⁻¹
    converged: Array

    def reweight(self, observations: Observations) -> Observations:
        """`observations` with their precisions multiplied by w, and rejected rows absent."""
        (y, weights, counts), is_retained = observations, self.robust_weights > 0
        weights *= jnp.where(is_retained, self.robust_weights, 1)
        return Observations(jnp.where(is_retained, y, 0), weights, counts * is_retained)


def fit_mm(X: Array, observations: Observations, warm_start: tuple | None) -> MMFit:
    """The MM-estimate, twice differentiable in `X` and `observations`.

    `warm_start` is the coefficients (p + 1,) and the scale of a fit to similar data. It replaces
    the random search, and requires an `X` that is centered and of full rank.
    """
    if warm_start is None:
        problem, s_estimate = _search_globally(X, observations)
    else:
        problem, s_estimate = _search_locally(X, observations, *map(jnp.asarray, warm_start))
    fixed = lax.stop_gradient(problem)
    m_estimate = minimize_locally(fixed, s_estimate.theta, s_estimate.scale, is_s_estimate=False)

    has_scale = s_estimate.scale > 2 * fixed.resolution
    _, scale = attach_implicit_jvp(
        _evaluate_s_equations, _solve_s_jacobian, s_estimate[:2], (problem, has_scale)
    )
    theta = attach_implicit_jvp(
        partial(_compute_gradient, M_TUNING),
        partial(_solve_hessian, M_TUNING),
        m_estimate.theta,
        (problem, has_scale, scale),
    )
    residuals, root_weights = _evaluate_rows(M_TUNING, theta, (problem, has_scale, scale))
    error_scale = has_scale * _compute_error_scale(problem, residuals, root_weights)
    converged = s_estimate.converged & m_estimate.converged
    return MMFit(root_weights**2, has_scale * scale, error_scale, converged)


def _build_problem(X: Array, observations: Observations, typical_scale: Array) -> BisquareProblem:
    (y, weights, counts), columns = observations, jnp.column_stack([jnp.ones(len(X)), X])
    rank = jnp.array(columns.shape[1], float)
    return BisquareProblem(columns, y, jnp.sqrt(weights), counts, rank, typical_scale)


def _search_globally(X: Array, observations: Observations) -> tuple[BisquareProblem, BisquareFit]:
    y, weights, counts = lax.stop_gradient(observations)
    variables = jnp.column_stack([lax.stop_gradient(X), y, weights]).T
    centers, spreads = lax.map(partial(_compute_center_and_spread, counts), variables)
    centered = observations._replace(y=observations.y - centers[-2])
    problem = _build_problem(X - centers[:-2], centered, spreads[-2] * jnp.sqrt(centers[-1]))
    fit, rank = search_s_estimate(lax.stop_gradient(problem), jnp.append(1, spreads[:-2]))
    return problem._replace(rank=rank), fit


def _search_locally(
    X: Array, observations: Observations, coefficients: Array, scale: Array
) -> tuple[BisquareProblem, BisquareFit]:
    """The starting fit is subtracted from y, so the rounding error is relative to `scale`."""
    residuals = observations.y - (coefficients[0] + X @ coefficients[1:])
    problem = _build_problem(X, observations._replace(y=residuals), scale)
    theta = jnp.zeros(len(coefficients))
    return problem, minimize_locally(lax.stop_gradient(problem), theta, scale, is_s_estimate=True)


def _compute_center_and_spread(counts: Array, values: Array) -> tuple[Array, Array]:
    """The median, and the median of the nonzero deviations from it, or 1 if there are none."""
    center = compute_weighted_median(values, counts)
    deviation = compute_weighted_median(jnp.abs(values - center), counts * (values != center))
    return center, jnp.where(deviation > 0, deviation, 1)


def _compute_error_scale(problem: BisquareProblem, residuals: Array, root_weights: Array) -> Array:
    """A, where A² = κ²·s²·[Σψ²/(n − rank)]·mean w/(mean ψ′)² over the n retained rows.

    κ = 1 + rank·var(ψ′)/(n·(mean ψ′)²) is Huber's small-sample factor.
    """
    counts = problem.counts * (root_weights > 0)
    n, weights, curvature = jnp.sum(counts), root_weights**2, compute_curvature(root_weights)
    mean_curvature = counts @ curvature / n
    kappa = 1 + problem.rank * (counts @ (curvature / mean_curvature - 1) ** 2) / n**2
    psi_variance = counts @ (weights * residuals) ** 2 / jnp.maximum(n - problem.rank, 1)
    return kappa * safe_sqrt(psi_variance * (counts @ weights) / n) / mean_curvature


def _evaluate_rows(tuning: float, theta: Array, inputs: tuple) -> tuple[Array, Array]:
    """The residuals, and the roots of their weights. If the scale is 0, a weight is 0 or 1."""
    problem, has_scale, scale = inputs
    residuals = problem.compute_residuals(theta)
    root_weights = compute_root_weights(residuals, tuning * scale)
    return residuals, jnp.where(has_scale, root_weights, root_weights > 0)


def _compute_gradient(tuning: float, theta: Array, inputs: tuple) -> Array:
    residuals, root_weights = _evaluate_rows(tuning, theta, inputs)
    return -inputs[0].rmatvec(root_weights**2 * residuals)


def _solve_hessian(tuning: float, theta: Array, inputs: tuple, rhs: Array) -> Array:
    curvature = compute_curvature(_evaluate_rows(tuning, theta, inputs)[1])
    system, scaling = inputs[0].factorize(curvature)
    return scaling * system.solve(scaling * rhs)


def _evaluate_s_equations(root: tuple[Array, Array], inputs: tuple) -> tuple[Array, Array]:
    (theta, scale), (problem, has_scale) = root, inputs
    root_weights = _evaluate_rows(S_TUNING, theta, (*inputs, scale))[1]
    shortfall = problem.target_loss - compute_loss(root_weights, problem.counts)
    return _compute_gradient(S_TUNING, theta, (*inputs, scale)), has_scale * shortfall


def _solve_s_jacobian(
    root: tuple[Array, Array], inputs: tuple, rhs: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The Jacobian is block triangular, since θ minimizes the loss in the scale's equation."""
    (theta, scale), (problem, has_scale) = root, inputs
    root_weights = _evaluate_rows(S_TUNING, theta, (*inputs, scale))[1]
    slope = jnp.where(has_scale, compute_loss_slope(root_weights, problem.counts), 1)
    scale_step = rhs[1] * (scale / slope)
    coupling = jax.jacfwd(lambda s: _compute_gradient(S_TUNING, theta, (*inputs, s)))(scale)
    theta_step = _solve_hessian(S_TUNING, theta, (*inputs, scale), rhs[0] - coupling * scale_step)
    return theta_step, scale_step
