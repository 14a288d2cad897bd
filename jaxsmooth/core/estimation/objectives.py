"""The Gaussian objectives as plain functions, for users' optimizers and derivatives."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import build_score
from jaxsmooth.core.estimation.solve import as_operands, build_fixed_parameters
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.factorizations.dense import (
    DenseFactorization,
    build_dense_factorization,
    condition_on_fixed_effects,
)
from jaxsmooth.core.model.cross_products import CrossProducts, Totals
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.model.penalties import build_penalty_matrix
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.validation import as_float, use_standard_promotion


@use_standard_promotion()
def penalized_loss(
    coef: ArrayLike,
    log_lam: ArrayLike,
    model: Model,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    theta: ArrayLike | None = None,
) -> Array:
    """Σ wᵢ(yᵢ − cᵢ'coef)² + Σⱼ λⱼ·coef'Sⱼ·coef, whose minimizer is the spline fit and the BLUP.

    Random effects, with their penalty, are at their best values for `coef`.

    Args:
        coef: (c,) coefficients of `model.design`.
        log_lam: A scalar or (J,) natural logarithms of the smoothing parameters.
        model: A design with n rows, and J penalties.
        y: (n,) responses.
        weights: (n,) precision weights.
        counts: (n,) frequencies.
        theta: θ, as in `Solution.theta`, if the model has correlated random effects.

    Returns:
        A scalar.
    """
    operands = as_operands(coef, log_lam, theta, y, weights, counts)
    return _compute_penalized_loss(model.working, *operands)


@use_standard_promotion()
def reml(
    log_lam: ArrayLike,
    model: Model,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    theta: ArrayLike | None = None,
) -> Array:
    """Minus the restricted log-likelihood, at the best σ².

    ½[(n − M)(1 + log 2πσ²) + log|C'WC + S| − log|S|₊ − Σ log wᵢ], where M counts the unpenalized
    coefficients and σ² is the minimum of `penalized_loss` over n − M.

    Args:
        log_lam: A scalar or (J,) natural logarithms of the smoothing parameters.
        model: A design with n rows, and J penalties.
        y: (n,) responses.
        weights: (n,) precision weights.
        counts: (n,) frequencies.
        theta: θ, as in `Solution.theta`, if the model has correlated random effects.

    Returns:
        A scalar.
    """
    return _compute_score("reml", model.working, *as_operands(log_lam, theta, y, weights, counts))


@use_standard_promotion()
def ml(
    log_lam: ArrayLike,
    model: Model,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    theta: ArrayLike | None = None,
) -> Array:
    """Minus the log-likelihood: `reml` with M = 0 and determinants over the random directions.

    Args:
        log_lam: A scalar or (J,) natural logarithms of the smoothing parameters.
        model: A design with n rows, and J penalties.
        y: (n,) responses.
        weights: (n,) precision weights.
        counts: (n,) frequencies.
        theta: θ, as in `Solution.theta`, if the model has correlated random effects.

    Returns:
        A scalar.
    """
    return _compute_score("ml", model.working, *as_operands(log_lam, theta, y, weights, counts))


@use_standard_promotion()
def gcv(
    log_lam: ArrayLike,
    model: Model,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    theta: ArrayLike | None = None,
) -> Array:
    """The generalized cross-validation score, n·RSS/(n − edf)².

    Args:
        log_lam: A scalar or (J,) natural logarithms of the smoothing parameters.
        model: A design with n rows, and J penalties.
        y: (n,) responses.
        weights: (n,) precision weights.
        counts: (n,) frequencies.
        theta: θ, as in `Solution.theta`, if the model has correlated random effects.

    Returns:
        A scalar.
    """
    return _compute_score("gcv", model.working, *as_operands(log_lam, theta, y, weights, counts))


@use_standard_promotion()
def loocv(
    log_lam: ArrayLike,
    model: Model,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    theta: ArrayLike | None = None,
) -> Array:
    """The leave-one-out error: the mean of wᵢ·(rᵢ/(1 − hᵢ))², for residuals r and leverages h.

    Args:
        log_lam: A scalar or (J,) natural logarithms of the smoothing parameters.
        model: A design with n rows, and J penalties.
        y: (n,) responses.
        weights: (n,) precision weights.
        counts: (n,) frequencies.
        theta: θ, as in `Solution.theta`, if the model has correlated random effects.

    Returns:
        A scalar.
    """
    return _compute_score("loocv", model.working, *as_operands(log_lam, theta, y, weights, counts))


def _concatenate_parameters(model: WorkingModel, log_lam: Array, theta: Array | None) -> Array:
    if model.series is not None:
        raise ValueError("this function assumes independent errors; fit AR(1) errors with solve")
    if theta is None and model.random.theta_count:
        raise ValueError(
            "this model has correlated random effects: pass theta=, such as solution.theta"
        )
    return jnp.concatenate(jax.tree.leaves(build_fixed_parameters(model, log_lam, theta)))


@partial(jax.jit, static_argnums=0)
def _compute_score(
    method: str, model: WorkingModel, log_lam: Array, theta: Array | None, *data: Any
) -> Array:
    rows = Observations.from_arguments(model.design.n, *data).fill_absent_responses()
    factor, _ = build_dense_factorization(model, rows)
    score = build_score(method, factor, rows, Totals.from_observations(rows))
    return score(_concatenate_parameters(model, log_lam, theta))


@jax.jit
def _compute_penalized_loss(
    model: WorkingModel, coef: Array, log_lam: Array, theta: Array | None, *data: Any
) -> Array:
    rows = Observations.from_arguments(model.design.n, *data).fill_absent_responses()
    params, coef = _concatenate_parameters(model, log_lam, theta), as_float(coef)
    if coef.shape != (shape := model.reparameterization.to_coef.shape[:1]):
        raise ValueError(f"coef must have shape {shape}; got {coef.shape}")
    working_coef, weights = model.reparameterization.from_coef @ coef, rows.total_weights
    residuals = rows.y - add_offset(model, model.design.matvec(Coefficients(working_coef)))
    loss = weights @ residuals**2
    if model.design.groups is not None:
        gram = condition_on_fixed_effects(model, model.design.compute_gram(weights))
        rhs = model.design.rmatvec(weights * residuals)
        products = CrossProducts(gram, rhs, loss, 0 * working_coef)
        loss = DenseFactorization(model, products).summarize(params).penalized_rss
    penalty = build_penalty_matrix(model.penalty, jnp.exp(params[: model.penalty_count]))
    return loss + working_coef @ penalty @ working_coef
