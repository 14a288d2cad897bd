"""Predicates that keep a `lax.cond` a branch under `vmap`, where it would compute both sides."""

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def is_true_in_batch(predicate: Array) -> Array:
    """`predicate`, or under `vmap` whether it holds for any member of the batch."""
    return predicate


@is_true_in_batch.def_vmap
def _reduce_predicates(size: int, batched: list[bool], predicates: Array) -> tuple[Array, bool]:
    return is_true_in_batch(jnp.any(predicates)), False
