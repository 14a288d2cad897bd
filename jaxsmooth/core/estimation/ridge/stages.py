"""The stages of a ridge fit: the fit at k = 0, the selection of k, the fit at k, and its errors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.ridge.criteria import minimize_criterion
from jaxsmooth.core.estimation.ridge.design import (
    RidgeSystem,
    Standardization,
    StandardizedDesign,
    build_correlation_form,
    zero_intercept,
)
from jaxsmooth.core.estimation.ridge.mm.estimate import MMFit, fit_mm
from jaxsmooth.core.estimation.ridge.robust import (
    HuberRidgeProblem,
    fit_huber_ridge,
    refine_warm_start,
)
from jaxsmooth.core.estimation.ridge.rules import RULES, SelectedK
from jaxsmooth.core.numerics.huber import (
    compute_huber_error_scale,
    compute_inlier_fraction,
    compute_weighted_median,
    huber_psi,
    huber_weights,
    safe_sqrt,
)
from jaxsmooth.core.numerics.huber_solver import HuberStart, compute_initial_scale
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.status import Status

HUBER_ESTIMATORS = ("silvapulle", "huber")
TWO_STAGE_ESTIMATORS = ("silvapulle", "mm")  # they shrink a robust fit at k = 0
SATURATED_PILOT_K = 1.0  # if k = 0 interpolates, the Huber fit at this k identifies the outliers
NULL_SPACE_PROJECTIONS = 2  # each divides the rounding error in the null space by about 100
MAX_OPTION_VALUE = 1e100  # replaces an infinite k or t


class RidgeSolution(NamedTuple):
    """A ridge fit to n rows and p predictors. The floats of a failed fit are NaN.

    Attributes:
        intercept: The intercept, in the data's units.
        coef: The slopes in the data's units, (p,).
        k: The ridge parameter, in correlation form.
        fitted: The fitted values, (n,).
        sigma: The error standard deviation, from the fit at k = 0 if that exists. For a robust
            estimator, the robust scale s.
        status: A `Status` code.
        edf: The effective degrees of freedom, including the intercept.
        intercept_se: The standard error of `intercept`.
        se: The standard errors of `coef` at this k, which exclude the bias, (p,).
        robust_weights: ψ(r/s)/(r/s), or ones for least squares, (n,).
        coef_mse: The slopes' estimated variance plus squared bias, summed in correlation form.
    """

    intercept: Array
    coef: Array
    k: Array
    fitted: Array
    sigma: Array
    status: Array
    edf: Array
    intercept_se: Array
    se: Array
    robust_weights: Array
    coef_mse: AnyArray = None


class RidgeEstimate(NamedTuple):
    """Standardized coefficients and their error scales."""

    theta: Array
    sigma: Array
    error_scale: Array  # A: unshrunk coefficients have covariance A²(C'C)⁻¹
    response: Array  # weighted; for a robust fit, pseudo-data whose least-squares fit is `theta`
    robust_weights: Array
    inlier_fraction: Array  # of rows on the quadratic part of the loss
    converged: Array


class RidgeIntermediates(NamedTuple):
    """A solution with the intermediate results that `js.ridge` reports."""

    solution: RidgeSolution
    design: StandardizedDesign
    standardization: Standardization
    unshrunk_system: RidgeSystem  # at k = 0
    shrunk_system: RidgeSystem  # at `effective_k`
    has_unshrunk: Array  # whether k = 0 has a unique solution and residual degrees of freedom
    unshrunk: RidgeEstimate
    shrunk: RidgeEstimate
    effective_k: Array  # at which least squares on `shrunk.response` gives the fit
    response_center: Array  # subtracted from y
    k_step_count: Array
    observations: Observations  # that define the correlation form

    def compute_standard_errors(self, targets: Array, is_shrunk: bool) -> Array:
        """The standard errors of `targets` (m, p + 1) times the coefficients, at k or at 0."""
        estimate = self.shrunk if is_shrunk else self.unshrunk
        system = self.shrunk_system if is_shrunk else self.unshrunk_system
        inverse = jax.vmap(self.standardization.to_coefficients)(system.compute_inverse())
        return estimate.error_scale * self.design.compute_norms(inverse @ targets.T)

    def estimate_coef_mse(self) -> Array:
        """`compute_coef_mse` for this fit."""
        design, system, (y, weights, counts) = self.design, self.unshrunk_system, self.observations
        # Without a fit at k = 0, the least-squares solution of least norm replaces it.
        least_norm = design.solve_least_squares(system, 0.0, self.shrunk.response)
        for _ in range(NULL_SPACE_PROJECTIONS):
            least_norm -= system.jitter * system.solve_jittered(least_norm)
        theta = zero_intercept(jnp.where(self.has_unshrunk, self.unshrunk.theta, least_norm))
        inverse_norm = self.standardization.inverse_norm[1:]
        has_failed = self.solution.status >= Status.NOT_CONVERGED
        se = jnp.where(has_failed, 0, self.solution.se) / jnp.where(
            inverse_norm > 0, inverse_norm, 1
        )
        squares = weights * counts @ (y - jnp.average(y, weights=weights * counts)) ** 2
        squares = jnp.where(squares > 0, squares, 1)
        total = compute_coef_mse(se, theta, self.effective_k, self.shrunk_system.solve)
        return jnp.where(has_failed, jnp.nan, total / squares)


def compute_coef_mse(se: AnyArray, unshrunk: AnyArray, k: AnyArray, solve: Callable) -> AnyArray:
    """Σ se² + |k(R + kI)⁻¹β|² for the slopes β at k = 0. `solve` multiplies by (R + kI)⁻¹."""
    return (se**2).sum() + ((k * solve(unshrunk)) ** 2).sum()


class RidgeWarmStart(NamedTuple):
    """An M-estimate on similar data, from which a robust fit starts. It requires n > p."""

    coefficients: Array | np.ndarray  # the intercept, then the slopes
    scale: Array | np.ndarray


def fit_ridge(
    X: Array,
    observations: Observations,
    k: Array,
    rule: str | None,
    estimator: str,
    t: Array,
    warm_start: RidgeWarmStart | None = None,
) -> RidgeIntermediates:
    """Run every stage. `k` is used only if `rule` is None."""
    X, observations, k, t, is_valid = _sanitize_inputs(X, observations, k, t)
    if estimator == "mm":
        # Every later stage uses the MM weights, so a rejected row affects none of them.
        mm_fit = fit_mm(X, observations, warm_start)
        observations = mm_fit.reweight(observations)
    counts = observations.counts
    design, gram, standardization = build_correlation_form(X, observations.weights, counts)
    system = RidgeSystem.from_gram(gram, 0.0)
    rank = len(gram) - jnp.round(system.nullity)
    distinct_row_count = jnp.where(system.is_singular, jnp.sum(jnp.sign(counts)), jnp.inf)
    is_saturated = jnp.minimum(jnp.sum(counts), distinct_row_count) < rank + 0.5
    has_unshrunk = ~system.is_singular & ~is_saturated

    is_robust = estimator != "least-squares"
    is_huber = estimator in HUBER_ESTIMATORS
    center = _select_response_center(observations, is_huber, standardization, warm_start)
    y = design.root_weights * (observations.y - center)
    if is_huber:
        pilot = HuberRidgeProblem(design, y, jnp.where(is_saturated, SATURATED_PILOT_K, 0.0), t)
        start = _build_huber_start(pilot, system, warm_start)
        unshrunk = _compute_huber_estimate(pilot, start, gram, rank)
    else:
        theta = design.solve_least_squares(system, 0.0, y)
        unshrunk = _build_least_squares_estimate(design, y, theta, rank)
    if estimator == "mm":
        unshrunk = _build_mm_estimate(design, unshrunk, mm_fit)

    selected = SelectedK(k, jnp.array(Status.CONVERGED), jnp.array(0))
    if rule in RULES:
        selected = RULES[rule](system, unshrunk.theta, unshrunk.sigma**2)
    elif rule is not None:
        selected = minimize_criterion(rule, design, system, unshrunk.response)
    k = effective_k = selected.k

    if estimator == "huber":
        shrunk = _compute_huber_estimate(HuberRidgeProblem(design, y, k, t), start, gram, None)
        effective_k = k / shrunk.inlier_fraction
    shrunk_system = RidgeSystem.from_gram(gram, effective_k)
    edf = shrunk_system.compute_edf(effective_k)
    if estimator != "huber":
        # Silvapulle's step: on an M-estimate's pseudo-data, least squares gives (R + kI)⁻¹Rβ_M.
        theta = design.solve_least_squares(shrunk_system, k, unshrunk.response)
        shrunk = unshrunk._replace(theta=theta)
    if estimator == "mm":
        shrunk = shrunk._replace(sigma=mm_fit.scale)
    if not is_robust:
        saturated_estimate = _build_least_squares_estimate(design, y, shrunk.theta, edf)
        shrunk = jax.tree.map(partial(jnp.where, is_saturated), saturated_estimate, shrunk)

    is_undefined = is_saturated & ((k == 0) | (estimator in TWO_STAGE_ESTIMATORS))
    is_undefined |= shrunk_system.is_singular | ((rule in RULES) & ~has_unshrunk)
    converged = shrunk.converged if rule is None else shrunk.converged & unshrunk.converged
    status = jnp.maximum(selected.status, (is_robust & (shrunk.sigma == 0)) * Status.BOUNDARY)
    status = jnp.where(converged, status, Status.NOT_CONVERGED)
    status = jnp.where(is_undefined, Status.RANK_DEFICIENT, status)
    status = jnp.where(is_valid, status, Status.INVALID_INPUT).astype(jnp.int32)

    coef = standardization.to_coefficients(shrunk.theta)
    inverse = jax.vmap(standardization.to_coefficients)(shrunk_system.compute_inverse())
    se = shrunk.error_scale * design.compute_norms(inverse)
    solution = RidgeSolution(
        intercept=coef[0] + center,
        coef=coef[1:],
        k=k,
        fitted=center + design.matvec(shrunk.theta) / design.root_weights,
        sigma=shrunk.sigma,
        status=status,
        edf=edf,
        intercept_se=se[0],
        se=se[1:],
        robust_weights=shrunk.robust_weights,
    )
    masked = jax.tree.map(lambda x: jnp.where(status < Status.NOT_CONVERGED, x, jnp.nan), solution)
    stages = system, shrunk_system, has_unshrunk, unshrunk, shrunk, effective_k, center
    solution = masked._replace(status=status)
    return RidgeIntermediates(
        solution, design, standardization, *stages, selected.step_count, observations
    )


def _sanitize_inputs(
    X: Array, observations: Observations, k: Array, t: Array
) -> tuple[Array, Observations, Array, Array, Array]:
    """The inputs with finite substitutes for invalid values, and whether all were valid.

    A NaN in one fit would propagate to the gradients of its whole batch.
    """
    sanitized, is_valid = observations.sanitize()
    is_finite = jnp.isfinite(X)
    is_valid &= jnp.all(jnp.all(is_finite, axis=1) | (observations.counts == 0))
    is_valid &= (k >= 0) & (t > 0)
    k = jnp.where(k >= 0, jnp.minimum(k, MAX_OPTION_VALUE), 1)
    t = jnp.where(t > 0, jnp.minimum(t, MAX_OPTION_VALUE), 1)
    return jnp.where(is_finite, X, 0), sanitized, k, t, is_valid


def _select_response_center(
    observations: Observations,
    is_huber: bool,
    standardization: Standardization,
    warm_start: RidgeWarmStart | None,
) -> Array:
    """A typical y, with no derivative. Huber fits start there, so outliers must not affect it."""
    if warm_start is not None:
        center = warm_start.coefficients[0] + standardization.mean @ warm_start.coefficients[1:]
    elif is_huber:
        center = compute_weighted_median(observations.y, observations.counts)
    else:
        center = observations.y[jnp.argmax(observations.total_weights)]
    return lax.stop_gradient(center)


def _build_huber_start(
    problem: HuberRidgeProblem, system: RidgeSystem, warm_start: RidgeWarmStart | None
) -> HuberStart:
    design, y, *_ = lax.stop_gradient(problem)
    if warm_start is None:
        scale = compute_initial_scale(y, design.counts)
        return HuberStart(jnp.zeros(len(design.center)), scale, is_warm=False)
    norms = 1 / jnp.where(design.inverse_norm > 0, design.inverse_norm, jnp.inf)
    theta = zero_intercept(norms * warm_start.coefficients)
    theta, scale = refine_warm_start(problem, system, theta, jnp.asarray(warm_start.scale))
    return HuberStart(theta, scale, is_warm=True)


def _limit_edf(counts: Array, edf: Array) -> Array:
    """`edf` if it is below the row count n, else 0, so that n − edf is positive in a failed fit."""
    return jnp.where(edf < jnp.sum(counts), edf, 0)


def _build_least_squares_estimate(
    design: StandardizedDesign, y: Array, theta: Array, edf: Array
) -> RidgeEstimate:
    rss = design.counts @ (y - design.matvec(theta)) ** 2
    sigma = safe_sqrt(rss / (jnp.sum(design.counts) - _limit_edf(design.counts, edf)))
    return RidgeEstimate(theta, sigma, sigma, y, jnp.ones_like(y), jnp.ones(()), jnp.array(True))


def _build_mm_estimate(
    design: StandardizedDesign, reweighted: RidgeEstimate, fit: MMFit
) -> RidgeEstimate:
    """The `reweighted` least-squares fit, with residuals rescaled so that their σ is A.

    A replaces s in the rules for k, since s increases with the fraction of rejected rows.
    """
    theta, sigma, fitted = reweighted.theta, fit.error_scale, design.matvec(reweighted.theta)
    ratio = sigma / jnp.where(reweighted.sigma > 0, reweighted.sigma, 1)
    response = fitted + ratio * (reweighted.response - fitted)
    weights = fit.robust_weights
    return RidgeEstimate(theta, sigma, sigma, response, weights, jnp.ones(()), fit.converged)


def _compute_huber_estimate(
    problem: HuberRidgeProblem, start: HuberStart, gram: Array, edf: Array | None
) -> RidgeEstimate:
    """A Huber fit, whose error scale uses `edf`, or else the edf at k/mean ψ′."""
    design, _, k, t = problem
    theta, scale, u, converged = fit_huber_ridge(problem, start)
    inlier_fraction = compute_inlier_fraction(u, design.counts, t)
    if edf is None:
        edf = RidgeSystem.from_gram(gram, k / inlier_fraction).compute_edf(k / inlier_fraction)
    edf = _limit_edf(design.counts, edf)
    error_scale = scale * compute_huber_error_scale(u, design.counts, t, edf)
    response = design.matvec(theta) + scale * huber_psi(u, t) / inlier_fraction
    weights = huber_weights(u, t)
    return RidgeEstimate(theta, scale, error_scale, response, weights, inlier_fraction, converged)
