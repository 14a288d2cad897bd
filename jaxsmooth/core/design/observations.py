"""The response, precision weights and frequency counts of a data set."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.validation import as_row_vector

PLACEHOLDER_RESPONSE = 0.5  # possible in every family
MIN_COUNT = -1e-3  # below 0, to allow finite differences about an absent row


class Observations(NamedTuple):
    """A row counts as `counts` copies, each with precision `weights`. Absent rows have count 0."""

    y: AnyArray
    weights: AnyArray
    counts: AnyArray

    @classmethod
    def from_arguments(
        cls, n: int, y: ArrayLike, weights: ArrayLike | None, counts: ArrayLike | None
    ) -> "Observations":
        """Check the shapes of a caller's arguments. A row of weight 0 becomes an absent row."""
        counts = jnp.ones(n) if counts is None else as_row_vector("counts", counts, n)
        if weights is None:
            return cls(as_row_vector("y", y, n), jnp.ones(n), counts)
        weights = as_row_vector("weights", weights, n)
        is_absent = weights == 0
        weights, counts = jnp.where(is_absent, 1, weights), jnp.where(is_absent, 0, counts)
        return cls(as_row_vector("y", y, n), weights, counts)

    @property
    def total_weights(self) -> Array:
        """Each row's multiplier in a cross-product."""
        return self.weights * self.counts

    def fill_absent_responses(self) -> "Observations":
        """Replace the non-finite responses of absent rows."""
        is_kept = jnp.isfinite(self.y) | (self.counts != 0)
        return self._replace(y=jnp.where(is_kept, self.y, PLACEHOLDER_RESPONSE))

    def sanitize(self, is_in_range: Array | bool = True) -> tuple["Observations", Array]:
        """Replace impossible values by valid ones, and report whether no present row had any.

        A fit that fails then has finite derivatives, so it cannot put NaN into those of its batch.
        """
        is_valid_y = jnp.isfinite(self.y) & is_in_range
        is_valid_weight = (self.weights > 0) & (self.weights < jnp.inf)
        is_valid_count = (self.counts > MIN_COUNT) & (self.counts < jnp.inf)
        has_rows = jnp.sum(jnp.where(is_valid_count, self.counts, 0)) > 0
        sanitized = Observations(
            jnp.where(is_valid_y, self.y, PLACEHOLDER_RESPONSE),
            jnp.where(is_valid_weight, self.weights, 1),
            jnp.where(is_valid_count & has_rows, self.counts, 1),
        )
        is_valid = is_valid_count & ((self.counts == 0) | (is_valid_y & is_valid_weight))
        return sanitized, has_rows & jnp.all(is_valid)
