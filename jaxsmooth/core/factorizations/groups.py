"""Elimination of the largest grouping factor, in arithmetic that is vectorized over its groups.

A group whose columns have the cross-products G with themselves, and B with [C y], subtracts B'MB
from the cross-products of [C y], where M = Λ(Λ'GΛ + I)⁻¹Λ' is its conditional covariance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.model.cross_products import CrossProducts
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.linalg import invert
from jaxsmooth.core.random_effects.base import SparseFactor

# Entries (i, j) with i ≥ j, each a vector over groups; or for many effects, an array (q, q, m).
LowerTriangle = Any
MAX_UNROLLED_EFFECTS = 2  # the unrolled program grows as q³, and its Hessian's much faster


class GroupCrossProducts(NamedTuple):
    group_gram: Array  # G, (q, q, m)
    cross_gram: Array  # B, (q, p + 1, m)
    multiplicities: Array | float

    @classmethod
    def from_cross_products(
        cls, model: WorkingModel, products: CrossProducts
    ) -> "GroupCrossProducts":
        gram, rhs = products.gram, products.rhs.groups
        assert gram.groups is not None and gram.cross is not None and rhs is not None
        multiplicities = 1.0 if model.group_multiplicities is None else model.group_multiplicities
        divisor = jnp.where(multiplicities == 0, 1, multiplicities)
        cross = jnp.concatenate([gram.cross, rhs[:, :, None]], 2)
        within, cross = (part.transpose(1, 2, 0) / divisor for part in (gram.groups, cross))
        return cls(within, cross, multiplicities)

    def eliminate(self, model: WorkingModel, params: Array) -> tuple[Array, Array]:
        """Σ log|Λ'GΛ + I| and Σ B'MB."""
        factor = model.random.build_group_factor(params)
        logdets, covariance = compute_conditional_covariance(factor, self.group_gram)
        product = multiply_symmetric(covariance, self.cross_gram) * self.multiplicities
        schur_term = jnp.einsum("iam,ibm->ab", product, self.cross_gram)
        return jnp.sum(self.multiplicities * logdets), schur_term

    def compute_effects(self, model: WorkingModel, params: Array, dense: Array) -> Array:
        """The groups' effects (m, q), given the other coefficients."""
        factor = model.random.build_group_factor(params)
        covariance = compute_conditional_covariance(factor, self.group_gram)[1]
        rhs = self.cross_gram[:, -1] - dense @ self.cross_gram[:, :-1]
        return multiply_symmetric(covariance, rhs).T


def compute_conditional_covariance(
    factor: SparseFactor, gram: Array
) -> tuple[Array, LowerTriangle]:
    """log|Λ'GΛ + I| and M for each group, by symmetric Gaussian elimination."""
    if len(gram) > MAX_UNROLLED_EFFECTS:
        return _compute_covariance_by_matrices(factor, gram)
    indices = range(len(gram))
    lower = [(i, j) for i in indices for j in range(i + 1)]
    right_scaled = [
        [sum(gram[i, k] * factor[k, j] for k in indices if (k, j) in factor) for j in indices]
        for i in indices
    ]
    system: dict[tuple[int, int], Any] = {
        (i, j): sum(factor[k, i] * right_scaled[k][j] for k in indices if (k, i) in factor)
        + (i == j)
        for i, j in lower
    }
    columns = [[factor.get((i, j), 0.0) for i in indices] for j in indices]
    determinant, covariance = jnp.ones(()), dict.fromkeys(lower, jnp.zeros(gram.shape[2:]))
    for j, column in enumerate(columns):
        determinant, reciprocal = determinant * system[j, j], 1 / system[j, j]
        covariance = {
            (a, b): covariance[a, b] + column[a] * column[b] * reciprocal for a, b in lower
        }
        for i in indices[j + 1 :]:
            ratio = system[i, j] * reciprocal
            columns[i] = [a - ratio * b for a, b in zip(columns[i], column, strict=True)]
            for k in range(j + 1, i + 1):
                system[i, k] -= ratio * system[k, j]
    return jnp.log(determinant), covariance


def _compute_covariance_by_matrices(factor: SparseFactor, gram: Array) -> tuple[Array, Array]:
    if all(i == j for i, j in factor):
        deviations = jnp.stack(list(factor.values()))
        products = deviations[:, None] * deviations
        solved = jax.vmap(invert)(gram.transpose(2, 0, 1) * products + np.eye(len(gram)))
        return solved.logdet, (solved.inverse * products).transpose(1, 2, 0)
    positions = tuple(np.transpose(list(factor)))
    root = jnp.zeros(gram.shape[:2]).at[positions].set(jnp.stack(list(factor.values())))
    systems = jnp.einsum("ia,ijm,jb->mab", root, gram, root) + np.eye(len(root))
    solved = jax.vmap(invert)(systems)
    return solved.logdet, jnp.einsum("ia,mab,jb->ijm", root, solved.inverse, root)


def multiply_symmetric(matrix: LowerTriangle, values: Array) -> Array:
    if len(values) > MAX_UNROLLED_EFFECTS:
        return jnp.einsum("ij...,j...->i...", matrix, values)
    indices = range(len(values))
    return jnp.stack(
        [sum(matrix[max(i, j), min(i, j)] * values[j] for j in indices) for i in indices]
    )
