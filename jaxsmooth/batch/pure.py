"""The bootstrap as a pure function of a key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsmooth.batch.random import replicate_key
from jaxsmooth.batch.schemes import Sample, Scheme
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.core.numerics.validation import require_x64


def sample(key: ArrayLike, scheme: Scheme, index: ArrayLike) -> Sample:
    """Draw the sample of one replicate.

    Args:
        key: A `jax.random` key, or its raw data.
        scheme: Any object whose `draw(key)` returns `(y, counts)`.
        index: The replicate's index, an integer scalar.

    Returns:
        The response (n,) and the counts (n,).
    """
    return scheme.draw(replicate_key(key, index))


def bootstrap(
    key: ArrayLike,
    estimator: Callable[[Array, Array], Any],
    scheme: Scheme,
    replicates: int,
    *,
    chunk_size: int | None = None,
) -> Any:
    """Evaluate `estimator(y, counts)` on each bootstrap sample.

    Supports `jit`, `vmap` and `grad`; derivatives treat the draws as constants. With
    `jax.random.key(seed)` the draws are those of `fit.bootstrap(seed=seed)`. Requires float64.

    Args:
        key: A `jax.random` key, or its raw data.
        estimator: A pure function from the response (n,) and the counts (n,) to a pytree of arrays.
        scheme: Any object whose `draw(key)` returns `(y, counts)`.
        replicates: The number of samples.
        chunk_size: The maximum number of replicates in memory at once. Defaults to all.

    Returns:
        The pytree of `estimator`, with a new leading axis of length `replicates` on every leaf.
    """
    require_x64()
    indices = jnp.arange(check_count("replicates", replicates))

    def run_replicate(index: Array) -> Any:
        y, counts = sample(key, scheme, index)
        return estimator(jnp.asarray(y), jnp.asarray(counts))

    if chunk_size is None:
        return jax.vmap(run_replicate)(indices)
    return lax.map(run_replicate, indices, batch_size=check_count("chunk_size", chunk_size))
