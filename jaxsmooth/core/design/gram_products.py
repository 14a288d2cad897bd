"""Weighted cross-products and quadratic forms computed as one matrix product per batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxsmooth.core.numerics.derivatives import attach_reference_jvp
from jaxsmooth.core.numerics.linalg import crossprod, get_batch_axes
from jaxsmooth.core.numerics.validation import use_standard_promotion

MAX_OUTER_ENTRIES = 2**23


def _compute_reference_gram(columns: Array, weights: Array) -> Array:
    """C'WC for columns (n, p) and weights (n,)."""
    return crossprod(columns * weights[:, None], columns)


def _compute_reference_forms(columns: Array, matrix: Array) -> Array:
    """c'Mc for each row c of `columns`."""
    return jnp.sum(columns @ matrix * columns, axis=1)


_gram, _forms = custom_vmap(_compute_reference_gram), custom_vmap(_compute_reference_forms)
compute_gram = attach_reference_jvp(_gram, _compute_reference_gram)
compute_quadratic_forms = attach_reference_jvp(_forms, _compute_reference_forms)


@_gram.def_vmap
@use_standard_promotion()
def _compute_batched_gram(size: int, batched: list[bool], columns: Array, weights: Array) -> tuple:
    if not _should_share_outer_products(size, batched, columns):
        return jax.vmap(_compute_reference_gram, get_batch_axes(batched))(columns, weights), True
    first, second = np.triu_indices(columns.shape[1])
    packed_indices = np.empty((columns.shape[1],) * 2, int)
    packed_indices[first, second] = packed_indices[second, first] = np.arange(len(first))
    return (weights @ _compute_outer_products(columns).T)[:, packed_indices], True


@_forms.def_vmap
@use_standard_promotion()
def _compute_batched_forms(size: int, batched: list[bool], columns: Array, matrix: Array) -> tuple:
    if not _should_share_outer_products(size, batched, columns):
        return jax.vmap(_compute_reference_forms, get_batch_axes(batched))(columns, matrix), True
    first, second = np.triu_indices(columns.shape[1])
    packed = matrix[:, first, second] + (first != second) * matrix[:, second, first]
    return packed @ _compute_outer_products(columns), True


def _should_share_outer_products(size: int, batched: list[bool], columns: Array) -> bool:
    """Whether to form the rows' outer products, which cost as much as a few batch elements."""
    return not batched[0] and size >= 8 and columns.size * columns.shape[1] <= 2 * MAX_OUTER_ENTRIES


def _compute_outer_products(columns: Array) -> Array:
    first, second = np.triu_indices(columns.shape[1])
    return columns.T[first] * columns.T[second]
