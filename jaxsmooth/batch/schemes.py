"""Resampling schemes: pytrees whose `draw(key)` returns one sample as `(y, counts)`.

A scheme changes either y or the counts. The other does not depend on the key, so under `vmap` it
stays unbatched and a fit shares its work across replicates. Every field is a scalar or has one
entry per row, and sizes are dynamic: zero padding changes neither the draws nor the program.
`row_mask` is 1 on data rows and 0 on padding.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsmooth.batch.random import generate_integers, generate_uniform

Values = Any  # NumPy or JAX arrays, or scalars
Sample = tuple[Values, Values]


class Scheme(Protocol):
    """A resampling scheme: any object with a pure `draw` method."""

    def draw(self, key: ArrayLike) -> Sample:
        """Draw one sample.

        Args:
            key: The replicate's `jax.random` key.

        Returns:
            The response (n,) and the counts (n,): the number of times that each row occurs.
        """


class Pairs(NamedTuple):
    y: Values
    n: Values

    def draw(self, key: ArrayLike) -> Sample:
        return self.y, _draw_multinomial(key, self.n, len(self.y))


class Cluster(NamedTuple):
    y: Values
    row_mask: Values
    codes: Values
    cluster_count: Values

    def draw(self, key: ArrayLike) -> Sample:
        cluster_counts = _draw_multinomial(key, self.cluster_count, len(self.y))
        return self.y, self.row_mask * _gather(cluster_counts, self.codes)


class Stratified(NamedTuple):
    y: Values
    order: Values  # the rows, sorted by stratum
    stratum_start: Values  # the index in `order` at which each row's stratum starts
    stratum_size: Values  # the row count of each row's stratum

    def draw(self, key: ArrayLike) -> Sample:
        offsets = generate_integers(key, jnp.arange(len(self.y)), self.stratum_size).astype(int)
        indices = self.stratum_start + offsets
        return self.y, _count_rows(_gather(self.order, indices), self.stratum_size > 0)


class Block(NamedTuple):
    y: Values
    n: Values
    length: Values

    def draw(self, key: ArrayLike) -> Sample:
        indices = jnp.arange(len(self.y))
        block, offset = jnp.divmod(indices, self.length)
        rows = generate_integers(key, block, self.n - self.length + 1).astype(int) + offset
        return self.y, _count_rows(rows, indices < self.n)


class Bayesian(NamedTuple):
    y: Values
    row_mask: Values

    def draw(self, key: ArrayLike) -> Sample:
        exponentials = -jnp.log(generate_uniform(key, jnp.arange(len(self.y)))) * self.row_mask
        return self.y, exponentials * (jnp.sum(self.row_mask) / jnp.sum(exponentials))


class Residual(NamedTuple):
    fitted: Values
    row_mask: Values
    residuals: Values  # residuals at weight 1
    row_scale: Values  # 1/√weight
    n: Values

    def draw(self, key: ArrayLike) -> Sample:
        rows = generate_integers(key, jnp.arange(len(self.fitted)), self.n)
        return self.fitted + self.row_scale * _gather(self.residuals, rows), self.row_mask


class Wild(NamedTuple):
    low: Values  # each row's response takes one of two values
    high: Values
    low_probability: Values
    row_mask: Values
    codes: Values  # rows with one code share a draw

    def draw(self, key: ArrayLike) -> Sample:
        is_low = generate_uniform(key, self.codes) < self.low_probability
        return jnp.where(is_low, self.low, self.high), self.row_mask


class Parametric(NamedTuple):
    simulate: Partial
    row_mask: Values

    def draw(self, key: ArrayLike) -> Sample:
        return self.simulate(key), self.row_mask


class LeaveOut(NamedTuple):
    """The jackknife's deterministic samples, indexed by the code of the omitted rows."""

    y: Values
    row_mask: Values
    codes: Values

    def omit_rows(self, code: ArrayLike) -> Sample:
        return self.y, jnp.where(self.codes == code, 0.0, self.row_mask)


def _draw_multinomial(key: ArrayLike, n: Values, padded_size: int) -> Array:
    indices = jnp.arange(padded_size)
    return _count_rows(generate_integers(key, indices, n), indices < n)


def _count_rows(rows: Array, mask: Array) -> Array:
    return (
        jnp.zeros(len(rows))
        .at[rows]
        .add(jnp.asarray(mask, float), mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _gather(values: Values, rows: Values) -> Array:
    return jnp.asarray(values).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
