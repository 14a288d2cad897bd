"""Predictors in correlation form, and penalized least squares on them.

The standardized columns are never formed. Replicates that differ only in their counts therefore
share one matrix, and their cross-products are one matrix product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsmooth.core.design.gram_products import compute_gram
from jaxsmooth.core.numerics.batched_cholesky import compute_inverse_cholesky
from jaxsmooth.core.numerics.derivatives import attach_surrogate_jvp
from jaxsmooth.core.numerics.huber import safe_sqrt
from jaxsmooth.core.numerics.linalg import eigh
from jaxsmooth.core.numerics.validation import use_standard_promotion

JITTER = 2e-14  # per column: above the rounding error of a correlation matrix
MIN_RELATIVE_VARIANCE = 1e-12  # of a column's mean square; a smaller variance is rounding error


class RidgeSystem(NamedTuple):
    """A positive semi-definite matrix A, factorized with a jitter that refinement then removes."""

    matrix: Array
    inverse_root: Array  # L⁻¹, where LL' = A + jitter·I
    jitter: Array

    @classmethod
    def from_gram(cls, gram: Array, k: Array | float) -> "RidgeSystem":
        """A = `gram` + k·D, where D is the identity with a 0 for the intercept."""
        identity = jnp.eye(len(gram))
        jitter = JITTER * (jnp.trace(lax.stop_gradient(gram)) + 4)
        matrix = gram + k * identity.at[0, 0].set(0)
        inverse_root = compute_inverse_cholesky(lax.stop_gradient(matrix) + jitter * identity)
        return cls(matrix, inverse_root, jitter)

    def solve_jittered(self, rhs: Array) -> Array:
        """(A + jitter·I)⁻¹·`rhs`, which is accurate enough inside an iteration."""
        return (self.inverse_root @ rhs) @ self.inverse_root

    def solve(self, rhs: Array) -> Array:
        """A⁻¹·`rhs`, differentiable to any order. If A is singular, one solution of Ax = `rhs`."""

        def solve_with_refinement(_: object, rhs: Array) -> Array:
            x = self.solve_jittered(rhs)
            return x + self.jitter * self.solve_jittered(x)

        return lax.custom_linear_solve(
            lambda x: self.matrix @ x, rhs, solve_with_refinement, symmetric=True
        )

    def compute_inverse(self) -> Array:
        return jax.vmap(self.solve)(jnp.eye(len(self.matrix)))

    def compute_edf(self, k: Array) -> Array:
        """tr(A⁻¹·gram), where `k` is the value that was passed to `from_gram`."""
        inverse_diagonal = jnp.sum(self.inverse_root**2, axis=0)
        edf = len(inverse_diagonal) - k * jnp.sum(inverse_diagonal[1:]) - self.nullity
        return attach_surrogate_jvp(_recompute_edf, edf, (self, k))

    @property
    def nullity(self) -> Array:
        """The number of eigenvalues far below the jitter, plus a fraction for those near it."""
        return self.jitter * jnp.sum(self.inverse_root**2)

    @property
    def is_singular(self) -> Array:
        return self.nullity > 0.01


class StandardizedDesign(NamedTuple):
    """C: a constant and the predictors, centered, weighted and scaled to unit norm.

    θ, the coefficients of C, are those of the correlation form times the response's norm.
    """

    columns: Array  # (n, q) before standardization; the first is all ones
    root_weights: Array
    counts: Array
    center: Array  # (q,); 0 for the first column
    inverse_norm: Array  # (q,); 0 for a constant predictor

    def unstandardize(self, theta: Array) -> Array:
        """`theta` as coefficients of `columns`."""
        scaled = theta * self.inverse_norm
        return scaled - (jnp.arange(len(theta)) == 0) * (self.center @ scaled)

    def standardize(self, rows: Array) -> Array:
        """Rows of `columns`, or sums of them, as rows of C."""
        return (rows - self.center * rows[..., :1]) * self.inverse_norm

    def to_matrix(self) -> Array:
        """C, (n, q)."""
        return self.root_weights[:, None] * self.standardize(self.columns)

    def matvec(self, theta: Array) -> Array:
        """Cθ."""
        return self.root_weights * (self.unstandardize(theta) @ self.columns.T)

    def rmatvec(self, values: Array) -> Array:
        """C'v."""
        return self.standardize((self.root_weights * values) @ self.columns)

    def compute_gram(self, multipliers: Array) -> Array:
        """C'·diag(`multipliers`)·C."""
        raw_gram = compute_gram(self.columns, self.root_weights**2 * multipliers)
        return self.standardize(self.standardize(raw_gram).T)

    def compute_norms(self, thetas: Array) -> Array:
        """|Cθ| for each column θ of `thetas`. θ'C'Cθ would be inaccurate in C's null space."""
        return safe_sqrt(self.counts @ (self.to_matrix() @ thetas) ** 2)

    def solve_least_squares(self, system: RidgeSystem, k: Array | float, y: Array) -> Array:
        """The θ that minimizes Σ counts·(y − Cθ)² + k·θ'Dθ. `system` must be that of `k`."""
        # A refinement step from the residuals recovers the digits that cross-products lose.
        theta = lax.stop_gradient(system.solve_jittered(self.rmatvec(self.counts * y)))
        score = self.rmatvec(self.counts * (y - self.matvec(theta))) - k * zero_intercept(theta)
        return theta + system.solve(score)


class Standardization(NamedTuple):
    """The map from θ to an intercept and slopes in the data's units."""

    mean: Array  # (p,)
    inverse_norm: Array  # (p + 1,)
    row_basis: Array | None  # (p, n) and orthonormal if p ≥ n

    def to_coefficients(self, theta: Array) -> Array:
        """The intercept, then the slopes."""
        standardized = theta[1:] if self.row_basis is None else self.row_basis @ theta[1:]
        slopes = standardized * self.inverse_norm[1:]
        return jnp.append(theta[0] * self.inverse_norm[0] - self.mean @ slopes, slopes)


def zero_intercept(theta: Array) -> Array:
    """Dθ."""
    return jnp.where(jnp.arange(len(theta)) == 0, 0, theta)


def build_correlation_form(
    X: Array, weights: Array, counts: Array
) -> tuple[StandardizedDesign, Array, Standardization]:
    """The design C, its Gram matrix C'C, and the map back to the data's units."""
    n, p = X.shape
    total_weights = weights * counts
    origin = _select_origin(*lax.stop_gradient((X, total_weights)))
    columns = jnp.column_stack([jnp.ones(n), X - origin])
    if p < n:
        raw_gram = compute_gram(columns, total_weights)
        sums, squares = raw_gram[0], jnp.diag(raw_gram)
    else:
        sums, squares = total_weights @ columns, total_weights @ columns**2
    center = zero_intercept(sums / sums[0])
    centered_squares = squares - center * sums
    is_varying = centered_squares > MIN_RELATIVE_VARIANCE * squares
    inverse_norm = jnp.where(is_varying, lax.rsqrt(jnp.where(is_varying, centered_squares, 1)), 0)
    design = StandardizedDesign(columns, jnp.sqrt(weights), counts, center, inverse_norm)
    standardization = Standardization(origin + center[1:], inverse_norm, None)
    if p < n:
        return design, design.standardize(design.standardize(raw_gram).T), standardization

    # The slopes lie in the row space, so the problem reduces to n columns.
    standardized = design.standardize(columns)[:, 1:]
    row_basis = _compute_row_basis(standardized)
    design = design._replace(
        columns=jnp.column_stack([jnp.ones(n), standardized @ row_basis]),
        center=jnp.zeros(n + 1),
        inverse_norm=jnp.append(inverse_norm[0], jnp.ones(n)),
    )
    return design, design.compute_gram(counts), standardization._replace(row_basis=row_basis)


def _recompute_edf(_: Array, inputs: tuple[RidgeSystem, Array]) -> Array:
    system, k = inputs
    return len(system.matrix) - k * jnp.trace(system.compute_inverse()[1:, 1:])


def _select_nearest_to_mean(X: Array, weights: Array) -> Array:
    distance = jnp.abs(X - weights @ X / jnp.sum(weights))
    indices = jnp.argmin(jnp.where(weights[:, None] > 0, distance, jnp.inf), axis=0)
    return jnp.take_along_axis(X, indices[None], axis=0)[0]


# A central value of each column, subtracted so that centering the Gram matrix cancels no digits.
# It affects results only through rounding, so members of a batch that share X share it too.
_select_origin = custom_vmap(_select_nearest_to_mean)


@_select_origin.def_vmap
@use_standard_promotion()
def _select_batched_origin(
    size: int, batched: list[bool], X: Array, weights: Array
) -> tuple[Array, bool]:
    if batched[0]:
        return jax.vmap(_select_nearest_to_mean, (0, 0 if batched[1] else None))(X, weights), True
    pooled_weights = jnp.sum(weights / jnp.sum(weights, axis=1, keepdims=True), axis=0)
    return _select_origin(X, pooled_weights), False


def _compute_row_basis(rows: Array) -> Array:
    """Orthonormal columns that span `rows`, padded with zero columns. Twice differentiable."""
    fixed_rows = lax.stop_gradient(rows)
    row_gram = fixed_rows @ fixed_rows.T
    inverse_norm = jnp.where(jnp.diag(row_gram) > 0, lax.rsqrt(jnp.diag(row_gram)), 0)
    values, vectors = eigh(inverse_norm[:, None] * row_gram * inverse_norm)
    is_nonzero = values > JITTER * len(rows)
    basis = rows.T @ (inverse_norm[:, None] * vectors * jnp.where(is_nonzero, lax.rsqrt(values), 0))
    # The series of (I + E)^−½ keeps the columns orthonormal to second order in `rows`.
    error = basis.T @ basis - jnp.diag(is_nonzero * 1.0)
    return basis @ (jnp.eye(len(rows)) - error / 2 + 3 * error @ error / 8)
