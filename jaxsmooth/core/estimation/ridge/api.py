"""Ridge regression by least squares, on an M- or MM-estimate, or under Huber's loss."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.ridge.criteria import CRITERIA
from jaxsmooth.core.estimation.ridge.rules import RULES
from jaxsmooth.core.estimation.ridge.stages import RidgeSolution, fit_ridge
from jaxsmooth.core.numerics.huber import huber_loss
from jaxsmooth.core.numerics.validation import (
    as_float,
    as_row_vector,
    check_choice,
    use_standard_promotion,
)

ESTIMATORS = ("least-squares", "silvapulle", "huber", "mm")
K_RULES = (*RULES, *CRITERIA)


@use_standard_promotion()
def ridge(
    X: ArrayLike,
    y: ArrayLike,
    k: ArrayLike | str = "hoerl-kennard",
    estimator: str = "least-squares",
    t: ArrayLike = 1.5,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
) -> RidgeSolution:
    """Fit a ridge regression with an unpenalized intercept.

    With the columns centered and scaled to unit norm, and R = X'X, the estimators are

    - "least-squares": β = (R + kI)⁻¹X'y
    - "silvapulle": β = (R + kI)⁻¹Rβ_M, where β_M is Huber's M-estimate
    - "huber": the minimizer of `huber_ridge_loss`, at the robust scale of its residuals
    - "mm": β = (R + kI)⁻¹Rβ_MM, where the MM-estimate's row weights also define R

    Args:
        X: The predictors, (n, p), without a constant column.
        y: The response, (n,).
        k: A scalar, at least 0, or a rule that selects it: "hoerl-kennard", "hkb",
            "lawless-wang", "kibria", "gcv", "loocv" or "reml".
        estimator: "least-squares", "silvapulle", "huber" or "mm". "mm" requires n > p + 1.
        t: Huber's threshold, a positive scalar.
        weights: Precisions, (n,).
        counts: Frequencies, (n,).

    Returns:
        The solution. It is twice differentiable in every array argument, and its derivatives
        include the change in the selected k and in the robust scale.

    Example:
        >>> x = jnp.linspace(0, 1, 20)
        >>> ridge(jnp.column_stack([x, x**2]), jnp.sin(3 * x), k=0.01).coef.shape
        (2,)
    """
    X = as_float(X)
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"X must have shape (n, p), with n > 0 and p > 0; got {X.shape}")
    observations = Observations.from_arguments(len(X), y, weights, counts)
    check_choice("estimator", estimator, ESTIMATORS)
    if estimator == "mm" and X.shape[0] <= X.shape[1]:
        raise ValueError(f'estimator="mm" needs more rows than coefficients; got X of {X.shape}')
    if isinstance(k, str):
        check_choice("k", k, K_RULES)
        return _solve_ridge(X, observations, 0.0, k, estimator, _as_scalar("t", t))
    return _solve_ridge(X, observations, _as_scalar("k", k), None, estimator, _as_scalar("t", t))


@use_standard_promotion()
def huber_ridge_loss(
    coef: ArrayLike,
    k: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    scale: ArrayLike,
    t: ArrayLike = 1.5,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
) -> Array:
    """Compute s²·Σ counts·ρ(√weights·(y − b₀ − Xβ)/s) + (k/2)·β'β, with Huber's ρ.

    Args:
        coef: The intercept b₀ and then the slopes β, (p + 1,).
        k: The ridge parameter.
        X: The predictors, (n, p). They are not standardized.
        y: The response, (n,).
        scale: The robust scale s.
        t: The threshold of ρ.
        weights: Precisions, (n,).
        counts: Frequencies, (n,).

    Returns:
        The loss, a scalar.
    """
    X = as_float(X)
    coef = as_row_vector("coef", coef, X.shape[-1] + 1)
    observations = Observations.from_arguments(len(X), y, weights, counts)
    residuals = jnp.sqrt(observations.weights) * (observations.y - coef[0] - X @ coef[1:])
    loss = huber_loss(residuals, as_float(t) * as_float(scale))
    return observations.counts @ loss + as_float(k) * (coef[1:] @ coef[1:]) / 2


def _as_scalar(name: str, value: ArrayLike) -> Array:
    scalar = as_float(value)
    if scalar.ndim:
        raise ValueError(f"{name} must be a scalar; got shape {scalar.shape}. Use jax.vmap")
    return scalar


@partial(jax.jit, static_argnames=("rule", "estimator"))
def _solve_ridge(
    X: Array, observations: Observations, k: Array, rule: str | None, estimator: str, t: Array
) -> RidgeSolution:
    stages = fit_ridge(X, observations, k, rule, estimator, t)
    return stages.solution._replace(coef_mse=stages.estimate_coef_mse())
