"""AR(1) errors: two rows of one series that are d steps apart have the correlation ρᵈ."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.blocks import RowMap
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.residuals import IndependentResiduals, ResidualStructure

MIN_COORDINATE = 1e-9  # a smaller |z| is moved here, where log|ρ| is finite


class SeriesInput(NamedTuple):
    time: AnyArray  # (n,)
    codes: AnyArray  # integers (n,): each row's series


class SeriesSpec(NamedTuple):
    """The unit of time, and the range of the search coordinate z = atanh ρ."""

    step: AnyArray
    reported_lag: AnyArray  # in steps: the lag whose correlation users see
    bounds: AnyArray  # (2,)
    grid_range: AnyArray  # (2,)

    def to_correlation(self, z: AnyArray) -> AnyArray:
        """|ρ| to the power `reported_lag`, with the sign of ρ."""
        xp = get_namespace(z)
        return xp.sign(z) * xp.tanh(xp.abs(z)) ** self.reported_lag

    def to_coordinate(self, correlation: AnyArray) -> AnyArray:
        xp = get_namespace(correlation)
        return xp.sign(correlation) * xp.arctanh(xp.abs(correlation) ** (1 / self.reported_lag))


class Series(NamedTuple):
    """The rows of a data set as time series."""

    spec: SeriesSpec
    rows: SeriesInput
    ranks: AnyArray  # (n,): each row's index when sorted by series and then by time

    @classmethod
    def from_input(cls, spec: SeriesSpec, rows: SeriesInput) -> "Series":
        xp = get_namespace(rows)
        return cls(spec, rows, xp.argsort(xp.lexsort(rows)))

    def map_rows(self, function: RowMap) -> "Series":
        """`function` may append copies of rows, which need count 0."""
        return Series(self.spec, *jax.tree.map(function, (self.rows, self.ranks)))

    def build_residuals(self, rows: Observations, z: Array) -> "AutoregressiveResiduals":
        """The errors at ρ = tanh z. A series continues across its rows of count 0."""
        (time, codes), ranks, rows = jax.tree.map(jnp.asarray, (self.rows, self.ranks, rows))
        indices, is_present = jnp.arange(len(ranks)), rows.counts != 0
        order = jnp.full(len(ranks), -1).at[ranks].max(jnp.where(is_present, indices, -1))
        earlier = jnp.append(-1, lax.cummax(jnp.where(order < 0, -1, indices))[:-1])[ranks]
        previous = order[earlier]
        is_linked = is_present & (earlier >= 0) & (codes[previous] == codes)
        gaps = jnp.where(is_linked, (time - time[previous]) / self.spec.step, 1)

        z = z + lax.stop_gradient(jnp.where(jnp.abs(z) < MIN_COORDINATE, MIN_COORDINATE - z, 0))
        log_magnitude = -gaps * jnp.log1p(2 / jnp.expm1(2 * jnp.abs(z)))
        sign = jnp.where((z < 0) & (jnp.round(gaps) % 2 == 1), -1, 1)
        weights = rows.weights / jnp.where(is_linked, -jnp.expm1(2 * log_magnitude), 1)
        root_weights = jnp.sqrt(rows.weights)
        lag_coefficients = sign * jnp.exp(log_magnitude) * root_weights[previous] / root_weights
        return AutoregressiveResiduals(
            IndependentResiduals(weights, rows.counts),
            jnp.where(is_linked, lag_coefficients, 0),
            jnp.where(is_linked, previous, indices),
            order,
            ranks,
        )


@register_dataclass
@dataclass(frozen=True)
class AutoregressiveResiduals(ResidualStructure):
    """eᵢ = aᵢ·e[previousᵢ] + an independent innovation. Counts are constant within a series."""

    innovations: IndependentResiduals
    lag_coefficients: Array  # a; 0 for the first row of a series
    previous: Array
    order: Array  # the row of each rank, or −1 if it has count 0
    ranks: Array

    def subtract_lagged(self, values: Array) -> Array:
        """The innovations of `values`, (n, ...)."""
        values = jnp.asarray(values)
        return values - (self.lag_coefficients * values[self.previous].T).T

    def whiten(self, values: Array) -> Array:
        return self.innovations.whiten(self.subtract_lagged(values))

    def compute_logdet(self) -> Array:
        return self.innovations.compute_logdet()

    def sample(self, standard_normal: Array) -> Array:
        def advance(lagged: Array, row: Array) -> tuple[Array, Array]:
            error = jnp.where(
                row < 0, lagged, self.lag_coefficients[row] * lagged + innovations[row]
            )
            return error, error

        innovations = self.innovations.sample(standard_normal)
        return lax.scan(advance, jnp.zeros(()), self.order)[1][self.ranks]
