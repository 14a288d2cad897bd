"""Representations of the total penalty S = Σ λⱼSⱼ."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.numerics.linalg import invert
from jaxsmooth.core.numerics.pytrees import AnyArray


class DiagonalPenalty(NamedTuple):
    """Penalties in a basis that makes them all diagonal, where no λ is too large to factor."""

    diagonals: AnyArray  # (J, p)
    identity_mask: (
        AnyArray  # (p,): 1 for correlated random effects, which Λ scales, and for padding
    )

    def compute_total(self, lam: Array) -> tuple[Array | None, Array]:
        """S, as a matrix and a diagonal to add to it."""
        return None, jnp.sum(lam[:, None] * self.diagonals, axis=0) + self.identity_mask

    def compute_logdet(self, lam: Array, unpenalized: Array) -> Array:
        return jnp.sum(jnp.log(self.compute_total(lam)[1] + unpenalized))


class MatrixPenalty(NamedTuple):
    """Any penalties, in a basis whose unpenalized directions are coordinates."""

    matrices: AnyArray  # (J, p, p)

    def compute_total(self, lam: Array) -> tuple[Array | None, Array]:
        total = jnp.sum(lam[:, None, None] * self.matrices, axis=0)
        return total, jnp.zeros(len(total))

    def compute_logdet(self, lam: Array, unpenalized: Array) -> Array:
        penalized = 1 - unpenalized
        inner = self.matrices * penalized * penalized[:, None]
        if len(lam) == 1:
            unit_logdet = invert(inner[0] + jnp.diag(unpenalized)).logdet
            return unit_logdet + jnp.sum(penalized) * jnp.log(lam[0])
        return invert(jnp.tensordot(lam, inner, 1) + jnp.diag(unpenalized)).logdet


Penalty = DiagonalPenalty | MatrixPenalty


def build_penalty_matrix(penalty: Penalty, lam: Array) -> Array:
    matrix, diagonal = penalty.compute_total(lam)
    return jnp.diag(diagonal) if matrix is None else matrix
