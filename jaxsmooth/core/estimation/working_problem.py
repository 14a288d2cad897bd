"""The weighted least-squares problem that approximates another loss near a predictor η."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.factorizations.dense import DenseFactorization, compute_invertible_gram
from jaxsmooth.core.families.base import QuadraticLoss
from jaxsmooth.core.model.cross_products import CrossProducts
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.derivatives import PyTree, attach_implicit_jvp


def add_offset(model: WorkingModel, eta: Array) -> Array:
    return eta if model.offset is None else eta + model.offset


def build_working_factorization(
    model: WorkingModel, eta: Array, expansion: QuadraticLoss, deviance: Array | float = 0.0
) -> DenseFactorization:
    """Cross-products whose residual sum is twice the quadratic, and equals `deviance` at η."""
    gram, _ = compute_invertible_gram(model, expansion.weights)
    weighted_response = expansion.weights * eta + expansion.score
    squares = deviance + (weighted_response + expansion.score) @ eta
    rhs = model.design.rmatvec(weighted_response)
    return DenseFactorization(model, CrossProducts(gram, rhs, squares, jnp.zeros_like(rhs.dense)))


def attach_mode_jvp(
    expand_loss: Callable[[PyTree, Array], QuadraticLoss], eta: Array, params: Array, data: PyTree
) -> Array:
    """η, differentiable as the minimizer of `expand_loss(data, η)` plus the penalty.

    At its fixed point a Newton step does not depend on η, so the equations' Jacobian is I.
    """

    def compute_newton_step(eta: Array, inputs: tuple) -> Array:
        params, data = inputs
        factor = build_working_factorization(data.model, eta, expand_loss(data, eta))
        return eta - data.model.design.matvec(factor.compute_coefficients(params))

    return attach_implicit_jvp(compute_newton_step, lambda _, __, rhs: rhs, eta, (params, data))
