"""Cholesky factors of a batch of small matrices, vectorized across the batch."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsmooth.core.numerics.linalg import compute_inverse_root
from jaxsmooth.core.numerics.validation import use_standard_promotion

MAX_ORDER = 24  # larger matrices go to LAPACK


@custom_vmap
def compute_inverse_cholesky(matrix: Array) -> Array:
    """L⁻¹, where A = LL'. Not differentiable."""
    return compute_inverse_root(matrix)[1]


@compute_inverse_cholesky.def_vmap
@use_standard_promotion()
def _compute_batched_inverse_cholesky(
    size: int, batched: list[bool], matrices: Array
) -> tuple[Array, bool]:
    order = matrices.shape[-1]
    if order > MAX_ORDER:
        return jax.vmap(compute_inverse_root)(matrices)[1], True
    index = jnp.arange(order)
    row, column = index[:, None, None], index[None, :, None]

    def get_pivot_row(j: Array | int, work: Array) -> Array:
        return jnp.where(index[:, None] == j, 1, work[j]) * lax.rsqrt(work[j, j])

    def eliminate_column(j: Array, state: tuple) -> tuple:
        # Columns before j already hold L⁻¹; the others hold A's Schur complement. The pivot row
        # is carried so that the update is elementwise, which vectorizes.
        work, pivot = state
        is_retained = (row < j) | ((row > j) & (column != j))
        factor = jnp.where(row > j, pivot[:, None], -1.0 * (row == j))
        work = work * is_retained - factor * pivot
        return work, get_pivot_row(j + 1, work)

    work = jnp.moveaxis(matrices, 0, -1)
    work = lax.fori_loop(0, order, eliminate_column, (work, get_pivot_row(0, work)))[0]
    return jnp.moveaxis(jnp.where(row >= column, work, 0), -1, 0), True
