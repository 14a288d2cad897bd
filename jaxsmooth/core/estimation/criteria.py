"""The criteria that select λ and θ, each written once in a factorization's `CriterionTerms`.

With A = C'WC + S and S the total penalty, those are log|A| − log|S|₊ and the penalized residual
sum. The edf and the plain residual sum are their derivatives in S's scale.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.base import CriterionFactorization, CriterionTerms, Factorization
from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.working_model import WorkingModel

LIKELIHOOD_METHODS = ("reml", "ml")
METHODS = (*LIKELIHOOD_METHODS, "gcv", "loocv")

Criterion = Callable[[Array], Array]  # of the parameters (log λ, θ)


def compute_edf_and_rss(factor: CriterionFactorization, params: Array) -> tuple[Array, Array]:
    """tr(A⁻¹C'WC) and the residual sum of squares."""
    direction = factor.model.random.compute_scaling_direction(params)
    terms, derivative = jax.jvp(factor.summarize, (params,), (direction,))
    rss = terms.penalized_rss - derivative.penalized_rss
    return factor.model.nullity - derivative.logdet, jnp.maximum(rss, 1e-16 * terms.penalized_rss)


def compute_laplace_criterion(
    method: str, model: WorkingModel, terms: CriterionTerms, scale: Array
) -> Array:
    """Minus the log-likelihood with the penalized coefficients integrated out, plus the saturated.

    Under any method but "ml", the unpenalized coefficients are integrated out too.
    """
    volume = terms.logdet
    if method != "ml":
        volume += model.reparameterization.log_volume - model.nullity * jnp.log(2 * jnp.pi * scale)
    return (terms.penalized_rss / scale + volume) / 2


def compute_gaussian_criterion(
    method: str,
    factor: CriterionFactorization,
    totals: Totals,
    params: Array,
    scale: Array | None = None,
) -> Array:
    """Minus the Gaussian ML or REML log-likelihood, by default at the best error variance."""
    model, terms = factor.model, factor.summarize(params, method == "ml")
    if scale is None:
        scale = terms.penalized_rss / (totals.n if method == "ml" else totals.n - model.nullity)
    saturated = (totals.log_weights - totals.n * jnp.log(2 * jnp.pi * scale)) / 2
    return compute_laplace_criterion(method, model, terms, scale) - saturated


def compute_gcv_score(rss: Array, edf: Array, n: Array) -> Array:
    """n·RSS / (n − edf)²."""
    return n * rss / (n - edf) ** 2


def compute_ubre_score(deviance: Array, edf: Array, n: Array) -> Array:
    """GCV's counterpart when the scale is known to be 1."""
    return (deviance + 2 * edf) / n - 1


def compute_loo_score(residuals: Array, leverage: Array, weights: Array, n: Array) -> Array:
    """The mean squared error of predicting each row from the others."""
    return weights @ (residuals / jnp.where(weights > 0, 1 - leverage, 1)) ** 2 / n


def to_likelihood_units(score: Array, n: Array) -> Array:
    """A mean squared error on the log-likelihood's scale, so that one tolerance serves all."""
    return n / 2 * jnp.log(score)


def build_score(
    method: str, factor: Factorization, rows: Observations, totals: Totals
) -> Criterion:
    """The Gaussian criterion as users see it: minus a log-likelihood, or a mean squared error."""
    if method in LIKELIHOOD_METHODS:
        return partial(compute_gaussian_criterion, method, factor, totals)
    if method == "gcv":
        return lambda params: compute_gcv_score(
            *compute_edf_and_rss(factor, params)[::-1], totals.n
        )
    model, compute_variances = factor.model, factor.build_variance_function()
    y = rows.y if model.offset is None else rows.y - model.offset

    def compute_leave_one_out_error(params: Array) -> Array:
        residuals = y - model.design.matvec(factor.compute_coefficients(params))
        leverage = rows.weights * compute_variances(params)
        return compute_loo_score(residuals, leverage, rows.total_weights, totals.n)

    return compute_leave_one_out_error


def build_criterion(
    method: str, factor: Factorization, rows: Observations, totals: Totals
) -> Criterion:
    """`build_score` in units of log-likelihood."""
    score = build_score(method, factor, rows, totals)
    if method in LIKELIHOOD_METHODS:
        return score
    return lambda params: to_likelihood_units(score(params), totals.n)


def compute_criterion_gradient(
    method: str, params: Array, inputs: tuple[Factorization, Observations]
) -> Array:
    factor, rows = inputs
    return jax.grad(build_criterion(method, factor, rows, Totals.from_observations(rows)))(params)
