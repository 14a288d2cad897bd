"""The cross-products of [C y]: all that a Gaussian fit needs from the rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import UNCHUNKED_ROWS, Coefficients, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import solve_cholesky
from jaxsmooth.core.random_effects.residuals import IndependentResiduals

MAX_CONDITION = 1e12  # of the unpenalized columns' cross-products; each column has a norm near 1


class Totals(NamedTuple):
    n: Array
    total_weight: Array
    log_weights: Array

    @classmethod
    def from_observations(cls, rows: Observations) -> "Totals":
        log_weights = -IndependentResiduals.from_observations(rows).compute_logdet()
        return cls(jnp.sum(rows.counts), jnp.sum(rows.total_weights), log_weights)


class CrossProducts(NamedTuple):
    """Cross-products of C and y − C·centering_coefficients.

    Those coefficients are unpenalized. Subtracting their fit avoids cancellation if y is large.
    """

    gram: Gram
    rhs: Coefficients
    response_squares: Array
    centering_coefficients: Array


def compute_cross_products(
    model: WorkingModel, rows: Observations, gram: Gram, centering: Array | None = None
) -> CrossProducts:
    y = rows.y if model.offset is None else rows.y - model.offset
    if centering is None:
        centering, fitted = _fit_null_model(model, rows.total_weights, y, gram)
    else:
        fitted = model.design.matvec(Coefficients(centering))
    residuals = y - fitted
    return CrossProducts(
        gram,
        model.design.rmatvec(rows.total_weights * residuals),
        compute_sum_of_squares(rows, residuals),
        centering,
    )


def _fit_null_model(
    model: WorkingModel, weights: Array, y: Array, gram: Gram
) -> tuple[Array, Array]:
    """The least-squares coefficients of the unpenalized columns, and their fitted values."""
    design, selector = model.design, model.null_selector

    def solve(rhs: Array) -> Array:
        system = lax.stop_gradient((_select_null_gram(model, gram), rhs))
        return fit_unpenalized_columns(*system, model.null_padding)[0]

    y = lax.stop_gradient(y)
    if design.is_matrix and design.n <= UNCHUNKED_ROWS:  # a batch of responses shares `columns`
        columns = design.to_matrix() @ selector
        coefs = solve(y @ (weights[:, None] * columns))
        return selector @ coefs, columns @ coefs
    centering = selector @ solve(design.rmatvec(weights * y).dense @ selector)
    return centering, design.matvec(Coefficients(centering))


def compute_sum_of_squares(rows: Observations, residuals: Array) -> Array:
    """The weighted sum of squares of `residuals`, and no less than y's rounding error.

    Without that floor, a y that the unpenalized columns fit exactly would have its noise smoothed.
    """
    return _dot(rows.total_weights, residuals**2 + 1e-29 * lax.stop_gradient(rows.y) ** 2) + 1e-80


def fit_unpenalized_columns(gram: Array, rhs: Array, padding: Array) -> tuple[Array, Array]:
    """Least squares on the unpenalized columns, and whether they are rank-deficient."""
    scale = jnp.max(jnp.diag(gram), initial=0) + 1e-100
    solved = solve_cholesky(gram, (padding + 1e-15) * scale, rhs)
    full_rank = jnp.max(solved.inverse_diagonal, initial=0) * scale < MAX_CONDITION
    return jnp.where(full_rank, solved.solution, 0), ~full_rank


def is_rank_deficient(model: WorkingModel, gram: Gram) -> Array:
    null_gram = lax.stop_gradient(_select_null_gram(model, gram))
    return fit_unpenalized_columns(null_gram, jnp.zeros(len(null_gram)), model.null_padding)[1]


def add_jitter(model: WorkingModel, gram: Gram, deficient: Array) -> Gram:
    """`gram`, made invertible if `deficient`, so that a failed fit produces no NaN."""
    unpenalized = model.unpenalized[: len(gram.dense)]
    scale = lax.stop_gradient(jnp.max(jnp.diag(gram.dense) * unpenalized)) + 1e-30
    return gram._replace(dense=gram.dense + jnp.diag(deficient * 1e-8 * scale * unpenalized))


def compute_residual_sum(total: Array, explained: Array) -> Array:
    """total − explained, bounded below by its rounding error."""
    return jnp.maximum(total - explained, 1e-15 * total)


def _select_null_gram(model: WorkingModel, gram: Gram) -> Array:
    selector = model.null_selector[: len(gram.dense)]  # unpenalized columns precede the parents
    return selector.T @ gram.dense @ selector


def _dot(left: Array, right: Array) -> Array:
    """A matrix product would materialize both long vectors, whereas XLA fuses a sum."""
    return left @ right if len(left) <= UNCHUNKED_ROWS else jnp.sum(left * right)
