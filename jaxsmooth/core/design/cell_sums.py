"""Weighted sums of rows by cell: a scatter, or one matrix product for a batch with few cells."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxsmooth.core.numerics.derivatives import attach_reference_jvp
from jaxsmooth.core.numerics.linalg import get_batch_axes, vmap_sequentially_on_cpu
from jaxsmooth.core.numerics.validation import use_standard_promotion

MIN_DENSE_BATCH_SIZE = 128
MAX_DENSE_CELLS = 32  # above it, a dense product costs more than a scatter


def _scatter_add(sums: Array, cell: Array, values: Array, weights: Array) -> Array:
    """Add each `weights[i]·values[i]` to row `cell[i]` of `sums`, (cells, width)."""
    return sums.at[cell].add(values * weights[:, None], mode="promise_in_bounds")


_add_by_cell = custom_vmap(_scatter_add)
add_by_cell = jax.jit(attach_reference_jvp(_add_by_cell, _scatter_add))


@_add_by_cell.def_vmap
@use_standard_promotion()
def _add_by_cell_batched(size: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
    sums, cell, values, weights = arguments
    cell_count, width = sums.shape[-2:]
    if (
        batched[1:] == [False, False, True]
        and size >= MIN_DENSE_BATCH_SIZE
        and cell_count <= MAX_DENSE_CELLS
        and width <= 4
    ):
        dense = (cell[:, None] == jnp.arange(cell_count))[:, :, None] * values[:, None]
        products = weights @ dense.reshape(len(cell), -1)
        return sums + products.reshape(size, cell_count, width), True
    # A batched scatter would materialize the weighted values of the whole batch.
    scatter = jax.vmap(vmap_sequentially_on_cpu(_scatter_add), get_batch_axes(batched))
    return scatter(*arguments), True
